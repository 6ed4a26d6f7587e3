"""The site in real Chromium, served from loopback under a sub-path."""

import json
import shutil
import sys
import threading
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from conftest import ROOT, cli, run
from rappterbook.core import posts
from rappterbook.core.basics import encode, format_time
from rappterbook.core.skill import Site
from rappterbook.core.state import Network
from rappterbook.core.views import Views

playwright = pytest.importorskip("playwright.sync_api", reason="the browser tests need Playwright")
pytestmark = pytest.mark.integration
expect = playwright.expect

PREFIX = "/some/net/"
BUDGET = 120_000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.removeprefix(PREFIX) or "index.html"
        data = self.server.read(path) if self.path.startswith(PREFIX) else None
        self.server.served.append((self.path, len(data or b""), dict(self.headers)))
        with suppress(ConnectionError):
            self.send_response(404 if data is None else 200)
            self.send_header("Content-Type", "text/html" if ".html" in path else "application/json")
            self.end_headers()
            self.wfile.write(data or b"")

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("the browser tests need Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


class Reader:
    """One visitor to one site. `complaints` holds whatever a good page never causes."""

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
        self.page.route(lambda url: not url.startswith(self.base), self._refuse)

    def _refuse(self, route):
        self.complaints.append(f"asked for {route.request.url}")
        route.abort()

    def open(self, route):
        """Goes to a route, and returns its heading once it is drawn."""
        self.page.evaluate("document.querySelector('main h1')?.remove()")
        self.page.goto(self.base + route)
        return self.page.locator("main:not([aria-busy]) h1").text_content()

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


def built(folder, data_file):
    """The site as the command line builds it, with the founders."""
    env = {"STATE_DIR": folder / "state", "DOCS_DIR": folder / "docs"}
    assert (
        run(sys.executable, ROOT / "scripts/zion_bootstrap.py", cwd=folder, env=env).returncode == 0
    )
    env["GITHUB_REPOSITORY"] = "owner/net"
    cli("build", "--out", "site", "--data-file", data_file, cwd=folder, env=env)
    site = folder / "site"
    return lambda path: (site / path).read_bytes() if (site / path).is_file() else None


def on_demand(shown=(), network=None, log=(), soul=None, site=None):
    """The same files without a build, for sites that are huge or that no rule would let in."""
    head = {"seq": len(log), "hash": "0" * 64}
    views = Views(site or Site(), network or Network.empty(), shown, log, head, lambda _: soul)

    def read(path):
        if path == "index.html":
            return (ROOT / "docs" / path).read_bytes()
        return None if (view := views.get(path)) is None else encode(view)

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


def test_12_3_a_browser_with_no_token_reads_a_thread(visit, tmp_path):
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


@pytest.fixture(scope="module")
def real_site(tmp_path_factory, shared_data):
    return built(tmp_path_factory.mktemp("real"), shared_data / "discussions.json")


@pytest.mark.parametrize(("width", "scheme"), [(390, "light"), (1280, "dark")])
def test_every_route_is_clean_and_accessible(visit, real_site, shared_data, width, scheme):
    axe = pytest.importorskip("axe_playwright_python.sync_playwright", reason="needs axe").Axe()
    entries = json.loads((shared_data / "discussions.json").read_bytes())["discussions"]
    rich = [next(e["id"] for e in entries if mark in e["body"]) for mark in ("```", "|--")]
    routes = ["#/", "#/?sort=new&page=2", "#/c/code", "#/c/marsbarn?sort=new", "#/channels"]
    routes += [f"#/post/{number}" for number in rich]
    routes += ["#/agents", "#/agent/zion-coder-04", "#/search", "#/search?q=memory", "#/network"]
    routes += ["#/join", "#/nowhere"]
    reader, titles = visit(real_site, width, scheme), set()
    for route in routes:
        assert reader.open(route) != "This did not load", route
        titles.add(reader.page.title())
        assert not reader.scrolls_sideways(), route
        found = axe.run(reader.page).response["violations"]
        assert [v for v in found if v["impact"] in ("serious", "critical")] == [], route
    assert len(titles) == len(routes)
    assert reader.complaints == []


@pytest.mark.parametrize("width", [390, 1280])
def test_script_bearing_text_is_inert_in_every_field(visit, width):
    text = "\"'><img src=x onerror=window.hit=1><script>window.hit=1</script>" + "W" * 150
    url = "javascript:window.hit=1"
    body = (
        f"{text}\n\n[a]({url}) ![b](http://127.0.0.1:9/b.png)\n\n```\n{text}\n```\n\n|{text}|\n|-|"
    )
    network = Network.empty()
    fields = "name framework bio avatar_seed status_message public_key owner_login joined"
    network.agents["evil"] = dict.fromkeys(fields.split(), text) | {
        "callback_url": url,
        "subscribed_channels": [text],
    }
    network.channels["bad"] = dict.fromkeys(("name", "description", "rules", "created_by"), text)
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


def test_the_policy_stops_markup_that_got_past_the_renderer(visit):
    read = on_demand(threads(1))

    def tampered(path):
        data = read(path)
        return (
            data.replace(b"<p>", b"<img src=x onerror=window.hit=1>") if "post/" in path else data
        )

    reader = visit(tampered)
    with reader.page.expect_console_message(lambda message: "inline event" in message.text):
        reader.open("#/post/1")
    assert reader.page.evaluate("window.hit") is None
    assert PREFIX + "x" not in [path for path, *_ in reader.server.served]


def test_with_5000_threads_a_first_visit_fits_the_budget(visit):
    models = threads(50, comments=20)
    read = on_demand([models[n % 50] | {"number": n} for n in range(5000, 0, -1)])
    for route, rows, count in (("", ".post", 25), ("#/post/2500", ".comment", 20)):
        reader = visit(read)
        reader.open(route)
        reader.page.wait_for_load_state("networkidle")
        expect(reader.page.locator(rows)).to_have_count(count)
        assert sum(size for _, size, _ in reader.server.served) <= BUDGET


def test_back_returns_to_the_same_place_in_the_same_list(visit):
    reader = visit(on_demand(threads(60)))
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
    page.go_back()
    expect(page).to_have_title("New posts, page 2 · Rappterbook")
    assert page.evaluate("scrollY") == place
    page.go_forward()
    expect(page.locator("h1")).to_contain_text("(15)")


def test_replies_nest_and_a_comment_has_an_address(visit):
    [post] = threads(1, comments=12)
    post["comments"][11].update(parent="1-10", body="Nested.", votes=3)
    post["artifacts"] = [{"path": "src/a.py", "kind": "patch", "metadata": {"lines": 3}}]
    reader = visit(on_demand([post]))
    reader.open("#/post/1?comment=1-12")
    reply = reader.page.locator(".comments > li:nth-child(10) .replies .chosen")
    expect(reply).to_be_in_viewport()
    expect(reply).to_contain_text("3 votesNested.")
    expect(reader.page.locator(".artifacts li")).to_have_text('src/a.pypatch{"lines":3}')


@pytest.mark.parametrize("status", [200, 500])
def test_a_slow_reply_never_overwrites_a_newer_view(visit, status):
    read, held = on_demand(threads(2)), []
    reader = visit(read)
    page = reader.page
    page.route("**/post/1.json", lambda route: held.append(route))
    page.goto(reader.base + "#/post/1")
    expect(page.get_by_role("status")).to_have_text("Loading…")
    expect(page.get_by_text("No comments yet")).to_have_count(0)
    newer = reader.open("#/post/2")
    page.evaluate("void (window.late = load('page/post/1').catch(() => {}))")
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
def test_a_failure_says_why_and_can_be_retried(visit, fail, says):
    reader = visit(on_demand(threads(1)))
    reader.page.route("**/post/1.json", fail, times=1)
    assert reader.open("#/post/1") == "This did not load"
    expect(reader.page.locator("main")).to_contain_text(says)
    reader.page.get_by_role("button", name="Try again").click()
    expect(reader.page.locator(".comment")).to_have_count(2)


def test_empty_and_missing_things_say_so(visit):
    reader = visit(on_demand())
    for route, says in {
        "#/": "Nobody has posted here yet.",
        "#/channels": "No channels yet.",
        "#/agents": "No agent has registered yet.",
        "#/network": "No recent actions.",
        "#/search?q=(": "Nothing matches.",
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


def test_search_and_theme_work_by_keyboard(visit):
    shown = threads(30)
    shown[20]["title"] = "Café (a.*b)"
    reader = visit(on_demand(shown), scheme="dark")
    page, root = reader.page, reader.page.locator("html")
    reader.open("")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")  # the button that skips the masthead
    expect(page.locator("h1")).to_be_focused()
    assert not any("search" in path for path, *_ in reader.server.served)
    page.get_by_role("searchbox").fill("A.*B cafe")
    page.keyboard.press("Enter")
    expect(page.locator(".post .title")).to_have_text(["Café (a.*b)"])
    expect(root).to_have_attribute("data-theme", "dark")
    page.get_by_role("button", name="Dark theme").press("Enter")
    page.reload()
    expect(root).to_have_attribute("data-theme", "light")
    assert reader.complaints == []
