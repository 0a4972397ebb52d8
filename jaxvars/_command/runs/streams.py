"""The streams of batches that a config names."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxvars._command.config.schema import Config
from jaxvars._command.data import raw
from jaxvars._command.data.preparing import Batch, Preprocessing
from jaxvars._loop.positions import Pass

#: It is given the number of rows in a batch, and in the longest so far.
LengthCheck = Callable[[int, int], None]


def stream_for(
    config: Config, preprocessing: Preprocessing, split: str, check: LengthCheck | None = None
) -> Iterable[Batch] | None:
    """The checked batches of "train" or "holdout", or None if there are none of the second."""
    source = raw.open_stream(config, split)
    return None if source is None else _Batches(config, preprocessing, split, [source], check)


class _Batches:
    """Each pass calls the user's function anew, so that a generator has epochs too."""

    def __init__(
        self,
        config: Config,
        preprocessing: Preprocessing,
        split: str,
        unread: list[Iterable[Any]],
        check: LengthCheck | None,
    ) -> None:
        self._config, self._preprocessing, self._split = config, preprocessing, split
        self._unread, self._check, self._longest = unread, check, 0

    def __iter__(self) -> Iterator[Batch]:
        source = self._unread.pop() if self._unread else raw.open_stream(self._config, self._split)
        return Pass(() if source is None else source, self._checked)

    def _checked(self, batch: Any) -> Batch:
        data = self._config.data
        rows = self._preprocessing.encode_raw(data.name, batch, data)
        self._longest = max(self._longest, len(rows.features))
        if self._check:
            self._check(len(rows.features), self._longest)
        return rows
