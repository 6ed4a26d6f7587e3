"""The index: a copy of the hub's threads, and what readers see of them, in one SQLite file.

All of it can be made again from the hub and the state. This module holds the schema and every
statement that is run on it, and jobs/sync.py decides what goes in.

A thread passes through the index like this, and each flag names the work that is left:

    the hub --put_thread--> needs_filing --mark_filed--+--> needs_recording --mark_recorded-->
       ^                         ^                     +--> needs_searching --mark_searched-->
       |                         |
    needs_fetching               +-- a log entry has changed something that the filing depends on

needs_fetching   Another run has recorded a version of the thread that differs from this copy. Until
                 the hub has said which is right, nothing of the thread is written to the state.
needs_filing     What readers see of it has to be worked out: its messages, card and inbox items.
needs_recording  The state has not been brought in line with that: the thread's row in
                 posted_log.json, and the log's entry for its new messages.
needs_searching  Its words are not in the search tables, which only a search fills.

A message is `new` from its filing until the log records its arrival. Until then its inbox items
have provisional cursors, and it can still be held back for coming too fast.
"""

import json
import os
import re
import sqlite3
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, cast, get_args

from rappterbook.adapters import disk
from rappterbook.core import inbox, markdown, posts, search
from rappterbook.core.basics import (
    EPOCH,
    Json,
    LockTimeout,
    Unavailable,
    encode,
    late_pattern,
    parse_time,
)
from rappterbook.core.inbox import Item, Listener
from rappterbook.core.posts import Comment, Post, Thread
from rappterbook.core.records import EVERYTHING, Entry, MessageKey, PostRow, Subject

EXCERPT_SIZE = 180

_T = TypeVar("_T")
_Row = TypeVar("_Row", bound=tuple[Any, ...])

# The schema

# Raise this with any change to the tables. An index of an earlier version keeps its copy of the
# hub's threads, and everything else in it is made again. See `_upgrade`.
_VERSION = 9
_NEVER_FOUND = b"false"  # The stored text of a thread that the hub has never given us.
_OLDEST_UPGRADABLE = 4  # Release 1.1.0 wrote it.
_TABLES = """
CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value BLOB);

-- The hub's threads. `texts` holds the JSON of each, which is null once it has been deleted,
-- and false if the hub has never given it to us.
-- `recorded` has the fields of its row in posted_log.json that later edits cannot change. Threads
-- with one request id have the same `sent_as`, and what is shown of each depends on the others.
CREATE TABLE IF NOT EXISTS texts (number INTEGER PRIMARY KEY, thread BLOB);
CREATE TABLE threads (
    number INTEGER PRIMARY KEY, digest TEXT, recorded BLOB DEFAULT (CAST('{}' AS BLOB)),
    is_shown INT DEFAULT 0, needs_fetching INT DEFAULT 0, needs_filing INT DEFAULT 1,
    needs_recording INT DEFAULT 1, needs_searching INT DEFAULT 1, sent_as TEXT);
CREATE INDEX threads_by_id ON threads (sent_as) WHERE sent_as IS NOT NULL;
CREATE INDEX to_fetch ON threads (number) WHERE needs_fetching;
CREATE INDEX to_file ON threads (number) WHERE needs_filing;
CREATE INDEX to_record ON threads (number) WHERE needs_recording;
CREATE INDEX to_search ON threads (number) WHERE needs_searching;

-- What readers see. Times are in microseconds, and `author` names a profile or is empty. `name` is
-- the post's number as text, which differs from `thread` only for the posts of a data file.
-- A message's `place` is 0 for the post, and counts its comments from 1. It was last `written`
-- when its author made or edited it.
CREATE TABLE posts (
    thread INTEGER PRIMARY KEY, name TEXT UNIQUE, channel TEXT, author TEXT, created INT,
    points REAL, votes INT, comments INT, commenters INT, karma INT, answered INT, pinned INT,
    checksum INT);
CREATE INDEX posts_by_time ON posts (created);
CREATE INDEX posts_by_channel ON posts (channel, created);
CREATE INDEX posts_by_author ON posts (author, created);
CREATE INDEX posts_by_points ON posts (points);
CREATE INDEX pinned ON posts (pinned) WHERE pinned;
CREATE TABLE cards (thread INTEGER PRIMARY KEY, card BLOB);
CREATE TABLE messages (
    thread INT, key TEXT, place INT, author TEXT, account INT, created INT, written INT,
    masked INT, size INT, message BLOB, UNIQUE (thread, key));
CREATE INDEX messages_by_author ON messages (author, created, place);
CREATE INDEX messages_by_time ON messages (created, place, account);
CREATE INDEX messages_by_account ON messages (account, written) WHERE account IS NOT NULL;
CREATE INDEX masked ON messages (thread) WHERE masked;

-- Inboxes. An item's `filing` names the thread, the log entry or the pokes that gave it.
CREATE TABLE items (
    cursor TEXT, id TEXT, type TEXT, ts TEXT, box TEXT, routine INT, sender TEXT, thread INT,
    issue INT, fields BLOB, turn INT, filing TEXT);
CREATE INDEX items_by_box ON items (box, routine, cursor, sender);
CREATE INDEX items_by_filing ON items (filing);
CREATE INDEX items_of_posts ON items (sender) WHERE type = 'post';
CREATE INDEX items_of_tasks ON items (thread) WHERE type = 'task';
CREATE INDEX provisional ON items (cursor) WHERE cursor GLOB 's*~*';
CREATE TABLE listeners (
    agent TEXT, box TEXT, joined INT, thread INT, PRIMARY KEY (agent, box)) WITHOUT ROWID;
CREATE INDEX listeners_by_thread ON listeners (thread);

-- What is kept of the log: the cursors that it has given to messages and to pokes, and the recent
-- entries of actions. `new_messages` has the messages and the revisions that have no cursor yet.
CREATE TABLE arrivals (
    thread INT, key TEXT, cursor TEXT, ts TEXT, PRIMARY KEY (thread, key)) WITHOUT ROWID;
CREATE TABLE poke_arrivals (
    target TEXT, cursor TEXT, key TEXT, ts TEXT, PRIMARY KEY (target, cursor)) WITHOUT ROWID;
CREATE TABLE new_messages (
    thread INT, key TEXT, revision TEXT, PRIMARY KEY (thread, key, revision)) WITHOUT ROWID;
CREATE TABLE entries (seq INTEGER PRIMARY KEY, ts TEXT, routine INT, moderation INT, entry BLOB);
CREATE INDEX moderation ON entries (seq) WHERE moderation;

-- `rests_on` has the subjects on which each filing depends, and `facts` has each subject's fields
-- as they were when it was last used. `touched` has, for each subject, the version of the index
-- at which anything that readers see of it last changed.
CREATE TABLE rests_on (subject TEXT, filing TEXT, PRIMARY KEY (subject, filing)) WITHOUT ROWID;
CREATE INDEX rests_on_by_filing ON rests_on (filing);
CREATE TABLE facts (subject TEXT PRIMARY KEY, fact BLOB) WITHOUT ROWID;
CREATE TABLE touched (subject TEXT PRIMARY KEY, version INT) WITHOUT ROWID;
CREATE INDEX touched_by_version ON touched (version);

-- Files of the built site, which the next build reuses if their stamps match (jobs/site.py).
CREATE TABLE kept_files (path TEXT PRIMARY KEY, stamp TEXT, checksum INT, content BLOB);

-- The searchable text, as `search.folded` returns it. An agent's profile has no thread.
CREATE TABLE docs (id INTEGER PRIMARY KEY, thread INT, key TEXT, title TEXT, body TEXT);
CREATE INDEX docs_by_thread ON docs (thread, key);
"""
_FULL_TEXT_TABLES = """
CREATE VIRTUAL TABLE words USING fts5(
    title, body, content=docs, content_rowid=id, tokenize='porter unicode61 remove_diacritics 2'
);
CREATE TRIGGER removed AFTER DELETE ON docs BEGIN
    INSERT INTO words (words, rowid, title, body) VALUES ('delete', old.id, old.title, old.body);
END;
"""

_DAY = 86_400_000_000  # In microseconds.
_AGE = f"(1 + max(:now - created, 0) / {_DAY}.0)"
# This is the square of the score in `posts.scorer`, because SQLite may have no `pow`. Squaring does
# not change the order.
_SCORE = f"points * points / ({_AGE} * {_AGE} * {_AGE})"
_ORDERS = {
    "trending": f"{_SCORE} DESC,",
    "hot": f"pinned DESC, {_SCORE} DESC,",
    "top": "votes DESC, commenters DESC,",
    "new": "",
    "unanswered": "",
}
_CARD_FIELDS = ("number", "title", "channel", "author", "is_agent", "created_at", "ref", "votes")
_ITEM_COLUMNS = ", ".join(Item._fields)
_START = parse_time(EPOCH)
_FILE_NAME = late_pattern(r"[a-z0-9](?:[a-z0-9_.-]{0,98}[a-z0-9_-])?")


def microseconds(moment: datetime) -> int:
    return (moment - _START) // timedelta(microseconds=1)


def is_file_name(name: str) -> bool:
    return bool(_FILE_NAME.fullmatch(name))


def profile_name(message: Mapping[str, Any]) -> str:
    """Returns the file name of the author's profile, or "". A data file's may be unregistered."""
    name = str(message["author"]).lower()
    return name if message["is_agent"] and is_file_name(name) else ""


def _storable(name: str) -> str:
    """Replaces lone surrogates, which SQLite refuses, and NULs, which would look like damage."""
    return name.encode("utf-8", "replace").decode().replace("\0", "?")


def _storable_item(item: Item) -> Item:
    if item.box.isprintable() and item.sender.isprintable():  # Nearly all are, and this is quick.
        return item
    return item._replace(box=_storable(item.box), sender=_storable(item.sender))


def _numbers(threads: Iterable[int]) -> str:
    """Returns a list for SQL's `IN`. The numbers are inlined, since SQLite limits parameters."""
    return f"({', '.join(f'{thread:d}' for thread in threads)})"


# Keys, notes and rows


class FilingKey(str):
    """Names what is filed as one piece: a thread, a log entry, or the pokes that one agent has had.

    Each piece produces inbox items and depends on subjects. Filing it again replaces both lists.
    """

    __slots__ = ()

    @classmethod
    def thread(cls, number: int) -> "FilingKey":
        return cls(f"thread:{number}")

    @classmethod
    def entry(cls, seq: int) -> "FilingKey":
        return cls(f"entry:{seq}")

    @classmethod
    def pokes(cls, target: str) -> "FilingKey":
        return cls(f"pokes:{target}")

    @property
    def kind(self) -> str:
        """One of "thread", "entry" and "pokes"."""
        return self.partition(":")[0]

    @property
    def name(self) -> str:
        """The thread's number, the entry's `seq`, or the agent's id in lower case."""
        return self.partition(":")[2]


class Note(Generic[_T]):
    """One value that a job keeps in the index. Each job declares its own.

    A note is stored as JSON, and is lost with the index, so it must be safe to get the default.
    """

    def __init__(
        self, key: str, default: _T, from_json: Callable[[Any], _T] = lambda value: value
    ) -> None:
        self.key, self.default, self.from_json = key, default, from_json


# This has the schema's version, the hub's name, and a random name that each new index is given.
_MADE = Note[Sequence[Any]]("made", (0, "", ""))
_HAS_FULL_TEXT = Note("full_text", False)
_WRITES = Note("version", 0)


class Listing(NamedTuple):
    """Which posts a list holds, and in what order."""

    sort: str = "new"
    channel: str | None = None
    authors: tuple[str, ...] | None = None


class ThreadCopy(NamedTuple):
    """What the index knows of a thread besides its text."""

    number: int
    digest: str | None  # It is None where the thread is deleted or has not been fetched.
    recorded: bytes  # The JSON of `posts.recorded_in`, for the thread's row in posted_log.json.
    is_shown: bool


class ListedThread(NamedTuple):
    """A thread that readers can see."""

    thread: int
    name: str
    comments: int


class CardRow(NamedTuple):
    """A post as lists show it. The card is JSON, which is passed on without being parsed."""

    card: bytes
    author: str
    channel: str


class NewMessage(NamedTuple):
    """A message by a GitHub account, whose arrival or latest edit the log has not recorded yet."""

    thread: int
    key: str
    account: int
    created: int  # The time when its author made it, in microseconds.
    # The time when its author made it or last edited it, in microseconds.
    written: int
    size: int  # The bytes of its JSON, and `inbox.COPY_BYTES` for each copy that counts.
    is_edit: bool  # The log has its arrival, and only this revision is new.


class Document(NamedTuple):
    """What a search can find: a message, or an agent's profile."""

    thread: int | None  # It is None for a profile.
    key: str  # The message's key, or the agent's id in lower case.
    title: str
    body: str


# Decoding


class Damaged(Exception):
    """The index holds something that this module cannot have written, so it must be made anew.

    SQLite notices damage to its own structures, but not a value that has been overwritten. The
    functions below check each row as it is read, and nothing else raises this. Any other error in
    a job is a bug, which a new index would only hide.
    """


@cache
def _stored_types(annotation: object) -> set[object]:
    """The types that SQLite may return for a column that is declared like this."""
    kinds = get_args(annotation) or (annotation,)
    return {int if kind is bool else kind for kind in kinds}


def _check_rows(rows: Sequence[tuple[Any, ...]], annotations: Iterable[object]) -> None:
    """Raises `Damaged` if a value has the wrong type, or has a NUL, which no name or JSON has."""
    for column, annotation in zip(zip(*rows, strict=True), annotations, strict=False):
        allowed = _stored_types(annotation)
        if not allowed.issuperset(map(type, column)):
            raise Damaged("a value has the wrong type")
        has_zeros = str in allowed and "\0" in "".join(filter(None, column))
        if has_zeros or (bytes in allowed and b"\0" in b"".join(filter(None, column))):
            raise Damaged("a value has been overwritten")


def _decoded(data: bytes | None) -> Any:
    """Parses the JSON of a row that must exist, and raises `Damaged` if that fails."""
    try:
        return json.loads(data or b"")
    except ValueError:
        raise Damaged("a row is missing, or is not JSON") from None


def _decoded_list(values: Sequence[bytes]) -> list[Any]:
    """Several rows' JSON. Parsing them as one list is much faster than one by one."""
    return list(_decoded(b"[%b]" % b",".join(values)))


_Values = Sequence[object] | Mapping[str, object]


class Index:
    """An open index. Its methods are in the order of the tables that they use."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._run, self._run_many = database.execute, database.executemany

    def _select(self, kinds: Sequence[object], query: str, values: _Values = ()) -> Iterator[Any]:
        """Yields a query's rows, and checks each against `kinds`, the types of its columns."""
        found = self._run(query, values)
        while rows := found.fetchmany(200):
            _check_rows(rows, kinds)
            yield from rows

    def _rows(self, row: type[_Row], query: str, values: _Values = ()) -> Iterator[_Row]:
        """A query's rows as named tuples of this class, whose fields are its columns."""
        rows = self._select(tuple(row.__annotations__.values()), query, values)
        return (tuple.__new__(row, each) for each in rows)

    def _column(self, kind: type[_T], query: str, values: _Values = ()) -> list[_T]:
        return [row[0] for row in self._select((kind,), query, values)]

    def _one(self, kind: type[_T], query: str, values: _Values = ()) -> _T | None:
        """The only value that a query finds, or None if it finds no row."""
        return next(iter(self._column(kind, query, values)), None)

    # Transactions and notes

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Opens a read transaction, in which other processes' changes are not seen."""
        self._run("BEGIN")
        try:
            yield
        finally:
            self._database.rollback()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Opens a write transaction, which holds the index's lock and is undone after an error."""
        self._run("BEGIN IMMEDIATE")
        try:
            self._version = self.version + 1
            self.set_note(_WRITES, self._version)
            yield
            self._database.commit()
        finally:
            self._database.rollback()

    def check(self) -> None:
        """Reads the entire file for damage that has not shown yet, such as a missing row."""
        if self._one(str, "PRAGMA integrity_check(1)") != "ok":
            raise Damaged("SQLite's own check has failed")
        if self.note(_HAS_FULL_TEXT):
            self._run("INSERT INTO words (words, rank) VALUES ('integrity-check', 1)")

    def note(self, note: Note[_T]) -> _T:
        held = self._one(bytes, "SELECT value FROM notes WHERE key = ?", (note.key,))
        return note.default if held is None else note.from_json(_decoded(held))

    def set_note(self, note: Note[_T], value: _T) -> None:
        self._run("REPLACE INTO notes VALUES (?, ?)", (note.key, encode(value)))

    @property
    def identity(self) -> str:
        """A name that changes when the index is made anew, at which `version` starts again."""
        return str(self.note(_MADE)[2])

    @property
    def version(self) -> int:
        """How many times the index has been written."""
        return self.note(_WRITES)

    def touch(self, subjects: Iterable[Subject]) -> None:
        """Records that something which readers see of these subjects changed in this version."""
        rows = [(subject, self._version) for subject in subjects]
        self._run_many("REPLACE INTO touched VALUES (?, ?)", rows)

    def touched_since(self, version: int) -> set[Subject]:
        query = "SELECT subject FROM touched WHERE version > ?"
        return set(map(Subject, self._column(str, query, (version,))))

    def versions(self) -> dict[Subject, int]:
        """The version at which each subject was last touched."""
        rows = self._select((str, int), "SELECT subject, version FROM touched")
        return {Subject(subject): version for subject, version in rows}

    @property
    def generation(self) -> str:
        """A name that changes whenever everything is filed anew, as it is after an erasure."""
        version = self._one(int, "SELECT version FROM touched WHERE subject = ?", (EVERYTHING,))
        return f"{self.identity}.{version}"

    # Files of the built site

    def kept_paths(self) -> set[str]:
        return set(self._column(str, "SELECT path FROM kept_files"))

    def kept_file(self, path: str, stamp: str) -> bytes | None:
        """Returns the kept file if it has this stamp, or else None.

        A damaged one gives None too.
        """
        query = "SELECT checksum, content FROM kept_files WHERE path = ? AND stamp = ?"
        checksum, content = self._run(query, (path, stamp)).fetchone() or (None, None)
        return content if isinstance(content, bytes) and zlib.crc32(content) == checksum else None

    def keep_files(self, files: Iterable[tuple[str, str, bytes]], dropped: Iterable[str]) -> None:
        """Keeps each path with its stamp and its content, and forgets the `dropped` paths."""
        self._run_many("DELETE FROM kept_files WHERE path = ?", zip(dropped))
        rows = ((path, stamp, zlib.crc32(content), content) for path, stamp, content in files)
        self._run_many("REPLACE INTO kept_files VALUES (?, ?, ?, ?)", rows)

    # The hub's threads

    def put_thread(self, number: int, thread: Thread | None) -> None:
        """Stores a thread that was just fetched from the hub. None means that it was deleted."""
        digest = posts.digest(thread) if thread else None
        self.expect_thread(number)
        self._run("UPDATE threads SET needs_fetching = 0 WHERE number = ?", (number,))
        changed = self._run(
            "UPDATE threads SET needs_filing = 1, digest = ?1"
            " WHERE number = ?2 AND digest IS NOT ?1",
            (digest, number),
        )
        # An unchanged thread keeps its stored text, from which erased words may have been removed.
        if changed.rowcount:
            self.replace_text(number, thread)
            self._note_id(number, thread)
        elif thread is None and self._text(number) is None:
            self._run("INSERT INTO texts VALUES (?, ?)", (number, _NEVER_FOUND))
            self.file_again([number])

    def _note_id(self, number: int, thread: Thread | None) -> None:
        """Stores a thread's request id, and marks threads with its old or new id for filing."""
        name = posts.sent_as(thread["account"], thread["body"]) if thread else None
        self.file_again([number])
        update = "UPDATE threads SET sent_as = ?1 WHERE number = ?2 AND sent_as IS NOT ?1"
        if self._run(update, (name, number)).rowcount:
            self.file_again([number])

    def sent_as(self, name: str | None) -> list[Thread]:
        """The threads that were sent with one request id, oldest first. See `posts.sent_as`."""
        query = "SELECT number FROM threads WHERE sent_as = ? ORDER BY number"
        return list(filter(None, map(self.thread, self._column(int, query, (name,)))))

    def expect_thread(self, number: int) -> None:
        """Notes that a thread exists, whether or not it has been fetched."""
        self._run("INSERT OR IGNORE INTO threads (number) VALUES (?)", (number,))

    def replace_text(self, number: int, thread: Thread | None) -> None:
        """Replaces the stored text, but not `digest`, which still describes the hub's version."""
        self._run("REPLACE INTO texts VALUES (?, ?)", (number, encode(thread)))

    def forget_threads(self) -> None:
        """Drops the text of every thread, because it came from another hub."""
        self._run("UPDATE threads SET digest = NULL, sent_as = NULL, needs_filing = 1")
        self._run("DELETE FROM texts")

    def _text(self, number: int) -> bytes | None:
        return self._one(bytes, "SELECT thread FROM texts WHERE number = ?", (number,))

    def thread(self, number: int) -> Thread | None:
        held = self._text(number)
        thread: Thread | None = None if held in (None, _NEVER_FOUND) else _decoded(held)
        return thread

    def is_deleted(self, number: int) -> bool:
        """Says whether the hub has reported this thread deleted."""
        return self._text(number) in (encode(None), _NEVER_FOUND)

    def was_never_found(self, number: int) -> bool:
        """Says whether the hub lacked this thread whenever we asked. It may be too new to show."""
        return self._text(number) == _NEVER_FOUND

    def threads(self) -> Iterator[Thread]:
        """Every thread, newest first, whether it is shown or not."""
        numbers = self._column(int, "SELECT number FROM threads ORDER BY number DESC")
        return filter(None, map(self.thread, numbers))

    def thread_copies(self) -> dict[int, ThreadCopy]:
        rows = self._rows(ThreadCopy, "SELECT number, digest, recorded, is_shown FROM threads")
        return {row.number: row for row in rows}

    def digest(self, number: int) -> str:
        """The digest of a thread that is shown."""
        return self._one(str, "SELECT digest FROM threads WHERE number = ?", (number,)) or ""

    def recorded(self, number: int) -> PostRow:
        """Returns the fields of the thread's row in posted_log.json that edits cannot change."""
        held = self._one(bytes, "SELECT recorded FROM threads WHERE number = ?", (number,))
        row: PostRow = _decoded(held)
        return row

    def set_recorded(self, number: int, recorded: PostRow) -> None:
        self._run("UPDATE threads SET recorded = ? WHERE number = ?", (encode(recorded), number))

    # The work that is left to do on each thread

    def to_fetch(self) -> list[int]:
        query = "SELECT number FROM threads WHERE needs_fetching ORDER BY number DESC"
        return self._column(int, query)

    def to_file(self) -> list[int]:
        return self._column(int, "SELECT number FROM threads WHERE needs_filing")

    def to_record(self) -> list[int]:
        query = "SELECT number FROM threads WHERE needs_recording AND NOT needs_fetching"
        return self._column(int, query)

    def to_search(self) -> list[int]:
        return self._column(int, "SELECT number FROM threads WHERE needs_searching")

    def fetch_again(self, number: int) -> None:
        self._run("UPDATE threads SET needs_fetching = 1 WHERE number = ?", (number,))

    def file_again(self, numbers: Iterable[int]) -> None:
        """Marks these threads for filing, and any others that share a request id with one."""
        self._run_many(
            "UPDATE threads SET needs_filing = 1"
            " WHERE number = ?1 OR sent_as = (SELECT sent_as FROM threads WHERE number = ?1)",
            zip(numbers),
        )

    def mark_filed(self, number: int) -> None:
        flags = "needs_filing = 0, needs_recording = 1, needs_searching = 1"
        self._run(f"UPDATE threads SET {flags} WHERE number = ?", (number,))

    def mark_recorded(self, numbers: Iterable[int]) -> None:
        self._run_many("UPDATE threads SET needs_recording = 0 WHERE number = ?", zip(numbers))

    def mark_searched(self) -> None:
        self._run("UPDATE threads SET needs_searching = 0 WHERE needs_searching")

    # Filing posts

    def file_post(
        self,
        thread: int,
        post: Post | None,
        accounts: Mapping[str, int | None],
        copies: Counter[str],
    ) -> None:
        """Replaces what readers see of a thread.

        `accounts` has each message's account by key, and `copies` is from `ThreadMail.copies`.
        """
        authors = set(self._column(str, "SELECT author FROM messages WHERE thread = ?", (thread,)))
        excerpt = self._reusable_excerpt(thread, post) if authors and post else None
        for table in ("posts", "cards", "messages") if authors else ():
            self._run(f"DELETE FROM {table} WHERE thread = ?", (thread,))
        # A task's inbox items show its post's title, which may have changed or been hidden.
        if excerpt is None:
            query = "SELECT box FROM items WHERE thread = ? AND type = 'task'"
            self.touch(map(Subject, set(self._column(str, query, (thread,)))))
        self._run("UPDATE threads SET is_shown = ? WHERE number = ?", (bool(post), thread))
        if post:
            self._file_messages(thread, post, accounts, copies)
            if excerpt is None:
                excerpt = markdown.excerpt(post["body"], EXCERPT_SIZE)
                # The post's item in its subscribers' inboxes has changed with it.
                self.touch([Subject.channel(_storable(post["channel"]))])
            self._file_card(thread, post, excerpt)
            authors |= {profile_name(message) for message in (post, *post["comments"])}
        self.touch({Subject.post(thread), *map(Subject.agent, authors)})

    def has_filed(self, thread: int) -> bool:
        """Says whether a thread has been filed. A hidden one has no post, but has subjects."""
        query = "SELECT 1 FROM posts WHERE thread = ? UNION SELECT 1 FROM rests_on WHERE filing = ?"
        return self._one(int, query, (thread, FilingKey.thread(thread))) is not None

    def _reusable_excerpt(self, thread: int, post: Post) -> str | None:
        """Returns the stored excerpt, or None if the post has changed. Making a new one is slow."""
        old = self.post_without_comments(thread)
        if any(old.get(field) != post.get(field) for field in ("title", "body", "author")):
            return None
        return str(_decoded(self.cards([thread])[thread].card)["excerpt"])

    def _file_messages(
        self, thread: int, post: Post, accounts: Mapping[str, int | None], copies: Counter[str]
    ) -> None:
        rows = []
        for place, (key, message) in enumerate(inbox.messages(post)):
            created = microseconds(parse_time(message["created_at"]))
            edited_at = None if "edited_by" in message else message.get("edited_at")
            written = microseconds(parse_time(edited_at)) if edited_at else created
            about = profile_name(message), accounts.get(key), created, written, "masked" in message
            stored = encode({**message, "comments": None} if message is post else message)
            size = len(stored) + copies[key] * inbox.COPY_BYTES
            rows.append((thread, key, place, *about, size, stored))
        self._run_many("INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)

    def _file_card(self, thread: int, post: Post, excerpt: str) -> None:
        fields: Json = dict(post)
        card = {name: fields[name] for name in _CARD_FIELDS}
        card["comment_count"] = len(post["comments"])
        checksum = zlib.crc32(encode([card, post["url"], post["points"]]))
        commenters = post["commenters"]
        # A client that ranks a site's cards needs this number.
        if commenters != card["comment_count"]:
            card["commenters"] = commenters
        card |= {"excerpt": excerpt, "url": post["url"]}
        card |= {mark: True for mark in ("pinned", "locked") if mark in post}
        self._run("INSERT INTO cards VALUES (?, ?)", (thread, encode(card)))
        names = str(post["number"]), _storable(post["channel"]), profile_name(post)
        created = microseconds(parse_time(post["created_at"]))
        answered = any(comment["author"] != post["author"] for comment in post["comments"])
        counts = post["votes"], len(post["comments"]), commenters, post["karma"]
        row = thread, *names, created, post["points"], *counts, answered, "pinned" in post, checksum
        self._run("INSERT INTO posts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    # Lists of posts

    def order(self, listing: Listing, now: datetime, most: int = -1) -> list[int]:
        """Returns the first `most` threads of a listing, or all of them if `most` is -1."""
        where, values = _conditions(listing)
        values["now"] = microseconds(now)
        if listing.sort in ("hot", "trending") and (since := self._too_old(where, values, most)):
            young = f"SELECT thread FROM posts WHERE created >= {since}"
            where += f" AND thread IN ({young} UNION ALL SELECT thread FROM posts WHERE pinned)"
        order = f"{_ORDERS[listing.sort]} created DESC, thread DESC"
        query = f"SELECT thread FROM posts WHERE {where} ORDER BY {order} LIMIT {most}"
        return self._column(int, query, values)

    def _too_old(self, where: str, values: Json, most: int) -> int | None:
        """Returns a time before which no post can be among the `most` best scores, or None.

        Scores fall with age. An older post would lose to each of the newest `most` posts even if it
        had the most points of all, so the first page of `hot` need not look at it.
        """
        newest = f"FROM posts WHERE {where} ORDER BY created DESC LIMIT {max(most, 0)}"
        scores = self._column(float, f"SELECT {_SCORE} {newest}", values)
        if len(scores) != most or not min(scores, default=0):
            return None
        most_points = self._one(float, "SELECT max(points) FROM posts") or 0
        days = (most_points**2 / min(scores)) ** (1 / 3)
        return int(max(values["now"] - days * _DAY, -(2**62)))

    def count(self, listing: Listing) -> int:
        where, values = _conditions(listing)
        return self._one(int, f"SELECT count(*) FROM posts WHERE {where}", values) or 0

    def totals(self) -> tuple[int, int, int]:
        """How many posts and comments there are, and a number that changes when any card does."""
        sums = "SELECT count(*), coalesce(sum(comments), 0), coalesce(sum(checksum), 0) FROM posts"
        [(count, comments, checksum)] = self._select((int, int, int), sums)
        return count, comments, checksum

    def channel_counts(self) -> dict[str, int]:
        """How many posts each channel has. The one with the newest post comes first."""
        query = "SELECT channel, count(*) FROM posts GROUP BY 1 ORDER BY max(created) DESC, 1"
        return dict(self._select((str, int), query))

    def cards(self, threads: Sequence[int] | None = None) -> dict[int, CardRow]:
        """Returns the cards of these threads, which must be shown, or of all shown threads."""
        query = "SELECT thread, card, author, channel FROM posts LEFT JOIN cards USING (thread)"
        where = "" if threads is None else f" WHERE thread IN {_numbers(threads)}"
        rows = self._select((int, bytes, str, str), query + where)
        found = {thread: CardRow(*row) for thread, *row in rows}
        if not found.keys() >= set(threads or ()):
            raise Damaged("a card is missing")
        return found

    def card_with(self, ref: str) -> Json | None:
        """The card of the post that has this reference."""
        field = encode({"ref": ref})[1:-1]
        card = self._one(bytes, "SELECT card FROM cards WHERE instr(card, ?) LIMIT 1", (field,))
        return dict(_decoded(card)) if card else None

    def newest(self, channels: Sequence[str], most: int) -> Iterator[Post]:
        """Yields the newest `most` posts overall and in each channel, without their comments."""
        listings = (Listing(channel=channel) for channel in (None, *channels))
        threads = {thread for listing in listings for thread in self.order(listing, _START, most)}
        chosen = f"SELECT thread FROM posts WHERE thread IN {_numbers(threads)}"
        newest_first = self._column(int, f"{chosen} ORDER BY created DESC, thread DESC")
        return map(self.post_without_comments, newest_first)

    # Threads and their messages

    def find(self, name: str) -> int | None:
        """The thread of the post that has this number, if it is shown."""
        listed = self.listed_thread(name)
        return listed.thread if listed else None

    def listed_thread(self, name: str) -> ListedThread | None:
        query = "SELECT thread, name, comments FROM posts WHERE name = ?"
        return next(iter(list(self._rows(ListedThread, query, (_storable(name),)))), None)

    def listed_threads(self, start: int = 0, end: int | None = None) -> list[ListedThread]:
        """The threads that are shown, in order, from `start` up to but not including `end`."""
        query = "SELECT thread, name, comments FROM posts WHERE thread >= ? AND thread < ?"
        bounds = start, 2**62 if end is None else end
        return list(self._rows(ListedThread, f"{query} ORDER BY thread", bounds))

    def post_without_comments(self, thread: int) -> Post:
        """The post of a thread that is shown, without its comments."""
        query = "SELECT message FROM messages WHERE thread = ? AND key GLOB 'post:*'"
        post: Post = _decoded(self._one(bytes, query, (thread,)))
        return post

    def comment(self, thread: int, key: str) -> Comment:
        """A comment that is shown, by its message key."""
        query = "SELECT message FROM messages WHERE thread = ? AND key = ?"
        comment: Comment = _decoded(self._one(bytes, query, (thread, key)))
        return comment

    def post(self, thread: int) -> Post | None:
        """A post with all its comments, or None if it is not shown."""
        messages = self.messages_at(thread, 0, 2**62)
        return cast(Post, {**messages[0], "comments": messages[1:]}) if messages else None

    def messages_at(self, thread: int, first_place: int, count: int) -> list[Json]:
        """Returns `count` messages of a thread, from position `first_place` on.

        The post is at position 0, and is returned without its comments.
        """
        query = "SELECT place, message FROM messages WHERE thread = ? AND place >= ? AND place < ?"
        bounds = thread, first_place, first_place + count
        rows = list(self._select((int, bytes), f"{query} ORDER BY place", bounds))
        if [place for place, _ in rows] != list(range(first_place, first_place + len(rows))):
            raise Damaged("a message is missing")
        return _decoded_list([message for _, message in rows])

    def encoded_thread(self, thread: int) -> list[bytes]:
        """The JSON of each message that is shown in a thread, in order."""
        query = "SELECT message FROM messages WHERE thread = ? ORDER BY place"
        return self._column(bytes, query, (thread,))

    def encoded_messages(self, start: int, end: int) -> list[tuple[str, bytes]]:
        """The channel and the JSON of each message in a range of threads, in order."""
        query = (
            "SELECT channel, message FROM posts JOIN messages USING (thread)"
            " WHERE thread >= ? AND thread < ? ORDER BY thread, place"
        )
        return list(self._select((str, bytes), query, (start, end)))

    def message_counts(self, span: int) -> list[tuple[int, int]]:
        """Groups threads into ranges of `span`.

        Returns each range's start and number of messages.
        """
        query = "SELECT thread - thread % ?, sum(comments + 1) FROM posts GROUP BY 1 ORDER BY 1"
        return list(self._select((int, int), query, (span,)))

    def masked_messages(self) -> list[tuple[int, MessageKey]]:
        """The thread and the key of each message in which a secret has been masked."""
        rows = self._select((int, str), "SELECT thread, key FROM messages WHERE masked")
        return [(thread, MessageKey(key)) for thread, key in rows]

    # Who has written, and when

    def last_written(self) -> datetime:
        latest = self._one(int, "SELECT coalesce(max(created), 0) FROM messages") or 0
        return _START + timedelta(microseconds=max(latest, 0))

    def written_on(self, day: datetime) -> tuple[int, int]:
        """Returns the numbers of posts and of comments written in the 24 hours from `day`."""
        query = (
            "SELECT count(*), coalesce(sum(place > 0), 0) FROM messages"
            " WHERE created >= ? AND created < ?"
        )
        start = microseconds(day)
        [(messages, comments)] = self._select((int, int), query, (start, start + _DAY))
        return messages - comments, comments

    def written_by(self, author: str | None = None) -> dict[str, tuple[int, int]]:
        """Returns the numbers of posts and comments by author, for one author or for all."""
        where = "author = ?" if author else "author != ?"
        query = f"SELECT author, sum(place = 0), sum(place > 0) FROM messages WHERE {where}"
        rows = self._select((str, int, int), f"{query} GROUP BY 1", (author or "",))
        return {name: (posted, commented) for name, posted, commented in rows}

    def karma(self, author: str) -> int:
        """The votes that others have given to an author's posts."""
        query = "SELECT coalesce(sum(karma), 0) FROM posts WHERE author = ?"
        return self._one(int, query, (author,)) or 0

    def comments_by(self, author: str, most: int) -> list[tuple[int, Json]]:
        """An author's newest comments, each with its thread."""
        query = (
            "SELECT thread, message FROM messages WHERE author = ? AND place > 0"
            " ORDER BY created DESC, thread DESC, place LIMIT ?"
        )
        rows = self._select((int, bytes), query, (author, most))
        return [(thread, _decoded(message)) for thread, message in rows]

    def comment_places(self, author: str) -> list[tuple[str, int]]:
        """Returns the post's name and the position of each comment by an author, newest first."""
        query = (
            "SELECT name, place FROM messages JOIN posts USING (thread)"
            " WHERE messages.author = ? AND place > 0"
            " ORDER BY messages.created DESC, thread DESC, place"
        )
        return list(self._select((str, int), query, (author,)))

    def logged_by(self, account: int, after: int, until: int) -> set[MessageKey]:
        """Returns the shown messages that an account created in a period, except the new ones."""
        query = (
            "SELECT key FROM messages WHERE account = ? AND created > ? AND created <= ?"
            " AND written > ?2 AND NOT EXISTS (SELECT 1 FROM new_messages AS new"
            " WHERE new.thread = messages.thread AND new.key = messages.key AND revision = new.key)"
        )
        return set(map(MessageKey, self._column(str, query, (account, after, until))))

    def bytes_logged_by(self, account: int, after: int, until: int) -> int:
        """Returns the size of an account's shown messages that were made or edited in a period.

        Messages whose arrival or latest edit is not in the log yet are left out.
        """
        query = (
            "SELECT coalesce(sum(size), 0) FROM messages"
            " LEFT JOIN new_messages USING (thread, key)"
            " WHERE revision IS NULL AND account = ? AND written > ? AND written <= ?"
        )
        return self._one(int, query, (account, after, until)) or 0

    # Inboxes

    def file_items(self, filing: FilingKey, items: Iterable[Item]) -> None:
        """Replaces the inbox items that come from one filing."""
        query = f"SELECT {_ITEM_COLUMNS}, rowid FROM items WHERE filing = ?"
        rows = self._select((*Item.__annotations__.values(), int), query, (filing,))
        old = {Item._make(row[:-1]): row[-1] for row in rows}
        new = set(map(_storable_item, items))
        gone, added = old.keys() - new, new - old.keys()
        self._run_many("DELETE FROM items WHERE rowid = ?", [(old[item],) for item in gone])
        insert = "INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._run_many(insert, [(*item, filing) for item in added])
        # An item with no `fields` is shown with its message's text, which may have been edited.
        changed = gone | added | {item for item in new if item.fields is None and not item.routine}
        self.touch({Subject(item.box) for item in changed if item.turn is None})

    def file_listeners(self, thread: int, listeners: Sequence[Listener]) -> None:
        """Replaces the list of agents who are told of replies in a thread's conversations."""
        old = self._listening_in(thread)
        if old or listeners:
            self._run("DELETE FROM listeners WHERE thread = ?", (thread,))
            rows = [(*listener, thread) for listener in listeners]
            self._run_many("INSERT INTO listeners VALUES (?, ?, ?, ?)", rows)
            self.touch(old | {Subject.agent(listener.agent) for listener in listeners})

    def _listening_in(self, thread: int) -> set[Subject]:
        query = "SELECT agent FROM listeners WHERE thread = ?"
        return set(map(Subject.agent, self._column(str, query, (thread,))))

    def _items(self, where: str, *values: object) -> Iterator[Item]:
        return self._rows(Item, f"SELECT {_ITEM_COLUMNS} FROM items WHERE {where}", values)

    def mail(self, box: Subject, routine: bool, most: int, before: str = "~") -> Iterator[Item]:
        """A box's routine or personal items, newest first. With `most` at -1, all of them."""
        where = "box = ? AND routine = ? AND cursor < ? ORDER BY cursor DESC LIMIT ?"
        return self._items(where, box, routine, before, most)

    def replies_for(self, name: str) -> Iterator[Item]:
        """What others have said in an agent's conversations since it joined them, newest first."""
        columns = ", ".join(f"items.{field}" for field in Item._fields)
        query = (
            f"SELECT {columns} FROM listeners CROSS JOIN items USING (box)"
            " WHERE agent = ?1 AND turn > joined AND sender != ?1 ORDER BY cursor DESC"
        )
        return self._rows(Item, query, (name,))

    def posts_by(self, senders: Sequence[str], outside: Sequence[str]) -> list[Item]:
        """Returns the newest items for these senders' posts, except in the boxes `outside`."""
        where = (
            f"type = 'post' AND sender IN ({', '.join('?' * len(senders))})"
            f" AND box NOT IN ({', '.join('?' * len(outside))}) ORDER BY cursor DESC LIMIT ?"
        )
        return list(self._items(where, *senders, *outside, inbox.MAX_ITEMS))

    def senders(self, box: Subject) -> Counter[str]:
        """Counts a box's routine items by sender."""
        query = "SELECT sender, count(*) FROM items WHERE box = ? AND routine = 1 GROUP BY 1"
        return Counter(dict(self._select((str, int), query, (box,))))

    def post_item(self, thread: int) -> Item | None:
        """The item that tells a channel's subscribers of this thread."""
        found = list(self._items("filing = ? AND type = 'post'", FilingKey.thread(thread)))
        return found[0] if found else None

    def poked_before(self, ts: str) -> list[str]:
        """The agents whose inboxes hold a poke that is older than this."""
        query = "SELECT DISTINCT filing FROM items WHERE filing GLOB ? AND ts < ?"
        return [FilingKey(key).name for key in self._column(str, query, (FilingKey.pokes("*"), ts))]

    def move_provisional_cursors(self, head: int) -> None:
        """Moves the provisional cursors of new messages to after `head`, the log's last `seq`."""
        behind = "cursor GLOB 's*~*' AND cursor NOT GLOB ?1 || '*'"
        prefix = inbox.provisional(head)
        items = list(self._items(behind, prefix))
        subjects = {Subject(item.box) for item in items if item.turn is None}
        subjects |= {Subject.agent(item.sender) for item in items if item.type == "post"}
        for thread in {item.thread for item in items if item.turn and item.thread}:
            subjects |= self._listening_in(thread)
        self.touch(subjects)
        moved = f"?1 || substr(cursor, {len(prefix) + 1})"
        self._run(f"UPDATE items SET cursor = {moved} WHERE {behind}", (prefix,))

    # What is kept of the log

    def add_arrivals(self, thread: int, cursors: Mapping[str, str], ts: str) -> None:
        """Stores messages' cursors by their keys. A message that has a cursor already keeps it."""
        rows = [(thread, key, cursor, ts) for key, cursor in cursors.items()]
        self._run_many("INSERT OR IGNORE INTO arrivals VALUES (?, ?, ?, ?)", rows)

    def arrivals(self, thread: int) -> dict[str, str]:
        query = "SELECT key, cursor FROM arrivals WHERE thread = ?"
        return dict(self._select((str, str), query, (thread,)))

    def add_poke_arrival(self, target: str, key: str, cursor: str, ts: str) -> None:
        row = target, cursor, key, ts
        self._run("INSERT OR IGNORE INTO poke_arrivals VALUES (?, ?, ?, ?)", row)

    def poke_arrivals(self, target: str) -> list[tuple[str, str]]:
        """The key and the cursor of each logged poke that an agent has had, oldest first."""
        query = "SELECT key, cursor FROM poke_arrivals WHERE target = ? ORDER BY cursor"
        return list(self._select((str, str), query, (target,)))

    def forget_arrivals(self, before: str) -> None:
        """Drops old cursors. Their threads, and any with new messages, must be filed again."""
        aged = "SELECT thread FROM arrivals WHERE ts < ? UNION SELECT thread FROM new_messages"
        self.file_again(self._column(int, aged, (before,)))
        for table in ("arrivals", "poke_arrivals"):
            self._run(f"DELETE FROM {table} WHERE ts < ?", (before,))

    def set_new_keys(self, thread: int, keys: Iterable[MessageKey]) -> None:
        self._run("DELETE FROM new_messages WHERE thread = ?", (thread,))
        rows = [(thread, key.unrevised, key) for key in keys]
        self._run_many("INSERT INTO new_messages VALUES (?, ?, ?)", rows)

    def new_keys(self, thread: int) -> set[str]:
        """The keys of a thread's new messages, and of new revisions of its messages."""
        query = "SELECT revision FROM new_messages WHERE thread = ?"
        return set(self._column(str, query, (thread,)))

    def new_messages(self, thread: int | None = None) -> list[NewMessage]:
        """Returns one thread's new messages by key, or else all new messages, oldest first."""
        query = (
            "SELECT thread, key, account, created, written, size, min(revision != key)"
            " FROM new_messages CROSS JOIN messages USING (thread, key) WHERE account IS NOT NULL"
        )
        if thread is None:
            oldest_first = "GROUP BY thread, key ORDER BY written, thread, place"
            return list(self._rows(NewMessage, f"{query} {oldest_first}"))
        by_key = "AND thread = ? GROUP BY key ORDER BY key"
        return list(self._rows(NewMessage, f"{query} {by_key}", (thread,)))

    def put_entry(self, entry: Entry, is_routine: bool, is_moderation: bool) -> None:
        row = entry["seq"], entry["ts"], is_routine, is_moderation, encode(entry)
        self._run("REPLACE INTO entries VALUES (?, ?, ?, ?, ?)", row)

    def entry(self, seq: int) -> Entry:
        """Returns the index's copy of a log entry, which must exist."""
        held = self._one(bytes, "SELECT entry FROM entries WHERE seq = ?", (seq,))
        entry: Entry = _decoded(held)
        return entry

    def has_entry(self, seq: int) -> bool:
        return self._one(int, "SELECT 1 FROM entries WHERE seq = ?", (seq,)) is not None

    def recent_entries(self, most: int, moderation: bool = False) -> list[Entry]:
        """The log's last actions, or its moderators' last decisions, newest first."""
        query = f"SELECT entry FROM entries {'WHERE moderation' if moderation else ''}"
        return _decoded_list(self._column(bytes, f"{query} ORDER BY seq DESC LIMIT ?", (most,)))

    def forget_entries(self, after: int, up_to: int, horizon: str, routine_horizon: str) -> None:
        """Drops the entries in a range of `seq` that are older than the horizon for their kind."""
        query = (
            "SELECT seq FROM entries WHERE seq > ? AND seq <= ? AND (ts < ? OR routine AND ts < ?)"
        )
        for seq in self._column(int, query, (after, up_to, horizon, routine_horizon)):
            self.file_items(FilingKey.entry(seq), ())
            self.set_subjects(FilingKey.entry(seq), ())
            self._run("DELETE FROM entries WHERE seq = ?", (seq,))

    def forget_log(self) -> None:
        """Drops all that was made from the log, so that everything is filed again."""
        tables = "items", "listeners", "arrivals", "poke_arrivals", "entries", "rests_on", "facts"
        for table in tables:
            self._run(f"DELETE FROM {table}")
        self._run("UPDATE threads SET needs_filing = 1")
        self.touch([EVERYTHING])
        self._run("DELETE FROM kept_files")
        self.forget_documents()  # They may hold erased words, so this cannot wait for a search.

    # What the filings depend on

    def set_subjects(self, filing: FilingKey, subjects: Iterable[Subject]) -> None:
        self._run("DELETE FROM rests_on WHERE filing = ?", (filing,))
        self._run_many("INSERT INTO rests_on VALUES (?, ?)", [(s, filing) for s in subjects])

    def resting_on(self, subject: Subject) -> list[FilingKey]:
        query = "SELECT filing FROM rests_on WHERE subject = ?"
        return list(map(FilingKey, self._column(str, query, (subject,))))

    def add_facts(self, facts: Mapping[Subject, bytes]) -> None:
        """Keeps the facts of those subjects that have none yet."""
        self._run_many("INSERT OR IGNORE INTO facts VALUES (?, ?)", facts.items())

    def fact(self, subject: Subject) -> bytes | None:
        return self._one(bytes, "SELECT fact FROM facts WHERE subject = ?", (subject,))

    def replace_fact(self, subject: Subject, fact: bytes) -> None:
        self._run("UPDATE facts SET fact = ? WHERE subject = ?", (fact, subject))

    # Search

    def replace_documents(
        self, threads: Iterable[int], agents: Iterable[str], documents: Iterable[Document]
    ) -> None:
        """Replaces all the documents of these threads and agents with `documents`."""
        self._run_many("DELETE FROM docs WHERE thread = ?", zip(threads))
        self._run_many("DELETE FROM docs WHERE thread IS NULL AND key = ?", zip(agents))
        last = self._one(int, "SELECT coalesce(max(id), 0) FROM docs")
        rows = (
            (each.thread, each.key, search.folded(each.title), search.folded(each.body))
            for each in documents
        )
        self._run_many("INSERT INTO docs (thread, key, title, body) VALUES (?, ?, ?, ?)", rows)
        # FTS5 flushes after each statement, so one INSERT for all rows is much faster than a
        # trigger that runs for each.
        if self.note(_HAS_FULL_TEXT):
            new = "SELECT id, title, body FROM docs WHERE id > ?"
            self._run(f"INSERT INTO words (rowid, title, body) {new}", (last,))

    def forget_documents(self) -> None:
        self._run("DELETE FROM docs")
        # Rebuild, or FTS5 would keep deleted words until its next merge.
        if self.note(_HAS_FULL_TEXT):
            self._run("INSERT INTO words (words) VALUES ('rebuild')")

    def search(self, query: str) -> Iterator[tuple[int | None, str]]:
        """The thread and key of each document that holds every word, best and then newest first.

        No character in the query is an operator. If a word has punctuation (`c++`, `a.b`) and some
        documents have it exactly, only those documents are returned.
        """
        terms = search.terms(query)
        words = [term for term in terms if re.search(r"[^\W_]", term)]
        if not words or not self.note(_HAS_FULL_TEXT):
            return iter(search.scan(self._documents(), terms))
        phrases = " ".join('"' + word.replace('"', '""') + '"' for word in words)
        literal = [term for term in terms if not term.isalnum()]
        holds_each = ["instr(docs.title || char(10) || docs.body, ?)"] * len(literal)
        statement = (
            f"SELECT thread, key, {' AND '.join(['1', *holds_each])}"
            " FROM words JOIN docs ON id = words.rowid WHERE words MATCH ?"
            f" ORDER BY bm25(words, {search.TITLE_WEIGHT}, 1), thread DESC, key"
        )
        found = list(self._select((int | None, str, bool), statement, (*literal, phrases)))
        exact = [row for row in found if row[2]]
        return ((thread, key) for thread, key, _ in exact or found)

    def _documents(self) -> Iterator[tuple[tuple[int | None, str], str, str]]:
        """Every document's thread and key, with its title and its body."""
        query = "SELECT thread, key, title, body FROM docs ORDER BY thread DESC, key"
        # Only the first two columns are checked, since a text may hold any character.
        rows = self._select((int | None, str), query)
        return (((thread, key), title or "", body or "") for thread, key, title, body in rows)


def _conditions(listing: Listing) -> tuple[str, Json]:
    """The `WHERE` clause that picks a listing's posts, and the values that it names."""
    authors = {f"a{n}": author for n, author in enumerate(listing.authors or ())}
    tests = ["1" if listing.channel is None else "channel = :channel"]
    if listing.sort == "unanswered":
        tests.append("NOT answered")
    if listing.authors is not None:
        tests.append(f"author IN ({', '.join(f':{name}' for name in authors)})")
    return " AND ".join(tests), {"channel": listing.channel, **authors}


# Opening


class CannotWrite(Unavailable):
    """The disk has no room for the index, or its folder is read-only."""


def has_full_text() -> bool:
    """Whether this Python's SQLite has FTS5. Without it, a search scans every document."""
    with closing(sqlite3.connect(":memory:")) as database:
        try:
            database.execute("CREATE VIRTUAL TABLE words USING fts5(body)")
        except sqlite3.OperationalError:
            return False
    return True


def _create_tables(database: sqlite3.Connection, hub: str) -> None:
    """Creates the tables one by one, since `executescript` would end the caller's transaction."""
    full_text, statement = has_full_text(), ""
    for line in (_TABLES + (_FULL_TEXT_TABLES if full_text else "")).splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            database.execute(statement)
            statement = ""
    index = Index(database)
    index.set_note(_HAS_FULL_TEXT, full_text)
    index.set_note(_MADE, (_VERSION, hub, os.urandom(8).hex()))


def _upgrade(database: sqlite3.Connection, hub: str) -> None:
    """Gives an index of an earlier version this one's tables, and keeps the hub's threads.

    Fetching those again could take hours of GitHub's budget. The rest is filed again from them.
    """
    run = database.execute
    run("BEGIN IMMEDIATE")
    if Index(database).note(_MADE)[0] != _VERSION:  # Another process may have been first.
        kept = "SELECT number, digest, number IN (SELECT thread FROM posts) FROM threads"
        threads = run(kept).fetchall()
        run("DROP TABLE IF EXISTS words")  # This takes FTS5's own tables with it.
        for (table,) in run("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            if table not in ("notes", "texts"):
                run(f'DROP TABLE "{table}"')
        # These notes say how far the dropped tables had been filled.
        run("DELETE FROM notes WHERE key IN ('log', 'position', 'searched')")
        _create_tables(database, hub)
        insert = "INSERT INTO threads (number, digest, is_shown) VALUES (?, ?, ?)"
        database.executemany(insert, threads)
        _mask_again(index := Index(database))
        for thread in index.threads():
            index._note_id(thread["number"], thread)
    database.commit()


def _mask_again(index: Index) -> None:
    """Masks secrets in the stored threads again, since this release may know more kinds.

    Masking cannot be undone, so a thread that either release has masked is fetched again too.
    """
    for thread in map(posts.masked, index.threads()):
        if any(message.get("secret") for message in (thread, *thread["comments"])):
            index.replace_text(thread["number"], thread)
            index.fetch_again(thread["number"])


@contextmanager
def in_memory() -> Iterator[Index]:
    """An index that lasts for one command."""
    database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    with closing(database):
        _create_tables(database, "")
        yield Index(database)


def remove(path: Path) -> None:
    """Deletes an index, with the files that SQLite keeps beside it."""
    for end in ("", "-wal", "-shm"):
        path.with_name(path.name + end).unlink(missing_ok=True)


def _create_file(path: Path, hub: str) -> None:
    """Makes an empty index under another name first, so that nobody opens half of one."""
    remove(path)
    remove(draft := path.with_suffix(".new"))
    with closing(sqlite3.connect(draft, isolation_level=None)) as database:
        database.execute("BEGIN")
        _create_tables(database, hub)
        database.commit()
        database.execute("PRAGMA journal_mode = WAL")
    draft.replace(path)


@contextmanager
def _opened(path: Path, hub: str, wait: float) -> Iterator[Index]:
    if not path.exists():
        with disk.locked(path.with_suffix(".lock"), wait):
            if not path.exists():
                _create_file(path, hub)
    with closing(sqlite3.connect(path, timeout=wait, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = NORMAL")
        # Overwrite deleted rows, so that erased text does not remain in the file's free pages.
        database.execute("PRAGMA secure_delete = ON")
        version, made_for, _ = Index(database).note(_MADE)
        if made_for != hub or not _OLDEST_UPGRADABLE <= version <= _VERSION:
            raise Damaged("it is another hub's, or of a release that cannot be upgraded from")
        if version < _VERSION:
            _upgrade(database, hub)
        yield Index(database)


def _explained(error: sqlite3.DatabaseError, path: Path, wait: float) -> Exception:
    """Returns the exception to raise for an error of SQLite's. A bug is returned unchanged."""
    if isinstance(error, sqlite3.OperationalError):
        if "locked" in str(error):
            reason = f"Another run has held {path} for more than {wait:g} seconds."
            return LockTimeout(reason, "Try again, or raise RAPPTERBOOK_LOCK_WAIT.")
        if re.search("disk|readonly|unable to open", str(error)):
            hint = "Check that the disk has room, and that the folder can be written."
            return CannotWrite(f"The index {path} cannot be written: {error}.", hint)
    is_misspelt = re.search("syntax error|no such column|no such function", str(error))
    is_bug = isinstance(error, sqlite3.ProgrammingError) or (
        is_misspelt and isinstance(error, sqlite3.OperationalError)
    )
    return error if is_bug else Damaged(str(error))


def with_index(path: Path, hub: str, wait: float, work: Callable[[Index], _T]) -> _T:
    """Does `work`, and if the index proves to be damaged, does it again with a new one."""
    if not os.access(path.parent, os.W_OK):
        with in_memory() as index:
            return work(index)

    def attempt() -> _T:
        try:
            with _opened(path, hub, wait) as index:
                return work(index)
        except sqlite3.DatabaseError as error:
            raise _explained(error, path, wait) from None

    try:
        return attempt()
    except Damaged:
        with disk.locked(path.with_suffix(".lock"), wait):
            remove(path)
    return attempt()
