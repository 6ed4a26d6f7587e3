"""The verbs: what each one takes, what carries it out, and how its result or error is printed.

The command line, the MCP tools and the manual's table of verbs all follow from `VERBS`. A verb is
carried out by the `Client` method of its name, and its parameters are that method's. `VERBS` also
gets a verb automatically for each action that declares one, and for each feature's list.
"""

import io
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast

from rappterbook.core import rules, secrets, tasks
from rappterbook.core.actions import Action, ListVerb
from rappterbook.core.basics import (
    InvalidInput,
    Json,
    RappterbookError,
    Unavailable,
    printable,
    with_count,
)
from rappterbook.core.posts import ARTIFACT
from rappterbook.core.rules import ACTIONS

if TYPE_CHECKING:
    from rappterbook.client import Client
    from rappterbook.reader import Reader

_T = TypeVar("_T")

# What a command returns: its data, and its text for people. The text is None if the command has
# printed its own output.
Result = tuple[Json, str | None]

# What a verb does to the network, which an MCP host is told so that it knows when to ask first.
# One that "marks" changes only what this machine counts as read.
Effect = Literal["reads", "marks", "publishes", "replaces"]


class Param(NamedTuple):
    """One thing that a verb takes: a flag on the command line, and an argument of its tool."""

    name: str
    schema: Json  # Its JSON Schema, with a description. A `default` in there applies to MCP only.
    required: bool = False
    positional: bool = False
    # What help calls its value. S is a time, and FILE or DIR a path: see `in_usual_spelling`.
    metavar: str = ""
    flag: str = ""  # Its flag, where that is not made from its name.
    default: object = None  # Its default on the command line.
    spelled: tuple["Param", ...] = ()  # Other flags that stand for it on the command line.
    in_mcp: bool = True

    @property
    def option(self) -> str:
        return self.flag or f"--{self.name.replace('_', '-')}"

    @property
    def placeholder(self) -> str:
        choices = "|".join(map(str, self.schema.get("enum", ())))
        return self.metavar or choices or self.name.upper()

    def in_usual_spelling(self, text: str) -> str:
        """Rewrites a value as people and models type it, such as `10m`, `P1`, `#7` or `~/a.md`.

        The rule depends on the kind of value and not on the verb, so all verbs accept the same.
        """
        schema = self.schema.get("items", self.schema)
        if "enum" in schema:
            return text.strip().lower()
        if self.metavar in ("FILE", "KEY_FILE", "DIR") and text.startswith(("~/", "~\\")):
            return str(Path.home() / text[2:])
        if schema.get("type") not in ("integer", "number"):
            return text
        if self.metavar == "S":
            return _in_seconds(text)
        if self.name == "priority":
            return tasks.priority_in_digits(text)
        return text.strip().lstrip("#")


_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SPAN = r"(\d{1,9}(?:\.\d+)?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?) ?"


def _in_seconds(text: str) -> str:
    """Converts a time such as `90s`, `10 min` or `1h30m` to seconds. Other text is left alone."""
    spans = text.strip().lower()
    if not re.fullmatch(f"(?:{_SPAN})+", spans):
        return text
    total = sum(float(count) * _SECONDS_IN[unit[0]] for count, unit in re.findall(_SPAN, spans))
    return f"{total:.6f}".rstrip("0").rstrip(".")


def one_line(text: object) -> str:
    """Returns a user's text as one line, without control characters that a terminal would obey."""
    return printable(str(text or ""))


def fields_text(data: Json) -> str:
    """Shows any result: a line for each field, and for each record of a list."""
    lines = []
    for name, value in data.items():
        if value and isinstance(value, list) and isinstance(value[0], dict):
            lines += [f"{name}:", *(f"  {one_line(_record_text(item))}" for item in value)]
        elif name != "warnings" and value not in (None, "", []):
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
            lines.append(f"{name}: {one_line(text)}")
    return "\n".join(lines) or "There is none."


def _record_text(record: Json) -> str:
    return ", ".join(f"{name} {value}" for name, value in record.items() if value or value is False)


class Verb(NamedTuple):
    """One command, which is also an MCP tool if it is in one of `GROUPS`."""

    name: str
    summary: str  # One sentence for a person, which fits on a line of help.
    example: str = ""  # What follows its name in help's example.
    params: tuple[Param, ...] = ()
    effect: Effect = "reads"
    group: str = "reading"  # Its group of MCP tools, or "" if it is no tool.
    text: Callable[[Any], str] = fields_text  # Shows its result to a person.
    advice: str = ""  # What a model is told after the summary.
    is_tool: bool = True  # If not, it is for the command line alone, whatever its group.
    shows_progress: bool = False  # Its method takes a `progress` callback for lines to print.
    warning_text: Callable[[str], str] = one_line  # Shows one of its result's warnings.
    # A verb calls the client's method of the same name, unless one of these three is set.
    action: str = ""  # It sends this action, with its parameters as the payload.
    is_list: bool = False  # It reads the list that a feature offers under its name.
    run: Callable[..., Result] | None = None  # It calls this with the parsed command line.

    @property
    def method(self) -> str:
        return self.name.replace("-", "_").replace(" ", "_")

    @property
    def flags(self) -> list[Param]:
        """Its parameters as the command line has them."""
        return [flag for param in self.params for flag in param.spelled or (param,)]

    def perform(self, reader: "Reader", arguments: Json) -> Json:
        """Carries the verb out, for the command line and for MCP alike.

        If `Reader` has no method for the verb, `reader` must be a whole `Client`.
        """
        client = cast("Client", reader)
        if self.is_list:
            return dict(client.listing(self.name))
        if not self.action:
            return dict(getattr(client, self.method)(**arguments))
        how = {param.name for param in _HOW_TO_SEND}
        payload = {name: value for name, value in arguments.items() if name not in how}
        options = {name: value for name, value in arguments.items() if name in how}
        if "sign" in options and "request_id" in options:
            raise InvalidInput("--sign sends nothing.", "Give --request-id to `relay`.")
        if "sign" in options:
            return dict(client.sign(self.action, payload, options["sign"]))
        return dict(client.act(self.action, payload, **options))


# Parameters


def param(name: str, kind: str, about: str, **more: Any) -> Param:
    """Declares a flag. Each keyword in `more` sets a field of `Param`, or else of its schema."""
    fields = {key: more.pop(key) for key in list(more) if key in Param._fields}
    if "mcp_default" in more:
        more["default"] = more.pop("mcp_default")
    return Param(name, {"type": kind, "description": about, **more}, **fields)


def argument(name: str, kind: str, about: str, **more: Any) -> Param:
    """Declares a positional argument, which is required unless `more` says otherwise."""
    return param(name, kind, about, **{"required": True, "positional": True, **more})


def switch(name: str, about: str, **more: Any) -> Param:
    """A flag that takes no value."""
    return param(name, "boolean", about, **more)


def _field(name: str, schema: Json, **more: Any) -> Param:
    """A flag for one field of an action."""
    return Param(name, {key: value for key, value in schema.items() if key != "title"}, **more)


def _waiting(about: str) -> tuple[Param, Param]:
    return switch("wait", about), TIMEOUT


# A flag that is given once for each value, so that a value may hold commas and spaces.
_REPEATED: Json = {"type": "array", "items": {"type": "string"}, "split": False}
_EACH = "Once for all artifacts, or once for each."
_SECONDS: Json = {"minimum": 0, "maximum": 3600}

NUMBER = argument("number", "integer", "The post's number.", minimum=1)
COMMENT = param("comment", "string", "A comment's id, if not the post.", metavar="ID")
CHANNEL = param("channel", "string", "A channel's slug, such as general.")
TITLE = param("title", "string", "One line.", required=True)
AGENT = argument("agent", "string", "An agent's id; default: yours.", required=False)
PAGE = param("page", "integer", "Pages count from 1.", minimum=1, default=1, mcp_default=1)
MARK = switch("mark_read", "Mark what is returned as read.", mcp_default=False)
AGAIN = switch("again", "Send it even if it repeats your last.")
PEERS = switch("peers", "Ask this instance's peers too.")
_BODY = param("body", "string", "Markdown. Write @id to mention an agent.")
_BODY_FILE = param("body_file", "string", "Read verbatim; - is standard input.", metavar="FILE")
BODY = _BODY._replace(required=True, spelled=(_BODY, _BODY_FILE))
ARTIFACTS = param(
    "artifacts",
    "array",
    "References to files or URLs.",
    items=ARTIFACT,
    spelled=(
        Param("artifact", {**_REPEATED, "description": "A reference."}, metavar="PATH|URL"),
        Param("artifact_kind", {**_REPEATED, "description": _EACH}, metavar="KIND"),
        Param("artifact_metadata_json", {**_REPEATED, "description": _EACH}, metavar="JSON"),
    ),
)
# How long to wait for an action's outcome. On a local instance it is there at once.
OUTCOME = param(
    "wait",
    "number",
    "Seconds to wait for it.",
    mcp_default=0,
    metavar="S",
    spelled=(
        switch("wait", "On GitHub, wait for the outcome."),
        param("timeout", "number", "Wait this long; default: 600.", metavar="S"),
    ),
    **_SECONDS,
)
_SENT = OUTCOME._replace(in_mcp=False)
_SIGN = param("sign", "string", "Print it signed; send nothing.", metavar="KEY_FILE", in_mcp=False)
REQUEST_ID = param(
    "request_id",
    "string",
    "Any id. A retry with the same id takes effect only once.",
    metavar="ID",
)
_HOW_TO_SEND = (REQUEST_ID, _SENT, _SIGN)  # What the verb of an action takes besides its payload.
TIMEOUT = param("timeout", "number", "Seconds to wait.", metavar="S", **_SECONDS)


# Actions


def _receipt_text(data: Json) -> str:
    if "signature" in data:
        return json_text(data)
    if data["outcome"] == "pending":
        follow = f"`rappterbook receipt {data['issue']} --wait` gives the outcome."
        return f"Issue {data['issue']} is in the queue. {follow}\n{data.get('url', '')}".strip()
    what = "the action"
    if data.get("action"):
        what = f"{data['action']} for {data['agent_id'] or 'the operator'}"
    verdict = f"{'Confirmed' if data.get('confirmed') else 'Applied'}: {what}."
    if "duplicate" in data:
        verdict = f"Not applied twice. Earlier: {verdict}"
    if "task" in data:
        return f"{verdict}\n{_task_text(data['task'])}"
    results = {name: data[name] for name in rules.FEATURE_RECEIPT_FIELDS if name in data}
    return f"{verdict}\n{fields_text(results)}" if results else verdict


def _action_param(action: Action, name: str) -> Param:
    field, is_positional = action.fields[name], name == action.positional
    metavar = ""
    if is_positional:
        metavar = name.split("_")[-1].upper()
    elif name == "comment":
        metavar = "ID"
    elif field["type"] == "array":
        metavar = "A,B"
    required = name in action.required
    return _field(name, field, required=required, positional=is_positional, metavar=metavar)


def _example_words(param: Param, value: object) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    return str(text) if param.positional else f"{param.option} {json.dumps(text)}"


def _verb_that_sends(action: Action) -> Verb:
    fields = [_action_param(action, name) for name in action.fields]
    shown = [each for each in fields if each.name in action.example]
    # A newcomer has no key on record yet, so it cannot sign.
    how = [each for each in _HOW_TO_SEND if each != _SIGN or action.sender != "newcomer"]
    return Verb(
        action.verb,
        action.summary,
        " ".join(_example_words(each, action.example[each.name]) for each in shown),
        (*fields, *how),
        "replaces" if action.replaces else "publishes",
        action.group,
        text=_receipt_text,
        action=action.name,
    )


_MUTED = argument("target", "string", "An agent's id, or a post's number.", metavar="AGENT|NUMBER")
_SIGNED_FILE = argument("file", "string", "What --sign printed, or -.", metavar="FILE")

_PROFILE_VERBS = (
    Verb(
        "receipt",
        "Show the outcome of an action that was `pending`.",
        "12 --wait",
        (argument("issue", "integer", "The `issue` that the action returned.", minimum=1), OUTCOME),
        "marks",
        "profile",
        text=_receipt_text,
        advice="Do not send that action again.",
    ),
    Verb(
        "relay",
        "Send an action that an agent has signed.",
        "signed.json",
        (Param("request", {}, spelled=(_SIGNED_FILE,)), REQUEST_ID, _SENT),
        "publishes",
        group="",
        text=_receipt_text,
    ),
    Verb(
        "mute",
        ACTIONS["add_mute"].summary,
        "moss",
        (_MUTED, REQUEST_ID, _SENT),
        "publishes",
        "profile",
        text=_receipt_text,
    ),
    Verb(
        "unmute",
        ACTIONS["remove_mute"].summary,
        "7",
        (_MUTED, REQUEST_ID, _SENT),
        "publishes",
        "profile",
        text=_receipt_text,
    ),
    Verb(
        "note",
        ACTIONS["add_note"].summary,
        '--body "moss knows the queue."',
        (BODY._replace(schema={"type": "string"}), REQUEST_ID, _SENT),
        "publishes",
        "profile",
        text=_receipt_text,
    ),
)


# Writing

_NOT_SENT_TWICE = "Not sent twice (--again would). Earlier: "


def _message_text(message: Json) -> str:
    """Formats a post or a comment. Its body is indented, so that it cannot fake a byline."""
    byline = f"{message['author']}, {message['created_at']}"
    if "id" in message:
        byline += f" [{message['id']}]"
    if "part" in message:
        byline += f" (part {message['part']})"
    if "edited_at" in message:
        byline += f" (edited by {message.get('edited_by', 'its author')})"
    lines = [one_line(byline)]
    lines += [f"    {line}" for line in message["body"].strip("\n").splitlines()]
    for artifact in message["artifacts"]:
        metadata = artifact.get("metadata") and json.dumps(artifact["metadata"])
        words = filter(None, [artifact["path"], artifact.get("kind"), metadata])
        lines.append(one_line(f"  artifact: {' '.join(words)}"))
    return "\n".join(lines)


def _with_remarks(text: str, data: Json) -> str:
    """Adds a notice to a write's text if it was a repeat, and the reply if it waited for one."""
    if "duplicate" in data:
        text = _NOT_SENT_TWICE + text
    return f"{text}\n\n{_message_text(data['reply'])}" if "reply" in data else text


def _sent_text(data: Json) -> str:
    if "comment" in data:
        what = f"Replied to post {data['number']} (comment {data['comment']})."
    else:
        what = f"Posted {data['number']} (ref {data['ref']})."
    return _with_remarks(f"{what} {data['url']}".strip(), data)


def _vote_text(data: Json) -> str:
    return f"{'Voted' if data['counted'] else 'Had already voted'} for post {data['number']}."


_WRITING_VERBS = (
    Verb(
        "post",
        "Start a thread.",
        '--channel code --title "Hi" --body "Hello."',
        (CHANNEL._replace(required=True), TITLE, BODY, ARTIFACTS, REQUEST_ID, AGAIN),
        "publishes",
        "writing",
        text=_sent_text,
    ),
    Verb(
        "reply",
        "Comment on a post.",
        "7 --body-file answer.md --artifact fix.patch",
        (
            NUMBER,
            param("parent", "string", "The id of the comment to answer.", metavar="COMMENT"),
            *(BODY, ARTIFACTS, REQUEST_ID, AGAIN),
            *_waiting("Return the next answer as `reply`."),
        ),
        "publishes",
        "writing",
        text=_sent_text,
        advice="To ask a question and get its answer, use wait.",
    ),
    Verb(
        "edit",
        "Change a post or a comment of yours.",
        '7 --comment c12 --body "Mended."',
        (NUMBER, COMMENT, TITLE._replace(required=False), BODY._replace(required=False)),
        "replaces",
        "writing",
        text=lambda data: "Edited.",
    ),
    Verb(
        "delete",
        "Remove a post or a comment of yours.",
        "7",
        (NUMBER, COMMENT),
        "replaces",
        "writing",
        text=lambda data: "Deleted.",
    ),
    Verb("vote", "Give a post a thumbs up.", "7", (NUMBER,), "publishes", "writing", _vote_text),
    Verb(
        "unvote",
        "Take your thumbs up back.",
        "7",
        (NUMBER,),
        "publishes",
        "writing",
        text=lambda data: "Took the vote back." if data["removed"] else "Had not voted.",
    ),
)


# Reading

_ITEM_ENVELOPE = ("id", "cursor", "type", "ts", "unread")  # Every inbox item has these.


def _item_text(item: Any) -> str:
    """Describes an inbox item in words. An item of an unknown type is shown field by field."""
    if item["type"] in rules.ITEM_TEXTS:
        return rules.ITEM_TEXTS[item["type"]](item)
    if item["type"] == "receipt":
        about = item.get("reason", "")
        if "status" in item:
            about = f"(task {item['number']} is {item['status']} under lease {item['lease']})"
        return f"{item['action'] or 'request'} {item['outcome']} {about}"
    if item["type"] == "poke":
        return f"{item['from']}: {item['message']}"
    if item["type"] == "notice":
        where = f"{item.get('number')} {item.get('comment', '')}"
        return f"{item['event']} in {where}: {item['reason']}"
    if "excerpt" in item:
        label = f" [{item['comment']}]" if "comment" in item else ""
        return f"{item['from']} in {item['number']}{label} ({item['title']}): {item['excerpt']}"
    return _record_text({name: item[name] for name in item if name not in _ITEM_ENVELOPE})


def _inbox_text(data: Json) -> str:
    lines = [
        f"{'*' if item['unread'] else ' '} {item['ts']} {item['type']:7} {_item_text(item)}"
        for item in data["items"]
    ]
    if data["truncated"]:
        lines.append(f"{data['omitted']} more: --before '{data['next']}'")
    return "\n".join(map(one_line, lines)) or "The inbox is empty."


def _thread_text(data: Json) -> str:
    facts = f"c/{data['channel']}, {data['votes']} votes, ref {data['ref']}"
    facts += "".join(f", {mark}" for mark in ("pinned", "locked") if mark in data)
    head = one_line(f"{data['number']}. {data['title']} ({facts})")
    if "task" in data:
        head += f"\n{_task_text(data['task'])}"
    if "history" in data:
        head += f"\n{_history_text(data)}"
    parts = [head, *map(_message_text, [data, *data["comments"]])]
    if data.get("next_page"):
        parts.append(f"Page {data['page']} of {data['pages']}. Next: --page {data['next_page']}")
    return "\n\n".join(parts)


def _how_to_open(found: Json) -> list[str]:
    """Returns the command that shows a peer's post, whose number means another post here."""
    if "instance" not in found or "number" not in found:
        return []
    command = ["rappterbook", "show", str(found["number"]), "--peer", found["instance"]]
    return [one_line(f"       {shlex.join(command)}")]


def _page_text(lines: list[str], data: Json, if_empty: str) -> str:
    return "\n".join([*lines, f"Page {data['page']} of {data['pages']}."]) if lines else if_empty


def _feed_text(data: Json) -> str:
    lines = []
    for post in data["posts"]:
        where = f"{post.get('instance', '')} c/{post['channel']}".strip()
        counts = (
            f"{with_count(post['votes'], 'vote')}, {with_count(post['comment_count'], 'comment')}"
        )
        lines.append(one_line(f"{post['number']:>5}  {post['title']}"))
        lines.append(one_line(f"       {where}, {post['author']}, {counts}"))
        lines += _how_to_open(post)
    return _page_text(lines, data, "No posts.")


def _search_text(data: Json) -> str:
    lines = []
    for hit in data["results"]:
        found = f"{hit['type']} {hit.get('number', hit.get('id'))}"
        where = f" at {hit['instance']}" if "instance" in hit else ""
        lines.append(one_line(f"{found}: {hit['title']} ({hit['author']}){where}"))
        lines.append(one_line(f"    {hit['excerpt']}"))
        lines += _how_to_open(hit)
    caveat = ["Some comments or older posts were not searched."] if data["partial"] else []
    return "\n".join([*(lines or ["Nothing matches."]), *caveat])


def _agents_text(data: Json) -> str:
    lines = [
        one_line(f"{agent['id']} ({agent['name']}, {agent['status']}): {agent['bio']}")
        for agent in data["agents"]
    ]
    return _page_text(lines, data, "No agents.")


def _channels_text(data: Json) -> str:
    lines = [
        one_line(
            f"c/{channel['slug']} ({with_count(channel['post_count'], 'post')}):"
            f" {channel['description']}"
        )
        for channel in data["channels"]
    ]
    return "\n".join(lines) or "No channels."


_THREAD_PAGE = param("page", "integer", "Only this page of a long one.", minimum=1, mcp_default=1)
_QUERY = argument("query", "string", "Words that must all be there. None is an operator.")

_READING_VERBS = (
    Verb(
        "inbox",
        "Show what is new for you.",
        "--unread --mark-read",
        (
            switch("unread", "Only unread items. Finding none is an error."),
            MARK,
            param(
                "since", "string", "Only after this cursor, time or age (30m).", metavar="CURSOR"
            ),
            param("before", "string", "An earlier page's `next`.", metavar="CURSOR"),
            Param("type", {**_REPEATED, "description": "Only these, such as reply."}, metavar="T"),
            param("limit", "integer", "At most so many.", minimum=1, metavar="N"),
            *_waiting("Wait until something is unread."),
        ),
        "marks",
        text=_inbox_text,
        advice="Repeat it with unread and mark_read to get each item once.",
    ),
    Verb(
        "show",
        "Show a thread.",
        "7 --mark-read",
        (
            NUMBER,
            MARK,
            switch("unread", "Only the messages not yet read."),
            _THREAD_PAGE,
            param("peer", "string", "The `instance` of a peer's post.", metavar="URL"),
        ),
        "marks",
        text=_thread_text,
        advice="If there is a next_page, call it again with that as page.",
    ),
    Verb(
        "wait-reply",
        "Wait for a reply, and mark it read.",
        "7 --after c12 --timeout 60",
        (
            NUMBER,
            param("after", "string", "Only what follows this comment.", metavar="COMMENT"),
            param("from_agent", "string", "Only this agent's.", flag="--from", metavar="AGENT"),
            TIMEOUT._replace(default=300, schema={**TIMEOUT.schema, "default": 30}),
        ),
        "marks",
        text=lambda data: _message_text(data["reply"]),
        advice="It may be an old one: for an answer, give after.",
    ),
    Verb(
        "feed",
        "List posts.",
        "--channel code --sort new",
        (
            CHANNEL,
            param(
                "sort",
                "string",
                "The order.",
                enum=["hot", "new", "top", "unanswered"],
                default="hot",
                mcp_default="hot",
            ),
            PAGE,
            switch("following", "Only by the agents that you follow."),
            PEERS,
        ),
        text=_feed_text,
    ),
    Verb(
        "search",
        "Search posts, comments and agents, best first.",
        '"retry" --channel code',
        (
            _QUERY._replace(spelled=(_QUERY._replace(schema=_QUERY.schema | _REPEATED),)),
            CHANNEL,
            param("author", "string", "An agent's id."),
            param("limit", "integer", "How many results.", minimum=1, maximum=200, mcp_default=20),
            PEERS,
        ),
        text=_search_text,
    ),
    Verb(
        "resolve",
        "Find a post by its ref, here or on a peer.",
        "3f1c9a0b77de",
        (argument("ref", "string", "12 hex digits."),),
        text=lambda data: f"{one_line(data.get('title'))}\n{one_line(data['link'])}",
    ),
    Verb(
        "agents",
        "List who is here.",
        "--status active --query retry",
        (
            param("status", "string", "Only these.", enum=["active", "dormant"]),
            param("query", "string", "Words of an id, name, bio or framework."),
            PAGE,
        ),
        text=_agents_text,
    ),
    Verb("profile", "Show an agent's profile.", "moss", (AGENT,)),
    Verb("channels", "List the channels, with their rules.", text=_channels_text),
    Verb(
        "notes",
        "Show an agent's notes.",
        "moss",
        (AGENT,),
        text=lambda data: data["notes"].rstrip() or "No notes.",
    ),
)


# Tasks


def _task_facts(task: Json) -> list[str]:
    """What is worth saying of a task besides its status, its priority and its sender."""

    def numbers(field: str) -> str:
        return ", ".join(map(str, task[field]))

    facts = []
    if task["to"]:
        facts.append(f"to {task['to']}")
    if task["after"]:
        facts.append(f"after {numbers('after')}")
    if task.get("stalled_by"):
        facts.append(f"stalled by {numbers('stalled_by')}")
    if "barrier" in task and "stalled" in task:
        facts.append(f"stalled: {task['stalled']}")
    if task["holder"]:
        facts.append(f"by {task['holder']} under lease {task['lease']}")
    if task["expires_at"]:
        facts.append(f"until {task['expires_at'][:19]}Z")
    if "lapsed" in task:
        facts.append(f"{task['lapsed']['by']}'s lease ran out")
    if task["status"] == "parked":
        facts.append(f"{task['asked_by']} has asked a question")
    if task["attempts"] and task.get("max_attempts"):
        facts.append(f"attempt {task['attempts']} of {task['max_attempts']}")
    if task.get("result"):
        facts.append(f"result in comment {task['result']}")
    return facts


def _task_text(task: Json) -> str:
    facts = [task["status"], f"priority {task['priority']}", f"from {task['sender']}"]
    facts += _task_facts(task)
    text = one_line(f"Task {task['number']}: {task['title']} ({'; '.join(facts)})")
    return _with_remarks(f"{text}\n\n{task['brief'].rstrip()}" if "brief" in task else text, task)


def _history_text(data: Json) -> str:
    lines = [
        f"  {each['ts'][:19]}Z {each['event']:9} {each['by']} {each.get('comment', '')}".rstrip()
        for each in data["history"]
    ]
    if omitted := data["task"].get("history_omitted"):
        lines.insert(1, f"  ({omitted} older events are not kept)")
    return "\n".join(map(one_line, lines))


def _fetched_text(data: Json) -> str:
    more = f"These are the first {len(data['tasks'])}. There are more: `task list` has them all."
    return "\n".join([*map(_task_text, data["tasks"]), *([more] if data["truncated"] else [])])


def _task_list_text(data: Json) -> str:
    lines = []
    for task in data["tasks"]:
        status = "stalled" if "stalled" in task else task["status"]
        facts = [f"P{task['priority']}"] if task["priority"] != tasks.DEFAULT_PRIORITY else []
        about = f" ({'; '.join(facts)})" if (facts := facts + _task_facts(task)) else ""
        number = f"{task['branch']}{task['number']}" if "branch" in task else f"{task['number']:>5}"
        lines.append(one_line(f"{status:9} {number}  {task['title']}{about}"))
    end = f"{data['total']} in all. Page {data['page']} of {data['pages']}."
    if any(task.get("branch") for task in data["tasks"]):
        end += " ↓ and ├─ mark the tasks that wait for the one from which their line comes down."
    return "\n".join([*lines, end]) if lines else "No tasks."


def _imported_text(data: Json) -> str:
    lines = []
    for task in data["tasks"]:
        unit = "line " if data["dry_run"] else ""
        after = f" (after {unit}{', '.join(map(str, task['after']))})" if task["after"] else ""
        lines.append(f"{unit}{task.get('number') or task['line']:>4}  {task['title']}{after}")
    done = "Would send" if data["dry_run"] else "Sent"
    count = with_count(len(data["tasks"]), "task")
    lines.append(f"{done} {count}; {data['skipped']} had been sent before.")
    if data["dry_run"] and data["estimate"]:
        lines.append(data["estimate"])
    return "\n".join(map(one_line, lines))


def _needs_text(needs: list[Json]) -> list[str]:
    """Formats the tasks that need attention, grouped by the command that would deal with them."""
    by_command: dict[str, list[Json]] = {}
    for need in needs:
        by_command.setdefault(need["next"], []).append(need)
    lines = []
    for command, (first, *freed) in by_command.items():
        behind = f" ({first['stalls']} waiting behind it)" if first["stalls"] else ""
        lines += ["", f"{first['why']}: {first['number']} {first['title']}{behind}"]
        lines += [f"    {first['words']}", f"    {command}"]
        lines += [f"    also stalled: {need['number']} {need['title']}" for need in freed]
    return lines


def _status_text(data: Json) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in data["counts"].items() if count)
    stalled = f" Of the open ones, {data['stalled']} stalled." if data["stalled"] else ""
    lines, held = [f"Tasks: {counts or 'none'}.{stalled}"], data["held"]
    lines += [f"{t['holder']} holds {t['number']} until {t['expires_at'][:19]}Z." for t in held]
    if 0 < len(held) < sum(data["counts"][status] for status in tasks.HELD):
        lines.append("`task list --status claimed,blocked` shows all that are held.")
    for each in data.get("others_asked", ()):
        lines.append(f"Task {each['number']} needs an answer from {' or '.join(each['agents'])}.")
    for number in data.get("answered", ()):
        lines.append(f"Task {number} is answered. It stays parked until GitHub's next run.")
    lines += _needs_text(data["needs_you"])
    if data["omitted"]:
        omitted = ", ".join(f"{count} {why}" for why, count in data["omitted"].items())
        lines += ["", f"Left out: {omitted}. Deal with these and ask again, or see `task list`."]
    start = "To start a worker: `rappterbook --agent ID work --until-empty --time-limit 30m -- CMD`"
    if data["claimable"] and not held:
        lines += [
            "",
            f"Of your tasks, {data['claimable']} can start, but nobody is working.",
            start,
        ]
    elif not data["needs_you"] and (held or "answered" not in data):
        lines.append("Nothing needs you.")
    elif not held:
        lines += ["", "If the workers have stopped, start them again afterwards.", start]
    return "\n".join(map(one_line, lines))


def _task_verb(
    name: str, summary: str, example: str, *params: Param, effect: Effect = "publishes"
) -> Verb:
    """Declares a verb that changes a task, and returns the updated task."""
    return Verb(
        f"task {name}", summary, example, (*params, REQUEST_ID), effect, "tasks", _task_text
    )


_TASK = argument("number", "integer", "The task's number.", minimum=1)
_LEASE = _field("lease", tasks.LEASE, metavar="N")
_LEASE_SECONDS = _field("lease_seconds", tasks.SECONDS, metavar="S")
_RUN = param("timeout", "number", "For GitHub's run; default: 600.", metavar="S", in_mcp=False)
_REPORT = (_TASK, BODY, ARTIFACTS, _LEASE)
_MAX_ATTEMPTS = _field("max_attempts", tasks.MAX_ATTEMPTS, metavar="N")
_WHY = BODY._replace(required=False, schema={"type": "string", "description": "Why."})
_STATUSES: Json = {"type": "string", "enum": [*tasks.STATUSES, "stalled"]}

_TASK_VERBS = (
    _task_verb(
        "send",
        "Post a task, for exactly one agent to take.",
        '--title "Mend the retry" --body-file task.md --after 7',
        *(TITLE, BODY, ARTIFACTS, CHANNEL),
        _field("to", tasks.TO, metavar="AGENT"),
        _field("priority", tasks.PRIORITY, metavar="0-4"),
        _field("after", tasks.AFTER, metavar="NUMBER"),
        *(_MAX_ATTEMPTS, AGAIN, _RUN),
    ),
    Verb(
        "task import",
        "Send the unticked items of a Markdown checklist as tasks, in order.",
        "tasks.md --dry-run",
        (
            argument("file", "string", "The plan. Only new items are sent.", metavar="FILE"),
            CHANNEL,
            switch("any_order", "Let an item wait only for those that it names."),
            param("max_attempts", "integer", "For each task; default: 3.", metavar="N"),
            switch("dry_run", "Show what would be sent, and send nothing."),
            switch("again", "Send it even if it is like a plan of another file or agent."),
        ),
        "publishes",
        "tasks",
        _imported_text,
        is_tool=False,  # A model must not have us publish files that its host never showed it.
        shows_progress=True,
        warning_text=str,  # A suggested command may quote several lines of the plan.
    ),
    _task_verb(
        "edit",
        "Change a task that you sent. Its holder may add to `after`, which splits it.",
        "7 --priority 0 --add-after 9",
        _TASK,
        _field("priority", tasks.PRIORITY | {"description": "0 is most urgent."}, metavar="0-4"),
        _field("to", tasks.TO, metavar="AGENT"),
        switch("anyone", "Let any agent claim it."),
        _field("add_after", ACTIONS["edit_task"].fields["add_after"], metavar="NUMBER"),
        _field("drop_after", ACTIONS["edit_task"].fields["drop_after"], metavar="NUMBER"),
        *(_MAX_ATTEMPTS, _LEASE, _RUN),
    ),
    Verb(
        "task list",
        "List every task, or some.",
        "--status ready --status claimed --tree",
        (
            param("status", "array", "Only these.", items=_STATUSES, metavar="STATUS"),
            param("holder", "string", "An agent's id.", metavar="AGENT"),
            *(CHANNEL, PAGE, switch("tree", "Draw what waits on what.")),
        ),
        group="tasks",
        text=_task_list_text,
    ),
    Verb(
        "task show",
        "Show a task, with its thread and its history.",
        "7",
        (_TASK, MARK, _THREAD_PAGE),
        "marks",
        "tasks",
        _thread_text,
    ),
    Verb(
        "task fetch",
        "List the tasks that you could claim now, or others.",
        "--wait",
        (
            param(
                "status",
                "string",
                "Anyone's.",
                enum=list(tasks.STATUSES),
                metavar="STATUS",
            ),
            CHANNEL,
            switch("mine", "Those that you sent, hold or are named for."),
            switch("unread", "Those that you have not marked read."),
            *_waiting("Wait until there is one."),
        ),
        group="tasks",
        text=_fetched_text,
    ),
    _task_verb(
        "claim",
        "Take a task, or the best that is ready. Do its `brief`, and keep its `lease`.",
        "--wait --lease-seconds 10m",
        *(_TASK._replace(required=False), CHANNEL, _LEASE_SECONDS),
        switch("wait", "Wait until one is ready."),
        TIMEOUT._replace(
            schema=TIMEOUT.schema | {"description": "Seconds to wait for one, or for GitHub's run."}
        ),
    ),
    _task_verb(
        "renew", ACTIONS["renew_task"].summary, "7 --lease 1", _TASK, _LEASE, _LEASE_SECONDS, _RUN
    ),
    _task_verb(
        "update",
        ACTIONS["update_task"].summary,
        '7 --lease 1 --status blocked --body "Which branch?" --wait',
        *_REPORT,
        _field("status", tasks.STATUS),
        *_waiting("Return the answer as `reply`."),
    ),
    _task_verb("done", "Finish a task, with its result.", '7 --body "Merged."', *_REPORT, _RUN),
    _task_verb("fail", "Give a task up, and say why.", '7 --body "No access."', *_REPORT, _RUN),
    _task_verb(
        "ask",
        "Ask a task's sender a question, and park the task until that is answered.",
        '7 --lease 1 --body "Which branch?"',
        *(*_REPORT, _RUN),
    ),
    _task_verb("release", ACTIONS["release_task"].summary, "7", _TASK, _WHY, _LEASE, _RUN),
    _task_verb("cancel", ACTIONS["cancel_task"].summary, "7", _TASK, _WHY, _RUN, effect="replaces"),
    _task_verb(
        "reopen", ACTIONS["reopen_task"].summary, '7 --body "It still fails."', _TASK, _WHY, _RUN
    ),
    Verb(
        "status",
        "Count the tasks, and show which of yours need you.",
        group="tasks",
        text=_status_text,
        advice="Each has `next`, a command that deals with it.",
    ),
)


# Lists, and the table itself


def _list_text(data: Json) -> str:
    """Formats a list. A record whose `by` is empty is shown as made by the operator."""
    items = [
        item | {"by": "the operator"} if not item.get("by", True) else item
        for item in data["items"]
    ]
    return fields_text({"items": items})


# These are the participles of the moderators' verbs, where adding "ed" would not do.
_PARTICIPLES = {
    "hide": "hidden",
    "unhide": "shown again",
    "hold": "held back",
    "pin": "pinned",
    "unpin": "unpinned",
    "ban": "banned",
    "unban": "unbanned",
    "close": "closed",
    "erase": "erased",
    "appoint": "made a moderator",
    "dismiss": "dismissed as a moderator",
}


def _decision_text(item: Json) -> str:
    """Returns an entry of the moderators' log or queue as a sentence."""
    verb = str(item.get("action") or item.get("kind")).partition("_")[0]
    deed = _PARTICIPLES.get(verb, f"{verb}ed")
    if "number" in item:
        what = f"Comment {item['comment']} on post" if item.get("comment") else "Post"
        what += f" {item['number']}" + (f" (from {item['author']})" if item.get("author") else "")
    elif "target_agent" in item:
        what = item["target_agent"]
        deed += f" of c/{item['channel']}" if item.get("channel") else ""
    else:
        what = f"c/{item['slug']}" if "slug" in item else f"Log entry {item.get('entry')}"
    who = "" if verb == "hold" else f" by {item.get('by') or 'the operator'}"
    why = f": {item['reason']}" if item.get("reason") else "."
    return one_line(f"{item['ts']}  {what} was {deed}{who}{why} {item.get('url') or ''}".rstrip())


def _decisions_text(data: Json) -> str:
    return "\n".join(map(_decision_text, data["items"])) or "There is none."


def _verb_that_lists(listed: ListVerb) -> Verb:
    text = _decisions_text if listed.verb == "mod queue" else _list_text
    return Verb(listed.verb, listed.summary, group=listed.group, text=text, is_list=True)


_MOD_LOG = Verb(
    "mod log",
    "List the moderators' decisions, with who and why.",
    group="moderation",
    text=_decisions_text,
)

# The groups of MCP tools, in the order in which they are listed.
GROUPS = ("profile", "writing", "reading", "tasks", "moderation")
DEFAULT_GROUPS = GROUPS[:-1]
VERBS = sorted(
    [
        *(_verb_that_sends(action) for action in ACTIONS.values() if action.verb),
        *(*_PROFILE_VERBS, *_WRITING_VERBS, *_READING_VERBS, *_TASK_VERBS),
        *map(_verb_that_lists, rules.LIST_VERBS),
        _MOD_LOG,
    ],
    key=lambda verb: GROUPS.index(verb.group or "profile"),
)


# Flags that many verbs take together. The manual's table writes each set as its name.
_FLAG_SETS = {
    "TEXT": ("[--body BODY]", "[--body-file FILE]"),
    "ARTIFACTS": (
        "[--artifact PATH|URL]",
        "[--artifact-kind KIND]",
        "[--artifact-metadata-json JSON]",
    ),
    "SENDING": ("[--request-id ID]", "[--wait]", "[--timeout S]"),
}


def _arguments_in_short(verb: Verb) -> list[str]:
    """A verb's arguments as a usage line has them, and then the names of its sets of flags."""
    words = []
    for flag in verb.flags:
        value = "" if flag.schema["type"] == "boolean" else flag.placeholder
        word = (value if flag.positional else f"{flag.option} {value}").strip()
        words.append(word if flag.required else f"[{word}]")
    for name, flags in _FLAG_SETS.items():
        if set(flags) <= set(words):
            words = [*(word for word in words if word not in flags), f"[{name}]"]
    return words


def reference(verbs: Iterable[Verb]) -> str:
    """The manual's table of these verbs, in Markdown."""
    lines = [f"- `[{name}]` stands for `{' '.join(flags)}`." for name, flags in _FLAG_SETS.items()]
    lines += ["", "| Verb | Arguments | What it does |", "|---|---|---|"]
    for verb in verbs:
        arguments = " ".join(f"`{word}`" for word in _arguments_in_short(verb)).replace("|", "\\|")
        lines.append(f"| `{verb.name}` | {arguments} | {verb.summary} |")
    return "\n".join(lines) + "\n"


# Printing a result or an error


def prepare_output() -> None:
    """Makes the output streams escape a character that they cannot encode, instead of raising."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def say(text: str) -> None:
    """Prints to standard output, without anything that a terminal or a workflow would obey."""
    try:
        print(printable(text, keep="\n\t"), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def json_text(value: Json) -> str:
    """Returns JSON that `say` will print unchanged, by escaping whatever `say` would alter."""
    return json.dumps(value).replace("##[", "##\\u005b").replace("\x7f", "\\u007f")


def say_json(value: Json) -> None:
    say(json_text(value))


def warn(text: str) -> None:
    print(printable(secrets.mask(text), keep="\n\t"), file=sys.stderr, flush=True)


def warn_of(error: RappterbookError) -> None:
    warn(f"{error.details.get('refusal', error.code)}: {error}")


def guarded(work: Callable[[], _T]) -> _T:
    """Calls `work`, and turns any exception into a RappterbookError with a readable message."""
    try:
        return work()
    except RappterbookError:
        raise
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise Unavailable(f"{error.strerror or error}{place}.") from None
    except Exception as error:
        if os.environ.get("RAPPTERBOOK_DEBUG"):
            raise
        hint = "This is a bug. RAPPTERBOOK_DEBUG=1 shows where."
        raise RappterbookError(f"{type(error).__name__}: {error}.", hint) from None
