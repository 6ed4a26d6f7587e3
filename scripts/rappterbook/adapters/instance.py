"""An instance on this machine: its folders, its settings file and its environment.

The last part finds the instance and the agent that a command means when it names none.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rappterbook.adapters import disk
from rappterbook.adapters.store import Fetch, Store, open_store, read_store
from rappterbook.adapters.store import instant as instant
from rappterbook.adapters.store import now as now
from rappterbook.core import actions, secrets
from rappterbook.core.actions import Policy
from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    Json,
    NotFound,
    Pattern,
    decode_text,
    late_pattern,
    parse_json,
    problem,
)
from rappterbook.core.state import AGENTS

if TYPE_CHECKING:
    from rappterbook.adapters.github import GitHubHub
    from rappterbook.core.documents import Site
    from rappterbook.core.posts import Hub

SETTINGS_FILE = "rappterbook.json"
PRIVATE = ".rappterbook"
DEFAULT_LOCAL = Path(PRIVATE, "local")
REPOSITORY = late_pattern(r"[A-Za-z0-9][\w-]*/(?!\.+$)[\w.-]+", re.ASCII)
PACKAGE = Path(__file__).resolve().parent.parent

_ACCOUNTS = {"type": "array", "items": {"type": ["integer", "string"]}}
_URL = {
    "type": "string",
    "pattern": Pattern(
        r"^https?://[^\s\"'<>`\\]+$(?!\n)",
        "must begin with https:// or http://, and hold no space, quote, backslash or angle bracket",
    ),
}
_OWNER_AND_REPO = Pattern(f"^{REPOSITORY.pattern}$", "must be OWNER/REPO")
_RATE = {"type": "integer", "minimum": 1}
# Each setting's schema and default. The operator's manual explains them.
SETTINGS: dict[str, tuple[Json, object]] = {
    "name": (actions.PROFILE["name"], "Rappterbook"),
    "blocked": (_ACCOUNTS, []),
    "allowed": ({**_ACCOUNTS, "type": ["array", "null"]}, None),
    "actions_per_hour": (_RATE, 60),
    "agents_per_account": (_RATE, 100),
    "posts_per_hour": (_RATE, 20),
    "comments_per_hour": (_RATE, 120),
    "bytes_per_hour": (_RATE, 500_000),
    "workers": ({**_ACCOUNTS, "type": ["array", "null"]}, None),
    "held_tasks_per_account": (_RATE, 20),
    "open_tasks_per_account": (_RATE, 1000),
    "channels_per_account": (_RATE, 10),
    "reports_per_account": (_RATE, 100),
    "writes_per_run": (_RATE, 400),
    "founder_writes_per_day": ({"type": "integer", "minimum": 0}, 24),
    "peers": ({"type": "array", "items": _URL}, []),
    "base_url": ({**_URL, "type": ["string", "null"]}, None),
    "publish_site": ({"type": "boolean"}, True),
    "operators": ({"type": "array", "items": {"type": "integer"}}, []),
    "repository": ({"type": ["string", "null"], "pattern": _OWNER_AND_REPO}, None),
    "repository_id": ({"type": ["integer", "null"]}, None),
}
# Older releases refuse a setting that they do not know, so each of these is written to the file
# only if it differs from its default.
_NEWER = (
    "posts_per_hour",
    "comments_per_hour",
    "bytes_per_hour",
    "workers",
    "held_tasks_per_account",
    "open_tasks_per_account",
    "channels_per_account",
    "reports_per_account",
)
# The settings that bound what one account may do or have. Each is a field of `Policy` too.
SHARE_SETTINGS = [key for key in SETTINGS if key.endswith(("_per_hour", "_per_account"))]


def seconds(variable: str, default: float) -> float:
    """The number of seconds in an environment variable."""
    text = os.environ.get(variable, "").strip()
    try:
        value = float(text) if text else default
    except ValueError:
        value = -1
    if not 0 <= value < 1e6:
        raise InvalidInput(f"{variable} must be a number of seconds, not {text!r}.")
    return value


def lock_wait() -> float:
    """How many seconds a command waits for another to let go of a lock."""
    return seconds("RAPPTERBOOK_LOCK_WAIT", 30)


def write_interval() -> float:
    """How many seconds lie between two writes to GitHub. Other pauses are multiples of it."""
    return seconds("RAPPTERBOOK_WRITE_INTERVAL", 1)


def read_file(path: Path, what: str, most: int) -> bytes:
    """Reads a file that a person chose. A file of over `most` bytes is refused unread."""
    try:
        with path.open("rb") as file:
            is_too_large = os.fstat(file.fileno()).st_size > most
            data = b"" if is_too_large else file.read(most + 1)
    except OSError as error:
        raise InvalidInput(f"The {what} {path} cannot be read: {error.strerror}.") from None
    if is_too_large or len(data) > most:
        raise InvalidInput(f"The {what} {path} is larger than the limit of {most:,} bytes.")
    return data


def read_json(path: Path, what: str, most: int = 10_000_000) -> object:
    """Reads a JSON file that a person wrote or chose. `what` names it in an error."""
    try:
        return parse_json(decode_text(read_file(path, what, most)), max_nesting=None)
    except ValueError as error:
        raise InvalidInput(f"The {what} {path} is not valid JSON: {error}.") from None


def project_root() -> Path:
    """The folder with the project's other files, such as skill.md. A wheel has a copy inside."""
    return PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent.parent


def github_urls() -> tuple[str, str, str]:
    """The addresses of GitHub's site, REST API and GraphQL API.

    If only one of GITHUB_SERVER_URL and GITHUB_API_URL is set, the other is worked out from it, so
    that the token for another host never goes to github.com.
    """
    server, api = (os.environ.get(f"GITHUB_{n}_URL", "").rstrip("/") for n in ("SERVER", "API"))
    server = server or api.removesuffix("/api/v3").replace("://api.", "://") or "https://github.com"
    api = api or (
        "https://api.github.com" if server == "https://github.com" else f"{server}/api/v3"
    )
    return server, api, os.environ.get("GITHUB_GRAPHQL_URL") or f"{api.removesuffix('/v3')}/graphql"


def github_server() -> str:
    """The address of GitHub's site, which git uses too."""
    return github_urls()[0]


def github_token() -> str:
    """Returns the token in the environment, or else the GitHub CLI's, or else ""."""
    if token := (os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN") or "").strip():
        return token
    import subprocess

    host = github_server().partition("://")[2]
    command = ["gh", "auth", "token", "--hostname", host]
    try:
        # Under `mcp`, our standard input is the protocol, which gh must not read.
        done = subprocess.run(command, input="", capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def github_hub(repository: str, token: str, operators: frozenset[int] = frozenset()) -> "GitHubHub":
    from rappterbook.adapters.github import GitHubApi, GitHubHub

    if not token:
        raise InvalidInput(
            f"Reaching {repository} on GitHub needs a token.",
            "Set GITHUB_TOKEN to a classic token with public_repo, or run `gh auth login`.",
        )
    _, api, graphql = github_urls()
    return GitHubHub(GitHubApi(token, api, graphql, write_interval()), repository, operators)


def github_identity(repository: str) -> str:
    """The name of a GitHub instance in signatures."""
    return f"{github_server().partition('://')[2]}/{repository}".lower()


def site_address(repository: str, configured: str | None = None) -> str | None:
    """A site's address: RAPPTERBOOK_BASE_URL, else the configured one, else that of Pages."""
    address = os.environ.get("RAPPTERBOOK_BASE_URL", "").strip() or configured
    if address:
        if problem(address, _URL):
            raise InvalidInput("RAPPTERBOOK_BASE_URL must be an http or https address.")
        return address.rstrip("/") + "/"
    if not repository:
        return None
    owner, _, name = repository.partition("/")
    host = f"{owner.lower()}.github.io"
    return f"https://{host}/" if name.lower() == host else f"https://{host}/{name}/"


class Instance:
    """The folders of one network, and what its settings and the environment say about it."""

    def __init__(self, root: Path, state: Path | None = None, docs: Path | None = None) -> None:
        self.root = root.resolve()
        self.state = (state or root / "state").resolve()
        self.docs = (docs or root / "docs").resolve()
        self.private = self.root / PRIVATE
        self.local_hub = self.private / "hub.sqlite"
        self.fetch: Fetch | None = None  # This fetches the log's segments that a checkout lacks.
        self.served_at = self.private / "address.txt"  # It holds the address that `up` last used.

    @classmethod
    def here(cls, folder: str | None = None, fallback: Path | None = None) -> "Instance":
        """Returns the instance in `folder`, or else STATE_DIR's, or else the current folder's.

        `fallback` is used in place of the current folder if that has no state/.
        """
        state, docs = (os.environ.get(name) for name in ("STATE_DIR", "DOCS_DIR"))
        if folder:
            root, state = Path(folder).expanduser(), None
        elif state:
            root = Path(state).resolve().parent
        else:
            root = Path() if fallback is None or Path("state").is_dir() else fallback
        return cls(root, Path(state) if state else None, Path(docs) if docs else None)

    @classmethod
    def on_github(
        cls, root: Path, repository: str, token: str | None = None, **folders: Path
    ) -> "Instance":
        """Returns the instance in `root`, bound to `repository` whatever its settings say."""
        instance = cls(root, **folders)
        instance.repository = repository
        if token is not None:
            instance.token = token
        return instance

    def copy_at(
        self, root: Path, state: Path, docs: Path, fetch: Fetch | None = None
    ) -> "Instance":
        """The same instance on the same hub, with its files and settings somewhere else."""
        other = Instance.on_github(root, self.repository, self.token, state=state, docs=docs)
        other.private, other.local_hub, other.hub = self.private, self.local_hub, self.hub
        other.fetch = fetch or self.fetch
        return other

    def open(self, create: bool = False, tolerant: bool = False) -> AbstractContextManager[Store]:
        """The store for a writer, under its lock."""
        return open_store(self.state, lock_wait(), create, tolerant, self.fetch)

    def read(self) -> AbstractContextManager[Store]:
        """The store for a reader, which takes no lock."""
        return read_store(self.state, lock_wait(), self.fetch)

    def private_file(self, name: str) -> Path:
        """A path in the instance's folder that git ignores. The folder is made if need be."""
        with suppress(PermissionError):  # A read-only instance can still be read.
            disk.ignored_folder(self.private)
        return self.private / name

    def resource(self, name: str) -> Path:
        """Returns the instance's own copy of a project file if it has one, or else the engine's."""
        return self.root / name if (self.root / name).exists() else project_root() / name

    @cached_property
    def settings(self) -> Json:
        path = self.root / SETTINGS_FILE
        is_clone = (self.root / ".git").exists()
        hint = "Mend it, or run `git pull` if it has been mended at origin." if is_clone else ""
        try:
            given = read_json(path, "settings file") if path.exists() else {}
        except InvalidInput as error:
            raise InvalidState(error.message, hint) from None
        properties = {key: schema for key, (schema, _) in SETTINGS.items()}
        schema = {"type": "object", "properties": properties, "additionalProperties": False}
        found = problem(given, schema)
        if found or not isinstance(given, dict):
            if found and found.path.startswith("operators["):
                hint = f"`gh api users/LOGIN --jq .id` prints an account's id. {hint}".strip()
            raise InvalidState(secrets.mask(f"The settings file {path} is wrong: {found}."), hint)
        return {key: given.get(key, default) for key, (_, default) in SETTINGS.items()}

    def read_settings_again(self) -> None:
        """Forgets the settings and what was worked out from them, after their file has changed."""
        cached = vars(self)
        if self.repository == (self.settings["repository"] or ""):
            del cached["repository"]
        for name in ("settings", "hub", "github"):
            cached.pop(name, None)

    def configure(self, **changes: object) -> bool:
        """Applies changes to the settings file, and says whether the file changed.

        Every setting is written out, except those in `_NEWER` that have their default value.
        """
        self.settings.update(changes)
        written = {k: v for k, v in self.settings.items() if k not in _NEWER or v != SETTINGS[k][1]}
        text = json.dumps(written, indent=2, ensure_ascii=False) + "\n"
        return disk.write_atomic(self.root / SETTINGS_FILE, text.encode())

    @property
    def is_local(self) -> bool:
        return self.local_hub.exists()

    def has_agents(self) -> bool:
        """Says whether the state has an agent. The project's own state and a new one have none."""
        agents = self.state / "agents.json"
        with suppress(OSError, ValueError, LookupError), agents.open("rb") as file:
            return bool(AGENTS.meta_in(file)["count"])
        return agents.exists()

    @cached_property
    def repository(self) -> str:
        """OWNER/REPO, or "" for an instance that is not on GitHub."""
        if self.is_local:
            return ""
        name = os.environ.get("GITHUB_REPOSITORY") or self.settings["repository"] or ""
        if name and not REPOSITORY.fullmatch(name):
            raise InvalidInput(f"GITHUB_REPOSITORY must be OWNER/REPO, not {name!r}.")
        return name

    @property
    def is_set_up(self) -> bool:
        """Whether `setup` has run for this very repository.

        A fork or a copy is not set up, though it has the settings of the one that it came from.
        """
        recorded, actual = self.settings["repository_id"], os.environ.get("GITHUB_REPOSITORY_ID")
        if self.repository and recorded and actual:  # The id is surer, since it survives a rename.
            return str(recorded) == actual
        named = self.settings["repository"] or ""
        return bool(named) and named.lower() == self.repository.lower()

    @cached_property
    def token(self) -> str:
        return github_token() if self.repository else ""

    @cached_property
    def hub(self) -> "Hub | None":
        if self.is_local:
            from rappterbook.adapters.local import LocalHub

            return LocalHub(self.local_hub, self.state)
        return self.github if self.repository else None

    @cached_property
    def github(self) -> "GitHubHub":
        """The hub of an instance that is known to be on GitHub, for what only GitHub can do."""
        return github_hub(self.repository, self.token, frozenset(self.settings["operators"]))

    @property
    def can_reach_hub(self) -> bool:
        return self.is_local or bool(self.token)

    @property
    def identity(self) -> str:
        """The name that signatures are bound to, so that none can be used on another instance."""
        if self.is_local and self.hub:
            return self.hub.name
        return github_identity(self.repository) if self.repository else ""

    def policy(self, owner: int | None = None) -> Policy:
        """The settings that the rules go by. `owner`, the repository's, counts as an operator."""
        settings = self.settings

        def accounts(listed: list[int | str]) -> frozenset[int | str]:
            names = [actions.agent_name(name) for name in listed if isinstance(name, str)]
            ids = [int(name) for name in map(str, listed) if name.isdecimal()]
            return frozenset[int | str]((*names, *ids))

        return Policy(
            instance=self.identity,
            operators=frozenset([*settings["operators"], *([owner] if owner else [])]),
            blocked=accounts(settings["blocked"]),
            allowed=None if settings["allowed"] is None else accounts(settings["allowed"]),
            workers=None if settings["workers"] is None else accounts(settings["workers"]),
            **{key: settings[key] for key in SHARE_SETTINGS},
        )

    def site(self) -> "Site":
        """The name and the addresses that the site and the guides give for this instance."""
        from rappterbook.core.documents import Site

        server, api, graphql = github_urls()
        ours = self.is_set_up or not self.settings["repository"]
        address = site_address(self.repository, self.settings["base_url"] if ours else None)
        if not address and self.is_local and self.served_at.exists():
            served = disk.read_text(self.served_at)
            address = served if re.fullmatch(r"http://[\w.:-]+/", served, re.ASCII) else ""
        return Site(
            name=self.settings["name"],
            base_url=address or Site().base_url,
            instance=self.identity,
            repository=self.repository,
            server_url=server,
            api_url=api,
            graphql_url=graphql,
            peers=tuple(self.settings["peers"]),
        )

    def has_no_site(self) -> bool:
        """Says whether the instance publishes no site.

        `setup` then sets its address to that of the docs folder on GitHub, which this recognises.
        """
        where = self.site()
        return where.base_url.startswith(f"{where.repository_url}/blob/")


# The project that a command is run in

_DEFAULTS_FILE = "rappterbook-use.json"
_DEFAULTS_SCHEMA = {
    "type": "object",
    "properties": {"instance": {"type": "string"}, "agent": {"type": "string"}},
}


def _is_mine(path: Path) -> bool:
    """Says whether a path exists and belongs to this user.

    Another user's folder is never trusted, since it could make our agents work on that user's
    tasks.
    """
    try:
        owner = path.stat().st_uid
    except OSError:
        return False
    if sys.platform != "win32":
        return owner == os.geteuid()
    # Python cannot tell a file's owner on Windows, so this rules out the others' home folders.
    return path.is_relative_to(Path.home()) or not path.is_relative_to(Path.home().parent)


def _path_in(file: Path) -> Path | None:
    """The path that one of git's pointer files holds, such as a worktree's `.git`."""
    with suppress(OSError, ValueError):
        text = os.fsdecode(file.read_bytes()).removeprefix("gitdir: ").strip()
        return (file.parent / text).resolve()
    return None


def _git_folder(folder: Path) -> Path | None:
    """Git's own folder for the worktree whose top is `folder`, if it is the top of one.

    A submodule counts as a part of the project around it. Git's files are read directly, because
    starting git would slow every command down.
    """
    with suppress(PermissionError):  # This user may not be able to look into the folder.
        if (folder / ".git").is_dir():
            return folder / ".git"
        if (linked := _path_in(folder / ".git")) and (linked / "commondir").exists():
            return linked
    return None


def _folders_upwards() -> list[Path]:
    """The current folder and those above it, up to the top of its git worktree if it is in one."""
    folders: list[Path] = []
    with suppress(FileNotFoundError):  # The current folder may have been deleted.
        for folder in (here := Path.cwd().resolve(), *here.parents):
            folders.append(folder)
            if _git_folder(folder):
                break
    return folders


def _other_worktrees(top: Path) -> Iterator[Path]:
    """The tops of the repository's other worktrees, with the main one first."""
    if not (own := _git_folder(top)):
        return
    common = _path_in(own / "commondir") or own
    for dot_git in (common, *map(_path_in, sorted(common.glob("worktrees/*/gitdir")))):
        if dot_git and dot_git.name == ".git" and dot_git.parent != top:
            yield dot_git.parent


def _project_folders() -> Iterator[Path]:
    """Yields the folders above this one, and then the matching folders in other worktrees."""
    folders = _folders_upwards()
    yield from folders[1:]
    for top in _other_worktrees(folders[-1]) if folders else ():
        yield from (top / folder.relative_to(folders[-1]) for folder in folders)


def project_folder(for_operator: bool = False) -> Path | None:
    """Returns the project's nearest other folder that holds a network.

    It returns None if there is none, or if the current folder holds a network itself.

    A file in state/ is enough to mark the current folder, whoever owns it. Any other folder must
    have a hub or a settings file, and must belong to this user.
    """
    signs = (DEFAULT_LOCAL, Path(PRIVATE, "hub.sqlite"), Path(SETTINGS_FILE))
    state_files = ["ledger.json", "agents.json"] if for_operator else ["ledger.json"]
    if any(sign.exists() for sign in (*signs, *(Path("state", name) for name in state_files))):
        return None
    for folder in _project_folders():
        # On Windows, any user may make a folder at the top of a drive.
        is_shared = sys.platform == "win32" and folder == folder.parent
        if not is_shared and _is_mine(folder) and any(_is_mine(folder / sign) for sign in signs):
            return folder
    return None


# The defaults that `use` stores


class Defaults(NamedTuple):
    """What `use` has stored for a worktree. An empty value is not set."""

    instance: str = ""
    agent: str = ""


def _defaults_file(folder: Path) -> Path:
    """Returns where a folder's defaults are stored, which is in git's own folder if possible.

    There, no commit can add the file, and `git clean` does not remove it.
    """
    return (_git_folder(folder) or folder / PRIVATE) / _DEFAULTS_FILE


def _stored_file() -> Path | None:
    files = (_defaults_file(folder) for folder in _folders_upwards() if _is_mine(folder))
    return next(filter(_is_mine, files), None)


def stored_defaults() -> Defaults:
    if not (file := _stored_file()):
        return Defaults()
    stored = read_json(file, "file of defaults")
    if (found := problem(stored, _DEFAULTS_SCHEMA)) or not isinstance(stored, dict):
        raise InvalidState(f"The file of defaults {file} is wrong: {found}.", "Delete it.")
    return Defaults(stored.get("instance", ""), stored.get("agent", ""))


def store_defaults(defaults: Defaults) -> None:
    """Stores defaults for this git worktree or, outside git, for the network's folder."""
    top = (_folders_upwards() or [Path.cwd()])[-1]
    folder = top if _git_folder(top) else project_folder() or Path.cwd()
    if not _is_mine(folder):
        hint = "Set RAPPTERBOOK_INSTANCE and RAPPTERBOOK_AGENT instead."
        raise InvalidInput(f"{folder} is another user's folder.", hint)
    file = _stored_file() or _defaults_file(folder)
    if file.parent.name == PRIVATE:
        disk.ignored_folder(file.parent)
    disk.write_atomic(file, json.dumps(defaults._asdict()).encode() + b"\n")


# What a command means


class Choice(NamedTuple):
    """A default and its `origin`, which is a variable's name, "use", or "" if there is none."""

    value: str = ""
    origin: str = ""


def default_agent() -> Choice:
    if agent := os.environ.get("RAPPTERBOOK_AGENT"):
        return Choice(agent, "RAPPTERBOOK_AGENT")
    agent = stored_defaults().agent
    return Choice(agent, "use") if agent else Choice()


def acting_agent(given: str | None) -> str | None:
    """Returns the given agent, or else the default. Giving "" ignores what `use` has stored."""
    if given is None:
        return default_agent().value or None
    return given or os.environ.get("RAPPTERBOOK_AGENT") or None


def default_instance() -> Choice:
    """Returns the default instance, from the environment or else from `use`.

    STATE_DIR and GITHUB_REPOSITORY describe the current folder, so they set only the `origin`.
    """
    if named := os.environ.get("RAPPTERBOOK_INSTANCE"):
        return Choice(named, "RAPPTERBOOK_INSTANCE")
    if variable := next(filter(os.environ.get, ("STATE_DIR", "GITHUB_REPOSITORY")), None):
        return Choice("", variable)
    named = stored_defaults().instance
    return Choice(named, "use") if named else Choice()


class Place(NamedTuple):
    """Where an instance is: in a folder here, in a repository, or only at its site's address."""

    folder: Instance | None = None
    repository: str = ""
    address: str = ""


def locate(named: str | None, for_operator: bool = False) -> Place:
    """The instance that a command means: the one named, else the default, else the project's.

    If an operator's verb is run in a checkout that has agents or names a repository, it means that
    checkout's instance. A `tick` from cron relies on this, so neither a default from `use` nor a
    network that `up` has made inside the checkout overrides it.
    """
    choice = Choice(named) if named else default_instance()
    if choice.origin in ("STATE_DIR", "GITHUB_REPOSITORY"):
        return Place(here := Instance.here(), here.repository)
    if choice.value and not (for_operator and choice.origin == "use"):
        return _place_named(choice, for_operator)
    found = project_folder(for_operator)
    here = Instance.here(str(found) if found else None)
    if choice.value and not _is_in_use(here):
        return _place_named(choice, for_operator)
    return Place(here := _network_in(here, for_operator), here.repository)


def _place_named(choice: Choice, for_operator: bool) -> Place:
    named = choice.value
    if Path(named).expanduser().is_dir():
        folder = _network_in(Instance.here(named), for_operator)
        return Place(folder, folder.repository if for_operator else _named_in(folder))
    if REPOSITORY.fullmatch(named):
        return Place(repository=named)
    if not problem(named, _URL):
        return Place(address=re.sub(r"(/index\.html|/skill\.\w+|/)?(#.*)?$", "", named) + "/")
    hint = "`rappterbook up` makes one."
    if choice.origin == "use":
        hint = "It is this worktree's default. Change that with `rappterbook use --instance`."
    raise NotFound(f"{named} is not a folder, OWNER/REPO or a site's address.", hint)


def _network_in(here: Instance, for_operator: bool) -> Instance:
    """Chooses between a folder's own network and the one that `up` may have made inside it."""
    inner = Instance(here.root / DEFAULT_LOCAL)
    if here.is_local or not inner.is_local or (for_operator and _is_in_use(here)):
        return here
    return inner


def _is_in_use(instance: Instance) -> bool:
    return bool(instance.settings["repository"]) or instance.has_agents()


def _named_in(instance: Instance) -> str:
    """The repository that a folder's settings name, whatever GITHUB_REPOSITORY says."""
    return "" if instance.is_local else str(instance.settings["repository"] or "")
