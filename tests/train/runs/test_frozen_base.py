"""A run of an adapter holds its base once, and serves every command from it."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._command.cli import main
from tests.train.commands import read, train

RUN = (f"model.name={__name__}:wide", "lora.rank=1", "steps=2", "eval.every=1")
BASE_BYTES = 4 * (64 + 10) * 8192


def wide(outputs):
    def model(x, train):
        hidden = jnp.tanh(x @ jv.get_variable("w", (64, 8192)))
        return hidden @ jv.get_variable("v", (8192, outputs))

    return model


@pytest.mark.slow
def test_a_moved_run_is_scored_exported_started_from_and_replaced(tmp_path, capsys):
    assert train(tmp_path / "first", *RUN) == 0
    run = shutil.move(tmp_path / "first", tmp_path / "moved")
    (base,) = run.glob("frozen-arrays-*")
    assert sum(x.stat().st_size for x in run.rglob("*") if x.is_file()) < 1.5 * BASE_BYTES
    assert jv.train.evaluate(run) == pytest.approx(read(run)[0]["metrics"])
    assert main(["inspect", str(run)]) == 0
    assert f"with {base.name}, intact" in capsys.readouterr().out
    assert main(["export", str(run), "--out", str(tmp_path / "export")]) == 0
    best = jv.checkpoint.load(run / "best")

    started = jv.train.run(
        "digits", [*RUN, "steps=0", f"init.checkpoint={run}"], out=tmp_path / "b"
    )
    for name in ("v", "w", "w/lora_a", "w/lora_b"):
        np.testing.assert_array_equal(started.state[name], best[name])

    with pytest.raises(jv.train.ConfigError, match="in the run that this one would replace"):
        jv.train.run("digits", [*RUN, "seed=1", f"init.checkpoint={run}"], out=run)
    assert train(run, *RUN, "seed=1") == 0
    previous = shutil.move(run / "previous", tmp_path / "previous")  # It takes its base along.
    assert [x.name for x in run.glob("frozen-arrays-*")] != [base.name]
    np.testing.assert_equal(jv.checkpoint.load(previous / "best"), best)
    shutil.rmtree(previous / base.name)
    assert main(["inspect", str(previous)]) == 1
    assert base.name in capsys.readouterr().err
    jv.export.load(tmp_path / "export")
