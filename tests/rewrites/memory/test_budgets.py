"""A budget is kept, by the compiler's count, and no more is done than it needs."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxvars as jv
from jaxvars._core.transforms import limiting
from jaxvars._ir import reasons, walk
from jaxvars._support import memory
from jaxvars._support.sizes import budget_in_bytes
from tests.helpers import KEY, mirrored
from tests.rewrites.memory.cases import H, W, Y, blocks_in, check, entropy, limited

TOKENS, WIDTH, DEPTH = jax.ShapeDtypeStruct((4, 257), "int32"), 64, 8


def dense(name, x, size):
    return x @ jv.get_variable(name, (x.shape[-1], size))


def block(x):
    mixed = dense("mixed", jax.nn.standardize(x), 3 * WIDTH).reshape(*x.shape[:2], 3, 4, -1)
    heads = jax.nn.dot_product_attention(*jnp.unstack(mixed, axis=2), is_causal=True)
    x += dense("out", heads.reshape(x.shape), WIDTH)
    return x + dense("down", jax.nn.gelu(dense("up", jax.nn.standardize(x), 4 * WIDTH)), WIDTH)


def scanned(x, layer=block):
    return jv.scan_layers("layers", lambda x, _: (layer(x), None), x, length=DEPTH)[0]


def unrolled(x, layer=block):
    for number in range(DEPTH):
        with jv.variable_scope(f"layer{number}"):
            x = layer(x)
    return x


def step_of(layers, budget):
    def loss(tokens):
        x = layers(jv.get_variable("words", (2000, WIDTH))[tokens[:, :-1]])
        return entropy(dense("head", x, 2000), tokens[:, 1:]).mean()

    optimizer = jv.optim.SGD(0.1)
    fn = loss if budget is None else jv.limit_memory(loss, budget)
    return jv.transform(lambda tokens: optimizer.minimize(fn, tokens))


@functools.cache
def plan(layers, budget=None):
    return jv.debug.plan(step_of(layers, budget), TOKENS)


def trace(t):
    return jax.make_jaxpr(t.apply)(jax.eval_shape(t.init, KEY, TOKENS), TOKENS).jaxpr


def products(jaxpr):
    """The operations of all products, which tell how much is computed twice."""

    def of(eqn):
        if eqn.primitive.name == "dot_general":
            summed = [eqn.invars[0].aval.shape[x] for x in eqn.params["dimension_numbers"][0][0]]
            return eqn.outvars[0].aval.size * np.prod(summed)
        return eqn.params.get("length", 1) * sum(map(products, walk.bodies(eqn)))

    return sum(map(of, jaxpr.eqns))


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("layers", [scanned, unrolled])
def test_a_budget_between_the_least_and_the_whole_is_kept_with_less_work(layers):
    whole, least = plan(layers), plan(layers, 0)
    assert least.temporaries < whole.temporaries / 4
    work = [products(trace(step_of(layers, 0)))]
    for share in (0.35, 0.7):
        budget = int(share * whole.temporaries)
        assert plan(layers, budget).temporaries - whole.weights < 1.15 * budget
        work.append(products(trace(step_of(layers, budget))))
    assert work[0] >= work[1] >= work[2] < work[0]


@pytest.mark.slow
@pytest.mark.optimized
def test_unrolled_layers_take_no_more_than_with_a_remat_on_each():
    def mlp(x):
        return x + dense("down", jnp.tanh(dense("up", jnp.sin(x), 2 * WIDTH)) ** 3, WIDTH)

    def temporaries(wrap_layer, wrap_loss):
        loss = wrap_loss(lambda x: unrolled(x, wrap_layer(mlp)).var())
        return jv.debug.plan(jv.transform(jv.grad(loss)), np.zeros((4096, WIDTH), "f")).temporaries

    by_hand = temporaries(jv.remat, lambda fn: fn)
    assert temporaries(lambda fn: fn, lambda fn: jv.limit_memory(fn, 0)) < 1.15 * by_hand


@pytest.mark.parametrize("budget", ["auto", "400MB"])  # The second takes a proper estimate.
def test_a_function_that_fits_is_unchanged(budget):
    def operations(budget):
        eqns = walk.all_equations(trace(step_of(scanned, budget)))
        return [(eqn.primitive, [x.aval for x in eqn.outvars]) for eqn in eqns]

    assert operations(budget) == operations(None)


def test_the_plan_says_what_was_done_and_where():
    found = plan(scanned, 0)
    assert "Computes a float32[4, 256, 2000] in 4 blocks, at" in str(found)
    assert any(x.what.startswith("Recomputes") for x in found.savings)
    assert all("test_budgets.py" in x.line for x in found.savings)
    assert "Computes a float32[4, 256, 2000]" in found._repr_html_()


def test_equal_layers_share_one_trace():
    calls = [x for x in trace(step_of(unrolled, 0)).eqns if x.params.get("name") == "recomputed"]
    assert len(calls) >= 2 * (DEPTH - 1)
    assert len({id(x.params["jaxpr"]) for x in calls}) <= 8


def test_a_users_own_remat_is_neither_wrapped_nor_changed():
    def policies(budget):
        layer = jv.remat(block, policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
        eqns = walk.all_equations(trace(step_of(lambda x: scanned(x, layer), budget)))
        outer = (x for x in eqns if x.primitive.name == "scan" and x.params["length"] == DEPTH)
        inner = (x for scan in outer for x in scan.params["jaxpr"].eqns)
        return [x.params["policy"] for x in inner if "policy" in x.params]

    assert policies(0) == policies(None) != []


@pytest.mark.slow_after_first
@pytest.mark.parametrize("budget", [0, "150kB", "300kB"])
def test_recomputed_layers_keep_their_numbers(budget):
    def loss(h, w):
        def layer(h, _=None):
            return h + jnp.sin(jax.nn.gelu(h @ w[:, :16]) @ w[:, 16:32].T) / 9, None

        for _ in range(6):
            h, _ = layer(h)
        return lax.scan(layer, h, length=6)[0].var()

    heard, _ = check(loss, budget)
    assert any(str(x).startswith("Recomputes") for x in heard)


def test_auto_is_what_the_device_has_left_beside_the_state(monkeypatch):
    def is_changed(free):
        monkeypatch.setattr(memory, "of_each", lambda devices: (free, 0))
        t, state = limited(lambda h, w: entropy(h @ w, Y).mean(), "auto")
        return "scan" in str(jax.make_jaxpr(t.apply)(state))

    assert is_changed(250_000)
    assert not is_changed(900_000)


@pytest.mark.parametrize(
    ("use", "gradients"),
    [(lambda w: w.sum(), 20_000), (lambda w: w[3].sum(), 0), (lambda w: w.argmax(), 0)],
)
def test_auto_leaves_room_for_the_gradients_that_there_will_be(use, gradients, monkeypatch):
    monkeypatch.setattr(memory, "of_each", lambda devices: (10**6, 0))
    monkeypatch.setattr(limiting, "fitted", lambda *args: budgets.append(args[-1]))
    budgets = []

    def loss():
        jv.get_variable("frozen", (1000,), trainable=False)
        return use(jv.get_variable("w", (100, 100)))

    def step():
        return mirrored(2).run(jv.limit_memory(jv.with_creator(loss, jv.creators.shard("w"))))

    t = jv.transform(step)
    jax.eval_shape(t.apply, t.init(KEY))
    step()  # In a store, slots may be still to come.
    expected = [0.85 * (10**6 - 24_000 - n * gradients) for n in (1, 3)]
    assert budgets == pytest.approx(expected, abs=20)


@pytest.mark.slow
@pytest.mark.optimized
def test_blocks_are_made_smaller_than_is_fast_if_the_budget_needs_it():
    def loss(x):
        return entropy(dense("head", x, 32_000), np.zeros(512, int)).mean()

    t = jv.transform(jv.grad(jv.limit_memory(loss, "30MB")))
    found = jv.debug.plan(t, np.zeros((512, 32), "f"))
    assert found.temporaries < 30e6
    assert " 16 blocks" in str(found)


def test_a_device_that_counts_its_own_memory_is_believed():
    device = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 80, "bytes_in_use": 3})
    assert memory.of_each([device, device]) == (80, 3)


def test_budgets_are_read_as_people_write_them():
    written = ["6GiB", "1.5 gb", "500MB", "12B", 6e9, np.int64(7), 0, "auto"]
    assert list(map(budget_in_bytes, written)) == [6 * 2**30, 1.5e9, 5e8, 12, 6e9, 7, 0, None]


@pytest.mark.parametrize("budget", ["6", "1,5GB", "6 GiB or so", -1, 0.5, True, None, np.nan])
def test_anything_else_is_refused_at_once(budget):
    with pytest.raises(ValueError, match="is not a memory budget"):
        jv.limit_memory(jnp.sum, budget)


def test_it_is_no_decorator_factory():
    with pytest.raises(TypeError, match="the function first"):
        jv.limit_memory("6GiB")


def test_it_needs_no_gradient_and_no_variables():
    with reasons.listening() as heard:
        found = jv.limit_memory(lambda h: jnp.dot(h, W).argmax(-1) * jnp.dot(2.0, 3.0), 0)(H)
    np.testing.assert_array_equal(found, 6 * (H @ W).argmax(-1))
    assert blocks_in(heard)
