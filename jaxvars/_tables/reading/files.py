"""Reading a data file. Its format is recognised from its content, not its name."""

import dataclasses
import io
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._support.text import encoding_of
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading import delimited, json_rows, parquet, unpacking, workbook
from jaxvars._tables.reading.limits import PER_CHARACTER, Limit
from jaxvars._tables.reading.table import CELL_BYTES, EXACT_IN_FLOAT64, Column, Table


class Arrays(NamedTuple):
    source: str
    features: np.ndarray
    labels: np.ndarray | None
    #: See `Table.rounds_integers`.
    rounds_integers: bool = False
    #: The names of all the source's arrays, if they have any.
    names: tuple[str, ...] = ()


Rows = Table | Arrays
#: Gives the encoding of a text file.
Guess = Callable[[bytes], str]


class Parts(NamedTuple):
    """A source's rows, and those that it sets aside for testing."""

    main: Rows
    test: Rows | None = None


_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NUMPY = (unpacking.ZIP, b"\x93NUMPY")
_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP|.{4}ftyp(hei[cx]|avif)",
    re.S,
)
#: Pickles, PDF, HDF5, SQLite, Arrow, Avro, Zstandard, 7-Zip, RAR, sound and video, and safetensors.
_OTHER_BINARY = re.compile(
    rb"\x80[\x02-\x05]|%PDF|\x89HDF|SQLite format 3\0|ARROW1\0|Obj\x01|\(\xb5/\xfd|"
    rb"7z\xbc\xaf|Rar!\x1a|"
    rb'RIFF.{4}(WAVE|AVI )|ID3[\x02-\x04]|OggS\0|fLaC\0|\0.{3}ftyp|.{4}\0{4}\{"',
    re.S,
)
_FEATURES = ("x", "features", "data", "images", "inputs")
_LABELS = ("y", "labels", "label", "target", "targets")


def read(
    path: Path, config: DataConfig, expected: Collection[str] = (), guess: Guess = encoding_of
) -> Parts:
    """The rows in a file, or in a folder of IDX files. `expected` are names of its columns."""
    try:
        return _idx_folder(path, config) if path.is_dir() else _file(path, config, expected, guess)
    except MemoryError:  # The limits go by estimates, and a file's header may lie.
        raise ConfigError(
            f"{path} is too large: memory ran out while it was read. Use fewer rows or columns, or "
            "more memory."
        ) from None


def with_integers_rounded(rows: Rows) -> Rows:
    """The rows with each ID and label as the nearest float64."""
    if isinstance(rows, Arrays):
        return rows._replace(rounds_integers=True)
    columns = [column.rounded() for column in rows.columns]
    return dataclasses.replace(rows, columns=columns, rounds_integers=True)


def _file(path: Path, config: DataConfig, expected: Collection[str], guess: Guess) -> Parts:
    data, source = unpacking.content(path, config), str(path)
    if _is_idx(data):
        return Parts(_idx_pair(path, data, config, config.label))
    if data.startswith(b"PAR1"):
        return Parts(parquet.read(source, data, Limit(source, config)))
    if unpacking.is_workbook(data):
        return Parts(workbook.read(source, data, config, expected))
    if data.startswith(_NUMPY):
        return from_named(source, _arrays(source, data, config), config.label)
    if _IMAGE.match(data):
        raise ConfigError(
            f"{source} is an image, not a table. To train on images, save them in an .npz file as "
            "one array `x` of shape [images, height, width, channels], with their labels as `y`."
        )
    if _OTHER_BINARY.match(data):
        raise _unsupported(source)
    if json_rows.is_json(text := _text(source, data, config, guess)):
        return Parts(json_rows.read(source, text, config))
    return Parts(delimited.read(source, text, config, expected))


def _unsupported(source: str) -> ConfigError:
    return ConfigError(
        f"{source} is not CSV, TSV, JSON Lines, a workbook, Parquet, .npz or IDX. Save it as CSV."
    )


def _text(source: str, data: bytes, config: DataConfig, guess: Guess) -> str:
    Limit(source, config).check(len(data), memory_needed=PER_CHARACTER * len(data))
    encoding = config.encoding or guess(data)
    try:
        text = data.decode(encoding).lstrip("\ufeff").rstrip("\x1a\0")
    except LookupError:
        raise ConfigError(f"data.encoding={encoding} is not a known text encoding.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise ConfigError(
            f"{source}, line {line}: this is not {encoding} text. Set data.encoding, such as to "
            "cp1250 for Central Europe's Windows, or save the table as CSV in UTF-8."
        ) from None
    if not text.strip():
        raise ConfigError(f"{source} is empty.")
    if not (config.encoding or encoding.startswith("utf") or text.isascii()):
        note(f"{source}: read as {encoding}. If its text looks wrong, set data.encoding.")
    return text


def _is_idx(data: bytes) -> bool:
    return len(data) > 4 and data[:2] == b"\0\0" and data[2] in _IDX_TYPES and data[3] > 0


def _idx(path: Path, data: bytes) -> np.ndarray:
    if not _is_idx(data) or len(data) < (start := 4 + 4 * data[3]):
        raise ConfigError(f"{path} is not an IDX file.")
    shape, dtype = np.frombuffer(data[4:start], ">u4").tolist(), np.dtype(_IDX_TYPES[data[2]])
    if len(data) - start != (size := math.prod(shape) * dtype.itemsize):
        raise ConfigError(
            f"{path} is damaged: its shape {shape} needs {size} bytes, but it has "
            f"{len(data) - start}. Copy it again."
        )
    array = np.frombuffer(data, dtype, offset=start).reshape(shape)
    return array.astype(dtype.newbyteorder("="), copy=False)


def _idx_pair(path: Path, data: bytes, config: DataConfig, label: str | None = None) -> Arrays:
    """IDX features. Their labels are in the file `label`, or in the one named like theirs."""
    sibling = path.with_name(re.sub(r"idx\d", "idx1", path.name.replace("images", "labels")))
    found = [sibling] if "images" in path.name and sibling.exists() else []
    files = found or ([Path(label)] if label else [])
    labels = (_idx(file, unpacking.content(file, config)) for file in files)
    return arrays_of(str(path), _idx(path, data), *labels)


def _idx_folder(folder: Path, config: DataConfig) -> Parts:
    def part(*prefixes: str) -> Arrays | None:
        files = [file for prefix in prefixes for file in folder.glob(f"*{prefix}-images*")]
        return (
            _idx_pair(file := min(files), unpacking.content(file, config), config)
            if files
            else None
        )

    if (main := part("train")) is None:
        raise ConfigError(
            f"{folder} is a folder without IDX files like train-images-idx3-ubyte.gz. Set "
            "data.path to a table, or to an .npz file of images."
        )
    return Parts(main, part("t10k", "test"))


def read_arrays(path: Path, config: DataConfig) -> dict[str, np.ndarray]:
    """The arrays in an .npz file by name, or that in an .npy file as `x`."""
    if not (data := unpacking.content(path, config)).startswith(_NUMPY):
        raise ConfigError(f"{path} is not an .npz file, which streams and sequences need.")
    return _arrays(str(path), data, config)


def _arrays(source: str, data: bytes, config: DataConfig) -> dict[str, np.ndarray]:
    limit = Limit(source, config)
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        named = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(
            f"Cannot read {source}: {error}. It must hold arrays of numbers or text, since Python "
            "objects are never unpickled."
        ) from None
    if not all(isinstance(array, np.ndarray) for array in named.values()):
        raise _unsupported(source)
    # A flat array is labels, or a table's column.
    limit.check(CELL_BYTES * sum(array.size for array in named.values() if array.ndim == 1))
    return named


def from_named(source: str, named: Mapping[str, Any], label: str | None) -> Parts:
    """Named arrays: features and labels, perhaps with a test set, or else a table's columns."""
    arrays = {str(name): np.asarray(array) for name, array in named.items()}

    def pick(stems: Collection[str], part: str) -> np.ndarray | None:
        forms = ["{}_train", "train_{}", "{}"] if part == "train" else ["{}_test", "test_{}"]
        names = {form.format(stem.lower()) for form in forms for stem in stems}
        return next((array for name, array in arrays.items() if name.lower() in names), None)

    shapes: Any = {array.shape for array in arrays.values()}
    shape, *others = shapes or [()]
    if len(shape) == 1 and shape[0] and not others and (label or len(arrays) > 2):
        columns = [_column(str(name), cells) for name, cells in named.items()]
        return Parts(Table(source, columns, np.arange(1, shape[0] + 1)))
    labels = [label] if label else _LABELS
    wide = [name for name, array in arrays.items() if array.ndim > 1 and name != label]
    features = (*_FEATURES, *(wide if len(wide) == 1 else ()))
    if (x := pick(features, "train")) is None:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise ConfigError(
            f"It is unclear which arrays of {source} are features and labels: it has {shapes}. "
            "Name them x and y, and any held-out ones x_test and y_test."
        )
    test = pick(features, "test")
    return Parts(
        arrays_of(source, x, pick(labels, "train"))._replace(names=tuple(arrays)),
        None
        if test is None
        else arrays_of(source, test, pick(labels, "test"))._replace(names=tuple(arrays)),
    )


def _column(name: str, cells: Any) -> Column:
    array = np.asarray(cells)
    # NumPy has pandas' integers as floats if one is missing.
    is_rounded = (
        array.dtype.kind == "f" and getattr(getattr(cells, "dtype", 0), "kind", "f") in "iu"
    )
    if is_rounded and (np.abs(array) >= EXACT_IN_FLOAT64).any():
        digits = ["" if gap else str(x) for x, gap in zip(cells, np.isnan(array), strict=True)]
        return Column.of_long_integers(name, digits)
    return Column.of(name, _as_text(array))


def _as_text(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "O":  # As pandas gives text, with None or NaN for what is missing.
        return np.array(["" if x is None else str(x) for x in array.ravel()]).reshape(array.shape)
    return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array


def arrays_of(source: str, features: Any, labels: Any = None) -> Arrays:
    """Checked features, and labels if there are any."""
    x, y = np.asarray(features), None if labels is None else _as_text(np.asarray(labels))
    if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
        raise ConfigError(
            f"The features of {source} must be rows of numbers, not {x.dtype}{list(x.shape)}."
        )
    if y is not None and (y.shape[:1] != x.shape[:1] or y.size != len(x)):
        raise ConfigError(
            f"{source} has features of shape {list(x.shape)}, so it needs one label for each of "
            f"{len(x)} rows, not {list(y.shape)}. Turn one-hot labels into numbers with argmax."
        )
    return Arrays(source, x[:, None] if x.ndim == 1 else x, None if y is None else y.reshape(-1))
