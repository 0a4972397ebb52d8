"""`plan`, on steps whose sizes can be worked out by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxvars as jv
from jaxvars.debug._traffic import traffic_in
from tests.helpers import mirrored


@pytest.mark.optimized
def test_it_counts_memory_by_role_and_traffic_by_axis_without_making_a_variable():
    strategy, optimizer, size = mirrored(2, 2), jv.optim.Adam(), 2**18

    def loss(x):
        w = jv.get_variable("w", (size, size), partition=("model", None), sharded=True)
        return (x @ w).sum()

    def step(x):
        strategy.run(optimizer.minimize, (loss, strategy.distribute_batch(x)))

    plan = jv.debug.plan(jv.transform(step), jax.ShapeDtypeStruct((2, size), "float32"))
    quarter = size**2  # Of 256 GiB.
    assert (plan.devices, plan.weights, plan.slots) == (4, quarter, 2 * quarter + 4)
    assert plan.total == 3 * quarter + 4 + plan.others + plan.temporaries
    assert ("reduce-scatter", "replica", 1, quarter) in plan.traffic
    assert "65,536.0" in repr(plan)
    assert "<td>reduce-scatter</td><td>replica</td>" in plan._repr_html_()


@pytest.mark.optimized
def test_a_collective_in_a_loop_counts_for_each_iteration():
    strategy = mirrored(2, 2)

    def step(x):
        w = jv.get_variable("w", (16, 16), partition=("model", None))
        return jv.scan(
            lambda x, _: (jnp.sin(lax.psum(jnp.sin(x @ w), "replica")), None), x, length=5
        )[0]

    run = jv.transform(lambda x: strategy.run(step, (strategy.distribute_batch(x),)))
    traffic = jv.debug.plan(run, jnp.ones((6, 16))).traffic
    assert ("all-reduce", "model", 5, 5 * 3 * 16 * 4) in traffic
    assert [row.calls for row in traffic if row.axis == "replica"] == [5]


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("groups", "axis"),
    [
        ("{{0,4},{1,5},{2,6},{3,7}}", "replica"),
        ("[2,4]<=[8]", "model"),
        ("[4,2]<=[2,4]T(1,0)", "replica"),
        ("mesh['axis_0'=2,'axis_1'=4] {'axis_1'}", "model"),
        ("mesh['axis_0'=8] {'axis_0':(1)2}", "replica"),
        ("mesh['axis_0'=4,'axis_1'=2], device_ids=([2,4]T(1,0)) {'axis_1'}", "replica"),
        ("{}", "both"),
    ],
)
def test_each_way_to_write_groups_is_read_and_an_asynchronous_pair_counts_once(groups, axis):
    hlo = f"""ENTRY %main (x: bf16[3]) -> bf16[6] {{
  %start = (bf16[3], bf16[6]) all-gather-start(%x), replica_groups={groups}, dimensions={{0}}
  ROOT %done = bf16[6]{{0}} all-gather-done(%start)
}}"""
    assert traffic_in(hlo, 4, 8) == (("all-gather", axis, 1, 12),)
