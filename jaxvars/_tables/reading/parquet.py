"""Parquet files."""

import datetime
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxvars._support.reported import ConfigError
from jaxvars._tables.reading.limits import Limit
from jaxvars._tables.reading.table import CELL_BYTES, EXACT_IN_FLOAT64, Column, Table

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
#: The times that Python can hold in any zone, in seconds since 1970.
_EARLIEST, _LATEST = -62_135_596_800, 253_402_300_799
_EPOCH, _DAY = datetime.datetime(1970, 1, 1), 86_400


def read(source: str, data: bytes, limit: Limit, *, naively: bool = False) -> Table:
    try:
        import pyarrow as pa
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(
            f"Reading {source} needs pyarrow: install it, or jaxvars with its `parquet` extra."
        ) from None
    try:
        metadata = pyarrow.parquet.read_metadata(pa.BufferReader(data))
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        limit.check(sum(max(x.total_uncompressed_size, CELL_BYTES * x.num_values) for x in chunks))
        table = pyarrow.parquet.ParquetFile(
            pa.BufferReader(data),
            metadata=metadata,
            read_dictionary=_repeated_texts(chunks),
            # Nanoseconds wrap around outside the years 1677 to 2262.
            coerce_int96_timestamp_unit="ns" if naively else "us",
        ).read()
        columns = [
            column
            for name, cells in zip(table.column_names, table.columns, strict=True)
            if not name.startswith("__index_level_")  # The row numbers that pandas adds.
            for column in (_naive_columns if naively else _columns)(name, cells)
        ]
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{source} is not a readable Parquet file: {error}") from None
    if not table.num_rows:
        raise ConfigError(f"{source} has no rows.")
    naive = None if naively else functools.partial(read, source, data, limit, naively=True)
    return Table(source, columns, np.arange(1, table.num_rows + 1), naive_reading=naive)


def _repeated_texts(chunks: list[Any]) -> list[str]:
    """The dictionary-encoded text columns. Expanding them could take any amount of memory."""
    texts = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
    others = {chunk.path_in_schema for chunk in texts if not chunk.has_dictionary_page}
    return list({chunk.path_in_schema for chunk in texts} - others)


def _columns(name: str, cells: Any) -> Iterator[Column]:
    """A column, or as in JSON, one for each field of a struct or place in a list of numbers."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = cells.type
    if pa.types.is_struct(kind):
        for field, part in zip(kind, cells.flatten(), strict=True):
            yield from _columns(f"{name}.{field.name}", part)
    elif _is_list(kind) and _is_number(kind.value_type) and (width := _one_length(cells)):
        for place in range(width):
            yield from _columns(f"{name}.{place}", pc.list_element(cells, place))
    elif pa.types.is_duration(kind):
        yield Column.of(name, _floats(cells.cast(pa.int64())) / _PER_SECOND[kind.unit])
    elif pa.types.is_decimal(kind):  # Cast directly, 1.15 would become 1.1500000000000001.
        yield _numbers(name, cells, _floats(cells.cast(pa.string())))
    elif _is_number(kind):
        yield _numbers(name, cells, _floats(cells))
    else:
        yield Column.of(name, _texts(cells, _text))


def _naive_columns(name: str, cells: Any) -> Iterator[Column]:
    """One column, whatever its cells hold. See `Table.naive_reading`."""
    is_number = _is_number(cells.type)
    yield (
        _numbers(name, cells, _floats(cells)) if is_number else Column.of(name, _texts(cells, str))
    )


def _is_number(kind: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return (
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def _one_length(lists: Any) -> int:
    import pyarrow.compute as pc

    lengths = pc.list_value_length(lists).drop_null().unique().to_pylist()
    return lengths[0] if len(lengths) == 1 else 0


def _floats(cells: Any) -> np.ndarray:
    return cells.cast("float64", safe=False).to_numpy()


def _numbers(name: str, cells: Any, values: np.ndarray) -> Column:
    import pyarrow as pa

    is_whole = pa.types.is_integer(cells.type) or getattr(cells.type, "scale", None) == 0
    if is_whole and (np.abs(values) >= EXACT_IN_FLOAT64).any():
        return Column.of_long_integers(name, _texts(cells, str))
    return Column.of(name, values)


def _texts(cells: Any, spell: Any) -> list[str]:
    import pyarrow as pa

    kind = cells.type
    if pa.types.is_dictionary(kind):
        texts: list[str] = []
        for chunk in cells.chunks:
            known = _texts(chunk.dictionary, spell)
            texts += ("" if index is None else known[index] for index in chunk.indices.to_pylist())
        return texts
    if pa.types.is_timestamp(kind) or pa.types.is_date32(kind):
        return _times(cells)
    if pa.types.is_time64(kind):
        cells = cells.cast(pa.time64("us"), safe=False)
    return ["" if value is None else spell(value) for value in cells.to_pylist()]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()  # Hive and Impala do not mark text as such.
    except UnicodeDecodeError:
        return f"0x{value.hex()}"


def _times(cells: Any) -> list[str]:
    """Dates or times as text. By itself, pyarrow needs pandas for nanoseconds."""
    import pyarrow as pa

    kind, is_date = cells.type, pa.types.is_date32(cells.type)
    zone = (
        None if is_date or not kind.tz else pa.scalar(0, pa.timestamp("s", kind.tz)).as_py().tzinfo
    )

    @functools.cache
    def text(count: int) -> str:
        unit = 1 if is_date else _PER_SECOND[kind.unit]
        seconds, part = divmod(count * (_DAY if is_date else 1), unit)
        if not _EARLIEST <= seconds <= _LATEST:
            return "-infinity" if count < 0 else "infinity"  # As the databases that write it say.
        time = _EPOCH + datetime.timedelta(seconds=seconds)
        if is_date:
            return str(time.date())
        if zone and _EARLIEST + _DAY < seconds < _LATEST - _DAY:
            time = time.replace(tzinfo=datetime.UTC).astimezone(zone)
        fraction = f".{part * 10**9 // unit:09}".removesuffix("000") if part else ""
        return str(time)[:19] + fraction + str(time)[19:]

    counts = cells.cast(pa.int32() if is_date else pa.int64()).to_pylist()
    return ["" if count is None else text(count) for count in counts]
