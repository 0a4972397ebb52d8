"""`stage`: the one function that threads state through every transformation."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh

from jaxvars._core.frames import context
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.marks import Mark, marked
from jaxvars._core.specs.spec import Spec, is_statistic
from jaxvars._ir.program import Program, cut, input_p, step_or_initial_p
from jaxvars._rewrites.order import quantized_p, watching_rules, without_markers
from jaxvars._support.collectives import varying
from jaxvars._support.convert import check_fits
from jaxvars._support.trees import Skeleton, is_data, is_handle, partition

#: Added to a variable's name, it makes the key of an input that holds the initial value.
INITIAL = ":initial"

Values = dict[str, jax.Array]


def outside_replicas(frame: Frame) -> contextlib.AbstractContextManager[Any]:
    """Traces values that are not tied to the strategy's devices, even inside `run`.

    Initial values made so are evaluated operation by operation, with no `shard_map` to compile.
    """
    if frame.mesh is None:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


class StagingFrame(Frame):
    """Records what a function does with variables, and leaves its parent untouched."""

    parent: Frame

    def __init__(self, parent: Frame, reachable: bool, options: Mapping[str, Any]) -> None:
        super().__init__(parent.record.nested())
        self.parent, self.root = parent, parent.root
        self.axis = options.get("axis", parent.axis)
        self.mesh = options.get("mesh", parent.mesh)
        self.read_only: str | None = options.get("read_only")
        self.single_use = options.get("single_use", parent.single_use)
        self.created: dict[str, Spec] = {}
        #: The initial values that were set here.
        self.initials: Values = {}
        #: The last value written to each variable, and the user's line that wrote it.
        self.written: Values = {}
        self.lines: dict[str, str] = {}
        #: In replicated code: for each trainable, the losses that the user has differentiated
        #: since its last update, each with the gradient if jaxvars computed it.
        self.differentiated: dict[str, list[tuple[Staged, Any]]] = {}
        #: The tracers here and around here that a custom derivative's rule may close over.
        self.tracers: Mapping[int, Any] = {}
        self._known = collections.ChainMap[str, Spec](self.created, parent.known())  # type: ignore[arg-type]
        self._reachable = reachable
        self._inputs: Values = {}
        self._reads: Values = {}
        self._avals: dict[Any, Any] = {}

    def is_current(self) -> bool:
        return self._reachable and super().is_current()

    def why_read_only(self, name: str) -> str | None:
        return self.read_only or self.parent.why_read_only(name)

    def known(self) -> Mapping[str, Spec]:
        return self._known

    def get(self, name: str) -> jax.Array:
        if name not in self._reads:
            spec = self.require(name)
            start, shape = self.initial(name), spec.shape
            if self.axis is None:
                start, shape = spec.placement.all_copies(start), spec.stored_shape
            now = self.written[name] if name in self.written else self._input(name, spec, shape)
            self._reads[name] = self.step_or_initial(now, start)
        return self._reads[name]

    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        self.written[name] = marked(Mark.WRITE, name, varying(value, self.axis))
        self.lines[name] = line
        self._reads.pop(name, None)
        self.returned_values.pop(name, None)

    def initial(self, name: str) -> jax.Array:
        spec = self.require(name)
        with outside_replicas(self):
            final = self._input(name + INITIAL, spec, spec.shape)
            own = self.initials.get(name)
            return final if own is None else self.step_or_initial(final, own)

    def put_initial(self, name: str, value: jax.Array) -> None:
        self.require(name)
        is_new = name not in self.root.known()
        if is_new and name not in self.root.saved:
            self.initials[name] = value
            self._reads.pop(name, None)

    def create(self, spec: Spec, value: jax.Array) -> None:
        self.created[spec.name] = spec
        self.initials[spec.name] = value

    def step_or_initial(self, in_step: jax.Array, initially: jax.Array) -> jax.Array:
        return step_or_initial_p.bind(in_step, initially)

    def saved_initial(self, spec: Spec) -> jax.Array | None:
        return self.parent.saved_initial(spec)

    def redeclare(self, spec: Spec) -> None:
        self.parent.redeclare(spec)

    def amend(self, name: str, **changes: Any) -> None:
        if name in self.created:
            self.created[name] = dataclasses.replace(self.created[name], **changes)
        else:
            self.parent.amend(name, **changes)

    def floats(self, spec: Spec, stored: jax.Array) -> jax.Array:
        if spec.coding is None:
            return stored
        watch = context.current().on_coded_lookup
        watcher = watch and functools.partial(watch, spec.plain)
        return quantized_p.bind(stored, coding=spec.coding, name=spec.name, watcher=watcher)

    def vary_by_layer(self, name: str, key: jax.Array) -> jax.Array:
        return self.parent.vary_by_layer(name, key)

    def release(self) -> list[jax.Array]:
        """End the trace, and return the values written, then the initial values set.

        The frame keeps only their names, because JAX reports a tracer that outlives its trace.
        """
        values = [*self.written.values(), *self.initials.values()]
        for traced in (self.written, self.initials, self.overwritten, self._inputs, self._reads):
            traced.update(dict.fromkeys(traced))  # type: ignore[arg-type]
        self.differentiated.clear()
        return values

    def _input(self, key: str, spec: Spec, shape: tuple[int, ...]) -> jax.Array:
        if key not in self._inputs:
            kind = (shape, spec.dtype, key.endswith(INITIAL))
            if kind not in self._avals:
                self._avals[kind] = jax.typeof(varying(jnp.zeros(shape, spec.dtype), self.axis))
            self._inputs[key] = input_p.bind(key=key, aval=self._avals[kind])
        return self._inputs[key]


@dataclasses.dataclass(frozen=True)
class Staged:
    """A function as a pure program over variables.

    A transformation calls `create`, calls this object on `inputs()` under its JAX primitive, and
    gives the writes to `commit`.
    """

    frame: StagingFrame
    trace: core.ClosedJaxpr
    #: The step. Its outputs are the function's own, then one for each name in `writes`.
    main: Program
    skeleton: Skeleton
    writes: list[str]

    def __call__(self, values: Mapping[str, Any], *args: Any) -> tuple[Any, Values]:
        return self.unflatten(self.main(values, jax.tree.leaves(args)))

    def unflatten(self, outputs: Sequence[Any]) -> tuple[Any, Values]:
        """The function's result and its writes, from the step's flat outputs."""
        count = self.skeleton.count
        writes = dict(zip(self.writes, outputs[count:], strict=True))
        return self.skeleton.fill(outputs[:count]), writes

    def spec(self, key: str) -> Spec:
        return self.frame.known()[key.removesuffix(INITIAL)]

    def inputs(self, keys: Iterable[str] | None = None) -> Values:
        """The parent frame's values for `keys`, which default to those that the step reads."""
        parent = self.frame.parent
        return {
            key: parent.initial(key.removesuffix(INITIAL)) if INITIAL in key else parent.get(key)
            for key in (self.main.keys if keys is None else keys)
        }

    def statistics(self) -> Values:
        """The parent frame's values of the model statistics that the step writes."""
        return self.inputs(name for name in self.writes if is_statistic(self.spec(name)))

    def initializer(self, names: Iterable[str], results: int = 0) -> Program:
        """The program for the initial values of `names`, then for the function's first results."""
        first = self.skeleton.count + len(self.writes)
        position = {name: first + offset for offset, name in enumerate(self.frame.initials)}
        return cut(self.trace, [*(position[x] for x in names), *range(results)], initial=True)

    def initial_values(self, *args: Any, names: Sequence[str] | None = None) -> Values:
        names = list(self.frame.initials) if names is None else names
        if not names:
            return {}
        program = self.initializer(names)
        leaves = jax.tree.leaves(args)
        for position in program.positions:
            check_fits(leaves[position])
        values = program(self.inputs(program.keys), leaves)
        return dict(zip(names, values, strict=True))

    def create(self, *args: Any) -> None:
        """Add the new variables to the parent frame, initialised as for a call on `args`."""
        self.create_from(self.initial_values(*args))

    def create_from(self, values: Values) -> None:
        parent = self.frame.parent
        for name in self.frame.initials:
            if name in self.frame.created:
                parent.create(self.frame.created[name], values[name])
            else:
                parent.put_initial(name, values[name])

    def commit(self, writes: Mapping[str, jax.Array]) -> None:
        """Make the writes, and what the function declared, known to the parent frame."""
        self.frame.parent.keep_overwritten(self.inputs(self.frame.overwritten))
        for name, value in writes.items():
            self.frame.parent.put(name, value, self.frame.lines.get(name, ""))
        self.frame.parent.record.merge(self.frame.record)


def stage(
    parent: Frame,
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    keep_handles: bool = False,
    axis_env: Sequence[tuple[Any, int]] | None = None,
    reachable: bool | None = None,
    kind: Callable[..., StagingFrame] = StagingFrame,
    **options: str | bool | Mesh,
) -> Staged:
    """Trace `fn(*args)` once, without changing `parent`.

    Args:
        parent: The frame whose variables `fn` may use.
        fn: The function. It may close over traced values.
        args: Pytrees of arrays, of which only the types matter.
        keep_handles: Whether a handle in the result stays one, or gives its value.
        axis_env: The name and size of each mapped axis that `fn` will run under.
        reachable: `parent.is_current()`, for a caller that has entered a JAX trace since.
        kind: Makes the frame.
        **options: `axis`, `mesh` and `single_use`, if not the parent's; and `read_only`, which is
            as `why_read_only` gives it.
    """
    reachable = parent.is_current() if reachable is None else reachable
    if call := context.current().call_staged:
        fn = functools.partial(call, fn)
    frame: StagingFrame
    skeleton: Skeleton

    def traced(*args: Any) -> list[Any]:
        nonlocal frame, skeleton
        outer = parent.tracers if isinstance(parent, StagingFrame) else {}
        with watching_rules(args, outer) as tracers:
            frame = kind(parent, reachable, options)
            frame.tracers, is_leaf = tracers, is_handle if keep_handles else None
            with context.scope("a jaxvars transformation", frame=frame, opened={}):
                outputs, skeleton = partition(fn(*args), is_data, is_leaf)
        return [*outputs, *frame.release()]

    top_settings = dataclasses.replace(parent.root.top_settings)
    try:
        trace = jax.make_jaxpr(traced, axis_env=axis_env)(*args)
    except BaseException:
        parent.root.top_settings = top_settings  # `reuse_variables` may have changed them.
        raise
    trace, writes = without_markers(trace, axis_env), list(frame.written)
    main = cut(
        trace, range(skeleton.count + len(writes)), initial=False, lift_floats=frame.single_use
    )
    return Staged(frame, trace, main, skeleton, writes)
