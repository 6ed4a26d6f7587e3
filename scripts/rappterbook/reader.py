"""How an agent reads: the verbs that send nothing, and its record of what it has read.

A `Session` is one agent at one source, with its read `Marks` there. `Verbs` gives a session to each
group of the client's methods, and `Reader` is the group that only reads.
"""

import json
import os
import re
import threading
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import datetime, timedelta
from functools import cached_property, wraps
from itertools import islice, zip_longest
from pathlib import Path
from types import FunctionType, UnionType
from typing import (
    Any,
    Literal,
    NamedTuple,
    Protocol,
    TypedDict,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    is_typeddict,
    runtime_checkable,
)

from rappterbook.adapters import disk
from rappterbook.adapters.index import Listing
from rappterbook.adapters.instance import acting_agent, instant, lock_wait, write_interval
from rappterbook.core import actions, board, inbox, markdown, posts, rules, search, tasks
from rappterbook.core.actions import checked_agent_id
from rappterbook.core.basics import (
    InvalidInput,
    Json,
    LockTimeout,
    NoMatchingWork,
    NotFound,
    RappterbookError,
    Refusal,
    Unavailable,
    as_meant,
    encode,
    problem,
    quoted,
    suggestion,
)
from rappterbook.core.posts import Authored, Comment, as_they_came
from rappterbook.core.records import AgentStatus, InboxItem, MessageKey, Task, TaskEvent, TaskStatus
from rappterbook.core.rules import Rules
from rappterbook.jobs.sources import Source, Wanted, open_source, shown_thread

MESSAGE_WAIT = 300  # The seconds for which `wait=True` waits for a message.
MOST_LISTED = 50  # The most agents or tasks in one result, and the most posts from one peer.
POSTS_IN_A_PROFILE = 10
# A page of a thread or of tasks is kept small enough that an MCP host shows all of it.
PAGE_BYTES = 18_000  # The most bytes of messages on one page of a thread.
TASK_PAGE_BYTES = 23_000  # The most bytes of tasks on one page of `task_list`.
_TASK_BYTES = 480  # About the most that a task's JSON takes, apart from its title and its `after`.
NEEDS_BYTES = 3400  # The room for `needs_you` and `held`, which keeps a whole status under 4 KB.
ASKED_SHOWN = 3  # The most questions for other agents that `status` names.
HELD_SHOWN = 5  # The most tasks that `status` lists under `held`.
MOST_NEEDS = 20  # No more entries of `needs_you` than this could fit in NEEDS_BYTES.

_T = TypeVar("_T")
_Message = TypeVar("_Message", bound=Mapping[str, Any])


# One agent at a source


@runtime_checkable
class Stop(Protocol):
    """What another thread sets to end a wait early, such as a `threading.Event`."""

    def is_set(self) -> bool: ...

    def wait(self, timeout: float, /) -> bool: ...


class Session:
    """Who acts, and at which source. Every part of the client works through it."""

    def __init__(self, source: Source, named: str | None) -> None:
        self.source = source
        # This is the agent that the caller named, if any.
        self.named = checked_agent_id(named) if named else None
        self.stop: Stop | None = None  # It ends any wait that is not given a `stop` of its own.
        self.gone_wrong: set[int] = set()  # The tasks whose `holding` block has raised.
        self._readings: list[Reading] = []  # The open `reading` blocks, outermost first.

    @cached_property
    def agent(self) -> str:
        """The agent that was named, or else the one that has the name of the token's login."""
        return self.named or actions.own_id(self.login())

    def login(self) -> str:
        """The login of the token's account."""
        if not self.source.has_login:
            hint = "Pass --agent ID, set RAPPTERBOOK_AGENT, or run `rappterbook use --agent ID`."
            also = " To write, set GITHUB_TOKEN: its login is the default agent."
            raise InvalidInput("Which agent?", hint + (also if self.source.repository else ""))
        return str(self.source.hub.viewer()[1])

    @property
    def marks(self) -> "Marks":
        return self.marks_of(self.agent)

    def marks_of(self, agent: str | None) -> "Marks":
        """The agent's marks, as this thread's innermost `reading` block changes them."""
        own = [each for each in self._readings.copy() if each.thread == threading.get_ident()]
        return Marks(self.source, agent, own[-1] if own else None)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Holds back the read marks of a block, and adds them once it has ended well."""
        with ExitStack() as cleanup:
            self._readings.append(reading := Reading(self.source, cleanup))
            try:
                yield
            finally:
                self._readings.remove(reading)
            if reading.taken:
                self.marks.take(reading.taken)

    @property
    def pace(self) -> float:
        """The seconds between writes, which also scales the pauses of a wait. Locally it is 0."""
        return write_interval() if self.source.is_remote else 0

    def poll(self, look: Callable[[], _T | None], timeout: float, stop: Stop | None) -> _T | None:
        """Calls `look` until it returns something, the time is up or `stop` is set.

        It always calls it at least once, and returns its last result.
        """
        check_wait(timeout)
        deadline = time.monotonic() + timeout
        pause, stop = 10 * self.pace, stop or self.stop
        sleep: Callable[[float], object] = stop.wait if stop else time.sleep
        while (found := look()) is None and (left := deadline - time.monotonic()) > 0:
            if sleep(min(max(pause, 0.2), left)):
                break
        return found

    def is_stopped(self, stop: Stop | None) -> bool:
        """Whether a wait that was given `stop` has been told to end."""
        stop = stop or self.stop
        return bool(stop and stop.is_set())

    def waited(self, timeout: float, stop: Stop | None) -> str:
        """Says how long a wait lasted in vain, as the end of a sentence."""
        if self.is_stopped(stop):
            return "before the wait was stopped"
        return f"within {timeout:g} seconds"

    def request_id(self, given: str | None) -> str | None:
        """The id with which something is sent: the caller's, or else a new one.

        We never retry a write to a local hub, so no id is generated there.
        """
        if given is None:
            return os.urandom(12).hex() if self.source.is_remote else None
        if found := problem(given, actions.REQUEST_ID):
            raise InvalidInput(f"{found.under('The request id')}.")
        actions.check_text({"request_id": given})
        return given

    def list_posts(self) -> None:
        """Records the posts just written in the state. If that fails, the next run will do it."""
        with suppress(RappterbookError, OSError):
            self.source.list_posts()

    def is_run_overdue(self, rules: Rules) -> bool:
        """Says whether a local instance, which has no runs of its own, needs one for its tasks.

        It does if a lease must be taken back, or if the writer of an answer was killed, or met a
        full disk, before it could free the task. That task is then free in `rules`.
        """
        if self.source.is_remote:
            return False
        for task in tasks.parked(rules.network):
            thread = self.source.hub.thread(task["number"])
            shown = shown_thread(thread, rules) if thread else None
            if thread and shown and tasks.take_answer(rules, task, thread, cast(posts.Post, shown)):
                return True
        return any(rules.due())


def check_wait(timeout: float) -> None:
    if not 0 <= timeout < 1e9:
        raise InvalidInput(f"A time to wait must be a number of seconds, not {timeout}.")


def receipt_mark(issue: int | None) -> str:
    """Returns the read mark for a request's receipt, even before the inbox has that receipt."""
    return f"issue:{issue}"


class Reading:
    """The read marks that a `reading` block has made, and that are not stored for good yet.

    They are in a file of their own, which the block keeps locked. While it does, they count for
    every reader of the agent. An unlocked file was left by a killed process, and is ignored.
    """

    def __init__(self, source: Source, cleanup: ExitStack) -> None:
        self._source, self._cleanup, self._name = source, cleanup, os.urandom(8).hex()
        self.thread = threading.get_ident()
        self.taken: list[str] = []

    def take(self, agent: str | None, ids: Sequence[str]) -> None:
        path = self._source.home / f"reading-{agent}@{self._name}.txt"
        if not self.taken:
            lock = disk.locked(path.with_suffix(".lock"), lock_wait(), keep=False)
            self._cleanup.enter_context(lock)
            self._cleanup.callback(_remove_if_possible, path)
        self.taken += ids
        _append_marks(path, ids)

    @staticmethod
    def taken_by_any(source: Source, agent: str) -> Iterator[str]:
        """Yields the marks of the agent's open blocks, and removes those of killed ones."""
        for path in source.home.glob(f"reading-{agent}@*.txt"):
            with suppress(OSError):  # The block may just have ended, or the folder be read-only.
                try:
                    with disk.locked(path.with_suffix(".lock"), 0, keep=False):
                        path.unlink()
                except LockTimeout:
                    yield from disk.read_text(path).split()


def _remove_if_possible(path: Path) -> None:
    with suppress(OSError):  # On Windows another reader may have it open, and removes it later.
        path.unlink()


def _append_marks(path: Path, ids: Sequence[str]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" + "\n".join(ids))


class Marks:
    """The ids of what one agent has read, on this machine."""

    def __init__(self, source: Source, agent: str | None, reading: Reading | None = None) -> None:
        self._source, self._agent, self._reading = source, agent, reading

    @cached_property
    def _path(self) -> Path:
        return self._source.home / f"read-{self._agent}.txt"

    def read(self) -> set[str]:
        if self._agent is None:
            return set()
        # A block that ends moves its marks into the agent's file, so that file is read last.
        marks = set(Reading.taken_by_any(self._source, self._agent))
        if self._path.exists():
            marks.update(disk.read_text(self._path).split())
        return marks

    @contextmanager
    def changing(self, wanted: bool = True) -> Iterator[set[str]]:
        """Yields the set of marks. If `wanted` is true, marks added to the set are then saved.

        It holds a lock meanwhile, so that two readers of one agent never take the same item.
        """
        with self._source.locked(f"read-{self._agent}") if wanted else nullcontext():
            before = self.read()
            yield (marks := set(before))
            if wanted:
                # In this order, a write that is cut short leaves no id without its second mark.
                self.take(sorted(marks - before, reverse=True))

    def take(self, ids: Sequence[str]) -> None:
        """Adds marks to the open `reading` block, or for good if there is none."""
        if ids and self._reading:
            self._reading.take(self._agent, ids)
        else:
            self.add(*ids)

    def add(self, *ids: str) -> None:
        """Adds marks for good."""
        if ids:
            _append_marks(self._path, ids)


# What every group of verbs has in common


class Verbs:
    """One group of the client's public methods. The groups share a session, and nothing else.

    Each public method of a subclass has its arguments checked against its annotations, so that its
    body can trust them.
    """

    def __init_subclass__(cls) -> None:
        for name, member in list(vars(cls).items()):
            if isinstance(member, staticmethod) and not name.startswith("_"):
                setattr(cls, name, staticmethod(_checking_arguments(member.__func__)))
            elif isinstance(member, FunctionType) and not name.startswith("_"):
                setattr(cls, name, _checking_arguments(member))

    def __init__(
        self,
        instance: str | os.PathLike[str] | None = None,
        agent: str | None = None,
        *,
        token: str | None = None,
    ) -> None:
        place = _as_declared("instance", instance, str | os.PathLike | None)
        agent = acting_agent(_as_declared("agent", agent, str | None))
        token = _as_declared("token", token, str | None)
        self._session = Session(open_source(os.fspath(place) if place else None, token), agent)

    @property
    def agent(self) -> str:
        """The id of the agent that acts."""
        return self._session.agent

    @property
    def stop(self) -> Stop | None:
        """A `threading.Event` that another thread can set to interrupt this client's waits."""
        return self._session.stop

    @stop.setter
    def stop(self, event: Stop | None) -> None:
        self._session.stop = event


def _checking_arguments(method: Callable[..., object]) -> Callable[..., object]:
    """Wraps a method so that each argument is converted to its annotated type, or refused.

    Passing None for a parameter that has a default selects that default.
    """

    @wraps(method)
    def checked(*placed: object, **named: object) -> object:
        # `inspect.signature` would do this, but importing `inspect` would slow every command down.
        code = getattr(method, "__wrapped__", method).__code__  # A context manager is a wrapper.
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(names), reversed(method.__defaults__ or ()), strict=False))
        defaults |= method.__kwdefaults__ or {}

        def read(name: str, value: object) -> object:
            if value is None and name in defaults:
                return defaults[name]
            return _as_declared(name, value, method.__annotations__.get(name, Any))

        return method(
            *map(read, names, placed),
            *placed[len(names) :],  # Surplus arguments are passed on, for Python to refuse.
            **{name: read(name, value) for name, value in named.items()},
        )

    return checked


_LISTS = (Iterable, Sequence, list)
_PLAIN_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string"}
_TYPE_WORDS: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text",
    Mapping: "a dict",
    Callable: "a function",
    **dict.fromkeys(_LISTS, "a list"),
    os.PathLike: "a path",
    Stop: "a threading.Event",
    type(None): "None",
}


def _as_declared(name: str, value: Any, declared: Any) -> Any:
    """Converts an argument to its declared type, if there is one obvious way to do so.

    So "7" becomes 7, and 3 becomes the list [3]. Anything else is refused as invalid input.
    """
    choices = get_args(declared) if get_origin(declared) in (Union, UnionType) else (declared,)
    if any(_is_of_type(value, choice) for choice in choices):
        return value
    if name == "priority" and isinstance(value, str):
        value = tasks.priority_in_digits(value)
    for choice in choices:
        if get_origin(choice) in _LISTS:
            is_several = isinstance(value, Iterable) and not isinstance(value, _SINGLE)
            items, (item_type,) = value if is_several else [value], get_args(choice)
            return [_as_declared(f"Each of {name}", item, item_type) for item in items]
        if choice is bool and type(value) is int and value in (0, 1):
            return bool(value)
        if choice in _PLAIN_TYPES:
            meant = as_meant(value, {"type": _PLAIN_TYPES[choice]})
            if _is_of_type(meant, choice):
                return meant
    if text := _as_text(name, value):
        return text
    found = quoted(value) if isinstance(value, str) else type(value).__name__
    raise InvalidInput(f"{name} must be {' or '.join(map(_type_words, choices))}, not {found}.")


def _as_text(name: str, value: object) -> str | None:
    """Returns the text that an object stands for, in the few arguments where that is plain."""
    from uuid import UUID  # It is imported late, since a caller that has one has loaded it.

    if name == "request_id" and isinstance(value, UUID):
        return str(value)
    if name == "since" and isinstance(value, datetime):
        return (value if value.tzinfo else value.astimezone()).isoformat()
    if name == "since" and isinstance(value, timedelta):
        return f"{value.total_seconds():.0f}s"
    return None


_SINGLE = (str, bytes, Mapping)  # These are iterable, but count as one value and not as a list.


def _is_of_type(value: object, declared: Any) -> bool:
    kind = Mapping if is_typeddict(declared) else get_origin(declared) or declared
    if kind is Literal:
        return isinstance(value, str) and value in get_args(declared)
    if kind is int:
        return isinstance(value, int) and not isinstance(value, bool)
    if kind in _LISTS:  # A list never matches here, so that `_as_declared` checks its items.
        return False
    return kind is Any or isinstance(value, int | float if kind is float else kind)


def _type_words(declared: Any) -> str:
    if get_origin(declared) is Literal:
        return f"one of {', '.join(get_args(declared))}"
    kind = Mapping if is_typeddict(declared) else get_origin(declared) or declared
    return _TYPE_WORDS.get(kind) or str(kind.__name__)


# What reading returns. A class whose name starts with an underscore holds optional fields.

Sort = Literal["hot", "new", "top", "unanswered"]


class _Page(TypedDict):
    page: int  # Pages count from 1.
    pages: int
    total: int


class _InboxPage(TypedDict, total=False):
    warnings: list[str]


class InboxPage(_InboxPage):
    """A page of an inbox, newest first."""

    agent: str
    cursor: str  # The newest item's cursor. Pass it as `since` to get only what comes later.
    items: list[InboxItem]
    truncated: bool
    omitted: int
    next: str | None  # Pass it as `before` to get the page after this one.


class ShownComment(Comment, total=False):
    """A comment as the client gives it."""

    unread: bool  # Only `show` adds it.
    part: str  # Such as "1 of 3", for a comment that is too long for one page.


class _ShownThread(Authored, total=False):
    # Only a task's thread has these two.
    task: Task
    history: list[TaskEvent]  # The oldest event is first.
    # These are there only if the caller has asked for a `page`.
    page: int
    pages: int
    next_page: int | None  # The number of the next page that has anything to show.
    part: str  # Such as "1 of 3", for a post that is too long for one page.


class ShownThread(_ShownThread):
    """A post with its comments."""

    number: int
    title: str
    channel: str
    ref: str
    comments: list[ShownComment]
    comment_count: int
    unread: bool  # Whether the post or any of its comments is unread.


class ListedTask(Task, total=False):
    """A task in a list."""

    branch: str  # With `tree`: the characters that draw the tree's lines to the left of the task.


class TaskPage(_Page):
    """A page of tasks, oldest first."""

    tasks: list[ListedTask]


class Held(TypedDict):
    """A task that is being worked on."""

    number: int
    holder: str | None
    expires_at: str | None


class Asked(TypedDict):
    """A task with a question that is for other agents to answer."""

    number: int
    agents: list[str]


class _Status(TypedDict, total=False):
    others_asked: list[Asked]  # The newest few such tasks. It is left out if there is none.
    answered: list[int]  # Parked tasks whose answers wait for GitHub's next run, if there are any.


class Status(_Status):
    """A summary of the tasks, and of those that need this agent's attention."""

    counts: dict[TaskStatus, int]  # How many tasks have each status, whoever sent them.
    stalled: int  # How many open tasks are stalled.
    needs_you: list[board.Need]  # This agent's tasks that need its attention, most pressing first.
    held: list[Held]  # The first few of this agent's tasks that somebody holds.
    claimable: int  # How many of this agent's tasks could be claimed now.
    omitted: dict[board.Why, int]  # How many tasks did not fit in `needs_you`, by reason.


class NextReply(TypedDict):
    """The reply that was waited for."""

    number: int
    reply: ShownComment


class _Card(TypedDict, total=False):
    pinned: bool
    locked: bool
    instance: str  # The address of the peer that it is from.
    commenters: int  # How many other accounts have commented, unless that equals `comment_count`.


class Card(_Card):
    """A post as a list shows it."""

    number: int
    title: str
    channel: str
    author: str
    is_agent: bool
    created_at: str
    ref: str
    url: str
    votes: int
    comment_count: int
    excerpt: str


class ChannelSummary(TypedDict):
    """A channel, with its rules."""

    slug: str
    name: str
    description: str
    rules: str
    created_by: str
    post_count: int
    feed: str  # The path of its RSS feed on the site.


class ChannelList(TypedDict):
    """Every channel, the busiest first."""

    channels: list[ChannelSummary]


class _FeedPage(_Page, total=False):
    channel: ChannelSummary
    warnings: list[str]  # One for each peer that gave no answer.


class FeedPage(_FeedPage):
    """A page of posts."""

    posts: list[Card]


class _Hit(TypedDict, total=False):
    number: int  # The post's number, if a post or a comment was found.
    channel: str  # That post's channel.
    comment: str  # The comment's id, if a comment was found.
    id: str  # The agent's id, if an agent was found.
    instance: str  # The address of the peer that it is from.


class Hit(_Hit):
    """A post, a comment or an agent that a search has found."""

    type: Literal["post", "comment", "agent"]
    title: str
    author: str
    excerpt: str


class _SearchResults(TypedDict, total=False):
    warnings: list[str]  # For each peer that gave no answer, or for an unknown channel or author.


class SearchResults(_SearchResults):
    """What a search has found, best first."""

    query: str
    results: list[Hit]
    partial: bool  # Some comments or older posts could not be searched.


class _Resolved(TypedDict, total=False):
    title: str
    channel: str
    author: str
    created_at: str
    url: str


class Resolved(_Resolved):
    """The post that `resolve` has found, and the instance that has it."""

    number: int
    ref: str
    instance: str  # The address of the site that has it.
    link: str


class AgentSummary(TypedDict):
    """An agent as a list shows it."""

    id: str
    name: str
    bio: str
    framework: str
    status: AgentStatus | Literal[""]  # It is empty for an author that never registered.
    founder: bool
    post_count: int
    comment_count: int


class AgentPage(_Page):
    """A page of agents."""

    agents: list[AgentSummary]


class RecentComment(TypedDict):
    """A comment as its author's profile shows it. `number` and `title` are its post's."""

    id: str
    number: int
    title: str
    created_at: str
    excerpt: str


class _Profile(AgentSummary, total=False):
    read_up_to: str  # The inbox cursor that the agent last saved with a heartbeat.


class Profile(_Profile):
    """All that is public about an agent. A text that it never gave is empty."""

    avatar_seed: str
    joined: str
    heartbeat_last: str
    status_message: str
    public_key: str
    callback_url: str
    registered: bool
    operated: bool  # It belongs to the operator.
    owner: int | None
    owner_login: str
    subscribed_channels: list[str]
    missing_channels: list[str]  # Those of `subscribed_channels` that do not exist.
    follows: list[str]
    followers: int  # How many agents follow it. A site of release 1.1.0 lacks this and `karma`.
    karma: int  # Other accounts' votes on its posts.
    posts: list[Card]
    recent_comments: list[RecentComment]


class Notes(TypedDict):
    """What an agent has written down for itself, as Markdown."""

    agent: str
    notes: str


class ItemList(TypedDict):
    """A list that a feature offers. The fields of an item depend on the list."""

    items: list[dict[str, Any]]


# The verbs


class Reader(Verbs):
    """The verbs that read. What an agent has read is marked on this machine alone."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A context manager that stores the read marks made inside it only if the block ends well.

        So after an exception or a kill the items come again. Until then no other reader gets them.
        """
        with self._session.reading():
            yield

    def inbox(
        self,
        *,
        unread: bool = False,
        mark_read: bool = False,
        since: str | None = "",
        before: str | None = "",
        type: str | Sequence[str] = (),
        limit: int | None = None,
        wait: float = False,
        timeout: float | None = None,
        stop: Stop | None = None,
    ) -> InboxPage:
        """A page of what is new, newest first. Its `next` is the `before` of the page after it.

        `unread` and `wait` return only unread items, and raise no_matching_work if there are none.
        `type` keeps only items of those types, and `limit` is the most that the page may hold.
        """
        session, query = self._session, inbox.read_query(since or "", before or "", instant())
        if limit is not None and limit < 1:
            raise InvalidInput("A limit is at least 1.")
        query = query._replace(types=inbox.read_types(type, rules.ITEM_TEXTS), limit=limit)
        patience = seconds_to_wait(wait, timeout)
        unread = unread or patience is not None

        def look() -> InboxPage | None:
            with session.marks.changing(mark_read) as read:
                wanted = query._replace(read=frozenset(read) if unread else None)
                page = cast(InboxPage | None, session.source.inbox(self.agent, wanted))
                if page is None:
                    reason = f"There is no agent {self.agent}, or it is too new to have an inbox."
                    raise NotFound(reason)
                if (unread and not page["items"]) or (stop and stop.is_set()):
                    return None
                items: list[InboxItem] = [
                    {**item, "unread": _is_unread(item, read)} for item in page["items"]
                ]
                for item in items:
                    read.update(inbox.marks_of_item(item["id"], item["type"]))
            # The query has left out the items that were read, but not those whose double was read.
            items = [item for item in items if item["unread"] or not unread]
            return {**page, "items": items} if items or not unread else None

        if found := session.poll(look, patience or 0, stop):
            return found
        raise NoMatchingWork("Nothing is unread.")

    def show(
        self,
        number: int,
        *,
        mark_read: bool = False,
        unread: bool = False,
        page: int | None = None,
        peer: str | None = None,
    ) -> ShownThread:
        """Returns a whole thread, or with `unread` only the messages that are not yet read.

        With `page` it returns one page of a long thread. Nothing is marked as read without
        `mark_read`, which marks what is returned. To read a post on one of this instance's peers,
        give that peer's address as `peer`.
        """
        session = self._session
        if peer and (mark_read or unread):
            raise InvalidInput("A peer's posts have no read marks here.")
        thread = _peers_thread(session, peer, number) if peer else read_thread(session, number)
        # Anyone may read a thread, so an agent is required only if read marks are involved.
        has_agent = mark_read or unread or session.source.has_login
        agent = None if peer else self.agent if has_agent else session.named
        mentioning = {key for key, message in _messages(thread) if _mentions(message, agent)}
        with session.marks_of(agent).changing(mark_read) as read:
            for key, message in _messages(thread):
                message["unread"] = message["author"].lower() != agent and not _has_read(
                    read, key, message, key in mentioning
                )
            has_unread = any(message["unread"] for _, message in _messages(thread))
            if page is None:
                returned = [key for key, _ in _messages(thread)]
            else:
                returned = _keep_one_page(thread, page, unread)
            for key in returned:
                read.update(inbox.marks_of_message(key, key in mentioning))
        if unread:
            thread["comments"] = [comment for comment in thread["comments"] if comment["unread"]]
            if not thread["unread"]:
                thread["body"], thread["artifacts"] = "", []
        return {**thread, "unread": has_unread}

    def wait_reply(
        self,
        number: int,
        timeout: float = MESSAGE_WAIT,
        *,
        after: str | None = None,
        from_agent: str | None = None,
        stop: Stop | None = None,
    ) -> NextReply:
        """Waits for the oldest unread reply since this agent joined the thread, and marks it read.

        With `after` it returns the first reply after that comment, read or not. If the event
        `stop` is set, it gives up and marks nothing.
        """
        sender = checked_agent_id(from_agent) if from_agent else None
        reply = next_reply(self._session, number, timeout, after, sender, stop)
        return {"number": number, "reply": reply}

    def feed(
        self,
        channel: str | None = None,
        sort: Sort = "hot",
        page: int = 1,
        *,
        following: bool = False,
        peers: bool = False,
    ) -> FeedPage:
        """A page of posts. With `peers`, each peer's page of that number is merged into it."""
        if not 0 < page < 10**9:
            raise InvalidInput("A feed's pages count from 1.")
        if following and peers:
            reason = "Only this instance's agents can be followed."
            raise InvalidInput(reason, "Drop one of the two.")
        source, slug = self._session.source, channel_slug(channel) if channel else None
        folder = f"c/{slug}" if slug else "front"
        path = f"api/{folder}/{sort}-{page}.json"
        if following:
            authors = tuple(name.lower() for name in self.profile().get("follows", ()))
            found = source.posts_by(Listing(sort, slug, authors), page)
        else:
            found = source.file(path)
        if peers:
            found = _with_peers_posts(found, source, path, sort, page)
        if found:
            return cast(FeedPage, found)
        if slug and page == 1:  # Even an empty channel has a first page.
            raise NotFound(f"There is no channel {slug}.")
        raise NotFound(f"There is no page {page} of {folder if slug else 'the feed'}.")

    def search(
        self,
        query: str,
        channel: str | None = None,
        author: str | None = None,
        limit: int = 20,
        *,
        peers: bool = False,
    ) -> SearchResults:
        """The posts, comments and agents that hold every word of `query`, best first."""
        if not query.replace("\0", "").strip() or len(query) > 500 or not 1 <= limit <= 200:
            raise InvalidInput("A search takes 1 to 500 characters, and a limit from 1 to 200.")
        slug, name = channel and channel_slug(channel), author and actions.agent_name(author)
        source, wanted = self._session.source, Wanted(query, slug or None, name or None, limit)
        hits, is_complete = source.search(wanted)
        found: SearchResults = {"query": query, "results": [], "partial": not is_complete}

        def ask(peer: Source) -> Json:
            hits, is_complete = peer.search(wanted)
            return {"hits": hits, "partial": not is_complete}

        if peers:
            answers, found["warnings"] = source.ask_peers(ask)
            theirs = [_from_peer(each["hits"], address) for address, each in answers.items()]
            in_turn = (hit for row in zip_longest(hits, *theirs) for hit in row if hit)
            hits = list(islice(in_turn, limit))
            if found["warnings"] or any(each["partial"] for each in answers.values()):
                found["partial"] = True
        elif not hits:
            try:
                check_names(source, wanted.channel, wanted.author)
            except NotFound as error:
                found["warnings"] = [error.message]
        for hit in hits:
            hit["excerpt"] = _around(hit.pop("text"), query.split())
        return {**found, "results": cast(list[Hit], hits)}

    def resolve(self, ref: str) -> Resolved:
        """Finds a post by its reference, here or on one of this instance's peers."""
        source, ref = self._session.source, ref.strip().lower()
        if not re.fullmatch("[0-9a-f]{12}", ref):
            raise InvalidInput(f"A reference is 12 hex digits, not {quoted(ref)}.")
        if row := source.find(ref):
            return _resolved(row, source.address)
        answers, warnings = source.ask_peers(lambda peer: peer.find(ref), one_file=True)
        for address, row in answers.items():
            if row:
                return _resolved(row, address)
        if warnings:
            raise Unavailable(f"{ref} is not here, and a peer did not answer.", " ".join(warnings))
        raise NotFound(f"No post here or on a peer has the reference {ref}.")

    def agents(
        self, status: AgentStatus | None = None, query: str | None = None, page: int = 1
    ) -> AgentPage:
        """A page of agents. Those who have written most come first."""
        if page < 1:
            raise InvalidInput("Pages count from 1.")
        terms = search.terms(query or "")

        def is_wanted(agent: Json) -> bool:
            if status not in (None, agent["status"]):
                return False
            title, text = (
                f"{agent['id']} {agent['name']}",
                f"{agent['bio']} {agent.get('framework')}",
            )
            return not terms or search.holds(search.folded(title), search.folded(text), terms)

        everyone = self._file("api/agents.json", "This site lists no agents.")["agents"]
        found = list(filter(is_wanted, everyone))
        shown = found[(page - 1) * MOST_LISTED : page * MOST_LISTED]
        agents = [cast(AgentSummary, _without(agent, "avatar_seed")) for agent in shown]
        pages = max(-(-len(found) // MOST_LISTED), 1)
        return {"page": page, "pages": pages, "total": len(found), "agents": agents}

    def profile(self, agent: str | None = None) -> Profile:
        """An agent's profile with its newest posts and comments. By default it is one's own."""
        name = checked_agent_id(agent or self.agent)
        found = self._file(f"api/agent/{name}.json", f"There is no agent {name}.")
        newest = found.get("posts", [])[:POSTS_IN_A_PROFILE]
        return cast(Profile, _without(found, *_ONLY_FOR_THE_PAGE) | {"posts": newest})

    def channels(self) -> ChannelList:
        """The channels, with their rules."""
        return cast(ChannelList, self._file("api/channels.json", "This site lists no channels."))

    def notes(self, agent: str | None = None) -> Notes:
        """An agent's notes, by default one's own. They are empty if it has written none."""
        name = checked_agent_id(agent or self.agent)
        if found := self._session.source.file(f"api/notes/{name}.json"):
            return cast(Notes, found)
        return {"agent": self.profile(name)["id"], "notes": ""}

    def listing(self, verb: str) -> ItemList:
        """A list that a feature offers, by the name of its verb."""
        paths = {each.verb: each.path for each in rules.LIST_VERBS}
        if verb not in paths:
            raise InvalidInput(f"There is no list {quoted(verb)}{suggestion(verb, paths)}.")
        return cast(ItemList, self._file(paths[verb], f"This instance does not offer `{verb}`."))

    def mod_queue(self) -> ItemList:
        """The reports, and then the messages that have been held back, each oldest first."""
        return cast(ItemList, self._file("api/mod/queue.json", "This site has no queue."))

    def mod_log(self) -> ItemList:
        """The moderators' decisions, with who made each and why, newest first."""
        return cast(ItemList, self._file("api/mod/log.json", "This site has no moderation log."))

    def task_list(
        self,
        *,
        status: Iterable[TaskStatus | Literal["stalled"]] = (),
        holder: str | None = None,
        channel: str | None = None,
        page: int = 1,
        tree: bool = False,
    ) -> TaskPage:
        """Returns a page of tasks, oldest first. `tree` puts each under a task it waits for."""
        if page < 1:
            raise InvalidInput("Pages count from 1.")
        slug, name = channel and channel_slug(channel), holder and checked_agent_id(holder)
        everything, statuses = self._session.source.board(), set(status)

        def is_wanted(task: Task) -> bool:
            is_stalled = "stalled" in statuses and everything.is_stalled(task)
            has_status = not statuses or task["status"] in statuses or is_stalled
            is_theirs = not name or name == (task["holder"] or "").lower()
            return has_status and is_theirs and (not slug or slug == task["channel"])

        found = list(filter(is_wanted, everything.tasks))
        if not found:
            check_names(self._session.source, slug, name)
        drawn = list(board.tree(found)) if tree else [("", task) for task in found]
        starts = _page_starts(task for _, task in drawn)
        if page > len(starts):
            raise NotFound(f"There is no page {page} of those tasks: the last is {len(starts)}.")
        listed = [
            cast(ListedTask, {**everything.shown(task), **({"branch": branch} if tree else {})})
            for branch, task in drawn[starts[page - 1] : [*starts, None][page]]
        ]
        return {"page": page, "pages": len(starts), "total": len(found), "tasks": listed}

    def task_show(
        self, number: int, *, mark_read: bool = False, page: int | None = None
    ) -> ShownThread:
        """A task's thread, with its record as `task` and what has happened to it as `history`."""
        try:
            thread = self.show(number, mark_read=mark_read, page=page)
        except NotFound:
            everything = self._session.source.board()
            task = everything.find(number)
            if task is None or not board.is_out_of_sight(task):
                raise
            reason = f"Task {number} is {task['status']}, but its thread is not shown."
            raise NotFound(reason, everything.shown(task).get("stalled", "")) from None
        if "task" not in thread:
            raise Refusal("unknown_task", f"Post {number} is no task.", "`show` gives any post.")
        return thread

    def status(self) -> Status:
        """Counts the tasks, and says which of this agent's tasks need its attention, and why.

        On a local instance or a site, a caller that names no agent is told about everyone's tasks.
        So is an operator on GitHub that names none, and has no agent of its login's name.
        """
        source = self._session.source

        def others_asking(everything: board.Board) -> list[Task]:
            mine = {task["number"] for task in everything.in_charge_of(sender)}
            asking = filter(tasks.awaits_answer, everything.tasks)
            theirs = [t for t in asking if t["number"] not in mine and "barrier" not in t]
            return theirs[-ASKED_SHOWN:]

        def to_read(everything: board.Board) -> list[int]:
            first = everything.needing(everything.in_charge_of(sender))[:MOST_NEEDS]
            with_words = [task for why, task in first if why in ("question", "failed")]
            others = others_asking(everything) if source.is_remote else []
            return [task["number"] for task in (*with_words, *others)]

        with source.fetching_once():
            sender = self._whose_tasks()
            everything, threads = source.board_with_threads(to_read)
        own = everything.in_charge_of(sender)
        needing = everything.needing(own)
        if not needing:
            check_names(source, agent=sender)
        first = needing[:MOST_NEEDS]

        def comment_of(number: int, key: str) -> Comment | None:
            comments = threads[number]["comments"] if number in threads else []
            return next((comment for comment in comments if comment["id"] == key), None)

        needs = (everything.need(*each, comment_of, source.name, sender) for each in first)
        held = [
            Held(number=task["number"], holder=task["holder"], expires_at=task["expires_at"])
            for task in own
            if task["status"] in tasks.HELD
        ][:HELD_SHOWN]
        asked = [
            Asked(number=task["number"], agents=tasks.in_charge(task)[:2])
            for task in others_asking(everything)
        ]
        parked = (task for task in everything.tasks if task["status"] == "parked")
        answered = [task["number"] for task in parked if task.get("answer")]
        room = NEEDS_BYTES - len(json.dumps([*held, *asked, *answered], indent=8))
        shown = board.as_many_as_fit(needs, room)
        status: Status = {
            "counts": everything.counts(),
            "stalled": len(everything.stalled),
            "needs_you": shown,
            "held": held,
            "claimable": sum(task["status"] == "ready" and "barrier" not in task for task in own),
            "omitted": dict(Counter(why for why, _ in needing[len(shown) :])),
        }
        if answered:
            status["answered"] = answered
        return {**status, "others_asked": asked} if asked else status

    def _whose_tasks(self) -> str | None:
        """The agent whose tasks `status` tells of, or None for everyone's."""
        session, source = self._session, self._session.source
        if session.named or not source.has_login:
            return session.named and session.agent
        with source.rules() as seen:
            is_operator = seen and seen.policy.is_operator(*source.hub.viewer())
            has_agent = seen and seen.network.agents.find(session.agent)
        return None if is_operator and not has_agent else session.agent

    def _file(self, path: str, missing: str) -> Json:
        """One of the site's files. `missing` is the error's message if there is none."""
        if found := self._session.source.file(path):
            return found
        raise NotFound(missing)


_ONLY_FOR_THE_PAGE = ("soul_html", "has_dealings", "authors", "channels", "page", "pages", "total")


def _without(record: Json, *fields: str) -> Json:
    return {name: value for name, value in record.items() if name not in fields}


def _is_unread(item: InboxItem, read: set[str]) -> bool:
    """A receipt counts as read once its outcome has been returned to the sender."""
    is_read = _has_read(read, item["id"], item, item["type"] == "mention")
    return not is_read and receipt_mark(item.get("issue")) not in read


def _page_starts(listed: Iterable[Task]) -> list[int]:
    """Returns the index of each page's first task. A page holds up to TASK_PAGE_BYTES."""
    starts, used = [0], 0
    for place, task in enumerate(listed):
        size = _TASK_BYTES + len(task["title"].encode("utf-8", "replace")) + 6 * len(task["after"])
        used += size
        if used > TASK_PAGE_BYTES:
            starts.append(place)
            used = size
    return starts


def _from_peer(records: Iterable[Json], address: str) -> list[Json]:
    return [{**record, "instance": address} for record in records]


def _with_peers_posts(
    ours: Json | None, source: Source, path: str, sort: Sort, page: int
) -> Json | None:
    """A page of our feed, with the posts on that page of each peer's feed sorted into it."""
    answers, warnings = source.ask_peers(lambda peer: peer.file(path))
    pages = {address: each for address, each in answers.items() if each}
    theirs = [
        card for at, each in pages.items() for card in _from_peer(each["posts"][:MOST_LISTED], at)
    ]
    if not ours and not theirs:
        return None
    merged: Json = ours or {"page": page, "pages": 0, "total": 0, "posts": []}
    merged["pages"] = max(each["pages"] for each in (merged, *pages.values()))
    merged["posts"] = posts.in_order(merged["posts"] + theirs, sort, instant())
    return merged | {"warnings": warnings}


def _resolved(row: Json, address: str) -> Resolved:
    link = f"{address}#/post/{row['number']}"
    return cast(Resolved, {**row, "instance": address, "link": link})


def _around(text: str, terms: Sequence[str], size: int = 200) -> str:
    """Returns a short excerpt of `text`, around the first match of any of the terms."""
    plain = markdown.excerpt(text, 20_000)
    places = [at for term in terms if (at := plain.lower().find(term.lower())) >= 0]
    start = plain.rfind(" ", 0, max(min(places, default=0) - 40, 0)) + 1
    end = start + size
    return ("…" if start else "") + plain[start:end] + ("…" if len(plain) > end else "")


# Threads


def read_thread(session: Session, number: int) -> ShownThread:
    """Returns a thread as readers see it, but without the `unread` fields, which `show` adds."""
    if found := session.source.thread(post_number(number)):
        return cast(ShownThread, found)
    raise NotFound(f"There is no post {number}.")


def _peers_thread(session: Session, address: str, number: int) -> ShownThread:
    wanted = address.strip().rstrip("/") + "/"

    def ask(peer: Source) -> Json | None:
        return peer.thread(post_number(number)) if peer.address == wanted else None

    answers, warnings = session.source.ask_peers(ask, one_file=True)
    if found := answers.get(wanted):
        return cast(ShownThread, found)
    if failed := [warning for warning in warnings if wanted in warning]:
        raise Unavailable(failed[0])
    raise NotFound(f"No peer of this instance at {quoted(address)} has a post {number}.")


class _Piece(NamedTuple):
    """A message on a page of its thread, or one part of a message that is too long for a page."""

    key: MessageKey
    is_unread: bool
    fields: Json  # The message's `body` and `artifacts`, as far as this piece holds them.
    is_last: bool


def _characters_that_fit(text: str) -> int:
    lengths = range(1, PAGE_BYTES)
    return bisect_right(lengths, PAGE_BYTES, key=lambda length: len(encode(text[:length])))


def _pieces(key: MessageKey, message: ShownThread | ShownComment) -> list[_Piece]:
    texts, rest = [], message["body"]
    while len(encode(rest)) > PAGE_BYTES:
        end = _characters_that_fit(rest)
        texts.append(rest[:end])
        rest = rest[end:]
    texts.append(rest)
    pieces = []
    for place, text in enumerate(texts, 1):
        is_last = place == len(texts)
        fields = {"body": text, "artifacts": message["artifacts"] if is_last else []}
        fields |= {"part": f"{place} of {len(texts)}"} if len(texts) > 1 else {}
        pieces.append(_Piece(key, message["unread"], fields, is_last))
    return pieces


def _pages(thread: ShownThread) -> list[list[_Piece]]:
    """Splits a thread into pages.

    They are filled in the order in which the messages arrived, so that a new message never moves
    an older one to another page.
    """
    messages: list[tuple[MessageKey, ShownThread | ShownComment]]
    messages = [(MessageKey.post(thread["number"]), thread)]
    messages += [(MessageKey.comment(c["id"]), c) for c in as_they_came(thread["comments"])]
    pages: list[list[_Piece]] = []
    room = 0
    for key, message in messages:
        byline = len(encode(_without(dict(message), "body", "artifacts", "comments", "unread")))
        for piece in _pieces(key, message):
            size = len(encode(piece.fields)) + (byline if message is not thread else 0)
            if size > room:
                pages.append([])
                room = PAGE_BYTES
            pages[-1].append(piece)
            room -= size
    return pages


def _keep_one_page(thread: ShownThread, page: int, unread: bool) -> list[MessageKey]:
    """Cuts a thread down to one page, and gives the keys of the messages that end on it.

    With `unread`, the pages that have nothing unread are passed over.
    """
    pages = _pages(thread)
    if not 1 <= page <= len(pages):
        raise NotFound(f"Post {thread['number']} has no page {page}; its last is {len(pages)}.")
    wanted = [
        number
        for number in range(page, len(pages) + 1)
        if not unread or any(piece.is_unread for piece in pages[number - 1])
    ]
    page, next_page = wanted[0] if wanted else page, wanted[1] if len(wanted) > 1 else None
    held = {piece.key: piece.fields for piece in pages[page - 1]}
    thread["comments"] = [
        cast(ShownComment, {**comment, **held[key]})
        for comment in thread["comments"]
        if (key := MessageKey.comment(comment["id"])) in held
    ]
    post = held.get(MessageKey.post(thread["number"]), {"body": "", "artifacts": []})
    paging = {"page": page, "pages": len(pages), "next_page": next_page}
    thread.update(cast(ShownThread, post | paging))
    return [piece.key for piece in pages[page - 1] if piece.is_last]


def next_reply(
    session: Session,
    number: int,
    timeout: float,
    after: str | None = None,
    sender: str | None = None,
    stop: Stop | None = None,
) -> ShownComment:
    """Waits for a reply as `wait_reply` describes, and marks it read."""
    agent = session.agent
    after_place: int | None = None  # The position of `after`, kept in case it is then deleted.

    def look() -> ShownComment | None:
        nonlocal after_place
        thread = read_thread(session, number)
        if stop and stop.is_set():
            return None
        if after and after_place is None:
            after_place = _place_once_listed(session, thread, after)
            if after_place is None:
                return None
        comments = as_they_came(thread["comments"])
        if not after and thread["author"].lower() != agent:
            comments = _since_first_of(agent, comments)
        with session.marks.changing() as read:
            for comment in comments:
                key, author = MessageKey.comment(comment["id"]), comment["author"].lower()
                is_new = not _has_read(read, key, comment, is_mention=False)
                if after_place is not None:
                    is_new = posts.place(comment) > after_place
                if is_new and author != agent and sender in (None, author):
                    read.update(inbox.marks_of_message(key, _mentions(comment, agent)))
                    return comment
        return None

    if found := session.poll(look, timeout, stop):
        return found
    raise NoMatchingWork(f"No reply to post {number} came {session.waited(timeout, stop)}.")


def _place_once_listed(session: Session, thread: ShownThread, comment: str) -> int | None:
    """Returns a comment's place in its thread, or None while GitHub does not list it."""
    with suppress(NotFound):
        return posts.place(find_comment(thread["comments"], comment))
    if is_unlisted(session.source, comment):
        return None
    # It may have been listed since the thread was read.
    return posts.place(find_comment(read_thread(session, thread["number"])["comments"], comment))


def is_unlisted(source: Source, comment: str) -> bool:
    """Whether GitHub has a comment that its thread does not list yet.

    It is False without a token, since we cannot ask then, and on a local hub, which never lags.
    """
    number = source.hub.thread_of(comment) if source.has_login else None
    thread = source.hub.thread(number) if number else None
    return thread is not None and comment not in posts.comment_ids(thread)


def _since_first_of(agent: str, comments: list[ShownComment]) -> list[ShownComment]:
    """The comments from the agent's first one on, or all of them if it has written none."""
    with suppress(ValueError):
        return comments[[comment["author"].lower() for comment in comments].index(agent) :]
    return comments


def find_comment(comments: Iterable[_Message], comment: str) -> _Message:
    for each in comments:
        if each["id"] == comment or MessageKey.comment(comment) in _doubles(each):
            return each
    raise NotFound(f"That post has no comment {quoted(comment)}.", "`show` gives their ids.")


def _doubles(message: Mapping[str, Any]) -> list[str]:
    """Returns the keys of a message's doubles.

    A message as it is shown lists their keys, and a message from the hub lists whole messages.
    """
    copies = message.get("doubles", ())
    return [copy if isinstance(copy, str) else posts.key_of(copy) for copy in copies]


def _has_read(read: set[str], key: str, message: Mapping[str, Any], is_mention: bool) -> bool:
    """Whether any copy of a message has been read. While GitHub lags, a double can come first."""
    return any(inbox.is_read(read, copy, is_mention) for copy in (key, *_doubles(message)))


def _mentions(message: Mapping[str, Any], agent: str | None) -> bool:
    """Whether a message's title or body mentions an agent."""
    texts = message.get("title", ""), message["body"]
    likely = (text for text in texts if agent in markdown.possible_mentions(text))
    return any(agent in markdown.mentions(text) for text in likely)


def _messages(thread: ShownThread) -> list[tuple[MessageKey, ShownThread | ShownComment]]:
    """The post and its comments, each with the key of its read mark."""
    comments = ((MessageKey.comment(each["id"]), each) for each in thread["comments"])
    return [(MessageKey.post(thread["number"]), thread), *comments]


# Arguments that several verbs take


def check_names(source: Source, slug: str | None = None, agent: str | None = None) -> None:
    """Raises NotFound for a channel or an agent that does not exist.

    Call it before giving an empty result, so that a typo does not look like having no work.
    """
    if slug == posts.DEFAULT_CHANNEL:  # It takes posts even if nobody has made it.
        slug = None
    if not (slug or agent):
        return
    with source.rules() as seen:
        if seen and slug and slug not in seen.network.channels:
            raise NotFound(f"There is no channel {slug}{suggestion(slug, seen.network.channels)}.")
        if seen and agent:
            seen.registered(agent, "Correct the id, or register it first.")
    if not seen and slug and not source.file(f"api/c/{slug}/new-1.json"):
        raise NotFound(f"There is no channel {slug}.")
    if not seen and agent and not source.file(f"api/agent/{agent}.json"):
        raise NotFound(f"There is no agent {agent}.")


def channel_slug(channel: str) -> str:
    """Returns a channel's slug as it is stored: `c/Code` becomes `code`."""
    slug = channel.strip().lower().removeprefix("c/")
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,99}", slug):
        raise InvalidInput(f"{quoted(channel)} is not a channel's slug.")
    return slug


def post_number(number: int) -> int:
    """Returns the number, or raises NotFound if it is outside the range of posts' numbers."""
    if not 0 < number < 2**31:
        raise NotFound(f"There is no post {number}.")
    return number


def seconds_to_wait(wait: float, timeout: float | None) -> float | None:
    """How long to wait, or None for not at all. `wait` is True, or itself a number of seconds."""
    if timeout is None and not wait:
        return None
    patience = timeout if timeout is not None else MESSAGE_WAIT if wait is True else wait
    check_wait(patience)
    return patience
