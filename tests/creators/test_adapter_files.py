"""`lora.save` and `LoRA.load`, in jaxvars' own format."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars.creators import LoRA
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
from tests.helpers import KEY, mirrored

OTHER = jax.random.key(1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A base, and an adapter that has changed its head."""
    folder, lora = tmp_path_factory.mktemp("adapter"), LoRA(2, 6, axes="oi", train="head")
    before, after = trained(within(model, lora))
    base = {name: before[name] for name in ("body/w", "body/b", "head/w")}
    jv.checkpoint.save(folder / "base.safetensors", base)
    lora.save(folder / "adapter.safetensors", after)
    want = by_hand({**after, "body/w": after["body/w"] + update(after, "body/w", 3).T})
    assert not np.allclose(want, by_hand({**after, "head/w": base["head/w"]}), atol=1e-3)
    return folder / "base.safetensors", folder / "adapter.safetensors", want


def restored(fn, base):
    return jv.checkpoint.restore(base, jv.transform(fn).init(OTHER, X), weights_only=True)


def from_state(fn, base):
    return jax.jit(jv.transform(fn).init_from)(restored(model, base), OTHER, X)


def in_store(fn, base, *, declared):
    with jv.Store() as store, jv.variable_scope("", reuse="auto"):
        jv.checkpoint.restore(base, store)
        if declared:
            model(X)
        fn(X)
    return store.state


def reference_first(fn, base):
    def both(x):
        with jv.variable_scope("", reuse="auto"):
            return model(x), fn(x)

    return jv.transform(both).init_from(jv.checkpoint.load(base), OTHER, X)


WITH_THE_BASE = {
    "restore": restored,
    "dict": lambda fn, base: jv.transform(fn).init_from(jv.checkpoint.load(base), OTHER, X),
    "state": from_state,
    "on_create": lambda fn, base: jv.transform(
        within(fn, jv.checkpoint.on_create(base, weights_only=True))
    ).init(OTHER, X),
    "waiting in a store": lambda fn, base: in_store(fn, base, declared=False),
    "declared in a store": lambda fn, base: in_store(fn, base, declared=True),
    "reference first": reference_first,
}


@pytest.mark.parametrize("way", WITH_THE_BASE)
def test_a_loaded_adapter_gives_the_trained_model_however_the_base_comes(way, saved):
    base, adapter, want = saved
    fn = within(model, LoRA.load(adapter))
    assert_close(output(fn, WITH_THE_BASE[way](fn, base)), want)


def test_the_file_holds_only_what_differs_from_the_base(saved):
    assert sorted(jv.checkpoint.load(saved[1])) == ["body/w/lora_a", "body/w/lora_b", "head/w"]


def test_a_loaded_adapter_merges_into_the_base_alone(saved):
    base, adapter, want = saved
    values = jv.checkpoint.load(base)
    assert_close(by_hand(LoRA.load(adapter).merge(values)), want)
    del values["head/w"]
    assert_close(by_hand(LoRA.load(adapter).merge(values)), want)
    with pytest.raises(ValueError, match="'body/w' is part of a LoRA update"):
        LoRA.load(adapter).merge({"body/b": values["body/b"]})


def test_its_later_training_is_not_replaced_by_the_file(saved, tmp_path):
    fn = within(model, LoRA.load(saved[1]))
    before, after = trained(fn)
    assert changed(before, after) == {"body/w/lora_a", "body/w/lora_b", "head/w"}
    jv.checkpoint.save(path := tmp_path / "later.safetensors", after)
    creating = within(fn, jv.checkpoint.on_create(path, weights_only=True))
    values = {name: x for name, x in after.items() if name in jv.transform(fn).init(KEY, X)}
    states = [jv.transform(fn).init_from(start, OTHER, X) for start in (after, values)]
    for state in (*states, restored(fn, path), jv.transform(creating).init(OTHER, X)):
        assert not changed(state, after)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("train", [None, "head"])
@pytest.mark.slow_after_first
def test_a_frozen_adapter_lies_under_a_new_one(order, train, saved):
    base, adapter, want = saved
    adapters = [LoRA.load(adapter, name="sft", trainable=False), LoRA(1, name="dpo", train=train)]
    fn = within(model, *adapters[::order])
    assert_close(output(fn, restored(fn, base)), want)
    own = ["head/w"] if train else ["head/w/dpo_a", "head/w/dpo_b"]
    assert changed(*trained(fn)) == {"body/w/dpo_a", "body/w/dpo_b", *own}


def test_two_loaded_adapters_cannot_each_have_their_own_head(saved):
    fns = [within(model, LoRA.load(saved[1], name=name)) for name in "ab"]
    with jv.Store(), jv.variable_scope("", reuse="auto"):
        fns[0](X)
        with pytest.raises(ValueError, match="'a' and 'b' each bring a value for 'head/w'"):
            fns[1](X)


def test_a_store_that_has_other_factors_of_that_name_is_refused(saved, store):
    with jv.variable_scope("", reuse="auto"):
        within(model, LoRA(2, 6, axes="oi"))(X)
        with pytest.raises(ValueError, match="'body/w/lora_a' belongs to another adapter"):
            within(model, LoRA.load(saved[1]))(X)


def test_factors_of_another_origin_are_never_taken_for_the_files(saved, tmp_path):
    other = started(within(model, lora := LoRA(2, 6, axes="oi", train="head")), X)
    lora.save(path := tmp_path / "other.safetensors", other)

    def net(x):
        with jv.variable_scope("", reuse="auto"):
            return model(x)

    mine = within(net, LoRA.load(saved[1]))
    for second in (LoRA.load(path), LoRA.load(saved[1], trainable=False)):
        with pytest.raises(ValueError, match="belongs to another adapter named 'lora'"):
            jv.transform(lambda x, fn=within(net, second): mine(x) - fn(x)).init(KEY, X)  # noqa: B008
    with pytest.raises(ValueError, match="belongs to another adapter named 'lora'"):
        jv.transform(mine).init_from(other, KEY, X)
    same = within(model, LoRA.load(path))
    with pytest.raises(ValueError, match="belongs to another adapter named 'lora'"):
        output(mine, jv.transform(same).init_from(other, KEY, X))


def test_each_program_must_take_all_of_a_loaded_adapter(saved):
    lora = LoRA.load(saved[1])
    jv.transform(within(model, lora)).init(KEY, X)
    with pytest.raises(ValueError, match="no weight in the model takes it"):
        jv.transform(within(renamed, lora)).init(KEY, X)


def test_the_base_does_not_replace_a_head_that_came_first(saved):
    base, adapter, want = saved
    with pytest.raises(ValueError, match="'head/w' has its value from an adapter's file"):
        started(within(model, LoRA.load(adapter)), X).replace(jv.checkpoint.load(base))
    fn = within(model, LoRA(2, 6, axes="oi", train="head"))
    state = jv.checkpoint.restore(adapter, jv.transform(fn).init(OTHER, X), partial=repr)
    assert_close(output(fn, jv.checkpoint.restore(base, state, weights_only=True)), want)


def test_a_base_whose_average_would_miss_the_loaded_head_is_refused(saved):
    average = jv.creators.MovingAverage(0.5)
    base = jv.transform(within(model, average)).init(KEY, X)
    with pytest.raises(ValueError, match="'ema/head/w' has started from the base's"):
        jv.transform(within(model, LoRA.load(saved[1]), average)).init_from(base, KEY, X)


def test_a_program_that_freezes_a_trained_head_still_saves_it(saved, tmp_path):
    base, adapter, want = saved
    fn = within(model, lora := LoRA(2, 6, "body", axes="oi"))
    state = jv.checkpoint.restore(adapter, restored(fn, base), partial=repr)
    lora.save(path := tmp_path / "again.safetensors", state)
    assert_close(by_hand(LoRA.load(path).merge(jv.checkpoint.load(base))), want)


def test_merge_brings_a_head_that_was_trained_outside_the_lora(tmp_path):
    body = within(lambda x: x @ jv.get_variable("body/w", (4, 4)), lora := LoRA(2))
    _, state = trained(lambda x: body(x) @ jv.get_variable("head/w", (4, 2)))
    lora.save(path := tmp_path / "adapter.safetensors", state)
    merged = LoRA.load(path).merge({"body/w": state["body/w"]})
    assert_close(merged["head/w"], state["head/w"])


@pytest.mark.parametrize("options", [{"match": "mlp", "axes": "sio"}, {"match": "mlp_1"}])
@pytest.mark.slow_after_first
def test_a_numbered_name_is_not_taken_for_a_layer(options, tmp_path):
    def numbered(x):
        x = jnp.einsum("bi,eio->bo", x, jv.get_variable("mlp/w", (2, 4, 4)))
        x = jnp.tanh(x * jv.get_variable("gate/s", (4,))) @ jv.get_variable("mlp_1/w", (4, 4))
        return x * jv.get_variable("gate_1/s", ())

    _, state = trained(fn := within(numbered, lora := LoRA(2, train="gate", **options)))
    lora.save(path := tmp_path / "adapter.safetensors", state)
    loaded = within(numbered, LoRA.load(path))
    assert_close(output(loaded, jv.transform(loaded).init(KEY, X)), output(fn, state))


def test_a_frozen_adapters_statistics_are_held(tmp_path):
    def centred(x):
        mean = jv.get_variable("norm/mean", (4,), initializer=0.0, trainable=False)
        return model(x - mean.assign_add(x.mean(0)))

    _, state = trained(within(centred, lora := LoRA(2, train="norm")))
    lora.save(path := tmp_path / "adapter.safetensors", state)
    first = LoRA.load(path, trainable=False)
    assert "norm/mean" not in changed(*trained(within(centred, first, LoRA(1, name="b"))))
    second = LoRA(1, name="b", train="norm")
    assert "norm/mean" in changed(*trained(within(centred, first, second)))


def renamed(x):
    with jv.variable_scope("net"):
        return model(x)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (renamed, r"no weight in the model takes it.*Did you mean 'net/body/w'"),
        (lambda x: x @ jv.get_variable("body/w", (4, 4)), "'head/w' is part of a LoRA update"),
        (
            lambda x: x @ jv.get_variable("body/w", (4, 5)),
            r"has shape \(4, 5\), but .* has factors",
        ),
        (
            lambda x: x @ jv.get_variable("head/w", (4, 5)),
            r"has shape \(4, 5\), but .* has a value",
        ),
    ],
)
def test_another_model_is_refused(fn, message, saved):
    with pytest.raises(ValueError, match=message):
        jv.transform(within(fn, LoRA.load(saved[1]))).init(KEY, X)


def scanned(x):
    def layer(x, _):
        return jnp.tanh(x @ jv.get_variable("w", (4, 4))) + jv.get_variable("b", (4,)), None

    return jv.scan_layers("layers", layer, x, length=3)[0]


def unrolled(x):
    for n in range(3):
        x = jnp.tanh(x @ jv.get_variable(f"layers/{n}/w", (4, 4)))
        x += jv.get_variable(f"layers/{n}/b", (4,))
    return x


@pytest.mark.parametrize(
    ("source", "target"), [(scanned,) * 2, (scanned, unrolled), (unrolled, scanned)]
)
@pytest.mark.slow_after_first
def test_layers_may_be_stacked_or_apart(source, target, tmp_path):
    before, after = trained(fn := within(source, lora := LoRA(2, 4, train="*/b")))
    base = {name: x for name, x in before.items() if name.endswith(("/w", "/b"))}
    jv.checkpoint.save(tmp_path / "base.safetensors", base)
    lora.save(tmp_path / "adapter.safetensors", after)
    loaded = within(target, LoRA.load(tmp_path / "adapter.safetensors"))
    assert_close(output(loaded, restored(loaded, tmp_path / "base.safetensors")), output(fn, after))


def test_it_loads_onto_sharded_replicas_in_half_precision(saved):
    base, adapter, want = saved
    strategy, creators = mirrored(2), (jv.creators.shard(), jv.creators.cast(jnp.bfloat16))
    fn = within(model, LoRA.load(adapter), *creators)

    def run(x):
        return strategy.gather(strategy.run(fn, (strategy.distribute_batch(x),)), axis=0)

    got = jax.jit(jv.transform(run).apply)(restored(run, base), X)[0]
    np.testing.assert_allclose(got, want, atol=0.02)


def test_a_checkpoint_of_the_training_loads_as_an_adapter(tmp_path):
    state = started(within(model, LoRA(1, 5, name="a"), LoRA(2, name="b")), X)
    jv.checkpoint.save(path := tmp_path / "all.safetensors", state)
    with pytest.raises(ValueError, match=r"has the adapters \['a', 'b'\]"):
        LoRA.load(path)
    merged = LoRA.load(path, name="a").merge({w: 0 * state[w] for w in ("body/w", "head/w")})
    assert_close(merged["head/w"], update(state, "head/w", 5, "a"))


def test_state_that_the_step_writes_is_saved_and_constants_are_not(tmp_path):
    def stateful(x):
        offset = jv.get_variable("offset", (4,), initializer=1.0, trainable=False)
        memory = jv.get_variable("memory", (4,), initializer=0.0, trainable=False)
        return model(x + offset + memory.assign_add(x.mean(0)))

    def counted(fn):
        return lambda x: fn(x) + 0 * jv.variable(0, name="steps").assign_add(1)

    _, state = trained(counted(fn := within(stateful, lora := LoRA(2))))
    lora.save(path := tmp_path / "adapter.safetensors", state)
    assert {name for name in jv.checkpoint.load(path) if "lora" not in name} == {"memory", "steps"}
    loaded = within(stateful, LoRA.load(path))
    for program in (loaded, counted(loaded)):
        assert_close(output(program, jv.transform(program).init(KEY, X)), output(fn, state))


def test_save_refuses_what_has_no_adapter(tmp_path):
    state = jv.transform(model).init(KEY, X)
    with pytest.raises(ValueError, match="no factors of an adapter named 'lora'"):
        LoRA(1).save(tmp_path / "a.safetensors", state)
    with pytest.raises(TypeError, match="from a State or a Store"):
        LoRA(1).save(tmp_path / "a.safetensors", dict(state))
    with pytest.raises(ValueError, match="format must be None or 'peft'"):
        LoRA(1).save(tmp_path / "a.safetensors", state, format="gguf")
    assert not list(tmp_path.iterdir())


def test_a_module_that_trains_whole_is_not_frozen_with_its_numbered_neighbour(tmp_path):
    config = {"r": 1, "lora_alpha": 1, "target_modules": ["fc_1"], "modules_to_save": ["fc"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", **config}))
    shapes = {"fc": (2, 4), "fc_1.base_layer": (3, 2), "fc_1.lora_A": (1, 2), "fc_1.lora_B": (3, 1)}
    tensors = {f"base_model.model.{name}.weight": np.ones(x, "f") for name, x in shapes.items()}
    jv.checkpoint.save(tmp_path / "adapter_model.safetensors", tensors)

    def net(x):
        return x @ jv.get_variable("fc.weight", (2, 4)).T @ jv.get_variable("fc_1.weight", (3, 2)).T

    state = jv.transform(within(net, LoRA.load(tmp_path))).init(KEY, X)
    assert set(state.trainable()) == {"fc.weight", "fc_1.weight/lora_a", "fc_1.weight/lora_b"}
