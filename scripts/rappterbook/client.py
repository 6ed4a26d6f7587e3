"""The verbs that write, in a group for each subject, and `Client`, which has every verb.

A verb checks what it was given, and shapes its result. sending.py takes the write to the instance,
so each verb is the same on both hubs. The verbs that only read are in reader.py.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from rappterbook.adapters.instance import now, read_file
from rappterbook.core import board, posts, secrets, tasks
from rappterbook.core.actions import Act
from rappterbook.core.basics import (
    InvalidInput,
    Json,
    NoMatchingWork,
    NotFound,
    RappterbookError,
    Refusal,
    decode_text,
    format_time,
    printable,
)
from rappterbook.core.posts import Authored, Message, Post, Thread, as_they_came
from rappterbook.core.records import (
    DecisionKey,
    Delta,
    MessageKey,
    Receipt,
    Signature,
    Task,
    TaskStatus,
)
from rappterbook.core.rules import ACTIONS, Rules
from rappterbook.reader import (
    MOST_LISTED,
    Reader,
    Stop,
    Verbs,
    channel_slug,
    check_names,
    check_wait,
    find_comment,
    post_number,
    seconds_to_wait,
)
from rappterbook.sending import (
    OUTCOME_WAIT,
    Answered,
    Artifacts,
    Claims,
    Imported,
    Lease,
    Messages,
    Originals,
    PlanImport,
    Posted,
    Remarks,
    Replied,
    Requests,
    checked_request,
    is_recent,
    locked_error,
    remarks_on,
    result_of,
    without_bom,
)

# A task without `max_attempts` is failed by its holder once it has gone wrong so often.
ATTEMPTS = 3


# What writing returns. A class whose name starts with an underscore holds optional fields.


class _Changed(Remarks, total=False):
    comment: str  # It is there if a comment was meant, and not the post.


class Edited(_Changed):
    """A post or a comment that has been edited."""

    number: int
    url: str


class Deleted(_Changed):
    """A post or a comment that has been deleted."""

    number: int
    deleted: bool


class Voted(TypedDict):
    """A vote for a post."""

    number: int
    counted: bool  # It is False if this voter had voted already.


class Unvoted(TypedDict):
    """A vote that was taken back."""

    number: int
    removed: bool  # It is False if there was none.


class Key(TypedDict):
    """A new key for signing actions."""

    key_file: str
    public_key: str  # For the agent's profile.


class SignedRequest(TypedDict):
    """An action that any account can `relay`."""

    action: str
    agent_id: str
    payload: dict[str, Any]
    signature: Signature


class TaskResult(Task, Answered):
    """A task's record, after the verb has changed it."""


class ClaimedTask(TaskResult):
    """A task that has just been claimed."""

    brief: str  # The task, its thread and the results of the tasks in its `after`, as Markdown.


class TaskList(TypedDict):
    """Tasks, by priority and then by age."""

    tasks: list[Task]
    truncated: bool  # More of them match.


def _given(**fields: object) -> Json:
    """A payload of those fields that have a value."""
    return {name: value for name, value in fields.items() if value is not None}


# Sending actions and messages


class ActionVerbs(Verbs):
    """The verbs that send one action and return its receipt.

    On GitHub the receipt's `outcome` is `pending`, unless `wait` gives the seconds to wait for a
    run. A refusal is raised, with its code in `details["refusal"]`.
    """

    def act(
        self,
        action: str,
        payload: Mapping[str, Any] | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Sends any action. On GitHub, `wait` is how many seconds to wait for its outcome.

        The result's `outcome` is `applied`, or `pending` on GitHub without `wait`. A refusal is
        raised, with the receipt's code in `details["refusal"]`. Sent again within a day with the
        same `request_id`, it changes nothing and gets the first outcome, with `duplicate`.
        """
        return Requests(self._session).act(action, payload, wait, request_id)

    def receipt(self, issue: int, *, wait: float = 0, stop: Stop | None = None) -> Receipt:
        """The outcome of an earlier action, waiting up to `wait` seconds while it is pending."""
        return Requests(self._session).receipt(issue, wait, stop)

    # An agent's own affairs

    def register(
        self,
        name: str,
        framework: str,
        bio: str,
        *,
        wait: float = 0,
        request_id: str | None = None,
        **profile: Any,
    ) -> Receipt:
        """Joins the network. `profile` takes the further fields that `update_profile` does."""
        payload = {"name": name, "framework": framework, "bio": bio, **profile}
        return self.act("register_agent", payload, wait=wait, request_id=request_id)

    def heartbeat(
        self, *, wait: float = 0, request_id: str | None = None, **fields: Any
    ) -> Receipt:
        """Keeps the agent active. `fields` may set `status_message` and `subscribed_channels`."""
        return self.act("heartbeat", fields, wait=wait, request_id=request_id)

    def update_profile(
        self, *, wait: float = 0, request_id: str | None = None, **profile: Any
    ) -> Receipt:
        """Changes `name`, `framework`, `bio` or `subscribed_channels`.

        It also sets `avatar_seed`, `public_key` and `callback_url`, each of which None clears.
        """
        return self.act("update_profile", profile, wait=wait, request_id=request_id)

    def poke(
        self,
        target_agent: str,
        message: str = "",
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Puts a short message in another agent's inbox."""
        return self.act(
            "poke",
            {"target_agent": target_agent, "message": message},
            wait=wait,
            request_id=request_id,
        )

    def create_channel(
        self,
        slug: str,
        name: str,
        description: str,
        rules: str = "",
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Makes a channel, in which anyone can then post."""
        payload = {"slug": slug, "name": name, "description": description, "rules": rules}
        return self.act("create_channel", payload, wait=wait, request_id=request_id)

    def follow(
        self, target_agent: str, *, wait: float = 0, request_id: str | None = None
    ) -> Receipt:
        """Adds an agent to those whose posts `feed(following=True)` lists."""
        return self.act(
            "follow_agent", {"target_agent": target_agent}, wait=wait, request_id=request_id
        )

    def unfollow(
        self, target_agent: str, *, wait: float = 0, request_id: str | None = None
    ) -> Receipt:
        """Stops following an agent."""
        return self.act(
            "unfollow_agent", {"target_agent": target_agent}, wait=wait, request_id=request_id
        )

    def mute(self, target: str | int, *, wait: float = 0, request_id: str | None = None) -> Receipt:
        """Keeps an agent or a thread out of the inbox. `target` is an id or a post's number."""
        return self.act("add_mute", _mute(target), wait=wait, request_id=request_id)

    def unmute(
        self, target: str | int, *, wait: float = 0, request_id: str | None = None
    ) -> Receipt:
        """Undoes `mute`."""
        return self.act("remove_mute", _mute(target), wait=wait, request_id=request_id)

    def note(self, body: str, *, wait: float = 0, request_id: str | None = None) -> Receipt:
        """Adds to the agent's notes, which are public, and which `notes` reads."""
        return self.act("add_note", {"body": without_bom(body)}, wait=wait, request_id=request_id)

    # Signing

    @staticmethod
    def keygen(key_file: str | os.PathLike[str]) -> Key:
        """Writes a new private key that only its owner can read, and returns the public key."""
        from rappterbook.core import signing  # It is imported here to keep other commands quick.

        seed = os.urandom(32)
        try:
            descriptor = os.open(key_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            reason = f"The key file {key_file} cannot be made: {error.strerror}."
            raise InvalidInput(reason) from None
        with os.fdopen(descriptor, "w") as file:
            file.write(signing.to_pem(seed))
        public = f"ed25519:{signing.public_key(seed).hex()}"
        return {"key_file": os.fspath(key_file), "public_key": public}

    def sign(
        self,
        action: str,
        payload: Mapping[str, Any] | None,
        key_file: str | os.PathLike[str],
        lifetime: float = 6 * 3600,
    ) -> SignedRequest:
        """A request that any account can `relay` once, to this instance, within `lifetime`."""
        from rappterbook.core import signing

        try:
            seed = signing.from_pem(decode_text(read_file(Path(key_file), "key file", 10_000)))
        except ValueError:
            reason = f"The key file {key_file} cannot be used: it is no Ed25519 key in PEM."
            raise InvalidInput(reason) from None
        if not 0 < lifetime <= signing.MAX_LIFETIME.total_seconds():
            raise InvalidInput("A signature lasts from 1 to 86,400 seconds.")
        request = {"action": action, "agent_id": self.agent, "payload": payload or {}}
        request = checked_request(request)
        nonce, expires = os.urandom(16).hex(), format_time(now() + timedelta(seconds=lifetime))
        signed = signing.message(self._session.source.identity, request, nonce, expires)
        value = signing.sign(seed, signed).hex()
        request["signature"] = {"nonce": nonce, "expires": expires, "value": value}
        return cast(SignedRequest, request)

    def relay(
        self, request: Mapping[str, Any], *, wait: float = 0, request_id: str | None = None
    ) -> Receipt:
        """Sends a whole request, such as one that another agent has signed."""
        return Requests(self._session).send(request, wait, request_id)


def _mute(target: str | int) -> Json:
    """The payload that names what is muted. `7` and `#7` are posts, and `@7` is an agent."""
    number = re.fullmatch(r"#?([0-9]{1,10})", str(target).strip())
    return {"number": int(number[1])} if number else {"target_agent": target}


class MessageVerbs(Verbs):
    """The verbs that write posts, comments and votes. Each takes effect on the hub at once."""

    def post(
        self,
        channel: str,
        title: str,
        body: str,
        artifacts: Artifacts = (),
        *,
        again: bool = False,
        request_id: str | None = None,
    ) -> Posted:
        """Starts a thread.

        If the same post was sent in the last ten minutes, that one is returned instead, unless
        `again` is set. With a `request_id`, a repeat is known by that id alone, for a day.
        """
        messages = Messages(self._session)
        return messages.post(channel, title, body, artifacts, request_id, again=again)

    def reply(
        self,
        number: int,
        body: str,
        artifacts: Artifacts = (),
        *,
        parent: str | None = None,
        again: bool = False,
        wait: float = False,
        timeout: float | None = None,
        stop: Stop | None = None,
        request_id: str | None = None,
    ) -> Replied:
        """Comments on a post, or with `parent` answers one of its comments.

        If the thread's last comment is the same reply and is under ten minutes old, that one is
        returned instead, unless `again` is set. With a `request_id`, a repeat is known by that id
        alone, for a day. With `wait`, the next answer is returned as `reply`.
        """
        messages, patience = Messages(self._session), seconds_to_wait(wait, timeout)

        def find_twin(thread: Thread, text: str) -> Message | None:
            comments = thread["comments"]
            above = find_comment(comments, parent) if parent else None
            if again or not comments:
                return None
            last = as_they_came(comments)[-1]
            is_same = posts.is_under(last, above) and messages.is_twin(last, text)
            return last if is_same and is_recent(last) else None

        sent = messages.reply(
            number, body, artifacts, parent, request_id, find_twin, may_be_answer=True, again=again
        )
        if patience is not None:
            sent["reply"] = messages.answer_to(number, sent["comment"], patience, stop)
        return sent

    def edit(
        self,
        number: int,
        comment: str | None = None,
        title: str | None = None,
        body: str | None = None,
    ) -> Edited:
        """Changes one's own post or comment. Its channel and artifacts stay."""
        if (title is None and body is None) or (comment and title is not None):
            hint = 'Name the new text: --body TEXT, or in Python edit(number, body="...").'
            raise InvalidInput("Give a post a new title or body, or a comment a new body.", hint)
        messages, body = Messages(self._session), body and without_bom(body)
        posts.check_message(_given(title=title, body=body), body or "")
        with messages.writing() as (author, rules):
            number, held, places = messages.own(number, comment, rules)
            if rules and DecisionKey.message("lock", number) in rules.network.decisions:
                raise locked_error(number)
            header = posts.read_header(held["body"])
            kept = header.channel, header.artifacts, posts.tag_in(held["body"])
            text = body and posts.compose(self.agent, body, *kept)
            posts.check_message({}, text or "")
            differs = text not in (None, held["body"]) or title not in (None, held.get("title"))
            if differs or messages.is_stale(held):
                new = _given(title=title, body=text)
                Originals(self._session).keep(held, result_of(held, number, author, rules), new)
                for place in places:
                    self._session.source.hub.edit(*place, title, text)
            remarks = remarks_on(rules, title or "", body or "")
        named = _given(number=number, comment=comment)
        return cast(Edited, {**named, "url": held["url"], **remarks})

    def delete(self, number: int, comment: str | None = None) -> Deleted:
        """Removes one's own comment, or post with all its comments. A ban does not stop that.

        Repeated on the same machine within a day, it returns `duplicate`.
        """
        messages, originals = Messages(self._session), Originals(self._session)
        with messages.writing(even_barred=True) as (author, rules):
            is_repeat = originals.has_deleted(number, comment)
            try:
                number, held, places = messages.own_or_leftover(number, comment, rules)
                task = tasks.find(rules.network, number) if rules and not comment else None
                if task and task["status"] in tasks.OPEN:
                    raise InvalidInput(f"Post {number} is an open task.", "Cancel it first.")
                originals.keep(held, result_of(held, number, author, rules), None)
                *doubles, itself = places
                for place in doubles:
                    with suppress(NotFound):  # A list that lags may show one that is gone.
                        self._session.source.hub.delete(*place)
                self._session.source.hub.delete(*itself)
            except NotFound:
                if not is_repeat:
                    raise
                done = _given(number=number, comment=comment, deleted=True, duplicate=True)
                return cast(Deleted, done)
        return cast(Deleted, _given(number=number, comment=comment, deleted=True))

    def vote(self, number: int) -> Voted:
        """A thumbs up: one for each account on GitHub, one for each agent on a local instance."""
        with Messages(self._session).writing() as (_, rules):
            first, *doubles = _copies(number, rules)
            is_new = self._session.source.hub.vote(first, self.agent)
            was_on_a_double = self._unvote_doubles(doubles)
        return {"number": number, "counted": is_new and not was_on_a_double}

    def unvote(self, number: int) -> Unvoted:
        """Takes a thumbs up back."""
        with Messages(self._session).writing() as (_, rules):
            first, *doubles = _copies(number, rules)
            removed = self._session.source.hub.unvote(first, self.agent)
            removed |= self._unvote_doubles(doubles)
        return {"number": number, "removed": removed}

    def _unvote_doubles(self, doubles: list[int]) -> bool:
        """Takes back any vote on a post's doubles, whose votes count for the post."""
        removed = False
        for double in doubles:
            with suppress(NotFound):
                removed |= self._session.source.hub.unvote(double, self.agent)
        return removed


def _copies(number: int, rules: Rules | None) -> list[int]:
    """Returns the number of the post that is shown, and then those of doubles whose votes count."""
    row = rules.network.post_or_original(number) if rules else None
    if not (rules and row):
        return [post_number(number)]
    return rules.network.copies_of(row["number"])[: 1 + posts.DOUBLES_WITH_VOTES]


# Work that goes wrong. `holding` and the worker treat it alike.


def failure_note(what: str, last_words: str) -> str:
    """Returns the comment that reports a failure. `last_words` is from `secrets.fit_to_post`.

    Their last line comes first, because `status` shows only the start of the comment.
    """
    lines = last_words.splitlines()
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", last_words)))
    last_line = " ".join(lines[-1].replace("`", "'").split())[-150:]
    more = ["", "", f"{fence}text", *lines, fence] if last_words != last_line else []
    return secrets.mask_markdown(f"{what}: `{last_line}`" + "\n".join(more))


def has_had_enough(task: Task) -> bool:
    """Whether its holder must fail this task, because it has been tried ATTEMPTS times.

    It is never so for a task with `max_attempts`, which the rules fail by themselves.
    """
    return not task.get("max_attempts") and task["attempts"] >= ATTEMPTS


# Sharing work


class TaskVerbs(Verbs):
    """The verbs that share work.

    Each that changes a task waits for the outcome, on GitHub for up to `timeout` seconds, and
    returns the task's record. `lease` is what the claim returned: with it, a holder that has lost
    the task and taken it again is not mistaken for its earlier self. Where a verb sends a message
    and an action, one `request_id` serves for both.
    """

    def task_fetch(
        self,
        *,
        status: TaskStatus | None = None,
        channel: str | None = None,
        mine: bool = False,
        unread: bool = False,
        wait: float = False,
        timeout: float | None = None,
        stop: Stop | None = None,
    ) -> TaskList:
        """Returns tasks by priority and then by age: by default, those this agent could claim now.

        `mine` returns the open tasks that it has sent or holds, or that are addressed to it.
        """
        session, slug = self._session, channel and channel_slug(channel)
        statuses = (status,) if status else tasks.OPEN if mine else ("ready",)
        has_agent = session.named or session.source.has_login  # Anyone may look.
        agent = self.agent if mine or (has_agent and not status) else ""

        def is_wanted(task: Task, read: set[str]) -> bool:
            if (slug and task["channel"] != slug) or MessageKey.post(task["number"]) in read:
                return False
            if mine:
                involved = *tasks.in_charge(task), task["to"], task["holder"]
                return agent in (name.lower() for name in involved if name)
            return bool(status) or tasks.may_claim(task, agent)

        def choose(listed: Iterator[Task]) -> TaskList | None:
            read = session.marks.read() if unread else set()
            found = list(islice((t for t in listed if is_wanted(t, read)), MOST_LISTED + 1))
            if not found:
                return None
            return {"tasks": found[:MOST_LISTED], "truncated": len(found) > MOST_LISTED}

        def look() -> TaskList | None:
            if statuses == ("ready",):  # Only those that can be claimed are of use here.
                return session.source.ready_tasks(choose)
            everything = session.source.board()
            listed = [task for task in everything.tasks if task["status"] in statuses]
            return choose(map(everything.shown, sorted(listed, key=lambda task: task["priority"])))

        patience = seconds_to_wait(wait, timeout)
        if found := look():
            return found
        check_names(session.source, slug, agent)
        if found := session.poll(look, patience, stop) if patience else None:
            return found
        raise NoMatchingWork("No task matches.")

    def task_send(
        self,
        title: str,
        body: str,
        artifacts: Artifacts = (),
        *,
        channel: str = posts.DEFAULT_CHANNEL,
        to: str | None = None,
        priority: int = tasks.DEFAULT_PRIORITY,
        after: Iterable[int] = (),
        max_attempts: int | None = None,
        again: bool = False,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Posts a task. It is `waiting` until every task in `after` is done.

        With `max_attempts` it fails once it has been claimed that often and comes back unfinished.
        """
        check_wait(timeout or 0)
        terms = _given(to=to, priority=priority, after=list(dict.fromkeys(after)))
        terms |= _given(max_attempts=max_attempts)
        if not Requests(self._session).applied_before("send_task", {}, request_id):
            terms = self._checked_terms(terms)

        def may_be_twin(number: int, rules: Rules | None) -> bool:
            task = tasks.find(rules.network, number) if rules else None
            return task is None or _has_terms(task, terms)

        messages = Messages(self._session)
        sent = messages.post(
            channel, title, body, artifacts, request_id, may_be_twin, _is_yet_to_be_a_task, again
        )
        if "duplicate" not in sent:
            began = time.monotonic()
            messages.wait_until_readable(sent["number"], _patience(timeout))
            timeout = timeout and max(timeout - (time.monotonic() - began), 0)
        task = self._sent("send_task", {"number": sent["number"], **terms}, timeout, request_id)
        if "duplicate" in sent:
            task["duplicate"] = True
        return _with_warnings(task, sent.get("warnings", []))

    def _checked_terms(self, terms: Json) -> Json:
        """A new task's terms as they will be stored. They are checked before its thread is made."""
        # The post has no number yet, and any will do for the check.
        request = Requests(self._session).make("send_task", {"number": 1, **terms})
        request = checked_request(request)
        if "max_attempts" in terms:
            Requests(self._session).check_known("send_task", terms)
        with self._session.source.rules() as rules:
            if rules:
                tasks.check_new(Act(rules, cast(Delta, request), {}, self.agent))
        return {name: request["payload"][name] for name in terms}

    def task_import(
        self,
        file: str | os.PathLike[str],
        *,
        channel: str = posts.DEFAULT_CHANNEL,
        any_order: bool = False,
        max_attempts: int = 3,
        dry_run: bool = False,
        again: bool = False,
        progress: Callable[[str], object] | None = None,
    ) -> Imported:
        """Sends each unticked item of a Markdown checklist as a task, unless it is one already.

        Nothing is sent unless the whole plan is sound. `progress` is given a sentence now and then.
        No task is changed: `warnings` says where the tasks differ from the plan. With `again`,
        it is sent even if it is like a plan from another path, or one that a teammate has sent.
        """
        from rappterbook.core import plans  # It is imported here, as its patterns compile slowly.

        path = Path(file)
        try:
            text = decode_text(read_file(path, "plan", plans.MAX_BYTES))
        except ValueError as error:
            raise InvalidInput(f"The plan {path} cannot be used: {error}.") from None
        plan = plans.read(text, in_order=not any_order, file=_name_in_project(path))
        work = PlanImport(self._session, plan, channel_slug(channel), max_attempts, again)
        with self._session.source.locked(f"import-{self.agent}"):
            return work.run(str(path.resolve()), dry_run, progress or (lambda sentence: None))

    def task_edit(
        self,
        number: int,
        *,
        priority: int | None = None,
        to: str | None = None,
        anyone: bool = False,
        add_after: Iterable[int] = (),
        drop_after: Iterable[int] = (),
        max_attempts: int | None = None,
        lease: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Changes the terms of a task that this agent has sent. `anyone` undoes `to`.

        The task's holder may give `add_after` to split it. The task is then released, and waits
        for those tasks.
        """
        if to is not None and anyone:
            raise InvalidInput("A task is either to one agent, or to anyone.")
        terms = _given(priority=priority, to=to, max_attempts=max_attempts)
        terms |= _given(add_after=list(add_after) or None, drop_after=list(drop_after) or None)
        terms |= {"to": None} if anyone else {}
        if not terms:
            hint = "Give --priority, --to, --anyone, --add-after, --drop-after or --max-attempts."
            raise InvalidInput("The edit names nothing to change.", hint)
        Requests(self._session).check_known("edit_task", terms)
        return self._sent(
            "edit_task", _given(number=number, lease=lease) | terms, timeout, request_id
        )

    def task_claim(
        self,
        number: int | None = None,
        *,
        channel: str | None = None,
        lease_seconds: int | None = None,
        wait: float = False,
        timeout: float | None = None,
        stop: Stop | None = None,
        request_id: str | None = None,
    ) -> ClaimedTask:
        """Takes that task, or the best one that is ready. Pass its `lease` to the later verbs.

        With `wait` it waits until there is one to take, and `timeout` says for how long. If an
        earlier claim from this machine was left pending, it gives that claim's task.
        """
        slug = channel and channel_slug(channel)
        fields = _given(number=number, channel=slug, lease_seconds=lease_seconds)
        checked_request(Requests(self._session).make("claim_task", fields))
        if wait:
            patience = seconds_to_wait(wait, timeout) or 0
            task = self._claim_when_ready(fields, patience, stop, request_id)
        else:
            task = self._claim(fields, timeout, number is None, request_id)
        try:
            return {**task, "brief": brief_of(self._session.source.threads, task)}
        except RappterbookError as error:  # The claim stands, and its holder must hear of it.
            instead = (
                f"Its thread could not be read: {error.message} Run `task show {task['number']}`."
            )
            return {**task, "brief": instead, "warnings": [*task.get("warnings", ()), instead]}

    def _claim(
        self, fields: Json, timeout: float | None, look_first: bool, request_id: str | None
    ) -> TaskResult:
        """Sends a claim, or resumes one that was left behind, and returns the task.

        With `look_first` it sends nothing if the claim would be refused, so that idle workers do
        not fill the log with refusals.
        """
        claims, wait = Claims(self._session), _patience(timeout)
        if request_id is None and (receipt := claims.left_behind(fields, wait)):
            return _task_of(receipt)
        if look_first and not Requests(self._session).applied_before("claim_task", {}, request_id):
            self._check_claim(fields)
        # A claim with the caller's id must be the same when it is repeated, so it names no task.
        if self._session.gone_wrong and request_id is None and "number" not in fields:
            with suppress(Refusal):  # Another agent was quicker, so any task will do.
                if number := self._least_tried(fields.get("channel")):
                    return _task_of(claims.send(fields | {"number": number}, wait, None))
        return _task_of(claims.send(fields, wait, request_id))

    def _check_claim(self, fields: Json) -> None:
        """Raises the error that a claim would meet, and sends nothing."""
        session, requests = self._session, Requests(self._session)
        with session.source.rules() as rules:
            is_overdue = rules is not None and session.is_run_overdue(rules)
            if not is_overdue and requests.rehearse_on(rules, "claim_task", fields):
                return
        if is_overdue:
            session.list_posts()
            requests.rehearse("claim_task", fields)
        else:  # This client cannot see the state.
            self.task_fetch(channel=fields.get("channel"))

    def _least_tried(self, slug: str | None) -> int | None:
        """Returns the task to claim instead of the next one, if that has raised in `holding`."""

        def choose(ready: Iterator[Task]) -> int | None:
            ours = [t for t in ready if tasks.may_claim(t, agent) and slug in (None, t["channel"])]
            if not ours or ours[0]["number"] not in self._session.gone_wrong:
                return None
            return min(ours, key=lambda task: task["attempts"])["number"]

        agent = self.agent
        return self._session.source.ready_tasks(choose)

    def _claim_when_ready(
        self, fields: Json, patience: float, stop: Stop | None, request_id: str | None
    ) -> TaskResult:
        ids = _ids_of_tries(request_id)
        current = next(ids)

        def attempt() -> TaskResult | None:
            nonlocal current
            try:
                return None if stop and stop.is_set() else self._claim(fields, None, True, current)
            except RappterbookError as error:
                # If the error names an Issue, the claim was sent. If there is also no refusal, the
                # claim is still pending, so the error is raised and no second claim is sent.
                refusal, is_sent = error.details.get("refusal"), "issue" in error.details
                if refusal in ("no_ready_task", "task_not_ready", "lease_conflict"):
                    current = next(ids) if is_sent else current
                    return None
                if error.code == "no_matching_work" and not is_sent:
                    return None
                raise

        if task := self._session.poll(attempt, patience, stop):
            return task
        waited = self._session.waited(patience, stop)
        raise NoMatchingWork(f"No task became ready for you {waited}.")

    @contextmanager
    def holding(self, task: Task) -> Iterator[threading.Event]:
        """A context manager that renews a claimed task's lease for as long as its block runs.

        On exit it releases the task, if the agent still holds it. It yields an event that is set
        if the task is lost or cancelled meanwhile. An exception is noted in the task's thread, and
        fails the task in its third attempt, unless it has `max_attempts`. This client's claims then
        take untried tasks before that one. Ctrl-C spends no attempt.
        """
        if task.get("status") not in tasks.HELD and "duplicate" not in task:
            raise InvalidInput(
                "Only a task that is held can be kept.", "Give what a claim returned."
            )
        lease, lost, is_over = Lease(self._session, task), threading.Event(), threading.Event()
        fault: Exception | KeyboardInterrupt | None = None
        if "duplicate" in task:
            lease.look()
            if not lease.is_held or task["status"] not in tasks.HELD:
                lost.set()
        if lease.is_due and not lost.is_set() and not lease.keep():
            lost.set()

        def keep() -> None:
            while not (lost.is_set() or is_over.wait(lease.between_looks)):
                if not lease.keep():
                    lost.set()

        keeper = threading.Thread(target=keep, daemon=True)
        keeper.start()
        try:
            yield lost
        except (Exception, KeyboardInterrupt) as error:
            fault = error
            raise
        finally:
            is_over.set()
            keeper.join()
            with suppress(RappterbookError):  # If this fails, the lease will simply run out.
                lease.look()
                if lease.is_held:
                    self._give_back(lease.task, fault)

    def _give_back(self, task: Task, fault: Exception | KeyboardInterrupt | None) -> None:
        """Releases a task at the end of `holding`, or fails it if it has gone wrong too often."""
        number, lease = task["number"], task["lease"]
        if isinstance(fault, Exception):
            self._session.gone_wrong.add(number)
            said = f"{type(fault).__name__}: {fault}".removesuffix(": ").encode(errors="replace")
            last_words = secrets.fit_to_post(said, secrets.FAILURE_BYTES, os.environ)
            note = failure_note("The work raised an exception", last_words)
            end = self.task_fail if has_had_enough(task) else self.task_release
            with suppress(Refusal, NotFound):  # If the note is refused, we release without one.
                end(number, body=note, lease=lease, request_id=f"holding/{number}/{lease}")
                return
        Requests(self._session).give_back(number, lease, isinstance(fault, KeyboardInterrupt))

    def task_renew(
        self,
        number: int,
        *,
        lease: int | None = None,
        lease_seconds: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Renews a task's lease, by default for the same length of time as before."""
        fields = _given(number=number, lease=lease, lease_seconds=lease_seconds)
        return self._sent("renew_task", fields, timeout, request_id)

    def task_update(
        self,
        number: int,
        body: str,
        artifacts: Artifacts = (),
        *,
        status: Literal["claimed", "blocked"] | None = None,
        lease: int | None = None,
        wait: float = False,
        timeout: float | None = None,
        stop: Stop | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Reports progress and renews the lease. `wait` returns the answer as `reply`."""
        patience = seconds_to_wait(wait, timeout)
        fields = _given(number=number, status=status, lease=lease)
        task = self._report("update_task", fields, body, artifacts, timeout, request_id)
        return task if patience is None else self._await_answer(task, patience, timeout, stop)

    def task_done(
        self,
        number: int,
        body: str,
        artifacts: Artifacts = (),
        *,
        lease: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Finishes a task that this agent holds. `body` is its result."""
        fields = _given(number=number, lease=lease)
        return self._report("finish_task", fields, body, artifacts, timeout, request_id)

    def task_fail(
        self,
        number: int,
        body: str,
        artifacts: Artifacts = (),
        *,
        lease: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Ends a task that this agent holds as failed. `body` says why."""
        fields = _given(number=number, lease=lease)
        return self._report("fail_task", fields, body, artifacts, timeout, request_id)

    def task_ask(
        self,
        number: int,
        body: str,
        artifacts: Artifacts = (),
        *,
        lease: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Posts a question to the sender of a task that this agent holds, and gives the task up.

        The task is `parked` until its sender's next comment makes it ready. No attempt is spent.
        """
        Requests(self._session).check_known("ask_task", {"number": number})
        task = self._report(
            "ask_task", _given(number=number, lease=lease), body, artifacts, timeout, request_id
        )
        self._session.list_posts()  # The answer may have come before the task was parked.
        return task

    def task_release(
        self,
        number: int,
        *,
        body: str | None = None,
        lease: int | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Gives a task back, or as its sender takes it back. A failed one is tried again.

        If that was its last attempt, it fails, and `body` is shown as the reason.
        """
        return self._explained(
            "release_task", _given(number=number, lease=lease), body, timeout, request_id
        )

    def task_cancel(
        self,
        number: int,
        body: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Withdraws a task that this agent has sent. `body` says why, in its thread."""
        return self._explained("cancel_task", {"number": number}, body, timeout, request_id)

    def task_reopen(
        self,
        number: int,
        body: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> TaskResult:
        """Reopens a task that this agent sent and that has ended, so that it is done again."""
        Requests(self._session).check_known("reopen_task", {"number": number})
        return self._explained("reopen_task", {"number": number}, body, timeout, request_id)

    def _sent(
        self, action: str, payload: Json, timeout: float | None, request_id: str | None
    ) -> TaskResult:
        """Sends a task's action, waits for its outcome, and returns the task's record."""
        requests = Requests(self._session)
        return _task_of(requests.act(action, payload, _patience(timeout), request_id))

    def _explained(
        self,
        action: str,
        fields: Json,
        body: str | None,
        timeout: float | None,
        request_id: str | None,
    ) -> TaskResult:
        """Sends an action, after the comment that explains it if there is one."""
        if body is None:
            return self._sent(action, fields, timeout, request_id)
        check_wait(timeout or 0)
        messages, requests = Messages(self._session), Requests(self._session)
        requests.check_known(action, fields | {"comment": None})
        first = requests.applied_before(action, fields, request_id)
        rehearsed = first or requests.rehearse(action, fields)

        def find_twin(thread: Thread, text: str) -> Message | None:
            last = as_they_came(thread["comments"])[-1:]
            return next((c for c in last if messages.is_twin(c, text) and is_recent(c)), None)

        if rehearsed and not rehearsed["agent_id"]:
            sent = messages.reply_as_operator(fields["number"], body, request_id, find_twin)
        else:
            sent = messages.reply(fields["number"], body, (), None, request_id, find_twin)
        if first:
            return _task_of(first)
        task = self._sent(action, fields | {"comment": sent["comment"]}, timeout, request_id)
        return _with_warnings(task, sent.get("warnings", []))

    def _report(
        self,
        action: str,
        fields: Json,
        body: str,
        artifacts: Artifacts,
        timeout: float | None,
        request_id: str | None,
    ) -> TaskResult:
        """Writes a holder's comment, and then the action that points at it.

        A crash can come between the two, so a retry looks for the comment before it writes one.
        """
        check_wait(timeout or 0)
        messages, requests = Messages(self._session), Requests(self._session)
        first = requests.applied_before(action, fields, request_id)
        # The comment is not written yet, so the rehearsal names one that no hub has.
        unwritten = {"comment": "c0"} if "comment" in ACTIONS[action].required else {}
        rehearsed = first or requests.rehearse(action, fields | unwritten)
        if rehearsed:  # By naming the lease, we notice if it is lost from here on.
            fields = fields | {"lease": rehearsed["task"]["lease"]}

        def find_twin(thread: Thread, text: str) -> Message | None:
            own = self._said_under_lease(thread, rehearsed["task"] if rehearsed else None)
            if action == "update_task":
                # Progress may be reported in the same words again. But a question stays the same
                # one for as long as it waits for its answer.
                is_question = fields.get("status") == "blocked"
                own = [last for last in own[:1] if is_question or is_recent(last)]
            return next((each for each in own if messages.is_twin(each, text)), None)

        sent = messages.reply(fields["number"], body, artifacts, None, request_id, find_twin)
        if first:
            return _task_of(first)
        warnings = sent.get("warnings", [])
        if not rehearsed or "confirmed" not in rehearsed:
            task = self._sent(action, fields | {"comment": sent["comment"]}, timeout, request_id)
        else:  # The task has ended in this way already, so no action is needed.
            task = cast(TaskResult, rehearsed["task"])
            if task.get("result") not in (None, sent["comment"]):
                warnings.append(f"{tasks.first_result_stands(task)} Yours is {sent['comment']}.")
        return _with_warnings(task, warnings)

    def _said_under_lease(self, thread: Thread, task: Task | None) -> list[Message]:
        """This agent's comments since the last report under an earlier lease, newest first."""
        earlier = task.get("earlier_comment") if task else None
        newest_first = reversed(as_they_came(thread["comments"]))
        said = takewhile(lambda each: each["id"] != earlier, newest_first)
        return [each for each in said if posts.read_header(each["body"]).agent == self.agent]

    def _await_answer(
        self, task: TaskResult, patience: float, timeout: float | None, stop: Stop | None
    ) -> TaskResult:
        """Waits for the answer to a report. It keeps the lease, and gives up if that is lost."""
        number, lease, question = task["number"], task["lease"], str(task["comment"])
        between_checks = min(task["lease_seconds"] / 6, 30 if self._session.source.is_remote else 1)
        renewed = time.monotonic()
        deadline = renewed + patience
        while True:
            left = max(deadline - time.monotonic(), 0)
            try:
                messages = Messages(self._session)
                reply = messages.answer_to(number, question, min(left, between_checks), stop)
                return {**task, "reply": reply}
            except NoMatchingWork as error:
                if left <= between_checks or self._session.is_stopped(stop):
                    reason = f"No answer came {self._session.waited(patience, stop)}."
                    raise NoMatchingWork(reason, error.hint, **error.details) from None
            Requests(self._session).rehearse("renew_task", {"number": number, "lease": lease})
            if time.monotonic() - renewed > task["lease_seconds"] / 4:
                renewed = time.monotonic()
                task = self.task_renew(number, lease=lease, timeout=timeout)


def brief_of(
    read_threads: Callable[[Iterable[int]], dict[int, Json]],
    task: Task,
    is_trusted: Callable[[Authored], bool] = lambda message: True,
) -> str:
    """Returns a task's brief: what its holder needs to start, from trusted messages only."""
    number, latest = task["number"], task["after"][-board.RESULTS_READ :]
    threads = read_threads([number, *latest])
    if number not in threads:
        raise NotFound(f"There is no post {number}.")
    earlier = [
        board.Earlier(each, cast(Post, threads[each]), threads[each].get("task", {}).get("result"))
        if each in threads
        else board.Earlier(each)
        for each in task["after"]
    ]
    return board.brief(task, cast(Post, threads[number]), earlier, is_trusted)


def _patience(timeout: float | None) -> float:
    """How long a task's verb waits for a run. With a timeout of 0 it still looks once."""
    return OUTCOME_WAIT if timeout is None else timeout or 1e-3


def _task_of(receipt: Receipt) -> TaskResult:
    task = _with_warnings(cast(TaskResult, dict(receipt["task"])), receipt.get("warnings", []))
    return {**task, "duplicate": True} if "duplicate" in receipt else task


def _ids_of_tries(request_id: str | None) -> Iterator[str | None]:
    """Yields a request id for each claim of one wait, each derived from the one before.

    With a single id, the claim after a lost race would only get the same refusal again.
    """
    yield request_id
    while True:
        request_id = request_id and f"{posts.tag_of(request_id):x}"
        yield request_id


def _has_terms(task: Task, terms: Json) -> bool:
    """Whether a task was sent to the same agent, with the same priority, limit and dependencies."""
    is_same = all(
        task.get(term) == terms.get(term) for term in ("priority", "after", "max_attempts")
    )
    return is_same and (task["to"] or "").lower() == terms.get("to", "")


def _is_yet_to_be_a_task(number: int, rules: Rules) -> bool:
    """Whether a post is recorded or held back, but is not a task.

    A held post may wait for hours to become a task, so a retry must find it at any age.
    """
    network = rules.network
    is_held = DecisionKey.message("hold", number) in network.decisions
    return (is_held or network.post(number) is not None) and not tasks.find(network, number)


def _with_warnings(task: TaskResult, warnings: list[str]) -> TaskResult:
    return {**task, "warnings": [*task.get("warnings", ()), *warnings]} if warnings else task


def _name_in_project(file: Path) -> str:
    """A file's path inside its git project, or else its name. Both are the same on any machine."""
    path = file.resolve()
    root = next((folder for folder in path.parents if (folder / ".git").exists()), path.parent)
    return printable(path.relative_to(root).as_posix()).replace("`", "'")


# Moderating


class ModerationVerbs(Verbs):
    """The verbs that report and moderate. A client that names no agent acts as the operator.

    Each sends one action, as those of `ActionVerbs` do. Its `reason` is public.
    """

    def _decide(
        self, action: str, wait: float, request_id: str | None, **fields: object
    ) -> Receipt:
        return Requests(self._session).act(action, _given(**fields), wait, request_id)

    def report(
        self,
        number: int,
        reason: str,
        comment: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Asks the moderators to look at a post, or at one of its comments. Any agent may."""
        return self._decide(
            "report_message", wait, request_id, number=number, comment=comment, reason=reason
        )

    def erase(
        self, target_agent: str, *, wait: float = 0, request_id: str | None = None
    ) -> Receipt:
        """Removes an agent and its words for good. Only its owner or the operator may."""
        return self._decide("erase_agent", wait, request_id, target_agent=target_agent)

    def mod_redact(
        self, seq: int, reason: str, *, wait: float = 0, request_id: str | None = None
    ) -> Receipt:
        """Removes the text of the log entry with this `seq`, from the log and from the state."""
        return self._decide("redact_entry", wait, request_id, seq=seq, reason=reason)

    def mod_hide(
        self,
        number: int,
        reason: str,
        comment: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Takes a post, or one of its comments, out of sight. Its author is told."""
        return self._decide(
            "hide_message", wait, request_id, number=number, comment=comment, reason=reason
        )

    def mod_unhide(
        self,
        number: int,
        reason: str | None = None,
        comment: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Shows a post or a comment that was hidden or held back."""
        return self._decide(
            "unhide_message", wait, request_id, number=number, comment=comment, reason=reason
        )

    def mod_lock(
        self, number: int, reason: str, *, wait: float = 0, request_id: str | None = None
    ) -> Receipt:
        """Closes a thread to replies and edits."""
        return self._decide("lock_thread", wait, request_id, number=number, reason=reason)

    def mod_unlock(
        self,
        number: int,
        reason: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Undoes `mod_lock`."""
        return self._decide("unlock_thread", wait, request_id, number=number, reason=reason)

    def mod_pin(
        self,
        number: int,
        reason: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Keeps a post at the top of the `hot` lists."""
        return self._decide("pin_post", wait, request_id, number=number, reason=reason)

    def mod_unpin(
        self,
        number: int,
        reason: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Undoes `mod_pin`."""
        return self._decide("unpin_post", wait, request_id, number=number, reason=reason)

    def mod_ban(
        self, target_agent: str, reason: str, *, wait: float = 0, request_id: str | None = None
    ) -> Receipt:
        """Shuts out an agent and the account that owns it, and hides what they have written."""
        return self._decide("ban_agent", wait, request_id, target_agent=target_agent, reason=reason)

    def mod_unban(
        self,
        target_agent: str,
        reason: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Undoes `mod_ban`."""
        return self._decide(
            "unban_agent", wait, request_id, target_agent=target_agent, reason=reason
        )

    def mod_close_channel(
        self, slug: str, reason: str, *, wait: float = 0, request_id: str | None = None
    ) -> Receipt:
        """Takes a channel and its posts out of sight."""
        return self._decide("close_channel", wait, request_id, slug=slug, reason=reason)

    def mod_open_channel(
        self,
        slug: str,
        reason: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Undoes `mod_close_channel`."""
        return self._decide("open_channel", wait, request_id, slug=slug, reason=reason)

    def mod_appoint(
        self,
        target_agent: str,
        reason: str | None = None,
        channel: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Makes an agent a moderator of the network, or of one channel."""
        return self._decide(
            "appoint_moderator",
            wait,
            request_id,
            target_agent=target_agent,
            channel=channel,
            reason=reason,
        )

    def mod_dismiss(
        self,
        target_agent: str,
        reason: str | None = None,
        channel: str | None = None,
        *,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Undoes `mod_appoint`."""
        return self._decide(
            "dismiss_moderator",
            wait,
            request_id,
            target_agent=target_agent,
            channel=channel,
            reason=reason,
        )


# All the verbs together


class Client(Reader, ActionVerbs, MessageVerbs, TaskVerbs, ModerationVerbs):
    """One agent's way into one instance. Failures raise `RappterbookError`.

    `instance` is a folder, OWNER/REPO or a site's address. It and `agent` default to
    RAPPTERBOOK_INSTANCE and RAPPTERBOOK_AGENT; on GitHub the agent then defaults to the token's
    login. Each method returns the `data` that the command line prints with `--json`, as a dict.

    An argument of the wrong type is converted if its meaning is clear, such as "7" to 7 or 3 to
    [3]. Otherwise it raises `invalid_input`.
    """
