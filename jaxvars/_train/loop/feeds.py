"""Bringing batches to the devices ahead of the steps that take them."""

import base64
import collections
import contextlib
import copy
import functools
import json
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np

from jaxvars._core.support.convert import check_batch_fits
from jaxvars._distribute.batches import count_rows
from jaxvars._distribute.strategy import Strategy, distribute_stack
from jaxvars._train.loop.dataset import Dataset, batch_bytes, has_one_batch, stack_batches
from jaxvars._train.support import memory

#: A block holds at most this many steps and bytes.
_STEPS, _BYTES = 100, 2**24
#: A stream is read this many batches ahead.
_AHEAD = 2


class Feed(Protocol):
    """Gives *blocks*: each replica's rows for `length` steps, stacked, and the mask they share."""

    length: int
    batch_size: int

    def example(self) -> Any:
        """A block, to trace the step with."""

    def block(self, number: int) -> Any:
        """The block that comes next, which has this number. None if there are no more."""

    def position(self) -> Any:
        """JSON data for `resume`, beyond the number of the step."""

    def resume(self, position: Any) -> None: ...

    def close(self) -> None: ...


def feed_for(data: Dataset | Iterable[Any], strategy: Strategy) -> Feed:
    return _Rows(data, strategy) if isinstance(data, Dataset) else Stream(data, strategy)


class _Rows:
    def __init__(self, data: Dataset, strategy: Strategy) -> None:
        self._data, self._strategy, self.batch_size = data, strategy, data.batch_size
        self.length = max(1, min(_STEPS, _BYTES // max(1, batch_bytes(data))))
        own_bytes = batch_bytes(data) * len(strategy.local_replica_ids)
        what = f"A batch of {data.batch_size} rows"
        memory.require(own_bytes // strategy.num_replicas_in_sync, what, "Lower batch_size.")
        self._loader = ThreadPoolExecutor(1)
        self._blocks: dict[int, Future[Any]] = {}

    def example(self) -> Any:
        return self.block(0)

    def block(self, number: int) -> Any:
        stack = functools.partial(stack_batches, self._data, self._strategy)
        wanted = (0,) if has_one_batch(self._data) else (number, number + 1)
        self._blocks = {
            n: self._blocks.get(n) or self._loader.submit(stack, n * self.length, self.length)
            for n in wanted
        }
        return self._blocks[wanted[0]].result()

    def position(self) -> None:
        return None

    def resume(self, position: Any) -> None:
        pass

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)


class Stream:
    """Any iterable of global batches. With `repeats`, it is started again whenever it ends.

    Its position is that of Grain's `get_state`, or of PyTorch's `state_dict`.
    """

    length = 1

    def __init__(self, source: Iterable[Any], strategy: Strategy, *, repeats: bool = True) -> None:
        if not isinstance(source, Iterable) or hasattr(source, "shape") or isinstance(source, dict):
            raise TypeError(
                f"The data must be a `jv.train.Dataset` or an iterable of batches, not a "
                f"{type(source).__name__}. Wrap arrays of rows in a Dataset."
            )
        self._source, self._strategy, self._batches = source, strategy, iter(source)
        self._repeats = repeats and self._batches is not source
        self.batch_size, self._position = 0, self._tell()
        self._loader = ThreadPoolExecutor(1)
        self._ahead = collections.deque[Future[Any]]()

    def example(self) -> Any:
        if (block := self._next().result()[0]) is None:
            raise ValueError("The data has no batch. If it is a generator, it may be used up.")
        return block

    def block(self, number: int = 0) -> Any:
        block, position = self._next().result()
        if block is not None:
            self._position = position
            self._ahead.popleft()
        return block

    def position(self) -> Any:
        if isinstance(self._position, bytes):
            return {"bytes": base64.b64encode(self._position).decode()}
        try:
            is_kept = json.loads(json.dumps(self._position)) == self._position
        except (TypeError, ValueError):
            is_kept = False
        return {"json": self._position} if is_kept and self._position is not None else None

    def resume(self, position: Any) -> None:
        if position is None or self._position is None:
            warnings.warn(
                "The data cannot save its position, so it starts again from its first batch. To "
                "resume exactly, give its iterator `get_state` and `set_state`, with JSON data.",
                stacklevel=1,
            )
            return
        while self._ahead:
            self._ahead.popleft().result()
        self._position = (
            base64.b64decode(position["bytes"]) if "bytes" in position else position["json"]
        )
        if hasattr(self._batches, "set_state"):
            self._batches.set_state(self._position)
        else:
            self._source.load_state_dict(self._position)  # type: ignore[attr-defined]
            self._batches = iter(self._source)

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    def _next(self) -> Future[Any]:
        while len(self._ahead) < _AHEAD:
            self._ahead.append(self._loader.submit(self._load))
        return self._ahead[0]

    def _load(self) -> tuple[Any, Any]:
        batch = next(self._batches, None)
        if batch is None and self._repeats:
            self._batches = iter(self._source)
            batch = next(self._batches, None)
        return (None, None) if batch is None else (self._distributed(batch), self._tell())

    def _tell(self) -> Any:
        tell = getattr(self._batches, "get_state", None) or getattr(
            self._source, "state_dict", None
        )
        return tell and copy.deepcopy(tell())

    def _distributed(self, batch: Any) -> Any:
        """A short batch is padded to the longest so far, so that the step is not compiled anew."""
        strategy, replicas = self._strategy, self._strategy.num_replicas_in_sync
        # Copied, since a source may fill the same arrays again.
        batch = check_batch_fits(jax.tree.map(np.array, batch))
        self.batch_size = max(self.batch_size, count_rows(batch), 1)
        rows, mask = strategy.pad_batch(batch, -(-self.batch_size // replicas) * replicas)

        def split(x: np.ndarray, *steps: int) -> Any:
            stack = x.reshape(replicas, *steps, len(x) // replicas, *x.shape[1:])
            return distribute_stack(strategy, stack[list(strategy.local_replica_ids)])

        return jax.tree.map(lambda x: split(x, 1), rows), split(mask)


def each_once(source: Iterable[Any], strategy: Strategy) -> Iterator[tuple[Any, Any]]:
    """The blocks of one pass over a stream."""
    with contextlib.closing(Stream(source, strategy, repeats=False)) as stream:
        stream.example()
        while (block := stream.block()) is not None:
            yield block
