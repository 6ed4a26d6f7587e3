"""Search: what counts as a match, and the index of words that a site publishes.

The first section folds text (removes case and accents) and matches terms, for every kind of search.
The second writes the published index, and the third reads it, which is how a client searches a site
it cannot query.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, reduce
from itertools import accumulate, chain, islice
from operator import sub
from typing import Any, NamedTuple, TypeVar

from rappterbook.core.basics import Json, Unavailable, encode, late_pattern
from rappterbook.core.posts import searchable

TITLE_WEIGHT = 5  # A word in a title counts as much as this many in a body.

_T = TypeVar("_T")
# These writing systems, such as Chinese and Thai, put no spaces between words. Each of their
# characters counts as one word.
_UNSPACED = late_pattern(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff"
    "\U00020000-\U0003ffff]"
)
# Accents, Hebrew points and Arabic vowels, which writers often leave out. The marks of other
# scripts change the word, so they are kept.
_OPTIONAL_MARKS = late_pattern("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u0652\u0670]")


def folded(text: str) -> str:
    """Text without its case, accents and widths, and with a space between any two words."""
    text = text.replace("\0", " ")
    if "\x1b" in text:  # Pasted output may have a terminal's colour code directly before a word.
        text = re.sub(r"\x1b\[[0-9;:]*m", " ", text)
    if text.isascii():
        return text.lower()
    text = unicodedata.normalize("NFKD", text.encode("utf-8", "replace").decode()).casefold()
    text = unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", text))
    return _UNSPACED.sub(r" \g<0> ", text)


def terms(query: str) -> list[str]:
    """The folded words of a query, with any punctuation that they have."""
    return [folded(word).strip() for word in query.replace("\0", " ").split()]


def holds(title: str, body: str, wanted: list[str]) -> bool:
    """Whether every term occurs in the title or the body, both of which must be folded."""
    return all(term in title or term in body for term in wanted)


def scan(docs: Iterable[tuple[_T, str, str]], wanted: list[str]) -> list[_T]:
    """Searches without an index. Each document comes with its folded title and body.

    Those in which the terms occur most often come first, and ties keep their order.
    """
    found = [
        (sum(TITLE_WEIGHT * title.count(term) + body.count(term) for term in wanted), doc)
        for doc, title, body in docs
        if holds(title, body, wanted)
    ]
    return [doc for _, doc in sorted(found, key=lambda pair: -pair[0])]


# Writing the published index, under api/index/. web/app.js reads it by the same rules.
#
# A document is one message or one agent. Documents are divided into groups, called shelves, and are
# numbered from 0 on each, so that a change rebuilds only one shelf. A shelf's words are spread over
# small files, called parts, by a hash of their first letters. A search fetches only the parts that
# hold its words.
#
# For each of its words, a part lists the occurrences, called places. A place is the document's
# number times MARKS, plus a mark. The mark is a small hash of the word that follows. It hints that
# two words are adjacent, so a phrase can be found although no positions are stored. Each word of a
# title, and each label such as author:fern, gets a place with the mark IN_TITLE.
#
# A list holds the gaps between its places, in base 26 with letters for digits. The last letter of
# each gap is in lower case and the others are capitals, so "cBa" is the gaps 2 and 26.

FORMAT = 2
MARKS = 64
IN_TITLE = MARKS - 1
# A word's score gains this if its mark matches the query's next word. That outweighs everything
# else.
HINTED = 4
STEM = 4  # A word of at least this many letters also finds the words that begin with it.
MAX_WORD = 40  # A longer word is cut to this many letters.
MAX_WORDS = 12  # How many of a query's words are looked up.
# If no more than this many likely documents are left, it is cheaper to fetch them than to fetch a
# common word's list.
FEW = 10
AGENTS_IN_A_FILE = 12
MAX_SHELVES = 500
MAX_MISSES = 100  # How many documents a search may fetch that then prove not to match.
# Each of these words has a part to itself, since its list is long. The most frequent come first.
COMMON = (
    *("the", "a", "is", "to", "it", "and", "of", "that", "in", "this", "not", "i", "but", "what"),
    *("for", "s", "you", "are", "by", "on", "with", "if", "we", "as", "from", "or", "have", "be"),
)

_WORD = late_pattern(rf"([^\W_]{{1,{MAX_WORD}}})[^\W_]*")
_SPELLED_GAP = late_pattern("[A-Z]{0,8}[a-z]")
_THREAD_NUMBER = late_pattern("[1-9][0-9]{0,14}")
# A table for `bytes.translate` that puts ASCII letters in lower case, and turns into a space every
# ASCII character that is no part of a word. It leaves the bytes of other characters alone.
_ASCII_FOLDING = bytes(
    byte if byte >= 128 or chr(byte).isalnum() else ord(" ") for byte in range(256)
).lower()


class Document(NamedTuple):
    """What is indexed of a message or an agent."""

    title: str
    text: str
    labels: Sequence[str]  # Such as author:fern. The colon keeps a label apart from every word.


@lru_cache(100_000)
def _words_in(unspaced: str) -> list[str]:
    # The page folds case in a way that turns a dotless i into a plain one, so we must too.
    return _WORD.findall(folded(unspaced).replace("\u0131", "i"))


def words(text: str) -> list[str]:
    """The folded words of a text, without punctuation, as the published index has them."""
    return list(chain.from_iterable(map(_words_in, text.split())))


# This matches markup that no reader sees, and that can split a phrase or a word: a link's address
# or label, a tag, and emphasis or code that begins or ends in the middle of a word.
_UNSEEN_MARKUP = late_pattern(
    r"\]\([^()\n]{0,2000}\)|\]\[\w*\]|</?[a-z][^<>\n]{0,200}>|(?<=\w)[*~`[\]]{1,6}(?=\w)"
)
# Every line that has such markup, or an entity, matches this pattern, which is quicker to run.
_SIGN_OF_MARKUP = late_pattern(
    r"[]<&*~`[](?:(?<=\])[([]|(?<=<)[/a-z]|(?<=&)#?\w{1,30};|(?<=\w.)[*~`]{0,5}\w)"
)


def also_as_read(markdown: str) -> str:
    """A message, followed by those of its lines that read differently once they are rendered.

    So a search finds both what a reader sees, and what only the source has, such as an address.
    """
    if not _SIGN_OF_MARKUP.search(markdown):
        return markdown
    from html import unescape  # Its table of entities is slow to load.

    lines = filter(_SIGN_OF_MARKUP.search, markdown.splitlines())
    return "\n".join([markdown, *(unescape(_UNSEEN_MARKUP.sub("", line)) for line in lines)])


def beginnings(title: str) -> set[str]:
    """The labels by which the directory finds a name from fewer letters than `STEM`."""
    return {f"begins:{word[:size]}" for word in words(title) for size in range(1, STEM)}


def finder_of_agents(sought: str) -> Callable[[str, str], bool]:
    """Returns a function that says whether the index would find an agent by the word `sought`.

    The function takes the agent's title and text.
    """
    ending = "" if len(sought) >= STEM else r"(?![^\W_])"
    in_title, in_text = (re.compile(rf"(?<![^\W_]){sought}{end}").search for end in ("", ending))

    def is_found(title: str, text: str) -> bool:
        title, text = (folded(each).replace("\u0131", "i") for each in (title, text))
        return bool((sought in title and in_title(title)) or (sought in text and in_text(text)))

    return is_found


@lru_cache(100_000)
def _hash(word: str) -> int:
    """Hashes a word's first STEM letters, so words with one stem share a part.

    A label is hashed whole.
    """
    value = 0
    for letter in word if ":" in word else word[:STEM]:
        value = (value * 8191 + ord(letter)) % 1_000_003
    return value


@lru_cache(100_000)
def _mark(word: str) -> int:
    return _hash(word) % IN_TITLE


@cache  # The cache is bounded, since no gap is larger than a shelf's last place.
def _spelled(number: int) -> str:
    """Encodes a gap in base 26, as letters."""
    higher, last = divmod(number, 26)
    return (_spelled(higher).upper() if higher else "") + chr(ord("a") + last)


def _gaps_in(spelled: str) -> Iterator[int]:
    """Decodes a list's letters into its gaps."""
    for letters in _SPELLED_GAP.findall(spelled):
        yield reduce(lambda number, letter: number * 26 + int(letter, 36) - 10, letters, 0)


def _part_of(word: str, parts: int) -> str:
    """The name of the part that holds a word.

    The name includes the number of parts. So if a shelf grows during a search, the search finds a
    part missing, and does not read a wrong one.
    """
    return word if word in COMMON else f"{parts}-{_hash(word) % parts}"


def part_count(documents: int) -> int:
    """A power of two that gives about one part for every four to eight documents."""
    return 1 << (documents // 8).bit_length()


def part_names(parts: int) -> list[str]:
    return [*COMMON, *(f"{parts}-{n}" for n in range(parts))]


class _Places:
    """Gathers the places of every word on one shelf, one document at a time.

    This is the innermost loop of a site's build. Each different piece of text is therefore turned
    into words only once, and after that it costs one look-up.
    """

    def __init__(self) -> None:
        self.of_word: defaultdict[str, list[int]] = defaultdict(list)
        # This maps a piece of text to its words, last first. Each word is given as its list in
        # `of_word` and its mark.
        self._of_piece: dict[bytes, list[tuple[list[int], int]]] = {}

    def add(self, number: int, document: Document) -> None:
        # The document's place for each mark. Sharing these numbers saves making one for each word.
        place_of = list(range(number * MARKS, (number + 1) * MARKS))
        pieces = f"{document.title} {document.text}".encode("utf-8", "replace")
        # Going backwards means that the mark of the following word is always at hand.
        following = _mark("")
        for piece in reversed(pieces.translate(_ASCII_FOLDING).split()):
            for places, mark in self._of_piece.get(piece) or self._learn(piece):
                places.append(place_of[following])
                following = mark
        for word in chain(words(document.title), document.labels):
            self.of_word[word].append(place_of[IN_TITLE])

    def _learn(self, piece: bytes) -> list[tuple[list[int], int]]:
        if piece not in self._of_piece:
            said = reversed(words(piece.decode()))
            self._of_piece[piece] = [(self.of_word[word], _mark(word)) for word in said]
        return self._of_piece[piece]


def shelve(documents: Iterable[Document], parts: int) -> dict[str, bytes]:
    """One shelf's parts, by name."""
    places = _Places()
    for number, document in enumerate(documents):
        places.add(number, document)
    lists: dict[str, dict[str, str]] = {name: {} for name in part_names(parts)}
    for word in sorted(places.of_word):
        # The places are nearly in order already, so sorting the list is quicker than using a set.
        ordered = sorted(places.of_word[word])
        # A gap of zero is a place that was noted twice.
        gaps = filter(None, map(sub, ordered[1:], ordered))
        spelled = _spelled(ordered[0]) + "".join(map(_spelled, gaps))
        lists[_part_of(word, parts)][word] = spelled
    return {name: encode({"words": held}) for name, held in lists.items()}


def listed_threads(names: Iterable[str]) -> list[int | str]:
    """Shortens a list of threads' names: each number becomes its gap from the number before it."""
    listed: list[int | str] = []
    last = 0
    for name in names:
        if _THREAD_NUMBER.fullmatch(name):
            listed.append(int(name) - last)
            last = int(name)
        else:
            listed.append(name)
    return listed


# Reading the published index

Fetch = Callable[[str], Json | None]
_NAME = late_pattern(r"[A-Za-z0-9_-]{1,64}")


def _field(holder: object, name: str, kind: Any, each: Any = None) -> Any:
    """Returns a field of a site's JSON, or raises Unavailable if it is not of type `kind`.

    If `each` is given, the items of a list must be of that type.
    """
    value = holder.get(name) if isinstance(holder, dict) else None
    is_right = isinstance(value, kind) and not (
        each and isinstance(value, list) and not all(isinstance(item, each) for item in value)
    )
    if not is_right:
        raise Unavailable(f"The site's search index is malformed or incomplete, at `{name}`.")
    return value


def _file_name(name: object) -> str:
    if not _NAME.fullmatch(str(name)):
        raise Unavailable("The site's search index names a file that no site can have.")
    return str(name)


def _rarity(word: str) -> int:
    """Returns a sort key that puts first the words that probably occur in fewest documents."""
    return len(COMMON) - COMMON.index(word) if word in COMMON else -len(word)


# A search calls this before each piece of work, with its cost: the size in bytes of a file that
# would take as much memory. It raises if the search has taken too much time or memory.
Spend = Callable[[int], None]
# The cost of one letter in a list of places. It is high because two letters can name a document,
# for which a set is then made.
_COST_OF_A_LETTER = 8
_COST_OF_A_CHARACTER = 4  # The cost of one character of a text that is split into words.


def spend_on_text(spend: Spend, text: str, cost: int = 1) -> None:
    """Calls `spend` for a text's length once folded, which can be 18 times the original."""
    spend(cost * len(text))
    spend(cost * (len(unicodedata.normalize("NFKD", text)) - len(text)))


class _Shelf:
    """One shelf of a site's index. The site may be a stranger's, so all it sends is checked."""

    def __init__(self, fetch: Fetch, listed: Json, spend: Spend) -> None:
        self._fetch, self._spend, self.kind = fetch, spend, _field(listed, "kind", str)
        self.start, self._parts = _field(listed, "start", int), max(_field(listed, "parts", int), 1)
        self._folder = f"api/index/{_file_name(self.kind)}-{self.start}"

    def scores(self, word: str, following: str | None) -> dict[int, float]:
        """A score for each document that holds a word. `following` is the query's next word."""
        self._spend(1)
        part = self._fetch(f"{self._folder}/{_part_of(word, self._parts)}.json")
        lists, is_stem = _field(part, "words", dict), len(word) >= STEM and ":" not in word
        marks: defaultdict[int, set[int]] = defaultdict(set)
        for held in (held for held in lists if held == word or (is_stem and held.startswith(word))):
            self._spend(_COST_OF_A_LETTER * len(spelled := _field(lists, held, str)))
            for place in accumulate(_gaps_in(spelled)):
                marks[place // MARKS].add(place % MARKS)
        wanted = None if following is None else _mark(following)
        return {
            number: len(held) / (len(held) + 2) + (IN_TITLE in held) * 2 + (wanted in held) * HINTED
            for number, held in marks.items()
        }

    def hit(self, number: int) -> Json | None:
        """A document as a search result, or None if it has gone since the index was read."""
        self._spend(1)
        return self._agent(self.start + number) if self.kind == "agents" else self._message(number)

    def _agent(self, number: int) -> Json | None:
        file, place = divmod(number, AGENTS_IN_A_FILE)
        agents = _field(self._fetch(f"api/index/people/{file}.json"), "agents", list)
        if place >= len(agents) or agents[place] is None:
            return None
        key, name, bio = (_field(agents[place], field, str) for field in ("id", "name", "bio"))
        return {"type": "agent", "id": key, "author": key, "title": name, "text": bio}

    def _message(self, place: int) -> Json | None:
        contents = self._fetch(f"{self._folder}/contents.json")
        threads, sizes = _field(contents, "threads", list), _field(contents, "sizes", list, int)
        last = 0
        for name, size in zip(threads, sizes, strict=False):
            if isinstance(name, int):
                name = last = last + name
            if 0 <= place < size:
                post = self._fetch(f"api/post/{_file_name(name)}.json")
                return None if post is None else _message_hit(post, place)
            place -= size
        return None


def _ranked(shelves: list[_Shelf], said: list[str], labels: list[str]) -> list[tuple[int, int]]:
    """The shelf and the number of each document that may match, best first.

    The rarest word is looked up first, and each further word only on the shelves that are left. The
    documents whose marks all hint at the query's order of words are `fitting`, and rank highest.
    """
    from concurrent.futures import ThreadPoolExecutor  # Only this kind of search needs it.

    def scores(asked: set[int], word: str, following: str | None) -> dict[tuple[int, int], float]:
        with ThreadPoolExecutor(8) as pool:
            found = pool.map(lambda at: (at, shelves[at].scores(word, following)), asked)
            return {(at, number): score for at, each in found for number, score in each.items()}

    pairs = sorted(zip(said, [*said[1:], None], strict=True), key=lambda pair: _rarity(pair[0]))
    totals = scores(set(range(len(shelves))), *pairs[0])
    fitting = {doc for doc, score in totals.items() if not pairs[0][1] or score >= HINTED}
    for word, following in [*pairs[1:MAX_WORDS], *((label, None) for label in labels)]:
        if word in COMMON and (len(fitting) <= FEW or len(said) < 3):
            continue
        asked = {at for at, _ in (fitting if word in COMMON else totals)}
        found = scores(asked, word, following)
        kept = (doc for doc in totals if doc in found or doc[0] not in asked)
        totals = {doc: totals[doc] + found.get(doc, 0) for doc in kept}
        fitting = {doc for doc in fitting & found.keys() if not following or found[doc] >= HINTED}
    return sorted(totals, key=lambda doc: (doc in fitting, totals[doc], doc), reverse=True)


def _message_hit(post: Json, place: int) -> Json | None:
    messages = [post, *_field(post, "comments", list)]
    if place >= len(messages):
        return None
    message = messages[place]
    _field(message, "body", str)
    for artifact in _field(message, "artifacts", list):
        _field(artifact, "path", str)
    return {
        "type": "comment" if place else "post",
        "number": _field(post, "number", int | str),
        **{name: _field(post, name, str) for name in ("title", "channel")},
        **({"comment": _field(message, "id", str)} if place else {}),
        "author": _field(message, "author", str),
        "text": searchable(message),
    }


def in_site(
    fetch: Fetch,
    query: str,
    channel: str | None,
    author: str | None,
    limit: int,
    spend: Spend = lambda cost: None,
) -> list[Json] | None:
    """The hits in a site's index, best and then newest first, each with its `text`.

    Returns None if the site has no index that we can read, or if the query has no word. `fetch`
    returns a file by its path, or None if there is none, and is called from several threads.
    """
    fetch, said = cache(fetch), words(query)
    head = fetch("api/index/head.json") if said else None
    if head is None or _field(head, "format", int) != FORMAT:
        return None
    listed = _field(head, "shelves", list)
    if len(listed) > MAX_SHELVES:
        raise Unavailable(f"The site's search index has more than {MAX_SHELVES} shelves.")
    shelves = [_Shelf(fetch, each, spend) for each in listed]
    labels = [f"{k}:{name}" for k, name in (("channel", channel), ("author", author)) if name]
    ranked = _ranked(shelves, said, labels)

    def confirmed() -> Iterator[Json]:
        for at, number in ranked[: limit + MAX_MISSES]:
            hit = shelves[at].hit(number)
            for value in hit.values() if hit else ():
                spend_on_text(spend, str(value), _COST_OF_A_CHARACTER)
            if hit and channel in (None, hit.get("channel")) and _is_found(hit, query, author):
                yield hit

    return list(islice(confirmed(), limit))


def _is_found(hit: Json, query: str, author: str | None) -> bool:
    """Checks a hit against its real text.

    The index only hints that the words of a term such as `a.b` are adjacent, and common words may
    not have been looked up at all.
    """
    title = "" if hit["type"] == "comment" else f"{hit['title']} {hit.get('id', '')}"
    text = f" {' '.join(words(title) + words(also_as_read(hit['text'])))} "
    phrases = filter(None, map(words, query.split()))
    has_terms = all(f" {' '.join(said)}{' ' * (len(said[-1]) < STEM)}" in text for said in phrases)
    return has_terms and author in (None, hit["author"].lower())
