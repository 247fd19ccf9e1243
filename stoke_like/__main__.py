"""`python -m stoke_like` is the `stoke-like` command."""

import sys

from stoke_like.cli import main

if __name__ == "__main__":
    sys.exit(main())
