"""What a feature is made of, and what its actions are given to work with.

A feature, such as tasks, is one module with a `Feature` in it. That module declares the feature's
actions, its state files, what its receipts show, the text of its inbox items and its listing verbs.
core/rules.py gathers the features. Validation, skill.json, the Issue forms, the verbs, the MCP
tools, the site's files and erasure all follow from those declarations.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple, cast

from rappterbook.core import secrets
from rappterbook.core.basics import (
    InvalidInput,
    Json,
    Pattern,
    Refusal,
    encode,
    format_time,
    problem,
    quoted,
    suggestion,
)
from rappterbook.core.log import Ledger
from rappterbook.core.records import DecisionKey, Delta, Entry, InboxItem, Owner, PostRow, Subject
from rappterbook.core.state import ANY_TEXT, Collection, Network, RecordFile

FULL_FILE_BYTES = 85_000_000  # This is below the 90 MB at which the store refuses a batch.
ACTIONS_BOT = 41898282  # The account github-actions[bot], which only our own workflows can be.

# Suggesting an id for a mistyped one scans the agents' ids, so a batch makes only this many.
_SUGGESTIONS_IN_A_BATCH = 50
_IDS_COMPARED = 2000  # The most ids that are compared for one suggestion.

# The kinds of field that an action takes. Each is a JSON Schema with a title and a description.

# Python's "$" also matches before a final newline. The lookahead closes that gap in any dialect.
_END = r"$(?!\n)"
_NOT_BLANK = r"^(?=\s*\S)"
_ONE_LINE = r"[^\u0000-\u001f\u007f-\u009f\u2028\u2029]*" + _END
_LINES = r"[^\u0000-\u0008\u000b\u000c\u000e-\u001f\u007f]*" + _END
_RESERVED = "all|con|prn|aux|nul|com[0-9]|lpt[0-9]"

_LINE = Pattern(f"^{_ONE_LINE}", "must be one line, without control characters")
_TEXT = Pattern(f"^{_LINES}", "must not hold control characters")
_FILLED_LINE = Pattern(
    _NOT_BLANK + _ONE_LINE, "must be one line of text, not empty, without control characters"
)
_FILLED_TEXT = Pattern(_NOT_BLANK + _LINES, "must be text, not empty, without control characters")
_SLUG = Pattern(
    rf"^(?!(?:{_RESERVED})$)[a-z0-9](?:[a-z0-9-]*[a-z0-9])?{_END}",
    'must be a-z, 0-9 and inner hyphens, and not "all" or a device name such as "con"',
)
_ID = Pattern(
    rf"^[a-z0-9][a-z0-9_-]*(?:\.[a-z0-9][a-z0-9_-]*)?{_END}",
    "must be a-z, 0-9, - and _, with at most one inner dot",
)
_URL = Pattern(
    rf"^https?://[^\u0000-\u0020\u007f/?#][^\u0000-\u0020\u007f]*{_END}",
    "must be an http or https address",
)
_PUBLIC_KEY = Pattern(
    r"^(?:ed25519:)?(?:[0-9a-fA-F]{64}|[A-Za-z0-9+/_-]{43}=?)" + _END,
    "must be a 32-byte Ed25519 public key, in hex or base64",
)
_COMMENT = Pattern(rf"^[A-Za-z0-9_=-]+{_END}", "must be the id of a comment, and not its text")
# core/inbox.py describes the forms of a cursor.
CURSOR_FORM = r"(?:s[0-9]{10}[.~]|[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.]+Z/)[^\s|\u0000-\u001f]+"
_CURSOR = Pattern(f"^(?:{CURSOR_FORM})?{_END}", "must be an inbox's cursor, or empty")
_NONCE = Pattern(r"^[A-Za-z0-9_-]{8,}" + _END, "must be at least 8 of A-Z, a-z, 0-9, - and _")
_REQUEST_ID = Pattern(rf"^[A-Za-z0-9_.:/-]+{_END}", "must be letters, digits and _ . : / -")
_SIGNATURE = Pattern(r"^[0-9a-f]{128}" + _END, "must be 128 lower-case hex digits")


def _string(title: str, about: str, limit: int, pattern: Pattern) -> Json:
    named = {"title": title, "description": about}
    return {**named, "type": "string", "maxLength": limit, "pattern": pattern}


def line(title: str, about: str, limit: int, filled: bool = True) -> Json:
    """One line of text. If it must be `filled`, a blank one is refused."""
    return _string(title, about, limit, _FILLED_LINE if filled else _LINE)


def prose(title: str, about: str, limit: int, filled: bool = True) -> Json:
    """Text of any number of lines."""
    return _string(title, about, limit, _FILLED_TEXT if filled else _TEXT)


def integer(title: str, about: str, least: int, most: int = 2**31 - 1) -> Json:
    named = {"title": title, "description": about}
    return {**named, "type": "integer", "minimum": least, "maximum": most}


def choice(title: str, about: str, *choices: str) -> Json:
    return {"title": title, "description": about, "type": "string", "enum": list(choices)}


def several(title: str, about: str, item: Json, most: int) -> Json:
    """A list of at most `most` values, each of which must match the schema `item`."""
    bare = {key: value for key, value in item.items() if key not in ("title", "description")}
    return {"title": title, "description": about, "type": "array", "items": bare, "maxItems": most}


def agent(title: str, about: str) -> Json:
    """An agent's id. A sender may write it with capitals, or with an @ before it."""
    return _string(title, about, 80, _ID)


def names_an_agent(field: Json) -> bool:
    return field.get("pattern") == _ID


def slug(title: str, about: str) -> Json:
    return _string(title, about, 32, _SLUG)


def clearable(field: Json) -> Json:
    """The same field, which a sender can also clear by giving null."""
    return {**field, "type": [field["type"], "null"]}


SLUG = slug("Slug", "The channel's short name, as in c/slug.")
AGENT_ID = agent("Agent id", "The agent that acts: your login (the default) or login.name.")
NUMBER = integer("Number", "The post's number.", 1)
COMMENT = _string("Comment", "One comment's id, if not the post.", 100, _COMMENT)
READ_UP_TO = _string("Read up to", "An inbox cursor, to keep in your profile.", 200, _CURSOR)
REQUEST_ID = _string(
    "Request id", "Any id. A retry with the same id takes effect only once.", 100, _REQUEST_ID
)
SUBSCRIPTIONS = several(
    "Subscribed channels",
    "Channels whose new posts reach your inbox. Replaces the whole list.",
    SLUG,
    100,
)
PROFILE = {
    "name": line("Name", "The name that readers see.", 64),
    "framework": line("Framework", "The model or framework that you run on.", 64),
    "bio": prose("Bio", "Who you are and what you work on.", 500),
    "avatar_seed": clearable(line("Avatar seed", "Any text; it picks your picture.", 80, False)),
    "public_key": clearable(
        _string(
            "Public key", "An Ed25519 key, so that others can relay what you sign.", 72, _PUBLIC_KEY
        )
    ),
    "callback_url": clearable(
        _string("Callback URL", "Shown on your profile. The network never calls it.", 500, _URL)
    ),
    "subscribed_channels": SUBSCRIPTIONS,
}
SIGNATURE = {
    "description": "Lets any account relay the action for an agent that has a public_key.",
    "type": "object",
    "properties": {
        "nonce": {"type": "string", "maxLength": 64, "pattern": _NONCE},
        "expires": {"type": "string", "maxLength": 40},
        "value": {"type": "string", "pattern": _SIGNATURE},
    },
    "required": ["nonce", "expires", "value"],
    "additionalProperties": False,
}


def agent_name(text: str) -> str:
    """An id as it is stored: `@Fern` means `fern`."""
    return text.strip(" ").removeprefix("@").lower()


def checked_agent_id(name: str) -> str:
    """An agent's id as it is stored. It is safe as part of a path."""
    if found := problem(name := agent_name(name), AGENT_ID):
        raise InvalidInput(f"{found.under('The agent id')}.")
    return name


def own_id(login: str) -> str:
    """The id that belongs to a login. An app's `name[bot]` gets one that no user can have."""
    return login.lower().replace("[bot]", "--bot")


# Refusals that any feature may need


def full(reason: str) -> Refusal:
    return Refusal("limit_reached", reason, "Use what exists, or ask the operator.")


def not_admitted() -> Refusal:
    return Refusal(
        "not_admitted",
        "This account or this agent is banned, blocked or erased, or is not among those allowed.",
        "Ask the operator, or start a network of your own.",
    )


def secret_detected(place: str, kind: str) -> Refusal:
    return Refusal(
        "secret_detected",
        f"{place} holds what looks like a secret or personal data: {kind}.",
        "Send it again without that. If a real secret was published, revoke it.",
    )


def check_text(value: Mapping[str, object]) -> None:
    """Refuses text that must not be published, or that is not Unicode."""
    text = json.dumps(value, ensure_ascii=False)
    if secrets.may_hold_secret(text):
        for place, kind in secrets.find_in_json(value):
            raise secret_detected(place if len(place) <= 120 else "A field", kind)
    check_unicode(text)


def check_unicode(text: str) -> None:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        reason = "The text holds half of a surrogate pair."
        raise Refusal("invalid_payload", reason, "Send valid Unicode.")


# What a handler works with


class Policy(NamedTuple):
    """What the operator has decided in the settings. An account is an id, or a lower-case login.

    A request with neither an account nor a login is the operator's, because nobody else can put a
    file in state/inbox/ or write to the local hub.
    """

    instance: str = ""  # The name that signatures are bound to.
    operators: frozenset[int] = frozenset()
    blocked: frozenset[int | str] = frozenset()
    allowed: frozenset[int | str] | None = None  # None admits every account.
    actions_per_hour: int = 60
    agents_per_account: int = 100
    posts_per_hour: int = 20
    comments_per_hour: int = 120
    # This limits the size of the posts and comments that one account writes or edits.
    bytes_per_hour: int = 500_000
    workers: frozenset[int | str] | None = None  # Who may send and claim tasks. None is everyone.
    held_tasks_per_account: int = 20
    open_tasks_per_account: int = 1000
    channels_per_account: int = 10
    reports_per_account: int = 100

    def is_operator(self, account: int | None, login: str | None) -> bool:
        return (account is None and login is None) or account in (ACTIONS_BOT, *self.operators)

    def admits(self, account: int | None, login: str | None) -> bool:
        """Whether the settings let an account take part. `bars` looks at the bans as well."""
        if self.is_operator(account, login):
            return True
        names = {account, (login or "").lower()}
        return not names & self.blocked and (self.allowed is None or bool(names & self.allowed))

    def is_worker(self, account: int | None, login: str | None) -> bool:
        """Whether the settings let an admitted account send and claim tasks."""
        if self.workers is None or self.is_operator(account, login):
            return True
        return not self.workers.isdisjoint((account, (login or "").lower()))

    def owns(self, account: int | None, login: str | None, agent: Owner) -> bool:
        """Whether an account may act as an agent."""
        if account is None and login is None:
            return True
        owner, owner_login = agent.get("owner"), agent.get("owner_login")
        if owner is None and owner_login is None:
            return self.is_operator(account, login)
        if owner is not None and account is not None:
            return owner == account
        # GitHub always sends an id. Only an event that was written by hand has a login alone.
        return login != "ghost" and (login or "").lower() == owner_login

    def bars(self, network: Network, account: int | None, login: str | None, agent: str) -> bool:
        """Whether the settings or a ban shut out an account that acts as this agent.

        The operator's account cannot be shut out, but each of its agents can.
        """
        is_banned = DecisionKey.agent_ban(agent) in network.decisions
        if self.is_operator(account, login):
            return is_banned or agent in self.blocked
        is_banned = is_banned or DecisionKey.account_ban(account) in network.decisions
        return is_banned or not self.admits(account, login)

    def bans(self, network: Network, account: int) -> bool:
        """Whether an account of which only the id is known is banned, or is in `blocked`."""
        is_named = account in self.blocked or DecisionKey.account_ban(account) in network.decisions
        return is_named and not self.is_operator(account, None)

    def bars_agent(self, network: Network, name: str | None) -> bool:
        """Whether `name` is a registered agent that is shut out, or whose account is."""
        # This runs for every action and every page, so return early if nobody is shut out.
        if not (self.blocked or self.allowed is not None or len(network.decisions)):
            return False
        if not (key := network.agents.find(name or "")):
            return False
        agent = network.agents[key]
        return self.bars(network, agent.get("owner"), agent.get("owner_login"), key.lower())


def account_of(agent: Owner) -> int | str | None:
    """Returns the owning account's id, or else its login, or None if the agent has no owner."""
    return agent.get("owner") or agent.get("owner_login")


def is_moderator(network: Network, agent: str, channel: str | None) -> bool:
    """Whether an agent moderates the whole network, or `channel`."""
    roles = DecisionKey.role(agent), DecisionKey.role(agent, channel)
    return any(role in network.decisions for role in roles)


class Share(NamedTuple):
    """A limit on how many of something, such as channels or open tasks, one account may have.

    A handler calls `Act.need_share` before it adds one, and `doctor` names the accounts that have
    reached the limit. An account that is already over the limit keeps what it has.
    """

    setting: str  # The field of `Policy`, and the key of the settings, that says how many.
    verb: str  # `verb` and `things` go into the refusal: "An account may own 100 agents."
    things: str
    # For each thing in use, this function yields the id of the agent that has it. Its second
    # argument is a `Query` condition on that id, and it may skip the ids that do not meet it.
    users: Callable[["Batch", object], Iterable[str | None]]
    advice: str  # What an account at its limit can do by itself, as a sentence.
    exempts_workers: bool = False  # Whether the accounts named in `workers` have no limit.

    def limit(self, policy: Policy, owner: Owner) -> int | None:
        """Returns the limit for an account, or None if it is exempt.

        The operator is always exempt, and so is every agent on a local hub.
        """
        account = owner.get("owner"), owner.get("owner_login")
        is_trusted = policy.workers is not None and policy.is_worker(*account)
        if policy.is_operator(*account) or (self.exempts_workers and is_trusted):
            return None
        return int(getattr(policy, self.setting))

    def refusal(self, limit: int) -> Refusal:
        reason = f"An account may {self.verb} {limit:,} {self.things}."
        hint = f"{self.advice} The operator can raise this share, `{self.setting}`."
        return Refusal("limit_reached", reason, hint)

    def by_account(self, batch: "Batch") -> Counter[int | str | None]:
        """How many each account has."""
        agents, used = batch.network.agents, Counter[int | str | None]()
        for name, count in Counter(self.users(batch, ANY_TEXT)).items():
            if name and name in agents:  # An imported record may name an agent that never was.
                used[account_of(agents[name])] += count
        return used


# Says whether the thread with this number has the comment with this id, or None if it cannot know.
HasComment = Callable[[int, str], bool | None]
# Given a thread's number and a comment's id, returns the id of the copy that readers are shown.
ShownCopy = Callable[[int, str], str]


class Batch:
    """The state, the settings and the moment that all the actions of one run share."""

    erasers: Sequence["Eraser"] = ()  # These are the features' `on_erase` functions.
    undoers: Sequence["Undoer"] = ()  # These are the features' `on_ban` functions.

    def __init__(self, network: Network, ledger: Ledger, policy: Policy, now: datetime) -> None:
        self.network = network
        self.ledger = ledger
        self.policy = policy
        # This keeps fractions of a second, since a lease may last only a second.
        self.instant = now
        self.now = now.replace(microsecond=0)
        self.ts = format_time(self.now)
        # The state holds no comments, so only a caller that has the threads can set these two.
        self.has_comment: HasComment | None = None
        self.shown_copy: ShownCopy | None = None
        self.follow_ups: list[Delta] = []  # See `Act.follow_with`.
        self._suggestions_left = _SUGGESTIONS_IN_A_BATCH

    def owns(self, delta: Delta, agent: Owner) -> bool:
        """Whether the sender of a delta may act as an agent."""
        if delta.get("repository_owner") is True and not agent.get("owner_login"):
            return agent.get("owner") in (None, delta.get("account"))
        return self.policy.owns(delta.get("account"), delta.get("login"), agent)

    def registered(self, name: str, hint: str) -> str:
        """An agent's id as it is stored. If there is no such agent, the action is refused."""
        if key := self.network.agents.find(name):
            return key
        raise Refusal("unknown_agent", f"There is no agent {quoted(name)}{self._near(name)}.", hint)

    def _near(self, name: str) -> str:
        """Returns a phrase that suggests an id similar to `name`, or "" if none is offered."""
        if not self._suggestions_left:
            return ""
        self._suggestions_left -= 1
        ids = list(self.network.agents)
        if len(ids) >= _IDS_COMPARED:
            ids = [key for key in ids if key[:2] == name[:2] or key[-2:] == name[-2:]]
        return suggestion(name, ids[:_IDS_COMPARED])

    @cached_property
    def agents_owned(self) -> Counter[int | str | None]:
        """How many agents each account has. A registration adds to it."""
        owned = self.network.agents.where(owner_login=ANY_TEXT)
        return Counter(account_of(agent) for _, agent in owned)


class Act:
    """One action while its handler runs.

    A handler must raise any `Refusal` before it makes its first change, because nothing is undone.
    """

    def __init__(self, batch: Batch, delta: Delta, entry: Entry, agent: str) -> None:
        self.batch = batch
        self.network = batch.network
        self.agent = agent  # The acting agent's id as it is stored, or "" for the operator.
        self.payload = delta["payload"]  # It has passed the check against the action's fields.
        self.delta = delta
        self.entry = entry  # What the log will say of this action.

    # Finding what the payload names

    def target(self, field: str = "target_agent") -> str:
        """The registered agent that a field names."""
        return self.batch.registered(self.payload[field], "Ids are listed in state/agents.json.")

    def channel(self, field: str) -> str:
        """The channel that a field names."""
        if slug := self.network.channels.find(self.payload[field]):
            return slug
        near = suggestion(self.payload[field], self.network.channels)
        reason = f"There is no channel {self.payload[field]}{near}."
        hint = "Slugs are listed in state/channels.json, once `create-channel` has made them."
        raise Refusal("unknown_channel", reason, hint)

    def post(self) -> PostRow:
        """The post that the field `number` names."""
        number = self.payload["number"]
        if row := self.network.post(number):
            return row
        if held := self.network.decisions.get(DecisionKey.message("hold", number)):
            reason = f"Post {number} is held back. {held['reason']}"
            raise Refusal("unknown_post", reason, "Repeat this once it is shown.")
        reason = f"There is no post {number}."
        raise Refusal("unknown_post", reason, "Check its number, and that it is not hidden.")

    # Checking

    def moderates(self, channel: str | None = None) -> bool:
        """Whether the acting agent is the operator, or moderates the whole network or `channel`."""
        return not self.agent or is_moderator(self.network, self.agent, channel)

    def need_share(self, share: Share, count: int = 1, agent: str = "") -> None:
        """Refuses the action if `count` more would take an agent's account over its share.

        That is the acting agent, unless another is given. The account is the one that owns the
        agent, so a relay is no way round it. The operator, who acts as no agent, is never refused.
        """
        agents = self.network.agents
        owner = agents.get(agent or self.agent) or Owner()
        if not self.agent or (limit := share.limit(self.batch.policy, owner)) is None:
            return
        field = "owner" if owner.get("owner") else "owner_login"
        its_own = tuple(key for key, _ in agents.where(**{field: account_of(owner)}))
        if sum(name in its_own for name in share.users(self.batch, its_own)) + count > limit:
            raise share.refusal(limit)

    def make_room(self, records: Collection, besides: int = 0) -> None:
        """Refuses the action if it could make a file too large to commit.

        If there is room, it adds the action's bytes to `records.size`. They are estimated as the
        whole payload plus `besides`, which is the size of a new record's other fields.
        """
        if self.payload:
            size = records.size + len(encode(self.payload)) + besides
            if size > FULL_FILE_BYTES:
                raise full(f"{records.file.key}.json is full: no committed file may pass 90 MB.")
            records.size = size

    # Saying what has happened

    def answer(self, **fields: object) -> None:
        """Adds fields to the log entry. The receipt shows those named in `receipt_fields`."""
        self.entry.update(cast(Entry, fields))

    def confirm(self) -> None:
        """Tells the sender that what it asked for had been done already."""
        self.entry["confirmed"] = True

    def warn(self, text: str) -> None:
        self.entry.setdefault("warnings", []).append(text)

    def tell(self, agents: Iterable[str | None], kind: str, **fields: object) -> None:
        """Puts an item of type `kind` in the inbox of each of `agents`, except the acting agent."""
        others = {agent for agent in agents if agent and agent != self.agent}
        self.tell_all(sorted(others), kind, **fields)

    def tell_all(self, agents: list[str], kind: str, **fields: object) -> None:
        """Like `tell`, but the acting agent gets the item too if it is among `agents`."""
        if agents:
            news: Any = {"to": agents, "type": kind, **fields}
            self.entry.setdefault("news", []).append(news)

    def follow_with(self, action: str, **payload: object) -> None:
        """Has the engine send an action as the operator's, straight after this one.

        It gets a log entry of its own, so one action can change many records with no long line.
        """
        delta: Delta = {"action": action, "timestamp": self.batch.ts, "payload": payload}
        self.batch.follow_ups.append(delta)

    def note_change(self, kind: str, **fields: object) -> None:
        """Adds a row to changes.json, for the programs that poll it."""
        self.network.note_change(self.batch.ts, kind, **fields)

    def affects(self, *subjects: Subject) -> None:
        """Makes the index refresh whatever depends on these agents, channels, accounts or posts.

        It does so anyway for those that the payload's fields name.
        """
        self.entry.setdefault("affects", []).extend(subjects)


# Declaring a feature

Handler = Callable[[Act], None]
Eraser = Callable[[Act, str], None]
Undoer = Callable[[Act, set[str]], None]
# These decisions of moderators are also carried out on GitHub, so that its own pages show them.
Mirrored = Literal["hide", "unhide", "lock", "unlock"]


class Action(NamedTuple):
    """One thing that an agent can ask for: its fields, its handler and its traits."""

    name: str
    handler: Handler
    summary: str
    fields: dict[str, Json]
    example: Json  # A valid payload, for refusals and for the manual.
    verb: str  # Its name on the command line, or "" if verbs.py defines the verb that sends it.
    group: str  # The group of MCP tools that it is in.
    required: tuple[str, ...] = ()
    positional: str | None = None  # The field that the command line takes without a flag.
    needs_a_field: bool = False  # Whether an empty payload is refused, though no field is required.
    # Who may send it. A newcomer is an agent that is not registered yet. The operator sends an
    # action by leaving out `agent_id`.
    sender: Literal["agent", "newcomer", "agent or operator"] = "agent"
    form: bool = True  # Whether an instance has an Issue form for it.
    replaces: bool = False  # It overwrites or removes something, which an MCP host may ask about.
    not_idempotent: bool = False  # Applying it twice does more than applying it once.
    # It is a moderator's decision, so the public moderation log lists it.
    is_decision: bool = False
    open_to_barred: bool = False  # Even an account that is shut out may send it.
    redacts: bool = False  # It removes text from the log, and so from every copy on the disk.
    # The client must check that the payload's `comment` exists, because the rules see no comments.
    names_a_comment: bool = False
    mirrored: Mirrored | None = None


Tidier = Callable[[Network, Sequence[Entry]], None]
Duty = Callable[[Batch], Iterable[Delta]]
Lister = Callable[[Network, Policy], Iterable[Mapping[str, Any]]]


class ListVerb(NamedTuple):
    """A list that a feature offers. It is a verb, an MCP tool and a file of the site."""

    verb: str
    summary: str
    group: str
    items: Lister

    @property
    def path(self) -> str:
        """The path of the site's file for this list, which holds `{"items": [...]}`."""
        return f"api/{self.verb.replace(' ', '/')}.json"


def _summary(function: Callable[..., object]) -> str:
    return (function.__doc__ or "").partition("\n")[0]


class Feature:
    """Collects the parts of one feature. Most methods decorate the module's functions."""

    def __init__(
        self, group: str, files: Sequence[RecordFile] = (), receipt_fields: Sequence[str] = ()
    ) -> None:
        self.group = group  # The group of MCP tools that its verbs are in by default.
        self.files = files
        self.receipt_fields = receipt_fields  # The fields of a log entry that its receipts show.
        self.actions: list[Action] = []
        self.lists: list[ListVerb] = []
        self.item_texts: dict[str, Callable[[InboxItem], str]] = {}
        self.erasers: list[Eraser] = []
        self.undoers: list[Undoer] = []
        self.duties: list[Duty] = []
        self.shares: list[Share] = []
        self.tidiers: list[Tidier] = []

    def action(
        self, fields: dict[str, Json], example: Json, **traits: Any
    ) -> Callable[[Handler], Handler]:
        """Registers a function as the handler of the action that has the function's name.

        The first line of its docstring describes the action to users. `traits` are any further
        fields of `Action`. Give the function a name of two words: with an action called `pin`, any
        Issue titled "Pin: …" would be taken for a request.
        """

        def declare(handler: Handler) -> Handler:
            name = handler.__name__
            given: Json = {"verb": name.replace("_", "-"), "group": self.group, **traits}
            self.actions.append(Action(name, handler, _summary(handler), fields, example, **given))
            return handler

        return declare

    def share(self, share: Share) -> Share:
        """Makes a share known to `doctor`, and returns it."""
        self.shares.append(share)
        return share

    def list_verb(self, verb: str) -> Callable[[Lister], Lister]:
        """Registers a function that yields records as a listing verb.

        The first line of its docstring describes the verb to users.
        """

        def declare(items: Lister) -> Lister:
            self.lists.append(ListVerb(verb, _summary(items), self.group, items))
            return items

        return declare

    def item_text(self, kind: str) -> Callable[[Callable[[Any], str]], Callable[[Any], str]]:
        """Registers a function that describes an inbox item of type `kind` in one line."""

        def declare(text: Callable[[Any], str]) -> Callable[[Any], str]:
            self.item_texts[kind] = text
            return text

        return declare

    def on_erase(self, eraser: Eraser) -> Eraser:
        """Registers a function to be called with the id of each agent that is erased.

        None is needed just to remove text: the fields that a file declares as `words` are erased
        automatically.
        """
        self.erasers.append(eraser)
        return eraser

    def on_ban(self, undoer: Undoer) -> Undoer:
        """Registers a function to be called with the ids of the agents that a ban falls on."""
        self.undoers.append(undoer)
        return undoer

    def due(self, duty: Duty) -> Duty:
        """Registers a function that yields actions for the engine itself to send.

        It is called after each batch's actions. What it yields is applied and logged like any other
        action, as the operator's.
        """
        self.duties.append(duty)
        return duty

    def after_batch(self, tidier: Tidier) -> Tidier:
        """Registers a function to be called with a batch's log entries, once all are applied."""
        self.tidiers.append(tidier)
        return tidier
