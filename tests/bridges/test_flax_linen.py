"""Linen's collections and lifted transformations, side by side with plain Flax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxvars as jv
from tests.helpers import KEY, mirrored

X = np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32)
SUM = {"reduce_fn": jnp.add, "init_fn": lambda: 0.0}


class Compact(nn.Module):
    """A module whose call is `body(self, *args)`."""

    body: object

    @nn.compact
    def __call__(self, *args):
        return self.body(self, *args)


def names(state):
    return sorted(name for name in state if name.startswith("model/"))


def calls(model, count, *args, **kwargs):
    """The results of successive calls, and the final state."""
    t = jv.transform(lambda: model(*args, **kwargs))
    state, apply, results = t.init(KEY), jax.jit(t.apply), []
    for _ in range(count):
        out, state = apply(state)
        results.append(out)
    return results, state


class Sowing(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        self.sow("losses", "sum", 1.0, **SUM)
        return x + 1, None


class JitSowing(nn.Module):
    @nn.jit
    def __call__(self, x):
        self.sow("losses", "sum", x.sum(), **SUM)
        return x + 1


SOWERS = {
    "plain": Sowing(),
    "remat": nn.remat(Sowing)(),
    "scan": nn.scan(Sowing, variable_axes={"losses": 0}, length=3)(),
    "vmap": nn.vmap(Sowing, variable_axes={"losses": 0})(),
    "one jit trace for two layers": Compact(lambda _, x: JitSowing()(JitSowing()(x))),
    "a dict": Compact(lambda m, x: m.sow("losses", "d", {"a": x}, reduce_fn=lambda _, new: new)),
}


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("module", SOWERS.values(), ids=SOWERS)
def test_a_sown_sum_starts_anew_in_each_call(module, given):
    model = jv.from_flax(module, variables=module.init(KEY, X) if given else None)
    results, state = calls(model, 2, X, mutable="losses")
    for _, sown in results:
        chex.assert_trees_all_close(sown, module.apply({}, X, mutable="losses")[1])
    assert names(state) == []


def test_state_beside_a_sown_sum_is_kept(runner):
    def body(m):
        count = m.variable("stats", "count", jnp.zeros, ())
        count.value += 1
        m.variable("stats", "total", jnp.zeros, ())
        m.sow("stats", "total", 10.0, **SUM)
        m.sow("stats", "sum", 1.0, **SUM)

    module = Compact(body)
    model, plain = jv.from_flax(module), module.init(KEY)
    step = runner(lambda: model(mutable="stats")[1])
    for _ in range(2):
        del plain["stats"]["sum"]
        plain = module.apply(plain, mutable="stats")[1]
        chex.assert_trees_all_close(step(), plain)
    assert names(step.state) == ["model/count", "model/total"]


def test_each_replica_sows_its_own_sum(strategy):
    module = JitSowing()
    model = jv.from_flax(module)
    _, sown = strategy.run(model, (strategy.distribute_batch(X),), {"mutable": "losses"})
    expected = [module.apply({}, x, mutable="losses")[1]["losses"]["sum"] for x in np.split(X, 4)]
    np.testing.assert_allclose(sown["losses"]["sum"].values, expected, rtol=1e-6)


def test_perturb_does_not_fix_the_batch_size(store):
    module = Compact(lambda m, x: m.perturb("hidden", nn.Dense(2)(x)))
    model = jv.from_flax(module)
    for x in (X, X[:3]):
        np.testing.assert_allclose(model(x), module.apply(model.to_flax(), x), atol=1e-6)
    assert names(store.state) == ["model/Dense_0/bias", "model/Dense_0/kernel"]


def test_given_perturbations_and_a_method_named_perturb_are_left_alone():
    class Diffusion(nn.Module):
        def perturb(self, x):
            return x + 1

        def __call__(self, x):
            return self.perturb(x)

    np.testing.assert_allclose(jv.from_flax(Diffusion(), "own")(X), Diffusion().apply({}, X))
    module, given = Compact(lambda m, x: m.perturb("p", x)), {"perturbations": {"p": 2 * X}}
    np.testing.assert_allclose(jv.from_flax(module, variables=given)(X), module.apply(given, X))


def guarded(m, x):
    w, count = m.param("w", lambda _: jnp.ones(())), m.variable("counts", "n", jnp.zeros, ())
    if count.is_mutable():
        count.value += 1
    if m.is_mutable_collection("params"):
        m.put_variable("params", "w", 2 * w)
    m.sow("intermediates", "x", x)
    return x * w + count.value


@pytest.mark.parametrize(
    "mutable",
    [True, False, ["params", "counts"], nn.DenyList("params"), nn.DenyList(["counts", "params"])],
    ids=str,
)
def test_mutable_takes_flaxs_filters(mutable):
    module = Compact(guarded)
    model, plain = jv.from_flax(module), module.init(KEY, X)
    results, state = calls(model, 2, X, mutable=mutable)
    for result in results:
        expected = module.apply(plain, X, mutable=mutable)
        chex.assert_trees_all_close(result, expected)
        plain = {kind: (expected[1] if mutable else {}).get(kind, plain[kind]) for kind in plain}
    chex.assert_trees_all_close(model.to_flax(state), plain)


def test_fp8_runs_forward_and_its_training_is_refused_by_name():
    module = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    model = jv.from_flax(module)
    (out,), state = calls(model, 1, X)
    np.testing.assert_allclose(out, jax.jit(module.apply)(model.to_flax(state), X), atol=1e-6)
    with pytest.raises(NotImplementedError, match=r"FP8 scales, such as 'model/Fp8"):
        jv.transform(jv.grad(lambda: model(X).sum())).apply(state)


class Block(nn.Module):
    train: bool
    axis: str | None = None

    @nn.compact
    def __call__(self, x, _=None):
        norm = nn.BatchNorm(not self.train, momentum=0.5, axis_name=self.axis)
        return jnp.tanh(norm(nn.Dense(2)(x))), None


STACKED = {"variable_axes": {"params": 1, "batch_stats": 1}, "split_rngs": {"params": True}}
LIFTED = {
    "jit": nn.jit(Block),
    "remat": nn.remat(Block),
    "scan of remat": nn.scan(nn.remat(Block), length=3, **STACKED),
    "vmap": nn.vmap(nn.jit(Block), in_axes=None, axis_size=3, **STACKED),
}


@pytest.mark.parametrize("lifted", LIFTED.values(), ids=LIFTED)
@pytest.mark.slow_after_first
def test_a_lifted_module_that_only_reads_its_statistics_can_be_exported(lifted, tmp_path):
    module = lifted(train=False)
    model = jv.from_flax(module)
    state = jv.transform(model).init(KEY, X)
    jv.export.save(tmp_path / "model", state, {"f": (lambda x: model(x)[0], X)})
    expected = module.apply(model.to_flax(state), X)[0]
    np.testing.assert_allclose(jv.export.load(tmp_path / "model")["f"](X), expected, atol=1e-6)


@pytest.mark.parametrize("replicas", [0, 4])
@pytest.mark.slow_after_first
def test_synchronised_batch_norm_trains_as_in_flax_with_and_without_a_strategy(replicas):
    strategy = mirrored(replicas) if replicas else jv.get_strategy()
    model = jv.from_flax(LIFTED["remat"](train=True, axis=mirrored(1).axis_name))
    optimizer = jv.optim.SGD(0.1)

    def train():
        batch = strategy.distribute_batch(X)
        strategy.run(optimizer.minimize, (lambda x: (model(x)[0] * x).mean(), batch))

    def plain_loss(params):
        variables = {**plain, "params": params}
        (y, _), stats = LIFTED["remat"](train=True).apply(variables, X, mutable="batch_stats")
        return (y * X).mean(), stats

    t = jv.transform(jv.with_creator(train, jv.creators.shard(lambda name: "kernel" in name)))
    state = t.init(KEY)
    plain = jax.device_get(model.to_flax(state))
    gradients, expected = jax.jit(jax.grad(plain_loss, has_aux=True))(plain["params"])
    expected["params"] = jax.tree.map(lambda w, g: w - 0.1 * g, plain["params"], gradients)
    trained = model.to_flax(jax.jit(t.apply)(state)[1])
    chex.assert_trees_all_close(*jax.device_get((trained, expected)), atol=1e-5)


def test_an_unknown_axis_name_is_explained():
    with pytest.raises(NameError, match="The replicas' axis is 'replica'"):
        jv.from_flax(Block(train=True, axis="batch"))(X)


def test_a_module_sees_its_partitioning_inside_a_replica(strategy):
    def body(m, x):
        box = m.param("w", nn.with_partitioning(nn.initializers.ones, ("model",)), 2, unbox=False)
        return x * box.value * len(box.names)

    module = Compact(body)
    out = strategy.run(jv.from_flax(module), (strategy.distribute_batch(X),))
    np.testing.assert_allclose(np.concatenate(out.values), module.apply(module.init(KEY, X), X))


def test_a_method_sees_the_state_that_another_made():
    class Counter(nn.Module):
        @nn.compact
        def __call__(self):
            self.variable("counts", "n", jnp.zeros, ()).value += 1

        def total(self):
            return self.get_variable("counts", "n", 0.0)

    module = Counter()
    jv.from_flax(module)()
    plain = module.apply(module.init(KEY), mutable=True)[1]
    assert jv.from_flax(module)(method="total") == module.apply(plain, method="total") == 2


def test_rngs_may_be_one_key_or_one_name():
    module = Compact(lambda m, *_: (0.0, jax.random.normal(m.make_rng("noise"))))
    assert jv.from_flax(module)(rngs=KEY)[1] == module.apply({}, rngs=KEY)[1]
    scanned = nn.scan(Compact, split_rngs={"params": False, "noise": True}, length=3)(module.body)
    assert len(set(jv.from_flax(scanned)(0.0, None, rngs="noise")[1].tolist())) == 3


def writing(start, value):
    def body(m, x):
        variable = m.variable("batch_stats", "v", lambda: start)
        if not m.is_initializing():
            variable.value = value(x)

    return jv.from_flax(Compact(body))


@pytest.mark.parametrize(
    ("start", "value", "error", "message"),
    [
        (0, jnp.mean, TypeError, "'model/v' a float32 value, but it holds int32"),
        (jnp.bfloat16(0), jnp.mean, TypeError, "'model/v' a float32 value, but it holds bfloat16"),
        (0.0, lambda x: x.sum() * 1j, TypeError, "'model/v' a complex64 value"),
        (np.zeros((2, 1)), lambda x: x[0], ValueError, r"'model/v' a value of shape \(2,\)"),
        ((0.0, 0.0), lambda x: (1.0, 1.0), TypeError, "'model/v' is not one array"),
    ],
)
def test_a_write_that_does_not_fit_is_refused(start, value, error, message, strategy):
    with pytest.raises(error, match=message):
        strategy.run(writing(start, value), (strategy.distribute_batch(X),))


def test_a_half_precision_statistic_is_averaged_before_it_is_rounded(strategy, store):
    rows = np.array([256, 1, 1, -256], jnp.bfloat16)
    strategy.run(writing(jnp.bfloat16(0), jnp.mean), (strategy.distribute_batch(rows),))
    assert store.state["model/v"] == rows.astype(float).mean()


def test_float64_statistics_stay_exact_and_narrowing_them_is_refused(store):
    with jax.enable_x64():
        x = jnp.asarray([1 + 1e-12])
        writing(np.float64(0), jnp.mean)(x)
        assert store.state["model/v"] == x[0]
        with jv.Store(), pytest.raises(TypeError, match="float64 value, but it holds float32"):
            writing(np.float32(0), jnp.mean)(x)


def test_state_that_init_does_not_make_is_refused():
    def body(m):
        m.variable("stats", "kept", jnp.zeros, ())
        if not m.is_initializing():
            m.sow("stats", "sown", 1.0)
            m.variable("stats", "late", jnp.zeros, ()).value += 1

    with pytest.raises(ValueError, match=r"made \['model/late'\]"):
        jv.from_flax(Compact(body))()


@pytest.mark.parametrize("given", [False, True])
def test_a_sown_value_that_the_module_reads_back_is_state(given):
    def body(module, x):
        module.sow("stats", "top", x.max(), reduce_fn=jnp.maximum, init_fn=lambda: 0.0)
        return x / module.get_variable("stats", "top")

    module = Compact(body)
    variables = module.init(KEY, X)
    model = jv.from_flax(module, variables=variables if given else None)
    for x in (X, 4 * X, X):
        expected, variables = module.apply(variables, x, mutable="stats")
        np.testing.assert_allclose(model(x), expected, rtol=1e-6)


def test_batch_norm_does_not_run_alone_under_an_axis_of_another_name():
    t = jv.transform(jv.from_flax(nn.BatchNorm(use_running_average=False, axis_name="replica")))
    with pytest.raises(NameError, match="replica"):
        jax.pmap(t.apply, "batch", in_axes=(None, 0))(t.init(KEY, X), X[None])


def test_only_an_unmapped_axis_gets_the_note_about_axes():
    norm = nn.BatchNorm(use_running_average=False, axis_name="batch")
    with pytest.raises(NameError, match="names an axis that nothing maps here"):
        jv.from_flax(norm, variables=norm.init(KEY, X))(X)
    with pytest.raises(NameError, match="misspelt") as raised:
        jv.from_flax(Compact(lambda *_: misspelt), "other")(X)  # noqa: F821
    assert "names an axis" not in str(getattr(raised.value, "__notes__", ""))
