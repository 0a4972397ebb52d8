"""Taking many training steps in one dispatch."""

import functools
import math
from collections.abc import Callable, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars._api as jv
from jaxvars._core.jaxprs.walk import all_equations
from jaxvars._core.state.state import layout_of
from jaxvars._distribute.mirrored import devices_per_replica
from jaxvars._distribute.strategy import Strategy, distribute_stack
from jaxvars._train.loop.dataset import Dataset, batch_bytes, has_one_batch, stack_batches
from jaxvars._train.support import memory

#: Batches go to the devices in blocks. A block holds at most this many steps and bytes.
_STEPS, _BYTES = 100, 2**24
#: One compiled call takes as many steps as fit in about this time. A signal waits for it to end.
_DISPATCH_SECONDS = 1.0
#: With at most this many random draws, `init` compiles faster as one program than op by op.
_FEW_DRAWS = 8
_MEMORY_ADVICE = "Use a smaller model or batch_size, or fewer replicas."

Step = Callable[[Any, jax.Array], Any]


class Stepper:
    """Runs any range of steps with one compiled program, so results never depend on the ranges."""

    def __init__(self, step: Step, data: Dataset, strategy: Strategy) -> None:
        self._step, self._data, self._strategy = step, data, strategy
        self._length = max(1, min(_STEPS, _BYTES // max(1, batch_bytes(data))))
        self._own_replicas = len(strategy.local_replica_ids)
        self._own_devices = self._own_replicas * devices_per_replica(strategy)
        own_bytes = batch_bytes(data) * self._own_replicas // strategy.num_replicas_in_sync
        memory.require(own_bytes, f"A batch of {data.batch_size} rows", "Lower batch_size.")
        self._one = jax.jit(jv.transform(self._one_step).apply, donate_argnums=0)
        self._transformed = jv.transform(self._many_steps)
        self._many = jax.jit(self._transformed.apply, donate_argnums=0)
        self._uses_loop: bool | None = None
        self._loader = ThreadPoolExecutor(1)
        self._blocks: dict[int, Future[Any]] = {}

    def init(self, values: Any, key: jax.Array) -> jv.State:
        arguments = (key, self._block(0), 0, 0)
        if not values:
            traced = jax.jit(self._transformed.init).trace(*arguments)
            memory.check_variables(layout_of(traced.out_info).specs.values())
            equations = all_equations(traced.jaxpr.jaxpr)
            draws = sum(eqn.primitive.name == "random_bits" for eqn in equations)
            if draws <= _FEW_DRAWS and jax.process_count() == 1:
                what = "Making the variables"
                memory.check_program(traced, self._own_devices, what, _MEMORY_ADVICE)
                return jax.block_until_ready(traced.lower().compile()(*arguments))
        return self._transformed.init_from(values, *arguments)

    def min_over_processes(self, value: int) -> int:
        strategy, own = self._strategy, self._own_replicas
        if own == strategy.num_replicas_in_sync:
            return value
        values = distribute_stack(strategy, np.full(own, value, np.int32))
        return int(strategy.reduce("min", values))

    def pace(self, steps: int, seconds: float) -> int:
        """The most steps to ask of `run`, given how long its last ones took."""
        return math.ceil(steps * _DISPATCH_SECONDS / max(seconds, 1e-3))

    def run(
        self, state: jv.State, start: int, steps: int, signals: Sized = ()
    ) -> tuple[jv.State, list[float]]:
        """The state after up to `steps` steps from step `start`, and each one's loss.

        It stops early at the end of a block, and after a loss that is not finite. It may stop
        early once `signals` has gained an entry.
        """
        number, first = divmod(start, self._length)
        block, end = self._block(number), min(first + steps, self._length)
        if self._uses_loop is None:
            traced = self._many.trace(state, block, first, end)
            self._uses_loop = _is_fast_in_a_loop(traced.jaxpr.jaxpr)
            program = traced if self._uses_loop else self._one.trace(state, block, first)
            what = f"Besides the variables, a step on {self._data.batch_size} rows"
            memory.check_program(program, self._own_devices, what, _MEMORY_ADVICE)
        # Wait before copying the result: if an allocation failed, waiting raises but copying hangs.
        if not self._uses_loop:
            loss, state = self._one(state, block, first)
            return state, [float(loss.block_until_ready())]
        out, state = self._many(state, block, first, end)
        end, losses = jax.device_get(jax.block_until_ready(out))
        return state, losses[first:end].tolist()

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    def _block(self, number: int) -> Any:
        """The block of batches with this number. A thread meanwhile prepares the next one."""
        stack, length = functools.partial(stack_batches, self._data), self._length
        wanted = (0,) if has_one_batch(self._data) else (number, number + 1)
        self._blocks = {
            n: self._blocks.get(n) or self._loader.submit(stack, self._strategy, n * length, length)
            for n in wanted
        }
        return self._blocks[wanted[0]].result()

    def _one_step(self, block: Any, index: Any) -> jax.Array:
        def step(stack: Any, mask: jax.Array) -> jax.Array:
            loss = self._step(jax.tree.map(lambda x: x[index], stack), mask)
            if getattr(loss, "shape", None) != ():
                raise TypeError(f"A training step must return its loss, a scalar, not {loss!r}.")
            return jnp.float32(loss)

        return self._strategy.reduce("mean", self._strategy.run(step, block))

    def _many_steps(self, block: Any, first: Any, end: Any) -> Any:
        def body(carry: Any) -> Any:
            index, losses, _ = carry
            loss = self._one_step(block, index)
            return index + 1, losses.at[index].set(loss), jnp.isfinite(loss)

        start = (jnp.int32(first), jnp.zeros(self._length, jnp.float32), jnp.bool_(True))
        return jv.while_loop(lambda carry: (carry[0] < end) & carry[2], body, start)[:2]


def _is_fast_in_a_loop(jaxpr: Any) -> bool:
    # On CPU, XLA runs a convolution's gradient ten times slower inside a loop than outside.
    convolves = any(eqn.primitive.name == "conv_general_dilated" for eqn in all_equations(jaxpr))
    return not (convolves and jax.default_backend() == "cpu")
