"""Reading a data file of any format, which is told by its content."""

import gzip
import io
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxvars._train.data.table import Column, Table
from jaxvars._train.schema import ConfigError, DataConfig


class Arrays(NamedTuple):
    source: str
    features: np.ndarray
    labels: np.ndarray | None


Rows = Table | Arrays


class Parts(NamedTuple):
    """A source's rows, and those that it sets aside for testing."""

    main: Rows
    test: Rows | None = None


_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_FEATURES = ("x", "features", "data", "images", "inputs")
_LABELS = ("y", "labels", "label", "target", "targets")


def read(path: Path, config: DataConfig, expected: Collection[str] = ()) -> Parts:
    """The rows in a file, or in a folder of IDX files. `expected` are names of its columns."""
    if path.is_dir():
        return _idx_folder(path)
    data, source = _bytes(path), str(path)
    if _is_idx(data):
        return Parts(_idx_pair(path, data, config.label))
    if data.startswith(b"PAR1"):
        return Parts(_parquet(source, data))
    if data.startswith((b"PK\3\4", b"\x93NUMPY")):
        return _numpy(source, data, config.label)
    if data.startswith((b"\xd0\xcf\x11\xe0", b"\x80\4", b"\x80\5", b"%PDF", b"\x89PNG")):
        raise _unsupported(source)
    from jaxvars._train.data import delimited

    return Parts(delimited.read(source, data, config, expected))


def _unsupported(source: str) -> ConfigError:
    return ConfigError(
        f"{source} is not CSV, TSV, Parquet, .npz or IDX. From a spreadsheet, save it as CSV."
    )


def _bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(
            f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}."
        ) from None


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


def _idx_pair(path: Path, data: bytes, label: str | None = None) -> Arrays:
    """IDX features. Their labels are in the file `label`, or in the one named like theirs."""
    sibling = path.with_name(re.sub(r"idx\d", "idx1", path.name.replace("images", "labels")))
    found = [sibling] if "images" in path.name and sibling.exists() else []
    labels = (_idx(file, _bytes(file)) for file in found or ([Path(label)] if label else []))
    return arrays_of(str(path), _idx(path, data), *labels)


def _idx_folder(folder: Path) -> Parts:
    def part(*prefixes: str) -> Arrays | None:
        files = [file for prefix in prefixes for file in folder.glob(f"*{prefix}-images*")]
        return _idx_pair(file := min(files), _bytes(file)) if files else None

    if (main := part("train")) is None:
        raise ConfigError(
            f"{folder} is a folder without IDX files like train-images-idx3-ubyte.gz. Set "
            "data.path to a file."
        )
    return Parts(main, part("t10k", "test"))


def _parquet(source: str, data: bytes) -> Table:
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(
            f"Reading {source} needs pyarrow: install it, or jaxvars with its `parquet` extra."
        ) from None
    try:
        table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{source} is not a readable Parquet file: {error}") from None
    columns = []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        kind = cells.type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            values = cells.cast(pa.float64(), safe=False).to_numpy()
        else:
            values = ["" if value is None else str(value) for value in cells.to_pylist()]
        if not name.startswith("__index_level_"):  # The row numbers that pandas adds.
            columns.append(Column.of(name, values))
    if not table.num_rows:
        raise ConfigError(f"{source} has no rows.")
    return Table(source, columns, np.arange(1, table.num_rows + 1))


def _numpy(source: str, data: bytes, label: str | None) -> Parts:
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
    return from_named(source, named, label)


def from_named(source: str, named: Mapping[str, Any], label: str | None) -> Parts:
    """Named arrays: features and labels, perhaps with a test set, or else a table's columns."""
    arrays = {str(name): np.asarray(array) for name, array in named.items()}

    def pick(stems: Collection[str], part: str) -> np.ndarray | None:
        forms = ["{}_train", "train_{}", "{}"] if part == "train" else ["{}_test", "test_{}"]
        names = {form.format(stem.lower()) for form in forms for stem in stems}
        return next((array for name, array in arrays.items() if name.lower() in names), None)

    shape, *others = {array.shape for array in arrays.values()} or [()]
    if len(shape) == 1 and shape[0] and not others and (label or len(arrays) > 2):
        columns = [Column.of(name, _as_text(array)) for name, array in arrays.items()]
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
        arrays_of(source, x, pick(labels, "train")),
        None if test is None else arrays_of(source, test, pick(labels, "test")),
    )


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
