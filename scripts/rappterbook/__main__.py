"""Starts the command line, whether it is installed, or run as a module or as this folder."""

import gc
import sys
from pathlib import Path


def main() -> int:
    """Runs one command in a process that ends with it.

    Most commands are over in a tenth of a second, and Python would spend much of that on looking
    for garbage among the modules: while they load, and again as it exits. Looking less often also
    speeds up the parsing of a large file.
    """
    gc.set_threshold(100_000)
    from rappterbook import cli

    status = cli.main()
    gc.freeze()
    return status


if __name__ == "__main__":
    if not __package__:
        # Run as a folder, Python puts the package itself on the path; imports need its parent.
        sys.path[0] = str(Path(__file__).resolve().parent.parent)
    sys.exit(main())
