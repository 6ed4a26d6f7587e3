"""One stateful GitHub on loopback: REST, GraphQL, git and Pages.

    repo = github.repo("octo/net")             # `github` is the fixture; or `with FakeGitHub(dir)`
    alice = github.user("alice")               # .id, .login, .token
    issue = repo.open_issue(alice, "heartbeat", body)
    github.lose_reply("PATCH .*/issues/")      # the next close happens, but is never confirmed
    run(["rappterbook", "tick"], env=github.env(repo.token, repo))
    assert (issue.state_reason, len(github.writes)) == ("completed", 2)

Methods of Repo, Issue, Discussion and Comment act as somebody on the website would: at once, with
no call recorded and no permission checked. An author of None is a deleted account.

A `match` is a predicate on a Call, or a regular expression searched in `Call.line`:

    GET /repos/octo/net/issues?state=open      REST
    GRAPHQL Post createDiscussion              operation name, then top-level fields
    FETCH octo/net, PUSH octo/net              once for each fetch; once as a push's objects arrive
    GIT octo/net/info/refs                     git's other requests
    PAGES /octo/net/index.html

A hook is a method that takes a `match`, such as `fail` or `before`. It ignores the first `skip`
matching calls, and then acts on the next `times` of them (math.inf for all).

Nothing is limited until a test asks: see `limit`, `hourly`, `give_up_above` and a repository's
`secret_patterns`. `points` is what GraphQL has cost.

GitHub is reported to behave worse than its manual says. These switches make the fake do so too,
and each method's docstring says more. `clear_hooks` does not turn off those that take a `seed`.

    github.lag(3)                          every list shows a write 3 seconds after it was made
    github.lag(0, 600, seed=1)             each write has a lag of its own, up to ten minutes
    github.lag(3, items=True)              reads of one item, by number or id, lag as well
    github.catch_up()                      every write so far shows at once
    github.empty_list(match)               the lists in the next matching reply are empty
    github.empty_lists(0.1, seed=1)        the lists in one reply in ten are empty
    github.lose_reply(match, status=502)   the next matching write happens, and gets a 502
    github.lose_replies(0.1, seed=1)       one write in ten gets a 502 or a cut connection
    repo.scan_incomplete = True            push protection names blobs, and no paths or lines
    repo.unregister_workflows()            each workflow is a 404 until a push changes its file
    repo.deploy(sha, build)                Pages, which takes one deploy for each commit
    repo.one_deploy_a_commit = False       Pages takes a commit again, as its manual suggests
    repo.spoil_deploys("timed out")        the next deploy times out; see DEPLOY_FAULTS
    repo.flaky_deploys(0.3, seed=1)        three builds or deploys in ten go wrong
    repo.has_issues = False                creating an Issue gives 410, and listing still works

The fake's time is `github.clock()` plus whatever `advance` has added. The clock is `time.time`,
patched or not, and a test that keeps a time of its own can assign another.
"""

import base64
import contextlib
import copy
import gzip
import itertools
import json
import math
import mimetypes
import os
import random
import re
import shutil
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from functools import cache, lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlencode

import graphql
import pytest

CATEGORIES = ("announcements", "general", "ideas", "polls", "q-a", "show-and-tell")
SCOPES = ("contents", "issues", "discussions", "actions", "pages")
SECONDARY = "You have exceeded a secondary rate limit. Please wait a few minutes."
DEPLOY_FAULTS = ("build failed", "deploy failed", "timed out")
CUT = "cut"  # in place of a status: the connection is dropped with no reply

# The part of GitHub's schema that we use. test_hubs.py compares it with the whole.
SCHEMA = """
scalar DateTime
scalar URI
enum DiscussionOrderField { CREATED_AT UPDATED_AT }
enum IssueState { CLOSED OPEN }
enum OrderDirection { ASC DESC }
enum ReactionContent { CONFUSED EYES HEART HOORAY LAUGH ROCKET THUMBS_DOWN THUMBS_UP }
enum ReportedContentClassifiers { OFF_TOPIC }
input DiscussionOrder { field: DiscussionOrderField! direction: OrderDirection! }

interface Node { id: ID! }
interface Actor { login: String! }
interface RepositoryOwner { login: String! }
type User implements Actor & RepositoryOwner { login: String! databaseId: Int }
type Organization implements Actor & RepositoryOwner { login: String! }
type Bot implements Actor { login: String! databaseId: Int }

type Query {
  viewer: User!
  rateLimit: RateLimit
  node(id: ID!): Node
  nodes(ids: [ID!]!): [Node]!
  repository(owner: String!, name: String!): Repository
}
type RateLimit { cost: Int! }
type Ref { name: String! }
type Repository implements Node {
  id: ID! databaseId: Int nameWithOwner: String! owner: RepositoryOwner! defaultBranchRef: Ref
  isPrivate: Boolean! hasIssuesEnabled: Boolean! hasDiscussionsEnabled: Boolean!
  discussionCategories(first: Int): DiscussionCategoryConnection!
  discussion(number: Int!): Discussion
  discussions(
    first: Int, after: String, orderBy: DiscussionOrder = {field: UPDATED_AT, direction: DESC}
  ): DiscussionConnection!
}
type Issue implements Node {
  id: ID! title: String! body: String! state: IssueState! repository: Repository!
  editor: Actor lastEditedAt: DateTime
}
type IssueComment implements Node { id: ID! }
type PullRequest implements Node { id: ID! }
type DiscussionCategory { id: ID! slug: String! }
type Discussion implements Node {
  id: ID! number: Int! title: String! body: String! url: URI! category: DiscussionCategory!
  author: Actor createdAt: DateTime! updatedAt: DateTime! editor: Actor lastEditedAt: DateTime
  locked: Boolean! reactionGroups: [ReactionGroup!]
  comments(first: Int, last: Int, after: String): DiscussionCommentConnection!
}
type DiscussionComment implements Node {
  id: ID! body: String! url: URI! discussion: Discussion replyTo: DiscussionComment
  author: Actor createdAt: DateTime! editor: Actor lastEditedAt: DateTime
  isMinimized: Boolean! deletedAt: DateTime reactionGroups: [ReactionGroup!]
  replies(first: Int, last: Int, after: String): DiscussionCommentConnection!
}
type Reaction { content: ReactionContent! }
type ReactionGroup {
  content: ReactionContent! reactors(first: Int): ReactorConnection! viewerHasReacted: Boolean!
}
union Reactor = Bot | Organization | User

type PageInfo { hasNextPage: Boolean! hasPreviousPage: Boolean! endCursor: String }
type ReactorConnection { nodes: [Reactor] totalCount: Int! }
type DiscussionCategoryConnection { nodes: [DiscussionCategory] }
type DiscussionConnection { nodes: [Discussion] pageInfo: PageInfo! }
type DiscussionCommentConnection { nodes: [DiscussionComment] pageInfo: PageInfo! totalCount: Int! }
"""
MUTATIONS = {  # the fields of each one's input, and those of its payload
    "createDiscussion": (
        "repositoryId: ID! categoryId: ID! title: String! body: String!",
        "discussion: Discussion",
    ),
    "addDiscussionComment": (
        "discussionId: ID! body: String! replyToId: ID",
        "comment: DiscussionComment",
    ),
    "updateDiscussion": ("discussionId: ID! title: String body: String", ""),
    "updateDiscussionComment": ("commentId: ID! body: String!", ""),
    "deleteDiscussion": ("id: ID!", ""),
    "deleteDiscussionComment": ("id: ID!", ""),
    "addReaction": ("subjectId: ID! content: ReactionContent!", "reaction: Reaction"),
    "removeReaction": ("subjectId: ID! content: ReactionContent!", ""),
    "minimizeComment": ("subjectId: ID! classifier: ReportedContentClassifiers!", ""),
    "unminimizeComment": ("subjectId: ID!", ""),
    "lockLockable": ("lockableId: ID!", ""),
    "unlockLockable": ("lockableId: ID!", ""),
    "updateRepository": (
        "repositoryId: ID! hasIssuesEnabled: Boolean hasDiscussionsEnabled: Boolean",
        "repository: Repository",
    ),
}


@cache
def schema():
    text = SCHEMA + "type Mutation\n"
    for name, (given, returned) in MUTATIONS.items():
        kind = name[0].upper() + name[1:]
        text += f"""
            extend type Mutation {{ {name}(input: {kind}Input!): {kind}Payload }}
            input {kind}Input {{ {given} }}
            type {kind}Payload {{ clientMutationId: String {returned} }}
        """
    return graphql.build_schema(text)


@pytest.fixture
def github(tmp_path_factory):
    with FakeGitHub(tmp_path_factory.mktemp("github")) as server:
        yield server


# What GitHub holds. A GraphQL field is the attribute of the same name in snake case.


class Refused(Exception):
    """An error as REST reports it; GraphQL turns the status into a type."""

    def __init__(self, status, message, headers=None):
        super().__init__(message)
        self.status, self.headers = status, headers or {}


@dataclass(eq=False)
class User:
    login: str  # assign to rename
    id: int
    typename: str = "User"  # or Bot, or Organization
    token: str = ""  # a classic token with the repo scope
    admins: list = field(default_factory=list)  # of an organization

    node_id = property(lambda self: f"U_{self.id}")
    database_id = property(lambda self: self.id)

    def rest(self):
        return {"login": self.login, "id": self.id, "node_id": self.node_id, "type": self.typename}


@dataclass
class Grant:
    """What a token may do. With `repo` it is an Actions or a fine-grained token."""

    user: User | None
    repo: "Repo | None" = None
    permissions: dict = field(default_factory=dict)


@dataclass
class Call:
    kind: str  # rest, graphql, git or pages
    method: str
    path: str
    line: str
    user: User | None
    body: object = None  # parsed JSON
    write: bool = False
    status: int | None = None
    points: int = 0  # what a GraphQL call was charged
    lost: bool = False  # whether the reply was lost, so that the caller never saw `status`


class _Lagging:
    """An object that keeps its past versions, so that a lagging read can return an old one.

    `earlier` holds its past versions, oldest first, each with the time until which it is shown.
    None is the version for the time before the object was created.
    """

    deleted = False

    def begin_history(self, github):
        self.github, self.live, self.earlier = github, self, []
        self._keep(lambda: None)

    def will_change(self):
        self._keep(self.frozen)

    def _keep(self, version):
        if seconds := self.github.next_lag():
            self.earlier.append((self.github.time() + seconds, version()))
            self.github.lagging.append(self)

    def lagged(self):
        """Returns what a lagging read finds: a past version, the object itself, or None."""
        for until, version in self.earlier:
            if self.github.time() < until:
                return version
        return None if self.deleted else self


class Run(_Lagging, dict):
    """A workflow's run, as REST gives it. A test ends one by assigning to its keys."""

    def __init__(self, github, fields):
        super().__init__(fields)
        self.begin_history(github)

    def frozen(self):
        return dict(self)

    def __setitem__(self, key, value):
        self.update({key: value})

    def __ior__(self, fields):
        self.update(fields)
        return self

    def update(self, *fields, **more):
        self.will_change()
        super().update(*fields, **more)


class _Node(_Lagging):
    """What Issues, Discussions and their comments have in common."""

    def _join(self, repo, prefix, author, body, created_at):
        self.begin_history(repo.github)
        self.departed = []  # its deleted comments or replies, which a lagging list still shows
        self.repo = self.repository = repo
        self.id = self.database_id = next(repo.github.ids)
        self.node_id = f"{prefix}_{self.id}"
        self.author, self.body, self.editor, self.last_edited_at = author, body, None, None
        self.created_at = self.updated_at = created_at or repo.github.now()
        self.touched = self.id
        repo.github.nodes[self.node_id] = self

    def frozen(self):
        version = copy.copy(self)
        version.comments = list(getattr(self, "comments", ()))
        version.reactions = {k: set(users) for k, users in getattr(self, "reactions", {}).items()}
        return version

    def _depart(self, holder):
        """Deletes this node. It stays in `holder.departed`, where lagging reads still find it."""
        self.will_change()
        self.deleted = True
        holder.departed.append(self)
        self.github.deleted_nodes[self.node_id] = self.github.nodes.pop(self.node_id)

    def touch(self):
        self.will_change()
        self._mark_updated()

    def _mark_updated(self):
        self.updated_at, self.touched = self.repo.github.now(), next(self.repo.github.ids)

    def edit(self, editor, body=None, title=None):
        self.will_change()
        if title is not None:
            self.title = title
        if body is not None:
            self.body, self.editor, self.last_edited_at = body, editor, self.repo.github.now()
        self._mark_updated()

    def rest(self):
        return {
            "id": self.id,
            "node_id": self.node_id,
            "html_url": self.url,
            "body": self.body or None,
            "user": self.author and self.author.rest(),
            "author_association": self.repo.association(self.author),
            "created_at": self.created_at,
            "updated_at": self.updated_at,
        }


class IssueComment(_Node):
    typename = "IssueComment"

    def __init__(self, issue, author, body):
        self._join(issue.repo, "IC", author, body, None)
        self.issue, self.url = issue, f"{issue.url}#issuecomment-{self.id}"

    def delete(self):
        self.issue.will_change()
        self.issue.comments.remove(self)
        self._depart(self.issue)


class Issue(_Node):
    def __init__(self, repo, author, title, body, labels, created_at, typename):
        self._join(repo, "I", author, body, created_at)
        self.number, self.title, self.typename = next(repo.numbers), title, typename
        self.labels, self.comments, self.locked = list(labels), [], False
        self.state, self.state_reason, self.closed_by = "open", None, None
        self.url = f"{repo.html_url}/issues/{self.number}"

    def comment(self, author, body):
        self.touch()
        self.comments.append(comment := IssueComment(self, author, body))
        return comment

    def close(self, by, reason="completed"):
        if self.state == "open":
            self.touch()
            self.state, self.state_reason, self.closed_by = "closed", reason, by

    def reopen(self):
        if self.state == "closed":
            self.touch()
            self.state, self.state_reason = "open", "reopened"

    def delete(self):
        del self.repo.issues[self.number]
        self._depart(self.repo)
        self.repo.gone[self.number] = Refused(410, "This issue was deleted")

    def transfer(self):
        """Moves it to some repository that the fake does not hold."""
        self.delete()
        elsewhere = {"Location": f"{self.repo.github.api_url}/repositories/0/issues/1"}
        self.repo.gone[self.number] = Refused(301, "Moved Permanently", elsewhere)

    def rest(self):
        return {
            **super().rest(),
            **({"pull_request": {"html_url": self.url}} if self.typename != "Issue" else {}),
            "number": self.number,
            "title": self.title,
            "state": self.state,
            "state_reason": self.state_reason,
            "closed_by": self.closed_by and self.closed_by.rest(),
            "labels": [{"name": name} for name in self.labels],
            "comments": len(self.comments),
            "locked": self.locked,
        }


class _Reactable(_Node):
    def react(self, user, content="THUMBS_UP"):
        """Adds a reaction. As on GitHub, `updated_at` does not change."""
        self.will_change()
        self.reactions.setdefault(content, set()).add(user)

    def unreact(self, user, content="THUMBS_UP"):
        self.will_change()
        self.reactions.get(content, set()).discard(user)


class Discussion(_Reactable):
    typename = "Discussion"

    def __init__(self, repo, author, title, body, category, created_at):
        self._join(repo, "D", author, body, created_at)
        self.number, self.title, self.category = next(repo.numbers), title, category
        self.comments, self.reactions, self.locked = [], {}, False
        self.url = f"{repo.html_url}/discussions/{self.number}"

    def comment(self, author, body, reply_to=None, created_at=None):
        """Adds a comment. A top-level one changes the thread's `updated_at`; a reply does not."""
        if reply_to and reply_to.reply_to:
            raise Refused(422, "Parent comment is already in a thread, cannot reply to it")
        comment = Comment(self, author, body, reply_to, created_at)
        (reply_to.replies if reply_to else self.comments).append(comment)
        if not reply_to:
            self.touch()
        return comment

    def lock(self, locked=True):
        """Locks or unlocks the thread. As on GitHub, `updated_at` does not change."""
        self.will_change()
        self.locked = locked

    def delete(self):
        del self.repo.discussions[self.number]
        self._depart(self.repo)
        # Its comments stay in its lists, so that a lagging read finds the thread as it was.
        for node in (*self.comments, *(r for c in self.comments for r in c.replies)):
            self.github.deleted_nodes[node.node_id] = self.github.nodes.pop(node.node_id)


class Comment(_Reactable):
    typename = "DiscussionComment"

    def __init__(self, discussion, author, body, reply_to, created_at):
        self._join(discussion.repo, "DC", author, body, created_at)
        self.id = self.node_id  # as a hub's messages name it
        self.discussion, self.reply_to, self.replies, self.reactions = discussion, reply_to, [], {}
        self.is_minimized, self.deleted_at = False, None
        self.url = f"{discussion.url}#discussioncomment-{self.database_id}"

    def minimize(self, hidden=True):
        self.will_change()
        self.is_minimized = hidden

    def delete(self):
        """Deletes the comment. If it has replies it stays, with no author and no text."""
        if self.replies:
            self.will_change()
            self.author, self.body, self.deleted_at = None, "", self.repo.github.now()
        else:
            (self.reply_to.replies if self.reply_to else self.discussion.comments).remove(self)
            self._depart(self.reply_to or self.discussion)

    def lagged(self):
        return super().lagged() if self.discussion.lagged() else None


class Repo:
    """A repository. A test may change its settings by assigning to any plain attribute."""

    typename = "Repository"

    def __init__(self, github, name, owner, private, issues, discussions, fork):
        self.github, self.name, self.owner, self.repo = github, name, owner, self
        self.id = self.database_id = next(github.ids)
        self.node_id = f"R_{self.id}"
        self.private, self.fork, self.default_branch = private, fork, "main"
        self.has_issues, self.has_discussions = issues and not fork, discussions and not fork
        self.issues, self.discussions, self.gone = {}, {}, {}  # by number
        self.departed = []  # deleted Issues and Discussions, which a lagging list still shows
        self.numbers = itertools.count(1)
        self.categories, self.collaborators = list(CATEGORIES), []
        self.actions_enabled, self.workflow_states, self.runs = True, {}, []
        self.run_outcome = {"status": "completed", "conclusion": "success"}
        self.actions_policy, self.interaction_limit, self.archived = {}, {}, False
        self.rules = []  # the types of the rulesets' rules for the default branch
        self.protected = False  # whether the default branch has classic protection
        self._unregistered = {}  # the blob of each workflow's file that GitHub has not noticed
        self.pages = None  # the Pages settings, once switched on
        self.site = None  # a directory to serve at `pages_url`
        self.one_deploy_a_commit = True
        self.deploys = []  # the commit and the outcome of each call of `deploy`
        self._deploy_faults, self._flaky = [], _Chance()
        self.rename(name)
        self.token = github.token(github.bot, self)  # as Actions would give it
        self.refusals = 0
        self.secret_patterns = []  # regular expressions for what push protection refuses
        self.scan_incomplete = False  # whether its refusals name only blobs
        self._path = github.root / f"{self.id}.git"
        self.greeting = None  # git's first reply to a fetch, which is the same each time

    def rename(self, name):
        """Renames the repository. The old name still works, as it does on GitHub."""
        self.name, self.html_url = name, f"{self.github.server_url}/{name}"
        self.url, self.pages_url = f"{self.html_url}.git", f"{self.github.server_url}/pages/{name}/"
        self.github.repos[name.lower()] = self

    def open_issue(self, author, title, body, labels=(), created_at=None, typename="Issue"):
        with self.github.lock:
            issue = Issue(self, author, title, body, labels, created_at, typename)
            self.issues[issue.number] = issue
        return issue

    def open_pull(self, author, title, body):
        return self.open_issue(author, title, body, typename="PullRequest")

    def discuss(self, author, title, body, category="general", created_at=None):
        with self.github.lock:
            discussion = Discussion(self, author, title, body, category, created_at)
            self.discussions[discussion.number] = discussion
        return discussion

    @property
    def path(self):
        """The bare repository. Made on first use, as most tests never need it."""
        with self.github.lock:
            if not self._path.exists():
                _git("init", "--bare", "--template=", "-b", self.default_branch, self._path)
                for allowed in ("allowFilter", "allowAnySHA1InWant"):  # for a partial clone
                    _git("-C", self._path, "config", f"uploadpack.{allowed}", "true")
        return self._path

    def url_with(self, token):
        return self.url.replace("://", f"://x-access-token:{token}@")

    def git(self, *args, stdin=b""):
        return _git("--git-dir", self.path, *args, stdin=stdin).decode().strip()

    def head(self, branch=None):
        """The branch's commit, or None."""
        ref = f"refs/heads/{branch or self.default_branch}"
        return self.git("for-each-ref", "--format=%(objectname)", ref) or None

    def read(self, path):
        """A file's text on the default branch, or None."""
        with contextlib.suppress(subprocess.CalledProcessError):
            return _git("--git-dir", self.path, "show", f"{self.default_branch}:{path}").decode()
        return None

    def commit(self, files, message="Edit on the web"):
        """Commits {path: text} to the default branch, and returns the new head."""

        def data(text):
            return f"data {len(text.encode())}\n{text}\n"

        script = f"commit refs/heads/{self.default_branch}\n"
        script += f"committer Web <web@example.com> {int(time.time())} +0000\n{data(message)}"
        script += f"from {head}\n" if (head := self.head()) else ""
        script += "".join(f"M 100644 inline {path}\n{data(text)}" for path, text in files.items())
        self.git("fast-import", "--quiet", stdin=script.encode())
        self.notice_workflows()
        return self.head()

    def refuse_pushes(self, times=1):
        """Refuses the next pushes as GitHub refuses the loser of a race."""
        self.refusals = times

    def add_run(self, file, event, title=None, **outcome):
        """Adds a run of a workflow. `title` is the value of the workflow's `run-name`."""
        run = {"id": (number := next(self.github.ids)), "path": f".github/workflows/{file}"}
        run |= {"event": event, "head_branch": self.default_branch, "head_sha": self.head()}
        run |= {
            "html_url": f"{self.html_url}/actions/runs/{number}",
            "display_title": title or file,
        }
        run |= {"created_at": self.github.now()} | self.run_outcome | outcome
        self.runs.append(Run(self.github, run))
        return self.runs[-1]

    def _workflow_blobs(self):
        listing = self.git("ls-tree", f"{self.default_branch}", ".github/workflows/")
        return {file: blob for blob, file in re.findall(r"blob (\w+)\t.*/(.+)", listing)}

    def unregister_workflows(self):
        """Makes each present workflow a 404 until a push changes that file, as in a fork."""
        self._unregistered = self._workflow_blobs()

    def notice_workflows(self):
        """Registers the workflows whose files have changed, and returns the names of the rest."""
        if self._unregistered:
            self._unregistered = dict(self._unregistered.items() & self._workflow_blobs().items())
        return set(self._unregistered)

    def spoil_deploys(self, *faults):
        """Gives the next calls of `deploy` these DEPLOY_FAULTS, one each."""
        assert set(faults) <= set(DEPLOY_FAULTS)
        self._deploy_faults += faults

    def flaky_deploys(self, chance, seed=0):
        """Gives each call of `deploy` this chance of one of DEPLOY_FAULTS."""
        self._flaky = _Chance(chance, seed, DEPLOY_FAULTS)

    def deploy(self, sha, build):
        """Does what a run of the Pages workflow does, and returns that run's conclusion.

        `sha` is the run's `head_sha`, by which Pages knows the deploy. `build()` returns the
        site's folder, or None where it has built nothing. The outcome is added to `deploys`:

            deployed        a copy of the folder is served
            nothing built   the run succeeds, and its deploy is skipped
            ignored         the commit was deployed before: success, and the old files stay
            build failed    `build` is not called, or else it raises and the error is passed on
            deploy failed   the commit may be deployed again
            timed out       the commit can never be deployed
            refused         a deploy of this commit has timed out before
        """
        fault = self._deploy_faults.pop(0) if self._deploy_faults else self._flaky.draw()
        outcome = "build failed"
        try:
            if fault != "build failed":
                outcome = self._take_site(sha, build(), fault)
        finally:
            self.deploys.append((sha, outcome))
        return "success" if outcome in ("deployed", "nothing built", "ignored") else "failure"

    def _take_site(self, sha, folder, fault):
        if folder is None:
            return "nothing built"
        if (sha, "timed out") in self.deploys:
            return "refused"
        if fault:
            return fault
        if self.one_deploy_a_commit and (sha, "deployed") in self.deploys:
            return "ignored"
        self.site = shutil.copytree(folder, self.github.root / f"site-{next(self.github.ids)}")
        return "deployed"

    def is_admin(self, user):
        return user is self.owner or user in self.owner.admins

    def association(self, user):
        if user is self.owner:
            return "OWNER"
        member = "MEMBER" if user in self.owner.admins else None
        return member or ("COLLABORATOR" if user in self.collaborators else "NONE")

    def may(self, grant, scope):
        """Whether a token has a maintainer's write access to a scope, or to `admin`."""
        if grant.repo and (grant.repo is not self or grant.permissions.get(scope) != "write"):
            return False
        helper = grant.user is self.github.bot or grant.user in self.collaborators
        return self.is_admin(grant.user) or (helper and scope != "admin")

    def require(self, grant, scope, anyone=False):
        """Refuses a token that may not write to `scope`. With `anyone`, any classic token may."""
        if not self.may(grant, scope) and (grant.repo or not anyone):
            holder = "integration" if grant.user is self.github.bot else "personal access token"
            lacking = f"Resource not accessible by {holder}"
            raise Refused(403, lacking if grant.repo else "Must have admin rights to Repository.")

    def visible_to(self, grant):
        inside = grant.repo is self if grant.repo else self.association(grant.user) != "NONE"
        return inside or not self.private

    def rest(self, grant):
        access = {"admin": self.may(grant, "admin"), "push": self.may(grant, "contents")}
        return {
            "id": self.id,
            "node_id": self.node_id,
            "name": self.name.partition("/")[2],
            "full_name": self.name,
            "owner": self.owner.rest(),
            "private": self.private,
            "visibility": "private" if self.private else "public",
            "fork": self.fork,
            "archived": self.archived,
            "html_url": self.html_url,
            "clone_url": self.url,
            "default_branch": self.default_branch,
            "has_issues": self.has_issues,
            "has_discussions": self.has_discussions,
            "has_pages": self.pages is not None,
            **({"permissions": {**access, "pull": True}} if grant.user else {}),
        }


class _Chance:
    """A seeded die. `draw` gives one of `faults` with the given chance, and otherwise None."""

    def __init__(self, chance=0, seed=0, faults=(True,)):
        self.chance, self.faults, self.random = chance, faults, random.Random(seed)

    def draw(self):
        return self.random.choice(self.faults) if self.random.random() < self.chance else None


def _git(*args, stdin=b"", env=None):
    clean = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", **(env or {})}
    command = ["git", "-c", "gc.auto=0", "-c", "receive.autogc=false", *map(str, args)]
    return subprocess.run(command, input=stdin, env=clean, capture_output=True, check=True).stdout


def _check_text(**texts):
    for name, text in texts.items():
        limit = 256 if name == "title" else 65_536
        if not isinstance(text, str) or not text.strip():
            raise Refused(422, f"{name} can't be blank")
        if len(text) > limit:
            raise Refused(422, f"{name} is too long (maximum is {limit} characters)")


# The server


class FakeGitHub:
    """The server, with its accounts, repositories, clock and faults."""

    def __init__(self, root):
        self.root, self.lock, self.ids = Path(root), threading.RLock(), itertools.count(100_001)
        self.users, self.repos, self.nodes, self.grants = [], {}, {}, {}
        self.bot = User("github-actions[bot]", 41898282, "Bot")
        self.ghost = User("ghost", 10137)
        self.answers = {}
        self.calls = []  # every request, in order of arrival
        self._hooks, self._budgets, self._crashes, self._skew = [], {}, [], 0
        self._hourly, self._hours, self._heaviest = {}, {}, (math.inf, None)
        self.clock = lambda: time.time()  # looked up at each call, so that a test may patch it
        self.lagging, self.deleted_nodes = [], {}  # both serve lagging reads
        self.lag(0)
        self._emptying, self._losing = _Chance(), _Chance()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.github = self
        self.server_url = f"http://127.0.0.1:{self._server.server_port}"
        self.api_url, self.graphql_url = (f"{self.server_url}/api/{v}" for v in ("v3", "graphql"))

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        # A bug in the fake is raised here, since a client would treat it as an outage and retry.
        if self._crashes:
            raise self._crashes[0]

    def user(self, login, typename="User"):
        """The account with this login, made if there is none."""
        if not (user := self.find_user(login)):
            self.users.append(user := User(login, next(self.ids), typename))
            user.token = self.token(user)
        return user

    def find_user(self, login):
        return next((user for user in self.users if user.login.lower() == login.lower()), None)

    def org(self, login, *admins):
        org = self.user(login, "Organization")
        org.admins += admins
        return org

    def repo(self, name, private=False, issues=True, discussions=True, fork=False):
        """The repository with this name, made (with its owner, and empty) if there is none."""
        if name.lower() not in self.repos:
            owner = self.user(name.partition("/")[0])
            repo = Repo(self, name, owner, private, issues, discussions, fork)
            self.repos[name.lower()] = self.nodes[repo.node_id] = repo
        return self.repos[name.lower()]

    def token(self, user, repo=None, **permissions):
        """Returns a new token for a user. With `repo`, it is valid only in that repository.

        It then has the given permissions, such as `contents="write"`, or else all SCOPES.
        """
        token = f"fake-token-{next(self.ids)}"
        self.grants[token] = Grant(user, repo, permissions or dict.fromkeys(SCOPES, "write"))
        return token

    def env(self, token, repo):
        return {
            "GITHUB_TOKEN": token,
            "GITHUB_REPOSITORY": getattr(repo, "name", repo),
            "GITHUB_API_URL": self.api_url,
            "GITHUB_GRAPHQL_URL": self.graphql_url,
            "GITHUB_SERVER_URL": self.server_url,
            "RAPPTERBOOK_WRITE_INTERVAL": "0",
        }

    def time(self):
        return self.clock() + self._skew

    def now(self):
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.time()))

    def advance(self, seconds):
        """Moves the clock that dates Issues and Discussions, and that ends lags and budgets."""
        self._skew += seconds

    def lag(self, seconds, most=None, seed=0, items=False):
        """Makes lists show each later write, of any kind, only after `seconds` on the fake's clock.

        With `most`, each write draws its own lag between the two, so a later item can show before
        an earlier one. One item's own changes still show in order. With `items`, reads of one item
        by number or id lag as the lists do. A write always acts on what is really there.
        """
        self._lag = seconds, seconds if most is None else most, random.Random(seed)
        self.items_lag = items

    def next_lag(self):
        """Draws a lag. A third are the minimum, a third up to 10 s more, and a third any length."""
        least, most, chance = self._lag
        return chance.uniform(least, chance.choice([least, min(most, least + 10), most]))

    def catch_up(self):
        """Shows every write so far, without moving the clock. Later writes lag as before."""
        with self.lock:
            while self.lagging:
                self.lagging.pop().earlier.clear()

    def empty_lists(self, chance, seed=0):
        """Gives each read this chance that every list in its reply is empty."""
        self._emptying = _Chance(chance, seed)

    def lose_replies(self, chance, seed=0):
        """Gives each write or push this chance of taking effect but getting a 502 or no reply."""
        self._losing = _Chance(chance, seed, (CUT, 502))

    @property
    def api_calls(self):
        return [call for call in self.calls if call.kind in ("rest", "graphql")]

    @property
    def writes(self):
        """API calls that tried to write, whether or not they succeeded."""
        return [call for call in self.api_calls if call.write]

    @property
    def points(self):
        """GraphQL points charged so far, to everyone."""
        return sum(call.points for call in self.calls)

    def limit(self, user=None, *, rest=math.inf, graphql=math.inf, writes=math.inf):
        """Sets what is left of this hour's rate limits, for one user or as a budget for all.

        With no arguments it starts a fresh hour.
        """
        if user is None:
            self._budgets.clear(), self._hours.clear()
        self._budgets[user] = {"rest": rest, "graphql": graphql, "writes": writes}

    def hourly(self, user=None, *, rest=1000, graphql=1000, writes=500):
        """Gives a user rate limits that renew each hour. The defaults are the Actions bot's."""
        self._hourly[user or self.bot] = {"rest": rest, "graphql": graphql, "writes": writes}
        self._hours.pop(user or self.bot, None)

    def budget(self, user):
        """Returns a user's remaining budget, and the seconds until it is renewed.

        The user's hour begins with its first call.
        """
        now = self.time()
        if user in self._hourly and now >= self._hours.get(user, 0):
            self._budgets[user], self._hours[user] = dict(self._hourly[user]), now + 3600
        endless = dict.fromkeys(("rest", "graphql", "writes"), math.inf)
        left = self._budgets.get(user) or self._budgets.get(None) or endless
        return left, self._hours.get(user, now + 3600) - now

    def give_up_above(self, connections, how=502):
        """Fails each GraphQL query that could open more than this many connections.

        `how` is the HTTP status of the failure, or "RESOURCE_LIMITS_EXCEEDED".
        """
        self._heaviest = connections, 413 if how == _ERROR_TYPES[413] else how

    def weigh(self, connections):
        if connections > self._heaviest[0]:
            raise Refused(self._heaviest[1], "This query could not be answered in time")

    def before(self, match, callback, times=1, skip=0):
        """Runs `callback(call)` before the request takes effect."""
        self._hook("before", match, callback, times, skip)

    def after(self, match, callback, times=1, skip=0):
        """Runs `callback(call)` once the request has taken effect, before the reply is sent."""
        self._hook("after", match, callback, times, skip)

    def fail(self, match, status=502, times=1, skip=0, message="Server Error", headers=None):
        """Answers with an error, and does nothing."""
        self._hook("fail", match, Refused(status, message, headers), times, skip)

    def answer(self, operation, data):
        """Answers the named GraphQL operation with `data`, for a query that SCHEMA would refuse."""
        self.answers[operation] = data

    def lose_reply(self, match, times=1, skip=0, status=CUT):
        """Does what was asked, then drops the connection or answers with `status`."""
        self._hook("lose", match, status, times, skip)

    def empty_list(self, match, times=1, skip=0):
        """Answers as if there were no Issues, Discussions, comments or runs to list."""
        self._hook("empty", match, True, times, skip)

    def throttle(self, match, retry_after=None, times=1, skip=0):
        """Refuses the next matching calls with GitHub's secondary rate limit."""
        headers = {} if retry_after is None else {"Retry-After": retry_after}
        self.fail(match, 403, times, skip, SECONDARY, headers)

    def too_quickly(self, match=lambda call: call.write, times=1, skip=0):
        self.fail(match, 422, times, skip, "was submitted too quickly")

    def clear_hooks(self):
        self._hooks.clear()

    def _hook(self, stage, match, action, times, skip):
        test = match if callable(match) else lambda call: re.search(match, call.line)
        self._hooks.append(
            SimpleNamespace(stage=stage, test=test, action=action, times=times, skip=skip)
        )

    def _due(self, call):
        due = {"before": [], "fail": [], "after": [], "lose": [], "empty": []}
        for hook in self._hooks:
            if hook.times > 0 and hook.test(call):
                hook.skip -= 1
                if hook.skip < 0:
                    hook.times -= 1
                    due[hook.stage].append(hook.action)
        if call.write and (how := self._losing.draw()):
            due["lose"].append(how)
        if not call.write and call.kind in ("rest", "graphql") and self._emptying.draw():
            due["empty"].append(True)
        return due

    def serve(self, method, target, headers, body):
        """Handles one request. Returns (status, headers, bytes), or None for a lost reply."""
        path, _, query = target.partition("?")
        kinds = {"/api/graphql": _GraphQL, "/api/v3/": _Rest, "/pages/": _Pages, "": _Git}
        kind = next(kind for prefix, kind in kinds.items() if path.startswith(prefix))
        exchange = kind(self, method, path, query, headers, body)
        with self.lock:
            self.calls.append(call := exchange.call)
            due = self._due(call)
        exchange.lists_are_empty = bool(due["empty"])
        # Callbacks run without the lock, so that one can make a whole competing run.
        for callback in due["before"]:
            callback(call)
        try:
            if due["fail"]:
                raise due["fail"][0]
            reply = exchange.respond()
        except Refused as error:
            reply = exchange.refuse(error)
        call.status = reply[0]
        for callback in due["after"]:
            callback(call)
        if not due["lose"]:
            return reply
        call.lost, status = True, due["lose"][0]
        return None if status == CUT else exchange.refuse(Refused(status, "Server Error"))


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # tests kill their clients
            super().handle()

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
            if len(body) < size:
                raise ConnectionError
        else:
            body = b""
            while size := int(self.rfile.readline().strip() or b"0", 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        return gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body

    def do_GET(self):
        github, body = self.server.github, self._body()
        try:
            reply = github.serve(self.command, self.path, self.headers, body)
        except Exception as error:
            github._crashes.append(error)
            reply = 500, {}, repr(error).encode()
        if reply is None:
            self.close_connection = True
            return
        self.send_response(reply[0])
        for name, value in {**reply[1], "Content-Length": len(reply[2])}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply[2])

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET


class _Exchange:
    """One request. A subclass describes it (`describe`), then answers it (`respond`)."""

    def __init__(self, github, method, path, query, headers, body):
        self.github, self.method, self.path, self.raw_query = github, method, path, query
        self.query, self.headers, self.raw, self.extra = dict(parse_qsl(query)), headers, body, {}
        scheme, _, self.token = headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "basic":
            self.token = base64.b64decode(self.token).decode().partition(":")[2]
        self.grant = github.grants.get(self.token, Grant(None))
        self.user, self.body = self.grant.user, None
        if path.startswith("/api/"):
            with contextlib.suppress(ValueError):
                self.body = json.loads(body or b"{}")
        kind, line, write = self.describe()
        self.call = Call(kind, method, self.path, line, self.user, self.body, write)

    def json(self, status, value):
        headers = {"Content-Type": "application/json; charset=utf-8", **self.extra}
        return status, headers, b"" if status == 204 else json.dumps(value).encode()

    def refuse(self, error):
        self.extra.update(error.headers)
        if error.status >= 500:
            return error.status, {"Content-Type": "text/html"}, f"<h1>{error}</h1>".encode()
        if error.status == 422:
            errors = [{"code": "custom", "message": str(error)}]
            return self.json(422, {"message": "Validation Failed", "errors": errors})
        return self.json(error.status, {"message": str(error)})

    def admit(self, cost, needs_token):
        if not self.user and (self.token or needs_token):
            raise Refused(401, "Bad credentials" if self.token else "Requires authentication")
        if not isinstance(self.body, dict):
            raise Refused(400, "Problems parsing JSON")
        (budget, wait), kind = self.github.budget(self.user), self.call.kind
        spent, budget[kind] = budget[kind] <= 0, max(budget[kind] - cost, 0)
        self.extra["X-RateLimit-Remaining"] = min(budget[kind], 5000)
        if whole := self.github._hourly.get(self.user):
            self.extra["X-RateLimit-Used"] = whole[kind] - budget[kind]
        self.extra["X-RateLimit-Reset"] = int(time.time() + wait)
        if spent:
            raise Refused(403 if kind == "rest" else 429, "API rate limit exceeded")
        if self.call.write and budget["writes"] <= 0:
            raise Refused(403, SECONDARY)
        budget["writes"] -= self.call.write

    def find_repo(self, name):
        repo = self.github.repos.get(name.lower())
        return repo if repo and repo.visible_to(self.grant) else None

    def listed(self, items, departed=(), kind=object):
        """Returns the items as a lagging list shows them, with any of `kind` deleted too lately."""
        if self.lists_are_empty:
            return []
        every = [*items, *(item for item in departed if isinstance(item, kind))]
        return [version for item in every if (version := item.lagged())]

    def looked_up(self, item):
        """Returns the version of an item that a request for it finds, or None if it finds none."""
        if item and self.github.items_lag and not self.call.write:
            return item.lagged()
        return item if item and item.node_id in self.github.nodes else None

    def numbered(self, repo, kind, number):
        held = repo.issues if kind is Issue else repo.discussions
        departed = (i for i in repo.departed if isinstance(i, kind) and i.number == number)
        return self.looked_up(held.get(number) or next(departed, None))


class _Pages(_Exchange):
    def describe(self):
        return "pages", f"PAGES {self.path.removeprefix('/pages')}", False

    def respond(self):
        parts = unquote(self.path).split("/")[2:]
        repo = self.github.repos.get("/".join(parts[:2]).lower())
        if not repo or not repo.site or ".." in parts:
            raise Refused(404, "Not Found")
        if (file := Path(repo.site, *parts[2:])).is_dir():
            if parts[-1]:
                return 301, {"Location": f"{self.path}/"}, b""
            file /= "index.html"
        if not file.is_file():
            raise Refused(404, "Not Found")
        kind = mimetypes.guess_type(file.name)[0] or "application/octet-stream"
        return 200, {"Content-Type": kind, "Access-Control-Allow-Origin": "*"}, file.read_bytes()


class _Git(_Exchange):
    def describe(self):
        found = re.fullmatch(r"/([^/]+/[^/]+?)(?:\.git)?(/info/refs|/git-[a-z-]+)", self.path)
        self.name, self.rest = found.groups() if found else ("", self.path)
        self.pushing = "git-receive-pack" in self.rest + self.raw_query
        # Before a large push, git probes with an empty one.
        if self.pushing and self.method == "POST" and self.raw != b"0000":
            return "git", f"PUSH {self.name}", True
        fetch = self.query.get("service") == "git-upload-pack"
        return "git", f"FETCH {self.name}" if fetch else f"GIT {self.name}{self.rest}", False

    def respond(self):
        repo = self.find_repo(self.name)
        if not self.user and (self.token or self.pushing or not repo):
            return 401, {"WWW-Authenticate": 'Basic realm="GitHub"'}, b""
        if not repo:
            return 404, {"Content-Type": "text/plain"}, b"Repository not found."
        if self.pushing and not repo.may(self.grant, "contents"):
            denied = f"Permission to {repo.name}.git denied to {self.user.login}."
            return 403, {"Content-Type": "text/plain"}, denied.encode()
        with self.github.lock:
            if self.call.write and repo.refusals > 0:
                repo.refusals -= 1
                return self.lost_race()
        if self.call.write and "pull_request" in repo.rules:
            said = [f"error: GH013: Repository rule violations found for {self.update()[2]}."]
            said.append("- Changes must be made through a pull request.")
            return self.rejection("push declined due to repository rule violations", said)
        if self.call.write and repo.secret_patterns and (found := self.secrets(repo)):
            return self.protection(repo, found)
        if self.call.line.startswith("FETCH") and self.headers["Git-Protocol"] == "version=2":
            # This version's first reply names no commit. Keeping it spares three processes.
            status, headers, body = repo.greeting = repo.greeting or self.backend(repo)
            return status, dict(headers), body
        reply = self.backend(repo)
        if self.call.write and not repo.head():  # the first branch pushed becomes the default
            for ref in repo.git("for-each-ref", "--format=%(refname)", "refs/heads").split()[:1]:
                repo.default_branch = ref.removeprefix("refs/heads/")
                repo.git("symbolic-ref", "HEAD", ref)
        if self.call.write:
            repo.notice_workflows()
        return reply

    def update(self):
        """A push's old commit, new commit and ref."""
        found = re.search(rb"([0-9a-f]{40}) ([0-9a-f]{40}) ([^\0]+)\0", self.raw)
        return [part.decode() for part in found.groups()]

    def lost_race(self):
        old, _, ref = self.update()
        return self.rejection(f"cannot lock ref '{ref}': is at {'f' * 40} but expected {old}")

    def secrets(self, repo):
        """Returns the commit, file, line and blob of each secret that the pushed commits add."""
        if (start := self.raw.find(b"0000PACK")) < 0:
            return []
        with tempfile.TemporaryDirectory(dir=self.github.root) as quarantine:
            env = {"GIT_DIR": str(repo.path), "GIT_OBJECT_DIRECTORY": quarantine}
            env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = str(repo.path / "objects")
            _git("unpack-objects", "-q", stdin=self.raw[start + 4 :], env=env)
            new = self.update()[1], "--not", "--all"
            shape = "--format=commit %H", "--unified=0", "--no-prefix", "--full-index"
            patch = _git("log", *shape, *new, env=env)
        found, commit, path, number, blob = [], "", "", None, ""
        for line in patch.decode(errors="replace").split("\n"):
            if line.startswith(("commit ", "diff ")):
                commit, number = line[7:] if line[0] == "c" else commit, None
            elif hunk := re.match(r"@@ \S+ \+(\d+)", line):
                number = int(hunk[1])
            elif blobs := re.match(r"index \w+\.\.(\w+)", line):
                blob = blobs[1]
            elif number is None:
                path = line.removeprefix("+++ ").rstrip("\t")
            elif line.startswith("+"):
                if any(re.search(pattern, line[1:]) for pattern in repo.secret_patterns):
                    found.append((commit, path, number, blob))
                number += 1
        return found

    def protection(self, repo, found):
        """Push protection's refusal, laid out as public transcripts of it are."""
        said = [
            f"error: GH013: Repository rule violations found for {self.update()[2]}.",
            "",
            "- GITHUB PUSH PROTECTION",
            f"  {'—' * 41}",
            "    Resolve the following violations before pushing again",
            "",
            "    - Push cannot contain secrets",
        ]
        for commit, path, number, blob in found[:5]:  # GitHub too names only a few
            said += ["", f"      —— Some Provider's Key {'—' * 31}", "       locations:"]
            if repo.scan_incomplete:
                said += [f"         - blob id: {blob}"]
            else:
                said += [f"         - commit: {commit}", f"           path: {path}:{number}"]
            said += ["", f"       {repo.html_url}/security/secret-scanning/unblock-secret/1"]
        if repo.scan_incomplete:
            said += [
                "",
                f"    ——[ WARNING ]{'—' * 41}",
                "     Scan incomplete: This push was large and we didn't finish on time.",
                "         git rev-list --objects --all | grep blobid",
            ]
        return self.rejection("push declined due to repository rule violations", said)

    def rejection(self, reason, said=()):
        def packet(data):
            return b"%04x%s" % (len(data) + 4, data)

        remarks = b"".join(packet(f"\2{line}\n".encode()) for line in said)
        report = packet(b"unpack ok\n") + packet(f"ng {self.update()[2]} {reason}\n".encode())
        kind = {"Content-Type": "application/x-git-receive-pack-result"}
        return 200, kind, remarks + packet(b"\1" + report + b"0000") + b"0000"

    def backend(self, repo):
        env = {
            "GIT_PROJECT_ROOT": str(repo.path.parent),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "PATH_INFO": f"/{repo.path.name}{self.rest}",
            "QUERY_STRING": self.raw_query,
            "REQUEST_METHOD": self.method,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REMOTE_USER": self.user.login if self.user else "",
        }
        try:
            output = _git("http-backend", stdin=self.raw, env=env)
        except subprocess.CalledProcessError as error:  # as when the pusher was killed midway
            raise Refused(500, error.stderr.decode()) from None
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return int(headers.pop("Status", "200")[:3]), headers, body


_ROUTES = []


def _route(methods, pattern):
    """Registers a REST handler. A ~ in the pattern stands for a repository's path."""

    def register(function):
        expanded = pattern.replace("~", r"/(?:repos/[^/]+/[^/]+|repositories/\d+)")
        _ROUTES.append((methods.split(), re.compile(expanded), function))
        return function

    return register


class _Rest(_Exchange):
    def describe(self):
        self.path = self.path.removeprefix("/api/v3")
        target = f"{self.path}?{self.raw_query}".rstrip("?")
        return "rest", f"{self.method} {target}", self.method not in ("GET", "HEAD")

    def respond(self):
        with self.github.lock:
            self.admit(1, self.call.write)
            self.repo = self.locate()
            for methods, pattern, function in _ROUTES:
                if self.method in methods and (found := pattern.fullmatch(self.path)):
                    return self.json(*function(self, *found.groups()))
        raise Refused(404, "Not Found")

    def locate(self):
        if not (found := re.match(r"/repos/([^/]+/[^/]+)|/repositories/(\d+)", self.path)):
            return None
        name = found[1] or getattr(self.github.nodes.get(f"R_{found[2]}"), "name", "")
        if not (repo := self.find_repo(name)):
            raise Refused(404, "Not Found")
        return repo

    def page(self, items):
        size, page = min(int(self.query.get("per_page", 30)), 100), int(self.query.get("page", 1))
        # Like GitHub's, the links name the repository by id, so they cannot be guessed.
        path = re.sub(r"^/repos/[^/]+/[^/]+", f"/repositories/{self.repo.id}", self.path)
        rels = {"prev": page > 1 and page - 1, "next": page * size < len(items) and page + 1}
        if links := [
            f'<{self.github.api_url}{path}?{urlencode({**self.query, "page": to})}>; rel="{rel}"'
            for rel, to in rels.items()
            if to
        ]:
            self.extra["Link"] = ", ".join(links)
        return 200, [item.rest() for item in items[(page - 1) * size : page * size]]

    @_route("GET", "/user")
    def whoami(self):
        if not self.user:
            raise Refused(401, "Requires authentication")
        if self.user is self.github.bot:
            raise Refused(403, "Resource not accessible by integration")
        if not self.grant.repo:
            self.extra["X-OAuth-Scopes"] = "repo, workflow"
        return 200, self.user.rest()

    @_route("GET", "/users/([^/]+)")
    def account(self, login):
        if not (user := self.github.find_user(login)):
            raise Refused(404, "Not Found")
        return 200, user.rest()

    @_route("POST", "/(?:user|orgs/([^/]+))/repos")
    def create_repo(self, org):
        owner = self.github.find_user(org) if org else self.user
        if not owner or (org and owner.typename != "Organization"):
            raise Refused(404, "Not Found")
        if self.grant.repo or (org and self.user not in owner.admins):
            raise Refused(403, "You need admin access before adding a repository.")
        if (name := f"{owner.login}/{self.body['name']}").lower() in self.github.repos:
            raise Refused(422, "name already exists on this account")
        private, issues = self.body.get("private", False), self.body.get("has_issues", True)
        repo = self.github.repo(name, private, issues, self.body.get("has_discussions", False))
        return 201, repo.rest(self.grant)

    @_route("GET PATCH", "~")
    def repository(self):
        if self.call.write:
            self.repo.require(self.grant, "admin")
            for key in {"has_issues", "private", "default_branch"} & set(self.body):
                setattr(self.repo, key, self.body[key])
        return 200, self.repo.rest(self.grant)

    def need_issues(self):
        if not self.repo.has_issues:
            raise Refused(410, "Issues are disabled for this repo")

    def find_issue(self, number):
        self.need_issues()
        if not (issue := self.numbered(self.repo, Issue, int(number))):
            raise self.repo.gone.get(int(number), Refused(404, "Not Found"))
        return issue

    @_route("GET", "~/issues")
    def list_issues(self):
        state, since = self.query.get("state", "open"), self.query.get("since", "")
        issues = self.listed(self.repo.issues.values(), self.repo.departed, Issue)
        issues = [issue for issue in issues if state in (issue.state, "all")]
        if "creator" in self.query:
            issues = [i for i in issues if i.author is self.github.find_user(self.query["creator"])]
        order = _ORDERS[f"{self.query.get('sort', 'created').upper()}_AT"]
        issues.sort(key=order, reverse=self.query.get("direction") != "asc")
        return self.page([issue for issue in issues if issue.updated_at >= since])

    @_route("POST", "~/issues")
    def create_issue(self):
        self.need_issues()
        self.repo.require(self.grant, "issues", anyone=True)
        title, body = self.body.get("title"), self.body.get("body")
        _check_text(title=title, **({"body": body} if str(body or "").strip() else {}))
        labels = self.body.get("labels", []) if self.repo.may(self.grant, "issues") else []
        return 201, self.repo.open_issue(self.user, title, body, labels).rest()

    @_route("GET PATCH", r"~/issues/(\d+)")
    def issue(self, number):
        issue = self.find_issue(number)
        if self.call.write:
            self.repo.require(self.grant, "issues", anyone=issue.author is self.user)
            if texts := {key: self.body[key] for key in ("title", "body") if key in self.body}:
                _check_text(**texts)
                issue.edit(self.user, **texts)
            reason = self.body.get("state_reason") or "completed"
            if reason not in ("completed", "not_planned", "duplicate", "reopened"):
                raise Refused(422, "state_reason is invalid")
            if self.body.get("state") == "closed":
                issue.close(self.user, reason)
            elif self.body.get("state") == "open":
                issue.reopen()
        return 200, issue.rest()

    @_route("GET POST", r"~/issues/(\d+)/comments")
    def issue_comments(self, number):
        issue = self.find_issue(number)
        if not self.call.write:
            comments = self.listed(issue.live.comments, issue.departed)
            return self.page(sorted(comments, key=lambda comment: comment.id))
        self.repo.require(self.grant, "issues", anyone=not issue.locked)
        _check_text(body=self.body.get("body"))
        return 201, issue.comment(self.user, self.body["body"]).rest()

    @_route("GET POST PUT", "~/pages")
    def pages(self):
        repo = self.repo
        if self.call.write:
            repo.require(self.grant, "admin")
        if self.method == "POST":
            if repo.pages:
                raise Refused(409, "GitHub Pages is already enabled.")
            repo.pages = {"build_type": "legacy"}
        if not repo.pages:
            raise Refused(404, "Not Found")
        repo.pages.update(self.body)
        status = {"GET": 200, "POST": 201, "PUT": 204}[self.method]
        return status, {"html_url": repo.pages_url, "public": True, **repo.pages}

    @_route("GET PUT", "~/actions/permissions")
    def actions(self):
        self.repo.require(self.grant, "admin")
        if self.call.write:
            self.repo.actions_enabled = self.body["enabled"]
            return 204, None
        usual = {"enabled": self.repo.actions_enabled, "allowed_actions": "all"}
        return 200, usual | self.repo.actions_policy

    @_route("GET", "~/actions/permissions/selected-actions")
    def selected_actions(self):
        self.repo.require(self.grant, "admin")
        return 200, {"github_owned_allowed": self.repo.actions_policy["github_owned_allowed"]}

    @_route("GET", "~/interaction-limits")
    def interaction_limits(self):
        self.repo.require(self.grant, "admin")
        if self.repo.private:
            raise Refused(405, "Interaction limits cannot be set for private repositories.")
        return 200, self.repo.interaction_limit

    @_route("GET", "~/rules/branches/(.+)")
    def rules(self, _):
        return 200, [{"type": kind} for kind in self.repo.rules]

    @_route("GET", "~/branches/(.+)")
    def branch(self, name):
        return 200, {"name": name, "protection": {"enabled": self.repo.protected}}

    @_route("GET", "~/actions/workflows/([^/]+)")
    def workflow(self, file):
        path = f".github/workflows/{file}"
        if self.repo.read(path) is None or file in self.repo.notice_workflows():
            raise Refused(404, "Not Found")
        state = self.repo.workflow_states.get(file, "disabled_fork" if self.repo.fork else "active")
        return 200, {"name": file, "path": path, "state": state}

    @_route("PUT", "~/actions/workflows/([^/]+)/enable")
    def enable(self, file):
        self.repo.require(self.grant, "actions")
        self.workflow(file)
        self.repo.workflow_states[file] = "active"
        return 204, None

    @_route("POST", "~/actions/workflows/([^/]+)/dispatches")
    def dispatch(self, file):
        repo, branch = self.repo, self.body.get("ref", "").removeprefix("refs/heads/")
        repo.require(self.grant, "actions")
        if self.workflow(file)[1]["state"] != "active" or not repo.actions_enabled:
            raise Refused(422, "Cannot trigger a 'workflow_dispatch' on a disabled workflow")
        if not branch or not (head := repo.head(branch)):
            raise Refused(422, f"No ref found for: {branch}")
        repo.add_run(file, "workflow_dispatch", head_branch=branch, head_sha=head)
        return 204, None

    @_route("GET", "~/actions(?:/workflows/([^/]+))?/runs")
    def runs(self, file):
        wanted = {key: self.query[key] for key in ("head_sha", "event") if key in self.query}
        wanted |= {"path": self.workflow(file)[1]["path"]} if file else {}
        runs = [run for run in self.listed(self.repo.runs)[::-1] if wanted.items() <= run.items()]
        size = int(self.query.get("per_page", 30))
        return 200, {"total_count": len(runs), "workflow_runs": runs[:size]}


# GraphQL

_ORDERS = {
    "CREATED_AT": lambda node: [node.created_at, node.database_id],
    "UPDATED_AT": lambda node: [node.updated_at, node.touched],
}
_ERROR_TYPES = {
    403: "FORBIDDEN",
    404: "NOT_FOUND",
    413: "RESOURCE_LIMITS_EXCEEDED",
    422: "UNPROCESSABLE",
    429: "RATE_LIMITED",
}


@lru_cache(maxsize=256)
def _document(text):
    try:
        document = graphql.parse(text)
    except graphql.GraphQLError as error:
        return None, [error]
    return document, graphql.validate(schema(), document)


@cache
def _snake(name):
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def _connection(items, key, descending=False, first=None, last=None, after=None):
    """Returns one page of items. A cursor holds a sort key, so it survives changes to the list."""
    total = items = sorted(items, key=key, reverse=descending)
    if after:
        try:
            mark = json.loads(base64.b64decode(after))
        except ValueError:
            raise Refused(422, f"`{after}` does not appear to be a valid cursor.") from None
        items = [i for i in items if (key(i) < mark if descending else key(i) > mark)]
    nodes = items[-last:] if last else items[:first]
    page = SimpleNamespace(
        has_next_page=not last and len(nodes) < len(items),
        has_previous_page=bool(last) and len(nodes) < len(items),
        end_cursor=base64.b64encode(json.dumps(key(nodes[-1])).encode()).decode()
        if nodes
        else None,
    )
    return SimpleNamespace(nodes=nodes, total_count=len(total), page_info=page)


class _GraphQL(_Exchange):
    """A method named `Type_field` or `any_field` resolves that field; attributes do the rest."""

    def describe(self):
        text = self.body.get("query", "") if isinstance(self.body, dict) else ""
        self.document, self.invalid = _document(text)
        self.operation = self.document and graphql.get_operation_ast(self.document)
        self.name = self.operation and self.operation.name and self.operation.name.value
        if not self.operation:
            return "graphql", "GRAPHQL", False
        names = [self.operation, *self.operation.selection_set.selections]
        line = " ".join(["GRAPHQL", *(n.name.value for n in names if getattr(n, "name", None))])
        return "graphql", line, self.operation.operation.value == "mutation"

    def refuse(self, error):
        if error.status in (413, 422, 429):
            return self.json(200, {"errors": [self.report(error)]})
        return super().refuse(error)

    def report(self, error, path=None):
        return {"type": _ERROR_TYPES[error.status], "message": str(error), "path": path}

    def respond(self):
        with self.github.lock:
            fetches, nodes = (0, 0) if self.invalid else self.cost(self.operation, 1)
            self.price = max(1, (fetches + 50) // 100)
            self.admit(self.price, True)
            self.call.points = self.price
            self.github.weigh(fetches)
            if nodes > 500_000:
                raise Refused(422, f"This query requests up to {nodes:,} possible nodes")
            if self.invalid and (data := self.github.answers.get(self.name)):
                return self.json(200, {"data": data})
            if self.invalid:
                return self.json(200, {"errors": [error.formatted for error in self.invalid]})
            result = graphql.execute_sync(
                schema(),
                self.document,
                variable_values=self.body.get("variables"),
                field_resolver=self.resolve,
                type_resolver=lambda value, *_: value.typename,
            )
        errors = {"errors": list(map(self.explain, result.errors))} if result.errors else {}
        return self.json(200, {"data": result.data, **errors})

    def explain(self, error):
        if isinstance(error.original_error, Refused):
            return self.report(error.original_error, error.path)
        if error.path:  # the fake's own fault, such as a field that it does not model
            raise error
        return error.formatted

    def cost(self, node, parents):
        """The connections that a selection could open, and the nodes that it could return.

        GitHub's documentation can be read two ways, and this is the costlier one. A connection that
        asks only for `totalCount` costs as much as any other, and what is selected under
        `nodes(ids:)` is charged once for each id.
        """
        children = list(self.fields(node))
        size = self.size(node, children)
        opens = size or any(child.name.value == "totalCount" for child in children)
        many = size or len(self.argument(node, "ids") or "1")
        costs = [self.cost(child, parents * many) for child in children]
        costs.append((parents if opens else 0, parents * (size or 0)))
        return tuple(map(sum, zip(*costs, strict=True)))

    def fields(self, node):
        """The fields directly under a node, its fragments spread out."""
        for child in node.selection_set.selections if node.selection_set else ():
            if child.kind == "field":
                yield child
            elif child.kind == "inline_fragment":
                yield from self.fields(child)
            else:
                named = (d for d in self.document.definitions if d.kind == "fragment_definition")
                yield from self.fields(next(d for d in named if d.name.value == child.name.value))

    def argument(self, node, *names):
        given = [
            each for each in getattr(node, "arguments", None) or () if each.name.value in names
        ]
        variables = self.body.get("variables")
        return graphql.value_from_ast_untyped(given[0].value, variables) if given else None

    def size(self, node, children):
        size = self.argument(node, "first", "last")
        if isinstance(size, int):
            if not 1 <= size <= 100:
                raise Refused(422, f"Requesting {size} records exceeds the limit of 100")
            return size
        if node is not self.operation and any(child.name.value == "nodes" for child in children):
            raise Refused(422, "You must provide a `first` or `last` value to paginate")
        return None

    def resolve(self, source, info, **arguments):
        name = _snake(info.field_name)
        for prefix in (info.parent_type.name, "any"):
            if method := getattr(self, f"{prefix}_{name}", None):
                result = method(source, **arguments)
                # A payload is never null, though most hold nothing that we ask for.
                return result or SimpleNamespace() if prefix == "Mutation" else result
        return getattr(source, _ALIASES.get(name, name))

    def find(self, node_id, *kinds):
        node = self.github.nodes.get(node_id) or self.github.deleted_nodes.get(node_id)
        node = node if isinstance(node, Repo) else self.looked_up(node)
        if node and node.repo.visible_to(self.grant) and isinstance(node, kinds or object):
            return node
        raise Refused(404, f"Could not resolve to a node with the global id of '{node_id}'")

    def Query_viewer(self, _):
        return self.user

    def Query_rate_limit(self, _):
        return SimpleNamespace(cost=self.price)

    def Query_node(self, _, id):
        return self.find(id)

    def Query_nodes(self, _, ids):
        def attempt(node_id):
            try:
                return self.find(node_id)
            except Refused as error:
                return error  # the executor reports it, and puts null in its place

        if len(ids) > 100:
            raise Refused(422, "You may not provide more than 100 node ids")
        return [attempt(node_id) for node_id in ids]

    def Query_repository(self, _, owner, name):
        if repo := self.find_repo(f"{owner}/{name}"):
            return repo
        raise Refused(404, f"Could not resolve to a Repository with the name '{owner}/{name}'.")

    def Bot_login(self, bot):
        return bot.login.removesuffix("[bot]")

    def any_author(self, node):
        return None if node.author is self.github.ghost else node.author

    def any_editor(self, node):
        return None if node.editor is self.github.ghost else node.editor

    def any_body(self, node):
        return node.body or ""

    def Issue_state(self, issue):
        return issue.state.upper()

    def Repository_default_branch_ref(self, repo):
        exists = repo._path.exists() and repo.head()
        return SimpleNamespace(name=repo.default_branch) if exists else None

    def category(self, repo, slug):
        return SimpleNamespace(node_id=f"DIC_{repo.id}_{slug}", slug=slug)

    def Repository_discussion_categories(self, repo, **paging):
        categories = [self.category(repo, s) for s in repo.categories if repo.has_discussions]
        return _connection(categories, lambda each: repo.categories.index(each.slug), **paging)

    def Repository_discussions(self, repo, orderBy, **paging):
        items = self.listed(repo.discussions.values(), repo.departed, Discussion)
        items = items if repo.has_discussions else []
        descending = orderBy["direction"] == "DESC"
        return _connection(items, _ORDERS[orderBy["field"]], descending, **paging)

    def Repository_discussion(self, repo, number):
        if repo.has_discussions and (discussion := self.numbered(repo, Discussion, number)):
            return discussion
        raise Refused(404, f"Could not resolve to a Discussion with the number of {number}.")

    def Discussion_category(self, discussion):
        return self.category(discussion.repo, discussion.category)

    def Discussion_comments(self, discussion, **paging):
        comments = self.listed(discussion.live.comments, discussion.departed)
        return _connection(comments, _ORDERS["CREATED_AT"], **paging)

    def DiscussionComment_replies(self, comment, **paging):
        replies = self.listed(comment.replies, comment.departed)
        return _connection(replies, _ORDERS["CREATED_AT"], **paging)

    def any_reaction_groups(self, node):
        """Omits the empty groups that GitHub lists, which would slow listings several times."""
        return [
            SimpleNamespace(
                content=content,
                users=users,
                viewer_has_reacted=self.user in users,
            )
            for content, users in node.reactions.items()
        ]

    def ReactionGroup_reactors(self, group, first=None):
        return _connection(group.users, lambda user: [user.id], first=first)

    def may_discuss(self, repo, anyone=True):
        repo.require(self.grant, "discussions", anyone)
        if not repo.has_discussions:
            raise Refused(403, "Discussions are not enabled for this repository")

    def may_join(self, subject):
        discussion = getattr(subject, "discussion", subject)
        self.may_discuss(discussion.repo)
        if discussion.locked and not discussion.repo.may(self.grant, "discussions"):
            raise Refused(422, "Discussion is locked")

    def changeable(self, node_id, kind, by_author=False):
        """Returns a node if the caller is a maintainer or, with `by_author`, the node's author."""
        node = self.find(node_id, kind)
        self.may_discuss(node.repo, anyone=by_author and node.author is self.user)
        return node

    def Mutation_create_discussion(self, _, input):
        repo = self.find(input["repositoryId"], Repo)
        slug = input["categoryId"].removeprefix(f"DIC_{repo.id}_")
        self.may_discuss(repo, anyone=slug != "announcements")
        if slug not in repo.categories:
            raise Refused(404, "Could not resolve to a DiscussionCategory")
        _check_text(title=input["title"], body=input["body"])
        made = repo.discuss(self.user, input["title"], input["body"], slug)
        return SimpleNamespace(discussion=made)

    def Mutation_add_discussion_comment(self, _, input):
        discussion = self.find(input["discussionId"], Discussion)
        self.may_join(discussion)
        parent = self.find(input["replyToId"], Comment) if input.get("replyToId") else None
        if parent and parent.discussion is not discussion:
            raise Refused(422, "Parent comment does not belong to the discussion")
        _check_text(body=input["body"])
        return SimpleNamespace(comment=discussion.comment(self.user, input["body"], parent))

    def Mutation_update_discussion(self, _, input):
        texts = {key: input[key] for key in ("title", "body") if key in input}
        discussion = self.changeable(input["discussionId"], Discussion, by_author=True)
        _check_text(**texts)
        discussion.edit(self.user, **texts)

    def Mutation_update_discussion_comment(self, _, input):
        comment = self.changeable(input["commentId"], Comment, by_author=True)
        _check_text(body=input["body"])
        comment.edit(self.user, input["body"])

    def Mutation_delete_discussion(self, _, input):
        """Only a maintainer may delete a Discussion. GitHub's roles do not let its author."""
        self.changeable(input["id"], Discussion).delete()

    def Mutation_delete_discussion_comment(self, _, input):
        self.changeable(input["id"], Comment, by_author=True).delete()

    def Mutation_add_reaction(self, _, input):
        self.may_join(subject := self.find(input["subjectId"], Discussion, Comment))
        subject.react(self.user, input["content"])
        return SimpleNamespace(reaction=SimpleNamespace(content=input["content"]))

    def Mutation_remove_reaction(self, _, input):
        self.may_join(subject := self.find(input["subjectId"], Discussion, Comment))
        subject.unreact(self.user, input["content"])

    def Mutation_minimize_comment(self, _, input):
        self.changeable(input["subjectId"], Comment).minimize()

    def Mutation_unminimize_comment(self, _, input):
        self.changeable(input["subjectId"], Comment).minimize(False)

    def Mutation_lock_lockable(self, _, input):
        self.changeable(input["lockableId"], Discussion).lock()

    def Mutation_unlock_lockable(self, _, input):
        self.changeable(input["lockableId"], Discussion).lock(False)

    def Mutation_update_repository(self, _, input):
        repo = self.find(input["repositoryId"], Repo)
        repo.require(self.grant, "admin")
        repo.has_issues = input.get("hasIssuesEnabled", repo.has_issues)
        repo.has_discussions = input.get("hasDiscussionsEnabled", repo.has_discussions)
        return SimpleNamespace(repository=repo)

    def any_client_mutation_id(self, _):
        return None


_ALIASES = {
    "id": "node_id",
    "name_with_owner": "name",
    "is_private": "private",
    "has_issues_enabled": "has_issues",
    "has_discussions_enabled": "has_discussions",
}
