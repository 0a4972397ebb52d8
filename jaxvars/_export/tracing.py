"""A function with variables, as a `jax.export` program of its weights and a batch of any size."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxvars._core.frames import context
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.pure import ApplyFrame
from jaxvars._core.frames.staging import INITIAL, Staged, StagingFrame, stage
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.layout import Layout
from jaxvars._core.state.state import State
from jaxvars._export.keys import unwrapped, wrapped
from jaxvars._export.manifest import Uses
from jaxvars._support.convert import canonical_dtype

#: With these options, JAX writes no file's path into a program. They hold for the whole process.
_NO_LOCATIONS = {
    "jax_include_full_tracebacks_in_locations": True,
    "jax_traceback_in_locations_limit": 0,
}
_options_lock = threading.Lock()


class _Declarations(ApplyFrame):
    """Knows a state's variables as one device would have them. Staging needs no values."""

    def __init__(self, specs: Iterable[Spec]) -> None:
        super().__init__(State(Layout([]), []))
        self._specs = {spec.name: spec.placed(None, sharded=False) for spec in specs}

    def check_can_create(self, name: str, *, unnamed: bool = False) -> None:
        raise ValueError(f"The state has no variable {name!r}, so it cannot be exported.")


class _Exporting(StagingFrame):
    """Refuses to write what is not `mutable`. Writes in nested frames all end up here."""

    def __init__(self, *args: Any, mutable: Container[str]) -> None:
        super().__init__(*args)
        self._mutable = mutable

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        if name != STREAM and name not in self._mutable:
            raise ValueError(
                f"Cannot write {name!r} in an exported function{f', at {line}' if line else ''}: "
                "`mutable` does not match it. If the model is in training mode, export it in "
                f"inference mode. To keep the writes from call to call, pass `mutable={name!r}`, "
                "or a scope or a pattern that matches it too."
            )
        super().put(name, value, line)


def export_function(
    fn: Callable[..., Any],
    examples: Sequence[Any],
    specs: Sequence[Spec],
    mutable: Container[str],
    platforms: Sequence[str] | None,
) -> tuple[bytes, Uses]:
    """The serialised program, and the variables that it takes and returns."""
    sizes = [n for x in jax.tree.leaves(examples) for n in getattr(x, "shape", ())]
    scope = next((n.scope for n in sizes if jax.export.is_symbolic_dim(n)), None)
    (batch,) = jax.export.symbolic_shape("batch", scope=scope)
    is_leaf = lambda x: isinstance(x, list) and not any(map(_is_array, x))  # noqa: E731
    args = jax.tree.map(lambda x: _any_batch(x, batch), tuple(examples), is_leaf=is_leaf)
    arrays = [x for x in jax.tree.leaves(examples) if isinstance(x, jax.Array | np.ndarray)]
    if len(rows := {len(x) for x in arrays if x.ndim}) > 1:
        raise ValueError(
            f"The example arrays have {sorted(rows)} rows, but all are to share one batch size. "
            "Give a `jax.ShapeDtypeStruct` for one that is not a batch."
        )
    found: list[Staged] = []

    def trace(*args: Any) -> None:
        kind = functools.partial(_Exporting, mutable=mutable)
        with context.scope("an export", context.Context()):
            found.append(stage(_Declarations(specs), fn, args, kind=kind))

    try:
        jax.eval_shape(trace, *args)
    except (TypeError, ValueError) as error:
        if mutable and rows and re.search(r"[(\[]batch\b", str(error)):
            error.add_note(
                "`batch` is the first axis of the example arrays, which may have any size. If a "
                "variable, such as a cache, fixes it, give a `jax.ShapeDtypeStruct` as the example."
            )
        raise
    (staged,) = found
    if staged.frame.record.mesh is not None:
        raise ValueError("An export runs on one device. Export the function that `run` is given.")
    # A variable that is only overwritten is taken too, so that its memory can be used again.
    names = {key: key.removesuffix(INITIAL) for key in (*staged.main.keys, *staged.writes)}
    used = {name: staged.spec(name) for name in names.values()}

    def program(weights: Sequence[jax.Array], *args: Any) -> Any:
        values = dict(zip(used, map(wrapped, weights, used.values()), strict=True))
        result, writes = staged({key: values[name] for key, name in names.items()}, *args)
        return (result, [unwrapped(x) for x in writes.values()]) if writes else result

    compiled, weights = jax.jit(program), [_stored(spec) for spec in used.values()]

    def lower(platforms: Sequence[str]) -> jax.export.Exported:
        with _without_locations():
            return jax.export.export(compiled, platforms=platforms)(weights, *args)

    exported = lower(platforms) if platforms else _for_most_platforms(lower)
    return bytes(exported.serialize()), Uses(list(used), staged.writes)


@contextlib.contextmanager
def _without_locations() -> Iterator[None]:
    """An export is for handing on, and the source of each operation would show the user's paths."""
    with _options_lock, contextlib.ExitStack() as restore:
        for option, value in _NO_LOCATIONS.items():
            restore.callback(jax.config.update, option, jax.config.values[option])
            jax.config.update(option, value)
        yield


def _for_most_platforms(
    lower: Callable[[Sequence[str]], jax.export.Exported],
) -> jax.export.Exported:
    """Lowering needs no device, but a few operations exist only on some platforms."""
    present = jax.export.default_export_platform()
    wanted = list(dict.fromkeys(["cpu", "cuda", "tpu", present]))
    # JAX has no one error for an operation that a platform lacks. Any other is raised at the end.
    with contextlib.suppress(Exception):
        return lower(wanted)
    possible: list[str] = []
    exported = None
    for platform in dict.fromkeys([present, *wanted]):
        with contextlib.suppress(Exception):
            exported = lower([*possible, platform])
            possible.append(platform)
    return exported or lower([present])


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape")


def _any_batch(example: Any, batch: Any) -> jax.ShapeDtypeStruct:
    """An array's first axis varies. A `ShapeDtypeStruct` is taken as it is."""
    if isinstance(example, jax.ShapeDtypeStruct):
        shape = list(example.shape)
    else:
        example = example if _is_array(example) else np.asarray(example)
        shape = [batch, *example.shape[1:]] if example.ndim else []
    return jax.ShapeDtypeStruct(shape, canonical_dtype(example.dtype))


def _stored(spec: Spec) -> jax.ShapeDtypeStruct:
    like = jax.eval_shape(unwrapped, jax.ShapeDtypeStruct(spec.shape, spec.dtype))
    return jax.ShapeDtypeStruct(like.shape, like.dtype)
