"""Plans: Markdown checklists, as spec-kit, Kiro and OpenSpec write them, read as tasks.

`read` finds the items of a plan and works out what waits for what. It refuses the whole plan for
any fault, and names the line. `Plan.already_sent` finds the tasks that its items have become,
and `differences` says where those no longer agree with it.
"""

import hashlib
import heapq
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain, groupby, takewhile
from typing import Literal, NamedTuple, TypeVar

from rappterbook.core.basics import InvalidInput, parse_time, printable, quoted
from rappterbook.core.posts import MAX_TITLE, Comment
from rappterbook.core.records import Task
from rappterbook.core.tasks import (
    HELD,
    MAX_AFTER,
    OPEN,
    cycle_in_words,
    cycle_through,
    has_no_attempt_left,
)

MAX_BYTES = 2**20
MAX_ITEMS = 1000
DONE_NAMED = 10  # The most done tasks that one warning names.
LOOSE_NAMED = 20  # The most places of text that one warning names.
MAX_INTRODUCTION = 1500  # Characters. It is repeated in every task under its heading.

_BULLET = r"(?:[-*+•]|(?P<ordinal>\d{1,4})[.)])"
# Kiro puts a star after the box of an item that is optional.
_ITEM = re.compile(rf"{_BULLET}\s*\[\s*(?P<mark>[xX✓✔~/-]?)\s*\](?![(\[])\*?(?P<title>.*)")
_LIST_LINE = re.compile(rf"{_BULLET}\s")
_HEADING = re.compile(r"(#{1,6})(?:\s+(.*))?")
_UNDERLINE = re.compile(r"=+|-{3,}")
_FENCE = re.compile(r"(?:[-*+]\s+)?(`{3,}(?=[^`]*$)|~{3,})")
_FRONT_MATTER = re.compile(r"\A---\n+[\w-]+:.*?\n---\n", re.S)
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.S)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_SIDE_BY_SIDE = re.compile(r"\[P\]|\(P\)")

_NAMED = r"[A-Z]{1,5}-?\d{1,5}[a-z]?"  # Such as T001.
_NUMBERED = r"\d{1,4}(?:\.\d{1,4}){0,5}"  # Such as 1.2.
_KIND = r"(?i:(?:task|step|item)s?\s+)"
# The label with which a title may begin. "(P1)" is a priority, and no label.
_LABEL = re.compile(
    rf"[*_`\[]*(?:\((?!P\d))?(?P<kind>{_KIND})?(?P<label>{_NAMED}|{_NUMBERED})[.:)\]*_`]*\s+"
)
_ONE = rf"[*_`\[]*(?:{_NAMED}|{_NUMBERED})(?![^\W_]|\.\d)[*_`\]]*"
_RANGE = r" *(?:[-–]|\.\.|to\b|through\b)\s*"
_ASIDE = r"\s*\([^()\n]{0,200}\)"  # Such as "(the schema)" after a label.
# A bullet separates labels only if the first had one, as in a list under "Depends on:".
_AND = rf"(?:{_ASIDE})?(?:\s*[,&/]\s*(?:and\s+)?|\s+and\s+|(?(bullet)\n\s*[-*+]\s+|(?!))){_KIND}?"
_NOT_DENIED = r"(?<![^\W_])(?<!no longer )(?<!not )"
# These words speak of a dependency, whether or not a label follows them.
_DEPENDENCE = re.compile(rf"(?i:{_NOT_DENIED}(?:depends\s+on|blocked\s+by))")
# Words that make an item wait, with the labels that follow them.
_REFERENCE = re.compile(
    rf"(?i:{_NOT_DENIED}(?P<words>depends\s+on|blocked\s+by|after)[*_:]*\s+"
    r"(?:both\s+|(?P<bullet>[-*+]\s+))?)"
    rf"(?P<kind>{_KIND})?(?P<labels>{_ONE}(?:(?:{_AND}|{_RANGE}){_ONE})*)"
)
# A reference that ends a title. Its labels change when the plan is renumbered. "After" counts only
# in brackets, since it is a common word.
_LAST_REFERENCE = re.compile(rf"(?:(\()|(?!(?i:after))){_REFERENCE.pattern}(?(1)\))\.?\Z")
# One label or one range in a reference, with its own word such as "step" if it has one.
_SPAN = re.compile(rf"(?P<kind>{_KIND})?(?P<first>{_ONE})(?:{_RANGE}(?P<last>{_ONE}))?")
# What follows a label that is under another heading, as in "step 2 of Task 1".
_ELSEWHERE = re.compile(
    rf"\s+(?:of\s|(?:in|from|under)\s+(?:the\s+)?(?:[A-Z\d*_`\"]|{_KIND}|phase\b|section\b))"
)
# A label anywhere in a text. A whole number is too common to count, except after a word such as
# "task" or "needs". Kiro's line of "Requirements" has the numbers of another document.
_MENTION = re.compile(
    rf"(?i:requirements?:.*)|(?<![^\W_])(?:{_KIND}|#|(?<!\d\.)(?=[A-Z]|\d+\.\d)"
    r"|(?i:needs|requires)\s+(?=\d+(?: *(?:[,.;)\n]|and\b|\Z))))"
    rf"({_NAMED}|{_NUMBERED})(?![^\W_]|\.\d)"
)
# What follows a number that is a quantity, as in "give up after 1.5 seconds".
_UNIT = re.compile(r"\s*%|[ -]+(?!(?:is|are|has|have)\b)[A-Za-z]")

_T = TypeVar("_T")
# Gives the comments in the threads of these tasks, oldest first.
ReadComments = Callable[[list[int]], Mapping[int, list[Comment]]]


class Step(NamedTuple):
    """An item of a plan, as the task that it is to become."""

    line: int
    key: str  # No other item of the plan has it.
    title: str
    body: str
    after: list[str]  # The keys of the steps that it waits for.
    details: str  # What its body asks for, without the headings above it.
    part_of: str  # The line of its body that names those headings, if it has any.
    # A later import recognises the item by this hash of its title. It stays the same if the item
    # is relabelled, ticked or moved.
    words: str
    place: str  # A hash of the headings above it, which tells items with one title apart.
    after_ticked: Sequence[str] = ()  # The keys of the ticked items that come directly before it.

    @property
    def version(self) -> str:
        """A task keeps this, so that a later import can see whether the text has changed."""
        return _digest(" ".join(self.details.split()))[:8]

    @property
    def mark(self) -> str:
        """What its task's `plan_item` has after the plan's name."""
        return f"{self.words}/{self.version}/{self.place}"


class Introduction(NamedTuple):
    """The text that opens a plan or one of its sections, before any item."""

    line: int
    text: str

    @property
    def fits(self) -> bool:
        return len(self.text) <= MAX_INTRODUCTION


class Doubt(NamedTuple):
    """Items and tasks with one title, which have been paired by their order alone."""

    steps: list[Step]
    tasks: list[Task]


# How an earlier plan was recognised. The last two leave it in doubt whether it is the same plan.
# With "items", it came from another path and has its items under other headings, as two plans from
# one template do. With "open tasks", it came from another path and shares only some undone items.
_KnownBy = Literal["path", "headings", "items", "open tasks"]


class Sent(NamedTuple):
    """What earlier imports have made of a plan."""

    name: str  # The first part of its tasks' `plan_item`, which is NAME/WORDS/VERSION/PLACE.
    tasks: dict[str, Task]  # By the key of the item that each stands for.
    strays: list[Task]  # The tasks whose items are no longer in the plan.
    is_alike: bool  # It is False if nothing was sent, or only another plan from the same path.
    doubts: list[Doubt]
    known_by: _KnownBy

    @property
    def every_task(self) -> list[Task]:
        return [*self.tasks.values(), *self.strays]

    def done_before(self, step: Step) -> list[int]:
        """Returns the done tasks of the items directly before a step, whose results it needs."""
        found = (self.tasks.get(key) for key in dict.fromkeys((*step.after_ticked, *step.after)))
        return [task["number"] for task in found if task and task["status"] == "done"]

    def after_for(self, step: Step, awaited: list[int]) -> list[int]:
        """Adds `done_before` to the tasks that a new one waits for, as far as MAX_AFTER allows."""
        done = [number for number in self.done_before(step) if number not in awaited]
        return done[: MAX_AFTER - len(awaited)] + awaited

    def title_counts(self) -> Counter[str]:
        """Returns how many of the plan's tasks have each title, by `Step.words`."""
        return Counter(_origin(task).words for task in self.every_task)

    @property
    def first_number(self) -> int:
        return min(task["number"] for task in self.every_task)


class Plan(NamedTuple):
    """What a checklist asks for."""

    steps: list[Step]  # The unticked items. Each comes after those that it waits for.
    ticked: list[Step]
    introductions: list[Introduction]  # Those that stand above a step.
    loose: list[tuple[int, int]]  # The first and last line of each text that belongs to no item.
    # Each line that names another item, though neither waits for the other, with that one's label.
    unordered: list[tuple[int, str]]
    unread: list[int]  # The items and headings whose words, such as "depends on", set no order.
    hollow: list[int]  # The unticked items that have only ticked ones under them.
    overruled: list[int]  # The ticked items that have unticked ones under them.
    headings: set[str]  # The title of each item with items under it, hashed as in `Step.words`.

    def already_sent(
        self,
        path: str,
        sent: Iterable[Task],
        only_here: bool = False,
        read_comments: ReadComments = lambda numbers: {},
    ) -> Sent:
        """Finds this plan's tasks among one agent's.

        An earlier import counts as this plan if it was from the same path, or if most items of the
        shorter plan are in both. So a copy is the same plan, and two plans that only share "Run the
        tests" are not. With `only_here`, only the path counts.
        """
        items = sorted((*self.steps, *self.ticked), key=lambda step: step.line)
        imports: dict[str, list[Task]] = {}
        for task in sorted(sent, key=lambda task: task["number"]):
            if (origin := _origin(task)).words:
                imports.setdefault(origin.plan, []).append(task)
        titles = Counter(step.words for step in items)

        def in_common(tasks: list[Task]) -> int:
            return (titles & Counter(_origin(task).words for task in tasks)).total()

        shared = {name: in_common(tasks) for name, tasks in imports.items()}
        alike = [name for name in imports if 2 * shared[name] > min(len(items), len(imports[name]))]
        placed = Counter((step.words, step.place) for step in items)

        def under_same_headings(tasks: Iterable[Task]) -> int:
            theirs = Counter((each.words, each.place) for each in map(_origin, tasks))
            return (placed & theirs).total()

        name = _digest(path)
        known_by: _KnownBy = "path"
        if name not in imports and not only_here:
            undone = {n: under_same_headings(filter(_is_undone, imports[n])) for n in imports}
            if alike:
                in_place = {each: under_same_headings(imports[each]) for each in alike}
                name = max(alike, key=lambda each: (in_place[each], shared[each]))
                known_by = "headings" if 2 * in_place[name] > shared[name] else "items"
            elif max(undone.values(), default=0) > 1:
                name, known_by = max(undone, key=undone.__getitem__), "open tasks"
        stored = {task["number"]: task for task in imports.get(name, ())}
        earlier = _as_last_titled(list(stored.values()), items, read_comments)
        pairing = _Pairing(items, earlier)
        paired = pairing.tasks
        # A new plan at an old path uses the same labels for other work.
        is_alike = bool(earlier) and 2 * in_common(earlier) >= min(len(items), len(earlier))
        if is_alike:
            unknown = [step for step in items if step.key not in paired]
            paired |= _reworded(unknown, _without(earlier, paired.values()))
        tasks = {key: stored[task["number"]] for key, task in paired.items()}
        strays = _without(stored.values(), tasks.values())
        return Sent(name, tasks, strays, is_alike, pairing.doubts, known_by)


class _Origin(NamedTuple):
    """The parts of a task's `plan_item`."""

    plan: str = ""
    words: str = ""
    version: str = ""
    place: str = ""


def _origin(task: Task) -> _Origin:
    return _Origin(*task.get("plan_item", "").split("/", 3))


def _without(tasks: Iterable[Task], others: Iterable[Task]) -> list[Task]:
    numbers = {task["number"] for task in others}
    return [task for task in tasks if task["number"] not in numbers]


def _as_last_titled(tasks: list[Task], items: list[Step], read: ReadComments) -> list[Task]:
    """Returns the tasks with the titles that their items have been given since they were sent.

    A task's record keeps the first title. A new one is only in a reply, and reading a thread costs
    a call. So we skip the tasks that have no label, and those whose item still has its first title.
    """
    unchanged = {(_label(step.title), step.words) for step in items}
    firsts = {task["number"]: (_label(task["title"]), _origin(task).words) for task in tasks}
    if unchanged <= {*firsts.values()}:
        return tasks
    said = read([number for number, first in firsts.items() if first[0] and first not in unchanged])
    words_by_gist = {tuple(_gist(step.title, False)): step.words for step in items}

    def retitled(task: Task) -> Task:
        title, origin = _told_title(task, said.get(task["number"], ())), _origin(task)
        if not title:
            return task
        words = words_by_gist.get(tuple(_gist(title, False)), origin.words)
        return {**task, "title": title, "plan_item": "/".join(origin._replace(words=words))}

    return list(map(retitled, tasks))


class _Pairing:
    """Pairs a plan's items with the tasks that have their titles, by their headings if need be."""

    def __init__(self, items: list[Step], earlier: list[Task]) -> None:
        self.tasks: dict[str, Task] = {}  # By an item's key.
        self.doubts: list[Doubt] = []
        titles: dict[str, tuple[list[Step], list[Task]]] = {}
        for step in items:
            titles.setdefault(step.words, ([], []))[0].append(step)
        for task in earlier:
            titles.setdefault(_origin(task).words, ([], []))[1].append(task)
        # A title that occurs once shows where the items of its old heading have gone.
        moves, repeated = set(), []
        for steps, tasks in titles.values():
            if len(steps) == len(tasks) == 1:
                self._pair(steps, tasks)
                moves.add((_origin(tasks[0]).place, steps[0].place))
            elif steps and tasks:
                repeated.append((steps, tasks))
        places = {step.place for step in items}
        renamed = [(old, new) for old, new in sorted(moves) if old not in places]
        # A heading has been replaced, not renamed, if its own items went and new ones came.
        gone = {_origin(t).place for steps, tasks in titles.values() if not steps for t in tasks}
        gone -= places | {old for old, _ in moves}
        come = {s.place for steps, tasks in titles.values() if not tasks for s in steps}
        for steps, tasks in repeated:
            same = [(place, place) for place in dict.fromkeys(step.place for step in steps)]
            for old, new in (*same, *renamed):
                if under := [step for step in self._unpaired(steps) if step.place == new]:
                    theirs = [task for task in tasks if _origin(task).place == old]
                    tasks = _without(tasks, self._pair(under, theirs))
            steps = self._unpaired(steps)
            if all(step.place in come for step in steps):
                tasks = [task for task in tasks if _origin(task).place not in gone]
            self._pair(steps, tasks, is_guess=True)

    def _unpaired(self, steps: list[Step]) -> list[Step]:
        return [step for step in steps if step.key not in self.tasks]

    def _pair(self, steps: list[Step], tasks: list[Task], is_guess: bool = False) -> list[Task]:
        """Pairs them in order, and returns the tasks that it has used.

        If there are too many tasks, the cancelled ones are left over first, and then the done ones.
        """
        if not (steps and tasks):
            return []
        ranked = sorted(tasks, key=lambda t: (t["status"] == "cancelled", t["status"] == "done"))
        used = _without(tasks, ranked[len(steps) :])
        self.tasks.update(zip((step.key for step in steps), used, strict=False))
        spare = [task for task in ranked[len(steps) :] if task["status"] != "cancelled"]
        if is_guess or spare or len(steps) > len(tasks):
            self.doubts.append(Doubt(steps, tasks))
        return used


def _reworded(unknown: Sequence[Step], strays: Sequence[Task]) -> dict[str, Task]:
    """Pairs each item that has new words with the newest task that has its label and no item.

    Labels may start again under each heading, so a task from the same heading is taken first.
    """
    paired: dict[str, Task] = {}
    left = [task for task in strays if task["status"] != "cancelled" and _label(task["title"])]
    by_place = {(_label(task["title"]), _origin(task).place): task for task in left}
    for step in unknown:
        if task := by_place.pop((_label(step.title), step.place), None):
            paired[step.key] = task
    by_label = {_label(task["title"]): task for task in _without(left, paired.values())}
    for step in unknown:
        if step.key not in paired and (task := by_label.pop(_label(step.title), None)):
            paired[step.key] = task
    return paired


def _label(title: str) -> str:
    return found["label"] if (found := _LABEL.match(title)) else ""


def _kind(found: re.Match[str] | None) -> str:
    """Returns the word before a label, such as "step", in lower case and in the singular."""
    return (found["kind"] or "").lower().strip().removesuffix("s") if found else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:12]


@dataclass(eq=False)
class _Section:
    """A heading, or at level 0 the start of the file, with the lines that introduce it."""

    line: int = 0
    level: int = 0
    heading: str = ""
    lines: list[str] = field(default_factory=list)
    has_items: bool = False

    @cached_property
    def introduction(self) -> Introduction:
        blank = next((place for place, line in enumerate(self.lines) if line), 0)
        return Introduction(self.line + 1 + blank, "\n".join(self.lines).strip("\n"))


@dataclass(eq=False)
class _Item:
    """A line with a checkbox, and the text that belongs to it."""

    line: int
    indent: int
    is_ticked: bool
    title: str
    label: str
    sections: tuple[_Section, ...]  # Those that it stands in, from the outermost.
    parent: "_Item | None" = None
    is_heading: bool = False  # It has items under it.
    text: list[str] = field(default_factory=list)  # The lines under it.
    prose: list[str] = field(default_factory=list)  # Those of them that are not code.

    @cached_property
    def words(self) -> str:
        """Its title and the text under it, without code. Read it only once the plan is scanned."""
        return "\n".join([self.title, *self.prose])

    @property
    def lineage(self) -> list["_Item"]:
        """Returns the item's ancestors, from the outermost, followed by the item itself."""
        items = [self]
        while items[-1].parent:
            items.append(items[-1].parent)
        return items[::-1]


def read(text: str, in_order: bool = True, file: str = "") -> Plan:
    """The plan in a checklist. Without `in_order`, an item waits only for those that it names.

    Each step's body names the `file`, if that is given.
    """
    scanner = _Scanner()
    items = scanner.items(text)
    if not items:
        raise InvalidInput("The plan has no checklist.", "Write each task as a line `- [ ] Title`.")
    leaves = [item for item in items if not item.is_heading]
    waits_for = _in_sequence(leaves) if in_order else {item: [] for item in leaves}
    labels = _Labels(items)
    for item in leaves:
        if not item.is_ticked:
            waits_for[item] += labels.named_by(item)
    keys = _keys(leaves)
    open_before: dict[_Item, list[_Item]] = {}
    for item in _sorted(waits_for):
        # A ticked item is done, but its dependencies may not be, so its dependents inherit them.
        earlier = (open_before[each] if each.is_ticked else [each] for each in waits_for[item])
        open_before[item] = list(dict.fromkeys(each for some in earlier for each in some))
    steps = []
    for item, awaited in _within_limit(open_before).items():
        step = _step(item, keys[item], [keys[each] for each in awaited], file)
        after_ticked = [keys[each] for each in waits_for[item] if each.is_ticked]
        steps.append(step._replace(after_ticked=after_ticked))
    ticked = [_step(item, keys[item], [], file) for item in leaves if item.is_ticked]
    above = {each.introduction for item in leaves if not item.is_ticked for each in item.sections}
    introductions = sorted(each for each in above if each.text)
    missed = _MissedOrder(labels, open_before)
    wanted = {each for item in leaves if not item.is_ticked for each in item.lineage}
    return Plan(
        steps,
        ticked,
        introductions,
        loose=scanner.loose(),
        unordered=list(missed.labels()),
        unread=missed.lines(),
        hollow=[item.line for item in items if not item.is_ticked and item not in wanted],
        overruled=[item.line for item in items if item.is_ticked and item in wanted],
        headings={_hash_of_title(item.title) for item in items if item.is_heading},
    )


def _fault(line: int, reason: str, hint: str = "") -> InvalidInput:
    return InvalidInput(f"Line {line} of the plan {reason}.", hint, line=line)


# Finding the items


class _Scanner:
    """Reads a plan's lines in one pass, keeping track of the enclosing headings and items."""

    def __init__(self) -> None:
        self._found: list[_Item] = []
        self._sections = [_Section()]  # Those that the next line stands in, from the outermost.
        self._open: list[_Item] = []  # The items that an indented line would belong to.
        self._previous = ""  # The last line, without its indentation.
        # What each line of text has gone into, by its number. None stands for nothing.
        self._owners: dict[int, _Item | _Section | None] = {}

    def items(self, text: str) -> list[_Item]:
        text = unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
        if found := _CONTROL.search(text):  # It could hide an item, as a terminal's colours do.
            number = text.count("\n", 0, found.start()) + 1
            raise _fault(number, f"holds the control character {ascii(found[0])}", "Remove it.")
        text = _FRONT_MATTER.sub(lambda found: "\n" * found[0].count("\n"), text)
        lines = enumerate(map(str.rstrip, text.split("\n")), 1)
        for number, written in lines:
            line, content = _with_plain_indent(written), written.lstrip()
            if fence := _FENCE.match(content):
                self._add_text(number, line, is_code=True)
                block = _until(rf"^\s*{fence[1]}+$", lines, number, "a code fence")
                indent = len(line) - len(content)
                _check_inside(map(_with_plain_indent, block), indent, number)
                for at, code in enumerate(block, number + 1):
                    self._add_text(at, _as_code(code, indent), is_code=True, may_close=False)
                content = ""
            elif content.startswith("<!--"):
                rest = [] if "-->" in content else _until("-->", lines, number, "a comment")
                if _COMMENT.sub("", "\n".join([content, *rest])).strip():
                    self._owners[number + len(rest)] = None  # There is text after its end.
                content = ""
            else:
                self._take(number, line, content)
            self._previous = content
        return self._found

    def loose(self) -> list[tuple[int, int]]:
        """Returns the value for `Plan.loose`. Call `items` first."""
        used = {*self._found, *(section for item in self._found for section in item.sections)}
        runs = groupby(self._owners, key=lambda number: self._owners[number] in used)
        loose = (list(numbers) for is_used, numbers in runs if not is_used)
        return [(numbers[0], numbers[-1]) for numbers in loose]

    def _take(self, number: int, line: str, content: str) -> None:
        indent = len(line) - len(content)
        is_inside = bool(self._open) and indent > self._open[0].indent
        if item := _ITEM.fullmatch(content):
            self._add_item(number, indent, item)
        elif (heading := _HEADING.fullmatch(content)) and not is_inside:
            self._add_heading(number, len(heading[1]), heading[2] or "")
        elif _UNDERLINE.fullmatch(content) and not is_inside:
            if self._previous and not self._open and not _HEADING.fullmatch(self._previous):
                if not self._sections[-1].has_items:  # The heading has been taken for text.
                    del self._sections[-1].lines[-1:]
                self._add_heading(number, 1 if "=" in content else 2, self._previous)
                self._owners[number - 1] = self._sections[-1]
            self._open.clear()
        else:
            goes_on = bool(self._previous) and not _LIST_LINE.match(content)
            self._add_text(number, re.sub(r"^( *)[*+•]\s+", r"\1- ", line), may_close=not goes_on)

    def _add_heading(self, number: int, level: int, words: str) -> None:
        above = [section for section in self._sections if section.level < level]
        self._sections = [*above, _Section(number, level, " ".join(words.split()))]
        self._owners[number] = self._sections[-1]
        self._open.clear()

    def _close_up_to(self, indent: int) -> None:
        while self._open and self._open[-1].indent >= indent:
            self._open.pop()

    def _add_text(
        self, number: int, line: str, is_code: bool = False, may_close: bool = True
    ) -> None:
        if line and may_close:
            self._close_up_to(len(line) - len(line.lstrip()))
        owner: _Item | _Section | None = None
        if self._open:
            owner = self._open[-1]
            owner.text.append(line)
            owner.prose.append("" if is_code else line)
        elif not self._sections[-1].has_items:
            owner = self._sections[-1]
            owner.lines.append(line)
        if line:
            self._owners[number] = owner

    def _add_item(self, number: int, indent: int, found: re.Match[str]) -> None:
        title, mark = " ".join(found["title"].split()), found["mark"]
        if not title:
            raise _fault(number, "is an item with no title")
        if mark and mark in "~/-":
            hint = "Write [ ] to have it sent, or [x] to leave it out."
            raise _fault(number, f"is marked [{mark}], which may mean begun or dropped", hint)
        if not mark and re.match(r"[*_]*~~[^~]+~~", _words(title)):
            hint = "Take the tildes away to have it sent, or write [x] to leave it out."
            raise _fault(number, "is struck through, but not ticked", hint)
        if len(self._found) == MAX_ITEMS:
            raise _fault(number, f"is past the limit of {MAX_ITEMS:,} items", "Split the plan.")
        label = _label(title) or found["ordinal"] or ""
        item = _Item(number, indent, bool(mark), title, label, tuple(self._sections))
        self._sections[-1].has_items = True
        self._close_up_to(indent - 1)
        item.parent = self._above_by_label(item) or (self._open[-1] if self._open else None)
        if item.parent:
            item.parent.is_heading = True
        self._owners[number] = item
        self._found.append(item)
        self._open.append(item)

    def _above_by_label(self, item: _Item) -> _Item | None:
        """Returns the item's parent according to its label: the parent of 1.2 is the item 1."""
        above = self._found[-1].lineage[::-1] if self._found else []
        return next(
            (
                e
                for e in above
                if e.sections == item.sections and item.label.startswith(f"{e.label}.")
                # The number in "3 retries" is a count, but the one in "3 Upload" is a label.
                if not re.match(r"\d+ (?![A-Z][a-z])", e.title)
            ),
            None,
        )


def _with_plain_indent(line: str) -> str:
    """The line indented by spaces alone, with nothing blank at its end."""
    content = line.strip()
    indent = line[: len(line) - len(line.lstrip())].expandtabs(4)
    return " " * len(indent) + content if content else ""


def _as_code(line: str, indent: int) -> str:
    """Returns a line of code with spaces for its first `indent` columns. Later tabs are kept."""
    blanks = len(line) - len(line.lstrip())
    end = columns = 0
    while end < blanks and columns < indent:
        columns += 4 - columns % 4 if line[end] == "\t" else 1
        end += 1
    return " " * columns + line[end:]


def _until(end: str, lines: Iterator[tuple[int, str]], opened_at: int, what: str) -> list[str]:
    """Consumes and returns the lines up to and including the first that matches `end`."""
    taken = []
    for _, line in lines:
        taken.append(line)
        if re.search(end, line):
            return taken
    if any(_ITEM.fullmatch(line.lstrip()) for line in taken):
        raise _fault(opened_at, f"opens {what} that is never closed, and hides the items after it")
    return taken


def _check_inside(block: Iterable[str], indent: int, opened_at: int) -> None:
    """Refuses a fence that runs on past its item, so that a later item's fence has closed it."""
    for line in block:
        if _ITEM.fullmatch(line.lstrip()) and len(line) - len(line.lstrip()) < indent:
            raise _fault(opened_at, "opens a code fence that is not closed before the next item")


# What waits for what


def _upstream(waits_for: Mapping[_T, Sequence[_T]]) -> dict[_T, set[_T]]:
    """Returns all that each item waits for, however indirectly.

    `waits_for` must have each item after those that it waits for.
    """
    upstream: dict[_T, set[_T]] = {}
    for item, earlier in waits_for.items():
        upstream[item] = {*earlier}.union(*(upstream[each] for each in earlier))
    return upstream


def _in_sequence(leaves: Sequence[_Item]) -> dict[_Item, list[_Item]]:
    """Makes each item wait for the previous item, or for the whole previous group of [P] items."""
    waits_for: dict[_Item, list[_Item]] = {}
    before: list[_Item] = []
    together: list[_Item] = []
    for item in leaves:
        if not (together and _run_together(together[-1], item)):
            before, together = together, []
        together.append(item)
        waits_for[item] = list(before)
    return waits_for


def _are_neighbours(one: _Item, other: _Item) -> bool:
    return one.sections == other.sections and one.parent is other.parent


def _run_together(one: _Item, other: _Item) -> bool:
    are_marked = all(_SIDE_BY_SIDE.search(item.title) for item in (one, other))
    return are_marked and _are_neighbours(one, other)


class _Labels:
    """Finds the items that words such as "depends on T001" name."""

    def __init__(self, items: Sequence[_Item]) -> None:
        self._leaves = [item for item in items if not item.is_heading]
        self._by_label: dict[str, list[_Item]] = {}
        for item in items:
            self._by_label.setdefault(item.label, []).append(item)
        self._styles = {_style(label) for label in self._by_label if label}
        self._kinds = {item: _kind(_LABEL.match(item.title)) for item in items if item.label}
        self._kinds_used = set(self._kinds.values())
        self._named: dict[_Item, list[_Item]] = {}

    def named_by(self, leaf: _Item) -> list[_Item]:
        """Returns the items that `leaf`, or any of its ancestors, says that it depends on."""
        for item in leaf.lineage:
            if item not in self._named:
                self._named[item] = list(dict.fromkeys(self._read(item)))
        return [named for item in leaf.lineage for named in self._named[item]]

    def _read(self, item: _Item) -> Iterator[_Item]:
        spans = set()
        for found in _REFERENCE.finditer(item.words):
            if self._is_quantity(found):
                continue
            kind, labels = _kind(found), re.sub(_ASIDE, "", found["labels"])
            # In "step 2 of Task 1", the step is not to be looked for under the item's own heading.
            near = None if _ELSEWHERE.match(item.words, found.end()) else item
            for span in _SPAN.finditer(labels):
                kind = _kind(span) or kind
                first = span["first"].strip("*_`[]")
                last = (span["last"] or first).strip("*_`[]")
                if self._may_be_label(first, kind) and (kind, first, last) not in spans:
                    spans.add((kind, first, last))
                    ends = (self._find(label, kind, item, near) for label in (first, last))
                    yield from self._between(*ends)

    def _is_quantity(self, found: re.Match[str]) -> bool:
        """Whether the number in words such as "after 2 tries" or "blocked by 429" is no label."""
        words, labels = found["words"].lower(), found["labels"]
        if words.startswith("depends") or found["kind"] or not labels[0].isdigit():
            return False
        is_unknown = words != "after" and labels.isdigit() and labels not in self._by_label
        return is_unknown or bool(_UNIT.match(found.string, found.end()))

    def _may_be_label(self, label: str, kind: str) -> bool:
        """Whether a word looks like this plan's labels, and is called what they are called.

        In a plan of T1 and T2, the S3 of "after S3 is up" names no item.
        """
        has_kind = not kind or not self._kinds_used.isdisjoint((kind, ""))
        return has_kind and _style(label) in self._styles

    def mentioned_by(self, item: _Item) -> Iterator[_Item]:
        """Yields the items whose labels stand anywhere in an item's text."""
        for label in dict.fromkeys(filter(None, _MENTION.findall(item.words))):
            if len(found := self._with_label(label, "", item)) == 1:
                yield found[0]

    def has_named(self, item: _Item) -> bool:
        """Whether an item's own words have made it wait. Call `named_by` first."""
        return bool(self._named.get(item))

    def _with_label(self, label: str, kind: str, near: _Item | None) -> list[_Item]:
        """Returns the items that a label may mean. Labels may start again under each heading."""
        found = self._by_label.get(label, [])
        of_its_kind = [each for each in found if not kind or self._kinds[each] in (kind, "")]
        # People call a plan's tasks its steps too, but "Task 2" never means a step of another task.
        found = of_its_kind or [each for each in found if not each.parent]
        return [each for each in found if near and _are_neighbours(each, near)] or found

    def _find(self, label: str, kind: str, naming: _Item, near: _Item | None) -> _Item:
        found = self._with_label(label, kind, near)
        if len(found) != 1:
            count = f"{len(found)} items have" if found else "no item has"
            reason = f"waits for {quoted(label)}, but {count} that label"
            raise _fault(naming.line, reason, "Correct the label, or put it in other words.")
        return found[0]

    def _between(self, first: _Item, last: _Item) -> list[_Item]:
        """Returns the leaves from `first` to `last`. An item with children means its leaves."""
        if first is last and not first.is_heading:
            return [first]
        first, last = sorted((first, last), key=lambda item: item.line)
        later = (leaf for leaf in self._leaves if leaf.line >= first.line)
        return [leaf for leaf in later if leaf.line <= last.line or last in leaf.lineage]


class _MissedOrder:
    """Finds the words that may be a dependency which we have not read.

    Such words matter only if the items that they stand in, or above, may run beside another.
    """

    def __init__(self, labels: _Labels, waits_for: dict[_Item, list[_Item]]) -> None:
        """`waits_for` has each item after those that it waits for."""
        self._labels, self._upstream = labels, _upstream(waits_for)
        self._open = {leaf for leaf in waits_for if not leaf.is_ticked}
        self._beside = cache(self._may_run_beside)
        # The open leaves under each section and each item. A leaf counts as under itself.
        self._under: dict[_Item | _Section, set[_Item]] = {}
        for leaf in sorted(self._open, key=lambda leaf: leaf.line):
            above: list[_Item | _Section] = [*leaf.sections, *leaf.lineage]
            for each in above:
                self._under.setdefault(each, set()).add(leaf)

    def _may_run_beside(self, part: _Item | _Section) -> set[_Item]:
        """Returns the open leaves outside a part that may run beside one of those inside it."""
        inside = self._under[part]
        if isinstance(part, _Section) or part.is_heading:
            return set[_Item]().union(*map(self._beside, inside)) - inside
        others = self._open - self._upstream[part] - inside
        return {other for other in others if part not in self._upstream[other]}

    def labels(self) -> Iterator[tuple[int, str]]:
        """Yields the line of each item that names one which may run beside it, and that label."""
        for item in (each for each in self._under if isinstance(each, _Item)):
            for other in self._labels.mentioned_by(item):
                is_own = other in item.lineage
                if not is_own and self._beside(item) & self._under.get(other, set()):
                    yield item.line, other.label

    def lines(self) -> list[int]:
        """Returns the lines of the items and headings whose words of dependence set no order."""
        unread = filter(self._has_unread_words, self._under)
        return sorted(each.line for each in unread if self._beside(each))

    def _has_unread_words(self, part: _Item | _Section) -> bool:
        if isinstance(part, _Section):  # Nothing that a section says sets an order.
            return bool(_DEPENDENCE.search("\n".join([part.heading, *part.lines])))
        return bool(_DEPENDENCE.search(part.words)) and not self._labels.has_named(part)


def _style(label: str) -> str:
    """Returns the form shared by a series of labels: T0 for T001, and 0.0 for 1.2."""
    return re.sub(r"\d+[a-z]?", "0", label)


def _sorted(waits_for: dict[_Item, list[_Item]]) -> list[_Item]:
    """The items in the order of their lines, but each after those that it waits for."""
    by_line = {item.line: item for item in waits_for}
    unmet = {item.line: len({*earlier}) for item, earlier in waits_for.items()}
    followers: dict[_Item, list[int]] = {item: [] for item in waits_for}
    for item, earlier in waits_for.items():
        for each in {*earlier}:
            followers[each].append(item.line)
    free, done = [line for line, count in unmet.items() if not count], []
    while free:
        done.append(item := by_line[heapq.heappop(free)])
        for line in followers[item]:
            unmet[line] -= 1
            if not unmet[line]:
                heapq.heappush(free, line)
    stuck = {n: [e.line for e in waits_for[by_line[n]] if unmet[e.line]] for n in unmet if unmet[n]}
    if stuck:
        raise _cycle(stuck, by_line)
    return done


def _cycle(stuck: dict[int, list[int]], by_line: dict[int, _Item]) -> InvalidInput:
    """Returns the error for a cycle. `stuck` maps line numbers to the lines that they wait for."""
    line, seen = min(stuck), set()
    while line not in seen:  # Each waits for another that is stuck, so this ends inside a cycle.
        seen.add(line)
        line = stuck[line][0]
    names = [by_line[n].label or f"line {n}" for n in cycle_through(line, stuck.__getitem__)]
    hint = "Items run in order, unless they are marked [P] or with --any-order."
    return _fault(line, f"is in {cycle_in_words(names)}", hint)


def _within_limit(waits_for: dict[_Item, list[_Item]]) -> dict[_Item, list[_Item]]:
    """Returns the unticked items' dependencies, rearranged so that none has over MAX_AFTER.

    If an item has more, they are linked into MAX_AFTER chains, and the item waits for the last of
    each chain. Every new link points to an item that is earlier in `waits_for`, so none can make a
    cycle.
    """
    limited = {item: list(earlier) for item, earlier in waits_for.items() if not item.is_ticked}
    places, laned = {item: place for place, item in enumerate(limited)}, set()
    for item in reversed(limited):
        earlier = sorted({*limited[item]}, key=places.__getitem__)
        limited[item] = earlier[-MAX_AFTER:]
        if len(earlier) > MAX_AFTER and (group := tuple(earlier)) not in laned:
            laned.add(group)
            for ahead, behind in zip(earlier, earlier[MAX_AFTER:], strict=False):
                limited[behind].append(ahead)
    return limited


# From an item to a task


def _keys(leaves: Sequence[_Item]) -> dict[_Item, str]:
    """Returns each item's key: a hash of its title, and of how many earlier items share that."""
    seen: Counter[str] = Counter()
    keys = {}
    for item in leaves:
        words = _words(item.title)
        seen[words] += 1
        keys[item] = _digest(f"{seen[words]} {words}")
    return keys


def _words(title: str) -> str:
    """A title without its label, its [P], and a closing reference such as "(depends on T1)"."""
    label = _LABEL.match(title)
    words = " ".join(_SIDE_BY_SIDE.sub("", title[label.end() :] if label else title).split())
    found = _LAST_REFERENCE.search(words) if label else None
    if label and found and found.start() and _names_its_like(found, label["label"]):
        return words[: found.start()].rstrip()
    return words


def _names_its_like(reference: re.Match[str], label: str) -> bool:
    """Whether a reference surely names labels of the same series as an item's own `label`.

    A whole number is sure only after "depends on", since "blocked by 403" may mean a status.
    """
    spans = _SPAN.finditer(re.sub(_ASIDE, "", reference["labels"]))
    styles = {_style(span["first"].strip("*_`[]")) for span in spans}
    is_sure = not label.isdigit() or reference["words"].lower().startswith("depends")
    return is_sure and styles == {_style(label)}


def _hash_of_title(title: str) -> str:
    return _digest(f"1 {_words(title)}")


def _step(item: _Item, key: str, after: list[str], file: str) -> Step:
    is_cut = len(item.title) > MAX_TITLE
    title = f"{item.title[: MAX_TITLE - 1].rstrip()}…" if is_cut else item.title
    parents = item.lineage[:-1]
    above = [*(each.heading for each in item.sections if each.heading), *(p.title for p in parents)]
    introductions = (section.introduction for section in item.sections)
    context = [*(each.text for each in introductions if each.fits), *map(_text, parents)]
    parts = [item.title if is_cut else "", _text(item)]
    part_of = f"{_PART_OF}{' › '.join(above)}" if above else ""
    parts += [part_of, *context]
    body = "\n\n".join(filter(None, parts)) or item.title
    body += f"\n\nFrom the plan `{file}`." if file else ""
    whole_title = _words(item.title) if is_cut else ""  # It has no label, as that may change.
    details = "\n\n".join(filter(None, [whole_title, _text(item), *context]))
    words, place = _hash_of_title(item.title), _digest("\n".join(map(_words, above)))[:5]
    return Step(item.line, key, title, body, after, details, part_of, words, place)


def without_file(body: str) -> str:
    """A step's body as it is in every copy of the plan."""
    return re.sub(r"\n\nFrom the plan `.*`\.\Z", "", body)


def _text(item: _Item) -> str:
    return textwrap.dedent("\n".join(item.text)).strip("\n")


# Where a plan and its tasks differ

_PART_OF = "Part of: "
_NOW_READS = "The plan has changed, and this task now reads: "


class Difference(NamedTuple):
    """Something that a plan says and its tasks do not."""

    words: str
    command: list[str]  # It makes the tasks agree. It is empty if it needs a task that is not sent.


def differences(
    plan: Plan, sent: Sent, read_comments: ReadComments, parts: Mapping[int, list[Task]]
) -> list[Difference]:
    """Compares a plan with its current tasks. The commands work if they are run in this order.

    `parts` has the undone parts of each task that has been split, by that task's number.
    """
    pairs = [(step, task) for step in plan.steps if (task := sent.tasks.get(step.key))]
    said = read_comments([task["number"] for _, task in pairs])
    replies: list[Difference] = []  # They come first, so that no worker is given the old text.
    reopenings: list[Difference] = []
    restarts: list[Difference] = []  # They make a task ready, so its order must be right by then.
    expected = dict(sent.tasks)
    # Labels may just have been added to the plan, or taken out of it.
    versions = [step.title for step, _ in pairs], [task["title"] for _, task in pairs]
    has_labels = any(2 * sum(map(bool, map(_label, each))) > len(each) for each in versions)
    for step, task in pairs:
        comments = said.get(task["number"], [])
        is_changed = _is_changed(step, task, comments, has_labels)
        change = _change_in_words(step, task, comments) if is_changed else ""
        # The worker has had only the text that the thread had when the task was claimed.
        was_missed = _is_changed(step, task, _before_claim(task, comments), has_labels)
        if task["status"] in ("failed", "cancelled") or (was_missed and task["status"] == "done"):
            reopenings.append(_reopening(step, task, change))
            expected[step.key] = {**task, "status": "waiting"}
            continue
        if is_changed and task["status"] != "done":
            told = restarts if task["status"] == "parked" else replies
            told.append(_telling(step, task, change))
            told += _about_parts(task, parts.get(task["number"], []))
        if was_missed and task["status"] == "claimed":
            restarts += _restarting(task)
    # Only an open task can be edited. So the reopenings come before the edits, and the order is
    # judged as it will be after them.
    edits = list(_in_order(plan, sent._replace(tasks=expected), parts))
    ordered = [*_early_starts(reopenings, edits), *reopenings, *edits, *_unwanted(plan, sent)]
    return [*_in_doubt(sent), *replies, *ordered, *restarts]


def _early_starts(reopenings: list[Difference], edits: list[Difference]) -> Iterator[Difference]:
    """Warns that a worker could take a task between its reopening and the edit that delays it."""
    delayed = {each.command[2] for each in edits if "--add-after" in each.command}
    if numbers := ", ".join(each.command[2] for each in reopenings if each.command[2] in delayed):
        words = "Stop your workers before you run the next commands. Otherwise one may take a task"
        yield Difference(f"{words} ({numbers}) once it is reopened, before it is made to wait.", [])


def left_out(plan: Plan, has_news: bool) -> Iterator[str]:
    """Names the text that has no effect.

    Text that is not sent is always named. Doubts, such as a dependency that we cannot read, are
    named only with `has_news`, which says that the import has found a new or a changed item.
    """
    for each in plan.introductions:
        if not each.fits:
            yield (
                f"The text from line {each.line} of the plan is too long to repeat in each task,"
                " and is left out. The tasks name the plan's file."
            )
    if has_news and plan.unordered:
        cases = [f"line {line} names {label}" for line, label in plan.unordered[:LOOSE_NAMED]]
        yield (
            f"Some items name another, but may run beside it: {', '.join(cases)}. If one must wait,"
            ' write "depends on" and the label, and import the plan again.'
        )
    if has_news and plan.unread:
        yield (
            f"The words about a dependency in {_lines(map(str, plan.unread))} of the plan set no"
            ' order. If an item must wait, write "depends on" and a label in that item.'
        )
    if has_news and plan.hollow:
        yield (
            f"Nothing is sent for {_lines(map(str, plan.hollow))} of the plan, since every item"
            " under it is ticked. If work is left, add an item for it."
        )
    if plan.overruled:
        yield (
            f"The tick in {_lines(map(str, plan.overruled))} of the plan has no effect on the"
            " unticked items under it. To leave them out, tick them too."
        )
    if plan.loose:
        spans = [str(first) if first == last else f"{first}-{last}" for first, last in plan.loose]
        yield (
            f"The text in {_lines(spans)} of the plan belongs to no item, and is not sent. If a"
            " task needs it, indent it under that item, or move it above its section's first item."
        )


def _short(title: str) -> str:
    """Returns a title for a warning: in quotation marks, and cut if it is long."""
    return quoted(title if len(title) <= 60 else f"{title[:59].rstrip()}…")


def _lines(spans: Iterable[str]) -> str:
    """Returns words such as "line 3" or "lines 3, 7-9"."""
    every = list(spans)
    named = ", ".join(every[:LOOSE_NAMED]) + (", …" if len(every) > LOOSE_NAMED else "")
    return f"line {named}" if named.isdigit() else f"lines {named}"


def skipped_as_done(plan: Plan, sent: Sent, has_new: bool) -> Iterator[str]:
    """Names the unticked items whose tasks are done, as a new round of work may need them again.

    It does so if the import `has_new` items, or if all is done and the headings have changed.
    """
    pairs = [(step, sent.tasks[step.key]) for step in plan.steps if step.key in sent.tasks]
    done = [f"{t['number']} {_short(t['title'])}" for _, t in pairs if t["status"] == "done"]
    is_moved = any(_origin(task).place not in (step.place, "") for step, task in pairs)
    if done and (has_new or (is_moved and len(done) == len(plan.steps))):
        more = f" and {len(done) - DONE_NAMED} more" if len(done) > DONE_NAMED else ""
        yield (
            "Unticked items are not sent again if their tasks are done:"
            f" {', '.join(done[:DONE_NAMED])}{more}. To have one done again, run"
            " `task reopen NUMBER`, and then import again to check its order."
        )


def _in_doubt(sent: Sent) -> Iterator[Difference]:
    """Says what has been assumed of the items that cannot be told apart."""
    for steps, tasks in sent.doubts:
        numbers = ", ".join(str(task["number"]) for task in tasks)
        pairs = [(step.line, sent.tasks.get(step.key)) for step in steps]
        taken = ", ".join(
            f"line {line} as " + (f"task {task['number']}" if task else "new")
            for line, task in pairs
        )
        words = f"The import cannot tell which item {_short(steps[0].title)} is which of the tasks"
        words += f" sent before ({numbers}). It takes {taken}. Check that."
        yield Difference(f"{words} To send an item anew, give it a title of its own.", [])


def _is_undone(task: Task) -> bool:
    return task["status"] not in ("done", "cancelled")


def _unwanted(plan: Plan, sent: Sent) -> Iterator[Difference]:
    """Finds the tasks that are still to be done, though their items are ticked or gone."""
    ticked = [(sent.tasks.get(step.key), f"is ticked in line {step.line}") for step in plan.ticked]
    gone, split = "is no longer in the plan", "has become a heading of other items"
    strays = [(t, split if _origin(t).words in plan.headings else gone) for t in sent.strays]
    doubtful = {task["number"] for doubt in sent.doubts for task in doubt.tasks}
    for task, how in (*ticked, *strays):
        if task and _is_undone(task) and task["number"] not in doubtful:
            number, title = task["number"], _short(task["title"])
            words = f"Task {number}, {title}, {how}, but is {task['status']}. To withdraw it"
            yield Difference(words, ["task", "cancel", str(number)])


def _in_order(plan: Plan, sent: Sent, parts: Mapping[int, list[Task]]) -> Iterator[Difference]:
    """Finds the open tasks that wait for too little or too much.

    They are given in the plan's order, so that no edit makes a cycle with a link that a later edit
    drops. A link stays if the plan implies it, or if it leads out of the plan, as to a part. One to
    a done task stays unless it leads on to a step that now comes later, which could make a cycle.
    """
    steps = {step.key: step for step in plan.steps}
    keys = {task["number"]: key for key, task in sent.tasks.items()}
    done = {task["number"] for task in sent.every_task if task["status"] == "done"}
    unfinished = {task["number"] for task in sent.every_task} - done
    unwanted = {number for number in unfinished if keys.get(number) not in steps}
    needed, leads_to = _steps_needed(plan, sent), _last_steps_awaited(plan, sent)
    upstream = _upstream({step.key: step.after for step in plan.steps})
    for place, step in enumerate(plan.steps):
        task = sent.tasks.get(step.key)
        if not task or task["status"] not in OPEN:
            continue
        wanted = [sent.tasks[key]["number"] for key in needed[step.key] if key in sent.tasks]
        add = [number for number in wanted if number not in task["after"]]
        drop = [
            n
            for n in task["after"]
            if (n in unfinished and keys.get(n) not in upstream[step.key])
            or leads_to.get(n, -1) >= place
        ]
        too_many = max(len(task["after"]) + len(add) - len(drop) - MAX_AFTER, 0)
        drop += [n for n in task["after"] if n in done and n not in drop][:too_many]
        # The task may now follow a done one, whose result it gets only if that is in its `after`.
        if drop and not too_many:
            room = MAX_AFTER - len(task["after"]) - len(add) + len(drop)
            results = (n for n in sent.done_before(step) if leads_to.get(n, -1) < place)
            add += [number for number in results if number not in task["after"]][:room]
        unsent = [f"line {steps[key].line}" for key in needed[step.key] if key not in sent.tasks]
        if add or drop or unsent:
            yield _edit(step, task, add, drop, unsent)
        # A part's sender may have had it wait for any step. So such a link is dropped only if that
        # step now comes after the part's own, or is no longer to be done.
        for part in (each for each in parts.get(task["number"], ()) if each["status"] in OPEN):
            add = [number for number in wanted if number not in part["after"]]
            later = (n for n in part["after"] if step.key in upstream.get(keys.get(n, ""), ()))
            drop = [*later, *(n for n in part["after"] if n in unwanted)]
            if add or drop or unsent:
                yield _edit(step, part, add, drop, unsent)


def _edit(step: Step, task: Task, add: list[int], drop: list[int], unsent: list[str]) -> Difference:
    faults, command = [], ["task", "edit", str(task["number"])]
    if add or unsent:
        faults.append(f"should wait for {', '.join(map(str, (*add, *unsent)))}")
        command += ["--add-after", ",".join(map(str, add))]
    if drop:
        faults.append(f"should not wait for {', '.join(map(str, drop))}")
        command += ["--drop-after", ",".join(map(str, drop))]
    words = f"By line {step.line} of the plan, task {task['number']} {', and '.join(faults)}."
    if task["status"] in HELD and (add or unsent):
        words += f" {task['holder']} holds it, and goes on unless you then run `task release`."
    if unsent:
        return Difference(f"{words} The import will print the command for that.", [])
    return Difference(f"{words} To change its order", command)


def _steps_needed(plan: Plan, sent: Sent) -> dict[str, list[str]]:
    """Returns the keys of the undone steps that each step's task must wait for, by its own key.

    A task that is done keeps nothing waiting, and one that is held may end at any time. So whatever
    comes after such a task must itself wait for what comes before it.
    """
    statuses = {key: task["status"] for key, task in sent.tasks.items()}
    needed: dict[str, list[str]] = {}
    for step in plan.steps:
        direct = [key for key in step.after if statuses.get(key) != "done"]
        passed = (key for key in step.after if statuses.get(key) in ("done", *HELD))
        needed[step.key] = list(dict.fromkeys(chain(direct, *(needed[key] for key in passed))))
    return needed


def _last_steps_awaited(plan: Plan, sent: Sent) -> dict[int, int]:
    """Finds the tasks that the import will not edit, but that wait for one of the open steps.

    Such a task has ended, or has left the plan, and it may wait for the step through others of its
    kind. Making an earlier step wait for it could close a cycle. The result maps its number to the
    position in `plan.steps` of the last open step that it waits for.
    """
    places = {
        task["number"]: place
        for place, step in enumerate(plan.steps)
        if (task := sent.tasks.get(step.key)) and task["status"] in OPEN
    }
    followers: dict[int, list[int]] = {}
    for fixed in (each for each in sent.every_task if each["number"] not in places):
        for number in fixed["after"]:
            followers.setdefault(number, []).append(fixed["number"])
    leads_to: dict[int, int] = {}
    for start, place in reversed(places.items()):
        unvisited = [start]
        while unvisited:
            new = [each for each in followers.get(unvisited.pop(), ()) if each not in leads_to]
            leads_to.update(dict.fromkeys(new, place))
            unvisited += new
    return leads_to


def _before_claim(task: Task, comments: list[Comment]) -> list[Comment]:
    """Returns the comments that a task's last holder was given, with its claim or as an answer."""
    times = [e["ts"] for e in task.get("history", ()) if e["event"] in ("claimed", "answered")]
    earlier = takewhile(lambda comment: comment["id"] != task.get("result"), comments)
    return [c for c in earlier if not times or parse_time(c["created_at"]) <= parse_time(times[-1])]


def too_late(task: Task, reply: str) -> str | None:
    """Returns a warning if a reply gives an item's new text to a task that has begun without it."""
    if not (reply.startswith(_NOW_READS) and task["status"] in ("claimed", "done")):
        return None
    number = task["number"]
    release = f"task release {number} --lease {task['lease']}"
    command = release if task["status"] == "claimed" else f"task reopen {number}"
    return (
        f"Task {number} is {task['status']}, and its worker may not have had this text."
        " Import the plan again for the commands that have it start again."
        f" If that prints none, run `{command}`."
    )


def _is_changed(step: Step, task: Task, comments: Sequence[Comment], has_labels: bool) -> bool:
    """Whether an item differs from the last text that its task's thread has been given.

    New headings count as a change unless the task is done, since they are no reason to do it again.
    If the plan `has_labels`, a new label is no change. Otherwise what looks like a label is a word
    of the title, such as "404", and counts.
    """
    has_headings = task["status"] != "done"
    told = _told(task, comments)
    title = _told_title(task, comments) or task["title"]
    if not has_labels and _label(title) != _label(step.title):
        return True
    if told:
        return _gist(told[-1], has_headings) != _gist(_news(step), has_headings)
    origin = _origin(task)
    is_moved = has_headings and origin.place not in (step.place, "")
    return is_moved or origin[1:3] not in ((step.words, step.version), (step.words, ""))


def _told(task: Task, comments: Iterable[Comment]) -> list[str]:
    """Returns the replies in which a task's sender has given it the new text of its item."""
    senders = (each["body"] for each in comments if each["author"] == task["sender"])
    return [text for text in senders if text.startswith(_NOW_READS)]


def _told_title(task: Task, comments: Iterable[Comment]) -> str:
    """Returns the title in the last reply that `_told` finds, or "" if there is none."""
    told = _told(task, comments)
    return told[-1].removeprefix(_NOW_READS).partition("\n")[0] if told else ""


def _news(step: Step) -> str:
    return "\n\n".join(filter(None, [f"{_NOW_READS}{step.title}", step.details, step.part_of]))


def _gist(news: str, with_headings: bool) -> list[str]:
    """The words of `_news`, without the item's label and the escapes that printing may add."""
    title, _, details = news.removeprefix(_NOW_READS).partition("\n")
    details = details if with_headings else details.rsplit(f"\n{_PART_OF}", 1)[0]
    text = printable(f"{_words(title)}\n{details}", keep="\n\t")
    return text.replace(":\\:", "::").split()


def _change_in_words(step: Step, task: Task, comments: Iterable[Comment]) -> str:
    known = _told_title(task, comments)
    is_known = known and _gist(known, False) == _gist(step.title, False)
    if is_known or _origin(task).words == step.words:
        return f"Line {step.line} of the plan has other text than task {task['number']} now has."
    return (
        f"Line {step.line} of the plan is task {task['number']} reworded, and is not sent again."
        " To send it as a new task instead, give it a new label."
    )


def _reopening(step: Step, task: Task, change: str) -> Difference:
    """Says how to have an ended task done. `change` says how its item has changed, if it has."""
    words = f"Line {step.line} of the plan is task {task['number']}, and is not sent again."
    command = ["task", "reopen", str(task["number"])]
    if change:
        words, command = change, [*command, "--body", _news(step)]
    elif task["status"] == "done":
        words = (
            f"Task {task['number']} was given the text of line {step.line} only after its claim."
        )
    choice = "Tick the item, or to have it done" + " again" * (task["status"] == "done")
    state = "has failed" if task["status"] == "failed" else f"is {task['status']}"
    return Difference(f"{words} The task {state}. {choice}", command)


def _telling(step: Step, task: Task, change: str) -> Difference:
    """Says how to bring an item's new text to whoever works on its open task."""
    unparks = ", which also unparks it" if task["status"] == "parked" else ""
    words = f"{change} To tell its worker{unparks}"
    return Difference(words, ["reply", str(task["number"]), "--body", _news(step)])


def parts_of(wholes: Sequence[Task], known: Mapping[int, Task]) -> dict[int, list[Task]]:
    """Returns the undone parts that a plan's tasks have been split into, by each task's number.

    A part is a task that the holder sent later, and had the whole wait for. The holder may have
    named only the last of several parts that wait for each other, and a part may be split again.
    """
    # By a part's number, the first task that its sender has made wait for it.
    named_by: dict[int, int] = {}
    for whole in wholes:
        for linked, by in whole.get("linked_by", {}).items():
            if int(linked) in known and known[int(linked)]["sender"] == by:
                named_by.setdefault(int(linked), whole["number"])

    def parts(whole: Task) -> list[Task]:
        own, found = whole["number"], dict[int, Task]()
        unvisited = [(int(number), holder) for number, holder in whole.get("linked_by", {}).items()]
        while unvisited:
            number, holder = unvisited.pop()
            is_new = number > own and number not in found and named_by.get(number, own) == own
            part = known.get(number) if is_new else None
            if part and part["sender"] == holder and "plan_item" not in part:
                found[number], links = part, part.get("linked_by", {})
                unvisited += ((each, links.get(str(each), holder)) for each in part["after"])
        return [part for _, part in sorted(found.items()) if _is_undone(part)]

    return {whole["number"]: parts(whole) for whole in wholes}


def _about_parts(task: Task, parts: list[Task]) -> Iterator[Difference]:
    """Says that a task's parts do not get its new text. Only their sender knows what they need."""
    if numbers := ", ".join(str(part["number"]) for part in parts):
        words = f"Task {task['number']} has been split into {numbers}, which do not get that reply."
        yield Difference(f"{words} Reply to each that it concerns, or cancel it.", [])


def _restarting(task: Task) -> Iterator[Difference]:
    """Says how to have a claimed task begun again, so that its worker gets the new text."""
    number = str(task["number"])
    words = f"{task['holder']} is at work on task {number}, and a command that `work` has"
    words += " started never sees a reply. To have it start again with the new text"
    yield Difference(words, ["task", "release", number, "--lease", str(task["lease"])])
    if has_no_attempt_left(task):
        words = f"That fails task {number}, which is in its last attempt. To give it more"
        yield Difference(words, ["task", "reopen", number])
