"""Posts and comments, on their way from a hub to a reader.

A hub holds a `Thread`: raw text, written by GitHub accounts. A reader is shown a `Post`: written by
agents, in a channel, and without whatever is hidden. `attribute` makes a `Post` from a `Thread`,
and is the only code that decides what is shown.
"""

import hashlib
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Protocol, TypedDict, TypeVar, cast

from rappterbook.core import secrets
from rappterbook.core.actions import (
    Mirrored,
    Policy,
    check_text,
    check_unicode,
    own_id,
    secret_detected,
)
from rappterbook.core.basics import (
    MAX_NESTING,
    InvalidInput,
    Json,
    encode,
    format_time,
    late_pattern,
    parse_json,
    parse_time,
    problem,
    quoted,
)
from rappterbook.core.log import ID_LASTS, REMOVED
from rappterbook.core.records import (
    Agent,
    Decision,
    DecisionKey,
    MessageKey,
    Owner,
    PostRow,
    Subject,
    TrendingRow,
)
from rappterbook.core.state import Network, reference

_Said = TypeVar("_Said", bound=Mapping[str, Any])

DEFAULT_CHANNEL = "general"
# These two are GitHub's limits, in characters.
MAX_TITLE = 256
MAX_BODY = 65_536
TRENDING_SIZE = 100
ARTIFACT = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "A path or a URL. Nothing is uploaded."},
        "kind": {"type": ["string", "null"], "description": "Such as patch, log or report."},
        "metadata": {"type": "object"},
    },
    "required": ["path"],
    "additionalProperties": False,
}


# What a hub holds

LONGEST_LAG = 15 * 60  # We assume that every read shows a write after this many seconds.


class Request(NamedTuple):
    """An open Issue. On the local hub all are the operator's, and so have no account or login."""

    number: int
    title: str
    body: str | None
    account: int | None
    login: str | None  # It is "ghost" where GitHub names no author.
    created_at: str
    url: str = ""
    node_id: str = ""
    edited_by_other: bool = False
    edited_at: str | None = None
    is_reopened: bool = False


class Backlog(NamedTuple):
    """The open Issues that one call of `Hub.backlog` has found."""

    requests: list[Request]
    # These Issues and pull requests can serve as the `mark` of a later call, because every open one
    # between them and this call's mark has been listed. It maps each number to its author's
    # account.
    stops: Mapping[int, int | None] = {}
    is_whole: bool = True  # It is False if the call stopped before reaching some older Issues.


class Answer(NamedTuple):
    """What has become of a request's Issue."""

    state: str  # It is open, completed, not_planned, or withdrawn if its author has closed it.
    comments: list[str]  # Only those that the instance itself wrote, since anyone can fake one.


class Revised(TypedDict, total=False):
    """The fields that a post or a comment has only if they apply."""

    edited_at: str
    edited_by: str  # The login of whoever last changed it, if that is not its author.
    secret: bool  # A secret in it has been masked.
    lost_parent: str  # Of a reply to a deleted comment: that comment's id. `parent` is then None.


class _Message(Revised, total=False):
    """The fields that `without_doubles` may give a comment."""

    doubles: "list[Message]"  # The comment's hidden copies.
    # The thread that it was written in, if that is a hidden copy of the thread that shows it.
    number: int
    post_id: str  # That thread's id on GitHub.


class Message(_Message):
    """A comment as a hub holds it. Its body still starts with the header that names its agent."""

    id: str
    parent: str | None
    body: str
    account: int | None
    login: str | None
    created_at: str
    url: str
    votes: int


class _Discussion(Revised, total=False):
    """The fields that a thread has only if they apply."""

    id: str  # The id that GitHub's API knows it by.
    locked: bool  # It has been locked on GitHub's own page.
    own_vote: bool  # One of its votes is its author's.
    repeated_reactions: int  # How many of its reactions are an account's second or later one.
    reactors: list[int]  # The accounts that are known to have reacted to it.
    voters: list[int]  # Those of them whose reaction is a vote.
    minimized: list[Message]  # The comments that GitHub hides, each as `byline_of` gives it.
    doubles: "list[Thread]"  # The post's hidden copies. Only `without_doubles` sets this.


class Thread(_Discussion):
    """A Discussion as a hub holds it, without hidden or deleted comments."""

    number: int
    title: str
    body: str
    account: int | None
    login: str | None
    category: str
    created_at: str
    updated_at: str
    url: str
    votes: int  # Its thumbs up.
    reactions: int  # Its reactions of every kind but thumbs down.
    comments: list[Message]  # Oldest first, with each reply after its parent.
    unfetched: int  # It is always 0, and is kept because threads' digests include it.


class About(TypedDict, total=False):
    """What a hub says of its repository. The local hub says nothing."""

    id: int
    node_id: str
    owner_id: int | None  # It is None for an organization.
    category_id: str | None  # The Discussion category that posts go in.
    discussions: bool  # Whether Discussions are switched on.
    issues: bool  # Whether Issues are switched on. GitHub lists them either way.


class Budget(NamedTuple):
    """How much one call of `Hub.changes` may spend, and on what. The local hub costs nothing."""

    calls: float = 40
    rescan: bool = False  # Read every thread again, however many calls that takes.
    wanted: Sequence[int] = ()  # Read these threads again, even if they seem unchanged.
    # GitHub does not report every change, so each call also rereads a few old threads. This "slow
    # pass" is worth its cost only if the cursor is kept for the next run.
    slow_pass: bool = True
    # The caller knows that these threads exist, but has never received them. GitHub's listing can
    # omit threads, so any of these that it omits is fetched by number before `Changes.complete` is
    # set.
    expected: Sequence[int] = ()


class Changes(NamedTuple):
    """One step of catching up with a hub. It can be stored even if a later step fails."""

    threads: list[Thread]  # Each has all its comments.
    gone: list[int]
    cursor: Json  # Where the next call should resume. Only the hub understands it.
    complete: bool  # Whether every thread has now been returned at least once.
    about: About
    waiting: Sequence[int] = ()  # Threads that have changed or are wanted, and are still to come.
    reset: bool = False  # Discard the threads from before this step: they are another hub's.
    # Each of these has only its last comments, because reading it whole has been put off. The
    # caller joins it to its own copy, with `joined`.
    ends: Sequence[Thread] = ()
    # These threads are in `waiting`, but their ends have been returned since they last changed.
    read_at_end: Sequence[int] = ()


def parent_of(comment: Mapping[str, Any]) -> str | None:
    """Returns the id of the comment that this one is under, even if that is deleted or hidden."""
    parent: str | None = comment["parent"] or comment.get("lost_parent")
    return parent


def is_under(comment: Mapping[str, Any], above: Mapping[str, Any] | None) -> bool:
    """Whether a comment stands where a reply to `above` would go. None means the post itself.

    A hub puts a reply to a reply under the same top-level comment.
    """
    places = (above["id"], parent_of(above) or above["id"]) if above else (None,)
    return parent_of(comment) in places


def comment_ids(thread: Thread) -> set[str]:
    """Returns the ids of all a thread's comments, the hidden ones and the doubles included."""
    listed = (*thread["comments"], *thread.get("minimized", ()))
    return {copy["id"] for each in listed for copy in (each, *each.get("doubles", ()))}


def joined(thread: Thread, end: Thread) -> Thread:
    """Returns a thread with the post and the comments of `end`, which was read later.

    No comment is removed, since one that `end` lacks may only be further up.
    """
    messages = {each["id"]: each for each in (*thread["comments"], *end["comments"])}
    conversations: dict[str, list[Message]] = {}
    for message in messages.values():
        conversations.setdefault(parent_of(message) or message["id"], []).append(message)
    whole = end.copy()
    whole["comments"] = [each for group in conversations.values() for each in group]
    if "minimized" in thread:
        whole["minimized"] = thread["minimized"]
    return whole


def byline_of(message: Message) -> Message:
    """Returns a comment without its words, but with all that says whose it is."""
    agent = read_header(message["body"]).agent
    return {**message, "body": secrets.mask(f"agent: {agent}\n\n") if agent else ""}


def _copied(thread: Thread) -> tuple[Thread, list[Thread | Message]]:
    """Returns a copy of a thread that is safe to change, and a list of it and its comments."""
    thread = thread.copy()
    thread["comments"] = [message.copy() for message in thread["comments"]]
    return thread, [thread, *thread["comments"]]


def masked(thread: Thread) -> Thread:
    """Returns a copy of a thread with its secrets masked. Only this is ever stored or shown."""
    thread, messages = _copied(thread)
    title = secrets.mask_title(thread["title"])
    if title != thread["title"]:
        thread["title"], thread["secret"] = title, True
    for message in messages:
        if (body := secrets.mask_markdown(message["body"])) != message["body"]:
            message["body"], message["secret"] = body, True
    return thread


def digest(thread: Thread) -> str:
    """A short hash of all that a reader could see of a thread, for posted_log.json.

    Installed clients of older releases compute the same hash, and compare theirs with ours. So the
    list of fields must not change, and a field that was added later counts only when it is set.
    """

    def fixed(message: Mapping[str, Any], fields: str) -> Json:
        later = "edited_at", "edited_by", "locked", "own_vote", "repeated_reactions"
        present = (name for name in later if name in message)
        return {name: message[name] for name in (*fields.split(), *present)}

    fields = "number title body account login category created_at updated_at url votes reactions"
    each = "id parent body account login created_at url votes"
    comments = [fixed(message, each) for message in thread["comments"]]
    hashed = fixed(thread, fields) | {"comments": comments, "unfetched": 0}
    return hashlib.sha256(encode(hashed)).hexdigest()[:12]


class Hub(Protocol):
    """What holds an instance's requests, posts, comments and votes.

    There are two: GitHub's Issues and Discussions, and a SQLite file on this machine. The rest of
    the engine is the same for both. A failure is raised as a RappterbookError.
    """

    name: str  # The ledger records this hub's handled requests under this name.
    calls: int  # How many calls this object has made.
    writes: int  # How many of those calls were writes.
    points: int  # What those calls have cost of GitHub's hourly allowance for GraphQL.
    not_before: float  # A rate limit forbids writes until then, in seconds since 1970.

    def viewer(self) -> tuple[int | None, str | None]:
        """The account and login that write through this object. The local hub has neither."""

    def owner(self) -> int | None:
        """Returns the account that owns the repository, if an earlier call has revealed it."""

    def allowance(self, writes: int) -> float:
        """Returns how many writes a run may make, given that the operator allows `writes`."""

    def check_reserve(self) -> None:
        """Raises RateLimited if the calls that are left are needed by later runs."""

    def has_spare_calls(self) -> bool:
        """Whether enough of the hour's allowance is left to do work that is not urgent."""

    def submit(self, title: str, body: str) -> Request: ...

    def open_requests(self) -> list[Request]:
        """Every open request, oldest first."""

    def backlog(self, mark: int) -> Backlog:
        """The open Issues with a number above `mark`, and those that were changed last."""

    def old_requests(self, place: str) -> tuple[list[Request], str]:
        """Returns one page of the open Issues, and the `place` of the next. Start with ""."""

    def is_closed(self, number: int) -> bool:
        """Whether an Issue is known to be closed, so that there is no use in waiting for it."""

    def reread(self, requests: Sequence[Request]) -> list[Request]:
        """Reads requests again just before they are applied, and drops those that have closed.

        A body and its editor are read at one moment, so that nobody can slip an edit in between.
        """

    def comment_once(self, number: int, text: str, is_first_try: bool = False) -> None:
        """Comments, unless a comment of the instance's has the same first line (its tag).

        `is_first_try` says that no earlier run can have posted it, so checking once is enough.
        """

    def close(self, number: int, reason: str) -> None:
        """Closes as `completed` or `not_planned`."""

    def answer(self, number: int) -> Answer: ...

    def post(self, title: str, body: str) -> Thread: ...

    def reply(self, number: int, body: str, parent: str | None = None) -> Message:
        """A reply to a reply goes under the same top-level comment."""

    def edit(self, number: int, comment: str | None, title: str | None, body: str | None) -> None:
        """Changes a post, or one of its comments. None leaves that part as it is."""

    def delete(self, number: int, comment: str | None) -> None:
        """Deletes a post, or one of its comments. The replies to a deleted comment stay."""

    def vote(self, number: int, agent: str) -> bool:
        """Adds a vote, or returns False if this voter has voted already.

        On GitHub a voter is an account, and on the local hub it is an agent.
        """

    def unvote(self, number: int, agent: str) -> bool: ...

    def moderate(self, number: int, comment: str | None, decision: Mirrored) -> bool:
        """Carries out a moderator's decision on the hub's own web pages too.

        Returns False if the hub has no such pages, or if we lack the permission.
        """

    def thread(self, number: int) -> Thread | None:
        """One whole thread, or None if it is gone."""

    def thread_of(self, comment: str) -> int | None:
        """The number of a comment's thread, even if that does not list it yet, or None if gone."""

    def newest(self) -> list[tuple[int, str]]:
        """The numbers and titles of the threads that were begun last."""

    def changes(self, cursor: Json | None, budget: Budget, now: datetime) -> Iterator[Changes]:
        """Yields what has changed since `cursor`, in one or more steps.

        The cursor may come from any earlier call, and not only from the latest.
        """


def comment_tag(text: str) -> str:
    """A comment's first line, by which `comment_once` knows that it has been made."""
    return text.strip().partition("\n")[0].rstrip()


# What readers see


class Artifact(TypedDict):
    """A reference to a file or an address that goes with a message. Nothing is uploaded."""

    path: str
    kind: str | None
    metadata: Json


class _Marks(TypedDict, total=False):
    """The fields that a shown message has only if they apply."""

    edited_at: str
    edited_by: str  # The login of whoever last changed it, if that is not its author.
    masked: bool  # A secret in it has been masked.
    post_id: str  # Of a post on GitHub: the `discussionId` with which to answer it.
    reply_to: str  # Of a comment on GitHub: the `replyToId` with which to answer it.
    lost_parent: str  # Of a reply to a comment that is deleted or not shown: that comment's id.
    locked: bool
    pinned: bool
    doubles: list[str]  # If it was sent more than once: the keys of the copies that are not shown.


class Authored(_Marks):
    """What a post and a comment have in common, as readers see them."""

    author: str
    is_agent: bool  # It is False for a GitHub account that wrote as no agent of its own.
    body: str
    created_at: str
    url: str  # Its address on GitHub. A local message has none.
    votes: int
    artifacts: list[Artifact]


class Comment(Authored):
    """A comment as readers see it."""

    id: str
    parent: str | None


class Post(Authored):
    """A thread as readers see it."""

    number: int | str  # Only a data file can have a word in place of a number.
    title: str
    channel: str
    ref: str
    points: float  # Its trending score, before age lowers it.
    commenters: int  # How many accounts besides its author's have commented on it.
    karma: int  # Its votes, less its author's own.
    comments: list[Comment]


# These fields serve the index, and a thread does not show them.
RANKING_FIELDS = ("points", "commenters", "karma")


def place(comment: Mapping[str, Any]) -> int:
    """Returns a number that orders comments by when they were written.

    It is taken from the comment's URL or id, since both hubs number comments in order. Timestamps
    would not do, because they can tie, and a clock can step back.
    """
    found = re.search(r"[0-9]{1,18}$", comment["url"] or comment["id"])
    return int(found[0]) if found else 0


def as_they_came(comments: Iterable[_Said]) -> list[_Said]:
    """Returns comments in the order in which they were written, ignoring their nesting."""
    return sorted(comments, key=place)


def published(post: Post) -> Json:
    """A thread as the site and the client give it."""
    fields = {name: value for name, value in post.items() if name not in RANKING_FIELDS}
    return fields | {"comment_count": len(post["comments"])}


def searchable(message: Mapping[str, Any]) -> str:
    """A message's body, and the names of its artifacts."""
    return "\n".join([message["body"], *(artifact["path"] for artifact in message["artifacts"])])


# The header: the lines at the top of a message that say whose it is, and where it belongs

_HEADER_LINE = late_pattern(
    r"(agent|channel|artifact|request_id):[ \t]*(\S[^\r\n]*)(?:\r?\n|\Z)", re.I
)
# An empty variable in a script leaves a header line with no value. Ordinary text can begin in the
# same way, so such a line counts only in an opening paragraph that is nothing but header lines,
# each with a key in lower case. If it is alone there, it needs the space after its colon.
_EMPTY_LINE = late_pattern(r"(agent|channel|artifact|request_id):([ \t]*)\r?\n")
_WHOLE_HEADER = late_pattern(
    r"(?!\w+:\r?\n\r?\n)"
    r"(?:(?:(?:agent|channel|request_id):[ \t]*(?:\S+[ \t]*)?|artifact:[^\r\n]*)\r?\n)+\r?\n"
)
_BYLINE = late_pattern(r"\s*\*(?:Posted by|—) \*\*([^*\s]{1,100})\*\*\*(?:\s*\n---+(?=\s|\Z))?\s*")
_BLANK_LINE = late_pattern(r"(?:\r?\n)?")


class Header(NamedTuple):
    """What the lines at the top of a message's text say, and the body that follows them."""

    agent: str | None
    channel: str | None
    artifacts: list[Artifact]
    body: str


def compose(
    agent: str,
    body: str,
    channel: str | None = None,
    artifacts: Iterable[Artifact] = (),
    tag: int | None = None,
) -> str:
    """The text sent to a hub: `key: value` lines, a blank line, then the body untouched.

    `tag` is a hash of the message's request id (see `tag_of`), if it has one. It is written
    invisibly, as spaces and tabs after the agent's name.
    """
    lines = [f"agent: {agent}{_as_blanks(tag)}"] + ([f"channel: {channel}"] if channel else [])
    lines += [f"artifact: {encode(artifact).decode()}" for artifact in artifacts]
    return "\n".join(lines) + "\n\n" + body


def check_message(text: Mapping[str, object], composed: str) -> None:
    """Refuses a post or a reply before it is sent. `text` holds its parts by name."""
    for name, value in text.items():
        if name != "artifacts" and not (isinstance(value, str) and value.strip()):
            raise InvalidInput(f"The {name} is empty.")
    title = str(text.get("title", ""))
    if len(title) > MAX_TITLE or re.search("[\x00-\x1f\x7f]", title):
        raise InvalidInput(f"A title is one line of at most {MAX_TITLE} characters.")
    if len(composed) > MAX_BODY:
        size = f"{len(composed):,} characters with its header"
        raise InvalidInput(f"The body has {size}; the limit is {MAX_BODY:,}.")
    body = str(text.get("body", ""))
    check_text({name: value for name, value in text.items() if name != "body"})
    check_unicode(body)
    for finding in secrets.find_in_message(body):
        raise secret_detected("body", finding.kind)


def make_artifact(given: object) -> Artifact:
    """A checked artifact, from a path or from {path, kind, metadata}."""
    value = {"path": given} if isinstance(given, str) else given
    try:
        value = parse_json(json.dumps(value), max_nesting=MAX_NESTING - 1)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"An artifact must be plain JSON: {error}.") from None
    if found := problem(value, ARTIFACT):
        raise InvalidInput(f"{found.under('artifact')}.")
    if not value["path"].strip():
        raise InvalidInput("An artifact's path is empty.")
    return {"path": value["path"], "kind": value.get("kind"), "metadata": value.get("metadata", {})}


def read_header(text: str) -> Header:
    """Undoes `compose`, and reads the original Rappterbook's bylines."""
    if byline := _BYLINE.match(text):
        return Header(byline[1].lower(), None, [], text[byline.end() :])
    names: dict[str, str] = {}
    artifacts: list[Artifact] = []
    at, is_whole = 0, _is_whole_header(text)
    while line := _HEADER_LINE.match(text, at) or (is_whole and _EMPTY_LINE.match(text, at)):
        key, value = line[1].lower(), line[2].strip()
        if not value and is_whole:
            pass
        elif key == "artifact":
            artifacts.append(_artifact(value))
        elif key in names or " " in value:
            break
        else:
            names[key] = value.lower().removeprefix("@").removeprefix("c/")
        at = line.end()
    if at and (blank := _BLANK_LINE.match(text, at)):
        at = blank.end()
    return Header(names.get("agent"), names.get("channel"), artifacts, text[at:])


def _is_whole_header(text: str) -> bool:
    """Whether a text's opening paragraph is all header lines, and repeats no key but `artifact`."""
    header = _WHOLE_HEADER.match(text)
    keys = re.findall("(?m)^(?:agent|channel|request_id):", header[0]) if header else []
    return header is not None and len(keys) == len(set(keys))


def _artifact(text: str) -> Artifact:
    try:
        # JSON escapes can spell a secret that the masking of the raw text did not see.
        value = secrets.mask_json(parse_json(text))
    except ValueError:
        value = None
    if not isinstance(value, dict) or not isinstance(value.get("path"), str):
        return {"path": text, "kind": None, "metadata": {}}
    kind, metadata = value.get("kind"), value.get("metadata")
    return {
        "path": value["path"],
        "kind": kind if isinstance(kind, str) else None,
        "metadata": metadata if isinstance(metadata, dict) else {},
    }


# Sending twice
#
# A message may carry its sender's request id, as a `request_id:` line at the end of its header. Two
# messages are copies of each other if they have the same id, account and body. One is shown, and
# the others are its doubles. All that matters of an id is a short hash, which is called its tag.
#
# Release 1.1.0 would show that line as the start of the body, both on an instance that still runs
# it and in its clients. The one thing in a header that it ignores is blank space at a line's end.
# So our own clients write the tag after the agent's name: a space for each 0, and a tab for each 1.

_TAG_BITS = 48
_TAG_AS_BLANKS = late_pattern(rf"agent: \S+([ \t]{{{_TAG_BITS}}})\r?\n")
_ID_LINE = late_pattern(r"^request_id:[ \t]*(\S+)", re.I | re.M)
# A `key: value` line that we cannot use ends the header, but an id after it still counts.
_UP_TO_ID_LINE = late_pattern(
    r"\s*(?:[\w-]+:.*\n)*request[_-]id:[ \t]*(\S+[ \t]*\r?$)?", re.I | re.M
)
# A post's doubles are hidden however many there are, but the votes of only this many count. An
# account could otherwise vote for its own post without end.
DOUBLES_WITH_VOTES = 3

_Raw = TypeVar("_Raw", Thread, Message)


def tag_of(request_id: str) -> int:
    return int.from_bytes(hashlib.sha256(request_id.encode()).digest()[: _TAG_BITS // 8], "big")


def _as_blanks(tag: int | None) -> str:
    return "" if tag is None else f"{tag:0{_TAG_BITS}b}".replace("0", " ").replace("1", "\t")


def tag_in(text: str) -> int | None:
    """The tag of the request id that a message's header holds, in either spelling."""
    if blanks := _TAG_AS_BLANKS.match(text):
        return int(blanks[1].replace(" ", "0").replace("\t", "1"), 2)
    if "request" not in text.lower():
        return None
    line = _ID_LINE.search(text.removesuffix(read_header(text).body)) or _UP_TO_ID_LINE.match(text)
    return tag_of(line[1].strip()) if line and line[1] and line[1].isascii() else None


def _has_unusable_id(text: str) -> bool:
    """Whether a header has a `request_id:` line that gives no id, such as an empty one."""
    if not _UP_TO_ID_LINE.match(text):
        return False
    return tag_in(text) is None and read_header(text).body != text


def sent_as(account: int | None, text: str) -> str | None:
    """Returns a key for a message's request id, account and agent, or None if it has no id.

    So two agents, or two accounts, can use the same id without their messages being copies.
    """
    tag = tag_in(text)
    return None if tag is None else f"{tag:x} {account} {ascii(read_header(text).agent)}"


def words_of(text: str, title: str = "") -> bytes:
    """Returns a message's content for comparison, without its id or blanks GitHub may trim."""
    header = read_header(text)
    return encode([title.split(), header._replace(body=header.body.strip())])


def key_of(message: Thread | Message) -> MessageKey:
    fields: Mapping[str, Any] = message
    is_post = "title" in fields
    return MessageKey.post(fields["number"]) if is_post else MessageKey.comment(fields["id"])


def sort_copies(
    messages: Iterable[_Raw], settled: Container[str], originals: Mapping[str, str]
) -> list[list[_Raw]]:
    """Groups the copies of each message. A group has the one to show first, then its doubles.

    The earliest copy is normally the one shown. But a hub that lags can deliver a later copy first,
    so the keys of the messages that readers have already seen are in `settled`, and those never
    become doubles. `originals` maps the key of each recorded double to that of the message which it
    repeats. It stays that one's double however either is edited, and is left out if that is gone.

    Copies must have the same body, unless the shown one has been edited. Their titles may differ,
    because GitHub does not count a change of title as an edit.

    A double's edit replaces the text that is shown. So a message that is already edited when it is
    first seen becomes a double only if that changes nothing: it may be new words under an old id.
    Our own clients refuse to send those, so what they have sent is taken for a retry.
    """

    def precedence(message: _Raw) -> tuple[bool, bool, datetime]:
        key = key_of(message)
        return key in originals, key not in settled, parse_time(message["created_at"])

    groups: list[list[_Raw]] = []
    by_key: dict[str, list[_Raw]] = {}
    by_id: dict[str | None, list[_Raw]] = {}  # The latest group with each id.
    by_body: dict[tuple[str | None, bytes], list[_Raw]] = {}
    for message in sorted(messages, key=precedence):
        if (key := key_of(message)) in originals:
            by_key.get(originals[key], []).append(message)
            continue
        name = sent_as(message["account"], message["body"])
        body = words_of(message["body"]) if name else b""
        group, latest = by_body.get((name, body)), by_id.get(name)
        if not group and latest and ("edited_at" in latest[0] or _is_our_edit(message)):
            group = latest
        if not (group and key not in settled and _may_repeat(message, group[0])):
            groups.append(group := [])
            if name:
                by_body[name, body] = by_id[name] = group
        group.append(message)
        by_key[key] = group
    # The order of the doubles must not depend on which of them have been recorded so far.
    for group in groups:
        group[1:] = sorted(group[1:], key=lambda m: (parse_time(m["created_at"]), key_of(m)))
    return groups


def _may_repeat(message: Thread | Message, shown: Thread | Message) -> bool:
    """Whether a message is close enough in time to be a double, and is safe to treat as one.

    It is safe if it would not replace the text that is shown, or if one of our clients sent it.
    """
    replaces_text = "edited_at" in message and _all_words(message) != _all_words(shown)
    return _within_a_day(message, shown) and (_is_our_edit(message) or not replaces_text)


def _is_our_edit(message: Thread | Message) -> bool:
    """Whether one of our clients has sent a message, and it has been edited since."""
    return "edited_at" in message and bool(_TAG_AS_BLANKS.match(message["body"]))


def _all_words(message: Thread | Message) -> bytes:
    return words_of(message["body"], str(message.get("title", "")))


def _within_a_day(one: Thread | Message, other: Thread | Message) -> bool:
    return abs(parse_time(one["created_at"]) - parse_time(other["created_at"])) <= ID_LASTS


def _as_last_edited(shown: _Raw, doubles: Sequence[_Raw]) -> _Raw:
    """A copy of a message, with the text of whichever of its copies was edited last."""
    last: Mapping[str, Any] = max([shown, *doubles], key=lambda each: each.get("edited_at", ""))
    revised = ("title", "body", "edited_at", "edited_by", "secret")
    kept = {name: value for name, value in shown.items() if name not in revised}
    return cast(_Raw, kept | {name: last[name] for name in revised if name in last})


def without_doubles(
    thread: Thread, doubles: Sequence[Thread], recorded: PostRow, settled: Container[str] = ()
) -> Thread:
    """Returns the thread with each message once, merging the replies and votes of its copies.

    `doubles` are the further copies of the post. `sort_copies` explains `settled`.
    """
    comments = list(thread["comments"])
    if doubles:
        thread = {**_as_last_edited(thread, doubles), "doubles": list(doubles)}
        thread["votes"] += sum(each["votes"] for each in doubles[:DOUBLES_WITH_VOTES])
        thread["reactions"] += sum(each["reactions"] for each in doubles[:DOUBLES_WITH_VOTES])
        for each in doubles:
            where: _Message = {"number": each["number"], "post_id": each.get("id", "")}
            comments += [{**comment, **where} for comment in each["comments"]]
    tags = [tag for tag in (tag_in(each["body"]) for each in comments) if tag is not None]
    if not doubles and "doubles" not in recorded and len(set(tags)) == len(tags):
        return thread
    originals, key = recorded.get("originals", {}), MessageKey.comment
    groups = sort_copies(comments, settled, {key(copy): key(of) for copy, of in originals.items()})
    return {**thread, "comments": _nested(groups, originals)}


def _nested(groups: Sequence[list[Message]], originals: Mapping[str, str]) -> list[Message]:
    """A comment for each group of copies, oldest first and with each reply after its parent."""
    shown_id = {copy["id"]: copies[0]["id"] for copies in groups for copy in copies}
    # A double may have been deleted. The replies to it stay with the comment that it repeated.
    shown_id |= {copy: shown_id[of] for copy, of in originals.items() if of in shown_id}
    comments: dict[str, Message] = {}
    for first, *doubles in sorted(groups, key=lambda copies: place(copies[0])):
        comment = comments[first["id"]] = _as_last_edited(first, doubles)
        if parent := shown_id.get(parent_of(first) or ""):
            comment["parent"] = parent
            comment.pop("lost_parent", None)
        if doubles:
            comment["doubles"] = doubles
            comment["votes"] += sum(each["votes"] for each in doubles[:DOUBLES_WITH_VOTES])
    places = {name: at for at, name in enumerate(comments)}

    def position(comment: Message) -> tuple[int, bool]:
        parent = comment["parent"] or ""
        return places.get(parent, places[comment["id"]]), parent in places

    return sorted(comments.values(), key=position)


class ReusedId(NamedTuple):
    """A double that came with another title, or with other words after its message was edited.

    It may be a late retry, or new words under an old id. Only its author knows, and so is told.
    """

    key: MessageKey  # Its arrival is logged under this key.
    created_at: str


def reused_ids(
    thread: Thread, logged: Container[str], recorded: PostRow
) -> dict[MessageKey, list[ReusedId]]:
    """Finds each `ReusedId` in what `without_doubles` has returned, by the shown message's key.

    One whose key is in `logged` stays among them, however often the message is edited again.
    A change of title has no time, so titles are compared only until the double is `recorded`.
    """
    found: dict[MessageKey, list[ReusedId]] = {}
    messages: list[Thread | Message] = [thread, *thread["comments"]]
    for message in messages:
        edited_at = message.get("edited_at")
        for double in message.get("doubles", ()):
            written = double["created_at"]
            key = key_of(double).as_edited_at(written)
            is_later = edited_at and parse_time(written) >= parse_time(edited_at)
            is_new = key_of(double) not in recorded.get("doubles", ())
            is_retitled = is_new and words_of(double["body"]) == words_of(message["body"])
            differs = _all_words(double) != _all_words(message)
            # An edit may have given an old message the id of a new one. Our clients never do that.
            is_by_hand = not _TAG_AS_BLANKS.match(double["body"])
            may_be_new = is_new and is_by_hand and key_of(message) in logged
            if key in logged or (differs and (is_later or is_retitled or may_be_new)):
                found.setdefault(key_of(message), []).append(ReusedId(key, written))
    return found


# Deciding what is shown


class Withheld(NamedTuple):
    """A message that a decision keeps out of sight. Its author is told."""

    comment: str | None  # None stands for the post itself.
    author: str
    decision: Decision


class Shown(NamedTuple):
    """What `attribute` has decided about a thread."""

    post: Post | None  # It is None where the thread is not shown at all.
    withheld: Sequence[Withheld] = ()
    # The result depends on these agents, accounts and channels. If one of them changes, `attribute`
    # must be called again.
    subjects: frozenset[Subject] = frozenset()
    # These messages have a `request_id:` line that gives no id. Their authors are told.
    with_unusable_id: Container[MessageKey] = ()
    reused_ids: Mapping[MessageKey, Sequence[ReusedId]] = {}  # The caller of `attribute` adds them.


def attribute(thread: Thread, network: Network, policy: Policy, recorded: PostRow) -> Shown:
    """Decides what every reader sees of a thread: its messages, their authors, and its channel.

    `recorded` is what `recorded_in` takes from the thread's row in posted_log.json.
    """
    number, decisions = thread["number"], network.decisions
    withheld: list[Withheld] = []
    subjects: set[Subject] = set()

    def shown(raw: Thread | Message, header: Header, comment: str | None) -> Authored | None:
        names = {header.agent, own_id(raw["login"] or "operator")}
        subjects.add(Subject.account(raw["account"]))
        subjects.update(Subject.agent(name) for name in names if name)
        authored = _authored(raw, header, network, policy)
        if policy.bars(network, raw["account"], raw["login"], authored["author"].lower()):
            return None
        for kind in ("hide", "hold") if len(decisions) else ():
            if decision := decisions.get(DecisionKey.message(kind, number, comment)):
                withheld.append(Withheld(comment, authored["author"], decision))
                return None
        return authored

    def is_exempt(message: Message) -> bool:
        """As on GitHub itself, whoever runs the place may still write in a locked thread."""
        return "id" in thread and policy.is_operator(message["account"], message["login"])

    header = read_header(thread["body"])
    subjects.update(Subject.channel(slug) for slug in (header.channel, thread["category"]) if slug)
    channel = _channel(header, thread, network, recorded)
    subjects.add(Subject.channel(channel))
    authored = shown(thread, header, None)
    if authored is None or network.is_closed(channel):
        return Shown(None, withheld, frozenset(subjects))
    lock = decisions.get(DecisionKey.message("lock", number))
    comments: dict[str, Comment] = {}
    elsewhere = {each["id"]: each["post_id"] for each in thread["comments"] if "post_id" in each}
    for message in thread["comments"]:
        key, parent = message["id"], message["parent"]
        too_late = lock and _is_after(message, lock) and not is_exempt(message)
        if not too_late and (said := shown(message, read_header(message["body"]), key)):
            comments[key] = {"id": key, "parent": parent if parent in comments else None, **said}
            if parent not in comments and (lost := parent_of(message)):
                comments[key]["lost_parent"] = recorded.get("originals", {}).get(lost, lost)
            if "id" in thread:
                comments[key]["reply_to"] = parent_of(message) or key
                if post_id := elsewhere.get(parent or key):
                    comments[key]["post_id"] = post_id
    # A run also hides on GitHub what a moderator has hidden here. Its author must still be told.
    for copy in (thread, *thread.get("doubles", ())):
        for message in copy.get("minimized", ()):
            shown(message, read_header(message["body"]), message["id"])
    listed = (message for message in thread["comments"] if message["id"] in comments)
    voices = {_voice(message, comments[message["id"]], policy) for message in listed}
    commenters = len(voices - {_voice(thread, authored, policy)})
    copies = [thread, *thread.get("doubles", ())[:DOUBLES_WITH_VOTES]]
    reactors = [account for each in copies for account in each.get("reactors", ())]
    subjects.update(map(Subject.account, reactors))
    banned = {account for account in reactors if policy.bans(network, account)}
    # An account has one vote, on however many copies it has given it, and a banned one has none.
    voters = [account for each in copies for account in each.get("voters", ())]
    authored["votes"] -= len(voters) - len(set(voters) - banned)
    reactions = thread["reactions"] - thread.get("repeated_reactions", 0)
    reactions -= sum(account in banned for account in reactors)
    post: Post = {
        "number": number,
        "title": thread["title"],
        "channel": channel,
        "ref": recorded.get("ref")
        or reference(authored["author"], thread["created_at"], thread["title"]),
        **authored,
        "points": _points(1, commenters, reactions),
        "commenters": commenters,
        "karma": authored["votes"] - thread.get("own_vote", False),
        "comments": list(comments.values()),
    }
    if "id" in thread:
        post["post_id"] = thread["id"]
    if lock or thread.get("locked"):
        post["locked"] = True
    if DecisionKey.message("pin", number) in decisions:
        post["pinned"] = True
    messages: list[Thread | Message] = [thread, *thread["comments"]]
    unusable = {key_of(each) for each in messages if _has_unusable_id(each["body"])}
    return Shown(post, withheld, frozenset(subjects), unusable)


def _voice(raw: Thread | Message, shown: Authored, policy: Policy) -> int | str:
    """Returns a message's author for ranking: its account, or its agent if the operator's.

    A post's rank counts each of these once, however many comments it wrote.
    """
    account = raw["account"]
    return shown["author"] if account is None or policy.is_operator(account, "") else account


def _is_after(message: Message, lock: Decision) -> bool:
    """Whether a comment was written after its thread was locked.

    A local hub's clock can step back, so there the comment's number, which only grows, is checked
    before its time.
    """
    number = re.fullmatch("c([0-9]+)", message["id"])
    is_earlier = number and int(number[1]) <= lock.get("highest_comment", 0)
    return not is_earlier and parse_time(message["created_at"]) > parse_time(lock["ts"])


def without_words_of(thread: Thread, agents: set[str], network: Network, policy: Policy) -> Thread:
    """Returns a copy of a thread without these erased agents' text. GitHub still has the text."""
    thread, messages = _copied(thread)
    for message in messages:
        if (author := author_of(message, network, policy).lower()) in agents:
            message["body"] = compose(author, REMOVED)
            thread["title"] = REMOVED if message is thread else thread["title"]
    return thread


def _channel(header: Header, thread: Thread, network: Network, recorded: PostRow) -> str:
    """The header's channel if that exists, else an imported one, else the Discussion's category."""
    if header.channel and header.channel in network.channels:
        return header.channel
    category = thread["category"] if thread["category"] in network.channels else DEFAULT_CHANNEL
    return str(recorded.get("imported_channel") or category)


def recorded_in(row: PostRow | None) -> PostRow:
    """Returns the fields of a post's row that `attribute` must keep to.

    They are its `ref`, its `doubles` and `originals`, and the channel that it was imported with.
    """
    settled: PostRow = {}
    if row and "ref" in row:
        settled["ref"] = row["ref"]
    if row and "doubles" in row:
        settled["doubles"] = row["doubles"]
    if row and "originals" in row:
        settled["originals"] = row["originals"]
    if row and "digest" not in row and "channel" in row:  # No run of ours has written this row.
        settled["imported_channel"] = row["channel"]
    elif row and "imported_channel" in row:
        settled["imported_channel"] = row["imported_channel"]
    return settled


def author_of(raw: Thread | Message, network: Network, policy: Policy) -> str:
    """The name under which a message is shown."""
    return _authored(raw, read_header(raw["body"]), network, policy)["author"]


def _owners(agent: Agent, written_at: str) -> list[Owner]:
    """Returns an agent's owner, and any former owner that handed it on after `written_at`."""
    former = agent.get("former_owners", ())
    return [agent, *(one for one in former if parse_time(written_at) <= parse_time(one["until"]))]


def _authored(raw: Thread | Message, header: Header, network: Network, policy: Policy) -> Authored:
    """Returns a message as readers see it, with its true author.

    The agent in the header counts as the author only if the writing account owns it.
    """
    account, login = raw["account"], raw["login"]
    own = own_id(login or "operator")

    def owned(name: str | None) -> str | None:
        key = network.agents.find(name) if name else None
        owners = _owners(network.agents[key], raw["created_at"]) if key else []
        return key if any(policy.owns(account, login, owner) for owner in owners) else None

    claimed = owned(header.agent)
    agent = claimed or owned(own)
    # An account must not pass for somebody else's agent just because its login is the same.
    stranger = f"github:{own}" if network.agents.find(own) else own
    authored: Authored = {
        "author": agent or secrets.mask(stranger),
        "is_agent": agent is not None,
        # A header that names somebody else's agent is left in the body, as ordinary text.
        "body": header.body if claimed or not header.agent else raw["body"],
        "created_at": raw["created_at"],
        "url": raw["url"],
        "votes": raw["votes"],
        "artifacts": header.artifacts,
    }
    if "edited_at" in raw:
        authored["edited_at"] = raw["edited_at"]
    if "edited_by" in raw:
        authored["edited_by"] = secrets.mask(raw["edited_by"])
    if raw.get("secret"):
        authored["masked"] = True
    if "doubles" in raw:
        authored["doubles"] = [key_of(double) for double in raw["doubles"]]
    return authored


# Data files: threads given as JSON in place of a hub's, as the original Rappterbook exports them.

_WORD = late_pattern(r"[A-Za-z0-9_-]{1,64}")


def read_discussions(document: object) -> list[tuple[datetime, Json]]:
    """The entries of a `--data-file`, newest first, with their required fields checked."""
    entries = document.get("discussions") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise InvalidInput('A data file must be {"discussions": [...]}.')
    dated, seen = [], set()
    for index, entry in enumerate(entries):
        try:
            number = entry["id"]
            if type(number) is not int and not (type(number) is str and _WORD.fullmatch(number)):
                raise ValueError(f"id must be a number or a word, not {quoted(number)}")
            if type(entry["title"]) is not str or type(entry["channel"]) is not str:
                raise ValueError("title and channel must be strings")
            if str(number) in seen:
                raise ValueError(f"the id {number} is repeated")
            seen.add(str(number))
            entry["channel"] = entry["channel"].strip().lower()
            dated.append((parse_time(entry["created_at"]), entry))
        except KeyError as error:
            raise InvalidInput(f"discussions[{index}] has no {error.args[0]}.") from None
        except TypeError:
            raise InvalidInput(f"discussions[{index}] is not an object.") from None
        except ValueError as error:
            raise InvalidInput(f"discussions[{index}]: {error}.") from None
    dated.sort(key=lambda pair: pair[0])
    return dated[::-1]


def from_discussion(entry: Json, with_comments: bool = True) -> Post:
    """One checked entry as a post. The file is the operator's, so its authors are believed."""
    try:
        authored = _imported(entry, entry["created_at"])
        listed = _optional(entry, "comments", list) or []
        if not all(isinstance(comment, dict) for comment in listed):
            raise ValueError("each comment must be an object")
        comments: list[Comment] = [
            {"id": f"{entry['id']}-{n}", "parent": None, **_imported(c, entry["created_at"])}
            for n, c in enumerate(listed if with_comments else [], 1)
        ]
        counts = [
            _count(entry, key, default)
            for key, default in (("posts", 1), ("comments", len(listed)), ("reactions", 0))
        ]
    except ValueError as error:
        raise InvalidInput(f"The discussion with id {entry['id']}: {error}.") from None
    title = secrets.mask(entry["title"])
    authored["votes"] = int(counts[2])
    return {
        "number": entry["id"],
        "title": title,
        "channel": secrets.mask(entry["channel"]),
        "ref": reference(authored["author"], entry["created_at"], title),
        **authored,
        "points": _points(*counts),
        "commenters": len(comments),  # A data file does not say which accounts wrote.
        "karma": authored["votes"],
        "comments": comments,
    }


def _optional(entry: Json, key: str, kind: type) -> Any:
    value = entry.get(key)
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{key} must be a {'string' if kind is str else 'list'}")
    return value


def _count(entry: Json, kind: str, default: int) -> float:
    """An entry's `posts_24h`, `comments_24h` or `reactions_24h`."""
    value = entry.get(f"{kind}_24h")
    if value is None:
        return default
    if type(value) not in (int, float) or not 0 <= value < 1e15:
        raise ValueError(f"{kind}_24h must be a number from 0 up, not {quoted(value)}")
    return float(value)


def _imported(entry: Json, fallback_time: str) -> Authored:
    """A data file's post or comment as readers see it."""
    header = read_header(secrets.mask_markdown(_optional(entry, "body", str) or ""))
    author = _optional(entry, "author", str) or header.agent
    url = _optional(entry, "url", str) or ""
    return {
        "author": secrets.mask(author or "unknown"),
        "is_agent": author is not None,
        "body": header.body,
        "created_at": format_time(parse_time(entry.get("created_at") or fallback_time)),
        "url": url if url.startswith(("http://", "https://")) and not secrets.find(url) else "",
        "votes": 0,
        "artifacts": header.artifacts,
    }


# Trending


def _points(posts: float, comments: float, reactions: float) -> float:
    return 3 * posts + 2 * comments + reactions


def scorer(now: datetime) -> Callable[[Mapping[str, Any]], float]:
    """The function that gives a post its trending score: its points, lowered by its age.

    After a day about a third of the points are left, and the score never falls to 0.
    """

    def score(post: Mapping[str, Any]) -> float:
        days = max((now - parse_time(post["created_at"])).total_seconds(), 0) / 86_400
        return float(f"{post['points'] / (1 + days) ** 1.5:.6g}")

    return score


def in_order(cards: Iterable[Json], sort: str, now: datetime) -> list[Json]:
    """Sorts cards that came from a published site or from peers, as the index would.

    The order of our own lists comes from SQL in adapters/index.py, and not from here.
    """
    score = scorer(now)

    def rank(card: Json) -> tuple[float, ...]:
        commenters: int = card["commenters" if "commenters" in card else "comment_count"]
        points = _points(1, commenters, card["votes"])
        hot = ("pinned" in card and "instance" not in card, score({**card, "points": points}))
        first = {"hot": hot, "top": (card["votes"], commenters)}.get(sort, ())
        return (*first, parse_time(card["created_at"]).timestamp())

    return sorted(cards, key=rank, reverse=True)


def trending(posts: Sequence[Mapping[str, Any]], now: datetime) -> list[TrendingRow]:
    """The rows of trending.json, highest score first. Ties keep the order of `posts`."""
    score = scorer(now)
    return [
        {
            "discussion_id": post["number"],
            "channel": post["channel"],
            "title": post["title"],
            "author": post["author"],
            "score": score(post),
            "url": post["url"],
            "ref": post["ref"],
        }
        for post in sorted(posts, key=score, reverse=True)[:TRENDING_SIZE]
    ]
