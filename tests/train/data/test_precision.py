"""No input, label or metric is narrowed before it is scaled, summed or looked up."""

import csv
import io

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import sklearn.metrics
from sklearn.preprocessing import StandardScaler

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars._command.config import loading as config
from jaxvars._command.data.preparing import prepare_for
from tests.train.commands import read, train
from tests.train.formats import begun_in

LINEAR = ("model.hidden=[]", "data.holdout=0")


def saved(folder, **arrays):
    np.savez(folder / "rows.npz", **arrays)
    return f"data.path={folder / 'rows.npz'}"


def prepared(*overrides, preset="digits"):
    return prepare_for(config.load(preset, [*overrides, "data.holdout=0"]))


def parity(outputs):
    """A model that is right exactly when it gets each token's id unchanged."""

    def model(ids):
        odd = ids[:, 0].astype(jnp.int32) % 2
        return jnp.eye(outputs)[odd] + 0 * jv.variable(0.0, name="unused")

    return model


PARITY = (f"model.name={__name__}:parity", "data.scale=false", "data.holdout=0", "steps=1")


@pytest.mark.parametrize(
    ("value", "dtypes"),
    [
        (300.5, ["bfloat16", "float16"]),
        (257, ["float32", "float16"]),
        (2049, ["float32", "float32"]),
        (70_000.5, ["bfloat16", "float32"]),
    ],
)
def test_a_tables_inputs_are_widened_only_for_rounded_integers_or_overflow(tmp_path, value, dtypes):
    data = saved(tmp_path, a=[0, value], b=[0, 1])
    learnt = prepared(data, "data.label=b", "data.scale=false").preprocessing
    assert [learnt.input_dtype(precision) for precision in ("bfloat16", "float16")] == dtypes


def test_unscaled_token_ids_reach_the_model_exactly(tmp_path, capsys):
    ids = 30_000 + np.arange(40)[:, None]
    data = saved(tmp_path, x=ids, y=ids[:, 0] % 2)
    assert train(tmp_path / "run", data, *PARITY, "precision=bfloat16") == 0
    assert "reach the model as float32" in capsys.readouterr().err
    assert read(tmp_path / "run")[0]["metrics"]["accuracy"] == 1
    assert main(["export", str(tmp_path / "run")]) == 0
    for model in ("run", "run/export"):
        assert jv.train.predict(tmp_path / model, ids)["prediction"].tolist() == ["0", "1"] * 20


def test_inputs_stay_narrow_where_they_fit_and_larger_ones_stay_exact(tmp_path, capsys):
    ids = np.arange(257)[:, None]
    data = saved(tmp_path, x=ids, y=ids[:, 0] % 2)
    assert train(tmp_path / "run", data, *PARITY, "precision=bfloat16") == 0
    assert (read(tmp_path / "run")[0]["metrics"]["accuracy"], capsys.readouterr().err) == (1, "")
    predicted = jv.train.predict(tmp_path / "run", ids + 1)["prediction"]
    assert predicted.astype(int).tolist() == ((ids[:, 0] + 1) % 2).tolist()


def test_what_even_float32_cannot_hold_gets_a_notice_or_is_refused(tmp_path, capsys):
    prepared(saved(tmp_path, x=np.int32([0, 2**24 + 1]), y=[0, 1]), "data.scale=false")
    assert "rounded to float32" in capsys.readouterr().err
    with pytest.raises(jv.train.ConfigError, match="row 2: a feature is too large for float32"):
        prepared(saved(tmp_path, x=[0, 1e40], y=[0, 1]), "data.scale=false")


def test_unix_times_in_an_npz_are_learnt_and_exported(tmp_path, capsys):
    times = 1.7e9 + np.arange(60.0)[:, None]
    late = np.arange(60) // 30
    assert train(tmp_path / "run", saved(tmp_path, x=times, y=late), *LINEAR, "steps=1000") == 0
    assert read(tmp_path / "run")[0]["metrics"]["accuracy"] == 1
    assert main(["export", str(tmp_path / "run")]) == 0
    assert "first subtract `shift`" in capsys.readouterr().err
    predicted = jv.train.predict(tmp_path / "run/export", times)["prediction"]
    assert predicted.astype(int).tolist() == late.tolist()


@pytest.mark.parametrize(
    "x",
    [
        1.7e9 + np.arange(60.0),
        np.int32(1_700_000_000 + np.arange(60)),
        np.int64(1_700_000_000_000 + np.arange(60)),
        np.float16(100 * np.arange(60)),
        np.float32(1e20 * np.arange(60)),
        1e40 * np.arange(60),
    ],
    ids=lambda x: f"{x.dtype} to {x[-1]:g}",
)
def test_an_array_is_standardised_before_it_is_narrowed(tmp_path, x):
    rows, _, learnt = prepared(saved(tmp_path, x=x[:, None], y=np.arange(60) % 2))
    wide = x.astype(float)[:, None]
    expected = (wide - wide.mean()) / wide.std()
    np.testing.assert_allclose(learnt.features.on_device(rows.features), expected, atol=1e-6)


def test_ordinary_arrays_still_travel_as_they_are(tmp_path):
    x = np.random.default_rng(0).normal(40, 0.03, (50, 3))
    x[0, 0] = np.nan
    rows, _, learnt = prepared(saved(tmp_path, x=x, y=np.arange(50) % 2))
    np.testing.assert_array_equal(rows.features, np.float32(x))
    scaler = StandardScaler().fit(x)
    np.testing.assert_allclose(learnt.features.shift, scaler.mean_, rtol=1e-12)
    np.testing.assert_allclose(learnt.features.scale, scaler.scale_, rtol=1e-9)


LONG = 2**62 + np.array([1, 2, 3, 1, 2, 3])


@pytest.mark.parametrize("form", ["npz", "parquet"])
def test_ids_beyond_float64_stay_apart_but_in_a_run_of_version_1(tmp_path, form):
    columns = {"user": LONG, "item": np.arange(6), "value": np.arange(6.0)}
    data = saved(tmp_path, **columns)
    if form == "parquet":
        pyarrow.parquet.write_table(pa.table(columns), tmp_path / "rows.npz")
    users = [
        begun_in(v, config.load("wals", [data, "data.holdout=0"])).preprocessing for v in (2, 1)
    ]
    assert users[0].features.columns[0].values == [str(2**62 + i) for i in (1, 2, 3)]
    assert users[1].features.columns[0].values == [str(2**62)]


def test_labels_beyond_float64_keep_their_names(tmp_path):
    rows, _, learnt = prepared(saved(tmp_path, x=np.eye(6), y=LONG))
    assert [int(learnt.target.names[number]) for number in rows.labels] == LONG.tolist()


def test_a_label_of_unix_times_is_predicted_to_the_millisecond(tmp_path, capsys):
    x = np.arange(60.0)[:, None]
    y = 1.7e12 + 10 * x[:, 0]
    options = ("optimizer.weight_decay=0", "optimizer.learning_rate=0.1", "steps=300")
    assert train(tmp_path / "run", saved(tmp_path, x=x, y=y), *LINEAR, *options) == 0
    assert main(["export", str(tmp_path / "run")]) == 0
    for model in ("run", "run/export"):
        capsys.readouterr()
        assert main(["predict", str(tmp_path / model), str(tmp_path / "rows.npz")]) == 0
        rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
        assert list(rows[0]) == ["row", "prediction"]
        assert np.abs([float(row["prediction"]) for row in rows] - y).max() < 0.5


def test_regression_metrics_hold_for_huge_labels_and_rows_far_from_the_mean(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 1))
    data = saved(tmp_path, x=x, y=1e25 * x[:, 0])
    assert train(tmp_path / "run", data, *LINEAR, "steps=20") == 0
    far = 5 + x / 500
    predicted = jv.train.predict(tmp_path / "run", far)["prediction"]
    metrics = jv.train.evaluate(tmp_path / "run", (far, y := 1e25 * far[:, 0]))
    assert metrics["r2"] == pytest.approx(sklearn.metrics.r2_score(y, predicted), rel=1e-3)
    assert metrics["rmse"] == pytest.approx(np.mean((y - predicted) ** 2) ** 0.5, rel=1e-4)


def test_a_dataset_refuses_integers_that_would_wrap_around():
    with pytest.raises(OverflowError, match="as int32, and 4294967303 does not fit"):
        jv.train.Dataset(np.array([1, 2**32 + 7]), 2)
    ((rows, _),) = jv.train.Dataset(np.array([-(2**31), 2**31 - 1]), 2).once()
    assert rows.tolist() == [-(2**31), 2**31 - 1]
