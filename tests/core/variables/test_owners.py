"""Objects with a default name never share variables by accident."""

import copy
import linecache
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxvars as jv

KEY, ONES, ZEROS = jax.random.key(0), np.ones(4, int), np.zeros(4, int)
X = np.ones((1, 2), np.float32)


def refused(name):
    return pytest.raises(ValueError, match=f"Two objects are named '{name}'.*its own `name=`")


class Notebook(dict):
    """Runs cells as Jupyter does, and keeps every object that a cell ever made."""

    def __init__(self):
        super().__init__(jv=jv, nn=nn, nnx=nnx, np=np, X=X)
        self.kept = []

    def run(self, cell):
        name = f"<cell {hash(cell)}>"
        linecache.cache[name] = (len(cell), None, cell.splitlines(True), name)
        exec(compile(cell, name, "exec"), self)
        self.kept += self.values()


@pytest.mark.parametrize("wrap", [jv.function, lambda fn: fn], ids=["compiled", "eager"])
def test_a_second_metric_is_refused_and_the_first_keeps_its_totals(wrap):
    train, val = jv.metrics.Accuracy(), jv.metrics.Accuracy()
    wrap(train.update)(ONES, ONES)
    for use in (lambda: wrap(val.update)(ONES, ZEROS), val.result, val.reset):
        with refused("accuracy"):
            use()
    assert train.result() == 1


def test_two_metrics_are_refused_in_a_state_that_jitted_steps_pass_on():
    train, val = jv.metrics.Accuracy(), jv.metrics.Accuracy()
    training, validating = jv.transform(train.update), jv.transform(val.update)
    state = training.init(KEY, ONES, ONES)
    with refused("accuracy"):
        validating.init_from(state, KEY, ONES, ONES)
    for _ in range(2):
        _, state = jax.jit(training.apply)(state, ONES, ONES)
    for use in (lambda s: jax.jit(validating.apply)(s, ONES, ZEROS), val.result, val.reset):
        with refused("accuracy"):
            use(state)
    assert train.result(state) == val.result(pickle.loads(pickle.dumps(state))) == 1


def test_two_optimizers_may_each_go_on_from_the_same_initial_state():
    def step(optimizer):
        return jv.transform(lambda: optimizer.minimize(lambda: jv.variable(1.0, name="w") * 1))

    slow, fast = step(jv.optim.SGD(0.25)), step(jv.optim.SGD(0.5))
    state = slow.init(KEY)
    assert [float(t.apply(state)[1]["w"]) for t in (slow, fast)] == [0.75, 0.5]
    with refused("optimizer"):
        fast.apply(slow.apply(state)[1])


def test_objects_that_are_given_one_name_share_on_purpose():
    first, second = jv.metrics.Sum("sum"), jv.metrics.Sum("sum")
    first.update(1), second.update(2)
    assert first.result() == second.result() == 3


def test_a_metric_that_a_function_makes_starts_at_zero_in_each_call():
    def evaluate(predictions):
        accuracy = jv.metrics.Accuracy()
        jv.function(accuracy.update)(ONES, predictions)
        return accuracy.result()

    assert [evaluate(ONES), evaluate(ZEROS)] == [1, 0]


def test_an_optimizer_that_replaces_another_counts_from_zero(store):
    def train():
        w, optimizer = jv.variable(1.0, name="w"), jv.optim.Adam(0.1)
        for _ in range(2):
            optimizer.minimize(lambda: w**2)
        return w

    tx, w = optax.adam(0.1), 1.0
    slots = tx.init(w)
    for _ in range(2):
        update, slots = tx.update(2 * w, slots)
        w += update
    assert np.allclose([float(x) for x in (train(), train())], w, atol=1e-5)
    assert store.state["optimizer/iterations"] == 2


@pytest.mark.parametrize("wrap", [jv.function, lambda fn: fn], ids=["compiled", "eager"])
def test_an_optimizer_that_is_made_in_the_step_keeps_its_momentum(wrap):
    w = jv.variable(0.0, name="w")
    step = wrap(lambda x: jv.optim.SGD(1.0, momentum=0.5).minimize(lambda: w * x.mean()))
    step(np.ones(1)), step(np.ones(2))
    assert float(w) == -2.5


def test_an_eager_step_may_make_an_optimizer_and_use_it_at_several_places():
    w = jv.variable(0.0, name="w")

    def step():
        optimizer = jv.optim.SGD(1.0, accumulate=2)
        optimizer.minimize(lambda: w * 1)
        return int(optimizer.iterations)

    assert ([step() for _ in range(4)], float(w)) == ([0, 1, 1, 2], -2)


def test_metrics_from_one_factory_are_refused_in_a_state_that_was_trained_or_restored(tmp_path):
    def made():
        return jv.transform(jv.metrics.Accuracy().update)

    training = made()
    state = training.apply(training.init(KEY, ONES, ONES), ONES, ONES)[1]
    jv.checkpoint.save(tmp_path / "a", state)
    for used in (state, jv.checkpoint.restore(tmp_path / "a", training.init(KEY, ONES, ONES))):
        with refused("accuracy"):
            made().apply(used, ONES, ZEROS)


def test_optimizers_that_two_steps_make_are_refused():
    w = jv.variable(0.0, name="w")
    jv.function(lambda: jv.optim.SGD(1.0).minimize(lambda: w * 1))()
    with refused("optimizer"):
        jv.function(lambda: jv.optim.SGD(1.0).minimize(lambda: w * 2))()


def test_a_metric_that_is_made_in_the_step_can_be_read_through_another():
    jv.function(lambda: jv.metrics.Sum().update(3))()
    assert jv.metrics.Sum().result() == 3


def test_a_cell_can_be_run_again_and_what_it_replaced_then_refuses_to_run():
    notebook = Notebook()
    cell = "total = jv.metrics.Sum()\nadd = jv.function(total.update)\nadd({})"
    notebook.run(cell.format(1))
    old = notebook["add"]
    for amount in (1, 5):
        notebook.run(cell.format(amount))
        assert notebook["total"].result() == amount
    with refused("sum"):
        old(1)


def test_a_failed_call_leaves_the_earlier_objects_variables(store):
    def count(then):
        total = jv.metrics.Sum()
        jv.function(lambda: (total.update(2), jv.variable(7.0, name="w"), then()))()

    count(lambda: None)
    with pytest.raises(ZeroDivisionError):
        count(lambda: 1 / 0)
    assert jv.metrics.Sum("sum").result() == 2
    count(lambda: None)
    assert (jv.metrics.Sum("sum").result(), store.state["w"]) == (2, 7)


def test_a_successor_starts_anew_on_each_replica():
    strategy = jv.MirroredStrategy()
    rows = strategy.distribute_batch(np.arange(8))

    def count():
        total = jv.metrics.Sum()
        strategy.run(lambda x: (total.update(x), jv.metrics.Sum("all").update(x)), (rows,))
        return total.result(), jv.metrics.Sum("all").result()

    assert [count(), count()] == [(28, 28), (28, 56)]


def test_what_a_checkpoint_restored_is_kept_for_the_next_object(store, tmp_path):
    def count():
        total = jv.metrics.Sum()
        total.update(2)
        return total.result()

    count()
    jv.checkpoint.save(tmp_path / "a", store)
    jv.checkpoint.restore(tmp_path / "a", store)
    assert [count(), count()] == [4, 2]
    total = jv.metrics.Sum()
    total.update(1), jv.checkpoint.restore(tmp_path / "a", store), total.update(1)
    del total
    assert count() == 2


def test_a_report_on_a_step_neither_takes_a_name_nor_restarts_its_variables(store):
    w = jv.variable(1.0, name="w")
    jv.optim.SGD(0.25, momentum=0.5).minimize(lambda: w**2)
    for optimizer in (jv.optim.SGD(1.0), jv.optim.SGD(2.0)):
        jv.debug.update_paths(optimizer.minimize, lambda: w**2)
    assert store.state["optimizer/w/momentum"] == 2


def test_a_deep_copy_is_another_object():
    first = jv.metrics.Sum()
    first.update(1)
    with refused("sum"):
        copy.deepcopy(first).update(1)


def linear(seed):
    return nnx.Linear(2, 1, rngs=nnx.Rngs(seed))


WRAPPERS = {
    "nnx": lambda m: jv.from_flax(m),
    "linen": lambda m: jv.from_flax(nn.Dense(1), variables={"params": weights_of(m)}),
    "pytree": lambda m: lambda x: x @ jv.from_pytree(weights_of(m))["kernel"],
}


def weights_of(module):
    return nnx.to_pure_dict(nnx.state(module))


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_model_never_runs_with_the_weights_of_another(wrap):
    a, b = linear(0), linear(1)
    assert wrap(a)(X) == a(X)
    with refused("model"):
        wrap(b)(X)
    assert wrap(linear(0))(X) == wrap(nnx.clone(a))(X) == a(X)

    state = jv.transform(wrap(a)).init(KEY, X)
    with refused("model"):
        jv.transform(wrap(b)).init_from(state, KEY, X)
    assert jv.transform(wrap(b)).apply(state, X)[0] == a(X)


def test_a_trained_model_may_be_wrapped_again():
    model = jv.from_flax(linear(0))
    jv.optim.SGD(1.0).minimize(lambda: model(X).sum())
    assert np.allclose(jv.from_flax(model.to_flax())(X), linear(0)(X) - 3)


MODEL_CELL = """
net = nnx.Linear(2, 1, rngs=nnx.Rngs({}))
model, optimizer = jv.from_flax(net), jv.optim.SGD(1.0)
step = jv.function(lambda x: optimizer.minimize(lambda: model(x).sum()))
y = step(X)
"""


def test_a_cell_that_builds_other_weights_starts_from_those_unless_the_first_is_held():
    notebook = Notebook()
    for seed in (0, 1):
        notebook.kept.clear()
        notebook.run(MODEL_CELL.format(seed))
        assert np.allclose(notebook["y"], linear(seed)(X))
    teacher = notebook["model"]
    with refused("model"):
        notebook.run(MODEL_CELL.format(2))
    assert np.allclose(teacher(X), linear(1)(X) - 3)


class Net(nn.Module):
    train: bool = False
    use_bias: bool = True

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, self.use_bias)(x) + self.train


def test_a_linen_module_shares_with_itself_in_another_mode_but_not_with_a_twin():
    training = jv.from_flax(Net(train=True))
    assert jnp.allclose(training(X) - 1, jv.from_flax(Net(train=False))(X))
    for other in (Net(train=True), Net(train=True, use_bias=False), nn.Dense(1)):
        with refused("model"):
            jv.from_flax(other)(X)


def test_a_cell_that_wraps_a_linen_module_can_be_run_again():
    notebook, cell = Notebook(), "model = jv.from_flax(nn.Dense(1))\ny = model(X)"
    notebook.run(cell)
    first = notebook["y"]
    notebook.run(cell)
    assert notebook["y"] == first


def test_two_moving_averages_are_refused():
    first, second = jv.creators.MovingAverage(0.5), jv.creators.MovingAverage(0.9)
    jv.with_creator(lambda: jv.variable(0.0, name="a"), first)()
    with refused("ema"):
        jv.with_creator(lambda: jv.variable(0.0, name="b"), second)()


def test_a_second_recipe_is_refused_and_one_that_replaces_the_first_starts_anew():
    def fitted(centre):
        kmeans = jv.recipes.KMeans(1)
        jv.function(kmeans.step)(np.full((2, 1), centre, np.float32))
        return kmeans

    assert fitted(1).centres().item() == 1
    kept = fitted(5)
    assert kept.centres().item() == 5
    with refused("kmeans"):
        jv.recipes.KMeans(1).step(np.zeros((2, 1), np.float32))


def test_an_evaluator_may_have_a_metric_of_the_same_name_as_training():
    train, val = jv.metrics.Accuracy(), jv.metrics.Accuracy()
    t = jv.transform(train.update)
    state = t.apply(t.init(KEY, ONES, ONES), ONES, ONES)[1]
    data = jv.train.Dataset((ONES, ZEROS), 4)
    evaluate = jv.train.Evaluator(lambda rows, mask: val.update(*rows, mask), data, [val])
    assert (evaluate(state), train.result(state)) == ({"accuracy": 0}, 1)
