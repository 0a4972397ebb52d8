"""Taking many training steps in one dispatch."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars as jv
from jaxvars._distribute.strategy import Strategy
from jaxvars._train.dataset import Dataset

#: A block of batches goes to the devices together. It has at most so many steps and bytes.
_STEPS, _BYTES = 100, 2**24

Step = Callable[[Any, jax.Array], Any]


class Stepper:
    """Runs any range of steps with one compiled loop, so that pausing changes nothing."""

    def __init__(self, step: Step, data: Dataset, strategy: Strategy) -> None:
        self._step, self._data, self._strategy = step, data, strategy
        self._length = max(1, min(_STEPS, _BYTES // max(1, data._bytes_per_step())))
        self._transformed = jv.transform(self._steps)
        self._apply = jax.jit(self._transformed.apply, donate_argnums=0)
        self._loader = ThreadPoolExecutor(1)
        self._blocks: dict[int, Future[Any]] = {}

    def init(self, values: Any, key: jax.Array) -> jv.State:
        return self._transformed.init_from(values, key, self._block(0), 0, self._each(0))

    def run(self, state: jv.State, start: int, wish: int) -> tuple[jv.State, int, list[float]]:
        """Take up to `wish` steps from step `start`, but no more than any other process wishes.

        Returns the state, the least wish of all processes, and each step's loss. It stops early at
        the end of a block, and after a loss that is not finite.
        """
        number, first = divmod(start, self._length)
        wishes = self._each(min(wish, self._length))
        out, state = self._apply(state, self._block(number), first, wishes)
        agreed, end, losses = jax.device_get(out)
        return state, int(agreed), losses[first:end].tolist()

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    def _each(self, value: int) -> Any:
        return self._strategy._scatter(np.full(len(self._strategy.local_replica_ids), value, "i4"))

    def _block(self, number: int) -> Any:
        """A block of batches. The next is then prepared in a thread."""
        stack, length = self._data._stack, self._length
        self._blocks = {
            n: self._blocks.get(n) or self._loader.submit(stack, self._strategy, n * length, length)
            for n in (number, number + 1)
        }
        return self._blocks[number].result()

    def _steps(self, block: Any, first: Any, wishes: Any) -> Any:
        strategy, (stack, mask) = self._strategy, block
        agreed = strategy.reduce("min", wishes)
        end = jnp.minimum(first + agreed, self._length)

        def one_step(stack: Any, mask: jax.Array, index: jax.Array) -> jax.Array:
            loss = self._step(jax.tree.map(lambda x: x[index], stack), mask)
            if not hasattr(loss, "shape") or loss.shape != ():
                raise TypeError(f"A training step must return its loss, a scalar, not {loss!r}.")
            return jnp.float32(loss)

        def body(carry: Any) -> Any:
            index, losses, _ = carry
            loss = strategy.reduce("mean", strategy.run(one_step, (stack, mask, index)))
            return index + 1, losses.at[index].set(loss), jnp.isfinite(loss)

        start = (jnp.int32(first), jnp.zeros(self._length, jnp.float32), jnp.bool_(True))
        reached, losses, _ = jv.while_loop(lambda c: (c[0] < end) & c[2], body, start)
        return agreed, reached, losses
