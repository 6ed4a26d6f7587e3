"""The store: the state folder on disk.

A writer opens it under its lock, and saves all its changes in one journalled commit. A reader takes
no lock. `Store` is the whole folder, and it has three parts: the `Log`, the JSON `Files`, and the
`Inbox` of deltas that wait.
"""

import errno
import hashlib
import json
import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import datetime, timezone
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import BinaryIO, TypedDict, cast

from rappterbook.adapters import disk
from rappterbook.core import intake, log, rules, secrets, state
from rappterbook.core.basics import (
    EPOCH,
    InvalidState,
    Json,
    LockTimeout,
    decode_text,
    encode,
    format_time,
    late_pattern,
    parse_json,
    printable,
)
from rappterbook.core.records import Agent, Delta, Entry, MessageKey
from rappterbook.core.state import ANY_NUMBER, ANY_TEXT, Collection, Query, RecordFile

# A segment is kept under this size, which is the most that GitHub advises for a file. A commit
# rewrites only the last segment.
SEGMENT_BYTES = 1_000_000
# The site publishes this many of the newest segments, and the gate checks them. The repository has
# all segments.
RECENT_SEGMENTS = 40
MAX_FILE_BYTES = 90_000_000  # GitHub refuses a file of 100 MB.
MAX_READ_BYTES = 200_000_000  # A file that someone else wrote may be larger, up to this.
LEDGER = "ledger.json"
REJECTED = ".rejected"  # The folder in which the inbox's unusable files are kept.
# This file exists from a redaction until the copies of its text outside the state have gone too.
ERASURE_UNFINISHED = ".unswept"

# One commit takes at most this many deltas, to bound its memory. The rest wait for the next.
_MOST_DELTAS = 200_000
# The first read of a delta asks for only this much, since allocating a large buffer is slow.
_USUAL_DELTA_BYTES = 16_384

# Such a function takes the name of a segment that a sparse checkout lacks, and returns its bytes.
Fetch = Callable[[str], bytes]
# These are a reader's open files, by name. The value is None if the file does not exist.
Snapshots = Mapping[str, BinaryIO | None]


def instant() -> datetime:
    """Returns the time to the microsecond. The engine reads the clock here, so tests can set it."""
    return datetime.now(timezone.utc)


def now() -> datetime:
    return instant().replace(microsecond=0)


def _damaged(path: Path, why: object) -> InvalidState:
    reason = secrets.mask(f"{path} is damaged: {why}.")
    return InvalidState(reason, f"Nothing was changed. Mend it, or {_way_back(path)}.")


def _way_back(path: Path) -> str:
    """Says how to get a damaged file back as it was, which depends on what git has of it.

    Every save changes the ledger. So no command that it names undoes a change that came with a
    change of the ledger, since that would take back actions which have been answered.
    """
    import shlex

    from rappterbook.adapters.git import Git

    state_folder = path.parents[1] if path.parent.name == "log" else path.parent
    git, command = Git(state_folder), f"git -C {shlex.quote(str(state_folder))}"
    name = path.relative_to(state_folder).as_posix()
    marked = ("--no-merges", "--full-diff", "--name-only", "--relative", "--format=%x00%H%n%b")
    is_log = name.startswith("log")  # Runs go on over an altered line, but not over other damage.
    history = git.ask("log", *marked, "--", name)
    manual = 'see "Recovery" in docs/operating.md'
    if not history:
        backup = "`restore` a backup, which lacks whatever has happened since"
        return f"{backup}. To mend a log, {manual}" if is_log else backup
    if name == LEDGER or git.ask("diff", "--name-only", "HEAD", "--", LEDGER):
        return manual
    if git.ask("diff", "--name-only", "HEAD", "--", name):
        return f"run `{command} checkout HEAD -- {shlex.quote(name)}`"
    if commit := _last_edit(history.split("\0")[1:], before_saves=is_log):
        revert = f"{command} revert --no-edit {commit[:12]}"
        return f"undo an edit of it with `{revert}`, and push. If that conflicts, {manual}"
    return manual


def _last_edit(commits: Iterable[str], before_saves: bool) -> str | None:
    """The newest commit that is no save, and that neither is a revert nor has been reverted.

    Each of `commits`, newest first, has lines with its id, its message and its files' names.
    Unless `before_saves` is true, the search ends at the newest save.
    """
    undone: set[str] = set()
    for text in commits:
        commit, *lines = text.splitlines()
        if LEDGER in lines and not before_saves:
            break
        if LEDGER not in lines and commit not in undone:
            if not (reverted := re.findall(r"This reverts commit (\w+)", text)):
                return commit
            undone.update(reverted)
    return None


def _with_unix_line_ends(data: bytes) -> bytes:
    """Undoes what git does to a checkout on Windows."""
    return data.replace(b"\r\n", b"\n")


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (a Path for each of 100,000 is slow)
    except FileNotFoundError:
        return []


# The log


def segment_name(number: int) -> str:
    return f"log/{number:06}.jsonl"


def last_segment(folder: Path) -> int:
    """The number of a state folder's last segment, or 0 where it has no log."""
    numbers = re.findall(r"(?m)^(\d{6})\.jsonl$", "\n".join(_names(folder / "log")))
    return int(max(numbers, default=0))


def first_recent(last: int) -> int:
    """The number of the first segment that the site holds, given that of the last."""
    return max(last - RECENT_SEGMENTS + 1, 1)


class Log:
    """The log's files, called segments, and the lines that have been added since the last save."""

    def __init__(self, folder: Path, journal: disk.Journal, fetch: Fetch | None) -> None:
        self._folder, self._journal, self._fetch = folder, journal, fetch
        last = last_segment(folder)
        self.last_segment = last or 1
        # The last segment is read at once, so that a reader sees the log at one moment.
        self.tail = _with_unix_line_ends(disk.read(folder / segment_name(last))) if last else b""
        self.last_batch = self._read_last_batch()  # It is empty where there is no log yet.
        self.unsaved: list[bytes] = []
        self._redacted: dict[int, Path] = {}  # Where rewritten segments wait in the journal.

    @property
    def first_recent(self) -> int:
        return first_recent(self.last_segment)

    @property
    def saved_hash(self) -> str:
        """The hash of the last line that is saved."""
        return log.line_hash(self._last_line()) if self.tail else log.GENESIS

    def _last_line(self) -> bytes:
        return self.tail[self.tail.rfind(b"\n", 0, -1) + 1 :].rstrip(b"\n")

    def _read_last_batch(self) -> Entry:
        if not self.tail:
            return {}
        try:
            batch: Entry = json.loads(self._last_line())
            version, _ = int(batch["format"]), dict(batch["digests"])
        except (ValueError, KeyError, TypeError):
            raise self._damage(self.last_segment, "its last line ends no batch") from None
        if version > log.FORMAT:
            reason = f"{self._folder} is in format {version}; this release reads {log.FORMAT}."
            raise InvalidState(reason, "Take a newer engine.")
        return batch

    def _damage(self, segment: int, why: str) -> InvalidState:
        return _damaged(self._folder / segment_name(segment), why)

    def _segment(self, number: int) -> bytes:
        name = segment_name(number)
        if number == self.last_segment:
            return self.tail
        try:
            return disk.read(self._redacted.get(number, self._folder / name))
        except FileNotFoundError:
            if self._fetch is None:
                raise self._damage(number, "it is missing") from None
        return self._fetch(name)

    def _parse(self, segment: int, line: bytes) -> Entry:
        try:
            entry: Entry = json.loads(line)
        except ValueError:
            raise self._damage(segment, "a line is not JSON") from None
        return entry

    def history(
        self, *, recent: bool = False, since: str = "", **conditions: object
    ) -> Iterator[Entry]:
        """The entries that match a `Query`, saved or not, newest first.

        With `recent` it reads only the segments that the site holds, which never need to be
        fetched. With a time for `since`, it stops after the segment in which that time falls.
        """
        query, last, unsaved = Query(**conditions), self.last_segment, list(self.unsaved)
        first = self.first_recent if recent else 1
        for number in range(last, first - 1, -1):
            data = b"\n".join([self._segment(number), *(unsaved if number == last else ())])
            lines = reversed(data.splitlines()) if query.may_match(data) else ()
            for _, line in query.sift(enumerate(filter(None, lines))):
                if query.matches(entry := self._parse(number, line)):
                    yield entry
            opening = data.lstrip().partition(b"\n")[0] if since else None
            if opening and self._parse(number, opening)["ts"] < since:
                return

    def by_request_key(self, keys: set[str], sent: datetime) -> dict[str, Entry]:
        """Returns the newest entry for each of these request keys that the log has.

        `sent` is when the earliest of the requests was sent. An id is remembered for
        `log.ID_LASTS`, so the search goes back that far before `sent`. The result may have other
        keys too.

        The log is the only record of the ids that have been used, so none can disagree with it.
        """
        # Searching the text for a few keys is faster than parsing every entry that has a key.
        wanted = tuple(keys) if len(keys) < 20 else ANY_TEXT
        found: dict[str, Entry] = {}
        for entry in self.history(since=format_time(sent - log.ID_LASTS), request_key=wanted):
            found.setdefault(entry["request_key"], entry)
        return found

    def replay(self, first: int = 1, to_record: dict[str, str] | None = None) -> log.Ledger:
        """Rebuilds the ledger from a segment on, and checks the chain as `Ledger.replay` does."""
        ledger = log.Ledger()
        lines = (
            (f"{segment:06}.jsonl line {number}", line)
            for segment in range(first, self.last_segment + 1)
            for number, line in enumerate(self._segment(segment).splitlines(), 1)
        )
        try:
            if first > 1:
                opening = json.loads(self._segment(first).partition(b"\n")[0])
                ledger.seq, ledger.hash = opening["seq"] - 1, opening["prev"]
            for _ in ledger.replay(lines, to_record):
                pass
        except (ValueError, KeyError, TypeError) as error:
            raise _damaged(self._folder / "log", error) from None
        return ledger

    def redact(
        self,
        is_meant: Callable[[Entry], bool],
        naming: str = "",
        after: int = 0,
        **conditions: object,
    ) -> list[Entry]:
        """Removes the text from each entry for which `is_meant` is true.

        Returns the `redaction` entries that the caller must log to record the change.

        To save time it looks only at the entries that hold the word `naming`, in any case, and
        that match the query. It skips the segments that end before the entry numbered `after`.
        """
        query, word = Query(**conditions), naming.lower().encode()
        records: list[Entry] = []

        def may_be_meant(text: bytes) -> bool:
            return query.may_match(text) and word in text.lower()

        def without_text(segment: int, lines: list[bytes]) -> list[bytes]:
            lines, hashes = list(lines), {}
            for place, line in enumerate(lines):
                entry = self._parse(segment, line) if may_be_meant(line) else None
                is_found = entry is not None and query.matches(entry) and is_meant(entry)
                if entry and is_found and (left := log.redacted(line)):
                    lines[place], hashes[str(entry["seq"])] = left, log.line_hash(left)
            if hashes:
                records.append({"kind": "redaction", "lines": hashes})
            return lines

        for number in range(self._segment_of(after) if after else 1, self.last_segment + 1):
            data = self._segment(number)
            lines = data.splitlines() if may_be_meant(data) else []
            left = without_text(number, lines)
            if left != lines and number == self.last_segment:
                self.tail = b"\n".join(left) + b"\n"
            elif left != lines:
                chunks = (line + b"\n" for line in left)
                self._redacted[number] = self._journal.stage(segment_name(number), chunks)
        self.unsaved = without_text(self.last_segment, self.unsaved)
        return records

    def _segment_of(self, seq: int) -> int:
        """Returns the number of the segment that holds entry `seq`, searching from the newest."""
        for number in range(self.last_segment, 1, -1):
            opening = self._segment(number).lstrip().partition(b"\n")[0]
            if opening and self._parse(number, opening)["seq"] <= seq:
                return number
        return 1

    def stage(self) -> None:
        """Puts the unsaved lines in the journal, and starts a new segment whenever one is full."""
        pending, size = [self.tail.rstrip(b"\n")] if self.tail else [], len(self.tail)
        for line in self.unsaved:
            if size + len(line) >= SEGMENT_BYTES and pending:
                self._journal.stage(segment_name(self.last_segment), [b"\n".join(pending), b"\n"])
                self.last_segment += 1
                pending, size = [], 0
            pending.append(line)
            size += len(line) + 1
        self.tail = b"\n".join(pending) + b"\n"
        self._journal.stage(segment_name(self.last_segment), [self.tail])

    def mark_saved(self, batch: Entry) -> None:
        self.last_batch, self.unsaved = batch, []
        self._redacted.clear()


# The JSON files


class Files:
    """Reads the state's JSON files, and knows which of them are as the engine last wrote them.

    It is the `Storage` that a `Network` reads through.
    """

    def __init__(self, folder: Path, snapshots: Snapshots, logged: dict[str, str]) -> None:
        self._folder, self._snapshots = folder, snapshots
        self.logged = logged  # Each file's digest as the log's last batch gives it.
        self.digests: dict[str, str] = {}  # Each file's digest on disk, once it has been computed.
        # If this is true, as in `repair`, invalid values are set aside and not reported as damage.
        self.tolerant = False
        self._converted: set[str] = set()  # The files that git has checked out with CR LF.

    def open(self, name: str) -> AbstractContextManager[BinaryIO]:
        if name not in self._snapshots:
            return (self._folder / name).open("rb")
        if (file := self._snapshots[name]) is None:
            raise FileNotFoundError(name)
        file.seek(0)
        return nullcontext(file)

    def exists(self, name: str) -> bool:
        if name in self._snapshots:
            return self._snapshots[name] is not None
        return (self._folder / name).exists()

    def digest(self, name: str) -> str | None:
        """A file's SHA-256, or None if the state has no such file."""
        if name not in self.digests and self._is_there(name):
            self.digests[name] = self._hash(name)
        return self.digests.get(name)

    def is_as_logged(self, name: str) -> bool:
        """Whether a file holds the very bytes that the engine wrote, so that they need no check."""
        return name in self.logged and self.digests.get(name) == self.logged[name]

    def edited(self) -> list[str]:
        """The files that someone has changed by hand since the last batch."""
        return [n for n, digest in self.digests.items() if self.logged.get(n, digest) != digest]

    def _is_there(self, name: str) -> bool:
        if self.exists(name):
            return not self._is_another_programs(name)
        if name in self.logged:
            raise _damaged(self._folder / name, "it is missing")
        return False

    def _is_another_programs(self, name: str) -> bool:
        """Says whether another program wrote this file, under the name of an optional one of ours.

        The log cannot tell us, because an older engine leaves a file that it does not know out of
        the digests. So our optional files have `written_by` in their `_meta`.
        """
        if name in self.logged or not rules.FILES[name].optional:
            return False
        with self.open(name) as file:
            data = file.read(MAX_READ_BYTES)
        try:
            return bool(json.loads(data)["_meta"]["written_by"] != state.WRITTEN_BY)
        except (LookupError, TypeError):
            return True
        except (ValueError, RecursionError):  # If it is ours, it must be reported as damaged.
            return not re.search(rb'"written_by":\s*"%b"' % state.WRITTEN_BY.encode(), data)

    def _hash(self, name: str) -> str:
        digest = hashlib.sha256()
        with self.open(name) as file:
            while chunk := file.read(1 << 18):
                if file.tell() > MAX_READ_BYTES:
                    why = f"it is past the limit of {MAX_READ_BYTES:,} bytes"
                    raise _damaged(self._folder / name, why)
                digest.update(chunk)
        found = digest.hexdigest()
        if self.logged.get(name, found) == found:
            return found
        with self.open(name) as file:
            if hashlib.sha256(_with_unix_line_ends(file.read())).hexdigest() != self.logged[name]:
                return found
        self._converted.add(name)
        return self.logged[name]

    def _lines(self, name: str) -> list[bytes]:
        with self.open(name) as file:
            is_converted = name in self._converted
            return list(map(_with_unix_line_ends, file)) if is_converted else file.readlines()

    def document(self, name: str) -> Json:
        """Returns a file, parsed in full and checked. A missing file gives an empty document."""
        if self.digest(name) is None:
            return rules.FILES[name].empty()
        try:
            with self.open(name) as file:
                document: Json = parse_json(decode_text(file.read()), max_nesting=None)
        except ValueError as error:
            raise _damaged(self._folder / name, error) from None
        if self.tolerant and name in rules.RECORD_FILES:
            rules.RECORD_FILES[name].set_odd_values_aside(document)
        if why := rules.FILES[name].damage(document):
            if declared := rules.RECORD_FILES.get(name):
                declared.set_odd_values_aside(document)
                why += "" if declared.damage(document) else " (`repair` can set it aside)"
            raise _damaged(self._folder / name, why)
        return document

    def documents(self) -> dict[str, Json]:
        """Every state file that exists, parsed in full from the disk."""
        return {name: self.document(name) for name in list(self.digests)}

    def records(self, file: RecordFile) -> Collection:
        if self.digest(file.name) is None:
            return file.from_document(file.empty())
        if self.is_as_logged(file.name):
            records = file.from_lines(self._lines(file.name))
        else:
            records = file.from_document(self.document(file.name))
        if isinstance(records, state.Table) and file.agent_fields and self.needs_check(file):
            agents = cast("state.Table[Agent]", self.records(state.AGENTS))
            if why := records.unknown_agent(agents):
                raise _damaged(self._folder / file.name, why)
        with self.open(file.name) as opened:
            records.size = disk.status_of(opened).st_size
        return records

    def needs_check(self, file: RecordFile) -> bool:
        """Whether a file is not as the engine wrote it, or names agents and agents.json is not."""
        names = [file.name, *([state.AGENTS.name] if file.agent_fields else [])]
        return not all(self.digest(name) and self.is_as_logged(name) for name in names)

    def notes(self, agent_id: str) -> str | None:
        """Returns an agent's notes, or None if it has none.

        Release 1.1.0 may have written to the old file name after we renamed the file, so the
        contents of both files are joined.
        """
        found = []
        for name in filter(None, (notes_name(agent_id), self.unportable_notes(agent_id))):
            with suppress(FileNotFoundError):
                found.append(disk.read(self._folder / name).decode("utf-8", "replace"))
        return "".join(found) if found else None

    def unportable_notes(self, agent_id: str) -> str | None:
        """Returns the notes file that release 1.1.0 wrote, if Windows reserves its name."""
        # We list the folder, since on Windows such a name always seems to exist, and opens a
        # device.
        if _DEVICE.match(agent_id) and f"{agent_id}.md" in _names(self._folder / "memory"):
            return f"memory/{agent_id}.md"
        return None

    def agents_with_notes(self) -> set[str]:
        return {author_of_notes(path.name) for path in self._folder.glob("memory/*.md")}


# Windows treats a file whose name starts like this as a device, and git there refuses to check it
# out.
_DEVICE = late_pattern(r"(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)", re.IGNORECASE)


def notes_name(agent_id: str) -> str:
    """Returns the path of an agent's notes within the state folder.

    A name that Windows reserves gets an underscore in front. No id starts with one, so it cannot
    clash.
    """
    return f"memory/_{agent_id}.md" if _DEVICE.match(agent_id) else f"memory/{agent_id}.md"


def author_of_notes(path: str) -> str:
    """The agent whose notes a file holds."""
    name = Path(path).stem
    return name[1:] if name.startswith("_") and _DEVICE.match(name[1:]) else name


# The inbox


class Inbox:
    """The folder of deltas that wait to be applied. Saving the store removes the files read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.consumed: dict[str, int] = {}  # Each file that has been read, with its CRC-32.
        self.rejected: dict[str, str] = {}  # Each unusable file, with the name it is to be given.

    def take(self, on_unusable: Callable[[str, str, str], None]) -> list[Delta]:
        """Reads the waiting deltas, and returns them in the order of their file names.

        For each file that is not a delta, it calls `on_unusable` with the file's name, the name
        under which it will be kept, and the reason.
        """
        deltas = []
        prefix = f"{self._folder / 'inbox'}{os.sep}"
        for name in inbox_names(self._folder)[:_MOST_DELTAS]:
            try:
                data, delta = read_delta(prefix + name)
            except (ValueError, OSError) as error:
                if os.path.lexists(prefix + name):  # Otherwise its writer has just deleted it.
                    kept, reason = rejection(name, error)
                    self.rejected[f"inbox/{name}"] = kept
                    on_unusable(name, kept, reason)
                continue
            self.consumed[f"inbox/{name}"] = zlib.crc32(data)
            deltas.append(delta)
        return deltas


def inbox_names(folder: Path) -> list[str]:
    """The names of the deltas in a state folder's inbox."""
    names = _names(folder / "inbox")
    return sorted(name for name in names if name[-5:].lower() == ".json" and name[0] != ".")


def rejection(name: str, error: Exception) -> tuple[str, str]:
    """Where an unusable file from the inbox is kept, and why it is unusable."""
    why = error.strerror if isinstance(error, OSError) else error
    reason = secrets.mask(printable(f"The file cannot be used: {why}."))
    return f"{REJECTED}/{time.time_ns()}-{name[-50:]}", reason


# Without O_NONBLOCK, a named pipe in the inbox would make the run wait for ever.
_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def read_delta(path: str, tries_left: int = 10) -> tuple[bytes, Delta]:
    """Reads a file of the inbox, and returns its bytes and its delta.

    It raises ValueError or OSError if the file is unusable.
    """
    descriptor = os.open(path, _READ_ONLY)
    try:
        data = os.read(descriptor, _USUAL_DELTA_BYTES)
        if len(data) == _USUAL_DELTA_BYTES:
            data += os.read(descriptor, intake.MAX_DELTA)
        try:
            return data, intake.read_delta(data)
        except ValueError:
            # A writer that does not rename its file into place may be in the middle of it.
            is_cut_short = not data.rstrip().endswith(b"}") and len(data) <= intake.MAX_DELTA
            is_new = time.time() - os.fstat(descriptor).st_mtime < 2
            if not (tries_left and is_cut_short and is_new):
                raise
    finally:
        os.close(descriptor)
    time.sleep(0.05)
    return read_delta(path, tries_left - 1)


def queue(folder: Path, delta: Delta) -> tuple[Path, bool]:
    """Puts a delta in the inbox. It returns the file, and False if its Issue was there already."""
    # Deltas of the same second are applied in the order of their files' names.
    in_order = f"{time.time_ns()}-{os.urandom(4).hex()}"
    name = f"issue-{delta['issue']}" if "issue" in delta else in_order
    path = folder / "inbox" / f"{name}.json"
    return path, not path.exists() and disk.write_atomic(path, encode(delta) + b"\n")


# The folder as a whole


class NumberedFrom(TypedDict):
    """The log entry after which an inbox item's cursor is its position in the log.

    Release 1.0 made cursors from times, and items older than this entry keep such cursors.
    """

    seq: int
    ts: str


class Store:
    """An open state folder. To write, change `network`, `record` why, and then `save`.

    A reader's store has no lock. It holds a `disk.snapshot` of each file instead, which is enough
    because a save replaces a file and never rewrites it.
    """

    def __init__(
        self, folder: Path, snapshots: Snapshots | None = None, fetch: Fetch | None = None
    ) -> None:
        self.folder = folder
        # A writer reads the clock while it holds the lock, so that batches are in order of time.
        self.now = now()
        self.journal = disk.Journal(folder)
        self.log = Log(folder, self.journal, fetch)
        logged = dict(self.log.last_batch.get("digests", {}))
        self.files = Files(folder, {} if snapshots is None else snapshots, logged)
        self.entries: list[Entry] = []  # The log entries of this run, saved or not.
        self.other_files: dict[str, bytes] = {}  # By name, further files for `save` to write.
        self.set_aside: dict[str, str] = {}  # Other programs' files, with the names they will get.
        # The redacted lines whose `redaction` entries were lost with the log's end, for `repair`.
        self.lost_redactions: dict[str, str] = {}
        self._inbox = Inbox(folder)
        self._is_new = self._is_checked = False

    def load(self, tolerant: bool = False) -> "Store":
        """Reads the ledger and the counters. With `tolerant`, invalid values are set aside."""
        self.files.tolerant = tolerant
        self.ledger = self._read_ledger()
        stats = self.files.document(state.STATS.name)
        self._saved_stats = dict(stats)
        lists_posts = self.files.exists(state.POSTS.name) or not stats.get("total_posts")
        self.network = state.Network(rules.RECORD_FILES.values(), self.files, stats, lists_posts)
        return self

    def _read_ledger(self) -> log.Ledger:
        try:
            with self.files.open(LEDGER) as file:
                ledger = log.Ledger(json.loads(file.read()))
        except FileNotFoundError:
            return self.log.replay(to_record=self.lost_redactions if self.files.tolerant else None)
        except (ValueError, KeyError, TypeError):
            if self.log.tail:
                reason = f"{self.folder / LEDGER} is damaged: it is no ledger."
                hint = "Delete it, and run `rappterbook repair`, which rebuilds it from the log."
                raise InvalidState(reason, hint) from None
            if not self.files.tolerant:
                reason = f"{self.folder / LEDGER} is some other program's file."
                raise InvalidState(reason, "`rappterbook repair` gives it another name.") from None
            self._set_aside(LEDGER)
            return log.Ledger()
        if ledger.hash != self.log.saved_hash:
            why = f"it does not end in entry {ledger.seq} as ledger.json says"
            raise _damaged(self.folder / "log", why)
        return ledger

    def _set_aside(self, name: str) -> None:
        """Makes `save` keep another program's file under an unused name, since we need `name`."""
        names = (f"{name.removesuffix('.json')}.imported{n or ''}.json" for n in count())
        self.set_aside[name] = next(new for new in names if not (self.folder / new).exists())

    def check(self, create: bool = False) -> None:
        """Parses each file whose digest differs from the log's, and raises if one is damaged.

        With `create`, a folder that has no state yet gets an empty one at the next save.
        """
        if self._is_checked:
            return
        self._is_checked = True
        network, files = self.network, self.files
        for file in rules.RECORD_FILES.values():
            if files.needs_check(file):
                network.records(file)
        for file in (state.AGENTS, state.CHANNELS):
            if file.name not in files.digests and self._saved_stats.get(f"total_{file.key}"):
                raise _damaged(self.folder / file.name, "it is missing")
        if files.edited() or not files.logged:
            network.stats.update(network.counters(recount=True))
        self._is_new = create and not files.digests

    # Reading

    def outcomes(self, hub: str, numbers: Iterable[int]) -> dict[int, Entry]:
        """Returns the log entry of each of these requests that has been handled, by number."""
        wanted = {number for number in numbers if self.ledger.has(hub, number)}
        found: dict[int, Entry] = {}
        history = self.log.history(issue=ANY_NUMBER)
        while len(found) < len(wanted) and (entry := next(history, None)):
            if entry["issue"] in wanted and entry.get("hub", log.GITHUB) == hub:
                found[entry["issue"]] = self._with_outcome(entry)
        return {number: found.get(number) or intake.too_old(number) for number in sorted(wanted)}

    def _with_outcome(self, entry: Entry) -> Entry:
        if "first_seq" not in entry:
            return entry
        first = next(self.log.history(seq=entry["first_seq"]))
        return rules.with_outcome_of(first, entry, self.network, instant())

    @property
    def last_saved(self) -> str | None:
        """The time of the last batch, if there has been one."""
        return self.log.last_batch.get("ts")

    @cached_property
    def numbered_from(self) -> NumberedFrom:
        """The value in changes.json, or else the one that the next save will write there."""
        if stored := self.network.changes.head.get("numbered_from"):
            return {"seq": stored["seq"], "ts": stored["ts"]}
        before = self.last_saved or format_time(self.now)
        had_posts = self._saved_stats.get("total_posts") or len(self.network.posts)
        return {"seq": self.log.last_batch.get("seq", 0), "ts": before if had_posts else EPOCH}

    def signature(self) -> list[object]:
        """A value that changes whenever a file does. It reads none of them, and so is quick."""
        found: list[object] = [self.ledger.hash]
        for name in rules.FILES:
            with suppress(FileNotFoundError), self.files.open(name) as file:
                found.append([name, *_version(file)])
        return found

    def is_on_site(self, name: str) -> bool:
        """Whether the site holds a file. It holds no old segment, and nothing of a later batch."""
        if name.startswith("log/"):
            first, last = self.log.first_recent, self.log.last_segment
            return segment_name(first) <= name <= segment_name(last)
        return name in rules.REQUIRED_FILES or name == LEDGER or self.files.exists(name)

    def for_site(self, name: str) -> bytes:
        """Returns a file's bytes as the site publishes them.

        A missing file is an empty document.
        """
        if name == segment_name(self.log.last_segment):
            return self.log.tail
        if name == LEDGER and self.log.first_recent > 1:
            return b'{"first_segment":%d,%b' % (self.log.first_recent, self.ledger.render()[1:])
        try:
            with self.files.open(name) as file:
                return _with_unix_line_ends(file.read())
        except FileNotFoundError:
            return self.ledger.render() if name == LEDGER else encode(rules.FILES[name].empty())

    # Changing

    def take_inbox(self, ts: str) -> list[Delta]:
        """Returns the waiting deltas. Any other file is logged as refused, and moved aside."""

        def refuse(name: str, kept: str, reason: str) -> None:
            self.other_files[f"{kept}.reason.txt"] = reason.encode() + b"\n"
            entry: Entry = {
                "kind": "action",
                "action": None,
                "agent_id": None,
                "outcome": "refused",
                "file": secrets.mask(printable(name)),
                "code": "unusable_delta",
                "reason": reason,
                "hint": f"It is kept in state/{REJECTED}/.",
            }
            self.record(entry, ts)

        return self._inbox.take(refuse)

    def record_edits(self, ts: str) -> None:
        """Logs each file that was edited by hand. It does so only at the start of a batch."""
        for name in () if self.log.unsaved else self.files.edited():
            self._append({"kind": "edit", "file": name, "digest": self.files.digests[name]}, ts)

    def record(self, entry: Entry, ts: str) -> None:
        """Adds an entry to the log, and gives it its `seq` and `ts`."""
        if not self.log.unsaved:
            self.record_edits(ts)
        self._append(entry, ts)
        if entry["kind"] == "arrived":
            self._note_local_comments(entry["messages"])

    def _append(self, entry: Entry, ts: str) -> None:
        self.log.unsaved.append(self.ledger.append(ts, entry))
        self.entries.append(entry)

    def _note_local_comments(self, messages: list[str]) -> None:
        """Records the highest local comment number, by which an outdated hub can be detected."""
        posts = self.network.posts
        for key in messages:
            local = re.fullmatch(r"c(\d+)", MessageKey(key).comment_id or "")
            if local and int(local[1]) > posts.meta.get("highest_comment", 0):
                posts.meta["highest_comment"], posts.changed = int(local[1]), True

    def save(self, now: datetime) -> bool:
        """Saves all changes, whole or not at all. Returns False if there was nothing to save."""
        network = self.network
        has_changed = any(records.changed for records in network.loaded.values())
        has_more = self.log.unsaved or self.other_files or network.new_notes
        if not (has_changed or has_more or self._is_new):
            return False
        if "numbered_from" not in network.changes.head:
            network.changes.head["numbered_from"] = self.numbered_from
            network.changes.changed = True
        digests = self._stage_state(now)
        batch: Entry = {"kind": "batch", "format": log.FORMAT, "digests": digests}
        self.record(batch, format_time(now))
        self.log.stage()
        if not (self.folder / ".gitignore").exists():
            self.journal.stage(".gitignore", [b"/.*\n"])
        # The ledger goes last, so a reader who finds it unchanged knows that no file has changed.
        self.journal.stage(LEDGER, [self.ledger.render()])
        self.journal.commit(self._inbox.consumed | self._superseded_notes(), self._inbox.rejected)
        self._mark_saved(batch)
        return True

    def _stage_state(self, now: datetime) -> dict[str, str]:
        """Puts each file that has changed in the journal, and returns the digests of all."""
        network, digests = self.network, dict(self.files.digests)
        network.update_counts(now)
        if network.stats != self._saved_stats and "last_updated" in network.stats:
            network.stats["last_updated"] = format_time(now)
        for name, records in network.loaded.items():
            if self._needs_writing(records):
                if name not in digests and self.files.exists(name):
                    self._set_aside(name)
                digests[name] = self._stage_records(records, now)
        for name, new in self.set_aside.items():
            self.journal.stage(new, [(self.folder / name).read_bytes()])
        if network.stats != self._saved_stats or not self.files.is_as_logged(state.STATS.name):
            text = json.dumps(network.stats, indent=2) + "\n"
            digests[state.STATS.name] = self._stage(state.STATS.name, [text.encode()])
        for agent_id, notes in network.new_notes.items():
            self.journal.stage(notes_name(agent_id), [notes.encode()])
        for name, data in self.other_files.items():
            self.journal.stage(name, [data])
        return digests

    def _superseded_notes(self) -> dict[str, int]:
        """Returns the old names of the notes files that this save renames, with their CRCs."""
        names = filter(None, map(self.files.unportable_notes, self.network.new_notes))
        return {name: zlib.crc32(disk.read(self.folder / name)) for name in names}

    def _needs_writing(self, records: Collection) -> bool:
        """Says whether to write a file. One edited by hand is rewritten, to restore our layout."""
        file = records.file
        if file is state.POSTS and not self.network.lists_posts:
            return False
        is_wanted = file.name in self.files.digests or not file.optional
        return records.changed or (is_wanted and not self.files.is_as_logged(file.name))

    def _stage_records(self, records: Collection, now: datetime) -> str:
        """Stages a file, and returns its digest.

        If it is too large, expendable records are dropped.
        """
        while True:
            try:
                return self._stage(records.file.name, records.chunks())
            except InvalidState:
                if not records.shed():
                    raise
                self.network.update_counts(now)

    def _stage(self, name: str, chunks: Iterable[bytes]) -> str:
        """Stages a file, and returns its digest. It raises InvalidState if that is too large."""
        digest = hashlib.sha256()

        def measured() -> Iterator[bytes]:
            size = 0
            for chunk in chunks:
                if (size := size + len(chunk)) > MAX_FILE_BYTES:
                    reason = f"{name} would pass the limit of 90 MB, so nothing was saved."
                    raise InvalidState(reason, "Remove records that are no longer needed.")
                digest.update(chunk)
                yield chunk

        self.journal.stage(name, measured())
        return digest.hexdigest()

    def _mark_saved(self, batch: Entry) -> None:
        self.log.mark_saved(batch)
        self.files.digests, self.files.logged = dict(batch["digests"]), dict(batch["digests"])
        self._inbox, self._is_new = Inbox(self.folder), False
        self._saved_stats = dict(self.network.stats)
        for pending in (self.set_aside, self.other_files, self.network.new_notes):
            pending.clear()
        for records in self.network.loaded.values():
            records.changed = False


# Opening a store


def _check_exists(folder: Path) -> None:
    if not folder.is_dir():
        hint = "Run this in an instance's folder, set STATE_DIR, or start one with `up` or `init`."
        raise InvalidState(f"There is no state folder at {folder}.", hint)


@contextmanager
def open_store(
    folder: Path, wait: float, create: bool, tolerant: bool, fetch: Fetch | None = None
) -> Iterator[Store]:
    """The store, locked and checked, for a writer. It waits up to `wait` seconds for the lock."""
    if create:
        (folder / "inbox").mkdir(parents=True, exist_ok=True)
    _check_exists(folder)
    with ExitStack() as stack:
        try:
            stack.enter_context(disk.locked(folder / ".lock", wait))
        except OSError as error:  # Nobody writes to a read-only folder, so it needs no lock.
            if error.errno != errno.EROFS and os.access(folder, os.W_OK):
                raise
        disk.Journal(folder).recover()
        store = Store(folder, fetch=fetch).load(tolerant)
        store.check(create)
        yield store


@contextmanager
def read_store(folder: Path, wait: float, fetch: Fetch | None = None) -> Iterator[Store]:
    """The store as one batch left it, for a reader. Neither it nor a writer waits for the other.

    It takes a snapshot of every file, and tries again if a save was under way meanwhile.
    """
    _check_exists(folder)
    journal, deadline = disk.Journal(folder), time.monotonic() + wait
    while time.monotonic() <= deadline:
        with ExitStack() as stack:
            snapshots: dict[str, BinaryIO | None] = dict.fromkeys((LEDGER, *rules.FILES))
            for name in snapshots:
                with suppress(FileNotFoundError):
                    snapshots[name] = stack.enter_context(disk.snapshot(folder / name))
            try:
                store = Store(folder, snapshots, fetch)
            except InvalidState:  # The log looks cut while a batch is in only one of its segments.
                if _is_at_rest(journal, snapshots[LEDGER]):
                    raise
                store = None
            if store and _is_at_rest(journal, snapshots[LEDGER]):
                try:
                    yield store.load()
                finally:
                    snapshots.clear()
                return
        with suppress(LockTimeout), disk.locked(folder / ".lock", 0):
            journal.recover()  # Nobody holds the lock, so the writer of that save was killed.
        time.sleep(0.002)
    # A save was under way at every try, so this reader waits for the lock like a writer.
    with open_store(folder, wait, False, False, fetch) as store:
        yield store


def _is_at_rest(journal: disk.Journal, ledger: BinaryIO | None) -> bool:
    """Whether no save is under way, and none has ended since a reader took this ledger."""
    if journal.is_committing():
        return False
    try:
        with disk.snapshot(journal.root / LEDGER) as latest:
            return ledger is not None and _version(ledger) == _version(latest)
    except FileNotFoundError:
        return ledger is None


def _version(file: BinaryIO) -> tuple[int, int, int]:
    """Returns values that change when another file replaces this one under the same name."""
    status = disk.status_of(file)
    return status.st_size, status.st_mtime_ns, status.st_ino
