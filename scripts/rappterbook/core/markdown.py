"""GitHub's Markdown, rendered as HTML that is safe in the page and in feeds.

Every character of the source is escaped, and every tag comes from this module. No pattern scans the
same text more than a few times and nesting is capped, so the time is linear in the size. Markup
that is not understood is shown as text. Unlike GitHub, this renderer shows an image as a link,
drops a link's title, and shows as text all but a few HTML tags, which lose their attributes.

Rendering has three steps. `_BlockParser` turns the lines into a tree of blocks, such as lists
and paragraphs. `_BlockWriter` writes that tree as HTML. It hands the text of each block to an
`_InlineWriter`, which deals with emphasis, code, links and mentions.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from rappterbook.core.basics import late_pattern

MAX_DEPTH = 12  # How deeply lists, quotes and <details> may nest.
MAX_OPEN_MARKS = 16  # How many marks of emphasis and tags may wait at once to be closed.
MAX_LABEL = 999  # The longest label that a reference link may have, as in CommonMark.
# The HTML is at most MAX_GROWTH times as long as its source, plus SLACK characters.
MAX_GROWTH = 6
SLACK = 4096

_FORBIDDEN_IN_XML = late_pattern("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_ID = r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}(?:\.[A-Za-z0-9_-]{1,79})?(?<![_-])"
_LATIN = "A-Za-z0-9À-ÖØ-öø-ɏḀ-ỿ"
# This matches the id that follows the at sign of a mention. It does not match in an email address
# or a path, or on the scope of a package such as @types/node. A non-Latin letter may come directly
# before or after it, because languages such as Chinese are written without spaces.
_MENTIONED = rf"(?<![{_LATIN}@/].)({_ID})(?![._-]{{0,3}}[{_LATIN}]|/[{_LATIN}_])"
_MENTION = late_pattern(f"[@＠]{_MENTIONED}")
_INLINE_TAGS = "b|i|em|strong|s|del|ins|code|kbd|sub|sup"
_INLINE_TAG = late_pattern(rf"</?(?:a|{_INLINE_TAGS})\b[^>]*>")
_TAG = late_pattern("<[^>]*>")


def escape(text: str) -> str:
    """`text` made safe for HTML. Apostrophes stay, since every attribute is in double quotes."""
    # Most text has none of these characters, and checking is quicker than calling `replace`.
    if "&" in text or "<" in text or ">" in text:
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return text.replace('"', "&quot;")


def clean(text: str) -> str:
    """`text` with U+FFFD for each character that XML forbids."""
    return _FORBIDDEN_IN_XML.sub("\ufffd", text)


def render(
    text: str,
    base_url: str = "",
    *,
    is_agent: Callable[[str], bool] | None = None,
    repository_url: str = "",
) -> str:
    """Returns HTML that is also well-formed XML.

    If the HTML would exceed the MAX_GROWTH limit, it returns the escaped source instead.

    Mentions and `#41` link to the site at `base_url`, and paths to the files of `repository_url`.
    `is_agent` is asked about each mention, in lower case.
    """
    files = f"{repository_url.rstrip('/')}/blob/HEAD/" if repository_url else base_url or "./"
    html = _BlockWriter(text, base_url, files, is_agent).html()
    if len(html) > MAX_GROWTH * len(text) + SLACK:
        return "<p>" + escape(clean(text)).replace("\n", "<br/>") + "</p>"
    return html


def excerpt(text: str, limit: int) -> str:
    """The opening words as one line of at most `limit` characters. A cut ends in an ellipsis."""
    # Only the start of the text is rendered. That is longer than `limit`, because markup and URLs
    # are dropped, and longer still if a code block or an HTML comment may take up most of it.
    start = text[: 3 * limit + 200]
    if "```" in start or "<!--" in start:
        start = text[: len(start) + 4000]
    html = _INLINE_TAG.sub("", _BlockWriter(start).html())
    if "<pre>" in html and not re.fullmatch("<pre>[^<]*</pre>", html):
        html = re.sub("<pre>[^<]*</pre>", " [code] ", html)  # Code reads badly on one line.
    plain = " ".join(_TAG.sub(" ", html).split())
    plain = plain.replace("&lt;", "<").replace("&gt;", ">").replace("&quot;", '"')
    plain = plain.replace("&amp;", "&")
    if len(plain) <= limit and len(start) == len(text):
        return plain
    if len(plain) >= limit:
        words = plain[:limit].rpartition(" ")[0]
        plain = words if len(words) > limit // 2 else plain[: max(limit - 1, 0)]
    return (plain.rstrip(" ,;:.") + "…")[:limit]


def possible_mentions(text: str) -> set[str]:
    """A quick superset of `mentions`, which also counts those in code and links."""
    if "@" not in text and "＠" not in text:
        return set()
    return {name.lower() for name in _MENTION.findall(text)}


def mentions(text: str) -> list[str]:
    """The ids that `render` links to, each once, in order of first appearance."""
    if not possible_mentions(text):
        return []
    names = re.findall(r'<a class="mention" href="#/agent/([^"]+)"', _BlockWriter(text).html())
    return list(dict.fromkeys(names))


def with_post_numbers(text: str, replacement: Callable[[int], str]) -> str:
    """Returns `text` with `replacement(41)` for each `#41` that `render` would make a link.

    To find those, it renders a copy in which each candidate's number encodes its offset in the
    text.
    """
    candidate, first_probe = re.compile(r"(?<!&)#([1-9][0-9]{0,8})(?![0-9])"), 900_000_000
    probe = candidate.sub(lambda found: f"#{first_probe + found.start()}", text)
    links = re.findall(r'<a href="#/post/([0-9]{9})"', _BlockWriter(probe).html())
    linked = {int(number) - first_probe for number in links}
    return candidate.sub(
        lambda found: replacement(int(found[1])) if found.start() in linked else found[0], text
    )


# Reading blocks

_ATTRIBUTES = r"""(?: +[A-Za-z-]+=(?:"[^"<>]*"|'[^'<>]*'|[\w-]+)| +open)* *"""
_MAY_START_BLOCK = frozenset(" #>-*+_=`~<[|:0123456789")
_BLOCK_START = late_pattern(
    r" {0,3}(?:(?P<fence>`{3,}(?=[^`]*$)|~{3,})|(?P<heading>#{1,6})(?: |$)|(?P<quote>>) ?"
    r"|(?P<rule>(?:- *){3,}$|(?:\* *){3,}$|(?:_ *){3,}$)"
    r"|(?P<item>[-*+]|[0-9]{1,9}[.)])(?: {1,4}(?=[^ ])| |$)"
    r"|\[\^(?P<note>[^\s\[\]]+)\]: *|(?=(?P<comment><!--))"
    rf"|<(?P<fold>details|summary){_ATTRIBUTES}> *)"
)
_FOLD_END = late_pattern("(?<!`)</(details|summary)>")
_QUOTE_MARKER = late_pattern(" {0,3}> ?")
_COLUMN_RULE = late_pattern(":?-+:?")
_CELL_BORDER = late_pattern(r"\|(?<!\\\|)")


class _Block:
    """One part of a text's structure: a container of other blocks, or a leaf that has lines.

    The kinds of container are root, quote, item (of a list), note (a footnote's text) and fold
    (<details> or <summary>). The kinds of leaf are paragraph, heading, rule, table, comment, code
    (which is indented) and fence (code between lines of backticks or tildes).
    """

    __slots__ = ("after_blank", "children", "indent", "kind", "lines", "marker")

    def __init__(self, kind: str, marker: str = "", indent: int = 0) -> None:
        self.kind = kind
        self.marker = marker  # What opened it, such as "1.", "##" or a table's row of dashes.
        self.indent = indent  # How many columns are taken off each of its later lines.
        self.after_blank = False  # Whether an empty line comes before it.
        self.children: list[_Block] = []
        self.lines: list[str] = []


class _BlockParser:
    """Builds the tree of a text's blocks, line by line.

    A line first continues some of the open containers, by repeating their markers or indents.
    The rest of it then continues the open leaf or starts new blocks.
    """

    def __init__(self, text: str) -> None:
        self.root = _Block("root")
        self.notes: dict[str, _Block] = {}  # The footnotes, by name.
        self.paragraphs: list[_Block] = []
        self.open: list[_Block] = []  # The containers that have not ended, outermost first.
        self.depth = 0  # How many of the open containers the present line continues.
        self.leaf: _Block | None = None  # The block that may take the next line.
        self.after_blank = False
        for line in text.removesuffix("\n").split("\n"):
            if self.open or (self.leaf and self.leaf.kind != "paragraph"):
                self._read(line)
            elif not line:  # Most lines are empty or begin with a letter, and need no closer look.
                self.leaf, self.after_blank = None, True
            elif line[0].isalpha():
                self.depth = 0
                self._add_text(line.expandtabs(4).rstrip(" "))
            else:
                self._read(line)

    def _read(self, source: str) -> None:
        """Reads a line that may continue or start any kind of block."""
        expanded = source.expandtabs(4) if "\t" in source else source
        line = self._continue_containers(expanded) if self.open else expanded
        leaf = self.leaf if self.depth == len(self.open) else None
        if leaf and leaf.kind == "fence":
            bare = line.strip(" ")
            if bare.startswith(leaf.marker) and not bare.strip(bare[0]) and line[:4] != "    ":
                self.leaf = None
            else:
                indent = min(leaf.indent, len(line) - len(line.lstrip(" "))) if leaf.indent else 0
                leaf.lines.append(_from_column(source, len(expanded) - len(line) + indent))
        elif leaf and leaf.kind == "comment":
            self._read_comment(leaf, line)
        elif not line.strip(" "):
            self._read_blank(leaf, line)
        elif "</" in line and not line.startswith("    ") and self._in_fold(line):
            self._end_folds(line)
        else:
            self._start_blocks(line, source, len(expanded))

    def _continue_containers(self, line: str) -> str:
        """`line` without the markers and indents of the containers that it continues."""
        self.depth = 0
        for block in self.open:
            if block.kind == "quote":
                marker = _QUOTE_MARKER.match(line)
                if not marker:
                    break
                line = line[marker.end() :]
            elif line[: block.indent].strip(" "):
                break
            elif block.kind == "item" and not block.children and not line.strip(" "):
                break  # An item may open with one empty line, but not with two.
            else:
                line = line[block.indent :]
            self.depth += 1
        return line

    def _read_blank(self, leaf: _Block | None, line: str) -> None:
        """Reads an empty line, which ends any leaf but indented code."""
        if leaf and leaf.kind == "code":
            leaf.lines.append(line[4:])
        else:
            self.leaf = None
        del self.open[self.depth :]
        self.after_blank = not self.open or self.open[-1].kind != "quote"

    def _in_fold(self, line: str) -> bool:
        """Whether a <details> or <summary> is open, or may open on this line."""
        return "<details" in line or any(block.kind == "fold" for block in self.open)

    def _end_folds(self, line: str) -> None:
        """Reads a line that may hold `</details>` or `</summary>`, each of which ends a block."""
        first, *rest = _FOLD_END.split(line)
        self._start_blocks(first, first, len(first))
        for tag, after in zip(rest[::2], rest[1::2], strict=True):
            markers = [block.marker for block in self.open]
            if tag in markers:
                self.depth, self.leaf = len(markers) - 1 - markers[::-1].index(tag), None
                del self.open[self.depth :]
            else:
                after = f"</{tag}>{after}"
            self._start_blocks(after.lstrip(" "), after, len(after))

    def _start_blocks(self, line: str, source: str, width: int) -> None:
        """Starts the blocks that `line` opens, and adds what is left of it as text.

        `line` is the end of `source`, which is `width` columns long with its tabs expanded.
        """
        while line[:1] in _MAY_START_BLOCK and line.strip(" "):
            leaf = self.leaf if self.depth == len(self.open) else None
            if line.startswith("    "):
                if self.leaf and self.leaf.kind == "paragraph":
                    break
                code = leaf if leaf and leaf.kind == "code" else self._add(_Block("code"))
                code.lines.append(_from_column(source, width - len(line) + 4))
                self.after_blank = False
                return
            interrupted = leaf if leaf and leaf.kind == "paragraph" else None
            if interrupted and self._read_underline(interrupted, line):
                return
            start = _BLOCK_START.match(line)
            if not start:
                break
            kind = start.lastgroup or ""
            marker, rest = start[kind], line[start.end() :]
            if kind in ("fence", "heading", "rule", "comment"):
                self._add_leaf(_Block(kind, marker, start.start(kind)), rest)
                return
            if self.depth >= MAX_DEPTH or (
                kind == "item" and interrupted and _continues_paragraph(start)
            ):
                break
            self._add_container(kind, marker, start)
            line = rest
        if line := line.strip(" "):
            self._add_text(line)

    def _add_text(self, line: str) -> None:
        """Adds a line of text to the open paragraph or table, or else to a new paragraph."""
        leaf = self.leaf
        # A paragraph goes on even where the line leaves out its containers' markers.
        goes_on = leaf and (
            leaf.kind == "paragraph" or (leaf.kind == "table" and self.depth == len(self.open))
        )
        if not leaf or not goes_on:
            leaf = self._add(_Block("paragraph"))
            self.paragraphs.append(leaf)
        leaf.lines.append(line)

    def _read_underline(self, paragraph: _Block, line: str) -> bool:
        """If `line` is an underline, makes the text above it a heading or a table's head."""
        bare = line.strip(" ")
        if bare.strip("|-:= "):
            return False
        if bare[0] in "=-" and not bare.strip(bare[0]):
            paragraph.kind, paragraph.marker = "heading", "#" if bare[0] == "=" else "##"
            self.leaf = None
            return True
        rules = _cells(bare)
        if bare[:2] == "- " or not all(_COLUMN_RULE.fullmatch(rule) for rule in rules):
            return False
        if len(rules) != len(_cells(paragraph.lines[-1])):
            return False
        self._add(_Block("table", bare)).lines.append(paragraph.lines.pop())
        return True

    def _read_comment(self, comment: _Block, line: str) -> None:
        """Reads a line of an HTML comment, which is not shown."""
        comment.lines.append(line.strip(" "))
        if "-->" in line:
            self.leaf = None

    def _add(self, block: _Block) -> _Block:
        """Closes the containers that this line does not continue, and adds `block` after that.

        It goes into the innermost container that is still open.
        """
        del self.open[self.depth :]
        (self.open[-1] if self.open else self.root).children.append(block)
        block.after_blank, self.after_blank = self.after_blank, False
        self.leaf = block
        return block

    def _add_leaf(self, leaf: _Block, rest: str) -> None:
        self._add(leaf)
        if leaf.kind == "comment":
            self._read_comment(leaf, rest)
        elif leaf.kind != "fence":
            text = rest.strip(" ")
            bare = text.rstrip("#")
            leaf.lines.append(bare.rstrip(" ") if bare[-1:] in ("", " ") else text)
            self.leaf = None

    def _add_container(self, kind: str, marker: str, start: re.Match[str]) -> None:
        block = self._add(_Block(kind, marker))
        if kind == "item":
            block.indent = max(start.end(), start.end(kind) + 1)
        elif kind == "note":
            block.marker, block.indent = "", 4
            self.notes.setdefault(marker.casefold(), block)
        self.open.append(block)
        self.depth, self.leaf = len(self.open), None


def _continues_paragraph(item: re.Match[str]) -> bool:
    """Whether a line that looks like a list's item only continues the paragraph above it.

    An item may interrupt a paragraph only if it has text, and either a bullet or the number 1.
    """
    number = item["item"][:-1]
    return int(number or 1) != 1 or not item.string[item.end() :].strip(" ")


def _from_column(line: str, column: int) -> str:
    """`line` from a column on. Tabs stay, but what is left of a tab that is cut becomes spaces."""
    if "\t" not in line:
        return line[column:]
    at = reached = 0
    while reached < column and at < len(line):
        reached += 4 - reached % 4 if line[at] == "\t" else 1
        at += 1
    return " " * (reached - column) + line[at:]


def _cells(row: str) -> list[str]:
    """The cells of a table's row. A bar after a backslash is text."""
    cells = _CELL_BORDER.split(row.removeprefix("|"))
    if len(cells) > 1 and not cells[-1]:
        cells.pop()
    return [cell.strip(" ").replace("\\|", "|") for cell in cells]


# Writing blocks

_CHECKBOXES = {"[ ] ": "☐ ", "[x] ": "☑ ", "[X] ": "☑ "}
_ALERTS = {f"[!{name}]": name for name in ("note", "tip", "important", "warning", "caution")}
# A column's alignment, by whether its dashes have a colon on the left and on the right.
_ALIGN = {(True, True): ' align="center"', (False, True): ' align="right"'}
_PATH_PART = r"[^ \n()\\]|\\[^ \n]"
# Where a link leads, in angle brackets or bare, and then the title that it may have.
_TARGET = (
    r"(?P<target><(?:[^<>\n\\]|\\.)*>"
    rf"|(?!<)(?:{_PATH_PART}|\((?:{_PATH_PART}|\((?:{_PATH_PART})*\))*\))+)"
    r"""(?:[ \n]+(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\((?:[^()\\]|\\.)*\)))?"""
)
_TARGET_IN_PARENTHESES = late_pattern(rf"\([ \n]*(?:{_TARGET}[ \n]*)?\)")
_IN_BRACKETS = rf"\[(?P<label>(?:[^\[\]\\]|\\.){{0,{MAX_LABEL}}})\]"
_LABEL = late_pattern(_IN_BRACKETS)
# A line such as `[label]: target`, which says where the links with that label lead.
_DEFINITION = late_pattern(rf"{_IN_BRACKETS}:[ \n]*{_TARGET}(?:\n|\Z)")


def _label_key(label: str) -> str:
    """A reference's label in the form in which labels are compared."""
    return " ".join(label.split()).casefold()


class _BlockWriter:
    """Writes one text's blocks as HTML, and holds the addresses and footnotes for its links."""

    def __init__(
        self,
        text: str,
        base: str = "",
        files: str = "./",
        is_agent: Callable[[str], bool] | None = None,
    ) -> None:
        self.base, self.files, self.is_agent = base, files, is_agent
        text = clean(text).removeprefix("\ufeff")
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        self.tree = _BlockParser(text)
        self.targets: dict[str, str] = {}  # Where each reference link leads, by its label.
        self.cited: dict[str, int] = {}  # The number of each footnote that is cited, by name.
        # The HTML repeats some things that the source says once, such as a reference's target. That
        # could make its size quadratic, so only this many characters may be spent on repeats.
        self.allowance = MAX_GROWTH * len(text) + SLACK
        if "]:" in text:
            for paragraph in self.tree.paragraphs:
                self._take_definitions(paragraph)

    def _take_definitions(self, paragraph: _Block) -> None:
        """Moves the definitions of reference links at a paragraph's start into `targets`."""
        text, at = "\n".join(paragraph.lines), 0
        while (found := _DEFINITION.match(text, at)) and found["label"].strip():
            self.targets.setdefault(_label_key(found["label"]), found["target"])
            at = found.end()
        del paragraph.lines[: text.count("\n", 0, at) + (at == len(text))]

    def afford(self, size: int) -> bool:
        """Spends `size` characters of the allowance, and says whether there were enough."""
        self.allowance -= size
        return self.allowance > 0

    def html(self) -> str:
        """The HTML of the text, followed by the footnotes that it cites."""
        body = self._blocks(self.tree.root.children)
        if not self.cited:
            return body
        notes = [self._blocks(self.tree.notes[name].children) for name in list(self.cited)]
        # Footnotes that only another footnote cites come last, and cannot cite any new ones.
        later = [self.tree.notes[name] for name in list(self.cited)[len(notes) :]]
        self.tree.notes = {name: self.tree.notes[name] for name in self.cited}
        notes += [self._blocks(note.children) for note in later]
        return f'{body}<ol class="footnotes"><li>{"</li><li>".join(notes)}</li></ol>'

    def _blocks(self, blocks: list[_Block], tight: bool = False) -> str:
        """The HTML of some blocks. If `tight`, a paragraph that comes first has no <p>."""
        out, items = [], []
        for at, block in enumerate(blocks, 1):
            if block.kind in ("paragraph", "comment"):
                text = self._inline("\n".join(block.lines))
                # Two bare paragraphs in a row would run together.
                out.append(text if not text or (tight and at == 1) else f"<p>{text}</p>")
            elif block.kind == "item":
                items.append(block)
                if at == len(blocks) or not _same_list(block, blocks[at]):
                    out.append(self._list(items))
                    items = []
            elif block.kind != "note":  # Each other kind has a method of the same name.
                out.append(getattr(self, f"_{block.kind}")(block))
        return "".join(out)

    def _inline(self, text: str) -> str:
        may_hold_address = "://" in text or "www." in text
        first = (_TOKEN_OR_ADDRESS if may_hold_address else _TOKEN).search(text)
        html = _InlineWriter(text, self).html(first) if first else escape(text)
        return html.strip("\n").replace("\n", "<br/>")

    def _heading(self, block: _Block) -> str:
        text = self._inline("\n".join(block.lines))
        level = len(block.marker) + 2  # The page keeps h1 and h2 for its own headings.
        if level > 6:
            return f'<h6 class="h{level}">{text}</h6>' if text else ""
        return f"<h{level}>{text}</h{level}>" if text else ""

    def _rule(self, block: _Block) -> str:
        return "<hr/>"

    def _code(self, block: _Block) -> str:
        return "<pre><code>" + escape("\n".join(block.lines).rstrip()) + "</code></pre>"

    _fence = _code

    def _fold(self, block: _Block) -> str:
        inner = self._blocks(block.children, tight=block.marker == "summary")
        return f"<{block.marker}>{inner}</{block.marker}>"

    def _quote(self, block: _Block) -> str:
        """A quotation, or an alert if it begins with a line such as [!NOTE]."""
        lines = _opening_lines(block)
        alert = _ALERTS.get(lines[0].lower()) if lines else None
        if not alert:
            return f"<blockquote>{self._blocks(block.children)}</blockquote>"
        del lines[0]
        inner = f'<p class="alert-title">{alert.title()}</p>{self._blocks(block.children)}'
        return f'<blockquote class="alert-{alert}">{inner}</blockquote>'

    def _list(self, items: list[_Block]) -> str:
        """Returns a list's HTML. Items get <p> tags only if the list contains an empty line."""
        later = items[1:] + [child for item in items for child in item.children[1:]]
        tight = not any(block.after_blank for block in later)
        inner = "".join([self._item(item, tight) for item in items])
        number = items[0].marker[:-1]
        if not number:
            return f"<ul>{inner}</ul>"
        return ("<ol>" if int(number) == 1 else f'<ol start="{int(number)}">') + f"{inner}</ol>"

    def _item(self, item: _Block, tight: bool) -> str:
        lines = _opening_lines(item)
        box = _CHECKBOXES.get(lines[0][:4]) if lines else None
        if box:
            lines[0] = box + lines[0][4:]
        return f"""<li{' class="task"' if box else ""}>{self._blocks(item.children, tight)}</li>"""

    def _table(self, block: _Block) -> str:
        aligns = [
            _ALIGN.get((rule[0] == ":", rule[-1] == ":"), "") for rule in _cells(block.marker)
        ]
        head = self._row("th", block.lines[0], aligns)
        body = "".join([self._row("td", line, aligns) for line in block.lines[1:]])
        return f"<table><thead>{head}</thead>{body and f'<tbody>{body}</tbody>'}</table>"

    def _row(self, tag: str, line: str, aligns: list[str]) -> str:
        """A table's row, which is cut or padded to the number of columns."""
        cells = _cells(line)
        missing = len(aligns) - len(cells)
        if missing > 0 and self.afford(missing * len("<td></td>")):
            cells += [""] * missing
        pairs = zip(aligns, cells, strict=False)
        inner = "".join([f"<{tag}{align}>{self._inline(cell)}</{tag}>" for align, cell in pairs])
        return f"<tr>{inner}</tr>"

    def link_to(self, target: str) -> str | None:
        """Returns a link's opening tag, or None if the target has a scheme other than http(s)."""
        if re.match(r"(?i)(?:https?:)?//[^\W_]", target):
            url = f"https:{target}" if target[0] == "/" else target
        elif target.startswith("#/"):
            url = self.base + target
        # The page uses the URL's fragment for routing, so JavaScript does the scrolling instead.
        elif target.startswith("#"):
            return f'<a data-jump="{escape(target[1:])}">'
        elif re.match("[^/?#]*:", target):
            return None
        else:
            url = self.files + target.lstrip("/")
        url = re.sub(r"[\t\n\r \\]", lambda found: f"%{ord(found[0]):02X}", url)
        return f'<a href="{escape(url)}" rel="nofollow ugc noopener">'


def _same_list(item: _Block, following: _Block) -> bool:
    """Whether the following block is an item with the same bullet or closing mark."""
    return following.kind == "item" and following.marker[-1] == item.marker[-1]


def _opening_lines(container: _Block) -> list[str]:
    """The lines of the paragraph that a container begins with, if it begins with one."""
    children = container.children
    return children[0].lines if children and children[0].kind == "paragraph" else []


# Writing the inline content of a block

_PUNCTUATION = r"[!-/:-@\[-`{-~]"
_ESCAPED = rf"\\{_PUNCTUATION}|&(?:#[0-9]{{1,7}}|#[Xx][0-9A-Fa-f]{{1,6}}|[A-Za-z0-9]{{2,32}});"
_ESCAPE = late_pattern(_ESCAPED)
_URL_LETTER = r"""[^\s<>()\[\]"`，。、；：！？（）「」]"""
# The rest of a bare address. Its brackets are balanced, and it does not end in punctuation.
_URL_REST = (
    rf"[^\W_](?:{_URL_LETTER}|\({_URL_LETTER}*\)|\[{_URL_LETTER}*\](?![(\[]))*(?<![.,:;!?*_~'])"
)
# Anything in a block's text that may be markup. Each branch begins with a literal character,
# which lets `re` skip quickly over ordinary text.
_MARKUP = (
    # The usual emphasis, plain words in stars between spaces, is one token and needs no pairing.
    r"\*(?<!\S\*)(?P<second>\*?)(?P<words>[A-Za-z0-9][A-Za-z0-9 ,:;?'-]*\.?)(?<! )"
    r"\*(?P=second)(?!\S)|"
    rf"\*\**|__*|~~*|``*|\[|!\[|\]|\\\n|{_ESCAPED}|@{_MENTIONED}|＠{_MENTIONED}"
    rf"|#(?<![{_LATIN}&/#]#)[1-9][0-9]{{0,8}}(?![{_LATIN}]|_[{_LATIN}])"
    rf"""|<(?:!--|https?://[^\W_][^\s<>"]*>|/?(?i:br|{_INLINE_TAGS}){_ATTRIBUTES}/?>)"""
)
_TOKEN = late_pattern(_MARKUP)
# A bare URL begins with h or w, which are common letters, so this pattern is slow on prose. It is
# used only on text that may hold a URL.
_TOKEN_OR_ADDRESS = late_pattern(
    rf"{_MARKUP}|h(?<![{_LATIN}]h)ttps?://{_URL_REST}|w(?<![{_LATIN}./@-]w)ww\.{_URL_REST}"
)


def _decoded(found: re.Match[str]) -> str:
    """The character that a backslash or an entity stands for."""
    if found[0][0] == "\\":
        return found[0][1]
    from html import entities, unescape  # Its table is slow to load, and few texts need it.

    if found[0][1] == "#":
        return clean(unescape(found[0]) or "\ufffd")
    return entities.html5.get(found[0][1:], found[0])


# These are the kinds of character next to a mark of emphasis, from least to most word-like.
_SPACE, _SYMBOL, _LETTER = range(3)


def _neighbour(character: str) -> int:
    """What sort of neighbour a character is to a mark. Either end of the text is like a space."""
    if character.isalnum():
        return _LETTER
    if not character.strip():
        return _SPACE
    if character.isascii():
        return _SYMBOL
    from unicodedata import category

    return _SYMBOL if category(character)[0] == "P" else _LETTER


class _Mark(NamedTuple):
    """A run of `*`, `_` or `~`, or a tag, which stays text unless it finds its pair."""

    place: int  # Its index in `_InlineWriter.out`.
    sign: str  # The character of the run, or the name of the tag.
    size: int  # The length of the run, or 0 for a tag.
    opens: bool
    closes: bool


class _InlineWriter:
    """Writes the text of one block as HTML.

    Each token is added to `out` as one piece, and a place is an index into that list. A mark or a
    bracket is written as text at first, and its piece is rewritten if something later closes it.
    """

    def __init__(self, text: str, writer: _BlockWriter) -> None:
        self.text = text
        self.writer = writer
        self.at = 0  # How much of the text has been read.
        self.out: list[str] = []
        self.marks: list[_Mark] = []
        self.brackets: list[tuple[int, re.Match[str]]] = []  # The open ones, with their places.
        # Links cannot nest. So this keeps each link's index in `out`, with the plain text that will
        # replace it if it proves to be inside another link.
        self.anchors: list[tuple[int, str]] = []
        self.last_link = -1  # The place of the latest link that was written with brackets.
        self.unclosed: set[str] = set()  # Closing marks that the rest of the text is known to lack.

    def html(self, first: re.Match[str]) -> str:
        """The text as HTML, given the first token in it."""
        text, out, search = self.text, self.out, first.re.search
        token: re.Match[str] | None = first
        while token:
            if (start := token.start()) > self.at:
                out.append(escape(text[self.at : start]))
            self.at = token.end()
            out.append(_HANDLERS[text[start]](self, token))
            token = search(text, self.at)
        out.append(escape(text[self.at :]))
        if self.marks:
            self._pair(self.marks)
        return "".join(out)

    def escaped(self, token: re.Match[str]) -> str:
        return escape(_decoded(token))

    def code(self, token: re.Match[str]) -> str:
        """Writes a span of code, or only its backticks if nothing closes them."""
        ticks = token[0]
        if len(ticks) > MAX_OPEN_MARKS or ticks in self.unclosed:
            return ticks
        end = re.compile(f"`(?<!``){ticks[1:]}(?!`)").search(self.text, self.at)
        if not end:
            self.unclosed.add(ticks)
            return ticks
        code, self.at = self.text[self.at : end.start()].replace("\n", " "), end.end()
        padded = code[0] == code[-1] == " " and code.strip(" ")
        return f"<code>{escape(code[1:-1] if padded else code)}</code>"

    def angled(self, token: re.Match[str]) -> str:
        """Writes what begins with `<`: a comment, an address or one of the allowed tags."""
        if token[0] == "<!--":
            end = -1 if "-->" in self.unclosed else self.text.find("-->", self.at - 2)
            if end < 0:
                self.unclosed.add("-->")
                return "&lt;!--"
            self.at = end + 3
            return ""
        if token[0].startswith("<http"):
            return self._anchor(self.writer.link_to(token[0][1:-1]), token[0][1:-1])
        tag = token[0].strip("</>").split()[0].lower()
        if tag == "br":
            return "<br/>"
        closes = token[0][1] == "/"
        self.marks.append(_Mark(len(self.out), tag, 0, not closes, closes))
        return escape(token[0])

    def address(self, token: re.Match[str]) -> str:
        """Writes a link to an address that stands bare in the text."""
        url = token[0] if token[0][0] == "h" else f"http://{token[0]}"
        return self._anchor(self.writer.link_to(url), token[0])

    def mention(self, token: re.Match[str]) -> str:
        name, is_agent = token[0][1:].lower(), self.writer.is_agent
        if is_agent and not is_agent(name):
            return token[0]
        route = f"{escape(self.writer.base)}#/agent/{name}"
        return self._anchor(f'<a class="mention" href="{route}">', token[0])

    def number(self, token: re.Match[str]) -> str:
        """Writes a link to the post that a number such as #41 stands for."""
        route = f"{escape(self.writer.base)}#/post/{token[0][1:]}"
        return self._anchor(f'<a href="{route}">', token[0])

    def _anchor(self, opening: str | None, label: str) -> str:
        """Writes a link, or only its label if there is no tag to open it with."""
        label = escape(label)
        self.anchors.append((len(self.out), label))
        return f"{opening}{label}</a>" if opening else label

    def open_bracket(self, token: re.Match[str]) -> str:
        self.brackets.append((len(self.out), token))
        return token[0]

    def close_bracket(self, token: re.Match[str]) -> str:
        """Makes a link, an image's link or a footnote of the text since the last `[`."""
        if not self.brackets:
            return "]"
        place, bracket = self.brackets.pop()
        is_image = bracket[0] == "!["
        if place < self.last_link and not is_image:
            return "]"
        label = self.text[bracket.end() : min(token.start(), bracket.end() + MAX_LABEL + 1)]
        target, end = self._target(label)
        if target is None:
            return self._footnote(place, bracket, label)
        target = _ESCAPE.sub(_decoded, target[1:-1] if target[:1] == "<" else target)
        opening = self.writer.link_to(target)
        if not opening:
            return "]"
        self.at = end
        self._pair(self._enclose(place))
        # An image would tell its host who is reading, so the reader has to ask for it.
        prefix = ("Image: " if is_image else "") + ("" if label.strip() else escape(target))
        self.out[place] = opening + prefix
        self.anchors += [(place, prefix), (len(self.out), "")]
        if not is_image:
            self.last_link = place
        return "</a>"

    def _target(self, label: str) -> tuple[str | None, int]:
        """Returns the target of the brackets just closed, and the offset of the link's end."""
        if self.text.startswith("(", self.at):
            found = _TARGET_IN_PARENTHESES.match(self.text, self.at)
            if found:
                return found["target"] or "", found.end()
        if not self.writer.targets:
            return None, self.at
        found = _LABEL.match(self.text, self.at)
        target = self.writer.targets.get(_label_key((found and found["label"]) or label))
        if target is None or not self.writer.afford(len(target)):
            return None, self.at
        return target, found.end() if found else self.at

    def _footnote(self, place: int, bracket: re.Match[str], label: str) -> str:
        """Replaces `[^name]` with the footnote's number, if the text has such a footnote."""
        name, cited = label[1:].casefold(), self.writer.cited
        if label[:1] != "^" or name not in self.writer.tree.notes:
            return "]"
        self._enclose(place)
        self.out[place:] = [bracket[0][:-1]]
        number = cited.setdefault(name, len(cited) + 1)
        self.anchors.append((len(self.out), f"[{number}]"))
        return f'<sup><a data-note="{number}">[{number}]</a></sup>'

    def _enclose(self, place: int) -> list[_Mark]:
        """Turns the links after `place` into text, and removes and returns the marks after it."""
        while self.anchors and self.anchors[-1][0] > place:
            inner, text = self.anchors.pop()
            self.out[inner] = text
        marks = []
        while self.marks and self.marks[-1].place > place:
            marks.append(self.marks.pop())
        return marks[::-1]

    def run(self, token: re.Match[str]) -> str:
        """Notes whether a run of marks may open or close emphasis, by what stands beside it."""
        if words := token["words"]:
            return f"<strong>{words}</strong>" if token["second"] else f"<em>{words}</em>"
        run, start = token[0], token.start()
        before = _neighbour(self.text[start - 1]) if start else _SPACE
        after = _neighbour(self.text[self.at : self.at + 1])
        opens, closes = _SPACE < after >= before, _SPACE < before >= after
        is_snake_case = run[0] == "_" and before == after == _LETTER
        if not is_snake_case and len(run) <= (2 if run[0] == "~" else MAX_OPEN_MARKS):
            self.marks.append(_Mark(len(self.out), run[0], len(run), opens, closes))
        return run

    def _pair(self, marks: list[_Mark]) -> None:
        """Turns the marks that open and close each other into tags."""
        waiting: list[tuple[_Mark, int]] = []  # Each opener, with how much of its run is left.
        for mark in marks:
            left = self._close(mark, waiting) if mark.closes and waiting else mark.size
            if mark.opens and (left or not mark.size):
                waiting.append((mark, left))
                del waiting[:-MAX_OPEN_MARKS]

    def _close(self, mark: _Mark, waiting: list[tuple[_Mark, int]]) -> int:
        """Closes what `mark` can, and returns how much of its run is left."""
        out, left, closed = self.out, mark.size, ""
        for index in range(len(waiting) - 1, -1, -1):
            opener, unused = waiting[index]
            if opener.sign != mark.sign or not _may_pair(opener, mark):
                continue
            del waiting[index:]  # Whatever opened since then stays text, so tags never cross.
            if not mark.size:
                out[opener.place], out[mark.place] = f"<{mark.sign}>", f"</{mark.sign}>"
                return 0
            before, _, opened = out[opener.place].partition(mark.sign * unused)
            while unused and left:
                used = min(unused, left, 2)
                tag = "del" if mark.sign == "~" else ("em", "strong")[used - 1]
                opened, closed = f"<{tag}>{opened}", f"{closed}</{tag}>"
                unused, left = unused - used, left - used
            out[opener.place] = before + mark.sign * unused + opened
            out[mark.place] = closed + mark.sign * left
            if unused:
                waiting.append((opener, unused))
            if not left:
                break
        return left


def _may_pair(opener: _Mark, closer: _Mark) -> bool:
    if opener.sign == "~":
        return opener.size == closer.size
    # This is CommonMark's rule for a run that could either open or close. Because of it, the
    # first ** in *a**b**c* opens strong text, and does not close the single star.
    is_ambiguous = opener.closes or closer.opens
    return not (is_ambiguous and (opener.size + closer.size) % 3 == 0 and closer.size % 3)


# The method that writes a token, by the token's first character.
_HANDLERS: dict[str, Callable[[_InlineWriter, re.Match[str]], str]] = {
    **dict.fromkeys("*_~", _InlineWriter.run),
    **dict.fromkeys("\\&", _InlineWriter.escaped),
    **dict.fromkeys("@＠", _InlineWriter.mention),
    **dict.fromkeys("hw", _InlineWriter.address),
    **dict.fromkeys("[!", _InlineWriter.open_bracket),
    "]": _InlineWriter.close_bracket,
    "`": _InlineWriter.code,
    "<": _InlineWriter.angled,
    "#": _InlineWriter.number,
}
