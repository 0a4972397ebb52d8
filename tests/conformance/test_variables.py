"""Replays what TensorFlow's mirrored variables do.

Where jaxvars differs by design, `ours` states the result, computed with NumPy.
"""

import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import as_lists, mirrored, table
from tests.numpy_model import Model

ERRORS = {
    "shape_mismatch": (ValueError, "shape"),
    "index_out_of_range": (IndexError, "is outside"),
    "division_by_zero": (ZeroDivisionError, "by zero"),
    "scatter_aggregation": (NotImplementedError, "cannot be summed or averaged"),
    "scatter_on_read": (NotImplementedError, "its own copy"),
    "read_needs_aggregation": (ValueError, "no single value"),
    "mean_needs_float": (ValueError, "would be truncated"),
    "synchronization_none": (ValueError, "synchronization='none'|would be truncated"),
    "ragged": (ValueError, "one program runs on all replicas"),
    "drift": (ValueError, "drift apart"),
}


def raises(cause):
    kind, message = ERRORS[cause]
    return pytest.raises(kind, match=message)


def all_equal(values):
    return all(value == values[0] for value in values)


def operands_of(step):
    return [step[key] for key in ("indices", "value") if key in step]


def perform(strategy, variable, step):
    """Runs one step of a case. Operands that all replicas share are passed as constants."""
    method = getattr(variable, "read_value" if step["op"] == "read" else step["op"])
    if step["context"] == "cross_replica":
        return method(*operands_of(step))
    operands = operands_of(step)
    if all(map(all_equal, operands)):
        return strategy.run(lambda: method(*(parts[0] for parts in operands)))
    if "indices" in step and not all_equal([len(part) for part in step["indices"]]):
        # One program runs on all replicas, so short ones are padded with an index that is dropped.
        longest = max(map(len, step["indices"]))
        operands = [[[*p, *[-1] * (longest - len(p))] for p in parts] for parts in operands]
    dtypes = [np.int32, variable.dtype][-len(operands) :]
    args = [
        strategy.distribute_values([np.asarray(part, dtype) for part in parts])
        for parts, dtype in zip(operands, dtypes, strict=True)
    ]
    return strategy.run(method, args)


def ours(declared, step):
    """None if jaxvars does as TensorFlow; else the cause of its error, or "applied"."""
    on_read, aggregation = declared["synchronization"] == "ON_READ", declared["aggregation"]
    operation, in_replica = step["op"], step["context"] == "replica"
    cause = step["expect"].get("error", {}).get("cause")
    if in_replica and "assign" in operation and not all_equal([np.shape(v) for v in step["value"]]):
        return "ragged"
    if operation == "read" or cause == "shape_mismatch":
        scalar = in_replica and operation.startswith("scatter") and np.ndim(step["value"][0]) == 0
        return "applied" if scalar else None  # A scalar update is broadcast under any aggregation.
    if not in_replica:
        if on_read:
            return "applied" if aggregation in ("SUM", "NONE") and "assign" in operation else None
        return "applied" if cause == "scatter_aggregation" else None
    if on_read:
        return "applied" if operation.startswith("scatter") else None
    shared = all(map(all_equal, operands_of(step)))
    if aggregation == "NONE" and not shared:
        return "drift"
    if aggregation == "MEAN" and operation in ("scatter_mul", "scatter_div"):
        return "scatter_aggregation"
    return "applied" if cause == "index_out_of_range" and not shared else None


@pytest.mark.parametrize("case", table("variables"))
def test_variables_match_tensorflow(case):
    strategy, declared = mirrored(case["replicas"]), dict(case["variable"])
    initial = declared.pop("initial")
    if case["create_error"]:
        with strategy.scope(), raises(case["create_error"]["cause"]):
            jv.variable(initial, **declared)
        return
    with strategy.scope():
        variable = jv.variable(initial, **declared)
    model, follows_table = Model(initial, case["replicas"], **declared), True

    for step in case["steps"]:
        expect, difference = step["expect"], ours(declared, step)
        cause = difference or expect.get("error", {}).get("cause")
        before = as_lists(strategy.local_results(variable))
        if cause not in (None, "applied"):
            with raises(cause):
                perform(strategy, variable, step)
            assert as_lists(strategy.local_results(variable)) == before
            return
        result = perform(strategy, variable, step)
        if step["op"] != "read":
            model.write(step["op"], step["context"] == "replica", *operands_of(step))
        # After a deliberate difference, the table no longer knows the copies' values.
        follows_table = follows_table and not difference
        copies = model.copies.tolist()
        if follows_table:
            assert copies == expect.get("components", expect.get("per_replica"))
        if "per_replica" in expect:
            assert as_lists(strategy.local_results(result)) == copies
        assert as_lists(strategy.local_results(variable)) == copies
        if model.readable:
            assert variable.tolist() == model.read().tolist()
            if follows_table and "read" in expect:
                assert variable.tolist() == expect["read"]
        else:
            with raises("read_needs_aggregation"):
                variable.read_value()
