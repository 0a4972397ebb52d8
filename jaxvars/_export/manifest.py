"""`export.json`, which says what an export holds and lets every byte of it be checked."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._export import ASSETS, FUNCTIONS, MANIFEST, VERSION, WEIGHTS
from jaxvars._storage import folders
from jaxvars._storage.errors import check_version, corrupt
from jaxvars._storage.files import write_whole
from jaxvars._storage.integrity import record_files, seal, unseal
from jaxvars.checkpoint._inner import MANIFEST as WEIGHTS_MANIFEST

_VERSION_1_FIELDS = {"format", "version", "jax", "functions", "assets", "files"}


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of `export.json` in `folder`."""

    folder: Path
    #: What `locate` gave for this file, which tells it from the next export's.
    stamp: object
    #: The version of JAX that made the programs.
    jax: str
    #: The names of the weights that each function takes, in the order of the programs' files.
    functions: dict[str, list[str]]
    assets: list[str]
    files: dict[str, list[int]]

    def program(self, name: str) -> Path:
        return self.folder / FUNCTIONS / str(list(self.functions).index(name))


def write_manifest(folder: Path, functions: Mapping[str, list[str]], assets: list[str]) -> None:
    """Finish the export in `folder`, and force it to the disk."""
    programs = _program_files(functions)
    # The weights' own manifest holds their checksums, so listing it ties them to this export.
    weights = f"{WEIGHTS}/{WEIGHTS_MANIFEST}"
    names = [*programs, *(f"{ASSETS}/{x}" for x in assets), weights]
    content = {
        "format": "jaxvars export",
        "version": VERSION,
        "jax": jax.__version__,
        "functions": {
            name: {"file": file, "weights": weights}
            for file, (name, weights) in zip(programs, functions.items(), strict=True)
        },
        "assets": assets,
        "files": record_files(folder, names),
    }
    write_whole(folder / MANIFEST, seal(content, indent=1))


def locate(path: Path) -> tuple[Path, object]:
    """The folder that holds the export of `path` now, and its stamp, or None if there is none."""
    return folders.locate(path, MANIFEST)


def read_manifest(folder: Path, stamp: object) -> Manifest:
    file = folder / MANIFEST
    data = file.read_bytes()
    content = _as_version_1(data) or unseal(file, data)
    check_version(file, content["version"], VERSION)
    functions = {name: entry["weights"] for name, entry in content["functions"].items()}
    return Manifest(folder, stamp, content["jax"], functions, content["assets"], content["files"])


def _as_version_1(data: bytes) -> dict[str, Any] | None:
    """The content, if it is of version 1 and its parts agree. That version has no seal."""
    try:
        content = json.loads(data)
        functions, files = content["functions"], content["files"]
        programs = _program_files(functions)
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


def _program_files(functions: Mapping[str, Any]) -> list[str]:
    return [f"{FUNCTIONS}/{number}" for number in range(len(functions))]


def check_weights(
    manifest: Manifest, programs: Mapping[str, Any], weights: Mapping[str, np.ndarray]
) -> None:
    """Refuse a manifest whose names do not fit the programs and the saved weights.

    Version 1 has no checksum of these names. But an export holds just the weights that it uses, so
    a name that has turned into another leaves one of them unused, unless functions share it.
    """

    def fits(name: str, used: list[str]) -> bool:
        (wanted, *_), _ = programs[name].in_tree.unflatten(programs[name].in_avals)
        return [x.shape for x in wanted] == [weights[x].shape for x in used]

    listed = {name for used in manifest.functions.values() for name in used}
    if listed != weights.keys() or not all(fits(*x) for x in manifest.functions.items()):
        raise corrupt(manifest.folder / MANIFEST, "does not name the weights that were saved")


def lists_all_files(folder: Path) -> bool:
    """Whether `folder` holds only an export, even a damaged one, so that it may be replaced."""
    try:
        listed = json.loads((folder / MANIFEST).read_bytes())["files"]
    except (OSError, ValueError, LookupError, TypeError):
        return False
    files = (x.relative_to(folder) for x in folder.rglob("*") if x.is_file())
    return all(x.as_posix() in listed or x.parts[0] in (MANIFEST, WEIGHTS) for x in files)
