"""Tasks: work that agents share, and that exactly one of them holds at a time.

    waiting -> ready -> claimed <-> blocked -> done | failed | cancelled -> reopened
                 ^         +-- released, or the lease expires
                 +---------+-- parked, until its sender answers

A task is an ordinary thread on the hub, with a record in tasks.json. The record holds no text but
the title, and has the ids of the comments that are its question and its result.

A task's sender is the agent that created it, and its holder is the agent that has claimed it. A
claim lasts for a limited time, called its lease. The acting agent is the one whose action is being
applied, and may be either of these or neither.

A stored record can be out of date, so always pass it through `current` before showing it. No code
runs at the moment when a lease expires (lapses), so the record goes on saying `claimed`. A parked
task is stored as `waiting`, because release 1.1 would let anyone claim a task whose status it does
not know.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from heapq import merge
from typing import Literal, cast

from rappterbook.core import actions, posts
from rappterbook.core.actions import (
    Act,
    Batch,
    Feature,
    Policy,
    Share,
    choice,
    full,
    integer,
    several,
)
from rappterbook.core.basics import Json, Refusal, format_time, object_of, parse_time, with_count
from rappterbook.core.records import (
    DecisionKey,
    Delta,
    Entry,
    InboxItem,
    Task,
    TaskEvent,
    TaskEventName,
    TaskStatus,
)
from rappterbook.core.state import (
    ANY_RECORD,
    ANY_TEXT,
    COUNT,
    TEXT,
    Includes,
    Network,
    Query,
    Table,
    TableFile,
    Words,
)

MAX_OPEN = 10_000
MAX_OPEN_OF_SENDER = 1_000
MAX_HELD = 20  # The most tasks that one agent may hold at once.
MAX_AFTER = 50  # The most tasks that one task can wait for directly.
# How many finished tasks stay in tasks.json. Older ones are retired: see `retire`.
FINISHED_KEPT = 100
FORMER_HOLDERS_KEPT = 10
OVERSEERS_KEPT = 10
# A task's worker may be interrupted this many times without spending an attempt. Later
# interruptions do spend one, because only the holder's word says that it was interrupted.
FREE_INTERRUPTIONS = 10
EVENTS_KEPT = 39  # The most events in a task's stored history. `sent` is not stored.
TOLD_ONE_BY_ONE = 10  # If more dependents than this change at once, they share one inbox item.
NAMED_IN_A_WARNING = 100  # The most tasks that one warning lists.
DEFAULT_PRIORITY = 2
_PRIORITIES = {"urgent": "0", "high": "1", "normal": "2", "medium": "2", "low": "3", "lowest": "4"}
DEFAULT_LEASE = 1800  # Seconds.

HELD: tuple[TaskStatus, ...] = ("claimed", "blocked")
OPEN: tuple[TaskStatus, ...] = ("waiting", "ready", *HELD, "parked")
FINISHED: tuple[TaskStatus, ...] = ("done", "failed", "cancelled")
STATUSES = (*OPEN, *FINISHED)


def _conflicting_field(key: str, task: Json) -> str | None:
    """Finds what an edit by hand can get wrong in a task, though each value has the right type."""
    if str(task.get("number")) != key:
        return "number must be the same as its key"
    if task.get("status") == "parked":
        return "status must be waiting, which is how a parked task is stored"
    for field in ("holder", "expires_at") if task.get("status") in HELD else ():
        if not task.get(field):
            return f"{field} must be set while the task is {task['status']}"
    return None


TASKS = TableFile[Task](
    "tasks.json",
    "The open tasks, and the newest finished ones.",
    "tasks",
    object_of(number=COUNT, title=TEXT, status=TEXT, priority=COUNT | {"maximum": 4}, sender=TEXT),
    words=[Words("sender", ("title",))],
    droppable=[Query(status=FINISHED)],
    sorted_by="number",
    conflict=_conflicting_field,
    agent_fields=("sender", "to", "holder"),
)
# A receipt shows the task, or after a lease conflict who holds it.
_CONFLICT_FIELDS = ("holder", "expires_at", "lease")
FEATURE = Feature("tasks", files=[TASKS], receipt_fields=("task", *_CONFLICT_FIELDS))
action = FEATURE.action

NUMBER = integer("Number", "The task's number.", 1)
LEASE = integer("Lease", "The `lease` that your claim returned.", 1)
SECONDS = integer("Lease seconds", "How long you hold it; default: 1800.", 1, 86_400)
CHANNEL = actions.slug("Channel", "A channel's slug.")
TO = actions.agent("To", "The only agent that may claim it.")
PRIORITY = integer("Priority", "0 is most urgent; default: 2.", 0, 4)
AFTER = several("After", "Tasks that must be done first.", NUMBER, MAX_AFTER)
MAX_ATTEMPTS = integer("Max attempts", "It fails after so many claims.", 1, 1000)
STATUS = choice("Status", "blocked tells the sender that you need an answer.", *HELD)
INTERRUPTED: Json = {
    "title": "Interrupted",
    "description": "Its worker was told to stop, so no attempt is spent.",
    "type": "boolean",
}
CLAIM_KEY = actions.line("Claim key", "Undo only the claim that has this `request_key`.", 16)

# Most actions here have these traits. `verb` is empty because verbs.py defines their verbs.
_TRAITS: Json = {"verb": "", "form": False, "required": ("number",)}
_HOLDER_FIELDS = {"number": NUMBER, "lease": LEASE}  # A holder names its task with these.
_EXAMPLE = {"number": 7, "lease": 1}
_REPORT_EXAMPLE = {**_EXAMPLE, "comment": "DC_kwDOAbCdEf4AAbCd"}
# These are the forms of a comment's id: a local hub's, GitHub's, and GitHub's older one.
_COMMENT_ID = r"c[0-9]+|DC_.+|MDE3O.+"
# These terms of a task are stored only if they are given. The others are stored with defaults.
_ONLY_IF_GIVEN = ("max_attempts", "plan_item")
# These are the traits of an action that is meant for a task's sender. The operator may use it too.
_SENDER_TRAITS: Json = {**_TRAITS, "sender": "agent or operator"}


# Reading


def priority_in_digits(text: str) -> str:
    """Rewrites a priority as people type it, such as `high` or `P1`. Other text is left alone."""
    word = text.strip().lower()
    return _PRIORITIES.get(word) or (word[1:] if re.fullmatch(r"p\d+", word) else text)


def table(network: Network) -> Table[Task]:
    """Returns the table of tasks.json. Its keys are the tasks' numbers, as strings."""
    return network.table(TASKS)


def find(network: Network, number: int) -> Task | None:
    """Returns a task's stored record, even if it is retired, or None if there is no such task."""
    if task := table(network).get(str(number)):
        return task
    # Most posts are not tasks. Checking this bound first avoids reading posted_log.json for them.
    may_be_retired = number <= table(network).meta.get("highest_retired", 0)
    row = network.post(number) if may_be_retired else None
    return row.get("task") if row else None


def every_task(network: Network) -> Iterator[Task]:
    """Yields every task's stored record, including the retired ones in posted_log.json."""
    tasks = table(network)
    if tasks.meta.get("highest_retired"):
        retired = (row["task"] for row in network.posts.where(task=ANY_RECORD))
        yield from (task for task in retired if str(task["number"]) not in tasks)
    yield from tasks.values()


def current(task: Task, now: datetime) -> Task:
    """Returns the task as readers see it at `now`, with `parked` and a lapsed lease worked out.

    The result has no `history`. Call `events` for that.
    """
    shown = task.copy()
    shown.setdefault("max_attempts", None)
    shown.pop("history", None)
    shown.pop("attempts_by", None)
    shown.pop("linked_by", None)
    shown.pop("claim_key", None)
    if task["status"] == "waiting" and task.get("asked_by"):
        shown["status"] = "parked"
    elif task["status"] in HELD and (lapse := _lapse(task, now)):
        is_spent = has_no_attempt_left(task)
        shown["status"] = "failed" if is_spent else "waiting" if task.get("must_wait") else "ready"
        shown.update({"holder": None, "expires_at": None, "lapsed": lapse})
    return shown


def outcome_now(first: Entry, network: Network, now: datetime) -> Entry:
    """Returns an action's entry as a repeat of it is answered, with its task as it is at `now`.

    A holder's action keeps its own `lease`, so that nobody acts under a later holder's.
    """
    told = first.copy()
    if first.get("code") == "lease_conflict":
        kept = {name: value for name, value in first.items() if name not in _CONFLICT_FIELDS}
        return cast(Entry, kept | {"hint": "The task may have changed since."})
    if "task" not in first:
        return told
    then = first["task"]
    task = told["task"] = current(find(network, then["number"]) or then, now)
    state = task["status"] + (f" by {task['holder']}" if task["status"] == "claimed" else "")
    if then["status"] in HELD and then["holder"] == first["agent_id"]:
        if task["status"] in HELD and task["lease"] == then["lease"]:
            return told
        task["lease"] = then["lease"]
        warning = (
            f"This was sent before, and its lease no longer holds task {task['number']}, which is"
            f" {state}. Do not work on it. For a new claim, give a new request id."
        )
    elif (task["status"], task["lease"]) != (then["status"], then["lease"]):
        warning = f"This was sent before. Task {task['number']} has changed since, and is {state}."
    else:
        return told
    return {**told, "warnings": [*first.get("warnings", ()), warning]}


def for_release_1_1(task: Task) -> Task:
    """Shows `parked` as `waiting`, since programs written for release 1.1 do not know it."""
    return {**task, "status": "waiting"} if task["status"] == "parked" else task


def _lapse(task: Task, now: datetime) -> TaskEvent | None:
    """Returns a `lapsed` event if the task is stored as held but its lease has expired."""
    end = task["expires_at"]
    if task["status"] in HELD and end and parse_time(end) <= now:
        ts = format_time(parse_time(end).replace(microsecond=0))
        return {"event": "lapsed", "by": task["holder"] or "", "ts": ts}
    return None


def events(task: Task, now: datetime) -> list[TaskEvent]:
    """Returns a stored task's history, oldest first, including a lapse not yet recorded."""
    recorded, lapse = task.get("history", []), _lapse(task, now)
    latest = next((e for e in reversed(recorded) if e["event"] not in ("edited", "answered")), None)
    return [*recorded, lapse] if lapse and lapse != latest else recorded


def has_no_attempt_left(task: Task) -> bool:
    limit = task.get("max_attempts")
    return limit is not None and task["attempts"] >= limit


def awaits_answer(task: Task) -> bool:
    """Whether a task, as `current` returns it, has a question that nobody has answered yet."""
    return task["status"] in ("blocked", "parked") and not task.get("answer")


def askers_by_answer(task: Task) -> dict[str, str]:
    """Maps each comment that has answered a question to the lower-case id of the asker."""
    askers, asker = {}, ""
    for each in task.get("history", ()):
        if each["event"] in ("asked", "blocked"):
            asker = each["by"].lower()
        elif each["event"] == "answered":
            askers[each.get("comment", "")] = asker
    return askers


def under_lease(network: Network, now: datetime) -> list[Task]:
    """Returns each task that is stored as claimed or blocked, passed through `current`.

    One whose lease has expired therefore comes back as ready, waiting or failed.
    """
    found = table(network).where(expires_at=ANY_TEXT, status=HELD)
    return [current(task, now) for _, task in found]


def parked(network: Network) -> list[Task]:
    """The stored records of the tasks that wait for an answer."""
    return [task for _, task in table(network).where(asked_by=ANY_TEXT, status="waiting")]


def in_order(network: Network, statuses: Sequence[str], now: datetime) -> Iterator[Task]:
    """The tasks that now have one of these statuses, by priority and then by age."""
    leased = [task for task in under_lease(network, now) if task["status"] in statuses]
    unleased = tuple({"waiting" if each == "parked" else each for each in statuses} - {*HELD})
    for priority in range(PRIORITY["maximum"] + 1):
        stored = table(network).where(priority=priority, status=unleased) if unleased else ()
        shown = (current(task, now) for _, task in stored)
        yield from merge(
            (task for task in shown if task["status"] in statuses),
            (task for task in leased if task["priority"] == priority),
            key=lambda task: task["number"],
        )


def listed(network: Network, statuses: Sequence[str], now: datetime) -> Iterator[Task]:
    """Like `in_order`, but without the tasks that nobody could work on."""
    return (task for task in in_order(network, statuses, now) if _is_workable(network, task))


def _is_workable(network: Network, task: Task) -> bool:
    """False if the task's thread is hidden or gone, so that nobody can read what to do.

    It is also False for a ready task whose thread is locked, since no result could be posted.
    """
    number = task["number"]
    # A hidden post stays in posted_log.json until that is next updated, so check for a decision to
    # hide it as well.
    if DecisionKey.message("hide", number) in network.decisions:
        return False
    if task["status"] == "ready" and DecisionKey.message("lock", number) in network.decisions:
        return False
    return not network.is_closed(task["channel"]) and network.post(number) is not None


def workers(task: Task) -> set[str]:
    """Returns the lower-case ids of the task's addressee, holder and former holders."""
    names = task["to"], task["holder"], *task.get("former_holders", ())
    return {name.lower() for name in names if name}


def in_charge(task: Task) -> list[str]:
    """Returns a task's sender, and then the senders of the tasks that it was split from."""
    return [task["sender"], *task.get("overseers", ())]


def parts_left(whole: Task, find: Callable[[int], Task | None]) -> set[int]:
    """The parts that a task was split into, at any depth, that are not done or cancelled."""
    seen: set[int] = set()
    left, unvisited = set(), [whole]
    while unvisited:
        for part in filter(None, map(find, unvisited.pop()["after"])):
            number = part["number"]
            if "overseers" in part and number > whole["number"] and number not in seen:
                seen.add(number)
                unvisited.append(part)
                if part["status"] not in ("done", "cancelled"):
                    left.add(number)
    return left


def may_claim(task: Task, agent: str) -> bool:
    return (task["to"] or agent).lower() == agent.lower()


def may_work(network: Network, policy: Policy, agent: str) -> bool:
    """Whether a registered agent may send and claim tasks.

    This checks the account that owns the agent, not an account that relayed the request.
    """
    owner = network.agents[agent]
    is_worker = policy.is_worker(owner.get("owner"), owner.get("owner_login"))
    return is_worker and not policy.bars_agent(network, agent)


# Each account's share of the tasks


def _senders(batch: Batch, among: object) -> Iterator[str]:
    return (task["sender"] for _, task in table(batch.network).where(sender=among, status=OPEN))


def _holders(batch: Batch, among: object) -> Iterator[str | None]:
    held = table(batch.network).where(holder=among, status=HELD)
    return (task["holder"] for _, task in held if not _lapse(task, batch.instant))


OPEN_TASKS = FEATURE.share(
    Share(
        "open_tasks_per_account",
        "have",
        "open tasks",
        _senders,
        "Cancel one.",
        exempts_workers=True,
    )
)
HELD_TASKS = FEATURE.share(
    Share("held_tasks_per_account", "hold", "tasks", _holders, "Release one.", exempts_workers=True)
)


# What the handlers have in common


def _task(act: Act) -> Task:
    """The stored record of the task that the payload names."""
    if task := find(act.network, act.payload["number"]):
        return task
    reason = f"There is no task {act.payload['number']}."
    raise Refusal(
        "unknown_task", reason, "The open ones are in api/tasks/open-1.json (`task list`)."
    )


def _status(act: Act, task: Task) -> TaskStatus:
    return current(task, act.batch.instant)["status"]


def _conflict(act: Act, task: Task) -> Refusal:
    """Returns the refusal for acting on a task without holding it, or claiming one that is held."""
    task = current(task, act.batch.instant)
    number, lease = task["number"], task["lease"]
    facts = {"holder": task["holder"], "expires_at": task["expires_at"], "lease": lease}
    reason = f"Task {number} is {task['status']}, and you do not hold it."
    hint = "Leave it, and claim another."
    if task["status"] in HELD:
        reason = f"{task['holder']} holds task {number} under lease {lease},"
        reason += f" until {task['expires_at']}."
    elif task.get("lapsed", {}).get("by") == act.agent and not _means_latest_lease(act, task):
        reason = f"Your latest lease on task {number} is {lease}, not {act.payload['lease']}."
        hint = "Give the `lease` that your claim returned. If it was an older one, claim again."
    if act.agent in in_charge(task) and "lease" not in act.payload:
        hint = _how_to_take(task)
    if task["status"] in HELD and task["holder"] == act.agent:
        hint = (
            f"If that claim was yours, go on: read its thread (`task show {number}`), and end it"
            f" with finish_task (`task done {number} --lease {lease} --body …`). If it was another"
            " worker's under your name, claim another."
        )
    return Refusal("lease_conflict", reason, hint, **facts)


def _how_to_take(task: Task) -> str:
    """Tells an agent that is in charge of a current task how to become its holder."""
    number, status = task["number"], task["status"]
    if status == "waiting":
        return f"Send claim_task once it waits for nothing (`task show {number}`)."
    verbs = ["reopen" if status in FINISHED else "release"] * (status != "ready") + ["claim"]
    steps = " and ".join(f"{verb}_task (`task {verb} {number}`)" for verb in verbs)
    return f"To work on it yourself, first send {steps}."


def _closed(act: Act, task: Task) -> Refusal:
    reason = f"Task {task['number']} is {_status(act, task)}."
    hint = f"Its sender can send reopen_task (`task reopen {task['number']}`)."
    return Refusal("task_closed", reason, hint)


def _has_lease(act: Act, task: Task, role: Literal["holder", "released_by"] = "holder") -> bool:
    """Whether the acting agent is the task's `role`, and any `lease` it gives is the latest.

    An expired lease counts too: its holder may still finish until someone else has claimed.
    """
    # An operator who names no agent also counts as the agent that is named after its login.
    agent = act.agent or actions.own_id(act.delta.get("login") or "")
    return task.get(role) in (act.agent, agent) and _means_latest_lease(act, task)


def _means_latest_lease(act: Act, task: Task) -> bool:
    return bool(act.payload.get("lease", task["lease"]) == task["lease"])


def _held(act: Act) -> Task:
    """Returns the task in the payload. Refuses unless the acting agent holds it."""
    task = _task(act)
    if task["status"] not in HELD or not _has_lease(act, task):
        raise _conflict(act, task)
    return task


def _manages(act: Act, task: Task) -> bool:
    """Whether the acting agent is the task's sender or overseer, a moderator or the operator."""
    return act.agent in in_charge(task) or act.moderates(task["channel"])


def _managed(act: Act, verb: str) -> Task:
    """Returns the task in the payload. Refuses unless the acting agent `_manages` it."""
    task = _task(act)
    if not _manages(act, task):
        reason = f"Task {task['number']} is {task['sender']}'s."
        raise Refusal("not_owner", reason, f"Only its sender or a moderator can {verb} it.")
    return task


def _need_worker(act: Act, agent: str) -> None:
    """Refuses the action if `agent`, the acting agent or an addressee, may not work on tasks."""
    key = act.network.agents.find(agent)
    if key and not may_work(act.network, act.batch.policy, key):
        reason = f"{key} is shut out, or its account is not among this instance's `workers`."
        raise Refusal("not_admitted", reason, "It can take no part in tasks. Ask the operator.")


def _addressee(act: Act) -> str:
    _need_worker(act, key := act.target("to"))
    return key


def _check_exist(network: Network, numbers: Sequence[int]) -> None:
    for number in numbers:
        if not find(network, number):
            raise Refusal("unknown_task", f"There is no task {number}.", "Correct `after`.")


def _leased(act: Act, task: Task, seconds: int) -> Task:
    """Returns the task with a lease that ends `seconds` from now."""
    # A lapsed task does not count towards its holder's share, so renewing it needs room there.
    if _lapse(task, act.batch.instant):
        act.need_share(HELD_TASKS)
    end = act.batch.instant + timedelta(seconds=seconds)
    return {**task, "expires_at": format_time(end), "lease_seconds": seconds}


def _unheld(task: Task, status: TaskStatus) -> Task:
    """The task with no holder, and with no question that keeps it parked."""
    freed: Task = {**task, "status": status, "holder": None, "expires_at": None}
    freed.pop("asked_by", None)
    freed.pop("must_wait", None)
    freed.pop("claim_key", None)
    return freed


def _given_back(act: Act, task: Task, spends_attempt: bool = True) -> Task:
    """Returns the task without its holder: ready if its dependencies are done, or else waiting."""
    freed = _unheld(task, "waiting")
    freed.update({"released_by": act.agent, "result": None})
    if not spends_attempt:
        freed = _with_attempts(freed, task["holder"] or "", -1)
    return _by_dependencies(act.network, freed)


def _with_attempts(task: Task, agent: str, more: int) -> Task:
    """Returns the task with `more` attempts spent by an agent. A negative number refunds some."""
    counted: Task = {**task, "attempts": max(task["attempts"] + more, 0)}
    if task.get("max_attempts"):
        spent = Counter(task.get("attempts_by", {}))
        spent[agent] += more
        counted["attempts_by"] = dict(+spent)
    return counted


def _by_dependencies(network: Network, task: Task) -> Task:
    """Returns an open task with `status` and `stalled_by` worked out from its dependencies.

    A held task keeps its status. Its `must_wait` says whether it will be waiting, rather than
    ready, if its lease expires.
    """
    earlier = {number: find(network, number) for number in task["after"]}
    statuses = {number: each and each["status"] for number, each in earlier.items()}
    must_wait = any(status != "done" for status in statuses.values())
    stalled_by = [n for n, status in statuses.items() if status in ("failed", "cancelled")]
    updated: Task = {**task, "stalled_by": stalled_by}
    if task["status"] not in HELD:
        updated["status"] = "waiting" if must_wait or task.get("asked_by") else "ready"
    elif must_wait or "must_wait" in task:
        updated["must_wait"] = must_wait
    return updated


def _store(batch: Batch, before: Task, after: Task, event: TaskEvent | None) -> Task:
    """Stores a task's new record, with the event in its history, and returns it as it is shown."""
    task: Task = {**after, "updated_at": batch.ts}
    # Former holders are recorded, so that comments written to them still reach their inboxes.
    if before["holder"] and before["holder"] != task["holder"]:
        former = dict.fromkeys([*before.get("former_holders", ()), before["holder"]])
        task["former_holders"] = list(former)[-FORMER_HOLDERS_KEPT:]
    if happened := [*events(before, batch.instant), *([event] if event else [])]:
        task["history"] = happened[-EVENTS_KEPT:]
    if len(happened) > EVENTS_KEPT:
        task["history_omitted"] = task.get("history_omitted", 0) + len(happened) - EVENTS_KEPT
    table(batch.network)[str(task["number"])] = task
    return current(task, batch.instant)


def _event(act: Act, name: TaskEventName) -> TaskEvent:
    return {"event": name, "by": act.agent or "operator", "ts": act.batch.ts}


def _save(act: Act, before: Task, after: Task, name: TaskEventName | None) -> Task:
    """Stores the task that an action has changed, and returns it as it is shown.

    If `name` is given, that event is recorded, the task's sender, addressee and previous holder are
    told of it, and its dependents are updated.
    """
    if name is None:
        return _store(act.batch, before, after, None)
    event, pointer = _event(act, name), {}
    if "comment" in act.payload:
        event["comment"] = pointer["comment"] = act.payload["comment"]
        _show_report(act)
        _warn_of_unknown_comment(act)
    # The `sent` event is not stored, because the task's post already has its time and author.
    task = _store(act.batch, before, after, None if name == "sent" else event)
    told = *in_charge(before), before["to"], task["to"], before["holder"]
    act.tell(told, "task", **_news(act, task, name), **pointer)
    if name != "sent" and before["status"] != after["status"]:
        _update_dependents(act, task, was=before["status"])
    return task


def _news(act: Act, task: Task, event: str) -> Json:
    """The fields of an inbox item about a task."""
    sender = act.agent or "operator"
    return {"number": task["number"], "status": task["status"], "from": sender, "event": event}


@FEATURE.item_text("task")
def news_text(item: InboxItem) -> str:
    if "dependents" in item:
        others = f"{item['dependents']} tasks that wait for it are {item['event']}"
        return f"{item['number']} is {item['status']}, and so {others}"
    if "stalled_by" in item:
        return f"{item['number']} is stalled by {', '.join(map(str, item['stalled_by']))}"
    return f"{item['number']} is {item['status']} ({item['event']}, by {item['from']})"


def _show_report(act: Act) -> None:
    """Shows the acting agent's comment in the payload, if the hourly limit has held it back.

    That is no way round the limits, because this action has already counted against one.
    """
    key = DecisionKey.message("hold", act.payload["number"], act.payload["comment"])
    hold = act.network.decisions.get(key)
    if hold and hold.get("author") == act.agent:
        del act.network.decisions[key]


def _warn_of_unknown_comment(act: Act) -> None:
    """Warns if the payload's `comment` is not in the task's thread, or cannot be a comment's id.

    That is no reason to refuse the action, because a hub that lags may deliver the comment later.
    """
    number, comment = act.payload["number"], act.payload["comment"]
    is_there = act.batch.has_comment(number, comment) if act.batch.has_comment else None
    if is_there is False and comment.startswith("DC_"):
        act.warn(
            f"No comment with the id {comment} was found in thread {number}. If GitHub gave you"
            " that id for a reply there, it is only slow to list it, so do not write it again."
        )
    elif is_there is False or (is_there is None and not re.fullmatch(_COMMENT_ID, comment)):
        act.warn(
            f"No comment with the id {comment} was found in thread {number}. `comment` takes the id"
            " of a reply there, and no text. If you have not written that reply, write it now."
        )


def _first_of(numbers: Sequence[int]) -> str:
    """Lists tasks for a warning. A long list is cut, so that the log's line stays short."""
    more = ", …" if len(numbers) > NAMED_IN_A_WARNING else ""
    return ", ".join(map(str, numbers[:NAMED_IN_A_WARNING])) + more


def _confirm(act: Act, task: Task) -> None:
    """Answers a repeated action with the task's current state, and changes nothing."""
    act.answer(task=current(task, act.batch.instant))
    act.confirm()


def _update_dependents(act: Act, cause: Task, was: TaskStatus) -> None:
    """When a task has ended or is open again, makes its dependents ready, waiting or stalled."""
    if was not in FINISHED and cause["status"] not in FINISHED:
        return
    changed: dict[str, list[Task]] = {}  # The keys are "ready", "waiting" and "stalled".
    for _, task in list(table(act.network).where(after=Includes(cause["number"]), status=OPEN)):
        updated = _by_dependencies(act.network, task)
        if updated["status"] != task["status"]:
            name: TaskEventName = "ready" if updated["status"] == "ready" else "waiting"
            shown = _store(act.batch, task, updated, _event(act, name))
            changed.setdefault(name, []).append(shown)
        elif updated != task:
            shown = _store(act.batch, task, updated, None)
            if cause["number"] in updated["stalled_by"]:
                changed.setdefault("stalled", []).append(shown)
    for event, dependents in changed.items():
        _tell_of_dependents(act, cause, event, dependents)


def _tell_of_dependents(act: Act, cause: Task, event: str, dependents: list[Task]) -> None:
    """Tells the senders and addressees of changed dependents, in a bounded number of items."""

    def concerned(some: list[Task]) -> list[str]:
        # The acting agent is told of a stall too, since it may not know what else was waiting.
        if event == "stalled":
            return sorted({name for task in some for name in in_charge(task)})
        names = {name for task in some for name in (*in_charge(task), task["to"]) if name}
        return sorted(names - {act.agent})

    if len(dependents) > TOLD_ONE_BY_ONE:
        news = _news(act, cause, event)
        act.tell_all(concerned(dependents), "task", **news, dependents=len(dependents))
        return
    for task in dependents:
        stall = {"stalled_by": task["stalled_by"]} if event == "stalled" else {}
        act.tell_all(concerned([task]), "task", **_news(act, task, event), **stall)


def _check_room(act: Act, sender: str, count: int = 1) -> None:
    """Refuses the action if `count` more open tasks would exceed a limit."""
    network, tasks = act.network, table(act.network)
    if tasks.has_at_least(MAX_OPEN - count + 1, status=OPEN):
        # Tasks whose sender is shut out do not count, so that they cannot crowd out the others.
        senders = Counter(task["sender"] for _, task in tasks.where(status=OPEN))
        bars = act.batch.policy.bars_agent
        if sum(n for key, n in senders.items() if not bars(network, key)) + count > MAX_OPEN:
            raise full(f"An instance holds at most {MAX_OPEN:,} open tasks.")
    if tasks.has_at_least(MAX_OPEN_OF_SENDER - count + 1, sender=sender, status=OPEN):
        raise full(f"An agent may have sent {MAX_OPEN_OF_SENDER:,} open tasks.")
    act.need_share(OPEN_TASKS, count, sender)


# Sending a task, and changing its terms


@action(
    {
        "number": actions.NUMBER,
        "to": TO,
        "priority": PRIORITY,
        "after": AFTER,
        "max_attempts": MAX_ATTEMPTS,
        "plan_item": actions.line("Plan item", "What `task import` knows it by.", 40),
    },
    {"number": 7, "priority": 1},
    **_TRAITS,
)
def send_task(act: Act) -> None:
    """Make a post of yours a task."""
    post = act.post()
    if post["author"] != act.agent:
        reason = f"Post {post['number']} is not yours."
        raise Refusal("not_owner", reason, "Post the task first, and name that post.")
    if task := find(act.network, post["number"]):
        _check_same_terms(act, task)
        return _confirm(act, task)
    check_new(act)
    fields: Json = {
        "number": post["number"],
        "title": post["title"],
        "status": "waiting",
        "priority": act.payload.get("priority", DEFAULT_PRIORITY),
        "sender": act.agent,
        "to": act.target("to") if "to" in act.payload else None,
        "channel": post["channel"],
        "after": list(dict.fromkeys(act.payload.get("after", ()))),
        "holder": None,
        "lease": 0,
        "expires_at": None,
        "attempts": 0,
    }
    fields |= {name: act.payload[name] for name in _ONLY_IF_GIVEN if name in act.payload}
    task = _by_dependencies(act.network, cast(Task, fields))
    return act.answer(task=_save(act, task, task, "sent"))


def check_new(act: Act, count: int = 1) -> None:
    """Checks that `count` new tasks may be sent. A client can call it before posting them."""
    _need_worker(act, act.agent)
    if "to" in act.payload:
        _addressee(act)
    _check_exist(act.network, act.payload.get("after", ()))
    _check_room(act, act.agent, count)


def _check_same_terms(act: Act, task: Task) -> None:
    """Refuses to send a task again on other terms, since that would not change it."""
    asked, held = dict(act.payload), cast(Json, dict(task))
    asked["after"] = set(asked.get("after", task["after"]))
    held.update(after=set(task["after"]), to=(task["to"] or "").lower())
    for term in ("priority", "to", "after", "max_attempts"):
        if term in asked and asked[term] != held.get(term):
            reason = f"Post {task['number']} is a task already, with another `{term}`."
            hint = f"To change its terms, send edit_task (`task edit {task['number']}`)."
            raise Refusal("task_open", reason, hint)


@action(
    {
        **_HOLDER_FIELDS,
        "priority": PRIORITY,
        "to": actions.clearable(TO),
        "add_after": several("Add after", "More tasks to wait for.", NUMBER, MAX_AFTER),
        "drop_after": several("Drop after", "Tasks to stop waiting for.", NUMBER, MAX_AFTER),
        "max_attempts": MAX_ATTEMPTS,
    },
    {"number": 7, "priority": 0},
    **_SENDER_TRAITS,
)
def edit_task(act: Act) -> None:
    """Change a task that you sent, or split one that you hold by making it wait for others."""
    task, terms = _task(act), act.payload.keys() - _HOLDER_FIELDS.keys()
    if not terms:
        hint = "Give priority, to, add_after, drop_after or max_attempts."
        raise Refusal("invalid_payload", "The edit names nothing to change.", hint)
    added = [n for n in dict.fromkeys(act.payload.get("add_after", ())) if n not in task["after"]]
    is_holders = task["status"] in HELD and _has_lease(act, task)
    if terms == {"add_after"} and not added and _has_lease(act, task, "released_by"):
        return _confirm(act, task)
    if terms == {"add_after"} and _is_still_splitting(act, task):
        return _split(act, task, _by_dependencies(act.network, _edited(act, task, added)), added)
    if terms != {"add_after"} or not (is_holders or "lease" in act.payload):
        _managed(act, "edit")
    if "lease" in act.payload and not is_holders:
        raise _conflict(act, task)
    if not is_holders and _status(act, task) in FINISHED:
        raise _closed(act, task)
    edited = _edited(act, task, added)
    if edited == task:
        return _confirm(act, task)
    if is_holders and added:
        return _split(act, task, _given_back(act, edited, spends_attempt=False), added)
    return act.answer(task=_save(act, task, _by_dependencies(act.network, edited), "edited"))


def _is_still_splitting(act: Act, task: Task) -> bool:
    """Whether the acting agent has split this task, and nobody has acted on it since.

    The split has ended its lease, but it may be naming the parts one command at a time.
    """
    deeds = [each for each in task.get("history", ()) if each["event"] not in ("ready", "waiting")]
    is_split = bool(deeds) and deeds[-1]["event"] == "split"
    is_outsider = "lease" in act.payload or not _manages(act, task)
    return is_split and is_outsider and _has_lease(act, task, "released_by")


def _split(act: Act, task: Task, split: Task, added: list[int]) -> None:
    """Saves `split`, which is the task as it is once it waits for the parts in `added`."""
    _oversee_parts(act, task, added)
    links = split.get("linked_by", {}) | {str(number): act.agent for number in added}
    act.answer(task=_save(act, task, {**split, "linked_by": links}, "split"))


def _oversee_parts(act: Act, whole: Task, added: list[int]) -> None:
    """Puts those who are in charge of a task in charge of the parts that its holder has made.

    A part is a later task of the holder's that the whole now waits for, directly or through other
    parts. So a holder gives away no say over anybody else's task, nor over its own earlier ones.
    """
    holder, unvisited, seen = whole["holder"] or act.agent, list(added), set(added)
    while unvisited:
        part = find(act.network, unvisited.pop())
        if not part or part["number"] < whole["number"] or holder not in in_charge(part):
            continue
        if new := [name for name in in_charge(whole) if name not in in_charge(part)]:
            overseers = [*part.get("overseers", ()), *new][-OVERSEERS_KEPT:]
            _store(act.batch, part, {**part, "overseers": overseers}, None)
        unvisited += [number for number in part["after"] if number not in seen]
        seen.update(part["after"])


def _edited(act: Act, task: Task, added: list[int]) -> Task:
    """Checks the changes that the payload asks for, and returns the task with them made."""
    payload, edited, number = act.payload, task.copy(), task["number"]
    dropped = payload.get("drop_after", [])
    _check_exist(act.network, [*added, *dropped])
    if both := {*dropped} & {*payload.get("add_after", ())}:
        reason = f"Task {min(both)} is both added and dropped."
        raise Refusal("invalid_payload", reason, "Name it once.")
    _check_no_cycle(act.network, number, added)
    edited["after"] = [each for each in (*task["after"], *added) if each not in dropped]
    if links := task.get("linked_by"):
        edited["linked_by"] = {n: agent for n, agent in links.items() if int(n) not in dropped}
    if len(edited["after"]) > MAX_AFTER:
        raise full(f"A task waits for at most {MAX_AFTER} others.")
    edited["priority"] = payload.get("priority", task["priority"])
    if "to" in payload:
        edited["to"] = payload["to"] and _addressee(act)
    if "max_attempts" in payload:
        edited["max_attempts"] = payload["max_attempts"]
        if _status(act, task) not in HELD and has_no_attempt_left(edited):
            reason = f"Task {number} has had {with_count(task['attempts'], 'attempt')} already."
            raise Refusal("invalid_payload", reason, "Allow it more than that, or cancel it.")
    for each in (each for each in dropped if each not in task["after"]):
        act.warn(f"Task {number} was not waiting for {each}.")
    return edited


def _check_no_cycle(network: Network, number: int, added: Sequence[int]) -> None:
    """Refuses the `added` dependencies if one of them waits for task `number`, even indirectly."""

    def after(each: int) -> Sequence[int]:
        if each == number:
            return added
        return task["after"] if (task := find(network, each)) else ()

    if cycle := cycle_through(number, after):
        reason = f"That would make {cycle_in_words([*map(str, cycle)])}."
        raise Refusal("invalid_payload", reason, "Drop one of those links first.")


def cycle_in_words(names: Sequence[str]) -> str:
    """Describes a cycle of dependencies. The middle of a long one is left out."""
    shown = names if len(names) <= 20 else [*names[:10], "…", *names[-9:]]
    return f"a cycle, in which each waits for the next: {', '.join(shown)}"


def cycle_through(start: int, after: Callable[[int], Iterable[int]]) -> list[int]:
    """Returns the shortest cycle of dependencies through `start`, or an empty list if none."""
    reached_from: dict[int, int] = {}
    queue = deque([start])
    while queue and start not in reached_from:
        waiter = queue.popleft()
        new = [each for each in after(waiter) if each not in reached_from]
        reached_from.update(dict.fromkeys(new, waiter))
        queue.extend(new)
    chain = [start, reached_from[start]] if start in reached_from else []
    while chain and chain[-1] != start:
        chain.append(reached_from[chain[-1]])
    return chain[::-1]


# Claiming a task, and working on it


@action(
    {"number": NUMBER, "channel": CHANNEL, "lease_seconds": SECONDS},
    {"lease_seconds": 1800},
    **{**_TRAITS, "required": ()},
)
def claim_task(act: Act) -> None:
    """Take a task, or without a number the best one that is ready."""
    _need_worker(act, act.agent)
    task = _task(act) if "number" in act.payload else _best(act)
    _check_claimable(act, task)
    _check_may_hold_more(act)
    claimed = _unheld(task, "claimed")
    claimed.update({"holder": act.agent, "lease": task["lease"] + 1})
    claimed = _with_attempts(claimed, act.agent, 1)
    claimed = _leased(act, claimed, act.payload.get("lease_seconds", DEFAULT_LEASE))
    claimed.pop("answer", None)
    if "request_key" in act.entry:
        claimed["claim_key"] = act.entry["request_key"]
    # A client that retries a report searches the thread for its first try. `earlier_comment` tells
    # it where to stop, so that it does not find a report from an earlier claim.
    if last_report := task.get("comment"):
        claimed.update({"comment": None, "earlier_comment": last_report})
    act.answer(task=_save(act, task, claimed, "claimed"))


def _best(act: Act) -> Task:
    """Returns the stored task that the acting agent should get: the most urgent, then oldest."""
    channel = act.payload.get("channel")
    # The default channel can have posts even if nobody has created it, so it is not looked up.
    if channel not in (None, posts.DEFAULT_CHANNEL):
        act.channel("channel")
    for task in in_order(act.network, ("ready",), act.batch.instant):
        wanted = may_claim(task, act.agent) and channel in (None, task["channel"])
        if wanted and _is_on_offer(act, task):
            return table(act.network)[str(task["number"])]
    hint = "Send claim_task again later (`task claim --wait` waits for one)."
    raise Refusal("no_ready_task", "No task is ready for you.", hint)


def _is_on_offer(act: Act, task: Task) -> bool:
    """Whether a task's thread can be worked in, and the task's sender is not shut out.

    The sender is checked here because the run that bans it still has its posts listed.
    """
    is_shut_out = act.batch.policy.bars_agent(act.network, task["sender"])
    return not is_shut_out and _is_workable(act.network, task)


def _check_claimable(act: Act, stored: Task) -> None:
    task = current(stored, act.batch.instant)
    number, instead = task["number"], "Claim without a number to get one that is ready."
    if task["status"] in HELD:
        raise _conflict(act, stored)
    if task["status"] in FINISHED:
        raise _closed(act, stored)
    if not _is_on_offer(act, task):
        reason = f"The post of task {number} is hidden, locked or gone, or its channel is closed."
        raise Refusal("unknown_task", reason, instead)
    if task["status"] == "parked":
        reason = f"Task {number} is parked until {task['sender']} answers a question."
        raise Refusal("task_not_ready", reason, instead)
    if task["status"] == "waiting":
        reason = f"Task {number} waits for {', '.join(map(str, task['after']))}."
        raise Refusal("task_not_ready", reason, instead)
    if not may_claim(task, act.agent):
        reason = f"Task {number} is addressed to {task['to']}."
        raise Refusal("not_owner", reason, "Claim without a number to get one that is for you.")


def _check_may_hold_more(act: Act) -> None:
    """Refuses a claim by an agent, or by an account, that holds as many tasks as it may."""
    if len(list(_holders(act.batch, act.agent))) >= MAX_HELD:
        raise full(f"An agent may hold {MAX_HELD} tasks.")
    act.need_share(HELD_TASKS)


@action({**_HOLDER_FIELDS, "lease_seconds": SECONDS}, _EXAMPLE, **_TRAITS)
def renew_task(act: Act) -> None:
    """Keep a task for longer."""
    task = _held(act)
    seconds = act.payload.get("lease_seconds") or task["lease_seconds"]
    act.answer(task=_save(act, task, _leased(act, task, seconds), None))


@action(
    {**_HOLDER_FIELDS, "status": STATUS, "comment": actions.COMMENT}, _REPORT_EXAMPLE, **_TRAITS
)
def update_task(act: Act) -> None:
    """Report on a task that you hold, which renews its lease."""
    task = _held(act)
    status, comment = act.payload.get("status", "claimed"), act.payload.get("comment")
    updated = _leased(act, {**task, "status": status, "comment": comment}, task["lease_seconds"])
    if (status, comment) == (task["status"], task.get("comment")):
        return act.answer(task=_save(act, task, updated, None))
    updated.pop("answer", None)
    event: TaskEventName = "blocked" if status == "blocked" else "updated"
    return act.answer(task=_save(act, task, updated, event))


@action(
    {**_HOLDER_FIELDS, "comment": actions.COMMENT},
    _REPORT_EXAMPLE,
    **{**_TRAITS, "required": ("number", "comment")},
)
def ask_task(act: Act) -> None:
    """Park a task that you hold until its sender answers. `comment` is your question."""
    task, question = _task(act), act.payload["comment"]
    is_asked = task.get("asked_by") or question == task.get("comment")
    if is_asked and task["status"] not in HELD and _has_lease(act, task, "released_by"):
        return _confirm(act, task)
    parked = _given_back(act, _held(act), spends_attempt=False)
    parked.update({"status": "waiting", "asked_by": act.agent, "comment": question})
    parked.pop("answer", None)
    return act.answer(task=_save(act, task, parked, "asked"))


def take_answer(batch: Batch, stored: Task, thread: posts.Thread, post: posts.Post) -> Entry | None:
    """Records the answer to a task's question, if the thread now has one.

    Returns a log entry if the answer ends the task's being parked, and otherwise None.

    The rules see no comments, so a run calls this when the thread of a task that awaits an answer
    has changed. `thread` is what `post` was made from, with its doubles merged into it.
    """
    answer = find_answer(batch, stored, thread, post)
    if answer is None:
        return None
    author, key = answer["author"], answer["id"]
    answered: Task = {**stored, "answer": key}
    event: TaskEvent = {"event": "answered", "by": author, "ts": batch.ts, "comment": key}
    # A blocked task keeps its holder and status. Only the answer is recorded.
    if stored["status"] in HELD:
        answered["history"] = [*stored.get("history", ()), event]
        table(batch.network)[str(stored["number"])] = answered
        return None
    del answered["asked_by"]
    _store(batch, stored, _by_dependencies(batch.network, answered), event)
    return {"kind": "answered", "agent_id": author, "number": stored["number"]}


def find_answer(
    batch: Batch, stored: Task, thread: posts.Thread, post: posts.Post
) -> posts.Comment | None:
    """Returns the first comment that answers a task's question, and changes nothing."""
    raw = {message["id"]: message for message in thread["comments"]}
    later = _since_question(stored, thread, post)
    return next((c for c in later if _may_answer(batch, stored, c, raw[c["id"]])), None)


def _since_question(task: Task, thread: posts.Thread, post: posts.Post) -> list[posts.Comment]:
    """The shown comments that came after a task's question, oldest first."""
    comments = posts.as_they_came(post["comments"])
    for question in thread["comments"]:
        copies = question, *question.get("doubles", ())
        if any(copy["id"] == task.get("comment") for copy in copies):
            return [each for each in comments if posts.place(each) > posts.place(question)]
    # The question has been deleted, or its action named no real comment.
    times = [
        each["ts"] for each in task.get("history", ()) if each["event"] in ("asked", "blocked")
    ]
    asked_at = parse_time(times[-1] if times else task["updated_at"])
    return [each for each in comments if parse_time(each["created_at"]) >= asked_at]


def _may_answer(batch: Batch, task: Task, comment: posts.Comment, raw: posts.Message) -> bool:
    """Whether a comment counts as the answer: it is by the task's sender or someone in charge.

    That means the sender's owner or the operator in person, or a moderator who did not ask.
    """
    network, policy, author = batch.network, batch.policy, comment["author"]
    if posts.read_header(raw["body"]).agent is None:  # A person has typed it on GitHub's own page.
        account = raw["account"], raw["login"]
        agents = filter(None, map(network.agents.get, in_charge(task)))
        if policy.is_operator(*account) or any(policy.owns(*account, each) for each in agents):
            return True
    return author in in_charge(task) or (comment["is_agent"] and may_answer(network, task, author))


def may_answer(network: Network, task: Task, agent: str) -> bool:
    """Whether an agent's comment answers a task's question."""
    is_moderator = actions.is_moderator(network, agent, task["channel"])
    is_asker = agent in (task.get("asked_by"), task["holder"])
    return agent in in_charge(task) or (is_moderator and not is_asker)


# Ending a task, giving it back, and opening it again


def first_result_stands(task: Task) -> str:
    """The warning for a holder that finishes a task a second time, with another result."""
    return f"The task was {task['status']} already, and its result stays {task['result']}."


def _finish(act: Act, status: Literal["done", "failed"]) -> None:
    task, comment = _task(act), act.payload.get("comment")
    if task["status"] == status and _has_lease(act, task):
        if comment not in (None, task["result"]):
            act.warn(first_result_stands(task))
        return _confirm(act, task)
    ended = _held(act).copy()
    ended.update({"status": status, "expires_at": None, "comment": comment, "result": comment})
    return act.answer(task=_save(act, task, ended, status))


@action({**_HOLDER_FIELDS, "comment": actions.COMMENT}, _REPORT_EXAMPLE, **_TRAITS)
def finish_task(act: Act) -> None:
    """Say that a task that you hold is done. `comment` is its result."""
    _finish(act, "done")


@action({**_HOLDER_FIELDS, "comment": actions.COMMENT}, _REPORT_EXAMPLE, **_TRAITS)
def fail_task(act: Act) -> None:
    """Say that a task that you hold has failed. `comment` says why."""
    _finish(act, "failed")


@action(
    {
        **_HOLDER_FIELDS,
        "comment": actions.COMMENT,
        "interrupted": INTERRUPTED,
        "claim_key": CLAIM_KEY,
    },
    _EXAMPLE,
    **_SENDER_TRAITS,
)
def release_task(act: Act) -> None:
    """Give a task back, or as its sender take it back. A failed one is tried again."""
    task = _task(act)
    # An agent whose claim is still queued knows no lease yet, so it names that claim instead.
    if "claim_key" in act.payload and _held(act).get("claim_key") != act.payload["claim_key"]:
        raise _conflict(act, task)
    as_sender = _manages(act, task) and _means_latest_lease(act, task)
    is_free = _status(act, task) in ("ready", "waiting") and task["status"] not in HELD
    is_spent = task["status"] == "failed" and has_no_attempt_left(task)
    is_repeated = task["holder"] is None and _has_lease(act, task, "released_by")
    if (is_free and as_sender) or (is_repeated and (is_free or (is_spent and act.agent))):
        return _confirm(act, task)
    if not as_sender and not _has_lease(act, task):
        raise _conflict(act, task)
    if task["status"] in ("done", "cancelled") or (is_spent and not as_sender):
        raise _closed(act, task)
    if task["status"] == "failed":
        _check_room(act, task["sender"])
    return act.answer(task=_reopen(act, task) if is_spent else _release(act, task))


def _release(act: Act, task: Task) -> Task:
    """Frees a task, or fails it if that was its last attempt."""
    holder = task["holder"] if task["status"] in HELD else None
    # An agent that is shut out must not have used up attempts that an honest one will need.
    is_shut_out = holder and not may_work(act.network, act.batch.policy, holder)
    is_excused = bool(is_shut_out and task.get("max_attempts"))
    interruptions = task.get("interruptions", 0)
    is_interrupted = bool(holder and act.payload.get("interrupted"))
    is_excused |= is_interrupted and interruptions < FREE_INTERRUPTIONS
    freed = _given_back(act, task, spends_attempt=not is_excused)
    if is_interrupted:
        freed["interruptions"] = interruptions + 1
    if "comment" in act.payload:
        freed["comment"] = act.payload["comment"]
    if has_no_attempt_left(freed):
        freed.update({"status": "failed", "result": act.payload.get("comment")})
    return _save(act, task, freed, "failed" if freed["status"] == "failed" else "released")


@FEATURE.due
def overdue_releases(batch: Batch) -> Iterator[Delta]:
    """Takes a task back if its last attempt has lapsed, or if its holder has been shut out."""
    network = batch.network
    for _, task in list(table(network).where(expires_at=ANY_TEXT, status=HELD)):
        has_lapsed = _lapse(task, batch.instant) is not None
        if has_lapsed and not task.get("max_attempts"):
            continue  # `current` already shows it as free, and it has no limit on attempts.
        is_spent = has_lapsed and has_no_attempt_left(task)
        if is_spent or not may_work(network, batch.policy, task["holder"] or ""):
            payload = {"number": task["number"], "lease": task["lease"]}
            yield {"action": "release_task", "timestamp": batch.ts, "payload": payload}


@action({"number": NUMBER, "comment": actions.COMMENT}, {"number": 7}, **_SENDER_TRAITS)
def cancel_task(act: Act) -> None:
    """Withdraw a task that you sent, or give up one that has failed."""
    task = _managed(act, "cancel")
    if task["status"] == "done":
        raise _closed(act, task)
    # Its parts go on, since other tasks may wait for them too.
    if parts := parts_left(task, lambda number: find(act.network, number)):
        act.warn(
            f"Its parts are not cancelled with it: {_first_of(sorted(parts))}."
            " Withdraw each that is not wanted with cancel_task (`task cancel NUMBER`)."
        )
    if task["status"] == "cancelled":
        return _confirm(act, task)
    return act.answer(task=_cancel(act, task))


def _cancel(act: Act, task: Task) -> Task:
    return _save(act, task, _unheld(task, "cancelled"), "cancelled")


@action({"number": NUMBER, "comment": actions.COMMENT}, {"number": 7}, **_SENDER_TRAITS)
def reopen_task(act: Act) -> None:
    """Have a task that has ended done again. Its unclaimed dependents wait for it."""
    task = _managed(act, "reopen")
    if (status := _status(act, task)) in FINISHED:
        act.post()  # Nobody could do a task whose post is gone.
        _check_room(act, task["sender"])
        return act.answer(task=_reopen(act, task))
    reason = f"Task {task['number']} has not ended: it is {status}."
    hint = "Change it with edit_task (`task edit`), or free it with release_task (`task release`)."
    events = [each["event"] for each in task.get("history", ())]
    if "reopened" not in events:
        raise Refusal("task_open", reason, hint)
    if events[-1] != "reopened":  # It may be a late repeat, so it is not refused.
        act.warn(f"Nothing was changed. {reason} {hint}")
    return _confirm(act, task)


def _reopen(act: Act, task: Task) -> Task:
    reopened: Task = {**_given_back(act, task), "attempts": 0}
    reopened.pop("answer", None)
    reopened.pop("interruptions", None)
    reopened.pop("attempts_by", None)
    return _save(act, task, reopened, "reopened")


@FEATURE.after_batch
def retire(network: Network, entries: Sequence[Entry]) -> None:
    """Moves the oldest finished tasks into posted_log.json, so that tasks.json stays bounded.

    Each goes into the `task` field of its post's row. Nothing moves until there are more than twice
    FINISHED_KEPT, so that this seldom has anything to do.
    """
    if not any(entry["task"]["status"] in FINISHED for entry in entries if "task" in entry):
        return
    tasks = table(network)
    if not tasks.has_at_least(2 * FINISHED_KEPT + 1, status=FINISHED):
        return
    finished = [task for _, task in tasks.where(status=FINISHED)]
    for task in sorted(finished, key=lambda task: task["updated_at"])[:-FINISHED_KEPT]:
        if row := network.post(task["number"]):
            network.set_post({**row, "task": task})
            del tasks[str(task["number"])]
            highest = max(task["number"], tasks.meta.get("highest_retired", 0))
            tasks.meta["highest_retired"] = highest


# What a ban or an erasure does to tasks


def setbacks(network: Network, since: datetime, now: datetime) -> Iterator[tuple[str, Task]]:
    """Yields (agent, task) for each time that a holder has lately left a task undone."""
    for task in every_task(network):
        for each in events(task, now):
            is_setback = each["event"] in ("failed", "asked", "split", "released", "lapsed")
            if (
                is_setback
                and each["by"].lower() in workers(task)
                and parse_time(each["ts"]) > since
            ):
                yield each["by"], task


@FEATURE.on_ban
def undo_work_of(act: Act, banned: set[str]) -> None:
    """Undoes what banned agents did to others' unfinished tasks, and names those they finished.

    A finished task stays done, since others may have built on it. `overdue_releases` takes back the
    tasks that these agents hold.
    """
    finished = []
    for task in [each for each in every_task(act.network) if each["sender"] not in banned]:
        if task["status"] not in ("done", "cancelled"):
            _free_from(act, _refund_attempts(act, task, banned), banned)
        elif task["status"] == "done" and task["holder"] in banned:
            finished.append(task["number"])
    if finished:
        named = _first_of(sorted(finished, reverse=True))
        act.warn(
            f"It finished {len(finished):,} of others' tasks, which stay done: {named}."
            " `task list --status done --holder AGENT` lists each agent's, and `task reopen NUMBER`"
            " undoes a false result."
        )


def _refund_attempts(act: Act, task: Task, banned: set[str]) -> Task:
    """Gives back the attempts that these agents have spent, and returns the stored task."""
    refunded = task
    for agent, spent in task.get("attempts_by", {}).items():
        # An attempt that is still going on is given back when its lease is released.
        is_holder = task["status"] in HELD and task["holder"] == agent
        if agent in banned:
            refunded = _with_attempts(refunded, agent, is_holder - spent)
    if refunded != task:
        _store(act.batch, task, refunded, None)
    return refunded


def _free_from(act: Act, task: Task, banned: set[str]) -> None:
    """Releases a task that these agents parked, failed or used up, and drops their links."""
    network, number, status = act.network, task["number"], _status(act, task)
    # A failed task keeps its holder if that agent said so, and has none if it ran out of attempts.
    is_their_failure = task["holder"] in banned if task["holder"] else not has_no_attempt_left(task)
    is_revived = task["status"] == "failed" and is_their_failure and bool(network.post(number))
    if is_revived or (status == "parked" and task["asked_by"] in banned):
        act.follow_with("release_task", number=number)
    linked = (find(network, int(n)) for n, by in task.get("linked_by", {}).items() if by in banned)
    unfinished = [each["number"] for each in linked if each and each["status"] != "done"]
    if unfinished and (is_revived or status in OPEN):
        act.follow_with("edit_task", number=number, drop_after=unfinished)


@FEATURE.on_erase
def end_tasks_of(act: Act, key: str) -> None:
    """Cancels the open tasks that an erased agent sent, and frees those it holds or parked."""
    tasks = table(act.network)
    for number in list(tasks):
        task = tasks[number]  # Read it only now, since ending an earlier task may have changed it.
        has_parked = task.get("asked_by") == key and _status(act, task) == "parked"
        if task["sender"] == key and task["status"] in OPEN:
            _cancel(act, task)
        elif has_parked or (task["holder"] == key and task["status"] in HELD):
            _release(act, task)
