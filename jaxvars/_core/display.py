"""Tables of variables. They are made from declarations, and fetch no value."""

import math
from collections.abc import Sequence

from jaxvars._core.spec import Spec

COLUMNS = ("name", "shape", "dtype", "trainable", "modes", "placement", "size")

#: A variable, and the axes that `jax.vmap` has put before its own.
Row = tuple[Spec, tuple[int, ...]]


def cells(spec: Spec, leading: tuple[int, ...]) -> tuple[str, ...]:
    return (
        spec.name,
        str([*leading, *spec.shape]),
        str(spec.dtype),
        "yes" if spec.trainable else "no",
        f"{spec.synchronization}, {spec.aggregation}",
        _placement(spec),
        _bytes(_size(spec, leading)),
    )


def totals(rows: Sequence[Row]) -> str:
    counts = [(spec.trainable, math.prod(leading) * spec.size) for spec, leading in rows]
    return (
        f"{len(rows):,} variable{'s' * (len(rows) != 1)}, {sum(n for _, n in counts):,} elements "
        f"({sum(n for trainable, n in counts if trainable):,} trainable), "
        f"{_bytes(sum(_size(*row) for row in rows))}"
    )


def text_table(rows: Sequence[Row]) -> str:
    lines = [COLUMNS, *(cells(*row) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = [
        "  ".join([*map(str.ljust, line[:-1], widths), line[-1].rjust(widths[-1])])
        for line in lines
    ]
    return "\n".join([*text, totals(rows)])


def _placement(spec: Spec) -> str:
    if spec.mesh is None:
        return "single"
    if spec.per_replica:
        return f"per replica x{spec.replicas}"
    return f"{'mirrored x' if spec.shard_axis is None else 'sharded /'}{spec.replicas}"


def _size(spec: Spec, leading: tuple[int, ...]) -> int:
    """The bytes of one logical value."""
    return math.prod(leading) * spec.size * spec.dtype.itemsize


def _bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
