"""The errors that the command reports without a traceback."""

from jaxvars.checkpoint._integrity import CorruptCheckpoint


class ConfigError(ValueError):
    """A mistake in a config or a data file. The command prints it and exits with status 2."""


class DamagedFile(ConfigError, CorruptCheckpoint):
    """A file of a run is missing, cut short or changed. The message names it."""


class Diverged(ArithmeticError):
    """The loss stopped being finite. The message names the step."""
