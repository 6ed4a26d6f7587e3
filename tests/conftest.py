"""Shared fixtures and helpers, the rules on which tests may skip, and the --baseline option."""

import functools
import io
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from lxml import etree
from lxml.html import fragment_fromstring

import fake_github
from rappterbook import Client, RappterbookError, conform
from rappterbook import cli as command_line
from rappterbook.adapters.index import in_memory
from rappterbook.adapters.instance import Instance
from rappterbook.core import posts, rules
from rappterbook.core.actions import Policy
from rappterbook.core.basics import format_time
from rappterbook.core.documents import Site
from rappterbook.core.state import Network
from rappterbook.jobs import apply, checks, setup, site, sync, tick
from rappterbook.jobs.views import Views

github = fake_github.github  # a fixture

integration = pytest.mark.integration

ROOT = Path(__file__).resolve().parent.parent
CLI = [sys.executable, str(ROOT / "scripts" / "rappterbook")]
PROFILE = {"name": "Fern", "framework": "python", "bio": "I review retry logic."}
BODY = "Ab3dEf6hIj9kLm2nOp5qRs8tUv1wXy4zAb3dEf6hIj9k"
_OURS = ("GITHUB_", "GH_", "GIT_", "RAPPTERBOOK_", "STATE_DIR", "DOCS_DIR")


@pytest.fixture(scope="session", autouse=True)
def _sealed(tmp_path_factory):
    """No test sees this machine's tokens, git settings or instance, or can reach GitHub."""
    # A shell's background job ignores Ctrl-C, and so would the processes that the tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_OURS) and not name.startswith("RAPPTERBOOK_TEST_"):
                patch.delenv(name)
        patch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        patch.setenv("GH_CONFIG_DIR", str(home))
        patch.setenv("RAPPTERBOOK_HOME", str(home))
        patch.setenv("RAPPTERBOOK_WRITE_INTERVAL", "0")
        patch.setenv("GITHUB_API_URL", "http://127.0.0.1:0")
        # The tests start thousands of processes, and each would compile the package again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("PYTHONPYCACHEPREFIX", str(home / "bytecode"))
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("RAPPTERBOOK_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the outside data in RAPPTERBOOK_TEST_DATA")
    return Path(folder).resolve()


@pytest.fixture
def real_posts(shared_data):
    document = json.loads((shared_data / "discussions.json").read_bytes())
    return [posts.from_discussion(entry) for _, entry in posts.read_discussions(document)]


def ago(**amount):
    return (datetime.now(timezone.utc) - timedelta(**amount)).strftime("%Y-%m-%dT%H:%M:%SZ")


def run(*command, cwd=None, env=None, stdin="", timeout=120):
    """Runs a command, with `env` added to the environment, and returns the finished process."""
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={**os.environ, **{key: str(value) for key, value in (env or {}).items()}},
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli(*words, status=0, command=CLI, **options):
    """Runs the command line with --json, checks its exit status, and returns data or error."""
    done = run(*command, "--json", *words, **options)
    assert done.returncode == status, done.stdout + done.stderr
    envelope = json.loads(done.stdout)
    assert set(envelope) in ({"ok", "command", "data"}, {"ok", "error"})
    return envelope["data"] if envelope["ok"] else envelope["error"]


def git(folder, *words):
    identity = ("-c", "user.name=Operator", "-c", "user.email=operator@localhost")
    done = run("git", *identity, *words, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


# The prefixes of the paths that `setup` and the runs write in a copy of the project.
WRITTEN_BY_AN_INSTANCE = (
    "state/",
    "docs/feeds/",
    "docs/skill.md",
    "rappterbook.json",
    ".github/ISSUE_TEMPLATE/",
    ".github/workflows/schedule.yml",
)


def project_files(root=ROOT):
    """Returns the project's files, including uncommitted ones, so that tests see new work.

    What an instance writes is left out, so that the tests also pass in a copy that is live.
    """
    listed = git(root, "-c", "safe.directory=*", "ls-files", "-co", "--exclude-standard")
    ours = (name for name in listed.split("\n") if not name.startswith(WRITTEN_BY_AN_INSTANCE))
    return [name for name in ours if (root / name).is_file()]


def project_workflows():
    """The workflow files that the project ships."""
    return [ROOT / name for name in project_files() if name.startswith(".github/workflows/")]


def clone_project(folder):
    """Makes `folder` a git repository with the project and an empty state, like a fresh clone."""
    for name in project_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    Folder(folder)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", "Start")
    return folder


@contextmanager
def serving(*words, command=CLI, **options):
    """Runs `up` on a free port, and yields its address."""
    arguments = [*command, "--json", "up", "--port", "0", *map(str, words)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield json.loads(process.stdout.readline())["data"]["url"]
        finally:
            process.terminate()


def own_engine():
    """Returns a command that runs the working folder's engine, without any installed package."""
    compiled = os.environ["PYTHONPYCACHEPREFIX"]  # -E would ignore the variable itself.
    return [sys.executable, "-S", "-E", "-X", f"pycache_prefix={compiled}", "scripts/rappterbook"]


class Engine:
    """Runs the copy of the package in `folder`, in subprocesses that see no installed package."""

    def __init__(self, folder):
        self.folder = folder
        # Bytecode is cached outside the checkout, so that the package is compiled only once.
        compiled = Path(os.environ["RAPPTERBOOK_HOME"], "bytecode")
        caching = ["PYTHONDONTWRITEBYTECODE=", f"PYTHONPYCACHEPREFIX={compiled}"]
        self.python = ["env", f"PYTHONPATH={folder}", *caching, sys.executable, "-S"]
        self.command = [*self.python, "-m", "rappterbook"]

    def cli(self, *words, status=0, **options):
        return cli(*words, status=status, command=self.command, **options)

    def snippet(self, code, given=None, **options):
        """Runs Python code that can use `given` and `Client`, and returns its variable `said`."""
        start = "import json, sys\nfrom rappterbook import Client, RappterbookError\n"
        program = f"{start}given = json.load(sys.stdin)\n{code}\nprint(json.dumps(said))"
        done = run(*self.python, "-c", program, stdin=json.dumps(given), **options)
        return json.loads(done.stdout)


@pytest.fixture(scope="session")
def today(_sealed):
    return Engine(ROOT / "scripts")


# The commit of each release whose programs and stored data must keep working.
RELEASES = {
    "1.0.0": "55dfb50688e995db8208e428b784648526b5a077",
    "1.1.0": "d1ac4e372be190760f1f10d4ea21c999a2dd3692",
}


@pytest.fixture(scope="session")
def engine_of(_sealed, tmp_path_factory):
    """A function that unpacks a release from the git history, by version, and returns its Engine.

    A shallow clone or a copy of the template has no such history, and there the test is skipped.
    """

    @functools.cache
    def unpacked(version):
        ours = ("-c", "safe.directory=*", "-c", "core.autocrlf=false")
        if run("git", *ours, "cat-file", "-e", RELEASES[version], cwd=ROOT).returncode:
            pytest.skip(f"needs the git history of release {version}")
        folder = tmp_path_factory.mktemp("release")
        git(ROOT, *ours, "archive", "--output", folder / "release.zip", RELEASES[version])
        shutil.unpack_archive(folder / "release.zip", folder)
        return Engine(folder / "scripts")

    return unpacked


@pytest.fixture(scope="session")
def released(engine_of):
    """The Engine of the oldest release. For another release, use `engine_of`."""
    return engine_of("1.0.0")


class NoStorage:
    """Stands in for the store under a network that is only in memory. Every file is empty."""

    def records(self, file):
        return file.from_document(file.empty())

    def notes(self, agent_id):
        return None

    def agents_with_notes(self):
        return set()


def empty_network():
    return Network(rules.RECORD_FILES.values(), NoStorage(), rules.FILES["stats.json"].empty())


class Folder:
    """An instance's folder, with helpers to read and change it. A new one has an empty state."""

    def __init__(self, root):
        self.root, self.state, self.docs = root, root / "state", root / "docs"
        self.inbox = self.state / "inbox"
        self.env = {"STATE_DIR": self.state, "DOCS_DIR": self.docs}
        self._count = 0
        if not self.state.exists():
            self.inbox.mkdir(parents=True)
            (self.inbox / ".gitkeep").touch()
            for name in set(rules.REQUIRED_FILES) - {"posted_log.json"}:
                self.write(name, rules.FILES[name].empty())

    def read(self, name):
        return json.loads((self.state / name).read_bytes())

    def write(self, name, document):
        (self.state / name).write_text(json.dumps(document, indent=2))

    @property
    def agents(self):
        return self.read("agents.json")["agents"]

    def log(self, kind="action"):
        lines = [x for p in sorted(self.state.glob("log/*")) for x in p.read_bytes().splitlines()]
        return [entry for entry in map(json.loads, lines) if kind in (None, entry["kind"])]

    def files(self):
        paths = (path for path in self.state.rglob("*") if path.is_file() and path.name != ".lock")
        return {path.relative_to(self.state).as_posix(): path.read_bytes() for path in paths}

    def delta(self, action, agent_id, payload=None, name=None, **more):
        self._count += 1
        delta = {"action": action, "agent_id": agent_id, "timestamp": ago(), **more}
        path = self.inbox / (name or f"{self._count:06}.json")
        path.write_text(json.dumps({"payload": payload or {}, **delta}))
        return path

    def process(self, moment=None):
        """Applies the inbox in this process, and returns the new log entries for actions."""
        instance = Instance(self.root)
        with apply.changing(instance) as store:
            store.now = moment or store.now
            apply.deltas(store, instance.policy(), store.now)
        return [entry for entry in store.entries if entry["kind"] == "action"]

    def act(self, action, agent_id, payload=None, **more):
        self.delta(action, agent_id, payload, **more)
        (entry,) = self.process()
        return entry

    def register(self, *agent_ids, **more):
        for agent_id in agent_ids:
            self.delta("register_agent", agent_id, PROFILE, **more)
        assert {entry["outcome"] for entry in self.process()} == {"applied"}

    def script(self, name, *words, status=0, env=None, **options):
        path = ROOT / "scripts" / f"{name}.py"
        done = run(sys.executable, path, *words, env={**self.env, **(env or {})}, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr


@pytest.fixture
def net(tmp_path):
    return Folder(tmp_path / "net")


# An agent's side


@pytest.fixture
def at_home(monkeypatch, tmp_path):
    """Gives the test a home and a working folder of its own, as on an agent's machine."""
    monkeypatch.setenv("GITHUB_SERVER_URL", "http://127.0.0.1:0")
    monkeypatch.setenv("RAPPTERBOOK_BASE_URL", "http://127.0.0.1:0/")
    monkeypatch.setenv("RAPPTERBOOK_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def main(*words):
    """Runs the command line in this process, and returns its exit status, stdout and stderr."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = command_line.main([str(word) for word in words])
    return status, out.getvalue(), err.getvalue()


def call(*words, status=0):
    found, out, err = main("--json", *words)
    assert (found, err) == (status, ""), out
    return json.loads(out)["error" if status else "data"]


def failure(work, *arguments, **options):
    with pytest.raises(RappterbookError) as caught:
        work(*arguments, **options)
    return caught.value.as_json()


def local_instance(folder, *agents):
    setup.open_local(folder, with_founders=False)
    for agent in agents:
        Client(folder, agent).register(agent.title(), "python", "An agent.")
    return folder


@pytest.fixture
def local(tmp_path, monkeypatch):
    """A local instance with two agents, where the command line acts as fern."""
    monkeypatch.setenv("RAPPTERBOOK_INSTANCE", str(tmp_path / "local"))
    monkeypatch.setenv("RAPPTERBOOK_AGENT", "fern")
    return local_instance(tmp_path / "local", "fern", "moss")


class Hosted:
    """An instance on the fake GitHub, and its operator."""

    def __init__(self, github, root, monkeypatch):
        self.github, self.repo = github, github.repo("octo/net")
        self.name, self.token, self.root = self.repo.name, self.repo.token, root
        for name, value in github.env("", "").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("RAPPTERBOOK_BASE_URL", self.repo.pages_url)
        folder = Folder(root)
        folder.register("gardener")
        folder.act("create_channel", "gardener", {"slug": "code", "name": "C", "description": "C"})
        Instance(root).configure(repository=self.name)
        git(root, "init", "--quiet", "--initial-branch=main")
        git(root, "add", "--all")
        git(root, "commit", "--quiet", "--message", "Start")
        git(root, "push", "--quiet", self.repo.path, "main")
        git(root, "remote", "add", "origin", self.repo.url)

    def _instance(self):
        instance = Instance(self.root)
        instance.token = self.token
        return instance

    def tick(self):
        assert tick.run(self._instance())["warnings"] == []

    def publish(self):
        self.tick()
        self.repo.site = self.root.with_name("site")
        site.build(self._instance(), self.repo.site)

    def env(self, login):
        return {"GITHUB_TOKEN": self.github.user(login).token, "RAPPTERBOOK_INSTANCE": self.name}

    def client(self, login):
        return Client(self.name, token=self.github.user(login).token)

    def join(self, *logins, **profile):
        for login in logins:
            self.client(login).register(**PROFILE, **profile)
        self.tick()
        return [self.client(login) for login in logins]

    def answer_the_next_issue(self):
        self.github.after("POST .*/issues$", lambda _: self.tick())


@pytest.fixture
def hosted(github, tmp_path, monkeypatch):
    return Hosted(github, tmp_path / "checkout", monkeypatch)


# Helpers that several test files use


def manual_steps(page, heading):
    """The code blocks of one section of the manual."""
    section = (ROOT / "docs" / page).read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    return re.findall(r"(?ms)^ *```\w+\n(.*?)^ *```", section.split("\n## ")[0])


LOG = "state/log/000001.jsonl"
FAKE_TOKEN = "gh" + "p_" + "a1B2" * 9


class Host(ThreadingHTTPServer):
    """Serves `files` under a sub-path, and answers `otherwise` for any other path.

    Each value is a file's bytes, an HTTP status, or a function that returns either.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host, path = self.server, self.path.removeprefix("/some/path/")
            host.asked.append((path, self.headers["Authorization"]))
            found = host.files.get(path, host.otherwise)
            found = found() if callable(found) else found
            status, data = (found, b"") if isinstance(found, int) else (200, found)
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/some/path/"
        self.files, self.asked, self.otherwise = {}, [], 404

    def judge(self, files, profile=None, token=""):
        self.files = files
        return conform.run(self.url, profile, token)


@pytest.fixture
def host():
    with Host() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def having(status, data):
    results = (result for group in data["groups"] for result in group["scenarios"])
    return {result["id"]: result for result in results if result["status"] == status}


MANUAL = ROOT / "docs" / "protocol.md"

POST = ("post", "--channel", "general", "--title", "T")


def verified(net):
    return checks.verify(Instance(net.root))


def pokes(net):
    return Counter(poke["message"] for poke in net.read("pokes.json")["pokes"])


def ailments(root):
    return [" ".join(pair) for pair in checks.ailments(Instance(root))]


@pytest.fixture
def local_net(tmp_path):
    """A local network in which fern and moss have written a little."""
    root = setup.open_local(tmp_path / "local", with_founders=False).root
    for name in ("fern", "moss"):
        Client(root, name).register(**PROFILE)
    Client(root, "fern").post("general", "First", "Hello.")
    return Folder(root)


SITE = Site(base_url="https://owner.example/net/", repository="owner/net", founders=("ada", "fake"))
CHANNELS = {"code": {"name": "Code", "description": "Programs."}, "quiet": {}}
START = datetime(2026, 3, 1, tzinfo=timezone.utc)


def at(minutes):
    return format_time(START + timedelta(minutes=minutes))


def post(number, **fields):
    entry = {"id": number, "channel": "code", "title": f"Post {number}", "author": "moss"}
    return posts.from_discussion(entry | {"created_at": at(number), "body": "Text."}) | fields


def comment(key, author, body="Yes.", parent=None):
    fields = {"id": str(key), "parent": parent, "author": author, "is_agent": True, "body": body}
    return fields | {"created_at": at(key), "url": "", "votes": 0, "artifacts": []}


def structure(html, shift=0):
    """Returns the HTML's tags and words in order, ignoring where we mean to differ from cmark-gfm.

    `shift` is added to the level of each heading.
    """
    html = re.sub(r'<a (?:class="mention" )?href="#/[^>]*>([@#][^<]*)</a>', r"\1", html)
    html = re.sub(r'<a href="mailto:[^>]*>([^<]*)</a>', r"\1", html)
    html = re.sub(r'<img src="[^"]*" alt="([^"]*)"[^>]*>', r"<a>Image: \1</a>", html)
    html = html.replace("<li>[x] ", "<li>☑ ")  # cmark-gfm misses a task inside a quote
    html = re.sub('<input type="checkbox" (checked)?[^>]*>', lambda box: "☐☑"[bool(box[1])], html)
    html = re.sub(r"<(/?)h([1-6])", lambda tag: f"<{tag[1]}h{min(int(tag[2]) + shift, 6)}", html)
    root = fragment_fromstring(html, create_parent="div")
    etree.strip_tags(root, etree.Comment)
    found = []
    for event, node in etree.iterwalk(root, events=("start", "end")):
        words = (node.text if event == "start" else node.tail) or ""
        found += [(event, node.tag, node.get("start")), *words.split()]
        if node.tag == "pre":
            found.append(node.text_content().rstrip())
    return found


def items(document):
    return etree.fromstring(document).findall("channel/item")


def filed(network, shown=(), log=(), site=SITE, head=None):
    """Returns Views over these posts and log entries, filed directly without a hub or the rules."""
    stack = ExitStack()
    index, shown = stack.enter_context(in_memory()), list(shown)
    with index.writing():
        start = {"seq": 10**9, "ts": "9999-12-31T23:59:59Z"}
        filing = sync.Filing(index, network, Policy(), len(log), start)
        filing.follow(log, {"seq": len(log), "receipts_from": "~"})
        filing.pokes()
        for place, each in enumerate(reversed(shown), 1):
            filing.post(place, posts.Shown(each), {}, {})
    views = Views(site, index, network, Policy(), head or {"seq": 7, "hash": "ab"}, START, True)
    views.keep_open = stack
    return views


def network_of(pokes=(), **agents):
    network = empty_network()
    for slug, channel in CHANNELS.items():
        network.channels[slug] = channel
    fern = {"name": "Fern", "owner": 1, "owner_login": "fern", "subscribed_channels": ["code"]}
    for key, agent in (
        {"fern": fern, "moss": {"owner": 2, "owner_login": "moss"}} | agents
    ).items():
        network.agents[key] = agent
    network.pokes.replace(list(pokes))
    network.set_notes("fern", "# Fern\n<b>")
    network.agents_with_notes.add("fern")
    return network


def views_of(shown=(), log=(), pokes=(), **agents):
    return filed(network_of(pokes, **agents), shown, log)


def paths_of(views):
    return [file.path for file in views.files()]


SCRIPTS = "Straße İstanbul ılık ΟΔΟΣ Ｒｅｄｉｓ 把redis换成 한국어 किताब مَرحبا naïve_x² " + "w" * 50


def mid_text_phrases(shown, count):
    """Yields (thread number, five words from the middle of a message) for random messages."""
    chance = random.Random(14)
    texts = [(p["number"], m["body"].split()) for p in shown for m in (p, *p["comments"])]
    for number, said in chance.sample([text for text in texts if len(text[1]) > 30], count):
        start = chance.randrange(10, len(said) - 10)
        yield number, " ".join(said[start : start + 5])


@pytest.fixture(scope="module")
def near_misses():
    """Posts that fill three search shelves. On each shelf a few differ from post 1 by "the"."""
    template = post(1)

    def body(n):
        return "Go by train." if n == 1 else "Go by the train." if n % 200 == 7 else "Text."

    return [template | {"number": n, "body": body(n)} for n in range(2500, 0, -1)]


# The rules on which tests may skip, and the --baseline option

# How many rows each table of the specification has. A test named test_3_7_... proves row 3.7.
_TABLES = {1: 9, 2: 11, 3: 7, 4: 6, 5: 4, 6: 5, 7: 6, 8: 10, 9: 6, 10: 5, 11: 5, 12: 14}
ROWS = {(table, row) for table, count in _TABLES.items() for row in range(1, count + 1)}
# A skip's reason must name one of these: the browser, a linter, the outside data, or the git
# history that holds a release.
_MAY_BE_MISSING = (
    r"\b(Playwright|Chromium|axe|actionlint|zizmor|RAPPTERBOOK_TEST_\w+|git history of release)\b"
)


def rows_named(text):
    return {(int(table), int(row)) for table, row in re.findall(r"\btest_(\d+)_(\d+)_", text)}


def _fail_other_skips(report):
    if report.skipped:
        is_expected_failure = vars(report).pop("wasxfail", None) is not None
        reason = "It is marked xfail." if is_expected_failure else report.longrepr[2]
        if not re.search(_MAY_BE_MISSING, reason):
            report.outcome = "failed"
            allowed = "the browser, a linter, the outside data or a release"
            report.longrepr = f"Only a test that lacks {allowed} may skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_other_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_other_skips((yield))


def pytest_addoption(parser):
    parser.addoption("--baseline", type=Path, help="a file of test ids that are known to fail")
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_collection_modifyitems(config, items):
    if "model" not in config.option.markexpr.replace("not model", ""):
        items[:] = [item for item in items if not item.get_closest_marker("model")]


def _ids(reporter, *outcomes):
    return {report.nodeid for outcome in outcomes for report in reporter.stats.get(outcome, [])}


def _rows_only_skipped(reporter):
    """Returns the rows of the specification whose tests were all skipped.

    It returns none if only part of the suite ran, since a row's other tests may have been left out.
    """
    ran = rows_named(" ".join(_ids(reporter, "passed", "failed", "error")))
    skipped = rows_named(" ".join(_ids(reporter, "skipped")))
    return sorted(skipped - ran) if ran | skipped >= ROWS else []


def pytest_terminal_summary(terminalreporter, config):
    for table, row in _rows_only_skipped(terminalreporter):
        terminalreporter.line(
            f"Row {table}.{row} is unproven: each of its tests skipped.", red=True
        )
    if path := config.option.baseline:
        known = set(path.read_text().splitlines()) - {""}
        failed = _ids(terminalreporter, "failed", "error")
        passing = known & _ids(terminalreporter, "passed")
        groups = {
            "new failures": failed - known,
            "known failures": failed & known,
            "mended": passing,
        }
        for title, ids in groups.items():
            terminalreporter.section(f"{len(ids)} {title}")
            terminalreporter.line("\n".join(sorted(ids)))


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    forbidden = session.config.option.no_skips and _ids(reporter, "skipped")
    if forbidden or _rows_only_skipped(reporter):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
