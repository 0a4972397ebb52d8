"""One strategy over two real processes, which have different seeds and different rows."""

import json
import pathlib
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxvars as jv
from tests.checkpoint.programs import CHANGED_TABLE, ROWS, TABLE, frozen_tables, training
from tests.helpers import KEY


def in_two_processes(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.distribute.two_processes", address]
    options = {"cwd": pathlib.Path(__file__).parents[2], "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([*command, number, folder], **options) for number in "01"]
    try:
        outputs = [worker.communicate(timeout=200)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.slow
def test_two_processes_train_and_save_as_one_does(strategy, tmp_path):
    first, second = in_two_processes(tmp_path)
    assert "Process 1 did not come to save" in first.pop("alone")
    assert "is not a checkpoint" in first.pop("refused")
    assert "Process 0 could not save" in second.pop("refused")
    assert first == second

    t = jv.transform(training(strategy))
    state, apply = t.init(KEY, ROWS), jax.jit(t.apply)
    for _ in range(4):
        before, (_, state) = state, jax.block_until_ready(apply(state, ROWS))
    for placement in ("mirrored", "sharded"):
        saved = jv.checkpoint.Manager(tmp_path / placement).restore(state).to_dict()
        for found, expected in [(first[placement], state), (saved, before)]:
            for name, value in expected.to_dict().items():
                np.testing.assert_allclose(found[name], value, rtol=1e-4, err_msg=name)

    # The one changed element was the second process's. One process finds the same digests.
    manager = jv.checkpoint.Manager(tmp_path / "frozen", None)
    manager.save(jv.transform(lambda: frozen_tables(strategy)).init(KEY))
    assert len(list(manager.directory.glob("frozen-arrays-*"))) == 2
    for path, table in zip(manager.checkpoints, [TABLE, TABLE, CHANGED_TABLE, TABLE], strict=True):
        np.testing.assert_equal(jv.checkpoint.load(path), {"mirrored": TABLE, "sharded": table})

    assert first["large"]
    assert "'v' differs from replica 0's copy at step 1, on replica 2, 3" in first["drift"]
    assert first["copies"] == [1, 5, 21, 25]
    assert (first["store"]["start"], first["store"]["total"]) == ([1.0] * 9, 7)
    draws = strategy.run(lambda: jax.random.uniform(jv.next_key()))
    assert first["draws"] == [float(draw) for draw in draws.values]
    assert jv.checkpoint.load(tmp_path / "alone")["total"] == 52
