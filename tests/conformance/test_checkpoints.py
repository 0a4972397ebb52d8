"""Replays TensorFlow's restores and its retention of checkpoints."""

import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import as_lists, mirrored, table

CASES = table("checkpoints")


def cases(kind):
    return [case for case in CASES if case.values[0]["kind"] == kind]


def declare(strategy, case):
    variable = case["variable"]
    with strategy.scope():
        zeros = np.zeros(np.shape(case["components"][0]), variable["dtype"])
        modes = {mode: variable[mode] for mode in ("synchronization", "aggregation")}
        return jv.variable(zeros, name="v", **modes)


@pytest.mark.parametrize("case", cases("restore"))
def test_restore(case, store, tmp_path):
    expect, modes = case["expect"], case["variable"]
    saving, restoring = mirrored(case["save_replicas"]), mirrored(case["restore_replicas"])
    if expect.get("error", {}).get("stage") == "create":
        with pytest.raises(ValueError, match="mean"):
            declare(saving, case)
        return
    copies = np.array(case["components"], modes["dtype"])
    v = declare(saving, case)
    if modes["synchronization"] == "ON_READ":
        saving.run(v.assign, (saving.distribute_values(list(copies)),))
    else:
        v.assign(copies[0])
    jv.checkpoint.save(tmp_path, store.state)
    # TensorFlow cannot save copies that have no aggregation.
    assert jv.checkpoint.load(tmp_path)["v"].tolist() == expect.get("saved", copies.tolist())

    with jv.Store() as other:
        declare(restoring, case)
    same_count = case["save_replicas"] == case["restore_replicas"]
    if "error" in expect and not same_count:
        with pytest.raises(ValueError, match="on_read copies with aggregation 'none'"):
            jv.checkpoint.restore(tmp_path, other.state)
        return
    state = jv.checkpoint.restore(tmp_path, other.state)
    if same_count and modes["synchronization"] == "ON_READ":
        # TensorFlow evens the copies out, so training could not continue exactly.
        components = copies.tolist()
    elif (modes["synchronization"], modes["aggregation"]) == ("ON_READ", "SUM"):
        nothing = np.zeros_like(copies[0]).tolist()
        components = [expect["saved"], *[nothing] * (case["restore_replicas"] - 1)]
    else:
        components = expect["components"]
    assert as_lists(state.components("v")) == components
    if "error" not in expect:
        assert state["v"].tolist() == expect["saved"]


@pytest.mark.parametrize("case", cases("retention"))
def test_retention(case, store, tmp_path):
    if case["create_error"]:
        with pytest.raises(ValueError, match="max_to_keep"):
            jv.checkpoint.Manager(tmp_path, case["max_to_keep"])
        return
    manager, follows = jv.checkpoint.Manager(tmp_path, case["max_to_keep"]), True
    for step in case["steps"]:
        before, counter = [path.name for path in manager.checkpoints], manager.save_counter
        expect = dict(step["expect"])
        if step["op"] == "reopen":
            manager = jv.checkpoint.Manager(tmp_path, case["max_to_keep"])
            # Unless it restores, TensorFlow counts from 0 again, and overwrites what is there.
            follows &= step["restore"]
            ours = {"kept": before, "latest": before[-1], "save_counter": counter}
        else:
            number, counter = step["checkpoint_number"], counter + 1
            # TensorFlow overwrites a checkpoint whose number its counter reaches.
            while number is None and f"ckpt-{counter}" in before:
                counter, follows = counter + 1, False
            name = f"ckpt-{counter if number is None else number}"
            kept = [*(other for other in before if other != name), name]
            kept = kept[-(case["max_to_keep"] or len(kept)) :]
            ours = {"kept": kept, "latest": name, "save_counter": counter}
            assert manager.save(store, number).name == name
            del expect["name"]
        kept = [path.name for path in manager.checkpoints]
        found = {"kept": kept, "latest": manager.latest.name, "save_counter": manager.save_counter}
        assert found == (expect if follows else ours)
        assert sorted(path.name for path in tmp_path.iterdir()) == sorted(kept)
