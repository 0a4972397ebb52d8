"""The ready-made creators, on a model that knows nothing of them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import KEY

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


def model(x):
    for name in ("encoder", "decoder"):
        with jv.variable_scope(name):
            x = jnp.tanh(x @ jv.get_variable("w", (4, 4)) + jv.get_variable("b", (4,)))
    return x


def trainer(strategy, net, after=lambda: None):
    optimizer = jv.optim.AdamW(0.1, weight_decay=0.5)

    def step(x):
        optimizer.minimize(lambda: ((net(x) - x) ** 2).mean())
        after()

    return jv.transform(lambda: strategy.run(step, (strategy.distribute_batch(X),)))


def changed(before, after):
    names = [name for name in before if name.startswith(("encoder", "decoder"))]
    return sorted(name for name in names if (before[name] != after[name]).any())


def test_observe_reports_each_new_variable_once():
    seen = []
    observed = jv.function(jv.with_creator(model, jv.creators.observe(seen.append)))
    observed(X), observed(X), observed(X[:2])
    assert [v.name for v in seen] == ["encoder/w", "encoder/b", "decoder/w", "decoder/b"]


def test_share_ties_weights_and_sums_their_gradients():
    tied = jv.with_creator(model, jv.creators.share(lambda name: name.partition("/")[2]))
    t = jv.transform(jv.grad(lambda: tied(X).sum()))
    state = t.init(KEY)

    def plain(p):
        return jnp.tanh(jnp.tanh(X @ p["w"] + p["b"]) @ p["w"] + p["b"]).sum()

    chex.assert_trees_all_close(t.apply(state)[0], jax.grad(plain)(dict(state)), rtol=1e-5)


def test_freezing_an_existing_state_stops_weight_decay_too(strategy):
    train = trainer(strategy, model)
    before = jax.jit(train.apply)(train.init(KEY))[1]
    frozen = trainer(strategy, jv.with_creator(model, jv.creators.freeze("encoder")))
    assert changed(before, jax.jit(frozen.apply)(before)[1]) == ["decoder/b", "decoder/w"]
    assert list(frozen.init_from(before, KEY).trainable()) == ["decoder/b", "decoder/w"]


def test_cast_computes_in_one_dtype_and_stores_in_another(store):
    half = jv.with_creator(model, jv.creators.cast(jnp.bfloat16))
    x = X.astype(jnp.bfloat16)
    assert jv.function(half)(x).dtype == jnp.bfloat16
    gradients = jv.grad(lambda: half(x).sum())()
    assert {g.dtype for g in (*gradients.values(), *store.state.values())} == {jnp.dtype("float32")}


def test_a_cast_variable_is_never_stale():
    with jv.variable_creator_scope(jv.creators.cast(jnp.float16)):
        w = jv.variable(1.0, name="w")
    jv.optim.SGD(0.25).minimize(lambda: w * w, var_list=[w])
    assert (float(w), w.trainable) == (0.5, True)
    with pytest.raises(AttributeError, match="'w' with a value derived"):
        w.assign(0.0)


def test_lora_trains_only_its_factors_and_merges_for_export(strategy):
    plain, lora = jv.transform(model), jv.creators.LoRA(rank=2, alpha=4)
    pretrained, adapted = plain.init(jax.random.key(5), X), jv.with_creator(model, lora)
    train = trainer(strategy, adapted)
    first = train.init_from(pretrained.to_dict(), KEY)
    predict = jv.transform(adapted).apply
    chex.assert_trees_all_close(
        np.asarray(predict(first, X)[0]), plain.apply(pretrained, X)[0], atol=1e-6
    )

    last = jax.jit(train.apply)(first)[1]
    assert changed(first, last) == [f"{p}/w/lora_{f}" for p in ("decoder", "encoder") for f in "ab"]
    merged, values = plain.init_from(lora.merge(last), KEY, X), last.to_dict()
    expected = values["encoder/w"] + 2 * values["encoder/w/lora_a"] @ values["encoder/w/lora_b"]
    np.testing.assert_allclose(merged["encoder/w"], expected, atol=1e-6)
    np.testing.assert_allclose(plain.apply(merged, X)[0], predict(last, X)[0], atol=1e-6)


def test_moving_averages_start_at_loaded_weights_and_evaluate_in_their_scope(strategy):
    plain, average = jv.transform(model), jv.creators.MovingAverage(0.75)
    expected = plain.init(jax.random.key(5), X).to_dict()
    train = trainer(strategy, jv.with_creator(model, average), average.update)
    state, apply = train.init_from(expected, KEY), jax.jit(train.apply)
    for _ in range(3):
        state = apply(state)[1]
        expected = {n: 0.75 * old + 0.25 * np.asarray(state[n]) for n, old in expected.items()}

    @jv.transform
    def evaluate():
        with average.scope():
            return model(X)

    reference = plain.apply(plain.init_from(expected, KEY, X), X)[0]
    np.testing.assert_allclose(evaluate.apply(state)[0], reference, atol=1e-6)
    with pytest.raises(ValueError, match="'encoder/w' has no moving average"):
        evaluate.init(KEY)


def test_the_averaging_scope_is_read_only():
    average = jv.creators.MovingAverage(0.5)
    with jv.variable_creator_scope(average):
        w = jv.variable(1.0, name="w")
    with average.scope():
        with pytest.raises(ValueError, match="'w' in a read-only scope"):
            w.assign(2.0)
        with pytest.raises(ValueError, match="read-only scope"):
            jv.optim.SGD(1.0).apply_gradients({"w": 1.0})
    assert float(w) == 1


def test_creators_inside_share_see_one_variable():
    seen, lora = [], jv.creators.LoRA(1, freeze_rest=False)
    net = model
    for creator in (
        jv.creators.observe(seen.append),
        lora,
        jv.creators.share({"decoder/w": "encoder/w"}),
    ):
        net = jv.with_creator(net, creator)
    state = jv.transform(net).init(KEY, X)
    assert [v.name for v in seen] == ["encoder/w", "encoder/b", "decoder/b"]
    assert [name for name in state if "lora" in name] == ["encoder/w/lora_a", "encoder/w/lora_b"]


def test_a_moving_average_given_the_count_soon_forgets_its_start():
    average, expected = jv.creators.MovingAverage(0.6), 100.0
    with jv.variable_creator_scope(average):
        w = jv.variable(expected, name="w")
    for count in range(1, 20):
        w.assign(float(count))
        average.update(count)
        decay = min(0.6, (1 + count) / (10 + count))
        expected = decay * expected + (1 - decay) * count
        with average.scope():
            assert float(w) == pytest.approx(expected, rel=1e-5)


def two_parts():
    return [jv.get_variable(f"{part}/w", (2, 2)) for part in ("encoder", "decoder")]


SELECTING = {
    "freeze": jv.creators.freeze,
    "shard": jv.creators.shard,
    "share": lambda match: jv.creators.share(dict.fromkeys(match, "decoder/w")),
    "cast": lambda match: jv.creators.cast("float16", match),
    "LoRA": lambda match: jv.creators.LoRA(1, match=match),
    "MovingAverage": lambda match: jv.creators.MovingAverage(0.5, match=match),
}


@pytest.mark.parametrize("name", ["shard", "cast"])
def test_a_match_that_only_saves_nothing_is_named_with_the_nearest_scope(name):
    model = jv.with_creator(two_parts, SELECTING[name](["decoder", "encodre"]))
    with pytest.warns(UserWarning, match=f"`{name}`.*'encodre'.*Did you mean 'encoder'") as seen:
        jv.transform(model).init(KEY)
    assert [warning.filename for warning in seen] == [__file__]


@pytest.mark.parametrize("name", ["freeze", "LoRA", "MovingAverage", "share"])
def test_a_misspelt_match_that_changes_what_trains_is_refused_every_time(name):
    t = jv.transform(jv.with_creator(two_parts, SELECTING[name](["decoder/w", "encodre/w"])))
    for _ in range(2):
        with pytest.raises(ValueError, match=f"`{name}`.*'encodre/w'.*Did you mean 'encoder/w'"):
            t.init(KEY)


def test_a_predicate_that_selects_nothing_and_a_shared_scope_are_refused():
    frozen = jv.creators.freeze(lambda name: name.startswith("enk"))
    for creator in (frozen, jv.creators.share({"decoder": "encoder"})):
        with pytest.raises(ValueError, match="does nothing for"):
            jv.transform(jv.with_creator(two_parts, creator)).init(KEY)


def test_one_of_two_tied_parts_may_run_alone():
    def encoder():
        return [jv.get_variable(f"encoder/{name}", ()) for name in ("table", "w")]

    tied = jv.with_creator(encoder, jv.creators.share({"decoder/table": "encoder/table"}))
    assert list(jv.transform(tied).init(KEY)) == ["encoder/table", "encoder/w"]


def test_a_misspelt_match_is_refused_before_a_state_or_a_store_is_trained(store):
    def step():
        jv.optim.SGD(1.0, name="sgd").minimize(lambda: jv.variable(1.0, name="encoder/w") * 1)

    misspelt, state = (
        jv.with_creator(step, jv.creators.freeze("encodr")),
        jv.transform(step).init(KEY),
    )
    for train in (misspelt, jv.function(misspelt), lambda: jv.transform(misspelt).apply(state)):
        with pytest.raises(ValueError, match="`freeze` does nothing for 'encodr'"):
            train()
    assert not store.state


@pytest.mark.filterwarnings("error")
def test_a_match_may_name_a_part_that_has_its_own_scope_or_is_not_run():
    def parts(*names):
        frozen = jv.creators.freeze(["a", "b"])
        return [jv.with_creator(jv.get_variable, frozen)(name, ()) * 1 for name in names]

    state = jv.transform(lambda: parts("a", "b", "c")).init(KEY)
    assert list(state.trainable()) == ["c"]
    assert jv.transform(lambda: parts("a")).apply(state)[0] == [state["a"]]


@pytest.mark.filterwarnings("error")
def test_a_match_may_wait_for_a_later_part_of_the_model():
    cast = jv.creators.cast("float16")
    with jv.variable_creator_scope(jv.creators.freeze("second")):
        for name in ("first", "second"):
            with jv.variable_creator_scope(cast):
                jv.get_variable(name, ())
    assert [variable.name for variable in jv.collection("trainable")] == ["first"]


@pytest.mark.parametrize("inner", [jv.creators.LoRA(1), jv.creators.freeze()])
def test_cast_reaches_the_weights_that_an_inner_creator_froze(inner):
    def layer(x):
        return x @ jv.get_variable("w", (2, 2)) + jv.get_variable("b", (2,))

    model = jv.with_creator(jv.with_creator(layer, inner), jv.creators.cast("bfloat16"))
    assert model(jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16


def test_a_frozen_weight_under_cast_can_still_be_assigned(store):
    declare = jv.with_creator(lambda: jv.variable(1.0, name="w"), jv.creators.freeze())
    jv.with_creator(declare, jv.creators.cast("bfloat16"))().assign(1 + 2**-20)
    assert store.state["w"] == 1 + 2**-20


def test_lora_merges_factors_without_a_meaning_only_if_they_can_be_its_own():
    state = jv.transform(jv.with_creator(two_parts, jv.creators.LoRA(2, alpha=8))).init(KEY)
    state = {str(name): value for name, value in state.items()}
    with pytest.raises(ValueError, match=r"'decoder/w' have rank 2.*rank 7"):
        jv.creators.LoRA(7).merge(state)
    with pytest.raises(ValueError, match=r"'decoder/w' has LoRA factors.*does not match"):
        jv.creators.LoRA(2, match="encoder").merge(state)


def test_a_complex_weight_has_a_moving_average():
    average = jv.creators.MovingAverage(0.75)
    with jv.variable_creator_scope(average):
        z = jv.variable(0j, name="z")
    z.assign(4 + 8j), average.update()
    with average.scope():
        assert complex(z) == 1 + 2j


def test_lora_adapts_a_weight_that_is_declared_under_reuse(runner):
    def loss():
        with jv.variable_scope("", reuse="auto"):
            return jv.get_variable("w", (2, 2)).sum()

    step = runner(lambda: jv.optim.SGD(1.0).minimize(jv.with_creator(loss, jv.creators.LoRA(1))))
    step()
    expected = -step.state["w/lora_a"].sum()
    np.testing.assert_allclose(step.state["w/lora_b"], [[expected] * 2], rtol=1e-6)
