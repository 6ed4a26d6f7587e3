"""Keeping things in step: the hub into the index, the log into the index, the index into the state.

    the hub ---pull---> the index <---catch_up--- the state and its log
                            +-----record_posts----------^

Each step does work in proportion to what has changed since it last ran. The docstring of
adapters/index.py shows how a thread passes through the steps. Code that needs both locks must take
the store's before the index's.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime, timedelta
from functools import cache, cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple, TypedDict, TypeVar, cast

from rappterbook.adapters import disk
from rappterbook.adapters.index import (
    CannotWrite,
    Document,
    FilingKey,
    Index,
    Listing,
    NewMessage,
    Note,
    in_memory,
    with_index,
)
from rappterbook.adapters.instance import Instance, lock_wait, now
from rappterbook.adapters.store import NumberedFrom, Store
from rappterbook.core import inbox, posts, social, tasks
from rappterbook.core.actions import Policy, own_id
from rappterbook.core.basics import (
    Json,
    RappterbookError,
    RateLimited,
    Unavailable,
    encode,
    format_time,
    parse_time,
)
from rappterbook.core.log import subjects_of, without_text
from rappterbook.core.moderation import IN_QUEUE, erased_agents
from rappterbook.core.posts import About, Budget, Changes, Hub, Post, Shown, Thread
from rappterbook.core.records import (
    EVERYTHING,
    Decision,
    DecisionKey,
    Entry,
    MessageKey,
    Poke,
    PostRow,
    Subject,
    Task,
)
from rappterbook.core.rules import DORMANT_AFTER, Rules, is_moderation
from rappterbook.core.state import Network, kept_since

BUDGET = 40  # One `pull` may make this many calls to the hub, unless it is given another budget.
# The receipt of an applied action stays in an inbox for this many log entries. However fast others
# make the log grow, it also stays for as long as an active agent may be silent.
RECENT_ENTRIES = 5000
RECEIPTS_KEPT = DORMANT_AFTER
LISTING_LOCK = "listing.lock"  # A local writer holds it while it records what the hub has.
# These fields of a post are copied to its row in posted_log.json.
ROW = ("number", "title", "channel", "author", "created_at", "url", "ref")

_T = TypeVar("_T")
_HOUR = 3600 * 10**6  # In microseconds.
_LONGEST_LAG = timedelta(hours=1)  # If a comment exists, the hub returns it within this time.
_FOR_EVER = "9999-12-31T23:59:59Z"


# The values that this module keeps in the index


class Progress(NamedTuple):
    """How much of the hub the index has fetched. Most fields are those of the last `Changes`."""

    cursor: Json | None = None
    complete: bool = False
    about: About = {}
    waiting: Sequence[int] = ()
    read_at_end: Sequence[int] = ()
    # Another run has recorded these threads differently from how this index has them, and they are
    # still in `waiting`. Until one is read whole, its earlier comments here may be out of date.
    doubted: Sequence[int] = ()


class Position(TypedDict):
    """A value that changes when the state or the settings do. Computing it reads no file."""

    signature: list[object]
    settings: list[list[str] | None]  # These are the lists of accounts that affect what is shown.


class Followed(TypedDict):
    """How much of the log the index has read."""

    seq: int  # This and `hash` identify the last entry that was read.
    hash: str
    basis: list[object]  # See `_basis`.
    horizon: str  # The index has dropped what was logged before this time.
    receipts_from: str  # It has every receipt that was logged since this time.
    start: NumberedFrom  # After this entry, cursors are positions in the log.
    oldest_poke: str  # The time of the oldest row in pokes.json.
    posts: str | None  # The digest of posted_log.json.


class LocalRuns(NamedTuple):
    """Counts the runs of local writers: `begun` is the last to start, `ended` the last to end."""

    begun: int = 0
    ended: int = 0


LOCAL_RUNS = Note("listings", LocalRuns(), LocalRuns._make)
_PROGRESS = Note("hub", Progress(), lambda fields: Progress(*fields))
_POSITION = Note[Position | None]("position", None)
_FOLLOWED = Note[Followed | None]("log", None)
_CHECKED = Note("checked", "")  # The day on which the index was last checked for damage.
_QUEUE_TIDIED = Note("queue", 0)  # The log's last `seq` when `mod queue` was last tidied.
# The index's version when the search tables were last filled.
_SEARCHED = Note[int | None]("searched", None)


def using_index(instance: Instance, work: Callable[[Index], _T]) -> _T:
    return with_index(instance.private_file("index.sqlite"), instance.identity, lock_wait(), work)


def check_daily(index: Index) -> None:
    if index.note(_CHECKED) != (today := str(now().date())):
        index.check()
        index.set_note(_CHECKED, today)


def progress(index: Index) -> Progress:
    return index.note(_PROGRESS)


def log_hash(index: Index) -> str | None:
    """Returns the hash of the last log entry that the index has read."""
    followed = index.note(_FOLLOWED)
    return followed["hash"] if followed else None


def policy_of(instance: Instance, index: Index) -> Policy:
    """Returns the instance's policy, with the repository's owner added as an operator."""
    learned = instance.hub.owner() if instance.can_reach_hub and instance.hub else None
    return instance.policy(learned or progress(index).about.get("owner_id"))


# From the hub into the index


def pull(hub: Hub, index: Index, budget: Budget | None = None) -> None:
    """Fetches the threads that have changed, and those marked `needs_fetching`, into the index.

    Every runner has an index of its own, and in Actions a run that an event starts cannot save its
    index. So the state may record a newer version of a thread than this index has. Unless such
    threads were fetched again, an older index would undo what a later run had recorded.
    """
    budget = budget or Budget(BUDGET)
    while not _pull_from_cursor(hub, index, budget):
        budget = budget._replace(rescan=False)


def _pull_from_cursor(hub: Hub, index: Index, budget: Budget) -> bool:
    """Does one `pull`. Returns False if another process has moved the cursor meanwhile."""
    last, to_fetch = progress(index), index.to_fetch()
    budget = budget._replace(wanted=[*budget.wanted, *to_fetch])
    if not last.complete:
        copies = index.thread_copies().values()
        lacking = (copy.number for copy in copies if copy.digest is None)
        budget = budget._replace(expected=[n for n in lacking if not index.is_deleted(n)])
    for step in hub.changes(last.cursor, budget, now()):
        doubted = sorted({*last.doubted, *to_fetch}.intersection(step.waiting))
        reached = Progress(
            step.cursor, step.complete, step.about, step.waiting, step.read_at_end, doubted
        )
        if step.threads or step.ends or step.gone or step.reset or encode(reached) != encode(last):
            with index.writing():
                if progress(index).cursor != last.cursor:
                    return False
                _keep_changes(index, step)
                index.set_note(_PROGRESS, reached)
            last = progress(index)
    return True


def _keep_changes(index: Index, step: Changes) -> None:
    if step.reset:
        index.forget_threads()
    for number in step.gone:
        index.put_thread(number, None)
    for thread in step.threads:
        index.put_thread(thread["number"], posts.masked(thread))
    for end in step.ends:
        if copy := index.thread(end["number"]):
            index.put_thread(end["number"], posts.joined(copy, posts.masked(end)))


# Filing


class _History(NamedTuple):
    """What earlier runs have recorded of a thread."""

    recorded: PostRow  # See `posts.recorded_in`.
    arrivals: Mapping[str, str]  # The cursor of each logged message, by its key.


class Filing:
    """Decides what readers see of threads, pokes and log entries, and puts that in the index.

    It records which agents, channels and accounts each result depends on (its subjects), and a
    snapshot of each subject's relevant fields (its fact). When a log entry changes a subject's
    fact, everything that depends on that subject is filed again.
    """

    def __init__(
        self, index: Index, network: Network, policy: Policy, head: int, start: NumberedFrom
    ) -> None:
        """`head` is the log's last `seq`. After `start`, cursors are positions in the log."""
        self._index, self._network, self._policy = index, network, policy
        self._head, self._start = head, start
        self._with_facts: set[Subject] = set()

    @classmethod
    def of(cls, index: Index, store: Store, policy: Policy) -> "Filing":
        """Returns a `Filing` with which to look into threads, and not to file them."""
        return cls(index, store.network, policy, store.ledger.seq, store.numbered_from)

    @cached_property
    def _erased(self) -> set[str]:
        return erased_agents(self._network)

    def _fact(self, subject: Subject) -> bytes:
        """Returns, as JSON, every field of a subject that filing or a page's byline reads."""
        network, name = self._network, subject.name
        if subject.kind == "agent" and (key := network.agents.find(name)):
            fields = ("owner", "owner_login", "former_owners", "name", "avatar_seed", "framework")
            profile = list(map(network.agents[key].get, fields))
            is_barred = self._policy.bars_agent(network, key)
            return encode([key, *profile, is_barred, social.related(network, key, "mutes")])
        if subject.kind == "channel":
            return encode([name in network.channels, network.is_closed(name)])
        is_account = subject.kind == "account"
        return encode(is_account and DecisionKey.account_ban(name) in network.decisions)

    def _file(self, key: FilingKey, items: Iterable[inbox.Item], subjects: set[Subject]) -> None:
        # Ids and slugs are ASCII, so no log entry can change a subject that is not.
        subjects = {each for each in subjects if each.isascii() and each.isprintable()}
        self._index.file_items(key, items)
        self._index.set_subjects(key, subjects)
        self._index.add_facts({each: self._fact(each) for each in subjects - self._with_facts})
        self._with_facts |= subjects

    def thread(self, number: int) -> None:
        """Files the index's copy of a thread, or removes what was filed if there is no copy."""
        thread = self._index.thread(number)
        # A post depends on its doubles, even on one that no longer has its request id.
        first = self._copies(number, thread)[0]
        if first != number and (original := self._index.thread(first)):
            self._one_thread(first, original)
        self._one_thread(number, thread)

    def _copies(self, number: int, thread: Thread | None) -> list[int]:
        """`Network.copies_of`, but without searching the rows for a thread that is no copy."""
        if thread and "edited_at" not in thread and posts.tag_in(thread["body"]) is None:
            return [number]
        return self._network.copies_of(number)

    def _one_thread(self, number: int, stored: Thread | None) -> None:
        index = self._index
        if stored and (thread := self._clean(stored, history := self._history(number))):
            accounts: dict[str, int | None] = {MessageKey.post(number): thread["account"]}
            accounts |= {MessageKey.comment(m["id"]): m["account"] for m in thread["comments"]}
            shown = posts.attribute(thread, self._network, self._policy, history.recorded)
            reused = posts.reused_ids(thread, history.arrivals, history.recorded)
            self.post(number, shown._replace(reused_ids=reused), accounts, history.arrivals)
        elif index.has_filed(number):
            self.post(number, Shown(None), {}, {})
        index.mark_filed(number)

    def _history(self, number: int) -> _History:
        return _History(self._index.recorded(number), self._index.arrivals(number))

    def authors(self, number: int) -> dict[str | None, str]:
        """Returns the author of each message in a thread that is shown, hidden or held back.

        The keys are comments' ids, and None for the post. A barred author's messages are left out.
        """
        if not (thread := self.cleaned(number)):
            return {}
        shown = posts.attribute(thread, self._network, self._policy, self._index.recorded(number))
        authors = {each.comment: each.author for each in shown.withheld}
        for key, message in inbox.messages(shown.post) if shown.post else ():
            for copy in (key, *map(MessageKey, message.get("doubles", ()))):
                authors[copy.comment_id] = message["author"]
        return authors

    def shown_copy(self, number: int, comment: str) -> str:
        """Returns a comment's own id or, if it is a double, that of the comment that it repeats."""
        thread = self.cleaned(number)
        for each in thread["comments"] if thread else ():
            if any(double["id"] == comment for double in each.get("doubles", ())):
                return each["id"]
        return comment

    def cleaned(self, number: int) -> Thread | None:
        """Returns the index's copy of a thread, without erased text and without doubles."""
        thread = self._index.thread(number)
        return self._clean(thread, self._history(number)) if thread else None

    def _clean(self, thread: Thread, history: _History) -> Thread | None:
        if self._erased:
            thread = posts.without_words_of(thread, self._erased, self._network, self._policy)
            self._index.replace_text(thread["number"], thread)
        return self._without_doubles(thread, history)

    def _without_doubles(self, thread: Thread, history: _History) -> Thread | None:
        """Returns the thread with its doubles merged, or None if it is itself a double.

        A recorded double stays one even if the first copy has gone, or it would be delivered again.
        """
        index, number = self._index, thread["number"]
        first, *recorded = self._copies(number, thread)
        if first != number:
            return None
        name = posts.sent_as(thread["account"], thread["body"])
        doubles: list[Thread] = []
        if name and len(sent := index.sent_as(name)) > 1:
            # A double that is recorded under another post stays that post's, whatever it says now.
            with_same_id = [
                each
                for each in sent
                if self._copies(each["number"], each)[0] in (number, each["number"])
            ]
            numbers = [each["number"] for each in with_same_id]
            listed = {MessageKey.post(each) for each in numbers if self._has_been_listed(each)}
            known = {
                key: MessageKey.post(each)
                for each in numbers
                for key in index.recorded(each).get("doubles", ())
            }
            groups = {g[0]["number"]: g[1:] for g in posts.sort_copies(with_same_id, listed, known)}
            if number not in groups:
                return None
            doubles = groups[number]
        # An edit may have taken the request id out of a copy's header.
        others = set(recorded).difference(each["number"] for each in doubles)
        doubles += filter(None, map(index.thread, sorted(others)))
        return posts.without_doubles(thread, doubles, history.recorded, history.arrivals)

    def _has_been_listed(self, number: int) -> bool:
        """Whether a run has listed a post, though a moderator may have hidden it since."""
        is_hidden = DecisionKey.message("hide", number) in self._network.decisions
        return is_hidden or self._network.post(number) is not None

    def post(
        self,
        number: int,
        shown: Shown,
        accounts: Mapping[str, int | None],
        arrivals: Mapping[str, str],
    ) -> None:
        """Files what is shown of a thread.

        By a message's key, `accounts` has its account, and `arrivals` its cursor if it is logged.
        """
        start = parse_time(self._start["ts"])
        new_keys: set[MessageKey] = set()

        def cursor(key: str, ts: str) -> str:
            if key in arrivals:
                return arrivals[key]
            if parse_time(ts) <= start:
                return inbox.timed(ts, key)
            new_keys.add(MessageKey(key))
            return inbox.provisional(self._head, inbox.timed(ts, key))

        mail = inbox.ThreadMail(self._network, number, cursor, self._start["ts"])
        items = list(mail.items(shown))
        # An edit can make a message larger, so it is new until the hourly limits have seen it.
        for key, message in inbox.messages(shown.post) if shown.post else ():
            if accounts.get(key) and (edited_at := message.get("edited_at")):
                cursor(key.as_edited_at(edited_at), edited_at)
        subjects = {*shown.subjects, *map(Subject.agent, mail.named)}
        self._index.file_post(number, shown.post, accounts, mail.copies(items, accounts))
        self._file(FilingKey.thread(number), items, subjects)
        self._index.file_listeners(number, mail.listeners())
        self._index.set_new_keys(number, new_keys)

    def pokes(self, targets: Iterable[str] | None = None) -> None:
        """Files the pokes sent to these agents, or to all agents if `targets` is None."""
        for name, rows in self._pokes_by_target(None if targets is None else set(targets)).items():
            items = list(inbox.poke_items(rows, self._index.poke_arrivals(name)))
            senders = {item.sender for item in items}
            barred = {name for name in senders if self._policy.bars_agent(self._network, name)}
            shown = (item for item in items if item.sender not in barred)
            self._file(FilingKey.pokes(name), shown, set(map(Subject.agent, senders)))

    def _pokes_by_target(self, targets: set[str] | None) -> dict[str, list[Poke]]:
        agents, pokes = self._network.agents, self._network.pokes
        rows: Iterable[Poke] = pokes
        if targets is not None and len(targets) < 20:  # A few queries cost less than parsing all.
            keys = (agents.find(name) or name for name in targets)
            rows = [row for key in keys for row in pokes.where(target_agent=key)]
        found: dict[str, list[Poke]] = {name: [] for name in targets or ()}
        for row in rows:
            name = row.get("target_agent", "").lower()
            if name.isascii() and name.isprintable() and (targets is None or name in targets):
                found.setdefault(name, []).append(row)
        return found

    def _entry(self, entry: Entry) -> None:
        """Files the inbox items of an action's entry: its receipt, and its news for others."""
        items = list(inbox.entry_items(entry, self._network, self._start["seq"]))
        # The receipt goes to the named agent or to the login's own agent, depending on who owns
        # them. So the result depends on both.
        names = (entry.get("agent_id"), own_id(entry.get("login") or ""))
        self._file(FilingKey.entry(entry["seq"]), items, {Subject.agent(n) for n in names if n})

    def follow(self, entries: Iterable[Entry], head: Followed) -> None:
        """Reads log entries up to `head`, oldest first, and files again what they changed."""
        subjects: set[Subject] = set()
        poked: set[str] = set()
        for entry in entries:
            if entry["kind"] == "arrived":
                self._add_message_cursors(entry)
            if entry["kind"] == "redaction":
                self._redact(map(int, entry["lines"]))
            if _is_poke(entry):
                self._add_poke_cursor(entry)
                poked.add(entry["payload"]["target_agent"])
            if _gives_items(entry, head):
                self._keep(entry)
            subjects |= _subjects_of(entry)
        self._index.touch(subjects)
        self._file_again(self._outdated_by(subjects) | set(map(FilingKey.pokes, poked)))

    def _keep(self, entry: Entry) -> None:
        """Stores the index's copy of an action's entry, and files it."""
        self._index.put_entry(entry, _is_routine(entry), is_moderation(entry))
        self._entry(entry)

    def _redact(self, seqs: Iterable[int]) -> None:
        """Takes the text out of the index's copies of these entries, as the log has done."""
        for seq in filter(self._index.has_entry, seqs):
            self._keep(without_text(self._index.entry(seq)))

    def _add_message_cursors(self, entry: Entry) -> None:
        places = enumerate(entry["messages"])
        cursors = {key: inbox.logged(entry["seq"], f"{place:05}") for place, key in places}
        self._index.add_arrivals(entry["number"], cursors, entry["ts"])

    def _add_poke_cursor(self, entry: Entry) -> None:
        if entry["seq"] > self._start["seq"]:
            payload, sender = entry["payload"], entry.get("agent_id") or ""
            key = inbox.poke_key(entry["timestamp"], sender, payload.get("message", ""))
            cursor = inbox.logged(entry["seq"], "p")
            self._index.add_poke_arrival(payload["target_agent"], key, cursor, entry["ts"])

    def _outdated_by(self, subjects: Iterable[Subject]) -> set[FilingKey]:
        """Updates these subjects' facts, and returns the filings that depended on the old facts."""
        outdated: set[FilingKey] = set()
        for subject in subjects:
            if subject.kind == "post":
                outdated.add(FilingKey.thread(int(subject.name)))
            elif (old := self._index.fact(subject)) and old != (fact := self._fact(subject)):
                self._index.replace_fact(subject, fact)
                outdated.update(self._index.resting_on(subject))
        return outdated

    def _file_again(self, outdated: set[FilingKey]) -> None:
        """Entries and pokes are filed at once. Threads are marked, and `catch_up` files them."""

        def names(kind: str) -> list[str]:
            return [key.name for key in outdated if key.kind == kind]

        self._index.file_again(map(int, names("thread")))
        for seq in names("entry"):
            self._entry(self._index.entry(int(seq)))
        if targets := names("pokes"):
            self.pokes(targets)


def _subjects_of(entry: Entry) -> set[Subject]:
    """Returns the subjects that an entry may have changed.

    An erasure normally has everything filed again, and any account can repeat its erasure without
    limit. So a repeat has no subjects. It changes only the log entries that it redacts, and a
    `redaction` entry lists those.
    """
    is_repeated_erasure = entry.get("action") == "erase_agent" and entry.get("confirmed")
    return set() if is_repeated_erasure else subjects_of(entry)


def _is_routine(entry: Entry) -> bool:
    """Says whether an action's only inbox item is the receipt that says it was applied."""
    return entry["outcome"] == "applied" and "news" not in entry and not is_moderation(entry)


def _is_poke(entry: Entry) -> bool:
    return entry.get("action") == "poke" and "payload" in entry


def _gives_items(entry: Entry, head: Followed) -> bool:
    is_recent = entry["seq"] > head["seq"] - RECENT_ENTRIES or entry["ts"] >= head["receipts_from"]
    return entry["kind"] == "action" and (is_recent or not _is_routine(entry))


def file_posts(index: Index, store: Store, policy: Policy, shown: Iterable[Post]) -> None:
    """Files posts that are on no hub, such as a data file's. `shown` must be oldest first."""
    start: NumberedFrom = {"seq": store.numbered_from["seq"], "ts": _FOR_EVER}
    filing = Filing(index, store.network, policy, store.ledger.seq, start)
    for place, post in enumerate(shown, 1):
        filing.post(place, Shown(post), {}, {})


# From the state and its log into the index


def _position(store: Store, policy: Policy) -> Position:
    listed = (policy.operators, policy.blocked, policy.allowed, policy.workers)
    settings = [accounts if accounts is None else sorted(map(str, accounts)) for accounts in listed]
    return {"signature": store.signature(), "settings": settings}


def is_current(index: Index, store: Store, policy: Policy) -> bool:
    """Whether `catch_up` would have nothing to do."""
    return index.note(_POSITION) == _position(store, policy) and not index.to_file()


def catch_up(index: Index, store: Store, policy: Policy) -> None:
    """Updates the index from a store, which may be unsaved. Call it inside `index.writing`."""
    position, followed = _position(store, policy), index.note(_FOLLOWED)
    if followed is None or index.note(_POSITION) != position:
        followed = _follow_log(index, store, policy, followed)
        index.set_note(_FOLLOWED, followed)
        index.set_note(_POSITION, position)
    filing = Filing(index, store.network, policy, store.ledger.seq, followed["start"])
    for number in index.to_file():
        filing.thread(number)


def _follow_log(index: Index, store: Store, policy: Policy, last: Followed | None) -> Followed:
    """Reads the log entries after `last` into the index, and returns the new position.

    If those entries do not account for every change, it files everything again.
    """
    store.check()
    head = _head_of(store, policy)
    filing = Filing(index, store.network, policy, head["seq"], head["start"])
    if last and (entries := _entries_between(store, last, head)) is not None:
        filing.follow(entries, head)
        _drop_expired(index, last, head)
        if last["oldest_poke"] != head["oldest_poke"]:  # Some pokes have been pruned.
            filing.pokes(index.poked_before(head["oldest_poke"]))
    else:
        index.forget_log()
        filing.follow(reversed(list(_kept_entries(store, head))), head)
        _drop_expired(index, None, head)
        filing.pokes()
    if (last["posts"] if last else None) != head["posts"]:
        _compare_rows(index, store.network)
    return head


def _head_of(store: Store, policy: Policy) -> Followed:
    """Returns the `Followed` that the index will have once it has read all of this store's log."""
    numbered_from, pokes = store.numbered_from, store.network.pokes
    # We use the day of the last batch, not the clock, so that time alone changes no inbox.
    today = parse_time(store.last_saved or numbered_from["ts"]).date()
    horizon = f"{today - inbox.KEPT}T00:00:00Z"
    return {
        "seq": store.ledger.seq,
        "hash": store.ledger.hash,
        "basis": _basis(store, policy),
        "horizon": horizon,
        "receipts_from": f"{today - RECEIPTS_KEPT}T00:00:00Z",
        "start": {"seq": numbered_from["seq"], "ts": max(numbered_from["ts"], horizon)},
        "oldest_poke": format_time(kept_since(pokes[0])) if len(pokes) else "~",
        "posts": store.files.digests.get("posted_log.json"),
    }


def _basis(store: Store, policy: Policy) -> list[object]:
    """Returns what can change without a log entry, such as settings and files edited by hand."""
    files = store.files
    edited = (
        {name: files.digests[name] for name in files.edited()} if files.logged else files.digests
    )
    return [_position(store, policy)["settings"], edited, store.numbered_from]


def _entries_between(store: Store, last: Followed, head: Followed) -> list[Entry] | None:
    """Returns the entries after `last`, oldest first, or None if they do not cover every change."""
    if last["basis"] != head["basis"] or last["horizon"] > head["horizon"]:
        return None
    entries = list(takewhile(lambda entry: entry["seq"] > last["seq"], store.log.history()))[::-1]
    is_same_log = last["hash"] == (entries[0]["prev"] if entries else head["hash"])
    return entries if is_same_log and not any(map(_changes_everything, entries)) else None


def _changes_everything(entry: Entry) -> bool:
    return entry["kind"] in ("edit", "repair") or EVERYTHING in _subjects_of(entry)


def _kept_entries(store: Store, head: Followed) -> Iterator[Entry]:
    """Yields the entries from which a new index is filled, newest first."""
    for entry in store.log.history():
        if entry["seq"] <= head["seq"] - RECENT_ENTRIES and entry["ts"] < head["horizon"]:
            return
        if entry["kind"] == "arrived" or _is_poke(entry) or _gives_items(entry, head):
            yield entry


def _drop_expired(index: Index, last: Followed | None, head: Followed) -> None:
    """Drops the old data that a new index would not load, so that this one equals a new one."""
    # The horizon moves once a day. Until it does, only the entries that have just stopped being
    # recent need a look.
    checked = last["seq"] if last and last["horizon"] == head["horizon"] else 0
    after, up_to = checked - RECENT_ENTRIES, head["seq"] - RECENT_ENTRIES
    index.forget_entries(after, up_to, head["horizon"], head["receipts_from"])
    if not checked:
        index.forget_arrivals(before=head["horizon"])
    index.move_provisional_cursors(head["seq"])


def _compare_rows(index: Index, network: Network) -> None:
    """Marks the threads whose rows in posted_log.json, from another run, differ from the index.

    Either side may be the older, so such a thread is fetched again before it is next recorded.
    """
    copies, has_all = index.thread_copies(), progress(index).complete
    for row in filter(lambda row: row.get("number"), network.posts):
        number, recorded = row["number"], posts.recorded_in(row)
        copy = copies.pop(number, None)
        if copy and (copy.digest, copy.recorded) == (row.get("digest"), encode(recorded)):
            continue
        index.expect_thread(number)
        index.set_recorded(number, recorded)
        index.file_again([number])
        ours = copy.digest if copy else None
        # An index that is still being filled will fetch a missing thread in any case, unless it has
        # asked for that number before.
        is_settled = has_all or ours is not None or index.is_deleted(number)
        if row.get("digest") not in (None, ours) and is_settled:
            index.fetch_again(number)
    # The threads that are left have no row. If a run has listed a higher number, it has seen such
    # a thread and left it out, perhaps because it was deleted after the index had copied it.
    meta = network.posts.meta
    for copy in copies.values():
        if copy.is_shown and copy.number > meta.get("unlisted_up_to", 0):
            index.set_recorded(copy.number, {})
            index.file_again([copy.number])
            if copy.number <= meta.get("highest", 0):
                index.fetch_again(copy.number)


# Reading an instance


class OpenInstance:
    """An instance whose state and index are open, and show the same moment."""

    def __init__(self, instance: Instance, index: Index, store: Store, policy: Policy) -> None:
        self.instance, self.index, self.store, self.policy = instance, index, store, policy


def read(
    instance: Instance,
    work: Callable[[OpenInstance], _T],
    budget: Budget | None = None,
    searching: bool = False,
    failures: list[RappterbookError] | None = None,
) -> _T:
    """Calls `work` on an up-to-date index. It takes a lock only if the index is behind.

    With `searching`, the search tables are current too. If there is a list for `failures`, a
    failure of the hub is added to it and is not raised.
    """

    def attempt(index: Index) -> _T:
        if not (searching or budget) and _is_writer_at_work(instance, index):
            with index.reading():
                policy, position = policy_of(instance, index), index.note(_POSITION)
                with instance.read() as store:
                    if position == _position(store, policy):
                        return work(OpenInstance(instance, index, store, policy))
        if instance.can_reach_hub and instance.hub:
            # The state comes first, since it tells which threads must be fetched again.
            _when_current(instance, index, lambda opened: None)
            try:
                pull(instance.hub, index, budget or Budget(BUDGET, slow_pass=False))
            except (Unavailable, RateLimited) as error:
                if failures is None:
                    raise
                failures.append(error)
        return _when_current(instance, index, work, searching)

    try:
        return using_index(instance, attempt)
    except CannotWrite:  # A full disk must not stop a reader.
        with in_memory() as index:
            return attempt(index)


def _is_writer_at_work(instance: Instance, index: Index) -> bool:
    """Says whether a local writer is copying the hub's changes into the index at this moment.

    The commands that made those changes have not returned yet, so a reader need not see them.
    """
    begun, ended = index.note(LOCAL_RUNS)
    return 0 < ended < begun and disk.is_locked(instance.private / LISTING_LOCK)


def _when_current(
    instance: Instance, index: Index, work: Callable[[OpenInstance], _T], searching: bool = False
) -> _T:
    """Does `work`, after bringing the index in line with the state if it is not."""
    # A writer saves the state first and the index second. So we open the index first, or it might
    # be newer than the state that we read.
    with index.reading():
        policy = policy_of(instance, index)
        with instance.read() as store:
            if is_current(index, store, policy) and not (searching and _is_search_behind(index)):
                return work(OpenInstance(instance, index, store, policy))
    with ExitStack() as stack:
        with index.writing():
            opened = OpenInstance(instance, index, stack.enter_context(instance.read()), policy)
            catch_up(index, opened.store, policy)
            if searching:
                _file_documents(opened)
        with index.reading():
            return work(opened)


# Search. Its tables are brought up to date by a search, so that no other command pays for them.


def _is_search_behind(index: Index) -> bool:
    searched = index.note(_SEARCHED)
    return searched is None or bool(index.to_search() or index.touched_since(searched))


def _file_documents(opened: OpenInstance) -> None:
    index, network = opened.index, opened.store.network
    numbers, searched = index.to_search(), index.note(_SEARCHED)
    touched = {EVERYTHING} if searched is None else index.touched_since(searched)
    names = {subject.name for subject in touched if subject.kind == "agent"}
    if EVERYTHING in touched:
        names = {key.lower() for key in network.agents}

    def documents() -> Iterator[Document]:
        for number in numbers:
            if post := index.post(number):
                for key, message in inbox.messages(post):
                    title = post["title"] if key.is_post else ""
                    yield Document(number, key, title, posts.searchable(message))
        for name in names:
            found = network.agents.find(name)
            if found and not opened.policy.bars_agent(network, found):
                agent = network.agents[found]
                yield Document(None, name, f"{agent.get('name', '')} {found}", agent.get("bio", ""))

    index.replace_documents(numbers, names, documents())
    index.mark_searched()
    index.set_note(_SEARCHED, index.version)


# From the index into the state


def record_posts(index: Index, store: Store, policy: Policy, moment: datetime) -> None:
    """Brings posted_log.json, the log's arrivals, the counters and trending in line with the index.

    While the index is still being filled, this removes nothing and counts nothing. Of a doubted
    thread it records the post and the new messages, and the rest once that has been read whole.
    """
    catch_up(index, store, policy)
    network, reached = store.network, progress(index)
    unread = set(reached.waiting) - set(reached.read_at_end)
    numbers = [number for number in index.to_record() if number not in unread]
    _HourlyLimits(index, store, policy, moment).hold_excess()
    catch_up(index, store, policy)
    recorder = _Recorder(index, store, policy, moment)
    for number in list(filter(recorder.may_be_too_new, numbers)):
        numbers.remove(number)
        index.fetch_again(number)
    for number in numbers:
        if post := index.post(number):
            recorder.record(post, is_doubted=number in reached.doubted)
        elif reached.complete:
            recorder.remove(number)
            # With Discussions switched off every thread seems deleted, though it may come back.
            if reached.about.get("discussions", True):
                recorder.settle_if_deleted(number)
    catch_up(index, store, policy)
    if reached.complete and reached.about.get("discussions", True):
        _tidy_queue(index, store, policy, moment, set(numbers))
    if reached.complete:
        finished = set(numbers).difference(reached.doubted)
        index.mark_recorded(finished)
        if numbers and (finished or network.posts.changed) and network.posts.meta.get("highest"):
            _count_and_rank(index, network, moment)


def _tidy_queue(
    index: Index, store: Store, policy: Policy, moment: datetime, changed: set[int]
) -> None:
    """Drops each report and hold whose message has gone, or whose author has been shut out.

    It checks only the queue's entries that are on a thread in `changed`, that this index has not
    checked before, or that report a message which no run has seen. A message whose hold is dropped
    still counts as new, so if it reappears the hourly limits are applied to it again.
    """
    decisions = store.network.decisions
    if not (queue := list(decisions.where(kind=IN_QUEUE))):
        return
    filing = Filing.of(index, store, policy)
    authors, tidied = cache(filing.authors), index.note(_QUEUE_TIDIED)
    unfetched = {*progress(index).waiting, *index.to_fetch()}
    index.set_note(_QUEUE_TIDIED, store.ledger.seq)
    for key, entry in queue:
        number, is_unseen = entry["number"], entry["kind"] == "report" and "author" not in entry
        if number in unfetched or not (number in changed or entry["seq"] > tidied or is_unseen):
            continue
        present = authors(number)
        if author := present.get(entry.get("comment")):
            if is_unseen:
                decisions[key] = {**entry, "author": author}
        # A reporter may have read a comment that the hub has not yet returned to this run.
        elif not (is_unseen and present and moment - parse_time(entry["ts"]) < _LONGEST_LAG):
            del decisions[key]


def _count_and_rank(index: Index, network: Network, moment: datetime) -> None:
    if not network.lists_posts:
        network.keep_imported_counts()
    _, network.stats["total_comments"], checksum = index.totals()
    network.lists_posts = True
    rank(network, lambda: most_points(index, moment), checksum, moment)


def saved(index: Index, store: Store, policy: Policy) -> None:
    """Updates the index with the batch that the store has just saved.

    Its rows in posted_log.json came from this index, so they need not be compared with it.
    """
    if followed := index.note(_FOLLOWED):
        followed["posts"] = store.files.digests.get("posted_log.json")
        index.set_note(_FOLLOWED, followed)
    catch_up(index, store, policy)


class _HourlyLimits:
    """Holds back the new messages that are past their account's limit, until a moderator looks."""

    def __init__(self, index: Index, store: Store, policy: Policy, moment: datetime) -> None:
        self._index, self._store, self._policy, self._moment = index, store, policy, moment
        # Messages in a flood have the same timestamps, so they cause the same queries. Caching the
        # results is safe, because the caller holds the index's lock and this class never writes to
        # it.
        self._logged_by = lru_cache(16)(index.logged_by)
        self._bytes_logged_by = lru_cache(16)(index.bytes_logged_by)
        # These record what this run has accepted, in order of time, since the index still treats
        # those messages as new. `_counted` has their times by account and by whether each is a
        # post. `_sizes` has, by account, each one's time and the running total of bytes.
        self._counted: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        self._sizes: defaultdict[int, list[tuple[int, int]]] = defaultdict(lambda: [(-_HOUR, 0)])

    @cached_property
    def _lately_logged(self) -> dict[int, dict[MessageKey, int]]:
        """The times of the messages logged as arrived in the last two hours, by account."""
        since = format_time(self._moment - timedelta(hours=2))
        arrivals = self._store.log.history(recent=True, kind="arrived")
        found: dict[int, dict[MessageKey, int]] = {}
        for entry in takewhile(lambda entry: entry["ts"] > since, arrivals):
            for key, (account, created) in entry.get("sent", {}).items():
                found.setdefault(account, {})[MessageKey(key)] = created
        return found

    def hold_excess(self) -> None:
        excess: defaultdict[int, list[tuple[NewMessage, str]]] = defaultdict(list)
        for message in self._index.new_messages():
            if self._is_exempt(message):
                continue
            if limit := self._count_exceeded(message) or self._size_exceeded(message):
                excess[message.account].append((message, limit))
            else:
                self._accept(message)
        for messages in excess.values():
            self._hold(messages)

    def _accept(self, message: NewMessage) -> None:
        """Counts a message towards its account's limits for the rest of this run."""
        if self._is_counted(message):
            insort(self._counted[message.account, MessageKey(message.key).is_post], message.created)
        sizes = self._sizes[message.account]
        sizes.append((message.written, sizes[-1][1] + message.size))

    def _is_exempt(self, message: NewMessage) -> bool:
        """Says whether the limits do not apply to a message.

        That is so if it is the operator's, if a moderator has let it through, or if it is an edit
        that posted_log.json has already recorded.
        """
        network, number = self._store.network, message.thread
        if self._policy.is_operator(message.account, ""):
            return True
        comment = MessageKey(message.key).comment_id
        if DecisionKey.message("pass", number, comment) in network.decisions:
            return True
        # Release 1.1.0 recorded edits in posted_log.json but not in the log. They stay shown.
        row = network.post(number) if message.is_edit else None
        return row is not None and row.get("digest") == self._index.digest(number)

    def _count_exceeded(self, message: NewMessage) -> str | None:
        """Returns the hourly limit on posts or comments as a phrase, if this message exceeds it."""
        if not self._is_counted(message):
            return None
        is_post = MessageKey(message.key).is_post
        limit = self._policy.posts_per_hour if is_post else self._policy.comments_per_hour
        earlier = sum(key.is_post == is_post for key in self._hour_before(message))
        times = self._counted[message.account, is_post]
        end = message.created
        earlier += bisect_right(times, end) - bisect_right(times, end - _HOUR)
        return f"{limit} {'posts' if is_post else 'comments'} an hour" if earlier >= limit else None

    def _is_counted(self, message: NewMessage) -> bool:
        """Says whether a message counts towards the hourly number of posts or comments.

        An edit does not. Nor does a holder's report on a task, since its action has been counted.
        """
        comment = MessageKey(message.key).comment_id
        task = tasks.find(self._store.network, message.thread) if comment else None
        return not message.is_edit and (task is None or task.get("comment") != comment)

    def _hour_before(self, message: NewMessage) -> set[MessageKey]:
        """Returns the account's accepted messages from the hour before this one was written."""
        account, start, end = message.account, message.created - _HOUR, message.created
        keys = set(self._logged_by(account, start, end))
        # The log also knows those that have been hidden or deleted since.
        logged = self._lately_logged.get(account, {})
        keys.update(key for key, created in logged.items() if start < created <= end)
        return keys

    def _size_exceeded(self, message: NewMessage) -> str | None:
        """Returns the hourly byte limit as a phrase, if this message would exceed it, or None.

        The limit bounds how fast the site can grow.
        """
        account, start = message.account, message.written - _HOUR
        limit = self._policy.bytes_per_hour
        used = self._bytes_logged_by(account, start, message.written)
        sizes = self._sizes[account]
        _, before_the_hour = sizes[bisect_right(sizes, start, key=lambda each: each[0]) - 1]
        used += sizes[-1][1] - before_the_hour
        return f"{limit:,} bytes an hour" if used + message.size > limit else None

    def _hold(self, excess: Sequence[tuple[NewMessage, str]]) -> None:
        """Holds back one account's messages, each of which comes with the limit that it exceeds.

        They share one log entry, so that a flood does not grow the log with it. The entry names the
        first message, and the threads of the others.
        """
        holds = [self._describe_hold(message, limit) for message, limit in excess]
        first, ts = holds[0], format_time(self._moment)
        entry: Entry = {"kind": "held", "agent_id": first["author"], "number": first["number"]}
        if "comment" in first:
            entry["comment"] = first["comment"]
        if others := {hold["number"] for hold in holds} - {first["number"]}:
            entry["affects"] = [Subject.post(number) for number in sorted(others)]
        self._store.record(entry, ts)
        for place, hold in enumerate(holds):
            hold |= {"by": None, "ts": ts, "seq": entry["seq"]}
            if place:
                hold["place"] = place
            key = DecisionKey.message("hold", hold["number"], hold.get("comment"))
            self._store.network.decisions[key] = cast(Decision, hold)

    def _describe_hold(self, message: NewMessage, limit: str) -> Json:
        """Returns the fields of a hold that say which message it is, and why it is held."""
        number, comment = message.thread, MessageKey(message.key).comment_id
        post = self._index.post_without_comments(number)
        held = self._index.comment(number, message.key) if comment else post
        about: Json = {"number": number, **({"comment": comment} if comment else {})}
        hold: Json = {"kind": "hold", **about, "author": held["author"], "url": held["url"]}
        hold |= {"account": message.account, "channel": post["channel"]}
        return hold | {"reason": f"{limit} are listed. A moderator can show it."}


def _originals(post: Post) -> dict[str, str]:
    """Maps the id of each comment's double to the id of that comment."""
    return {
        str(MessageKey(double).comment_id): comment["id"]
        for comment in post["comments"]
        for double in comment.get("doubles", ())
    }


class _Recorder:
    """Writes what the index shows of threads into the state and its log."""

    def __init__(self, index: Index, store: Store, policy: Policy, moment: datetime) -> None:
        self._index, self._store, self._network, self._policy = index, store, store.network, policy
        self._moment, self._ts = moment, format_time(moment)
        self._earlier_refs: dict[int, str] = {}
        self._logged_posts = store.log.history(kind="post")

    def record(self, post: Post, is_doubted: bool) -> None:
        """Records a post that is shown: its row, its task's title, and its new messages."""
        number, network = int(post["number"]), self._network
        new_keys = self._index.new_keys(number)
        old = network.post(number)
        # posted_log.json drops its oldest rows when it is full, and we do not add those again.
        if old is not None or number > network.posts.meta.get("unlisted_up_to", 0):
            self._set_row(post, old, MessageKey.post(number) in new_keys, is_doubted)
            if (task := tasks.table(network).get(str(number))) and task["title"] != post["title"]:
                tasks.table(network)[str(number)] = {**task, "title": post["title"]}
        self._point_task_at_first_copies(post)
        self._log_arrivals(post, new_keys)
        self._take_answer(post)

    def _take_answer(self, post: Post) -> None:
        """Unparks a task if its sender has answered in a comment, however that was posted."""
        number = int(post["number"])
        task = tasks.table(self._network).get(str(number))
        if task and tasks.awaits_answer(tasks.current(task, self._moment)):
            batch = Rules(self._network, self._store.ledger, self._policy, self._moment)
            thread = Filing.of(self._index, self._store, self._policy).cleaned(number)
            if entry := thread and tasks.take_answer(batch, task, thread, post):
                self._store.record(entry, self._ts)

    def _point_task_at_first_copies(self, post: Post) -> None:
        """Makes a task refer to the shown copy of each comment, where it refers to a double.

        That happens when a holder's report was sent twice.
        """
        shown = _originals(post)
        if shown and (task := tasks.table(self._network).get(str(post["number"]))):
            fields = ("comment", "earlier_comment", "result", "answer")
            named = {field: task.get(field) for field in fields}
            if mended := {field: shown[name] for field, name in named.items() if name in shown}:
                tasks.table(self._network)[str(post["number"])] = cast(Task, {**task, **mended})

    def _set_row(self, post: Post, old: PostRow | None, is_new: bool, is_doubted: bool) -> None:
        number, meta, fields = int(post["number"]), self._network.posts.meta, dict(post)
        row = (old or PostRow()) | posts.recorded_in(old)
        row |= cast(PostRow, {name: fields[name] for name in ROW})
        if old is None:
            if number <= meta.get("highest", 0):  # A post that is shown again keeps its reference.
                row["ref"] = self._earlier_ref(number) or row["ref"]
            entry: Entry = {"kind": "post", "number": number, "agent_id": post["author"]}
            self._store.record({**entry, "ref": row["ref"]}, self._ts)
            if is_new:  # An old post that has only now been fetched is no news.
                where = {"channel": post["channel"], "ref": row["ref"]}
                self._network.note_change(self._ts, "new_post", discussion_id=number, **where)
        meta["highest"] = max(number, meta.get("highest", 0))
        if doubles := [key for _, each in inbox.messages(post) for key in each.get("doubles", ())]:
            row["doubles"] = list(dict.fromkeys([*row.get("doubles", ()), *doubles]))
        if originals := _originals(post):
            row["originals"] = row.get("originals", {}) | originals
        self._network.set_unlisted_copies(number, ())
        # With the digest, any change that a reader could see makes a commit, and so a deploy.
        if not (is_doubted and "digest" in row):
            row["digest"] = self._index.digest(number)
        self._network.set_post(row)
        self._index.set_recorded(number, posts.recorded_in(row))
        if row["ref"] != post["ref"]:
            self._index.file_again([number])

    def _earlier_ref(self, number: int) -> str | None:
        """Returns the `ref` that the log last gave a post, reading back no further than needed."""
        while number not in self._earlier_refs and (entry := next(self._logged_posts, None)):
            self._earlier_refs[entry["number"]] = entry["ref"]
        return self._earlier_refs.get(number)

    def _log_arrivals(self, post: Post, new_keys: set[str]) -> None:
        """Logs the arrival of new messages, which gives them their permanent inbox cursors.

        Each also counts as a heartbeat of its author.
        """
        number, network = int(post["number"]), self._network
        arrived: list[str] = []
        for key, message in sorted(inbox.messages(post), key=lambda pair: pair[1]["created_at"]):
            revision = key.as_edited_at(message.get("edited_at"))
            arrived += [each for each in dict.fromkeys((key, revision)) if each in new_keys]
            if key in new_keys and message["is_agent"] and self._is_recent(message["created_at"]):
                network.note_alive(message["author"], message["created_at"])
            # A moderator's decision to let a message through is not needed once it is recorded.
            network.decisions.discard(DecisionKey.message("pass", number, key.comment_id))
        arrived += sorted(new_keys.difference(arrived))  # These are the keys of `ReusedId`.
        if arrived:
            entry: Entry = {"kind": "arrived", "number": number, "messages": arrived}
            if by_accounts := [m for m in self._index.new_messages(number) if not m.is_edit]:
                entry["sent"] = {each.key: [each.account, each.created] for each in by_accounts}
            self._store.record(entry, self._ts)

    def _is_recent(self, created_at: str) -> bool:
        return self._moment - parse_time(created_at) <= DORMANT_AFTER

    def remove(self, number: int) -> None:
        """Removes the row of a post that is not shown any more."""
        if row := self._network.post(number):
            table = tasks.table(self._network)
            # Keep a task's outcome after its post has gone.
            if "task" in row and str(number) not in table:
                table[str(number)] = row["task"]
            self._store.record({"kind": "post_removed", "number": number}, self._ts)
            self._network.set_unlisted_copies(number, self._network.copies_of(number))
            self._network.remove_post(number)

    def may_be_too_new(self, number: int) -> bool:
        """Whether an open task's post may only seem deleted, because the hub lags.

        A cancellation is for good, so a later run has to ask again.
        """
        task, row = tasks.table(self._network).get(str(number)), self._network.post(number)
        if not (task and row and task["status"] in tasks.OPEN):
            return False
        age = self._moment - parse_time(row["created_at"])
        return age.total_seconds() < posts.LONGEST_LAG and self._index.was_never_found(number)

    def settle_if_deleted(self, number: int) -> None:
        """Cancels a deleted post's task. Once all its copies are deleted, forgets their numbers."""
        if not self._index.is_deleted(number):
            return
        self._cancel_task(number)
        copies = self._network.copies_of(number)
        if all(map(self._index.is_deleted, copies)):
            self._network.set_unlisted_copies(copies[0], ())

    def _cancel_task(self, number: int) -> None:
        """Cancels a deleted thread's task, or its holder and its dependents would wait for ever."""
        task = tasks.table(self._network).get(str(number))
        if task and task["status"] in tasks.OPEN:
            rules = Rules(self._network, self._store.ledger, self._policy, self._moment)
            self._store.record(rules.decide_as_operator("cancel_task", number=number), self._ts)


# Trending


def most_points(index: Index, moment: datetime) -> list[Post]:
    """The posts that trending.json should hold."""
    threads = index.order(Listing("trending"), moment, posts.TRENDING_SIZE)
    return list(map(index.post_without_comments, threads))


def rank(
    network: Network,
    candidates: Callable[[], Sequence[Mapping[str, Any]]],
    inputs: object,
    moment: datetime,
) -> None:
    """Recomputes trending if its inputs have changed. The passing of time alone is no change."""
    if network.trending.head.get("inputs") != str(inputs):
        network.trending.replace(posts.trending(candidates(), moment))
        network.trending.head.update(last_computed=format_time(moment), inputs=str(inputs))
        network.trending.changed = True
