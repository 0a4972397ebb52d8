"""Bringing batches to the devices ahead of the steps that take them."""

import collections
import contextlib
import functools
import json
import math
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxvars._distribute.batches import count_rows
from jaxvars._distribute.strategy import Strategy, distribute_stack
from jaxvars._loop import dataset, positions
from jaxvars._loop.dataset import Dataset, batch_bytes, has_one_batch, stack_batches
from jaxvars._loop.sketches import Tally, alike, sketch
from jaxvars._support import memory

#: A block holds at most this many steps and bytes.
_STEPS, _BYTES = 100, 2**24
#: A stream is read this many batches ahead.
_AHEAD = 2
_END = object()


class Feed(Protocol):
    """Gives *blocks*: each replica's rows for `length` steps, stacked, and the mask they share."""

    length: int
    batch_size: int
    #: Whether all the rows are at hand, so that a run which resumes has the same `sample`.
    is_fixed: bool

    def example(self) -> Any:
        """A block, to trace the step with."""

    def sample(self, count: int) -> Any:
        """So many rows, on the host. `example` must have been called."""

    def expect(self, steps: float) -> None:
        """Take note of how many more steps there are."""

    def block(self, number: int) -> Any:
        """The block that comes next, which has this number. None if there are no more."""

    def has_ended(self) -> bool: ...

    def settings(self) -> dict[str, Any]:
        """What decides the order of the rows, by name."""

    def position(self) -> Any:
        """JSON data for `resume`: where the data stands, beyond the number of the step."""

    def seen(self) -> dict[str, Any]:
        """JSON data for `resume`: which rows these are."""

    def resume(self, step: int, position: Any, seen: Mapping[str, Any], *, trains: bool) -> bool:
        """Go to the batch after `step`. False if these are not the rows that were `seen`."""

    def close(self) -> None: ...


def feed_for(data: Dataset | Iterable[Any], strategy: Strategy) -> Feed:
    if isinstance(data, Dataset):
        return _Rows(data, strategy)
    return (_Listed if type(data) in (list, tuple) else Stream)(data, strategy)


class _Rows:
    is_fixed = True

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

    def sample(self, count: int) -> Any:
        return _spread(dataset.arrays_in(self._data), count)

    def expect(self, steps: float) -> None:
        pass

    def block(self, number: int) -> Any:
        stack = functools.partial(stack_batches, self._data, self._strategy)
        wanted = (0,) if has_one_batch(self._data) else (number, number + 1)
        self._blocks = {
            n: self._blocks.get(n) or self._loader.submit(stack, n * self.length, self.length)
            for n in wanted
        }
        return self._blocks[wanted[0]].result()

    def has_ended(self) -> bool:
        return False

    def settings(self) -> dict[str, Any]:
        return dataset.order_of(self._data)

    def position(self) -> None:
        return None

    def seen(self) -> dict[str, Any]:
        return {"arrays": self._sketch}

    def resume(self, step: int, position: Any, seen: Mapping[str, Any], *, trains: bool) -> bool:
        return not seen or ("arrays" in seen and alike(seen["arrays"], self._sketch))

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    @functools.cached_property
    def _sketch(self) -> dict[str, Any]:
        return sketch(dataset.arrays_in(self._data))


class _Loaded(NamedTuple):
    """A batch and its block, with the source's position and the most rows in a batch so far."""

    batch: Any
    block: Any
    position: Any
    batch_size: int


class Stream:
    """Any iterable of global batches. With `repeats`, it is started again whenever it ends."""

    length = 1
    is_fixed = False

    def __init__(self, source: Iterable[Any], strategy: Strategy, *, repeats: bool = True) -> None:
        check_is_stream(source)
        self._source, self._strategy = source, strategy
        self._pass = positions.Pass(source)
        self._repeats = repeats and not isinstance(source, Iterator)
        self.batch_size = 0
        self._start = self._pass.get_state()
        self._taken = _Loaded(None, None, self._start, 0)
        self._loader = ThreadPoolExecutor(1)
        self._ahead = collections.deque[Future[_Loaded]]()
        self._expected: float = 0
        self._first: Any = None
        #: The rows of a whole pass, and until one has ended, those of this pass so far.
        self._whole: list[float] | None = None
        self._tally = Tally() if self._repeats else None

    def example(self) -> Any:
        if (block := self._next().block) is None:
            raise ValueError(
                "The data has no batch. A generator is used up after one pass: to be read again, "
                "the data must be a list, or an object whose `__iter__` starts anew."
            )
        self._first = self._next().batch if self._first is None else self._first
        return block

    def sample(self, count: int) -> Any:
        return _spread(self._first, count)

    def expect(self, steps: float) -> None:
        self._expected = steps

    def block(self, number: int = 0) -> Any:
        if (loaded := self._next()).block is not None:
            self._taken = loaded._replace(block=None)
            self._ahead.popleft()
            self._expected -= 1
        return loaded.block

    def has_ended(self) -> bool:
        return self._next().block is None

    def settings(self) -> dict[str, Any]:
        return {}

    def position(self) -> Any:
        *_, position, batch_size = self._taken
        if position is None:
            return None
        try:
            return {"source": positions.encoded(position), "batch_size": batch_size}
        except TypeError as error:
            warnings.warn(
                f"The data's position cannot be saved, since {error}. To resume, the run must "
                "read its batches again up to there. A position may hold numbers, text, bytes, "
                "NumPy arrays, lists, tuples and dicts.",
                stacklevel=1,
            )
            return None

    def seen(self) -> dict[str, Any]:
        batch, *_, batch_size = self._taken
        last = {"last": sketch(batch), "batch_size": batch_size}
        return {**self._origin, **last, "pass": self._whole}

    def resume(self, step: int, position: Any, seen: Mapping[str, Any], *, trains: bool) -> bool:
        if seen and "first" not in seen:
            return False
        is_same = not seen or alike(seen["first"], self._origin["first"])
        seeks = position is not None and self._next().position is not None
        self._whole = seen.get("pass")
        if not is_same and self._begins_so_always(seen, seeks):
            return False
        if not (is_same or trains) and self._holds_other_rows():
            return False
        self._origin = {key: seen.get(key, own) for key, own in self._origin.items()}
        if seeks:
            self._seek(position)
        elif is_same:
            last = self._skip(step, seen.get("batch_size", 0))
            return last is not _END and (not seen or alike(seen["last"], sketch(last)))
        elif isinstance(self._source, Iterator):
            if not trains:
                return False
            warnings.warn(
                "The iterator does not begin with the run's first batch, so training goes on from "
                "its next batch, and skips none.",
                stacklevel=1,
            )
        return True

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    @functools.cached_property
    def _origin(self) -> dict[str, Any]:
        """What `seen` says of the start of the run."""
        return {"first": sketch(self._first), "start": _checksum(self._start)}

    def _begins_so_always(self, seen: Mapping[str, Any], seeks: bool) -> bool:
        """Whether the source is at its start, and gives the same first batch if it starts again.

        One that shuffles or augments without a seed does not, so its batches prove nothing.
        """
        if seeks and seen["start"] == self._origin["start"]:
            self._pass.set_state(self._start)
        elif not seeks and self._repeats:
            self._pass = positions.Pass(self._source)
        else:
            return False
        self._ahead.clear()
        self._tally = self._tally and Tally()
        return alike(self._origin["first"], sketch(self._next().batch))

    def _holds_other_rows(self) -> bool:
        """Whether two passes have the same rows, in any order, and the run's passes had others."""
        if not (self._repeats and self._whole):
            return False
        first = _tally(self._source)
        return not first.equals(self._whole) and first.equals(_tally(self._source).sums)

    def _seek(self, position: Mapping[str, Any]) -> None:
        self._ahead.clear()
        self._tally = None  # This pass is not whole.
        self.batch_size = position["batch_size"]
        self._taken = _Loaded(None, None, positions.decoded(position["source"]), self.batch_size)
        self._pass.set_state(positions.decoded(position["source"]))

    def _skip(self, count: int, batch_size: int) -> Any:
        """Pass over the first `count` batches, and return the last of them, or `_END`."""
        batch = self._ahead.popleft().result().batch
        for _ in range(count - 1):
            # In the loader's thread, like every read, but singly, so that Ctrl-C need not wait.
            if (batch := self._loader.submit(self._read).result()) is _END:
                break
        self.batch_size = max(self.batch_size, batch_size)
        return batch

    def _next(self) -> _Loaded:
        # Not beyond the last step, so that an iterator loses no batch between two runs.
        while len(self._ahead) < min(_AHEAD, max(1, self._expected)):
            self._ahead.append(self._loader.submit(self._load))
        return self._ahead[0].result()

    def _read(self) -> Any:
        batch = next(self._pass, _END)
        if batch is _END and self._repeats:
            self._whole = self._whole or (self._tally.sums if self._tally else None)
            self._pass, self._tally = positions.Pass(self._source), Tally()
            batch = next(self._pass, _END)
        if batch is _END:
            return batch
        # Copied, since a source may fill the same arrays again.
        batch = jax.tree.map(lambda x: np.asarray(x).copy(), batch)
        dataset.check_numbers(batch, "A batch")
        if self._tally and not self._whole:
            self._tally.add(batch)
        return batch

    def _load(self) -> _Loaded:
        if (batch := self._read()) is _END:
            return _Loaded(None, None, None, self.batch_size)
        self.batch_size = max(self.batch_size, count_rows(batch), 1)
        return _Loaded(batch, self._distributed(batch), self._pass.get_state(), self.batch_size)

    def _distributed(self, batch: Any) -> Any:
        """A short batch is padded to the longest so far, so that the step is not compiled anew."""
        strategy, replicas = self._strategy, self._strategy.num_replicas_in_sync
        rows, mask = strategy.pad_batch(batch, -(-self.batch_size // replicas) * replicas)

        def split(x: np.ndarray, *steps: int) -> Any:
            stack = x.reshape(replicas, *steps, len(x) // replicas, *x.shape[1:])
            return distribute_stack(strategy, stack[list(strategy.local_replica_ids)])

        return jax.tree.map(lambda x: split(x, 1), rows), split(mask)


class _Listed(Stream):
    """A list of batches, all of which can be compared with those of a run that it resumes."""

    is_fixed = True
    _source: Any

    def seen(self) -> dict[str, Any]:
        return {**super().seen(), "batches": len(self._source), "all": self._sketch}

    def resume(self, step: int, position: Any, seen: Mapping[str, Any], *, trains: bool) -> bool:
        if count := seen.get("batches"):
            # Batches may be added to a list whose first pass the run has not left.
            fits = count == len(self._source) or step <= count
            if not (fits and alike(seen["all"], sketch(self._source[:count]))):
                return False
        return super().resume((step - 1) % len(self._source) + 1, position, seen, trains=trains)

    @functools.cached_property
    def _sketch(self) -> dict[str, Any]:
        return sketch(self._source)


def _spread(arrays: Any, count: int) -> Any:
    """So many evenly spaced rows of `arrays`, or zeros if they have none."""
    if not (rows := count_rows(arrays)):
        return jax.tree.map(lambda x: np.zeros((count, *x.shape[1:]), x.dtype), arrays)
    return jax.tree.map(lambda x: x[np.arange(count) * rows // count], arrays)


def _tally(batches: Iterable[Any]) -> Tally:
    tally = Tally()
    for batch in batches:
        tally.add(batch)
    return tally


def _checksum(position: Any) -> int | None:
    try:
        return zlib.crc32(json.dumps(positions.encoded(position)).encode())
    except TypeError:
        return None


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
        stream.expect(math.inf)
        stream.example()
        while (block := stream.block()) is not None:
            yield block
