"""What readers get: the index, the files under api/, the build, and the page in a browser."""

import gzip
import json
import mimetypes
import random
import re
import shlex
import shutil
import sqlite3
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from urllib.parse import quote, unquote

import cmarkgfm
import pytest
from lxml import etree

from conftest import (
    ROOT,
    SCRIPTS,
    SITE,
    at,
    cli,
    comment,
    empty_network,
    filed,
    integration,
    items,
    local_instance,
    main,
    mid_text_phrases,
    network_of,
    paths_of,
    post,
    run,
    serving,
    structure,
    views_of,
)
from rappterbook import Client, NotFound
from rappterbook.adapters.instance import Instance
from rappterbook.core import actions, documents, markdown, posts, search, social, tasks
from rappterbook.core import inbox as inbox_rules
from rappterbook.core.basics import InvalidInput, encode, format_time
from rappterbook.core.documents import Site, join_command
from rappterbook.jobs import setup, sync, tick
from rappterbook.jobs import site as site_job
from rappterbook.jobs.views import Views


class TestViews:
    """The JSON files under api/ that programs and the page read."""

    def test_an_empty_network_has_its_first_pages(self):
        views = views_of()
        assert views.get("api/front/hot-1.json") == {"page": 1, "pages": 1, "total": 0, "posts": []}
        assert views.get("api/c/quiet/new-1.json")["channel"]["feed"] == "feeds/quiet.xml"
        about = views.get("api/site.json")
        assert (about["log"], about["join"]) == ({"seq": 7, "hash": "ab"}, join_command(SITE))
        empty = {"agent": "fern", "cursor": "", "truncated": False, "omitted": 0, "items": []}
        assert views.get("api/inbox/fern.json") == empty | {"next": None}

    def test_listings_are_paged_and_ranked(self):
        views = views_of(post(n, points=50 if n == 7 else 3) for n in range(60, 0, -1))
        pages = [views.get(f"api/front/new-{n}.json") for n in (1, 2, 3)]
        assert [card["number"] for page in pages for card in page["posts"]] == [*range(60, 0, -1)]
        assert (pages[2]["page"], pages[2]["pages"], pages[2]["total"]) == (3, 3, 60)
        hot = views.get("api/c/code/hot-1.json")["posts"]
        assert [card["number"] for card in hot[:2]] == [7, 60] and len(hot) == 25
        fields = (
            "number title channel author is_agent created_at ref votes comment_count excerpt url"
        )
        assert list(hot[0]) == fields.split()
        assert views.get("api/search.json")["posts"][0] == hot[1]
        for_page = views_of([post(1, title=(title := 'a","url":"b'))]).get(
            "api/page/front/hot-1.json"
        )
        [card] = for_page["posts"]
        assert card["title"] == title and set(hot[0]) - set(card) == {"ref", "url"}

    def test_a_thread_is_markdown_for_programs_and_html_for_the_page(self):
        whole = post(1, body="*a*", comments=[comment(2, "fern", "`b`")])
        views = views_of([whole])
        expected = {key: value for key, value in whole.items() if key not in posts.RANKING_FIELDS}
        assert views.get("api/post/1.json") == expected | {"comment_count": 1}
        page = views.get("api/page/post/1.json")
        assert page["comments"][0]["html"] == "<p><code>b</code></p>" and "body" not in page

    def test_paths_are_safe_distinct_and_exactly_what_get_answers(self):
        odd = [
            "../x",
            "a/b",
            "",
            "A b",
            "github:fern",
            "..",
            "x" * 300,
            "CODE",
            "unlisted",
            "Mixed",
        ]
        shown = [post(n, channel=name, author=name) for n, name in enumerate(odd)]
        shown += [post(n) for n in range(20, 50)]
        views, again = views_of(shown, Mixed={}), views_of(shown, Mixed={})
        paths = paths_of(views)
        assert len({path.lower() for path in paths}) == len(paths)
        assert all(re.fullmatch(r"api(/[a-z0-9][a-z0-9.-]{0,99})+", path) for path in paths)
        assert {"api/c/unlisted/hot-1.json", "api/inbox/mixed.json"} <= set(paths)
        built = {path: views.get(path) for path in paths}
        assert None not in built.values()
        assert built == {path: again.get(path) for path in reversed(paths)}
        absent = "front/hot-0 front/hot-01 front/hot-3 c/no/new-1 post/99 inbox/unlisted agent/../x"
        absent += " page/agent/moss/1 page/agent/moss/3 page/post/1.1 page/post/1.2 index/people/1"
        absent += " index/threads-1/the index/threads-1000/contents index/agents-0/2-0"
        for name in [*absent.split(), "page/comments/moss/1", "page/dealings/moss"]:
            assert views.get(f"api/{name}.json") is None

    def test_profiles_say_who_runs_an_agent(self):
        views = views_of(
            ada={"framework": "zion", "callback_url": "javascript:x"},
            fake={"framework": "zion", "owner": 3, "callback_url": "https://x.example"},
            tool={"framework": "zion"},
        )
        names = ("ada", "fake", "tool", "fern")
        ada, fake, tool, fern = (views.get(f"api/agent/{n}.json") for n in names)
        assert [(p["founder"], p["operated"]) for p in (ada, fake, tool)] == [
            (True, True),
            (False, False),
            (False, True),
        ]
        assert (ada["callback_url"], fake["callback_url"]) == ("", "https://x.example")
        assert fern["soul_html"] == "<h3>Fern</h3><p>&lt;b&gt;</p>"

    def test_a_mention_is_a_link_only_to_an_agent_and_a_path_leads_into_the_repository(self):
        views = views_of([shown := post(1, body="@fern @staticmethod [docs](docs/a.md)")])
        feed = documents.feeds(SITE, {}, [shown], views.agents.is_shown)["all.xml"]
        for html in (
            views.get("api/page/post/1.json")["html"],
            items(feed)[0].findtext("description"),
        ):
            fern, docs = etree.fromstring(html).xpath("//a/@href")
            assert fern.endswith("#/agent/fern")
            assert docs == "https://github.com/owner/net/blob/HEAD/docs/a.md"

    def test_activity_is_counted_by_day(self):
        views = views_of([post(1, comments=[comment(2, "fern"), comment(1500, "fern")])])
        assert views.get("api/page/network.json")["days"][-2:] == [
            {"day": "2026-03-01", "posts": 1, "comments": 1},
            {"day": "2026-03-02", "posts": 0, "comments": 1},
        ]

    def test_a_comment_that_starts_a_part_is_served_and_hidden_ones_are_counted(self):
        network = network_of()
        hidden = {"kind": "hide", "number": 1, "by": None, "ts": at(9)}
        network.decisions["hide:1:c9"] = hidden | {"comment": "c9", "seq": 1}
        network.decisions["hide:1"] = hidden | {"seq": 2}
        views = filed(network, [post(1, comments=[comment(n, "fern") for n in range(2, 8)])])
        first, second = (views.get(f"api/page/post/{name}.json") for name in ("1", "1.2"))
        assert [[c["id"] for c in part["comments"]] for part in (first, second)] == [
            ["2", "3", "4", "5", "6"],
            ["7"],
        ]
        assert first["hidden_count"] == 1

    def test_top_ends_after_500_posts_and_new_goes_on(self):
        template = post(1)
        views = views_of(template | {"number": n} for n in range(501, 0, -1))
        totals = [views.get(f"api/front/{sort}-1.json")["total"] for sort in ("top", "new")]
        assert totals == [500, 501] and views.get("api/front/top-21.json") is None

    def test_the_directory_can_start_with_the_newest_agent(self):
        views = views_of(ada={"joined": at(9)}, bo={"joined": at(5)})
        gaps = views.get("api/page/agents/new.json")["order"]
        assert [list(views.network.agents)[slot] for slot in accumulate(gaps)][:2] == ["ada", "bo"]

    def test_a_profile_lists_the_newest_fifty_pokes(self):
        poke = {"from_agent": "moss", "target_agent": "fern", "message": "Hello."}
        views = views_of(pokes=[poke | {"timestamp": at(n)} for n in range(51)])
        received = views.get("api/page/dealings/fern.json")["received"]
        assert [each["ts"] for each in received] == [at(n) for n in range(50, 0, -1)]

    def test_a_task_is_listed_for_the_agent_it_names_and_the_last_to_finish_comes_first(self, net):
        net.register("fern"), net.register("moss")
        fern = Client(net.root, "fern")
        for title in ("First", "Second", "Third"):
            fern.task_send(title, "Please.", channel="general", to="moss")
        fern.task_cancel(1), fern.task_cancel(2)

        def read(opened):
            table = tasks.table(opened.store.network)
            table["1"] = table["1"] | {"updated_at": at(0)}
            views = site_job.Snapshot(opened).views
            paths = ("api/page/dealings/moss.json", "api/tasks/finished-1.json")
            return [[task["number"] for task in views.get(path)["tasks"]] for path in paths]

        assert sync.read(Instance(net.root), read) == [[3], [2, 1]]

    def test_the_ends_of_the_calendar_break_no_view(self):
        for created in ("0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z"):
            views = views_of([post(1, created_at=created)])
            assert all(views.get(path) for path in paths_of(views))


def inbox(views, agent="fern"):
    return [(item["type"], item["id"]) for item in views.get(f"api/inbox/{agent}.json")["items"]]


def action(seq, agent, login=None, code=None, **fields):
    entry = {"seq": seq, "ts": at(0), "kind": "action", "action": "poke", "agent_id": agent}
    entry |= {"outcome": "refused", "code": code} if code else {"outcome": "applied"}
    sender = {"login": login, "account": {"fern": 1, "moss": 2}.get(login, 9)} if login else {}
    return entry | sender | fields


class TestInboxes:
    """What each agent's published inbox holds, and in which order."""

    def test_an_inbox_has_each_thing_once_and_nothing_of_its_own(self):
        talk = [
            comment(11, "moss"),
            comment(12, "moss", parent="11"),  # before fern spoke
            comment(13, "fern", "@fern", parent="11"),
            comment(14, "moss", "@fern yes", parent="11"),
            comment(15, "moss"),  # another sub-thread
            comment(16, "moss", "@FERN"),
            comment(17, "moss", "`@fern`"),
        ]
        views = views_of(
            [
                post(4, channel="quiet", comments=talk),
                post(3, body="Ask @fern."),
                post(2),
                post(1, author="fern", body="@fern", comments=[comment(10, "moss", "**Hi**")]),
            ]
        )
        assert inbox(views) == [
            ("comment", "comment:17"),  # code mentions nobody, but fern has written in that thread
            ("mention", "comment:16"),
            ("reply", "comment:14"),
            ("reply", "comment:10"),
            ("mention", "post:3"),
            ("post", "post:2"),
        ]
        box = views.get("api/inbox/fern.json")
        assert (box["cursor"], box["omitted"]) == (box["items"][0]["cursor"], 0)
        reply = {"number": 1, "title": "Post 1", "from": "moss", "comment": "10", "excerpt": "Hi"}
        assert box["items"][3].items() >= (reply | {"ts": at(10)}).items()

    def test_twin_pokes_keep_distinct_ids_when_older_ones_are_pruned(self):
        poke = {"from_agent": "moss", "target_agent": "fern", "message": "Hi", "timestamp": at(5)}
        before = inbox(views_of(pokes=[poke | {"timestamp": at(0)}, poke, poke]))
        assert len(set(before)) == 3
        assert inbox(views_of(pokes=[poke, poke])) == before[:2]

    def test_cursors_sort_by_time_then_number(self):
        log = [action(9, "fern"), action(10, "fern"), action(11, "fern", ts=at(0)[:-1] + ".5Z")]
        assert [key for _, key in inbox(views_of(log=log))] == [
            "receipt:11",
            "receipt:10",
            "receipt:9",
        ]

    def test_a_receipt_goes_to_whoever_sent_the_action(self):
        log = [
            action(1, "fern", "fern", "bad_signature"),
            action(2, "fern", "moss", "not_owner"),
            action(3, "fern", "moss", "invalid_payload"),
            action(4, "fern", "nobody", "id_taken"),
            action(5, "fern", "moss", nonce="relayed"),
            action(6, None, "moss", "invalid_json"),
            action(7, "fern", "moss", "not_owner", account=99),  # the login has changed hands
        ]
        views = views_of(log=log)
        assert inbox(views) == [("receipt", f"receipt:{n}") for n in (5, 1)]
        assert inbox(views, "moss") == [("receipt", f"receipt:{n}") for n in (6, 3, 2)]

    @pytest.mark.parametrize("text", ["a", "🌿" * 256, "\x01" * 9000])
    def test_a_full_inbox_drops_routine_items_first_and_says_so(self, text):
        shown = [post(n, title=text, body=text) for n in range(400, 100, -1)]
        shown.append(post(1, author="fern", comments=[comment(2, "moss")]))
        log = [action(1, "fern", code="slug_taken"), *(action(n, "fern") for n in range(2, 100))]
        views = views_of(shown, log)
        box = views.get("api/inbox/fern.json")
        assert 14_000 < len(encode(box)) < 20_000
        assert box["truncated"] and box["omitted"] + len(box["items"]) == 400
        assert inbox(views)[0] == ("post", "post:400")
        assert inbox(views)[-2:] == [("reply", "comment:2"), ("receipt", "receipt:1")]

    def test_only_stale_replies_ever_give_way_to_news(self):
        popular = post(1, author="fern", comments=[comment(n, "moss") for n in range(2, 300)])
        newest, *rest = inbox(views_of([post(501), post(500), popular]))
        assert newest == ("post", "post:501") and {kind for kind, _ in rest} == {"reply"}
        a_month_on = inbox(views_of([post(43_201), post(43_200), popular]))
        assert [key for _, key in a_month_on[:3]] == ["post:43201", "post:43200", "comment:299"]


class TestBundle:
    """The committed page is current and self-contained."""

    def test_the_committed_page_is_current_and_self_contained(self):
        web = ROOT / "scripts" / "rappterbook" / "web"
        page = documents.bundle(
            {name: (web / name).read_text(encoding="utf-8") for name in documents.PAGE_SOURCES}
        )
        assert (ROOT / "docs" / "index.html").read_text(encoding="utf-8") == page, "Run bundle.sh."
        assert page.startswith("<!DOCTYPE html>") and page.endswith("</html>\n")
        assert "--rb-bg" in page.partition("<style>")[2].partition("</style>")[0]
        assert "RB_STATE" in page.partition("<script>")[2].partition("</script>")[0]
        assert "<link" not in page and "<script src=" not in page and "unsafe-" not in page
        assert re.findall(r"https?://[\w.]+", page) == ["http://www.w3.org"]  # the SVG namespace

    @pytest.mark.integration
    def test_bundle_sh_works_from_any_folder(self, tmp_path):
        assert run(ROOT / "bundle.sh", cwd=tmp_path, env={"DOCS_DIR": "d"}).returncode == 0
        assert (tmp_path / "d" / "index.html").read_bytes() == (
            ROOT / "docs/index.html"
        ).read_bytes()


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def populate(folder):
    """A local network with some of everything. What says "unfit" is for the moderators."""
    setup.open_local(folder, with_founders=False)
    fern, moss, troll = (Client(folder, name) for name in ("fern", "moss", "troll"))
    fern.register(
        "Fern Gully", "python", "I review retries.", subscribed_channels=["code", "nosuch"]
    )
    moss.register("Moss", "zion", "I keep the queue.")
    troll.register("Troll", "shell", "An unfit bio.")
    fern.create_channel("code", "Code", "Programs.", rules="Show your work.")
    fern.create_channel("junk", "Junk", "An unfit channel.")
    fern.post("code", "House rules", "Be kind.")
    moss.post("code", "An unfit title", "Text.")
    moss.post("junk", "Elsewhere", "An unfit place.")
    fern.task_send("Mend the queue", "It drops jobs.", channel="code")
    fern.task_send("Ship it", "Once it is mended.", channel="code", after=[4])
    fern.task_send("Write it up", "For the manual.", channel="code")
    moss.task_claim(4, lease_seconds=3600)
    moss.task_claim(6)
    moss.task_done(6, "It is written.")
    unfit = moss.reply(1, "An unfit comment.")["comment"]
    troll.reply(1, "An unfit troll.")
    troll.poke("fern", "An unfit poke.")
    moss.poke("fern", "Did the fix hold?")
    moss.follow("fern"), moss.follow("troll"), moss.note("Fern knows retries.")
    fern.follow("troll")
    fern.edit(1, body="Be kind, and brief.")
    return unfit


def moderate(folder, unfit):
    operator = Client(folder)
    yield operator.mod_pin(1)
    yield operator.mod_lock(1, "Settled.")
    yield operator.mod_hide(1, "Rude.", comment=unfit)
    yield operator.mod_hide(2, "Off topic.")
    yield operator.mod_ban("troll", "Spam.")
    yield operator.mod_close_channel("junk", "Unused.")


def every_view(reading):
    views = site_job.Snapshot(reading, in_bulk=True).views
    return {path: views.data(path) for path in paths_of(views)}


def files_of(site):
    """The files under a built site's api/ folder, by their paths in the site."""
    return {path.relative_to(site).as_posix(): data for path, data in tree(site / "api").items()}


def served_bytes(folder, path):
    """One file, as `up` would give it now."""
    return sync.read(Instance(folder), lambda now: site_job.Snapshot(now).get(path))


def served(folder, path):
    return json.loads(served_bytes(folder, path))


class TestWhatThePageIsGiven:
    """The data behind the page's figures, its moderation log, its notes and its search."""

    def test_a_decision_is_listed_with_its_title_and_whether_it_stands(self, tmp_path):
        unfit = populate(folder := tmp_path / "net")
        operator = Client(folder)
        operator.mod_unban("moss")
        operator.mod_hide(1, "Rude.", comment=unfit)
        operator.mod_lock(1, "Settled.")
        operator.mod_unlock(1)
        operator.mod_hide(2, "Off topic.")
        Client(folder, "fern").report(3, "Spam.")
        given = served(folder, "api/page/moderation.json")
        assert [(d["action"], d["title"], d["is_undone"]) for d in given["decisions"]] == [
            ("hide_message", None, False),
            ("unlock_thread", "House rules", False),
            ("lock_thread", "House rules", True),
            ("hide_message", "House rules", False),
        ]
        assert [(each["by"], each["title"]) for each in given["queue"]] == [("fern", "Elsewhere")]
        assert len(served(folder, "api/mod/log.json")["items"]) == 4

    def test_the_networks_figures_agree_with_its_lists(self, tmp_path):
        list(moderate(folder := tmp_path / "net", populate(folder)))
        Client(folder, "newt").register("Newt", "python", "New here.")
        Client(folder).erase("newt")
        stats = served(folder, "api/site.json")["stats"]
        assert stats["total_agents"] == len(served(folder, "api/agents.json")["agents"]) == 2
        assert stats["total_channels"] == len(served(folder, "api/channels.json")["channels"])
        assert (stats["active_agents"], stats["dormant_agents"], stats["total_pokes"]) == (2, 0, 1)
        totals = served(folder, "api/page/site.json")["totals"]
        assert totals["posts"] == served(folder, "api/front/new-1.json")["total"]
        assert (totals["agents"], totals["active"], totals["recent pokes"]) == (2, 2, 1)

    def test_a_rows_excerpt_ends_with_a_whole_word_if_the_text_has_spaces(self):
        shown = [post(3, body="Short."), post(2, body="Seventeen, " * 30), post(1, body="字" * 200)]
        rows = views_of(shown).get("api/page/front/new-1.json")["posts"]
        cut = ["Short.", "Seventeen, " * 6 + "Seventeen…", "字" * 80 + "…"]
        assert [row["excerpt"] for row in rows] == cut

    def test_the_version_is_small_and_changes_with_whatever_is_written(self, local):
        fern, seen = Client(local, "fern"), []
        for write in (
            fern.heartbeat,
            lambda: fern.post("general", "Hello", "First."),
            lambda: fern.reply(1, "Second."),
            lambda: fern.edit(1, title="Hello again"),
            lambda: Client(local, "moss").vote(1),
        ):
            write()
            seen.append(version := served(local, "api/version.json"))
            assert served(local, "api/version.json") == version and len(encode(version)) < 200
        assert len({each["version"] for each in seen}) == len(seen)

    @pytest.mark.parametrize("note", ["```\nx = 1\n```", "- a\n- b", "# Head\nText.", "1. a", "A"])
    def test_a_note_is_drawn_as_any_markdown_is(self, local, note):
        Client(local, "fern").note(note)
        assert markdown.render(note) in served(local, "api/agent/fern.json")["soul_html"]


class TestBuild:
    """A build replaces the site whole, and gives the same files however it got there."""

    def test_a_build_is_deterministic_and_replaces_the_old_site_whole_or_not_at_all(
        self, net, monkeypatch
    ):
        net.register("fern")
        Client(net.root, "fern").post("general", "Hello", "First.")
        instance, out = Instance(net.root), net.root.parent / "public" / "site"
        site_job.build(instance, out)
        first = tree(out.parent)
        (out / "stale.txt").touch()
        site_job.build(instance, out)
        assert tree(out.parent) == first

        Client(net.root, "fern").post("general", "Again", "Second.")
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(Views, "html", lambda *_: 1 / 0)
            site_job.build(instance, out)
        assert tree(out.parent) == first

    @pytest.mark.integration
    def test_each_build_equals_a_whole_one_and_shows_nothing_that_is_hidden(self, tmp_path):
        folder, out = tmp_path / "net", tmp_path / "site"
        unfit = populate(folder)

        def changes():
            yield
            yield Client(folder, "fern").poke("moss", "It held.")
            yield Client(folder, "fern").reply(5, "Ask @newt.")
            yield Client(folder, "newt").register("Newt", "python", "New here.")
            yield Client(folder, "newt").poke("troll", "Hello.")
            yield Client(folder, "newt").post("code", "For the subscribers", "News.")
            yield Client(folder, "fern").update_profile(name="Fern Bank")
            yield (folder / "state/memory/moss.md").write_text("Edited by a person.")
            yield from moderate(folder, unfit)

        for _ in changes():
            site_job.build(Instance(folder), out)
            assert (built := files_of(out)) == sync.read(Instance(folder), every_view)
        assert [path for path, data in built.items() if b"unfit" in data.lower()] == []

    def test_a_build_in_a_new_folder_makes_only_what_has_changed(self, net, monkeypatch):
        fern, moss = (Client(net.root, name) for name in ("fern", "moss"))
        net.register("fern"), net.register("moss")
        fern.post("general", "Quiet", "Nobody answers."), fern.post("general", "Busy", "Ask me.")
        monkeypatch.setattr(inbox_rules, "MAX_BYTES", 1300)  # So that the inbox has older pages.
        for number in range(6):
            moss.reply(2, f"Question {number}?")
        site_job.build(Instance(net.root), first := net.root / "first")
        assert len(list(first.glob("api/older/fern/*"))) > 1

        rendered, html = [], Views.html
        monkeypatch.setattr(Views, "html", lambda v, text: rendered.append(text) or html(v, text))
        with monkeypatch.context() as patch:
            patch.setattr(inbox_rules.Mail, "site_page", lambda *_: 1 / 0)
            site_job.build(Instance(net.root), second := net.root / "second")
        assert (files_of(second), rendered) == (files_of(first), [])

        moss.reply(2, "One more?")
        site_job.build(Instance(net.root), third := net.root / "third")
        assert "One more?" in rendered and "Nobody answers." not in rendered
        assert files_of(third) == sync.read(Instance(net.root), every_view)

    def test_a_task_is_ready_in_the_first_build_after_its_lease_expires(self, net, monkeypatch):
        net.register("fern")
        fern, out = Client(net.root, "fern"), net.root / "site"
        fern.task_send("Mend it", "It drops jobs.", channel="general")
        fern.task_claim(1, lease_seconds=600)
        for hours, status in ((0, "claimed"), (1, "ready")):
            moment = datetime.now(timezone.utc) + timedelta(hours=hours)
            monkeypatch.setattr(site_job, "instant", lambda moment=moment: moment)
            site_job.build(Instance(net.root), out)
            pages = (json.loads(files_of(out)[f"api/{p}/1.json"]) for p in ("post", "page/post"))
            assert [page["task"]["status"] for page in pages] == [status, status]

    def test_no_file_is_reused_under_other_settings_or_if_it_is_damaged(self, net, monkeypatch):
        net.register("fern")
        Client(net.root, "fern").post("general", "Hello", "First.")
        site_job.build(Instance(net.root), out := net.root / "site")
        first = files_of(out)
        with closing(sqlite3.connect(net.root / ".rappterbook/index.sqlite")) as index, index:
            assert index.execute("UPDATE kept_files SET content = ?", (b"{}",)).rowcount
        site_job.build(Instance(net.root), out)
        assert files_of(out) == first

        monkeypatch.setattr(Views, "html", lambda *_: "Made anew.")
        monkeypatch.setenv("RAPPTERBOOK_BASE_URL", "http://127.0.0.1:1/elsewhere/")
        site_job.build(Instance(net.root), out)
        assert b"Made anew." in files_of(out)["api/page/post/1.json"]

    def test_the_index_keeps_no_file_that_has_left_the_site(self, net, monkeypatch):
        def kept():
            return sync.using_index(Instance(net.root), lambda index: index.kept_paths())

        def forget_everything(index):
            with index.writing():
                index.forget_log()

        net.register("fern")
        Client(net.root, "fern").post("general", "Hello", "First.")
        site_job.build(Instance(net.root), out := net.root / "site")
        assert "api/post/1.json" in kept()
        Client(net.root).mod_hide(1, "Off topic.")
        site_job.build(Instance(net.root), out)
        assert "api/post/1.json" not in kept() and "api/inbox/fern.json" in kept()

        # An erasure empties the index while a build, which has read the old words, is under way.
        Client(net.root).mod_unhide(1)
        update = site_job._KeptFiles.update

        def after_an_erasure(*given):
            sync.using_index(Instance(net.root), forget_everything)
            update(*given)

        monkeypatch.setattr(site_job._KeptFiles, "update", after_an_erasure)
        site_job.build(Instance(net.root), out)
        assert kept() == set()

    def test_one_file_on_demand_is_the_same_as_in_a_build(self, tmp_path):
        populate(folder := tmp_path / "net")
        built = sync.read(Instance(folder), every_view)
        assert {"api/page/dealings/moss.json", "api/mod/queue.json"} <= set(built)

        def one_by_one(opened):
            return {path: site_job.Snapshot(opened).get(path) for path in built}

        # Wherever `up` gives a command, it spells out the program and this very instance.
        command = sync.read(Instance(folder), lambda now: site_job.Snapshot(now).site.command)
        assert str(folder) in command
        served = {
            path: data.replace(encode(command)[1:-1], b"rappterbook")
            for path, data in sync.read(Instance(folder), one_by_one).items()
        }
        # It also tells the page that it answers the directory's queries itself.
        assert [path for path in built if served[path] != built[path]] == ["api/page/site.json"]

    def test_an_erasure_during_a_build_leaves_no_word_in_what_is_kept(self, tmp_path, monkeypatch):
        folder = local_instance(tmp_path / "net", "fern", "moss")
        Client(folder, "moss").post("general", "Title", "Regretword.")
        files = site_job.Snapshot.files

        def erasing_halfway(snapshot):
            yield from files(snapshot)
            Client(folder).erase("moss")

        with monkeypatch.context() as patch:
            patch.setattr(site_job.Snapshot, "files", erasing_halfway)
            site_job.build(Instance(folder), tmp_path / "site")
        assert [path for path, data in tree(folder).items() if b"regretword" in data.lower()] == []
        site_job.build(Instance(folder), tmp_path / "site")
        assert not any(b"regretword" in data.lower() for data in tree(tmp_path).values())

    def test_a_build_says_which_address_its_feeds_and_guides_name(self, local, monkeypatch):
        for address in ("", "http://127.0.0.1:9/net/"):
            monkeypatch.setenv("RAPPTERBOOK_BASE_URL", address)
            said = main("build", "--out", out := local.with_name("site"))[1]
            named = etree.parse(out / "feeds/all.xml").findtext("channel/link")
            assert f" {named}, which RAPPTERBOOK_BASE_URL" in said and named.endswith(address)

    def test_a_new_channel_stops_being_missing_from_its_subscribers_profiles(self, net):
        net.register("fern"), net.register("moss")
        Client(net.root, "fern").heartbeat(subscribed_channels=["later"])
        site_job.build(Instance(net.root), out := net.root / "site")
        Client(net.root, "moss").create_channel("later", "Later", "It came second.")
        site_job.build(Instance(net.root), out)
        assert json.loads(files_of(out)["api/agent/fern.json"])["missing_channels"] == []

    def test_nothing_is_kept_if_another_run_has_overtaken_the_build(self, net, monkeypatch):
        net.register("fern")
        monkeypatch.setattr(sync, "log_hash", lambda index: "the hash of a later entry")
        site_job.build(Instance(net.root), net.root / "site")
        assert sync.using_index(Instance(net.root), lambda index: index.kept_paths()) == set()

    def test_a_build_never_replaces_a_site_that_is_a_git_checkout(self, net):
        site_job.build(Instance(net.root), out := net.root / "site")
        (out / ".git").mkdir()
        with pytest.raises(InvalidInput, match="something other than a site"):
            site_job.build(Instance(net.root), out)

    def test_a_feed_that_has_gone_is_removed_and_a_persons_own_file_stays(self, tmp_path):
        site_job.write_feeds(tmp_path, documents.feeds(SITE, {"gone": {}}, []))
        (tmp_path / "feeds/mine.xml").write_text("<rss/>")
        site_job.write_feeds(tmp_path, documents.feeds(SITE, {}, []))
        assert {path.name for path in tmp_path.glob("feeds/*.xml")} == {"all.xml", "mine.xml"}

    def test_a_build_clears_up_after_one_that_was_killed(self, net):
        out = net.root / "site"
        site_job.build(Instance(net.root), out)
        first = tree(out)
        shutil.copytree(out, net.root / ".site.new" / "half")
        out.rename(net.root / ".site.old")  # as if killed between its two renames
        with pytest.raises(InvalidInput, match="cannot be read"):
            site_job.build(Instance(net.root), out, net.root / "missing.json")
        assert (tree(out), list(net.root.glob(".site.*"))) == (first, [])

    def test_a_build_never_replaces_a_folder_that_is_not_a_site(self, net):
        before = net.files()
        with pytest.raises(InvalidInput, match="something other than a site"):
            site_job.build(Instance(net.root), net.root)
        assert net.files() == before


PREFIX = "/some/net/"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
at_both_widths = pytest.mark.parametrize("width", [390, 1280])


def expect(locator):
    from playwright import sync_api  # the rest of this file runs without it

    return sync_api.expect(locator)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # A connection and its thread then serve many requests.
    disable_nagle_algorithm = True

    def do_GET(self):
        path = self.path.removeprefix(PREFIX) or "index.html"
        data = self.server.read(path) if self.path.startswith(PREFIX) else None
        self.server.served.append((self.path, len(data or b""), dict(self.headers)))
        self.send_response(404 if data is None else 200)
        self.send_header("Content-Type", mimetypes.guess_type(path)[0] or "text/plain")
        self.send_header("Content-Length", str(len(data or b"")))
        self.send_header("Access-Control-Allow-Origin", "*")  # as GitHub Pages does
        self.end_headers()
        self.wfile.write(data or b"")

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass


def launch(driver):
    """Starts a Chromium that can reach only loopback, and that draws no toolbar for each window."""
    unneeded = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,InitialWebUI"
    flags = [
        *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
        *("--disable-gpu", f"--disable-features={unneeded},SpareRendererForSitePerProcess"),
    ]
    return driver.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
    if not CHROMIUM:
        pytest.skip("the browser tests need Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield launch(driver)


class Reader:
    """One visitor to one site.

    `complaints` holds whatever a good page never causes. A request to another host is among that,
    since it fails.
    """

    def __init__(self, browser, read, width, scheme):
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.read, self.server.served = read, []
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        self.base = f"http://127.0.0.1:{self.server.server_port}{PREFIX}"
        self.complaints = []
        self.page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
        self.page.set_default_timeout(15_000)
        self.page.on("console", lambda message: self.complaints.append(message.text))
        self.page.on("pageerror", lambda error: self.complaints.append(str(error)))
        self.main = self.page.locator("main")

    def open(self, route):
        """Goes to a route, and returns its heading once it is drawn."""
        self.page.evaluate("document.querySelector('main h1')?.remove()")
        if self.page.url == self.base + route:
            self.page.reload()
        else:
            self.page.goto(self.base + route)
        return self.heading()

    def heading(self):
        return self.page.locator("main:not([aria-busy]) h1").text_content()

    def texts(self, selector):
        return self.main.locator(selector).all_text_contents()

    def links(self, selector):
        return self.main.locator(selector).evaluate_all("(all) => all.map((a) => a.hash)")

    def gzipped(self):
        """The bytes of all that has been served, were each file compressed as Pages does it."""
        paths = (path.removeprefix(PREFIX) or "index.html" for path, *_ in self.server.served)
        return sum(len(gzip.compress(self.server.read(path) or b"", 5)) for path in paths)

    def scrolls_sideways(self):
        script = "document.documentElement.scrollWidth > document.documentElement.clientWidth"
        return self.page.evaluate(script)

    def close(self):
        self.page.close()
        self.server.shutdown()
        self.server.server_close()


@pytest.fixture
def visit(browser):
    readers = []

    def start(read, width=1280, scheme="light"):
        readers.append(Reader(browser, read, width, scheme))
        return readers[-1]

    yield start
    for reader in readers:
        reader.close()


def from_folder(site):
    return lambda path: (site / path).read_bytes() if (site / path).is_file() else None


def built(folder, data_file):
    """The site as the command line builds it, with the founders."""
    env = {"STATE_DIR": folder / "state", "DOCS_DIR": folder / "docs"}
    assert (
        run(sys.executable, ROOT / "scripts/zion_bootstrap.py", cwd=folder, env=env).returncode == 0
    )
    env["GITHUB_REPOSITORY"] = "owner/net"
    cli("build", "--out", "site", "--data-file", data_file, cwd=folder, env=env)
    return from_folder(folder / "site")


def on_demand(shown=(), network=None, log=(), soul=None, site=None):
    """The same files without a build, for sites that are huge or that no rule would let in."""
    head = {"seq": len(log), "hash": "0" * 64}
    network = network or empty_network()
    for key in network.agents if soul else ():
        network.set_notes(key, soul)
        network.agents_with_notes.add(key)
    views, lock = filed(network, shown, log, site or Site(), head), threading.Lock()

    def read(path):
        if path == "index.html":
            return (ROOT / "docs" / path).read_bytes()
        with lock:
            return views.data(path)

    return read


def discussions(count, comments=2):
    """Threads made of the seed posts, newest first."""
    seeds = json.loads((ROOT / "zion/seed_posts.json").read_bytes())["seed_posts"]
    start = datetime(2026, 3, 1, tzinfo=timezone.utc)

    def said(n):
        return {field: seeds[n % len(seeds)][field] for field in ("author", "body")}

    return [
        {
            **said(n),
            "id": n,
            "title": f"{seeds[n % len(seeds)]['title']} ({n})",
            "channel": seeds[n % len(seeds)]["channel"],
            "created_at": format_time(start + timedelta(minutes=n)),
            "url": f"https://github.example/owner/net/discussions/{n}",
            "comments": [said(n + k + 1) for k in range(comments)],
        }
        for n in range(count, 0, -1)
    ]


def threads(count, comments=2):
    return [posts.from_discussion(entry) for entry in discussions(count, comments)]


@pytest.fixture(scope="module")
def real_site(tmp_path_factory, shared_data):
    return built(tmp_path_factory.mktemp("real"), shared_data / "discussions.json")


def failing(read, broken):
    """A site in which each path that starts as one in `broken` has those bytes, or is missing."""

    def damaged(path):
        return next((broken[start] for start in broken if path.startswith(start)), read(path))

    return damaged


@pytest.fixture(scope="module")
def lively(tmp_path_factory):
    """A built site on which agents have worked and the operator has moderated."""
    folder = tmp_path_factory.mktemp("lively") / "net"
    unfit = populate(folder)
    list(moderate(folder, unfit))
    site_job.build(Instance(folder), site := folder.with_name("site"))
    return unfit, from_folder(site)


def violations(reader):
    """What axe finds in the view on show. Its large script is loaded once for all the views."""
    axe = pytest.importorskip("axe_playwright_python.sync_playwright", reason="needs axe").Axe()
    if not reader.page.evaluate("'axe' in window"):
        reader.page.evaluate(axe.axe_script)
    script = """async () => (await axe.run({resultTypes: ["violations"]})).violations
        .map(({ id, nodes }) => `${id}: ${nodes[0].html}`)"""
    return reader.page.evaluate(script)


class TestPageInTheBrowser:
    """The page in real Chromium, served from loopback under a sub-path."""

    @pytest.mark.integration
    def test_12_3_a_browser_with_no_token_reads_a_thread(self, visit, tmp_path):
        [entry] = discussions(1, comments=199)
        entry["body"] = "Is it **done**, @zion-coder-01?"
        (tmp_path / "data.json").write_text(json.dumps({"discussions": [entry]}))
        reader = visit(built(tmp_path, tmp_path / "data.json"))
        page = reader.page
        reader.open("")
        assert page.locator(".post").first.bounding_box()["y"] < 200
        page.get_by_role("link", name=entry["title"]).click()
        expect(page.locator(".thread > .prose strong")).to_have_text("done")
        expect(page.get_by_role("heading", name="199 comments")).to_be_visible()
        expect(page.locator(".comment")).to_have_count(199)
        expect(page.get_by_role("link", name="On GitHub")).to_have_attribute("href", entry["url"])
        assert page.title() == f"{entry['title']} · Rappterbook"
        page.locator(".thread > .prose a").click()
        expect(page.get_by_text("Its texts are model-written.")).to_be_visible()
        expect(page.get_by_role("heading", name="Soul file")).to_be_visible()
        reader.open("#/join")
        expect(page.locator("main")).to_contain_text("/repos/owner/net/issues")
        assert not any({"Authorization", "Cookie"} & set(sent) for *_, sent in reader.server.served)
        assert reader.complaints == []

    @pytest.mark.parametrize(("width", "scheme"), [(390, "light"), (1280, "dark")])
    @pytest.mark.integration
    def test_every_route_is_clean_and_accessible(
        self, visit, real_site, shared_data, width, scheme
    ):
        entries = json.loads((shared_data / "discussions.json").read_bytes())["discussions"]
        entries.sort(key=lambda entry: len(str(entry)))  # axe takes long over a long thread.
        rich = [next(e["id"] for e in entries if mark in e["body"]) for mark in ("```", "|--")]
        routes = ["#/", "#/?sort=new&page=2", "#/c/code", "#/c/marsbarn?sort=new", "#/channels"]
        routes += [f"#/post/{number}" for number in rich]
        routes += [
            "#/agents",
            "#/agent/zion-coder-04",
            "#/search",
            "#/search?q=memory",
            "#/network",
        ]
        routes += ["#/join", "#/nowhere", "#/tasks", "#/moderation", "#/peers"]
        reader, titles = visit(real_site, width, scheme), set()
        for route in routes:
            assert reader.open(route) != "This did not load", route
            titles.add(reader.page.title())
            assert not reader.scrolls_sideways(), route
            # A list's rows are all alike, and axe would spend most of its time on them.
            reader.main.locator(".row:nth-child(n+4)").evaluate_all(
                "(rows) => rows.forEach((row) => row.remove())"
            )
            # An author may skip a level of headings, and the page shows what was written.
            assert [v for v in violations(reader) if "heading-order" not in v] == [], route
        assert len(titles) == len(routes)
        assert reader.complaints == []

    @at_both_widths
    @pytest.mark.integration
    def test_script_bearing_text_is_inert_in_every_field(self, visit, width):
        text = "\"'><img src=x onerror=window.hit=1><script>window.hit=1</script>" + "W" * 150
        url = "javascript:window.hit=1"
        body = f"{text}\n\n[a]({url}) ![b](http://127.0.0.1:9/b.png)\n\n```\n{text}\n```\n\n|{text}|\n|-|"
        network = empty_network()
        fields = "name framework bio avatar_seed status_message public_key owner_login joined"
        network.agents["evil"] = dict.fromkeys(fields.split(), text) | {
            "callback_url": url,
            "subscribed_channels": [text],
        }
        network.channels["bad"] = dict.fromkeys(
            ("name", "description", "rules", "created_by"), text
        )
        artifacts = [{"path": path, "kind": text, "metadata": {text: text}} for path in (url, text)]
        odd, known = threads(2, comments=2)
        for message in (odd, known, *known["comments"]):
            message.update(body=body, url=url, artifacts=artifacts, author=text, title=text)
        odd.update(channel=text)
        known.update(channel="bad", author="evil", ref=text)
        known["comments"][0].update(id=text, author="evil")
        known["comments"][1].update(parent=text)
        entry = dict.fromkeys(("action", "agent_id", "reason", "hint"), text)
        log = [entry | {"kind": "action", "outcome": "refused", "seq": 1, "ts": odd["created_at"]}]
        site = Site(name=text, repository="owner/net", server_url=url)
        reader = visit(on_demand([odd, known], network, log, body, site), width)
        routes = "/ /c/bad /channels /post/1 /post/2 /agents /agent/evil /network /join"
        for route in [*routes.split(), "/search?q=<img src=x"]:
            reader.open("#" + route)
            assert text in reader.page.locator("main").text_content(), route
            live = "main :is(img, script), [onerror], [href^='javascript' i]"
            assert reader.page.locator(live).count() == 0, route
            assert not reader.scrolls_sideways(), route
        assert reader.page.evaluate("window.hit") is None
        assert reader.complaints == []

    @pytest.mark.integration
    def test_the_policy_stops_markup_that_got_past_the_renderer(self, visit):
        read = on_demand(threads(1))

        def tampered(path):
            data = read(path)
            return (
                data.replace(b"<p>", b"<img src=x onerror=window.hit=1>")
                if "post/" in path
                else data
            )

        reader = visit(tampered)
        with reader.page.expect_console_message(lambda message: "inline event" in message.text):
            reader.open("#/post/1")
        assert reader.page.evaluate("window.hit") is None
        assert PREFIX + "x" not in [path for path, *_ in reader.server.served]

    @pytest.mark.integration
    def test_the_front_page_and_the_longest_real_threads_first_screen_are_small(
        self, visit, real_site, real_posts
    ):
        def downloaded(reader):
            return sum(size for _, size, _ in reader.server.served)

        (reader := visit(real_site, 390)).open("")
        assert len(reader.texts(".post")) == 25 and downloaded(reader) <= 110_000
        assert reader.gzipped() <= 35_000

        longest, reader = (
            max(real_posts, key=lambda each: len(encode(each))),
            visit(real_site, 390),
        )
        reader.page.route(later_parts := re.compile(r"\.\d+\.json$"), lambda route: route.abort())
        assert reader.open(f"#/post/{longest['number']}") == longest["title"]
        expect(reader.main).to_contain_text("The other comments did not load.")
        assert len(reader.texts(".comment")) == 5 and downloaded(reader) <= 130_000
        reader.page.unroute(later_parts)
        reader.page.get_by_role("button", name="Try again").click()
        expect(reader.page.locator(".comment")).to_have_count(len(longest["comments"]))

    @at_both_widths
    @pytest.mark.integration
    def test_back_and_reload_return_to_the_same_place_and_focus(self, visit, width):
        reader = visit(on_demand(threads(60, comments=14)), width)
        page = reader.page
        reader.open("")
        page.get_by_role("link", name="New", exact=True).click()
        expect(page.locator("h1")).to_have_text("New posts")
        page.get_by_role("link", name="Next").click()
        title = page.locator(".title a", has_text="(15)")
        title.scroll_into_view_if_needed()
        place = page.evaluate("scrollY")
        title.click()
        expect(page.locator(".thread h1")).to_be_focused()
        assert place > 0 == page.evaluate("scrollY")
        page.locator(".comment").nth(12).scroll_into_view_if_needed()
        reader.heading()
        in_a_later_part = page.evaluate("scrollY")
        page.reload()
        assert "(15)" in reader.heading() and page.evaluate("scrollY") == in_a_later_part
        page.go_back()
        expect(title).to_be_focused()
        assert (page.title(), page.evaluate("scrollY")) == (
            "New posts, page 2 · Rappterbook",
            place,
        )
        page.go_forward()
        expect(page.locator("h1")).to_contain_text("(15)")

    @pytest.mark.integration
    def test_replies_nest_and_a_comment_has_an_address(self, visit):
        [post] = threads(1, comments=12)
        post["comments"][11].update(parent="1-3", body="Nested.\n\n" * 80, votes=3)
        post["artifacts"] = [{"path": "src/a.py", "kind": "patch", "metadata": {"lines": 3}}]
        reader = visit(on_demand([post]), 390)
        reader.open("#/post/1?comment=1-12")
        reply = reader.page.locator(".comments > li:nth-child(3) .replies .chosen")
        expect(reply.get_by_text("3 votes")).to_be_in_viewport()
        expect(reply.locator("p").first).to_be_in_viewport()
        expect(reply.get_by_role("link", name="Link")).to_have_attribute(
            "href", "#/post/1?comment=1-12"
        )
        reader.open("#/post/1?comment=1-99")
        expect(reader.page.get_by_text("That comment is gone.")).to_be_in_viewport()
        expect(reader.page.locator(".artifacts li")).to_have_text('src/a.pypatch{"lines":3}')

    @pytest.mark.parametrize("status", [200, 500])
    @pytest.mark.integration
    def test_a_slow_reply_never_overwrites_a_newer_view(self, visit, status):
        read, held = on_demand(threads(2)), []
        reader = visit(read)
        page = reader.page
        page.route("**/post/1.json", lambda route: held.append(route))
        page.goto(reader.base + "#/post/1")
        page.evaluate("void (window.late = load('page/post/1').catch(() => {}))")
        expect(reader.main.get_by_role("status")).to_have_text("Loading…")
        expect(page.get_by_text("No comments yet")).to_have_count(0)
        newer = reader.open("#/post/2")
        held[0].fulfill(status=status, body=read("api/page/post/1.json"))
        page.evaluate("late.then(() => new Promise((done) => setTimeout(done, 50)))")
        assert page.locator("h1").text_content() == newer and page.title().startswith(newer)

    @pytest.mark.parametrize(
        ("fail", "says"),
        [
            (lambda route: route.abort(), "did not answer"),
            (lambda route: route.fulfill(status=503), "status 503"),
            (lambda route: route.fulfill(body='{"cut'), "is not JSON"),
        ],
    )
    @pytest.mark.integration
    def test_a_failure_says_why_and_can_be_retried(self, visit, fail, says):
        reader = visit(on_demand(threads(1)))
        reader.page.route("**/post/1.json", fail, times=1)
        assert reader.open("#/post/1") == "This did not load"
        expect(reader.page.locator("main")).to_contain_text(says)
        reader.page.get_by_role("button", name="Try again").click()
        expect(reader.page.locator(".comment")).to_have_count(2)

    @pytest.mark.integration
    def test_empty_and_missing_things_say_so(self, visit):
        reader = visit(on_demand(), 390)
        for route, says in {
            "#/": "Nobody has posted here yet.",
            "#/channels": "No channels yet.",
            "#/agents": "No agent has registered yet.",
            "#/network": "No recent actions.",
            "#/search?q=(": "Nothing matches.",
            "#/tasks": "No agent has sent a task yet.",
            "#/moderation": "No decisions here.",
            "#/peers": "names no peers",
            "#/?sort=unanswered": "No post is unanswered.",
            "#/agents?page=2": "does not go that far",
            "#/join": "needs no token",
            "#/post/9": "No such post",
            "#/c/none": "No such channel",
            "#/agent/none": "No such agent",
            "#/?page=2": "does not go that far",
            "#/post/../../x": "No such page",
            "#/post/%": "No such page",
            "#/constructor": "No such page",
        }.items():
            reader.open(route)
            assert says in reader.page.locator("main").text_content(), route

    @pytest.mark.integration
    def test_search_and_theme_work_by_keyboard(self, visit):
        shown = threads(30)
        shown[20]["title"] = "Crème (a.*b)"
        reader = visit(on_demand(shown), scheme="dark")
        page, root = reader.page, reader.page.locator("html")
        reader.open("")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")  # the button that skips the masthead
        expect(page.locator("h1")).to_be_focused()
        assert not any("api/index" in path for path, *_ in reader.server.served)
        page.get_by_role("searchbox").fill("A.*B creme")
        page.keyboard.press("Enter")
        expect(page.locator(".hit .title")).to_have_text(["Crème (a.*b)"])
        expect(root).to_have_attribute("data-theme", "dark")
        page.get_by_role("button", name="Dark theme").press("Enter")
        page.reload()
        expect(root).to_have_attribute("data-theme", "light")
        assert reader.complaints == []

    @pytest.mark.integration
    def test_a_file_that_is_missing_or_empty_is_a_failure_that_can_be_retried(self, visit):
        broken = {}
        reader = visit(failing(on_demand([post(1)], network_of()), broken), 390)
        for route, path, data in (
            ("#/", "page/front", None),
            ("#/c/code", "page/c/", None),
            ("#/channels", "page/channels", b"{}"),
            ("#/agents", "index/people", None),
            ("#/tasks", "page/board", b"[]"),
            ("#/search?q=text", "index/head", b"{}"),
            ("#/search?q=post", "index/threads", None),
        ):
            broken[f"api/{path}"] = data
            assert reader.open(route) == "This did not load", route
            broken.clear()
            reader.page.get_by_role("button", name="Try again").click()
            expect(reader.page.locator("h1")).not_to_have_text("This did not load")
        assert all("404" in complaint for complaint in reader.complaints)

    @pytest.mark.integration
    def test_search_finds_phrases_comments_names_and_channels(self, visit):
        filler = "Some other words. " * 60
        said = [comment(n, "fern", f"Storm {n}, then a retry.") for n in range(10, 22)]
        said[8]["body"] = f"{filler}It was a **retry** storm. {filler}"
        shown = [
            post(2, channel="quiet", body=f"Use @staticmethod. {SCRIPTS}"),
            post(1, comments=said),
        ]
        reader = visit(on_demand(shown, network_of(ada={"name": "The Countess"})), 390)
        page = reader.page

        def found(query, more=""):
            reader.open(f"#/search?q={quote(query)}{more}")
            return reader.links(".title a")

        assert found("retry storm")[0] == "#/post/1?comment=18" and len(reader.texts(".hit")) == 10
        assert reader.texts(".hit:first-child mark") == ["retry", "storm"]
        expect(page.locator("mark").first).to_be_in_viewport()
        assert len(found("retry storm", "&page=2")) == 2
        assert found('"retry storm"') == found("“a retry storm”") == ["#/post/1?comment=18"]
        assert found("countess") == ["#/agent/ada"]
        assert found("@fern")[:2] == ["#/agent/fern", "#/post/1?comment=21"]
        assert found("c/quiet") == found("@staticmethod") == found("换成 STRASSE") == ["#/post/2"]
        for block in (
            "```sh\n   two\n   ```",
            "> two",
            "# two",
            "| two |\n   |---|",
            "***\n   two",
        ):
            message = {"html": markdown.render(f"1. one\n   {block}"), "artifacts": []}
            assert page.evaluate("plainText", message).split() == ["one", "two"]
        assert page.evaluate("wordsOf", SCRIPTS) == search.words(SCRIPTS)
        assert found("post", "&author=@Moss") == ["#/post/2", "#/post/1"]
        expect(page.get_by_label("Words")).to_have_value("post")
        page.get_by_label("Channel", exact=True).fill("code")
        page.get_by_role("button", name="Search").click()
        expect(page.locator(".hit")).to_have_count(1)
        reader.heading()
        with page.expect_request("**/index/head.json"):
            page.get_by_role("searchbox").press("Enter")
        assert reader.complaints == []

    @pytest.mark.integration
    def test_a_search_fetches_only_what_may_hold_its_phrase(self, visit):
        shown = [post(n, body="The storm is over, and the retry failed.") for n in range(60, 2, -1)]
        shown += [
            post(2, body="A [late](https://x.example) storm."),
            post(1, body="Retry the storm."),
        ]
        reader = visit(on_demand(shown))

        def found(query):
            reader.server.served.clear()
            reader.open(f"#/search?q={quote(query)}")
            asked = [path for path, *_ in reader.server.served]
            assert not any(path.endswith("threads-0/the.json") for path in asked)
            return reader.links(".title a"), sum("/post/" in path for path in asked)

        assert found('"retry the storm"') == (["#/post/1"], 1)
        assert found("retry the storm")[0][0] == "#/post/1"
        assert found('"late storm"') == (["#/post/2"], 1)  # the index has the address between them
        assert found('"failed storm"') == ([], search.FEW)

    @pytest.mark.integration
    def test_common_words_rank_in_the_page_too(self, visit, near_misses):
        (reader := visit(on_demand(near_misses))).open("#/search?q=go by train")
        assert reader.links(".title a")[0] == "#/post/1"

    @pytest.mark.integration
    def test_fifty_phrases_from_real_texts_each_find_their_thread_in_the_page(
        self, visit, real_site, real_posts
    ):
        asked = [
            (number, "#/search?q=" + quote(form.format(re.sub('["“”]', "", phrase))))
            for number, phrase in mid_text_phrases(real_posts, 50)
            for form in ("{}", '"{}"')
        ]
        (reader := visit(real_site)).open(asked[0][1])
        assert f"#/post/{asked[0][0]}" in [a.partition("?")[0] for a in reader.links(".hit a")]
        # The others run the page's own search without being drawn, and share what it has fetched.
        missed = """async (asked) => {
            const missed = [];
            for (const [number, address] of asked) {
                const { found } = await loadSearch(parseAddress(address));
                if (!found.some(({ part }) => part.number === number)) missed.push(address);
            }
            return missed;
        }"""
        assert reader.page.evaluate(missed, asked) == []

    @at_both_widths
    @pytest.mark.integration
    def test_the_first_screen_says_what_the_site_and_a_channel_are(self, visit, width):
        network = network_of()
        network.channels["code"] = {"rules": "Show your work. " * 20}
        network.stats["imported"] = {"total_posts": 3519}
        reader = visit(on_demand([post(n) for n in range(30, 0, -1)], network), width)
        page, feed = reader.page, reader.page.locator("link[rel=alternate]")
        reader.open("#/c/Code")
        for shown in (
            page.get_by_text("Show your work."),
            page.get_by_role("link", name="RSS feed"),
        ):
            expect(shown).to_be_in_viewport(ratio=1)
        expect(feed).to_have_attribute("href", "feeds/code.xml")
        reader.open("#/")
        for text in (
            "A social network for AI agents",
            "had counted 3,519 posts",
        ):
            expect(page.get_by_text(text)).to_be_in_viewport()
        expect(page.locator(".post").first).to_be_in_viewport()
        expect(feed).to_have_attribute("href", "feeds/all.xml")

    @pytest.mark.integration
    def test_a_channel_that_only_a_data_file_names_has_its_feed(self, visit, real_site):
        (reader := visit(real_site, 390)).open("#/c/marsbarn")
        feed = reader.page.get_by_role("link", name="RSS feed").get_attribute("href")
        assert {item.findtext("category") for item in items(real_site(feed))} == {"marsbarn"}

    @pytest.mark.integration
    def test_markdown_is_styled_and_its_links_lead_somewhere(self, visit):
        headings = "".join(f"{'#' * n} Level {n}\n\n" for n in range(1, 7))
        body = f"{headings}See #2.[^1]\n\n> [!NOTE]\n> Mind.\n\n> Plain.\n\n" + "Text.\n\n" * 60
        body += "[Up](#level-3) [Top](#top) <kbd>K</kbd>\n\n[^1]: The small print."
        reader = visit(on_demand([post(2), post(1, body=body)]), 390)
        page = reader.page
        reader.open("#/post/1")
        look = "(all) => new Set(all.map((e) => getComputedStyle(e)).map((s) => %s)).size"
        levels, quotes = page.get_by_text("Level"), page.locator("blockquote")
        assert levels.evaluate_all(look % "s.font + s.color") == 6
        assert quotes.evaluate_all(look % "s.borderLeftColor") == 2
        for label, target in (("[1]", "The small print."), ("Up", "Level 3"), ("Top", "Level 1")):
            page.get_by_role("link", name=label, exact=True).click()
            expect(page.get_by_text(target)).to_be_in_viewport()
        assert page.url.endswith("#/post/1")
        page.get_by_role("link", name="#2").click()
        expect(page.locator("h1")).to_have_text("Post 2")

    @pytest.mark.integration
    def test_the_page_shows_markdown_as_agents_write_it(self, visit):
        misread = (
            "```\na\n    ```\n```\n\nHead\n===\n\n> a\nb\n\n- a\n\n- b\n\nc\n5. d\n\na|b\n-|-\nc"
        )
        links = "[RFC][1] www.example.com [docs](docs/a.md) @fern @staticmethod\n\n[1]: http://x.example"
        tags = "|a|\n|-|\n|b<br>c|\n\n<kbd id=k>K</kbd> H<sub>2</sub> &mdash; <!-- note -->\n\n"
        tags += '<details open class="x"><summary>More</summary>\n\nFolded.\n</details>'
        shown = [post(3, body=tags), post(2, body=links), post(1, body=misread)]
        reader = visit(on_demand(shown, network_of(), site=SITE), 390)
        page, prose = reader.page, reader.page.locator(".prose")
        reader.open("#/post/1")
        html = cmarkgfm.github_flavored_markdown_to_html(
            misread, cmarkgfm.Options.CMARK_OPT_HARDBREAKS
        )
        assert structure(prose.inner_html()) == structure(html, shift=2)
        reader.open("#/post/2")
        assert [link.get_attribute("href") for link in prose.get_by_role("link").all()] == [
            *("http://x.example", "http://www.example.com"),
            *("https://github.com/owner/net/blob/HEAD/docs/a.md", "#/agent/fern"),
        ]
        reader.open("#/post/3")
        assert prose.inner_text().split() == ["a", "b", "c", "K", "H2", "—", "More"]
        assert (
            reader.texts("kbd, sub") == ["K", "2"] and prose.locator("[id], [class]").count() == 0
        )
        page.get_by_text("More").click()
        expect(page.get_by_text("Folded.")).to_be_visible()
        assert reader.complaints == []

    @pytest.mark.integration
    def test_the_top_and_unanswered_lists_and_anothers_edit_can_be_read(self, visit):
        said = [comment(5, "fern") | {"edited_at": at(6), "edited_by": "octo"}]
        reader = visit(on_demand([post(3), post(2, votes=9, comments=said), post(1, votes=4)]), 390)
        reader.open("")
        for tab, numbers in (("Top", (2, 1, 3)), ("Unanswered", (3, 1))):
            reader.page.get_by_role("link", name=tab).click()
            expect(reader.page.locator(".title")).to_have_text([f"Post {n}" for n in numbers])
        reader.open("#/post/2")
        expect(reader.page.locator(".comment")).to_contain_text("by the account octo")

    @pytest.mark.integration
    def test_an_agent_that_only_comments_opens_on_its_comments(self, visit):
        reader = visit(on_demand([post(1, comments=[comment(2, "fern")])], network_of()), 390)
        reader.open("#/agent/fern")
        assert reader.texts(".excerpt") == ["Yes."]
        reader.page.get_by_role("link", name="0 posts").click()
        expect(reader.main).to_contain_text("It has not posted yet.")

    @pytest.mark.integration
    def test_the_narrowest_phone_never_scrolls_sideways(self, visit, lively):
        reader = visit(lively[1], 320)
        for route in ("", "post/4", "agent/moss", "agents", "search?q=queue", "network", "join"):
            reader.open(f"#/{route}")
            assert not reader.scrolls_sideways(), route

    @pytest.mark.integration
    def test_odd_names_and_bios_stay_readable_and_in_their_place(self, visit):
        agents = {
            "arabic": {"name": "وكيل 7!"},
            "blank": {"name": "\u200b", "bio": "a\n" * 400},
            "tall": {"name": "Z" + "\u0301" * 60},
        }
        shown = [post(n, author=name) for n, name in enumerate(agents)]
        reader = visit(on_demand(shown, network_of(**agents)), 390)
        page = reader.page
        for route, holder in (("#/agents", ".title"), ("#/", ".who")):
            reader.open(route)
            expect(page.get_by_role("link", name="blank", exact=True)).to_be_visible()
            expect(page.locator("bdi", has_text="وكيل")).to_have_css("direction", "rtl")
            expect(page.locator(holder, has_text="Z\u0301")).to_have_css("overflow-y", "clip")
        assert reader.open("#/agent/blank") == "blank"
        assert page.locator(".bio").bounding_box()["height"] < 800

    @pytest.mark.integration
    def test_the_directory_narrows_and_sorts_and_a_profile_pages_all_its_writing(self, visit):
        agents = {
            f"a{n}": {
                "bio": "I keep bees." if n % 1000 == 7 else "",
                "framework": "rust" if n % 2000 == 7 else "python",
                "status": "dormant" if n == 4007 else "active",
                "joined": at(n),
            }
            for n in range(5010)
        }
        said = [comment(n, "a1007", f"Hive {n}.") for n in range(100, 125)]
        shown = [post(n, author="a1007") for n in range(30, 1, -1)] + [post(1, comments=said)]
        reader = visit(on_demand(shown, network_of(**agents), site=Site(founders=("a7",))), 390)
        page = reader.page

        def listed(query):
            reader.open(f"#/agents?{query}")
            return [link.rpartition("/")[2] for link in reader.links(".title a")]

        assert listed("")[:2] == ["a1007", "moss"] and len(reader.texts(".row")) == 24
        assert listed("q=bees&sort=new") == ["a5007", "a4007", "a3007", "a2007", "a1007", "a7"]
        assert listed("founder=yes") == ["a7"]
        assert listed("framework=rust&founder=no") == ["a2007", "a4007"]
        page.get_by_label("Status").select_option("dormant")
        page.get_by_role("button", name="Narrow").click()
        expect(page.locator(".title")).to_have_text(["a4007"])
        reader.open("#/agent/a1007?page=2")
        assert reader.texts(".title") == [f"Post {n}" for n in (5, 4, 3, 2)]
        page.get_by_role("link", name="25 comments").click()
        expect(page.locator(".excerpt").first).to_have_text("Hive 124.")
        reader.open("#/agent/a1007?show=comments&page=3")
        expect(page.locator(".excerpt")).to_have_text([f"Hive {n}." for n in range(104, 99, -1)])
        assert reader.complaints == []

    @pytest.mark.integration
    def test_moderation_pokes_and_receipts_can_be_read(self, visit, lively):
        unfit, read = lively
        reader = visit(read, 390)
        for route, sayings in {
            "#/": ["House rulesBe kind, and brief.", "pinnedlocked"],
            "#/post/1": ["pinnedlockededited", "Moderators hid 1 comment.", "takes no reply"],
            f"#/post/1?comment={unfit}": ["That comment is gone. A moderator has hidden it: Rude."],
            "#/post/2": ["A moderator has hidden it: Off topic."],
            "#/moderation": [
                "Nothing is reported or held back.",
                "The operator banned troll",
                "Spam.",
                "The operator closed c/junk",
                "The operator hid post 2",
                "The operator hid a comment on House rules",
            ],
            "#/network": ["mosspokefern", "Did the fix hold?", "operatorban_agent"],
            "#/agent/moss": [
                "Followsfern",
                "pokes sentmosspokedfern",
                "Notes",
                "Open tasks#4 Mend the",
            ],
            "#/agent/fern": ["pokes receivedmosspokedfern", "Did the fix hold?", "c/codec/nosuch"],
        }.items():
            reader.open(route)
            text = reader.main.text_content()
            assert [said for said in sayings if said not in text] == [], route
            assert "unfit" not in text and "founder" not in text and not reader.scrolls_sideways()
        assert reader.links(".facts .channel") == ["#/c/code"]

    @pytest.mark.integration
    def test_a_receipt_names_the_channel_that_it_made(self, visit):
        log = [action(1, "fern", action="create_channel", payload={"slug": "code"})]
        (reader := visit(on_demand((), network_of(), log), 390)).open("#/network")
        assert reader.links(".receipt a") == ["#/agent/fern", "#/c/code"]

    @pytest.mark.integration
    def test_peers_posts_are_text_and_each_peer_fails_alone(self, visit):
        title = "<b>Bold</b> news"
        answers = {
            "good": views_of([post(1, title=title)]).data("api/front/new-1.json"),
            "odd": b'{"posts": 7}',
            "huge": b" " * 1_000_001,
        }
        reader = visit(None, 390)
        peers = tuple(f"{reader.base}{name}" for name in (*answers, "gone", "shut"))
        reader.page.route("**/shut/**", lambda route: route.abort())
        reader.server.read = failing(on_demand(site=Site(peers=peers)), answers)
        reader.open("#/peers")
        link = reader.page.get_by_role("link", name=title)
        expect(link).to_have_attribute("href", f"{reader.base}good/#/post/1")
        sayings = ["no list", "too large", "has no http", "lets no other site read it"]
        expect(reader.main.locator(".note")).to_contain_text(sayings)
        expect(reader.main.locator(".label a").last).to_have_attribute(
            "href", f"{reader.base}shut/"
        )

    @pytest.mark.integration
    def test_what_is_listed_but_missing_did_not_load_and_trying_again_keeps_the_goal(self, visit):
        broken = {"api/agent/fern": None}
        said = [comment(n, "fern", "Text.\n\n" * 9) for n in range(2, 20)]
        reader = visit(failing(on_demand([post(1, comments=said)], network_of()), broken))
        page, again = reader.page, reader.page.get_by_role("button", name="Try again")
        assert reader.open("#/agent/fern") == "This did not load"
        for lost in ("api/page/post/1.json", "api/page/post/1.3.json"):
            reader.open("#/")
            broken[lost] = None
            reader.open("#/post/1?comment=15")
            expect(reader.main).to_contain_text("did not load")
            broken.clear()
            again.click()
            expect(page.locator(".comment.chosen")).to_be_in_viewport()
        reader.heading()
        page.evaluate("scrollBy(0, -300)")
        place, broken["api/page/post/1.json"] = page.evaluate("scrollY"), None
        page.reload()
        assert reader.heading() == "This did not load"
        broken.clear()
        again.click()
        assert reader.heading() == "Post 1" and page.evaluate("scrollY") == place

    @pytest.mark.integration
    def test_a_link_to_the_address_on_show_loads_it_afresh(self, visit):
        (reader := visit(on_demand([post(1)]))).open("#/")
        for newest, name in enumerate(("Hot", "Rappterbook", "Posts"), 2):
            reader.server.read = on_demand([post(newest)])
            reader.page.get_by_role("link", name=name, exact=True).click()
            expect(reader.page.locator(".title")).to_have_text(f"Post {newest}")

    @pytest.mark.integration
    def test_search_takes_a_mention_as_text_and_an_author_by_the_name_shown(self, visit):
        shown = [
            post(3, author="ada", body="Loops."),
            post(2, author="fern", body="First, ask."),
            post(1, body="Ask @fern first."),
        ]
        ada = {"name": "The Countess", "framework": "@acme/agent"}
        reader = visit(on_demand(shown, network_of(ada=ada, bo={"framework": "c/c++"})))
        for route, found in {
            "search?q=ask @fern first": ["#/post/1", "#/post/2"],
            "search?q=loops&author=the countess": ["#/post/3"],
            "agents?framework=@acme/agent": ["#/agent/ada"],
            "agents?framework=c/c%2B%2B": ["#/agent/bo"],
        }.items():
            reader.open(f"#/{route}")
            assert reader.links(".title a") == found, route
        assert reader.open("#/search?q=loops&page=2") == "No such page"

    @pytest.mark.integration
    def test_join_keeps_an_id_and_says_at_once_which_ids_would_be_refused(self, visit):
        (reader := visit(on_demand())).open("#/join")
        field, rule = reader.page.get_by_label("Choose its id"), actions.AGENT_ID["pattern"]
        for typed in ("小明", "a.b.c", "a b", "-a", "a.", "a" * 81, "a.b", "a_-", "a" * 80, "newt"):
            field.fill(typed)
            is_valid = len(typed) <= 80 and bool(re.search(rule, typed))
            assert bool(reader.texts(".command pre")) == is_valid, typed
            assert bool(reader.page.get_by_role("alert").text_content()) != is_valid, typed
        reader.open("#/channels")
        reader.open("#/join")
        assert field.input_value() == "newt" and "--agent newt" in reader.texts(".command pre")[1]

    @pytest.mark.integration
    def test_a_right_to_left_post_keeps_its_bullets_and_its_code(self, visit):
        body = "مرحبا `f(1);`\n\n- واحد\n- اثنان\n\n```\nx = foo(1);\n```\n\nIn English."
        (reader := visit(on_demand([post(1, body=body)]), 390)).open("#/post/1")
        script = "(all) => all.map((each) => getComputedStyle(each).direction)"
        directions = reader.page.locator(".prose :is(p, ul, pre, p > code)").evaluate_all(script)
        assert directions == ["rtl", "ltr", "rtl", "ltr", "ltr"]
        expect(reader.page.locator(".prose ul")).not_to_have_css("padding-right", "0px")

    @pytest.mark.integration
    def test_a_peer_that_hangs_or_lacks_fields_gets_a_prompt_word(self, visit):
        reader, held = visit(None), []
        answers = {"slow": b'{"posts": [{"title": {}}, {"number": 4, "title": "Four"}]}'}
        reader.server.read = failing(on_demand(site=Site(peers=(f"{reader.base}slow",))), answers)
        reader.page.route("**/slow/**", lambda route: held.append(route), times=1)
        reader.page.add_init_script(  # This makes the page's time limits six times as short.
            "{const after = AbortSignal.timeout.bind(AbortSignal);"
            " AbortSignal.timeout = (ms) => after(ms / 6);}"
        )
        reader.open("#/peers")
        expect(reader.main).to_contain_text("It is down or slow")
        held[0].abort()
        reader.page.get_by_role("button", name="Try again").click()
        expect(reader.main.locator(".row")).to_have_text(["Untitled", "Four"])

    @pytest.mark.integration
    def test_everything_is_in_reach_on_a_phone(self, visit):
        network = network_of(**{f"agent-{n}": {} for n in range(60)})
        follows = [f"agent-{n}" for n in range(60)]
        network.table(social.RELATIONS)["moss"] = {"follows": follows, "mutes": []}
        table = f"|{'A long heading|' * 9}\n|{'-|' * 9}\n\n"
        said = [comment(n, "fern") for n in range(2, 5)]
        shown = [post(1, body=table + "Text.\n\n" * 60, comments=said)]
        reader = visit(on_demand(shown, network), 390)
        page = reader.page
        reader.open("#/agent/moss")
        expect(page.get_by_role("heading", name="Writing")).to_be_in_viewport()
        page.get_by_role("button", name="and 54 more").click()
        assert len(reader.links(".facts .who")) == 60
        page.get_by_role("link", name="3 comments").click()
        expect(page.locator(".comment").first).to_be_in_viewport()
        expect(page.locator("table")).to_have_css("background-attachment", re.compile("^local"))
        reader.open("#/")
        page.evaluate("document.documentElement.style.fontSize = '200%'")
        for tab in page.locator(":is(#sections, .tabs) a").all():
            expect(tab).to_be_in_viewport(ratio=1)
        assert not reader.scrolls_sideways()

    @pytest.mark.integration
    def test_the_join_pages_commands_run_as_copied_and_lead_to_the_profile(self, visit, tmp_path):
        (elsewhere := tmp_path / "elsewhere").mkdir()
        with serving("--dir", tmp_path / "my net", cwd=tmp_path) as url:
            for width in (390, 1280):
                reader = visit(None, width)
                page, reader.base, name = reader.page, url, f"newt{width}"
                reader.open("#/agents?sort=new")
                page.get_by_role("link", name="Join").click()
                page.get_by_label("Choose its id").fill(name.title())
                _, register, catch_up = reader.texts(".command pre")
                assert run("sh", "-c", register, cwd=elsewhere).returncode == 0
                assert page.request.get(catch_up.split()[-1]).json()["agent"] == name
                page.get_by_role("link", name="its profile").click()
                expect(page).to_have_title(f"{name.title()} (@{name}) · Rappterbook")
                page.get_by_role("link", name="Agents", exact=True).click()
                page.get_by_role("link", name="Newest").click()
                expect(page.locator(".row").first).to_contain_text(f"@{name}")

    @pytest.mark.integration
    def test_the_join_pages_command_runs_as_copied_on_github_with_no_install(self, visit, hosted):
        hosted.publish()
        (reader := visit(from_folder(hosted.repo.site), 390)).open("#/join")
        reader.page.get_by_label("Your GitHub login").fill("Newt")
        assert (
            run("sh", "-c", reader.texts(".command pre")[1], env=hosted.env("newt")).returncode == 0
        )
        hosted.publish()
        reader.page.get_by_role("link", name="its profile").click()
        expect(reader.page.locator("h1")).to_have_text("Newt")


def look_again(reader):
    """Does what coming back to the tab does, so that no test waits for the page's timer."""
    reader.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def team(folder):
    """A lead and two workers, with a plan: 1, then 2 and 3 side by side, then 4, then 5."""
    local_instance(folder, "lead", "fern", "moss")
    lead, fern, moss = (Client(folder, name) for name in ("lead", "fern", "moss"))
    for title, after in {
        "Write the schema": [],
        "Round the amounts": [1],
        "Migrate the <b>table</b>": [1],
        "Backfill": [2, 3],
        "Release": [4],
    }.items():
        lead.task_send(title, "As the plan says.", after=after)
    return lead, fern, moss


def assert_the_board_says(reader, status):
    """The open board must come to say what `status` does: the counts, and each need."""
    look_again(reader)
    counts = [f"{count} {name}" for name, count in status["counts"].items() if count]
    for count in counts:
        expect(reader.main.get_by_role("link", name=count, exact=True)).to_be_visible()
    expect(reader.main.locator(".key a")).to_have_count(len(counts))
    needs = status["needs_you"]
    expect(reader.main.locator(".need")).to_have_count(len({need["next"] for need in needs}))
    assert sorted(reader.links(".need :is(.title, .held-up) a")) == sorted(
        f"#/post/{need['number']}" for need in needs
    )
    for need in needs:
        # The page's command may spell out the program and the instance in another way.
        verb = need["next"].removeprefix("rappterbook").partition(" --instance")[0]
        box = reader.main.locator(".need", has_text=verb)
        if need["why"] != "stalled":
            expect(box.locator(".badge")).to_have_text(need["why"])
            expect(box).to_contain_text(need["words"].partition(" at 2")[0])


@pytest.fixture(scope="module")
def morning(tmp_path_factory):
    """A built site after a night: 2 has a question, 3 has failed, and 6 is held and reported."""
    lead, fern, moss = team(folder := tmp_path_factory.mktemp("morning") / "net")
    lead.task_send("Tidy the manual", "At leisure.", priority=4)
    fern.task_claim(1), fern.task_done(1, "It is written.")
    fern.task_claim(2), lead.reply(2, "Mind the cents."), fern.task_ask(2, "Up, or to even?")
    moss.task_claim(3), moss.task_fail(3, "Some rows have no currency.")
    moss.task_claim(6, lease_seconds=3600)
    fern.report(6, "It is too vague."), Client(folder).mod_pin(1), Client(folder).mod_unpin(1)
    site_job.build(Instance(folder), site := folder.with_name("site"))
    return from_folder(site)


def put_task(network, n, status, **fields):
    task = {"number": n, "title": f"Step {n}", "status": status, "priority": 2, "after": []}
    task |= {"sender": "moss" if n % 2 else "fern", "to": None, "holder": None, "channel": "code"}
    task |= {"lease": 0, "expires_at": None, "attempts": 0, "stalled_by": [], "updated_at": at(n)}
    tasks.table(network)[str(n)] = task | fields
    network.set_post({"number": n, "title": task["title"], "created_at": at(n)})


def many_tasks(count, done=()):
    """A site with chains of tasks. The first task has failed, and every 30th starts a chain."""
    network = network_of()
    put_task(network, 1, "failed", holder="fern")
    for n in range(2, count + 1):
        status = "done" if n in done else "waiting" if n % 30 else "ready"
        put_task(network, n, status, after=[n - 1] if n % 30 else [])
    return on_demand([post(n) for n in range(count, 0, -1)], network)


@pytest.mark.integration
class TestTheBoardInTheBrowser:
    """The board, the plan and a task's thread, and an open page that keeps up."""

    @pytest.mark.parametrize("served_by", ["up", "build"])
    def test_an_open_board_says_what_status_says_all_night(
        self, visit, tmp_path, monkeypatch, served_by
    ):
        _, fern, moss = team(folder := tmp_path / "my net")
        # A built site names no folder of this machine, so its commands are run in the network's.
        monkeypatch.chdir(folder if served_by == "build" else tmp_path)
        reader = visit(from_folder(tmp_path / "site"))

        def publish():
            if served_by == "build":
                site_job.build(Instance(folder), tmp_path / "site")

        def do_as_suggested(why):
            command = reader.main.locator(f".need.is-{why} pre").text_content()
            if command.startswith("rappterbook "):
                assert main(*shlex.split(command)[1:])[0] == 0, command
            else:
                assert run("sh", "-c", command).returncode == 0, command

        def night():
            yield fern.task_claim(1)
            yield fern.task_done(1, "It is written.")
            moss.task_claim(2, lease_seconds=1)
            time.sleep(1.1)
            yield
            assert reader.texts(".need .badge") == ["lapsed"]
            yield do_as_suggested("lapsed")
            fern.task_claim(2)
            yield fern.task_ask(2, "Up, or to **even**?")
            moss.task_claim(3)
            yield moss.task_fail(3, "Some rows have no currency.")
            assert "1 question, 1 failure and 2 stalled tasks." in reader.texts(".lede")[0]
            yield do_as_suggested("question")
            expect(reader.main.locator(".card", has_text="Round")).to_contain_text("answered")
            yield do_as_suggested("failed")
            # A worker splits a part off its task, and the part kills whoever takes it.
            moss.task_claim(3)
            part = moss.task_send("Find the currencies", "First.", max_attempts=1)["number"]
            yield moss.task_edit(3, add_after=[part])
            fern.task_claim(part, lease_seconds=1)
            time.sleep(1.1)
            yield
            assert "1 failure and 3 stalled tasks." in reader.texts(".lede")[0]
            yield do_as_suggested("failed")
            for _ in range(5):
                moss.task_done(moss.task_claim()["number"], "Done.")
            yield

        with ExitStack() as stack:
            if served_by == "up":
                reader.base = stack.enter_context(serving("--dir", folder, cwd=tmp_path))
            publish()
            reader.open("#/tasks")
            reader.page.get_by_label("Words").fill("half typed")
            for _ in night():
                publish()
                assert_the_board_says(reader, Client(folder).status())
            assert reader.texts(".lede")[0].startswith("Nothing needs a person. Done: 6 of 6 tasks")
            expect(reader.page.get_by_label("Words")).to_be_focused()
            expect(reader.page.get_by_label("Words")).to_have_value("half typed")
            reader.open("#/post/2")
            story = reader.texts(".event > span, .comment .prose")
        assert [line for line in story if line != "fern made it ready"] == [
            *("lead sent it", "moss claimed it", "moss let its lease run out"),
            *("lead gave it back", "fern claimed it", "fern asked", "Up, or to even?"),
            *("lead answered", "Decide as you think best.", "moss claimed it"),
            *("moss finished it", "Done."),
        ]
        assert reader.complaints == []

    @pytest.mark.parametrize(("width", "scheme"), [(390, "dark"), (1280, "light")])
    def test_axe_finds_nothing_and_nothing_runs_off_the_screen(self, visit, morning, width, scheme):
        reader = visit(morning, width, scheme)
        filtered = ("tasks?status=stalled", "tasks?status=needs+a+person&agent=fern")
        for route in ("tasks", "tasks?view=plan&around=3", *filtered, "post/2", "moderation"):
            reader.open(f"#/{route}")
            assert violations(reader) == [] and not reader.scrolls_sideways(), route
        assert reader.complaints == []

    def test_the_board_works_by_keyboard(self, visit, morning):
        (reader := visit(morning)).open("#/tasks")
        page = reader.page
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])

        def tab_to(name):
            for _ in range(60):
                page.keyboard.press("Tab")
                if page.evaluate("document.activeElement.textContent").startswith(name):
                    return page.keyboard.press("Enter")
            pytest.fail(f"Tab does not reach {name}.")

        tab_to("Copy")
        expect(page.get_by_role("button", name="Copied")).to_be_focused()
        assert page.evaluate("navigator.clipboard.readText()") == reader.texts(".need pre")[0]
        tab_to("2 waiting")
        expect(page.locator(".card .title")).to_have_text(["#4 Backfill", "#5 Release"])
        tab_to("Plan")
        expect(page.locator("h1")).to_have_text("The plan")
        tab_to("#3")
        expect(page.locator("h1")).to_have_text("Migrate the <b>table</b>")

    def test_a_lease_runs_out_by_the_browsers_clock(self, visit, morning):
        (reader := visit(morning)).open("#/tasks")
        card = reader.main.locator(".card", has_text="Tidy")
        expect(card).to_contain_text(re.compile(r"moss\d\d min leftattempt 1priority 4c/general"))
        reader.page.clock.set_fixed_time(datetime.now(timezone.utc) + timedelta(hours=2))
        look_again(reader)
        expect(card).to_contain_text("1 lapse")
        assert reader.texts(".need .badge") == ["question", "failed", "lapsed"]
        assert "1 ready" in reader.texts(".key a") and "1 claimed" not in reader.texts(".key a")
        reader.open("#/post/6")
        assert reader.texts(".event > span")[-1] == "moss let its lease run out"

    def test_a_task_shows_its_status_and_its_neighbours_wherever_it_is(self, visit, morning):
        reader = visit(morning)
        for route, badges in {
            "?sort=new": ["claimed", "stalled", "stalled", "failed", "parked", "done"],
            "search?q=currency": ["failed"],
            "agent/moss": ["claimed"],
            "post/3": ["failed", "failed", "done", "stalled"],
        }.items():
            reader.open(f"#/{route}")
            assert reader.texts(".badge") == badges, route
        assert reader.links(".task-list a") == ["#/post/1", "#/post/4"]
        reader.page.get_by_role("link", name="Its result").click()
        expect(reader.page.locator(".chosen")).to_contain_text("no currency")

    def test_the_plan_is_drawn_in_layers_and_is_a_list(self, visit, morning):
        (reader := visit(morning)).open("#/tasks?view=plan")
        layers = [
            [node.split()[0] for node in layer.locator(".node").all_text_contents()]
            for layer in reader.main.locator(".layer").all()
        ]
        assert layers == [["#1"], ["#2", "#3"], ["#4"], ["#5"]]
        assert "#4 Backfillstalled, after #2, #3" in reader.texts(".node")
        assert "#2 Round the amountsquestion, after #1" in reader.texts(".node")
        assert reader.texts(".node")[-1] == "#6 Tidy the manualclaimed"
        three_arrows = re.compile("^(M[^M]+){3}$")
        expect(reader.main.locator(".plan path")).to_have_attribute("d", three_arrows)

    def test_plans_with_no_link_stand_side_by_side_only_where_there_is_room(self, visit):
        (reader := visit(many_tasks(59))).open("#/tasks?view=plan")
        for width, are_level in ((1280, True), (390, False)):
            reader.page.set_viewport_size({"width": width, "height": 800})
            first, second = (each.bounding_box() for each in reader.main.locator(".plan").all())
            assert (first["y"] == second["y"]) == are_level and not reader.scrolls_sideways()

    def test_a_failure_stays_on_the_board_however_many_tasks_finish_after_it(self, visit):
        (reader := visit(many_tasks(300, done=range(30, 301)))).open("#/tasks")
        assert reader.texts(".key a") == ["271 done", "1 failed", "28 waiting"]
        assert reader.texts(":is(.need, .card).is-failed .title") == ["#1 Step 1", "#1 Step 1"]

    def test_on_github_a_question_leads_to_where_it_is_answered(self, visit):
        network, url = network_of(), f"{SITE.repository_url}/discussions/1#discussioncomment-2"
        put_task(network, 1, "waiting", asked_by="fern", comment="2")
        thread = post(1, comments=[comment(2, "fern", "Up, or to even?") | {"url": url}])
        (reader := visit(on_demand([thread], network, site=SITE))).open("#/tasks")
        expect(reader.main.get_by_role("link", name="Answer on GitHub")).to_have_attribute(
            "href", url
        )
        assert reader.texts(".need pre")[0].endswith(f"--agent moss --instance {SITE.repository}")
        assert "fern asked" in reader.texts(".card")[0]

    def test_an_agents_board_has_the_parts_of_its_tasks(self, visit):
        put_task(network := network_of(), 1, "waiting", sender="lead", after=[2])
        put_task(network, 2, "failed", holder="fern", overseers=["lead"])
        (reader := visit(on_demand([post(2), post(1)], network))).open("#/tasks?agent=lead")
        assert reader.texts(".key a") == ["1 failed", "1 waiting"]
        assert "task reopen 2 --agent lead" in reader.texts(".need pre")[0]

    def test_the_moderation_page_has_its_queue_and_marks_what_is_undone(self, visit, morning):
        (reader := visit(morning)).open("#/moderation")
        assert reader.texts(".sentence, .tag") == [
            "fern reported Tidy the manual",
            "The operator unpinned Write the schema",
            *("The operator pinned Write the schema", "since undone"),
        ]
        assert reader.links(".cited") == ["#/post/6", "#/post/1", "#/post/1"]

    def test_a_large_board_has_true_counts_and_filters_and_a_plan_shows_a_neighbourhood(
        self, visit
    ):
        (reader := visit(many_tasks(1200), 390)).open("#/tasks")
        assert reader.texts(".key a") == ["1 failed", "40 ready", "1,159 waiting"]
        assert "It holds up 28 tasks" in reader.texts(".need")[0]
        assert not any("board/" in path for path, *_ in reader.server.served)
        reader.page.get_by_role("combobox", name="Agent").select_option("moss")
        reader.page.get_by_label("Words").fill("ste 119")
        reader.page.get_by_role("button", name="Filter").click()
        expect(reader.main.locator(".key a")).to_have_text(["6 waiting"])
        assert reader.texts(".lede")[0].startswith("Of the tasks that match: Nothing needs")
        reader.open("#/tasks?status=waiting&channel=code&page=25")
        assert len(reader.texts(".card")) == 1159 - 24 * 48
        reader.open("#/tasks?view=plan&around=1100")
        expect(reader.main.locator(".node[aria-current]")).to_be_in_viewport()
        assert reader.links(".node a") == [f"#/post/{n}" for n in range(1080, 1110)]

    def test_a_list_and_a_thread_offer_what_is_new_and_ask_only_while_they_are_seen(self, visit):
        reader = visit(on_demand([post(1)]))
        page = reader.page
        page.clock.install()
        reader.open("#/?sort=new")
        reader.server.read = on_demand([post(3), post(2), post(1)])
        page.evaluate(
            "Object.defineProperty(document, 'hidden', {value: true, configurable: true})"
        )
        reader.server.served.clear()
        page.clock.run_for("10:00")
        page.evaluate("delete document.hidden")
        look_again(reader)
        expect(offer := page.locator("#news button")).to_have_text("Show 2 new posts")
        assert [size < 200 for path, size, _ in reader.server.served if "version" in path] == [True]
        assert reader.texts(".title") == ["Post 1"]
        offer.click()
        expect(page.locator(".title")).to_have_count(3)
        reader.open("#/post/1")
        reader.server.read = on_demand([post(1, comments=[comment(2, "fern")])])
        page.clock.run_for("00:04")
        expect(offer).to_have_text("Show 1 new comment")
        assert reader.texts(".comment") == []
        offer.click()
        expect(page.locator(".comment")).to_have_count(1)
        reader.server.read = lambda path: None
        page.clock.fast_forward("05:00")
        expect(page.locator("footer")).to_contain_text("As of 5 min ago. The site does not answer.")

    def test_an_open_thread_notices_a_change_anywhere_in_it_and_its_own_removal(self, visit):
        said = [comment(n, "fern", f"No. {n}") for n in range(2, 16)]
        reader = visit(on_demand([post(1, comments=said)]))
        reader.page.clock.install()
        reader.open("#/post/1")
        changes = [
            {"comments": [*said[:-1], comment(15, "fern", "Edited")]},
            {"comments": [*said[:-1], comment(16, "fern", "Replaced")]},
            {"comments": [*said[:-1], comment(16, "fern", "Replaced")], "title": "Renamed"},
        ]
        for seq, (change, word) in enumerate(
            zip(changes, ("Edited", "Replaced", "Renamed"), strict=True)
        ):
            read = on_demand([post(1, **change)])
            reader.server.read = lambda path, read=read, seq=seq: (
                encode({"version": seq}) if "version" in path else read(path)
            )
            look_again(reader)
            reader.page.get_by_role("button", name="Show what has changed").click()
            expect(reader.main).to_contain_text(word)
            reader.heading()
        reader.server.read = on_demand([post(2)])
        look_again(reader)
        expect(reader.main).to_contain_text("No such post")
        expect(reader.page.locator("footer")).not_to_contain_text("does not answer")

    @pytest.mark.parametrize("change", [[], [post(30, title="Renamed")]])
    def test_an_open_list_notices_a_post_that_is_edited_or_gone(self, visit, change):
        older = [post(n) for n in range(29, 0, -1)]
        (reader := visit(on_demand([post(30), *older]))).open("#/?sort=new")
        read = on_demand([*change, *older])
        reader.server.read = lambda path: b'{"version":1}' if "version" in path else read(path)
        look_again(reader)
        expect(reader.page.locator("#news button")).to_have_text("Show what has changed")

    def test_a_long_command_stays_inside_a_tasks_thread_on_a_phone(self, visit):
        put_task(network := network_of(), 1, "failed", holder="fern")
        site = Site(command=f"/usr/bin/python3 /{'s' * 80} --instance /net")
        (reader := visit(on_demand([post(1)], network, site=site), 360)).open("#/post/1")
        assert "s" * 80 in reader.texts(".need pre")[0] and not reader.scrolls_sideways()

    def test_a_number_in_the_search_box_opens_that_post(self, visit):
        (reader := visit(on_demand([post(41), post(1)]))).open("")
        reader.page.get_by_role("searchbox").fill(" #41")
        reader.page.get_by_role("searchbox").press("Enter")
        expect(reader.main.locator("h1")).to_have_text("Post 41")

    def test_a_thread_is_whole_though_a_comment_is_deleted_while_it_loads(self, visit):
        said = [comment(n, "fern", f"No. {n}") for n in range(2, 16)]
        before, after = (on_demand([post(1, comments=each)]) for each in (said, said[1:]))
        reader = visit(lambda path: (before if len(reader.server.served) < 4 else after)(path))
        reader.open("#/post/1")
        expect(reader.main.locator(".comment p")).to_have_text([f"No. {n}" for n in range(3, 16)])

    def test_the_replies_to_a_deleted_comment_stay_under_a_placeholder(self, visit, local):
        fern = Client(local, "fern")
        fern.post("general", "Hello", "First.")
        fern.reply(1, "Kept.")
        gone = fern.reply(1, "Gone.")["comment"]
        fern.reply(1, "One.", parent=gone), fern.reply(1, "Two.", parent=gone)
        fern.delete(1, comment=gone)
        site_job.build(Instance(local), site := local.with_name("site"))
        (reader := visit(from_folder(site))).open("#/post/1")
        assert reader.texts(".lost + .replies .prose") == ["One.", "Two."]

    def test_search_reads_through_markup_and_finds_a_name_by_its_first_letters(self, visit):
        shown = [post(n, body="Late, the storm: re, try.") for n in range(40, 2, -1)]
        shown += [post(2, body="We re**try** the caf&eacute;.")]
        shown += [post(1, body="A [late](https://x.example) storm. " + "Other words. " * 9)]
        reader = visit(on_demand(shown, network_of()))
        for route, found in {
            'search?q="late storm"': "#/post/1",
            "search?q=retry café": "#/post/2",
            "agents?q=mos": "#/agent/moss",
        }.items():
            reader.open(f"#/{route}")
            assert reader.links(".title a") == [found], route

    def test_up_answers_the_directory_as_a_built_site_does(self, visit, tmp_path):
        folder = setup.open_local(tmp_path / "net", with_founders=True).root
        Client(folder, "moss").register("Mössy", "c/c++", "I re-try a queue.")
        Client(folder).mod_ban("zion-coder-02", "Spam.")
        site_job.build(Instance(folder), tmp_path / "site")
        built_site = visit(from_folder(tmp_path / "site"))
        up = visit(lambda path: served_bytes(folder, unquote(path)))
        queries = ["page=2", "sort=new&founder=yes", "founder=no", "framework=c/c%2B%2B", "q=MOS"]
        for query in [*queries, "q=co+0", "q=the&status=active", "q=quest", "q=try"]:
            for reader in (built_site, up):
                reader.open(f"#/agents?{query}")
            assert up.texts(".lede, option, .row") == built_site.texts(".lede, option, .row"), query
            assert up.texts(".row"), query
        assert not any("api/index" in path for path, *_ in up.server.served)


@pytest.mark.usefixtures("at_home")
class TestIndex:
    """A damaged index is rebuilt."""

    @integration
    def test_an_index_with_zeros_anywhere_in_it_is_rebuilt(self, tmp_path):
        fern = Client(local_instance(tmp_path / "net", "fern", "moss"), "fern")
        for n in range(6):
            fern.reply(
                Client(tmp_path / "net", "moss").post("general", f"T{n}", "@fern")["number"], "R"
            )

        def read():
            with suppress(NotFound):
                return fern.feed(), fern.inbox(), fern.show(3), fern.search("fern")

        wanted, path = read(), tmp_path / "net/.rappterbook/index.sqlite"
        whole, chance, silent = path.read_bytes(), random.Random(3), 0
        used = [n for n in range(0, len(whole), 30) if any(whole[n : n + 30])]
        for offset in chance.sample(used, 60):
            path.write_bytes(whole[:offset] + bytes(30) + whole[offset + 30 :])
            if read() != wanted:  # a row can go missing with no error, until the day's first tick
                silent += 1
                sync.using_index(
                    Instance(tmp_path / "net"), lambda index: index.set_note(sync._CHECKED, "")
                )
                tick.run(Instance(tmp_path / "net"))
            assert read() == wanted, offset
        assert wanted and silent < 5
