"""`python -m jaxvars`: the command line."""

import sys

from jaxvars._train.cli import main

if __name__ == "__main__":
    sys.exit(main())
