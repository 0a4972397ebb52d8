"""What accumulation, averaging and padding do to a run, and what the command says about it."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.runs import training
from tests.train.commands import read, train


class Normalised(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.outputs)(nn.BatchNorm(not train)(x))


@pytest.fixture
def notices(tmp_path, capsys, monkeypatch):
    """What the command says before it begins to train."""
    monkeypatch.setattr(training, "fit", lambda *_, **__: jv.train.Progress(0, None, []))

    def said(*overrides):
        assert train(tmp_path, *overrides) == 0
        return capsys.readouterr().err

    return said


def centred(outputs):
    """It keeps no statistics, and hides the batch's axis in a longer one."""
    return lambda x: (x - x.reshape(-1, 8).mean(0).sum()) @ jv.get_variable("w", (64, outputs))


def per_row(outputs):
    return nn.Sequential([nn.LayerNorm(), nn.Dense(outputs)])


def ragged(split, batch_size):
    return [(np.ones((rows, 2), "f4"), np.zeros(rows, int)) for rows in (batch_size, 3)]


@pytest.mark.parametrize("name", ["Normalised", "centred"])
def test_padding_that_would_enter_a_models_statistics_is_refused(notices, tmp_path, capsys, name):
    model = f"model.name={__name__}:{name}"
    assert train(tmp_path, model, "replicas=4", "batch_size=5") == 2
    assert "Set batch_size=8" in capsys.readouterr().err
    assert notices(model, "replicas=4", "batch_size=8") == ""


def test_a_model_that_treats_each_row_alone_may_be_padded(notices):
    assert notices(f"model.name={__name__}:per_row", "replicas=4", "batch_size=5") == ""
    assert notices("replicas=4", "batch_size=5") == ""


def test_a_streams_short_batch_is_refused_if_its_padding_would_enter_statistics(tmp_path):
    data = {"name": f"{__name__}:ragged", "stream": True, "classes": 2}
    keys = {"data": data, "model.name": f"{__name__}:Normalised", "batch_size": 4, "steps": 2}
    with pytest.raises(jv.train.ConfigError, match=r"3 rows .* leave out its short batches"):
        jv.train.run(keys, out=tmp_path)


@pytest.mark.parametrize(
    ("keys", "fix"),
    [(["steps=3"], "Set steps=4"), (["eval.every=1", "eval.patience=2"], "Set eval.every=4")],
)
def test_a_run_that_would_end_for_want_of_an_update_is_refused(tmp_path, capsys, keys, fix):
    assert train(tmp_path / "run", "optimizer.accumulate=4", *keys) == 2
    assert fix in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_steps_after_the_last_update_get_a_notice(notices):
    assert "the last update is at step 4" in notices("steps=6", "optimizer.accumulate=4")
    assert notices("steps=6", "optimizer.accumulate=3") == ""


@pytest.mark.slow
def test_a_short_run_with_a_slow_average_is_about_as_good_as_without(tmp_path):
    assert train(tmp_path, "steps=300", "average=0.999") == 0
    assert read(tmp_path)[0]["metrics"]["accuracy"] > 0.965  # Without the average, 97.5%.


def constant(outputs):
    return lambda x: jnp.zeros((len(x), outputs)) + jv.variable(100.0, name="w")


def overflowing_step(model, optimizer, x, y, mask):
    """Each update takes 1 from the weight. The third step's gradient is infinite."""
    calls = jv.variable(0, name="calls", trainable=False).assign_add(1)
    optimizer.minimize(lambda: model(x)[0, 0] * jnp.where(calls == 3, jnp.inf, 1))
    return jnp.float32(0)


def step_without_the_optimizer(model, optimizer, x, y, mask):
    model(x)
    jv.collection("trainable")[0].assign_sub(1.0)
    return jnp.float32(0)


def averaged(folder, step, *overrides):
    """The variables after nine steps."""
    model = (f"model.name={__name__}:constant", f"model.step={__name__}:{step}")
    sgd = "optimizer={name: sgd, learning_rate: 1, momentum: 0, weight_decay: 0}"
    options = (sgd, "optimizer.schedule=constant", "average=0.9", "steps=9", *overrides)
    assert train(folder, *model, *options) == 0
    return jv.checkpoint.load(folder / "checkpoints/ckpt-9")


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.slow
def test_the_average_moves_only_with_an_update_and_adds_no_variable(tmp_path, accumulate):
    options = ("optimizer.loss_scale=2", f"optimizer.accumulate={accumulate}", "replicas=2")
    values = averaged(tmp_path, "overflowing_step", *options)
    updates, expected = int(values["optimizer/iterations"]), 100.0
    assert (values["w"], updates < 9) == (100 - updates, True)
    for count in range(1, updates + 1):
        decay = (1 + count) / (10 + count)
        expected = decay * expected + (1 - decay) * (100 - count)
    assert values["ema/w"] == pytest.approx(expected, rel=1e-6)
    others = {name for name in values if not name.startswith(("optimizer/", "_"))}
    assert others == {"w", "ema/w", "calls", *["global_step"] * (accumulate > 1)}


def test_the_average_follows_a_step_that_uses_no_optimizer(tmp_path):
    values = averaged(tmp_path, "step_without_the_optimizer")
    assert sorted(values) == ["ema/w", "w"]
    lag = np.sum(0.9 ** np.arange(1, 10))
    assert values["ema/w"] == pytest.approx(91 + lag, rel=1e-6)
