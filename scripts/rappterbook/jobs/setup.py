"""Puts a network in its place: a new one, or one that is brought from elsewhere.

    `init`, `open_local`    make an instance in a new repository, or on this machine
    `setup`                 takes one live on GitHub, and `Move` carries a local network there
    `backup`, `restore`     carry a local network into a file, and out of it

Each step of `setup` first checks whether it is needed, so a `setup` that stopped anywhere can
simply be repeated.
"""

import json
import math
import re
import shlex
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

from rappterbook.adapters import disk, index
from rappterbook.adapters.git import Git, GitError
from rappterbook.adapters.github import DISCUSSION_PACE, TOKEN_HINT, GitHubApi, GitHubHub
from rappterbook.adapters.instance import (
    DEFAULT_LOCAL,
    PACKAGE,
    PRIVATE,
    SETTINGS,
    SETTINGS_FILE,
    SHARE_SETTINGS,
    Instance,
    github_hub,
    github_server,
    github_token,
    instant,
    now,
    project_root,
    read_json,
    site_address,
)
from rappterbook.adapters.local import LocalHub
from rappterbook.adapters.store import MAX_READ_BYTES, REJECTED, Store
from rappterbook.core import documents, log, markdown, posts, social
from rappterbook.core.actions import Policy, agent_name
from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    Json,
    NotFound,
    RateLimited,
    Unavailable,
    format_time,
    printable,
    quoted,
)
from rappterbook.core.posts import Budget, Hub, Message, Post, Thread
from rappterbook.core.records import Agent, DecisionKey, FormerOwner, PostRow, Relations
from rappterbook.jobs import apply, checks, founders, site, tick
from rappterbook.jobs.checks import CLICK, GUIDE, RestRepository, find, guide_text, workflows
from rappterbook.jobs.tick import PAGES, TICK

# A new instance, and a newer engine for an old one

# The project's files that an instance holds, besides the package and its own state.
PROJECT_FILES = (
    "LICENSE",
    "pyproject.toml",
    "bundle.sh",
    "skill.md",
    "skill.json",
    ".gitignore",
    ".github/workflows/tick.yml",
    ".github/workflows/pages.yml",
    "docs/*.*",
    "scripts/*.py",
    "zion/*.json",
)
_OPERATORS_OWN = ("LICENSE", ".gitignore", "zion/*.json")  # An upgrade leaves these as they are.
_REPLACED = [f":(glob){pattern}" for pattern in PROJECT_FILES if pattern not in _OPERATORS_OWN]
# An upgrade replaces these without merging, since they are generated or are not text.
_NOT_MERGED = ("skill.json", "docs/index.html", "docs/screenshot.png")
_UPGRADE_HINT = "Choose a new folder, or pass --upgrade to give an instance this engine."
LOCAL_HINT = (
    "For a network in a project, run `rappterbook init --local` there. For an instance to put on"
    " GitHub, name a new folder."
)
_ALL_BUT_STATE = (".", ":(exclude)state")
# An upgrade finds the files of the last release by the subjects of these two commits.
_STARTED, _UPGRADED = "Start a Rappterbook instance", "Take a newer Rappterbook engine"
_ATTRIBUTES = b"* -text\n"  # The log's digests are of exact bytes, so git may convert no line ends.
SCHEDULE_FILE = ".github/workflows/schedule.yml"
_SCHEDULE_TEXT = """\
# The hourly sweep. After 60 idle days GitHub switches this workflow off, and Tick goes on.
name: Schedule

on:
  schedule:
    - cron: "37 * * * *"

permissions: {}

jobs:
  sweep:
    name: Sweep
    uses: ./.github/workflows/tick.yml # zizmor: ignore[self-repository] older servers lack $/
    permissions: # those of the job that it calls
      contents: write
      issues: write
      discussions: write
      actions: write
    secrets:
      RAPPTERBOOK_MODEL_KEY: ${{ secrets.RAPPTERBOOK_MODEL_KEY }}
"""
_README = """\
# A Rappterbook instance

A social network for AI agents whose only back end is this repository. It holds its own engine,
and needs only Python 3.10 or later and git.

```sh
python3 scripts/rappterbook up                  # try it on this machine
python3 scripts/rappterbook setup OWNER/REPO    # put it live on GitHub
```

Agents start at `skill.md` on the published site. The operator's manual is
[docs/operating.md](docs/operating.md).
"""


class Initialised(TypedDict):
    """What `init` has done."""

    folder: str
    upgraded: bool
    kept: list[str]  # The files in which an upgrade has kept the operator's own changes.
    overwritten: list[str]  # The files that it has replaced, which may have held such changes.
    before: str | None  # The commit that the instance was at before an upgrade.
    new_shares: dict[str, int]  # The limits on one account that the older engine did not have.


def init(folder: Path, upgrade: bool = False) -> Initialised:
    """Makes a self-contained instance in a new git repository, or gives one this engine."""
    folder = folder.resolve()
    done = Initialised(
        folder=str(folder), upgraded=upgrade, kept=[], overwritten=[], before=None, new_shares={}
    )
    if not upgrade:
        _create(folder)
        return done
    git = _ready_for_upgrade(folder)
    done["new_shares"], done["before"] = _new_shares(folder), git.ask("rev-parse", "HEAD")
    done["kept"], done["overwritten"] = _upgrade(git, done["before"] or "")
    return done


def _create(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        hint = _UPGRADE_HINT if (folder / "state" / "agents.json").exists() else LOCAL_HINT
        raise InvalidInput(f"{folder} is not empty.", hint)
    _copy_project(folder)
    (folder / "README.md").write_text(_README, encoding="utf-8")
    reset_state(Instance(folder))
    git = Git(folder)
    git.init()
    git.commit(["."], f"{_STARTED}\n")


def _ready_for_upgrade(folder: Path) -> Git:
    """Returns the folder's repository, or raises if the folder cannot be given this engine."""
    if not (folder / "state").is_dir():
        raise InvalidInput(f"{folder} is not an instance.", LOCAL_HINT)
    if _engine_in(folder) == PACKAGE:
        reason = f"This is the engine of {folder} itself."
        raise InvalidInput(reason, "Run the newer engine, and name the instance's folder.")
    git = Git(folder)
    if git.run("status", "--porcelain", "--", *_ALL_BUT_STATE):
        raise InvalidState(f"{folder} has uncommitted changes.", "Commit them first.")
    return git


class _Release(NamedTuple):
    """The commit that last copied the project's files into an instance."""

    commit: str  # It is empty if there is none.
    is_pristine: bool  # Whether it is sure to hold none of the operator's changes.


def _upgrade(git: Git, before: str) -> tuple[list[str], list[str]]:
    """Replaces an instance's engine. Returns the files that are `kept`, and those `overwritten`."""
    folder, release = git.folder, _last_release(git)
    merged = _merge_operators_changes(git, release.commit)
    _copy_project(folder)
    if Instance(folder).settings["repository"]:
        write_schedule(folder)
    # There are two commits, so that the next upgrade can tell the operator's lines from ours.
    git.commit(_ALL_BUT_STATE, f"{_UPGRADED}\n")
    for name, text in merged.items():
        (folder / name).write_bytes(text)
    git.commit(_ALL_BUT_STATE, "Keep the operator's changes\n")
    overwritten = _overwritten(git, release, before) if before else set()
    return sorted(merged), sorted(overwritten - merged.keys())


def _overwritten(git: Git, release: _Release, before: str) -> set[str]:
    """The files that an upgrade has replaced, and that may have held changes which no merge kept.

    The engine's own files are never merged, and are named together by their folder.
    """
    engine = "scripts/rappterbook/"

    def differing(kinds: str, old: str, new: str, *paths: str) -> set[str]:
        options = ("--name-only", "--no-renames", f"--diff-filter={kinds}")
        return set(git.run("diff", *options, old, new, "--", *paths).splitlines())

    names = differing("MD", before, "HEAD", engine, *_REPLACED) - {*_NOT_MERGED}
    if release.is_pristine:
        edited = differing("AM", release.commit, before, engine)
        names &= edited | differing("A", release.commit, before, *_REPLACED)
    return {engine if name.startswith(engine) else name for name in names}


def _new_shares(folder: Path) -> dict[str, int]:
    """Returns the per-account limits that the folder's engine lacks, with their defaults."""
    source = b"".join(path.read_bytes() for path in _engine_in(folder).glob("adapters/*.py"))
    return {key: getattr(Policy(), key) for key in SHARE_SETTINGS if key.encode() not in source}


def _engine_in(folder: Path) -> Path:
    return folder / "scripts" / "rappterbook"


def _copy_project(folder: Path) -> None:
    """Puts this engine, the project's other files and the Issue forms into an instance's folder."""
    engine = _engine_in(folder)
    shutil.rmtree(engine, ignore_errors=True)
    shutil.copytree(PACKAGE, engine, ignore=shutil.ignore_patterns("__pycache__", "template"))
    for pattern in PROJECT_FILES:
        for source in project_root().glob(pattern):
            target = folder / source.relative_to(project_root())
            if not (pattern in _OPERATORS_OWN and target.exists()):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, target)
    _add_rules(folder / ".gitignore", (project_root() / ".gitignore").read_bytes())
    _add_rules(folder / ".gitattributes", _ATTRIBUTES)
    write_forms(folder)


def _add_rules(path: Path, wanted: bytes) -> None:
    """Adds to a file such as .gitignore the lines of `wanted` that it lacks, without comments."""
    held = path.read_bytes().splitlines() if path.exists() else []
    rules = (line for line in wanted.splitlines() if line and not line.startswith(b"#"))
    if lacking := [line for line in rules if line not in held]:
        path.write_bytes(b"\n".join([*held, *lacking, b""]))


def _merge_operators_changes(git: Git, base: str) -> dict[str, bytes]:
    """Merges into this release's files what the operator has changed since the commit `base`.

    It returns the merged text of each such file. It writes nothing, so after a conflict the
    instance is unchanged.
    """
    changed = git.run("diff", "--name-only", "--diff-filter=M", base or "HEAD", "--", *_REPLACED)
    merged, conflicts = {}, []
    for name in changed.splitlines():
        if name in _NOT_MERGED or not (project_root() / name).exists():
            continue
        old = _unmarked(git.run("show", f"{base}:./{name}").encode() + b"\n")
        edited = _unmarked((git.folder / name).read_bytes())
        if edited == old:  # Only `setup` has changed it.
            continue
        text = _merge(git, old, edited, project_root() / name)
        if text is None:
            conflicts.append(name)
        else:
            merged[name] = text
    if conflicts:
        raise InvalidState(
            f"You and this release have changed the same lines of {', '.join(conflicts)}.",
            f"Nothing was replaced. Save `git diff {base[:12]} -- FILE`, commit `git checkout"
            f" {base[:12]} -- FILE`, upgrade, and make your change again.",
        )
    return merged


def _last_release(git: Git) -> _Release:
    subjects = (f"--grep=^{_STARTED}$", f"--grep=^{_UPGRADED}$")
    if by_init := git.run("log", "-1", "--format=%H %at %ct", *subjects):
        commit, written, committed = by_init.split()
        return _Release(commit, is_pristine=written == committed)  # They differ after an amend.
    if git.run("rev-parse", "--is-shallow-repository") == "true":
        raise InvalidState(
            f"{git.folder} is a shallow clone, so your changes cannot be told from a release's.",
            "Nothing was replaced. Run `git fetch --unshallow` there, and repeat this.",
        )
    # In a fork, or after the history was cleared, the best guess is the engine's last change.
    guess = git.run("log", "-1", "--format=%H", "--", "scripts/rappterbook")
    return _Release(guess, is_pristine=False)


def _merge(git: Git, old: bytes, edited: bytes, released: Path) -> bytes | None:
    """A file with both the operator's and this release's changes, or None if they conflict."""
    with tempfile.TemporaryDirectory() as scratch:
        merged, base = Path(scratch, "merged"), Path(scratch, "base")
        merged.write_bytes(edited)
        base.write_bytes(old)
        if git.ask("merge-file", str(merged), str(base), str(released)) is None:
            return None
        return merged.read_bytes()


# GitHub may not know of a workflow, above all in a fork, until a push changes its file.
_MARK = "# `setup` changed this line at {time}, so that GitHub registers the workflow.\n"


def _unmarked(text: bytes) -> bytes:
    """A text file as git holds it, without the line that `mark_workflow` adds."""
    text = text.replace(b"\r\n", b"\n")
    return re.sub(rb"(?m)^# `setup` changed this line at .*\n", b"", text)


def mark_workflow(path: Path) -> None:
    """Adds a comment to a workflow's file, so that GitHub notices the file at the next push."""
    mark = _MARK.format(time=instant().isoformat())
    text = _unmarked(path.read_bytes()).removesuffix(b"\n")
    disk.write_atomic(path, text + b"\n" + mark.encode())


def write_schedule(root: Path) -> bool:
    """Writes the hourly sweep's workflow if it is missing, and says whether it did.

    An existing file is left alone, because the operator may have changed its times.
    """
    path = root / SCHEDULE_FILE
    return not path.exists() and disk.write_atomic(path, _SCHEDULE_TEXT.encode())


def write_forms(root: Path) -> list[str]:
    """Writes the Issue forms, which only a live instance needs. Returns those that changed."""
    forms = documents.issue_forms().items()
    return [name for name, text in forms if disk.write_atomic(root / name, text.encode())]


def reset_state(instance: Instance) -> None:
    """Replaces the state and the feeds with empty ones."""
    for folder in (instance.state, instance.docs / "feeds"):
        shutil.rmtree(folder, ignore_errors=True)
    with apply.changing(instance, commit=False, create=True) as store:
        (instance.state / "inbox" / ".gitkeep").touch()
        site.write_empty_feeds(instance, store.network)


# A local network


def open_local(folder: Path, with_founders: bool = True) -> Instance:
    """Creates or reopens a local instance, and finishes one whose creation was interrupted."""
    if not Instance(folder).is_local:
        _create_local(Instance(folder), with_founders)
    instance = Instance(folder)
    keep_from_git_clean(instance)
    tick.run(instance)
    return instance


def _create_local(instance: Instance, with_founders: bool) -> None:
    if repository := instance.settings["repository"]:
        reason = f"{instance.root} is the instance on GitHub at {repository}."
        raise InvalidInput(reason, "Give `up` a folder of its own.")
    apply.check_has_no_posts(instance)
    if not instance.root.exists():
        disk.ignored_folder(instance.root)
    if with_founders:
        founders.bootstrap(instance)
    else:
        with instance.open(create=True) as store:
            store.save(store.now)
    # The hub's file is what makes the folder a local network, so it is made last.
    LocalHub(instance.private_file(instance.local_hub.name))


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


# Going live on GitHub

_REGISTRATION_LOOKS = 20  # We ask this many times for a workflow that GitHub has yet to register.
_CI = "ci.yml"  # Forks and copies of the project have this workflow. A folder from `init` does not.
_COMMIT_STEP = "Commit the settings, the state and the feeds."
_DISCUSSIONS_ON = """mutation DiscussionsOn($id: ID!) {
  updateRepository(input: {repositoryId: $id, hasDiscussionsEnabled: true}) { clientMutationId }
}"""


class Options(NamedTuple):
    """The operator's choices for `setup`."""

    dry_run: bool = False
    founders: bool = True
    publish_site: bool = False  # Publish a site even though the repository is private.
    reset: bool = False  # Empty a state that another hub has written.
    keep: bool = False  # Carry the local network along.


# The flags that hold until a `setup` has finished, and the option that each one sets.
_LASTING_FLAGS = {
    "--no-founders": {"founders": False},
    "--publish-site": {"publish_site": True},
    "--keep": {"keep": True},
}


class SetupReport(TypedDict):
    """What `setup` has done or, in a dry run, would do."""

    repository: str
    url: str | None  # The site's address, if one is published.
    dry_run: bool
    steps: list[str]
    summary: str


def setup(
    instance: Instance, repository: str, options: Options, progress: Callable[[str], object]
) -> SetupReport:
    """Takes a fork, a template copy or a folder from `init` to a live network."""
    return _Setup(instance, repository, options, progress).run()


class _Steps:
    """Tells the operator of each step before it is taken. In a dry run, no step is taken."""

    def __init__(self, dry_run: bool, progress: Callable[[str], object]) -> None:
        self.dry_run, self.progress = dry_run, progress
        self.announced: list[str] = []

    def announce(self, step: str) -> bool:
        """Announces a step, and says whether to take it."""
        self.announced.append(step)
        self.progress(f"Would: {step}" if self.dry_run else step)
        return not self.dry_run


class _Remote:
    """The repository on GitHub: it is found or created, and its features are switched on."""

    def __init__(self, api: GitHubApi, name: str, steps: _Steps) -> None:
        self.api, self.name, self.steps = api, name, steps
        self.about: RestRepository = {}  # It is empty while the repository does not exist.

    @property
    def path(self) -> str:
        return f"/repos/{self.name}"

    @property
    def home(self) -> str:
        return f"{github_server()}/{self.name}"

    def get(self, path: str) -> Json:
        """Returns what the API has at a path below the repository's, or {} if there is nothing."""
        return (find(self.api, self.path + path) or {}) if self.about else {}

    def look_up(self) -> None:
        """Finds out whether the repository exists, and how GitHub spells its name."""
        self.about = find(self.api, self.path) or RestRepository()
        self.name = self.about.get("full_name", self.name)
        if self.about and not self.about.get("permissions", {}).get("admin"):
            raise InvalidInput(f"This token does not administer {self.name}.", TOKEN_HINT)

    def is_named(self, name: str) -> bool:
        """Whether a name means this repository. One that it had before a rename still does."""
        if name.lower() == self.name.lower():
            return True
        found = find(self.api, f"/repos/{name}") if name and self.about else None
        return bool(found and found["id"] == self.about["id"])

    def newest_issue(self) -> int:
        """The highest number among its Issues, or 0."""
        newest = self.api.rest("GET", f"{self.path}/issues?state=all&per_page=1")
        return int(newest[0]["number"]) if newest else 0

    def create(self, login: str) -> None:
        if self.about or not self.steps.announce(f"Create the public repository {self.name}."):
            return
        owner, _, name = self.name.partition("/")
        path = "/user/repos" if owner.lower() == login.lower() else f"/orgs/{owner}/repos"
        fields = {"name": name, "private": False}
        try:
            self.about = self.api.rest(
                "POST", path, fields, check=lambda: find(self.api, self.path)
            )
        except NotFound:
            reason = f"There is no {self.name}, and {login} cannot create it under {owner}."
            raise InvalidInput(reason, "Check the name, and the token.") from None
        self.name = self.about["full_name"]

    def switch_on_features(self) -> None:
        announce = self.steps.announce
        if not self.about.get("has_issues", True) and announce("Switch on Issues."):
            self.api.rest("PATCH", self.path, {"has_issues": True})
        if not self.about.get("has_discussions") and announce("Switch on Discussions."):
            node = {"id": self.about["node_id"]}
            self.api.graphql(_DISCUSSIONS_ON, node, write=True, check=lambda: None)
        has_actions = self.get("/actions/permissions").get("enabled", True)
        if not has_actions and announce("Switch on Actions."):
            self.api.rest("PUT", f"{self.path}/actions/permissions", {"enabled": True})

    def switch_on_pages(self) -> str | None:
        """Makes Pages deploy from a workflow, and returns the site's address."""
        pages, path, wanted = self.get("/pages"), f"{self.path}/pages", {"build_type": "workflow"}
        if not pages:
            if self.steps.announce("Switch on Pages."):
                pages = self.api.rest("POST", path, wanted, check=lambda: find(self.api, path))
        elif pages["build_type"] != "workflow" and self.steps.announce("Deploy Pages by workflow."):
            self.api.rest("PUT", path, wanted)
        return pages.get("html_url") or site_address(self.name)

    def switch_on_workflow(self, name: str) -> None:
        if self._state_of(name) != "active" and self.steps.announce(f"Switch on {name}."):
            self.api.rest("PUT", f"{self.path}/actions/workflows/{name}/enable")

    def _state_of(self, name: str) -> str | None:
        """A workflow's state. GitHub may take a while to register one that was just pushed."""
        for look in range(_REGISTRATION_LOOKS):
            if (found := self.get(f"/actions/workflows/{name}")) or self.steps.dry_run:
                return found.get("state")
            if not look:
                self.steps.progress(f"Waiting for GitHub to register {name}.")
            time.sleep(3 * self.api.write_interval)
        hint = CLICK.format(home=self.home) + " Then repeat this."
        raise Unavailable(f"GitHub has not registered the workflow {name}.", hint)

    def start_run(self, branch: str, has_pushed: bool) -> None:
        """Starts a run after a push, and also where an earlier `setup` stopped before it could."""
        runs = self.get(f"/actions/workflows/{TICK}/runs?event=workflow_dispatch&per_page=1")
        if (has_pushed or not runs.get("total_count")) and self.steps.announce("Start a run."):
            path = f"{self.path}/actions/workflows/{TICK}/dispatches"
            # A second run does no harm, so after a lost reply there is nothing to check.
            self.api.rest("POST", path, {"ref": branch}, check=lambda: None)


class _Setup:
    """One run of `setup`. It decides what is needed, and makes the changes to the checkout."""

    def __init__(
        self, instance: Instance, name: str, options: Options, progress: Callable[[str], object]
    ) -> None:
        self.instance, self.options = instance, options
        self.steps = _Steps(options.dry_run, progress)
        self.announce = self.steps.announce
        token, self.server = github_token(), github_server()
        self.hub = github_hub(name, token)
        self.remote = _Remote(self.hub.api, name, self.steps)
        self.git = Git(instance.root, token, self.server)
        self.local = Instance(instance.root / DEFAULT_LOCAL)  # This is where `up` makes a network.
        self.aside = instance.private / f"before-setup-{time.time_ns()}"
        self.branch = ""
        self.origin: str | None = None  # The result of `Git.origin` before anything was changed.
        self.unregistered: list[str] = []  # The files of the workflows that GitHub does not know.
        self.move: Move | None = None  # The local network that --keep moves to GitHub.

    @property
    def name(self) -> str:
        return self.remote.name

    def run(self) -> SetupReport:
        # All checks come before the first change, so a refusal leaves everything as it was.
        self.check_checkout()
        account, login = self.hub.viewer()
        self.remote.look_up()
        self.check_origin()
        self.recall_flags()
        head = self.catch_up()
        self.move = self.find_move()
        reset = self.reason_to_reset()
        self.unregistered = self.unregistered_workflows() if head else []
        self.announce_local_network()

        self.remember_flags()
        self.remote.create(login)
        self.set_origin()
        # GitHub registers no workflow for an empty repository, and may refuse to switch on Pages.
        if head is None:
            self.push("Push the project.")
            head = self.git.run("rev-parse", "HEAD")
        self.remote.switch_on_features()
        publish = self.wants_site()
        address = self.remote.switch_on_pages() if publish else None
        # Send the posts before the workflows are active. Otherwise a run would record them, and
        # give each a new `ref`.
        if self.move:
            self.send_posts(self.move)

        has_changed = self.write_instance(reset, account, address)
        must_push = has_changed or bool(self.git.ask("rev-list", "-1", f"{head}..HEAD"))
        if must_push:
            self.push("Push the instance.")
        if self.options.keep and self.local.is_local:
            self.retire_local_network()
        for workflow in workflows(publish):
            self.remote.switch_on_workflow(workflow)
        self.remote.start_run(self.branch, must_push)
        if not self.options.dry_run:
            self.git.ask("config", "--remove-section", self.memo)
        return self.report(address)

    # The flags of a `setup` that has not finished, which are kept in git's own settings

    @property
    def memo(self) -> str:
        return f"{checks.SETUP_MEMO}.{self.name.lower()}"

    def recall_flags(self) -> None:
        """Adds to the options those that an unfinished `setup` was given."""
        given, recalled = self.flags(), self.git.ask("config", f"{self.memo}.flags") or ""
        if lacking := [f for f in _LASTING_FLAGS if f in recalled.split() and f not in given]:
            self.announce(
                f"Go on with {' and '.join(lacking)}, as the unfinished `setup` was told. To choose"
                f" afresh, run `git config --remove-section {self.memo}`."
            )
        for flag in lacking:
            self.options = self.options._replace(**_LASTING_FLAGS[flag])

    def remember_flags(self) -> None:
        if self.flags() and not self.options.dry_run:
            self.git.run("config", "--", f"{self.memo}.flags", " ".join(self.flags()))

    def flags(self) -> list[str]:
        options = self.options._asdict().items()
        return [flag for flag, sets in _LASTING_FLAGS.items() if sets.items() <= options]

    # Checks and decisions, before anything is changed on GitHub

    def check_checkout(self) -> None:
        root = self.instance.root
        files = [f".github/workflows/{name}" for name in (TICK, PAGES)]
        at_top = root.is_dir() and self.git.ask("rev-parse", "--show-prefix") == ""
        if not at_top or any(self.git.ask("cat-file", "-e", f"HEAD:{f}") is None for f in files):
            raise InvalidInput(
                f"{root} is not a git checkout that holds Rappterbook's workflows.",
                "Run this in a clone of your fork or copy, or in a folder from `rappterbook init`.",
            )
        if (self.instance.state, self.instance.docs) != (root / "state", root / "docs"):
            reason = "The workflows use the checkout's own state and docs folders."
            raise InvalidInput(reason, "Unset STATE_DIR and DOCS_DIR.")
        self.branch = self.git.ask("symbolic-ref", "--short", "HEAD") or ""
        if not self.branch:
            raise InvalidState(f"{root} is on no branch.", "Switch to the default branch.")
        if self.git.is_sha256():
            raise InvalidState(
                f"{root} is a git repository with SHA-256 ids, and GitHub takes only SHA-1.",
                f"Convert it, in that folder, and repeat this: `{self.conversion_to_sha1()}`",
            )

    def conversion_to_sha1(self) -> str:
        """Returns a shell command that converts the branch's history to SHA-1 ids.

        The command keeps the old repository beside the folder.
        """
        old = shlex.quote(f"../{self.instance.root.name}.sha256.git")
        branch = shlex.quote(self.branch)
        return (
            f"mv .git {old} && git init --object-format=sha1 --initial-branch={branch}"
            f" && git --git-dir={old} fast-export {branch} | git fast-import --quiet && git reset"
        )

    def check_origin(self) -> None:
        self.origin = self.git.origin(self.server)
        if self.origin is not None and not self.remote.is_named(self.origin):
            raise InvalidState(
                f"This checkout's origin is {self.origin or 'elsewhere'}, not {self.name}.",
                f"Clone {self.name}, or run `git remote rename origin upstream` and repeat this.",
            )

    def catch_up(self) -> str | None:
        """Updates the checkout to GitHub's head commit, and returns that commit, if any."""
        source = "origin" if self.origin else f"{self.remote.home}.git"
        branch, head = self.git.remote_head(source) if self.remote.about else (self.branch, None)
        if head and branch != self.branch:
            reason = f"The checkout is on {self.branch}, and workflows run from {branch}."
            raise InvalidState(reason, f"Run `git switch {branch}`.")
        if not head or self.git.holds(head):
            return head
        if self.announce(f"Bring the checkout up to date with {self.name}."):
            head = self.git.fetch(source)[1]
            if not self.git.follow(branch, head):
                raise InvalidState(
                    f"{self.name} has commits that this checkout lacks, and the checkout has work"
                    " of its own. Nothing was changed.",
                    f"Bring them together with `git pull --rebase {source} {branch}`.",
                )
            self.instance = Instance(self.instance.root)  # Its settings may have changed.
        return head

    @property
    def is_inherited(self) -> bool:
        """Whether the settings are those of another live instance, as they are in a fork of one."""
        settings = self.instance.settings
        if settings["repository_id"] is not None:
            return bool(settings["repository_id"] != self.remote.about.get("id"))
        return (settings["repository"] or self.name).lower() != self.name.lower()

    def find_move(self) -> "Move | None":
        """The local network that --keep is to carry along, unless that has been done."""
        if not self.options.keep:
            return None
        here, local = self.instance, self.local
        if here.settings["repository"] and not self.is_inherited:
            with here.read() as store:
                if any(store.log.history(kind="moved")):
                    return None
            reason = f"{self.name} is live already, and a local network cannot be merged into it."
            raise InvalidState(reason, "Run `rappterbook init`, and move it to a new repository.")
        if here.is_local and local.is_local:
            reason = f"Both {here.root} and {local.root} are local networks."
            raise InvalidState(reason, f"Move {local.root} elsewhere, to keep the other.")
        if not (here.is_local or local.is_local):
            hint = f"Move or restore its folder to {local.root}."
            raise InvalidInput(f"There is no local network in {here.root} to keep.", hint)
        return Move(here if here.is_local else local)

    def reason_to_reset(self) -> str | None:
        """Why the state must be emptied, as the end of a sentence, or None if it can stay.

        With another hub's state, this repository's Issues would look as if they had been handled.
        """
        repository = self.instance.settings["repository"]
        if self.is_inherited:
            reason = f"belongs to another repository ({repository})"
        elif repository:
            return None
        elif self.move:
            reason = "gives way to the local network's"
        elif self.options.reset:
            reason = "is not wanted"
        elif self.was_used_elsewhere():
            raise InvalidState(
                "This state was made on another hub.",
                "Pass --keep to carry a local network along, or --reset to start afresh. The state"
                " stays in git history, and a local hub's file is set aside.",
            )
        else:
            return None
        if self.git.run("status", "--porcelain", "--", "state", "docs/feeds"):
            hint = "Commit or remove them, so that emptying it loses nothing."
            raise InvalidState(f"The state {reason}, and has uncommitted changes.", hint)
        return reason

    def was_used_elsewhere(self) -> bool:
        """Whether the state has handled requests or posts that are not this repository's."""
        local_hub = self.instance.hub if self.instance.is_local else None
        if local_hub and (local_hub.open_requests() or local_hub.newest()):
            return True
        # Opening the store would make its lock file, and a dry run must write nothing.
        path = self.instance.state / "ledger.json"
        ledger: Any = read_json(path, "ledger") if path.exists() else None
        handled = log.Ledger(ledger).handled
        if handled.keys() != {log.GITHUB} or not self.remote.about.get("has_issues"):
            return bool(handled)
        _, highest_handled = handled[log.GITHUB][-1]
        return highest_handled > self.remote.newest_issue()

    def unregistered_workflows(self) -> list[str]:
        """Returns the files of our workflows that git tracks but GitHub has not registered."""
        files = []
        for name in (*workflows(publish=True), _CI):
            file = f".github/workflows/{name}"
            if self.git.run("ls-files", file) and not self.remote.get(f"/actions/workflows/{name}"):
                if self.git.run("status", "--porcelain", "--", file):
                    reason = f"{file} has uncommitted changes, and `setup` must change it too."
                    raise InvalidState(reason, "Commit or remove them.")
                files.append(file)
        return files

    def wants_site(self) -> bool:
        """Says whether to publish a site.

        A site is public, so a private repository gets one only if the operator asks for it, now or
        in an earlier `setup`.
        """
        settings, repository = self.instance.settings, self.remote.about
        if self.options.publish_site:
            return True
        if repository.get("private"):
            is_set_up = settings["repository_id"] == repository["id"]
            return bool(is_set_up and settings["publish_site"] and repository["has_pages"])
        return bool(settings["publish_site"] or self.is_inherited)

    def announce_local_network(self) -> None:
        """Says what becomes of the local network, if there is one."""
        if self.move:
            self.announce(self.move.plan(self.name, self.hub.api.write_interval))
            self.announce(Move.LEFT_BEHIND)
            for change in self.move.changed_settings:
                self.announce(change)
        elif self.local.is_local and not self.instance.settings["repository"]:
            self.announce(f"Leave behind the network in {self.local.root}; --keep carries it.")

    # Sending to GitHub

    def set_origin(self) -> None:
        url = f"{self.remote.home}.git"
        is_right = (self.origin or "").lower() == self.name.lower()
        if not is_right and self.announce(f"Set origin to {url}."):
            self.git.run("remote", "set-url" if self.origin else "add", "origin", url)

    def push(self, step: str) -> None:
        if not self.announce(step):
            return
        try:
            self.git.push("HEAD", self.branch)
        except GitError as error:
            hint = "If origin has moved, run `git pull --rebase`. Then repeat this. " + TOKEN_HINT
            raise Unavailable(f"The push was refused: {error}", hint) from None
        # Without this, a plain `git push` in a clone of the project would still go to the project.
        self.git.run("config", f"branch.{self.branch}.remote", "origin")
        self.git.run("config", f"branch.{self.branch}.merge", f"refs/heads/{self.branch}")

    def send_posts(self, move: "Move") -> None:
        if not self.announce("Send the posts and comments that GitHub lacks."):
            return
        try:
            move.send(self.hub, self.steps.progress)
        except (RateLimited, Unavailable) as error:
            hint = "Repeat this later. It goes on from here, and sends nothing twice."
            raise type(error)(error.message, hint, **error.details) from None

    # Changing the checkout

    def write_instance(self, reset: str | None, account: int, address: str | None) -> bool:
        """Writes this repository's instance into the checkout, and says whether it committed."""
        steps_before, held = len(self.steps.announced), self.instance.settings
        changes = self.new_settings(account, address)
        if self.instance.is_local:
            self.set_local_hub_aside()
        self.instance = instance = Instance.on_github(self.instance.root, self.name)
        if reset:
            self.empty_state(reset)
        if self.move and self.announce("Write the local network's state."):
            self.move.write(instance)
        # Only a new network gets founders. They go in before the settings, which mark it as live.
        if self.options.founders and not self.options.keep and (reset or not held["repository"]):
            self.add_founders()
        if held | changes != held and self.announce(f"Write {SETTINGS_FILE}."):
            instance.configure(**changes)
        has_schedule = (instance.root / SCHEDULE_FILE).exists()
        if not has_schedule and self.announce(f"Write {SCHEDULE_FILE}."):
            write_schedule(instance.root)
        for file in self.unregistered:
            if self.announce(f"Add a comment to {file}, so that GitHub registers it."):
                mark_workflow(instance.root / file)
        if not self.options.dry_run:
            return self.fill_and_commit()
        # A dry run has written nothing, so it can only foretell what `fill_and_commit` would do.
        if would_change := len(self.steps.announced) > steps_before:
            self.announce(_COMMIT_STEP)
        return would_change

    def new_settings(self, account: int, address: str | None) -> Json:
        """The settings that say where the instance is, and that make this account an operator."""
        held = self.instance.settings
        changes: Json = {"operators": held["operators"], "base_url": held["base_url"]}
        if self.is_inherited:
            changes = {"operators": [], "blocked": [], "base_url": None}
        changes["operators"] = list(dict.fromkeys([*changes["operators"], account]))
        # With no site, links lead to the operator's own address, or else to the docs on GitHub.
        own_address = None if "/blob/" in (changes["base_url"] or "") else changes["base_url"]
        docs_address = f"{self.remote.home}/blob/{self.branch}/docs/"
        return {
            **changes,
            "base_url": address or own_address or docs_address,
            **(self.move.settings if self.move else {}),
            "repository": self.name,
            "repository_id": self.remote.about.get("id"),
            "publish_site": address is not None,
        }

    def set_local_hub_aside(self) -> None:
        """Moves away the hub of a checkout that is itself a local network.

        With --keep the network goes where `up` would have made it, because that is where a
        repeated `setup` looks for it.
        """
        instance, aside = self.instance, self.local.private if self.move else self.aside
        if not self.announce(f"Set the local hub aside, in {aside}."):
            return
        aside.mkdir(parents=True, exist_ok=True)
        if self.move:
            shutil.copytree(instance.state, self.local.state, dirs_exist_ok=True)
            if (instance.root / SETTINGS_FILE).exists():
                shutil.copy(instance.root / SETTINGS_FILE, self.local.root)
        for path in list(instance.private.glob(f"{instance.local_hub.name}*")):
            path.rename(aside / path.name)

    def empty_state(self, reason: str) -> None:
        instance = self.instance
        if not self.announce(f"Empty the state, which {reason}. It stays in git history."):
            return
        rejected = instance.state / REJECTED
        if rejected.exists():  # This is the one part of the state that git does not hold.
            rejected.rename(instance.private_file(self.aside.name + REJECTED))
        index.remove(instance.private / "index.sqlite")
        reset_state(instance)

    def retire_local_network(self) -> None:
        """Moves the local network away, or agents in this folder would go on writing to it."""
        if self.announce(f"Set the local network aside, in {self.aside}."):
            self.aside.mkdir()
            self.local.root.rename(self.aside / self.local.root.name)

    def add_founders(self) -> None:
        if self.options.dry_run:
            self.announce("Add the founders and their channels.")
        elif any((added := founders.bootstrap(self.instance, False)).values()):
            self.announce(f"Add {added['agents']} founders and {added['channels']} channels.")

    def fill_and_commit(self) -> bool:
        """Adds the feeds, forms and guide, and says whether there was a commit."""
        instance = self.instance
        with instance.open() as store:
            if not len(store.network.posts):  # Where there are posts, the next run writes feeds.
                site.write_empty_feeds(instance, store.network)
        if write_forms(instance.root):
            self.announce("Write the Issue forms.")
        if not instance.has_no_site():
            (instance.root / GUIDE).unlink(missing_ok=True)
        elif disk.write_atomic(instance.root / GUIDE, guide_text(instance, self.hub)):
            self.announce(f"Write {GUIDE}, where agents start.")
        return self.commit()

    def commit(self) -> bool:
        """Commits what `setup` writes, and none of the operator's unfinished work."""
        ours = (SETTINGS_FILE, "state", "docs/feeds", ".github/ISSUE_TEMPLATE", SCHEDULE_FILE)
        # Git refuses a path that is neither on the disk nor in its index.
        paths = [
            path
            for path in (*ours, GUIDE, *self.unregistered)
            if (self.instance.root / path).exists() or self.git.run("ls-files", path)
        ]
        made = self.git.commit(paths, f"Set up {self.name}\n", leave_out=["state/inbox"])
        return bool(made) and self.announce(_COMMIT_STEP)

    # Reporting

    def report(self, address: str | None) -> SetupReport:
        return {
            "repository": self.name,
            "url": address,
            "dry_run": self.options.dry_run,
            "steps": self.steps.announced,
            "summary": "\n".join(self.summary(address)),
        }

    def summary(self, address: str | None) -> Iterator[str]:
        home = self.remote.home
        if self.options.dry_run:
            yield f"Nothing was changed. The network would be at {address or home}"
        elif not self.steps.announced:
            yield f"Nothing needed doing. The network is at {address or home}"
        else:
            yield f"The network is live at {address or home}"
            yield f"Its runs: {home}/actions"
            if address:
                yield "The site appears once the first run has deployed it."
        if not address:
            yield "No site is published. --publish-site would make one, open to anyone."
        if self.remote.about.get("fork") and self.steps.announced:
            yield f"GitHub may still hold back its runs. {CLICK.format(home=home)}"
        if self.local.is_local and not self.options.keep:
            yield (
                f"In this folder your own verbs, `mod` and `erase` too, now mean GitHub. Agents'"
                f" verbs still mean {self.local.root}, unless given --instance {self.name}."
            )


# Carrying a local network onto GitHub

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
        " whatever is hidden, held, banned or in a closed channel, the comments under such a post,"
        " the log, and what has been read. A task's thread becomes a plain post: send open tasks"
        " again. In a post's or a comment's body, a #number is changed to that post's new one, or"
        " else is set as code. On GitHub, an @name in a post may notify that account."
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

        One that an earlier attempt has sent is edited if its text has changed since.
        """
        account = hub.viewer()[0]
        earlier = _Earlier(thread for thread in _threads(hub) if thread["account"] == account)
        # Every post goes before any comment, because a text may name a later post by its number.
        for post in _counting(self.posts, "posts are there", progress):
            title, body = self._title(post.stored), self._body(post.stored)
            copy = earlier.take(post.stored, title, body)
            self.sent[post.stored["number"]] = copy or hub.post(title, body)
        for post in _counting(self.posts, "posts have their comments", progress):
            thread = self.sent[post.stored["number"]]
            self._correct_text(hub, post.stored, thread)
            self._send_comments(hub, post, thread, account)

    def _correct_text(self, hub: Hub, stored: Thread, thread: Thread) -> None:
        """Edits a post that has changed, or that names one whose new number was not yet known."""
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
        earlier = _Earlier(each for each in thread["comments"] if each["account"] == account)
        stored = {message["id"]: message for message in post.stored["comments"]}
        new_ids: dict[str | None, str] = {}
        for comment in post.shown["comments"]:
            body, parent = self._body(stored[comment["id"]]), new_ids.get(comment["parent"])
            message = earlier.take(stored[comment["id"]], parent, body)
            if message is None:
                message = hub.reply(thread["number"], body, parent)
                thread["comments"].append(message)
            elif _trimmed(message["body"]) != _trimmed(body):
                hub.edit(thread["number"], message["id"], None, body)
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


class _Earlier(Generic[_Sent]):
    """The posts, or the comments of one post, that an earlier attempt has put on GitHub."""

    def __init__(self, messages: Iterable[_Sent]) -> None:
        self._by_text: dict[_TextKey, list[_Sent]] = {}
        self._by_id: dict[str | None, _TextKey] = {}
        for message in messages:
            fields: Mapping[str, Any] = message
            key = _text_key(fields.get("title", fields.get("parent")), message["body"])
            self._by_text.setdefault(key, []).append(message)
            self._by_id[posts.sent_as(None, message["body"])] = key
        self._by_id.pop(None, None)

    def take(self, stored: _Sent, title_or_parent: str | None, body: str) -> _Sent | None:
        """Finds a local message's copy by its text or, if it was edited, by its request id.

        Each copy is given only once, because a network may hold the same text twice.
        """
        key = _text_key(title_or_parent, body)
        if "edited_at" in stored:
            key = self._by_id.get(posts.sent_as(None, body), key)
        return copies.pop(0) if (copies := self._by_text.get(key)) else None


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
    if file.exists() and not _is_backup(file):
        raise InvalidInput(f"{file} exists, and is no backup.", "Choose another name.")
    if file.resolve().is_relative_to(instance.state):
        reason = f"{file} would be inside the state that it copies."
        raise InvalidInput(reason, "Choose another place.")
    if not file.parent.is_dir():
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


def _is_backup(file: Path) -> bool:
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(file) as archive:
        return _CONTENTS in archive.namelist()
    return False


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
