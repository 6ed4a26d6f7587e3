"""What is done to people's text: Markdown, masking secrets, feeds and the index of words."""

import base64
import json
import locale
import random
import re
import string
import sys
import threading
import time
import uuid

import cmarkgfm
import feedparser
import pytest
from feedgen.feed import FeedGenerator
from lxml import etree

from conftest import (
    BODY,
    CHANNELS,
    PROFILE,
    SCRIPTS,
    SITE,
    at,
    call,
    comment,
    failure,
    items,
    local_instance,
    main,
    mid_text_phrases,
    paths_of,
    post,
    structure,
    views_of,
)
from rappterbook import Client
from rappterbook.core import documents, posts, search, secrets
from rappterbook.core.basics import Unavailable, parse_time, printable
from rappterbook.core.documents import Site
from rappterbook.core.markdown import excerpt, mentions, possible_mentions, render
from rappterbook.core.records import Subject
from rappterbook.jobs import checks
from rappterbook.jobs.views import Views

DC = "{http://purl.org/dc/elements/1.1/}"
ATOM = "{http://www.w3.org/2005/Atom}"


def a(url, label=None):
    return f'<a href="{url}" rel="nofollow ugc noopener">{label or url}</a>'


TAGS = "div p br hr h3 h4 h5 h6 pre code ul ol li blockquote em strong del a table thead tbody tr"
TAGS += " th td details summary b i s ins kbd sub sup"
ATTRIBUTES = {"href", "rel", "class", "start", "align", "data-jump", "data-note"}


def judge(text):
    """Holds the HTML for `text` to well-formed XML with only our tags, attributes and links."""
    html = render(text)
    assert len(html) <= 6 * len(text) + 4096, text
    root = etree.fromstring(f"<div>{html}</div>")
    for node in root.iter():
        assert node.tag in TAGS.split() and set(node.attrib) <= ATTRIBUTES, text
    for link in root.iter("a"):
        assert link.get("href", "./").lower().startswith(("http://", "https://", "#/", "./")), text
        assert link.find(".//a") is None, text
    return root


PIECES = [*"*_`~[]()<>|\\!#@&\"' \t\n\r\x00\ud800", "**", "***", "~~", "```", "\n\n", "\n- ", "#1"]
PIECES += ["\n  1. ", "\n> ", "\n|-|-|\n", "a|b", "](https://x.example)", "http://x", "[ ] ", "@a"]
PIECES += ["](javascript:x)", "<img src=x onerror=y>", "\n    ", "\n# ", " é ", "\n===", "www.x"]
PIECES += ["\n<details>", "</details>", "<summary>", "</summary>", "<b>", "</b>", "<br>", "<!--"]
PIECES += ["-->", "[^1]", "\n[^1]: ", "[a]", "\n\n[a]: b\n", "&#1;", "&lt;", "[!TIP]\n", "](#a)"]


def fuzz(seed, rounds):
    chance = random.Random(seed)
    for _ in range(rounds):
        text = "".join(chance.choices(PIECES, k=chance.randint(1, 30)))
        shown = "".join(judge(text).itertext())
        # Not shown: the rest of a fence's line, comments, definitions, titles and surplus cells.
        if not re.search(r"```|~~~|-->|\]:|\]\(.*[ \t\r\n]|-\|", text, re.DOTALL):
            assert shown.count("é") == text.count("é"), text
        assert len(excerpt(text, 20)) <= 20
        assert set(mentions(text)) <= possible_mentions(text), text


def as_on_github(text):
    options = cmarkgfm.Options.CMARK_OPT_HARDBREAKS | cmarkgfm.Options.CMARK_OPT_UNSAFE
    html = cmarkgfm.github_flavored_markdown_to_html(text, options)
    return structure(render(text)) == structure(html, shift=2)


HOSTILE = ["[", "[a](", "[a](http://a(", "[[a]", "![", "*a ", "a* ", "*a _b ", "**a*", "`", "`a``"]
HOSTILE += [">", "> - ", "- ", "- - a", " ", "\n", "|", "a|\n-|\n", "@a.", "@a-", "http://a(", "\\"]
HOSTILE += ["<http://a", "#", "~", ".", "\t", "- a\n ", ">>>>>>>>a\n\n", '"', "#1 ", "@a ", "[a] "]
HOSTILE += ["<!--", "<b>", "<details>", "</details>", "[^a]", "[a]: b\n", "![a](b)", "\n-|-"]


def steps(text):
    """How many lines of Python it takes to render `text`."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        render(text)
    finally:
        sys.settrace(before)
    return count


class TestMarkdown:
    """Markdown is read as GitHub reads it, safely and in bounded time."""

    @pytest.mark.parametrize(
        ("text", "html"),
        [
            ("", ""),
            ("a\r\nb\r\n\r\nc", "<p>a<br/>b</p><p>c</p>"),
            ("# One\n## C# ##\n###### Six", '<h3>One</h3><h4>C#</h4><h6 class="h8">Six</h6>'),
            ("### a\n#### b\n##### c", '<h5>a</h5><h6>b</h6><h6 class="h7">c</h6>'),
            ("\ufeff# a", "<h3>a</h3>"),
            ("```\n\tif a:\tb\n```", "<pre><code>\tif a:\tb</code></pre>"),
            ("<!-- a\n\n# @b -->\nc <!-- d -->e", "<p>c e</p>"),
            ("<!-- never\nclosed", "<p>&lt;!-- never<br/>closed</p>"),
            (
                "<details open>\n<summary><b>A</b></summary>\n\n- b\n</details>\nc",
                "<details><summary><b>A</b></summary><ul><li>b</li></ul></details><p>c</p>",
            ),
            (
                '<details ontoggle="x"><summary>a</summary>b</details></details>',
                "<details><summary>a</summary><p>b</p></details><p>&lt;/details&gt;</p>",
            ),
            (
                "> <details>\n> a\n\nb",
                "<blockquote><details><p>a</p></details></blockquote><p>b</p>",
            ),
            (
                "> [!NOTE]\n> a",
                '<blockquote class="alert-note"><p class="alert-title">Note</p>'
                "<p>a</p></blockquote>",
            ),
            (
                "a[^x] [^no]\n\n[^x]: b\n    c",
                '<p>a<sup><a data-note="1">[1]</a></sup> [^no]</p>'
                '<ol class="footnotes"><li><p>b<br/>c</p></li></ol>',
            ),
            ("#tag", "<p>#tag</p>"),
            ("a\n---\n* * *", "<h4>a</h4><hr/>"),
            ("```py\n<b>\n\n  *x*\n```\na", "<pre><code>&lt;b&gt;\n\n  *x*</code></pre><p>a</p>"),
            ("````\n```\n````", "<pre><code>```</code></pre>"),
            ("~~~\nnever closed", "<pre><code>never closed</code></pre>"),
            ("    x = 1\n\na", "<pre><code>x = 1</code></pre><p>a</p>"),
            (
                "- a\n\t- b\n\t- c\n- d",
                "<ul><li>a<ul><li>b</li><li>c</li></ul></li><li>d</li></ul>",
            ),
            ("3. a\n   - b\n4. c", '<ol start="3"><li>a<ul><li>b</li></ul></li><li>c</li></ol>'),
            ("1. a\n   ```\n   b\n   ```", "<ol><li>a<pre><code>b</code></pre></li></ol>"),
            ("List:\n- a\nmore\n\nb", "<p>List:</p><ul><li>a<br/>more</li></ul><p>b</p>"),
            ("It was\n1984. Then", "<p>It was<br/>1984. Then</p>"),
            ("- [x] a\n- [ ] b", '<ul><li class="task">☑ a</li><li class="task">☐ b</li></ul>'),
            ("> a\n> > b", "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>"),
            (
                "| a | b |\n|---|--:|\n| `x\\|y` | 2 |",
                '<table><thead><tr><th>a</th><th align="right">b</th></tr></thead>'
                '<tbody><tr><td><code>x|y</code></td><td align="right">2</td></tr></tbody></table>',
            ),
        ],
    )
    def test_blocks(self, text, html):
        assert render(text) == html

    @pytest.mark.parametrize(
        ("text", "html"),
        [
            ("*a* __b__ ~~c~~", "<em>a</em> <strong>b</strong> <del>c</del>"),
            ("***a***", "<em><strong>a</strong></em>"),
            ("*by **a***", "<em>by <strong>a</strong></em>"),
            ("*a**b**c*", "<em>a<strong>b</strong>c</em>"),
            ("**Note:** a", "<strong>Note:</strong> a"),
            ("*a _b* c_", "<em>a _b</em> c_"),
            ("snake_case_name, 2 * 3 * 4, ~5", None),
            (r"\*a\*", "*a*"),
            ("`*a*` `` ` ``", "<code>*a*</code> <code>`</code>"),
            ('[*a*](https://x.example/a_(b) "t")', a("https://x.example/a_(b)", "<em>a</em>")),
            ("(see https://x.example/a_b_c).", f"(see {a('https://x.example/a_b_c')})."),
            ("**https://x.example**", f"<strong>{a('https://x.example')}</strong>"),
            ("<https://x.example/?a&b>", a("https://x.example/?a&amp;b")),
            ("![cat](https://x.example/c.png)", a("https://x.example/c.png", "Image: cat")),
            ("[![ci](https://a.example)](https://b.example)", a("https://b.example", "Image: ci")),
            ("[a](javascript:alert(1)) [b](vbscript:c) ![f](data:image/png,x)", None),
            ("[a](java&#9;script&colon;b)", "[a](java\tscript:b)"),
            ("[a](//x.example) [b](/\\c)", f"{a('https://x.example', 'a')} {a('./%5Cc', 'b')}"),
            ("www.x.example/a，好", a("http://www.x.example/a", "www.x.example/a") + "，好"),
            ("见#41。 a#1 #1a `#1`", '见<a href="#/post/41">#41</a>。 a#1 #1a <code>#1</code>'),
            (
                "[#1 @a www.b.example](https://x.example)",
                a("https://x.example", "#1 @a www.b.example"),
            ),
            ("[Top](#top)", '<a data-jump="top">Top</a>'),
            ("a<br>b <KBD>c</kbd><sub id=x>2</sub>", "a<br/>b <kbd>c</kbd><sub>2</sub>"),
            ("<b>a <i>b</b> c</i> <sup>", "<b>a &lt;i&gt;b</b> c&lt;/i&gt; &lt;sup&gt;"),
            ("&mdash; &#60;b&#x3e; &#0; &nosuch;", "— &lt;b&gt; \ufffd &amp;nosuch;"),
            ("<script>alert(1)</script>", "&lt;script&gt;alert(1)&lt;/script&gt;"),
            ('https://x.example/"onclick="y', a("https://x.example/") + "&quot;onclick=&quot;y"),
            ("a\x1b\ud800", "a\ufffd\ufffd"),
        ],
    )
    def test_inline(self, text, html):
        assert render(text) == f"<p>{html or text}</p>"

    def test_links_lead_to_the_site_the_repository_and_only_to_agents(self):
        site, repository = "https://x.example/", "https://git.example/a/b"
        html = render("[d](docs/a.md)", site, repository_url=repository)
        assert html == f"<p>{a(f'{repository}/blob/HEAD/docs/a.md', 'd')}</p>"
        assert render("[d](/docs/a.md)", site) == f"<p>{a(f'{site}docs/a.md', 'd')}</p>"
        html = render("@Fern @staticmethod #4", site, is_agent={"fern"}.__contains__)
        assert re.findall('href="(.*?)"', html) == [f"{site}#/agent/fern", f"{site}#/post/4"]
        assert " @staticmethod " in html

    def test_mentions_link_to_the_site_and_are_not_read_in_code(self):
        link = '<a class="mention" href="https://x.example/#/agent/fern.two">@Fern.two</a>'
        assert render("@Fern.two.", "https://x.example/") == f"<p>{link}.</p>"
        text = "@Fern, (@a-b_c) **@d** _@e_ `@no` no@no @types/node https://x.example/@no\n```\n@no"
        assert mentions(text) == ["fern", "a-b_c", "d", "e"]
        assert mentions('<a class="mention" href="#/agent/forged"> `@x`') == []
        assert mentions("@z @a @Z @m") == ["z", "a", "m"]

    @pytest.mark.parametrize(
        "around",
        [
            "请@{}看一下",
            "（@{}），好。",
            "これは＠{}さんへ",
            "@{}님",
            "ถาม@{}หน่อย",
            "و@{}،",
            "请@{}.谢谢",
        ],
    )
    @pytest.mark.parametrize("name", ["moss", "fern.helper"])
    def test_a_mention_needs_no_spaces_in_other_scripts(self, around, name):
        text = around.format(name)
        assert mentions(text) == [name] and possible_mentions(text) == {name}
        assert secrets.find(text) == []

    def test_an_address_among_other_scripts_is_still_one(self):
        assert mentions("josé@moss @café 请bob@moss看") == []
        assert secrets.mask("请写信给bob@acme.io谢谢") == "请写信给[email address removed]谢谢"
        for address in ("张三@acme.com", "иван@acme.ru", "иван@мох.рф", "josé@acme.io"):
            assert secrets.mask(address) == "[email address removed]"

    def test_an_excerpt_is_plain_and_shows_a_cut(self):
        assert excerpt("# Hi\n\n**a**, [b](https://x.example) &amp; <c>", 80) == "Hi a, b & <c>"
        assert excerpt(f"<!-- {'x' * 999} -->\nH<sub>2</sub>O, #4", 20) == "H2O, #4"
        assert excerpt("one two three four", 15) == "one two three…"
        assert excerpt("```\n" + "x = 1\n" * 200 + "```\nWhy?", 20) == "[code] Why?"
        assert excerpt("```\nx = 1\n```", 20) == "x = 1"
        assert excerpt("字" * 99, 10) == "字" * 9 + "…"
        assert excerpt("a" + "\n" * 999 + "b", 10) == "a…"

    def test_random_markup_is_well_formed_and_loses_no_word(self):
        fuzz(5, 2500)

    @pytest.mark.parametrize(
        "text",
        [
            *("```\na\n    ```\nb\n```", "a\nb\n===\nc\n-", "> a\nb\n> - c\nd", "a\n5. b\n1. c"),
            *(
                "- a\n\n- b",
                "- a\n  - b\n\n    c\n- d",
                "1. a\n  - b",
                "-\n  a\n-\n\n  b",
                "-\ta\n\n\t\tb",
            ),
            *(
                "a|b\n-|-\nc\nd|e|f\n\ng",
                "a\nb|c\n:-|-:\n> d",
                "|a|\n|-|\n|b<br>c|",
                "~a~ ~~b~ ~~~c~~~",
            ),
            *(
                "[RFC][1] [1][] [1] [2]\n\n[1]: <https://x.example> 'a'",
                "[a [b](c) d](e)",
                "*[a*](b)",
            ),
            *("**a*b***c* __a__b **“a”**b", "``a`b`` `c", "a\\\nb", "see www.example.com/a_(b)."),
        ],
    )
    def test_what_is_easily_misread_is_read_as_on_github(self, text):
        assert as_on_github(text)

    def test_real_texts_are_read_as_on_github(self, real_posts):
        texts = [message["body"] for each in real_posts for message in (each, *each["comments"])]
        for text in texts:
            judge(text)
        assert sum(map(as_on_github, texts)) >= 0.998 * len(texts)

    @pytest.mark.parametrize("unit", HOSTILE)
    def test_hostile_text_takes_work_and_room_in_line_with_its_size(self, unit):
        def text(size):
            return f"[a]: {'b' * size}\n\n[^a]: c\n\nx\n{unit * size}x"

        judge(text(1000))
        assert steps(text(600)) < 2.5 * steps(text(300))

    def test_text_that_would_swell_is_shown_as_written_and_keeps_its_mentions(self):
        text = ">>>>>>>>a\n\n" * 5900 + "@fern"
        assert "".join(judge(text).itertext()) == text.replace("\n", "")
        assert mentions(text) == ["fern"]

    def test_nesting_is_bounded(self):
        judge("".join(" " * (2 * n) + "- a\n" for n in range(250)))
        judge("*a _b " * 500 + "b_ a* " * 500)
        judge("<b>" * 500 + "</b>" * 500)

    def test_short_rows_under_a_wide_head_do_not_square_the_work(self):
        small, large = (steps("a|" * n + "\n" + "-|" * n + "\n" + "b\n" * n) for n in (300, 600))
        assert large < 2.5 * small

    def test_the_first_definition_of_a_label_counts(self):
        text = "[x]\n\n[x]: https://one.test\n[X]: https://two.test"
        assert render(text) == "<p>" + a("https://one.test", "x") + "</p>"

    def test_an_excerpt_that_just_fits_is_not_cut(self):
        assert (excerpt("one two three", 13), excerpt("one two three", 12)) == (
            "one two three",
            "one two…",
        )


PREFIXES = "sk-proj- sk-ant-api03- sk-or-v1- ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- AIza hf_"
PREFIXES += " gsk_ xai- pplx- r8_ tvly- nvapi- csk- pcsk_ lsv2_ npm_ pypi-Ag sk_live_ xoxb-12-"
PREFIXES += " dp.pt. dp.st.dev_ci. dckr_pat_ lin_api_ ntn_ sb_secret_ pscale_tkn_ glsa_ sntrys_"
PREFIXES += " hvs. tskey-auth- ATATT3 figd_ nfp_ whsec_ glrt- HRKU- ops_eyJ xkeysib- AccountKey="
HEX_PREFIXES = "dop_v1_ doo_v1_ dapi shpat_ sbp_ PMAK- pul- rubygems_"
SECRETS = [prefix + BODY for prefix in PREFIXES.split()] + [
    *(prefix + "0a1b2c3d" * 8 for prefix in HEX_PREFIXES.split()),
    "sk-" + BODY[:16],
    "ASIA" + "Q" * 16,
    "aws_secret_access_key = " + BODY[:40],
    "Authorization: Bearer " + BODY,
    *(f"-----BEGIN {kind}PRIVATE KEY-----\n{BODY}" for kind in ("", "RSA ", "EC ", "OPENSSH ")),
    "postgres://admin:" + BODY[:12] + "@db/app",
    "postgres://admin:$" + BODY[:12] + "@db/app",
    f"line\\nsk-{BODY}",
    f"key%3Dsk-{BODY}",
    "> -----BEGIN " + f"PRIVATE KEY-----\n> {BODY}\n> {BODY[:12]}\n> -----END PRIVATE KEY-----",
    f"{BODY[:12]}@мох.рф",
    f"ed25519:{'ab' * 32} sk-{BODY}",
]

ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "b": string.ascii_letters + string.digits + "+/",
    "c": string.ascii_uppercase + string.digits,
    "d": string.digits,
    "h": string.hexdigits[:16],
    "k": string.ascii_letters + string.digits + "_-",
    "l": string.ascii_lowercase + string.digits,
}


def made_up(shape, seed=0):
    """A fake key. In its shape, `{h32}` stands for 32 random characters of the alphabet `h`."""
    rng = random.Random(f"{shape} {seed}")

    def fill(gap):
        return "".join(rng.choices(ALPHABETS[gap[1]], k=int(gap[2])))

    return re.sub(r"\{([a-z])(\d+)\}", fill, shape)


# The shapes of the keys that each kind of finding stands for, at the sizes that their makers use.
SHAPES = {
    "Google key": "AQ.Ab8RN6{k44} AQ.{k50} ya29.c.{k150} ya29.{k150} AIza{k35}",
    "Bedrock key": "ABSK{b128}= bedrock-api-key-YmVk{b300}",
    "AWS key": "A3T{c17} AKIA{c16}",
    "GitLab token": "gloas-{h64} gldt-{k20} glrtr-{k20} glcbt-{a2}_{k20} glptt-{h40} glft-{k20}"
    " glimt-{l25} glagent-{k50} glwt-{k30} glsoat-{k20} glffct-{k20} GR1348941{k20}"
    " glpat-{k40}.{l9} glpat-{k40}.01.{l9} glrt-t1_{k30}.{l9}",
    "Hugging Face token": "api_org_{a34} hf_{a34}",
    "API key": "llx-{a48} sk_car_{a20} rpa_{c46} apify_api_{a36} wandb_v1_{a77} cog_{l52}"
    " apk_user_{b140} BSA{k28} re_{a8}_{a24} napi_{a64} rnd_{a28} phx_{a43} ico-{a32} pnu_{a36}"
    " rdme_{l70} tk-us-{k48} sm_pat_{a16} p8e-{a32} fio-u-{k64} duffel_live_{k43} EZAK{a54}"
    " shippo_test_{h40} s-s4t2ud-{h64} CLOJARS_{l60} API-{c26} {a6}_{a29}_mmk"
    " FLWSECK_TEST-{h32}-X sq0atp-{k22} sc_{l8}.{l4}.acc_{l12}.{a40} pat.{k22}.{h24}.{a20}"
    " dt0c01.{c24}.{c64} ddp_{a36} bkua_{h40} CCIPAT_{a22}_{h40} NRAK-{c27}",
    "1Password token": "A3-{c6}-{c11}-{c5}-{c5}-{c5} A3-{c6}-{c6}-{c5}-{c5}-{c5}-{c5}",
    "age key": "AGE-SECRET-KEY-1{c58}",
    "Airtable token": "pat{a14}.{h64}",
    "Alibaba key": "LTAI{a20}",
    "Artifactory token": "AKCp{a69} cmVmd{a59}",
    "Azure key": "{a3}8Q~{k34}",
    "Cloudflare token": "v1.0-{h24}-{h146} cfut_{a40}{h8}",
    "Facebook token": "EAAC{a150}",
    "Fly.io token": "fo1_{k43} fm2_{b200}== fm1r_{b120}",
    "Grafana token": "eyJrIjoi{a90}==",
    "OpenShift token": "sha256~{k43}",
    "PlanetScale token": "pscale_pw_{a10}.{k32}",
    "Slack token": "xoxc-{d12}-{d12}-{d12}-{h64} xoxo-{d3}-{d3}-{d3}-{h12} xoxa-{a24} xoxd-{b120}",
    "Sourcegraph token": "sgp_{h40} sgp_local_{h40} sgp_{h16}_{h40}",
    "Stripe key": "sk_prod_{a24}",
    "Twilio key": "SK{h32}",
    "Vault token": "hvb.{k140}",
    "Vercel token": "vck_{k56} vcp_{k56}",
    "web token": "ZXlKaGJHY2lPaU{a90}",
}
ASSIGNMENTS = [
    *("MISTRAL_API_KEY=%s", "export DEPLOY_TOKEN='%s'", 'client_secret = "%s"', "apiKey: %s"),
    *('{"access_token": "%s"}', '{"token":"%s"}', "curl -H 'X-Api-Key: %s'", "password: %s"),
    *("https://acme.test/a?token=%s&b=1", "**API key**: `%s`.", "'SECRET_KEY' => '%s',"),
    *("Authorization: Basic %s", "curl -u me:%s acme.test", r"{\"DB_PASSWORD\": \"%s\"}"),
    *("RAPPTERBOOK_MODEL_KEY=%s", "Set TOKEN=%s."),
]


class TestSecrets:
    """Secrets and personal data are refused, found and masked, and ordinary text is not."""

    @pytest.mark.parametrize("secret", SECRETS, ids=range(len(SECRETS)))
    def test_a_secret_is_refused_found_and_masked(self, net, secret):
        entry = net.act("register_agent", "fern", {**PROFILE, "bio": f"Use {secret}, please."})
        assert entry["code"] == "secret_detected"
        assert BODY[:12].encode() not in b"".join(net.files().values())
        masked = secrets.mask(f"Use ({secret})!")
        assert masked.startswith("Use (") and masked.endswith(")!") and "removed]" in masked
        assert BODY[:12] not in masked and secrets.find(masked) == []
        assert secrets.may_hold_secret(json.dumps(secret)) and secrets.find_in_message(secret)
        net.write("pokes.json", {"pokes": [{"message": secret}]})
        (found,) = checks.scan(net.state)
        assert (found.file, found.place) == ("pokes.json", "pokes[0].message")

    @pytest.mark.parametrize(
        "text",
        [
            *("risk-review-for-the-winter-garden", "Bearer of bad news", "git@github.com:a/b.git"),
            *(
                "lodash@4.17.21",
                "@fern",
                "cc @fern.moss",
                "3f786850e387550fdab836ed7e6dc881de23001b",
            ),
            *(
                "sk-learn-is-a-library-name",
                "icon@2x.png",
                "react@18.3.0-canary.next",
                "Bearer $TOKEN",
            ),
            *(
                "https://example.org:8080/@fern.moss",
                "https://user:$PASSWORD@host/",
                "ASIA PACIFIC",
            ),
            *(
                "figd_is_the_prefix_of_their_access_tokens",
                "dp.st.mean_of_all_the_rows_in_the_table",
            ),
        ],
    )
    def test_ordinary_text_is_no_secret(self, text):
        assert secrets.find(text) == []

    @pytest.mark.parametrize("kind", SHAPES)
    def test_each_published_format_is_masked_from_end_to_end(self, kind):
        for key in (made_up(shape, seed) for shape in SHAPES[kind].split() for seed in range(5)):
            assert secrets.mask(key) == f"[{kind} removed]"
            assert secrets.mask(f"Voilà: {key}. Next") == f"Voilà: [{kind} removed]. Next"
            assert secrets.may_hold_secret(json.dumps(f"\n{key}"))

    def test_a_secret_that_is_known_by_what_stands_before_it_is_masked_and_that_is_kept(self):
        for before, shape, kind in (
            ("https://hooks.slack.com/workflows/", "{c11}/{c11}/{d18}/{a24}", "webhook"),
            ("https://hooks.slack.com/triggers/", "{c11}/{d13}/{h32}", "webhook"),
            ("https://a.webhook.office.com/webhookb2/b/IncomingWebhook/", "{h32}/{h8}", "webhook"),
            ("_gitlab_session=", "{h32}", "GitLab token"),
        ):
            assert secrets.mask(before + made_up(shape)) == f"{before}[{kind} removed]"

    @pytest.mark.parametrize("digits", [17, 18, 19])
    def test_a_discord_token_is_known_by_the_encoded_id_that_it_starts_with(self, digits):
        for first in "123456789":
            bot = (first + made_up("{d18}", first))[:digits].encode()
            token = base64.b64encode(bot).decode().rstrip("=") + made_up(".{k6}.{k38}")
            assert secrets.mask(token) == "[Discord token removed]"

    @pytest.mark.parametrize("form", ASSIGNMENTS)
    def test_a_random_value_that_is_assigned_to_a_secrets_name_is_masked(self, form):
        values = [made_up(shape) for shape in ("{a20}", "{h32}", "{l40}", "{b43}=", "{k30}.{a9}")]
        for value in (*values, str(uuid.UUID(made_up("{h32}")))):
            text = form % value
            assert secrets.mask(text) in (form % "[secret removed]", form % "[password removed]")
            assert secrets.may_hold_secret(json.dumps(text)) and secrets.may_hold_secret(repr(text))

    def test_a_password_may_be_shorter_than_a_key_and_hold_symbols(self):
        text = made_up("passwd = 'q{c3}#m{c3}!v{c3}*7Z'")
        assert secrets.mask(text) == "passwd = '[password removed]'"

    def test_an_assigned_key_of_a_known_kind_is_called_by_that_kind(self):
        assert secrets.mask(f"GH_TOKEN=ghp_{BODY}") == "GH_TOKEN=[GitHub token removed]"

    @pytest.mark.parametrize("form", ASSIGNMENTS)
    def test_a_placeholder_or_code_may_be_assigned_to_a_secrets_name(self, form):
        for value in (
            *("your-token-here", "<TOKEN>", "${VAR}", "x" * 40, "X" * 40, "0" * 32, "a1" * 16),
            *("os.environ['MY_SERVICE_2_API_KEY']", "${{ secrets.DEPLOY_TOKEN_2026 }}"),
            *("YOUR_32_CHARACTER_API_KEY_GOES_HERE", "replace-with-your-oauth2-token"),
            *("self.settings.oauth2_refresh_token", "/run/secrets/db_password_v2"),
            *(
                "Ed25519PrivateKeyTypes",
                "base64EncodedValueFromVault",
                "getS3JWTTokenForK8sAPI(user)",
                "$MY2ND9TH3KEY4U5X6Y",
            ),
            *("abcdef1234567890abcdef1234567890", "0x" + made_up("{h40}"), made_up("{d24}")),
        ):
            assert secrets.find(form % value) == [], value

    def test_a_placeholder_with_a_real_prefix_is_no_secret_unless_a_key_is_left_in_it(self):
        for prefix in ("ghp_", "sk-", "sk-ant-api03-", "glpat-", "AQ.", "AIza", "hf_", "xoxb-0-"):
            for filler in ("x" * 44, "X" * 44, "_your_key_goes_here_and_is_kept_private"):
                assert secrets.find(prefix + filler.removeprefix("_" * (prefix != "AIza"))) == []
            assert secrets.find(prefix + BODY + "x" * 12)
            assert secrets.find(prefix + BODY + "-xxxx")

    def test_hashes_ids_and_public_keys_are_no_secrets(self):
        names = ("", "commit ", "public_key: ed25519:", "CACHE_KEY=", "token_id=", "secret_hash: ")
        names += ("next_page_token=", '"nextToken": "', "idempotency_key=", "the fencing token: ")
        shapes = ("{h40}", "{h64}", "{h128}", "{k43}", "{b43}=", "DC_kwDO{k12}")
        for seed in range(40):
            ids = [made_up(shape, seed) for shape in (*shapes, "BSA{k40}")]
            for value in (*ids, str(uuid.UUID(made_up("{h32}", seed)))):
                assert [name for name in names if secrets.find(name + value)] == [], value

    def test_after_the_plain_word_token_a_hash_is_no_secret_but_a_key_is(self):
        assert secrets.find(made_up("The token: {h40}, and the secret: {h8}-{h4}-{h20}")) == []
        assert secrets.find(made_up("The token: {a40}"))
        assert secrets.find(made_up("bot_token: {h40}"))

    def test_masking_takes_key_material_and_leaves_prose(self):
        prose = "It starts with BEGIN " + "PRIVATE KEY and has base64.\n\nMore."
        assert (
            secrets.mask(prose) == "It starts with [private key removed] and has base64.\n\nMore."
        )

    def test_markdown_escapes_hide_no_secret(self):
        assert secrets.mask_markdown("a\\_b") == "a\\_b"
        masked = secrets.mask_markdown(f"ghp\\_{BODY}, bob\\@acme.io")
        assert masked == "[GitHub token removed], [email address removed]"
        for text in (
            f"ghp\\_{BODY}",
            f"ghp&#95;{BODY}",
            "bob&commat;acme.io",
            "a\\@b.io c\\\\@d.io",
        ):
            assert secrets.find_in_message(text)
            assert secrets.find_in_message(secrets.mask_markdown(text)) == []

    def test_an_actions_token_is_masked_whole(self):
        token = f"ghs_15368_eyJ{BODY[:9]}-{BODY[:20]}.eyJ{BODY}.{BODY}-_{BODY}"
        assert secrets.mask(f"Use {token}. Then") == "Use [GitHub token removed]. Then"

    @pytest.mark.parametrize(
        "text",
        [
            *("worker@blue.service", "backup@home.timer", "user@example.com", "a@mail.corp.test"),
            *("Co-Authored-By: Bot <noreply@acme.io>", "1+bot@users.noreply.github.com"),
            *("ssh deploy@build.acme.io", "`ssh -i ~/.ssh/id -p 22 -v deploy@build.acme.io ls`"),
            *("scp a.txt deploy@acme.io: && ls", "rsync -a . me@acme.io:www", "me@acme.io:/srv"),
            *("git clone forge@acme.io:team/app.git", "ssh://deploy@acme.io/app"),
        ],
    )
    def test_an_address_that_is_no_persons_may_stand_in_a_body_but_not_in_the_state(self, text):
        assert secrets.find_in_message(text) == [] and secrets.mask_markdown(text) == text
        assert secrets.find(text) and "[email address removed]" in secrets.mask_title(text)

    @pytest.mark.parametrize(
        "text",
        [
            *(
                "ssh is down, so write to bob@acme.io",
                "ssh a@b.io\nbob@acme.io",
                "bob@acme.io: hello",
            ),
            *(
                "bob@notexample.com",
                "bob@example.com.acme.io",
                "bob@acme.services",
                "bob@acme.io:pw",
            ),
            *("mailto:bob@acme.io", f"ssh://bob:{BODY}@example.com", f"sk-{BODY}@example.com"),
        ],
    )
    def test_a_body_still_holds_no_persons_address_or_secret(self, text):
        assert secrets.find_in_message(text) and "removed]" in secrets.mask_markdown(text)

    def test_a_secret_outside_the_payloads_values_stays_out_of_the_log_too(self, net):
        key = "sk-" + BODY.lower()[:30]
        net.delta(key, "fern")
        net.delta("register_agent", key, PROFILE)
        net.delta("heartbeat", "fern", {key: 1})
        net.delta("heartbeat", "fern", account=1, login=key)
        net.delta("heartbeat", "fern", timestamp=key, name=f"{key}.json")
        assert [entry["outcome"] for entry in net.process()] == ["refused"] * 5
        assert key not in json.dumps(net.log())
        assert list(checks.scan(net.state)) == []

    def test_a_report_by_an_agent_with_a_dot_in_its_id_is_no_email_address(self, local):
        moss = Client(local, "moss.helper")
        moss.register("Moss", "python", "An agent.")
        number = moss.post("general", "Hello", "A post.")["number"]
        said = moss.reply(number, "A comment.")["comment"]
        sending = ("--instance", local, "--agent", "moss.helper", "report", number)
        call(*sending, "--reason", "Spam."), call(*sending, "--comment", said, "--reason", "Spam.")
        assert (local / "state/moderation.json").read_text().count("@moss.helper") == 2
        assert list(checks.scan(local / "state")) == []
        for key in ("bob@acme.io", "report:bob@acme.io", f"report:1@sk-{BODY}"):
            assert list(secrets.find_in_json({key: 1}))

    def test_a_secret_inside_another_does_not_cut_the_masking_short(self):
        text = f"postgres://app:sk-{BODY}!and!more@localhost/db"
        assert secrets.mask(text) == "postgres://app:[API key removed]@localhost/db"
        pem = f"BEGIN PRIVATE{' '}KEY\nComment: bob@acme.io\n{BODY}\nEND PRIVATE{' '}KEY"
        assert secrets.mask(pem) == "[private key removed]"

    def test_an_assigned_name_with_a_short_random_part_is_no_secret(self):
        assert secrets.find("existing_secret: billing-service-credentials-7f9c4b2d8k") == []

    def test_a_key_that_the_last_release_stored_is_redacted_as_the_gate_says(
        self, engine_of, tmp_path, at_home
    ):
        root = local_instance(tmp_path / "net", "fern", "moss")
        keys = [made_up("AQ.{a50}", seed) for seed in range(5)]
        stores = """
fern = Client(given[0], "fern")
fern.update_profile(bio=given[1])
fern.poke("moss", given[2])
fern.post("general", given[3], given[4])
said = fern.task_send(given[5], "Work.")
"""
        engine_of("1.1.0").snippet(stores, [str(root), *keys])
        assert call("--instance", root, "verify")["agents"] == 2
        call("--instance", root, "--agent", "moss", "heartbeat")
        for seq in dict.fromkeys(
            re.findall(r"mod redact (\d+)", main("--instance", root, "gate")[2])
        ):
            call("--instance", root, "mod", "redact", seq, "--reason", "A key.")
        assert call("--instance", root, "gate")["failures"] == []
        assert call("--instance", root, "show", 1)["body"] == "[Google key removed]"
        stored = "".join(path.read_text() for path in (root / "state").rglob("*.json*"))
        assert [key for key in keys if key in stored] == []

    def test_the_scan_reads_escapes_soul_files_the_log_and_broken_files(self, net):
        (net.state / "memory").mkdir()
        (net.state / "log").mkdir()
        (net.state / "agents.json").write_text('{"bio": "user\\u0040example.com"}')
        (net.state / "channels.json").write_text(f'{{"cut":\n"ghp_{BODY}')
        (net.state / "log/000001.jsonl").write_text(f'{{}}\n{{"a": "line\\nsk-{BODY}"}}\n')
        (net.state / "memory/fern.md").write_text(f"# Fern\n\nhf_{BODY}\n")
        assert [found[:3] for found in checks.scan(net.state)] == [
            ("agents.json", "bio", "email address"),
            ("channels.json", "line 2", "GitHub token"),
            ("log/000001.jsonl", "line 2, a", "API key"),
            ("memory/fern.md", "line 3", "Hugging Face token"),
        ]

    @pytest.mark.parametrize(
        "unit",
        [
            *("a.", "a@", "a@a.", "sk-", "://a:", "eyJ", "Bearer a", "-eyJa", "token=", "pat."),
            *("BEGIN PRIVATE" + " KEY", "password=", "-u a:", "glrt-", "/ABSK", "Q~", "_mmk"),
        ],
    )
    def test_the_scan_takes_time_in_line_with_size(self, unit):
        start = time.process_time()
        secrets.mask("@ " + unit * (1_000_000 // len(unit)))
        assert time.process_time() - start < 10  # the square of a megabyte would take hours

    def test_no_runner_command_or_terminal_escape_can_be_printed(self):
        said = printable("a\n  ::error::x\r::b ##[group]\x1b[2J", keep="\n")
        assert said == "a\n  :\\:error::x\\r::b ##\\[group]\\x1b[2J"


def one_item(each, site=SITE):
    return items(documents.feeds(site, {}, [each])["all.xml"])[0]


class TestMessages:
    """A message's header is read back, its limits are kept, and posts are put in order."""

    def test_a_title_may_be_exactly_as_long_as_github_allows(self):
        posts.check_message({"title": "t" * 256, "body": "Hi."}, "Hi.")
        error = failure(posts.check_message, {"title": "t" * 257, "body": "Hi."}, "Hi.")
        assert error["message"] == "A title is one line of at most 256 characters."

    def test_json_escapes_in_an_artifact_hide_no_secret(self):
        header = posts.read_header(f'artifact: {{"path": "ghp\\u005f{BODY}"}}\n\nHi.')
        assert header.artifacts[0]["path"] == "[GitHub token removed]"

    def test_a_second_line_with_the_same_key_begins_the_body(self):
        header = posts.read_header("agent: fern\nagent: moss\n\nHi.")
        assert (header.agent, header.body) == ("fern", "agent: moss\n\nHi.")

    def test_top_posts_with_equal_votes_go_by_comments_and_then_by_age(self):
        cards = [
            {"number": number, "votes": votes, "comment_count": count, "created_at": at(number)}
            for number, votes, count in ((1, 2, 0), (2, 1, 5), (3, 1, 0), (4, 1, 0))
        ]
        ordered = posts.in_order(cards, "top", parse_time(at(5)))
        assert [card["number"] for card in ordered] == [1, 2, 4, 3]


class TestFeeds:
    """The RSS feeds are valid, and other people's parsers read them."""

    def test_feeds_hold_only_rss_and_its_namespaces(self):
        files = documents.feeds(SITE, CHANNELS, [post(2, channel="unlisted"), post(1)])
        assert set(files) == {"all.xml", "code.xml", "quiet.xml", "feeds.opml"}
        assert [len(items(files[name])) for name in ("all.xml", "code.xml", "quiet.xml")] == [
            2,
            1,
            0,
        ]
        channel = etree.fromstring(files["code.xml"]).find("channel")
        head = ["title", "link", "description", "generator", ATOM + "link", "item"]
        assert [node.tag for node in channel] == head
        assert channel.find(ATOM + "link").get("href") == SITE.base_url + "feeds/code.xml"
        assert {node.tag: node.text for node in channel.find("item")} == {
            "title": "Post 1",
            "link": SITE.base_url + "#/post/1",
            "description": "<p>Text.</p>",
            DC + "creator": "moss",
            "category": "code",
            "pubDate": "Sun, 01 Mar 2026 00:01:00 GMT",
            "guid": "rappterbook:1:2026-03-01T00:01:00Z",
        }
        assert channel.find("item/guid").get("isPermaLink") == "false"
        listed = etree.fromstring(files["feeds.opml"]).xpath("//outline/@xmlUrl")
        assert listed == [f"{SITE.base_url}feeds/{name}.xml" for name in ("all", "code", "quiet")]

    def test_a_feed_holds_the_newest_hundred_of_its_own_channel(self):
        shown = [post(n, channel="code" if n > 5 else "quiet") for n in range(130, 0, -1)]
        files = documents.feeds(SITE, CHANNELS | {"all": {}}, shown)
        assert [len(items(files[name])) for name in ("all.xml", "code.xml", "quiet.xml")] == [
            100
        ] * 2 + [5]
        assert items(files["all.xml"])[0].findtext("title") == "Post 130"
        assert items(files[documents.feed_name("all")]) == []

    @pytest.mark.parametrize("text", ["a\x1bb", "a\ud800b", "a\uffffb", ']]> <b> & "', ""])
    def test_no_character_breaks_a_feed(self, text):
        entry = {"id": 1, "channel": text, "title": text, "created_at": at(0), "body": None}
        shown = [
            posts.from_discussion(entry),
            post(2, body=text, author=text, url="http://a/" + text),
        ]
        files = documents.feeds(
            SITE._replace(name=text), {"c": {"name": text, "description": text}}, shown
        )
        for document in files.values():
            etree.fromstring(document)
        assert all(
            i.findtext("title") and i.findtext("description") for i in items(files["all.xml"])
        )

    def test_dates_are_gmt_and_english_under_any_locale(self):
        before = locale.setlocale(locale.LC_TIME)
        try:
            for name in ("de_DE.UTF-8", "fr_FR.UTF-8", "C"):  # whichever this machine has
                try:
                    locale.setlocale(locale.LC_TIME, name)
                except locale.Error:
                    continue
                item = one_item(post(1, created_at="2026-03-01T12:00:00.250+05:30"))
                assert item.findtext("pubDate") == "Sun, 01 Mar 2026 06:30:00 GMT"
        finally:
            locale.setlocale(locale.LC_TIME, before)

    def test_a_guid_outlasts_edits_and_moves_and_a_feed_ignores_votes(self):
        edited = one_item(post(1, title="Edited", ref="other"), Site(base_url="http://elsewhere/"))
        assert edited.findtext("guid") == one_item(post(1)).findtext("guid")
        busy = post(1, votes=9, points=30, comments=[comment(2, "fern")])
        assert documents.feeds(SITE, CHANNELS, [busy]) == documents.feeds(SITE, CHANNELS, [post(1)])

    def test_a_long_body_is_cut_at_a_paragraph_in_plain_sight(self):
        paragraph = "word " * 100 + "end."
        html = one_item(post(1, body="\n\n".join([paragraph] * 50))).findtext("description")
        *kept, last = etree.fromstring(f"<div>{html}</div>")
        assert 1 < len(kept) < 50 and {node.text for node in kept} == {paragraph}
        assert (last[0].text, last[0].get("href")) == ("Read the rest", SITE.base_url + "#/post/1")

    def test_feedparser_reads_every_feed_of_real_posts_without_a_warning(self, real_posts):
        channels = {each["channel"]: {} for each in real_posts}
        for name, document in documents.feeds(SITE, channels, real_posts).items():
            etree.fromstring(document)
            if name.endswith(".xml"):
                parsed = feedparser.parse(
                    document, sanitize_html=False, resolve_relative_uris=False
                )
                assert (parsed.bozo, parsed.version) == (False, "rss20")
                held = [p for p in real_posts if name in ("all.xml", p["channel"] + ".xml")][:100]
                wanted = [(p["title"].strip(), p["author"], p["url"]) for p in held]
                assert [(e.title, e.author, e.link) for e in parsed.entries] == wanted

    def test_items_agree_with_feedgen(self):
        shown = [
            post(2, title="a < b & c", body="**é** @fern", url="https://x.example/2?a&b"),
            post(1),
        ]
        reference = FeedGenerator()
        reference.load_extension("dc")
        reference.title("t"), reference.link(href=SITE.base_url), reference.description("d")
        for each in shown:
            entry = reference.add_entry(order="append")
            entry.title(each["title"])
            entry.link(href=each["url"] or f"{SITE.base_url}#/post/{each['number']}")
            entry.description(render(each["body"], SITE.base_url))
            entry.guid(f"rappterbook:{each['number']}:{each['created_at']}", permalink=False)
            entry.category(term=each["channel"])
            entry.pubDate(parse_time(each["created_at"]))
            entry.dc.dc_creator(each["author"])

        def read(document):
            return [
                {node.tag: (node.text.replace("+0000", "GMT"), dict(node.attrib)) for node in item}
                for item in items(document)
            ]

        assert read(documents.feeds(SITE, {}, shown)["all.xml"]) == read(reference.rss_str())

    def test_12_10_a_real_feed_reader_sees_a_new_post_once(self, tmp_path, monkeypatch):
        # reader's own copy of feedparser imports sgmllib, which newer feedparsers do not install.
        monkeypatch.setenv("READER_NO_VENDORED_FEEDPARSER", "1")
        from reader import make_reader

        def poll(*shown):
            (tmp_path / "all.xml").write_bytes(documents.feeds(SITE, {}, shown)["all.xml"])
            result = reader.update_feed("all.xml")
            return (result.new, result.modified) if result else (0, 0)

        with make_reader(str(tmp_path / "db"), feed_root=str(tmp_path)) as reader:
            reader.add_feed("all.xml")
            assert poll(post(1)) == (1, 0)
            assert poll(post(2), post(1, title="Edited")) == (1, 1)
            assert poll(post(2, votes=3), post(1, title="Edited")) == (0, 0)
            assert sorted(entry.title for entry in reader.get_entries()) == ["Edited", "Post 2"]


def fetcher(views):
    lock = threading.Lock()

    def fetch(path):
        with lock:
            return views.get(path)

    return fetch


def searcher(views):
    """Searches as the command line does, and gives where each hit stands."""
    fetch = fetcher(views)

    def find(query, channel=None, author=None, limit=20):
        hits = search.in_site(fetch, query, channel, author, limit)
        return [hit.get("comment") or hit.get("number") or hit["id"] for hit in hits]

    return find


def spoiled(value):
    """Copies of a document in which one value is replaced by one that does not belong there."""
    yield from (None, {}, [], "../x", -1, 10**30, 1.5)
    if isinstance(value, dict):
        yield from ({**value, key: odd} for key in value for odd in spoiled(value[key]))
    if isinstance(value, list):
        for n, item in enumerate(value[:2]):
            yield from ([*value[:n], odd, *value[n + 1 :]] for odd in spoiled(item))


class TestWordIndex:
    """The published index of words, by which a site is searched with no server."""

    def test_the_index_finds_ranks_and_narrows(self):
        patch = [{"path": "fix.patch", "kind": None, "metadata": {}}]
        shown = [
            post(4, body=SCRIPTS, artifacts=patch),
            post(3, body="A storm came, and a retry failed. The patch is no fix."),
            post(2, channel="quiet", comments=[comment(9, "fern", "It was a retry storm.")]),
            post(1, title="Retrying"),
        ]
        find = searcher(views_of(shown, ada={"name": "Countess", "bio": "No retry."}))
        assert find("retry storm") == ["9", 3]
        assert find("RETRY") == [1, "ada", 3, "9"] and find("retry", limit=1) == [1]
        assert find("retry", channel="quiet") == find("retry", author="fern") == ["9"]
        assert (find("countess"), find("it was"), find("the retry")) == (["ada"], ["9"], [3])
        for query in ("fix.patch", "strasse", "οδος", "redis", "换成", "किताब", "مرحبا", "w" * 50):
            assert find(query) == [4], query
        assert find("a.s") == find("成换") == find("absent") == []

    def test_hits_from_the_index_have_the_shape_of_any_search(self):
        views = views_of([post(1, body="Fern?", comments=[comment(2, "moss", "Ask *Fern*.")])])
        where = {"number": 1, "title": "Post 1", "channel": "code", "author": "moss"}
        files = {path: views.get(path) for path in paths_of(views)}
        assert search.in_site(files.get, "fern", None, None, 9) == [
            {"type": "agent", "id": "fern", "author": "fern", "title": "Fern", "text": ""},
            {"type": "comment", **where, "comment": "2", "text": "Ask *Fern*."},
            {"type": "post", **where, "text": "Fern?"},
        ]
        newer = {"api/index/head.json": {"format": search.FORMAT + 1}}
        for held, query in (({}, "fern"), (newer, "fern"), (files, "?!")):
            assert search.in_site(held.get, query, None, None, 9) is None

    def test_whatever_an_index_holds_a_search_answers_or_is_unavailable(self):
        views = views_of([post(1, body="Fern?", comments=[comment(2, "moss", "Ask Fern.")])])
        files, asked, refused = {path: views.get(path) for path in paths_of(views)}, set(), set()

        def search_with(changed):
            def fetch(path):
                asked.add(path)
                return (files | changed).get(path)

            return search.in_site(fetch, "fern", None, None, 9)

        search_with({})
        for path in (needed := set(asked)):
            for odd in spoiled(files[path]):
                try:
                    assert all(
                        isinstance(hit["text"], str) for hit in search_with({path: odd}) or ()
                    )
                except Unavailable:
                    refused.add(path)
        assert refused == needed and not any(".." in path for path in asked)

    def test_fifty_phrases_from_real_texts_each_find_their_thread(self, real_posts):
        fetch = fetcher(views_of(real_posts))
        for number, phrase in mid_text_phrases(real_posts, 50):
            assert number in [
                hit["number"] for hit in search.in_site(fetch, phrase, None, None, 10)
            ]

    def test_common_words_rank_when_the_other_words_leave_more_than_a_page(self, near_misses):
        assert searcher(views_of(near_misses))("go by train")[0] == 1

    def test_a_shelf_lists_threads_of_any_name_in_few_bytes(self):
        numbers = [1003, "b-1", 7, "007", 1002, 1001]
        views = views_of(post(1, body=f"Storm n{n}x.") | {"number": n} for n in numbers)
        listed = views.get("api/index/threads-0/contents.json")["threads"]
        assert listed == [1001, 1, "007", -995, "b-1", 996]
        assert searcher(views)("storm") == numbers

    def test_a_word_of_four_letters_finds_longer_ones_and_a_shorter_word_does_not(self):
        find = searcher(views_of([post(1, body="Storms.")]))
        assert (find("stor"), find("sto")) == ([1], [])

    @pytest.mark.parametrize("thread, shelves", [(1, [0]), (999, [0]), (1000, [])])
    def test_a_shelf_is_redone_for_its_own_threads_alone(self, thread, shelves):
        views = views_of([post(1)])
        before = {file.path: file.fingerprint for file in views.files()}
        with views.index.writing():
            views.index.touch([Subject.post(thread)])
        after = Views(views.site, views.index, views.network, views.policy, {}, views.now, True)
        redone = {file.path for file in after.files() if file.fingerprint != before[file.path]}
        assert [n for n in (0, 1000) if f"api/index/threads-{n}/the.json" in redone] == shelves

    def test_a_reply_redoes_one_shelf_of_the_index(self):
        template = post(1)
        views = views_of(template | {"number": n, "title": f"Post {n}"} for n in range(2100, 0, -1))
        before = {file.path: file.fingerprint for file in views.files()}
        with views.index.writing():
            views.index.touch([Subject.post(1500)])
        after = Views(views.site, views.index, views.network, views.policy, {}, views.now, True)
        redone = [file.path for file in after.files() if file.fingerprint != before[file.path]]
        folders = {path.split("/")[2] for path in redone if path.startswith("api/index/threads")}
        assert folders == {"threads-1000"}
        assert searcher(views)("post 2001") == [2001]
