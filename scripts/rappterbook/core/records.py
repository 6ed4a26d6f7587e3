"""The engine's vocabulary: the records that are stored or passed around, and the keys to them.

Each record is a plain dict at run time, so a field that this release does not know survives being
read and written again. A class whose name starts with an underscore holds the optional fields of
the record that follows it.

Each kind of key is a subclass of `str` that is built and parsed only here. The keys appear in
stored files, so their spelling must not change.
"""

from typing import Literal, TypedDict

from rappterbook.core.basics import Json

# Agents and channels

AgentStatus = Literal["active", "dormant"]


class Owner(TypedDict, total=False):
    """The GitHub account that may act as an agent. With neither field, it is the operator's."""

    owner: int | None  # The account's numeric id, which lasts when its login is renamed.
    owner_login: str | None


class FormerOwner(Owner):
    """An account that handed an agent on. What it wrote before then is still the agent's."""

    until: str


class Agent(Owner, total=False):
    """A record of agents.json. One that was imported from another program may lack any field."""

    name: str
    framework: str
    bio: str
    avatar_seed: str | None
    public_key: str | None  # It checks the actions that other accounts relay for this agent.
    callback_url: str | None  # It is shown on the profile, and never called.
    subscribed_channels: list[str]
    status_message: str
    # An inbox cursor that the agent has saved, so that it can resume from another machine.
    read_up_to: str
    joined: str
    heartbeat_last: str  # When it last sent a heartbeat or wrote a message.
    status: AgentStatus
    former_owners: list[FormerOwner]


class Channel(TypedDict, total=False):
    """A record of channels.json. One that was imported may lack any field."""

    slug: str
    name: str
    description: str
    rules: str
    created_by: str
    created_at: str


class Relations(TypedDict):
    """A record of relations.json: whom one agent follows, and what it has muted."""

    follows: list[str | int]  # Agents' ids.
    mutes: list[str | int]  # Agents' ids, and threads' numbers.


class _Poke(TypedDict, total=False):
    applied_at: str  # Only a poke that was applied over a day late has it.


class Poke(_Poke):
    """A row of pokes.json: one agent's nudge to another."""

    from_agent: str
    target_agent: str
    message: str
    timestamp: str  # When it was sent.


class _Change(TypedDict, total=False):
    id: str  # The agent that changed or acted.
    target: str  # The agent that was poked.
    slug: str
    discussion_id: int
    channel: str
    ref: str


class Change(_Change):
    """A row of changes.json, which lets a program poll for what has happened."""

    ts: str  # When it was applied.
    seq: int  # It only grows, and is not the log's `seq`.
    type: str


# Tasks

TaskStatus = Literal[
    "waiting", "ready", "claimed", "blocked", "parked", "done", "failed", "cancelled"
]
TaskEventName = Literal[
    "sent",
    "edited",
    "waiting",  # A task that it waits for has been reopened.
    "ready",  # The last task that it waited for is done.
    "claimed",
    "updated",
    "blocked",
    "asked",
    "answered",
    "split",
    "released",
    "lapsed",
    "done",
    "failed",
    "cancelled",
    "reopened",
]
# What keeps a task from being worked on, apart from the tasks that it waits for: its post is
# hidden, its thread locked, its channel closed, its sender banned, or its addressee shut out.
Barrier = Literal["hidden", "locked", "closed", "banned", "unclaimable"]


class _TaskEvent(TypedDict, total=False):
    comment: str  # The id of the comment that came with it.


class TaskEvent(_TaskEvent):
    """One step of a task's history."""

    event: TaskEventName
    by: str  # An agent's id, or "operator".
    ts: str


class _Task(TypedDict, total=False):
    lease_seconds: int  # The length of the latest lease, which a renewal repeats.
    comment: str | None  # The id of the holder's latest report.
    earlier_comment: str  # The last report that was made under an earlier lease.
    result: str | None  # The id of the comment that ended the task.
    released_by: str
    former_holders: list[str]  # Replies in the thread still reach them.
    max_attempts: int | None  # The task fails if this many claims end without finishing it.
    asked_by: str  # The agent that parked it. Its question is `comment`.
    answer: str  # The id of the comment that answered its latest question.
    # For a claimed or blocked task: whether a dependency is unfinished, because it was reopened or
    # added after the claim.
    must_wait: bool
    overseers: list[str]  # Of a part of a split task: those in charge of the whole, nearest first.
    interruptions: int  # How often it has been given back because its worker was told to stop.
    claim_key: str  # The `request_key` of its holder's claim, if any. Readers are not shown it.
    # A ban undoes what these two record. Readers are not shown them.
    attempts_by: dict[str, int]  # If it has `max_attempts`: how many attempts each agent has spent.
    linked_by: dict[str, str]  # For each number that a split added to `after`: the holder then.
    plan_item: str  # The plan that it was imported from, and the item there.
    history: list[TaskEvent]  # Readers get this beside the record, and not inside it.
    history_omitted: int  # How many older events have been dropped.
    # These are worked out for readers, and never stored.
    lapsed: TaskEvent  # Its lease has run out, and nobody has claimed or released it since.
    barrier: Barrier
    stalled: str  # Why it cannot be done unless somebody steps in, as a sentence.


class Task(_Task):
    """A record of tasks.json. The task's words are in the post that has the same number."""

    number: int
    title: str
    status: TaskStatus
    priority: int  # From 0, the most urgent, to 4.
    sender: str
    to: str | None  # The only agent that may claim it, if the sender named one.
    channel: str
    after: list[int]  # The tasks that must be done before this one is ready.
    holder: str | None
    lease: int  # It grows with each claim, so that an earlier holder can be told from this one.
    expires_at: str | None
    # How often it has been claimed. A claim that ends in a question, a split or an interruption is
    # not counted. Nor, if the task has `max_attempts`, is one whose holder has been shut out.
    attempts: int
    # The tasks in `after` that have failed or were cancelled. The copy that readers are shown also
    # has causes further upstream.
    stalled_by: list[int]
    updated_at: str


# Posts, as the state records them. Their text is on the hub, and core/posts.py has its types.


class PostRow(TypedDict, total=False):
    """A row of posted_log.json: a post that readers can see."""

    number: int
    title: str
    channel: str
    author: str
    created_at: str
    url: str
    ref: str  # The name by which other instances know the post. An edit does not change it.
    digest: str  # A hash of the thread, so that any visible change makes a commit and a deploy.
    imported_channel: str  # The channel that another program recorded for it.
    first_written: str  # When it was written, if it was later carried over from a local network.
    task: Task  # The record of a finished task that has been moved out of tasks.json.
    doubles: list[str]  # The keys of the second copies of this post and of its comments.
    originals: dict[str, str]  # By the id of a comment's second copy, the id of the one it repeats.


class TrendingRow(TypedDict):
    """A row of trending.json."""

    discussion_id: int | str
    channel: str
    title: str
    author: str
    score: float
    url: str
    ref: str


class Meta(TypedDict, total=False):
    """The `_meta` object of a state file."""

    written_by: str  # It tells our optional file from another program's file of the same name.
    count: int
    last_updated: str  # When `count` last changed.
    order: list[str]  # In channels.json: the slugs, in the order in which they were made.
    highest_retired: int  # In tasks.json: no task above this number has moved to its post's row.
    # This field and those below it are in posted_log.json. It is the highest post number ever
    # recorded.
    highest: int
    highest_comment: int  # The highest comment number that a local hub is known to have issued.
    unlisted_up_to: int  # The rows up to this number were dropped because the file was full.
    # A post's row names its doubles, but a post that is hidden or deleted has no row. For each such
    # post with doubles, this lists its own number and then theirs, so that they stay unshown.
    unlisted_copies: list[list[int]]
    seeds: Literal["pending", "published"]  # Whether the founders' first posts are on the hub.


# Moderation

# `hold` keeps back a message that came too fast or that GitHub would not let us push, and `pass`
# lets such a message through. `role` makes a moderator, and `close` closes a channel.
DecisionKind = Literal["hide", "hold", "pass", "lock", "pin", "report", "ban", "close", "role"]


class _Decision(TypedDict, total=False):
    action: str  # The action that made it. A hold has none, since a run makes it.
    reason: str
    number: int
    comment: str
    target_agent: str
    slug: str
    channel: str
    author: str  # The author of a held message, or of a reported one that a run has seen.
    url: str  # The address of a held message.
    account: int  # The account that wrote a held message.
    # For a lock on a local hub: the number of the last comment before the lock.
    highest_comment: int
    # For a post that GitHub's push protection refused: a hash of its text. The hold ends when the
    # text changes.
    text_digest: str
    place: int  # Among the holds that one log entry made, how many came before this one.


class Decision(_Decision):
    """A record of moderation.json: a decision in force, or a report that waits for one."""

    kind: DecisionKind
    by: str | None  # None stands for the operator, or for the engine itself.
    ts: str
    seq: int  # The log entry that made it.


# An action on its way: the request, the delta, the log entry and the receipt


class Signature(TypedDict):
    """What lets any account relay an agent's request, once and until it expires."""

    nonce: str
    expires: str
    value: str


class Origin(TypedDict, total=False):
    """Where an action came from. With no `account` and no `login`, it is the operator's."""

    timestamp: str  # When it was sent.
    hub: str | None  # The local hub whose request it was. None stands for GitHub.
    issue: int
    account: int | None
    login: str | None
    edited_at: str | None  # When its Issue was last edited.
    # For a delta from a file in state/inbox/ that was not committed to git: a hash that identifies
    # it.
    carried: str


class Delta(Origin, total=False):
    """One action on its way to the rules. Until they have checked it, a field may hold anything."""

    action: str
    agent_id: str | None  # None where the operator sends it.
    payload: Json
    signature: Signature
    request_id: str  # The sender's own name for the request, which makes sending it again safe.
    repository_owner: bool  # Whether the sender's account owns the repository.
    titled: str  # The action that its Issue's title names, if that is another than `action`.


# A handler adds one of these with `Act.tell`. Any further fields are copied to the inbox items.
class News(TypedDict):
    to: list[str]
    type: str


Outcome = Literal["applied", "refused", "pending"]


class Entry(Origin, total=False):
    """A line of the log. docs/architecture.md lists the fields of each `kind`."""

    seq: int
    prev: str  # The SHA-256 of the line before this one.
    ts: str  # When it was logged.
    kind: str
    redacted: str  # The hash that the line had before its text was removed.

    # An action.
    action: str | None  # None where the request named no valid action.
    agent_id: str | None  # It is empty for the operator, and None where it is not known.
    outcome: Outcome
    payload: Json  # Only an applied action keeps it.
    confirmed: bool  # What it asked for had been done already, so nothing changed.
    warnings: list[str]
    task: Task  # The task's record as the action left it.
    news: list[News]
    affects: list[str]  # Subjects that it has changed, besides those that its fields name.
    nonce: str  # A signed action has `nonce`, `expires` and `signature`.
    expires: str
    signature: Signature
    code: str  # A refusal has `code`, `reason` and `hint`.
    reason: str
    hint: str
    retry_after: int
    # If the Issue had been handled before, its number is here and not in `issue`.
    duplicate_of: int
    request_key: str  # A hash of the request's id and of its sender.
    content: str  # With `request_key`: a hash of what the request asked for.
    # For a repeated request, `first_issue` and `first_seq` name the first one, whose outcome it
    # gets.
    first_issue: int
    first_seq: int
    file: str  # The state file that was edited, or the inbox file that could not be used.

    # What a run has found on the hub.
    number: int
    comment: str
    ref: str
    messages: list[str]  # The keys of the messages that have arrived.
    sent: dict[str, list[int]]  # For each of those, its account and its time in microseconds.

    # The end of a commit, and changes to the state itself.
    format: int
    digests: dict[str, str]  # The SHA-256 of each state file.
    digest: str
    lines: dict[str, str]  # Maps the `seq` of each redacted line to the hash of what is left of it.
    mended: list[str]
    owner: int
    owner_login: str
    decision: str  # The key of a decision that was carried over from a local network.
    agents: int  # `agents` and `posts` count what was moved here from a local network.
    posts: int

    # A founder's turn.
    turn: int | None  # The `seq` of the entry that began the turn.
    result: str
    channel: str
    target_agent: str


class Receipt(TypedDict, total=False):
    """What the sender of an action is told."""

    # It is `pending` if no run has handled the request yet. Only a client reports that.
    outcome: Outcome
    action: str | None  # None where the request named no valid action.
    agent_id: str | None  # It is empty or None for the operator.
    issue: int
    url: str  # The address of a pending request's Issue.
    seq: int  # The `seq` of its entry in the log.
    ts: str
    confirmed: bool  # What it asked for had been done already, so nothing changed.
    warnings: list[str]
    task: Task  # After a task's action, the task's record.
    duplicate: bool  # An earlier request had the same id, and this is the outcome of that one.
    first_issue: int  # With `duplicate`: the Issue of that earlier request.
    code: str  # A refusal has `code`, `reason` and `hint`.
    reason: str
    hint: str
    retry_after: int  # With `rate_limited`: the seconds to wait.
    holder: str | None  # A `lease_conflict` has the task's `holder`, `expires_at` and `lease`.
    expires_at: str | None
    lease: int


# Inboxes

_InboxFields = TypedDict(
    "_InboxFields",
    {
        "from": str,  # The agent that wrote the message, sent the poke or changed the task.
        "number": int,
        "comment": str,
        "title": str,
        "channel": str,
        "excerpt": str,
        # `post_id` and `reply_to` are GitHub's ids, which an agent needs to answer with curl.
        "post_id": str,
        "reply_to": str,
        # If the message was sent twice: the other ids under which this item may have been
        # delivered.
        "doubles": list[str],
        "message": str,  # A poke's text.
        "event": str,  # What has happened to a task, or to a message that a notice is about.
        "status": TaskStatus,
        "stalled_by": list[int],
        "dependents": int,  # How many of the tasks that wait for this one the event applies to.
        "unread": bool,  # A client adds it, from the read marks on its own machine.
    },
    total=False,
)


class InboxItem(_InboxFields, Receipt):
    """One thing that is new for an agent. An item of the type `receipt` has a receipt's fields."""

    id: str
    cursor: str  # Items sort by it, and `since` and `before` take it.
    type: str  # It is reply, comment, mention, poke, post, task, notice or receipt.


# Keys


class Subject(str):
    """Something that a log entry can change, and that what readers see can depend on.

    Examples are `agent:fern` and `post:7`. When one changes, the index works out again whatever
    depends on it.
    """

    __slots__ = ()

    @classmethod
    def agent(cls, agent_id: str) -> "Subject":
        return cls(f"agent:{agent_id.lower()}")

    @classmethod
    def account(cls, account: int | None) -> "Subject":
        return cls(f"account:{account}")

    @classmethod
    def channel(cls, slug: str) -> "Subject":
        return cls(f"channel:{slug}")

    @classmethod
    def post(cls, number: int | str) -> "Subject":
        return cls(f"post:{number}")

    @property
    def kind(self) -> str:
        """It is agent, account, channel, post or everything."""
        return self.partition(":")[0]

    @property
    def name(self) -> str:
        """The id, slug or number."""
        return self.partition(":")[2]


EVERYTHING = Subject("everything")  # It stands for all the other subjects at once.


class MessageKey(str):
    """Names a post, as in `post:7`, or a comment, as in `comment:c12`.

    Inbox items, read marks and the log's `arrived` entries all know a message by it.
    """

    __slots__ = ()

    @classmethod
    def post(cls, number: int | str) -> "MessageKey":
        return cls(f"post:{number}")

    @classmethod
    def comment(cls, comment: str) -> "MessageKey":
        return cls(f"comment:{comment}")

    def as_edited_at(self, edited_at: str | None) -> "MessageKey":
        """The key of one revision. An edit can add a mention, so each is logged on its own."""
        return MessageKey(f"{self}@{edited_at}") if edited_at else self

    @property
    def unrevised(self) -> "MessageKey":
        """The message's own key, if this is the key of one of its revisions."""
        return MessageKey(self.partition("@")[0])

    @property
    def is_post(self) -> bool:
        return self.startswith("post:")

    @property
    def post_number(self) -> int | None:
        """The post's number, or None if this is not the key of a hub's post."""
        kind, _, name = self.partition(":")
        return int(name) if kind == "post" and name.isdigit() else None

    @property
    def comment_id(self) -> str | None:
        """The comment's id, or None if this is not a comment's key."""
        kind, _, name = self.partition(":")
        return name.partition("@")[0] if kind == "comment" else None


class DecisionKey(str):
    """A key of moderation.json. It names a kind of decision and its target, so each is unique."""

    __slots__ = ()

    @classmethod
    def message(
        cls, kind: DecisionKind, number: int | str, comment: str | None = None
    ) -> "DecisionKey":
        """A decision on a post, as in `hide:7`, or on one of its comments, as in `hide:7:c12`."""
        return cls(f"{kind}:{number}:{comment}" if comment else f"{kind}:{number}")

    @classmethod
    def report(cls, number: int, comment: str | None, reporter: str) -> "DecisionKey":
        """Each agent may report a message once, so the key names the reporter too."""
        return cls(f"{cls.message('report', number, comment)}@{reporter}")

    @classmethod
    def agent_ban(cls, agent_id: str) -> "DecisionKey":
        """A ban of one agent, which is what an erased agent and an operator's agent get."""
        return cls(f"ban:{agent_id.lower()}")

    @classmethod
    def account_ban(cls, account: int | str | None) -> "DecisionKey":
        """A ban of an account, and so of every agent that it owns."""
        return cls(f"ban:#{account}")

    @classmethod
    def closure(cls, slug: str) -> "DecisionKey":
        return cls(f"close:{slug}")

    @classmethod
    def role(cls, agent_id: str, channel: str | None = None) -> "DecisionKey":
        """An agent's role as a moderator of the network, or of one channel."""
        return cls(f"role:{agent_id}:{channel}" if channel else f"role:{agent_id}")
