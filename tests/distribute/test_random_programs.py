"""Random programs of writes, run in all three ways, against a NumPy model."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxvars as jv
from jaxvars._core.specs.operations import OPERATIONS
from tests.helpers import KEY, mirrored
from tests.numpy_model import Model

ROWS = 3


def is_allowed(operation, in_replica, synchronization, aggregation):
    if synchronization == "on_read":
        return in_replica or operation.startswith("assign")
    refused = {"sum": "min max update", "mean": "min max update mul div"}.get(aggregation, "")
    return not (in_replica and operation.removeprefix("scatter_") in refused.split())


@st.composite
def programs(draw):
    replicas, dtype = draw(st.integers(1, 4)), draw(st.sampled_from(["float32", "int32", "int16"]))
    aggregations = ["none", "sum", "only_first_replica", *["mean"] * (dtype == "float32")]
    modes = (draw(st.sampled_from(["on_write", "on_read"])), draw(st.sampled_from(aggregations)))
    moves = [(op, inside) for op in OPERATIONS for inside in (True, False)]
    numbers = np.random.default_rng(draw(st.integers(0, 2**16)))
    steps = []
    allowed = st.sampled_from([move for move in moves if is_allowed(*move, *modes)])
    for operation, in_replica in draw(st.lists(allowed, min_size=1, max_size=4)):
        # With no aggregation, the replicas may write a mirrored variable only with one value.
        split = in_replica and modes != ("on_write", "none")
        shape = (*[replicas] * split, ROWS if operation.startswith("assign") else 2)
        values = numbers.choice([-4, -2, -1, 1, 2, 3], shape).astype(dtype)
        indices = [numbers.integers(0, ROWS, shape)] * operation.startswith("scatter")
        where = "replica" if in_replica else draw(st.sampled_from(["outside", "merge_call"]))
        steps.append((operation, where, split, [*indices, values]))
    declaration = {"dtype": dtype, "synchronization": modes[0], "aggregation": modes[1]}
    return replicas, numbers.integers(-9, 9, ROWS), declaration, steps


def in_merge_call(write):
    return lambda *operands: jv.get_replica_context().merge_call(lambda _: write(*operands))


@settings(max_examples=80, derandomize=True, database=None, deadline=None)
@given(programs())
@pytest.mark.slow
def test_eager_function_and_apply_follow_the_model(program):
    replicas, initial, declaration, steps = program
    strategy, model = mirrored(replicas), Model(initial, replicas, **declaration)
    for operation, where, split, operands in steps:
        in_replica = where == "replica"
        each = [x if split or not in_replica else [x] * replicas for x in operands]
        model.write(operation, in_replica, *each)

    def play(arguments):
        with strategy.scope():
            v = jv.variable(initial, name="v", **declaration)
        for (operation, where, split, _), operands in zip(steps, arguments, strict=True):
            operands = [strategy.distribute_values(list(x)) if split else x for x in operands]
            write = getattr(v, operation)
            if where == "outside":
                write(*operands)
            else:
                strategy.run(write if where == "replica" else in_merge_call(write), operands)

    arguments, states = [step[-1] for step in steps], []
    for call in (play, jv.function(play)):
        with jv.Store() as store:
            call(arguments)
        states.append(store.state)
    t = jv.transform(play)
    states.append(jax.jit(t.apply)(t.init(KEY, arguments), arguments)[1])
    for state in states:
        np.testing.assert_allclose(state.components("v"), model.copies, rtol=1e-5, atol=1e-5)
        if model.readable:
            np.testing.assert_allclose(state["v"], model.read(), rtol=1e-5, atol=1e-5)
