"""The thread cache and its search index. All of it can be rebuilt from the hub and the state."""

import hashlib
import json
import re
import sqlite3
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rappterbook.adapters import disk
from rappterbook.core.basics import Json, Unavailable, encode
from rappterbook.core.posts import Thread, read_header

_VERSION = 1
_TABLES = """
CREATE TABLE notes (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE threads (
    number INTEGER PRIMARY KEY, digest TEXT, listing TEXT, indexed TEXT,
    seen INTEGER DEFAULT 1, stale INTEGER DEFAULT 0
);
CREATE TABLE texts (number INTEGER PRIMARY KEY, thread BLOB);
CREATE TABLE docs (id INTEGER PRIMARY KEY, number INTEGER, key TEXT, title TEXT, body TEXT);
CREATE INDEX docs_by_number ON docs (number, key);
"""
_FULL_TEXT = """
CREATE VIRTUAL TABLE words USING fts5(
    title, body, content=docs, content_rowid=id, tokenize='porter unicode61 remove_diacritics 2'
);
CREATE TRIGGER added AFTER INSERT ON docs BEGIN
    INSERT INTO words (rowid, title, body) VALUES (new.id, new.title, new.body);
END;
CREATE TRIGGER removed AFTER DELETE ON docs BEGIN
    INSERT INTO words (words, rowid, title, body) VALUES ('delete', old.id, old.title, old.body);
END;
"""
_AGENTS = -1  # the `number` of the documents that are agents
# Scripts that put no spaces between words, which the tokenizer therefore cannot split.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af]")
_TITLE_WEIGHT = 5

CHANGED, UNCHECKED = 2, 1  # why a thread waits to be fetched whole, the urgent reason first


class Hit(NamedTuple):
    number: int | None  # None for an agent
    key: str  # the agent's or the comment's id; empty for a post
    text: str


def digest(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:32]


def has_full_text() -> bool:
    with closing(sqlite3.connect(":memory:")) as database:
        try:
            database.executescript(_TABLES + _FULL_TEXT)
        except sqlite3.OperationalError:
            return False
    return True


class Cache:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._run = database.execute
        self._run_many = database.executemany

    def note(self, key: str) -> Any:
        row = self._run("SELECT value FROM notes WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else None

    def set_note(self, key: str, value: object) -> None:
        if self.note(key) != value:
            self._run("REPLACE INTO notes VALUES (?, ?)", (key, json.dumps(value)))

    # Threads

    def put(self, thread: Thread) -> None:
        number, fresh = thread["number"], digest(thread)
        self._run("INSERT OR IGNORE INTO threads (number) VALUES (?)", (number,))
        self._run("UPDATE threads SET seen = 1, stale = 0 WHERE number = ?", (number,))
        change = "UPDATE threads SET digest = ? WHERE number = ? AND digest IS NOT ?"
        if self._run(change, (fresh, number, fresh)).rowcount:
            self._run("REPLACE INTO texts VALUES (?, ?)", (number, encode(thread)))

    def remove(self, number: int) -> None:
        for table in ("threads", "texts", "docs"):
            self._run(f"DELETE FROM {table} WHERE number = ?", (number,))

    def listing(self, number: int) -> str | None:
        """The digest of a thread as it was last listed; None if it is not held."""
        row = self._run("SELECT listing FROM threads WHERE number = ?", (number,)).fetchone()
        return str(row[0]) if row else None

    def set_listing(self, number: int, listing: str, stale: int) -> None:
        change = "UPDATE threads SET listing = ?, seen = 1, stale = max(stale, ?) WHERE number = ?"
        self._run(change, (listing, stale, number))

    def next_stale(self, reason: int) -> int | None:
        query = "SELECT number FROM threads WHERE stale >= ? ORDER BY stale DESC, number DESC"
        row = self._run(query + " LIMIT 1", (reason,)).fetchone()
        return int(row[0]) if row else None

    def begin_pass(self) -> None:
        self._run("UPDATE threads SET seen = 0")

    def end_pass(self) -> None:
        """What a whole pass did not meet is probably deleted; fetching it will tell."""
        self._run("UPDATE threads SET stale = ? WHERE seen = 0", (CHANGED,))

    def digests(self) -> dict[int, str]:
        return dict(self._run("SELECT number, digest FROM threads ORDER BY number"))

    def thread(self, number: int) -> Thread:
        row = self._run("SELECT thread FROM texts WHERE number = ?", (number,)).fetchone()
        thread: Thread = json.loads(row[0])
        return thread

    def threads(self) -> Iterator[Thread]:
        rows = self._run("SELECT thread FROM texts ORDER BY number DESC")
        return (json.loads(row[0]) for row in rows)

    # Search

    def index(self, agents_digest: str, agents: Iterable[tuple[str, Json]]) -> None:
        """Brings the index up to date. Only searching pays for it, and only for what changed."""
        add = "INSERT INTO docs (number, key, title, body) VALUES (?, ?, ?, ?)"
        outdated = "SELECT number FROM threads WHERE indexed IS NOT digest"
        for (number,) in self._run(outdated).fetchall():
            thread = self.thread(number)
            docs = [("", thread["title"], thread["body"])]
            docs += [(message["id"], "", message["body"]) for message in thread["comments"]]
            self._run("DELETE FROM docs WHERE number = ?", (number,))
            rows = [(number, k, _storable(t), _storable(read_header(b).body)) for k, t, b in docs]
            self._run_many(add, rows)
            self._run("UPDATE threads SET indexed = digest WHERE number = ?", (number,))
        if self.note("agents") == agents_digest:
            return
        held = set(self._run("SELECT key, title, body FROM docs WHERE number = ?", (_AGENTS,)))
        wanted = {
            (key, _storable(f"{agent.get('name', '')} {key}"), _storable(agent.get("bio", "")))
            for key, agent in agents
        }
        gone = [(_AGENTS, doc[0]) for doc in held - wanted]
        self._run_many("DELETE FROM docs WHERE number = ? AND key = ?", gone)
        self._run_many(add, [(_AGENTS, *doc) for doc in wanted - held])
        self.set_note("agents", agents_digest)

    def search(self, query: str) -> Iterator[Hit]:
        """Documents that hold every word of the query, best first, then newest first.

        No character is an operator. Where some documents hold a word's punctuation too
        (`c++`, `a.b`), only those count.
        """
        terms = _storable(query).split()
        words = [term for term in terms if re.search(r"[^\W_]", term)]
        literal = [_folded(term) for term in terms if not term.isalnum()]
        rows: Iterable[tuple[int, str, str, str]]
        if not words or _UNSPACED.search(query) or not self.note("full_text"):
            rows = scan(self._run("SELECT number, key, title, body FROM docs"), terms)
        else:
            rows = self._ranked(words)
            if literal:
                rows = list(rows)
                rows = [row for row in rows if _holds(row, literal)] or rows
        for number, key, title, body in rows:
            yield Hit(None if number == _AGENTS else number, key, body or title)

    def _ranked(self, words: list[str]) -> Iterator[tuple[int, str, str, str]]:
        phrases = " ".join('"' + word.replace('"', '""') + '"' for word in words)
        ranked = self._run(
            "SELECT id FROM words JOIN docs ON id = words.rowid WHERE words MATCH ?"
            f" ORDER BY bm25(words, {_TITLE_WEIGHT}, 1), number DESC, key",
            (phrases,),
        )
        for found in ranked.fetchall():
            yield self._run(
                "SELECT number, key, title, body FROM docs WHERE id = ?", found
            ).fetchone()


def scan(
    docs: Iterable[tuple[int, str, str, str]], terms: list[str]
) -> list[tuple[int, str, str, str]]:
    """Search without FTS5: substrings in any case, ranked by how often they stand."""
    folded = [_folded(term) for term in terms]

    def rank(doc: tuple[int, str, str, str]) -> tuple[int, int, str]:
        title, body = _folded(doc[2]), _folded(doc[3])
        return -sum(_TITLE_WEIGHT * title.count(t) + body.count(t) for t in folded), -doc[0], doc[1]

    return sorted((doc for doc in docs if _holds(doc, folded)), key=rank)


def _holds(doc: tuple[int, str, str, str], terms: list[str]) -> bool:
    text = _folded(f"{doc[2]}\n{doc[3]}")
    return all(term in text for term in terms)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


def _storable(text: str) -> str:
    return text.encode("utf-8", "replace").decode().replace("\0", " ")


@contextmanager
def open_cache(path: Path, hub: str, wait: float) -> Iterator[Cache]:
    """Opens the cache for one process at a time. A damaged or foreign one starts afresh."""
    with disk.locked(path.with_suffix(".lock"), wait):
        try:
            with closing(_connect(path, hub)) as database:
                try:
                    yield Cache(database)
                finally:
                    database.commit()  # what was fetched before a failure is still true
        except sqlite3.DatabaseError as error:
            path.unlink(missing_ok=True)
            reason = f"The cache {path} failed ({error}) and was removed."
            raise Unavailable(reason, "Run the command again to rebuild it.") from None


def _connect(path: Path, hub: str) -> sqlite3.Connection:
    database = sqlite3.connect(path)
    try:
        if Cache(database).note("hub") == [_VERSION, hub]:
            return database
    except sqlite3.DatabaseError:
        pass
    database.close()
    path.unlink(missing_ok=True)
    database = sqlite3.connect(path)
    full_text = has_full_text()
    database.executescript(f"BEGIN; {_TABLES} {_FULL_TEXT if full_text else ''}")
    Cache(database).set_note("full_text", full_text)
    Cache(database).set_note("hub", [_VERSION, hub])
    return database
