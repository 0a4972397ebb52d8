"""Exports of version 1. Their manifest has no seal, so it is checked against all that it names."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxvars._export import ASSETS, MANIFEST, program_files
from jaxvars._storage.errors import corrupt

_VERSION_1_FIELDS = {"format", "version", "jax", "functions", "assets", "files"}


def as_version_1(data: bytes) -> dict[str, Any] | None:
    """The content, if it is of version 1 and its parts agree."""
    try:
        content = json.loads(data)
        functions, files = content["functions"], content["files"]
        programs = list(program_files(functions).values())
        is_sound = (
            content.keys() == _VERSION_1_FIELDS
            and content["version"] == 1
            and [entry["file"] for entry in functions.values()] == programs
            and all(isinstance(entry["weights"], list) for entry in functions.values())
            and files.keys() == {*programs, *(f"{ASSETS}/{name}" for name in content["assets"])}
            and all(len(size_and_checksum) == 2 for size_and_checksum in files.values())
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return content if is_sound else None


def check_weights(
    folder: Path,
    functions: Mapping[str, list[str]],
    programs: Mapping[str, Any],
    weights: Mapping[str, np.ndarray],
) -> None:
    """Refuse a manifest whose names do not fit the programs and the saved weights.

    An export holds just the weights that it uses. So a name that has turned into another leaves
    one of them unused, unless functions share it.
    """

    def fits(name: str, used: list[str]) -> bool:
        (wanted, *_), _ = programs[name].in_tree.unflatten(programs[name].in_avals)
        return [x.shape for x in wanted] == [weights[x].shape for x in used]

    listed = {name for used in functions.values() for name in used}
    if listed != weights.keys() or not all(fits(*x) for x in functions.items()):
        raise corrupt(folder / MANIFEST, "does not name the weights that were saved")
