"""Reading a file of JSON Lines or of plain text, a little at a time."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxvars._support.reported import ConfigError

_TEXT_SUFFIXES = (".txt", ".text", ".md")
_PIECE = 2**16
_JSON = re.compile(r'[\s\[]*\{ ?"')
_FORM = "Write one object on each line, as pandas' `to_json(orient='records', lines=True)` does."


def is_plain_text(path: Path) -> bool:
    if path.suffix.lower() not in _TEXT_SUFFIXES:
        return False
    with _opened(path) as file:
        return not _JSON.match(file.read(_PIECE))


def pieces(path: Path) -> Iterator[str]:
    """A text file's characters."""
    number = 1
    with _opened(path) as file:
        while piece := file.read(_PIECE):
            _check_decoded(path, number, piece)
            number += piece.count("\n")
            yield piece


def objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line that is not blank, with the line's number. Plain text is prompts."""
    is_plain = is_plain_text(path)
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            _check_decoded(path, number, line)
            if line := line.lstrip("\ufeff").strip():  # Joined files have a BOM for each.
                with at_line(path, number):
                    value = {"prompt": line} if is_plain else _parse(line)
                yield number, value


@contextlib.contextmanager
def at_line(path: Path, number: int) -> Iterator[None]:
    """Report a ValueError as a fault of this line."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"{path}, line {number}: {error}") from None


def _parse(line: str) -> dict[str, Any]:
    if line.startswith("["):
        raise ValueError(f"This is a JSON array, not an object. {_FORM}")
    if not line.startswith("{"):
        raise ValueError(
            f"{line!r:.40} is not a JSON object. {_FORM} Plain text needs a .txt file."
        )
    try:
        value = json.loads(line)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"This is not valid JSON: {cause}. {_FORM}") from None
    except RecursionError:
        raise ValueError(f"This is nested too deeply. {_FORM}") from None
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{error.object[error.start]!a} is half of a character, as of an emoji that was cut in "
            "two. Remove it."
        ) from None
    return value


def _check_decoded(path: Path, number: int, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        number += text.count("\n", 0, error.start)
        raise ConfigError(
            f"{path}, line {number}: This is not UTF-8 text. Save the file as UTF-8, uncompressed."
        ) from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """Bytes that are no text are read as surrogates, so that their line can be named."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4))
            with io.TextIOWrapper(file, encoding, "surrogateescape") as text:
                yield text
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not {encoding} text. Save it as UTF-8.") from None
