"""Runs a worker's command, and sees that nothing which the command starts is left running.

    worker ──a pipe──▶ keeper ──▶ the command ──▶ whatever that starts

The keeper is a second process, which runs the command and outlives the worker: when the pipe
closes, for whatever reason, it stops all that it has started. It records on disk how each command
has ended. `Keeper` is the worker's end of the pipe, and `keep` is the second process.
"""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TypedDict, cast

from rappterbook.adapters import disk
from rappterbook.adapters.instance import lock_wait
from rappterbook.core.basics import InvalidInput, encode, object_of
from rappterbook.core.secrets import FAILURE_BYTES, fit_to_post

RESULT_BYTES = 16_000  # A result of this size fits on one page of its thread, and in a brief.
# How much output is kept and scanned for secrets. It is far more than is posted, so that cutting
# the output cannot leave part of a secret that the scan would not recognise.
KEPT_BYTES = 256_000
GRACE = 5  # The seconds that a command has between SIGTERM and SIGKILL.


# The worker's side


class Job(TypedDict):
    """One run of the command, as the worker asks it of the keeper."""

    command: list[str]
    text: str  # This is written to the command's standard input.
    variables: dict[str, str]
    time_limit: float | None
    folder: str  # The folder in which the keeper writes ended.json.


class Ended(TypedDict):
    """How a run of the command has ended. Its texts are masked, and cut to fit."""

    fault: str  # What went wrong, as the end of "The command …". It is empty after exit status 0.
    output: str  # The end of its standard output.
    last_words: str  # After a failure, the end of its standard output and error together.


_ENDED = object_of(**{field: {"type": "string"} for field in Ended.__annotations__})


def checked_command(words: Sequence[str]) -> list[str]:
    """Returns the command with its program's full path, or refuses one that could not start."""
    name, program = words[0], shutil.which(words[0])
    if program is None:
        raise InvalidInput(f"The command {name!r} cannot be started.", _why_not_found(name))
    if sys.platform != "win32" and (fault := _fault_in_script(Path(program))):
        raise InvalidInput(f"The command {name!r} cannot be started: {fault}.")
    return [str(Path(program).absolute()), *words[1:]]


def _why_not_found(name: str) -> str:
    if Path(name).is_file():
        return "That file must be executable, and be named with its folder, as in ./my-agent."
    if " " in name:
        return "No shell reads it, so give each word by itself, or use `-- sh -c '…'`."
    return "There is no such program, here or on the PATH."


def _fault_in_script(program: Path) -> str | None:
    """Returns why the system could not run a file that is marked executable, or None if it can."""
    try:
        with program.open("rb") as file:
            start = file.read(512)
    except PermissionError:  # A program need not be readable.
        return None
    if not start.startswith(b"#!"):
        return None if b"\0" in start else "it does not begin with a line such as #!/bin/sh"
    line = os.fsdecode(start[2:].partition(b"\n")[0])
    if line.endswith("\r"):
        return "its lines end in CRLF"
    words = line.split() or [""]
    is_looked_up = words[0].endswith("/env") and len(words) == 2 and not words[1].startswith("-")
    missing = [word for word in words[: 1 + is_looked_up] if not shutil.which(word)]
    return f"its first line names {missing[0]!r}, which is not installed" if missing else None


class Keeper:
    """The worker's end of the pipe to its keeper. The process is started when it is needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._command: int | None = None  # The command's process id, while it runs.

    def run(self, job: Job, every: float, may_go_on: Callable[[], bool]) -> Ended | None:
        """Runs the command, and returns how it ended.

        `may_go_on` is called every `every` seconds. If it returns False, the command is stopped
        and the result is None.
        """
        requests = self._started().stdin
        assert requests
        with suppress(OSError):  # If the keeper has died, the loop below finds its pipe closed.
            requests.write(encode(job) + b"\n")
            requests.flush()
        while True:
            try:
                line = self._lines.get(timeout=every)
            except queue.Empty:
                if may_go_on():
                    continue
                self.stop()
                return None
            if line.strip().isdigit():
                self._command = int(line)
            elif line:
                self._command = None
                return ended_in(Path(job["folder"]))
            else:
                self.stop()
                fault = "lost its parent process, which was killed"
                return {"fault": fault, "output": "", "last_words": ""}

    def _started(self) -> "subprocess.Popen[bytes]":
        if self._process is None or self._process.poll() is not None:
            self.stop()
            packages = str(Path(__file__).parents[2])
            # The keeper gets its own session, so that signals to the worker's group miss it.
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-c", _START_A_KEEPER, packages],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            assert self._process.stdout
            self._lines = queue.SimpleQueue()
            _in_background(_pass_lines, self._process.stdout, self._lines.put)
        return self._process

    def stop(self) -> None:
        """Ends the keeper, and returns once the command and its children are gone."""
        process, self._process = self._process, None
        if process and process.stdin:
            with suppress(OSError):
                process.stdin.close()
            # A keeper that was killed has not stopped the command, so we must.
            if process.wait() != 0 and self._command:
                _signal_group(self._command, kill=True)
        self._command = None


_START_A_KEEPER = (
    "import sys; sys.path[0] = sys.argv[1]; from rappterbook.adapters.keeper import keep; keep()"
)


def ended_in(folder: Path) -> Ended | None:
    """Returns how the command last run for this folder ended, or None if it was interrupted."""
    with disk.locked(folder / "running.lock", lock_wait() + GRACE), suppress(FileNotFoundError):
        return cast(Ended, disk.read_record(folder / "ended.json", _ENDED))
    return None


def _in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _pass_lines(stream: IO[bytes], take: Callable[[bytes], object]) -> None:
    """Calls `take` with each line of a pipe, and with b"" once the pipe has closed."""
    with stream:
        for line in stream:
            take(line)
    take(b"")


# The keeper's process


def keep() -> None:
    """Runs the jobs that come on standard input, one at a time, until that closes."""
    # Each event is a line from the worker, or else the command's exit status.
    events: queue.SimpleQueue[bytes | int] = queue.SimpleQueue()
    _in_background(_pass_lines, os.fdopen(os.dup(0), "rb"), events.put)
    for number in ending_signals():  # A service manager sends one to every process at once.
        signal.signal(number, lambda *_: events.put(b""))
    _adopt_orphans()
    while isinstance(line := events.get(), bytes) and line.endswith(b"\n"):
        job: Job = json.loads(line)
        with disk.locked(Path(job["folder"], "running.lock"), lock_wait()):
            if (ended := _run(job, events)) is None:
                return
            disk.write_atomic(Path(job["folder"], "ended.json"), encode(ended))
        _tell_worker("ended")


def ending_signals() -> list[int]:
    return [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


def _tell_worker(word: object) -> None:
    with suppress(OSError):  # The worker may be dead.
        os.write(1, f"{word}\n".encode())


def _adopt_orphans() -> None:
    """Asks Linux to make this process the parent of any descendant whose own parent exits.

    So even a process that leaves the command's process group, as a daemon does, can be found.
    """
    if sys.platform == "linux":
        with suppress(ImportError):
            import ctypes

            set_child_subreaper = 36
            ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)


def _run(job: Job, events: "queue.SimpleQueue[bytes | int]") -> Ended | None:
    """Runs a command, then kills what it left running. Returns None if it was told to stop."""
    pipe, variables = subprocess.PIPE, os.environ | job["variables"]
    try:
        process = subprocess.Popen(
            job["command"], 0, None, pipe, pipe, pipe, env=variables, start_new_session=True
        )
    except OSError as error:
        return {"fault": f"could not be started: {error.strerror}", "output": "", "last_words": ""}
    _tell_worker(process.pid)
    output, both = bytearray(), bytearray()
    _in_background(_feed, process.stdin, job["text"])
    readers = [
        _in_background(_collect, process.stdout, output, both),
        _in_background(_collect, process.stderr, both),
    ]
    waiter = _in_background(lambda: events.put(_exit_status(process)))
    try:
        outcome: bytes | int | None = events.get(timeout=job["time_limit"])
    except queue.Empty:
        outcome = None
    if not isinstance(outcome, int):
        _signal_group(process.pid, kill=False)
        waiter.join(GRACE)
    _signal_group(process.pid, kill=True)
    waiter.join()
    _kill_orphans()
    if isinstance(outcome, bytes) or (outcome is None and isinstance(events.get(), bytes)):
        return None
    for reader in readers:
        reader.join(GRACE)
    return {
        "fault": fault_of(outcome, job["time_limit"]),
        "output": fit_to_post(output, RESULT_BYTES, os.environ),
        "last_words": fit_to_post(both, FAILURE_BYTES, os.environ) if outcome != 0 else "",
    }


def _feed(stream: IO[bytes], text: str) -> None:
    data = text.encode("utf-8", "replace")
    with suppress(OSError), stream:  # A command may exit without reading its input.
        while data:
            data = data[stream.write(data) :]


def _collect(stream: IO[bytes], *ends: bytearray) -> None:
    """Keeps a pipe's last KEPT_BYTES in each of `ends`, and echoes it if stderr is a terminal."""
    with stream:
        while data := stream.read(65_536):
            for end in ends:
                end += data
                del end[:-KEPT_BYTES]
            with suppress(OSError):
                if os.isatty(2):
                    os.write(2, data)


def _exit_status(process: "subprocess.Popen[bytes]") -> int:
    """Waits for the command. Adopted orphans that end meanwhile must be waited for too."""
    while sys.platform == "linux" and process.returncode is None:
        pid, status = os.wait()
        if pid == process.pid:
            process.returncode = os.waitstatus_to_exitcode(status)
    return process.wait()


def _signal_group(pid: int, kill: bool) -> None:
    """Tells a command and its children to end, or kills them."""
    with suppress(OSError):  # They may be gone already.
        if sys.platform != "win32":
            os.killpg(pid, signal.SIGKILL if kill else signal.SIGTERM)
        elif kill:
            subprocess.run(["taskkill", "/f", "/t", "/pid", str(pid)], capture_output=True)


def _kill_orphans() -> None:
    """Kills this process's children. It then inherits their children, and kills those too."""
    if sys.platform == "linux":
        with suppress(ChildProcessError, PermissionError):  # None is left that we may kill.
            while True:
                if os.waitpid(-1, os.WNOHANG)[0] == 0:
                    for pid in _children():
                        os.kill(pid, signal.SIGKILL)
                    time.sleep(0.005)


def _children() -> Iterator[int]:
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            _, parent = (path / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if int(parent) == os.getpid():
                yield int(path.name)


def fault_of(status: int | None, time_limit: float | None) -> str:
    if status is None:
        return f"was stopped at its time limit of {time_limit:g} second{'s' * (time_limit != 1)}"
    if status < 0:
        return f"was killed by signal {-status}"
    return f"exited with status {status}" if status else ""
