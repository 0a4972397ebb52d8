"""Tables of variables. They are made from declarations, and fetch only small values."""

import functools
import html
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.blocks import Block
from jaxvars._core.state.coded import decoded
from jaxvars._support.convert import is_key
from jaxvars._support.hosts import is_local

COLUMNS = ("name", "shape", "dtype", "trainable", "modes", "placement", "size")
#: A printed table has at most so many rows, and shows values of at most so many elements.
SHOWN, SMALL = 100, 256

#: A variable, and the axes that `jax.vmap` has put before its own.
Row = tuple[Spec, tuple[int, ...]]


def cells(spec: Spec, leading: tuple[int, ...]) -> tuple[str, ...]:
    return (
        spec.name,
        str([*leading, *spec.plain.shape]),
        f"{spec.plain.dtype} as {spec.coding.kind}" if spec.coding else str(spec.dtype),
        "yes" if spec.trainable else "no",
        f"{spec.synchronization}, {spec.aggregation}",
        str(spec.placement),
        _bytes(_size(spec, leading)),
    )


def totals(rows: Sequence[Row]) -> str:
    counts = [(spec.trainable, math.prod(leading) * spec.plain.size) for spec, leading in rows]
    return (
        f"{len(rows):,} variable{'s' * (len(rows) != 1)}, {sum(n for _, n in counts):,} elements "
        f"({sum(n for trainable, n in counts if trainable):,} trainable), "
        f"{_bytes(sum(_size(*row) for row in rows))}"
    )


def text_table(rows: Sequence[Row], limit: int | None = None) -> str:
    lines = [COLUMNS, *(cells(*row) for row in rows[:limit])]
    return "\n".join([*aligned(lines), *_rest(rows, limit), totals(rows)])


def aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    """Cells in columns, of which the last is set to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join([*map(str.ljust, x[:-1], widths), x[-1].rjust(widths[-1])]) for x in lines]


def html_table(rows: Sequence[Row], copies: Callable[[Spec], Sequence[np.ndarray]]) -> str:
    """The table for a notebook. A name unfolds to show the `copies` of its variable, if any."""

    def line(texts: Sequence[str], tag: str, details: str = "") -> str:
        first, *rest = map(html.escape, texts)
        if details:
            first = (
                f'<details><summary style="display:list-item">{first}</summary>{details}</details>'
            )
        else:  # In line with the names that have a triangle.
            first = f"<span style=margin-left:1em>{first}</span>"
        style = "text-align:left;vertical-align:top;white-space:nowrap"
        return f"<tr>{''.join(f'<{tag} style={style}>{x}</{tag}>' for x in (first, *rest))}</tr>"

    body = "".join(line(cells(*row), "td", _copies(copies(row[0]))) for row in rows[:SHOWN])
    footer = "<br>".join(map(html.escape, [*_rest(rows, SHOWN), totals(rows)]))
    return (
        f"<table><thead>{line(COLUMNS, 'th')}</thead><tbody>{body}</tbody></table><p>{footer}</p>"
    )


def small_copies(block: Block, array: Any, spec: Spec) -> Sequence[np.ndarray]:
    """Each replica's copy, or the one value. Nothing if that is large, or not at hand here."""
    if not isinstance(array, jax.Array) or not is_local(array) or array.is_deleted():
        return ()
    leading = array.ndim - len(block.shape)
    if spec.plain.size * math.prod(array.shape[:leading]) > SMALL or is_key(spec.dtype):
        return ()
    with jax.core.eval_context():
        if array.size <= SHOWN * SMALL:  # Fetching the block is then faster than cutting it.
            stored = block.view(np.asarray(array), spec.name)
        else:
            stored = np.asarray(block.read(array, spec.name))
    stored = decoded(spec, stored)
    return list(np.moveaxis(stored, leading, 0)) if spec.placement.per_replica else [stored]


def _copies(values: Sequence[np.ndarray]) -> str:
    prefixes = [f"replica {i}: " for i in range(len(values))] if len(values) > 1 else [""]
    show = functools.partial(np.array2string, precision=4, suppress_small=True, threshold=64)
    pairs = zip(prefixes, map(np.asarray, values), strict=False)
    texts = [prefix + show(x, 70, prefix=prefix) for prefix, x in pairs]
    style = "font-family:monospace;white-space:pre"
    return "".join(f"<pre style={style}>{html.escape(text)}</pre>" for text in texts)


def _rest(rows: Sequence[Row], limit: int | None) -> list[str]:
    return [f"... and {len(rows) - limit:,} more"] if limit and len(rows) > limit else []


def _size(spec: Spec, leading: tuple[int, ...]) -> int:
    """The bytes of one logical value."""
    return math.prod(leading) * spec.size * spec.dtype.itemsize


def _bytes(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


class Tabulated:
    """Prints as a table of the variables in some blocks: as text, or in Jupyter as HTML."""

    __slots__ = ()

    def _by_block(self) -> Mapping[Block, Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}\n{text_table(_rows(self._by_block()), SHOWN)}"

    def _repr_html_(self) -> str:
        arrays = self._by_block()
        places = {name: block for block in arrays for name in block.index}
        return html_table(
            _rows(arrays),
            lambda spec: small_copies(places[spec.name], arrays[places[spec.name]], spec),
        )


def _rows(arrays: Mapping[Block, Any]) -> list[Row]:
    rows = []
    for block, array in arrays.items():
        shape = tuple(getattr(array, "shape", ()))  # `jax.tree.map` may have left anything here.
        rows += [(spec, shape[: max(0, len(shape) - len(block.shape))]) for spec in block.specs]
    return sorted(rows, key=lambda row: row[0].name)
