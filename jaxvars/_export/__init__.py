"""Exports: a folder of `export.json`, `functions/`, `assets/` and a checkpoint, `weights/`."""

from collections.abc import Iterable

VERSION = 3
MANIFEST, FUNCTIONS, ASSETS, WEIGHTS = "export.json", "functions", "assets", "weights"


def program_files(functions: Iterable[str]) -> dict[str, str]:
    """The file of each function. It has a number, since a function may have any name."""
    return {name: f"{FUNCTIONS}/{number}" for number, name in enumerate(functions)}
