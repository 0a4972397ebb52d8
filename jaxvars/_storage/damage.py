"""The error for a damaged run. It stands apart from the others, which must not import JAX."""

from jaxvars._storage.integrity import CorruptCheckpoint
from jaxvars._support.reported import ConfigError


class DamagedFile(ConfigError, CorruptCheckpoint):
    """A file of a run is missing, cut short or changed. The message names it."""
