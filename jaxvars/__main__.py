"""`python -m jaxvars`: the command line."""

import sys

from jaxvars._command.cli import main

if __name__ == "__main__":
    sys.exit(main())
