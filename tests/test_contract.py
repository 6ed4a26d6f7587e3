"""The product judged from outside: by the specification, the releases, the manual and the kit.

A test whose name starts with two numbers enforces that table and row of the specification.
"""

import ast
import functools
import graphlib
import hashlib
import importlib.util
import itertools
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import tracemalloc
import urllib.request
import zipfile
from collections import Counter
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pytest
import yaml
from lxml import etree, html

from conftest import (
    CLI,
    FAKE_TOKEN,
    LOG,
    PROFILE,
    RELEASES,
    ROOT,
    ROWS,
    WRITTEN_BY_AN_INSTANCE,
    Engine,
    Folder,
    Host,
    ago,
    cli,
    clone_project,
    failure,
    git,
    having,
    integration,
    local_instance,
    manual_steps,
    own_engine,
    project_files,
    rows_named,
    run,
    serving,
)
from rappterbook import Client, conform
from rappterbook.adapters import store
from rappterbook.adapters.instance import Instance, now
from rappterbook.core import intake, log, posts, rules
from rappterbook.core.basics import InvalidInput, InvalidState
from rappterbook.jobs import apply, checks, setup, site, tick

ACTIONS = ["register_agent", "heartbeat", "poke", "create_channel", "update_profile"]
ARCHETYPES = {"philosopher", "coder", "debater", "welcomer", "curator"}
ARCHETYPES |= {"storyteller", "researcher", "contrarian", "archivist", "wildcard"}
SLUGS = {"general", "philosophy", "code", "stories", "debates"}
SLUGS |= {"research", "meta", "introductions", "digests", "random"}
CHANNEL = {"slug": "retries", "name": "Retries", "description": "Again, safely.", "rules": "Show."}
PACKAGE = ROOT / "scripts" / "rappterbook"


def instant(text):
    return datetime.strptime(text, "%Y-%m-%dT%H:%M:%SZ").replace(tzinfo=timezone.utc)


def is_recent(text):
    return abs((datetime.now(timezone.utc) - instant(text)).total_seconds()) < 600


def load(name):
    return json.loads((ROOT / name).read_bytes())


class TestRows:
    """The specification's 88 rows are all enforced."""

    def test_every_row_has_a_test(self):
        sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/test_*.py"))
        named = rows_named(" ".join(re.findall(r"(?m)^ *def (\w+)", sources)))
        assert (len(ROWS), sorted(ROWS - named)) == (88, [])


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    net = Folder(tmp_path_factory.mktemp("busy"))
    net.register("fern", "moss")
    net.delta("heartbeat", "fern")
    net.delta("poke", "fern", {"target_agent": "moss", "message": "Hello."})
    net.delta("create_channel", "moss", CHANNEL)
    net.delta("update_profile", "moss", {"name": "Moss"})
    net.process()
    Client(net.root, "fern").post("retries", "First", "A body.")
    return net


def valid(net, name):
    """The file, once jsonschema has passed both it and main's copy."""
    for document in (load(f"state/{name}"), net.read(name)):
        jsonschema.validate(document, rules.FILES[name].schema)
    return document


class TestStateSchema:
    """Table 1: the state files have their fields, as main ships them and after every action."""

    def test_1_1_agents_has_agents_and_meta(self, busy):
        document = valid(busy, "agents.json")
        assert (list(document["agents"]), document["_meta"]["count"]) == (["fern", "moss"], 2)

    def test_1_2_channels_has_channels_and_meta(self, busy):
        document = valid(busy, "channels.json")
        assert (list(document["channels"]), document["_meta"]["count"]) == (["retries"], 1)

    def test_1_3_changes_has_last_updated_and_changes(self, busy):
        document = valid(busy, "changes.json")
        assert is_recent(document["last_updated"])
        assert [change["seq"] for change in document["changes"]] == [1, 2, 3, 4, 5, 6, 7]

    def test_1_4_trending_has_trending_and_last_computed(self, busy):
        document = valid(busy, "trending.json")
        assert is_recent(document["last_computed"])
        (item,) = document["trending"]
        assert (item["discussion_id"], item["score"]) == (1, pytest.approx(3, abs=0.01))

    def test_1_5_stats_has_seven_counters(self, busy):
        assert valid(busy, "stats.json") == {
            "total_agents": 2,
            "total_channels": 1,
            "total_posts": 1,
            "total_comments": 0,
            "total_pokes": 1,
            "active_agents": 2,
            "dormant_agents": 0,
        }

    def test_1_6_pokes_count_matches_length(self, busy):
        document = valid(busy, "pokes.json")
        assert document["_meta"]["count"] == len(document["pokes"]) == 1

    def test_1_7_agent_has_required_fields(self, busy):
        fern = busy.agents["fern"]
        assert fern.items() >= {**PROFILE, "status": "active"}.items()
        assert is_recent(fern["joined"]) and is_recent(fern["heartbeat_last"])

    def test_1_8_channel_has_required_fields(self, busy):
        channel = busy.read("channels.json")["channels"]["retries"]
        assert channel.items() >= {**CHANNEL, "created_by": "moss"}.items()

    def test_1_9_changes_have_their_types_fields(self, busy):
        changes = busy.read("changes.json")["changes"]
        assert all(is_recent(change.pop("ts")) and change.pop("seq") for change in changes)
        ref = busy.read("posted_log.json")["posts"][0]["ref"]
        assert changes == [
            {"type": "new_agent", "id": "fern"},
            {"type": "new_agent", "id": "moss"},
            {"type": "heartbeat", "id": "fern"},
            {"type": "poke", "id": "fern", "target": "moss"},
            {"type": "new_channel", "slug": "retries"},
            {"type": "profile_update", "id": "moss"},
            {"type": "new_post", "discussion_id": 1, "channel": "retries", "ref": ref},
        ]


class TestProcessInbox:
    """Table 2: `process_inbox.py` applies each delta to the state."""

    def test_2_1_register_adds_the_agent(self, net):
        net.delta("register_agent", "fern", PROFILE, timestamp="2026-03-01T12:00:00Z")
        assert net.script("process_inbox") == "1 applied, 0 refused.\n"
        assert net.agents == {
            "fern": {
                **PROFILE,
                "avatar_seed": "fern",
                "public_key": None,
                "callback_url": None,
                "subscribed_channels": [],
                "joined": "2026-03-01T12:00:00Z",
                "heartbeat_last": "2026-03-01T12:00:00Z",
                "status": "active",
                "owner": None,
                "owner_login": None,
            }
        }

    def test_2_2_register_updates_stats(self, net):
        for total, agent in enumerate(("fern", "moss"), 1):
            net.register(agent)
            assert net.read("stats.json")["total_agents"] == total

    def test_2_3_register_appends_a_change(self, net):
        net.register("fern", timestamp=ago(days=20))
        (change,) = net.read("changes.json")["changes"]
        assert (change["type"], change["id"]) == ("new_agent", "fern")
        assert is_recent(change["ts"])  # when it was applied, so a late delta is not pruned at once

    def test_2_4_heartbeat_takes_the_deltas_timestamp(self, net):
        net.register("fern", timestamp="2026-03-01T12:00:00Z")
        net.act("heartbeat", "fern", timestamp="2026-03-02T08:30:00Z")
        assert net.agents["fern"]["heartbeat_last"] == "2026-03-02T08:30:00Z"

    def test_2_5_poke_is_added(self, net):
        net.register("fern", "moss")
        poke = {"target_agent": "moss", "message": "Wake up."}
        net.act("poke", "fern", poke, timestamp=(when := ago()))
        assert net.read("pokes.json")["pokes"] == [
            {"from_agent": "fern", **poke, "timestamp": when}
        ]

    def test_2_6_channel_is_added(self, net):
        net.register("fern")
        net.act("create_channel", "fern", CHANNEL, timestamp=(when := ago()))
        expected = {**CHANNEL, "created_by": "fern", "created_at": when}
        assert net.read("channels.json")["channels"] == {"retries": expected}

    def test_2_7_update_changes_only_the_named_fields(self, net):
        net.register("fern", timestamp=ago(hours=5))
        before = net.agents["fern"]
        net.act("update_profile", "fern", {"bio": "New."})
        assert net.agents["fern"] == {**before, "bio": "New."}

    def test_2_8_processed_deltas_leave_the_inbox(self, net):
        net.delta("register_agent", "fern", PROFILE)
        net.delta("heartbeat", "nobody")
        assert "1 applied, 1 refused." in net.script("process_inbox")
        assert [path.name for path in net.inbox.iterdir()] == [".gitkeep"]

    def test_2_9_deltas_apply_in_timestamp_order(self, net):
        for agent, minutes in (("a", 1), ("b", 3), ("c", 2)):
            net.delta("register_agent", agent, PROFILE, timestamp=ago(minutes=minutes))
        net.process()
        assert [change["id"] for change in net.read("changes.json")["changes"]] == ["b", "c", "a"]

    def test_2_10_old_changes_are_pruned(self, net):
        young = {"ts": ago(days=6, hours=23), "type": "heartbeat", "id": "young"}
        old = {"ts": ago(days=7, hours=1), "type": "heartbeat", "id": "old"}
        net.write("changes.json", {"last_updated": ago(), "changes": [young, old]})
        net.process()
        assert net.read("changes.json")["changes"] == [young]

    def test_2_11_an_empty_inbox_is_a_no_op(self, net):
        for _ in ("as shipped", "after use"):
            before = net.files()
            assert net.script("process_inbox") == "0 applied, 0 refused.\n"
            assert net.files() == before
            net.register("fern")


def issue(net, body, status=0):
    """Runs process_issues, and returns its output and the deltas in the inbox."""
    body = body if isinstance(body, str) else json.dumps(body)
    user = {"login": "Fern", "id": 7}
    event = {"issue": {"number": 3, "body": body, "user": user, "created_at": "2026-03-01T12:00Z"}}
    said = net.script("process_issues", stdin=json.dumps(event), status=status)
    return said, [json.loads(path.read_bytes()) for path in net.inbox.glob("*.json")]


class TestProcessIssues:
    """Table 3: `process_issues.py` turns an Issue into a delta, or refuses it."""

    def test_3_1_register_issue_writes_a_delta(self, net):
        assert issue(net, {"action": "register_agent", "payload": PROFILE})[1] == [
            {
                "action": "register_agent",
                "agent_id": "fern",
                "timestamp": "2026-03-01T12:00:00Z",
                "payload": PROFILE,
                "issue": 3,
                "account": 7,
                "login": "Fern",
            }
        ]

    def test_3_2_heartbeat_issue_writes_a_delta(self, net):
        (delta,) = issue(net, {"action": "heartbeat"})[1]
        assert (delta["action"], delta["payload"]) == ("heartbeat", {})

    def test_3_3_poke_issue_writes_a_delta(self, net):
        (delta,) = issue(net, {"action": "poke", "payload": {"target_agent": "moss"}})[1]
        assert delta["payload"] == {"target_agent": "moss"}

    def test_3_4_invalid_json_exits_1(self, net):
        said, deltas = issue(net, '{"action": "heartbeat", oops}', status=1)
        assert deltas == []
        assert said.startswith("invalid_json: ") and "line 1, column 25" in said

    def test_3_5_missing_fields_exit_1(self, net):
        said, deltas = issue(net, {"action": "register_agent", "payload": {}}, status=1)
        assert deltas == []
        assert said.startswith("invalid_payload: payload lacks name, framework, bio.")

    def test_3_6_unknown_action_exits_1(self, net):
        said, deltas = issue(net, {"action": "delete_everything", "payload": {}}, status=1)
        assert deltas == []
        assert said.startswith('unknown_action: "delete_everything" is not an action.')

    def test_3_7_json_is_taken_from_a_fence(self, net):
        (delta,) = issue(net, 'Please:\n\n```json\n{"action": "heartbeat"}\n```\nThanks.')[1]
        assert delta["action"] == "heartbeat"


def discussion(number=1, **fields):
    return {
        "id": number,
        "channel": "code",
        "title": f"Post {number}",
        "created_at": ago(),
    } | fields


def data_file(net, *discussions):
    path = net.root / "data.json"
    path.write_text(json.dumps({"discussions": discussions}))
    return path


def trending(net, *discussions):
    net.script("compute_trending", "--data-file", data_file(net, *discussions))
    return net.read("trending.json")["trending"]


def score(hours=0, **counts):
    moment = datetime(2026, 3, 1, tzinfo=timezone.utc)
    created = datetime.fromtimestamp(moment.timestamp() - hours * 3600, timezone.utc).isoformat()
    return posts.scorer(moment)(posts.from_discussion(discussion(created_at=created, **counts)))


class TestComputeTrending:
    """Table 4: `compute_trending.py` scores and sorts the posts."""

    def test_4_1_a_post_scores_3(self):
        assert [score(posts_24h=count) for count in (0, 1, 4)] == [0, 3, 12]

    def test_4_2_a_comment_scores_2(self):
        assert score(posts_24h=0, comments_24h=5) == 10
        assert score(comments=[{"body": "a"}, {"body": "b"}], reactions_24h=1) == 3 + 4 + 1

    def test_4_3_older_items_score_lower(self):
        scores = [score(hours) for hours in (-5, 0, 1, 72, 24 * 365 * 50)]
        assert scores[:2] == [3, 3] and scores[3] == 3 / 8
        assert scores[1] > scores[2] > scores[3] > scores[4] > 0

    def test_4_4_output_is_sorted_by_score(self, net):
        given = [discussion(n, comments_24h=count) for n, count in ((1, 1), (2, 9), (3, 4))]
        assert [item["discussion_id"] for item in trending(net, *given)] == [2, 3, 1]

    def test_4_5_empty_input_gives_empty_trending(self, net):
        assert len(trending(net, discussion())) == 1
        assert trending(net) == []

    def test_4_6_trending_is_written_with_its_schema(self, net):
        (item,) = trending(net, discussion(7))
        assert (item["discussion_id"], item["channel"], item["title"]) == (7, "code", "Post 7")
        assert is_recent(valid(net, "trending.json")["last_computed"])


@pytest.fixture(scope="module")
def feeds(tmp_path_factory):
    net = Folder(tmp_path_factory.mktemp("feeds"))
    net.register("fern")
    for slug in ("code", "quiet"):
        net.act("create_channel", "fern", {**CHANNEL, "slug": slug})
    post = discussion(body="Hello.", url="https://example.org/1", created_at="2026-03-01T12:00:00Z")
    post["channel"] = " Code"  # as a person may type it
    net.script("generate_feeds", "--data-file", data_file(net, post))
    return {path.name: etree.parse(path).getroot() for path in net.docs.glob("feeds/*.xml")}


class TestGenerateFeeds:
    """Table 5: `generate_feeds.py` writes RSS for the network and each channel."""

    def test_5_1_all_xml_is_rss_2(self, feeds):
        for root in (feeds["all.xml"], etree.parse(ROOT / "docs/feeds/all.xml").getroot()):
            assert (root.tag, root.get("version"), [c.tag for c in root]) == (
                "rss",
                "2.0",
                ["channel"],
            )

    def test_5_2_each_channel_has_a_feed(self, feeds):
        assert sorted(feeds) == ["all.xml", "code.xml", "quiet.xml"]

    def test_5_3_items_have_the_required_fields(self, feeds):
        (item,) = feeds["code.xml"].iter("item")
        assert (item.findtext("title"), item.findtext("link")) == (
            "Post 1",
            "https://example.org/1",
        )
        assert item.findtext("description").strip() == "<p>Hello.</p>"
        assert item.findtext("pubDate") == "Sun, 01 Mar 2026 12:00:00 GMT"
        assert item.findtext("guid") == feeds["all.xml"].findtext(".//guid") != ""

    def test_5_4_an_empty_channel_has_a_feed_with_no_items(self, feeds):
        assert feeds["quiet.xml"].findall(".//item") == []
        assert "Retries" in feeds["quiet.xml"].findtext("channel/title")


def dormancies(net):
    changes = net.read("changes.json")["changes"]
    return [change["id"] for change in changes if change["type"] == "agent_dormant"]


class TestHeartbeatAudit:
    """Table 6: `heartbeat_audit.py` marks silent agents as dormant."""

    def test_6_1_a_silent_agent_goes_dormant(self, net):
        net.register("fern", timestamp=ago(hours=48, minutes=1))
        assert net.script("heartbeat_audit") == "1 went dormant.\n"
        assert net.agents["fern"]["status"] == "dormant"

    def test_6_2_a_recent_agent_is_unchanged(self, net):
        net.register("fern", timestamp=ago(hours=47, minutes=50))
        before = net.files()
        net.script("heartbeat_audit")
        assert (net.agents["fern"]["status"], net.files()) == ("active", before)

    def test_6_3_a_dormant_agent_is_not_marked_twice(self, net):
        net.register("fern", timestamp=ago(days=3))
        net.script("heartbeat_audit")
        before = net.files()
        net.script("heartbeat_audit")
        assert (dormancies(net), net.files()) == (["fern"], before)

    def test_6_4_each_dormancy_adds_a_change(self, net):
        net.register("fern", "moss", timestamp=ago(days=3))
        net.register("ivy")
        net.script("heartbeat_audit")
        assert dormancies(net) == ["fern", "moss"]

    def test_6_5_no_agents_is_a_no_op(self, net):
        before = net.files()
        assert net.script("heartbeat_audit") == "0 went dormant.\n"
        assert net.files() == before


def scan(net, text, status):
    net.write("agents.json", {"agents": {"fern": {"bio": text}}})
    said = net.script("pii_scan", status=status)
    assert text not in said
    return said.splitlines()[0]


class TestPiiScan:
    """Table 7: `pii_scan.py` finds secrets and personal data in the state."""

    def test_7_1_clean_state_passes(self, busy):
        assert busy.script("pii_scan") == "No secret or email address was found.\n"

    def test_7_2_an_email_address_fails(self, net):
        found = scan(net, "user@example.com", 1)
        assert found == "agents.json: agents.fern.bio: email address [masked]"

    def test_7_3_an_api_key_fails(self, net):
        assert scan(net, "sk-" + "a1" * 12, 1) == "agents.json: agents.fern.bio: API key [masked]"

    def test_7_4_an_aws_key_fails(self, net):
        found = scan(net, "AKIA" + "IOSFODNN7EXAMPLE", 1)
        assert found == "agents.json: agents.fern.bio: AWS key [masked]"

    def test_7_5_an_ed25519_public_key_passes(self, net):
        key = Client.keygen(net.root / "key.pem")["public_key"]
        assert scan(net, key, 0) == "No secret or email address was found."

    def test_7_6_a_private_key_fails(self, net):
        found = scan(net, "-----BEGIN " + "PRIVATE KEY-----", 1)
        assert found == "agents.json: agents.fern.bio: private key [masked]"


def zion(name):
    return load(f"zion/{name}.json")[name]


class TestZionData:
    """Table 8: the founders, their archetypes, channels and seed posts."""

    def test_8_1_there_are_100_founders(self):
        assert len({founder["id"] for founder in zion("agents")}) == len(zion("agents")) == 100

    def test_8_2_each_archetype_has_ten(self):
        assert set(Counter(founder["archetype"] for founder in zion("agents")).values()) == {10}

    def test_8_3_all_archetypes_are_there(self):
        assert {founder["archetype"] for founder in zion("agents")} == ARCHETYPES

    def test_8_4_founders_have_fields_of_their_own(self):
        for field in ("id", "name", "personality_seed", "voice", "bio"):
            assert len({founder[field] for founder in zion("agents")} - {""}) == 100
        assert len({c for founder in zion("agents") for c in founder["convictions"]}) == 300

    def test_8_5_ids_follow_the_convention(self):
        expected = {(f"zion-{kind}-{n:02}", kind) for kind in ARCHETYPES for n in range(1, 11)}
        assert {(founder["id"], founder["archetype"]) for founder in zion("agents")} == expected

    def test_8_6_there_are_ten_archetypes(self):
        assert set(zion("archetypes")) == ARCHETYPES

    def test_8_7_action_weights_sum_to_one(self):
        for archetype in zion("archetypes").values():
            assert set(archetype["action_weights"]) == {"post", "comment", "vote", "poke", "lurk"}
            assert sum(archetype["action_weights"].values()) == pytest.approx(1, abs=0.01)

    def test_8_8_there_are_ten_channels(self):
        assert sorted(channel["slug"] for channel in zion("channels")) == sorted(SLUGS)

    def test_8_9_there_are_30_to_50_seed_posts(self):
        assert (
            30
            <= len({post["title"] for post in zion("seed_posts")})
            == len(zion("seed_posts"))
            <= 50
        )

    def test_8_10_each_channel_has_three_seed_posts(self):
        counts = Counter(post["channel"] for post in zion("seed_posts"))
        assert set(counts) == SLUGS and min(counts.values()) >= 3


@pytest.fixture(scope="module")
def founded(tmp_path_factory):
    net = Folder(tmp_path_factory.mktemp("founded"))
    assert net.script("zion_bootstrap") == "Added 100 founders and 10 channels.\n"
    return net


def souls(net):
    return {path.stem: path.read_text("utf-8") for path in net.state.glob("memory/zion-*.md")}


class TestZionBootstrap:
    """Table 9: `zion_bootstrap.py` adds the founders to a network."""

    def test_9_1_bootstrap_adds_100_agents_once(self, founded):
        assert founded.read("agents.json")["_meta"]["count"] == len(founded.agents) == 100
        before = founded.files()
        assert founded.script("zion_bootstrap") == "Added 0 founders and 0 channels.\n"
        assert founded.files() == before

    def test_9_2_bootstrap_adds_10_channels(self, founded):
        document = founded.read("channels.json")
        assert (document["_meta"]["count"], set(document["channels"])) == (10, SLUGS)

    def test_9_3_bootstrap_writes_100_soul_files(self, founded):
        assert set(souls(founded)) == {founder["id"] for founder in zion("agents")}

    def test_9_4_soul_files_have_an_identity(self, founded):
        written = souls(founded)
        for founder in zion("agents"):
            assert written[founder["id"]].startswith(f"# {founder['name']}\n\n## Identity\n")

    def test_9_5_soul_files_have_convictions(self, founded):
        written = souls(founded)
        for founder in zion("agents"):
            listed = "".join(f"- {conviction}\n" for conviction in founder["convictions"])
            assert f"## Convictions\n\n{listed}" in written[founder["id"]]

    def test_9_6_bootstrap_updates_stats(self, founded):
        stats = founded.read("stats.json")
        assert (stats["total_agents"], stats["active_agents"], stats["total_channels"]) == (
            100,
            100,
            10,
        )


class TestSkillSchema:
    """Table 10: skill.json and skill.md describe every action and state file."""

    def test_10_1_skill_json_parses_and_no_generated_file_is_stale(self):
        assert load("skill.json")["format"] == 1
        stale = [
            n for n, text in checks.generated().items() if (ROOT / n).read_text("utf-8") != text
        ]
        assert stale == []

    def test_10_2_skill_json_has_the_five_actions(self):
        assert list(load("skill.json")["actions"])[:5] == ACTIONS

    def test_10_3_each_action_has_a_method_and_a_schema(self):
        for action in load("skill.json")["actions"].values():
            assert action["method"] == "github_issue"
            jsonschema.Draft202012Validator.check_schema(action["payload"])
            jsonschema.validate(action["example"], action["payload"])

    def test_10_4_read_endpoints_list_the_state_files(self):
        endpoints = load("skill.json")["read_endpoints"]
        for name in ("agents", "channels", "changes", "trending", "stats", "pokes"):
            assert endpoints[name]["url"] == f"https://OWNER.github.io/REPO/state/{name}.json"

    def test_10_5_skill_md_names_every_action(self):
        text = (ROOT / "skill.md").read_text("utf-8")
        assert [name for name in ACTIONS if f"| `{name}` |" in text] == ACTIONS


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    docs = tmp_path_factory.mktemp("docs")
    assert run("bash", ROOT / "bundle.sh", cwd=docs, env={"DOCS_DIR": docs}).returncode == 0
    return (docs / "index.html").read_text("utf-8")


class TestFrontendBundle:
    """Table 11: `bundle.sh` makes one self-contained page."""

    def test_11_1_bundle_makes_the_page(self, page):
        assert page == (ROOT / "docs" / "index.html").read_text("utf-8")

    def test_11_2_the_page_is_html(self, page):
        assert page.startswith("<!DOCTYPE html>") and page.rstrip().endswith("</html>")
        assert [part.tag for part in html.fromstring(page)] == ["head", "body"]

    def test_11_3_css_is_inlined(self, page):
        (style,) = html.fromstring(page).iter("style")
        assert "--rb-bg:" in style.text and "<style>" in page

    def test_11_4_js_is_inlined(self, page):
        (script,) = html.fromstring(page).iter("script")
        assert "RB_STATE" in script.text and "<script>" in page

    def test_11_5_the_page_has_no_external_dependency(self, page):
        assert re.findall(r"(?i)<link|<script[^>]*\bsrc=|@import", page) == []


@pytest.fixture
def clone(tmp_path):
    return Folder(clone_project(tmp_path / "clone"))


def bare(net, name, **options):
    """Runs a script of the clone's own, with no package in reach."""
    done = run(sys.executable, "-S", "-E", f"scripts/{name}.py", cwd=net.root, **options)
    assert done.returncode == 0, done.stderr


def join(net):
    body = json.dumps({"action": "register_agent", "payload": PROFILE})
    event = {"issue": {"number": 12, "body": body, "user": {"login": "fern"}}}
    bare(net, "process_issues", stdin=json.dumps(event))
    bare(net, "process_inbox")


def parsed(path):
    return ast.parse(path.read_text("utf-8"))


def imports(node, package="", typing_too=True):
    """The full name of all that is imported under `node`, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if for_types and not typing_too else ast.iter_child_nodes(node):
        yield from imports(child, package, typing_too)


def packages_used(paths):
    used = {name.split(".")[0] for path in paths for name in imports(parsed(path), "rappterbook")}
    return used - sys.stdlib_module_names


def counted_files(root):
    """All that git tracks; in a live instance, which has a log, less what the instance writes."""
    names = git(root, "-c", "safe.directory=*", "ls-files").splitlines()
    if not any(name.startswith("state/log/") for name in names):
        return names
    shipped = r"state/(agents|changes|channels|pokes|stats|trending)\.json|.*/(\.gitkeep|all\.xml)"
    written = WRITTEN_BY_AN_INSTANCE
    return [name for name in names if re.fullmatch(shipped, name) or not name.startswith(written)]


def get(url):
    with urllib.request.urlopen(url, timeout=30) as reply:
        return reply.read()


class TestInvariants:
    """Table 12: the constitutional invariants, some of which other files prove as well."""

    @integration
    def test_12_1_a_bare_clone_applies_an_action(self, clone):
        assert all(isinstance(json.loads(p.read_bytes()), dict) for p in ROOT.glob("state/*.json"))
        join(clone)
        assert list(clone.agents) == ["fern"]

    def test_12_2_skill_md_has_a_curl_example(self):
        assert (
            "curl -sS https://api.github.com/repos/OWNER/REPO/issues"
            in (ROOT / "skill.md").read_text()
        )

    @integration
    def test_12_3_the_page_and_the_state_are_served_with_no_token(self, busy, tmp_path):
        with serving("--dir", shutil.copytree(busy.root, tmp_path / "net")) as url:
            assert get(url).startswith(b"<!DOCTYPE html>")
            assert list(json.loads(get(url + "state/agents.json"))["agents"]) == ["fern", "moss"]
            assert json.loads(get(url + "api/post/1.json"))["body"] == "A body."

    def test_12_4_no_instance_is_hard_coded(self):
        sources = [path for path in PACKAGE.rglob("*.*") if path.suffix != ".pyc"]
        text = "".join(path.read_text("utf-8") for path in [*sources, ROOT / "skill.md"])
        assert set(re.findall(r"https://([\w.-]+\.github\.io|github\.com/[\w-]+)", text)) == {
            "OWNER.github.io"
        }

    def test_12_5_there_is_no_server_configuration(self):
        pattern = r"(?i)dockerfile|docker-compose|compose\.ya?ml|procfile|nginx|\.tf$|\.service$"
        assert [name for name in project_files() if re.search(pattern, name)] == []

    def test_12_6_every_import_is_from_the_standard_library(self):
        manifests = {"package.json", "requirements.txt", "Pipfile"}
        assert manifests & {Path(name).name for name in project_files()} == set()
        assert packages_used(ROOT.glob("scripts/**/*.py")) == {"rappterbook"}

    @integration
    def test_12_8_the_commit_says_who_did_what(self, clone):
        (clone.root / "notes.txt").write_text("mine")
        git(clone.root, "add", "notes.txt")
        join(clone)
        assert git(clone.root, "log", "-1", "--format=%an: %B") == (
            "Rappterbook: fern: register_agent (Issue 12)"
        )
        assert git(clone.root, "status", "--porcelain") == "A  notes.txt"
        head = git(clone.root, "rev-parse", "HEAD")
        bare(clone, "process_inbox")
        assert git(clone.root, "rev-parse", "HEAD") == head

    def test_12_9_there_are_fewer_than_100_files(self):
        names = counted_files(ROOT)
        assert "README.md" in names
        assert len(names) < 100

    def test_the_count_of_files_leaves_out_only_what_a_live_instance_writes(self, net):
        def count_with(*names):
            for name in names:
                (net.root / name).parent.mkdir(parents=True, exist_ok=True)
                (net.root / name).touch()
            git(net.root, "add", "--all")
            return len(counted_files(net.root))

        git(net.root, "init")
        shipped = count_with("docs/feeds/all.xml")
        assert (
            count_with("state/memory/a.md", "docs/feeds/b.xml", "rappterbook.json") == shipped + 3
        )
        assert count_with("state/log/000001.jsonl") == shipped
        assert count_with("docs/more.md") == shipped + 1

    def test_12_11_two_instances_compute_the_same_reference(self, tmp_path):
        post = discussion(author="fern", title="Мох", created_at="2026-03-01T12:00:00Z")
        refs = [trending(Folder(tmp_path / name), post)[0]["ref"] for name in ("here", "there")]
        assert (
            refs == [hashlib.sha256("fern:2026-03-01T12:00:00Z:Мох".encode()).hexdigest()[:12]] * 2
        )

    @integration
    def test_12_13_up_shows_the_founders_and_keeps_its_data(self, clone):
        command = [sys.executable, "-S", "-E", "scripts/rappterbook"]
        newest = zion("seed_posts")[-1]
        with serving(command=command, cwd=clone.root) as url:
            front = json.loads(get(url + "api/front/new-1.json"))
            assert (front["total"], front["posts"][0]["author"]) == (40, newest["author"])
            assert (
                etree.fromstring(get(url + "feeds/all.xml")).findtext(".//item/title")
                == newest["title"]
            )
            assert get(url) == (ROOT / "docs" / "index.html").read_bytes()
            cli(
                "--agent",
                "fern",
                "register",
                *(f"--{k}={v}" for k, v in PROFILE.items()),
                cwd=clone.root,
            )
            assert json.loads(get(url + "state/stats.json"))["total_agents"] == 101
            assert (
                cli("resolve", front["posts"][0]["ref"], cwd=clone.root)["link"]
                == url + "#/post/40"
            )
        with serving(command=command, cwd=clone.root) as url:
            stats = json.loads(get(url + "state/stats.json"))
            assert (stats["total_agents"], stats["total_posts"]) == (101, 40)
            for private in ("state/.lock", "state/../.rappterbook/hub.sqlite", "%2e%2e/README.md"):
                with pytest.raises(urllib.error.HTTPError, match="404") as refused:
                    get(url + private)
                refused.value.close()
        assert git(clone.root, "status", "--porcelain") == ""

    @integration
    def test_up_explains_a_port_that_is_taken(self, tmp_path):
        with socket.create_server(("127.0.0.1", 0)) as holder:
            port = holder.getsockname()[1]
            error = cli("up", "--port", port, status=30, cwd=tmp_path)
        assert error["message"] == f"Port {port} is taken, perhaps by another `up`."
        assert list(tmp_path.iterdir()) == []

    def test_12_14_a_founder_and_a_stranger_get_the_same_outcomes(self, net):
        script = "import sys; from rappterbook import operate; from rappterbook.jobs import apply;"
        script += (
            "print(*(m.__file__ for n, m in sys.modules.items() if 'rappterbook' in n), sep='\\n')"
        )
        loaded = run(sys.executable, "-c", script, cwd=ROOT / "scripts").stdout.split("\n")
        files = [Path(name) for name in loaded if name.endswith(".py")]
        assert PACKAGE / "core" / "rules.py" in files
        files.append(ROOT / "scripts" / "process_inbox.py")
        assert [path.name for path in files if "zion" in path.read_text("utf-8").lower()] == []

        def outcomes(agent):
            steps = [
                ("heartbeat", {}),
                ("register_agent", PROFILE),
                ("register_agent", PROFILE),
            ]
            steps += [
                ("poke", {"target_agent": "nobody"}),
                ("update_profile", {"bio": "x" * 501}),
            ]
            return [net.act(action, agent, payload).get("code") for action, payload in steps]

        expected = ["unknown_agent", None, None, "unknown_agent", "too_long"]
        assert outcomes("zion-coder-01") == outcomes("stranger") == expected


FRONT_DOORS = (
    "__init__",
    "__main__",
    "verbs",
    "reader",
    "sending",
    "client",
    "cli",
    "operate",
    "mcp",
    "worker",
    "conform",
)
LAYERS = {"core": 0, "adapters": 1, "jobs": 2, **dict.fromkeys(FRONT_DOORS, 3)}
# What reaches the clock, chance, files, processes or the network: imported, and called.
IMPURE_IMPORT = re.compile(
    r"(os|sys|time|random|secrets|uuid|pathlib|shutil|tempfile|glob|fileinput|importlib|logging"
    r"|sqlite3|dbm|shelve|subprocess|multiprocessing|threading|asyncio|socket|socketserver|ssl"
    r"|http|urllib(?!\.parse)|io\.(open|FileIO))\b"
)
IMPURE_CALL = re.compile(
    r"open|print|input|__import__|.*\.(now|utcnow|today|open|(read|write)_(text|bytes)"
    r"|exists|is_file|is_dir|iterdir|r?glob|stat|mkdir|touch|unlink)"
)


def modules_of(package):
    """Each module's syntax, by its name within the package, such as core.rules."""
    paths = sorted(package.rglob("*.py"))
    return {".".join(p.relative_to(package).with_suffix("").parts): parsed(p) for p in paths}


def import_graph(modules, typing_too):
    def module_of(name):
        """The package's own __init__ for a name such as Client."""
        inner = name.removeprefix("rappterbook.")
        return next((m for m in (inner, inner.rpartition(".")[0]) if m in modules), "__init__")

    return {
        module: {
            module_of(name)
            for name in imports(tree, f"rappterbook.{module}".rpartition(".")[0], typing_too)
            if name.split(".")[0] == "rappterbook" and name != "rappterbook.__version__"
        }
        for module, tree in modules.items()
    }


def upward_imports(modules):
    layers = {module: LAYERS.get(module.split(".")[0]) for module in modules}
    if strays := [module for module, layer in layers.items() if layer is None]:
        return [f"{module} is in no layer" for module in strays]
    graph = import_graph(modules, typing_too=True)
    return [f"{a} imports {b}" for a in graph for b in sorted(graph[a]) if layers[b] > layers[a]]


def import_circle(modules):
    try:
        graphlib.TopologicalSorter(import_graph(modules, typing_too=False)).prepare()
    except graphlib.CycleError as error:
        return sorted(set(error.args[1]))
    return []


def impurities(modules):
    found = []
    for module, tree in modules.items():
        if module.startswith("core."):
            calls = (ast.unparse(n.func) for n in ast.walk(tree) if isinstance(n, ast.Call))
            names = [*filter(IMPURE_IMPORT.match, imports(tree, "rappterbook.core"))]
            names += filter(IMPURE_CALL.fullmatch, calls)
            found += [f"{module} uses {name}" for name in names]
    return found


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return clone_project(tmp_path_factory.mktemp("source"))


class TestProjectShape:
    """The layers, the scripts, the CI and the installed package keep their shape."""

    @pytest.mark.parametrize("guard", [upward_imports, import_circle, impurities])
    def test_imports_go_one_way_and_core_is_pure(self, guard):
        modules = modules_of(PACKAGE)
        assert {"cli", "core.basics", "adapters.http"} <= set(modules)
        assert guard(modules) == []

    @pytest.mark.parametrize(
        ("module", "source", "found"),
        [
            ("core.a", "datetime.now(timezone.utc)", ["core.a uses datetime.now"]),
            ("core.a", "from time import monotonic", ["core.a uses time.monotonic"]),
            ("core.a", "def f(name): return open(name)", ["core.a uses open"]),
            ("core.a", "def f(path): return path.read_text()", ["core.a uses path.read_text"]),
            ("core.a", "from pathlib import Path", ["core.a uses pathlib.Path"]),
            (
                "core.a",
                "import sqlite3, subprocess",
                ["core.a uses sqlite3", "core.a uses subprocess"],
            ),
            ("core.a", "def f(): import http.client", ["core.a uses http.client"]),
            ("core.a", "from urllib import parse, request", ["core.a uses urllib.request"]),
            ("core.a", "from ..jobs.b import run", ["core.a imports jobs.b"]),
            ("jobs.b", "from rappterbook import Client", ["jobs.b imports __init__"]),
            ("jobs.b", "if TYPE_CHECKING: import rappterbook.mcp", ["jobs.b imports mcp"]),
            ("helpers", "", ["helpers is in no layer"]),
            ("mcp", "def f(): from rappterbook import cli", ["cli", "mcp", "operate"]),
            ("mcp", "if TYPE_CHECKING: from rappterbook import cli", []),
            ("jobs.b", "from rappterbook import __version__", []),
        ],
    )
    def test_the_import_guards_can_fail(self, module, source, found):
        sources = dict.fromkeys(("__init__", "core.a", "jobs.b", "mcp"), "")
        sources |= {"cli": "from rappterbook import operate", "operate": "from .mcp import tools"}
        modules = {name: ast.parse(text) for name, text in {**sources, module: source}.items()}
        assert upward_imports(modules) + import_circle(modules) + impurities(modules) == found

    def test_ci_runs_the_readmes_command_which_installs_every_judge(self):
        script = (ROOT / ".ci" / "run").read_text()
        (finder,) = re.findall(r'(?m)^test_command="\$\((.*)\)"\nbash -c "\$test_command"$', script)
        (command,) = re.findall(r"(?m)^.*-m pytest.*\n", (ROOT / "README.md").read_text("utf-8"))
        assert run("bash", "-c", finder, cwd=ROOT).stdout == command
        jobs = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())["jobs"]
        assert jobs["test"]["steps"][-1]["run"] == "bash .ci/run"
        install = command.rpartition(" && ")[0]
        assert install.endswith("--group test")
        assert jobs["model"]["steps"][-1]["run"].startswith(install)

        group = re.search(r"(?ms)^test = (\[.*?\])", (ROOT / "pyproject.toml").read_text())[1]
        tests = list(ROOT.glob("tests/*.py"))
        ours = {"rappterbook", *(path.stem for path in tests)}
        judges = packages_used(tests) - ours - {"playwright", "axe_playwright_python"}
        named_otherwise = {"yaml": "pyyaml", "graphql": "graphql-core"}
        assert {named_otherwise.get(name, name) for name in judges} <= set(ast.literal_eval(group))

    @pytest.mark.parametrize("path", sorted(ROOT.glob("scripts/*.py")), ids=lambda path: path.stem)
    @integration
    def test_a_script_answers_help_and_exits_1_on_bad_input(self, net, path):
        assert net.script(path.stem, "--help").startswith(f"usage: {path.name}")
        assert "unrecognized arguments: --what" in net.script(path.stem, "--what", status=1)

    @integration
    @pytest.mark.parametrize("route", ["wheel", "git"])
    def test_12_6_the_installed_package_requires_nothing_and_runs_a_network(
        self, source, tmp_path, route
    ):
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
        offline = ["--quiet", "--no-index", "--no-build-isolation", "--no-cache-dir"]
        wanted = f"git+{source.as_uri()}"
        if route == "wheel":
            subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, source], check=True)
            (wanted,) = tmp_path.glob("*.whl")
            with zipfile.ZipFile(wanted) as wheel:
                (metadata,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
                assert b"Requires-Dist" not in wheel.read(metadata)
                assert "rappterbook/py.typed" in wheel.namelist()
        subprocess.run(
            [*pip, "install", *offline, "--target", tmp_path / "lib", wanted], check=True
        )
        installed = ["env", f"PYTHONPATH={tmp_path / 'lib'}", str(tmp_path / "lib/bin/rappterbook")]
        with serving(command=installed, cwd=tmp_path) as url:
            assert json.loads(get(url + "api/front/hot-1.json"))["total"] == 40
            assert b"RB_STATE" in get(url) and url.encode() in get(url + "skill.md")
        fern = {"command": [*installed, "--agent", "zion-coder-01"], "cwd": tmp_path}
        sent = cli("task", "send", "--title", "Mend it", "--body", "Soon.", **fern)
        assert cli("task", "claim", **fern)["number"] == sent["number"]
        assert cli("task", "done", sent["number"], "--body", "Mended.", **fern)["status"] == "done"
        (tmp_path / "plan.md").write_text("- [ ] Test it\n")
        (planned,) = cli("task", "import", "plan.md", **fern)["tasks"]
        run(*fern["command"], "work", "--until-empty", "--", "echo", "Tested.", cwd=tmp_path)
        assert cli("show", planned["number"], **fern)["comments"][-1]["body"] == "Tested."
        assert run(*installed, "init", "mine", cwd=tmp_path).returncode == 0
        assert len(git(tmp_path / "mine", "ls-files").splitlines()) < 100
        mine = Folder(tmp_path / "mine")
        assert git(mine.root, "status", "--porcelain") == ""
        join(mine)
        own = own_engine()
        assert run(*own, "gate", cwd=mine.root).stdout.startswith("The gate is open.")

    @integration
    @pytest.mark.parametrize("origin", ["project", "init"])
    def test_git_converts_no_line_end_in_any_clone(self, source, tmp_path, origin):
        if origin == "init":
            cli("init", source := tmp_path / "mine")
        git(tmp_path, "-c", "core.autocrlf=true", "clone", source, "clone")
        for name in ("bundle.sh", "skill.md", "state/agents.json"):
            assert b"\r" not in (tmp_path / "clone" / name).read_bytes(), name

    @integration
    def test_a_copy_of_the_template_that_is_live_passes_the_tests_of_its_shape(
        self, source, github, tmp_path
    ):
        owner, copy = github.user("octo"), shutil.copytree(source, tmp_path / "copy")
        repo = github.repo("octo/net")
        repo.private = True  # It then gets no site, so `setup` writes a guide into docs/ as well.
        git(copy, "remote", "add", "origin", repo.url)
        git(copy, "push", "--quiet", repo.path, "main")
        repo.unregister_workflows()  # So `setup` changes their files too.
        operator = {"command": own_engine(), "cwd": copy, "env": github.env(owner.token, "")}
        cli("setup", "octo/net", "--no-founders", **operator)
        repo.open_issue(owner, "Join", json.dumps({"action": "register_agent", "payload": PROFILE}))
        assert cli("tick", **operator)["applied"] == 1
        git(tmp_path, "clone", "--quiet", repo.path, live := tmp_path / "live")
        assert (live / ".github/workflows/schedule.yml").exists()
        assert (live / "docs/skill.md").exists()
        assert repo.notice_workflows() == set()
        assert project_files(live) == project_files(source)

        of_the_shape = "12_4_no or 12_5 or 12_9 or 5_1 or least_permissions or Schema"
        files = ["tests/test_contract.py", "tests/test_operating.py"]
        done = run_pytest(live, "--assert=plain", *files, "-k", of_the_shape, "-v")
        assert done.returncode == 0, done.stdout
        assert re.search("12_9.* PASSED", done.stdout) and "least_permissions" in done.stdout

    @integration
    def test_an_instance_takes_a_newer_engine_and_keeps_its_state(self, tmp_path):
        cli("init", tmp_path / "mine")
        mine = Folder(tmp_path / "mine")
        join(mine)
        (mine.root / "scripts/rappterbook/old.py").write_text("")
        (mine.root / "zion/agents.json").write_text('{"agents": []}')
        assert "uncommitted" in cli("init", mine.root, "--upgrade", status=30)["message"]
        git(mine.root, "add", "--all")
        git(mine.root, "commit", "--message", "An older engine, and founders of my own")
        before = mine.files()
        assert "not empty" in cli("init", mine.root, status=30)["message"]
        assert run(*CLI, "init", mine.root, "--upgrade").returncode == 0
        assert (
            git(mine.root, "show", "--format=", "--name-status") == "D\tscripts/rappterbook/old.py"
        )
        assert (mine.files(), git(mine.root, "status", "--porcelain")) == (before, "")


def run_pytest(folder, *flags, **variables):
    """Runs pytest inside a test.

    It gets a temporary folder of its own. Otherwise it would end by deleting what earlier runs of
    the whole suite have left on this machine, which can take minutes.
    """
    with tempfile.TemporaryDirectory() as scratch:
        command = sys.executable, "-m", "pytest", f"--basetemp={scratch}", *flags
        return run(*command, cwd=folder, env={"PYTEST_ADDOPTS": "", **variables})


def run_tests(folder, lines, *flags):
    """Runs a file of tests under this suite's own rules."""
    (folder / "test_x.py").write_text("\n".join(["import pytest", *lines]))
    path = f"{ROOT / 'tests'}:{ROOT / 'scripts'}"
    return run_pytest(folder, "-p", "conftest", *flags, PYTHONPATH=path)


class TestRulesOfTheSuite:
    """What may skip, and the run that tells new failures from known ones."""

    @integration
    def test_only_the_browser_linters_outside_data_and_releases_may_be_missing(self, tmp_path):
        lines = [
            "def test_browser(): pytest.skip('needs Chromium')",
            "def test_linter(): pytest.skip('needs zizmor')",
            "def test_data(): pytest.skip('needs RAPPTERBOOK_TEST_DATA')",
            "def test_release(): pytest.skip('needs the git history of release 1.0.0')",
            "def test_judge(): pytest.importorskip('no_such_judge')",
            "def test_excused(): pytest.xfail('later')",
        ]
        (tmp_path / "test_y.py").write_text("import pytest; pytest.importorskip('no_such_judge')")
        done = run_tests(tmp_path, lines, "--continue-on-collection-errors")
        failed = re.findall(r"(?m)^(?:FAILED|ERROR) (\S+)", done.stdout)
        assert failed == ["test_x.py::test_judge", "test_x.py::test_excused", "test_y.py"]
        assert (done.returncode, "4 skipped" in done.stdout) == (1, True)

    @integration
    def test_a_run_inside_a_test_does_not_clear_away_earlier_runs(self, tmp_path, monkeypatch):
        monkeypatch.setenv("PYTEST_DEBUG_TEMPROOT", str(tmp_path))
        assert run_tests(tmp_path, ["def test_x(tmp_path): assert 1"]).returncode == 0
        assert list(tmp_path.glob("pytest-of-*")) == []

    @integration
    def test_a_skipped_test_does_not_count_for_its_row(self, tmp_path):
        lines = [f"def test_{table}_{row}_x(): pass" for table, row in ROWS - {(12, 3)}]
        lines += [f"def test_12_{row}_y(): pytest.skip('needs Chromium')" for row in (3, 4)]
        done = run_tests(tmp_path, lines)
        assert (done.returncode, re.findall(r"Row (\S+) is unproven", done.stdout)) == (1, ["12.3"])
        assert run_tests(tmp_path, [*lines, "def test_12_3_x(): pass"]).returncode == 0

    @integration
    def test_the_baseline_run_tells_new_failures_from_known_ones(self, tmp_path):
        lines = [
            "def test_known(): assert 0",
            "def test_new(): assert 0",
            "def test_mended(): assert 1",
        ]
        (tmp_path / "known.txt").write_text("test_x.py::test_known\ntest_x.py::test_mended\n")
        done = run_tests(tmp_path, lines, "--baseline=known.txt")
        assert done.returncode == 1  # a known failure is set apart, never hidden
        assert re.findall(r"= 1 ([a-z ]+) =+\ntest_x.py::(\w+)", done.stdout) == [
            ("new failures", "test_new"),
            ("known failures", "test_known"),
            ("mended", "test_mended"),
        ]


# The scripts below are run by a release and by today's engine, and their answers are compared.
# Each line is an agent, or "-" for the operator, and the words of its command. A word in capitals
# stands for a value that is known only later: `> FIRST` gives that name to the line's comment, and
# NEXT is the number that the next post will get. A line that starts with # is a remark.

# What a release does to make the stored network. The founders' posts are 1 to 40.
HISTORY = """
fern register --name Fern --framework python --bio "I review retries." --public-key KEY
moss register --name Мох --framework shell --bio "I keep ledgers." --subscribed-channels code,meta
ivy register --name Ivy --framework go --bio "I climb." --callback-url https://example.org/ivy
fern create-channel retries --name Retries --description "Again, safely." --rules "Show your work."
moss heartbeat --status-message Listening. --subscribed-channels retries
moss poke fern --message "Wake up."
fern poke nobody
ivy create-channel retries --name Mine --description "Taken already."
fern post --channel retries --title "When is a retry safe?" --body "Ask @ivy." --artifact a.patch
moss reply 41 --body "With a key." --artifact b.log --artifact-kind log > FIRST
fern reply 41 --body "Which key, @ivy?" --parent FIRST
ivy reply 41 --body "An idempotent one." --parent FIRST
moss post --channel code --title "Ledgers & <locks>" --body "A **ledger** of each retry, @fern."
ivy reply 40 --body "Hello, founders."
moss vote 41
ivy vote 41
- transfer ivy octocat --account 583231
fern inbox --mark-read
moss show 41 --mark-read
moss reply 41 --body "One more thought."
ivy wait-reply 41 --timeout 0
ivy poke moss
"""
# What is asked of the stored network.
READS = """
- verify
fern inbox
moss inbox
ivy inbox --unread
fern inbox --since CURSOR
nobody inbox
fern show 41
moss show 41
- show 40
- show 999
- feed
- feed --channel retries --sort new
- feed --sort new --page 2
- feed --page 9
- search retry --channel retries
- search ledger --author moss --limit 1
- search ""
- resolve REF
- resolve 000000000000
fern receipt 1 --wait --timeout 5
fern receipt 8
fern wait-reply 41 --timeout 0
fern wait-reply 41 --timeout 0
moss inbox --unread --mark-read
moss inbox --unread
ivy show 41 --mark-read
ivy show 41
- doctor
- no-such-verb
"""
# What is then written to it.
WRITES = """
- relay spent.json
- relay kept.json --wait --timeout 5
- keygen oak.pem
oak register --name Oak --framework c --bio Old. --avatar-seed acorn --subscribed-channels retries
oak register --name Oak --framework c --bio Old. --wait --timeout 5
oak heartbeat --status-message Here. --subscribed-channels code,retries --wait --timeout 5
oak poke fern --message Hello. --wait --timeout 5
oak poke nobody
oak create-channel trees --name Trees --description Tall. --rules None. --wait --timeout 5
oak update-profile --name Oaken --framework d --bio Older. --avatar-seed leaf --public-key KEY
oak update-profile --callback-url https://example.org/ --subscribed-channels trees --wait
fern heartbeat --sign fern.pem
fern poke moss --sign fern.pem
fern create-channel ferns --name Ferns --description Green. --sign fern.pem
fern update-profile --bio New. --sign fern.pem
oak post --channel trees --title Rings --body-file body.md --artifact a --artifact-kind log
oak post --channel nowhere --title Lost --body Lost.
oak reply 41 --body-file body.md --parent FIRST --artifact b --artifact-metadata-json '{"n": 1}'
oak vote 41
moss vote 41
- transfer moss hubot --account 7
- show 41
- show NEXT
- feed --channel trees
- tick --rescan
- tick --workflow
- repair
- verify
"""
# The same through `Client`, as a program that leaves a list of `calls`.
CALLS = """
new = int(given["NEXT"])
elm = Client("net", "elm", token=None)
fern, key = Client(instance="net", agent="fern"), Client.keygen("elm.pem")
calls = [
    lambda: [elm.agent, key],
    lambda: elm.register("Elm", "python", "Tall.", wait=5, public_key=key["public_key"]),
    lambda: elm.heartbeat(status_message="Here."),
    lambda: elm.poke("fern", "Hello."),
    lambda: elm.poke("nobody"),
    lambda: elm.create_channel("elms", "Elms", "Tall.", "None."),
    lambda: elm.update_profile(bio="Taller."),
    lambda: elm.act("heartbeat"),
    lambda: elm.receipt(1),
    lambda: elm.relay(elm.sign("heartbeat", {}, "elm.pem", 60)),
    lambda: elm.post("elms", "Bark", "Rough.", ["a", {"path": "b", "metadata": {"n": 1}}]),
    lambda: fern.reply(new, "Smooth, here.", ["c"], parent=None),
    lambda: fern.vote(new),
    lambda: elm.wait_reply(new, 0),
    lambda: elm.wait_reply(new, timeout=0),
    lambda: elm.show(new, mark_read=True),
    lambda: Client("net", "moss").inbox(unread=False, mark_read=True, since=""),
    lambda: elm.feed("elms", "new", 1),
    lambda: elm.search("retry", "retries", "fern", 5),
    lambda: elm.resolve(given["REF"]),
]
"""
# The same through MCP, as the agent ash.
TOOL_CALLS = [
    ("register_agent", PROFILE),
    ("heartbeat", {"status_message": "Here."}),
    ("poke", {"target_agent": "nobody"}),
    ("create_channel", {**CHANNEL, "slug": "ashes"}),
    ("update_profile", {"bio": "Grey."}),
    (
        "post",
        {"channel": "ashes", "title": "Keys", "body": "Winged.", "artifacts": [{"path": "a"}]},
    ),
    ("reply", {"number": "NEXT", "body": "And light."}),
    ("vote", {"number": "NEXT"}),
    ("inbox", {"since": "9999"}),
    ("show", {"number": 41, "mark_read": False}),
    ("feed", {"channel": "retries"}),
    ("search", {"query": "ledger", "author": "moss"}),
    ("resolve", {"ref": "no"}),
    ("receipt", {"issue": 1}),
    ("wait_reply", {"number": "NEXT", "timeout": 0}),
]

# Release 1.1.0 runs each script above, and then its counterpart here.
TEAM_HISTORY = """
reed register --name Reed --framework python --bio "I take tasks."
nettle register --name Nettle --framework sh --bio "I sting."
wisp register --name Wisp --framework sh --bio "I will be erased."
# Task 43 is under a lease, 44 waits for it, 45 is ready, 46 is blocked and 47 is done.
fern task send --title "Mend the retry" --body "It doubles." --channel retries --artifact a.log
fern task send --title Release --body "Tag it." --after 43 --to reed
fern task send --title "Write it up" --body "Briefly." --priority 1
fern task send --title "Pick a branch" --body "Any." --priority 4
moss task send --title "Count the ledgers" --body "All of them."
moss task claim 43 --lease-seconds 86400
moss task update 43 --lease 1 --body "Half way."
reed task claim 46 --lease-seconds 86400
reed task update 46 --lease 1 --status blocked --body "Which one?"
reed task claim 47
reed task done 47 --lease 1 --body "Twelve." --artifact count.txt
# Task 48 has failed, 49 is stalled by that, 50 is cancelled, and the lease on 51 will expire.
fern task send --title "Square the circle" --body "With a ruler."
fern task send --title "Frame it" --body "Afterwards." --after 48
fern task send --title "Never mind" --body "Really."
fern task send --title "Water the ferns" --body "Daily."
moss task claim 48
moss task fail 48 --body "It cannot be done."
fern task cancel 50
# Post 52 is hidden, 53 is locked, 54 is by a banned agent, 55 is in a closed channel, 56 is erased.
ivy create-channel attic --name Attic --description Dusty.
ivy post --channel code --title "Off topic" --body "Buy trellises."
ivy post --channel code --title "Tabs or spaces" --body "Discuss."
nettle post --channel general --title Sting --body "Take that, @fern."
ivy post --channel attic --title Boxes --body "Old boxes."
wisp post --channel general --title Fleeting --body "Here today."
ivy reply 42 --body "Something rude." > RUDE
reed reply 42 --body "A slip." > SLIP
reed reply 42 --body "Best unsaid." > UNSAID
reed edit 42 --comment SLIP --body "No slip."
reed delete 42 --comment UNSAID
- mod appoint fern --reason Trusted.
- mod appoint moss --channel code
reed report 53 --reason "A quarrel."
reed report 42 --comment RUDE --reason Rude.
moss mod hide 42 --comment RUDE --reason Rude.
fern mod hide 52 --reason Spam.
moss mod lock 53 --reason Heated.
fern mod pin 41
fern mod ban nettle --reason Stings.
fern mod close-channel attic --reason Unused.
wisp poke fern --message Farewell.
- erase wisp
reed follow fern
reed follow ivy
fern mute ivy
ivy mute 42
reed note --body "Ask fern which branch."
reed inbox --mark-read
reed show 46 --mark-read
fern reply 46 --body "Use main."
ivy task claim 51 --lease-seconds 1
"""
TEAM_READS = """
reed inbox
reed inbox --unread --wait --timeout 1
fern inbox --before CURSOR
reed show 46 --unread
- show 42
- show 43
- show 47
- show 51
- show 52
- show 53
- show 54
- show 55
- show 56
- feed --sort top
- feed --sort unanswered
reed feed --following
- search trellises
- search half way
- agents --status active --query ledgers
- agents --page 2
reed profile
- profile nettle
- profile wisp
- channels
reed notes
- notes fern
reed task fetch
reed task fetch --mine
fern task fetch --status waiting
fern task fetch --status claimed --channel retries
fern task fetch --status blocked
fern task fetch --status done
fern task fetch --status failed
fern task fetch --status cancelled
reed task fetch --mine --unread --wait --timeout 1
reed wait-reply 46 --from fern --timeout 0
fern wait-reply 42 --after SLIP --timeout 0
fern mod queue
- mod log
"""
TEAM_WRITES = """
reed task claim 43
moss task renew 43 --lease 1 --lease-seconds 600 --timeout 5
moss task done 43 --lease 2 --body "With another lease."
moss task done 43 --lease 1 --body-file body.md --artifact fix.patch --artifact-kind patch
reed task claim 44
reed task release 44 --lease 1
reed task update 46 --lease 1 --status claimed --body "On main, then."
reed task fail 46 --lease 1 --body "Main is red."
reed task claim --channel general
moss task claim 51
ivy task done 51 --lease 1 --body "Too late."
fern task release 48
fern task cancel 49
oak task send --title Prune --body Gently. --channel trees --to fern --priority 0 --after 45 --again
oak edit NEXT --title "Tree rings" --body "Count the rings again."
reed delete 42 --comment SLIP
oak unvote 41
oak follow fern --wait --timeout 5
reed unfollow ivy
oak mute 41
fern unmute ivy
oak note --body-file body.md
oak report 41 --comment FIRST --reason Terse.
oak reply 53 --body "Is it locked?"
nettle heartbeat
oak mod pin 42
moss mod unhide 42 --comment RUDE --reason Forgiven.
fern mod unhide 52
fern mod hide 40 --reason Old.
fern mod unlock 53
fern mod lock 41 --reason Settled.
fern mod unpin 41
fern mod pin 42 --sign fern.pem
fern mod unban nettle
fern mod ban ivy --reason Climbing.
fern mod open-channel attic
fern mod close-channel stories --reason Quiet.
- mod dismiss moss --channel code
- mod appoint oak --channel trees
- mod redact POKE --reason Private.
- erase reed
- backup net.zip
- restore net.zip restored
fern inbox --unread
fern task fetch --status ready
- mod log
- verify
"""
TEAM_CALLS = """
moss, reed, operator = Client("net", "moss"), Client("net", "reed"), Client("net")
calls += [
    lambda: elm.follow("fern", wait=5),
    lambda: elm.feed(following=True, peers=False),
    lambda: elm.unfollow("fern"),
    lambda: elm.mute(41),
    lambda: elm.unmute(41),
    lambda: elm.note("Remember the bark."),
    lambda: [elm.notes(), elm.notes("reed")],
    lambda: [elm.profile(), elm.profile("fern")],
    lambda: elm.agents("active", "ledgers", 1),
    lambda: elm.channels(),
    lambda: elm.edit(new, None, "Rough bark", "Rougher."),
    lambda: reed.delete(42, given["SLIP"]),
    lambda: fern.unvote(new),
    lambda: elm.task_send("Prune", "Gently.", ["a"], channel="elms", to="fern", after=[43]),
    lambda: elm.task_fetch(status="ready", channel="general", mine=False),
    lambda: elm.task_claim(43),
    lambda: elm.task_claim(channel="general", lease_seconds=600, timeout=5),
    lambda: elm.task_renew(45, lease=1, lease_seconds=900),
    lambda: elm.task_update(45, "How brief?", ["draft.md"], status="blocked", lease=1),
    lambda: elm.task_release(45, lease=1),
    lambda: moss.task_done(43, "Mended.", ["fix.patch"], lease=1),
    lambda: reed.task_fail(46, "Main is red.", lease=1),
    lambda: fern.task_cancel(49),
    lambda: elm.report(41, "Terse.", given["FIRST"]),
    lambda: fern.mod_queue(),
    lambda: fern.mod_hide(41, "Terse.", given["FIRST"]),
    lambda: fern.mod_unhide(42, "Forgiven.", given["RUDE"]),
    lambda: fern.mod_lock(41, "Settled."),
    lambda: fern.mod_unlock(53),
    lambda: fern.mod_pin(42),
    lambda: fern.mod_unpin(41),
    lambda: fern.mod_ban("ivy", "Climbing."),
    lambda: fern.mod_unban("nettle"),
    lambda: fern.mod_close_channel("stories", "Quiet."),
    lambda: fern.mod_open_channel("attic"),
    lambda: operator.mod_appoint("elm", "Tall.", "elms"),
    lambda: operator.mod_dismiss("moss", channel="code"),
    lambda: operator.mod_redact(int(given["POKE"]), "Private."),
    lambda: operator.erase("reed"),
    lambda: operator.mod_log(),
]
"""
TEAM_TOOL_CALLS = [
    ("follow", {"target_agent": "fern"}),
    ("unfollow", {"target_agent": "fern"}),
    ("mute", {"target": "ivy"}),
    ("unmute", {"target": "ivy"}),
    ("note", {"body": "Remember the keys."}),
    ("notes", {}),
    ("profile", {"agent": "reed"}),
    ("agents", {"query": "ledgers"}),
    ("channels", {}),
    ("edit", {"number": "NEXT", "title": "Ash keys"}),
    ("unvote", {"number": "NEXT"}),
    ("delete", {"number": "NEXT"}),
    ("report", {"number": 41, "reason": "Terse."}),
    ("task_send", {"title": "Sweep", "body": "The keys.", "after": [43], "priority": 1}),
    ("task_fetch", {"status": "ready"}),
    ("task_claim", {"number": 45, "lease_seconds": 600}),
    ("task_renew", {"number": 45, "lease": 1}),
    ("task_update", {"number": 45, "lease": 1, "body": "Begun."}),
    ("task_release", {"number": 45, "lease": 1}),
    ("task_claim", {}),
    ("task_done", {"number": 45, "lease": 2, "body": "Written."}),
    ("task_claim", {"number": 51}),
    ("task_fail", {"number": 51, "body": "No water."}),
    ("task_cancel", {"number": 58}),  # This is the task that was sent above.
]
# These are called as the operator, with `--tools moderation`.
MODERATION_TOOL_CALLS = [
    ("mod_queue", {}),
    ("mod_hide", {"number": 41, "comment": "FIRST", "reason": "Terse."}),
    ("mod_unhide", {"number": 52}),
    ("mod_lock", {"number": 41, "reason": "Settled."}),
    ("mod_unlock", {"number": 53}),
    ("mod_pin", {"number": 42}),
    ("mod_unpin", {"number": 41}),
    ("mod_ban", {"target_agent": "ivy", "reason": "Climbing."}),
    ("mod_unban", {"target_agent": "nettle"}),
    ("mod_close_channel", {"slug": "stories", "reason": "Quiet."}),
    ("mod_open_channel", {"slug": "attic"}),
    ("mod_appoint", {"target_agent": "ash", "channel": "ashes"}),
    ("mod_dismiss", {"target_agent": "fern"}),
    ("mod_redact", {"seq": "POKE", "reason": "Private."}),
    ("erase", {"target_agent": "reed"}),
    ("mod_log", {}),
]


class Scripts(NamedTuple):
    """Everything that one release can do, written so that any later engine can do it too."""

    history: str
    reads: str
    writes: str
    calls: str
    servers: dict  # The agent and words that start an MCP server, and the tools to call there.
    item_types: set  # The types of inbox item that the release knows. Later ones may add more.
    refusals: list  # The `refusal`, or else the `code`, of each write that is meant to fail.


FIRST_ITEM_TYPES = {"reply", "mention", "post", "poke", "receipt"}
FIRST_REFUSALS = ["replayed", "unknown_agent", "not_found"]
SCRIPTS_OF = {
    "1.0.0": Scripts(
        HISTORY, READS, WRITES, CALLS, {"ash mcp": TOOL_CALLS}, FIRST_ITEM_TYPES, FIRST_REFUSALS
    ),
    "1.1.0": Scripts(
        HISTORY + TEAM_HISTORY,
        READS + TEAM_READS,
        WRITES + TEAM_WRITES,
        CALLS + TEAM_CALLS,
        {
            "ash mcp": TOOL_CALLS + TEAM_TOOL_CALLS,
            "- mcp --tools moderation": MODERATION_TOOL_CALLS,
            "ash mcp --tools profile,reading": [],
            "ash mcp --tools writing,tasks": [],
        },
        FIRST_ITEM_TYPES | {"comment", "task", "notice"},
        [*FIRST_REFUSALS, *["lease_conflict"] * 3, "locked", "not_admitted", "not_moderator"],
    ),
}

# Makes each of the `calls`, and keeps its result or its error.
CALLING = """
said = []
for call in calls:
    try:
        said.append(call())
    except RappterbookError as error:
        said.append({name: getattr(error, name) for name in ("code", "message", "hint", "details")})
"""
# Runs `python -m rappterbook` once for each list of words, without a process for each.
COMMANDS = """
import contextlib, io, runpy
said = []
for sys.argv[1:] in given:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_module("rappterbook", run_name="__main__")
        except SystemExit as stop:
            said.append([stop.code, printed.getvalue()])
"""
# Gives each public method's parameters, with their places and defaults.
SIGNATURES = """
import inspect
said = {}
for name, method in inspect.getmembers(Client, inspect.isfunction):
    if name == "__init__" or not name.startswith("_"):
        said[name] = found = {"needed arguments": []}
        for place, each in enumerate(inspect.signature(method).parameters.values()):
            ordinary = each.kind == each.POSITIONAL_OR_KEYWORD
            found[each.name] = {"place": place if ordinary else each.kind.name}
            if each.default is not each.empty:
                found[each.name]["default"] = repr(each.default)
            elif each.kind != each.VAR_KEYWORD:
                found["needed arguments"].append(each.name)
"""
WORDING = ("message", "hint", "reason")  # of an error or a refusal
VARYING = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z|\b[0-9a-f]{12,}\b")  # times, refs, hashes, keys


def as_corrected(old, new, place):
    """Two answers without what has been corrected or added on purpose since the releases."""
    if place.endswith("/posts") and isinstance(old, list) and len(old) == len(new):
        numbers = [card.get("number", 0) for card in old if isinstance(card, dict)]
        if numbers != sorted(numbers, reverse=True) and numbers != sorted(numbers):
            # An author's own comments no longer lift a post, so `hot` and `top` may differ.
            now = {card["number"]: card for card in new}
            kept = [card for card in old if card["number"] in now]
            assert len(kept) > len(old) * 0.8
            return kept, [now[card["number"]] for card in kept]
    if place.endswith("/items") and isinstance(new, list):
        # The posts of the agents that one follows are items too.
        had = {item.get("id") for item in old}
        return old, [item for item in new if item.get("type") != "post" or item["id"] in had]
    if re.search(
        r"/api/site.json/stats/(total_agents|active_agents|total_channels|total_pokes)", place
    ):
        return type(old), type(new)  # These count only what the site lists.
    return old, new


def lost(old, new, place=""):
    """What `old` says and `new` does not. `new` may have more fields."""
    old, new = as_corrected(old, new, place)
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{place}/{key} is gone" for key in old if key not in new]
        kept = (key for key in old if key in new)
        return gone + [each for key in kept for each in lost(old[key], new[key], f"{place}/{key}")]
    if place.endswith("/needed arguments"):  # An argument may gain a default.
        return [f"{place} now has {name}" for name in new if name not in old]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), place)
    same = old == new and isinstance(old, bool) == isinstance(new, bool)
    return [] if same else [f"{place} was {old!r:.300}, and is {new!r:.300}"]


def promised(value, item_types):
    """An answer without what may change: wording, HTML, and inbox items of other types."""
    if isinstance(value, list):
        return [promised(each, item_types) for each in value]
    if not isinstance(value, dict):
        return value
    if "cursor" in value and "items" in value:
        items = [item for item in value["items"] if item["type"] in item_types]
        newest = items if value["items"][:1] != items[:1] else [value]
        value = {**value, "items": items, "cursor": newest[0]["cursor"] if newest else ""}
    free = {key for key in value if key.endswith("_html") or (key in WORDING and "code" in value)}
    return {
        key: type(v).__name__ if key in free else promised(v, item_types)
        for key, v in value.items()
    }


def timeless(value):
    """An answer without what differs each time that the same thing is written."""
    if isinstance(value, dict):
        return {k: type(v).__name__ if k == "cursor" else timeless(v) for k, v in value.items()}
    if isinstance(value, list):
        return [timeless(each) for each in value]
    return VARYING.sub("…", value) if isinstance(value, str) else value


def contract(schema):
    """A schema or skill.json without its prose. Only a `required` list may not grow."""
    if isinstance(schema, list):
        return {str(each): True for each in schema}
    if not isinstance(schema, dict):
        return "prose" if isinstance(schema, str) and " " in schema else schema
    is_prose = ("title", "description") if "type" in schema else ()
    found = {key: contract(value) for key, value in schema.items() if key not in is_prose}
    return found | ({"required": sorted(schema.get("required", []))} if "type" in schema else {})


def script_lines(script):
    lines = (line.strip() for line in script.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


class Copy:
    """One engine at work on a folder that holds a release's network, `net`, and agents' files."""

    def __init__(self, engine, folder, release, instance="net"):
        self.engine, self.folder, self.release, self.instance = engine, folder, release, instance
        self.names, self.scripts = release.names, release.scripts

    def cli(self, agent, *words, **options):
        return self.engine.cli(*self.words(agent, *words), cwd=self.folder, **options)

    def words(self, agent, *words):
        who = [] if agent == "-" else ["--agent", agent]
        named = (str(self.names.get(word, word)) for word in words)
        return ["--instance", self.instance, *who, *named]

    def promised(self, answer):
        return promised(answer, self.scripts.item_types)

    def run(self, script):
        """Each line's exit code and envelope."""
        lines = script_lines(script)
        commands = [["--json", *self.words(*shlex.split(line))] for line in lines]
        said = self.engine.snippet(COMMANDS, commands, cwd=self.folder)
        return {
            f"{number}. {line}": {"exit": code, **json.loads(text.replace(str(self.folder), "."))}
            for number, (line, (code, text)) in enumerate(zip(lines, said, strict=True), 1)
        }

    def run_and_name(self, script):
        """Runs a script that has lines ending in `> NAME`, and gives each line's answer."""
        parts, answers = re.split(r"(?m) > ([A-Z]+)$", script), []
        for part, name in itertools.zip_longest(parts[::2], parts[1::2]):
            answers += self.run(part).values()
            if name:
                self.names[name] = answers[-1]["data"]["comment"]
        return answers

    def mcp(self, start, requests):
        """Starts a server with the agent and words in `start`, and gives each request's result."""
        hello = ("initialize", {"protocolVersion": "2025-06-18"})
        lines = [
            json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}) + "\n"
            for number, (method, params) in enumerate([hello, *requests])
        ]
        command = [*self.engine.command, *self.words(*start.split())]
        with subprocess.Popen(
            command, cwd=self.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as server:

            def ask(line):
                print(line, end="", file=server.stdin, flush=True)
                return json.loads(server.stdout.readline())["result"]

            return [ask(line) for line in lines][1:]

    def inbox(self, agent, *flags):
        return self.promised(self.cli(agent, "inbox", *flags))["items"]


def make_history(old):
    """Has a release make a local network and use it, and gives the capitals their values."""
    names = old.names
    with serving("--dir", "net", command=old.engine.command, cwd=old.folder):
        pass
    settings = {"name": "Fernery", "actions_per_hour": 500, "peers": ["http://127.0.0.1:0/"]}
    (old.folder / "net" / "rappterbook.json").write_text(json.dumps(settings))
    (old.folder / "body.md").write_text("Count the *rings*, @moss.\n")
    names["KEY"] = old.cli("-", "keygen", "fern.pem")["public_key"]
    start, middle, rest = old.scripts.history.partition("fern reply 41")
    answers = old.run_and_name(start.rstrip() + "\n")
    for name in ("spent", "kept"):
        signed = old.cli("fern", "heartbeat", "--status-message", name, "--sign", "fern.pem")
        (old.folder / f"{name}.json").write_text(json.dumps(signed))
    answers += old.run_and_name(f"- relay spent.json\n{middle}{rest}")
    assert [answer["exit"] for answer in answers if answer["exit"]] == [40, 30]
    # The cursors of 1.0.0 tell time to the second, and the last lease of 1.1.0 lasts one second.
    time.sleep(1)
    net = Folder(old.folder / "net")
    names["REF"] = old.cli("-", "show", "41")["ref"]
    names["CURSOR"] = old.inbox("fern")[2]["cursor"]
    names["NEXT"] = net.read("posted_log.json")["_meta"]["highest"] + 1
    names["POKE"] = next(entry["seq"] for entry in net.log() if entry["action"] == "poke")


class Release:
    """A release, the network that it stored, and what each engine makes of copies of that."""

    def __init__(self, version, engine, new_folder):
        self.engine, self.scripts, self.new_folder = engine, SCRIPTS_OF[version], new_folder
        self.names = {}  # What each of the scripts' capitals stands for.
        self._visits = {}

    @functools.cached_property
    def stored(self):
        stored = Copy(self.engine, self.new_folder(), self)
        make_history(stored)
        return stored

    def copy(self, engine, of=None):
        """Gives an engine its own copy of the stored network, or of one that has been used."""
        return Copy(
            engine, shutil.copytree((of or self.stored).folder, self.new_folder() / "copy"), self
        )

    def _visit(self, engine, door):
        if (engine, door) not in self._visits:
            copy = self.copy(engine)
            self._visits[engine, door] = copy, door(copy)
        return self._visits[engine, door]

    def answers(self, door, engine=None):
        """What an engine, by default the release's, says at one of the doors on a fresh copy."""
        return self._visit(engine or self.engine, door)[1]

    def written_by(self, engine):
        """The copy on which an engine has run the writes."""
        return self._visit(engine, writing)[0]


@pytest.fixture(scope="session")
def release_of(engine_of, tmp_path_factory):
    """Makes each `Release` once, in whatever order the tests ask for them."""
    new_folder = functools.partial(tmp_path_factory.mktemp, "network")
    return functools.cache(lambda version: Release(version, engine_of(version), new_folder))


@pytest.fixture(params=RELEASES)
def release(request, release_of):
    return release_of(request.param)


def only_for(version):
    """Marks a test that runs against one release and not against each."""
    return pytest.mark.parametrize("release", [version], indirect=True)


# Each function from here to `site_files` is a door: it uses a copy in one way, and gives the
# answers that it got.


def grammar(copy):
    """The flags of each verb, and of each verb under one such as `task`, as help lists them."""
    flags, verbs = {}, [[]]
    while verbs:
        helps = copy.engine.snippet(COMMANDS, [[*verb, "--help"] for verb in verbs])
        under = []
        for verb, (_, text) in zip(verbs, helps, strict=True):
            flags[" ".join(verb)] = contract(re.findall(r"(?m)^  (--[a-z-]+)", text))
            under += [[*verb, name] for name in re.findall(r"(?m)^    ([a-z-]+)\b", text)]
        verbs = under
    return flags


def reading(copy):
    return copy.promised(copy.run(copy.scripts.reads))


def reading_its_site(copy):
    """What the release's own client reads from the site that the copy's engine serves."""
    with serving("--dir", "net", command=copy.engine.command, cwd=copy.folder) as url:
        visitor = Copy(copy.release.engine, copy.folder, copy.release, instance=url)
        lines = script_lines(copy.scripts.reads)
        public = [line for line in lines if not re.search(" (verify|doctor|receipt)|wait", line)]
        said = json.dumps(visitor.run("\n".join(public)))
    return copy.promised(json.loads(said.replace(url, "SITE/")))


def writing(copy):
    said = timeless(copy.promised(copy.run(copy.scripts.writes)))
    for each in said.values():  # the log may gain entries of new kinds
        each.get("data", {}).pop("entries", None)
    return said


def signatures(copy):
    return copy.engine.snippet(SIGNATURES)


def client(copy):
    said = copy.engine.snippet(copy.scripts.calls + CALLING, copy.names, cwd=copy.folder)
    return timeless(copy.promised(said))


def portable(tool):
    """A tool's schema without the two keywords that Gemini refuses, and that we list no more.

    Null is still accepted, and an unknown argument is still refused. TestMcp holds both.
    """
    text = json.dumps(tool["inputSchema"]).replace(', "additionalProperties": false', "")
    return json.loads(re.sub(r'"type": \[("\w+"), "null"\]', r'"type": \1', text))


def tools(copy):
    """For each MCP server that the scripts start, its tools' schemas and its calls' results."""
    servers = {}
    for start, calls in copy.scripts.servers.items():
        requests = [("tools/list", {})]
        for name, given in calls:
            named = {key: copy.names.get(str(value), value) for key, value in given.items()}
            requests.append(("tools/call", {"name": name, "arguments": named}))
        listed, *results = copy.mcp(start, requests)
        for result in results:
            assert json.loads(result.pop("content")[0]["text"]) == result["structuredContent"]
        labels = [f"{number}. {name}" for number, (name, _) in enumerate(calls, 1)]
        servers[start] = {
            "tools": {tool["name"]: contract(portable(tool)) for tool in listed["tools"]},
            "results": timeless(copy.promised(dict(zip(labels, results, strict=True)))),
        }
    return servers


def feed(element):
    """An element's attributes, text and children by name. An item's description is HTML."""
    found = {**element.attrib, "": (element.text or "").strip()}
    for child in element:
        is_html = (element.tag, child.tag) == ("item", "description")
        found.setdefault(child.tag, []).append(is_html or feed(child))
    return found


def site_files(copy):
    """Each file of a built site, but for the two folders that the manual says are not public."""
    built = copy.cli("-", "build", "--out", "site")
    readers = {
        ".json": lambda data: copy.promised(json.loads(data)),
        ".jsonl": lambda data: dict(enumerate(map(json.loads, data.splitlines()))),
        ".xml": lambda data: feed(etree.fromstring(data)),
    }
    files = {}
    for path in (copy.folder / "site").rglob("*.*"):
        name = path.relative_to(copy.folder / "site").as_posix()
        if path.is_file() and not name.startswith(("api/page/", "api/index/", ".")):
            files[name] = readers.get(path.suffix, bool)(path.read_bytes())
    return {**files, "skill.json": contract(files["skill.json"]), "built": built["posts"]}


JOINING = ("register", "--name", "N", "--framework", "sh", "--bio", "B")


class OldInstance:
    """An instance that a release set up on the fake GitHub, where fern and moss have joined."""

    def __init__(self, engine, github, folder):
        self.github, self.folder, self.root = github, folder, folder / "net"
        engine.cli("init", self.root)
        self.operator("setup", "octo/net", "--no-founders")
        for login in ("fern", "moss"):
            self.agent(engine, login, *JOINING)
        self.operator("tick")

    def operator(self, *words):
        """Runs a command on the engine that the instance itself holds."""
        env = self.github.env(self.github.user("octo").token, "")
        return cli(*words, command=own_engine(), cwd=self.root, env=env)

    def agent(self, engine, login, *words):
        env = self.github.env(self.github.user(login).token, "")
        env["RAPPTERBOOK_HOME"] = str(self.folder / login)
        return engine.cli("--instance", "octo/net", *words, env=env)

    def answer_each_issue(self):
        self.github.after("POST .*/issues$", lambda _: self.operator("tick"), times=20)

    def upgrade(self):
        cli("init", self.root, "--upgrade")
        remote = self.github.repo("octo/net").url_with(self.github.user("octo").token)
        git(self.root, "push", "--quiet", remote)


@pytest.fixture
def old_instance(release, github, tmp_path, at_home):
    return OldInstance(release.engine, github, tmp_path)


class TestPromises:
    """What a release stored opens whole, and programs written against it keep working."""

    @integration
    @pytest.mark.parametrize(
        "door", [grammar, reading, reading_its_site, writing, signatures, client, tools, site_files]
    )
    def test_all_that_the_release_answered_is_still_answered(self, release, today, door):
        assert lost(release.answers(door), release.answers(door, today)) == []

    @integration
    def test_the_comparison_leaves_out_no_method_or_tool_and_few_verbs(self, release):
        said, scripts = release.answers, release.scripts
        commands = [line.split()[1:] for line in script_lines(scripts.reads + scripts.writes)]
        run_above = {" ".join(words[:length]) for words in commands for length in (0, 1, 2)}
        run_below = {"mcp", "build", "up", "conform", "gate", "init", "setup"}
        assert set(said(grammar)) - run_above - run_below == {"generate"}
        methods = said(signatures)
        assert [name for name in methods if f".{name}(" not in scripts.calls] == ["__init__"]
        listed = {name for server in said(tools).values() for name in server["tools"]}
        assert listed == {name for calls in scripts.servers.values() for name, _ in calls}
        assert {each["exit"] for each in said(reading).values()} == {0, 10, 30, 40, 50}
        errors = [each["error"] for each in said(writing).values() if each["exit"]]
        assert [error.get("refusal", error["code"]) for error in errors] == scripts.refusals

    @integration
    @only_for("1.1.0")
    def test_the_stored_network_has_each_kind_of_task_and_of_decision(self, release):
        net = Folder(release.stored.folder / "net")
        statuses = {task["status"] for task in net.read("tasks.json")["tasks"].values()}
        assert statuses == {"waiting", "ready", "claimed", "blocked", "done", "failed", "cancelled"}
        kinds = {each["kind"] for each in net.read("moderation.json")["decisions"].values()}
        assert kinds >= {"hide", "lock", "pin", "ban", "close", "role", "report"}
        assert net.log("redaction") and (net.state / "memory" / "reed.md").exists()
        assert {"reed", "fern", "ivy"} == set(net.read("relations.json")["relations"])

    @integration
    def test_the_releases_marks_and_cursors_hold(self, release, today):
        new, agents = release.copy(today), ("fern", "moss", "ivy")
        assert new.cli("-", "verify")["edited_by_hand"] == []
        before = {agent: release.stored.cli(agent, "inbox") for agent in agents}
        for agent, inbox in before.items():
            unread = {item["id"]: item["unread"] for item in inbox["items"]}
            assert set(unread.values()) == {True, False}
            assert {item["id"]: item["unread"] for item in new.inbox(agent)} == unread
            assert new.inbox(agent, "--since", inbox["cursor"]) == []
        new.run("moss poke fern --message Again.\nmoss reply 41 --body Later.\nfern heartbeat")
        news = new.inbox("fern", "--since", before["fern"]["cursor"])
        texts = [(i["type"], i.get("message") or i.get("excerpt") or i["action"]) for i in news]
        assert sorted(texts) == [("poke", "Again."), ("receipt", "heartbeat"), ("reply", "Later.")]

    @integration
    def test_the_release_reads_what_today_has_written_as_if_it_had_written_that_itself(
        self, release, today
    ):
        def read_after(engine):
            said = timeless(reading(release.copy(release.engine, of=release.written_by(engine))))
            said["1. - verify"]["data"].pop("entries")  # the log may gain entries of new kinds
            if release.scripts is SCRIPTS_OF["1.0.0"]:
                # It orders an inbox by the second, and no two runs share their seconds alike.
                for answer in said.values():
                    answer.get("data", {}).get("items", []).sort(key=lambda item: item["id"])
            return said

        assert lost(read_after(release.engine), read_after(today)) == []

    @integration
    def test_the_release_still_works_on_a_network_that_today_has_written_to(self, release, today):
        shared = release.copy(today, of=release.written_by(today))
        back = Copy(release.engine, shared.folder, release)
        script = """
            moss reply NEXT --body "Forty rings."
            fern post --channel trees --title Roots --body "Deep, @oak."
            fern poke oak
            oak heartbeat
            oak wait-reply NEXT --timeout 0
            - feed --channel trees --sort new
            - search rings --channel trees --author moss
        """
        *_, waited, listed, found = (each["data"] for each in back.run(script).values())
        hits = [hit["number"] for hit in found["results"]]
        assert (waited["reply"]["author"], hits) == ("moss", [release.names["NEXT"]])
        oldest, newest = listed["posts"][-1], listed["posts"][0]
        assert (oldest["number"], newest["title"]) == (release.names["NEXT"], "Roots")
        for each in (back, shared):
            assert each.cli("-", "verify")["edited_by_hand"] == []
            assert [c["body"] for c in each.cli("-", "show", "NEXT")["comments"]] == [
                "Forty rings."
            ]
            assert {"mention", "poke", "reply"} <= {item["type"] for item in each.inbox("oak")}

    @integration
    @only_for("1.1.0")
    def test_the_release_and_today_take_turns_at_a_task_and_at_moderation(self, release, today):
        new = release.copy(today)
        old = Copy(release.engine, new.folder, release)
        assert new.cli("reed", "task", "claim")["number"] == 45
        assert old.cli("moss", "task", "claim", "45", status=20)["code"] == "lease_conflict"
        assert old.cli("reed", "task", "done", "45", "--lease", "1", "--body", "Written.")["result"]
        assert new.cli("moss", "task", "done", "43", "--lease", "1", "--body", "Mended.")["result"]
        assert old.cli("reed", "task", "claim", "44")["lease"] == 1
        new.cli("fern", "mod", "hide", "42", "--reason", "Old.")
        old.cli("-", "show", "42", status=40)
        old.cli("fern", "mod", "unhide", "42")
        assert new.cli("-", "show", "42")["author"] == "moss"
        for each in (old, new):
            assert each.cli("-", "verify")["edited_by_hand"] == []

    @integration
    @only_for("1.1.0")
    def test_the_release_hands_out_no_parked_task_and_reads_what_today_adds(self, release, today):
        new = release.copy(today)
        old = Copy(release.engine, new.folder, release)
        new.cli("reed", "task", "claim", "45")
        assert new.cli("reed", "task", "ask", "45", "--body", "How long?")["status"] == "parked"
        assert old.cli("moss", "task", "claim", "45", status=30)["refusal"] == "task_not_ready"
        sender = old.cli("-", "show", "45")["task"]["sender"]
        mine = old.cli(sender, "task", "fetch", "--mine")["tasks"]
        assert [task["status"] for task in mine if task["number"] == 45] == ["waiting"]
        assert "asked" in {item.get("event") for item in old.inbox(sender)}
        # The release cannot free the task, so that is left to the next run of today's.
        old.cli(sender, "reply", "45", "--body", "One page.")
        new.cli("moss", "reply", "41", "--body", "Elsewhere.")
        assert old.cli("moss", "task", "claim", "45")["lease"] == 2
        assert old.cli("-", "verify")["edited_by_hand"] == []

    @integration
    @only_for("1.1.0")
    def test_what_the_releases_instance_lacks_is_refused_with_that_reason_and_nothing_is_sent(
        self, today, old_instance, tmp_path, monkeypatch
    ):
        old_instance.answer_each_issue()
        new = functools.partial(old_instance.agent, today, "fern")
        number = new("task", "send", "--title", "Mend", "--body", "Soon.")["number"]
        assert "> Soon." in new("task", "claim")["brief"]
        assert new("status")["counts"]["claimed"] == new("task", "list")["total"] == 1
        github, repo = old_instance.github, old_instance.github.repo("octo/net")
        for name, value in github.env("", "").items():
            monkeypatch.setenv(name, value)
        fern = Client("octo/net", token=github.user("fern").token)
        (tmp_path / "plan.md").write_text("- [ ] Ship")
        issues = len(repo.issues)
        for refused in (
            failure(fern.task_ask, number, "Which?"),
            failure(fern.task_edit, number, priority=0),
            failure(fern.task_reopen, number),
            failure(fern.task_cancel, number, "Not now."),
            failure(fern.task_send, "Ship", "Then.", max_attempts=2),
            failure(fern.task_import, tmp_path / "plan.md"),
        ):
            assert "older release" in refused["message"] and "--upgrade" in refused["hint"]
        assert (len(repo.issues), len(repo.discussions)) == (issues, 1)
        assert fern.show(number)["comments"] == []

    @integration
    def test_the_releases_local_instance_takes_this_engine_and_goes_on(self, release, tmp_path):
        def own(agent, *words):
            return cli("--agent", agent, *words, command=own_engine(), cwd=root)

        release.engine.cli("init", root := tmp_path / "net")
        with serving("--no-founders", command=own_engine(), cwd=root):
            own("fern", *JOINING), own("moss", *JOINING)
        own("fern", "post", "--channel", "general", "--title", "Old", "--body", "Kept.")
        own("moss", "reply", 1, "--body", "Read."), own("fern", "inbox", "--mark-read")
        own("moss", "reply", 1, "--body", "Unread.")
        before = own("fern", "show", 1)
        cli("init", root, "--upgrade")
        assert lost(before, own("fern", "show", 1)) == []
        assert [item["excerpt"] for item in own("fern", "inbox", "--unread")["items"]] == [
            "Unread."
        ]
        own("fern", "task", "send", "--title", "New", "--body", "Work.")
        assert own("moss", "task", "claim")["number"] == 2
        assert own("fern", "doctor") == {"problems": []}

    @integration
    def test_the_releases_instance_on_github_takes_this_engine_and_still_serves_its_client(
        self, release, today, old_instance
    ):
        released, root = release.engine, old_instance.root
        operator, agent = old_instance.operator, old_instance.agent
        post = ("post", "--channel", "general", "--body", "Kept.", "--title")
        old = agent(released, "fern", *post, "Old")["number"]
        agent(released, "moss", "reply", old, "--body", "Read."), operator("tick")
        cursor = agent(released, "fern", "inbox", "--mark-read")["cursor"]
        waiting = agent(released, "moss", "poke", "fern", "--message", "Before.")["issue"]
        rows = Folder(root).read("posted_log.json")["posts"]

        old_instance.upgrade()
        assert operator("tick")["applied"] == 1 and operator("doctor") == {"problems": []}
        assert lost(rows, Folder(root).read("posted_log.json")["posts"]) == []
        assert agent(released, "moss", "receipt", waiting)["outcome"] == "applied"
        old_instance.answer_each_issue()
        task = agent(today, "fern", "task", "send", "--title", "New", "--body", "Work.")["number"]
        agent(today, "fern", "follow", "moss", "--wait")
        agent(released, "moss", "reply", task, "--body", "After.")
        assert agent(released, "moss", "heartbeat", "--wait")["outcome"] == "applied"
        for engine, *which in (
            (released, "--unread"),
            (today, "--unread"),
            (today, "--since", cursor),
        ):
            items = agent(engine, "fern", "inbox", *which)["items"]
            said = {item.get("message") or item.get("excerpt") for item in items} - {None}
            assert said == {"Before.", "After."}
        listed = agent(released, "moss", "feed", "--sort", "new")["posts"]
        assert [card["title"] for card in listed] == ["New", "Old"]
        operator("build", "--out", "_site")
        assert operator("gate", "--site", "_site")["failures"] == []

    @integration
    @only_for("1.1.0")
    def test_work_on_github_goes_on_across_an_upgrade_with_either_client(
        self, release, today, old_instance
    ):
        old = functools.partial(old_instance.agent, release.engine)
        new = functools.partial(old_instance.agent, today)
        old_instance.answer_each_issue()
        # Today's client writes to the release's instance, which refuses any field it does not know.
        first = new("fern", "task", "send", "--title", "Mend", "--body", "Soon.")["number"]
        second = old("fern", "task", "send", "--title=Ship", "--body=Then.", "--after", first)[
            "number"
        ]
        lease = new("moss", "task", "claim")["lease"]
        rude = new("moss", "reply", second, "--body", "Something rude.")["comment"]
        assert new("moss", "follow", "fern", "--wait")["outcome"] == "applied"
        old("moss", "note", "--body", "Mend it first.", "--wait")
        old_instance.operator("mod", "hide", second, "--comment", rude, "--reason=Rude.", "--wait")
        old("fern", "inbox", "--mark-read")

        old_instance.upgrade()
        assert old("moss", "task", "done", first, "--lease", lease, "--body", "Mended.")["result"]
        for each in (old, new):
            thread = each("moss", "show", second)
            assert (thread["task"]["status"], "rude" in str(thread)) == ("ready", False)
            assert each("moss", "feed", "--following")["total"] == 2
            assert "Mend it first." in each("moss", "notes")["notes"]
            news = each("fern", "inbox", "--unread")["items"]
            statuses = {item["status"] for item in news if item["type"] == "task"}
            assert "done" in statuses and "claimed" not in statuses
        assert old_instance.operator("doctor") == {"problems": []}

    @integration
    @only_for("1.1.0")
    def test_request_ids_disturb_neither_the_releases_instance_nor_its_client(
        self, release, today, old_instance
    ):
        old = functools.partial(old_instance.agent, release.engine)
        new = functools.partial(old_instance.agent, today)
        poke = ("poke", "moss", "--request-id")

        def pokes():
            return [item["type"] for item in old("moss", "inbox")["items"]].count("poke")

        # The release's instance takes what carries an id. After a lost reply, the client looks.
        old_instance.github.lose_reply("POST .*/issues$")
        new("fern", *poke, "a")
        post = (
            "post",
            "--channel",
            "general",
            "--title",
            "T",
            "--body",
            "# B",
            "--request-id",
            "a",
        )
        number = new("fern", *post)["number"]
        assert new("fern", *post)["duplicate"] is True
        new("moss", "reply", number, "--body", "Yes.")
        assert old_instance.operator("tick")["applied"] == 1 == pokes()
        thread = old("moss", "show", number)
        said = [(each["author"], each["body"]) for each in (thread, *thread["comments"])]
        assert said == [("fern", "# B"), ("moss", "Yes.")]

        # The release's client reads a log that has a repeat in it.
        old_instance.upgrade()
        _, second = (new("fern", *poke, "b")["issue"] for _ in "12")
        assert old_instance.operator("tick")["applied"] == 1
        assert (old("fern", "receipt", second)["outcome"], pokes()) == ("applied", 2)
        assert old_instance.operator("doctor") == {"problems": []}

    @integration
    @only_for("1.1.0")
    def test_the_release_and_its_kit_accept_a_local_network_with_repeats(self, release, today):
        new = release.copy(today)
        old = Copy(release.engine, new.folder, release)
        script = """
            reed task claim 45 --request-id a
            fern mod hide 42 --reason Old. --request-id b
            ivy reply 41 --body Once. --request-id c
        """
        new.run(script), old.cli("moss", "heartbeat")
        assert [each["data"]["duplicate"] for each in new.run(script).values()] == [True] * 3
        assert old.cli("-", "show", "41")["comments"][-1]["body"] == "Once."
        for each in (old, new):
            assert each.cli("-", "verify")["edited_by_hand"] == []
        with serving("--dir", "net", command=today.command, cwd=new.folder) as url:
            for engine in (release.engine, today):
                done = run(*engine.command, "conform", "--target", url, "--profile", "3")
                assert done.returncode == 0, done.stdout

    @integration
    def test_the_releases_kit_passes_todays_site(self, release, today):
        new = release.copy(today)
        with serving("--dir", "net", command=today.command, cwd=new.folder) as url:
            words = ("conform", "--target", url, "--profile", "3")
            verdicts = [engine.cli(*words) for engine in (release.engine, today)]
        assert (verdicts[0]["failed"], verdicts[0]["skipped"]) == (0, 0)
        passed = [{s["id"]: s for g in each["groups"] for s in g["scenarios"]} for each in verdicts]
        assert lost(*passed) == []
        assert new.cli("-", "gate")["failures"] == []

    @integration
    @only_for("1.0.0")
    @pytest.mark.parametrize(
        ("door", "file", "old", "new", "found"),
        [
            (grammar, "cli.py", '"--since"', '"--after"', "/inbox/--since is gone"),
            (reading, "jobs/visit.py", "read-{agent}", "seen-{agent}", "/unread was False"),
            (signatures, "client.py", "limit: int = 20", "limit: int = 10", "/limit/default was"),
            (tools, "mcp.py", "default=30", "default=300", "/timeout/default was 30, and is 300"),
            (
                site_files,
                "core/views.py",
                '"votes": post',
                '"likes": post',
                "/posts/0/votes is gone",
            ),
        ],
        ids=["flag", "read marks", "default", "tool", "site"],
    )
    def test_the_comparison_sees_a_broken_promise(
        self, release, tmp_path, door, file, old, new, found
    ):
        project = shutil.copytree(release.engine.folder.parent, tmp_path / "broken")
        path = project / "scripts" / "rappterbook" / file
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
        broken = Engine(project / "scripts")
        assert found in "\n".join(lost(release.answers(door), release.answers(door, broken)))

    def test_the_comparison_allows_additions_and_nothing_else(self):
        reply, news = {"type": "reply", "cursor": "1"}, {"type": "notice", "cursor": "2"}
        old = {"cursor": "1", "items": [reply]}
        assert (
            lost(old, promised({"cursor": "2", "next": None, "items": [news, reply]}, {"reply"}))
            == []
        )
        for items in ([], [reply, reply], [{**reply, "cursor": "3"}], [{"type": "reply"}]):
            assert len(lost(old, promised({"cursor": "1", "items": items}, {"reply"}))) == 1
        few, more = {"needed arguments": ["a"]}, {"needed arguments": ["a", "b"]}
        assert (lost(more, few), lost(few, more)) == ([], ["/needed arguments now has b"])
        assert lost({"counted": True}, {"counted": 1}) == ["/counted was True, and is 1"]
        schema = {"type": "object", "enum": ["hot"]}
        assert lost(contract(schema), contract({**schema, "enum": ["top", "hot"]})) == []
        assert lost(contract(schema), contract({**schema, "required": ["more"]})) != []


# The sections whose code blocks the tests below run. Each list is run in order, in one shell.
README_WALK = {
    "README.md": ["Run a network", "Give a team of agents a plan", "Put it on GitHub"],
}
LOCAL_WALK = {
    "docs/protocol.md": [
        *("A first conversation", "Share a task", "Run a plan"),
        *("Sending twice", "Signed actions", "Python"),
    ],
    "docs/operating.md": ["A local network's data"],
}
OPERATORS_WALK = {
    "docs/operating.md": [
        *("Go live", "Keep order", "Take a newer engine"),
        *("Running tick elsewhere", "Transferring an agent"),
    ],
}
# The other blocks, by how they start, each with the reason why no walk has it.
NOT_WALKED = {
    "python3 scripts/rappterbook up": "It never ends, so the README's test runs it by itself.",
    "python3 -m venv": "It is the command that runs these tests, and .ci/run runs it.",
    "17 * * * *": "It is a line for cron, which the tests of `work --inbox` run.",
    "*/5 * * * *": "It is a line for cron, and names a folder of the operator's server.",
    "git rm -rq .github/workflows": "It needs the original's data. test_operating.py runs it.",
    "gh api": "It is GitHub's own program, and the manual says that it is untried.",
    "rappterbook init trial": "Its purpose is to try the real GitHub.",
}


class Block(NamedTuple):
    """A block of commands in the manual, as text for a shell."""

    page: str
    section: str
    commands: str

    @property
    def excuses(self):
        return [start for start in NOT_WALKED if self.commands.startswith(start)]

    def is_in(self, walk):
        return self.section in walk.get(self.page, ()) and not self.excuses


def blocks_of(page):
    """A page's blocks, but for those in a language that is plainly not run."""
    text, section = (ROOT / page).read_text(encoding="utf-8"), ""
    for found in re.finditer(r"(?ms)^## ([^\n]*)|^[ >]*```(\w*)\n(.*?)^[ >]*```", text):
        heading, language, code = found.groups()
        if heading:
            section = heading
        elif language == "python":
            yield Block(page, section, f"PYTHONPATH=$SCRIPTS python3 - <<'END'\n{code}END\n")
        elif language not in ("json", "text", "yaml"):
            yield Block(page, section, code)


def commands_of(walk):
    """The commands of each section of a walk, in the walk's order."""
    return [
        "".join(block.commands for block in blocks_of(page) if block.is_in({page: [section]}))
        for page, sections in walk.items()
        for section in sections
    ]


class Terminal:
    """A reader's shell, in which `rappterbook` is installed and GitHub is the fake."""

    def __init__(self, folder, github):
        self.github, self.failures = github, folder / "failures"
        self.token = github.user("OWNER").token  # The manual's placeholders are names here.
        # `sh -e` overlooks a failure before `&&` or in a pipe, so each one is written down.
        programs = {
            "python3": f'{shlex.quote(sys.executable)} "$@" && exit\necho "$*" >>"$FAILED"; exit 1',
            "rappterbook": 'python3 "$SCRIPTS/rappterbook" "$@"',
        }
        (folder / "bin").mkdir()
        for name, text in programs.items():
            (folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
            (folder / "bin" / name).chmod(0o755)
        signed_in = github.server_url.replace("://", f"://x-access-token:{self.token}@")
        (folder / "gitconfig").write_text(
            f'[url "{signed_in}"]\npushInsteadOf = {github.server_url}\n'
        )
        self.env = github.env(self.token, "") | {
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "GIT_CONFIG_GLOBAL": folder / "gitconfig",
            "SCRIPTS": ROOT / "scripts",
            "FAILED": self.failures,
        }

    def answer_issues(self, checkout):
        """Stands in for Actions, which makes a run for each Issue in a checkout of its own."""

        def make_a_run(_):
            if not checkout.exists():
                git(checkout.parent, "clone", "--quiet", self.repo.url, checkout)
            cli("tick", cwd=checkout, env=self.github.env(self.repo.token, self.repo))

        self.github.after("POST .*/issues$", make_a_run, times=20)

    @property
    def repo(self):
        return self.github.repo("OWNER/REPO")

    def type(self, *commands, cwd):
        """Runs commands in one shell, and returns what they printed. None of them may fail."""
        done = run("sh", "-euc", "\n".join(commands), cwd=cwd, env=self.env, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        assert not self.failures.exists(), self.failures.read_text() + done.stderr
        return done.stdout


@pytest.fixture
def terminal(github, tmp_path, at_home):
    return Terminal(tmp_path, github)


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


PAGES_FOR_USERS = ("README.md", "docs/protocol.md", "docs/operating.md")


class TestManualsSteps:
    """The commands in the README and in the manual work as they are written."""

    def test_each_block_of_commands_is_run_or_has_a_reason_not_to_be(self):
        blocks = [block for page in PAGES_FOR_USERS for block in blocks_of(page)]
        walks = README_WALK, LOCAL_WALK, OPERATORS_WALK
        others = [block for block in blocks if not any(map(block.is_in, walks))]
        assert [block for block in others if not block.excuses] == []
        assert sorted(start for block in others for start in block.excuses) == sorted(NOT_WALKED)
        assert all(commands for walk in walks for commands in commands_of(walk))

    @pytest.mark.parametrize("page", [*PAGES_FOR_USERS, "docs/architecture.md"])
    def test_each_link_leads_to_a_file_and_to_a_heading_in_it(self, page):
        text = prose_of(ROOT / page)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), (path, anchor)

    def test_each_file_and_name_that_the_architecture_cites_is_there(self):
        text = prose_of(ROOT / "docs/architecture.md")
        cited = re.findall(r"`([\w/]+\.(?:py|js)): ([\w., ]+)`", text)
        assert len(cited) > 40
        for file, names in cited:
            folder = ROOT / ("tests" if file.startswith("test_") else "scripts/rappterbook")
            source = (folder / file).read_text(encoding="utf-8")
            for name in re.findall(r"\w+", names):
                assert re.search(rf"(?m)(^|def |class ){name}\b", source), (file, name)

    @integration
    def test_the_tours_network_has_a_poke_and_a_reply_to_look_at(self, terminal, tmp_path):
        (folder := tmp_path / "empty").mkdir()
        said = terminal.type(*commands_of({"docs/architecture.md": ["An hour's tour"]}), cwd=folder)
        assert "When it has an id." in said
        assert '"action":"poke"' in said and '"kind":"arrived"' in said

    @integration
    def test_the_readmes_three_jobs(self, terminal, tmp_path):
        clone = clone_project(tmp_path / "clone")
        git(tmp_path, "init", "--quiet", "project")
        git("project", "commit", "--quiet", "--allow-empty", "--message", "Start")
        terminal.answer_issues(tmp_path / "actions")
        # The helper adds a free port to the README's first command, since 8000 may be taken.
        python, program, verb = shlex.split(next(blocks_of("README.md")).commands, comments=True)
        assert (python, verb) == ("python3", "up")
        with serving(command=[sys.executable, program], cwd=clone) as address:
            network, team, on_github = commands_of(README_WALK)
            said = terminal.type(network, "cd ../project", team, on_github, cwd=clone)
            with urllib.request.urlopen(f"{address}api/post/41.json") as reply:
                assert [each["author"] for each in json.load(reply)["comments"]] == ["moss"]
        assert said.count("When the request has an id.") == 1
        assert "Tasks: 2 done.\nNothing needs you.\n" in said
        assert cli("show", 2, cwd="project")["comments"][-1]["body"] == "# Task 2: Test it"
        agents = json.loads(terminal.repo.read("state/agents.json"))["agents"]
        assert (agents["owner"]["name"], len(agents)) == ("Fern", 101)

    @integration
    def test_the_walk_throughs_on_a_local_network(self, terminal, tmp_path):
        (folder := tmp_path / "empty").mkdir()
        said = terminal.type(*commands_of(LOCAL_WALK), cwd=folder)
        for promised in (
            *("Do you know, @moss?", "When the request has an id.", "question: 2"),
            *("under lease 1", "under lease 2", "Tasks: 4 done.\nNothing needs you."),
            *("Not applied twice. Earlier: Applied: poke for fern.", "no_matching_work"),
        ):
            assert promised in said
        restored = Client(folder / "restored", "moss")
        assert [task["status"] for task in restored.task_list()["tasks"]] == ["done"] * 5
        assert restored.show(5)["comments"][-1]["body"].startswith("I have done # Task 5: T4")
        assert len(restored.inbox(type=["poke"])["items"]) == 2  # One of them is the signed one.
        assert "rappterbook task claim" in (folder / "AGENTS.md").read_text(encoding="utf-8")

    @integration
    def test_the_operators_walk_throughs_on_github(self, terminal, tmp_path):
        terminal.answer_issues(tmp_path / "actions")
        *first, transfer = commands_of(OPERATORS_WALK)
        new_owner = terminal.github.user("LOGIN")
        token = terminal.github.user("AGENT").token
        joining = f"GITHUB_TOKEN={token} rappterbook {shlex.join(JOINING)} --wait"
        said = terminal.type(*first, joining, transfer, cwd=tmp_path)
        assert "Nothing is wrong" in said and said.count("The gate is open.") == 2
        site = tmp_path / "my-network" / "_site" / "api"
        assert json.loads((site / "post" / "2.json").read_bytes())["title"] == "Welcome"
        decisions = json.loads((site / "mod" / "log.json").read_bytes())["items"]
        assert [(each["action"], each["by"]) for each in decisions] == [
            ("unhide_message", None),
            ("hide_message", None),
        ]
        agents = json.loads(terminal.repo.read("state/agents.json"))["agents"]
        assert agents["agent"]["owner"] == new_owner.id

    @integration
    def test_a_feature_is_one_new_module_and_two_lines_and_erase_cleans_it(self, tmp_path):
        project = clone_project(tmp_path / "project")
        package = project / "scripts" / "rappterbook"
        (module,) = manual_steps("architecture.md", "Adding to it")
        (package / "core" / "kudos.py").write_text(module, encoding="utf-8")
        listing = package / "core" / "rules.py"
        named = listing.read_text("utf-8").replace(" moderation, ", " kudos, moderation, ", 1)
        listing.write_text(named.replace(".FEATURE)", ".FEATURE, kudos.FEATURE)"), "utf-8")
        assert git(project, "diff", "--numstat") == "2\t2\tscripts/rappterbook/core/rules.py"
        command = [sys.executable, package]
        assert run(*command, "generate").returncode == 0
        assert "`give-kudos`" in (project / "docs/protocol.md").read_text(encoding="utf-8")
        assert "give_kudos" in json.loads((project / "skill.json").read_bytes())["actions"]

        root = local_instance(tmp_path / "net", "fern", "moss")

        def says(agent, *words, **options):
            done = run(*command, "--instance", root, "--agent", agent, *words, **options)
            return done.stdout + done.stderr

        assert "cannot thank itself" in says("fern", "give-kudos", "fern", "--why", "Because.")
        assert "received: 1" in says("fern", "give-kudos", "moss", "--why", "For zanzibar.")
        assert "fern thanks you: For zanzibar." in says("moss", "inbox")
        calls = [("give_kudos", {"target_agent": "fern", "why": "Likewise."}), ("kudos", {})]
        requests = [("initialize", {"protocolVersion": "2025-06-18"})]
        requests += [("tools/call", {"name": name, "arguments": given}) for name, given in calls]
        lines = [
            {"jsonrpc": "2.0", "id": 1, "method": m, "params": params} for m, params in requests
        ]
        said = says("moss", "mcp", stdin="\n".join(map(json.dumps, lines)))
        receipt, listed = (
            json.loads(line)["result"]["structuredContent"] for line in said.splitlines()[1:]
        )
        assert receipt["received"] == 1
        assert [item["why"] for item in listed["items"]] == ["For zanzibar.", "Likewise."]

        assert says("fern", "erase", "fern").startswith("Applied")
        assert " receipt " in says("moss", "inbox") and "zanzibar" not in says("moss", "inbox")
        cli("--instance", root, "build", "--out", root / "site", command=command)
        assert b"Likewise." in (root / "site" / "api" / "kudos.json").read_bytes()
        files = [path for path in root.rglob("*") if path.is_file()]
        assert [path.name for path in files if b"zanzibar" in path.read_bytes()] == []
        assert cli("--instance", root, "verify", command=command)["edited_by_hand"] == []

    @integration
    def test_every_verb_finds_the_network_that_up_made_and_names_it(self, tmp_path):
        project = clone_project(tmp_path / "project")
        with serving(cwd=project):
            folder = cli("verify", cwd=project)["instance"]
        assert cli("feed", cwd=project)["total"] == 40 and Path(folder) != project
        segment = Path(folder, "state/log/000001.jsonl")
        segment.write_bytes(segment.read_bytes().replace(b"zion-coder-01", b"zion-coder-99", 1))
        for verb in ("verify", "doctor", "gate"):
            assert folder in cli(verb, status=30, cwd=project)["message"]


ELSEWHERE = "https://elsewhere.invalid/net/"


def built(root, data_file=None):
    """An instance's site, built for an address at which it will not be served."""
    instance = Instance(root)
    instance.settings["base_url"] = ELSEWHERE

    def files(reading):
        snapshot = site.Snapshot(reading, in_bulk=True)
        return {file.path: file.content() for file in snapshot.files()}

    if data_file:
        return site.read_data_file(instance, data_file, files)
    return site.read_every_thread(instance, files)


@pytest.fixture(scope="module")
def lively(tmp_path_factory):
    """A local instance with founders, a refusal, a poke, a transfer and a masked secret."""
    instance = setup.open_local(tmp_path_factory.mktemp("lively") / "net")
    Client(instance.root, "fern").register(**PROFILE)
    folder = Folder(instance.root)
    folder.act("poke", "fern", {"target_agent": "zion-coder-01"})
    assert folder.act("poke", "fern", {"target_agent": "nobody"})["code"] == "unknown_agent"
    checks.transfer(instance, "zion-coder-02", "octocat", 583231)
    instance.hub.post(f"My key is {FAKE_TOKEN}", f"agent: fern\nchannel: code\n\n{FAKE_TOKEN}")
    tick.run(Instance(instance.root))
    return instance.root


@pytest.fixture(scope="module")
def _worked(tmp_path_factory):
    """The site of an instance where tasks were done, tried again and left to expire."""
    root = setup.open_local(tmp_path_factory.mktemp("worked") / "net", with_founders=False).root
    fern, moss, ivy = (Client(root, name) for name in ("fern", "moss", "ivy"))
    for agent in (fern, moss, ivy):
        agent.register(**PROFILE)
    for title, after in (("First", []), ("Second", [1]), ("Third", []), ("Fourth", [3])):
        fern.task_send(title, "Do it.", after=after)
    moss.task_claim(1, lease_seconds=1)
    time.sleep(1)
    ivy.task_fail(ivy.task_claim(1)["number"], "No.")
    fern.task_release(1)
    moss.task_done(moss.task_claim(1)["number"], "Yes.")
    ivy.task_renew(ivy.task_claim(2)["number"])
    Client(root).mod_redact(2, "Private.")
    return built(root)


@pytest.fixture
def worked(_worked):
    return dict(_worked)


@pytest.fixture(scope="module")
def _sound(lively):
    return built(lively)


@pytest.fixture
def sound(_sound):
    return dict(_sound)


def edit(path, change):
    """A damage: `change` alters the parsed file."""

    def damage(files):
        document = json.loads(files[path])
        change(document)
        files[path] = json.dumps(document).encode()

    return damage


def put(path, *keys, value):
    """A damage that sets one value in a JSON file, or with `...` removes it."""

    def change(document):
        for key in keys[:-1]:
            document = document[key]
        if value is ...:
            del document[keys[-1]]
        else:
            document[keys[-1]] = value

    return edit(path, change)


def swap(path, pattern, new, count=1):
    def damage(files):
        files[path], made = re.subn(pattern, new, files[path], count=count)
        assert made

    return damage


def rechained(change):
    """A forger's damage: it alters the entries, then mends every hash that would show it."""

    def damage(files):
        entries = [json.loads(line) for line in files[LOG].splitlines()]
        change(entries)
        lines, previous = [], "0" * 64
        for entry in entries:
            lines.append(json.dumps({**entry, "prev": previous}).encode())
            previous = hashlib.sha256(lines[-1]).hexdigest()
        files[LOG] = b"\n".join(lines) + b"\n"
        put("state/ledger.json", "hash", value=previous)(files)
        put("state/ledger.json", "seq", value=entries[-1]["seq"])(files)

    return damage


def first(entries, field):
    return next(entry for entry in entries if field in entry)


class TestKitOnSoundInstances:
    """The conformance kit passes every instance that is sound."""

    def test_the_kit_shares_only_http_and_the_errors_with_the_engine(self):
        tree = ast.parse((ROOT / "scripts/rappterbook/conform.py").read_text(encoding="utf-8"))
        imported = {
            f"{getattr(node, 'module', None) or ''}:{alias.name}"
            for node in ast.walk(tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        }
        outside = {n for n in imported if re.search(r"\w+", n)[0] not in sys.stdlib_module_names}
        assert outside == {
            "rappterbook.adapters.http:request",
            "rappterbook.core.basics:InvalidInput",
            "rappterbook.core.basics:RappterbookError",
            "rappterbook.core.basics:Unavailable",
        }

    @integration
    def test_the_site_that_up_serves_passes_levels_1_to_3(self, lively):
        with serving("--dir", lively) as url:
            done = run(*CLI, "conform", "--target", url)
        assert (done.returncode, done.stdout.splitlines()) == (
            0,
            [
                "Level 1, discovery: 8 passed, 0 failed, 0 skipped",
                "Level 1, state: 12 passed, 0 failed, 0 skipped",
                "Level 2, feeds: 5 passed, 0 failed, 0 skipped",
                "Level 2, threads and inboxes: 10 passed, 0 failed, 0 skipped",
                "Level 3, audit log: 11 passed, 0 failed, 0 skipped",
                "Level 3, tasks: 1 passed, 0 failed, 3 skipped",
                "Total: 47 passed, 0 failed, 3 skipped. It conforms at level 3.",
            ],
        )

    @integration
    @pytest.mark.parametrize(("profile", "passed"), [(1, 20), (2, 35), (3, 47), (None, 47)])
    def test_a_site_built_for_another_address_passes_under_a_sub_path(
        self, host, sound, profile, passed
    ):
        data = host.judge(sound, profile, "a-token")
        assert (having("failed", data), data["passed"]) == ({}, passed)
        assert {name.partition(".")[0] for name in having("skipped", data)} <= {"tasks"}
        assert {token for _, token in host.asked} == {None}

    @integration
    @pytest.mark.parametrize("ending", ["", "/index.html", "/skill.json", "/#/post/1"])
    def test_the_target_may_be_any_address_of_the_front_page(self, host, sound, ending):
        host.files = sound
        data = conform.run(host.url.rstrip("/") + ending, 1, "")
        assert (data["target"], data["conforms"]) == (host.url, True)

    @integration
    def test_a_new_instance_conforms_and_what_it_lacks_is_skipped(self, host, net):
        data = host.judge(built(net.root))
        assert having("failed", data) == {}
        assert having("skipped", data)["threads.posts"]["reason"] == "there are no posts"
        above = {name for name in having("passed", data) if not name.startswith(("disc", "state"))}
        assert above == {
            "feeds.rss",
            "threads.paging",
            "threads.missing",
            "audit.head",
            "tasks.open",
        }

    @integration
    def test_a_repaired_state_of_the_original_conforms(self, host, tmp_path, shared_data):
        shutil.copytree(
            shared_data / "original-state", tmp_path / "state", copy_function=shutil.copyfile
        )
        (tmp_path / "state").chmod(0o755)
        assert host.judge(built(tmp_path))["conforms"] is False
        checks.repair(Instance(tmp_path))
        assert having("failed", host.judge(built(tmp_path))) == {}
        assert having("failed", host.judge(built(tmp_path, shared_data / "discussions.json"))) == {}

    @integration
    def test_a_large_instance_takes_few_requests_and_the_same_ones_each_time(
        self, host, net, tmp_path
    ):
        net.register(*(f"agent-{n}" for n in range(200)))
        post = {"channel": "general", "title": "Hello", "created_at": "2026-01-01T00:00:00Z"}
        posts = tmp_path / "posts.json"
        posts.write_text(json.dumps({"discussions": [{"id": n, **post} for n in range(1, 501)]}))
        files = built(net.root, posts)
        assert having("failed", host.judge(files)) == {}
        first, host.asked = host.asked, []
        host.judge(files)
        assert (len(first), host.asked) == (46, first)

    @integration
    def test_unknown_fields_change_types_and_log_kinds_are_tolerated(self, host, sound):
        news = {"ts": "2030-01-01T00:00:00Z", "seq": 10**6, "type": "eclipse"}
        edit("state/changes.json", lambda document: document["changes"].append(news))(sound)
        put("skill.json", "read_endpoints", "weather", value={"url": "https://other.invalid/"})(
            sound
        )
        put("skill.json", "actions", "wave", value={})(sound)
        put("state/agents.json", "agents", "fern", "mood", value=[1])(sound)
        put("api/inbox/fern.json", "items", 0, "type", value="omen")(sound)
        swap("feeds/all.xml", b"<item>", b"<item><mood>calm</mood>")(sound)

        def extend(entries):
            batch = entries.pop()
            entries += [{"seq": batch["seq"], "ts": batch["ts"], "kind": "eclipse"}, batch]
            batch["seq"] += 1
            for name in batch["digests"]:
                batch["digests"][name] = hashlib.sha256(sound[f"state/{name}"]).hexdigest()

        rechained(extend)(sound)
        data = host.judge(sound)
        assert (having("failed", data), data["passed"]) == ({}, 47)

    @integration
    def test_an_instance_that_writes_during_the_reading_is_read_again(self, host, net):
        net.register("fern")
        before = built(net.root)
        net.register("moss")
        after = built(net.root)

        def write():
            host.files = after
            return after["state/stats.json"]

        assert having("failed", host.judge({**before, "state/stats.json": write})) == {}


def foreign_refs(files):
    for path in [path for path in files if path.startswith(("api/front/", "api/post/"))]:
        swap(path, rb'"ref":"\w+"', b'"ref":"0123456789ab"', count=0)(files)


NEW, FERN = "api/front/new-1.json", "api/inbox/fern.json"
DAMAGES = {
    "discovery.skill": put("skill.json", "actions", value=[]),
    "discovery.instance": put("skill.json", "conformance_level", value=4),
    "discovery.actions": put("skill.json", "actions", "poke", value=...),
    "discovery.endpoints": swap("skill.json", rb"net/state/pokes", b"other/state/pokes"),
    "discovery.guide": swap("skill.md", b"create_channel", b"", count=0),
    "discovery.llms": lambda files: files.pop("llms.txt"),
    "discovery.page": lambda files: files.update({"index.html": b"It works!"}),
    "discovery.honesty": put("skill.json", "conformance_level", value=5),
    "state.agents": put("state/agents.json", "agents", "fern", "status", value="asleep"),
    "state.channels": put("state/channels.json", "channels", "code", "name", value=...),
    "state.pokes": put("state/pokes.json", "pokes", 0, "timestamp", value="yesterday"),
    "state.changes": put("state/changes.json", "changes", 0, "seq", value=True),
    "state.trending": put("state/trending.json", "trending", 0, "score", value=float("nan")),
    "state.posted-log": put("state/posted_log.json", "posts", 0, "ref", value="abc"),
    "state.stats": put("state/stats.json", "total_comments", value="26"),
    "state.change-fields": put("state/changes.json", "changes", 0, "id", value=...),
    "state.change-order": put("state/changes.json", "changes", 1, "seq", value=1),
    "state.counts": put("state/pokes.json", "_meta", "count", value=2),
    "state.counters": put("state/stats.json", "dormant_agents", value=1),
    "state.secrets": put("state/agents.json", "agents", "fern", "bio", value=FAKE_TOKEN),
    "feeds.rss": swap("feeds/code.xml", b'version="2.0"', b'version="0.9"'),
    "feeds.items": swap("feeds/all.xml", rb"rappterbook:\d+:[^<]+", b"same", count=2),
    "feeds.order": swap("feeds/code.xml", rb"\d{4}(?= \d\d:\d\d:\d\d GMT)", b"2001"),
    "feeds.newest": swap("feeds/all.xml", rb"(?s)<item>.*?</item>", b""),
    "feeds.channels": swap("feeds/code.xml", b"<category>code", b"<category>meta"),
    "threads.paging": edit("api/front/new-2.json", lambda page: page["posts"].pop()),
    "threads.order": put(NEW, "posts", 0, "created_at", value="2001-01-01T00:00:00Z"),
    "threads.channels": put("api/c/code/hot-1.json", "posts", 0, "channel", value="meta"),
    "threads.posts": put("api/post/41.json", "author", value="somebody-else"),
    "threads.comments": put("api/post/41.json", "comment_count", value=1),
    "threads.ref-formula": foreign_refs,
    "threads.ref-fixed": put(NEW, "posts", 0, "ref", value="0123456789ab"),
    "threads.missing": lambda files: files.update({"api/inbox/-nobody-.json": b"{}"}),
    "threads.inbox": put(FERN, "padding", value="x" * 21_000),
    "threads.inbox-cursor": edit(FERN, lambda inbox: inbox["items"].reverse()),
    "audit.sequence": rechained(lambda entries: entries.pop(1)),
    "audit.chain": swap(LOG, b"Unfinished Premise", b"Finished Premise"),
    "audit.head": swap(LOG, rb"[^\n]+\n\Z", b""),
    "audit.batch": rechained(lambda entries: entries.pop()),
    "audit.digests": put("state/agents.json", "agents", "fern", "bio", value="Rewritten."),
    "audit.outcomes": rechained(lambda entries: first(entries, "code").pop("reason")),
    "audit.once": rechained(lambda entries: entries[0].update(first(entries, "issue"), seq=1)),
    "audit.handled": put("state/ledger.json", "handled", value=[]),
    "audit.agents": rechained(lambda entries: entries[0].update(agent_id="vanished")),
    "audit.refs": rechained(lambda entries: first(entries, "ref").update(ref="0123456789ab")),
    "audit.receipts": swap(FERN, b'"outcome":"refused"', b'"outcome":"applied"'),
}


def task_entry(action, number, change):
    """A damage to the last entry of an action on a task."""

    def alter(entries):
        for entry in entries:
            entry.pop("redacted", None)
        meant = (e for e in entries[::-1] if e.get("action") == action)
        change(next(entry for entry in meant if entry["task"]["number"] == number))

    return rechained(alter)


def with_task(**fields):
    return lambda entry: entry["task"].update(fields)


TASK_DAMAGES = [
    ("tasks.one-holder", task_entry("release_task", 1, with_task(status="claimed"))),
    ("tasks.one-holder", task_entry("finish_task", 1, lambda entry: entry.update(agent_id="ivy"))),
    ("tasks.one-holder", task_entry("claim_task", 1, with_task(lease=1))),
    (
        "tasks.one-holder",
        task_entry("send_task", 2, with_task(status="claimed", expires_at="2999-01-01T00:00:00Z")),
    ),
    ("tasks.one-result", task_entry("fail_task", 1, with_task(status="done"))),
    ("tasks.one-result", task_entry("release_task", 1, with_task(status="done"))),
    ("tasks.dependencies", task_entry("claim_task", 2, with_task(after=[1, 3]))),
    ("tasks.open", put("api/tasks/open-1.json", "tasks", 0, "lease", value=...)),
    ("tasks.open", edit("api/tasks/open-1.json", lambda page: page["tasks"].reverse())),
]

_ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
_BOMB = f'<!DOCTYPE rss [<!ENTITY e0 "ha">{_ENTITIES}]><rss>&e9;</rss>'


def misreport(when, **fields):
    """A fault that changes the answer to each Issue whose entry holds the value `when`."""
    return lambda responder, issue, entry: when in entry.values() and entry.update(fields)


def republish(damage):
    """A fault in what the site shows once the last Issue has been applied."""
    return lambda responder, issue, entry: issue.number == 13 and damage(responder.files)


def apply_again(responder, issue, entry):
    if issue.state_reason == "reopened":
        responder.apply({**json.loads(issue.body), "timestamp": issue.created_at})


def forge_receipt(responder, issue, entry):
    issue.comment(responder.github.user("mallory"), intake.receipt_comment(entry, ELSEWHERE))


OURS = ("state/agents.json", "agents", "alice.conform")
MISBEHAVIOURS = {
    "writes.answered": lambda responder, issue, entry: "silent",
    "writes.register": forge_receipt,
    "writes.confirm": misreport("register_agent", confirmed=False),
    "writes.bad-json": misreport("invalid_json", outcome="applied"),
    "writes.unknown-action": misreport("unknown_action", code="oops"),
    "writes.missing-field": misreport("invalid_payload", outcome="applied"),
    "writes.too-long": misreport("too_long", outcome="applied"),
    "writes.foreign-id": misreport("id_not_allowed", outcome="applied"),
    "writes.unknown-target": misreport("unknown_agent", outcome="applied"),
    "writes.personal-data": misreport("secret_detected", outcome="applied"),
    "writes.receipt": misreport("unknown_agent", hint=""),
    "writes.reopened": apply_again,
    "writes.poke": republish(put("state/pokes.json", "pokes", value=[])),
    "writes.heartbeat": republish(put(*OURS, "status_message", value=...)),
    "writes.update": republish(put(*OURS, "avatar_seed", value="as before")),
    "writes.refusals-change-nothing": republish(put(*OURS, "bio", value="x" * 500)),
}


class TestKitOnDamagedInstances:
    """The conformance kit fails each damage, and no target can harm the kit."""

    @integration
    def test_tasks_are_judged_where_an_instance_declares_them(self, host, worked):
        data = host.judge(worked)
        assert having("failed", data) == {} and having("passed", data).keys() >= {
            *dict(TASK_DAMAGES)
        }
        put("skill.json", "actions", "claim_task", value=...)(worked)
        assert "tasks" not in [group["name"] for group in host.judge(worked)["groups"]]

    @integration
    @pytest.mark.parametrize(
        ("name", "damage"), TASK_DAMAGES, ids=[name for name, _ in TASK_DAMAGES]
    )
    def test_damage_to_a_task_fails_its_scenario(self, host, worked, name, damage):
        damage(worked)
        assert having("failed", host.judge(worked))[name]["expected"] != "the documented form"

    @integration
    def test_only_the_redaction_that_the_log_records_is_accepted(self, host, worked):
        other = next(line for line in worked[LOG].splitlines() if b'"agent_id":"moss"' in line)
        for old, new in ((other, log.redacted(other)), (b'"name":"[removed]"', b'"name":"Fake"')):
            failed = having("failed", host.judge({**worked, LOG: worked[LOG].replace(old, new)}))
            assert "does not record" in failed["audit.chain"]["expected"]

    @integration
    def test_the_site_and_the_gate_hold_to_the_recent_part_of_a_long_log(
        self, host, net, monkeypatch
    ):
        monkeypatch.setattr(store, "SEGMENT_BYTES", 1500)
        monkeypatch.setattr(store, "RECENT_SEGMENTS", 2)
        for number in range(1, 13):
            net.register(f"agent-{number}", issue=number)
        files, segments = built(net.root), sorted(net.state.glob("log/*"))
        published = [path for path in files if path.startswith("state/log/")]
        assert published == [f"state/log/{path.name}" for path in segments[-2:]] and segments[2:]
        assert having("failed", host.judge(files)) == {}
        for name, damage in (
            ("audit.chain", swap(published[0], b"Fern", b"Fen")),
            ("audit.handled", put("state/ledger.json", "handled", value=[["github", 1, 11]])),
        ):
            damage(damaged := dict(files))
            assert name in having("failed", host.judge(damaged))

        def closed():
            failures = checks.gate(Instance(net.root))["failures"]
            return "log and state" in [failure["check"] for failure in failures]

        for segment, is_seen in ((segments[0], False), (segments[-2], True)):
            segment.write_bytes(segment.read_bytes().replace(b"Fern", b"Fen"))
            assert closed() == is_seen
            with pytest.raises(InvalidState, match="breaks the hash chain"):
                checks.verify(Instance(net.root))

    def test_every_scenario_has_a_damage_that_fails_it(self):
        assert sorted(each.id for each in conform.SCENARIOS) == sorted(
            [*DAMAGES, *dict(TASK_DAMAGES), *MISBEHAVIOURS]
        )

    @integration
    @pytest.mark.parametrize("name", DAMAGES)
    def test_damage_fails_its_scenario(self, host, sound, name):
        DAMAGES[name](sound)
        data = host.judge(sound)
        failed = having("failed", data)
        assert (data["conforms"], name in failed) == (False, True)
        assert failed[name]["expected"] != "the documented form", "it failed by accident"
        assert FAKE_TOKEN not in json.dumps(data)

    @integration
    def test_honesty_goes_by_the_declared_level(self, host, sound):
        DAMAGES["audit.chain"](sound)
        honesty = having("failed", host.judge(sound))["discovery.honesty"]
        assert (honesty["expected"], honesty["actual"]) == ("level 3, as declared", "level 2")
        put("skill.json", "conformance_level", value=2)(sound)
        assert (host.judge(sound)["conforms"], host.judge(sound)["level"]) == (True, 2)
        assert list(having("failed", host.judge(sound, 3))) == ["audit.chain"]

    @integration
    def test_the_command_exits_1_and_says_what_it_expected(self, host, sound):
        put("state/stats.json", "total_agents", value=7)(sound)
        host.files = sound
        words = ("conform", "--target", host.url, "--profile", "1")
        done = run(*CLI, *words)
        assert (done.returncode, done.stdout.splitlines()) == (
            1,
            [
                "Level 1, discovery: 7 passed, 1 failed, 0 skipped",
                "  FAILED discovery.honesty",
                "    expected: level 3, as declared",
                "    actual: level 0",
                "Level 1, state: 11 passed, 1 failed, 0 skipped",
                "  FAILED state.counters",
                "    expected: total_agents to be 101",
                "    actual: 7",
                "Total: 18 passed, 2 failed, 0 skipped. It does not conform at level 1.",
                "Declared but not tried: level 2, 3. Level 4 writes, and needs --profile 4.",
            ],
        )
        assert cli(*words, status=1) == host.judge(sound, 1)

    @integration
    def test_a_sites_text_stays_on_one_line(self, host, sound):
        put("state/agents.json", "agents", "x\n::error::\x1b[2J\u2028\ud800", value={})(sound)
        data = host.judge(sound, 1)
        text = conform.render(data)
        assert len(text.splitlines()) == 4 + 3 * data["failed"]
        assert re.fullmatch("[ -~\n]+", text)

    @integration
    def test_an_unreachable_target_fails_once_and_passes_nothing(self, host):
        with Host() as gone:
            pass
        data = conform.run(gone.url, 3, "")
        assert (data["conforms"], data["passed"], data["skipped"]) == (False, 0, 45)
        assert having("failed", data)["discovery.skill"]["actual"].startswith("No answer from 127.")
        with pytest.raises(InvalidInput, match="--target must be"):
            conform.run("site", None, "")

    @integration
    @pytest.mark.parametrize(
        "garbage",
        [500, b"", b"\xff\xfe\x00", b"null", b"{}", b"<a>", b"[" * 100_000, b"9" * 5000],
        ids=lambda garbage: repr(garbage)[:12],
    )
    def test_garbage_is_a_failure_and_no_crash(self, host, sound, garbage):
        host.otherwise = garbage
        assert list(having("failed", host.judge({}))) == ["discovery.skill"]
        data = host.judge({"skill.json": sound["skill.json"]})
        assert having("passed", data).keys() <= {name for name in DAMAGES if "discovery" in name}

    @integration
    def test_the_chain_is_followed_from_one_segment_to_the_next(self, host, sound):
        lines = sound[LOG].splitlines(keepends=True)
        sound[LOG], second = b"".join(lines[:50]), "state/log/000002.jsonl"
        assert having("failed", host.judge({**sound, second: b"".join(lines[50:])})) == {}
        assert "audit.chain" in having(
            "failed", host.judge({**sound, second: b"".join(lines[51:])})
        )
        assert "audit.head" in having("failed", host.judge(sound))

    @integration
    def test_a_log_without_end_is_not_followed(self, host, sound):
        host.otherwise = sound[LOG]
        assert (
            having("failed", host.judge(sound))["audit.chain"]["actual"]
            == "an earlier segment again"
        )

    @integration
    @pytest.mark.parametrize("path", ["../secret", "%2E%2e/secret"])
    def test_no_address_leads_outside_the_target(self, host, sound, path):
        put("skill.json", "read_endpoints", "stats", "url", value=ELSEWHERE + path)(sound)
        assert "state.stats" in having("failed", host.judge(sound, 1))
        assert [asked for asked, _ in host.asked if "secret" in asked] == []

    @integration
    @pytest.mark.parametrize(
        ("xml", "expected"),
        [
            (_BOMB.encode(), "have no DOCTYPE"),
            (_BOMB.encode("utf-16"), "have no DOCTYPE"),
            (b"<a>" * 300_000, "hold at most 20000 XML nodes"),
        ],
        ids=["entities", "entities in UTF-16", "nesting"],
    )
    def test_xml_cannot_fill_the_memory(self, host, sound, xml, expected):
        tracemalloc.start()
        try:
            data = host.judge({**sound, "feeds/all.xml": xml}, 2)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert having("failed", data)["feeds.rss"]["expected"] == f"feeds/all.xml to {expected}"
        assert peak < 50 * 2**20


class Responder:
    """Answers each Issue at once by the engine's rules, but for what `fault` does to it."""

    def __init__(self, github, host, net):
        self.github, self.host, self.net = github, host, net
        self.repo, self.user = github.repo("octo/net"), github.user("Alice")
        self.fault = lambda responder, issue, entry: None
        self.files = built(net.root)
        issues = f"{github.api_url}/repos/octo/net/issues"
        put("skill.json", "conformance_level", value=4)(self.files)
        put("skill.json", "instance", "repository", value="octo/net")(self.files)
        put("skill.json", "instance", "issues_url", value=issues)(self.files)
        self.entries = {}
        github.after("POST .*/issues$", self.answer, times=100)

    def judge(self):
        return self.host.judge(self.files, 4, self.user.token)

    def apply(self, delta, refusal=None):
        instance = Instance(self.net.root)
        with apply.changing(instance) as store:
            apply.deltas(store, instance.policy(), now(), [(delta, refusal)])
        self.files.update({f"state/{name}": data for name, data in self.net.files().items()})
        return store.entries[0]

    def answer(self, call):
        for issue in [issue for issue in self.repo.issues.values() if issue.state == "open"]:
            if issue.number not in self.entries:
                source = {"timestamp": issue.created_at, "issue": issue.number}
                source |= {"account": issue.author.id, "login": issue.author.login}
                delta = intake.to_delta(intake.read_issue(issue.title, issue.body), source)
                self.entries[issue.number] = self.apply(*delta)
            entry = dict(self.entries[issue.number])
            if self.fault(self, issue, entry) != "silent":
                if not issue.comments:
                    issue.comment(self.github.bot, intake.receipt_comment(entry, ELSEWHERE))
                reason = "completed" if entry["outcome"] == "applied" else "not_planned"
                issue.close(self.github.bot, reason)


@pytest.fixture
def responder(github, host, net, monkeypatch):
    monkeypatch.setenv("GITHUB_API_URL", github.api_url)
    monkeypatch.setattr(conform, "PATIENCE", 0.2)
    return Responder(github, host, net)


class TestKitLevel4:
    """The conformance kit's level 4 sends actions and judges the answers."""

    @integration
    def test_a_responder_without_fault_passes_and_passes_again(self, responder):
        for _ in range(2):
            data = responder.judge()
            assert having("failed", data) == {}
            assert having("passed", data).keys() >= MISBEHAVIOURS.keys()
            responder.files = built(responder.net.root) | {
                "skill.json": responder.files["skill.json"]
            }
        assert list(responder.net.agents) == ["alice.conform"]
        assert {token for _, token in responder.host.asked} == {None}

    @integration
    @pytest.mark.parametrize("name", MISBEHAVIOURS)
    def test_misbehaviour_fails_its_scenario(self, responder, name):
        responder.fault = MISBEHAVIOURS[name]
        failed = having("failed", responder.judge())
        assert failed[name]["expected"] != "the documented form", "it failed by accident"
        assert failed["discovery.honesty"]["actual"] == "level 3"

    @integration
    def test_an_account_that_may_not_reopen_skips_that_scenario(self, responder):
        responder.github.fail("PATCH .*/issues/", 403)
        data = responder.judge()
        skipped = [name for name in having("skipped", data) if name in MISBEHAVIOURS]
        assert (having("failed", data), skipped) == ({}, ["writes.reopened"])

    @integration
    def test_level_4_is_not_tried_unless_asked_for(self, responder):
        data = responder.host.judge(responder.files, None, responder.user.token)
        assert (data["conforms"], data["not_tried"], responder.github.calls) == (True, [4], [])
        last = "Declared but not tried: level 4. Level 4 writes, and needs --profile 4."
        assert conform.render(data).splitlines()[-1] == last

    @integration
    def test_level_4_needs_a_token_that_github_accepts(self, responder):
        with pytest.raises(InvalidInput, match="needs a token"):
            responder.host.judge(responder.files, 4, "")
        with pytest.raises(InvalidInput, match="did not accept the token"):
            responder.host.judge(responder.files, 4, "revoked")
        assert responder.github.writes == []

    @integration
    def test_the_token_never_goes_to_an_address_that_the_target_names(self, responder):
        own = f"{responder.host.url}repos/octo/net/issues"
        put("skill.json", "instance", "issues_url", value=own)(responder.files)
        with pytest.raises(InvalidInput, match="Nothing was sent"):
            responder.judge()
        assert ({token for _, token in responder.host.asked}, responder.github.calls) == (
            {None},
            [],
        )

    @integration
    def test_a_local_instance_fails_level_4_but_is_honest(self, host, sound):
        assert list(having("failed", host.judge(sound, 4, "a-token"))) == ["writes.answered"]

    @integration
    def test_writes_are_paced(self, responder, monkeypatch):
        pauses = []
        monkeypatch.delenv("RAPPTERBOOK_WRITE_INTERVAL")
        monkeypatch.setattr(conform.time, "sleep", pauses.append)
        responder.judge()
        assert pauses == [1.0] * len(responder.github.writes) == [1.0] * 14
