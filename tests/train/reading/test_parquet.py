"""Parquet's types, as Spark, Impala and DuckDB write them."""

import datetime
import decimal
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading import parquet
from jaxvars._tables.reading.limits import Limit

SPARK = {"use_deprecated_int96_timestamps": True, "store_schema": False}


def texts(cells, naively=False, **options):
    pyarrow.parquet.write_table(pa.table({"c": cells}), file := io.BytesIO(), **options)
    table = parquet.read("rows", file.getvalue(), Limit("rows", DataConfig()))
    table = table.naively() if naively else table
    return {x.name: np.array(x.texts())[x.codes].tolist() for x in table.columns}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pa.array([decimal.Decimal("1.15"), None], pa.decimal128(10, 2)), ["1.15", ""]),
        (pa.array([b"cat", "é".encode(), None, b"\xff\0"]), ["cat", "é", "", "0xff00"]),
        (pa.array([2**31 - 1, 0, None], pa.date32()), ["infinity", "1970-01-01", ""]),
        (pa.array([2**63 - 1], pa.timestamp("us", "UTC")), ["infinity"]),
        (pa.array([3_600_000_000_001], pa.time64("ns")), ["01:00:00"]),
        (pa.array([1_500_000_000], pa.duration("ns")), ["1.5"]),
        (pa.array([["a", "b"], ["c"]]), ["a, b", "c"]),
    ],
    ids=lambda x: str(getattr(x, "type", "")),
)
def test_each_type_is_read_as_what_it_holds(cells, expected):
    assert texts(cells) == {"c": expected}


@pytest.mark.parametrize("zone", [None, "Europe/Paris", "-05:30"])
def test_times_are_written_as_pandas_writes_them(zone):
    counts = [1_700_000_000_123_456_789, 1_690_000_000_120_000_000, -1, 0]
    expected = [str(pd.Timestamp(count, tz=zone)) for count in counts]
    assert texts(pa.array(counts, pa.timestamp("ns", zone))) == {"c": expected}


def test_int96_reaches_the_year_9999_but_for_a_model_that_learnt_it_wrapped():
    last = pa.array([datetime.datetime(9999, 12, 31)], pa.timestamp("us"))
    assert texts(last, **SPARK) == {"c": ["9999-12-31 00:00:00"]}
    assert texts(last, naively=True, **SPARK)["c"][0].startswith("1816-03-29")
    assert texts(pa.array([b"cat"]), naively=True) == {"c": ["b'cat'"]}


def test_structs_and_lists_of_numbers_become_columns():
    cells = pa.array([{"x": 1, "at": [2.5, 3]}, None])
    assert texts(cells) == {"c.x": ["1", ""], "c.at.0": ["2.5", ""], "c.at.1": ["3", ""]}


@pytest.mark.slow
def test_nanoseconds_need_no_pandas(tmp_path):
    cells = {"a": pa.timestamp("ns", "UTC"), "b": pa.time64("ns"), "c": pa.duration("ns")}
    table = pa.table({name: pa.array([1], kind) for name, kind in cells.items()})
    pyarrow.parquet.write_table(table, path := tmp_path / "rows")
    program = f"""
import pathlib, sys
class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
from jaxvars._tables.reading import files
table = files.read(pathlib.Path({str(path)!r}), files.DataConfig()).main
print(*(column.texts()[0] for column in table.columns))
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said.strip() == "1970-01-01 00:00:00.000000001+00:00 00:00:00 1e-09"
