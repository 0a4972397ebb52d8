"""The streams of batches that a config names."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxvars._train.config.schema import Config
from jaxvars._train.data import raw
from jaxvars._train.data.preparing import Batch, Preprocessing


def stream_for(config: Config, preprocessing: Preprocessing, split: str) -> Iterable[Batch] | None:
    """The checked batches of "train" or "holdout", or None if there are none of the second."""
    return (
        None if raw.open_stream(config, split) is None else _Batches(config, preprocessing, split)
    )


class _Batches:
    """Each pass calls the user's function anew, so that a generator has epochs too."""

    def __init__(self, config: Config, preprocessing: Preprocessing, split: str) -> None:
        self._config, self._features, self._split = config, preprocessing.features, split

    def __iter__(self) -> Iterator[Batch]:
        return _Pass(raw.open_stream(self._config, self._split) or (), self._checked)

    def _checked(self, batch: Any) -> Batch:
        data = self._config.data
        pair: Any = Batch(*raw.pair_of(data.name, batch, data))
        return Batch(self._features.encode(pair, data), pair.labels)


class _Pass(Iterator[Batch]):
    """It has the source's position, if the source has one."""

    def __init__(self, source: Any, check: Any) -> None:
        self._source, self._batches, self._check = source, iter(source), check

    def __next__(self) -> Batch:
        return self._check(next(self._batches))

    def get_state(self) -> Any:
        tell = getattr(self._batches, "get_state", None) or getattr(
            self._source, "state_dict", None
        )
        return tell and tell()

    def set_state(self, position: Any) -> None:
        if hasattr(self._batches, "set_state"):
            self._batches.set_state(position)
        else:
            self._source.load_state_dict(position)
            self._batches = iter(self._source)
