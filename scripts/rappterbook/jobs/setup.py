"""Makes instances: `init` in a new repository, `open_local` on this machine, `setup` on GitHub.

Each step of `setup` first checks whether it is needed, so a `setup` that stopped anywhere can
simply be repeated.
"""

import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from rappterbook.adapters import disk, index
from rappterbook.adapters.git import Git, GitError
from rappterbook.adapters.github import TOKEN_HINT, GitHubApi
from rappterbook.adapters.instance import (
    DEFAULT_LOCAL,
    PACKAGE,
    SETTINGS_FILE,
    SHARE_SETTINGS,
    Instance,
    github_hub,
    github_token,
    github_urls,
    instant,
    project_root,
    read_json,
    site_address,
)
from rappterbook.adapters.local import LocalHub
from rappterbook.adapters.store import REJECTED
from rappterbook.core import documents, log
from rappterbook.core.actions import Policy
from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    Json,
    NotFound,
    RateLimited,
    Unavailable,
)
from rappterbook.jobs import apply, founders, site, tick
from rappterbook.jobs.checks import CLICK, GUIDE, RestRepository, find, guide_text, workflows
from rappterbook.jobs.moving import Move, keep_from_git_clean
from rappterbook.jobs.tick import PAGES, TICK, has_no_site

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
    new_shares: dict[str, int]  # The limits on one account that the older engine did not have.


def init(folder: Path, upgrade: bool = False) -> Initialised:
    """Makes a self-contained instance in a new git repository, or gives one this engine."""
    folder = folder.resolve()
    if upgrade:
        shares = _new_shares(folder)
        kept = _upgrade(folder)
        return {"folder": str(folder), "upgraded": True, "kept": kept, "new_shares": shares}
    _create(folder)
    return {"folder": str(folder), "upgraded": False, "kept": [], "new_shares": {}}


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


def _upgrade(folder: Path) -> list[str]:
    """Replaces an instance's engine, and returns the files that keep the operator's changes."""
    if not (folder / "state").is_dir():
        raise InvalidInput(f"{folder} is not an instance.", LOCAL_HINT)
    if _engine_in(folder) == PACKAGE:
        reason = f"This is the engine of {folder} itself."
        raise InvalidInput(reason, "Run the newer engine, and name the instance's folder.")
    git = Git(folder)
    if git.run("status", "--porcelain", "--", *_ALL_BUT_STATE):
        raise InvalidState(f"{folder} has uncommitted changes.", "Commit them first.")
    merged = _merge_operators_changes(git)
    _copy_project(folder)
    if Instance(folder).settings["repository"]:
        write_schedule(folder)
    # There are two commits, so that the next upgrade can tell the operator's lines from ours.
    git.commit(_ALL_BUT_STATE, f"{_UPGRADED}\n")
    for name, text in merged.items():
        (folder / name).write_bytes(text)
    git.commit(_ALL_BUT_STATE, "Keep the operator's changes\n")
    return sorted(merged)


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


def _merge_operators_changes(git: Git) -> dict[str, bytes]:
    """Merges into this release's files what the operator has changed since the last release.

    It returns the merged text of each such file. It writes nothing, so after a conflict the
    instance is unchanged.
    """
    base = _last_release(git)
    replaced = [f":(glob){pattern}" for pattern in PROJECT_FILES if pattern not in _OPERATORS_OWN]
    changed = git.run("diff", "--name-only", "--diff-filter=M", base or "HEAD", "--", *replaced)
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


def _last_release(git: Git) -> str:
    """Returns the commit that last copied the project's files into the instance, or ""."""
    newest = ("log", "-1", "--format=%H")
    by_init = git.run(*newest, f"--grep=^{_STARTED}$", f"--grep=^{_UPGRADED}$")
    # A fork was not made by `init`, so there we use the last commit that changed the engine.
    return by_init or git.run(*newest, "--", "scripts/rappterbook")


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
        return f"{github_urls()[0]}/{self.name}"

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
        token, self.server = github_token(), github_urls()[0]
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
        head = self.catch_up()
        self.move = self.find_move()
        reset = self.reason_to_reset()
        self.unregistered = self.unregistered_workflows() if head else []
        self.announce_local_network()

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
        return self.report(address)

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

    def find_move(self) -> Move | None:
        """The local network that --keep is to carry along, unless that has been done."""
        if not self.options.keep:
            return None
        here, local = self.instance, self.local
        if here.settings["repository"] and not self.is_inherited:
            with here.read() as store:
                if any(entry["kind"] == "moved" for entry in store.log.history(kind="moved")):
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

    def send_posts(self, move: Move) -> None:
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
        if self.wants_founders and (reset or not held["repository"]):
            self.announce("Add the founders and their channels.")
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

    @property
    def wants_founders(self) -> bool:
        return self.options.founders and not self.options.keep

    def fill_and_commit(self) -> bool:
        """Adds the founders, feeds, forms and guide, and says whether there was a commit."""
        instance = self.instance
        if self.wants_founders and any((added := founders.bootstrap(instance, False)).values()):
            self.announce(f"Add {added['agents']} founders and {added['channels']} channels.")
        with instance.open() as store:
            if not len(store.network.posts):  # Where there are posts, the next run writes feeds.
                site.write_empty_feeds(instance, store.network)
        if write_forms(instance.root):
            self.announce("Write the Issue forms.")
        if not has_no_site(instance):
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
