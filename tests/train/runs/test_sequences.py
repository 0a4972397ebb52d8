"""Sequence labels, streams and LoRA from a config, against plain JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import devices
from tests.train import language
from tests.train.commands import read

HERE, RATE = "tests.train.language", 0.3


def config(folder):
    return {
        "steps": 7,
        "batch_size": 5,
        "log_every": 1,
        "replicas": len(devices(2)),
        "checkpoint.every": 100,
        "data": {"name": f"{HERE}:stream", "stream": True, "task": "sequence", "classes": 7},
        "model.name": f"{HERE}:model",
        "optimizer": {"name": "sgd", "momentum": 0.0, "learning_rate": RATE},
        "init": {"checkpoint": f"{HERE}:saved", "rename": f"{HERE}:rename"},
        "init.options.folder": str(folder),
        "lora": {"rank": 2, "alpha": 4, "match": "head"},
        "eval": {"at_start": True, "batch_size": 3},
    }


def logits(factors, x):
    base = language.weights()
    return base["table"][x] @ (base["head"] + 2 * factors[0] @ factors[1]) + base["bias"]


def loss(factors, x, y, mask):
    scores = jax.nn.log_softmax(logits(factors, x))
    return -jnp.take_along_axis(scores, y[..., None], -1)[..., 0][mask].mean()


def metrics(factors, x, y, mask):
    mean, right = float(loss(factors, x, y, mask)), logits(factors, x).argmax(-1) == y
    expected = {"accuracy": float(right[mask].mean()), "perplexity": np.exp(mean), "loss": mean}
    return pytest.approx(expected, rel=1e-5)


def factors_in(state):
    return [np.array(state[f"head/lora_{name}"]) for name in "ab"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A run that was resumed in an epoch and at the end of one, and its factors at each step."""
    folder, seen = tmp_path_factory.mktemp("tuned"), []
    for steps in (2, 3, 7):
        hooks = [lambda now: seen.append(factors_in(now.state))]
        jv.train.run(config(folder), {"steps": steps}, out=folder / "run", hooks=hooks)
    return folder / "run", seen


def test_a_stream_is_tuned_on_two_replicas_and_resumed_as_plain_jax_would(tuned):
    (result, curve), factors = read(tuned[0]), tuned[1][0]
    assert result["metrics_at_start"] == metrics(factors, *language.rows("holdout"))
    assert [record["step"] for record in curve] == list(range(8))
    for record, batch in zip(curve[1:], itertools.cycle(language.generator("train", 5))):
        value, grads = jax.value_and_grad(loss)(factors, *batch)
        factors = [x - RATE * grad for x, grad in zip(factors, grads, strict=True)]
        assert record["loss"] == pytest.approx(float(value), rel=1e-5)
    assert result["metrics"] == metrics(factors, *language.rows("holdout"))
    saved = jv.checkpoint.load(tuned[0] / "checkpoints/ckpt-7")
    for name, base in language.weights().items():
        np.testing.assert_array_equal(saved[name], base)
