"""An instance as an agent meets it: live on this machine, mirrored from GitHub, or published.

Each of the three is a `Source`. A mirror needs a token and git, and is as fresh as GitHub. A site
needs neither, and lags by minutes. A peer is a site too. Nothing that any site says is trusted.
"""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from rappterbook.adapters import disk
from rappterbook.adapters.index import Listing
from rappterbook.adapters.instance import (
    PRIVATE,
    SETTINGS_FILE,
    Instance,
    github_hub,
    github_identity,
    github_server,
    github_token,
    instant,
    locate,
    lock_wait,
    site_address,
)
from rappterbook.adapters.local import LocalHub
from rappterbook.core import board, inbox, intake, log, posts, search, secrets, tasks
from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    Json,
    NotFound,
    RappterbookError,
    RateLimited,
    Unavailable,
    array_of,
    encode,
    format_time,
    object_of,
    problem,
)
from rappterbook.core.board import Board
from rappterbook.core.inbox import Item, Query
from rappterbook.core.posts import Hub
from rappterbook.core.records import Delta, Entry, MessageKey, Receipt, Task
from rappterbook.core.rules import Rules
from rappterbook.jobs import sync
from rappterbook.jobs.site import Snapshot
from rappterbook.jobs.views import PAGE_SIZE, Views

if TYPE_CHECKING:
    from rappterbook.adapters.github import GitHubHub

# One command may spend this much time and this many bytes on each peer, over all its files.
PEER_SECONDS = 10
MAX_PEER_BYTES = 4 * 2**20
# This replaces MAX_PEER_BYTES when a command asks a peer for one large file by name.
MAX_PEER_FILE = 32 * 2**20
MOST_DOUBLES = 10  # At most this many doubles are fetched with a post. Each costs a call.
MOST_PAGES = 1000  # A site could list pages without end. The longest inbox has a few hundred.

_T = TypeVar("_T")


class Wanted(NamedTuple):
    """What a search is for."""

    query: str
    channel: str | None
    author: str | None
    limit: int

    def first(self, hits: Iterator[Json]) -> list[Json]:
        """Returns the first `limit` hits that match the wanted channel and author."""
        matching = (
            hit
            for hit in hits
            if self.channel in (None, hit.get("channel"))
            and self.author in (None, hit["author"].lower())
        )
        return list(islice(matching, self.limit))


class Source:
    """One way to reach an instance. This base class answers everything from the site's files.

    So a subclass needs to define only `file`. A subclass that has an index overrides the other
    methods with faster ones.
    """

    repository = ""  # OWNER/REPO, if the instance is on GitHub.
    is_remote = True  # Whether each read needs a network request.
    has_login = False  # Whether the hub can say who is writing.
    name = ""  # The value of `--instance` that reaches it, if the caller had to give one.
    was_complete = True  # Whether the last answer was made from every thread.
    identity: str  # The name that signatures are bound to.
    address: str  # The address of the instance's site.

    def file(self, path: str) -> Json | None:
        """One of the site's files, or None if there is no such file."""
        raise NotImplementedError

    @property
    def hub(self) -> Hub:
        hint = "To write, name its folder or OWNER/REPO."
        raise InvalidInput(f"{self.address} is a site, which can only be read.", hint)

    @cached_property
    def home(self) -> Path:
        """The folder in which this machine keeps its files for the instance, such as read marks."""
        shared = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        home = Path(os.environ.get("RAPPTERBOOK_HOME") or shared / "rappterbook")
        folder = home.resolve() / re.sub(r"[^\w.-]", "+", self.identity)[:200]
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)  # It may mirror a private network.
        return folder

    @property
    def location(self) -> str:
        """The value of `--instance` that reaches this instance from any folder."""
        return self.repository or self.address

    def change_mark(self) -> object:
        """Returns a cheap value that changes whenever the state does, or None if there is none."""
        return None

    def locked(self, name: str) -> AbstractContextManager[None]:
        """Returns a lock of this name, which this machine's processes share for this instance."""
        return disk.locked(self.home / f"{name}.lock", lock_wait())

    def fetching_once(self) -> AbstractContextManager[None]:
        """Lets the reads in a `with` block share one fetch.

        The block must not wait for a change.
        """
        return nullcontext()

    def spend(self, cost: int) -> None:
        """Charges `cost` bytes for reading a site's files. Only a `Peer` has a limit."""

    # Writing

    def send(self, title: str, body: str) -> Receipt:
        """Opens a request's Issue. The outcome is `pending` unless it can be applied at once."""
        request = self.hub.submit(title, body)
        return {"outcome": "pending", "issue": request.number, "url": request.url}

    def apply_at_once(self, requests: Sequence[Json]) -> list[Receipt]:
        """Applies many requests as one batch, which only a local instance can."""
        raise NotImplementedError

    def declared_actions(self) -> Json | None:
        """The `actions` of the instance's own skill.json, if its engine may differ from ours."""
        return None

    def outcome(self, issue: int, completed: bool) -> Receipt | None:
        """Returns an Issue's receipt from the log, or None if it is not known.

        A site's log is not read, so this class knows only whether the Issue was closed as
        `completed`.
        """
        return {"outcome": "applied"} if completed else None

    def earlier_request(self, key: str, since: datetime | None = None) -> Entry | None:
        """The log entry with this `request_key`, if it can be seen.

        It looks back a day, or to `since`.
        """
        return None

    def posts_sent_as(self, name: str | None) -> list[posts.Thread]:
        """The threads that were sent with one request id, as far as they can be seen."""
        return []

    def list_posts(self, unless_listed: int | None = None) -> None:
        """Records the hub's new posts in the state of a local instance. On GitHub, runs do that.

        It does nothing if the post numbered `unless_listed` is in posted_log.json already.
        """

    def rules(self) -> AbstractContextManager[Rules | None]:
        """Opens the current state, to check a write against it. Changes to it are not saved.

        The `with` block gets None if this source cannot read the state.
        """
        return nullcontext()

    # Reading

    def thread(self, number: int) -> Json | None:
        """Returns a post with its comments and its task's current status, or None if not shown."""
        found = self.file(f"api/post/{number}.json")
        if found and "task" in found:
            task = found["task"] = tasks.current(found["task"], instant())
            if "lapsed" in task and task["lapsed"] not in found.get("history", ()):
                found["history"] = [*found.get("history", ()), task["lapsed"]]
        return found

    def threads(self, numbers: Iterable[int]) -> dict[int, Json]:
        """Returns those of these threads that are shown, reading the state only once."""
        with self.rules() as rules:
            if rules:
                return self.from_the_hub(numbers, rules)
        return {number: shown for number in numbers if (shown := self.thread(number))}

    def from_the_hub(self, numbers: Iterable[int], rules: Rules) -> dict[int, Json]:
        """Like `threads`, for a caller that has the state open."""
        return _shown_threads(self._held_by_the_hub(numbers, rules), rules)

    def _held_by_the_hub(self, numbers: Iterable[int], rules: Rules) -> list[posts.Thread]:
        return list(filter(None, (hub_thread(self.hub, number, rules) for number in numbers)))

    def inbox(self, agent: str, query: Query) -> Json | None:
        """The page of an inbox that a query asks for, or None if the agent has no inbox."""
        first = self.file(f"api/inbox/{agent}.json")
        if first is None:
            return None
        shown: dict[Item, Json] = {}
        page: Json | None = first
        for _ in range(MOST_PAGES):
            if page is None:
                raise Unavailable("The site changed while it was read.", "Try again.")
            items = {_item(each): each for each in page["items"]}
            shown |= {item: each for item, each in items.items() if query.matches(item)}
            is_old = all(item.cursor <= query.after for item in items)
            is_full = query == Query() or len(encode(list(shown.values()))) > inbox.MAX_BYTES
            if is_old or is_full or not page.get("next"):
                break
            page = self.file(page["next"])
        unseen = 0  # This counts the items that were not fetched, and that may match.
        if page and not is_old and (page.get("next") or query == Query()):
            unseen = page["omitted"]
        personal = sorted((item for item in shown if not item.routine), reverse=True)
        routine = iter(sorted((item for item in shown if item.routine), reverse=True))

        def show(item: Item) -> tuple[Json, int]:
            return shown[item], len(encode(shown[item])) + 1

        found = inbox.page(personal, routine, len(shown) + unseen, show, query)
        return {"agent": first["agent"], "cursor": first["cursor"], **found}

    def posts_by(self, listing: Listing, page: int) -> Json | None:
        """A page of the posts by the listing's authors, or None past the last page."""
        cards = [
            card
            for card in (self.file("api/search.json") or {"posts": []})["posts"]
            if card["author"].lower() in (listing.authors or ())
            and listing.channel in (None, card["channel"])
            and not (listing.sort == "unanswered" and card["comment_count"])
        ]
        ranked, pages = posts.in_order(cards, listing.sort, instant()), -(-len(cards) // PAGE_SIZE)
        shown = ranked[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
        found = {"page": page, "pages": max(pages, 1), "total": len(cards), "posts": shown}
        return found if shown or page == 1 else None

    def _listed_tasks(self, kind: str) -> Iterator[Task]:
        """Yields the tasks in one of the site's lists, taking expired leases into account."""
        for page in range(1, MOST_PAGES + 1):
            found = self.file(f"api/tasks/{kind}-{page}.json") or {"tasks": [], "pages": 0}
            yield from (tasks.current(task, instant()) for task in found["tasks"])
            if page >= found["pages"]:
                break

    def ready_tasks(self, choose: Callable[[Iterator[Task]], _T]) -> _T:
        """Calls `choose` with the claimable tasks, by priority and age, and returns its result."""
        return choose(task for task in self._listed_tasks("open") if task["status"] == "ready")

    def board(self) -> Board:
        """Returns a board of every task, with its current status."""
        with self.rules() as rules:
            if rules:
                return Board.of(rules.network, rules.policy, rules.instant)
        # A site of release 1.1 has only the two shorter lists.
        everything = list(self._listed_tasks("all"))
        return Board(everything or [*self._listed_tasks("open"), *self._listed_tasks("finished")])

    def board_with_threads(
        self, choose: Callable[[Board], Iterable[int]]
    ) -> tuple[Board, dict[int, Json]]:
        """Returns the board and the threads that `choose` names, reading the state only once.

        On GitHub, each of those tasks gets its `answer` even if no run has recorded that yet.
        """
        with self.rules() as rules:
            if rules:
                everything = Board.of(rules.network, rules.policy, rules.instant)
                held = self._held_by_the_hub(choose(everything), rules)
                for raw in held if self.is_remote else ():
                    task, answer = everything.find(raw["number"]), unrecorded_answer(raw, rules)
                    if task and answer:
                        task["answer"] = answer
                return everything, _shown_threads(held, rules)
        return (everything := self.board()), self.threads(choose(everything))

    def search(self, wanted: Wanted) -> tuple[list[Json], bool]:
        """The hits, each with its `text`, and whether everything was searched."""
        if found := search.in_site(self.file, *wanted, self.spend):
            return found, True
        # An older site has this file alone, with titles, openings and profiles but no comments.
        index = self.file("api/search.json") or {"posts": [], "agents": []}
        hits = [_post_hit(post, post) | {"text": post["excerpt"]} for post in index["posts"]]
        hits += [_agent_hit(agent["id"], agent) for agent in index["agents"]]
        docs = [(hit, f"{hit['title']} {hit.get('id', '')}", hit["text"]) for hit in hits]
        for _, title, text in docs:
            search.spend_on_text(self.spend, title + text)
        folded = ((hit, search.folded(title), search.folded(text)) for hit, title, text in docs)
        return wanted.first(iter(search.scan(folded, search.terms(wanted.query)))), found == []

    def find(self, ref: str) -> Json | None:
        """The row in posted_log.json of the post that has this reference."""
        rows = (self.file("state/posted_log.json") or {"posts": []})["posts"]
        return next((row for row in rows if row.get("ref") == ref and "number" in row), None)

    def peer_addresses(self) -> list[str]:
        """The sites that the operator has named as this instance's peers."""
        return list((self.file("skill.json") or {}).get("instance", {}).get("peers", ()))

    def ask_peers(
        self, ask: Callable[["Peer"], _T], one_file: bool = False
    ) -> tuple[dict[str, _T], list[str]]:
        """Returns each peer's answer by its address, and a warning for each peer that failed."""
        from concurrent.futures import ThreadPoolExecutor

        max_bytes = MAX_PEER_FILE if one_file else MAX_PEER_BYTES
        peers = [Peer(address.rstrip("/") + "/", max_bytes) for address in self.peer_addresses()]
        answers, warnings = {}, []
        with ThreadPoolExecutor(16) as pool:
            for peer, answer in [(peer, pool.submit(ask, peer)) for peer in peers]:
                try:
                    answers[peer.address] = secrets.mask_json(answer.result())
                except RappterbookError as error:
                    warnings.append(
                        secrets.mask(f"The peer {peer.address} is left out: {error.message}")
                    )
        return answers, warnings


def _item(shown: Json) -> Item:
    """An item from a site's inbox in the form that a query can match."""
    routine = shown["type"] == "post" or shown.get("outcome") == "applied"
    item = Item(shown["cursor"], shown["id"], shown["type"], shown["ts"], "", routine)
    return item._replace(issue=shown.get("issue"))


def _post_hit(post: Mapping[str, Any], message: Mapping[str, Any]) -> Json:
    where = {name: post[name] for name in ("number", "title", "channel")}
    if message is post:
        return {"type": "post", **where, "author": post["author"]}
    return {"type": "comment", **where, "comment": message["id"], "author": message["author"]}


def _agent_hit(key: str, agent: Mapping[str, Any]) -> Json:
    texts = {"title": agent.get("name", key), "text": agent.get("bio", "")}
    return {"type": "agent", "id": key, "author": key, **texts}


# A site


_TEXT, _COUNT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 2**53}
_TIME = {"type": "string", "format": "date-time"}
_POST: Json = {"number": {"type": ["integer", "string"]}, "title": _TEXT, "channel": _TEXT}
_SAID: Json = {"author": _TEXT, "created_at": _TIME, "votes": _COUNT}
_CARD = object_of({"commenters": _COUNT}, **_POST, **_SAID, comment_count=_COUNT, excerpt=_TEXT)
_MESSAGE: Json = {
    **_SAID,
    "body": _TEXT,
    "url": _TEXT,
    "artifacts": array_of(object_of(path=_TEXT)),
}
_TASK = object_of(
    **dict.fromkeys(("number", "priority", "lease", "attempts"), _COUNT),
    **dict.fromkeys(("title", "status", "sender", "channel"), _TEXT),
    **dict.fromkeys(("to", "holder", "expires_at"), {"type": ["string", "null"]}),
    after=array_of(_COUNT),
)
_ITEM = object_of({"issue": _COUNT}, id=_TEXT, cursor=_TEXT, type=_TEXT, ts=_TIME)
_NEXT = {"type": ["string", "null"], "pattern": r"^api/older/[\w.-]+/\w+\.json$"}
# These schemas describe what the client relies on in each file. Each key is a pattern for the start
# of the file's path.
_SHAPES = {
    "api/(front|c)/": object_of(page=_COUNT, pages=_COUNT, posts=array_of(_CARD)),
    "api/post/": object_of(
        {"task": _TASK}, **_POST, **_MESSAGE, comments=array_of(object_of(id=_TEXT, **_MESSAGE))
    ),
    "api/(inbox|older)/": object_of(
        {"next": _NEXT}, agent=_TEXT, omitted=_COUNT, items=array_of(_ITEM)
    ),
    "api/search": object_of(
        posts=array_of(_CARD), agents=array_of(object_of(id=_TEXT, name=_TEXT, bio=_TEXT))
    ),
    "api/agents": object_of(
        agents=array_of(object_of(id=_TEXT, name=_TEXT, bio=_TEXT, status=_TEXT))
    ),
    "api/tasks/": object_of(pages=_COUNT, tasks=array_of(_TASK)),
    "state/posted_log": object_of(posts=array_of(object_of())),
    "skill.json": object_of({"instance": object_of({"peers": array_of(_TEXT)})}),
    "": object_of(),
}


class Published(Source):
    """An instance's site, read over HTTP. Each file's shape is checked before it is used."""

    def __init__(self, address: str, repository: str = "") -> None:
        self.address, self.repository = address, repository
        self.identity = github_identity(repository) if repository else address

    @property
    def hub(self) -> Hub:
        return github_hub(self.repository, "") if self.repository else super().hub

    def file(self, path: str) -> Json | None:
        try:
            return self._get(path)
        except NotFound:
            try:  # Every site has this file, so it tells a missing file from a missing site.
                self._get("api/site.json")
            except NotFound:
                hint = "Check the name, set RAPPTERBOOK_BASE_URL, or set GITHUB_TOKEN."
                reason = f"There is no site at {self.address}."
                raise Unavailable(reason, hint if self.repository else "") from None
            return None

    def _download(self, url: str) -> Any:
        from rappterbook.adapters.http import get_json  # A local instance seldom needs HTTP.

        return get_json(url)

    def _get(self, path: str) -> Json:
        document: Json = self._download(self.address + path)
        shape = next(shape for start, shape in _SHAPES.items() if re.match(start, path))
        if found := problem(document, shape):
            raise Unavailable(secrets.mask(f"{self.address}{path} is malformed: {found}."))
        return document


class Peer(Published):
    """Another instance's site, with one budget of time and bytes for all of a command's reads.

    A limit on each file would not be enough, since the site decides how many files a search
    fetches.
    """

    def __init__(self, address: str, max_bytes: int) -> None:
        super().__init__(address)
        self._max_bytes, self._spent = max_bytes, 0
        self._lock = threading.Lock()  # A search fetches several files at once.

    @cached_property
    def _deadline(self) -> float:
        """The clock starts at the first request, since a peer may first wait for a free thread."""
        return time.monotonic() + PEER_SECONDS

    def spend(self, cost: int) -> None:
        with self._lock:
            self._spent += cost
        if self._spent > self._max_bytes:
            raise Unavailable(f"Its answer takes more than {self._max_bytes:,} bytes to read.")
        if time.monotonic() > self._deadline:
            raise Unavailable(f"Its answer takes more than {PEER_SECONDS:g} seconds.")

    def _download(self, url: str) -> Any:
        from rappterbook.adapters.http import get_json

        def pay(body: bytes) -> None:
            # Once parsed, a list or an object takes far more memory than its two brackets.
            self.spend(len(body) + 4 * (body.count(b"[") + body.count(b"{")))

        self.spend(0)
        seconds_left = self._deadline - time.monotonic()
        return get_json(url, seconds_left, max(self._max_bytes - self._spent, 0), pay)


# A folder

_LOG_IS_SHORTER = (
    "Your cursor is past the end of this instance's log, which may have been restored from a"
    " backup. So the whole inbox is shown. Keep this page's cursor in place of yours."
)


class Live(Source):
    """An instance in a folder on this machine, read through its index."""

    is_remote = False

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self.identity, self.address = instance.identity, instance.site().base_url

    @property
    def hub(self) -> Hub:
        assert self._instance.hub
        return self._instance.hub

    @cached_property
    def home(self) -> Path:
        return self._instance.private_file("")

    @property
    def location(self) -> str:
        return str(self._instance.root)

    def change_mark(self) -> object:
        with suppress(OSError):
            ledger = (self._instance.state / "ledger.json").stat()
            return ledger.st_ino, ledger.st_mtime_ns, ledger.st_size
        return None

    def _read(self, work: Callable[[Views], _T], searching: bool = False) -> _T:
        def run(opened: sync.OpenInstance) -> _T:
            self.was_complete = sync.progress(opened.index).complete
            return work(Snapshot(opened).views)

        return sync.read(self._current(), run, searching=searching)

    def _current(self) -> Instance:
        """Returns the instance with its settings read afresh, since a client may live for days."""
        return self._instance.copy_at(
            self._instance.root, self._instance.state, self._instance.docs
        )

    def send(self, title: str, body: str) -> Receipt:
        from rappterbook.jobs import tick  # Only those who write pay for this import.

        entry = tick.act_locally(self._current(), self.hub, title, body)
        return intake.receipt(cast(Entry, entry))

    def apply_at_once(self, requests: Sequence[Json]) -> list[Receipt]:
        from rappterbook.jobs import apply

        instance = self._current()
        with apply.changing(instance) as store:
            sent_at = format_time(store.now)
            deltas = (cast(Delta, each | {"timestamp": sent_at}) for each in requests)
            pending = [intake.Pending(delta, None) for delta in deltas]
            entries = apply.deltas(store, instance.policy(), store.now, pending)
        return list(map(intake.receipt, entries))

    def outcome(self, issue: int, completed: bool) -> Receipt | None:
        """Reads the outcome from the log.

        `completed` is ignored, since anyone may close an Issue.
        """
        with self._instance.read() as store:
            entry = store.outcomes(self.hub.name, [issue]).get(issue)
        return intake.receipt(entry) if entry else None

    def earlier_request(self, key: str, since: datetime | None = None) -> Entry | None:
        with self._instance.read() as store:
            entry = store.log.by_request_key({key}, since or instant()).get(key)
        is_recent = entry and log.sent_at(entry) >= (since or instant() - log.ID_LASTS).timestamp()
        return entry if is_recent else None

    def posts_sent_as(self, name: str | None) -> list[posts.Thread]:
        return self._read(lambda views: views.index.sent_as(name))

    def thread(self, number: int) -> Json | None:
        def shown(views: Views) -> Json | None:
            row = views.network.post_or_original(number)
            return views.get(f"api/post/{row['number'] if row else number}.json")

        return self._read(shown)

    def list_posts(self, unless_listed: int | None = None) -> None:
        from rappterbook.jobs import tick  # Only those who write pay for this import.

        if unless_listed:
            with self._instance.read() as store:
                if store.network.post(unless_listed):
                    return
        tick.list_locally(self._current())

    @contextmanager
    def rules(self, owner: int | None = None) -> Iterator[Rules | None]:
        with self._instance.read() as store:
            yield Rules(store.network, store.ledger, self._current().policy(owner), instant())

    def file(self, path: str) -> Json | None:
        return self._read(lambda views: views.get(path))

    def inbox(self, agent: str, query: Query) -> Json | None:
        def page(views: Views) -> Json | None:
            key = views.network.agents.find(agent)
            if key and inbox.is_past_the_log(query.after, views.log_head["seq"]):
                return views.mail.page(key, query._replace(after="")) | {
                    "warnings": [_LOG_IS_SHORTER]
                }
            return views.mail.page(key, query) if key else None

        return self._read(page)

    def posts_by(self, listing: Listing, page: int) -> Json | None:
        listed = self._read(lambda views: views.listings.page(listing, page))
        found: Json | None = json.loads(listed or "null")
        return found

    def ready_tasks(self, choose: Callable[[Iterator[Task]], _T]) -> _T:
        with self._instance.read() as store:
            return choose(tasks.listed(store.network, ("ready",), instant()))

    def search(self, wanted: Wanted) -> tuple[list[Json], bool]:
        terms = search.terms(wanted.query)

        def hits(views: Views) -> Iterator[Json]:
            for thread, key in views.index.search(wanted.query):
                if thread is not None:
                    post = views.index.post_without_comments(thread)
                    is_post = MessageKey(key).is_post
                    message = post if is_post else views.index.comment(thread, key)
                    texts = search.folded(post["title"]), search.folded(text := message["body"])
                    if message["artifacts"] and not search.holds(*texts, terms):
                        text = posts.searchable(message)
                    yield _post_hit(post, message) | {"text": text}
                elif agent := views.network.agents.find(key):
                    yield _agent_hit(agent, views.network.agents[agent])

        found = self._read(lambda views: wanted.first(hits(views)), searching=True)
        return found, self.was_complete

    def find(self, ref: str) -> Json | None:
        def row(views: Views) -> Json | None:
            card = views.index.card_with(ref)
            if card is None and not sync.progress(views.index).complete:
                return next((dict(row) for row in views.network.posts.where(ref=ref)), None)
            return card and {name: card[name] for name in sync.ROW}

        return self._read(row)

    def peer_addresses(self) -> list[str]:
        return list(self._current().settings["peers"])


# A repository


class Mirror(Source):
    """A copy of the repository's state and an index of its hub, kept under the agent's home.

    The published site is read instead if git is not installed, if the repository has a newer format
    than this engine reads, or while the index is being filled. The site is older than the mirror,
    but it has every thread.
    """

    has_login = True

    def __init__(self, site: Published, token: str) -> None:
        self.repository, self.identity, self.address = site.repository, site.identity, site.address
        self._site, self._token = site, token
        self._damage: InvalidState | None = None  # Why the mirror was last found unusable.
        self._github: GitHubHub = github_hub(self.repository, token)
        self._is_fetching_once = False
        # The commit that the current `fetching_once` block has fetched.
        self._head: str | None = None

    @property
    def hub(self) -> Hub:
        return self._github

    @contextmanager
    def fetching_once(self) -> Iterator[None]:
        self._is_fetching_once = True
        try:
            yield
        finally:
            self._is_fetching_once, self._head = False, None

    def _refreshed(self) -> Live | None:
        """The mirror, brought up to the repository's last commit, or None if it cannot be used."""
        from rappterbook.adapters.git import Draft, Git

        home, server = self.home, github_server()
        git, marker = Git(home, self._token, server), home / "mirror.head"
        try:
            if not (home / ".git").exists():
                git.run("init", "--quiet")
            head = self._head or git.fetch(f"{server}/{self.repository}.git", shallow=True)[1]
            self._head = head if self._is_fetching_once else None
            if not marker.exists() or disk.read_text(marker) != head:
                marker.unlink(missing_ok=True)
                Draft(git, home / "mirror", head, ["state", SETTINGS_FILE], "state/log")
                marker.write_text(head)
            instance = Instance.on_github(home / "mirror" / "tree", self.repository, self._token)
            instance.private, instance.hub = home / PRIVATE, self._github
            instance.fetch = git.segments(head, "state")
            self._github.operators = frozenset(instance.settings["operators"])
            with instance.read():
                self.address = instance.site().base_url
        except (Unavailable, InvalidState) as error:
            self._damage = error if isinstance(error, InvalidState) else None
            self._head = None  # A later commit may mend it.
            with suppress(Unavailable, RateLimited):
                self._github.about()  # It raises if the name or the token is the cause.
            return None
        return Live(instance)

    def _ask_site(self, ask: Callable[[Source], _T]) -> _T:
        """Asks the site.

        If that fails too and the mirror's state was damaged, reports the damage.
        """
        try:
            return ask(self._site)
        except Unavailable as error:
            if self._damage is None:
                raise
            reason = self._damage.message.replace(f"{self.home / 'mirror' / 'tree'}{os.sep}", "")
            raise InvalidState(reason, f"Tell the operator of {self.repository}.") from error

    def _ask(self, ask: Callable[[Source], _T], site_will_do: bool = True) -> _T:
        """Asks the mirror, or the site if the mirror cannot be used.

        While the mirror's index lacks some threads, the site's answer is preferred, unless
        `site_will_do` is false.
        """
        self.was_complete = True
        with self.locked("mirror"):
            if (live := self._refreshed()) is None:
                return self._ask_site(ask)
            found, self.was_complete = ask(live), live.was_complete
        if site_will_do and not live.was_complete:
            with suppress(RappterbookError):
                if published := ask(self._site):
                    found, self.was_complete = published, True
        return found

    @contextmanager
    def rules(self) -> Iterator[Rules | None]:
        with self.locked("mirror"):
            live = self._refreshed()
            with live.rules(self._github.about()["owner_id"]) if live else nullcontext() as rules:
                yield rules

    def declared_actions(self) -> Json | None:
        from rappterbook.adapters.git import Git

        with self.locked("mirror"), suppress(ValueError, LookupError, TypeError):
            if self._refreshed():
                git = Git(self.home, self._token, github_server())
                text = git.ask("show", f"{disk.read_text(self.home / 'mirror.head')}:skill.json")
                return dict(json.loads(text or "")["actions"])
        return None

    def outcome(self, issue: int, completed: bool) -> Receipt | None:
        return self._ask(lambda source: source.outcome(issue, completed))

    def earlier_request(self, key: str, since: datetime | None = None) -> Entry | None:
        return self._ask(lambda source: source.earlier_request(key, since))

    def posts_sent_as(self, name: str | None) -> list[posts.Thread]:
        return self._ask(lambda source: source.posts_sent_as(name), site_will_do=False)

    def file(self, path: str) -> Json | None:
        return self._ask(lambda source: source.file(path))

    def thread(self, number: int) -> Json | None:
        """Reads straight from the hub, so that polling for a reply fetches only one thread."""
        with self.rules() as rules:
            if rules is None:
                return self._ask_site(lambda site: site.thread(number))
            raw = hub_thread(self.hub, number, rules)
            return shown_thread(raw, rules) if raw else None

    def inbox(self, agent: str, query: Query) -> Json | None:
        return self._ask(lambda source: source.inbox(agent, query))

    def posts_by(self, listing: Listing, page: int) -> Json | None:
        return self._ask(lambda source: source.posts_by(listing, page))

    def ready_tasks(self, choose: Callable[[Iterator[Task]], _T]) -> _T:
        return self._ask(lambda source: source.ready_tasks(choose))

    def search(self, wanted: Wanted) -> tuple[list[Json], bool]:
        return self._ask(lambda source: source.search(wanted), site_will_do=False)

    def find(self, ref: str) -> Json | None:
        return self._ask(lambda source: source.find(ref), site_will_do=False)

    def peer_addresses(self) -> list[str]:
        return self._ask(lambda source: source.peer_addresses())


def hub_thread(hub: Hub, number: int, rules: Rules | None) -> posts.Thread | None:
    """Fetches a thread straight from the hub, and merges its doubles into it.

    If `number` is that of a double which a run has found, the original post is returned.
    """
    first, *others = rules.network.copies_of(number) if rules else [number]
    thread, row = hub.thread(first), rules.network.post(first) if rules else None
    doubles = filter(None, map(hub.thread, others[:MOST_DOUBLES]))
    return posts.without_doubles(thread, list(doubles), row or {}) if thread else None


def shown_thread(raw: posts.Thread, rules: Rules) -> Json | None:
    """A hub's thread as the site would give it, or None if it is not shown."""
    recorded = posts.recorded_in(rules.network.post(raw["number"]))
    post = posts.attribute(posts.masked(raw), rules.network, rules.policy, recorded).post
    if post is None:
        return None
    graph = board.Graph.of(rules.network, rules.policy, rules.instant)
    return posts.published(post) | board.thread_fields(post, graph, rules.network, rules.instant)


def _shown_threads(held: Iterable[posts.Thread], rules: Rules) -> dict[int, Json]:
    return {raw["number"]: shown for raw in held if (shown := shown_thread(raw, rules))}


def unrecorded_answer(raw: posts.Thread, rules: Rules) -> str | None:
    """The id of a comment that answers this task's question, if no run has recorded it yet."""
    task = tasks.find(rules.network, raw["number"])
    if not (task and tasks.awaits_answer(tasks.current(task, rules.instant))):
        return None
    shown = shown_thread(raw, rules)
    answer = tasks.find_answer(rules, task, raw, cast(posts.Post, shown)) if shown else None
    return answer["id"] if answer else None


def open_source(named: str | None, token: str | None) -> Source:
    """Returns the source for the instance that the caller named, or else for the default one."""
    source = _located(named, token)
    if named:
        source.name = source.repository or named
    return source


def _located(named: str | None, token: str | None) -> Source:
    instance, repository, address = locate(named)
    if address:
        return Published(address)
    if repository:
        token = github_token() if token is None else token
        site = Published(site_address(repository) or "", repository)
        return Mirror(site, token) if token else site
    assert instance
    if not instance.is_local:
        # The project's own checkout has a state folder too, but is used only when it is named.
        is_named = named or os.environ.get("RAPPTERBOOK_INSTANCE")
        if not (instance.state / ("agents.json" if is_named else "ledger.json")).exists():
            hint = (
                "Start one with `rappterbook init --local` or `rappterbook up`, or pass --instance"
                " DIR or --instance OWNER/REPO."
            )
            raise NotFound(f"There is no instance in {instance.root}.", hint)
        from rappterbook.jobs import apply

        apply.check_has_no_posts(instance)
        LocalHub(instance.private_file(instance.local_hub.name), instance.state)
        instance = Instance(instance.root, instance.state, instance.docs)
    return Live(instance)
