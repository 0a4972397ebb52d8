"""What the `table` preset makes of dates, text, codes and uneven numbers, and says of them."""

import uuid

import jax
import numpy as np
import pandas as pd
import pytest

import jaxvars as jv
from jaxvars._command.config import loading
from jaxvars._command.data.preparing import prepare_for
from jaxvars._command.data.sources import from_python
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding import rich
from jaxvars._tables.keys import DataConfig
from tests.train.commands import TABLES, read, train_table


def prepared(path, label, *overrides):
    if isinstance(path, tuple):
        path[1].to_csv(path := path[0] / "rows.csv", index=False)
    given = [f"data.path={TABLES / path}", f"data.label={label}", *overrides]
    return prepare_for(loading.load("table", given))


def kinds(data):
    return {column.name: column.kind for column in data.preprocessing.features.columns}


def expanded(data):
    expand = jv.transform(data.preprocessing.features.expand)
    return expand.apply(expand.init(jax.random.key(0), x := data.train.features), x)[0]


@pytest.mark.parametrize(
    ("name", "label", "metric", "least"),
    [
        ("free_text.csv", "mood", "accuracy", 0.95),
        ("rush_hour.csv", "trips", "r2", 0.95),
        ("dates_unique.csv", "visits", "r2", 0.95),
        ("dates_repeated.csv", "visits", "r2", 0.95),
        ("many_categories.csv", "price", "r2", 0.9),
    ],
)
@pytest.mark.slow_after_first
@pytest.mark.optimized
def test_the_preset_learns_what_is_in_the_table(tmp_path, capsys, name, label, metric, least):
    assert train_table(tmp_path, name, label) == 0
    assert read(tmp_path)[0]["metrics"][metric] >= least
    assert "Warning" not in capsys.readouterr().err


def test_a_number_rises_through_each_of_its_quantile_bins():
    data = prepared("dates_repeated.csv", "shop", "data.ignore=[day]", "data.holdout=0")
    values = pd.read_csv(TABLES / "dates_repeated.csv")["visits"].to_numpy()[:, None]
    edges = np.quantile(values, np.linspace(0, 1, 11))
    bins = np.clip((values - edges[:-1]) / np.diff(edges), 0, 1) - 0.5
    expected = np.hstack([(values - values.mean()) / values.std(), bins])
    np.testing.assert_allclose(expanded(data), expected, atol=1e-5)


def test_a_time_is_its_trend_weekday_month_and_hour(tmp_path):
    times = pd.Series(pd.date_range("1969-11-01", periods=40, freq="67h"))
    data = prepared(
        (tmp_path, pd.DataFrame({"at": times, "y": times.index})), "y", "data.holdout=0"
    )
    trend = (times.index - times.index.values.mean()) / times.index.values.std()
    parts = [pd.get_dummies(x) for x in (times.dt.weekday, times.dt.month, times.dt.hour)]
    np.testing.assert_allclose(expanded(data), np.column_stack([trend, *parts]), atol=1e-5)


def test_respelt_dates_give_the_same_predictions_or_a_message(tmp_path):
    assert train_table(tmp_path, "dates_repeated.csv", "visits", "steps=20") == 0
    with pytest.raises(ConfigError, match=r"'day'.*data\.date_order=dmy"):
        jv.train.predict(tmp_path, TABLES / "dates_resaved.csv")
    respelt = jv.train.predict(tmp_path, TABLES / "dates_resaved.csv", ["data.date_order=dmy"])
    clean = jv.train.predict(tmp_path, pd.read_csv(TABLES / "dates_repeated.csv")[:10])
    np.testing.assert_array_equal(respelt["prediction"], clean["prediction"])
    assert len(set(clean["prediction"])) == 10


@pytest.mark.parametrize(
    ("name", "label", "column", "kind", "notice"),
    [
        ("row_id.csv", "kind", "id", None, "'id' is not used: it counts the rows"),
        ("zip_codes.csv", "kind", "postcode", "categories", "'postcode' has codes like '01234'"),
        ("bracket_codes.csv", "kind", "phone_area", "categories", "codes like '(212)'"),
        ("mixed_codes.csv", "kept", "voucher", None, "'voucher' has values like 'QX 900'"),
        ("banded.csv", "kind", "rooms", "categories", "'rooms' has values like"),
    ],
)
def test_numbers_that_are_no_quantities_get_a_notice(capsys, name, label, column, kind, notice):
    assert kinds(prepared(name, label)).get(column) == kind
    assert notice in capsys.readouterr().err


def test_plain_features_keep_their_encoding_and_say_what_they_cut(capsys):
    assert prepared("zip_codes.csv", "kind", "data.features=plain").train.features.shape[1] == 2
    assert "looks like codes, such as '01234'" in capsys.readouterr().err
    data = prepared("many_categories.csv", "price", "model.name=mine:model")
    assert data.train.features.shape[1] == 100
    assert "only 100 of its" in capsys.readouterr().err


def test_a_key_makes_codes_quantities_and_a_stray_word_stays_an_error(tmp_path):
    assert (
        kinds(prepared("zip_codes.csv", "kind", "data.numeric=postcode"))["postcode"] == "numbers"
    )
    frame = pd.DataFrame({"x": [*np.arange(29) * 3 % 17, "approx 4"], "y": np.arange(30) % 2})
    with pytest.raises(ConfigError, match="line 31: 'approx 4' in column 'x' is not a number"):
        prepared((tmp_path, frame), "y")


def test_every_category_has_its_own_row_and_a_cut_is_reported(capsys, monkeypatch):
    data = prepared("many_categories.csv", "price", "data.holdout=0")
    items = pd.read_csv(TABLES / "many_categories.csv")["item"]
    np.testing.assert_array_equal(data.train.features[:, 0], pd.factorize(items, sort=True)[0])
    monkeypatch.setattr(rich, "_VOCABULARY", 50)
    prepared("many_categories.csv", "price", "data.holdout=0")
    assert "only the 50 commonest of 300 values" in capsys.readouterr().err


def test_unseen_labels_are_reported_and_refused_when_they_are_most(tmp_path, capsys):
    with pytest.raises(ConfigError, match=r"12 of the 12 .*'low\.' \(training has 'low'\)"):
        prepared("labels_train.csv", "band", f"data.test_path={TABLES / 'labels_test.csv'}")
    (test := tmp_path / "test.csv").write_text("x,band\n0.1,low\n0.9,high\n0.5,middle\n")
    prepared("labels_train.csv", "band", f"data.test_path={test}")
    assert "1 of the 3 held-out rows have a label that no" in capsys.readouterr().err


@pytest.mark.parametrize(
    "placement", ["replicas=4", "replicas=2 shard=true", "replicas=2 optimizer.shard_slots=true"]
)
@pytest.mark.slow_after_first
def test_embeddings_train_alike_however_they_are_placed(tmp_path, placement):
    common = "steps=10 log_every=2 model.dropout=0 optimizer.name=sgd optimizer.learning_rate=0.5"
    for name, more in (("one", ""), ("many", placement)):
        options = f"{common} optimizer.warmup=0 model.hidden=[8] {more}".split()
        assert train_table(tmp_path / name, "free_text.csv", "mood", *options) == 0
    one, many = (jv.checkpoint.load(tmp_path / x / "checkpoints/ckpt-10") for x in ("one", "many"))
    assert np.abs(one["embeddings/0"]).max() > 0.01
    np.testing.assert_allclose(many["embeddings/0"], one["embeddings/0"], atol=1e-5)
    assert read(tmp_path / "many")[0]["metrics"] == pytest.approx(
        read(tmp_path / "one")[0]["metrics"], rel=1e-4
    )


@pytest.mark.parametrize(("first", "is_noticed"), [(45_000.5, True), (1.7e9, True), (30, False)])
def test_times_that_are_stored_as_numbers_get_a_notice(tmp_path, capsys, first, is_noticed):
    prepared((tmp_path, pd.DataFrame({"Day": first + np.arange(20) % 7, "y": [0, 1] * 10})), "y")
    assert ("looks like Unix times" in capsys.readouterr().err) == is_noticed


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["05", *np.arange(199) * 7 % 150], "numbers"),
        ([*(f"u{i}" for i in range(192)), *["vip"] * 8], "categories"),
        ([uuid.uuid5(uuid.NAMESPACE_OID, str(i)) for i in range(200)], None),
        ("250.01 428 V57 E885 414 276 V58 786.5 427 410".split() * 20, "categories"),
        (["2", "4", "more", "4"] * 50, "categories"),
        (["ERROR"] * 2 + [15 + i % 12 for i in range(198)], ConfigError),
    ],
    ids=["one padded", "one common", "UUIDs", "diagnoses", "named band", "a sensor's error"],
)
def test_a_column_gets_the_kind_that_a_reader_would_give_it(tmp_path, values, kind):
    rows = tmp_path, pd.DataFrame({"c": values, "x": np.sin(range(200)), "y": [0, 1] * 100})
    if kind is ConfigError:
        with pytest.raises(kind, match="'ERROR' in column 'c' is not a number"):
            prepared(rows, "y")
    else:
        assert kinds(prepared(rows, "y")).get("c") == kind


def test_inputs_unlike_those_of_training_get_a_notice(tmp_path, capsys):
    days = pd.bdate_range("2024-01-01", periods=20)
    frame = pd.DataFrame({"day": days, "x": np.sin(range(20)), "y": [0, 1] * 10})
    features = prepared((tmp_path, frame), "y", "data.holdout=0").preprocessing.features
    for change, notices in (({}, 0), ({"day": "2024-01-06", "x": 4433}, 1)):
        capsys.readouterr()
        features.encode(from_python("new", frame.assign(**change), "y").main, DataConfig())
        said = capsys.readouterr().err
        assert said.count("weekday that training never saw") == said.count("far outside") == notices
