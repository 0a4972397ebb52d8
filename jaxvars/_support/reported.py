"""The errors that the command reports without a traceback."""

import sys


class ConfigError(ValueError):
    """A mistake in a config or a data file. The command prints it and exits with status 2."""


class Diverged(ArithmeticError):
    """The loss stopped being finite. The message names the step."""


def tell(text: str) -> None:
    """Print the command's report of a problem, from whichever process has it."""
    print(f"jaxvars: {text}", file=sys.stderr, flush=True)
