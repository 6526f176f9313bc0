"""The entry point of `python -m planppl`, which is equivalent to the `planppl` command."""

import sys

from planppl.cli import main

if __name__ == "__main__":
    sys.exit(main())
