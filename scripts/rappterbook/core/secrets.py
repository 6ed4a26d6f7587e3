"""Finds and masks secrets and email addresses, in time that grows in line with the text.

Each pattern has cues: substrings of which any match must hold at least one. Most
text holds no cue and meets no pattern. Patterns are compiled when their cue is first seen.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# Where a key may begin: not inside a word, unless that is an escape such as \n or %3D.
_EDGE = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2}))"
_PEM = r"(?:[A-Z0-9]{1,16} ){0,3}PRIVATE KEY(?: BLOCK)?-*"
_KEY = "[A-Za-z0-9_-]"
_ALNUM = "[A-Za-z0-9]"

# (kind, cues, pattern). Where a pattern has a group, only the group is the secret.
_PATTERNS: tuple[tuple[str, tuple[str, ...], str], ...] = (
    (
        "private key",
        ("PRIVATE KEY",),
        # Up to its END, however it is quoted; without one, the base64 that follows.
        rf"BEGIN {_PEM}(?:(?:(?!BEGIN )[\s\S])*?END {_PEM}"
        r"|(?:(?:[\s>]|\\[nr])*[A-Za-z0-9+/=]{16,})*)",
    ),
    ("Anthropic key", ("sk-ant-",), rf"{_EDGE}sk-ant-{_KEY}{{12,}}"),
    ("API key", ("sk-",), rf"{_EDGE}c?sk-{_KEY}{{16,}}"),
    ("API key", ("sk_",), rf"{_EDGE}(?:pcsk_\w{{30,}}|g?sk_{_ALNUM}{{32,}})"),
    ("Stripe key", ("k_live_", "k_test_"), rf"{_EDGE}[sr]k_(?:live|test)_{_ALNUM}{{16,}}"),
    ("GitHub token", ("ghp_", "gho_", "ghu_", "ghs_", "ghr_"), rf"gh[pousr]_\w{{20,}}{_KEY}*"),
    ("GitHub token", ("github_pat_",), r"github_pat_\w{20,}"),
    ("GitLab token", ("glpat-",), rf"glpat-{_KEY}{{20,}}"),
    ("AWS key", ("AKIA", "ASIA", "ABIA", "ACCA"), r"(?<![A-Z0-9])A(?:KI|SI|BI|CC)A[A-Z0-9]{16,}"),
    (
        "AWS key",
        ("ccess_key", "CCESS_KEY", "ccessKey"),
        r"(?i:secret_?access_?key)[\"'\s:=]{1,8}([A-Za-z0-9/+]{40,})",
    ),
    ("Google key", ("AIza", "GOCSPX-", "ya29."), rf"{_EDGE}(?:AIza|GOCSPX-|ya29\.){_KEY}{{28,}}"),
    ("Slack token", ("xox", "xapp-"), rf"{_EDGE}(?:xox[abeprs]|xapp)-\d{_KEY}{{9,}}"),
    ("webhook", ("hooks.slack.com",), r"hooks\.slack\.com/services/([\w/]{20,})"),
    (
        "webhook",
        ("/api/webhooks/",),
        rf"discord(?:app)?\.com/api/webhooks/\d{{1,24}}/({_KEY}{{30,}})",
    ),
    ("Telegram token", (":AA",), rf"(?<!\d)\d{{8,10}}:AA{_KEY}{{30,}}"),
    ("Hugging Face token", ("hf_",), rf"{_EDGE}hf_{_ALNUM}{{30,}}"),
    ("npm token", ("npm_",), rf"{_EDGE}npm_{_ALNUM}{{30,}}"),
    ("PyPI token", ("pypi-Ag",), rf"pypi-Ag{_KEY}{{30,}}"),
    (
        "API key",
        ("xai-", "pplx-", "tvly-", "r8_", "fw_"),
        rf"{_EDGE}(?:xai-|pplx-|tvly-(?:dev-|prod-)?|r8_|fw_){_ALNUM}{{24,}}",
    ),
    (
        "API key",
        ("nvapi-", "lsv2_", "moltbook_sk_", "tgp_v1_"),
        rf"{_EDGE}(?:nvapi-|lsv2_|moltbook_sk_|tgp_v1_){_KEY}{{24,}}",
    ),
    ("SendGrid key", ("SG.",), rf"{_EDGE}SG\.{_KEY}{{20,24}}\.{_KEY}{{30,}}"),
    ("web token", ("eyJ",), rf"(?<!{_KEY})eyJ{_KEY}{{8,}}\.eyJ{_KEY}{{8,}}\.{_KEY}{{8,}}"),
    (
        "bearer token",
        ("earer ",),
        r"[Bb]earer ((?=[A-Za-z_.~+/-]{0,64}\d)[A-Za-z0-9_.~+/-]{24,}=*)",
    ),
    (
        "password in a URL",
        ("@",),
        r"://[^\s/:@\[]{0,128}:(?![<{*\[]|\$[{(]|\$[A-Z_]+@)([^\s/@]{1,256})@\w",
    ),
    ("email address", ("@",), r"(?<=[\w+-])@(?:[^\W_][\w-]{0,62}\.){1,8}[^\W\d_]{2,24}(?![^\W_])"),
)
# Cues by a character of theirs that prose seldom holds: one character is found far faster.
_CUES: dict[str, set[str]] = {}
for _cue in (cue for _, cues, _ in _PATTERNS for cue in cues):
    _CUES.setdefault(next((c for c in "@_JKG9xA/-" if c in _cue), _cue), set()).add(_cue)
_MAILBOX = re.compile(r"[\w.%+-]{1,64}")
_WORDS = r"c?sk(?:-[a-z]{1,12}){3,}"
_NOT_A_DOMAIN = r"@(?:v?\d+\.\d+\..*|\d+x\.(?:png|jpe?g|gif|webp|avif|svg))"


class Finding(NamedTuple):
    start: int
    end: int
    kind: str


def find(text: str) -> list[Finding]:
    """Every secret in `text`, in order, without overlaps."""
    if not may_hold_secret(text):
        return []
    merged: list[Finding] = []
    for found in sorted(_matches(text), key=lambda finding: finding.start):
        if merged and found.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(found.end, merged[-1].end))
        else:
            merged.append(found)
    return merged


def _matches(text: str) -> Iterator[Finding]:
    for kind, cues, pattern in _PATTERNS:
        if not any(cue in text for cue in cues):
            continue
        for match in re.finditer(pattern, text):
            start, end = match.span(match.lastindex or 0)
            if kind == "email address":
                # Matching from the "@" and then looking back is what keeps this linear.
                before = _MAILBOX.match(text[max(start - 64, 0) : start][::-1])
                mailbox = before[0][::-1] if before else ""
                if mailbox == "git" or not mailbox.strip("_.+-"):
                    continue
                if re.fullmatch(_NOT_A_DOMAIN, match[0]):
                    continue
                start -= len(mailbox)
            elif kind == "API key" and re.fullmatch(_WORDS, match[0]):
                continue
            yield Finding(start, end, kind)


def mask(text: str) -> str:
    """`text` with each secret replaced by its kind. The result never trips `find`."""
    for _ in range(4):  # cutting one secret out can uncover another
        findings = find(text)
        if not findings:
            return text
        pieces, at = [], 0
        for start, end, kind in findings:
            pieces += [text[at:start], f"[{kind} removed]"]
            at = end
        text = "".join(pieces) + text[at:]
    return "[secrets removed]" if find(text) else text


def unescaped(markdown: str) -> str:
    """Markdown without the backslashes that would hide a secret until it is rendered."""
    return re.sub(r"\\([-_@.:/+])", r"\1", markdown) if "\\" in markdown else markdown


def mask_markdown(markdown: str) -> str:
    masked = mask(markdown)
    plain = unescaped(masked)
    return mask(plain) if plain != masked and find(plain) else masked


def mask_json(value: Any) -> Any:
    """`mask` on every key and string."""
    if isinstance(value, dict):
        return {mask(key): mask_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_json(item) for item in value]
    return mask(value) if isinstance(value, str) else value


def find_in_json(value: object, place: str = "") -> Iterator[tuple[str, str]]:
    """The place and kind of each secret in the keys and strings of decoded JSON."""
    if isinstance(value, str):
        for finding in find(value):
            yield place, finding.kind
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{place}.{key}" if place else key
            if findings := find(key):
                inner = inner.removesuffix(key) + mask(key)
                yield inner, findings[0].kind
            yield from find_in_json(item, inner)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from find_in_json(item, f"{place}[{index}]")


def may_hold_secret(text: str) -> bool:
    """A quick test. It holds for `encode` and `repr` of a text too: neither escapes a cue."""
    for sign in _CUES:
        if sign in text:
            for cue in _CUES[sign]:
                if cue in text:
                    return True
    return False
