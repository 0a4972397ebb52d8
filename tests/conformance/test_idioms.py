"""Replays TensorFlow's everyday idioms, which `tests/data/record_idioms.py` recorded."""

import copy
import json
import pathlib
import pickle
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.conformance.scope_programs import PROGRAMS, observations, squares
from tests.helpers import KEY, mirrored

RECORDED = json.loads(
    (pathlib.Path(__file__).parents[1] / "data/tensorflow_idioms.json").read_text()
)
X, Y, KERNEL, TABLE = (np.float32(RECORDED["inputs"][x]) for x in ("x", "y", "kernel", "table"))

API = types.SimpleNamespace(
    variable_scope=jv.variable_scope,
    get_variable_scope=jv.get_variable_scope,
    name_scope=jv.name_scope,
    get_variable=jv.get_variable,
    variable=jv.variable,
    template=jv.template,
    collection=jv.collection,
    constant=jax.nn.initializers.constant,
    value=lambda variable: variable.read_value(),
    penalty=jv.regularization_loss,
    AUTO_REUSE="auto",
    GLOBAL="global",
    LOCAL="local",
)

#: Our own results, where they differ from TensorFlow's by design.
DIFFERENT = {
    # Such a scope is entered with "auto", so that code written for its name alone still runs.
    "a_scope_made_with_reuse": ["a/w", "a/w", "a/new"],
    "entered_again_in_a_reusing_scope": ["a/w", "a/new", "a/w"],
    # Default names start again in a scope that is entered again, unless it is the current one.
    "default_names_in_an_outer_scope_entered_again": ["a/layer", "a/layer"],
    # A scope matches whole parts of a name.
    "a_scope_that_starts_anothers_name": [1, 10.0],
    # A template's name gets no suffix, so the second declares what exists.
    "two_templates_of_one_name": ["dense/w", "refused"],
}
#: A transformation gives a repeated `default_name` no suffix.
NUMBERED = {
    "default_names_in_a_scope_entered_again": ["a/layer/w", "refused"],
    "default_names_in_the_current_scope_entered_again": ["a/layer"] * 4,
    "towers_number_their_layers_alike": ["layer/w", "refused"],
}

RULES = {
    "sgd": lambda **options: jv.optim.SGD(0.1, **options),
    "momentum": lambda **options: jv.optim.SGD(0.1, 0.9, **options),
    "nesterov": lambda **options: jv.optim.SGD(0.1, 0.9, nesterov=True, **options),
    "adagrad": lambda **options: jv.optim.Adagrad(0.1, **options),
    "rmsprop": lambda **options: jv.optim.RMSProp(0.1, **options),
    "centered": lambda **options: jv.optim.RMSProp(0.1, momentum=0.5, centered=True, **options),
    "adam": lambda **options: jv.optim.Adam(0.1, epsilon=1e-3, **options),
}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def observed(name, call):
    """A program's observations, when `call` runs it. Arrays leave a trace as its results."""
    seen = []

    def run():
        leaves, structure = jax.tree.flatten(observations(PROGRAMS[name], API))
        seen[:] = leaves, structure
        return {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

    arrays, (leaves, structure) = call(run), seen
    return structure.unflatten(
        arrays[i].tolist() if i in arrays else x for i, x in enumerate(leaves)
    )


def test_every_program_is_recorded_and_every_difference_is_one():
    assert PROGRAMS.keys() == RECORDED["scopes"].keys()
    for name, ours in (DIFFERENT | NUMBERED).items():
        assert ours != RECORDED["scopes"][name]


@pytest.mark.parametrize("name", PROGRAMS)
def test_scopes_in_a_store(name):
    assert observed(name, lambda run: run()) == DIFFERENT.get(name, RECORDED["scopes"][name])


@pytest.mark.parametrize("name", PROGRAMS)
def test_scopes_in_apply(name):
    def call(run):
        transformed = jv.transform(run)
        return transformed.apply(transformed.init(KEY))[0]

    assert observed(name, call) == (DIFFERENT | NUMBERED).get(name, RECORDED["scopes"][name])


def test_a_scope_is_still_the_string_of_its_name():
    with jv.variable_scope("a"), jv.variable_scope("b") as scope:
        jv.get_variable("w", ())
    assert scope == "a/b"
    assert {"a/b": 1}[scope] == 1
    assert (f"{scope}/w", scope + "/w", scope.split("/")) == ("a/b/w", "a/b/w", ["a", "b"])
    assert (repr(scope), json.dumps(scope)) == ("'a/b'", '"a/b"')
    assert [v.name for v in jv.collection("global", scope)] == ["a/b/w"]
    with jv.variable_scope("c"):
        for twin in (copy.deepcopy(scope), pickle.loads(pickle.dumps(scope))):
            with jv.variable_scope(twin, reuse=True):
                assert jv.get_variable("w").name == "a/b/w"
        with jv.variable_scope(scope + "_2"):
            assert jv.get_variable("w", ()).name == "c/a/b_2/w"


def test_a_checkpoint_with_a_doubled_name_gets_the_rename_that_restores_it(store, tmp_path):
    def model():
        with jv.variable_scope("a"):
            with jv.variable_scope("b") as scope:
                jv.get_variable("v", ())
            with jv.variable_scope(scope):
                jv.get_variable("w", ())

    jv.variable(1.0, name="a/b/v"), jv.variable(2.0, name="a/a/b/w")
    jv.checkpoint.save(tmp_path / "old", store)
    like = jv.transform(model).init(KEY)
    with pytest.raises(ValueError, match=r"rename=\{'a/a/b': 'a/b'\}"):
        jv.checkpoint.restore(tmp_path / "old", like)
    state = jv.checkpoint.restore(tmp_path / "old", like, rename={"a/a/b": "a/b"})
    assert dict(state) == {"a/b/v": 1, "a/b/w": 2}


def test_reuse_at_the_top_lasts_for_one_call_or_one_store():
    def model():
        jv.get_variable("w", ())
        jv.get_variable_scope().reuse_variables()

    model()
    transformed = jv.transform(model)
    assert list(transformed.init(KEY)) == list(transformed.init(KEY)) == ["w"]
    with jv.Store():
        assert jv.get_variable("new", ()).name == "new"


def regularized(x):
    with jv.variable_scope("dense", reuse="auto", regularizer=lambda w: 0.1 * (w**2).sum()):
        kernel = jv.get_variable("kernel", initializer=KERNEL)
        bias = jv.get_variable("bias", (2,), initializer=1.0, regularizer=lambda b: abs(b).sum())
    return x @ kernel + bias


def test_penalties_have_tensorflows_gradients():
    regularized(X)
    gradients = jv.grad(jv.regularization_loss)()
    assert_close(gradients["dense/kernel"], RECORDED["regularized"]["gradients"][0])
    assert_close(gradients["dense/bias"], RECORDED["regularized"]["gradients"][1])


@pytest.mark.parametrize(
    ("runner", "replicas", "aggregation"),
    [("jit", 1, "mean"), ("jit", 4, "mean"), ("function", 4, "mean"), ("apply", 2, "sum")],
    indirect=["runner"],
)
def test_regularized_training_on_replicas_with_different_rows(runner, replicas, aggregation):
    strategy, optimizer = mirrored(replicas), jv.optim.SGD(0.1, gradient_aggregation=aggregation)

    def loss(x, y):
        predictions = (regularized(x) + regularized(x)) / 2
        whole = ((predictions - y) ** 2).mean() + jv.regularization_loss()
        return whole / replicas if aggregation == "sum" else whole

    def step():
        losses = strategy.run(optimizer.minimize, (loss, *strategy.distribute_batch((X, Y))))
        return strategy.reduce(aggregation, losses)

    train = runner(step)
    assert_close([train() for _ in range(3)], RECORDED["regularized"]["losses"])
    assert_close(train.state["dense/kernel"], RECORDED["regularized"]["kernel"])


@pytest.mark.parametrize("way", ["eager", "function", "apply"])
def test_variables_that_a_store_declared_keep_their_penalties(way, store):
    kernel = jv.variable(KERNEL, name="kernel", regularizer=lambda w: 0.1 * (w**2).sum())
    bias = jv.variable(np.ones(2, np.float32), name="bias", regularizer=lambda b: abs(b).sum())
    optimizer = jv.optim.SGD(0.1)

    def step():
        return optimizer.minimize(
            lambda: ((X @ kernel + bias - Y) ** 2).mean() + jv.regularization_loss()
        )

    if way == "apply":
        train = jv.transform(step)
        state = train.init_from(store.state, KEY)
        losses = jax.lax.scan(lambda state, _: train.apply(state)[::-1], state, length=3)[1]
    else:
        train = jv.function(step) if way == "function" else step
        losses = [train() for _ in range(3)]
    assert_close(losses, RECORDED["regularized"]["losses"])


def test_a_compiled_penalty_includes_a_variable_that_is_declared_later():
    penalty = jv.function(jv.regularization_loss)
    jv.variable([1.0, 2.0], name="a", regularizer=squares)
    assert penalty() == 2.5
    jv.variable([2.0], name="b", regularizer=squares)
    assert penalty() == 4.5


def test_creators_see_a_regularizer_only_when_there_is_one_and_may_change_it():
    seen = {}

    def exempt(next_creator, **kwargs):
        seen[kwargs["name"]] = kwargs.get("regularizer", "absent")
        if kwargs["name"] == "exempt":
            del kwargs["regularizer"]
        return next_creator(**kwargs)

    with jv.variable_creator_scope(exempt):
        jv.variable([1.0], name="plain"), jv.get_variable("got", (1,))
        jv.variable([1.0], name="none", regularizer=None)
        jv.variable([2.0], name="given", regularizer=squares)
        jv.variable([8.0], name="exempt", regularizer=squares)
        with jv.variable_scope("scope", regularizer=squares):
            jv.get_variable("w", initializer=[4.0])
    expected = {"plain": "absent", "got": "absent", "none": None}
    assert seen == expected | dict.fromkeys(["given", "exempt", "scope/w"], squares)
    assert jv.regularization_loss() == 2 + 8


def test_a_state_takes_tensorflows_collection_keys(store):
    observations(PROGRAMS["collections_by_key_and_scope"], API)
    for key, scope, names in RECORDED["scopes"]["collections_by_key_and_scope"]:
        if scope is None:
            assert sorted(store.state.collection(key)) == names


def test_an_exception_from_a_template_keeps_its_type_and_says_where_it_was_defined():
    broken, line = jv.template("broken", lambda: {}["key"]), sys._getframe().f_lineno
    with pytest.raises(LookupError) as caught:
        broken()
    assert caught.type.__name__ == RECORDED["template_error"]["type"]
    (note,) = caught.value.__notes__
    assert "'broken'" in note
    assert f"test_idioms.py:{line}" in note


def test_numpy_gives_a_copy():
    variable = jv.variable([[1, 2]], dtype="int16")
    before = variable.numpy()
    variable.assign_add([[1, 1]])
    variable.numpy()[:] = 0
    assert type(before) is np.ndarray
    found = {"dtype": before.dtype, "before": before.tolist(), "after": variable.numpy().tolist()}
    assert found == RECORDED["numpy"]


@pytest.mark.parametrize("axis", [0, 1])
def test_gather(axis):
    strategy, case = mirrored(2), RECORDED["gather"]

    def gather():
        parts = strategy.distribute_values(list(np.int32(case["parts"])))
        return strategy.gather({"x": strategy.run(lambda x: x, (parts,))}, axis)["x"]

    assert gather().tolist() == jv.function(gather)().tolist() == case["by_axis"][axis]


@pytest.mark.parametrize("rule", RECORDED["slots"])
def test_an_optimizer_lists_its_own_slots(rule):
    optimizer, case = RULES[rule](), RECORDED["slots"][rule]
    variables = [jv.variable(KERNEL, name="dense/kernel"), jv.variable([1.0], name="bias")]
    gradients = {v.name: np.ones(v.shape, np.float32) for v in variables}
    jv.function(lambda: jv.optim.Adam(name="optimizer_2").apply_gradients(gradients))()
    assert optimizer.get_slot_names() == case["before"]
    jv.function(lambda: optimizer.apply_gradients(gradients))()
    assert optimizer.get_slot_names() == case["names"]
    assert sorted(list(v.shape) for v in optimizer.variables() if v.shape) == case["shapes"]
    slots = {optimizer.get_slot(v, slot).name for v in variables for slot in case["names"]}
    assert {v.name for v in optimizer.variables()} >= {"optimizer/iterations", *slots}


def test_a_gradient_of_none_leaves_its_variable_and_its_slots():
    a, b = jv.variable([1.0], name="a"), jv.variable([2.0], name="b")
    optimizer, one, values = jv.optim.Adam(0.1, epsilon=1e-7), np.ones(1, np.float32), []
    for of_a, of_b in [(one, one), (one, None), (None, -one), (one, one)]:
        optimizer.apply_gradients({"a": of_a, "b": of_b})
        values.append([a.numpy(), b.numpy()])
    assert_close(values, RECORDED["none_gradients"]["values"])
    with pytest.raises(ValueError, match="nothing to apply") as caught:
        optimizer.apply_gradients({"a": None, "b": None})
    assert caught.type.__name__ == RECORDED["none_gradients"]["all_none"]


@pytest.mark.parametrize("count", ["none", "function", "variable", "argument"])
def test_moving_averages_with_a_count_and_of_a_chosen_non_trainable(count, store):
    counts = {"function": jv.global_step, "variable": jv.global_step()}
    average = jv.creators.MovingAverage(0.6, num_updates=counts.get(count), non_trainables="mean")
    with jv.variable_creator_scope(average):
        variables = [jv.variable(1.0, name="w"), jv.variable(-2.0, name="mean", trainable=False)]
        jv.variable(0.0, name="unchosen", trainable=False)

    @jv.function
    def step():
        jv.global_step().assign_add(4)
        for variable in variables:
            variable.assign(variable * 2)
        average.update(jv.global_step() if count == "argument" else None)
        with average.scope():
            return [variable.read_value() for variable in variables]

    expected = RECORDED["averages"]["plain" if count == "none" else "counted"]
    assert_close([step() for _ in expected], expected)
    assert sorted(store.state.collection("moving_average")) == ["ema/mean", "ema/w"]


@pytest.mark.parametrize("case", RECORDED["cosine"], ids=lambda case: str(case["arguments"]))
def test_cosine_decay_with_a_warm_up(case):
    schedule = jv.optim.schedules.cosine_decay(0.01, 10, **case["arguments"])
    assert_close(jax.jit(jax.vmap(schedule))(np.arange(len(case["values"]))), case["values"])


def test_kmeans_scores_are_scikit_learns_squared_distances():
    kmeans = jv.recipes.KMeans(2, init=RECORDED["scores"]["centres"])
    step = jv.function(kmeans.step)
    for _ in range(8):
        step(X)
    assert_close(jv.function(kmeans.scores)(X), RECORDED["scores"]["fitted"])


def test_cosine_scores_are_scipys_distances():
    kmeans = jv.recipes.KMeans(2, init=RECORDED["scores"]["centres"], distance="cosine")
    assert_close(jv.function(kmeans.scores)(X), RECORDED["scores"]["cosine"])


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_mixture_scores_are_scipys_weighted_log_densities(covariance):
    case = {name: np.float32(value) for name, value in RECORDED["scores"].items()}
    spreads = case["covariances"] if covariance == "full" else case["covariances"].diagonal(0, 1, 2)
    start = case["weights"], case["centres"], spreads
    mixture = jv.recipes.GaussianMixture(2, covariance=covariance, init=start)
    assert_close(jv.function(mixture.scores)(X), case[covariance])


@pytest.mark.parametrize("name", RECORDED["average_loss"])
def test_the_manuals_recipe_for_compute_average_loss(name):
    case, strategy = RECORDED["average_loss"][name], mirrored(2)
    rows, optimizer = case["rows"], jv.optim.SGD(1.0, gradient_aggregation="sum")
    weights = np.ones(rows, np.float32) if case["weights"] is None else np.float32(case["weights"])
    batch, mask = strategy.pad_batch((X[:rows], Y[:rows], weights))

    def loss(x, y, weights, mask):
        losses = (x @ jv.get_variable("kernel", initializer=KERNEL) - y) ** 2
        losses = losses if case["is_2d"] else losses[:, :1]
        weights = (weights * mask)[:, None]
        size = case["global_batch_size"] or len(losses) * strategy.num_replicas_in_sync
        return (losses * weights).sum() / size, jv.global_mean(losses, weights)

    def step():
        arguments = (loss, *strategy.distribute_batch((*batch, mask)))
        shares, means = strategy.run(optimizer.minimize, arguments, {"has_aux": True})
        return strategy.reduce("sum", shares), strategy.reduce("mean", means)

    train = jv.transform(step)
    (total, global_mean), state = jax.jit(train.apply)(train.init(KEY))
    assert_close(total, case["loss"])
    assert_close(KERNEL - state["kernel"], case["gradient"])
    assert jnp.isclose(global_mean, case["loss"], rtol=1e-3) == (name == "plain")


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("rule", RECORDED["lazy"])
def test_only_lazy_rules_follow_tensorflows_gather_and_pytorchs_sparse_adam(rule, lazy):
    table, optimizer = jv.variable(TABLE, name="table"), RULES[rule](lazy=lazy)

    @jv.function
    def step(ids):
        optimizer.minimize(lambda: ((table[ids] - 1) ** 2).sum())
        return table.read_value()

    values = [step(np.int32(ids)) for ids in RECORDED["inputs"]["ids"]]
    if lazy:
        assert_close(values, RECORDED["lazy"][rule])
    else:
        assert not np.allclose(values, RECORDED["lazy"][rule], atol=1e-3)
