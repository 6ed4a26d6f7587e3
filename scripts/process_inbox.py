#!/usr/bin/env python3
"""Applies or refuses each delta in the inbox, and commits the state where git tracks it."""

from rappterbook.adapters.settings import Instance
from rappterbook.jobs import inbox
from rappterbook.operate import script


def run(instance: Instance, no_commit: bool) -> str:
    with inbox.changing(instance, not no_commit) as store:
        inbox.apply(store, instance.policy(), store.now)
    return inbox.report(store.entries)


if __name__ == "__main__":
    raise SystemExit(script(run, __doc__, "--no-commit"))
