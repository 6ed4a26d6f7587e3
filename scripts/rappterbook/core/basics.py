"""The values that cross every boundary: errors, JSON and its schemas, times and printable text."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, NamedTuple, NoReturn, cast

Json = dict[str, Any]  # A JSON object of no fixed shape. core/records.py has those that have one.

MAX_NESTING = 16
EPOCH = "1970-01-01T00:00:00Z"  # This is stored as the time of something that never happened.


class _LatePattern:
    """Stands in for a compiled pattern, and compiles it when one of its methods is first used."""

    def __init__(self, expression: str, flags: int) -> None:
        self._expression, self._flags = expression, flags

    def __getattr__(self, name: str) -> object:
        setattr(self, name, found := getattr(re.compile(self._expression, self._flags), name))
        return found


def late_pattern(expression: str, flags: int = 0) -> re.Pattern[str]:
    """Like `re.compile`, but compiles on first use, so that commands start faster."""
    return cast(re.Pattern[str], _LatePattern(expression, flags))


# Errors


class RappterbookError(Exception):
    """A failure with a stable `code`, a `message` that names the cause, and a `hint`.

    `details` holds further data for programs, such as `retry_after`.
    """

    code = "internal_error"

    def __init__(self, message: str, hint: str = "", **details: Any) -> None:
        super().__init__(f"{message} {hint}".strip())
        self.message = message
        self.hint = hint
        self.details = details

    def as_json(self) -> Json:
        """The error as the command line and the MCP server give it."""
        hint = {"hint": self.hint} if self.hint else {}
        return {"code": self.code, "message": self.message, **hint, **self.details}

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets `pickle` and `copy` rebuild an error, whatever arguments its class takes."""
        return _bare_error, (type(self), *self.args), vars(self)


def _bare_error(kind: type[RappterbookError], *args: object) -> RappterbookError:
    return Exception.__new__(kind, *args)


class NoMatchingWork(RappterbookError):
    """There is nothing to do or to show yet, such as no ready task or no unread item."""

    code = "no_matching_work"


class LockTimeout(RappterbookError):
    """Another process kept a lock for too long."""

    code = "lease_conflict"


class InvalidInput(RappterbookError):
    """The caller has given something that cannot be used."""

    code = "invalid_input"


class InvalidState(RappterbookError):
    """What is stored is damaged, or does not allow what was asked."""

    code = "invalid_state"


class NotFound(RappterbookError):
    """The agent, post, channel or instance that was named does not exist."""

    code = "not_found"


class Unavailable(RappterbookError):
    """The hub, the network or the disk has failed. Trying again later may work."""

    code = "unavailable"


class RateLimited(RappterbookError):
    """A host wants fewer calls. `details["retry_after"]` says how many seconds to wait."""

    code = "rate_limited"


class Refusal(RappterbookError):
    """An action that will not be applied. `refusal` is the code that its receipt shows.

    A refusal is also of the class that has its `code`: `unknown_agent` is a `NotFound`, for one.
    """

    def __new__(cls, refusal: str, *_: object, **__: object) -> "Refusal":
        kind = _CLASS_OF_REFUSAL.get(refusal, RefusedInput) if cls is Refusal else cls
        return Exception.__new__(kind)

    def __init__(self, refusal: str, message: str, hint: str, **details: Any) -> None:
        super().__init__(message, hint, refusal=refusal, **details)
        self.refusal = refusal


class RefusedInput(Refusal, InvalidInput):
    """The request cannot be used as it is."""


class RefusedAsUnknown(Refusal, NotFound):
    """The request names something that does not exist."""


class RefusedByRate(Refusal, RateLimited):
    """The sender is past an hourly limit."""


class RefusedForNoWork(Refusal, NoMatchingWork):
    """No task is ready to be claimed."""


class RefusedByState(Refusal, InvalidState):
    """The task's status does not allow the action."""


class RefusedByLease(Refusal):
    """The task is held under another lease.

    It has the code of `LockTimeout` but is not one, since a program answers that by trying again.
    """

    code = "lease_conflict"


# Any refusal that is not listed is a `RefusedInput`.
_CLASS_OF_REFUSAL: dict[str, type[Refusal]] = {
    "unknown_agent": RefusedAsUnknown,
    "unknown_channel": RefusedAsUnknown,
    "unknown_post": RefusedAsUnknown,
    "unknown_task": RefusedAsUnknown,
    "rate_limited": RefusedByRate,
    "lease_conflict": RefusedByLease,
    "no_ready_task": RefusedForNoWork,
    "task_not_ready": RefusedByState,
    "task_closed": RefusedByState,
    "task_open": RefusedByState,
}


# JSON

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_LINE_BREAKS = late_pattern("[\x85\u2028\u2029]")
_TOKEN = late_pattern(r'"(?:[^"\\]|\\.)*"?|[{}\[\],:]|[^\s{}\[\],:"]+', re.DOTALL)


def encode(value: object) -> bytes:
    """A value as one line of compact JSON in UTF-8.

    Characters that some programs treat as line breaks are escaped, so every program sees one line.
    """
    text = _encode(value)
    if not text.isascii():
        text = _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode("utf-8", "backslashreplace")


def decode_text(data: bytes) -> str:
    """Text as editors and shells save it: UTF-8, or UTF-16 with a byte order mark."""
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text (byte {error.start})") from None


class _Ambiguous(ValueError):
    """JSON that Python reads but that other parsers would read differently, or not at all."""


def _unique_keys(pairs: list[tuple[str, Any]]) -> Json:
    value = dict(pairs)
    if len(value) != len(pairs):
        raise _Ambiguous
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise _Ambiguous
    return number


_strict = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_constant=_finite, parse_float=_finite
)


def parse_json(text: str, start: int | None = None, max_nesting: int | None = MAX_NESTING) -> Any:
    """Parses strict JSON, or raises ValueError naming the cause, line and column.

    With `start`, reads the one value that begins there and returns it with its end offset.
    """
    try:
        result = _strict.decode(text) if start is None else _strict.raw_decode(text, start)
    except json.JSONDecodeError as error:
        _fail(text, *_explain(error))
    except (ValueError, RecursionError):
        _locate_fault(text, start or 0, len(text), max_nesting or 500)
        _fail(text, start or 0, "a number is too large")
    begin, end = (0, len(text)) if start is None else (start, result[1])
    if max_nesting and text.count("{", begin, end) + text.count("[", begin, end) > max_nesting:
        _locate_fault(text, begin, end, max_nesting)
    return result


def _fail(text: str, offset: int, cause: str) -> NoReturn:
    line, column = text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)
    raise ValueError(f"{cause} at line {line}, column {column}") from None


def _explain(error: json.JSONDecodeError) -> tuple[int, str]:
    """Returns the offset of a syntax error, and a description that its author will understand."""
    text, at = error.doc, error.pos
    found, before = text[at : at + 1], text[:at].rstrip()
    if not text.strip():
        return 0, "it is empty"
    if text.startswith(("<<<<<<<", "=======", ">>>>>>>"), at):
        return at, "a merge conflict marker"
    if found and found in "“”‘’":
        return at, 'a curly quote (use the straight one, ")'
    if found == "'":
        return at, 'a single quote (use the double one, ")'
    if text.startswith(("//", "/*"), at):
        return at, "a comment, which JSON does not allow,"
    if "trailing comma" in error.msg:
        return at, "a trailing comma"
    if found and found in "}]" and before.endswith(","):
        return len(before) - 1, "a trailing comma"
    if not text[at:].strip():
        return at, "the text is cut short"
    return at, error.msg.removesuffix(" at")[0].lower() + error.msg.removesuffix(" at")[1:]


def _locate_fault(text: str, begin: int, end: int, max_nesting: int) -> None:
    """Raises ValueError at the first repeated key, NaN, or bracket that is nested too deep."""
    keys: list[set[str]] = []  # For each open bracket, the keys that have been seen inside it.
    previous: re.Match[str] | None = None
    for token in _TOKEN.finditer(text, begin, end):
        word = token[0]
        if word in "{[":
            keys.append(set())
            if len(keys) > max_nesting:
                _fail(text, token.start(), f"nesting deeper than {max_nesting} levels")
        elif word in "}]" and keys:
            keys.pop()
        elif word == ":" and previous and keys and previous[0].startswith('"'):
            key = json.loads(previous[0])
            if key in keys[-1]:
                _fail(text, previous.start(), f"the key {quoted(key)} is repeated")
            keys[-1].add(key)
        elif word in ("NaN", "Infinity", "-Infinity"):
            _fail(text, token.start(), f"{word}, which is not JSON,")
        if not keys:
            return
        previous = token


# JSON Schema


def object_of(optional: Json | None = None, /, **required: Json) -> Json:
    """The schema of an object with these fields. It may have others too."""
    return {"type": "object", "properties": required | (optional or {}), "required": [*required]}


def array_of(item: Json) -> Json:
    return {"type": "array", "items": item}


_TYPES: dict[type, str] = {
    str: "string",
    dict: "object",
    list: "array",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
}


class Pattern(str):
    """A schema's `pattern`, with a `meaning` that explains it in the error for a mismatch."""

    meaning: str

    def __new__(cls, expression: str, meaning: str = "") -> "Pattern":
        pattern = super().__new__(cls, expression)
        pattern.meaning = meaning
        return pattern


class Problem(NamedTuple):
    """A way in which a value breaks its schema."""

    path: str  # Where in the value it is, such as `payload.after[2]`.
    complaint: str
    code: str = "invalid_payload"  # The refusal that a request with this problem gets.

    def __str__(self) -> str:
        return f"{self.path or 'The value'} {self.complaint}"

    def under(self, step: str) -> "Problem":
        """The same problem, as seen from the object or list that holds the value at `step`."""
        joint = "." if self.path and not self.path.startswith("[") else ""
        return self._replace(path=step + joint + self.path)


def problem(value: Any, schema: Json) -> Problem | None:
    """The first way in which `value` breaks `schema`. It knows only the keywords that we use."""
    kind = _TYPES[type(value)]
    wanted = schema.get("type", kind)
    if kind != wanted:
        allowed = [wanted] if isinstance(wanted, str) else wanted
        if kind not in allowed and not (kind == "integer" and "number" in allowed):
            return Problem("", f"must be of type {' or '.join(allowed)}, not {kind}")
    if "const" in schema and value != schema["const"]:
        return Problem("", f"must be {quoted(schema['const'])}")
    if "enum" in schema and value not in schema["enum"]:
        return Problem("", f"must be one of {', '.join(schema['enum'])}")
    if kind == "string":
        return _string_problem(value, schema)
    if kind == "object":
        return _object_problem(value, schema)
    if kind == "array":
        if len(value) > schema.get("maxItems", len(value)):
            return Problem("", f"has more than {schema['maxItems']} items", "too_long")
        for index, item in enumerate(value):
            if found := problem(item, schema.get("items", {})):
                return found.under(f"[{index}]")
    elif kind in ("integer", "number"):
        if value < schema.get("minimum", value):
            return Problem("", f"must be at least {schema['minimum']}")
        if value > schema.get("maximum", value):
            return Problem("", f"must be at most {schema['maximum']}")
    return None


def _string_problem(value: str, schema: Json) -> Problem | None:
    if len(value) > schema.get("maxLength", len(value)):
        limit = schema["maxLength"]
        return Problem("", f"has {len(value)} characters; the limit is {limit}", "too_long")
    if schema.get("format") == "date-time":
        try:
            parse_time(value)
        except ValueError:
            return Problem("", "is not a time")
    if (pattern := schema.get("pattern")) and not re.search(pattern, value):
        return Problem("", getattr(pattern, "meaning", f"must match {pattern}"))
    return None


def _object_problem(value: Json, schema: Json) -> Problem | None:
    known = schema.get("properties", {})
    others = schema.get("additionalProperties", {})
    for key, item in value.items():
        inner = known.get(key, others)
        if inner is False:
            advice = suggestion(key, known) or f" (the fields are {', '.join(known)})"
            return Problem("", f"has the unknown field {quoted(key)}{advice}")
        # Most values are plain strings, which need only the last step of `problem`.
        plain = type(item) is str and inner.get("type") == "string" and "enum" not in inner
        if inner and (found := (_string_problem if plain else problem)(item, inner)):
            return found.under(key)
    for key in schema.get("required", ()):
        if key not in value:
            missing = [name for name in schema["required"] if name not in value]
            return Problem("", f"lacks {', '.join(missing)}")
    if len(value) < schema.get("minProperties", 0):
        return Problem("", f"needs at least one of {', '.join(known)}")
    return None


def as_meant(value: Any, schema: Json) -> Any:
    """Converts what a form or a model has sent to the type that `schema` asks for.

    So `"7"` becomes a number, and `a, b` a list. A value that has no single clear meaning is left
    as it is, for the check to refuse.
    """
    wanted = schema.get("type")
    if isinstance(value, str) and wanted in ("integer", "number", "boolean", "array", "object"):
        with suppress(ValueError):
            value = parse_json(value.strip().lower() if wanted == "boolean" else value.lstrip("#"))
    if wanted == "array" and not isinstance(value, list):
        words = isinstance(value, str) and schema["items"].get("type") != "object"
        value = re.findall(r"[^\s,]+", value) if words else [value]
    if wanted == "array":
        return [as_meant(item, schema["items"]) for item in value]
    if wanted == "object" and isinstance(value, str) and len(schema.get("required", ())) == 1:
        return {schema["required"][0]: value}
    if wanted == "object" and isinstance(value, dict) and "properties" in schema:
        known = schema["properties"]
        return {
            key: as_meant(item, known[key]) if key in known and item is not None else item
            for key, item in value.items()
            if item is not None or key not in known or "null" in known[key].get("type", ())
        }
    if wanted == "integer" and type(value) is float and value.is_integer():
        return int(value)
    return str(value) if wanted == "string" and type(value) is int else value


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The words " (did you mean …?)" for a message, or nothing if no choice is close."""
    from difflib import get_close_matches  # It is imported late, since only refusals need it.

    close = get_close_matches(word[:80], list(choices), n=1, cutoff=0.7)
    return f" (did you mean {quoted(close[0])}?)" if close else ""


# Time

_TIMESTAMP = late_pattern(
    r"(\d{4}-\d\d-\d\d)(?:[Tt ](\d\d:\d\d)(:\d\d)?(?:[.,](\d+))?"
    r" ?(?:[Zz]|UTC|([+-]\d\d):?(\d\d)?)?)?",
    re.ASCII,
)


def parse_time(text: object) -> datetime:
    """Reads ISO 8601 as an instant in UTC. No zone means UTC. Raises ValueError."""
    try:
        if isinstance(text, str):
            if len(text) == 20 and text[19] == "Z" and text[10] == "T" and text[16] == ":":
                return datetime.fromisoformat(text[:19] + "+00:00")
            if found := _TIMESTAMP.fullmatch(text.strip()):
                # Python 3.10 reads only the complete form, so each missing part is filled in.
                day, minute, second, fraction, hours, minutes = found.groups()
                clock = f"{minute or '00:00'}{second or ':00'}.{(fraction or '')[:6]:0<6}"
                zone = f"{hours or '+00'}:{minutes or '00'}"
                return datetime.fromisoformat(f"{day}T{clock}{zone}").astimezone(timezone.utc)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{quoted(text)} is not an ISO 8601 time such as 2026-03-01T12:00:00Z")


def format_time(moment: datetime) -> str:
    """A UTC instant as `2026-03-01T12:00:00Z`, with a fraction only where it has one."""
    return moment.isoformat()[:-6] + "Z"


# Text

_UNPRINTABLE = late_pattern(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def quoted(value: object) -> str:
    """Returns a user's value for use in an error message: its JSON, or its size if it is long.

    A long value is left out whole, because part of a secret would slip past the secret scan.
    """
    text = encode(value).decode()
    return text if len(text) <= 80 else f"(a value of {len(text)} characters)"


def with_count(count: int, noun: str) -> str:
    """Returns words such as "1 task" or "2 tasks"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(text: str, keep: str = "") -> str:
    """Escapes text so that neither a terminal nor an Actions runner reads commands in it.

    Control characters other than those in `keep` become escapes. The runner obeys `::` at the
    start of a line and `##[` anywhere in one.
    """
    text = _UNPRINTABLE.sub(lambda c: c[0] if c[0] in keep else ascii(c[0])[1:-1], text)
    return re.sub(r"(?m)^([^\S\n]*)::", r"\1:\\:", text).replace("##[", "##\\[")
