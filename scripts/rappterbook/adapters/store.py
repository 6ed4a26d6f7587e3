"""The store: a state folder, opened under its lock and saved in one journalled commit."""

import errno
import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from pathlib import Path

from rappterbook.adapters import disk
from rappterbook.core import intake, log, secrets, state
from rappterbook.core.basics import (
    InvalidState,
    Json,
    decode_text,
    encode,
    format_time,
    parse_json,
    printable,
)
from rappterbook.core.records import Collection

SEGMENT_BYTES = 1_000_000  # GitHub's advice for a file; a commit rewrites only the last segment
MAX_FILE_BYTES = 90_000_000
REJECTED = ".rejected"
_MOST_DELTAS = 200_000  # in one commit, to bound memory; the rest wait for the next


def now() -> datetime:
    return datetime.now(timezone.utc).replace(microsecond=0)


class Store:
    """An open state folder. Change `network`, `record` why, then `save`."""

    def __init__(self, folder: Path, create: bool, foreign: bool) -> None:
        self.folder, self._foreign = folder, foreign
        self.now = now()  # taken under the lock, so that batches are in order of time
        self.journal = disk.Journal(folder)
        self.journal.recover()
        self.entries: list[Json] = []  # recorded by this run, saved or not
        self.texts: dict[str, bytes] = {}  # soul files to write with the next save
        self._lines: list[bytes] = []
        self._consumed: dict[str, int] = {}
        self._rejected: dict[str, str] = {}
        self._tail = self._read_tail()
        self.logged: Json = self._last_batch().get("digests", {})
        self.ledger = self._read_ledger()
        self.digests: dict[str, str] = {}
        self.network = self._read_network()
        self._stats = dict(self.network.stats)
        if {"agents.json", "stats.json"} & set(self.edited()) or not self.logged:
            self.network.stats.update(self.network.counters(recount=True))
        self._fresh = create and not self.digests

    # Reading

    def _damaged(self, name: str, why: object) -> InvalidState:
        path = self.folder / name
        return InvalidState(
            secrets.mask(f"{path} is damaged: {why}."),
            f"Nothing was changed. Mend it, or restore it with `git checkout HEAD -- {path}`.",
        )

    def segments(self) -> list[Path]:
        return sorted(self.folder.glob("log/[0-9]*.jsonl"))

    def _read_tail(self) -> bytes:
        segments = self.segments()
        self._segment = segments[-1].name if segments else "000001.jsonl"
        return segments[-1].read_bytes().replace(b"\r\n", b"\n") if segments else b""

    def _last_line(self) -> bytes:
        return self._tail[self._tail.rfind(b"\n", 0, -1) + 1 :].rstrip(b"\n")

    def _last_batch(self) -> Json:
        if not self._tail:
            return {}
        try:
            batch: Json = json.loads(self._last_line())
            version, _ = int(batch["format"]), dict(batch["digests"])
        except (ValueError, KeyError, TypeError):
            raise self._damaged(f"log/{self._segment}", "its last line ends no batch") from None
        if version > log.FORMAT:
            reason = f"{self.folder} is in format {version}; this release reads {log.FORMAT}."
            raise InvalidState(reason, "Take a newer engine.")
        return batch

    def _read_ledger(self) -> log.Ledger:
        try:
            ledger = log.Ledger(json.loads((self.folder / "ledger.json").read_bytes()))
        except FileNotFoundError:
            return self.replay()
        except (ValueError, KeyError, TypeError):
            raise self._damaged(
                "ledger.json", "it is no ledger (delete it to rebuild it)"
            ) from None
        if ledger.hash != (log.line_hash(self._last_line()) if self._tail else log.GENESIS):
            raise self._damaged("log", f"it does not end in entry {ledger.seq} as ledger.json says")
        return ledger

    def replay(self) -> log.Ledger:
        """The ledger that the whole log gives, with every link of the chain checked."""
        ledger = log.Ledger()
        lines = (
            (f"{path.name} line {number}", line)
            for path in self.segments()
            for number, line in enumerate(path.read_bytes().splitlines(), 1)
        )
        try:
            for _ in ledger.replay(lines):
                pass
        except ValueError as error:
            raise self._damaged("log", error) from None
        return ledger

    def history(self, holding: bytes = b"") -> Iterator[Json]:
        """Saved log entries, newest first. Lines without the text `holding` are skipped."""
        for path in reversed(self.segments()):
            for line in reversed(path.read_bytes().splitlines()):
                if holding in line:
                    try:
                        yield json.loads(line)
                    except ValueError:
                        raise self._damaged(f"log/{path.name}", "a line is not JSON") from None

    def _read_network(self) -> state.Network:
        files: dict[str, Collection] = {}
        for name in state.RECORDS:
            lines = self._read_lines(name)
            size = sum(map(len, lines or ()))
            ours = lines is not None and self.digests[name] == self.logged.get(name)
            files[name] = state.collection(
                name, lines if ours and lines else self._parse(name, lines)
            )
            files[name].size = size
        stats = self._parse("stats.json", self._read_lines("stats.json"))
        for name in ("agents", "channels"):
            if f"{name}.json" not in self.digests and stats.get(f"total_{name}"):
                raise self._damaged(f"{name}.json", "it is missing")
        indexed = "posted_log.json" in self.digests or not stats.get("total_posts")
        return state.Network(files, stats, indexed)

    def _read_lines(self, name: str) -> list[bytes] | None:
        try:
            with (self.folder / name).open("rb") as file:
                lines = file.readlines()
        except FileNotFoundError:
            if name in self.logged:
                raise self._damaged(name, "it is missing") from None
            return None
        digest = hashlib.sha256()
        for start in range(0, len(lines), 2000):
            digest.update(b"".join(lines[start : start + 2000]))
        self.digests[name] = digest.hexdigest()
        return lines

    def _parse(self, name: str, lines: list[bytes] | None) -> Json:
        if lines is None:
            return state.empty_document(name)
        try:
            text = decode_text(b"".join(lines))
            lines.clear()
            document: Json = parse_json(text, max_nesting=None)
        except ValueError as error:
            raise self._damaged(name, error) from None
        if self._foreign:
            state.set_aside(name, document)
        if why := state.damage(name, document):
            raise self._damaged(name, f"{why} (`repair` can set an odd id or value aside)")
        return document

    def documents(self) -> dict[str, Json]:
        """Each state file that exists, parsed whole from the disk."""
        return {name: self._parse(name, self._read_lines(name)) for name in list(self.digests)}

    def edited(self) -> list[str]:
        """The files that are not as the last batch left them."""
        return [n for n, digest in self.digests.items() if self.logged.get(n, digest) != digest]

    def soul(self, agent_id: str) -> str | None:
        name = f"memory/{agent_id}.md"
        try:
            data = self.texts.get(name) or (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None
        return data.decode("utf-8", "replace")

    # The inbox

    def take_inbox(self, now: datetime) -> list[Json]:
        """The waiting deltas, by file name. `save` removes their files."""
        deltas = []
        prefix = f"{self.folder / 'inbox'}{os.sep}"
        for name in inbox_names(self.folder)[:_MOST_DELTAS]:
            try:
                data, delta = read_delta(prefix + name)
            except (ValueError, OSError) as error:
                if os.path.lexists(prefix + name):  # else its writer has taken it back
                    self._reject(name, error, now)
                continue
            self._consumed[f"inbox/{name}"] = zlib.crc32(data)
            deltas.append(delta)
        return deltas

    def _reject(self, name: str, error: Exception, now: datetime) -> None:
        kept, reason = rejection(name, error)
        self._rejected[f"inbox/{name}"] = kept
        self.texts[f"{kept}.reason.txt"] = reason.encode() + b"\n"
        entry: Json = {"kind": "action", "action": None, "agent_id": None, "outcome": "refused"}
        entry |= {"file": secrets.mask(printable(name)), "code": "unusable_delta", "reason": reason}
        self.record({**entry, "hint": f"It is kept in state/{REJECTED}/."}, format_time(now))

    # Saving

    def record(self, entry: Json, ts: str) -> None:
        if not self._lines:
            # A valid edit by hand is accepted, and goes on record before whatever follows it.
            edits = [{"kind": "edit", "file": n, "digest": self.digests[n]} for n in self.edited()]
            self._lines = [self.ledger.append(ts, edit) for edit in edits]
            self.entries += edits
        self._lines.append(self.ledger.append(ts, entry))
        self.entries.append(entry)

    def save(self, now: datetime, force: bool = False) -> bool:
        """Commits what has changed, and says whether anything had."""
        network = self.network
        changed = any(records.changed for records in network.files.values())
        if not (changed or self._lines or self.texts or force or self._fresh):
            return False
        network.settle(now)
        if network.stats != self._stats and "last_updated" in network.stats:
            network.stats["last_updated"] = format_time(now)
        digests = dict(self.digests)
        for name, records in network.files.items():
            unsourced = name == "posted_log.json" and not network.indexed
            if (records.changed or not self._is_ours(name)) and not unsourced:
                digests[name] = self._stage(name, records.chunks())
        if network.stats != self._stats or not self._is_ours("stats.json"):
            text = json.dumps(network.stats, indent=2) + "\n"
            digests["stats.json"] = self._stage("stats.json", [text.encode()])
        for name, data in self.texts.items():
            self.journal.stage(name, [data])
        self.record({"kind": "batch", "format": log.FORMAT, "digests": digests}, format_time(now))
        self._stage_log()
        self.journal.stage("ledger.json", [self.ledger.render()])
        if not (self.folder / ".gitignore").exists():
            self.journal.stage(".gitignore", [b"/.*\n"])
        self.journal.commit(self._consumed, self._rejected)
        self.digests, self.logged = digests, dict(digests)
        self._lines, self.texts, self._consumed, self._rejected = [], {}, {}, {}
        self._stats, self._fresh = dict(network.stats), False
        for records in network.files.values():
            records.changed = False
        return True

    def _is_ours(self, name: str) -> bool:
        return name in self.logged and self.digests[name] == self.logged[name]

    def _stage(self, name: str, chunks: Iterable[bytes]) -> str:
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

    def _stage_log(self) -> None:
        pending, size = [self._tail.rstrip(b"\n")] if self._tail else [], len(self._tail)
        for line in self._lines:
            if size + len(line) >= SEGMENT_BYTES and pending:
                self.journal.stage(f"log/{self._segment}", [b"\n".join(pending), b"\n"])
                self._segment = f"{int(self._segment.partition('.')[0]) + 1:06}.jsonl"
                pending, size = [], 0
            pending.append(line)
            size += len(line) + 1
        self._tail = b"\n".join(pending) + b"\n"
        self.journal.stage(f"log/{self._segment}", [self._tail])


@contextmanager
def open_store(folder: Path, wait: float, create: bool, foreign: bool) -> Iterator[Store]:
    """`foreign` sets aside the values that would count as damage. Only `repair` asks for it."""
    if create:
        (folder / "inbox").mkdir(parents=True, exist_ok=True)
    elif not folder.is_dir():
        hint = "Run this in an instance's folder, set STATE_DIR, or start one with `up` or `init`."
        raise InvalidState(f"There is no state folder at {folder}.", hint)
    with ExitStack() as stack:
        try:
            stack.enter_context(disk.locked(folder / ".lock", wait))
        except OSError as error:  # nobody writes to a read-only folder, so it needs no lock
            if error.errno != errno.EROFS and os.access(folder, os.W_OK):
                raise
        yield Store(folder, create, foreign)


def inbox_names(folder: Path) -> list[str]:
    try:
        names = os.listdir(folder / "inbox")  # noqa: PTH208 (names only: there may be 100,000)
    except FileNotFoundError:
        return []
    return sorted(name for name in names if name[-5:].lower() == ".json" and name[0] != ".")


def rejection(name: str, error: Exception) -> tuple[str, str]:
    """Where an unusable file from the inbox is kept, and why."""
    why = error.strerror if isinstance(error, OSError) else error
    reason = secrets.mask(printable(f"The file cannot be used: {why}."))
    return f"{REJECTED}/{time.time_ns()}-{name[-50:]}", reason


def read_delta(path: str, patience: int = 10) -> tuple[bytes, Json]:
    flags = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
    descriptor = os.open(path, flags)
    try:
        data = os.read(descriptor, 16_384)
        if len(data) == 16_384:
            data += os.read(descriptor, intake.MAX_DELTA)
        try:
            return data, intake.read_delta(data)
        except ValueError:
            # A writer that does not rename its file into place may be in the middle of it.
            unfinished = not data.rstrip().endswith(b"}") and len(data) <= intake.MAX_DELTA
            if not (patience and unfinished and time.time() - os.fstat(descriptor).st_mtime < 2):
                raise
    finally:
        os.close(descriptor)
    time.sleep(0.05)
    return read_delta(path, patience - 1)


def queue(folder: Path, delta: Json) -> tuple[Path, bool]:
    """Puts a delta in the inbox. False if the same Issue is waiting there already."""
    in_order = f"{time.time_ns()}-{os.urandom(4).hex()}"  # a name decides ties within a second
    name = f"issue-{delta['issue']}" if "issue" in delta else in_order
    path = folder / "inbox" / f"{name}.json"
    return path, not path.exists() and disk.write_atomic(path, encode(delta) + b"\n")
