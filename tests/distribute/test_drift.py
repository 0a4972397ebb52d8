"""The trace-time check that mirrored copies never drift, and replicas never hang."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from jax.scipy.sparse.linalg import bicgstab, cg

import jaxvars as jv
from jaxvars._distribute.uniformity import Spread, spreads
from tests.helpers import KEY, as_lists, mirrored

AXIS = "replica"


def index():
    return lax.axis_index(AXIS).astype(jnp.float32)


def groups():
    return [[replica] for replica in range(lax.axis_size(AXIS))]


def shifted(x):
    """A value that only reaches the first part of the carry on the loop's third turn."""
    return lax.scan(lambda c, _: ((c[1], c[2], x), None), (0.0, 0.0, 0.0), length=3)[0][0]


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros(()))
    ref[...] = x
    return ref[...]


def root(solve):
    """On JAX 0.12, and for the next two under `--upgrade-flags`, no parameter holds the body."""
    return lambda x: lax.custom_root(lambda y: y - x, x, lambda _, y: solve(y), lambda _, y: y)


def with_own_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x), None), lambda _, g: (g,))
    return wrapped


def with_own_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda x, t: (fn(*x), *t))
    return wrapped


def with_own_vmap(fn):
    wrapped = jax.custom_batching.custom_vmap(fn)
    wrapped.def_vmap(lambda size, batched, x: (fn(x), *batched))
    return wrapped


def opaque(fn):
    """`fn` as a primitive of a user's own, which says nothing of what it does."""
    primitive = core.Primitive("opaque")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(fn, multiple_results=False))
    return primitive.bind


WRAPPERS = {
    "custom_root": root,
    "checkpoint": jax.checkpoint,
    "custom_vjp": with_own_vjp,
    "custom_jvp": with_own_jvp,
    "custom_vmap": with_own_vmap,
    "composite": lambda fn: lax.composite(fn, "test.body"),
    "opaque": opaque,
}


def solved(solver, scale):
    """The `y` for which the replicas' mean of `scale * y` is 5."""
    return solver(lambda y: lax.pmean(scale * y, AXIS), jnp.full(2, 5.0))[0][0]


DIFFERING = {
    **{
        f"axis_index in {name}": lambda x, wrap=wrap: wrap(lambda y: y + index())(jnp.float32(1))
        for name, wrap in WRAPPERS.items()
    },
    "ref": through_a_ref,
    "data": lambda x: x,
    "grouped psum": lambda x: lax.psum(x, AXIS, axis_index_groups=groups()),
    "psum over a vmap axis": lambda x: jax.vmap(lambda y: lax.psum(y, "i"), axis_name="i")(x[None])[
        0
    ],
    "axis_index in scan": lambda x: lax.scan(lambda c, _: (c + index(), None), 0.0, length=2)[0],
    "late in a scan": shifted,
    "ppermute": lambda x: lax.ppermute(jnp.float32(1), AXIS, [(0, 0)]),
    "callback": lambda x: jax.pure_callback(lambda: np.float32(0), jnp.float32(0)),
    "cond on data": lambda x: lax.cond(x > 0, lambda: 1.0, lambda: 2.0),
    "while on data": lambda x: lax.while_loop(lambda c: c < x, lambda c: c + 1, 0.0),
    "custom derivative": jax.nn.relu,
    "random": lambda x: jax.random.uniform(jv.next_key()),
    "on_read": lambda x: jv.variable(0.0, name="own", synchronization="on_read").read_value(),
}
UNIFORM = {
    **{
        f"pmean in {name}": (wrap(lambda x: lax.pmean(x, AXIS)), 2.5)
        for name, wrap in WRAPPERS.items()
        if name != "opaque"
    },
    "cg": (lambda x: solved(cg, x), 2),
    "bicgstab": (lambda x: solved(bicgstab, x), 2),
    "constant": (lambda x: 3.0, 3),
    "scan counter": (
        lambda x: lax.scan(lambda c, _: ((c[0] + 1, c[1] + x), x), (0.0, x), length=3)[0][0],
        3,
    ),
    "while counter": (
        lambda x: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x), (0.0, x))[0],
        3,
    ),
    "pmean in cond": (
        lambda x: lax.cond(lax.psum(x, AXIS) > 0, lambda: lax.pmean(x, AXIS), lambda: 0.0),
        2.5,
    ),
    "pmax in jit": (lambda x: jax.jit(lambda x: (x, lax.pmax(x, AXIS)))(x)[1], 4),
    "all_gather": (lambda x: lax.all_gather(x, AXIS)[1], 2),
}


def assigning(strategy, compute):
    def step(x):
        jv.variable(0.0, name="v").assign(compute(x))

    x = np.arange(1.0, strategy.num_replicas_in_sync + 1)
    return jv.transform(lambda: strategy.run(step, (strategy.distribute_values(list(x)),)))


@pytest.mark.parametrize("replicas", [1, 4])
@pytest.mark.parametrize("source", DIFFERING)
def test_a_value_that_may_differ_is_refused(source, replicas):
    with pytest.raises(
        ValueError, match=r"'v' at .*test_drift.py:\d+ may differ.*all_reduce.*aggreg"
    ):
        assigning(mirrored(replicas), DIFFERING[source]).init(KEY)


@pytest.mark.parametrize("source", UNIFORM)
def test_a_value_that_cannot_differ_is_written_with_no_added_collective(source, strategy):
    compute, expected = UNIFORM[source]
    t = assigning(strategy, compute)
    state = jax.jit(t.apply)(t.init(KEY))[1]
    assert [float(shard.data) for shard in state["v"].addressable_shards] == [expected] * 4
    alone = jax.make_jaxpr(compute, axis_env=[(AXIS, 4)])(1.0)
    assert str(jax.make_jaxpr(t.apply)(state)).count("psum") == str(alone).count("psum")


def total():
    return jv.variable(0.0, name="total", aggregation="sum")


def counting_up(x):
    return lax.while_loop(lambda c: c < x, lambda c: c + lax.psum(x, AXIS), 0.0)


HANGING = {
    **{
        f"while in {name}": (wrap(counting_up), "`psum`")
        for name, wrap in WRAPPERS.items()
        if name != "opaque"
    },
    **{
        f"{name} in cond": (
            lambda x, wrap=wrap: lax.cond(x > 1, wrap(lambda y: lax.psum(y, AXIS)), jnp.sin, x),
            "`opaque`" if name == "opaque" else "`psum`",
        )
        for name, wrap in WRAPPERS.items()
    },
    "cg of each replica's own": (lambda x: cg(lambda y: lax.pmean(y, AXIS), x[None])[0], "`psum`"),
    "initial value": (
        lambda x: jv.variable(lax.cond(x > 1, lambda: lax.psum(x, AXIS), lambda: x)),
        "`psum`",
    ),
    "psum in cond": (lambda x: lax.cond(x > 1, lambda: lax.psum(x, AXIS), lambda: x), "`psum`"),
    "psum in while": (
        lambda x: lax.while_loop(lambda c: c < x, lambda c: c + lax.psum(x, AXIS), 0.0),
        "`psum`",
    ),
    "nested": (
        lambda x: lax.cond(x > 1, jax.jit(jax.checkpoint(jv.global_mean)), lambda x: x, x),
        "`psum`",
    ),
    "write in cond": (
        lambda x: jv.cond(x > 1, lambda: total().assign(x), lambda: x),
        "write to 'total'",
    ),
    "write in while": (
        lambda x: jv.while_loop(lambda c: c < x, lambda c: c + total().assign(x), 0.0),
        "write to 'total'",
    ),
}


@pytest.mark.parametrize("replicas", [1, 4])
@pytest.mark.parametrize("case", HANGING)
def test_a_collective_under_a_differing_condition_is_refused(case, replicas):
    strategy, (step, culprit) = mirrored(replicas), HANGING[case]
    with pytest.raises(ValueError, match=rf"{culprit} at .*test_drift.py:\d+.* could hang"):
        strategy.run(step, (strategy.distribute_values([1.0] * replicas),))


def test_a_constant_written_under_a_differing_condition_is_refused(strategy):
    v = jv.variable(0.0, name="v")
    parts = strategy.distribute_values([True, False, True, True])
    with pytest.raises(ValueError, match=r"'v'.*under a condition"):
        strategy.run(lambda flag: jv.cond(flag, lambda: v.assign(1.0), lambda: v), (parts,))


def test_a_local_write_under_a_differing_condition_is_allowed(strategy):
    hits = jv.metrics.Sum()
    parts = strategy.distribute_values([True, False, True, True])
    strategy.run(lambda flag: jv.cond(flag, lambda: hits.update(1), lambda: None), (parts,))
    assert hits.result() == 3


@pytest.mark.optimized
def test_an_unknown_primitive_still_runs_and_all_take_the_first_replicas_value(strategy):
    t = assigning(strategy, lambda x: opaque(lambda y: 2 * y)(jnp.float32(3)))
    with pytest.warns(UserWarning, match=r"\['opaque'\].*'v'.*replica 0's"):
        apply = jax.jit(t.apply).lower(state := t.init(KEY))
    assert "all_reduce" in apply.as_text()
    assert apply.compile()(state)[1]["v"] == 6


@pytest.mark.filterwarnings("error")
def test_an_unknown_primitive_before_a_collective_is_no_cause_for_doubt(strategy):
    t = assigning(strategy, lambda x: lax.pmean(opaque(lambda y: 2 * y)(x), AXIS))
    assert jax.jit(t.apply)(t.init(KEY))[1]["v"] == 5


@pytest.mark.optimized
@pytest.mark.filterwarnings("error")
def test_all_follow_the_first_replica_where_an_unknown_primitive_guards_a_collective(strategy):
    def compute(x):
        def add_up(pair):
            is_first = opaque(jnp.cos)(pair[0]) > 0.9
            return pair[0] + 1, lax.cond(is_first, lambda: lax.psum(pair[1], AXIS), lambda: pair[1])

        return lax.while_loop(lambda pair: opaque(jnp.cos)(pair[0]) > 0, add_up, (0.0, x))[1]

    t = jv.transform(lambda x: strategy.run(compute, (strategy.distribute_batch(x),)))
    apply = jax.jit(t.apply).lower(state := t.init(KEY, np.ones(4)), np.arange(4.0))
    assert apply.as_text().count("stablehlo.all_reduce") == 3  # One for each condition too.
    assert as_lists(apply.compile()(state, np.arange(4.0))[0].values) == [[6]] * 4


def test_a_doubtful_condition_that_no_replica_can_lead_is_refused(strategy):
    call = core.Primitive("opaque_call")
    call.def_abstract_eval(lambda x, body: x)

    def compute():
        return call.bind(1.0, body=jax.make_jaxpr(lambda y: lax.psum(y, AXIS))(1.0))

    with pytest.raises(ValueError, match=r"`psum` at .* could hang"):
        strategy.run(compute)


@pytest.mark.parametrize(
    "fn", [lambda x: lax.psum(x, AXIS), jax.jit(jnp.sin), lambda x: lax.cond(True, abs, abs, x)]
)
def test_a_parameter_that_a_later_jax_adds_casts_doubt(fn):
    jaxpr = jax.make_jaxpr(fn, axis_env=[(AXIS, 4)])(1.0).jaxpr
    *first, last = jaxpr.eqns

    def spread(**more):
        later = jaxpr.replace(eqns=[*first, last.replace(params={**last.params, **more})])
        return spreads(later, [Spread.EQUAL], AXIS)

    assert spread() == spread(stride=None) == [Spread.EQUAL]
    assert spread(stride=2) == [Spread.UNKNOWN]
