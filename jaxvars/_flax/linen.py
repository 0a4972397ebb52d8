"""The bridge to Flax Linen."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxvars._core.keys import key_for, next_key
from jaxvars._core.state import State
from jaxvars._core.store import current_frame
from jaxvars._core.trees import values_of
from jaxvars._flax.model import PARAMS, FlaxModel, value_in, write_back

#: A collection, then the path within it.
Path = tuple[str, ...]


class LinenModel(FlaxModel):
    def __init__(self, module: linen.Module, name: str) -> None:
        super().__init__(module, name)
        self._paths: dict[str, Path] = {}

    def to_flax(self, state: Mapping[str, Any] | None = None) -> dict[str, Any]:
        paths = dict(self._paths)
        # A state's collections say what Flax's are, even if the model has not been called yet.
        for spec in state._layout.specs.values() if isinstance(state, State) else ():
            kinds = [c.removeprefix("flax/") for c in spec.collections if c.startswith("flax/")]
            if kinds and spec.name.startswith(f"{self.name}/"):
                path = spec.name.removeprefix(f"{self.name}/").split("/")
                paths.setdefault(spec.name, (kinds[0], *path))
        if not paths:
            raise ValueError(f"{self.name!r} has no variables yet. Call it, or pass its State.")
        return unflatten_dict({path: value_in(state, name) for name, path in paths.items()})

    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = values_of((args, kwargs))
        frame = current_frame()

        def initialize() -> dict[Path, Any]:
            # Flax derives each parameter's key from this one and the parameter's path.
            made = self._module.init(key_for(frame, self.name), *args, method=method, **kwargs)
            return flatten_dict(linen.meta.unbox(made))

        initial = functools.cache(initialize)
        declared = {}
        for path, like in jax.eval_shape(initialize).items():
            name = self._name_of(path[1:])
            if self._paths.setdefault(name, path) != path:
                raise ValueError(
                    f"The collections {self._paths[name][0]!r} and {path[0]!r} both have a "
                    f"variable that would be named {name!r}. Rename one in the module."
                )
            start = functools.partial(lambda path: initial()[path], path)
            declared[path] = self._declare(name, path[0], like, start)

        before = {path: jnp.asarray(variable) for path, variable in declared.items()}
        mutable = sorted({path[0] for path in declared} - {PARAMS})
        # A stream that Flax is not given falls back on "params".
        rngs = {PARAMS: next_key()}
        out, after = self._module.apply(
            unflatten_dict(before), *args, method=method, rngs=rngs, mutable=mutable, **kwargs
        )
        after = flatten_dict(linen.meta.unbox(after))
        write_back((declared[path], new) for path, new in after.items() if new is not before[path])
        return out
