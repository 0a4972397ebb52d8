"""Bringing batches to the devices ahead of the steps that take them."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxvars._core.support.convert import check_batch_fits
from jaxvars._distribute.batches import count_rows
from jaxvars._distribute.strategy import Strategy, distribute_stack
from jaxvars._train.loop import positions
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


class _Loaded(NamedTuple):
    """A block, with the source's position and the most rows in a batch once it was read."""

    block: Any
    position: Any
    batch_size: int


class Stream:
    """Any iterable of global batches. With `repeats`, it is started again whenever it ends."""

    length = 1

    def __init__(self, source: Iterable[Any], strategy: Strategy, *, repeats: bool = True) -> None:
        check_is_stream(source)
        self._source, self._strategy = source, strategy
        self._pass = positions.Pass(source, self._distributed)
        self._repeats = repeats and not isinstance(source, Iterator)
        self.batch_size = 0
        self._taken = _Loaded(None, self._pass.get_state(), 0)
        self._loader = ThreadPoolExecutor(1)
        self._ahead = collections.deque[Future[_Loaded]]()

    def example(self) -> Any:
        if (block := self._next().block) is None:
            raise ValueError(
                "The data has no batch. A generator is used up after one pass: to be read again, "
                "the data must be a list, or an object whose `__iter__` starts anew."
            )
        return block

    def block(self, number: int = 0) -> Any:
        if (loaded := self._next()).block is not None:
            self._taken = loaded._replace(block=None)
            self._ahead.popleft()
        return loaded.block

    def position(self) -> Any:
        _, position, batch_size = self._taken
        if position is None:
            return None
        try:
            return {"source": positions.encoded(position), "batch_size": batch_size}
        except TypeError as error:
            warnings.warn(
                f"The data's position cannot be saved, since {error}. It may hold numbers, text, "
                "bytes, NumPy arrays, lists, tuples and dicts.",
                stacklevel=1,
            )
            return None

    def resume(self, position: Any) -> None:
        if position is None or self._next().position is None:
            warnings.warn(
                "The data did not save its position, so it is read from its first batch again. To "
                "resume exactly, give it `state_dict` and `load_state_dict`, or give its iterator "
                "`get_state` and `set_state`.",
                stacklevel=1,
            )
            return
        while self._ahead:
            self._ahead.popleft().result()
        self.batch_size = position["batch_size"]
        self._taken = _Loaded(None, positions.decoded(position["source"]), self.batch_size)
        self._pass.set_state(positions.decoded(position["source"]))

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    def _next(self) -> _Loaded:
        while len(self._ahead) < _AHEAD:
            self._ahead.append(self._loader.submit(self._load))
        return self._ahead[0].result()

    def _load(self) -> _Loaded:
        block = next(self._pass, None)
        if block is None and self._repeats:
            self._pass = positions.Pass(self._source, self._distributed)
            block = next(self._pass, None)
        position = None if block is None else self._pass.get_state()
        return _Loaded(block, position, self.batch_size)

    def _distributed(self, batch: Any) -> Any:
        """A short batch is padded to the longest so far, so that the step is not compiled anew."""
        strategy, replicas = self._strategy, self._strategy.num_replicas_in_sync
        # Copied, since a source may fill the same arrays again.
        batch = jax.tree.map(lambda x: np.asarray(x).copy(), batch)
        for array in jax.tree.leaves(batch):
            if array.dtype.kind in "OSUM":
                raise TypeError(f"A batch holds numbers, not {array.dtype}. Encode them first.")
        self.batch_size = max(self.batch_size, count_rows(check_batch_fits(batch)), 1)
        rows, mask = strategy.pad_batch(batch, -(-self.batch_size // replicas) * replicas)

        def split(x: np.ndarray, *steps: int) -> Any:
            stack = x.reshape(replicas, *steps, len(x) // replicas, *x.shape[1:])
            return distribute_stack(strategy, stack[list(strategy.local_replica_ids)])

        return jax.tree.map(lambda x: split(x, 1), rows), split(mask)


def check_is_stream(source: Any) -> None:
    """Refuse what can be iterated but is no stream, such as the pair `(x, y)` of all rows."""
    parts = source if isinstance(source, tuple) else [source]
    is_rows = isinstance(source, str | Mapping) or any(hasattr(x, "__array__") for x in parts)
    if is_rows or not isinstance(source, Iterable):
        raise TypeError(
            "The data must be a `jv.train.Dataset` or an iterable of batches, not a "
            f"{type(source).__name__}. Wrap arrays of rows in a Dataset."
        )


def each_once(source: Iterable[Any], strategy: Strategy) -> Iterator[tuple[Any, Any]]:
    """The blocks of one pass over a stream."""
    with contextlib.closing(Stream(source, strategy, repeats=False)) as stream:
        stream.example()
        while (block := stream.block()) is not None:
            yield block
