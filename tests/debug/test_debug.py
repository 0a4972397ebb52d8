"""Tables, and the wrappers that look inside a step."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._core.state.blocks import Block
from tests.helpers import KEY

FAILURE = (jax.errors.JaxRuntimeError, ValueError)


pytestmark = pytest.mark.usefixtures("no_error_left_behind")


def step(x):
    jv.variable(-jnp.inf, name="best").assign(-jnp.inf)
    own = jv.variable(0.0, name="own", synchronization="on_read", aggregation="sum").assign_add(x)
    jv.variable(0, name="file", dtype=jnp.bfloat16, aggregation="sum").assign(
        own.astype("bfloat16")
    )


@pytest.fixture(params=["inside run", "around run"])
def wrapped(request, strategy, runner):
    def make(fn, wrapper):
        inside = request.param == "inside run"
        each = wrapper(fn) if inside else fn
        run = lambda x: strategy.run(each, (strategy.distribute_values(list(x)),))  # noqa: E731
        return runner(run if inside else wrapper(run))

    return make


def test_watch_dumps_each_replicas_copy_at_each_step(wrapped, tmp_path):
    run = wrapped(step, lambda fn: jv.debug.watch(fn, tmp_path, ["own", "file"]))
    for _ in range(2):
        run(np.arange(4.0))
        jax.block_until_ready(run.state)
    jax.effects_barrier()
    found = {x.relative_to(tmp_path).as_posix(): dict(np.load(x)) for x in tmp_path.glob("*/*")}
    assert found == {
        f"step-00000{n}/replica-{r}.npz": {"own": n * r, "file": n * 6}
        for n in (1, 2)
        for r in range(4)
    }


def test_watch_goes_around_lanes_and_not_inside(tmp_path):
    def add(x):
        jv.get_variable("sum", (), initializer=0.0, trainable=False).assign_add(x)

    with pytest.raises(ValueError, match="cannot tell the lanes"):
        jv.vmap(jv.debug.watch(add, tmp_path), name="lanes")(jnp.arange(3.0))
    jv.debug.watch(jv.vmap(add, name="lanes"), tmp_path)(jnp.arange(3.0))
    assert np.load(tmp_path / "step-000001/replica-0.npz")["lanes/sum"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("inside", [True, False])
def test_the_first_variable_to_become_nan_is_named_and_the_store_is_kept(strategy, store, inside):
    each = jv.debug.check_finite(step) if inside else step
    run = lambda x: strategy.run(each, (x,))  # noqa: E731
    run = jv.function(run if inside else jv.debug.check_finite(run))
    run(strategy.distribute_values([1.0, 2.0, 3.0, 4.0]))
    with pytest.raises(FAILURE, match="'own' became NaN or infinite at step 2, on replica 2"):
        run(strategy.distribute_values([1.0, 2.0, np.nan, 4.0]))
    assert store.state["own"] == 10


def test_the_order_of_writes_decides_and_checking_nothing_is_refused(strategy):
    def spoil():
        z = jv.variable(0.0, name="z").assign(jnp.nan)
        jv.variable(0.0, name="a").assign(2 * z)

    with pytest.raises(FAILURE, match="'z' became NaN or infinite at step 1, on every replica"):
        jv.debug.check_finite(strategy.run)(spoil)
    with pytest.raises(ValueError, match="no variable matches 'nope'"):
        jv.debug.check_mirrored(strategy.run, "nope")(spoil)
    t = jv.transform(spoil)
    with pytest.raises(TypeError, match="cannot see inside `apply`"):
        jv.debug.check_indices(t.apply)(t.init(KEY))


def test_a_dropped_index_is_reported_with_its_replica(wrapped):
    def scatter(index):
        jv.variable([0, 0, 0], name="v", aggregation="sum").scatter_add(index, 1)

    found = []
    run = wrapped(scatter, lambda fn: jv.debug.check_indices(fn, report=found.append))
    run(np.array([0, 3, 2, 2]))
    assert run.state["v"].tolist() == [1, 0, 2]
    jax.effects_barrier()
    (message,) = found
    assert message.startswith(
        f"Index 3 is outside 'v', which has 3 rows, on replica 1 at {__file__}"
    )


@pytest.mark.parametrize("inside", [True, False])
def test_a_copy_that_differs_is_found(strategy, inside):
    def read():
        return jv.variable([np.nan, 0.0], name="w").read_value()

    run = lambda: strategy.run(jv.debug.check_mirrored(read) if inside else read)  # noqa: E731
    t = jv.transform(run if inside else jv.debug.check_mirrored(run))
    state = t.init(KEY)
    jax.block_until_ready(jax.jit(t.apply)(state))

    def spoil(array):
        parts = [
            x.data.at[1].set(-0.0) if i == 3 else x.data
            for i, x in enumerate(array.addressable_shards)
        ]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts)

    with pytest.raises(FAILURE, match="'w' differs from replica 0's copy at step 2, on replica 3"):
        jax.block_until_ready(jax.jit(t.apply)(jax.tree.map(spoil, state)))


def test_diff_sees_values_shapes_and_single_copies(strategy, store):
    with strategy.scope():
        own = jv.variable(
            0, name="own", synchronization="on_read", aggregation="only_first_replica"
        )
        jv.variable(np.nan, name="same")
        w = jv.variable([1.0, 2.0], name="w")
    before = store.state
    strategy.run(own.assign, (strategy.distribute_values([0, 0, 5, 0]),))
    w.assign([1.0, -1.0])
    assert jv.debug.diff(before, store.state) == {
        "own": "reads the same, but over its copies 1 of 4 elements changed, by up to 5",
        "w": "1 of 2 elements changed, by up to 3",
    }
    assert jv.debug.diff({"w": np.int32(1)}, before)["w"] == "was int32[], is float32[2]"


def test_tables_escape_names_show_copies_and_fetch_nothing_large(strategy, store, monkeypatch):
    with strategy.scope():
        own = jv.variable(0, name="a>b", synchronization="on_read", aggregation="sum")
        jv.get_variable("table", (1000, 250), sharded=True)
    strategy.run(own.assign, (strategy.distribute_values([5, 6, 7, 8]),))
    state, fetched, view = store.state, [], Block.view
    monkeypatch.setattr(Block, "read", None)
    monkeypatch.setattr(Block, "view", lambda *args: fetched.append(args[2]) or view(*args))
    assert [" ".join(line.split()) for line in str(state).splitlines()[2:]] == [
        "a>b [] int32 no on_read, sum per replica x4 4 B",
        "table [1000, 250] float32 yes on_write, none sharded /4 1.0 MB",
        "2 variables, 250,001 elements (250,000 trainable), 1.0 MB",
    ]
    for shown in (state, store, own):
        assert re.search("a&gt;b</summary>.*replica 0: 5<.*replica 1: 6<", shown._repr_html_())
    assert set(fetched) == {"a>b"}
    assert "per replica x4" in str(own)


def test_any_state_prints():
    t = jv.transform(lambda: [jv.variable(0.0, name=f"v{i}") for i in range(150)])
    state = t.init(KEY)
    assert "... and 50 more\n150 variables" in repr(state)
    stacked, abstract = jax.vmap(t.init)(jax.random.split(KEY, 3)), jax.eval_shape(t.init, KEY)
    assert "450 elements" in stacked._repr_html_()
    jax.jit(lambda s: s, donate_argnums=0)(state)
    for odd in (abstract, state, jax.tree.map(lambda x: None, state)):
        assert "<pre" not in odd._repr_html_()
