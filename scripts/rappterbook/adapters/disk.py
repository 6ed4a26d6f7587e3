"""Safe use of the disk: locks between processes, and writes that a crash cannot leave half done.

It also hides from the rest of the engine how Windows treats locks and open files.
"""

import io
import json
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from rappterbook.core.basics import InvalidState, Json, LockTimeout, problem

_T = TypeVar("_T")

# On Windows, a file that any process has open can be neither replaced nor removed, and a file that
# is being replaced cannot be opened. Either attempt raises PermissionError.
_OPEN_FILES_BLOCK = sys.platform == "win32"
_BLOCKED_SECONDS = 5.0  # Such an attempt is repeated for this long before the error is raised.
_POLL_SECONDS = 0.02  # This is the pause between two attempts at a lock or at a blocked file.

if sys.platform == "win32":
    import msvcrt

    def _try_lock(descriptor: int) -> bool:
        """Locks a file that has just been opened. Returns False if another holder has the lock."""
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except OSError:  # A held lock is EACCES on Windows, but has no error number under Wine.
            return False
        return True

    def _sync_folder(folder: Path) -> None:
        """Does nothing, because Python cannot open a folder on Windows. NTFS journals renames."""

else:
    import fcntl

    def _try_lock(descriptor: int) -> bool:
        """Locks a file that has just been opened. Returns False if another holder has the lock."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # On SMB, a held lock may be either error.
            return False
        return True

    def _sync_folder(folder: Path) -> None:
        """Makes the creations, renames and removals in a folder survive a power cut."""
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _patiently(operation: Callable[..., _T], *arguments: object) -> _T:
    """Calls a file operation, and on Windows repeats it while another process is in its way.

    That process is one of our readers or writers, or a virus scanner, and needs only a moment.
    """
    deadline = time.monotonic() + _BLOCKED_SECONDS
    while True:
        try:
            return operation(*arguments)
        except PermissionError:
            if not _OPEN_FILES_BLOCK or time.monotonic() >= deadline:
                raise
        time.sleep(_POLL_SECONDS)


# Locks


@contextmanager
def locked(
    path: Path, wait: float, keep: bool = True, unless: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Holds the operating system's lock on the file `path`, or raises after `wait` seconds.

    The lock ends with the process that took it, so a killed process leaves nobody waiting. With
    `keep=False` the file is removed afterwards. `unless` is asked after each failed attempt
    whether the lock is still needed; once it returns True, the body runs without the lock.
    """
    deadline = time.monotonic() + wait
    while (descriptor := _acquire(path)) is None:
        if unless():
            yield
            return
        if time.monotonic() >= deadline:
            raise LockTimeout(
                f"Another run has held {path} for more than {wait:g} seconds.",
                "Try again when it has finished, or raise RAPPTERBOOK_LOCK_WAIT.",
            )
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        if keep:
            os.close(descriptor)
        else:
            _release_and_remove(descriptor, path)


def is_locked(path: Path) -> bool:
    """Says whether someone holds the lock on `path` at this moment."""
    with suppress(LockTimeout), locked(path, 0):
        return False
    return True


def _acquire(path: Path) -> int | None:
    """Tries once to take a lock. Returns the descriptor that holds it, or None if it is taken."""
    descriptor = _patiently(os.open, path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if _try_lock(descriptor) and _is_named(descriptor, path):
            return descriptor
    except OSError:
        os.close(descriptor)
        raise
    os.close(descriptor)
    return None


def _is_named(descriptor: int, path: Path) -> bool:
    """Says whether `path` still names this open lock file.

    The last holder may have removed the file since we opened it. A lock on a removed file keeps
    nobody out, because the next process makes a new file under the same name.
    """
    if _OPEN_FILES_BLOCK:  # Nobody can have removed a file that we have open.
        return True
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _release_and_remove(descriptor: int, path: Path) -> None:
    """Ends a lock and removes its file, in the order that cannot remove the next holder's file."""
    if _OPEN_FILES_BLOCK:
        os.close(descriptor)
        with suppress(OSError):  # This fails if the next holder has opened the file.
            path.unlink()
    else:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


# Reading files that a writer may replace at any moment


class _Copy(io.BytesIO):
    """A file's contents in memory, with the size, time and identity that it had on the disk."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file.read())
        self.status = os.fstat(file.fileno())


def read(path: Path) -> bytes:
    """Returns a file's contents, even if a writer is replacing the file at this moment."""
    return _patiently(path.read_bytes)


def read_text(path: Path) -> str:
    """Returns a file's text. Bytes that are not UTF-8 are replaced, so the rest can be used."""
    return _patiently(lambda: path.read_text(encoding="utf-8", errors="replace"))


def read_record(path: Path, schema: Json) -> Any:
    """Reads a JSON file that a client keeps for itself. If it is damaged, the error names it."""
    try:
        record = json.loads(read(path))
        if not (found := problem(record, schema)):
            return record
        why = str(found)
    except (ValueError, RecursionError):
        why = "it is not JSON"
    hint = "Delete it. It records work on this machine, which may then be done a second time."
    raise InvalidState(f"{path} is damaged: {why}.", hint)


def snapshot(path: Path) -> BinaryIO:
    """Opens a file so that it keeps its contents, and so that a writer can still replace it.

    An ordinary open file does both, except on Windows, where this returns a copy in memory.
    """
    file = _patiently(lambda: path.open("rb"))
    if not _OPEN_FILES_BLOCK:
        return file
    with file:
        return _Copy(file)


def status_of(file: BinaryIO) -> os.stat_result:
    """Returns the size, time and identity of an open file or of a `snapshot`."""
    return file.status if isinstance(file, _Copy) else os.fstat(file.fileno())


# Writing one file


def _write(path: Path, chunks: Iterable[bytes], sync: bool = True) -> None:
    """Writes a file in place. With `sync`, it returns only when the contents are on the disk."""
    with path.open("wb") as file:
        file.writelines(chunks)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def write_atomic(path: Path, data: bytes, sync: bool = True) -> bool:
    """Replaces a file in one step, so that readers find either the old or the new contents.

    Returns False, and writes nothing, if the file holds `data` already. `sync=False` is faster,
    and is for files that can be made again after a power cut.
    """
    with suppress(FileNotFoundError):
        if read(path) == data:
            return False
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        _write(temporary, [data], sync)
        _patiently(temporary.replace, path)
    finally:
        temporary.unlink(missing_ok=True)
    if sync:
        _sync_folder(path.parent)
    return True


def write_new(path: Path, chunks: Iterable[bytes]) -> None:
    """Writes and syncs a file that nobody reads yet, and makes its parent folders."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _write(path, chunks)


def move_durably(source: Path, target: Path) -> None:
    """Renames a finished file, so that even after a power cut `target` is never incomplete."""
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    _patiently(source.replace, target)
    _sync_folder(target.parent)


def verbatim(folder: Path) -> Path:
    """Returns a form of an absolute path under which Windows allows any name, even con.json."""
    if sys.platform == "win32" and not str(folder).startswith("\\\\?\\"):
        is_share = folder.drive.startswith("\\\\")
        return Path(rf"\\?\UNC{str(folder)[1:]}" if is_share else rf"\\?\{folder}")
    return folder


def ignored_folder(path: Path) -> Path:
    """Makes a folder that git ignores, in whichever repository it stands, and returns it."""
    write_atomic(path / ".gitignore", b"*\n", sync=False)
    return path


# Writing several files together


class Plan(NamedTuple):
    """What one commit of a `Journal` does. Every name is a path from the root, with slashes.

    It is stored as a JSON object with these fields, and a later release must be able to finish it.
    """

    # The file at index N of this list is replaced by the journal's file called N.
    staged: list[str]
    # This maps each file to remove to the CRC-32 that it had when it was read.
    remove: dict[str, int]
    move: dict[str, str]  # This maps each file to rename to its new name.


class Journal:
    """Replaces, moves and removes files under `root`, so that all of it happens or none does.

    The caller holds the folder's lock. `stage` writes new contents into the journal's own folder,
    and `commit` renames a `Plan` into place there and carries it out. That rename decides what
    `recover` does after a crash: it finishes the plan if there is one, and otherwise throws the
    staged files away.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / ".journal"
        # This counts the plans that were put in place. If it has grown, a `commit` that raised
        # still takes effect, because `recover` finishes it.
        self.commits = 0
        self._plan_file = self.folder / "plan.json"
        self._staged: list[str] = []

    def stage(self, name: str, chunks: Iterable[bytes]) -> Path:
        """Writes the contents that the file `name` gets at the commit, and returns where they wait.

        If a name is staged twice, the later contents win.
        """
        self.folder.mkdir(exist_ok=True)
        path = self.folder / str(len(self._staged))
        _write(path, chunks)
        self._staged.append(name)
        return path

    def commit(self, remove: dict[str, int], move: dict[str, str]) -> None:
        """Puts the staged files in place in order, then moves and removes files as in a `Plan`."""
        plan = Plan(self._staged, remove, move)
        self._staged = []
        draft = self.folder / "plan.draft"
        _write(draft, [json.dumps(plan._asdict()).encode()])
        _sync_folder(self.folder)
        _sync_folder(self.root)
        _patiently(draft.replace, self._plan_file)
        self.commits += 1
        _sync_folder(self.folder)
        self._carry_out(plan)

    def is_committing(self) -> bool:
        """Says whether a plan is unfinished, in which case some files may be new and some old."""
        return self._plan_file.exists()

    def recover(self) -> None:
        """Finishes a commit that was interrupted, or discards files that were only staged."""
        self._staged = []
        if not self.is_committing():
            if self.folder.exists():
                _patiently(shutil.rmtree, self.folder)
            return
        plan = self._read_plan()
        # Since the crash, someone may have written a new file under the name of one that the plan
        # has removed already. The checksum tells the two apart, and the new file stays.
        unchanged = {name: crc for name, crc in plan.remove.items() if self._crc(name) == crc}
        self._carry_out(plan._replace(remove=unchanged))

    def _read_plan(self) -> Plan:
        """Reads the plan that an interrupted commit has left, and raises if it is damaged."""
        try:
            stored = json.loads(self._plan_file.read_bytes())
            plan = Plan(stored["staged"], stored["remove"], stored["move"])
            if _is_well_formed(plan):
                return plan
        except (ValueError, KeyError, TypeError):
            pass
        hint = "Delete its folder, then run `rappterbook verify`."
        raise InvalidState(f"The journal {self._plan_file} is damaged.", hint)

    def _crc(self, name: str) -> int | None:
        """Returns the CRC-32 of a file's contents, or None if there is no such file."""
        try:
            return zlib.crc32((self.root / name).read_bytes())
        except FileNotFoundError:
            return None

    def _carry_out(self, plan: Plan) -> None:
        """Does whatever part of a plan is not done yet, and then deletes the journal's folder."""
        for place, name in enumerate(plan.staged):
            self._rename(self.folder / str(place), name)
        for old, new in plan.move.items():
            # If the new name exists, the move was done before a crash, and a file that has the
            # old name is a different one.
            if not os.path.lexists(self.root / new):
                self._rename(self.root / old, new)
        self._remove(plan.remove)
        self._sync_folders_of([*plan.staged, *plan.remove, *plan.move, *plan.move.values()])
        _patiently(self._plan_file.unlink)
        _sync_folder(self.folder)
        _patiently(shutil.rmtree, self.folder)

    def _rename(self, source: Path, name: str) -> None:
        """Renames `source` to `name`, unless it has gone because that was done before a crash."""
        if os.path.lexists(source):
            target = self.root / name
            target.parent.mkdir(parents=True, exist_ok=True)
            _patiently(source.replace, target)

    def _remove(self, names: Iterable[str]) -> None:
        """Removes those of the named files that exist."""
        # The paths are plain strings, because a Path for each costs a tenth of a large batch.
        prefix = f"{self.root}{os.sep}"
        for name in names:
            with suppress(FileNotFoundError):
                _patiently(os.unlink, prefix + name)

    def _sync_folders_of(self, names: Iterable[str]) -> None:
        """Syncs each folder that holds one of the named files, once."""
        for folder in sorted({name.rpartition("/")[0] for name in names}):
            if (self.root / folder).is_dir():
                _sync_folder(self.root / folder)


def _is_well_formed(plan: Plan) -> bool:
    """Says whether a plan that was read from the disk has the types that `Plan` declares."""
    if [type(field) for field in plan] != [list, dict, dict]:
        return False
    return all(isinstance(name, str) for name in [*plan.staged, *plan.move.values()])


# File systems that SQLite cannot rely on

_MOUNT_TABLE = Path("/proc/self/mounts")
# These are Linux's names for file systems that another machine serves, or the host of a virtual
# machine, or a program (FUSE). Docker Desktop shows its shared folders as `virtiofs`, `fakeowner`,
# `9p` or `fuse.grpcfuse`. `fuse.fuse-overlayfs` is left out, as it is a container's own disk.
_REMOTE_KINDS = (
    r"nfs4?|cifs|smb3|afs|ceph|lustre|gpfs|9p|virtiofs|fakeowner|vboxsf|prl_fs|drvfs"
    r"|fuse|fuse\.(?!fuse-overlayfs$).+"
)


def remote_file_system(folder: Path) -> str | None:
    """Names the file system that holds `folder`, if its users may not share locks and memory.

    SQLite's write-ahead log needs both. Containers on one Linux kernel do share them through a
    plain bind mount, which shows as the disk's own file system. Returns None for a local file
    system, and wherever there is no table of mounts to ask, as on macOS.
    """
    folder = folder.resolve()
    if folder.drive.startswith("\\\\"):  # Windows resolves a network drive to \\server\share.
        return "a network share"
    try:
        table = _MOUNT_TABLE.read_bytes()
    except OSError:
        return None
    # A later mount hides an earlier one at the same mount point.
    kinds = dict(map(_read_mount, table.splitlines()))
    kind = next((kinds[place] for place in (folder, *folder.parents) if place in kinds), "")
    return kind if re.fullmatch(_REMOTE_KINDS, kind) else None


def _read_mount(line: bytes) -> tuple[Path, str]:
    """Returns the mount point and the kind of file system from a line of Linux's mount table."""
    _, place, kind, *_ = line.split(b" ")
    # The table writes white space and backslashes in a path as a backslash and three octal digits.
    place = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), place)
    return Path(os.fsdecode(place)), os.fsdecode(kind)
