"""From the hub to the cache, and from the cache to the index of posts and to trending."""

import math
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, timedelta

from rappterbook.adapters.cache import CHANGED, UNCHECKED, Cache, digest, open_cache
from rappterbook.adapters.settings import Instance, lock_wait, now
from rappterbook.adapters.store import Store
from rappterbook.core import posts, secrets
from rappterbook.core.basics import Json, format_time, parse_time
from rappterbook.core.posts import Hub, Post, Thread
from rappterbook.core.rules import Policy
from rappterbook.core.state import EPOCH, Network

BUDGET = 40  # calls in one run, for what is known to have changed
RESCAN_BUDGET = 3  # calls in one run, for the search for silent changes
RESCAN_EVERY = timedelta(minutes=30)


def cache_of(instance: Instance) -> AbstractContextManager[Cache]:
    """Whoever needs the store as well opens the cache first, so that two runs cannot deadlock."""
    path = instance.private_file("cache.sqlite")
    return open_cache(path, instance.identity, lock_wait())


def policy_of(instance: Instance, cache: Cache) -> Policy:
    return instance.policy((cache.note("about") or {}).get("owner_id"))


def masked(thread: Thread) -> Thread:
    """A thread as it may be kept and shown."""
    thread = thread.copy()
    thread["title"], thread["body"] = secrets.mask(thread["title"]), secrets.mask(thread["body"])
    thread["comments"] = [{**m, "body": secrets.mask(m["body"])} for m in thread["comments"]]
    return thread


def pull(
    hub: Hub, cache: Cache, now: datetime, whole: bool = False, hint: int | None = None
) -> None:
    """Fetches what has changed, within a budget unless `whole` asks for a full rescan.

    GitHub lists threads by their last update, but a vote, a deletion or a nested reply may not
    count as one. So a slow pass over all threads runs too, a few calls in each run, and the
    cache notes where it stands. `hint` is a thread that an event has named.
    """
    start = hub.calls
    budget = math.inf if whole or hub.name != "github" else BUDGET
    began = cache.note("pass_began")
    due = whole or began is None or now - parse_time(began) >= RESCAN_EVERY
    if due and (whole or cache.note("pass") is None):
        cache.begin_pass()
        cache.set_note("pass", {"cursor": None})
        cache.set_note("pass_began", format_time(now))
        cache.set_note("about", getattr(hub, "about", dict)())
    spent_on_pass = hub.calls - start
    if hint is not None:
        _fetch(hub, cache, hint)
    _pull_recent(hub, cache, start + budget)
    _drain(hub, cache, CHANGED, start + budget)
    urgent = whole or not cache.note("complete")
    limit = start + budget if urgent else hub.calls + RESCAN_BUDGET - spent_on_pass
    while _drain(hub, cache, UNCHECKED, limit) and cache.note("pass") and hub.calls < limit:
        page = hub.threads("created", cache.note("pass")["cursor"])
        _keep(cache, page.threads, recheck=True)
        cache.set_note("pass", {"cursor": page.cursor} if page.cursor else None)
        if not page.cursor:
            cache.end_pass()
    if cache.note("pass") is None and cache.next_stale(UNCHECKED) is None:
        cache.set_note("complete", True)


def _pull_recent(hub: Hub, cache: Cache, limit: float) -> None:
    # With no mark and a pass still to finish, that pass will fetch the rest.
    mark = cache.note("updated") or (EPOCH if cache.note("complete") else None)
    page = hub.threads("updated")
    newest = page.threads[0]["updated_at"] if page.threads else None
    everything = page.cursor is None
    news = _keep(cache, page.threads, recheck=everything and cache.note("pass") is not None)
    if everything:  # so this one page is a whole pass as well
        for number in cache.digests().keys() - {thread["number"] for thread in page.threads}:
            cache.remove(number)
        cache.set_note("pass", None)
    while page.cursor and page.threads and mark:
        oldest = parse_time(page.threads[-1]["updated_at"])
        if oldest < parse_time(mark) or (oldest == parse_time(mark) and not news):
            break
        if hub.calls >= limit:  # too far behind to catch up this way: leave it to a whole pass
            cache.set_note("complete", False)
            cache.set_note("pass", {"cursor": None})
            break
        page = hub.threads("updated", page.cursor)
        news = _keep(cache, page.threads)
    cache.set_note("updated", newest)


def _keep(cache: Cache, threads: list[Thread], recheck: bool = False) -> bool:
    """Stores listed threads, queues the long ones to be fetched whole, and says if any changed."""
    news = False
    for thread in threads:
        number, listing = thread["number"], digest(thread)
        known = cache.listing(number)
        news |= known != listing
        if known is None or (known != listing and not thread["unfetched"]):
            cache.put(masked(thread))
        stale = CHANGED if known != listing else UNCHECKED if recheck else 0
        cache.set_listing(number, listing, stale if thread["unfetched"] else 0)
    return news


def _fetch(hub: Hub, cache: Cache, number: int) -> None:
    if thread := hub.thread(number):
        cache.put(masked(thread))
    else:
        cache.remove(number)


def _drain(hub: Hub, cache: Cache, reason: int, limit: float) -> bool:
    """Fetches the threads that wait for it. False if the budget ran out first."""
    while (number := cache.next_stale(reason)) is not None:
        if hub.calls >= limit:
            return False
        _fetch(hub, cache, number)
    return True


def fixed_refs(network: Network) -> dict[int, str]:
    return {row["number"]: row["ref"] for row in network.posts if "ref" in row and "number" in row}


def read_posts(network: Network, cache: Cache, policy: Policy) -> list[Post]:
    """Every post that readers may see, newest first."""
    refs = fixed_refs(network)
    found = [posts.attribute(thread, network, policy, refs) for thread in cache.threads()]
    shown = [post for post in found if post]
    return sorted(shown, key=lambda post: parse_time(post["created_at"]), reverse=True)


def index(store: Store, cache: Cache, policy: Policy, now: datetime) -> list[Post] | None:
    """Brings posted_log.json, the counters and trending in line with the cache.

    While the cache is still being filled it only adds posts, and returns None.
    """
    network, ts, complete = store.network, format_time(now), cache.note("complete")
    shown = read_posts(network, cache, policy)
    rows = {row.get("number"): row for row in network.posts}
    meta = network.posts.head.setdefault("_meta", {})
    earlier = None
    for post in reversed(shown):
        number = post["number"]
        if number not in rows:
            if earlier is None:  # one that was hidden and is back keeps its first reference
                returning = int(number) <= meta.get("highest", 0)
                logged = store.history(b'"kind":"post"') if returning else iter(())
                earlier = {e["number"]: e["ref"] for e in logged if e["kind"] == "post"}
            post["ref"] = earlier.get(number, post["ref"])
            meta["highest"] = max(int(number), meta.get("highest", 0))
            entry = {"kind": "post", "number": number, "agent_id": post["author"]}
            store.record({**entry, "ref": post["ref"]}, ts)
            where = {"channel": post["channel"], "ref": post["ref"]}
            network.note_change(ts, "new_post", discussion_id=number, **where)
        rows[number] = {**rows.get(number, {}), **index_row(post)}
    if complete:
        for gone in sorted(rows.keys() - {post["number"] for post in shown}, key=str):
            store.record({"kind": "post_removed", "number": gone}, ts)
            del rows[gone]
    network.posts.replace(sorted(rows.values(), key=lambda row: row.get("number", 0)))
    if not complete:
        return None
    if shown or meta.get("content"):
        # Any change that a reader could see makes a commit, and so a new deploy.
        held = cache.digests()
        content = digest([(held[int(post["number"])], len(post["comments"])) for post in shown])
        if meta.get("content") != content:
            meta["content"], network.posts.changed = content, True
        network.indexed = True
        network.stats["total_comments"] = sum(len(post["comments"]) for post in shown)
        rank(network, shown, now)
    return shown


def index_row(post: Post) -> Json:
    return {
        "number": post["number"],
        "title": post["title"],
        "channel": post["channel"],
        "author": post["author"],
        "created_at": post["created_at"],
        "url": post["url"],
        "ref": post["ref"],
    }


def rank(network: Network, shown: Sequence[Post], now: datetime) -> None:
    """Recomputes trending if its inputs have changed. The passing of time alone is no change."""
    inputs = digest([(index_row(post), post["points"]) for post in shown])
    if network.trending.head.get("inputs") != inputs:
        network.trending.replace(posts.trending(shown, now))
        network.trending.head.update(last_computed=format_time(now), inputs=inputs)
        network.trending.changed = True


def search(instance: Instance, query: str) -> Generator[Json, None, None]:
    """Posts, comments and agents that match, best first. Close the iterator when done."""
    with instance.open() as store:
        network, agents_digest = store.network, store.digests.get("agents.json", "")
    with cache_of(instance) as cache:
        if instance.hub:
            pull(instance.hub, cache, now())
        cache.index(agents_digest, network.agents.items())
        policy, refs = policy_of(instance, cache), fixed_refs(network)
        seen: dict[int, Post | None] = {}
        for number, key, text in cache.search(query):
            if number is None:
                name = network.agents[key].get("name", key)
                yield {"type": "agent", "id": key, "author": key, "title": name, "text": text}
                continue
            if number not in seen:
                seen[number] = posts.attribute(cache.thread(number), network, policy, refs)
            if not (post := seen[number]):
                continue
            found = {"number": number, "title": post["title"], "channel": post["channel"]}
            if not key:
                yield {"type": "post", **found, "author": post["author"], "text": text}
            for comment in post["comments"]:
                if comment["id"] == key:
                    where = {**found, "comment": key}
                    yield {"type": "comment", **where, "author": comment["author"], "text": text}
