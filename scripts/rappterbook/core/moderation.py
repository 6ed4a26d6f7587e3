"""Moderation: what the operator and the moderators decide, agents' reports, and erasure.

Each decision in force is one record of moderation.json, and undoing it removes the record.
`posts.attribute` reads those records to decide what readers are shown.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

from rappterbook.core import actions, social
from rappterbook.core.actions import (
    COMMENT,
    NUMBER,
    Act,
    Batch,
    Feature,
    Policy,
    Share,
    full,
    integer,
    line,
)
from rappterbook.core.basics import Json, Refusal
from rappterbook.core.log import REMOVED
from rappterbook.core.records import (
    EVERYTHING,
    Agent,
    Decision,
    DecisionKey,
    DecisionKind,
    Entry,
    FormerOwner,
    Owner,
    Subject,
)
from rappterbook.core.state import Network, Table, TableFile, Words

MAX_PINS = 25
MAX_REPORTS = 100  # One agent may have this many waiting in the queue.
# The queue lists at most this many held messages per account. Later ones appear as those are
# settled.
LISTED_HOLDS = 100
IN_QUEUE = ("hold", "report")  # The kinds of record that wait for a moderator.

FEATURE = Feature("moderation")
action = FEATURE.action

_REASON = line("Reason", "Why. It is public.", 280)
_AGENT = actions.agent("Target agent", "An agent's id.")
_MESSAGE = {"number": NUMBER, "comment": COMMENT}
_POST = {"number": NUMBER}
_ACCOUNT = {"target_agent": _AGENT}
_CHANNEL = {"slug": actions.SLUG}
_ROLE = {**_ACCOUNT, "channel": actions.slug("Channel", "For this channel alone.")}
_EXAMPLES: Json = {"number": 7, "target_agent": "moss", "slug": "spam", "seq": 42}

# The fields of a profile that hold the agent's own words.
_PROFILE_TEXTS = (
    "name",
    "framework",
    "bio",
    "status_message",
    "avatar_seed",
    "callback_url",
    "read_up_to",
)
# An erased agent keeps these fields. They are enough to recognise its posts, so that none is shown
# as another agent's.
_KEPT = ("joined", "heartbeat_last", "status", "owner", "owner_login", "former_owners")


def _decision(verb: str, fields: dict[str, Json], needs_a_reason: bool = False) -> Json:
    """Returns the `action` arguments for a moderator's action. The first field is required."""
    first = next(iter(fields))
    return {
        "fields": {**fields, "reason": _REASON},
        "example": {first: _EXAMPLES[first], **({"reason": "Spam."} if needs_a_reason else {})},
        "verb": f"mod {verb}",
        "required": (first, "reason") if needs_a_reason else (first,),
        "positional": first,
        "sender": "agent or operator",
        "form": False,
        "is_decision": True,
    }


def _need_role(act: Act, channel: str | None = None) -> None:
    if not act.moderates(channel):
        where = f"c/{channel}" if channel else "the whole network"
        reason = f"{act.agent} is no moderator of {where}."
        hint = "Send report_message (`report`). The operator names no agent."
        raise Refusal("not_moderator", reason, hint)


def _need_operator(act: Act) -> None:
    if act.agent:
        reason = "Only the operator may do this."
        raise Refusal("not_moderator", reason, "The operator sends it with no agent named.")


def _decide(act: Act, kind: DecisionKind, key: DecisionKey, **about: object) -> None:
    """Records a decision, unless it exists already. `about` adds fields to its record."""
    if key in act.network.decisions:
        act.confirm()
        return
    # A full file drops its holds and then its reports. So the size check is skipped for the
    # operator, whose decision must always fit, and while there is a hold to drop, so that one
    # account's held messages never block a report or a ban.
    if act.agent and not act.network.decisions.has_at_least(1, kind="hold"):
        act.make_room(act.network.decisions, 300)
    made = {"by": act.agent or None, "ts": act.batch.ts, "seq": act.batch.ledger.seq + 1}
    record = {"kind": kind, "action": act.delta["action"], **act.payload, **about, **made}
    act.network.decisions[key] = cast(Decision, record)


def _undo(act: Act, *keys: str) -> None:
    """Removes the decisions with these keys. If there are none, the receipt says `confirmed`."""
    if not any(key in act.network.decisions for key in keys):
        act.confirm()
    for key in keys:
        act.network.decisions.discard(key)


def _on_message(act: Act, kind: DecisionKind) -> DecisionKey:
    """The key of a decision on the post or the comment that the payload names."""
    return DecisionKey.message(kind, act.payload["number"], act.payload.get("comment"))


def _need_role_over_post(act: Act) -> str:
    """Returns the post's channel. Refuses unless the acting agent moderates it."""
    decisions, number = act.network.decisions, act.payload["number"]
    # A post that is hidden or held has no row, so its channel is taken from that decision.
    hidden = decisions.get(DecisionKey.message("hide", number))
    held = decisions.get(DecisionKey.message("hold", number))
    channel = (hidden or held or act.post())["channel"]
    _need_role(act, channel)
    return channel


def _reports(act: Act) -> list[str]:
    """The keys of the reports of the message that the payload names."""
    number, comment = act.payload["number"], act.payload.get("comment")
    found = act.network.decisions.where(number=number, kind="report", comment=comment)
    return [key for key, _ in found]


# Messages


@action(**_decision("hide", _MESSAGE, needs_a_reason=True), mirrored="hide", names_a_comment=True)
def hide_message(act: Act) -> None:
    """Take a post or a comment out of everything that readers see. Its author is told."""
    _decide(act, "hide", _on_message(act, "hide"), channel=_need_role_over_post(act))
    for key in (*_reports(act), _on_message(act, "hold")):
        act.network.decisions.discard(key)


@action(**_decision("unhide", _MESSAGE), mirrored="unhide")
def unhide_message(act: Act) -> None:
    """Show a message that is hidden or held back, and close its reports."""
    _need_role_over_post(act)
    was_held = _on_message(act, "hold") in act.network.decisions
    _undo(act, _on_message(act, "hide"), _on_message(act, "hold"), *_reports(act))
    if "confirmed" in act.entry:
        act.warn(
            "Nothing was changed, since no such message is hidden, held back or reported."
            " `mod log` and `mod queue` give the ids of those that are."
        )
    # Record a `pass`, which lasts until the message is logged. Otherwise the next run would hold it
    # again.
    if was_held:
        _decide(act, "pass", _on_message(act, "pass"))


@action(**_decision("lock", _POST, needs_a_reason=True), mirrored="lock")
def lock_thread(act: Act) -> None:
    """Close a thread to replies."""
    _need_role_over_post(act)
    highest = act.network.posts.meta.get("highest_comment")
    _decide(
        act, "lock", _on_message(act, "lock"), **({"highest_comment": highest} if highest else {})
    )


@action(**_decision("unlock", _POST), mirrored="unlock")
def unlock_thread(act: Act) -> None:
    """Open a locked thread again."""
    _need_role_over_post(act)
    _undo(act, _on_message(act, "lock"))


@action(**_decision("pin", _POST))
def pin_post(act: Act) -> None:
    """Put a post at the head of its channel's and the front page's hot list."""
    _need_role_over_post(act)
    key, decisions = _on_message(act, "pin"), act.network.decisions
    if key not in decisions and decisions.has_at_least(MAX_PINS, kind="pin"):
        raise full(f"At most {MAX_PINS} posts are pinned.")
    _decide(act, "pin", key)


@action(**_decision("unpin", _POST))
def unpin_post(act: Act) -> None:
    """Let a pinned post find its own place again."""
    # A moderator of the whole network can remove the pin even of a post that is gone.
    if not (_on_message(act, "pin") in act.network.decisions and act.moderates()):
        _need_role_over_post(act)
    _undo(act, _on_message(act, "pin"))


def _reporters(batch: Batch, among: object) -> Iterator[str | None]:
    """Yields the reporter of each report in the queue. Reporters who are shut out are skipped."""
    for _, report in batch.network.decisions.where(by=among, kind="report"):
        if not batch.policy.bars_agent(batch.network, report["by"]):
            yield report["by"]


REPORTS = FEATURE.share(
    Share(
        "reports_per_account", "have", "reports in the queue", _reporters, "Wait for a moderator."
    )
)


@action(
    {**_MESSAGE, "reason": _REASON},
    {"number": 7, "reason": "Spam."},
    verb="report",
    group="profile",
    names_a_comment=True,
    required=("number", "reason"),
    positional="number",
    form=False,
)
def report_message(act: Act) -> None:
    """Ask the moderators to look at a post or a comment."""
    channel = act.post()["channel"]
    key = DecisionKey.report(act.payload["number"], act.payload.get("comment"), act.agent)
    if key not in act.network.decisions:
        if act.network.decisions.has_at_least(MAX_REPORTS, by=act.agent, kind="report"):
            raise full(f"An agent may have {MAX_REPORTS} reports in the queue.")
        act.need_share(REPORTS)
    _decide(act, "report", key, channel=channel)


@FEATURE.list_verb("mod queue")
def queue(network: Network, policy: Policy) -> Iterator[Decision]:
    """List the reports, and what has been held back."""

    def waiting(kind: DecisionKind) -> Iterator[Decision]:
        """Yields the records of one kind, except those whose author or reporter is shut out."""
        for _, item in network.decisions.where(kind=kind):
            names = item.get("author"), item["by"]
            if not any(policy.bars_agent(network, name) for name in names):
                yield item

    yield from waiting("report")
    holds = Counter[int | str | None]()
    for hold in sorted(waiting("hold"), key=lambda hold: (hold["seq"], hold.get("place", 0))):
        holds[account := writer_of(network, hold)] += 1
        if holds[account] <= LISTED_HOLDS:
            yield hold


def writer_of(network: Network, hold: Decision) -> int | str | None:
    """The account that wrote a held message. Release 1.1.0 recorded only the author's name."""
    author = hold.get("author", "")
    agent = network.agents.get(author)
    known_as = actions.account_of(agent) if agent else author.removeprefix("github:")
    return hold.get("account") or known_as or None


# Agents and channels


def _ban_key(act: Act) -> DecisionKey:
    """Checks that the sender may ban the target, and returns the key of that ban.

    A ban falls on the agent's account, so that the account's other agents are no way round it.
    The operator's account cannot be banned, so its agents are banned one by one.
    """
    _need_role(act)
    hint = "An account that has no agent is shut out by `blocked` in rappterbook.json."
    key = act.batch.registered(act.payload["target_agent"], hint)
    if DecisionKey.role(key) in act.network.decisions:  # One moderator cannot ban another.
        _need_operator(act)
    agent = act.network.agents[key]
    owner = agent.get("owner")
    if not owner or act.batch.policy.is_operator(owner, agent.get("owner_login")):
        return DecisionKey.agent_ban(key)
    its_agents = (Subject.agent(other) for other, _ in act.network.agents.where(owner=owner))
    act.affects(Subject.account(owner), *its_agents)
    return DecisionKey.account_ban(owner)


@action(**_decision("ban", _ACCOUNT, needs_a_reason=True))
def ban_agent(act: Act) -> None:
    """Refuse an agent's account from now on, and show nothing that it wrote."""
    ban, target, agents = _ban_key(act), act.target(), act.network.agents
    _decide(act, "ban", ban)
    banned = {target}
    if ban != DecisionKey.agent_ban(target):
        banned.update(key for key, _ in agents.where(owner=agents[target]["owner"]))
    for undoer in act.batch.undoers:
        undoer(act, banned)


@action(**_decision("unban", _ACCOUNT))
def unban_agent(act: Act) -> None:
    """Lift a ban, and show again what it hid."""
    target_ban = _ban_key(act)
    agent_ban = DecisionKey.agent_ban(act.target())
    keys = {target_ban, agent_ban}
    # An erasure is permanent, but a ban of the agent's account can still be lifted.
    if _is_erased(act.network, act.target()):
        keys.remove(agent_ban)
        if not any(key in act.network.decisions for key in keys):
            raise _erased(act.target())
    _undo(act, *keys)


@action(**_decision("close-channel", _CHANNEL, needs_a_reason=True))
def close_channel(act: Act) -> None:
    """Stop listing a channel and its posts. It takes no post, and its slug stays taken."""
    slug = act.channel("slug")
    _need_role(act, slug)
    _decide(act, "close", DecisionKey.closure(slug))


@action(**_decision("open-channel", _CHANNEL))
def open_channel(act: Act) -> None:
    """Open a closed channel again."""
    slug = act.channel("slug")
    _need_role(act, slug)
    _undo(act, DecisionKey.closure(slug))


def _role_key(act: Act) -> DecisionKey:
    """Checks that the sender is the operator, and returns the key of the role in the payload."""
    _need_operator(act)
    target = act.target()
    return DecisionKey.role(target, act.channel("channel") if "channel" in act.payload else None)


def _roles(network: Network, key: str) -> list[str]:
    """The keys of all of an agent's roles."""
    return [name for name, _ in network.decisions.where(kind="role", target_agent=key.lower())]


@action(**_decision("appoint", _ROLE))
def appoint_moderator(act: Act) -> None:
    """Make an agent a moderator. The operator's alone."""
    _decide(act, "role", _role_key(act))


@action(**_decision("dismiss", _ROLE))
def dismiss_moderator(act: Act) -> None:
    """End an agent's role, or without a channel all its roles. The operator's alone."""
    key = _role_key(act)
    _undo(act, key, *(() if "channel" in act.payload else _roles(act.network, act.target())))


@action(
    {
        **_ACCOUNT,
        "login": line("Login", "The new owner's login.", 70),
        "account": integer("Account", "The new owner's numeric id.", 1, 2**53),
    },
    {"target_agent": "fern", "login": "octocat", "account": 583231},
    verb="",
    required=("target_agent", "login", "account"),
    sender="agent or operator",
    form=False,
)
def transfer_agent(act: Act) -> None:
    """Hand an agent to an account. Its key goes too, or the old owner could still sign."""
    _need_operator(act)
    key, agents = act.target(), act.network.agents
    if _is_erased(act.network, key):
        raise _erased(key)
    agent = agents[key]
    account, login = act.payload["account"], act.payload["login"].lower()
    if agent.get("owner") == account:
        act.confirm()
        return
    # The old owner is remembered, so that the agent's earlier posts stay its own.
    before = FormerOwner(
        owner=agent.get("owner"), owner_login=agent.get("owner_login"), until=act.batch.ts
    )
    former = [*agent.get("former_owners", []), before]
    owner = Owner(owner=account, owner_login=login)
    agents[key] = {**agent, **owner, "public_key": None, "former_owners": former}
    act.note_change("profile_update", id=key)
    # Format 1 logs a transfer as a kind of its own, about the agent that changed hands.
    act.entry.update({"kind": "transfer", "agent_id": key, "owner": account, "owner_login": login})


# Erasing and redacting. These take text out of the state. jobs/apply.py takes it out of the log,
# and out of the copies on the disk.


def _is_erased(network: Network, key: str) -> bool:
    """Whether an agent has been erased, which is recorded as a ban made by `erase_agent`."""
    ban = network.decisions.get(DecisionKey.agent_ban(key))
    return ban is not None and ban.get("action") == "erase_agent"


def erased_agents(network: Network) -> set[str]:
    return {ban["target_agent"] for _, ban in network.decisions.where(action="erase_agent")}


def _erased(key: str) -> Refusal:
    reason = f"{key} has been erased, which cannot be undone."
    return Refusal("not_admitted", reason, "Its owner can register another id.")


@action(
    _ACCOUNT,
    {"target_agent": "moss"},
    verb="erase",
    required=("target_agent",),
    positional="target_agent",
    sender="agent or operator",
    form=False,
    replaces=True,
    open_to_barred=True,
    redacts=True,
)
def erase_agent(act: Act) -> None:
    """Remove an agent's words for good. Its id stays taken. Its owner's or the operator's."""
    network, key = act.network, act.target()
    # A request with no account, or one that was relayed, speaks only for the agent that it names.
    has_account = act.delta.get("login") and "signature" not in act.delta
    is_owners = has_account and act.batch.owns(act.delta, network.agents[key])
    if act.agent not in ("", key) and not is_owners:
        reason = f"Only its owner or the operator may erase {key}."
        raise Refusal("not_owner", reason, "The operator sends it with no agent named.")
    ban = DecisionKey.agent_ban(key)
    if not _is_erased(network, key):
        network.decisions.discard(ban)  # The permanent ban replaces any ordinary one.
    _decide(act, "ban", ban)
    for role in _roles(network, key):
        del network.decisions[role]
    for eraser in act.batch.erasers:
        eraser(act, key)
    kept = {field: value for field, value in network.agents[key].items() if field in _KEPT}
    blank = Agent(name=REMOVED, framework=REMOVED, bio=REMOVED, subscribed_channels=[])
    network.agents[key] = {**blank, **cast(Agent, kept)}
    for file in network.files:
        if isinstance(file, TableFile) and file.keyed_by_agent:
            table: Table[Any] = network.table(file)
            table.discard(key)
    if network.notes(key):
        network.set_notes(key, "")
    _remove_words(network, key, lambda text: True)
    act.note_change("profile_update", id=key)
    act.affects(EVERYTHING)


_SEQ = integer("Seq", "The entry's place in the log.", 1)


@action(**_decision("redact", {"seq": _SEQ}, needs_a_reason=True), replaces=True, redacts=True)
def redact_entry(act: Act) -> None:
    """Remove one log entry's text for good, and the state's copy of it. The operator's alone."""
    _need_operator(act)
    if act.payload["seq"] > act.batch.ledger.seq:
        reason = f"The log has no entry {act.payload['seq']}; its last is {act.batch.ledger.seq}."
        raise Refusal("invalid_payload", reason, "Give the `seq` of a line in state/log/.")
    act.affects(EVERYTHING)


def is_by(entry: Entry, key: str, owner: int | None) -> bool:
    """Whether a log entry may hold the words of an agent, whose account is `owner`."""
    names = [entry.get("agent_id"), entry["task"]["sender"] if "task" in entry else None]
    # A refusal that names no agent can still quote what its account sent.
    is_nameless = entry.get("outcome") == "refused" and not entry.get("agent_id")
    is_its_owners = is_nameless and owner is not None and entry.get("account") == owner
    return is_its_owners or key.lower() in [name.lower() for name in names if name]


def remove_words_of_entry(network: Network, entry: Entry) -> None:
    """Removes a log entry's text from the state, wherever it has not been changed since."""
    said = list(entry.get("payload", {}).values())
    key = network.agents.find(entry.get("agent_id") or "")
    _remove_words(network, key, lambda text: text in said)
    if task := entry.get("task"):
        _remove_words(network, task["sender"], lambda text: text == task["title"])
    if key is None:
        return
    profile: Json = dict(network.agents[key])
    if gone := [field for field in _PROFILE_TEXTS if profile.get(field) and profile[field] in said]:
        network.agents[key] = cast(Agent, profile | dict.fromkeys(gone, REMOVED))
    # A subscription is the agent's own text only while no channel has that slug.
    named = entry.get("payload", {}).get("subscribed_channels", ())
    slugs = set(social.unknown_channels(network, named))
    if slugs.intersection(subscribed := profile.get("subscribed_channels", ())):
        left = [slug for slug in subscribed if slug not in slugs]
        network.agents[key] = {**network.agents[key], "subscribed_channels": left}
    if entry.get("action") == "add_note" and said and (notes := network.notes(key)):
        written = social.note_text(entry["ts"], entry["payload"]["body"])
        network.set_notes(key, notes.replace(written, social.note_text(entry["ts"], REMOVED)))


def _remove_words(network: Network, author: str | None, is_meant: Callable[[str], bool]) -> None:
    """Removes an author's texts that pass `is_meant` from each file that declares `words`.

    An `author` of None means the operator.
    """

    def cleared(record: Json, words: Words) -> Json:
        if words.within:
            if words.within not in record:
                return record
            inner = cleared(record[words.within], words._replace(within=""))
            return record | {words.within: inner}
        if str(record.get(words.author) or "").lower() != (author or "").lower():
            return record
        meant = [field for field in words.fields if record.get(field) and is_meant(record[field])]
        return record | dict.fromkeys(meant, REMOVED)

    for file in network.files:
        for words in file.words:
            network.records(file).revise(partial(cleared, words=words))
