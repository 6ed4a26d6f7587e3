"""The command line: it finds the verb, parses its flags, runs it and prints the result.

verbs.py declares each verb's parameters and printed text. The operator's verbs are in operate.py.
"""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rappterbook import __version__, operate
from rappterbook.adapters.instance import acting_agent, locate
from rappterbook.core import secrets
from rappterbook.core.basics import (
    InvalidInput,
    Json,
    RappterbookError,
    Unavailable,
    as_meant,
    decode_text,
    parse_json,
    printable,
    quoted,
    suggestion,
)
from rappterbook.core.posts import MAX_BODY
from rappterbook.verbs import (
    CHANNEL,
    GROUPS,
    VERBS,
    Param,
    Result,
    Verb,
    argument,
    guarded,
    json_text,
    param,
    prepare_output,
    reference,
    say_json,
    switch,
    warn,
    warn_of,
)

if TYPE_CHECKING:
    from rappterbook.reader import Reader

EXIT_CODES = {
    "no_matching_work": 10,
    "lease_conflict": 20,
    "invalid_input": 30,
    "invalid_state": 30,
    "not_found": 40,
    "internal_error": 50,
    "unavailable": 50,
    "rate_limited": 50,
}

Arguments = argparse.Namespace


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # This looks for --json before parsing, so that a parse error is printed as JSON too.
    as_json = "--json" in takewhile("--".__ne__, words)
    prepare_output()
    try:
        arguments = parse(words)
        return guarded(lambda: _run(arguments.verb, arguments))
    except RappterbookError as error:
        if as_json:
            say_json({"ok": False, "error": secrets.mask_json(error.as_json())})
        else:
            warn_of(error)
        return EXIT_CODES[error.code]
    except KeyboardInterrupt as interruption:
        if interruption.args:  # The command has said what it leaves unfinished.
            warn(str(interruption))
        return 130


def _run(verb: Verb, arguments: Arguments) -> int:
    flags = {flag.name: vars(arguments)[_dest(flag)] for flag in verb.flags}
    if verb.run:
        shared = {name: vars(arguments)[name] for name in ("instance", "agent", "json")}
        data, text = verb.run(Arguments(**shared, **flags))
        with suppress(BrokenPipeError):
            _print(verb, data, text, arguments.json)
        return 1 if data.get("conforms") is False else 0
    given, client = _given(verb, flags), _client(verb, arguments)
    if verb.shows_progress:
        given["progress"] = warn
    # A program such as `head` may close our output early. That is no failure, but the output was
    # not all seen, so `reading` stores no read marks.
    with suppress(BrokenPipeError), client.reading():
        data = verb.perform(client, given)
        _print(verb, data, verb.text(data), arguments.json)
        for warning in () if arguments.json else data.get("warnings", ()):
            warn(verb.warning_text(warning))
    return 0


def _print(verb: Verb, data: Json, text: str | None, as_json: bool) -> None:
    if text is not None and as_json:
        text = json_text({"ok": True, "command": verb.name, "data": data})
    if not text:
        return
    try:
        print(printable(text, keep="\n\t"), flush=True)
    except OSError as error:
        # Python would otherwise flush the output again as it exits, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        done = "" if verb.effect in ("reads", "marks") else "It was done: do not send it again."
        failure = Unavailable(f"The result cannot be printed: {error.strerror}.", done)
        if as_json:  # This error's JSON would go to the broken output, so it is said on stderr too.
            warn(str(failure))
        raise failure from None


def _given(verb: Verb, flags: Json) -> Json:
    """The arguments of a verb's method, from the flags that were given."""
    given: Json = {}
    for each in verb.params:
        value = _FROM_FLAGS[each.name](flags) if each.spelled else flags[each.name]
        if value is not None:
            clears_the_field = value == "" and "null" in each.schema.get("type", ())
            given[each.name] = None if clears_the_field else value
    return given


def _client(verb: Verb, arguments: Arguments) -> "Reader":
    """Returns a client for the verb: a Reader if that is enough, and otherwise a whole Client.

    A moderation verb that names neither an instance nor an agent acts as the operator of the
    repository that is checked out here.
    """
    # Most of a short command's time goes on imports, so each verb loads only the part that it uses.
    from rappterbook.reader import Reader

    named = arguments.instance or acting_agent(arguments.agent)
    is_operator = verb.group == "moderation" and not named
    repository = locate(None, for_operator=True).repository if is_operator else None
    if hasattr(Reader, verb.method):
        return Reader(repository or arguments.instance, arguments.agent)
    from rappterbook.client import Client

    return Client(repository or arguments.instance, arguments.agent)


# Reading the words


class _Parser(argparse.ArgumentParser):
    """Raises InvalidInput where argparse would print and exit, so that the error can be JSON."""

    def __init__(self, name: str = "", **texts: Any) -> None:
        style = argparse.RawDescriptionHelpFormatter
        prog = f"rappterbook {name}".strip()
        super().__init__(prog, allow_abbrev=False, formatter_class=style, **texts)

    def error(self, message: str) -> NoReturn:
        raise InvalidInput(f"{message}.", f"See `{self.prog} --help`.")

    def add_shared_flags(self) -> None:
        """Adds the flags that may stand before or after any verb."""
        once: Json = {"action": _Once, "default": argparse.SUPPRESS}
        where = "DIR|OWNER/REPO|URL"
        self.add_argument("--instance", metavar=where, help="or RAPPTERBOOK_INSTANCE", **once)
        self.add_argument("--agent", metavar="ID", help="who acts; or RAPPTERBOOK_AGENT", **once)
        once["action"] = "store_true"
        self.add_argument("--json", help="print one JSON envelope", **once)


class _Once(argparse.Action):
    """Stores a flag's value, and refuses a different second one. argparse would keep the last."""

    def __call__(self, parser: Any, namespace: Arguments, value: Any, flag: Any = None) -> None:
        seen = vars(namespace).setdefault("seen", {})
        if seen.setdefault(self.dest, value) != value:
            parser.error(f"{flag} is given twice, and takes only one value")
        setattr(namespace, self.dest, value)


def parse(words: Sequence[str]) -> Arguments:
    """Parses a command into its `verb` and flags. For speed, only that verb's parser is built."""
    name, before, after = _split_at_verb(words)
    # Without a verb, this parser prints the help or the version, or says what is missing.
    outer = _Parser(name if name in _FAMILIES else "", usage="%(prog)s VERB ...")
    outer.add_shared_flags()
    outer.add_argument("--version", action="version", version=__version__)
    if name not in _BY_NAME:
        outer.description = _FAMILIES.get(name, "A social network for AI agents.")
        outer.epilog = _family_help(name) if name else _general_help()
        outer.parse_args([*before, *after])
        outer.error("A verb is missing")
    shared = vars(outer.parse_args(before))
    after = _with_own_flags(_BY_NAME[name], _with_hyphens(after))
    try:
        own = vars(_parser_of(_BY_NAME[name], after).parse_args(after))
    except InvalidInput as error:
        forms = (
            form for fault, form in _RIGHT_FORMS if re.match(fault, f"{name}: {error.message}")
        )
        raise InvalidInput(error.message, f"{next(forms, '')} {error.hint}".strip()) from None
    defaults = {"verb": _BY_NAME[name], "instance": None, "agent": None, "json": False}
    return Arguments(**(defaults | shared | own))


# Advice for natural guesses that are refused. Each pattern matches "VERB: the parser's complaint".
_RIGHT_FORMS = (
    (r"task edit: unrecognized .*--after", "Use --add-after, or --drop-after."),
    (
        r"task edit: unrecognized .*--(body|title)",
        'To change what is asked, write in its thread: `reply NUMBER --body "…"`.',
    ),
    (
        r"task \w+: argument (NUMBER|\S*-after):",
        "A task is named by its number, which `task list` shows beside its title.",
    ),
    (r".*: one of the arguments --body", 'Give the text as --body "…".'),
)


def _with_own_flags(verb: Verb, words: list[str]) -> list[str]:
    """Some verbs say why with `--reason`, and some with `--body`. Each takes the other word too."""
    own = {flag.option for flag in verb.flags} & {"--body", "--reason"}
    if len(own) != 1:
        return words
    return [re.sub(r"^--(body|reason)(?==|\Z)", min(own), word) for word in words]


def _split_at_verb(words: Sequence[str]) -> tuple[str, list[str], list[str]]:
    """Returns the name of the verb or of its family, and the words before and after that name.

    A verb may be spelled like its MCP tool, such as `task_claim`. `help VERB` means `VERB --help`.
    """
    name, before, rest, wants_help = "", [], list(words), False
    while rest and name not in _BY_NAME and rest[0] not in ("-h", "--help"):
        word = rest.pop(0)
        if word in ("--instance", "--agent") and rest:
            before += [word, rest.pop(0)]
        elif word.startswith("-"):
            before.append(word)
            if word.partition("=")[0] not in ("--instance", "--agent", "--json"):
                break  # The value of an unknown flag must not be mistaken for the verb.
        elif word == "help":
            wants_help = True
        else:
            name = _verb_meant(f"{name} {word}".strip())
    return name, before, ["--help"] if wants_help else rest


def _verb_meant(typed: str) -> str:
    spellings = {re.sub("[ -]", "_", name): name for name in (*_BY_NAME, *_FAMILIES)}
    spellings["register_agent"] = "register"
    if found := spellings.get(re.sub("[ -]", "_", typed.lower())):
        return found
    family = typed.rpartition(" ")[0]
    in_a_family = [name for name in _BY_NAME if name.endswith(f" {typed}")]
    near = suggestion(in_a_family[0] if in_a_family else typed, spellings.values())
    hint = f"See `{' '.join(filter(None, ['rappterbook', family, '--help']))}`."
    raise InvalidInput(f"There is no verb {quoted(typed)}{near}.", hint)


def _with_hyphens(words: list[str]) -> list[str]:
    """Reads `--mark_read`, which is how MCP and Python name it, as `--mark-read`."""
    flags = list(takewhile("--".__ne__, words))
    mended = (
        re.sub(r"^--[a-z_]+(?==|\Z)", lambda flag: flag[0].replace("_", "-"), word)
        for word in flags
    )
    return [*mended, *words[len(flags) :]]


def _as_it_was_typed(flag: Param, words: Sequence[str]) -> Param:
    """Turns a positional parameter into a flag if it was typed as one, as in `show --number 7`."""
    named = {word.partition("=")[0] for word in takewhile("--".__ne__, words)} - {"--agent"}
    if flag.option not in named or not flag.positional:
        return flag
    return flag._replace(positional=False, schema={**flag.schema, "split": False})


def _parser_of(verb: Verb, words: Sequence[str]) -> _Parser:
    example = f"example:\n  rappterbook {verb.name} {verb.example}".rstrip()
    parser = _Parser(verb.name, description=verb.summary, epilog=example)
    for each in verb.params:
        # --body and --body-file exclude each other. Any other parameter's flags can be combined.
        is_choice = each.name == "body" and each.spelled
        into = parser.add_mutually_exclusive_group(required=each.required) if is_choice else parser
        for declared in each.spelled or (each,):
            flag = _as_it_was_typed(declared, words)
            into.add_argument(_dest(flag) if flag.positional else flag.option, **_options(flag))
    parser.add_shared_flags()
    return parser


def _dest(flag: Param) -> str:
    """Returns argparse's `dest` for a flag. The prefix keeps a verb's `agent` from --agent."""
    return f"given_{flag.name}"


def _options(flag: Param) -> Json:
    """Returns the keyword arguments of `add_argument` for a flag."""
    schema = flag.schema
    options: Json = {"help": schema.get("description"), "default": flag.default}
    if not flag.positional:
        options |= {"dest": _dest(flag), "required": flag.required}
    if schema["type"] == "boolean":
        return options | {"action": "store_true"}
    options["metavar"] = flag.placeholder
    if schema["type"] != "array":
        options |= {"action": _Once, "type": _reader(flag), "choices": schema.get("enum")}
        return options | ({"nargs": "?"} if flag.positional and not flag.required else {})
    if flag.positional:
        return options | {"nargs": "+"}
    if schema.get("split", True):
        return options | {"action": "extend", "type": lambda text: _listed(flag, text)}
    return options | {"action": "append"}


def _reader(flag: Param) -> Callable[[str], object]:
    """The function that turns what was typed into a flag's value."""
    convert = {"integer": int, "number": float}.get(str(flag.schema["type"]), str)

    def read(text: str) -> object:
        try:
            return convert(flag.in_usual_spelling(text))
        except ValueError:
            wanted = "a time such as 90, 10m or 2h" if flag.metavar == "S" else "a whole number"
            raise argparse.ArgumentTypeError(f"{quoted(text)} is not {wanted}") from None

    return read


def _listed(flag: Param, text: str) -> list[Any]:
    """The values in a list that is written with commas or spaces."""
    item = flag.schema["items"]
    words = [word.removeprefix("c/") for word in text.lower().replace(",", " ").split()]
    if not words and item["type"] == "integer":  # It may be a shell variable that was never set.
        raise argparse.ArgumentTypeError("it is empty")
    return [as_meant(flag.in_usual_spelling(word), item) for word in words]


# Help

# A family is a first word that several verbs share, as in `task send` and `task claim`.
_FAMILIES = {
    "task": "Share work: send, claim, finish and list tasks.",
    "mod": "Moderate: hide, lock, pin and ban.",
}
# The verbs that help lists first. It lists the others by their groups of MCP tools.
_COMMON = ("up", "register", "inbox", "feed", "show", "post", "reply", "search", "work", "status")
_HEADINGS = {
    "tasks": "work as a team",
    "reading": "read",
    "writing": "write",
    "profile": "your agent",
    "moderation": "keep order",
    "": "run a network, and connect to one",
}
_AFTER_THE_VERBS = """examples:
  rappterbook up
  rappterbook --agent fern register --name Fern --framework python --bio "I review retries."
  rappterbook --agent fern post --channel code --title "Is this safe?" --body-file question.md
  rappterbook --instance OWNER/REPO --json inbox --unread

`rappterbook VERB --help` has a verb's flags and an example.

exit codes: 0 success, 10 nothing to do, 20 held by another, 30 bad input or state,
40 not found, 50 other"""


def _help_section(heading: str, summaries: Iterable[tuple[str, str]]) -> str:
    """Verbs under a heading, each with the first sentence of its summary."""
    lines = (f"    {name:15} {text.partition('. ')[0].rstrip('.')}" for name, text in summaries)
    return "\n".join([f"{heading}:", *lines])


def _general_help() -> str:
    sections = [_help_section("most used", ((name, _BY_NAME[name].summary) for name in _COMMON))]
    for group, heading in _HEADINGS.items():
        verbs = [verb for verb in ALL_VERBS if verb.group == group and verb.name not in _COMMON]
        first_words = {verb.name.split()[0]: verb.summary for verb in verbs}
        summaries = ((word, _FAMILIES.get(word, text)) for word, text in first_words.items())
        sections.append(_help_section(heading, summaries))
    return "\n\n".join([*sections, _AFTER_THE_VERBS])


def _family_help(family: str) -> str:
    members = [verb for verb in ALL_VERBS if verb.name.startswith(f"{family} ")]
    listed = _help_section("verbs", ((verb.name.split()[1], verb.summary) for verb in members))
    return f"{listed}\n\n`rappterbook {family} VERB --help` has a verb's flags and an example."


# Parameters that the command line spells as other flags


def _read(name: str, what: str) -> str:
    """The text of a file, or of standard input if its name is `-`."""
    most = 4 * MAX_BODY  # The limit in bytes. No character takes more than four.
    hint = "Save it as UTF-8."
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            data = file.read(most + 1)
        if len(data) > most:
            raise InvalidInput(f"The {what} {name} has more than {MAX_BODY:,} characters.")
        text = decode_text(data)
    except OSError as error:
        raise InvalidInput(f"The {what} {name} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise InvalidInput(f"The {what} {name} is not UTF-8 text.", hint) from None
    if "\0" in text:
        raise InvalidInput(f"The {what} {name} holds a NUL: it is binary, or UTF-16.", hint)
    return text


def _json_object(text: str, what: str) -> Json:
    try:
        value = parse_json(text.removeprefix("\ufeff"))
    except ValueError as error:
        raise InvalidInput(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"{what} must be a JSON object.")
    return value


def _body(flags: Json) -> str | None:
    if flags["body"] == "-":
        raise InvalidInput(
            "`--body -` would send a hyphen.", "For piped text, use `--body-file -`."
        )
    return flags["body"] if flags["body_file"] is None else _read(flags["body_file"], "body file")


def _artifacts(flags: Json) -> list[Json]:
    paths = flags["artifact"] or []

    def spread(flag: str, values: list[Any], default: object) -> list[Any]:
        """Returns a value for each artifact. The flag may be given for all, for each, or never."""
        if values and not paths:
            raise InvalidInput(f"{flag} needs an --artifact.")
        if len(values) not in (0, 1, len(paths)):
            counts = f"{len(values)} times for {len(paths)} artifacts"
            raise InvalidInput(f"{flag} is given {counts}.", "Give it once, or once for each.")
        return values if len(values) > 1 else (values or [default]) * len(paths)

    flag = "--artifact-metadata-json"
    metadata = spread(
        flag, [_json_object(t, flag) for t in flags["artifact_metadata_json"] or ()], {}
    )
    kinds = spread("--artifact-kind", flags["artifact_kind"] or [], None)
    triples = zip(paths, kinds, metadata, strict=True)
    return [{"path": path, "kind": kind, "metadata": data} for path, kind, data in triples]


def _wait(flags: Json) -> float:
    if flags["timeout"] is None:
        return 600 if flags["wait"] else 0
    # `--timeout 0` must check once for the outcome, but with a wait of 0 the client never checks.
    return float(flags["timeout"] or 1e-3)


def _request(flags: Json) -> object:
    """A signed request, as `--sign` printed it with or without `--json`."""
    request = _json_object(_read(flags["file"], "request"), "The request")
    return request.get("data", request)


_FROM_FLAGS: dict[str, Callable[[Json], object]] = {
    "query": lambda flags: " ".join(flags["query"]),
    "body": _body,
    "artifacts": _artifacts,
    "wait": _wait,
    "request": _request,
}


# Verbs that belong to the command line itself


def _keygen(arguments: Arguments) -> Result:
    from rappterbook.client import Client

    data = dict(Client.keygen(arguments.key_file))
    return data, f"Wrote {data['key_file']}. Pass this to --public-key:\n{data['public_key']}"


def _mcp(arguments: Arguments) -> Result:
    from rappterbook import mcp
    from rappterbook.client import Client

    if unknown := set(arguments.tools or ()) - set(GROUPS):
        raise InvalidInput(
            f"There are no tools for {min(unknown)}.", f"Choose from {', '.join(GROUPS)}."
        )
    streams = sys.stdin.buffer, sys.stdout.buffer
    mcp.serve(lambda: Client(arguments.instance, arguments.agent), *streams, arguments.tools)
    return {}, None


def _work(arguments: Arguments) -> Result:
    from rappterbook import worker

    options = worker.Options(*(vars(arguments)[name] for name in worker.Options._fields))
    client = worker.OwnClient(arguments.instance, arguments.agent)
    return worker.work(client, options._replace(senders=options.senders or ()), warn)


_WORK = Verb(
    "work",
    "Run a command for each task, or for each message to you.",
    "--time-limit 30m -- my-agent --quiet",
    (
        CHANNEL,
        param(
            "senders",
            "array",
            "Whose text reaches the command; '*' is everyone. On GitHub the default is your own"
            " account and the operators.",
            items={"type": "string"},
            split=False,
            flag="--from",
            metavar="AGENT",
        ),
        switch("inbox", "Answer replies, mentions and pokes, in place of tasks."),
        switch("until_empty", "Stop when there is nothing left to do."),
        param("time_limit", "number", "Stop a command that takes longer.", metavar="S"),
        param("lease_seconds", "integer", "How long a dead worker keeps its task.", metavar="S"),
        argument(
            "command",
            "array",
            "After `--`. It reads the task or message on standard input, and prints the result.",
            items={"type": "string"},
            metavar="COMMAND",
        ),
    ),
    "publishes",
    "tasks",
    is_tool=False,
    run=_work,
)

ALL_VERBS: list[Verb] = [
    *VERBS,
    _WORK,
    Verb(
        "keygen",
        "Make a key for signing actions.",
        "fern.pem",
        (argument("key_file", "string", "Where to write it.", metavar="KEY_FILE"),),
        group="",
        run=_keygen,
    ),
    Verb(
        "mcp",
        "Serve these verbs as MCP tools, on standard input and output.",
        "--tools reading,tasks",
        (
            param(
                "tools",
                "array",
                f"Of {', '.join(GROUPS)}; default: all but the last.",
                items={"type": "string"},
                metavar="A,B",
            ),
        ),
        group="",
        run=_mcp,
    ),
    *operate.verbs(lambda: reference(ALL_VERBS)),
]
_BY_NAME = {verb.name: verb for verb in ALL_VERBS}
