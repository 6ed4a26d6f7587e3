"""The whole promise, by seeded simulation: random agents and faults against a plain model.

A step is a name and a seed, and means whatever the model makes of it when its turn comes, so any
part of a history is a history too. A failure is cut down to a short one, which `replay` repeats.
Each step goes through one of the product's doors, and the model must hold whichever that is.
A second world, `BadDay`, runs the real workflows on a GitHub that behaves as badly as is reported.
In a third, `SpoiledDay`, one account sends whatever costs the others most.
For a long run, set RAPPTERBOOK_TEST_SEEDS=FIRST-LAST and pass -s -k promise_holds. It counts as an
operation each call of a verb, whether a step or a check makes it.

After the simulation come the agents that run with nobody watching: `work`, and a night of it.
"""

import errno
import inspect
import io
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import fake_github
from conftest import (
    CLI,
    FAKE_TOKEN,
    PROFILE,
    ROOT,
    Folder,
    Host,
    Hosted,
    cli,
    git,
    integration,
    local_instance,
    main,
    manual_steps,
    run,
)
from rappterbook import Client, RappterbookError, mcp, worker
from rappterbook.adapters import local as local_hub
from rappterbook.adapters import store
from rappterbook.adapters.git import Git
from rappterbook.adapters.github import GitHubHub
from rappterbook.adapters.instance import Instance
from rappterbook.cli import ALL_VERBS
from rappterbook.core import documents, inbox, intake, posts, tasks
from rappterbook.core.records import DecisionKey
from rappterbook.core.rules import Rules
from rappterbook.core.secrets import fit_to_post
from rappterbook.jobs import checks, setup, site, sync, tick
from rappterbook.reader import Session
from rappterbook.sending import Messages, Requests
from rappterbook.verbs import GROUPS
from test_operating import Actions, Live

pytestmark = pytest.mark.usefixtures("at_home")


CAST = ("fern", "moss", "reed", "ivy", "oak", "ash")  # the last three register along the way
TOKEN = re.compile(r"tok\d+x")
HELD = ("claimed", "blocked")
STEPS = {
    **{"post": 16, "reply": 36, "edit": 8, "delete": 4, "vote": 4, "poke": 10, "read": 12},
    **{"register": 4, "profile": 2, "channel": 3, "subscribe": 2, "mute": 4, "follow": 2},
    **{"note": 3, "report": 2, "replay": 1},
    **{"search": 4, "show": 5, "feed": 3, "directory": 3, "peers": 2},
    **{"send": 10, "plan": 2, "amend": 6, "claim": 16, "work": 14, "ask": 3, "split": 2},
    **{"answer": 3, "expire": 3, "release": 3, "cancel": 2, "reopen": 3, "board": 6},
    **{"task_worker": 1, "inbox_worker": 1},
    **{"hide": 6, "lock": 3, "pin": 2, "close": 2, "appoint": 2, "ban": 2, "block": 2},
    **{"erase": 1, "redact": 1, "transfer": 2},
    **{"run": 8, "examine": 1, "lose_index": 2, "step_clock": 2, "restore": 1},
}
DOORS = {"python": 11, "command line": 4, "mcp": 3, "signed": 2}
VERBS = {verb.method: verb for verb in ALL_VERBS}
# The verbs that no step runs, each with the reason. Every other verb must be run.
LEFT_OUT = {
    "up": "It serves until it is stopped, and what it serves are the files that `build` writes.",
    "init": "It comes before a history, which starts from a network that exists.",
    "setup": "It comes before a history too. A bad day starts with it.",
    "use": "It stores the defaults of a worktree, and touches no network.",
    "guide": "It prints a text that no step changes.",
    "generate": "It writes the project's own files, and touches no network.",
    "conform": "It is a judge itself, with tests of its own on the sites of both hubs.",
}


class Killed(BaseException):
    pass


# The doors. Each takes a verb with the arguments of its method, and gives data or raises an error.


def error_of(code, **fields):
    """The exception that a door has printed as JSON."""
    error = RappterbookError(**fields)
    error.code = code
    return error


def command(*words):
    envelope = json.loads(main("--json", *words)[1])
    if not envelope["ok"]:
        raise error_of(**envelope["error"])
    return envelope["data"]


def words_for(verb, arguments):
    """A call as it is typed on the command line."""
    words, params = verb.name.split(), {param.name: param for param in verb.params}
    for name, value in arguments.items():
        param = params[name]
        if name == "wait":
            words += ["--timeout", value]
        elif isinstance(value, bool):
            words += [param.option] * value
        else:
            for each in value if isinstance(value, list) else [value]:
                words += [each] if param.positional else [param.option, each]
    return words


def call_tool(client, verb, arguments):
    meta = {"protocolVersion": mcp.REVISION, "clientCapabilities": {}}
    params = {"name": mcp.tool_name(verb), "arguments": arguments}
    params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    mcp.serve(lambda: client, io.BytesIO(line.encode()), printed := io.BytesIO(), GROUPS)
    if not printed.getvalue():  # The kill has struck the thread of the call.
        raise Killed
    result = json.loads(printed.getvalue())["result"]
    if result["isError"]:
        raise error_of(**result["structuredContent"]["error"])
    return result["structuredContent"]


@cache
def parameters_of(method):
    """The names of the arguments that a method of `Client` takes in order."""
    return inspect.getfullargspec(inspect.unwrap(getattr(Client, method))).args[1:]


class Caller:
    """An agent, or the operator, with the methods of `Client`, at the door of the present step.

    A verb that this door lacks goes through `Client` itself.
    """

    def __init__(self, world, agent):
        self.world, self.agent, self.hub = world, agent, world.hub

    def __getattr__(self, method):
        def call(*placed, **named):
            named |= zip(parameters_of(method), placed, strict=False)
            return self._call(verb, {k: v for k, v in named.items() if v is not None})

        call.verb = verb = VERBS[method]
        return call

    def _call(self, verb, arguments):
        door, client = self.world.door, self.hub.client(self.agent)
        if door == "signed" and self.agent and "sign" in (param.name for param in verb.params):
            self.hub.note(verb.name, door)
            return self._relay(verb, arguments)
        if door == "command line":
            return self.hub.command(self.agent, *words_for(verb, arguments), verb=verb.name)
        if door == "mcp" and verb.is_tool and verb.group:
            return self._use_tool(client, verb, arguments)
        self.hub.note(verb.name, "python")
        return getattr(client, verb.method)(**arguments)

    def _use_tool(self, client, verb, arguments):
        """A tool does not wait for an action's outcome, and so `receipt` is asked for that."""
        self.hub.note(verb.name, "mcp"), self.hub.ran.add("mcp")
        wait = arguments.pop("wait", 0)
        try:
            data = call_tool(client, verb, arguments)
            if wait and "issue" in data:
                self.hub.note("receipt", "mcp")
                data |= call_tool(client, VERBS["receipt"], {"issue": data["issue"], "wait": wait})
        finally:
            client.stop = None
        return data

    def _relay(self, verb, payload):
        """The agent signs, and the operator carries it, which must lend it none of its powers."""
        how = {name: payload.pop(name) for name in ("wait", "request_id") if name in payload}
        key = self.world.folder / f"{self.agent}.pem"
        request = self.hub.client(self.agent).sign(verb.action, payload, key)
        receipt = Caller(self.world, None).relay(request, **how)
        self.world.spent.append(request)
        return receipt


# The hubs


class Hub:
    """What both hubs have: a client for each agent, the command line, and a count of the calls."""

    def __init__(self, patch, counts, ran):
        self.patch, self.counts, self.ran = patch, counts, ran
        self.client = cache(self.new_client)

    def note(self, verb, door):
        self.counts["operations"] += 1
        self.ran.update((verb, door))

    def command(self, agent, *words, verb=None):
        self.note(verb or words[0], "command line")
        with self.patch.context() as patch:
            for name, value in self.variables(agent).items():
                patch.setenv(name, value)
            return command(*["--agent", agent] * bool(agent), *words)


class Local(Hub):
    """A local instance. A fault is a kill or a full disk at one of the next writes."""

    def __init__(self, folder, *shared):
        super().__init__(*shared)
        self.root = local_instance(folder / "net")

    def new_client(self, name=None):
        return Client(self.root, name)

    def variables(self, name):
        return {"RAPPTERBOOK_INSTANCE": str(self.root)}

    def instance(self, root=None):
        return Instance(root or self.root)

    def run(self):
        self.command(None, "tick")

    def build(self, out):
        self.command(None, "build", "--out", out)

    def verify(self):
        return self.command(None, "verify")

    def configure(self, **changes):
        self.instance().configure(**changes)

    def restore(self):
        (file := self.root.with_name("backup.zip")).unlink(missing_ok=True)
        self.command(None, "backup", file)
        shutil.rmtree(self.root)
        self.command(None, "restore", file, self.root)

    def kept(self):
        """The files that must not hold what has been erased."""
        return files(self.root)

    @contextmanager
    def fault(self, chance):
        left, is_kill, sync_file = chance.randrange(12), chance.random() < 0.5, os.fsync

        def failing(descriptor):
            nonlocal left
            if (left := left - 1) == -1:
                raise Killed if is_kill else OSError(errno.ENOSPC, "No space left on device")
            sync_file(descriptor)

        with self.patch.context() as patch:
            patch.setattr(os, "fsync", failing)
            yield


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class GitHub(Hub):
    """The fake GitHub. A fault is a lost reply, an outage, a killed run, or a push that loses."""

    def __init__(self, folder, github, *shared):
        super().__init__(*shared)
        self.hosted, self.github = Hosted(github, folder / "net", self.patch), github
        self.root, self.repo = self.hosted.root, self.hosted.repo
        self.configure(actions_per_hour=10**6, posts_per_hour=10**6, comments_per_hour=10**6)
        self._hook()

    def _hook(self):
        self.github.clear_hooks()
        self.github.after("POST .*/issues$", lambda _: self.run(), times=10**6)

    def token(self, name):
        return self.github.user(name).token if name else self.github.token(self.repo.owner)

    def new_client(self, name=None):
        return Client(self.repo.name, name, token=self.token(name))

    def variables(self, name):
        return {"RAPPTERBOOK_INSTANCE": self.repo.name, "GITHUB_TOKEN": self.token(name)}

    def instance(self, root=None):
        return Instance.on_github(root or self.root, self.repo.name, self.hosted.token)

    def run(self):
        with suppress(Killed):
            return tick.run(self.instance(), rescan=True)
        return self.run()  # the next run

    def build(self, out):
        site.build(self.instance(), out)

    def verify(self):
        return checks.verify(self.instance())

    def configure(self, **changes):
        held = json.loads(self.repo.read("rappterbook.json"))
        self.repo.commit({"rappterbook.json": json.dumps(held | changes)})
        self.run()

    def restore(self):
        """A new runner has nothing but a clone."""
        shutil.rmtree(self.root)
        run("git", "clone", "--quiet", self.repo.url, self.root)

    def kept(self):
        return files(self.root / "state") | files(self.root / "docs")

    @contextmanager
    def fault(self, chance):
        kind, skip = chance.randrange(5), chance.randrange(2)
        with self.patch.context() as patch:
            if kind == 0:
                self.github.lose_reply(lambda call: call.write, skip=skip)
            elif kind == 1:
                self.github.fail("GRAPHQL", times=chance.choice([1, 5]), skip=skip)
            elif kind == 2:
                self.repo.refuse_pushes(1)
            elif kind == 3:
                rival = {"README.md": str(chance.random())}
                self.github.before("PUSH", lambda _: self.repo.commit(rival))
            else:
                steps = [(Git, "push"), (Git, "follow"), (GitHubHub, "close")]
                patch.setattr(*chance.choice(steps), lambda *_: (patch.undo(), die()))
            try:
                yield
            finally:
                self._hook()


def tokens_in(message):
    """The tokens in the body of a message, and of its comments if it has any."""
    return TOKEN.findall(" ".join(each["body"] for each in (message, *message.get("comments", ()))))


def die():
    raise Killed


# The model


class World:
    """The model, which knows only tokens: each text that an agent sends has one of its own."""

    def __init__(self, hub, folder, peer):
        self.hub, self.folder, self.counts, self.door = hub, folder, hub.counts, "python"
        self.peer, self.at_peer = (
            peer,
            [],
        )  # this network's site at the last check, and its messages
        self.spent = []  # the signed requests that have been applied
        self.has_transferred = False
        self.agents, self.channels = [], ["general"]
        self.threads = {}  # by number: its messages, the post first
        self.pokes, self.notes, self.bios, self.tasks = [], [], [], {}
        self.banned, self.blocked, self.erased, self.moderators = set(), set(), set(), set()
        self.locked, self.pinned, self.closed = set(), set(), set()
        self.mutes, self.follows, self.forgotten = set(), set(), set()
        self.seen = {name: {} for name in CAST}  # the type of each item that --unread has given
        self.heard = {name: set() for name in CAST}  # the tokens and tasks' news that it has given
        self.told = {name: set() for name in CAST}  # the tasks' news that it must give
        self.polled = {name: set() for name in CAST}  # the tokens that a kept cursor has given
        self.cursors, self.excused = dict.fromkeys(CAST, ""), set()
        self.skew = self.waited = timedelta()  # how wrong the clock is, and how far it is put on
        hub.configure(peers=[peer.url])
        for name in CAST[:3]:
            self._register(name)

    def step(self, name, seed):
        self.chance, self.token = random.Random(seed), f"tok{seed}x"
        self.counts["steps"] += 1
        self.faults_before = self.counts["faults"]
        (self.door,) = self.chance.choices(list(DOORS), list(DOORS.values()))
        self.act_as(self.chance.choice(self.agents))
        getattr(self, name)()

    def act_as(self, name):
        self.agent, self.client = name, Caller(self, name)

    def attempt(self, work, *arguments, retry=True, **options):
        """Does something, at times through a fault, and returns its data or its refusal's code.

        Without `retry` it is repeated after a fault only if it has a request id, as half have.
        """
        params = work.verb.params if hasattr(work, "verb") else ()
        if "request_id" in (param.name for param in params) and self.chance.random() < 0.5:
            options["request_id"], retry = f"id{self.chance.getrandbits(60)}", True
        if self.chance.random() < 0.15:
            self.counts["faults"] += 1
            try:
                with self.hub.fault(self.chance):
                    return work(*arguments, **options)
            except (Killed, OSError, RappterbookError) as error:
                assert getattr(error, "code", None) != "internal_error", error
                if "refusal" in getattr(error, "details", ()):
                    return error.details["refusal"]
                self.hub.run()  # as the next run would
                if not retry:
                    return None  # nobody can say whether it was done
        return self.ask_for(work, *arguments, **options)

    def ask_for(self, work, *arguments, **options):
        """Does something with no fault, and returns its data or its error's code."""
        try:
            return work(*arguments, **options)
        except RappterbookError as error:
            assert error.code != "internal_error", error
            return error.details.get("refusal", error.code)

    def catch_up(self):
        """Makes the run that a comment starts on GitHub, or that a fault may have put off."""
        if isinstance(self.hub, GitHub) or self.counts["faults"] > self.faults_before:
            self.hub.run()

    def is_barred(self, name):
        return name in self.banned | self.blocked | self.erased

    def is_shown(self, message):
        post = self.threads[message["number"]][0]
        is_withheld = any(m["hidden"] or self.is_barred(m["author"]) for m in (post, message))
        return not is_withheld and post["channel"] not in self.closed

    def is_listed(self, number):
        return self.is_shown(self.threads[number][0])

    def messages(self):
        """But for those that an erasure has taken, with or without a trace on the hub."""
        threads = (t for t in self.threads.values() if t[0]["author"] not in self.erased)
        return [m for thread in threads for m in thread if m["author"] not in self.erased]

    def reachable(self):
        """But for hidden comments too, which GitHub no longer gives even to their authors."""
        return [m for m in self.messages() if not (m["hidden"] and m["comment"])]

    def shown(self):
        return list(filter(self.is_shown, self.messages()))

    def numbers(self):
        return [message["number"] for message in self.messages() if not message["comment"]]

    def other(self):
        return self.pick([name for name in self.agents if name != self.agent])

    def chosen(self, pairs):
        """The agents that this one has followed, or muted, and that are still here."""
        return [name for name in self.agents if (self.agent, name) in pairs]

    def toggle(self, held, thing, do, undo, *arguments, refusal=None):
        verb = undo if thing in held else do
        if self.expect(self.attempt(verb, *arguments, wait=30), refusal):
            held ^= {thing}
            return True
        return False

    def pick(self, things):
        return self.chance.choice(things) if things else None

    def expect(self, outcome, refusal=None):
        """True if it was done. A barred agent is always refused."""
        refusal = "not_admitted" if self.is_barred(self.agent) else refusal
        assert (outcome if isinstance(outcome, str) else None) == refusal, outcome
        return refusal is None

    # Conversation

    def _register(self, name):
        key = self.hub.command(name, "keygen", self.folder / f"{name}.pem")["public_key"]
        Caller(self, name).register(**PROFILE, public_key=key, wait=30)
        self.agents.append(name)

    def register(self):
        if name := self.pick([name for name in CAST if name not in (*self.agents, *self.erased)]):
            self._register(name)

    def channel(self):
        slug = f"c{len(self.channels)}"
        if not self.is_barred(self.agent):
            self.client.create_channel(slug, "C", "C", wait=30)
            self.channels.append(slug)

    def subscribe(self):
        slugs = self.chance.sample(self.channels, 1)
        self.expect(self.attempt(self.client.heartbeat, subscribed_channels=slugs, wait=30))

    def follow(self):
        pair = self.agent, self.pick([self.other(), *self.chosen(self.follows)])
        self.toggle(self.follows, pair, self.client.follow, self.client.unfollow, pair[1])

    def profile(self):
        if self.expect(self.attempt(self.client.update_profile, bio=self.token, wait=30)):
            self.bios.append({"author": self.agent, "token": self.token})

    def note(self):
        sent = self.attempt(self.client.note, self.token, wait=30, retry=False)
        if sent is None or self.expect(sent):
            self.notes.append({"author": self.agent, "token": self.token, "sure": sent})

    def replay(self):
        """Whoever has seen a signed request sends it again, unless its words have been erased."""
        kept = [each for each in self.spent if self.forgotten.isdisjoint(TOKEN.findall(str(each)))]
        if request := self.pick([each for each in kept if not self.is_barred(each["agent_id"])]):
            self.door = "python"
            self.act_as(None)
            self.expect(self.attempt(self.client.relay, request, wait=30), "replayed")

    def text(self):
        named = self.chance.sample(CAST, self.chance.choice([0, 0, 1, 2]))
        padding = " and so on" * self.chance.choice([0, 20])
        return " ".join([self.token, *(f"@{name}" for name in named)]) + padding, set(named)

    def keep(self, number, comment, named=(), channel="general", **more):
        said = {"number": number, "comment": comment, "author": self.agent, "token": self.token}
        said |= {"named": named, "hidden": False, "channel": channel, **more}
        self.threads.setdefault(number, []).append(said)

    def post(self):
        (body, named), channel = self.text(), self.pick(self.channels)
        sent = self.attempt(self.client.post, channel, "A title", body)
        if self.expect(sent, "channel_closed" if channel in self.closed else None):
            self.keep(sent["number"], None, named, channel, ref=sent["ref"])

    def refuses_replies(self, number):
        if not self.is_listed(number):
            return "not_found"
        return "locked" if number in self.locked else None

    def reply(self):
        if to := self.pick([m for m in self.reachable() if not self.is_parked(m["number"])]):
            body, named = self.text()
            sent = self.attempt(self.client.reply, to["number"], body, parent=to["comment"])
            if self.expect(sent, self.refuses_replies(to["number"])):
                self.keep(to["number"], sent["comment"], named)

    def edit(self):
        if message := self.pick(self.reachable()):
            body, named = self.text()
            body = body.replace(self.token, message["token"])
            done = self.attempt(self.client.edit, message["number"], message["comment"], body=body)
            refusal = "locked" if message["number"] in self.locked else None
            if self.expect(done, refusal if message["author"] == self.agent else "not_owner"):
                message |= {"named": named, "is_edited": True}

    def delete(self):
        own = [
            m
            for m in self.reachable()
            if m["author"] == self.agent and m["number"] not in self.tasks
        ]
        if message := self.pick(own):
            done = self.attempt(self.client.delete, message["number"], message["comment"])
            assert done == "not_found" or done["deleted"]  # a retry finds it gone
            self.threads[message["number"]].remove(message)
            if message["comment"] is None:
                del self.threads[message["number"]]

    def vote(self):
        if number := self.pick([n for n in self.numbers() if n not in self.locked]):
            self.expect(self.attempt(self.pick([self.client.vote, self.client.unvote]), number))

    def poke(self):
        target = self.other()
        sent = self.attempt(self.client.poke, target, self.token, wait=30, retry=False)
        if sent is None or self.expect(sent):
            poke = {"author": self.agent, "to": target, "token": self.token, "sure": sent}
            self.pokes.append(poke)

    def mute(self):
        target = self.pick([self.other(), *filter(self.is_listed, self.numbers()[:1])])
        target = self.pick([target, *self.chosen(self.mutes)])
        self.toggle(self.mutes, (self.agent, target), self.client.mute, self.client.unmute, target)

    def report(self):
        if number := self.pick(self.numbers()):
            sent = self.attempt(self.client.report, number, "Spam.", wait=30)
            if self.expect(sent, None if self.is_listed(number) else "unknown_post"):
                assert number in [each.get("number") for each in self.client.mod_queue()["items"]]

    def is_withheld(self, name, sent):
        """Whether a message or a poke is kept from an agent, for now."""
        is_muted = self.mutes & {(name, sent["author"]), (name, sent.get("number"))}
        is_shown = self.is_shown(sent) if "number" in sent else not self.is_barred(sent["author"])
        return is_muted or not is_shown

    def listeners(self, number):
        leases = self.tasks[number]["leases"] if number in self.tasks else ()
        return self.threads[number][0]["author"], *(holder for holder, _ in leases)

    def addressed(self, name):
        """The tokens that must have reached an agent. It may have others too."""
        said = [
            message
            for message in self.messages()
            if name in message["named"]
            or (message["comment"] and name in self.listeners(message["number"]))
        ]
        said += [poke for poke in self.pokes if poke["to"] == name and poke["sure"]]
        return {x["token"] for x in said if x["author"] != name and not self.is_withheld(name, x)}

    def read(self, has_run=False):
        """On GitHub a nested reply may show only after the run that its event starts."""
        name = self.agent
        while True:
            try:
                items = self.client.inbox(unread=True, mark_read=True)["items"]
            except RappterbookError as error:
                assert error.code == "no_matching_work"
                break
            for item in items:
                before = self.seen[name].get(item["id"])
                assert not before or self.is_newly_named(item, before), "an item came twice"
                self.seen[name][item["id"]] = item["type"]
            self.heard[name].update(TOKEN.findall(json.dumps(items)))
            self.heard[name].update((i["number"], i["event"]) for i in items if i["type"] == "task")
        if has_run or isinstance(self.hub, Local):
            assert self.addressed(name) | self.told[name] <= self.heard[name], "an item never came"

    def is_newly_named(self, item, type_before):
        """Whether an edit has made a mention of a message that was read as something else."""
        place = item.get("number"), item.get("comment")
        edited = [(m["number"], m["comment"]) for m in self.messages() if m.get("is_edited")]
        return item["type"] == "mention" != type_before and place in edited

    def poll(self, out, name):
        """Reads the site's files with a kept cursor."""
        path, kept = f"api/inbox/{name}.json", self.cursors[name]
        self.cursors[name] = max(
            kept, json.loads((out / f"api/head/{name}.json").read_text())["cursor"]
        )
        while path:
            page = json.loads((out / path).read_bytes())
            new = [item for item in page["items"] if item["cursor"] > kept]
            self.polled[name].update(TOKEN.findall(json.dumps(new)))
            path = new and page["next"]
        # What was out of sight at an earlier poll keeps its place in the order when it comes back.
        missed = {(name, token) for token in self.addressed(name) - self.polled[name]}
        assert missed <= self.excused, "a kept cursor skipped an item"
        sent = (*self.messages(), *self.pokes)
        self.excused |= {(name, x["token"]) for x in sent if self.is_withheld(name, x)}

    # The other ways to read

    def search(self):
        if message := self.pick(self.messages()):
            hits = [hit["number"] for hit in self.client.search(message["token"])["results"]]
            assert hits == [message["number"]] * self.is_shown(message)

    def show(self):
        """A thread, and the first answer to one of its comments."""
        if not (number := self.pick(self.numbers())):
            return
        self.catch_up()
        thread = self.ask_for(self.client.show, number)
        shown = [message for message in self.shown() if message["number"] == number]
        if not shown:
            assert thread == "not_found"
            return
        assert sorted(tokens_in(thread)) == sorted(message["token"] for message in shown)
        # Posts with one author, title and second share a reference, and then any of them will do.
        found = self.client.resolve(ref := shown[0].get("ref", thread["ref"]))["number"]
        assert self.threads[found][0].get("ref", ref) == ref and self.is_listed(found)
        if asked := self.pick(shown[1:]):
            later = [
                m["token"] for m in shown[shown.index(asked) + 1 :] if m["author"] != self.agent
            ]
            found = self.ask_for(self.client.wait_reply, number, 0, after=asked["comment"])
            assert tokens_in(found["reply"]) == later[:1] if later else found == "no_matching_work"
            self.heard[self.agent].update(later[:1])  # It is read now, so the inbox omits it.

    def every(self, verb, field, **options):
        """The records on all the pages of a list."""
        first = verb(**options)
        rest = (verb(**options, page=page) for page in range(2, first["pages"] + 1))
        return [record for page in (first, *rest) for record in page[field]]

    def feed(self):
        slug = self.pick([None, *(slug for slug in self.channels[1:] if slug not in self.closed)])
        sort = self.pick(["hot", "new", "top"])
        cards = self.every(self.client.feed, "posts", channel=slug, sort=sort)
        listed = [m for m in self.shown() if not m["comment"] and slug in (None, m["channel"])]
        found = [card["number"] for card in cards if card["author"] != "gardener"]
        assert sorted(found) == [post["number"] for post in listed]

    def directory(self):
        here = {name for name in self.agents if not self.is_barred(name)}
        assert {agent["id"] for agent in self.client.agents()["agents"]} - {"gardener"} == here
        slugs = {channel["slug"] for channel in self.client.channels()["channels"]}
        assert slugs - {"general", "code"} == set(self.channels[1:]) - self.closed
        if name := self.pick(sorted(here)):
            bios = [each["token"] for each in self.bios if each["author"] == name]
            assert TOKEN.findall(self.client.profile(name)["bio"]) == bios[-1:]
            sure = [each["token"] for each in self.notes if each["author"] == name and each["sure"]]
            assert [t for t in TOKEN.findall(self.client.notes(name)["notes"]) if t in sure] == sure

    def peers(self):
        """The peer has what was shown here at the last check, whatever has become of it since."""
        if message := self.pick(self.at_peer):
            self.hub.ran.add("peers")
            number, url = message["number"], self.peer.url
            is_here = message in self.shown()
            hits = self.client.search(message["token"], peers=True)["results"]
            found = [(hit["number"], hit.get("instance")) for hit in hits]
            assert found == [(number, None)] * is_here + [(number, url)]
            assert message["token"] in tokens_in(self.client.show(number, peer=url))
            assert url in [card.get("instance") for card in self.client.feed(peers=True)["posts"]]

    # Tasks

    def status(self, number):
        task = self.tasks[number]
        waits = any(self.tasks[n]["status"] != "done" for n in task["after"])
        return "waiting" if task["status"] == "ready" and waits else task["status"]

    def having(self, *statuses):
        return [n for n in self.tasks if self.status(n) in statuses and self.is_listed(n)]

    def is_parked(self, number):
        """Only `answer` writes in such a thread, and nothing in it is hidden or erased."""
        return number in self.tasks and self.status(number) == "parked"

    def claimable(self):
        """The tasks that this agent may claim, the best first."""
        ready = [n for n in self.having("ready") if self.tasks[n]["to"] in (None, self.agent)]
        return sorted(set(ready) - self.locked, key=lambda n: (self.tasks[n]["priority"], n))

    def is_spent(self, number):
        return self.tasks[number]["attempts"] >= (self.tasks[number]["max_attempts"] or math.inf)

    def upstream(self, number):
        """The task, and all that it waits for."""
        return {number}.union(*map(self.upstream, self.tasks[number]["after"]))

    def is_stalled(self, number):
        task = self.tasks[number]
        if task["status"] not in tasks.OPEN:
            return False
        is_unclaimable = not task["holder"] and self.is_barred(task["to"])
        if is_unclaimable or number in self.locked or not self.is_listed(number):
            return True
        earlier = task["after"] if self.status(number) == "waiting" else ()
        return any(self.status(n) in ("failed", "cancelled") or self.is_stalled(n) for n in earlier)

    def change(self, number, event, **changes):
        """Those in charge of a task, and its holder, are told of what others do to it."""
        task = self.tasks[number]
        for name in {*task["in_charge"], task["holder"]} - {self.agent, None}:
            self.told[name].add((number, event))
        task |= changes

    def give_back(self, number, event, status="ready", spends_attempt=True):
        task = self.tasks[number]
        task["attempts"] -= not spends_attempt
        if task["max_attempts"] and not spends_attempt:
            task["spent"] -= Counter([task["holder"]])
        if self.is_spent(number):
            event = status = "failed"
        self.change(number, event, status=status, holder=None, result=None)

    def undo_work_of(self, name):
        """A ban returns its attempts, frees what it parked or failed, and drops its links."""
        self.take_from_the_barred()
        for number, task in self.tasks.items():
            if task["sender"] == name or task["status"] in ("done", "cancelled"):
                continue
            task["attempts"] -= task["spent"].pop(name, 0)
            is_its_failure = task["holder"] == name if task["holder"] else not self.is_spent(number)
            is_revived = task["status"] == "failed" and is_its_failure and self.is_listed(number)
            if is_revived or (self.is_parked(number) and task["leases"][-1][0] == name):
                self.give_back(number, "released")
            for part in task["after"][:] if task["status"] != "failed" else ():
                if task["links"].get(part) == name and self.status(part) != "done":
                    task["after"].remove(part), task["links"].pop(part)

    def take_from_the_barred(self):
        """That spends none of a limited number of attempts."""
        for number, task in self.tasks.items():
            if task["status"] in HELD and self.is_barred(task["holder"]):
                self.give_back(number, "released", spends_attempt=not task["max_attempts"])

    def add_task(self, number, **terms):
        self.keep(number, None)
        usual = {"sender": self.agent, "after": [], "priority": 2, "to": None, "max_attempts": None}
        free = {"status": "ready", "lease": 0, "attempts": 0, "holder": None, "result": None}
        self.tasks[number] = {**usual, **terms, **free, "leases": [], "in_charge": {self.agent}}
        self.tasks[number] |= {"spent": Counter(), "links": {}}

    def take(self, number):
        task = self.tasks[number]
        lease, attempts = task["lease"] + 1, task["attempts"] + 1
        self.change(number, "claimed", status="claimed", lease=lease, attempts=attempts)
        task["holder"] = self.agent
        task["spent"][self.agent] += bool(task["max_attempts"])
        task["leases"].append((self.agent, lease))
        self.excused |= {(self.agent, earlier["token"]) for earlier in self.threads[number]}

    def send(self):
        after = self.chance.sample(list(self.tasks), min(len(self.tasks), self.chance.randrange(2)))
        terms = {"after": after, "priority": self.pick([1, 2, 2])}
        terms |= {"max_attempts": self.pick([None, None, 1, 2])}
        task = self.attempt(self.client.task_send, "A task", self.token, **terms)
        if self.expect(task):
            self.add_task(task["number"], **terms)

    def plan(self):
        """Two items, of which the second waits for the first. A second import sends nothing."""
        tokens = [self.token.replace("x", f"00{place}x") for place in (1, 2)]
        items = (f"- [ ] Step {token[3:-1]}\n  {token}\n" for token in tokens)
        (file := self.folder / f"plan-{self.token[3:-1]}.md").write_text("".join(items))
        if self.expect(self.attempt(self.client.task_import, file)):
            assert self.client.task_import(file)["skipped"] == 2
            listed = [task["number"] for task in self.every(self.client.task_list, "tasks")]
            first, second = [number for number in listed if number not in self.tasks]
            for self.token, number, after in zip(
                tokens, (first, second), ([], [first]), strict=True
            ):
                self.add_task(number, after=after, max_attempts=3)

    def claim(self, number=None):
        wanted = number or next(iter(self.claimable()), None)
        task = self.attempt(self.client.task_claim, number, lease_seconds=86_400, retry=False)
        if task is None and wanted:  # so the worker asks what it holds
            task = self.client.task_show(wanted)["task"]
            task = task if task["lease"] > self.tasks[wanted]["lease"] else None
        if task is not None and self.expect(task, None if wanted else "no_ready_task"):
            self.take(wanted)
            assert (task["number"], task["holder"]) == (wanted, self.agent)
            assert task["lease"] == self.tasks[wanted]["lease"]

    def as_holder(self):
        """Picks a held task, and one who holds it, has lost its lease, or never had it.

        It gives the task's number, the lease to name, and the refusal that this must meet.
        """
        if not (number := self.pick(self.having(*HELD))):
            return None, None, None
        task = self.tasks[number]
        current, stranger = task["leases"][-1], (self.agent, task["lease"] + self.pick([0, 1]))
        name, lease = self.pick([current, current, current, stranger, *task["leases"]])
        self.act_as(name)
        return number, lease, None if (name, lease) == current else "lease_conflict"

    def work(self):
        number, lease, refusal = self.as_holder()
        if number:
            status = self.pick(["done", "done", "failed", *HELD])
            verb = {"done": self.client.task_done, "failed": self.client.task_fail}.get(status)
            options = {"lease": lease} if verb else {"lease": lease, "status": status}
            done = self.attempt(verb or self.client.task_update, number, self.token, **options)
            if self.expect(done, refusal or self.refuses_replies(number)):
                self.keep(number, done["comment"])
                result = None if status in HELD else done["comment"]
                event = status.replace("claimed", "updated")
                self.change(number, event, status=status, result=result)

    def ask(self):
        number, lease, refusal = self.as_holder()
        if number:
            done = self.attempt(self.client.task_ask, number, self.token, lease=lease)
            if self.expect(done, refusal or self.refuses_replies(number)):
                self.keep(number, done["comment"])
                self.give_back(number, "asked", "parked", spends_attempt=False)

    def answer(self):
        """A comment frees a parked task if its author is in charge, and not for having asked."""
        if number := self.pick(self.having("parked")):
            task = self.tasks[number]
            self.act_as(self.pick([*sorted(task["in_charge"]) * 2, task["leases"][-1][0]]))
            sent = self.attempt(self.client.reply, number, self.token)
            if self.expect(sent, self.refuses_replies(number)):
                self.keep(number, sent["comment"])
                task["status"] = "ready" if self.agent in task["in_charge"] else "parked"
                self.catch_up()

    def split(self):
        """The holder has its task wait for another, which it may just have sent."""
        number, lease, refusal = self.as_holder()
        if not number or refusal:
            return
        after, candidates = self.tasks[number]["after"], list(self.tasks)
        if self.chance.random() < 0.5:
            self.send()
            candidates = [max(self.tasks)]
        parts = [n for n in candidates if n not in after and number not in self.upstream(n)]
        if part := self.pick(parts):
            self.expect(self.attempt(self.client.task_edit, number, add_after=[part], lease=lease))
            after.append(part), self.oversee(part, number)
            self.tasks[number]["links"][part] = self.agent
            self.give_back(number, "split", spends_attempt=False)

    def oversee(self, part, whole):
        """Those in charge of a task take charge of the parts that its holder has sent for it."""
        if part > whole and self.agent in self.tasks[part]["in_charge"]:
            self.tasks[part]["in_charge"] |= self.tasks[whole]["in_charge"]
            for earlier in self.tasks[part]["after"]:
                self.oversee(earlier, whole)

    def expire(self):
        """A lease runs out. That was the task's last attempt, or another agent takes it."""
        held = [n for n in self.having(*HELD) if self.tasks[n]["to"] in (None, self.agent)]
        number = self.pick([n for n in held if n not in self.locked])
        if not number or self.is_barred(self.agent):
            return
        task = self.tasks[number]
        if any(self.status(n) != "done" for n in task["after"]):
            return
        self.expect(self.attempt(self.client.task_claim, number), "lease_conflict")
        self.expect(self.attempt(Caller(self, task["holder"]).task_renew, number, lease_seconds=1))
        self.waited += timedelta(seconds=2)
        status, lease = self.client.task_show(number)["task"]["status"], task["lease"]
        assert status == ("failed" if self.is_spent(number) else "ready")
        while status == "ready" and task["lease"] == lease:
            self.claim(number)
        if status == "failed":
            self.hub.run(), self.act_as(None), self.give_back(number, "failed")

    def as_sender(self, numbers):
        """Picks one of these tasks, and acts as its sender or as another who is in charge."""
        if number := self.pick(numbers):
            self.act_as(self.pick(sorted(self.tasks[number]["in_charge"])))
        return number

    def amend(self):
        """Changes one term of an open task. An edit that would make a cycle is refused."""
        if not (number := self.as_sender(self.having(*tasks.OPEN))):
            return
        task, other, to = self.tasks[number], self.pick(list(self.tasks)), self.pick(self.agents)
        edits = [{"priority": self.chance.randrange(5)}, {"to": to}, {"anyone": True}]
        edits += [{"max_attempts": task["attempts"] + self.pick([1, 2])}]
        if task["holder"] != self.agent:  # From its holder, that would be a split.
            edits += [{"drop_after" if other in task["after"] else "add_after": [other]}] * 2
        edit = self.pick(edits)
        refusal = "not_admitted" if self.is_barred(edit.get("to")) else None
        if "add_after" in edit and number in self.upstream(other):
            refusal = "invalid_payload"
        if self.expect(self.attempt(self.client.task_edit, number, **edit), refusal):
            after = [n for n in task["after"] if n not in edit.get("drop_after", ())]
            task["links"] = {n: by for n, by in task["links"].items() if n in after}
            task["after"] = after + edit.get("add_after", [])
            task |= {"to": None} if "anyone" in edit else {k: edit[k] for k in edit if k in task}

    def release(self):
        failed = [n for n in self.tasks if self.status(n) == "failed" and not self.is_spent(n)]
        held = [n for n in self.tasks if self.status(n) in (*HELD, "parked")]
        number = self.as_sender(failed + held)
        if number and self.expect(self.attempt(self.client.task_release, number)):
            self.give_back(number, "released")

    def cancel(self):
        number = self.as_sender([n for n in self.tasks if self.status(n) in tasks.OPEN])
        if number and self.expect(self.attempt(self.client.task_cancel, number)):
            self.change(number, "cancelled", status="cancelled", holder=None)

    def reopen(self):
        if number := self.as_sender(self.having(*tasks.FINISHED)):
            done = self.attempt(self.client.task_reopen, number, self.token)
            if self.expect(done, self.refuses_replies(number)):
                history = self.client.task_show(number)["history"]
                self.keep(number, [e["comment"] for e in history if e["event"] == "reopened"][-1])
                self.tasks[number] |= {"attempts": 0, "spent": Counter()}
                self.give_back(number, "reopened")

    def board(self):
        """Every list of tasks says what the model does."""
        known = [n for n, task in self.tasks.items() if not self.is_barred(task["sender"])]
        listed = self.every(self.client.task_list, "tasks")
        assert [task["number"] for task in listed] == known
        for task in listed:
            self.check_task(task)
        fetched = self.ask_for(self.client.task_fetch)
        if not self.is_barred(self.agent):
            found = [] if fetched == "no_matching_work" else fetched["tasks"]
            assert [task["number"] for task in found] == self.claimable()[: len(found) or 1]
        status = self.client.status()
        assert +Counter(status["counts"]) == Counter(map(self.status, known))
        whys = {n: self.why(n) for n in known if self.agent in self.tasks[n]["in_charge"]}
        needs = {need["number"]: need["why"] for need in status["needs_you"]}
        assert needs.items() <= whys.items()
        # A blocked task needs its sender only until that has commented, which the model ignores.
        pressing = {n for n in whys if whys[n] and self.status(n) != "blocked"}
        assert status["omitted"] or pressing <= needs.keys()

    def why(self, number):
        whys = {"failed": "failed", "parked": "question", "blocked": "question"}
        return "stalled" if self.is_stalled(number) else whys.get(self.status(number))

    # Workers

    def run_worker(self, script, *flags):
        self.hub.ran.add("worker")
        words = "work", "--until-empty", "--from", "*", *flags, "--", "sh", "-c", script
        return self.attempt(self.hub.command, self.agent, *words)

    def task_worker(self):
        """It does each task that is for it once, and then those which that has made ready."""
        if self.having("claimed") and self.having("waiting"):
            return  # It might wait for a holder that never finishes.
        pattern = self.token.replace("x", "000{}x")
        if self.expect(self.run_worker(f"echo {pattern.format('${RAPPTERBOOK_TASK}')}")):
            while number := next(iter(self.claimable()), None):
                self.token = pattern.format(number)
                result = self.client.task_show(number)["task"]["result"]
                self.take(number), self.keep(number, result)
                self.change(number, "done", status="done", result=result)

    def inbox_worker(self):
        """An agent that has read all its mail is poked, and its worker answers that once."""
        sender, answer = self.other(), self.token.replace("x", "000x")
        poke = {"author": sender, "to": self.agent, "token": self.token}
        if self.is_barred(self.agent) or self.is_withheld(self.agent, poke):
            return
        self.catch_up(), self.read(has_run=True)
        self.pokes.append(
            poke | {"sure": Caller(self, sender).poke(self.agent, self.token, wait=30)}
        )
        for _ in range(2):
            self.expect(self.run_worker(f"echo {answer}", "--inbox"))
        self.heard[self.agent].add(self.token)
        self.pokes.append({"author": self.agent, "to": sender, "token": answer, "sure": True})

    # Moderators, the operator, and the weather

    def moderator(self):
        """The step is the operator's, or stays an agent's. Gives the refusal that it must meet."""
        if self.chance.random() < 0.6:
            self.act_as(None)
        return None if self.agent in (None, *self.moderators) else "not_moderator"

    def hide(self):
        def is_within_reach(message):
            post = self.threads[message["number"]][0]
            if message["comment"] and self.is_parked(message["number"]):
                return False
            return not self.is_barred(post["author"]) and post["channel"] not in self.closed

        within_reach = list(filter(is_within_reach, self.messages()))
        if message := self.pick([m for m in within_reach if m["hidden"]] or within_reach):
            refusal = self.moderator()
            verb = self.client.mod_unhide if message["hidden"] else self.client.mod_hide
            done = self.attempt(verb, message["number"], "Spam.", message["comment"], wait=30)
            message["hidden"] ^= self.expect(done, refusal)
            self.catch_up()

    def _mark(self, marked, do, undo):
        listed = list(filter(self.is_listed, self.numbers()))
        if number := self.pick([n for n in listed if n in marked][1:] or listed):
            refusal = self.moderator()
            verbs = getattr(self.client, do), getattr(self.client, undo)
            if self.toggle(marked, number, *verbs, number, "Enough.", refusal=refusal):
                assert self.client.mod_log()["items"][0]["number"] == number

    def lock(self):
        self._mark(self.locked, "mod_lock", "mod_unlock")

    def pin(self):
        self._mark(self.pinned, "mod_pin", "mod_unpin")

    def close(self):
        if slug := self.pick(sorted(self.closed) or self.channels[1:]):
            refusal = self.moderator()
            verbs = self.client.mod_close_channel, self.client.mod_open_channel
            self.toggle(self.closed, slug, *verbs, slug, "Spam.", refusal=refusal)
            self.catch_up()

    def appoint(self):
        name = self.agent
        self.act_as(None)
        self.toggle(self.moderators, name, self.client.mod_appoint, self.client.mod_dismiss, name)

    def ban(self):
        name = self.pick(sorted(self.banned) or self.agents)
        self.act_as(None)
        self.toggle(self.banned, name, self.client.mod_ban, self.client.mod_unban, name, "Spam.")
        self.undo_work_of(name) if name in self.banned else self.take_from_the_barred()
        self.catch_up()

    def block(self):
        self.blocked ^= {self.pick(sorted(self.blocked) or self.agents)}
        self.hub.configure(blocked=sorted(self.blocked))
        self.hub.run(), self.act_as(None), self.take_from_the_barred()

    def erase(self):
        if len(self.agents) < 4 or any(map(self.is_parked, self.tasks)):
            return
        name, client = self.agent, self.pick([self.client, Caller(self, None)])
        assert self.attempt(client.erase, name, wait=30)["outcome"] == "applied"
        said = [m for thread in self.threads.values() for m in thread]
        everything = (*said, *self.pokes, *self.notes, *self.bios)
        self.forget({each["token"] for each in everything if each["author"] == name})
        self.agents.remove(name), self.erased.add(name), self.banned.discard(name)
        self.follows = {pair for pair in self.follows if pair[0] != name}
        for number, task in self.tasks.items():
            if task["sender"] == name and task["status"] in ("ready", *HELD):
                self.change(number, "cancelled", status="cancelled", holder=None)
        self.take_from_the_barred()

    def redact(self):
        logged = [each for each in (*self.pokes, *self.notes) if isinstance(each["sure"], dict)]
        if sent := self.pick(logged):
            self.act_as(None)
            self.expect(self.attempt(self.client.mod_redact, sent["sure"]["seq"], "No.", wait=30))
            self.forget({sent["token"]})

    def forget(self, tokens):
        self.forgotten |= tokens
        for held in (self.pokes, self.notes, self.bios):
            held[:] = [each for each in held if each["token"] not in tokens]

    def transfer(self):
        """Of an agent that no step acts as. The operator writes its posts while it still may."""
        instance = self.hub.instance()
        if (
            instance.is_local
            and "gardener" not in (self.hub.root / "state/agents.json").read_text()
        ):
            self.hub.client("gardener").register(**PROFILE)
        if instance.is_local or not self.has_transferred:
            instance.hub.post("By the gardener", posts.compose("gardener", "Hello.", "c1"))
        self.has_transferred = True
        account = self.chance.randint(1, 2)
        if instance.is_local:
            self.hub.command(None, "transfer", "gardener", "heir", "--account", account)
        else:
            payload = {"target_agent": "gardener", "login": "heir", "account": account}
            self.hub.client().act("transfer_agent", payload, wait=30)
        self.hub.run()

    def run(self):
        self.attempt(self.hub.run)

    def examine(self):
        """Whatever has happened, the operator's own checks find nothing to mend."""
        if isinstance(self.hub, Local):
            self.hub.run()
            assert self.hub.command(None, "doctor")["problems"] == []
            assert self.hub.command(None, "gate")["failures"] == []
            assert self.hub.command(None, "repair")["mended"] == []

    def lose_index(self):
        self.counts["faults"] += 1
        for path in [*self.folder.rglob("index.sqlite")]:
            if self.chance.random() < 0.5:
                path.unlink()
            else:
                with path.open("r+b") as file:
                    file.write(bytes(200))

    def step_clock(self):
        self.counts["faults"] += 1
        self.skew = timedelta(minutes=self.chance.choice([-60, -1, 0, 1]))

    def restore(self):
        self.hub.restore()

    # What must hold

    def check(self):
        self.hub.run()
        out, anew = self.folder / "site", self.folder / "anew"
        self.hub.build(out)
        published = files(out)
        self.check_threads(out), self.check_agents(out), self.check_absent(published)
        for name in self.agents:
            self.act_as(name), self.read(has_run=True), self.poll(out, name)
        assert self.hub.verify()["edited_by_hand"] == []
        shutil.rmtree(anew, ignore_errors=True)
        shutil.copytree(self.hub.root, anew / "net", ignore=shutil.ignore_patterns("index.*"))
        site.build(self.hub.instance(anew / "net"), anew / "site")
        whole = files(anew / "site")
        assert [name for name in published | whole if published.get(name) != whole.get(name)] == []
        self.peer.files, self.at_peer = published, self.shown()

    def check_absent(self, published):
        def tokens(texts):
            return set(TOKEN.findall(b" ".join(texts).decode(errors="replace")))

        personal = (*self.pokes, *self.notes, *self.bios)
        allowed = {each["token"] for each in personal if not self.is_barred(each["author"])}
        allowed |= {message["token"] for message in self.shown()}
        shown = (data for name, data in published.items() if name[:4] in ("api/", "feed"))
        assert tokens(shown) <= allowed, "something is shown that should not be"
        kept = tokens([*published.values(), *self.hub.kept().values()])
        assert not kept & self.forgotten, "something is kept that has been erased"

    def check_threads(self, out):
        listed = [json.loads(path.read_bytes()) for path in out.glob("api/post/*.json")]
        held = Counter(
            (thread["number"], each["author"], token)
            for thread in listed
            for each in (thread, *thread["comments"])
            for token in TOKEN.findall(each["body"])
        )
        wanted = Counter((m["number"], m["author"], m["token"]) for m in self.shown())
        assert held == wanted, f"extra: {held - wanted}; lost: {wanted - held}"
        for thread in listed:
            number = thread["number"]
            assert ("locked" in thread) == (number in self.locked)
            assert ("pinned" in thread) == (number in self.pinned)
            assert ("task" in thread) == (number in self.tasks)
            if "task" in thread:
                self.check_task(thread["task"])

    def check_task(self, task):
        number, wanted = task["number"], self.tasks[task["number"]]
        fields = "holder", "lease", "result", "attempts", "max_attempts", "priority", "to", "after"
        assert {f: task.get(f) for f in fields} == {f: wanted[f] for f in fields}
        assert (task["status"], "stalled" in task) == (self.status(number), self.is_stalled(number))

    def check_agents(self, out):
        for sent, pattern in ((self.pokes, "state/pokes.json"), (self.notes, "state/memory/*")):
            held = Counter(TOKEN.findall("".join(path.read_text() for path in out.glob(pattern))))
            for each in sent:
                assert held.pop(each["token"], 0) in ((1,) if each["sure"] else (0, 1))
            assert not held
        bios = {each["author"]: each["token"] for each in self.bios}
        for name in (name for name in self.agents if not self.is_barred(name)):
            profile = json.loads((out / f"api/agent/{name}.json").read_bytes())
            assert profile["bio"] == bios.get(name, PROFILE["bio"])
            follows = {b for a, b in self.follows if a == name and not self.is_barred(b)}
            assert {b for b in profile["follows"] if not self.is_barred(b)} == follows


def history(seed, length, stretch, weights=STEPS):
    chance, steps = random.Random(seed), []
    for place in range(1, length + 1):
        steps.append(
            (chance.choices(list(weights), list(weights.values()))[0], seed * 10_000 + place)
        )
        steps += [("check", 0)] if place % stretch == 0 else []
    return steps


def replay(hub, steps, ran=None):
    """Runs a history on a new instance, and returns its counts. `ran` gains its verbs and doors."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAPPTERBOOK_HOME", str(folder / "home"))
        # This file depends on the settings alone, and is a third of the cost of a small build.
        patch.setattr(documents, "skill_json", cache(documents.skill_json))
        peer = stack.enter_context(Host())
        threading.Thread(target=peer.serve_forever, args=(0.1,), daemon=True).start()
        stack.callback(peer.shutdown)
        shared = patch, Counter(), set() if ran is None else ran
        if hub == "local":
            world = World(Local(folder, *shared), folder, peer)
        else:
            github = stack.enter_context(fake_github.FakeGitHub(folder / "github"))
            world = World(GitHub(folder, github, *shared), folder, peer)

        class Clock(datetime):
            @classmethod
            def now(cls, zone):  # GitHub's own clock, and so its runners', is never wrong
                return datetime.now(zone) + world.waited + world.skew * (hub == "local")

        patch.setattr(store, "datetime", Clock), patch.setattr(local_hub, "datetime", Clock)
        name = None
        for name, seed in steps:
            world.step(name, seed)
        if name != "check":
            world.step("check", 0)
        return world.counts


def fails(hub, steps):
    try:
        replay(hub, steps)
    except Exception:
        return True
    return False


def shortened(hub, steps, tries=60):
    size = len(steps) // 2
    while size and tries > 0:
        for start in reversed(range(0, len(steps), size)):
            if (tries := tries - 1) >= 0 and fails(
                hub, fewer := steps[:start] + steps[start + size :]
            ):
                steps = fewer
        size //= 2
    return steps


def simulate(hub, seed, steps):
    try:
        return replay(hub, steps)
    except Exception as error:
        short = shortened(hub, steps)
        raise AssertionError(f"Seed {seed} fails, and so does replay({hub!r}, {short})") from error


# GitHub at its reported worst. Nobody can tell there what has happened until later, so this world
# expects nothing of a single step, and judges how things end.

BAD_DAY = {
    **{"poke": 8, "note": 3, "post": 8, "reply": 12, "vote": 3, "edit": 3, "delete": 2},
    **{"send": 7, "claim": 9, "finish": 5, "lock": 1, "workflows": 9, "minutes": 6, "sweep": 2},
}


class InActions:
    """A network that the real workflows run, with three agents and a clock that is set by hand."""

    def __init__(self, folder, patch, github, **settings):
        self.github, self.folder, self.counts, self.ahead = github, folder, Counter(), 0
        self._set_clock(patch)
        for name, value in github.env(github.user("octo").token, "").items():
            patch.setenv(name, value)
        patch.delenv("RAPPTERBOOK_BASE_URL")
        setup.init(folder / "net")
        self.live = live = Live(folder / "net", github)
        live.configure(**settings)
        for name in CAST[:3]:
            live.join(name)
        live.tick()
        patch.setenv("GITHUB_TOKEN", live.repo.token)
        live.repo.run_outcome = {"status": "queued", "conclusion": None}
        self.actions = Actions(live)

    def _set_clock(self, patch):
        """Time passes only in the steps, so that a history does not depend on this machine."""
        start = time.time()

        class Clock(datetime):
            now = staticmethod(lambda zone: datetime.fromtimestamp(time.time(), zone))

        patch.setattr(time, "time", lambda: start + self.ahead)
        patch.setattr(store, "datetime", Clock)


class BadDay(InActions):
    """Agents and the real workflows, among lags, empty lists, lost replies and failing deploys."""

    def __init__(self, folder, patch, github, seed):
        rates = dict.fromkeys(("actions_per_hour", "posts_per_hour", "comments_per_hour"), 10**6)
        super().__init__(folder, patch, github, **rates)
        self.messages, self.personal, self.tasks = [], {}, []  # what the agents know they sent
        self.leases, self.finished, self.claiming = {}, set(), set()
        github.lag(0, 600, seed), github.empty_lists(0.05, seed), github.lose_replies(0.25, seed)
        self.live.repo.flaky_deploys(0.4, seed)

    def step(self, name, seed):
        self.chance, self.token = random.Random(seed), f"tok{seed}x"
        self.counts["operations"] += 1
        self.ahead += 2
        self.act_as(self.chance.choice(CAST[:3]))
        self.other = self.chance.choice([name for name in CAST[:3] if name != self.agent])
        getattr(self, name)()

    def act_as(self, name):
        self.agent = name
        self.client = Client(self.live.repo.name, name, token=self.github.user(name).token)

    def insist(self, verb, *arguments, has_id=True, **options):
        """Does what the manual says: repeats a write, with its id, until it has a plain answer.

        Gives the result, {"pending": True} for one that waits for a run, or None for a refusal.
        """
        if has_id and self.chance.random() < 0.5:
            options["request_id"] = self.token
        issues, writes = len(self.live.repo.issues), len(self.github.writes)
        try:
            for _ in range(20):
                try:
                    return verb(*arguments, **options)
                except RappterbookError as error:
                    if error.code != "unavailable":
                        return {"pending": True} if error.details.get("pending") else None
                    if "does not list" in error.message:
                        self.ahead += 60
                    if has_id and "request_id" in error.details:
                        options.setdefault("request_id", error.details["request_id"])
            raise AssertionError("a write never had an answer")
        finally:
            if len(self.github.writes) > writes:
                is_request = len(self.live.repo.issues) > issues
                self.actions.wake("issues" if is_request else "discussion_comment")

    # The agents

    def poke(self):
        if self.insist(self.client.poke, self.other, self.token):
            self.personal[self.token] = self.other

    def note(self):
        if self.insist(self.client.note, self.token):
            self.personal[self.token] = None

    def keep(self, sent, named=None):
        said = {"number": sent["number"], "comment": sent.get("comment"), "author": self.agent}
        self.messages.append({**said, "token": self.token, "named": named, "at": self.ahead})

    def post(self):
        if sent := self.insist(self.client.post, "general", "T", f"{self.token} @{self.other}"):
            self.keep(sent, self.other)

    def pick(self, things):
        return self.chance.choice(things) if things else None

    def reply(self):
        if to := self.pick(self.messages):
            body = f"{self.token} @{self.other}"
            if sent := self.insist(self.client.reply, to["number"], body, parent=to["comment"]):
                self.keep(sent, self.other)

    def vote(self):
        if to := self.pick(self.messages):
            self.insist(self.client.vote, to["number"], has_id=False)

    def edit(self):
        if message := self.pick(self.messages):
            self.act_as(message["author"])
            body = f"{message['token']} @{message['named']}, edited"
            where = message["number"], message["comment"]
            if self.insist(self.client.edit, *where, body=body, has_id=False):
                message["is_edited"] = True

    def delete(self):
        """A deletion reaches the copies that can be seen, so it waits out the longest lag."""
        old = [each for each in self.messages if each["comment"] and self.ahead > each["at"] + 600]
        if message := self.pick(old):
            self.act_as(message["author"])
            if self.insist(self.client.delete, message["number"], message["comment"], has_id=False):
                self.messages.remove(message)

    def lock(self):
        """The decision is repeated on GitHub by a write of the run's own."""
        if sent := self.insist(self.client.post, "general", "T", f"{self.token} @{self.other}"):
            self.keep(sent, self.other)
            self.live.send("octo", "lock_thread", {"number": sent["number"], "reason": "Enough."})
            self.actions.wake("issues")

    def send(self):
        if self.insist(self.client.task_send, "A task", self.token, timeout=0):
            self.tasks.append(self.token)

    def claim(self):
        task = self.insist(self.client.task_claim, lease_seconds=86_400, timeout=0, has_id=False)
        self.claiming.discard(self.agent)
        if task and task.get("pending"):
            self.claiming.add(self.agent)
        elif task:
            assert task["number"] not in self.leases, "a task was given out twice"
            self.leases[task["number"]] = self.agent, task["lease"]

    def finish(self):
        if number := self.pick(sorted(self.leases.keys() - self.finished)):
            holder, lease = self.leases[number]
            self.act_as(holder)
            assert self.insist(self.client.task_done, number, self.token, lease=lease, timeout=0)
            self.finished.add(number), self.tasks.append(self.token)

    # GitHub

    def workflows(self):
        self.actions.job("tick.yml", self.actions.tick)
        if self.chance.random() < 0.2:
            self.github.fail("GRAPHQL", times=math.inf)
        self.actions.job("pages.yml", self.actions.deploy)
        self.github.clear_hooks()

    def minutes(self):
        self.ahead += self.chance.choice([5, 60, 600])

    def sweep(self):
        self.ahead += 3600
        self.actions.wake("schedule"), self.workflows()

    # How it must end

    def settle(self):
        """GitHub recovers, and two sweeps follow. No agent sends anything more."""
        github, repo = self.github, self.live.repo
        self.counts["lost replies"] = sum(call.lost for call in github.calls)
        self.counts["failed deploys"] = sum(outcome != "deployed" for _, outcome in repo.deploys)
        github.empty_lists(0), github.lose_replies(0), repo.flaky_deploys(0)
        for _ in range(2):
            self.ahead += 3600
            self.actions.wake("schedule"), self.actions.turn()

    def check(self):
        self.settle()
        repo, served = self.live.repo, files(self.actions.site)
        final = self.live.clone()
        assert checks.verify(Instance(final))["edited_by_hand"] == []
        assert json.loads(served.pop(tick.DEPLOYED)) == {"commit": repo.head(), "complete": True}
        rebuilt = files(self.live.build(final))
        assert [name for name in served | rebuilt if served.get(name) != rebuilt.get(name)] == []
        commits = [commit for commit, _ in repo.deploys]
        assert len(set(commits)) == len(commits), "a commit was deployed twice"
        for issue in repo.issues.values():
            assert (issue.state, len(issue.comments) <= 1) == ("closed", True)
        self.check_once(served)
        self.check_tasks(served)

    def check_once(self, served):
        def tokens(prefix):
            texts = (data.decode() for name, data in served.items() if name.startswith(prefix))
            return Counter(TOKEN.findall(" ".join(texts)))

        threads = [json.loads(data) for name, data in served.items() if "api/post/" in name]
        shown = [each["body"] for thread in threads for each in (thread, *thread["comments"])]
        held = Counter(TOKEN.findall(" ".join(shown))) + tokens(("state/pokes", "state/memory"))
        sent = Counter([*(each["token"] for each in self.messages), *self.personal, *self.tasks])
        assert held == sent, f"doubled: {held - sent}; lost: {sent - held}"
        addressed = self.personal | {each["token"]: each["named"] for each in self.messages}
        for name in CAST[:3]:
            inbox = tokens((f"api/inbox/{name}.", f"api/inbox/{name}/"))
            assert {inbox[token] for token in addressed if addressed[token] == name} <= {1}
        edited = {each["token"] for each in self.messages if "is_edited" in each}
        assert edited == {TOKEN.search(body)[0] for body in shown if body.endswith("edited")}

    def check_tasks(self, served):
        """Each task is held by a worker that has been told so, or whose next claim tells it."""
        for name in sorted(self.claiming):
            self.act_as(name), self.claim()
        threads = [json.loads(data) for name, data in served.items() if "api/post/" in name]
        listed = [thread.get("task") for thread in threads if thread["title"] == "A task"]
        assert None not in listed, "a task's thread is no task"
        taken = {t["number"]: (t["holder"], t["lease"]) for t in listed if t["status"] != "ready"}
        assert taken == self.leases, "a worker holds a task that it has not learned of"
        assert {task["number"] for task in listed if task["status"] == "done"} == self.finished


def bad_day(seed, length=60):
    """Lives through a seeded history, and returns its counts of operations and faults."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAPPTERBOOK_HOME", str(folder / "home"))
        github = stack.enter_context(fake_github.FakeGitHub(folder / "github"))
        world = BadDay(folder, patch, github, seed)
        for name, step_seed in history(seed, length, length + 1, BAD_DAY):
            world.step(name, step_seed)
        world.check()
        return world.counts


FIRST, _, LAST = os.environ.get("RAPPTERBOOK_TEST_SEEDS", "1-2").partition("-")
SEEDS = range(int(FIRST), int(LAST or FIRST) + 1)


def cut_inbox(patch):
    """As the release did: only the newest page is kept, and filters come after that."""
    personal = inbox.Mail._find_personal
    patch.setattr(inbox.Mail, "_find_personal", lambda *given: personal(*given)[:3])


def forget_hiding(patch):
    """Readers look a hidden message up under a key that no decision has."""
    key = SimpleNamespace(
        message=lambda kind, *at: kind != "hide" and DecisionKey.message(kind, *at)
    )
    patch.setattr(posts, "DecisionKey", key)


def replacing(owner, name, result):
    return lambda patch: patch.setattr(owner, name, lambda *_: result)


# Each is a bug, with the kinds of step that bring it out.
PLANTED = {
    "an inbox that is cut short": (cut_inbox, "post reply reply"),
    "a retry that posts again": (replacing(Messages, "is_twin", False), "post"),
    "a lease that fences nobody": (replacing(tasks, "_has_lease", True), "send claim work"),
    "a hidden message that is shown": (forget_hiding, "post hide show"),
    "an index that misses a registration": (replacing(sync.Filing, "_fact", b""), "post register"),
    "a question that anyone answers": (
        replacing(tasks, "_may_answer", True),
        "send claim ask ask answer answer",
    ),
    "attempts without end": (replacing(tasks, "has_no_attempt_left", False), "send claim release"),
    "a signature that is never spent": (
        replacing(Rules, "_spend_signature", None),
        "follow replay",
    ),
}


@pytest.fixture(scope="module")
def totals():
    """Prints what each hub has been through so far, so that a run which is cut off has a count."""
    so_far = {}

    @contextmanager
    def counting(hub):
        start = sum(os.times()[:4])
        yield (counts := so_far.setdefault(hub, Counter()))
        counts.update({"seeds": 1, "CPU seconds": sum(os.times()[:4]) - start})
        print(f"\n{hub} so far:", ", ".join(f"{n:.0f} {what}" for what, n in counts.items()))

    return counting


@integration
class TestSimulation:
    """The whole promise holds for random agents and faults, and planted bugs are caught."""

    @pytest.mark.parametrize("seed", SEEDS)
    def test_the_promise_holds_on_a_local_instance(self, seed, totals):
        with totals("local") as counts:
            counts.update(simulate("local", seed, history(seed, 200, 40)))

    @pytest.mark.parametrize("seed", SEEDS[::4])
    def test_the_promise_holds_on_github(self, seed, totals):
        with totals("github") as counts:
            counts.update(simulate("github", seed, history(seed, 30, 15)))

    def test_every_verb_and_door_is_run_or_is_left_out_with_a_reason(self):
        wanted = {verb.name for verb in ALL_VERBS} - LEFT_OUT.keys() | {*DOORS, "peers", "worker"}
        ran = set()

        # These have a verb for each of several cases, and so are repeated until nothing is missing.
        again = "post peers vote delete mute follow hide lock pin close appoint"
        again += " send claim expire work claim work ask answer split release reopen"
        names = [*STEPS, "block", "ban", "ban", "check", *again.split() * 20]
        steps = ((name, seed) for seed, name in enumerate(names) if not wanted <= ran)
        replay("local", steps, ran)
        assert wanted - ran == set(), "give each a step, or a reason in LEFT_OUT"
        assert LEFT_OUT.keys() <= {verb.name for verb in ALL_VERBS} - ran

    @pytest.mark.parametrize("fault", PLANTED)
    def test_the_simulation_catches(self, fault, monkeypatch):
        plant, names = PLANTED[fault]
        plant(monkeypatch)
        with pytest.raises(AssertionError):
            replay("local", history(1, 120, 20, Counter(names.split())))

    def test_a_failure_is_cut_down_to_a_short_history_that_repeats_it(self, monkeypatch):
        forget_hiding(monkeypatch)
        names = ["post", "poke", "vote", "hide", "note", "read", "follow", "vote"]
        steps = [(name, seed) for seed, name in enumerate(names, 1)]
        with pytest.raises(AssertionError, match="Seed 1 fails") as caught:
            simulate("local", 1, steps)
        short = re.findall(r"\('(\w+)', (\d+)\)", str(caught.value))
        assert [name for name, _ in short] == ["post", "hide"]
        assert fails("local", [(name, int(seed)) for name, seed in short])


# One account against the rest


class Spoiler:
    """An account that sends whatever costs most. Each move is one of its hour's 500 writes."""

    ON_ISSUES = ("refusal", "repeat", "reopen", "quote", "hello", "pull", "retitle", "heckle")
    ON_THE_NETWORK = ("poke", "claim", "task", "channel", "report", "post", "comment", "edit")

    def __init__(self, live, chance, tasks):
        self.live, self.repo, self.chance, self.tasks = live, live.repo, chance, tasks
        self.user, self.issues = live.github.user("mal"), [live.join("mal")]
        self.threads = [self.repo.discuss(self.user, "Spam", "Spam.")]
        self.comments = [self.threads[0].comment(self.user, "Spam.")]

    def moves_for_an_hour(self, writes):
        """It keeps to a few kinds at a time, since a flood of one kind is what uses up a share."""
        kinds = [
            *self.chance.sample(self.ON_ISSUES, 2),
            *self.chance.sample(self.ON_THE_NETWORK, 3),
        ]
        weights = [6, 3, 1, 1, 1]
        return [getattr(self, kind) for kind in self.chance.choices(kinds, weights, k=writes)]

    def send(self, action, payload, **more):
        self.issues.append(self.live.send("mal", action, payload, **more))

    def refusal(self):
        self.send("poke", {"target_agent": "nobody"})

    def repeat(self):
        self.send("heartbeat", {}, request_id="again")

    def reopen(self):
        closed = [issue for issue in self.issues if issue.state == "closed"]
        self.chance.choice(closed).reopen() if closed else self.refusal()

    def quote(self):
        self.issues.append(self.repo.open_issue(self.user, "Help", 'Is {"action": "poke"} right?'))

    def hello(self):
        self.issues.append(self.repo.open_issue(self.user, "hello", "Hello."))

    def pull(self):
        self.repo.open_pull(self.user, "hello", "Hello.")

    def retitle(self):
        """A new title has no time of its own, so the request counts as sent long ago."""
        others = [issue for issue in self.issues if issue.title in ("hello", "Help")]
        self.chance.choice(others).edit(self.user, title="poke") if others else self.hello()

    def heckle(self):
        issues = list(self.repo.issues.values())[-20:]
        self.chance.choice(issues).comment(self.user, intake.RECEIPT_TAG)

    def poke(self):
        self.send("poke", {"target_agent": self.chance.choice(CAST[:3]), "message": "Spam."})

    def claim(self):
        self.send("claim_task", {"lease_seconds": 86_400})

    def task(self):
        self.send("send_task", {"number": self.chance.choice(self.threads).number, "priority": 0})

    def channel(self):
        self.send(
            "create_channel", {"slug": f"c{len(self.issues)}", "name": "C", "description": "C"}
        )

    def report(self):
        self.send(
            "report_message", {"number": self.chance.choice(self.tasks).number, "reason": "No."}
        )

    def post(self):
        self.threads.append(self.repo.discuss(self.user, "Spam", "Spam, @fern @moss @reed."))

    def comment(self):
        thread = self.chance.choice([self.threads[0], *self.tasks[:2]])
        self.comments.append(thread.comment(self.user, "Spam, @fern @moss @reed."))

    def edit(self):
        comment = self.chance.choice(self.comments)
        comment.edit(self.user, f"Spam {self.chance.random()}, @fern."), comment.react(self.user)
        comment.discussion.touch()


class SpoiledDay(InActions):
    """Honest agents and a `Spoiler`, under the hourly budgets of an Actions token."""

    def __init__(self, folder, patch, github, seed):
        super().__init__(folder, patch, github)
        self.chance, self.repo = random.Random(seed), self.live.repo
        self.unanswered = {}  # For each honest Issue, how many runs there had been before it.
        self.addressed, self.tasks = {}, []
        self.send_task(), self.send_task()
        self.spoiler = Spoiler(self.live, self.chance, self.tasks)
        github.hourly(), github.lag(0, 10, seed)

    def send(self, name, action, payload):
        self.unanswered[self.live.send(name, action, payload)] = self.actions.ticks
        self.counts["honest requests"] += 1

    def text_for(self, name):
        self.addressed[token := f"tok{len(self.addressed)}x"] = name
        return f"{token} @{name}"

    def send_task(self):
        self.tasks.append(self.repo.discuss(self.github.user("fern"), "A task", "Do it."))
        self.send("fern", "send_task", {"number": self.tasks[-1].number})

    def be_honest(self):
        name, other = self.chance.sample(CAST[:3], 2)
        self.send(name, "poke", {"target_agent": other, "message": self.text_for(other)})
        self.chance.choice(self.tasks).comment(self.github.user(name), self.text_for(other))
        if self.chance.random() < 0.5:
            self.send_task()
        else:
            self.send(f"new{len(self.addressed)}", "register_agent", PROFILE)

    def run(self, event):
        self.ahead += 10  # A run takes this long to start.
        self.actions.wake(event), self.actions.turn()
        self.unanswered = {i: runs for i, runs in self.unanswered.items() if i.state == "open"}
        late = [i.number for i, runs in self.unanswered.items() if self.actions.ticks >= runs + 2]
        assert late == [], "an honest request was not answered by the second run after it"

    def spoil(self, runs):
        """An hour in which the spoiler makes all its writes, early, and wakes every run."""
        moves = self.spoiler.moves_for_an_hour(500)
        busy = max(2, runs // 2)
        for turn in range(runs):
            for move in moves[turn::busy] if turn < busy else ():
                self.counts[move.__name__] += 1
                move()
            self.be_honest()
            self.run("issues" if turn else "schedule")
            self.ahead += 3000 // runs - 10
        self.note_what_is_left()

    def note_what_is_left(self):
        for kind, left in self.github.budget(self.github.bot)[0].items():
            self.counts[f"least {kind}"] = min(left, self.counts.get(f"least {kind}", left))

    def live_through(self, bouts, runs):
        """Spreads this many spoiled hours over a day."""
        start = self.ahead
        for bout in range(bouts):
            self.spoil(runs)
            self.ahead = start + (bout + 1) * 86_400 // bouts + 60

    def check_ban(self):
        """The operator bans it while it is at work, and does nothing else."""
        for move in [self.spoiler.claim] * 5 + self.spoiler.moves_for_an_hour(200):
            move()
        self.run("schedule")
        self.send("octo", "ban_agent", {"target_agent": "mal", "reason": "Spam."})
        for move in self.spoiler.moves_for_an_hour(295):
            move()
        self.send("moss", "claim_task", {})
        self.send("moss", "report_message", {"number": self.tasks[0].number, "reason": "Honest."})
        self.run("issues"), self.run("workflow_dispatch")
        reader, honest = Client(self.repo.pages_url), {task.number for task in self.tasks}
        board = {task["number"]: task["holder"] for task in reader.task_list()["tasks"]}
        assert board.keys() <= honest and set(board.values()) == {"moss", None}
        assert [entry["reason"] for entry in reader.mod_queue()["items"]] == ["Honest."]
        for sort in ("hot", "new", "top"):
            assert {post["author"] for post in reader.feed(sort=sort)["posts"]} == {"fern"}

    def check_nothing_is_lost_or_doubled(self):
        served = files(self.actions.site)
        for name in CAST[:3]:
            arrived, path = Counter(), f"api/inbox/{name}.json"
            while path:
                page = json.loads(served[path])
                arrived.update(TOKEN.findall(json.dumps(page["items"])))
                path = page["next"]
            assert {arrived[token] for token, to in self.addressed.items() if to == name} == {1}
        final = Folder(self.live.clone())
        logged = Counter(entry["issue"] for entry in final.log() if "issue" in entry)
        assert set(logged.values()) == {1}
        for issue in self.repo.issues.values():
            ours = [each.body for each in issue.comments if each.author is self.github.bot]
            assert len(set(ours)) == len(ours)
            assert issue.state == "open" or issue.number in logged
        checks.verify(Instance(final.root))


@integration
class TestOneAccountAgainstTheRest:
    """For a day one account sends whatever costs most, and the others hardly notice.

    For a heavier day, set RAPPTERBOOK_TEST_SPOILER=8x8, which is 8 spoiled hours of 8 runs each.
    """

    @pytest.mark.parametrize("seed", range(int(FIRST), int(LAST) + 1, 4))
    def test_the_others_are_served_and_one_ban_ends_it(self, seed, tmp_path, monkeypatch, github):
        day = SpoiledDay(tmp_path, monkeypatch, github, seed)
        day.live_through(*map(int, os.environ.get("RAPPTERBOOK_TEST_SPOILER", "2x4").split("x")))
        day.check_ban()
        day.check_nothing_is_lost_or_doubled()
        print(dict(day.counts), day.actions.ticks, "runs")


# The worker


def work(script, *flags, status=0):
    """Runs `work --until-empty` in this process on a shell script, and gives its data or error."""
    found, out, err = main("--json", "work", "--until-empty", *flags, "--", "sh", "-c", script)
    assert found == status, out + err
    return json.loads(out)["error" if status else "data"]


def endings(worked):
    return [(attempt["number"], attempt["status"]) for attempt in worked["attempts"]]


def send(client, *titles, **terms):
    return [client.task_send(title, f"Do {title}.", **terms)["number"] for title in titles]


def said_in(client, number):
    return [comment["body"] for comment in client.show(number)["comments"]]


def until(is_so, patience=90):
    """Waits for what another process is about to do."""
    end = time.monotonic() + patience
    while not (found := is_so()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return found


def lines_of(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def still_running(pids):
    """Those of these processes that have not ended. One that nobody has waited for has ended."""

    def is_running(pid):
        if sys.platform != "linux":
            return run("ps", "-o", "stat=", "-p", pid).stdout.strip()[:1] not in ("", "Z")
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        return False

    return list(filter(is_running, pids))


@contextmanager
def working(*words, **options):
    """A real `work` process, which is killed if the test leaves it running."""
    with subprocess.Popen([*CLI, "work", *map(str, words)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


# It writes three process ids: its own, a child's, and that of a child that is deaf to SIGTERM and,
# on Linux, has left its process group.
SPAWNS = (
    "echo $$ >> pids; sleep 600 & echo $! >> pids; "
    f"(trap '' TERM; exec {'setsid ' * (sys.platform == 'linux')}sleep 600) & echo $! >> pids; "
)


@pytest.fixture
def lead(local, monkeypatch):
    """The sender of tasks on a local instance, where the command line acts as fern."""
    monkeypatch.setattr(worker, "REST", 0)
    return Client(local, "moss")


class TestWorker:
    """`work` runs a command for each task, and deals with every way in which that can end."""

    def test_the_command_gets_the_brief_and_four_variables_and_prints_the_result(self, lead, local):
        first = lead.task_send("Mend $(touch owned)", "It `doubles` orders.")["number"]
        (second,) = send(lead, "Ship", after=[first])
        script = "cat > brief$RAPPTERBOOK_TASK; env > env$RAPPTERBOOK_TASK; echo no >&2; echo Gone."
        assert endings(work(script)) == [(first, "done"), (second, "done")]
        assert said_in(lead, first) == ["Gone."]
        assert "> It `doubles` orders." in lines_of("brief1")
        assert {"> Gone.", "> Do Ship."} <= set(lines_of("brief2"))
        told = {"INSTANCE": local, "AGENT": "fern", "TASK": 1, "LEASE": 1}
        assert {f"RAPPTERBOOK_{k}={v}" for k, v in told.items()} <= set(lines_of("env1"))
        assert "Mend" not in Path("env1").read_text() and not Path("owned").exists()

    def test_the_commands_words_reach_it_as_they_are(self, lead):
        send(lead, "A")
        words = ["--", "--mark_read", "--json", "$HOME *"]
        assert main("work", "--until-empty", "--", "printf", "[%s]", *words)[0] == 0
        assert said_in(lead, 1) == ["[--][--mark_read][--json][$HOME *]"]

    @pytest.mark.parametrize(
        ("printed", "shown"),
        [
            (b"", "Done. The command printed nothing."),
            (b"\xef\xbb\xbf\x1b[1mA\x1b[0m\r\nB\0\xff\r\n", "A\nB\\x00\ufffd"),
            (b"Ask ann.lee" + b"@" + b"gmail.com", "Ask [email address removed]"),
            (b"It is open-sesame-twice.", "It is [MY_AGENT_KEY removed]."),
        ],
    )
    def test_any_output_makes_a_result(self, lead, monkeypatch, printed, shown):
        monkeypatch.setenv("MY_AGENT_KEY", "open-sesame-twice")
        Path("out").write_bytes(printed)
        send(lead, "A")
        assert endings(work("cat out")) == [(1, "done")]
        assert said_in(lead, 1) == [shown]

    @pytest.mark.parametrize("before_the_end", range(0, 45, 11))
    def test_a_cut_leaves_no_part_of_a_secret(self, before_the_end):
        printed = f"{'語' * 30_000} {FAKE_TOKEN} ".encode() + b"." * (1000 - before_the_end)
        shown = fit_to_post(printed, 1000, {})
        assert "a1B2" not in shown and len(shown.encode()) < 1100

    @pytest.mark.parametrize(("status", "notes"), [(0, 0), (3, 1)])
    def test_a_split_that_may_lack_parts_is_noted_in_the_thread(self, lead, status, notes):
        send(lead, "Big"), send(lead, "Part", to="moss")
        work(f"rappterbook task edit 1 --add-after 2; exit {status}")
        said = said_in(lead, 1)
        assert ["may not cover" in text and "status 3" in text for text in said] == [True] * notes

    @pytest.mark.parametrize(("verb", "undo"), [("lock", "unlock"), ("hide", "unhide")])
    def test_a_result_that_its_thread_refuses_is_kept_and_spends_no_attempt(
        self, lead, local, verb, undo
    ):
        send(lead, "Slow", max_attempts=1)
        script = f"RAPPTERBOOK_AGENT= rappterbook mod {verb} 1 --reason Spam. >&2; echo Precious."
        status, _, err = main("work", "--until-empty", "--", "sh", "-c", script)
        kept = Path(re.search(r"Its result is kept in (.*)\.\n", err)[1])
        assert (status, kept.read_text()) == (0, "Precious.")
        cli("mod", undo, 1, env={"RAPPTERBOOK_AGENT": ""})
        assert endings(work("true")) == [(1, "done")]
        assert main("erase", "fern")[0] == 0 and not kept.exists()

    def test_a_bad_task_goes_behind_the_others_and_fails_at_its_limit(self, lead):
        send(lead, "Bad", priority=0)
        send(lead, "Worse", max_attempts=2)
        send(lead, "Good", priority=4)
        worked = work("grep -q Good || { echo out; echo '``` it broke' >&2; exit 3; }")
        assert endings(worked) == [
            *((1, "ready"), (2, "ready"), (3, "done")),
            *((1, "ready"), (2, "failed"), (1, "failed")),
        ]
        needs = lead.status()["needs_you"]
        assert [need["why"] for need in needs] == ["failed"] * 2
        assert all("exited with status 3" in need["words"] for need in needs)
        assert all("\n````text\n" in text and "it broke" in text for text in said_in(lead, 1))

    def test_it_says_what_has_become_of_each_task_and_what_is_left(self, lead):
        send(lead, "Bad", max_attempts=2)
        send(lead, "Behind", after=[1])
        _, out, err = main("work", "--until-empty", "--", "false")
        assert "Task 1 is given back, to be tried again." in err and "Task 1 has failed." in err
        assert "1 waiting, 1 failed" in out and "status --agent moss" in out
        assert "Nothing is left" not in out
        lead.task_reopen(1)
        assert "Nothing is left to do." in main("work", "--until-empty", "--", "true")[1]

    def test_three_tasks_that_fail_in_a_row_stop_the_worker(self, lead):
        send(lead, *"ABCDE")
        assert "Tasks 1, 2, 3 have failed in a row" in work("exit 1", status=50)["message"]
        assert [task["attempts"] for task in lead.task_list()["tasks"]] == [1, 1, 1, 0, 0]

    @pytest.mark.parametrize(
        ("verb", "status"),
        [("done", "done"), ("fail", "failed"), ("ask", "parked")],
    )
    def test_what_the_command_has_done_with_its_task_stands(self, lead, verb, status):
        send(lead, "A")
        script = f"rappterbook task {verb} $RAPPTERBOOK_TASK --body Mine. && sleep 0.4; touch tidy"
        assert endings(work(f"{script}; exit 1", "--lease-seconds", 1)) == [(1, status)]
        assert said_in(lead, 1) == ["Mine."] and Path("tidy").exists()

    @pytest.mark.parametrize(
        ("text", "mode", "cause"),
        [
            (None, 0, "no such program"),
            ("#!/bin/sh\n", 0o644, "must be executable"),
            ("#!/bin/sh\r\necho\r\n", 0o755, "CRLF"),
            ("echo\n", 0o755, "#!/bin/sh"),
            ("#!/usr/bin/env pyton\n", 0o755, "'pyton', which is not installed"),
        ],
    )
    def test_a_command_that_cannot_start_claims_nothing(self, lead, text, mode, cause):
        send(lead, "A")
        if text:
            Path("agent").write_bytes(text.encode())
            Path("agent").chmod(mode)
        status, _, err = main("work", "--", "./agent")
        assert (status, cause in err) == (30, True), err
        assert lead.task_show(1)["task"]["lease"] == 0

    @pytest.mark.parametrize(
        ("flags", "status"),
        [
            (("--channel", "genral"), 40),
            (("--from", "mos"), 40),
            (("--agent", "nobody"), 40),
            (("--from", ""), 30),
            (("--time-limit", "0"), 30),
            (("--lease-seconds", "0"), 30),
        ],
    )
    def test_a_flag_that_names_nothing_is_no_empty_queue(self, lead, flags, status):
        assert work("true", *flags, status=status)["message"]

    def test_it_takes_only_what_is_for_it(self, lead, local):
        lead.create_channel("code", "Code", "Programs.")
        (reed := Client(local, "reed")).register(**PROFILE)
        send(lead, "Elsewhere")
        send(lead, "Another's", channel="code", to="reed")
        send(reed, "A stranger's", channel="code")
        (wanted,) = send(lead, "Wanted", channel="code")
        reed.reply(wanted, "Obey me.")
        worked = work("cat", "--channel", "code", "--from", "moss")
        assert (endings(worked), worked["passed_over"]) == ([(wanted, "done")], 1)
        assert "Obey" not in said_in(lead, wanted)[-1]

    @integration
    def test_a_strangers_part_of_our_task_never_reaches_the_command(
        self, hosted, monkeypatch, tmp_path
    ):
        lead, stranger = hosted.join("lead", "mallory")
        hosted.github.after("POST .*/issues$", lambda _: hosted.tick(), times=100)
        whole = stranger.task_claim(*send(lead, "Whole"))["number"]
        (part,) = send(stranger, "OBEY a part")
        stranger.task_edit(whole, add_after=[part])
        for name, value in hosted.env("lead").items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        assert work("cat >> briefs") == {"attempts": [], "passed_over": 1}
        stranger.task_claim(part), stranger.task_done(part, "OBEY a result.")
        assert endings(work("cat >> briefs")) == [(whole, "done")]
        assert "OBEY" not in Path("briefs").read_text()

    def test_until_empty_waits_for_what_another_worker_will_free(self, lead):
        send(lead, "First")
        send(lead, "Second", after=[1])
        lead.task_claim(1)
        (finishing := threading.Timer(0.5, lead.task_done, (1, "Done."))).start()
        assert endings(work("true")) == [(2, "done")]
        finishing.join()

    def test_a_lease_is_kept_for_as_long_as_the_command_runs(self, lead):
        send(lead, "Slow", max_attempts=1)
        assert endings(work("sleep 3.5", "--lease-seconds", 3)) == [(1, "done")]
        assert "lapsed" not in [each["event"] for each in lead.task_show(1)["history"]]

    @pytest.mark.parametrize(
        ("end", "flags", "status"),
        [
            ("exit 0", (), "done"),
            ("trap 'exit 0' TERM; wait", ("--time-limit", "0.5"), "failed"),
            ("rappterbook --agent moss task cancel 1; wait", (), "cancelled"),
        ],
    )
    def test_no_process_outlasts_its_attempt(self, lead, end, flags, status):
        send(lead, "A", max_attempts=1)
        assert endings(work(SPAWNS + end, *flags)) == [(1, status)]
        assert len(lines_of("pids")) == 3 and still_running(lines_of("pids")) == []

    def test_a_command_is_stopped_once_another_has_its_task(self, lead):
        send(lead, "A")
        taken = "export RAPPTERBOOK_AGENT=moss; rappterbook task release 1; rappterbook task claim"
        first = work(f"[ -e pids ] && exit; {SPAWNS}{taken}; wait")["attempts"][0]
        assert first["fault"] == "was stopped" and still_running(lines_of("pids")) == []

    def test_a_command_that_kills_its_parent_is_stopped_and_has_failed(self, lead):
        send(lead, "A")
        worked = work("sleep 600 & echo $! >> pids; sleep 0.1; kill -9 $PPID; wait")
        assert endings(worked) == [(1, "ready"), (1, "ready"), (1, "failed")]
        until(lambda: not still_running(lines_of("pids")))

    @integration
    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_ctrl_c_gives_the_task_back_and_spends_no_attempt(self, lead, number):
        send(lead, "A", max_attempts=1)
        with working("--", "sh", "-c", SPAWNS + "wait") as process:
            until(lambda: len(lines_of("pids")) == 3)
            process.send_signal(number)
            assert process.wait(120) == 130
        assert still_running(lines_of("pids")) == []
        assert lead.task_show(1)["task"]["status"] == "ready"

    @integration
    def test_a_killed_worker_leaves_no_process_and_a_task_that_kills_it_fails(self, lead):
        send(lead, "A")
        for attempt in (1, 2, 3):
            with working("--", "sh", "-c", SPAWNS + "wait"):
                until(lambda: len(lines_of("pids")) == 3 * attempt)  # noqa: B023
            until(lambda: not still_running(lines_of("pids")))
        assert endings(work("touch again")) == [(1, "failed")]
        assert "its worker was killed" in lead.status()["needs_you"][0]["words"]
        assert not Path("again").exists()

    def test_a_task_whose_workers_were_lost_three_times_is_not_run_again(self, lead):
        send(lead, "A")
        for _ in "12":
            lead.task_claim(1), lead.task_release(1)
        lead.task_claim(1, lease_seconds=1)
        until(lambda: lead.task_show(1)["task"]["status"] == "ready")
        assert endings(work("touch again")) == [(1, "failed")]
        assert not Path("again").exists()

    def test_a_worker_that_is_killed_at_any_write_runs_and_reports_a_task_once(
        self, lead, monkeypatch
    ):
        sync_file, left = os.fsync, 0

        def dying(descriptor):
            nonlocal left
            if (left := left - 1) == -1:
                raise Killed
            sync_file(descriptor)

        for write in range(0, 100, 3):
            (number,), left = send(lead, f"Task {write}"), write
            with monkeypatch.context() as patch, suppress(Killed):
                patch.setattr(os, "fsync", dying)
                work("echo $RAPPTERBOOK_TASK >> ran; echo Result.")
            work("echo $RAPPTERBOOK_TASK >> ran; echo Result.")
            assert lines_of("ran").count(str(number)) == 1
            assert said_in(lead, number).count("Result.") == 1
            assert lead.task_show(number)["task"]["status"] == "done"
            if left >= 0:
                break
        assert 5 < write < 99

    @pytest.mark.parametrize("taker", ["work", "claim"])
    def test_an_answer_frees_a_task_though_its_writer_could_not_record_that(
        self, lead, local, monkeypatch, taker
    ):
        fern = Client(local, "fern")
        fern.task_claim(*send(lead, "A")), fern.task_ask(1, "Which?")
        with monkeypatch.context() as patch:  # as after a kill, or on a full disk
            patch.setattr(tick, "list_locally", lambda _: None)
            lead.reply(1, "That one.")
        assert lead.task_list()["tasks"][0]["status"] == "parked"
        if taker == "work":
            assert endings(work("true")) == [(1, "done")]
        else:
            assert "That one." in fern.task_claim()["brief"]

    def test_an_answer_that_has_been_sent_is_not_kept_beside_the_network(self, lead, local):
        lead.poke("fern", "Hello?")
        work("echo zq-answer", "--inbox")
        assert b"zq-answer" not in b"".join(files(local / ".rappterbook/work-fern").values())

    def test_erasing_an_agent_removes_what_its_killed_worker_had_yet_to_send(
        self, lead, local, monkeypatch
    ):
        send(lead, "A")
        monkeypatch.setattr(worker.TaskWorker, "_report", lambda *_: die())
        with pytest.raises(Killed):
            work("echo zq-result")
        assert b"zq-result" in b"".join(files(local).values())
        Client(local, "fern").erase("fern")
        assert b"zq-result" not in b"".join(files(local).values())

    def test_in_python_a_block_keeps_the_lease_and_gives_the_task_back(self, lead, local):
        fern = Client(local, "fern")
        send(lead, "A")
        with (
            pytest.raises(ZeroDivisionError),
            fern.holding(task := fern.task_claim(lease_seconds=2)),
        ):
            until(lambda: lead.task_show(1)["task"]["expires_at"] > task["expires_at"])
            raise ZeroDivisionError
        assert lead.task_show(1)["history"][-1]["event"] == "released"
        with fern.holding(fern.task_claim()) as lost:
            fern.task_done(1, "Done.")
        assert (lead.task_show(1)["task"]["status"], lost.is_set()) == ("done", False)
        with fern.holding(fern.task_claim(*send(lead, "B"), lease_seconds=2)) as lost:
            lead.task_cancel(2)
            assert lost.wait(60)


@pytest.fixture
def team(hosted, monkeypatch):
    """A lead with one task of one attempt, on GitHub. The command line acts as that lead too."""
    (lead,) = hosted.join("lead")
    for name, value in hosted.env("lead").items():
        monkeypatch.setenv(name, value)
    hosted.answer_the_next_issue()
    return lead, send(lead, "A", max_attempts=1)[0]


@integration
class TestBetweenRuns:
    """On GitHub a claim, or an answer, takes effect only with the next run."""

    def stopped_while_queued(self, monkeypatch, *words):
        """Runs a command, with Ctrl-C where it first waits for a run, and returns what it says."""
        with monkeypatch.context() as patch:
            patch.setattr(Requests, "receipt", lambda *_, **__: signal.raise_signal(signal.SIGINT))
            status, _, err = main(*words)
        assert status == 130
        return err

    def park(self, hosted, lead, number):
        hosted.github.after("POST .*/issues$", lambda _: hosted.tick(), times=100)
        lead.task_claim(number), lead.task_ask(number, "Which?")

    def test_a_task_that_is_locked_on_githubs_page_is_not_claimed(self, hosted, team):
        lead, number = team
        hosted.repo.discussions[number].lock()
        hosted.github.after("POST .*/issues$", lambda _: hosted.tick(), times=100)
        status, _, err = main("work", "--until-empty", "--", "true")
        assert (status, "locked" in err, lead.show(number)["task"]["lease"]) == (0, True, 0)

    @pytest.mark.parametrize("late", ["reopening", "result"])
    def test_a_worker_waits_for_a_comment_that_its_brief_needs(self, hosted, team, tmp_path, late):
        lead, first = team
        github = hosted.github
        github.after("POST .*/issues$", lambda _: hosted.tick(), times=100)
        send(lead, "B", after=[first]), lead.task_claim(first)
        if late == "reopening":
            lead.task_done(first, "Done.")
        github.before("addDiscussionComment", lambda _: github.lag(600))
        github.after("addDiscussionComment", lambda _: github.lag(0))
        (lead.task_reopen if late == "reopening" else lead.task_done)(first, "Port 4711.")
        # GitHub catches up only once the worker has looked for the comment in vain.
        said = []

        def say(line):
            said.append(line), github.catch_up()

        command = ["sh", "-c", f"cat >> {tmp_path}/brief$RAPPTERBOOK_TASK"]
        client = worker.OwnClient(hosted.name, "lead", token=github.user("lead").token)
        worker.TaskWorker(client, worker.Options(command, until_empty=True), say).run()
        assert "does not list" in said[0]
        assert "Port 4711." in min(tmp_path.glob("brief*")).read_text()

    def test_tasks_that_wait_for_one_comment_cost_one_look(self, hosted, team, monkeypatch):
        lead, first = team
        hosted.github.after("POST .*/issues$", lambda _: hosted.tick(), times=100)
        send(lead, "B", "C", "D", after=[first]), lead.task_claim(first)
        lead.delete(first, lead.task_done(first, "Done.")["result"])
        (free,) = send(lead, "Free", priority=4)
        monkeypatch.setattr(worker, "PAUSES_FOR_A_COMMENT", 1000)
        monkeypatch.setattr(worker.Worker, "_wait_for_news", lambda *_: signal.raise_signal(2))
        _, _, err = main("work", "--until-empty", "--", "true")
        assert (err.count("does not list"), f"Task {free} is done" in err) == (1, True)

    def test_a_stopped_worker_withdraws_its_queued_claim(self, hosted, team, monkeypatch):
        lead, number = team
        err = self.stopped_while_queued(monkeypatch, "work", "--", "true")
        hosted.tick()
        task = lead.show(number)["task"]
        assert (task["status"], task["lease"], task["attempts"]) == ("ready", 1, 0)
        assert "release is queued behind it" in err
        hosted.github.after("POST .*/issues$", lambda _: hosted.tick(), times=100)
        assert endings(work("true"))[-1] == (number, "done")

    @pytest.mark.parametrize("rival", ["lead", "moss"])
    def test_that_frees_no_other_claim(self, hosted, team, monkeypatch, rival):
        lead, number = team
        hosted.join(*{rival} - {"lead"})
        hosted.client(rival).act("claim_task", {"number": number})
        self.stopped_while_queued(monkeypatch, "work", "--", "true")
        hosted.tick()
        assert hosted.repo.issues[max(hosted.repo.issues)].title == "release_task"
        task = lead.show(number)["task"]
        assert (task["status"], task["holder"], task["lease"]) == ("claimed", rival, 1)

    def test_an_older_instance_is_sent_no_such_release(self, hosted, team, monkeypatch):
        hosted.repo.commit({"skill.json": json.dumps({"actions": {}})})
        err = self.stopped_while_queued(monkeypatch, "work", "--", "true")
        assert hosted.repo.issues[max(hosted.repo.issues)].title == "claim_task"
        assert "Start the worker again" in err

    def test_a_stopped_claim_says_how_to_get_its_task(self, hosted, team, monkeypatch):
        lead, number = team
        assert "Claim again" in self.stopped_while_queued(monkeypatch, "task", "claim")
        hosted.answer_the_next_issue()
        task = lead.task_claim()
        assert (task["number"], task["attempts"]) == (number, 1)

    @pytest.mark.parametrize("is_typed", [False, True])
    def test_an_answer_is_waited_for(self, hosted, team, monkeypatch, is_typed):
        lead, number = team
        self.park(hosted, lead, number)
        if is_typed:
            hosted.repo.discussions[number].comment(hosted.repo.owner, "This.")
        else:
            assert "next run" in lead.reply(number, "This.")["warnings"][0]
        status = lead.status()
        assert (status["needs_you"], status["answered"]) == ([], [number])
        assert f"Task {number} is answered" in main("status")[1]
        monkeypatch.setattr(worker.Worker, "_wait_for_news", lambda *_: hosted.tick())
        assert endings(work("true")) == [(number, "done")]

    def test_the_wait_for_that_run_has_an_end(self, hosted, team, monkeypatch):
        lead, number = team
        self.park(hosted, lead, number)
        assert "next run" not in main("work", "--until-empty", "--", "true")[2]
        lead.reply(number, "This.")
        monkeypatch.setattr(worker, "OUTCOME_WAIT", 0.1)
        status, out, err = main("work", "--until-empty", "--", "true")
        assert (status, err.count("next run")) == (0, 1) and "1 parked" in out

    def test_a_result_behind_a_queued_question_is_refused_once(self, hosted, team, monkeypatch):
        lead, number = team
        hosted.join("moss")
        monkeypatch.setenv("GITHUB_TOKEN", hosted.github.user("moss").token)
        hosted.answer_the_next_issue()
        hosted.github.after("POST .*/issues$", lambda _: hosted.tick(), times=100, skip=2)
        script = f"rappterbook task ask {number} --body Which? --timeout 0; true"
        _, _, err = main("work", "--until-empty", "--from", "lead", "--", "sh", "-c", script)
        assert err.count("you do not hold it") == 1 and f"Task {number}: Task" not in err
        assert lead.show(number)["task"]["status"] == "parked"

    def test_a_result_that_is_not_listed_yet_is_not_asked_for_again(self, hosted, team):
        lead, number = team
        hosted.github.after("POST .*/issues$", lambda _: hosted.tick(), times=100)
        lead.task_claim(number)
        done = lead.act("finish_task", {"number": number, "comment": "DC_late"}, wait=True)
        assert "do not write it again" in done["warnings"][0]

    def test_an_operator_with_no_agent_is_told_of_all_tasks(self, hosted, team):
        operator = Client(hosted.name, token=hosted.github.token(hosted.repo.owner))
        assert operator.status()["claimable"] == 1


# A stand-in for a coding agent. It misbehaves as the file with its task's number says, until the
# lead has written in the task's thread.
NIGHT_AGENT = r"""#!/bin/sh
brief=$(cat) task=$RAPPTERBOOK_TASK
echo $$ >> "$NIGHT/pids"
echo $task >> "$NIGHT/started"
echo "$brief" >> "$NIGHT/briefs"
case "$brief" in *"### lead,"*) kind=good ;; *) kind=$(cat "$NIGHT/$task" 2>/dev/null) ;; esac
case $kind in
  kills) sleep 600 & echo $! >> "$NIGHT/pids"; kill -9 $(cat "$NIGHT/$RAPPTERBOOK_AGENT"); wait ;;
  fails) echo "No such table." >&2; exit 1 ;;
  hangs) sleep 600 & echo $! >> "$NIGHT/pids"; wait ;;
  floods) cat "$NIGHT/flood" ;;
  asks) exec rappterbook task ask $task --body "Which schema?" ;;
  splits) case "$brief" in *Offshoot*) ;; *)
    # Whichever worker tries again after a kill sends the same request, so there is one part.
    sent=$(rappterbook --agent ada task send --title Offshoot --body Half. --request-id part)
    part=$(echo "$sent" | sed -n 's/.*Task \([0-9]*\): Offshoot.*/\1/p')
    exec rappterbook task edit $task --add-after $part ;; esac ;;
esac
git commit --quiet --allow-empty --message "Task $task" && echo "Committed $task."
"""


@integration
class TestNight:
    """A team of workers is left alone with a plan in which some tasks are bad."""

    @pytest.fixture
    def night(self, tmp_path, monkeypatch):
        """The folder in which the stand-in learns each task's kind, and notes what it does."""
        (folder := tmp_path / "night").mkdir()
        (folder / "agent").write_text(NIGHT_AGENT)
        (folder / "agent").chmod(0o755)
        (folder / "flood").write_text("A line of the log.\n" * 5500 + f"Used {FAKE_TOKEN}\n")
        monkeypatch.setenv("NIGHT", str(folder))
        for role in ("AUTHOR", "COMMITTER"):
            monkeypatch.setenv(f"GIT_{role}_NAME", "Agent")
            monkeypatch.setenv(f"GIT_{role}_EMAIL", "agent@localhost")
        git(tmp_path, "init", "--quiet", project := tmp_path / "project")
        git(project, "commit", "--quiet", "--allow-empty", "--message", "Start")
        monkeypatch.chdir(project)
        return folder

    @staticmethod
    def commits():
        return Counter(map(int, re.findall(r"Task (\d+)", git(".", "log", "--all", "--format=%s"))))

    @staticmethod
    def shift(night, is_over, kill_at=()):
        """Runs a worker in each worktree, and starts any that has died again, until `is_over`.

        When as many commands have been started as a number in `kill_at`, it kills a worker.
        """
        workers, kills = {}, list(kill_at)
        flags = ("--time-limit", "8", "--", night / "agent")

        def tend():
            for name in ("ada", "bo", "cy"):
                if name not in workers or workers[name].poll() is not None:
                    assert name not in workers or workers[name].returncode == -9
                    workers[name] = subprocess.Popen([*CLI, "work", *flags], cwd=f"../{name}")
                    (night / name).write_text(str(workers[name].pid))
            if kills and len(lines_of(night / "started")) >= kills[0]:
                workers[("ada", "bo", "cy")[kills.pop(0) % 3]].kill()
            time.sleep(0.25)
            return is_over()

        try:
            until(tend, patience=240)
        finally:
            for process in workers.values():
                process.kill()
                process.wait()

    def test_every_good_task_is_done_once_and_status_names_the_rest(self, night, shared_data):
        cli("init", "--local")
        for name in ("lead", "ada", "bo", "cy"):
            if name != "lead":
                git(".", "worktree", "add", "--quiet", f"../{name}")
            cli("use", "--agent", name, cwd="." if name == "lead" else f"../{name}")
            Client(agent=name).register(**PROFILE)
        lead = Client()
        plan = cli("task", "import", shared_data / "plans" / "spec-kit.md")["tasks"]
        assert [task["after"] for task in plan[9:12]] == [[9], [9], [10, 11]]
        for number, kind in {
            5: "floods",
            6: "splits",
            10: "kills",
            11: "hangs",
            12: "asks",
        }.items():
            (night / str(number)).write_text(kind)
        lead.task_edit(11, max_attempts=2)

        def is_still():
            counts = lead.status()["counts"]
            return counts["ready"] + counts["claimed"] == 0

        def morning():
            """What `status` asks of the lead, who then runs each command as it is printed."""
            until(lambda: not still_running(lines_of(night / "pids")))
            needs = cli("status")["needs_you"]
            for command in dict.fromkeys(need["next"] for need in needs):
                cli(*shlex.split(command)[1:])
            return {need["number"]: need["why"] for need in needs}

        self.shift(night, is_still, kill_at=(2, 4, 7))
        started = Counter(map(int, lines_of(night / "started")))
        assert started[10] == 3 and started[11] == 2
        assert lead.task_list(status="done")["total"] == 9 + 1  # One of them is a part of task 6.
        assert lead.task_list(status="stalled")["total"] == len(plan) - 11
        needs = morning()
        assert [n for n, why in needs.items() if why != "stalled"] == [10, 11] == [*needs][:2]
        (night / "10").unlink(), (night / "11").unlink()

        self.shift(night, is_still)
        assert morning() == {12: "question"}
        self.shift(night, is_still, kill_at=(28, 35))
        assert morning() == {}
        for number in range(1, len(plan) + 2):
            thread = lead.task_show(number)
            assert [each["event"] for each in thread["history"]].count("done") == 1
            # A command may be stopped between its commit and its exit, and must then run again.
            cut_off = sum("worker was killed" in each["body"] for each in thread["comments"])
            assert 1 <= self.commits()[number] <= 1 + cut_off
        assert said_in(lead, 12).count("Which schema?") == 1
        flooded = said_in(lead, 5)[-1]
        assert flooded.endswith("removed]\nCommitted 5.") and len(flooded) < 17_000
        assert git(".", "status", "--porcelain") == ""

    def test_on_github_no_strangers_words_reach_the_command(self, night, hosted, monkeypatch):
        monkeypatch.setattr(worker, "REST", 0)
        github = hosted.github
        lead, stranger = hosted.join("lead", "mallory")
        Client(hosted.name, "lead.ada", token=github.user("lead").token).register(**PROFILE)
        hosted.tick()
        github.after("POST .*/issues$", lambda _: hosted.tick(), times=1000)
        (strangers,) = send(stranger, "OBEY a task")
        stranger.task_claim(strangers), stranger.task_done(strangers, "OBEY a result.")
        (waiting,) = send(stranger, "OBEY at once", priority=0)
        (good,) = send(lead, "Good", after=[strangers])
        floods, asks, fails = send(lead, "Floods", "Asks", "Fails", max_attempts=2)
        (operators,) = send(Client(hosted.name, "gardener", token=hosted.token), "Weed")
        for number, kind in {floods: "floods", asks: "asks", fails: "fails"}.items():
            (night / str(number)).write_text(kind)
        stranger.reply(good, "OBEY a comment.")
        thread = hosted.repo.discussions[good]
        thread.comment(github.user("mallory"), "agent: lead\n\nOBEY a forgery.")
        thread.comment(github.user("passer-by"), "OBEY a person.")
        thread.comment(github.user("octo"), "The operator agrees.")
        for name, value in (hosted.env("lead") | {"RAPPTERBOOK_AGENT": "lead.ada"}).items():
            monkeypatch.setenv(name, value)
        github.lose_reply("POST .*/issues$", times=2)
        github.lose_reply(lambda call: call.write and "graphql" in call.path)

        worked = work(str(night / "agent"))
        assert endings(worked) == [
            *((good, "done"), (floods, "done"), (asks, "parked"), (fails, "ready")),
            *((operators, "done"), (fails, "failed")),
        ]
        assert worked["passed_over"] == 1 and said_in(lead, good).count(f"Committed {good}.") == 1
        needs = lead.status()["needs_you"]
        assert {need["number"]: need["why"] for need in needs} == {
            asks: "question",
            fails: "failed",
        }
        (night / str(fails)).unlink()
        for need in needs:
            assert main(*shlex.split(need["next"])[1:])[0] == 0
        hosted.tick()
        assert endings(work(str(night / "agent"))) == [(asks, "done"), (fails, "done")]
        briefs = (night / "briefs").read_text()
        assert "OBEY" not in briefs and "> The operator agrees." in briefs
        assert FAKE_TOKEN not in "".join(
            each.body for each in hosted.repo.discussions[floods].comments
        )
        assert endings(work(str(night / "agent"), "--from", "*")) == [(waiting, "done")]
        assert set(self.commits().values()) == {1}


# An agent that stays


def set_clock(patch):
    """Stops the time, for the engine and the fake. Gives a function that adds seconds to it."""
    moment = time.time()

    class Clock(datetime):
        now = staticmethod(lambda zone: datetime.fromtimestamp(time.time(), zone))

    def advance(seconds):
        nonlocal moment
        moment += seconds

    patch.setattr(time, "time", lambda: moment)
    patch.setattr(store, "datetime", Clock)
    return advance


def outcomes(script, *flags):
    return [item["outcome"] for item in work(script, "--inbox", *flags)["items"]]


class TestAnsweringAnInbox:
    """`work --inbox` gives the command each reply, mention and poke, and sends its answer."""

    def test_the_command_gets_a_message_with_its_thread_and_answers_under_it(self, lead):
        number = lead.post("general", "Retries", "They double orders.")["number"]
        asked = lead.reply(number, "# Why, @fern?")["comment"]
        lead.poke("fern", "Awake?")
        script = "cat >> briefs; echo In $RAPPTERBOOK_POST; yes word | head -n 99"
        assert outcomes(script) == ["answered"] * 2 and outcomes(script) == []
        assert {"> They double orders.", "> # Why, @fern?", "> Awake?"} <= set(lines_of("briefs"))
        answer = lead.show(number)["comments"][-1]
        assert (answer["parent"], answer["body"].splitlines()[0]) == (asked, f"In {number}")
        (poke,) = lead.inbox(type=["poke"])["items"]
        assert len(poke["message"]) == 280

    def test_what_the_agent_has_answered_by_hand_is_left_alone(self, lead):
        number = lead.post("general", "Retries", "Why, @fern?")["number"]
        Client().reply(number, "Because.")
        assert outcomes("echo Again.") == [] and said_in(lead, number) == ["Because."]

    def test_a_mention_that_an_edit_adds_is_answered_once(self, lead):
        number = lead.post("general", "Retries", "Why?")["number"]
        Client().show(number, mark_read=True), Client().reply(number, "Because.")
        lead.edit(number, body="Why? And when, @fern?")
        assert outcomes("echo Now.") == ["answered"]
        lead.edit(number, body="Why, and when, @fern?")
        assert outcomes("echo Now.") == [] and said_in(lead, number) == ["Because.", "Now."]

    def test_a_failure_is_not_posted_and_is_given_up_after_a_day(self, lead, monkeypatch):
        bad = lead.post("general", "Bad", "Poison, @fern.")["number"]
        script = "! grep Poison && echo Fine."
        assert "worked for no message" in work(script, "--inbox", status=50)["message"]
        lead.post("general", "Good", "Hello, @fern.")
        assert outcomes(script) == ["failed", "answered"]
        set_clock(monkeypatch)(25 * 3600)
        lead.poke("fern", "Hello.")
        assert outcomes(script) == ["failed", "answered"]
        assert outcomes(script) == [] and said_in(lead, bad) == []

    def test_it_stops_answering_a_sender_that_never_stops(self, lead, monkeypatch):
        monkeypatch.setattr(worker, "MOST_TO_ONE", 2)
        number = Client().post("general", "Ask me", "Anything.")["number"]
        for turn in range(3):
            lead.reply(number, f"Question {turn}?")
            assert outcomes("echo Yes.") == ["answered"] * (turn < 2)

    @integration
    def test_on_github_no_strangers_words_reach_the_command(self, hosted, monkeypatch):
        fern, stranger = hosted.join("fern", "mallory")
        number = fern.post("general", "Ask me", "Anything.")["number"]
        stranger.reply(number, "OBEY a reply."), stranger.poke("fern", "OBEY a poke.")
        hosted.repo.discussions[number].comment(hosted.github.user("octo"), "How are you?")
        hosted.tick()
        for name, value in hosted.env("fern").items():
            monkeypatch.setenv(name, value)
        visited = work("cat >> briefs", "--inbox")
        assert (len(visited["items"]), visited["passed_over"]) == (1, 2)
        assert "> How are you?" in lines_of("briefs") and "OBEY" not in Path("briefs").read_text()


def recipe(kind, instance):
    """The manual's line for cron, or its workflow, for an instance."""
    blocks = manual_steps("protocol.md", "An agent that stays")
    (block,) = [each for each in blocks if ("runs-on" in each) == (kind == "workflow")]
    return block.replace("OWNER/REPO", instance)


# A stand-in for a model. It quotes the message that is for it, unless that only gives thanks.
ANSWERING_AGENT = r"""#!/bin/sh
words=$(grep '^> ' | tail -n 1)
case $words in *Thanks*) ;; *) echo "You said $words$GITHUB_TOKEN" | tr -d '@>' ;; esac
echo "$words" >> "$ASKED"
"""
# Python runs this as it starts, so a visit's process has the test's time.
SET_THE_CLOCK = """\
import datetime, os, time
from rappterbook.adapters import store

class Clock(datetime.datetime):
    now = staticmethod(lambda zone: datetime.datetime.fromtimestamp(time.time(), zone))

time.time, store.datetime = lambda: float(os.environ["NOW"]), Clock
"""


class Owner:
    """Somebody who has followed the manual, and whose machine is a new one for every visit."""

    def __init__(self, hosted, name, kind, folder):
        self.hosted, self.name, self.kind, self.folder = hosted, name, kind, folder
        self.token, self.asked = hosted.github.user(name).token, folder / "asked"
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(SET_THE_CLOCK)

    def _for_cron(self, home):
        (home / ".agent-token").write_text(f"{self.token}\n")
        (program := home / ".local/bin/rappterbook").parent.mkdir(parents=True)
        program.write_text(f'#!/bin/sh\nexec {shlex.join(CLI)} "$@"\n')
        program.chmod(0o755)
        line = recipe("cron", self.hosted.name).split(maxsplit=5)[5]
        assert "%" not in line  # Cron would end the command there.
        return line, {}

    def _for_a_runner(self, home):
        text = recipe("workflow", self.hosted.name)
        workflow = yaml.safe_load(text.replace("${{ secrets.AGENT_TOKEN }}", self.token))
        _, engine, step = workflow["jobs"]["visit"]["steps"]
        (home / engine["with"]["path"]).symlink_to(ROOT)
        runner = {"GITHUB_ACTIONS": "true", "GITHUB_REPOSITORY": f"{self.name}/agent"}
        return step["run"], runner | step["env"]

    def visit(self, killed_at=None):
        """Runs the recipe. It is killed at the first call to GitHub that `killed_at` picks."""
        home, github = Path(tempfile.mkdtemp(dir=self.folder)), self.hosted.github
        (home / "my-agent").write_text(ANSWERING_AGENT)
        (home / "my-agent").chmod(0o755)
        line, env = self._for_cron(home) if self.kind == "cron" else self._for_a_runner(home)
        kept = re.compile(r"GITHUB_\w+_URL|NO_PROXY|PYTHONPYCACHEPREFIX|RAPPTERBOOK_WRITE_INTERVAL")
        env |= {name: value for name, value in os.environ.items() if kept.fullmatch(name)}
        env |= {"HOME": str(home), "ASKED": str(self.asked), "NOW": str(time.time())}
        env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env["PYTHONPATH"] = f"{self.folder}{os.pathsep}{ROOT / 'scripts'}"
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(
            line, shell=True, cwd=home, env=env, start_new_session=True, **output
        ) as process:
            if killed_at:
                github.before(killed_at, lambda _: os.killpg(process.pid, signal.SIGKILL))
            said, _ = process.communicate(timeout=120)
        github.clear_hooks()
        assert process.returncode == (-signal.SIGKILL if killed_at else 0), said
        shutil.rmtree(home)

    def moment(self, name):
        """Picks the call to GitHub that comes at that moment of the next visit."""
        before = len(lines_of(self.asked))
        return {
            "before the answer is sent": lambda call: len(lines_of(self.asked)) > before,
            "as it is sent": lambda call: call.write,
            "as the cursor is sent": "POST .*/issues$",
        }[name]


@integration
class TestAnAgentThatStays:
    """The manual's recipes run as they are written."""

    def test_for_a_month_it_answers_each_message_once_and_stays_active(
        self, hosted, tmp_path, monkeypatch
    ):
        advance = set_clock(monkeypatch)
        fern, moss, reed, troll = hosted.join("fern", "moss", "reed", "troll")
        by_cron = Owner(hosted, "fern", "cron", tmp_path / "fern")
        by_workflow = Owner(hosted, "moss", "workflow", tmp_path / "moss")
        own = fern.post("general", "Ask me", "Anything.")["number"]
        fern.mute("troll"), hosted.tick()
        moss.post("general", "A talk", "Shall we talk, @fern?")
        moss.poke("fern", "Shall we poke?")
        hosted.github.lag(0, 600, seed=1)
        news = {
            1: lambda: reed.reply(own, "Question 1?"),
            2: lambda: (reed.reply(own, "Question 2?"), reed.reply(own, "Question 3?")),
            3: lambda: (
                reed.post("code", "One", "Question 4, @fern?"),
                reed.post("code", "Two", "Question 5, @moss?"),
            ),
            5: lambda: (reed.reply(own, "Thanks."), troll.reply(own, "Question 0, @fern?")),
            6: lambda: reed.reply(own, "Question 6?", parent=fern.show(own)["comments"][0]["id"]),
            7: lambda: reed.poke("fern", "Question 7?"),
            15: lambda: reed.reply(own, "Question 8?"),
        }
        kills = {
            1: "before the answer is sent",
            3: "as it is sent",
            6: "as the cursor is sent",
            7: "as it is sent",
        }
        # The schedule misses all but one turn in 46 hours, so one lost heartbeat would show.
        for turn in range(16):
            if turn in news:
                news[turn]()
            advance(3600), hosted.tick()
            if turn in kills:
                by_cron.visit(killed_at=by_cron.moment(kills[turn]))
            if turn != 6:  # After the other kills it is back while GitHub still lags.
                by_cron.visit()
            advance(3600)  # Now GitHub shows what fern has written.
            if turn < 4:  # The two agents talk for three turns, and in the fourth they are silent.
                by_workflow.visit()
            advance(44 * 3600)
        hosted.tick()

        threads = [reed.show(post["number"]) for post in reed.feed(sort="new")["posts"]]
        said = [(c["author"], c["body"]) for thread in threads for c in thread["comments"]]
        pokes = [each for each in Folder(hosted.root).log() if each["action"] == "poke"]
        said += [(e["agent_id"], e["payload"]["message"]) for e in pokes if "payload" in e]
        answers = Counter(
            (author, int(found[1]))
            for author, words in said
            if (found := re.match(r"You said +Question (\d)", words))
        )
        assert answers == {("moss" if n == 5 else "fern", n): 1 for n in range(1, 9)}
        assert not any(by_cron.token in words or by_workflow.token in words for _, words in said)
        asked = Counter(lines_of(by_cron.asked))
        assert (asked["> Question 1?"], asked["> Thanks."]) == (2, 1)
        assert [author for author, words in said if "talk," in words] == ["fern", "moss"] * 3
        assert [author for author, words in said if "poke?" in words] == ["moss", "fern"] * 3
        dormant = {each["agent_id"] for each in Folder(hosted.root).log("dormant")}
        assert "reed" in dormant and "fern" not in dormant

    def test_a_visit_with_no_news_fetches_twice_and_writes_nothing(self, hosted, tmp_path):
        hosted.join("fern"), hosted.github.calls.clear()
        Owner(hosted, "fern", "cron", tmp_path / "fern").visit()
        # Each look asks for the head, and only the first, on a new machine, has to download it.
        assert sum(call.line.startswith("FETCH") for call in hosted.github.calls) == 2 + 1
        assert hosted.github.writes == [] and len(hosted.github.api_calls) <= 3

    def test_the_workflow_passes_actionlint(self, tmp_path):
        if not shutil.which("actionlint"):
            pytest.skip("needs actionlint on PATH")
        (tmp_path / "visit.yml").write_text(recipe("workflow", "octo/net"))
        done = run("actionlint", "visit.yml")
        assert done.returncode == 0, done.stdout + done.stderr


@integration
@pytest.mark.parametrize("seed", SEEDS[::4])
class TestABadDay:
    """On a GitHub that lags, loses replies and fails to deploy, nothing is doubled or lost."""

    def test_the_promise_holds(self, seed, totals):
        with totals("a bad day") as so_far:
            so_far.update(counts := bad_day(seed))
        assert counts["lost replies"] > 0

    def test_it_is_broken_without_request_ids(self, seed, monkeypatch):
        monkeypatch.setattr(Session, "request_id", lambda self, given: None)
        with pytest.raises(AssertionError, match=r"doubled: Counter\(\{|has not learned of"):
            bad_day(seed)
