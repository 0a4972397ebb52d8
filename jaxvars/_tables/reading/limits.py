"""Refusing data that is too large, before it is unpacked or parsed."""

import io
from typing import IO

from jaxvars._support import memory
from jaxvars._support.reported import ConfigError
from jaxvars._support.sizes import in_words
from jaxvars._tables.keys import DataConfig

_CHUNK = 2**22
#: The fewest bytes of memory that parsing takes for each character, cell and line of a file.
PER_CHARACTER, _PER_CELL, _PER_LINE = 5, 16, 150


class Limit:
    """The room for one source's data: what `data.max_gb` allows, and what memory is free now."""

    def __init__(self, source: str, config: DataConfig) -> None:
        self._source, self._gigabytes, self._free = source, config.max_gb, memory.free()

    def check(self, size: int, stage: str = "unpacked", *, memory_needed: int = 0) -> None:
        """Refuse data of at least `size` bytes. By default, it needs room for a second copy."""
        found = f"{self._source} is too large: {stage}, it is at least {in_words(size)}"
        if size > self._gigabytes * 1e9:
            raise ConfigError(
                f"{found}, and the limit is data.max_gb={self._gigabytes:g}. Raise that if the "
                "data is meant to be so large."
            )
        if (needed := memory_needed or 2 * size) > self._free:
            raise ConfigError(
                f"{found}. That takes {in_words(needed)} of memory to load, and the limit "
                f"is the {in_words(self._free)} that is free. Use fewer rows or columns, or "
                "more memory."
            )

    def check_text(self, text: str, cells: int) -> None:
        """Refuse a text that would not fit once it is split into so many cells."""
        objects = _PER_LINE * max(map(text.count, "\r\n")) + _PER_CELL * cells
        self.check(len(text), memory_needed=PER_CHARACTER * len(text) + objects)

    def read(self, stream: IO[bytes] | io.BufferedIOBase) -> bytes:
        """All of `stream`. It is counted as it comes, since a compressed file's sizes may lie."""
        content = io.BytesIO()
        while chunk := stream.read(_CHUNK):
            self.check(content.tell() + len(chunk))
            content.write(chunk)
        return content.getvalue()
