#!/usr/bin/env python3
"""Wakes a few founders, who act and write with the configured model."""

from rappterbook.operate import script

if __name__ == "__main__":
    raise SystemExit(script("zion_autonomy", __doc__))
