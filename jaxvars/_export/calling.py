"""A loaded program as a function of its arguments alone."""

import functools
import math
from collections.abc import Callable, Mapping
from itertools import starmap
from typing import Any

import jax

from jaxvars._export.arguments import Parameters
from jaxvars._export.manifest import Uses
from jaxvars._export.variables import Variables
from jaxvars._support.traces import is_untraced

#: A function that writes more bytes than this donates them. Fewer are copied in about the time
#: that a call takes anyway, and the old values then outlive any failure.
IN_PLACE = 256 * 1024


class Program:
    """One function of an export. All instances share its weights and its compilations."""

    def __init__(
        self,
        name: str,
        exported: jax.export.Exported,
        uses: Uses,
        weights: Mapping[str, jax.Array],
        device: Any,
    ) -> None:
        self._name, self._exported, self._uses = name, exported, uses
        self._weights, self._device = weights, device
        self._parameters = Parameters(name, exported)
        self._compiled = functools.cache(self._compile)

    def bound_to(self, variables: Variables) -> Callable[..., Any]:
        """The function, on `variables`. A write of anything else, the stream, is dropped."""
        written = tuple(name for name in self._uses.writes if name in variables.specs)
        others = [name for name in self._uses.weights if name not in written]
        own = (*written, *(name for name in others if name in variables.specs))
        shared = tuple(name for name in others if name not in variables.specs)
        compiled = self._compiled((*own, *shared), len(written))
        weights = [self._weights[name] for name in shared]
        if own:
            return self._stateful(compiled, weights, variables, own, written)
        return self._pure(compiled, weights)

    def _compile(self, names: tuple[str, ...], count: int) -> Callable[..., Any]:
        """From the values of `names` and the arguments, to the first `count` and the result."""

        def step(*inputs: Any) -> tuple[Any, ...]:
            values = dict(zip(names, inputs, strict=False))
            tree = self._parameters.tree
            args = tree.unflatten(self._parameters.fitted(tree.unflatten(inputs[len(names) :])))
            result = self._exported.call([values[name] for name in self._uses.weights], *args)
            if self._uses.writes:
                result, writes = result
                values.update(zip(self._uses.writes, writes, strict=True))
            # In this order, since JAX gives a donated array to the first output of its shape.
            return *(values[name] for name in names[:count]), result

        return jax.jit(step, donate_argnums=range(count if self._is_large(names[:count]) else 0))

    def _is_large(self, names: tuple[str, ...]) -> bool:
        likes = dict(zip(self._uses.weights, self._exported.in_avals, strict=False))
        return sum(math.prod(likes[x].shape) * likes[x].dtype.itemsize for x in names) > IN_PLACE

    def _pure(self, compiled: Callable[..., Any], weights: list[jax.Array]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            arrays = self._parameters.fitted(args)
            if self._device is None:
                return compiled(*weights, *arrays)[0]
            with jax.default_device(self._device):  # For a function that takes no array at all.
                return compiled(*weights, *jax.device_put(arrays, self._device))[0]

        return call

    def _stateful(
        self,
        compiled: Callable[..., Any],
        weights: list[jax.Array],
        variables: Variables,
        own: tuple[str, ...],
        written: tuple[str, ...],
    ) -> Callable[..., Any]:
        # A whole step may take ten microseconds, so a warm call does little else.
        arrays, lock, where = variables.arrays, variables.lock, variables.where
        value_of, placed = arrays.__getitem__, self._parameters.placed
        in_place = self._is_large(written)

        def call(*args: Any) -> Any:
            if not is_untraced():
                raise RuntimeError(
                    f"{self._name!r} uses {own[0]!r}, which changes from call to call. A "
                    "transformation such as jit, grad or vmap would keep a stale value or lose a "
                    "write. Call it outside, or transform the function before you export it."
                )
            leaves = placed(args, where)
            done: list[Any] = []
            with lock:
                variables.prepare()
                try:
                    # No bytecode runs between the call and `extend`, so Ctrl-C cannot drop the
                    # new arrays once the old ones are donated.
                    done.extend(starmap(compiled, ((*map(value_of, own), *weights, *leaves),)))
                    outputs = done[0]
                    if in_place:  # Waiting could save nothing, so the next call does that.
                        variables.running = (self._name, outputs[0])
                    elif written:
                        outputs[0].block_until_ready()  # A failure must not end up in `arrays`.
                    arrays.update(zip(written, outputs))  # noqa: B905
                except BaseException as error:
                    variables.recover(error, self._name, written, done and done[0])
                    raise
            return outputs[-1]

        return call
