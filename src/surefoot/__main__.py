"""`python -m surefoot`, which is the `surefoot` command."""

import sys

from surefoot.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
