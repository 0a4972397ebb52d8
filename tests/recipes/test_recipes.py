"""k-means, mixtures and WALS, against scikit-learn and NumPy."""

import ast
import pathlib

import jax
import numpy as np
import pytest
import sklearn.cluster
import sklearn.mixture
from sklearn.datasets import load_digits, load_wine
from sklearn.preprocessing import normalize

import jaxvars as jv
from jaxvars._command.cli import main
from jaxvars.recipes import WALS, GaussianMixture, KMeans
from tests.train.commands import read, train

RNG = np.random.default_rng(0)
WINE = load_wine().data  # 178 rows, in units that differ a thousandfold.


@pytest.mark.parametrize("far", [0, 2], ids=["sound start", "empty clusters"])
@pytest.mark.slow_after_first
def test_full_batch_kmeans_matches_scikit_learn(run, far):
    start = np.concat([WINE[: 5 - far], 1e4 + np.zeros((far, 13))])
    kmeans = KMeans(5, init=start, tolerance=0)
    inertias, states = run(kmeans.step, (WINE,), 30, pad=True)
    expected = sklearn.cluster.KMeans(5, init=start, n_init=1, tol=0).fit(WINE)
    found = np.asarray(kmeans.centres(states[-1]))
    np.testing.assert_allclose(np.sort(found, 0), np.sort(expected.cluster_centers_, 0), rtol=1e-4)
    assert inertias[-1] == pytest.approx(expected.inertia_, rel=1e-5)
    assert not kmeans.converged(states[2])


@pytest.mark.parametrize("cosine", [False, True])
def test_mini_batch_kmeans_keeps_running_means(run, cosine):
    x = RNG.normal(size=(40, 3)) * RNG.uniform(0.1, 9, (40, 1))
    kmeans = KMeans(3, init=x[:3], mini_batch=True, distance="cosine" if cosine else "euclidean")

    def step(batches):
        return kmeans.step(batches[:, jv.global_step().assign_add(1) - 1])

    losses, states = run(step, (x.reshape(8, 5, 3),), 5)
    unit = normalize if cosine else np.array
    centres, counts = unit(x[:3]), np.zeros(3)
    for batch, loss, state in zip(x.reshape(8, 5, 3).swapaxes(0, 1), losses, states, strict=True):
        distances = ((unit(batch)[:, None] - centres) ** 2).sum(2) / (2 if cosine else 1)
        for row, label in zip(unit(batch), distances.argmin(1), strict=True):
            counts[label] += 1
            centres[label] += (row - centres[label]) / counts[label]
        centres = unit(centres)
        assert loss == pytest.approx(distances.min(1).sum(), rel=1e-4)
        np.testing.assert_allclose(kmeans.centres(state), centres, atol=1e-4)


@pytest.mark.parametrize("init", ["random", "k-means++"])
@pytest.mark.slow
def test_a_drawn_start_is_the_same_on_any_replicas_and_the_best_one_is_kept(run, init):
    kmeans = KMeans(4, init=init, starts=3)
    inertias, states = run(kmeans.step, (WINE,), 3, pad=True)
    t = jv.transform(kmeans.step)
    alone, state = jax.jit(t.apply)(t.init(jax.random.key(0), 0 * WINE), WINE)
    np.testing.assert_allclose(states[0]["kmeans/centres"], state["kmeans/centres"], rtol=1e-4)
    assert inertias[0] == pytest.approx(float(alone), rel=1e-5)
    each = [
        ((WINE[:, None] - c) ** 2).sum(2).min(1).sum()
        for c in np.array(states[1]["kmeans/centres"])
    ]
    assert len(set(each)) > 1
    assert inertias[2] == pytest.approx(min(each), rel=1e-5)


@pytest.mark.parametrize("covariance", ["full", "diagonal"])
@pytest.mark.slow_after_first
def test_a_mixture_matches_scikit_learn(run, covariance):
    full, variances = covariance == "full", np.tile(WINE.var(0), (3, 1))
    shaped = (lambda v: v[:, None] * np.eye(13)) if full else np.array
    weights, means = np.array([0.2, 0.3, 0.5]), WINE[[0, 70, 170]]
    mixture = GaussianMixture(3, covariance=covariance, init=(weights, means, shaped(variances)))
    losses, states = run(mixture.step, (WINE,), 9, pad=True)
    expected = sklearn.mixture.GaussianMixture(
        3,
        covariance_type="full" if full else "diag",
        weights_init=weights,
        means_init=means,
        precisions_init=shaped(1 / variances),
        max_iter=8,
        tol=0,
    )
    with pytest.warns(UserWarning, match="did not converge"):
        expected.fit(WINE)
    assert -losses[8] == pytest.approx(expected.score(WINE), rel=1e-5)
    np.testing.assert_allclose(mixture.parameters(states[7])[1], expected.means_, rtol=1e-3)


@pytest.mark.parametrize(
    "make", [lambda: KMeans(4), lambda: KMeans(4, distance="cosine"), lambda: GaussianMixture(4)]
)
@pytest.mark.slow
def test_degenerate_rows_give_no_nan(run, make):
    # Three distinct rows for four clusters, on one line, with a constant column and a zero row.
    x = np.array([[0, 0, 0], [1e4, 2e4, 0], [2e4, 4e4, 0]] * 3)
    losses, states = run(make().step, (x,), 4, pad=True)
    assert np.isfinite(losses).all()
    assert all(np.isfinite(value).all() for value in states[-1].values())


@pytest.mark.parametrize(
    ("ridge", "base", "row_weights", "column_weights"),
    [(0.3, 0, None, None), (0.1, 0.2, list(RNG.uniform(0, 2, 11)), 1.5), (0, 0, 2, None)],
)
@pytest.mark.slow_after_first
def test_wals_sweeps_match_numpy_and_never_raise_the_loss(
    run, ridge, base, row_weights, column_weights
):
    rng = np.random.default_rng(1)
    matrix, seen = rng.normal(size=(11, 9)), rng.uniform(size=(11, 9)) < 0.7
    seen[3], seen[:, 8] = False, False
    weights = {"row_weights": row_weights, "column_weights": column_weights}
    wals = WALS((11, 9), 2, regularization=ridge, unobserved_weight=base, **weights)
    losses, states = run(wals.step, (*np.nonzero(seen), matrix[seen]), 8, pad=True)
    a = matrix * seen
    w = base + seen * np.reshape(row_weights or 1, (-1, 1)) * (column_weights or 1)

    def solve(a, w, fixed):
        left = np.einsum("ij,jk,jl->ikl", w, fixed, fixed) + ridge * np.eye(2)
        return np.einsum("ikl,il->ik", np.linalg.pinv(left), (w * a) @ fixed)

    for before, state, loss in zip([run.first, *states], states, losses, strict=False):
        u = solve(a, w, np.array(wals.factors(before)[1], float))
        v = solve(a.T, w.T, u)
        np.testing.assert_allclose(np.concat(wals.factors(state)), np.concat([u, v]), 1e-3, 1e-3)
        penalty = ridge * ((u**2).sum() + (v**2).sum())
        assert loss == pytest.approx((w * (a - u @ v.T) ** 2).sum() + penalty, rel=1e-4)
    assert (np.diff(losses) <= 0).all()


@pytest.mark.slow
def test_wals_works_at_any_scale():
    rows, columns = np.indices((6, 5)).reshape(2, -1)
    wals, values = WALS((6, 5), 1), (1.0 + rows) * (1 + columns) * 1e7
    jv.function(wals.step)(rows, columns, values)
    np.testing.assert_allclose(wals.predict(rows, columns), values, rtol=1e-3)


@pytest.mark.parametrize("variances", [np.array([[1.0, 0], [1, 1]]), np.zeros((2, 2, 2))])
def test_a_singular_start_gives_no_nan(variances):
    kind = "full" if variances.ndim == 3 else "diagonal"
    mixture = GaussianMixture(2, covariance=kind, init=([0.5, 0.5], np.eye(2), variances))
    step = jv.function(mixture.step)
    assert np.isfinite([step(WINE[:, :2]) for _ in range(3)]).all()


@pytest.mark.optimized
@pytest.mark.slow
def test_wals_memory_follows_the_entries_and_the_factors(run):
    size, entries, rank = 100_000, 2_000, 8
    batch = (*RNG.integers(0, size, (2, entries)), RNG.normal(size=entries))
    run(WALS((size, size), rank, unobserved_weight=0.1).step, batch, 0)
    memory, factors = run.compiled.memory_analysis(), 2 * size * rank * 4
    assert memory.argument_size_in_bytes < 1.01 * factors / run.replicas
    assert memory.temp_size_in_bytes < 6 * factors


@pytest.mark.slow
def test_the_kmeans_preset_is_within_one_percent_of_scikit_learn(tmp_path):
    assert train(tmp_path, "replicas=4", config="kmeans") == 0
    result, x = read(tmp_path)[0], load_digits().data
    assert result["metrics"]["inertia"] == pytest.approx(1_165_189, rel=0.01)
    assert result["step"] < 300
    labels = jv.train.predict(tmp_path, x)["prediction"]
    inertia = sum(((x[labels == i] - x[labels == i].mean(0)) ** 2).sum() for i in range(10))
    assert inertia == pytest.approx(result["metrics"]["inertia"], rel=1e-4)


@pytest.mark.parametrize("preset", ["kmeans", "gmm"])
@pytest.mark.slow
def test_a_preset_clusters_a_users_table(tmp_path, preset):
    rows = [f"{20 * (i % 2) + RNG.normal():.3f};{'ab'[i % 2]};n{i}" for i in range(40)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["size;kind;name", *rows]))
    assert (
        train(tmp_path / "run", f"data.path={path}", "model.k=2", "data.decimal=.", config=preset)
        == 0
    )
    assert main(["export", str(tmp_path / "run")]) == 0
    labels = jv.train.predict(tmp_path / "run/export", path)["prediction"]
    assert labels.tolist() == [labels[0], 1 - labels[0]] * 20


@pytest.mark.slow
def test_the_wals_preset_completes_a_users_table(tmp_path):
    matrix = 3 + RNG.normal(size=(30, 2)) @ RNG.normal(size=(2, 20))
    rows = [f"user {i},{j},{value}" for (i, j), value in np.ndenumerate(matrix) if (i, j) != (4, 5)]
    (path := tmp_path / "ratings.csv").write_text("\n".join(["user,film,stars", *rows]))
    options = [f"data.path={path}", "model.rank=3", "model.regularization=0.01", "replicas=4"]
    assert train(tmp_path / "run", *options, config="wals") == 0
    assert read(tmp_path / "run")[0]["metrics"]["rmse"] < 0.05
    asked = {"film": [5, 5], "user": ["user 4", "nobody"]}
    predicted = jv.train.predict(tmp_path / "run", asked)["prediction"]
    assert predicted == pytest.approx([matrix[4, 5], matrix.mean()], abs=0.1)


def test_a_repeated_pair_is_refused_with_an_unobserved_weight(tmp_path, capsys):
    (path := tmp_path / "clicks.csv").write_text("user,page,count\na,x,1\nb,x,2\na,x,3\n")
    options = [f"data.path={path}", "model.unobserved_weight=1", "data.holdout=0"]
    assert train(tmp_path / "run", *options, config="wals") == 2
    assert "line 4: this row and column have a value already" in capsys.readouterr().err


def test_the_algorithms_use_the_public_api_alone():
    package = pathlib.Path(jv.__file__).parent
    optimizers = [package / f"optim/_{name}.py" for name in ("averaging", "shampoo")]
    for path in [*package.glob("recipes/*.py"), *optimizers]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxvars"):
                public = all(alias.name in jv.optim.__all__ for alias in node.names)
                plain_jax = node.module.endswith(".promotion")  # It only sets two of JAX's flags.
                assert public or plain_jax or node.module.startswith("jaxvars.recipes"), path
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
                assert ast.unparse(node.value) == "self", (path, node.attr)


def test_a_mask_excuses_only_the_indices_that_it_hides():
    wals, inside, outside = jv.recipes.WALS((2, 2), 1), np.array([0, 1]), np.array([0, 2])
    with pytest.raises(IndexError, match="column index is outside"):
        wals.step(inside, outside, np.ones(2), np.array([False, True]))
    step = jv.transform(lambda: wals.step(inside, outside, np.ones(2), np.array([True, False])))
    assert "wals/loss" in jax.eval_shape(step.init, jax.random.key(0))


POINTS, PLACES = np.arange(12, dtype="f4").reshape(6, 2), np.arange(6, dtype="i4") % 3


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("recipe", "batch"),
    [
        (jv.recipes.KMeans(2, starts=2), (POINTS,)),
        (jv.recipes.KMeans(2, init="random", distance="cosine", mini_batch=True), (POINTS,)),
        (jv.recipes.GaussianMixture(2), (POINTS,)),
        (jv.recipes.WALS((3, 3), 2, row_weights=[1, 2, 3]), (PLACES, PLACES, POINTS[:, 0])),
    ],
)
@pytest.mark.slow_after_first
def test_strict_promotion_leaves_a_recipe_as_it_is(recipe, batch):
    def traced():
        train = jv.transform(lambda *x: (recipe.step(*x), recipe.predict(*x[:2])))
        state = jax.eval_shape(train.init, jax.random.key(0), *batch)
        return jax.jit(train.apply).lower(state, *batch).as_text()

    expected = traced()
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert traced() == expected
