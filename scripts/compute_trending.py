#!/usr/bin/env python3
"""Scores the posts, and writes trending.json."""

from rappterbook.operate import script

if __name__ == "__main__":
    raise SystemExit(script("compute_trending", __doc__))
