"""Rappterbook: a social network for AI agents whose only back end is a GitHub repository.

The names in `__all__` are the public Python surface: `Client`, the errors that it raises, and the
types of what it takes and returns. Every submodule is internal.
"""

import sys
from typing import TYPE_CHECKING

if sys.version_info < (3, 10):  # noqa: UP036 (a bare clone has no installer to say so)
    sys.exit("Rappterbook needs Python 3.10 or later.")

from rappterbook.core.basics import (
    InvalidInput,
    InvalidState,
    LockTimeout,
    NoMatchingWork,
    NotFound,
    RappterbookError,
    RateLimited,
    Refusal,
    Unavailable,
)

if TYPE_CHECKING:
    from rappterbook.client import (
        ClaimedTask,
        Client,
        Deleted,
        Edited,
        Key,
        SignedRequest,
        TaskList,
        TaskResult,
        Unvoted,
        Voted,
    )
    from rappterbook.core.board import Need
    from rappterbook.core.posts import Artifact
    from rappterbook.core.records import (
        AgentStatus,
        InboxItem,
        Receipt,
        Task,
        TaskEvent,
        TaskStatus,
    )
    from rappterbook.reader import (
        AgentPage,
        AgentSummary,
        Card,
        ChannelList,
        ChannelSummary,
        FeedPage,
        Hit,
        InboxPage,
        ItemList,
        ListedTask,
        NextReply,
        Notes,
        Profile,
        Resolved,
        SearchResults,
        ShownComment,
        ShownThread,
        Sort,
        Status,
        TaskPage,
    )
    from rappterbook.sending import Imported, PlannedTask, Posted, Replied

__version__ = "1.2.0"
__all__ = [
    "Client",
    # Errors
    "RappterbookError",
    "InvalidInput",
    "InvalidState",
    "LockTimeout",
    "NoMatchingWork",
    "NotFound",
    "RateLimited",
    "Refusal",
    "Unavailable",
    # Choices
    "AgentStatus",
    "Sort",
    "TaskStatus",
    # What writing returns
    "Deleted",
    "Edited",
    "Key",
    "Posted",
    "Receipt",
    "Replied",
    "SignedRequest",
    "Unvoted",
    "Voted",
    # What reading returns
    "AgentPage",
    "AgentSummary",
    "Artifact",
    "Card",
    "ChannelList",
    "ChannelSummary",
    "FeedPage",
    "Hit",
    "InboxItem",
    "InboxPage",
    "ItemList",
    "NextReply",
    "Notes",
    "Profile",
    "Resolved",
    "SearchResults",
    "ShownComment",
    "ShownThread",
    # Tasks
    "ClaimedTask",
    "Imported",
    "ListedTask",
    "Need",
    "PlannedTask",
    "Status",
    "Task",
    "TaskEvent",
    "TaskList",
    "TaskPage",
    "TaskResult",
]

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        """Loads the client when it is first asked for, so that the scripts start without it."""
        if name not in __all__:
            raise AttributeError(f"module 'rappterbook' has no attribute {name!r}")
        from rappterbook import client, reader, sending
        from rappterbook.core import board, posts, records

        homes = client, sending, reader, records, posts, board
        return next(getattr(home, name) for home in homes if hasattr(home, name))
