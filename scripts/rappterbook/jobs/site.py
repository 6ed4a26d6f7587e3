"""The site: everything that an instance publishes for readers.

A `Snapshot` gives any file of the site by its path, which is how `up` serves it. `build` writes
all of them to a folder, which is what Pages serves. The feeds are also kept in the repository's
docs/ folder. The files under api/ come from jobs/views.py, and the others from core/documents.py.
"""

import hashlib
import math
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from rappterbook.adapters import disk
from rappterbook.adapters.instance import (
    PACKAGE,
    Instance,
    instant,
    lock_wait,
    project_root,
    read_json,
)
from rappterbook.core import documents, posts, rules
from rappterbook.core.basics import InvalidInput, Json, RappterbookError, Unavailable, encode
from rappterbook.core.documents import Site
from rappterbook.core.posts import Budget, Post
from rappterbook.core.records import Channel
from rappterbook.core.state import Network

if TYPE_CHECKING:  # Imported where they are used, since a data file's feeds need none of them.
    from rappterbook.adapters.index import Index
    from rappterbook.jobs.sync import OpenInstance
    from rappterbook.jobs.views import File, Fingerprint, Views

MAX_DATA_FILE = 500_000_000  # Bytes.

_T = TypeVar("_T")
_STATE_FILES = ("*.json", "log/*.jsonl", "memory/*.md")


def discussions(data_file: Path) -> list[Json]:
    """The checked entries of a data file, newest first."""
    document = read_json(data_file, "data file", MAX_DATA_FILE)
    return [entry for _, entry in posts.read_discussions(document)]


def read_every_thread(
    instance: Instance, work: Callable[["OpenInstance"], _T], warnings: list[str] | None = None
) -> _T:
    """Does `work` on an index that has every thread, or raises an error that says why it cannot.

    A failure of the hub is an error too, unless the caller passes a list for `warnings`. In that
    case a warning is added, and the index is used as it is, provided that it was complete at its
    last update.
    """
    from rappterbook.jobs import sync

    failures: list[RappterbookError] = []

    def if_complete(opened: "OpenInstance") -> _T:
        is_complete = sync.progress(opened.index).complete or not instance.repository
        if failures and (warnings is None or not is_complete):
            raise failures[0]
        if not is_complete and instance.token:
            raise Unavailable("Not every thread could be fetched.", "The next run goes on.")
        if not is_complete and len(opened.store.network.posts):
            reason = "The posts are on GitHub, and there is no token."
            raise Unavailable(reason, "Set GITHUB_TOKEN.")
        if failures and warnings is not None:
            warnings.append(f"The newest posts may be missing: {failures[0]}")
        return work(opened)

    return sync.read(instance, if_complete, Budget(math.inf, slow_pass=False), failures=failures)


# Feeds


def _feed_posts(entries: Iterable[Json], channels: Iterable[str]) -> Iterator[Post]:
    """Converts to posts only the entries that some feed has room for, since converting is slow."""
    room = dict.fromkeys(channels, documents.FEED_SIZE)
    for position, entry in enumerate(entries):
        left = room.get(entry["channel"], 0)
        if left or position < documents.FEED_SIZE:
            room[entry["channel"]] = max(left - 1, 0)
            yield posts.from_discussion(entry, with_comments=False)


def _open_channels(network: Network) -> dict[str, Channel]:
    return {slug: each for slug, each in network.channels.items() if not network.is_closed(slug)}


def _is_agent(network: Network) -> Callable[[str], bool]:
    return lambda name: network.agents.find(name) is not None


def feeds_of(site: Site, network: Network, index: "Index") -> dict[str, bytes]:
    """Returns every file of the feeds folder, by name.

    A channel gets a feed if it is open, or if any shown post names it.
    """
    from rappterbook.adapters.index import is_file_name

    channels = _open_channels(network)
    channels |= {s: {} for s in index.channel_counts() if s not in channels and is_file_name(s)}
    newest = index.newest(list(channels), documents.FEED_SIZE)
    return documents.feeds(site, channels, newest, _is_agent(network))


def generate_feeds(instance: Instance, data_file: Path | None = None) -> Json:
    """Writes the feeds to docs/, from a data file if one is given, and otherwise from the hub."""
    if data_file or not (instance.is_local or instance.repository):
        with instance.open() as store:
            channels = _open_channels(store.network)
        shown = _feed_posts(discussions(data_file) if data_file else (), channels)
        files = documents.feeds(instance.site(), channels, shown, _is_agent(store.network))
        return write_feeds(instance.docs, files)
    files = read_every_thread(
        instance, lambda at: feeds_of(instance.site(), at.store.network, at.index)
    )
    return write_feeds(instance.docs, files)


def write_empty_feeds(instance: Instance, network: Network) -> None:
    write_feeds(instance.docs, documents.feeds(instance.site(), _open_channels(network), ()))


def write_feeds(docs: Path, files: dict[str, bytes]) -> Json:
    """Writes the feeds that have changed, and removes those of channels that have gone."""
    folder = docs / "feeds"
    written = [n for n, data in files.items() if disk.write_atomic(folder / n, data, sync=False)]
    for path in folder.glob("*.xml"):
        if path.name not in files and documents.is_our_feed(path.name, path.read_bytes()):
            path.unlink()
    return {"feeds": sum(name.endswith(".xml") for name in files), "written": len(written)}


# Every file


class Snapshot:
    """An instance at one moment, which can produce any file of its site."""

    def __init__(self, opened: "OpenInstance", in_bulk: bool = False) -> None:
        """A build sets `in_bulk`, since it will ask for every file."""
        from rappterbook.jobs import sync

        self.instance, self.index, self.store = opened.instance, opened.index, opened.store
        self._about, self._policy = sync.progress(self.index).about, opened.policy
        self._in_bulk = in_bulk

    @cached_property
    def site(self) -> Site:
        instance, about = self.instance, self._about
        founders = read_json(instance.resource("zion/agents.json"), "founders' file")
        listed = founders.get("agents", ()) if isinstance(founders, dict) else ()
        site = instance.site()._replace(
            repository_id=about.get("node_id") or "",
            category_id=about.get("category_id") or "",
            founders=tuple(str(each.get("id")) for each in listed if isinstance(each, dict)),
        )
        # `up` tells a reader the command that reaches this very instance. A built site may be
        # published, so it must name no folder of this machine.
        if instance.is_local and not self._in_bulk:
            words = [sys.executable, str(PACKAGE), "--instance", str(instance.root)]
            return site._replace(command=shlex.join(words))
        return site

    @cached_property
    def views(self) -> "Views":
        from rappterbook.jobs.views import Views

        ledger, network = self.store.ledger, self.store.network
        head = {"seq": ledger.seq, "hash": ledger.hash}
        return Views(self.site, self.index, network, self._policy, head, instant(), self._in_bulk)

    @cached_property
    def _feeds(self) -> dict[str, bytes]:
        return feeds_of(self.site, self.store.network, self.index)

    @cached_property
    def _state_names(self) -> list[str]:
        """The state files that are published, by their paths inside the state folder."""
        folder = self.instance.state
        paths = [path for pattern in _STATE_FILES for path in folder.glob(pattern)]
        found = {p.relative_to(folder).as_posix() for p in paths if not p.is_symlink()}
        return sorted(filter(self.store.is_on_site, {*found, *rules.REQUIRED_FILES, "ledger.json"}))

    def files(self) -> Iterator["File"]:
        """Every file of the site."""
        from rappterbook.jobs.views import File

        paths = ["index.html", "skill.md", "skill.json", "llms.txt"]
        paths += [f"state/{name}" for name in self._state_names]
        paths += [f"feeds/{name}" for name in self._feeds]
        yield from (File(path, partial(self.get, path)) for path in paths)
        yield from self.views.files()

    def get(self, path: str) -> bytes | None:
        """The file at `path`, or None if `files` does not list it."""
        folder, _, name = path.partition("/")
        if folder == "api":
            return self.views.data(path)
        if folder == "feeds":
            return self._feeds.get(name)
        if folder == "state":
            return self.store.for_site(name) if name in self._state_names else None
        if path == "index.html":
            return (project_root() / "docs" / "index.html").read_bytes()
        if path == "skill.md":
            template = disk.read_text(self.instance.resource("skill.md"))
            return documents.skill_md(template, self.site).encode()
        writers = {"skill.json": documents.skill_json, "llms.txt": documents.llms_txt}
        return writers[path](self.site).encode() if path in writers else None


def read_data_file(instance: Instance, data_file: Path, work: Callable[["OpenInstance"], _T]) -> _T:
    """Does `work` on an index of the instance's state and the data file's posts."""
    from rappterbook.adapters.index import in_memory
    from rappterbook.jobs import sync

    entries, policy = discussions(data_file), instance.policy()
    with in_memory() as index, instance.read() as store:
        with index.writing():
            sync.catch_up(index, store, policy)
            sync.file_posts(index, store, policy, map(posts.from_discussion, reversed(entries)))
        return work(sync.OpenInstance(instance, index, store, policy))


# Building


def build(instance: Instance, out: Path, data_file: Path | None = None) -> Json:
    """Replaces the site in `out`, completely or not at all.

    The site is drafted in a folder beside `out`, and the two are then swapped. A failure at any
    point therefore leaves the old site as it was. If words are erased while it is drafted, it is
    drafted again.
    """
    out = out.resolve()
    _check_replaceable(out)
    draft, old = (disk.verbatim(out.with_name(f".{out.name}.{end}")) for end in ("new", "old"))
    warnings: list[str] = []

    def clear_up() -> None:
        if old.exists() and not out.exists():  # The swap was interrupted halfway.
            old.rename(out)
        for folder in (draft, old):
            shutil.rmtree(folder, ignore_errors=True)

    def write_draft(opened: "OpenInstance") -> tuple[Json, _KeptFiles]:
        shutil.rmtree(draft, ignore_errors=True)  # This runs again if the index proves damaged.
        snapshot = Snapshot(opened, in_bulk=True)
        kept = _KeptFiles(snapshot)
        sizes = [_write(f"{draft}/{file.path}", kept.content(file)) for file in snapshot.files()]
        return {"files": len(sizes), "bytes": sum(sizes), "posts": opened.index.totals()[0]}, kept

    out.parent.mkdir(parents=True, exist_ok=True)
    with disk.locked(out.with_name(f".{out.name}.lock"), lock_wait(), keep=False):
        clear_up()  # An earlier build may have been killed.
        try:
            while True:
                if data_file:
                    counts, kept = read_data_file(instance, data_file, write_draft)
                else:
                    counts, kept = read_every_thread(instance, write_draft, warnings)
                    kept.update(draft)
                if not _has_redacted_since(instance, kept.seq):
                    break
            if out.exists():
                out.rename(old)
            draft.rename(out)
        finally:
            clear_up()
    # Release 1.1.0 kept a second copy of the site, which would otherwise stay for ever.
    shutil.rmtree(instance.private / "spare-site", ignore_errors=True)
    return {"out": str(out), **counts, "warnings": warnings}


def _has_redacted_since(instance: Instance, seq: int) -> bool:
    """Says whether an erasure or a redaction has removed text since log entry `seq`."""
    with instance.read() as store:
        later = takewhile(lambda entry: entry["seq"] > seq, store.log.history())
        return any(rules.redacts(entry) and not entry.get("confirmed") for entry in later)


def _check_replaceable(out: Path) -> None:
    is_a_site = (out / "api" / "site.json").exists() and not (out / ".git").exists()
    if out.exists() and not is_a_site and (not out.is_dir() or any(out.iterdir())):
        raise InvalidInput(
            f"{out} holds something other than a site, and building would replace it.",
            "Choose a new or an empty folder.",
        )


def _write(path: str, content: bytes) -> int:
    """Writes a new file, and returns its size. Its folder is created if that proves missing."""
    try:
        # A Path for each file would be too slow, and a verbatim path on Windows takes no slashes.
        with open(path.replace("/", os.sep), "wb") as file:  # noqa: PTH123
            return file.write(content)
    except FileNotFoundError:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return Path(path).write_bytes(content)


class _KeptFiles:
    """The files of earlier builds, which the index keeps so that they need not be made again.

    Each is kept with a stamp, which is a hash of its fingerprint and of what all files depend on.
    It is reused only while its stamp is the same. The old site's folder is never read, so a deploy,
    which starts with only the index, saves as much time as a local build does.
    """

    # This many files are saved in one transaction. Other commands can use the index in between.
    _BATCH = 500

    def __init__(self, snapshot: Snapshot) -> None:
        from rappterbook.jobs import sync

        self._instance, self._index = snapshot.instance, snapshot.index
        self.seq = snapshot.store.ledger.seq  # The last log entry that the build has seen.
        self._generation = self._index.generation
        engine = [path.read_bytes() for path in sorted(PACKAGE.glob("*/*.py"))]
        channels = sorted(snapshot.views.channels.post_counts)
        settings = encode([self._generation, snapshot.site, channels])
        self._basis = hashlib.sha256(b"".join([*engine, settings])).digest()
        # If another run has updated the index beyond the state that we read, the fingerprints may
        # be wrong, so no file is reused or kept.
        self._is_in_step = sync.log_hash(self._index) == snapshot.store.ledger.hash
        self._unused = self._index.kept_paths()
        self._made: dict[str, str] = {}  # The stamp of each file that is to be kept, by its path.
        snapshot.views.recall = self._recall

    def _stamp(self, fingerprint: "Fingerprint") -> str:
        return hashlib.sha256(self._basis + encode(fingerprint)).hexdigest()[:32]

    def _recall(self, path: str, fingerprint: "Fingerprint") -> bytes | None:
        return self._index.kept_file(path, self._stamp(fingerprint)) if self._is_in_step else None

    def content(self, file: "File") -> bytes:
        """Returns a file's kept copy if that is still valid, and otherwise makes the file."""
        if file.fingerprint is None:
            return file.content() or b""
        self._unused.discard(file.path)
        if (kept := self._recall(file.path, file.fingerprint)) is not None:
            return kept
        self._made[file.path] = self._stamp(file.fingerprint)
        return file.content() or b""

    def update(self, site: Path) -> None:
        """Keeps the files that this build made, and drops those that it had no use for."""
        from rappterbook.jobs import sync

        def save(index: "Index") -> None:
            made = iter(self._made.items())
            while (batch := list(islice(made, self._BATCH))) or self._unused:
                files = [(path, stamp, (site / path).read_bytes()) for path, stamp in batch]
                with index.writing():
                    # If words have been erased since the build began, its files may hold them.
                    if index.generation != self._generation:
                        return
                    index.keep_files(files, dropped=self._unused)
                self._unused = set()

        if self._is_in_step and (self._made or self._unused):
            # If the index is busy or full, the site is still good.
            with suppress(RappterbookError):
                sync.using_index(self._instance, save)
