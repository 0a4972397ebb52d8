"""Gradients, control flow and random keys."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxvars as jv
from tests.helpers import KEY

RAW = {
    "jit": lambda f: jax.jit(f)(1.0),
    "scan": lambda f: lax.scan(lambda c, x: (c, f(x)), None, jnp.ones(1))[1][0],
    "cond": lambda f: lax.cond(True, f, f, 1.0),
    "checkpoint": lambda f: jax.checkpoint(f)(1.0),
    "vmap": lambda f: jax.vmap(f)(jnp.ones(1))[0],
    "grad": lambda f: jax.grad(f)(1.0),
}
OURS = {
    "function": lambda f: jv.function(f)(1.0),
    "scan": lambda f: jv.scan(lambda c, x: (c, f(x)), None, jnp.ones(1))[1][0],
    "cond": lambda f: jv.cond(True, f, f, 1.0),
    "while_loop": lambda f: jv.while_loop(lambda c: c[0], lambda c: (False, f(1.0)), (True, 0.0))[
        1
    ],
    "remat": lambda f: jv.remat(f)(1.0),
    "vmap": lambda f: jv.vmap(f)(jnp.ones(1))[0],
}


@pytest.mark.parametrize("raw", RAW)
def test_a_closure_in_a_raw_transformation_raises(raw, runner):
    v = jv.variable(1.0, name="v")
    for call in (RAW[raw], lambda f: runner(lambda: RAW[raw](f))()):
        for use in (lambda x: x * v, lambda x: jv.remat(lambda: x * v)()):
            with pytest.raises(RuntimeError, match="'v' is used inside a raw JAX transformation"):
                call(use)


@pytest.mark.parametrize("ours", OURS)
def test_one_function_given_twice_sees_the_write_between(ours, runner):
    v = jv.variable(1.0, name="v")

    def scale(x):
        return x * v

    def fn():
        before = OURS[ours](scale)
        v.assign_add(1.0)
        return before, OURS[ours](scale)

    assert fn() == (1, 2)
    assert runner(fn)() == (2, 3)


@pytest.mark.parametrize("ours", [name for name in OURS if name != "while_loop"])
def test_gradients_flow_to_variables_declared_inside(ours, runner):
    def loss(x):
        return x * jv.get_variable("w", (), initializer=3.0) ** 2

    assert runner(jv.grad(lambda: OURS[ours](loss)))() == {"w": 6}


def test_gradients_match_plain_jax_and_writes_happen_once(runner):
    x = np.arange(6.0).reshape(3, 2) / 10

    def plain(w, b):
        return jnp.tanh(x @ w + b).sum()

    def loss():
        jv.variable(0, name="calls").assign_add(1)
        jv.get_variable("unread", ())
        b = jv.get_variable("b", ()) * jv.variable(1.0, name="frozen", trainable=False)
        return jv.remat(plain)(jv.get_variable("w", (2,)), b), {"label": 7}

    step = runner(jv.value_and_grad(loss, has_aux=True))
    (value, aux), gradients = step()
    weights = {name: step.state[name] for name in "wb"}
    expected = jax.value_and_grad(lambda weights: plain(**weights))(weights)
    chex.assert_trees_all_close((value, gradients), expected, rtol=1e-5)
    assert (aux["label"], step.state["calls"]) == (7, 1)


def test_var_list_selects_by_handle_name_prefix_or_predicate():
    a, b, c = (jv.variable(1.0, name=name) for name in ("net/a", "net/b", "network/c"))

    def selected(var_list):
        return sorted(jv.grad(lambda: a * b * c, var_list)())

    assert selected([a, "network/c"]) == ["net/a", "network/c"]
    assert selected("net") == selected("net/") == ["net/a", "net/b"]
    assert selected(lambda v: v.name.endswith("b")) == selected(b) == ["net/b"]
    with pytest.raises(ValueError, match="no trainable that var_list='ne' matches"):
        selected("ne")
    with pytest.raises(ValueError, match="'net/x', but there is no such"):
        selected([a, "net/x"])


def test_a_trainable_captured_as_a_value_raises(runner):
    w, b = jv.variable([1.0, 2.0], name="w"), jv.variable(1.0, name="b")

    def captured(var_list=None, keep=lambda value: value):
        value = keep(w.read_value())
        return jv.grad(lambda: (value * b).sum(), var_list)()

    for fn in (captured, lambda: captured([w, b], keep=jnp.square)):
        for call in (fn, runner(fn)):
            with pytest.raises(ValueError, match="'w' was read before"):
                call()
    assert captured([b]) == captured(keep=jnp.copy) == {"b": 3}


def test_a_loss_must_be_a_scalar():
    w = jv.variable([1.0, 2.0])
    with pytest.raises(TypeError, match="scalar loss"):
        jv.grad(lambda: 2 * w)()


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_threads_writes_and_initialises_from_its_first_step(runner, reverse):
    def body(carry, x):
        total = jv.variable(x, name="total").assign_add(x)
        jv.variable(0.0, name="steps").assign_add(1.0)
        return carry + total, total

    xs = np.array([1.0, 2.0, 4.0])
    step = runner(lambda: jv.scan(body, 0, xs, reverse=reverse))
    carry, totals = step()
    expected = (4 + np.cumsum(xs[::-1]))[::-1] if reverse else 1 + np.cumsum(xs)
    assert (totals.tolist(), float(carry)) == (expected.tolist(), expected.sum())
    assert step.state["steps"] == 3


def test_a_loop_carries_only_what_it_writes():
    @jv.transform
    def t():
        read, written = jv.get_variable("read", (7,)), jv.get_variable("written", (5,))
        jv.scan(lambda *_: (None, written.assign_add(read[:5])), None, length=2)

    jaxpr = jax.make_jaxpr(t.apply)(t.init(KEY))
    (loop,) = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
    assert [var.aval.shape for var in loop.outvars] == [(5,), (2, 5)]


def test_cond_writes_only_in_the_branch_taken(runner):
    def branch(name):
        def fn(x):
            jv.variable(0, name="both").assign_add(1)
            return jv.variable(0, name=name).assign_add(x)

        return fn

    step = runner(lambda flag: jv.cond(flag, branch("yes"), branch("no"), 5))
    assert [int(step(flag)) for flag in (True, False, True)] == [5, 5, 10]
    assert step.state.to_dict() == {"both": 3, "no": 5, "yes": 10}


def test_while_loop_sees_its_own_writes_and_refuses_them_in_the_condition(runner):
    n = jv.variable(0, name="n")

    def body(total):
        return total + n.assign_add(jv.variable(1, name="stride"))

    assert int(runner(lambda: jv.while_loop(lambda _: n < 4, body, 0))()) == 10
    with pytest.raises(ValueError, match="Cannot write 'n' in the condition"):
        jv.while_loop(lambda _: n.assign_add(1) < 4, lambda x: x, 0)


def test_vmap_maps_arguments_and_only_reads():
    w = jv.variable([1.0, 2.0], name="w")
    x = np.arange(6.0).reshape(2, 3)
    out = jv.vmap(lambda v, x: v.read_value() * x - lax.pmean(x, "i"), (None, 1), 1, "i")(w, x)
    chex.assert_trees_all_close(out, np.array([[1.0], [2.0]]) * x - x.mean(1, keepdims=True))
    with pytest.raises(ValueError, match="Cannot write 'w' inside `vmap`"):
        jv.vmap(w.assign)(x.T)


def test_per_example_gradients(runner):
    gradient = jv.grad(lambda x: x * jv.get_variable("w", (), initializer=2.0) ** 2)
    assert runner(jv.vmap(gradient))(jnp.array([1.0, 3.0]))["w"].tolist() == [4, 12]


def test_nesting_traces_the_innermost_function_once():
    traces = []

    def fn(x):
        traces.append(x)
        return x * jv.get_variable("w", ())

    for wrapper in ("scan", "remat", "vmap", "scan", "function", "remat"):
        fn = lambda x, fn=fn, wrap=OURS[wrapper]: wrap(fn)  # noqa: E731
    t = jv.transform(jv.grad(fn))
    jax.jit(t.apply)(t.init(KEY, 1.0), 1.0)
    assert len(traces) == 2  # Once for `init` and once for `apply`.


def test_keys_differ_by_call_step_iteration_and_lane(runner):
    def draw(*_):
        return jax.random.uniform(jv.next_key())

    def fn():
        looped = jv.scan(lambda *_: (None, draw()), None, length=2)[1]
        return jnp.hstack([draw(), looped, jv.vmap(draw)(jnp.ones(2)), jv.remat(draw)(), draw()])

    step = runner(fn)
    assert len({*step().tolist(), *step().tolist()}) == 14


def test_the_stream_lives_in_the_state():
    t = jv.transform(lambda: jax.random.uniform(jv.next_key()))
    state = t.init(KEY)
    assert t.apply(state)[0] == t.apply(state)[0] != t.apply(t.init(jax.random.key(1)))[0]


def test_initial_values_drawn_with_next_key_differ():
    def draw():
        return jax.random.uniform(jv.next_key())

    def fn():
        for name, start in {"a": draw(), "b": draw(), "c": draw, "d": draw}.items():
            jv.variable(start, name=name)

    values = jv.transform(fn).init(KEY).trainable().values()
    assert len({float(value) for value in values}) == 4


def test_cond_refuses_two_declarations_of_one_name():
    def other():
        return jv.variable(2.0, name="w")

    with pytest.raises(ValueError, match="'w' is declared in both branches"):
        jv.cond(True, lambda: jv.variable(1.0, name="w"), other)


def test_a_variable_made_on_the_first_call_survives_a_promoted_carry():
    made = []

    def body(carry, x):
        made.extend([] if made else [jv.variable(2.0)])
        return carry + made[0] * x, None

    assert jv.scan(body, 0, jnp.ones(3))[0] == 6


def test_no_tracer_leaks(strategy):
    def loss():
        return jv.scan(lambda c, _: (c * jv.get_variable("w", ()), None), 1.0, length=2)[0]

    t = jv.transform(lambda: strategy.run(jv.optim.SGD(0.1).minimize, (loss,)))
    with jax.checking_leaks():
        assert jax.jit(t.apply)(t.init(KEY))[1]["optimizer/iterations"] == 1


def test_vmap_builds_a_users_pytree_only_around_arrays():
    @jax.tree_util.register_pytree_node_class
    class Rows:
        def __init__(self, x):
            self.x, self.width = x, x.shape[-1]

        def tree_flatten(self):
            return (self.x,), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    assert jv.vmap(lambda rows: rows.x.sum() / rows.width)(Rows(jnp.eye(2))).tolist() == [0.5, 0.5]


def test_a_loop_that_accumulates_gradients_is_traced_once():
    optimizer, traces = jv.optim.SGD(0.1, accumulate=2), []

    def body(carry, _):
        traces.append(1)
        return carry, optimizer.minimize(lambda: jv.variable(1.0, name="w") ** 2)

    jv.scan(body, None, length=2)
    assert len(traces) == 1
