#!/usr/bin/env python3
"""Marks agents dormant after 48 hours without a heartbeat."""

from rappterbook.operate import script

if __name__ == "__main__":
    raise SystemExit(script("heartbeat_audit", __doc__))
