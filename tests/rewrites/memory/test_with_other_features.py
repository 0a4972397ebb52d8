"""Under `limit_memory`, a step does all that it did: with state, effects and every placement."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxvars as jv
from jaxvars._ir import reasons
from tests.differential import placements
from tests.helpers import KEY, devices, mirrored
from tests.rewrites.memory.cases import H, W, Y, blocks_in, check, entropy


def train(make_step, *batch, calls=2):
    """The values after some steps, which must be the same with and without `limit_memory`."""
    results = []
    for wrap in (lambda fn: fn, lambda fn: jv.limit_memory(fn, 0)):
        t = jv.transform(make_step(wrap))
        state, apply = t.init(KEY, *batch), jax.jit(t.apply)
        with reasons.listening() as heard:
            for call in range(calls):
                state = jax.block_until_ready(apply(state, *(np.roll(x, call, 1) for x in batch)))[
                    1
                ]
        results.append(
            {k: np.asarray(x, "f") for k, x in state.to_dict().items() if "rng" not in k}
        )
    assert blocks_in(heard)
    return results


def assert_close(plain, limited, tolerance=1e-5):
    assert plain.keys() == limited.keys()
    for name, value in plain.items():
        np.testing.assert_allclose(limited[name], value, tolerance, tolerance, err_msg=name)


def of_a_table(w, ids, x):
    hidden = jnp.tanh(w[ids] + x)
    return jnp.sin(hidden[:, None] @ jnp.cos(x[..., None] * jnp.arange(900.0))).mean(-1).sum() * 9


@pytest.mark.slow_after_first
@pytest.mark.parametrize("placement", [x for x in placements.PLACEMENTS if x != "jv.grad"])
def test_in_every_placement(placement, monkeypatch):
    minimize = jv.optim.SGD.minimize
    monkeypatch.setattr(
        jv.optim.SGD, "minimize", lambda self, fn, *xs: minimize(self, jv.limit_memory(fn, 0), *xs)
    )
    with reasons.listening() as heard:
        placements.check(of_a_table, placement)
    assert blocks_in(heard)


def test_a_table_is_still_updated_by_rows():
    def loss(ids):
        rows = jv.get_variable("table", (5000, 8))[ids]
        return entropy(rows @ W, Y).mean()

    optimizer = jv.optim.SGD(0.1)
    step = jv.transform(lambda ids: optimizer.minimize(jv.limit_memory(loss, 0), ids))
    with reasons.listening() as heard:
        shapes = str(jax.make_jaxpr(step.apply)(step.init(KEY, Y), Y))
    assert blocks_in(heard)
    assert "f32[5000,8] = broadcast_in_dim" not in shapes  # The zeros of a whole gradient.
    assert not [x for x in heard if "has all rows" in str(x)]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("aggregation", ["mean", "sum"])
def test_writes_draws_and_masked_accumulation_on_sharded_replicas(aggregation):
    def make_step(wrap):
        optimizer = jv.optim.SGD(
            0.5, accumulate=2, loss_scale=8.0, gradient_aggregation=aggregation
        )
        strategy, accuracy = mirrored(2), jv.metrics.Accuracy()

        def layer(h, _):
            level = jv.get_variable(
                "level", (), initializer=0.0, trainable=False, aggregation="mean"
            )
            level.assign_add(h.var())
            h = h * jax.random.bernoulli(jv.next_key(), 0.9, h.shape)
            return h + jnp.tanh(h @ jv.get_variable("w", (8, 8))) * h.mean(), None

        def loss(h, y):
            logits = jv.scan_layers("layers", layer, h, length=2)[0] @ jv.get_variable("w", W.shape)
            accuracy.update(y % 2, logits.argmax(-1) % 2)
            return jv.global_mean(entropy(logits, y), y < y[:, :1])

        loss = wrap(jv.with_creator(loss, jv.creators.shard()))
        return lambda *xs: strategy.run(optimizer.minimize, (loss, *strategy.distribute_batch(xs)))

    assert_close(*train(make_step, H, Y))


@pytest.mark.slow
@pytest.mark.parametrize("is_inside", [True, False])
def test_lora_in_half_precision_stays_factored(is_inside):
    def make_step(wrap):
        def loss(h, y):
            logits = h.astype("bfloat16") @ jv.get_variable("w", initializer=W)
            return entropy(logits.astype("f"), y).mean()

        loss, optimizer = loss if is_inside else wrap(loss), jv.optim.SGD(0.5)
        for creator in (jv.creators.LoRA(2), jv.creators.cast("bfloat16")):
            loss = jv.with_creator(loss, creator)
        return lambda *batch: optimizer.minimize(wrap(loss) if is_inside else loss, *batch)

    plan = jv.debug.plan(jv.transform(make_step(lambda fn: jv.limit_memory(fn, 0))), H, Y)
    assert_close(*train(make_step, H, Y), tolerance=4e-3)
    assert blocks_in(plan.savings)
    assert not [x for x in plan.reasons if "LoRA forms" in str(x)]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, h):
        for _ in range(2):
            attend = nn.MultiHeadAttention(4, dropout_rate=0.2, broadcast_dropout=False)
            h += attend(nn.BatchNorm(False)(h), mask=nn.make_causal_mask(Y), deterministic=False)
        return h


def in_equinox():
    module = eqx.nn.MultiheadAttention(4, 8, key=KEY)
    return lambda h: jax.vmap(jv.from_pytree(module))(h, h, h)


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [lambda: jv.from_flax(Linen()), in_equinox])
def test_attention_from_other_libraries(make_model):
    def make_step(wrap):
        model, optimizer = make_model(), jv.optim.SGD(0.1)
        return lambda h: optimizer.minimize(wrap(lambda: jnp.sin(model(h)).mean()))

    assert_close(*train(make_step, H))


def test_effects_happen_once_and_in_order():
    seen = []

    def note(name, x):
        jax.debug.callback(lambda _: seen.append(name), x, ordered=True)

    def loss(h, w):
        def layer(h, _):
            h = jnp.tanh(jnp.sin(h) ** 3)
            note("layer", h.sum())
            return jnp.tanh(jnp.sin(h) ** 3), None

        logits = lax.scan(layer, h, length=2)[0] @ w
        note("top", logits.max(-1))
        note("labels", Y)
        return entropy(logits, Y).mean()

    heard, _ = check(loss)
    jax.effects_barrier()
    assert blocks_in(heard)
    assert seen == ["layer", "layer", "top", "labels"] * 2  # Once here, and once in plain JAX.


@pytest.mark.slow
def test_an_effect_in_a_forward_rule_happens_once():
    seen, noted = [], jax.custom_vjp(lambda x: x)
    noted.defvjp(lambda x: (x, jax.debug.callback(seen.append, 1)), lambda _, g: (g,))

    def loss(h):
        for _ in range(6):
            h = jnp.sin(jnp.tanh(noted(jnp.sin(jnp.tanh(h) ** 3))) ** 3) + h
        return h.var()

    heard, _ = check(loss, values={"h": H})
    jax.effects_barrier()
    assert any(str(x).startswith("Recomputes") for x in heard)
    assert len(seen) == 2 * 6  # Here, and in plain JAX.


@pytest.mark.slow
def test_a_value_that_returns_to_its_region_through_a_ref():
    def loss(h, w):
        logits, ref = h @ w, jax.new_ref(0)
        ref[...] = logits.argmax(-1).max()
        return entropy(logits / ref[...], Y).mean()

    check(loss)


@pytest.mark.slow
def test_within_a_shard_map_that_tracks_what_varies():
    t = jv.transform(jv.limit_memory(lambda h, w: jnp.sin(h @ w).sum(), 0), axis_name="own")
    mesh, state = jax.sharding.Mesh(devices(2), ("own",)), jv.transform(lambda: 0).init(KEY)

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("own"), jax.P()), out_specs=jax.P())
    def total(h, w):
        return lax.psum(t.apply(state, h, w)[0], "own")

    expected = jax.grad(lambda w: jnp.sin(H @ w).sum())(W)
    np.testing.assert_allclose(jax.jit(jax.grad(total, 1))(H, W), expected, atol=1e-4)


@pytest.mark.slow
def test_under_strict_promotion_and_vmap():
    t = jv.transform(jv.limit_memory(lambda h, y: entropy(h[1:] @ W, y[1:]).sum(), 0))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.vmap(lambda *xs: t.apply(t.init(KEY, H[0], Y[0]), *xs)[0])(H, Y)
    np.testing.assert_allclose(found, entropy(H[:, 1:] @ W, Y[:, 1:]).sum(1), 1e-5)


@pytest.mark.slow
def test_an_export_for_any_batch_size_is_left_as_it_is():
    t = jv.transform(jv.limit_memory(lambda h: (h @ W).max(-1), 0))
    state, shape = t.init(KEY, H[0]), jax.export.symbolic_shape("rows, 8")
    exported = jax.export.export(jax.jit(lambda h: t.apply(state, h)[0]))
    found = exported(jax.ShapeDtypeStruct(shape, "f")).call(H[0])
    np.testing.assert_allclose(found, (H[0] @ W).max(-1), 1e-5)
