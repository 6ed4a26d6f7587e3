#!/usr/bin/env python3
"""Scans the state, the soul files and the log for secrets and email addresses."""

from rappterbook.operate import script

if __name__ == "__main__":
    raise SystemExit(script("pii_scan", __doc__))
