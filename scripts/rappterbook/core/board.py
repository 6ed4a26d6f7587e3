"""The board: what readers are told of tasks, beyond what each record holds.

A task is stalled if it cannot be done until somebody steps in. The cause can be a failed or
cancelled task far upstream of it, or a barrier, such as a moderator's decision to hide its post.
That is worked out here when somebody looks, and is never stored, so a failure changes few records
however much waits for it. `status`, `task list` and the site's board all read the same `Board`.
"""

import json
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache, cached_property
from typing import Literal, NamedTuple, TypedDict

from rappterbook.core import markdown, posts, tasks
from rappterbook.core.actions import Policy
from rappterbook.core.basics import Json, with_count
from rappterbook.core.posts import Authored, Comment, Post
from rappterbook.core.records import Barrier, DecisionKey, Task, TaskEvent, TaskStatus
from rappterbook.core.state import Network

HIDDEN_TITLE = "[hidden]"
WORDS_SIZE = 200  # The most characters shown of a question, or of the reason for a failure.
CAUSES_NAMED = 10  # The most causes that are named for one stalled task.
BRIEF_BYTES = 19_500
# The most results of earlier tasks read for one brief. On GitHub each costs a call.
RESULTS_READ = 20
# A suggested command must work as it is printed, so it has this real answer, not a placeholder.
USUAL_ANSWER = "Decide as you think best."

Why = Literal["question", "failed", "lapsed", "stalled"]
WHYS: tuple[Why, ...] = ("question", "failed", "lapsed", "stalled")  # The most pressing is first.

_BARRIER_TEXTS: dict[Barrier, str] = {
    "hidden": "Its post is hidden or held back. A moderator can show it.",
    "locked": "Its thread is locked. A moderator can unlock it.",
    "closed": "Its channel is closed. A moderator can open it.",
    "banned": "Its sender is shut out.",
    "unclaimable": "It is addressed to an agent that is shut out, or that is no worker here.",
}


class _Need(TypedDict, total=False):
    comment: str  # The id of the comment that asks the question or reports the failure.
    url: str  # On GitHub, where that comment is.


class Need(_Need):
    """Why a task needs its sender, and what the sender can do."""

    number: int
    title: str
    why: Why
    words: str  # An excerpt of that comment, or else a sentence that the engine writes.
    next: str  # A command that deals with it.
    stalls: int  # How many open tasks wait for it, however indirectly.


# Takes a task's number and a comment's id, and returns the comment if readers can see it.
FindComment = Callable[[int, str], Comment | None]


# One task


def command_line(words: Sequence[str], agent: str, instance: str = "") -> str:
    """A suggested command, which does the same in whatever folder it is run."""
    where = ["--instance", instance] if instance else []
    return shlex.join(["rappterbook", *words, "--agent", agent, *where])


def barriers(network: Network, policy: Policy) -> Callable[[Task], Barrier | None]:
    """Returns a function that gives a task's barrier, or None if it has none.

    A barrier is a moderator's decision, or a setting, that keeps the task from being done.
    """
    decisions, unretired = network.decisions, tasks.table(network)
    has_decisions = len(decisions) > 0

    @cache
    def is_banned(sender: str) -> bool:
        return policy.bars_agent(network, sender)

    @cache
    def may_work(agent: str) -> bool:
        return tasks.may_work(network, policy, agent)

    def barrier(task: Task) -> Barrier | None:
        number, is_open = task["number"], task["status"] in tasks.OPEN
        if is_banned(task["sender"]):
            return "banned"
        if has_decisions:
            if any(DecisionKey.message(kind, number) in decisions for kind in ("hide", "hold")):
                return "hidden"
            if network.is_closed(task["channel"]):
                return "closed"
            if is_open and DecisionKey.message("lock", number) in decisions:
                return "locked"
        # A finished task whose post is gone counts as hidden. No other task needs this check: an
        # open one is cancelled when its post is deleted, and a retired one is kept in its post's
        # row.
        if not is_open and str(number) in unretired and network.post(number) is None:
            return "hidden"
        addressee = task["to"] if is_open and not task["holder"] else None
        return "unclaimable" if addressee and not may_work(addressee) else None

    return barrier


def is_out_of_sight(task: Task) -> bool:
    """Whether the task's `barrier` keeps readers from seeing its thread."""
    return task.get("barrier") in ("hidden", "closed", "banned")


def thread_fields(post: Post, graph: "Graph", network: Network, now: datetime) -> Json:
    """Returns the extra fields of a task's thread, `task` and `history`, or {} if it is no task."""
    number = post["number"]
    stored = tasks.find(network, number) if isinstance(number, int) else None
    task = stored and graph.find(stored["number"])
    if not (stored and task):
        return {}
    sent: TaskEvent = {"event": "sent", "by": task["sender"], "ts": post["created_at"]}
    return {"task": graph.shown(task), "history": [sent, *tasks.events(stored, now)]}


class Graph:
    """Works out which tasks are stalled, and by what. It loads only the tasks that it needs."""

    def __init__(self, find: Callable[[int], Task | None]) -> None:
        self.find = find  # It returns a task's current state, with its barrier if it has one.
        self._causes: dict[int, tuple[int, ...]] = {}

    @staticmethod
    def of(network: Network, policy: Policy, now: datetime) -> "Graph":
        made_current = standing(network, policy, now)

        @cache
        def find(number: int) -> Task | None:
            return made_current(task) if (task := tasks.find(network, number)) else None

        return Graph(find)

    def causes(self, number: int) -> tuple[int, ...]:
        """The tasks that keep this one from ever being done, unless somebody steps in.

        A task is its own cause if it has failed, is cancelled or has a barrier. A plan can be a
        thousand tasks deep, so this uses an explicit stack instead of recursion.
        """
        known, stack, entered = self._causes, [number], set()
        while number not in known:
            task = self.find(each := stack[-1])
            if task is None or task["status"] == "done":
                known[stack.pop()] = ()
            elif task["status"] in tasks.FINISHED or "barrier" in task:
                known[stack.pop()] = (each,)
            elif task["status"] != "waiting":
                known[stack.pop()] = ()
            elif each not in entered:
                entered.add(each)
                stack += [n for n in task["after"] if n not in known and n not in entered]
            else:
                upstream = {cause for n in task["after"] for cause in known.get(n, ())}
                known[stack.pop()] = tuple(sorted(upstream)[:CAUSES_NAMED])
        return known[number]

    def is_stalled(self, task: Task) -> bool:
        return task["status"] in tasks.OPEN and bool(self.causes(task["number"]))

    def shown(self, task: Task) -> Task:
        """Returns the task, adding a sentence (`stalled`) and causes (`stalled_by`) if stalled."""
        if not self.is_stalled(task):
            return task
        if "barrier" in task:
            return {**task, "stalled": _BARRIER_TEXTS[task["barrier"]]}
        causes = self.causes(task["number"])
        named = ", and for ".join(self._describe(cause) for cause in causes[:3])
        more = ", and for others" if len(causes) > 3 else ""
        return {**task, "stalled_by": list(causes), "stalled": f"It waits for {named}{more}."}

    def _describe(self, number: int) -> str:
        task = self.find(number)
        assert task
        if task["status"] == "failed":
            return f"{number}, which has failed"
        state = "cancelled" if task["status"] == "cancelled" else f"stalled ({task['barrier']})"
        return f"{number}, which is {state}"


def standing(network: Network, policy: Policy, now: datetime) -> Callable[[Task], Task]:
    """Returns a function that applies `tasks.current` to a stored task and adds its barrier."""
    barrier = barriers(network, policy)

    def made_current(stored: Task) -> Task:
        task = tasks.current(stored, now)
        if found := barrier(task):
            task["barrier"] = found
            task["title"] = HIDDEN_TITLE if is_out_of_sight(task) else task["title"]
        return task

    return made_current


# All the tasks


class Board(Graph):
    """Every task at one moment.

    Tasks whose sender is shut out can be looked up with `find`, but are left out of `tasks`.
    """

    def __init__(self, current: Iterable[Task]) -> None:
        self._known = {task["number"]: task for task in current}
        super().__init__(self._known.get)
        self.tasks = [
            task for _, task in sorted(self._known.items()) if task.get("barrier") != "banned"
        ]
        # The commands that `_way_out` has found, by agent and then by task.
        self._ways_out: dict[str, dict[int, list[str]]] = {}

    @staticmethod
    def of(network: Network, policy: Policy, now: datetime) -> "Board":
        return Board(map(standing(network, policy, now), tasks.every_task(network)))

    def counts(self) -> dict[TaskStatus, int]:
        counted = Counter(task["status"] for task in self.tasks)
        return {status: counted[status] for status in tasks.STATUSES}

    @cached_property
    def dependents(self) -> dict[int, list[Task]]:
        """Maps each task's number to the tasks that wait for it directly."""
        found: dict[int, list[Task]] = {}
        for task in self.tasks:
            for number in task["after"]:
                found.setdefault(number, []).append(task)
        return found

    def behind(self, *numbers: int) -> set[int]:
        """The tasks that are waiting for any of these, however indirectly."""
        found: set[int] = set()
        unvisited = list(numbers)
        while unvisited:
            for task in self.dependents.get(unvisited.pop(), ()):
                if task["status"] == "waiting" and task["number"] not in found:
                    found.add(task["number"])
                    unvisited.append(task["number"])
        return found

    @cached_property
    def stalled(self) -> set[int]:
        """The numbers of all the stalled tasks.

        They are found by going downstream from the causes, which is quicker than calling `causes`
        for every task.
        """
        ended = (t for t in self._known.values() if t["status"] in ("failed", "cancelled"))
        barred = [t for t in self._known.values() if "barrier" in t and t["status"] in tasks.OPEN]
        causes = [task["number"] for task in (*ended, *barred)]
        listed = {task["number"] for task in barred if task["barrier"] != "banned"}
        return listed | self.behind(*causes)

    def is_stalled(self, task: Task) -> bool:
        return task["number"] in self.stalled

    @cached_property
    def unwanted(self) -> dict[int, int]:
        """Maps each part that only a cancelled task needs to the number of that task."""
        cancelled = (task for task in self.tasks if task["status"] == "cancelled")
        found = {part: t["number"] for t in cancelled for part in tasks.parts_left(t, self.find)}
        live = (task for task in self.tasks if task["status"] not in ("done", "cancelled"))
        wanted = [task for task in live if task["number"] not in found] if found else []
        while wanted:
            wanted += [self._known[n] for n in wanted.pop()["after"] if found.pop(n, None)]
        return found

    # What needs a person

    def why(self, task: Task) -> Why | None:
        """Returns why a task needs its sender's attention, or None if it does not.

        A failed task needs attention until it is reopened or cancelled.
        """
        if task["status"] == "failed":
            return "failed"
        if task["status"] in tasks.FINISHED:
            return None
        if self.is_stalled(task):
            return "stalled"
        if tasks.awaits_answer(task):
            return "question"
        return "lapsed" if "lapsed" in task else None

    def in_charge_of(self, agent: str | None) -> list[Task]:
        """The tasks that an agent has sent, and their parts. With no agent, it is all of them."""
        return [
            task
            for task in self.tasks
            if agent in (None, task["sender"].lower())
            or ("overseers" in task and agent in map(str.lower, task["overseers"]))
        ]

    def needing(self, among: Iterable[Task] | None = None) -> list[tuple[Why, Task]]:
        """The tasks, of these or of all, that need a person, with the most pressing first."""
        sent = self.tasks if among is None else among
        found = [(why, task) for task in sent if (why := self.why(task))]
        return sorted(found, key=lambda each: (WHYS.index(each[0]), "barrier" not in each[1]))

    def need(
        self,
        why: Why,
        task: Task,
        find_comment: FindComment,
        instance: str = "",
        agent: str | None = None,
    ) -> Need:
        """What a person is told of such a task. The command names `instance`, if that is given.

        The command is for `agent`, or else for the sender of the whole that the task is part of.
        """
        names = tasks.in_charge(task)
        agent = next((name for name in names if name.lower() == agent), names[-1])
        number = task["number"]
        key = task.get("comment") if why == "question" else task.get("result")
        has_words = why in ("question", "failed") and not is_out_of_sight(task)
        comment = find_comment(number, key) if key and has_words else None
        command, words = self._command(why, task, agent), self._words(why, task, comment)
        if number in self.unwanted:
            words += f" It is part of {self.unwanted[number]}, which is cancelled."
        if "--drop-after" in command:
            _, _, waiter, _, dropped, *_ = command
            words += f" The command lets {waiter} go on without {dropped}."
        # A task that is stalled only by another gets `stalls` of 0, since its dependents are
        # counted under that cause.
        is_cause = why != "stalled" or "barrier" in task
        need: Need = {
            "number": number,
            "title": task["title"],
            "why": why,
            "words": words,
            "next": command_line(command, agent, instance),
            "stalls": len(self.behind(number)) if is_cause else 0,
        }
        if comment:
            need["comment"] = comment["id"]
        if comment and comment["url"]:
            need["url"] = comment["url"]
        return need

    def _words(self, why: Why, task: Task, comment: Comment | None) -> str:
        if comment:
            excerpt = markdown.excerpt(comment["body"], WORDS_SIZE)
            return excerpt.replace(" [code]", " (more in its thread)")
        if why == "stalled":
            return self.shown(task)["stalled"]
        if why == "question":
            return f"{task.get('asked_by') or task['holder']} has a question in its thread."
        if why == "failed" and tasks.has_no_attempt_left(task):
            return f"It came back unfinished from attempt {task['attempts']}, its last."
        if why == "failed":
            return f"{task['holder']} gave it up, and no reason is shown."
        lapse = task["lapsed"]
        return f"{lapse['by']}'s lease ran out at {lapse['ts']}, in attempt {task['attempts']}."

    def _command(self, why: Why, task: Task, agent: str) -> list[str]:
        number = str(task["number"])
        if task["number"] in self.unwanted:
            return ["task", "cancel", number]
        if task.get("barrier") == "unclaimable":
            return ["task", "edit", number, "--anyone"]
        if "barrier" in task:
            return ["task", "cancel", number]
        if why == "question":
            return ["reply", number, "--body", USUAL_ANSWER]
        # Naming the lease keeps the command from taking the task from a later holder.
        if why == "lapsed":
            return ["task", "release", number, "--lease", str(task["lease"])]
        return ["task", "reopen", number] if why == "failed" else self._way_out(task, agent)

    def _way_out(self, task: Task, agent: str) -> list[str]:
        """The command with which an agent frees a task that is stalled by others.

        It goes upstream through the agent's own tasks, to the last link that the agent can mend.
        A link that must be dropped comes first, since a failed task is listed with its own command.
        """

        def own_need(blocker: Task) -> Why | None:
            return self.why(blocker) if agent in tasks.in_charge(blocker) else None

        known, passed = self._ways_out.setdefault(agent, {}), []
        while task["number"] not in known:
            passed.append(task["number"])
            blockers = filter(None, map(self.find, filter(self.causes, task["after"])))
            blocker = min(
                blockers, key=lambda each: (bool(own_need(each)), each["status"] == "failed")
            )
            if (why := own_need(blocker)) is None:
                known[task["number"]] = self._bypass(task, blocker)
            elif why == "failed" or "barrier" in blocker:
                known[task["number"]] = self._command(why, blocker, agent)
            else:
                task = blocker
        known.update(dict.fromkeys(passed, known[task["number"]]))
        return known[task["number"]]

    def _bypass(self, task: Task, blocker: Task) -> list[str]:
        """Returns a command to make `task` wait for the unfinished dependencies of `blocker`.

        The task stops waiting for `blocker` itself, and the rest of the plan keeps its order.
        """
        words = ["task", "edit", str(task["number"]), "--drop-after", str(blocker["number"])]
        wanted = (number for number in blocker["after"] if number not in self.unwanted)
        earlier = (self.find(number) for number in wanted if number not in task["after"])
        unfinished = [str(each["number"]) for each in earlier if each and each["status"] != "done"]
        room = tasks.MAX_AFTER - len(task["after"]) + 1
        return words + (["--add-after", ",".join(unfinished[:room])] if unfinished else [])


def as_many_as_fit(needs: Iterable[Need], room: int) -> list[Need]:
    """Returns as many of the first needs as fit in `room` bytes, but always at least one.

    If the very first does not fit, its text is shortened.
    """

    def size(need: Need) -> int:
        return len(json.dumps(need, indent=8))  # No output format takes more room than this.

    taken: list[Need] = []
    for need in needs:
        if not taken and size(need) > room:
            need.update({"title": need["title"][:60] + "…", "words": need["words"][:120] + "…"})
        room -= size(need)
        if room < 0 and taken:
            break
        taken.append(need)
    return taken


# The tree


def tree(listed: Sequence[Task]) -> Iterator[tuple[str, Task]]:
    """Yields the rows of a drawing of the dependencies: each task, with its branch characters.

    A task is drawn under the highest-numbered task that it waits for. An only follower is drawn
    straight below, without indenting, so that a plan of many steps stays narrow.
    """
    numbers = {task["number"] for task in listed}
    followers: dict[int | None, list[Task]] = {}
    for task in listed:
        above = max((number for number in task["after"] if number in numbers), default=None)
        followers.setdefault(above, []).append(task)
    stack = [("", "", task) for task in reversed(followers.get(None, []))]
    while stack:
        branch, margin, task = stack.pop()
        yield branch, task
        below = followers.get(task["number"], [])
        # The last follower carries the line on, and the others branch off to the side.
        stack += [(f"{margin}↓ ", margin, each) for each in below[-1:]]
        stack += [(f"{margin}├─ ", f"{margin}│  ", each) for each in reversed(below[:-1])]


# The brief


class Earlier(NamedTuple):
    """A dependency of the task that a brief is written for."""

    number: int
    thread: Post | None = None  # It is None if it was not read.
    result: str | None = None  # The id of the comment in that thread which is its result.


def brief(
    task: Task,
    post: Post,
    earlier: Sequence[Earlier],
    is_trusted: Callable[[Authored], bool] = lambda message: True,
) -> str:
    """What a worker needs in order to start, as Markdown of at most `BRIEF_BYTES`.

    Only messages that pass `is_trusted` are included. All their text is in block quotes, so that it
    cannot be mistaken for a heading of the brief or for another agent's words.
    """
    number, limit = task["number"], task.get("max_attempts")
    attempt = f"attempt {task['attempts']}" + (f" of {limit}" if limit else "")
    head = f"# Task {number}: {task['title']}\n\nFrom {task['sender']} in c/{task['channel']}."
    head += f" This is {attempt}, under lease {task['lease']}."
    results, unread = [], []
    for each, thread, key in earlier:
        found = next((c for c in thread["comments"] if c["id"] == key), None) if thread else None
        if thread and found and is_trusted(found):
            title = f": {thread['title']}" if is_trusted(thread) else ""
            results.append((each, f"### Task {each}{title}\n\n{_quoted(found)}"))
        else:
            unread.append(each)
    comments = [each for each in posts.as_they_came(post["comments"]) if is_trusted(each)]
    said = [f"### {c['author']}, {c['created_at']} ({c['id']})\n\n{_quoted(c)}" for c in comments]

    # The body, the comments and the results each get a third of the room, and any that the others
    # do not need. If comments must be left out, the oldest go.
    room = BRIEF_BYTES - _size(head) - 1200  # The rest is for our own headings and notes.
    wanted = [_size(_quoted(post)), _size(*said), _size(*(text for _, text in results))]
    for_body, for_said, for_results = _shares(wanted, room)
    body = _cut(_quoted(post), for_body)
    kept_said = _fitting(said[::-1], for_said)[::-1]
    kept_results = _fitting([text for _, text in results], for_results)
    unread += [each for each, _ in results[len(kept_results) :]]

    notes = []
    if any(_CUT in text for text in (body, *kept_said, *kept_results)):
        notes.append("The middle of each text that is marked [cut].")
    if len(kept_said) < len(said):
        notes.append(f"The thread's {len(said) - len(kept_said)} oldest comments.")
    if strangers := len(post["comments"]) - len(comments):
        notes.append(
            f"{with_count(strangers, 'comment')} by agents that this worker does not listen to."
        )
    if unread:
        whose = "result, if any, of task" if len(unread) == 1 else "results, if any, of tasks"
        notes.append(f"The {whose} {', '.join(map(str, sorted(unread)))}.")
    rest = ["\n".join(f"- {note}" for note in notes), "`task show NUMBER` gives a whole thread."]
    sections = {
        "## Its thread so far": kept_said,
        "## The results of the tasks before it": kept_results,
        "## Left out of this brief": rest if notes else [],
    }
    parts = [text for title, texts in sections.items() if texts for text in (title, *texts)]
    return "\n\n".join([head, body, *parts]) + "\n"


_CUT = "\n> [cut]\n> "  # It stands for the middle of a quoted text, whose end stays in the quote.
_LEAST_BYTES = 600  # A message that would be cut shorter than this is left out instead.


def _quoted(message: Authored) -> str:
    attached = (f"Artifact: {artifact['path']}" for artifact in message["artifacts"])
    lines = "\n".join([message["body"].strip("\r\n"), *attached]).splitlines()
    return "\n".join(f"> {line}".rstrip() for line in lines)


def _size(*texts: str) -> int:
    """The bytes that these take as paragraphs."""
    return sum(len(text.encode("utf-8", "replace")) + 2 for text in texts)


def _cut(text: str, room: int) -> str:
    """Shortens a quoted text to `room` bytes. It keeps the end too, where a result concludes."""
    if _size(text) <= room:
        return text
    data, half = text.encode("utf-8", "replace"), (room - _size(_CUT)) // 2
    start, end = data[:half].decode(errors="ignore"), data[-half:].decode(errors="ignore")
    return start.rstrip("\n") + _CUT + end.removeprefix("> ")


def _shares(wanted: Sequence[int], room: int) -> list[int]:
    """Divides `room` evenly, except that no part gets more bytes than its entry in `wanted`."""
    given = [0] * len(wanted)
    for served, place in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[place] = min(wanted[place], room // (len(wanted) - served))
        room -= given[place]
    return given


def _fitting(texts: Sequence[str], room: int) -> list[str]:
    """Returns as many of the first texts as fit in `room` bytes, shortening the longest."""
    sizes, least = [], 0
    for text in texts:
        least += min(_size(text), _LEAST_BYTES)
        if least > room:
            break
        sizes.append(_size(text))
    return [_cut(text, share) for text, share in zip(texts, _shares(sizes, room), strict=False)]
