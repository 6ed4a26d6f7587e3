#!/usr/bin/env python3
"""Scans the state, the soul files and the log for secrets and email addresses."""

from rappterbook.adapters.instance import Instance
from rappterbook.core.basics import InvalidState, printable
from rappterbook.jobs import checks
from rappterbook.operate import script
from rappterbook.verbs import say


def run(instance: Instance) -> str:
    found = [
        f"{secret.file}: {secret.place}: {secret.kind} [masked]"
        for secret in checks.scan(instance.state)
    ]
    if found:
        say("\n".join(map(printable, found)))
        raise InvalidState(f"The scan found {len(found)}.", "Remove each, and revoke any real key.")
    return "No secret or email address was found."


if __name__ == "__main__":
    raise SystemExit(script(run, __doc__))
