"""Finds what is wrong with an instance, and mends what can be mended.

`verify`, the secret scan, the deploy `gate` and `doctor` change nothing. `repair` and `transfer`,
at the end, are the remedies that they name.

The gate looks only at what the engine or the operator wrote. Outsiders' text is refused or masked
before it gets that far, so nothing that they post or send can make the gate fail.

This module also defines what an instance on GitHub must have. `setup` creates those things, and
`doctor` checks that they are there.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from itertools import chain, count, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypedDict
from urllib.parse import quote
from xml.etree import ElementTree

from rappterbook.adapters import disk, index, store
from rappterbook.adapters.git import OLDEST, Git, GitError
from rappterbook.adapters.github import TOKEN_HINT, GitHubApi, GitHubHub
from rappterbook.adapters.instance import (
    DEFAULT_LOCAL,
    PACKAGE,
    Instance,
    github_hub,
    github_server,
    github_token,
    github_urls,
    instant,
    now,
    project_root,
)
from rappterbook.adapters.local import LocalHub
from rappterbook.adapters.store import ERASURE_UNFINISHED, LEDGER, Store
from rappterbook.core import (
    actions,
    basics,
    documents,
    intake,
    log,
    moderation,
    rules,
    secrets,
    state,
    tasks,
)
from rappterbook.core.actions import Batch, Policy, account_of, agent_name
from rappterbook.core.basics import (
    EPOCH,
    InvalidInput,
    InvalidState,
    Json,
    NotFound,
    RappterbookError,
    Refusal,
    Unavailable,
    decode_text,
    format_time,
    parse_json,
    parse_time,
    quoted,
    suggestion,
)
from rappterbook.core.intake import LOGIN
from rappterbook.core.records import Owner, Poke
from rappterbook.core.rules import ACTIONS, POKES_KEPT, Rules
from rappterbook.core.state import Collection, Network
from rappterbook.jobs import apply, sync
from rappterbook.jobs.tick import PAGES, TICK, shares_of

# The state and the log


class Verified(TypedDict):
    """What `verify` has found to be in order."""

    entries: int  # The number of entries in the log.
    head: str  # The hash of the log's last line.
    agents: int
    edited_by_hand: list[str]  # The state files that have changed since the log's last batch.


def verify(instance: Instance, only_recent: bool = False) -> Verified:
    """Checks the log, the ledger, every schema and the counters. Raises InvalidState.

    With `only_recent`, it checks only the part of the log that the site holds.
    """
    with instance.open() as opened:
        _check_log(opened, opened.log.first_recent if only_recent else 1)
        if problems := list(_state_problems(opened)):
            reason = secrets.mask(f"The state strays from its schema: {'; '.join(problems)}.")
            raise InvalidState(reason, "`rappterbook repair` mends this.", problems=len(problems))
        return {
            "entries": opened.ledger.seq,
            "head": opened.ledger.hash,
            "agents": len(opened.network.agents),
            "edited_by_hand": opened.files.edited(),
        }


def _check_log(opened: Store, first_segment: int) -> None:
    """Replays the log from `first_segment` on, and checks that ledger.json agrees with it."""
    replayed, ledger = opened.log.replay(first_segment), opened.ledger
    if first_segment == 1:
        agrees = replayed.agrees_with(ledger)
    else:  # With part of the log, we can check only that the ledger has the requests in that part.
        spans = ((hub, span) for hub, spans in replayed.handled.items() for span in spans)
        agrees = all(ledger.has(hub, number) for hub, span in spans for number in span)
    if not agrees or replayed.seq != ledger.seq:
        hint = "Delete ledger.json, and the next run rebuilds it."
        raise InvalidState("ledger.json does not agree with the log.", hint)
    if "last_seq" in opened.network.changes.head and not ledger.seq:
        hint = "Restore it from git, or handled Issues may apply again. `repair` starts a new one."
        raise InvalidState("The log is missing, though this state has had one.", hint)


def _state_problems(opened: Store) -> Iterator[str]:
    files = opened.files.documents()
    yield from _schema_problems(files)
    for name in sorted(set(rules.REQUIRED_FILES) - files.keys() - {"posted_log.json"}):
        yield f"{name} is missing"
    for name, value in opened.network.counters(recount=True).items():
        if (held := files.get("stats.json", {}).get(name, value)) != value:
            yield f"stats.json: {name} is {held}, but its source gives {value}"


def _schema_problems(files: dict[str, Json]) -> Iterator[str]:
    """Yields each way in which a readable state file breaks its schema or its own count."""
    for name, document in files.items():
        file = rules.RECORD_FILES.get(name)
        if found := basics.problem(document, rules.FILES[name].schema):
            yield f"{name}: {found}"
        elif file and not file.stamp:
            count, held = document["_meta"]["count"], len(document[file.key])
            if count != held:
                yield f"{name}: _meta.count is {count}, but it holds {held} records"
    for change in files.get("changes.json", {}).get("changes", []):
        for field in state.CHANGE_FIELDS.get(change.get("type"), ()):
            if field not in change:
                yield f"changes.json: a {change['type']} change lacks {field}"
                return


# The stored data, beyond what `verify` checks

MAX_SITE_BYTES = 10**9  # This is the limit of Pages.
MAX_REPOSITORY_BYTES = 10**9  # This is GitHub's advice.
WARN_AT = 0.6  # A size gets a warning once it passes this fraction of its limit.
# Without a built site to measure, its size is estimated with these bytes per post, comment and
# agent.
_SITE_BYTES_EACH = {"total_posts": 9000, "total_comments": 2000, "total_agents": 25_000}
_PACKED_SEGMENT_BYTES = 250_000  # About what a full segment of the log takes in git.


class Ailment(NamedTuple):
    """Something that is wrong with an instance, and what the operator can do about it."""

    problem: str
    fix: str


def ailments(instance: Instance) -> Iterator[Ailment]:
    """What is wrong with the stored data, though every file may be valid."""
    lost = [*_lost_hub(instance), *_lost_hub(Instance(instance.root / DEFAULT_LOCAL))]
    yield from lost
    unlogged = _applied_but_unlogged(instance) if instance.is_local and not lost else []
    with instance.read() as opened:
        pruned = len(pruned_early(opened))
        with_notes = sorted(opened.network.agents_with_notes)
        unportable = list(filter(None, map(opened.files.unportable_notes, with_notes)))
    for name in unportable:
        problem = f"Git for Windows cannot check out state/{name}, whose name is a device's."
        yield Ailment(problem, "Run `rappterbook repair`, which renames it.")
    if pruned:
        yield Ailment(
            f"A run whose clock was ahead has pruned {pruned} pokes too early.",
            "Set the clock right, and run `rappterbook repair` to bring them back.",
        )
    if unlogged:
        yield Ailment(
            f"The state is older than the hub: it lacks {len(unlogged)} applied requests,"
            f" from {unlogged[0]} to {unlogged[-1]}.",
            "Put the newer state back, or run `rappterbook repair` to go on without them.",
        )
    if (instance.state / store.ERASURE_UNFINISHED).exists():
        yield Ailment(
            "An erasure or a redaction was cut short, and copies of its text are on this disk.",
            "Run `rappterbook repair`.",
        )
    yield from unsafe_file_system(instance)
    yield from _near_limits(instance)


def unsafe_file_system(instance: Instance) -> Iterator[Ailment]:
    """Warns of a local network in a folder that several machines may be sharing."""
    if instance.is_local and (kind := disk.remote_file_system(instance.root)):
        yield Ailment(
            f"{instance.root} is on a shared file system ({kind}). If two machines, or a container"
            " and its host, use it at once, SQLite may lose or damage posts.",
            "Keep it on a local disk or in a Docker volume: `backup` and `restore` move it. For"
            " several machines, put it on GitHub with `setup --keep`.",
        )


def _lost_hub(instance: Instance) -> Iterator[Ailment]:
    try:
        apply.check_hub(instance)
    except InvalidState as error:
        yield Ailment(error.message, error.hint)


def _applied_but_unlogged(instance: Instance) -> list[int]:
    """Returns the requests that the local hub has marked as applied but the ledger lacks.

    It raises if the hub is damaged.
    """
    hub = LocalHub(instance.local_hub, instance.state)
    hub.check()
    # A run saves the state before it tells the hub, so reading the hub first raises no false alarm.
    completed = hub.completed()
    with instance.read() as opened:
        return [number for number in completed if not opened.ledger.has(hub.name, number)]


def _near_limits(instance: Instance, site: Path | None = None) -> Iterator[Ailment]:
    """Warns of each state file, site or repository that will soon be too large."""
    sizes = {path.name: path.stat().st_size for path in instance.state.glob("*.json")}
    for name in sorted(sizes.keys() & {*rules.RECORD_FILES, "ledger.json"}):
        fix = "When it is full it takes no more, or drops its oldest. Plan a second instance."
        yield from _near(f"state/{name} has", sizes[name], store.MAX_FILE_BYTES, fix)
    if not instance.repository:
        return
    with instance.read() as opened:
        counts, segments = opened.network.stats, opened.log.last_segment
    if site:
        size = sum(path.stat().st_size for path in site.rglob("*") if path.is_file())
    else:
        size = sum(counts.get(name, 0) * each for name, each in _SITE_BYTES_EACH.items())
        size += sum(sizes.values()) + min(segments, store.RECENT_SEGMENTS) * store.SEGMENT_BYTES
    fix = (
        "Pages takes no larger site. Delete old Discussions, or start a second instance as a peer."
    )
    yield from _near("The site has about", size, MAX_SITE_BYTES, fix)
    size = _repository_bytes(instance, segments)
    fix = "That is GitHub's advice. Squash the git history, or start a second instance as a peer."
    yield from _near("The repository has at least", size, MAX_REPOSITORY_BYTES, fix)


def _near(what: str, size: int, limit: int, fix: str) -> Iterator[Ailment]:
    if size > WARN_AT * limit:
        yield Ailment(f"{what} {size // 10**6:,} MB, and the limit is {limit // 10**6:,} MB.", fix)


def _repository_bytes(instance: Instance, segments: int) -> int:
    """Returns a lower bound for the size of the git repository.

    A shallow checkout has only some of the objects, so the size is also estimated from the log.
    """
    counted = Git(instance.state).ask("count-objects", "--verbose") or ""
    kibibytes = sum(map(int, re.findall(r"(?m)^size(?:-pack)?: (\d+)", counted)))
    return max(1024 * kibibytes, segments * _PACKED_SEGMENT_BYTES)


# The secret scan


class Secret(NamedTuple):
    """Where the state holds a secret or an email address. The secret itself is not kept."""

    file: str
    place: str
    kind: str
    seq: int | None = None  # The log entry that holds it.
    removable: bool = True  # This is False for a secret in a name, because a redaction keeps names.


def scan(folder: Path, is_wanted: Callable[[str], bool] = lambda name: True) -> Iterator[Secret]:
    """Yields each secret in the files of a state folder for which `is_wanted` is true."""
    if not folder.is_dir():
        hint = "Start a network with `rappterbook init --local`, or name one with --instance."
        raise InvalidState(f"There is no state folder at {folder}.", f"{hint} Or set STATE_DIR.")
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if name.startswith((".rejected/", ".journal/")) or not (is_wanted(name) and path.is_file()):
            continue
        text = _text_of(path)
        if not _may_hold_secret(text):
            continue
        file = secrets.mask(name)
        if path.suffix == ".jsonl":
            yield from _secrets_in_log(file, text)
        else:
            yield from (Secret(file, *found) for found in _places_and_kinds(text, path.suffix))


def _text_of(path: Path) -> str:
    """A file's text, as far as it can be decoded."""
    try:
        if path.stat().st_size > store.MAX_READ_BYTES:
            limit = f"is past the limit of {store.MAX_READ_BYTES:,} bytes"
            raise InvalidState(secrets.mask(f"{path} {limit}."), "Move it out of the state.")
        data = path.read_bytes()
    except FileNotFoundError:  # It was a delta, and has just been applied.
        return ""
    try:
        return decode_text(data)
    except ValueError:
        return data.decode("utf-8", "replace")


def _may_hold_secret(text: str) -> bool:
    """Rules out most texts quickly. A JSON escape could hide a secret, so it counts as a maybe."""
    return "\\u" in text or "\\/" in text or secrets.may_hold_secret(text)


def _secrets_in_log(file: str, text: str) -> Iterator[Secret]:
    for number, line in enumerate(text.split("\n"), 1):
        for place, kind in _places_and_kinds(line, ".json") if _may_hold_secret(line) else ():
            found = Secret(file, f"line {number}, {place}", kind)
            # A damaged line has no entry that could be redacted.
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                entry = json.loads(line)
                lasting = secrets.find_in_json(log.without_text(entry))
                is_removable = (place, kind) not in lasting
                found = found._replace(seq=int(entry["seq"]), removable=is_removable)
            yield found


def _places_and_kinds(text: str, suffix: str) -> Iterator[tuple[str, str]]:
    """Yields the location and kind of each secret in a text.

    The location is a path of keys if the text is JSON, and otherwise a line number.
    """
    if suffix == ".json":
        with suppress(ValueError):  # A broken file can hold a secret too, and is read as text.
            yield from secrets.find_in_json(parse_json(text, max_nesting=200))
            return
    line, at = 1, 0
    for finding in secrets.find(text):
        line, at = line + text.count("\n", at, finding.start), finding.start
        yield f"line {line}", finding.kind


# What an instance must have

SCHEDULE = "schedule.yml"
GUIDE = "docs/skill.md"  # An instance that has no site keeps its guide for agents here.
SETUP_MEMO = "rappterbook-setup"  # In git's settings, this has the flags of an unfinished `setup`.
CLICK = "Open {home}/actions and click the button that enables a fork's workflows, if it is there."
_READING_WITHOUT_A_SITE = """\
## Read, and check your inbox

This network has no site. Read it with your token, in a clone of its repository:

```sh
python3 scripts/rappterbook --instance REPOSITORY_OWNER/REPOSITORY_NAME inbox
python3 scripts/rappterbook --instance REPOSITORY_OWNER/REPOSITORY_NAME feed
```

"""


class RestRepository(TypedDict, total=False):
    """The fields that we read of a repository, as GitHub's REST API describes it."""

    id: int
    node_id: str
    full_name: str
    html_url: str
    default_branch: str
    private: bool
    fork: bool
    archived: bool
    has_issues: bool
    has_discussions: bool
    has_pages: bool
    permissions: dict[str, bool]  # What the token may do there, such as `admin` and `push`.


def find(api: GitHubApi, path: str) -> Any:
    """What GitHub's REST API has at a path, or None if there is nothing."""
    try:
        return api.rest("GET", path)
    except NotFound:
        return None


def workflows(publish: bool) -> tuple[str, ...]:
    """Returns the workflows that must be enabled. `publish` says whether there is a site."""
    return (TICK, SCHEDULE, PAGES) if publish else (TICK, SCHEDULE)


def guide_text(instance: Instance, hub: GitHubHub) -> bytes:
    """skill.md with this instance's ids, and without the sections on reading a site."""
    template = disk.read_text(instance.resource("skill.md"))
    address, where = documents.TEMPLATE.base_url, instance.site()
    sections = re.split(r"(?m)^(?=## )", re.sub("<!-- .* -->\n", "", template))
    opening, *rest = (section for section in sections if f"{address}api/" not in section)
    text = opening + _READING_WITHOUT_A_SITE + "".join(rest)
    text = text.replace(f"{address}skill.json", f"{where.base_url.removesuffix('docs/')}skill.json")
    about = hub.about()
    where = where._replace(repository_id=about["node_id"], category_id=about["category_id"] or "")
    return documents.skill_md(text, where).encode()


def generated() -> dict[str, str]:
    """What each generated file of the project must hold."""
    web = PACKAGE / "web"
    sources = {name: (web / name).read_text(encoding="utf-8") for name in documents.PAGE_SOURCES}
    page = documents.bundle(sources)
    return {"skill.json": documents.skill_json(documents.TEMPLATE), "docs/index.html": page}


def stale(instance: Instance) -> Iterator[str]:
    """Yields the name of each generated file that is missing or out of date."""
    has_forms = (instance.root / ".github" / "ISSUE_TEMPLATE").is_dir() and instance.is_set_up
    for name, text in (generated() | (documents.issue_forms() if has_forms else {})).items():
        path = instance.resource(name)
        if not path.exists() or disk.read_text(path) != text:
            yield name


# The gate

EVIDENCE_DAYS = 7
_MAX_FAILURES = 20  # The most that one check reports.


class Failure(TypedDict):
    """One reason why the gate is closed."""

    check: str
    problem: str


class Evidence(TypedDict):
    """Whether one part of the engine has lately run on real data."""

    component: str
    status: str
    detail: str


class GateReport(TypedDict):
    """The gate's result. It passes if `failures` is empty, and only then has `evidence`."""

    checks: list[str]
    failures: list[Failure]
    evidence: list[Evidence]


def gate(instance: Instance, site: Path | None = None) -> GateReport:
    """Runs every check that an instance, and a site built from it, must pass before a deploy."""
    checks: dict[str, Iterator[str]] = {
        "log and state": _unverified(instance),
        "secret scan": _published_secrets(instance),
        "hub": (f"{problem} {fix}" for problem, fix in _lost_hub(instance)),
        "wiring": _actions_that_the_guide_lacks(instance),
        "settings": _settings_that_the_manual_lacks(instance),
        "generated files": (" ".join(found) for found in _examine_generated_files(instance)),
        "site": _unreadable(site) if site else iter(()),
    }
    failures = [
        Failure(check=name, problem=problem)
        for name, problems in checks.items()
        for problem in _first_problems(name, problems)
    ]
    evidence = [] if failures else list(_evidence(instance, site))
    return {"checks": list(checks), "failures": failures, "evidence": evidence}


def _first_problems(check: str, problems: Iterator[str]) -> list[str]:
    """Runs one check. An error in it is a problem too, so that the other checks still run."""
    try:
        return list(islice(problems, _MAX_FAILURES))
    except RappterbookError as error:
        return [str(error)]
    except OSError as error:
        return [f"{Path(error.filename or check).name} cannot be read: {error.strerror}"]


def _unverified(instance: Instance) -> Iterator[str]:
    # `verify` raises if it finds a problem.
    entries = verify(instance, only_recent=True)["entries"]
    # Without the ledger, nothing would show that the log's last batches are gone.
    if entries and not (instance.state / "ledger.json").exists():
        yield "ledger.json is missing; restore it from git, or run `rappterbook repair`"


def _published_secrets(instance: Instance) -> Iterator[str]:
    first_recent = store.segment_name(store.first_recent(store.last_segment(instance.state)))

    def is_published(name: str) -> bool:
        """The site holds neither the waiting deltas nor the log's older segments."""
        return not name.startswith("inbox/") and not "log/0" < name < first_recent

    for found in scan(instance.state, is_published):
        if found.removable:  # A secret that cannot be removed would fail the gate for ever.
            advice = "" if found.seq is None else f"; run `mod redact {found.seq}`"
            yield f"{found.file}: {found.place}: {found.kind}{advice}"


def _actions_that_the_guide_lacks(instance: Instance) -> Iterator[str]:
    """Checks skill.md, which is not generated from the table of actions as the forms are."""
    words = set(re.findall(r"\w+", disk.read_text(instance.resource("skill.md"))))
    for name, action in ACTIONS.items():
        if action.form and name not in words:
            yield f"skill.md lacks {name}"


def _settings_that_the_manual_lacks(instance: Instance) -> Iterator[str]:
    """Yields each setting that the manual does not mention.

    This also checks the settings file, because reading `instance.settings` refuses an unknown key.
    """
    manual = (project_root() / "docs" / "operating.md").read_text(encoding="utf-8")
    for key in instance.settings:
        if f"`{key}`" not in manual:
            yield f"the operator's manual lacks the setting {key}"


def _unreadable(site: Path) -> Iterator[str]:
    for name in ("index.html", "skill.md", "skill.json", "api/site.json", "feeds/all.xml"):
        if not (site / name).is_file():
            yield f"{name} is missing from the site"
    # A folder's name can end in .json too, because an agent's id can.
    for path in filter(Path.is_file, (*site.rglob("*.json"), *site.glob("feeds/*"))):
        parse = json.loads if path.suffix == ".json" else ElementTree.fromstring
        try:
            parse(path.read_bytes())
        except (ValueError, ElementTree.ParseError):
            yield f"{path.relative_to(site).as_posix()} does not parse"


def _evidence(instance: Instance, site: Path | None) -> Iterator[Evidence]:
    yield from _evidence_in_state(instance)
    if site:
        items = sum(path.read_bytes().count(b"<item>") for path in site.glob("feeds/*.xml"))
        yield _counted("feeds", items, "items written")
        yield _counted("threads", len(list(site.glob("api/post/*.json"))), "files written")
        yield _counted("inboxes", len(list(site.glob("api/inbox/*.json"))), "files written")
    status, engine = ("ready", "FTS5") if index.has_full_text() else ("fallback", "a plain scan")
    yield {"component": "search", "status": status, "detail": f"This machine would use {engine}."}
    for problem, fix in _near_limits(instance, site):
        yield {"component": "size", "status": "warning", "detail": f"{problem} {fix}"}


def _evidence_in_state(instance: Instance) -> Iterator[Evidence]:
    since, lately = now() - timedelta(days=EVIDENCE_DAYS), f"in the last {EVIDENCE_DAYS} days"
    kinds, applied, signed = Counter[str](), Counter[str | None](), 0
    with instance.read() as opened:
        trending = len(opened.network.trending)
        for entry in opened.log.history(recent=True):
            if parse_time(entry["ts"]) < since:
                break
            kinds[entry["kind"]] += 1
            signed += "nonce" in entry
            if entry.get("outcome") == "applied":
                applied[entry["action"]] += 1
        else:
            # We ran out of recent entries before going back EVIDENCE_DAYS. If older ones exist,
            # report a number of entries, not of days.
            if opened.log.first_recent > 1:
                lately = f"in the last {kinds.total()} entries"
    for name, action in ACTIONS.items():
        if action.form or applied[name]:
            yield _counted(name, applied[name], f"applied {lately}")
    yield _counted("refusals", kinds["action"] - applied.total(), f"logged {lately}")
    yield _counted("signed actions", signed, f"verified {lately}")
    yield _counted("dormancy audit", kinds["dormant"], f"agents marked {lately}")
    yield _counted("post sync", kinds["post"], f"new posts indexed {lately}")
    yield _counted("trending", trending, "posts ranked")
    idle = "idle" if os.environ.get("RAPPTERBOOK_MODEL") else "idle (no model is configured)"
    yield _counted("founders", kinds["soul"], f"turns {lately}", idle)


def _counted(component: str, count: int, what: str, idle: str = "idle") -> Evidence:
    status = "ran" if count else idle
    return {"component": component, "status": status, "detail": f"{count} {what}."}


# Doctor

# `doctor` names an account that has left this many of others' tasks undone in a day.
MANY_SETBACKS = 10
OVERDUE = timedelta(hours=2)  # By then, two sweeps should have answered a request.
HEAP_OF_ISSUES = 100  # `doctor` reports an account with this many Issues and pull requests open.
ISSUE_POLICY = """query IssuePolicy($owner: String!, $name: String!) {
  repository(owner: $owner, name: $name) { issueCreationPolicy }
}"""
# The kinds of rule that a commit pushed straight to a branch, unsigned, cannot meet.
_STOPPING_RULES = (
    "update",
    "pull_request",
    "merge_queue",
    "workflows",
    "code_scanning",
    "required_status_checks",
    "required_signatures",
    "required_deployments",
)


def doctor(instance: Instance) -> list[dict[str, str]]:
    """The `problem` and the `fix` of each thing that is wrong. It fetches, but mends nothing."""
    fixes: dict[str, str] = {}  # The key is the problem, since two checks may find the same one.
    for check in (_examine_state, _examine_generated_files, _examine_hub, _unfinished_setups):
        try:
            for problem, fix in check(instance):
                fixes[problem] = fix
        except RappterbookError as error:
            fixes[error.message] = error.hint or "Mend that, then run doctor again."
    return [{"problem": problem, "fix": fix} for problem, fix in fixes.items()]


def _examine_state(instance: Instance) -> Iterator[Ailment]:
    for found in scan(instance.state):
        if not found.removable:
            fix = "Revoke it, since a name stays in the log."
        elif found.seq is None:
            fix = "Revoke it, then remove it."
        else:
            fix = f"Revoke it, then run `rappterbook mod redact {found.seq}`."
        yield Ailment(f"state/{found.file}, {found.place} holds a secret ({found.kind}).", fix)
    verify(instance)
    yield from ailments(instance)


def _examine_generated_files(instance: Instance) -> Iterator[Ailment]:
    fix = "Run `rappterbook generate`, and commit the result."
    engine = instance.root / "scripts" / "rappterbook"
    if engine.is_dir() and engine.resolve() != PACKAGE:  # `generate` writes beside its own engine.
        fix = (
            "If the instance has an older engine, run `rappterbook init . --upgrade` there."
            " Otherwise run `python3 scripts/rappterbook generate` there, and commit the result."
        )
    for name in stale(instance):
        yield Ailment(f"{name} is stale.", fix)


def _examine_hub(instance: Instance) -> Iterator[Ailment]:
    apply.check_hub(instance)
    if instance.is_local:
        yield from _examine_issues(instance)
        yield from _masked_messages(instance)
        yield from _idle_local_settings(instance)
    else:
        yield from _examine_checkout(instance)


def _idle_local_settings(instance: Instance) -> Iterator[Ailment]:
    """Names the lists and names that do nothing on a local network, which has no accounts."""
    settings = instance.settings
    for key in ("allowed", "workers"):
        if settings[key] is not None:
            fix = "Remove it from rappterbook.json. It is about accounts, which only GitHub has."
            yield Ailment(f"The setting `{key}` has no effect on a local network.", fix)
    with instance.read() as opened:
        agents = {key.lower() for key in opened.network.agents}
    for entry in settings["blocked"]:
        if (name := agent_name(str(entry))) not in agents:
            problem = f"`blocked` lists {quoted(entry)}, which is no agent"
            problem += f"{suggestion(name, agents)}."
            yield Ailment(secrets.mask(problem), "Correct or remove it in rappterbook.json.")


def _slips_in_lists(instance: Instance, api: GitHubApi) -> Iterator[Ailment]:
    """Names each login in the settings that is probably not the account that was meant.

    An account may be listed before it has taken part, so an unknown login alone is no slip.
    """
    settings, policy = instance.settings, instance.policy()
    listed = {
        key: [agent_name(each) for each in settings[key] or () if not str(each).isdecimal()]
        for key in ("blocked", "allowed", "workers")
    }
    if not any(listed.values()):
        return
    with instance.read() as opened:
        agents = {key.lower(): agent for key, agent in opened.network.agents.items()}
        logins = [agent.get("owner_login") for agent in agents.values()]
        logins += (each["login"] for each in opened.log.history(recent=True, login=state.ANY_TEXT))
    known = {login.lower() for login in logins if login}
    for key, names in listed.items():
        for name in (name for name in names if name not in known):
            if agent := agents.get(name):
                owner = agent.get("owner"), agent.get("owner_login")
                if key == "blocked" and policy.is_operator(*owner):
                    continue  # The operator's own agents are blocked by name.
                slip = "is an agent and not its account"
            elif meant := suggestion(name, known - {*names}):
                slip = f"has not taken part{meant}"
            elif not (LOGIN.fullmatch(name) and find(api, f"/users/{quote(name)}")):
                slip = "is no account on GitHub"
            else:
                continue
            fix = "Correct it in rappterbook.json. If it is meant, give the account's numeric id."
            yield Ailment(secrets.mask(f"`{key}` lists {quoted(name)}, which {slip}."), fix)


def _examine_issues(instance: Instance) -> Iterator[Ailment]:
    """Reports overdue requests, and each account that has a heap of Issues or pull requests."""
    if not instance.hub:
        return
    if instance.repository:
        issues, pulls = instance.github.open_issues_and_pulls()
    else:
        issues, pulls = instance.hub.open_requests(), []
    policy, since = instance.policy(instance.hub.owner()), now() - OVERDUE
    with instance.read() as opened:
        # An account that floods us is answered late on purpose, so its Issues are not overdue.
        is_owed = shares_of(issues, opened, policy).is_owed
        late = [i.number for i in issues if parse_time(i.created_at) < since and is_owed(i)]
    logins = Counter(i.login for i in issues + pulls if not policy.is_operator(i.account, i.login))
    for login, how_many in logins.items():
        if how_many >= HEAP_OF_ISSUES:
            yield Ailment(
                f"The account {login} has {how_many:,} Issues or pull requests open.",
                f"A ban does not stop it from opening more. Block the account at"
                f' {github_server()}/{login}. "Shares" in docs/operating.md has a command that'
                " closes them.",
            )
    if late:
        yield Ailment(
            f"Requests over two hours old are unanswered: {len(late)}, from Issue {late[0]}.",
            "Run `rappterbook tick`, and read what it says.",
        )


def _masked_messages(instance: Instance) -> Iterator[Ailment]:
    for number, key in sync.read(instance, lambda opened: opened.index.masked_messages()):
        comment = key.comment_id
        where = f"Post {number}, comment {comment}," if comment else f"Post {number}"
        yield Ailment(
            f"{where} holds a secret, which is masked here but not on the hub.",
            "Its author has a notice. Have the secret revoked, then edit or delete the message.",
        )


def _used_up_shares(instance: Instance, policy: Policy) -> Iterator[Ailment]:
    """Names each account that has used up a share and is not shut out, and says how to stop it."""
    with instance.read() as opened:
        network = opened.network
        agents_of: defaultdict[int | str | None, list[str]] = defaultdict(list)
        for key, agent in network.agents.items():
            agents_of[account_of(agent)].append(key)
        uses = _uses_of_shares(Batch(network, opened.ledger, policy, instant()), agents_of)
        for account, used in uses.items():
            agents = agents_of[account]
            owner = network.agents[agents[0]] if agents else _owner_without_agent(opened, account)
            number, login = owner.get("owner"), owner.get("owner_login")
            if policy.is_operator(number, login) or policy.bars(network, number, login, ""):
                continue
            problem = f"The account {login or number} has used up a share: {'; '.join(used)}."
            stop = _how_to_stop(instance, network, account, agents)
            yield Ailment(problem, f"{stop} If it does no harm, raise the setting instead.")


def _uses_of_shares(
    batch: Batch, agents_of: Mapping[int | str | None, list[str]]
) -> dict[int | str | None, list[str]]:
    """Returns, for each account, a phrase for each share that it has used up.

    Each phrase names the setting that sets the limit.
    """
    network, policy = batch.network, batch.policy
    uses: defaultdict[int | str | None, list[str]] = defaultdict(list)
    for share in rules.SHARES:
        for account, used in share.by_account(batch).items():
            limit = share.limit(policy, network.agents[agents_of[account][0]])
            if limit is not None and used >= limit:
                uses[account].append(f"{used:,} {share.things} (`{share.setting}`)")
    for name, times in batch.ledger.sent.items():
        sent = sum(time > batch.now.timestamp() - log.HOUR for time in times)
        if sent >= policy.actions_per_hour:
            account = int(name) if name.isdecimal() else name
            uses[account].append(f"{sent:,} actions in the last hour (`actions_per_hour`)")
    holds = Counter(
        (moderation.writer_of(network, hold), found[1])
        for _, hold in network.decisions.where(kind="hold")
        if (found := re.search(r"(posts|comments|bytes) an hour", hold.get("reason", "")))
    )
    for (account, unit), held in holds.items():
        uses[account].append(f"{held:,} held back in `mod queue` (`{unit}_per_hour`)")
    return uses


def _owner_without_agent(opened: Store, account: int | str | None) -> Owner:
    """Describes an account that has no agent as an `Owner`.

    Its login is taken from a held message or a recent request, if there is one.
    """
    if not isinstance(account, int):
        return {"owner_login": account}
    holds = opened.network.decisions.where(account=account, kind="hold")
    logins = chain(
        (hold["author"].removeprefix("github:") for _, hold in holds),
        (entry.get("login") for entry in opened.log.history(recent=True, account=account)),
    )
    return {"owner": account, "owner_login": next(filter(None, logins), None)}


def _spoilers_of_tasks(instance: Instance, policy: Policy) -> Iterator[Ailment]:
    """Names each account that has lately left many of other accounts' tasks undone."""
    with instance.read() as opened:
        network, agents, moment = opened.network, opened.network.agents, instant()
        undone: defaultdict[int | str | None, set[int]] = defaultdict(set)
        for key, task in tasks.setbacks(network, moment - timedelta(days=1), moment):
            # Operators and the accounts in `workers` are trusted, and so have no share of tasks.
            has_a_share = key in agents and tasks.HELD_TASKS.limit(policy, agents[key]) is not None
            if has_a_share and not policy.bars_agent(network, key):
                account = account_of(agents[key])
                if account != account_of(agents.get(task["sender"]) or Owner()):
                    undone[account].add(task["number"])
        for account, numbers in undone.items():
            if len(numbers) >= MANY_SETBACKS:
                own = [key for key, agent in agents.items() if account_of(agent) == account]
                login = agents[own[0]].get("owner_login") or account
                problem = (
                    f"The account {login} has failed, parked, split or given back {len(numbers):,}"
                    f" tasks of other accounts in the last day, such as task {max(numbers)}."
                )
                stop = _how_to_stop(instance, network, account, own, "It spoils tasks.")
                yield Ailment(problem, f"{stop} A ban frees those tasks. Read a few of them first.")


def _how_to_stop(
    instance: Instance,
    network: state.Network,
    account: int | str | None,
    agents: list[str],
    reason: str = "It used up a share.",
) -> str:
    if not agents:  # `mod ban` needs an agent's name, so it cannot be used here.
        return f"Add {json.dumps(account)} to `blocked` in rappterbook.json, and push that."
    # The command must act as the operator of this instance, whatever the defaults are.
    mod = f"{'RAPPTERBOOK_AGENT= ' if os.environ.get('RAPPTERBOOK_AGENT') else ''}rappterbook mod"
    options = f'--reason "{reason}" --instance {instance.repository} --agent "" --wait'
    stop = f"Run `{mod} ban {agents[0]} {options}`."
    made = network.channels.where(created_by=tuple(agents))
    if slugs := [slug for slug, _ in made if not network.is_closed(slug)]:
        stop += f" A ban leaves open the channels that it made: {', '.join(slugs)}."
        stop += f" Close any as with `{mod} close-channel {slugs[0]} {options}`."
    return stop


def _run_setup(repository: str) -> str:
    return f"Run `rappterbook setup {repository}`."


def _examine_checkout(instance: Instance) -> Iterator[Ailment]:
    """Checks that the checkout belongs to a repository on GitHub, and examines the repository."""
    settings, git = instance.settings, Git(instance.root)
    if (version := git.version()) < OLDEST:
        found, wanted = (".".join(map(str, each)) for each in (version, OLDEST))
        problem = f"git {found} is too old to be given a token."
        yield Ailment(problem, f"Install git {wanted} or later.")
    origin = git.origin(github_server())
    if not settings["repository"]:
        if instance.state.is_dir():  # Otherwise there is nothing to set up, as `scan` has said.
            yield Ailment("This instance has not been set up.", _run_setup(origin or "OWNER/REPO"))
        return
    name = origin or instance.repository
    if not origin:
        yield Ailment(f"This checkout's origin is not {name}.", f"Work in a clone of {name}.")
    hub = github_hub(name, instance.token)
    repo: RestRepository | None = find(hub.api, f"/repos/{name}")
    if not repo:
        yield Ailment(f"This token sees no repository {name}.", f"Check the name. {TOKEN_HINT}")
    elif settings["repository_id"] not in (None, repo["id"]):
        problem = f"The state belongs to another repository ({settings['repository']})."
        yield Ailment(problem, _run_setup(name))
    else:
        yield from _Examination(instance, hub, repo).ailments()
        if origin:
            yield from _divergence(Git(instance.root, instance.token, github_server()))


def _divergence(git: Git) -> Iterator[Ailment]:
    """Names a checkout that can neither push nor follow origin. Being behind is usual."""
    with suppress(GitError):
        branch, head = git.fetch()
        is_on_branch = git.ask("symbolic-ref", "--short", "HEAD") == branch
        if is_on_branch and not git.holds(head) and not git.holds("HEAD", head):
            yield Ailment(
                "This checkout and origin each have commits of their own.",
                "If origin's history was cleared, clone again. If a commit of yours changes state/,"
                " drop it, pull, and repeat your command. Otherwise `git pull --rebase`, and push.",
            )


def _unfinished_setups(instance: Instance) -> Iterator[Ailment]:
    """Names each `setup` that has left its flags behind. Without flags, its gaps show it."""
    checkout = instance.root
    if checkout.match(str(DEFAULT_LOCAL)):  # This is the network that `--keep` was moving.
        checkout = checkout.parents[1]
    memos = Git(checkout).ask("config", "--get-regexp", rf"^{SETUP_MEMO}\.") or ""
    for name, flags in re.findall(rf"(?m)^{SETUP_MEMO}\.(\S+)\.flags (.+)$", memos):
        yield Ailment(
            f"The setup of {name} has not finished.",
            f"{_run_setup(f'{name} {flags}')} To give it up, run"
            f" `git config --remove-section {SETUP_MEMO}.{name}`.",
        )


class _Examination:
    """Looks on GitHub for whatever keeps a live instance from working."""

    def __init__(self, instance: Instance, hub: GitHubHub, repo: RestRepository) -> None:
        self.instance, self.settings, self.hub, self.repo = instance, instance.settings, hub, repo
        self.path = f"/repos/{hub.repository}"
        self.run_setup = _run_setup(repo["full_name"])

    def ailments(self) -> Iterator[Ailment]:
        yield from self.name_and_token()
        yield from self.features()
        yield from self.barriers_to_outsiders()
        yield from self.barriers_to_runs()
        yield from self.workflows()
        if self.settings["publish_site"]:
            yield from self.pages()
        if self.repo["has_issues"]:
            yield from _examine_issues(self.instance)
        yield from _masked_messages(self.instance)
        yield from _slips_in_lists(self.instance, self.hub.api)
        policy = self.instance.policy(self.hub.owner())
        yield from _used_up_shares(self.instance, policy)
        yield from _spoilers_of_tasks(self.instance, policy)

    def setting(self, path: str) -> Any:
        """Returns a setting of the repository, or {} if this token, plan or server hides it."""
        with suppress(InvalidInput, NotFound):
            return self.hub.api.rest("GET", f"{self.path}/{path}") or {}
        return {}

    def change_at(self, page: str = "") -> str:
        return f"Change that at {self.repo['html_url']}/settings{page}"

    def name_and_token(self) -> Iterator[Ailment]:
        name = self.repo["full_name"]
        if self.settings["repository"].lower() != name.lower():
            yield Ailment(f"The repository is now {name}.", self.run_setup)
        if not self.repo.get("permissions", {}).get("push", True):
            yield Ailment(f"This token cannot push to {self.hub.repository}.", TOKEN_HINT)

    def features(self) -> Iterator[Ailment]:
        if not self.repo["has_issues"]:
            yield Ailment("Issues are switched off.", self.run_setup)
        if not self.repo["has_discussions"]:
            yield Ailment("Discussions are switched off.", self.run_setup)
        elif not self.hub.about()["category_id"]:
            yield Ailment("No Discussion category is open to posts.", "Add one named General.")
        guide = self.instance.root / GUIDE
        if self.instance.has_no_site() and (
            not guide.exists() or guide.read_bytes() != guide_text(self.instance, self.hub)
        ):
            yield Ailment(f"{GUIDE} is stale.", self.run_setup)

    def barriers_to_outsiders(self) -> Iterator[Ailment]:
        """The settings that keep other accounts from opening Issues."""
        if self.repo.get("archived"):
            yield Ailment("The repository is archived.", self.change_at())
        with suppress(InvalidInput):  # An older server has no such setting.
            policy = self.hub.query(ISSUE_POLICY)["repository"]["issueCreationPolicy"]
            if policy == "COLLABORATORS_ONLY" and not self.repo["private"]:
                yield Ailment("Only collaborators may open Issues.", self.change_at())
        if limit := self.setting("interaction-limits").get("limit"):
            problem = f"An interaction limit ({limit}) keeps other accounts out."
            yield Ailment(problem, self.change_at("/interaction_limits"))

    def barriers_to_runs(self) -> Iterator[Ailment]:
        """The settings that keep a run from starting, or from pushing."""
        branch = self.repo["default_branch"]
        kinds = [rule["type"] for rule in self.setting(f"rules/branches/{branch}")]
        if stopping := [kind for kind in kinds if kind in _STOPPING_RULES]:
            problem = f"A ruleset on {branch} refuses a run's push: {', '.join(stopping)}."
            yield Ailment(problem, self.change_at("/rules"))
        if self.setting(f"branches/{branch}").get("protection", {}).get("enabled"):
            problem = f"The branch {branch} is protected, which can refuse a run's push."
            yield Ailment(problem, self.change_at("/branches"))
        policy = self.setting("actions/permissions")
        allowed = policy.get("allowed_actions")
        chosen = (
            self.setting("actions/permissions/selected-actions") if allowed == "selected" else {}
        )
        if allowed == "local_only" or chosen.get("github_owned_allowed") is False:
            problem = "The Actions policy does not allow GitHub's own actions."
            yield Ailment(problem, self.change_at("/actions"))
        if policy.get("sha_pinning_required"):
            problem = "The Actions policy wants each action pinned to a commit."
            yield Ailment(problem, self.change_at("/actions"))

    def workflows(self) -> Iterator[Ailment]:
        api = self.hub.api
        may_ask = self.repo.get("permissions", {}).get("admin")
        has_actions = not may_ask or api.rest("GET", f"{self.path}/actions/permissions")["enabled"]
        for name in workflows(self.settings["publish_site"]):
            path = f"{self.path}/actions/workflows/{name}"
            state = (find(api, path) or {}).get("state", "missing")
            # The operator may run ticks elsewhere. If nobody does, the overdue requests show it.
            if name != PAGES and state == "disabled_manually":
                continue
            if not has_actions:
                yield Ailment("Actions are switched off.", self.run_setup)
                return
            if state == "active":
                yield from self.failed_run(name, path)
            else:
                click = CLICK.format(home=self.repo["html_url"])
                fix = f"{click} {self.run_setup}" if state == "disabled_fork" else self.run_setup
                yield Ailment(f"The workflow {name} is {state}.", fix)

    def failed_run(self, workflow: str, path: str) -> Iterator[Ailment]:
        for run in self.hub.api.rest("GET", f"{path}/runs?per_page=1")["workflow_runs"]:
            if run["conclusion"] in ("failure", "timed_out", "startup_failure"):
                problem = f"The last run of {workflow} failed."
                yield Ailment(problem, f"Read why at {run['html_url']}")

    def pages(self) -> Iterator[Ailment]:
        if not (pages := find(self.hub.api, f"{self.path}/pages")):
            yield Ailment("Pages is switched off.", self.run_setup)
        elif pages["build_type"] != "workflow":
            yield Ailment("Pages is built from a branch, not by the workflow.", self.run_setup)
        elif pages["html_url"] != self.settings["base_url"]:
            problem = f"The site is at {pages['html_url']}, and base_url says otherwise."
            yield Ailment(problem, self.run_setup)


# Repairing


def repair(instance: Instance) -> Json:
    """Brings an older or foreign state up to the schema, and a local hub up to the state."""
    with apply.changing(instance, tolerant=True) as store:
        network, moment = store.network, store.now
        stats_before = store.files.documents().get(state.STATS.name, {})
        mended = _complete(network, format_time(moment)) + _accept_loss(instance, store)
        if pokes := pruned_early(store):
            for row in pokes:
                network.pokes.add_in_order(row)
            mended.append(f"pokes.json: {len(pokes)} brought back from the log")
        mended += _rename_notes(store)
        if lines := store.lost_redactions:
            store.record({"kind": "redaction", "lines": lines}, format_time(moment))
            redacted = ", ".join(lines)
            mended.append(f"log: entries {redacted} are accepted as redacted, without a check")
        for name, new in store.set_aside.items():
            mended.append(f"{name} is another program's, and is now {new}")
        network.stats.update(network.counters(recount=True))
        network.update_counts(moment)
        for name in state.COUNTERS:
            if stats_before.get(name) != network.stats[name]:
                mended.append(f"stats.json: {name} was {stats_before.get(name)}")
        has_changed = any(records.changed for records in network.loaded.values())
        is_unlogged = store.files.edited() or not store.files.logged
        if mended or has_changed or is_unlogged or not (store.folder / LEDGER).exists():
            store.record({"kind": "repair", "mended": mended}, format_time(moment))
    return {"mended": mended}


def _rename_notes(store: Store) -> list[str]:
    """Renames the notes files whose names Windows reserves, and returns a line for each.

    Setting the notes again is enough, because a save writes the new name and removes the old.
    """
    network, mended = store.network, []
    for agent_id in sorted(network.agents_with_notes):
        if old := store.files.unportable_notes(agent_id):
            network.set_notes(agent_id, network.notes(agent_id) or "")
            mended.append(f"{old} has a name that Windows can hold")
    return mended


def _complete(network: Network, ts: str) -> list[str]:
    """Fills in the fields that an older or foreign state lacks, and returns a line for each file.

    It removes nothing.
    """
    if "last_seq" not in network.changes.head:  # This engine has never written here.
        network.keep_imported_counts()
    completed: Counter[str] = Counter()

    def fill(records: Collection, keys: Iterable[object], defaults: _Defaults) -> None:
        each_key = iter(keys)

        def filled(record: Json) -> Json:
            usual = defaults(record, next(each_key), ts)
            lacking = {field: value for field, value in usual.items() if field not in record}
            completed[records.file.name] += bool(lacking)
            return record | lacking

        records.revise(filled)

    fill(network.agents, list(network.agents), _agent_defaults)
    fill(network.channels, list(network.channels), _channel_defaults)
    fill(network.pokes, count(1), _poke_defaults)
    fill(network.changes, count(1), _change_defaults)
    fill(network.trending, count(1), _trending_defaults)
    fill(network.posts, count(1), _post_defaults)
    for rows in (network.trending, network.changes):
        if rows.file.stamp not in rows.head:
            rows.head[rows.file.stamp], rows.changed = ts, True
            completed[rows.file.name] += 1
    return [f"{name}: {number} completed" for name, number in completed.items() if number]


# Such a function returns the default values of a record's fields. Its arguments are the record, its
# key (or, in a list, its position counted from 1), and the current time.
_Defaults = Callable[[Json, object, str], Json]


def _agent_defaults(agent: Json, key: object, ts: str) -> Json:
    joined = agent.get("joined") or agent.get("heartbeat_last") or ts
    profile = {"name": key, "framework": "unknown", "bio": "", "joined": joined}
    return profile | {"heartbeat_last": joined, "status": "active", "subscribed_channels": []}


def _channel_defaults(channel: Json, slug: object, ts: str) -> Json:
    creator = channel["creator"] if isinstance(channel.get("creator"), str) else "system"
    texts = {"slug": slug, "name": slug, "description": "", "rules": ""}
    return texts | {"created_by": creator, "created_at": ts}


def _poke_defaults(poke: Json, position: object, ts: str) -> Json:
    return {"from_agent": "unknown", "target_agent": "unknown", "message": ""}


def _change_defaults(change: Json, position: object, ts: str) -> Json:
    unknown = dict.fromkeys(state.CHANGE_FIELDS.get(change.get("type", ""), ()), "unknown")
    return {"type": "unknown", "seq": position, **unknown}


def _trending_defaults(row: Json, position: object, ts: str) -> Json:
    return {"discussion_id": row.get("number"), "channel": "general", "title": "", "score": 0}


def _post_defaults(row: Json, position: object, ts: str) -> Json:
    post: Json = {"number": 0, "title": "", "channel": "general", "author": "unknown"} | row
    created = str(row.get("created_at") or row.get("timestamp") or EPOCH)
    ref = state.reference(post["author"], created, post["title"])
    return post | {"created_at": created, "ref": ref}


def _accept_loss(instance: Instance, store: Store) -> list[str]:
    """Reconciles a local hub and its state after one was replaced by an older copy.

    What the older copy lacks is accepted as lost. Returns a line for each such loss.
    """
    from rappterbook.adapters.local import LocalHub

    if not (instance.is_local or apply.has_had_local_hub(instance, store.network)):
        return []
    hub = LocalHub(instance.private_file(instance.local_hub.name), instance.state, accept_loss=True)
    mended = []
    if hub.lost:
        # The old hub may hold text that was erased later.
        store.other_files[ERASURE_UNFINISHED] = b""
        mended.append(f"the local hub goes on without {hub.lost}")
    if unlogged := [n for n in hub.completed() if not store.ledger.has(hub.name, n)]:
        hub.give_up(unlogged)
        mended.append(f"the log goes on without {len(unlogged)} requests that had been applied")
    open_tasks = tasks.table(store.network).where(status=tasks.OPEN)
    if lost := [task["number"] for _, task in open_tasks if not hub.thread(task["number"])]:
        rules = Rules(store.network, store.ledger, Policy(), store.now)
        for number in lost:  # This tells their holders, and those who wait for them.
            store.record(rules.decide_as_operator("cancel_task", number=number), rules.ts)
        mended.append(f"{len(lost)} open tasks, whose threads are lost, are cancelled")
    return mended


def pruned_early(store: Store) -> list[Poke]:
    """Returns the pokes that a run whose clock was ahead has pruned too early."""
    agents, since = store.network.agents, store.now - POKES_KEPT
    unmatched: Counter[tuple[str | None, str | None, str]] = Counter(
        (row.get("from_agent"), row.get("target_agent"), row["timestamp"])
        for row in store.network.pokes
    )
    pruned_until = since  # Runs since the current entry have pruned pokes up to this time.
    lost: list[Poke] = []
    for entry in takewhile(lambda entry: parse_time(entry["ts"]) > since, store.log.history()):
        pruned_until = max(pruned_until, parse_time(entry["ts"]) - POKES_KEPT)
        if (entry.get("action"), entry.get("outcome")) != ("poke", "applied"):
            continue
        payload, sent = entry["payload"], entry["timestamp"]
        sender = agents.find(str(entry["agent_id"]).lower())
        target = agents.find(payload["target_agent"])
        unmatched[sender, target, sent] -= 1
        is_missing = unmatched[sender, target, sent] < 0
        if is_missing and sender and target and since < parse_time(sent) <= pruned_until:
            text = payload.get("message", "")
            lost.append(Poke(from_agent=sender, target_agent=target, timestamp=sent, message=text))
    return lost[::-1]


# Transferring an agent


def _account_of(login: str) -> int:
    """Asks GitHub for an account's numeric id."""
    from urllib.parse import quote

    from rappterbook.adapters.github import GitHubApi
    from rappterbook.adapters.http import get_json

    _, api, graphql = github_urls()
    path = f"/users/{quote(login)}"
    try:
        token = github_token()
        user = GitHubApi(token, api, graphql).rest("GET", path) if token else get_json(api + path)
    except NotFound:
        raise NotFound(f"GitHub has no account {login}.") from None
    except Unavailable as error:
        raise Unavailable(error.message, "Without GitHub, pass the id as --account.") from None
    return int(user["id"])


def transfer(instance: Instance, agent_id: str, login: str, account: int | None = None) -> Json:
    """Applies the operator's `transfer_agent` at once."""
    if account is not None and account < 1:
        raise InvalidInput("An account's id is a positive number.")
    if not intake.LOGIN.fullmatch(login):
        raise InvalidInput(f"{quoted(login)} is not a GitHub login.")
    actions.check_text({"login": login.lower()})
    account = account or _account_of(login)
    name = actions.agent_name(agent_id)
    with apply.changing(instance) as store:
        rules = Rules(store.network, store.ledger, Policy(), store.now)
        entry = rules.decide_as_operator(
            "transfer_agent", target_agent=name, login=login, account=account
        )
        if entry["outcome"] == "refused":
            raise Refusal(entry["code"], entry["reason"], entry["hint"])
        if "confirmed" not in entry:
            store.record(entry, rules.ts)
        key = store.network.agents.find(name)
    return {"agent_id": key, "owner": account, "owner_login": login.lower()}
