"""Adapters beside each other, and beside other creators."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars._ir import walk
from jaxvars.creators import LoRA, share
from tests.creators.adapters import (
    X,
    assert_close,
    by_hand,
    changed,
    model,
    output,
    started,
    trained,
    update,
    within,
)
from tests.helpers import KEY

MASK = np.tri(4, dtype="f")


def layer(x):
    return x @ jv.get_variable("w", (4, 4))


def masked(next_creator, **kwargs):
    made = next_creator(**kwargs)
    return made * MASK if kwargs["name"] == "w" else made


@pytest.mark.parametrize("axes", ["io", "oi"])
@pytest.mark.slow_after_first
def test_a_second_adapter_adapts_the_weight(axes):
    first, second = LoRA(1, 3, name="sft"), LoRA(2, 1, name="dpo", axes=axes)
    state = started(fn := within(layer, first, second), X)
    assert sorted(state) == ["w", "w/dpo_a", "w/dpo_b", "w/sft_a", "w/sft_b"]

    def plain(own):
        last = 0.5 * own["w/dpo_a"] @ own["w/dpo_b"]
        return state["w"] + 3 * own["w/sft_a"] @ own["w/sft_b"] + (last if axes == "io" else last.T)

    want = jax.grad(lambda own: ((X @ plain(own)) ** 2).sum())(state.trainable())
    jax.tree.map(assert_close, output(jv.grad(lambda x: (fn(x) ** 2).sum()), state), want)
    assert_close(second.merge(first.merge(state))["w"], plain(state))
    with pytest.raises(ValueError, match="'w/dpo_a' is part of a LoRA update"):
        jv.transform(layer).init_from(first.merge(state), KEY, X)


def test_stacked_adapters_stay_in_their_factors():
    fn = within(lambda x: x @ jv.get_variable("w", (4, 50)), LoRA(1), LoRA(2, name="b", axes="oi"))
    trace = jax.make_jaxpr(jv.transform(jv.remat(fn)).apply)(started(fn, X), X)
    products = [x for x in walk.all_equations(trace.jaxpr) if x.primitive.name == "dot_general"]
    assert [x.outvars[0].aval.shape for x in products] == [
        (8, 50),
        (8, 2),
        (8, 50),
        (8, 1),
        (8, 50),
    ]


def test_two_adapters_of_one_name_may_not_share_a_weight():
    with pytest.raises(ValueError, match="Two adapters named 'lora' adapt 'w'"):
        started(within(layer, LoRA(1), LoRA(1)), X)
    state = started(within(model, LoRA(1, match="body"), LoRA(2, match="head")), X)
    assert [state[f"{w}/lora_b"].shape[0] for w in ("body/w", "head/w")] == [1, 2]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.slow_after_first
def test_what_one_adapter_trains_another_does_not_freeze(order):
    adapters = [LoRA(1, match="body", name="a"), LoRA(1, name="b", train="head")][::order]
    factors = {f"body/w/{name}_{x}" for name in "ab" for x in "ab"}
    assert changed(*trained(within(model, *adapters))) == factors | {"head/w"}


def test_adapters_side_by_side_share_their_base():
    net = jv.template("net", layer)
    fns = [within(net, LoRA(1, name=name)) for name in "ab"]
    state = started(both := lambda x: [fn(x) for fn in fns], X)
    for got, name in zip(output(both, state), "ab", strict=True):
        assert_close(got, X @ (state["net/w"] + update(state, "net/w", name=name)))


def test_outside_a_creator_that_returns_an_array_it_adapts_the_variable():
    state = started(fn := within(layer, masked, lora := LoRA(2)), X)
    assert_close(output(fn, state), X @ (MASK * (state["w"] + update(state, "w"))))
    assert_close(lora.merge(state)["w"], state["w"] + update(state, "w"))


def test_inside_one_it_adapts_the_array_and_refuses_to_merge(tmp_path):
    state = started(fn := within(layer, lora := LoRA(2), masked), X)
    assert_close(output(fn, state), X @ (MASK * state["w"] + update(state, "w")))
    jv.checkpoint.save(path := tmp_path / "all.safetensors", state)
    for values in (state, jv.checkpoint.load(path)):
        with pytest.raises(ValueError, match="Cannot merge into 'w'"):
            lora.merge(values)


def test_it_sits_on_a_creator_that_stores_something_else(tmp_path):
    def from_codes(next_creator, **kwargs):
        if kwargs["name"] != "w":
            return next_creator(**kwargs)
        return jv.get_variable("codes", initializer=np.arange(16, dtype="i1").reshape(4, 4)) / 16

    _, state = trained(within(layer, lora := LoRA(2), from_codes))
    lora.save(path := tmp_path / "adapter.safetensors", state)
    assert sorted(jv.checkpoint.load(path)) == ["w/lora_a", "w/lora_b"]
    loaded = within(layer, LoRA.load(path), from_codes)
    got = output(loaded, jv.transform(loaded).init(KEY, X))
    assert_close(got, X @ (np.arange(16).reshape(4, 4) / 16 + update(state, "w")))


def tied(order):
    return lambda: {name: 1 * jv.get_variable(name, (4, 4)) for name in ("embed", "head")[::order]}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("inside", [1, -1])
@pytest.mark.parametrize("freeze_rest", [True, False])
def test_tied_weights_see_one_update(order, inside, freeze_rest):
    creators = [LoRA(1, None, "embed", freeze_rest), share({"head": "embed"})][::inside]
    transformed = jv.transform(fn := within(tied(order), *creators))
    state = started(fn)
    assert sorted(state.trainable()) == ["embed/lora_a", "embed/lora_b"]
    for got in transformed.apply(state)[0].values():
        assert_close(got, state["embed"] + update(state, "embed"))


@pytest.mark.parametrize("order", [1, -1])
def test_a_tie_that_would_see_two_weights_is_refused(order):
    def transposing(next_creator, *, name, **kwargs):
        made = next_creator(name=name.replace("head", "embed"), **kwargs)
        return made.T if name == "head" else made

    pairs = [(LoRA(1, match="head"), share({"head": "embed"})), (LoRA(1), share(), transposing)]
    for creators in pairs:
        with pytest.raises(ValueError, match="both made of the variable 'embed'"):
            started(within(tied(order), *creators))


@pytest.mark.parametrize("layers", [None, 3])
@pytest.mark.slow_after_first
def test_a_regularizer_sees_the_adapted_weight(layers):
    def declare(*_):
        jv.get_variable("w", (4, 4), regularizer=lambda w: jnp.abs(w).max())
        return 0.0, None

    def net():
        return jv.scan_layers("net", declare, 0.0, length=layers) if layers else declare()

    def loss():
        within(net, LoRA(1, 2), LoRA(2, name="more"))()
        return jv.regularization_loss()

    state, w = started(loss), "net/w" if layers else "w"

    def plain(own):
        sums = 2 * own[f"{w}/lora_a"] @ own[f"{w}/lora_b"] + own[f"{w}/more_a"] @ own[f"{w}/more_b"]
        return jnp.abs(state[w] + sums).max((-2, -1)).sum()

    got = jv.transform(jv.value_and_grad(loss)).apply(state)[0]
    jax.tree.map(assert_close, got, jax.value_and_grad(plain)(state.trainable()))


def test_a_constraint_is_refused_unless_the_weight_is_trained_whole():
    def constrained(x):
        return layer(x) @ jv.get_variable("out", (4, 2), constraint=jnp.abs)

    with pytest.raises(ValueError, match="'out' has a constraint, which LoRA cannot keep"):
        trained(within(constrained, LoRA(1)))
    assert (trained(within(constrained, LoRA(1, train="out")))[1]["out"] >= 0).all()


def test_a_moving_average_follows_what_is_trained():
    average = jv.creators.MovingAverage(0.5)
    state = started(within(model, LoRA(2, train="head"), average), X)
    assert {x for x in state if "ema/" in x} == {f"ema/{name}" for name in state.trainable()}
    merged = LoRA(2).merge(state)
    assert_close(output(within(model, LoRA(2, train="head"), average), state), by_hand(merged))
