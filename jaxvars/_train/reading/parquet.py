"""Parquet files."""

from typing import Any

import numpy as np

from jaxvars._train.reading.limits import Limit
from jaxvars._train.reading.table import CELL_BYTES, EXACT_IN_FLOAT64, Column, Table
from jaxvars._train.support.errors import ConfigError


def read(source: str, data: bytes, limit: Limit) -> Table:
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
        file = pyarrow.parquet.ParquetFile(
            pa.BufferReader(data), metadata=metadata, read_dictionary=_repeated_texts(chunks)
        )
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(f"{source} is not a readable Parquet file: {error}") from None
    if not table.num_rows:
        raise ConfigError(f"{source} has no rows.")
    columns = [
        _column(name, cells)
        for name, cells in zip(table.column_names, table.columns, strict=True)
        if not name.startswith("__index_level_")  # The row numbers that pandas adds.
    ]
    return Table(source, columns, np.arange(1, table.num_rows + 1))


def _repeated_texts(chunks: list[Any]) -> list[str]:
    """The dictionary-encoded text columns. Expanding them could take any amount of memory."""
    texts = [chunk for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"]
    others = {chunk.path_in_schema for chunk in texts if not chunk.has_dictionary_page}
    return list({chunk.path_in_schema for chunk in texts} - others)


def _column(name: str, cells: Any) -> Column:
    import pyarrow as pa

    kind = cells.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        return Column.of(name, _texts(cells))
    values = cells.cast(pa.float64(), safe=False).to_numpy()
    is_whole = pa.types.is_integer(kind) or getattr(kind, "scale", None) == 0
    if is_whole and (np.abs(values) >= EXACT_IN_FLOAT64).any():
        return Column.of_long_integers(name, _texts(cells))
    return Column.of(name, values)


def _texts(cells: Any) -> list[str]:
    import pyarrow as pa

    if not pa.types.is_dictionary(cells.type):
        return ["" if value is None else str(value) for value in cells.to_pylist()]
    texts: list[str] = []
    for chunk in cells.chunks:
        known = _texts(chunk.dictionary)
        texts += ("" if index is None else known[index] for index in chunk.indices.to_pylist())
    return texts
