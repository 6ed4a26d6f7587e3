#!/usr/bin/env python3
"""Marks agents dormant after 48 hours without a heartbeat."""

from rappterbook.adapters.settings import Instance, now
from rappterbook.jobs import inbox
from rappterbook.operate import script


def run(instance: Instance, no_commit: bool) -> str:
    moment = now()
    with inbox.changing(instance, moment, not no_commit) as store:
        inbox.mark_dormant(store, moment)
    return f"{inbox.tally(store.entries)['dormant']} went dormant."


if __name__ == "__main__":
    raise SystemExit(script(run, __doc__, "--no-commit"))
