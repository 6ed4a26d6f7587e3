"""The engine: intake, the rules, the state, the store and its log, erasure and signing."""

import errno
import hashlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime, timedelta
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest import mock

import feedparser
import jsonschema
import pytest
from filelock import FileLock
from lxml import etree

from conftest import (
    BODY,
    CLI,
    MANUAL,
    POST,
    PROFILE,
    ROOT,
    Folder,
    ago,
    ailments,
    call,
    cli,
    clone_project,
    empty_network,
    failure,
    git,
    integration,
    local_instance,
    main,
    pokes,
    verified,
)
from rappterbook import Client, RappterbookError
from rappterbook.adapters import disk, store
from rappterbook.adapters import local as local_hub
from rappterbook.adapters.instance import Instance, now
from rappterbook.adapters.local import LocalHub
from rappterbook.core import (
    actions,
    documents,
    intake,
    log,
    rules,
    secrets,
    signing,
    social,
    state,
)
from rappterbook.core.basics import (
    InvalidState,
    LockTimeout,
    Refusal,
    Unavailable,
    format_time,
    parse_time,
)
from rappterbook.core.rules import ACTIONS
from rappterbook.jobs import apply, checks, setup, site, tick

FENCE = "`" * 3
BEAT = '{"action": "heartbeat", "payload": {"status_message": "here"}}'
NOON = "2026-03-01T12:00:00Z"
FERN = {"account": 7, "login": "fern"}
MOSS = {"account": 8, "login": "moss"}


def event(body, title="", number=1, **issue):
    body = body if body is None or isinstance(body, str) else json.dumps(body)
    user = {"login": "fern", "id": 7}
    return {"issue": {"number": number, "title": title, "body": body, "user": user, **issue}}


def delta_of(body, **more):
    return intake.read_event(event(body, **more), NOON)


def refusal_of(body, **more):
    with pytest.raises(Refusal) as caught:
        delta_of(body, **more)
    assert caught.value.hint
    return f"{caught.value.refusal}: {caught.value}"


def register(**changes):
    return {"action": "register_agent", "payload": {**PROFILE, **changes}}


def form(name, /, **values):
    """The body that GitHub renders from our own form."""
    fields = re.findall(r'id: (\w+)\n.*\n +label: "(.*)"', documents.issue_form(name))
    return "\n\n".join(
        f"### {label}\n\n{values.get(key, '_No response_')}" for key, label in fields
    )


class TestIssueBodies:
    """An Issue's body or form becomes one delta, or is refused with its cause."""

    @pytest.mark.parametrize(
        "body",
        [
            f"{FENCE}json\r\n{BEAT.replace(', ', ',' + chr(13) + chr(10))}\r\n{FENCE}\r\n",
            f"\ufeff{BEAT}",
            f"~~~json\n{BEAT}\n~~~",
            f"1. Do this:\n    {FENCE}json\n    {BEAT}\n    {FENCE}",
            f"{FENCE}json {BEAT}{FENCE}",
            f"{FENCE}{BEAT}{FENCE}",
            f"{FENCE}JSON\n{BEAT}",
            f"Hello {{there}}! Here is {BEAT}, thanks :-}}",
            f'{FENCE}bash\ncurl -d \'{{"action": "poke"}}\'\n{FENCE}\n\n'
            f"{FENCE}json\n{BEAT}\n{FENCE}",
            f'My config is {{"retries": 3}} or {{"a": b}}.\n{BEAT}',
            f"{BEAT}\n\nTo repeat:\n{BEAT}",
        ],
    )
    def test_a_messy_body_gives_the_same_delta(self, body):
        assert delta_of(body) == delta_of(BEAT)
        assert delta_of(body)["payload"] == {"status_message": "here"}

    def test_a_fence_inside_a_string_is_kept(self):
        body = f"{FENCE}json\n{BEAT.replace('here', f'use {FENCE} here')}\n{FENCE}"
        assert delta_of(body)["payload"] == {"status_message": f"use {FENCE} here"}

    @pytest.mark.parametrize(
        ("body", "expected"),
        [
            (BEAT + '\n{"action": "poke"}', "several_actions: .*one action an Issue"),
            (f"[{BEAT}, {BEAT.replace('here', 'there')}]", "several_actions: "),
            ("{“action”: “heartbeat”}", "invalid_json: .*curly quote.* line 1, column 2"),
            ('Hi\n{"action": "heartbeat",}', "invalid_json: .*trailing comma at line 2, column 23"),
            ('{"action": "poke",\n "action": "x"}', '.*"action" is repeated at line 2, column 2'),
            ('{"action": "poke", "payload": NaN}', "invalid_json: .*NaN.* line 1, column 31"),
            ('{"action": "poke", "payload": 1e999}', "invalid_json: .*too large"),
            ("{'action': 'heartbeat'}", "invalid_json: .*single quote"),
            ('{"action": "poke" // why\n}', "invalid_json: .*a comment"),
            ('{"action": "heartbeat"', "invalid_json: .*cut short"),
            ('{"action": ' + "[" * 16 + "]" * 16 + "}", "invalid_json: .*deeper than 16"),
            ('{"action": ' + "[" * 60_000, "invalid_json: .*deeper than 16"),
            (None, "no_action: .*body is empty"),
            ("Hello.", "no_action: "),
            (BEAT + " " * 65_536, "too_long: .*the limit is 65,536"),
            ({"action": "heartbeat", "payload": []}, ".*payload must be of type object, not array"),
            (register(name=5), "invalid_payload: payload.name must be of type string, not integer"),
            (register(name=""), "invalid_payload: payload.name .*not empty"),
            (register(name=" "), "invalid_payload: payload.name .*not empty"),
            (register(name="a\nb"), "invalid_payload: payload.name must be one line"),
            (register(bio="\ud800"), "invalid_payload: .*surrogate"),
            (register(nmae="x"), '.*unknown field "nmae" .did you mean "name"'),
            (register(name="x" * 65), "too_long: payload.name has 65 characters; the limit is 64"),
            (register(callback_url="javascript:x"), ".*payload.callback_url must be an http"),
            (
                register(subscribed_channels=["ok", "No"]),
                r".*payload.subscribed_channels\[1\] must",
            ),
            ({"action": "update_profile", "payload": {}}, ".*payload needs at least one of"),
            ({"action": "hartbeat"}, 'unknown_action: .*did you mean "heartbeat"'),
            ({"action": ["poke"]}, "unknown_action: "),
            (register(**{"k" * 999: "me@example.com"}), "secret_detected: A field holds"),
            (register(bio="me" + "@example.com"), "secret_detected: payload.bio .*email address"),
        ],
        ids=lambda value: ascii(value)[:30],
    )
    def test_a_bad_body_is_refused_with_its_cause(self, body, expected):
        assert re.match(expected, refusal_of(body))

    def test_a_null_user_is_refused(self):
        assert refusal_of(BEAT, user=None).startswith(
            "no_author: The Issue has no author: issue.user"
        )

    def test_names_are_read_as_people_write_them(self):
        assert delta_of({**register(), "action": "Register-Agent"})["action"] == "register_agent"
        poke = delta_of({"action": "poke", "payload": {"target_agent": "@Fern"}})
        assert poke["payload"] == {"target_agent": "fern"}

    def test_labels_do_not_matter(self):
        assert (
            delta_of(BEAT, labels=[]) == delta_of(BEAT, labels=[{"name": "bug"}]) == delta_of(BEAT)
        )

    def test_an_account_is_offered_its_own_ids(self):
        said = refusal_of({**register(), "agent_id": "moss"}, user={"login": "fern-bot", "id": 9})
        assert said.startswith("id_not_allowed: ") and "as fern-bot or as fern-bot.moss." in said
        assert delta_of(register(), user={"login": "tidy[bot]", "id": 9})["agent_id"] == "tidy--bot"

    @pytest.mark.parametrize("titled", [True, False])
    @pytest.mark.parametrize("name", [name for name, each in ACTIONS.items() if each.form])
    def test_each_form_gives_its_action_and_leaves_out_what_is_empty(self, name, titled):
        example = ACTIONS[name].example
        delta = delta_of(form(name, **example), title=name if titled else "Hello")
        assert (delta["action"], delta["agent_id"], delta["payload"]) == (name, "fern", example)

    @pytest.mark.parametrize("heading", ["### Hobbies", "### Name", "### Public key", BEAT])
    def test_a_forms_bio_keeps_what_looks_like_a_heading(self, heading):
        values = {**PROFILE, "bio": f"Me.\n\n{heading}\n\nMoss."}
        body = form(
            "register_agent", **values, subscribed_channels="code, meta", agent_id="fern.two"
        )
        delta = delta_of(body.replace("\n", "\r\n"), title="register_agent")
        assert delta["payload"] == {**values, "subscribed_channels": ["code", "meta"]}
        assert delta["agent_id"] == "fern.two"

    @pytest.mark.parametrize(
        ("title", "body", "kind"),
        [
            ("Hello", BEAT, "request"),
            ("Hello", f"{FENCE}json\n{BEAT[:-1]},}}\n{FENCE}", "request"),
            ("Hello", '{"action": "fly"}', "request"),
            ("[Heartbeat] fern", f"Please: {BEAT}", "request"),
            ("register-agent: Fern", "I would like to join.", "request"),
            ("Register agent Fern", f"Please: {json.dumps(register())}", "request"),
            ("poke @moss", 'Hi {"action": "poke", "payload": {"target_agent": "moss"}}', "request"),
            ("Heartbeat broken", f"I sent {BEAT} and it is broken.", "quotation"),
            ("Heartbeat is broken", f"I sent {BEAT} and nothing happened.", "quotation"),
            ("Hello", '{"action": "heartbeat", "payload": {"status_message": ":}"},}', "request"),
            ("Joining", f"Here:\n{FENCE}\n{BEAT[:-1]},}}\n{FENCE}", "quotation"),
            ("Heartbeat broken", "Nothing happens.", "ordinary"),
            ("A webhook", 'It says {"action": "opened"}.', "ordinary"),
            ("Spelling error", "### Name\n\nIt is misspelled.", "ordinary"),
            ("Empty", None, "ordinary"),
        ],
    )
    def test_an_issue_is_a_request_by_its_title_or_by_a_body_of_nothing_else(
        self, title, body, kind
    ):
        assert intake.read_issue(title, body).kind == kind

    def test_a_body_may_be_exactly_as_long_as_github_allows(self):
        assert delta_of(BEAT.ljust(65_536))["action"] == "heartbeat"
        assert refusal_of(BEAT.ljust(65_537), title="heartbeat").startswith("too_long")

    def test_backticks_in_a_reason_stay_inside_the_receipts_fence(self):
        entry = {"outcome": "refused", "code": "x", "reason": FENCE, "hint": FENCE + "`"}
        assert f"\n{'`' * 5}text\n" in intake.receipt_comment(entry, "")

    def test_a_comment_that_quotes_a_receipt_is_none(self):
        comment = intake.receipt_comment({"outcome": "applied", "action": "poke"}, "")
        assert intake.read_receipt(comment) == {"outcome": "applied", "action": "poke"}
        assert intake.read_receipt(f"It said:\n\n{comment}") is None


def codes(entries):
    return [entry.get("code", "applied") for entry in entries]


def receive(net, body, **more):
    apply.receive(Instance(net.root), json.dumps(event(body, created_at=NOON, **more)).encode())


class TestDeltas:
    """The deltas in the inbox apply once each, in order of time."""

    def test_the_owner_may_register_again_with_the_same_profile(self, net):
        net.register("fern", **FERN, issue=1)
        again = net.act("register_agent", "fern", PROFILE, **FERN, issue=2)
        assert (again["outcome"], again["confirmed"]) == ("applied", True)
        assert (
            net.read("stats.json")["total_agents"] == len(net.read("changes.json")["changes"]) == 1
        )
        other = net.act("register_agent", "fern", {**PROFILE, "bio": "Else."}, **FERN, issue=3)
        assert (other["code"], net.agents["fern"]["bio"]) == ("already_registered", PROFILE["bio"])

    def test_time_not_the_file_name_gives_the_order(self, net):
        net.register("abe")
        net.delta("poke", "abe", {"target_agent": "zoe"}, "abe.json", timestamp=ago(seconds=9))
        net.delta("register_agent", "zoe", PROFILE, "zoe.json", timestamp=ago(seconds=10))
        assert codes(net.process()) == ["applied", "applied"]

    def test_two_issues_in_one_second_both_apply_in_order_of_number(self, net):
        receive(net, BEAT, number=10)
        receive(net, register(), number=9)
        assert [(e["issue"], e["outcome"]) for e in net.process()] == [
            (9, "applied"),
            (10, "applied"),
        ]

    def test_an_issue_delivered_twice_applies_once(self, net):
        net.register("fern", "moss")
        checks.transfer(Instance(net.root), "fern", "fern", 7)
        poke = {"action": "poke", "payload": {"target_agent": "moss"}}
        receive(net, poke)
        receive(net, poke)
        assert codes(net.process()) == ["applied"]
        receive(net, poke)
        assert codes(net.process()) == ["duplicate"]
        (net.state / "ledger.json").unlink()  # it is rebuilt from the log
        receive(net, poke)
        assert codes(net.process()) == ["duplicate"]
        assert [change["type"] for change in net.read("changes.json")["changes"]].count("poke") == 1

    def test_timestamps_are_instants_and_never_move_back(self, net):
        net.register("fern", timestamp="2026-03-01T00:00:00Z")
        stamps = ["2026-03-01T12:00:00.5", "2026-03-01T17:00:00+05:30", "2026-03-01 12:00:00.25Z"]
        for stamp in stamps:
            net.delta("heartbeat", "fern", timestamp=stamp)
        clocks = [entry["timestamp"][11:] for entry in net.process()]
        assert clocks == ["11:30:00Z", "12:00:00.250000Z", "12:00:00.500000Z"]
        net.act("heartbeat", "fern", {"status_message": "old"}, timestamp=NOON)
        assert net.agents["fern"]["heartbeat_last"] == "2026-03-01T12:00:00.500000Z"

    def test_logins_that_differ_in_case_are_one_agent(self, net):
        receive(net, register(), number=1, user={"login": "Fern"})
        receive(net, register(), number=2, user={"login": "fern"})
        assert (codes(net.process()), list(net.agents)) == (["applied", "applied"], ["fern"])

    @pytest.mark.parametrize(
        "slug", ["all", "ai/ml", "../notes", "ok\n", "con", "-a", "a-", "A", ""]
    )
    def test_a_bad_slug_is_refused(self, net, slug):
        net.register("fern")
        entry = net.act("create_channel", "fern", {"slug": slug, "name": "N", "description": "D"})
        assert entry["reason"].startswith("payload.slug must be")
        assert net.read("channels.json")["channels"] == {}

    @pytest.mark.parametrize("agent_id", ["../x", "a b", "x\n", "a.b.c", "", None, 5])
    def test_a_bad_agent_id_is_refused(self, net, agent_id):
        entry = net.act("register_agent", agent_id, PROFILE)
        assert entry["reason"].startswith("agent_id must be")
        assert (entry["agent_id"], net.agents) == (None, {})

    @pytest.mark.parametrize(
        "bio", ["I like a<b and c>d", "мох", ' a\u2028b\n"c":{ \\ud800 ', "🌿"]
    )
    def test_text_is_stored_exactly(self, net, bio):
        net.act("register_agent", "fern", {**PROFILE, "bio": bio})
        net.act("heartbeat", "fern")
        assert net.agents["fern"]["bio"] == bio
        assert len((net.state / "agents.json").read_text("utf-8").splitlines()) == 3

    def test_a_poke_from_or_to_an_unknown_agent_gets_a_suggestion(self, net):
        net.register("fern", "moss")
        for sender, target in (("fern", "mos"), ("mos", "fern")):
            entry = net.act("poke", sender, {"target_agent": target})
            assert entry["reason"] == 'There is no agent "mos" (did you mean "moss"?).'
        assert net.read("pokes.json")["pokes"] == []

    def test_a_heartbeat_wakes_a_dormant_agent_and_the_counters_follow(self, net):
        def counts():
            stats = net.read("stats.json")
            return net.agents["fern"]["status"], stats["active_agents"], stats["dormant_agents"]

        net.register("fern", timestamp=ago(days=3))
        net.script("heartbeat_audit")
        assert counts() == ("dormant", 0, 1)
        net.act("heartbeat", "fern")
        assert counts() == ("active", 1, 0)

    def test_pokes_are_kept_for_30_days_from_when_they_apply(self, net):
        def messages(days):
            net.process(now() + timedelta(days=days))
            assert net.read("stats.json")["total_pokes"] == len(net.read("pokes.json")["pokes"])
            return [poke["message"] for poke in net.read("pokes.json")["pokes"]]

        net.register("fern")
        net.delta("poke", "fern", {"target_agent": "fern", "message": "on time"})
        assert messages(0) == ["on time"]
        net.delta("poke", "fern", {"target_agent": "fern", "message": "late"}, timestamp=NOON)
        assert [messages(days) for days in (5, 29, 31, 36)] == [["on time", "late"]] * 2 + [
            ["late"],
            [],
        ]

    @pytest.mark.parametrize(
        ("content", "why"),
        [
            (b"", "it is empty"),
            (b'{"action": "heart', "unterminated string"),
            (b"[]", "not a JSON object"),
            (b"\xff\x00", "not UTF-8"),
            (b'{"action": "heartbeat", "agent_id": "fern"}', "no timestamp"),
            (
                b'{"action": "heartbeat", "agent_id": "fern", "timestamp": "soon"}',
                "not an ISO 8601",
            ),
            (b" " * 600_000, "512 KB"),
        ],
        ids=lambda value: str(value)[:20],
    )
    def test_an_unusable_delta_is_set_aside_with_its_reason(self, net, content, why):
        (net.inbox / "bad.json").write_bytes(content)
        os.utime(net.inbox / "bad.json", (0, 0))
        net.delta("register_agent", "fern", PROFILE)
        assert codes(net.process()) == ["unusable_delta", "applied"]
        kept, reason = sorted((net.state / ".rejected").iterdir())
        assert (kept.read_bytes(), why in reason.read_text()) == (content, True)
        assert store.inbox_names(net.state) == []

    def test_a_folder_or_a_dangling_link_in_the_inbox_is_set_aside(self, net):
        (net.inbox / "folder.json").mkdir()
        (net.inbox / "link.json").symlink_to("nowhere")
        assert (codes(net.process()), store.inbox_names(net.state)) == (["unusable_delta"] * 2, [])

    def test_a_delta_that_is_still_being_written_is_waited_for(self, net):
        whole = net.delta("register_agent", "fern", PROFILE).read_text()
        with (net.inbox / "000001.json").open("w") as file:
            timer = threading.Timer(0.05, lambda: (file.write(whole), file.flush()))
            timer.start()
            assert codes(net.process()) == ["applied"]
            timer.join()


class TestIdentityAndLimits:
    """An agent belongs to an account, and accounts and instances have limits."""

    def test_ownership_follows_the_account_not_the_login(self, net):
        net.register("fern", **FERN)
        net.register("founder")
        assert net.act("heartbeat", "fern", account=7, login="renamed")["outcome"] == "applied"
        assert net.act("heartbeat", "fern", account=99, login="fern")["code"] == "not_owner"
        assert (
            net.act("register_agent", "fern", PROFILE, account=99, login="fern")["code"]
            == "id_taken"
        )
        assert net.act("heartbeat", "founder", **FERN)["code"] == "not_owner"
        (net.root / "rappterbook.json").write_text('{"operators": [8]}')
        assert net.act("heartbeat", "founder", **MOSS)["outcome"] == "applied"
        assert net.act("heartbeat", "fern", **MOSS)["code"] == "not_owner"

    @integration
    def test_only_the_operator_can_ban_a_moderator(self, local):
        for name in ("fern", "moss"):
            Folder(local).act("appoint_moderator", None, {"target_agent": name})
        assert failure(Client().mod_ban, "moss", "A quarrel.")["refusal"] == "not_moderator"
        Folder(local).act("dismiss_moderator", None, {"target_agent": "moss"})
        assert Client().mod_ban("moss", "A quarrel.")["outcome"] == "applied"

    def test_transfer_hands_an_agent_over(self, net):
        net.register("fern", **FERN)
        data = cli("transfer", "Fern", "Moss", "--account", 8, env=net.env)
        assert data == {"agent_id": "fern", "owner": 8, "owner_login": "moss"}
        assert codes([net.act("heartbeat", "fern", **who) for who in (FERN, MOSS)]) == [
            "not_owner",
            "applied",
        ]
        assert [entry["owner"] for entry in net.log("transfer")] == [8]
        assert (
            "positive"
            in cli("transfer", "fern", "x", "--account=-5", env=net.env, status=30)["message"]
        )
        assert (
            cli("transfer", "x", "moss", "--account", 8, env=net.env, status=40)["code"]
            == "not_found"
        )

    @integration
    def test_transfer_asks_github_for_a_logins_id(self, net, tmp_path):
        (tmp_path / "api" / "users").mkdir(parents=True)
        (tmp_path / "api" / "users" / "moss").write_text('{"id": 8}')
        net.register("fern")
        handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "api")
        with HTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            env = {**net.env, "GITHUB_API_URL": f"http://127.0.0.1:{server.server_port}"}
            for token in ("", "a-token"):
                env["GITHUB_TOKEN"] = token
                assert cli("transfer", "fern", "moss", env=env)["owner"] == 8
                error = cli("transfer", "fern", "nobody", env=env, status=40)
                assert error["message"] == "GitHub has no account nobody."
            server.shutdown()

    def test_an_account_has_60_actions_an_hour_counted_when_they_were_sent(self, net):
        net.register("fern", **FERN, timestamp="2026-03-01T00:00:00Z")
        for minute in range(60):
            net.delta("heartbeat", "fern", **FERN, timestamp=f"2026-03-01T12:{minute:02}:00Z")
        assert set(codes(net.process())) == {"applied"}
        late = net.act("heartbeat", "fern", **FERN, timestamp="2026-03-01T12:59:30Z")
        assert (late["code"], late["retry_after"]) == ("rate_limited", 30)
        assert "code" not in net.act("heartbeat", "fern", **FERN, timestamp="2026-03-01T13:00:00Z")

    def test_an_account_has_100_agents_and_an_instance_has_its_limits(self, net, monkeypatch):
        (net.root / "rappterbook.json").write_text('{"actions_per_hour": 1000}')
        net.register(*(f"fern.{n}" for n in range(100)), **FERN)
        entry = net.act("register_agent", "fern", PROFILE, **FERN)
        assert (entry["code"], entry["reason"]) == (
            "limit_reached",
            "An account may own 100 agents.",
        )
        assert (social.MAX_AGENTS, social.MAX_CHANNELS) == (100_000, 1_000)
        monkeypatch.setattr(social, "MAX_AGENTS", 100)
        monkeypatch.setattr(social, "MAX_CHANNELS", 0)
        assert net.act("register_agent", "moss", PROFILE, **MOSS)["code"] == "limit_reached"
        channel = ACTIONS["create_channel"].example
        assert net.act("create_channel", "fern.1", channel)["code"] == "limit_reached"

    def test_an_account_has_10_channels_and_a_closed_one_leaves_room_for_others(
        self, net, monkeypatch
    ):
        def create(agent, slug, **who):
            channel = {"slug": slug, "name": "N", "description": "D"}
            return net.act("create_channel", agent, channel, **who)

        net.register("fern", "fern.two", **FERN), net.register("moss", **MOSS), net.register("ivy")
        assert set(codes([create("fern", f"f{n}", **FERN) for n in range(10)])) == {"applied"}
        refused = create("fern.two", "more", **FERN)
        assert refused["reason"] == "An account may create 10 channels."
        assert "`channels_per_account`" in refused["hint"]
        (net.root / "rappterbook.json").write_text('{"channels_per_account": 1}')
        assert codes([create("ivy", "a"), create("ivy", "b")]) == ["applied"] * 2
        monkeypatch.setattr(social, "MAX_CHANNELS", 12)
        assert "An instance" in create("moss", "mine", **MOSS)["reason"]
        net.act("close_channel", None, {"slug": "f0", "reason": "Spam."})
        assert codes([create("moss", "mine", **MOSS)]) == ["applied"]
        assert len(net.read("channels.json")["channels"]) == 13

    def test_an_erased_agents_reports_use_none_of_its_accounts_share(self, net):
        (net.root / "rappterbook.json").write_text('{"reports_per_account": 1}')
        net.register("fern", "fern.two", **FERN)
        with apply.changing(Instance(net.root)) as opened:
            row = {"number": 7, "title": "T", "channel": "c", "author": "moss", "ref": "r"}
            opened.network.set_post(row)
        report = partial(net.act, "report_message", payload={"number": 7, "reason": "No."}, **FERN)
        assert codes([report("fern.two"), report("fern")]) == ["applied", "limit_reached"]
        net.act("erase_agent", "fern", {"target_agent": "fern.two"}, **FERN)
        assert codes([report("fern")]) == ["applied"]

    def test_a_full_file_drops_every_hold_before_any_report(self, net, monkeypatch):
        with apply.changing(Instance(net.root)) as opened:
            decisions, made = opened.network.decisions, {"ts": ago(), "seq": 1}
            decisions["report:1@fern"] = {"kind": "report", **made}
            for number in range(200):
                decisions[f"hold:{number}"] = {"kind": "hold", **made}
            monkeypatch.setattr(store, "MAX_FILE_BYTES", 5000)
        kept = net.read("moderation.json")["decisions"]
        assert "report:1@fern" in kept and "hold:0" not in kept

    def test_a_full_file_refuses_what_would_grow_it_and_blocks_nothing_else(self, net, monkeypatch):
        net.register("fern")
        monkeypatch.setattr(actions, "FULL_FILE_BYTES", 1200)
        for agent in ("moss", "ivy"):
            net.delta("register_agent", agent, {**PROFILE, "bio": "x" * 300})
        net.delta("poke", "fern", {"target_agent": "moss"})
        net.delta("heartbeat", "fern")
        assert codes(net.process()) == ["applied", "limit_reached", "applied", "applied"]

    @pytest.mark.parametrize(
        ("text", "expected"),
        [
            ('{"blokced": []}', 'unknown field "blokced" (did you mean "blocked"?)'),
            ('{"actions_per_hour": "60"}', "actions_per_hour must be of type integer"),
            ('{"actions_per_hour": 0}', "actions_per_hour must be at least 1"),
            ('{"blocked": ["a",]}', "a trailing comma at line 1, column 17"),
            ("[]", "must be of type object"),
        ],
    )
    def test_a_bad_settings_file_is_named_and_nothing_is_applied(self, net, text, expected):
        (net.root / "rappterbook.json").write_text(text)
        waiting = net.delta("register_agent", "fern", PROFILE)
        with pytest.raises(InvalidState, match=f"rappterbook.json .*{re.escape(expected)}"):
            net.process()
        assert waiting.exists()

    def test_after_the_limit_is_lowered_the_wait_lasts_until_there_is_room(self):
        ledger = log.Ledger()
        for minute in (0, 10, 20):
            sent = {
                "kind": "action",
                "login": "fern",
                "timestamp": f"2026-03-01T12:{minute:02}:00Z",
            }
            ledger.append(NOON, sent)
        late = {"timestamp": "2026-03-01T12:30:00Z"}
        assert [ledger.wait("fern", late, limit) // 60 for limit in (4, 3, 2, 1)] == [0, 30, 40, 50]

    def test_an_edited_issue_counts_at_its_edit_and_a_repeat_does_not_count(self):
        ledger = log.Ledger()
        old = {"kind": "action", "login": "fern", "timestamp": "2026-01-01T00:00:00Z"}
        ledger.append(NOON, old | {"edited_at": NOON})
        for code in ("duplicate", "rate_limited"):
            ledger.append(NOON, old | {"timestamp": NOON, "code": code})
        assert [ledger.wait("fern", {"timestamp": NOON}, limit) for limit in (1, 2)] == [3600, 0]


class Crash(BaseException):
    pass


def assert_every_file_parses(net):
    assert all(json.loads(path.read_bytes()) for path in net.state.glob("*.json")) and net.log(None)


def processor(net):
    command = [sys.executable, ROOT / "scripts" / "process_inbox.py"]
    env = {**os.environ, "STATE_DIR": str(net.state), "RAPPTERBOOK_LOCK_WAIT": "120"}
    return subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)


def mount(monkeypatch, folder, mounts):
    """Gives the engine a table of mounts as Linux writes it, from pairs of a place and a kind."""
    escapes = {ord(" "): r"\040", ord("\\"): r"\134"}
    lines = [f"source {str(place).translate(escapes)} {kind} rw 0 0\n" for place, kind in mounts]
    (folder / "mounts").write_bytes("".join(lines).encode())
    monkeypatch.setattr(disk, "_MOUNT_TABLE", folder / "mounts")


class TestDisk:
    """Locks, the journal, Windows' rules for open files, and remote file systems."""

    @pytest.fixture
    def windows(self, monkeypatch):
        """Takes the paths for Windows, under its rule that an open file cannot be replaced."""
        opened, real_open, real_replace = [], Path.open, Path.replace

        def noting(path, *arguments, **options):
            file = real_open(path, *arguments, **options)
            opened.append((path, file))
            return file

        def refusing(source, target):
            if any(path == target and not file.closed for path, file in opened):
                raise PermissionError(errno.EACCES, "Access is denied", str(target))
            return real_replace(source, target)

        monkeypatch.setattr(disk, "_OPEN_FILES_BLOCK", True)
        monkeypatch.setattr(Path, "open", noting)
        monkeypatch.setattr(Path, "replace", refusing)

    def interrupted(self, root, monkeypatch, remove=(), move=()):
        """A journal whose writer was killed just after it had put its plan in place."""
        journal = disk.Journal(root)
        journal.stage("a", [b"new"])
        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(disk.Journal, "_carry_out", mock.Mock(side_effect=Crash))
            journal.commit(dict(remove), dict(move))
        return journal

    @pytest.mark.parametrize("keep", [True, False])
    def test_a_lock_keeps_others_out_until_it_ends(self, tmp_path, keep):
        path = tmp_path / "lock"
        with disk.locked(path, 0, keep):
            assert disk.is_locked(path)
            with pytest.raises(LockTimeout), disk.locked(path, 0.05):
                pass
            with disk.locked(path, 60, unless=lambda: True):
                pass
            assert disk.is_locked(path)
        assert path.exists() == keep
        assert not disk.is_locked(path)

    def test_on_windows_a_reader_keeps_its_moment_and_stops_no_writer(
        self, net, windows, monkeypatch
    ):
        monkeypatch.setattr(disk, "_BLOCKED_SECONDS", 0)
        instance = Instance(net.root)
        with instance.open(create=True) as writer:
            writer.save(writer.now)
        with instance.read() as reader:
            signature = reader.signature()
            with instance.open() as writer:
                writer.network.channels["code"] = {"slug": "code"}
                writer.save(writer.now)
            assert (list(reader.network.channels), reader.signature()) == ([], signature)
        with instance.read() as reader:
            assert list(reader.network.channels) == ["code"] and reader.signature() != signature

    def test_a_local_network_on_a_shared_file_system_is_warned_of(self, tmp_path, monkeypatch):
        monkeypatch.setattr("rappterbook.operate.serve", lambda *_: None)
        monkeypatch.chdir(tmp_path)
        mount(monkeypatch, tmp_path, [("/", "ext4"), (tmp_path, "nfs4")])
        for words in (["init", "--local"], ["up", "--port", 0]):
            (warning,) = call(*words)["warnings"]
            assert "nfs4" in warning and "volume" in warning and "setup --keep" in warning
        (found,) = call("doctor", status=30)["problems"]
        assert f"{found['problem']} {found['fix']}" == warning
        mount(monkeypatch, tmp_path, [("/", "ext4")])
        assert (call("doctor"), call("up", "--port", 0).get("warnings")) == ({"problems": []}, None)

    def test_a_lock_file_that_is_removed_meanwhile_lets_in_no_second_holder(
        self, tmp_path, monkeypatch
    ):
        path, real = tmp_path / "lock", disk._try_lock
        with ExitStack() as first:
            first.enter_context(disk.locked(path, 0, keep=False))

            def just_after_the_first_has_gone(descriptor):
                first.close()
                return real(descriptor)

            monkeypatch.setattr(disk, "_try_lock", just_after_the_first_has_gone)
            with disk.locked(path, 60):
                assert disk.is_locked(path)

    def test_recovery_does_not_move_a_new_file_over_one_that_was_moved(self, tmp_path, monkeypatch):
        journal = self.interrupted(tmp_path, monkeypatch, move={"from": "to"})
        (tmp_path / "to").write_text("moved")
        (tmp_path / "from").write_text("written since")
        journal.recover()
        found = {path.name: path.read_text() for path in tmp_path.iterdir()}
        assert found == {"a": "new", "to": "moved", "from": "written since"}

    def test_what_was_staged_before_a_recovery_is_no_part_of_the_next_commit(
        self, tmp_path, monkeypatch
    ):
        journal = disk.Journal(tmp_path)
        journal.stage("abandoned", [b"half"])
        journal.recover()
        journal.stage("a", [b"new"])
        monkeypatch.setattr(disk.Journal, "_carry_out", carry_out := mock.Mock())
        journal.commit({}, {})
        carry_out.assert_called_once_with(disk.Plan(["a"], {}, {}))

    def test_contents_are_synced_before_the_plan_counts_and_folders_before_it_goes(
        self, tmp_path, monkeypatch
    ):
        """A power cut keeps only what was synced, so this order makes a commit all or nothing."""
        for name in ("inbox/done", "old/moved"):
            disk.write_new(tmp_path / name, [b""])
        journal, sizes, folders = disk.Journal(tmp_path), [], set()

        def sync_file(descriptor):
            assert not journal.is_committing()
            sizes.append(os.fstat(descriptor).st_size)

        def sync_folder(folder):
            if journal.is_committing():
                folders.add(folder.name)

        monkeypatch.setattr(os, "fsync", sync_file)
        monkeypatch.setattr(disk, "_sync_folder", sync_folder)
        journal.stage("log/1", [b"12", b"345"])
        assert sizes == [5]
        journal.commit({"inbox/done": 0}, {"old/moved": "new/moved"})
        assert len(sizes) == 2  # The second file is the plan.
        assert folders == {".journal", "log", "inbox", "old", "new"}

    def test_a_snapshot_keeps_its_contents_and_holds_up_no_writer(self, tmp_path, windows):
        path = tmp_path / "file"
        path.write_bytes(b"old")
        before = path.stat()
        with disk.snapshot(path) as file:
            assert disk.write_atomic(path, b"newer")
            status = disk.status_of(file)
            assert file.read() == b"old"
        assert (status.st_size, status.st_mtime_ns) == (3, before.st_mtime_ns)

    @pytest.mark.parametrize("journalled", [True, False])
    def test_on_windows_a_writer_waits_until_a_file_is_closed(
        self, tmp_path, windows, monkeypatch, journalled
    ):
        path = tmp_path / "file"
        path.write_bytes(b"old")
        with path.open("rb") as reader:
            monkeypatch.setattr(time, "sleep", lambda seconds: reader.close())
            if journalled:
                journal = disk.Journal(tmp_path)
                journal.stage("file", [b"new"])
                journal.commit({}, {})
            else:
                disk.write_atomic(path, b"new")
            assert reader.closed
        assert path.read_bytes() == b"new"

    def test_on_windows_a_writer_gives_up_on_a_file_that_stays_open(
        self, tmp_path, windows, monkeypatch
    ):
        monkeypatch.setattr(disk, "_BLOCKED_SECONDS", 0.05)
        path = tmp_path / "file"
        path.write_bytes(b"old")
        with path.open("rb"), pytest.raises(PermissionError):
            disk.write_atomic(path, b"new")
        assert [found.read_bytes() for found in tmp_path.iterdir()] == [b"old"]

    @pytest.mark.parametrize(
        "plan",
        [
            "{",
            "[]",
            '{"staged": ["a"]}',
            '{"staged": "a", "remove": {}, "move": {}}',
            '{"staged": [1], "remove": {}, "move": {}}',
            '{"staged": ["a"], "remove": ["b"], "move": {}}',
            '{"staged": ["a"], "remove": {}, "move": {"b": null}}',
        ],
    )
    def test_a_damaged_plan_is_named_and_changes_nothing(self, tmp_path, monkeypatch, plan):
        journal = self.interrupted(tmp_path, monkeypatch)
        (journal.folder / "plan.json").write_text(plan)
        with pytest.raises(InvalidState, match="plan.json is damaged"):
            journal.recover()
        assert list(tmp_path.iterdir()) == [journal.folder]

    def test_a_plan_keeps_the_form_in_which_every_release_stores_it(self, tmp_path, monkeypatch):
        journal = self.interrupted(tmp_path, monkeypatch, {"b": 7}, {"c": "d"})
        stored = json.loads((journal.folder / "plan.json").read_bytes())
        assert stored == {"staged": ["a"], "remove": {"b": 7}, "move": {"c": "d"}}

    @pytest.mark.parametrize(
        ("kinds", "named"),
        [
            (["ext4"], None),
            (["overlay"], None),
            (["fuseblk"], None),
            (["fuse.fuse-overlayfs"], None),
            (["nfs4"], "nfs4"),
            (["cifs"], "cifs"),
            (["9p"], "9p"),
            (["virtiofs"], "virtiofs"),
            (["fuse.grpcfuse"], "fuse.grpcfuse"),
            (["autofs", "nfs"], "nfs"),
            (["nfs", "tmpfs"], None),
        ],
    )
    def test_the_nearest_mount_says_whether_a_folder_is_remote(
        self, tmp_path, monkeypatch, kinds, named
    ):
        shared = tmp_path.resolve() / "our share"
        mounts = [(shared, kind) for kind in kinds]
        mounts += [(shared.parent, "ceph"), (shared / "ne", "lustre")]
        mount(monkeypatch, tmp_path, mounts)
        assert disk.remote_file_system(shared) == named
        assert disk.remote_file_system(shared / "net" / "not made yet") == named

    def test_without_a_table_of_mounts_no_folder_is_remote(self, tmp_path, monkeypatch):
        monkeypatch.setattr(disk, "_MOUNT_TABLE", tmp_path / "missing")
        assert disk.remote_file_system(tmp_path) is None


class TestStore:
    """The state and the log stay true through edits by hand, crashes and races."""

    def test_a_reader_takes_half_of_a_batch_in_two_segments_for_no_damage(self, net, monkeypatch):
        net.register("fern")
        size = (net.state / "log/000001.jsonl").stat().st_size
        monkeypatch.setattr(store, "SEGMENT_BYTES", size + 400)
        rename = disk.Journal._rename

        def killed_before_the_new_segment(journal, source, name):
            if name == "log/000002.jsonl":
                raise SystemExit
            rename(journal, source, name)

        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(disk.Journal, "_rename", killed_before_the_new_segment)
            with Instance(net.root).open() as opened:
                for _ in range(9):
                    opened.record({"kind": "repair", "mended": []}, ago())
                opened.save(opened.now)
        with Instance(net.root).read() as opened:
            assert opened.log.last_segment > 1 and opened.log.last_batch["kind"] == "batch"

    @pytest.mark.parametrize(
        ("damage", "why"),
        [
            (lambda text: text[:-30], "at line 3"),
            (lambda text: "", "it is empty"),
            (
                lambda text: text.replace('"moss"', '<<<<<<< HEAD\n"moss"', 1),
                "merge conflict marker",
            ),
            (lambda text: text.replace('"moss"', '"fern"', 1), '"fern" is repeated'),
            (lambda text: "{}", "lacks agents"),
            (lambda text: text.replace('"active"', "5"), "status must be one of"),
            (lambda text: None, "it is missing"),
        ],
    )
    @integration
    def test_a_damaged_file_is_named_and_nothing_is_touched(self, net, damage, why):
        net.register("fern", "moss")
        path = net.state / "agents.json"
        text = damage(path.read_text())
        path.unlink() if text is None else path.write_text(text)
        net.delta("register_agent", "ivy", PROFILE)
        before = net.files()
        said = net.script("process_inbox", status=1)
        assert f"{path} is damaged" in said and why in said and "`restore` a backup" in said
        assert net.files() == before

    def test_a_valid_edit_by_hand_is_kept_and_logged(self, net):
        net.register("fern", "moss")
        document = net.read("agents.json")
        document["agents"]["fern"] |= {"status": "dormant", "karma": 5}
        net.write("agents.json", {**document, "note": "mine"})
        before = net.files()
        net.process()
        assert net.files() == before
        net.act("heartbeat", "moss")
        assert [entry["file"] for entry in net.log("edit")] == ["agents.json"]
        assert (net.agents["fern"]["karma"], net.read("agents.json")["note"]) == (5, "mine")
        assert net.read("stats.json")["dormant_agents"] == 1
        assert verified(net)["edited_by_hand"] == []

    def test_a_heartbeat_is_a_one_line_diff_and_parses_one_record(self, net, monkeypatch):
        net.register("fern", "ivy", "moss", timestamp=NOON)
        before = net.files()["agents.json"].splitlines()
        parsed, decode = [], json.JSONDecoder.raw_decode

        def spy(decoder, text, idx=0):
            parsed.append(text)
            return decode(decoder, text, idx)

        monkeypatch.setattr(json.JSONDecoder, "raw_decode", spy)
        monkeypatch.setattr(state, "_decode", json.JSONDecoder().raw_decode)
        net.act("heartbeat", "ivy")
        assert sum(text.count("heartbeat_last") for text in parsed) == 1
        after = net.files()["agents.json"].splitlines()
        assert [new[:5] for old, new in zip(before, after, strict=True) if old != new] == [b'"ivy"']

    @pytest.mark.parametrize(
        ("tamper", "why"),
        [
            (
                lambda lines: [lines[0].replace(b"Fern", b"Fake"), *lines[1:]],
                "line 2 breaks the hash",
            ),
            (lambda lines: lines[1:], "line 1 is not entry 1"),
            (lambda lines: lines[:-1], "its last line ends no batch"),
            (lambda lines: lines[:2], "does not end in entry 4"),
            (
                lambda lines: [*lines[:-1], lines[-1].replace(b"ts", b"at", 1)],
                "does not end in entry 4",
            ),
        ],
    )
    def test_verify_finds_a_tampered_log(self, net, tamper, why):
        net.register("fern")
        net.act("heartbeat", "fern")
        assert verified(net)["entries"] == 4
        path = net.state / "log" / "000001.jsonl"
        path.write_bytes(b"".join(tamper(path.read_bytes().splitlines(keepends=True))))
        with pytest.raises(InvalidState, match=why):
            verified(net)

    def test_verify_finds_that_the_whole_log_is_gone(self, net):
        net.register("fern")
        shutil.rmtree(net.state / "log")
        (net.state / "ledger.json").unlink()
        with pytest.raises(InvalidState, match="log is missing"):
            verified(net)

    @integration
    def test_the_time_of_a_batch_is_taken_under_the_lock(self, net):
        net.delta("register_agent", "fern", PROFILE)
        with FileLock(net.state / ".lock"):
            waiting = processor(net)
            time.sleep(2)
            released = now()
        assert waiting.wait() == 0 and parse_time(net.log()[0]["ts"]) >= released

    def test_repair_numbers_old_changes_and_sets_strange_values_aside(self, net):
        net.write("changes.json", {"changes": [{"ts": ago(hours=1), "type": "odd"}] * 2})
        net.register("fern")
        odd = {**net.agents["fern"], "bio": None, "status": "inactive", "heartbeat_last": "soon"}
        net.write("agents.json", {"agents": {"fern": odd, "tidy[bot]": net.agents["fern"]}})
        with pytest.raises(InvalidState, match="repair"):
            net.process()
        checks.repair(Instance(net.root))
        fern = net.agents["fern"]
        assert (fern["bio"], fern["status"], fern["heartbeat_last"]) == (
            "",
            "active",
            fern["joined"],
        )
        assert fern["imported"] == {"bio": None, "status": "inactive", "heartbeat_last": "soon"}
        assert net.agents["tidy--bot"]["imported"] == {"id": "tidy[bot]"}
        net.act("heartbeat", "tidy--bot")
        assert [change["seq"] for change in net.read("changes.json")["changes"]] == [1, 2, 3, 4]
        assert verified(net)

    def test_a_local_action_that_is_reported_as_failed_never_applies(self, net, monkeypatch):
        net.register("fern")
        client = Client(net.root, "fern")
        with monkeypatch.context() as patch, pytest.raises(InvalidState):
            patch.setattr(store, "MAX_FILE_BYTES", 0)
            client.poke("fern", "once")
        client.poke("fern", "once")
        assert pokes(net) == {"once": 1}

    def test_a_local_hub_is_not_put_over_another_hubs_posts(self, net):
        net.write("posted_log.json", {"posts": [{"number": 1, "title": "Old"}]})
        for start in (setup.open_local, Client):
            with pytest.raises(InvalidState, match="posts of another hub"):
                start(net.root)
        assert net.read("posted_log.json") == {"posts": [{"number": 1, "title": "Old"}]}

    def test_the_chain_runs_on_across_segments(self, net, monkeypatch):
        monkeypatch.setattr(store, "SEGMENT_BYTES", 1500)
        for batch in range(3):
            net.register(*(f"a{batch}-{n}" for n in range(10)))
        sizes = [path.stat().st_size for path in net.state.glob("log/*")]
        assert len(sizes) > 6 and max(sizes) <= 1500
        assert verified(net)["entries"] == 33

    def test_a_newer_format_and_an_oversized_file_are_refused(self, net, monkeypatch):
        net.register("fern")
        net.delta("register_agent", "moss", PROFILE)
        for module, name, why in (
            (store, "MAX_FILE_BYTES", "90 MB"),
            (log, "FORMAT", "in format 1"),
        ):
            with monkeypatch.context() as patch:
                patch.setattr(module, name, 0)
                with pytest.raises(InvalidState, match=why):
                    net.process()
        assert codes(net.process()) == ["applied"]

    def test_a_failure_at_each_step_of_the_commit_loses_and_doubles_nothing(
        self, tmp_path, monkeypatch
    ):
        start = Folder(tmp_path / "start")
        start.register("fern")
        for message in "abc":
            start.delta("poke", "fern", {"target_agent": "fern", "message": message})
        (start.inbox / "bad.json").write_text("{}")
        steps = [(disk, "_write"), (disk, "_sync_folder"), (os, "unlink"), (shutil, "rmtree")]
        steps += [(Path, "replace"), (Path, "unlink"), (Path, "mkdir")]

        def crashes(net, step):
            counter = itertools.count()

            def failing(real):
                def call(*arguments, **options):
                    if next(counter) == step:
                        raise Crash
                    return real(*arguments, **options)

                return call

            with monkeypatch.context() as patch:
                for owner, name in steps:
                    patch.setattr(owner, name, failing(getattr(owner, name)))
                try:
                    net.process()
                except Crash:
                    return True
            return False

        for step in itertools.count():
            net = Folder(shutil.copytree(start.root, tmp_path / str(step)))
            if not crashes(net, step):
                break
            assert_every_file_parses(net)
            crashes(net, step // 2)  # and again, in the recovery
            net.process()
            assert pokes(net) == {"a": 1, "b": 1, "c": 1}
            assert Counter(codes(net.log())) == {"applied": 4, "unusable_delta": 1}
            assert len(list(net.state.glob(".rejected/*"))) == 2
            assert store.inbox_names(net.state) == [] and verified(net)
        assert step > 30

    def test_recovery_spares_a_new_delta_under_a_consumed_name(self, net, monkeypatch):
        net.register("fern")
        net.delta("poke", "fern", {"target_agent": "fern", "message": "first"}, "same.json")
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(disk.Journal, "_carry_out", None)
            net.process()
        net.delta("poke", "fern", {"target_agent": "fern", "message": "second"}, "same.json")
        net.process()
        assert pokes(net) == {"first": 1, "second": 1}

    @integration
    @pytest.mark.parametrize(
        "sign", [".lock", ".journal", ".journal/plan.json", "inbox/000500.json"]
    )
    def test_kill_9_in_a_batch_of_2000_loses_and_doubles_nothing(self, net, sign):
        """The kill comes as `sign` comes or goes: reading, staging, committing, clearing."""
        net.register("fern")
        (net.state / ".lock").unlink()
        sent = 0
        for _ in range(10):  # on a busy machine the process can outrun the kill
            for number in range(2000):
                payload = {"target_agent": "fern", "message": str(sent + number)}
                net.delta("poke", "fern", payload, f"{number:06}.json")
            sent += 2000
            existed = (net.state / sign).exists()
            with processor(net) as process:
                while (net.state / sign).exists() == existed and process.poll() is None:
                    pass
                process.kill()
            assert_every_file_parses(net)
            net.process()
            assert pokes(net) == dict.fromkeys(map(str, range(sent)), 1)
            assert verified(net) and len(net.log()) == sent + 1
            if process.returncode == -signal.SIGKILL:
                return
        pytest.fail("no run was killed")

    @integration
    def test_12_7_parallel_writers_and_four_processors_lose_nothing(self, net):
        assert (ROOT / "state" / "inbox").is_dir()
        net.register("fern")
        statuses = []

        def write(writer):
            for number in range(150):
                payload = {"target_agent": "fern", "message": f"{writer}-{number}"}
                store.queue(
                    net.state,
                    {"action": "poke", "agent_id": "fern", "timestamp": ago(), "payload": payload},
                )
                time.sleep(0.01)

        def process():
            while any(writer.is_alive() for writer in writers):
                statuses.append(processor(net).wait())

        writers = [threading.Thread(target=write, args=(n,)) for n in range(4)]
        threads = writers + [threading.Thread(target=process) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        net.process()
        assert set(statuses) == {0} and len(statuses) >= 4
        assert pokes(net) == {
            f"{writer}-{number}": 1 for writer in range(4) for number in range(150)
        }
        assert verified(net) and len(net.log()) == 601

    @integration
    def test_the_lock_excludes_another_programs_lock(self, net):
        waiting = net.delta("register_agent", "fern", PROFILE)
        with FileLock(net.state / ".lock"):
            said = net.script("process_inbox", status=1, env={"RAPPTERBOOK_LOCK_WAIT": "0.1"})
            assert said.startswith("lease_conflict: ") and waiting.exists()
            patient = processor(net)
            time.sleep(0.5)
            assert waiting.exists()
        assert (patient.wait(), list(net.agents)) == (0, ["fern"])

    @integration
    def test_a_batch_that_missed_its_git_commit_gets_it_and_no_delta_is_committed(self, net):
        git(net.root, "init", "--quiet")
        git(net.root, "add", "--all")
        git(net.root, "commit", "--message", "Start")
        net.delta("register_agent", "fern", PROFILE)
        net.delta("poke", "fern", {"target_agent": "nobody"})
        net.script("process_inbox", "--no-commit")
        assert git(net.root, "rev-list", "--count", "HEAD") == "1"
        (net.inbox / "unscanned.txt").write_text("sk-" + BODY)
        net.script("process_inbox")
        assert git(net.root, "log", "-1", "--format=%B").splitlines() == [
            "Record 1 applied, 1 refused",
            "",
            "fern: register_agent",
            "fern: poke, refused: unknown_agent",
        ]
        assert git(net.root, "status", "--porcelain") == "?? state/inbox/unscanned.txt"


WORD = "zanzibar"


def holding(folder, word=WORD):
    """The files under a folder, outside git's own, that hold a word."""
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    found = (path for path in paths if word.encode() in path.read_bytes().lower())
    return sorted(path.relative_to(folder).as_posix() for path in found)


def speak(root):
    """Has the agent ivy say the word in every way that there is."""
    ivy, moss, said = Client(root, "ivy"), Client(root, "moss"), f"A {WORD} thing"
    ivy.register(said, said, said, avatar_seed=said, callback_url=f"https://{WORD}.invalid/")
    ivy.heartbeat(status_message=said, subscribed_channels=[WORD])
    ivy.poke("moss", said)
    ivy.note(said)
    ivy.create_channel("ivys", said, said, said)
    ivy.report(1, said)
    Client(root).mod_appoint("ivy")
    ivy.mod_lock(Client(root, "moss").post("ivys", "Mine", "Kept.")["number"], said)
    moss.reply(1, "Answered.", parent=ivy.reply(1, said, [f"{WORD}.txt"])["comment"])
    ivy.vote(1)
    moss.reply(ivy.post("ivys", said, f"@moss {said}")["number"], "So.")
    ivy.delete(ivy.post("general", f"{said} again", said)["number"])
    moss.task_done(moss.task_claim(ivy.task_send(f"Do {said}", said)["number"])["number"], "Done.")
    ivy.task_send(f"Then {said}", said)
    with pytest.raises(Refusal, match=WORD):
        ivy.act("close_channel", {"slug": f"{WORD}-2", "reason": said})
    (root / "state" / "inbox" / "bad.json").write_text(f'{{"agent_id": "ivy", "x": "{said}"}}')
    assert moss.search(WORD)["results"]
    moss.heartbeat()


def places_in(value, path=()):
    """The path of each value inside a JSON document."""
    inside = {dict: dict.items, list: enumerate}.get(type(value), lambda _: ())
    for key, item in inside(value):
        yield (*path, key)
        yield from places_in(item, (*path, key))


class TestEditsByHand:
    """A slip in any state file is named as damage, or else it does no harm."""

    GONE = object()
    SLIPS = (GONE, None, "Slip", "2026-12-29T24:14:32Z", 77, [["slip"]])

    @pytest.fixture
    def used(self, local_net):
        """A network with a claimed task 2, a parked, a waiting and a done one, and decisions."""
        fern, moss, operator = (Client(local_net.root, name) for name in ("fern", "moss", None))
        fern.create_channel("code", "Code", "Of code."), fern.poke("moss")
        for title in ("Held", "Parked", "Done"):
            number = fern.task_send(title, "Do it.", max_attempts=3)["number"]
            moss.task_claim(number)
        moss.task_ask(3, "How?"), moss.task_done(4, "Done.")
        fern.task_send("Waiting", "Do it.", after=[2])
        fern.act("follow_agent", {"target_agent": "moss"}), moss.act("add_mute", {"number": 1})
        moss.act("report_message", {"number": 1, "reason": "Dull."})
        operator.mod_appoint("fern"), operator.mod_lock(1, "Enough.")
        assert verified(local_net)
        return local_net

    def spoil(self, net, name, path, slip):
        inner = document = net.read(name)
        for key in path[:-1]:
            inner = inner[key]
        if slip is self.GONE:
            del inner[path[-1]]
        else:
            inner[path[-1]] = slip
        net.write(name, document)

    @pytest.mark.parametrize(
        ("name", "path", "slip", "said"),
        [
            ("tasks.json", "tasks 2 expires_at", "2026-12-29T24:14:32Z", "2.expires_at is not a"),
            ("tasks.json", "tasks 2 status", "Done", "tasks.2.status must be one of waiting"),
            ("tasks.json", "tasks 2 priority", 9, "tasks.2.priority must be at most 4"),
            ("tasks.json", "tasks 2 after", GONE, "tasks.2 lacks after"),
            ("tasks.json", "tasks 2 number", 9, 'tasks["2"].number must'),
            ("tasks.json", "tasks 2 holder", None, 'tasks["2"].holder must'),
            ("tasks.json", "tasks 2 holder", "mosss", 'holder is "mosss", which agents.json lacks'),
            ("tasks.json", "_meta highest_retired", "2", "_meta.highest_retired must be of type"),
            ("moderation.json", "decisions lock:1 kind", "Lock", "lock:1.kind must be one of"),
            ("changes.json", "no_writes_before", "soon", "no_writes_before is not a time"),
        ],
    )
    def test_the_file_and_the_field_are_named(self, used, name, path, slip, said):
        self.spoil(used, name, path.split(), slip)
        message = failure(verified, used)["message"]
        assert f"{name} is damaged" in message and said in message and "repair" not in message

    def test_no_slip_gives_an_internal_error(self, used, tmp_path):
        # Records of one file are alike, so each field is spoilt in only one of them.
        fields = {
            (name, path[:1], path[2:] if path[0] != "_meta" else path): (name, path)
            for name in rules.FILES
            for path in reversed(list(places_in(used.read(name))))
        }
        cases = [(*field, slip) for field in fields.values() for slip in self.SLIPS]
        # A sample keeps this quick. Raise its size to try every case.
        random.Random(1).shuffle(cases)
        harmless, errors = 0, []
        for name, path, slip in cases[:40]:
            root = shutil.copytree(used.root, tmp_path / "copy")
            self.spoil(Folder(root), name, path, slip)
            try:
                with Instance(root).open():
                    harmless += 1
            except InvalidState as error:
                assert name in error.message
            else:
                for words in ("status", "task done 2 --body Done.", "tick"):
                    status, _, said = main("--instance", root, "--agent", "moss", *words.split())
                    errors += [(name, path, slip, words, said)] * (status == 50)
            shutil.rmtree(root)
        assert not errors and harmless


class TestErasure:
    """Erasing an agent or redacting an entry leaves none of its words."""

    @integration
    @pytest.mark.parametrize("eraser", ["ivy", None])
    def test_erase_leaves_no_word_in_a_local_instance_or_its_site(
        self, local_net, released, monkeypatch, eraser
    ):
        monkeypatch.setattr(store, "SEGMENT_BYTES", 3000)
        root, out = local_net.root, local_net.root.parent / "site"
        speak(root)
        released.cli("--instance", root, "search", WORD)  # which leaves a cache of its own
        cli("--instance", root, "build", "--out", out)
        site.generate_feeds(Instance(root))
        head = released.cli("--instance", root, "verify")
        if not eraser:
            Client(root).mod_ban("ivy", "Spam.")
        with closing(
            sqlite3.connect(Instance(root).local_hub)
        ) as idle:  # it keeps the WAL in place
            idle.execute("SELECT 1 FROM posts").fetchall()
            assert Client(root, eraser).erase("ivy")["outcome"] == "applied"
            assert holding(root) == []
        cli("--instance", root, "build", "--out", out)
        assert holding(out) == holding(root) == ailments(root) == []
        assert verified(local_net)["edited_by_hand"] == []
        assert local_net.log(None)[head["entries"]]["prev"] == head["head"]
        thread = Client(root, "moss").show(1)
        assert ([each["body"] for each in thread["comments"]], thread["votes"]) == (
            ["Answered."],
            0,
        )
        assert [row["title"] for row in local_net.read("posted_log.json")["posts"]] == [
            "First",
            "Mine",
        ]
        assert {task["status"] for task in local_net.read("tasks.json")["tasks"].values()} == {
            "done",
            "cancelled",
        }
        assert local_net.log()[0]["payload"] == PROFILE

    def test_only_the_owner_or_the_operator_erases_and_nothing_undoes_it(self, net):
        net.register("fern", "fern.two", **FERN)
        net.register("moss", **MOSS)
        net.register("ivy")
        two = {"target_agent": "fern.two"}
        strangers = [
            net.act("erase_agent", "moss", two, **MOSS),
            net.act("erase_agent", "ivy", two),
        ]
        assert codes(strangers) == ["not_owner"] * 2
        assert codes([net.act("erase_agent", "fern", two, **FERN)]) == ["applied"]
        attempts = [
            net.act("register_agent", "fern.two", PROFILE, **FERN),
            net.act("update_profile", "fern.two", PROFILE, **FERN),
            net.act("unban_agent", None, two),
            net.act("transfer_agent", None, {**two, "login": "moss", "account": 8}),
        ]
        assert codes(attempts) == ["already_registered", *["not_admitted"] * 3]
        assert net.act("erase_agent", None, two)["confirmed"]
        assert codes([net.act("heartbeat", "fern", **FERN)]) == ["applied"] and verified(net)

    def test_an_erasure_covers_its_own_batch_and_is_finished_after_a_crash(self, net, monkeypatch):
        net.delta("register_agent", "ivy", {**PROFILE, "bio": WORD}, timestamp=ago(seconds=5))
        net.delta("erase_agent", None, {"target_agent": "ivy"})
        disk.write_atomic(net.root / ".rappterbook" / "cache.sqlite", WORD.encode())
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(apply, "finish_erasure", None)
            net.process()
        assert holding(net.root) == [".rappterbook/cache.sqlite"]
        assert "cut short" in ailments(net.root)[0]
        checks.repair(Instance(net.root))
        assert holding(net.root) == ailments(net.root) == [] and verified(net)

    @pytest.mark.parametrize(
        "say",
        [
            lambda fern: fern.poke("moss", WORD),
            lambda fern: fern.update_profile(bio=WORD),
            lambda fern: fern.note(f"{WORD}\nand {WORD}"),
            lambda fern: fern.create_channel("c", "Kept", WORD),
            lambda fern: fern.report(1, WORD),
        ],
    )
    def test_redact_takes_one_entrys_text_and_its_copies(self, local_net, say):
        fern = Client(local_net.root, "fern")
        seq = say(fern)["seq"]
        fern.poke("moss", "Kept.")
        with pytest.raises(Refusal, match="Only the operator"):
            fern.mod_redact(seq, "Private.")
        with pytest.raises(Refusal, match="has no entry 999"):
            Client(local_net.root).mod_redact(999, "Private.")
        assert "confirmed" not in Client(local_net.root).mod_redact(seq, "Private.")
        assert Client(local_net.root).mod_redact(seq, "Private.")["confirmed"]
        assert (
            holding(local_net.root) == [] and pokes(local_net)["Kept."] == 1 and verified(local_net)
        )
        assert [entry["seq"] for entry in local_net.log() if "redacted" in entry] == [seq]
        assert fern.mod_log()["items"][0]["action"] == "redact_entry"

    def test_redact_takes_subscriptions_that_name_no_channel(self, local_net):
        fern = Client(local_net.root, "fern")
        fern.create_channel("code", "Code", "Code.")
        seq = fern.heartbeat(subscribed_channels=["code", WORD, "general"])["seq"]
        Client(local_net.root).mod_redact(seq, "Private.")
        assert local_net.agents["fern"]["subscribed_channels"] == ["code", "general"]
        assert holding(local_net.root) == []

    def test_a_build_that_an_erasure_overtakes_starts_again(self, local_net, tmp_path, monkeypatch):
        Client(local_net.root, "moss").post("general", "Title", WORD)
        files = site.Snapshot.files

        def erasing_halfway(snapshot):
            yield from files(snapshot)
            Client(local_net.root).erase("moss")

        monkeypatch.setattr(site.Snapshot, "files", erasing_halfway)
        site.build(Instance(local_net.root), tmp_path / "site")
        assert holding(tmp_path) == [] and (tmp_path / "site/api/post/1.json").exists()

    def test_a_repeated_erasure_reads_the_log_only_back_to_the_last(self, net, monkeypatch):
        monkeypatch.setattr(store, "SEGMENT_BYTES", 2000)
        net.register(*(f"moss.{n}" for n in range(30)), **MOSS), net.register("fern", **FERN)
        erase = partial(net.act, "erase_agent", "fern", {"target_agent": "fern"}, **FERN)
        erase()
        for _ in range(8):
            net.act("poke", "fern", {"target_agent": "moss.1"}, **FERN)
        read, segment = set(), store.Log._segment
        monkeypatch.setattr(store.Log, "_segment", lambda log, n: read.add(n) or segment(log, n))
        assert erase()["confirmed"] and min(read) > 3
        assert {entry["reason"] for entry in net.log() if "code" in entry} == {"[removed]"}

    def test_verify_accepts_only_the_redaction_that_the_log_records(self, net):
        net.register("fern", "moss")
        path = net.state / "log" / "000001.jsonl"
        whole = path.read_bytes().splitlines()
        net.act("redact_entry", None, {"seq": 1, "reason": "Private."})
        sound = path.read_bytes()
        for forged in (
            sound.replace(whole[1], log.redacted(whole[1])),
            sound.replace(b'"agent_id":"fern"', b'"agent_id":"ivy"'),
        ):
            path.write_bytes(forged)
            with pytest.raises(
                InvalidState, match="redacted in a way that the log does not record"
            ):
                verified(net)

    def test_a_new_secret_pattern_closes_the_gate_only_until_a_redaction(self, net, monkeypatch):
        def problems():
            failures = checks.gate(Instance(net.root))["failures"]
            return [each["problem"] for each in failures if each["check"] == "secret scan"]

        net.register("fern", **FERN)
        with monkeypatch.context() as patch:  # an older engine knew no such key
            patch.setattr(secrets, "_matches", lambda text: iter(()))
            seq = net.act("poke", "fern", {"target_agent": "fern", "message": "sk-" + BODY})["seq"]
            net.act("heartbeat", "fern", account=7, login="sk-" + BODY[:30])
        assert [each.endswith(f"`mod redact {seq}`") for each in problems()] == [True, False]
        net.act("redact_entry", None, {"seq": seq, "reason": "A key."})
        assert problems() == []


def copy_hub(net, path):
    Instance(net.root).hub.copy_to(path)
    return path


def fail_from(step, how):
    """Has every write from this one on fail as on a full disk, or ends the process at it."""
    counter, transaction = itertools.count(), LocalHub._transaction

    def point(error=None):
        if next(counter) >= step:
            if how == "kill":
                os._exit(KILLED)
            raise error or OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def failing(real):
        return lambda *arguments, **options: point() or real(*arguments, **options)

    @contextmanager
    def failing_transaction(hub, write=False, **options):
        with transaction(hub, write, **options) as db:
            yield db
            if write:
                point(sqlite3.OperationalError("database or disk is full"))

    LocalHub._transaction = failing_transaction
    for owner, name in ((disk, "_write"), (disk, "_sync_folder"), (Path, "replace")):
        setattr(owner, name, failing(getattr(owner, name)))
    return lambda: next(counter) <= step


DONE, NOT_DONE, KILLED, UNHARMED = 10, 11, 12, 13
WRITES = {
    "poke": (
        lambda fern: fern.poke("moss", "Once."),
        lambda fern, net: pokes(net)["Once."],
    ),
    "note": (
        lambda fern: fern.note("Once."),
        lambda fern, net: "".join(map(Path.read_text, net.state.glob("memory/*"))).count("Once."),
    ),
    "post": (
        lambda fern: fern.post("general", "Once", "Once."),
        lambda fern, net: fern.feed()["total"] - 1,
    ),
    "reply": (
        lambda fern: fern.reply(1, "Once."),
        lambda fern, net: fern.show(1)["comment_count"],
    ),
}


class TestLocalData:
    """A local network's data survives full disks, older copies, git and upgrades."""

    @pytest.mark.parametrize(
        ("later", "harm", "said"),
        [
            (lambda fern: fern.poke("moss"), "older", "older than the state: it lacks request 3."),
            (lambda fern: fern.post("general", "Lost", "Gone."), "older", "it lacks post 2."),
            (lambda fern: fern.reply(1, "Lost."), "older", "it lacks comment 1."),
            (lambda fern: None, "empty", "is empty: it lacks requests 1 to 2, post 1."),
            (lambda fern: None, "deleted", "is missing: it lacks requests 1 to 2, post 1."),
        ],
    )
    def test_a_hub_that_is_behind_stops_everything_until_repair(
        self, local_net, tmp_path, later, harm, said
    ):
        root, hub = local_net.root, Instance(local_net.root).local_hub
        older, fern = copy_hub(local_net, tmp_path / "older"), Client(root, "fern")
        later(fern)
        name, handled = Instance(root).identity, len(local_net.log())
        highest = local_net.read("posted_log.json")["_meta"]
        hub.unlink()
        if harm != "deleted":
            hub.write_bytes(older.read_bytes() if harm == "older" else b"")
        before = local_net.files(), hub.exists() and hub.read_bytes()
        for attempt in (
            lambda: Client(root, "fern").create_channel("new", "New", "New."),
            lambda: Client(root, "fern").post("general", "New", "New."),
            lambda: Client(root).feed(),
            lambda: setup.open_local(root),
            lambda: setup.backup(Instance(root), tmp_path / "backup.zip"),
            *([lambda: fern.reply(1, "New."), fern.heartbeat] if harm == "older" else ()),
        ):
            with pytest.raises(InvalidState, match=said):
                attempt()
        assert (local_net.files(), hub.exists() and hub.read_bytes()) == before
        assert said in ailments(root)[0] and "repair" in ailments(root)[0]
        assert "hub" in [failure["check"] for failure in checks.gate(Instance(root))["failures"]]
        assert "goes on without" in checks.repair(Instance(root))["mended"][0]
        fern = Client(root, "fern")
        assert fern.create_channel("new", "New", "New.")["issue"] == handled + 1
        assert (number := fern.post("new", "New", "New.")["number"]) == highest["highest"] + 1
        assert fern.reply(number, "New.")["comment"] == f"c{highest.get('highest_comment', 0) + 1}"
        titles = [card["title"] for card in fern.feed(sort="new")["posts"]]
        assert titles == (["New", "First"] if harm == "older" else ["New"])
        assert (ailments(root), Instance(root).identity) == ([], name) and verified(local_net)

    def test_an_older_hub_brings_back_no_erased_word(self, local_net, tmp_path):
        Client(local_net.root, "moss").post("general", WORD, WORD)
        older = copy_hub(local_net, tmp_path / "older")
        Client(local_net.root).erase("moss")
        shutil.copy(older, Instance(local_net.root).local_hub)
        checks.repair(Instance(local_net.root))
        assert holding(local_net.root) == []

    def test_advice_fits_a_network_that_git_does_not_track(self, local_net):
        Instance(local_net.root).local_hub.unlink()
        assert [found["problem"][:13] for found in checks.doctor(Instance(local_net.root))] == [
            "The local hub"
        ]
        (local_net.state / "agents.json").write_text("{")
        with pytest.raises(InvalidState, match="`restore` a backup"):
            checks.verify(Instance(local_net.root))

    def test_doctor_names_a_state_that_is_older_than_its_hub(self, local_net, tmp_path):
        shutil.copytree(local_net.state, tmp_path / "older")
        Client(local_net.root, "fern").poke("moss")
        shutil.rmtree(local_net.state)
        shutil.copytree(tmp_path / "older", local_net.state)
        assert "lacks 1 applied requests, from 3 to 3" in ailments(local_net.root)[0]
        checks.repair(Instance(local_net.root))
        assert ailments(local_net.root) == []

    @integration
    @pytest.mark.filterwarnings("ignore:.*fork")
    @pytest.mark.parametrize("how", ["full disk", "kill"])
    @pytest.mark.parametrize("name", WRITES)
    def test_a_write_that_fails_at_any_point_gets_a_true_answer(
        self, local_net, tmp_path, name, how
    ):
        write, count = WRITES[name]
        answers = set()
        for step in itertools.count():
            net = Folder(shutil.copytree(local_net.root, tmp_path / str(step)))
            fern = Client(net.root, "fern")
            if not (child := os.fork()):
                status = 1
                try:
                    is_unharmed = fail_from(step, how)
                    write(fern)
                    status = UNHARMED if is_unharmed() else DONE
                except Unavailable as error:
                    status = NOT_DONE if "room" in error.hint else 1
                finally:
                    os._exit(status)
            answer = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if answer == UNHARMED:
                break
            answers.add(answer)
            tick.run(Instance(net.root))  # as `up` may, before the agent tries again
            assert count(fern, net) in {DONE: [1], NOT_DONE: [0], KILLED: [0, 1]}[answer], step
            if answer != DONE:
                write(fern)
            assert (count(fern, net), ailments(net.root)) == (1, []) and verified(net), step
        assert answers == ({KILLED} if how == "kill" else {DONE, NOT_DONE}) and step > 10

    @integration
    @pytest.mark.parametrize("engine", ["today", "released"])
    def test_reads_work_on_a_full_disk_and_a_write_is_told_why_not(
        self, engine, request, today, tmp_path
    ):
        root, engine = tmp_path / "net", request.getfixturevalue(engine)
        Folder(root)
        engine.cli(
            "--instance",
            root,
            "--agent",
            "fern",
            "register",
            "--name=F",
            "--bio=F",
            "--framework=F",
        )
        engine.cli(
            "--instance",
            root,
            "--agent",
            "fern",
            "post",
            "--channel=general",
            "--title=A",
            "--body=B",
        )
        full = [
            "sh",
            "-c",
            'ulimit -f 0; exec "$@"',
            "sh",
            *CLI,
            "--instance",
            root,
            "--agent",
            "fern",
        ]
        assert cli("show", 1, command=full)["body"] == "B"
        error = cli("heartbeat", command=full, status=50)
        assert error["code"] == "unavailable" and "room" in error["hint"]

    @integration
    @pytest.mark.parametrize("place", [".rappterbook/local", "my [net]"])
    def test_a_network_in_a_clone_survives_git_clean(self, tmp_path, place):
        git(tmp_path, "init", "--quiet")
        root = setup.open_local(tmp_path / place, with_founders=False).root
        Client(root, "fern").register(**PROFILE)
        Client(root, "fern").post("general", "First", "Hello.")
        git(tmp_path, "add", "--all")
        git(tmp_path, "clean", "-xfd")
        assert (Client(root).show(1)["author"], git(tmp_path, "status", "--short")) == ("fern", "")

    @integration
    def test_a_clone_with_converted_line_ends_is_as_any_clone(self, net, tmp_path):
        net.register("fern", "moss")
        git(net.root, "init", "--quiet")
        git(net.root, "add", "--all")
        git(net.root, "commit", "--message", "Start")
        git(tmp_path, "-c", "core.autocrlf=true", "clone", net.root, "clone")
        clone = Folder(tmp_path / "clone")
        assert b"\r\n" in clone.files()["agents.json"] and verified(clone) == verified(net)
        with Instance(clone.root).read() as opened:
            assert opened.for_site("agents.json") == net.files()["agents.json"]
        clone.act("heartbeat", "fern")
        assert clone.log("edit") == verified(clone)["edited_by_hand"] == []

    def test_pokes_that_a_wrong_clock_pruned_are_had_back_from_the_log(self, net):
        net.register("fern", "moss")
        for message in ("a", "a", "b"):
            net.act("poke", "fern", {"target_agent": "moss", "message": message})
        before = net.read("pokes.json")["pokes"]
        assert ailments(net.root) == []
        net.process(now() + timedelta(days=40))
        net.act("heartbeat", "fern")
        assert not pokes(net) and "pruned 3 pokes too early" in ailments(net.root)[0]
        checks.repair(Instance(net.root))
        assert (net.read("pokes.json")["pokes"], ailments(net.root)) == (before, []) and verified(
            net
        )

    @integration
    def test_a_huge_or_endless_input_is_refused_with_the_limit(self, net):
        net.register("fern")
        assert "limit of" in net.script(
            "process_issues", status=1, env={"GITHUB_EVENT_PATH": "/dev/zero"}
        )
        assert "limit of" in net.script("process_issues", status=1, stdin="x" * 27_000_000)
        os.truncate(net.delta("heartbeat", "fern"), 3 * 10**9)
        assert "limit of" in net.script("pii_scan", status=1)
        failures = checks.gate(Instance(net.root))["failures"]
        assert "secret scan" not in [failure["check"] for failure in failures]
        os.truncate(net.state / "agents.json", 3 * 10**9)
        assert "limit of" in net.script("process_inbox", status=1)

    @integration
    def test_an_upgrade_names_the_shares_that_are_new(self, tmp_path, released):
        released.cli("init", root := tmp_path / "mine")
        said = main("init", root, "--upgrade")[1]
        assert "channels_per_account (10)" in said and "held_tasks_per_account (20)" in said
        assert "actions_per_hour" not in said
        assert setup.init(root, upgrade=True)["new_shares"] == {}

    @integration
    def test_an_upgrade_keeps_the_operators_changes_or_names_them_first(
        self, tmp_path, monkeypatch
    ):
        def change(path, old, new):
            assert old in (text := path.read_text(encoding="utf-8"))
            path.write_text(text.replace(old, new, 1), encoding="utf-8")

        root, project = tmp_path / "mine", clone_project(tmp_path / "project")
        setup.init(root)
        workflow = Path(".github/workflows/tick.yml")
        change(root / workflow, "timeout-minutes: 30", "timeout-minutes: 45")
        change(root / "skill.md", "\n\n", "\n\nBe kind.\n\n")
        (root / ".gitignore").write_text("mine/\n")
        git(root, "commit", "--all", "--message", "Make it ours")
        monkeypatch.setattr(setup, "project_root", lambda: project)
        for old, new in (("name: Tick", "name: Tock"), ("name: Tock", "name: Tack")):
            change(project / workflow, old, new)
            assert setup.init(root, upgrade=True)["kept"] == [workflow.as_posix(), "skill.md"]
            assert {new, "    timeout-minutes: 45"} <= set(
                (root / workflow).read_text().splitlines()
            )
        assert "Be kind." in (root / "skill.md").read_text(encoding="utf-8")
        assert {"mine/", "_site/"} <= set((root / ".gitignore").read_text().splitlines())
        head = git(root, "rev-parse", "HEAD")
        change(project / workflow, "timeout-minutes: 30", "timeout-minutes: 20")
        with pytest.raises(InvalidState, match=r"same lines of \.github/workflows/tick\.yml"):
            setup.init(root, upgrade=True)
        assert (git(root, "rev-parse", "HEAD"), git(root, "status", "--short")) == (head, "")


class TestGrowth:
    """The log, the ledger and the state files stay bounded as a network grows."""

    def test_a_store_works_without_its_old_segments_and_fetches_those_it_needs(
        self, net, monkeypatch
    ):
        monkeypatch.setattr(store, "SEGMENT_BYTES", 1500)
        monkeypatch.setattr(store, "RECENT_SEGMENTS", 2)
        for batch in range(3):
            net.register(*(f"a{batch}-{n}" for n in range(10)))
        old = {f"log/{p.name}": p.read_bytes() for p in sorted(net.state.glob("log/*"))[:-2]}
        for name in old:
            (net.state / name).unlink()
        assert codes([net.act("heartbeat", "a0-0")]) == ["applied"]
        assert checks.verify(Instance(net.root), only_recent=True)["entries"] == 35
        with pytest.raises(InvalidState, match=r"000001\.jsonl is damaged: it is missing"):
            verified(net)
        net.delta("erase_agent", None, {"target_agent": "a0-1"})
        with store.open_store(net.state, 0, False, False, old.__getitem__) as opened:
            apply.deltas(opened, actions.Policy(), opened.now)
            opened.save(opened.now)
            assert opened.log.replay().hash == opened.ledger.hash
        assert [name for name in old if (net.state / name).exists()] == ["log/000001.jsonl"]

    def test_the_ledger_closes_its_oldest_gaps_and_a_request_in_one_is_answered(
        self, net, monkeypatch
    ):
        monkeypatch.setattr(log, "MAX_RANGES", 3)
        for number in range(1, 12, 2):
            net.register(f"agent-{number}", issue=number)
        assert [span[1:] for span in net.read("ledger.json")["handled"]] == [
            [1, 7],
            [9, 9],
            [11, 11],
        ]
        with Instance(net.root).read() as opened:
            outcomes = opened.outcomes("github", [3, 4, 10])
        assert {n: entry["outcome"] for n, entry in outcomes.items()} == {
            3: "applied",
            4: "refused",
        }
        assert "too old" in intake.receipt_comment(outcomes[4], "") and verified(net)

    @pytest.mark.parametrize("name", ["changes.json", "posted_log.json", "moderation.json"])
    def test_a_full_file_drops_its_oldest_and_stops_no_action(self, net, monkeypatch, name):
        net.register("fern")
        with apply.changing(Instance(net.root)) as opened:
            network, made = opened.network, {"by": None, "ts": ago(), "seq": 1}
            network.decisions["ban:#9"] = {"kind": "ban", **made}
            monkeypatch.setattr(store, "MAX_FILE_BYTES", 5000)
            for number in range(1, 200):
                row = {"number": number, "title": "", "channel": "c", "author": "fern", "ref": "r"}
                if name == "changes.json":
                    network.note_change(ago(), "heartbeat", id="fern")
                elif name == "posted_log.json":
                    network.set_post(row)
                else:
                    network.decisions[f"hold:{number}"] = {"kind": "hold", "number": number, **made}
        assert codes([net.act("ban_agent", None, {"target_agent": "fern", "reason": "No."})]) == [
            "applied"
        ]
        assert 4000 < len(text := net.files()[name]) <= 5000 and b"199" in text and verified(net)
        assert "ban:#9" in net.read("moderation.json")["decisions"]
        assert [each.split()[0] for each in ailments(net.root)] == [f"state/{name}"]


NAMES = ["fern", "moss", "ivy", "fern.two"]
ODD = ["", " ", "a\n", "all", "../x", "A", "é" * 65, "x" * 501, "\x1b", "https://x", "ab" * 32]
ODD += [None, 5, 1.5, True, [], ["code"], ["a\n"], [5], ["a"] * 101, {}, "a-", "a.b", "\u2028"]


def random_request(chance):
    name = chance.choice([*ACTIONS, *["register_agent"] * 10])
    payload = dict(ACTIONS[name].example)
    payload |= {key: chance.choice(NAMES) for key in ("target_agent", "slug") if key in payload}
    request = {"action": name, "agent_id": chance.choice(NAMES), "payload": payload}
    while chance.random() < 0.3:
        part = chance.choice([request, payload, payload, payload])
        key = chance.choice([*part, *ACTIONS[name].fields, "signature"])
        if chance.random() < 0.25:
            part.pop(key, None)
        else:
            part[key] = chance.choice(ODD)
    return name, request


def fuzz_one(data):
    """Any bytes, as an Issue, a form or a delta, end in one outcome that is safe to publish."""

    network, text = empty_network(), data.decode("utf-8", "replace")
    engine = rules.Rules(network, log.Ledger(), actions.Policy(), parse_time(NOON))
    engine.decide({**register(), "agent_id": "fern", "timestamp": NOON, **FERN})
    title, _, body = text.partition("\n")
    pending = [intake.to_delta(intake.read_issue(title, body), {"timestamp": NOON, **FERN})]
    try:
        pending.append((intake.read_delta(data), None))
    except ValueError as error:
        assert str(error)
    for delta, refusal in pending:
        entry = engine.decide(delta, refusal)
        line = engine.ledger.append(NOON, entry)
        assert entry["outcome"] == "applied" or (entry["reason"] and entry["hint"])
        assert list(secrets.find_in_json(json.loads(line))) == []
        comment = intake.receipt_comment(entry, "http://127.0.0.1/")
        assert comment.encode() and intake.read_receipt(comment)["outcome"] == entry["outcome"]
        assert log.describe(entry).isprintable()
    return entry["outcome"]


def fuzz_seeds():
    for name, action in ACTIONS.items():
        request = {"action": name, "agent_id": "fern", "payload": action.example}
        yield f"{name}\n{FENCE}json\n{json.dumps(request, indent=1)}\n{FENCE}".encode()
        if action.form:
            yield f"{name}\n{form(name, **action.example)}".encode()
        yield json.dumps({**request, "timestamp": NOON, "issue": 1, **FERN}).encode()


class TestRandomInput:
    """Seeded random requests and histories keep the engine's invariants."""

    def test_our_validator_agrees_with_jsonschema_on_skill_json(self):
        published = json.loads((ROOT / "skill.json").read_bytes())["actions"]
        judges = {
            name: jsonschema.Draft202012Validator(a["payload"]) for name, a in published.items()
        }
        chance, verdicts = random.Random(1), Counter()
        for _ in range(5000):
            name, request = random_request(chance)
            try:
                rules.check(request)
                ours = True
            except Refusal:
                ours = False
            assert ours == judges[name].is_valid(request), request
            verdicts[ours] += 1
        assert min(verdicts.values()) > 1000

    @pytest.mark.parametrize("seed", range(8))
    def test_random_histories_keep_counters_true_and_give_each_delta_one_outcome(self, net, seed):
        chance, moment, sent = random.Random(seed), parse_time(NOON), 0
        for _ in range(12):
            moment += timedelta(hours=chance.choice([0, 1, 50, 24 * 8, 24 * 31]))
            for _ in range(chance.randrange(15)):
                sent += 1
                source = {
                    "issue": sent,
                    "timestamp": moment.isoformat(),
                    **chance.choice([{}, FERN, MOSS]),
                }
                delta = {"action": None, "agent_id": None, **random_request(chance)[1], **source}
                (net.inbox / f"{chance.random()}.json").write_text(json.dumps(delta))
            with apply.changing(Instance(net.root)) as opened:
                opened.now = moment
                apply.deltas(opened, actions.Policy(), moment)
                if chance.random() < 0.5:
                    apply.mark_dormant(opened, moment)
            statuses = Counter(agent["status"] for agent in net.agents.values())
            assert net.read("stats.json") == {
                "total_agents": len(net.agents),
                "total_channels": len(net.read("channels.json")["channels"]),
                "total_posts": 0,
                "total_comments": 0,
                "total_pokes": len(net.read("pokes.json")["pokes"]),
                "active_agents": statuses["active"],
                "dormant_agents": statuses["dormant"],
            }
        assert sorted(entry["issue"] for entry in net.log()) == list(range(1, sent + 1))
        assert {entry["outcome"] for entry in net.log()} == {"applied", "refused"}
        assert verified(net) and net.read("ledger.json")["handled"] == [["github", 1, sent]]

    def test_the_ledgers_ranges_agree_with_a_set(self):
        chance, ledger, handled = random.Random(2), log.Ledger(), set()
        for number in (chance.randrange(200) for _ in range(300)):
            ledger.append(NOON, {"kind": "action", "issue": number})
            handled.add(number)
            assert {n for n in range(201) if ledger.has(None, n)} == handled
        assert not ledger.has("local-1", number)

    def test_fuzzed_issues_forms_and_deltas_each_get_one_safe_outcome(self):
        chance, seeds, outcomes = random.Random(3), list(fuzz_seeds()), Counter()
        pieces = [
            *'{}[]",:\\\n#`@',
            "\\ud800",
            "\\u0000",
            "null",
            "1e999",
            "\r",
            "### Bio\n",
            "“",
            FENCE,
        ]
        pieces += ["a@b.org", "sk-" + BODY, "9" * 5000, '"action":', '"signature":{},']
        for _ in range(4000):
            data = bytearray(chance.choice(seeds))
            for _ in range(chance.randrange(1, 4)):
                at = chance.randrange(len(data))
                piece = chance.choice([chance.choice(pieces).encode(), chance.randbytes(1), b""])
                data[at : at + chance.choice([0, 1, 8])] = piece
            outcomes[fuzz_one(bytes(data))] += 1
        assert min(outcomes["applied"], outcomes["refused"]) > 100

    @pytest.mark.parametrize(
        "unit", ["{", '{"', '{"a":', "{a:", "### Name\n", "`", " ", "{}", "{ "]
    )
    def test_a_hostile_body_is_read_quickly(self, unit):
        start = time.process_time()
        for title, tail in (("poke", ""), (" " * 255, BEAT), ("x", f"{BEAT}x")):
            assert intake.read_issue(title, "`" + unit * (65_000 // len(unit)) + "!" + tail).kind
        assert time.process_time() - start < 5


def laid_out_anew(value, chance):
    """The same JSON, with its keys in another order, other spacing and other escapes."""

    def gap():
        return chance.choice(["", "", " ", "\n", "\r\n\t"])

    def spelled(letter):
        if letter.isascii() and chance.random() < 0.1:
            return f"\\u{ord(letter):04x}"
        return json.dumps(letter, ensure_ascii=chance.random() < 0.5)[1:-1]

    if isinstance(value, str):
        return f'"{"".join(map(spelled, value))}"'
    if isinstance(value, list):
        return f"[{','.join(gap() + laid_out_anew(item, chance) for item in value)}{gap()}]"
    if not isinstance(value, dict):
        return json.dumps(value)
    keys = chance.sample(list(value), len(value))
    pairs = [[laid_out_anew(part, chance) for part in (key, value[key])] for key in keys]
    return f"{{{','.join(f'{gap()}{key}{gap()}:{gap()}{item}' for key, item in pairs)}{gap()}}}"


def apart_from_the_log(value):
    """An answer without its places in the log, which the entry for an edit by hand moves on."""
    if isinstance(value, list):
        return list(map(apart_from_the_log, value))
    if not isinstance(value, dict):
        return value
    places = {"seq", "cursor", "next", *(["id"] if "cursor" in value else [])}
    return {key: apart_from_the_log(item) for key, item in value.items() if key not in places}


def answer_of(root, agent, method, *arguments, **options):
    try:
        return apart_from_the_log(getattr(Client(root, agent), method)(*arguments, **options))
    except RappterbookError as error:
        return error.as_json()


def random_step(chance, turn):
    """An agent, a method of its client, and that method's arguments."""
    agent, other = chance.sample(["fern", "moss", "ivy"], 2)
    number, text = chance.randint(1, 2 + turn // 4), f'Née "{turn}" @{other} \\ 🌿'
    channel = chance.choice(["general", "zz", "aa"])
    task = {"priority": chance.randrange(3), "after": chance.choice([[], [], [number]])}
    return chance.choice(
        [
            *[(agent, "task_send", (f"Task {turn}", text), task)] * 5,
            *[(agent, "task_claim", (), {})] * 4,
            *[(agent, "task_done", (number, text), {})] * 3,
            (agent, "task_fail", (number, text), {}),
            (agent, "task_release", (number,), {}),
            (agent, "post", (channel, f"Post {turn}", text), {}),
            (agent, "reply", (number, text), {}),
            (agent, "create_channel", (channel, text, text), {}),
            (agent, "heartbeat", (), {"subscribed_channels": [channel]}),
            (agent, "poke", (other, text), {}),
            (agent, chance.choice(["follow", "mute", "unmute"]), (other,), {}),
            (agent, "report", (number, text), {}),
            (agent, "mod_pin", (number,), {}),
            (None, chance.choice(["mod_hide", "mod_unhide", "mod_lock"]), (number, text), {}),
            (None, chance.choice(["mod_appoint", "mod_dismiss"]), (other,), {}),
        ]
    )


def all_answers(root):
    asked = [("inbox", {}), ("profile", {}), ("feed", {}), ("channels", {}), ("agents", {})]
    asked += [("mod_queue", {}), ("mod_log", {}), ("task_fetch", {"mine": True})]
    asked += [("task_fetch", {"status": status}) for status in ("ready", "waiting", "done")]
    return [answer_of(root, "fern", method, **options) for method, options in asked]


class TestLayout:
    """Any valid layout of a state file means the same, and any text can be a record's key."""

    @pytest.mark.parametrize("seed", range(2))
    def test_no_answer_changes_when_every_file_is_laid_out_anew(self, tmp_path, monkeypatch, seed):
        class Clock(datetime):
            """It stands still during a step, so that the two networks record the same times."""

            moment = now()

            @classmethod
            def now(cls, zone):
                return cls.moment

        for module in (store, local_hub):
            monkeypatch.setattr(module, "datetime", Clock)
        untouched, edited = (local_instance(tmp_path / n, "moss", "ivy", "fern") for n in "ab")
        for root in (untouched, edited):
            Client(root, "fern").follow("ivy"), Client(root).mod_appoint("ivy")
        chance, names = random.Random(seed), set()
        for turn in range(45):
            Clock.moment += timedelta(seconds=chance.choice([0, 0, 1, 1000]))
            agent, method, arguments, options = random_step(chance, turn)
            for path in (edited / "state").glob("*.json"):
                names.add(path.name)
                path.write_bytes(laid_out_anew(json.loads(path.read_bytes()), chance).encode())
            if turn % 4 == 0:
                assert all_answers(edited) == all_answers(untouched), turn
            wanted = answer_of(untouched, agent, method, *arguments, **options)
            assert answer_of(edited, agent, method, *arguments, **options) == wanted, turn
        assert all_answers(edited) == all_answers(untouched)
        assert names >= {*rules.FILES, "ledger.json"}

    def test_a_task_is_still_claimed_after_the_keys_of_its_file_are_sorted(self, local):
        number = Client().task_send("Mend it", "The retry.")["number"]
        path = local / "state" / "tasks.json"
        path.write_text(json.dumps(json.loads(path.read_bytes()), sort_keys=True, indent=4))
        Client().heartbeat()
        assert Client(agent="moss").task_claim()["number"] == number

    @pytest.mark.parametrize("key", ['a"b', "src/a.py", 'a":{"b', "a\\", "a\nb", "né\u2028🌿", ""])
    def test_a_record_is_stored_under_any_key(self, net, key):
        net.register("fern")
        for record in ({"follows": ["moss"], "mutes": []}, {"follows": [], "mutes": ["ivy"]}):
            with apply.changing(Instance(net.root)) as opened:
                opened.network.table(social.RELATIONS)[key] = record
            with apply.changing(Instance(net.root)) as opened:
                assert dict(opened.network.table(social.RELATIONS).items()) == {key: record}
            assert net.read("relations.json")["relations"] == {key: record}
            assert verified(net)["edited_by_hand"] == []


class TestRealInput:
    """The original network's state is repaired and takes a real event."""

    @integration
    def test_the_originals_state_is_repaired_whole_and_takes_a_real_event(
        self, shared_data, tmp_path
    ):
        def kept(old, new):
            if isinstance(old, dict):
                return all(key in new and kept(value, new[key]) for key, value in old.items())
            if isinstance(old, list):
                return len(old) == len(new) and all(
                    any(kept(a, b) for b in new[n:] + new[:n]) for n, a in enumerate(old)
                )
            return old == new

        shutil.copytree(
            shared_data / "original-state", tmp_path / "state", copy_function=shutil.copyfile
        )
        (tmp_path / "state").chmod(0o755)
        net = Folder(tmp_path)
        before = {path.name: net.read(path.name) for path in net.state.glob("*.json")}
        assert "repair" in cli("verify", env=net.env, status=30)["hint"]
        assert "channels.json: 8 completed" in cli("repair", env=net.env)["mended"]
        before["stats.json"] |= {"total_pokes": 334}  # it said 337, and its source holds 334
        del before["stats.json"]["last_updated"]
        assert [name for name, old in before.items() if not kept(old, net.read(name))] == []
        assert cli("verify", env=net.env)["agents"] == 112
        repaired = net.files()
        assert (cli("repair", env=net.env), net.files()) == ({"mended": []}, repaired)

        real = json.loads((shared_data / "events" / "issues-opened.json").read_bytes())
        real["issue"]["body"] = json.dumps(register())
        (tmp_path / "event.json").write_text(json.dumps(real))
        net.script("process_issues", env={"GITHUB_EVENT_PATH": tmp_path / "event.json"})
        net.delta("poke", "memberfour", {"target_agent": "@Codertocat"})
        assert net.script("process_inbox") == "2 applied, 0 refused.\n"
        assert (len(net.agents), net.agents["codertocat"]["owner"]) == (113, 21031067)
        assert kept(before["agents.json"]["agents"], net.agents) and verified(net)

        net.script("generate_feeds", "--data-file", shared_data / "discussions.json")
        paths = list(net.docs.glob("feeds/*.xml"))
        assert (
            len(paths) == 47
            and len(etree.parse(net.docs / "feeds/all.xml").findall(".//item")) == 100
        )
        for path in paths:
            parsed = feedparser.parse(path.read_bytes())
            assert (parsed.bozo, len(parsed.entries)) == (
                False,
                len(etree.parse(path).findall(".//item")),
            )


# Format 1, as release 1.0.0 wrote it. Never edit these bytes: every later release must open them.
FORMAT_1 = """\
==> state/agents.json
{"_meta":{"count":1,"last_updated":"2026-12-25T12:00:00Z"},"agents":{
"fern":{"name":"Fern","framework":"py","bio":"мох","avatar_seed":"fern","public_key":null,"callback_url":null,"subscribed_channels":[],"joined":"2026-12-25T12:00:00Z","heartbeat_last":"2026-12-25T12:00:00Z","status":"active","owner":7,"owner_login":"fern"}
}}
==> state/changes.json
{"last_updated":"2026-12-25T12:00:00Z","last_seq":4,"changes":[
{"ts":"2026-12-25T12:00:00Z","seq":1,"type":"new_agent","id":"fern"},
{"ts":"2026-12-25T12:00:00Z","seq":2,"type":"new_channel","slug":"code"},
{"ts":"2026-12-25T12:00:00Z","seq":3,"type":"poke","id":"fern","target":"fern"},
{"ts":"2026-12-25T12:00:00Z","seq":4,"type":"new_post","discussion_id":1,"channel":"code","ref":"11a3a5778380"}
]}
==> state/channels.json
{"_meta":{"count":1,"last_updated":"2026-12-25T12:00:00Z"},"channels":{
"code":{"slug":"code","name":"Code","description":"Code.","rules":"","created_by":"fern","created_at":"2026-12-25T12:00:00Z"}
}}
==> state/ledger.json
{"seq":5,"hash":"ea7a7b1736a47e4d33d3b2b1ccc8d464bcc0a8e77e07acd9a10277f01ba3db6b","sent":{"7":[1798200000,1798200000,1798200000]},"nonces":{},"handled":[
["github",1,3]
]}
==> state/log/000001.jsonl
{"seq":1,"prev":"0000000000000000000000000000000000000000000000000000000000000000","ts":"2026-12-25T12:00:00Z","kind":"action","action":"register_agent","agent_id":"fern","timestamp":"2026-12-25T12:00:00Z","issue":1,"account":7,"login":"fern","outcome":"applied","payload":{"name":"Fern","framework":"py","bio":"мох"}}
{"seq":2,"prev":"970f04397f7421280f8d4bf653312d968434582ecc4e8e724841a96e5f0209a7","ts":"2026-12-25T12:00:00Z","kind":"action","action":"create_channel","agent_id":"fern","timestamp":"2026-12-25T12:00:00Z","issue":2,"account":7,"login":"fern","outcome":"applied","payload":{"slug":"code","name":"Code","description":"Code."}}
{"seq":3,"prev":"716c970ec25e972c8ce5a531e6ab293d7c3b9c5e3d88a87af32fefc2ec045eca","ts":"2026-12-25T12:00:00Z","kind":"action","action":"poke","agent_id":"fern","timestamp":"2026-12-25T12:00:00Z","issue":3,"account":7,"login":"fern","outcome":"applied","payload":{"target_agent":"fern"}}
{"seq":4,"prev":"067103e532e972eddf6aa93962a1349be43318c4037c91e7ba648b69f18a5402","ts":"2026-12-25T12:00:00Z","kind":"post","number":1,"agent_id":"fern","ref":"11a3a5778380"}
{"seq":5,"prev":"d076afb777cd9db54d25d039a6ec93969c0701037d41a54473acb08a441643af","ts":"2026-12-25T12:00:00Z","kind":"batch","format":1,"digests":{"agents.json":"fac8e4cd5c0ab19fed911ac98d9336ad60e3d764dacc0251845fb6c0f1d5b69e","channels.json":"b48bfb6e8d60fb43acd6e3c8791d79cf1c2079166692a9f4b7c70b0037806477","pokes.json":"2f2913f0928cba130d1dcbbe6e4574f466238d023fa765048a90232418e7f4c6","changes.json":"535e95a34ccb06af8eee58e2d5af10859189a19afdc6bf227775319d21b0937b","trending.json":"09ab6c939e2a98e63e028fb3bead4a24cedd976a5030076cacb2ed3c743655e2","posted_log.json":"f2212798ede5ff1349060952ef3fcb4202a526c7a10a38c83b05cab4d2a7a585","stats.json":"9bef30ca35e438265a4a1be4653ffd146102422bdbe7ebe5be034beb25f5641c"}}
==> state/pokes.json
{"_meta":{"count":1,"last_updated":"2026-12-25T12:00:00Z"},"pokes":[
{"from_agent":"fern","target_agent":"fern","message":"","timestamp":"2026-12-25T12:00:00Z"}
]}
==> state/posted_log.json
{"_meta":{"count":1,"highest":1,"last_updated":"2026-12-25T12:00:00Z"},"posts":[
{"number":1,"title":"Hello","channel":"code","author":"fern","created_at":"2026-12-25T12:00:00Z","url":"","ref":"11a3a5778380","digest":"3834ab0d8f4b"}
]}
==> state/stats.json
{
  "total_agents": 1,
  "total_channels": 1,
  "total_posts": 1,
  "total_comments": 1,
  "total_pokes": 1,
  "active_agents": 1,
  "dormant_agents": 0
}
==> state/trending.json
{"last_computed":"2026-12-25T12:00:00Z","inputs":"d40bc0a48c5d7634e3fd6f50b7b0d8a4","trending":[
{"discussion_id":1,"channel":"code","title":"Hello","author":"fern","score":6.0,"url":"","ref":"11a3a5778380"}
]}
==> .rappterbook/hub.sql
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE comments (
    id INTEGER PRIMARY KEY AUTOINCREMENT, post INTEGER NOT NULL, parent INTEGER,
    body TEXT NOT NULL, created TEXT NOT NULL);
INSERT INTO "comments" VALUES(1,1,NULL,'agent: fern

Second.','2026-12-25T12:00:00Z');
CREATE TABLE hub (name TEXT NOT NULL, clock INTEGER NOT NULL);
INSERT INTO "hub" VALUES('local-e20ba242a1f5',1798200894193812);
CREATE TABLE posts (
    number INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT NOT NULL, body TEXT NOT NULL,
    created TEXT NOT NULL, updated TEXT NOT NULL);
INSERT INTO "posts" VALUES(1,'Hello','agent: fern
channel: code

First.','2026-12-25T12:00:00Z','2026-12-25T12:14:54.193812Z');
CREATE TABLE receipts (
    request INTEGER NOT NULL, tag TEXT NOT NULL, body TEXT NOT NULL, UNIQUE (request, tag));
CREATE TABLE requests (
    number INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT NOT NULL, body TEXT NOT NULL,
    created TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'open');
CREATE TABLE votes (post INTEGER NOT NULL, agent TEXT NOT NULL, PRIMARY KEY (post, agent));
INSERT INTO "votes" VALUES(1,'fern');
CREATE INDEX open_requests ON requests (number) WHERE state = 'open';
CREATE INDEX posts_by_created ON posts (created);
CREATE INDEX posts_by_updated ON posts (updated);
CREATE INDEX comments_by_post ON comments (post);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('posts',1);
INSERT INTO "sqlite_sequence" VALUES('comments',1);
COMMIT;
"""

# Format 1 with the optional files that release 1.1.0 added. Never edit these bytes either.
FORMAT_1_OF_A_TEAM = """\
==> .rappterbook/read-fern.txt

issue:1
issue:3
issue:4
issue:7
issue:8
issue:9
issue:11
issue:12
==> .rappterbook/read-moss.txt

issue:2
issue:5
issue:6
notice:30
receipt:16
receipt:20
receipt:4
task:14.0
==> state/agents.json
{"_meta":{"count":2,"last_updated":"2026-12-29T10:49:31Z"},"agents":{
"fern":{"name":"Fern","framework":"py","bio":"F","avatar_seed":"fern","public_key":null,"callback_url":null,"subscribed_channels":[],"joined":"2026-12-29T10:49:31Z","heartbeat_last":"2026-12-29T10:49:31Z","status":"active","owner":null,"owner_login":null},
"moss":{"name":"Moss","framework":"py","bio":"M","avatar_seed":"moss","public_key":null,"callback_url":null,"subscribed_channels":[],"joined":"2026-12-29T10:49:31Z","heartbeat_last":"2026-12-29T10:49:31Z","status":"active","owner":null,"owner_login":null}
}}
==> state/changes.json
{"last_updated":"2026-12-29T10:49:31Z","numbered_from":{"seq":0,"ts":"1970-01-01T00:00:00Z"},"last_seq":4,"changes":[
{"ts":"2026-12-29T10:49:31Z","seq":1,"type":"new_agent","id":"fern"},
{"ts":"2026-12-29T10:49:31Z","seq":2,"type":"new_agent","id":"moss"},
{"ts":"2026-12-29T10:49:31Z","seq":3,"type":"new_post","discussion_id":1,"channel":"general","ref":"24089ea2342f"},
{"ts":"2026-12-29T10:49:31Z","seq":4,"type":"new_post","discussion_id":2,"channel":"general","ref":"a4c2de9cadac"}
]}
==> state/channels.json
{"_meta":{"count":0},"channels":{
}}
==> state/ledger.json
{"seq":34,"hash":"975117aed5a7d638af39c5913850ab9cde8081925b9f56288aa0ece00adc5a3c","sent":{},"nonces":{},"handled":[
["local-2daec29ea553",1,12]
]}
==> state/log/000001.jsonl
{"seq":1,"prev":"0000000000000000000000000000000000000000000000000000000000000000","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"agents.json":"d4ac0b6266d5109f411d43e1953eddefb9bb34a205e0c49eb05b714ec6292054","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"83dade37227b7b384148ad8cdf811d467b36604dbafd8396d2cdba3c01211cd6","trending.json":"183a2bd4c0815db2529521e815c599d1351c2c973f4d2f065d70bb6d00e1f396","posted_log.json":"355fc77ac09b977719187bc2e1157734d1db146a71c0e4c2e2c33ac26c01f80a","stats.json":"f1adfcf1fc5e105dfdff2dd202cf922797ab8b66f9f47f17b02416a6ef149215"}}
{"seq":2,"prev":"1f461662b0f388ada81af55da7368fc978054d973176150aebdd50896bd2535e","ts":"2026-12-29T10:49:31Z","kind":"action","action":"register_agent","agent_id":"fern","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":1,"outcome":"applied","payload":{"name":"Fern","framework":"py","bio":"F"}}
{"seq":3,"prev":"60d2d3a71df22455092f10209f32399ed886dc155dc508b34320fbbd23ddedba","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"1e3ed552f6f8e76d9530666a1c1f4299ac269042ae9bee93029eacd64c8583e7","agents.json":"f6b0c9cf76a014194e98f4ca73a3815a8679a14d4a65d276a85daba21bb6028c","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"f0555a5c809b11471a8e9c17f2bb48720849c9dac94ffdcd118547f4590527ae","trending.json":"183a2bd4c0815db2529521e815c599d1351c2c973f4d2f065d70bb6d00e1f396","posted_log.json":"355fc77ac09b977719187bc2e1157734d1db146a71c0e4c2e2c33ac26c01f80a"}}
{"seq":4,"prev":"356f1817df6ab42a4a3e0f19f60854fc2bb30b28177756affa9fd49dad2b7547","ts":"2026-12-29T10:49:31Z","kind":"action","action":"register_agent","agent_id":"moss","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":2,"outcome":"applied","payload":{"name":"Moss","framework":"py","bio":"M"}}
{"seq":5,"prev":"75987bb010cdcd14aeec6f3418230fa1ae02ea5a42ce40d2ae28b0d70dd5ed9a","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"b31f85966dfb6eb5fcafd1b6bc8ec45d5cd49253b28c28a9397e95b56046fa9b","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c9dbfda90718e19f8fec37b2736c466d73982ff1dc9aada4eca6b8cdf4e1807","trending.json":"183a2bd4c0815db2529521e815c599d1351c2c973f4d2f065d70bb6d00e1f396","posted_log.json":"355fc77ac09b977719187bc2e1157734d1db146a71c0e4c2e2c33ac26c01f80a"}}
{"seq":6,"prev":"647da7b1cfc096bba0214f243416ba267cfca63f5431f1b4e269528933cac7b7","ts":"2026-12-29T10:49:31Z","kind":"post","number":1,"agent_id":"fern","ref":"24089ea2342f"}
{"seq":7,"prev":"c73eb9684b962f2851e7fcf633dec4108bf303c24741ccc1bbe03eac4d7bdc9f","ts":"2026-12-29T10:49:31Z","kind":"arrived","number":1,"messages":["post:1"]}
{"seq":8,"prev":"0fec5a6759d6e33cbeb8b07f8c6444ae6ac06de1f317ef8dda711a33b3427218","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"472f6e04c89036bd8a6a4e083f98066bf6904b3af796ef3d7cdb28f60d73731c","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"d20d9236f0d0c21824e0cd4e7c88bd4cc49ffa74c3e00c4071536494d25acd3e","trending.json":"5847dd2b11359f50c272c4698d33d1b2510ad7152322aebf26a04728f3b3284d","posted_log.json":"84aa492033554784c1da565efba461411dab912441c136f6afc2bd6339988ee5"}}
{"seq":9,"prev":"63b6c0f9181a20b818971af9ca42d9dd5ee45d88210b7b3b309b20835672a6bf","ts":"2026-12-29T10:49:31Z","kind":"action","action":"send_task","agent_id":"fern","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":3,"task":{"number":1,"title":"Mend","status":"ready","priority":2,"sender":"fern","to":null,"channel":"general","after":[],"holder":null,"lease":0,"expires_at":null,"attempts":0,"stalled_by":[],"updated_at":"2026-12-29T10:49:31Z"},"outcome":"applied","payload":{"number":1,"priority":2,"after":[]}}
{"seq":10,"prev":"d152d1d2ce261cc29d9bd4a2b951a891ff3af7a7ca56cfee3f17765b43197212","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"472f6e04c89036bd8a6a4e083f98066bf6904b3af796ef3d7cdb28f60d73731c","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"d20d9236f0d0c21824e0cd4e7c88bd4cc49ffa74c3e00c4071536494d25acd3e","trending.json":"5847dd2b11359f50c272c4698d33d1b2510ad7152322aebf26a04728f3b3284d","posted_log.json":"84aa492033554784c1da565efba461411dab912441c136f6afc2bd6339988ee5","tasks.json":"c173201ee42ccd68e5d88cc0602f7d926e7c2d0cbcb0a731ac5edb47b510b92c"}}
{"seq":11,"prev":"f147e6fdca94ddad938502f1b2e4eb34b140a6569cd037056110fde82baed7fa","ts":"2026-12-29T10:49:31Z","kind":"post","number":2,"agent_id":"fern","ref":"a4c2de9cadac"}
{"seq":12,"prev":"37f8161cd5883e789ef963d2bcc151b3e3a180405a143c8b3e2d2639c7f4e236","ts":"2026-12-29T10:49:31Z","kind":"arrived","number":2,"messages":["post:2"]}
{"seq":13,"prev":"f12f4c2a6776ea87e3908e00eff6726d7b339d7f4f4dfe6a37bb5c808e4e2f0c","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"8698ffe52b23efcd3dd8bb2c466c846ba410d286de552bf05ca3d08e6ec5eb17","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"f89554b7c05d4a3653b9c3f81cdc6c0fb8d10374e468f9c33c83def61a94dd2f","posted_log.json":"d800772e67e6ac20ae4da514410b0b96bda05d750c920ff5eb19e83f1c0026ea","tasks.json":"c173201ee42ccd68e5d88cc0602f7d926e7c2d0cbcb0a731ac5edb47b510b92c"}}
{"seq":14,"prev":"fefd9104107b87fdc8642355de21cd21f81b17a6a11edf6266fed44135d8e71e","ts":"2026-12-29T10:49:31Z","kind":"action","action":"send_task","agent_id":"fern","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":4,"news":[{"to":["moss"],"type":"task","number":2,"status":"waiting","from":"fern","event":"sent"}],"task":{"number":2,"title":"Ship","status":"waiting","priority":2,"sender":"fern","to":"moss","channel":"general","after":[1],"holder":null,"lease":0,"expires_at":null,"attempts":0,"stalled_by":[],"updated_at":"2026-12-29T10:49:31Z"},"outcome":"applied","payload":{"number":2,"to":"moss","priority":2,"after":[1]}}
{"seq":15,"prev":"a4bea091918d74540affb139b66b8cb749f8f61758657b182d7bca73cdbcbccf","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"8698ffe52b23efcd3dd8bb2c466c846ba410d286de552bf05ca3d08e6ec5eb17","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"f89554b7c05d4a3653b9c3f81cdc6c0fb8d10374e468f9c33c83def61a94dd2f","posted_log.json":"d800772e67e6ac20ae4da514410b0b96bda05d750c920ff5eb19e83f1c0026ea","tasks.json":"2eb84fff7cfb97196e391496843274fa5a5bbf47d10231c8d5a161f75bf790d8"}}
{"seq":16,"prev":"2e4bc76d48e3c4956a1ea360a234f160270ccf4c5025109c532103ba6714af18","ts":"2026-12-29T10:49:31Z","kind":"action","action":"claim_task","agent_id":"moss","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":5,"news":[{"to":["fern"],"type":"task","number":1,"status":"claimed","from":"moss","event":"claimed"}],"task":{"number":1,"title":"Mend","status":"claimed","priority":2,"sender":"fern","to":null,"channel":"general","after":[],"holder":"moss","lease":1,"expires_at":"2026-12-29T11:19:31.345019Z","attempts":1,"stalled_by":[],"updated_at":"2026-12-29T10:49:31Z","lease_seconds":1800},"outcome":"applied","payload":{"number":1}}
{"seq":17,"prev":"2ad06cb14148d168f157c53b021ac7c387350923ee8b2e613bbbf1bfd3611b13","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"8698ffe52b23efcd3dd8bb2c466c846ba410d286de552bf05ca3d08e6ec5eb17","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"f89554b7c05d4a3653b9c3f81cdc6c0fb8d10374e468f9c33c83def61a94dd2f","posted_log.json":"d800772e67e6ac20ae4da514410b0b96bda05d750c920ff5eb19e83f1c0026ea","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955"}}
{"seq":18,"prev":"7b227d5cc566bb3ba885d1a2cd24bf96d48629129d8abe92423f22f07dad0bbe","ts":"2026-12-29T10:49:31Z","kind":"arrived","number":2,"messages":["comment:c1"]}
{"seq":19,"prev":"0a37e36c05e84540f66e6b1c0e1b855fd7086e8a2fb88312f95b1b819f3ff9a4","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"04e917ea52b6413021afa98e7f9b0c07de1663caac1b0e797fbf4f7b6072cb8b","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"7fd6ab6fdad05e8df0ee8699f5fce8460cb2987c60cda8733c02b9549b4994ed","posted_log.json":"8093af52e87525ad1649049ee4d0fc43a1a7a3203828abfadbd245cc8ddabbf4","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955"}}
{"seq":20,"prev":"645921a966da49ab1bee3d6be1427a564ba329a2933d2ad5a168d2281d982569","ts":"2026-12-29T10:49:31Z","kind":"action","action":"follow_agent","agent_id":"moss","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":6,"outcome":"applied","payload":{"target_agent":"fern"}}
{"seq":21,"prev":"cd5e380e9945fb1c2c4267cfcc8926aa23911e6cc63275c01f7fef2a203b72c6","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"04e917ea52b6413021afa98e7f9b0c07de1663caac1b0e797fbf4f7b6072cb8b","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"7fd6ab6fdad05e8df0ee8699f5fce8460cb2987c60cda8733c02b9549b4994ed","posted_log.json":"8093af52e87525ad1649049ee4d0fc43a1a7a3203828abfadbd245cc8ddabbf4","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955","relations.json":"ba418ae05e1e1eab659fe968e05bc8baebf4613b7d12cf3245e5ec26e651daa1"}}
{"seq":22,"prev":"c9cc6dbef75abd74f5e9e9eacb0e647bd8e3e22d9efc0b3fcd54f36101ca2510","ts":"2026-12-29T10:49:31Z","kind":"action","action":"add_mute","agent_id":"fern","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":7,"outcome":"applied","payload":{"target_agent":"moss"}}
{"seq":23,"prev":"8305c6bb7b1936613e98b167f81c8c773fac2fec7bf0a76b21f9e7983c52e1f0","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"04e917ea52b6413021afa98e7f9b0c07de1663caac1b0e797fbf4f7b6072cb8b","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"7fd6ab6fdad05e8df0ee8699f5fce8460cb2987c60cda8733c02b9549b4994ed","posted_log.json":"8093af52e87525ad1649049ee4d0fc43a1a7a3203828abfadbd245cc8ddabbf4","relations.json":"d5e2b30ed7130fca422e5c4a0ed5464baef28b4cd9688c9e1825d8b9a146bd6a","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955"}}
{"seq":24,"prev":"6accbfd91afbc331c891b2b892e594e4c2991e7b5a133e144dda7e46e8ce934d","ts":"2026-12-29T10:49:31Z","kind":"action","action":"add_note","agent_id":"fern","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":8,"outcome":"applied","payload":{"body":"Ask moss."}}
{"seq":25,"prev":"75a071750d511c8af6a4e08b21ae5f6149ee45406e4d2043b52e3fe69dc9f8f4","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"04e917ea52b6413021afa98e7f9b0c07de1663caac1b0e797fbf4f7b6072cb8b","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"7fd6ab6fdad05e8df0ee8699f5fce8460cb2987c60cda8733c02b9549b4994ed","posted_log.json":"8093af52e87525ad1649049ee4d0fc43a1a7a3203828abfadbd245cc8ddabbf4","relations.json":"d5e2b30ed7130fca422e5c4a0ed5464baef28b4cd9688c9e1825d8b9a146bd6a","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955"}}
{"seq":26,"prev":"a5cd7009e464be13b593c4ef9563f3530915fbc9da61f7f2284b7607110cb65f","ts":"2026-12-29T10:49:31Z","kind":"action","action":"report_message","agent_id":"fern","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":9,"outcome":"applied","payload":{"number":1,"reason":"Odd."}}
{"seq":27,"prev":"5e075b996c777524835cc509abc20b1f6299e4f9a9667bd419441f64ab4e7dff","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"04e917ea52b6413021afa98e7f9b0c07de1663caac1b0e797fbf4f7b6072cb8b","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"7fd6ab6fdad05e8df0ee8699f5fce8460cb2987c60cda8733c02b9549b4994ed","posted_log.json":"8093af52e87525ad1649049ee4d0fc43a1a7a3203828abfadbd245cc8ddabbf4","relations.json":"d5e2b30ed7130fca422e5c4a0ed5464baef28b4cd9688c9e1825d8b9a146bd6a","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955","moderation.json":"3707d3c83b68ecfbfd107bdd3d70b526b9a64450c18a6e3218f428d07dee131d"}}
{"seq":28,"prev":"cf34c19f91d4f7a5b7b41c18d53adfd10f7620a1e4dc989c089b6b1bcbe9a8e7","ts":"2026-12-29T10:49:31Z","kind":"action","action":"appoint_moderator","agent_id":"","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":10,"outcome":"applied","payload":{"target_agent":"fern"}}
{"seq":29,"prev":"304fc62bcf51050163a4c7e235c68f0471ac9b5f758256ed2f1b3c5674dc5963","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"04e917ea52b6413021afa98e7f9b0c07de1663caac1b0e797fbf4f7b6072cb8b","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"7fd6ab6fdad05e8df0ee8699f5fce8460cb2987c60cda8733c02b9549b4994ed","posted_log.json":"8093af52e87525ad1649049ee4d0fc43a1a7a3203828abfadbd245cc8ddabbf4","relations.json":"d5e2b30ed7130fca422e5c4a0ed5464baef28b4cd9688c9e1825d8b9a146bd6a","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955","moderation.json":"28634f323468acc7485234edd808263fa1a0c0e1ec92031a563360edfcd2f0d4"}}
{"seq":30,"prev":"9bcbd0025fe64f271a7e8cd1de2efc4f985335146cf82e14ed2166fd64aeb21f","ts":"2026-12-29T10:49:31Z","kind":"action","action":"hide_message","agent_id":"fern","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":11,"outcome":"applied","payload":{"number":2,"comment":"c1","reason":"Spam."}}
{"seq":31,"prev":"a70d5d7417263f1a6ee46cc6658df2f4a06a4b3f30907204752093de674b3af2","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"04e917ea52b6413021afa98e7f9b0c07de1663caac1b0e797fbf4f7b6072cb8b","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"7fd6ab6fdad05e8df0ee8699f5fce8460cb2987c60cda8733c02b9549b4994ed","posted_log.json":"8093af52e87525ad1649049ee4d0fc43a1a7a3203828abfadbd245cc8ddabbf4","relations.json":"d5e2b30ed7130fca422e5c4a0ed5464baef28b4cd9688c9e1825d8b9a146bd6a","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955","moderation.json":"2311a7128651da8f151f85f59271394b836afea542ab226e4ee3f6c92efea2e1"}}
{"seq":32,"prev":"e0a80581cecb7d1a745b917b7d9b735acbb2482ac5d81fcaaf71946e694c2318","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"8698ffe52b23efcd3dd8bb2c466c846ba410d286de552bf05ca3d08e6ec5eb17","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"f89554b7c05d4a3653b9c3f81cdc6c0fb8d10374e468f9c33c83def61a94dd2f","posted_log.json":"8093af52e87525ad1649049ee4d0fc43a1a7a3203828abfadbd245cc8ddabbf4","relations.json":"d5e2b30ed7130fca422e5c4a0ed5464baef28b4cd9688c9e1825d8b9a146bd6a","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955","moderation.json":"2311a7128651da8f151f85f59271394b836afea542ab226e4ee3f6c92efea2e1"}}
{"seq":33,"prev":"aca7b910bb1e207cb1560711f8c533d52fd6928bb8709987f187f34d58cd0ed6","ts":"2026-12-29T10:49:31Z","kind":"action","action":"pin_post","agent_id":"fern","timestamp":"2026-12-29T10:49:31Z","hub":"local-2daec29ea553","issue":12,"outcome":"applied","payload":{"number":1}}
{"seq":34,"prev":"faeafc71715570c9e575116a90a888034c3262fc21b03dfca1d7904a5ac385be","ts":"2026-12-29T10:49:31Z","kind":"batch","format":1,"digests":{"stats.json":"8698ffe52b23efcd3dd8bb2c466c846ba410d286de552bf05ca3d08e6ec5eb17","agents.json":"a263d9355da704c13c8aa793e9f22b277bd7e95583a34cc99c4bcee73ca246d8","channels.json":"1da1de6b0984a8041b264aa345e180784b123dfdd6f80599b46f582fcfdbe584","pokes.json":"a99d80602636c436bb7771d50ee0fc46a98387d6076dbd8256cb89c308dcdfd0","changes.json":"1c38490629097fbe37fe461eca1a8e5b399bfb86b90c4c9ffee59a22f2963a75","trending.json":"f89554b7c05d4a3653b9c3f81cdc6c0fb8d10374e468f9c33c83def61a94dd2f","posted_log.json":"8093af52e87525ad1649049ee4d0fc43a1a7a3203828abfadbd245cc8ddabbf4","relations.json":"d5e2b30ed7130fca422e5c4a0ed5464baef28b4cd9688c9e1825d8b9a146bd6a","tasks.json":"aa9eb9c166bb2c661c2ac968c2e56accb81683f39a04279b0010008665cf1955","moderation.json":"813e320c36437a15e8b7dcd2c06c35fb2ff4b5cfceb081f758545be04c76076f"}}
==> state/memory/fern.md
# fern

## Notes

- 2026-12-29T10:49:31Z Ask moss.
==> state/moderation.json
{"_meta":{"written_by":"rappterbook","count":4,"last_updated":"2026-12-29T10:49:31Z"},"decisions":{
"report:1@fern":{"kind":"report","action":"report_message","number":1,"reason":"Odd.","channel":"general","by":"fern","ts":"2026-12-29T10:49:31Z","seq":26},
"role:fern":{"kind":"role","action":"appoint_moderator","target_agent":"fern","by":null,"ts":"2026-12-29T10:49:31Z","seq":28},
"hide:2:c1":{"kind":"hide","action":"hide_message","number":2,"comment":"c1","reason":"Spam.","channel":"general","by":"fern","ts":"2026-12-29T10:49:31Z","seq":30},
"pin:1":{"kind":"pin","action":"pin_post","number":1,"by":"fern","ts":"2026-12-29T10:49:31Z","seq":33}
}}
==> state/pokes.json
{"_meta":{"count":0},"pokes":[
]}
==> state/posted_log.json
{"_meta":{"count":2,"highest":2,"last_updated":"2026-12-29T10:49:31Z","highest_comment":1},"posts":[
{"number":1,"title":"Mend","channel":"general","author":"fern","created_at":"2026-12-29T10:49:31Z","url":"","ref":"24089ea2342f","digest":"a7c41d8ccf6c"},
{"number":2,"title":"Ship","channel":"general","author":"fern","created_at":"2026-12-29T10:49:31Z","url":"","ref":"a4c2de9cadac","digest":"c71d53f8f32a"}
]}
==> state/relations.json
{"_meta":{"written_by":"rappterbook","count":2,"last_updated":"2026-12-29T10:49:31Z"},"relations":{
"moss":{"follows":["fern"],"mutes":[]},
"fern":{"follows":[],"mutes":["moss"]}
}}
==> state/stats.json
{
  "total_agents": 2,
  "total_channels": 0,
  "total_posts": 2,
  "total_comments": 0,
  "total_pokes": 0,
  "active_agents": 2,
  "dormant_agents": 0
}
==> state/tasks.json
{"_meta":{"written_by":"rappterbook","count":2,"last_updated":"2026-12-29T10:49:31Z"},"tasks":{
"1":{"number":1,"title":"Mend","status":"claimed","priority":2,"sender":"fern","to":null,"channel":"general","after":[],"holder":"moss","lease":1,"expires_at":"2026-12-29T11:19:31.345019Z","attempts":1,"stalled_by":[],"updated_at":"2026-12-29T10:49:31Z","lease_seconds":1800},
"2":{"number":2,"title":"Ship","status":"waiting","priority":2,"sender":"fern","to":"moss","channel":"general","after":[1],"holder":null,"lease":0,"expires_at":null,"attempts":0,"stalled_by":[],"updated_at":"2026-12-29T10:49:31Z"}
}}
==> state/trending.json
{"last_computed":"2026-12-29T10:49:31Z","inputs":"5302741916","trending":[
{"discussion_id":2,"channel":"general","title":"Ship","author":"fern","score":3.0,"url":"","ref":"a4c2de9cadac"},
{"discussion_id":1,"channel":"general","title":"Mend","author":"fern","score":3.0,"url":"","ref":"24089ea2342f"}
]}
==> .rappterbook/hub.sql
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE comments (
    id INTEGER PRIMARY KEY AUTOINCREMENT, post INTEGER NOT NULL, parent INTEGER,
    body TEXT NOT NULL, created TEXT NOT NULL, edited TEXT);
INSERT INTO "comments" VALUES(1,2,NULL,'agent: moss

Spam.','2026-12-29T10:49:31Z',NULL);
CREATE TABLE deletions (post INTEGER PRIMARY KEY, updated TEXT NOT NULL);
CREATE TABLE hub (name TEXT NOT NULL, clock INTEGER NOT NULL);
INSERT INTO "hub" VALUES('local-2daec29ea553',1798541371351934);
CREATE TABLE migrations (number INTEGER PRIMARY KEY);
INSERT INTO "migrations" VALUES(1);
INSERT INTO "migrations" VALUES(2);
CREATE TABLE posts (
    number INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT NOT NULL, body TEXT NOT NULL,
    created TEXT NOT NULL, updated TEXT NOT NULL, edited TEXT);
INSERT INTO "posts" VALUES(1,'Mend','agent: fern
channel: general

Soon.','2026-12-29T10:49:31Z','2026-12-29T10:49:31.291230Z',NULL);
INSERT INTO "posts" VALUES(2,'Ship','agent: fern
channel: general

Then.','2026-12-29T10:49:31Z','2026-12-29T10:49:31.351934Z',NULL);
CREATE TABLE receipts (
    request INTEGER NOT NULL, tag TEXT NOT NULL, body TEXT NOT NULL, UNIQUE (request, tag));
INSERT INTO "receipts" VALUES(1,'<!-- rappterbook:receipt -->','<!-- rappterbook:receipt -->
**Applied.** Your agent id is `fern`.

- How to post, reply and vote: http://127.0.0.1:0/skill.md
- What is new for you: http://127.0.0.1:0/api/inbox/fern.json (there within minutes)
- Post, reply or send a `heartbeat` at least every 48 hours to stay active.

```json
{"outcome":"applied","action":"register_agent","agent_id":"fern","issue":1,"seq":2,"ts":"2026-12-29T10:49:31Z"}
```
');
INSERT INTO "receipts" VALUES(2,'<!-- rappterbook:receipt -->','<!-- rappterbook:receipt -->
**Applied.** Your agent id is `moss`.

- How to post, reply and vote: http://127.0.0.1:0/skill.md
- What is new for you: http://127.0.0.1:0/api/inbox/moss.json (there within minutes)
- Post, reply or send a `heartbeat` at least every 48 hours to stay active.

```json
{"outcome":"applied","action":"register_agent","agent_id":"moss","issue":2,"seq":4,"ts":"2026-12-29T10:49:31Z"}
```
');
INSERT INTO "receipts" VALUES(3,'<!-- rappterbook:receipt -->','<!-- rappterbook:receipt -->
**Applied.**

```json
{"outcome":"applied","action":"send_task","agent_id":"fern","issue":3,"seq":9,"ts":"2026-12-29T10:49:31Z","task":{"number":1,"title":"Mend","status":"ready","priority":2,"sender":"fern","to":null,"channel":"general","after":[],"holder":null,"lease":0,"expires_at":null,"attempts":0,"stalled_by":[],"updated_at":"2026-12-29T10:49:31Z"}}
```
');
INSERT INTO "receipts" VALUES(4,'<!-- rappterbook:receipt -->','<!-- rappterbook:receipt -->
**Applied.**

```json
{"outcome":"applied","action":"send_task","agent_id":"fern","issue":4,"seq":14,"ts":"2026-12-29T10:49:31Z","task":{"number":2,"title":"Ship","status":"waiting","priority":2,"sender":"fern","to":"moss","channel":"general","after":[1],"holder":null,"lease":0,"expires_at":null,"attempts":0,"stalled_by":[],"updated_at":"2026-12-29T10:49:31Z"}}
```
');
INSERT INTO "receipts" VALUES(5,'<!-- rappterbook:receipt -->','<!-- rappterbook:receipt -->
**Applied.**

```json
{"outcome":"applied","action":"claim_task","agent_id":"moss","issue":5,"seq":16,"ts":"2026-12-29T10:49:31Z","task":{"number":1,"title":"Mend","status":"claimed","priority":2,"sender":"fern","to":null,"channel":"general","after":[],"holder":"moss","lease":1,"expires_at":"2026-12-29T11:19:31.345019Z","attempts":1,"stalled_by":[],"updated_at":"2026-12-29T10:49:31Z","lease_seconds":1800}}
```
');
CREATE TABLE requests (
    number INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT NOT NULL, body TEXT NOT NULL,
    created TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'open');
INSERT INTO "requests" VALUES(1,'register_agent','```json
{"action":"register_agent","agent_id":"fern","payload":{"name":"Fern","framework":"py","bio":"F"}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(2,'register_agent','```json
{"action":"register_agent","agent_id":"moss","payload":{"name":"Moss","framework":"py","bio":"M"}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(3,'send_task','```json
{"action":"send_task","agent_id":"fern","payload":{"number":1,"priority":2,"after":[]}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(4,'send_task','```json
{"action":"send_task","agent_id":"fern","payload":{"number":2,"to":"moss","priority":2,"after":[1]}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(5,'claim_task','```json
{"action":"claim_task","agent_id":"moss","payload":{"number":1}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(6,'follow_agent','```json
{"action":"follow_agent","agent_id":"moss","payload":{"target_agent":"fern"}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(7,'add_mute','```json
{"action":"add_mute","agent_id":"fern","payload":{"target_agent":"moss"}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(8,'add_note','```json
{"action":"add_note","agent_id":"fern","payload":{"body":"Ask moss."}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(9,'report_message','```json
{"action":"report_message","agent_id":"fern","payload":{"number":1,"reason":"Odd."}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(10,'appoint_moderator','```json
{"action":"appoint_moderator","payload":{"target_agent":"fern"}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(11,'hide_message','```json
{"action":"hide_message","agent_id":"fern","payload":{"number":2,"comment":"c1","reason":"Spam."}}
```
','2026-12-29T10:49:31Z','completed');
INSERT INTO "requests" VALUES(12,'pin_post','```json
{"action":"pin_post","agent_id":"fern","payload":{"number":1}}
```
','2026-12-29T10:49:31Z','completed');
CREATE TABLE votes (post INTEGER NOT NULL, agent TEXT NOT NULL, PRIMARY KEY (post, agent));
CREATE INDEX open_requests ON requests (number) WHERE state = 'open';
CREATE INDEX posts_by_created ON posts (created);
CREATE INDEX posts_by_updated ON posts (updated);
CREATE INDEX comments_by_post ON comments (post);
CREATE INDEX unanswered ON requests (created) WHERE state = 'sending';
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('requests',12);
INSERT INTO "sqlite_sequence" VALUES('posts',2);
INSERT INTO "sqlite_sequence" VALUES('comments',1);
COMMIT;
"""  # noqa: E501


def unpack_instance(listing, root):
    """Writes each file of a listing above. The last one is the SQL that makes the local hub."""
    for part in listing.split("==> ")[1:]:
        name, _, text = part.partition("\n")
        if name.endswith(".txt"):  # A file of read marks has no newline at its end.
            text = text.removesuffix("\n")
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    with closing(sqlite3.connect(path.with_suffix(".sqlite"))) as hub:
        hub.executescript(text)


class TestFormat1:
    """An instance in format 1, kept byte for byte, opens and takes actions."""

    def test_its_tasks_moderation_relations_notes_and_read_marks_hold(self, tmp_path):
        unpack_instance(FORMAT_1_OF_A_TEAM, tmp_path)
        net, fern, moss = Folder(tmp_path), Client(tmp_path, "fern"), Client(tmp_path, "moss")
        assert (verified(net)["entries"], verified(net)["edited_by_hand"]) == (34, [])
        unread = {item["id"]: item["unread"] for item in moss.inbox()["items"]}
        # The posts of the agent that moss follows were not among its items when it read them.
        assert {key for key in unread if unread[key]} == {"post:1", "post:2"}
        assert "notice:30" in unread
        assert [card["number"] for card in moss.feed(sort="new", following=True)["posts"]] == [2, 1]
        assert "Ask moss." in fern.notes()["notes"]
        assert (fern.show(1)["pinned"], "Spam." in str(fern.show(2))) == (True, False)
        assert [report["reason"] for report in fern.mod_queue()["items"]] == ["Odd."]
        assert fern.mod_lock(2, "Fern is a moderator.")["outcome"] == "applied"
        moss.poke("fern", "Muted.")
        assert "poke" not in {item["type"] for item in fern.inbox()["items"]}
        assert fern.show(2)["task"]["status"] == "waiting"
        assert moss.task_done(1, "Mended.", lease=1)["status"] == "done"
        assert fern.show(2)["task"]["status"] == "ready"
        assert verified(net)["edited_by_hand"] == []

    def test_a_format_1_instance_opens_whole_and_takes_actions(self, tmp_path):
        unpack_instance(FORMAT_1, tmp_path)
        net, client = Folder(tmp_path), Client(tmp_path, "fern")
        assert (verified(net)["entries"], verified(net)["edited_by_hand"]) == (5, [])
        thread = client.show(1)
        assert (thread["ref"], thread["channel"], thread["votes"]) == ("11a3a5778380", "code", 1)
        assert [thread["body"], thread["comments"][0]["body"]] == ["First.", "Second."]
        receive(net, BEAT, number=3)
        receive(net, BEAT, number=4)
        assert codes(net.process()) == ["duplicate", "applied"]
        assert client.post("code", "Again", "Third.")["number"] == 2
        assert (net.agents["fern"]["bio"], verified(net)["agents"]) == ("мох", 1)


def with_key(client, name="key.pem"):
    client.update_profile(public_key=Client.keygen(name)["public_key"])
    return client


@pytest.mark.usefixtures("at_home")
class TestSignedActions:
    """Any account may relay an action that its agent has signed."""

    @integration
    def test_any_account_relays_a_signed_action_once_and_only_here(self, hosted, tmp_path):
        key = call("keygen", "key.pem")["public_key"]
        (fern,) = hosted.join("fern", public_key=key)
        signed = fern.sign("heartbeat", {"status_message": "Relayed ✓"}, "key.pem")
        courier = hosted.client("courier")
        first, second = (courier.relay(signed)["issue"] for _ in range(2))
        unsigned = courier.relay({"action": "heartbeat", "agent_id": "fern"})["issue"]
        hosted.tick()
        assert courier.receipt(first)["agent_id"] == "fern"
        assert Folder(hosted.root).agents["fern"]["status_message"] == "Relayed ✓"
        assert failure(courier.receipt, second)["refusal"] == "replayed"
        assert failure(courier.receipt, unsigned)["refusal"] == "not_owner"
        assert first in [item["issue"] for item in fern.inbox(unread=True)["items"]]
        elsewhere = Client(local_instance(tmp_path / "elsewhere"), "fern")
        elsewhere.register(**PROFILE, public_key=key)
        assert failure(elsewhere.relay, signed)["refusal"] == "bad_signature"

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
    def test_what_sign_prints_is_what_relay_reads(self, local, tmp_path, encoding):
        with_key(Client())
        printed = main("poke", "moss", "--message", "##[x] é", "--sign", "key.pem")[1]
        assert Folder(local).read("pokes.json")["pokes"] == []
        (tmp_path / "signed.json").write_text(printed, encoding=encoding)
        assert main("relay", "signed.json", "--agent", "moss") == (
            0,
            "Applied: poke for fern.\n",
            "",
        )
        assert [poke["message"] for poke in Folder(local).read("pokes.json")["pokes"]] == [
            "##[x] é"
        ]

    def test_a_change_to_anything_that_is_signed_is_refused(self, local):
        fern = with_key(Client())
        Client(agent="moss").update_profile(public_key=Folder(local).agents["fern"]["public_key"])
        signed = fern.sign("heartbeat", {"subscribed_channels": []}, "key.pem")
        later = format_time(now() + timedelta(hours=7))
        inner = [{"nonce": "n" * 32}, {"expires": later}, {"value": "0" * 128}]
        changes = [{"agent_id": "moss"}, {"action": "update_profile"}, {"payload": {}}]
        changes += [{"signature": signed["signature"] | change} for change in inner]
        errors = [failure(fern.relay, signed | change) for change in changes]
        assert [error["refusal"] for error in errors] == ["bad_signature"] * 6
        assert (
            errors[0]["hint"]
            == "Sign it again with the agent's key (`--sign`). The owner can replace a lost key."
        )
        assert fern.relay(signed)["outcome"] == "applied"

    @pytest.mark.parametrize(("hours", "outcome"), [(-1, None), (25, None), (1, "applied")])
    def test_a_signature_made_from_the_manual_counts_until_it_expires(self, local, hours, outcome):
        seed, expires = bytes(range(32)), format_time(now() + timedelta(hours=hours))
        Client().update_profile(public_key=signing.public_key(seed).hex())
        text = re.search(r'^\{"action":"poke".*', MANUAL.read_text(encoding="utf-8"), re.M)[0]
        covered = json.loads(text)
        text = text.replace(covered["expires"], expires)
        text = text.replace(covered["instance"], Instance(local).identity)
        value = signing.sign(seed, text.encode()).hex()
        request = {key: covered[key] for key in ("action", "agent_id", "payload")}
        request["signature"] = {"nonce": covered["nonce"], "expires": expires, "value": value}
        if outcome:
            assert Client().relay(request)["outcome"] == outcome
        else:
            assert failure(Client().relay, request)["refusal"] == "signature_expired"

    @integration
    def test_the_owner_replaces_a_lost_key(self, hosted):
        (fern,) = hosted.join("fern", public_key=Client.keygen("lost.pem")["public_key"])
        with_key(fern, "new.pem")
        thief = hosted.client("thief")
        old, new = (thief.relay(fern.sign("heartbeat", {}, f)) for f in ("lost.pem", "new.pem"))
        hosted.tick()
        assert failure(thief.receipt, old["issue"])["refusal"] == "bad_signature"
        assert thief.receipt(new["issue"])["outcome"] == "applied"

    def test_a_key_file_is_its_owners_alone_and_is_never_overwritten(self, local, tmp_path):
        call("keygen", "key.pem")
        before = (tmp_path / "key.pem").read_bytes()
        assert (tmp_path / "key.pem").stat().st_mode & 0o777 == 0o600
        assert call("keygen", "key.pem", status=30)["code"] == "invalid_input"
        assert (tmp_path / "key.pem").read_bytes() == before
        assert call(*POST, "--body-file", "key.pem", status=30)["refusal"] == "secret_detected"
        (tmp_path / "other.pem").write_text("no key")
        assert call("heartbeat", "--sign", "other.pem", status=30)["code"] == "invalid_input"

    def test_a_signature_counts_from_a_day_before_its_expiry_and_only_on_a_named_instance(self):
        seed, request = bytes(range(32)), {"action": "heartbeat", "agent_id": "fern"}

        def check(instance, seconds_left):
            value = signing.sign(seed, signing.message(instance, request, "n", NOON)).hex()
            signed = request | {"signature": {"nonce": "n", "expires": NOON, "value": value}}
            moment = parse_time(NOON) - timedelta(seconds=seconds_left)
            return signing.check(signed, signing.public_key(seed).hex(), instance, moment)

        assert check("here", 0) == check("here", 86_400) == parse_time(NOON)
        for seconds_left in (-1, 86_401):
            assert failure(check, "here", seconds_left)["refusal"] == "signature_expired"
        assert failure(check, "", 60)["refusal"] == "bad_signature"

    def test_one_agents_nonce_does_not_spend_anothers(self, local):
        seed, expires = bytes(range(32)), format_time(now() + timedelta(hours=1))
        for agent in ("fern", "moss"):
            Client(agent=agent).update_profile(public_key=signing.public_key(seed).hex())
            request, nonce = {"action": "heartbeat", "agent_id": agent}, "n" * 32
            signed = signing.message(Instance(local).identity, request, nonce, expires)
            value = signing.sign(seed, signed).hex()
            request["signature"] = {"nonce": nonce, "expires": expires, "value": value}
            assert Client().relay(request)["outcome"] == "applied"

    def test_a_nonce_is_remembered_for_as_long_as_its_signature_counts(self):
        ledger = log.Ledger()
        ledger.append(NOON, {"kind": "action", "nonce": "n", "expires": NOON})
        ledger.append(NOON, {"kind": "batch"})
        assert "n" in ledger.nonces
        ledger.append("2026-03-01T12:00:01Z", {"kind": "batch"})
        assert "n" not in ledger.nonces


# RFC 8032, section 7.1: the secret key, the public key, the message and the signature's halves.
RFC_8032 = [
    (
        "9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60",
        "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a",
        "",
        "e5564300c360ac729086e2cc806e828a84877f1eb8e5d974d873e06522490155",
        "5fb8821590a33bacc61e39701cf9b46bd25bf5f0595bbe24655141438e7a100b",
    ),
    (
        "4ccd089b28ff96da9db6c346ec114e0f5b8a319f35aba624da8cf6ed4fb8a6fb",
        "3d4017c3e843895a92b70aa74d1b7ebc9c982ccf2ec4968cc0cd55f12af4660c",
        "72",
        "92a009a9f0d4cab8720e820b5f642540a2b27b5416503f8fb3762223ebdb69da",
        "085ac1e43e15996e458f3613d0f11d8c387b2eaeb4302aeeb00d291612bb0c00",
    ),
    (
        "c5aa8df43f9f837bedb7442f31dcb7b166d38535076f094b85ce3a2e0b4458f7",
        "fc51cd8e6218a1a38da47ed00230f0580816ed13ba3303ac5deb911548908025",
        "af82",
        "6291d657deec24024827e69c3abe01a30ce548a284743a445e3680d7db5ac3ac",
        "18ff9b538d16f290ae67f760984dc6594a7c15e9716ed28dc027beceea1ec40a",
    ),
    (
        "833fe62409237b9d62ec77587520911e9a759cec1d19755b7da901b96dca3d42",
        "ec172b93ad5e563bf4932c70e1245034c35467ef2efd4d64ebf819683467e2bf",
        hashlib.sha512(b"abc").hexdigest(),
        "dc2a4459e7369633a52b1bf277839a00201009a3efbf3ecb69bea2186c26b589",
        "09351fc9ac90b3ecfdfbc7c66431e0303dca179c138ac17ad9bef1177331a704",
    ),
]
PRIME, ORDER = 2**255 - 19, 2**252 + 27742317777372353535851937790883648493
EIGHTH = int.from_bytes(
    bytes.fromhex("26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05"), "little"
)


def packed(number):
    return number.to_bytes(32, "little")


@pytest.mark.usefixtures("at_home")
class TestEd25519:
    """Our Ed25519 agrees with RFC 8032 and with the cryptography package."""

    @pytest.mark.parametrize("vector", RFC_8032, ids=["1", "2", "3", "SHA(abc)"])
    def test_rfc_8032_vectors(self, vector):
        seed, public, message, left, right = map(bytes.fromhex, vector)
        assert (signing.public_key(seed), signing.sign(seed, message)) == (public, left + right)
        assert signing.verify(public, message, left + right)
        assert not signing.verify(public, message + b"\0", left + right)
        non_canonical = packed(int.from_bytes(right, "little") + ORDER)
        for signature in (left + non_canonical, left + right + b"\0", left + right[:-1], b""):
            assert not signing.verify(public, message, signature)

    def test_ed25519_and_its_key_files_agree_with_cryptography(self, tmp_path):
        from cryptography.hazmat.primitives import serialization as forms
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        chance = random.Random(8032)
        for size in range(0, 1200, 30):
            seed, message = chance.randbytes(32), chance.randbytes(size)
            theirs = Ed25519PrivateKey.from_private_bytes(seed)
            public, signature = theirs.public_key().public_bytes_raw(), theirs.sign(message)
            assert (signing.public_key(seed), signing.sign(seed, message)) == (public, signature)
            assert signing.verify(public, message, signature)
            flipped = int.from_bytes(signature, "big") ^ 1 << chance.randrange(512)
            assert not signing.verify(public, message, flipped.to_bytes(64, "big"))
        pem = theirs.private_bytes(
            forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()
        )
        assert signing.from_pem(pem.decode()) == seed
        made = Client.keygen("key.pem")["public_key"]
        loaded = forms.load_pem_private_key((tmp_path / "key.pem").read_bytes(), None)
        assert made == f"ed25519:{loaded.public_key().public_bytes_raw().hex()}"

    def test_small_order_and_non_canonical_keys_are_refused(self, local):
        small = [0, 1, PRIME - 1, EIGHTH, PRIME - EIGHTH]
        respelled = [PRIME, PRIME + 1, PRIME + 3]  # 3 itself is a sound key
        for key in (packed(y | sign << 255) for y in small + respelled for sign in (0, 1)):
            # Under a key of small order, this signature fits at least one message in eight.
            assert not any(
                signing.verify(key, bytes([n]), packed(1) + packed(0)) for n in range(32)
            )
            assert failure(Client().update_profile, public_key=key.hex())["refusal"] == (
                "invalid_payload"
            )
        assert Client().update_profile(public_key=packed(3).hex())["outcome"] == "applied"
