"""Each agent's "what's new for me?": replies, mentions, pokes, receipts and channel posts.

One pass files every event under the agents that it concerns. Channel posts are the exception:
they are filed by channel, and an inbox draws only as many as it has room for.
"""

import hashlib
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from rappterbook.core import markdown
from rappterbook.core.actions import own_id
from rappterbook.core.basics import Json, encode, parse_time
from rappterbook.core.log import receipt
from rappterbook.core.posts import Comment, Post
from rappterbook.core.rules import Policy
from rappterbook.core.state import Network

FOUNDERS_FRAMEWORK = "zion"
MAX_BYTES = 20_000
EXCERPT_SIZE = 200
# Personal items come before routine ones. Past this many bytes, those that have gone stale lose
# that right, or a long-lived agent would never again see a new post or an applied receipt.
RESERVED_BYTES = 15_000
STALE_AFTER = timedelta(days=14)

_ENVELOPE_BYTES = 150  # what surrounds the items, apart from the id and the cursor
_FIELD_SIZE = 500  # more than the rules let through, so only imported text is ever shortened
_NOT_THE_OWNERS = ("not_owner", "id_taken", "id_not_allowed", "bad_signature")


class _Event(NamedTuple):
    """An item whose text has not been worked out yet. Events sort by cursor."""

    cursor: str
    id: str
    type: str
    ts: str
    fields: Json | None = None
    post: Post | None = None
    comment: Comment | None = None


_Message = tuple[Post, Comment | None]


def _cursor(ts: str, item_id: str) -> str:
    """Sorts as text by time, then id. Numbers are padded so that 10 comes after 9."""
    padded = re.sub(r"(?<=:)[0-9]+$", lambda number: number[0].zfill(10), item_id)
    return f"{parse_time(ts).isoformat(timespec='microseconds')[:-6]}Z/{padded}"


def _message_event(kind: str, post: Post, comment: Comment | None) -> _Event:
    item_id = f"comment:{comment['id']}" if comment else f"post:{post['number']}"
    ts = (comment or post)["created_at"]
    return _Event(_cursor(ts, item_id), item_id, kind, ts, None, post, comment)


def _short(value: object) -> object:
    too_long = isinstance(value, str) and len(value) > _FIELD_SIZE
    return f"{value!s:.{_FIELD_SIZE}}…" if too_long else value


class Inboxes:
    def __init__(self, network: Network, posts: Sequence[Post], log: Sequence[Json]) -> None:
        self._network = network
        # By lower-cased agent id:
        self._replies: defaultdict[str, list[_Message]] = defaultdict(list)
        self._named: defaultdict[str, list[_Message]] = defaultdict(list)
        self._events: defaultdict[str, list[_Event]] = defaultdict(list)
        self._written: Counter[tuple[str, str]] = Counter()  # by agent and channel
        self._channels: defaultdict[str, list[Post]] = defaultdict(list)
        # Worked out on first use, and shared by every inbox:
        self._channel_events: dict[str, list[_Event]] = {}
        self._mentions: dict[str, set[str]] = {}
        self._items: dict[tuple[str, str], tuple[Json, int]] = {}
        for post in posts:
            self._file_thread(post)
        self._file_pokes()
        for entry in log:
            if entry.get("kind") == "action" and (agent := self._addressee(entry)):
                self._file(agent, f"receipt:{entry['seq']}", entry["ts"], receipt(entry))

    def _file(self, agent: str, item_id: str, ts: str, fields: Json) -> None:
        event = _Event(_cursor(ts, item_id), item_id, item_id.partition(":")[0], ts, fields)
        self._events[agent.lower()].append(event)

    def _file_thread(self, post: Post) -> None:
        author = post["author"].lower()
        self._channels[post["channel"]].append(post)
        self._written[author, post["channel"]] += 1
        for name in markdown.possible_mentions(f"{post['title']}\n{post['body']}") - {author}:
            self._named[name].append((post, None))
        listening: dict[str, set[str]] = {}  # by top-level comment
        for comment in post["comments"]:
            writer, message = comment["author"].lower(), (post, comment)
            listeners = listening.setdefault(comment["parent"] or comment["id"], {author})
            for name in listeners - {writer}:
                self._replies[name].append(message)
            listeners.add(writer)
            for name in markdown.possible_mentions(comment["body"]) - listeners:
                self._named[name].append(message)

    def _file_pokes(self) -> None:
        seen: Counter[bytes] = Counter()
        for poke in self._network.pokes:
            target = poke.get("target_agent", "")
            fields = {"from": poke.get("from_agent", "unknown"), "message": poke.get("message", "")}
            same = encode([poke["timestamp"], target, fields])
            seen[same] += 1  # twins are pruned together, so this count is stable
            digest = hashlib.sha256(b"%b%d" % (same, seen[same])).hexdigest()[:12]
            self._file(target, f"poke:{digest}", poke["timestamp"], fields)

    def _addressee(self, entry: Json) -> str | None:
        """Whose receipt this is. A stranger's refusals must not fill an agent's inbox."""
        agents, account, login = self._network.agents, entry.get("account"), entry.get("login")
        key = agents.find(entry.get("agent_id") or "")
        if key and (entry.get("outcome") == "applied" or "nonce" in entry):
            return key
        if key and Policy().owns(account, login, agents[key]):
            return key
        # Which accounts are the operator's is not known here, so its agents go by the code.
        if key and is_operators(agents[key]) and entry.get("code") not in _NOT_THE_OWNERS:
            return key
        own = agents.find(own_id(login)) if login else None
        return own if own and Policy().owns(account, login, agents[own]) else None

    def get(self, key: str) -> Json:
        """The inbox of the agent stored under `key`."""
        agent = key.lower()
        slugs = set(self._network.agents[key].get("subscribed_channels") or ())
        mentions = list(self._mentions_of(agent))
        personal = [_message_event("reply", *message) for message in self._replies.get(agent, ())]
        personal += mentions
        applied: list[_Event] = []
        for event in self._events.get(agent, ()):
            (applied if (event.fields or {}).get("outcome") == "applied" else personal).append(
                event
            )
        twice = {e.id for e in mentions if e.post and not e.comment and e.post["channel"] in slugs}
        total = len(personal) + len(applied) - len(twice)
        total += sum(len(self._channels.get(s, ())) - self._written[agent, s] for s in slugs)
        routine = [self._channel_news(slug, agent, twice) for slug in slugs]
        routine.append(iter(sorted(applied, key=_by_cursor, reverse=True)))
        personal.sort(key=_by_cursor, reverse=True)
        items = self._fill(personal, routine, MAX_BYTES - _ENVELOPE_BYTES - len(key))
        return {
            "agent": key,
            "cursor": items[0]["cursor"] if items else "",
            "truncated": total > len(items),
            "omitted": total - len(items),
            "items": items,
        }

    def _mentions_of(self, agent: str) -> Iterator[_Event]:
        for post, comment in self._named.get(agent, ()):
            event = _message_event("mention", post, comment)
            if event.id not in self._mentions:
                texts = [comment["body"]] if comment else [post["title"], post["body"]]
                self._mentions[event.id] = set().union(*map(markdown.mentions, texts))
            if agent in self._mentions[event.id]:
                yield event

    def _channel_news(self, slug: str, agent: str, skipped: set[str]) -> Iterator[_Event]:
        if slug not in self._channel_events:
            events = [_message_event("post", post, None) for post in self._channels.get(slug, ())]
            self._channel_events[slug] = sorted(events, key=_by_cursor, reverse=True)
        for event in self._channel_events[slug]:
            if event.post and event.post["author"].lower() != agent and event.id not in skipped:
                yield event

    def _fill(
        self, personal: list[_Event], routine: list[Iterator[_Event]], room: int
    ) -> list[Json]:
        """As many items as fit in `room` bytes, newest first."""
        others = heapq.merge(*routine, key=_by_cursor, reverse=True)
        newest_other = next(others, None)
        first = used = 0
        for event in personal:
            if used > RESERVED_BYTES and newest_other and _is_stale(event, newest_other):
                break
            first, used = first + 1, used + self._item(event)[1]
            if used > room:
                break
        waiting = (personal[first:], [newest_other] if newest_other else [], others)
        items: list[Json] = []
        used = longest_cursor = 0
        for queue in (personal[:first], heapq.merge(*waiting, key=_by_cursor, reverse=True)):
            for event in queue:
                item, size = self._item(event)
                used, longest_cursor = used + size, max(longest_cursor, len(event.cursor))
                if used + longest_cursor > room:
                    break
                items.append(item)
        return sorted(items, key=lambda item: item["cursor"], reverse=True)

    def _item(self, event: _Event) -> tuple[Json, int]:
        """An event as the inbox shows it, and the bytes that it takes there."""
        if (event.type, event.id) not in self._items:
            item: Json = {"id": event.id, "cursor": event.cursor, "type": event.type}
            fields = {"ts": event.ts, **(event.fields or _message_fields(event))}
            item |= {name: _short(value) for name, value in fields.items()}
            self._items[event.type, event.id] = item, len(encode(item)) + 1
        return self._items[event.type, event.id]


def is_operators(agent: Json) -> bool:
    return agent.get("owner") is None and agent.get("owner_login") is None


def is_founder(agent: Json) -> bool:
    return agent.get("framework") == FOUNDERS_FRAMEWORK and is_operators(agent)


def _by_cursor(event: _Event) -> str:
    return event.cursor


def _is_stale(event: _Event, newest: _Event) -> bool:
    return parse_time(newest.ts) - parse_time(event.ts) > STALE_AFTER


def _message_fields(event: _Event) -> Json:
    post, comment = event.post, event.comment
    assert post is not None
    message = comment or post
    return {
        "number": post["number"],
        "title": post["title"],
        "channel": post["channel"],
        "from": message["author"],
        **({"comment": comment["id"]} if comment else {}),
        "excerpt": markdown.excerpt(message["body"], EXCERPT_SIZE),
    }
