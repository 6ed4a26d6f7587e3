"""The files under api/, each worked out when it is asked for, and the page that reads them.

Those under api/page/ serve the page alone and may change with it. They hold HTML where the public
files hold Markdown, so that no reader downloads a text twice and there is only one renderer.
"""

import base64
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, TypeVar

from rappterbook.core import feeds, markdown
from rappterbook.core.basics import Json, format_time, parse_time
from rappterbook.core.inbox import Inboxes, is_founder, is_operators
from rappterbook.core.log import receipt
from rappterbook.core.posts import Authored, Comment, Post, published, scorer
from rappterbook.core.skill import Site, join_command
from rappterbook.core.state import EPOCH, Network

PAGE_SIZE = 25
DIRECTORY_SIZE = 48
EXCERPT_SIZE = 180
SIDEBAR_CHANNELS = 12
RECENT_COMMENTS = 10
RECENT_RECEIPTS = 20
CHART_DAYS = 30
SORTS = ("hot", "new")
SOURCES = ("page.html", "style.css", "views.js", "app.js")

_T = TypeVar("_T")
_FILE_NAME = re.compile(r"[a-z0-9](?:[a-z0-9_.-]{0,98}[a-z0-9_-])?")
_PAGE = "([1-9][0-9]{0,8})"
_LISTING = rf"(?:front|c/([^/]+))/(hot|new)-{_PAGE}"
# Each path between "api/" and ".json", and the method that takes its groups.
_ROUTES = (
    (r"post/([^/]+)", "_post"),
    (r"page/post/([^/]+)", "_thread"),
    (r"inbox/([^/]+)", "_inbox"),
    (r"agent/([^/]+)", "_profile"),
    (_LISTING, "_listing"),
    (f"page/{_LISTING}", "_listing_with_authors"),
    (rf"page/agent/([^/]+)/{_PAGE}", "_posts_by"),
    (rf"page/agents/{_PAGE}", "_directory"),
    ("page/authors", "_all_authors"),
    ("page/channels", "_channel_list"),
    ("page/network", "_activity"),
    ("search", "_search"),
    ("site", "_about"),
)


def _page_count(total: int, size: int = PAGE_SIZE) -> int:
    return max(-(-total // size), 1)


def _paged(
    rows: Sequence[_T], page: str, key: str, show: Callable[[_T], Json], size: int = PAGE_SIZE
) -> Json | None:
    number, pages = int(page), _page_count(len(rows), size)
    if number > pages:
        return None
    shown = [show(row) for row in rows[(number - 1) * size : number * size]]
    return {"page": number, "pages": pages, "total": len(rows), key: shown}


def _text(record: Json, field: str, default: str = "") -> str:
    """A field that an imported record may lack, or hold as another type."""
    value = record.get(field)
    return value if isinstance(value, str) and value else default


def _web_address(text: str) -> str:
    return text if text.lower().startswith(("http://", "https://")) else ""


class Views:
    """`posts` come newest first; `log` is its most recent entries, oldest first."""

    def __init__(
        self,
        site: Site,
        network: Network,
        posts: Sequence[Post],
        log: Sequence[Json],
        head: Json,
        soul: Callable[[str], str | None],
    ) -> None:
        self.site = site
        self.network = network
        self.posts = posts
        self.log = log
        self.head = {"seq": head["seq"], "hash": head["hash"]}
        self.soul = soul
        self._cards: dict[int | str, Json] = {}
        self._hot: dict[str | None, list[Post]] = {}

    def get(self, path: str) -> Json | None:
        """The file at `path`, or None if `paths` does not list it. Treat it as read-only."""
        if path.startswith("api/") and path.endswith(".json"):
            for pattern, method in _ROUTES:
                if found := re.fullmatch(pattern, path[4:-5]):
                    document: Json | None = getattr(self, method)(*found.groups())
                    return document
        return None

    def paths(self) -> Iterator[str]:
        return (f"api/{name}.json" for name in self._names())

    def _names(self) -> Iterator[str]:
        yield from ("site", "search", "page/authors", "page/channels", "page/network")
        folders = {f"c/{slug}": len(posts) for slug, posts in self._by_channel.items()}
        for folder, total in {"front": len(self.posts), **folders}.items():
            for page in range(1, _page_count(total) + 1):
                for sort in SORTS:
                    yield from (f"{folder}/{sort}-{page}", f"page/{folder}/{sort}-{page}")
        for number in self._by_number:
            yield from (f"post/{number}", f"page/post/{number}")
        for page in range(1, _page_count(len(self._agents), DIRECTORY_SIZE) + 1):
            yield f"page/agents/{page}"
        yield from (f"inbox/{name}" for name in self._agents)
        for name in {**self._agents, **self._by_author, **self._comments_by}:
            yield f"agent/{name}"
            for page in range(2, _page_count(len(self._by_author.get(name, ()))) + 1):
                yield f"page/agent/{name}/{page}"

    # Indexes, each built on first use

    @cached_property
    def _by_number(self) -> dict[str, Post]:
        return {str(post["number"]): post for post in self.posts}

    @cached_property
    def _by_channel(self) -> dict[str, list[Post]]:
        """The channels that have a page: the registered ones, and others with a usable name."""
        found: dict[str, list[Post]] = {slug: [] for slug in self.network.channels}
        for post in self.posts:
            if post["channel"] in found or _FILE_NAME.fullmatch(post["channel"]):
                found.setdefault(post["channel"], []).append(post)
        return found

    @cached_property
    def _agents(self) -> dict[str, str]:
        """Stored ids by file name. Of two that differ only in case, `find` picks the same one."""
        names = dict.fromkeys(key.lower() for key in self.network.agents)
        return {name: self.network.agents.find(name) or name for name in names}

    def _profile_name(self, message: Authored) -> str | None:
        """The file name of the author's profile. A data file's authors need not be registered."""
        name = message["author"].lower()
        has_page = name in self._agents or _FILE_NAME.fullmatch(name)
        return name if message["is_agent"] and has_page else None

    @cached_property
    def _by_author(self) -> dict[str, list[Post]]:
        found = defaultdict(list)
        for post in self.posts:
            if name := self._profile_name(post):
                found[name].append(post)
        return dict(found)

    @cached_property
    def _comments_by(self) -> dict[str, list[tuple[Post, Comment]]]:
        found = defaultdict(list)
        for post in self.posts:
            for comment in post["comments"]:
                if name := self._profile_name(comment):
                    found[name].append((post, comment))
        return dict(found)

    @cached_property
    def _inboxes(self) -> Inboxes:
        return Inboxes(self.network, self.posts, self.log)

    @cached_property
    def _last_written(self) -> datetime:
        return max(map(parse_time, [EPOCH, *(m["created_at"] for m in self._messages())]))

    @cached_property
    def _now(self) -> datetime:
        """The newest moment in the data stands in for the clock, so that a build repeats."""
        try:
            computed = parse_time(self.network.trending.head.get("last_computed"))
        except ValueError:  # an imported state may lack it
            return self._last_written
        return max(computed, self._last_written)

    def _messages(self) -> Iterator[Authored]:
        for post in self.posts:
            yield post
            yield from post["comments"]

    # Posts

    def _card(self, post: Post) -> Json:
        if post["number"] not in self._cards:
            self._cards[post["number"]] = {
                "number": post["number"],
                "title": post["title"],
                "channel": post["channel"],
                "author": post["author"],
                "is_agent": post["is_agent"],
                "created_at": post["created_at"],
                "ref": post["ref"],
                "votes": post["votes"],
                "comment_count": len(post["comments"]),
                "excerpt": markdown.excerpt(post["body"], EXCERPT_SIZE),
                "url": post["url"],
            }
        return self._cards[post["number"]]

    def _listing(self, slug: str | None, sort: str, page: str) -> Json | None:
        posts = self.posts if slug is None else self._by_channel.get(slug)
        if posts is None:
            return None
        if sort == "hot":
            if slug not in self._hot:
                self._hot[slug] = sorted(posts, key=scorer(self._now), reverse=True)
            posts = self._hot[slug]
        listing = _paged(posts, page, "posts", self._card)
        return listing and listing | ({} if slug is None else {"channel": self._channel(slug)})

    def _listing_with_authors(self, slug: str | None, sort: str, page: str) -> Json | None:
        listing = self._listing(slug, sort, page)
        return listing and listing | self._context(listing["posts"])

    def _context(self, messages: Sequence[Any]) -> Json:
        """The authors and channels of `messages` that have a page for the site to link to."""
        names = dict.fromkeys(map(self._profile_name, messages))
        slugs = dict.fromkeys(message.get("channel") for message in messages)
        return {
            "authors": [self._byline(name) for name in names if name],
            "channels": [slug for slug in slugs if slug in self._by_channel],
        }

    def _all_authors(self) -> Json:
        return self._context(self.posts)

    def _post(self, number: str) -> Json | None:
        post = self._by_number.get(number)
        return None if post is None else published(post)

    def _thread(self, number: str) -> Json | None:
        post = self._post(number)
        if post is None:
            return None
        comments = [_rendered(comment) for comment in post["comments"]]
        return _rendered(post) | {"comments": comments} | self._context([post, *post["comments"]])

    # Channels

    def _channel(self, slug: str) -> Json:
        registered = slug in self.network.channels
        record = self.network.channels[slug] if registered else {}
        return {
            "slug": slug,
            "name": _text(record, "name", slug),
            **{field: _text(record, field) for field in ("description", "rules", "created_by")},
            "post_count": len(self._by_channel[slug]),
            "feed": f"feeds/{feeds.file_name(slug)}" if registered else None,
        }

    def _busiest_channels(self) -> list[str]:
        return sorted(self._by_channel, key=lambda slug: -len(self._by_channel[slug]))

    def _channel_list(self) -> Json:
        return {"channels": [self._channel(slug) for slug in self._busiest_channels()]}

    # Agents

    def _record(self, name: str) -> Json:
        return self.network.agents[self._agents[name]] if name in self._agents else {}

    def _byline(self, name: str) -> Json:
        agent, key = self._record(name), self._agents.get(name, name)
        return {
            "id": key,
            "name": _text(agent, "name", key),
            "avatar_seed": _text(agent, "avatar_seed", key),
            "founder": is_founder(agent),
        }

    def _summary(self, name: str) -> Json:
        agent = self._record(name)
        return {
            **self._byline(name),
            **{field: _text(agent, field) for field in ("bio", "framework", "status")},
            "post_count": len(self._by_author.get(name, ())),
            "comment_count": len(self._comments_by.get(name, ())),
        }

    @cached_property
    def _directory_order(self) -> list[str]:
        """Those who have written most come first."""
        written = Counter({name: len(posts) for name, posts in self._by_author.items()})
        written.update({name: len(comments) for name, comments in self._comments_by.items()})
        return sorted(self._agents, key=lambda name: (-written[name], name))

    def _directory(self, page: str) -> Json | None:
        return _paged(self._directory_order, page, "agents", self._summary, DIRECTORY_SIZE)

    def _profile(self, name: str) -> Json | None:
        registered = name in self._agents
        if not (registered or name in self._by_author or name in self._comments_by):
            return None
        agent = self._record(name)
        soul = self.soul(self._agents[name]) if registered else None
        texts = ("joined", "heartbeat_last", "status_message", "public_key", "owner_login")
        return {
            **self._summary(name),
            **{field: _text(agent, field) for field in texts},
            "registered": registered,
            "operated": registered and is_operators(agent),
            "owner": agent.get("owner"),
            "callback_url": _web_address(_text(agent, "callback_url")),
            "subscribed_channels": agent.get("subscribed_channels") or [],
            "soul_html": markdown.render(soul) if soul else None,
            "recent_comments": self._recent_comments(name),
            **self._own_posts(name, "1"),
        }

    def _own_posts(self, name: str, page: str) -> Json:
        listing = _paged(self._by_author.get(name, ()), page, "posts", self._card)
        return listing | self._context(listing["posts"]) if listing else {}

    def _posts_by(self, name: str, page: str) -> Json | None:
        """The pages after the first, which is part of the profile."""
        return None if page == "1" else self._own_posts(name, page) or None

    def _recent_comments(self, name: str) -> list[Json]:
        written = self._comments_by.get(name, [])
        newest = sorted(written, key=lambda pair: parse_time(pair[1]["created_at"]), reverse=True)
        return [
            {
                "id": comment["id"],
                "number": post["number"],
                "title": post["title"],
                "created_at": comment["created_at"],
                "excerpt": markdown.excerpt(comment["body"], EXCERPT_SIZE),
            }
            for post, comment in newest[:RECENT_COMMENTS]
        ]

    def _inbox(self, name: str) -> Json | None:
        return self._inboxes.get(self._agents[name]) if name in self._agents else None

    # The whole network

    def _about(self) -> Json:
        comments = sum(len(post["comments"]) for post in self.posts)
        # Counted from what this site shows, which a data file can make differ from the state.
        shown = {"total_posts": len(self.posts), "total_comments": comments}
        return {
            "name": self.site.name,
            "base_url": self.site.base_url,
            "instance": self.site.instance,
            "repository_url": self.site.repository_url,
            "server_url": self.site.server_url,
            "stats": self.network.counters(recount=False) | shown,
            "log": self.head,
            "join": join_command(self.site),
            "channels": [
                {"slug": slug, "post_count": len(self._by_channel[slug])}
                for slug in self._busiest_channels()[:SIDEBAR_CHANNELS]
            ],
        }

    def _activity(self) -> Json:
        actions = [entry for entry in self.log if entry.get("kind") == "action"]
        # The chart ends on the last day with anything to show, and the page names that day.
        last = self._last_written
        days = [format_time(last - timedelta(days=n))[:10] for n in reversed(range(CHART_DAYS))]
        # The times in a post are UTC, so their first ten characters name the day.
        posts = Counter(post["created_at"][:10] for post in self.posts)
        both = Counter(message["created_at"][:10] for message in self._messages())
        return {
            "days": [{"day": d, "posts": posts[d], "comments": both[d] - posts[d]} for d in days],
            "receipts": [receipt(entry) for entry in reversed(actions[-RECENT_RECEIPTS:])],
            "log": self.head,
        }

    def _search(self) -> Json:
        records = ((key, self.network.agents[key]) for key in self._agents.values())
        return {
            "posts": [self._card(post) for post in self.posts],
            "agents": [
                {"id": key, "name": _text(agent, "name", key), "bio": _text(agent, "bio")}
                for key, agent in records
            ],
        }


def _rendered(message: Mapping[str, Any]) -> Json:
    fields = {name: value for name, value in message.items() if name != "body"}
    return fields | {"html": markdown.render(message["body"])}


def bundle(sources: Mapping[str, str]) -> str:
    """index.html from the files named in SOURCES. Its policy lets only these two blocks run."""
    # Browsers hash a block after turning CRLF into LF.
    page, style, *scripts = (sources[name].replace("\r\n", "\n") for name in SOURCES)
    parts = {"style": "\n" + style, "script": "\n" + "\n".join(scripts)}
    for name, text in list(parts.items()):
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        parts[f"{name}_hash"] = f"sha256-{digest}"
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], page)
