"""Applies deltas to the state on disk, and finishes what they begin, such as an erasure.

All of it works inside `changing`, which saves the store and makes the git commit that says who did
what. The rules themselves are in core/.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import takewhile
from pathlib import Path

from rappterbook.adapters import disk
from rappterbook.adapters.instance import PRIVATE, Instance, lock_wait, now
from rappterbook.adapters.store import ERASURE_UNFINISHED, REJECTED, Store, queue
from rappterbook.core import intake, log, moderation
from rappterbook.core.actions import Policy, ShownCopy
from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    Json,
    Refusal,
    decode_text,
    format_time,
    parse_time,
    printable,
)
from rappterbook.core.intake import Pending
from rappterbook.core.posts import Thread
from rappterbook.core.records import Delta, Entry
from rappterbook.core.rules import Rules, redacts, request_key
from rappterbook.core.state import ANY_NUMBER, Network

MAX_EVENT_BYTES = 25 * 2**20  # GitHub delivers none larger.
_MOST_LINES = 500  # A commit message or a report describes at most this many entries.


@contextmanager
def changing(
    instance: Instance, commit: bool = True, create: bool = False, tolerant: bool = False
) -> Iterator[Store]:
    """Opens the store for a `with` block, then saves it, and commits it if git tracks it."""
    with instance.open(create, tolerant) as store:
        yield store
        store.save(store.now)
        finish_erasure(instance, store)
        if commit:
            commit_state(store)


# Applying deltas


def receive(instance: Instance, event: bytes) -> str:
    """Queues the delta for an `issues` event, and returns a line to print.

    It raises the `Refusal` of `intake.read_event` if the event holds no usable request.
    """
    if len(event) > MAX_EVENT_BYTES:
        raise InvalidInput(f"The event is larger than the limit of {MAX_EVENT_BYTES:,} bytes.")
    if not event.strip():
        raise InvalidInput("There is no event on standard input, and no GITHUB_EVENT_PATH.")
    try:
        document = json.loads(decode_text(event))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The event is not valid JSON: {error}.") from None
    delta = intake.read_event(document, format_time(now()))
    path, is_new = queue(instance.state, delta)
    return f"{'Queued' if is_new else 'This Issue is queued already, as'} {path}"


def deltas(
    store: Store,
    policy: Policy,
    now: datetime,
    more: Iterable[Pending] = (),
    list_posts: Callable[[], None] = lambda: None,
    read_thread: Callable[[int], Thread | None] | None = None,
    shown_copy: ShownCopy | None = None,
) -> list[Entry]:
    """Applies the deltas in state/inbox/ and in `more`, and returns the log entries of `more`.

    The entries are in the order of `more`. It then applies the deltas that the rules say are due,
    and prunes old records. It does not save.

    `list_posts` must add new posts to posted_log.json. It is called before any delta that names a
    post which is not there yet. `read_thread` gives a thread as the hub has it now, or else None.
    """
    rules = Rules(store.network, store.ledger, policy, now)
    rules.shown_copy = shown_copy
    if read_thread:
        rules.has_comment = partial(has_comment, store.network, read_thread)
    pending: list[tuple[Delta, Refusal | None]] = [(d, None) for d in store.take_inbox(rules.ts)]
    pending += (more := list(more))
    pending.sort(key=lambda each: _rank(each[0]))
    # Log hand edits first, because handlers assume that their entry will be `ledger.seq + 1`.
    if pending:
        store.record_edits(rules.ts)
    entries: dict[int, Entry] = {}  # The key is the `id()` of the entry's delta.
    firsts = _earlier_requests(store, [delta for delta, _ in pending], now)
    overtakers = _overtakers(store, [delta for delta, _ in pending])
    for delta, refusal in pending:
        if unlisted_post(delta, store.network):
            list_posts()
        entry = entries[id(delta)] = rules.decide(
            delta, refusal, firsts.get(request_key(delta) or "")
        )
        if "request_key" in entry:
            firsts[entry["request_key"]] = entry
        if overtakers and (warning := _overtaken(entry, overtakers)):
            entry.setdefault("warnings", []).append(warning)
        redactions = _redact(store, entry) if redacts(entry) else ()
        store.record(entry, rules.ts)
        for redaction in redactions:
            store.record(redaction, rules.ts)
        while rules.follow_ups:
            store.record(rules.decide(rules.follow_ups.pop(0)), rules.ts)
    for delta in rules.due():
        store.record(rules.decide(delta), rules.ts)
    rules.prune()
    rules.tidy(store.entries)
    return [entries[id(delta)] for delta, _ in more]


def _earlier_requests(store: Store, batch: Sequence[Delta], now: datetime) -> dict[str, Entry]:
    """Returns the log entries that have used the request ids in `batch`, by `request_key`.

    `batch` must be sorted by time, since its first delta decides how far back the log is read.
    """
    keys = set(filter(None, map(request_key, batch)))
    if not keys:
        return {}
    return store.log.by_request_key(keys, min(parse_time(batch[0]["timestamp"]), now))


_Sender = tuple[int | None, str | None]  # An account, and the agent as which it has acted.


def _overtakers(store: Store, batch: Sequence[Delta]) -> dict[_Sender, Entry]:
    """Returns each sender's newest applied Issue, if one in `batch` may have been opened before it.

    GitHub's list of Issues lags unevenly, so a run can see a later Issue and miss an earlier one.
    """
    highest = store.ledger.highest(log.GITHUB)
    late = [each for each in batch if not each.get("hub") and each.get("issue", highest) < highest]
    found: dict[_Sender, Entry] = {}
    if late:
        since = format_time(parse_time(late[0]["timestamp"]))
        logged = store.log.history(recent=True, since=since, issue=ANY_NUMBER, outcome="applied")
        for entry in sorted(logged, key=lambda entry: entry["issue"]):
            if "hub" not in entry:
                found[entry.get("account"), entry["agent_id"]] = entry
    return found


def _overtaken(entry: Entry, overtakers: dict[_Sender, Entry]) -> str | None:
    """Returns a warning if this action has been applied after a later one of the same sender."""
    later = overtakers.get((entry.get("account"), entry["agent_id"]))
    if not (later and entry["outcome"] == "applied" and "issue" in entry):
        return None
    # Within one second the numbers give the order, unless it was an edit that made the request.
    has_higher_number = later["issue"] > entry["issue"] and "edited_at" not in entry
    if (log.sent_at(later), has_higher_number) <= (log.sent_at(entry), False):
        return None
    return (
        f"A run saw this Issue late, and applied it after your later Issue {later['issue']}."
        " If it has undone something that you sent since, send that again with a new id."
    )


def _rank(delta: Delta) -> tuple[datetime, int, bool]:
    """Deltas apply by time and then by Issue. Where those tie, registrations come first."""
    needs_an_agent = delta["action"] != "register_agent"
    return parse_time(delta["timestamp"]), delta.get("issue", 0), needs_an_agent


def has_comment(
    network: Network, read_thread: Callable[[int], Thread | None], number: int, comment: str
) -> bool | None:
    """Whether a post, or a double of it, has this comment. It is None if one cannot be read."""
    threads = list(map(read_thread, network.copies_of(number)))
    if any(each["id"] == comment for thread in threads if thread for each in thread["comments"]):
        return True
    return None if None in threads else False


def unlisted_post(delta: Delta, network: Network) -> int | None:
    """Returns the number of the post that a delta names, if posted_log.json lacks that post.

    The delta has not been validated yet, so its payload may have any shape.
    """
    payload = delta.get("payload")
    number = payload.get("number") if isinstance(payload, dict) else None
    if type(number) is int and 0 < number < 2**31 and not network.post(number):
        return number
    return None


def mark_dormant(store: Store, now: datetime) -> None:
    """Marks agents that have long been silent as dormant, and prunes. It does not save."""
    rules = Rules(store.network, store.ledger, Policy(), now)
    for entry in rules.audit():
        store.record(entry, rules.ts)
    rules.prune()


# Erasing and redacting. The handlers in core/moderation.py have cleared the state's records.


def _redact(store: Store, entry: Entry) -> list[Entry]:
    """Removes text from the log as an erasure or a redaction asks.

    Returns the `redaction` entries that the caller must log to record the change.
    """
    # ERASURE_UNFINISHED causes the index to be rebuilt. An account may repeat an erasure as often
    # as it likes, so its repeat must not write that file. A repeat redacts only refusals, and the
    # index clears its copies of those as it reads the log.
    is_repeat_by_account = entry.get("confirmed") and entry.get("login")
    if not is_repeat_by_account:
        store.other_files[ERASURE_UNFINISHED] = b""
    network, payload = store.network, entry["payload"]
    if entry["action"] == "erase_agent":
        key = network.agents.find(payload["target_agent"]) or ""
        owner = network.agents[key].get("owner")
        # An account's refused requests may hold its agent's words without naming that agent.
        naming = "" if owner else key
        after = _last_erasure(store, payload) if is_repeat_by_account else 0
        return store.log.redact(lambda each: moderation.is_by(each, key, owner), naming, after)
    if meant := next(store.log.history(seq=payload["seq"]), None):
        moderation.remove_words_of_entry(network, meant)
    redactions = store.log.redact(lambda each: True, seq=payload["seq"])
    if not redactions:
        entry["confirmed"] = True
    return redactions


def _last_erasure(store: Store, payload: Json) -> int:
    """Returns the `seq` of the same agent's last erasure, or 0. No earlier entry has its text."""
    erasures = store.log.history(action="erase_agent", outcome="applied")
    return next((each["seq"] for each in erasures if each["payload"] == payload), 0)


def finish_erasure(instance: Instance, store: Store) -> None:
    """After a redaction has been saved, removes the copies of its text outside the state.

    The file ERASURE_UNFINISHED exists until this is done, so if a run is killed, the next one
    finishes the work.
    """
    if not (store.folder / ERASURE_UNFINISHED).exists():
        return
    from rappterbook.adapters import index
    from rappterbook.adapters.local import LocalHub
    from rappterbook.jobs import site

    erased, private = moderation.erased_agents(store.network), instance.private
    if instance.is_local:
        hub = LocalHub(instance.local_hub, instance.state)
        hub.forget(erased, lambda number: store.ledger.has(hub.name, number))
        if (instance.docs / "feeds").is_dir():  # No local run would write these again.
            site.write_empty_feeds(instance, store.network)
    _remove_rejected_deltas(store.folder, erased)
    if private.is_dir():
        with disk.locked(private / "index.lock", lock_wait()):
            for name in ("index.sqlite", "cache.sqlite"):  # Release 1.0 used the second.
                index.remove(private / name)
        (private / "last-build.json").unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(private / "spare-site")
        # A worker leaves a command's output behind if it is killed, or if the thread refuses it.
        for unsent in (*private.glob("work-*/*/ended.json"), *private.glob("work-*/results/*")):
            if unsent.parent.parent.name.removeprefix("work-") in erased:
                unsent.unlink(missing_ok=True)
    (store.folder / ERASURE_UNFINISHED).unlink()


def _remove_rejected_deltas(folder: Path, agents: set[str]) -> None:
    """Deletes each rejected delta file that names any of these agents."""
    for path in filter(Path.is_file, list(folder.glob(f"{REJECTED}/*.json"))):
        with path.open("rb") as file:  # Dropping NULs makes the ids in a UTF-16 file readable too.
            text = file.read(intake.MAX_DELTA).replace(b"\0", b"").decode(errors="replace")
        if not agents.isdisjoint(re.findall(r"[\w.-]+", text.lower())):
            Path(f"{path}.reason.txt").unlink(missing_ok=True)
            path.unlink()


# Checking that a state and its local hub belong together


def has_had_local_hub(instance: Instance, network: Network) -> bool:
    """Says whether the state was made on a local hub, even if the hub's file has gone."""
    from rappterbook.adapters.local import Recorded

    if instance.settings["repository"]:
        return False
    newest = network.posts[-1] if len(network.posts) else {}
    is_local_post = "digest" in newest and not newest.get("url")
    return is_local_post or bool(Recorded.read(instance.state).requests)


def check_hub(instance: Instance) -> None:
    """Raises if a local network's hub is missing, empty, or older than its state."""
    from rappterbook.adapters.local import LocalHub, Recorded

    if instance.is_local:
        LocalHub(instance.local_hub, instance.state)
    elif not instance.repository and any(recorded := Recorded.read(instance.state)):
        with instance.read() as store:
            if has_had_local_hub(instance, store.network):
                recorded.check_none(instance.local_hub, "missing")


def check_has_no_posts(instance: Instance) -> None:
    """Refuses to give a state with posts a new local hub, whose first run would drop them all."""
    check_hub(instance)
    if (instance.state / "posted_log.json").exists():
        with instance.open() as store:
            if len(store.network.posts):
                reason = f"{instance.state} lists the posts of another hub."
                raise InvalidState(reason, "Give a local instance a folder of its own.")


# The git commit, and what a run reports


def commit_state(store: Store) -> None:
    """Commits every saved batch that git lacks, so that a run killed after saving loses nothing."""
    for folder in (store.folder, *store.folder.parents):
        if (folder / ".git").is_dir() and not (folder / ".git" / "index").exists():
            # This repository tracks nothing. A local network has an empty one, which protects its
            # folder from `git clean`.
            return
        if (folder / ".git").exists():
            break
        if folder.name == PRIVATE or folder == folder.parent:
            return  # Git ignores the state, or it is in no repository.
    from rappterbook.adapters.git import Git  # Imported late, since many runs need no git.

    git = Git(store.folder)
    if not git.run("ls-files"):
        return
    try:
        committed = json.loads(git.ask("show", "HEAD:./ledger.json") or "{}").get("seq", 0)
    except ValueError:
        committed = 0
    if committed != store.ledger.seq:
        entries = list(takewhile(lambda entry: entry["seq"] > committed, store.log.history()))
        # A waiting delta has not been scanned for secrets, so no new one is ever committed.
        git.commit(["."], message(entries[::-1]), leave_out=["inbox", ".*"])


def message(entries: Sequence[Entry]) -> str:
    """The commit message for these log entries."""
    lines = [line for entry in entries if (line := log.describe(entry))]
    if len(lines) <= 1:
        return (lines[0] if lines else "Bring posts, counters and feeds up to date") + "\n"
    counts = tally(entries)
    subject = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more, all in the log"]
    return f"Record {subject or f'{len(lines)} changes'}\n\n" + "\n".join(lines) + "\n"


def report(entries: Sequence[Entry]) -> str:
    """What process_inbox.py prints: each refusal, and the counts."""
    refused = [entry for entry in entries if "code" in entry]
    lines = [
        printable(
            f"Refused {e.get('file') or e['action'] or 'a delta'}: {e['code']}: {e['reason']}"
        )
        for e in refused[:_MOST_LINES]
    ]
    return "\n".join([*lines, f"{tally(entries)['applied']} applied, {len(refused)} refused."])


def tally(entries: Iterable[Entry]) -> dict[str, int]:
    """Counts the actions by outcome, the agents that went dormant, and the new posts."""
    counts = dict.fromkeys(("applied", "refused", "dormant", "posted"), 0)
    for entry in entries:
        what = entry.get("outcome") or ("posted" if entry["kind"] == "post" else entry["kind"])
        if what in counts:
            counts[what] += 1
    return counts
