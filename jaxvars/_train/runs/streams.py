"""The streams of batches that a config names."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxvars._train.config.schema import Config
from jaxvars._train.data import raw
from jaxvars._train.data.preparing import Batch, Preprocessing
from jaxvars._train.loop.positions import Pass


def stream_for(config: Config, preprocessing: Preprocessing, split: str) -> Iterable[Batch] | None:
    """The checked batches of "train" or "holdout", or None if there are none of the second."""
    source = raw.open_stream(config, split)
    return None if source is None else _Batches(config, preprocessing, split, [source])


class _Batches:
    """Each pass calls the user's function anew, so that a generator has epochs too."""

    def __init__(
        self, config: Config, preprocessing: Preprocessing, split: str, unread: list[Iterable[Any]]
    ) -> None:
        self._config, self._preprocessing, self._split = config, preprocessing, split
        self._unread = unread

    def __iter__(self) -> Iterator[Batch]:
        source = self._unread.pop() if self._unread else raw.open_stream(self._config, self._split)
        return Pass(() if source is None else source, self._checked)

    def _checked(self, batch: Any) -> Batch:
        data = self._config.data
        return self._preprocessing.encode_raw(data.name, batch, data)
