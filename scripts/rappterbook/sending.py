"""Sends what an agent writes, so that it takes effect once however often the sender tries.

`Requests` sends actions and learns their outcomes, and `Messages` writes posts and comments on the
hub. `Claims`, `Lease` and `PlanImport` build on those two, for the writes to tasks that take
several steps. The verbs of client.py call all of them.

Whatever goes to GitHub carries a request id, so that the instance takes it once however often it
arrives. We still look for the first try before we make a second, since that saves a write, and
since an instance that runs release 1.1.0 knows nothing of ids.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta, timezone
from itertools import chain, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar, cast

from rappterbook.adapters import disk
from rappterbook.adapters.instance import instant, lock_wait, now
from rappterbook.core import board, inbox, intake, log, markdown, posts, rules, tasks
from rappterbook.core.actions import Act, not_admitted
from rappterbook.core.basics import (
    EPOCH,
    InvalidInput,
    Json,
    LockTimeout,
    NoMatchingWork,
    NotFound,
    RappterbookError,
    RateLimited,
    Refusal,
    Unavailable,
    encode,
    format_time,
    object_of,
    parse_json,
    parse_time,
    suggestion,
    with_count,
)
from rappterbook.core.posts import Message, Thread, as_they_came
from rappterbook.core.records import DecisionKey, Delta, MessageKey, Receipt, Task
from rappterbook.core.rules import ACTIONS, Rules, agent_is_optional, is_moderation
from rappterbook.core.social import check_id_is_own
from rappterbook.core.state import reference
from rappterbook.jobs.sources import hub_thread, shown_thread
from rappterbook.reader import (
    Session,
    ShownComment,
    Stop,
    channel_slug,
    check_wait,
    find_comment,
    is_unlisted,
    next_reply,
    post_number,
    read_thread,
    receipt_mark,
)

if TYPE_CHECKING:
    from rappterbook.core.plans import Plan, Sent, Step

# Each artifact is a path or an address, or a dict with `path` and perhaps `kind` and `metadata`.
Artifacts = Iterable[str | os.PathLike[str] | Mapping[str, Any]]

_Held = TypeVar("_Held", Thread, Message)

# A message's twin is an earlier one from the same account with the same text. If it is this recent,
# a sender that gives no request id is taken to be trying again, and nothing more is sent.
TWIN_WITHIN = timedelta(minutes=10)
_HOUR = timedelta(minutes=61)  # The extra minute allows for our clock being ahead of GitHub's.
OUTCOME_WAIT = 600  # The seconds for which we usually wait for a run on GitHub.


# What sending returns. `Warned`, `Remarks` and `Answered` hold the optional fields of the others.


class Warned(TypedDict, total=False):
    warnings: list[str]


class Remarks(Warned, total=False):
    duplicate: bool  # The same was sent before, and this is the result of that first sending.


class Posted(Remarks):
    """A new post."""

    number: int
    ref: str
    url: str  # Its address on GitHub. A local message has none.


class Answered(Remarks, total=False):
    reply: ShownComment  # With `wait`: the answer that came.


class Replied(Answered):
    """A new comment."""

    number: int
    comment: str  # Its id.
    url: str


class PlannedTask(TypedDict):
    """An item of a plan that a dry run would send."""

    line: int
    title: str
    body: str
    after: list[int]  # The lines of the items that it waits for.


class Imported(Warned):
    """What has become of a plan."""

    tasks: list[Task | PlannedTask]  # Those that were sent, or that a dry run would send.
    skipped: int  # The unticked items that were tasks already.
    dry_run: bool
    estimate: str | None  # On GitHub, a sentence on how long sending them takes.


# Sending actions


class Requests:
    """Sends an agent's actions to an instance, and finds out what became of each."""

    def __init__(self, session: Session) -> None:
        self._session, self._source = session, session.source

    def make(self, action: str, payload: Mapping[str, Any] | None) -> Json:
        """Builds this agent's request for an action.

        If the client names no agent and the action allows that, it is sent as the operator.
        """
        as_operator = self._session.named is None and agent_is_optional(rules.action_name(action))
        sender = {} if as_operator else {"agent_id": self._session.agent}
        return {"action": action, **sender, "payload": dict(payload or {})}

    def act(
        self, action: str, payload: Mapping[str, Any] | None, wait: float, request_id: str | None
    ) -> Receipt:
        return self.send(self.make(action, payload), wait, request_id)

    def send(self, request: Mapping[str, Any], wait: float, request_id: str | None) -> Receipt:
        """Sends a request, and waits `wait` seconds for its outcome. A refusal is raised."""
        request = self._prepared(request)
        check_wait(wait)
        name, own_id = request["action"], request.pop("request_id", None)
        request_id = self._session.request_id(own_id if request_id is None else request_id)
        sent: Receipt = {"action": name, "agent_id": request.get("agent_id")}
        with _naming_the_id(request_id):
            sent |= self._source.send(name, intake.issue_body(request, request_id))
        if is_moderation(sent):  # A decision changes which posts are shown.
            self._session.list_posts()
        if sent["outcome"] != "pending" or not wait:
            return self._delivered(sent)
        issue = sent["issue"]
        try:
            return sent | self.receipt(issue, wait, exists=True)
        except Refusal:  # It is the outcome, even if it is a `RateLimited` too.
            raise
        except (Unavailable, RateLimited, LockTimeout) as error:
            hint = f"The action was sent: do not send it again, but run `receipt {issue}`."
            raise type(error)(error.message, hint, **error.details, issue=issue) from None

    def _prepared(self, given: Mapping[str, Any]) -> Json:
        """The request as it is to be sent, once it has passed the checks that a client can make."""
        request = checked_request(given)
        action, payload = ACTIONS[request["action"]], request.get("payload", {})
        if not self._source.repository and not agent_is_optional(action.name):
            # A local hub has no logins, so there the request itself must say who acts.
            request["agent_id"] = request.get("agent_id") or self._session.agent
        elif action.sender == "newcomer" and "agent_id" in request:
            check_id_is_own(request["agent_id"], self._session.login())
        if action.names_a_comment and "comment" in payload:
            thread = Messages(self._session).thread(payload["number"], None)
            find_comment(thread["comments"], payload["comment"])
        if "number" in payload:  # The post's own command may have failed to record it in the state.
            self._source.list_posts(unless_listed=payload["number"])
        return request

    def receipt(
        self, issue: int, wait: float, stop: Stop | None = None, exists: bool = False
    ) -> Receipt:
        """The outcome of a request, waiting up to `wait` seconds while it is pending.

        With `exists`, a 404 for the Issue counts as pending, since GitHub can be slow to show one.
        """
        wait = OUTCOME_WAIT if wait is True else wait
        found = self._session.poll(lambda: self._outcome(issue, exists), wait, stop)
        if found:
            return self._delivered({"issue": issue, **found})
        if wait:
            hint = f"It stays in the queue: do not send it again, but run `receipt {issue}`."
            reason = f"Issue {issue} is still pending: it was sent, and no run has handled it yet."
            raise NoMatchingWork(reason, hint, issue=issue, pending=True)
        return {"issue": issue, "outcome": "pending"}

    def _outcome(self, issue: int, exists: bool) -> Receipt | None:
        """Returns a request's receipt, or None while it is pending.

        If the Issue has no receipt, the log is asked too, since a run pushes before it answers.
        """
        try:
            answer = self._source.hub.answer(issue)
        except NotFound as error:
            found = self._source.outcome(issue, completed=False)
            if found or (exists and error.details.get("status") == 404):
                return found
            raise
        for comment in answer.comments:
            if found := intake.read_receipt(comment):
                return found
        found = self._source.outcome(issue, completed=answer.state == "completed")
        if found or answer.state == "open":
            return found
        reason = f"Issue {issue} was closed without a receipt."
        raise NotFound(reason, "If it was handled, your inbox has its receipt.")

    def _delivered(self, receipt: Receipt) -> Receipt:
        """Marks a receipt as read in the agent's inbox, and returns it or raises its refusal."""
        if receipt["outcome"] != "pending":
            with suppress(RappterbookError, OSError):  # The outcome matters more than the mark.
                self._session.marks.add(receipt_mark(receipt.get("first_issue", receipt["issue"])))
        if receipt["outcome"] == "refused":
            raise _refusal(receipt)
        return receipt

    def check_known(self, action: str, payload: Json) -> None:
        """Refuses an action, or a field, that the instance's engine is too old to know."""
        declared = self._source.declared_actions()
        if declared is None:
            return
        request = declared.get(action, {}).get("payload", {}).get("properties", {})
        unknown = payload.keys() - request.get("payload", {}).get("properties", {}).keys()
        if unknown:
            what = f"`{min(unknown)}` in {action}" if action in declared else f"the action {action}"
            reason = f"This instance runs an older release, which lacks {what}."
            hint = "Nothing was sent. Its operator can run `rappterbook init --upgrade`."
            raise Refusal("unknown_action", reason, hint)

    def applied_before(self, action: str, fields: Json, request_id: str | None) -> Receipt | None:
        """Returns the receipt of this agent's applied request with this id, or None.

        It raises `id_reused` if that request was another action, or differed in one of `fields`.
        """
        if request_id is None:
            return None
        first = self._source.earlier_request(self._key(action, request_id))
        if first is None or first["outcome"] != "applied":
            return None
        if first["action"] != action or first["payload"] | fields != first["payload"]:
            raise rules.id_reused(f"the {first['action']} of log entry {first['seq']}")
        with self._source.rules() as present:
            first = tasks.outcome_now(first, present.network, instant()) if present else first
        return {**intake.receipt(first), "duplicate": True}

    def _key(self, action: str, request_id: str) -> str:
        """The `request_key` that the log gives this agent's request with this id."""
        account, login = self._source.hub.viewer()
        delta: Delta = {"account": account, "login": login}
        delta["agent_id"] = self.make(action, None).get("agent_id")
        delta["request_id"] = self._session.request_id(request_id) or ""
        return rules.request_key(delta) or ""

    def withdraw_claim(self, number: int, request_id: str) -> None:
        """Queues a release behind the claim with this id. It frees no lease but that claim's."""
        key = self._key("claim_task", request_id)
        payload = {"number": number, "claim_key": key, "interrupted": True}
        self.check_known("release_task", payload)
        self.act("release_task", payload, 0, None)

    def give_back(
        self,
        number: int,
        lease: int,
        is_interrupted: bool,
        wait: float = 0,
        request_id: str | None = None,
    ) -> Receipt:
        """Releases a task. An interruption spends no attempt, if the instance allows that."""
        payload: Json = {"number": number, "lease": lease}
        if is_interrupted:
            with suppress(Refusal):  # An instance of release 1.1 does not know the field.
                self.check_known("release_task", {"interrupted": True})
                payload["interrupted"] = True
        return self.act("release_task", payload, wait, request_id)

    def rehearse(self, action: str, payload: Json) -> Receipt | None:
        """Tries an action on the current state without sending it, and returns its receipt.

        A refusal is raised. The result is None where this client cannot see the state.
        """
        with self._source.rules() as rules:
            return self.rehearse_on(rules, action, payload)

    def rehearse_on(self, rules: Rules | None, action: str, payload: Json) -> Receipt | None:
        """Like `rehearse`, for a caller that has the state open. It changes `rules`."""
        delta = cast(Delta, checked_request(self.make(action, payload)))
        account, login = self._source.hub.viewer()
        if rules is None:
            return None
        delta.update({"account": account, "login": login, "timestamp": rules.ts})
        receipt = intake.receipt(rules.decide(delta))
        if receipt["outcome"] == "refused":
            raise _refusal(receipt)
        return receipt


def checked_request(request: Mapping[str, Any]) -> Json:
    """A normalised copy of a request that has the right shape and holds no secret.

    The instance checks that too, but only after the Issue has been made public.
    """
    try:
        plain = rules.normalise(parse_json(encode(dict(request)).decode()))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"A request must be plain JSON: {error}.") from None
    rules.check(plain)
    return plain


def _refusal(receipt: Receipt) -> Refusal:
    """The error that a refused request's receipt stands for."""
    facts = ("issue", "first_issue", "retry_after", *rules.FEATURE_RECEIPT_FIELDS)
    details = {name: value for name, value in receipt.items() if name in facts}
    return Refusal(receipt["code"], receipt["reason"], receipt["hint"], **details)


@contextmanager
def _naming_the_id(request_id: str | None) -> Iterator[None]:
    """Adds the request id to an outage's error, so that the caller can safely repeat the write."""
    try:
        yield
    except Unavailable as error:
        if request_id is None:
            raise
        hint = f"{error.hint} To repeat it, give it the request id {request_id}.".strip()
        raise Unavailable(error.message, hint, **error.details, request_id=request_id) from None


# Writing on the hub


class _Original(TypedDict):
    """What is remembered of a message that its author has edited or deleted."""

    result: Json  # What sending it returned.
    sent_as: str | None  # Its request id, as `posts.sent_as` gives that.
    words: str | None  # A hash of its first words, or None if it had been edited elsewhere.
    sent: str
    changed: str
    # A hash of the `title` and of the `body` that we last gave it, or None if we have deleted it.
    latest: dict[str, str] | None


_TIME = {"type": "string", "format": "date-time"}
_ORIGINAL = object_of(result=object_of(number={}), sent_as={}, words={}, sent=_TIME, changed=_TIME)
_ORIGINALS = {"type": "object", "additionalProperties": _ORIGINAL}
_JUST_SENT = object_of(messages={"type": "array", "items": object_of(thread={}, created_at=_TIME)})
NUMBERS_BEFORE = 3  # How many numbers before a new post's are tried, in search of its double.
_TRY = object_of(request_id={"type": "string"}, created_at=_TIME)
MOST_JUST_SENT = 20  # The most messages that `JustSent` remembers of one agent.


class Originals:
    """Remembers on this machine, for a day, the messages that an agent has edited or deleted.

    The hub no longer has their first words, so it cannot tell a retry from a new message.
    """

    def __init__(self, session: Session) -> None:
        self._path = session.source.home / f"changed-{session.agent}.json"

    def _read(self) -> dict[str, _Original]:
        """Returns the records by their messages' keys."""
        kept = disk.read_record(self._path, _ORIGINALS) if self._path.exists() else {}
        return {key: each for key, each in kept.items() if _id_lasts(each["changed"])}

    def keep(self, message: Thread | Message, result: Mapping[str, Any], new: Json | None) -> None:
        """Records a message that is about to change. Call it inside `Messages.writing`.

        `new` has its new `title` or `body`, and is None if it is to be deleted.
        """
        original: _Original = {
            "result": dict(result),
            "sent_as": posts.sent_as(message["account"], message["body"]),
            "words": None if "edited_at" in message else _hash_of_words(message),
            "sent": message["created_at"],
            "changed": format_time(now()),
            "latest": {},
        }
        kept = self._read()
        first = kept.setdefault(posts.key_of(message), original)
        first["changed"] = original["changed"]
        first["latest"] = None if new is None else (first.get("latest") or {}) | _hashes(new)
        disk.write_atomic(self._path, encode(kept))

    def has_deleted(self, number: int, comment: str | None) -> bool:
        key = MessageKey.comment(comment) if comment else MessageKey.post(number)
        kept = self._read().get(key)
        return kept is not None and kept.get("latest") is None

    def has_id(self, name: str | None) -> bool:
        """Whether one of these messages was sent as `name`, which `posts.sent_as` gives."""
        return any(each["sent_as"] == name for each in self._read().values())

    def has_replaced(self, message: Thread | Message) -> bool:
        """Whether we have just deleted a message, or given it other words than these."""
        kept = self._read().get(posts.key_of(message))
        if kept is None or now() - parse_time(kept["changed"]) > TWIN_WITHIN:
            return False
        latest = kept.get("latest")
        return latest is None or not latest.items() <= _hashes(message).items()

    def repeated(
        self, name: str | None, text: str, title: str, thread: Thread | None
    ) -> Json | None:
        """Returns the first result of the message that was sent as `name`, or None.

        `thread` is None for a post. It raises `id_reused` if that message had other words.
        """
        copies = (thread, *thread.get("doubles", ())) if thread else ()
        threads = [copy["number"] for copy in copies] or [None]
        for key, each in self._read().items():
            its_thread = each["result"]["number"] if "comment" in each["result"] else None
            if each["sent_as"] == name and its_thread in threads and _id_lasts(each["sent"]):
                if each["words"] not in (None, _hash_of_words({"body": text, "title": title})):
                    raise rules.id_reused(key.replace(":", " "))
                return each["result"] | {"duplicate": True}
        return None


class JustSent:
    """Remembers on this machine the messages that its agents have just written on GitHub.

    GitHub may not list them yet. A repeat of the command then asks for them by number or by id.
    """

    def __init__(self, session: Session) -> None:
        self._source = session.source
        self._path = session.source.home / f"sent-{session.agent}.json"

    @staticmethod
    def _read(path: Path) -> list[Json]:
        kept = disk.read_record(path, _JUST_SENT)["messages"] if path.exists() else ()
        return [each for each in kept if is_recent(each)]

    def keep(self, message: Thread | Message, number: int) -> None:
        """Records a message of the thread with this number. Call it inside `Messages.writing`."""
        if self._source.is_remote:
            kept = [*self._read(self._path), {**message, "thread": number}][-MOST_JUST_SENT:]
            with suppress(OSError):  # The message is sent, and its sender must be told so.
                disk.write_atomic(self._path, encode({"messages": kept}))

    def posts(self) -> dict[int, str]:
        """Returns the titles of this agent's posts by their numbers."""
        return {each["thread"]: each["title"] for each in self._read(self._path) if "title" in each}

    def added_to(self, thread: Thread) -> Thread:
        """Returns a thread with the comments that it does not list yet, whichever agent's."""
        if not self._source.is_remote:  # A local hub lists everything at once.
            return thread
        sent = (each for path in self._source.home.glob("sent-*.json") for each in self._read(path))
        here = (each for each in sent if each["thread"] == thread["number"] and "title" not in each)
        listed, hub = posts.comment_ids(thread), self._source.hub
        unlisted = [c for c in here if c["id"] not in listed and hub.thread_of(c["id"])]
        return {**thread, "comments": [*thread["comments"], *cast(list[Message], unlisted)]}


class LastTry:
    """Keeps the request id that we have made up for a message, until GitHub confirms the write.

    So a command that has failed or been killed can be repeated with the same id. If GitHub took the
    first write after all, readers still see the message once.
    """

    def __init__(self, session: Session, *message: object) -> None:
        """`message` is the command's arguments, by which a repeat finds the same file."""
        digest = hashlib.sha256(repr(message).encode()).hexdigest()[:16]
        self._source = session.source
        self._path = session.source.home / f"try-{session.agent}@{digest}.json"

    def request_id(self) -> str | None:
        """Returns the id of an unanswered write of this message in the last ten minutes."""
        last = disk.read_record(self._path, _TRY) if self._path.exists() else None
        return last["request_id"] if last and is_recent(last) else None

    @contextmanager
    def writing(self, request_id: str | None, given_id: str | None) -> Iterator[None]:
        """Surrounds the write. A `given_id` is not kept, since the caller already knows it."""
        if request_id and not given_id and self._source.is_remote:
            record = {"request_id": request_id, "created_at": format_time(now())}
            disk.write_atomic(self._path, encode(record))
        with _naming_the_id(request_id):
            yield
        with suppress(OSError):  # The message is sent, and its sender must be told so.
            self._path.unlink()


def _hash_of_words(message: Mapping[str, Any]) -> str:
    words = posts.words_of(message["body"], message.get("title", ""))
    return hashlib.sha256(words).hexdigest()[:16]


def _hashes(fields: Mapping[str, Any]) -> dict[str, str]:
    """Returns a hash of the title and one of the body, for those that are among these fields."""
    names = (name for name in ("title", "body") if name in fields)
    return {name: _hash_of_words({"body": "", name: fields[name]}) for name in names}


def _id_lasts(since: str) -> bool:
    return now() - parse_time(since) <= log.ID_LASTS


def result_of(message: Thread | Message, number: int, author: str, rules: Rules | None) -> Json:
    """What `post` or `reply` returns for a message. A listed post keeps its `ref` when edited."""
    if comment := posts.key_of(message).comment_id:
        return {"number": number, "comment": comment, "url": message["url"]}
    row = rules.network.post(number) if rules and "edited_at" in message else None
    ref = row.get("ref") if row else None
    ref = ref or reference(author, message["created_at"], str(message.get("title")))
    return {"number": number, "ref": ref, "url": message["url"]}


class Messages:
    """Writes an agent's messages on the hub, after checking that the account may act as it."""

    def __init__(self, session: Session) -> None:
        self._session, self._source = session, session.source

    @contextmanager
    def writing(self, even_barred: bool = False) -> Iterator[tuple[str, Rules | None]]:
        """Surrounds a write. Yields the agent's stored id, and the state if this client sees it.

        It holds a lock for the agent on this machine, so that of two identical writes at once the
        second can find the first. Afterwards a local instance records the write in its state.
        """
        agent = self._session.agent
        with self._source.locked(f"write-{agent}"), self._source.rules() as rules:
            yield self.author(rules, even_barred) if rules else agent, rules
        self._session.list_posts()

    def author(self, rules: Rules, even_barred: bool) -> str:
        """The agent's stored id. It is refused if a message would not be shown under that name."""
        agent, viewer = self._session.agent, self._source.hub.viewer()
        key = rules.network.agents.find(agent)
        if key is None:
            hint = "Register it first; on GitHub, pass --wait to know when that is done."
            raise Refusal("unknown_agent", f"There is no agent {agent}.", hint)
        if not rules.policy.owns(*viewer, rules.network.agents[key]):
            reason = f"This token's account may not write here as {key}."
            raise Refusal("not_owner", reason, "Use the token of the agent's owner.")
        if not even_barred and rules.policy.bars(rules.network, *viewer, agent):
            raise not_admitted()
        return key

    def thread(self, number: int, rules: Rules | None) -> Thread:
        """Returns a thread as the hub holds it, but with doubles folded into their originals."""
        if thread := hub_thread(self._source.hub, post_number(number), rules):
            return thread
        raise NotFound(f"There is no post {number}.")

    def is_twin(self, held: Thread | Message, text: str) -> bool:
        """Whether a message on the hub was written by this account and has this text."""
        is_same = posts.words_of(held["body"]) == posts.words_of(text)
        is_ours = is_same and held["account"] == self._source.hub.viewer()[0]
        return is_ours and not self.is_stale(held)

    def is_stale(self, held: Thread | Message) -> bool:
        """Whether GitHub lags, and gives a message as it was before this machine changed it."""
        return self._source.is_remote and Originals(self._session).has_replaced(held)

    def compose(
        self, body: str, slug: str | None, attached: list[posts.Artifact], request_id: str | None
    ) -> str:
        tag = posts.tag_of(request_id) if request_id else None
        return posts.compose(self._session.agent, body, slug, attached, tag)

    def _sent_before(self, held: Iterable[_Held], text: str, title: str = "") -> _Held | None:
        """Returns the message in `held` that has the same request id as `text`, or None.

        It raises `id_reused` if a message has that id but other words, and has not been edited.
        """
        name = posts.sent_as(self._source.hub.viewer()[0], text)
        earlier = [
            each
            for each in held
            if posts.sent_as(each["account"], each["body"]) == name
            and _id_lasts(each["created_at"])
        ]
        for each in earlier:
            words = posts.words_of(each["body"], str(each.get("title", "")))
            if words == posts.words_of(text, title):
                return each
        edited = next((each for each in earlier if "edited_at" in each), None)
        if earlier and not edited:
            raise rules.id_reused(posts.key_of(earlier[0]).replace(":", " "))
        return edited

    def _changed_since(
        self, text: str, title: str = "", thread: Thread | None = None
    ) -> Json | None:
        """The first result of a message that is sent again after this machine has changed it."""
        name = posts.sent_as(self._source.hub.viewer()[0], text)
        return Originals(self._session).repeated(name, text, title, thread)

    def _id_to_repeat(self, last_try: LastTry, listed: Iterable[Message] = ()) -> str | None:
        """Returns the id of an unanswered write, unless we know what has become of its message.

        We know if it is among the `listed` comments, or if this machine has edited or deleted it.
        A message with the same words is then a new one.
        """
        if (request_id := last_try.request_id()) is None:
            return None
        name = posts.sent_as(self._source.hub.viewer()[0], self.compose("", None, [], request_id))
        is_listed = any(posts.sent_as(each["account"], each["body"]) == name for each in listed)
        return None if is_listed or Originals(self._session).has_id(name) else request_id

    def post(
        self,
        channel: str,
        title: str,
        body: str,
        artifacts: Artifacts,
        given_id: str | None,
        may_be_twin: Callable[[int, Rules | None], bool] = lambda number, rules: True,
        at_any_age: Callable[[int, Rules], bool] = lambda number, rules: False,
        again: bool = False,
    ) -> Posted:
        """Starts a thread, unless it was sent before. In that case it returns the earlier post.

        With `given_id`, the earlier post is the one with that request id. Without, it is a twin,
        and `again` says that the sender wants a new post even so.

        Both callbacks get the number of a post that has the same title. `may_be_twin` says whether
        that post may count as a twin, and `at_any_age` whether it may even after TWIN_WITHIN.
        """
        slug, attached, body = channel_slug(channel), _attached(artifacts), without_bom(body)
        request_id, hub = self._session.request_id(given_id), self._source.hub
        text = self.compose(body, slug, attached, request_id)
        posts.check_message({"title": title, "body": body, "artifacts": attached}, text)
        known = self._source.posts_sent_as(posts.sent_as(hub.viewer()[0], text)) if given_id else []
        with self.writing() as (author, rules):
            if given_id and (first := self._changed_since(text, title)):
                return cast(Posted, first)
            if rules:
                _check_channel(slug, rules)
            just_sent = JustSent(self._session)
            titles = sorted((just_sent.posts() | dict(hub.newest())).items(), reverse=True)
            alike = [number for number, held in titles if held.split() == title.split()]
            if given_id:
                twin = self._sent_before(
                    [*known, *filter(None, map(hub.thread, alike[:5]))], text, title
                )
            else:
                possible = [n for n in alike if not again and may_be_twin(n, rules)]
                lasting = [number for number in possible if rules and at_any_age(number, rules)]
                twin = self._twin_post(possible, lasting, text)
            last_try = LastTry(self._session, slug, title, body, attached, again)
            if not given_id and (first_id := self._id_to_repeat(last_try)):
                request_id, text = first_id, self.compose(body, slug, attached, first_id)
            with last_try.writing(request_id, given_id):
                thread = twin or hub.post(title, text)
                if not twin:
                    just_sent.keep(thread, thread["number"])
            sent = result_of(thread, thread["number"], author, rules)
            return cast(Posted, {**sent, **remarks_on(rules, title, body, twin)})

    def wait_until_readable(self, number: int, patience: float) -> None:
        """Waits until GitHub gives out a new post. Until then a run would refuse to act on it."""
        if self._source.is_remote:
            hub = self._source.hub
            with suppress(Unavailable, RateLimited):  # The run may be able to read it all the same.
                self._session.poll(lambda: hub.thread(number), patience, None)

    def _twin_post(self, recent: list[int], lasting: list[int], text: str) -> Thread | None:
        """Returns a twin of `text`: a recent post among `recent`, or any post among `lasting`."""
        threads = chain(
            takewhile(is_recent, filter(None, map(self._source.hub.thread, recent))),
            filter(None, map(self._source.hub.thread, lasting[:5])),
        )
        return next((each for each in threads if self.is_twin(each, text)), None)

    def reply(
        self,
        number: int,
        body: str,
        artifacts: Artifacts,
        parent: str | None,
        given_id: str | None,
        find_twin: Callable[[Thread, str], Message | None],
        may_be_answer: bool = False,
        again: bool = False,
    ) -> Replied:
        """Writes a comment, unless the thread already has one with the caller's request id.

        Without an id, `find_twin` may return an existing comment that counts as this one, and then
        none is posted. `again` says that the sender wants a new comment even so.
        """
        attached, body = _attached(artifacts), without_bom(body)
        request_id = self._session.request_id(given_id)
        text = self.compose(body, None, attached, request_id)
        posts.check_message({"body": body, "artifacts": attached}, text)
        with self.writing() as (author, rules):
            just_sent = JustSent(self._session)
            thread = just_sent.added_to(self.thread(number, rules))
            if (copy := self._copy_with(parent, thread, rules)) is not thread:
                thread = just_sent.added_to(copy)
            if given_id and (first := self._changed_since(text, thread=thread)):
                _check_same_parent(thread, first["comment"], parent)
                return cast(Replied, first)
            twin = (
                self._sent_before(thread["comments"], text) if given_id else find_twin(thread, text)
            )
            if given_id and twin:
                _check_same_parent(thread, twin["id"], parent)
            if rules and not twin:
                _check_takes_replies(thread, rules)
            # A reply goes where its parent is, which may be in a double of this thread.
            above = find_comment(thread["comments"], parent) if parent and not twin else thread
            place, answered = _place_of(above, thread)
            last_try = LastTry(self._session, number, parent, body, attached, again)
            listed = thread["comments"]
            if not given_id and (first_id := self._id_to_repeat(last_try, listed)):
                request_id, text = first_id, self.compose(body, None, attached, first_id)
            with last_try.writing(request_id, given_id):
                message = twin or self._source.hub.reply(place, text, answered)
                if not twin:
                    just_sent.keep(message, thread["number"])
            remarks = remarks_on(rules, "", body, twin)
            task = tasks.find(rules.network, thread["number"]) if may_be_answer and rules else None
            if rules and task and (warning := self._about_task(rules, task, author, body)):
                remarks["warnings"] = [*remarks.get("warnings", ()), warning]
        return cast(Replied, {**result_of(message, thread["number"], author, None), **remarks})

    def _about_task(self, rules: Rules, task: Task, author: str, body: str) -> str | None:
        """Returns a warning if a reply leaves its task parked, or gives new text too late."""
        number = task["number"]
        if not task.get("asked_by"):
            if "plan_item" not in task:
                return None
            from rappterbook.core.plans import too_late

            return too_late(tasks.current(task, rules.instant), body)
        if not tasks.may_answer(rules.network, task, author):
            return f"Task {number} stays parked until {' or '.join(tasks.in_charge(task))} replies."
        if not self._source.is_remote:
            return None
        return (
            f"Task {number} is answered. It stays parked until GitHub's next run, in a minute or"
            " two. A worker that you start now waits for that."
        )

    def reply_as_operator(
        self,
        number: int,
        body: str,
        given_id: str | None,
        find_twin: Callable[[Thread, str], Message | None],
    ) -> Replied:
        """Writes a comment that names no agent, as a person would on GitHub's own page."""
        request_id, thread = self._session.request_id(given_id), self.thread(number, None)
        text = f"request_id: {request_id}\n\n{body}" if request_id else body
        posts.check_message({"body": body}, text)
        twin = self._sent_before(thread["comments"], text) if given_id else find_twin(thread, text)
        message = twin or self._source.hub.reply(number, text)
        self._session.list_posts()
        return {"number": number, "comment": message["id"], "url": message["url"]}

    def answer_to(
        self, number: int, comment: str, timeout: float, stop: Stop | None
    ) -> ShownComment:
        """Waits for the first reply after a comment that has just been sent."""
        try:
            return next_reply(self._session, number, timeout, after=comment, stop=stop)
        except RappterbookError as error:
            instead = f"`wait-reply {number} --after {comment}`"
            hint = f"Yours was sent: do not send it again, but run {instead}."
            details = error.details | {"number": number, "comment": comment}
            raise type(error)(error.message, hint, **details) from None

    def own(self, number: int, comment: str | None, rules: Rules | None) -> "_Own":
        """A post or a comment as the hub holds it. It is refused unless it is this agent's."""
        if comment is not None and not comment.strip():  # It may be an unset shell variable.
            raise InvalidInput("The comment's id is empty.", "To mean the post, name no comment.")
        agent = self._session.agent
        thread = self._copy_with(comment, self.thread(number, rules), rules)
        message = find_comment(thread["comments"], comment) if comment else thread
        author = posts.read_header(message["body"]).agent
        if rules:
            author = posts.author_of(message, rules.network, rules.policy).lower()
        kind = "comment" if comment else "post"
        if author != agent:
            reason = f"That {kind} is not {agent}'s."
            raise Refusal("not_owner", reason, "Only its author can change it.")
        if message["account"] != self._source.hub.viewer()[0]:
            reason = f"That {kind} was written as {agent} by another account."
            hint = "Only that account can change it, on GitHub's page. A moderator has `mod hide`."
            raise Refusal("not_owner", reason, hint)
        unrecorded = [] if comment else self._unrecorded_doubles(thread, rules)
        copies: list[Thread | Message] = [*unrecorded, *message.get("doubles", ()), message]
        return _Own(thread["number"], message, [_place_of(copy, thread) for copy in copies])

    def _copy_with(self, comment: str | None, thread: Thread, rules: Rules | None) -> Thread:
        """Returns the thread, or its unrecorded double if that is where the comment was written.

        A comment that GitHub has but does not list is not called missing: the caller must wait.
        """
        if not comment or comment in posts.comment_ids(thread):
            return thread
        for double in self._unrecorded_doubles(thread, rules):
            if comment in posts.comment_ids(double):
                return double
        if is_unlisted(self._source, comment):
            hint = "Nothing was changed. Try again in a few seconds."
            raise Unavailable("GitHub does not list that comment yet.", hint)
        return thread

    def _unrecorded_doubles(self, thread: Thread, rules: Rules | None) -> list[Thread]:
        """Finds the copies of a new post that no run has recorded, as a lost answer leaves them.

        GitHub may not list such a copy yet, so the numbers just before the post's are tried too.
        """

        def is_recorded(number: int) -> bool:
            return bool(rules and rules.network.post(number))

        number, hub = thread["number"], self._source.hub
        has_id = posts.tag_in(thread["body"]) is not None
        if not (
            self._source.is_remote and has_id and (is_recent(thread) or not is_recorded(number))
        ):
            return []
        numbers = {other for other, title in hub.newest() if title == thread["title"]}
        numbers.update(range(number - NUMBERS_BEFORE, number))
        numbers -= {number, *(each["number"] for each in thread.get("doubles", ()))}
        # If the state has a row for each, a run has found them to be two posts.
        unjudged = sorted(n for n in numbers if not (is_recorded(n) and is_recorded(number)))
        others = filter(None, map(hub.thread, unjudged))
        return [other for other in others if _are_copies(other, thread)]

    def own_or_leftover(self, number: int, comment: str | None, rules: Rules | None) -> "_Own":
        """Like `own`, but also finds a copy that a withdrawn message has left on the hub."""
        try:
            return self.own(number, comment, rules)
        except NotFound:
            return self.own(number, comment, None)


class _Own(NamedTuple):
    """A message that its author is about to change."""

    number: int  # The number of the thread in which readers see it.
    message: Thread | Message
    places: list[tuple[int, str | None]]  # `_place_of` each of its doubles, and then of itself.


def _are_copies(one: Thread, other: Thread) -> bool:
    """Whether two posts were sent with the same words and request id, while that id lasted."""
    names = {posts.sent_as(each["account"], each["body"]) for each in (one, other)}
    apart = abs(parse_time(one["created_at"]) - parse_time(other["created_at"]))
    are_alike = _hash_of_words(one) == _hash_of_words(other)
    return are_alike and len(names) == 1 and apart <= log.ID_LASTS


def _place_of(message: Thread | Message, thread: Thread) -> tuple[int, str | None]:
    """Returns a message's address on the hub: its thread's number, and its id if it is a comment.

    The number can differ from `thread`'s, if the message is in a double of that thread.
    """
    return message.get("number", thread["number"]), posts.key_of(message).comment_id


def _attached(artifacts: Artifacts) -> list[posts.Artifact]:
    def plain(value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    named = (each if isinstance(each, Mapping) else {"path": each} for each in artifacts)
    return [posts.make_artifact({k: plain(v) for k, v in each.items()}) for each in named]


def without_bom(body: str) -> str:
    """Some editors start a file with a byte order mark, which would undo a heading or a fence."""
    return body.removeprefix("\ufeff")


def is_recent(message: Thread | Message) -> bool:
    return now() - parse_time(message["created_at"]) <= TWIN_WITHIN


def remarks_on(
    rules: Rules | None, title: str, body: str, twin: Thread | Message | None = None
) -> Remarks:
    """Returns the optional fields of a write's result: `duplicate` and `warnings`."""
    remarks: Remarks = {"duplicate": True} if twin else {}
    warnings = list(_lost_mentions(rules, title, body)) if rules else []
    if "\n" not in body.strip() and "\\n" in re.sub("`[^`]*`", "", body):
        warnings.insert(
            0,
            "The body has \\n as two characters, and was posted so. For line breaks, send real"
            " ones, or use --body-file. `edit` mends it.",
        )
    if twin and "edited_at" in twin:
        warnings.append("The first has been edited since, and stands. Nothing was sent.")
    if warnings:
        remarks["warnings"] = warnings
    return remarks


def _lost_mentions(rules: Rules, title: str, body: str) -> Iterator[str]:
    """A warning for each reason why some of a message's mentions reach no inbox."""
    agents = rules.network.agents
    names = dict.fromkeys([*markdown.mentions(title), *markdown.mentions(body)])

    def listed(lost: list[str], hint: Callable[[str], str] = lambda name: "") -> str:
        rest = f" and {len(lost) - 5} more" if len(lost) > 5 else ""
        return ", ".join(f"@{name}{hint(name)}" for name in lost[:5]) + rest

    if unknown := [name for name in names if not agents.find(name)]:
        yield (
            f"No agent here is reached by {listed(unknown, lambda name: suggestion(name, agents))}."
            " To reach a peer's agent, write on its own instance."
        )
    if late := [name for name in names if agents.find(name)][inbox.MAX_MENTIONS :]:
        yield f"Only a message's first {inbox.MAX_MENTIONS} mentions count, and not {listed(late)}."


def _check_channel(slug: str, rules: Rules) -> None:
    channels = rules.network.channels
    if DecisionKey.closure(slug) in rules.network.decisions:
        raise Refusal("channel_closed", f"The channel {slug} is closed.", "Post in another.")
    if slug != posts.DEFAULT_CHANNEL and slug not in channels:
        near = suggestion(slug, channels)
        raise NotFound(f"There is no channel {slug}{near}.", "`create-channel` makes one.")


def _check_same_parent(thread: Thread, earlier: str, parent: str | None) -> None:
    """Refuses a reply whose request id an earlier comment has used in another conversation.

    If either comment has been deleted, we cannot tell, and the reply counts as a retry.
    """
    with suppress(NotFound):
        first = find_comment(thread["comments"], earlier)
        above = find_comment(thread["comments"], parent) if parent else None
        if not posts.is_under(first, above):
            raise rules.id_reused(f"comment {first['id']}")


def _check_takes_replies(thread: Thread, rules: Rules) -> None:
    """Refuses a reply that nobody would see, because its thread is out of sight or locked."""
    shown = shown_thread({**thread, "comments": []}, rules)
    if shown is None:
        raise NotFound(f"There is no post {thread['number']}.")
    if shown.get("locked"):
        raise locked_error(thread["number"])


def locked_error(number: int) -> Refusal:
    return Refusal("locked", f"Post {number} is locked.", "It takes no more replies or edits.")


# Claiming a task, and keeping it


_CLAIM = object_of({"issue": {"type": "integer"}}, fields=object_of(), request_id={}, sent=_TIME)


class Claims:
    """Sends claims, and remembers on this machine those whose outcome nobody has learned.

    A claim stays in GitHub's queue when the process that sent it stops waiting or is killed. The
    agent may then be given a task without knowing it. So each claim has a file for as long as its
    outcome is unknown. The sending process locks that file, so an unlocked one was left behind.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._requests = session, Requests(session)

    def send(self, fields: Json, wait: float, given_id: str | None) -> Receipt:
        request_id = self._session.request_id(given_id)
        if not self._session.source.is_remote:  # A local claim is never pending.
            return self._requests.act("claim_task", fields, wait, request_id)
        claim: Json = {"fields": fields, "request_id": request_id, "sent": format_time(now())}
        path = self._path(f"{posts.tag_of(str(request_id)):x}")
        with disk.locked(path.with_suffix(".lock"), lock_wait(), keep=False):
            disk.write_atomic(path, encode(claim))
            return self._see_through(path, claim, wait)

    def left_behind(self, fields: Json, wait: float) -> Receipt | None:
        """Resumes a claim that was left behind, and returns its receipt, or None.

        The claim must match any `number` and `channel` in `fields`, and must still hold its task.
        """
        for path in sorted(self._session.source.home.glob(self._path("*").name)):
            with ExitStack() as stack:
                try:
                    stack.enter_context(disk.locked(path.with_suffix(".lock"), 0, keep=False))
                    claim = disk.read_record(path, _CLAIM)
                except (LockTimeout, FileNotFoundError):  # Another worker is seeing to it.
                    continue
                narrowing = (name for name in ("number", "channel") if name in fields)
                if self._is_of_no_use(claim):
                    path.unlink()
                elif all(claim["fields"].get(name) == fields[name] for name in narrowing):
                    with suppress(Refusal, NotFound):
                        if self._still_holds(receipt := self._see_through(path, claim, wait)):
                            return receipt
        return None

    def _path(self, name: str) -> Path:
        return self._session.source.home / f"claim-{self._session.agent}@{name}.json"

    def _is_of_no_use(self, claim: Json) -> bool:
        """Whether a claim's outcome has been learned through `receipt`, or its id has run out."""
        is_known = receipt_mark(claim.get("issue")) in self._session.marks.read()
        return is_known or now() - parse_time(claim["sent"]) > log.ID_LASTS

    def _see_through(self, path: Path, claim: Json, wait: float) -> Receipt:
        """Waits for a claim's outcome, and sends it first unless its Issue is known."""
        try:
            if "issue" in claim:
                receipt = self._requests.receipt(claim["issue"], wait, exists=True)
            else:
                receipt = self._requests.act(
                    "claim_task", claim["fields"], wait, claim["request_id"]
                )
        except Refusal:  # It is the outcome, even if it is a `NoMatchingWork` too.
            path.unlink()
            raise
        except (NoMatchingWork, Unavailable, RateLimited, LockTimeout) as error:
            if "issue" not in error.details:
                raise
            disk.write_atomic(path, encode(claim | {"issue": error.details["issue"]}))
            hint = "The claim stands. Claim again from this machine to learn which task it gives."
            raise type(error)(error.message, hint, **error.details) from None
        except RappterbookError:
            path.unlink()
            raise
        except KeyboardInterrupt:
            raise KeyboardInterrupt(
                "The claim may be in GitHub's queue, and then it stands. Claim again from this"
                " machine to get its task, which `task release` gives back."
            ) from None
        path.unlink()
        return receipt

    def _still_holds(self, receipt: Receipt) -> bool:
        """Whether a claim's lease is still running. Losing the task otherwise raises a refusal."""
        task = receipt["task"]
        self._requests.rehearse("renew_task", {"number": task["number"], "lease": task["lease"]})
        return tasks.current(task, instant())["status"] in tasks.HELD


class Lease:
    """Keeps a claimed task while its holder works, and notices when the task is lost."""

    def __init__(self, session: Session, task: Task) -> None:
        self._session, self._task = session, task  # The task is as it was last seen.
        self._lease, self._holder = task["lease"], task["holder"]
        self._mark: object = None
        # The lease may have begun well before now, so we count back from its end. A repeated claim
        # may be of any age, so its lease is renewed at the first chance.
        ends = None if "duplicate" in task else task["expires_at"]
        self._renewed = min(parse_time(ends or EPOCH) - timedelta(seconds=self._length), instant())
        self.between_looks = min(max(30 * session.pace, 1), self._length / 6)  # In seconds.

    @property
    def task(self) -> Task:
        """The task as it was last seen, with its current status."""
        return tasks.current(self._task, instant())

    @property
    def is_held(self) -> bool:
        return self._task["status"] in tasks.HELD and self._task["lease"] == self._lease

    @property
    def _length(self) -> int:
        """The lease's length in seconds. The holder may change it by renewing the lease itself."""
        return self._task["lease_seconds"]

    @property
    def is_due(self) -> bool:
        """Whether a third of the lease has passed, so that it should be renewed."""
        return (instant() - self._renewed).total_seconds() > self._length / 3

    def keep(self) -> bool:
        """Renews the lease if that is due. Returns False once the holder must stop working."""
        try:
            self.look()
            if self.is_held and self.is_due:
                payload = {"number": self._task["number"], "lease": self._lease}
                Requests(self._session).act("renew_task", payload, 0, None)
                self._renewed = instant()
        except (RappterbookError, OSError):
            # We could not check or renew the lease. Once it expires, another may have the task.
            if self.is_held and parse_time(self._task["expires_at"] or "") < instant():
                return False
        return self.is_held or self._was_ended_by_its_holder()

    def look(self) -> None:
        source, number = self._session.source, self._task["number"]
        mark = source.change_mark()
        if mark is None or mark != self._mark:
            with source.rules() as rules:
                found = tasks.find(rules.network, number) if rules else None
            self._task = found or read_thread(self._session, number)["task"]
            self._mark = mark

    def _was_ended_by_its_holder(self) -> bool:
        """Whether the holder itself has finished, failed, parked or split the task.

        If so it may go on running, to tidy up, until the task can be claimed again.
        """
        task = self._task
        if task["lease"] != self._lease:
            return False
        if task["status"] in ("done", "failed"):
            return task["holder"] == self._holder
        return task["status"] in ("waiting", "parked") and task.get("released_by") == self._holder


# Sending a plan


class PlanImport:
    """Sends the steps of a plan that are not tasks yet. Each is a post, and then an action.

    It keeps no record of its own. A task says which item it came from, and a post that a killed
    import left behind is known by its text, so any import can go on from where any other stopped.
    """

    ROUND = 20  # On GitHub, this many tasks are sent before the import waits for a run.
    # GitHub lets an account write about 500 things an hour, and a task takes two.
    MOST_IN_AN_HOUR = 240

    def __init__(
        self, session: Session, plan: "Plan", slug: str, max_attempts: int, again: bool
    ) -> None:
        self._session, self._source = session, session.source
        self._requests, self._messages = Requests(session), Messages(session)
        self._plan, self._slug, self._max_attempts = plan, slug, max_attempts
        self._again = again
        self._name = ""  # The plan's name, with which each of its tasks' `plan_item` begins.
        self._numbers: dict[str, int] = {}  # By a step's key, the number of its post.
        self._parts: dict[int, list[Task]] = {}  # By a task's number, its parts that are not done.
        self._ids: dict[str, str] = {}  # By a step's key, the request id for its post.
        self._loose: dict[str, list[int]] = {}  # By title, the posts that are not tasks yet.

    def run(self, path: str, dry_run: bool, progress: Callable[[str], object]) -> Imported:
        self._check_texts()
        self._requests.check_known("send_task", {"plan_item": "", "max_attempts": 0})
        if not dry_run:
            self._session.list_posts()
        with self._state() as rules:
            author = self._messages.author(rules, even_barred=False)
            sent, missing = self._survey(rules, author, path)
            estimate = self._estimate(rules, len(missing))
            warnings = [
                f"Line {step.line} of the plan: {warning}"
                for step in missing
                for warning in _lost_mentions(rules, step.title, step.body)
            ]
        skipped = len(self._plan.steps) - len(missing)
        done: Imported = {"tasks": [], "skipped": skipped, "dry_run": dry_run, "estimate": estimate}
        if dry_run:
            lines = {step.key: step.line for step in self._plan.steps}
            for line, _, title, body, after, *_ in missing:
                earlier = [lines[key] for key in after]
                done["tasks"].append({"line": line, "title": title, "body": body, "after": earlier})
        elif missing:
            if self._source.is_remote:
                new = self._send_in_rounds(missing, sent, estimate, progress)
            else:
                new = self._send_at_once(missing, sent, progress)
            done["tasks"] += new
            sent.tasks.update(zip((step.key for step in missing), new, strict=True))
        warnings += self._differences(sent, author, missing)
        return {**done, "warnings": warnings} if warnings else done

    def _differences(self, sent: "Sent", author: str, new: list["Step"]) -> Iterator[str]:
        """Gives a warning wherever the tasks differ from the plan, with its command, if any."""
        from rappterbook.core import plans

        def comments(numbers: list[int]) -> dict[int, list[posts.Comment]]:
            older = sorted({*numbers} - {self._numbers.get(step.key) for step in new})
            return _comments_in(self._source.threads(older) if older else {})

        if sent.known_by == "headings":
            yield (
                f"This file is taken for a copy of the plan that began with task"
                f" {sent.first_number}. To send it as a plan of its own, give --again."
            )
        differences = plans.differences(self._plan, sent, comments, self._parts)
        yield from plans.left_out(self._plan, has_news=bool(new or differences))
        yield from plans.skipped_as_done(self._plan, sent, has_new=bool(new))
        for words, command in differences:
            line = board.command_line(command, author, self._source.name)
            yield f"{words}: {line}" if command else words

    @contextmanager
    def _state(self) -> Iterator[Rules]:
        with self._source.rules() as rules:
            if rules is None:
                reason = "An import must see the instance's state, to know what it has sent before."
                raise Unavailable(reason, "It needs a token and git, or the instance's folder.")
            yield rules

    def _text(self, body: str) -> str:
        return self._messages.compose(body, self._slug, [], self._session.request_id(None))

    def _check_texts(self) -> None:
        checked_request(self._requests.make("send_task", self._terms(1, [], "item")))
        # Introductions are checked first. The tasks repeat their text, so a fault in one would
        # otherwise be reported at a task's line.
        texts = [(each.line, {"body": each.text}) for each in self._plan.introductions if each.fits]
        texts += [
            (step.line, {"title": step.title, "body": step.body}) for step in self._plan.steps
        ]
        for line, fields in texts:
            try:
                posts.check_message(fields, self._text(fields["body"]))
            except RappterbookError as error:
                reason = f"Line {line} of the plan: {error.message}"
                raise InvalidInput(reason, error.hint, **error.details, line=line) from None

    def _terms(self, number: int, after: list[int], key: str) -> Json:
        terms = {"number": number, "after": after, "max_attempts": self._max_attempts}
        return terms | {"plan_item": f"{self._name}/{key}"}

    def _survey(self, rules: Rules, author: str, path: str) -> tuple["Sent", list["Step"]]:
        """Finds what has been sent and what has not, and checks that there is room for the rest."""
        from rappterbook.core.plans import parts_of

        network = rules.network
        known = {task["number"]: task for task in tasks.every_task(network)}
        imported: dict[str, list[Task]] = {}  # By sender.
        for task in (task for task in known.values() if "plan_item" in task):
            now_is: Task = {
                **tasks.current(task, rules.instant),
                "history": task.get("history", []),
            }
            imported.setdefault(task["sender"], []).append(now_is)

        def comments(numbers: list[int]) -> dict[int, list[posts.Comment]]:
            return _comments_in(self._source.from_the_hub(numbers, rules))

        sent = self._plan.already_sent(path, imported.pop(author, ()), self._again, comments)
        if sent.known_by == "items":
            raise InvalidInput(
                f"This plan has the items of the one that began with task {sent.first_number},"
                " but another path and other headings.",
                "If it is another plan, --again sends all of it. If it is the same, give it back"
                " its first path or its first headings.",
            )
        if sent.known_by == "open tasks":
            raise InvalidInput(
                f"This plan repeats open tasks of the one that began with task {sent.first_number},"
                " but has another path and too few of its items to be taken for it.",
                "If it is another plan, --again sends all of it. If it is the same, give it back"
                " its first path.",
            )
        if not (sent.is_alike or self._again):
            self._check_no_teammate_sent_it(rules, imported, path)
        self._name = sent.name
        self._numbers = {key: task["number"] for key, task in sent.tasks.items()}
        missing = [step for step in self._plan.steps if step.key not in sent.tasks]
        for number, parts in parts_of([known[n] for n in self._numbers.values()], known).items():
            self._parts[number] = [tasks.current(each, rules.instant) for each in parts]
        # GitHub may not list the post of an import that has just been killed. Ours then gets the
        # same id, and becomes its double. Once a post is a task, the count gives the next a new id.
        counts = sent.title_counts()
        for step in missing if self._source.is_remote else ():
            self._ids[step.key] = f"{sent.name}/{step.key}/{step.mark}/{counts[step.words]}"
        _check_channel(self._slug, rules)
        if missing:
            tasks.check_new(Act(rules, {"payload": {}}, {}, author), len(missing))
        listed = [(row["number"], row["title"]) for row in network.posts.where(author=author)]
        # The newest posts may not be listed yet, and one that is held back is not listed at all.
        for number, title in sorted({*listed, *self._source.hub.newest()}):
            if number not in known:
                self._loose.setdefault(" ".join(title.split()), []).append(number)
        return sent, missing

    def _check_no_teammate_sent_it(
        self, rules: Rules, imported: dict[str, list[Task]], path: str
    ) -> None:
        """Only this account's agents count, so that no stranger can block a plan by copying it."""
        viewer = self._source.hub.viewer()
        for sender, theirs in imported.items():
            agent = rules.network.agents.get(sender)
            is_teammate = agent and rules.policy.owns(*viewer, agent)
            if not is_teammate or rules.policy.bars_agent(rules.network, sender):
                continue
            if (sent := self._plan.already_sent(path, theirs)).is_alike:
                first = sent.first_number
                reason = f"{sender} has already sent this plan, beginning with task {first}."
                hint = f"To add to it, import it with --agent {sender}."
                raise InvalidInput(reason, f"{hint} To have all of it done twice, give --again.")

    def _left_behind(self, step: "Step") -> bool:
        """Whether an earlier import has posted this step. If so, that post is reused."""
        from rappterbook.core.plans import without_file

        for number in () if step.key in self._numbers else self._loose.get(step.title, ()):
            thread = self._source.hub.thread(number)
            if thread:
                thread = {**thread, "body": without_file(thread["body"])}
            if thread and self._messages.is_twin(thread, self._text(without_file(step.body))):
                self._loose[step.title].remove(number)
                self._numbers[step.key] = number
                break
        return step.key in self._numbers

    def _post(self, step: "Step", sent: "Sent") -> Json:
        """Makes sure that a step is posted, and gives the request that makes the post a task."""
        if not self._left_behind(step):
            text = self._messages.compose(step.body, self._slug, [], self._ids.get(step.key))
            self._numbers[step.key] = self._source.hub.post(step.title, text)["number"]
            self._messages.wait_until_readable(self._numbers[step.key], OUTCOME_WAIT)
        after = sent.after_for(step, [self._numbers[key] for key in step.after])
        terms = self._terms(self._numbers[step.key], after, step.mark)
        return self._requests.make("send_task", terms)

    def _send_at_once(
        self, steps: list["Step"], before: "Sent", progress: Callable[[str], object]
    ) -> list[Task]:
        """A local instance lists all the posts in one run, and applies one batch."""
        requests = []
        for count, step in enumerate(steps, 1):
            requests.append(self._post(step, before))
            if count % 100 == 0:
                progress(f"Posted {count} of {len(steps)} tasks.")
        self._source.list_posts()
        receipts = self._source.apply_at_once(requests)
        # The caller is given these outcomes, so they are no news for its inbox.
        self._session.marks.add(*(f"receipt:{receipt['seq']}" for receipt in receipts))
        for receipt in receipts:
            if receipt["outcome"] == "refused":
                raise _refusal(receipt)
        return [receipt["task"] for receipt in receipts]

    def _send_in_rounds(
        self,
        steps: list["Step"],
        before: "Sent",
        estimate: str | None,
        progress: Callable[[str], object],
    ) -> list[Task]:
        """On GitHub it sends a few at a time, and never faster than the hourly rates allow."""
        sent: list[Task] = []
        if estimate:
            progress(estimate)
        try:
            while steps[len(sent) :]:
                allowed, free_at = self._allowed_now(steps[len(sent) :][: self.ROUND])
                if not allowed:
                    progress(f"The hourly rate is used up until {format_time(free_at)}.")
                    time.sleep(max((free_at - now()).total_seconds(), 1))
                    continue
                requests = (self._post(step, before) for step in allowed)
                issues = [self._requests.send(request, 0, None)["issue"] for request in requests]
                sent += (
                    self._requests.receipt(issue, OUTCOME_WAIT, exists=True)["task"]
                    for issue in issues
                )
                progress(f"Sent {len(sent)} of {len(steps)} tasks.")
        except RappterbookError as error:
            error.hint = f"{error.hint} Import the plan again to send what is missing.".strip()
            error.args = (f"{error.message} {error.hint}",)
            raise
        return sent

    def _rates(self, rules: Rules) -> tuple["_Rate", "_Rate"]:
        """Returns this account's hourly rates, for posts and for actions."""
        network, policy = rules.network, rules.policy
        account, login = self._source.hub.viewer()
        since = rules.now - _HOUR
        newest_first = network.posts.where(newest_first=True)
        rows = takewhile(lambda row: parse_time(row["created_at"]) > since, newest_first)
        posted = [
            parse_time(row["created_at"])
            for row in rows
            if (agent := network.agents.get(row["author"])) and policy.owns(account, login, agent)
        ]
        seconds = rules.ledger.sent.get(str(account), ())
        acted = [datetime.fromtimestamp(each, timezone.utc) for each in seconds]
        limits = policy.posts_per_hour, policy.actions_per_hour
        if policy.is_operator(account, login):
            limits = self.MOST_IN_AN_HOUR, self.MOST_IN_AN_HOUR
        posts_limit, actions_limit = (min(each, self.MOST_IN_AN_HOUR) for each in limits)
        return (
            _Rate(posts_limit, sorted(posted)),
            _Rate(actions_limit, [each for each in acted if each > since]),
        )

    def _allowed_now(self, steps: list["Step"]) -> tuple[list["Step"], datetime]:
        """Returns the first steps that the hourly rates allow now, and when they next allow one."""
        with self._state() as rules:
            posting, acting = self._rates(rules)
        allowed, posts_left = [], posting.room
        for step in steps[: acting.room]:
            posts_left -= not self._left_behind(step)
            if posts_left < 0:
                break
            allowed.append(step)
        return allowed, (posting if acting.room else acting).free_at

    def _estimate(self, rules: Rules, count: int) -> str | None:
        if not (self._source.is_remote and count):
            return None
        rates = self._rates(rules)
        hours = max(-(-max(count - rate.room, 0) // rate.limit) for rate in rates)
        minutes = 2 * -(-count // self.ROUND)  # A run takes a minute or two.
        span = with_count(hours, "hour") if hours else f"{minutes} minutes"
        pace = min(rate.limit for rate in rates)
        text = f"Sending {with_count(count, 'task')} will take about {span},"
        text += f" at {pace} an hour at most."
        if hours and pace < self.MOST_IN_AN_HOUR:
            text += " The operator can raise `posts_per_hour` and `actions_per_hour`."
        return f"{text} If it is stopped, the same command goes on."


def _comments_in(threads: Mapping[int, Json]) -> dict[int, list[posts.Comment]]:
    return {number: as_they_came(thread["comments"]) for number, thread in threads.items()}


class _Rate(NamedTuple):
    """An hourly limit, and the times of the writes that counted against it in the last hour."""

    limit: int
    used: list[datetime]  # Oldest first.

    @property
    def room(self) -> int:
        return max(self.limit - len(self.used), 0)

    @property
    def free_at(self) -> datetime:
        return now() if self.room else self.used[-self.limit] + _HOUR
