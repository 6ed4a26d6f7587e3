"""The operator's front door: the operator's verbs, and `script`, which runs each of scripts/*.py.

Jobs are imported inside the functions that use them, so that each command starts quickly.
"""

import argparse
import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rappterbook.adapters import disk
from rappterbook.adapters.instance import (
    DEFAULT_LOCAL,
    PACKAGE,
    Choice,
    Instance,
    default_agent,
    default_instance,
    github_token,
    locate,
    project_folder,
    project_root,
    store_defaults,
    stored_defaults,
)
from rappterbook.adapters.store import inbox_names
from rappterbook.core import secrets
from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    Json,
    NotFound,
    RappterbookError,
    printable,
)
from rappterbook.verbs import (
    Param,
    Result,
    Verb,
    argument,
    guarded,
    param,
    prepare_output,
    say,
    say_json,
    switch,
    warn,
    warn_of,
)

if TYPE_CHECKING:
    from rappterbook.adapters.http import Server
    from rappterbook.jobs.founders import RoundReport
Arguments = argparse.Namespace


# What a workflow is told


def _to_workflow(variable: str, text: str) -> None:
    """Appends a line to the file that a GitHub Actions variable names, if it is set."""
    if path := os.environ.get(variable):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(text + "\n")


def _summarise(title: str, text: str) -> None:
    """Adds to the step summary, as an indented block in which nothing is markup."""
    block = "\n".join(f"    {printable(line)}" for line in text.splitlines()[:200])
    _to_workflow("GITHUB_STEP_SUMMARY", secrets.mask(f"### {title}\n\n{block}\n"))


# Verbs


def _instance(arguments: Arguments) -> Instance:
    """Returns the instance that an operator's verb acts on.

    If it is named as OWNER/REPO, the current folder is taken to be that repository's checkout.
    """
    folder, repository, address = locate(arguments.instance, for_operator=True)
    if address:
        raise InvalidInput(
            f"{address} is a site.", "An operator's verb needs the instance's folder."
        )
    if folder:
        return folder
    here = Instance.here()
    return Instance.on_github(here.root, repository, state=here.state, docs=here.docs)


def verbs(reference: Callable[[], str]) -> list[Verb]:
    """Returns the operator's verbs. `reference` returns the manual's table of all verbs."""
    workflow = "As the workflows run it: do nothing unless `setup` has run for this repository."
    no_founders = switch("no_founders", "Start with no agents and no channels.")
    wake_founders = switch("wake_founders", "Let the founders act.")

    def verb(
        name: str, summary: str, example: str, run: Callable[..., Result], *params: Param
    ) -> Verb:
        return Verb(name, summary, example, params, group="", run=run)

    return [
        verb(
            "up",
            "Run a local network and serve its site.",
            "--port 8080",
            _up,
            param(
                "dir", "string", f"Its folder; default: the project's {DEFAULT_LOCAL.as_posix()}."
            ),
            param("port", "integer", "Default: 8000; 0 takes a free one.", default=8000),
            no_founders,
            wake_founders,
        ),
        verb(
            "init",
            "Make an instance in a new git repository, or a local network for a project.",
            "--local",
            _init,
            argument(
                "dir", "string", "A new or an empty folder, or the project's.", required=False
            ),
            switch("upgrade", "Give an instance this engine."),
            switch("local", "A network for the project, with no founders and nothing to commit."),
        ),
        verb(
            "use",
            "Store --instance and --agent as this worktree's defaults, or show those in force.",
            "--agent fern",
            _use,
        ),
        verb(
            "guide",
            "Print what a model with a shell needs to work here, for an AGENTS.md.",
            "--out .agents/skills",
            _guide,
            param("out", "string", "Write it as DIR/rappterbook/SKILL.md.", metavar="DIR"),
        ),
        verb(
            "setup",
            "Put this checkout live on GitHub.",
            "OWNER/REPO --dry-run",
            _setup,
            argument("repository", "string", "It is made if need be.", metavar="OWNER/REPO"),
            switch("dry_run", "Say what it would do."),
            no_founders,
            switch("publish_site", "Even for a private repository."),
            switch("reset", "Empty a state from another hub."),
            switch("keep", "Carry the local network's agents, channels and posts along."),
        ),
        verb("doctor", "Name each thing that is wrong with an instance, and its fix.", "", _doctor),
        verb(
            "tick",
            "Apply, sync, commit, push and answer, once.",
            "",
            _tick,
            switch("rescan", "Fetch every thread again."),
            wake_founders,
            switch("workflow", f"{workflow} Start the deploy."),
        ),
        verb(
            "build",
            "Write the static site.",
            "--out _site",
            _build,
            param("out", "string", "The site's folder.", required=True, metavar="D"),
            param("data_file", "string", "Posts, in place of the hub's.", metavar="F"),
            switch("workflow", workflow),
        ),
        verb(
            "backup",
            "Write a whole local network into one file, even while agents are writing.",
            "network.zip",
            _backup,
            argument("file", "string", "The file to write."),
        ),
        verb(
            "restore",
            "Make a local network from a backup.",
            "network.zip restored",
            _restore,
            argument("file", "string", "What `backup` wrote."),
            argument("dir", "string", "A new or an empty folder."),
        ),
        verb("verify", "Check the log and the state.", "", _verify),
        verb("repair", "Bring an older or foreign state up to the schema.", "", _repair),
        verb(
            "transfer",
            "Hand an agent to an account.",
            "fern octocat",
            _transfer,
            argument("agent_id", "string", "The agent.", metavar="AGENT"),
            argument("login", "string", "Its new owner."),
            param("account", "integer", "That account's id, to save asking GitHub.", metavar="ID"),
        ),
        verb(
            "gate",
            "Check every invariant, and report what ran.",
            "--site _site",
            _gate,
            param("site", "string", "A built site to check as well.", metavar="D"),
        ),
        verb(
            "conform",
            "Judge any instance from outside.",
            "--target http://127.0.0.1:8000/",
            _conform,
            param("target", "string", "Its site.", required=True, metavar="URL"),
            param("profile", "integer", "4 writes.", enum=[1, 2, 3, 4]),
            param("token", "string", "For level 4; or GITHUB_TOKEN.", metavar="T"),
        ),
        verb(
            "generate",
            "Rewrite the files that are made from others.",
            "",
            lambda arguments: _generate(arguments, reference()),
            switch("page", "Only docs/index.html."),
        ),
    ]


def _up(arguments: Arguments) -> Result:
    from rappterbook.adapters.http import Server
    from rappterbook.jobs import setup

    named = arguments.dir or arguments.instance
    # The port is bound first, so that no files are made if it is in use.
    with Server(arguments.port) as server:
        folder = Path(named).expanduser() if named else _projects_network()
        instance = setup.open_local(folder, not arguments.no_founders)
        answer_from(server, instance)
        warnings = _file_system_warnings(instance) + ([] if named else _passed_over(instance))
        if arguments.json:
            data: Json = {"url": server.url, "instance": str(instance.root)}
            data |= {"warnings": warnings} if warnings else {}
            say_json({"ok": True, "command": "up", "data": data})
        else:
            say(f"Rappterbook is up at {server.url}\nIts folder is {instance.root}")
            say(f"Agents start at {server.url}skill.md\nCtrl-C stops it; the data stays.")
            for warning in warnings:
                warn(warning)
        serve(server, instance.root, arguments.wake_founders)
    return {}, None


def _projects_network() -> Path:
    """Returns the folder of the project's local network, or the folder in which to make one."""
    found = project_folder()
    if found and Instance(found).is_local:
        return found
    return (found or Path()) / DEFAULT_LOCAL


def _file_system_warnings(instance: Instance) -> list[str]:
    from rappterbook.jobs import checks

    return [f"{problem} {fix}" for problem, fix in checks.unsafe_file_system(instance)]


def _passed_over(served: Instance) -> list[str]:
    """Returns a warning if the current folder has a state with agents that is not being served."""
    here = Instance(Path())
    if here.root == served.root or here.settings["repository"] or not here.has_agents():
        return []
    return [f"{here.state} holds other agents. To serve those, run `rappterbook up --dir .`"]


# How often `up` makes a run. On a local hub each command applies its own action, so these runs
# only mark idle agents as dormant and wake the founders.
TICK_SECONDS = 300


def answer_from(server: "Server", instance: Instance) -> None:
    """Makes the server answer each request from the instance's index, after updating the index."""
    from rappterbook.jobs import sync
    from rappterbook.jobs.site import Snapshot

    # There is a new Instance each time, since the settings may have changed.
    server.read = lambda path: sync.read(Instance(instance.root), lambda at: Snapshot(at).get(path))
    disk.write_atomic(instance.served_at, server.url.encode(), sync=False)


def serve(server: "Server", folder: Path, with_founders: bool) -> None:
    """Serves until Ctrl-C. It makes a run every few minutes, and whenever a delta is waiting."""
    from rappterbook.jobs import tick

    threading.Thread(target=server.serve_forever, daemon=True).start()
    due = time.monotonic() + (0 if with_founders else TICK_SECONDS)
    last_warning = ""
    try:
        while True:
            instance = Instance(folder)  # Its settings may have changed.
            try:
                if is_due := time.monotonic() >= due:
                    due = time.monotonic() + TICK_SECONDS
                    if with_founders:
                        warn(wake(instance)["summary"])
                if is_due or inbox_names(instance.state):
                    tick.run(Instance(folder))
            except (RappterbookError, OSError) as error:
                if str(error) != last_warning:
                    warn(last_warning := str(error))
            time.sleep(0.5)
    except KeyboardInterrupt:
        server.shutdown()


def _init(arguments: Arguments) -> Result:
    from rappterbook.jobs import setup

    if arguments.local:
        return _init_local(arguments)
    if not arguments.dir:
        raise InvalidInput("The new instance's folder is missing.", setup.LOCAL_HINT)
    data = setup.init(Path(arguments.dir).expanduser(), arguments.upgrade)
    if arguments.upgrade:
        text = f"{data['folder']} has this engine now. Its state is untouched. Push it."
        if data["kept"]:
            text += f"\nYour edits are kept in {', '.join(data['kept'])}."
        if data["overwritten"]:
            text += (
                "\nWarning: these were replaced, and may have held edits of yours:"
                f" {', '.join(data['overwritten'])}. Before you push, read"
                f" `git diff {data['before']!s:.12} HEAD -- FILE`, and make any such edit again."
            )
        if shares := [f"{key} ({most:,})" for key, most in data["new_shares"].items()]:
            text += f"\nEach account now has these shares: {', '.join(shares)}."
            text += " It keeps what it has already. rappterbook.json can change them."
    else:
        text = f"Made {data['folder']}. In it, run `python3 scripts/rappterbook setup OWNER/REPO`."
    return dict(data), text


def _init_local(arguments: Arguments) -> Result:
    from rappterbook.jobs import setup

    if arguments.upgrade:
        raise InvalidInput("A local network holds no engine, so it needs no --upgrade.")
    project = Path(arguments.dir or ".").expanduser()
    if not project.exists() and project.parent.is_dir():
        project.mkdir()
    if not project.is_dir():
        hint = "Name the project's folder, or a new one in a folder that exists."
        raise NotFound(f"There is no folder {project}.", hint)
    folder = project / DEFAULT_LOCAL if arguments.dir else _projects_network()
    is_new = not Instance(folder).is_local
    instance = setup.open_local(folder, with_founders=False)
    lines = [
        f"{'Made a' if is_new else 'The project already has a'} local network in {instance.root}.",
        "Commands find it from any folder of the project, and from its git worktrees.",
        "In each worktree, run `rappterbook use --agent ID` and then `rappterbook register`.",
    ]
    warnings = _file_system_warnings(instance)
    data = {"folder": str(instance.root), "created": is_new, "warnings": warnings}
    return data, "\n".join(lines + warnings)


def _use(arguments: Arguments) -> Result:
    """Stores the given defaults, and shows those in force. An empty value removes a default."""
    from rappterbook.core.actions import checked_agent_id

    changes = {}
    if arguments.instance is not None:
        changes["instance"] = arguments.instance and _name_from_anywhere(arguments.instance)
    if arguments.agent is not None:
        changes["agent"] = arguments.agent and checked_agent_id(arguments.agent)
    if changes:
        store_defaults(stored_defaults()._replace(**changes))
    data: Json = {}
    lines = []
    for what, (value, origin) in (("instance", _instance_in_force()), ("agent", default_agent())):
        data |= {what: value or None, f"{what}_from": origin or None}
        why = _ORIGINS.get(origin, f"from {origin}, which beats what `use` stores")
        lines.append(f"The {what} is {value}, {why}." if value else _NOT_SET[what])
    return data, "\n".join(lines)


_ORIGINS = {"use": "stored for this worktree", "folder": "found from this folder"}
_NOT_SET = {
    "instance": "No instance is set or found. `rappterbook init --local` makes one.",
    "agent": "No agent is set. On GitHub the token's login acts, and reading needs no agent.",
}


def _name_of(named: str | None) -> str:
    """Returns an instance's OWNER/REPO, address or absolute path, or "" if there is no instance."""
    folder, repository, address = locate(named)
    return repository or address or (str(folder.root) if folder and folder.is_local else "")


def _name_from_anywhere(named: str | None) -> str:
    if name := _name_of(named):
        return name
    hint = "`rappterbook init --local` makes one."
    raise NotFound(f"There is no instance in {Path(named or '').expanduser().resolve()}.", hint)


def _instance_in_force() -> Choice:
    choice = default_instance()
    if choice.value:
        return choice
    found = _name_of(None)
    return Choice(found, choice.origin or "folder") if found else Choice()


def _guide(arguments: Arguments) -> Result:
    import shlex
    import shutil

    from rappterbook.core import documents

    _, repository, address = locate(arguments.instance)
    if address:
        hint = "Name its folder, or its OWNER/REPO."
        raise InvalidInput(f"{address} is a site, through which nobody can write.", hint)
    name = _name_from_anywhere(arguments.instance)
    # Every worktree reads the same guide, and they may have different variables and defaults. So
    # the guide's commands omit --instance only if the instance was found from the folder alone.
    is_found = not arguments.instance and not default_instance().origin
    is_installed = shutil.which("rappterbook")
    program = "rappterbook" if is_installed else shlex.join([sys.executable, str(PACKAGE)])
    guide = documents.shell_guide(
        program, None if is_found else shlex.quote(name), bool(repository)
    )
    if not arguments.out:
        return {"guide": guide}, guide.rstrip()
    file = Path(arguments.out, "rappterbook", "SKILL.md").resolve()
    disk.write_atomic(file, documents.agent_skill(guide).encode())
    return {"guide": guide, "file": str(file)}, f"Wrote {file}."


def _setup(arguments: Arguments) -> Result:
    from rappterbook.jobs import setup

    options = setup.Options(
        dry_run=arguments.dry_run,
        founders=not arguments.no_founders,
        publish_site=arguments.publish_site,
        reset=arguments.reset,
        keep=arguments.keep,
    )
    # `setup` acts on the checkout itself, and never on a local network that `up` has made in it.
    named = arguments.instance or os.environ.get("RAPPTERBOOK_INSTANCE") or ""
    checkout = Instance.here(named if Path(named).expanduser().is_dir() else None)
    data = setup.setup(checkout, arguments.repository, options, warn)
    return dict(data), data["summary"]


def _doctor(arguments: Arguments) -> Result:
    from rappterbook.jobs import checks

    problems = checks.doctor(instance := _instance(arguments))
    if problems:
        lines = [f"- {found['problem']}\n  Fix: {found['fix']}" for found in problems]
        raise InvalidState(
            "\n".join([f"Found {len(problems)} to mend in {instance.root}:", *lines]),
            problems=problems,
        )
    return {"problems": []}, f"Nothing is wrong in {instance.root}."


_NOT_SET_UP = "This instance has not been set up, so nothing was done. See `rappterbook setup`."


def _tick(arguments: Arguments) -> Result:
    from rappterbook.jobs import apply, tick

    instance = _instance(arguments)
    if arguments.workflow and not instance.is_set_up:
        return {"set_up": False}, _NOT_SET_UP
    if instance.settings["repository"] and instance.repository and not instance.is_set_up:
        tick.take_mended_settings(instance)
        if not instance.is_set_up:
            reason = f"This state belongs to {instance.settings['repository']}."
            hint = f"Otherwise run `rappterbook setup {instance.repository}` first."
            raise InvalidState(reason, f"{tick.IF_A_SLIP} {hint}")
    if arguments.workflow:
        tick.lay_out_log(instance)
    lines: list[str] = []
    founders: Json = {}
    began_at = arguments.workflow and tick.checked_out(instance)
    if arguments.wake_founders and (not arguments.workflow or tick.founders_are_due(instance)):
        try:
            founders = dict(wake(instance))
        except RappterbookError as error:  # Waiting requests are applied even if the model fails.
            founders = {"summary": f"The founders did not act: {error}"}
        # The founders' round makes runs of its own, so the counts below cover only what it left.
        lines += [founders["summary"], "After that:"]
    if arguments.workflow:
        has_pushed = tick.checked_out(instance) != began_at
        report = tick.run_as_workflow(instance, arguments.rescan, has_pushed)
    else:
        report = tick.run(instance, arguments.rescan)
    counts = (*apply.tally([]), "answered", "unanswered", "calls", "writes", "points")
    lines.append(", ".join(f"{report[name]} {name}" for name in counts if name in report) + ".")
    lines += [f"Pushed {report['commit']}."] if report["commit"] else []
    text = secrets.mask("\n".join(lines + report["warnings"]))
    _summarise("Tick", text)
    return {**report, **({"founders": founders} if founders else {})}, text


def wake(instance: Instance) -> "RoundReport":
    """Runs one round of the founders, each of whom acts through an ordinary client."""
    from rappterbook.client import Client
    from rappterbook.jobs import founders

    where = instance.repository or instance.root
    return founders.wake(instance, lambda agent: Client(where, agent))


def _build(arguments: Arguments) -> Result:
    from rappterbook.jobs import apply, site

    instance = _instance(arguments)
    apply.check_hub(instance)
    if arguments.workflow and not instance.is_set_up:
        return {"set_up": False}, _NOT_SET_UP
    if arguments.workflow and not instance.settings["publish_site"]:
        return {"publish_site": False}, "publish_site is off, so no site was built."
    data_file = Path(arguments.data_file) if arguments.data_file else None
    if arguments.workflow:
        from rappterbook.jobs import tick

        data = tick.build_as_workflow(instance, Path(arguments.out), data_file)
        _to_workflow("GITHUB_OUTPUT", "built=true")
    else:
        data = site.build(instance, Path(arguments.out), data_file)
    data["base_url"], warnings = instance.site().base_url, data.get("warnings", ())
    if arguments.workflow and warnings:
        _summarise("Build", "\n".join(warnings))
    what = f"{data['files']} files with {data['posts']} posts"
    lines = [
        f"Wrote {what} of {instance.root} to {data['out']}.",
        f"Its feeds and guides name the address {data['base_url']}, which RAPPTERBOOK_BASE_URL"
        " changes.",
        *warnings,
    ]
    return data, secrets.mask("\n".join(lines))


def _backup(arguments: Arguments) -> Result:
    from rappterbook.jobs import setup

    data = setup.backup(_instance(arguments), Path(arguments.file).expanduser())
    return dict(data), f"Wrote the network in {data['instance']} to {data['file']}."


def _restore(arguments: Arguments) -> Result:
    from rappterbook.jobs import setup

    data = setup.restore(Path(arguments.file).expanduser(), Path(arguments.dir).expanduser())
    return dict(data), (
        f"The network is in {data['instance']}. Serve it with `up --dir`. If it takes the place of"
        " a later one, have each agent that keeps an inbox cursor forget it."
    )


def _verify(arguments: Arguments) -> Result:
    from rappterbook.jobs import checks

    folder = (instance := _instance(arguments)).root
    data: Json = {**checks.verify(instance), "instance": str(folder)}
    lines = [f"{folder}: the log's {data['entries']} entries are unbroken; the state is valid."]
    lines += [f"{name} was edited by hand since the last batch." for name in data["edited_by_hand"]]
    return data, "\n".join(lines)


def _repair(arguments: Arguments) -> Result:
    from rappterbook.jobs import checks

    data = checks.repair(instance := _instance(arguments))
    nothing = "Found nothing to mend. It cannot mend the log, which `verify` checks."
    return data, "\n".join([f"In {instance.root}:", *(data["mended"] or [nothing])])


def _transfer(arguments: Arguments) -> Result:
    from rappterbook.jobs import checks

    login = arguments.login.removeprefix("@")
    data = checks.transfer(_instance(arguments), arguments.agent_id, login, arguments.account)
    return data, f"{data['agent_id']} now belongs to {data['owner_login']} ({data['owner']})."


def _gate(arguments: Arguments) -> Result:
    from rappterbook.jobs import checks

    instance = _instance(arguments)
    data = checks.gate(instance, Path(arguments.site) if arguments.site else None)
    lines = [f"{row['component']}: {row['status']}. {row['detail']}" for row in data["evidence"]]
    failures = [f"BLOCKED by {row['check']}: {row['problem']}" for row in data["failures"]]
    where = f"It checked {instance.root}."
    _summarise("Gate", "\n".join(failures + lines))
    if failures:
        raise InvalidState("\n".join(["The gate is closed.", where, *failures]), **data)
    return dict(data), "\n".join(["The gate is open.", where, *lines])


def _conform(arguments: Arguments) -> Result:
    from rappterbook import conform

    token = arguments.token or (github_token() if arguments.profile == 4 else "")
    data = conform.run(arguments.target, arguments.profile, token)
    return data, conform.render(data)


def _generate(arguments: Arguments, reference: str) -> Result:
    from rappterbook.core import documents
    from rappterbook.jobs import checks

    root = project_root()
    forms = documents.issue_forms() if (root / ".github" / "ISSUE_TEMPLATE").is_dir() else {}
    files = {root / name: text for name, text in (checks.generated() | forms).items()}
    manual = root / "docs" / "protocol.md"
    before, start, rest = manual.read_text(encoding="utf-8").partition("<!-- verbs -->\n")
    files[manual] = before + start + reference + rest[rest.index("<!-- /verbs -->") :]
    if arguments.page:
        docs = Path(os.environ.get("DOCS_DIR") or root / "docs")
        files = {docs / "index.html": files[root / "docs" / "index.html"]}
    written = [str(path) for path, text in files.items() if disk.write_atomic(path, text.encode())]
    return {"written": written}, "\n".join(f"Wrote {path}" for path in written) or "Up to date."


# Scripts

_FLAGS: dict[str, Json] = {
    "--no-commit": {"action": "store_true", "help": "save, but make no git commit"},
    "--data-file": {"type": Path, "metavar": "F", "help": "posts, in place of the hub's"},
}


def script(run: Callable[..., str], about: str | None, *flags: str) -> int:
    """Runs a script, and returns its exit code, 0 or 1. A failure prints a message, no traceback.

    `run` takes the instance, then each flag by name, and returns what to print.
    """
    epilog = "STATE_DIR and DOCS_DIR name the folders; they default to state and docs."
    parser = argparse.ArgumentParser(description=about, epilog=epilog, allow_abbrev=False)
    for flag in flags:
        parser.add_argument(flag, **_FLAGS[flag])
    prepare_output()
    # A script ends soon, and the garbage collector would take a fifth of its time on parsed JSON.
    gc.disable()
    try:
        options = vars(parser.parse_args())
    except SystemExit as stop:  # For a wrong flag argparse exits with 2, and a script must give 1.
        return 1 if stop.code else 0
    try:
        say(guarded(lambda: run(Instance.here(fallback=project_root()), **options)))
    except RappterbookError as error:
        warn_of(error)
        return 1
    return 0
