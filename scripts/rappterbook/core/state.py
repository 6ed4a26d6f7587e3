"""The state files: their schemas, the snapshot that the rules work on, and their repair."""

import hashlib
import re
from collections.abc import Iterator
from datetime import datetime

from rappterbook.core.actions import own_id, problem
from rappterbook.core.basics import Json, format_time, parse_time, quoted
from rappterbook.core.records import Collection, Rows, Table

EPOCH = "1970-01-01T00:00:00Z"
COUNTERS = (
    "total_agents",
    "total_channels",
    "total_posts",
    "total_comments",
    "total_pokes",
    "active_agents",
    "dormant_agents",
)
CHANGE_FIELDS = {
    "new_agent": ("id",),
    "heartbeat": ("id",),
    "profile_update": ("id",),
    "agent_dormant": ("id",),
    "poke": ("id", "target"),
    "new_channel": ("slug",),
    "new_post": ("discussion_id", "channel", "ref"),
}

_TEXT = {"type": "string"}
_COUNT = {"type": "integer", "minimum": 0}
_TIME = {"type": "string", "pattern": r"^\d{4}-\d\d-\d\d"}
# Ids and slugs name files of the site. Imported ones may have capitals.
_SAFE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


def _object(**required: Json) -> Json:
    return {"type": "object", "properties": required, "required": list(required)}


def _array(item: Json) -> Json:
    return {"type": "array", "items": item}


def _table(record: Json) -> Json:
    return {"type": "object", "additionalProperties": record}


_META = _object(count=_COUNT)
_AGENT = _object(
    name=_TEXT,
    framework=_TEXT,
    bio=_TEXT,
    joined=_TIME,
    heartbeat_last=_TIME,
    status={"enum": ["active", "dormant"]},
)
_AGENT["properties"] |= {
    "subscribed_channels": _array(_TEXT),
    "owner": {"type": ["integer", "null"]},
    "owner_login": {"type": ["string", "null"]},
    "public_key": {"type": ["string", "null"]},
    "former_owners": _array(_object(until=_TIME)),
}
_CHANNEL = _object(slug=_TEXT, name=_TEXT, description=_TEXT, created_by=_TEXT)
_POKE = _object(from_agent=_TEXT, target_agent=_TEXT, message=_TEXT, timestamp=_TIME)
_CHANGE = _object(ts=_TIME, type=_TEXT, seq=_COUNT)
_TRENDING = _object(discussion_id={}, channel=_TEXT, title=_TEXT, score={"type": "number"})
_POSTED = _object(number=_COUNT, title=_TEXT, channel=_TEXT, author=_TEXT, ref=_TEXT)

SCHEMAS = {
    "agents.json": _object(_meta=_META, agents=_table(_AGENT)),
    "channels.json": _object(_meta=_META, channels=_table(_CHANNEL)),
    "pokes.json": _object(_meta=_META, pokes=_array(_POKE)),
    "changes.json": _object(last_updated=_TIME, changes=_array(_CHANGE)),
    "trending.json": _object(last_computed=_TIME, trending=_array(_TRENDING)),
    "posted_log.json": _object(_meta=_META, posts=_array(_POSTED)),
    "stats.json": _object(**dict.fromkeys(COUNTERS, _COUNT)),
}
# The field of each file that holds its records, and the fields of those that hold a time.
RECORDS = {name: list(SCHEMAS[name]["properties"])[1] for name in SCHEMAS if name != "stats.json"}
_TIMES = {"agents": ("joined", "heartbeat_last"), "pokes": ("timestamp",), "changes": ("ts",)}


def reference(author: str, created_at: str, title: str) -> str:
    """The content address by which other instances name a post."""
    text = f"{author}:{created_at}:{title}"
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:12]


def empty_document(name: str) -> Json:
    if name == "stats.json":
        return dict.fromkeys(COUNTERS, 0)
    head, key = SCHEMAS[name]["properties"]
    return {
        head: {"count": 0} if head == "_meta" else EPOCH,
        key: {} if key in ("agents", "channels") else [],
    }


def _lenient(schema: Json) -> Json:
    """The schema without its `required` lists: what the engine needs in order to run."""
    return {
        key: _lenient(value) if isinstance(value, dict) else value
        for key, value in schema.items()
        if key != "required"
    }


def damage(name: str, document: object) -> str | None:
    """Why the engine cannot work on this file, if it cannot. A missing field is no obstacle."""
    key = RECORDS.get(name)
    found = problem(document, {**_lenient(SCHEMAS[name]), "required": [key] if key else []})
    if found or not isinstance(document, dict):
        return str(found)
    if key is None:
        return None
    records = document[key]
    for place, record in records.items() if isinstance(records, dict) else enumerate(records):
        if isinstance(place, str) and not _SAFE_NAME.fullmatch(place):
            return f"{quoted(place)} cannot be the name of a file"
        for field in _TIMES.get(key, ()):
            try:
                if field in record or key != "agents":
                    parse_time(record.get(field))
            except ValueError as error:
                return f"{key}[{quoted(place)}].{field}: {error}"
    return None


def kept_since(row: Json) -> datetime:
    """When a change's or a poke's time in its file began."""
    return parse_time(row.get("applied_at") or row.get("timestamp") or row["ts"])


def collection(name: str, source: Json | list[bytes]) -> Collection:
    """A file's records, from a parsed document or from lines that we wrote ourselves."""
    key = RECORDS[name]
    kind: type[Table] | type[Rows] = Table if key in ("agents", "channels") else Rows
    if isinstance(source, list):
        return kind.from_lines(key, source)
    if key in ("pokes", "changes"):  # pruning relies on their order
        source[key].sort(key=kept_since)
    return kind.from_document(key, source)


class Network:
    """All the state of one instance, in memory."""

    def __init__(self, files: dict[str, Collection], stats: Json, indexed: bool = True) -> None:
        self.files = files
        self.stats = stats
        # Without a posted_log.json, imported post and comment counts have no source to follow.
        self.indexed = indexed
        self.agents, self.channels = self._table("agents"), self._table("channels")
        self.pokes, self.changes = self._rows("pokes"), self._rows("changes")
        self.trending, self.posts = self._rows("trending"), self._rows("posted_log")

    @classmethod
    def empty(cls) -> "Network":
        files = {name: collection(name, empty_document(name)) for name in RECORDS}
        return cls(files, empty_document("stats.json"))

    def _table(self, name: str) -> Table:
        table = self.files[f"{name}.json"]
        assert isinstance(table, Table)
        return table

    def _rows(self, name: str) -> Rows:
        rows = self.files[f"{name}.json"]
        assert isinstance(rows, Rows)
        return rows

    def note_change(self, ts: str, kind: str, **fields: object) -> None:
        head = self.changes.head
        if not isinstance(head.get("last_seq"), int):
            # Imported changes have none yet; `repair` numbers them by their places.
            head["last_seq"] = max([len(self.changes), *(c.get("seq", 0) for c in self.changes)])
        head["last_seq"] += 1
        head["last_updated"] = ts
        self.changes.append({"ts": ts, "seq": head["last_seq"], "type": kind, **fields})

    def counters(self, recount: bool) -> Json:
        """The counters as their sources give them. Only `recount` reads every agent."""
        dormant = self.stats.get("dormant_agents", 0)
        if recount:
            sleepers = self.agents.items(b'"status":"dormant"')
            dormant = sum(agent.get("status") == "dormant" for _, agent in sleepers)
        return {
            "total_agents": len(self.agents),
            "total_channels": len(self.channels),
            "total_posts": len(self.posts) if self.indexed else self.stats.get("total_posts", 0),
            "total_comments": self.stats.get("total_comments", 0),
            "total_pokes": len(self.pokes),
            "active_agents": len(self.agents) - dormant,
            "dormant_agents": dormant,
        }

    def settle(self, now: datetime) -> None:
        """Brings counters and `_meta` in line with the records, before they are saved."""
        self.stats.update(self.counters(recount=False))
        for records in (self.agents, self.channels, self.pokes, self.posts):
            meta = records.head.setdefault("_meta", {})
            # Stamped only when the count moves, so that a heartbeat is a one-line diff.
            if meta.get("count") != len(records):
                meta.update(count=len(records), last_updated=format_time(now))
                records.changed = True


def problems(documents: dict[str, Json]) -> Iterator[str]:
    """Each way in which undamaged files stray from their schemas or from each other."""
    for name, document in documents.items():
        if found := problem(document, SCHEMAS[name]):
            yield f"{name}: {found}"
        elif "_meta" in SCHEMAS[name]["properties"]:
            count, held = document["_meta"]["count"], len(document[RECORDS[name]])
            if count != held:
                yield f"{name}: _meta.count is {count}, but it holds {held} records"
    for change in documents.get("changes.json", {}).get("changes", []):
        for field in CHANGE_FIELDS.get(change.get("type"), ()):
            if field not in change:
                yield f"changes.json: a {change['type']} change lacks {field}"
                return


def set_aside(name: str, document: object) -> None:
    """Moves each value that the engine cannot work with into its record's `imported` field."""
    key = RECORDS.get(name)
    records = document.get(key) if isinstance(document, dict) else None
    if key not in ("agents", "channels") or not isinstance(records, dict):
        return
    fields = SCHEMAS[name]["properties"][key]["additionalProperties"]["properties"]
    for old_id, record in list(records.items()):
        if not isinstance(record, dict):
            continue
        odd = {f: record.pop(f) for f in fields if f in record and _is_odd(record[f], fields[f])}
        new_id = re.sub(r"[^a-z0-9_.-]", "-", own_id(old_id)).lstrip("_.-")[:80]
        if not _SAFE_NAME.fullmatch(old_id) and new_id not in records:
            odd["id"], records[new_id] = old_id, records.pop(old_id)
        if odd:
            record["imported"] = odd | (
                {"imported": record["imported"]} if "imported" in record else {}
            )


def _is_odd(value: object, schema: Json) -> bool:
    try:
        return bool(problem(value, schema) or (schema is _TIME and not parse_time(value)))
    except ValueError:
        return True


def repair(network: Network, now: datetime) -> list[str]:
    """Fills in what an older or foreign state lacks, and says what. Removes nothing."""
    stamp = format_time(now)
    mended = []
    for key, agent in list(network.agents.items()):
        joined = agent.get("joined") or agent.get("heartbeat_last") or stamp
        defaults = {"name": key, "framework": "unknown", "bio": "", "joined": joined}
        defaults |= {"heartbeat_last": joined, "status": "active", "subscribed_channels": []}
        if (whole := _filled(agent, defaults)) != agent:
            network.agents[key] = whole
            mended.append("agents.json")
    for slug, channel in list(network.channels.items()):
        creator = channel["creator"] if isinstance(channel.get("creator"), str) else "system"
        defaults = {"slug": slug, "name": slug, "description": "", "rules": ""}
        defaults |= {"created_by": creator, "created_at": stamp}
        if (whole := _filled(channel, defaults)) != channel:
            network.channels[slug] = whole
            mended.append("channels.json")
    for name, rows in network.files.items():
        if isinstance(rows, Rows):
            before = list(rows)
            after = [_filled(row, _row_defaults(name, row, n)) for n, row in enumerate(before, 1)]
            rows.replace(after)
            mended += [name for old, new in zip(before, after, strict=True) if old != new]
    for rows, field in ((network.trending, "last_computed"), (network.changes, "last_updated")):
        if field not in rows.head:
            rows.head[field], rows.changed = stamp, True
            mended.append(f"{rows.key}.json")
    return [f"{name}: {mended.count(name)} completed" for name in dict.fromkeys(mended)]


def _filled(record: Json, defaults: Json) -> Json:
    return record | {key: value for key, value in defaults.items() if key not in record}


def _row_defaults(name: str, row: Json, position: int) -> Json:
    if name == "changes.json":
        unknown = dict.fromkeys(CHANGE_FIELDS.get(row.get("type", ""), ()), "unknown")
        return {"type": "unknown", "seq": position, **unknown}
    if name == "pokes.json":
        return {"from_agent": "unknown", "target_agent": "unknown", "message": ""}
    if name == "trending.json":
        return {"discussion_id": row.get("number"), "channel": "general", "title": "", "score": 0}
    post: Json = {"number": 0, "title": "", "channel": "general", "author": "unknown"} | row
    created = str(row.get("created_at") or row.get("timestamp") or EPOCH)
    ref = reference(post["author"], created, post["title"])
    return post | {"created_at": created, "ref": ref}
