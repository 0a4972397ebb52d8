"""The two files of PEFT's folder."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxvars._storage.files import replacing, sync_file
from jaxvars._storage.rereading import retrying
from jaxvars.checkpoint._inner import SUFFIX, SafetensorsSource

CONFIG, TENSORS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
#: Every tensor's name starts with this.
PREFIX = "base_model.model."


def folder_of(path: Path) -> Path | None:
    """PEFT's folder, if `path` is one or one of its files."""
    folder = path.parent if path.name in (CONFIG, TENSORS, PICKLE) and not path.is_dir() else path
    if (folder / CONFIG).is_file() or (folder / PICKLE).is_file():
        return folder
    names = SafetensorsSource(folder / TENSORS).entries if (folder / TENSORS).is_file() else ()
    return folder if any(name.startswith(PREFIX) for name in names) else None


def load(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config's fields, and the tensors."""
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{folder / CONFIG} is missing, and only it has the adapter's scale. Copy it too."
        )
    if not (folder / TENSORS).is_file() and (folder / PICKLE).is_file():
        raise ValueError(
            f"{folder / PICKLE} is a pickle, which can run code, so jaxvars does not read it. Load "
            "it with PEFT, and write it again with `save_pretrained(safe_serialization=True)`."
        )

    def attempt() -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        source = SafetensorsSource(folder / TENSORS)
        return _fields(folder / CONFIG), source.read(source.entries)

    return retrying(attempt)


def _fields(file: Path) -> dict[str, Any]:
    try:
        if isinstance(fields := json.loads(file.read_bytes()), dict):
            return fields
        why = f"it holds a {type(fields).__name__}"
    except (ValueError, RecursionError) as error:
        why = str(error)
    raise ValueError(f"{file} is not a JSON object: {why}. Use a copy of it, or save it again.")


def save(folder: Path, fields: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """Replace the two files, and leave all others alone."""
    import safetensors.numpy

    if folder.name.endswith(SUFFIX) or folder.is_file():
        raise ValueError(f"PEFT's format is a folder, but {folder} names a file. Pass a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(fields, indent=2).encode() + b"\n"
    tensors = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    # In the Hub's cache the files are links to blobs, which other revisions share.
    with replacing(folder / CONFIG, through_link=False) as config:
        config.write_bytes(text)
        with replacing(folder / TENSORS, through_link=False) as draft:
            draft.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
            for file in (config, draft):  # A full disk must show while the old files are whole.
                sync_file(file)
            # A kill between the two renames must not leave new factors with the old scale.
            with contextlib.suppress(FileNotFoundError):
                if (folder / CONFIG).read_bytes() != text:
                    (folder / CONFIG).unlink()
