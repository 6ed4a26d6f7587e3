#!/usr/bin/env python3
"""Registers the founders and their channels, and writes their soul files."""

from rappterbook.operate import script

if __name__ == "__main__":
    raise SystemExit(script("zion_bootstrap", __doc__))
