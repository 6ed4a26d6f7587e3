"""Runs the git program: to look at a checkout, commit in it, and fetch from or push to GitHub.

`Git` works in a checkout. `Draft` builds a commit beside a checkout without touching it, which is
how a run can start again after it has lost a race to push.
"""

import base64
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rappterbook.adapters import disk
from rappterbook.core import secrets
from rappterbook.core.basics import Unavailable

OLDEST = (2, 31)  # This is the first git that reads settings, and so a token, from the environment.
_TIMEOUT = 600  # One git command may take this many seconds.
_PROBE = "refs/rappterbook/probe"  # `Git.refused_lines` builds its commit on this ref.
_MAX_QUOTED = 1500  # An error's message quotes at most this many characters of git's output.

# Who a commit is by, where git has been given no name or address.
_FALLBACK_IDENTITY = {
    "GIT_AUTHOR_NAME": "Rappterbook",
    "GIT_AUTHOR_EMAIL": "rappterbook@localhost",
    "GIT_COMMITTER_NAME": "Rappterbook",
    "GIT_COMMITTER_EMAIL": "rappterbook@localhost",
}

# The settings of every command, whatever the user has configured.
_SETTINGS = (
    # Git never checks a file out with CR LF, and treats a file that was cloned with CR LF as
    # unchanged.
    ("core.autocrlf", "input"),
    ("core.safecrlf", "false"),
    # A link in a repository becomes a plain file, so that nothing is written through it.
    ("core.symlinks", "false"),
)
# Commands that store files use this to convert no line ends, since the log's digests are of exact
# bytes.
_EXACT_BYTES = ("-c", "core.autocrlf=false")

# How GitHub's push protection says where a secret is: by a commit and a path with its line, or,
# when its scan has run out of time, by a blob alone.
_FINDING = re.compile(
    r"commit: (?P<commit>\w+)\s+(?:remote:\s+)?path: (?P<path>.+):(?P<line>\d+)"
    r"|blob id: (?P<blob>[0-9a-f]{40})"
)


class Finding(NamedTuple):
    """Where push protection has found a secret: `commit`, `path` and `line`, or only `blob`."""

    commit: str | None = None
    path: str | None = None  # The path starts at the top of the repository.
    line: int | None = None  # The first line is 1.
    blob: str | None = None  # This is the id of a file's content. `Git.paths_of` finds its paths.


class GitError(Unavailable):
    """A git command has failed. The message quotes the start of its output, with secrets masked."""

    said = ""  # This is all of git's output, with secrets not masked.

    @property
    def is_final(self) -> bool:
        """Whether the remote refused by a rule or a permission, so that no retry can help."""
        return bool(re.search(r"\bGH0(?:06|13)\b|returned error: 40[13]", self.said))

    @property
    def findings(self) -> list[Finding]:
        """The locations that GitHub's push protection has named, without repeats.

        GitHub names only the first few secrets of a push.
        """
        found = []
        for place in _FINDING.finditer(self.said):
            line = int(place["line"]) if place["line"] else None
            found.append(Finding(place["commit"], place["path"], line, place["blob"]))
        return list(dict.fromkeys(found))


def _environment(token: str, server_url: str) -> dict[str, str]:
    """The environment for git. It carries the token, which a command line would show to others."""
    settings = list(_SETTINGS)
    if token:
        basic = base64.b64encode(f"x-access-token:{token}".encode()).decode()
        header = f"http.{server_url}/.extraheader"
        # The empty value drops any such header that the checkout has been configured with.
        settings += [(header, ""), (header, f"Authorization: Basic {basic}")]
    env = {**os.environ, "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
    env["GIT_OPTIONAL_LOCKS"] = "0"  # This keeps `git status` from writing to git's index.
    # This is for `git init`, and overrides init.defaultObjectFormat.
    env["GIT_DEFAULT_HASH"] = "sha1"
    # Git sets these when it runs a hook, and they would send us to the hook's repository.
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"):
        env.pop(name, None)
    # Our settings go after any that the user has put in the environment, and so win.
    first = int(env.get("GIT_CONFIG_COUNT") or 0)
    env["GIT_CONFIG_COUNT"] = str(first + len(settings))
    for index, (key, value) in enumerate(settings, first):
        env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    return env


class Git:
    """Runs git in `folder`. The token, if there is one, is sent to `server_url` alone."""

    def __init__(self, folder: Path, token: str = "", server_url: str = "") -> None:
        self.folder = folder
        self._env = _environment(token, server_url)
        self._lacking: set[str] | None = None  # The objects that a partial clone has not fetched.

    def run(self, *arguments: str, text: str = "", env: Mapping[str, str] | None = None) -> str:
        """Gives git `text` as its input, and returns its output without outer white space."""
        try:
            done = subprocess.run(
                ["git", *arguments],
                cwd=self.folder,
                env={**self._env, **(env or {})},
                input=text.encode(),
                capture_output=True,
                timeout=_TIMEOUT,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise GitError(f"git could not run: {error}.", "Check that git is installed.") from None
        if done.returncode:
            said = (done.stderr + done.stdout).decode("utf-8", "replace").strip()
            failure = GitError(secrets.mask(f"git failed in {self.folder}: {said[:_MAX_QUOTED]}"))
            failure.said = said
            raise failure
        return done.stdout.decode("utf-8", "replace").strip()

    def ask(self, *arguments: str) -> str | None:
        """Runs a git command whose failure means "no". Returns its output, or None if it fails."""
        try:
            return self.run(*arguments)
        except GitError:
            return None

    def _records(self, *arguments: str) -> list[str]:
        """Runs a command that has been given -z, and returns the records that it prints."""
        return [record for record in self.run(*arguments).split("\0") if record]

    def version(self) -> tuple[int, ...]:
        """Git's major and minor version."""
        return tuple(map(int, re.findall(r"\d+", self.run("version"))[:2]))

    def init(self) -> None:
        """Makes the folder a repository on the branch main, with SHA-1 ids as GitHub requires."""
        self.run("init", "--quiet", "--object-format=sha1", "--initial-branch=main")

    def is_sha256(self) -> bool:
        """Whether the folder is in a repository with SHA-256 ids, which GitHub cannot take."""
        return self.ask("rev-parse", "--show-object-format") == "sha256"

    def paths_of(self, blob: str, commit: str) -> list[str]:
        """The files of a commit that have this content, by their paths from the top."""
        paths = []
        for entry in self._records("ls-tree", "-r", "-z", "--full-tree", commit):
            mode_kind_and_id, _, path = entry.partition("\t")
            if mode_kind_and_id.endswith(f" {blob}"):
                paths.append(path)
        return paths

    def lines(self, commit: str, path: str) -> bytes:
        """Reads a file that ends in one line break, such as a segment of the log, from a commit.

        If a partial clone lacks the file, this fetches all the missing files of that commit at
        once. Left to itself, git would make one request for each file.
        """
        if self._lacking is None:
            listed = self.run("rev-list", "--objects", "--missing=print", "--no-walk", commit)
            self._lacking = set(re.findall(r"(?m)^\?(\w+)", listed))
        if self._lacking and self.run("rev-parse", f"{commit}:./{path}") in self._lacking:
            fetch = ("-c", "fetch.negotiationAlgorithm=noop", "fetch", "--quiet", "--no-tags")
            self.run(*fetch, "--stdin", "origin", text="\n".join(self._lacking))
            self._lacking.clear()
        return self.run("show", f"{commit}:./{path}").encode() + b"\n"

    def segments(self, commit: str, state: str) -> Callable[[str], bytes]:
        """Returns a `store.Fetch` that reads the log's segments from a commit."""
        return lambda name: self.lines(commit, f"{state}/{name}")

    def widen(self, patterns: Sequence[str]) -> None:
        """Adds to the patterns of a sparse checkout, and checks out the files that they match."""
        listing = self.folder / self.run("rev-parse", "--git-path", "info/sparse-checkout")
        with listing.open("a", encoding="utf-8") as file:
            file.write("\n".join(["", *patterns, ""]))
        self.run("read-tree", "-mu", "HEAD")

    def identity(self) -> dict[str, str]:
        """The environment that lets a commit go ahead where no identity is configured."""
        for role in ("AUTHOR", "COMMITTER"):
            if not self.ask("-c", "user.useConfigOnly=true", "var", f"GIT_{role}_IDENT"):
                return dict(_FALLBACK_IDENTITY)
        return {}

    def commit(self, paths: Sequence[str], message: str, leave_out: Sequence[str] = ()) -> str:
        """Commits `paths` alone, whatever else is staged. New files in `leave_out` stay out.

        Returns the commit, or an empty string if nothing had changed.
        """
        self._take_out_carriage_returns(paths)
        excluded = [f":(exclude){path}" for path in leave_out]
        self.run(*_EXACT_BYTES, "add", "--all", "--", *paths, *excluded)
        if not self.run("status", "--porcelain", "--untracked-files=no", "--", *paths):
            return ""
        command = (*_EXACT_BYTES, "commit", "--quiet", "--file=-", "--", *paths)
        self.run(*command, text=message, env=self.identity())
        return self.run("rev-parse", "HEAD")

    def _take_out_carriage_returns(self, paths: Sequence[str]) -> None:
        """Undoes what a clone with core.autocrlf=true did to the files that are to be committed.

        Such a file has CR LF on every line, where git's own copy has none. A file with some lines
        of each kind is left alone, since there the carriage returns are part of somebody's text.
        """
        listing = ("ls-files", "--modified", "--eol", "-z", "--", *paths)
        for entry in self._records(*_EXACT_BYTES, *listing):
            line_ends, _, name = entry.partition("\t")
            if line_ends.split()[:2] == ["i/lf", "w/crlf"]:
                file = self.folder / name
                mode = file.stat().st_mode
                disk.write_atomic(file, file.read_bytes().replace(b"\r\n", b"\n"))
                file.chmod(mode)

    def origin(self, server_url: str) -> str | None:
        """Returns origin's OWNER/REPO.

        It is "" if origin is on another server, and None if unset.
        """
        url = self.ask("config", "remote.origin.url")
        if url is None:
            return None
        host = re.escape(server_url.partition("://")[2])
        # Over SSH a host's name may be an alias, so any will do.
        start = rf"https?://(?:[^/]*@)?{host}/|ssh://[^/]+/|[^/:]{{2,}}:"
        found = re.fullmatch(rf"(?:{start})([\w-]+/[\w.-]+?)(?:\.git)?/?", url, re.I)
        return found[1] if found else ""

    def holds(self, commit: str, head: str = "HEAD") -> bool:
        """Whether the history of `head` includes this commit."""
        return self.ask("merge-base", "--is-ancestor", commit, head) is not None

    def remote_head(self, remote: str = "origin") -> tuple[str, str | None]:
        """Returns the remote's default branch and its head commit, which is None if it has none."""
        # The words are "ref: refs/heads/BRANCH HEAD COMMIT HEAD", and either part may be absent.
        words = self.run("ls-remote", "--symref", remote, "HEAD").split()
        if words[:1] == ["ref:"]:
            branch, words = words[1].removeprefix("refs/heads/"), words[3:]
        else:
            branch = self.ask("symbolic-ref", "--short", "HEAD") or "main"
        return branch, words[0] if words else None

    def fetch(self, remote: str = "origin", shallow: bool = False) -> tuple[str, str]:
        """Fetches the remote's default branch, and returns its name and head."""
        branch, head = self.remote_head(remote)
        tracking = f"refs/remotes/origin/{branch}"
        if head and self.ask("rev-parse", "--verify", f"{tracking}^{{commit}}") == head:
            return branch, head  # Nothing is new, and so a second connection is spared.
        depth = ["--depth=1"] if shallow else []
        self.run(
            "fetch", "--quiet", "--no-tags", *depth, remote, f"+refs/heads/{branch}:{tracking}"
        )
        return branch, self.run("rev-parse", tracking)

    def push(self, commit: str, branch: str) -> None:
        """Moves origin's branch forward to a commit. It fails if another push came first."""
        self.run("push", "--quiet", "origin", f"{commit}:refs/heads/{branch}")

    def refused_lines(self, lines: Sequence[str]) -> list[int] | None:
        """Asks push protection which of these lines hold secrets, and returns their positions.

        It pushes each line as a file of its own to a scratch branch, so that we can identify the
        line even if the refusal names only a blob. If GitHub accepts the push, it removes the
        branch and returns None.
        """

        def data(text: str) -> str:
            return f"data {len(text.encode())}\n{text}\n"

        script = f"commit {_PROBE}\ncommitter Rappterbook <rappterbook@localhost> now\n"
        script += data("Find the line that push protection refuses")
        script += "".join(f"M 100644 inline {n}\n{data(line)}" for n, line in enumerate(lines))
        self.run("fast-import", "--quiet", "--force", "--date-format=now", text=script)
        commit = self.run("rev-parse", _PROBE)
        self.run("update-ref", "-d", _PROBE)
        branch = f"rappterbook-probe-{commit[:12]}"
        found: list[int] | None = None
        try:
            self.push(commit, branch)
        except GitError as error:
            named = (self.paths_of(f.blob, commit) if f.blob else [f.path] for f in error.findings)
            found = sorted({int(path) for paths in named for path in paths if path})
        if not found:
            self.ask("push", "--quiet", "origin", f":refs/heads/{branch}")
        return found

    def follow(self, branch: str, commit: str) -> bool:
        """Fast-forwards the checkout to `commit` if that loses nothing, and says whether it did."""
        if self.ask("symbolic-ref", "--short", "HEAD") not in (branch, None):
            return False
        merge = ("-c", "merge.autoStash=false", "merge", "--quiet", "--ff-only", commit)
        if self.ask(*merge) is not None:
            return True
        return self._restore_converted(commit) and self.ask(*merge) is not None

    def _restore_converted(self, commit: str) -> bool:
        """Checks out afresh the files that `commit` changes and whose only edit is their line ends.

        A clone that was made with CR LF has such files. Once a .gitattributes forbids converting,
        git treats them as edited and will not merge over them. Returns whether there were any.
        """
        options = ("-z", "--relative", "--no-renames")
        try:
            incoming = self._records("diff-tree", "-r", "--name-only", *options, "HEAD", commit)
            differing = self._records("diff-files", "--name-only", *options)
            counts = self._records("diff-files", "--numstat", "--ignore-cr-at-eol", *options)
            edited = {count.split("\t", 2)[2] for count in counts}
            converted = (set(incoming) & set(differing)) - edited
            if converted:
                names = "\0".join(converted)
                self.run("checkout-index", "--force", "--index", "-z", "--stdin", text=names)
        except GitError:  # Another git may have locked the index. The checkout then stays behind.
            return False
        return bool(converted)


class Draft:
    """A scratch copy of some paths of the commit `base`, from which the next commit is made.

    The copy is in `tree`, and has a git index of its own, so the checkout is never touched. `log`
    is the folder of the log's segments. Only the last of them is copied, since a run seldom reads
    the others and never removes one; they stay in the next commit as they are in `base`.
    """

    def __init__(self, git: Git, folder: Path, base: str, paths: Sequence[str], log: str) -> None:
        self.git, self.base, self.tree = git, base, folder / "tree"
        shutil.rmtree(folder, ignore_errors=True)
        self.tree.mkdir(parents=True)
        self._env = {
            "GIT_INDEX_FILE": str(folder / "index"),
            "GIT_WORK_TREE": str(self.tree),
            "GIT_DIR": git.run("rev-parse", "--absolute-git-dir"),
        }
        self._run("read-tree", base)
        # Opening a store replaces the files that its journal lists. A journal that someone has
        # committed could name any file, so it is never copied.
        wanted = self._run("ls-files", "-z", "--", *paths, ":(exclude,icase)*.journal*").split("\0")
        segments = [name for name in wanted if re.fullmatch(rf"{re.escape(log)}/\d+\.jsonl", name)]
        self._left_out = set(segments[:-1])
        copied = "\0".join(name for name in wanted if name not in self._left_out)
        self._run("checkout-index", "--index", "-z", "--stdin", text=copied)

    def _run(self, *arguments: str, text: str = "") -> str:
        """Runs git in the copy. A sparse checkout's patterns do not apply there."""
        options = ("-C", str(self.tree), "-c", "core.sparseCheckout=false", *_EXACT_BYTES)
        return self.git.run(*options, *arguments, text=text, env=self._env)

    def commit(self, paths: Sequence[str], message: str) -> str | None:
        """Commits these paths of the copy on top of `base`. Returns None if nothing has changed."""
        present = [path for path in paths if (self.tree / path).exists()]
        dot_files = [f":(exclude){path}/.*" for path in present]  # These include the store's lock.
        # Older log segments were not copied into the draft. Mark them skip-worktree, or `git add
        # --all` would record them as deleted.
        absent = "\0".join(name for name in self._left_out if not (self.tree / name).exists())
        self._run("update-index", "--skip-worktree", "-z", "--stdin", text=absent)
        self._run("add", "--all", "--force", "--", *present, *dot_files)
        tree = self._run("write-tree", "--missing-ok")
        if tree == self.git.run("rev-parse", f"{self.base}^{{tree}}"):
            return None
        identity = self.git.identity()
        return self.git.run("commit-tree", tree, "-p", self.base, text=message, env=identity)
