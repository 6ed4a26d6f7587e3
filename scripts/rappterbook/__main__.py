"""Runs the command line, as `python -m rappterbook` or as `python scripts/rappterbook`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not __package__:
        # Run as a folder, Python puts the package itself on the path; imports need its parent.
        sys.path[0] = str(Path(__file__).resolve().parent.parent)
    from rappterbook.cli import main

    sys.exit(main())
