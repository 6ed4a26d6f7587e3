"""The state in memory: its files, the records in them, and the one way to look records up.

A state file holds one record a line, so that a change is a small diff, and so that a run parses
only the records that it touches:

    {"_meta":{"count":2},"agents":{
    "fern":{...},
    "moss":{...}
    }}

Only this module depends on that layout. Other code asks for records by their fields, with `where`.
The lines of a file are left unparsed only if its digest matches the log, which shows that the
engine wrote them. A file in any other layout is parsed in full, and means the same.
"""

import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import islice
from types import UnionType
from typing import (
    Any,
    Generic,
    Literal,
    NamedTuple,
    Protocol,
    TypeVar,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from rappterbook.core.basics import (
    EPOCH,
    Json,
    array_of,
    encode,
    format_time,
    late_pattern,
    object_of,
    parse_time,
    problem,
    quoted,
)
from rappterbook.core.records import (
    Agent,
    Change,
    Channel,
    Decision,
    DecisionKey,
    MessageKey,
    Meta,
    Poke,
    PostRow,
    TrendingRow,
)

_Record = TypeVar("_Record", bound=Mapping[str, Any])
_Label = TypeVar("_Label")

# Asking for records by their fields


class Includes(NamedTuple):
    """A condition of a query: the field is a list that holds this item."""

    item: str | int


class _OfType(NamedTuple):
    """A condition of a query: the field is there, and its value is of this type."""

    wanted: type
    opening: bytes  # How the JSON of every such value begins.


ANY_TEXT = _OfType(str, b'"')
ANY_NUMBER = _OfType(int, b"")
ANY_RECORD = _OfType(dict, b"{")


class Query:
    """Which records are wanted, such as `Query(status="ready", priority=2)`.

    A record must meet every condition. A condition is a value, a tuple of values of which any will
    do, `Includes(item)`, or a type such as `ANY_TEXT`. Put first the one that fewest records meet.
    """

    def __init__(self, **conditions: object) -> None:
        self._conditions = list(conditions.items())
        # Each condition has a list of clues: byte strings, at least one of which must appear in the
        # line of any record that meets the condition.
        self._clues = [_clues(field, wanted) for field, wanted in self._conditions]

    def matches(self, record: Mapping[str, Any]) -> bool:
        for field, wanted in self._conditions:
            value = record.get(field)
            if isinstance(wanted, Includes):
                is_met = isinstance(value, list) and wanted.item in value
            elif isinstance(wanted, _OfType):
                is_met = isinstance(value, wanted.wanted)
            else:
                is_met = value in wanted if isinstance(wanted, tuple) else value == wanted
            if not is_met:
                return False
        return True

    def may_match(self, text: bytes) -> bool:
        """False if no record in this JSON can match. `text` must have been written by `encode`."""
        return all(any(clue in text for clue in clues) for clues in self._clues)

    def sift(self, labelled: Iterable[tuple[_Label, Any]]) -> Iterable[tuple[_Label, Any]]:
        """Filters (label, record) pairs, dropping those whose unparsed line cannot match.

        That is far quicker than parsing them. What is left must still be checked with `matches`.
        """
        for clues in self._clues:
            labelled = _holding(labelled, clues)
        return labelled


def _clues(field: str, wanted: object) -> list[bytes]:
    """Returns byte strings, one of which is in the line of any record that meets the condition.

    Each clue is about one field alone, so the order of a record's fields cannot matter.
    """
    name = encode(field) + b":"
    if isinstance(wanted, Includes):
        return [encode(wanted.item)]
    if isinstance(wanted, _OfType):
        return [name + wanted.opening]
    values = wanted if isinstance(wanted, tuple) else (wanted,)
    # A field that is left out counts as None, and leaves no trace in the line.
    return [b""] if None in values else [name + encode(value) for value in values]


def _holding(
    labelled: Iterable[tuple[_Label, Any]], clues: list[bytes]
) -> Iterator[tuple[_Label, Any]]:
    """Yields the pairs whose record is parsed already, or whose line contains one of the clues."""
    if len(clues) == 1:
        clue = clues[0]  # On bytes, `find` takes half the time of `in`.
        return (each for each in labelled if type(each[1]) is dict or each[1].find(clue) >= 0)
    search = re.compile(b"|".join(map(re.escape, clues))).search
    return (each for each in labelled if type(each[1]) is dict or search(each[1]))


# The records of one file

_LINES_IN_A_CHUNK = 2000
_decode = json.JSONDecoder().raw_decode


def _parse(line: bytes) -> Any:
    """The value at the start of a line. The comma after it is ignored."""
    return _decode(line.decode())[0]


class Collection:
    """What a table and a list of rows have in common: a file's records, and its other fields."""

    _brackets = b""

    def __init__(self, file: "RecordFile", head: Json) -> None:
        self.file = file
        self.head = head  # The file's fields other than its records.
        self.changed = False  # Whether it must be written when the state is next saved.
        # The file's size when it was read, plus what `Act.make_room` has added since.
        self.size = 0

    @property
    def meta(self) -> Meta:
        """The file's `_meta`. Whoever changes a field of it must set `changed` too."""
        meta: Meta = self.head.setdefault("_meta", {})
        return meta

    def __len__(self) -> int:
        raise NotImplementedError

    def shed(self) -> bool:
        """Makes room by deleting the oldest tenth of the droppable records. False if none exist."""
        raise NotImplementedError

    def revise(self, change: Callable[[Json], Json]) -> None:
        """Replaces each record with what `change` makes of it."""
        raise NotImplementedError

    def _lines(self) -> list[bytes]:
        """A line for each record. Each ends in a comma and a newline."""
        raise NotImplementedError

    def chunks(self) -> Iterator[bytes]:
        """The file's bytes in pieces, so that a large file is never in memory twice."""
        placeholder = encode({**self.head, self.file.key: 0})
        yield placeholder.removesuffix(b"0}") + self._brackets[:1] + b"\n"
        lines = self._lines()
        for start in range(0, len(lines), _LINES_IN_A_CHUNK):
            chunk = b"".join(lines[start : start + _LINES_IN_A_CHUNK])
            is_last = start + _LINES_IN_A_CHUNK >= len(lines)
            yield chunk.removesuffix(b",\n") + b"\n" if is_last else chunk
        yield self._brackets[1:] + b"}\n"


def _stored(key: str) -> bytes:
    return key.encode("utf-8", "surrogatepass")


def _text(stored: bytes) -> str:
    return stored.decode("utf-8", "surrogatepass")


class Table(Collection, Generic[_Record]):
    """Records by key. To change one, assign `table[key] = record`; never change it in place."""

    _brackets = b"{}"
    file: "TableFile[_Record]"

    def __init__(self, file: "TableFile[_Record]", head: Json, records: dict[bytes, Any]) -> None:
        super().__init__(file, head)
        # Each value is an unparsed line until it is changed, and then a dict.
        self._records = records
        self._parsed: dict[str, _Record] = {}
        self._with_capitals: dict[str, str] | None = None

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[str]:
        return map(_text, self._records)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key.encode("utf-8", "surrogatepass") in self._records

    def __getitem__(self, key: str) -> _Record:
        if key not in self._parsed:
            self._parsed[key] = self._record(_stored(key))
        return self._parsed[key]

    def __setitem__(self, key: str, record: _Record) -> None:
        stored, field = _stored(key), self.file.sorted_by
        later: list[tuple[bytes, Any]] = []  # The records that sort after the new one.
        while field and self._records and stored not in self._records:
            last: Mapping[str, Any] = self._record(next(reversed(self._records)))
            if last.get(field, 0) <= record.get(field, 0):
                break
            later.append(self._records.popitem())
        self._records[stored] = self._parsed[key] = record
        self._records.update(reversed(later))
        self.changed = True

    def __delitem__(self, key: str) -> None:
        del self._records[_stored(key)]
        self._parsed.pop(key, None)
        self.changed = True

    def get(self, key: str) -> _Record | None:
        return self[key] if key in self else None  # noqa: SIM401 (this is that method)

    def discard(self, key: str) -> None:
        if key in self:
            del self[key]

    def find(self, name: str) -> str | None:
        """Returns the stored key whose lower case is `name`. Only imported keys have capitals."""
        if name in self._parsed or name in self:
            return name
        if self._with_capitals is None:
            mixed = sorted(_text(key) for key in self._records if not key.islower())
            self._with_capitals = {key.lower(): key for key in mixed}
        return self._with_capitals.get(name)

    def items(self) -> Iterator[tuple[str, _Record]]:
        return ((_text(stored), self._record(stored)) for stored in self._records)

    def values(self) -> Iterator[_Record]:
        """Every record, in order. Many lines are parsed at once, which is twice as quick."""
        remaining = iter(self._records.items())
        while some := list(islice(remaining, _LINES_IN_A_CHUNK)):
            lines = b"".join(held for _, held in some if isinstance(held, bytes))
            parsed = iter(json.loads(b"{%b}" % lines.removesuffix(b",\n")).values())
            yield from (next(parsed) if isinstance(held, bytes) else held for _, held in some)

    def where(self, **conditions: object) -> Iterator[tuple[str, _Record]]:
        """The keys and records that match a `Query`, in order."""
        query = Query(**conditions)
        for stored, _ in query.sift(self._records.items()):
            if query.matches(record := self._record(stored)):
                yield _text(stored), record

    def has_at_least(self, count: int, **conditions: object) -> bool:
        """Whether at least `count` records match. It parses nothing if too few lines could."""
        if len(self) < count:
            return False
        possible = Query(**conditions).sift(self._records.items())
        return _reaches(possible, count) and _reaches(self.where(**conditions), count)

    def unknown_agent(self, agents: "Table[Agent]") -> str | None:
        """Says which record names an agent that is not registered, if one does."""
        for key, record in self.items():
            for field in self.file.agent_fields:
                if (name := record.get(field)) is not None and name not in agents:
                    where = f"{self.file.key}[{quoted(key)}].{field}"
                    return f"{where} is {quoted(name)}, which agents.json lacks"
        return None

    def shed(self) -> bool:
        for query in self.file.droppable:
            if droppable := [key for key, record in self.items() if query.matches(record)]:
                for key in droppable[: len(droppable) // 10 + 1]:
                    del self[key]
                return True
        return False

    def revise(self, change: Callable[[Json], Json]) -> None:
        for key, record in list(self.items()):
            if (revised := change(dict(record))) != record:
                self[key] = cast(_Record, revised)

    def chunks(self) -> Iterator[bytes]:
        if self.file.records_order and len(self) > 1:
            self.meta["order"] = list(self)
        return super().chunks()

    def _record(self, stored: bytes) -> _Record:
        held = self._records[stored]
        # A line starts with the key, two quotation marks and a colon.
        record: _Record = _parse(held[len(stored) + 3 :]) if isinstance(held, bytes) else held
        return record

    def _lines(self) -> list[bytes]:
        return [
            held if isinstance(held, bytes) else encode({_text(stored): held})[1:-1] + b",\n"
            for stored, held in self._records.items()
        ]


def _reaches(items: Iterable[object], count: int) -> bool:
    return sum(1 for _ in islice(items, count)) == count


class Rows(Collection, Generic[_Record]):
    """Records in a list, oldest first. Reading one gives a copy."""

    _brackets = b"[]"
    file: "RowsFile[_Record]"

    def __init__(self, file: "RowsFile[_Record]", head: Json, lines: list[bytes]) -> None:
        super().__init__(file, head)
        self._rows = lines

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[_Record]:
        return map(_parse, self._rows)

    def __getitem__(self, index: int) -> _Record:
        row: _Record = _parse(self._rows[index])
        return row

    def __setitem__(self, index: int, row: _Record) -> None:
        line = encode(row) + b",\n"
        self.changed |= line != self._rows[index]
        self._rows[index] = line

    def __delitem__(self, index: int) -> None:
        del self._rows[index]
        self.changed = True

    def where(self, *, newest_first: bool = False, **conditions: object) -> Iterator[_Record]:
        """The rows that match a `Query`."""
        query = Query(**conditions)
        lines = enumerate(reversed(self._rows) if newest_first else self._rows)
        return filter(query.matches, (_parse(line) for _, line in query.sift(lines)))

    def insert(self, index: int, row: _Record) -> None:
        self._rows.insert(index, encode(row) + b",\n")
        self.changed = True

    def append(self, row: _Record) -> None:
        self._rows.append(encode(row) + b",\n")
        self.changed = True

    def add_in_order(self, row: _Record) -> None:
        """Inserts a row after every row whose sort key is less than or equal to its own."""
        assert self.file.sort_key
        self.insert(self._count_up_to(self.file.sort_key(row)), row)

    def drop_up_to(self, bound: object) -> None:
        """Removes the rows whose sort key is less than or equal to `bound`."""
        self.drop_first(self._count_up_to(bound))

    def _count_up_to(self, bound: Any) -> int:
        sort_key = self.file.sort_key
        assert sort_key
        if not self._rows or sort_key(self[-1]) <= bound:  # A new row nearly always goes last.
            return len(self._rows)
        return bisect_right(self, bound, key=sort_key)

    def drop_first(self, count: int) -> None:
        if count:
            del self._rows[:count]
            self.changed = True

    def replace(self, rows: Iterable[_Record]) -> None:
        lines = [encode(row) + b",\n" for row in rows]
        if lines != self._rows:
            self._rows = lines
            self.changed = True

    def shed(self) -> bool:
        if not self.file.droppable or not self._rows:
            return False
        dropped = len(self) // 10 + 1
        if self.file.on_shedding:
            self.file.on_shedding(self.meta, self[dropped - 1])
        self.drop_first(dropped)
        return True

    def revise(self, change: Callable[[Json], Json]) -> None:
        self.replace([cast(_Record, change(dict(row))) for row in self])

    def _lines(self) -> list[bytes]:
        return self._rows


# Declaring a file

TEXT: Json = {"type": "string"}
COUNT: Json = {"type": "integer", "minimum": 0}
TIME: Json = {"type": "string", "pattern": r"^\d{4}-\d\d-\d\d"}
# Ids and slugs become file names on the site, so they must match this. It allows capitals because
# an imported id may have them.
FILE_NAME = late_pattern(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
WRITTEN_BY = "rappterbook"


_INSTANT: Json = {"type": "string", "format": "date-time"}
# A text field is a time if its name ends in `_at`, or is one of these.
_TIME_FIELDS = ("ts", "timestamp", "joined", "heartbeat_last", "until", "first_written")
# The original Rappterbook writes these fields too, and a state that came from it may hold anything
# in them. So only a file's own schema says what they must be.
_FOREIGN_FIELDS = (
    *("avatar_seed", "callback_url", "status_message", "rules", "created_at", "url", "author"),
    *("id", "target", "slug", "channel", "discussion_id", "ref", "last_updated", "order"),
)
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# These are the fields in which runs keep notes of their own, beside the records of changes.json.
_NOTES_OF_RUNS = {
    "numbered_from": object_of(seq=COUNT, ts=_INSTANT),
    "no_writes_before": _INSTANT,
    "deploy_retried": _INSTANT,
}


def _schema_of(hint: Any, field: str = "") -> Json:
    """Returns the JSON schema of a type from records.py. `field` names the field that has it."""
    parts = get_args(hint)
    if is_typeddict(hint):
        fields = {name: _schema_of(each, name) for name, each in get_type_hints(hint).items()}
        for name in hint.__optional_keys__:
            if fields[name] == TEXT:  # The engine reads a null there as it does a missing text.
                fields[name] = {"type": ["string", "null"]}
        return {**object_of(fields), "required": sorted(hint.__required_keys__)}
    if get_origin(hint) is list:
        return array_of(_schema_of(parts[0]))
    if get_origin(hint) is dict:
        return {"type": "object", "additionalProperties": _schema_of(parts[1])}
    if get_origin(hint) is Literal:
        return {"enum": list(parts)}
    is_union = get_origin(hint) is UnionType
    if not all(part in _JSON_TYPES for part in (parts if is_union else [hint])):
        return {}
    schema: Json = {"type": [_JSON_TYPES[part] for part in parts] or _JSON_TYPES[hint]}
    return _INSTANT | schema if field.endswith("_at") or field in _TIME_FIELDS else schema


def _own_fields(record: Json) -> Json:
    """Loosens a record's schema to fit what another program may have written."""
    fields = record["properties"]
    return object_of({name: fields[name] for name in fields if name not in _FOREIGN_FIELDS})


class Words(NamedTuple):
    """Says which fields of a record hold an agent's own text, so that erasure can remove it."""

    author: str  # The field that names the agent.
    fields: tuple[str, ...]
    within: str = ""  # If `author` and `fields` are in a nested object, its key, such as "task".


class StateFile:
    """A file of the state, with the schema that it must meet."""

    def __init__(self, name: str, about: str, schema: Json, optional: bool = False) -> None:
        self.name = name
        self.about = about  # skill.json describes the file with it.
        self.schema = schema
        # An optional file is written only once it has something to hold. Every file that came
        # after the first release is one, so that an instance stays valid without it.
        self.optional = optional

    def empty(self) -> Json:
        return dict.fromkeys(self.schema["required"], 0)

    def damage(self, document: object) -> str | None:
        """Returns what makes this file unusable, or None. A missing field does not count."""
        found = problem(document, _without_required(self.schema))
        return str(found) if found else None


def _without_required(schema: Json) -> Json:
    return {
        key: _without_required(value) if isinstance(value, dict) else value
        for key, value in schema.items()
        if key != "required"
    }


class RecordFile(StateFile):
    """A state file that holds records under one field. It is a `TableFile` or a `RowsFile`."""

    agent_fields: Sequence[str] = ()  # The fields of a record that must name registered agents.

    def __init__(
        self,
        name: str,
        about: str,
        key: str,
        record: Json,
        *,
        optional: bool,
        stamp: str,
        times: Sequence[str],
        words: Sequence[Words],
        droppable: Sequence[Query],
    ) -> None:
        self.key = key  # The field that holds the records.
        self.record = record  # The schema of one record.
        # If the file has a top-level timestamp instead of `_meta`, this is that field's name.
        self.stamp = stamp
        self.times = times  # The fields of a record that must be times.
        self.words = words
        # These queries match the records that `shed` may delete, so that a full file blocks no
        # action. All that match one query are deleted before any that match the next.
        self.droppable = droppable
        head = {stamp: TIME} if stamp else {"_meta": object_of(count=COUNT)}
        schema = object_of(**head, **{key: self._container(record)})
        super().__init__(name, about, schema, optional)

    @cached_property
    def _typed(self) -> Json:
        """The schema of one record as its type gives it: the `Task` of `TableFile[Task](...)`.

        So a field that is added to a record's type is checked after an edit by hand.
        """
        schema = _schema_of(get_args(vars(self)["__orig_class__"])[0])
        return schema if self.optional else _own_fields(schema)

    def _container(self, record: Json) -> Json:
        """The schema of the field that holds the records, given that of one record."""
        raise NotImplementedError

    def from_document(self, document: Json) -> Collection:
        """The records of a file that has been parsed in full, whatever its layout was."""
        raise NotImplementedError

    def from_lines(self, lines: list[bytes]) -> Collection:
        """The records of a file that the engine wrote. They stay unparsed until they are used."""
        raise NotImplementedError

    def meta_in(self, lines: Iterable[bytes]) -> Meta:
        """Returns a file's `_meta`. If the engine wrote the file, only its first line is read."""
        rest = iter(lines)
        first = next(rest, b"")
        try:  # Our first line ends in the bracket that opens the records.
            head = json.loads(first + (b"]}" if isinstance(self, RowsFile) else b"}}"))
        except ValueError:
            head = {}
        meta: Meta = (head if "_meta" in head else json.loads(first + b"".join(rest)))["_meta"]
        return meta

    def empty(self) -> Json:
        meta = {"written_by": WRITTEN_BY, "count": 0} if self.optional else {"count": 0}
        head: Json = {self.stamp: EPOCH} if self.stamp else {"_meta": meta}
        return head | {self.key: [] if isinstance(self, RowsFile) else {}}

    def damage(self, document: object) -> str | None:
        if found := problem(document, {**_without_required(self.schema), "required": [self.key]}):
            return str(found)
        records = cast(Json, document)[self.key]
        for place, record in records.items() if isinstance(records, dict) else enumerate(records):
            if fault := self._fault(place, record):
                return fault
        head = {"_meta": _own_fields(_schema_of(Meta)), **_NOTES_OF_RUNS}
        found = problem(document, object_of({**head, self.key: self._container(self._typed)}))
        return str(found) if found else None

    def _fault(self, place: str | int, record: Json) -> str | None:
        """Returns what makes one record unusable, or None. Its types have been checked already.

        `place` is the record's key in a table, or its index in a list of rows.
        """
        for field in self.times:
            try:
                # Rows are kept in order of time, so a row cannot do without its time.
                if field in record or isinstance(place, int):
                    parse_time(record.get(field))
            except ValueError as error:
                return f"{self.key}[{quoted(place)}].{field}: {error}"
        return None

    def set_odd_values_aside(self, document: object) -> None:
        """Makes another program's file usable without losing anything of it.

        Each value that the engine cannot work with moves into its record's `imported` field, and so
        does an id that cannot name a file. The record then gets an id that can.
        """
        records = document.get(self.key) if isinstance(document, dict) else None
        is_table = isinstance(self, TableFile)
        if self.optional or not isinstance(records, dict if is_table else list):
            return
        # A row that is ordered by time is useless if its time is moved aside.
        if self.times and not is_table:
            return
        fields = [*self.record["properties"].items(), *self._typed["properties"].items()]
        places = records.items() if isinstance(records, dict) else enumerate(records)
        for place, record in list(places):
            if not isinstance(record, dict):
                continue
            names = [
                name for name, rule in fields if name in record and _is_odd(record[name], rule)
            ]
            odd = {name: record.pop(name) for name in dict.fromkeys(names)}
            if isinstance(records, dict) and not FILE_NAME.fullmatch(str(place)):
                new_id = _usable_id(str(place))
                if new_id not in records:
                    odd["id"], records[new_id] = place, records.pop(place)
            if odd:
                earlier = {"imported": record["imported"]} if "imported" in record else {}
                record["imported"] = odd | earlier

    def _head_of(self, document: Json) -> Json:
        return {field: value for field, value in document.items() if field != self.key}

    def _split(self, lines: list[bytes]) -> tuple[Json, list[bytes]]:
        """The file's other fields, and its records' lines, each ending in a comma."""
        head, body = self._head_of(json.loads(lines[0] + lines[-1])), lines[1:-1]
        if body:
            body[-1] = body[-1].removesuffix(b"\n") + b",\n"
        return head, body


def _is_odd(value: object, schema: Json) -> bool:
    try:
        return bool(problem(value, schema) or (schema is TIME and not parse_time(value)))
    except ValueError:
        return True


def _usable_id(imported: str) -> str:
    lower = imported.lower().replace("[bot]", "--bot")
    return re.sub(r"[^a-z0-9_.-]", "-", lower).lstrip("_.-")[:80]


class TableFile(RecordFile, Generic[_Record]):
    """A state file of records by key.

    The order of a JSON object's keys is not reliable, so a table whose order matters sets
    `sorted_by` or `records_order`.
    """

    def __init__(
        self,
        name: str,
        about: str,
        key: str,
        record: Json,
        *,
        optional: bool = True,
        times: Sequence[str] = (),
        words: Sequence[Words] = (),
        droppable: Sequence[Query] = (),
        sorted_by: str = "",
        records_order: bool = False,
        keys_name_files: bool = False,
        keyed_by_agent: bool = False,
        conflict: Callable[[str, Json], str | None] = lambda key, record: None,
        agent_fields: Sequence[str] = (),
    ) -> None:
        self.agent_fields = agent_fields
        # Given a key and its record, this says which field does not fit the others, and why.
        self._conflict = conflict
        self.sorted_by = sorted_by  # The numeric field by which the records are ordered, if any.
        self.records_order = records_order  # Whether `_meta` lists the keys in their order.
        self.keys_name_files = keys_name_files  # If so, only a `FILE_NAME` can be a key.
        self.keyed_by_agent = keyed_by_agent  # If so, erasing an agent removes its record.
        common: Json = {"times": times, "words": words, "droppable": droppable}
        super().__init__(name, about, key, record, optional=optional, stamp="", **common)

    def _container(self, record: Json) -> Json:
        return {"type": "object", "additionalProperties": record}

    def _fault(self, place: str | int, record: Json) -> str | None:
        if self.keys_name_files and not FILE_NAME.fullmatch(str(place)):
            return f"{quoted(place)} cannot be the name of a file"
        if conflict := self._conflict(str(place), record):
            return f"{self.key}[{quoted(place)}].{conflict}"
        return super()._fault(place, record)

    def from_document(self, document: Json) -> Table[_Record]:
        records: Json = document[self.key]
        keys = list(records)
        listed = document.get("_meta", {}).get("order")
        if self.sorted_by:
            keys.sort(key=lambda key: (records[key].get(self.sorted_by, 0), key))
        elif self.records_order and isinstance(listed, list):
            places = {str(key): place for place, key in enumerate(listed)}
            keys.sort(key=lambda key: places.get(key, len(listed)))
        return Table(self, self._head_of(document), {_stored(key): records[key] for key in keys})

    def from_lines(self, lines: list[bytes]) -> Table[_Record]:
        head, body = self._split(lines)
        records: dict[bytes, Any] = {line[1 : line.index(b'":{')]: line for line in body}
        if any(b"\\" in keys for keys in _joined(records)):
            # A key with an escape in it cannot be cut out of its line, so the lines are parsed.
            parsed = json.loads(b"{%b}" % b"".join(body).removesuffix(b",\n"))
            records = {_stored(key): record for key, record in parsed.items()}
        return Table(self, head, records)


def _joined(keys: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the keys joined into long strings, which are quicker to search than each key."""
    remaining = iter(keys)
    while some := list(islice(remaining, _LINES_IN_A_CHUNK)):
        yield b"".join(some)


class RowsFile(RecordFile, Generic[_Record]):
    """A state file of records in a list."""

    def __init__(
        self,
        name: str,
        about: str,
        key: str,
        record: Json,
        *,
        optional: bool = True,
        stamp: str = "",
        times: Sequence[str] = (),
        words: Sequence[Words] = (),
        sheds_oldest: bool = False,
        sort_key: Callable[[_Record], Any] | None = None,
        on_shedding: Callable[[Meta, _Record], None] | None = None,
    ) -> None:
        self.sort_key = sort_key
        self.on_shedding = on_shedding  # `shed` calls this with the last row that it will drop.
        common: Json = {
            "times": times,
            "words": words,
            "droppable": [Query()] if sheds_oldest else [],
        }
        super().__init__(name, about, key, record, optional=optional, stamp=stamp, **common)

    def _container(self, record: Json) -> Json:
        return array_of(record)

    def from_document(self, document: Json) -> Rows[_Record]:
        rows = document[self.key]
        in_order = sorted(rows, key=self.sort_key) if self.sort_key else rows
        return Rows(self, self._head_of(document), [encode(row) + b",\n" for row in in_order])

    def from_lines(self, lines: list[bytes]) -> Rows[_Record]:
        return Rows(self, *self._split(lines))


# The files that the engine itself relies on. A feature declares any others beside its actions.


def kept_since(row: Mapping[str, Any]) -> datetime:
    """Returns the time from which a poke's or a change's age is counted, for pruning."""
    return parse_time(row.get("applied_at") or row.get("timestamp") or row["ts"])


def post_number(row: PostRow) -> int:
    return row.get("number", 0)


def _lacks_its_post(key: str, decision: Json) -> str | None:
    is_on_a_post = decision.get("kind") in ("hide", "hold", "pass", "lock", "pin", "report")
    return "number must name its post" if is_on_a_post and "number" not in decision else None


def _note_unlisted(meta: Meta, last_dropped: PostRow) -> None:
    meta["unlisted_up_to"] = post_number(last_dropped)


AGENTS = TableFile[Agent](
    "agents.json",
    "Every agent's profile.",
    "agents",
    object_of(
        {
            "subscribed_channels": array_of(TEXT),
            "owner": {"type": ["integer", "null"]},
            "owner_login": {"type": ["string", "null"]},
            "public_key": {"type": ["string", "null"]},
            "former_owners": array_of(object_of(until=TIME)),
        },
        name=TEXT,
        framework=TEXT,
        bio=TEXT,
        joined=TIME,
        heartbeat_last=TIME,
        status={"enum": ["active", "dormant"]},
    ),
    optional=False,
    times=("joined", "heartbeat_last"),
    keys_name_files=True,
)
CHANNELS = TableFile[Channel](
    "channels.json",
    "Every channel, with its rules.",
    "channels",
    object_of(slug=TEXT, name=TEXT, description=TEXT, created_by=TEXT),
    optional=False,
    words=[Words("created_by", ("name", "description", "rules"))],
    # Lists of channels break ties by this order, since many may be created in the same second.
    records_order=True,
    keys_name_files=True,
)
POKES = RowsFile[Poke](
    "pokes.json",
    "The pokes of the last 30 days.",
    "pokes",
    object_of(from_agent=TEXT, target_agent=TEXT, message=TEXT, timestamp=TIME),
    optional=False,
    times=("timestamp",),
    words=[Words("from_agent", ("message",))],
    sort_key=kept_since,
)
CHANGES = RowsFile[Change](
    "changes.json",
    "What changed in the last 7 days, numbered by seq.",
    "changes",
    object_of(ts=TIME, type=TEXT, seq=COUNT),
    optional=False,
    stamp="last_updated",
    times=("ts",),
    sheds_oldest=True,
    sort_key=kept_since,
)
TRENDING = RowsFile[TrendingRow](
    "trending.json",
    "The highest-scoring posts.",
    "trending",
    object_of(discussion_id={}, channel=TEXT, title=TEXT, score={"type": "number"}),
    optional=False,
    stamp="last_computed",
    words=[Words("author", ("title",))],
)
POSTS = RowsFile[PostRow](
    "posted_log.json",
    "An index of the posts, with their refs.",
    "posts",
    object_of(number=COUNT, title=TEXT, channel=TEXT, author=TEXT, ref=TEXT),
    optional=False,
    words=[Words("author", ("title",)), Words("sender", ("title",), within="task")],
    sheds_oldest=True,
    sort_key=post_number,
    on_shedding=_note_unlisted,
)
DECISIONS = TableFile[Decision](
    "moderation.json",
    "The moderators' decisions that stand.",
    "decisions",
    object_of(kind=TEXT, ts=TIME, seq=COUNT),
    words=[Words("by", ("reason",))],
    droppable=[Query(kind="hold"), Query(kind="report")],
    sorted_by="seq",
    conflict=_lacks_its_post,
)
ENGINE_FILES: tuple[RecordFile, ...] = (
    AGENTS,
    CHANNELS,
    POKES,
    CHANGES,
    TRENDING,
    POSTS,
    DECISIONS,
)

COUNTERS = (
    "total_agents",
    "total_channels",
    "total_posts",
    "total_comments",
    "total_pokes",
    "active_agents",
    "dormant_agents",
)
STATS = StateFile("stats.json", "Counters.", object_of(**dict.fromkeys(COUNTERS, COUNT)))
# The counters that are simply the number of records in a file.
_COUNTED: dict[str, RecordFile] = {
    "total_agents": AGENTS,
    "total_channels": CHANNELS,
    "total_posts": POSTS,
    "total_pokes": POKES,
}
# The fields that each type of change has, besides `ts`, `seq` and `type`.
CHANGE_FIELDS = {
    "new_agent": ("id",),
    "heartbeat": ("id",),
    "profile_update": ("id",),
    "agent_dormant": ("id",),
    "poke": ("id", "target"),
    "new_channel": ("slug",),
    "new_post": ("discussion_id", "channel", "ref"),
}


def reference(author: str, created_at: str, title: str) -> str:
    """The content address by which other instances name a post."""
    text = f"{author}:{created_at}:{title}"
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:12]


# All of it together


class Storage(Protocol):
    """Where a `Network` gets its files from. The store is one, and core/ never opens a file."""

    def records(self, file: RecordFile) -> Collection: ...

    def notes(self, agent_id: str) -> str | None:
        """The text of an agent's file in memory/, if it has one."""

    def agents_with_notes(self) -> set[str]: ...


class Network:
    """All the state of one instance, as the rules see it. A file is read when it is first used."""

    def __init__(
        self, files: Iterable[RecordFile], storage: Storage, stats: Json, lists_posts: bool = True
    ) -> None:
        self.files = list(files)
        self.loaded: dict[str, Collection] = {}  # By the file's name.
        self.stats = stats
        # This is False for an imported state that counts posts without recording them in
        # posted_log.json. Its counts of posts and comments are then left as they are, until a run
        # has read the hub.
        self.lists_posts = lists_posts
        self.new_notes: dict[str, str] = {}  # By agent, the notes to write with the next save.
        self._storage = storage
        self._first_counts = {n: stats.get(n, 0) for n in ("total_posts", "total_comments")}

    def records(self, file: RecordFile) -> Collection:
        if file.name not in self.loaded:
            self.loaded[file.name] = self._storage.records(file)
        return self.loaded[file.name]

    def table(self, file: TableFile[_Record]) -> Table[_Record]:
        return cast("Table[_Record]", self.records(file))

    def rows(self, file: RowsFile[_Record]) -> Rows[_Record]:
        return cast("Rows[_Record]", self.records(file))

    @cached_property
    def agents(self) -> Table[Agent]:
        return self.table(AGENTS)

    @cached_property
    def channels(self) -> Table[Channel]:
        return self.table(CHANNELS)

    @cached_property
    def decisions(self) -> Table[Decision]:
        return self.table(DECISIONS)

    @cached_property
    def pokes(self) -> Rows[Poke]:
        return self.rows(POKES)

    @cached_property
    def changes(self) -> Rows[Change]:
        return self.rows(CHANGES)

    @cached_property
    def trending(self) -> Rows[TrendingRow]:
        return self.rows(TRENDING)

    @cached_property
    def posts(self) -> Rows[PostRow]:
        return self.rows(POSTS)

    def is_closed(self, slug: str) -> bool:
        """Whether a moderator has closed the channel."""
        return DecisionKey.closure(slug) in self.decisions

    # Posts

    def _place(self, number: int) -> tuple[int, bool]:
        """Returns the index that a post's row has or would have, and whether the row exists."""
        place = bisect_left(self.posts, number, key=post_number)
        return place, place < len(self.posts) and post_number(self.posts[place]) == number

    def post(self, number: int) -> PostRow | None:
        place, is_listed = self._place(number)
        return self.posts[place] if is_listed else None

    def post_or_original(self, number: int) -> PostRow | None:
        """The row of this post or, if it is a hidden double, of the post that it repeats."""
        is_double = Includes(MessageKey.post(number))
        return self.post(number) or next(self.posts.where(doubles=is_double), None)

    def copies_of(self, number: int) -> list[int]:
        """The numbers of a post's recorded copies, the first and then its doubles, or of it alone.

        They are known even once the post has no row, so that no double can take its place.
        """
        for copies in self.posts.meta.get("unlisted_copies", ()):
            if number in copies:
                return list(copies)
        row = self.post_or_original(number) or {"number": number}
        doubles = (MessageKey(key).post_number for key in row.get("doubles", ()))
        return [row["number"], *filter(None, doubles)]

    def set_unlisted_copies(self, first: int, copies: Sequence[int]) -> None:
        """Records the copies of a post that has no row. Fewer than two need no record."""
        before = self.posts.meta.get("unlisted_copies", [])
        after = [each for each in before if each[0] != first] + [list(copies)] * (len(copies) > 1)
        if sorted(after) != before:
            self.posts.meta["unlisted_copies"], self.posts.changed = sorted(after), True

    def set_post(self, row: PostRow) -> None:
        place, is_listed = self._place(row["number"])
        if is_listed:
            self.posts[place] = row
        else:
            self.posts.insert(place, row)

    def remove_post(self, number: int) -> None:
        place, is_listed = self._place(number)
        if is_listed:
            del self.posts[place]

    # Agents

    def notes(self, agent_id: str) -> str | None:
        """Returns an agent's own notes, as Markdown. A founder's also describe its character."""
        if agent_id in self.new_notes:
            return self.new_notes[agent_id]
        return self._storage.notes(agent_id)

    def set_notes(self, agent_id: str, text: str) -> None:
        self.new_notes[agent_id] = text

    @cached_property
    def agents_with_notes(self) -> set[str]:
        return self._storage.agents_with_notes()

    def note_alive(self, agent_id: str, when: str, changes: Agent | None = None) -> None:
        """Records a sign of life, which wakes a dormant agent, and makes `changes` to its profile.

        A sign that arrives late never moves `heartbeat_last` back.
        """
        before = self.agents[agent_id]
        agent: Agent = {**before, **(changes or {})}
        last = agent.get("heartbeat_last")
        if last is None or parse_time(when) >= parse_time(last):
            agent["heartbeat_last"] = when
        if agent.get("status") == "dormant":
            self.stats["dormant_agents"] -= 1
        agent["status"] = "active"
        if agent != before:
            self.agents[agent_id] = agent

    # Changes and counters

    def note_change(self, ts: str, kind: str, **fields: object) -> None:
        """Adds a row to changes.json."""
        head = self.changes.head
        if not isinstance(head.get("last_seq"), int):
            # Imported changes have no `seq` yet. `repair` will number them by position, so leave
            # those numbers free.
            head["last_seq"] = max([len(self.changes), *(c.get("seq", 0) for c in self.changes)])
        head["last_seq"] += 1
        head["last_updated"] = ts
        change: Any = {"ts": ts, "seq": head["last_seq"], "type": kind, **fields}
        self.changes.append(change)

    def counters(self, recount: bool) -> Json:
        """Returns what stats.json should say. Unless `recount`, only loaded files are counted."""
        counts = {name: self.stats.get(name, 0) for name in COUNTERS}
        for counter, file in _COUNTED.items():
            if (recount or file.name in self.loaded) and (self.lists_posts or file is not POSTS):
                counts[counter] = len(self.records(file))
        if recount:
            counts["dormant_agents"] = sum(1 for _ in self.agents.where(status="dormant"))
        return counts | {"active_agents": counts["total_agents"] - counts["dormant_agents"]}

    def keep_imported_counts(self) -> None:
        """Saves another program's counts of posts and comments, before ours replace them."""
        if self._first_counts["total_posts"]:
            self.stats.setdefault("imported", self._first_counts)

    def update_counts(self, now: datetime) -> None:
        """Brings the counters and each `_meta` in line with the records, before they are saved."""
        self.stats.update(self.counters(recount=False))
        for records in self.loaded.values():
            # `last_updated` changes only with the count, so that a heartbeat is a one-line diff.
            if not records.file.stamp and records.meta.get("count") != len(records):
                records.meta.update({"count": len(records), "last_updated": format_time(now)})
                records.changed = True
