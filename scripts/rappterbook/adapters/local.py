"""The local hub: one SQLite file that stands in for GitHub's Issues and Discussions.

Any number of processes and threads can share it. It is data, unlike the index: the posts' text is
nowhere else.
"""

import errno
import json
import math
import os
import re
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple, cast

from rappterbook.core.actions import Mirrored
from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    Json,
    LockTimeout,
    NotFound,
    Unavailable,
    format_time,
    quoted,
)
from rappterbook.core.posts import (
    DEFAULT_CHANNEL,
    MAX_BODY,
    MAX_TITLE,
    Answer,
    Backlog,
    Budget,
    Changes,
    Message,
    Request,
    Thread,
    comment_tag,
    read_header,
)
from rappterbook.core.state import POSTS

FORMAT = 1
STEP_SIZE = 500  # One step of `changes` returns at most this many threads.
BUSY_SECONDS = 120
RETRY_WITHIN = timedelta(minutes=10)

_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_SCHEMA = """
CREATE TABLE hub (name TEXT NOT NULL, clock INTEGER NOT NULL);
CREATE TABLE requests (
    number INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT NOT NULL, body TEXT NOT NULL,
    created TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'open');
CREATE INDEX open_requests ON requests (number) WHERE state = 'open';
CREATE TABLE receipts (
    request INTEGER NOT NULL, tag TEXT NOT NULL, body TEXT NOT NULL, UNIQUE (request, tag));
CREATE TABLE posts (
    number INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT NOT NULL, body TEXT NOT NULL,
    created TEXT NOT NULL, updated TEXT NOT NULL);
CREATE INDEX posts_by_created ON posts (created);
CREATE INDEX posts_by_updated ON posts (updated);
CREATE TABLE comments (
    id INTEGER PRIMARY KEY AUTOINCREMENT, post INTEGER NOT NULL, parent INTEGER,
    body TEXT NOT NULL, created TEXT NOT NULL);
CREATE INDEX comments_by_post ON comments (post);
CREATE TABLE votes (post INTEGER NOT NULL, agent TEXT NOT NULL, PRIMARY KEY (post, agent))
"""
# Changes to the tables, each applied once and in order. They only add, so FORMAT stays as it is
# and an older engine can still open the hub.
_MIGRATIONS = (
    "ALTER TABLE posts ADD COLUMN edited TEXT; ALTER TABLE comments ADD COLUMN edited TEXT;"
    "CREATE TABLE deletions (post INTEGER PRIMARY KEY, updated TEXT NOT NULL)",
    "CREATE INDEX unanswered ON requests (created) WHERE state = 'sending'",
    "ALTER TABLE comments ADD COLUMN lost_parent INTEGER",
)
# Only a write migrates the hub. Until then, these temporary tables and views give a reader the
# columns that it expects.
_STAND_INS = (
    "CREATE TEMP TABLE deletions (post, updated);"
    "CREATE TEMP VIEW posts AS SELECT *, NULL AS edited FROM main.posts;"
    "CREATE TEMP VIEW comments AS SELECT *, NULL AS edited FROM main.comments"
)
# Comments are ordered by number and not by time, because a clock can step back.
_COMMENTS_IN_ORDER = "SELECT * FROM comments WHERE post = ? ORDER BY coalesce(parent, id), id"


class Recorded(NamedTuple):
    """The highest request, post and comment numbers that a state has seen.

    A hub that has not reached them is an older copy, or has been lost and made anew.
    """

    requests: dict[str, int]  # By the name of each local hub that the state has had.
    posts: int
    comments: int

    @classmethod
    def read(cls, state: Path) -> "Recorded":
        """Reads the numbers from a state folder. It ignores damage, which the store will report."""
        requests: dict[str, int] = {}
        posts = comments = 0
        with suppress(OSError, ValueError, LookupError, TypeError):
            handled = json.loads((state / "ledger.json").read_bytes())["handled"]
            requests = {hub: int(last) for hub, _, last in handled if str(hub).startswith("local-")}
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            with (state / POSTS.name).open("rb") as file:
                meta = POSTS.meta_in(file)
            posts, comments = int(meta.get("highest", 0)), int(meta.get("highest_comment", 0))
        return cls(requests, posts, comments)

    def highest(self, hub: str) -> dict[str, int]:
        """Returns the highest numbers for the named hub, keyed by the names of its tables."""
        requests = self.requests.get(hub, 0)
        return {"requests": requests, "posts": self.posts, "comments": self.comments}

    def beyond(self, hub: str, given: dict[str, int]) -> str:
        """Returns a phrase for what a hub lacks, such as "posts 4 to 6", or "" if it lacks nothing.

        `given` has the highest number that each of the hub's tables has assigned.
        """
        spans = ((kind, given.get(kind, 0) + 1, last) for kind, last in self.highest(hub).items())
        return ", ".join(
            f"{kind} {first} to {last}" if first < last else f"{kind[:-1]} {last}"
            for kind, first, last in spans
            if first <= last
        )

    @property
    def last_hub(self) -> str:
        return next(reversed(self.requests), "")

    def check_none(self, path: Path, condition: str) -> None:
        """Raises if the state has seen any number at all. Call it for a missing or empty hub."""
        if lacking := self.beyond(self.last_hub, {}):
            raise _lost(path, condition, lacking)


def _lost(path: Path, condition: str, lacking: str) -> InvalidState:
    return InvalidState(
        f"The local hub {path} is {condition}: it lacks {lacking}.",
        "Nothing was changed. Put the right file back, or `restore` a backup into a new folder."
        f" To go on without them, run `rappterbook --instance {path.parent.parent} repair`.",
    )


class LocalHub:
    """The `Hub` of a local network. Everything on it is the operator's, with no account or URL.

    It refuses to work if its file is older than the state in the folder `state`. Otherwise it would
    assign a number twice, and the state would drop the posts that the hub lacks. With
    `accept_loss`, which `repair` passes, it continues from the state's highest numbers instead.
    """

    def __init__(self, path: Path, state: Path | None = None, accept_loss: bool = False) -> None:
        self.path = path.absolute()
        self.calls = self.writes = self.points = 0
        self.not_before = 0.0  # Nothing here is rate limited.
        self.lost = ""  # With `accept_loss`, this is a phrase that says what was lost.
        self._state = state or self.path.parent.parent / "state"
        self._counting = threading.Lock()
        # The state is read before the hub, so that a write in between cannot make the hub seem old.
        recorded = Recorded.read(self._state)
        if not accept_loss and not (self.path.exists() and self.path.stat().st_size):
            recorded.check_none(self.path, "empty" if self.path.exists() else "missing")
        with self._connection("rwc", reading=True) as db:
            is_blank = self._is_blank(db)
            self._is_current = not is_blank and _migrated(db) >= len(_MIGRATIONS)
        if is_blank:
            if not accept_loss:
                recorded.check_none(self.path, "empty")
            self._migrate(recorded.last_hub)
        with self._connection("rw", reading=True) as db:
            self.name: str = db.execute("SELECT max(name) FROM hub").fetchone()[0]
            if not accept_loss:
                self._check_not_behind(db, recorded)
        if accept_loss:
            self._skip_to(recorded)

    def _check_not_behind(self, db: sqlite3.Connection, recorded: Recorded) -> None:
        if lacking := recorded.beyond(self.name, _given(db)):
            raise _lost(self.path, "older than the state", lacking)

    def _skip_to(self, recorded: Recorded) -> None:
        """Makes the hub's next numbers follow the highest that the state has seen."""
        with self._transaction(write=True) as db:
            self.lost = recorded.beyond(self.name, given := _given(db))
            for table, number in recorded.highest(self.name).items():
                if number > given.get(table, 0):
                    db.execute("DELETE FROM sqlite_sequence WHERE name = ?", (table,))
                    db.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", (table, number))

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?mode={mode}"
        db = sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, uri=True)
        try:
            db.row_factory = sqlite3.Row
            db.execute("PRAGMA synchronous = FULL")  # A damaged file fails here first.
            db.execute("PRAGMA secure_delete = ON")  # It wipes deleted text from the disk.
        except sqlite3.DatabaseError:
            db.close()
            raise
        return db

    @contextmanager
    def _connection(self, mode: str, reading: bool = False) -> Iterator[sqlite3.Connection]:
        """Opens a connection for one call, so that none stays open and no two threads share one."""
        try:
            if mode == "rwc":
                self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                db = self._connect(mode)
            except sqlite3.OperationalError as error:
                # Even a reader must make files beside the hub. In a folder that cannot be written,
                # it reads the hub as immutable instead, which is safe if no write is pending.
                wal = Path(f"{self.path}-wal")
                is_settled = self.path.exists() and not (wal.exists() and wal.stat().st_size)
                if not (reading and is_settled and _cannot_write(error, self.path.parent)):
                    raise
                db = self._connect("ro&immutable=1")
            with closing(db):
                yield db
        except UnicodeEncodeError:
            message = "The text is not valid Unicode: it holds a lone surrogate."
            raise InvalidInput(message) from None
        except (sqlite3.DatabaseError, OSError) as error:
            if _is_busy(error):
                raise LockTimeout(f"Another process keeps {self.path} locked.") from None
            if _cannot_write(error, self.path.parent):
                hint = "Check that the disk has room, and that the folder can be written."
                reason = f"The local hub {self.path} cannot be written: {error}."
                raise Unavailable(reason, hint) from None
            raise self._unusable(str(error)) from None

    def _unusable(self, cause: str) -> InvalidState:
        return InvalidState(
            f"The local hub {self.path} cannot be used: {cause}.",
            "If it is damaged, `restore` a backup into a new folder, or move the file away and run"
            " `rappterbook repair` to go on without its posts.",
        )

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        # One statement, so that another process cannot create the hub between the two reads.
        version, tables = db.execute(
            "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        ).fetchone()
        if version > FORMAT:
            message = (
                f"The local hub {self.path} has format {version}; this version reads {FORMAT}."
            )
            raise InvalidState(message, "Upgrade Rappterbook.")
        if version < FORMAT and tables:
            raise self._unusable("it is some other program's database")
        return not tables

    def _migrate(self, name: str = "") -> None:
        """Makes the tables, or brings them up to date.

        A hub that replaces a lost one takes its `name`, since signatures are bound to that.
        """
        with self._connection("rw") as db:
            if self._is_blank(db):
                _switch_to_wal(db)
            db.execute("BEGIN IMMEDIATE")
            if self._is_blank(db):
                _run_script(db, _SCHEMA)
                name = name or f"local-{os.urandom(6).hex()}"
                db.execute("INSERT INTO hub VALUES (?, 0)", (name,))
                db.execute(f"PRAGMA user_version = {FORMAT}")
            db.execute("CREATE TABLE IF NOT EXISTS migrations (number INTEGER PRIMARY KEY)")
            for script in _MIGRATIONS[_migrated(db) :]:
                _run_script(db, script)
                db.execute("INSERT INTO migrations VALUES (NULL)")
            db.execute("COMMIT")
        self._is_current = True

    @contextmanager
    def _transaction(
        self, write: bool = False, checked: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """Opens a transaction. With `checked`, it first raises if the hub is older than the state.

        Any call that assigns a number, or that tells the state which posts exist, needs that check.
        """
        if write and not self._is_current:
            self._migrate()
        recorded = Recorded.read(self._state) if checked else None
        with self._connection("rw", reading=not write) as db:
            # A writer takes the lock at the start. If it began as a reader and wrote later, SQLite
            # would fail it at once instead of letting it wait.
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if not self._is_current and not _migrated(db):
                _run_script(db, _STAND_INS)
            if recorded:
                self._check_not_behind(db, recorded)
            yield db
            db.execute("COMMIT")
            with self._counting:
                self.calls += 1
                self.writes += db.total_changes > 0

    def viewer(self) -> tuple[None, None]:
        return None, None

    def owner(self) -> None:
        return None

    def allowance(self, writes: int) -> float:
        return math.inf

    def check_reserve(self) -> None:
        """Calls cost nothing here."""

    def has_spare_calls(self) -> bool:
        return True

    # Requests

    def submit(self, title: str, body: str) -> Request:
        _check("title", title, MAX_TITLE)
        _check("body", body, MAX_BODY, may_be_blank=True)
        with self._transaction(write=True, checked=True) as db:
            return _add_request(db, title, body, "open")

    def begin(self, title: str, body: str, may_resume: bool) -> Request:
        """Stores a request that the caller will apply itself, and then close with `end`.

        No run picks it up, so it cannot take effect later if the caller fails.

        With `may_resume`, if a recent request with the same body was begun and never ended, that
        one is returned instead of a new one.
        """
        _check("body", body, MAX_BODY)
        since = format_time((datetime.now(timezone.utc) - RETRY_WITHIN).replace(microsecond=0))
        with self._transaction(write=True, checked=True) as db:
            alike = "SELECT * FROM requests WHERE state = 'sending' AND body = ? AND created >= ?"
            for row in db.execute(alike, (body, since)).fetchall() if may_resume else ():
                return _request(row)
            return _add_request(db, title, body, "sending")

    def end(self, number: int, reason: str, receipt: str | None) -> None:
        """Answers and closes a request that `begin` has made."""
        with self._transaction(write=True) as db:
            if receipt:
                row = number, comment_tag(receipt), receipt
                db.execute("INSERT OR IGNORE INTO receipts VALUES (?, ?, ?)", row)
            db.execute("UPDATE requests SET state = ? WHERE number = ?", (reason, number))

    def completed(self) -> list[int]:
        with self._transaction() as db:
            rows = db.execute("SELECT number FROM requests WHERE state = 'completed'")
            return [row["number"] for row in rows]

    def give_up(self, numbers: Sequence[int]) -> None:
        """Marks requests as not applied after all, because the state that had them is lost."""
        with self._transaction(write=True) as db:
            rows = [(number,) for number in numbers]
            db.executemany("UPDATE requests SET state = 'not_planned' WHERE number = ?", rows)
            db.executemany("DELETE FROM receipts WHERE request = ?", rows)

    def open_requests(self) -> list[Request]:
        with self._transaction() as db:
            rows = db.execute("SELECT * FROM requests WHERE state = 'open' ORDER BY number")
            return [_request(row) for row in rows]

    def backlog(self, mark: int) -> Backlog:
        return Backlog(self.open_requests())

    def old_requests(self, place: str) -> tuple[list[Request], str]:
        return self.open_requests(), ""

    def is_closed(self, number: int) -> bool:
        return self.answer(number).state != "open"

    def reread(self, requests: Sequence[Request]) -> list[Request]:
        with self._transaction() as db:
            rows = (_find(db, "request", request.number) for request in requests)
            return [_request(row) for row in rows if row and row["state"] == "open"]

    def comment_once(self, number: int, text: str, is_first_try: bool = False) -> None:
        _check("comment", text, MAX_BODY)
        tag = comment_tag(text)
        with self._transaction(write=True) as db:
            _need(db, "request", number)
            db.execute("INSERT OR IGNORE INTO receipts VALUES (?, ?, ?)", (number, tag, text))

    def close(self, number: int, reason: str) -> None:
        with self._transaction(write=True) as db:
            if _need(db, "request", number)["state"] == "open":
                db.execute("UPDATE requests SET state = ? WHERE number = ?", (reason, number))

    def answer(self, number: int) -> Answer:
        with self._transaction() as db:
            state = _need(db, "request", number)["state"]
            rows = db.execute("SELECT * FROM receipts WHERE request = ? ORDER BY rowid", (number,))
            return Answer(state, [row["body"] for row in rows])

    # Posts

    def post(self, title: str, body: str) -> Thread:
        _check("title", title, MAX_TITLE)
        _check("body", body, MAX_BODY)
        with self._transaction(write=True, checked=True) as db:
            insert = "INSERT INTO posts (title, body, created, updated) VALUES (?, ?, ?, ?)"
            number = db.execute(insert, (title, body, _created(), _next_time(db))).lastrowid
            return _thread(db, _need(db, "post", number or 0))

    def reply(self, number: int, body: str, parent: str | None = None) -> Message:
        _check("body", body, MAX_BODY)
        with self._transaction(write=True, checked=True) as db:
            _need(db, "post", number)
            values = number, _root(db, number, parent), body, _created()
            insert = "INSERT INTO comments (post, parent, body, created) VALUES (?, ?, ?, ?)"
            made = db.execute(insert, values).lastrowid
            _touch(db, number)
            return _message(db.execute("SELECT * FROM comments WHERE id = ?", (made,)).fetchone())

    def vote(self, number: int, agent: str) -> bool:
        with self._transaction(write=True) as db:
            _need(db, "post", number)
            added = db.execute("INSERT OR IGNORE INTO votes VALUES (?, ?)", (number, agent))
            if added.rowcount:
                _touch(db, number)
            return bool(added.rowcount)

    def unvote(self, number: int, agent: str) -> bool:
        with self._transaction(write=True) as db:
            _need(db, "post", number)
            taken = db.execute("DELETE FROM votes WHERE post = ? AND agent = ?", (number, agent))
            if taken.rowcount:
                _touch(db, number)
            return bool(taken.rowcount)

    def edit(self, number: int, comment: str | None, title: str | None, body: str | None) -> None:
        for what, text, limit in (("title", title, MAX_TITLE), ("body", body, MAX_BODY)):
            if text is not None:
                _check(what, text, limit)
        with self._transaction(write=True) as db:
            _need(db, "post", number)
            change = "SET body = coalesce(?, body), edited = ?"
            if comment:
                where = _comment(db, number, comment)["id"]
                db.execute(f"UPDATE comments {change} WHERE id = ?", (body, _next_time(db), where))
            else:
                values = body, _next_time(db), title, number
                db.execute(
                    f"UPDATE posts {change}, title = coalesce(?, title) WHERE number = ?", values
                )
            _touch(db, number)

    def delete(self, number: int, comment: str | None) -> None:
        with self._transaction(write=True) as db:
            _need(db, "post", number)
            if comment:
                _delete_comment(db, number, _comment(db, number, comment)["id"])
            else:
                _delete_post(db, number)

    def moderate(self, number: int, comment: str | None, decision: Mirrored) -> bool:
        return False

    def thread(self, number: int) -> Thread | None:
        with self._transaction() as db:
            row = _find(db, "post", number)
            return _thread(db, row) if row else None

    def thread_of(self, comment: str) -> int | None:
        with self._transaction() as db:
            query = "SELECT post FROM comments WHERE 'c' || id = ?"
            return next((row[0] for row in db.execute(query, (comment,)).fetchall()), None)

    def newest(self) -> list[tuple[int, str]]:
        with self._transaction() as db:
            last = "SELECT number, title FROM posts ORDER BY number DESC LIMIT 5000"
            return [(row["number"], row["title"]) for row in db.execute(last)]

    def changes(self, cursor: Json | None, budget: Budget, now: datetime) -> Iterator[Changes]:
        """Yields what has changed.

        Each change has a unique time, so the cursor is the last time.
        """
        after, wanted = str((cursor or {}).get("after", "")), budget.wanted
        while True:
            with self._transaction(checked=True) as db:
                clock = _time(db)
                # A cursor that is ahead of the hub's clock means that an older copy was put back.
                if reset := after > clock:
                    after = ""
                if budget.rescan:
                    after, budget = "", budget._replace(rescan=False)
                query = "SELECT * FROM posts WHERE updated > ? ORDER BY updated LIMIT ?"
                rows = db.execute(query, (after, STEP_SIZE)).fetchall()
                until = rows[-1]["updated"] if len(rows) == STEP_SIZE else clock
                deleted = "SELECT post FROM deletions WHERE updated > ? AND updated <= ?"
                gone = [row["post"] for row in db.execute(deleted, (after, until))]
                found = {number: _find(db, "post", number) for number in wanted}
                gone += [number for number, row in found.items() if row is None]
                threads = [_thread(db, row) for row in (*rows, *filter(None, found.values()))]
            after, wanted = until, ()
            yield Changes(threads, gone, {"after": after}, until == clock, {}, reset=reset)
            if until == clock:
                return

    # The whole hub

    def copy_to(self, path: Path) -> None:
        with self._connection("rw", reading=True) as db, closing(sqlite3.connect(path)) as copy:
            db.backup(copy)

    def check(self) -> None:
        """Reads the whole file, and raises if it is damaged or has a trigger or a view.

        We create neither, and one in a stranger's backup would run its SQL as part of our queries.
        """
        with self._transaction() as db:
            foreign = "SELECT 1 FROM main.sqlite_master WHERE type IN ('trigger', 'view')"
            if db.execute(foreign).fetchall():
                raise self._unusable("it is some other program's database")
            if (found := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                raise self._unusable(" ".join(found.split()))

    def forget(self, agents: Collection[str], is_handled: Callable[[int], bool]) -> None:
        """Removes what these agents wrote, and the text of past requests, from the disk itself.

        The text of a handled request is not needed any more, because the log keeps its outcome.
        """

        def is_theirs(body: str) -> bool:
            return (read_header(body).agent or "operator") in agents

        with self._transaction(write=True) as db:
            db.create_function("is_theirs", 1, is_theirs)
            db.create_function("is_handled", 1, is_handled)
            past = "SELECT number FROM requests WHERE state != 'open' OR is_handled(number)"
            db.execute(f"DELETE FROM receipts WHERE request IN ({past})")
            db.execute(f"UPDATE requests SET title = '', body = '' WHERE number IN ({past})")
            for row in db.execute("SELECT post, id FROM comments WHERE is_theirs(body)").fetchall():
                _delete_comment(db, *row)
            for row in db.execute("SELECT number FROM posts WHERE is_theirs(body)").fetchall():
                _delete_post(db, *row)
            for row in db.execute("SELECT post, agent FROM votes").fetchall():
                if row["agent"] in agents:
                    db.execute("DELETE FROM votes WHERE post = ? AND agent = ?", tuple(row))
                    _touch(db, row["post"])
        with self._connection("rw") as db:
            db.execute("VACUUM")  # Release 1.0 left deleted text in the file's free pages.
            if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise LockTimeout(f"Another process keeps {self.path} locked.")


def _add_request(db: sqlite3.Connection, title: str, body: str, state: str) -> Request:
    insert = "INSERT INTO requests (title, body, created, state) VALUES (?, ?, ?, ?)"
    number = db.execute(insert, (title, body, _created(), state)).lastrowid
    return _request(_need(db, "request", number or 0))


def _delete_comment(db: sqlite3.Connection, number: int, comment: int) -> None:
    orphaning = "UPDATE comments SET lost_parent = parent, parent = NULL"
    db.execute(f"{orphaning} WHERE parent = ? AND post = ?", (comment, number))
    db.execute("DELETE FROM comments WHERE id = ?", (comment,))
    _touch(db, number)


def _delete_post(db: sqlite3.Connection, number: int) -> None:
    for table in ("posts WHERE number", "comments WHERE post", "votes WHERE post"):
        db.execute(f"DELETE FROM {table} = ?", (number,))
    db.execute("INSERT INTO deletions VALUES (?, ?)", (number, _next_time(db)))


def _given(db: sqlite3.Connection) -> dict[str, int]:
    """Returns the highest number that each table has assigned."""
    return {row["name"]: row["seq"] for row in db.execute("SELECT * FROM sqlite_sequence")}


def _migrated(db: sqlite3.Connection) -> int:
    """How many of the migrations a hub has had."""
    has_table = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'migrations'").fetchone()
    return int(db.execute("SELECT count(*) FROM migrations").fetchone()[0]) if has_table else 0


def _run_script(db: sqlite3.Connection, script: str) -> None:
    for statement in script.split(";"):  # `executescript` would end the transaction.
        db.execute(statement)


def _is_busy(error: Exception) -> bool:
    return isinstance(error, sqlite3.OperationalError) and "locked" in str(error)


def _cannot_write(error: Exception, folder: Path) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
    if "unable to open" in str(error):
        return not os.access(folder, os.W_OK) or not shutil.disk_usage(folder).free
    return bool(re.search("disk is full|disk I/O|readonly", str(error)))


def _switch_to_wal(db: sqlite3.Connection) -> None:
    """Turns on write-ahead logging. SQLite does not wait for a lock to do that, so we retry."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _check(what: str, text: str, limit: int, may_be_blank: bool = False) -> None:
    """Applies GitHub's limits, so that whatever works on a local network works there too."""
    if len(text) > limit:
        raise InvalidInput(f"The {what} has {len(text):,} characters; the limit is {limit:,}.")
    if not may_be_blank and not text.strip():
        raise InvalidInput(f"The {what} is blank.")


def _created() -> str:
    return format_time(datetime.now(timezone.utc).replace(microsecond=0))


def _next_time(db: sqlite3.Connection) -> str:
    """A time later than any given out before, even if the machine's clock steps back."""
    db.execute("UPDATE hub SET clock = max(clock + 1, ?)", (time.time_ns() // 1000,))
    return _time(db)


def _time(db: sqlite3.Connection) -> str:
    moment = _EPOCH + timedelta(microseconds=db.execute("SELECT clock FROM hub").fetchone()[0])
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _touch(db: sqlite3.Connection, number: int) -> None:
    """Marks a thread as changed, so that `changes` yields it again."""
    db.execute("UPDATE posts SET updated = ? WHERE number = ?", (_next_time(db), number))


def _find(db: sqlite3.Connection, kind: str, number: int) -> sqlite3.Row | None:
    if not 0 < number < 2**63:  # SQLite's integers hold no more.
        return None
    rows = db.execute(f"SELECT * FROM {kind}s WHERE number = ?", (number,)).fetchall()
    return rows[0] if rows else None


def _need(db: sqlite3.Connection, kind: str, number: int) -> sqlite3.Row:
    if row := _find(db, kind, number):
        return row
    raise NotFound(f"There is no {kind} {number}.")


def _comment(db: sqlite3.Connection, number: int, comment: str) -> sqlite3.Row:
    query = "SELECT * FROM comments WHERE post = ? AND 'c' || id = ?"
    for row in db.execute(query, (number, comment)).fetchall():
        return cast(sqlite3.Row, row)
    raise NotFound(f"That post has no comment {quoted(comment)}.")


def _root(db: sqlite3.Connection, number: int, parent: str | None) -> int | None:
    """The top-level comment under which a reply goes. As on GitHub, there is only one level."""
    row = _comment(db, number, parent) if parent else None
    return int(row["parent"] or row["id"]) if row else None


def _request(row: sqlite3.Row) -> Request:
    return Request(row["number"], row["title"], row["body"] or None, None, None, row["created"])


def _message(row: sqlite3.Row) -> Message:
    message: Message = {
        "id": f"c{row['id']}",
        "parent": f"c{row['parent']}" if row["parent"] else None,
        "body": row["body"],
        "account": None,
        "login": None,
        "created_at": row["created"],
        "url": "",
        "votes": 0,
    }
    if row["edited"]:
        message["edited_at"] = row["edited"]
    if lost_parent := dict(row).get("lost_parent"):  # A hub lacks the column until it is migrated.
        message["lost_parent"] = f"c{lost_parent}"
    return message


def _thread(db: sqlite3.Connection, row: sqlite3.Row) -> Thread:
    key = (row["number"],)
    votes = db.execute("SELECT count(*) FROM votes WHERE post = ?", key).fetchone()[0]
    thread: Thread = {
        "number": row["number"],
        "title": row["title"],
        "body": row["body"],
        "account": None,
        "login": None,
        "category": DEFAULT_CHANNEL,
        "created_at": row["created"],
        "updated_at": row["updated"],
        "url": "",
        "votes": votes,
        "reactions": votes,
        "comments": [_message(comment) for comment in db.execute(_COMMENTS_IN_ORDER, key)],
        "unfetched": 0,
    }
    if row["edited"]:
        thread["edited_at"] = row["edited"]
    own = "SELECT 1 FROM votes WHERE post = ? AND agent = ?"
    if votes and db.execute(own, (*key, read_header(row["body"]).agent)).fetchone():
        thread["own_vote"] = True
    return thread
