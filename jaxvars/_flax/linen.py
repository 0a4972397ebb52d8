"""The bridge to Flax Linen."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxvars._core.keys import key_for, next_key
from jaxvars._core.staging import outside_replicas
from jaxvars._core.state import State
from jaxvars._core.store import current_frame
from jaxvars._core.trees import values_of
from jaxvars._flax.model import PARAMS, FlaxModel, write_back

#: A collection, then the path within it.
Path = tuple[str, ...]


class LinenModel(FlaxModel):
    def __init__(self, module: linen.Module, name: str, variables: Any) -> None:
        super().__init__(module, name)
        self._given = variables
        #: Each variable's path, by name. None until the module is first called.
        self._paths: dict[str, Path] | None = None

    def to_flax(self, state: Mapping[str, Any] | None = None) -> dict[str, Any]:
        paths = dict(self._paths or {})
        # A state's collections say what Flax's are, even if the model has not been called yet.
        for spec in state._layout.specs.values() if isinstance(state, State) else ():
            kinds = [c.removeprefix("flax/") for c in spec.collections if c.startswith("flax/")]
            if kinds and spec.name.startswith(f"{self.name}/"):
                keys = spec.name.removeprefix(f"{self.name}/").split("/")
                paths.setdefault(spec.name, (kinds[0], *(key.replace(">", "/") for key in keys)))
        if not paths and self._paths is None:
            raise ValueError(f"{self.name!r} has no variables yet. Call it, or pass its State.")
        return unflatten_dict({path: self._value(state, name) for name, path in paths.items()})

    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        streams, wanted = kwargs.pop("rngs", ()), kwargs.pop("mutable", None) or ()
        wanted = [wanted] if isinstance(wanted, str) else list(wanted)
        if capture := kwargs.pop("capture_intermediates", False):
            wanted.append("intermediates")
        args, kwargs = values_of((args, {**kwargs, "method": method}))
        declared = self._declare_all(args, kwargs)

        # A stream that Flax is not given falls back on "params", which `linen.scan` does not split.
        names = dict.fromkeys([PARAMS, "dropout", *streams])
        rngs = dict(zip(names, jax.random.split(next_key(), len(names)), strict=True))
        rngs.update(streams if isinstance(streams, Mapping) else {})
        before = {path: jnp.asarray(variable) for path, variable in declared.items()}
        mutable = sorted({*wanted, *(path[0] for path in declared)} - {PARAMS})
        options = {"rngs": rngs, "mutable": mutable, "capture_intermediates": capture}
        out, after = self._module.apply(unflatten_dict(before), *args, **options, **kwargs)
        write_back(
            (declared[path], new)
            for path, new in _flat(after).items()
            if path in before and new is not before[path]
        )
        return (out, {kind: after[kind] for kind in wanted if kind in after}) if wanted else out

    def _declare_all(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Path, Any]:
        frame = current_frame()

        def initialize() -> dict[Path, Any]:
            if self._given is not None:
                return _flat(self._given)
            # Flax derives each parameter's key from this one and the parameter's path.
            return _flat(self._module.init(key_for(frame, self.name), *args, **kwargs))

        with outside_replicas(frame):
            shapes = jax.eval_shape(initialize)
        initial, declared = functools.cache(initialize), {}
        self._paths = paths = self._paths or {}
        for path, like in shapes.items():
            name = self._name_of(path[1:])
            if isinstance(like, tuple) and path[0] != PARAMS:
                continue  # Sown values are results of a call, not state.
            if not isinstance(like, jax.ShapeDtypeStruct):
                raise TypeError(
                    f"{name!r} is not one array. Make each of its parts a Flax variable."
                )
            if paths.setdefault(name, path) != path:
                raise ValueError(
                    f"The collections {paths[name][0]!r} and {path[0]!r} both have a variable that "
                    f"would be named {name!r}. Rename one in the module."
                )
            start = functools.partial(lambda path: initial()[path], path)
            declared[path] = self._declare(name, path[0], like, start)
        return declared


def _flat(collections: Any) -> dict[Path, Any]:
    return flatten_dict(linen.meta.unbox(collections))
