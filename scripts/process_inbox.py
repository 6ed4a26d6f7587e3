#!/usr/bin/env python3
"""Applies or refuses each delta in the inbox, and commits the state where git tracks it."""

from rappterbook.operate import script

if __name__ == "__main__":
    raise SystemExit(script("process_inbox", __doc__))
