"""`python -m guarded`, and so `torchrun -m guarded run train.py`."""

import sys

from guarded.cli import main

if __name__ == "__main__":
    sys.exit(main())
