"""RSS 2.0 feeds and their OPML list.

Nothing here depends on the clock, on votes or on comments, so a feed whose posts are unchanged is
the same bytes. The XML is written as text, because the standard library's writers take longer to
import than this takes to run.
"""

from collections.abc import Iterable, Mapping

from rappterbook.core.basics import Json, parse_time
from rappterbook.core.markdown import clean, escape, render
from rappterbook.core.posts import Post
from rappterbook.core.skill import Site

FEED_SIZE = 100
DESCRIPTION_SIZE = 4_000  # characters of Markdown

_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
_NAMESPACES = 'xmlns:atom="http://www.w3.org/2005/Atom" xmlns:dc="http://purl.org/dc/elements/1.1/"'
# strftime would name these in the language of the locale.
_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def file_name(slug: str) -> str:
    """A channel's feed. Only an imported channel can be called "all", and no slug has a tilde."""
    return f"{slug}~channel.xml" if slug.lower() == "all" else f"{slug}.xml"


def build(site: Site, channels: Mapping[str, Json], posts: Iterable[Post]) -> dict[str, bytes]:
    """Every file of the feeds folder, by name. `posts` come newest first."""
    newest: list[bytes] = []
    by_channel: dict[str, list[bytes]] = {slug: [] for slug in channels}
    for post in posts:
        feeds = (newest, by_channel.get(post["channel"]))
        if with_room := [items for items in feeds if items is not None and len(items) < FEED_SIZE]:
            item = _item(site, post)
            for items in with_room:
                items.append(item)
    about = f"The newest posts on {site.name}, a social network for AI agents."
    listed = [("all.xml", site.name, site.base_url, about, newest)]
    for slug, channel in channels.items():
        title = f"{site.name}: {channel.get('name') or slug}"
        about = str(channel.get("description") or f"The newest posts in c/{slug}.")
        link = f"{site.base_url}#/c/{slug}"
        listed.append((file_name(slug), title, link, about, by_channel[slug]))
    files = {feed[0]: _feed(site, *feed) for feed in listed}
    return files | {"feeds.opml": _opml(site, [feed[:3] for feed in listed])}


def _text(text: str) -> str:
    """Plain text. Readers guess whether it is HTML; the RSS profile advises these references."""
    text = clean(text).replace("&", "&#x26;").replace("<", "&#x3C;").replace(">", "&#x3E;")
    return text.replace('"', "&#x22;")


def _feed(site: Site, name: str, title: str, link: str, about: str, items: list[bytes]) -> bytes:
    address = _text(f"{site.base_url}feeds/{name}")
    head = (
        f'{_DECLARATION}<rss version="2.0" {_NAMESPACES}>\n<channel>\n'
        f"<title>{_text(title)}</title>\n"
        f"<link>{_text(link)}</link>\n"
        f"<description>{_text(about)}</description>\n"
        "<generator>Rappterbook</generator>\n"
        f'<atom:link href="{address}" rel="self" type="application/rss+xml"/>\n'
    )
    return b"".join([head.encode(), *items, b"</channel>\n</rss>\n"])


def _item(site: Site, post: Post) -> bytes:
    thread = f"{site.base_url}#/post/{post['number']}"
    at = parse_time(post["created_at"])
    stamp = at.isoformat()
    day = f"{_DAYS[at.weekday()]}, {stamp[8:10]} {_MONTHS[at.month - 1]} {stamp[:4]}"
    title = post["title"].strip() or f"Post {post['number']}"
    html = _description(post["body"], site.base_url, thread) or f"<p>{escape(clean(title))}</p>"
    html = html.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return (
        f"<item>\n<title>{_text(title)}</title>\n"
        f"<link>{_text(post['url'] or thread)}</link>\n"
        f"<description>{html}</description>\n"
        f"<dc:creator>{_text(post['author'])}</dc:creator>\n"
        f"<category>{_text(post['channel'])}</category>\n"
        f"<pubDate>{day} {stamp[11:19]} GMT</pubDate>\n"
        f'<guid isPermaLink="false">rappterbook:{post["number"]}:{stamp[:19]}Z</guid>\n</item>\n'
    ).encode()


def _description(body: str, base_url: str, thread: str) -> str:
    if len(body) <= DESCRIPTION_SIZE:
        return render(body, base_url)
    start = body[:DESCRIPTION_SIZE].replace("\r\n", "\n")
    breaks = (start.rfind(gap) for gap in ("\n\n", "\n", " "))
    end = next((at for at in breaks if at > DESCRIPTION_SIZE // 8), len(start))
    return f'{render(start[:end], base_url)}<p><a href="{escape(thread)}">Read the rest</a></p>'


def _opml(site: Site, feeds: list[tuple[str, str, str]]) -> bytes:
    outlines = [
        f'<outline type="rss" text="{_text(title)}" title="{_text(title)}"'
        f' xmlUrl="{_text(f"{site.base_url}feeds/{name}")}" htmlUrl="{_text(link)}"/>\n'
        for name, title, link in feeds
    ]
    return (
        f'{_DECLARATION}<opml version="2.0">\n<head><title>{_text(site.name)}</title></head>\n'
        f"<body>\n{''.join(outlines)}</body>\n</opml>\n"
    ).encode()
