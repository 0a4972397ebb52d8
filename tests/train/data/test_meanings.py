"""What a table's rows, columns and cells are taken to mean, now and by stored features."""

import numpy as np
import pandas as pd
import pytest

from jaxvars._command.config import loading
from jaxvars._command.data.preparing import prepare_again, prepare_for
from jaxvars._command.data.sources import from_python
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding.words import words_in
from jaxvars._tables.keys import DataConfig
from tests.train.formats import as_stored_by_version_3, begun_in

RANDOM = np.random.default_rng(0)
N, NOISE = np.arange(60), RANDOM.normal(size=60).round(2)
HINDI = "काम कीमा किताब अच्छी बुरा पानी खाना दिन".split()


@pytest.fixture
def prepared(tmp_path):
    def prepare(columns, *keys, how=prepare_for, **options):
        pd.DataFrame(columns).to_csv(path := tmp_path / "rows.csv", index=False)
        keys = [f"data.path={path}", "data.label=y", "data.holdout=0", *keys]
        return how(loading.load("table", keys), **options)

    return prepare


def encoded(preprocessing, **columns):
    return preprocessing.features.encode(from_python("new", columns, "y").main, DataConfig())


@pytest.mark.parametrize("features", ["plain", "rich"])
@pytest.mark.parametrize(
    ("name", "values", "is_used"),
    [
        ("c", N, False),
        ("c", 1000 - N, False),
        ("c", RANDOM.permutation(N) + 1, False),
        ("c", RANDOM.permutation(90)[:60], False),
        ("serial", 10 * N, False),
        ("c", [f"{i:04}" for i in N], False),
        ("c", [f"Case number {i}" for i in N], False),
        ("customerId", RANDOM.permutation(10**5)[:60], False),
        ("c", [f"train/{'cat' if i < 30 else 'dog'}/img {i}.jpg" for i in N], False),
        ("c", [f"C:\\My notes\\spam\\mail_{i}.eml" for i in N], False),
        ("c", [f"cat.{i // 2}.png" for i in N], False),
        ("c", [f"https://example.org/{i // 30}/{i}.jpg?w=200" for i in N], False),
        ("c", [f"Old mail/{'spam' if i < 30 else 'ham'}/{i}.eml" for i in N], False),
        ("c", [f"{'stop' if i < 30 else 'yield'} {i}.ppm" for i in N], False),
        ("c", 1960 + N, True),
        ("day", N, True),
        ("temperature", 20 + 2 * N, True),
        ("age", 18 + N, True),
        ("c", 1_700_000_000 + 3600 * N, True),
        ("c", np.sort(RANDOM.permutation(4000)[:60]), True),
        ("c", RANDOM.integers(18, 80, 60), True),
        ("c", N / 7, True),
        ("c", ["/shop/index.html", "/shop/cart.html"] * 30, True),
        ("c", [f"{i % 5} rooms" for i in N], True),
    ],
    ids=lambda x: x if isinstance(x, str | bool) else str(x[1]),
)
def test_counters_and_paths_are_left_out(prepared, features, name, values, is_used):
    data = prepared({name: values, "x": NOISE, "y": N // 30}, f"data.features={features}")
    assert (name in data.preprocessing.names) == is_used


def test_a_counter_is_used_if_it_is_named_and_a_stored_run_keeps_its_own(prepared):
    rows = {"id": N, "x": NOISE, "y": N // 30}
    named = prepared(rows, "data.numeric=id")
    assert named.preprocessing.names == ["id", "x"]
    stored = as_stored_by_version_3(named.preprocessing)
    assert prepared(rows, how=prepare_again, own=stored).preprocessing == stored
    with pytest.raises(ConfigError, match=r"'id', which counts the rows.*data\.numeric"):
        prepared(rows, "init.checkpoint=x", start=stored)


def test_totals_are_not_trained_on_or_scored_but_are_predicted(prepared, capsys):
    x, y = RANDOM.uniform(1, 9, (2, 60)).round(2)
    rows = {"year": [*2000 + N % 5, "Razem"], "x": [*x, x.sum().round(2)], "y": [*y, y.sum()]}
    learnt = prepared(rows).preprocessing
    assert (learnt.target.mean, learnt.target.scale) == pytest.approx((y.mean(), y.std()))
    assert "left out 1 row(s) that hold sums" in capsys.readouterr().err
    table = from_python("new", rows, "y").main
    assert len(learnt.encode(table, DataConfig(label="y")).labels) == 60
    assert len(encoded(learnt, **rows)) == 61
    del rows["year"]
    assert len(prepared(rows, how=lambda config: begun_in(3, config)).train.labels) == 61


@pytest.mark.parametrize(
    ("labels", "names", "numbers"),
    [
        ("yes Yes no No yes no", ["no", "yes"], [1, 1, 0, 0, 1, 0]),
        ("Y y N n Y N", ["N", "Y"], [1, 1, 0, 0, 1, 0]),
        ("TRUE true true False false False", ["False", "true"], [1, 1, 1, 0, 0, 0]),
    ],
)
def test_labels_in_another_case_are_one_class(prepared, labels, names, numbers):
    data = prepared({"x": NOISE[:6], "y": labels.split()})
    assert (data.preprocessing.target.names, data.train.labels.tolist()) == (names, numbers)


def test_short_codes_in_another_case_need_a_decision(prepared):
    rows = {"x": NOISE, "y": ["AA", "Aa", "aa"] * 20}
    with pytest.raises(ConfigError, match=r"differ only in letter case.*data\.categorical"):
        prepared(rows)
    assert prepared(rows, "data.categorical=y").train.labels.tolist() == [0, 1, 2] * 20


@pytest.mark.parametrize("features", ["plain", "rich"])
@pytest.mark.parametrize("bare", [1, 100])
def test_a_percent_sign_may_be_left_off(prepared, features, bare):
    values = 20 + N % 7
    cells = [f"{x}%" if i % 5 else x / bare for i, x in enumerate(values)]
    data = prepared({"x": cells, "y": cells}, f"data.features={features}")
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(data.train.features[:, 0], expected, atol=1e-5)
    assert data.preprocessing.target.mean == pytest.approx(values.mean() / 100)


def test_a_doubtful_unit_is_refused(prepared):
    with pytest.raises(ConfigError, match=r"line 4: '0.5' in column 'x' has no percent sign"):
        prepared({"x": ["1%", "90%", "0.5", "0"], "y": list("abab")})
    with pytest.raises(ConfigError, match="line 3: '€2' in column 'x' has another unit"):
        prepared({"x": ["$1", "€2", "$7", "4"], "y": list("abab")})
    learnt = prepared({"x": ["10%", "30%"], "y": list("ab")}).preprocessing
    np.testing.assert_allclose(encoded(learnt, x=[0.3, 0.2]), [[1], [0]], atol=1e-6)
    with pytest.raises(ConfigError, match="had percent signs in training"):
        encoded(learnt, x=[30, 20])
    stored = as_stored_by_version_3(learnt)
    np.testing.assert_allclose(encoded(stored, x=["30%", "30"]), [[1], [298]], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" ".join(HINDI) + "।", HINDI),
        ("நல்ல படம்!", ["நல்ல", "படம்", "!"]),
        ("كَتَبَ שָׁלוֹם", ["كَتَبَ", "שָׁלוֹם"]),
        ("می\u200cروم", ["می\u200cروم"]),
        ("ดีมาก ok", ["ดีม", "มา", "าก", "ok"]),
        ("Café 東京 ❤️", ["café", "東", "京"]),
    ],
)
def test_a_word_keeps_its_marks(text, words):
    assert words_in(text) == words


def test_stored_features_keep_their_words_and_their_century(prepared):
    texts = [f"{HINDI[i % 8]} {HINDI[i // 8]}" for i in N]
    words = prepared({"x": texts, "y": NOISE}).preprocessing
    assert words.features.columns[0].values == sorted(HINDI)
    stored = as_stored_by_version_3(words)
    stored.features.columns[0].values = ["क", "म"]
    assert encoded(stored, x=["काम"])[0, :3].tolist() == [0, 1, -1]
    births = prepared({"x": [f"1/15/{50 + i % 40}" for i in N], "y": NOISE}).preprocessing
    for learnt, full in ((births, "1955-01-15"), (as_stored_by_version_3(births), "2055-01-15")):
        np.testing.assert_array_equal(encoded(learnt, x=["1/15/55"]), encoded(learnt, x=[full]))


def test_unscaled_ids_that_float32_would_merge_are_refused(prepared):
    with pytest.raises(ConfigError, match="cannot tell apart"):
        prepared({"x": 2**25 + N % 9, "y": NOISE}, "data.scale=false")
