"""A program of a worker or a server, which can be sent to another process if it needs to be."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np
from jax import export

from jaxvars._support.convert import convert, is_key

_ANY_KERNEL = [export.DisabledSafetyCheck.custom_call("ALL")]


@dataclasses.dataclass
class Portable:
    """A function of a dict of arrays. PRNG keys go in and out as their data."""

    #: The function's export, or the function itself if it stays in this process.
    source: bytes | Callable[..., Any]
    #: The type of each input.
    inputs: dict[str, jax.ShapeDtypeStruct]
    #: The one version of jaxlib that can run it, if it calls kernels that change between versions.
    version: str | None = None

    @classmethod
    def of(cls, fn: Callable[..., Any], types: Mapping[str, Any], on: Sequence[str]) -> "Portable":
        """`fn`, exported for the platforms `on`. With none, it stays in this process."""

        @jax.jit
        def plain(values: dict[str, Any]) -> Any:
            return untyped(fn({key: typed(x, types[key].dtype) for key, x in values.items()}))

        inputs = jax.eval_shape(untyped, shapes_of(types))
        plain.trace(inputs)  # Any error comes now, and not in the first step.
        if not on:
            return cls(plain, inputs)
        try:
            exported, version = export.export(plain, platforms=on)(inputs), None
        except ValueError:  # JAX has no type for this refusal. Any other comes again.
            exported = export.export(plain, platforms=on, disabled_checks=_ANY_KERNEL)(inputs)
            version = jaxlib.__version__
        try:
            return cls(bytes(exported.serialize()), inputs, version)
        except KeyError as error:
            raise ValueError(
                f"JAX cannot send a program that takes or returns {error} to another process. Use "
                "a wider dtype, or threads."
            ) from error

    def check_runs_here(self) -> None:
        if self.version not in (None, jaxlib.__version__):
            raise ValueError(
                f"The step has custom calls that were made for jaxlib {self.version}, but a Dask "
                f"worker has jaxlib {jaxlib.__version__}. Install the same version everywhere."
            )

    @functools.cached_property
    def _call(self) -> Callable[..., Any]:
        source = self.source
        call = source if callable(source) else export.deserialize(bytearray(source)).call
        return jax.jit(lambda donated, kept: call({**donated, **kept}), donate_argnums=0)

    def __call__(self, values: Mapping[str, Any], donated: Mapping[str, Any] = {}) -> Any:
        try:
            return self._call(donated, {k: values[k] for k in self.inputs if k not in donated})
        except jax.errors.JaxRuntimeError as error:
            if self.version:
                error.add_note(
                    "The step has custom calls. Each process must register their kernels itself: "
                    "do that at the top level of your script, or with Dask's `--preload`."
                )
            raise

    def zeros(self, key: str) -> np.ndarray:
        """A stand-in for an input that this call will not use."""
        return np.zeros(self.inputs[key].shape, self.inputs[key].dtype)

    def __reduce__(self) -> Any:
        return Portable, (self.source, self.inputs, self.version)


def shapes_of(types: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
    return {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in types.items()}


def untyped(tree: Any) -> Any:
    def data(x: Any) -> Any:
        return jax.random.key_data(x) if isinstance(x, jax.Array) and is_key(x.dtype) else x

    return jax.tree.map(data, tree)


def typed(data: Any, dtype: Any) -> Any:
    return convert(data, dtype, "a key", cast=True) if is_key(dtype) else data
