"""Every rewrite under every wrapper, against plain JAX. A new rewrite adds a row to `REWRITES`."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxvars as jv
from jaxvars._ir import lazy, primitives, reasons
from jaxvars._rewrites.low_rank import LowRank
from tests.helpers import KEY, devices, mirrored

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(600, 8)).astype("f") / 8, RNG.normal(size=(4, 600)).astype("f") / 8
WIDE = RNG.normal(1, 1, (8, 900)).astype("f")
IDS = np.array([[3, 0], [599, 3], [7, 7], [1, 0]])


def scanned(use, w, x):
    return lax.scan(lambda _, part: (None, use(w, part)), None, x[:, None])[1]


def looped(use, w, x):
    """JAX has no gradient of a `while_loop`, so it gives a factor of the result."""

    def step(carry):
        return carry[0] + 1, carry[1] + use(w, x).astype("f").mean()

    return use(w, x) * lax.stop_gradient(lax.while_loop(lambda c: c[0] < 2, step, (0, 1.0))[1])


def with_custom_jvp(use, w, x):
    call = jax.custom_jvp(use)
    call.defjvp(lambda xs, ts: jax.jvp(lambda w: use(w, xs[1]), xs[:1], (2 * ts[0],)))
    return call(w, x)


def with_custom_vjp(use, w, x):
    call = jax.custom_vjp(use)
    call.defvjp(
        lambda w, x: (use(w, x), (w, x)),
        lambda kept, g: (*jax.vjp(lambda w: use(w, kept[1]), kept[0])[1](2 * g), None),
    )
    return call(w, x)


def mapped(use, w, x):
    mesh, rows = jax.sharding.Mesh(devices(2), ("own",)), jax.P("own")
    return jax.shard_map(use, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)(w, x)


WRAPPERS = {
    "none": lambda use, w, x: use(w, x),
    "jit": lambda use, w, x: jax.jit(use)(w, x),
    "remat": lambda use, w, x: jax.checkpoint(use)(w, x),
    "scan": scanned,
    "remat in scan": lambda use, w, x: scanned(jax.checkpoint(use), w, x),
    "scan in shard_map": lambda use, w, x: mapped(functools.partial(scanned, use), w, x),
    "cond": lambda use, w, x: lax.cond(x.sum() > 0, use, lambda w, x: -use(w, x), w, x),
    "while_loop": looped,
    "vmap": lambda use, w, x: jax.vmap(use, (None, 0))(w, x[:, None]),
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "shard_map": mapped,
}
OPAQUE = {"custom_jvp", "custom_vjp", "shard_map", "scan in shard_map"}


def product(w, x):
    return jnp.tanh(x @ w)


def widely(w, x):
    return jnp.tanh(x @ w @ WIDE).mean(-1)


def lookup(w, ids):
    return jnp.tanh(w[ids])


def columns(w, ids):
    return 512 * w[:, ids].T  # So that the update is large beside the weight's rounding.


def with_factors(*adapters):
    def weight(values):
        return values["w"] + sum(values[f"w/{x}_a"] @ values[f"w/{x}_b"] for x in adapters)

    return weight


@dataclasses.dataclass(frozen=True)
class Rewrite:
    use: Callable
    inputs: np.ndarray
    #: The wrappers under which it gives up its saving, and says so.
    gives_up: set
    creators: Callable = tuple
    #: The weight that the model sees, from the variables.
    weight: Callable = lambda values: values["w"]
    dtype: str = "float32"
    replicas: int = 0
    wrap: Callable = lambda loss: loss
    tolerance: float = 1e-5


LoRA, NF4 = jv.creators.LoRA, jv.creators.quantize("nf4")
REWRITES = {
    "low rank": Rewrite(product, X, OPAQUE, lambda: [LoRA(2)], with_factors("lora")),
    "low rank lookup": Rewrite(lookup, IDS, OPAQUE, lambda: [LoRA(2)], with_factors("lora")),
    "nested low rank": Rewrite(
        product, X, OPAQUE, lambda: [LoRA(2), LoRA(1, name="b")], with_factors("lora", "b")
    ),
    "quantised": Rewrite(product, X, OPAQUE, lambda: [NF4, LoRA(2)], with_factors("lora")),
    "quantised lookup": Rewrite(lookup, IDS, OPAQUE, lambda: [LoRA(2), NF4], with_factors("lora")),
    "rows": Rewrite(lookup, IDS, OPAQUE | {"cond", "while_loop"}),
    # Summed in bfloat16, the gradient of the one column would stop at a quarter of its size.
    "wide sums": Rewrite(columns, np.zeros((4, 256), int), set(), dtype="bfloat16", tolerance=2e-2),
    "blocks": Rewrite(
        widely,
        np.repeat(X[:, None], 50, 1) * WIDE[0, :50, None],
        OPAQUE,
        wrap=lambda loss: jv.limit_memory(loss, 0),
    ),
    "shards": Rewrite(
        product, X, {"cond", "while_loop"}, lambda: [jv.creators.shard()], replicas=2
    ),
}


def step_of(rewrite, wrapper):
    def loss(x):
        w = jv.get_variable("w", W.shape, rewrite.dtype, W).read_value()
        return WRAPPERS[wrapper](rewrite.use, w, x).astype("f").mean()

    for creator in rewrite.creators():
        loss = jv.with_creator(loss, creator)
    loss, optimizer = rewrite.wrap(loss), jv.optim.SGD(1.0)
    if not rewrite.replicas:
        return jv.transform(lambda x: optimizer.minimize(loss, x))
    strategy = mirrored(rewrite.replicas)

    def on_replicas(x):
        losses = strategy.run(optimizer.minimize, (loss, strategy.distribute_batch(x)))
        return strategy.reduce("mean", losses)

    return jv.transform(on_replicas)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_keeps_the_numbers_and_says_where_it_gives_up(name, wrapper):
    rewrite, x = REWRITES[name], REWRITES[name].inputs
    if rewrite.replicas and "shard_map" in wrapper:
        pytest.skip("JAX does not nest maps over different meshes.")
    step = step_of(rewrite, wrapper)
    shapes = jax.eval_shape(step.init, KEY, x)
    rng = np.random.default_rng(1)
    start = {k: rng.normal(size=shapes[k].shape) / 8 for k in shapes if k.startswith("w/")}
    state = step.init_from(start, KEY, x)
    before = {k: np.asarray(state[k], "f") for k in ("w", *start)}
    with reasons.listening() as heard:
        value, after = jax.jit(step.apply)(state, x)

    def plain(values):
        parts = np.split(x, rewrite.replicas or 1)
        outputs = [WRAPPERS[wrapper](rewrite.use, rewrite.weight(values), own) for own in parts]
        return jnp.mean(jnp.stack(outputs))

    expected, gradients = jax.jit(jax.value_and_grad(plain))(before)
    np.testing.assert_allclose(value, expected, rtol=rewrite.tolerance, atol=1e-7)
    for key in start or ["w"]:
        moved, size = before[key] - np.asarray(after[key], "f"), np.abs(gradients[key]).max()
        np.testing.assert_allclose(moved, gradients[key], atol=rewrite.tolerance * size + 1e-7)
    if name == "blocks":  # With a budget of 0, it always names the largest value that is left.
        heard = [x for x in heard if re.search(r"50, 900\] whole|inside a", str(x))]
    heard = [reason for reason in heard if name == "rows" or "has all rows" not in reason.cost]
    assert bool(heard) == (wrapper in rewrite.gives_up), list(heard)
    assert all("test_under_wrappers.py" in reason.line for reason in heard)


def test_the_plan_names_the_operation_and_the_users_line():
    def loss(x):
        w = jv.get_variable("w", W.shape)
        return (x @ jnp.tanh(w)).sum()

    line = inspect.getsourcelines(loss)[1] + 2
    plan = jv.debug.plan(jv.transform(jv.grad(jv.with_creator(loss, LoRA(2)))), X)
    (reason,) = plan.reasons
    assert f"test_under_wrappers.py:{line}:" in reason.line
    assert "sum of 'w' and its update, because `tanh` needs the whole array" in str(plan)
    assert "sum of &#x27;w&#x27;" in plan._repr_html_()


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("name", "primitive", "parameter"),
    [("low rank", "dot_general", "dimension_numbers"), ("rows", "gather", "slice_sizes")],
)
def test_a_parameter_that_is_not_listed_turns_a_rule_off(name, primitive, parameter, monkeypatch):
    known = primitives._PARAMETERS[primitive] - {parameter}
    monkeypatch.setitem(primitives._PARAMETERS, primitive, known)
    plan = jv.debug.plan(step_of(REWRITES[name], "none"), REWRITES[name].inputs)
    assert [x.why for x in plan.reasons] == [f"jaxvars does not know this form of `{primitive}`"]


def test_the_guard_lists_the_parameters_of_every_primitive_that_has_a_rule():
    assert {*LowRank.rules, *lazy.SHARED_RULES} <= primitives._PARAMETERS.keys()
