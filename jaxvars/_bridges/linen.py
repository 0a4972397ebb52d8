"""The bridge to Flax Linen."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, struct
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxvars._bridges import sown
from jaxvars._bridges.changes import Pairs, changed
from jaxvars._bridges.lifted import Apply, LiftedAxes
from jaxvars._bridges.model import BATCH_STATS, PARAMS, FlaxModel, not_one_array
from jaxvars._bridges.one_replica import with_replica_axis
from jaxvars._bridges.owner import ModelOwner
from jaxvars._bridges.sown import MARK, Path
from jaxvars._bridges.stacks import Axes, has_creators
from jaxvars._bridges.writing import write_back
from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.staging import outside_replicas
from jaxvars._core.specs.placement import model_size
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.state import State, layout_of
from jaxvars._core.variables.keys import key_for, next_key
from jaxvars._core.variables.lookup import handle_for
from jaxvars._support.convert import is_traced
from jaxvars._support.trees import is_array, partition, values_of

#: The collection of FP8 scales, which a Flax training loop replaces with their "gradients".
FP8_SCALES = "_overwrite_with_gradient"


class LinenModel(FlaxModel):
    def __init__(self, module: linen.Module, name: str | None, variables: Any) -> None:
        owner = ModelOwner(name, self._given_values, module if variables is None else None)
        super().__init__(module, owner)
        self._given = variables
        #: Each variable's path, by name. None until the module is first called.
        self._paths: dict[str, Path] | None = None
        self._lifted = LiftedAxes()

    def to_flax(self, state: Mapping[str, Any] | None = None) -> dict[str, Any]:
        self._check_is_own(state)
        # A state's collections say what Flax's are, even if the model has not been called yet.
        specs = layout_of(state).specs.values() if isinstance(state, State) else ()
        paths = self._paths_in(specs) | (self._paths or {})
        if not paths and self._paths is None:
            raise ValueError(f"{self.name!r} has no variables yet. Call it, or pass its State.")
        return unflatten_dict({paths[name]: x for name, x in self._values(state, paths).items()})

    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = values_of((args, kwargs))
        streams, wanted = kwargs.pop("rngs", None), kwargs.pop("mutable", None)
        capture = kwargs.pop("capture_intermediates", False)
        rngs = _keys(streams)
        found, not_state = self._survey(method, args, kwargs, rngs)
        initial = functools.cache(lambda: self._initial(method, args, kwargs))
        params = {path: like for path, like in found.items() if path[0] == PARAMS}
        declared = self._declare_all({p: found[p] for p in found if p not in params}, initial, {})
        declared |= self._state_of_other_methods(method, found, not_state)
        mutable, returned = _filters(wanted, {path[0] for path in declared}, capture)

        def bound_apply(values: dict[Path, Any]) -> Callable[..., Any]:
            boxed = unflatten_dict({p: _boxed_like(found.get(p), x) for p, x in values.items()})
            apply = functools.partial(self._module.apply, boxed, *args, **kwargs)
            return functools.partial(apply, rngs=rngs, capture_intermediates=capture)

        def with_params(values: dict[Path, Any]) -> Any:
            apply = bound_apply(_read(declared) | values)
            return with_replica_axis(self.name, lambda: apply(method=method, mutable=mutable))

        stacks, stand_ins = self._stacks(method, params, with_params)
        params = {path: like for path, like in params.items() if path not in stand_ins}
        declared |= self._declare_all(params, initial, stacks)
        before = _read(declared)
        apply = bound_apply(before | stand_ins)

        def call() -> tuple[Any, dict[str, Any], Pairs[Path]]:
            out, after = apply(method=method, mutable=mutable)
            after = linen.meta.unbox(after)
            pairs = {p: (before[p], new) for p, new in flatten_dict(after).items() if p in before}
            return out, after, pairs

        def call_and_compare() -> tuple[Any, dict[str, Any], dict[Path, Any]]:
            out, after, pairs = call()
            return out, after, changed(pairs, lambda: call()[2])

        out, after, new = with_replica_axis(self.name, call_and_compare)
        write_back((declared[path], value) for path, value in new.items())
        unreturned = {kind: after[kind] for kind in after if not _selects(returned, kind)}
        made = [path for path in flatten_dict(unreturned) if path not in declared]
        if unknown := [path for path in made if not sown.is_within(path, not_state)]:
            self._check_are_sown(unknown, apply, method, list(after))
        if scales := [v.name for path, v in declared.items() if path[0] == FP8_SCALES]:
            out = _without_gradient(out, scales[0])
        if returned is False:
            return out
        return out, {kind: after[kind] for kind in after if _selects(returned, kind)}

    def _given_values(self) -> dict[str, Any]:
        given = flatten_dict(linen.meta.unbox(_plain_boxes(self._given or {})))
        return {self._name_of(path[1:]): value for path, value in given.items()}

    def _initial(
        self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[Path, Any]:
        """The initial value of everything in the module's collections."""
        collections = self._given
        if collections is None:
            init = self._bound_init(args, kwargs)
            collections = with_replica_axis(self.name, lambda: init(method=method))
        return flatten_dict(linen.meta.unbox(collections))

    def _bound_init(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        # Flax derives each parameter's key from this one and the parameter's path.
        key = key_for(current_frame(), self.name)
        return functools.partial(self._module.init, key, *args, **kwargs)

    def _survey(
        self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any], rngs: dict[str, Any]
    ) -> tuple[dict[Path, Any], set[Path]]:
        """The type of each variable, in its box if it has one, and the paths of sown values."""
        with outside_replicas(current_frame()):
            if self._given is None:
                mutable = linen.DenyList(("intermediates", MARK))
                init = functools.partial(self._bound_init(args, kwargs), mutable=mutable)
                types = self._types_with_marks(init, method)
            else:
                types = flatten_dict(jax.eval_shape(lambda: _plain_boxes(self._given)))
        marks = sown.marked(types)
        if self._given is not None and (kinds := set(self._given) - {PARAMS, BATCH_STATS}):
            # What `module.init` returned also holds the values that it sowed.
            given = _plain_boxes(self._given)
            apply = functools.partial(self._module.apply, given, *args, rngs=rngs, **kwargs)
            marks = self._sown_by(apply, method, [*kinds, BATCH_STATS])
        # A running sum in "batch_stats" is meant to be carried from call to call, as in Flax.
        not_state = {path for path in marks if path[0] not in (PARAMS, BATCH_STATS)}
        not_state |= {p for p, like in types.items() if isinstance(like, tuple) and p[0] != PARAMS}
        not_state |= set(filter(sown.is_mark, types))
        return {p: like for p, like in types.items() if not sown.is_within(p, not_state)}, not_state

    def _types_with_marks(self, call: Callable[..., Any], method: Any) -> dict[Path, Any]:
        def trace() -> Any:
            return _plain_boxes(sown.with_marks(self.name, call, method))

        return flatten_dict(jax.eval_shape(lambda: with_replica_axis(self.name, trace)))

    def _sown_by(self, apply: Callable[..., Any], method: Any, kinds: list[str]) -> set[Path]:
        def collections(method: Any) -> Any:
            return apply(method=method, mutable=sorted([*kinds, MARK]))[1]

        return sown.marked(self._types_with_marks(collections, method))

    def _stacks(
        self, method: Any, params: dict[Path, Any], apply: Apply
    ) -> tuple[dict[Path, Axes], dict[Path, jax.Array]]:
        """The parameters' stacked axes, and stand-ins for those that are not to be declared.

        Only a call that uses a parameter shows its axes, and a guess might contradict that call.
        So an unused one is declared as no matrix, and left alone once an adapter has seen it.
        """
        if not has_creators():
            return {}, {}
        types, stacks, stand_ins = _arrays(params), {}, {}
        for path, axes in self._lifted.of_call(method, types, apply).items():
            like, name = types[path], self._name_of(path[1:])
            stacks[path] = tuple(range(like.ndim)) if axes is None else axes
            if axes is None and (spec := current_frame().find(name)) and spec.role is not None:
                stand_ins[path] = jnp.zeros(like.shape, like.dtype)
                self._paths = {**(self._paths or {}), name: path}
        return stacks, stand_ins

    def _declare_all(
        self,
        found: dict[Path, Any],
        initial: Callable[[], dict[Path, Any]],
        stacks: Mapping[Path, Axes],
    ) -> dict[Path, Any]:
        declared = {}
        self._paths = paths = self._paths or {}
        for path, like in found.items():
            name = self._name_of(path[1:])
            like, axes = (like.value, like.mesh_axes()) if isinstance(like, _Box) else (like, None)
            if not isinstance(like, jax.ShapeDtypeStruct):
                raise not_one_array(name)
            if paths.setdefault(name, path) != path:
                raise ValueError(
                    f"The Flax variables {'/'.join(paths[name])!r} and {'/'.join(path)!r} would "
                    f"both be named {name!r}. Rename one in the module."
                )
            start = functools.partial(lambda path: initial()[path], path)
            declared[path] = self._declare(name, path[0], like, start, axes, stacks.get(path, ()))
        return declared

    def _state_of_other_methods(
        self, method: Any, found: dict[Path, Any], not_state: set[Path]
    ) -> dict[Path, Any]:
        """State that this call does not make, but may look up with `get_variable`."""
        frame, own = current_frame(), {self._name_of(path[1:]) for path in found}
        own |= {self._renamed.get(name, name) for name in own}
        # After listing the variables, a `jv.function` is traced again whenever its store gains one.
        # So the usual call, of `__call__`, looks only among those that this object has declared.
        known = filter(None, map(frame.find, self._paths or ()))
        specs = known if method is None else frame.specs()
        # Outside `run`, a variable with a copy on each replica may have no single value.
        readable = (spec for spec in specs if frame.axis or not spec.placement.per_replica)
        return {
            path: handle_for(name)
            for name, path in self._paths_in(readable).items()
            if name not in own
            and path[0] not in (PARAMS, FP8_SCALES)
            and not sown.is_within(path, not_state)
        }

    def _paths_in(self, specs: Iterable[Spec]) -> dict[str, Path]:
        """The path of each of this model's variables among `specs`, by name."""
        paths = {}
        for spec in specs:
            kinds = [c.removeprefix("flax/") for c in spec.collections if c.startswith("flax/")]
            if kinds and spec.name.startswith(f"{self.name}/"):
                keys = spec.name.removeprefix(f"{self.name}/").split("/")
                paths[spec.name] = (kinds[0], *(key.replace(">", "/") for key in keys))
        return paths

    def _check_are_sown(
        self, paths: list[Path], apply: Callable[..., Any], method: Any, kinds: list[str]
    ) -> None:
        marks = self._sown_by(apply, method, kinds)
        if lost := [self._name_of(path[1:]) for path in paths if not sown.is_within(path, marks)]:
            raise ValueError(
                f"The call made {lost}, which the module's initial variables lack, so their values "
                "would be lost. To keep them, make them in `init` too, or include them in "
                "`from_flax(..., variables=)`. To get them back instead, pass `mutable=`."
            )


class _Box(linen.Partitioned[Any]):
    """Keeps a variable's axis names for the module to see. A strategy's mesh may lack them."""

    #: The logical axis rules of the box that it stands for, if that had its own.
    rules: Any = struct.field(default=None, pytree_node=False)

    def mesh_axes(self) -> tuple[Any, ...] | None:
        """Its names, with each logical one replaced as its rules or the current ones say."""
        if model_size(context.current().mesh) == 1:
            return None  # The names are not needed, and Flax refuses to resolve some.
        rules = self.rules or linen.get_logical_axis_rules()
        mapped = linen.logical_to_mesh_axes(self.names, rules) if rules else None
        return tuple(new or old for new, old in zip(mapped or self.names, self.names, strict=True))

    def unbox(self, apply_constraint: bool = True) -> Any:
        return self.value


def _plain_boxes(collections: Any) -> Any:
    """`collections`, with a `_Box` for each `Partitioned`, and no other boxes."""

    def replace(box: Any) -> Any:
        value = linen.meta.unbox(box)
        is_simple = isinstance(box, linen.Partitioned) and is_array(value)
        return _Box(value, box.names, rules=getattr(box, "rules", None)) if is_simple else value

    return linen.meta.map_axis_meta(replace, collections)


def _boxed_like(like: Any, value: Any) -> Any:
    return like.replace_boxed(value) if isinstance(like, _Box) and is_array(value) else value


def _arrays(found: Mapping[Path, Any]) -> dict[Path, jax.ShapeDtypeStruct]:
    """The types of the variables that are one array, without their boxes."""
    types = {path: linen.meta.unbox(like) for path, like in found.items()}
    return {path: like for path, like in types.items() if isinstance(like, jax.ShapeDtypeStruct)}


def _read(variables: Mapping[Path, Any]) -> dict[Path, jax.Array]:
    return {path: jnp.asarray(variable) for path, variable in variables.items()}


def _keys(streams: Any) -> dict[str, jax.Array]:
    """The keys for a call's `rngs`, which may be names to draw keys for, or what Flax takes."""
    if is_array(streams):
        return {PARAMS: streams}
    streams = [streams] if isinstance(streams, str) else streams or ()
    # A stream that Flax is not given falls back on "params", which `linen.scan` does not split.
    names = dict.fromkeys([PARAMS, "dropout", *streams])
    keys = dict(zip(names, jax.random.split(next_key(), len(names)), strict=True))
    return keys | dict(streams if isinstance(streams, Mapping) else {})


def _filters(wanted: Any, stored: set[str], capture: Any) -> tuple[Any, Any]:
    """Given a call's `mutable`: the collections that it may change, and those that it returns."""
    if wanted is True or isinstance(wanted, linen.DenyList):
        return wanted, True
    names = [wanted] if isinstance(wanted, str) else list(wanted or ())
    names += ["intermediates"] if capture else []
    return names if wanted is False else sorted({*names, *stored}), names or False


def _selects(returned: bool | list[str], kind: str) -> bool:
    return returned if isinstance(returned, bool) else kind in returned


def _without_gradient(out: Any, scale: str) -> Any:
    """`out`, which raises if it is differentiated. Inference needs no update of the scales."""

    @jax.custom_jvp
    def guard(arrays: list[jax.Array]) -> list[jax.Array]:
        return arrays

    @guard.defjvp
    def refuse(primals: Any, tangents: Any) -> Any:
        raise NotImplementedError(
            f"Cannot train a module with FP8 scales, such as {scale!r}: Flax replaces them with "
            "their gradients, which jaxvars' optimizers do not do, so they would never change. "
            "Train without the FP8 operations, or in plain Flax."
        )

    arrays, skeleton = partition(out, is_traced)
    return skeleton.fill(guard(arrays))
