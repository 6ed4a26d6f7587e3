#!/usr/bin/env python3
"""Reads an issues event from standard input or GITHUB_EVENT_PATH, and queues its delta."""

from rappterbook.operate import script

if __name__ == "__main__":
    raise SystemExit(script("process_issues", __doc__))
