"""`export.json`, which says what an export holds and lets every byte of it be checked."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from jaxvars._export import ASSETS, MANIFEST, VERSION, WEIGHTS, program_files
from jaxvars._export.migrations import as_version_1
from jaxvars._storage import folders
from jaxvars._storage.errors import check_version
from jaxvars._storage.files import write_whole
from jaxvars._storage.integrity import record_files, seal, unseal
from jaxvars.checkpoint._inner import MANIFEST as WEIGHTS_MANIFEST


class Uses(NamedTuple):
    """The variables of one function's program, by name."""

    #: Those that it takes, as a list before its arguments.
    weights: list[str]
    #: Those of them whose new values it returns. If there are any, it returns `(result, values)`.
    writes: list[str]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of `export.json` in `folder`."""

    folder: Path
    #: What `locate` gave for this file, which tells it from the next export's.
    stamp: object
    #: The version of JAX that made the programs.
    jax: str
    #: In the order of the programs' files.
    functions: dict[str, Uses]
    assets: list[str]
    files: dict[str, list[int]]

    def program(self, name: str) -> Path:
        return self.folder / program_files(self.functions)[name]


def write_manifest(folder: Path, functions: Mapping[str, Uses], assets: list[str]) -> None:
    """Finish the export in `folder`, and force it to the disk."""
    programs = program_files(functions)
    # The weights' own manifest holds their checksums, so listing it ties them to this export.
    weights = f"{WEIGHTS}/{WEIGHTS_MANIFEST}"
    names = [*programs.values(), *(f"{ASSETS}/{x}" for x in assets), weights]
    content = {
        "format": "jaxvars export",
        "version": VERSION,
        "jax": jax.__version__,
        "functions": {
            name: {"file": programs[name], **uses._asdict()} for name, uses in functions.items()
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
    content = as_version_1(data) or unseal(file, data)
    check_version(file, content["version"], VERSION)
    functions = {
        name: Uses(entry["weights"], entry["writes"] if content["version"] > 2 else [])
        for name, entry in content["functions"].items()
    }
    return Manifest(folder, stamp, content["jax"], functions, content["assets"], content["files"])


def lists_all_files(folder: Path) -> bool:
    """Whether `folder` holds only an export, even a damaged one, so that it may be replaced."""
    try:
        listed = json.loads((folder / MANIFEST).read_bytes())["files"]
    except (OSError, ValueError, LookupError, TypeError):
        return False
    files = (x.relative_to(folder) for x in folder.rglob("*") if x.is_file())
    return all(x.as_posix() in listed or x.parts[0] in (MANIFEST, WEIGHTS) for x in files)
