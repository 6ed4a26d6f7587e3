"""A run, or tick: take the open requests, apply them, record new posts, commit, and then answer.

Open Issues are the queue, and the ledger says which of them have been handled. A push is accepted
only on top of the commit that the run has read. So if two runs overlap, one wins. The other starts
again, finds that the requests have been handled, and only answers them.

`_run` shows the steps in their order. The sections after it are:

    Advancing the state    `_Queue` finds the new requests, and `Tick` applies them
    Committing             `_Pusher` pushes to origin; without one, `_InPlace` saves in the folder
    Push protection        `_Leaks` finds the secrets that GitHub has refused, and leaves them out
    Answering              `_Answerer` comments on the handled requests and closes them
    Seed posts             the first threads of a network that has founders
    In Actions             `run_as_workflow` also starts the deploy, and repeats one that failed
    On a local hub         the short runs that an agent's own command makes
"""

import hashlib
import json
import math
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, cast

from rappterbook.adapters import disk, store
from rappterbook.adapters.git import Draft, Git, GitError
from rappterbook.adapters.index import Index, Note
from rappterbook.adapters.instance import (
    SETTINGS_FILE,
    Instance,
    github_server,
    instant,
    lock_wait,
    now,
    read_json,
    write_interval,
)
from rappterbook.adapters.local import LocalHub
from rappterbook.adapters.store import Store
from rappterbook.core import intake, log, posts, rules, tasks
from rappterbook.core.actions import Mirrored, Policy, secret_detected
from rappterbook.core.basics import (
    EPOCH,
    InvalidInput,
    InvalidState,
    Json,
    NotFound,
    RappterbookError,
    RateLimited,
    Unavailable,
    encode,
    format_time,
    parse_time,
    printable,
)
from rappterbook.core.intake import Pending
from rappterbook.core.posts import Backlog, Budget, Hub, Request, Thread
from rappterbook.core.records import DecisionKey, DecisionKind, Delta, Entry, Origin
from rappterbook.core.state import ANY_NUMBER, ANY_TEXT, Network
from rappterbook.jobs import apply, site, sync

PUSH_ATTEMPTS = 8  # A run gives up when it has lost this many races to push.
SEEDING_SECONDS = 120  # The most that one run spends on seed posts, so that no request waits long.
AUDIT_EVERY = timedelta(minutes=5)  # How often agents' own local commands look for dormant agents.
# A sweep lists the next few pages of old Issues at most this often.
OLD_ISSUES_EVERY = timedelta(minutes=30)
# Moving the mark (see `_Queue`) takes a commit, so it is moved only when later runs will then list
# at least this many fewer Issues.
MARK_STEP = 100
IF_A_SLIP = f"If that is a slip, mend `repository` in {SETTINGS_FILE}, and push."


class _OldIssues(NamedTuple):
    """How far the sweeps have got in their walk through all the open Issues."""

    place: str = ""  # Where to resume, in a form that only the hub understands.
    listed_at: str = EPOCH


# Runs keep these values in the index.
_OLD_ISSUES = Note("old issues", _OldIssues(), _OldIssues._make)
_AUDITED = Note("audited", EPOCH)  # When a run last looked for dormant agents.
_SWEPT = Note("swept", EPOCH)  # When the last sweep began.
# These open Issues only quote a request, and have had a comment on how to send it.
_ADVISED = Note[Sequence[int]]("advised", ())

# Such a function makes a caller's own change to the state, just before the save. It is called again
# for each attempt, with that attempt's store.
Change = Callable[[Store], None]


def _no_change(opened: Store) -> None:
    """The `Change` of a caller that has none."""


@dataclass
class _Report:
    """What a run has done. `as_json` is what `tick --json` prints."""

    counts: dict[str, int] = field(default_factory=lambda: apply.tally([]))
    answered: int = 0
    unanswered: int = 0  # Handled requests that are still open.
    seeding: bool = False  # Whether it has published seed posts, and more are to come.
    complete: bool = False  # Whether the index has every thread.
    commit: str | None = None  # The last commit that it has pushed.
    head: str = ""  # Origin's head commit after the run, or "" if there is no origin.
    branch: str = ""  # Origin's default branch, or "" if there is no origin.
    spent: dict[str, int] = field(default_factory=dict)  # The hub's calls, writes and points.
    warnings: list[str] = field(default_factory=list)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    @contextmanager
    def warning_on_failure(self, consequence: str) -> Iterator[None]:
        """Turns an error in a `with` block into a warning, so that the run goes on."""
        try:
            yield
        except RappterbookError as error:
            self.warn(f"{consequence}: {error}")

    def note_progress(self, reached: sync.Progress) -> None:
        """Notes whether the index has every thread, and warns if some of them are out of date."""
        self.complete = reached.complete
        if reached.complete and reached.waiting:
            first, count = ", ".join(map(str, reached.waiting[:10])), len(reached.waiting)
            self.warn(f"Changed threads wait to be read whole by a later run: {count} ({first}).")

    def note_spending(self, hub: Hub) -> None:
        self.spent = {"calls": hub.calls, "writes": hub.writes}
        if hub.points:
            self.spent["points"] = hub.points

    def as_json(self) -> Json:
        return {
            **self.counts,
            "answered": self.answered,
            "unanswered": self.unanswered,
            "warnings": self.warnings,
            "commit": self.commit,
            "seeding": self.seeding,
            **({"head": self.head, "branch": self.branch} if self.head else {}),
            **self.spent,
            "complete": self.complete,
        }


def run(
    instance: Instance, rescan: bool = False, hint: int | None = None, also: Change = _no_change
) -> Json:
    """Makes a run, and returns its report.

    `hint` is the number of a thread to fetch even if the hub reports no change to it.
    """
    budget = Budget(sync.BUDGET, rescan, wanted=[] if hint is None else [hint])
    return _with_run_lock(instance, lambda tools: _run(tools, budget, also)).as_json()


@dataclass(frozen=True)
class _Tools:
    """What every step of a run works with."""

    # This is the instance in the checkout. Changes are made to the copy in an `_Attempt`.
    instance: Instance
    index: Index
    writer: "_Pusher | _InPlace"
    report: _Report


def _with_run_lock(instance: Instance, work: Callable[[_Tools], object]) -> _Report:
    """Takes the lock that allows one run in this folder, calls `work`, and returns the report."""
    git = _checkout_of(instance)

    def with_index(index: Index) -> _Report:
        sync.check_daily(index)
        report = _Report()
        writer = _Pusher(instance, git, index, report) if git else _InPlace(instance)
        work(_Tools(instance, index, writer, report))
        return report

    with disk.locked(instance.private_file("tick.lock"), lock_wait()):
        return sync.using_index(instance, with_index)


def _run(
    tools: _Tools, budget: Budget, also: Change = _no_change, woken_by: Sequence[int] = ()
) -> Store:
    """Does the steps of a run, and returns the store as the run saved it.

    `budget` limits the fetching of threads. `woken_by` has the number of the Issue whose event
    started the run, if any, so that the run can wait for GitHub to list it.
    """
    hub, index, writer, report = tools.instance.hub, tools.index, tools.writer, tools.report
    if hub is None:  # With no hub, there are only the deltas in state/inbox/ to apply.
        landed = writer.commit(partial(_apply_inbox, also=also))
        report.counts = apply.tally(landed.store.entries)
        return landed.store

    queue, tick = _Queue(hub, index, report), Tick(hub, index, report)

    def advance(attempt: _Attempt) -> None:
        _obey_recorded_wait(hub, attempt.store)
        queue.look(attempt.store, woken_by, is_sweep=budget.slow_pass)

        def before_saving(opened: Store) -> None:
            queue.note_outcomes(opened, sync.policy_of(attempt.instance, index))
            also(opened)

        requests = queue.new_deltas(attempt.store, sync.policy_of(attempt.instance, index))
        tick.advance(attempt, budget, requests, before_saving)

    landed = writer.commit(advance)
    report.counts = apply.tally(landed.store.entries)

    answerer = _Answerer(hub, landed, queue, report)
    answerer.answer_all(index)

    # We do not get hidden comments from GitHub, and unhiding one with our token fires no event. So
    # fetch those threads again now.
    if answerer.unhidden:
        refetch = Budget(sync.BUDGET, wanted=answerer.unhidden, slow_pass=False)
        with report.warning_on_failure("A comment that is back will show later"):
            writer.commit(lambda attempt: tick.advance(attempt, refetch))
    if hub.not_before > max(time.time(), _recorded_wait(landed.store)):
        _record_wait(hub, tools)
    report.note_progress(sync.progress(index))
    report.note_spending(hub)
    return landed.store


# The time at which a rate limit ends is kept in the state. The next run may be on another machine
# with no cache, and GitHub may ban a client that goes on writing.


def _recorded_wait(opened: Store) -> float:
    """Returns when the rate limit that an earlier run met ends, in seconds since 1970."""
    return parse_time(opened.network.changes.head.get("no_writes_before", EPOCH)).timestamp()


def _obey_recorded_wait(hub: Hub, opened: Store) -> None:
    hub.not_before = max(hub.not_before, _recorded_wait(opened))


def _record_wait(hub: Hub, tools: _Tools) -> None:
    until = format_time(now() + timedelta(seconds=math.ceil(hub.not_before - time.time())))
    tools.report.warn(f"GitHub's rate limit allows no write before {until}.")
    with tools.report.warning_on_failure("The wait was not recorded"):
        _commit_note(tools, "no_writes_before", until, "Record the wait that GitHub asks for")


def _commit_note(tools: _Tools, name: str, value: str, subject: str) -> None:
    """Makes a further commit, which sets one top-level field of changes.json."""

    def note(opened: Store) -> None:
        opened.network.changes.head[name] = value
        opened.network.changes.changed = True

    tools.writer.commit(partial(_apply_inbox, also=note), subject)


# Advancing the state


class _Attempt(NamedTuple):
    """One try at changing the state. A push that loses a race is followed by another try."""

    instance: Instance  # This copy of the instance has the settings that belong to `store`.
    store: Store
    leaks: "_Leaks"  # What push protection has refused in earlier attempts.
    has_feeds: bool  # Whether the feeds are committed along with the state.
    # These deltas are in the checkout's inbox but not in git, so `store` does not have them.
    carried: Sequence[Delta] = ()
    is_first: bool = True

    def pending(self, requests: Iterable[Pending] = ()) -> list[Pending]:
        """Returns the carried deltas and `requests`, with any that leaked a secret refused."""
        return [self.leaks.censored(each) for each in (*map(Pending, self.carried), *requests)]


# A step changes an attempt's store, and saves it.
_Step = Callable[[_Attempt], None]


def _apply_inbox(attempt: _Attempt, also: Change) -> None:
    """A `_Step` that needs no hub. It applies the waiting deltas, and marks dormant agents."""
    apply.deltas(attempt.store, attempt.instance.policy(), instant(), attempt.pending())
    apply.mark_dormant(attempt.store, now())
    also(attempt.store)
    attempt.store.save(now())


def shares_of(requests: Iterable[Request], opened: Store, policy: Policy) -> intake.Shares:
    """Works out each account's share of the runs from these open Issues and the recent log."""
    asking = [r for r in requests if intake.read_issue(r.title, r.body).kind == "request"]
    return _shares(asking, opened, policy)


def _shares(requests: Sequence[Request], opened: Store, policy: Policy) -> intake.Shares:
    since = format_time(opened.now - timedelta(hours=1))
    history = opened.log.history(recent=True, since=since, issue=ANY_NUMBER)
    logged = takewhile(lambda entry: entry["ts"] > since, history if requests else iter(()))
    return intake.Shares(requests, logged, policy, opened.network)


class _Queue:
    """The Issues that were open when the run began, and what the log says of each.

    Anyone can leave any number of Issues open, so a run does not list them all. The state keeps an
    Issue number, called the mark. No Issue at or below the mark needs a prompt answer, so a run
    lists only the Issues above it. Sweeps go through the older ones a few pages at a time, to find
    those whose answers were put off, or that changed without our noticing.
    """

    def __init__(self, hub: Hub, index: Index, report: _Report) -> None:
        self._hub, self._index, self._report = hub, index, report
        self._backlog: Backlog | None = None
        # These are the Issues that were fetched again. The value is None if one has been closed.
        self._reread: dict[int, Request | None] = {}
        self.issues: dict[int, Request] = {}
        self.contents: dict[int, intake.IssueContent] = {}
        self.handled: set[int] = set()  # The open Issues that the log has an entry for.
        # The open requests, handled or not, whose answers may not be put off.
        self.owed: set[int] = set()
        # The log entry of each Issue that this run may answer.
        self.outcomes: dict[int, Entry] = {}
        # These are the moderators' decisions to repeat on GitHub's own pages, by Issue.
        self.decisions: dict[int, Mirrored] = {}

    def look(self, opened: Store, expected: Sequence[int], is_sweep: bool) -> None:
        """Lists the open Issues, unless an earlier attempt has.

        It lists them again, a few times, while an Issue in `expected` is missing. GitHub's list can
        lag by seconds, and the Issue that started this run will not start another.
        """
        if self._backlog is not None:
            return
        backlog = self._hub.backlog(_mark(opened))
        for pause in (2, 4, 8):
            listed = {request.number for request in backlog.requests}
            if all(number in listed or self._hub.is_closed(number) for number in expected):
                break
            time.sleep(pause * write_interval())
            backlog = self._hub.backlog(_mark(opened))
        old = self._old_requests() if is_sweep and not backlog.is_whole else []
        self._backlog = backlog
        self.issues = {request.number: request for request in (*old, *backlog.requests)}
        self.contents = {n: intake.read_issue(r.title, r.body) for n, r in self.issues.items()}

    def _old_requests(self) -> list[Request]:
        """Returns the next few pages of all the open Issues, if OLD_ISSUES_EVERY has passed."""
        last = self._index.note(_OLD_ISSUES)
        if abs(now() - parse_time(last.listed_at)) < OLD_ISSUES_EVERY:
            return []
        requests: list[Request] = []
        # After a failure the walk starts again, since the saved position may be the cause.
        place = ""
        with self._report.warning_on_failure("Old Issues wait for a later sweep"):
            requests, place = self._hub.old_requests(last.place)
        self._index.set_note(_OLD_ISSUES, _OldIssues(place, format_time(now())))
        return requests

    def _request_issues(self) -> list[Request]:
        """Returns the listed Issues that are requests."""
        return [self.issues[n] for n, content in self.contents.items() if content.kind == "request"]

    def _is_handled(self, number: int, opened: Store) -> bool:
        return opened.ledger.has(self._hub.name, number)

    def new_deltas(self, opened: Store, policy: Policy) -> list[Pending]:
        """Returns the deltas of the requests to handle now.

        Each Issue is fetched again first, since it may have been edited or closed.
        """
        unhandled = [r for r in self._request_issues() if not self._is_handled(r.number, opened)]
        waiting = _shares(self._request_issues(), opened, policy).to_take(unhandled)
        if unread := [request for request in waiting if request.number not in self._reread]:
            with self._report.warning_on_failure("New Issues wait for the next run"):
                fresh = {request.number: request for request in self._hub.reread(unread)}
                self._reread |= {request.number: fresh.get(request.number) for request in unread}
        current = filter(None, (self._reread.get(request.number) for request in waiting))
        return list(filter(None, map(self._to_delta, current)))

    def _to_delta(self, request: Request) -> Pending | None:
        """Returns a request's delta, or None if an edit has left no request in the Issue."""
        content = intake.read_issue(request.title, request.body)
        if content.kind != "request":
            return None
        if request.edited_by_other:
            content = content._replace(refusal=intake.edited_by_other())
        origin = Origin(
            timestamp=request.created_at,
            issue=request.number,
            account=request.account,
            login=request.login,
            edited_at=request.edited_at,
            hub=log.hub_field(self._hub.name),
        )
        return intake.to_delta(content, origin)

    def note_outcomes(self, opened: Store, policy: Policy) -> None:
        """Looks up the outcomes to answer with, and moves the mark. Call it after applying."""
        shares, mark = _shares(self._request_issues(), opened, policy), _mark(opened)
        self.handled = {number for number in self.issues if self._is_handled(number, opened)}
        # A handled Issue at or below the mark had its answer put off. Editing it does not make that
        # answer urgent again.
        self.owed = {
            number
            for number, request in self.issues.items()
            if shares.is_owed(request)
            and (number > mark or number not in self.handled or shares.is_recent(request))
        }
        for login, count in shares.past_share().items():
            self._report.warn(
                f"{printable(login)} is past its share with {count} requests in an hour,"
                " so its Issues are taken and answered slowly."
            )
        self._move_mark(opened)
        # Finding an old log entry is slow. So we look for those of answers that can wait only if
        # there are API calls to spare for them.
        wanted = self.handled if self._hub.has_spare_calls() else self.handled & self.owed
        self.outcomes = opened.outcomes(self._hub.name, wanted)
        self.decisions = {
            number: decision
            for number, entry in self.outcomes.items()
            if (decision := _decision_in_force(entry, opened.network))
        }

    def _move_mark(self, opened: Store) -> None:
        """Moves the mark to just below the oldest Issue that is owed an answer.

        It does so only if the mark then passes at least MARK_STEP Issues.

        The requests of an account with that many Issues to pass are ignored here. Otherwise one old
        request under its heap of Issues would make every run list the whole heap.
        """
        assert self._backlog is not None
        mark, stops = _mark(opened), self._backlog.stops
        heaps = Counter(stops.values())
        holding = [n for n in self.owed if n > mark and heaps[self.issues[n].account] < MARK_STEP]
        first = min(holding, default=math.inf)
        passed = [number for number in stops if mark < number < first]
        if len(passed) >= MARK_STEP:
            opened.network.changes.head["issues_listed_to"] = max(passed)
            opened.network.changes.changed = True


def _mark(opened: Store) -> int:
    """Returns the mark, which is the Issue number that runs list back to. See `_Queue`."""
    mark = opened.network.changes.head.get("issues_listed_to")
    return mark if isinstance(mark, int) else 0


class _Effect(NamedTuple):
    """The change that a moderator's action makes in moderation.json."""

    kind: DecisionKind
    is_in_force: bool  # False if it lifts a decision of that kind.


_EFFECTS: dict[Mirrored, _Effect] = {
    "hide": _Effect("hide", True),
    "unhide": _Effect("hide", False),
    "lock": _Effect("lock", True),
    "unlock": _Effect("lock", False),
}


def _decision_in_force(entry: Entry, network: Network) -> Mirrored | None:
    """Returns the decision in this entry that the hub's own pages should show too, or None.

    It is None too if a later decision has reversed this one.
    """
    action = rules.applied_action(entry)
    if not (action and action.mirrored):
        return None
    effect, payload = _EFFECTS[action.mirrored], entry["payload"]
    key = DecisionKey.message(effect.kind, payload["number"], payload.get("comment"))
    return action.mirrored if (key in network.decisions) == effect.is_in_force else None


def _unrecorded_posts(pending: Iterable[Pending], network: Network) -> list[int]:
    """Returns the posts that these requests refer to, and that posted_log.json lacks."""
    return [number for each in pending if (number := apply.unlisted_post(each.delta, network))]


def _threads_of_unseen_reports(
    pending: Iterable[Pending], network: Network, index: Index
) -> list[int]:
    """Returns the tasks in which these requests name a comment that the index lacks."""
    payloads = (each.delta.get("payload") for each in pending)
    named = ((p.get("number"), p.get("comment")) for p in payloads if isinstance(p, dict))
    return [
        number
        for number, comment in named
        if type(number) is int and isinstance(comment, str) and tasks.find(network, number)
        if not apply.has_comment(network, index.thread, number, comment)
    ]


def _must_wait(delta: Delta, network: Network, still_to_fetch: Sequence[int]) -> bool:
    """Says whether a request refers to an unrecorded post that has not been fetched yet.

    Only a request from an Issue can wait, because its Issue stays open for the next run.
    """
    return "issue" in delta and apply.unlisted_post(delta, network) in still_to_fetch


class Tick:
    """Brings a state in line with its hub: applies the new requests, and records the new posts."""

    def __init__(self, hub: Hub, index: Index, report: _Report) -> None:
        self._hub, self._index, self._report = hub, index, report
        # Seed posts are published only in the first attempt. Later attempts just record the result.
        self._has_tried_seeds = self._has_all_seeds = False

    def advance(
        self,
        attempt: _Attempt,
        budget: Budget,
        requests: Sequence[Pending] = (),
        before_saving: Change = _no_change,
        audit: bool = True,
    ) -> None:
        """Fetches threads, applies requests, records new posts, and saves the attempt's store.

        `before_saving` makes the caller's own change. With `audit`, agents that have long been
        silent are marked dormant.
        """
        instance, opened, index = attempt.instance, attempt.store, self._index
        pending = attempt.pending(requests)

        # Fetch the threads that have changed, and any new post that a request refers to.
        unrecorded_posts = _unrecorded_posts(pending, opened.network)
        reported_in = _threads_of_unseen_reports(pending, opened.network, index)
        budget = budget._replace(wanted=[*budget.wanted, *unrecorded_posts, *reported_in])
        is_synced = self._fetch_threads(attempt, budget)

        # A request about a post that we could not fetch yet is left for the next run.
        still_to_fetch = sync.progress(index).waiting if is_synced else unrecorded_posts
        to_apply = [p for p in pending if not _must_wait(p.delta, opened.network, still_to_fetch)]

        def fetched_thread(number: int) -> Thread | None:
            return index.thread(number) if is_synced and number not in still_to_fetch else None

        def shown_copy(number: int, comment: str) -> str:
            return sync.Filing.of(index, opened, policy).shown_copy(number, comment)

        def record_new_posts() -> None:
            if is_synced:
                attempt.leaks.hold_posts(opened, index)
                sync.record_posts(index, opened, policy, now())

        # Apply the requests, and then record the new posts. If a request refers to one of those
        # posts, `apply.deltas` has them recorded first.
        with index.writing():
            policy = sync.policy_of(instance, index)
            # The clock is read after the lock or git's fetch, so that batches are in order of time.
            apply.deltas(
                opened, policy, instant(), to_apply, record_new_posts, fetched_thread, shown_copy
            )
            record_new_posts()  # This comes before the audit, since a post is a sign of life.
            if audit:
                apply.mark_dormant(opened, now())
                index.set_note(_AUDITED, format_time(now()))
            before_saving(opened)
            if attempt.has_feeds and is_synced and sync.progress(index).complete:
                feeds = site.feeds_of(instance.site(), opened.network, index)
                site.write_feeds(instance.docs, feeds)
            opened.save(now())
            sync.saved(index, opened, policy)

    def _fetch_threads(self, attempt: _Attempt, budget: Budget) -> bool:
        """Updates the index from the hub. Returns False if that failed, so the index may be old."""
        instance, index = attempt.instance, self._index
        # Read the log first, to mark the threads of which the state has a different version.
        with index.writing():
            sync.catch_up(index, attempt.store, sync.policy_of(instance, index))
        is_synced = self._pull(budget._replace(rescan=budget.rescan and attempt.is_first))
        self._check_repository(instance)
        return is_synced and self._seed(attempt)

    def _pull(self, budget: Budget) -> bool:
        with self._report.warning_on_failure("Posts were not synced"):
            sync.pull(self._hub, self._index, budget)
            return True
        return False

    def _check_repository(self, instance: Instance) -> None:
        """Raises if the repository was recreated under the same name, since numbers then repeat."""
        about, name = sync.progress(self._index).about, instance.repository
        ours, setup = instance.settings["repository_id"], f"`rappterbook setup {name}`"
        if ours and about.get("id", ours) != ours:
            reason = f"This state belongs to another repository that was called {name}."
            raise InvalidState(reason, f"Run {setup} first.")
        if not about.get("issues", True):
            self._report.warn(
                f"Issues are switched off in {name}, so no agent can send a request."
                f" {setup} switches them on."
            )

    def _seed(self, attempt: _Attempt) -> bool:
        """Publishes any pending seed posts. Returns False if fetching them afterwards failed."""
        listed, reached = attempt.store.network.posts, sync.progress(self._index)
        if listed.meta.get("seeds") != "pending":
            return True
        is_synced = True
        if (
            reached.complete
            and reached.about.get("discussions", True)
            and not self._has_tried_seeds
        ):
            self._has_tried_seeds, writes_before = True, self._hub.writes
            policy = sync.policy_of(attempt.instance, self._index)
            with self._report.warning_on_failure("Seed posts will go on in a later run"):
                _check_operator(self._hub, policy)
                held = list(self._index.threads())
                self._has_all_seeds = _publish_seeds(attempt.instance, self._hub, held, policy)
                self._report.seeding = not self._has_all_seeds and self._hub.writes > writes_before
            is_synced = self._pull(Budget(sync.BUDGET))
        if self._has_all_seeds:
            listed.meta["seeds"], listed.changed = "published", True
        return is_synced


# Committing


def _checkout_of(instance: Instance) -> Git | None:
    """Returns the checkout from which a run pushes, or None if the state is changed in place."""
    server = github_server()
    git = None if instance.is_local else _tracking_checkout(instance, server)
    if not instance.repository:
        return git
    if git is None:
        raise InvalidState(
            f"{instance.state} is in no git checkout with an origin, so nothing could be pushed.",
            "Run tick in a clone of the instance's repository.",
        )
    origin = git.origin(server)
    if origin and origin.lower() != instance.repository.lower():
        take_mended_settings(instance)
    if origin and origin.lower() != instance.repository.lower():
        raise InvalidState(
            f"This checkout's origin is {origin}, not {instance.repository}.",
            f"{IF_A_SLIP} Otherwise run `rappterbook setup {origin}` to make it an instance of its"
            " own.",
        )
    return git


def take_mended_settings(instance: Instance) -> None:
    """Fast-forwards the checkout if the settings at origin's head name origin as `repository`.

    A run brings a slip in that setting into the checkout, and the slip stops the next run before
    it has fetched anything. So without this, no run would see the correction.
    """
    server = github_server()
    if not (git := _tracking_checkout(instance, server)):
        return
    with suppress(GitError, ValueError, LookupError, TypeError):
        branch, head = git.fetch()
        path = (instance.root / SETTINGS_FILE).relative_to(git.folder).as_posix()
        named = json.loads(git.run("show", f"{head}:{path}").lstrip("\ufeff"))["repository"]
        if str(named).lower() == (git.origin(server) or "").lower():
            with disk.locked(instance.private_file("tick.lock"), lock_wait()):
                git.follow(branch, head)
            instance.read_settings_again()


def _tracking_checkout(instance: Instance, server: str) -> Git | None:
    """The checkout that tracks the instance's state, if there is one and it has an origin."""
    top = instance.state.is_dir() and Git(instance.state).ask("rev-parse", "--show-toplevel")
    if not top:
        return None
    git = Git(Path(top).resolve(), instance.token, server)
    is_tracked = git.ask("ls-files", "--", str(instance.state))
    return git if is_tracked and git.ask("remote", "get-url", "origin") else None


class _InPlace:
    """Changes the state in its own folder, under its lock."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance

    def commit(self, step: _Step, subject: str = "") -> _Attempt:
        """Calls `step` once. `subject` is ignored, since only a `_Pusher` needs it."""
        with apply.changing(self._instance) as opened:
            # Only a local network has both a hub and no origin, and it makes its feeds on demand.
            attempt = _Attempt(self._instance, opened, _Leaks(), has_feeds=False)
            step(attempt)
        return attempt


class _Pusher:
    """Changes a scratch copy of origin's head commit, and pushes the result.

    The working copy is only brought up to that commit afterwards.
    """

    def __init__(self, instance: Instance, git: Git, index: Index, report: _Report) -> None:
        self._instance, self._git, self._index, self._report = instance, git, index, report
        self._leaks = _Leaks()
        # These are the instance's folders, relative to the top of the checkout. `_docs` is None if
        # that folder is outside the checkout.
        self._root = self._inside(instance.root) or Path()
        self._state = instance.state.relative_to(git.folder)
        self._docs = self._inside(instance.docs)
        self._written = [str(self._state), *([str(self._docs / "feeds")] if self._docs else [])]
        self._read = [*self._written, str(self._root / SETTINGS_FILE), str(self._root / "zion")]

    def _inside(self, path: Path) -> Path | None:
        return path.relative_to(self._git.folder) if path.is_relative_to(self._git.folder) else None

    def commit(self, step: _Step, subject: str = "") -> _Attempt:
        """Makes attempts until one has been pushed or has changed nothing, and returns that one.

        `subject` is the commit's message if none of its log entries has a description.
        """
        git, carried = self._git, self._uncommitted_deltas()
        branch, head = git.fetch()
        races, is_first = 0, True
        while True:
            # Git is fetched first and `step` reads the hub second, so that the hub's data is at
            # least as new as every post recorded in `head`.
            draft = self._draft(branch, head)
            attempt = self._attempt(step, draft, list(carried.values()), is_first)
            entries = attempt.store.entries
            uses_subject = subject and not any(map(log.describe, entries))
            message = f"{subject}\n" if uses_subject else apply.message(entries)
            commit = draft.commit(self._written, message) or draft.base
            try:
                if commit != head:
                    git.push(commit, branch)
                break
            except GitError as error:
                lines = _refused_lines(error, draft, commit)
                if not self._leaks.trace(lines, entries, self._index):
                    races += 1
                    _pause_or_give_up(error, races)
            branch, newest = git.fetch()
            if git.holds(commit, newest):  # The push succeeded, and only its reply was lost.
                break
            head, is_first = newest, False

        self._report.head, self._report.branch = commit, branch
        if commit != head:
            self._report.commit = commit
        for path in carried:
            path.unlink(missing_ok=True)
        if not git.follow(branch, commit):
            self._report.warn("This checkout has work of its own, and was left behind.")
        return attempt

    def _draft(self, branch: str, head: str) -> Draft:
        base, log_folder = self._base(branch, head), (self._state / "log").as_posix()
        return Draft(self._git, self._instance.private_file("draft"), base, self._read, log_folder)

    def _base(self, branch: str, head: str) -> str:
        """Returns the commit to build on.

        That is origin's head, unless the checkout is ahead of it by commits that change only the
        instance's data, such as its state and settings. Then it is the checkout's head.
        """
        git = self._git
        local = git.ask("rev-parse", "HEAD")
        is_on_branch = git.ask("symbolic-ref", "--short", "HEAD") == branch
        if not local or local == head or not is_on_branch or not git.holds(head):
            return head
        all_but_data = [".", *(f":(exclude){path}" for path in self._read)]
        other_work = git.run("log", "--format=%H", f"{head}..{local}", "--", *all_but_data)
        return head if other_work else local

    def _attempt(self, step: _Step, draft: Draft, carried: list[Delta], is_first: bool) -> _Attempt:
        """Calls `step` on the draft, using the draft's settings and not the checkout's."""
        copy = self._instance.copy_at(
            draft.tree / self._root,
            draft.tree / self._state,
            draft.tree / (self._docs or "docs"),
            self._git.segments(draft.base, self._state.as_posix()),
        )
        name = self._instance.settings["repository"]
        if name and not copy.settings["repository"]:
            reason = f"The settings that make {name} an instance have not been committed."
            raise InvalidState(reason, f"Repeat `rappterbook setup {name}` as you ran it.")
        with _naming_origins_files(draft), copy.open() as opened:
            logged = partial(opened.log.history, recent=True)
            new = [delta for delta in carried if not any(logged(carried=delta["carried"]))]
            attempt = _Attempt(copy, opened, self._leaks, self._docs is not None, new, is_first)
            step(attempt)
        return attempt

    def _uncommitted_deltas(self) -> dict[Path, Delta]:
        """Returns the deltas in the checkout's inbox that git does not track, by path.

        Each gets a `carried` key, which goes into the log, so that it is never applied twice.
        """
        inbox, names = self._instance.state / "inbox", store.inbox_names(self._instance.state)
        if not names:
            return {}
        tracked = self._git.run("ls-tree", "-rz", "--name-only", "HEAD", str(inbox)).split("\0")
        found: dict[Path, Delta] = {}
        for name in sorted(set(names) - {Path(path).name for path in tracked}):
            path = inbox / name
            try:
                data, delta = store.read_delta(str(path))
            except (ValueError, OSError) as error:
                self._set_aside(path, error)
                continue
            key = hashlib.sha256(ascii((name, path.stat().st_mtime_ns, data)).encode()).hexdigest()
            found[path] = {**delta, "carried": key}
        return found

    def _set_aside(self, path: Path, error: ValueError | OSError) -> None:
        """Moves an unusable file out of the inbox, and writes the reason beside it."""
        folder = self._instance.state
        kept, reason = store.rejection(path.name, error)
        disk.write_atomic(folder / f"{kept}.reason.txt", reason.encode() + b"\n")
        path.replace(folder / kept)
        self._report.warn(f"{reason} It is now in {folder / store.REJECTED}.")


def _pause_or_give_up(error: GitError, races: int) -> None:
    """Waits a random time after a refused push, so that two runs do not collide again.

    It raises instead if no retry can help, or after PUSH_ATTEMPTS races.
    """
    if error.is_final or races == PUSH_ATTEMPTS:
        advice = "Nothing was answered or lost. `rappterbook doctor` may say why."
        raise Unavailable(f"The push was refused: {error}", advice) from None
    time.sleep(random.uniform(0, write_interval() * races))


@contextmanager
def _naming_origins_files(draft: Draft) -> Iterator[None]:
    """Makes an error about a damaged file give its path in the repository, not in the draft."""
    try:
        yield
    except InvalidState as error:
        if str(draft.tree) not in error.message:
            raise
        reason = error.message.replace(f"{draft.tree}{os.sep}", "origin's ")
        hint = "Nothing was changed. Pull, do as `rappterbook doctor` says, and push."
        raise InvalidState(reason, hint) from None


# Push protection


class _Leaks:
    """The requests and posts in which GitHub's push protection has found a secret during this run.

    GitHub knows more kinds of secret than our own scan does, and it refuses the whole push. It
    names lines, which `trace` follows back to the requests and posts that they came from. The next
    attempt then refuses those requests (`censored`) and holds those posts back (`hold_posts`), so
    that everything else can be pushed.
    """

    # A refused request is logged without its payload. If GitHub still finds a secret in its entry,
    # the secret is in the agent's id or in the login. So these fields are overwritten after the
    # first, second and third finding.
    _LOSSES: tuple[Delta, ...] = ({}, {"agent_id": None}, {"agent_id": None, "login": "ghost"})
    _REASON = (
        "GitHub's push protection takes something in it for a secret. Revoke that and edit it"
        " out, and the post is shown."
    )

    def __init__(self) -> None:
        # This counts the findings in each request, by `_request_key`.
        self._requests: Counter[object] = Counter()
        self._posts: dict[int, str] = {}  # The channel of each such post, by the post's number.

    def trace(self, lines: list["_Line"], entries: list[Entry], index: Index) -> bool:
        """Records which requests and posts these lines came from.

        Returns False if that finds nothing more to leave out of the next attempt.
        """
        sources = list(filter(None, map(_source_of, lines))) or _suspects(entries, lines)
        requests = {key for key in map(_request_key, sources) if key}
        requests = {key for key in requests if self._requests[key] < len(self._LOSSES)}
        numbers = {source.get("number") for source in sources if not _request_key(source)}
        shown = {n for n in numbers if n and n not in self._posts and index.find(str(n))}
        self._requests.update(requests)
        self._posts |= {number: index.post_without_comments(number)["channel"] for number in shown}
        return bool(requests or shown)

    def censored(self, pending: Pending) -> Pending:
        """Returns `pending` unchanged, or stripped and refused if a secret was found in it."""
        times = self._requests[_request_key(pending.delta)]
        if not times:
            return pending
        fields: Mapping[str, object] = pending.delta
        wanted = ("action", "agent_id", "timestamp", *rules.ORIGIN_FIELDS)
        kept = cast(Delta, {name: fields[name] for name in wanted if name in fields})
        refusal = secret_detected("The request", "one that GitHub's push protection knows")
        return Pending(kept | self._LOSSES[times - 1], refusal)

    def hold_posts(self, opened: Store, index: Index) -> None:
        """Holds back the posts with secrets, and releases earlier ones whose text has changed."""
        decisions, ts = opened.network.decisions, format_time(now())
        for key, held in list(decisions.where(text_digest=ANY_TEXT)):
            if _text_digest(index, held["number"]) not in ("", held["text_digest"]):
                del decisions[key]
                opened.record({"kind": "released", "number": held["number"]}, ts)
        for number, channel in self._posts.items():
            if (key := DecisionKey.message("hold", number)) not in decisions:
                entry: Entry = {"kind": "held", "number": number}
                opened.record(entry, ts)
                decisions[key] = {
                    "kind": "hold",
                    "number": number,
                    "channel": channel,
                    "text_digest": _text_digest(index, number),
                    "reason": self._REASON,
                    "by": None,
                    "ts": ts,
                    "seq": entry["seq"],
                }


def _text_digest(index: Index, number: int) -> str:
    """A hash of a post's title and body. It is empty if the index does not have the post."""
    thread = index.thread(number)
    return hashlib.sha256(encode([thread["title"], thread["body"]])).hexdigest() if thread else ""


def _request_key(origin: Origin) -> int | str | None:
    """Returns the key that identifies a request in both its delta and its log entry."""
    return origin.get("issue") or origin.get("carried")


class _Line(NamedTuple):
    """One line of a file in a draft."""

    path: str
    file: list[str]  # All the file's lines.
    place: int  # This one's position among them, counted from 0.

    @property
    def text(self) -> str:
        return self.file[self.place]


def _lines_of(draft: Draft, path: str) -> list[_Line]:
    file = (draft.tree / path).read_bytes().decode("utf-8", "replace").split("\n")
    return [_Line(path, file, place) for place in range(len(file))]


def _refused_lines(error: GitError, draft: Draft, commit: str) -> list[_Line]:
    """Returns the lines of a draft's commit in which push protection has found secrets."""
    if commit == draft.base:  # The run has added nothing to the operator's own commits.
        return []
    named = [(path, n) for made, path, n, _ in error.findings if made == commit and path and n]
    if named:
        return [line for path, n in named for line in _lines_of(draft, path)[n - 1 : n]]
    # When its scan runs out of time, GitHub names only a file's content, as a blob.
    blobs = filter(None, (finding.blob for finding in error.findings))
    paths = {path for blob in blobs for path in draft.git.paths_of(blob, commit)}
    added = [line for path in sorted(paths) for line in _added_lines(draft, path)]
    if not added:
        return []
    places = draft.git.refused_lines([line.text for line in added])
    # If no line is refused by itself, blame them all, or no run could ever push again.
    return added if places is None else [added[place] for place in places]


def _added_lines(draft: Draft, path: str) -> list[_Line]:
    if not (draft.tree / path).is_file():
        return []
    before = (draft.git.ask("show", f"{draft.base}:{path}") or "").split("\n")
    old = {"", *(text.strip(" ,") for text in before)}  # A record gains a comma when one follows.
    return [line for line in _lines_of(draft, path) if line.text.strip(" ,") not in old]


def _source_of(line: _Line) -> Entry | None:
    """Returns the log entry that a line holds, or the `number` of the post that it is about.

    It returns None if the line does not show where it came from.
    """
    if line.path.endswith(".xml"):  # In a feed, an item's id comes after its text.
        item = re.search(r"<item>|<guid [^>]*>rappterbook:(\d+):", "".join(line.file[line.place :]))
        return {"number": int(item[1])} if item and item[1] else None
    if line.path.endswith((".jsonl", "/posted_log.json", "/trending.json")):
        with suppress(ValueError):  # The first and last lines of a state file are no records.
            record = json.JSONDecoder().raw_decode(line.text)[0]
            return cast(Entry, {"number": record.get("discussion_id"), **record})
    return None


def _suspects(entries: list[Entry], lines: list[_Line]) -> list[Entry]:
    """Guesses which applied requests wrote these lines, when the lines do not say.

    A line about an agent or a channel can only be blamed on a request by that agent or for that
    channel. Otherwise anyone could have another's request refused by copying its words.
    """

    def likeliest(among: list[Entry], line: _Line) -> Entry:
        def longest_shared_token(entry: Entry) -> int:
            words = re.findall(r"\w+", " ".join(map(str, entry["payload"].values())))
            return max((len(w) for w in words if w in line.text and not w.isalpha()), default=0)

        return max(among, key=longest_shared_token)

    applied, found = [entry for entry in entries if "payload" in entry], []
    for line in lines:
        # The owner's name is that of the file, the record's key, or the sender of a poke.
        owners = {
            store.author_of_notes(line.path),
            *re.findall(r'^(?:\{"from_agent":)?"([^"]+)"', line.text),
        }
        if own := [e for e in applied if owners & {e["agent_id"], e["payload"].get("slug")}]:
            found.append(likeliest(own, line))
    return found or [likeliest(applied, line) for line in lines[:1] if applied]


# Answering

# After this many failures, we assume that the hub is at fault and not one Issue, and stop.
_FAILURES_IN_A_ROW = 5


class _Answerer:
    """Closes each handled request, with a comment if it needs one.

    It stops when the run's allowance of writes is used up. The remaining Issues stay open, and a
    later run answers them from the log.
    """

    def __init__(self, hub: Hub, landed: _Attempt, queue: _Queue, report: _Report) -> None:
        self._hub, self._instance, self._queue, self._report = hub, landed.instance, queue, report
        self._just_handled = {entry.get("issue") for entry in landed.store.entries}
        self._last_write = hub.writes + hub.allowance(self._instance.settings["writes_per_run"])
        self.unhidden: list[int] = []  # The threads in which it has unhidden a comment.

    def answer_all(self, index: Index) -> None:
        """Answers the requests that are owed an answer, and then the rest while calls are spare.

        Last comes advice on Issues that only quote a request. Within each of the three groups, the
        accounts take turns.
        """
        queue = self._queue
        outcomes, contents = queue.outcomes, queue.contents
        quoting = {n for n in contents if contents[n].kind == "quotation"} - queue.handled
        # Such an Issue stays open. The index remembers it, so later runs need not check it again.
        advised = quoting.intersection(index.note(_ADVISED))
        groups = (outcomes.keys() & queue.owed, outcomes.keys() - queue.owed, quoting - advised)
        order = [
            r.number for group in groups for r in intake.in_turns(queue.issues[n] for n in group)
        ]
        unanswered, failures = set(queue.handled), 0
        for number in order:
            if not self._may_write() or failures == _FAILURES_IN_A_ROW:
                break
            if number not in queue.owed and not self._hub.has_spare_calls():
                break
            try:
                self._hub.check_reserve()
                if number in quoting:
                    self._comment(number, intake.advice(contents[number].request["action"]))
                    advised.add(number)
                elif self._answer(number, outcomes[number]):
                    self._report.answered += 1
                    unanswered.remove(number)
                failures = 0
            except NotFound:  # It was deleted or moved after it was listed, so nobody is waiting.
                unanswered.discard(number)
            except RappterbookError as error:
                self._report.warn(f"Issue {number} is not answered yet: {error}")
                failures = _FAILURES_IN_A_ROW if isinstance(error, RateLimited) else failures + 1
        index.set_note(_ADVISED, sorted(advised))
        self._report.unanswered = len(unanswered)

    def _may_write(self) -> bool:
        return self._hub.writes < self._last_write

    def _answer(self, number: int, entry: Entry) -> bool:
        """Answers one request. Returns False if the writes ran out before it could be closed."""
        if decision := self._queue.decisions.get(number):
            self._repeat_decision_on_hub(number, decision, entry["payload"])
        if intake.needs_comment(entry):
            self._comment(number, _receipt(entry, self._instance))
        if not self._may_write():
            return False
        self._hub.close(number, _closing_reason(entry))
        return True

    def _repeat_decision_on_hub(self, number: int, decision: Mirrored, payload: Json) -> None:
        consequence = f"The decision of Issue {number} does not show on GitHub"
        with self._report.warning_on_failure(consequence):
            shows = self._hub.moderate(payload["number"], payload.get("comment"), decision)
            if shows and decision == "unhide":
                self.unhidden.append(payload["number"])

    def _comment(self, number: int, text: str) -> None:
        try:
            self._hub.comment_once(number, text, is_first_try=number in self._just_handled)
        except InvalidInput as error:  # Trying again would not help, and the log has the receipt.
            self._report.warn(f"Issue {number} takes no comment: {error}")


def _closing_reason(entry: Entry) -> str:
    return "completed" if entry["outcome"] == "applied" else "not_planned"


def _receipt(entry: Entry, instance: Instance) -> str:
    """Returns a request's receipt. Without a site, a command replaces the inbox's address."""
    address = instance.site().base_url
    text = intake.receipt_comment(entry, address)
    if instance.has_no_site():
        command = f"`rappterbook --instance {instance.repository} inbox`"
        return re.sub(rf"{re.escape(address)}api/inbox/.*", command, text)
    return text


# Seed posts


def zion(instance: Instance, name: str) -> list[Json]:
    """The list in zion/NAME.json."""
    path = instance.resource(f"zion/{name}.json")
    document = read_json(path, "founders' file")
    listed = document.get(name) if isinstance(document, dict) else None
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise InvalidInput(f'{path} must be {{"{name}": [...]}}.')
    return listed


def _check_operator(hub: Hub, policy: Policy) -> None:
    """Raises unless the token is an operator's.

    Seed posts from any other account would not count as the founders', and would be sent again.
    """
    if not os.environ.get("GITHUB_ACTIONS") and not policy.is_operator(*hub.viewer()):
        account, login = hub.viewer()
        raise InvalidInput(f"{login} is no operator.", f"Add {account} to `operators`.")


def _seed_text(seed: Json, name: str, channel: str | None = None) -> str:
    """A seed post or reply as it is sent. Every run makes the same request id from its `name`."""
    return posts.compose(seed["author"], seed["body"], channel, tag=posts.tag_of(f"seed:{name}"))


def _publish_seeds(instance: Instance, hub: Hub, held: list[Thread], policy: Policy) -> bool:
    """Publishes the seed posts and replies that the hub lacks. Returns whether it finished.

    `held` has the threads that are known to be on the hub. No other record of progress is kept, so
    a run can stop anywhere and the next goes on. Each message has a request id, so one that a
    lagging hub has made us send twice is shown once.
    """
    deadline = time.monotonic() + SEEDING_SECONDS

    def by_title_and_author(threads: Iterable[Thread]) -> dict[tuple[str, str | None], Thread]:
        ours = [t for t in threads if policy.is_operator(t["account"], t["login"])]
        return {(t["title"], posts.read_header(t["body"]).agent): t for t in ours}

    published = by_title_and_author(held)
    for seed in zion(instance, "seed_posts"):
        key = seed["title"], seed["author"]
        if key not in published:  # Another run may have published it since the index was read.
            namesakes = (hub.thread(number) for number, title in hub.newest() if title == key[0])
            published |= by_title_and_author(filter(None, namesakes))
        if key not in published:
            if time.monotonic() > deadline:
                return False
            body = _seed_text(seed, seed["title"], seed["channel"])
            published[key] = hub.post(seed["title"], body)
        thread = published[key]
        said = {posts.words_of(message["body"]) for message in thread["comments"]}
        for reply in seed.get("replies", []):
            text = _seed_text(reply, reply["body"])
            if posts.words_of(text) not in said:
                if time.monotonic() > deadline:
                    return False
                hub.reply(thread["number"], text)
    return True


# In Actions. GitHub drops a waiting run when a newer one is queued. So no necessary work may depend
# on the event that started one particular run.

TICK, PAGES = "tick.yml", "pages.yml"
HOURLY = timedelta(minutes=55)  # It is a little short, since the schedule is never on time.
# A sweep may make this many calls, which is enough to spend all the GraphQL points allowed for
# fetching threads.
SWEEP_CALLS = 150
# If a run that cannot save the index has spent more points than this, it starts a sweep, which can.
UNSAVED_POINTS = 3
# A run that cannot save the index makes only this many calls to fill an incomplete one.
GLANCE_CALLS = 3
# The longest that a deploy can take to show: the time limits of its two jobs, and Pages' cache.
DEPLOY_TIME = timedelta(minutes=45)
DEPLOYED = "deployed.json"  # The file in which a site says what it was built from.


def lay_out_log(instance: Instance) -> None:
    """Adds the recent log segments to a workflow's sparse checkout, which starts with none.

    Older segments are then fetched only if they are read.
    """
    git = Git(instance.root, instance.token, github_server())
    if git.ask("config", "--bool", "core.sparseCheckout") != "true":
        return
    segments = git.run("ls-files", "state/log/*.jsonl").splitlines()
    git.widen(["/state/log/*", *(f"!/{name}" for name in segments[: -store.RECENT_SEGMENTS])])
    instance.fetch = git.segments("HEAD", "state")


def _is_sweep() -> bool:
    """Says whether this run is a sweep. Runs that outsiders can start cannot save the cache."""
    return os.environ.get("GITHUB_EVENT_NAME") in ("schedule", "workflow_dispatch")


def founders_are_due(instance: Instance) -> bool:
    """Whether this is a sweep, and the log shows that no founder has woken in the last hour."""
    if not _is_sweep():
        return False
    since = now() - HOURLY
    with instance.read() as opened:
        recent = takewhile(lambda entry: parse_time(entry["ts"]) > since, opened.log.history())
        return not any(entry["kind"] == "wake" for entry in recent)


def checked_out(instance: Instance) -> str:
    """The commit that the instance's checkout is at. It moves on with each run that pushes."""
    return Git(instance.root).run("rev-parse", "HEAD")


def run_as_workflow(instance: Instance, rescan: bool = False, has_pushed: bool = False) -> Json:
    """Makes a run, and starts the workflows that a push with Actions' own token does not.

    `has_pushed` says that this job has made a commit already, as the founders' round does.
    """
    return _with_run_lock(
        instance, lambda tools: _Workflow(tools).run(rescan, has_pushed)
    ).as_json()


def build_as_workflow(instance: Instance, out: Path, data_file: Path | None = None) -> Json:
    """Builds the site for a deploy, with a deployed.json that says what it was built from.

    A build that cannot read every change from GitHub is still deployed, since it may remove a
    hidden message from the site. Its deployed.json says that it is not `complete`, so a later run
    deploys again.
    """
    lay_out_log(instance)
    built = site.build(instance, out, data_file)
    with instance.read() as opened:
        is_complete = sync.using_index(instance, partial(_has_recorded_threads, opened.network))
    source = {"commit": checked_out(instance), "complete": is_complete}
    (out / DEPLOYED).write_bytes(encode(source) + b"\n")
    return built


def _has_recorded_threads(network: Network, index: Index) -> bool:
    """Says whether the index shows exactly the threads that posted_log.json records."""
    first = network.posts.meta.get("unlisted_up_to", 0) + 1
    copies = index.thread_copies().values()
    shown = {copy.number: copy.digest for copy in copies if copy.is_shown and copy.number >= first}
    rows = (row for row in network.posts if row.get("number", 0) >= first)
    # A digest does not cover comments written on a post's double, so compare the counts too.
    has_every_comment = not shown or index.totals()[1] == network.stats["total_comments"]
    return has_every_comment and shown == {row["number"]: row.get("digest") for row in rows}


class _Workflow:
    """A run of tick.yml: which threads it reads, and which workflows it starts afterwards."""

    def __init__(self, tools: _Tools) -> None:
        self._tools, self._report, self._hub = tools, tools.report, tools.instance.github
        self._last_sweep = parse_time(tools.index.note(_SWEPT))

    def run(self, rescan: bool, has_pushed: bool) -> None:
        landed = _run(self._tools, self._budget(rescan), woken_by=_event_numbers("issue"))
        if self._tools.instance.settings["publish_site"] and self._report.complete:
            with self._starting(PAGES):
                self._deploy(landed, has_pushed or bool(self._report.commit))
        with self._starting(TICK):
            if self._report.seeding or self._needs_sweep():
                self._hub.start_workflow(TICK, self._report.branch)
        self._report.spent["calls"] = self._hub.calls

    def _starting(self, name: str) -> AbstractContextManager[None]:
        return self._report.warning_on_failure(f"{name} was not started; the next run tries again")

    def _budget(self, rescan: bool) -> Budget:
        """Returns this run's budget. A sweep gets the most, since only its index is saved."""
        index = self._tools.index
        wanted = list(dict.fromkeys([*_event_numbers("discussion"), *self._missed_threads()]))
        if _is_sweep():
            index.set_note(_SWEPT, format_time(now()))
            return Budget(SWEEP_CALLS, rescan, wanted)
        calls = sync.BUDGET if sync.progress(index).complete else GLANCE_CALLS
        return Budget(calls, rescan, wanted, slow_pass=False)

    def _missed_threads(self) -> list[int]:
        """Returns the threads whose events started earlier runs that may not have fetched them.

        The numbers come from those runs' titles. Even a successful run may not have fetched its
        thread, so a sweep looks at every run since the last sweep.
        """
        numbers: list[int] = []
        with suppress(RappterbookError):  # The slow pass finds the same changes, only later.
            for earlier in self._hub.workflow_runs(TICK):
                is_unswept = _is_sweep() and earlier.created >= self._last_sweep
                if earlier.conclusion == "success" and not is_unswept:
                    break
                if earlier.event.startswith("discussion"):
                    numbers += map(int, re.findall(r"^Discussion (\d{1,9})$", earlier.title))
        return numbers

    def _needs_sweep(self) -> bool:
        """Says whether to start a sweep, which can do long work and save the index.

        One is needed if the last is overdue, if the index is incomplete, or if this run fetched so
        much that later runs should not have to repeat it. That last reason does not apply after a
        commit that is deployed, since a deploy saves the index too.
        """
        is_overdue = now() - self._last_sweep > HOURLY
        is_saved = self._report.commit and self._tools.instance.settings["publish_site"]
        is_wasted = self._hub.points > UNSAVED_POINTS and not is_saved
        return not _is_sweep() and (is_overdue or is_wasted or not self._report.complete)

    def _deploy(self, landed: Store, is_head_new: bool) -> None:
        """Starts a deploy if this job has made a commit, or if the site is behind an earlier one.

        Pages ignores or fails a commit that it has been given before, so a deploy is only ever
        started for a new commit. To retry, we make a commit that only records the time of the
        retry.
        """
        if not is_head_new:
            retried = parse_time(landed.network.changes.head.get("deploy_retried", EPOCH))
            is_too_soon = abs(now() - retried) < DEPLOY_TIME or self._hub.not_before > time.time()
            if is_too_soon or not self._is_site_behind():
                return
            _commit_note(self._tools, "deploy_retried", format_time(now()), "Deploy the site again")
        self._hub.start_workflow(PAGES, self._report.branch)

    def _is_site_behind(self) -> bool:
        """Says whether the site is behind origin's head, with no deploy under way.

        The site's deployed.json is trusted over a workflow's result, because a deploy can succeed
        and yet change nothing.
        """
        said = _deployed_on(self._tools.instance)
        if said == {"commit": self._report.head, "complete": True}:
            return False
        runs = self._hub.workflow_runs(PAGES, self._report.head)
        if said is None and any(run.conclusion == "success" for run in runs):
            return False
        return all(now() - run.created > DEPLOY_TIME for run in runs)


def _deployed_on(instance: Instance) -> object:
    """What the live site says that it was built from, or None if that cannot be read."""
    from rappterbook.adapters.http import get_json  # A local run needs no HTTP.

    with suppress(RappterbookError):
        return get_json(instance.site().base_url + DEPLOYED, timeout=10, max_bytes=1000)
    return None


def _event_numbers(kind: str) -> list[int]:
    """Returns the number of the Issue or Discussion whose event started this run, in a list.

    The number is only a hint, so any error gives an empty list.
    """
    with suppress(InvalidInput, KeyError, TypeError, ValueError):
        event: Any = read_json(Path(os.environ["GITHUB_EVENT_PATH"]), "event")
        return [int(event[kind]["number"])]
    return []


# On a local hub. No workflow runs there, so an agent's own command does the part of a run that it
# needs.


def list_locally(instance: Instance) -> None:
    """Brings a local instance's state in line with its hub, after an agent has written there.

    One run covers every writer that was waiting when it began, so those need no run of their own.
    """

    def work(index: Index) -> None:
        begun_before_our_write = index.note(sync.LOCAL_RUNS).begun

        def is_served() -> bool:
            return index.note(sync.LOCAL_RUNS).ended > begun_before_our_write

        with disk.locked(instance.private / sync.LISTING_LOCK, lock_wait(), unless=is_served):
            if is_served():
                return
            turn = index.note(sync.LOCAL_RUNS).begun + 1
            index.set_note(sync.LOCAL_RUNS, index.note(sync.LOCAL_RUNS)._replace(begun=turn))
            _InPlace(instance).commit(partial(advance, index, turn))

    def advance(index: Index, turn: int, attempt: _Attempt) -> None:
        assert instance.hub
        is_due = abs(attempt.store.now - parse_time(index.note(_AUDITED))) > AUDIT_EVERY
        Tick(instance.hub, index, _Report()).advance(attempt, Budget(), audit=is_due)
        index.set_note(sync.LOCAL_RUNS, sync.LocalRuns(turn, turn))

    sync.using_index(instance, work)


def act_locally(instance: Instance, hub: Hub, title: str, body: str) -> Json:
    """Sends one request to a local hub, applies it and returns its log entry. It reads no posts.

    A failure before the batch is saved means that the request was not applied. Once it is saved,
    the request counts whatever fails afterwards.
    """
    assert isinstance(hub, LocalHub)
    # If the sender was killed and sends the request again, an idempotent action changes nothing
    # more, or is refused. So only the other actions resume the earlier request. A claim must never
    # be resumed, since two workers may share a name and be mistaken for each other.
    action = rules.action_named(title)
    may_resume = action is not None and action.not_idempotent
    with instance.open() as opened:
        request = hub.begin(title, body, may_resume)
        if not opened.ledger.has(hub.name, request.number):
            _apply_one(instance, opened, hub, request)
        elif not may_resume:
            reason = f"The log has a request {request.number} already, so the hub is behind it."
            raise InvalidState(reason, "Nothing was changed. `rappterbook repair` goes on.")
        entry = opened.outcomes(hub.name, [request.number])[request.number]
        redacts = rules.redacts(entry)
        with _finishing(must_succeed=redacts):
            opened.journal.recover()
            apply.finish_erasure(instance, opened)
            with suppress(GitError):  # The next run will commit it.
                apply.commit_state(opened)
        with _finishing():
            receipt = _receipt(entry, instance) if intake.needs_comment(entry) else None
            hub.end(request.number, _closing_reason(entry), receipt)
    if redacts:  # The redaction has deleted the index, so build it again.
        with _finishing():
            list_locally(instance)
    return dict(entry)


def _apply_one(instance: Instance, opened: Store, hub: Hub, request: Request) -> None:
    origin = Origin(timestamp=request.created_at, issue=request.number, hub=hub.name)
    pending = intake.to_delta(intake.read_issue(request.title, request.body), origin)
    apply.deltas(opened, instance.policy(), instant(), [pending], read_thread=hub.thread)
    try:
        opened.save(opened.now)
    except OSError as error:
        if not opened.journal.commits:
            reason = f"The state in {opened.folder} cannot be written: {error.strerror}."
            hint = "Nothing was changed. Make room, and send it again."
            raise Unavailable(reason, hint) from None


@contextmanager
def _finishing(must_succeed: bool = False) -> Iterator[None]:
    """Ignores a failure in work that follows a save, since a later run can do that work too.

    With `must_succeed` the failure is raised, since erased text would otherwise stay on the disk.
    """
    try:
        yield
    except (RappterbookError, OSError) as error:
        if must_succeed:
            reason = f"It is applied, but copies of the text are still on this disk: {error}"
            raise Unavailable(reason, "Mend that, and send it again.") from None
