"""The conformance kit: judges any instance from outside, by what it publishes and answers.

It shares no rule code with the engine, so that a mistake there is not repeated here. A scenario
is a function that returns if it passes, and raises Failed, or Skipped if it has nothing to judge.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn, TypeVar
from urllib.parse import quote
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from rappterbook.adapters.http import request
from rappterbook.core.basics import InvalidInput, RappterbookError, Unavailable

Json = dict[str, Any]
_T = TypeVar("_T")

GROUPS = {  # each with its level
    "discovery": 1,
    "state": 1,
    "feeds": 2,
    "threads and inboxes": 2,
    "audit log": 3,
    "writes and errors": 4,
}
SAMPLE = 12  # threads, inboxes or channels
MOST_SEGMENTS = 500  # of the log, at about 1 MB each
MOST_XML_BYTES = 32 * 2**20
MOST_XML_ELEMENTS = 20_000
PATIENCE = 900.0  # seconds for each wait at level 4; a site lags GitHub by up to ten minutes
ACTIONS_BOT = 41898282

ACTIONS = ("register_agent", "heartbeat", "poke", "create_channel", "update_profile")
TIME = re.compile(r"\d{4}-\d\d-\d\d.*")
HASH = re.compile(r"[0-9a-f]{64}")
REF = re.compile(r"[0-9a-f]{12}")
WORDS = re.compile(r"\s*\S.*", re.DOTALL)
SECRET = re.compile(rb"gh[pousr]_\w{30}|github_pat_\w{30}|BEGIN (?:[A-Z]{1,16} )?PRIVATE KEY")
CHANGES = {
    **dict.fromkeys(("new_agent", "heartbeat", "profile_update", "agent_dormant"), ("id",)),
    "poke": ("id", "target"),
    "new_channel": ("slug",),
    "new_post": ("discussion_id", "channel", "ref"),
}

# A shape is a type, a pattern, [shape of each item], or {field: shape}, where "*" means every
# value. Fields that a shape does not name are let be.
PROFILE = {"name": str, "framework": str, "bio": str, "joined": TIME, "heartbeat_last": TIME}
POKE = {"from_agent": str, "target_agent": str, "message": str, "timestamp": TIME}
RANKED = {"discussion_id": object, "channel": str, "title": str, "score": int | float}
POST = {"number": int | str, "title": str, "channel": str, "author": str, "ref": REF}
CARD = {**POST, "created_at": TIME, "comment_count": int}
LISTING = {"page": int, "pages": int, "total": int, "posts": [CARD]}
COMMENT = {"id": str, "parent": str | None, "author": str, "body": str, "created_at": TIME}
ITEM = {"id": str, "cursor": str, "type": str, "ts": TIME}
ENTRY = {"seq": int, "prev": HASH, "ts": TIME, "kind": str}
TOTALS = ("total_agents", "total_channels", "total_posts", "total_comments", "total_pokes")
STATE: dict[str, Json] = {
    "agents": {"agents": {"*": {**PROFILE, "status": re.compile("active|dormant")}}},
    "channels": {"channels": {"*": dict.fromkeys(("slug", "name", "description"), str)}},
    "pokes": {"pokes": [POKE]},
    "changes": {"changes": [{"ts": TIME, "seq": int, "type": str}]},
    "trending": {"trending": [RANKED]},
    "posted_log": {"posts": [POST]},
    "stats": dict.fromkeys((*TOTALS, "active_agents", "dormant_agents"), int),
}


# Verdicts


class Failed(Exception):
    """Its arguments are what was expected, and what was found."""


class Skipped(Exception):
    """Its argument says why there is nothing to judge."""


def _show(value: object) -> str:
    return json.dumps(value, default=str)[:200]


def _fail(expected: str, actual: object) -> NoReturn:
    raise Failed(expected, _show(actual))


def _same(what: str, expected: object, actual: object) -> None:
    if actual != expected:
        _fail(f"{what} to be {_show(expected)}", actual)


def _fits(place: str, value: Any, shape: Any) -> Any:
    """`value`, if it has the shape."""
    if isinstance(shape, dict):
        _fits(place, value, dict)
        for field in value if "*" in shape else shape:
            if field not in value:
                _fail(f"{place} to have {field}", list(value))
            _fits(f"{place}.{field}", value[field], shape.get("*") or shape[field])
    elif isinstance(shape, list):
        for index, item in enumerate(_fits(place, value, list)):
            _fits(f"{place}[{index}]", item, shape[0])
    elif isinstance(shape, re.Pattern):
        if not (isinstance(value, str) and shape.fullmatch(value)):
            _fail(f"{place} to match {shape.pattern}", value)
    elif not isinstance(value, shape) or (type(value) is bool and shape not in (bool, object)):
        _fail(f"{place} to be {getattr(shape, '__name__', shape)}", value)
    return value


def _ordered(what: str, values: Iterable[Any], holds: Callable[[Any, Any], bool]) -> None:
    for first, second in pairwise(values):
        if not holds(first, second):
            _fail(what, [first, second])


def _unique(what: str, values: Iterable[object]) -> None:
    for value, count in Counter(values).most_common(1):
        _same(f"the count of {what} {_show(value)}", 1, count)


def _some(items: Iterable[_T], what: str) -> list[_T]:
    if not (found := list(items)):
        raise Skipped(f"there are no {what}")
    return found


def _sample(items: Sequence[_T]) -> list[_T]:
    """Evenly spread, both ends included, and the same on every run."""
    if len(items) <= SAMPLE:
        return list(items)
    return [items[step * (len(items) - 1) // (SAMPLE - 1)] for step in range(SAMPLE)]


# Reading the target


def _json(place: str, data: bytes | str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON value")

    try:
        return json.loads(data if isinstance(data, str) else data.decode(), parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise Failed(f"{place} to be JSON", str(error)) from None


def _xml(place: str, data: bytes) -> Element:
    """Entities can be declared only in a DOCTYPE, so without one nothing expands."""
    parser, builder, room = expat.ParserCreate(), TreeBuilder(), MOST_XML_ELEMENTS

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal room
        if (room := room - 1 - len(attributes)) < 0:
            raise Failed(f"{place} to hold at most {MOST_XML_ELEMENTS} XML nodes", "more")
        builder.start(tag, attributes)

    parser.StartDoctypeDeclHandler = lambda name, *_: _fail(f"{place} to have no DOCTYPE", name)
    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        raise Failed(f"{place} to be XML", str(error)) from None
    return builder.close()


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Target:
    """One site, each file of which is fetched at most once."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.results: list[Json] = []
        self.trial: Trial | None = None
        self._files: dict[str, bytes | None | Failed] = {}
        self._documents: dict[str, Any] = {}
        self._silences = 0

    def fetch(self, path: str) -> bytes | None:
        """A file as it is now, or None for a 404."""
        wanted = f"an answer for {path}"
        if self._silences >= 3:
            raise Failed(wanted, "the target has stopped answering")
        limit: Json = {"max_bytes": MOST_XML_BYTES} if path.endswith((".xml", ".opml")) else {}
        try:
            response = request("GET", self.url + path, **limit)
        except RappterbookError as error:
            self._silences += 1
            raise Failed(wanted, error.message) from None
        if response.status not in (200, 404):
            raise Failed(wanted, f"HTTP {response.status}")
        return response.body if response.status == 200 else None

    def file(self, path: str) -> bytes:
        if path not in self._files:
            try:
                self._files[path] = self.fetch(path)
            except Failed as failure:
                self._files[path] = failure
        if not isinstance(found := self._files[path], bytes):
            raise found or Failed(f"a file at {path}", "HTTP 404")
        return found

    def json(self, path: str, shape: Json) -> Any:
        if path not in self._documents:
            self._documents[path] = _json(path, self.file(path))
        return _fits(path, self._documents[path], shape)

    def skill(self, **shape: object) -> Any:
        return self.json("skill.json", shape)

    def rebase(self, address: str) -> str:
        """The path of one of the site's own addresses, whatever host it was built for."""
        base = self.skill(instance={"base_url": str})["instance"]["base_url"]
        path = address.removeprefix(base)
        if not address.startswith(base) or re.search(r"(?i)(^|/)(\.|%2e){2}|\\", path):
            _fail(f"an address under {base}", address)
        return path

    def path(self, endpoint: str, **values: object) -> str:
        listed = self.skill(read_endpoints={endpoint: {"url": str}})["read_endpoints"]
        path = self.rebase(listed[endpoint]["url"])
        for name, value in values.items():
            path = path.replace(f"{{{name}}}", quote(str(value), safe=""))
        return path

    def state(self, name: str) -> Any:
        return self.json(self.path(name), STATE[name])

    def listing(self, page: int, sort: str = "new") -> Any:
        return self.json(self.path("front", sort=sort, page=page), LISTING)

    def items(self, path: str) -> list[Element]:
        return _xml(path, self.file(path)).findall("channel/item")

    @cached_property
    def declared(self) -> int | None:
        try:
            level = self.skill(conformance_level=int)["conformance_level"]
        except Failed:
            return None
        return level if 1 <= level <= 4 else None

    @cached_property
    def slugs(self) -> list[str]:
        """Only an imported channel can be called "all", and that name is the main feed's."""
        return _sample(sorted(s for s in self.state("channels")["channels"] if s.lower() != "all"))

    @cached_property
    def feeds(self) -> list[str]:
        main = self.path("feed")
        return [main, *(f"{main[: main.rfind('/') + 1]}{quote(s)}.xml" for s in self.slugs)]

    @cached_property
    def cards(self) -> list[Json]:
        """The posts of the first and the last page."""
        pages = sorted({1, self.listing(1)["pages"]})
        return _some((card for page in pages for card in self.listing(page)["posts"]), "posts")

    @cached_property
    def threads(self) -> list[tuple[Json, Json]]:
        """Cards with their threads. The busiest is always one of them."""
        busiest = max(self.cards, key=lambda card: card["comment_count"])
        shape = {**CARD, "body": str, "comments": [COMMENT]}
        return [
            (card, self.json(self.path("post", number=card["number"]), shape))
            for card in (busiest, *_sample(self.cards))
        ]

    @cached_property
    def inboxes(self) -> dict[str, Json]:
        """By path."""
        ids = _some(sorted({key.lower() for key in self.state("agents")["agents"]}), "agents")
        shape = {"agent": str, "cursor": str, "truncated": bool, "items": [ITEM]}
        paths = {self.path("inbox", agent_id=key): key for key in _sample(ids)}
        return {
            path: self.json(path, shape | {"agent": re.compile(re.escape(key), re.IGNORECASE)})
            for path, key in paths.items()
        }

    @property
    def ledger(self) -> Any:
        return self.json(self.path("ledger"), {"seq": int, "hash": HASH, "handled": [list]})

    @property
    def log(self) -> list[Json]:
        if isinstance(self._log, Exception):
            raise self._log
        return self._log

    @cached_property
    def _log(self) -> list[Json] | Failed | Skipped:
        try:
            return _some(self._read_log(), "log entries")
        except (Failed, Skipped) as verdict:  # kept, or each scenario would download it again
            return verdict

    def _read_log(self) -> Iterator[Json]:
        """Each entry with the `hash` of its line, and without its payload, to save memory."""
        seen = set()
        for segment in range(1, MOST_SEGMENTS + 1):
            path = self.path("log", segment=f"{segment:06}")
            if (data := self.fetch(path)) is None:
                return
            if (digest := _sha256(data)) in seen:
                raise Failed(f"{path} to be a new segment, or a 404", "an earlier segment again")
            seen.add(digest)
            for number, line in enumerate(data.splitlines(), 1):
                place = f"{path} line {number}"
                entry = _fits(place, _json(place, line), ENTRY)
                yield entry | {"hash": _sha256(line), "payload": None}
        raise Failed(f"fewer than {MOST_SEGMENTS} segments, which is all the kit holds", "more")

    def entries(self, kind: str) -> list[Json]:
        return _some((entry for entry in self.log if entry["kind"] == kind), f"{kind} entries")

    def has_moved(self) -> bool:
        """Whether a live instance has written since this reading of it began."""
        try:
            return self.fetch(self.path("ledger")) != self.file(self.path("ledger"))
        except Failed:
            return False

    @property
    def writes(self) -> "Trial":
        if self.trial is None or self.trial.stopped:
            raise Skipped("the requests could not be sent")
        return self.trial


Check = Callable[[Target], object]


class Scenario(NamedTuple):
    id: str
    group: str
    check: Check


SCENARIOS: list[Scenario] = []


def scenario(name: str) -> Callable[[Check], Check]:
    """Registers a check. An id starts with the first word of its group, and never changes."""

    def register(check: Check) -> Check:
        group = next(group for group in GROUPS if group.startswith(name.partition(".")[0]))
        SCENARIOS.append(Scenario(name, group, check))
        return check

    return register


# Level 1: discovery and state


@scenario("discovery.skill")
def _skill(site: Target) -> None:
    site.skill(name=str, actions=dict, read_endpoints=dict)


@scenario("discovery.instance")
def _instance(site: Target) -> None:
    instance = site.skill(format=int, instance={"base_url": re.compile(r"https?://\S+/")})
    if site.declared == 4:
        _fits("skill.json.instance", instance["instance"], {"repository": str, "issues_url": str})


@scenario("discovery.actions")
def _actions(site: Target) -> None:
    for name in ACTIONS:
        fields = {"action": {"const": re.compile(name)}, "payload": dict}
        site.skill(actions={name: {"method": str, "payload": {"properties": fields}}})


@scenario("discovery.endpoints")
def _endpoints(site: Target) -> None:
    for name in STATE:
        site.file(site.path(name))


@scenario("discovery.guide")
def _guide(site: Target) -> None:
    words = set(re.findall(rb"\w+", site.file("skill.md")))
    _same("the actions in skill.md", list(ACTIONS), [a for a in ACTIONS if a.encode() in words])


@scenario("discovery.llms")
def _llms(site: Target) -> None:
    _fits("llms.txt", site.file("llms.txt").decode(), re.compile(r"(?s)# .*skill\.md.*"))


@scenario("discovery.page")
def _page(site: Target) -> None:
    _fits("index.html", site.file("index.html").decode(), re.compile(r"(?is)\s*<!doctype html.*"))


@scenario("discovery.honesty")
def _honesty(site: Target) -> None:
    """It runs last, and judges the claim by every scenario that was tried."""
    if site.declared is None:
        _fail("a conformance_level from 1 to 4", site.skill().get("conformance_level"))
    failed = [result["level"] for result in site.results if result["status"] == "failed"]
    if failed and min(failed) <= site.declared:
        raise Failed(f"level {site.declared}, as declared", f"level {min(failed) - 1}")


for _name in STATE:
    scenario(f"state.{_name.replace('_', '-')}")(partial(Target.state, name=_name))


@scenario("state.change-fields")
def _change_fields(site: Target) -> None:
    for change in _some(site.state("changes")["changes"], "changes"):
        fields = dict.fromkeys(CHANGES.get(change["type"], ()), object)
        _fits(f"change {change['seq']}", change, fields)


@scenario("state.change-order")
def _change_order(site: Target) -> None:
    changes = _some(site.state("changes")["changes"], "changes")
    _ordered("each change's seq to rise", (c["seq"] for c in changes), lambda a, b: a < b)


@scenario("state.counts")
def _counts(site: Target) -> None:
    for name in ("agents", "channels", "pokes", "posted_log"):
        (records,) = STATE[name]
        meta = site.json(site.path(name), {"_meta": {"count": int}})["_meta"]
        _same(f"_meta.count of {name}", len(site.state(name)[records]), meta["count"])


@scenario("state.counters")
def _counters(site: Target) -> None:
    sources = {f"total_{n}": len(site.state(n)[n]) for n in ("agents", "channels", "pokes")}
    statuses = Counter(agent["status"] for agent in site.state("agents")["agents"].values())
    sources |= {f"{status}_agents": statuses[status] for status in ("active", "dormant")}
    if posts := site.state("posted_log")["posts"]:  # an imported count may have no index
        sources["total_posts"] = len(posts)
    for name, count in sources.items():
        _same(name, count, site.state("stats")[name])


@scenario("state.secrets")
def _secrets(site: Target) -> None:
    for name in STATE:
        site.json(path := site.path(name), {next(iter(STATE[name])): object})
        if found := SECRET.search(site.file(path)):
            raise Failed(f"no token or private key in {path}", f"one at byte {found.start()}")


# Level 2: feeds, threads and inboxes


def _texts(element: Element) -> dict[str, str]:
    return {child.tag: child.text or "" for child in element}


def _dates(items: list[Element]) -> list[datetime]:
    return [parsedate_to_datetime(item.findtext("pubDate", "")) for item in items]


def _filled_feeds(site: Target) -> list[tuple[str, list[Element]]]:
    return _some(((path, items) for path in site.feeds if (items := site.items(path))), "items")


@scenario("feeds.rss")
def _rss(site: Target) -> None:
    for path in site.feeds:
        root = _xml(path, site.file(path))
        found = [root.tag, root.get("version"), *(child.tag for child in root.findall("channel"))]
        _same(f"the root, version and channel of {path}", ["rss", "2.0", "channel"], found)
        required = dict.fromkeys(("title", "link", "description"), str)
        _fits(f"{path} channel", _texts(root.findall("channel")[0]), required)


@scenario("feeds.items")
def _items(site: Target) -> None:
    shape = {"title": str, "description": str, "link": re.compile(r"https?://\S+"), "guid": WORDS}
    for path, items in _filled_feeds(site):
        _fits(f"{path} item", [_texts(item) for item in items], [shape])
        _unique(f"{path} guid", (item.findtext("guid") for item in items))


@scenario("feeds.order")
def _feed_order(site: Target) -> None:
    for path, items in _filled_feeds(site):
        _ordered(f"{path} to be newest first", _dates(items), lambda a, b: a >= b)


@scenario("feeds.newest")
def _newest(site: Target) -> None:
    front, path = site.listing(1), site.path("feed")
    items = site.items(path)
    _same(f"the number of items in {path}", min(front["total"], 100), len(items))
    for card, date in zip(_some(front["posts"], "posts"), _dates(items), strict=False):
        written = _moment(card["created_at"]).replace(microsecond=0)
        _same(f"the date of post {card['number']} in {path}", written, date)


@scenario("feeds.channels")
def _channel_feeds(site: Target) -> None:
    for slug, path in zip(_some(site.slugs, "channels"), site.feeds[1:], strict=True):
        total = site.json(site.path("channel", slug=slug, sort="new", page=1), LISTING)["total"]
        found = Counter(item.findtext("category") for item in site.items(path))
        _same(f"the items of {path} by category", +Counter({slug: min(total, 100)}), found)


@scenario("threads.paging")
def _paging(site: Target) -> None:
    first = site.listing(1)
    last = site.listing(first["pages"])
    _same("the last page's number", first["pages"], last["page"])
    held = (first["pages"] - 1) * len(first["posts"]) + len(last["posts"])
    _same("the total of posts", held, first["total"])
    _same("the total of hot posts", held, site.listing(1, "hot")["total"])


@scenario("threads.order")
def _post_order(site: Target) -> None:
    times = (_moment(card["created_at"]) for card in site.cards)
    _ordered("new posts to be newest first", times, lambda a, b: a >= b)
    _unique("post", (card["number"] for card in site.cards))


@scenario("threads.channels")
def _channel_pages(site: Target) -> None:
    for slug in _some(site.slugs, "channels"):
        shape = {**LISTING, "posts": [{**CARD, "channel": re.compile(re.escape(slug))}]}
        site.json(site.path("channel", slug=slug, sort="hot", page=1), shape)


@scenario("threads.posts")
def _posts(site: Target) -> None:
    for card, thread in site.threads:
        for field in CARD:
            _same(f"the {field} of post {card['number']}", card[field], thread[field])


@scenario("threads.comments")
def _comments(site: Target) -> None:
    for _, post in _some((pair for pair in site.threads if pair[1]["comment_count"]), "comments"):
        place, earlier = f"post {post['number']}", set[str | None]([None])
        _same(f"the comments of {place}", post["comment_count"], len(post["comments"]))
        for comment in post["comments"]:
            if comment["id"] in earlier or comment["parent"] not in earlier:
                _fail(f"each comment of {place} once, after its parent", comment["id"])
            earlier.add(comment["id"])


@scenario("threads.ref-formula")
def _ref_formula(site: Target) -> None:
    """A ref outlives a change of title or author, so one that differs proves nothing."""
    for card in site.cards:
        text = f"{card['author']}:{card['created_at']}:{card['title']}"
        if _sha256(text.encode("utf-8", "replace"))[:12] == card["ref"]:
            return
    if len(site.cards) < 10:
        raise Skipped("each of the few posts may have been edited")
    raise Failed("refs that are SHA-256 of author:created_at:title", f"0 of {len(site.cards)}")


@scenario("threads.ref-fixed")
def _ref_fixed(site: Target) -> None:
    index = {row["number"]: row["ref"] for row in site.state("posted_log")["posts"]}
    for card in _some((card for card in site.cards if card["number"] in index), "indexed posts"):
        _same(f"the ref of post {card['number']}", index[card["number"]], card["ref"])


@scenario("threads.missing")
def _missing(site: Target) -> None:
    for path in (site.path("post", number=2**53), site.path("inbox", agent_id="-nobody-")):
        if site.fetch(path) is not None:
            raise Failed(f"HTTP 404 for {path}", "HTTP 200")


@scenario("threads.inbox")
def _inbox(site: Target) -> None:
    for path in site.inboxes:
        if (size := len(site.file(path))) > 20 * 1024:
            raise Failed(f"{path} to be at most 20 KB", f"{size} bytes")


@scenario("threads.inbox-cursor")
def _inbox_cursor(site: Target) -> None:
    for path, inbox in _some((p for p in site.inboxes.items() if p[1]["items"]), "inbox items"):
        cursors = [item["cursor"] for item in inbox["items"]]
        _ordered(f"the cursors of {path} to fall", cursors, lambda a, b: a > b)
        _same(f"the cursor of {path}", cursors[0], inbox["cursor"])


# Level 3: the audit log


@scenario("audit.sequence")
def _sequence(site: Target) -> None:
    for position, entry in enumerate(site.log, 1):
        _same(f"the seq of entry {position}", position, entry["seq"])


@scenario("audit.chain")
def _chain(site: Target) -> None:
    previous = "0" * 64
    for entry in site.log:
        _same(f"the prev of entry {entry['seq']}", previous, entry["prev"])
        previous = entry["hash"]


@scenario("audit.head")
def _head(site: Target) -> None:
    try:
        last = site.log[-1]
    except Skipped:
        last = {"seq": 0, "hash": "0" * 64}
    for field in ("seq", "hash"):
        _same(f"the {field} of the log's last line", site.ledger[field], last[field])


@scenario("audit.batch")
def _batch(site: Target) -> None:
    _fits("the last entry", site.log[-1], {"kind": re.compile("batch"), "digests": {"*": HASH}})
    _same("the log's format", site.skill(format=int)["format"], site.log[-1].get("format"))


@scenario("audit.digests")
def _digests(site: Target) -> None:
    digests = _fits("the last batch", site.entries("batch")[-1], {"digests": dict})["digests"]
    for name in STATE:
        if name != "posted_log" or f"{name}.json" in digests or site.state(name)["posts"]:
            actual = _sha256(site.file(site.path(name)))
            _same(f"the digest of {name}.json", digests.get(f"{name}.json"), actual)


@scenario("audit.outcomes")
def _outcomes(site: Target) -> None:
    for entry in site.entries("action"):
        applied = entry.get("outcome") == "applied"
        refusal = {"outcome": re.compile("refused"), "code": WORDS, "reason": WORDS}
        shape = {"action": str, "agent_id": str} if applied else refusal
        _fits(f"entry {entry['seq']}", entry, shape)


def _requests(site: Target) -> list[tuple[str, int]]:
    numbered = (entry for entry in site.entries("action") if "issue" in entry)
    return _some(((e.get("hub", "github"), e["issue"]) for e in numbered), "numbered requests")


@scenario("audit.once")
def _once(site: Target) -> None:
    _unique("outcomes for request", _requests(site))


@scenario("audit.handled")
def _handled(site: Target) -> None:
    spans: list[list[Any]] = []
    for hub, number in sorted(set(_requests(site))):
        if spans and (spans[-1][0], spans[-1][2]) == (hub, number - 1):
            spans[-1][2] = number
        else:
            spans.append([hub, number, number])
    _same("the ledger's handled requests", spans, sorted(site.ledger["handled"]))


@scenario("audit.agents")
def _registered(site: Target) -> None:
    """An agent leaves the state only by the operator's edit, which is logged."""
    joined: set[str] = set()
    for entry in site.log:
        if entry["kind"] == "edit" and entry.get("file") == "agents.json":
            joined.clear()
        elif (entry.get("action"), entry.get("outcome")) == ("register_agent", "applied"):
            joined.add(entry["agent_id"].lower())
    held = {key.lower() for key in site.state("agents")["agents"]}
    lost = [key for key in _some(sorted(joined), "registrations") if key not in held]
    _same("the registered agents that the state lacks", [], lost)


@scenario("audit.refs")
def _logged_refs(site: Target) -> None:
    logged = {entry["number"]: entry["ref"] for entry in site.entries("post")}
    rows = (row for row in site.state("posted_log")["posts"] if row["number"] in logged)
    for row in _some(rows, "indexed posts"):
        _same(f"the indexed ref of post {row['number']}", logged[row["number"]], row["ref"])


@scenario("audit.receipts")
def _receipts(site: Target) -> None:
    entries = {entry["seq"]: entry for entry in site.log}
    items = (item for inbox in site.inboxes.values() for item in inbox["items"])
    for item in _some((item for item in items if item["type"] == "receipt"), "receipts"):
        for field in ("outcome", "action", "code"):
            logged = entries.get(item["seq"], {}).get(field)
            _same(f"the {field} of receipt {item['seq']}", logged, item.get(field))


# Level 4: writes and errors

_PROFILE = {"name": "Conformance check", "framework": "conform", "bio": "I test this network."}
_REFUSALS = {  # by scenario, the code that its Issue must be refused with
    "bad-json": "invalid_json",
    "unknown-action": "unknown_action",
    "missing-field": "invalid_payload",
    "too-long": "too_long",
    "foreign-id": "id_not_allowed",
    "unknown-target": "unknown_agent",
    "personal-data": "secret_detected",
}


class Trial:
    """The Issues of one run. They act for LOGIN.conform, which is all that a run leaves behind."""

    def __init__(self, site: Target, token: str) -> None:
        """Writes nothing yet, and refuses a target that would have the token go somewhere else."""
        self._site, self._token = site, token
        self._api = (os.environ.get("GITHUB_API_URL") or "https://api.github.com").rstrip("/")
        self._interval = _write_interval()
        name = re.compile(r"[\w-]+/(?!\.+$)[\w.-]+", re.ASCII)
        instance = site.skill(instance={"repository": name, "issues_url": str})["instance"]
        self._issues = f"/repos/{instance['repository']}/issues"
        if instance["issues_url"] != self._api + self._issues:
            raise InvalidInput(
                f"The target takes Issues at {_show(instance['issues_url'])}, but the token goes"
                f" only to {self._api}. Nothing was sent.",
                "If you trust that address, set GITHUB_API_URL to it.",
            )
        self.mark = os.urandom(6).hex()  # tells this run's writes from an earlier one's
        self.numbers: dict[str, int] = {}
        self.stopped = True
        self._closed: dict[str, Json] = {}
        try:
            login = self._ask("GET", "/user")["login"]
        except Failed as failure:  # no fault of the target's
            raise InvalidInput(f"GitHub did not accept the token ({failure.args[1]}).") from None
        self.agent = f"{login.lower().replace('[bot]', '--bot')}.conform"

    def _call(self, method: str, path: str, body: Json | None = None) -> tuple[int, Any]:
        if body:
            time.sleep(self._interval)
        headers = {"authorization": f"Bearer {self._token}", "content-type": "application/json"}
        data = json.dumps(body).encode() if body else None
        response = request(method, self._api + path, headers=headers, body=data)
        if response.status >= 500:
            raise Unavailable(f"GitHub answered {method} {path} with {response.status}.")
        return response.status, _json(f"GitHub's reply to {path}", response.body)

    def _ask(self, method: str, path: str, body: Json | None = None) -> Any:
        status, reply = self._call(method, path, body)
        if status not in (200, 201):
            cause = json.dumps(reply).replace(self._token, "***")
            raise Failed(f"GitHub to accept {method} {path}", f"HTTP {status}: {cause}")
        return reply

    def _wait(self, done: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                if done():
                    return True
            except Unavailable:
                pass  # reading again is harmless
            if time.monotonic() >= deadline:
                return False
            time.sleep(max(20 * self._interval, 0.05))

    def _send(self, name: str, action: str, payload: Json, /, **more: str) -> None:
        body = json.dumps({"action": action, "agent_id": self.agent, "payload": payload, **more})
        title = action if action in ACTIONS else "heartbeat"
        issue = {"title": title, "body": body[:-1] if name == "bad-json" else body}
        self.numbers[name] = self._ask("POST", self._issues, issue)["number"]

    def _all_closed(self) -> bool:
        for name, number in self.numbers.items():
            if name not in self._closed:
                issue = self._ask("GET", f"{self._issues}/{number}")
                if issue["state"] == "closed":
                    self._closed[name] = issue
        return len(self._closed) == len(self.numbers)

    def send_all(self) -> None:
        nobody = f"nobody-{self.mark}"
        self._send("register", "register_agent", _PROFILE)
        self._send("confirm", "register_agent", _PROFILE)
        self._send("heartbeat", "heartbeat", {"status_message": self.mark})
        self._send("update", "update_profile", {"avatar_seed": self.mark})
        self._send("poke", "poke", {"target_agent": self.agent, "message": self.mark})
        self._send("bad-json", "heartbeat", {})
        self._send("unknown-action", "no_such_action", {})
        self._send("missing-field", "create_channel", {"name": "No slug"})
        self._send("too-long", "update_profile", {"bio": "x" * 501})
        self._send("foreign-id", "register_agent", _PROFILE, agent_id=nobody)
        self._send("unknown-target", "poke", {"target_agent": nobody})
        self._send("personal-data", "update_profile", {"bio": f"{nobody}@example.com"})
        self._wait(self._all_closed)
        self.stopped = not self._closed
        if waiting := [number for name, number in self.numbers.items() if name not in self._closed]:
            raise Failed(f"each Issue closed within {PATIENCE:g} seconds", f"{waiting} still open")

    def closed_as(self, name: str, reason: str) -> None:
        actual = self._closed.get(name, {"state_reason": "open"})["state_reason"]
        _same(f"Issue {self.numbers[name]}", reason, actual)

    def receipt(self, name: str, **fields: object) -> Any:
        """The JSON that ends the instance's one comment. Anybody else's comments are ignored."""
        number = self.numbers[name]
        blocks = [
            comment["body"].rpartition("```json")[2].partition("```")[0]
            for comment in self._ask("GET", f"{self._issues}/{number}/comments?per_page=100")
            if "```json" in (comment["body"] or "")
            and (
                (comment["user"] or {}).get("id") == ACTIONS_BOT
                or comment["author_association"] in ("OWNER", "MEMBER", "COLLABORATOR")
            )
        ]
        _same(f"the number of receipts on Issue {number}", 1, len(blocks))
        place = f"the receipt of Issue {number}"
        receipt = _fits(place, _json(place, blocks[0]), dict)
        for field, value in fields.items():
            _same(f"the {field} in {place}", value, receipt.get(field))
        return receipt

    def reopen(self, name: str) -> None:
        """Reopens an Issue, and sends one more to tell when the site shows what came of that."""
        status, issue = self._call(
            "PATCH", f"{self._issues}/{self.numbers[name]}", {"state": "open"}
        )
        if status != 200 or issue["state"] != "open":
            raise Skipped("this account may not reopen an Issue that the instance has closed")
        self._closed.pop(name, None)
        self._send("last", "heartbeat", {})
        self._wait(self._all_closed)

    @cached_property
    def _published(self) -> Target | None:
        site, last = self._site, max(self.numbers.values())

        def shown() -> bool:
            nonlocal site
            site = Target(site.url)
            try:
                return any(h == "github" and a <= last <= b for h, a, b in site.ledger["handled"])
            except Failed:  # a site may be away for a moment while it is deployed
                return False

        return site if self._wait(shown) else None

    def published(self) -> Target:
        """The site, once it has caught up with the last Issue."""
        if self._published is None:
            raise Failed(f"the site to show the Issues within {PATIENCE:g} seconds", "it does not")
        return self._published


def _write_interval() -> float:
    text = os.environ.get("RAPPTERBOOK_WRITE_INTERVAL", "").strip() or "1"
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?|\.[0-9]+", text):
        raise InvalidInput(f"RAPPTERBOOK_WRITE_INTERVAL must be a number of seconds, not {text!r}.")
    return float(text)


@scenario("writes.answered")
def _answered(site: Target) -> None:
    if site.trial is None:
        raise Failed("skill.json to name a repository and its issues_url", "it takes no Issues")
    site.trial.send_all()


@scenario("writes.register")
def _register(site: Target) -> None:
    site.writes.closed_as("register", "completed")
    site.writes.receipt("register", outcome="applied", agent_id=site.writes.agent)


@scenario("writes.confirm")
def _confirm(site: Target) -> None:
    site.writes.closed_as("confirm", "completed")
    site.writes.receipt("confirm", outcome="applied", confirmed=True)


def _refused(site: Target, name: str) -> None:
    site.writes.closed_as(name, "not_planned")
    site.writes.receipt(name, outcome="refused", code=_REFUSALS[name])


for _name in _REFUSALS:
    scenario(f"writes.{_name}")(partial(_refused, name=_name))


@scenario("writes.receipt")
def _receipt(site: Target) -> None:
    receipt = site.writes.receipt("unknown-target", issue=site.writes.numbers["unknown-target"])
    _fits("a refusal's receipt", receipt, {"seq": int, "reason": WORDS, "hint": WORDS})


@scenario("writes.reopened")
def _reopened(site: Target) -> None:
    trial = site.writes
    trial.reopen("poke")
    trial.closed_as("poke", "completed")
    _poke(site)


@scenario("writes.poke")
def _poke(site: Target) -> None:
    site.writes.closed_as("poke", "completed")
    pokes = site.writes.published().state("pokes")["pokes"]
    _same("the number of this run's pokes", 1, sum(p["message"] == site.writes.mark for p in pokes))


def _applied(site: Target, name: str, field: str) -> None:
    trial = site.writes
    trial.closed_as(name, "completed")
    agent = trial.published().state("agents")["agents"].get(trial.agent, {})
    _same(f"the {field} of {trial.agent}", trial.mark, agent.get(field))


scenario("writes.heartbeat")(partial(_applied, name="heartbeat", field="status_message"))
scenario("writes.update")(partial(_applied, name="update", field="avatar_seed"))


@scenario("writes.refusals-change-nothing")
def _unchanged(site: Target) -> None:
    trial = site.writes
    agents = trial.published().state("agents")["agents"]
    _same(f"the bio of {trial.agent}", _PROFILE["bio"], agents.get(trial.agent, {}).get("bio"))
    _same("the agent with a foreign id", None, agents.get(f"nobody-{trial.mark}"))


# Running and reporting


def _judge(site: Target, each: Scenario) -> None:
    verdict = {"status": "passed"}
    try:
        each.check(site)
    except Skipped as why:
        verdict = {"status": "skipped", "reason": str(why)}
    except Failed as failure:
        verdict = {"status": "failed", "expected": failure.args[0], "actual": failure.args[1]}
    except RappterbookError as error:
        verdict = {"status": "failed", "expected": "an answer", "actual": error.message}
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        actual = f"{type(error).__name__}: {error}"
        verdict = {"status": "failed", "expected": "the documented form", "actual": actual}
    # The site's own text is in these, and must not start a line or steer a terminal.
    verdict = {
        k: re.sub("[^ -~]", lambda c: ascii(c[0])[1:-1], v[:300]) for k, v in verdict.items()
    }
    site.results.append({"id": each.id, "group": each.group, "level": GROUPS[each.group]} | verdict)


def _read(url: str, profile: int | None) -> tuple[Target, int]:
    """Runs the scenarios that only read, again if the instance wrote while they ran."""
    for _ in range(3):
        site = Target(url)
        level = profile or min(site.declared or 1, 3)
        _judge(site, SCENARIOS[0])
        if site.results[0]["status"] == "failed":  # skill.json holds every other address
            break
        with contextlib.suppress(Failed):  # first, so that any later write shows in it
            site.file(site.path("ledger"))
        for each in SCENARIOS[1:]:
            if GROUPS[each.group] <= min(level, 3) and each.check is not _honesty:
                _judge(site, each)
        if not (_tally(site.results)["failed"] and site.has_moved()):
            break
    return site, level


def _tally(results: list[Json]) -> dict[str, int]:
    counts = Counter(result["status"] for result in results)
    return {status: counts[status] for status in ("passed", "failed", "skipped")}


def run(target: str, profile: int | None, token: str) -> Json:
    """Judges the site at `target` up to level `profile`, else as declared but without writing."""
    if not re.match(r"https?://[^\s/@]+(/\S*)?$", target):
        raise InvalidInput("--target must be an http:// or https:// address, with no password.")
    if profile == 4 and not re.fullmatch(r"[!-~]+", token):
        raise InvalidInput("Level 4 opens Issues, so it needs a token.", "Set GITHUB_TOKEN.")
    address = re.sub(r"(/(index\.html|skill\.json))?([?#].*)?$", "", target, count=1)
    site, level = _read(address.rstrip("/") + "/", profile)
    found = site.results[0]["status"] == "passed"
    if found and level == 4:
        with contextlib.suppress(Failed):  # writes.answered reports it
            site.trial = Trial(site, token)
    wanted = {each.id: each for each in SCENARIOS if GROUPS[each.group] <= level}
    tried = {result["id"] for result in site.results}
    for each in sorted(wanted.values(), key=lambda each: each.check is _honesty):
        if each.id not in tried:
            _judge(site, each if found else each._replace(check=_without_skill))
    results = sorted(site.results, key=lambda result: list(wanted).index(result["id"]))
    groups = {name: [r for r in results if r["group"] == name] for name in GROUPS}
    return {
        "conforms": not _tally(results)["failed"],
        "target": site.url,
        "level": level,
        "declared_level": site.declared,
        "not_tried": list(range(level + 1, (site.declared or 0) + 1)),
        **_tally(results),
        "groups": [
            {"name": name, "level": GROUPS[name], **_tally(members), "scenarios": members}
            for name, members in groups.items()
            if members
        ],
    }


def _without_skill(site: Target) -> None:
    raise Skipped("skill.json could not be read")


def render(data: Json) -> str:
    def counts(part: Json) -> str:
        return f"{part['passed']} passed, {part['failed']} failed, {part['skipped']} skipped"

    lines = []
    for group in data["groups"]:
        lines.append(f"Level {group['level']}, {group['name']}: {counts(group)}")
        for result in group["scenarios"]:
            if result["status"] == "failed":
                lines.append(f"  FAILED {result['id']}")
                lines += [f"    expected: {result['expected']}", f"    actual: {result['actual']}"]
    verdict = "conforms" if data["conforms"] else "does not conform"
    lines.append(f"Total: {counts(data)}. It {verdict} at level {data['level']}.")
    if data["not_tried"]:
        levels = ", ".join(map(str, data["not_tried"]))
        lines.append(
            f"Declared but not tried: level {levels}. Level 4 writes, and needs --profile 4."
        )
    return "\n".join(lines)
