"""Telling whether some arrays are the ones that a run saw before, from a few numbers."""

import functools
import hashlib
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

#: Of an array with more elements than this, only evenly spaced rows are read.
_MOST = 2**27
#: About this many elements are read at a time. It is prime, so no row's length is in step with it.
_SLAB = 65521
#: How far rounding may move each array's share of a sketch.
_TOLERANCE = 1e-5


def sketch(tree: Any) -> dict[str, Any]:
    """JSON data that is `alike` only for the same arrays, up to the rounding of their floats.

    A checksum would not do for floats: another machine may round their preprocessing differently.
    So they are projected on a fixed random direction, which a small error moves only a little.
    """
    crc, shares = 0, []
    for array in map(np.asarray, jax.tree.leaves(tree)):
        crc = zlib.crc32(repr(array.shape).encode(), crc)
        if array.dtype.kind in "biu":
            for slab in _slabs(array):
                crc = zlib.crc32(slab.astype("<i8").tobytes(), crc)
        else:
            shares.append(_share(array))
    return {"crc32": crc, "floats": _project(shares), "arrays": len(shares)}


def alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two sketches are of the same arrays."""
    slack = _TOLERANCE * math.sqrt(one["arrays"])
    return one["crc32"] == other["crc32"] and abs(one["floats"] - other["floats"]) <= slack


class Tally:
    """Sums over the rows of some batches, whatever their order. It reads only some columns."""

    def __init__(self) -> None:
        self.sums: list[float] = []

    def add(self, batch: Any) -> None:
        own = []
        for array in map(np.atleast_1d, jax.tree.leaves(batch)):
            rows = array.reshape(len(array), math.prod(array.shape[1:]))
            some = np.nan_to_num(rows[:, :: rows.shape[1] // 64 + 1].real, posinf=0, neginf=0)
            own.append(float((((some * noise(some.shape[1])).sum(1) + 1) ** 2).sum()))
        self.sums = [sum(pair) for pair in itertools.zip_longest(self.sums, own, fillvalue=0.0)]

    def equals(self, sums: Sequence[float]) -> bool:
        return len(sums) == len(self.sums) and np.allclose(sums, self.sums, rtol=1e-6, atol=0)


def noise(count: int) -> np.ndarray:
    """Numbers in (0, 1) that look random, and are the same under every version of NumPy."""
    return _noise()[:count] if count <= _SLAB else np.resize(_noise(), count)


@functools.cache
def _noise() -> np.ndarray:
    return (np.frombuffer(hashlib.shake_128(b"jaxvars").digest(2 * _SLAB), "<u2") + 0.5) / 2**16


@functools.cache
def _direction() -> np.ndarray:
    # No weight is near zero, so that every element counts.
    return np.where(_noise() < 0.5, _noise() - 1, _noise())


def _project(values: Any) -> float:
    count = len(values)
    weights = _direction()[:count] if count <= _SLAB else np.resize(_direction(), count)
    return float((weights * values).sum())


def _share(array: np.ndarray) -> float:
    """A number that depends on the direction and the length of `array`, in relative terms.

    Each column is measured by its own size, or one of Unix times would hide all the others.
    """
    sizes = np.sqrt(sum(np.square(slab).sum(0) for slab in _floats(array)))
    if not np.any(sizes):
        return 0.0
    sizes = np.maximum(sizes, 1e-6 * min(1, sizes.max()))  # Below that, a column is rounding.
    direction = _project([_project((slab / sizes).ravel()) for slab in _floats(array)])
    return (direction + _project(np.log(sizes))) / math.sqrt(len(sizes))


def _floats(array: np.ndarray) -> Iterator[np.ndarray]:
    """The slabs of `array` as finite float64, in its own columns if it is a table, or else one."""
    width = array.shape[1] if array.ndim == 2 else 1
    for slab in _slabs(array):
        values = (slab.real + slab.imag / 3 if slab.dtype.kind == "c" else slab).astype(float)
        yield np.nan_to_num(values, nan=math.e, posinf=math.pi, neginf=-math.pi).reshape(-1, width)


def _slabs(array: np.ndarray) -> Iterator[np.ndarray]:
    """The elements of `array`, a few rows at a time, so that it is never copied whole."""
    if array.size:
        rows = np.atleast_1d(array)[:: math.ceil(array.size / _MOST)]
        count = math.ceil(_SLAB / rows[0].size)
        yield from (rows[start : start + count].ravel() for start in range(0, len(rows), count))
