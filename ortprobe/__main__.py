"""`python -m ortprobe`."""

import sys

from ortprobe.commands import main

if __name__ == "__main__":
    sys.exit(main())
