"""The bridge to Flax NNX.

jaxvars stores a variable's raw value, as `nnx.state` does. Its hooks, and the `get_value` and
`set_value` of a subclass, run only where the module itself reads or writes it.
"""

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx

from jaxvars._bridges.changes import Pairs, changed
from jaxvars._bridges.model import BATCH_STATS, PARAMS, FlaxModel, not_one_array
from jaxvars._bridges.one_replica import with_replica_axis
from jaxvars._bridges.owner import ModelOwner
from jaxvars._bridges.stacks import Axes, has_creators, stacked_in
from jaxvars._bridges.writing import write_back
from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.layer import layer_scopes
from jaxvars._core.specs.placement import model_size
from jaxvars._core.variables.keys import next_key
from jaxvars._support.convert import as_array, canonical_dtype, is_traced
from jaxvars._support.errors import library_depth
from jaxvars._support.trees import is_array, partition

#: A path in the list of a call's objects. It starts with 0 for the module, and then counts the
#: NNX objects among the arguments.
Path = tuple[Any, ...]


class NnxModel(FlaxModel):
    """The module's own values are the initial ones. It is never changed."""

    def __init__(self, module: nnx.Module, name: str | None) -> None:
        super().__init__(module, ModelOwner(name, self._own_values))
        frame = context.current().frame
        #: The scopes of the `scan_layers` in whose body it was wrapped.
        self._wrapped_in = layer_scopes(frame) if frame else []

    def to_flax(self, state: Mapping[str, Any] | None = None) -> nnx.Module:
        self._check_is_own(state)
        module = nnx.clone(self._module)
        variables = self._variables(module)
        for name, value in self._values(state, variables).items():
            _set_raw(variables[name][1], value)
        return module

    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, skeleton = partition((args, kwargs), _is_nnx, _is_nnx)
        originals = [self._module, *arguments]
        # Copied together, so that a part of the module that is also an argument stays one object.
        template = nnx.clone(_without_refs(originals))
        for _, node in nnx.iter_graph(template):
            if isinstance(node, nnx.RngKey):
                _set_raw(node, jax.random.split(next_key(), node.get_raw_value().shape))
        declared = self._declare_all(template[0])
        dropped = _drop_sown_values(template[0])
        layouts = list(map(_layout, template))

        def call() -> tuple[Any, Pairs[Path]]:
            module, *given = objects = nnx.clone(template)
            args, kwargs = skeleton.fill(given)
            before = _arrays(objects)
            out = self._invoke(module, method, args, kwargs, dropped)
            after = _arrays(objects)
            # The caller sees all that happened to an argument that the call returns.
            returned = {id(node) for node in jax.tree.leaves(out, _is_nnx)}
            kept = {i for i, node in enumerate(objects) if i == 0 or id(node) not in returned}
            if made := [path for path in after.keys() ^ before.keys() if path[0] in kept]:
                raise self._lost(f"added or removed {self._describe(min(made, key=str))}")
            if any(_layout(objects[i]) != layouts[i] for i in kept):
                raise self._lost(f"changed more of {self.name!r} or its arguments than variables")
            return out, {path: (before[path], after[path]) for path in before if path[0] in kept}

        def call_and_compare() -> tuple[Any, dict[Path, Any]]:
            out, pairs = call()
            return out, changed(pairs, lambda: call()[1])

        out, new = with_replica_axis(self.name, call_and_compare)
        self._update_arguments(originals, {p: x for p, x in new.items() if p not in declared})
        write_back((declared[path], x) for path, x in new.items() if path in declared)
        return out

    def _declare_all(self, module: nnx.Module) -> dict[Path, Any]:
        """Declare the variables of a copy of the module, and give it their current values."""
        declared, stacks = {}, _stacked_axes(module) if has_creators() else {}
        for name, (path, variable) in self._variables(module).items():
            if isinstance(raw := variable.get_raw_value(), Mapping):
                raise not_one_array(name)
            value = as_array(raw, name)
            like = jax.ShapeDtypeStruct(value.shape, canonical_dtype(value.dtype))
            kind, axes, stacked = (
                _kind(variable),
                _mesh_axes(variable),
                stacks.get(id(variable), ()),
            )
            start = functools.partial(self._initial, name, value, kind)
            declared[0, *path] = handle = self._declare(name, kind, like, start, axes, stacked)
            _set_raw(variable, jnp.asarray(handle))
        return declared

    def _own_values(self) -> dict[str, Any]:
        return {name: x.get_raw_value() for name, (_, x) in self._variables(self._module).items()}

    def _initial(self, name: str, value: Any, kind: str) -> Any:
        """A variable's initial value. It warns if each layer of a stack would get the same one."""
        stacks = {x for x in layer_scopes(current_frame()) if name.startswith(f"{x}/")}
        is_from_body = is_traced(value) and stacks.issubset(self._wrapped_in)
        # Biases and scales are meant to start alike.
        if stacks and not is_from_body and kind == PARAMS and value.ndim > 1:
            warnings.warn(
                f"All layers or lanes of {self.name!r} start with the same weights, because the "
                "module was built outside the body of `scan_layers` or `vmap`. Build and wrap it "
                "in the body, with `rngs=nnx.Rngs(jv.next_key())`.",
                stacklevel=library_depth(),
            )
        return as_array(value, name)

    def _variables(self, module: nnx.Module) -> dict[str, tuple[Path, nnx.Variable[Any]]]:
        """The variables that hold state, with their paths, by name."""
        found: dict[str, tuple[Path, nnx.Variable[Any]]] = {}
        for path, node in nnx.iter_graph(module):
            if _is_state(node) and found.setdefault(self._name_of(path), (path, node))[0] != path:
                name = self._name_of(path)
                raise ValueError(
                    f"The variables at {found[name][0]} and {path} would both be named {name!r}. "
                    "Rename one, using ASCII letters, digits and underscores."
                )
        return found

    def _invoke(
        self, module: nnx.Module, method: Any, args: Any, kwargs: Any, dropped: set[str]
    ) -> Any:
        if inspect.ismethod(method) and method.__self__ is self._module:
            method = method.__func__
        try:
            if callable(method):
                return method(module, *args, **kwargs)
            return getattr(module, method or "__call__")(*args, **kwargs)
        except AttributeError as error:
            if error.name in dropped:
                error.add_note(
                    f"In {self.name!r}, {error.name!r} is an `nnx.Intermediate`, and each call "
                    "starts without those. Sow it, or make it an `nnx.Variable` to keep it."
                )
            raise

    def _update_arguments(self, originals: list[Any], new: Mapping[Path, Any]) -> None:
        """Change the caller's own objects as plain Flax would, or raise if that cannot be done."""
        nodes = dict(nnx.iter_graph(originals)) if new else {}
        for path, value in new.items():
            if not isinstance(nodes[path], nnx.Variable):
                raise self._lost(f"changed the bare array {self._describe(path)}")
            try:
                _set_raw(nodes[path], value)
            except errors.TraceContextError:
                raise ValueError(
                    f"The call changed {self._describe(path)}, and that change would be lost: "
                    "jaxvars keeps the variables of the wrapped module only. Make the argument an "
                    "attribute of that module, or return it from the call."
                ) from None

    def _describe(self, path: Path) -> str:
        if path[0] == 0:
            return repr(self._name_of(path[1:]))
        return f"{'/'.join(map(str, path[1:])) or 'the value'!r} in an argument of {self.name!r}"

    def _lost(self, change: str) -> ValueError:
        return ValueError(
            f"The call {change}, and that change would be lost. Keep state in `nnx.Variable`s that "
            "hold arrays from the start, sow values as `nnx.Intermediate`, and call methods like "
            "`eval` or `init_cache` on the module before wrapping it."
        )


def _is_nnx(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _is_state(node: Any) -> bool:
    """Whether this is a variable to keep: not a random stream, and not a sown value."""
    is_kept = not isinstance(node, nnx.RngState | nnx.Intermediate)
    return isinstance(node, nnx.Variable) and is_kept and node.get_raw_value() is not None


def _without_refs(objects: list[Any]) -> list[Any]:
    """`objects`, with arrays in variables made with `ref=True`. A step cannot close over a Ref."""
    if not any(isinstance(node, nnx.Variable) and node.ref for _, node in nnx.iter_graph(objects)):
        return objects
    with jax.ensure_compile_time_eval():
        return nnx.vars_as(objects, ref=False, allow_duplicates=True)


def _set_raw(variable: nnx.Variable[Any], value: Any) -> None:
    """Replace a variable's value without running its hooks."""
    if variable.ref:
        variable.get_raw_value()[...] = value
    else:
        variable.set_raw_value(value)


def _arrays(objects: list[Any]) -> dict[Path, Any]:
    """The values of the variables that hold state, and the bare arrays."""
    return {
        path: node if is_array(node) else node.get_raw_value()
        for path, node in nnx.iter_graph(objects)
        if is_array(node) or _is_state(node)
    }


def _layout(node: Any) -> Any:
    """What a call may not change: the structure, the metadata and the plain attributes."""
    copy = nnx.clone(node)
    if not isinstance(copy, nnx.Variable):
        nnx.pop(copy, nnx.Intermediate)
    return nnx.graphdef(copy)


def _drop_sown_values(module: nnx.Module) -> set[str]:
    """Remove what earlier calls of the module sowed, and return the attributes' names."""

    def is_leftover(path: Path, node: Any) -> bool:
        if not isinstance(node, nnx.Perturbation):
            return isinstance(node, nnx.Intermediate)
        # Zeros would only fix the batch size. Any other perturbation changes the result.
        return not any(is_traced(x) or np.any(np.asarray(x)) for x in jax.tree.leaves(node))

    return {str(path[-1]) for path, _ in nnx.to_flat_state(nnx.pop(module, is_leftover))}


def _kind(variable: nnx.Variable[Any]) -> str:
    if isinstance(variable, nnx.Param):
        return PARAMS
    return BATCH_STATS if isinstance(variable, nnx.BatchStat) else type(variable).__name__


def _stacked_axes(module: nnx.Module) -> dict[int, Axes]:
    """By the `id` of each variable, which may be stored under another path than its layer's."""
    layers = (layer for _, layer in nnx.iter_modules(module))
    return {id(getattr(x, key)): axes for x in layers for key, axes in stacked_in(x).items()}


def _mesh_axes(variable: nnx.Variable[Any]) -> Any:
    """The mesh axes that a variable's metadata names, after any logical axis rules."""
    if model_size(context.current().mesh) == 1 or not variable.get_metadata().get("out_sharding"):
        return None
    return tuple(nnx.get_partition_spec(variable).get_raw_value())
