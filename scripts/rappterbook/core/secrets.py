"""Finds and masks secrets and email addresses, so that neither is committed or published.

A text is examined in three steps, and most texts are cleared by the first or the second:

1. Nearly every key is a long run of characters with no space in it. Only such runs, and the few
   characters before each, are looked at further.
2. Each format has cues: substrings, of which any match holds at least one. A format's pattern is
   compiled and tried only if one of its cues is there.
3. A match is dropped if it proves to be harmless, as a placeholder is.

The time is linear in the length of the text. To keep it so, a pattern must not be able to fail
after an unbounded repeat, unless the pattern's own start cannot occur inside that repeat.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from rappterbook.core.basics import late_pattern, printable


class Finding(NamedTuple):
    """Where a secret is in a text, and what kind it is."""

    start: int
    end: int
    kind: str  # Such as "GitHub token". People read it in refusals and in masked text.


_Finder = Callable[[str], list[Finding]]

_EMAIL = "email address"
# Masking one secret can uncover another, so masking is repeated, but no more often than this.
_MASKING_ROUNDS = 4
# This replaces the whole of a text that still holds a secret after the last round.
_ALL_REMOVED = "[secrets removed]"


# Finding


def may_hold_secret(text: str) -> bool:
    """A quick test that is true of every text in which `find` finds something, and of few others.

    It can be given the text's JSON or `repr` instead, since neither of them escapes a cue.
    """
    for cue in _CUES_OF_SHORT_SECRETS:
        if cue in text:
            return True
    runs = _long_runs(text)
    return bool(runs) and next(_cued_formats(runs), None) is not None


def find(text: str) -> list[Finding]:
    """Every secret in `text`, in order, without overlaps. The state may hold none of them."""
    return _merged(_matches(text)) if may_hold_secret(text) else []


def find_in_message(markdown: str) -> list[Finding]:
    """Returns the secrets in a post's or comment's body, even if Markdown escapes hide them.

    For a secret that was hidden by escapes, `start` and `end` are offsets in `unescaped(markdown)`.
    """
    if findings := _find_in_body(markdown):
        return findings
    plain = unescaped(markdown)
    return _find_in_body(plain) if plain != markdown else []


def _find_in_body(text: str) -> list[Finding]:
    """Like `find`, but allows email addresses that are no person's, as in a quoted command."""
    if not may_hold_secret(text):
        return []
    return _merged(found for found in _matches(text) if not _is_nobodys_address(text, found))


def find_in_json(value: object, place: str = "") -> Iterator[tuple[str, str]]:
    """Yields the path and the kind of each secret in the keys and strings of decoded JSON.

    A path looks like `pokes[0].message`. If a key holds a secret, it is masked in the path.
    """
    if isinstance(value, str):
        for finding in find(value):
            yield place, finding.kind
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{place}.{key}" if place else key
            if findings := find(_without_at_sign_of_report_key(key)):
                inner = inner.removesuffix(key) + mask(key)
                yield inner, findings[0].kind
            yield from find_in_json(item, inner)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from find_in_json(item, f"{place}[{index}]")


def _without_at_sign_of_report_key(key: str) -> str:
    """Returns a report's key with its at sign replaced by a space, and any other key unchanged.

    moderation.json files a report under a key such as `report:7@fern.helper`. That names a post
    and an agent, and must not be taken for an email address.
    """
    return re.sub(r"\A(report:[0-9]+(?::[^@]+)?)@", r"\1 ", key) if "@" in key else key


def unescaped(markdown: str) -> str:
    """Markdown without the backslashes and entities that would hide a secret until rendered."""
    if "&" in markdown:
        from html import unescape  # Its table is slow to load, and few texts need it.

        markdown = re.sub(r"&#?\w{1,32};", lambda entity: unescape(entity[0]), markdown)
    return re.sub(r"\\([-_@.:/+~=])", r"\1", markdown) if "\\" in markdown else markdown


def _matches(text: str) -> Iterator[Finding]:
    """Yields what each format finds in `text`, in the order of `_formats`. They may overlap."""
    short_cues = [cue for cue in _CUES_OF_SHORT_SECRETS if cue in text]
    cued = set(_cued_formats(" ".join([_long_runs(text), *short_cues])))
    for number in sorted(cued):
        form = _formats()[number]
        for match in re.finditer(form.pattern, text):
            if form.is_harmless(match):
                continue
            start, end = match.span(match.lastindex or 0)
            if form.kind == _EMAIL:
                start -= len(_mailbox(match))
            yield Finding(start, end, form.kind)


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """The findings in order. Those that overlap become one, of the kind that starts first."""
    merged: list[Finding] = []
    for found in sorted(findings, key=lambda finding: finding.start):
        if merged and found.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(found.end, merged[-1].end))
        else:
            merged.append(found)
    return merged


# Masking


def mask(text: str, finder: _Finder = find) -> str:
    """`text` with each secret replaced by its kind, such that `finder` finds nothing in it."""
    for _ in range(_MASKING_ROUNDS):
        findings = finder(text)
        if not findings:
            return text
        pieces, at = [], 0
        for start, end, kind in findings:
            pieces += [text[at:start], f"[{kind} removed]"]
            at = end
        text = "".join(pieces) + text[at:]
    return _ALL_REMOVED if finder(text) else text


def mask_markdown(markdown: str) -> str:
    """Masks the body of a post or comment, such that `find_in_message` finds nothing in it."""
    return _mask_through_escapes(markdown, _find_in_body)


def mask_title(text: str) -> str:
    """Masks a post's title. Every email address goes, because titles are stored in the state."""
    return _mask_through_escapes(text, find)


def _mask_through_escapes(text: str, finder: _Finder) -> str:
    """Masks Markdown, and takes its escapes out only if they hide a secret."""
    for _ in range(_MASKING_ROUNDS):  # An escape can itself be escaped.
        masked = mask(text, finder)
        text = unescaped(masked)
        if text == masked or not finder(text):
            return masked
    return _ALL_REMOVED


def mask_json(value: Any) -> Any:
    """A copy of decoded JSON in which every key and string is masked."""
    if isinstance(value, dict):
        return {mask(key): mask_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [mask_json(item) for item in value]
    return mask(value) if isinstance(value, str) else value


# Steps 1 and 2: choosing the formats that are worth trying

# The formats with these cues can match without a long run, so the whole text is searched for them.
_CUES_OF_SHORT_SECRETS = ("@", "PRIVATE KEY", "sk-", "xox", "xapp-", "assw", "ASSW")
# A table for `bytes.translate` that makes an x of each character that keys are written with, and
# a space of every other.
_KEY_BYTES = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_+/=.~-"
_OUTLINE = bytes([120 if byte in _KEY_BYTES else 32 for byte in range(256)])
_LONG_RUN = b"x" * 20
# How far before a run a cue may begin. It leaves room for the name that a value is assigned to.
_LEAD_IN = 48


def _long_runs(text: str) -> str:
    """The parts of `text` that are long enough to be a key, each with what leads up to it."""
    outline = text.encode("ascii", "replace").translate(_OUTLINE)  # One byte for each character.
    start = outline.find(_LONG_RUN)
    if start < 0:
        return ""
    outline += b" "
    runs = []
    while start >= 0:
        end = outline.find(b" ", start)
        runs.append(text[max(start - _LEAD_IN, 0) : end])
        start = outline.find(_LONG_RUN, end)
    return " ".join(runs)


def _cued_formats(text: str) -> Iterator[int]:
    """For each cue in `text`, yields the index of its format in `_formats`."""
    for character, cues in _cues_by_rare_character().items():
        if character in text:
            for cue, number in cues:
                if cue in text:
                    yield number


@cache
def _cues_by_rare_character() -> dict[str, list[tuple[str, int]]]:
    """Groups the cues by their rarest character. Each comes with its format's index.

    One quick search for a character can then rule out its whole group.
    """
    rarest_first = "@~QKGAMNOESzkvfwxgd_-./"
    filed: dict[str, list[tuple[str, int]]] = {}
    for number, form in enumerate(_formats()):
        for cue in form.cues:
            character = next(filter(cue.__contains__, rarest_first), cue[0])
            filed.setdefault(character, []).append((cue, number))
    return filed


# Step 3: telling keys from placeholders, names and hashes

# A piece of a placeholder or of a name in code, as it stands between two separators.
_WORD = (
    r"[a-z]{0,14}[0-9]{0,3}(?:[A-Z][a-z]{2,14}[0-9]{0,2})*"  # "your", "oauth2" or "myOwnKey"
    r"|[A-Z]{1,14}|[0-9]{4}|AIza(?:Sy)?"  # "YOUR", a year, or the start of a Google key
    r"|.{0,10}(?:x{4,}|X{4,}|0{8,})"  # filler, which may follow a prefix
)
# Names that end like a secret's, for values that are meant to be passed around.
_PUBLIC_NAME = (
    r"(?i)(?:page|next|cursor|continuation|sync|resume|csrf|xsrf|public|lease|lock|fencing"
    r"|idempotency)[ _-]?\Z"
)
# These words mark an identifier such as Ed25519PrivateKey, which otherwise looks random.
_IN_A_TYPES_NAME = "Key|Token|Secret|Passw"
_FEWEST_DIFFERENT_CHARACTERS = 8  # A value with fewer of them is a pattern that someone typed.


def _pieces_that_are_no_words(value: str) -> list[str]:
    pieces = re.findall("[A-Za-z0-9]+", value)
    return [piece for piece in pieces if not re.fullmatch(_WORD, piece)]


def _is_placeholder(match: re.Match[str]) -> bool:
    """Whether a match has only words and filler where a real key has random characters."""
    return not _pieces_that_are_no_words(match[match.lastindex or 0])


def _looks_random(value: str) -> bool:
    """Whether at least half of a value is a jumble of letters and digits."""
    pieces = _pieces_that_are_no_words(value)
    jumble = "".join(piece for piece in pieces if not re.search(_IN_A_TYPES_NAME, piece))
    has_letters_and_digits = not jumble.isalpha() and not jumble.isdigit()
    is_counted_off = "123456" in value or "abcdef" in value.lower()
    return (
        2 * len(jumble) >= len(value)
        and has_letters_and_digits
        and len(set(jumble)) >= _FEWEST_DIFFERENT_CHARACTERS
        and not is_counted_off
    )


def _is_harmless_assignment(match: re.Match[str]) -> bool:
    """Whether a value that follows a name such as API_TOKEN is not a secret after all."""
    text, value = match.string, match[1]
    before_name = text[max(match.start() - 20, 0) : match.start()]
    is_code = text.startswith(("(", "["), match.end())
    is_wallet_address = re.fullmatch("0x[0-9A-Fa-f]{40}", value)
    if is_code or is_wallet_address or re.search(_PUBLIC_NAME, before_name):
        return True
    # A sentence can say "the token: " before a commit's id or a UUID, and assign nothing.
    is_sentence = not before_name[-1:].strip() and re.match("(?:[Tt]oken|[Ss]ecret): ", match[0])
    if is_sentence and re.fullmatch("[0-9a-f-]+", value):
        return True
    return not _looks_random(value)


def _is_never_harmless(match: re.Match[str]) -> bool:
    return False


# Step 3, for email addresses

_LATIN = "A-Za-z0-9À-ÖØ-öø-ɏḀ-ỿ"
_LONGEST_MAILBOX = 64
# What follows the at sign in a package's version or in the name of an image, such as icon@2x.png.
_NOT_A_DOMAIN = r"@(?:v?\d+\.\d+\..*|\d+x\.(?:png|jpe?g|gif|webp|avif|svg))"
# Where a non-Latin letter comes right before the at sign, as in Chinese text, it is taken as a
# mention ("@fern.helper") unless it ends in a common top-level domain ("@acme.com").
_MENTION = r"(?i)@[a-z0-9](?!.*\.(?:com|net|org|edu|gov|cn|jp|kr|ru)$)"
_NOBODY = (
    r"(?i)(?:.*[+._-])?(?:no|do[_-]?not)[_-]?reply(?:[+._-].*)?@.*"  # robots that send mail
    r"|.*[@.](?:example\.(?:com|net|org)|noreply\.github\.com)"
    r"|.*\.(?:example|test|invalid|localhost|local|internal)"  # reserved domains
    r"|.*\.(?:service|socket|timer|target|mount|automount|path|slice|scope|device|swap)"  # systemd
)
# This matches what comes before user@host when that is a login: ssh or the like, or a URL's scheme.
_BEFORE_LOGIN = r"(?:\b(?:ssh|sftp|mosh|ssh-copy-id)(?: +-\S+(?: +[^-\s]\S*)?)* +[\"']?|\w://)\Z"
# This matches what may follow user@host when that is a login: a path on that host.
_AFTER_LOGIN = r":(?:~|[\w.-]*(?:/|\.git\b))"


def _mailbox(domain: re.Match[str]) -> str:
    """Returns the part of an email address before the matched `domain`, or "" if there is none."""
    if re.fullmatch(_NOT_A_DOMAIN, domain[0]):
        return ""
    at_sign = domain.start()
    backwards = domain.string[max(at_sign - _LONGEST_MAILBOX, 0) : at_sign][::-1]
    found = re.match(rf"[{_LATIN}_.%+-]+", backwards)
    if not found and not re.match(_MENTION, domain[0]):
        found = re.match(r"[\w.%+-]+", backwards)
    return found[0][::-1] if found else ""


def _is_no_address(domain: re.Match[str]) -> bool:
    """Whether a domain has no mailbox before it, or only the user name of a git remote."""
    mailbox = _mailbox(domain)
    return mailbox == "git" or not mailbox.strip("_.+-")


def _is_nobodys_address(text: str, found: Finding) -> bool:
    """Whether an "email address" is really a systemd unit, an example, a no-reply or a login."""
    if found.kind != _EMAIL:
        return False
    line_before = text[max(found.start - 200, 0) : found.start].rpartition("\n")[2]
    after = text[found.end : found.end + 100]
    return bool(
        re.fullmatch(_NOBODY, text[found.start : found.end])
        or re.search(_BEFORE_LOGIN, line_before)
        or re.match(_AFTER_LOGIN, after)
        or (after.startswith(":") and re.search(r"\b(?:scp|rsync) ", line_before))
    )


# The table of formats. The shapes are those that their makers and gitleaks' rules publish.


class _Format(NamedTuple):
    """One way in which a secret is written."""

    kind: str
    # Every match must have one of these substrings in a long run or in the _LEAD_IN characters
    # before it. Otherwise, the cue must also be in _CUES_OF_SHORT_SECRETS.
    cues: list[str]
    pattern: str  # If it has a group, only what that group matches is the secret.
    is_harmless: Callable[[re.Match[str]], bool] = _is_placeholder


_KEY = "[A-Za-z0-9_-]"
_ALNUM = "[A-Za-z0-9]"
_ALNUM_ = "[A-Za-z0-9_]"
_BASE64 = "[A-Za-z0-9+/]"
_HEX = "[a-f0-9]"
# This is the usual part of a key after its prefix. It has a capital or a digit early on, unlike a
# lower-case name.
_RANDOM = rf"(?=[a-z_-]{{0,24}}[A-Z0-9]){_KEY}{{24,}}"
# Where a key may begin: not inside a word, unless that is an escape such as \n or %3D.
_EDGE = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2}))"


def _prefixed(kind: str, prefixes: str, rest: str = _RANDOM) -> _Format:
    """Returns the format of keys that begin with one of the space-separated `prefixes`."""
    either = prefixes.replace(".", r"\.").replace(" ", "|")
    return _Format(kind, prefixes.split(), f"{_EDGE}(?:{either}){rest}")


def _standing_alone(kind: str, prefixes: str, rest: str) -> _Format:
    """Like `_prefixed`, for a prefix that can also turn up by chance in a hash or in base64.

    Such a key counts only if the characters on either side of it could not be part of a key.
    """
    form = _prefixed(kind, prefixes, rest)
    return form._replace(pattern=f"(?<![+/_-]){form.pattern}(?![A-Za-z0-9+/_-])")


@cache
def _formats() -> list[_Format]:
    """Returns all the formats. The list is made on first use, as most commands never need it.

    Where two formats match at the same place, the earlier one gives the finding its kind.
    """
    return [
        *_keys_for_models_and_agents(),
        *_keys_for_code_and_packages(),
        *_keys_for_clouds(),
        *_keys_for_messaging(),
        *_keys_for_other_services(),
        *_formats_of_no_one_maker(),
    ]


def _keys_for_models_and_agents() -> list[_Format]:
    """The keys of model providers, and of the search, memory and tracing that agents use."""
    return [
        _Format("Anthropic key", ["sk-"], rf"{_EDGE}sk-ant-{_KEY}{{12,}}"),
        _Format("API key", ["sk-"], rf"{_EDGE}c?sk-{_KEY}{{16,}}"),  # OpenAI and many others
        _prefixed("API key", "sk_ gsk_", f"{_ALNUM}{{32,}}"),  # ElevenLabs, Groq
        _prefixed("API key", "pcsk_ wandb_v1_", f"{_ALNUM_}{{30,}}"),  # Pinecone, Weights & Biases
        _prefixed("API key", "sk_car_", f"{_ALNUM_}{{20,}}"),  # Cartesia
        # xAI, Perplexity, Replicate, Fireworks
        _prefixed("API key", "xai- pplx- r8_ fw_", f"{_ALNUM}{{24,}}"),
        _prefixed("API key", "tvly-", f"(?:dev-|prod-)?{_ALNUM}{{24,}}"),  # Tavily
        # NVIDIA, LangSmith, Moltbook, Together
        _prefixed("API key", "nvapi- lsv2_ moltbook_sk_ tgp_v1_", f"{_KEY}{{24,}}"),
        _prefixed("API key", "llx- rpa_ cog_", f"{_ALNUM}{{44,}}"),  # LlamaCloud, RunPod, Devin
        _prefixed("API key", "apk_", f"(?:user_)?{_BASE64}{{80,}}=*"),  # Devin
        _prefixed("API key", "apify_api_", f"{_ALNUM}{{34,}}"),
        # Brave Search. The upper bound keeps out an Ed25519 public key, which has 43 characters.
        _standing_alone("API key", "BSA", f"{_KEY}{{24,36}}"),
        _prefixed("Bedrock key", "ABSK bedrock-api-key-", f"{_BASE64}{{100,}}=*"),
        _prefixed("Google key", "AIza GOCSPX-", f"{_KEY}{{28,}}"),
        _prefixed("Google key", "AQ.", f"{_KEY}{{40,}}"),
        _prefixed("Google key", "ya29.", rf"(?:[a-z]\.)?{_KEY}{{28,}}"),
        _prefixed("Hugging Face token", "hf_ api_org_", f"{_ALNUM}{{30,}}"),
    ]


def _keys_for_code_and_packages() -> list[_Format]:
    """The keys of code hosts, package registries and build services."""
    gitlab = "glpat- gloas- gldt- glrt- glrtr- glcbt- glptt- glft- glimt- glagent- glwt- glsoat-"
    gitlab += " glffct- GR1348941"
    return [
        _Format(
            "GitHub token",
            ["ghp_", "gho_", "ghu_", "ghs_", "ghr_"],
            # An Actions token may be an app's id and then a web token, with its two dots.
            rf"gh[pousr]_(?:{_ALNUM_}{{20}}|[0-9]{{1,12}}_eyJ){_KEY}*"
            rf"(?:\.{_KEY}{{8,}}\.{_KEY}{{8,}})?",
        ),
        _Format("GitHub token", ["github_pat_"], f"github_pat_{_ALNUM_}{{20,}}"),
        _Format(
            "GitLab token",
            gitlab.split(),
            # The newer ones end in a version and a checksum, each of them after a dot.
            rf"(?:{gitlab.replace(' ', '|')}){_KEY}{{20,}}(?:(?:\.[a-z0-9]{{2}})?\.[a-z0-9]{{9}})?",
        ),
        _Format("GitLab token", ["_gitlab_session="], "_gitlab_session=([a-z0-9]{32,})"),
        _standing_alone("Artifactory token", "AKCp cmVmd", f"{_ALNUM}{{59,70}}"),
        _prefixed("Atlassian token", "ATATT3", "[A-Za-z0-9_=-]{40,}"),
        _prefixed("Docker token", "dckr_", f"[po]at_{_RANDOM}"),
        _prefixed("npm token", "npm_", f"{_ALNUM}{{30,}}"),
        _Format("PyPI token", ["pypi-Ag"], f"pypi-Ag{_KEY}{{30,}}"),
        _prefixed("RubyGems key", "rubygems_", f"{_HEX}{{48,}}"),
        _prefixed("Sourcegraph token", "sgp_", f"(?:{_ALNUM}{{5,16}}_)?{_ALNUM}{{40,}}"),
        _prefixed("API key", "CLOJARS_ bkua_", f"{_ALNUM}{{40,}}"),  # Clojars, Buildkite
        _prefixed("API key", "CCIPAT_"),  # CircleCI
        _standing_alone("API key", "API-", "[A-Z0-9]{26}"),  # Octopus Deploy
        # Harness
        _prefixed("API key", "pat. sat.", rf"{_KEY}{{22}}\.{_ALNUM}{{24}}\.{_ALNUM}{{20,}}"),
    ]


def _keys_for_clouds() -> list[_Format]:
    """The keys of hosts, databases, monitors and stores of secrets."""
    return [
        _Format(
            "AWS key",
            ["AKIA", "ASIA", "ABIA", "ACCA"],
            r"(?<![A-Z0-9])A(?:KI|SI|BI|CC)A[A-Z0-9]{16,}",
        ),
        _standing_alone("AWS key", "A3T", "[A-Z0-9]{17}"),
        _Format(
            "AWS key",
            ["ccess_key", "CCESS_KEY", "ccessKey"],
            rf"(?i:secret_?access_?key)[\"'\s:=]{{1,8}}({_BASE64}{{40,}})",
        ),
        _standing_alone("Alibaba key", "LTAI", f"{_ALNUM}{{17,21}}"),
        _Format("Azure key", ["AccountKey="], f"AccountKey=({_BASE64}{{40,}}=*)"),
        _Format("Azure key", ["Q~"], r"[A-Za-z0-9_~.]{3}[0-9]Q~[A-Za-z0-9_~.-]{31,34}"),
        _prefixed("Cloudflare token", "cfut_ cfat_", f"{_ALNUM}{{48,}}"),
        _prefixed("Cloudflare token", "v1.0-", f"{_HEX}{{24}}-{_HEX}{{146,}}"),
        _prefixed("Databricks token", "dapi", rf"{_HEX}{{32,}}(?:-\d)?"),
        _prefixed("DigitalOcean token", "doo_v1_ dop_v1_ dor_v1_", f"{_HEX}{{64,}}"),
        _prefixed("Doppler token", "dp.", rf"[a-z]{{2,5}}\.(?:{_KEY}{{2,35}}\.)?{_ALNUM}{{40,}}"),
        _prefixed("Fly.io token", "fo1_", f"{_KEY}{{43,}}"),
        _prefixed("Fly.io token", "fm1a_ fm1r_ fm2_", f"{_BASE64}{{100,}}=*"),
        _prefixed("Grafana token", "glsa_ glc_ eyJrIjoi", f"{_BASE64}{{32,}}{_ALNUM_}*=*"),
        _prefixed("Heroku key", "HRKU-"),
        _prefixed("Netlify token", "nfp_", f"{_ALNUM}{{36,}}"),
        _prefixed("OpenShift token", "sha256~", f"{_KEY}{{43,}}"),
        _prefixed("1Password token", "ops_eyJ", "[A-Za-z0-9_+/-]{40,}=*"),
        _prefixed("1Password token", "A3-", "[A-Z0-9]{6}-[A-Z0-9]{6}-?(?:[A-Z0-9]{5}-){3}\\w{5}"),
        _prefixed(
            "PlanetScale token", "pscale_", f"(?:tkn|pw|oauth)_[A-Za-z0-9_=.-]{{23,}}{_KEY}=*"
        ),
        _prefixed("Pulumi token", "pul-", f"{_HEX}{{40,}}"),
        _prefixed("Sentry token", "sntrys_ sntryu_", f"{_BASE64}{{40}}[A-Za-z0-9_+/=]*"),
        _prefixed("Supabase key", "sbp_ sb_secret_"),
        _prefixed("Tailscale key", "tskey-"),
        _Format(
            "Terraform token", [".atlasv1."], rf"{_ALNUM}{{14}}\.atlasv1\.[A-Za-z0-9_=-]{{24,}}"
        ),
        _prefixed("Vault token", "hvs. hvb."),
        _prefixed("Vercel token", "vca_ vci_ vck_ vcp_ vcr_", f"{_KEY}{{56,}}"),
        _prefixed("API key", "rnd_ NRAK-", f"{_ALNUM}{{27,}}"),  # Render, New Relic
        # Deno, Infracost, Neon, Prefect
        _prefixed("API key", "ddp_ ico- napi_ pnu_", f"{_ALNUM}{{32,}}"),
        _prefixed("API key", "phx_ tk-us-", f"{_KEY}{{41,}}"),  # PostHog, Scalingo
        _prefixed("API key", "dt0c01.", rf"{_ALNUM}{{24}}\.{_ALNUM}{{64,}}"),  # Dynatrace
    ]


def _keys_for_messaging() -> list[_Format]:
    """The keys and webhooks of chat, mail and social networks."""
    return [
        _Format(
            "Slack token",
            ["xox", "xapp-"],
            rf"{_EDGE}(?:(?:xox[abceoprs]|xapp)-\d{_KEY}{{9,}}|xox[ar]-{_ALNUM}{{8,}}"
            r"|xoxd-[A-Za-z0-9_+/%-]{100,}=*)",
        ),
        _Format(
            "webhook",
            ["hooks.slack.com"],
            r"hooks\.slack\.com/(?:services|workflows|triggers)/([A-Za-z0-9_+/]{20,})",
        ),
        _Format(
            "webhook",
            ["/api/webhooks/"],
            rf"discord(?:app)?\.com/api/webhooks/[0-9]{{1,24}}/({_KEY}{{30,}})",
        ),
        # Microsoft Teams
        _Format("webhook", ["/IncomingWebhook/"], r"/IncomingWebhook/([a-z0-9]{32}/[\w/-]+)"),
        # This begins with the bot's id in base64, in which three digits make four characters.
        _Format(
            "Discord token",
            ["MT", "Mj", "Mz", "ND", "NT", "Nj", "Nz", "OD", "OT"],
            rf"{_EDGE}(?:[MNO][DTjz]{_ALNUM}{{2}}){{5}}{_ALNUM}{{3,8}}"
            rf"\.{_KEY}{{6,7}}\.{_KEY}{{27,}}",
        ),
        _Format("Telegram token", [":AA"], rf"(?<!\d)\d{{8,10}}:AA{_KEY}{{30,}}"),
        _standing_alone("Facebook token", "EAAC EAAM", f"{_ALNUM}{{100,}}"),
        _prefixed("Brevo key", "xkeysib-"),
        _prefixed("SendGrid key", "SG.", rf"{_KEY}{{20,24}}\.{_KEY}{{30,}}"),
        _standing_alone("Twilio key", "SK", "[0-9A-Fa-f]{32}"),
        _standing_alone("API key", "re_", f"{_ALNUM}{{8}}_{_ALNUM}{{24}}"),  # Resend
    ]


def _keys_for_other_services() -> list[_Format]:
    """The keys of office tools, shops, payments and shipping."""
    return [
        _prefixed("Airtable token", "pat", rf"{_ALNUM}{{14}}\.{_HEX}{{64,}}"),
        _prefixed("Figma token", "figd_"),
        _prefixed("Linear key", "lin_api_", f"{_ALNUM}{{40,}}"),
        _prefixed("Notion token", "ntn_", f"{_ALNUM}{{40,}}"),
        _prefixed("Postman key", "PMAK-"),
        _prefixed("Shopify token", "shpat_ shpca_ shppa_ shpss_", "[a-fA-F0-9]{32,}"),
        _Format(
            "Stripe key",
            ["k_live_", "k_test_", "k_prod_"],
            f"{_EDGE}[sr]k_(?:live|test|prod)_{_ALNUM}{{12,}}",
        ),
        _prefixed("Stripe key", "whsec_", f"{_BASE64}{{32,}}=*"),
        _prefixed("API key", "sq0atp-", f"{_KEY}{{22,}}"),  # Square
        _prefixed("API key", "FLWSECK_TEST-", "[A-Ha-h0-9]{12,}(?:-X)?"),  # Flutterwave
        # Duffel, Frame.io
        _prefixed("API key", "duffel_test_ duffel_live_ fio-u-", "[A-Za-z0-9_=-]{43,}"),
        # Adobe, ReadMe, Shippo, the intranet of the 42 schools
        _prefixed(
            "API key",
            "p8e- rdme_ shippo_live_ shippo_test_ s-s4t2ud- s-s4t2af-",
            f"{_ALNUM}{{32,}}",
        ),
        _prefixed("API key", "sm_aat_ sm_pat_ sm_sat_", f"{_ALNUM}{{16,}}"),  # SettleMint
        _standing_alone("API key", "EZAK EZTK", f"{_ALNUM}{{54}}"),  # EasyPost
        _Format("API key", ["_mmk"], f"{_EDGE}{_ALNUM}{{6}}_{_ALNUM}{{29}}_mmk"),  # MaxMind
        _Format(  # Authress
            "API key",
            [".acc_", ".acc-"],
            rf"{_EDGE}(?:sc|ext|scauth|authress)_{_ALNUM}{{5,30}}\.{_ALNUM}{{4,6}}"
            rf"\.acc[_-]{_KEY}{{10,32}}\.[A-Za-z0-9_+/=-]{{30,}}",
        ),
    ]


def _formats_of_no_one_maker() -> list[_Format]:
    """Private keys, web tokens, email addresses, and values that follow a name like "token"."""
    pem_label = r"(?:[A-Z0-9]{1,16} ){0,3}PRIVATE KEY(?: BLOCK)?-*"
    # An equals sign or a colon, with the quotes, spaces and Markdown that may stand around it.
    assigned = r"""[\\"'`*]{0,3}[ \t]{0,4}[:=]{1,2}>?\*{0,2}[ \t]{0,4}[\\"'`]{0,3}"""
    # A value does not end in a full stop, since that would be the end of the sentence.
    value = r"([A-Za-z0-9_+/.~-]{19,}[A-Za-z0-9_+/~-]={0,2})"
    # "Key" alone names too many things that are public, such as a cache's key.
    sort_of_key = "api|access|secret|private|auth|model|master|encryption|subscription"
    return [
        _Format(
            "private key",
            ["PRIVATE KEY"],
            # The match extends to the END line, however that is quoted, or else to the end of the
            # base64.
            rf"BEGIN {pem_label}(?:(?:(?!BEGIN )[\s\S])*?END {pem_label}"
            r"|(?:(?:[\s>]|\\[nr])*[A-Za-z0-9+/=]{16,})*)",
            _is_never_harmless,
        ),
        _prefixed("age key", "AGE-SECRET-KEY-1", "[A-Z0-9]{58,}"),
        _Format(
            "web token", ["eyJ"], rf"(?<!{_KEY})eyJ{_KEY}{{8,}}\.eyJ{_KEY}{{8,}}\.{_KEY}{{8,}}"
        ),
        _prefixed("web token", "ZXlK", "[A-Za-z0-9_+/-]{48,}=*"),  # The same, encoded in base64.
        _Format(
            "bearer token",
            ["earer "],
            r"[Bb]earer ((?=[A-Za-z_.~+/-]{0,64}\d)[A-Za-z0-9_.~+/-]{24,}=*)",
        ),
        _Format(
            "password in a URL",
            ["@"],
            r"://[^\s/:@\[]{0,128}:(?![<{*\[]|\$[{(]|\$[A-Z_]+@)([^\s/@]{1,256})@\w",
            _is_never_harmless,
        ),
        # This matches from the at sign, and `_mailbox` looks back from there. A pattern that
        # began with the mailbox would read each long word again from each of its letters.
        _Format(
            _EMAIL,
            ["@"],
            r"(?<=[\w+-])@(?:[^\W_][\w-]{0,62}\.){1,8}"
            rf"(?:[A-Za-z]{{2,24}}(?![{_LATIN}])|[^\W\d_]{{2,24}}(?![^\W_]))",
            _is_no_address,
        ),
        _Format(
            "secret",
            ["oken", "OKEN", "ecret", "ECRET", "key", "Key", "KEY"],
            f"(?i:token|secret|(?:{sort_of_key})[ _-]?key){assigned}{value}",
            _is_harmless_assignment,
        ),
        _Format(
            "secret",
            ["uthorization", "UTHORIZATION"],
            f"(?i:authorization){assigned}(?:[A-Za-z-]{{3,9}} )?{value}",
            _is_harmless_assignment,
        ),
        _Format(  # A user and a password, as curl takes them.
            "password",
            ["-u ", "--user"],
            rf"""(?:-u |--user[ =])["']?[\w@.-]{{0,32}}:{value}""",
            _is_harmless_assignment,
        ),
        # A password may be shorter than a key and hold symbols. A dollar sign at its start
        # makes it a variable or a password's hash.
        _Format(
            "password",
            ["assw", "ASSW"],
            rf"(?i:passw(?:or)?d){assigned}(?!\$)([A-Za-z0-9_+/.~!@#$%^&*?-]{{15,}}"
            r"[A-Za-z0-9_+/~!@#$%^&*?-]={0,2})",
            _is_harmless_assignment,
        ),
    ]


# Output that is to be posted

FAILURE_BYTES = 2_000  # How much is posted of a failed command's output, or of an exception.
_TERMINAL_CODES = late_pattern(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\))")
_NAMES_A_SECRET = late_pattern(r"(?i)(?:^|_)(?:token|key|secret|password)$")
_LEFT_OUT = "[The earlier output is left out.]\n\n"


def fit_to_post(data: bytes | bytearray, room: int, environment: Mapping[str, str]) -> str:
    """Returns about the last `room` bytes of an output, without terminal codes or secrets."""
    text = _TERMINAL_CODES.sub("", data.decode("utf-8-sig", "replace"))
    for name, value in environment.items():  # The scan may not know these secrets' formats.
        if _NAMES_A_SECRET.search(name) and len(value) >= 12:
            text = text.replace(value, f"[{name} removed]")
    lines = printable(re.sub("\r\n?", "\n", text), keep="\n\t").strip("\n").rstrip()
    masked = mask_markdown(lines).encode()
    if len(masked) <= room:
        return masked.decode()
    end = masked[-room:].decode(errors="ignore")
    first_line, _, rest = end.partition("\n")
    return _LEFT_OUT + mask_markdown(rest if len(first_line) < len(rest) else end)
