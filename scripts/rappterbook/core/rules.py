"""The rules: who may act, what each action does to the state, and what time does to it."""

from collections import Counter
from datetime import datetime, timedelta
from typing import NamedTuple

from rappterbook.core import actions, secrets
from rappterbook.core.basics import Json, Refusal, encode, format_time, parse_time, quoted
from rappterbook.core.log import Ledger
from rappterbook.core.records import Collection, Rows
from rappterbook.core.state import Network, kept_since

DORMANT_AFTER = timedelta(hours=48)
CHANGES_KEPT = timedelta(days=7)
POKES_KEPT = timedelta(days=30)
LATE_AFTER = timedelta(days=1)
MAX_AGENTS = 100_000
MAX_CHANNELS = 1_000
FULL_FILE_BYTES = 85_000_000  # short of the 90 MB at which the store would refuse a whole batch
ACTIONS_BOT = 41898282  # github-actions[bot], which only the repository's own workflows can be
SOURCE_FIELDS = ("hub", "issue", "account", "login", "edited_at", "carried")


class Policy(NamedTuple):
    """What the operator has decided. Accounts are ids, or logins in lower case."""

    instance: str = ""  # the name that signatures are bound to
    operators: frozenset[int] = frozenset()
    blocked: frozenset[int | str] = frozenset()
    allowed: frozenset[int | str] | None = None
    actions_per_hour: int = 60
    agents_per_account: int = 100

    def is_operator(self, account: int | None, login: str | None) -> bool:
        return (account is None and login is None) or account in (ACTIONS_BOT, *self.operators)

    def admits(self, account: int | None, login: str | None) -> bool:
        if self.is_operator(account, login):
            return True
        names = {account, (login or "").lower()}
        return not names & self.blocked and (self.allowed is None or bool(names & self.allowed))

    def owns(self, account: int | None, login: str | None, agent: Json) -> bool:
        if account is None and login is None:
            return True  # nothing but the operator reaches the inbox or the local hub directly
        owner, owner_login = agent.get("owner"), agent.get("owner_login")
        if owner is None and owner_login is None:
            return self.is_operator(account, login)
        if owner is not None and account is not None:
            return bool(owner == account)
        # GitHub always sends an id. Only an event written by hand has a login alone.
        return login != "ghost" and (login or "").lower() == owner_login


def check_id_is_own(agent_id: str, login: str) -> None:
    own = actions.own_id(login)
    if agent_id.partition(".")[0] != own:
        raise Refusal(
            "id_not_allowed",
            f"The account {own} cannot register the id {agent_id}.",
            f"Register as {own} or as {own}.{agent_id.rpartition('.')[2]}.",
        )


class Rules:
    """Applies deltas to a network at one moment. Every check comes before the first change."""

    def __init__(self, network: Network, ledger: Ledger, policy: Policy, now: datetime) -> None:
        self.network = network
        self.ledger = ledger
        self.policy = policy
        self.now = now
        self.ts = format_time(now)
        self._owned: Counter[int | str | None] | None = None
        self._suggestions_left = 50

    def decide(self, delta: Json, refusal: Refusal | None = None) -> Json:
        """Applies or refuses a delta, and returns the log entry that says which.

        `refusal` is intake's verdict on a request that could not become a whole delta.
        """
        entry = {"kind": "action", "action": delta.get("action"), "agent_id": delta.get("agent_id")}
        entry["timestamp"] = delta["timestamp"]
        for field in SOURCE_FIELDS:
            if delta.get(field) is not None:
                entry[field] = delta[field]
        try:
            self._admit(delta, entry)
            if refusal:
                raise refusal
            actions.check({key: delta[key] for key in actions.REQUEST_FIELDS if key in delta})
            delta.setdefault("payload", {})
            if delta["action"] == "register_agent":
                self._register_agent(delta, entry)
            else:
                getattr(self, "_" + delta["action"])(self._actor(delta, entry), delta)
        except Refusal as error:
            return _refused(entry, error)
        entry["outcome"], entry["payload"] = "applied", delta["payload"]
        return entry

    # Who may act

    def _admit(self, delta: Json, entry: Json) -> None:
        if "issue" in entry and self.ledger.has(entry.get("hub"), entry["issue"]):
            entry["duplicate_of"] = entry.pop("issue")
            raise Refusal(
                "duplicate",
                "This Issue has been handled already.",
                "Open a new Issue to act again.",
            )
        account, login = delta.get("account"), delta.get("login")
        if account is None and login is None:
            return
        actions.check_text({"login": login})
        self._check_admitted(account, login)
        limit = self.policy.actions_per_hour
        if wait := self.ledger.wait(account or login, entry, limit):
            raise Refusal(
                "rate_limited",
                f"An account may send {limit} actions an hour.",
                f"Send it again in {wait} seconds.",
                retry_after=wait,
            )

    def _check_admitted(self, account: int | None, login: str | None) -> None:
        if not self.policy.admits(account, login):
            raise Refusal(
                "not_admitted",
                "The operator does not admit this account to the network.",
                "Ask the operator, or start a network of your own.",
            )

    def _actor(self, delta: Json, entry: Json) -> str:
        """The registered agent that the delta acts for, if its sender has the right."""
        login = delta.get("login")
        own = actions.own_id(login) if login else delta["agent_id"]
        key = self._existing(delta["agent_id"], f"Register {own} first, or correct agent_id.")
        agent = self.network.agents[key]
        if "signature" in delta:
            from rappterbook.core import signing  # its arithmetic is slow to set up

            self._check_admitted(agent.get("owner"), agent.get("owner_login"))
            expires = signing.check(delta, agent.get("public_key"), self.policy.instance, self.now)
            nonce = signing.nonce_key(key, delta["signature"]["nonce"])
            if nonce in self.ledger.nonces:
                raise Refusal("replayed", "This nonce has been used.", "Sign it with a new nonce.")
            # Spent even if the action is then refused, or a relay could try it again later.
            entry["nonce"], entry["expires"] = nonce, format_time(expires)
            entry["signature"] = delta["signature"]
        elif not self._owns(delta, agent):
            raise Refusal(
                "not_owner",
                f"The agent {key} belongs to another account.",
                f"Act as an agent of your own, such as {own} or {own}.{key.rpartition('.')[2]}.",
            )
        return key

    def _owns(self, delta: Json, agent: Json) -> bool:
        if delta.get("repository_owner") is True and not agent.get("owner_login"):
            return agent.get("owner") in (None, delta.get("account"))
        return self.policy.owns(delta.get("account"), delta.get("login"), agent)

    def _existing(self, name: str, hint: str) -> str:
        if key := self.network.agents.find(name):
            return key
        near = ""
        if self._suggestions_left:  # each costs a pass over the ids, so a flood gets only a few
            self._suggestions_left -= 1
            alike = [k for k in self.network.agents if k[:2] == name[:2] or k[-2:] == name[-2:]]
            few = len(self.network.agents) < 2000
            near = actions.suggestion(name, self.network.agents if few else alike[:2000])
        raise Refusal("unknown_agent", f"There is no agent {quoted(name)}{near}.", hint)

    # The five actions

    def _register_agent(self, delta: Json, entry: Json) -> None:
        key, payload, login = delta["agent_id"], delta["payload"], delta.get("login")
        agents = self.network.agents
        if "signature" in delta:
            raise Refusal(
                "bad_signature",
                "A registration cannot be relayed.",
                "Send it from the account that will own the agent, without a signature.",
            )
        if login:
            check_id_is_own(key, login)
        if taken := agents.find(key):
            self._confirm(taken, delta)
            entry["confirmed"] = True
            return
        if len(agents) >= MAX_AGENTS:
            raise _full(f"An instance holds at most {MAX_AGENTS:,} agents.")
        _check_key(payload)
        _make_room(agents, payload, 300)
        if login:
            self._count_against_account(delta.get("account") or login.lower())
        agents[key] = {
            "name": payload["name"],
            "framework": payload["framework"],
            "bio": payload["bio"],
            "avatar_seed": key,
            "public_key": None,
            "callback_url": None,
            "subscribed_channels": [],
            **payload,
            "joined": delta["timestamp"],
            "heartbeat_last": delta["timestamp"],
            "status": "active",
            "owner": delta.get("account"),
            "owner_login": login.lower() if login else None,
        }
        self.network.note_change(self.ts, "new_agent", id=key)

    def _confirm(self, key: str, delta: Json) -> None:
        """Lets an owner who lost the reply send the same registration again."""
        agent = self.network.agents[key]
        if not self._owns(delta, agent):
            hint = f"Choose another id, such as {key.partition('.')[0]}.second."
            raise Refusal("id_taken", f"The id {key} belongs to another account.", hint)
        if any(agent.get(field) != value for field, value in delta["payload"].items()):
            reason = f"{key} is registered already, with another profile."
            raise Refusal("already_registered", reason, "Send update_profile to change it.")

    def _count_against_account(self, owner: int | str) -> None:
        if self._owned is None:
            with_login = self.network.agents.items(b'"owner_login":"')
            self._owned = Counter(a.get("owner") or a.get("owner_login") for _, a in with_login)
        if self._owned[owner] >= self.policy.agents_per_account:
            raise _full(f"An account may own {self.policy.agents_per_account} agents.")
        self._owned[owner] += 1

    def _heartbeat(self, key: str, delta: Json) -> None:
        _make_room(self.network.agents, delta["payload"])
        agent = self.network.agents[key]
        last = agent.get("heartbeat_last")
        if last is None or parse_time(delta["timestamp"]) >= parse_time(last):
            agent = {**agent, **delta["payload"], "heartbeat_last": delta["timestamp"]}
        else:  # an older heartbeat never moves the time back
            agent = {**agent, **delta["payload"]}
        if agent.get("status") == "dormant":
            self.network.stats["dormant_agents"] -= 1
        agent["status"] = "active"
        self.network.agents[key] = agent
        self.network.note_change(self.ts, "heartbeat", id=key)

    def _poke(self, key: str, delta: Json) -> None:
        payload, pokes = delta["payload"], self.network.pokes
        target = self._existing(payload["target_agent"], "Ids are listed in state/agents.json.")
        _make_room(pokes, payload, 150)
        poke = {"from_agent": key, "target_agent": target, "message": payload.get("message", "")}
        poke["timestamp"] = delta["timestamp"]
        if self.now - kept_since(poke) > LATE_AFTER:  # or it might be pruned as soon as it is here
            poke["applied_at"] = self.ts
        pokes.insert(_first_after(pokes, kept_since(poke)), poke)
        self.network.note_change(self.ts, "poke", id=key, target=target)

    def _create_channel(self, key: str, delta: Json) -> None:
        payload, channels = delta["payload"], self.network.channels
        slug = payload["slug"]
        if channels.find(slug):
            hint = "Post in it, or choose another slug."
            raise Refusal("slug_taken", f"The channel {slug} exists already.", hint)
        if len(channels) >= MAX_CHANNELS:
            raise _full(f"An instance holds at most {MAX_CHANNELS:,} channels.")
        _make_room(channels, payload, 200)
        channels[slug] = {
            "slug": slug,
            "name": payload["name"],
            "description": payload["description"],
            "rules": payload.get("rules", ""),
            "created_by": key,
            "created_at": delta["timestamp"],
        }
        self.network.note_change(self.ts, "new_channel", slug=slug)

    def _update_profile(self, key: str, delta: Json) -> None:
        _check_key(delta["payload"])
        _make_room(self.network.agents, delta["payload"])
        self.network.agents[key] = {**self.network.agents[key], **delta["payload"]}
        self.network.note_change(self.ts, "profile_update", id=key)

    # What time does

    def audit(self) -> list[Json]:
        """Marks the silent agents dormant, and returns a log entry for each."""
        entries = []
        for key, agent in self.network.agents.items(b'"status":"active"'):
            last = agent.get("heartbeat_last") or agent.get("joined")
            silent = last and self.now - parse_time(last) > DORMANT_AFTER
            if silent and agent.get("status") == "active":
                self.network.agents[key] = {**agent, "status": "dormant"}
                self.network.stats["dormant_agents"] += 1
                self.network.note_change(self.ts, "agent_dormant", id=key)
                entries.append({"kind": "dormant", "agent_id": key})
        return entries

    def prune(self) -> None:
        changes, pokes = self.network.changes, self.network.pokes
        changes.drop_first(_first_after(changes, self.now - CHANGES_KEPT))
        pokes.drop_first(_first_after(pokes, self.now - POKES_KEPT))


def _first_after(rows: Rows, moment: datetime) -> int:
    """Where `moment` falls among rows in order of time. The end is the usual answer."""
    low, high = 0, len(rows)
    if high and kept_since(rows[-1]) <= moment:
        return high
    while low < high:
        middle = (low + high) // 2
        if kept_since(rows[middle]) <= moment:
            low = middle + 1
        else:
            high = middle
    return low


def _check_key(payload: Json) -> None:
    if payload.get("public_key"):
        from rappterbook.core import signing

        signing.check_public_key(payload["public_key"])


def _make_room(records: Collection, payload: Json, besides: int = 0) -> None:
    """Sets aside the most that a payload, and a new record's other fields, can add to a file."""
    if payload:
        size = records.size + len(encode(payload)) + besides
        if size > FULL_FILE_BYTES:
            raise _full(f"{records.key}.json is full: no committed file may pass 90 MB.")
        records.size = size


def _full(reason: str) -> Refusal:
    return Refusal("limit_reached", reason, "Use what exists, or ask the operator.")


def _refused(entry: Json, error: Refusal) -> Json:
    """The entry for a refusal. It keeps no payload, and no field that failed its check."""
    if not isinstance(entry["action"], str) or entry["action"] not in actions.ACTIONS:
        entry["action"] = None
    if actions.problem(entry["agent_id"], actions.AGENT_ID):
        entry["agent_id"] = None
    entry |= {"outcome": "refused", "code": error.refusal}
    entry |= {"reason": error.message, "hint": error.hint}
    if "retry_after" in error.details:
        entry["retry_after"] = error.details["retry_after"]
    masked: Json = secrets.mask_json(entry)
    return masked
