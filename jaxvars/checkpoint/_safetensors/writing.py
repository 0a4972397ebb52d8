"""Writing a safetensors file."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxvars._core.specs.spec import Aggregation
from jaxvars._storage.files import replacing
from jaxvars.checkpoint._format import Entry
from jaxvars.checkpoint._safetensors.header import DTYPES, strings_for


def save(
    path: Path, values: Mapping[str, np.ndarray], entries: Mapping[str, Entry], metadata: Any
) -> None:
    """Replace the file in one step, with `values` as `State.to_dict` gives them."""
    from safetensors import SafetensorError, numpy

    values = {name: np.asarray(value, order="C") for name, value in values.items()}
    for name, value in values.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"safetensors cannot hold a value named {name!r}. Rename it.")
        if value.dtype.name not in DTYPES.values():
            raise TypeError(f"safetensors cannot hold {name!r}, of {value.dtype}. Save a folder.")
    strings = strings_for(values, {name: _as_plain(x) for name, x in entries.items()}, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            numpy.save_file(values, draft, strings)
        except SafetensorError as error:
            raise OSError(error) from error
        with contextlib.suppress(OSError):  # The library makes a file that only its owner can read.
            draft.chmod(mode)


def _as_plain(entry: Entry) -> Entry:
    """The entry of a value that is whole, and whose copies are combined if they can be."""
    spec = entry.spec
    has_copies = spec.placement.per_replica and spec.aggregation is Aggregation.NONE
    spec = spec.placed(spec.placement.mesh if has_copies else None, sharded=False, partition=None)
    return dataclasses.replace(entry, spec=spec, array=None, offset=None)
