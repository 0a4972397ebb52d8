"""Taking many training steps in one dispatch."""

import math
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars._api as jv
from jaxvars._core.state.state import layout_of
from jaxvars._distribute.mirrored import devices_per_replica
from jaxvars._distribute.strategy import Strategy, distribute_stack
from jaxvars._ir.walk import all_equations
from jaxvars._loop import room
from jaxvars._loop.dataset import Dataset
from jaxvars._loop.feeds import feed_for
from jaxvars._loop.pretrained import Pretrained
from jaxvars._support.convert import is_key
from jaxvars._support.hosts import to_host

#: The most values that a step may return. A loop's carry is sized before its body is traced.
_MOST_VALUES = 256
#: One compiled call takes as many steps as fit in about this time. A signal waits for it to end.
_DISPATCH_SECONDS = 1.0
#: With at most this many random draws, `init` compiles faster as one program than op by op.
_FEW_DRAWS = 8
_MEMORY_ADVICE = "Use a smaller model or batch_size, or fewer replicas."

Step = Callable[[Any, jax.Array], Any]


class FromShapes(NamedTuple):
    """An `init` that needs no default values, so that none are made beside its own."""

    #: It is given a function that traces the step anew, and returns the state's shapes.
    values: Callable[[Callable[[], jv.State]], Mapping[str, Any]]


class Stepper:
    """Runs any range of steps with one compiled program, so results never depend on the ranges."""

    def __init__(self, step: Step, data: Dataset | Iterable[Any], strategy: Strategy) -> None:
        self._step, self.strategy, self.feed = step, strategy, feed_for(data, strategy)
        self._own_replicas = len(strategy.local_replica_ids)
        self._own_devices = self._own_replicas * devices_per_replica(strategy)
        #: The names of the values that the step returns, the loss first. Tracing it sets them.
        self._names = ["loss"]
        self._one = jax.jit(jv.transform(self._one_step).apply, donate_argnums=0)
        self._transformed = jv.transform(self._many_steps)
        self._many = jax.jit(self._transformed.apply, donate_argnums=0)
        self._uses_loop: bool | None = None

    def start(self, init: Any, seed: int) -> jv.State:
        """The state before the first step, given the `init` of `fit`."""
        key = jax.random.key(seed)
        if isinstance(init, Pretrained):
            init.check(self.template())
            return self.completed({}, seed)
        if isinstance(init, FromShapes):
            inputs = (key, self.feed.example(), 0, 0)
            init = init.values(lambda: jax.eval_shape(jv.transform(self._many_steps).init, *inputs))
        if not callable(init):
            return self.init(init or {}, key)
        # Each of the three states is let go before the next one is made, or as it is.
        values = init(default := self.init({}, key))
        layout = layout_of(default)
        del default
        if not isinstance(values, jv.State):
            values = {name: _off_device(value) for name, value in values.items()}
        elif layout_of(values) == layout:
            arrays = jax.tree.leaves(values)[::-1]
            del values
            # Copied, since the first step donates them, and the caller may still hold them.
            return jv.State(
                layout, [arrays.pop().copy().block_until_ready() for _ in layout.blocks]
            )
        return self.init(values, key)

    def init(self, values: Any, key: jax.Array) -> jv.State:
        arguments = (key, self.feed.example(), 0, 0)
        if not values:
            traced = jax.jit(self._transformed.init).trace(*arguments)
            room.check_variables(layout_of(traced.out_info).specs.values())
            names = [eqn.primitive.name for eqn in all_equations(traced.jaxpr.jaxpr)]
            # A program would hold a second copy of each value that it takes from a file.
            is_small = names.count("random_bits") <= _FEW_DRAWS and "jaxvars_postponed" not in names
            if is_small and jax.process_count() == 1:
                what = "Making the variables"
                room.check_program(traced, self._own_devices, what, _MEMORY_ADVICE)
                return jax.block_until_ready(traced.lower().compile()(*arguments))
        return self._transformed.init_from(values, *arguments)

    def completed(self, values: Mapping[str, Any], seed: int) -> jv.State:
        """`values`, with the variables that they lack. No program is compiled around those."""
        return self._transformed.init_from(values, jax.random.key(seed), self.feed.example(), 0, 0)

    def template(self) -> jv.State:
        """The state's shapes and placements, without arrays."""
        like = jax.eval_shape(self._transformed.init, jax.random.key(0), self.feed.example(), 0, 0)
        room.check_variables(layout_of(like).specs.values())
        return like

    def trace(self, state: jv.State) -> Any:
        """The traced program of the first steps. JAX keeps it, so `run` does not trace it again."""
        if self.feed.length > 1:
            return self._many.trace(state, self.feed.example(), 0, 0)
        return self._one.trace(state, self.feed.example(), 0)

    def loss(self, rows: Any, mask: jax.Array) -> jax.Array:
        """One replica's step, and of what it returns only the loss."""
        out = self._step(rows, mask)
        return jnp.asarray(out["loss"] if isinstance(out, Mapping) else out, jnp.float32)

    def min_over_processes(self, value: int) -> int:
        strategy, own = self.strategy, self._own_replicas
        if own == strategy.num_replicas_in_sync:
            return value
        values = distribute_stack(strategy, np.full(own, value, np.int32))
        return int(strategy.reduce("min", values))

    def pace(self, steps: int, seconds: float) -> int:
        """The most steps to ask of `run`, given how long its last ones took."""
        return math.ceil(steps * _DISPATCH_SECONDS / max(seconds, 1e-3))

    def run(
        self, state: jv.State, start: int, steps: int, signals: Sized = ()
    ) -> tuple[jv.State, list[dict[str, float]]]:
        """The state after up to `steps` steps from step `start`, and the values of each.

        It stops early at the end of a block, and after a loss that is not finite. It may stop
        early once `signals` has gained an entry. If the data has ended, it takes no step.
        """
        number, first = divmod(start, self.feed.length)
        block, end = self.feed.block(number), min(first + steps, self.feed.length)
        if block is None:
            return state, []
        if self._uses_loop is None:
            self._choose_program(state, block, first, end)
        # Wait before copying the result: if an allocation failed, waiting raises but copying hangs.
        if not self._uses_loop:
            values, state = self._one(state, block, first)
            return state, self._named([np.asarray(values.block_until_ready())])
        out, state = self._many(state, block, first, end)
        end, values = jax.device_get(jax.block_until_ready(out))
        return state, self._named(values[first:end])

    def close(self) -> None:
        self.feed.close()

    def _choose_program(self, state: jv.State, block: Any, first: int, end: int) -> None:
        traced = self._many.trace(state, block, first, end) if self.feed.length > 1 else None
        self._uses_loop = traced is not None and _is_fast_in_a_loop(traced.jaxpr.jaxpr)
        program = traced if self._uses_loop else self._one.trace(state, block, first)
        what = f"Besides the variables, a step on {self.feed.batch_size} rows"
        room.check_program(program, self._own_devices, what, _MEMORY_ADVICE)

    def _named(self, rows: Iterable[np.ndarray]) -> list[dict[str, float]]:
        count = len(self._names)
        return [dict(zip(self._names, row[:count].tolist(), strict=True)) for row in rows]

    def _values(self, rows: Any, mask: jax.Array) -> jax.Array:
        """One replica's step, with what it returns as a vector."""
        out = self._step(rows, mask)
        values = out if isinstance(out, Mapping) else {"loss": out}
        are_scalars = all(
            getattr(x, "shape", None) == () or (name != "loss" and isinstance(x, int | float))
            for name, x in values.items()
        )
        are_names = all(isinstance(name, str) and name != "step" for name in values)
        if not ("loss" in values and are_scalars and are_names and len(values) <= _MOST_VALUES):
            raise TypeError(
                "A training step must return its loss, a scalar, or a dict of up to "
                f"{_MOST_VALUES} scalars with a 'loss' and no 'step', not {out!r:.200}."
            )
        self._names = ["loss", *(name for name in values if name != "loss")]
        return jnp.stack([jnp.asarray(values[name], jnp.float32) for name in self._names])

    def _one_step(self, block: Any, index: Any) -> jax.Array:
        def step(stack: Any, mask: jax.Array) -> jax.Array:
            return self._values(jax.tree.map(lambda x: x[index], stack), mask)

        return self.strategy.reduce("mean", self.strategy.run(step, block))

    def _many_steps(self, block: Any, first: Any, end: Any) -> Any:
        def body(carry: Any) -> Any:
            index, table, _ = carry
            values = self._one_step(block, index)
            return index + 1, table.at[index, : len(values)].set(values), jnp.isfinite(values[0])

        table = jnp.zeros((self.feed.length, _MOST_VALUES), jnp.float32)
        start = (jnp.int32(first), table, jnp.bool_(True))
        return jv.while_loop(lambda carry: (carry[0] < end) & carry[2], body, start)[:2]


def _off_device(value: Any) -> Any:
    return to_host(value) if isinstance(value, jax.Array) and not is_key(value.dtype) else value


def _is_fast_in_a_loop(jaxpr: Any) -> bool:
    # On CPU, XLA runs a convolution's gradient ten times slower inside a loop than outside.
    convolves = any(eqn.primitive.name == "conv_general_dilated" for eqn in all_equations(jaxpr))
    return not (convolves and jax.default_backend() == "cpu")
