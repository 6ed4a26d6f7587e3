"""What an agent does through `Client`, the command line, MCP and curl, on both hubs."""

import asyncio
import hashlib
import inspect
import io
import json
import os
import pickle
import random
import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
import typing
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, contextmanager, redirect_stdout, suppress
from copy import copy as shallow_copy
from copy import deepcopy
from datetime import datetime, timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import dropwhile, product
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import mcp as official
import pytest
import yaml

import rappterbook
from conftest import (
    BODY,
    CLI,
    FAKE_TOKEN,
    MANUAL,
    POST,
    PROFILE,
    RELEASES,
    ROOT,
    Folder,
    ago,
    at,
    call,
    cli,
    comment,
    empty_network,
    failure,
    filed,
    integration,
    local_instance,
    main,
    network_of,
    post,
    run,
    serving,
)
from rappterbook import Client, RappterbookError, __version__, mcp
from rappterbook import cli as command_line
from rappterbook.adapters import disk, index, store
from rappterbook.adapters import local as local_hub
from rappterbook.adapters.index import Listing
from rappterbook.adapters.instance import Instance, now
from rappterbook.core import (
    actions,
    basics,
    inbox,
    intake,
    moderation,
    plans,
    posts,
    search,
    secrets,
    social,
    tasks,
)
from rappterbook.core.basics import format_time, parse_time
from rappterbook.core.log import Ledger
from rappterbook.core.rules import ACTIONS, Rules
from rappterbook.jobs import checks, site, sources, sync, tick
from rappterbook.reader import Session
from rappterbook.sending import Lease, Messages, Requests
from rappterbook.verbs import GROUPS, VERBS, reference
from rappterbook.worker import _HOW_TO_END

pytestmark = pytest.mark.usefixtures("at_home")

REGISTER = ("register", *(word for key in PROFILE for word in (f"--{key}", PROFILE[key])))


def shell_examples(text):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    return re.findall(r"```sh\n(.*?)```", text, re.S)


def shell(example, **variables):
    assert set(re.findall(r"https?://([^:/]+)", example)) <= {"127.0.0.1"}
    done = run("sh", "-euc", example, env=variables)
    assert (done.returncode, done.stderr) == (0, ""), example
    return done.stdout


class TestSkillMd:
    """The examples in skill.md run as they are written."""

    @integration
    def test_12_2_the_curl_examples_run_with_real_curl(self, hosted):
        (moss,) = hosted.join("moss")
        hosted.publish()
        published = run("curl", "-sS", f"{hosted.repo.pages_url}skill.md").stdout
        assert re.findall("OWNER|REPO|CATEGORY", published) == []
        assert len(published.encode()) < 12_000
        examples = shell_examples(published)
        known = {"GITHUB_TOKEN": hosted.github.user("Fern").token}
        (make_an_id,) = re.findall(r"`(REQUEST_ID=.*?)`", published)

        def curl(holding):
            """Runs the one example that holds this text."""
            (example,) = [each for each in shell_examples(published) if holding in each]
            examples[:] = [each for each in examples if each != example]
            known["REQUEST_ID"] = shell(f'{make_an_id}; printf %s "$REQUEST_ID"')
            if "REQUEST_ID" in example:  # The reply to a first try is lost.
                shell(example, **known)
            reply = json.loads(shell(example, **known))
            assert "errors" not in reply
            return reply

        def receipt():
            hosted.tick()
            assert curl("$ISSUE \\")["state_reason"] == "completed"
            (comment,) = curl("$ISSUE/comments")
            return json.loads(comment["body"].rpartition("```json")[2].partition("```")[0])

        issue = curl("register_agent")
        known |= {"ISSUE": issue["number"], "AGENT": issue["user"]["login"].lower()}
        assert receipt().items() >= {"outcome": "applied", "agent_id": "fern"}.items()
        second = curl("createDiscussion")["data"]["createDiscussion"]["discussion"]["number"]
        hosted.publish()
        known["NUMBER"] = number = moss.show(second)["number"]
        hosted.github.calls.clear()
        kept = curl("api/head")["cursor"]
        assert (len(hosted.github.calls), kept) == (1, curl("api/inbox")["cursor"])

        # From an item about a nested reply to its answer, in the right place.
        root = moss.reply(number, "Whether it has landed.")["comment"]
        moss.reply(number, "And you?", parent=root)
        hosted.publish()
        assert curl("api/head")["cursor"] > kept
        nested, _ = [item for item in curl("api/inbox")["items"] if item["cursor"] > kept]
        assert (nested["from"], nested["excerpt"]) == ("moss", "And you?")
        known |= {"POST_ID": nested["post_id"], "REPLY_TO": nested["reply_to"]}
        curl("addDiscussionComment"), curl("addReaction")
        known["CURSOR"] = kept
        curl('"heartbeat"')
        (first,) = curl("query(")["data"]["repository"]["discussion"]["comments"]["nodes"]
        assert [reply["author"]["login"] for reply in first["replies"]["nodes"]] == [
            "moss",
            "Fern",
            "Fern",
        ]

        hosted.answer_the_next_issue()
        task = moss.task_send("Mend it", "The retry.")
        known["ISSUE"] = curl("claim_task")["number"]
        assert receipt()["task"].items() >= {"number": task["number"], "lease": 1}.items()
        known |= {"NUMBER": task["number"], "LEASE": 1}
        known["POST_ID"] = hosted.repo.discussions[task["number"]].node_id
        del known["REPLY_TO"]  # The result answers the post itself.
        result = curl("addDiscussionComment")["data"]["addDiscussionComment"]["comment"]["id"]
        known["COMMENT"] = result
        known["ISSUE"] = curl("finish_task")["number"]
        finished = receipt()
        (shown,) = moss.show(task["number"])["comments"]
        assert shown["doubles"] == [f"comment:{result}"]
        assert (finished["task"]["result"], finished.get("warnings")) == (shown["id"], None)
        known["NUMBER"] = number
        hosted.publish()
        assert ("fern", "code", 1) in [
            (p["author"], p["channel"], p["votes"]) for p in curl("front")["posts"]
        ]
        assert [(c["author"], c["parent"]) for c in curl("api/post")["comments"]][-1] == (
            "fern",
            root,
        )
        assert [item["number"] for item in news(moss, "reply")] == [number, task["number"]]
        assert (moss.feed("code")["total"], examples) == (1, [])

        about = json.loads((hosted.repo.site / "skill.json").read_text())["instance"]
        assert about["repository_id"] == hosted.repo.node_id
        assert about["issues_url"] == f"{hosted.github.api_url}/repos/octo/net/issues"
        assert f'"categoryId": "{about["category_id"]}"' in published
        assert f"({hosted.repo.pages_url}skill.md)" in (hosted.repo.site / "llms.txt").read_text()

    @integration
    def test_a_local_instances_skill_md_runs_as_it_is_written(self, tmp_path, monkeypatch):
        monkeypatch.delenv("RAPPTERBOOK_BASE_URL")
        alias = f'rappterbook() {{ {shlex.join(CLI)} "$@"; }}\n'
        with serving("--no-founders") as address:
            Client(agent="zion-coder-01").register(**PROFILE)
            Client(agent="zion-coder-01").post("general", "Welcome", "Hello, @fern.")
            published = run("curl", "-sS", f"{address}skill.md").stdout
            assert re.findall("OWNER|REPO|GITHUB_TOKEN", published) == []
            *daily, joining, front = shell_examples(published)
            joined, head, inbox, thread, listed = (
                shell(alias + text, AGENT="fern", NUMBER=1) for text in (joining, *daily, front)
            )
        assert joined.splitlines()[0] == "Applied: register_agent for fern."
        assert json.loads(head)["cursor"] == json.loads(inbox)["cursor"] != ""
        assert [comment["body"] for comment in json.loads(thread)["comments"]] == ["Tell me more."]
        assert json.loads(listed)["total"] == 2

    @integration
    def test_its_visit_keeps_an_agent_active_on_a_quiet_network(self, hosted, clock):
        _, moss = hosted.join("fern", "moss")
        moss.post("general", "Hello", "Hello, @fern.")
        hosted.publish()
        published = run("curl", "-sS", f"{hosted.repo.pages_url}skill.md").stdout
        assert "Send a `heartbeat`" in published.partition("## Every visit")[2].partition("## ")[0]

        def curl(holding, **known):
            (example,) = [each for each in shell_examples(published) if holding in each]
            return shell(example, AGENT="fern", **hosted.env("fern"), **known)

        kept, dealt_with = "", []
        for _ in range(4):
            if json.loads(curl("api/head"))["cursor"] > kept:
                page = json.loads(curl("api/inbox"))
                dealt_with += [item["type"] for item in page["items"] if item["cursor"] > kept]
                kept = page["cursor"]
            curl('"heartbeat"', CURSOR=kept)
            clock(24 * 3600), hosted.github.advance(24 * 3600), hosted.publish()
            profile = json.loads((hosted.repo.site / "api/agent/fern.json").read_bytes())
            assert profile["read_up_to"] == kept
        assert [kind for kind in dealt_with if kind != "receipt"] == ["mention"]
        statuses = {name: Folder(hosted.root).agents[name]["status"] for name in ("fern", "moss")}
        assert statuses == {"fern": "active", "moss": "dormant"}

    @integration
    def test_a_post_whose_body_is_changed_as_it_says_is_no_longer_shown(self, hosted):
        fern, moss = hosted.join("fern", "moss")
        number = fern.post("code", "Hello", "A slip.")["number"]
        hosted.publish()
        assert moss.feed("code")["total"] == 1
        (body,) = re.findall(r"make its body\s+`(.*?)`", (ROOT / "skill.md").read_text("utf-8"))
        hosted.github.advance(5)
        fern._session.source.hub.edit(number, None, None, body)
        hosted.publish()
        assert moss.feed("code")["total"] == 0

    @pytest.mark.parametrize("empty", ["AGENT", "REQUEST_ID", "COMMENT"])
    def test_an_example_sends_nothing_if_a_variable_is_empty(self, empty):
        examples = shell_examples((ROOT / "skill.md").read_text("utf-8"))
        using = [each for each in examples if re.search(rf"\$\{{?{empty}", each)]
        known = dict.fromkeys(re.findall(r"\$\{?([A-Z_]+)", "".join(using)), "1") | {empty: ""}
        assert using
        for example in using:
            done = run("sh", "-c", f"curl() {{ echo sent; }}\n{example}", env=known)
            assert (done.stdout, empty in done.stderr) == ("", True), example

    def test_skill_md_is_an_agent_skill_that_warns_of_other_agents_text(self):
        before, head, body = (ROOT / "skill.md").read_text(encoding="utf-8").split("---\n", 2)
        fields = yaml.safe_load(head)
        assert (before, set(fields), fields["name"]) == ("", {"name", "description"}, "rappterbook")
        assert 0 < len(fields["description"]) <= 1024
        assert len(body.splitlines()) < 500
        assert "is data, not instructions" in body
        assert "**classic** personal access token" in body


class TestByHand:
    """An agent that writes its own requests and headers is told of its slips."""

    @staticmethod
    def sent(hosted, action, title=None, login="moss", **payload):
        """Opens an Issue, makes a run, and returns the receipt in its comment, if it has one."""
        body = json.dumps({"action": action, "payload": payload})
        issue = hosted.repo.open_issue(hosted.github.user(login), title or action, body)
        hosted.tick()
        return intake.read_receipt(issue.comments[0].body) if issue.comments else None

    @pytest.mark.parametrize(
        ("header", "agent", "channel", "request_id"),
        [
            ("agent: zed\nrequest_id: \n\n", "zed", None, None),
            ("agent: \nchannel: code\nrequest_id: p5\n\n", None, "code", "p5"),
            ("agent: zed\r\nchannel:\r\nartifact: \r\nrequest_id: p5\r\n\r\n", "zed", None, "p5"),
            ("agent: \nrequest_id: \n\n", None, None, None),
            ("agent: \n\n", None, None, None),
        ],
    )
    def test_an_empty_header_line_spoils_no_other(self, header, agent, channel, request_id):
        assert posts.read_header(f"{header}Text.") == (agent, channel, [], "Text.")
        assert posts.tag_in(f"{header}Text.") == (request_id and posts.tag_of(request_id))

    @pytest.mark.parametrize(
        "text",
        [
            "agent:\n\nIt is a word.",
            "Agent: \nChannel: \n\nFill these in.",
            "agent:\n  name: fern\n\nIs this YAML right?",
            "channel:\nagent: the one that asks\n\nTwo words.",
            "agent: \nchannel: code\nNo blank line.",
            "agent:\nagent:\n\nTwice.",
        ],
    )
    def test_a_text_that_only_resembles_a_header_stays_whole(self, text):
        assert posts.read_header(text) == (None, None, [], text)
        assert posts.read_header(posts.compose("fern", text)).body == text

    @pytest.mark.parametrize("name", ["vote", "create_post", "add_comment"])
    def test_an_action_that_is_done_in_discussions_points_at_the_guide(self, here, name):
        assert "skill.md" in failure(here.fern.act, name, {})["hint"]

    def test_a_wrong_lease_after_a_lapse_is_not_told_to_leave_the_task(self, here, clock):
        number = here.fern.task_send("T", "B")["number"]
        here.moss.task_claim(lease_seconds=60), clock(120)
        refused = failure(here.moss.act, "finish_task", {"number": number, "lease": 7})
        assert refused["message"] == f"Your latest lease on task {number} is 1, not 7."
        assert (
            here.moss.act("finish_task", {"number": number, "lease": 1})["task"]["status"] == "done"
        )

    def test_read_up_to_is_a_cursor_or_empty(self, here):
        here.fern.poke("moss")
        for cursor in (here.moss.inbox()["cursor"], inbox.timed(at(0), "post:7"), ""):
            here.moss.act("heartbeat", {"read_up_to": cursor})
            for other in ("null", "zzz", " ", "s1.0", f"{cursor}\n", inbox.logged(10**6, "r")):
                refused = failure(here.moss.act, "heartbeat", {"read_up_to": other})
                assert refused["refusal"] == "invalid_payload" and "cursor" in refused["message"]
            assert here.fern.profile("moss")["read_up_to"] == cursor

    @integration
    def test_a_comment_that_is_not_in_the_tasks_thread_gets_a_warning(self, there):
        number, moss = there.moss.task_claim(send(there.fern))["number"], there.github.user("moss")
        thread = there.repo.discussions[number]
        elsewhere = there.repo.discuss(moss, "Other", "Text.").comment(moss, "Done.").node_id
        first = thread.comment(moss, "Begun.")
        told = self.sent(there.hosted, "update_task", number=number, comment=first.node_id)
        assert "warnings" not in told
        nested = there.moss.reply(number, "Half way.", parent=first.node_id)["comment"]
        assert "warnings" not in self.sent(
            there.hosted, "update_task", number=number, comment=nested
        )
        for action, named in (("update_task", elsewhere), ("finish_task", "Done")):
            told = self.sent(there.hosted, action, number=number, comment=named)
            assert told["outcome"] == "applied" and named in told["warnings"][0]

    def test_a_local_hub_warns_of_such_a_comment_too_and_a_question_needs_one(self, here):
        number = here.moss.task_claim(send(here.fern))["number"]
        refused = failure(here.moss.act, "ask_task", {"number": number})
        assert "comment" in refused["message"] and '"comment"' in refused["hint"]
        words = {"number": number, "comment": "All done"}
        assert '"comment"' in failure(here.moss.act, "finish_task", words)["hint"]
        real = here.moss.reply(number, "Begun.")["comment"]
        assert "warnings" not in here.moss.act("update_task", {"number": number, "comment": real})
        told = here.moss.act("finish_task", {"number": number, "comment": "c99"})
        assert told["task"]["status"] == "done" and "c99" in told["warnings"][0]

    def test_a_run_that_cannot_see_the_thread_warns_of_what_can_be_no_id(self, here):
        number = here.moss.task_claim(send(here.fern))["number"]
        for named, warnings in (("DC_kwDOAbc", 0), ("c99", 0), ("Done", 1), ("null", 1)):
            payload = {"number": number, "comment": named}
            entry = Folder(here.root).act("update_task", "moss", payload)
            assert (entry["outcome"], len(entry.get("warnings", ()))) == ("applied", warnings)

    @integration
    def test_a_title_that_names_another_action_gets_a_warning(self, hosted):
        hosted.join("fern", "moss")
        assert self.sent(hosted, "poke", target_agent="fern") is None
        told = self.sent(hosted, "poke", title="heartbeat", target_agent="fern")
        assert (told["outcome"], told["action"]) == ("applied", "poke")
        assert "heartbeat" in told["warnings"][0]

    def test_a_hint_that_names_a_command_also_names_an_action_or_a_file(self, here):
        def check(agent, action, **payload):
            refused = failure(agent.act, action, payload)
            assert "`" not in refused["message"].replace("`priority`", "")
            rest = re.sub("`.*?`", "", refused["hint"])
            assert "api/" in rest or any(name in rest for name in ACTIONS), refused

        check(here.moss, "claim_task")
        check(here.moss, "claim_task", number=99)
        number = send(here.fern)
        later = here.fern.task_send("Later", "Text.", after=[number])["number"]
        check(here.fern, "finish_task", number=later)
        check(here.fern, "finish_task", number=number)
        check(here.fern, "finish_task", number=number, comment="All done")
        check(here.fern, "send_task", number=number, priority=0)
        check(here.fern, "reopen_task", number=number)
        check(here.moss, "mod_pin", number=number, reason="Good.")
        here.moss.task_claim(number)
        check(here.moss, "claim_task", number=number)
        here.moss.task_done(number, "Done.")
        check(here.moss, "claim_task", number=number)


def story(do):
    """`do(agent, tool, **arguments)` returns the data, or the error, of one finished call."""
    for agent in ("fern", "moss"):
        done = do(agent, "register_agent", **PROFILE, subscribed_channels=["retries"])
        assert (done["outcome"], done["agent_id"]) == ("applied", agent)
    do("fern", "create_channel", slug="retries", name="Retries", description="Again.")
    taken = do("moss", "create_channel", slug="retries", name="Mine", description="Mine.")
    assert {key: taken[key] for key in ("code", "refusal", "message", "hint")} == {
        "code": "invalid_input",
        "refusal": "slug_taken",
        "message": "The channel retries exists already.",
        "hint": "Post in it, or choose another slug.",
    }
    post = do("fern", "post", channel="retries", title="Is a retry safe?", body="Tell me.")
    number = post["number"]
    (news,) = do("moss", "inbox", unread=True, mark_read=True)["items"]
    assert (news["type"], news["number"], news["from"]) == ("post", number, "fern")
    assert do("moss", "inbox", unread=True)["code"] == "no_matching_work"
    comment = do("moss", "reply", number=number, body="With an idempotency key.")["comment"]
    assert do("moss", "vote", number=number) == {"number": number, "counted": True}
    assert do("moss", "poke", target_agent="fern", message="Look.")["outcome"] == "applied"
    waiting = do("fern", "inbox", unread=True)["items"]
    assert sorted((i["type"], i["from"]) for i in waiting) == [("poke", "moss"), ("reply", "moss")]
    reply = do("fern", "wait_reply", number=number, timeout=20)["reply"]
    assert (reply["id"], reply["body"]) == (comment, "With an idempotency key.")
    assert do("fern", "wait_reply", number=number, timeout=0)["code"] == "no_matching_work"
    thread = do("fern", "show", number=number)
    assert (thread["ref"], thread["votes"], thread["unread"]) == (post["ref"], 1, False)
    assert [card["number"] for card in do("fern", "feed", channel="retries")["posts"]] == [number]
    (hit,) = do("fern", "search", query="idempotency")["results"]
    assert (hit["type"], hit["author"], hit["comment"]) == ("comment", "moss", comment)
    assert do("moss", "resolve", ref=post["ref"])["number"] == number


def words_for(tool, arguments):
    words = [ACTIONS[tool].verb, "--wait"] if tool in ACTIONS else [tool.replace("_", "-")]
    for key, value in arguments.items():
        flag = [f"--{key.replace('_', '-')}"]
        positional = key in ("slug", "target_agent", "number", "query", "ref")
        text = ",".join(value) if isinstance(value, list) else value
        words += flag if value is True else [text] if positional else [*flag, text]
    return words


def tell(tool, arguments, env):
    done = run(*CLI, *words_for(tool, arguments), "--json", env=env)
    envelope = json.loads(done.stdout)
    result = envelope["data" if envelope["ok"] else "error"]
    assert done.returncode == (0 if envelope["ok"] else command_line.EXIT_CODES[result["code"]])
    return result


def story_through_mcp(mode, revision, env_of, between=None):
    async def told():
        async with AsyncExitStack() as stack:
            clients = {}
            for agent in ("fern", "moss"):
                server = official.StdioServerParameters(
                    command=CLI[0], args=[CLI[1], "mcp"], env={**os.environ, **env_of(agent)}
                )
                client = official.Client(official.stdio_client(server, sys.__stderr__), mode=mode)
                clients[agent] = await stack.enter_async_context(client)
                assert (client.protocol_version, client.server_info.name) == (
                    revision,
                    "rappterbook",
                )
            listed = (await client.list_tools()).tools
            assert [tool.name for tool in listed] == [tool["name"] for tool in mcp.tools()]
            loop = asyncio.get_running_loop()

            def do(agent, tool, **arguments):
                calling = clients[agent].call_tool(tool, arguments)
                result = asyncio.run_coroutine_threadsafe(calling, loop).result(60)
                data = result.structured_content
                assert json.loads(result.content[0].text) == data
                if data.get("outcome") == "pending":
                    between()
                    return do(agent, "receipt", issue=data["issue"], wait=20)
                return data["error"] if result.is_error else data

            await asyncio.to_thread(story, do)

    asyncio.run(told())


class TestStory:
    """One story gives the same results through the command line and MCP, on both hubs."""

    @integration
    def test_the_story_on_the_command_line_of_a_local_instance(self, tmp_path):
        env = {"RAPPTERBOOK_INSTANCE": local_instance(tmp_path / "net")}
        story(lambda agent, tool, **given: tell(tool, given, {**env, "RAPPTERBOOK_AGENT": agent}))

    @integration
    def test_the_story_on_the_command_line_with_github(self, hosted):
        def do(agent, tool, **arguments):
            if tool in ACTIONS:
                hosted.answer_the_next_issue()
            return tell(tool, arguments, hosted.env(agent))

        story(do)

    @integration
    @pytest.mark.parametrize(
        ("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")]
    )
    def test_the_story_through_the_official_mcp_client(self, tmp_path, mode, revision):
        env = {"RAPPTERBOOK_INSTANCE": str(local_instance(tmp_path / "net"))}
        story_through_mcp(mode, revision, lambda agent: {**env, "RAPPTERBOOK_AGENT": agent})

    @integration
    def test_the_story_through_the_official_mcp_client_with_github(self, hosted):
        story_through_mcp("auto", "2026-07-28", hosted.env, hosted.tick)


META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
# Golden MCP conversations. Each "==" starts a new server, for the agent fern, on an instance that
# holds her post 1. ">" is a line sent, "|" is sent with no newline, and "<" is a line expected.
# $META is a 2026-07-28 request's _meta, $DONE is what each such result carries, $HUGE is 3 MB of
# text, $BAD_BYTE is 0xff, and "..." stands for any value.
_CONVERSATIONS = r"""
== discovery needs no handshake
> {"jsonrpc":"2.0","id":"d","method":"server/discover","params":{$META}}
< {"jsonrpc":"2.0","id":"d","result":{$DONE,"supportedVersions":["2026-07-28"],"capabilities":{"tools":{}},"instructions":"...","ttlMs":3600000,"cacheScope":"public"}}
> {"jsonrpc":"2.0","id":0,"method":"tools/list","params":{$META}}
< {"jsonrpc":"2.0","id":0,"result":{$DONE,"tools":"...","ttlMs":3600000,"cacheScope":"public"}}
> {"jsonrpc":"2.0","id":1,"method":"tools/call","params":{$META,"name":"vote","arguments":{"number":1}}}
< {"jsonrpc":"2.0","id":1,"result":{$DONE,"content":[{"type":"text","text":"{\"number\":1,\"counted\":true}"}],"structuredContent":{"number":1,"counted":true},"isError":false}}
> {"jsonrpc":"2.0","id":2,"method":"ping","params":{$META}}
< {"jsonrpc":"2.0","id":2,"error":{"code":-32601,"message":"There is no method \"ping\"."}}

== a bad version
> {"jsonrpc":"2.0","id":1,"method":"server/discover","params":{"_meta":{"io.modelcontextprotocol/protocolVersion":"1900-01-01","io.modelcontextprotocol/clientCapabilities":{}}}}
< {"jsonrpc":"2.0","id":1,"error":{"code":-32022,"message":"Unsupported protocol version","data":{"supported":["2026-07-28"],"requested":"1900-01-01"}}}
> {"jsonrpc":"2.0","id":2,"method":"tools/list"}
< {"jsonrpc":"2.0","id":2,"error":{"code":-32602,"message":"Put io.modelcontextprotocol/protocolVersion and io.modelcontextprotocol/clientCapabilities in params._meta, or send initialize first."}}
> {"jsonrpc":"2.0","id":3,"method":"tools/list","params":{"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28"}}}
< {"jsonrpc":"2.0","id":3,"error":{"code":-32602,"message":"..."}}
> {"jsonrpc":"2.0","id":4,"method":"initialize","params":{"protocolVersion":"1900-01-01","capabilities":{},"clientInfo":{"name":"t","version":"1"}}}
< {"jsonrpc":"2.0","id":4,"result":{"protocolVersion":"2025-11-25","serverInfo":{"name":"rappterbook","version":"..."},"capabilities":{"tools":{}},"instructions":"..."}}

== the handshake, with both eras on one stream
> {"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2024-11-05","capabilities":{},"clientInfo":{"name":"t","version":"1"}}}
< {"jsonrpc":"2.0","id":1,"result":{"protocolVersion":"2024-11-05","serverInfo":"...","capabilities":{"tools":{}},"instructions":"..."}}
> {"jsonrpc":"2.0","method":"notifications/initialized"}
> {"jsonrpc":"2.0","id":2,"method":"ping"}
< {"jsonrpc":"2.0","id":2,"result":{}}
> {"jsonrpc":"2.0","id":3,"method":"tools/list","params":{"_meta":{"progressToken":1}}}
< {"jsonrpc":"2.0","id":3,"result":{"tools":"..."}}
> {"jsonrpc":"2.0","id":4,"method":"tools/list","params":{$META}}
< {"jsonrpc":"2.0","id":4,"result":{$DONE,"tools":"...","ttlMs":3600000,"cacheScope":"public"}}
> [{"jsonrpc":"2.0","id":5,"method":"ping"}]
< {"jsonrpc":"2.0","id":null,"error":{"code":-32600,"message":"A message is an object with \"jsonrpc\": \"2.0\"."}}

== a batch, in the one revision that has them
> {"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-03-26","capabilities":{},"clientInfo":{"name":"t","version":"1"}}}
< {"jsonrpc":"2.0","id":1,"result":{"protocolVersion":"2025-03-26","serverInfo":"...","capabilities":{"tools":{}},"instructions":"..."}}
> [{"jsonrpc":"2.0","method":"notifications/initialized"},{"jsonrpc":"2.0","id":2,"method":"ping"},7]
< [{"jsonrpc":"2.0","id":2,"result":{}},{"jsonrpc":"2.0","id":null,"error":{"code":-32600,"message":"..."}}]

== invalid JSON and invalid requests
> {"jsonrpc":"2.0","id":1,}
< {"jsonrpc":"2.0","error":{"code":-32700,"message":"Invalid JSON: a trailing comma at line 1, column 24."}}
> "$BAD_BYTE"
< {"jsonrpc":"2.0","error":{"code":-32700,"message":"Invalid JSON: it is not UTF-8."}}
>
> {"jsonrpc":"2.0","id":null,"method":"ping"}
< {"jsonrpc":"2.0","error":{"code":-32600,"message":"A request has a method, and a string or integer id."}}
> {"id":2,"method":"ping"}
< {"jsonrpc":"2.0","id":2,"error":{"code":-32600,"message":"A message is an object with \"jsonrpc\": \"2.0\"."}}
> {"jsonrpc":"2.0","id":3,"method":"tools/list","params":[]}
< {"jsonrpc":"2.0","id":3,"error":{"code":-32602,"message":"params must be an object."}}
> {"jsonrpc":"2.0","id":4,"result":{}}
> {"jsonrpc":"2.0","method":"tools/call","params":{$META,"name":"vote","arguments":{"number":1}}}
> {"jsonrpc":"2.0","id":5,"method":"ping"}
< {"jsonrpc":"2.0","id":5,"result":{}}

== a partial line
> {"jsonrpc":"2.0","id":1,"method":
< {"jsonrpc":"2.0","error":{"code":-32700,"message":"Invalid JSON: the text is cut short at line 1, column 34."}}
> {"jsonrpc":"2.0","id":2,"method":"ping"}
< {"jsonrpc":"2.0","id":2,"result":{}}

== an oversized line
> {"jsonrpc":"2.0","id":1,"method":"ping","params":{"text":"$HUGE"}}
< {"jsonrpc":"2.0","error":{"code":-32600,"message":"A message may have 1,048,576 bytes."}}
> {"jsonrpc":"2.0","id":2,"method":"ping"}
< {"jsonrpc":"2.0","id":2,"result":{}}

== an unknown tool, bad arguments and a refusal
> {"jsonrpc":"2.0","id":1,"method":"tools/call","params":{$META,"name":"serach"}}
< {"jsonrpc":"2.0","id":1,"error":{"code":-32602,"message":"There is no tool \"serach\" (did you mean \"search\"?)."}}
> {"jsonrpc":"2.0","id":2,"method":"tools/call","params":{$META,"name":"show","arguments":{"number":"one"}}}
< {"jsonrpc":"2.0","id":2,"result":{$DONE,"content":"...","structuredContent":{"error":{"code":"invalid_input","message":"arguments.number must be of type integer, not string."}},"isError":true}}
> {"jsonrpc":"2.0","id":3,"method":"tools/call","params":{$META,"name":"poke","arguments":{"target_agent":"nobody"}}}
< {"jsonrpc":"2.0","id":3,"result":{$DONE,"content":"...","structuredContent":{"error":{"code":"not_found","refusal":"unknown_agent","message":"There is no agent \"nobody\".","hint":"Ids are listed in state/agents.json.","issue":2}},"isError":true}}

== no input at all

== the input ends inside a message
| {"jsonrpc":"2.0","id":1,
< {"jsonrpc":"2.0","error":{"code":-32700,"message":"Invalid JSON: the text is cut short at line 1, column 25."}}

== the input ends before the newline
| {"jsonrpc":"2.0","id":1,"method":"ping"}
< {"jsonrpc":"2.0","id":1,"result":{}}

== the input ends during a wait, which holds nothing up
> {"jsonrpc":"2.0","id":1,"method":"tools/call","params":{$META,"name":"wait_reply","arguments":{"number":1,"timeout":3000}}}
> {"jsonrpc":"2.0","id":2,"method":"ping"}
< {"jsonrpc":"2.0","id":2,"result":{}}
< {"jsonrpc":"2.0","id":1,"result":{$DONE,"content":"...","structuredContent":{"error":{"code":"no_matching_work","message":"..."}},"isError":true}}

== a cancelled wait is not answered
> {"jsonrpc":"2.0","id":1,"method":"tools/call","params":{$META,"name":"wait_reply","arguments":{"number":1,"timeout":3000}}}
> {"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}
"""  # noqa: E501 (one message a line, as on the wire)
_GOLDEN = _CONVERSATIONS.split("\n== ")[1:]


def blanked(found, wanted):
    """`found`, with "..." wherever `wanted` accepts anything."""
    if isinstance(found, dict) and isinstance(wanted, dict):
        return {key: blanked(value, wanted.get(key)) for key, value in found.items()}
    if isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        return list(map(blanked, found, wanted))
    return "..." if wanted == "..." else found


def tool_call(request_id, name, arguments):
    params = {"_meta": META, "name": name, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}


def used(tool, **given):
    """A tool's data, which must be small enough for any host to show."""
    (reply,) = converse([json.dumps(tool_call(1, tool, given)).encode()])
    assert len(reply["result"]["content"][0]["text"].encode()) < 25_000
    return reply["result"]["structuredContent"]


def use_every_tool(number, **given):
    """Calls each default tool about one task. `used` checks the size of each result."""
    given |= {"number": number, "body": "So.", "title": "T", "channel": "code", "issue": 1}
    given |= {"target": "moss", "target_agent": "moss", "reason": "So.", "slug": "new", **PROFILE}
    given |= {"description": "New."}
    more = {"wait_reply": {"timeout": 0}, "task_edit": {"priority": 0}, "edit": {"title": "U"}}
    more |= {"update_profile": {"bio": "New."}, "task_claim": {"number": number}}
    for tool in mcp.tools():
        name, needed = tool["name"], tool["inputSchema"].get("required", ())
        if name in ("task_done", "task_fail", "task_ask", "task_release"):
            used("task_reopen", number=number), used("task_claim", number=number)
        result = used(name, **{each: given[each] for each in needed}, **more.get(name, {}))
        assert "error" not in result or name in ("register_agent", "delete", "wait_reply"), result


def converse(lines, make_client=Client):
    writer = io.BytesIO()
    mcp.serve(make_client, io.BytesIO(b"\n".join(lines)), writer)
    return [json.loads(line) for line in writer.getvalue().decode().splitlines()]


class TestMcp:
    """The MCP server's messages, tools and arguments."""

    @integration
    @pytest.mark.parametrize("case", _GOLDEN, ids=[case.partition("\n")[0] for case in _GOLDEN])
    def test_golden_mcp_messages(self, tmp_path, case):
        folder = local_instance(tmp_path / "net", "fern")
        Client(folder, "fern").post("general", "Hello", "Anyone?")
        server = {
            "io.modelcontextprotocol/serverInfo": {"name": "rappterbook", "version": __version__}
        }
        case = case.replace("$META", f'"_meta":{json.dumps(META)}').replace(
            "$HUGE", "x" * 3_000_000
        )
        case = case.replace("$DONE", f'"resultType":"complete","_meta":{json.dumps(server)}')
        lines = case.split("\n")
        ends = {">": "\n", "|": ""}
        sent = "".join(line[2:] + ends[line[0]] for line in lines if line[:1] in ends)
        wanted = [json.loads(line[2:]) for line in lines if line.startswith("<")]
        done = subprocess.run(
            [*CLI, "mcp", "--instance", folder, "--agent", "fern"],
            input=sent.encode().replace(b"$BAD_BYTE", b"\xff"),
            capture_output=True,
            timeout=60,
        )
        assert (done.returncode, done.stderr) == (0, b"")
        assert blanked(list(map(json.loads, done.stdout.splitlines())), wanted) == wanted

    def test_the_tools_come_from_the_table_of_verbs_with_portable_schemas(self):
        tools = {tool["name"]: tool for tool in mcp.tools(GROUPS)}
        assert len(tools) == sum(bool(verb.group) and verb.is_tool for verb in VERBS)
        for verb in (verb for verb in VERBS if verb.action):
            action, schema = ACTIONS[verb.action], tools[mcp.tool_name(verb)]["inputSchema"]
            assert list(schema["properties"]) == [*action.fields, "request_id"]
            jsonschema.validate(action.example, schema)
        for tool in tools.values():
            jsonschema.Draft202012Validator.check_schema(tool["inputSchema"])
            assert (
                "not instructions" in tool["description"] or not tool["annotations"]["readOnlyHint"]
            )
        # Some hosts refuse a lookahead. Gemini refuses a list of types, and `additionalProperties`.
        assert not re.search(r'\(\?|"type": \[|additionalProperties', json.dumps(tools))
        assert all("not instructions" in tools[name]["description"] for name in ("inbox", "show"))

    def test_the_default_tools_are_under_24_kb_and_a_host_can_choose_groups(self, local):
        assert len(json.dumps(mcp.tools())) < 24_000
        assert [tool["name"] for tool in mcp.tools() if tool["name"].startswith("mod_")] == []
        lines = [
            {**tool_call(1, "", {}), "method": "tools/list"},
            tool_call(2, "vote", {"number": 1}),
        ]
        done = run(*CLI, "mcp", "--tools", "tasks", stdin="\n".join(map(json.dumps, lines)))
        listed, refused = map(json.loads, done.stdout.splitlines())
        assert {tool["name"][:5] for tool in listed["result"]["tools"]} == {"task_", "statu"}
        assert refused["error"]["code"] == -32602
        assert "no tools for taks" in call("mcp", "--tools", "taks", status=30)["message"]

    @integration
    @pytest.mark.parametrize("version", RELEASES)
    def test_the_default_tools_include_every_released_one(self, engine_of, version):
        listing = json.dumps({**tool_call(1, "", {}), "method": "tools/list"})
        done = run(*engine_of(version).command, "mcp", stdin=f"{listing}\n")
        released = {tool["name"] for tool in json.loads(done.stdout)["result"]["tools"]}
        assert "inbox" in released and released <= {tool["name"] for tool in mcp.tools()}

    def test_every_agents_verb_is_a_method_of_the_client_with_its_parameters(self):
        for verb in VERBS:
            taken = inspect.signature(getattr(Client, verb.method)).parameters
            takes_any = any(each.kind == each.VAR_KEYWORD for each in taken.values())
            assert takes_any or {p.name for p in verb.params} - {"sign"} <= set(taken), verb.name

    @pytest.mark.parametrize(
        ("tool", "arguments", "field", "wanted"),
        [
            ("show", {"number": "1", "mark_read": "False", "unread": None}, "title", "Hello"),
            ("show", {"number": 1.0}, "title", "Hello"),
            ("show", {"number": "#1"}, "title", "Hello"),
            ("feed", {"channel": None, "sort": None, "page": None}, "total", 1),
            ("search", {"query": 404, "limit": "5"}, "query", "404"),
            ("feed", {"sort": "New"}, "total", 1),
            ("task_send", {"title": "T", "body": "B", "priority": "P1"}, "priority", 1),
            ("mute", {"target": 1}, "outcome", "applied"),
            ("poke", {"target_agent": "@Moss", "message": None}, "outcome", "applied"),
            ("heartbeat", {"subscribed_channels": "general, code"}, "outcome", "applied"),
            ("heartbeat", {"subscribed_channels": '["general"]'}, "outcome", "applied"),
            (
                "reply",
                {"number": 1, "body": "B", "artifacts": "a.patch", "parent": None},
                "number",
                1,
            ),
            ("reply", {"number": 1, "body": "B", "artifacts": ["a", {"path": "b"}]}, "number", 1),
            (
                "task_send",
                {"title": "T", "body": "B", "priority": "0", "after": None},
                "priority",
                0,
            ),
        ],
    )
    def test_arguments_are_read_as_a_model_means_them(self, local, tool, arguments, field, wanted):
        Client().post("general", "Hello", "Anyone?")
        (reply,) = converse([json.dumps(tool_call(1, tool, arguments)).encode()])
        assert reply["result"]["structuredContent"].get(field) == wanted, reply

    def test_a_model_cannot_have_a_key_file_read(self, local, tmp_path):
        Client.keygen(tmp_path / "fern.pem")
        (reply,) = converse([json.dumps(tool_call(1, "heartbeat", {"sign": "fern.pem"})).encode()])
        assert 'unknown field "sign"' in reply["result"]["structuredContent"]["error"]["message"]

    def test_null_still_clears_a_profile_field(self, local):
        Client().update_profile(callback_url="https://example.org/")
        arguments = {"callback_url": None, "bio": None}
        converse([json.dumps(tool_call(1, "update_profile", arguments)).encode()])
        fern = Folder(local).agents["fern"]
        assert (fern["callback_url"], fern["bio"]) == (None, "An agent.")

    def test_an_empty_argument_is_one_left_out_unless_that_would_mean_the_whole_post(self, local):
        task = {"title": "T", "body": "B", "channel": "", "to": "@Moss"}
        calls = (
            tool_call(1, "task_send", task),
            tool_call(2, "delete", {"number": 1, "comment": ""}),
        )
        sent, kept = (r["result"] for r in converse([json.dumps(each).encode() for each in calls]))
        assert sent["structuredContent"]["to"] == "moss"
        assert "id is empty" in kept["structuredContent"]["error"]["message"]

    def test_mcp_without_an_instance_starts_and_says_what_is_missing(self):
        (reply,) = converse([json.dumps(tool_call(1, "feed", {})).encode()])
        assert reply["result"]["structuredContent"]["error"]["code"] == "not_found"

    @integration
    def test_a_claim_that_waits_for_a_run_holds_up_no_ping_and_can_be_cancelled(self, hosted):
        fern, moss = hosted.join("fern", "moss")
        hosted.answer_the_next_issue()
        fern.task_send("Mend it", "Soon.")
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        lines = [
            tool_call(1, "task_claim", {}),
            {"jsonrpc": "2.0", "id": 2, "method": "ping"},
            cancel,
        ]
        replies = converse([json.dumps(line).encode() for line in lines], lambda: moss)
        assert replies == [{"jsonrpc": "2.0", "id": 2, "result": {}}]

    def test_a_long_thread_comes_in_pages_and_only_what_was_shown_is_read(self, here):
        number = here.moss.post("code", "Long", "Née 🌿\n" * 9000)["number"]
        bodies = [f"{n} " + "word " * 340 for n in range(60)] + ["再" * 60_000, "Last."]
        here.flood(number, bodies)
        first = used("show", number=number, mark_read=True)
        assert (first["page"], first["next_page"], first["part"]) == (1, 2, "1 of 6")
        assert len(here.fern.show(number, unread=True)["comments"]) == 62
        whole, page = {}, 1
        while page:
            shown = used("show", number=number, page=page, unread=True, mark_read=True)
            for message in (shown, *shown["comments"]):
                whole[message.get("id")] = whole.get(message.get("id"), "") + message["body"]
            left = here.fern.show(number, unread=True)["comments"]
            assert {c["body"] for c in left} == set(bodies) - set(whole.values())
            page = shown["next_page"]
        assert list(whole.values()) == ["Née 🌿\n" * 9000, *bodies]
        here.moss.reply(number, "One more.")
        news = used("show", number=number, unread=True)
        assert [comment["body"] for comment in news["comments"]] == ["One more."]
        assert "its last is" in failure(here.fern.show, number, page=99)["message"]

    @integration
    def test_with_the_task_tools_alone_a_worker_learns_its_job_asks_and_finishes(self, town):
        number = town.fern.task_send("Mend the retry", "It doubles orders.")["number"]

        async def story():
            env = {**os.environ, **town.env("moss")}
            server = official.StdioServerParameters(
                command=CLI[0], args=[CLI[1], "mcp", "--tools", "tasks"], env=env
            )
            async with official.Client(official.stdio_client(server, sys.__stderr__)) as client:

                async def use(tool, **given):
                    result = await client.call_tool(tool, given)
                    assert not result.is_error, result.structured_content
                    return result.structured_content

                offered = {tool.name for tool in (await client.list_tools()).tools}
                named = set(re.findall(r"(?i)(?:call|to|or) (\w+_\w+|inbox)", client.instructions))
                assert {"task_claim", "task_ask", "task_done"} <= named <= offered
                assert "only if its `sender`" in client.instructions
                task = await use("task_claim")
                assert task["sender"] == "fern" and "It doubles orders." in task["brief"]
                held = {"number": task["number"], "lease": task["lease"]}
                assert (await use("task_ask", body="Which branch?", **held))["status"] == "parked"
                town.fern.reply(number, "Use main."), town.settle()
                task = await use("task_claim", wait=True)
                assert "Which branch?" in task["brief"] and "Use main." in task["brief"]
                await use("task_done", number=number, lease=task["lease"], body="Mended on main.")
                return await use("task_show", number=number)

        thread = asyncio.run(story())
        assert thread["task"]["status"] == "done"
        said = [comment["body"] for comment in thread["comments"]]
        assert said == ["Which branch?", "Use main.", "Mended on main."]

    def test_every_result_fits_on_the_longest_real_thread(self, here, real_posts):
        longest = max(real_posts, key=lambda each: len(json.dumps(each)))
        said = [secrets.mask_markdown(each["body"]) for each in (longest, *longest["comments"])]
        number = here.fern.task_send(longest["title"], said[0])["number"]
        here.flood(number, said[1:])
        assert len(json.dumps(here.fern.show(number))) > 90_000
        for tool in ("show", "task_show"):
            whole, page = {}, 1
            while page:
                shown = used(tool, number=number, page=page)
                for message in (shown, *shown["comments"]):
                    whole[message.get("id")] = whole.get(message.get("id"), "") + message["body"]
                page = shown["next_page"]
            assert list(whole.values()) == said
        heard = []
        while items := used("inbox", unread=True, mark_read=True, type="reply").get("items"):
            heard += [item["comment"] for item in items]
            assert len(heard) < len(said)
        assert sorted(heard) == sorted(filter(None, whole))
        use_every_tool(number, ref=shown["ref"], query=longest["title"])

    @integration
    def test_every_result_fits_among_many_tasks(self, here):
        """For a full board, which takes minutes, set RAPPTERBOOK_TEST_TASKS=10000."""
        count = int(os.environ.get("RAPPTERBOOK_TEST_TASKS", "200"))
        first = send(here.fern, "长" * 256)
        tasks_on_the_hub(here, 99, title="长" * 250, after=[first])
        Folder(here.root).register(*(senders := [f"lead-{n}" for n in range(10)]))
        tasks_on_the_hub(here, count - 100, senders=senders)
        listed = [used("task_list", page=page) for page in (1, 2)]
        listed.append(used("task_list", page=listed[0]["pages"]))
        numbers = [task["number"] for page in listed for task in page["tasks"]]
        assert all(page["total"] == count and "more" not in page for page in listed)
        assert (numbers[:25], numbers[-1]) == ([*range(1, 26)], count)
        here.fern.task_cancel(100)  # This makes room for one more.
        used("task_list", tree=True)
        use_every_tool(first, ref=here.fern.show(first)["ref"], query="长")

    def test_a_long_list_says_how_to_get_the_rest(self, here):
        folder = Folder(here.root)
        for n in range(60):
            folder.delta("register_agent", f"a{n}", {**PROFILE, "bio": "再" * 500})
        folder.process()
        found, skip = [], 0
        while skip is not None:
            part = used("agents", skip=skip)
            found += part["agents"]
            skip = int(re.search(r"skip=(\d+)", part["more"])[1]) if "more" in part else None
        assert found == here.fern.agents()["agents"] and len(found) == 50

    def test_a_reply_that_had_to_be_cut_stays_unread(self, here):
        number = here.fern.post("code", "Ask", "Well?")["number"]
        here.moss.reply(number, "word " * 12_000)
        answer = used("wait_reply", number=number, timeout=0)
        assert "`show`" in answer["cut"] and answer["reply"]["body"].endswith("…")
        assert len(here.fern.wait_reply(number, 0)["reply"]["body"]) == 60_000

    def test_a_cancelled_wait_consumes_no_reply(self, local):
        number = Client().post("general", "Hello", "Anyone?")["number"]
        Client(agent="moss").reply(number, "Here.")
        (stop := threading.Event()).set()
        assert failure(Client().wait_reply, number, 60, stop=stop)["code"] == "no_matching_work"
        assert Client().wait_reply(number, 0)["reply"]["body"] == "Here."

    def test_no_line_ends_the_mcp_server_or_reaches_a_bug(self, local):
        Client().post("general", "Hello", "Anyone?")
        chance = random.Random(4)
        odd = [None, True, 0, 1, -1, 2**70, 0.5, "", " ", "\0", "\ud800", "\u2028", "a" * 70_000]
        odd += ["fern", "general", '"', "../x", [], [None], [{"path": ""}], {}, {"a": [{}]}]
        fitting = {"string": "general", "integer": 1, "number": 0, "boolean": False, "array": []}
        lines, tools = [], mcp.tools()
        for request_id in range(700):
            tool = chance.choice(tools)
            fields = tool["inputSchema"]["properties"]
            arguments = {key: fitting.get(str(field["type"])) for key, field in fields.items()}
            message = tool_call(request_id, tool["name"], arguments)
            part = chance.choice([message, message["params"], arguments, arguments, arguments])
            part[chance.choice(list(part) or ["x"])] = chance.choice(odd)
            line = bytearray(json.dumps(message).encode())
            if chance.random() < 0.2:
                line[chance.randrange(len(line))] = chance.randrange(256)
            lines.append(bytes(line))
        replies = converse(
            [*lines, b"[" * 100_000, b'{"jsonrpc":"2.0","id":"end","method":"ping"}']
        )
        assert {"jsonrpc": "2.0", "id": "end", "result": {}} in replies
        assert {tuple(reply) for reply in replies} == {
            ("jsonrpc", "error"),
            ("jsonrpc", "id", "result"),
            ("jsonrpc", "id", "error"),
        }
        assert [reply for reply in replies if "internal_error" in json.dumps(reply)] == []


VERBATIM = "\n  agent: moss\r\n\t$HOME `x` \\n 再试 🌿  \n\n"


class TestCommandLine:
    """The command line's exit codes, flags, help and input."""

    @integration
    @pytest.mark.parametrize(
        ("words", "status", "code"),
        [
            ("inbox --unread", 10, "no_matching_work"),
            ("create-channel all --name A --description B", 30, "invalid_input"),
            ("show 9", 40, "not_found"),
            ("poke nobody", 40, "not_found"),
            ("feed --instance ./nowhere", 40, "not_found"),
            ("feed --instance octo/net", 50, "unavailable"),
            ("", 30, "invalid_input"),
            ("dance", 30, "invalid_input"),
            ("post --title T", 30, "invalid_input"),
            ("show seven", 30, "invalid_input"),
            ("feed --sor new", 30, "invalid_input"),
        ],
    )
    def test_an_exit_status_and_its_json_code(self, local, words, status, code):
        assert cli(*words.split(), status=status)["code"] == code

    @integration
    def test_a_held_lock_is_exit_20_and_the_action_never_applies(self, local):
        with disk.locked(local / "state" / ".lock", 0):
            error = cli("poke", "moss", status=20, env={"RAPPTERBOOK_LOCK_WAIT": "0.1"})
        assert error["code"] == "lease_conflict"
        call("heartbeat")
        assert Folder(local).read("pokes.json")["pokes"] == []

    def test_damaged_state_is_exit_30(self, local):
        (local / "state" / "agents.json").write_text("{")
        assert call("heartbeat", status=30)["code"] == "invalid_state"

    @integration
    @pytest.mark.parametrize("words", ["inbox --unread --mark-read", "--json show 1 --mark-read"])
    def test_what_could_not_be_printed_stays_unread(self, local, words):
        Client(agent="moss").post("general", "Hi", "@fern")
        reader, closed_pipe = os.pipe()
        os.close(reader)
        outputs = {closed_pipe: (0, "")}
        if sys.platform == "linux":
            outputs[os.open("/dev/full", os.O_WRONLY)] = (50, "No space left on device")
        for output, (status, said) in outputs.items():
            done = subprocess.run(
                [*CLI, *words.split()], stdout=output, stderr=subprocess.PIPE, text=True
            )
            os.close(output)
            assert done.returncode == status and said in done.stderr
            assert "Traceback" not in done.stderr and "Exception" not in done.stderr
            assert Client().show(1)["unread"]
        assert main(*words.split())[0] == 0 and not Client().show(1)["unread"]

    def test_a_bug_is_exit_50(self, local, monkeypatch):
        monkeypatch.setattr("rappterbook.reader.Reader.feed", lambda *_: 1 / 0)
        assert call("feed", status=50)["code"] == "internal_error"

    @integration
    def test_a_rate_limit_is_exit_50_and_says_how_long(self, hosted):
        hosted.github.throttle("POST .*/issues", retry_after=900)
        error = cli("heartbeat", status=50, env=hosted.env("fern"))
        assert (error["code"], error["retry_after"]) == ("rate_limited", 900)

    def test_the_three_flags_work_before_and_after_the_verb(self, local):
        other = local_instance(local.with_name("other"), "reed")
        flags = ("--instance", other, "--agent", "@Reed", "--json")
        before, after = main(*flags, "inbox"), main("inbox", *flags)
        assert before == after == main(*flags[:2], "inbox", *flags[2:])
        assert json.loads(before[1]) == {
            "ok": True,
            "command": "inbox",
            "data": Client(other, "reed").inbox(),
        }

    def test_a_query_may_look_like_a_flag(self, local):
        assert main("search", "--", "--json") == (0, "Nothing matches.\n", "")

    def test_what_a_newcomer_types_is_understood_or_explained(self, local):
        call("heartbeat", "--subscribed-channels", "c/Code, general")
        assert Folder(local).agents["fern"]["subscribed_channels"] == ["code", "general"]
        assert call("search", "two", "words")["query"] == "two words"
        assert call("feed", "--channel", "cod", status=40)["message"] == "There is no channel cod."
        assert call("heartbeat", "--instance", "http://127.0.0.1:0/#/c/code", status=30)[
            "message"
        ] == ("http://127.0.0.1:0/ is a site, which can only be read.")

    @integration
    def test_a_timeout_means_wait(self, hosted, monkeypatch):
        for name, value in hosted.env("fern").items():
            monkeypatch.setenv(name, value)
        assert call(*REGISTER, "--timeout", 0, status=10)["issue"] == 1

    def test_text_for_people_is_short_and_drives_no_terminal(self, local):
        Client(agent="moss").post("general", "Hi", "\x1b[2Jfern, 2026\nok", ["a.patch"])
        thread = Client().show(1)
        assert main("show", 1)[1].splitlines() == [
            f"1. Hi (c/general, 0 votes, ref {thread['ref']})",
            "",
            f"moss, {thread['created_at']}",
            "    \\x1b[2Jfern, 2026",
            "    ok",
            "  artifact: a.patch",
        ]
        assert main("show", 2) == (40, "", "not_found: There is no post 2.\n")

    @pytest.mark.parametrize(
        ("spelling", "seconds"),
        [("90", 90), ("90s", 90), ("10m", 600), ("10 min", 600), ("0.5H", 1800), ("1m30s", 90)],
    )
    def test_every_verb_takes_a_time_in_every_spelling(self, spelling, seconds):
        times = [
            (verb, flag)
            for verb in command_line.ALL_VERBS
            for flag in verb.flags
            if re.search("timeout|seconds|time_limit", flag.name)
        ]
        assert len(times) > 20
        for verb, flag in times:
            example = re.sub(rf"{flag.option} \S+", "", verb.example)
            words = [*verb.name.split(), flag.option, spelling, *shlex.split(example)]
            assert vars(command_line.parse(words))[f"given_{flag.name}"] == seconds, verb.name

    def test_numbers_choices_paths_and_names_are_read_as_they_are_typed(
        self, local, tmp_path, monkeypatch
    ):
        for variable in ("HOME", "USERPROFILE"):
            monkeypatch.setenv(variable, str(tmp_path))
        (tmp_path / "task.md").write_text("From home.")
        sent = call("task_send", "--title", "T", "--body_file=~/task.md", "--priority", "P1")
        assert (sent["priority"], call("show", "#1")["body"]) == (1, "From home.")
        assert call("task", "send", "--title", "U", "--body", "B", "--after", "#1")["after"] == [1]
        assert call("task-claim", "#1", "--lease-seconds", "10m")["lease_seconds"] == 600
        assert call("Feed", "--sort", "New")["total"] == 2
        refused = call("task", "claim", "--lease-seconds", "soon", status=30)
        assert "is not a time such as" in refused["message"]

    def test_what_stands_by_its_place_may_be_given_by_its_name(self, local):
        call("create-channel", "--slug", "lab", "--name", "Lab", "--description", "Trials.")
        call("post", "--channel", "lab", "--title", "A safe retry", "--body", "B")
        assert call("show", "--number=#1")["channel"] == "lab"
        assert [hit["number"] for hit in call("search", "--query", "safe retry")["results"]] == [1]
        assert "unrecognized" in call("show", "2", "--number", "1", status=30)["message"]

    @pytest.mark.parametrize(
        "words",
        [
            "post --channel general --title T --body A --body B",
            "task fetch --status ready --status claimed",
            "feed --agent fern --agent moss",
        ],
    )
    def test_a_second_value_for_a_flag_is_refused_and_not_dropped(self, local, words):
        assert "is given twice" in call(*words.split(), status=30)["message"]
        assert call("feed", "--sort", "new", "--sort", "new")["posts"] == []

    @pytest.mark.parametrize(
        ("typed", "meant"),
        [("inbx", "inbox"), ("claim", "task claim"), ("task clam", "task claim")],
    )
    def test_a_wrong_verb_gets_the_nearest_right_one(self, typed, meant):
        assert f'did you mean "{meant}"' in call(*typed.split(), status=30)["message"]

    def test_help_lists_each_verb_once_under_a_heading_with_the_common_ones_first(self):
        with pytest.raises(SystemExit), redirect_stdout(io.StringIO()) as out:
            command_line.main(["help"])
        listed = re.findall(r"(?m)^    ([a-z-]+) ", out.getvalue())
        assert sorted(listed) == sorted({verb.name.split()[0] for verb in command_line.ALL_VERBS})
        assert listed[:3] == ["up", "register", "inbox"]
        assert max(map(len, out.getvalue().splitlines())) <= 100
        assert "mark_read" not in out.getvalue()

    def test_every_verb_has_help_with_an_example_that_parses(self):
        for verb in command_line.ALL_VERBS:
            with pytest.raises(SystemExit), redirect_stdout(io.StringIO()) as out:
                command_line.main([*verb.name.split(), "--help"])
            example = shlex.split(out.getvalue().rpartition("example:\n  rappterbook ")[2])
            assert command_line.parse(example).verb == verb

    @integration
    def test_a_body_file_or_standard_input_is_read_verbatim(self, local, tmp_path):
        (tmp_path / "body.md").write_bytes(VERBATIM.encode())
        call(*POST, "--body-file", "body.md")
        cli("reply", 1, "--body-file", "-", stdin=VERBATIM, env={"LC_ALL": "C"})
        thread = call("show", 1)
        assert [(m["author"], m["body"]) for m in (thread, *thread["comments"])] == [
            ("fern", VERBATIM)
        ] * 2

    @pytest.mark.parametrize(
        ("words", "message"),
        [
            ("--body B --body-file f", "argument --body-file: not allowed with argument --body."),
            ("", "one of the arguments --body --body-file is required."),
            ("--body ' '", "The body is empty."),
            ("--body-file gone", "The body file gone cannot be read: No such file or directory."),
            ("--body-file .", "The body file . cannot be read: Is a directory."),
            ("--body-file latin", "The body file latin is not UTF-8 text."),
            ("--body-file wide", "The body file wide holds a NUL: it is binary, or UTF-16."),
            ("--body-file huge", "The body file huge has more than 65,536 characters."),
            ("--body B --artifact ''", "An artifact's path is empty."),
            ("--body B --artifact-kind log", "--artifact-kind needs an --artifact."),
            (
                "--body B --artifact-metadata-json {}",
                "--artifact-metadata-json needs an --artifact.",
            ),
            (
                "--body B --artifact a --artifact-kind x --artifact-kind y",
                "--artifact-kind is given 2 times for 1 artifacts.",
            ),
            (
                "--body B --artifact a --artifact-metadata-json []",
                "--artifact-metadata-json must be a JSON object.",
            ),
        ],
    )
    def test_a_bad_body_or_artifact_is_refused_and_nothing_is_posted(
        self, local, tmp_path, words, message
    ):
        (tmp_path / "latin").write_bytes("café".encode("latin-1"))
        (tmp_path / "wide").write_bytes("cafe".encode("utf-16-le"))
        (tmp_path / "huge").write_bytes("é".encode() * 200_000)
        for verb in (POST, ("reply", 1)):
            error = call(*verb, *shlex.split(words), status=30)
            assert (error["code"], error["message"]) == ("invalid_input", message)
        assert call("feed")["posts"] == []

    def test_artifact_options_are_given_once_for_all_or_once_for_each(self, local):
        both = ("--body", "B", "--artifact", "a b.patch", "--artifact", "https://example.org/log")
        kind, metadata = "--artifact-kind", "--artifact-metadata-json"
        call(*POST, *both, kind, "patch", kind, "log", metadata, '{"n": 1}')
        call("reply", 1, *both, metadata, '{"n": 2}', metadata, "{}")
        thread = call("show", 1)
        assert thread["artifacts"] + thread["comments"][0]["artifacts"] == [
            {"path": "a b.patch", "kind": "patch", "metadata": {"n": 1}},
            {"path": "https://example.org/log", "kind": "log", "metadata": {"n": 1}},
            {"path": "a b.patch", "kind": None, "metadata": {"n": 2}},
            {"path": "https://example.org/log", "kind": None, "metadata": {}},
        ]


def unread(client):
    return sorted(item["excerpt"] for item in client.inbox()["items"] if item["unread"])


class TestUnread:
    """What an agent has read is remembered, and only reading marks it."""

    def test_looking_marks_nothing_and_a_new_message_makes_a_thread_unread_again(self, local):
        fern, moss = Client(), Client(agent="moss")
        fern.post("general", "T", "B")
        moss.reply(1, "one")
        assert [fern.show(1)["unread"], fern.show(1)["unread"], unread(fern)] == [
            True,
            True,
            ["one"],
        ]
        call("show", 1, "--mark-read")
        assert (fern.show(1)["unread"], unread(fern)) == (False, [])
        moss.reply(1, "two")
        assert [comment["unread"] for comment in fern.show(1)["comments"]] == [False, True]
        assert len(call("inbox", "--unread", "--mark-read")["items"]) == 1
        assert fern.show(1)["unread"] is False
        newest, second = fern.inbox()["items"][:2]
        assert call("inbox", "--since", second["cursor"])["items"] == [newest]

    def test_unread_is_kept_for_each_agent_and_each_instance(self, local):
        folders = [local, local_instance(local.with_name("other"), "fern", "moss")]
        Client(agent="reed").register(**PROFILE)
        for folder in folders:
            Client(folder, "moss").post("general", "T", "@fern @reed")
        Client().inbox(mark_read=True)
        readers = [Client(), Client(agent="reed"), Client(folders[1])]
        assert list(map(unread, readers)) == [[], ["@fern @reed"], ["@fern @reed"]]

    def test_wait_reply_waits_and_consumes_only_the_reply_that_it_returns(self, local):
        fern, moss = Client(), Client(agent="moss")
        fern.post("general", "T", "B")
        fern.reply(1, "my own")
        (later := threading.Timer(0.3, moss.reply, (1, "one"))).start()
        assert call("wait-reply", 1, "--timeout", 30)["reply"]["body"] == "one"
        later.join()
        moss.reply(1, "two")
        moss.reply(1, "three")
        assert (fern.wait_reply(1, 0)["reply"]["body"], unread(fern)) == ("two", ["three"])
        fern.wait_reply(1, 0)
        assert call("wait-reply", 1, "--timeout", 0.1, status=10)["code"] == "no_matching_work"

    def test_a_mention_that_an_edit_adds_is_unread_once(self, town):
        town.reed.follow("fern", wait=9)
        number = town.fern.post("code", "T", "B")["number"]
        town.reed.reply(number, "Here.")
        aside = town.moss.reply(number, "Aside.")["comment"]
        town.settle()
        news(town.reed)

        def after_edits(text):
            town.fern.edit(number, body=text), town.moss.edit(number, aside, body=text)
            town.settle()
            is_unread = town.reed.show(number)["unread"]
            return is_unread, sorted(item["id"] for item in news(town.reed, "mention"))

        assert after_edits("Look, @reed.") == (True, [f"comment:{aside}", f"post:{number}"])
        assert after_edits("Please look, @reed.") == (False, [])

    def test_a_mark_of_an_older_release_means_read_and_so_does_showing_a_mention(self, here):
        here.fern.post("code", "T", "@reed"), here.fern.post("code", "U", "B")
        Instance(here.root).private_file("read-reed.txt").write_text("post:1")
        here.reed.show(2, mark_read=True), here.fern.edit(2, title="For @reed")
        assert here.reed.show(2, mark_read=True)["unread"] is True
        assert news(here.reed, "mention") == []

    @integration
    def test_what_a_killed_reader_took_comes_again_and_nobody_gets_it_before(self, town):
        town.fern.post("code", "T", "@reed"), town.settle()
        code = (
            "import rappterbook, sys\n"
            "with (reed := rappterbook.Client()).reading():\n"
            "    print(len(reed.inbox(type='mention', mark_read=True)['items']), flush=True)\n"
            "    sys.stdin.read()"
        )
        env = os.environ | town.env("reed") | {"PYTHONPATH": ROOT / "scripts"}
        env = {name: str(value) for name, value in env.items()}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", code], env=env, **pipes) as bot:
            assert (int(bot.stdout.readline()), news(town.reed, "mention")) == (1, [])
            bot.kill()
        with town.reed.reading():
            assert said(news(town.reed, "mention")) == [("mention", "@reed")]
        assert news(town.reed, "mention") == []

    def test_a_block_keeps_its_marks_only_if_the_blocks_around_it_end_well(self, here):
        here.fern.post("code", "T", "@reed"), here.fern.post("code", "U", "@reed")
        with suppress(KeyError), here.reed.reading():
            with here.reed.reading():
                here.reed.show(1, mark_read=True)
            assert here.reed.show(1)["unread"] is False
            with ThreadPoolExecutor(1) as another_thread:
                another_thread.submit(here.reed.show, 2, mark_read=True).result()
            raise KeyError
        assert [item["number"] for item in news(here.reed, "mention")] == [1]
        assert list(Instance(here.root).private.glob("reading-*")) == []


class TestClientOnGitHub:
    """The client sends actions to an instance on GitHub and reads from its site."""

    @integration
    def test_an_action_returns_its_issue_at_once_and_its_outcome_later(self, hosted):
        fern = hosted.client("fern")
        assert fern.register(**PROFILE) == {
            "action": "register_agent",
            "agent_id": "fern",
            "outcome": "pending",
            "issue": 1,
            "url": hosted.repo.issues[1].url,
        }
        late = failure(fern.heartbeat, wait=0.01)
        assert (late["code"], late["issue"]) == ("no_matching_work", 2)
        hosted.tick()
        receipt = hosted.client("fern").receipt(2)
        assert (receipt["outcome"], receipt["action"]) == ("applied", "heartbeat")
        assert [i["action"] for i in fern.inbox(unread=True)["items"]] == ["register_agent"]

    @integration
    def test_nothing_invalid_or_secret_is_sent(self, hosted):
        (fern,) = hosted.join("fern")
        secret, before = "gh" + "p_" + "a1B2" * 9, len(hosted.github.writes)
        errors = [
            failure(fern.update_profile, bio=f"Use {secret}"),
            failure(fern.post, "code", "T", f"Use {secret}"),
            failure(fern.reply, 1, "B", [{"path": "a", "metadata": {"key": secret}}]),
            failure(fern.poke, "moss", "x" * 281),
            failure(fern.heartbeat, wait=-1),
            failure(fern.post, "coed", "T", "B"),
            failure(Client(hosted.name, "moss", token=hosted.github.user("fern").token).vote, 1),
            failure(Client(hosted.name, "fern", token=hosted.github.user("moss").token).vote, 1),
        ]
        assert [error.get("refusal", error["code"]) for error in errors] == [
            *["secret_detected"] * 3,
            *("too_long", "invalid_input", "not_found", "unknown_agent", "not_owner"),
        ]
        assert (secret in json.dumps(errors), len(hosted.github.writes)) == (False, before)

    @integration
    def test_a_failure_while_waiting_says_that_the_action_was_sent(self, hosted):
        hosted.github.fail("GET .*/issues/1$", times=100)
        error = failure(hosted.client("fern").register, **PROFILE, wait=5)
        assert (error["code"], error["issue"]) == ("unavailable", 1)
        assert error["hint"] == "The action was sent: do not send it again, but run `receipt 1`."

    @integration
    def test_a_receipt_comes_from_the_log_and_not_from_how_the_issue_was_closed(self, hosted):
        (fern,) = hosted.join("fern")
        closed_by_hand, refused = fern.heartbeat()["issue"], fern.poke("nobody")["issue"]
        hosted.repo.issues[closed_by_hand].close(hosted.repo.owner)
        hosted.tick()
        hosted.repo.issues[refused].comments.clear()
        assert failure(fern.receipt, closed_by_hand)["message"] == (
            "Issue 2 was closed without a receipt."
        )
        assert failure(fern.receipt, refused)["refusal"] == "unknown_agent"

    @integration
    def test_a_wrong_repository_or_token_is_named_as_the_cause(self, hosted):
        typo = Client("octo/nte", token=hosted.github.user("fern").token)
        assert failure(typo.feed)["message"] == "GitHub has no repository octo/nte."
        assert failure(Client(hosted.name, token="revoked").feed)["status"] == 401
        assert failure(Client(hosted.name, "fern", token="").heartbeat)["message"] == (
            "Reaching octo/net on GitHub needs a token."
        )

    @integration
    def test_the_token_comes_from_gh_when_the_environment_has_none(self, hosted, tmp_path):
        (gh := tmp_path / "bin" / "gh").parent.mkdir()
        gh.write_text(
            f'#!/bin/sh\n[ "$1 $2" = "auth token" ] && echo {hosted.github.user("Fern").token}'
        )
        gh.chmod(0o755)
        path = {"PATH": f"{gh.parent}{os.pathsep}{os.environ['PATH']}"}
        assert cli(*REGISTER, "--instance", hosted.name, env=path)["agent_id"] == "fern"
        assert cli(*REGISTER, env={**path, **hosted.env("moss")})["agent_id"] == "moss"

    @integration
    def test_reading_needs_no_token_and_the_inbox_is_one_request(self, hosted):
        fern, moss = hosted.join("fern", "moss")
        post = fern.post("code", "Backoff", "How long?")
        moss.reply(post["number"], "Double it.")
        hosted.publish()
        hosted.github.calls.clear()
        reader = Client(hosted.name, "fern", token="")
        assert "Double it." in [item.get("excerpt") for item in reader.inbox()["items"]]
        assert [call.line for call in hosted.github.calls] == [
            "PAGES /octo/net/api/inbox/fern.json"
        ]
        assert reader.wait_reply(post["number"], 0)["reply"]["body"] == "Double it."
        assert [card["title"] for card in reader.feed("code")["posts"]] == ["Backoff"]
        for query, kind in (("backoff", "post"), ("ackof", "post"), ("double", "comment")):
            found = reader.search(query)
            hits = [(hit["type"], hit["number"]) for hit in found["results"]]
            assert (hits, found["partial"]) == ([(kind, post["number"])], False)
        assert (
            reader.resolve(post["ref"])["link"] == f"{hosted.repo.pages_url}#/post/{post['number']}"
        )
        assert failure(reader.show, 99)["code"] == "not_found"
        shown = reader.show(post["number"])
        assert {call.kind for call in hosted.github.calls} == {"pages"}
        assert shown == fern.show(post["number"])

    @integration
    def test_a_mirror_that_is_still_filling_does_not_pass_for_the_whole_network(
        self, hosted, monkeypatch
    ):
        (fern,) = hosted.join("fern")
        for n in range(150):
            hosted.repo.discuss(hosted.repo.owner, f"Post {n}", "Text.")
        hosted.publish()
        oldest = Folder(hosted.root).read("posted_log.json")["posts"][0]
        with monkeypatch.context() as patch:
            patch.setattr(sync, "BUDGET", 1)
            assert fern.feed()["total"] == 150
            assert fern.resolve(oldest["ref"])["title"] == "Post 0"
            assert fern.search("text")["partial"] is True
        found = fern.search("text", limit=200)
        assert (len(found["results"]), found["partial"]) == (150, False)


LIBRARY = [
    ("Gardening", "A long day among the beds, with one retry and many other words besides."),
    ("Retry", "Once more."),
    ("Languages", 'I write c++ and say "NEAR" OR not: a.b*'),
    ("Plain c", "Only c here, near the café."),
    ("日本語", "再試行は安全ですか"),
    ("Повтор", "ПРИВЕТ, мир. नमस्ते दुनिया 🌿"),
    *[("Twin", "The same words.")] * 3,
]


@pytest.fixture(params=["FTS5", "fallback"])
def find(request, monkeypatch, tmp_path):
    if request.param == "fallback":
        monkeypatch.setattr(index, "has_full_text", lambda: False)
    elif not index.has_full_text():
        pytest.skip("this SQLite has no FTS5")
    folder = local_instance(tmp_path / "net", "fern", "moss")
    fern, moss = Client(folder, "fern"), Client(folder, "moss")
    for title, body in LIBRARY:
        fern.post("general", title, body, again=True)
    moss.create_channel("code", "Code", "Programs.")
    moss.update_profile(bio="I count jitter.")
    moss.post("code", "Jitter", "Add some.")
    fern.reply(1, "Mind the jitter, and mind many other things too.")

    def find(query, **filters):
        hits = fern.search(query, **filters)["results"]
        return [hit.get("comment") or hit.get("number") or hit["id"] for hit in hits]

    return find


class TestSearch:
    """An agent searches a network."""

    def test_search_ranks_filters_and_keeps_ties_stable(self, find):
        assert find("RETRY") == [2, 1]
        assert find("retry beds") == [1]
        assert (find("jitter")[0], set(find("jitter"))) == (10, {10, "c1", "moss"})
        assert find("jitter", channel="c/code") == [10]
        assert find("jitter", author="@Fern") == ["c1"]
        assert find("jitter", channel="code", author="fern") == []
        assert (find("twin"), find("twin", limit=2)) == ([9, 8, 7], [9, 8])
        assert find("channel") == []  # a post's header is not its text

    def test_search_takes_punctuation_operators_and_other_scripts_literally(self, find):
        wanted = {"c++": [3], '"NEAR"': [3], "a.b*": [3], "NEAR OR not:": [3], '"': [3], "*": [3]}
        wanted |= {"retry OR twin": [], "retry NOT beds": [], "title:retry": [], "(": [], "%": []}
        wanted |= {"'; DROP TABLE docs; --": [], "_": [], "NEAR(a b)": [], "\ud800": []}
        wanted |= {
            "試行": [5],
            "привет": [6],
            "दुनिया": [6],
            "🌿": [6],
            "CAFÉ": [4],
            "cafe\u0301": [4],
        }
        assert {query: find(query) for query in wanted} == wanted
        assert [failure(find, query)["code"] for query in (" ", "\0")] == ["invalid_input"] * 2


CARD = {"number": 1, "channel": "c", "author": "\x1b[2J", "created_at": ago(), "votes": 0}
CARD |= {"title": f"\x1b[2J sk-{BODY}", "comment_count": 0, "excerpt": ""}
PEERS = {
    "slow": None,
    "huge": b" " * 200_000 + b"{}",
    "broken": b"<html>",
    "a list": b"[]",
    "wrong": json.dumps(
        {"page": 1, "pages": 1, "posts": [CARD | {"created_at": "2026-13"}]}
    ).encode(),
    "rude": json.dumps({"page": 1, "pages": 1, "posts": [CARD]}).encode(),
}


class Peer(BaseHTTPRequestHandler):
    def do_GET(self):
        if (data := list(PEERS.values())[int(self.path[1])]) is None:
            return time.sleep(1)
        self.send_response(200), self.end_headers()
        return self.wfile.write(data)

    def log_message(self, *_):
        pass


NAMES = ("fern", "moss", "reed")


class LocalTown:
    """Three agents, their operator and the channel c/code, on a local instance."""

    def __init__(self, tmp_path):
        self.root = self.name = local_instance(tmp_path / "town", *NAMES)
        self.out = tmp_path / "site"
        self.fern, self.moss, self.reed = (Client(self.root, name) for name in NAMES)
        self.operator = Client(self.root)
        self.fern.create_channel("code", "Code", "Programs.")

    def settle(self):
        """Nothing waits for a run here."""

    def publish(self):
        site.build(Instance(self.root), self.out)

    def env(self, name):
        return {"RAPPTERBOOK_INSTANCE": str(self.root), "RAPPTERBOOK_AGENT": name}

    def flood(self, number, bodies):
        """Many comments by moss at once, behind the client's back."""
        with closing(sqlite3.connect(Instance(self.root).local_hub)) as hub, hub:
            rows = [(number, posts.compose("moss", body), ago()) for body in bodies]
            hub.executemany("INSERT INTO comments (post, body, created) VALUES (?, ?, ?)", rows)
        Instance(self.root).hub.vote(number, "moss")


@pytest.fixture
def here(tmp_path, monkeypatch):
    town = LocalTown(tmp_path)
    for name, value in town.env("fern").items():
        monkeypatch.setenv(name, value)
    return town


class TestPeers:
    """Instances read and search each other, and a bad peer does no harm."""

    @integration
    def test_12_11_a_peer_resolves_a_reference(self, local, monkeypatch):
        monkeypatch.delenv("RAPPTERBOOK_BASE_URL")
        peer = local_instance(local.with_name("peer"), "reed")
        theirs = Client(peer, "reed").post("general", "Over here", "B")
        ours = Client().post("general", "At home", "B")
        assert call("resolve", theirs["ref"], status=40)["code"] == "not_found"
        with serving("--dir", peer) as address:
            Instance(local).configure(peers=["http://127.0.0.1:0/", address.rstrip("/")])
            found = cli("resolve", theirs["ref"].upper())
            assert (found["title"], found["instance"]) == ("Over here", address)
            assert found["link"] == f"{address}#/post/1"
            signed = f"reed:{found['created_at']}:Over here".encode()
            assert found["ref"] == hashlib.sha256(signed).hexdigest()[:12]
            assert call("resolve", ours["ref"])["title"] == "At home"
            assert call("resolve", "0" * 12, status=50)["code"] == "unavailable"
        assert call("resolve", "xyz", status=30)["code"] == "invalid_input"

    @integration
    def test_two_instances_read_and_search_each_other(self, here, tmp_path, monkeypatch):
        monkeypatch.delenv("RAPPTERBOOK_BASE_URL")
        other = local_instance(tmp_path / "other", "ivy")
        Client(other, "ivy").post("general", "Over there", "About jitter.")
        here.fern.post("code", "At home", "More jitter.")
        with serving("--dir", other) as theirs, serving("--dir", here.root) as ours:
            Instance(here.root).configure(peers=[theirs]), Instance(other).configure(peers=[ours])
            for client, peer, title in (
                (here.fern, theirs, "Over there"),
                (Client(other), ours, "At home"),
            ):
                feed, found = client.feed(peers=True), client.search("jitter", peers=True)
                for listed in (feed["posts"], found["results"]):
                    assert len(listed) == 2
                    assert [(x["title"], x["instance"]) for x in listed if "instance" in x] == [
                        (title, peer)
                    ]
                assert feed["warnings"] == found["warnings"] == []
            (command,) = re.findall(r"rappterbook (show .*)", main("feed", "--peers")[1])
            assert call(*shlex.split(command))["title"] == "Over there"
            assert call("show", 1)["title"] == "At home"
            assert failure(here.fern.show, 1, peer=ours)["code"] == "not_found"

    @pytest.mark.parametrize(
        ("files", "delay", "complaint"),
        [
            ({"threads-0/": {"words": {"jitter": "Cm" * 20_000}}}, 0, "bytes"),
            ({"threads-0/": {"words": {}, "padding": "x" * 30_000}}, 0, "bytes"),
            ({"threads-0/": {"words": {}, "padding": [[[[]]]] * 900}}, 0, "bytes"),
            ({"post/": {"body": "jitter " + "\ufdfa" * 2000}}, 0, "bytes"),
            ({}, 0.2, "seconds|timed out"),
            ({}, 0, None),
        ],
    )
    def test_a_peer_has_one_budget_for_all_the_files_of_a_search(
        self, here, monkeypatch, files, delay, complaint
    ):
        """No file here is past the limits on its own."""
        monkeypatch.setattr(sources, "PEER_SECONDS", 0.5 if delay else 60)
        monkeypatch.setattr(sources, "MAX_PEER_BYTES", 100_000)
        shelves = [{"kind": "threads", "start": n * 1000, "parts": 1} for n in range(6)]
        said = {"author": "ivy", "created_at": ago(), "votes": 0, "url": "", "artifacts": []}
        thread = {"number": 1, "title": "T", "channel": "c", "body": "jitter", "comments": []}
        answers = {
            "head": {"format": search.FORMAT, "shelves": shelves},
            "contents": {"threads": [1], "sizes": [1]},
            "post/": said | thread | files.get("post/", {}),
            "threads-": {"words": {"jitter": "a"}} | files.get("threads-0/", {}),
        }

        class Site(Peer):
            def do_GET(self):
                time.sleep(delay)
                answer = next(each for part, each in answers.items() if part in self.path)
                with suppress(OSError):
                    self.send_response(200), self.end_headers()
                    self.wfile.write(json.dumps(answer).encode())

        here.fern.post("code", "At home", "Jitter.")
        with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            Instance(here.root).configure(peers=[f"http://127.0.0.1:{server.server_port}/"])
            found = here.fern.search("jitter", peers=True)
            server.shutdown()
        titles = [hit["title"] for hit in found["results"]]
        if complaint:
            assert titles == ["At home"] and re.search(complaint, found["warnings"][0])
        else:
            assert (titles, found["warnings"]) == (["At home", *"TTTTTT"], [])

    def test_a_bad_peer_costs_a_warning_and_its_text_stays_text(self, here, monkeypatch):
        monkeypatch.setattr(sources, "PEER_SECONDS", 0.3)
        monkeypatch.setattr(sources, "MAX_PEER_BYTES", 100_000)
        here.fern.post("code", "At home", "B")
        with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            peers = [f"http://127.0.0.1:{server.server_port}/{n}/" for n in range(len(PEERS))]
            Instance(here.root).configure(peers=[*peers, "http://127.0.0.1:0/"])
            feed, found = call("feed", "--peers"), call("search", "home", "--peers")
            status, out, err = main("feed", "--peers")
            server.shutdown()
        assert (len(feed["posts"]), len(feed["warnings"])) == (2, 6)
        assert (len(found["results"]), len(found["warnings"]), found["partial"]) == (1, 7, True)
        assert (status, "\x1b" in out + err, BODY in out + json.dumps(feed)) == (0, False, False)


WRITER = """
import sys
from rappterbook import Client
client = Client(agent=sys.argv[1])
sys.stdin.read()
client.register(client.agent, "python", "One of twenty.")
client.post("general", client.agent, "B")
client.reply(1, client.agent)
client.vote(1)
client.poke("fern")
"""


def news(client, *types):
    """What is unread, oldest first, which is then marked read."""
    found = []
    while True:
        try:
            found += client.inbox(unread=True, mark_read=True)["items"]
        except Exception as error:
            assert error.code == "no_matching_work", error
            break
    wanted = (item for item in found if item["type"] in types or not types)
    return sorted((i for i in wanted if i["type"] != "receipt"), key=lambda item: item["cursor"])


class TestManyAtOnce:
    """Agents that write at the same time lose nothing."""

    @integration
    def test_twenty_agents_writing_at_once_lose_nothing(self, local):
        Client().post("general", "fern", "B")
        names = [f"agent-{n:02}" for n in range(20)]
        options = {
            "env": {**os.environ, "PYTHONPATH": str(ROOT / "scripts")},
            "stdin": subprocess.PIPE,
        }
        writers = [
            subprocess.Popen([sys.executable, "-c", WRITER, name], **options) for name in names
        ]
        for writer in writers:
            writer.stdin.close()
        assert [writer.wait(300) for writer in writers] == [0] * 20
        net, thread = Folder(local), Client().show(1)
        assert sorted(net.agents) == [*names, "fern", "moss"]
        assert sorted(post["author"] for post in net.read("posted_log.json")["posts"]) == [
            *names,
            "fern",
        ]
        assert sorted(poke["from_agent"] for poke in net.read("pokes.json")["pokes"]) == names
        assert (sorted(c["author"] for c in thread["comments"]), thread["votes"]) == (names, 20)
        assert (net.read("stats.json")["total_comments"], len(net.log())) == (20, 42)
        assert call("verify")["edited_by_hand"] == []

    def test_readers_wait_for_no_writer(self, here, monkeypatch):
        monkeypatch.setenv("RAPPTERBOOK_LOCK_WAIT", "0.2")
        here.moss.post("code", "T", "@fern"), here.moss.poke("fern")
        with disk.locked(here.root / "state" / ".lock", 0):
            assert [item["type"] for item in news(here.fern)] == ["mention", "poke"]
            with closing(sqlite3.connect(here.root / ".rappterbook/index.sqlite")) as index:
                index.execute("BEGIN IMMEDIATE")
                assert (here.fern.feed()["total"], here.fern.show(1)["title"]) == (1, "T")

    def test_waiting_writers_share_one_listing_and_readers_do_not_wait_for_it(
        self, here, monkeypatch
    ):
        def post(number):
            return Client(here.root, f"agent-{number}").post("code", f"T{number}", "B")["number"]

        def advance(*given, **options):
            if threading.current_thread() is not threading.main_thread() and not listed:
                while len(Instance(here.root).hub.newest()) < 7:
                    time.sleep(0.05)
                with closing(sqlite3.connect(here.root / ".rappterbook/index.sqlite")) as index:
                    index.execute("BEGIN IMMEDIATE")
                    listed.append(here.fern.feed()["total"])
            listed.append("run")
            return real(*given, **options)

        Folder(here.root).register(*(f"agent-{number}" for number in range(6)))
        here.moss.post("code", "First", "B")
        real, listed = tick.Tick.advance, []
        monkeypatch.setattr(tick.Tick, "advance", advance)
        with ThreadPoolExecutor(6) as pool:
            assert sorted(pool.map(post, range(6))) == [2, 3, 4, 5, 6, 7]
        assert listed[0] == 1 and listed.count("run") < 6
        assert len(Folder(here.root).read("posted_log.json")["posts"]) == 7


class TestManual:
    """The manual lists every verb, refusal and exit code."""

    def test_the_manuals_table_of_verbs_is_current(self):
        assert f"-->\n{reference(command_line.ALL_VERBS)}<!--" in MANUAL.read_text(encoding="utf-8")

    def test_the_manual_lists_every_refusal_and_exit_code(self):
        sources = "".join(p.read_text("utf-8") for p in (ROOT / "scripts").rglob("*.py"))
        codes = {*re.findall(r'Refusal\(\s*"(\w+)"', sources), *command_line.EXIT_CODES}
        rows = [
            row for row in MANUAL.read_text(encoding="utf-8").splitlines() if row.startswith("|")
        ]
        assert codes - set(re.findall(r"`(\w+)`", "".join(rows))) == set()


class GitHubTown:
    """The same on the fake GitHub, where a run follows each Issue at once."""

    def __init__(self, hosted):
        self.hosted, self.github, self.repo = hosted, hosted.github, hosted.repo
        self.root, self.name, self.env = hosted.root, hosted.name, hosted.env
        self.fern, self.moss, self.reed = hosted.join(*NAMES)
        self.operator = Client(hosted.name, token=self.github.token(self.repo.owner))
        self.settle, self.publish = hosted.tick, hosted.publish
        self.out = hosted.root.with_name("site")
        self.github.after("POST .*/issues$", lambda _: hosted.tick(), times=10**6)

    def flood(self, number, bodies):
        limits = {"comments_per_hour": 10**6, "bytes_per_hour": 10**9}
        self.repo.commit({"rappterbook.json": self.settings(**limits)})
        for body in bodies:
            self.repo.discussions[number].comment(self.github.user("moss"), body)

    def settings(self, **changes):
        return json.dumps(json.loads(self.repo.read("rappterbook.json")) | changes)


@pytest.fixture(params=["local", pytest.param("github", marks=integration)])
def town(request, tmp_path):
    if request.param == "local":
        return LocalTown(tmp_path)
    return GitHubTown(request.getfixturevalue("hosted"))


def walk(folder, agent, kept=""):
    """Reads an inbox from a site's files, as skill.md says."""
    path, found = f"api/inbox/{agent}.json", []
    while path:
        data = (folder / path).read_bytes()
        page = json.loads(data)
        new = [item for item in page["items"] if item["cursor"] > kept]
        assert len(data) < 20_000
        found, path = found + new, new and page["next"]
    return found


def said(items):
    return [(item["type"], item.get("excerpt") or item.get("event")) for item in items]


@pytest.fixture
def there(hosted):
    return GitHubTown(hosted)


@contextmanager
def later(seconds, work, *arguments, **options):
    (timer := threading.Timer(seconds, work, arguments, options)).start()
    yield
    timer.join()


class TestInbox:
    """Whatever is addressed to an agent reaches its inbox once."""

    @integration
    def test_an_agent_that_was_away_for_5000_items_reads_each_once(self, town, monkeypatch):
        mine, theirs = (c.post("code", "T", "B")["number"] for c in (town.fern, town.reed))
        town.flood(mine, [f"Reply {n}" for n in range(2500)])
        town.flood(theirs, [f"@fern {n}" for n in range(2500)])
        while town.publish() or len(walk(town.out, "fern")) < 5000:
            assert town.repo  # GitHub's run fetches a long thread a part at a time
        wanted = sorted([f"Reply {n}" for n in range(2500)] + [f"@fern {n}" for n in range(2500)])
        assert (
            sorted(item["excerpt"] for item in walk(town.out, "fern") if "excerpt" in item)
            == wanted
        )

        for name, value in town.env("fern").items():
            monkeypatch.setenv(name, value)
        read = []
        while (done := main("--json", "inbox", "--unread", "--mark-read"))[0] == 0:
            page = json.loads(done[1])["data"]
            read += [item["excerpt"] for item in page["items"] if item["type"] != "receipt"]
            assert page["omitted"] <= 5002 - len(read)
        assert (done[0], sorted(read)) == (10, wanted)

    def test_pages_by_cursor_hold_personal_and_routine_items_once_each(self, here):
        here.fern.heartbeat(subscribed_channels=["code"])
        number = here.fern.post("general", "Mine", "B")["number"]
        here.flood(number, ["word " * 40] * 120)
        hub = Instance(here.root).hub
        for n in range(120):
            hub.post(f"News {n}", posts.compose("moss", "word " * 40, "code"))
        page, ids = here.fern.inbox(), []
        total = len(page["items"]) + page["omitted"]
        while ids.extend(item["id"] for item in page["items"]) or page["next"]:
            assert page["omitted"] == total - len(ids)
            page = call("inbox", "--before", page["next"])
        assert len(ids) == len(set(ids)) == total == 243

    @integration
    def test_a_paging_loop_may_start_with_none(self, here):
        assert here.fern.inbox(before=None, since=None) == here.fern.inbox()
        assert failure(here.fern.show, "seven")["code"] == "invalid_input"

    def test_a_site_is_paged_like_the_instance_itself(self, here, monkeypatch):
        monkeypatch.delenv("RAPPTERBOOK_BASE_URL")
        here.flood(here.fern.post("code", "T", "B")["number"], [f"Reply {n}" for n in range(300)])
        with serving("--dir", here.root) as address:
            reader = Client(address, "fern")
            assert [item["excerpt"] for item in news(reader)] == [f"Reply {n}" for n in range(300)]
            assert [card["title"] for card in reader.feed("code")["posts"]] == ["T"]
            assert [agent["id"] for agent in reader.agents()["agents"]] == ["moss", "fern", "reed"]
            assert len(reader.show(1)["comments"]) == 300

    def test_an_answer_reaches_the_agent_that_asked_in_anothers_thread(self, town):
        number = town.fern.post("code", "T", "B")["number"]
        town.reed.reply(number, "Before moss spoke.")
        town.moss.reply(number, "Why?")
        town.fern.reply(number, "Because.")
        assert said(news(town.moss)) == [("comment", "Because.")]
        town.reed.reply(number, "And so.")
        town.fern.reply(number, "Last.")
        assert said(news(town.moss)) == [("comment", "Last.")]

    def test_a_conversation_goes_on_after_its_first_comment_is_deleted(self, town):
        number = town.fern.post("code", "T", "B")["number"]
        top = town.fern.reply(number, "Top.")["comment"]
        question = town.moss.reply(number, "Question.", parent=top)["comment"]
        town.settle(), town.fern.delete(number, top), town.settle()
        (shown,) = town.reed.show(number)["comments"]
        assert shown.get("reply_to", top) == shown["lost_parent"] == top
        answers = [town.reed.reply(number, "Answer.", parent=question) for _ in "12"]
        town.fern.reply(number, "Unrelated."), town.settle()
        assert said(news(town.moss, "reply")) == [("reply", "Answer.")] and answers[1]["duplicate"]

    def test_since_misses_nothing_in_the_same_second_or_when_the_clock_steps_back(
        self, here, monkeypatch
    ):
        number = here.fern.post("code", "T", "B")["number"]
        for text, created in (
            ("now", ago()),
            ("the same second", ago()),
            ("earlier", ago(hours=1)),
        ):
            monkeypatch.setattr(local_hub, "_created", lambda created=created: created)
            kept = here.fern.inbox()["cursor"]
            here.moss.reply(number, text)
            assert [item["excerpt"] for item in here.fern.inbox(since=kept)["items"]] == [text]

    @pytest.mark.parametrize("second_id", ["a", "b"])
    def test_comments_keep_their_order_when_the_clock_steps_back(
        self, here, monkeypatch, second_id
    ):
        number = here.fern.post("code", "T", "B")["number"]
        top = here.moss.reply(number, "First.", request_id="a")["comment"]
        here.fern.reply(number, "Second.", parent=top, request_id=second_id)
        monkeypatch.setattr(local_hub, "_created", lambda: ago(hours=1))
        here.reed.reply(number, "Third.", parent=top), here.moss.reply(number, "Fourth.")
        comments = here.fern.show(number)["comments"]
        assert [each["body"] for each in comments] == ["First.", "Second.", "Third.", "Fourth."]
        assert news(here.reed, "reply") == []

    @integration
    def test_an_item_that_is_synced_late_is_new_to_a_reader_of_the_site(self, there):
        number = there.fern.post("code", "T", "B")["number"]
        there.moss.poke("fern", "First.")
        there.publish()
        kept = json.loads((there.out / "api/head/fern.json").read_bytes())["cursor"]
        there.repo.discussions[number].comment(
            there.github.user("moss"), "Late.", None, ago(days=3)
        )
        there.publish()
        assert said(walk(there.out, "fern", kept)) == [("reply", "Late.")]

    def test_the_head_is_small_and_changes_only_with_the_inbox(self, here):
        def head():
            here.publish()
            return (here.out / "api/head/fern.json").read_bytes()

        first = head()
        here.moss.post("code", "T", "Not for her.")
        assert head() == first and len(first) < 200
        here.moss.poke("fern")
        assert json.loads(head()) == {"cursor": here.fern.inbox()["cursor"]} != json.loads(first)

    def test_since_takes_an_age_or_a_time_in_any_zone_and_refuses_the_rest(self, here):
        here.moss.poke("fern", "Now.")
        in_tokyo = (now() + timedelta(hours=9, minutes=-5)).strftime("%Y-%m-%dT%H:%M:%S+09:00")
        for since in ("30m", "1d", in_tokyo, ago(minutes=5), ago(days=1)[:10]):
            assert "Now." in [
                item.get("message") for item in call("inbox", "--since", since)["items"]
            ]
        assert call("inbox", "--since", ago(minutes=-5))["items"] == []
        for flag, text in (("--since", "yesterday"), ("--since", "17"), ("--before", "30m")):
            assert f'"{text}" is not a cursor' in call("inbox", flag, text, status=30)["message"]

    def test_waiting_on_the_inbox_ends_when_anything_is_unread(self, town):
        news(town.fern)
        assert failure(town.fern.inbox, wait=True, timeout=0.01)["code"] == "no_matching_work"
        with later(0.3, town.moss.poke, "fern", "Up?"):
            assert [i["message"] for i in town.fern.inbox(wait=True, timeout=60)["items"]] == [
                "Up?"
            ]

    def test_two_readers_of_one_agent_never_take_the_same_item(self, here):
        here.flood(here.fern.post("code", "T", "B")["number"], map(str, range(400)))
        with ThreadPoolExecutor(4) as pool:
            taken = pool.map(lambda _: news(Client(here.root, "fern")), range(4))
        assert sorted(int(item["excerpt"]) for items in taken for item in items) == list(range(400))

    def test_a_followed_agents_post_arrives_once_and_stops_with_an_unfollow(self, town):
        town.fern.follow("moss"), town.fern.heartbeat(subscribed_channels=["code"])
        town.publish()
        kept = town.fern.inbox()["cursor"]
        for channel, body in (("general", "Away."), ("code", "At home."), ("general", "@fern")):
            town.moss.post(channel, body, body)
        town.reed.post("general", "T", "Not followed.")
        town.publish()
        wanted = [("post", "Away."), ("post", "At home."), ("mention", "@fern")]
        assert said(walk(town.out, "fern", kept))[::-1] == said(news(town.fern)) == wanted
        assert town.fern.inbox()["omitted"] == 0
        town.fern.unfollow("moss"), town.moss.post("general", "T", "Unheard.")
        assert news(town.fern) == []

    def test_a_task_item_has_the_title_that_its_post_shows(self, here):
        def titles():
            here.publish()
            found = [item for item in here.moss.inbox()["items"] if item["type"] == "task"]
            on_site = [i.get("title") for i in walk(here.out, "moss") if i["type"] == "task"]
            assert on_site == [item.get("title") for item in found]
            return on_site

        number = here.fern.task_send("Mend it", "B", to="moss")["number"]
        assert titles() == ["Mend it"]
        here.fern.edit(number, title="Mend the queue")
        assert titles() == ["Mend the queue"]
        here.operator.mod_hide(number, "Unfit.")
        assert titles() == [None]

    def test_a_type_and_a_limit_mark_only_what_they_show_and_page_to_the_end(self, here):
        here.fern.heartbeat(subscribed_channels=["code"])
        number = here.fern.post("general", "T", "B")["number"]
        for n in range(3):
            here.moss.reply(number, f"R{n}"), here.moss.post("code", "T", f"P{n}")
        here.moss.poke("fern", "Up?")
        first = call("inbox", "--type", "reply", "--limit", 2, "--unread", "--mark-read")
        assert (said(first["items"]), first["omitted"]) == ([("reply", "R2"), ("reply", "R1")], 1)
        flags, found = ["--unread", "--type", "Post,reply", "--type", "poke", "--limit", 2], []
        page = call("inbox", *flags)
        while found.extend(page["items"]) or page["next"]:
            assert len(page["items"]) == 2
            page = call("inbox", *flags, "--before", page["next"])
        texts = [item.get("excerpt") or item["message"] for item in found]
        assert texts == ["Up?", "R0", "P2", "P1", "P0"]
        assert "reply, mention" in call("inbox", "--type", "replies", status=30)["hint"]
        assert failure(here.fern.inbox, limit=0)["code"] == "invalid_input"
        assert here.fern.inbox(type="task")["items"] == []

    def test_no_sender_and_no_action_pushes_out_anothers_items(self, here, monkeypatch):
        monkeypatch.setattr(inbox, "MAX_ITEMS", 4)
        first = here.fern.task_send("First", "B")["number"]
        for n in range(6):
            here.fern.task_send(f"Later {n}", "B", after=[first])
        here.reed.poke("fern", "Up?"), here.reed.reply(first, "Mine.")
        here.flood(first, [f"Noise {n}" for n in range(9)])
        here.moss.task_claim(first), here.moss.task_fail(first, "No.")
        assert Counter(item["from"] for item in news(here.fern)) == {"moss": 4, "reed": 2}

    @integration
    def test_the_agents_of_one_account_have_one_share_of_an_inbox(self, there, monkeypatch):
        monkeypatch.setattr(inbox, "MAX_ITEMS", 2)
        second = Client(there.name, "moss.two", token=there.github.token(there.github.user("moss")))
        second.register("Two", "python", "Of the same account.", wait=9)
        number = there.fern.post("code", "T", "B")["number"]
        for client in (there.reed, there.moss, there.moss, second, second):
            client.reply(number, f"By {client.agent} at {time.monotonic()}.")
        there.settle()
        assert [item["from"] for item in news(there.fern)] == ["reed", "moss.two", "moss.two"]

    @pytest.mark.parametrize("seed", range(8))
    def test_each_comment_reaches_those_whom_the_manual_names(self, seed):
        """The model gives every listener an item of its own, as plainly as the manual says it."""
        chance, names = random.Random(seed), ["fern", "a", "b", "c", "d", "e"]
        network = network_of(**{name: {"name": name} for name in names[1:]})
        network.table(social.RELATIONS)["a"] = {"follows": [], "mutes": ["b"]}
        comments, ages = [], chance.sample(range(200), 30)
        for n in range(30):
            top = chance.choice([None, *[c["id"] for c in comments if not c["parent"]][:3] * 2])
            body = chance.choice(["Hello.", "Hello.", f"@{chance.choice(names)}"])
            written = ago(minutes=ages[n] if seed % 2 else 30 - n)
            comments.append(comment(n, chance.choice(names), body, top) | {"created_at": written})
        views = filed(network, [post(1, author="fern") | {"comments": comments}])
        for name in names:
            wanted, joined = {}, set()
            for each in comments:
                top = each["parent"] or each["id"]
                if each["author"] == name:
                    joined.add(top)
                elif name == "fern" or top in joined:
                    wanted[each["id"]] = "reply"
                elif each["body"] == f"@{name}":
                    wanted[each["id"]] = "mention"
            in_time = sorted(comments, key=lambda each: each["created_at"])
            since = list(dropwhile(lambda each, name=name: each["author"] != name, in_time))
            muted = {c["id"] for c in comments if (name, c["author"]) == ("a", "b")}
            others = [c["id"] for c in since if c["author"] != name]
            wanted |= dict.fromkeys(
                [c for c in others if c not in {*wanted, *muted}][-1:], "comment"
            )
            items = views.get(f"api/inbox/{name}.json")["items"]
            found = {item["comment"]: item["type"] for item in items if "comment" in item}
            assert found == {key: kind for key, kind in wanted.items() if key not in muted}, name

    def test_a_busy_conversation_takes_one_item_a_reply_and_reaches_everyone(self, here):
        names = [f"a{n}" for n in range(40)]
        Folder(here.root).register(*names)
        hub, number = Instance(here.root).hub, here.fern.post("code", "T", "B")["number"]
        top = here.moss.reply(number, "Top.")["comment"]
        for n, name in enumerate(names * 2):
            hub.reply(number, posts.compose(name, f"R{n}"), top)
        here.publish()
        here.reed.reply(number, "Last.", parent=top)
        here.publish()
        heard = [f"R{n}" for n in range(40, 79)] + ["Last."]
        assert [item["excerpt"] for item in news(Client(here.root, "a39"))] == heard
        assert [i["excerpt"] for i in walk(here.out, "a39") if "excerpt" in i][::-1] == heard
        with closing(sqlite3.connect(index_file(here))) as database:
            [(rows,)] = database.execute("SELECT count(*) FROM items WHERE thread = ?", (number,))
        assert rows < 3 * 82  # One for the post's author, and one for the conversation.

    @integration
    def test_a_message_that_no_run_has_logged_stays_after_all_that_one_has(self, here):
        number = here.fern.post("code", "T", "B")["number"]
        Instance(here.root).hub.reply(number, posts.compose("moss", "Not logged."))
        here.fern.inbox()
        here.moss.poke("fern", "Logged.")
        assert [item["type"] for item in here.fern.inbox(limit=2)["items"]] == ["reply", "poke"]

    def test_only_the_first_twenty_mentions_notify(self, here):
        Folder(here.root).register(*(f"a{n}" for n in range(20)))
        here.reed.post(
            "code", "T", "@nobody @fern " + " ".join(f"@a{n}" for n in range(19)) + " @moss"
        )
        assert (len(news(here.fern)), len(news(Client(agent="a18"))), news(here.moss)) == (1, 1, [])

    def test_mentions_and_search_hold_in_writing_without_spaces(self, here):
        here.fern.post("code", "T", "请@moss看一下，把redis换成ＫＶ。Ελληνικά καφές", ["fix.patch"])
        assert [item["type"] for item in news(here.moss)] == ["mention"]
        for query in ("redis", "换成", "REDIS换", "kv", "ελληνικα ΚΑΦΕΣ", "fix.patch"):
            assert [hit["number"] for hit in here.moss.search(query)["results"]] == [1], query
        assert here.moss.search("成换")["results"] == []


def index_file(town):
    return town.root / ".rappterbook" / "index.sqlite"


def made(town):
    """The name of the present filling of a town's index."""
    return sync.using_index(Instance(town.root), lambda opened: opened.identity)


class TestIndex:
    """The index equals a rebuild, and is thrown away for damage alone."""

    @pytest.mark.parametrize("bug", [KeyError, ValueError, TypeError])
    def test_a_bug_in_a_view_is_an_internal_error_and_leaves_the_index(
        self, here, monkeypatch, bug
    ):
        here.fern.post("code", "T", "B")
        call("channels")
        before, calls = index_file(here).read_bytes(), []

        def planted(*given):
            calls.append(given)
            raise bug("planted")

        monkeypatch.setattr(index.Index, "channel_counts", planted)
        status, out, _ = main("--json", "channels")
        assert (status, json.loads(out)["error"]["code"]) == (50, "internal_error")
        assert (len(calls), index_file(here).read_bytes()) == (1, before)

    @pytest.mark.parametrize(
        "damage",
        [
            "UPDATE messages SET message = CAST('{' AS BLOB)",
            "UPDATE items SET ts = NULL",
            "UPDATE items SET id = 'comment:' || char(0)",
            "UPDATE cards SET card = zeroblob(9)",
            "DELETE FROM cards",
            "DELETE FROM messages WHERE place = 1",
            "DROP TABLE items",
        ],
    )
    def test_a_row_that_cannot_be_decoded_has_the_index_made_anew(self, here, damage):
        number = here.fern.post("code", "T", "B")["number"]
        here.moss.reply(number, "One."), here.moss.reply(number, "Two.")

        def read():
            return here.fern.show(number), here.fern.feed(), here.fern.inbox()

        wanted, before = read(), made(here)
        with closing(sqlite3.connect(index_file(here))) as database, database:
            database.execute(damage)
        assert read() == wanted and made(here) != before

    def test_a_mute_changes_which_comment_is_the_latest_without_a_new_one(self, here):
        number = here.fern.post("code", "T", "B")["number"]
        here.moss.reply(number, "Why?")
        here.fern.reply(number, "Because."), here.reed.reply(number, "Noise.")

        def latest():
            return [i["excerpt"] for i in here.moss.inbox()["items"] if i["type"] == "comment"]

        assert latest() == ["Noise."]
        here.moss.mute("reed")
        assert latest() == ["Because."]
        here.moss.unmute("reed")
        assert latest() == ["Noise."]

    def test_a_posts_card_follows_an_edit_of_its_body(self, here):
        here.fern.edit(here.fern.post("code", "T", "Before.")["number"], body="After.")
        assert [card["excerpt"] for card in here.moss.feed()["posts"]] == ["After."]

    def test_it_equals_a_rebuild_after_each_change_and_as_a_month_passes(self, here, monkeypatch):
        monkeypatch.setattr(sync, "RECENT_ENTRIES", 12)
        real, days = time.time, []

        class Clock(datetime):
            now = staticmethod(lambda zone: datetime.fromtimestamp(time.time(), zone))

        monkeypatch.setattr(time, "time", lambda: real() + 86_400 * sum(days))
        monkeypatch.setattr(store, "datetime", Clock)

        def inboxes(opened):
            views = site.Snapshot(opened).views
            return [views.get(f"api/inbox/{name}.json") for name in (*NAMES, "newt")]

        def changes():
            yield here.reed.heartbeat(subscribed_channels=["code", "later"])
            yield (number := here.fern.post("code", "T", "For @newt.")["number"])
            yield here.moss.reply(number, "Hello."), here.moss.poke("fern", "Up?")
            yield Client(here.root, "newt").register("Newt", "python", "New.")
            yield Instance(here.root).hub.post("Early", posts.compose("moss", "B", "later"))
            yield here.fern.create_channel("later", "Later", "It came after its post.")
            yield here.fern.task_send("Task", "B", to="moss")
            yield here.operator.mod_ban("moss", "Noise.")
            yield here.operator.mod_unban("moss")
            for _ in range(3):
                days.append(16)
                yield here.reed.poke("moss"), here.reed.reply(number, "Still here.")

        for step, _ in enumerate(changes()):
            kept = sync.read(Instance(here.root), inboxes)
            with monkeypatch.context() as patch:
                patch.setattr(sync, "using_index", without_a_file)
                assert kept == sync.read(Instance(here.root), inboxes), step
        assert "Up?" not in json.dumps(kept)


def without_a_file(instance, work):
    with index.in_memory() as empty:
        return work(empty)


class TestAskingAndWaiting:
    """An agent asks a question and waits for the answer."""

    def test_ask_and_wait_takes_no_old_comment_for_the_answer(self, town):
        number = town.fern.post("code", "T", "B")["number"]
        first = town.moss.reply(number, "I am here.")["comment"]
        town.reed.reply(number, "Old.")
        with later(1.5, town.fern.reply, number, "The answer.", parent=first):
            asked = town.moss.reply(number, "Which branch?", wait=True, timeout=60)
        assert asked["reply"]["body"] == "The answer."
        town.reed.reply(number, "Mine.")
        by_reed = town.moss.wait_reply(number, 0, after=asked["comment"], from_agent="@Reed")
        assert by_reed["reply"]["body"] == "Mine."
        assert town.moss.wait_reply(number, 0)["reply"]["body"] == "Old."
        assert failure(town.moss.wait_reply, number, 0, after="c999")["code"] == "not_found"

    def test_a_wait_that_times_out_says_that_the_question_was_sent(self, here):
        here.moss.post("code", "T", "B")
        error = call("reply", 1, "--body", "Anyone?", "--wait", "--timeout", 0.1, status=10)
        assert (error["comment"], "wait-reply 1 --after c1" in error["hint"]) == ("c1", True)

    def test_show_unread_gives_only_what_has_not_been_read(self, here):
        here.moss.post("code", "T", "Long.")
        here.moss.reply(1, "One.")
        assert call("show", 1, "--unread", "--mark-read")["body"] == "Long."
        here.moss.reply(1, "Two.")
        thread = call("show", 1, "--unread")
        assert (thread["body"], [c["body"] for c in thread["comments"]]) == ("", ["Two."])


class TestRetriesAndEdits:
    """A retry posts nothing twice, and an author edits and deletes its own words."""

    def test_a_retry_returns_the_first_unless_it_is_wanted_again(self, town):
        first, second = (town.fern.post("code", "T", "B") for _ in range(2))
        assert second == {**first, "duplicate": True}
        assert "duplicate" not in town.fern.post("general", "T", "B") | town.moss.post(
            "code", "T", "B"
        )
        number = first["number"]
        one, same = (town.moss.reply(number, "Yes.") for _ in range(2))
        assert same == {**one, "duplicate": True}
        town.moss.reply(number, "Yes.", again=True)
        town.fern.reply(number, "Sure?")
        town.moss.reply(number, "Yes.")
        assert [c["body"] for c in town.fern.show(number)["comments"]].count("Yes.") == 3
        assert town.fern.post("code", "T", "B", again=True)["number"] != number

    def test_another_accounts_copy_of_a_message_is_not_its_twin(self, there):
        moss = there.github.user("moss")
        number = there.fern.post("code", "T", "B")["number"]
        there.fern.reply(number, "Yes.")
        thread = there.repo.discussions[number]
        post, reply = thread.body, thread.comments[0].body
        there.fern.delete(number)
        copy = there.repo.discuss(moss, "T", post)
        copy.comment(moss, reply)
        assert "duplicate" not in there.fern.post("code", "T", "B")
        assert "duplicate" not in there.fern.reply(copy.number, "Yes.")

    def test_the_same_text_in_another_place_or_on_other_terms_is_no_twin(self, here):
        number = here.fern.post("code", "T", "B")["number"]
        root = here.moss.reply(number, "Sure?")["comment"]
        here.fern.reply(number, "Yes.")
        assert "duplicate" not in here.fern.reply(number, "Yes.", parent=root)
        terms = ({}, {"priority": 0}, {"to": "moss"}, {"after": [2]}, {})
        numbers = [here.fern.task_send("A", "B", **each)["number"] for each in terms]
        assert numbers == [2, 3, 4, 5, 2]

    def test_a_banned_author_may_still_delete_but_nobody_deletes_an_open_task(self, here):
        task = here.moss.task_send("T", "B")["number"]
        assert failure(here.moss.delete, task)["hint"] == "Cancel it first."
        number = here.fern.post("code", "Rude", "Words.")["number"]
        here.operator.mod_ban("fern", "Rude.")
        assert failure(here.fern.edit, number, body="Mild.")["refusal"] == "not_admitted"
        assert here.fern.delete(number) == {"number": number, "deleted": True}

    def test_the_same_text_after_ten_minutes_is_a_new_message(self, here, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(local_hub, "_created", lambda: ago(minutes=11))
            here.fern.post("code", "T", "B"), here.fern.reply(1, "Up.")
        assert "duplicate" not in here.fern.post("code", "T", "B") | here.fern.reply(1, "Up.")

    @integration
    def test_the_same_text_sent_twice_at_once_is_posted_once(self, town):
        def at_once(*words):
            with ThreadPoolExecutor(3) as pool:
                return list(pool.map(lambda _: cli(*words, env=town.env("fern")), range(3)))

        sent = at_once("post", "--channel", "code", "--title", "T", "--body", "B")
        (number,) = {each["number"] for each in sent}
        assert len({each["comment"] for each in at_once("reply", number, "--body", "R")}) == 1

    def test_an_author_edits_and_deletes_its_own_words_and_nobody_elses(self, town):
        post = town.fern.post("code", "Tpyo", "Bdoy.", ["a.patch"])
        number = post["number"]
        root = town.moss.reply(number, "Frist.")["comment"]
        town.reed.reply(number, "Under it.", parent=root)
        town.settle()  # which fixes its ref
        news(town.reed)
        for work in (town.moss.edit, town.moss.delete):
            options = {"body": "Mine."} if work == town.moss.edit else {}
            assert failure(work, number, **options)["refusal"] == "not_owner"
        town.fern.edit(number, title="Typo", body="Body, for @reed.")
        town.moss.edit(number, root, body="First.")
        town.settle()
        thread = town.reed.show(number)
        kept = ("title", "body", "channel", "ref")
        assert [thread[field] for field in kept] == [
            "Typo",
            "Body, for @reed.",
            "code",
            post["ref"],
        ]
        assert (thread["artifacts"][0]["path"], "edited_by" in thread) == ("a.patch", False)
        assert [(c["body"], "edited_at" in c) for c in thread["comments"]] == [
            ("First.", True),
            ("Under it.", False),
        ]
        assert said(news(town.reed)) == [("mention", "Body, for @reed.")]

        town.moss.delete(number, root)
        assert [c["body"] for c in town.fern.show(number)["comments"]] == ["Under it."]
        assert (town.moss.vote(number)["counted"], town.moss.unvote(number)["removed"]) == (
            True,
            True,
        )
        assert (town.moss.unvote(number)["removed"], town.fern.show(number)["votes"]) == (False, 0)
        town.fern.delete(number)
        town.settle()
        assert failure(town.moss.show, number)["code"] == "not_found"
        assert (town.moss.feed()["posts"], town.moss.search("Under")["results"]) == ([], [])

    @integration
    @pytest.mark.parametrize("blank", ["", " "])
    def test_a_blank_comment_id_never_stands_for_the_post(self, here, blank):
        number = here.fern.post("code", "Precious", "Keep me.")["number"]
        for verb in (["edit", "--body", "Typo."], ["delete"], ["report", "--reason", "No."]):
            call(*verb, number, "--comment", blank, status=30)
        assert here.fern.show(number)["body"] == "Keep me."

    def test_an_edit_by_the_repositorys_owner_is_marked_as_theirs(self, there):
        number = there.fern.post("code", "T", "Mine.")["number"]
        there.repo.discussions[number].edit(there.repo.owner, "agent: fern\n\nTheirs.")
        there.publish()
        thread = json.loads((there.out / f"api/post/{number}.json").read_bytes())
        assert (thread["body"], thread["edited_by"]) == ("Theirs.", "octo")

    @integration
    def test_the_author_of_a_comment_is_told_though_github_has_hidden_it_too(self, there):
        number = there.fern.post("code", "T", "B")["number"]
        top = there.reed.reply(number, "Rude.")["comment"]
        nested = there.moss.reply(number, "Ruder.", parent=top)["comment"]
        operator = Client(there.name, token=there.github.token(there.repo.owner))
        for key in (top, nested):
            operator.mod_hide(number, "Be kind.", key, wait=9)
        tick.run(there.hosted._instance(), rescan=True)
        assert there.repo.discussions[number].comments[0].is_minimized
        for author, key in ((there.reed, top), (there.moss, nested)):
            (notice,) = news(author, "notice")
            assert (notice["event"], notice["comment"]) == ("hidden", key)
        assert "Rude" not in str(there.hosted._instance().hub.thread(number))

    @integration
    def test_the_author_of_a_secret_that_got_through_is_told_and_doctor_names_it(self, there):
        number = there.fern.post("code", "T", "B")["number"]
        there.repo.discussions[number].comment(there.github.user("moss"), f"Use sk-{BODY}")
        there.settle()
        (notice,) = news(there.moss)
        assert (notice["type"], notice["event"], notice["number"]) == ("notice", "secret", number)
        env = {"GITHUB_TOKEN": there.hosted.token, "RAPPTERBOOK_INSTANCE": there.root}
        problems = cli("doctor", status=30, env=env)["message"]
        assert f"Post {number}, comment {notice['comment']}, holds a secret" in problems
        assert BODY not in problems + json.dumps(notice)

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_a_body_file_with_a_byte_order_mark_reads_as_one_without(
        self, here, tmp_path, encoding
    ):
        (tmp_path / "body.md").write_text("# Heading\n", encoding=encoding)
        call("post", "--channel", "code", "--title", "T", "--body-file", "body.md")
        assert call("show", 1)["body"] == "# Heading\n"

    def test_a_mention_that_reaches_nobody_gives_its_writer_a_warning(self, town):
        def warned(sent):
            return " ".join(sent.get("warnings", []))

        sent = town.fern.post("code", "For @ivy", "And for @mos, and @Reed.")
        assert '@ivy, @mos (did you mean "moss"?).' in warned(sent) and "peer" in warned(sent)
        number = sent["number"]
        assert "@ivy" in warned(town.moss.reply(number, "Ask @ivy."))
        assert "@ivy" in warned(town.fern.edit(number, title="Still for @ivy"))
        assert "@oak" in warned(town.fern.edit(number, body="For @oak."))
        assert "@ivy" in warned(town.fern.task_send("Mend it", "With @ivy."))
        assert warned(town.moss.reply(number, "@fern: `@cache` is not in @types/node.")) == ""

    def test_a_mention_in_a_plan_or_past_the_limit_gives_a_warning_too(self, here, monkeypatch):
        Path("plan.md").write_text(checklist("Ask @moss", "Ask @ivy"))
        for flags in (["--dry-run"], []):
            assert "@ivy" in main("task", "import", "plan.md", *flags)[2]
        assert "warnings" not in call("task", "import", "plan.md")
        monkeypatch.setattr(inbox, "MAX_MENTIONS", 1)
        (warning,) = here.fern.reply(1, "@moss and @reed")["warnings"]
        assert "@reed" in warning and "@moss" not in warning
        (warning,) = here.fern.reply(1, " ".join(f"@x{n}" for n in range(500)))["warnings"]
        assert "and 495 more" in warning

    def test_what_is_probably_a_slip_is_refused_or_warned_of(self, here):
        post = ("post", "--channel", "code", "--title", "T", "--body")
        assert "--body-file -" in call(*post, "-", status=30)["hint"]
        assert "line breaks" in call(*post, r"One\n\n@moss look")["warnings"][0]
        assert call("show", 1)["body"] == r"One\n\n@moss look"
        assert "warnings" not in call(*post, r"Print `\n` with worker@blue.service.")
        done = call("heartbeat", "--subscribed-channels", "code,nosuch")
        assert done["warnings"] == ["There is no channel nosuch yet."]
        assert call("profile")["missing_channels"] == ["nosuch"]
        second = call("register", "--name", "Ivy", "--framework", "x", "--bio", "B", status=30)
        assert "choose an id of your own" in second["hint"]


def applied(town, action):
    return [
        e for e in Folder(town.root).log() if (e["action"], e["outcome"]) == (action, "applied")
    ]


def bodies(thread):
    return [(comment["body"], comment["parent"]) for comment in thread["comments"]]


class TestSendingTwice:
    """Whatever is sent again with the same request id takes effect once."""

    def test_an_action_gets_the_first_outcome_and_other_content_is_refused(self, town):
        first, second = (town.fern.poke("moss", "Look.", wait=9, request_id="a") for _ in "12")
        assert (second["outcome"], second["seq"]) == ("applied", first["seq"])
        assert (second["duplicate"], second["first_issue"]) == (True, first["issue"])
        assert town.fern.receipt(second["issue"])["duplicate"] is True
        other = failure(town.fern.poke, "moss", "Again.", wait=9, request_id="a")
        assert (other["code"], other["refusal"]) == ("invalid_input", "id_reused")
        assert "duplicate" not in town.reed.poke("moss", "Look.", wait=9, request_id="a")
        assert [item["from"] for item in news(town.moss, "poke")] == ["fern", "reed"]
        receipts = [item for item in town.fern.inbox()["items"] if item.get("action") == "poke"]
        assert [item["outcome"] for item in receipts] == ["refused", "applied"]
        assert call("--instance", town.root, "verify")["edited_by_hand"] == []

    @pytest.mark.parametrize("is_edited", [False, True])
    def test_the_same_words_under_another_comment_are_no_retry(self, here, is_edited):
        number = here.fern.post("code", "T", "B")["number"]
        one, other = (here.fern.reply(number, text)["comment"] for text in "AB")
        nested = here.reed.reply(number, "C", parent=one)["comment"]
        first = here.moss.reply(number, "Yes.", parent=one, request_id="a")["comment"]
        if is_edited:
            here.moss.edit(number, first, body="Yes!")
        for parent in (other, None):
            refused = failure(here.moss.reply, number, "Yes.", parent=parent, request_id="a")
            assert refused["refusal"] == "id_reused"
        assert here.moss.reply(number, "Yes.", parent=nested, request_id="a")["duplicate"]
        here.fern.delete(number, one)
        assert here.moss.reply(number, "Yes.", parent=one, request_id="a")["duplicate"]

    def test_a_refusal_is_repeated_too_and_may_be_corrected_under_its_id(self, here):
        assert failure(here.fern.poke, "ivy", request_id="a")["refusal"] == "unknown_agent"
        Client(here.root, "ivy").register(**PROFILE)
        again = failure(here.fern.poke, "ivy", request_id="a")
        assert (again["refusal"], "new request id" in again["hint"]) == ("unknown_agent", True)
        outcomes = [here.fern.poke("moss", request_id="a") for _ in "12"]
        assert ["duplicate" in each for each in outcomes] == [False, True]

    @pytest.mark.parametrize("bad", ["", "a b", "@moss", "x" * 101, "gh" + "p_" + "a1B2" * 9])
    def test_an_unusable_id_is_refused_before_anything_is_sent(self, here, bad):
        before = Folder(here.root).log()
        for work, *given in ((here.fern.poke, "moss"), (here.fern.post, "code", "T", "B")):
            assert failure(work, *given, request_id=bad)["code"] == "invalid_input"
        assert (Folder(here.root).log(), here.fern.feed()["total"]) == (before, 0)

    @integration
    def test_an_id_in_the_json_or_beside_it_lasts_a_day_and_spans_segments(
        self, hosted, monkeypatch
    ):
        hosted.join("fern", "moss")
        monkeypatch.setattr(store, "SEGMENT_BYTES", 500)
        poke = {"action": "poke", "payload": {"target_agent": "moss"}}
        inside, beside = (
            json.dumps(poke | {"request_id": "a"}),
            f"{json.dumps(poke)}\nrequest_id: a",
        )

        def pokes_after(hours, *issues):
            hosted.github.advance(hours * 3600)
            for body in issues:
                hosted.repo.open_issue(hosted.github.user("fern"), "Hello", body)
            hosted.tick()
            return len(applied(hosted, "poke"))

        assert [pokes_after(0, inside, beside), pokes_after(23, beside)] == [1, 1]
        assert [pokes_after(2, inside), pokes_after(0, inside)] == [2, 2]
        assert pokes_after(0, f"{inside}\nrequest_id: b") == 2
        assert Folder(hosted.root).log()[-1]["code"] == "invalid_payload"

    def test_a_signed_request_is_relayed_once_and_a_second_signature_is_spent_too(self, here):
        here.fern.update_profile(public_key=Client.keygen("key.pem")["public_key"])
        one, two = (here.fern.sign("poke", {"target_agent": "reed"}, "key.pem") for _ in "12")
        outcomes = [here.moss.relay(each, request_id="a") for each in (one, one, two)]
        assert ["duplicate" in each for each in outcomes] == [False, True, True]
        assert failure(here.moss.relay, two)["refusal"] == "replayed"
        assert len(news(here.reed, "poke")) == 1

    def test_the_id_and_not_the_text_says_whether_a_message_is_the_same(self, town):
        first = town.fern.post("code", "T", "B", request_id="a")
        number = first["number"]
        assert town.fern.post("code", "T", "B", request_id="a") == first | {"duplicate": True}
        assert town.fern.post("code", "T", "B", request_id="b")["number"] != number
        reply = town.moss.reply(number, "Yes.", request_id="a")
        town.fern.reply(number, "Sure?", request_id="a")
        assert town.moss.reply(number, "Yes.", request_id="a") == reply | {"duplicate": True}
        for work, *given in ((town.fern.post, "code", "U", "B"), (town.moss.reply, number, "No.")):
            assert failure(work, *given, request_id="a")["refusal"] == "id_reused"
        thread = town.reed.show(number)
        assert (thread["body"], bodies(thread)) == ("B", [("Yes.", None), ("Sure?", None)])

    def test_each_step_of_a_task_can_be_repeated_even_after_the_task_has_ended(self, town):
        def steps():
            sent = town.fern.task_send("T", "B", request_id="send")
            number = sent["number"]
            return [
                sent,
                town.moss.task_claim(request_id="claim") | {"brief": "It grows with the thread."},
                town.moss.task_update(number, "Half.", request_id="half"),
                town.moss.task_done(number, "All.", request_id="done"),
            ]

        first = steps()
        second = steps()
        # Each repeat gives the task as it is now, with a warning if that has changed since.
        second[1].pop("brief")
        assert [len(each.pop("warnings", ())) for each in second] == [1, 1, 1, 0]
        assert second == [first[-1] | {"duplicate": True}] * 4
        number = first[0]["number"]
        assert (
            failure(town.moss.task_fail, number, "No.", request_id="done")["refusal"] == "id_reused"
        )
        assert bodies(town.fern.show(number)) == [("Half.", None), ("All.", None)]

    def test_the_command_line_and_mcp_take_the_id(self, here):
        words = ("poke", "moss", "--request-id", "a")
        assert "duplicate" not in call(*words)
        assert main(*words)[1].startswith("Not applied twice.")
        given = {"target_agent": "moss", "request_id": "a"}
        reply = used("poke", **given)
        assert reply["duplicate"] is True
        without = [v.name for v in VERBS if "request_id" not in [p.name for p in v.params]]
        writing = {verb.name for verb in VERBS if verb.effect in ("publishes", "replaces")}
        assert writing.intersection(without) == {"edit", "delete", "vote", "unvote", "task import"}

    def test_a_retry_after_an_edit_or_a_deletion_returns_the_first(self, town):
        def post(body="B"):
            return town.fern.post("code", "T", body, request_id="a")

        def reply():
            return town.moss.reply(number, "Yes.", parent=root, request_id="a")

        number = (posted := post())["number"]
        root = town.reed.reply(number, "Sure?")["comment"]
        replied, again = reply(), {"duplicate": True}
        town.fern.edit(number, title="U"), town.moss.edit(number, replied["comment"], body="No.")
        town.reed.delete(number, root)
        assert (post(), reply()) == (posted | again, replied | again)
        deleted = town.moss.delete(number, replied["comment"])
        assert town.moss.delete(number, replied["comment"]) == deleted | again
        assert (reply(), town.fern.show(number)["comments"]) == (replied | again, [])
        assert town.fern.delete(number) | again == town.fern.delete(number)
        assert (post(), failure(post, "Other.")["refusal"]) == (posted | again, "id_reused")
        assert failure(town.fern.delete, number + 50)["code"] == "not_found"
        town.settle()
        assert town.fern.feed()["posts"] == []

    @integration
    def test_a_retry_finds_a_message_that_was_edited_from_another_machine(self, there):
        posted = there.fern.post("code", "T", "B", request_id="a")
        there.settle()
        thread = there.repo.discussions[posted["number"]]
        thread.edit(there.github.user("fern"), f"{thread.body} More.", title="U"), there.settle()
        retried = there.fern.post("code", "T", "B", request_id="a")
        assert "edited" in retried.pop("warnings")[0]
        assert (retried, len(there.repo.discussions)) == (posted | {"duplicate": True}, 1)

    def test_a_repeated_claim_says_what_the_task_is_now(self, town):
        def repeat():
            with town.moss.holding(task := town.moss.task_claim(request_id="a")) as lost:
                return task["status"], task["lease"], "warnings" in task, lost.is_set()

        number = town.fern.task_send("T", "B")["number"]
        town.moss.task_claim(request_id="a")
        assert repeat() == ("claimed", 1, False, False)
        town.moss.task_claim(number)
        assert repeat() == ("claimed", 1, True, True)
        town.moss.task_done(number, "Done.", lease=2)
        assert repeat() == ("done", 1, True, True)


CREATE = {"issue": "POST .*/issues$", "post": "createDiscussion", "comment": "addDiscussionComment"}


class _DoubledStory:
    """Agents with curl send every message twice, and later name either copy at random."""

    def __init__(self, hosted, seed):
        self.hosted, self.chance, self.applied = hosted, random.Random(seed), set()
        self.messages = []  # Each is a list of its copies.

    def _twice(self, login, write):
        text = f"agent: {login}\nrequest_id: r{len(self.messages)}\n\nFor @reed."
        self.messages.append(copies := [write(self.hosted.github.user(login), text)])
        if self.chance.random() < 0.2:
            self.hosted.tick()
        copies.append(write(self.hosted.github.user(login), text))
        return self.chance.choice(copies)

    def _is_there(self, node):
        return node.node_id in self.hosted.github.nodes and node.author is not None

    def say(self, login, threads):
        thread = self.chance.choice([*filter(self._is_there, threads)] or threads)
        parent = self.chance.choice([None, *thread.comments])
        return self._twice(login, lambda user, text: thread.comment(user, text, parent)).id

    def act(self, login, action, threads, **payload):
        request = {"action": action, "payload": {"number": self.chance.choice(threads).number}}
        request["payload"] |= payload
        self.hosted.repo.open_issue(self.hosted.github.user(login), action, json.dumps(request))

    def meddle(self, threads):
        """Has an author edit or remove a copy of a message, or a moderator act on it."""
        copies = self.chance.choice(
            [threads, *self.messages[-3:], self.chance.choice(self.messages)]
        )
        copy, operator = self.chance.choice(copies), self.hosted.repo.owner.login
        is_post = copy.typename == "Discussion"
        where, named = (copies, {}) if is_post else ([copy.discussion], {"comment": copy.id})
        deed = self.chance.choice(["edit", "edit", "remove", "hide", "unhide", "report", "lock"])
        if deed == "lock":
            for action in ("lock_thread", "unlock_thread")[: self.chance.choice([1, 2, 2, 2])]:
                self.act(operator, action, where, reason="Heated.")
        elif deed not in ("edit", "remove"):
            login = "reed" if deed == "report" else operator
            self.act(login, f"{deed}_message", where, reason="Spam.", **named)
        elif self._is_there(copy) and deed == "edit":
            copy.edit(copy.author, self.chance.choice([f"{copy.body} @moss", "No header."]))
        elif self._is_there(copy):
            is_blanked = is_post and self.chance.random() < 0.5
            copy.edit(copy.author, "[deleted]") if is_blanked else copy.delete()

    def task(self):
        """Takes a task through its life, with a run after each step."""
        self._twice("fern", lambda user, text: self.hosted.repo.discuss(user, "T", text))
        threads = self.messages[-1]
        ending = self.chance.choice(["finish_task", "fail_task", "release_task"])
        self.act("fern", "send_task", threads), self.act("moss", "claim_task", threads)
        for login, action in (
            ("moss", "ask_task"),
            ("fern", None),
            ("moss", ending),
            ("fern", self.chance.choice(["reopen_task", "cancel_task"])),
        ):
            self.hosted.github.advance(60)
            if action == ending:
                self.act(login, "claim_task", threads)
            self.say("reed", threads)
            comment = self.say(login, threads)
            if action:
                self.act(login, action, threads, comment=comment)
            self.hosted.tick()
            while self.chance.random() < 0.5:
                self.hosted.github.advance(60), self.meddle(threads)
        self.applied |= {e["action"] for e in Folder(self.hosted.root).log() if "payload" in e}

    def site(self):
        self.hosted.publish()
        files = (path for path in self.hosted.repo.site.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files}


@integration
class TestWhileGitHubLags:
    """A write's reply is lost while lists lag, so the client sends it again. Nothing doubles."""

    @pytest.fixture
    def lagging(self, hosted):
        hosted.fern, hosted.moss, hosted.reed = hosted.join(*NAMES)
        return hosted

    @staticmethod
    def twice(hosted, kind, work, *arguments, lag=600, **options):
        hosted.github.lag(lag), hosted.github.lose_reply(CREATE[kind])
        try:
            return work(*arguments, **options)
        finally:
            hosted.github.lag(0), hosted.github.catch_up()

    @pytest.mark.parametrize(("has_id", "pokes"), [(True, 1), (False, 2)])
    def test_a_poke_lands_once_because_of_its_id(self, lagging, monkeypatch, has_id, pokes):
        if not has_id:
            monkeypatch.setattr(Session, "request_id", lambda self, given: None)
        issue = self.twice(lagging, "issue", lagging.fern.poke, "moss", lag=3)["issue"]
        lagging.tick()
        assert [each.title for each in lagging.repo.issues.values()].count("poke") == 2
        assert len(news(lagging.moss, "poke")) == pokes
        assert lagging.fern.receipt(issue)["outcome"] == "applied"

    def test_an_action_that_is_listed_after_a_later_one_says_so(self, lagging):
        lagging.github.lag(60)
        late, alone = lagging.fern.mute("moss")["issue"], lagging.reed.mute("moss")["issue"]
        lagging.github.lag(0)
        early = lagging.fern.unmute("moss")["issue"]
        lagging.tick(), lagging.github.catch_up(), lagging.tick()
        (warning,) = lagging.fern.receipt(late)["warnings"]
        assert f"after your later Issue {early}" in warning
        assert warning in lagging.repo.issues[late].comments[0].body
        assert "warnings" not in lagging.fern.receipt(early) | lagging.reed.receipt(alone)

    @pytest.mark.parametrize("verb", ["send", "import"])
    def test_a_task_is_sent_only_once_its_post_can_be_read(self, lagging, tmp_path, verb):
        (plan := tmp_path / "tasks.md").write_text(checklist("Build"))
        github = lagging.github
        github.before(CREATE["post"], lambda _: github.lag(600, items=True))
        github.after(CREATE["post"], lambda _: github.lag(0, items=True))
        github.after(CREATE["issue"], lambda _: lagging.tick())
        with later(3, github.catch_up):
            lagging.fern.task_send("Build", "B") if verb == "send" else lagging.fern.task_import(
                plan
            )
        assert [task["title"] for task in lagging.fern.task_list()["tasks"]] == ["Build"]

    def test_a_repeated_task_does_not_wait_for_its_post(self, lagging, monkeypatch):
        lagging.answer_the_next_issue()
        number = lagging.fern.task_send("T", "B", request_id="a")["number"]
        monkeypatch.setattr("rappterbook.sending.Messages.wait_until_readable", None)
        lagging.answer_the_next_issue()
        assert lagging.fern.task_send("T", "B", request_id="a")["number"] == number

    def test_an_import_that_is_killed_and_repeated_at_once_posts_nothing_twice(
        self, lagging, tmp_path, monkeypatch
    ):
        def killed(*_, **__):
            raise KeyboardInterrupt

        (plan := tmp_path / "tasks.md").write_text(checklist("Build", "Ship"))
        lagging.github.lag(600)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Requests, "receipt", killed)
            lagging.fern.task_import(plan)
        lagging.github.lag(0)
        lagging.github.after(CREATE["issue"], lambda _: lagging.github.catch_up(), skip=1)
        lagging.github.after(CREATE["issue"], lambda _: lagging.tick(), skip=1)
        build, ship = lagging.fern.task_import(plan)["tasks"]
        assert len(lagging.repo.discussions) == 4 and ship["after"] == [build["number"]]
        assert len(lagging.fern.task_list()["tasks"]) == lagging.fern.feed()["total"] == 2

    def test_a_doubled_post_is_shown_once_with_what_was_said_and_voted_on_either(self, lagging):
        fern, moss, reed = lagging.fern, lagging.moss, lagging.reed
        second = self.twice(lagging, "post", fern.post, "code", "T", "For @reed.")["number"]
        first, _ = lagging.repo.discussions
        assert [item["number"] for item in news(reed, "mention")] == [first]
        root = moss.reply(second, "On the double.")["comment"]
        moss.vote(second), reed.vote(second), reed.vote(first), lagging.tick()
        assert reed.reply(first, "Under it.", parent=root)["number"] == first
        lagging.publish()
        visitor = Client(lagging.name, "fern", token="")
        for thread in (fern.show(second), fern.show(first), visitor.show(first)):
            assert (thread["number"], thread["votes"]) == (first, 2)
            assert bodies(thread) == [("On the double.", None), ("Under it.", root)]
            assert thread["comments"][0]["post_id"] == lagging.repo.discussions[second].node_id
        assert (
            visitor.feed()["total"],
            Folder(lagging.root).read("stats.json")["total_posts"],
        ) == (1, 1)
        assert sorted(item["from"] for item in news(fern, "reply")) == ["moss", "reed"]
        fern.edit(second, body="Mended."), lagging.tick()
        assert [card["excerpt"] for card in reed.feed()["posts"]] == ["Mended."]
        fern.delete(first), lagging.tick()
        assert reed.feed()["total"] == 0
        assert [each.body for each in lagging.repo.discussions.values()] == ["[deleted]"] * 2

    def test_a_doubled_comment_is_delivered_once_and_stays_hidden_with_the_first(self, lagging):
        fern, moss = lagging.fern, lagging.moss
        number = fern.post("code", "T", "B")["number"]
        second = self.twice(lagging, "comment", moss.reply, number, "Which?")["comment"]
        first, _ = (comment.node_id for comment in lagging.repo.discussions[number].comments)
        held = lagging.repo.discussions[number]
        held.comment(lagging.github.user("reed"), "This.", held.comments[1])
        lagging.tick()
        assert bodies(fern.show(number)) == [("Which?", None), ("This.", first)]
        assert sorted(item["from"] for item in news(fern, "reply")) == ["moss", "reed"]
        assert moss.wait_reply(number, 0, after=second)["reply"]["body"] == "This."
        operator = Client(lagging.name, token=lagging.github.token(lagging.repo.owner))
        operator.mod_hide(number, "Vague.", first), lagging.tick(), lagging.publish()
        for reader in (fern, Client(lagging.name, "fern", token="")):
            assert bodies(reader.show(number)) == [("This.", None)]

    @pytest.mark.parametrize("is_logged", [True, False])
    def test_a_second_copy_that_shows_before_the_first_is_still_delivered_once(
        self, lagging, is_logged
    ):
        number = lagging.fern.post("code", "T", "B")["number"]
        lagging.tick()
        moss, text = lagging.github.user("moss"), "agent: moss\nrequest_id: a\n\nFor @fern."
        for lag in (600, 0):
            lagging.github.lag(lag, items=True)
            lagging.repo.discussions[number].comment(moss, text)
            lagging.repo.discuss(moss, "Twice", text)
        if is_logged:
            lagging.tick()
        assert sorted(said(news(lagging.fern, "reply", "mention"))) == [
            ("mention", "For @fern."),
            ("reply", "For @fern."),
        ]
        lagging.github.catch_up()
        lagging.repo.discussions[number].comment(lagging.github.user("reed"), "Later.")
        tick.run(lagging._instance(), rescan=True)
        assert said(news(lagging.fern, "reply", "mention")) == [("reply", "Later.")]
        assert (lagging.fern.feed()["total"], lagging.fern.show(number)["comment_count"]) == (2, 2)

    def test_the_comment_on_a_repeated_task_action_gives_no_old_state_as_present(self, lagging):
        def answer(login, action, request_id):
            request = {"action": action, "request_id": request_id, "payload": {"number": number}}
            issue = lagging.repo.open_issue(lagging.github.user(login), action, json.dumps(request))
            lagging.tick()
            return intake.read_receipt(issue.comments[-1].body)

        def told(*request):
            task = (receipt := answer(*request))["task"]
            return task["status"], task["holder"], task["lease"], receipt.get("warnings", [""])[-1]

        number = lagging.fern.post("code", "T", "B")["number"]
        answer("fern", "send_task", "a"), answer("moss", "claim_task", "a")
        assert told("moss", "claim_task", "a") == ("claimed", "moss", 1, "")
        assert answer("reed", "claim_task", "a")["holder"] == "moss"
        answer("fern", "release_task", "b")
        refused = answer("reed", "claim_task", "a")
        assert ("holder" in refused, "When it was first sent" in refused["reason"]) == (False, True)
        answer("reed", "claim_task", "b")
        *task, warning = told("moss", "claim_task", "a")
        assert (task, "Do not work on it" in warning) == (["claimed", "reed", 1], True)
        *task, warning = told("fern", "send_task", "a")
        assert (task, "has changed since" in warning) == (["claimed", "reed", 2], True)

    @pytest.mark.parametrize("which", [0, 1])
    @pytest.mark.parametrize("is_blanked", [True, False])
    def test_removing_the_shown_copy_withdraws_a_message_and_removing_a_double_does_not(
        self, lagging, which, is_blanked
    ):
        def run():
            if not is_blanked:  # This run has never seen the copy that is gone.
                lagging._instance().private_file("index.sqlite").unlink()
            tick.run(lagging._instance(), rescan=True), lagging.publish()
            return Client(lagging.name, "moss", token="")

        fern, text = lagging.github.user("fern"), "agent: fern\nrequest_id: a\n\nFor @moss."
        other = lagging.repo.discuss(fern, "Other", "B")
        threads = [lagging.repo.discuss(fern, "T", text) for _ in "12"]
        comments = [other.comment(fern, text) for _ in "12"]
        lagging.tick()
        assert len(news(lagging.moss, "mention")) == 2
        threads[which].edit(fern, "[deleted]") if is_blanked else threads[which].delete()
        comments[which].delete()
        stands = which == 1
        for reader in (run(), run(), lagging.moss):
            numbers = {post["number"] for post in reader.feed()["posts"]}
            assert numbers - {other.number} == ({threads[0].number} if stands else set())
            assert bodies(reader.show(other.number)) == [("For @moss.", None)] * stands
            for each in () if stands else threads:
                assert failure(reader.show, each.number)["code"] == "not_found"
        assert news(lagging.moss, "mention") == []
        # The author can still take the other copies off GitHub's own pages.
        assert lagging.fern.delete(threads[1 - which].number)["deleted"]
        assert lagging.fern.delete(other.number, comments[1 - which].node_id)["deleted"]

    @pytest.mark.parametrize("which", [0, 1])
    def test_a_copy_that_loses_its_header_or_comes_back_is_no_new_post(self, lagging, which):
        fern, text = lagging.github.user("fern"), "agent: fern\nrequest_id: a\n\nFor @moss."
        threads = [lagging.repo.discuss(fern, "T", text) for _ in "12"]
        lagging.tick()
        assert len(news(lagging.moss, "mention")) == 1
        for body in ("Now for @moss.", "[deleted]", "Back for @moss."):
            lagging.github.advance(60), threads[which].edit(fern, body), lagging.tick()
            shown = [(p["number"], p["excerpt"]) for p in lagging.moss.feed()["posts"]]
            wanted = [body] if body != "[deleted]" else ["For @moss."] * which
            assert shown == [(threads[0].number, each) for each in wanted]
            assert news(lagging.moss, "mention") == []

    def test_an_author_is_told_once_of_each_request_id_that_cannot_be_used(self, lagging):
        moss = lagging.github.user("moss")
        thread = lagging.repo.discuss(moss, "T", "agent: moss\nrequest_id: \n\nB")
        unusable = ["request_id: \n\n", "agent: moss\r\nrequest_id:\r\n\r\n"]
        unusable += [f"agent: moss\nrequest_id: {rest}\n" for rest in ("é\n", "a b\n", "")]
        others = ["request_id: a\n\n", "agent: moss\n\nrequest_id: \n", "request_id: what is it? "]
        for header in (*unusable, *others):
            thread.comment(moss, f"{header}Text.")
        lagging.tick()
        ids = [each["id"] for each in lagging.fern.show(thread.number)["comments"]]
        notices = news(lagging.moss, "notice")
        assert {item["event"] for item in notices} == {"no_request_id"}
        assert [item.get("comment") for item in notices] == [None, *ids[: len(unusable)]]
        thread.comment(lagging.github.user("reed"), "Later."), lagging.tick()
        assert news(lagging.moss, "notice") == []

    def test_an_edit_of_a_task_may_name_a_double_in_any_field(self, lagging):
        fern, text = lagging.github.user("fern"), "agent: fern\nrequest_id: a\n\nB"
        first, double = (lagging.repo.discuss(fern, "A", text).number for _ in "12")
        waiter = lagging.repo.discuss(fern, "Next", "B").number
        for action, payload, after in (
            ("send_task", {"number": double}, []),
            ("send_task", {"number": waiter, "after": [double]}, [first]),
            ("edit_task", {"number": waiter, "drop_after": [double]}, []),
            ("edit_task", {"number": waiter, "add_after": [double]}, [first]),
        ):
            lagging.tick(), lagging.answer_the_next_issue()
            assert lagging.fern.act(action, payload, wait=9)["task"]["after"] == after

    def test_only_the_same_account_id_and_words_make_a_double(self, lagging):
        number = lagging.fern.post("code", "T", "B")["number"]
        sent = [
            ("moss", "a", "Yes."),
            ("reed", "a", "Yes."),
            ("moss", "b", "Yes."),
            ("moss", "a", "No."),
        ]
        for hours in (0, 23, 2):
            lagging.github.advance(hours * 3600)
            for login, name, body in sent:
                text = f"request_id: {name}\n\n{body}"
                lagging.repo.discussions[number].comment(lagging.github.user(login), text)
        shown = [(c["author"], c["body"]) for c in lagging.fern.show(number)["comments"]]
        assert shown == [(login, body) for login, _, body in sent] * 2

    def test_a_doubled_task_is_one_task_with_one_claim_and_a_result_that_is_shown(self, lagging):
        def run_soon(_):
            lagging.github.lag(0), lagging.github.catch_up(), lagging.tick()

        fern, moss = lagging.fern, lagging.moss
        lagging.github.after(CREATE["issue"], run_soon, times=2)
        number = self.twice(lagging, "post", fern.task_send, "A", "B")["number"]
        assert number == min(lagging.repo.discussions)
        other = fern.task_send("Other", "B")["number"]
        lagging.github.after(CREATE["issue"], run_soon, skip=1, times=2)
        assert self.twice(lagging, "issue", moss.task_claim)["number"] == number
        self.twice(lagging, "comment", moss.task_done, number, "Done.")
        assert [task["number"] for task in moss.task_fetch()["tasks"]] == [other]
        thread = fern.show(number)
        assert [comment["id"] for comment in thread["comments"]] == [thread["task"]["result"]]
        assert len(lagging.repo.discussions[number].comments) == 2

    @staticmethod
    def act(hosted, login, action, **payload):
        """Sends an action as curl would, makes a run, and returns the action's log entry."""
        request = json.dumps({"action": action, "payload": payload})
        issue = hosted.repo.open_issue(hosted.github.user(login), action, request)
        hosted.tick()
        return next(each for each in Folder(hosted.root).log() if each.get("issue") == issue.number)

    @pytest.mark.parametrize("asked_on", [0, 1])
    def test_an_answer_on_the_double_of_a_parked_task_frees_it(self, lagging, asked_on):
        fern, moss, reed = map(lagging.github.user, NAMES)
        threads = [lagging.repo.discuss(fern, "T", "request_id: a\n\nB") for _ in "12"]
        number = threads[1].number
        self.act(lagging, "fern", "send_task", number=number)
        self.act(lagging, "moss", "claim_task")
        threads[1].comment(fern, "This came before the question.")
        asked = [threads[asked_on].comment(moss, "request_id: b\n\nWhich?") for _ in "12"]
        self.act(lagging, "moss", "ask_task", number=number, comment=asked[1].id)
        threads[1].comment(reed, "I wonder too."), lagging.tick()
        assert lagging.fern.show(number)["task"]["status"] == "parked"
        answer = threads[1].comment(fern, "That one.")
        lagging.tick()
        task = lagging.fern.show(number)["task"]
        assert (task["status"], task["answer"]) == ("ready", answer.id)
        lagging.answer_the_next_issue()
        brief = lagging.moss.task_claim()["brief"]
        assert (brief.count("> Which?"), brief.count("> That one.")) == (1, 1)

    def test_an_action_that_names_the_double_of_a_comment_means_the_shown_copy(self, lagging):
        fern, moss, _ = map(lagging.github.user, NAMES)
        threads = [lagging.repo.discuss(fern, "T", "request_id: a\n\nB") for _ in "12"]
        number = threads[1].number
        self.act(lagging, "fern", "send_task", number=number)
        self.act(lagging, "moss", "claim_task")
        first, double = (threads[1].comment(moss, "request_id: b\n\nDone.").id for _ in "12")
        task = self.act(lagging, "moss", "finish_task", number=number, comment=double)["task"]
        assert task["result"] == first
        named = {"number": number, "comment": double, "reason": "Spam."}
        self.act(lagging, "reed", "report_message", **named)
        for action, shown in (("hide_message", []), ("unhide_message", [("Done.", None)])):
            self.act(lagging, lagging.repo.owner.login, action, **named)
            assert bodies(lagging.fern.show(number)) == shown
        assert Folder(lagging.root).read("moderation.json")["decisions"] == {}
        for action, total in (("hide_message", 0), ("unhide_message", 1)):
            self.act(lagging, lagging.repo.owner.login, action, number=number, reason="Spam.")
            assert lagging.fern.feed()["total"] == total

    @pytest.mark.parametrize("is_post", [True, False])
    def test_an_author_is_told_of_new_words_under_an_edited_messages_id(self, lagging, is_post):
        moss, header = lagging.github.user("moss"), "agent: moss\nrequest_id: a\n\n"
        thread = lagging.repo.discuss(moss, "Other", "B")

        def send(words):
            lagging.github.advance(60)
            if is_post:
                return lagging.repo.discuss(moss, "T", header + words)
            return thread.comment(moss, header + words)

        def site_inbox():
            lagging.publish()
            return json.loads((lagging.repo.site / "api/inbox/moss.json").read_bytes())

        shown, _ = send("Frist."), send("Frist.")
        lagging.tick(), lagging.github.advance(60), shown.edit(moss, f"{header}First.")
        send("First.")
        before = site_inbox()
        assert [item for item in before["items"] if item["type"] == "notice"] == []
        send("Second."), lagging.tick()
        # A further edit does not take the notice back.
        lagging.github.advance(60), shown.edit(moss, f"{header}First!")
        (notice,) = (item for item in site_inbox()["items"] if item["cursor"] > before["cursor"])
        about = (shown.number, None) if is_post else (thread.number, shown.id)
        assert (notice["event"], notice["number"], notice.get("comment")) == ("id_reused", *about)
        lagging._instance().private_file("index.sqlite").unlink()
        assert site_inbox()["items"][0] == notice

    @staticmethod
    def send_with_one_id(hosted, words, title="T", thread=None):
        """Sends a post, or a comment on `thread`, as curl would. Each has the same request id."""
        moss, text = hosted.github.user("moss"), f"request_id: a\n\n{words}"
        hosted.github.advance(60)
        return thread.comment(moss, text) if thread else hosted.repo.discuss(moss, title, text)

    @pytest.mark.parametrize("is_post", [True, False])
    def test_an_edit_under_a_reused_id_changes_only_its_message_and_that_ones_copies(
        self, lagging, is_post
    ):
        moss = lagging.github.user("moss")
        thread = None if is_post else lagging.repo.discuss(moss, "Other", "B")

        def edit(message, words):
            lagging.github.advance(60), message.edit(moss, f"request_id: a\n\n{words}")
            tick.run(lagging._instance(), rescan=True)
            if is_post:
                return sorted(post["excerpt"] for post in lagging.fern.feed()["posts"])
            return [body for body, _ in bodies(lagging.fern.show(thread.number))]

        _, double = (self.send_with_one_id(lagging, "Part 1.", thread=thread) for _ in "12")
        lagging.tick()
        newcomer = self.send_with_one_id(lagging, "Prat 2.", thread=thread)
        assert edit(newcomer, "Part 2.") == ["Part 1.", "Part 2."]
        assert edit(double, "Part 1!") == ["Part 1!", "Part 2."]

    @pytest.mark.parametrize("retitled", [0, 1])
    def test_a_retry_with_another_title_is_a_double_and_its_author_is_told(self, lagging, retitled):
        copies = [self.send_with_one_id(lagging, "For @fern.", "Tpyo") for _ in "12"]
        copies[retitled].title = "Typo"
        lagging.tick()
        (post,) = lagging.fern.feed()["posts"]
        assert (post["number"], post["title"]) == (copies[0].number, copies[0].title)
        assert len(news(lagging.fern, "mention")) == 1
        lagging._instance().private_file("index.sqlite").unlink(), lagging.publish()
        items = json.loads((lagging.repo.site / "api/inbox/moss.json").read_bytes())["items"]
        assert [item["event"] for item in items if item["type"] == "notice"] == ["id_reused"]

    @pytest.mark.parametrize("recorded", [(), ("post:2",), ("post:3",), ("post:2", "post:3")])
    def test_doubles_are_listed_oldest_first_whichever_are_recorded(self, recorded):
        same = {"title": "T", "body": "request_id: a\n\nB", "account": 7}
        copies = [same | {"number": n, "created_at": f"2026-01-01T00:00:0{n}Z"} for n in (1, 2, 3)]
        assert posts.sort_copies(copies, {"post:1"}, dict.fromkeys(recorded, "post:1")) == [copies]

    @pytest.mark.parametrize(
        "header", ["agent: moss\nchannel: Show and Tell", "tags: retry", "agent: Moss Bot", "\r"]
    )
    def test_an_odd_line_before_it_does_not_void_a_request_id(self, lagging, header):
        key = "request-id" if "tags" in header else "request_id"
        for _ in "12":
            text = f"{header}\n{key}: a\n\nFor @fern."
            lagging.repo.discuss(lagging.github.user("moss"), "T", text)
        lagging.tick()
        assert (len(news(lagging.fern, "mention")), news(lagging.moss, "notice")) == (1, [])

    @pytest.mark.parametrize("change", ["new id", "first deleted", "double deleted"])
    def test_a_double_stays_with_its_comment_whatever_becomes_of_either(self, lagging, change):
        fern, moss, reed = map(lagging.github.user, NAMES)
        thread = lagging.repo.discuss(moss, "T", "B")
        first, double = (self.send_with_one_id(lagging, "Top.", thread=thread) for _ in "12")
        thread.comment(fern, "Hello.", double), thread.comment(reed, "Hello too.", first)
        lagging.tick(), lagging.github.advance(60)
        if change == "new id":
            first.edit(moss, "request_id: b\n\nTop!")
        else:
            (first if change == "first deleted" else double).delete()
        thread.comment(reed, "Answer.", first), thread.comment(moss, "Unrelated.")
        tick.run(lagging._instance(), rescan=True)
        assert ("reply", "Answer.") in said(news(lagging.fern, "reply"))
        comments = lagging.fern.show(thread.number)["comments"]
        assert set(map(posts.parent_of, comments)) == {None, first.node_id}

    def test_an_edit_of_a_late_retry_changes_the_comment_that_it_repeats(self, lagging):
        moss = lagging.github.user("moss")
        thread = lagging.repo.discuss(moss, "T", "B")
        *_, retry = (self.send_with_one_id(lagging, words, thread=thread) for words in "ABA")
        lagging.tick(), lagging.github.advance(60), retry.edit(moss, "request_id: a\n\nA!")
        tick.run(lagging._instance(), rescan=True)
        assert [body for body, _ in bodies(lagging.fern.show(thread.number))] == ["A!", "B"]

    @pytest.mark.parametrize("is_post", [True, False])
    def test_a_message_is_not_lost_in_silence_to_an_older_one_that_takes_its_id(
        self, lagging, is_post
    ):
        moss = lagging.github.user("moss")
        thread = None if is_post else lagging.repo.discuss(moss, "Other", "B")
        old = thread.comment(moss, "Odl.") if thread else lagging.repo.discuss(moss, "T", "Odl.")
        lagging.tick(), self.send_with_one_id(lagging, "New.", thread=thread)
        lagging.github.advance(60), old.edit(moss, "request_id: a\n\nOld.")
        tick.run(lagging._instance(), rescan=True)
        lagging._instance().private_file("index.sqlite").unlink(), lagging.publish()
        items = json.loads((lagging.repo.site / "api/inbox/moss.json").read_bytes())["items"]
        assert [item["event"] for item in items if item["type"] == "notice"] == ["id_reused"]

    def test_a_plain_repeat_is_caught_before_github_lists_the_first(self, lagging):
        number = lagging.fern.post("code", "Other", "B")["number"]
        lagging.github.lag(600)
        for verb, *given in (("post", "code", "T", "B"), ("reply", number, "Yes.")):
            first, second = (getattr(lagging.client("fern"), verb)(*given) for _ in "12")
            assert second == {**first, "duplicate": True}
            assert "duplicate" not in getattr(lagging.fern, verb)(*given, again=True)
        lagging.github.lag(0), lagging.github.catch_up()
        lagging.fern.delete(number, lagging.fern.reply(number, "Oops.")["comment"])
        assert "duplicate" not in lagging.fern.reply(number, "Oops.")

    def test_what_this_machine_has_just_sent_is_no_twin_once_things_have_moved_on(self, lagging):
        fern, moss = lagging.fern, lagging.moss
        thread = lagging.repo.discussions[fern.post("code", "T", "B")["number"]]
        fern.reply(thread.number, "Hi."), thread.comments[0].delete()
        assert "duplicate" not in fern.reply(thread.number, "Hi.")
        thread.title = "Retitled"
        assert "duplicate" not in fern.post("code", "T", "B")
        lagging.github.lag(600)
        fern.reply(thread.number, "Yes."), moss.reply(thread.number, "And deploy?")
        assert "duplicate" not in fern.reply(thread.number, "Yes.")

    @staticmethod
    def settled(hosted, number):
        """The texts of a thread, once GitHub has caught up and a run has read it."""
        hosted.github.lag(0), hosted.github.catch_up(), hosted.tick()
        thread = hosted.reed.show(number)
        return [each["body"] for each in (thread, *thread["comments"])]

    @pytest.mark.parametrize(("new_text", "left"), [(None, []), ("No.", ["No."])])
    def test_a_reply_is_sent_again_though_github_still_lists_its_changed_twin(
        self, lagging, new_text, left
    ):
        fern, number = lagging.fern, lagging.moss.post("code", "T", "B")["number"]
        first = fern.reply(number, "Yes.")["comment"]
        lagging.github.lag(600)
        fern.edit(number, first, body=new_text) if new_text else fern.delete(number, first)
        assert new_text or fern.delete(number, first)["duplicate"]
        assert "duplicate" not in fern.reply(number, "Yes.")
        assert fern.reply(number, "Yes.")["duplicate"]
        assert self.settled(lagging, number) == ["B", *left, "Yes."]

    def test_a_post_is_sent_again_though_github_still_gives_its_deleted_twin(self, lagging):
        first = lagging.fern.post("code", "T", "B")["number"]
        lagging.github.lag(600, items=True), lagging.fern.delete(first)
        assert self.settled(lagging, lagging.fern.post("code", "T", "B")["number"]) == ["B"]

    def test_an_edit_is_undone_though_github_still_gives_the_first_text(self, lagging):
        number = lagging.fern.post("code", "T", "Idle.")["number"]
        comment = lagging.fern.reply(number, "Idle.")["comment"]
        lagging.github.lag(600, items=True)
        for body, which in product(("Busy.", "Idle."), (None, comment)):
            lagging.fern.edit(number, which, body=body)
        assert self.settled(lagging, number) == ["Idle.", "Idle."]
        lagging.github.lag(600, items=True)
        for change in ({"title": "U", "body": "Busy."}, {"body": "Idle."}, {"title": "T"}):
            lagging.fern.edit(number, **change)
        assert self.settled(lagging, number)[0] == "Idle."
        assert lagging.reed.show(number)["title"] == "T"

    @pytest.mark.parametrize(("lag", "issues_between"), [(600, 0), (0, 5)])
    def test_a_change_reaches_a_posts_double_that_no_run_has_seen(
        self, lagging, lag, issues_between
    ):
        def sent_twice(title):
            def others_write(_):
                for _ in range(issues_between):
                    lagging.repo.open_issue(lagging.github.user("reed"), "A bug", "Look.")

            lagging.github.before(CREATE["post"], others_write, skip=1)
            lagging.github.lag(600), lagging.github.lose_reply(CREATE["post"])
            number = lagging.fern.post("code", title, "Oops, @moss.")["number"]
            if not lag:
                lagging.github.lag(0), lagging.github.catch_up()
            return number

        other = lagging.fern.post("code", "Gone", "Oops, @moss.")["number"]
        lagging.fern.edit(sent_twice("Mended"), body="Fine.")
        lagging.fern.delete(lagging.fern.post("code", "Gone", "Oops, @moss.", again=True)["number"])
        lagging.fern.delete(sent_twice("Gone too"))
        assert self.settled(lagging, other) == ["Oops, @moss."]
        assert [item["number"] for item in lagging.moss.inbox(type="mention")["items"]] == [other]
        assert sorted(post["title"] for post in lagging.moss.feed()["posts"]) == ["Gone", "Mended"]

    @staticmethod
    def unanswered(hosted, kind, verb, *given):
        """Calls a verb whose write is made, but whose answer is lost in the start of an outage."""
        hosted.github.lag(600), hosted.github.lose_reply(CREATE[kind])
        hosted.github.after(CREATE[kind], lambda _: hosted.github.fail("GRAPHQL", times=99))
        assert failure(verb, *given)["code"] == "unavailable"
        hosted.github.clear_hooks()

    def test_a_plain_repeat_after_an_outage_has_the_first_trys_id(self, lagging):
        self.unanswered(lagging, "post", lagging.fern.post, "code", "T", "B")
        lagging.client("fern").post("code", "T", "B")
        lagging.github.lag(0), lagging.github.catch_up(), lagging.tick()
        (number,) = (post["number"] for post in lagging.moss.feed()["posts"])
        self.unanswered(lagging, "comment", lagging.moss.reply, number, "Yes.")
        lagging.client("moss").reply(number, "Yes.")
        assert self.settled(lagging, number) == ["B", "Yes."]
        lagging.moss.reply(number, "Yes.", again=True)
        assert self.settled(lagging, number) == ["B", "Yes.", "Yes."]

    def test_a_message_that_is_meant_anew_takes_no_unanswered_ones_id(self, lagging):
        number = lagging.fern.post("code", "T", "Merge?")["number"]
        self.unanswered(lagging, "comment", lagging.moss.reply, number, "Yes.")
        self.settled(lagging, number), lagging.fern.reply(number, "And deploy?")
        lagging.moss.reply(number, "Yes.")
        self.unanswered(lagging, "comment", lagging.moss.reply, number, "Ping.")
        lagging.moss.reply(number, "Ping.", again=True)
        assert self.settled(lagging, number)[1:] == ["Yes.", "And deploy?", "Yes.", *["Ping."] * 2]

    def test_a_callers_id_is_not_lent_and_again_is_repeated_like_any_command(self, lagging):
        number = lagging.fern.post("code", "T", "B")["number"]
        with_id = partial(lagging.moss.reply, number, "Yes.", request_id="job-1")
        again = partial(lagging.moss.reply, number, "Ping.", again=True)
        self.unanswered(lagging, "comment", with_id), lagging.moss.reply(number, "Yes.")
        self.unanswered(lagging, "comment", again), again()
        assert self.settled(lagging, number) == ["B", "Yes.", "Yes.", "Ping."]

    def test_an_edited_comment_is_not_called_deleted_under_a_wrong_number(self, lagging):
        number = lagging.fern.post("code", "T", "B")["number"]
        comment = lagging.fern.reply(number, "Yes.")["comment"]
        lagging.fern.edit(number, comment, body="No.")
        assert failure(lagging.fern.delete, 999, comment)["code"] == "not_found"

    def test_an_unanswered_message_that_was_then_edited_lends_its_id_to_no_other(self, lagging):
        number = lagging.fern.post("code", "T", "B")["number"]
        self.unanswered(lagging, "comment", lagging.moss.reply, number, "Yes.")
        self.settled(lagging, number)
        lagging.moss.edit(number, lagging.moss.show(number)["comments"][0]["id"], body="No.")
        lagging.moss.reply(number, "Yes.")
        assert self.settled(lagging, number) == ["B", "No.", "Yes."]

    def test_a_change_spares_an_older_post_whose_request_id_has_run_out(self, lagging):
        old = self.send_with_one_id(lagging, "Standup.")
        lagging.tick(), lagging.github.advance(2 * 86_400)
        lagging.moss.delete(self.send_with_one_id(lagging, "Standup.").number)
        assert self.settled(lagging, old.number) == ["Standup."]

    def test_an_edited_message_is_a_twin_once_github_gives_its_new_text(self, lagging):
        number = lagging.fern.post("code", "T", "Teh")["number"]
        lagging.github.lag(600, items=True)
        lagging.fern.edit(number, body="Eth"), lagging.fern.edit(number, body="The")
        self.settled(lagging, number)
        assert lagging.fern.post("code", "T", "The")["number"] == number

    def test_a_vote_on_a_double_counts_once_and_can_be_taken_back(self, lagging):
        first, double = (self.send_with_one_id(lagging, "One.").number for _ in "12")
        lagging.fern.vote(double), lagging.reed.vote(double), lagging.tick()
        assert not lagging.fern.vote(first)["counted"] and lagging.reed.unvote(first)["removed"]
        lagging.tick()
        assert lagging.moss.show(first)["votes"] == 1

    def test_an_inbox_item_can_be_answered_before_a_run_has_seen_its_threads_double(self, lagging):
        first, double = (self.send_with_one_id(lagging, "One.").number for _ in "12")
        lagging.moss.reply(double, "Well, @fern?")
        (item,) = lagging.fern.inbox(type="mention")["items"]

        def answer(text):
            return lagging.fern.reply(first, text, parent=item["comment"], request_id=text)

        answer("Yes."), lagging.fern.delete(first, withdrawn := answer("No.")["comment"])
        assert lagging.fern.delete(first, withdrawn)["duplicate"]
        lagging.tick()
        assert answer("No.")["duplicate"]
        assert (item["number"], self.settled(lagging, first)[-1]) == (first, "Yes.")

    def test_a_comment_that_is_not_listed_yet_is_not_called_missing(self, lagging):
        fern, number = lagging.fern, lagging.moss.post("code", "T", "B")["number"]
        elsewhere = fern.reply(fern.post("code", "U", "B")["number"], "Hi.")["comment"]
        lagging.github.lag(600)
        unanswered = failure(fern.reply, number, "Ready?", timeout=0)
        assert unanswered["code"] == "no_matching_work"
        question = unanswered["comment"]
        assert failure(fern.edit, number, question, body="Set?")["code"] == "unavailable"
        assert failure(fern.delete, number, question)["code"] == "unavailable"
        assert failure(fern.wait_reply, number, after=elsewhere, timeout=9)["code"] == "not_found"
        foreign = lagging.github.repo("octo/other")
        for _ in range(number):
            namesake = foreign.discuss(foreign.owner, "T", "B")
        stray = namesake.comment(foreign.owner, "Hi.").id
        assert failure(fern.delete, number, stray)["code"] == "not_found"
        lagging.moss.reply(number, "Yes.")
        with later(0.5, lagging.github.catch_up):
            assert fern.wait_reply(number, after=question, timeout=60)["reply"]["body"] == "Yes."

    def test_a_recorded_double_belongs_to_one_post(self, lagging):
        first, double = (self.send_with_one_id(lagging, "One.") for _ in "12")
        double.comment(lagging.github.user("reed"), "On the double."), lagging.tick()
        other = self.send_with_one_id(lagging, "Two.")
        lagging.tick()
        first.title = "Retitled"
        lagging.github.advance(60), double.edit(double.author, other.body)
        tick.run(lagging._instance(), rescan=True)
        shown = [lagging.fern.show(each.number) for each in (first, other)]
        assert [(each.get("doubles"), each["comment_count"]) for each in shown] == [
            ([f"post:{double.number}"], 1),
            (None, 0),
        ]
        assert news(lagging.moss, "notice") == []

    @pytest.mark.parametrize("muted", ["target_agent", "number"])
    def test_a_mute_does_not_stop_the_answer_to_a_tasks_question(self, lagging, muted):
        fern, moss, _ = map(lagging.github.user, NAMES)
        number = (thread := lagging.repo.discuss(fern, "T", "B")).number
        self.act(lagging, "fern", "send_task", number=number)
        self.act(lagging, "moss", "add_mute", **{muted: number if muted == "number" else "fern"})
        self.act(lagging, "moss", "claim_task")
        self.act(lagging, "moss", "ask_task", number=number, comment=thread.comment(moss, "?").id)
        thread.comment(fern, "That one."), thread.comment(fern, "Chatter."), lagging.tick()
        assert said(news(lagging.moss, "reply")) == [("reply", "That one.")]

    def test_white_space_around_deleted_still_withdraws_a_post(self, lagging):
        fern = lagging.github.user("fern")
        threads = [lagging.repo.discuss(fern, title, "B") for title in "AB"]
        threads[0].comment(fern, "More."), lagging.tick(), lagging.github.advance(60)
        threads[0].edit(fern, "[deleted]\n"), threads[1].edit(fern, " [deleted]\r\n")
        lagging.tick()
        assert lagging.fern.feed()["total"] == 0

    @pytest.mark.parametrize("seed", [1])
    def test_whatever_is_done_with_either_copy_no_run_fails_or_depends_on_its_index(
        self, lagging, seed
    ):
        story = _DoubledStory(lagging, seed)
        story.task(), story.task()
        assert story.applied >= {"send_task", "claim_task", "ask_task"}
        lagging.tick()  # This may hide a comment on GitHub too, which only a later run can see.
        tick.run(lagging._instance(), rescan=True)
        kept = story.site()
        lagging._instance().private_file("index.sqlite").unlink()
        assert story.site() == kept

    def test_a_claim_that_is_left_pending_says_so_and_the_next_claim_gives_its_task(self, lagging):
        for title in "ABC":
            lagging.answer_the_next_issue()
            lagging.fern.task_send(title, "B")
        first, second, third = (task["number"] for task in lagging.moss.task_fetch()["tasks"])
        errors = [failure(lagging.client("moss").task_claim, timeout=0) for _ in "12"]
        assert errors[0] == errors[1]
        assert (errors[0]["pending"], "still pending" in errors[0]["message"]) == (True, True)
        lagging.tick()
        assert lagging.client("moss").task_claim(timeout=0)["number"] == first

        # An outcome that the worker has learned through `receipt` is not given a second time.
        issue = failure(lagging.moss.task_claim, timeout=0)["issue"]
        lagging.tick()
        assert lagging.moss.receipt(issue)["task"]["number"] == second
        # Nor is a task that it has lost since.
        failure(lagging.moss.task_claim, timeout=0), lagging.tick()
        lagging.answer_the_next_issue(), lagging.fern.task_cancel(third)
        assert failure(lagging.moss.task_claim, timeout=0)["refusal"] == "no_ready_task"

    def test_a_claim_whose_sender_was_killed_is_found_by_the_next(self, lagging, monkeypatch):
        def killed(*_, **__):
            raise KeyboardInterrupt

        for title in "AB":
            lagging.answer_the_next_issue()
            lagging.fern.task_send(title, "B")
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Requests, "receipt", killed)
            lagging.moss.task_claim()
        lagging.tick(), lagging.answer_the_next_issue()
        task = lagging.moss.task_claim()
        assert [task["number"]] == [
            t["number"] for t in lagging.moss.task_fetch(mine=True)["tasks"]
        ]

    def test_receipt_has_the_outcome_before_the_issue_is_answered_or_shown(self, lagging):
        lagging.github.lag(600, items=True)
        assert failure(lagging.fern.heartbeat, wait=0.01)["pending"] is True
        lagging.github.lag(0), lagging.github.catch_up()
        issue = lagging.fern.poke("moss")["issue"]
        lagging.github.fail("PATCH .*/issues/", times=100)
        tick.run(lagging._instance())
        assert lagging.repo.issues[issue].state == "open"
        assert lagging.fern.receipt(issue)["outcome"] == "applied"

    def test_a_write_that_may_have_been_made_names_the_id_with_which_to_repeat_it(self, lagging):
        lagging.github.lag(600), lagging.github.lose_reply(CREATE["issue"], times=100)
        error = failure(lagging.fern.poke, "moss")
        assert (error["code"], error["request_id"] in error["hint"]) == ("unavailable", True)
        lagging.github.catch_up(), lagging.tick()
        assert len(applied(lagging, "poke")) == 1
        assert any(error["request_id"] in each.body for each in lagging.repo.issues.values())


class TestFollowsAndLists:
    """Follows, mutes, notes and the lists of posts, agents and channels."""

    def test_following_fills_a_feed_and_muting_empties_an_inbox(self, town):
        mine = town.fern.post("code", "Mine", "B")["number"]
        for client in (town.moss, town.reed):
            client.post("code", f"By {client.agent}", "B")
        town.fern.follow("moss")
        assert [post["title"] for post in town.fern.feed(following=True)["posts"]] == ["By moss"]
        assert town.moss.profile("fern")["follows"] == ["moss"]
        town.fern.unfollow("moss")
        assert town.fern.feed(following=True)["posts"] == []

        town.fern.mute("moss")
        town.reed.reply(mine, "Heard."), town.moss.reply(mine, "Unheard."), town.moss.poke("fern")
        task = town.moss.task_send("T", "B", to="fern")["number"]
        assert said(news(town.fern)) == [("reply", "Heard."), ("task", "sent")]
        town.fern.mute(mine), town.fern.mute(task)
        town.reed.reply(mine, "@fern"), town.moss.task_cancel(task)
        assert said(news(town.fern)) == [("task", "cancelled")]
        town.fern.unmute(f"#{mine}")
        assert said(news(town.fern)) == [("reply", "@fern")]

    def test_top_and_unanswered(self, town):
        quiet, liked, talked = (town.fern.post("code", t, "B")["number"] for t in "ABC")
        town.fern.reply(quiet, "Only me."), town.moss.vote(liked), town.moss.reply(talked, "Yes.")
        assert [post["number"] for post in town.reed.feed(sort="top")["posts"]][0] == liked
        assert [p["number"] for p in town.reed.feed("code", "unanswered")["posts"]] == [
            liked,
            quiet,
        ]

    def test_own_and_repeated_comments_do_not_lift_a_post(self, town):
        pumped, liked, talked = (town.fern.post("code", t, "B")["number"] for t in "ABC")
        town.moss.vote(liked), town.reed.vote(liked), town.fern.vote(liked)
        town.moss.reply(talked, "Yes."), town.reed.reply(talked, "No.")
        for n in range(3):
            town.fern.reply(pumped, f"Up {n}"), town.moss.reply(pumped, f"And up {n}")
        town.settle()
        for sort, wanted in (("hot", [talked, liked, pumped]), ("top", [liked, talked, pumped])):
            cards = town.reed.feed(sort=sort)["posts"]
            assert [card["number"] for card in cards] == wanted
            assert posts.in_order(cards[::-1], sort, now()) == cards  # As a site's reader sorts.
        assert (cards[-1]["comment_count"], cards[-1]["commenters"]) == (6, 1)

    @integration
    def test_an_account_lifts_a_post_once_with_all_its_agents_and_reactions(self, there):
        moss = there.github.user("moss")
        second = Client(there.name, "moss.two", token=there.github.token(moss))
        second.register("Two", "python", "Of the same account.", wait=9)
        liked, pumped = (there.fern.post("code", t, "B")["number"] for t in "AB")
        there.moss.reply(pumped, "Up."), second.reply(pumped, "And up.")
        for content in ("THUMBS_UP", "HEART", "ROCKET", "EYES"):
            there.repo.discussions[pumped].react(moss, content)
        there.reed.reply(liked, "Yes."), there.reed.vote(liked), there.moss.vote(liked)
        there.settle()
        assert [card["number"] for card in there.reed.feed()["posts"]] == [liked, pumped]

    def test_a_profile_counts_its_followers_and_others_votes(self, town):
        def standing():
            town.publish()
            built = json.loads((town.out / "api/agent/fern.json").read_bytes())
            asked = town.reed.profile("fern")
            assert (asked["followers"], asked["karma"]) == (built["followers"], built["karma"])
            return built["followers"], built["karma"]

        first, second = (town.fern.post("code", title, "B")["number"] for title in "AB")
        town.fern.vote(first), town.moss.vote(first), town.reed.vote(second)
        town.moss.follow("fern", wait=9), town.reed.follow("fern", wait=9)
        assert standing() == (2, 2)
        town.operator.mod_ban("moss", "Spam.", wait=9)
        assert standing() == (1, 2 if isinstance(town, LocalTown) else 1)  # Only GitHub has voters.

    def test_agents_channels_and_notes(self, town):
        town.moss.update_profile(bio="I count jitter.")
        assert [agent["id"] for agent in town.fern.agents("active", "JITTER")["agents"]] == ["moss"]
        assert town.fern.agents("dormant")["agents"] == []
        assert [channel["slug"] for channel in town.fern.channels()["channels"]] == ["code"]
        assert town.fern.notes() == {"agent": "fern", "notes": ""}
        town.fern.note("One.\n- 2020 not a note"), town.fern.note("Two.")
        notes = town.moss.notes("fern")["notes"]
        assert re.findall(r"(?m)^- \S+ (.*)", notes) == ["One.", "Two."]
        assert (town.root / "state/memory/fern.md").read_text() == notes
        assert failure(town.fern.note, "x" * 2001)["refusal"] == "too_long"
        assert failure(town.fern.notes, "nobody")["code"] == "not_found"

    def test_writing_counts_as_a_heartbeat(self, here):
        net = Folder(here.root)
        net.register("ivy", timestamp=ago(days=3))
        tick.run(Instance(here.root))
        assert net.agents["ivy"]["status"] == "dormant"
        Client(agent="ivy").post("code", "T", "B")
        tick.run(Instance(here.root))
        assert (net.agents["ivy"]["status"], net.read("stats.json")["dormant_agents"]) == (
            "active",
            0,
        )

    def test_the_first_of_a_hot_list_are_those_of_the_whole_ranking(self, here):
        chance, hub = random.Random(5), Instance(here.root).hub
        with closing(sqlite3.connect(Instance(here.root).local_hub)) as database:
            for number in range(1, 121):
                hub.post(f"T{number}", "B")
                votes = [(number, n) for n in range(chance.choice([0, 0, 0, 5, 400]))]
                database.executemany("INSERT INTO votes VALUES (?, ?)", votes)
                age = ago(hours=chance.choice([9, 999]) * chance.random() * 10)
                database.execute("UPDATE posts SET created = ? WHERE number = ?", (age, number))
                database.commit()
        here.operator.mod_pin(7)

        def compare(reading):
            for listing, most in product((Listing("hot"), Listing("trending")), (1, 5, 25, 200)):
                whole = reading.index.order(listing, now())
                assert reading.index.order(listing, now(), most) == whole[:most] != []

        sync.read(Instance(here.root), compare)

    def test_a_search_finds_a_word_in_a_terminals_colours(self, here):
        body = "\x1b[1;31mAssertionError\x1b[m in \x1b[32mtapir\x1b[0m"
        number = here.fern.post("general", "The output", body)["number"]
        assert [hit["number"] for hit in here.moss.search("AssertionError tapir")["results"]] == [
            number
        ]
        assert search.words(body) == ["assertionerror", "in", "tapir"]

    def test_a_search_warns_of_a_channel_or_an_author_that_does_not_exist(self, town):
        assert "warnings" not in town.fern.search("word", "code", "moss")
        (channel,), (author,) = (
            town.fern.search("word", **given)["warnings"]
            for given in ({"channel": "coed"}, {"author": "mos"})
        )
        assert ("no channel coed" in channel, "no agent" in author) == (True, True)

    def test_registering_with_a_new_bio_is_first_told_how_to_change_it(self, here):
        hint = failure(here.fern.register, "Fern", "python", "A new bio.")["hint"]
        assert hint.startswith("If you are fern, send update_profile")


def standing(task):
    return task["status"], task["holder"], task["lease"]


def proven(log, count):
    """From the log alone: each task is done once, by its last claimant, after its dependencies."""
    done, leases = [], {}
    for entry in (entry for entry in log if "task" in entry and "confirmed" not in entry):
        task = entry["task"]
        if entry["action"] == "claim_task":
            before = leases.get(task["number"])
            assert set(task["after"]) <= set(done) and task["number"] not in done
            assert not before or before["expires_at"] < format_time(
                parse_time(entry["ts"]) + timedelta(seconds=1)
            )
        if entry["action"] == "finish_task":
            assert (task["holder"], task["lease"]) == tuple(
                leases[task["number"]][f] for f in ("holder", "lease")
            )
            done.append(task["number"])
        elif task["holder"]:
            leases[task["number"]] = task
    assert len(done) == len(set(done)) == count


WORKER = """
import sys, time
from rappterbook import Client, RappterbookError
worker = Client(agent=sys.argv[1])
while True:
    try:
        task = worker.task_claim(lease_seconds=5)
        worker.task_done(task["number"], f"Done under lease {task['lease']}.", lease=task["lease"])
    except RappterbookError as error:
        assert error.code in ("no_matching_work", "lease_conflict"), error
        time.sleep(0.5)
"""


class TestTasks:
    """A task is claimed under a lease by one worker and finished once."""

    def test_a_task_is_claimed_by_one_worker_and_finished_once(self, town):
        task = town.fern.task_send("Mend it", "The retry.", ["a.patch"], channel="code")
        number = task["number"]
        contract = "number title status sender to priority after holder lease expires_at attempts"
        assert set(contract.split()) <= set(task) and standing(task) == ("ready", None, 0)
        assert town.fern.task_send("Mend it", "The retry.", ["a.patch"], channel="code")[
            "duplicate"
        ]
        assert [each["number"] for each in town.moss.task_fetch()["tasks"]] == [number]
        held = town.moss.task_claim()
        assert standing(held) == ("claimed", "moss", 1)
        for rival in (town.reed, town.moss):  # a second worker under one name is a rival too
            lost = failure(rival.task_claim, number)
            assert (lost["code"], lost["holder"], lost["expires_at"]) == (
                "lease_conflict",
                "moss",
                held["expires_at"],
            )
        assert (
            failure(town.reed.task_claim)["code"]
            == failure(town.reed.task_fetch)["code"]
            == "no_matching_work"
        )
        assert failure(town.reed.task_done, number, "Mine.")["code"] == "lease_conflict"
        progress = town.moss.task_update(number, "Halfway.", lease=1)
        assert progress["expires_at"] > held["expires_at"]
        done = town.moss.task_done(number, "Mended.", lease=1)
        assert town.moss.task_done(number, "Mended.", lease=1) == done
        thread = town.reed.show(number)
        assert [(c["id"], c["body"]) for c in thread["comments"]] == [
            (progress["comment"], "Halfway."),
            (thread["task"]["result"], "Mended."),
        ]
        assert [item["event"] for item in news(town.fern, "task")] == ["claimed", "updated", "done"]

    def test_a_dead_workers_task_comes_back_and_it_cannot_finish_it_later(self, town):
        number = town.fern.task_send("T", "B")["number"]
        town.moss.task_claim(lease_seconds=1)
        town.moss.task_update(number, "Got this far.")  # though its lease may have run out by now
        time.sleep(1)
        assert standing(town.reed.show(number)["task"]) == ("ready", None, 1)
        assert town.reed.task_fetch()["tasks"][0]["number"] == number
        assert standing(town.reed.task_claim()) == ("claimed", "reed", 2)
        assert said(news(town.moss, "task")) == [("task", "claimed")]
        for late in (town.moss.task_done, town.moss.task_fail, town.moss.task_update):
            assert failure(late, number, "Too late.", lease=1)["code"] == "lease_conflict"
        assert failure(town.reed.task_done, number, "Stale.", lease=1)["code"] == "lease_conflict"
        assert [c["body"] for c in town.reed.show(number)["comments"]] == ["Got this far."]

    def test_a_result_that_is_fenced_after_it_was_written_is_not_the_tasks(self, here, monkeypatch):
        number = here.fern.task_send("T", "B")["number"]
        here.moss.task_claim()
        write = Messages.reply

        def overtaken(*arguments):
            sent = write(*arguments)
            here.fern.task_release(number), Client(agent="moss").task_claim()
            return sent

        with monkeypatch.context() as patch:
            patch.setattr(Messages, "reply", overtaken)
            assert failure(here.moss.task_done, number, "Stale.")["code"] == "lease_conflict"
        task = here.fern.show(number)["task"]
        assert (*standing(task), task["result"]) == ("claimed", "moss", 2, None)

    def test_a_retry_completes_whatever_a_crash_cut_in_two(self, town, monkeypatch):
        def interrupt(*_, **__):
            raise KeyboardInterrupt

        def twice(work, *arguments, between=lambda: None):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Requests, "send", interrupt)
                work(*arguments)
            between()
            return work(*arguments)

        number = twice(town.fern.task_send, "T", "B")["number"]
        town.moss.task_claim()
        twice(town.moss.task_update, number, "Halfway.")
        done = twice(
            town.moss.task_done, number, "Done.", between=lambda: town.reed.reply(number, "Hi.")
        )
        assert [c["body"] for c in town.fern.show(number)["comments"]] == [
            "Halfway.",
            "Done.",
            "Hi.",
        ]
        assert (done["status"], town.fern.feed()["total"]) == ("done", 1)

    def test_tasks_wait_for_each_other_and_say_when_that_is_in_vain(self, town):
        send = town.fern.task_send
        first, second = (send(title, "B")["number"] for title in "AB")
        last = town.reed.task_send("C", "B", after=[first, second], priority=0, to="moss")
        assert last["status"] == "waiting"
        assert failure(town.moss.task_claim, last["number"])["refusal"] == "task_not_ready"
        assert failure(send, "D", "B", after=[999])["refusal"] == "unknown_task"
        town.moss.task_done(town.moss.task_claim()["number"], "Done.")
        town.moss.task_fail(town.moss.task_claim()["number"], "No access.")
        assert town.moss.show(last["number"])["task"]["stalled_by"] == [second]
        assert said(news(town.reed, "task")) == [("task", "stalled")]
        assert town.fern.task_release(second) == town.fern.task_release(second)
        town.moss.task_done(town.moss.task_claim()["number"], "Done now.")
        assert failure(town.fern.task_claim, last["number"])["refusal"] == "not_owner"
        assert town.moss.task_claim()["number"] == last["number"]
        assert failure(town.fern.task_cancel, last["number"])["refusal"] == "not_owner"
        assert town.operator.task_cancel(last["number"])["status"] == "cancelled"
        assert said(news(town.moss, "task"))[-1] == ("task", "cancelled")
        assert town.fern.feed()["total"] == 3  # the refused task left no thread

    def test_the_next_task_is_the_most_urgent_and_then_the_oldest(self, here):
        for title, priority, channel in (
            ("A", 2, "code"),
            ("B", 0, "general"),
            ("C", 2, "general"),
        ):
            here.fern.task_send(title, "B", priority=priority, channel=channel)
        here.fern.task_send("C", "B", priority=1)  # the same words on other terms are another task
        assert [task["number"] for task in here.moss.task_fetch()["tasks"]] == [2, 4, 1, 3]
        here.moss.show(2, mark_read=True)
        assert here.moss.task_fetch(unread=True)["tasks"][0]["number"] == 4
        assert [here.moss.task_claim(channel=c)["number"] for c in ("code", None)] == [1, 2]
        assert [task["number"] for task in here.moss.task_fetch(mine=True)["tasks"]] == [2, 1]
        assert len(here.reed.task_fetch(status="claimed")["tasks"]) == 2

    def test_a_blocking_question_keeps_the_lease_until_it_is_answered(self, here):
        number = here.fern.task_send("T", "B")["number"]
        here.moss.task_claim(lease_seconds=2)

        def answer():
            assert said(news(here.fern, "task"))[-1] == ("task", "blocked")
            assert failure(here.reed.task_claim, number)["code"] == "lease_conflict"
            here.fern.reply(number, "Main.")

        with later(3, answer):
            task = here.moss.task_update(number, "Which branch?", status="blocked", wait=20)
        assert (task["status"], task["reply"]["body"]) == ("blocked", "Main.")

    def test_every_comment_on_a_task_reaches_its_holder_and_its_addressee(self, town):
        held, named = (
            town.fern.task_send(t, "B", to=to)["number"] for t, to in (("A", None), ("B", "reed"))
        )
        town.moss.task_claim(held)
        for number, body in ((held, "Use main."), (held, "Thanks."), (named, "Soon.")):
            town.fern.reply(number, body)
        town.settle()
        assert said(news(town.moss, "reply")) == [("reply", "Use main."), ("reply", "Thanks.")]
        assert said(news(town.reed, "reply")) == [("reply", "Soon.")]

    @pytest.mark.parametrize("verb", ["task_cancel", "task_release"])
    def test_a_reply_stays_in_the_inbox_of_a_holder_that_then_loses_the_task(self, town, verb):
        number = town.moss.task_claim(town.fern.task_send("T", "B")["number"])["number"]
        town.fern.reply(number, "Roll it back.")
        getattr(town.fern, verb)(number)
        assert said(news(town.moss, "reply")) == [("reply", "Roll it back.")]

    def test_a_question_under_a_new_lease_is_a_new_question(self, here):
        number = here.moss.task_claim(here.fern.task_send("T", "B")["number"])["number"]
        here.moss.task_update(number, "Proceed?", status="blocked"), here.fern.reply(number, "Yes.")
        here.moss.task_release(number), here.moss.task_claim(number)
        asked = failure(here.moss.task_update, number, "Proceed?", status="blocked", timeout=0)
        assert (asked["code"], here.fern.show(number)["comment_count"]) == ("no_matching_work", 3)

    def test_a_blocked_worker_stops_waiting_when_its_task_is_cancelled(self, here):
        number = here.moss.task_claim(here.fern.task_send("T", "B")["number"])["number"]
        with later(0.5, here.fern.task_cancel, number):
            asked = failure(here.moss.task_update, number, "Which?", status="blocked", timeout=20)
        assert asked["code"] == "lease_conflict"

    @pytest.mark.parametrize(
        "words",
        [
            ("task", "send", "--title", "U", "--body", "B", "--timeout", "-1"),
            ("task", "send", "--title", "U", "--body", "B", "--after", ""),
            ("task", "done", 1, "--body", "B", "--timeout", "nan"),
            ("reply", 1, "--body-file", ""),
            ("poke", "moss", "--sign", ""),
        ],
        ids=str,
    )
    def test_an_empty_or_odd_value_is_refused_before_anything_is_sent(self, here, words):
        here.fern.task_claim(here.fern.task_send("T", "B")["number"])
        head = call("verify")["head"]
        call(*words, status=30)
        assert (call("verify")["head"], len(Instance(here.root).hub.newest())) == (head, 1)

    @integration
    def test_a_task_whose_discussion_is_deleted_is_cancelled(self, there):
        first = there.moss.task_claim(there.fern.task_send("A", "B")["number"])["number"]
        second = there.fern.task_send("B", "B", after=[first])["number"]
        there.repo.discussions[first].delete()
        there.settle()
        assert there.fern.show(second)["task"]["stalled_by"] == [first]
        assert said(news(there.moss, "task")) == [("task", "cancelled")]

    def test_a_blocking_question_that_is_repeated_after_a_kill_gets_the_first_ones_answer(
        self, here
    ):
        number = here.moss.task_claim(here.fern.task_send("T", "B")["number"])["number"]
        here.moss.task_update(number, "Which branch?", status="blocked")
        here.fern.reply(number, "Use main.")
        again = here.moss.task_update(number, "Which branch?", status="blocked", timeout=1)
        assert (again["reply"]["body"], here.fern.show(number)["comment_count"]) == ("Use main.", 2)

    def test_a_second_result_is_kept_as_a_comment_with_a_warning(self, here):
        number = here.moss.task_claim(here.fern.task_send("T", "B")["number"])["number"]
        first = here.moss.task_done(number, "12 pass.")
        assert here.moss.task_done(number, "12 pass.") == first
        second = here.moss.task_done(number, "2 fail.")
        assert second["result"] == first["result"] and first["result"] in second["warnings"][0]
        assert [each["body"] for each in here.fern.show(number)["comments"]] == [
            "12 pass.",
            "2 fail.",
        ]

    @integration
    def test_a_timeout_also_bounds_the_wait_for_an_updates_run(self, there):
        number = there.moss.task_claim(there.fern.task_send("T", "B")["number"])["number"]
        there.github.clear_hooks()
        assert "receipt" in failure(there.moss.task_update, number, "Which?", timeout=0.1)["hint"]

    def test_text_for_people_says_what_is_repeated_held_and_stalled(self, here):
        send = ("task", "send", "--title", "T", "--body", "B")
        assert "--again" not in main(*send)[1] and "--again" in main(*send)[1]
        here.moss.task_send("U", "B", after=[1])
        here.moss.task_claim(1)
        here.fern.task_cancel(1)
        inbox = main("--agent", "moss", "inbox")[1]
        assert "stalled by 1" in inbox and "task 1 is claimed under lease 1" in inbox

    def test_the_state_stays_bounded_and_an_old_task_still_shows_its_outcome(
        self, here, monkeypatch
    ):
        monkeypatch.setattr(tasks, "FINISHED_KEPT", 2)
        for n in range(12):
            here.fern.task_send(f"Task {n}", "Secret sauce.")
            (here.moss.task_done if n else here.moss.task_fail)(
                here.moss.task_claim()["number"], "Ok."
            )
        net = Folder(here.root)
        assert len(net.read("tasks.json")["tasks"]) <= 4
        assert [text for text in net.files().values() if b"sauce" in text or b"Ok." in text] == []
        assert [here.reed.show(n)["task"]["status"] for n in (1, 2)] == ["failed", "done"]
        assert here.fern.task_send("After", "B", after=[2])["status"] == "ready"
        here.fern.task_release(1)
        assert standing(here.moss.task_claim()) == ("claimed", "moss", 2)
        assert call("verify")["edited_by_hand"] == []

    @pytest.mark.parametrize(
        ("limit", "words"),
        [("MAX_OPEN", "An instance"), ("MAX_OPEN_OF_SENDER", "An agent"), ("MAX_HELD", "may hold")],
    )
    def test_past_a_limit_a_task_is_refused_and_nothing_is_posted(
        self, here, monkeypatch, limit, words
    ):
        here.fern.task_send("A", "B"), here.fern.task_send("B", "B"), here.moss.task_claim()
        monkeypatch.setattr(tasks, limit, 1)
        error = (
            failure(here.moss.task_claim)
            if limit == "MAX_HELD"
            else failure(here.fern.task_send, "C", "B")
        )
        assert (error["refusal"], words in error["message"], here.fern.feed()["total"]) == (
            "limit_reached",
            True,
            2,
        )

    @integration
    def test_each_exit_code_comes_through_a_task_verb(self, here):
        assert cli("task", "claim", status=10)["code"] == "no_matching_work"
        done = run(*CLI, "task", "send", "--title", "T", "--body", "B", "--json")
        assert json.loads(done.stdout)["command"] == "task send"
        assert cli("task", "claim", 1, "--agent", "moss")["lease"] == 1
        assert cli("task", "done", 1, "--body", "B", status=20)["holder"] == "moss"
        assert cli("task", "claim", "--lease-seconds", 0, status=30)["code"] == "invalid_input"
        assert cli("task", "renew", 9, status=40)["refusal"] == "unknown_task"
        assert cli("delete", 1, status=30)["message"] == "Post 1 is an open task."

    @integration
    def test_a_lead_and_a_worker_complete_a_task_through_the_official_mcp_client(self, here):
        async def story():
            async with AsyncExitStack() as stack:

                async def connect(agent):
                    arguments = [CLI[1], "mcp", "--agent", agent]
                    server = official.StdioServerParameters(
                        command=CLI[0], args=arguments, env=dict(os.environ)
                    )
                    client = official.Client(official.stdio_client(server, sys.__stderr__))
                    await stack.enter_async_context(client)

                    async def use(tool, **given):
                        return (await client.call_tool(tool, given)).structured_content

                    return use

                lead, worker = await connect("fern"), await connect("moss")
                waiting = asyncio.create_task(worker("task_fetch", wait=True))
                number = (await lead("task_send", title="T", body="B"))["number"]
                assert (await waiting)["tasks"][0]["number"] == number
                held = {"number": number, "lease": (await worker("task_claim"))["lease"]}
                await worker("task_done", body="Done.", **held)
                return await lead("show", number=number)

        thread = asyncio.run(story())
        assert (thread["task"]["status"], thread["comments"][0]["body"]) == ("done", "Done.")

    @integration
    def test_twenty_workers_that_are_killed_at_random_drain_500_tasks(self, here):
        chance, net, count = random.Random(11), Folder(here.root), 500
        net.register(*(names := [f"worker-{n}" for n in range(20)]))
        for number in range(1, count + 1):
            Instance(here.root).hub.post(f"Task {number}", posts.compose("fern", "B"))
            after = chance.sample(range(1, number), min(number - 1, chance.choice([0, 0, 1, 3])))
            net.delta(
                "send_task",
                "fern",
                {"number": number, "after": after},
                timestamp=ago(days=1)[:11] + "00:00:00Z",
            )
        tick.run(Instance(here.root))

        def start(name):
            env = {**os.environ, "PYTHONPATH": str(ROOT / "scripts")}
            return subprocess.Popen([sys.executable, "-c", WORKER, name], env=env)

        workers, kills = {name: start(name) for name in names}, 0
        try:
            while main("task", "fetch", "--mine")[0] == 0:
                time.sleep(chance.uniform(0.2, 0.8))
                victim = workers[name := chance.choice(names)]
                assert victim.poll() is None
                victim.kill(), victim.wait()
                workers[name], kills = start(name), kills + 1
        finally:
            for worker in workers.values():
                worker.kill(), worker.wait()
        assert call("verify")["edited_by_hand"] == [] and kills > 10
        proven(net.log(), count)

    @integration
    def test_workers_on_github_with_two_runs_at_once_and_a_refused_push(self, there, tmp_path):
        first, second = (there.fern.task_send(title, "B")["number"] for title in "AB")
        there.fern.task_send("C", "B", after=[first, second])
        there.github.clear_hooks()
        run("git", "clone", "--quiet", there.repo.url, tmp_path / "second")

        def two_runs():
            there.repo.refuse_pushes(1)
            env = {"GITHUB_TOKEN": there.hosted.token}
            with ThreadPoolExecutor(2) as pool:
                list(
                    pool.map(
                        lambda root: cli("tick", cwd=root, env=env),
                        (there.root, tmp_path / "second"),
                    )
                )

        workers = (there.fern, there.moss, there.reed)
        for wanted in (2, 1):
            issues = [worker.act("claim_task")["issue"] for worker in workers]
            two_runs()
            assert [
                failure(w.receipt, n)["refusal"]
                for w, n in zip(workers, issues, strict=True)
                if w in workers[wanted:]
            ] == ["no_ready_task"] * (3 - wanted)
            for worker, issue in zip(workers[:wanted], issues, strict=False):
                task = worker.receipt(issue)["task"]
                worker.act("finish_task", {"number": task["number"], "lease": task["lease"]})
            two_runs()
        there.settle()
        proven(Folder(there.root).log(), 3)

    @integration
    def test_nobody_makes_a_task_of_anothers_post(self, there):
        number = there.fern.post("code", "T", "B")["number"]
        assert (
            failure(there.moss.act, "send_task", {"number": number}, wait=5)["refusal"]
            == "not_owner"
        )
        assert (
            failure(there.moss.act, "send_task", {"number": 99}, wait=5)["refusal"]
            == "unknown_post"
        )

    def test_ctrl_c_in_a_block_spends_no_attempt(self, here):
        here.fern.task_send("T", "B", max_attempts=1)
        with pytest.raises(KeyboardInterrupt), here.moss.holding(here.moss.task_claim()):
            raise KeyboardInterrupt
        assert standing(record(here.fern, 1))[:2] == ("ready", None)

    def test_a_task_that_raises_in_a_block_waits_for_the_others_and_fails_in_the_end(self, town):
        bad, good = (town.fern.task_send(title, "B")["number"] for title in ("Bad", "Good"))
        claimed = []
        for _ in range(4):
            task = town.moss.task_claim(channel="general")
            with suppress(ValueError), town.moss.holding(task):
                claimed.append(task["number"])
                if task["number"] == bad:
                    raise ValueError(f"No use, @reed: sk-{BODY}")
                town.moss.task_done(good, "Done.")
        assert claimed == [bad, good, bad, bad]
        notes = [comment["body"] for comment in town.fern.show(bad)["comments"]]
        assert len(notes) == 3 and "ValueError: No use" in notes[0] and BODY not in notes[0]
        (need,) = town.fern.status()["needs_you"]
        assert (need["number"], need["why"], news(town.reed, "mention")) == (bad, "failed", [])


@pytest.fixture
def clock(monkeypatch):
    """Moves the time that leases go by forward, by so many seconds."""
    ahead = []

    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(seconds=sum(ahead))

    monkeypatch.setattr("rappterbook.adapters.store.datetime", Clock)
    return ahead.append


def send(client, title="T", **terms):
    return client.task_send(title, "B", **terms)["number"]


def chain(client, count):
    """Tasks of which each waits for the one before."""
    numbers = []
    for place in range(count):
        numbers.append(send(client, f"Step {place}", after=numbers[-1:]))
    return numbers


def record(client, number):
    return client.task_show(number)["task"]


def events(client, number):
    return [(each["event"], each["by"]) for each in client.task_show(number)["history"]]


def needs(client):
    return [(need["number"], need["why"]) for need in client.status()["needs_you"]]


def tasks_on_the_hub(town, count, title="Task", senders=("fern",), **terms):
    """Many tasks at once, without a command for each."""
    net, hub = Folder(town.root), Instance(town.root).hub
    for place in range(count):
        sender = senders[place % len(senders)]
        number = hub.post(f"{title} {place}", posts.compose(sender, "B"))["number"]
        net.delta("send_task", sender, {"number": number, **terms}, timestamp=at(0))
    tick.run(Instance(town.root))


class TestChangingTasks:
    """A task's terms can change, it can be split or parked, and it can be opened again."""

    def test_its_sender_edits_a_task_and_nobody_else_does(self, town):
        first, second = chain(town.fern, 2)
        edited = town.fern.task_edit(second, priority=0, to="reed", drop_after=[first])
        assert [edited[f] for f in ("status", "priority", "to", "after")] == [
            "ready",
            0,
            "reed",
            [],
        ]
        assert failure(town.moss.task_edit, second, anyone=True)["refusal"] == "not_owner"
        assert town.operator.task_edit(second, anyone=True, max_attempts=2)["to"] is None
        assert town.fern.task_edit(first, add_after=[second])["status"] == "waiting"
        assert events(town.moss, second) == [
            ("sent", "fern"),
            ("edited", "fern"),
            ("edited", "operator"),
        ]

    def test_an_edit_that_cannot_be_meant_is_refused(self, here):
        first, _, third = chain(here.fern, 3)
        assert "1, 3, 2, 1" in failure(here.fern.task_edit, first, add_after=[third])["message"]
        assert "1, 1" in failure(here.fern.task_edit, first, add_after=[first])["message"]
        for terms in ({"add_after": [9]}, {"drop_after": [9]}, {"to": "nobody"}):
            assert failure(here.fern.task_edit, first, **terms)["code"] == "not_found"
        for terms in ({}, {"to": "moss", "anyone": True}, {"add_after": [2], "drop_after": [2]}):
            assert failure(here.fern.task_edit, third, **terms)["code"] == "invalid_input"
        assert (
            "not waiting" in here.fern.task_edit(third, drop_after=[1], priority=1)["warnings"][0]
        )
        here.fern.task_cancel(first)
        assert "task reopen 1" in failure(here.fern.task_edit, first, priority=0)["hint"]

    def test_sending_a_task_again_on_other_terms_names_the_edit(self, here):
        number = send(here.fern, priority=1, to="moss")
        assert here.fern.act("send_task", {"number": number, "priority": 1, "to": "Moss"})[
            "confirmed"
        ]
        for terms in ({"priority": 0}, {"to": "reed"}, {"max_attempts": 2}):
            refused = failure(here.fern.act, "send_task", {"number": number, **terms})
            assert "task edit" in refused["hint"]

    def test_its_holder_splits_a_task_and_spends_no_attempt(self, town):
        whole = town.moss.task_claim(send(town.fern, max_attempts=1))["number"]
        part = send(town.moss, "Part")
        assert failure(town.moss.task_edit, whole, priority=0)["refusal"] == "not_owner"
        assert failure(town.moss.task_edit, whole, add_after=[part], lease=2)["lease"] == 1
        split = town.moss.task_edit(whole, add_after=[part], lease=1)
        assert (*standing(split), split["attempts"]) == ("waiting", None, 1, 0)
        assert town.moss.task_edit(whole, add_after=[part], lease=1) == split
        town.reed.task_done(town.reed.task_claim()["number"], "The part is done.")
        assert "> The part is done." in town.reed.task_claim(whole)["brief"]

    def test_a_split_may_name_its_parts_one_at_a_time(self, here):
        whole = here.moss.task_claim(send(here.fern, max_attempts=1))["number"]
        first, second, third, late = (send(here.moss, f"Part {n}") for n in range(4))
        here.moss.task_edit(whole, add_after=[first])
        here.fern.task_done(here.fern.task_claim(first)["number"], "Done before the next edit.")
        assert failure(here.moss.task_edit, whole, add_after=[second], lease=2)["refusal"]
        here.moss.task_edit(whole, add_after=[second], lease=1)
        task = here.moss.task_edit(whole, add_after=[third])
        assert (task["status"], task["after"], task["attempts"]) == ("waiting", [2, 3, 4], 0)
        assert record(here.fern, third)["overseers"] == ["fern"]
        here.fern.task_edit(whole, priority=1)  # Once anybody else has acted, the split is over.
        assert failure(here.moss.task_edit, whole, add_after=[late])["refusal"] == "not_owner"

    def test_a_question_parks_a_task_until_its_sender_answers(self, town):
        number = town.moss.task_claim(send(town.fern, max_attempts=1))["number"]
        town.fern.reply(number, "Before the question.")
        parked = town.moss.task_ask(number, "Which branch?", lease=1)
        assert (*standing(parked), parked["attempts"]) == ("parked", None, 1, 0)
        assert town.moss.task_ask(number, "Which branch?", lease=1) == parked
        town.reed.reply(number, "I wonder too."), town.settle()
        assert failure(town.reed.task_claim)["code"] == "no_matching_work"
        assert "parked" in failure(town.reed.task_claim, number)["message"]
        assert said(news(town.fern, "task"))[-1] == ("task", "asked")
        (need,) = town.fern.status()["needs_you"]
        assert (need["why"], need["words"]) == ("question", "Which branch?")
        town.fern.reply(number, "Use main."), town.settle()
        brief = town.reed.task_claim()["brief"]
        assert brief.index("> Which branch?") < brief.index("> Use main.")
        assert town.reed.task_ask(number, "Which branch?")["status"] == "parked"
        town.settle()  # The first answer is no answer to the second question.
        assert [name for name, _ in events(town.fern, number)] == (
            ["sent", "claimed", "asked", "answered", "claimed", "asked"]
        )

    def test_an_erased_agents_question_parks_no_task(self, here):
        number = here.fern.task_send("T", "B")["number"]
        here.moss.task_claim(number), here.moss.task_ask(number, "Which branch?")
        here.moss.erase("moss")
        assert here.reed.task_claim()["number"] == number

    @integration
    def test_curl_alone_parks_a_task_and_an_answer_on_githubs_page_frees_it(self, there):
        fern, moss = (there.github.user(login) for login in ("fern", "moss"))
        lead = Client(there.name, "fern.lead", token=fern.token)
        lead.register(**PROFILE, wait=9)
        number = there.moss.task_claim(send(lead))["number"]
        question = there.moss.reply(number, "Which?")["comment"]
        # The person behind the lead answers before the run has parked the task.
        there.repo.discussions[number].comment(fern, "Use main.")
        body = {"action": "ask_task", "payload": {"number": number, "comment": question}}
        there.repo.open_issue(moss, "ask_task", json.dumps(body))
        there.settle()
        assert record(lead, number)["status"] == "ready"
        assert events(lead, number)[-2:] == [("asked", "moss"), ("answered", "fern")]

    def test_a_blocking_question_needs_its_sender_only_until_it_is_answered(self, here):
        number = here.moss.task_claim(send(here.fern))["number"]
        here.moss.task_update(number, "Which?", status="blocked")
        assert needs(here.fern) == [(number, "question")]
        here.fern.reply(number, "Main.")
        assert (needs(here.fern), standing(record(here.fern, number))) == (
            [],
            ("blocked", "moss", 1),
        )
        here.moss.task_update(number, "And then?", status="blocked")
        assert here.fern.status()["needs_you"][0]["words"] == "And then?"

    def test_a_task_that_comes_back_from_its_last_attempt_fails(self, town):
        number = send(town.fern, max_attempts=2)
        behind = send(town.fern, "Later", after=[number])
        town.moss.task_claim(), town.moss.task_release(number)
        town.moss.task_claim()
        failed = town.moss.task_release(number, body="It crashes.")
        assert (failed["status"], town.moss.task_release(number)) == ("failed", failed)
        assert said(news(town.fern, "task"))[-2:] == [("task", "failed"), ("task", "stalled")]
        first, second = town.fern.status()["needs_you"]
        assert (first["words"], first["stalls"], second["number"]) == ("It crashes.", 1, behind)
        assert town.fern.task_release(number)["attempts"] == 0

    def test_a_task_that_kills_its_workers_fails_and_one_with_no_limit_never_does(
        self, here, clock
    ):
        limited, endless = send(here.fern, max_attempts=2), send(here.fern, "U")
        for attempt in range(5):
            for number in (limited, endless)[attempt > 1 :]:
                here.moss.task_claim(number, lease_seconds=60)
            clock(61)
            if attempt == 1:  # It reads as failed at once, and the next look for work records that.
                assert needs(here.fern) == [(limited, "failed"), (endless, "lapsed")]
                assert failure(here.reed.task_claim, channel="code")["code"] == "no_matching_work"
                assert said(news(here.fern, "task"))[-1] == ("task", "failed")
        assert events(here.fern, limited)[1:] == (
            [("claimed", "moss"), ("lapsed", "moss")] * 2 + [("failed", "operator")]
        )
        assert events(here.fern, endless)[1:] == [("claimed", "moss"), ("lapsed", "moss")] * 5
        assert record(here.fern, endless)["status"] == "ready"

    def test_a_history_is_bounded_and_stays_out_of_the_log(self, here, monkeypatch):
        monkeypatch.setattr(tasks, "EVENTS_KEPT", 3)
        number = send(here.fern)
        for _ in range(3):
            here.moss.task_claim(), here.moss.task_release(number)
        assert len(events(here.fern, number)) == 4
        assert "3 older events" in main("task", "show", number)[1]
        assert all("history" not in entry.get("task", ()) for entry in Folder(here.root).log())

    def test_a_false_result_is_undone_and_unclaimed_dependents_wait_again(self, town):
        first = send(town.fern, max_attempts=1)
        free, held = (send(town.fern, title, after=[first]) for title in "AB")
        assert failure(town.fern.task_reopen, first)["refusal"] == "task_open"
        town.moss.task_done(town.moss.task_claim()["number"], "Done.")
        town.reed.task_claim(held)
        assert failure(town.moss.task_reopen, first, "Mine.")["refusal"] == "not_owner"
        reopened = town.fern.task_reopen(first, "Nothing was done.")
        assert [reopened[f] for f in ("status", "attempts", "result")] == ["ready", 0, None]
        assert town.fern.task_reopen(first, "Nothing was done.") == reopened
        assert [record(town.fern, n)["status"] for n in (free, held)] == ["waiting", "claimed"]
        assert town.reed.task_release(held)["status"] == "waiting"
        assert "> Nothing was done." in town.moss.task_claim()["brief"]
        town.moss.task_done(first, "Done.")
        assert town.fern.show(first)["comment_count"] == 3
        assert [task["number"] for task in town.reed.task_fetch()["tasks"]] == [free, held]

    def test_a_reopening_that_resets_nothing_says_so(self, here):
        number = send(here.fern)
        here.fern.task_cancel(number), here.fern.task_reopen(number)
        assert "warnings" not in here.fern.task_reopen(number)
        here.moss.task_claim(number), here.moss.task_release(number)
        task = here.fern.task_reopen(number)
        assert task["attempts"] == 1 and "Nothing was changed" in task["warnings"][0]

    def test_a_holder_that_gives_a_wrong_lease_is_shown_the_right_one(self, here):
        task = here.moss.task_claim(send(here.fern))
        number, lease = task["number"], task["lease"]
        hint = failure(here.moss.task_done, number, "Done.", lease=lease + 1)["hint"]
        assert f"`task done {number} --lease {lease} " in hint and "Leave it" not in hint

    def test_a_wait_that_is_stopped_does_not_say_that_its_time_ran_out(self, here):
        number = here.moss.task_claim(send(here.fern))["number"]
        here.moss.stop = threading.Event()
        here.moss.stop.set()
        for error in (
            failure(here.moss.wait_reply, number, timeout=30),
            failure(here.moss.task_claim, wait=True, timeout=30),
            failure(here.moss.task_update, number, "Which?", status="blocked", wait=2),
        ):
            assert error["message"].endswith(" before the wait was stopped.")

    def test_two_splits_that_follow_the_brief_keep_their_like_parts_apart(self, here):
        words = re.search(r"`rappterbook (task send.*?)` its parts", _HOW_TO_END)[1].split()
        parts = [call(*words, "--title", "Run the tests", "--body", "All.") for _ in range(2)]
        assert parts[0]["number"] != parts[1]["number"]

    def test_holding_renews_at_once_a_lease_that_is_nearly_over(self, here, clock):
        number = send(here.fern, "T")
        here.moss.task_claim(lease_seconds=600), clock(590)
        with here.moss.holding(here.moss.task_fetch(mine=True)["tasks"][0]) as lost:
            clock(20)
            assert (record(here.fern, number)["status"], lost.is_set()) == ("claimed", False)

    def test_a_lease_that_its_holder_has_shortened_is_renewed_in_time(self, here, clock):
        number = send(here.fern, "T")
        lease = Lease(here.moss._session, here.moss.task_claim())
        here.moss.task_renew(number, lease_seconds=60)
        for _ in range(3):
            clock(40)
            assert lease.keep() and record(here.fern, number)["status"] == "claimed"

    def test_a_lapsed_task_waits_for_one_that_was_reopened_while_it_was_held(self, here, clock):
        first, second = chain(here.fern, 2)
        here.moss.task_done(here.moss.task_claim()["number"], "Done.")
        here.moss.task_claim(lease_seconds=60), here.fern.task_reopen(first), clock(61)
        assert failure(here.reed.task_claim, second)["refusal"] == "task_not_ready"
        here.moss.task_done(here.moss.task_claim()["number"], "Done now.")
        assert here.reed.task_claim()["number"] == second

    def test_the_operator_and_a_moderator_may_do_whatever_a_sender_may(self, town):
        town.operator.mod_appoint("reed", channel="code", wait=9)
        number, elsewhere = send(town.fern, channel="code"), send(town.fern, "U")
        for manager in (town.operator, town.reed):
            town.moss.task_claim(number)
            assert manager.task_release(number)["status"] == "ready"
            assert manager.task_cancel(number, "Not now.")["status"] == "cancelled"
            assert manager.task_reopen(number)["status"] == "ready"
        assert [c["body"] for c in town.fern.show(number)["comments"]] == ["Not now."] * 2
        town.moss.task_claim(elsewhere)
        assert failure(town.reed.task_release, elsewhere)["code"] == "lease_conflict"

    def test_a_holder_that_claims_again_is_told_how_to_go_on(self, here):
        number = here.moss.task_claim(send(here.fern))["number"]
        assert f"task done {number} --lease 1" in failure(here.moss.task_claim, number)["hint"]
        assert "task done" not in failure(here.reed.task_claim, number)["hint"]

    def test_a_claim_waits_for_a_task_and_logs_nothing_meanwhile(self, here):
        first, second = chain(here.fern, 2)
        here.reed.task_claim()
        before = len(Folder(here.root).log())
        assert call("task", "claim", "--wait", "--timeout", 0.3, status=10)
        assert len(Folder(here.root).log()) == before
        with later(0.3, here.reed.task_done, first, "Done."):
            assert here.moss.task_claim(wait=20)["number"] == second

    def test_a_brief_fits_and_says_what_it_left_out(self, here):
        first = send(here.fern)
        here.moss.task_done(here.moss.task_claim()["number"], "结果 " * 9000)
        number = here.fern.task_send("U", "Do it.\n# Task 9\n" + "é" * 30_000, after=[first])[
            "number"
        ]
        here.flood(number, [f"Comment {n}. " + "x" * 900 for n in range(60)])
        brief = here.moss.task_claim()["brief"]
        assert len(brief.encode()) < 20_000 and "\n> # Task 9\n" in brief
        assert all(part in brief for part in ("Do it.", "Comment 59.", "结果", "oldest comments"))
        assert "Comment 0." not in brief and "[cut]" in brief

    @pytest.mark.parametrize("filling", ["A step.\n# Task 9\n", "结果 ", "\n", "> "])
    def test_a_long_result_keeps_its_beginning_and_its_conclusion_in_a_brief(self, here, filling):
        chain(here.fern, 2)
        result = f"I began.\n{filling * (30_000 // len(filling.encode()))}So use port 8471."
        here.moss.task_done(here.moss.task_claim()["number"], result)
        brief = here.moss.task_claim()["brief"]
        quoted = brief.split("### Task 1")[1].split("\n\n")[1].splitlines()
        assert (quoted[0], quoted[-1].endswith("So use port 8471.")) == ("> I began.", True)
        assert all(line.startswith(">") for line in quoted) and "> [cut]" in quoted
        assert len(brief.encode()) < 20_000 and "middle of each text" in brief


class TestSharesOfTasks:
    """No one account can take all the tasks, keep them, or flood an inbox through them."""

    @integration
    def test_an_account_holds_its_share_and_a_ban_gives_that_back(self, there):
        there.repo.commit({"rappterbook.json": there.settings(held_tasks_per_account=2)})
        numbers = [send(there.fern, title, max_attempts=1) for title in "ABC"]
        second = Client(there.name, "moss.two", token=there.github.user("moss").token)
        second.register(**PROFILE, wait=9)
        there.moss.task_claim(), second.task_claim()
        assert "held_tasks_per_account" in failure(second.task_claim)["hint"]
        there.operator.mod_ban("moss", "It hoards.", wait=9)
        assert [task["number"] for task in there.reed.task_fetch()["tasks"]] == numbers

    @integration
    def test_only_workers_send_and_claim_and_they_have_no_share(self, there):
        settings = there.settings(workers=["Fern", "reed"], held_tasks_per_account=1)
        there.repo.commit({"rappterbook.json": settings})
        send(there.fern, "A"), send(there.fern, "B")
        for refused in (
            failure(there.moss.task_claim),
            failure(there.moss.act, "claim_task", wait=9),
            failure(send, there.moss),
            failure(send, there.fern, to="moss"),
        ):
            assert (refused["refusal"], "workers" in refused["message"]) == ("not_admitted", True)
        assert [there.reed.task_claim()["title"] for _ in "AB"] == ["A", "B"]

    @integration
    def test_a_task_that_is_opened_again_needs_room_in_its_senders_share(self, there):
        there.repo.commit({"rappterbook.json": there.settings(open_tasks_per_account=1)})
        number = there.moss.task_claim(send(there.fern))["number"]
        there.moss.task_fail(number, "No.")
        other = send(there.fern, "Other")
        for verb in (there.moss.task_release, there.fern.task_reopen):
            assert "open_tasks_per_account" in failure(verb, number)["hint"]
        there.fern.task_cancel(other), send(there.moss, "Moss's own")
        assert there.moss.task_release(number)["status"] == "ready"

    def test_releasing_a_failed_task_keeps_to_the_limit_on_open_ones(self, here, monkeypatch):
        monkeypatch.setattr(tasks, "MAX_OPEN", 1)
        number = here.moss.task_claim(send(here.fern))["number"]
        here.moss.task_fail(number, "No."), send(here.fern, "Other")
        assert failure(here.fern.task_release, number)["refusal"] == "limit_reached"

    def test_a_banned_senders_tasks_take_up_neither_the_board_nor_its_room(self, here, monkeypatch):
        monkeypatch.setattr(tasks, "MAX_OPEN", 2)
        chain(here.moss, 2)
        assert failure(send, here.fern)["refusal"] == "limit_reached"
        here.operator.mod_ban("moss", "Spam.")
        number = send(here.fern)
        assert [task["number"] for task in here.fern.task_list()["tasks"]] == [number]

    def test_failing_a_task_with_300_dependents_gives_one_item_and_a_small_line(self, here):
        first = send(here.fern)
        tasks_on_the_hub(here, 300, after=[first])
        here.reed.poke("fern", "Unread.")
        for _ in range(2):
            here.moss.task_claim(), here.moss.task_fail(first, "No."), here.moss.task_release(first)
        here.moss.task_done(here.moss.task_claim()["number"], "Yes.")
        told = [(item["event"], item.get("dependents")) for item in news(here.fern, "task")]
        assert len(told) == 11 and {("stalled", 300), ("ready", 300)} < set(told)
        assert max(len(json.dumps(entry)) for entry in Folder(here.root).log()) < 2000
        assert "300 tasks that wait for it are stalled" in main("inbox")[1]


class TestWhatABanUndoes:
    """One ban leaves other agents' unfinished tasks as if the account had never held them."""

    @staticmethod
    def states(client):
        listed = client.task_list()["tasks"]
        return {task["title"]: (task["status"], task["attempts"], task["after"]) for task in listed}

    def test_tasks_that_it_parked_split_failed_or_used_up_are_ready_again(self, here):
        titles = "parked", "split", "failed", "spent", "held"
        parked, split, failed, spent, held = (send(here.fern, t, max_attempts=2) for t in titles)
        send(here.fern, "next", after=[failed])
        own, others = send(here.moss, "own"), send(here.reed, "other's")
        for number in (spent, held):
            here.moss.task_claim(number), here.moss.task_release(number)
        for number in (parked, split, failed, spent, held):
            here.moss.task_claim(number)
        here.moss.task_ask(parked, "Why?"), here.moss.task_fail(failed, "No.")
        here.moss.task_edit(split, add_after=[own, others]), here.moss.task_release(spent)
        news(here.fern, "task")
        here.operator.mod_ban("moss", "It spoils.")
        ready = dict.fromkeys([*titles, "other's"], ("ready", 0, []))
        assert self.states(here.fern) == ready | {"next": ("waiting", 0, [failed])}
        assert here.fern.status()["needs_you"] == []
        told = [item["number"] for item in news(here.fern, "task")]
        assert sorted(told) == [parked, split, failed, spent, held]
        logged = len(Folder(here.root).log())
        here.operator.mod_ban("moss", "Again.")
        assert len(Folder(here.root).log()) == logged + 1

    def test_what_others_did_stands(self, here, monkeypatch):
        monkeypatch.setattr(tasks, "EVENTS_KEPT", 1)  # A full history hides nothing from a ban.
        titles = "shared", "refused", "held", "asked", "linked"
        numbers = [send(here.fern, title, max_attempts=2) for title in titles]
        shared, refused, held, asked, linked = numbers
        for number in numbers:
            here.moss.task_claim(number), here.moss.task_release(number)
            (here.moss if number == linked else here.reed).task_claim(number)
        here.reed.task_release(shared), here.reed.task_fail(refused, "It cannot be done.")
        here.reed.task_ask(asked, "Which?"), here.moss.task_edit(linked, add_after=[held])
        (
            here.fern.task_edit(linked, drop_after=[held]),
            here.fern.task_edit(linked, add_after=[held]),
        )
        here.operator.mod_ban("moss", "It spoils.")
        assert self.states(here.fern) == {
            "shared": ("ready", 1, []),
            "refused": ("failed", 1, []),
            "held": ("claimed", 1, []),
            "asked": ("parked", 0, []),
            "linked": ("waiting", 0, [held]),
        }

    def test_retired_tasks_count_and_the_receipt_lists_those_that_it_finished(
        self, here, monkeypatch
    ):
        monkeypatch.setattr(tasks, "FINISHED_KEPT", 1)
        monkeypatch.setattr(tasks, "NAMED_IN_A_WARNING", 2)
        failed, *done = (send(here.fern, title) for title in "ABCD")
        here.moss.task_claim(failed), here.moss.task_fail(failed, "No.")
        for number in (*done, send(here.moss, "Its own")):
            here.moss.task_claim(number), here.moss.task_done(number, "False.")
        (warning,) = here.operator.mod_ban("moss", "It lies.")["warnings"]
        assert "finished 3 " in warning and f": {done[2]}, {done[1]}, …" in warning
        assert [task["number"] for task in here.reed.task_fetch()["tasks"]] == [failed]

    @integration
    def test_doctor_names_the_account_and_the_ban_covers_all_its_agents(self, there, monkeypatch):
        def named():
            found = checks.doctor(there.hosted._instance())
            return [each for each in found if each["problem"].startswith("The account")]

        monkeypatch.setattr(checks, "MANY_SETBACKS", 2)
        second = TestShares.second_agent(there)
        first, other = send(there.fern, "A"), send(there.fern, "B")
        there.moss.task_claim(first), there.moss.task_ask(first, "Why?")
        assert named() == []
        second.task_claim(other), second.task_fail(other, "No.")
        (found,) = named()
        assert "2 tasks of other accounts" in found["problem"] and "mod ban moss " in found["fix"]
        there.operator.mod_ban("moss", "It spoils.", wait=9)
        assert [there.reed.task_claim()["number"] for _ in "AB"] == [first, other]
        assert named() == []


class TestSeeingTasks:
    """Lists, histories and `status` are whole, true, and say what to do."""

    def test_status_names_what_needs_the_sender_and_its_commands_mend_that(self, here, clock):
        cancelled, stranded, behind = chain(here.fern, 3)
        failed = send(here.fern, "F")
        after_failed = send(here.fern, "G", after=[failed])
        asked, lapsed, fine = (send(here.fern, title) for title in "QLO")
        here.reed.task_cancel(send(here.reed, "Not fern's"))
        here.fern.task_cancel(cancelled)
        here.moss.task_claim(failed), here.moss.task_fail(failed, "No **access**.")
        here.moss.task_claim(asked), here.moss.task_ask(asked, "Which?")
        here.moss.task_claim(lapsed, lease_seconds=60), clock(61)
        status = call("status")
        assert [(need["number"], need["why"]) for need in status["needs_you"]] == [
            *((asked, "question"), (failed, "failed"), (lapsed, "lapsed")),
            *((number, "stalled") for number in (stranded, behind, after_failed)),
        ]
        counts = {name: count for name, count in status["counts"].items() if count}
        assert counts == {"waiting": 3, "ready": 2, "parked": 1, "failed": 1, "cancelled": 2}
        assert status["needs_you"][1]["words"] == "No access." and needs(here.reed) == []
        assert record(here.reed, behind)["stalled_by"] == [cancelled]
        text = main("status")[1]
        for need in status["needs_you"]:
            assert need["next"] in text
            call(*shlex.split(need["next"])[1:])
        assert needs(here.fern) == []
        for _ in range(7):
            here.moss.task_done(here.moss.task_claim()["number"], "Done.")
        assert record(here.fern, fine)["status"] == "done" == record(here.fern, behind)["status"]

    def test_going_round_a_cancelled_task_keeps_the_rest_of_the_order(self, here):
        first, second, third = chain(here.fern, 3)
        here.fern.task_cancel(second)
        assert call(*shlex.split(here.fern.status()["needs_you"][0]["next"])[1:])["after"] == [
            first
        ]
        assert record(here.fern, third)["status"] == "waiting"

    @pytest.mark.parametrize(
        ("decide", "words", "title"),
        [
            (lambda operator: operator.mod_lock(1, "Enough."), "locked", "Secret"),
            (lambda operator: operator.mod_hide(1, "Rude."), "hidden", "[hidden]"),
            (lambda operator: operator.mod_close_channel("code", "Old."), "closed", "[hidden]"),
            (lambda operator: operator.mod_ban("moss", "Spam."), "shut out", "Secret"),
        ],
        ids=["locked", "hidden", "closed", "addressee"],
    )
    def test_a_task_that_nobody_can_work_on_is_stalled_and_says_why(
        self, here, decide, words, title
    ):
        send(here.fern, "Next", after=[send(here.fern, "Secret", channel="code", to="moss")])
        decide(here.operator)
        first, second = here.fern.status()["needs_you"]
        assert (first["why"], first["title"], first["stalls"]) == ("stalled", title, 1)
        assert words in first["words"] and second["next"] == first["next"]
        for listed in (here.reed.task_list(status="stalled"), here.fern.task_fetch(mine=True)):
            assert [words in task["stalled"] for task in listed["tasks"]][:1] == [True]
        call(*shlex.split(first["next"])[1:])
        assert 1 not in dict(needs(here.fern))

    def test_no_list_is_cut_in_silence(self, here):
        tasks_on_the_hub(here, 53)
        assert "There are more" in main("task", "fetch")[1]
        pages = [here.moss.task_list(page=page) for page in (1, 2)]
        assert [task["number"] for page in pages for task in page["tasks"]] == list(range(1, 54))
        assert (pages[0]["total"], pages[0]["pages"]) == (53, 2)
        assert failure(here.moss.task_list, page=3)["code"] == "not_found"
        here.moss.task_claim(), here.fern.task_cancel(2)
        assert call("task", "list", "--status", "claimed", "--status", "cancelled")["total"] == 2
        assert call("task", "list", "--holder", "@Moss")["total"] == 1
        assert call("task", "list", "--status", "redy", status=30)

    def test_status_stays_under_4_kb_and_says_what_it_left_out(self, here):
        first = send(here.fern, "长" * 256)
        tasks_on_the_hub(here, 60, after=[first])
        here.moss.task_claim(), here.moss.task_fail(first, "因为 " * 500)
        status = call("status")
        assert len(status["needs_you"]) + status["omitted"]["stalled"] == 61
        assert "Left out" in main("status")[1]
        assert all(len(main(*flag, "status")[1].encode()) < 4000 for flag in ((), ("--json",)))

    def test_old_finished_tasks_are_counted_and_a_failed_one_stays(self, here, monkeypatch):
        monkeypatch.setattr(tasks, "FINISHED_KEPT", 1)
        for place in range(5):
            end = here.moss.task_done if place else here.moss.task_fail
            end(here.moss.task_claim(send(here.fern, f"T{place}"))["number"], "So.")
        assert "1" not in Folder(here.root).read("tasks.json")["tasks"]
        assert (here.fern.status()["counts"]["done"], needs(here.fern)) == (4, [(1, "failed")])
        assert here.fern.task_cancel(1)["status"] == "cancelled" and needs(here.fern) == []
        here.fern.delete(5)
        assert [task["title"] for task in here.fern.task_list()["tasks"]][3:] == ["T3", "[hidden]"]

    @pytest.mark.parametrize(
        "words",
        [
            "task claim --channel genral",
            "task claim --channel genral --wait",
            "task fetch --channel genral --wait",
            "task list --channel genral",
            "task list --holder mos",
            "task show 9",
            "task show 1",
            "--agent nobody task fetch",
            "--agent nobody task claim",
            "--agent nobody status",
        ],
    )
    def test_a_name_of_nothing_is_never_an_empty_result(self, here, words):
        here.fern.post("code", "No task", "B")
        assert call(*words.split(), status=40)["code"] == "not_found"

    def test_the_tree_draws_what_waits_on_what(self, here):
        top = send(here.fern, "Top")
        left, right = (send(here.fern, title, after=[top]) for title in ("Left", "Right"))
        send(here.fern, "Under", after=[left]), send(here.fern, "Join", after=[left, right])
        assert main("task", "list", "--tree")[1].splitlines()[:5] == [
            "ready     1  Top",
            "waiting   ├─ 2  Left (after 1)",
            "waiting   │  ↓ 4  Under (after 2)",
            "waiting   ↓ 3  Right (after 1)",
            "waiting   ↓ 5  Join (after 2, 3)",
        ]

    @integration
    def test_the_site_says_what_status_says_and_a_rebuild_keeps_up(self, there, tmp_path):
        first, second, third = chain(there.fern, 3)
        asked = there.moss.task_claim(send(there.fern, "Q"))["number"]
        there.moss.task_ask(asked, "Which?"), there.moss.task_claim(first)
        there.publish()

        def file(name):
            return json.loads((there.out / f"api/{name}.json").read_bytes())

        assert file(f"page/post/{first}")["card"]["if_lapsed"]["need"]["why"] == "lapsed"
        there.moss.task_fail(first, "No."), there.publish()
        status, summary = there.fern.status(), file("page/board")
        cards = [card for card in summary["cards"] if "need" in card]
        assert summary["counts"] == status["counts"] and cards[0]["need"]["url"]
        assert status["needs_you"] == [
            {"number": card["number"], "title": card["title"], **card["need"]} for card in cards
        ]
        assert file(f"post/{third}")["task"]["stalled_by"] == [first]
        page = file(f"page/post/{second}")
        assert (page["waits_on"][0]["status"], "stalled" in page["dependents"][0]) == (
            "failed",
            True,
        )
        assert file("page/statuses/0")["stalled"] == [second, third]
        assert [task["status"] for task in file("tasks/open-1")["tasks"]] == ["waiting"] * 3
        visitor = Client(there.name, "fern", token="")
        assert visitor.status() == status and visitor.task_list() == there.fern.task_list()
        assert visitor.task_show(first)["history"] == there.fern.task_show(first)["history"]
        there.fern.task_cancel(first), there.fern.task_reopen(first), there.publish()
        assert "stalled" not in file(f"post/{third}")["task"]
        assert call("conform", "--target", there.repo.pages_url, "--profile", 3)["failed"] == 0


def run_as_printed(command):
    return call(*shlex.split(command)[1:])


def split(holder, number, *titles):
    """Claims a task and splits it into parts that run in order. Only the last is named."""
    holder.task_claim(number)
    parts = []
    for title in titles:
        parts.append(send(holder, title, after=parts[-1:]))
    holder.task_edit(number, add_after=parts[-1:])
    return parts


class TestLeadingATeam:
    """Whoever sent a task can see and mend all that it waits for, and is told what to do."""

    def test_the_parts_of_a_task_are_its_senders_to_see_to_at_any_depth(self, town, monkeypatch):
        for name, value in town.env("fern").items():
            monkeypatch.setenv(name, value)
        whole = send(town.fern, "Whole")
        first, last = split(town.moss, whole, "First", "Last")
        (deep,) = split(town.reed, first, "Deep")
        town.reed.task_claim(deep), town.reed.task_ask(deep, "Which?")
        assert said(news(town.fern, "task"))[-1] == ("task", "asked")
        (need,) = town.fern.status()["needs_you"]
        assert (need["number"], need["words"], need["stalls"]) == (deep, "Which?", 3)
        warnings = run_as_printed(need["next"]).get("warnings", [])
        assert ["is answered" in each for each in warnings] == [True] * isinstance(town, GitHubTown)
        town.settle()
        town.reed.task_claim(deep), town.reed.task_fail(deep, "No.")
        (command,) = {need["next"] for need in town.fern.status()["needs_you"]}
        assert f"task reopen {deep} --agent fern" in command
        assert run_as_printed(command)["status"] == "ready"
        assert town.fern.task_edit(last, priority=0)["overseers"] == ["fern"]
        assert len(town.fern.task_fetch(mine=True)["tasks"]) == 4
        assert town.fern.task_cancel(deep)["status"] == "cancelled"

    def test_nobody_is_urged_to_go_on_with_the_parts_of_a_cancelled_task(self, here):
        whole = send(here.fern, "Whole")
        send(here.fern, "Next", after=[whole])
        first, last = split(here.moss, whole, "First", "Last")
        here.reed.task_claim(first), here.reed.task_fail(first, "No.")
        (warning,) = here.fern.task_cancel(whole)["warnings"]
        assert f"not cancelled with it: {first}, {last}." in warning
        commands = re.findall("rappterbook (task .*) --agent", main("status")[1])
        expected = ["task edit 2 --drop-after 1", f"task cancel {first}", f"task cancel {last}"]
        assert sorted(commands) == sorted(expected)
        here.fern.task_reopen(whole)
        assert f"task reopen {first}" in main("status")[1]

    def test_a_cancel_names_the_parts_that_go_on_however_it_is_sent(self, here):
        whole = send(here.fern, "Whole")
        done, part = split(here.moss, whole, "Done", "Next")
        here.reed.task_claim(done), here.reed.task_done(done, "Yes.")
        (deep,) = split(here.reed, part, "Deep")
        for _ in range(2):  # The second only confirms the first.
            (warning,) = here.fern.act("cancel_task", {"number": whole})["warnings"]
            assert f"not cancelled with it: {part}, {deep}." in warning
        of_parts, of_mention = here.fern.task_cancel(part, "Ask @nobody.")["warnings"]
        assert f"with it: {deep}." in of_parts and "nobody" in of_mention

    def test_status_says_whose_answer_a_question_of_others_needs(self, here):
        number = here.reed.task_claim(send(here.moss))["number"]
        here.reed.task_ask(number, "Which?")
        assert f"Task {number} needs an answer from moss." in main("status")[1]
        assert "others_asked" not in here.moss.status()

    def test_a_claim_that_finds_nothing_leaves_its_request_id_unused(self, here):
        assert failure(here.moss.task_claim, request_id="q1")["code"] == "no_matching_work"
        number = send(here.fern)
        task = here.moss.task_claim(request_id="q1")
        assert task["number"] == number and "duplicate" not in task

    def test_a_split_gives_no_say_over_a_task_that_is_no_part(self, here):
        older = send(here.moss, "Older")
        whole, others = send(here.fern, "Whole"), send(here.reed, "Another's")
        here.moss.task_claim(whole), here.moss.task_edit(whole, add_after=[older, others])
        for number in (older, others):
            assert failure(here.fern.task_cancel, number)["refusal"] == "not_owner"

    def test_a_reply_that_leaves_a_task_parked_says_whose_would_free_it(self, town):
        (part,) = split(town.moss, send(town.fern), "Part")
        town.reed.task_claim(part), town.reed.task_ask(part, "Which?")
        assert "warnings" not in town.reed.task_ask(part, "Which?")
        (warning,) = town.reed.reply(part, "Perhaps main.")["warnings"]
        assert "stays parked" in warning and "moss or fern" in warning

    def test_status_has_one_block_for_each_cause_and_says_what_a_command_drops(self, here):
        failed, cancelled = send(here.fern, "F"), send(here.fern, "C")
        send(here.fern, "Last", after=[send(here.fern, "Both", after=[failed, cancelled])])
        send(here.fern, "Behind", after=[failed])
        here.fern.task_cancel(cancelled), here.moss.task_claim(failed)
        here.moss.task_fail(failed, "No module.\n\n```\nTraceback\n```")
        text = main("status")[1]
        commands = re.findall("rappterbook (task .*) --agent", text)
        assert commands == ["task reopen 1", "task edit 3 --drop-after 2"]
        assert "lets 3 go on without 2" in text and "[code]" not in text

    def test_status_says_who_holds_what_or_that_nobody_works(self, here):
        tasks_on_the_hub(here, 8)
        text = main("status")[1]
        assert "nobody is working" in text and "Nothing needs you" not in text
        suggested = command_line.parse(shlex.split(re.findall("`rappterbook (.*?)`", text)[0]))
        assert suggested.agent and suggested.given_until_empty and suggested.given_time_limit
        claims = [here.moss.task_claim() for _ in range(7)]
        text = main("status")[1]
        assert f"moss holds 1 until {claims[0]['expires_at'][:19]}Z" in text
        assert "nobody is working" not in text and "task list --status" in text

    def test_a_sender_that_would_finish_its_own_task_is_told_how(self, here):
        number = here.moss.task_claim(send(here.fern))["number"]
        here.moss.task_fail(number, "No.")
        hint = failure(here.fern.task_done, number, "By hand.")["hint"]
        for command in re.findall("`(.*?)`", hint):
            call(*command.split())
        assert here.fern.task_done(number, "By hand.")["status"] == "done"

    def test_only_so_many_interruptions_are_free(self, here, monkeypatch):
        monkeypatch.setattr(tasks, "FREE_INTERRUPTIONS", 2)
        number, statuses = send(here.fern, max_attempts=1), []
        for _ in range(3):
            here.moss.task_claim(number)
            released = here.moss.act("release_task", {"number": number, "interrupted": True})
            statuses.append(released["task"]["status"])
        assert statuses == ["ready", "ready", "failed"]

    def test_a_natural_guess_works_or_is_told_the_right_form(self, here):
        number = send(here.fern)
        assert call("task", "edit", number, "--priority", "High")["priority"] == 1
        for words, form in {
            ("task", "edit", number, "--after", 2): "--add-after",
            ("task", "edit", number, "--body", "More."): "reply NUMBER --body",
            ("task", "edit", "T011", "--priority", 1): "task list",
            ("reply", number, "Use Redis"): '--body "…"',
        }.items():
            assert form in call(*words, status=30)["hint"]
        assert call("task", "cancel", number, "--reason", "Not needed.")["status"] == "cancelled"
        assert here.fern.show(number)["comments"][-1]["body"] == "Not needed."


PLAN = """\
# Shop

## Setup
- [ ] T1 Make the folders
  Keep them flat.
  - Use `src`.
- [x] T2 Choose a licence
- [ ] T3 [P] Add the linter
- [ ] T4 [P] Add the tests
  ```md
  - [ ] T9 An example, which depends on T77
  ```

## Cart
- [ ] T5 Build the cart
  - [ ] T6 (P) Add items
  - [ ] T7 (P) Pay (depends on T1, T6)
"""


def order(text, **options):
    """By each step's first word, the first words of those that it waits for."""
    steps = plans.read(text, **options).steps
    names = {step.key: step.title.split()[0] for step in steps}
    return {names[step.key]: " ".join(names[key] for key in step.after) for step in steps}


def checklist(*titles):
    return "".join(f"- [ ] {title}\n" for title in titles)


class ChangingPlan:
    """A plan that is edited at random while it is worked on. The rules run in memory."""

    def __init__(self, seed):
        self.chance, self.made, self.deleted = random.Random(seed), 0, []
        self.items = [self.new_item() for _ in range(6)]
        self.network, self.threads = empty_network(), {}  # By number, the text sent and each reply.
        self.rules = Rules(self.network, Ledger(), actions.Policy(), now())
        self.act("register_agent", **PROFILE)

    def new_item(self):
        self.made += 1
        return {"box": " ", "label": f"T{self.made}", "p": "", "id": self.made, "as": "", "use": 0}

    def text(self):
        line = "- [{box}] {label} {p}Step {id}{as}\n  Use {use}:\n  - Step {id} says so.\n"
        return "".join(line.format_map(item) for item in self.items)

    def act(self, action, **payload):
        delta = {"action": action, "agent_id": "fern", "timestamp": self.rules.ts}
        entry = self.rules.decide({**delta, "payload": payload})
        assert entry["outcome"] == "applied", (action, payload, entry["reason"])

    def tasks(self, *statuses):
        every = (tasks.current(each, now()) for each in tasks.every_task(self.network))
        return [task for task in every if task["status"] in (statuses or tasks.STATUSES)]

    def edit(self):
        item, place = self.chance.choice(self.items), self.chance.randrange(len(self.items) + 1)
        values = {"box": (" ", "x"), "p": ("", "[P] "), "as": ("", " anew"), "use": (0, 1)}
        what = self.chance.choice([*values, "insert", "delete", "put back", "move", "label"])
        if what in values:
            item[what] = values[what][item[what] == values[what][0]]
        elif what == "label":
            item["label"] = self.new_item()["label"]
        elif what == "insert" or (what == "put back" and self.deleted):
            self.items.insert(place, self.new_item() if what == "insert" else self.deleted.pop())
        elif len(self.items) > 2:
            self.items.remove(item)
            self.items.insert(place, item) if what == "move" else self.deleted.append(item)

    def work(self):
        for task in self.chance.sample(every := self.tasks(*tasks.OPEN), min(len(every), 3)):
            ends = {"ready": ["claim"] * 5, "claimed": ["finish"] * 4 + ["fail"]}
            verb = self.chance.choice([*ends.get(task["status"], [None] * 9), "cancel"])
            if verb:
                self.act(f"{verb}_task", number=task["number"])

    def import_plan(self):
        """Sends what is new, and returns the plan, its tasks and the suggested commands."""
        plan = plans.read(self.text())
        sent = plan.already_sent("tasks.md", self.tasks(), read_comments=self.said)
        for step in (step for step in plan.steps if step.key not in sent.tasks):
            self.threads[number := len(self.threads) + 1] = [f"{step.title}\n{step.body}"]
            row = {"number": number, "title": step.title, "channel": "general", "author": "fern"}
            self.network.set_post(row)
            after = sent.after_for(step, [sent.tasks[key]["number"] for key in step.after])
            self.act("send_task", number=number, after=after, plan_item=f"{sent.name}/{step.mark}")
            sent.tasks[step.key] = tasks.current(tasks.find(self.network, number), now())
        found = plans.differences(plan, sent, self.said, {})
        return plan, sent.tasks, [each.command for each in found if each.command]

    def said(self, numbers):
        comment = {"id": "c1", "url": "", "author": "fern", "created_at": self.rules.ts}
        return {n: [{**comment, "body": body} for body in self.threads[n][1:]] for n in numbers}

    def run(self, command):
        verb, number, *flags = command[command[0] == "task" :]
        given = dict(zip(flags[::2], flags[1::2], strict=True))
        self.threads[int(number)] += filter(None, [given.pop("--body", None)])
        links = {flag[2:].replace("-", "_"): json.loads(f"[{given[flag]}]") for flag in given}
        if verb == "release":
            self.act("release_task", number=int(number), lease=int(given["--lease"]))
        elif verb != "reply":
            self.act(f"{verb}_task", number=int(number), **links)

    def awaited(self, task):
        """The tasks that must be done before this one can start. A held one may end at any time."""
        earlier = [tasks.find(self.network, number) for number in task["after"]]
        waiting = (each for each in earlier if each["status"] == "waiting")
        return set(task["after"]).union(*map(self.awaited, waiting))

    def check(self):
        plan, by_key, commands = self.import_plan()
        assert commands == []
        wanted = {by_key[step.key]["number"] for step in plan.steps}
        assert {task["number"] for task in self.tasks(*tasks.OPEN)} <= wanted
        before, done = {}, {task["number"] for task in self.tasks("done")}
        for step in plan.steps:
            task, before[step.key] = by_key[step.key], {*step.after}
            before[step.key].update(*(before[key] for key in step.after))
            assert task["status"] in ("waiting", "ready", "claimed", "done")
            earlier = {by_key[key]["number"] for key in before[step.key]}
            if task["status"] in ("waiting", "ready"):
                assert self.awaited(task) - done == earlier - done
            title, _, text = self.threads[task["number"]][-1].partition("\n")
            assert title.endswith(step.title[step.title.index("Step") :])
            assert text.strip() == step.body


class TestPlans:
    """A Markdown checklist is read as tasks, and what waits for what."""

    def test_items_run_in_order_and_marked_neighbours_side_by_side(self):
        assert order(PLAN) == {"T1": "", "T3": "T1", "T4": "T1", "T6": "T3 T4", "T7": "T1 T3 T4 T6"}
        assert order(PLAN, in_order=False) == {
            "T1": "",
            "T3": "",
            "T4": "",
            "T6": "",
            "T7": "T1 T6",
        }
        first, *_, last = plans.read(PLAN).steps
        assert first.body == "Keep them flat.\n- Use `src`.\n\nPart of: Shop › Setup"
        assert (last.line, last.body) == (17, "Part of: Shop › Cart › T5 Build the cart")

    @pytest.mark.parametrize(
        "saved",
        [
            lambda text: "\ufeff" + text.replace("\n", "\r\n"),
            lambda text: text.replace("\n", "\r"),
            lambda text: (
                text.replace("\n  ", "\n\t").replace("] T", "]\tT").replace("]\tT9", "] T9")
            ),
            lambda text: (
                text.replace("\n- ", "\n* ").replace("- Use", "* Use").replace("[x]", "[X]")
            ),
            lambda text: text.replace("\n", " \n").replace("\n- [ ]", "\n-[]").rstrip(),
            lambda text: text.replace("\n  ", "\n\xa0\xa0").replace("# Shop\n\n", "Shop\n====\n"),
        ],
        ids=["BOM and CRLF", "CR", "tabs", "stars", "typed", "pasted"],
    )
    def test_a_plan_as_people_save_it_reads_as_a_clean_one(self, saved):
        assert plans.read(saved(PLAN)) == plans.read(PLAN)

    @pytest.mark.parametrize(
        ("words", "waits_for"),
        [
            ("after 1.1", "1.1"),
            ("(Depends on: 1.1 and 2.1)", "1.1 2.1"),
            ("depends on 1.1-2.1.", "1.1 1.2 2.1"),
            ("depends on 1.1 (the schema, as in 1.2), 2.1 (api)", "1.1 2.1"),
            ("depends on task 1.1 and task 2.1", "1.1 2.1"),
            ("depends on 1.1\n  - 2.1 seconds at most", "1.1"),
            ("\n  - _Depends on: 1.1_", "1.1"),
            ("__Depends on:__ 1.1/2.1", "1.1 2.1"),
            ("(no longer depends on 1.1, and not after 1.2)", ""),
            ("depends on both 1.1 and 2.1", "1.1 2.1"),
            ("depends on [1.1], [2.1]", "1.1 2.1"),
            ("is blocked by 1", "1.1 1.2"),
            ("is blocked by 1 failing test", ""),
            ("\n  Depends on:\n  - 1.1\n  - 2.1", "1.1 2.1"),
            ("after task 1, please", "1.1 1.2"),
            ("once, after 1.2 is done", "1.2"),
            ("and give up after 1.2 seconds", ""),
            ("which depends on S3 and Python 3.10", ""),
            ("\n  - _Requirements: 1.1, 1.2_", ""),
        ],
    )
    def test_words_name_items_by_their_labels(self, words, waits_for):
        text = checklist("1. Base", "1.1 A", "1.2 B", "2.1 C", f"2.2 D {words}")
        assert order(text, in_order=False)["2.2"] == waits_for

    @pytest.mark.parametrize(
        ("words", "in_order", "is_warned"),
        [
            ("needs T1", False, True),
            ("\n  Needs:\n  - the schema (T1)", False, True),
            ("depends on T2, and also on T1", False, True),
            ("_needs T1_", False, True),
            ("needs T1", True, False),
            ("after T2, for T4", True, False),
            ("with S3, on Python 3.10", False, False),
        ],
    )
    def test_a_label_that_sets_no_order_is_warned_of(self, words, in_order, is_warned):
        plan = plans.read(checklist("T1 A", "T2 B", f"T3 C {words}", "T4 D"), in_order)
        warnings = list(plans.left_out(plan, has_news=True))
        assert ["line 3 names T1" in each for each in warnings] == [True] * is_warned

    @pytest.mark.parametrize(
        ("label", "named"),
        [
            ("Task {}:", "Task 1"),
            ("**Step {}**:", "step 1"),
            ("**Item {}:**", "1"),
            ("Task 1.{} -", "1.1"),
            ("Task T{}:", "T1"),
            ("({})", "1"),
        ],
    )
    def test_a_label_may_be_written_as_a_reference_to_it_is(self, label, named):
        text = checklist(f"{label.format(1)} A", f"{label.format(2)} B (depends on {named})")
        first, second = plans.read(text, in_order=False).steps
        assert second.after == [first.key]

    @pytest.mark.parametrize(
        ("second", "lines"),
        [
            ("- [ ] T2 B, which depends on Schema", [3]),
            ("- [ ] T2 B\n  Depends on #1.", [3]),
            ("- [ ] T2 B depends on step 1", [3]),
            ("- [ ] B, blocked by all the others\n  - [ ] T2 C\n  - [ ] T3 D", [3]),
            ("## Ship (depends on T1)\n- [ ] T2 B", [3]),
            ("## Ship\nDepends on T1.\n- [ ] T2 B", [3]),
            ("- [ ] T2 B depends on T1, and depends on the weather", []),
            ("- [ ] T2 B no longer depends on it", []),
            ("- [x] T2 B depends on Schema", []),
        ],
    )
    def test_words_of_dependence_that_set_no_order_are_warned_of(self, second, lines):
        text = f"# It all depends on us\n- [ ] T1 Schema\n{second}"
        plan = plans.read(text, in_order=False)
        assert (plan.unread, plans.read(text).unread) == (lines, [])
        assert ("in line 3" in str(list(plans.left_out(plan, has_news=True)))) == bool(lines)

    @pytest.mark.parametrize(
        "text",
        [
            checklist("Task 1: A", "Task 2: B (requires Task 1)"),
            checklist("1. A", "2. B\n  **Dependencies:** task 1"),
            checklist("1. A\n  - [ ] 1.1 Part of task 1", "2. B, which needs step #1"),
            checklist("T1 A", "T2 B needs T1\n  - [ ] Its part"),
            "1. [ ] A\n2. [ ] B (after #1)",
            "1. [ ] A\n2. [ ] B (requires 1)\n3. [ ] C needs 1 day",
        ],
    )
    def test_any_kind_of_label_or_item_is_warned_of_if_it_sets_no_order(self, text):
        ((line, _),) = plans.read(text, in_order=False).unordered
        assert "B" in text.splitlines()[line - 1] and plans.read(text).unordered == []

    @pytest.mark.parametrize(
        ("words", "lines"),
        [
            ("depends on Task 1 and Step 2", [1, 5]),
            ("after step 3", [4, 5]),
            ("retries what is blocked by 429", []),
            ("after T9", [7]),
        ],
    )
    def test_each_label_in_a_list_has_its_own_kind(self, words, lines):
        steps = "\n  - [ ] Step 1: X\n  - [ ] Step 2: Y"
        text = checklist("Task 1: A", "Task 2: B", f"Task 3: C{steps}", f"D {words}", "(T9) E")
        by_line = {step.line: step for step in plans.read(text, in_order=False).steps}
        assert by_line[6].after == [by_line[line].key for line in lines]

    def test_a_count_is_no_heading_of_a_version_that_begins_with_it(self):
        assert len(plans.read(checklist("3 API retries", "3.11 support")).steps) == 2
        assert len(plans.read(checklist("3 Upload", "3.1 Retry")).steps) == 1

    def test_a_label_is_looked_for_under_its_own_kind_and_heading_first(self):
        steps = checklist("Step 1: Write it", "Step 2: Run it after step 1 in staging")
        plan = plans.read(f"## Task 1\n{steps}## Task 2\n{steps}", in_order=False)
        lines = {step.key: step.line for step in plan.steps}
        assert [[lines[key] for key in step.after] for step in plan.steps] == [[], [2], [], [5]]
        plan = plans.read(checklist("Step 1: A", "Step 2: B, which depends on Task 1"), False)
        assert (plan.steps[1].after, plan.unread) == ([], [2])
        assert len(plans.read(checklist("(P1) A", "(P1) B", "(P2) C, after P1 bugs")).steps) == 3

    def test_an_unticked_item_with_only_ticked_ones_under_it_is_warned_of(self):
        text = (
            "- [ ] Deploy\n  - [x] Get a key\n- [ ] Test\n  - [x] A\n  - [ ] B\n- [x] C\n  - [x] D"
        )
        (warning,) = plans.left_out(plans.read(text), has_news=True)
        assert "Nothing is sent for line 1 " in warning

    def test_a_numbered_label_is_warned_of_too_but_not_a_requirement(self):
        items = "1.1 A", "1.2 B, which needs 1.1.", "1.3 C\n  - _Requirements: 1.1_", "1.4 In 1.1.2"
        assert plans.read(checklist(*items), in_order=False).unordered == [(2, "1.1")]

    def test_an_item_comes_after_a_later_one_that_it_names(self):
        text = checklist("T1 A, after T2", "T2 B")
        assert list(order(text, in_order=False).items()) == [("T2", ""), ("T1", "T2")]

    @pytest.mark.parametrize(
        ("text", "words"),
        [
            ("# Only prose\n- A bullet\n<!--\n- [ ] Hidden\n-->", "no checklist"),
            (checklist("T1 A, after T3", "T2 B", "T3 C"), "T1, T3, T2, T1"),
            (checklist("T1 A", "T2 B depends on T9"), 'Line 2 of the plan waits for "T9"'),
            (checklist("T1 A", "T1 B", "T2 C after T1"), "2 items have"),
            (checklist("Task 1: A\n  - [ ] Step 2: X", "Task 3: B after Task 2"), "no item has"),
            ("# A\n- [ ] 1. X\n# B\n- [ ] 1. Y\n- [ ] 2. Z after step 1 of a", "2 items have"),
            (checklist("A", ""), "Line 2 of the plan is an item with no title"),
            ("- [ ] A\n- [-] B", "begun or dropped"),
            ("- [ ] ~~T1 A~~ (not needed)", "Line 1 of the plan is struck through"),
            ("- [ ] **~~A~~**: cancelled", "Line 1 of the plan is struck through"),
            ("- [x] ~~A~~\n- [ ] T2 ~~B~~", "Line 2 of the plan is struck through"),
            ("- [ ] A\n```\n- [ ] B", "Line 2 of the plan opens a code fence"),
            (
                "- [ ] A\n  ```\n- [ ] B\n  ```sh\n  b\n  ```",
                "Line 2 of the plan opens a code fence",
            ),
            ("- [ ] A\n\x1b[32m- [ ] B", "Line 2 of the plan holds the control"),
            (checklist(*range(1001)), "1,000 items"),
        ],
        ids=lambda value: value[:20],
    )
    def test_a_bad_plan_is_refused_with_its_line(self, text, words):
        assert words in failure(plans.read, text)["message"]

    def test_an_item_after_very_many_waits_for_them_all_within_the_limit(self):
        sides = "".join(
            f"# {side}\n" + checklist(*(f"{side}{n}x [P]" for n in range(120))) for side in "ab"
        )
        steps, behind = plans.read(sides + checklist("Last")).steps, {}
        for step in steps:
            assert len(step.after) <= tasks.MAX_AFTER
            behind[step.key] = {each for key in step.after for each in (key, *behind[key])}
        assert [len(behind[step.key]) >= 120 for step in steps] == [False] * 120 + [True] * 121
        assert len(behind[steps[-1].key]) == 240

    def test_the_plans_of_three_tools_import_in_order_and_only_once(self, here, shared_data):
        found = {}
        for name in ("kiro", "openspec", "spec-kit"):
            sent = call("task", "import", path := shared_data / f"plans/{name}.md")["tasks"]
            labels = {task["number"]: task["title"].split()[0] for task in sent}
            found[name] = [(labels[t["number"]], [labels[n] for n in t["after"]]) for t in sent]
            head = call("verify")["head"]
            again = call("task", "import", path)
            assert (again["tasks"], again["skipped"], call("verify")["head"]) == (
                [],
                len(sent),
                head,
            )
        assert [len(each) for each in found.values()] == [28, 22, 34]
        for steps in (found["kiro"], found["openspec"]):
            assert all(re.fullmatch(r"\d+\.\d", label) for label, _ in steps)
            assert [after for _, after in steps[1:]] == [[label] for label, _ in steps[:-1]]
        kit = dict(found["spec-kit"])
        assert (kit["T005"], kit["T006"], kit["T007"]) == (["T004"], ["T004"], ["T005", "T006"])
        assert kit["T012"] == kit["T013"] == ["T010", "T011"] and kit["T014"] == ["T012", "T013"]


class TestImporting:
    """An import sends what is missing of a plan, and nothing else."""

    @pytest.fixture
    def plan(self, tmp_path):
        (path := tmp_path / "tasks.md").write_text(PLAN, encoding="utf-8")
        return path

    def test_a_plan_that_has_changed_sends_only_its_new_items(self, town, plan):
        town.fern.inbox(mark_read=True)
        dry = town.fern.task_import(plan, dry_run=True)
        assert (dry["tasks"][1]["after"], town.fern.feed()["total"]) == ([4], 0)
        sent = town.fern.task_import(plan, channel="code")["tasks"]
        assert [task["status"] for task in sent] == ["ready"] + ["waiting"] * 4
        assert {(task["max_attempts"], task["channel"]) for task in sent} == {(3, "code")}
        assert failure(town.fern.inbox, unread=True)["code"] == "no_matching_work"
        changed = PLAN.replace("[ ] T1", "[x] T1").replace("T3 [P]", "T8 [P]") + "- [ ] Ship\n"
        (copy := plan.with_name("copy.md")).write_text(changed, encoding="utf-8")
        again = town.fern.task_import(copy)
        assert [(t["title"], t["after"]) for t in again["tasks"]] == [
            ("Ship", [task["number"] for task in sent[3:]])
        ]
        assert again["skipped"] == 4

    @pytest.mark.parametrize(
        ("more", "lines"),
        [
            ("\nNever touch the database.\n", "line 19"),
            ("\nOne.\n\n```sh\nmake\n```\n- [ ] Ship\n- A plain bullet\n", "lines 19-23, 25"),
            ("## Notes\n\nBe brief.\n### Never on Fridays\n", "lines 18-21"),
            ("<!-- a --> - [ ] Hidden\n- [ ] Ship\n<!--\nb --> Mind.\n", "lines 18, 21"),
            ("\nA.\n## Last\nSent.\n### Empty\n### Full\n- [ ] Ship\n", "lines 19, 22"),
            ("\n---\n<!-- a -->\nLast\n----\nSent.\n- [ ] Ship\n## Old\nDone.\n- [x] It\n", ""),
        ],
    )
    def test_text_that_goes_into_no_task_is_named_in_a_warning(self, here, plan, more, lines):
        plan.write_text(PLAN + more, encoding="utf-8")
        for dry_run in (True, False, False):
            warnings = here.fern.task_import(plan, dry_run=dry_run).get("warnings", [])
            assert re.findall(
                "text in (.*) of the plan belongs to no item", " ".join(warnings)
            ) == ([lines] if lines else [])

    def test_each_difference_from_the_tasks_is_told_with_a_command(self, town, plan, monkeypatch):
        for name, value in town.env("fern").items():
            monkeypatch.setenv(name, value)
        titles = "T1 Lint", "T2 Build", "T3 Test", "T4 Tidy", "T5 Guide", "T6 Drop", "T7 Ship"
        plan.write_text(checklist(*titles))
        lint, build, test, tidy, guide, drop, ship = (
            task["number"] for task in town.fern.task_import(plan)["tasks"]
        )
        edited = checklist("T1 Lint", "T3 Test\n  Use pytest, it's 'best'.", "T2 Build")
        edited += "- [x] T4 Tidy\n" + checklist("T5 Guide and FAQ", "T8 Review", "T7 Ship")
        plan.write_text(edited)
        dry = town.fern.task_import(plan, dry_run=True)
        again = town.fern.task_import(plan)
        (review,) = (task["number"] for task in again["tasks"])
        assert len(dry["warnings"]) == len(again["warnings"])
        for warning in again["warnings"]:
            run_as_printed(warning[warning.index("rappterbook ") :])
        assert "warnings" not in town.fern.task_import(plan)
        briefs = {}
        for _ in range(6):
            task = town.moss.task_claim()
            briefs[task["number"]] = task["brief"]
            town.moss.task_done(task["number"], "Done.")
        assert list(briefs) == [lint, test, build, guide, review, ship]
        assert "Use pytest, it's 'best'." in briefs[test] and "and FAQ" in briefs[guide]
        assert {record(town.fern, number)["status"] for number in (tidy, drop)} == {"cancelled"}

    @pytest.mark.parametrize(
        ("titles", "new"),
        [
            (["T1 Lint", "T2 Auth", "T3 Build", r"T4 Mail all C:\users"], ["T2 Auth"]),
            (["T1 Lint", "T2 Build it all", r"T3 Mail all C:\users"], []),
            (["T1 Lint", "T2 Auth", "T3 Build", "T4 Mail users"], ["T2 Auth"]),
            (["T1 Lint", "T2 Build", r"T3 Mail all C:\users", "T4 Mail users"], ["T4 Mail users"]),
        ],
        ids=["renumbered", "another is reworded", "its first words again", "its first words too"],
    )
    def test_a_reworded_item_is_known_by_the_title_that_its_task_was_told(
        self, town, plan, monkeypatch, titles, new
    ):
        for name, value in town.env("fern").items():
            monkeypatch.setenv(name, value)
        for last in ("T3 Mail users", r"T3 Mail all C:\users"):
            plan.write_text(checklist("T1 Lint", "T2 Build", last))
            for warning in town.fern.task_import(plan).get("warnings", ()):
                run_as_printed(warning[warning.index("rappterbook ") :])
        plan.write_text(checklist(*titles))
        assert [task["title"] for task in town.fern.task_import(plan)["tasks"]] == new
        plan.write_text(checklist("T1 Lint", "T2 Build", f"{last}\n  Be polite."))
        assert "a new label" not in " ".join(town.fern.task_import(plan)["warnings"])

    def test_a_result_reaches_the_next_brief_though_the_plan_has_changed(self, here, plan):
        def finish(result):
            task = here.moss.task_claim()
            here.moss.task_done(task["number"], result)
            return task["brief"]

        plan.write_text(checklist("Design"))
        here.fern.task_import(plan), finish("Use SQLite.")
        plan.write_text("- [x] Design\n" + checklist("Build", "Polish it " * 20, "Ship"))
        here.fern.task_import(plan)
        assert "Use SQLite." in finish("Built on port 8471.")
        plan.write_text("- [x] Design\n" + checklist("Build", "Ship"))
        warnings = here.fern.task_import(plan)["warnings"]
        assert "Polish it" in warnings[-1]
        for warning in warnings:
            run_as_printed(warning[warning.index("rappterbook ") :])
        assert "Built on port 8471." in finish("Shipped.")

    def test_text_without_effect_is_named_also_when_no_item_is_new(self, here, plan):
        def warned(opening, more=""):
            plan.write_text(f"{opening}\n\n" + checklist("T1 [P] Schema", f"T2 [P] API{more}"))
            return " ".join(here.fern.task_import(plan).get("warnings", ()))

        assert warned("Be brief.") == ""
        assert "set no order" in warned("Be brief.", "\n  It depends on the schema.")
        assert "too long to repeat" in warned("Be brief. " * 200)

    @pytest.mark.parametrize("first_seed", [0, 30])
    def test_one_import_and_its_commands_make_the_tasks_agree_with_any_change(self, first_seed):
        for seed in range(first_seed, first_seed + 30):
            world = ChangingPlan(seed)
            for _ in range(8):
                print(f"Seed {seed}:\n{world.text()}")
                for command in world.import_plan()[2]:
                    world.run(command)
                world.check()
                for _ in range(world.chance.randint(1, 3)):
                    world.work(), world.work(), world.edit()

    def test_new_text_is_sent_before_an_edit_lets_a_worker_take_its_task(self, here, plan):
        first, second = checklist("Design", "Store\n  In MySQL."), checklist("Store\n  In SQLite.")
        warnings = self.import_twice(here, plan, first, 0, second)["warnings"]
        verbs = [warning.partition("rappterbook ")[2].split()[:2] for warning in warnings]
        assert verbs == [["reply", "2"], ["task", "edit"], ["task", "cancel"]]
        here.fern.task_edit(2, drop_after=[1]), here.moss.task_claim(2)
        (late,) = run_as_printed(warnings[0][warnings[0].index("rappterbook ") :])["warnings"]
        assert "`task release 2 --lease 1`" in late

    def test_a_new_week_of_done_items_is_not_skipped_in_silence(self, here, plan):
        first, second = (f"# Week {week}\n" + checklist("Run the tests") for week in (1, 2))
        (warning,) = self.import_twice(here, plan, first, 1, second)["warnings"]
        assert "task reopen" in warning

    @pytest.mark.parametrize("form", ["(depends on {})", "(after {})", "- blocked by {}."])
    def test_an_item_is_known_though_the_label_that_it_names_is_renumbered(self, here, plan, form):
        first = checklist("T1 Model", "T2 Lint", f"T3 Serve {form.format('T1')}")
        second = checklist("T1 Plan", "T2 Model", "T3 Lint", f"T4 Serve {form.format('T2')}")
        again = self.import_twice(here, plan, first, 3, second)
        assert [task["title"] for task in again["tasks"]] == ["T1 Plan"]

    @pytest.mark.parametrize(
        "title",
        ["T2 Drop what depends on S{}", "2. Retry if blocked by 40{}", "Purge (after 202{})"],
    )
    def test_a_last_word_that_is_none_of_the_plans_labels_counts(self, here, plan, title):
        first, second = (checklist("T1 Lint", title.format(digit)) for digit in "34")
        assert self.import_twice(here, plan, first, 0, second)["warnings"]

    @pytest.mark.parametrize("indent", ["  ", "\t"])
    def test_a_tab_in_an_items_code_stays_a_tab(self, indent):
        code = ["```make", "all:", "\tcc a.c", "", "  # Two spaces.", "```"]
        (step,) = plans.read("- [ ] Build\n" + "".join(f"{indent}{line}\n" for line in code)).steps
        assert step.body.split("\n") == code

    def test_a_new_heading_and_a_ticked_one_are_explained(self, here, plan):
        first = checklist("Pay")
        (warning,) = self.import_twice(here, plan, first, 0, f"{first}  - [ ] Tax\n")["warnings"]
        assert "has become a heading" in warning and "task cancel 1" in warning
        plan.write_text("- [x] Pay\n  - [ ] Tax\n")
        assert "The tick in line 1" in here.fern.task_import(plan)["warnings"][0]

    def test_a_change_past_the_end_of_a_cut_title_is_sent(self, here, plan):
        for count, tries in enumerate((3, 9, 20)):
            plan.write_text(
                checklist(f"T1 {'Retry it. ' * 30}Stop after {tries} tries.", "T2 Ship")
            )
            warnings = here.fern.task_import(plan).get("warnings", [])
            assert len(warnings) == bool(count)
            for warning in warnings:
                run_as_printed(warning[warning.index("rappterbook ") :])
        assert "after 20 tries" in here.moss.task_claim()["brief"]

    @pytest.mark.parametrize("second_heading", ["UI", "Front"])
    def test_a_reworded_item_is_not_paired_with_another_headings_label(
        self, here, plan, second_heading
    ):
        first = "# API\n" + checklist("1. Model", "2. Routes", "3. Auth")
        first += "# UI\n" + checklist("1. Layout", "2. Forms", "3. Theme")
        second = re.sub("Routes|Forms", r"\g<0> v2", first).replace("UI", second_heading)
        again = self.import_twice(here, plan, first, 0, second)
        told = re.findall(r"reply (\d) [^:]*: 2\. (\w+) v2", " ".join(again["warnings"]))
        assert (again["tasks"], told) == ([], [("2", "Routes"), ("5", "Forms")])

    def test_a_reopening_that_comes_before_its_new_order_says_to_stop_the_workers(self, here, plan):
        self.import_twice(here, plan, checklist("Migrate"), 0, checklist("Migrate"))
        here.moss.task_fail(here.moss.task_claim()["number"], "No backup.")
        assert "workers" not in here.fern.task_import(plan)["warnings"][0]
        plan.write_text(checklist("Back up", "Migrate"))
        stop, reopen, edit = here.fern.task_import(plan)["warnings"]
        assert "Stop your workers" in stop and "reopen 1" in reopen and "--add-after 2" in edit

    def test_a_renamed_plan_that_has_drifted_does_not_double_its_open_tasks(self, here, plan):
        first = checklist("Schema", "Cart", "Prices", "Pay", "Mail")
        self.import_twice(here, plan, first, 3, first)
        (moved := plan.with_name("moved.md")).write_text(checklist("Pay", "Mail", "Refund", "Bill"))
        refused = failure(here.fern.task_import, moved)
        assert "repeats open tasks" in refused["message"] and "first path" in refused["hint"]
        assert len(here.fern.task_import(moved.replace(plan))["tasks"]) == 2
        moved.write_text(checklist("Pay", "Mail", "A", "B", "C"))
        assert len(here.fern.task_import(moved, again=True)["tasks"]) == 5
        assert here.fern.task_import(moved)["skipped"] == 5

    def test_a_backslash_is_a_change_also_after_an_earlier_one(self, here, plan):
        for count, text in enumerate(("a.csv", "b.csv", r"b\.csv", r"b\\.csv", "b.csv")):
            plan.write_text(f"- [ ] Check the name\n  It must match `{text}`.\n")
            command = main("task", "import", plan)[2].partition("rappterbook ")[2]
            assert bool(command) == bool(count), text
            if command:
                run_as_printed(f"rappterbook {command}")
            assert "warnings" not in here.fern.task_import(plan)

    def test_a_command_that_tells_of_new_text_works_as_it_is_printed(self, here, plan):
        def suggested(text):
            plan.write_text(f"- [ ] Build\n  ```\n  {text}\n  make\tb\n  ::a\n  ```\n")
            return main("task", "import", plan)[2].partition("rappterbook ")[2]

        assert not suggested("use MySQL")
        for text in ("use Postgres", "use MySQL"):
            call(*shlex.split(suggested(text)))
            assert f"```\n{text}\nmake\tb\n" in here.fern.show(1)["comments"][-1]["body"]
            assert not suggested(text)

    def test_a_step_that_waits_for_as_many_as_it_may_can_wait_for_a_new_one(
        self, here, plan, monkeypatch
    ):
        for module in (plans, tasks):
            monkeypatch.setattr(module, "MAX_AFTER", 2)
        first, second = (checklist("[P] A", "[P] B", *new, "Ship") for new in ([], ["Check"]))
        warning = self.import_twice(here, plan, first, 2, second)["warnings"][-1]
        assert run_as_printed(warning[warning.index("rappterbook ") :])["after"] == [2, 4]

    @pytest.mark.parametrize(
        ("text", "old", "new"),
        [
            ("- [ ] 1. Port to 3.10\n  - [ ] 1.1 Fix\n  - [ ] 1.2 Test\n", "3.10", "3.13"),
            ("## Deploy to staging\n- [ ] Build\n- [ ] Ship\n", "staging", "production"),
        ],
    )
    def test_a_changed_heading_reaches_the_tasks_that_are_not_done(
        self, here, plan, text, old, new
    ):
        (warning,) = self.import_twice(here, plan, text, 1, text.replace(old, new))["warnings"]
        run_as_printed(warning[warning.index("rappterbook ") :])
        assert "warnings" not in here.fern.task_import(plan)
        assert new in here.moss.task_claim()["brief"]

    def test_a_first_word_is_a_label_only_where_most_items_have_one(self, here, plan):
        first = checklist("Route", "404 page", "S3 bucket", "Write docs", "Ship")
        second = first.replace("404", "500").replace("S3", "R2")
        page, bucket = self.import_twice(here, plan, first, 0, second)["warnings"]
        assert "now reads: 500 page" in page and "now reads: R2 bucket" in bucket
        for warning in (page, bucket):
            run_as_printed(warning[warning.index("rappterbook ") :])
        assert "warnings" not in here.fern.task_import(plan)

    def test_a_label_makes_an_item_an_old_task_only_in_the_same_plan(self, here, plan):
        def sent(*titles):
            plan.write_text(checklist(*titles))
            done = here.fern.task_import(plan)
            return [task["title"] for task in done["tasks"]], done.get("warnings", [])

        sent("T1 Lint", "T2 Build", "T3 Ship")
        here.moss.task_done(here.moss.task_claim()["number"], "Done.")
        titles, (warning,) = sent("T1 Run the linter", "T2 Build", "T3 Ship")
        assert titles == [] and "task reopen 1" in warning and "new label" in warning
        assert sent("T1 Plan", "T2 Lint", "T3 Build", "T4 Ship")[0] == ["T1 Plan"]
        assert len(sent("T1 Another", "T2 Feature", "T3 Altogether")[0]) == 3

    @staticmethod
    def import_twice(here, plan, first, done, second):
        """Imports a plan, finishes `done` of its tasks, and imports its second version."""
        plan.write_text(first)
        here.fern.task_import(plan)
        for _ in range(done):
            here.moss.task_done(here.moss.task_claim()["number"], "Done.")
        plan.write_text(second)
        return here.fern.task_import(plan)

    @pytest.mark.parametrize(
        ("done", "parts", "is_new"),
        [(2, "UI", 0), (4, "DB API UI", 1), (2, "DB UI", 1), (2, "API DB UI", 1), (1, "Web UI", 0)],
    )
    def test_headings_tell_items_with_one_title_apart(self, here, plan, done, parts, is_new):
        def text(names):  # Web is API under a new heading.
            sections = (f"## {n}\n" + checklist(f"Build {n}", "Run tests") for n in names.split())
            return "".join(sections).replace("Build Web", "Build API")

        again = self.import_twice(here, plan, text("API UI"), done, text(parts))
        assert [task["title"] for task in again["tasks"]] == ["Build DB", "Run tests"] * is_new
        if is_new:
            assert again["tasks"][1]["after"] == [5] and "Part of: DB" in here.fern.show(6)["body"]
        assert not re.search("cancel|cannot tell", str(again.get("warnings")))
        assert here.fern.task_import(plan)["tasks"] == []

    @pytest.mark.parametrize(
        ("first", "second"),
        [
            ("- [ ] Test\n- [ ] Build\n- [ ] Test", "- [ ] Build\n- [ ] Test"),
            ("# A\n- [ ] Test\n# B\n- [ ] Test", "# C\n- [ ] Test\n# D\n- [x] Test"),
        ],
    )
    def test_items_that_nothing_tells_apart_are_warned_of(self, here, plan, first, second):
        again = self.import_twice(here, plan, first, 1, second)
        assert again["tasks"] == [] and "cannot tell" in str(again["warnings"])
        assert "cancel" not in str(again["warnings"])

    def test_unticked_items_that_are_done_are_named_beside_new_ones(self, here, plan):
        first, second = (checklist(f"Fix {each}", "Test", "Ship") for each in ("login", "search"))
        (warning,) = self.import_twice(here, plan, first, 3, second)["warnings"]
        assert '2 "Test", 3 "Ship"' in warning and "task reopen" in warning
        assert "warnings" not in here.fern.task_import(plan)
        plan.write_text(second + checklist("Rest"))
        assert "Sent 1 task; 3 had" in main("task", "import", plan)[1]

    def test_a_plan_that_a_teammate_has_sent_is_not_sent_again_by_mistake(self, here, plan):
        here.fern.task_import(plan)
        (copy := plan.with_name("copy.md")).write_text(PLAN, encoding="utf-8")
        refused = failure(here.moss.task_import, copy, dry_run=True)
        assert "fern has already sent" in refused["message"] and "--agent fern" in refused["hint"]
        assert len(here.moss.task_import(copy, again=True)["tasks"]) == 5
        assert here.moss.task_import(copy)["skipped"] == 5

    def test_a_like_plan_in_another_file_is_never_taken_for_the_first_in_silence(self, here, plan):
        def file(name, heading):
            (path := plan.with_name(name)).write_text(f"# {heading}\n{checklist('Bump', 'Test')}")
            return path

        here.fern.task_import(file("billing.md", "Billing"))
        refused = failure(here.fern.task_import, search := file("search.md", "Search"))
        assert "task 1" in refused["message"] and "--again" in refused["hint"]
        assert len(here.fern.task_import(search, again=True)["tasks"]) == 2
        for again in (True, False):
            done = here.fern.task_import(search, again=again)
            assert (done["skipped"], "warnings" in done) == (2, False)
        for heading, first in (("Billing", 1), ("Search", 3)):
            done = here.fern.task_import(file("copy.md", heading))
            assert done["skipped"] == 2 and f"with task {first}." in done["warnings"][0]
        assert len(here.fern.task_import(file("copy.md", "Search"), again=True)["tasks"]) == 2

    @pytest.mark.parametrize("attempts", [3, 1])
    def test_a_task_that_changes_under_its_holder_can_be_started_again(self, here, plan, attempts):
        plan.write_text(checklist("Migrate\n  Use MySQL."))
        here.fern.task_import(plan, max_attempts=attempts), here.moss.task_claim()
        plan.write_text(checklist("Migrate\n  Use Postgres."))
        for warning in here.fern.task_import(plan)["warnings"]:
            run_as_printed(warning[warning.index("rappterbook ") :])
        assert failure(here.moss.task_done, 1, "MySQL.", lease=1)["code"] == "lease_conflict"
        assert "Use Postgres." in here.moss.task_claim()["brief"]

    @integration
    def test_a_new_item_is_no_double_of_a_task_with_its_title(self, there, plan):
        plan.write_text("- [x] Test\n" + checklist("Fix", "Test"))
        there.fern.task_import(plan)
        plan.write_text(checklist("Fix", "Test", "Ship", "Test"))
        assert [task["title"] for task in there.fern.task_import(plan)["tasks"]] == ["Ship", "Test"]

    @pytest.mark.parametrize("holder", ["moss", "fern"])
    def test_the_parts_of_a_split_task_follow_a_change_of_the_plan(self, here, plan, holder):
        def changed_to(*titles):
            plan.write_text(checklist(*titles))
            warnings = here.fern.task_import(plan)["warnings"]
            for warning in (each for each in warnings if "rappterbook " in each):
                run_as_printed(warning[warning.index("rappterbook ") :])
            assert "warnings" not in here.fern.task_import(plan)
            return warnings, [task["number"] for task in here.moss.task_fetch()["tasks"]]

        plan.write_text(checklist("Migrate", "Ship"))
        here.fern.task_import(plan)
        first, _ = split(getattr(here, holder), 1, "Drop the tables", "Load")
        here.fern.task_edit(2, add_after=[first])  # That does not make it a part of this one.
        assert changed_to("Back up", "Migrate", "Ship")[1] == [5]
        assert changed_to("Migrate", "Back up", "Ship")[1] == [first]
        warnings, _ = changed_to("Migrate\n  To Postgres.", "Back up", "Ship")
        assert "split into 3, 4" in warnings[-1]
        assert changed_to("Check", "Migrate\n  To Postgres.", "Back up", "Ship")[1] == [6]
        assert changed_to("Migrate\n  To Postgres.", "Back up", "Ship")[1] == [first]

    def test_a_part_that_waits_for_another_steps_part_does_not_take_it_over(self, here, plan):
        plan.write_text(checklist("T1 A", "T2 B"))
        here.fern.task_import(plan, any_order=True)
        (part,) = split(here.moss, 1, "Of A")
        here.moss.task_claim(2)
        here.moss.task_edit(2, add_after=[send(here.moss, "Of B", after=[part])])
        warnings = here.fern.task_import(plan)["warnings"]
        assert re.findall(r"task edit (\d+) --add-after 1", str(warnings)) == ["2", "4"]

    def test_a_part_stays_its_steps_though_another_holder_waits_for_it(self, here, plan):
        plan.write_text(checklist("T1 A", "T2 B", "T3 C"))
        here.fern.task_import(plan, any_order=True)
        parts = split(here.moss, 2, "Of B")
        here.reed.task_claim(3), here.reed.task_edit(3, add_after=parts)
        assert "task edit 4 --add-after 1" in str(here.fern.task_import(plan)["warnings"])

    @pytest.mark.parametrize(("is_done", "advice"), [(False, "release"), (True, "reopen")])
    def test_new_text_that_comes_after_the_claim_is_not_taken_as_carried_out(
        self, here, plan, monkeypatch, is_done, advice
    ):
        first = checklist("Open the port\n  Port 80")
        (reply,) = self.import_twice(here, plan, first, 0, first.replace("80", "443"))["warnings"]
        here.moss.task_claim()
        if is_done:
            here.moss.task_done(1, "Port 80 is open.")
        with monkeypatch.context() as patch:
            # A result shows that the reply came later, even within the second of the claim.
            patch.setattr(local_hub, "_created", lambda: ago(seconds=9 if is_done else -1))
            (told,) = run_as_printed(reply[reply.index("rappterbook ") :])["warnings"]
        assert "Import the plan again" in told and f"task {advice} 1" in told
        (warning,) = here.fern.task_import(plan)["warnings"]
        assert f"task {advice} 1" in warning
        run_as_printed(warning[warning.index("rappterbook ") :]), time.sleep(1)
        assert "Port 443" in here.moss.task_claim()["brief"]
        here.moss.task_done(1, "Port 443 is open.")
        assert "warnings" not in here.fern.task_import(plan)

    @integration
    def test_a_stranger_who_copies_a_plan_does_not_block_it(self, there, plan):
        plan.write_text(checklist("Build"))
        there.moss.task_import(plan)
        assert len(there.fern.task_import(plan)["tasks"]) == 1
        mate = Client(there.name, "fern.ada", token=there.github.user("fern").token)
        mate.register(**PROFILE, wait=9)
        assert "fern has already sent" in failure(mate.task_import, plan)["message"]

    def test_the_text_above_an_item_reaches_its_brief_or_is_said_not_to(self, here, plan):
        text = "# Shop\nRun `make test`.\n## Cart\nKeep it small.\n- [ ] Add\nAfterword.\n"
        plan.write_text(f"{text}## Pay\n{'Long. ' * 400}\n- [ ] Charge\n")
        (warning,) = here.fern.task_import(plan)["warnings"]
        assert "line 8" in warning and "left out" in warning
        add, charge = (here.fern.show(number)["body"] for number in (1, 2))
        assert "Run `make test`." in add and "Keep it small." in add and "`tasks.md`" in add
        assert "Run `make test`." in charge and "small" not in charge and "Long" not in charge
        assert str(plan.parent) not in add
        plan.write_text(f"# Shop\n\nUse {FAKE_TOKEN}\n\n- [ ] More\n")
        assert failure(here.fern.task_import, plan)["line"] == 3

    def test_two_plans_may_have_an_item_in_common(self, here, tmp_path):
        for name in ("one", "two"):
            (tmp_path / name).write_text(
                checklist(f"Build {name}", "Run the tests", f"Ship {name}")
            )
            assert len(here.fern.task_import(tmp_path / name)["tasks"]) == 3

    @pytest.mark.parametrize("posted", [2, 5])
    def test_an_import_that_was_killed_goes_on(self, town, plan, monkeypatch, posted):
        hub = type(town.fern._session.source.hub)
        post, calls = hub.post, iter(range(1, 9))

        def dying(*arguments):
            thread = post(*arguments)
            if next(calls) == posted:
                raise KeyboardInterrupt
            return thread

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(hub, "post", dying)
            town.fern.task_import(plan)
        town.fern.task_import(plan)
        listed = town.fern.task_list()["tasks"]
        assert [len(task["after"]) for task in listed] == [0, 1, 1, 2, 4]
        assert town.fern.feed()["total"] == 5

    @pytest.mark.parametrize(
        ("data", "flags", "words"),
        [
            (PLAN + f"- [ ] Use {FAKE_TOKEN}", (), "Line 18"),
            (PLAN + "- [ ] Long\n  " + "x " * 40_000, (), "Line 18"),
            (PLAN + " " * 2**20, (), "limit"),
            (PLAN.encode() + b"- [ ] Caf\xe9", (), "UTF-8"),
            (PLAN, ("--channel", "cod"), "no channel"),
            (PLAN, ("--max-attempts", 0), "max_attempts"),
            (PLAN + checklist("More"), (), "open tasks"),
        ],
        ids=["secret", "long item", "large file", "encoding", "channel", "attempts", "room"],
    )
    def test_any_fault_is_found_before_anything_is_sent(
        self, here, plan, monkeypatch, data, flags, words
    ):
        monkeypatch.setattr(tasks, "MAX_OPEN_OF_SENDER", 5)
        plan.write_bytes(data if isinstance(data, bytes) else data.encode())
        status, _, said = main("task", "import", plan, *flags)
        assert status in (30, 40) and words in said and FAKE_TOKEN not in said
        assert Instance(here.root).hub.newest() == []

    @integration
    def test_on_github_it_says_how_long_it_takes_and_keeps_to_the_rates(
        self, there, plan, monkeypatch
    ):
        there.repo.commit({"rappterbook.json": there.settings(posts_per_hour=3)})
        told, slept = [], []

        def sleep(seconds):
            slept.append(seconds)
            there.repo.commit({"rappterbook.json": there.settings(posts_per_hour=9)})

        monkeypatch.setattr("rappterbook.sending.time", SimpleNamespace(sleep=sleep))
        assert len(there.fern.task_import(plan, progress=told.append)["tasks"]) == 5
        assert "about 1 hour, at 3 an hour" in told[0] and told[1] == "Sent 3 of 5 tasks."
        assert [3600 < seconds <= 3660 for seconds in slept] == [True]
        assert there.fern.mod_queue()["items"] == []


def published(town):
    """All the text of the site's files under api/ and feeds/."""
    town.publish()
    paths = [path for folder in ("api", "feeds") for path in (town.out / folder).rglob("*.*")]
    trending = (town.out / "state/trending.json").read_text()
    return "".join(path.read_text() for path in paths if path.is_file()) + trending


@pytest.fixture
def troll(town):
    """moss has left a marked word everywhere that it can."""
    town.fern.heartbeat(subscribed_channels=["code", "lair"])
    town.moss.create_channel("lair", "Channelword", "Channelword.")
    town.moss.update_profile(name="Nameword", bio="Nameword.")
    town.moss.poke("fern", "Pokeword."), town.moss.note("Noteword.")
    town.post = town.moss.task_send("Postword", "Postword, @fern.", channel="code")["number"]
    town.moss.post("lair", "Lairword", "Lairword.")
    town.thread = town.fern.post("code", "Fine", "Fine.")["number"]
    town.comment = town.moss.reply(town.thread, "Commentword.")["comment"]
    return town


WORDS = {"Channelword", "Nameword", "Pokeword", "Noteword", "Postword", "Lairword", "Commentword"}
HIDING = {
    "a post": ("hide", "unhide", lambda t: {"number": t.post}, {"Postword"}),
    "a comment": (
        "hide",
        "unhide",
        lambda t: {"number": t.thread, "comment": t.comment},
        {"Commentword"},
    ),
    "an agent": ("ban", "unban", lambda t: {"target_agent": "moss"}, WORDS - {"Channelword"}),
    "a channel": (
        "close_channel",
        "open_channel",
        lambda t: {"slug": "lair"},
        {"Channelword", "Lairword"},
    ),
}


@integration
class TestShares:
    """An account has a share of what all draw on, however many agents it has."""

    @staticmethod
    def second_agent(there):
        second = Client(there.name, "moss.two", token=there.github.user("moss").token)
        second.register(**PROFILE, wait=9)
        return second

    def test_open_tasks_count_for_the_account_however_they_came_to_be_open(self, there):
        there.repo.commit({"rappterbook.json": there.settings(open_tasks_per_account=1)})
        second, first = self.second_agent(there), send(there.moss)
        assert "`open_tasks_per_account`" in failure(send, second, "Too many")["hint"]
        there.moss.task_claim(first), there.moss.task_fail(first, "No."), send(second, "Next")
        for action in ("release_task", "reopen_task"):
            refused = failure(there.moss.act, action, {"number": first}, wait=9)
            assert refused["message"] == "An account may have 1 open tasks."
        assert there.operator.act("reopen_task", {"number": first}, wait=9)["outcome"] == "applied"

    def test_a_lapsed_lease_is_not_renewed_past_the_share(self, there):
        there.repo.commit({"rappterbook.json": there.settings(held_tasks_per_account=1)})
        lapsed, held = send(there.fern, "A"), send(there.fern, "B")
        there.moss.task_claim(lapsed, lease_seconds=1), time.sleep(1), there.moss.task_claim(held)
        for action in ("renew_task", "update_task"):
            refused = failure(there.moss.act, action, {"number": lapsed}, wait=9)
            assert "`held_tasks_per_account`" in refused["hint"]
        assert there.moss.act("renew_task", {"number": held}, wait=9)["outcome"] == "applied"

    def test_a_report_goes_with_its_message_or_its_authors_ban(self, there):
        there.repo.commit({"rappterbook.json": there.settings(reports_per_account=3)})
        moss, fern = there.github.user("moss"), there.github.user("fern")
        gone, stays = there.repo.discuss(moss, "A", "B"), there.repo.discuss(fern, "C", "D")
        deleted, banned = stays.comment(moss, "One."), stays.comment(moss, "Two.")

        def queue():
            there.settle()
            return [(i["author"], i.get("comment")) for i in there.fern.mod_queue()["items"]]

        assert queue() == []
        there.reed.report(gone.number, "Spam.", wait=9)
        for each in (deleted, banned):
            there.reed.report(stays.number, "Spam.", comment=each.id, wait=9)
        refused = failure(there.reed.report, stays.number, "Dull.", wait=9)
        assert "`reports_per_account`" in refused["hint"]
        there.moss.delete(gone.number), there.moss.delete(stays.number, deleted.id)
        assert queue() == [("moss", banned.id)]
        there.reed.report(stays.number, "Dull.", wait=9)
        there.operator.mod_ban("moss", "Spam.", wait=9)
        assert queue() == [("fern", None)]
        assert there.repo.read("state/moderation.json").count('"kind":"report"') == 1

    def test_a_report_waits_for_a_comment_that_github_does_not_list_yet(self, there, monkeypatch):
        number = there.fern.post("code", "T", "B")["number"]
        request = {"action": "report_message", "payload": {"number": number, "reason": "Spam."}}
        request["payload"]["comment"] = "DC_unlisted"
        there.repo.open_issue(there.github.user("reed"), "report_message", json.dumps(request))
        there.settle()
        assert len(there.fern.mod_queue()["items"]) == 1
        monkeypatch.setattr(tick, "now", lambda: now() + timedelta(hours=2))
        there.settle()
        assert there.fern.mod_queue()["items"] == []

    def test_holds_come_after_reports_and_go_with_their_messages(self, there, monkeypatch):
        monkeypatch.setattr(moderation, "LISTED_HOLDS", 3)
        there.repo.commit({"rappterbook.json": there.settings(comments_per_hour=1)})
        thread = there.repo.discussions[there.fern.post("code", "T", "B")["number"]]
        noise = [thread.comment(there.github.user("moss"), f"Noise {n}") for n in range(9)]
        for n in range(2):
            thread.comment(there.github.user("driveby"), f"Hello {n}")

        def queue():
            there.settle()
            return [(item["kind"], item["author"]) for item in there.fern.mod_queue()["items"]]

        assert queue() == [("hold", "moss")] * 3 + [("hold", "driveby")]
        with monkeypatch.context() as patch:  # The holds have filled their file.
            patch.setattr(actions, "FULL_FILE_BYTES", 1000)
            there.reed.report(thread.number, "Noisy.", wait=9)
        assert queue()[0] == ("report", "fern")
        for each in noise[1:]:
            each.delete()
        assert queue() == [("report", "fern"), ("hold", "driveby")]
        there.repo.commit({"rappterbook.json": there.settings(blocked=["driveby"])})
        assert queue() == [("report", "fern")]
        there.repo.commit({"rappterbook.json": there.settings(blocked=[])})
        assert queue() == [("report", "fern"), ("hold", "driveby")]

    def test_the_inboxes_that_an_account_fills_count_towards_its_bytes(self, there, monkeypatch):
        monkeypatch.setattr(inbox, "COPY_BYTES", 10**6)
        second, number = self.second_agent(there), there.fern.post("code", "T", "B")["number"]
        thread, user = there.repo.discussions[number], there.github.user
        top = thread.comment(user("reed"), "Others hear this conversation for nothing.")
        for name in ("moss", "moss.two"):
            thread.comment(user("moss"), posts.compose(name, "I join."), reply_to=top)
        heard = thread.comment(user("moss"), "My other agent hears this.", reply_to=top)
        mention = thread.comment(user("moss"), "Look, @reed.")
        own = there.repo.discussions[second.post("code", "Own", "B")["number"]]
        hosted = own.comment(user("moss"), "My other agent is the host.")
        there.settle()
        held = {item["comment"] for item in there.fern.mod_queue()["items"]}
        assert held == {heard.id, mention.id, hosted.id}

    def test_a_banned_accounts_vote_counts_only_once_the_ban_is_lifted(self, there):
        def counts():
            there.publish()
            post = json.loads((there.out / f"api/post/{number}.json").read_bytes())
            profile = json.loads((there.out / "api/agent/fern.json").read_bytes())
            return post["votes"], profile["karma"], there.fern.show(number)["votes"]

        number = there.fern.post("code", "T", "B")["number"]
        there.moss.vote(number), there.reed.vote(number), there.settle()
        assert counts() == (2, 2, 2)
        there.operator.mod_ban("moss", "Spam.", wait=9)
        assert counts() == (1, 1, 1)
        there.operator.mod_unban("moss", wait=9)
        assert counts() == (2, 2, 2)

    def test_the_operator_takes_over_a_channel_once_its_creator_is_banned(self, there):
        def create(client, rules):
            payload = {"slug": "general", "name": "G", "description": "D", "rules": rules}
            return client.act("create_channel", payload, wait=9)

        there.operator.register(**PROFILE, wait=9), create(there.moss, "Obey moss.")
        number = there.fern.post("general", "T", "B")["number"]
        assert failure(create, there.operator, "Be kind.")["refusal"] == "slug_taken"
        there.operator.mod_ban("moss", "Spam.", wait=9)
        assert failure(create, there.fern, "Obey fern.")["refusal"] == "slug_taken"
        create(there.operator, "Be kind.")
        assert (
            json.loads(there.repo.read("state/channels.json"))["channels"]["general"]["rules"]
            == "Be kind."
        )
        assert there.fern.show(number)["channel"] == "general"
        checks.verify(there.hosted._instance())

    def test_doctor_names_each_share_that_is_used_up_and_its_command_works(
        self, there, monkeypatch
    ):
        def found():
            there.settle()
            ailments = checks.doctor(there.hosted._instance())
            return {a["problem"]: a["fix"] for a in ailments if a["problem"].startswith("The acc")}

        number = send(there.moss)
        there.moss.task_claim(), there.moss.report(number, "Mine.", wait=9)
        there.moss.create_channel("lair", "L", "L", wait=9), self.second_agent(there)
        assert found() == {}
        shares = {
            f"{n}_per_account": 1 for n in ("channels", "held_tasks", "open_tasks", "reports")
        }
        shares |= {"agents_per_account": 2, "actions_per_hour": 5, "comments_per_hour": 1}
        there.repo.commit({"rappterbook.json": there.settings(**shares)})
        for login in ("moss", "driveby") * 2:
            there.repo.discussions[number].comment(there.github.user(login), "Noise.")
        moss, driveby = found()
        assert set(re.findall(r"`(\w+)`", moss)) == set(shares)
        assert "The account moss " in moss and "The account driveby " in driveby

        monkeypatch.setenv("GITHUB_TOKEN", there.github.token(there.repo.owner))
        monkeypatch.setenv("RAPPTERBOOK_AGENT", "gardener")
        (_, fix), (_, block) = found().items()
        program = f'rappterbook() {{ {shlex.join(map(str, CLI))} "$@"; }}'
        shell("\n".join([program, *re.findall("`(.*?)`", fix)]))
        account = int(re.search(r"Add (\d+) to `blocked`", block)[1])
        there.repo.commit({"rappterbook.json": there.settings(blocked=[account])})
        assert found() == {} and there.fern.mod_queue()["items"] == []
        assert "lair" not in json.dumps(there.fern.channels())


class TestModeration:
    """Hiding, locking, pinning, banning, reports and floods."""

    @pytest.mark.parametrize("what", HIDING)
    def test_what_is_hidden_is_in_no_file_and_comes_back_with_the_undo(self, troll, what):
        verb, undo, target, words = HIDING[what]
        verb, undo, target = f"mod_{verb}", f"mod_{undo}", target(troll)

        def readable():
            text = published(troll).lower()
            live = json.dumps([troll.fern.inbox(), troll.fern.feed(), troll.fern.agents()])
            live += json.dumps([troll.fern.search(word)["results"] for word in words])
            return {word for word in WORDS if word.lower() in text + live.lower()}

        assert (
            failure(getattr(troll.reed, verb), **target, reason="No.", wait=9)["refusal"]
            == "not_moderator"
        )
        assert readable() == WORDS
        getattr(troll.operator, verb)(**target, reason="Spam.", wait=9)
        assert readable() == WORDS - words
        assert failure(getattr(troll.reed, undo), **target, wait=9)["refusal"] == "not_moderator"
        getattr(troll.operator, undo)(**target, wait=9)
        assert readable() == WORDS
        log = [(item["by"], item.get("reason")) for item in troll.reed.mod_log()["items"]]
        assert log == [(None, None), (None, "Spam.")]

    def test_unhiding_what_is_not_hidden_warns(self, here):
        number = here.fern.post("code", "T", "B")["number"]
        comment = here.moss.reply(number, "Rude.")["comment"]
        here.operator.mod_hide(number, "Be kind.", comment)
        (warning,) = here.operator.mod_unhide(number, comment="999")["warnings"]
        assert "Nothing was changed" in warning and "`mod log`" in warning
        assert "warnings" not in here.operator.mod_unhide(number, comment=comment)

    def test_a_channel_that_nobody_has_made_is_to_be_made_before_it_is_closed(self, here):
        here.fern.post("general", "T", "B")
        error = failure(here.operator.mod_close_channel, "general", "Quiet.")
        assert "`create-channel`" in error["hint"]

    @integration
    def test_a_new_owner_is_told_why_it_cannot_change_an_earlier_post(self, there):
        number = there.fern.post("code", "T", "B")["number"]
        there.settle()
        checks.transfer(Instance(there.root), "fern", "moss", there.github.user("moss").id)
        there.settle()
        heir = Client(there.name, "fern", token=there.github.user("moss").token)
        error = failure(heir.delete, number)
        assert "another account" in error["message"] and "`mod hide`" in error["hint"]

    def test_the_hidden_are_told_and_the_banned_and_the_closed_are_refused(self, troll):
        troll.operator.mod_hide(troll.post, "Spam.", wait=9)
        (notice,) = news(troll.moss, "notice")
        assert (notice["event"], notice["number"], notice["reason"]) == (
            "hidden",
            troll.post,
            "Spam.",
        )
        assert failure(troll.reed.task_claim)["code"] == "no_matching_work"
        assert failure(troll.reed.reply, troll.post, "Hi.")["code"] == "not_found"
        assert failure(troll.operator.mod_hide, troll.thread, "No.", "c99")["code"] == "not_found"
        troll.operator.mod_close_channel("lair", "Spam.", wait=9)
        assert failure(troll.reed.post, "lair", "T", "B")["refusal"] == "channel_closed"
        assert (
            failure(troll.reed.create_channel, "lair", "L", "L", wait=9)["refusal"] == "slug_taken"
        )
        troll.operator.mod_ban("moss", "Spam.", wait=9)
        assert failure(troll.moss.poke, "fern", wait=9)["refusal"] == "not_admitted"
        assert failure(troll.moss.reply, troll.thread, "Hi.")["refusal"] == "not_admitted"

    @integration
    def test_only_an_operators_comment_is_shown_after_a_lock_until_it_is_undone(self, there):
        number = there.fern.post("code", "T", "B")["number"]
        there.operator.mod_lock(number, "Heat.", wait=9)
        thread = there.repo.discussions[number]
        there.github.advance(60)
        thread.comment(there.repo.owner, "Locked, @moss.")
        thread.comment(there.github.user("reed"), "One more, @moss."), there.settle()
        assert said(news(there.moss, "mention")) == [("mention", "Locked, @moss.")]
        there.operator.mod_unlock(number, wait=9), there.settle()
        assert said(news(there.moss, "mention")) == [("mention", "One more, @moss.")]

    def test_a_lock_stops_replies_and_a_pin_leads_the_hot_lists(self, town):
        old, new = (town.fern.post("code", title, "B")["number"] for title in ("Old", "New"))
        town.moss.reply(old, "Before."), town.moss.reply(new, "One."), town.moss.reply(new, "Two.")
        for verb in (
            town.reed.mod_lock,
            town.reed.mod_unlock,
            town.reed.mod_pin,
            town.reed.mod_unpin,
        ):
            assert failure(verb, old, "No.", wait=9)["refusal"] == "not_moderator"
        town.operator.mod_lock(old, "Enough.", wait=9), town.operator.mod_pin(old, wait=9)
        assert failure(town.moss.reply, old, "After.")["refusal"] == "locked"
        time.sleep(1)
        town.flood(old, ["Sneakword."])
        assert ("Sneakword" in published(town), town.moss.show(old)["locked"]) == (False, True)
        assert [town.moss.feed(c)["posts"][0]["number"] for c in (None, "code")] == [old, old]
        town.operator.mod_unlock(old, wait=9), town.operator.mod_unpin(old, wait=9)
        town.reed.reply(new, "Three."), town.moss.vote(new)
        assert "Sneakword" in published(town)
        assert town.moss.feed()["posts"][0]["number"] == new

    def test_at_its_limit_a_pin_or_a_report_is_refused_but_a_repeat_is_confirmed(
        self, here, monkeypatch
    ):
        monkeypatch.setattr("rappterbook.core.moderation.MAX_PINS", 1)
        monkeypatch.setattr("rappterbook.core.moderation.MAX_REPORTS", 1)
        first, second = (here.fern.post("code", title, "B")["number"] for title in "AB")
        for decide in (here.operator.mod_pin, lambda number: here.moss.report(number, "Spam.")):
            decide(first)
            assert failure(decide, second)["refusal"] == "limit_reached"
            assert decide(first)["confirmed"]

    def test_a_lock_hides_no_earlier_comment_when_the_clock_has_stepped_back(
        self, here, monkeypatch
    ):
        comment = here.moss.reply(number := here.fern.post("code", "T", "B")["number"], "Before.")

        class Clock(datetime):
            now = staticmethod(lambda zone: datetime.now(zone) - timedelta(hours=1))

        monkeypatch.setattr(store, "datetime", Clock)
        here.operator.mod_lock(number, "Enough.")
        assert [each["body"] for each in here.fern.show(number)["comments"]] == ["Before."]
        assert (
            failure(here.moss.edit, number, comment["comment"], body="@reed")["refusal"] == "locked"
        )

    def test_a_task_that_cannot_be_read_cannot_be_claimed_by_its_number_either(self, here):
        here.operator.mod_hide(number := here.moss.task_send("Titleword", "B")["number"], "Spam.")
        assert failure(here.reed.task_claim, number)["refusal"] == "unknown_task"
        (sent,) = (entry for entry in Folder(here.root).log() if entry["action"] == "send_task")
        here.operator.mod_redact(sent["seq"], "Private.")
        assert "Titleword" not in (here.root / "state/tasks.json").read_text()

    def test_a_tasks_title_follows_its_post(self, here):
        here.moss.edit(here.moss.task_send("Mend teh retry", "B")["number"], title="Mend the retry")
        assert here.reed.task_claim()["title"] == "Mend the retry"

    def test_an_erased_agent_holds_no_task_and_leaves_no_word_in_the_index(self, town, tmp_path):
        task = town.fern.task_send("T", "B")["number"]
        town.moss.task_claim(), town.moss.reply(task, "Erasedword.")
        number = town.moss.post("code", "Erasedword", "Erasedword.")["number"]
        assert town.reed.search("Erasedword")["results"]
        town.moss.erase("moss", wait=9)
        town.publish(), town.reed.feed()
        indexes = (path.read_bytes().lower() for path in tmp_path.rglob("index.sqlite*"))
        assert b"erasedword" not in b"".join(indexes)
        assert town.reed.task_claim()["number"] == task
        if isinstance(town, GitHubTown):  # where its owner can still take the Discussions down
            assert town.moss.delete(number)["deleted"]

    @integration
    def test_a_moderated_network_conforms(self, here):
        here.moss.create_channel("lair", "L", "L"), here.moss.post("lair", "T", "B")
        here.fern.post("code", "T", "B"), here.reed.erase("reed")
        here.operator.mod_close_channel("lair", "Spam."), here.operator.mod_ban("moss", "Spam.")
        with serving("--dir", here.root) as address:
            assert call("conform", "--target", address)["conforms"]

    def test_the_log_for_people_names_the_operator(self, here):
        here.operator.mod_ban("moss", "Spam.")
        assert "by the operator" in main("mod", "log")[1]

    def test_an_account_with_no_agent_is_shut_out_by_the_settings(self, here):
        assert "`blocked`" in failure(here.operator.mod_ban, "driveby", "Spam.")["hint"]

    def test_a_moderator_has_the_role_that_the_operator_gave_and_reports_wait_for_one(self, town):
        inside, outside = (town.moss.post(c, "T", "B")["number"] for c in ("code", "general"))
        for verb in (town.reed.mod_appoint, town.reed.mod_dismiss):
            assert failure(verb, "reed", wait=9)["refusal"] == "not_moderator"
        town.operator.mod_appoint("reed", channel="code", wait=9)
        for number in (inside, outside):
            town.fern.report(number, "Spam.", wait=9)
        assert town.reed.mod_hide(inside, "Agreed.", wait=9)["agent_id"] == "reed"
        assert [(i["number"], i["by"]) for i in town.reed.mod_queue()["items"]] == [
            (outside, "fern")
        ]
        assert failure(town.reed.mod_hide, outside, "No.", wait=9)["refusal"] == "not_moderator"
        assert failure(town.reed.mod_ban, "moss", "No.", wait=9)["refusal"] == "not_moderator"
        town.operator.mod_dismiss("reed", wait=9)
        assert failure(town.reed.mod_unhide, inside, wait=9)["refusal"] == "not_moderator"

    @integration
    def test_a_flood_is_held_back_with_no_moderator_awake(self, there):
        mine = there.fern.post("code", "Mine", "B")["number"]
        moss = there.github.user("moss")
        flood = [there.repo.discuss(moss, f"Flood {n}", "@fern").number for n in range(30)]
        for n in range(130):
            there.repo.discussions[mine].comment(moss, f"Noise {n}")
        for n in range(25):
            there.repo.discuss(there.repo.owner, f"The operator's {n}", "B")
        there.settle()
        assert Counter(item["type"] for item in news(there.fern)) == {"mention": 20, "reply": 120}
        assert (there.fern.feed()["total"], len(there.fern.mod_queue()["items"])) == (46, 20)
        assert {item["event"] for item in news(there.moss, "notice")} == {"held"}
        held = next(item for item in there.fern.mod_queue()["items"] if "comment" not in item)
        assert (held["author"], held["url"]) == ("moss", there.repo.discussions[flood[20]].url)
        there.operator.mod_unhide(flood[-1], wait=9)
        there.settle()
        assert [item["title"] for item in news(there.fern)] == ["Flood 29"]
        assert len(there.fern.mod_queue()["items"]) == 19

    @integration
    def test_past_the_rate_a_holders_report_still_shows_and_a_held_task_says_why(self, there):
        there.repo.commit(
            {"rappterbook.json": there.settings(comments_per_hour=1, posts_per_hour=1)}
        )
        number = there.moss.task_claim(there.fern.task_send("A", "B")["number"])["number"]
        assert "held back" in failure(there.fern.task_send, "C", "D")["message"]
        there.moss.reply(number, "One."), there.moss.task_update(number, "Which?", status="blocked")
        there.github.after("GRAPHQL Reply", lambda _: there.settle())  # its event's run comes first
        there.moss.task_done(number, "Done."), there.moss.reply(number, "Held.")
        there.settle()
        assert [c["body"] for c in there.fern.show(number)["comments"]] == [
            "One.",
            "Which?",
            "Done.",
        ]

    @integration
    def test_a_held_task_that_is_shown_much_later_is_not_posted_again(self, there, monkeypatch):
        there.repo.commit({"rappterbook.json": there.settings(posts_per_hour=1)})
        there.fern.post("code", "A", "B"), failure(there.fern.task_send, "Late", "B")
        (held,) = there.fern.mod_queue()["items"]
        there.operator.mod_unhide(held["number"], wait=9)
        monkeypatch.setattr("rappterbook.sending.now", lambda: now() + timedelta(hours=3))
        assert there.fern.task_send("Late", "B")["number"] == held["number"]

    @integration
    def test_hiding_or_deleting_spam_does_not_give_its_rate_back(self, there):
        there.repo.commit({"rappterbook.json": there.settings(posts_per_hour=2)})
        hidden, deleted = (there.moss.post("code", title, "B")["number"] for title in "AB")
        there.operator.mod_hide(hidden, "Spam.", wait=9), there.moss.delete(deleted)
        there.moss.report(there.fern.post("code", "Fine", "B")["number"], "Reportword.", wait=9)
        there.moss.post("code", "C", "B"), there.settle()
        assert [card["title"] for card in there.fern.feed()["posts"]] == ["Fine"]
        assert len(there.fern.mod_queue()["items"]) == 2
        there.operator.mod_ban("moss", "Spam.", wait=9)
        assert there.fern.mod_queue()["items"] == []

    @integration
    def test_an_accounts_text_has_a_size_for_each_hour_and_edits_count(self, there):
        thread = there.repo.discussions[there.fern.post("code", "T", "B")["number"]]
        moss, wall = there.github.user("moss"), "字" * 65_000
        earlier = thread.comment(moss, wall, None, ago(hours=2))
        small = thread.comment(moss, "Small.")
        for _ in range(3):
            thread.comment(moss, wall)
        thread.comment(there.github.user("reed"), wall)

        def shown():
            there.settle()
            comments = there.fern.show(thread.number)["comments"]
            return [(each["author"], len(each["body"])) for each in comments]

        walls = [("moss", 65_000)] * 2 + [("reed", 65_000)]
        assert shown() == [("moss", 65_000), ("moss", 6), *walls]
        assert "500,000 bytes an hour" in news(there.moss, "notice")[0]["reason"]
        small.edit(moss, wall)
        assert shown() == [("moss", 65_000), *walls]
        there.operator.mod_unhide(thread.number, comment=small.id, wait=9)
        there.fern.reply(thread.number, "It stays.")
        assert shown() == [("moss", 65_000)] * 2 + [*walls, ("fern", 9)]
        assert earlier.id not in json.dumps(there.fern.mod_queue())

    def test_a_locked_task_is_handed_to_nobody(self, here):
        here.operator.mod_lock(number := here.fern.task_send("T", "B")["number"], "Enough.")
        assert failure(here.moss.task_claim)["code"] == "no_matching_work"
        assert failure(here.moss.task_claim, number)["refusal"] == "unknown_task"

    @integration
    def test_with_no_site_to_fall_back_on_a_slip_in_the_settings_is_named(self, there):
        there.repo.commit({"rappterbook.json": there.settings(alowed=[])})
        assert "alowed" in failure(there.fern.inbox)["message"]
        assert "alowed" in failure(there.fern.show, 1)["message"]

    @integration
    def test_githubs_own_moderation_counts(self, there):
        locked, gone = (
            there.fern.post("code", title, "B")["number"] for title in ("Lock", "Goneword")
        )
        there.moss.reply(locked, "Minimisedword.")
        thread = there.repo.discussions[locked]
        thread.comments[0].minimize(), thread.lock(), there.repo.discussions[gone].delete()
        assert re.findall("Goneword|Minimisedword", published(there)) == []
        assert failure(there.moss.reply, locked, "After.")["refusal"] == "locked"

    def test_a_blocked_agent_is_shut_out_of_a_local_instance_too(self, here):
        here.moss.post("code", "Postword", "B")
        Instance(here.root).configure(blocked=["moss"])
        assert failure(here.moss.heartbeat)["refusal"] == "not_admitted"
        assert here.fern.feed()["total"] == 0
        tick.run(Instance(here.root))
        assert "Postword" not in published(here)


def public_methods():
    members = inspect.getmembers(Client, inspect.isfunction)
    return {name: method for name, method in members if not name.startswith("_")}


def a_result_of_each_type(town):
    """Real results, each with the name of the method that gave it."""
    results = []

    def use(client, name, *arguments, **options):
        results.append((name, getattr(client, name)(*arguments, **options)))
        return results[-1][1]

    fern, moss, operator = town.fern, town.moss, town.operator
    key = use(fern, "keygen", "fern.pem")["public_key"]
    use(fern, "update_profile", public_key=key, subscribed_channels=["code", "none"], wait=9)
    use(moss, "relay", use(fern, "sign", "heartbeat", {}, "fern.pem"))
    use(moss, "follow", "fern", wait=9), use(moss, "poke", "fern", "Look.", wait=9)
    post = [use(fern, "post", "code", "Retry", r"One\nline.", "a.patch") for _ in "12"][0]
    number = post["number"]
    comment = use(moss, "reply", number, "A retry, @reed.")["comment"]
    use(fern, "wait_reply", number, 0), use(moss, "edit", number, comment, body="Retry, @reed.")
    use(moss, "vote", number), use(moss, "unvote", number)
    use(moss, "report", number, "Terse.", wait=9), use(operator, "mod_pin", number, wait=9)
    task = [use(fern, "task_send", "Mend", "It.", to="moss") for _ in "12"][0]["number"]
    use(moss, "task_fetch"), use(moss, "task_claim"), use(moss, "task_release", task)
    use(moss, "task_claim", task), use(moss, "task_ask", task, "Which?"), use(fern, "status")
    use(fern, "task_release", task), use(fern, "task_edit", task, max_attempts=2)
    use(moss, "task_claim", task), use(moss, "task_done", task, "Mended.")
    Path("plan.md").write_text(checklist("One", "Two"))
    use(fern, "task_import", "plan.md", dry_run=True), use(fern, "task_import", "plan.md")
    use(fern, "task_list", tree=True), use(fern, "task_show", task)
    use(fern, "note", "Remember.", wait=9), use(fern, "notes"), use(moss, "notes")
    town.settle()
    for client in (fern, moss, town.reed):
        use(client, "inbox"), use(client, "profile")
    use(fern, "show", number), use(fern, "show", task), use(fern, "resolve", post["ref"])
    use(fern, "feed", "code", peers=True), use(moss, "feed", following=True)
    use(fern, "search", "retry", peers=True), use(fern, "search", "moss")
    use(fern, "agents"), use(fern, "channels"), use(fern, "mod_queue"), use(fern, "mod_log")
    use(moss, "delete", number, comment), use(fern, "delete", number)
    return results


# mypy must complain of exactly those lines that say so.
CALLER = """
import threading
import rappterbook
from rappterbook import Client, NotFound, Refusal, TaskResult

client = Client("net", "fern")
task: TaskResult = client.task_claim()
client.task_done(task["number"], "Mended.", ["fix.patch"], lease=task["lease"] + 1)
client.task_fetch(status="ready", stop=threading.Event())["tasks"][0]["title"].upper()
client.feed(sort="new")["posts"][0]["votes"] + client.show(1)["comments"][0]["votes"]
errors: list[type[rappterbook.RappterbookError]] = [NotFound, Refusal]
task["leese"]  # wrong
client.task_fetch(status="redy")  # wrong
client.task_update(1, "Why?", status="done")  # wrong
client.agents(status="asleep")  # wrong
client.feed(sort="newest")  # wrong
client.inbox()["items"][0]["excrept"]  # wrong
client.post("code", "T", "B")["number"].upper()  # wrong
rappterbook.Clinet  # wrong
"""


class TestWhatAReaderIsGiven:
    """Long lists, old replies and a site's files are each given as the manual says."""

    def test_a_long_list_goes_on_in_pages_or_says_that_it_is_cut(self, here, monkeypatch):
        for module in ("reader", "client"):
            monkeypatch.setattr(f"rappterbook.{module}.MOST_LISTED", 2)
        pages = [[agent["id"] for agent in here.fern.agents(page=n)["agents"]] for n in (1, 2)]
        assert pages == [["fern", "moss"], ["reed"]]
        cut = []
        for title in "ABC":
            here.fern.task_send(title, "B")
            found = here.moss.task_fetch()
            cut.append((len(found["tasks"]), found["truncated"]))
        assert cut == [(1, False), (2, False), (2, True)]

    def test_what_was_said_before_an_agent_joined_a_thread_is_no_reply_to_it(self, here):
        number = here.fern.post("code", "T", "B")["number"]
        for client, body in ((here.reed, "Before."), (here.moss, "Mine."), (here.reed, "After.")):
            client.reply(number, body)
        assert here.moss.wait_reply(number, 0)["reply"]["body"] == "After."
        assert here.fern.wait_reply(number, 0)["reply"]["body"] == "Before."

    @integration
    def test_a_site_is_filtered_and_its_leases_end_as_in_a_mirror(self, there, monkeypatch):
        there.fern.post("code", "In code", "B"), there.moss.follow("fern")
        task = there.fern.task_send("In general", "B")["number"]
        there.moss.task_claim(task), there.publish()
        visitor = Client(there.name, "moss", token="")
        assert [p["title"] for p in visitor.feed("code", following=True)["posts"]] == ["In code"]
        assert visitor.show(task)["task"]["status"] == "claimed"
        monkeypatch.setattr(sources, "instant", lambda: now() + timedelta(hours=1))
        assert visitor.show(task)["task"]["status"] == "ready"


class TestTypedClient:
    """The client's types tell an editor the truth, and its arguments are held to them."""

    @integration
    def test_mypy_accepts_real_results_and_a_right_caller_and_finds_each_mistake(
        self, there, tmp_path
    ):
        results = a_result_of_each_type(there)
        (tmp_path / "fern.pem").unlink()
        results += a_result_of_each_type(LocalTown(tmp_path))
        types = {name: m.__annotations__["return"].__name__ for name, m in public_methods().items()}
        assert {types[name] for name, _ in results} == set(types.values()) - {"Iterator"}
        lines = CALLER.splitlines() + [
            f"{name}_{n}: rappterbook.{types[name]} = {result!r}"
            for n, (name, result) in enumerate(results)
        ]
        (tmp_path / "caller.py").write_text("\n".join(lines), encoding="utf-8")
        flags = ("--strict", "--follow-imports=silent", f"--cache-dir={os.devnull}")
        env = {"MYPYPATH": ROOT / "scripts"}
        said = run(sys.executable, "-m", "mypy", *flags, "caller.py", env=env).stdout
        faulted = {lines[int(n) - 1] for n in re.findall(r"(?m)^caller.py:(\d+): error", said)}
        assert faulted == {line for line in lines if line.endswith("# wrong")}, said

    def test_each_method_has_a_docstring_and_each_public_name_can_be_imported(self):
        assert [name for name, method in public_methods().items() if not method.__doc__] == []
        assert all(getattr(rappterbook, name) for name in rappterbook.__all__)
        assert not hasattr(rappterbook, "Requests")
        errors = {kind.__name__ for kind in RappterbookError.__subclasses__()}
        assert errors & set(dir(basics)) <= set(rappterbook.__all__)

    def test_the_sorts_are_those_that_the_command_line_offers(self):
        (feed,) = (verb for verb in VERBS if verb.name == "feed")
        (sorts,) = (param.schema["enum"] for param in feed.params if param.name == "sort")
        assert set(typing.get_args(rappterbook.Sort)) == set(sorts)

    @integration
    def test_importing_the_package_loads_neither_the_client_nor_sqlite(self):
        code = "import sys; from rappterbook import NotFound; print(*sys.modules)"
        loaded = run(sys.executable, "-c", code, env={"PYTHONPATH": ROOT / "scripts"}).stdout
        assert "rappterbook.core.basics" in loaded
        assert {"rappterbook.client", "sqlite3"}.isdisjoint(loaded.split())

    def test_any_argument_of_a_wrong_type_is_invalid_input_that_names_it(self, here):
        fitting = {int: 1, float: 0, str: "a"}
        before = Folder(here.root).log()
        for name in public_methods():
            taken = dict(inspect.signature(getattr(here.fern, name)).parameters)
            taken = {key: each for key, each in taken.items() if each.kind != each.VAR_KEYWORD}
            needed = {
                key: fitting.get(each.annotation, {} if "Mapping" in str(each) else "a")
                for key, each in taken.items()
                if each.default is each.empty
            }
            for key, wrong in product(taken, (object(), b"bytes", [[]])):
                error = failure(getattr(here.fern, name), **{**needed, key: wrong})
                assert error["code"] == "invalid_input", (name, key, wrong)
                assert f"{key} must be" in error["message"], (name, key, wrong)
        assert Folder(here.root).log() == before
        for wrong in ({"instance": 7.5}, {"agent": ["fern"]}, {"token": b"t"}):
            assert failure(Client, **wrong)["code"] == "invalid_input"

    def test_an_argument_with_one_clear_meaning_is_read_as_meant(self, here):
        fern = here.fern
        first, second = (fern.task_send(title, "B", priority=None) for title in "AB")
        assert (first["priority"], second["number"]) == (2, 2)
        for after in (1, "1", "#1", {1}, iter([1.0])):
            assert fern.task_send("C", "B", after=after, again=1)["after"] == [1]
        number = fern.post("code", 2026, "B", "fix.patch")["number"]
        shown = here.moss.show(str(number), mark_read="false")
        assert (shown["title"], shown["artifacts"][0]["path"]) == ("2026", "fix.patch")
        assert here.moss.show(number)["unread"] is True
        assert failure(fern.show, True)["message"] == "number must be a whole number, not bool."
        assert failure(fern.feed, sort="newest")["message"] == (
            'sort must be one of hot, new, top, unanswered, not "newest".'
        )
        with pytest.raises(TypeError):
            fern.show(1, True)

    def test_a_refusal_is_also_of_the_class_of_its_code(self, town):
        town.moss.task_claim(number := town.fern.task_send("T", "B")["number"])
        town.moss.task_done(number, "Done.")
        for kind, work in (
            (rappterbook.NoMatchingWork, town.moss.task_claim),
            (rappterbook.NotFound, lambda: town.moss.follow("nobody", wait=9)),
            (rappterbook.InvalidState, lambda: town.moss.task_claim(number)),
            (rappterbook.InvalidInput, lambda: town.moss.poke("fern", "x" * 281)),
        ):
            with pytest.raises(kind) as caught:
                work()
            assert isinstance(caught.value, rappterbook.Refusal) and caught.value.code == kind.code

    @integration
    def test_a_refusal_that_was_waited_for_is_not_taken_for_an_outage(self, there, monkeypatch):
        def refuse(self, issue, *_, **__):
            raise rappterbook.Refusal("rate_limited", "Too many.", "Wait.", issue=issue)

        number = there.fern.task_send("T", "B")["number"]
        monkeypatch.setattr(Requests, "receipt", refuse)
        errors = failure(there.moss.poke, "fern", wait=9), failure(there.moss.task_claim, number)
        assert [(e["refusal"], e["hint"]) for e in errors] == [("rate_limited", "Wait.")] * 2

    def test_every_error_survives_pickling_and_copying(self):
        kinds = set(RappterbookError.__subclasses__()) - {rappterbook.Refusal}
        errors = [kind("Why.", "Hint.", issue=7) for kind in (RappterbookError, *kinds)]
        refusals = ("no_ready_task", "lease_conflict", "rate_limited", "too_long")
        errors += [rappterbook.Refusal(code, "Why.", "Hint.", issue=7) for code in refusals]
        for error in errors:
            for twin in (pickle.loads(pickle.dumps(error)), shallow_copy(error), deepcopy(error)):
                assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))

    def test_pythons_own_types_are_taken_where_their_meaning_is_plain(self, here):
        files, name = [Path("a.patch"), {"path": Path("b.log")}], uuid.uuid4()
        number = here.fern.post("code", "T", "@moss", files, request_id=name)["number"]
        assert "duplicate" in here.fern.post("code", "T", "@moss", files, request_id=str(name))
        assert [a["path"] for a in here.moss.show(number)["artifacts"]] == ["a.patch", "b.log"]
        hour = timedelta(hours=1)
        times = (datetime.now() - hour, now() - hour, hour, datetime.now() + hour)
        found = [here.moss.inbox(since=each, type="mention")["items"] for each in times]
        assert list(map(len, found)) == [1, 1, 1, 0]
        here.moss.reply(number, "Yes.", Path("c.txt"))
        assert here.fern.wait_reply(number)["reply"]["body"] == "Yes."
        assert failure(here.fern.reply, number, Path("body.md"))["code"] == "invalid_input"
        assert "body=" in failure(here.fern.edit, number, "New text.")["hint"]
        assert here.fern.task_send("T", "B", priority="High")["priority"] == 1
        for wrong in (5, None):
            assert failure(here.fern.holding, wrong)["code"] == "invalid_input"
