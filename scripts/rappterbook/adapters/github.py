"""The hub on GitHub: Issues hold requests, and Discussions hold posts, comments and votes.

Each section rests on those before it:

    Calling the API              `GitHubApi` makes the calls, with their retries and waits
    Queries and mutations        their text, and the functions that turn replies into our records
    The hub                      `GitHubHub`, which is what the rest of the engine uses
    Downloading threads          `_Fetcher` makes the queries; a `_Download` is a thread in part
    Catching up with changes     `_CatchUp` chooses the threads to fetch within the hour's allowance

GitHub's lists are reported to lag behind writes, and at times to come back empty. So a thing that
is missing from a list is never assumed to be gone. We ask for the thing itself to find out.
"""

import hashlib
import json
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypedDict, cast
from urllib.parse import urlsplit

from rappterbook.adapters.http import (
    Response,
    header_number,
    origin_of,
    request,
    resolve,
    retry_after,
)
from rappterbook.core.actions import ACTIONS_BOT
from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    Json,
    NotFound,
    RappterbookError,
    RateLimited,
    Unavailable,
    encode,
    parse_time,
    quoted,
)
from rappterbook.core.log import GITHUB
from rappterbook.core.posts import (
    LONGEST_LAG,
    About,
    Answer,
    Backlog,
    Budget,
    Changes,
    Message,
    Request,
    Revised,
    Thread,
    byline_of,
    comment_tag,
    masked,
)

# Calling the API


# A call is repeated up to this many times after failures, and as many after rate limits.
RETRIES = 3
PATIENCE = 60  # One call may spend this many seconds waiting for rate limits to end.
# Writes to Discussions are this many write intervals apart. GitHub is reported to refuse faster
# ones as "submitted too quickly".
DISCUSSION_PACE = 10
TOO_HEAVY = (502, 504)  # GitHub answers with these when a query asks for too much.
GHOST = 10137  # REST shows the account with this id in place of every deleted one.
_MAX_QUOTED = 500  # An error's message quotes at most this many characters of GitHub's reason.

TOKEN_HINT = (
    "Set GITHUB_TOKEN to a classic token with the public_repo scope (repo, for a private "
    "repository; repo and workflow, for setup). A fine-grained or Actions token works only on its "
    "own repositories."
)

# Such a function looks for a write whose reply was lost. It returns what the reply would have held,
# or None if the write was not made.
Check = Callable[[], Any]

_NEXT_LINK = re.compile(r'<([^>]*)>\s*;\s*rel="next"')
_LIMITED = re.compile(r"rate limit|abuse detection|submitted too quickly", re.I)
_TRANSIENT = re.compile(r"something went wrong|timeout|timed out", re.I)
_DISCUSSION_WRITE = re.compile(r"\b(createDiscussion|addDiscussionComment|addReaction)\b")
# GraphQL reports errors by type, in a reply of status 200. These are the HTTP statuses that the
# types stand for. Where a reply has several, the one that comes first here counts.
_STATUS_OF_ERROR = {
    "RATE_LIMITED": 429,
    "RATE_LIMIT": 429,
    "FORBIDDEN": 403,
    "INSUFFICIENT_SCOPES": 403,
    "NOT_FOUND": 404,
    "INTERNAL": 500,
    "RESOURCE_LIMITS_EXCEEDED": 502,
    "SERVICE_UNAVAILABLE": 503,
}


class _Call(NamedTuple):
    """One request to make, with all that decides how it is paced, repeated and read."""

    method: str
    url: str
    body: object = None
    write: bool = False
    check: Check | None = None
    graphql: bool = False
    partial: bool = False  # If this is true, something that is not found is None, and not an error.
    discussion: bool = False  # Whether it is a write to which DISCUSSION_PACE applies.
    divisible: bool = False  # Whether the caller can ask for less if it proves too heavy.


class _Quota(NamedTuple):
    """What GitHub has last said is left of an hour's REST calls or GraphQL points."""

    left: int
    reset: int  # When the hour ends, in seconds since 1970.
    used: int


class Page(NamedTuple):
    """One page of a REST list."""

    items: list[Any]
    next: str  # The address of the next page, or "" if this is the last.


class GitHubApi:
    """Calls GitHub's REST and GraphQL APIs, with pacing, retries and typed errors.

    A POST whose reply is lost may have happened. It is repeated only if its `check` returns None.
    Anything else that `check` returns is used in place of the lost reply.

    Writes are `write_interval` seconds apart. At 0 nothing pauses, and a rate limit is waited out
    only if GitHub names the time to wait.
    """

    def __init__(
        self,
        token: str,
        api_url: str,
        graphql_url: str,
        write_interval: float = 1.0,
        sleep: Callable[[float], object] = time.sleep,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.api_url, self.graphql_url = api_url.rstrip("/"), graphql_url
        self.write_interval = write_interval
        self.calls = self.writes = 0  # Every attempt counts, as it does for GitHub's limits.
        self.points = 0  # What the GraphQL calls have cost.
        self.not_before = 0.0  # A rate limit forbids writes until this time, in seconds since 1970.
        self._token, self._sleep, self.clock = token.strip(), sleep, clock
        self._last_write = self._last_discussion = -math.inf  # These times come from `clock`.
        self._headers: Mapping[str, str] = {}  # The headers of the latest reply.
        self._quotas: dict[bool, _Quota] = {}  # The key is True for GraphQL, and False for REST.

    def rest(
        self, method: str, path: str, body: object = None, *, check: Check | None = None
    ) -> Any:
        """Makes a REST call, and returns its parsed reply, or None where that has no body."""
        return self._perform(_Call(method, self._url(path), body, method != "GET", check))

    def walk(self, path: str) -> Iterator[Any]:
        """The items of a REST list, fetching each page only when it is reached."""
        return (item for page in self.pages(path) for item in page.items)

    def pages(self, path: str, start: str = "") -> Iterator[Page]:
        """The pages of a REST list, from the first or from the `next` of an earlier one."""
        url, seen = start or self._url(path), set()
        while url not in seen:
            seen.add(url)
            if origin_of(url) != origin_of(self.api_url):
                raise Unavailable(f"The next page of {path} is on another host; not following it.")
            items = self._perform(_Call("GET", url))
            link = _NEXT_LINK.search(self._headers.get("link", ""))
            if not isinstance(items, list):
                raise Unavailable(f"GitHub did not answer {path} with a list.")
            url = resolve(url, link[1]) if link else ""
            yield Page(items, url)
            if not url:
                return
        raise Unavailable(f"The pages of {path} go round in a circle.")

    def graphql(
        self,
        document: str,
        variables: Json,
        *,
        write: bool = False,
        check: Check | None = None,
        partial: bool = False,
        divisible: bool = False,
    ) -> Json:
        """Makes a GraphQL call, and returns its reply's `data`.

        With `partial`, what was not found is None in the data, and is no error.
        A `divisible` query that proves too heavy is not repeated: its caller will ask for less.
        """
        call = _Call(
            "POST",
            self.graphql_url,
            {"query": document, "variables": variables},
            write,
            check,
            graphql=True,
            partial=partial,
            discussion=bool(_DISCUSSION_WRITE.search(document)),
            divisible=divisible,
        )
        data: Json = self._perform(call)
        # Each attempt has counted as one point. A query that can cost more asks for its cost.
        self.points += (data.get("rateLimit") or {"cost": 1})["cost"] - 1
        return data

    def reserve(self, points: int, graphql: bool = True) -> None:
        """Raises RateLimited if GitHub last said that fewer points or calls than this remain."""
        if graphql not in self._quotas:
            return
        left, reset, _ = self._quotas[graphql]
        wait = reset - time.time()
        if left < points and wait > 0:
            unit = "GraphQL points" if graphql else "REST calls"
            message = f"Only {left} {unit} remain; they are kept for requests."
            raise RateLimited(message, retry_after=math.ceil(wait))

    def calls_used(self) -> int:
        """Returns how many REST calls all runs have spent this hour, by GitHub's last reply."""
        quota = self._quotas.get(False)
        return quota.used if quota and quota.reset > time.time() else 0

    def has_points(self, kept: int, an_hour: int) -> bool:
        """Says whether we can spend `an_hour` points an hour until the reset and keep `kept`."""
        quota = self._quotas.get(True)
        wait = quota.reset - time.time() if quota else 0
        return not quota or wait <= 0 or quota.left >= kept + an_hour * wait / 3600

    def _url(self, path: str) -> str:
        return f"{self.api_url}/{path.lstrip('/')}"

    def _perform(self, call: _Call) -> Any:
        """Attempts a call until it succeeds, or until its retries or its patience are used up."""
        early = math.ceil(self.not_before - time.time())
        if call.write and early > 0:
            message = f"GitHub's rate limit allows no write for another {early} seconds."
            raise RateLimited(message, retry_after=early)
        failures = limits = waited = 0
        while True:
            try:
                return self._attempt(call)
            except RateLimited as error:
                wait = error.details["retry_after"]
                limits, waited = limits + 1, waited + wait
                willing = self.write_interval > 0 or "retry-after" in self._headers
                if not willing or waited > PATIENCE or limits > RETRIES:
                    self._hold_back_writes(call, error)
                    raise
                self._sleep(wait)
            except Unavailable as error:
                if call.divisible and error.details.get("status") in TOO_HEAVY:
                    raise
                # Only a POST that writes can do harm by being repeated.
                doubtful = call.write and call.method == "POST"
                # The pause also lets a write that did happen become visible to its check.
                if call.check if doubtful else failures < RETRIES:
                    self._pause(self.write_interval * 2**failures)
                if doubtful and (found := _look(call.check, error)) is not None:
                    return found
                failures += 1
                if failures > RETRIES:
                    raise

    def _hold_back_writes(self, call: _Call, limit: RateLimited) -> None:
        """Forbids all writes until a rate limit ends, since GitHub may ban a client that goes on.

        A limit that applies only to GraphQL's points or to Discussions does not stop other writes,
        so Issues can still be answered over REST.
        """
        spent = header_number(self._headers, "x-ratelimit-remaining") == 0
        if not (call.graphql and (spent or "too quickly" in limit.message)):
            self.not_before = max(self.not_before, time.time() + limit.details["retry_after"])

    def _pause(self, seconds: float) -> None:
        if seconds > 0:
            self._sleep(seconds)

    def _attempt(self, call: _Call) -> Any:
        """Sends a call once, counts it, and notes how much of the hour's quota is left."""
        headers, body = self._request_headers(), _json_bytes(call.body)
        if call.write:
            self._pace(call.discussion)
        self.calls += 1
        self.points += call.graphql
        response = request(call.method, call.url, headers=headers, body=body)
        self._headers = response.headers
        left = header_number(response.headers, "x-ratelimit-remaining")
        if left is not None:
            reset = header_number(response.headers, "x-ratelimit-reset") or 0
            used = header_number(response.headers, "x-ratelimit-used") or 0
            self._quotas[call.graphql] = _Quota(left, reset, used)
        return self._read(call, response)

    def _request_headers(self) -> dict[str, str]:
        if not re.fullmatch(r"[!-~]*", self._token):
            message = "The token holds a space, a line break or another character that none has."
            raise InvalidInput(message, TOKEN_HINT)
        headers = {"accept": "application/vnd.github+json", "content-type": "application/json"}
        return headers | ({"authorization": f"Bearer {self._token}"} if self._token else {})

    def _pace(self, discussion: bool) -> None:
        """Waits until the next write is due, and counts it."""
        due = self._last_write + self.write_interval
        if discussion:
            due = max(due, self._last_discussion + DISCUSSION_PACE * self.write_interval)
        self._pause(due - self.clock())
        self.writes += 1
        self._last_write = self.clock()
        if discussion:
            self._last_discussion = self._last_write

    def _read(self, call: _Call, response: Response) -> Any:
        """Returns a reply's parsed content, or raises the error in it, even under status 200."""
        succeeded = 200 <= response.status < 300
        try:
            value = json.loads(response.body or b"null")
        except (ValueError, RecursionError):
            if succeeded:
                raise Unavailable("GitHub's reply is not JSON.") from None
            value = None
        reply = value if isinstance(value, dict) else {}
        errors = _errors_in(reply)
        if not succeeded:
            raise self._error(call, response.status, [reply, *errors])
        if not call.graphql:
            return value
        if call.partial:
            errors = [error for error in errors if error.get("type") != "NOT_FOUND"]
        if errors:
            raise self._error(call, _status_of(errors), errors)
        if not isinstance(reply.get("data"), dict):
            raise Unavailable("GitHub's reply holds no data.")
        return reply["data"]

    def _error(self, call: _Call, status: int, errors: list[Json]) -> RappterbookError:
        """Our error for a refusal or a failure, with GitHub's own reasons in its message."""
        causes = dict.fromkeys(filter(None, map(_cause, errors)))
        cause = "; ".join(causes) or "no reason given"
        # Only a token of some length is masked: a placeholder such as "x" would garble the text.
        cause = cause.replace(self._token, "***") if len(self._token) > 4 else cause
        what = "a GraphQL call" if call.graphql else f"{call.method} {urlsplit(call.url).path}"
        message = f"GitHub answered {what} with {status}: {cause[:_MAX_QUOTED].rstrip('.')}."
        headers = self._headers
        spent = "retry-after" in headers or header_number(headers, "x-ratelimit-remaining") == 0
        # A 403 is a rate limit if its headers or its message say so. Otherwise the token lacks a
        # permission.
        said_so = status in (403, 422) and _LIMITED.search(cause)
        if status == 429 or said_so or (status == 403 and spent):
            return RateLimited(message, retry_after=retry_after(headers))
        if status in (401, 403):
            return InvalidInput(message, TOKEN_HINT, status=status)
        if status in (301, 404, 410):  # A 301 means that an Issue has left the repository.
            return NotFound(message, status=status)
        if status < 400:
            hint = "If the repository moved, use its new name."
            return InvalidInput(message, hint, status=status)
        if status < 500 and status != 408:
            return InvalidInput(message, status=status)
        return Unavailable(message, status=status)


def _look(check: Check | None, failure: Unavailable) -> Any:
    """Calls a write's check. If there is none, or it fails, raises that the write is in doubt."""
    doubt = Unavailable(failure.message, "The write may have been made; look before repeating it.")
    if check is None:
        raise doubt from None
    try:
        return check()
    except (RateLimited, Unavailable):
        raise doubt from None


def _json_bytes(body: object) -> bytes | None:
    try:
        return None if body is None else json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidInput("The text is not valid Unicode: it holds a lone surrogate.") from None


def _errors_in(reply: Json) -> list[Json]:
    """A reply's `errors` as a list of objects. GitHub also sends a single one, or plain texts."""
    listed = reply.get("errors") or []
    if not isinstance(listed, list):
        listed = [listed]
    return [error if isinstance(error, dict) else {"message": error} for error in listed]


def _cause(error: Json) -> str:
    """An error's message or, where it has none, the field that was refused and the reason."""
    return str(error.get("message") or f"{error.get('field', '')} {error.get('code', '')}".strip())


def _status_of(errors: list[Json]) -> int:
    """The HTTP status that the gravest of a GraphQL reply's errors stands for."""
    kinds = [error.get("type") for error in errors]
    for kind, status in _STATUS_OF_ERROR.items():
        if kind in kinds:
            return status
    # GitHub's own faults and time-outs have no type, and are known only by their words.
    untyped = [error for error in errors if not error.get("type")]
    return 502 if any(_TRANSIENT.search(_cause(error)) for error in untyped) else 422


# Queries and mutations
#
# A connection is GraphQL's word for a list that comes in pages. GitHub charges a point for every
# 100 connections that a query may have to open. Its manual does not say whether one that is only
# counted, such as `reactors`, is charged, so we assume that it is.

_PAGE = "pageInfo { hasNextPage endCursor }"
_ACTOR = """fragment actor on Actor {
  __typename login ... on User { databaseId } ... on Bot { databaseId }
}"""
_MESSAGE = """fragment message on DiscussionComment {
  id body url createdAt isMinimized deletedAt author { ...actor } lastEditedAt editor { ...actor }
  reactionGroups { content reactors { totalCount } }
}"""
_POST = """fragment post on Discussion {
  id number title body url createdAt updatedAt locked category { slug } author { ...actor }
  lastEditedAt editor { ...actor } reactionGroups {
    content reactors(first: 100) {
      totalCount nodes { ... on User { databaseId } ... on Bot { databaseId } }
    }
  }
}"""
_ABOUT = """fragment about on Repository {
  id databaseId hasIssuesEnabled hasDiscussionsEnabled owner { ... on User { databaseId } }
  discussionCategories(first: 25) { nodes { id slug } }
}"""
# What a reply, a vote or an edit needs to know of its post.
_TARGET = """fragment target on Discussion {
  id body locked reactionGroups { content viewerHasReacted }
  comments(last: 1) { pageInfo { endCursor } }
}"""
_LISTED = f"{_PAGE} nodes {{ ...post comments {{ totalCount }} }}"

VIEWER = "query Viewer { viewer { databaseId login } }"
# The repository, with the numbers and titles of its newest posts.
ABOUT = f"""query About($owner: String!, $name: String!) {{
  repository(owner: $owner, name: $name) {{
    ...about nameWithOwner isPrivate defaultBranchRef {{ name }}
    discussions(first: 50, orderBy: {{field: CREATED_AT, direction: DESC}}) {{
      nodes {{ number title }}
    }}
  }}
}}{_ABOUT}"""
# This fetches Issues' current text and state, with who last edited each.
REREAD = f"""query Reread($owner: String!, $name: String!, $ids: [ID!]!) {{
  repository(owner: $owner, name: $name) {{ id owner {{ ... on User {{ databaseId }} }} }}
  nodes(ids: $ids) {{
    ... on Issue {{ title body state lastEditedAt editor {{ ...actor }} repository {{ id }} }}
  }}
}}{_ACTOR}"""
# The one query of a quiet run: the repository, the threads that were updated last, and the last
# comments of the first few of those. For 50 threads and 4 `busy` ones it opens 147 connections,
# which still round to 1 point.
LATEST = f"""query Threads($owner: String!, $name: String!, $size: Int!, $busy: Int!) {{
  repository(owner: $owner, name: $name) {{
    ...about
    discussions(first: $size, orderBy: {{field: UPDATED_AT, direction: DESC}}) {{ {_LISTED} }}
    busy: discussions(first: $busy, orderBy: {{field: UPDATED_AT, direction: DESC}}) {{
      nodes {{
        number
        comments(last: 10) {{ nodes {{ lastEditedAt isMinimized replies {{ totalCount }} }} }}
      }}
    }}
  }}
}}{_ABOUT}{_POST}{_ACTOR}"""
# A page of threads without their comments.
LISTING = f"""query Threads(
  $owner: String!, $name: String!, $order: DiscussionOrderField!, $size: Int!, $after: String
) {{
  rateLimit {{ cost }}
  repository(owner: $owner, name: $name) {{
    hasDiscussionsEnabled
    discussions(first: $size, after: $after, orderBy: {{field: $order, direction: DESC}}) {{
      {_LISTED}
    }}
  }}
}}{_POST}{_ACTOR}"""
# A post with its last 20 comments, and the last 5 replies to each. It opens 142 connections, which
# round to 1 point.
END = f"""query End($owner: String!, $name: String!, $number: Int!) {{
  rateLimit {{ cost }}
  repository(owner: $owner, name: $name) {{
    hasDiscussionsEnabled
    discussion(number: $number) {{
      ...post
      comments(last: 20) {{
        totalCount nodes {{ ...message replies(last: 5) {{ nodes {{ ...message }} }} }}
      }}
    }}
  }}
}}{_POST}{_MESSAGE}{_ACTOR}"""
# These two list the comments, or the replies, after a paging cursor. We use them to look for a
# comment that we posted without getting GitHub's response.
COMMENTS = f"""query Comments($id: ID!, $after: String) {{
  node(id: $id) {{ ... on Discussion {{
    found: comments(first: 100, after: $after) {{ {_PAGE} nodes {{ ...message }} }}
  }} }}
}}{_MESSAGE}{_ACTOR}"""
REPLIES = f"""query Replies($id: ID!, $after: String) {{
  node(id: $id) {{ ... on DiscussionComment {{
    found: replies(first: 100, after: $after) {{ {_PAGE} nodes {{ ...message }} }}
  }} }}
}}{_MESSAGE}{_ACTOR}"""
TARGET = f"""query Target($owner: String!, $name: String!, $number: Int!) {{
  repository(owner: $owner, name: $name) {{
    hasDiscussionsEnabled discussion(number: $number) {{ ...target }}
  }}
}}{_TARGET}"""
# What a reply to a comment, or a change of it, needs to know of the comment.
COMMENT = """query Comment($id: ID!) {
  node(id: $id) {
    ... on DiscussionComment {
      discussion { id number } isMinimized deletedAt ...end replyTo { ...end }
    }
  }
}
fragment end on DiscussionComment { id replies(last: 1) { pageInfo { endCursor } } }"""
POST = f"""mutation Post($input: CreateDiscussionInput!) {{
  createDiscussion(input: $input) {{ discussion {{ ...post ...target }} }}
}}{_POST}{_TARGET}{_ACTOR}"""
REPLY = f"""mutation Reply($input: AddDiscussionCommentInput!) {{
  addDiscussionComment(input: $input) {{ comment {{ ...message discussion {{ ...target }} }} }}
}}{_MESSAGE}{_TARGET}{_ACTOR}"""


def _mutation(name: str, field: str) -> str:
    """The text of a mutation from whose reply we need nothing."""
    kind = f"{field[0].upper()}{field[1:]}Input"
    return f"mutation {name}($input: {kind}!) {{ {field}(input: $input) {{ clientMutationId }} }}"


VOTE = _mutation("Vote", "addReaction")
UNVOTE = _mutation("Unvote", "removeReaction")
EDIT_POST = _mutation("EditPost", "updateDiscussion")
EDIT_COMMENT = _mutation("EditComment", "updateDiscussionComment")
DELETE_POST = _mutation("DeletePost", "deleteDiscussion")
DELETE_COMMENT = _mutation("DeleteComment", "deleteDiscussionComment")
HIDE = _mutation("Hide", "minimizeComment")
UNHIDE = _mutation("Unhide", "unminimizeComment")
LOCK = _mutation("Lock", "lockLockable")
UNLOCK = _mutation("Unlock", "unlockLockable")


def pages_query(threads: int, comments: int) -> str:
    """Asks for a page of comments of several threads, and then of replies to several comments.

    The page at index N takes `$keyN`, `$sizeN` and `$afterN`, and is answered as `pageN`.
    """
    declared, of_threads, of_comments = "", "", ""
    for n in range(threads + comments):
        key_type = "Int" if n < threads else "ID"
        declared += f", $key{n}: {key_type}!, $size{n}: Int!, $after{n}: String"
        paging = f"(first: $size{n}, after: $after{n})"
        if n < threads:
            fields = f"...post comments{paging} {{ ...comments }}"
            of_threads += f"page{n}: discussion(number: $key{n}) {{ {fields} }}\n"
        else:
            fields = f"... on DiscussionComment {{ replies{paging} {{ ...replies }} }}"
            of_comments += f"page{n}: node(id: $key{n}) {{ {fields} }}\n"
    document = f"""query Pages($owner: String!, $name: String!{declared}) {{
      rateLimit {{ cost }}
      repository(owner: $owner, name: $name) {{ hasDiscussionsEnabled {of_threads} }}
      {of_comments}
    }}{_MESSAGE}{_ACTOR}"""
    # GraphQL refuses a document that has a fragment which nothing uses.
    if threads:
        document += f"""{_POST} fragment comments on DiscussionCommentConnection {{
          totalCount {_PAGE} nodes {{ ...message replies {{ totalCount }} }}
        }}"""
    if comments:
        document += f"""fragment replies on DiscussionCommentConnection {{
          {_PAGE} nodes {{ ...message }}
        }}"""
    return document


# From GitHub's replies to our records


class Author(NamedTuple):
    """Who wrote or edited something on GitHub."""

    account: int | None  # This is None for a deleted account.
    login: str


def who(actor: Json | None) -> Author:
    """An author's account and login, the same from REST as from GraphQL."""
    account = actor.get("databaseId", actor.get("id")) if actor else None
    if not actor or account in (None, GHOST):
        return Author(None, "ghost")
    if actor.get("__typename") == "Bot":  # GraphQL leaves off the suffix that REST gives a bot.
        return Author(account, actor["login"].removesuffix("[bot]") + "[bot]")
    return Author(account, actor["login"])


def nodes_of(connection: Json | None) -> list[Json]:
    """The items in one page of a GraphQL list, without the nulls that GitHub may leave there."""
    return [node for node in (connection or {}).get("nodes") or [] if node]


def next_page(connection: Json | None) -> str | None:
    """Returns the cursor to pass as `after` for a list's next page, or None after the last."""
    page = connection["pageInfo"] if connection else {}
    return page["endCursor"] if page.get("hasNextPage") else None


def to_request(issue: Json) -> Request:
    """An Issue, from REST."""
    author = who(issue["user"])
    return Request(
        number=issue["number"],
        title=issue["title"],
        body=issue.get("body"),
        account=author.account,
        login=author.login,
        created_at=issue["created_at"],
        url=issue["html_url"],
        node_id=issue["node_id"],
        is_reopened=issue.get("state_reason") == "reopened",
    )


def as_it_stands(request: Request, node: Json) -> Request:
    """A request, brought up to date from what GraphQL says of its Issue."""
    was_edited = bool(node["lastEditedAt"] or node["editor"])
    editor = who(node["editor"]).account
    # A deleted account cannot be shown to be the author's, so its edit counts as another's.
    by_author = editor is not None and editor == request.account
    return request._replace(
        title=node["title"],
        body=node["body"] or None,
        edited_by_other=was_edited and not by_author,
        edited_at=node["lastEditedAt"],
    )


def to_about(repository: Json) -> About:
    """A repository, from GraphQL. Posts go to General, or else to a category that takes them."""
    ids = {node["slug"]: node["id"] for node in nodes_of(repository["discussionCategories"])}
    # Only maintainers may post in Announcements, and a post in Polls must be a poll.
    usable = (ids[slug] for slug in ids if slug not in ("announcements", "polls"))
    return {
        "id": repository["databaseId"],
        "node_id": repository["id"],
        "owner_id": repository["owner"].get("databaseId"),
        "category_id": ids.get("general") or next(usable, None),
        "discussions": repository["hasDiscussionsEnabled"],
        "issues": repository["hasIssuesEnabled"],
    }


def shown_id(comment: Json) -> str | None:
    """A comment's id, unless it is hidden or deleted."""
    return None if comment["isMinimized"] or comment["deletedAt"] else comment["id"]


def to_message(node: Json, parent: str | None) -> Message:
    """A Discussion's comment, from GraphQL. `parent` is the comment that it is shown under."""
    account, login = who(node["author"])
    message: Message = {
        "id": node["id"],
        "parent": parent,
        "body": node["body"],
        "account": account,
        "login": login,
        "created_at": node["createdAt"],
        "url": node["url"],
        "votes": _reactions(node).get("THUMBS_UP", 0),
    }
    _note_edit(message, node)
    return message


def to_thread(node: Json) -> Thread:
    """A Discussion without its comments, from GraphQL."""
    account, login = who(node["author"])
    reactions = _reactions(node)
    thread: Thread = {
        "id": node["id"],
        "number": node["number"],
        "title": node["title"],
        "body": node["body"],
        "account": account,
        "login": login,
        "category": node["category"]["slug"],
        "created_at": node["createdAt"],
        "updated_at": node["updatedAt"],
        "url": node["url"],
        "votes": reactions.get("THUMBS_UP", 0),
        "reactions": sum(reactions.values()) - reactions.get("THUMBS_DOWN", 0),
        "comments": [],
        "unfetched": 0,
    }
    if node["locked"]:
        thread["locked"] = True
    _note_edit(thread, node)
    _note_reactors(thread, node)
    return thread


def to_end(node: Json) -> Thread:
    """A Discussion with only the comments and replies that the query END has returned."""
    thread = to_thread(node)
    for comment in nodes_of(node["comments"]):
        if parent := shown_id(comment):
            thread["comments"].append(to_message(comment, None))
        for reply in filter(shown_id, nodes_of(comment["replies"])):
            thread["comments"].append(message := to_message(reply, parent))
            if not parent:
                message["lost_parent"] = comment["id"]
    return thread


def _note_reactors(thread: Thread, node: Json) -> None:
    """Notes who has reacted to a post, from the first 100 reactions of each kind."""
    given = [
        (reactor["databaseId"], group["content"])
        for group in node["reactionGroups"] or []
        for reactor in nodes_of(group["reactors"])
        if reactor.get("databaseId") and group["content"] != "THUMBS_DOWN"
    ]
    if (thread["account"], "THUMBS_UP") in given:
        thread["own_vote"] = True
    if repeats := len(given) - len({account for account, _ in given}):
        thread["repeated_reactions"] = repeats
    if given:
        thread["reactors"] = sorted({account for account, _ in given})
        thread["voters"] = sorted(account for account, kind in given if kind == "THUMBS_UP")


def _note_edit(message: Revised, node: Json) -> None:
    """Adds when a message was last edited, and by whom if that was not its author."""
    if node["lastEditedAt"]:
        message["edited_at"] = node["lastEditedAt"]
        editor = who(node["editor"])
        if editor != who(node["author"]):
            message["edited_by"] = editor.login


def _reactions(node: Json) -> dict[str, int]:
    """How many reactions of each kind a post or a comment has."""
    return {g["content"]: g["reactors"]["totalCount"] for g in node["reactionGroups"] or []}


# The hub


# The title and body that a post is given where GitHub will not let its author delete it.
DELETED = "[deleted]"
# Answering stops when this few of the hour's REST calls are left, so that later runs can still
# list requests and apply them.
CALLS_KEPT = 150
# Work that can wait, such as answering a flood, stops when this many of the hour's REST calls are
# spent. Each write is a call, so this also limits how many of the hour's 500 writes that work can
# use.
SPARE_CALLS = 120
NEW_PAGES = 300  # A run lists at most this many pages of open Issues to get back to its mark.
OLD_PAGES = 20  # One sweep lists this many pages in the walk through all open Issues.

# How the hour's GraphQL points are shared out. An Actions token has 1,000.
RESERVE = 250  # Fetching threads leaves this many for handling requests.
RESCAN_POINTS = 200  # The slow pass may spend this many.
RESCAN_RESERVE = 500  # The slow pass leaves this many, even if the record of its spending is lost.
THREAD_POINTS = 100  # Fetching one thread again and again may cost this many.
# Long threads are fetched again only while enough points are left to keep spending at this hourly
# rate until the hour ends.
STEADY_POINTS = 500
# When fewer are left, a run may open this many connections to fetch known threads again.
LIGHT_WEIGHT = 150
# A run reads the last comments of this many of the threads that it puts off, for a point each.
ENDS_A_RUN = 2
END_RESERVE = 300  # That reading leaves this many points, so that short threads can still be read.
QUERY_POINTS = 10  # No single query costs more than this many points.

RESCAN_EVERY = 30 * 60  # Two slow passes start at least this many seconds apart.
_SLOW_PASS = "rescan"  # A cursor records the slow pass's spending under this key.
_CONNECTIONS_A_POINT = 100  # GitHub charges a point for this many lists that a query may open.
_MAX_PAGE = 100  # GitHub returns at most this many items in one page.
_MAX_IDS = 100  # GitHub looks up at most this many ids in one query.
_LATEST = 50  # Every run lists this many of the most recently updated threads.
_BUSY = 4  # It also checks the last comments of this many of those threads.
_USUAL_LENGTH = 50  # We ask for this many comments if a thread's length is not known.
_FRESH = 30  # A write may use what the previous call returned for this many seconds.
_LOOKS = 3  # A list that lacks something it should have is requested up to this many times.
_CURSOR_FORMAT = 2


class Repository(About):
    """What `GitHubHub.about` says of the repository: all that `About` has, and more."""

    name_with_owner: str  # OWNER/REPO as GitHub spells it, after any rename.
    private: bool
    default_branch: str | None  # This is None while the repository has no commits.


class WorkflowRun(NamedTuple):
    """One run of a workflow in Actions."""

    event: str  # What started it, such as "schedule" or "discussion_comment".
    title: str  # The value of its workflow's `run-name`.
    created: datetime
    conclusion: str | None  # For example "success" or "cancelled", or None until it has ended.


class _Seen(NamedTuple):
    """What one call to GitHub has said of the repository or of a post."""

    subject: str | int  # Either "repository" or the post's number.
    call: int  # The number of calls that had been made by then.
    moment: float  # The time of the call, from `GitHubApi.clock`.
    node: Json


class GitHubHub:
    """One GitHub repository, as a hub. `Hub` in core/posts.py says what each method promises.

    An Issue's answer is believed only if the repository's owner, the Actions bot or one of the
    accounts in `operators` wrote it.

    A write that would do harm if made twice comes with a function called `look`. If the reply is
    lost, `GitHubApi` calls `look` to find out whether the write was made, and repeats the write
    only if it returns None.
    """

    name = GITHUB

    def __init__(
        self, api: GitHubApi, repository: str, operators: frozenset[int] = frozenset()
    ) -> None:
        if not re.fullmatch(r"[\w-]+/(?!\.\.?$)[\w.-]+", repository, re.ASCII):
            raise InvalidInput(f"{quoted(repository)} is not a repository name like OWNER/REPO.")
        self.api, self.repository, self.operators = api, repository, operators
        # These two are kept up to date from any reply that happens to hold them.
        self.owner_id: int | None = None  # This stays None if the owner is an organization.
        self.discussions_enabled = True
        self._issues = f"/repos/{repository}/issues"
        self._open_issues = f"{self._issues}?state=open&per_page={_MAX_PAGE}"
        self._workflows = f"/repos/{repository}/actions/workflows"
        self._about: Repository | None = None
        # The open Issues that nobody has changed since they were opened.
        self._untouched: set[int] = set()
        self._viewer: tuple[int, str] | None = None
        self._last_seen: _Seen | None = None

    # What the API has counted so far. `Hub` declares plain attributes, hence the casts.
    calls = cast(int, property(lambda self: self.api.calls))
    writes = cast(int, property(lambda self: self.api.writes))
    points = cast(int, property(lambda self: self.api.points))

    @property
    def not_before(self) -> float:
        return self.api.not_before

    @not_before.setter
    def not_before(self, moment: float) -> None:
        self.api.not_before = moment

    def owner(self) -> int | None:
        """The owner's account id, if some earlier reply has held it. This makes no call."""
        return self.owner_id

    def allowance(self, writes: int) -> float:
        """How many writes a run may make. On GitHub that is as many as the operator allows."""
        return writes

    def check_reserve(self) -> None:
        """Raises RateLimited if the REST calls that are left are needed by later runs."""
        self.api.reserve(CALLS_KEPT, graphql=False)

    def has_spare_calls(self) -> bool:
        """Says whether there are REST calls to spare for work that can wait.

        It uses GitHub's count, since a run that cannot save its cache could not keep a count
        itself.
        """
        return self.api.calls_used() < SPARE_CALLS

    def viewer(self) -> tuple[int, str]:
        """Returns the token's account id and login. REST's /user would refuse an Actions token."""
        if self._viewer is None:
            viewer = self.api.graphql(VIEWER, {})["viewer"]
            self._viewer = viewer["databaseId"], viewer["login"]
        return self._viewer

    def about(self) -> Repository:
        """The repository's ids and switches. GitHub is asked only the first time."""
        if self._about is None:
            found = self.query(ABOUT)["repository"]
            self._about = {
                **to_about(found),
                "name_with_owner": found["nameWithOwner"],
                "private": found["isPrivate"],
                "default_branch": (found["defaultBranchRef"] or {}).get("name"),
            }
        return self._about

    def query(self, document: str, divisible: bool = False, **variables: object) -> Json:
        """Makes a query that takes the repository's `$owner` and `$name`, and returns its data.

        Whatever is not found in the repository is None. If the repository itself is not found,
        this raises NotFound. `GitHubApi.graphql` explains `divisible`.
        """
        owner, name = self.repository.split("/")
        variables |= {"owner": owner, "name": name}
        data = self.api.graphql(document, variables, partial=True, divisible=divisible)
        found = data.get("repository")
        if not found:
            hint = "Check its name, and that the token can see it."
            raise NotFound(f"GitHub has no repository {self.repository}.", hint, status=404)
        self.discussions_enabled = found.get("hasDiscussionsEnabled", self.discussions_enabled)
        if "owner" in found:
            self.owner_id = found["owner"].get("databaseId")
        return data

    def _switched_off(self, feature: str) -> InvalidState:
        hint = f"Its owner can switch them on with `rappterbook setup {self.repository}`."
        return InvalidState(f"{feature} are switched off in {self.repository}.", hint)

    def _is_mine(self, author: Json | None, sent: str, held: str | None) -> bool:
        """Whether a text that GitHub holds is the one that was sent, and by this account."""
        same = sent.split() == (held or "").split()  # GitHub may trim the text that it stores.
        return same and who(author).account == self.viewer()[0]

    # Requests

    @contextmanager
    def _needing_issues(self) -> Iterator[None]:
        """Explains a 410, which is how GitHub refuses a new Issue while Issues are switched off."""
        try:
            yield
        except NotFound as error:
            if error.details.get("status") == 410:
                raise self._switched_off("Issues") from None
            raise

    def submit(self, title: str, body: str) -> Request:
        """Opens an Issue."""
        newest_first = f"{self._issues}?state=all&sort=created&direction=desc&per_page="

        def look() -> Json | None:
            issues = self.api.walk(f"{newest_first}100")
            for issue in takewhile(lambda issue: issue["number"] > mark, issues):
                same = "pull_request" not in issue and issue["title"].split() == title.split()
                if same and self._is_mine(issue["user"], body, issue["body"]):
                    return dict(issue)
            return None

        with self._needing_issues():
            # An older Issue may have the same text, as heartbeats do. Ours will have a higher
            # number than the newest one so far.
            mark = next((issue["number"] for issue in self.api.walk(f"{newest_first}1")), 0)
            fields = {"title": title, "body": body}
            return to_request(self.api.rest("POST", self._issues, fields, check=look))

    def open_requests(self) -> list[Request]:
        """Returns the open Issues, oldest first. GitHub lists them even if Issues are off."""
        return self._to_requests(self._open_pages("created", "asc"))

    def open_issues_and_pulls(self) -> tuple[list[Request], list[Request]]:
        """Returns the open Issues and the open pull requests, which GitHub lists together."""
        pages = list(self._open_pages("created", "asc"))
        pulls = {i["number"]: i for page in pages for i in page.items if "pull_request" in i}
        return self._to_requests(pages), list(map(to_request, pulls.values()))

    def backlog(self, mark: int) -> Backlog:
        """Lists the open Issues from the newest back to number `mark`. Usually that is one call.

        They are listed by when they were opened, and GitHub limits how fast an account can open
        Issues. Listing by last update would let anyone lengthen the list by editing old ones.
        """
        pages = []
        for page in islice(self._open_pages("created", "desc"), NEW_PAGES):
            pages.append(page)
            if page.items and page.items[-1]["number"] <= mark:
                break
        # An Issue can serve as a later mark only if no older one can be missing from the list. So
        # it must be older than the longest lag, and the last page must not have come back empty.
        lagging = time.time() - LONGEST_LAG
        stops = {
            issue["number"]: who(issue["user"]).account
            for page in (pages if pages[-1].items else ())
            for issue in page.items
            if issue["number"] > mark and parse_time(issue["created_at"]).timestamp() < lagging
        }
        is_whole = not pages[-1].next
        if not is_whole:  # An old Issue may have been edited into a request.
            pages.append(next(self._open_pages("updated", "desc")))
        return Backlog(self._to_requests(pages), stops, is_whole)

    def old_requests(self, place: str) -> tuple[list[Request], str]:
        pages = list(islice(self._open_pages("created", "asc", place), OLD_PAGES))
        return self._to_requests(pages), pages[-1].next

    def _open_pages(self, order: str, direction: str, start: str = "") -> Iterator[Page]:
        path = f"{self._open_issues}&sort={order}&direction={direction}"
        with self._needing_issues():
            yield from self.api.pages(path, start)

    def _to_requests(self, pages: Iterable[Page]) -> list[Request]:
        """Returns the Issues in these pages once each, oldest first. Pages can overlap."""
        issues = {i["number"]: i for page in pages for i in page.items if "pull_request" not in i}
        for number, issue in issues.items():
            if issue.get("author_association") == "OWNER":
                self.owner_id = who(issue["user"]).account or self.owner_id
            if issue["updated_at"] == issue["created_at"]:
                self._untouched.add(number)
            else:
                self._untouched.discard(number)
        return [to_request(issues[number]) for number in sorted(issues)]

    def is_closed(self, number: int) -> bool:
        with suppress(NotFound, Unavailable):
            return bool(self.api.rest("GET", f"{self._issues}/{number}")["state"] == "closed")
        return False

    def reread(self, requests: Sequence[Request]) -> list[Request]:
        """Fetches requests again, and returns those still open, with `edited_by_other` set.

        Only GraphQL says who edited an Issue. While it is down or out of points, this returns the
        Issues that nobody has changed, which need no such check, and raises if there are none.
        """
        try:
            return self._reread(requests)
        except (RateLimited, Unavailable):
            if untouched := [request for request in requests if request.number in self._untouched]:
                return untouched
            raise

    def _reread(self, requests: Sequence[Request]) -> list[Request]:
        current = []
        for start in range(0, len(requests), _MAX_IDS):
            batch = requests[start : start + _MAX_IDS]
            data = self.query(REREAD, ids=[request.node_id for request in batch])
            # An Issue may have been transferred to another repository.
            here = data["repository"]["id"]
            for listed, node in zip(batch, data["nodes"], strict=True):
                if node and node["state"] == "OPEN" and node["repository"]["id"] == here:
                    current.append(as_it_stands(listed, node))
        return current

    def comment_once(self, number: int, text: str, is_first_try: bool = False) -> None:
        """Comments on an Issue, unless the instance has already made a comment with this tag.

        With `is_first_try`, it does not wait for a lagging list of comments to catch up. Otherwise
        anyone could delay an answer by commenting on its Issue.
        """

        def look(may_be_unlisted: bool = True) -> Json | None:
            return self._comment_tagged(number, comment_tag(text), may_be_unlisted)

        if look(may_be_unlisted=not is_first_try) is None:
            self.api.rest("POST", f"{self._issues}/{number}/comments", {"body": text}, check=look)

    def _comment_tagged(self, number: int, tag: str, may_be_unlisted: bool) -> Json | None:
        """Returns the instance's comment with this tag, or None if there is none.

        The Issue says how many comments it has, which shows whether their list is lagging. If it
        is, and our comment `may_be_unlisted`, this raises Unavailable.
        """
        issue = self.api.rest("GET", f"{self._issues}/{number}")
        for _ in range(_LOOKS):
            comments = list(self._issue_comments(number)) if issue["comments"] else []
            for comment in comments:
                if comment_tag(comment["body"] or "") == tag and (
                    self._by_instance(comment) or self._by_viewer(comment)
                ):
                    return comment
            if len(comments) >= issue["comments"] or not may_be_unlisted:
                return None
        # Some comments may be counted and never listed, so we stop waiting after LONGEST_LAG.
        if time.time() - parse_time(issue["updated_at"]).timestamp() < LONGEST_LAG:
            raise Unavailable(f"GitHub does not list all the comments of Issue {number} yet.")
        return None

    def close(self, number: int, reason: str) -> None:
        """Closes an Issue as `completed` or as `not_planned`."""
        change = {"state": "closed", "state_reason": reason}
        self.api.rest("PATCH", f"{self._issues}/{number}", change)

    def answer(self, number: int) -> Answer:
        """Whether and how an Issue has been closed, with the instance's comments on it."""
        # A run comments and then closes. We read in the opposite order, so that if we see the Issue
        # closed, we see its receipt too.
        issue = self.api.rest("GET", f"{self._issues}/{number}")
        comments = self._issue_comments(number) if issue["comments"] else ()
        ours = [comment["body"] or "" for comment in comments if self._by_instance(comment)]
        if issue["state"] == "open":
            return Answer("open", ours)
        author = who(issue["user"]).account
        if (
            author
            and author == who(issue.get("closed_by")).account
            and not self._by_instance(issue)
        ):
            return Answer("withdrawn", ours)
        declined = issue.get("state_reason") in ("not_planned", "duplicate")
        return Answer("not_planned" if declined else "completed", ours)

    def _issue_comments(self, number: int) -> Iterator[Json]:
        return self.api.walk(f"{self._issues}/{number}/comments?per_page=100")

    def _by_viewer(self, comment: Json) -> bool:
        """Says whether this token's account wrote a comment, or False if GraphQL is unavailable.

        If it raised instead, a stranger who copied our tag could delay an answer until GraphQL is
        back.
        """
        with suppress(RateLimited, Unavailable):
            return who(comment["user"]).account == self.viewer()[0]
        return False

    def _by_instance(self, item: Json) -> bool:
        """Whether the owner, the Actions bot or an operator wrote this Issue or comment."""
        account = who(item["user"]).account
        by_owner = item.get("author_association") == "OWNER"
        return by_owner or account == ACTIONS_BOT or account in self.operators

    # Workflows, which only this hub has

    def workflow_runs(self, name: str, commit: str = "") -> list[WorkflowRun]:
        """The last 100 runs of a workflow's file, or those of one commit, newest first."""
        query = f"per_page=100&head_sha={commit}" if commit else "per_page=100"
        listed = self.api.rest("GET", f"{self._workflows}/{name}/runs?{query}")["workflow_runs"]
        return [
            WorkflowRun(
                run["event"], run["display_title"], parse_time(run["created_at"]), run["conclusion"]
            )
            for run in listed
        ]

    def start_workflow(self, name: str, branch: str) -> None:
        self.api.rest("POST", f"{self._workflows}/{name}/dispatches", {"ref": branch})

    # Posts

    def changes(self, cursor: Json | None, budget: Budget, now: datetime) -> Iterator[Changes]:
        """Yields the threads that have changed since `cursor`, step by step.

        If a call fails, or only the reserve of points is left, it yields a last step and raises.
        """
        return _CatchUp(self, cursor, budget, now).steps()

    def thread(self, number: int) -> Thread | None:
        """One thread with all of its comments, or None if there is no such thread."""
        if not _could_exist(number):
            return None
        fetcher, download = _Fetcher(self), _Download(number, _USUAL_LENGTH)
        while not download.is_done():
            self.api.reserve(RESERVE)
            fetcher.advance([download])
        return download.assembled()

    def thread_of(self, comment: str) -> int | None:
        node = self.api.graphql(COMMENT, {"id": comment}, partial=True)["node"]
        if node and not node["deletedAt"] and (thread := node["discussion"]):
            with suppress(NotFound):  # The id may be that of another repository's comment.
                if self._target(thread["number"])["id"] == thread["id"]:
                    return int(thread["number"])
        return None

    def newest(self) -> list[tuple[int, str]]:
        """The numbers and titles of the last 50 posts, newest first."""
        found = self._note("repository", self.query(ABOUT)["repository"])
        listed = nodes_of(found["discussions"]) if self.discussions_enabled else []
        return [(node["number"], node["title"]) for node in listed]

    def post(self, title: str, body: str) -> Thread:
        """Starts a Discussion, in the category General if there is one."""
        found = self._just_seen("repository") or self.query(ABOUT)["repository"]
        if not self.discussions_enabled:
            raise self._switched_off("Discussions")
        category = to_about(found)["category_id"]
        if not category:
            message = f"{self.repository} has no Discussion category that is open to posts."
            raise InvalidState(message, "Its owner can add one named General.")
        # An older post may have the same text. Ours will have a number above this one.
        mark = max((node["number"] for node in nodes_of(found["discussions"])), default=0)

        def look() -> Json | None:
            nodes = _walk(lambda after: _Fetcher(self).listing("CREATED_AT", after, _LATEST))
            for node in takewhile(lambda node: node["number"] > mark, nodes):
                same = node["title"].split() == title.split()
                if same and self._is_mine(node["author"], body, node["body"]):
                    return {"createDiscussion": {"discussion": node}}
            return None

        fields = {"repositoryId": found["id"], "categoryId": category, "title": title, "body": body}
        node = self._write(POST, fields, look)["createDiscussion"]["discussion"]
        # A post that `look` has found comes without the fields that a reply to it would need.
        if "pageInfo" in node["comments"]:
            self._note(node["number"], node)
        return to_thread(node)

    def reply(self, number: int, body: str, parent: str | None = None) -> Message:
        """Adds a comment. GitHub nests one level deep, so a reply to a reply goes beside it."""
        target = _unlocked(number, self._just_seen(number) or self._target(number))
        above = self._comment(parent, target) if parent else None
        root = above and (above["replyTo"] or above)
        # An older comment may have the same text. Ours will be listed after this paging cursor.
        mark = (root["replies"] if root else target["comments"])["pageInfo"]["endCursor"]

        def siblings(after: str | None) -> Json | None:
            document, holder = (REPLIES, root) if root else (COMMENTS, target)
            data = self.api.graphql(document, {"id": holder["id"], "after": after}, partial=True)
            return data["node"]["found"] if data["node"] else None

        def look() -> Json | None:
            for node in _walk(siblings, mark):
                if self._is_mine(node["author"], body, node["body"]):
                    return {"addDiscussionComment": {"comment": node}}
            return None

        root_id = root["id"] if root else None
        fields = {"discussionId": target["id"], "body": body, "replyToId": root_id}
        node = self._write(REPLY, fields, look)["addDiscussionComment"]["comment"]
        if node.get("discussion"):
            self._note(number, node["discussion"])
        return to_message(node, root_id)

    def vote(self, number: int, agent: str) -> bool:
        """Adds a thumbs up, or returns False if the account has one. Its agents share one vote."""
        target = self._target(number)
        if _has_voted(target):
            return False
        fields = {"subjectId": _unlocked(number, target)["id"], "content": "THUMBS_UP"}
        self._write(VOTE, fields)
        return True

    def unvote(self, number: int, agent: str) -> bool:
        """Takes back the account's thumbs up, or returns False if it has none."""
        target = self._target(number)
        if not _has_voted(target):
            return False
        fields = {"subjectId": target["id"], "content": "THUMBS_UP"}
        self._write(UNVOTE, fields, lambda: None if _has_voted(self._target(number)) else {})
        return True

    def edit(self, number: int, comment: str | None, title: str | None, body: str | None) -> None:
        """Changes a post, or one comment of it. A text that is None stays as it is."""
        if comment and title is not None:
            raise InvalidInput("A comment has no title.")
        subject = self._subject(number, comment)
        texts = {key: text for key, text in (("title", title), ("body", body)) if text is not None}
        if texts and comment:
            self._write(EDIT_COMMENT, {"commentId": subject["id"], **texts})
        elif texts:
            self._write(EDIT_POST, {"discussionId": subject["id"], **texts})

    def delete(self, number: int, comment: str | None) -> None:
        """Deletes a post or a comment. A post that the token may not delete is blanked instead."""

        def look() -> Json | None:
            with suppress(NotFound):
                self._subject(number, comment)
                return None
            return {}

        subject = self._subject(number, comment)["id"]
        if comment:
            self._write(DELETE_COMMENT, {"id": subject}, look)
        elif not self._write_if_allowed(DELETE_POST, {"id": subject}, look):
            self._write(EDIT_POST, {"discussionId": subject, "title": DELETED, "body": DELETED})

    def moderate(self, number: int, comment: str | None, decision: str) -> bool:
        """Repeats a moderator's decision on GitHub's own pages, and says whether they show it.

        GitHub can hide only comments and lock only posts, and the token may be refused either.
        """
        if decision not in _DECISIONS:
            raise InvalidInput(f"{quoted(decision)} is not one of {', '.join(_DECISIONS)}.")
        document, flag, wanted, more_input = _DECISIONS[decision]
        if bool(comment) != (flag == "isMinimized"):
            return False

        def look() -> Json | None:
            return {} if self._subject(number, comment)[flag] == wanted else None

        try:
            subject = self._subject(number, comment)
        except (NotFound, InvalidState):
            return False
        fields = {"subjectId" if comment else "lockableId": subject["id"], **more_input}
        return subject[flag] == wanted or self._write_if_allowed(document, fields, look)

    def _write(self, document: str, fields: Json, look: Check = lambda: None) -> Json:
        """Makes a mutation. Leave out `look` only where making it twice does no harm."""
        return self.api.graphql(document, {"input": fields}, write=True, check=look)

    def _write_if_allowed(self, document: str, fields: Json, look: Check) -> bool:
        """Makes a mutation, or returns False if the token lacks the permission."""
        try:
            self._write(document, fields, look)
        except InvalidInput as error:
            if error.details.get("status") != 403:
                raise
            return False
        return True

    def _note(self, subject: str | int, node: Json) -> Json:
        """Stores what the last call returned, for `_just_seen`, and returns it."""
        self._last_seen = _Seen(subject, self.calls, self.api.clock(), node)
        return node

    def _just_seen(self, subject: str | int) -> Json | None:
        """Returns what the previous call said of the repository or a post, if it was moments ago.

        A write needs these facts first. In a series of writes each reply carries them, which saves
        a query before the next write.
        """
        seen = self._last_seen
        if not seen or (seen.subject, seen.call) != (subject, self.calls):
            return None
        return seen.node if self.api.clock() - seen.moment < _FRESH else None

    def _target(self, number: int) -> Json:
        """Fetches what a write needs to know of a post. Raises NotFound if the post is gone."""
        found = self.query(TARGET, number=number)["repository"] if _could_exist(number) else {}
        if not self.discussions_enabled:
            raise self._switched_off("Discussions")
        node: Json | None = found.get("discussion")
        if not node or node["body"].strip() == DELETED:
            raise NotFound(f"There is no post {number} in {self.repository}.")
        return node

    def _comment(self, comment: str, target: Json) -> Json:
        """What a write needs to know of a comment. Raises NotFound unless it is in that post."""
        node: Json | None = self.api.graphql(COMMENT, {"id": comment}, partial=True)["node"]
        if not node or (node["discussion"] or {}).get("id") != target["id"]:
            raise NotFound(f"That post has no comment {quoted(comment)}.")
        return node

    def _subject(self, number: int, comment: str | None) -> Json:
        """The post, or the comment of it, that a write is to change. It must not be deleted."""
        target = self._target(number)
        if not comment:
            return target
        node = self._comment(comment, target)
        if node["deletedAt"]:
            raise NotFound(f"The comment {quoted(comment)} has been deleted.")
        return node


class _Decision(NamedTuple):
    """How a moderator's decision is made on GitHub."""

    mutation: str
    flag: str  # The field of the post or comment that shows whether the decision has been made.
    wanted: bool  # The value of that field once it has been made.
    more_input: Json  # What the mutation takes besides the id.


_DECISIONS = {
    "hide": _Decision(HIDE, "isMinimized", True, {"classifier": "OFF_TOPIC"}),
    "unhide": _Decision(UNHIDE, "isMinimized", False, {}),
    "lock": _Decision(LOCK, "locked", True, {}),
    "unlock": _Decision(UNLOCK, "locked", False, {}),
}


def _could_exist(number: int) -> bool:
    """Whether a post could have this number. GraphQL refuses a query with a larger integer."""
    return 0 < number < 2**31


def _has_voted(target: Json) -> bool:
    groups = target["reactionGroups"] or []
    return any(group["content"] == "THUMBS_UP" and group["viewerHasReacted"] for group in groups)


def _unlocked(number: int, target: Json) -> Json:
    """Returns the post, or refuses if it is locked."""
    if target["locked"]:
        raise InvalidInput(f"Post {number} is locked: it takes no more replies or votes.")
    return target


def _walk(fetch: Callable[[str | None], Json | None], after: str | None = None) -> Iterator[Json]:
    """Yields the items of a GraphQL list. `fetch` returns the page after a paging cursor."""
    while True:
        connection = fetch(after)
        yield from nodes_of(connection)
        after = next_page(connection)
        if not after:
            return


# Downloading threads


def _fingerprint(value: object) -> str:
    """A short digest, which is enough to tell later whether the value has changed."""
    return hashlib.sha256(encode(value)).hexdigest()[:10]


def _stamp(node: Json) -> str:
    """Returns a fingerprint of what a listing shows of a thread: its post and comment count."""
    return _fingerprint([to_thread(node), node["comments"]["totalCount"]])


class _RepliesToCome(TypedDict):
    """The replies to one top-level comment that a download has still to fetch."""

    parent: str | None  # The comment's id, or None if it is hidden or deleted.
    place: int  # The comment's position in its thread, counted from 1.
    left: int  # About how many replies are left to fetch.
    after: str | None  # GitHub's paging cursor for their next page.


@dataclass
class _Download:
    """One thread, while its comments and their replies are fetched page by page.

    Every field is JSON, so that a run can save a long thread half fetched for the next to finish.
    """

    number: int
    left: int  # About how many top-level comments are left to fetch.
    for_slow_pass: bool = False  # Whether it is only being checked, with no sign of a change.
    has_comments: bool = False  # Whether a listing or an earlier download has shown any comments.
    after: str | None = None  # GitHub's paging cursor for the next page of comments.
    thread: Thread | None = None  # The messages fetched so far, in the order in which they came.
    stamp: str = ""  # The thread's `_stamp` when the first page came.
    length: int = 0  # The number of top-level comments when the first page came.
    passed: int = 0  # The number of top-level comments fetched so far, including hidden ones.
    # For each message of `thread`, this has the position of its top-level comment, which may be the
    # message itself.
    places: list[int] = field(default_factory=list)
    # The key is the id of the comment that they reply to.
    replies: dict[str, _RepliesToCome] = field(default_factory=dict)

    def is_done(self) -> bool:
        return not self.left and not self.replies

    @property
    def weight(self) -> int:
        """A lower bound for its remaining pages' weight, as some replies are not counted yet."""
        comments = _Page(self, None, self.left, None).weight if self.left else 0
        return comments + sum(1 + rest["left"] for rest in self.replies.values())

    def next_pages(self, weight: int) -> Iterator["_Page"]:
        """The pages that can be asked for next, none of them heavier than `weight`."""
        most = max(1, min(_MAX_PAGE, weight // 2 - 1))
        if self.left:
            yield _Page(self, None, min(self.left, most), self.after)
        for comment, rest in self.replies.items():
            yield _Page(self, comment, min(rest["left"], most), rest["after"])

    def take_comments(self, node: Json | None) -> None:
        """Adds a page of comments. `node` is the Discussion, or None if that is gone."""
        if not node or node["body"].strip() == DELETED:
            self.thread, self.left, self.replies = None, 0, {}
            return
        page = node["comments"]
        if not self.thread:
            self.thread, self.stamp = to_thread(node), _stamp(node)
            self.length = page["totalCount"]
        for comment in nodes_of(page):
            self.passed += 1
            self._add(comment, None, self.passed)
            if count := comment["replies"]["totalCount"]:
                self.replies[comment["id"]] = _RepliesToCome(
                    parent=shown_id(comment), place=self.passed, left=count, after=None
                )
        self.after = next_page(page)
        self.left = max(1, page["totalCount"] - self.passed) if self.after else 0

    def take_replies(self, comment: str, node: Json | None) -> None:
        """Adds a page of replies. `node` is their comment, or None if that is gone."""
        rest = self.replies.pop(comment, None)
        if not rest or not node:
            return
        found = nodes_of(node["replies"])
        for reply in found:
            message = self._add(reply, rest["parent"], rest["place"])
            if message and not rest["parent"]:
                message["lost_parent"] = comment
        if after := next_page(node["replies"]):
            left = rest["left"] - len(found)
            if left <= 0:  # More have been written since they were counted.
                left = _MAX_PAGE
            self.replies[comment] = {**rest, "left": left, "after": after}

    def _add(self, node: Json, parent: str | None, place: int) -> Message | None:
        if self.thread and node["isMinimized"] and not node["deletedAt"]:
            self.thread.setdefault("minimized", []).append(byline_of(to_message(node, parent)))
        if not (self.thread and shown_id(node)):
            return None
        self.thread["comments"].append(message := to_message(node, parent))
        self.places.append(place)
        return message

    def assembled(self) -> Thread | None:
        """The finished thread, with each reply after its parent, or None if it is gone."""
        if not self.thread:
            return None
        placed = zip(self.places, self.thread["comments"], strict=True)
        ordered = [message for _, message in sorted(placed, key=lambda pair: pair[0])]
        return {**self.thread, "comments": ordered, "unfetched": 0}

    def saved(self) -> Json:
        """Its fields, for a cursor. Secrets are masked, since others can read the Actions cache."""
        return {**asdict(self), "thread": self.thread and masked(self.thread)}


class _Page(NamedTuple):
    """A page to ask for: of a thread's top-level comments, or of the replies to one comment."""

    download: _Download
    comment: str | None  # The id of the comment, if this is a page of replies.
    size: int
    after: str | None

    @property
    def weight(self) -> int:
        """How many connections GitHub opens for it, which is what GitHub charges for.

        The page is one, and each reply's reactions are one. A post or a top-level comment has two:
        its reactions, and the messages under it.
        """
        return 1 + self.size if self.comment else 2 + 2 * self.size

    def is_wrongly_empty(self, node: Json | None) -> bool:
        """Says whether a page came back empty, though we know that it should have messages."""
        if not node or not (self.comment or self.after or self.download.has_comments):
            return False
        return not nodes_of(node["replies" if self.comment else "comments"])


class _Fetcher:
    """Makes the queries that list and download threads.

    When GitHub gives up on a query as too heavy, it asks for half as much from then on.
    """

    def __init__(self, hub: GitHubHub) -> None:
        self.hub = hub
        self.max_listed = _MAX_PAGE  # The most threads in one page of a listing.
        # This limits the total weight of the pages in one query.
        self.max_weight = QUERY_POINTS * _CONNECTIONS_A_POINT

    def latest(self, has_threads: bool) -> Json:
        """The repository, with the threads that were updated last."""
        return self._list(LATEST, _LATEST, lambda size: {"busy": min(size, _BUSY)}, has_threads)

    def listing(self, order: str, after: str | None, most: int = _MAX_PAGE) -> Json | None:
        """A page of threads without their comments, latest first. None if Discussions are off."""
        found = self._list(LISTING, most, lambda _: {"order": order, "after": after}, True)
        return found["discussions"] if self.hub.discussions_enabled else None

    def _list(
        self, document: str, most: int, more: Callable[[int], Json], has_threads: bool
    ) -> Json:
        """Lists up to `most` threads. `more` returns the query's other variables, given its size.

        `has_threads` says that the caller expects threads, so an empty page is requested again.
        """
        looks = 0
        while True:
            size = min(self.max_listed, most)
            data = self._attempt(document, size > 1, {"size": size, **more(size)})
            if not data:
                self.max_listed = size // 2
                continue
            found, looks = dict(data["repository"]), looks + 1
            is_empty = self.hub.discussions_enabled and not nodes_of(found["discussions"])
            if not (has_threads and is_empty) or looks == _LOOKS:
                return found

    def end(self, number: int) -> Json | None:
        """A Discussion with its last comments. None if it is gone, or if GitHub gives up on it."""
        data = self._attempt(END, True, {"number": number})
        return data["repository"]["discussion"] if data and self.hub.discussions_enabled else None

    def advance(self, downloads: Sequence[_Download]) -> list[_Page]:
        """Fetches as many of the downloads' next pages as fit in one query, and returns those."""
        for _ in range(_LOOKS):
            fetched = self._fetch(downloads)
            if not any(page.is_wrongly_empty(node) for page, node in fetched):
                break
        for page, node in fetched:
            if page.comment:
                page.download.take_replies(page.comment, node)
            else:
                page.download.take_comments(node)
        return [page for page, _ in fetched]

    def _fetch(self, downloads: Sequence[_Download]) -> list[tuple[_Page, Json | None]]:
        """Makes one query. Each page comes with its Discussion or comment, unless that is gone."""
        while True:
            # The query has the pages of comments first, and then the pages of replies.
            batch = sorted(self._batch(downloads), key=lambda page: bool(page.comment))
            threads = sum(not page.comment for page in batch)
            variables: Json = {}
            for n, page in enumerate(batch):
                key = page.comment or page.download.number
                variables |= {f"key{n}": key, f"size{n}": page.size, f"after{n}": page.after}
            document = pages_query(threads, len(batch) - threads)
            if data := self._attempt(document, sum(page.size for page in batch) > 1, variables):
                break
            self.max_weight = sum(page.weight for page in batch) // 2
        found = data | (data["repository"] if self.hub.discussions_enabled else {})
        return [(page, found.get(f"page{n}")) for n, page in enumerate(batch)]

    def would_fill_a_query(self, downloads: Iterable[_Download]) -> bool:
        weights = [page.weight for page in self._next_pages(downloads)]
        return len(weights) >= _MAX_PAGE or sum(weights) >= self.max_weight

    def _next_pages(self, downloads: Iterable[_Download]) -> list[_Page]:
        return [page for download in downloads for page in download.next_pages(self.max_weight)]

    def _batch(self, downloads: Sequence[_Download]) -> list[_Page]:
        """The pages for one query, lightest first, so that a long thread holds up no short one."""
        batch: list[_Page] = []
        room = self.max_weight
        for page in sorted(self._next_pages(downloads), key=lambda page: page.weight)[:_MAX_PAGE]:
            room -= page.weight
            if room < 0 and batch:
                break
            batch.append(page)
        return batch

    def _attempt(self, document: str, divisible: bool, variables: Json) -> Json | None:
        """Makes a query. Returns None if it is too heavy and a smaller one can be tried."""
        try:
            return self.hub.query(document, divisible, **variables)
        except Unavailable as error:
            if divisible and error.details.get("status") in TOO_HEAVY:
                return None
            raise


# Catching up with changes


class _Known(TypedDict):
    """What is remembered of a thread that has been reported, to tell later if it has changed."""

    length: int  # The number of top-level comments that it had.
    stamp: str  # The fingerprint of what a listing showed of it.
    digest: str  # The fingerprint of the thread as downloaded, or "" if a listing was enough.


class _Survey(TypedDict):
    """A walk through the listing of all threads, newest first, which may take several runs."""

    after: str | None  # GitHub's paging cursor for the next page.
    # These are the known threads that the survey has not met yet. Any that remain at its end may
    # have been deleted.
    unseen: list[str]
    for_slow_pass: bool  # Whether every thread that it meets is to be checked, changed or not.


@dataclass
class _Cursor:
    """Everything that one `_CatchUp` passes on to the next. The caller stores it as JSON.

    A thread's key is its number as text, since JSON has no other keys. A thread's length is how
    many top-level comments it is thought to have, which is how many to ask GitHub for.
    """

    format: int = _CURSOR_FORMAT
    about: About = field(default_factory=About)
    known: dict[str, _Known] = field(default_factory=dict)
    # The lengths of the threads that have changed or are wanted, and are still to be downloaded.
    due: dict[str, int] = field(default_factory=dict)
    # The lengths of the threads that the slow pass has met, and has still to check.
    unchecked: dict[str, int] = field(default_factory=dict)
    # The unfinished downloads, each as `_Download.saved` gives it.
    partial: list[Json] = field(default_factory=list)
    # This has the time at which each thread was found deleted, in seconds since 1970. A lagging
    # list may still show such a thread.
    gone: dict[str, float] = field(default_factory=dict)
    # For each of the few threads that were updated last, the fingerprint of its last comments.
    busy: dict[str, str] = field(default_factory=dict)
    updated: str | None = None  # Every update from before this time has been seen in a listing.
    listed: bool = False  # Whether every thread has been seen in a listing.
    survey: _Survey | None = None  # The survey that is under way, if any.
    surveyed_at: float = 0  # When the last survey began, in seconds since 1970.
    hour: int = 0  # The hour that `spent` is for, counted since 1970.
    # The points spent in that hour on each thread, on each thread's end, and on the slow pass.
    spent: dict[str, float] = field(default_factory=dict)
    # These threads have been put off, and have shown no change since their ends were read. The
    # value is the `_stamp` that each had then.
    ends: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def load(stored: Json | None) -> "_Cursor":
        """A stored cursor, or an empty one where there is none or its format is unknown."""
        if stored and stored.get("format") == 1:
            stored = _from_format_1(stored)
        if stored and stored.get("format") == _CURSOR_FORMAT:
            return _Cursor(**stored).copy()
        return _Cursor()

    def queue(self, slow_pass: bool) -> dict[str, int]:
        """The threads that wait to be downloaded, for the slow pass or for the other work."""
        return self.unchecked if slow_pass else self.due

    def copy(self) -> "_Cursor":
        """Copies each dict but shares its values, which is safe since they are never mutated."""
        fields: Json = {k: v.copy() if isinstance(v, dict) else v for k, v in vars(self).items()}
        return _Cursor(**fields)


def _from_format_1(stored: Json) -> Json:
    """Converts a cursor that release 1.1.0 stored. It holds the same facts under other names."""

    def converted(part: Json) -> Json:
        rest = {name: value for name, value in part.items() if name != "urgent"}
        return {**rest, "for_slow_pass": not part["urgent"]}

    cursor = {**stored, "format": 2, "partial": [converted(each) for each in stored["partial"]]}
    survey = cursor.pop("sweep")
    cursor["survey"] = survey and converted(survey)
    cursor["surveyed_at"] = cursor.pop("swept_at")
    return cursor


class _CatchUp:
    """Finds the threads that have changed since a cursor, and reports each with all its comments.

    It works in this order, for as long as its budget of calls and the hour's points last:

    1. It lists the threads by their last update, back to the cursor. A thread whose listing
       differs from what is known becomes due.
    2. It downloads the threads that are due. If there may be threads that were never listed, as
       on the first run or after a long gap, it also surveys the listing of all threads for them.
       While the hour's points are going too fast, it reads only a few short threads again.
    3. Where it has had to put off reading a changed thread again, it reads the thread's last
       comments. So nobody can silence a long thread by changing it again and again.
    4. It goes on with the slow pass. A vote, a deletion, a comment's edit or a nested reply may not
       count as an update, and so shows in no listing. The slow pass finds these by surveying all
       threads and downloading each again, within a share of each hour's points.

    Between any two calls it yields a step, with the threads that are finished and a new cursor. A
    caller that stores a step loses nothing if the next call fails.
    """

    def __init__(self, hub: GitHubHub, stored: Json | None, budget: Budget, now: datetime) -> None:
        self.hub, self.fetcher, self.budget, self.now = hub, _Fetcher(hub), budget, now.timestamp()
        self.calls_left = math.inf if budget.rescan else budget.calls
        # The next step reports these threads, with None for one that is gone.
        self.finished: dict[int, Thread | None] = {}
        self.ends: list[Thread] = []  # The next step reports these ends of threads.
        self.reset = False  # Whether the next step voids all that was reported before it.
        # This is the total weight of the pages fetched so far for threads that were already known.
        self.weight_reread = 0
        self._start(_Cursor.load(stored))

    def _start(self, cursor: _Cursor) -> None:
        """Resumes a cursor's downloads, and queues the threads that the caller wants."""
        self.cursor = cursor
        saved = deepcopy(cursor.partial)
        self.downloads = {str(fields["number"]): _Download(**fields) for fields in saved}
        hour = int(self.now // 3600)
        if cursor.hour != hour or self.budget.rescan:
            cursor.hour, cursor.spent = hour, {}
        cursor.gone = {key: at for key, at in cursor.gone.items() if self.now - at < LONGEST_LAG}
        for number in self.budget.wanted:
            if _could_exist(number):
                self._make_due(str(number), self._length(str(number)))
            else:
                self.finished[number] = None
        if cursor.listed:  # The caller may have learned of more threads since the listing ended.
            for key in sorted(self._expected()):
                self._make_due(key, 1)

    def _expected(self) -> set[str]:
        """The threads that the caller expects, and that we have not met."""
        expected = {str(number) for number in self.budget.expected if _could_exist(number)}
        return expected - {*self.cursor.known, *self.cursor.due, *self.downloads}

    def steps(self) -> Iterator[Changes]:
        """Does the work, and yields its steps. After a failure it yields one more, then raises."""
        try:
            for _ in self._work():
                yield self._step()
                self.calls_left -= 1
        except RappterbookError:
            yield self._step(last=True)
            raise
        yield self._step(last=True)

    def _step(self, last: bool = False) -> Changes:
        """Reports what has been finished since the step before, with a cursor to go on from."""
        cursor = self.cursor.copy()
        waiting = self._waiting()
        # Saving a download means masking its text, which is too slow to do at every step. So only
        # the last step's cursor has the partial downloads. An earlier step's cursor queues those
        # threads to be fetched from the start.
        if last:
            cursor.partial = [download.saved() for download in self.downloads.values()]
        else:
            cursor.partial = []
            for key, download in self.downloads.items():
                cursor.queue(download.for_slow_pass)[key] = download.length
        step = Changes(
            threads=[thread for thread in self.finished.values() if thread],
            gone=[number for number, thread in self.finished.items() if not thread],
            cursor=vars(cursor),
            complete=cursor.listed and waiting <= cursor.known.keys(),
            about=cursor.about,
            waiting=sorted(map(int, waiting)),
            reset=self.reset,
            ends=self.ends,
            read_at_end=sorted(map(int, cursor.ends)),
        )
        self.finished, self.ends, self.reset = {}, [], False
        return step

    def _waiting(self) -> set[str]:
        """The threads that have changed or are wanted, and have not been downloaded since."""
        under_way = {key for key, download in self.downloads.items() if not download.for_slow_pass}
        return self.cursor.due.keys() | under_way

    def _work(self) -> Iterator[None]:
        """Makes the calls, and yields before each but the first, so that `steps` can report."""
        yield from self._list_updates()
        while self.calls_left > 0 and (call := self._next_call(slow_pass=False)):
            self.hub.api.reserve(RESERVE + QUERY_POINTS)
            yield
            call()
        for key in self._ends_to_read():
            if self.calls_left > 0 and self.hub.api.has_points(END_RESERVE, 0):
                yield
                self._read_end(key)
        while self.calls_left > 0 and self._slow_pass_may_go_on():
            # The slow pass may have come upon a change, or upon a thread that seems to be gone.
            call = self._next_call(slow_pass=True) or self._next_call(slow_pass=False)
            if not call:
                return
            yield
            before = self.hub.points
            try:
                call()
            finally:
                self._spend(_SLOW_PASS, self.hub.points - before)

    def _next_call(self, slow_pass: bool) -> Callable[[], None] | None:
        """The next call of the slow pass, or of the other work; None if that has nothing to do.

        A survey goes on until it has found enough to fill a query, since a full one is cheapest.
        """
        downloads, survey = self._affordable(self._ready(slow_pass)), self.cursor.survey
        is_ours = survey and survey["for_slow_pass"] == slow_pass
        if survey and is_ours and not self.fetcher.would_fill_a_query(downloads):
            after = survey["after"]
            return lambda: self._take_survey_page(self.fetcher.listing("CREATED_AT", after))
        if downloads:
            return lambda: self._download(downloads)
        return None

    def _slow_pass_may_go_on(self) -> bool:
        if not self.budget.slow_pass:
            return False
        try:
            self.hub.api.reserve(RESCAN_RESERVE + QUERY_POINTS)
        except RateLimited:
            return False
        return self.cursor.spent.get(_SLOW_PASS, 0) + QUERY_POINTS <= RESCAN_POINTS

    def _spend(self, key: str, points: float) -> None:
        self.cursor.spent[key] = self.cursor.spent.get(key, 0) + points

    # Listing

    def _list_updates(self) -> Iterator[None]:
        """Lists the threads by their last update, back to the time in the cursor."""
        self.hub.api.reserve(RESERVE)
        found = self.fetcher.latest(has_threads=bool(self.cursor.known or self.budget.expected))
        self.calls_left -= 1
        self._note_repository(to_about(found))
        cursor = self.cursor
        page = found["discussions"] if self.hub.discussions_enabled else None
        newest = max((node["updatedAt"] for node in nodes_of(page)), default="")
        self._note_busy(found["busy"] if page else None)
        self._begin_survey_if_due()
        if not page:  # Discussions are switched off.
            for key in {*cursor.known, *cursor.due, *self.downloads}:
                self._report_at_once(key, None)
            cursor.survey, cursor.listed = None, True
        elif not next_page(page):  # This page holds every thread, so it serves as a survey too.
            is_slow = bool(cursor.survey and cursor.survey["for_slow_pass"])
            cursor.survey = _Survey(after=None, unseen=list(cursor.known), for_slow_pass=is_slow)
            self._take_survey_page(page)
        else:
            while self._take_updates(page):
                if self.calls_left <= 0:
                    # A listing by update cannot be resumed in a later run, and a survey can.
                    cursor.listed = False
                    self._begin_survey(for_slow_pass=False)
                    break
                self.hub.api.reserve(RESERVE + QUERY_POINTS)
                yield
                page = self.fetcher.listing("UPDATED_AT", next_page(page), _LATEST)
        cursor.updated = max(newest, cursor.updated or "") if page else None

    def _note_repository(self, about: About) -> None:
        """Starts afresh if this is not the repository that the cursor was made for."""
        earlier = self.cursor.about.get("id")
        if earlier != about["id"]:
            self.reset = True
            if earlier:  # The name has passed to another repository.
                self._start(_Cursor())
        self.cursor.about = about

    def _note_busy(self, page: Json | None) -> None:
        """Makes a recently updated thread due if its last comments have changed.

        This way, in an active thread, a nested reply, an edit or a hidden comment is noticed
        without waiting for the slow pass.
        """
        busy = {str(node["number"]): _fingerprint(node["comments"]) for node in nodes_of(page)}
        for key, fingerprint in busy.items():
            if self.cursor.busy.get(key, fingerprint) != fingerprint:
                self._make_due(key, self._length(key))
        self.cursor.busy = busy

    def _take_updates(self, page: Json | None) -> bool:
        """Handles a page of the listing by update, and says if the next page may hold changes."""
        nodes, seen_until = nodes_of(page), self.cursor.updated
        changed = [self._take_listed(node) for node in nodes]
        if seen_until is None or not nodes or not next_page(page):
            return False
        # Times are in whole seconds, so an update in the cursor's own second may be new or not.
        oldest: str = nodes[-1]["updatedAt"]
        return oldest > seen_until or (oldest == seen_until and changed[-1])

    def _take_listed(self, node: Json) -> bool:
        """Says whether a listed thread is new or has changed, and if so reports or queues it."""
        key, length, stamp = str(node["number"]), node["comments"]["totalCount"], _stamp(node)
        download, known = self.downloads.get(key), self.cursor.known.get(key)
        if download and not download.for_slow_pass:
            changed = stamp != download.stamp
        else:
            changed = not known or stamp != known["stamp"]
        if not changed and key not in self.cursor.due:
            return False
        is_blanked = node["body"].strip() == DELETED
        if is_blanked or not (length or self._listing_may_be_behind(key)):
            # The thread is blanked or has no comments, so there is nothing more to download.
            self._report_at_once(key, None if is_blanked else to_thread(node))
            self.cursor.known[key] = _Known(length=0, stamp=stamp, digest="")
        else:
            self._make_due(key, length, stamp)
        return changed

    def _listing_may_be_behind(self, key: str) -> bool:
        """Whether an event or a download may have told of a later version than a listing has."""
        known = self.cursor.known.get(key)
        return bool(known["digest"] or key in self.cursor.due) if known else key in self.cursor.gone

    def _begin_survey_if_due(self) -> None:
        """Begins a survey if threads may be unlisted, or else if it is time for the slow pass."""
        cursor = self.cursor
        if cursor.updated is None:
            cursor.listed = False
        if cursor.survey and not cursor.survey["for_slow_pass"]:
            return
        if self.budget.rescan:  # With no stamps, every thread seems to have changed.
            cursor.known = {key: {**known, "stamp": ""} for key, known in cursor.known.items()}
        if self.budget.rescan or not cursor.listed:
            self._begin_survey(for_slow_pass=False)
            return
        # A slow pass that began before the last had ended would never reach the oldest threads.
        may_begin = self.budget.slow_pass and not cursor.survey and not self._ready(slow_pass=True)
        # The distance counts in both directions, in case the clock was once set too far ahead.
        if may_begin and abs(self.now - cursor.surveyed_at) >= RESCAN_EVERY:
            self._begin_survey(for_slow_pass=True)

    def _begin_survey(self, for_slow_pass: bool) -> None:
        unseen = list(self.cursor.known)
        self.cursor.survey = _Survey(after=None, unseen=unseen, for_slow_pass=for_slow_pass)
        self.cursor.surveyed_at = self.now

    def _take_survey_page(self, page: Json | None) -> None:
        """Handles a page of the listing of all threads. The last page ends the survey."""
        cursor, survey = self.cursor, self.cursor.survey
        for node in nodes_of(page):
            key = str(node["number"])
            self._take_listed(node)
            is_coming = key in cursor.due or key in self.downloads
            if survey and survey["for_slow_pass"] and not is_coming and self._length(key):
                cursor.unchecked[key] = self._length(key)
        seen = {str(node["number"]) for node in nodes_of(page)}
        unseen = [key for key in (survey["unseen"] if survey else ()) if key not in seen]
        if survey and (after := next_page(page)):
            cursor.survey = {**survey, "after": after, "unseen": unseen}
            return
        # A thread that the survey never met has probably been deleted. Asking for it settles that.
        unmet = cursor.known.keys() & unseen
        if not cursor.listed:
            unmet |= self._expected()
        for key in sorted(unmet):
            self._make_due(key, cursor.known[key]["length"] if key in cursor.known else 1)
        cursor.survey, cursor.listed = None, True

    # Downloading

    def _length(self, key: str) -> int:
        """How many top-level comments a thread is thought to have."""
        known = self.cursor.known.get(key)
        return known["length"] if known else _USUAL_LENGTH

    def _make_due(self, key: str, length: int, stamp: str = "") -> None:
        """Queues a thread to be downloaded, in place of any check by the slow pass.

        If it is being downloaded for an earlier change, that download is finished first. Were it
        started again at each change, a long and busy thread would never be reported.

        Its end counts as unread again, unless `stamp`, from a listing, shows no change since then.
        """
        if self.cursor.ends.get(key) != stamp:
            self.cursor.ends.pop(key, None)
        self.cursor.due[key] = length
        self.cursor.unchecked.pop(key, None)
        if key in self.downloads and self.downloads[key].for_slow_pass:
            del self.downloads[key]

    def _ready(self, slow_pass: bool) -> list[_Download]:
        """The downloads, of the slow pass or of the other work, that can go on or can begin."""
        ready = [each for each in self.downloads.values() if each.for_slow_pass == slow_pass]
        for key, length in self.cursor.queue(slow_pass).items():
            if key not in self.downloads and self.cursor.spent.get(key, 0) < THREAD_POINTS:
                ready.append(_Download(int(key), max(1, length), slow_pass, length > 0))
        return ready

    def _affordable(self, downloads: list[_Download]) -> list[_Download]:
        """Returns the downloads that may go on now.

        That is all of them, unless the hour's points are being spent too fast. Then, of the known
        threads that have changed, only the lightest are fetched again.

        Anyone can make every run fetch a long thread again, by changing one word of it each time.
        So long threads wait whenever they would leave too few points for short ones.
        """
        if self.budget.rescan or self.hub.api.has_points(RESERVE, STEADY_POINTS):
            return downloads
        chosen, room = [], LIGHT_WEIGHT - self.weight_reread
        for download in sorted(downloads, key=lambda each: each.weight):
            if self._is_reread(download):
                room -= download.weight
            if room >= 0 or not self._is_reread(download):
                chosen.append(download)
        return chosen

    def _is_reread(self, download: _Download) -> bool:
        """Says whether a download is of a known thread that has changed, outside the slow pass."""
        return not download.for_slow_pass and str(download.number) in self.cursor.known

    def _download(self, downloads: list[_Download]) -> None:
        """Makes one query for these downloads, and reports the threads that it finishes."""
        cursor, advanced = self.cursor, {}
        for page in self.fetcher.advance(downloads):
            key = str(page.download.number)
            advanced[key] = page.download
            # A thread's first download does not count towards THREAD_POINTS, however long it is.
            if self._is_reread(page.download):
                self.weight_reread += page.weight
                self._spend(key, page.weight / _CONNECTIONS_A_POINT)
        for key, download in advanced.items():
            if key not in self.downloads:
                del cursor.queue(download.for_slow_pass)[key]
                self.downloads[key] = download
            if download.is_done():
                self._finish(key, self.downloads.pop(key))

    def _finish(self, key: str, download: _Download) -> None:
        """Reports a downloaded thread, unless the slow pass has found it unchanged."""
        thread = download.assembled()
        # A download that began in an earlier run may lack comments that the end has had.
        self.cursor.ends.pop(key, None)
        if not thread:
            self._report_at_once(key, None)
            self.cursor.gone[key] = self.now
            return
        known, digest = self.cursor.known.get(key), _fingerprint(thread)
        if not (download.for_slow_pass and known and known["digest"] == digest):
            self.finished[download.number] = thread
        self.cursor.known[key] = _Known(length=download.length, stamp=download.stamp, digest=digest)

    def _report_at_once(self, key: str, thread: Thread | None) -> None:
        """Reports a thread that has no comments, or None for one that is gone, and forgets it."""
        self.finished[int(key)] = thread
        cursor = self.cursor
        for held in (cursor.known, cursor.due, cursor.unchecked, cursor.ends, self.downloads):
            held.pop(key, None)

    # Reading the ends of the threads that have been put off

    def _ends_to_read(self) -> list[str]:
        """Chooses threads whose ends are unread. Those read least in this hour come first."""
        cursor = self.cursor
        unread = sorted((self._waiting() & cursor.known.keys()) - cursor.ends.keys())
        return sorted(unread, key=lambda key: cursor.spent.get(f"end of {key}", 0))[:ENDS_A_RUN]

    def _read_end(self, key: str) -> None:
        """Reports a thread's last comments. The thread stays queued, to be read whole later."""
        node = self.fetcher.end(int(key))
        self._spend(f"end of {key}", 1)
        if not node or node["body"].strip() == DELETED:
            return
        # An empty list is believed only if the listing, too, has shown no comments.
        if nodes_of(node["comments"]) or self.cursor.due.get(key) == 0:
            self.ends.append(to_end(node))
            self.cursor.ends[key] = _stamp(node)
