"""The base stays frozen, and what is new trains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars.creators import LoRA
from tests.creators.adapters import X, assert_close, by_hand, changed, model, trained, within
from tests.helpers import KEY, Runner, mirrored

FACTORS = {f"{w}/lora_{x}" for w in ("body/w", "head/w") for x in "ab"}


def preference(policy, reference):
    margin = jax.nn.log_softmax(policy) - jax.nn.log_softmax(reference)
    return -jax.nn.log_sigmoid(margin[:, 0] - margin[:, 1]).mean()


@pytest.mark.parametrize("mode", ["jit", "function", "replicas"])
@pytest.mark.parametrize("reference_first", [False, True])
@pytest.mark.slow_after_first
def test_a_plain_reference_does_not_train_the_base(mode, reference_first, store):
    net, optimizer = jv.template("net", model), jv.optim.SGD(0.5)
    policy = within(net, LoRA(2))

    def loss(x):
        if reference_first:
            return preference(reference=net(x), policy=policy(x))
        return preference(policy(x), net(x))

    def step(x):
        return optimizer.minimize(loss, x)

    strategy = mirrored(2)
    placed = (
        (lambda x: strategy.run(step, (strategy.distribute_batch(x),)))
        if mode == "replicas"
        else step
    )
    run = Runner("jit" if mode == "replicas" else mode, placed, store)
    run(X)
    before = {name.removeprefix("net/"): x for name, x in run.state.to_dict().items()}
    run(X)
    assert set(run.state.trainable()) == {f"net/{name}" for name in FACTORS}

    def plain_loss(own):
        sums = {
            w: before[w] + own[f"{w}/lora_a"] @ own[f"{w}/lora_b"] for w in ("body/w", "head/w")
        }
        return preference(by_hand(before | sums), by_hand(before))

    gradients = jax.grad(plain_loss)({name: before[name] for name in FACTORS})
    for name in (*FACTORS, "body/w", "body/b", "head/w"):
        assert_close(run.state[f"net/{name}"], before[name] - 0.5 * gradients.get(name, 0))


def test_a_frozen_reference_may_come_first_in_a_template():
    net = jv.template("net", model)
    reference, policy = within(net, jv.creators.freeze()), within(net, LoRA(2))
    states = trained(lambda x: reference(x) - 2 * policy(x))
    assert changed(*states) == {f"net/{name}" for name in FACTORS}


def test_a_store_keeps_the_base_frozen_from_call_to_call(store):
    net, optimizer = jv.template("net", model), jv.optim.SGD(0.1)
    train_plainly = jv.function(lambda: optimizer.minimize(lambda: net(X).sum()))
    train_plainly(), train_plainly()
    within(net, LoRA(2))(X)
    with pytest.raises(ValueError, match=r"nothing to differentiate.*LoRA has frozen"):
        train_plainly()


def test_a_call_that_fails_freezes_nothing(store):
    net = jv.template("net", model)
    net(X)
    with pytest.raises(ValueError, match="does nothing for"):
        jv.function(within(net, LoRA(2, match=["net/body", "tail"])))(X)
    assert len(store.state.trainable()) == 3


def test_train_names_what_is_trained_whole():
    before, after = trained(within(model, LoRA(2, train="head")), steps=1)
    assert set(after.trainable()) == {"body/w/lora_a", "body/w/lora_b", "head/w"}
    gradient = jax.grad(lambda w: (by_hand({**before, "head/w": w}) ** 2).mean())(before["head/w"])
    assert_close(after["head/w"], before["head/w"] - 0.1 * gradient)


def test_a_head_that_is_trained_whole_may_be_missing_from_the_base(tmp_path):
    body = {"body/w": np.eye(4, dtype="f"), "body/b": np.ones(4, "f")}
    jv.checkpoint.save(path := tmp_path / "base.safetensors", body)
    fn = within(model, LoRA(2, train="head"))
    fresh = jv.transform(fn).init(KEY, X)
    creating = within(fn, jv.checkpoint.on_create(path, weights_only=True))
    restored = jv.checkpoint.restore(path, fresh, weights_only=True)
    for state in (restored, jv.transform(creating).init(KEY, X)):
        assert changed(fresh, state) == set(body)


def normalised(x):
    mean = jv.get_variable("norm/mean", (4,), initializer=0.0, trainable=False)
    spread = jv.get_variable("norm/s", (4,), initializer=1.0, trainable=False, aggregation="mean")
    cache = jv.get_variable("cache", x.shape, initializer=0.0, trainable=False)
    mean.assign(x.mean(0)), spread.assign(x.std(0)), cache.assign(x)
    return model((x - x.mean(0)) / x.std(0))


@pytest.mark.parametrize(
    ("options", "moving"),
    [
        ({}, set()),
        ({"train": "norm"}, {"norm/mean", "norm/s"}),
        ({"freeze_rest": False}, {"norm/mean", "norm/s", "body/b"}),
    ],
)
def test_batch_statistics_are_frozen_with_the_rest_and_a_cache_is_not(options, moving):
    states = trained(within(normalised, LoRA(2, **options)))
    assert changed(*states) == FACTORS | {"cache"} | moving


def test_a_plain_reference_does_not_move_the_statistics():
    net = jv.template("net", normalised)
    policy = within(net, LoRA(2))
    assert not any("norm" in x for x in changed(*trained(lambda x: net(x) - 2 * policy(x))))


def test_a_lora_around_the_whole_step_leaves_its_bookkeeping_alone():
    optimizer, mean = jv.optim.Adam(0.1), jv.metrics.Mean()

    def step():
        mean.update(optimizer.minimize(lambda: (model(X) ** 2).mean()))
        jv.variable(0.0, name="last", trainable=False, aggregation="mean").assign(jnp.ones(()))
        return mean.result()

    train = jv.transform(within(step, LoRA(2)))
    loss, state = train.apply(before := train.init(KEY))
    assert_close(loss, (by_hand(before) ** 2).mean())
    assert state["last"] == 1
    assert state["optimizer/body/w/lora_b/m"].any()
