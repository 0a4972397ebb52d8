"""The error for a damaged run. It stands apart from the others, which must not import JAX."""

from jaxvars._train.support.errors import ConfigError
from jaxvars.checkpoint._integrity import CorruptCheckpoint


class DamagedFile(ConfigError, CorruptCheckpoint):
    """A file of a run is missing, cut short or changed. The message names it."""
