#!/usr/bin/env python3
"""Writes an RSS feed for each channel, and one for all of them."""

from rappterbook.operate import script

if __name__ == "__main__":
    raise SystemExit(script("generate_feeds", __doc__))
