"""Finding the axes along which Linen's `scan` and `vmap` stack a module's parameters.

A lifted transformation tells each metadata box which axis it takes away. So the module is traced
on abstract parameters, in boxes that take note.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
from flax import linen, struct

from jaxvars._bridges.changes import second_trace
from jaxvars._bridges.sown import Path
from jaxvars._bridges.stacks import Axes
from jaxvars._core.frames.current import current_frame
from jaxvars._ir.slicing import inputs_needed
from jaxvars._support.collectives import varying

Types = Mapping[Path, jax.ShapeDtypeStruct]
#: Calls the module with these parameters, and returns all that it computes.
Apply = Callable[[dict[Path, Any]], Any]


class LiftedAxes:
    """What the calls of one module have shown about its parameters."""

    def __init__(self) -> None:
        self._known: dict[Path, Axes] = {}
        self._methods: set[str | None] = set()

    def of_call(self, method: Any, types: Types, apply: Apply) -> dict[Path, Axes | None]:
        """Each parameter's stacked axes, or None if neither this call nor an earlier one uses it.

        `apply` is traced only for a new method, or while some are unknown.
        """
        method = getattr(method, "__name__", type(method).__name__ if callable(method) else method)
        if types and not (method in self._methods and types.keys() <= self._known.keys()):
            sliced, used = _observe(types, apply)
            if used is None:  # The arguments may be at fault, so the next call tries again.
                return {path: sliced.get(path, self._known.get(path, ())) for path in types}
            whole = {path: () for path in types if path in used or _looks_single(path, types)}
            self._known = whole | self._known | sliced
            self._methods.add(method)
        return {path: self._known.get(path) for path in types}


def _looks_single(path: Path, types: Types) -> bool:
    """Whether a parameter, or the bias beside it, has no axis to spare for a stack."""
    bias = types.get((*path[:-1], "bias"))
    fewest = 2 if path[-1] in ("kernel", "embedding") else 1
    return types[path].ndim <= fewest or (bias is not None and bias.ndim == 1)


class _Notes:
    """The axes taken from a parameter. It equals only itself, so `linen.jit` reuses no trace."""

    def __init__(self) -> None:
        self.taken: set[int] = set()


class _Witness(struct.PyTreeNode, linen.meta.AxisMetadata[Any]):
    value: Any
    notes: _Notes = struct.field(pytree_node=False)
    #: Which of the parameter's axes are left here, with None for one that was added.
    axes: tuple[int | None, ...] = struct.field(pytree_node=False)

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> Self:
        return self.replace(value=val)

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        axes = list(self.axes)
        if (axis := axes.pop(index)) is not None:
            self.notes.taken.add(axis)
        return self.replace(axes=tuple(axes))

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        axes = list(self.axes)
        axes.insert(index % (len(axes) + 1), None)
        return self.replace(axes=tuple(axes))


def _observe(types: Types, apply: Apply) -> tuple[dict[Path, Axes], set[Path] | None]:
    """The axes that a call takes from each parameter, and those that it uses, unless it fails."""
    notes, used = {path: _Notes() for path in types}, None

    def witness(path: Path, value: Any) -> _Witness:
        return _Witness(value, notes[path], tuple(range(types[path].ndim)))

    def around(values: dict[Path, Any]) -> Any:
        return apply({path: witness(path, x) for path, x in values.items()})

    def beside(values: dict[Path, Any]) -> Any:
        return apply(values | {(*p[:-1], f"{p[-1]}:axes"): witness(p, None) for p in values})

    # A module that reads its parameters raw fails on boxes, but seldom minds empty ones beside
    # them. If it fails on both, it may well be at fault itself, which the real call will report.
    for call in (around, beside):
        with contextlib.suppress(Exception):
            used = _used_by(call, types)
            break
    return {path: tuple(sorted(x.taken)) for path, x in notes.items() if x.taken}, used


def _used_by(call: Apply, types: Types) -> set[Path]:
    frame = current_frame()

    def flat(*values: jax.Array) -> Any:
        return call({path: varying(x, frame.axis) for path, x in zip(types, values, strict=True)})

    jaxpr = second_trace(flat, *types.values()).jaxpr
    return set(itertools.compress(types, inputs_needed(jaxpr, [True] * len(jaxpr.outvars))))
