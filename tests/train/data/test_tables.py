"""Tables as people save them give the rows of a clean one, or an error that names the line."""

import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from jaxvars._command.data.preparing import prepare
from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.spreadsheet import as_csv

HEADER = ["Größe", "price", "colour", "kind"]
ROWS = [
    ["1.5", "1200", "red", "rosé"],
    ["2.25", "", "blue", "crème"],
    ["-0.125", "30", "", "rosé"],
    ["4", "45000", "red", "crème"],
    ["1e-1", "7", "blue", "rosé"],
    ["6.5", "8", "", "crème"],
]


def text(rows=ROWS, header=HEADER, sep=",", end="\n"):
    return "".join(sep.join(row) + end for row in [header, *rows])


CLEAN = text()


def prepared(tmp_path, content, label="kind", holdout=0.0, **options):
    path = tmp_path / "data"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return prepare(DataConfig(name="file", path=str(path), label=label, holdout=holdout, **options))


def parquet():
    columns = [[cell or None for cell in column] for column in zip(*ROWS, strict=True)]
    numbers = [[cell and float(cell) for cell in column] for column in columns[:2]]
    pyarrow.parquet.write_table(pa.table([*numbers, *columns[2:]], HEADER), file := io.BytesIO())
    return file.getvalue()


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


GERMAN = text(sep=";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "tabs": text(sep="\t"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1200", "1.200").replace("45000", "45.000 €"),
    "quoted thousands": CLEAN.replace("45000", '"45,000"'),
    "sep line": "sep=;\n" + GERMAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": text(sep="\t", end="\r\n").encode("utf-16"),
    "Windows": text(end="\r\n").encode("cp1252"),
    "old Mac lines": text(end="\r"),
    "title": "Wines, by kind\nExported 2024\n\n" + CLEAN,
    "padded title": "Wines;;;\n;;;\n" + GERMAN,
    "empty rows": CLEAN.replace("crème\n", "crème\n\n,,,\n  \n"),
    "case and spaces": text(header=["Größe", " price", "colour ", "KIND"], sep=", "),
    "trailing delimiter": text(end=",\n"),
    "row numbers": text([[str(i), *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
    "missing words": CLEAN.replace(",,blue", ",N/A,blue").replace(",,rosé", ",NA,rosé"),
    "groups above the header": "Inputs,,,Kind\n" + CLEAN,
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "Parquet": parquet(),
    "npz of columns": npz(**dict(zip(HEADER, np.array(ROWS).T, strict=True))),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_rows(tmp_path, form):
    (x, y), _, learnt = prepared(tmp_path, SAVED[form])
    numbers = np.array([[float(cell or "nan") for cell in row[:2]] for row in ROWS])
    scaled = np.nan_to_num(StandardScaler().fit_transform(numbers))
    colours = [[row[2] == colour for colour in ("", "blue", "red")] for row in ROWS]
    expected = np.column_stack([scaled, np.isnan(numbers[:, 1]), colours])
    np.testing.assert_allclose(x, expected, atol=1e-6)
    assert [learnt.target.names[number] for number in y] == [row[3] for row in ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("30", "3O"), "line 4: '3O' in column 'price' is not a number"),
        (CLEAN.replace("30", "inf"), "line 4: 'inf' in column 'price' is infinite"),
        (CLEAN.replace("1.5", "1,5"), "line 2: it has 5 fields"),
        (CLEAN + "Source: a survey\n", "line 8: it has 1 fields"),
        (CLEAN + CLEAN, "line 8: the header appears again"),
        ("\n\n" + CLEAN.replace("7,blue,rosé", "7,blue,"), "line 8: '' in column 'kind' counts as"),
        (CLEAN.replace("30,,", '30,"dark,'), "line 4: a quote is not closed"),
        ("a;kind\n1.200;x\n3.400;y\n", "line 2 .*could have a decimal mark or a thousands"),
        ("a;kind\n1.5;x\n2,5;y\n3.5;x\n", "line 3: '2,5' in column 'a' is not a number"),
        (CLEAN.replace("price", "colour"), "two columns are named 'colour'"),
        (CLEAN.replace("kind", "kinds"), "no column 'kind'.*Did you mean 'kinds'"),
        (CLEAN + "1,2,Total,\n", "line 8: this is a row of totals"),
        ("0.1,0.2\n0.3,0.4\n", "line 1: this looks like a row of data"),
        (text([*ROWS[1:3], HEADER, *ROWS], ROWS[0]), "line 1: this looks like a row of data"),
        ('a,b,kind\n1.125,"0,5",x\n2.250,"1,5",y\n', "line 2 .*could have a decimal mark"),
        (
            text([[str(i) if i < 12 else "n.d.", "xy"[i % 2]] for i in range(30)], ["a", "kind"]),
            "'n.d.'",
        ),
        (text([[str(i), f"{i}.5 EUR"] for i in range(30)], ["a", "kind"]), "30 different labels"),
        (text([]), "has no rows below a header"),
        ("", "is empty"),
        (b"PK\3\4 a spreadsheet", "Cannot read"),
        (npz(x=np.array([{}, {}]), kind=[0, 1]), "never unpickled"),
        (npz(x=np.ones((3, 2)), kind=[0, 1]), "one label for each of 3 rows"),
        (b"\0\0\x08\x01\0\0\0\x09abc", "needs 9 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_doubtful_file_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        prepared(tmp_path, content)


def test_options_settle_what_is_doubtful(tmp_path, capsys):
    content = "a;zip;id;kind\n1.200;10;1;NA\n3.400;20;2;y\n5.000;10;3;\n7.000;20;4;y\n0;10;5;y\n"
    options = {"decimal": ",", "categorical": ["ZIP"], "ignore": ["id"], "missing": []}
    (x, y), _, learnt = prepared(tmp_path, content, drop_unlabelled=True, scale=False, **options)
    assert x.tolist() == [[1200, 1, 0], [3400, 0, 1], [7000, 0, 1], [0, 1, 0]]
    assert (learnt.target.names, y.tolist()) == (["NA", "y"], [0, 1, 1, 1])
    assert "left out 1 row(s)" in capsys.readouterr().err


def test_awkward_but_sound_cells_are_kept(tmp_path):
    content = 'a,note,kind\n1,"Good, cheap, fast.\nAgain",1.1\n-999.0,x,1.10\n3,x,São\n'
    options = {"task": "classification", "missing": ["-999"], "ignore": ["note"], "scale": False}
    (x, _), _, learnt = prepared(tmp_path, content.encode("cp1252"), **options)
    assert (x.tolist(), learnt.target.names) == ([[1, 0], [2, 1], [3, 0]], ["1.1", "1.10", "São"])
    text = as_csv({"prediction": np.array(["007", "1-2", "@a", "-1", "7", "a,b"])})
    assert text.split() == ["row,prediction", "1,'007", "2,'1-2", "3,'@a", "4,-1", "5,7", '6,"a,b"']


def test_scaling_is_learnt_from_the_training_rows_alone(tmp_path):
    values = np.random.default_rng(0).lognormal(size=(50, 2))
    content = text([list(map(repr, row)) for row in values.tolist()], ["a", "kind"])
    train, held, _ = prepared(tmp_path, content, holdout=0.2)
    parts = train_test_split(values, test_size=0.2, random_state=0)
    for found, part in zip((train, held), parts, strict=True):
        expected = StandardScaler().fit(parts[0]).transform(part)
        np.testing.assert_allclose(np.column_stack(found), expected, atol=1e-6)


@pytest.mark.parametrize("form", ["npz", "idx", "idx.gz"])
def test_images_come_with_their_own_test_rows(tmp_path, form):
    images = np.arange(24, dtype=np.uint8).reshape(6, 2, 2)
    labels = np.array([3, 5, 3, 5, 5, 3], np.uint8)
    (path := tmp_path / "a.npz").write_bytes(
        npz(x_train=images[:4], y_train=labels[:4], x_test=images[4:], y_test=labels[4:])
    )
    for part, rows in {"train": slice(4), "t10k": slice(4, 6)}.items() if form != "npz" else ():
        for kind, array in {"images": images[rows], "labels": labels[rows]}.items():
            data = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            pack, name = (gzip.compress, "ubyte.gz") if form == "idx.gz" else (bytes, "ubyte")
            (tmp_path / f"{part}-{kind}-idx{array.ndim}-{name}").write_bytes(
                pack(data + bytes(array))
            )
        path = tmp_path
    train, held, learnt = prepare(DataConfig(name="file", path=str(path)))
    np.testing.assert_allclose(learnt.features.on_device(held.features), images[4:] / 255)
    assert (learnt.target.names, train.labels.tolist()) == (["3", "5"], [0, 1, 0, 1])


def test_missing_fashion_mnist_says_how_to_get_it(tmp_path):
    with pytest.raises(ConfigError, match="apt install dataset-fashion-mnist"):
        prepare(DataConfig(name="fashion_mnist", path=str(tmp_path / "none")))
