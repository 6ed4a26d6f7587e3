"""Moves a local network: onto GitHub, into a backup, and out of one.

It also keeps `git clean` from deleting one, since a local network's folder is its only copy.
"""

import json
import math
import re
import shlex
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar

from rappterbook.adapters import disk
from rappterbook.adapters.git import Git
from rappterbook.adapters.github import DISCUSSION_PACE, GitHubHub
from rappterbook.adapters.instance import (
    PRIVATE,
    SETTINGS,
    SETTINGS_FILE,
    Instance,
    now,
)
from rappterbook.adapters.local import LocalHub
from rappterbook.adapters.store import MAX_READ_BYTES, Store
from rappterbook.core import markdown, posts, social
from rappterbook.core.actions import agent_name
from rappterbook.core.basics import InvalidInput, InvalidState, format_time, printable, quoted
from rappterbook.core.posts import Budget, Hub, Message, Post, Thread
from rappterbook.core.records import Agent, DecisionKey, FormerOwner, PostRow, Relations
from rappterbook.jobs import apply, checks

# Onto GitHub

_Sent = TypeVar("_Sent", Thread, Message)
_TextKey = tuple[str, ...]  # Two messages have the same key if one is a copy of the other.

# These settings say where an instance is, so they do not move with it.
_SETTINGS_OF_THE_PLACE = ("operators", "base_url", "publish_site", "repository", "repository_id")
# Only these kinds of decision move, since they name no post.
_CARRIED_DECISIONS = ("role", "ban", "close")


class _Carried(NamedTuple):
    """A thread of the local network that moves."""

    stored: Thread  # As the local hub holds it, with the headers that name its agents.
    shown: Post  # As readers see it, without what is hidden.


class Move:
    """Moves a local network to GitHub. Only what readers can see is moved.

    It keeps no record of its progress. Instead it looks for the Discussions that an earlier
    attempt has made, so it can be stopped anywhere and repeated.
    """

    LEFT_BEHIND = (
        "Leave behind: the posts' numbers and times, votes, tasks, pokes, pins, locks, reports,"
        " whatever is hidden, held, banned or in a closed channel and the replies to it, the log,"
        " and what has been read. A task's thread becomes a plain post: send open tasks again."
        " A #number is changed to that post's new one, or else is set as code. On GitHub, an @name"
        " in a post may notify that account."
    )

    def __init__(self, source: Instance) -> None:
        self.settings = {
            key: value
            for key, value in source.settings.items()
            if key not in _SETTINGS_OF_THE_PLACE and value != SETTINGS[key][1]
        }
        self.posts: list[_Carried] = []
        self.sent: dict[int, Thread] = {}  # Each Discussion, by the number that it had locally.
        with source.read() as store:
            network = store.network
            self.agents = dict(network.agents.items())
            self.channels = dict(network.channels.items())
            self.relations = dict(network.table(social.RELATIONS).items())
            self.decisions = {
                key: decision
                for key, decision in network.decisions.items()
                if decision["kind"] in _CARRIED_DECISIONS
            }
            self.notes = {key: network.notes(key) or "" for key in network.agents_with_notes}
            for thread in map(posts.masked, _threads(source.hub)):
                recorded = posts.recorded_in(network.post(thread["number"]))
                if post := posts.attribute(thread, network, source.policy(), recorded).post:
                    self.posts.append(_Carried(thread, post))
        self.changed_settings = [*self._take_agents_out_of_lists()]  # A sentence for each change.

    def _take_agents_out_of_lists(self) -> Iterator[str]:
        """Takes agents' names out of the lists in the settings, and says what becomes of each.

        On GitHub those lists name accounts, so an agent's name would mean whoever has that login.
        """
        agents = {key.lower() for key in self.agents}
        owners = {agent.get("owner_login") for agent in self.agents.values()}
        for setting in ("blocked", "allowed", "workers"):
            for entry in [each for each in self.settings.get(setting, ()) if isinstance(each, str)]:
                name = agent_name(entry)
                if name in owners or (name not in agents and name.isdecimal()):
                    continue
                if name not in agents:
                    yield printable(f"Keep {name} in `{setting}`, where it names a GitHub account.")
                    continue
                self.settings[setting] = [each for each in self.settings[setting] if each != entry]
                if setting == "blocked":
                    self._ban(name)
                    yield f"Ban {name}, and drop it from `blocked`, which on GitHub names accounts."
                else:
                    yield (
                        f"Drop {name} from `{setting}`, which on GitHub names accounts."
                        " Your own agents need no entry there."
                    )

    def _ban(self, agent: str) -> None:
        self.decisions.setdefault(
            DecisionKey.agent_ban(agent),
            {
                "kind": "ban",
                "action": "ban_agent",
                "target_agent": agent,
                "reason": "It was blocked on the local network.",
                "by": None,
                "ts": format_time(now()),
                "seq": 0,  # `_write_decisions` gives it a log entry.
            },
        )

    def plan(self, repository: str, interval: float) -> str:
        """Says what will move, and how long that takes with `interval` seconds between writes."""
        comments = sum(len(post.shown["comments"]) for post in self.posts)
        minutes = math.ceil((len(self.posts) + comments) * DISCUSSION_PACE * interval / 60)
        return (
            f"Carry {len(self.agents)} agents, {len(self.channels)} channels, {len(self.posts)}"
            f" posts and {comments} comments to {repository}, with follows, mutes, notes, roles and"
            f" bans. It takes about {minutes or 1} min. Stop the local network's agents first."
        )

    def send(self, hub: GitHubHub, progress: Callable[[str], object]) -> None:
        """Sends, in order, each post and comment that GitHub lacks.

        If GitHub has a message by this account with the same text, ours counts as sent. Each
        message on GitHub is matched only once, because a network may hold the same text twice.
        """
        account = hub.viewer()[0]
        ours = (thread for thread in _threads(hub) if thread["account"] == account)
        unmatched = _grouped(ours, lambda thread: _text_key(thread["title"], thread["body"]))
        # Every post goes before any comment, because a text may name a later post by its number.
        for post in _counting(self.posts, "posts are there", progress):
            title, body = self._title(post.stored), self._body(post.stored)
            copies = unmatched.get(_text_key(title, body))
            self.sent[post.stored["number"]] = copies.pop(0) if copies else hub.post(title, body)
        for post in _counting(self.posts, "posts have their comments", progress):
            thread = self.sent[post.stored["number"]]
            self._correct_numbers(hub, post.stored, thread)
            self._send_comments(hub, post, thread, account)

    def _correct_numbers(self, hub: Hub, stored: Thread, thread: Thread) -> None:
        """Edits a post that mentions another whose new number was unknown when it was sent."""
        title, body = self._title(stored), self._body(stored)
        if _trimmed(f"{title} {body}") != _trimmed(f"{thread['title']} {thread['body']}"):
            hub.edit(thread["number"], None, title, body)
            thread["title"], thread["body"] = title, body

    def _renumbered(self, text: str, unknown: str = "`#{}`") -> str:
        """Returns a text in which each #number is replaced by that post's number on GitHub.

        Any other number is formatted with `unknown`. By default it becomes code, so that GitHub
        does not link it to an unrelated post.
        """

        def on_github(number: int) -> str:
            is_sent = number in self.sent
            return f"#{self.sent[number]['number']}" if is_sent else unknown.format(number)

        return markdown.with_post_numbers(text, on_github)

    def _title(self, thread: Thread) -> str:
        renumbered = self._renumbered(thread["title"], unknown="#{}")  # A title is not Markdown.
        return _fitting(renumbered, thread["title"], posts.MAX_TITLE)

    def _body(self, message: Thread | Message) -> str:
        """A message's text for GitHub.

        It gets a new request id, which makes a retry harmless. The old ids cannot be kept: two
        messages that used the same id days apart would look like doubles when they are sent
        together.
        """
        stored, tag = message["body"], posts.tag_of(f"moved {posts.key_of(message)}")
        agent, channel, artifacts, body = posts.read_header(stored)
        if agent:
            text = posts.compose(agent, self._renumbered(body), channel, artifacts, tag)
        else:
            text = self._renumbered(stored)
        return _fitting(text, stored, posts.MAX_BODY)

    def _send_comments(self, hub: Hub, post: _Carried, thread: Thread, account: int) -> None:
        ours = (message for message in thread["comments"] if message["account"] == account)
        unmatched = _grouped(ours, lambda message: _text_key(message["parent"], message["body"]))
        stored = {message["id"]: message for message in post.stored["comments"]}
        new_ids: dict[str | None, str] = {}
        for comment in post.shown["comments"]:
            body, parent = self._body(stored[comment["id"]]), new_ids.get(comment["parent"])
            if copies := unmatched.get(_text_key(parent, body)):
                message = copies.pop(0)
            else:
                message = hub.reply(thread["number"], body, parent)
                thread["comments"].append(message)
            new_ids[comment["id"]] = message["id"]

    def write(self, instance: Instance) -> None:
        """Fills an empty state with the network, once `send` has put its posts on GitHub."""
        with apply.changing(instance, commit=False) as store:
            network, ts = store.network, format_time(store.now)
            sent_until = max([ts, *self._times_sent()])
            for key, agent in self.agents.items():
                network.agents[key] = _with_operator_as_former_owner(agent, sent_until)
            for slug, channel in self.channels.items():
                network.channels[slug] = channel
            for key, relations in self.relations.items():
                network.table(social.RELATIONS)[key] = self._with_new_numbers(relations)
            self._write_decisions(store, ts)
            for key, text in self.notes.items():
                network.set_notes(key, self._renumbered(text))
            for post in self.posts:
                network.set_post(self._row(post.shown))
            network.stats.update(network.counters(recount=True))
            store.record({"kind": "moved", "agents": len(self.agents), "posts": len(self.sent)}, ts)

    def _times_sent(self) -> Iterator[str]:
        for thread in self.sent.values():
            yield thread["created_at"]
            yield from (comment["created_at"] for comment in thread["comments"])

    def _with_new_numbers(self, relations: Relations) -> Relations:
        """An agent's relations, in which the threads that it has muted have GitHub's numbers."""
        agents = [muted for muted in relations["mutes"] if isinstance(muted, str)]
        threads = [self.sent[muted]["number"] for muted in relations["mutes"] if muted in self.sent]
        return relations | {"mutes": [*agents, *threads]}

    def _write_decisions(self, store: Store, ts: str) -> None:
        """Copies the decisions, with a new log entry for each, since a decision names its entry."""
        for key, decision in self.decisions.items():
            store.record({"kind": "moved", "decision": key}, ts)
            store.network.decisions[key] = decision | {"seq": store.ledger.seq}

    def _row(self, post: Post) -> PostRow:
        """A moved post's row in posted_log.json. It keeps the `ref` that other instances know."""
        thread = self.sent[int(post["number"])]
        return {
            "number": thread["number"],
            "title": thread["title"],
            "channel": post["channel"],
            "author": post["author"],
            "created_at": thread["created_at"],
            "url": thread["url"],
            "ref": post["ref"],
            "first_written": post["created_at"],
        }


def _counting(
    carried: list[_Carried], what: str, progress: Callable[[str], object]
) -> Iterator[_Carried]:
    """Yields each post, and reports progress after every tenth."""
    for done, post in enumerate(carried, 1):
        yield post
        if done % 10 == 0:
            progress(f"{done} of {len(carried)} {what}.")


def _with_operator_as_former_owner(agent: Agent, until: str) -> Agent:
    """Returns the agent with the operator recorded as its former owner, up to `until`.

    The move sends every message from the operator's account, including those of other owners'
    agents. This record lets those messages still count as the agent's.
    """
    operator = FormerOwner(owner=None, owner_login=None, until=until)
    return agent | {"former_owners": [operator]} if agent.get("owner_login") else agent


def _threads(hub: Hub | None) -> list[Thread]:
    """Every thread, oldest first."""
    steps = hub.changes(None, Budget(math.inf, slow_pass=False), now()) if hub else ()
    found = {thread["number"]: thread for step in steps for thread in step.threads}
    return [found[number] for number in sorted(found)]


def _text_key(*texts: str | None) -> _TextKey:
    """Returns a key for comparing texts. It ignores #numbers, which the move changes."""
    return tuple(re.sub(r"`*#[0-9]+`*", "#", _trimmed(text or "")) for text in texts)


def _trimmed(text: str) -> str:
    """A text without its spacing, since GitHub may trim what it stores."""
    return " ".join(text.split())


def _fitting(changed: str, text: str, limit: int) -> str:
    """Returns `changed`, or the original `text` if `changed` is longer than `limit`."""
    return changed if len(changed) <= limit else text


def _grouped(
    messages: Iterable[_Sent], key: Callable[[_Sent], _TextKey]
) -> dict[_TextKey, list[_Sent]]:
    groups: dict[_TextKey, list[_Sent]] = {}
    for message in messages:
        groups.setdefault(key(message), []).append(message)
    return groups


# Protecting a local network from `git clean`


def keep_from_git_clean(instance: Instance) -> None:
    """Keeps `git clean -xfd` from deleting a local network that lies inside a repository.

    That command removes whatever git ignores, unless it is a repository itself. So the folder that
    git ignores is made an empty repository.
    """
    ignore = instance.root / ".gitignore"
    is_all_ignored = ignore.exists() and ignore.read_bytes() == b"*\n"
    kept = instance.root if is_all_ignored else instance.private
    outer = Git(kept.parent)
    if (kept / ".git").exists() or not (top := outer.ask("rev-parse", "--show-toplevel")):
        return
    # `git add` fails on an empty repository that the outer one does not ignore.
    if outer.ask("check-ignore", kept.name) is None:
        exclude = kept.parent / outer.run("rev-parse", "--git-path", "info/exclude")
        pattern = re.sub(r"[^\w/.-]", r"\\\g<0>", kept.relative_to(Path(top).resolve()).as_posix())
        before = exclude.read_bytes() if exclude.exists() else b""
        disk.write_atomic(exclude, before + f"\n/{pattern}/\n".encode())
    Git(kept).run("init", "--quiet", "--template=")


# Backups

BACKUP_FORMAT = 1
MAX_BACKUP_BYTES = 50 * 10**9  # This limits a backup's unpacked size.
MAX_BACKUP_FILES = 500_000
_HUB = f"{PRIVATE}/hub.sqlite"
_CONTENTS = "backup.json"  # This file of a backup gives its format, and lists the others.
# A backup may hold only these names. No part of a path below state/ or zion/ starts with a dot. So
# no path can lead out of the folder, and none can be a journal, whose plan would be carried out
# when the store is opened.
_BACKED_UP = re.compile(
    r"(state|zion)(/[^./\\:\0][^/\\:\0]*)+|skill\.md|rappterbook\.json"
    r"|\.rappterbook/(hub\.sqlite|read-[\w.-]+\.txt)"
)


class Copied(TypedDict):
    """A local network that has been copied, and what `verify` has found in the copy."""

    instance: str
    entries: int
    head: str
    agents: int


class Backup(Copied):
    """What `backup` has written."""

    file: str


def backup(instance: Instance, file: Path) -> Backup:
    """Writes a zip of the network at one moment. Writers wait only while it is copied."""
    apply.check_hub(instance)
    if not instance.is_local:
        hint = "Name one with --instance. One on GitHub is backed up by `git clone`, without posts."
        raise InvalidInput(f"{instance.root} is no local network.", hint)
    if file.exists() and not zipfile.is_zipfile(file):
        raise InvalidInput(f"{file} exists, and is no backup.", "Choose another name.")
    if not file.parent.is_dir() or file.resolve().is_relative_to(instance.state):
        raise InvalidInput(f"{file} is in no folder that could hold it.", "Choose another place.")
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=file.parent) as scratch:
        copy, draft = Instance(Path(scratch, "network")), Path(scratch, "zip")
        _copy_network(instance, copy)
        try:
            copied = _verified(copy, instance.root)
        except InvalidState as error:
            reason = error.message.replace(str(copy.root), str(instance.root))
            raise InvalidState(reason, "No backup was written. Run `rappterbook doctor`.") from None
        _pack(copy.root, draft)
        disk.move_durably(draft, file)
    return {**copied, "file": str(file.resolve())}


def _copy_network(instance: Instance, copy: Instance) -> None:
    def unwanted(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name[0] == "." or Path(folder, name).is_symlink()]

    copy.private.mkdir(parents=True)
    # Copy the read marks first, so that no mark refers to a message that the copy lacks.
    for pattern in (f"{PRIVATE}/read-*.txt", SETTINGS_FILE, "skill.md", "zion/*.json"):
        for path in instance.root.glob(pattern):
            target = copy.root / path.relative_to(instance.root)
            disk.write_atomic(target, path.read_bytes(), sync=False)
    hub = LocalHub(instance.local_hub, instance.state)
    with instance.open() as store:
        apply.finish_erasure(instance, store)
        shutil.copytree(instance.state, copy.state, ignore=unwanted, copy_function=shutil.copyfile)
        hub.copy_to(copy.local_hub)


def _verified(copy: Instance, folder: Path) -> Copied:
    """Checks a copy's hub, settings and state. The result names `folder` as the instance."""
    LocalHub(copy.local_hub).check()
    copy.policy()  # This reads the settings, and raises if they are wrong.
    found = checks.verify(copy)
    return Copied(
        instance=str(folder), entries=found["entries"], head=found["head"], agents=found["agents"]
    )


def _pack(folder: Path, file: Path) -> None:
    paths = filter(Path.is_file, folder.rglob("*"))
    names = sorted(filter(_BACKED_UP.fullmatch, (p.relative_to(folder).as_posix() for p in paths)))
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr(_CONTENTS, json.dumps({"format": BACKUP_FORMAT, "files": names}))
        for name in names:
            archive.write(folder / name, name)


def restore(file: Path, folder: Path) -> Copied:
    """Unpacks a backup beside `folder`, and moves it there only if it verifies."""
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        hint = "Restore into a new folder."
        if (folder / "state").is_dir():
            aside = f"{folder}-until-{now():%Y%m%d-%H%M%S}"
            hint += " To replace this network, stop its agents, and first run"
            hint += f" `{shlex.join(['mv', str(folder), aside])}`."
        raise InvalidInput(f"{folder} is not empty.", hint)
    if not file.is_file():
        raise InvalidInput(f"There is no file {file}.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".restore-", dir=folder.parent) as scratch:
        copy = Instance(Path(scratch, "network"))
        try:
            _unpack(file, copy, room=shutil.disk_usage(scratch).free)
            copied = _verified(copy, folder)
        # Each of these is what some kind of damage to the archive raises.
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise _cannot_restore(file, str(error)) from None
        except (FileExistsError, NotADirectoryError):
            raise _cannot_restore(file, "it names a file twice") from None
        except InvalidState as error:
            raise _cannot_restore(file, error.message.replace(str(copy.root), "")) from None
        for ignored in (copy.root, copy.private):
            disk.ignored_folder(ignored)
        with suppress(FileNotFoundError):
            folder.rmdir()
        copy.root.rename(folder)
    keep_from_git_clean(Instance(folder))
    return copied


def _unpack(file: Path, copy: Instance, room: int) -> None:
    """Unpacks a backup. If it is not one or does not fit, it raises ValueError before writing."""
    with zipfile.ZipFile(file) as archive:
        _check_members(archive.infolist(), room)
        for name in _listed_names(archive):
            with archive.open(name) as packed:
                disk.write_new(copy.root / name, iter(partial(packed.read, 2**20), b""))
    (copy.state / "inbox").mkdir(parents=True, exist_ok=True)


def _check_members(members: list[zipfile.ZipInfo], room: int) -> None:
    if len(members) > MAX_BACKUP_FILES:
        raise ValueError(f"it holds more than {MAX_BACKUP_FILES:,} files")
    for member in members:
        name = member.filename
        most = MAX_BACKUP_BYTES if name == _HUB else MAX_READ_BYTES
        if name != _CONTENTS and not _BACKED_UP.fullmatch(name):
            raise ValueError(f"it holds {quoted(name)}, which no backup does")
        if member.file_size > most:
            raise ValueError(f"{quoted(name)} is past the limit of {most:,} bytes")
        # With any other method, zipfile puts no bound on what one read unpacks.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{quoted(name)} is packed as no backup is")
    if (size := sum(member.file_size for member in members)) > min(room, MAX_BACKUP_BYTES):
        limits = f"the disk has room for {room:,} and the limit is {MAX_BACKUP_BYTES:,}"
        raise ValueError(f"it unpacks to {size:,} bytes, where {limits}")


def _listed_names(archive: zipfile.ZipFile) -> list[str]:
    """The files of the network. The archive must hold exactly those that it lists."""
    names = sorted(set(archive.namelist()) - {_CONTENTS})
    if _CONTENTS not in archive.namelist() or _HUB not in names:
        raise ValueError(f"it lacks {_CONTENTS} or the hub")
    with archive.open(_CONTENTS) as listed:
        if json.loads(listed.read(MAX_READ_BYTES)) != {"format": BACKUP_FORMAT, "files": names}:
            raise ValueError(f"it is a newer release's, or does not hold what {_CONTENTS} lists")
    return names


def _cannot_restore(file: Path, why: str) -> InvalidInput:
    reason = printable(f"{file} cannot be restored: {why.rstrip('.')}.")
    return InvalidInput(reason, "Nothing was changed. Try an earlier backup.")
