"""Telling one model from another by what each computes from the same weights and rows.

Neither a model's source nor its trace can tell. Both change with a comment, a version of JAX or a
placement, while the model stays the same.
"""

import contextlib
import functools
import importlib.metadata
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars._api as jv
from jaxvars._core.frames import context
from jaxvars._core.frames.context import Context
from jaxvars._core.frames.pure import ProbeFrame
from jaxvars._core.frames.staging import stage
from jaxvars._core.specs.spec import Aggregation, is_bookkeeping
from jaxvars._core.state.coded import recoded
from jaxvars._core.state.state import layout_of, stored_in
from jaxvars._distribute.strategy import Strategy
from jaxvars._ir.program import Program, cut
from jaxvars._ir.reasons import Saving, listening
from jaxvars._ir.walk import all_equations, aval
from jaxvars._loop import room
from jaxvars._loop.sketches import noise
from jaxvars._support.convert import is_half
from jaxvars._support.hosts import to_host
from jaxvars._version import __version__

#: A reading keeps at most this many numbers of each output.
_MOST = 64
#: How far rounding may move a reading, as a share of its size. The second holds for half precision
#: or an accelerator, once the libraries, the hardware, the sharding or `limit_memory` have changed.
_CLOSE, _ROUGH = 1e-3, 2e-2
#: Readings that differ by less than this are equal, however small they are.
_FLOOR = 1e-5


class Probe:
    """Reads what `fn(*arguments)` computes from the weights of a state, and changes nothing.

    `fn` is written for one replica, and runs as the only one, wherever the weights lie. Slots,
    counters and random keys are at their start, so a schedule's length has no part in a reading.
    Only a function that cannot do without `strategy` runs under it.
    """

    def __init__(
        self, fn: Callable[..., Any], arguments: Any, strategy: Strategy | None = None
    ) -> None:
        self._fn, self._arguments = fn, arguments
        self._untried = [Strategy(), *filter(None, [strategy])]
        self._read: Callable[[jv.State], dict[str, Any]] | None = None
        self._failure: dict[str, Any] | None = None

    def __call__(self, state: jv.State) -> dict[str, Any] | None:
        """A reading, as JSON data for `differ`. None if `fn` fails on these arguments.

        It is empty if the machine failed, as for want of memory, which says nothing about `fn`.
        """
        while self._read or self._untried:
            # Whatever `fn` raises or warns of, its real calls will too, if it concerns them.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                try:
                    self._read = self._read or self._compiled(state, self._untried.pop(0))
                    return self._read(state)
                except (MemoryError, jax.errors.JaxRuntimeError):
                    self._failure = {}
            self._read = None
        return self._failure

    def _compiled(self, state: jv.State, strategy: Strategy) -> Callable[..., dict[str, Any]]:
        def on_replicas(*arguments: Any) -> list[jax.Array]:
            outputs = strategy.run(lambda *own: _floats(self._fn(*own)), arguments)
            return [strategy.reduce("mean", x) for x in outputs]

        trace = jax.make_jaxpr(functools.partial(_from_weights, on_replicas))
        with listening() as heard:
            closed = trace(state, self._arguments)
        program = cut(closed, range(len(closed.out_avals)), initial=True)
        run = jax.jit(lambda consts, leaves: program.with_consts(consts)({}, leaves))
        mesh = layout_of(state).mesh
        traced = run.trace(program.consts, jax.tree.leaves((state, self._arguments)))
        room.check_program(traced, len(mesh.local_devices) if mesh else 1, "A reading", "")
        facts = _facts(program, state, strategy)
        if any(isinstance(news, Saving) for news in heard):
            facts["is_limited"] = True

        def read(state: jv.State) -> dict[str, Any]:
            outputs = run(program.consts, jax.tree.leaves((state, self._arguments)))
            values = [to_host(x).tolist() for x in jax.block_until_ready(outputs)]
            finite = [[x if math.isfinite(x) else None for x in own] for own in values]
            return {"values": finite, **facts}

        return read


def differ(
    saved: Mapping[str, Any] | None, now: Mapping[str, Any] | None, ratio: float = 1
) -> bool:
    """Whether two readings of the same weights prove that the functions are not the same.

    One may be `ratio` times the other, as a loss that is divided by the number of replicas is.
    """
    if not saved or not now:
        return bool(saved) and now is None
    if saved["is_random"] and now["is_random"] and saved["setting"] != now["setting"]:
        return False  # Their random numbers may differ.
    if list(map(len, saved["values"])) != list(map(len, now["values"])):
        return True
    rounds_alike = all(saved.get(key) == now.get(key) for key in ("setting", "parts", "is_limited"))
    tolerance = _CLOSE if rounds_alike or (saved["is_exact"] and now["is_exact"]) else _ROUGH

    def agree(old: Any, new: Any, factor: float) -> bool:
        old, new = np.array(old, float), factor * np.array(new, float)
        known = np.isfinite(old)
        slack = _FLOOR + tolerance * np.abs(old[known]).max(initial=0)
        return bool((np.abs(old - new)[known] <= slack).all())

    pairs = list(zip(saved["values"], now["values"], strict=True))
    return not any(all(agree(*pair, x) for pair in pairs) for x in (1, ratio, 1 / ratio))


def made_up(shape: Any, dtype: Any, start: int = 0) -> np.ndarray:
    """An array that suits most models: floats in (0, 1), or zeros and ones. `start` varies it."""
    values = noise(start + math.prod(shape))[start:].reshape(shape)
    return (values if jnp.issubdtype(dtype, jnp.inexact) else values.round()).astype(dtype)


def setting(strategy: Strategy) -> list[Any]:
    """The versions, options and hardware that a program runs with, as JSON data."""
    options = ("default_prng_impl", "threefry_partitionable", "default_matmul_precision")
    return [
        __version__,
        *map(importlib.metadata.version, ("jax", "flax")),
        *(str(jax.config.values.get(f"jax_{option}")) for option in options),
        jax.local_devices()[0].device_kind,
        strategy.num_replicas_in_sync,
    ]


def _floats(outputs: Any) -> list[jax.Array]:
    """Some of each float output. An integer, such as a class, can jump by rounding alone."""
    flat = [jnp.ravel(x) for x in jax.tree.leaves(outputs)]
    floats = [x for x in flat if x.size and jnp.issubdtype(x.dtype, jnp.floating)]
    return [x[:: math.ceil(x.size / _MOST)].astype(jnp.float32) for x in floats]


def _from_weights(fn: Callable[..., Any], state: jv.State, arguments: Any) -> list[jax.Array]:
    """The outputs of `fn`, computed as initial values are: without its writes and its effects."""
    values, coded = {}, []
    for name, spec in layout_of(state).specs.items():
        if is_bookkeeping(spec) or (not spec.shape and jnp.issubdtype(spec.dtype, jnp.integer)):
            continue
        if spec.coding:
            coded.append(spec)
        else:
            is_apart = spec.placement.per_replica and spec.aggregation is Aggregation.NONE
            values[name] = state.components(name)[0] if is_apart else state[name]
    frame = ProbeFrame(values, jax.random.key(0))
    for spec in coded:  # Codes are handed on as they are, or the whole model would be expanded.
        words = stored_in(state, spec.name)
        frame.start_again(spec.name, functools.partial(recoded, words, spec))
    with context.scope("init", Context()):
        staged = stage(frame, lambda: fn(*arguments))
        staged.create()
        program = cut(staged.trace, range(staged.skeleton.count), initial=True)
        return program(staged.inputs(program.keys))


def _facts(program: Program, state: jv.State, strategy: Strategy) -> dict[str, Any]:
    """What decides a program's rounding and its random numbers, besides the program."""
    equations = list(all_equations(program.jaxpr))
    dtypes = {getattr(aval(x), "dtype", np.dtype(bool)) for eqn in equations for x in eqn.outvars}
    placements = (spec.placement for spec in layout_of(state).specs.values())
    return {
        "is_exact": jax.default_backend() == "cpu" and not any(map(is_half, dtypes)),
        "is_random": any(eqn.primitive.name.startswith("random_") for eqn in equations),
        "setting": setting(strategy),
        "parts": sorted({str(placement) for placement in placements if placement.in_parts}),
    }
