"""`python -m weightlib`, which torchrun can start."""

import sys

from weightlib.cli import main

if __name__ == "__main__":
    sys.exit(main())
