"""NNX's hooks, transformations and graphs, side by side with plain Flax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxvars as jv
from tests.helpers import KEY, mirrored

pytestmark = pytest.mark.filterwarnings("ignore:Variable hooks", "ignore::DeprecationWarning")

X = np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32)


class Holder(nnx.Module):
    """A module with these attributes, whose call is `body(self, *args)`."""

    def __init__(self, body, **attributes):
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, nnx.data(value))

    def __call__(self, *args):
        return self.body(self, *args)


class Count(nnx.Variable):
    pass


class Doubled(nnx.Param):
    def get_value(self, **kwargs):
        return 2 * super().get_value(**kwargs)


def values(module):
    return jax.device_get(jax.tree.leaves(nnx.state(module)))


def double(_, value):
    return 2 * value


@pytest.mark.parametrize(
    "make",
    [
        lambda one: nnx.Param(one, on_get_value=double),
        lambda one: nnx.Param(one, on_set_value=double),
        lambda one: nnx.Param(one, on_create_value=double, on_get_value=double),
        Doubled,
    ],
    ids=["get", "set", "create", "subclass"],
)
def test_a_hooked_parameter_reads_and_trains_as_in_flax(make, store):
    module = Holder(lambda m: m.w[...] ** 2, w=make(jnp.ones(())))
    model, plain, optimizer = jv.from_flax(module), nnx.clone(module), jv.optim.SGD(0.01)
    assert [model() for _ in range(3)] == [plain()] * 3
    optimizer.minimize(model)
    gradients = nnx.grad(lambda m: m())(plain)
    (expected,) = (w - 0.01 * g for w, g in zip(values(plain), values(gradients), strict=True))
    np.testing.assert_allclose(store.state["model/w"], expected, rtol=1e-6)
    np.testing.assert_allclose(values(model.to_flax()), [expected], rtol=1e-6)


def bump(m, *_):
    m.n[...] += 1
    return m.n[...]


@pytest.mark.parametrize(
    "options", [{"on_get_value": double, "on_set_value": lambda _, x: x + 10}, {"ref": True}]
)
def test_hooks_run_once_for_each_of_the_modules_own_reads_and_writes(options, runner):
    module = Holder(bump, n=Count(jnp.ones(()), **options))
    model, plain = jv.from_flax(module), nnx.clone(module)
    step = runner(model)
    assert [step() for _ in range(3)] == [plain() for _ in range(3)]
    assert model.to_flax(step.state).n[...] == plain.n[...]


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(2, 2, rngs=rngs)
        self.norm = nnx.BatchNorm(2, use_running_average=True, momentum=0.5, rngs=rngs)
        self.table, self.factor = jnp.arange(2.0), jnp.float32(3)

    def __call__(self, x):
        return jnp.tanh(self.norm(self.linear(x)) * self.factor + self.table)


def run(layer, x):
    return layer(x)


def layers(axis):
    return jax.tree.map(lambda x: jnp.stack([x, 2 * x, 3 * x], axis), Layer(nnx.Rngs(0)))


def scanned(layer, x):
    return nnx.scan(nnx.remat(run), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(layer, x)


def mapped(layer, x):
    return nnx.vmap(nnx.jit(run), in_axes=(-1, None))(layer, x).mean(0)


def looped(layer, x):
    def body(_, carry):
        return carry[0], nnx.jit(run)(*carry)

    return nnx.fori_loop(0, 2, body, (layer, x))[1]


def branched(layer, x):
    return nnx.cond(x.sum() > 0, nnx.remat(run), lambda layer, x: -layer(x), layer, x)


TRANSFORMS = {
    "remat": nnx.remat(run),
    "jit": nnx.jit(run),
    "scan": scanned,
    "vmap": mapped,
    "fori_loop": looped,
    "cond": branched,
}


def transformed(name):
    axis = {"scan": 0, "vmap": -1}.get(name)
    layer = Layer(nnx.Rngs(0)) if axis is None else layers(axis)
    return Holder(lambda m, x: TRANSFORMS[name](m.layer, x), layer=layer)


@pytest.mark.parametrize("name", ["remat", "jit", "scan", "vmap"])
@pytest.mark.slow_after_first
def test_a_transformation_that_only_reads_works_with_creators_and_export(name, tmp_path):
    module, average = transformed(name), jv.creators.MovingAverage(0.5)
    model, expected = jv.from_flax(module), nnx.jit(run)(module, X)
    rounded = nnx.clone(module)
    nnx.update(rounded, jax.tree.map(jnp.bfloat16, nnx.state(module, nnx.Param)))

    def averaged(x):
        with average.scope():
            return model(x)

    def result(fn, declare=None):
        state = jv.transform(declare or fn).init(KEY, X)
        return jax.jit(jv.transform(fn).apply)(state, X)[0], state

    narrow, _ = result(jv.with_creator(model, jv.creators.cast("bfloat16")))
    np.testing.assert_allclose(narrow, nnx.jit(run)(rounded, X), atol=1e-6)
    adapted, _ = result(jv.with_creator(model, jv.creators.LoRA(1)))
    shadowed, state = result(averaged, jv.with_creator(model, average))
    jv.export.save(tmp_path / "model", state, {"f": (model, X)})
    for out in (adapted, shadowed, jv.export.load(tmp_path / "model")["f"](X)):
        np.testing.assert_allclose(out, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["scan", "vmap", "fori_loop", "cond"])
def test_a_write_under_a_transformation_is_kept(name):
    # The cast refuses any write to a parameter, so those must count as only read.
    module = transformed(name)
    module.layer.train()
    model, plain = jv.from_flax(module), nnx.clone(module)
    t = jv.transform(jv.with_creator(model, jv.creators.cast("float32")))
    out, state = jax.jit(t.apply)(t.init(KEY, X), X)
    np.testing.assert_allclose(out, nnx.jit(run)(plain, X), atol=1e-5)
    chex.assert_trees_all_close(values(model.to_flax(state)), values(plain), atol=1e-5)


def test_reads_and_writes_are_told_apart_under_jaxs_new_remat():
    module = Holder(nnx.remat(lambda m: m.w[...] * bump(m)), w=nnx.Param(2.0), n=Count(0.0))
    model = jv.with_creator(jv.from_flax(module), jv.creators.cast("bfloat16"))
    was_on = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        assert [model(), model()] == [2, 4]
    finally:
        jax.config.update("jax_remat3", was_on)


def test_moving_values_between_variables_is_a_write():
    def swap(m):
        a, b = m.a[...], m.b[...]
        m.a[...], m.b[...], m.square[...] = b, a, m.square[...].T

    def body(m):
        nnx.fori_loop(0, 3, lambda _, m: (nnx.jit(swap)(m), m)[1], m)

    module = Holder(body, a=Count(X[0]), b=Count(X[1]), square=Count(X[:2]))
    model, plain = jv.from_flax(module), jax.tree.map(jnp.asarray, module)
    model(), plain()
    chex.assert_trees_all_equal(values(model.to_flax()), values(plain))


def test_synchronised_batch_norm_runs_without_a_strategy():
    model = jv.from_flax(nnx.BatchNorm(2, axis_name=mirrored(1).axis_name, rngs=nnx.Rngs(0)))
    plain = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(jv.function(model)(X), nnx.jit(run)(plain, X), atol=1e-6)
    chex.assert_trees_all_close(values(model.to_flax()), values(plain), atol=1e-6)


def test_accumulated_training_of_a_rematerialised_model_matches_flax(strategy):
    module = transformed("remat")
    module.layer.train()
    plain, module.layer.norm.axis_name = nnx.clone(module), strategy.axis_name
    model, optimizer = jv.from_flax(module), jv.optim.SGD(0.1, accumulate=2)

    def train(x):
        batch = strategy.distribute_batch(x)
        strategy.run(optimizer.minimize, (lambda x: (model(x) * x).mean(), batch))

    creators = jv.creators.shard("model/layer/linear"), jv.creators.cast("float32")
    t = jv.transform(jv.with_creator(jv.with_creator(train, creators[1]), creators[0]))
    state, apply, gradients = t.init(KEY, X), jax.jit(t.apply), []
    gradient = nnx.jit(nnx.grad(lambda m, x: (m(x) * x).mean()))
    for x in (X, X**2):
        state = apply(state, x)[1]
        gradients.append(gradient(plain, x))
    params = nnx.state(plain, nnx.Param)
    nnx.update(plain, jax.tree.map(lambda w, a, b: w - 0.05 * (a + b), params, *gradients))
    chex.assert_trees_all_close(values(model.to_flax(state)), values(plain), atol=1e-5)


def test_a_shared_variable_is_one_variable_also_when_it_is_an_argument():
    w = nnx.Param(jnp.asarray(3.0))
    inner = Holder(lambda m: m.w[...], w=w)
    module = Holder(lambda m, part: m.a[...] * m.inner() * part(), a=w, inner=inner)
    model = jv.from_flax(module)
    (expected,) = values(nnx.grad(lambda m: m(m.inner))(module))
    assert jv.grad(lambda: model(inner))() == {"model/a": expected}


def test_a_change_to_an_argument_reaches_it_or_is_refused():
    def counter():
        return Holder(bump, n=Count(jnp.zeros(())))

    def twice(call):
        other = counter()
        return call(other), call(other)

    module = Holder(lambda _, other: other())
    model = jv.from_flax(module)
    assert jv.function(lambda: twice(model))() == twice(module) == (1, 2)
    with pytest.raises(ValueError, match="'n' in an argument of 'model', and that change would"):
        model(counter())
    returning = jv.from_flax(Holder(lambda _, other: (other(), other)))
    assert returning(counter())[1].n[...] == 1


def test_sown_values_are_captured_and_perturbations_apply(store):
    def body(m, x):
        m.sow(nnx.Intermediate, "sum", x.sum(), reduce_fn=jnp.add, init_fn=lambda: 0.0)
        return m.perturb("zero", x) + m.perturb("shift", x)

    module = Holder(body, shift=nnx.Perturbation(jnp.ones(2)))
    model, capturing = jv.from_flax(module), nnx.capture(Holder.__call__, nnx.Intermediate)
    for x in (X, X[:3]):
        np.testing.assert_allclose(model(x), nnx.clone(module)(x))
        sown = model(x, method=capturing)[1]
        chex.assert_trees_all_close(values(sown), values(capturing(nnx.clone(module), x)[1]))
    assert not [name for name in store.state if name.startswith("model")]


def test_a_method_may_be_bound_or_a_submodule():
    module = transformed("jit")
    model = jv.from_flax(module)
    for method in (module.__call__, "layer"):
        np.testing.assert_allclose(model(X, method=method), module.layer(X), atol=1e-6)


def test_a_module_may_use_jaxvars_itself():
    def body(m):
        jv.get_variable("calls", (), jnp.int32).assign_add(1)
        return bump(m)

    t = jv.transform(jv.from_flax(Holder(body, n=Count(jnp.zeros(())))))
    _, state = t.apply(t.init(KEY))
    assert state["calls"] == state["model/n"] == 1


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"n": Count(None)}, ValueError, "added or removed 'model/n'"),
        ({"n": Count({"a": 0.0})}, TypeError, "'model/n' is not one array"),
        ({"n": Count(0)}, TypeError, "'model/n' a float32 value, but it holds int32"),
        ({"n": Count(np.int64(2**40))}, OverflowError, "'model/n' holds int32"),
        ({"n": nnx.Intermediate(0.0)}, AttributeError, "'n' is an `nnx.Intermediate`"),
        ({"é": Count(0.0), "ü": Count(0.0)}, ValueError, "would both be named 'model/_'"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(attributes, error, message):
    module = Holder(lambda m: m.n.set_value(jnp.float32(0.5)), **attributes)
    with pytest.raises(error, match=message):
        jv.from_flax(module)()


LAGGING = {
    "scan": lambda pair: jax.lax.fori_loop(0, 3, lambda _, c: (c[1], c[1] + 1), pair),
    "while": lambda pair: jax.lax.fori_loop(0, jnp.int32(3), lambda _, c: (c[1], c[1] + 1), pair),
}


@pytest.mark.parametrize("loop", LAGGING)
def test_a_carry_that_trails_another_counts_as_changed(loop):
    class Trailing(nnx.Module):
        def __init__(self):
            self.v = nnx.Variable(jnp.float32(1))

        def __call__(self):
            start = self.v[...]
            self.v[...] = LAGGING[loop]((start, start))[0]
            return self.v[...]

    model, plain = jv.from_flax(Trailing()), Trailing()
    assert [model() for _ in range(3)] == [plain() for _ in range(3)] == [3, 5, 7]
