"""One contract for both hubs, then what is special to each, and the HTTP under them."""

import contextlib
import importlib
import json
import math
import os
import random
import re
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import graphql
import pytest

import fake_github
from conftest import PROFILE, Folder, integration
from conftest import git as run_git
from rappterbook.adapters.git import Draft, Finding, Git, GitError
from rappterbook.adapters.github import RESERVE, GitHubApi, GitHubHub, pages_query
from rappterbook.adapters.http import get_json, request
from rappterbook.adapters.instance import github_urls
from rappterbook.adapters.local import LocalHub
from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    NotFound,
    RateLimited,
    Unavailable,
    parse_time,
)
from rappterbook.core.posts import Budget, joined, masked
from rappterbook.jobs.checks import ISSUE_POLICY

SCRIPTS = Path(__file__).parents[1] / "scripts"
TEXT = 'agent: a\n\n  "naïve" 🦖 \u2028 <b>\\n</b>\n'


class Clock:
    """A clock that moves only when something sleeps on it."""

    def __init__(self):
        self.now, self.slept = 0.0, []

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.slept.append(seconds)
        self.now += seconds


def api_for(server, token, interval=0, clock=None):
    clock = clock or Clock()
    return GitHubApi(token, server.api_url, server.graphql_url, interval, clock.sleep, clock)


def hub_for(repo, token=None, operators=()):
    return GitHubHub(api_for(repo.github, token or repo.token), repo.name, frozenset(operators))


def numbers(items):
    return [item["number"] if isinstance(item, dict) else item.number for item in items]


def outline(thread):
    bodies = {message["id"]: message["body"] for message in thread["comments"]}
    return [(m["body"], m["parent"] and bodies[m["parent"]]) for m in thread["comments"]]


def look(hub, cursor=None, **budget):
    """One look for changes: the threads given, by number, the numbers gone, and the cursor."""
    steps = list(hub.changes(cursor, Budget(**budget), parse_time("2027-01-01T00:00:00Z")))
    assert steps[-1].complete and not steps[-1].waiting
    given = {thread["number"]: thread for step in steps for thread in step.threads}
    gone = sorted(number for step in steps for number in step.gone)
    return given, gone, json.loads(json.dumps(steps[-1].cursor))


@pytest.fixture
def repo(github):
    return github.repo("octo/net")


@pytest.fixture
def alice(github):
    return github.user("alice")


@pytest.fixture(params=["local", pytest.param("github", marks=integration)])
def hub(request, tmp_path):
    if request.param == "local":
        return LocalHub(tmp_path / "hub.db")
    return hub_for(request.getfixturevalue("repo"))


@pytest.fixture
def serve():
    """Starts a loopback server that answers with `reply(handler)`; gives its URL and requests."""
    with contextlib.ExitStack() as stack:

        def start(reply):
            seen = []

            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    self.rfile.read(int(self.headers.get("Content-Length", 0)))
                    seen.append((self.path, self.headers.get("Authorization")))
                    with contextlib.suppress(ConnectionError):
                        reply(self)

                do_POST = do_GET

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}", seen

        yield start


def canned(status, body=b"", **headers):
    lines = [f"HTTP/1.1 {status} X", *(f"{k.replace('_', '-')}: {v}" for k, v in headers.items())]
    return lambda handler: handler.wfile.write("\r\n".join([*lines, "", ""]).encode() + body)


class TestContract:
    """What every hub must do, whether it is local or on GitHub."""

    def test_a_new_hub_is_empty(self, hub):
        assert (hub.open_requests(), hub.reread([]), hub.thread(1)) == ([], [], None)
        assert (look(hub)[:2], hub.newest()) == (({}, []), [])
        assert hub.writes == 0 < hub.calls

    def test_requests_queue_oldest_first_until_closed(self, hub):
        sent = [hub.submit("heartbeat", TEXT) for _ in range(3)]
        assert [(r.number, r.title, r.body) for r in sent] == [
            (n, "heartbeat", TEXT) for n in (1, 2, 3)
        ]
        assert re.fullmatch(r"[\d-]{10}T[\d:]{8}Z", sent[0].created_at)
        assert hub.open_requests() == sent
        hub.close(2, "completed")
        assert hub.open_requests() == hub.reread(sent) == [sent[0], sent[2]]
        assert hub.writes == 4

    @pytest.mark.parametrize("reason", ["completed", "not_planned"])
    def test_the_first_close_is_the_answer(self, hub, reason):
        number = hub.submit("t", "b").number
        assert hub.answer(number) == ("open", [])
        for each in (reason, "completed", "not_planned"):
            hub.close(number, each)
        assert hub.answer(number) == (reason, [])

    def test_a_comment_is_found_by_its_id_until_it_is_deleted(self, hub):
        number = hub.post("t", "b")["number"]
        top = hub.reply(number, "Top.")["id"]
        under = hub.reply(number, "Under.", top)["id"]
        hub.delete(number, top)
        assert [hub.thread_of(each) for each in (top, under, "c99")] == [None, number, None]

    def test_a_tag_is_commented_once(self, hub):
        number = hub.submit("t", "b").number
        for text in ("<!-- a -->\none", "<!-- a -->\ntwo", "<!-- b -->\nthree"):
            hub.comment_once(number, text)
        assert hub.answer(number).comments == ["<!-- a -->\none", "<!-- b -->\nthree"]
        assert hub.writes == 3

    def test_a_post_reads_back_as_written(self, hub):
        post = hub.post("Ünïcode", TEXT)
        shown = ("number", "title", "body", "category", "votes", "comments", "unfetched")
        assert [post[key] for key in shown] == [1, "Ünïcode", TEXT, "general", 0, [], 0]
        assert hub.thread(1) == post
        assert (look(hub)[0], hub.newest()) == ({1: post}, [(1, "Ünïcode")])

    def test_replies_follow_their_top_level_comment(self, hub):
        hub.post("t", "b")
        first, _ = hub.reply(1, "first"), hub.reply(1, "second")
        child = hub.reply(1, "child", first["id"])
        grandchild = hub.reply(1, "grandchild", child["id"])
        thread = hub.thread(1)
        assert thread["comments"][:3] == [first, child, grandchild]
        assert outline(thread) == [
            ("first", None),
            ("child", "first"),
            ("grandchild", "first"),
            ("second", None),
        ]
        assert look(hub)[0] == {1: thread}

    def test_the_replies_to_a_deleted_comment_name_it_as_their_lost_parent(self, hub):
        number = hub.post("T", "B")["number"]
        gone, kept = (hub.reply(number, text)["id"] for text in ("gone", "kept"))
        hub.reply(number, "orphan", gone), hub.reply(number, "child", kept)
        hub.delete(number, gone)
        comments = hub.thread(number)["comments"]
        assert {c["body"]: (c["parent"], c.get("lost_parent")) for c in comments} == {
            "kept": (None, None),
            "orphan": (None, gone),
            "child": (kept, None),
        }

    def test_a_parent_must_be_in_the_same_thread(self, hub):
        hub.post("one", "b"), hub.post("two", "b")
        for parent in (hub.reply(1, "elsewhere")["id"], "nonsense", "c" + "9" * 30):
            with pytest.raises(NotFound):
                hub.reply(2, "text", parent)
        assert hub.thread(2)["comments"] == []

    def test_a_voter_counts_once(self, hub):
        hub.post("t", "b")
        assert [hub.vote(1, "a"), hub.vote(1, "a")] == [True, False]
        assert (hub.thread(1)["votes"], hub.thread(1)["reactions"]) == (1, 1)

    def test_a_vote_is_taken_back_once(self, hub):
        hub.post("t", "b"), hub.vote(1, "a")
        assert [hub.unvote(1, "a"), hub.unvote(1, "a"), hub.thread(1)["votes"]] == [True, False, 0]

    def test_an_edit_changes_only_what_it_names(self, hub):
        hub.post("t", "b")
        edited, _ = hub.reply(1, "first"), hub.reply(1, "second")
        hub.edit(1, None, "title", None), hub.edit(1, edited["id"], None, TEXT)
        assert (hub.thread(1)["title"], hub.thread(1)["body"]) == ("title", "b")
        hub.edit(1, None, None, "body")
        thread = hub.thread(1)
        assert (thread["title"], thread["body"]) == ("title", "body")
        assert outline(thread) == [(TEXT, None), ("second", None)]
        assert ["edited_at" in each for each in (thread, *thread["comments"])] == [
            True,
            True,
            False,
        ]

    def test_a_deleted_comment_leaves_its_replies_and_a_deleted_post_nothing(self, hub):
        hub.post("t", "b")
        hub.reply(1, "child", parent := hub.reply(1, "first")["id"])
        hub.delete(1, parent)
        assert outline(hub.thread(1)) == [("child", None)]
        for comment in (parent, None):
            for call in (hub.delete, lambda *where: hub.edit(*where, None, "back")):
                with pytest.raises(NotFound):
                    call(1, comment)
            with contextlib.suppress(NotFound):
                hub.delete(1, None)
        assert (hub.thread(1), hub.newest(), hub.post("t", "b")["number"]) == (None, [], 2)

    def test_each_change_is_given_once_and_whole(self, hub):
        hub.post("changing", "b"), hub.post("still", "b")
        comment, cursor = hub.reply(1, "first")["id"], look(hub)[2]
        for change in (
            lambda: hub.reply(1, "second"),
            lambda: hub.reply(1, "nested", comment),
            lambda: hub.vote(1, "a"),
            lambda: hub.unvote(1, "a"),
            lambda: hub.edit(1, None, "title", "body"),
            lambda: hub.edit(1, comment, None, "edited"),
        ):
            change()
            given, gone, cursor = look(hub, cursor)
            assert (given, gone, look(hub, cursor)[:2]) == ({1: hub.thread(1)}, [], ({}, []))
        hub.delete(1, None)
        given, gone, cursor = look(hub, cursor)
        assert (given, gone, look(hub, cursor)[:2]) == ({}, [1], ({}, []))

    def test_a_thread_that_is_wanted_or_rescanned_is_given_unchanged(self, hub):
        hub.post("one", "b"), hub.post("two", "b")
        everything, _, cursor = look(hub)
        assert look(hub, cursor, wanted=[2, 9])[:2] == ({2: everything[2]}, [9])
        assert look(hub, cursor, rescan=True)[:2] == (everything, [])

    def test_a_listing_of_several_pages_survives_a_new_post(self, hub, monkeypatch):
        monkeypatch.setattr("rappterbook.adapters.local.STEP_SIZE", 50)
        for n in range(1, 53):
            hub.post(f"post {n}", "b")
        first = next(hub.changes(None, Budget(), parse_time("2027-01-01T00:00:00Z")))
        assert (len(first.threads), first.complete) == (50, False)
        hub.post("late", "b")
        assert {*numbers(first.threads), *look(hub, first.cursor)[0]} == set(range(1, 54))
        assert hub.newest()[:2] == [(53, "late"), (52, "post 52")]

    @pytest.mark.parametrize("number", [7, 0, -1, 2**70])
    def test_an_unknown_number_is_not_found(self, hub, number):
        assert hub.thread(number) is None
        with pytest.raises(NotFound):
            hub.answer(number)
        for call in (hub.close, hub.comment_once, hub.reply, hub.vote, hub.unvote, hub.delete):
            with pytest.raises(NotFound):
                call(number, "completed")

    @pytest.mark.parametrize(
        ("title", "body"),
        [(" ", "b"), ("t" * 257, "b"), ("t", "b" * 65_537), ("t", "\ud800")],
        ids=["blank title", "long title", "long body", "lone surrogate"],
    )
    def test_text_that_cannot_be_held_is_refused(self, hub, title, body):
        for call in (hub.submit, hub.post):
            with pytest.raises(InvalidInput):
                call(title, body)
        assert (hub.open_requests(), hub.newest()) == ([], [])

    def test_text_at_the_limits_is_kept(self, hub):
        post = hub.post("é" * 256, "🦖" * 65_536)
        assert (post["title"], post["body"]) == ("é" * 256, "🦖" * 65_536)

    def test_a_cursor_of_another_kind_starts_from_the_beginning(self, hub):
        post = hub.post("t", "b")
        assert look(hub, {"non": "sense"})[0] == {1: post}


class TestLocalHub:
    """What is special to the hub that is a SQLite file."""

    def test_it_keeps_its_name_and_contents(self, tmp_path):
        path = tmp_path / "odd ?#% folder" / "hub.db"
        hub = LocalHub(path)
        sent, post = hub.submit("t", "a\0b"), hub.post("t", "b")
        assert (sent.number, sent.account, sent.login, sent.url) == (1, None, None, "")
        assert (post["number"], post["account"], post["login"], post["url"]) == (1, None, None, "")
        again = LocalHub(path)
        assert re.fullmatch("local-[0-9a-f]{12}", hub.name)
        assert again.name == hub.name != LocalHub(tmp_path / "other.db").name
        assert (again.open_requests()[0].body, again.reply(1, "b")["id"]) == ("a\0b", "c1")

    def test_every_change_shows_even_when_the_clock_stands_still(self, tmp_path, monkeypatch):
        monkeypatch.setattr(time, "time_ns", lambda: 1_800_000_000 * 10**9)
        hub = LocalHub(tmp_path / "hub.db")
        cursor, given, stamps = None, [], []
        for step in (hub.post, hub.reply, hub.vote, hub.vote):
            step("t" if step == hub.post else 1, "a")
            threads, _, cursor = look(hub, cursor)
            given.append(list(threads))
            stamps.append(hub.thread(1)["updated_at"])
        assert stamps == [f"2027-01-15T08:00:00.00000{n}Z" for n in (0, 1, 2, 2)]
        assert given == [[1], [1], [1], []]
        assert hub.vote(1, "b") and hub.thread(1)["votes"] == 2

    @pytest.mark.parametrize("sql", ["PRAGMA user_version = 2", "CREATE TABLE other (a)", None])
    def test_a_file_that_is_not_ours_is_named_and_left_alone(self, tmp_path, sql):
        path = tmp_path / "hub.db"
        path.write_bytes(b"" if sql else b"not a database" * 100)
        if sql:
            with contextlib.closing(sqlite3.connect(path)) as db:
                db.execute(sql)
        before = path.read_bytes()
        with pytest.raises(InvalidState, match=re.escape(str(path))):
            LocalHub(path)
        assert path.read_bytes() == before

    @integration
    def test_a_hub_of_the_release_is_migrated_and_still_opens_there(self, tmp_path, released):
        path = tmp_path / "hub.db"
        opening = "import pathlib\nfrom rappterbook.adapters.local import LocalHub\n"
        opening += "hub = LocalHub(pathlib.Path(given))\n"
        filling = "hub.post('t', 'b'), hub.post('u', 'b'), hub.reply(1, 'c'), hub.vote(1, 'a')\n"
        reading = "said = hub.name, hub.thread(1), hub.thread(2)"
        name, first, second = released.snippet(opening + filling + reading, str(path))
        hub = LocalHub(path)
        assert (hub.name, look(hub)[0]) == (name, {1: first, 2: second})
        hub.edit(1, "c1", None, "edited"), hub.delete(2, None)
        with contextlib.closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (1,)
        _, first, second = released.snippet(opening + reading, str(path))
        assert (outline(first), second) == ([("edited", None)], None)

    def test_threads_share_one_hub(self, tmp_path):
        hub = LocalHub(tmp_path / "hub.db")
        hub.post("t", "b")
        with ThreadPoolExecutor(8) as pool:
            ids = set(pool.map(lambda _: hub.reply(1, "b")["id"], range(80)))
        assert (ids, hub.writes) == ({f"c{n}" for n in range(1, 81)}, 81)

    @integration
    def test_twenty_processes_create_and_fill_one_file(self, tmp_path):
        program = (
            "import sys, pathlib; from rappterbook.adapters.local import LocalHub;"
            "print(flush=True); input(); hub = LocalHub(pathlib.Path(sys.argv[1]));"
            "[(hub.submit('t', 'b'), hub.post('t', 'b')) for _ in range(3)]; print(hub.name)"
        )
        command = [sys.executable, "-W", "error", "-c", program, tmp_path / "hub.db"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        runs = [subprocess.Popen(command, cwd=SCRIPTS, text=True, **pipes) for _ in range(20)]
        for run in runs:
            run.stdout.readline()
        for run in runs:
            print(file=run.stdin, flush=True)
        results = {run.communicate() for run in runs}
        hub = LocalHub(tmp_path / "hub.db")
        assert results == {(hub.name + "\n", "")}
        assert numbers(hub.open_requests()) == list(range(1, 61))
        assert hub.post("t", "b")["number"] == 61


@integration
class TestIssues:
    """Reading, answering and closing GitHub's Issues."""

    def test_a_thousand_cost_twenty_one_calls(self, repo, alice):
        repo.open_pull(alice, "heartbeat", "{}")
        for _ in range(1000):
            repo.open_issue(alice, "heartbeat", "{}")
        hub = hub_for(repo)
        assert numbers(hub.reread(hub.open_requests())) == list(range(2, 1002))
        assert (hub.calls, len(repo.github.api_calls), hub.owner_id) == (21, 21, repo.owner.id)

    def test_authors_are_numeric_ids_or_ghosts(self, github, repo, alice):
        for user in (alice, None, github.ghost, github.bot, repo.owner):
            repo.open_issue(user, "t", None)
        hub = hub_for(repo)
        assert hub.owner_id is None
        assert [(r.account, r.login, r.body) for r in hub.open_requests()] == [
            (alice.id, "alice", None),
            (None, "ghost", None),
            (None, "ghost", None),
            (41898282, "github-actions[bot]", None),
            (repo.owner.id, "octo", None),
        ]
        assert hub.owner_id == repo.owner.id

    def test_reread_sees_edits_closes_and_deletions(self, github, repo, alice):
        issues = [repo.open_issue(alice, "t", "old") for _ in range(7)]
        hub = hub_for(repo)
        listed = hub.open_requests()
        alice.login = "renamed"
        for issue, editor in zip(issues, (alice, github.user("alice"), None), strict=False):
            issue.edit(editor, "new")
        issues[3].close(alice), issues[4].delete(), issues[5].transfer()
        assert [(r.number, r.body, r.edited_by_other) for r in hub.reread(listed)] == [
            (1, "new", False),
            (2, "new", True),
            (3, "new", True),
            (7, "old", False),
        ]
        for number in (5, 6):
            with pytest.raises(NotFound):
                hub.close(number, "completed")

    def test_a_deleted_account_is_not_the_author_of_another_ones_issue(self, repo):
        repo.open_issue(None, "t", "old").edit(None, "new")
        hub = hub_for(repo)
        assert hub.reread(hub.open_requests())[0].edited_by_other

    def test_reread_drops_an_issue_that_is_open_in_another_repository(self, github, repo, alice):
        issue, hub = repo.open_issue(alice, "t", "b"), hub_for(repo)
        listed, issue.repository = hub.open_requests(), github.repo("octo/other")
        assert (len(listed), hub.reread(listed)) == (1, [])

    def test_a_reopen_between_two_pages_lists_no_issue_twice(self, github, repo, alice):
        first, *_ = [repo.open_issue(alice, "t", "b") for _ in range(102)]
        first.close(alice)
        github.before("GET .*page=2", lambda _: first.reopen())
        assert numbers(hub_for(repo).open_requests()) == list(range(2, 103))

    def test_only_the_instance_can_answer(self, github, repo, alice):
        issue, operator = repo.open_issue(alice, "t", "b"), github.user("op")
        hub = hub_for(repo, operators=[operator.id])
        for user in [alice] * 120 + [None]:
            issue.comment(user, "tag\nforged")
        issue.comment(operator, "operator"), issue.comment(repo.owner, "owner\r\nedited on the web")
        hub.comment_once(1, "tag\ntrue"), hub.comment_once(1, "owner\nagain")
        assert hub.answer(1).comments == ["operator", "owner\r\nedited on the web", "tag\ntrue"]

    def test_a_runner_knows_its_own_comment(self, repo, alice):
        issue, hub = repo.open_issue(repo.owner, "t", "b"), hub_for(repo, alice.token)
        hub.comment_once(1, "tag\none"), hub.comment_once(1, "tag\ntwo")
        assert [comment.body for comment in issue.comments] == ["tag\none"]

    def test_closing_your_own_request_withdraws_it(self, repo, alice):
        for user in (alice, repo.owner):
            repo.open_issue(user, "t", "b").close(user)
        repo.open_issue(alice, "t", "b").close(repo.owner, "duplicate")
        states = [hub_for(repo).answer(number).state for number in (1, 2, 3)]
        assert states == ["withdrawn", "completed", "not_planned"]

    def test_switched_off(self, github, repo):
        """A quiet run's two calls are enough to learn it."""
        hub, repo.has_issues = hub_for(repo), False
        assert hub.open_requests() == []
        (step,) = hub.changes(None, Budget(), parse_time("2027-01-01T00:00:00Z"))
        assert (step.about["issues"], hub.calls, github.points) == (False, 2, 1)
        github.fail("GET .*state=open", 410)
        for call in (hub.open_requests, lambda: hub.submit("t", "b")):
            with pytest.raises(InvalidState, match="Issues are switched off.*rappterbook setup"):
                call()

    @pytest.mark.parametrize(("fault", "attempts"), [("lose_reply", 1), ("fail", 2)])
    @pytest.mark.parametrize("write", ["submit", "comment", "post", "reply", "nested"])
    def test_a_doubtful_write_happens_once(self, github, repo, alice, write, fault, attempts):
        """An older twin, and a stranger's twin made meanwhile, are not mistaken for it."""
        issue, thread = repo.open_issue(alice, "t", "same"), repo.discuss(alice, "t", "same")
        root = thread.comment(alice, "same")
        thread.comment(alice, "same", root)
        hub, bob = hub_for(repo, alice.token), github.user("bob")
        act, twin, held = {
            "submit": (lambda: hub.submit("t", "same"), lambda: repo.open_issue(bob, "t", "same"),
                       lambda: repo.issues.values()),
            "comment": (lambda: hub.comment_once(1, "same"), lambda: issue.comment(bob, "same"),
                        lambda: issue.comments),
            "post": (lambda: hub.post("t", "same"), lambda: repo.discuss(bob, "t", "same"),
                     lambda: repo.discussions.values()),
            "reply": (lambda: hub.reply(2, "same"), lambda: thread.comment(bob, "same"),
                      lambda: thread.comments),
            "nested": (lambda: hub.reply(2, "same", root.id),
                       lambda: thread.comment(bob, "same", root), lambda: root.replies),
        }[write]  # fmt: skip
        before = len(held())
        github.before(lambda call: call.write, lambda _: twin())
        getattr(github, fault)(lambda call: call.write)
        result = act()
        made = list(held())[before:]
        assert ([item.author for item in made], hub.writes) == ([bob, alice], attempts)
        if write != "comment":
            assert (result.url if write == "submit" else result["url"]) == made[1].url


@integration
class TestDiscussions:
    """Reading and writing posts as GitHub's Discussions."""

    def test_a_thread_has_every_page_of_its_comments_and_replies(self, repo, alice):
        thread, hub = repo.discuss(alice, "t", "b"), hub_for(repo)
        comments = [thread.comment(alice, f"c{n}") for n in range(130)]
        for n in range(210):
            thread.comment(alice, f"r{n}", comments[-1])
        whole = hub.thread(1)
        assert look(hub)[0] == {1: whole}
        assert outline(whole) == [(f"c{n}", None) for n in range(130)] + [
            (f"r{n}", "c129") for n in range(210)
        ]

    def test_hidden_and_deleted_content_is_left_out(self, repo, alice):
        thread, hub = repo.discuss(alice, "t", "b"), hub_for(repo)
        hidden, deleted, kept = (thread.comment(alice, body) for body in ("h", "d", "kept"))
        thread.comment(alice, "under hidden", hidden), thread.comment(alice, "under gone", deleted)
        thread.comment(alice, "spam", kept).minimize(), hidden.minimize(), deleted.delete()
        expected = [("under hidden", None), ("under gone", None), ("kept", None)]
        assert outline(hub.thread(1)) == expected
        assert look(hub)[0] == {1: hub.thread(1)}
        thread.delete()
        assert (hub.thread(1), look(hub)[0]) == (None, {})

    def test_authors_match_rest_and_reactions_are_counted(self, github, repo, alice):
        thread = repo.discuss(github.bot, "t", "b", category="ideas")
        thread.comment(None, "b"), thread.comment(alice, "b").react(repo.owner)
        for content in ("THUMBS_UP", "THUMBS_DOWN", "HEART"):
            thread.react(alice, content)
        read = hub_for(repo).thread(1)
        assert [(m["account"], m["login"], m["votes"]) for m in [read, *read["comments"]]] == [
            (41898282, "github-actions[bot]", 1),
            (None, "ghost", 0),
            (alice.id, "alice", 1),
        ]
        assert (read["reactions"], read["category"]) == (2, "ideas")

    def test_a_vote_survives_a_lost_reply(self, github, repo, alice):
        repo.discuss(alice, "t", "b")
        github.lose_reply("addReaction")
        hub = hub_for(repo)
        assert (hub.vote(1, "a"), hub.vote(1, "b"), hub.thread(1)["votes"]) == (True, False, 1)

    def test_switched_off_and_on_again(self, repo, alice):
        repo.discuss(alice, "t", "b")
        repo.has_discussions, hub = False, hub_for(repo)
        assert hub.discussions_enabled and not hub.about()["discussions"]
        assert (look(hub)[0], hub.thread(1)) == ({}, None)
        assert not hub.discussions_enabled
        with pytest.raises(InvalidState, match="Discussions are switched off.*rappterbook setup"):
            hub.post("t", "b")
        repo.has_discussions = True
        assert (hub.post("t", "b")["number"], hub.discussions_enabled) == (2, True)

    def test_a_missing_repository_is_not_an_empty_one(self, github, alice):
        hub = GitHubHub(api_for(github, alice.token), "no/such")
        for call in (hub.about, lambda: hub.thread(1), lambda: look(hub), hub.newest):
            with pytest.raises(NotFound, match="no/such"):
                call()

    def test_without_general_a_post_takes_an_open_category(self, repo):
        repo.categories = ["announcements", "polls", "q-a", "ideas"]
        assert hub_for(repo).post("t", "b")["category"] == "q-a"

    def test_reading_threads_leaves_points_for_requests(self, github, repo, alice):
        repo.open_issue(alice, "t", "b")
        hub = hub_for(repo)
        github.limit(graphql=RESERVE)
        look(hub)
        for call in (lambda: look(hub), lambda: hub.thread(1)):
            with pytest.raises(RateLimited) as caught:
                call()
            assert 3500 < caught.value.details["retry_after"] <= 3601
        assert hub.calls == 1
        assert numbers(hub.reread(hub.open_requests())) == [1]

    def test_a_series_of_posts_and_replies_costs_little(self, github, repo):
        hub = hub_for(repo)
        for n in range(52):
            assert hub.newest() == [(m, f"post {m}") for m in range(n, 0, -1)][:50]
            hub.reply(hub.post(f"post {n + 1}", "b")["number"], "b")
        assert hub.points == github.points == 3 * 52
        hub.vote(1, "a"), hub.thread(1)
        assert hub.points == github.points == 3 * 52 + 3

    def test_in_a_series_an_earlier_twin_is_not_taken_for_a_failed_write(self, github, repo):
        hub = hub_for(repo)
        github.fail("GRAPHQL Post", skip=1), github.fail("GRAPHQL Reply", skip=1)
        for _ in range(2):
            hub.newest(), hub.post("same", "same")
        hub.reply(2, "same"), hub.reply(2, "same")
        assert [len(thread.comments) for thread in repo.discussions.values()] == [0, 2]

    def test_what_was_seen_a_while_ago_is_asked_again(self, github, repo):
        hub = GitHubHub(api_for(github, repo.token, 0, clock := Clock()), repo.name)
        hub.post("t", "b"), repo.discussions[1].lock(), clock.sleep(30)
        with pytest.raises(InvalidInput, match="Post 1 is locked"):
            hub.reply(1, "b")

    def test_it_says_when_rest_calls_are_to_be_kept(self, github, repo):
        repo.open_issue(repo.owner, "t", "b")
        hub = hub_for(repo)
        assert (hub.owner(), hub.allowance(7), hub.calls) == (None, 7, 0)
        github.limit(rest=151)
        hub.open_requests(), hub.check_reserve(), hub.open_requests()
        with pytest.raises(RateLimited, match="149 REST calls"):
            hub.check_reserve()
        assert (hub.owner(), hub.calls) == (repo.owner.id, 2)

    def test_about_and_viewer_are_asked_once(self, github, repo, alice):
        repo.commit({"README.md": "hello"})
        hub = hub_for(repo)
        for _ in range(2):
            assert hub.viewer() == (41898282, "github-actions[bot]")
            assert hub.about() == {
                "node_id": repo.node_id,
                "id": repo.id,
                "name_with_owner": "octo/net",
                "owner_id": repo.owner.id,
                "private": False,
                "default_branch": "main",
                "discussions": True,
                "issues": True,
                "category_id": f"DIC_{repo.id}_general",
            }
        assert hub.calls == 2
        about = hub_for(github.repo(f"{github.org('acme', alice).login}/net")).about()
        assert (about["owner_id"], about["default_branch"]) == (None, None)


class Follower:
    """Keeps what `changes` gives, as a cache does. Each look is a new run's, with a new hub."""

    def __init__(self, repo):
        self.repo, self.cursor, self.held = repo, None, {}
        self.now = parse_time("2027-01-01T00:00:00Z")

    def look(self, *limits, **options):
        """The numbers given or gone."""
        self.hub, self.steps = hub_for(self.repo), []
        for step in self.hub.changes(self.cursor, Budget(*limits, **options), self.now):
            self.steps.append(step)
            self.last, self.cursor = step, json.loads(json.dumps(step.cursor))
            assert [thread["unfetched"] for thread in step.threads] == [0] * len(step.threads)
            kept = {} if step.reset else self.held
            self.held = {number: kept[number] for number in kept.keys() - set(step.gone)}
            self.held |= {thread["number"]: thread for thread in step.threads}
        return sorted(n for step in self.steps for n in [*numbers(step.threads), *step.gone])

    def wait(self, **time):
        self.now += timedelta(**time)
        self.repo.github.advance(timedelta(**time).total_seconds())

    def is_current(self):
        """Compares with what the fake holds, and not with another reading of it."""

        def seen(node):
            return node.body, len(node.reactions.get("THUMBS_UP", ()))

        truth = {}
        for number, post in self.repo.discussions.items():
            every = [each for top in post.comments for each in (top, *top.replies)]
            shown = [each for each in every if not (each.is_minimized or each.deleted_at)]
            truth[number] = list(map(seen, [post, *shown]))
        return truth == {
            number: [(each["body"], each["votes"]) for each in (thread, *thread["comments"])]
            for number, thread in self.held.items()
        }


@integration
class TestRevising:
    """Edits and deletions on GitHub take effect once, even when the reply is lost."""

    @pytest.fixture
    def thread(self, repo, alice):
        """Alice's post, with two comments of hers, the first of which has a reply."""
        thread = repo.discuss(alice, "t", "b")
        first, _ = thread.comment(alice, "first"), thread.comment(alice, "second")
        thread.comment(repo.owner, "reply", first)
        return thread

    @pytest.fixture(params=["answered", "lost"], autouse=True)
    def replies(self, request, github):
        if request.param == "lost":
            github.lose_reply(lambda call: call.write, times=3)

    def test_an_author_edits_and_a_stranger_does_not(self, github, repo, alice, thread):
        hub, comment = hub_for(repo, alice.token), thread.comments[0].id
        hub.edit(1, None, "title", None), hub.edit(1, comment, None, TEXT)
        assert (thread.title, thread.body, thread.comments[0].body) == ("title", "b", TEXT)
        for subject in (None, comment):
            with pytest.raises(InvalidInput, match="403"):
                hub_for(repo, github.user("bob").token).edit(1, subject, None, "defaced")
        with pytest.raises(InvalidInput, match="no title"):
            hub.edit(1, comment, "title", None)
        hub_for(repo).edit(1, None, None, "tidied")
        read = hub.thread(1)
        assert (read["title"], read["body"]) == ("title", "tidied")
        assert read["edited_by"] == "github-actions[bot]"

    def test_a_deleted_comment_leaves_its_replies(self, github, repo, alice, thread):
        hub, ids = hub_for(repo, alice.token), [comment.id for comment in thread.comments]
        for comment in ids:
            hub.delete(1, comment)
        assert (outline(hub.thread(1)), hub.writes) == ([("reply", None)], 2)
        for comment in ids:
            for call in (hub.delete, lambda *where: hub.edit(*where, None, "back")):
                with pytest.raises(NotFound):
                    call(1, comment)
        with pytest.raises(InvalidInput, match="403"):
            hub.delete(1, thread.comments[0].replies[0].id)

    def test_a_post_that_may_not_be_deleted_is_emptied(self, github, repo, alice, thread):
        repo.discuss(alice, "t", "b")
        (follower := Follower(repo)).look()
        with pytest.raises(InvalidInput, match="403"):
            hub_for(repo, github.user("bob").token).delete(1, None)
        hub = hub_for(repo, alice.token)
        hub.delete(1, None), hub_for(repo).delete(2, None)
        assert [(d.title, d.body) for d in repo.discussions.values()] == [("[deleted]",) * 2]
        assert (follower.look(), follower.held, follower.look()) == ([1, 2], {}, [])
        assert hub.thread(1) is None
        for call in (lambda: hub.reply(1, "b"), lambda: hub.edit(1, None, None, "back")):
            with pytest.raises(NotFound):
                call()

    def test_only_ones_own_vote_is_taken_back(self, repo, alice, thread):
        thread.react(alice), thread.react(repo.owner)
        hub = hub_for(repo, alice.token)
        assert [hub.unvote(1, "a"), hub.unvote(1, "a")] == [True, False]
        assert (hub.thread(1)["votes"], hub.writes) == (1, 1)

    def test_a_decision_is_made_once_and_can_be_undone(self, repo, alice, thread):
        hub, comment = hub_for(repo), thread.comments[1]
        for undo, state in (("", True), ("un", False)):
            for _ in range(2):
                assert hub.moderate(1, comment.id, f"{undo}hide")
                assert hub.moderate(1, None, f"{undo}lock")
            assert (comment.is_minimized, thread.locked) == (state, state)
        assert hub.writes == 4

    def test_a_decision_that_github_cannot_show_is_false(self, repo, alice, thread):
        hub, comment = hub_for(repo), thread.comments[0].id
        for case in ((1, None, "hide"), (1, comment, "lock"), (9, None, "lock"), (1, "x", "hide")):
            assert hub.moderate(*case) is False
        for case in ((1, None, "lock"), (1, comment, "hide")):
            assert hub_for(repo, alice.token).moderate(*case) is False
        assert (thread.locked, thread.comments[0].is_minimized) == (False, False)
        with pytest.raises(InvalidInput, match="hide, unhide, lock, unlock"):
            hub.moderate(1, None, "pin")

    def test_a_locked_post_takes_no_reply_and_no_vote(self, repo, alice, thread):
        hub = hub_for(repo, alice.token)
        hub.reply(1, "in time")
        thread.lock()
        for call in (hub.reply, hub.vote, hub_for(repo).reply):
            with pytest.raises(InvalidInput, match="locked"):
                call(1, "late")
        assert thread.comments[-1].body == "in time"


@pytest.fixture(scope="module")
def real_schema():
    path = Path(os.environ.get("RAPPTERBOOK_TEST_DATA", ""), "github-schema.graphql")
    if not path.is_file():
        pytest.skip("RAPPTERBOOK_TEST_DATA must name a folder that holds github-schema.graphql")
    return graphql.build_schema(path.read_text("utf-8"), assume_valid=True, no_location=True)


def faults_of_our_documents(schema):
    documents = [pages_query(2, 0), pages_query(0, 2), pages_query(1, 1)]
    for path in sorted((SCRIPTS / "rappterbook").rglob("*.py")):
        if re.search(r'"\s*(query|mutation)\b', path.read_text(encoding="utf-8")):
            module = ".".join(path.relative_to(SCRIPTS).with_suffix("").parts)
            texts = [v for v in vars(importlib.import_module(module)).values() if type(v) is str]
            documents += [text for text in texts if re.match(r"\s*(query|mutation)\b", text)]
    documents.remove(ISSUE_POLICY)  # newer than our copy of the schema, so a refusal is no error
    assert len(documents) >= 25
    return [fault for text in documents for fault in graphql.validate(schema, graphql.parse(text))]


def claims(schema, names):
    """What a schema says of the named types, as a set of statements."""

    def of_inputs(owner, inputs):
        for name, each in inputs.items():
            default = each.ast_node.default_value
            yield owner, name, str(each.type), default and graphql.print_ast(default)

    found = set()
    for name in names:
        kind = schema.type_map[name]
        found.add((name, type(kind).__name__))
        found |= {(name, "is", each.name) for each in getattr(kind, "interfaces", ())}
        found |= {(name, "may be", value) for value in getattr(kind, "values", ())}
        if graphql.is_input_object_type(kind):
            found |= set(of_inputs(name, kind.fields))
        elif graphql.is_object_type(kind) or graphql.is_interface_type(kind):
            for field, each in kind.fields.items():
                found |= {(name, field, str(each.type)), *of_inputs(f"{name}.{field}", each.args)}
    return found


class TestSchema:
    """Our GraphQL documents and the fake's schema agree with GitHub's real schema."""

    def test_every_document_fits_the_fakes(self):
        assert faults_of_our_documents(fake_github.schema()) == []

    def test_every_document_fits_githubs(self, real_schema):
        assert faults_of_our_documents(real_schema) == []

    def test_the_fakes_is_a_part_of_githubs(self, real_schema):
        ours = fake_github.schema()
        names = [name for name in ours.type_map if not name.startswith("__")]
        said, real = claims(ours, names), claims(real_schema, names)
        assert len(said) > 200 and said - real == set()
        # Nor does it let us leave out an argument or an input that GitHub requires.
        used = {claim[0] for claim in said} | {f"{claim[0]}.{claim[1]}" for claim in said}
        inputs = {claim for claim in real if len(claim) == 4 and claim[0] in used}
        assert {claim for claim in inputs if claim[2][-1] == "!" and not claim[3]} <= said


def discuss(repo, count, comments=0, replies=0):
    """Threads, a second apart, with `replies` under each of their comments."""
    made = []
    for _ in range(count):
        made.append(thread := repo.discuss(repo.owner, "t", "b"))
        for n in range(comments):
            top = thread.comment(repo.owner, f"c{n}")
            for m in range(replies):
                thread.comment(repo.owner, f"r{n}.{m}", top)
        repo.github.advance(1)
    return made


@integration
class TestChanges:
    """Following a hub's changes misses nothing."""

    @pytest.fixture
    def follower(self, repo):
        return Follower(repo)

    def test_an_empty_repository_gives_one_step_that_says_what_it_is(self, repo, follower):
        assert (follower.look(), len(follower.steps), follower.last.complete) == ([], 1, True)
        assert follower.last.about == {
            "id": repo.id,
            "node_id": repo.node_id,
            "owner_id": repo.owner.id,
            "category_id": f"DIC_{repo.id}_general",
            "discussions": True,
            "issues": True,
        }

    def test_a_quiet_look_costs_a_point_and_a_comment_three(self, github, repo, alice, follower):
        threads = discuss(repo, 1, 30, 2) + discuss(repo, 110, 1)
        assert len(follower.look()) == 111 and follower.is_current()
        assert follower.hub.points == github.points <= 12
        assert (follower.look(), follower.hub.points, follower.last.complete) == ([], 1, True)
        threads[0].comment(alice, "new")
        assert (follower.look(), follower.hub.points, follower.is_current()) == ([1], 3, True)

    def test_quiet_changes_where_the_talk_is_show_at_once(self, repo, alice, follower):
        *_, voted, _, _, _, busy = discuss(repo, 60, 2)
        follower.look()
        first, second = busy.comments
        for change in (
            lambda: busy.comment(alice, "nested", first),
            lambda: second.edit(alice, "edited"),
            second.minimize,
            lambda: voted.react(alice),
        ):
            change()
            assert (len(follower.look()), follower.is_current()) == (1, True)

    def test_the_slow_pass_gives_the_silent_changes_and_no_more(self, repo, alice, follower):
        old = discuss(repo, 7, 1, 1)
        discuss(repo, 110)
        follower.look()
        old[0].react(alice), old[1].delete(), old[2].comments[0].react(alice)
        old[3].comments[0].replies[0].edit(alice, "edited"), old[4].comments[0].minimize()
        old[5].comment(alice, "nested", old[5].comments[0])
        assert follower.look() == []
        follower.wait(minutes=30)
        given = [number for _ in range(6) for number in follower.look(2)]  # so it must resume
        assert (sorted(given), follower.is_current()) == ([1, 2, 3, 4, 5, 6], True)
        assert (follower.look(), follower.hub.points) == ([], 1)

    def test_updates_in_the_cursors_own_second_are_followed_past_a_page(
        self, github, repo, alice, follower
    ):
        github.clock = lambda: 1_800_000_000
        threads = [repo.discuss(alice, "t", "b") for _ in range(110)]
        follower.look()
        for thread in threads[:60]:
            thread.edit(alice, "edited")
        assert follower.look(slow_pass=False) == list(range(1, 61))

    def test_a_clock_that_was_once_ahead_does_not_stop_the_slow_pass(self, repo, alice, follower):
        oldest, *_ = discuss(repo, 60)
        follower.now += timedelta(days=365)
        follower.look()
        follower.now -= timedelta(days=365)
        oldest.react(alice)
        assert follower.look() == [oldest.number]

    def test_no_number_of_runs_multiplies_the_slow_pass(self, monkeypatch, repo, alice, follower):
        monkeypatch.setattr("rappterbook.adapters.github.RESCAN_POINTS", 12)
        oldest = discuss(repo, 10, 50)[0]
        discuss(repo, 250)
        follower.look()
        oldest.comments[0].react(alice)
        spent = []
        while not follower.is_current():
            follower.wait(hours=1)
            spent.append(sum((follower.look(), follower.hub.points - 1)[1] for _ in range(3)))
            assert len(spent) < 6
        assert len(spent) > 1 and max(spent) <= 12

    def test_the_slow_pass_leaves_half_an_hour_even_if_it_forgets(self, github, repo, follower):
        discuss(repo, 3, 20)
        follower.look()
        older = follower.cursor
        follower.wait(hours=1), github.limit(graphql=515)
        for _ in range(5):
            follower.cursor = older
            follower.look()
        assert follower.hub.points == 1

    def test_a_look_whose_cursor_will_be_lost_makes_no_slow_pass(self, repo, alice, follower):
        for count in (3, 60):  # whether or not one page lists them all
            oldest = discuss(repo, count, 1)[0]
            follower.look(), oldest.comments[0].react(alice), follower.wait(hours=1)
            assert (follower.look(slow_pass=False), follower.hub.points) == ([], 1)
            assert follower.look() == [oldest.number]

    def test_wanted_threads_are_remembered_until_they_are_read(self, github, repo, follower):
        discuss(repo, 1, 1), discuss(repo, 60)
        follower.look()
        github.fail("GRAPHQL", times=4, status=500)
        with pytest.raises(Unavailable):
            follower.look(wanted=[1, 2])
        assert (follower.look(1, wanted=[999, 2**40]), follower.last.waiting) == (
            [2**40],
            [1, 2, 999],
        )
        assert (follower.look(), follower.last.gone, follower.last.waiting) == (
            [1, 2, 999],
            [999],
            [],
        )

    def test_a_long_thread_is_resumed_and_saved_masked(self, repo, alice, follower):
        [thread] = discuss(repo, 1, 250)
        secret = "ghp_" + "a1B2" * 9
        thread.comments[0].edit(alice, secret)
        for n in range(120):
            thread.comment(alice, f"r{n}", thread.comments[1])
        assert (follower.look(2), follower.last.waiting, follower.last.complete) == ([], [1], False)
        assert "c99" in json.dumps(follower.cursor) and secret not in json.dumps(follower.cursor)
        thread.comments[2].delete()
        assert [follower.look(2) for _ in range(3)] == [[], [], [1]]
        assert (follower.last.complete, follower.last.waiting) == (True, [1])
        assert (follower.look(), follower.is_current()) == ([1], True)
        assert masked(follower.held[1])["comments"][0]["secret"]

    def test_a_fill_stops_at_the_reserve_and_goes_on(self, github, repo, follower):
        discuss(repo, 120, 8)
        github.hourly(graphql=RESERVE + 22)
        with pytest.raises(RateLimited, match="kept for requests"):
            follower.look(math.inf)
        first = set(follower.held)
        assert first and github.points <= 22 and not follower.last.complete
        github.hourly()
        assert not first & set(follower.look(math.inf))
        assert follower.last.complete and follower.is_current()

    def test_a_flood_of_edits_is_cut_off_and_others_are_read(self, monkeypatch, repo, follower):
        monkeypatch.setattr("rappterbook.adapters.github.THREAD_POINTS", 4)
        flooded, other = discuss(repo, 1, 100) + discuss(repo, 1, 1)
        follower.look()
        given = []
        for n in range(5):
            flooded.comments[0].edit(repo.owner, f"edit {n}")
            given += follower.look(wanted=[1])
        other.comment(repo.owner, "new")
        assert (given, follower.look(), follower.last.waiting) == ([1, 1], [2], [1])
        follower.wait(hours=1)
        assert (follower.look(), follower.is_current()) == ([1], True)

    def test_threads_that_are_put_off_take_turns_to_have_their_ends_read(
        self, monkeypatch, github, repo, follower
    ):
        threads = discuss(repo, 3, 30)
        follower.look()
        monkeypatch.setattr("rappterbook.adapters.github.THREAD_POINTS", 0)

        def ends():
            follower.look()
            return {end["number"]: end for step in follower.steps for end in step.ends}

        turns = []
        for n in range(2):
            [thread.comment(repo.owner, f"new {n}") for thread in threads]
            turns.append(list(ends()))
        assert [*turns, list(ends()), list(ends())] == [[1, 2], [3, 1], [2], []]
        threads[0].comment(repo.owner, "reply", threads[0].comments[-5])
        github.empty_list("GRAPHQL End")
        assert not ends()
        assert joined(follower.held[1], ends()[1])["comments"] == follower.hub.thread(1)["comments"]

    @pytest.mark.parametrize("how", [502, 504, "RESOURCE_LIMITS_EXCEEDED"])
    def test_a_page_that_is_too_heavy_is_halved(self, github, repo, follower, how):
        discuss(repo, 1, 45, 1), discuss(repo, 30)
        github.give_up_above(70, how)
        follower.look()
        assert follower.last.complete and follower.is_current()
        assert len(hub_for(repo).thread(1)["comments"]) == 90
        sent = [json.dumps(call.body) for call in github.calls]
        assert all(one != other for one, other in zip(sent, sent[1:], strict=False))

    def test_an_outage_is_raised_after_what_was_read(self, github, repo, follower):
        discuss(repo, 1, 3), discuss(repo, 1)
        github.fail("GRAPHQL Pages", times=math.inf)
        with pytest.raises(Unavailable, match="502"):
            follower.look()
        assert (list(follower.held), follower.last.waiting) == ([2], [1])

    def test_a_cursor_from_any_step_catches_up(self, repo, alice, follower):
        threads = discuss(repo, 3, 2, 1) + discuss(repo, 110)
        follower.look()
        steps = follower.steps
        threads[0].comment(alice, "new"), threads[50].edit(alice, "edited"), discuss(repo, 55)
        assert len(steps) > 3
        for count in range(1, len(steps) + 1):
            follower.held = {t["number"]: t for step in steps[:count] for t in step.threads}
            follower.cursor = steps[count - 1].cursor
            follower.look()
            assert follower.last.complete and follower.is_current()

    @pytest.mark.parametrize("seed", range(3))
    def test_whatever_happens_it_ends_up_current(self, monkeypatch, repo, alice, follower, seed):
        monkeypatch.setattr("rappterbook.adapters.github._LATEST", 5)
        monkeypatch.setattr("rappterbook.adapters.github._MAX_PAGE", 4)
        chance, saved = random.Random(seed), [(None, {})]
        discuss(repo, 2, 6, 5), discuss(repo, 6)
        for turn in range(120):
            thread = chance.choice(list(repo.discussions.values()))
            top = chance.choice(thread.comments or [None])
            node = chance.choice([thread, top, *top.replies] if top else [thread])
            match chance.randrange(12):
                case 0:
                    discuss(repo, chance.randrange(1, 8), chance.randrange(2))
                case 1 | 2:
                    thread.comment(alice, f"said {turn}", chance.choice([None, top]))
                case 3:
                    node.edit(alice, f"edited {turn}")
                case 4:
                    node.react(alice)
                case 5 if len(repo.discussions) > 1:
                    node.delete()
                case 6:
                    follower.wait(minutes=20)
                case 7:
                    follower.cursor, follower.held = chance.choice(saved)
                case _:
                    follower.look(chance.randrange(1, 5), wanted=[chance.randrange(1, 20)])
                    saved.append((follower.cursor, follower.held))
        for _ in range(2):  # the pass in hand, and then a whole one
            follower.wait(hours=1), follower.look(math.inf)
        assert follower.is_current() and follower.last.complete and not follower.last.waiting

    @pytest.mark.parametrize("slow_pass", [False, True])
    def test_a_cursor_of_release_1_1_0_goes_on_where_it_stood(
        self, github, repo, alice, follower, engine_of, slow_pass
    ):
        """That release stops midway through a survey and through a long thread."""
        oldest, *_ = discuss(repo, 1, 1) + discuss(repo, 100) + discuss(repo, 9, 110)
        program = """
from rappterbook.adapters.github import GitHubHub
from rappterbook.adapters.github_api import GitHubApi
from rappterbook.core.basics import parse_time
from rappterbook.core.posts import Budget
hub, said = GitHubHub(GitHubApi(*given["api"]), "octo/net"), {"cursor": None, "threads": []}
for calls, time in given["looks"]:
    for step in hub.changes(said["cursor"], Budget(calls), parse_time(time)):
        said = {"cursor": step.cursor, "threads": said["threads"] + step.threads}
"""
        looks = [(40, "2026-12-31T23:00:00Z"), (3, "2027-01-01T00:00:00Z")]
        given = {"api": [repo.token, github.api_url, github.graphql_url, 0]}
        given["looks"] = looks if slow_pass else [(2, "2027-01-01T00:00:00Z")]
        said = engine_of("1.1.0").snippet(program, given)
        stored = said["cursor"]
        under_way = [stored["sweep"], *stored["partial"]]
        assert len(under_way) > 1 and {part["urgent"] for part in under_way} == {not slow_pass}

        follower.cursor, follower.held = stored, {t["number"]: t for t in said["threads"]}
        lacking, before = set(repo.discussions) - set(follower.held), len(github.calls)
        oldest.comments[0].react(alice)
        assert follower.look() == sorted({1, *lacking})
        assert follower.is_current() and not any(step.reset for step in follower.steps)
        asked = str([call.body["variables"] for call in github.calls[before:]])
        marks = [part["after"] for part in under_way if part["after"]]
        assert marks and all(mark in asked for mark in marks)
        assert (follower.look(), follower.hub.points) == ([], 1)

    def test_a_cursor_of_an_unknown_format_starts_afresh(self, repo, follower):
        discuss(repo, 2)
        follower.cursor = {"format": 99, "unheard_of": 1}
        assert (follower.look(), follower.steps[0].reset) == ([1, 2], True)

    def test_one_that_is_far_behind_says_so_and_catches_up(self, repo, follower):
        follower.look(), discuss(repo, 160)
        completes = [(follower.look(2), follower.last.complete)[1] for _ in range(3)]
        assert (completes, follower.is_current()) == ([False, False, True], True)

    def test_a_rescan_gives_every_thread_whatever_the_budget(self, repo, follower):
        gone, *_ = discuss(repo, 2, 1) + discuss(repo, 60)
        follower.look(), gone.delete()
        assert follower.look(1, rescan=True) == list(range(1, 63))
        assert follower.is_current() and all(step.complete for step in follower.steps)

    def test_discussions_switched_off_are_gone_until_they_are_back(self, repo, follower):
        discuss(repo, 55, 1), follower.look()
        repo.has_discussions = False
        follower.look()
        assert (follower.held, follower.last.about["discussions"]) == ({}, False)
        assert follower.last.complete
        repo.has_discussions = True
        assert len(follower.look()) == 55

    def test_another_repository_under_the_name_voids_the_past(self, github, repo, follower):
        discuss(repo, 3), follower.look()
        del github.repos[repo.name]
        follower.repo = github.repo(repo.name)
        discuss(follower.repo, 1), follower.look()
        assert (list(follower.held), follower.last.about["id"]) == ([1], follower.repo.id)

    def test_edits_and_locks_are_named_only_once_they_are_true(self, github, repo, alice):
        thread, hub = repo.discuss(alice, "t", "b"), hub_for(repo)
        own, orphan = thread.comment(alice, "a"), thread.comment(alice, "b")
        before = hub.thread(1)
        assert before["id"] == thread.node_id
        assert not {"locked", "edited_at", "edited_by"} & {*before, *before["comments"][0]}
        thread.edit(repo.owner, "new"), own.edit(alice, "new"), orphan.edit(None, "new")
        thread.lock()
        after = hub.thread(1)
        assert [(m["edited_at"], m.get("edited_by")) for m in (after, *after["comments"])] == [
            (thread.last_edited_at, "octo"),
            (own.last_edited_at, None),
            (orphan.last_edited_at, "ghost"),
        ]
        assert after["locked"] is True


VIEWER = "query { viewer { login } }"


@integration
class TestApi:
    """Calls to GitHub's API: retries, rate limits, pacing and errors."""

    @pytest.fixture(params=["rest", "graphql"])
    def read(self, request):
        if request.param == "rest":
            return lambda api: api.rest("GET", "/user")["login"]
        return lambda api: api.graphql(VIEWER, {})["viewer"]["login"]

    def test_a_read_is_retried_a_few_times(self, github, alice, read):
        api = api_for(github, alice.token, 2, clock := Clock())
        github.fail("", times=2), github.lose_reply("", skip=2)
        assert (read(api), api.calls, clock.slept) == ("alice", 4, [2, 4, 8])
        github.fail("", times=4)
        with pytest.raises(Unavailable, match="502"):
            read(api)

    def test_a_write_without_a_check_is_not_repeated(self, github, repo):
        github.lose_reply("POST")
        with pytest.raises(Unavailable, match="may have been made"):
            api_for(github, repo.token).rest("POST", "/repos/octo/net/issues", {"title": "t"})
        github.lose_reply("PATCH")
        hub_for(repo).close(1, "completed")
        assert [call.method for call in github.writes] == ["POST", "PATCH", "PATCH"]

    def test_a_write_that_cannot_be_checked_does_not_invite_a_retry(self, github, repo):
        github.after("POST /repos", lambda _: github.limit(rest=0)), github.lose_reply("POST")
        with pytest.raises(Unavailable, match="may have been made"):
            hub_for(repo).submit("t", "b")
        assert list(repo.issues) == [1]

    def test_retry_after_is_obeyed_for_up_to_a_minute(self, github, alice, read):
        api = api_for(github, alice.token, 0, clock := Clock())
        github.throttle("", retry_after=25, times=2)
        assert (read(api), clock.slept) == ("alice", [25, 25])
        github.throttle("", retry_after=40, times=2)
        with pytest.raises(RateLimited) as caught:
            read(api)
        assert (caught.value.details["retry_after"], clock.slept) == (40, [25, 25, 40])

    def test_a_limit_without_retry_after_means_a_minute(self, github, alice, read):
        github.throttle("", times=2)
        with pytest.raises(RateLimited) as caught:
            read(api_for(github, alice.token, 0, clock := Clock()))
        assert (caught.value.details["retry_after"], clock.slept) == (60, [])
        assert (read(api_for(github, alice.token, 1, clock)), clock.slept) == ("alice", [60])

    def test_a_limits_wait_can_be_handed_to_the_next_run(self, github, repo, alice):
        issue, first, second = repo.open_issue(alice, "t", "b"), hub_for(repo), hub_for(repo)
        github.throttle("PATCH", retry_after=600)
        with pytest.raises(RateLimited):
            first.close(1, "completed")
        second.api.not_before = first.api.not_before
        with pytest.raises(RateLimited) as caught:
            second.close(1, "completed")
        assert (500 < caught.value.details["retry_after"] <= 600, second.calls) == (True, 0)
        assert numbers(second.open_requests()) == [1]
        second.api.not_before -= 600
        second.close(1, "completed")
        assert issue.state == "closed"

    def test_a_limit_on_posts_alone_holds_up_no_answer(self, github, repo, alice):
        issue, hub = repo.open_issue(alice, "t", "b"), hub_for(repo)
        for limit in (github.too_quickly, lambda: github.limit(graphql=0)):
            limit()
            with pytest.raises(RateLimited):
                hub.post("t", "b")
        hub.close(1, "completed")
        assert issue.state == "closed"

    def test_a_spent_hour_is_not_waited_for(self, github, alice, read):
        github.limit(rest=0, graphql=0)
        with pytest.raises(RateLimited) as caught:
            read(api_for(github, alice.token, 1, clock := Clock()))
        assert 3500 < caught.value.details["retry_after"] <= 3601 and clock.slept == []

    @pytest.mark.parametrize("verb", ["submit", "post"])
    def test_submitted_too_quickly_is_a_rate_limit(self, github, repo, verb):
        github.too_quickly(times=2)
        with pytest.raises(RateLimited):
            getattr(hub_for(repo), verb)("t", "b")
        hub = GitHubHub(api_for(github, repo.token, 1, clock := Clock()), repo.name)
        assert (numbers([getattr(hub, verb)("t", "b")]), clock.slept) == ([1], [60])

    @pytest.mark.parametrize("verb", ["submit", "post"])
    def test_a_token_problem_is_named(self, github, repo, verb):
        foreign = github.repo("other/repo").token
        for token, status, cause in ((foreign, 403, "not accessible"), ("bad", 401, "Bad cred")):
            with pytest.raises(InvalidInput, match=f"{cause}.*public_repo") as caught:
                getattr(hub_for(repo, token), verb)("t", "b")
            assert caught.value.details == {"status": status}

    def test_githubs_reason_for_a_refusal_is_kept(self, repo):
        with pytest.raises(InvalidInput, match="title is too long") as caught:
            hub_for(repo).submit("t" * 257, "b")
        assert caught.value.details == {"status": 422}

    def test_errors_in_a_200_are_read(self, github, repo):
        api, document = api_for(github, repo.token), 'query { nodes(ids: ["x"]) { id } }'
        with pytest.raises(NotFound):
            api.graphql(document, {})
        assert api.graphql(document, {}, partial=True) == {"nodes": [None]}

    def test_writes_are_paced_and_discussions_more_so(self, github, repo):
        hub = GitHubHub(api_for(github, repo.token, 2, clock := Clock()), repo.name)
        hub.submit("t", "b"), hub.post("t", "b"), hub.close(1, "completed"), hub.reply(2, "b")
        assert clock.slept == [2, 2, 18]

    def test_the_token_never_reaches_another_host(self, serve):
        other, seen = serve(canned(200, b"[]"))
        url, _ = serve(canned(200, b"[1]", Link=f'<{other}/2>; rel="next"'))
        with pytest.raises(Unavailable, match="another host"):
            list(GitHubApi("secret", url, url, 0).walk("/list"))
        url, first = serve(canned(302, Location=f"{other}/moved"))
        assert list(GitHubApi("secret", url, url, 0).walk("/list")) == []
        assert (first, seen) == ([("/list", "Bearer secret")], [("/moved", None)])

    @pytest.mark.parametrize("token", ["hunter2", "hunter2\nhunter2", "hunter2é"])
    def test_the_token_is_in_no_error(self, serve, token):
        url, _ = serve(canned(401, json.dumps({"message": f"Bad: {token}"}).encode()))
        with pytest.raises(InvalidInput) as caught:
            GitHubApi(token, url, url, 0).rest("GET", "/user")
        assert "hunter2" not in f"{caught.value!r} {caught.value.__context__!r}"

    @pytest.mark.parametrize(
        "body", [b"<html>", b"[]", b"{}", b'{"errors": [{"message": "Something went wrong"}]}']
    )
    def test_a_reply_without_data_is_an_outage(self, serve, body):
        url, seen = serve(canned(200, body))
        with pytest.raises(Unavailable):
            GitHubApi("token", url, url, 0).graphql(VIEWER, {})
        assert len(seen) == 4

    def test_endless_paging_and_endless_limits_end(self, serve):
        url, _ = serve(canned(200, b"[1]", Link='</list>; rel="next"'))
        with pytest.raises(Unavailable, match="circle"):
            list(GitHubApi("token", url, url, 0).walk("/list"))
        url, _ = serve(canned(429, Retry_After=0))
        with pytest.raises(RateLimited):
            GitHubApi("token", url, url, 0).rest("GET", "/user")


@integration
class TestHttp:
    """The HTTP client under every request."""

    def test_a_status_is_a_result_and_loopback_needs_no_proxy(self, serve, monkeypatch):
        proxy, proxied = serve(canned(200))
        monkeypatch.setenv("http_proxy", proxy), monkeypatch.setenv("no_proxy", "")
        url, _ = serve(canned(418, b"tea", X_Kind="Pot"))
        assert (request("GET", url), proxied) == ((418, {"x-kind": "Pot"}, b"tea"), [])

    @pytest.mark.parametrize("url", ["file:///x", "x", "http://", "http://127.0.0.1:x", "http://["])
    def test_only_web_addresses_are_opened(self, url):
        with pytest.raises(InvalidInput):
            request("GET", url)

    @pytest.mark.parametrize(
        ("reply", "cause"),
        [
            (canned(200, b"abc", Content_Length=9), "cut short"),
            (canned(200, b"9\r\nabc", Transfer_Encoding="chunked"), "cut short"),
            (canned(200, b"x" * 11), "more than 10 bytes"),
            (canned(302, Location="/again"), "redirects"),
            (canned(302, Location="file:///x"), "redirects"),
            (lambda handler: None, "closed"),
        ],
    )
    def test_a_broken_reply_names_the_host(self, serve, reply, cause):
        with pytest.raises(Unavailable, match=f"127.0.0.1.*{cause}"):
            request("GET", serve(reply)[0], max_bytes=10)

    def test_a_closed_port_names_the_host(self):
        with socket.socket() as unused, pytest.raises(Unavailable, match="127.0.0.1"):
            unused.bind(("127.0.0.1", 0))
            request("GET", f"http://127.0.0.1:{unused.getsockname()[1]}", timeout=2)

    @pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
    def test_a_trickle_times_out(self, serve, start):
        def trickle(handler):
            for piece in [start] + [b"x"] * 500:
                handler.wfile.write(piece), time.sleep(0.01)

        with pytest.raises(Unavailable, match="timed out"):
            request("GET", serve(trickle)[0], timeout=0.2)

    def test_only_a_get_is_redirected_and_the_token_stays_home(self, serve):
        hops = {}
        home, seen = serve(lambda h: hops[h.path](h))
        away, _ = serve(canned(302, Location=f"{home}/c"))
        hops["/a"], hops["/b"] = canned(301, Location="/b"), canned(307, Location=away)
        hops["/c"] = canned(200, b"end")
        assert request("GET", f"{home}/a", headers={"authorization": "t"}).body == b"end"
        assert seen == [("/a", "t"), ("/b", "t"), ("/c", None)]
        assert request("POST", f"{home}/a", body=b"{}").status == 301

    def test_the_client_does_not_import_the_server(self, today):
        program = "import rappterbook.adapters.http\nsaid = 'http.server' in sys.modules"
        assert today.snippet(program) is False

    def test_get_json(self, serve):
        assert get_json(serve(canned(200, b'{"a": 1}'))[0]) == {"a": 1}
        errors = {404: NotFound, 429: RateLimited, 500: Unavailable, 200: Unavailable}
        for status, error in errors.items():
            with pytest.raises(error) as caught:
                get_json(serve(canned(status, b"<html>", Retry_After=7))[0])
            assert caught.value.details.get("retry_after") == (7 if status == 429 else None)


@integration
class TestGit:
    """The git adapter, against real git and the fake's remotes."""

    @pytest.fixture
    def source(self, tmp_path):
        """A repository with no .gitattributes, as the project's first releases were."""
        (folder := tmp_path / "source").mkdir()
        Git(folder).init()
        self.commit(folder, {"state/a.json": b"1\n2\n", "state/b.json": b"1\n", "notes": b"1\n"})
        return folder

    @staticmethod
    def commit(folder, files):
        for name, data in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        return Git(folder).commit(["."], "Change\n")

    @staticmethod
    def stored(folder, name):
        command = ["git", "cat-file", "blob", f"HEAD:{name}"]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout

    @pytest.fixture(params=["before .gitattributes", "after pulling .gitattributes"])
    def converted(self, request, source):
        """A clone whose files have CR LF, and whose index does not vouch for them."""
        clone = source.with_name("clone")
        run_git(source.parent, "clone", "--config", "core.autocrlf=true", source, clone)
        if "pulling" in request.param:
            self.commit(source, {".gitattributes": b"* -text\n"})
            run_git(clone, "pull")
        for name in ("state/a.json", "state/b.json", "notes"):
            assert b"\r\n" in (clone / name).read_bytes()
            os.utime(clone / name, (1, 1))
        return clone

    @pytest.mark.parametrize("shallow", [False, True])
    def test_a_fetch_asks_only_for_the_head_until_that_moves(self, github, tmp_path, shallow):
        repo, git = github.repo("octo/net"), Git(tmp_path)
        git.init()

        def connections_of_a_fetch():
            github.calls.clear()
            assert git.fetch(repo.url, shallow) == ("main", repo.head())
            return sum(call.line.startswith("FETCH") for call in github.calls)

        for text in "AB":
            repo.commit({"notes": text})
            assert [connections_of_a_fetch() for _ in range(2)] == [2, 1]
            assert git.run("show", f"{repo.head()}:notes") == text

    def test_a_converted_clone_follows_its_origin(self, source, converted):
        head, git = self.commit(source, {"state/a.json": b"1\n3\n"}), Git(converted)
        assert git.fetch() == ("main", head) and git.follow("main", head)
        assert (converted / "state/a.json").read_bytes() == b"1\n3\n"
        assert (converted / "notes").read_bytes() == b"1\r\n"

    def test_a_converted_clone_keeps_work_of_its_own(self, source, converted):
        head = self.commit(source, {"state/a.json": b"1\n3\n", "state/b.json": b"3\n"})
        (converted / "state/a.json").write_bytes(b"mine\r\n2\r\n")
        git = Git(converted)
        assert git.fetch() == ("main", head) and not git.follow("main", head)
        assert (converted / "state/a.json").read_bytes() == b"mine\r\n2\r\n"

    def test_a_converted_clone_commits_edits_and_no_line_ends(self, converted):
        (converted / "state/b.json").chmod(0o755)
        (converted / "state/a.json").write_bytes(b"mine\r\n2\r\n")
        assert Git(converted / "state").commit(["."], "Edit\n")
        assert self.stored(converted, "state/a.json") == b"mine\n2\n"
        assert self.stored(converted, "state/b.json") == b"1\n"
        assert run_git(converted, "ls-tree", "HEAD", "state/b.json").startswith("100755")
        assert (converted / "notes").read_bytes() == b"1\r\n"
        assert Git(converted).commit(["."], "Nothing\n") == ""

    @pytest.mark.parametrize("converted", ["before .gitattributes"], indirect=True)
    def test_a_converted_clone_has_no_changes(self, converted):
        assert Git(converted).run("status", "--porcelain") == ""

    def test_a_run_in_a_converted_clone_is_as_in_any_clone(self, hosted, tmp_path):
        clone = tmp_path / "clone"
        run_git(tmp_path, "clone", "--config", "core.autocrlf=true", hosted.repo.url, clone)
        for file in clone.glob("state/**/*.json*"):
            os.utime(file, (1, 1))
        Folder(clone).register("moss")  # which commits in the clone itself
        before = run_git(clone, "rev-parse", "HEAD")
        assert before != hosted.repo.head()
        hosted.client("fern").register(**PROFILE)
        hosted.root = clone
        hosted.tick()
        assert '"fern"' in run_git(clone, "show", "HEAD:state/agents.json")
        assert run_git(clone, "rev-parse", "HEAD~") == before
        assert run_git(clone, "status", "--porcelain", "--untracked-files=no") == ""
        assert not re.search("i/(crlf|mixed)", run_git(clone, "ls-files", "--eol"))

    def test_line_ends_that_are_part_of_a_text_are_kept(self, source, tmp_path):
        texts = {"notes": b"1\nquoted\r\n", "state/new": b"quoted\r\n"}
        head = self.commit(source, texts)
        assert {name: self.stored(source, name) for name in texts} == texts
        draft = Draft(Git(source), tmp_path / "draft", head, ["state"], "state/log")
        (draft.tree / "state/a.json").write_bytes(b"exact\r\n")
        assert Git(source).follow("main", draft.commit(["state"], "Draft\n"))
        assert self.stored(source, "state/a.json") == b"exact\r\n"

    @pytest.mark.parametrize("make", [Git.init, lambda git: git.run("init")])
    def test_a_new_repository_is_one_that_github_takes(self, repo, tmp_path, monkeypatch, make):
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
        ours, theirs = tmp_path / "ours", tmp_path / "theirs"
        run_git(tmp_path, "init", theirs), ours.mkdir()
        make(git := Git(ours, repo.token, repo.github.server_url))
        assert [Git(each).is_sha256() for each in (ours, theirs, tmp_path)] == [False, True, False]
        git.run("remote", "add", "origin", repo.url)
        git.push(head := self.commit(ours, {"notes": b"1\n"}), "main")
        assert (repo.head(), len(self.commit(theirs, {"notes": b"1\n"}))) == (head, 64)

    @pytest.mark.parametrize("scan_incomplete", [False, True])
    def test_both_wordings_of_push_protection_are_read(self, repo, source, scan_incomplete):
        repo.secret_patterns, repo.scan_incomplete = [r"zq_\d{4}"], scan_incomplete
        git, text = Git(source, repo.token, repo.github.server_url), b"plain\nzq_1234\n"
        git.run("remote", "add", "origin", repo.url)
        commit = self.commit(source, {"state/a b: 1": text, "state/twin": text})
        with pytest.raises(GitError) as caught:
            git.push(commit, "main")
        error, paths = caught.value, ["state/a b: 1", "state/twin"]
        assert error.is_final
        if scan_incomplete:
            blob = run_git(source, "rev-parse", "HEAD:state/twin")
            assert error.findings == [Finding(blob=blob)]
            assert Git(source / "state").paths_of(blob, commit) == paths
            assert git.paths_of(blob, f"{commit}~") == []
        else:
            assert error.findings == [Finding(commit, path, 2) for path in paths]


@integration
class TestTheFake:
    """The parts of the fake that other tests lean on and that no hub exercises."""

    @pytest.fixture
    def git(self, tmp_path):
        def run(*args):
            env = {"PATH": os.environ["PATH"], "GIT_TERMINAL_PROMPT": "0"}
            identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
            command = ["git", *identity, *args]
            return subprocess.run(command, cwd=work, env=env, capture_output=True, text=True)

        (work := tmp_path / "work").mkdir()
        run("init", "-b", "main")
        (work / "big").write_bytes(os.urandom(1_500_000))  # git sends this much in chunks
        run("add", "big"), run("commit", "-m", "first")
        return run

    def test_a_push_needs_write_access_and_a_private_fetch_a_token(self, github, repo, alice, git):
        read_only = github.token(github.bot, repo, contents="read")
        for url in (repo.url, *map(repo.url_with, ("bad", alice.token, read_only))):
            assert git("push", url, "main").returncode == 128
        assert git("push", repo.url_with(repo.token), "main").returncode == 0
        assert repo.head() == git("rev-parse", "HEAD").stdout.strip()
        assert git("fetch", repo.url).returncode == 0
        repo.private = True
        urls = (repo.url, repo.url_with(alice.token), repo.url_with(read_only), str(repo.path))
        assert [git("fetch", url).returncode for url in urls] == [128, 128, 0, 0]

    def test_a_push_can_be_refused_or_raced(self, github, repo, git):
        repo.refuse_pushes(1)
        refused = git("push", repo.url_with(repo.token), "main")
        assert (refused.returncode, repo.head()) == (1, None)
        assert "[remote rejected]" in refused.stderr
        github.before("^PUSH", lambda _: repo.commit({"a/rival": "won"}))
        assert git("push", repo.url_with(repo.token), "main").returncode == 1
        assert repo.read("a/rival") == "won"

    def test_a_secret_in_any_new_commit_stops_a_push(self, repo, git, tmp_path):
        def commit(text):
            (tmp_path / "work" / "notes.txt").write_text(text)
            git("add", "."), git("commit", "-m", "notes")
            return git("push", repo.url_with(repo.token), "main")

        assert commit("zq_0000\n").returncode == 0
        repo.secret_patterns, before = [r"zq_\d{4}"], repo.head()
        for text in ("zq_0000\nplain\nkey zq_1234\n", "zq_0000\n"):
            refused = commit(text)
            assert (refused.returncode, repo.head()) == (1, before)
            for said in ("GH013", "Push cannot contain secrets", "path: notes.txt:3"):
                assert said in refused.stderr
        git("reset", "--hard", before)
        assert commit("zq_0000\nplain\n").returncode == 0

    def test_a_connection_that_only_counts_is_charged_and_an_hour_ends(self, github, repo):
        document = """query { rateLimit { cost } repository(owner: "octo", name: "net") {
          discussions(first: 50) { nodes { reactionGroups { reactors { totalCount } }
            comments(last: 20) { nodes { ...votes replies(last: 5) { nodes { ...votes } } } }
          } } } }
          fragment votes on DiscussionComment { reactionGroups { reactors { totalCount } } }"""
        github.hourly()
        api = api_for(github, repo.token)
        with pytest.raises(RateLimited):
            for _ in range(16):
                assert api.graphql(document, {})["rateLimit"] == {"cost": 71}
        assert (api.calls, github.points) == (16, 15 * 71)
        github.advance(3600)
        assert api.graphql(VIEWER, {})

    def test_issue_defaults_and_permissions(self, github, repo, alice):
        api, path = api_for(github, alice.token), "/repos/octo/net/issues"
        for _ in range(31):
            repo.open_pull(repo.owner, "t", "b")
        assert api.rest("POST", path, {"title": "t", "labels": ["x"]})["labels"] == []
        assert numbers(api.rest("GET", path)) == list(range(32, 2, -1))
        with pytest.raises(InvalidInput, match="403"):
            api.rest("PATCH", f"{path}/1", {"state": "closed"})
        github.limit(alice, writes=0)
        with pytest.raises(RateLimited):
            api.rest("PATCH", f"{path}/32", {"state": "closed"})
        hub_for(repo).close(32, "completed")

    def test_a_fork_can_be_switched_on(self, github, alice, tmp_path):
        repo, api = github.repo("alice/fork", fork=True), api_for(github, alice.token)
        base, flow = "/repos/alice/fork", "/repos/alice/fork/actions/workflows/tick.yml"
        head = repo.commit({".github/workflows/tick.yml": "on: workflow_dispatch"})
        assert (repo.has_issues, repo.has_discussions) == (False, False)
        assert api.rest("GET", flow)["state"] == "disabled_fork"
        with pytest.raises(InvalidInput, match="403"):
            api_for(github, repo.token).rest("POST", f"{base}/pages", {"build_type": "workflow"})
        assert api.rest("PATCH", base, {"has_issues": True})["permissions"]["admin"]
        switch = """mutation($id: ID!) { updateRepository(
            input: {repositoryId: $id, hasDiscussionsEnabled: true}) { repository { id } } }"""
        api.graphql(switch, {"id": repo.node_id}, write=True)
        api.rest("PUT", f"{base}/actions/permissions", {"enabled": True})
        api.rest("PUT", f"{flow}/enable"), api.rest("POST", f"{flow}/dispatches", {"ref": "main"})
        assert (repo.has_issues, repo.has_discussions) == (True, True)
        assert api.rest("GET", f"{flow}/runs?head_sha={head}")["total_count"] == 1
        assert api.rest("GET", f"{flow}/runs?head_sha=0")["workflow_runs"] == []
        site = api.rest("POST", f"{base}/pages", {"build_type": "workflow"})["html_url"]
        repo.site = tmp_path
        (tmp_path / "index.html").write_text("[1]")
        assert (site, get_json(site)) == (f"{github.server_url}/pages/alice/fork/", [1])
        assert api.rest("POST", "/user/repos", {"name": "new"})["has_discussions"] is False

    @pytest.fixture
    def still(self, github):
        """Stops the fake's clock, so that only `advance` moves it."""
        github.clock = lambda: 1_800_000_000

    @staticmethod
    def lists(repo):
        """What each kind of list shows: Issues, their comments, runs and Discussions."""
        api, base = api_for(repo.github, repo.token), f"/repos/{repo.name}"
        document = """query { repository(owner: "octo", name: "net") { discussions(first: 9) {
          nodes { body locked reactionGroups { reactors { totalCount } } comments(first: 9) {
            totalCount nodes { body isMinimized replies(first: 9) { nodes { body } } } } } } } }"""
        runs = api.rest("GET", f"{base}/actions/runs")["workflow_runs"]
        return {
            "issues": api.rest("GET", f"{base}/issues"),
            "comments": api.rest("GET", f"{base}/issues/1/comments"),
            "runs": [run["conclusion"] for run in runs],
            "threads": api.graphql(document, {})["repository"]["discussions"]["nodes"],
        }

    @staticmethod
    def one_of_each(repo):
        issue, thread = repo.open_issue(repo.owner, "t", "b"), repo.discuss(repo.owner, "t", "b")
        comment = thread.comment(repo.owner, "c")
        return SimpleNamespace(
            issue=issue,
            answer=issue.comment(repo.owner, "a"),
            other=repo.open_issue(repo.owner, "t", "b"),
            thread=thread,
            comment=comment,
            reply=thread.comment(repo.owner, "r", comment),
            run=repo.add_run("tick.yml", "issues", conclusion=None),
        )

    @pytest.mark.parametrize(
        "write",
        [
            lambda made, by: made.issue.repo.open_issue(by, "t", "b"),
            lambda made, by: made.other.close(by),
            lambda made, by: made.other.edit(by, "new"),
            lambda made, by: made.other.delete(),
            lambda made, by: made.issue.comment(by, "new"),
            lambda made, by: made.answer.edit(by, "new"),
            lambda made, by: made.answer.delete(),
            lambda made, by: made.thread.repo.discuss(by, "t", "b"),
            lambda made, by: made.thread.edit(by, "new"),
            lambda made, by: made.thread.react(by),
            lambda made, by: made.thread.lock(),
            lambda made, by: made.thread.delete(),
            lambda made, by: made.thread.comment(by, "new"),
            lambda made, by: made.thread.comment(by, "new", made.comment),
            lambda made, by: made.comment.minimize(),
            lambda made, by: made.comment.delete(),
            lambda made, by: made.reply.edit(by, "new"),
            lambda made, by: made.reply.delete(),
            lambda made, by: made.issue.repo.add_run("tick.yml", "issues"),
            lambda made, by: made.run.update(conclusion="failure"),
        ],
    )
    def test_lists_show_a_write_only_after_the_lag(self, github, repo, alice, still, write):
        made = self.one_of_each(repo)
        before = self.lists(repo)
        github.lag(600)
        write(made, alice)
        github.advance(599)
        assert self.lists(repo) == before
        github.advance(1)
        assert self.lists(repo) != before

    def test_uneven_lags_follow_their_seed_and_all_end(self, github, still):
        def shown(name, seed):
            github.lag(0, 600, seed=seed)
            repo, found = github.repo(name), []
            for _ in range(40):
                repo.open_issue(repo.owner, "t", "b")
            for seconds in (0, 10, 590):
                github.advance(seconds)
                found.append(numbers(hub_for(repo).open_requests()))
            return found

        at_once, soon, at_last = first = shown("octo/a", 1)
        assert set() < set(at_once) < set(soon) < set(at_last) == set(range(1, 41))
        assert soon != at_last[: len(soon)]
        assert shown("octo/b", 1) == first != shown("octo/c", 2)

    @pytest.mark.parametrize("items", [False, True])
    def test_reads_of_one_item_lag_only_if_asked_to(self, github, repo, still, items):
        def found():
            issue = find(api, "/repos/octo/net/issues/1")
            by_id = api.graphql(nodes, {"ids": [made.comment.id]}, partial=True)["nodes"]
            return [bool(issue), bool(hub_for(repo).thread(2)), bool(by_id[0])]

        def find(api, path):
            with contextlib.suppress(NotFound):
                return api.rest("GET", path)

        api, nodes = api_for(github, repo.token), "query($ids: [ID!]!) { nodes(ids: $ids) { id } }"
        github.lag(5, items=items)
        made = self.one_of_each(repo)
        assert found() == [not items] * 3
        hub_for(repo).close(1, "completed")
        assert made.issue.state == "closed"
        github.catch_up()
        assert found() == [True] * 3
        made.issue.delete(), made.thread.delete()
        assert found() == [items] * 3
        github.advance(5)
        assert found() == [False] * 3

    def test_lists_come_back_empty_on_demand_or_by_chance(self, github, repo):
        self.one_of_each(repo)
        github.empty_list("", times=4)
        assert not any(self.lists(repo).values())
        assert all(self.lists(repo).values())
        github.empty_lists(0.5, seed=1)
        assert {len(hub_for(repo).open_requests()) for _ in range(12)} == {0, 2}

    def test_a_write_happens_though_its_reply_is_lost(self, github, repo, git):
        def send():
            try:
                headers = {"Authorization": f"Bearer {repo.token}"}
                return request("POST", url, headers=headers, body=b'{"title": "t"}').status
            except Unavailable:
                return "cut"

        url = f"{github.api_url}/repos/octo/net/issues"
        github.lose_reply("POST", status=502)
        assert [send(), send()] == [502, 201]
        github.lose_replies(0.5, seed=1)
        assert {send() for _ in range(20)} == {201, 502, "cut"}
        github.lose_replies(1)
        assert len(hub_for(repo).open_requests()) == 22
        assert git("push", repo.url_with(repo.token), "main").returncode != 0
        assert repo.head() == git("rev-parse", "HEAD").stdout.strip()
        hub_for(repo).post("t", "b")
        assert (len(repo.discussions), github.writes[-1].lost) == (1, True)

    def test_an_incomplete_scan_names_only_the_blob(self, repo, git, tmp_path):
        repo.secret_patterns, repo.scan_incomplete = [r"zq_\d{4}"], True
        (tmp_path / "work" / "notes.txt").write_text("plain\nzq_1234\n")
        git("add", "."), git("commit", "-m", "notes")
        said = git("push", repo.url_with(repo.token), "main").stderr
        assert f"blob id: {git('rev-parse', 'HEAD:notes.txt').stdout.strip()}" in said
        assert ("Scan incomplete" in said, "notes.txt" in said, repo.head()) == (True, False, None)

    def test_a_workflow_is_unknown_until_a_push_changes_its_file(self, github, repo):
        api, flows = api_for(github, repo.token), "/repos/octo/net/actions/workflows"
        repo.commit({".github/workflows/a.yml": "on: push", ".github/workflows/b.yml": "on: push"})
        repo.unregister_workflows()
        repo.commit({"README.md": "new", ".github/workflows/b.yml": "on: push # changed"})
        repo.commit({".github/workflows/b.yml": "on: push"})
        assert api.rest("GET", f"{flows}/b.yml")["state"] == "active"
        asked = ("GET", ""), ("GET", "/runs"), ("PUT", "/enable"), ("POST", "/dispatches")
        for method, rest in asked:
            with pytest.raises(NotFound):
                api.rest(method, f"{flows}/a.yml{rest}")

    def test_pages_takes_one_deploy_for_each_commit(self, repo, tmp_path):
        def deploy(sha, content):
            (tmp_path / "index.html").write_text(str(content))
            conclusion = repo.deploy(sha, lambda: tmp_path)
            return conclusion, repo.deploys[-1][1], get_json(repo.pages_url)

        assert deploy("a", 1) == ("success", "deployed", 1)
        assert deploy("a", 2) == ("success", "ignored", 1)
        repo.spoil_deploys("timed out")
        assert deploy("b", 3) == ("failure", "timed out", 1)
        assert deploy("b", 4) == ("failure", "refused", 1)
        repo.spoil_deploys("build failed", "deploy failed")
        assert deploy("c", 5) == ("failure", "build failed", 1)
        assert deploy("c", 6) == ("failure", "deploy failed", 1)
        assert repo.deploy("c", lambda: None) == "success"
        assert deploy("c", 7) == ("success", "deployed", 7)
        repo.one_deploy_a_commit = False
        assert deploy("c", 8) == ("success", "deployed", 8)
        repo.flaky_deploys(0.6, seed=1)
        outcomes = {deploy(str(number), number)[1] for number in range(30)}
        assert outcomes == {"deployed", *fake_github.DEPLOY_FAULTS}

    def test_with_issues_off_creating_one_is_refused_and_listing_works(self, github, repo):
        api, repo.has_issues = api_for(github, repo.token), False
        with pytest.raises(NotFound, match="410"):
            api.rest("POST", "/repos/octo/net/issues", {"title": "t"})
        assert api.rest("GET", "/repos/octo/net/issues") == []


class TestAnotherGitHub:
    """The addresses of a GitHub other than github.com."""

    @pytest.mark.parametrize(
        ("given", "host", "api"),
        [
            ({}, "https://github.com", "https://api.github.com"),
            (
                {"GITHUB_API_URL": "https://git.test/api/v3/"},
                "https://git.test",
                "https://git.test/api",
            ),
            ({"GITHUB_SERVER_URL": "https://git.test"}, "https://git.test", "https://git.test/api"),
        ],
    )
    def test_one_address_of_another_github_moves_them_all(self, monkeypatch, given, host, api):
        monkeypatch.delenv("GITHUB_API_URL")
        for name, value in given.items():
            monkeypatch.setenv(name, value)
        assert github_urls() == (host, api + ("/v3" if given else ""), f"{api}/graphql")
