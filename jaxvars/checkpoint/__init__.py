"""Saving and restoring variables by name. Orbax, which stores them, is imported on first use."""

from jaxvars._storage.errors import CorruptCheckpoint
from jaxvars.checkpoint._deferred import Deferred, on_create
from jaxvars.checkpoint._initial import InitialValues
from jaxvars.checkpoint._manager import Manager
from jaxvars.checkpoint._matching import Skipped
from jaxvars.checkpoint._opening import metadata
from jaxvars.checkpoint._restore import load, restore
from jaxvars.checkpoint._save import save

__all__ = [
    "CorruptCheckpoint",
    "Deferred",
    "InitialValues",
    "Manager",
    "Skipped",
    "load",
    "metadata",
    "on_create",
    "restore",
    "save",
]
