"""Version 1 of jaxvars' metadata. It has no seal, and of each tensor only a checksum."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxvars.checkpoint._migrations import upgraded_manifest


def from_version_1(own: Mapping[str, Any], forms: Mapping[str, list[Any]]) -> dict[str, Any]:
    """The metadata as it is laid out today, given the dtype and the shape of each tensor."""
    if own["version"] != 1:
        raise ValueError("Every later version has a seal.")
    tensors = {name: [*forms[name], checksum] for name, checksum in own["crc32"].items()}
    return {**upgraded_manifest(own), "tensors": tensors}


def as_summed(value: np.ndarray, version: int) -> np.ndarray:
    """Version 1 summed a big-endian array before its bytes were swapped for the file."""
    return value.byteswap() if version == 1 else value
