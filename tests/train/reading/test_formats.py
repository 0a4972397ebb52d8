"""Every kind of file that holds a table gives the table that pandas reads from a clean CSV."""

import bz2
import datetime
import gzip
import io
import lzma
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading import files
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.dates import read_dates
from tests.train.commands import TABLES

CLEAN = b"size,colour,kind\n0.25,dark red,a\n12,blue,b\n-3.5,blue,a\n"
FRAME = pd.read_csv(io.BytesIO(CLEAN))


def read(tmp_path, content, **options):
    (path := tmp_path / "data").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    config = DataConfig(label="kind", **options)
    return Cells(files.read(path, config, ["kind"]).main, config)


def assert_holds(cells, frame):
    assert [column.name for column in cells.table.columns] == list(frame)
    for column in cells.table.columns:
        is_number = frame[column.name].dtype.kind in "if"
        found = cells.numbers(column) if is_number else cells.categories(column)
        assert found.tolist() == frame[column.name].tolist()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(content):
    (member := tarfile.TarInfo("rows.csv")).size = len(content)
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


ROWS = [list(FRAME), *FRAME.values.tolist()]
SAVED = {
    "JSON Lines": FRAME.to_json(orient="records", lines=True),
    "JSON array": FRAME.to_json(orient="records", indent=2),
    "JSON Lines with a BOM": FRAME.to_json(orient="records", lines=True).encode("utf-8-sig"),
    "JSON Lines with comments and CR": "# Sizes\r// by hand\r"
    + FRAME.to_json(orient="records", lines=True).replace("\n", "\r # next\r"),
    "workbook": workbook(Data=ROWS),
    "workbook with a title and notes": workbook(Notes=[["By hand"]], Data=[["Sizes"], [], *ROWS]),
    "zip": zipped({"a/rows.csv": CLEAN, "__MACOSX/a/._rows.csv": "x", "README.txt": "About"}),
    "zip of a workbook": zipped({"rows.xlsx": workbook(Data=ROWS)}),
    "zip of gzip": zipped({"license_plates.csv.gz": gzip.compress(CLEAN)}),
    "tar": gzip.compress(tarred(CLEAN)),
    "NumPy's header": '# size colour kind\n0.25 "dark red" a\n12 blue b\n-3.5 blue a\n',
    "bzip2": bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
    "spaces": 'size   colour kind\n 0.25 "dark red"  a\n   12  blue\tb\n -3.5  blue  a  \n',
    "R": '"size" "colour" "kind"\n"1" 0.25 "dark red" "a"\n"2" 12 "blue" "b"\n"3" -3.5 "blue" "a"',
}


@pytest.mark.parametrize("form", SAVED)
def test_every_format_gives_the_same_table(tmp_path, form):
    assert_holds(read(tmp_path, SAVED[form]), FRAME)


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("book.xlsx", pd.read_excel),
        ("plain.csv.zip", pd.read_csv),
        ("rows.jsonl", lambda path: pd.read_json(path, lines=True, precise_float=True)),
        ("r_write_table.tsv", pd.read_table),
        ("spaces.data", lambda path: pd.read_csv(path, sep=r"\s+")),
    ],
)
def test_stored_files_are_read_as_pandas_reads_them(tmp_path, name, reader):
    assert_holds(read(tmp_path, (TABLES / name).read_bytes()), reader(TABLES / name))


def test_columns_are_named_by_a_key_that_the_message_offers(tmp_path):
    headless = CLEAN.partition(b"\n")[2]
    with pytest.raises(ConfigError, match=r"data\.columns"):
        read(tmp_path, headless).table.require("kind", "which is the label")
    for content in (headless, CLEAN):  # The file to predict may have a header after all.
        assert_holds(read(tmp_path, content, columns=list(FRAME)), FRAME)
    unlabelled = FRAME[["size", "colour"]]
    content = unlabelled.to_csv(header=False, index=False)
    assert_holds(read(tmp_path, content, columns=list(FRAME)), unlabelled)
    with pytest.raises(ConfigError, match="has 5 names"):
        read(tmp_path, headless, columns=list("abcde"))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (workbook(A=ROWS, B=ROWS), {}, "several sheets: A, B. Choose one with data.sheet"),
        (workbook(A=ROWS, B=ROWS), {"sheet": "C"}, "no sheet 'C'"),
        (workbook(A=ROWS)[:-40], {}, "Cannot read"),
        (zipped({"train.csv": CLEAN, "test.csv": CLEAN}), {}, "holds train.csv, test.csv"),
        (zipped({"a.csv": CLEAN * 10**5}), {"max_gb": 0.001}, "data.max_gb"),
        (gzip.compress(CLEAN)[:-9], {}, "Cannot read"),
        ('{"kind": 1}\n{"kind": 2\n', {}, "line 2 is not valid JSON"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF\0\x81", {}, "is an image"),
        (b"GIF89a\1\0\1\0\x81", {}, "is an image"),
        (b"SQLite format 3\0\x81", {}, "is not CSV"),
        (FRAME.to_json(), {}, "one object, not rows"),
        (FRAME.to_json(orient="split", indent=2), {}, "one object, not rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and "{" not in value else "",
)
def test_a_file_that_is_unclear_or_damaged_is_refused(tmp_path, content, options, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content, **options)


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize(
    "texts",
    [
        ['"an open quote', "plain", '"a closed one"', "plain"],
        ['"opens here', 'and closes here"', "plain", "plain"],
        ['"never closed, by far', "b c", "d e", "f g"],
    ],
)
def test_a_file_without_quoting_keeps_its_rows_and_its_quotes(tmp_path, texts, delimiter):
    frame = pd.DataFrame({"kind": list("abab"), "text": texts})
    lines = map(delimiter.join, [list(frame), *frame.values])
    assert_holds(read(tmp_path, "Reviews\n" + "\n".join(lines)), frame)


def test_a_tsv_with_quoting_is_still_unquoted_by_it(tmp_path):
    frame = pd.DataFrame({"kind": ["a", "b", "a"], "text": ['a "b"', "two\nlines", "a\ttab"]})
    tidied = frame.assign(text=['a "b"', "two lines", "a tab"])
    for rows in (1, 3):
        cells = read(tmp_path, frame[:rows].to_csv(sep="\t", index=False))
        assert cells.table.delimiter == "\t"
        assert_holds(cells, tidied[:rows])
    wrapped = read(tmp_path, '"size\n(m)"\tkind\n1\ta\n2\tb\n')
    assert_holds(wrapped, pd.DataFrame({"size (m)": [1, 2], "kind": ["a", "b"]}))


@pytest.mark.parametrize(
    "rows", ["1,2,kind\n3,4,b\n" * 3, "p,q,a\nr,s,kind\n", "5,7,kind\n3,4,b\n"]
)
def test_a_value_that_is_spelt_like_the_missing_label_is_no_header(tmp_path, rows):
    with pytest.raises(ConfigError, match=r"no column 'kind'.*columns are: u, v, w\."):
        read(tmp_path, "u,v,w\n" + rows).table.require("kind", "which is the label")


def test_a_first_row_with_gaps_is_no_title(tmp_path):
    cells = read(tmp_path, "Sizes\n5,,\n1,2,a\n3,4,b\n", columns=["u", "v", "kind"])
    assert cells.numbers(cells.table.columns[0]).tolist() == [5, 1, 3]


def test_a_sheet_is_chosen_by_name_and_its_dates_are_dates(tmp_path):
    times = [datetime.datetime(2024, 2, 1, 13, 30), datetime.datetime(2024, 1, 2)]
    rows = [["when", "kind"], *([time, "a"] for time in times)]
    cells = read(tmp_path, workbook(A=ROWS, Later=rows), sheet="later")
    found = read_dates(cells, cells.table.columns[0]).times
    np.testing.assert_array_equal(found, np.array(times, "M8[s]"))


def test_json_keeps_long_ids_and_flattens_objects(tmp_path):
    lines = '{"id": 9007199254740993, "at": {"x": 1.5}, "kind": "a"}\n{"id": 2, "kind": null}\n'
    cells = read(tmp_path, lines)
    found = {column.name: cells.categories(column).tolist() for column in cells.table.columns}
    assert found == {"id": ["9007199254740993", "2"], "kind": ["a", ""], "at.x": ["1.5", ""]}


@pytest.mark.parametrize(
    "encoding", "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252".split()
)
@pytest.mark.parametrize(
    "text", ["12.50 €", "£12.50", "temp °C", "año", "Größe", "São João", "££££"]
)
def test_every_utf_and_western_file_is_read_right(tmp_path, text, encoding):
    cells = read(tmp_path, f"name,kind\n{text},a\nplain,b\n".encode(encoding))
    assert cells.table.columns[0].texts() == [text, "plain"]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "Москва столица России и крупнейший город страны"),
        ("cp932", "東京は日本の首都であり、最も大きな都市です"),
    ],
)
def test_another_encoding_is_read_with_a_notice(tmp_path, capsys, encoding, words):
    cells = read(tmp_path, f"name,kind\n{words},a\n".encode(encoding))
    assert cells.table.columns[0].texts() == [words]
    assert f"read as {encoding}" in capsys.readouterr().err


def with_column(name, cell):
    """A stored table with one more column, as Excel saves it in Western Europe."""
    lines = (TABLES / name).read_text().splitlines()
    return "\r\n".join([f"{lines[0]},more", *(f"{x},{cell}" for x in lines[1:])]).encode("cp1252")


@pytest.mark.parametrize("name", ["rush_hour.csv", "dates_unique.csv", "many_categories.csv"])
@pytest.mark.parametrize("cell", ["£12.50", "año", "Guðrún"])
def test_western_text_is_never_taken_for_another_script(tmp_path, name, cell):
    assert read(tmp_path, with_column(name, cell)).table.columns[-1].texts() == [cell]


@pytest.mark.parametrize(("first", "end"), [("Größe", ""), ("situação", ""), ("a", "\x1a" * 100)])
def test_a_western_header_above_numbers_is_read_right(tmp_path, first, end):
    rows = "".join(f"{i};{i * 7 % 31}\n" for i in range(200))
    cells = read(tmp_path, f"{first};b\n{rows}{end}".encode("cp1252"))
    assert [column.name for column in cells.table.columns] == [first, "b"]


def test_stored_numbers_say_nothing_of_the_decimal_mark_in_text(tmp_path):
    content = workbook(A=[["u", "p", "kind"], ["-0,53", "2.564", 1.234], ["1,5", "850", 2.125]])
    cells = read(tmp_path, content)
    with pytest.raises(ConfigError, match="decimal mark or a thousands separator"):
        cells.numbers(cells.table.columns[1])
    expected = pd.DataFrame({"u": [-0.53, 1.5], "p": [2564, 850], "kind": [1.234, 2.125]})
    assert_holds(read(tmp_path, content, decimal=","), expected)
    mixed = read(tmp_path, workbook(A=[["kind"], [1.234], ["2,5"]]), decimal=",")
    assert_holds(mixed, pd.DataFrame({"kind": [1.234, 2.5]}))


def test_long_ids_keep_their_digits_in_nullable_and_decimal_columns(tmp_path):
    ids = [1234567890123456796, None, 1234567890123456789]
    frame = pd.DataFrame({"id": pd.array(ids, "Int64"), "kind": [0, 1, 0]})
    from_frame = Cells(files.from_named("rows", dict(frame), "kind").main, DataConfig())
    stored = pa.table({"id": pa.array(ids).cast(pa.decimal128(38, 0))})
    pyarrow.parquet.write_table(stored, file := io.BytesIO())
    for cells in (from_frame, read(tmp_path, file.getvalue())):
        assert cells.categories(cells.table.columns[0]).tolist() == [str(x or "") for x in ids]
