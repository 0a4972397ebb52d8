"""A run that starts from saved weights encodes its rows as they need, or is refused."""

import numpy as np
import pandas as pd
import pytest

from jaxvars._command.config import loading
from jaxvars._command.data.preparing import prepare_again, prepare_for
from jaxvars._support.reported import ConfigError

_A, _B = np.random.default_rng(0).normal(size=(2, 60)).round(3)
FRAME = pd.DataFrame({"a": _A, "b": 5 * _B, "y": _A - _B})
PETS = FRAME.assign(y=["cat", "dog", "eel"] * 20)
PARTIAL = "init.partial=true"


@pytest.fixture
def prepared(tmp_path):
    def prepare(rows, *keys, start=None, preset="digits"):
        if isinstance(rows, dict):
            np.savez(path := tmp_path / "rows.npz", **rows)
        else:
            rows.to_csv(path := tmp_path / "rows.csv", index=False)
        keys = [f"data.path={path}", "data.holdout=0", *keys, *["init.checkpoint=x"] * bool(start)]
        keys += ["data.label=y"] * (preset != "wals")
        return prepare_for(loading.load(preset, keys), start=start and start.preprocessing)

    return prepare


@pytest.mark.parametrize("preset", ["digits", "table"])
def test_other_rows_in_other_columns_get_the_saved_inputs_and_scale(prepared, preset):
    first, high = prepared(FRAME, preset=preset), (FRAME.y > 0.5).to_numpy()
    later = prepared(FRAME[high][["y", "b", "a"]].rename(columns={"a": "A"}), start=first)
    np.testing.assert_array_equal(later.train.features, first.train.features[high])
    expected = (FRAME.y[high] - FRAME.y.mean()) / FRAME.y.std(ddof=0)
    np.testing.assert_allclose(later.train.labels, expected, atol=1e-6)


def test_arrays_keep_their_scale_and_classes_their_order(prepared):
    x, y = FRAME[["a", "b"]].to_numpy(), np.arange(60) % 3
    first = prepared({"x": x, "y": y})
    later = prepared({"x": x[y > 0] + 9, "y": y[y > 0]}, "data.holdout=0.5", start=first)
    np.testing.assert_allclose(later.preprocessing.features.shift, x.mean(0))
    assert np.bincount(later.train.labels).tolist() == [0, 10, 10]
    with pytest.raises(ConfigError, match=r"shape \[2, 3\], but .* has \[3, 2\]"):
        prepared(
            {"x": np.ones((60, 3, 2)), "y": y}, start=prepared({"x": np.ones((60, 2, 3)), "y": y})
        )


def test_a_regression_stays_one_when_its_labels_are_a_few_whole_numbers(prepared):
    first = prepared(FRAME)
    later = prepared(FRAME.assign(y=FRAME.y.round()), start=first)
    assert later.preprocessing.target == first.preprocessing.target


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (PETS.drop(columns="a"), [], r"needs \['a'\].*init.partial"),
        (PETS.assign(c=_A * _B), [], r"no input for \['c'\].*data.ignore"),
        (PETS, ["data.ignore=a"], r"needs \['a'\]"),
        (PETS, ["data.categorical=a"], "lists 'a', which was read as numbers"),
        (PETS, ["data.scale=false"], "scaled inputs"),
        (PETS.replace("eel", "fox"), [], r"has \['fox'\].*init.partial"),
        (FRAME, ["data.task=regression"], "is for classification"),
        (PETS.replace("eel", "ant"), [PARTIAL], r"same shape.*\{model/Dense_1: null\}"),
        (PETS.rename(columns={"a": "c"}), [PARTIAL], r"same shape.*\{model/Dense_0: null\}"),
        (PETS.replace("eel", "ant"), [PARTIAL, "init.rename={model/Dense_0: null}"], "Dense_1"),
    ],
)
@pytest.mark.parametrize("features", ["plain", "rich"])
def test_rows_that_do_not_fit_are_refused_with_the_fix(prepared, rows, keys, message, features):
    first = prepared(PETS, f"data.features={features}")
    with pytest.raises(ConfigError, match=message):
        prepared(rows, "model.hidden=[4]", *keys, start=first)


def test_plain_features_are_kept_unless_rich_ones_are_asked_for(prepared):
    first = prepared(PETS, "data.features=plain")
    assert prepared(PETS, start=first).preprocessing.features == first.preprocessing.features
    with pytest.raises(ConfigError, match="plain features"):
        prepared(PETS, "data.features=rich", start=first)


def test_leaving_out_factors_does_not_leave_out_a_head(prepared):
    keys = (PARTIAL, "model.name=tests.train.tuned:linear", "init.rename={'*/lora_*': null}")
    with pytest.raises(ConfigError, match="same shape"):
        prepared(PETS.replace("eel", "ant"), *keys, start=prepared(PETS, keys[1]))


def test_a_partial_start_learns_anew_only_what_cannot_be_misread(prepared):
    first = prepared(PETS)

    def later(rows, *keys):
        return prepared(rows, "model.hidden=[4]", PARTIAL, *keys, start=first).preprocessing

    other = later(PETS[:40].assign(y=["hot", "cold"] * 20))
    assert (other.features, other.target.names) == (first.preprocessing.features, ["cold", "hot"])
    renamed = later(PETS.replace("eel", "ant"), "init.rename={model/Dense_1: null}")
    assert renamed.target.names == ["ant", "cat", "dog"]
    wider = later(PETS[PETS.y != "cat"].assign(c=1.5))
    assert (wider.names, wider.target.names) == (["a", "b", "c"], ["cat", "dog", "eel"])


def test_an_embedding_is_not_given_to_other_values(prepared):
    shops = [f"s{i % 40}" for i in range(120)]
    rows = pd.DataFrame({"shop": shops, "y": np.sin(range(120))})
    other = rows.assign(shop=rows.shop.str.replace("s", "t"), c=np.cos(range(120)))
    with pytest.raises(ConfigError, match="embeddings/0: null"):
        prepared(other, PARTIAL, start=prepared(rows, preset="table"), preset="table")


def test_a_factorisation_keeps_its_ids_and_finds_its_columns_by_name(prepared):
    rows = pd.DataFrame({"user": list("aabbcc"), "item": list("xyxzyz"), "n": [1, 5, 2, 4, 4, 1]})
    first = prepared(rows, preset="wals")
    later = prepared(rows[3:][["item", "n", "user"]], start=first, preset="wals")
    assert later.train.features.tolist() == [[1, 2], [2, 1], [2, 2]]
    np.testing.assert_array_equal(later.train.labels, first.train.labels[3:])
    with pytest.raises(ConfigError, match="lacks IDs of 'user', such as 'd'"):
        prepared(rows.replace("a", "d"), PARTIAL, start=first, preset="wals")


def test_sequences_keep_their_classes_and_refuse_a_start_with_scaled_inputs(tmp_path, prepared):
    def sequences(largest, start=None):
        np.savez(path := tmp_path / "ids.npz", x=(ids := np.array([[0, largest]] * 4)), y=ids)
        keys = [f"data.path={path}", "data.task=sequence", "model.name=a:b", "init.checkpoint=x"]
        return prepare_for(loading.load("digits", keys), start=start).preprocessing

    assert sequences(3, sequences(7)).target.outputs == 8
    with pytest.raises(ConfigError, match="takes encoded inputs"):
        sequences(3, prepared({"x": _A, "y": _B}).preprocessing)


def test_a_runs_own_rows_are_encoded_whatever_its_init_keys_say(tmp_path, prepared):
    own = prepared(PETS).preprocessing
    keys = [f"data.path={tmp_path / 'rows.csv'}", "data.label=y", "data.holdout=0"]
    keys += ["init.checkpoint=x", PARTIAL, "init.rename=absent:rename"]
    config = loading.load("digits", keys)
    assert prepare_again(config, own).preprocessing == own
    PETS.assign(c=_A * _B).to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(ConfigError, match=r"data has changed.*no input for \['c'\]"):
        prepare_again(config, own)


def test_a_stored_target_cannot_make_sequences_call_init_rename(tmp_path, prepared):
    own = prepared({"x": np.eye(3), "y": np.array([5, 6, 7])}, "data.scale=false").preprocessing
    np.savez(path := tmp_path / "ids.npz", x=(ids := np.array([[0, 2]] * 4)), y=ids)
    keys = [f"data.path={path}", "data.task=sequence", "init.checkpoint=x"]
    keys += ["model.step=a:b", "init.rename=absent:rename"]
    with pytest.raises(ConfigError, match="data has changed"):
        prepare_again(loading.load("digits", keys), own)
