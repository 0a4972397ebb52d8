"""Weight decay on some variables, and the gradients' norm, against Optax and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from tests.helpers import KEY, mirrored
from tests.servers import programs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RANDOM = np.random.default_rng(0)
#: Two that share an array with the bias, and a table that is large enough for the row path.
START = {
    name: RANDOM.normal(size=shape).astype(np.float32)
    for name, shape in {"a/bias": (6,), "a/kernel": (6, 6), "table": (1201, 6)}.items()
}
IDS = np.array([[3, 3, 1200, 7, 0, 3, 7, 9], [5, 3, 5, 8, 8, 600, 601, 0]] * 2)
CLOSE = {"rtol": 1e-5, "atol": 2e-6}


def plain_loss(weights, ids):
    return jnp.sin(weights["table"][ids] @ weights["a/kernel"] + weights["a/bias"]).mean()


def loss(ids):
    return plain_loss({name: jv.variable(x, name=name) for name, x in START.items()}, ids)


def trainer(optimizer, replicas=1, creators=(), **options):
    strategy, fn = mirrored(replicas), loss
    for creator in creators:
        fn = jv.with_creator(fn, creator)
    minimize = lambda ids: optimizer.minimize(fn, ids, **options)  # noqa: E731
    return lambda ids: strategy.run(minimize, (strategy.distribute_batch(ids),))


def train(step, batches=IDS):
    t, outs = jv.transform(step), []
    state, apply = t.init(KEY, IDS[0]), jax.jit(t.apply, donate_argnums=0)
    for ids in batches:
        out, state = jax.block_until_ready(apply(state, ids))
        outs.append(out)
    return outs, state


def by_optax(tx, batches=IDS):
    """The norm of each step's gradients, and the last weights."""
    weights, slots, norms = START, tx.init(START), []
    for ids in batches:
        gradients = jax.jit(jax.grad(plain_loss))(weights, ids)
        norms.append(np.linalg.norm(np.concat([np.ravel(x) for x in gradients.values()])))
        updates, slots = jax.jit(tx.update)(gradients, slots, weights)
        weights = optax.apply_updates(weights, updates)
    return norms, weights


def rate(step):
    return 0.2 / (1 + step)


def decayed(scale, *names):
    decay = optax.add_decayed_weights(0.3, {name: name in names for name in START})
    return optax.chain(scale, decay, optax.scale_by_learning_rate(rate))


PLACEMENTS = {
    "mirrored": ({}, ()),
    "sharded": ({}, (jv.creators.shard(),)),
    "sharded slots": ({"shard_slots": True}, ()),
    "scaled": ({"loss_scale": "dynamic"}, ()),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.slow_after_first
def test_decay_and_norm_are_optaxs_under_each_placement(placement):
    options, creators = PLACEMENTS[placement]
    decay = {"weight_decay": 0.3, "decay_match": ["*/kernel", "table"]}
    optimizer = jv.optim.SGD(rate, 0.9, clip_norm=0.1, **decay, **options)
    outs, state = train(trainer(optimizer, 2, creators, return_norm=True))
    scale = optax.chain(optax.clip_by_global_norm(0.1), optax.trace(0.9))
    norms, weights = by_optax(decayed(scale, "a/kernel", "table"))
    for (_, norm), expected in zip(outs, norms, strict=True):
        np.testing.assert_allclose(mirrored(2).local_results(norm), expected, **CLOSE)
    for name, weight in weights.items():
        np.testing.assert_allclose(state[name], weight, **CLOSE)


@pytest.mark.parametrize("rule", ["SGD", "Adagrad", "RMSProp", "Adam", "Nadam", "AdamW"])
def test_each_rule_shrinks_the_selected_weights_beside_its_own_step(rule):
    def stepped(**options):
        with jv.Store():
            weights = [jv.variable([2.0, -4.0], name=name) for name in "ab"]
            optimizer = getattr(jv.optim, rule)(0.5, **options)
            optimizer.apply_gradients(dict.fromkeys("ab", np.float32([1, 3])))
            return np.array([weight.numpy() for weight in weights])

    shrunk = stepped(weight_decay=0.0) - stepped(weight_decay=lambda step: 0.25, decay_match="b")
    np.testing.assert_allclose(shrunk, [[0, 0], [0.25, -0.5]], atol=1e-6)


@pytest.mark.parametrize(("match", "path"), [("a/kernel", "rows"), ("table", "dense")])
@pytest.mark.parametrize("creators", [(), (jv.creators.shard(),)])
@pytest.mark.slow_after_first
def test_a_table_is_updated_by_rows_unless_it_decays(match, path, creators):
    optimizer = jv.optim.SGD(rate, weight_decay=0.3, decay_match=match)
    step = trainer(optimizer, 2, creators, return_norm=True)
    assert jv.debug.update_paths(step, IDS[0])["table"].path == path
    (outs, state), (norms, weights) = train(step), by_optax(decayed(optax.identity(), match))
    np.testing.assert_allclose([mirrored(2).local_results(x)[0] for _, x in outs], norms, **CLOSE)
    np.testing.assert_allclose(state["table"], weights["table"], **CLOSE)


def test_a_lazy_rule_decays_only_the_rows_that_were_looked_up():
    _, state = train(trainer(jv.optim.SGD(rate, weight_decay=0.3, lazy=True)), IDS[:1])
    _, weights = by_optax(decayed(optax.identity(), *START), IDS[:1])
    used = np.isin(np.arange(1201), IDS[0])[:, None]
    expected = np.where(used, weights["table"], START["table"])
    np.testing.assert_allclose(state["table"], expected, **CLOSE)


def test_accumulation_decays_once_and_gives_the_norm_so_far():
    optimizer = jv.optim.SGD(rate, weight_decay=0.3, decay_match="a/kernel", accumulate=2)
    outs, state = train(trainer(optimizer, return_norm=True))
    tx = decayed(optax.identity(), "a/kernel")
    norms, weights = by_optax(tx, IDS.reshape(2, -1))
    found = [mirrored(1).local_results(norm)[0] for _, norm in outs]
    np.testing.assert_allclose(found[1::2], norms, **CLOSE)
    np.testing.assert_allclose(found[0], by_optax(tx, IDS[:1])[0][0], **CLOSE)
    np.testing.assert_allclose(state["a/kernel"], weights["a/kernel"], **CLOSE)


def test_a_weight_that_does_not_decay_may_be_infinite():
    mask, w = jv.variable(-np.inf, name="mask"), jv.variable(1.0, name="w")
    jv.optim.SGD(0.5, weight_decay=1.0, decay_match="w").apply_gradients({mask: 0.0, w: 0.0})
    assert (float(mask), float(w)) == (-np.inf, 0.5)


def test_a_decay_that_would_do_nothing_is_reported():
    with pytest.raises(ValueError, match="needs weight_decay"):
        jv.optim.SGD(0.1, decay_match="w")
    with pytest.raises(TypeError, match="weight_decay must be a number"):
        jv.optim.SGD(0.1, weight_decay="1e-2")
    for match in ("kernel", ["*/kernel", "tabel"], lambda name: name.endswith("/m")):
        with pytest.raises(ValueError, match=r"decay_match has .* selects no variable"):
            jv.optim.AdamW(decay_match=match).minimize(loss, IDS[0])


@pytest.mark.filterwarnings("error")
def test_an_update_may_leave_out_all_that_decays():
    kernel, bias = jv.variable(1.0, name="kernel"), jv.variable(1.0, name="bias")
    optimizer = jv.optim.SGD(0.5, weight_decay=1.0, decay_match=iter(["kernel"]))
    optimizer.apply_gradients({bias: 1.0})
    optimizer.apply_gradients({kernel: 0.0})
    assert (kernel, bias) == (0.5, 0.5)


def test_the_norm_of_half_complex_and_sparse_gradients_does_not_overflow_or_count_twice():
    half, z = jv.variable(jnp.zeros(2, jnp.float16)), jv.variable(0j)
    table = jv.variable(START["table"])
    rows = jv.IndexedSlices(np.array([4, 4]), np.full((2, 6), 500, np.float32))
    gradients = {half: np.float16([3000, 4000]), z: 3000j, table: rows}
    norm = jv.optim.SGD(0.1).apply_gradients(gradients, return_norm=True)
    np.testing.assert_allclose(norm, 1000 * np.sqrt(25 + 9 + 6), rtol=1e-6)


@pytest.mark.optimized
def test_the_norm_costs_no_collective():
    def collectives(**options):
        t = jv.transform(trainer(jv.optim.Adam(), 2, **options))
        text = jax.jit(t.apply).lower(t.init(KEY, IDS[0]), IDS[0]).as_text()
        return text.count("all_reduce"), text.count("all_gather")

    assert collectives(return_norm=True) == collectives() != (0, 0)


def test_elastic_averaging_passes_the_norm_on():
    averaging = jv.optim.ElasticAveraging(jv.optim.SGD(0.1))
    (out,), _ = train(trainer(averaging, 1, [averaging], return_norm=True), IDS[:1])
    expected = [plain_loss(START, IDS[0]), by_optax(optax.sgd(0.1), IDS[:1])[0][0]]
    np.testing.assert_allclose([mirrored(1).local_results(x)[0] for x in out], expected, **CLOSE)


def test_both_work_on_parameter_servers():
    optimizer = jv.optim.SGD(0.5, weight_decay=0.2, decay_match="a")
    step = lambda *xy: optimizer.minimize(programs.loss, *xy, return_norm=True)  # noqa: E731
    with programs.launch(step, workers=1, servers=2) as cluster:
        ((_, norm),), state = cluster.run(1), cluster.state()
    gradients = jax.grad(programs.plain_loss)(programs.START, *programs.batch(0))
    np.testing.assert_allclose(
        norm, np.sqrt(sum((x**2).sum() for x in gradients.values())), **CLOSE
    )
    for name, share in {"a": 0.9, "b": 1}.items():
        expected = share * programs.START[name] - 0.5 * gradients[name]
        np.testing.assert_allclose(state[name], expected, **CLOSE)
