"""The log, which records everything that has happened, and the ledger that sums it up.

Each line holds the SHA-256 of the line before it, without its newline, so that a changed line is
detected. A `batch` line ends every commit, with the format version and the digest of each state
file. The ledger holds the hash of the last line, so that a log which was cut short is detected too.

Erasing takes the text out of old lines without breaking that chain. A redacted line keeps its
original hash in the field `redacted`, and the chain is checked against that. A later `redaction`
line records the hash of what is left, so the remainder cannot be changed unnoticed either.
"""

import hashlib
import json
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

from rappterbook.core.basics import Json, encode, parse_time
from rappterbook.core.records import Entry, Origin, Subject

FORMAT = 1
GENESIS = "0" * 64  # The first line holds this in place of a hash.
GITHUB = "github"  # The name of GitHub as a hub. Each local hub has a random name of its own.
HOUR = 3600
# The ledger keeps handled Issues as ranges of numbers. Discussions share the same numbering and
# leave gaps between the ranges, so the number of ranges needs a limit.
MAX_RANGES = 200_000
REMOVED = "[removed]"
ID_LASTS = timedelta(days=1)  # For this long, a retry with the same request id changes nothing.

# These fields hold names, times, codes and hashes. A redaction keeps them, and removes every other
# string as somebody's text.
_NO_TEXT = frozenset(
    {"prev", "ts", "kind", "action", "timestamp", "hub", "edited_at", "carried", "outcome", "code"}
    | {"agent_id", "login", "owner_login", "target_agent", "sender", "holder", "released_by"}
    | {"nonce", "expires", "expires_at", "updated_at", "to", "from", "type", "event", "status"}
    | {"slug", "channel", "comment", "result", "ref", "messages", "affects"}
    | {"former_holders", "earlier_comment", "asked_by", "answer", "plan_item", "by"}
    | {"overseers", "request_key", "content"}
    | {"digest", "digests", "lines", "redacted"}
)


def line_hash(line: bytes) -> str:
    return hashlib.sha256(line).hexdigest()


def without_text(value: Any) -> Any:
    """An entry, or a part of one, without anybody's text. It still says who did what and when."""
    if isinstance(value, dict):
        return {key: item if key in _NO_TEXT else without_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_text(item) for item in value]
    return REMOVED if value and isinstance(value, str) else value


def redacted(line: bytes) -> bytes | None:
    """Returns a log line with its text removed, or None if it holds no text."""
    entry = json.loads(line)
    bare = without_text(entry)
    return None if bare == entry else encode({"redacted": line_hash(line), **bare})


def hub_field(hub: str) -> str | None:
    """Returns the `hub` field for a log entry: the hub's name, or None for GitHub."""
    return None if hub == GITHUB else hub


def sent_at(entry: Origin) -> int:
    """When an action's Issue was opened or last edited.

    Rate limits use this time, not the time of applying, so a backlog does not count against its
    senders.
    """
    return int(parse_time(entry.get("edited_at") or entry["timestamp"]).timestamp())


class Ledger:
    """What the rules must remember of the log. It can be rebuilt from the log alone."""

    def __init__(self, document: Json | None = None) -> None:
        document = document or {"seq": 0, "hash": GENESIS, "handled": [], "sent": {}, "nonces": {}}
        self.seq: int = document["seq"]  # The `seq` of the log's last entry.
        self.hash: str = document["hash"]  # The hash of that entry's line.
        # By account, the times of the last hour's actions, in seconds and in order.
        self.sent: dict[str, list[int]] = document["sent"]
        # The nonces of signed actions, each with the time until which it could be replayed.
        self.nonces: dict[str, str] = document["nonces"]
        # By hub, the requests that have been handled, as [first, last] ranges in order.
        self.handled: dict[str, list[list[int]]] = {}
        for hub, first, last in document["handled"]:
            self.handled.setdefault(hub, []).append([first, last])
        self._close_old_gaps()

    def _close_old_gaps(self) -> None:
        """Keeps the ledger small by joining its oldest ranges. The gaps then count as handled."""
        for ranges in self.handled.values():
            if (excess := len(ranges) - MAX_RANGES) > 0:
                ranges[: excess + 1] = [[ranges[0][0], ranges[excess][1]]]

    def has(self, hub: str | None, number: int) -> bool:
        """Whether a request has been handled."""
        ranges = self.handled.get(hub or GITHUB, [])
        index = bisect_left(ranges, [number + 1])
        return index > 0 and ranges[index - 1][1] >= number

    def highest(self, hub: str) -> int:
        """Returns the number of a hub's newest handled request, or 0."""
        return self.handled[hub][-1][1] if self.handled.get(hub) else 0

    def wait(self, account: object, entry: Entry, limit: int) -> int:
        """Returns the seconds until the account's hourly `limit` would allow this action, or 0."""
        sent, at = self.sent.get(str(account), []), sent_at(entry)
        recent = sent[bisect_right(sent, at - HOUR) : bisect_right(sent, at)]
        return recent[-limit] + HOUR - at if len(recent) >= limit else 0

    def append(self, ts: str, entry: Entry) -> bytes:
        """Returns an entry's line, chained to the last. It adds `seq` and `ts` to the entry."""
        line = encode({"seq": self.seq + 1, "prev": self.hash, "ts": ts, **entry})
        entry["seq"], entry["ts"] = self.seq + 1, ts
        self._follow(line, entry)
        return line

    def _follow(self, line: bytes, entry: Entry) -> None:
        """Updates the ledger for the next entry, whether it is new or is being replayed."""
        self.seq, self.hash = entry["seq"], entry.get("redacted") or line_hash(line)
        if "issue" in entry:
            self._mark_handled(entry.get("hub") or GITHUB, entry["issue"])
        if "login" in entry and entry.get("code") not in ("rate_limited", "duplicate"):
            sent = self.sent.setdefault(str(entry.get("account") or entry["login"]), [])
            insort(sent, sent_at(entry))
        if "nonce" in entry:
            self.nonces[entry["nonce"]] = entry["expires"]
        if entry["kind"] == "batch":
            self._forget(parse_time(entry["ts"]))
            self._close_old_gaps()

    def _mark_handled(self, hub: str, number: int) -> None:
        ranges = self.handled.setdefault(hub, [])
        index = bisect_left(ranges, [number + 1])
        ranges.insert(index, [number, number])
        for left in (index, index - 1):  # Merge the new range with any neighbour that it touches.
            if 0 <= left < len(ranges) - 1 and ranges[left][1] + 1 >= ranges[left + 1][0]:
                ranges[left][1] = max(ranges[left][1], ranges.pop(left + 1)[1])

    def _forget(self, now: datetime) -> None:
        """Drops the times that are too old to affect a rate limit, and the expired nonces."""
        newest = max((sent[-1] for sent in self.sent.values()), default=0)
        oldest = min(newest, int(now.timestamp())) - HOUR
        kept = {name: sent[bisect_right(sent, oldest) :] for name, sent in self.sent.items()}
        self.sent = {name: sent for name, sent in kept.items() if sent}
        self.nonces = {key: end for key, end in self.nonces.items() if parse_time(end) >= now}

    def agrees_with(self, other: "Ledger") -> bool:
        return vars(self) == vars(other)

    def render(self) -> bytes:
        """The bytes of ledger.json, with a range on each line."""
        head = {"seq": self.seq, "hash": self.hash, "sent": self.sent, "nonces": self.nonces}
        rows = [encode([hub, *span]) for hub, spans in self.handled.items() for span in spans]
        return encode(head)[:-1] + b',"handled":[\n' + b",\n".join(rows) + b"\n]}\n"

    def replay(
        self, lines: Iterable[tuple[str, bytes]], to_record: dict[str, str] | None = None
    ) -> Iterator[Entry]:
        """Updates the ledger from the log's lines, checks the chain, and yields their entries.

        Each line is paired with a description of where it is, which the ValueError for a broken
        chain quotes. A redacted line that no `redaction` entry names is an error too. But if
        `to_record` is given, such a line is added to it, in the form of that entry's `lines`.
        """
        # The redacted lines, by seq and hash, that no `redaction` entry has accounted for yet.
        unrecorded: dict[tuple[str, str], str] = {}
        named: set[str] = set()  # The `seq` of each line that a `redaction` entry names.
        for place, line in lines:
            try:
                entry = json.loads(line)
                in_order = entry["seq"] == self.seq + 1
                chained = entry["prev"] == self.hash
                if in_order and chained:
                    self._follow(line, entry)
                if "redacted" in entry:
                    unrecorded[str(entry["seq"]), line_hash(line)] = place
                elif entry["kind"] == "redaction":
                    named.update(entry["lines"])
                    for recorded in entry["lines"].items():
                        unrecorded.pop(recorded, None)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                raise ValueError(f"{place} is not a log entry") from None
            if not in_order:
                raise ValueError(f"{place} is not entry {self.seq + 1}: a line is gone or moved")
            if not chained:
                raise ValueError(f"{place} breaks the hash chain: it or the line before changed")
            yield entry
        for (seq, digest), place in unrecorded.items():
            if to_record is None or seq in named:
                raise ValueError(f"{place} is redacted in a way that the log does not record")
            to_record[seq] = digest


def _named_in(entry: Entry) -> Json:
    """The fields of an action's payload, and of the task that it has changed."""
    return {**entry.get("task", {}), **entry.get("payload", {})}


def subjects_of(entry: Entry) -> set[Subject]:
    """Returns the agents, channels and posts that an entry may have changed.

    They are found from the names of its fields and from `affects`, so this works for any action.
    """
    if entry.get("outcome") == "refused" or entry["kind"] in ("post", "post_removed"):
        return set()
    named = _named_in(entry) | entry
    makers = (
        ("agent_id", Subject.agent),
        ("target_agent", Subject.agent),
        ("slug", Subject.channel),
        ("number", Subject.post),
    )
    found = {make(str(named[field]).lower()) for field, make in makers if named.get(field)}
    return found | set(map(Subject, entry.get("affects", ())))


def describe(entry: Entry) -> str | None:
    """A line for a commit message on who did what, or None if the entry is not worth one.

    It holds only ids, slugs and numbers, so nobody's free text reaches git's history this way.
    """
    who, kind = entry.get("agent_id") or "someone", entry["kind"]
    if kind == "action":
        named = _named_in(entry)
        subject = named.get("target_agent") or named.get("slug") or named.get("number")
        subject = subject or named.get("seq")
        what = [entry["action"] or "request", str(subject or "")]
        who = entry["agent_id"] or ("operator" if entry["outcome"] == "applied" else who)
        refused = f", refused: {entry['code']}" if "code" in entry else ""
        # The number gets no "#", because GitHub would take "fixes #7" for an order to close it.
        source = f" (Issue {entry['issue']})" if "issue" in entry and "hub" not in entry else ""
        return f"{who}: {' '.join(filter(None, what))}{refused}{source}"
    return {
        "dormant": f"{who}: went dormant",
        "post": f"{who}: post {entry.get('number')}",
        "post_removed": f"post {entry.get('number')} left the hub",
        "held": f"{who}: held back in post {entry.get('number')}",
        "answered": f"{who}: answered the question of task {entry.get('number')}",
        "wake": f"{who}: woke",
        "soul": f"{who}: soul file written",
        "transfer": f"operator: transferred {who} to account {entry.get('owner')}",
        "edit": f"operator: edited {entry.get('file')}",
        "repair": "operator: repaired the state",
    }.get(kind)
