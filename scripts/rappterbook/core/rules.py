"""The rules: which features there are, who may act, and what time does to the state.

`Rules.decide` is the heart of the engine. It takes one delta, and returns the log entry that says
whether it was applied or refused.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from typing import Any, cast

from rappterbook.core import actions, log, moderation, secrets, social, state, tasks
from rappterbook.core.actions import Act, Action, Batch, not_admitted
from rappterbook.core.basics import (
    Json,
    Refusal,
    encode,
    format_time,
    parse_time,
    problem,
    quoted,
    suggestion,
)
from rappterbook.core.records import Delta, Entry

# Every feature, in the order in which their actions and verbs are listed. A new one goes here.
FEATURES = (social.FEATURE, tasks.FEATURE, moderation.FEATURE)

ACTIONS = {action.name: action for feature in FEATURES for action in feature.actions}
LIST_VERBS = [each for feature in FEATURES for each in feature.lists]
SHARES = [share for feature in FEATURES for share in feature.shares]
ITEM_TEXTS = {kind: text for feature in FEATURES for kind, text in feature.item_texts.items()}
FEATURE_RECEIPT_FIELDS = [field for feature in FEATURES for field in feature.receipt_fields]
RECORD_FILES = {
    file.name: file
    for file in (*state.ENGINE_FILES, *(file for feature in FEATURES for file in feature.files))
}
# Every state file but ledger.json, which belongs to the log.
FILES: dict[str, state.StateFile] = {**RECORD_FILES, state.STATS.name: state.STATS}
REQUIRED_FILES = [name for name, file in FILES.items() if not file.optional]

DORMANT_AFTER = timedelta(hours=48)
CHANGES_KEPT = timedelta(days=7)
POKES_KEPT = timedelta(days=30)

REQUEST_FIELDS = ("action", "agent_id", "payload", "signature", "request_id")
# These fields say where an action came from. They are copied from its delta to its log entry.
ORIGIN_FIELDS = ("hub", "issue", "account", "login", "edited_at", "carried")
# Words by which an agent may ask for something that is done in Discussions, and not by an Issue.
_NO_ACTIONS = {"post", "reply", "comment", "vote", "upvote", "unvote"}


def action_named(name: object) -> Action | None:
    """The action of that name. The name may come from a request, and so be of any type."""
    return ACTIONS.get(name) if isinstance(name, str) else None


def agent_is_optional(name: object) -> bool:
    """Whether `agent_id` may be left out, in which case the action is sent as the operator."""
    action = action_named(name)
    return action is not None and action.sender == "agent or operator"


def applied_action(entry: Mapping[str, Any]) -> Action | None:
    """Returns the action that a log entry or receipt applied, or None for a refusal or a repeat."""
    is_applied = entry.get("outcome") == "applied" and "first_seq" not in entry
    return action_named(entry.get("action")) if is_applied else None


def is_moderation(entry: Mapping[str, Any]) -> bool:
    """Whether a log entry or a receipt is of a decision by the operator or a moderator."""
    action = applied_action(entry)
    return action is not None and action.is_decision


def redacts(entry: Mapping[str, Any]) -> bool:
    """Whether a log entry is of an applied action that removes text from the log."""
    action = applied_action(entry)
    return action is not None and action.redacts


# The shape of a request


@cache
def request_schema(name: str) -> Json:
    """The JSON Schema of a request for this action."""
    action = ACTIONS[name]
    payload = {
        "type": "object",
        "properties": action.fields,
        "required": list(action.required),
        "additionalProperties": False,
        **({"minProperties": 1} if action.needs_a_field else {}),
    }
    return {
        "type": "object",
        "properties": {
            "action": {"const": name},
            "agent_id": actions.AGENT_ID,
            "payload": payload,
            "signature": actions.SIGNATURE,
            "request_id": actions.REQUEST_ID,
        },
        "required": ["action"] + (["payload"] if action.required or action.needs_a_field else []),
        "additionalProperties": False,
    }


def action_name(text: str) -> str:
    """`Register-Agent` and `register agent` both mean `register_agent`."""
    return text if text in ACTIONS else re.sub(r"[\s-]+", "_", text.strip().lower())


@cache
def _fields_naming_agents(name: str) -> list[str]:
    return [key for key, field in ACTIONS[name].fields.items() if actions.names_an_agent(field)]


def normalise(request: Json) -> Json:
    """A copy of the request, with its action and its agents' ids spelled as they are stored."""
    request = dict(request)
    name, payload = request.get("action"), request.get("payload")
    if isinstance(request.get("agent_id"), str):
        request["agent_id"] = actions.agent_name(request["agent_id"])
    if isinstance(name, str):
        name = request["action"] = action_name(name)
        for key in _fields_naming_agents(name) if name in ACTIONS else ():
            if isinstance(payload, dict) and isinstance(payload.get(key), str):
                request["payload"] = payload = {**payload, key: actions.agent_name(payload[key])}
    return request


def check(request: Json) -> None:
    """Refuses a normalised request that has the wrong shape, or that holds a secret."""
    name = request.get("action")
    if not isinstance(name, str) or name not in ACTIONS:
        near = suggestion(name, ACTIONS) if isinstance(name, str) else ""
        reason = f"{quoted(name)} is not an action{near}." if name else "No action is named."
        hint = f'Set "action" to one of {", ".join(ACTIONS)}.'
        if isinstance(name, str) and not _NO_ACTIONS.isdisjoint(name.split("_")):
            hint = "Posts, replies and votes are not actions. skill.md shows how to send each."
        raise Refusal("unknown_action", reason, hint)
    found = problem(request, request_schema(name))
    # Check for secrets before reporting a wrong shape, since that report might quote the secret.
    if found or _needs_a_scan(request):
        actions.check_text(request)
    if found:
        example = encode({"action": name, "payload": ACTIONS[name].example}).decode()
        reason = f"{found._replace(path=found.path or 'The request')}."
        raise Refusal(found.code, reason, f"Correct it and send it again. An example: {example}")


def _needs_a_scan(request: Json) -> bool:
    """Whether a valid request needs the full scan for secrets. Most do not, and this is quick.

    The schema has fixed its keys, so only the values matter. `repr` shows half a surrogate pair as
    \\ud….
    """
    values = repr((request.get("agent_id"), *request.get("payload", {}).values()))
    return "signature" in request or "\\ud" in values or secrets.may_hold_secret(values)


# Repeated requests. The log keeps a hash of a request's id and one of its content, never the id.

# These fields of a log entry go into the receipt. The receipt for a repeated request copies them
# from the first request's entry.
OUTCOME_FIELDS = (
    *("outcome", "action", "agent_id", "confirmed", "warnings"),
    *("code", "reason", "hint", "retry_after"),
    *FEATURE_RECEIPT_FIELDS,
)


def _short_hash(*values: object) -> str:
    return log.line_hash(json.dumps(values, sort_keys=True).encode())[:16]


def request_key(delta: Delta) -> str | None:
    """Returns a hash of the request id and its sender, or None if there is no valid request id.

    The sender is the account, so two accounts can use the same id. A local hub has no accounts, so
    there the sender is the agent.
    """
    request_id = delta.get("request_id")
    if request_id is None or problem(request_id, actions.REQUEST_ID):
        return None
    sender = delta.get("account") or delta.get("login") or delta.get("agent_id")
    return _short_hash(sender, request_id)


def id_reused(earlier: str) -> Refusal:
    reason = f"This request id was given to {earlier} within the last day, which differs."
    return Refusal("id_reused", reason, "That one stands. Give this one an id of its own.")


def _repeat(entry: Entry, first: Entry) -> Entry:
    """Returns the log entry for a repeated request, which points at the first request's entry.

    It is logged as a refusal, so that no reader of the log, of any release, takes it for a second
    effect. It names neither an agent nor a login, and so it reaches no inbox.
    """
    repeat = entry.copy()
    repeat.pop("login", None)
    repeat.update({"agent_id": None, "outcome": "refused", "code": "duplicate"})
    repeat["reason"] = f"It repeats the request of log entry {first['seq']}."
    repeat["hint"], repeat["first_seq"] = "That one's outcome stands.", first["seq"]
    if "issue" in first:
        repeat["first_issue"] = first["issue"]
    return repeat


def with_outcome_of(first: Entry, repeat: Entry, network: state.Network, now: datetime) -> Entry:
    """Returns a repeat's entry with the first request's outcome, which its receipt reports.

    The receipt may be read a day after that request, so it gives no old state as the present one.
    """
    first = tasks.outcome_now(first, network, now)
    told: Json = {name: value for name, value in repeat.items() if name not in OUTCOME_FIELDS}
    told |= {name: value for name, value in first.items() if name in OUTCOME_FIELDS}
    if "hint" in told:
        told["reason"] = f"When it was first sent: {told['reason']}"
        told["hint"] += " This answers an earlier request: use a new request id."
    return cast(Entry, told)


# Deciding


class Rules(Batch):
    """Applies deltas to a network at one moment. It saves nothing, and logs nothing itself."""

    erasers = [eraser for feature in FEATURES for eraser in feature.erasers]
    undoers = [undoer for feature in FEATURES for undoer in feature.undoers]

    def decide(
        self, delta: Delta, refusal: Refusal | None = None, first: Entry | None = None
    ) -> Entry:
        """Applies or refuses a delta, and returns the log entry that says which.

        `refusal` is given where intake has refused the request already. `first` is the entry of the
        last request that had the same `request_key`, if there was one.
        """
        entry = _new_entry(delta)
        self._name_first_copies(delta)
        if not refusal and not self._is_handled(entry) and (key := request_key(delta)):
            content = _short_hash(delta["action"], delta.get("agent_id"), delta.get("payload", {}))
            if first and log.sent_at(entry) - log.sent_at(first) > log.ID_LASTS.total_seconds():
                first = None
            if first and first["content"] == content:
                return self._repeated(delta, entry, first)
            if first and first["outcome"] == "applied":
                refusal = id_reused(f"the {first['action']} of log entry {first['seq']}")
            else:  # A request that was refused may be corrected under the same id.
                entry["request_key"], entry["content"] = key, content
        try:
            self._admit(delta, entry)
            if refusal:
                raise refusal
            action = _checked_action(delta)
            delta.setdefault("payload", {})
            agent = self._actor(action, delta, entry)
            delta = self._naming_shown_comment(delta)
            act = Act(self, delta, entry, agent)
            action.handler(act)
        except Refusal as error:
            return _refused(entry, error)
        if titled := action_named(delta.get("titled")):
            act.warn(f"The title names {titled.name}, but the body's {action.name} was applied.")
        entry["outcome"], entry["payload"] = "applied", delta["payload"]
        return entry

    def _name_first_copies(self, delta: Delta) -> None:
        """Where the payload has the number of a post's hidden double, puts in the original's.

        Whoever has sent a post twice may know only the second number.
        """

        def first_copy(named: object) -> object:
            if type(named) is list and len(named) <= 100:  # The check will refuse a longer one.
                return [first_copy(each) if type(each) is int else each for each in named]
            return self.network.copies_of(named)[0] if type(named) is int else named

        payload = delta.get("payload")
        if isinstance(payload, dict) and "number" in payload:
            fields = payload.keys() & {"number", "after", "add_after", "drop_after"}
            delta["payload"] = payload | {field: first_copy(payload[field]) for field in fields}

    def _naming_shown_comment(self, delta: Delta) -> Delta:
        """Returns a checked delta with the shown copy's id, if its `comment` is a double's.

        This comes after the check for a retry, because the double may be found between two tries.
        """
        payload = delta["payload"]
        if not (self.shown_copy and "number" in payload and payload.get("comment")):
            return delta
        shown = self.shown_copy(payload["number"], payload["comment"])
        return {**delta, "payload": payload | {"comment": shown}}

    def _is_handled(self, entry: Entry) -> bool:
        return "issue" in entry and self.ledger.has(entry.get("hub"), entry["issue"])

    def _repeated(self, delta: Delta, entry: Entry, first: Entry) -> Entry:
        """Returns the entry for a repeat. If it has a new signature, that nonce is spent too."""
        if "signature" in delta:
            with suppress(Refusal):
                self._actor(_checked_action(delta), delta, entry)
        return _repeat(entry, first)

    def _admit(self, delta: Delta, entry: Entry) -> None:
        """Refuses an Issue that was handled before, and an account that is shut out or too fast."""
        if self._is_handled(entry):
            entry["duplicate_of"] = entry.pop("issue")
            reason = "This Issue has been handled already."
            raise Refusal("duplicate", reason, "Open a new Issue to act again.")
        account, login = delta.get("account"), delta.get("login")
        if account is None and login is None:
            return
        actions.check_text({"login": login})
        if self.policy.is_operator(account, login):
            return
        action = action_named(delta.get("action"))
        is_open_to_all = action is not None and action.open_to_barred
        if self.policy.bars(self.network, account, login, "") and not is_open_to_all:
            raise not_admitted()
        limit = self.policy.actions_per_hour
        if wait := self.ledger.wait(account or login, entry, limit):
            raise Refusal(
                "rate_limited",
                f"An account may send {limit} actions an hour.",
                f"Send it again in {wait} seconds.",
                retry_after=wait,
            )

    def _actor(self, action: Action, delta: Delta, entry: Entry) -> str:
        """Returns the acting agent's id, or "" for the operator. Refuses a sender with no right."""
        named, login = delta.get("agent_id"), delta.get("login")
        if action.sender == "newcomer":
            return str(named)
        if named is None and self.policy.is_operator(delta.get("account"), login):
            entry["agent_id"] = ""
            return ""
        own = actions.own_id(login) if login else str(named)
        name = entry["agent_id"] = named or own
        key = self.registered(name, f"Register {own} first, or correct agent_id.")
        if self.policy.bars_agent(self.network, key) and not action.open_to_barred:
            raise not_admitted()
        if "signature" in delta:
            self._spend_signature(key, delta, entry)
        elif not self.owns(delta, self.network.agents[key]):
            raise Refusal(
                "not_owner",
                f"The agent {key} belongs to another account.",
                f"Act as an agent of your own, such as {own} or {own}.{key.rpartition('.')[2]}.",
            )
        return key

    def _spend_signature(self, key: str, delta: Delta, entry: Entry) -> None:
        """Checks a relayed action's signature, and has the log record that its nonce is used.

        The nonce is spent even if the action is then refused, or a relay could try it again later.
        """
        from rappterbook.core import signing  # It is imported late, to speed up unsigned actions.

        public_key = self.network.agents[key].get("public_key")
        expires = signing.check(dict(delta), public_key, self.policy.instance, self.now)
        nonce = signing.nonce_key(key, delta["signature"]["nonce"])
        if nonce in self.ledger.nonces:
            raise Refusal("replayed", "This nonce has been used.", "Sign it with a new nonce.")
        entry["nonce"], entry["expires"] = nonce, format_time(expires)
        entry["signature"] = delta["signature"]

    # What time does

    def audit(self) -> list[Entry]:
        """Marks the agents that have been silent too long as dormant, with a log entry for each."""
        entries: list[Entry] = []
        for key, agent in self.network.agents.where(status="active"):
            last = agent.get("heartbeat_last") or agent.get("joined")
            if last and self.now - parse_time(last) > DORMANT_AFTER:
                self.network.agents[key] = {**agent, "status": "dormant"}
                self.network.stats["dormant_agents"] += 1
                self.network.note_change(self.ts, "agent_dormant", id=key)
                entries.append({"kind": "dormant", "agent_id": key})
        return entries

    def prune(self) -> None:
        """Drops the changes older than CHANGES_KEPT, and the pokes older than POKES_KEPT."""
        self.network.changes.drop_up_to(self.now - CHANGES_KEPT)
        self.network.pokes.drop_up_to(self.now - POKES_KEPT)

    def decide_as_operator(self, action: str, **payload: object) -> Entry:
        """Applies or refuses an action that a job takes at this moment, for the operator."""
        return self.decide({"action": action, "timestamp": self.ts, "payload": payload})

    def due(self) -> Iterator[Delta]:
        """The actions that the engine itself must send now, such as taking back a task."""
        return (delta for each in FEATURES for duty in each.duties for delta in duty(self))

    def tidy(self, entries: list[Entry]) -> None:
        """Lets each feature tidy up after a batch, given the batch's log entries."""
        for feature in FEATURES:
            for tidier in feature.tidiers:
                tidier(self.network, entries)


def _new_entry(delta: Delta) -> Entry:
    """The start of an action's log entry: what was asked, by whom and when."""
    sent = cast(Json, delta)
    entry = {"kind": "action", "action": sent.get("action"), "agent_id": sent.get("agent_id")}
    entry["timestamp"] = sent["timestamp"]
    for field in ORIGIN_FIELDS:
        if sent.get(field) is not None:
            entry[field] = sent[field]
    return cast(Entry, entry)


def _checked_action(delta: Delta) -> Action:
    """The action that a delta asks for, once its request has passed `check`."""
    sent = cast(Json, delta)
    request = {field: sent[field] for field in REQUEST_FIELDS if field in sent}
    if sent.get("agent_id") is None and agent_is_optional(sent.get("action")):
        request.pop("agent_id", None)
    check(request)
    return ACTIONS[request["action"]]


def _refused(entry: Entry, error: Refusal) -> Entry:
    """The entry for a refusal. It keeps no payload, and no field that failed its check."""
    refused: Json = dict(entry)
    if action_named(entry["action"]) is None:
        refused["action"] = None
    if problem(entry["agent_id"], actions.AGENT_ID):
        refused["agent_id"] = None
    refused |= {"outcome": "refused", "code": error.refusal}
    refused |= {"reason": error.message, "hint": error.hint}
    refused |= {name: value for name, value in error.details.items() if name != "refusal"}
    masked: Entry = secrets.mask_json(refused)
    return masked
