"""`Optimizer`, against plain JAX and Optax."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from tests.helpers import KEY, as_lists, compilations, mirrored

_numbers = np.random.default_rng(0)
XS = _numbers.normal(size=(6, 16, 5)).astype(np.float32)
YS = _numbers.integers(0, 3, (6, 16))
SHAPES = {"hidden/w": (5, 1000), "hidden/b": (1000,), "out/w": (1000, 3), "out/b": (3,)}


def losses(weights, x, y):
    hidden = jnp.tanh(x @ weights["hidden/w"] + weights["hidden/b"])
    logits = hidden @ weights["out/w"] + weights["out/b"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


def declared():
    return {name: jv.get_variable(name, shape) for name, shape in SHAPES.items()}


def mean_loss(x, y):
    return losses(declared(), x, y).mean()


def on_replicas(replicas, step):
    strategy = mirrored(replicas) if replicas else jv.get_strategy()
    return lambda *batch: strategy.reduce(
        "mean", strategy.run(step, strategy.distribute_batch(batch))
    )


def train(replicas, step, *stacks):
    """The initial and the final state of a run over stacked batches."""
    t = jv.transform(on_replicas(replicas, step))
    first = state = t.init(KEY, *(stack[0] for stack in stacks))
    apply = jax.jit(t.apply)
    for batch in zip(*stacks, strict=True):
        state = apply(state, *batch)[1]
    return first, state


def reference(tx, weights, *stacks, loss=lambda *args: losses(*args).mean()):
    @jax.jit
    def step(weights, state, *batch):
        def value_fn(weights):
            return loss(weights, *batch)

        value, grad = jax.value_and_grad(value_fn)(weights)
        extra = {"value": value, "grad": grad, "value_fn": value_fn}
        updates, state = optax.with_extra_args_support(tx).update(grad, state, weights, **extra)
        return optax.apply_updates(weights, updates), state

    state = tx.init(weights)
    for batch in zip(*stacks, strict=True):
        weights, state = step(weights, state, *batch)
    return weights


def assert_close(actual, expected):
    chex.assert_trees_all_close(
        jax.device_get(actual), jax.device_get(expected), rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize("replicas", [1, 2, 4])
@pytest.mark.slow_after_first
def test_replicas_follow_plain_jax_under_momentum_with_one_compilation(replicas):
    tx = optax.sgd(0.05, momentum=0.9)
    t = jv.transform(
        on_replicas(replicas, functools.partial(jv.optim.Optimizer(tx).minimize, mean_loss))
    )
    state = t.init(KEY, XS[0], YS[0])
    start, apply = jax.device_get(state.trainable()), jax.jit(t.apply, donate_argnums=0)
    with compilations() as compiled:
        for x, y in zip(XS, YS, strict=True):
            _, state = apply(state, x, y)
    assert len(compiled) == 1
    assert_close(state.trainable(), reference(tx, start, XS, YS))
    assert int(state["optimizer/iterations"]) == len(XS)


TRANSFORMATIONS = {
    "clipped": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0)),
    "lamb": optax.lamb(0.01, eps=1e-3),
    "masked": optax.adamw(
        0.01, eps=1e-3, weight_decay=1.0, mask=lambda p: {n: "/w" in n for n in p}
    ),
    "two counts": optax.adam(optax.linear_schedule(0.01, 0.0, 6), eps=1e-3),
    "factored": optax.adafactor(0.01, min_dim_size_to_factor=2),
    "partitioned": optax.partition(
        {"a": optax.sgd(0.1, 0.5), "b": optax.sgd(0.01, 0.9)},
        lambda p: {name: "a" if "out" in name else "b" for name in p},
    ),
    "injected": optax.inject_hyperparams(optax.sgd)(0.1),
    "line search": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(8)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.slow_after_first
def test_any_optax_transformation_sees_the_averaged_gradient(name):
    optimizer = jv.optim.Optimizer(TRANSFORMATIONS[name])
    first, last = train(4, functools.partial(optimizer.minimize, mean_loss), XS[:3], YS[:3])
    start = jax.device_get(first.trainable())
    assert_close(last.trainable(), reference(TRANSFORMATIONS[name], start, XS[:3], YS[:3]))


def test_a_fused_rule_matches_optax_for_large_and_small_variables():
    first, last = train(4, functools.partial(jv.optim.SGD(0.05, 0.9).minimize, mean_loss), XS, YS)
    start = jax.device_get(first.trainable())
    assert_close(last.trainable(), reference(optax.sgd(0.05, 0.9), start, XS, YS))


def test_slots_and_counters_are_named_variables(store):
    w, optimizer = jv.variable(2.0, name="w"), jv.optim.Optimizer(optax.adam(0.1), name="adam")
    with pytest.raises(KeyError, match="made by the first update"):
        optimizer.get_slot(w, "mu")
    optimizer.minimize(lambda: w**2, global_step=jv.global_step())
    expected = {"w": 1.9, "adam/w/mu": 0.4, "adam/w/nu": 0.016}
    counters = {"adam/count": 1, "adam/iterations": 1, "global_step": 1}
    assert store.state.to_dict() == pytest.approx({**expected, **counters}, rel=1e-4)
    assert optimizer.get_slot("w", "nu").name == "adam/w/nu"


def test_eager_calls_train_one_variable(store):
    optimizer = jv.optim.SGD(0.25)
    for _ in range(3):
        out = optimizer.minimize(lambda: (jv.variable(8.0, name="w") ** 2, "aux"), has_aux=True)
    assert (out, store.state.trainable()) == ((4, "aux"), {"w": 1})


def test_two_optimizers_each_change_only_their_var_list(runner):
    product = jv.template(
        "gan", lambda: jv.variable(2.0, name="g/w") * jv.variable(3.0, name="d/w")
    )
    generator, discriminator = (jv.optim.SGD(1.0, 0.5, name=name) for name in ("g", "d"))

    def step():
        generator.minimize(product, var_list="gan/g")
        discriminator.minimize(product, var_list="gan/d")

    call = runner(step)
    call()
    assert call.state.trainable() == {"gan/g/w": 2 - 3, "gan/d/w": 3 + 1}
    assert {n for n in call.state if "momentum" in n} == {
        "g/gan/g/w/momentum",
        "d/gan/d/w/momentum",
    }


def test_two_objects_with_one_name_raise(runner):
    w = jv.variable(1.0)
    with pytest.raises(ValueError, match="Two objects are named 'optimizer'"):
        runner(lambda: [jv.optim.SGD(1.0).minimize(lambda: 2 * w) for _ in range(2)])()


@pytest.mark.parametrize("aggregation", ["none", "sum", "mean"])
def test_an_update_applies_once_and_is_then_constrained(strategy, aggregation):
    with strategy.scope():
        w = jv.variable(
            [0.0, 0.0], name="w", aggregation=aggregation, constraint=lambda w: w.clip(-20)
        )
    optimizer = jv.optim.SGD(1.0, gradient_aggregation="sum")
    gradients = strategy.distribute_values([[g, 10.0 * g] for g in (1.0, 2.0, 3.0, 4.0)])
    strategy.run(lambda g: optimizer.apply_gradients({"w": g}), (gradients,))
    assert w.tolist() == [-10, -20]


def test_replica_local_weights_have_replica_local_slots(strategy):
    optimizer = jv.optim.SGD(1.0, momentum=0.5, gradient_aggregation="none")
    with strategy.scope():
        w = jv.variable(0.0, trainable=True, synchronization="on_read", aggregation="mean")
    parts = strategy.distribute_values([1.0, 2.0, 3.0, 4.0])
    for _ in range(2):
        strategy.run(lambda x: optimizer.minimize(lambda: x * w), (parts,))
    assert as_lists(strategy.local_results(w)) == [-2.5, -5, -7.5, -10]


def test_sparse_gradients_of_all_replicas_touch_only_their_rows(strategy):
    table, optimizer = jv.variable(np.zeros(5), name="table"), jv.optim.SGD(1.0, momentum=0.5)
    optimizer.apply_gradients({"table": np.ones(5)})
    rows = strategy.distribute_values([[0, 0], [0, 1], [1, 1], [3, 0]])
    strategy.run(lambda i: optimizer.apply_gradients({table: jv.IndexedSlices(i, 1.0)}), (rows,))
    assert table.tolist() == [-1.5 - 4 / 4, -1.5 - 3 / 4, -1, -1.5 - 1 / 4, -1]


MASKS = np.arange(16) < np.array([16, 3, 0, 9, 1, 12])[:, None]


@pytest.mark.parametrize("replicas", [None, 4])
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.slow_after_first
def test_micro_batches_of_unequal_weight_equal_one_large_batch(replicas, explicit):
    optimizer = jv.optim.SGD(0.05, momentum=0.9, accumulate=3)

    def step(x, y, mask):
        def loss():
            return jv.global_mean(losses(declared(), x, y), mask)

        weight = mask.sum() if explicit else None
        return optimizer.minimize(loss, weight=weight, global_step=jv.global_step())

    def masked(weights, x, y, mask):
        return losses(weights, x, y).mean(where=mask)

    first, last = train(replicas, step, XS, YS, MASKS)
    large = [x.reshape(2, 48, *x.shape[2:]) for x in (XS, YS, MASKS)]
    start = jax.device_get(first.trainable())
    assert_close(last.trainable(), reference(optax.sgd(0.05, 0.9), start, *large, loss=masked))
    assert int(last["global_step"]) == int(last["optimizer/iterations"]) == 2


@pytest.mark.parametrize(("how", "expected"), [("mean", -3), ("sum", -12)])
def test_micro_batches_of_unequal_size_count_by_their_rows(how, expected):
    w, optimizer = jv.variable(0.0), jv.optim.SGD(1.0, accumulate=2, gradient_aggregation=how)
    for x in ([1.0, 2.0, 3.0], [6.0]):
        optimizer.minimize(lambda x: getattr(jnp, how)(w * x), jnp.array(x))
    assert float(w) == expected


def test_an_ambiguous_micro_batch_weight_raises():
    w, optimizer = jv.variable([1.0]), jv.optim.SGD(1.0, accumulate=2)
    for loss in (
        lambda: jv.global_mean(w) + jv.global_mean(w),
        jv.remat(lambda: jv.global_mean(w)),
    ):
        with pytest.raises(ValueError, match="Pass `weight=`"):
            optimizer.minimize(loss)


def test_adamw_anneals_its_decay_with_its_rate():
    schedule = jv.optim.schedules.cosine_decay_restarts(0.5, 2, t_mul=1.0)
    w, optimizer = jv.variable(1.0, name="w"), jv.optim.AdamW(schedule, weight_decay=0.1)
    for _ in range(3):
        optimizer.apply_gradients({"w": 0.0})
    assert float(w) == pytest.approx((1 - 0.05) * (1 - 0.025) * (1 - 0.05))


def test_bad_input_is_explained_and_changes_nothing(store):
    w, _ = jv.variable([1.0], name="w"), jv.variable(1.0, name="frozen", trainable=False)
    for gradients, message in [
        ({"w": [1.0], "v": 1.0}, "no variable 'v'"),
        ({"w": [1.0, 2.0]}, r"'w' has shape \(2,\)"),
        ({"w": [1.0], w: [2.0]}, "two gradients for 'w'"),
        ({"frozen": 1.0}, "not trainable"),
        ([(1.0, "w")], "a dict from variable name"),
    ]:
        with pytest.raises(ValueError, match=message):
            jv.optim.Adam().apply_gradients(gradients)
    assert sorted(store.state) == ["frozen", "w"]
    for options in ({"accumulate": 0}, {"loss_scale": "auto"}, {"beta1": 1.0}):
        with pytest.raises(ValueError, match=repr(*options.values())):
            jv.optim.Adam(**options)
    with pytest.raises(ValueError, match="one number"):
        jv.optim.SGD(jnp.ones(1)).apply_gradients({"w": [1.0]})
    with pytest.raises(TypeError, match="Optax transformation"):
        jv.optim.Optimizer(optax.adam)


def test_a_global_mean_beside_the_loss_does_not_weigh_a_micro_batch():
    w, optimizer = jv.variable(0.0), jv.optim.SGD(1.0, accumulate=2)

    def loss(key, x):
        return (w * x).mean(), jv.global_mean(x, x > 5)

    for x in ([1.0, 2.0, 3.0], [6.0]):
        optimizer.minimize(loss, jax.random.PRNGKey(0), jnp.array(x), has_aux=True)
    assert float(w) == -3


def test_micro_batches_may_differ_in_their_variables_and_in_sparsity():
    a, b, optimizer = jv.variable(0.0), jv.variable([0.0, 0.0]), jv.optim.SGD(1.0, accumulate=2)
    optimizer.apply_gradients({a: 2.0, b: [1.0, 1.0]})
    optimizer.apply_gradients({b: jv.IndexedSlices([0], [1.0])})
    assert (float(a), b.tolist()) == (-1, [-1, -0.5])


@pytest.mark.parametrize("gradient", [1e-3, 3e4])
def test_a_float16_variable_gets_float32_moments_and_sums(strategy, gradient):
    w, optimizer = jv.variable(0.0, dtype=jnp.float16), jv.optim.Adam(0.5)
    strategy.run(optimizer.minimize, (lambda: w * gradient,))
    assert float(w) == pytest.approx(-0.5, rel=1e-3)


def test_a_complex_weight_descends():
    w = jv.variable(1 + 1j)
    jv.optim.SGD(0.25).minimize(lambda: abs(w) ** 2)
    assert complex(w) == pytest.approx(0.5 + 0.5j)


def test_a_transformation_that_refuses_extra_keywords_gets_none():
    tx = optax.GradientTransformationExtraArgs(optax.init_empty_state, optax.scale(-1).update)
    w = jv.variable(0.0)
    jv.optim.Optimizer(tx).minimize(lambda: 2 * w)
    assert float(w) == -2


def test_leaving_a_constraint_out_once_keeps_it_for_later_updates():
    w, sgd = jv.variable(1.0, name="w", constraint=lambda x: jnp.clip(x, 0, 1)), jv.optim.SGD(1.0)
    sgd.apply_gradients({"w": -1.0}, constrain=False)
    assert float(w) == 2
    sgd.apply_gradients({"w": -1.0})
    assert float(w) == 1
