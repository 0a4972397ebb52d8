"""The errors for stored files that cannot be read."""

from pathlib import Path

from jaxvars._support.reported import ConfigError


class CorruptCheckpoint(ValueError):
    """A file of a checkpoint is missing, cut short or changed. The message names it."""


class DamagedFile(ConfigError, CorruptCheckpoint):
    """A file of a run is missing, cut short or changed. The message names it."""


class LaterFormat(ValueError):
    """A later release wrote this."""


def corrupt(path: Path, what: str) -> CorruptCheckpoint:
    return CorruptCheckpoint(
        f"{path} {what}, so it is damaged and cannot be used. Use a copy of it, or an earlier save."
    )


def check_version(file: Path, version: int, newest: int) -> None:
    """Refuse a file whose format is later than `newest`."""
    if version > newest:
        raise LaterFormat(
            f"{file} has format version {version}, but this jaxvars reads versions up to {newest}. "
            "Upgrade jaxvars."
        )
