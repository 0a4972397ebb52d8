"""A folder's run goes on under any placement, and is refused to another model or other rows."""

import contextlib
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxvars as jv
from jaxvars._loop import room
from jaxvars._loop.probe import Probe, differ, made_up
from jaxvars._loop.progress import Stamp
from jaxvars._loop.sketches import alike, sketch
from tests.helpers import KEY, mirrored

X = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
Y = X.sum(1)


def model(x, activation=jax.nn.relu, width=8):
    return activation(x @ jv.get_variable("hidden", (4, width))) @ jv.get_variable("out", (width,))


def fit(out, steps=3, *, rows=(X, Y), batch_size=8, rate=0.1, creators=(), model=model, **options):
    schedule, clip_norm = optax.cosine_decay_schedule(rate, steps), options.pop("clip_norm", None)
    optimizer = jv.optim.SGD(schedule, momentum=0.5, clip_norm=clip_norm)

    def step(rows, mask):
        with contextlib.ExitStack() as stack:
            for creator in creators:
                stack.enter_context(jv.variable_creator_scope(creator))
            errors = lambda: (model(rows[0]) - rows[1]) ** 2  # noqa: E731
            return optimizer.minimize(lambda: jv.global_mean(errors(), mask))

    return jv.train.fit(step, jv.train.Dataset(rows, batch_size), steps, out=out, **options)


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in found}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return out, fit(out).state.to_dict()


@pytest.fixture
def moved(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "moved")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda x: model(x, jax.nn.gelu)}, "model or its loss has changed"),
        ({"model": lambda x: model(x, jnp.tanh), "steps": 9}, "model or its loss has changed"),
        ({"model": lambda x: model(x, width=6)}, r"(?s)variables have changed.*'hidden' is"),
        ({"rows": (X, np.where(np.arange(24) == 7, 0, Y))}, "training rows"),
        ({"rows": (X[:20], Y[:20]), "steps": 9}, "training rows"),
        ({"rate": 0.2}, "finished, and a number in its step has changed"),
        ({"clip_norm": 0.01}, "finished, and its step has other operations"),
        ({"seed": 1}, "finished, and its seed was 0 but is now 1"),
        ({"batch_size": 6}, "finished, and its batch_size was 8 but is now 6"),
    ],
)
@pytest.mark.slow_after_first
def test_another_run_is_refused_and_the_folder_stays_whole(moved, change, message):
    before = files(moved)
    with pytest.raises(jv.train.ConfigError, match=message):
        fit(moved, **change)
    assert files(moved) == before


def rewritten(x):
    hidden = jnp.einsum("ri,ih->rh", x, jv.get_variable("hidden", (4, 8)))
    return (jnp.where(hidden > 0, hidden, 0) * jv.get_variable("out", (8,))).sum(1)


SPLIT = jv.creators.partition({"hidden": (None, "model")})


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"rows": (np.nextafter(X, 9), Y.astype(float))},
        lambda: {"creators": [jv.creators.shard()]},
        lambda: {"strategy": mirrored(3), "creators": [jv.creators.shard()]},
        lambda: {"strategy": mirrored(2, 2), "creators": [SPLIT]},
    ],
)
@pytest.mark.slow
def test_the_same_run_is_known_when_placed_otherwise(original, moved, change):
    np.testing.assert_equal(fit(moved, **change()).state.to_dict(), original[1])
    assert fit(moved, 5, **change()).step == 5


@pytest.mark.slow
def test_a_run_goes_on_with_code_that_computes_the_same(moved):
    assert fit(moved, 5, model=rewritten).step == 5


@pytest.mark.slow
def test_a_step_made_for_another_batch_size_may_fail_on_the_sample(moved):
    def for_six_rows(x):
        return model(x.reshape(6, 4))

    with pytest.warns(UserWarning, match="fails on a sample"):
        assert fit(moved, 5, model=for_six_rows, batch_size=6).step == 5


def test_a_function_that_fails_differs_from_one_that_did_not_unless_memory_ran_out():
    def reading(error):
        def fail():
            raise error

        return Probe(fail, ())(state)

    state = jv.transform(lambda: None).init(KEY)
    saved = Probe(lambda: jnp.ones(2), ())(state)
    assert differ(saved, reading(TypeError))
    assert not differ(saved, reading(MemoryError))
    assert not differ(reading(TypeError), saved)


@pytest.mark.slow
def test_a_run_with_steps_left_takes_them_at_the_new_rate(original, moved):
    state = fit(moved, 5, rate=0.0, batch_size=6).state
    assert state["optimizer/iterations"] == 5
    np.testing.assert_array_equal(state["hidden"], original[1]["hidden"])


class Noisy(nn.Module):
    activation: object = nn.relu

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(8)(x))
        return nn.Dense(1)(nn.Dropout(0.5, deterministic=False)(self.activation(x)))[:, 0]


@pytest.mark.slow
def test_dropout_and_batch_statistics_do_not_tie_a_run_to_its_replicas(tmp_path):
    def go(steps, replicas, module=Noisy()):  # noqa: B008
        bridged, creators = jv.from_flax(module, name="net"), [jv.creators.cast("bfloat16")]
        options = {"strategy": mirrored(replicas), "creators": creators}
        return fit(tmp_path, steps, model=lambda x: bridged(x.astype(jnp.bfloat16)), **options).step

    assert (go(2, 1), go(4, 4)) == (2, 4)
    with pytest.raises(jv.train.ConfigError, match="model or its loss has changed"):
        go(6, 2, Noisy(jnp.tanh))


@pytest.mark.slow
def test_a_step_that_needs_its_strategy_is_checked_too(tmp_path):
    def go(steps, replicas, power=2):
        strategy, sgd = mirrored(replicas), jv.optim.SGD(0.01)

        def step(x, mask):
            loss = sgd.minimize(lambda: (model(x) ** power).mean())
            return jax.lax.psum(loss, strategy.axis_name)

        return jv.train.fit(step, jv.train.Dataset(X, 8), steps, strategy=strategy, out=tmp_path)

    assert (go(1, 2).step, go(2, 4).step) == (1, 2)
    with pytest.raises(jv.train.ConfigError, match="model or its loss has changed"):
        go(3, 4, power=4)


@pytest.mark.slow
def test_the_check_runs_none_of_a_steps_effects(tmp_path):
    def reporting(x):
        jax.debug.callback(calls.append, x[0, 0])
        return model(x)

    calls = []
    for steps in (2, 3):
        fit(tmp_path, steps, model=reporting)
    jax.effects_barrier()
    assert len(calls) == 3


@pytest.mark.slow
def test_a_stamp_lets_a_reader_check_its_model_against_any_checkpoint(tmp_path):
    rows = (made_up((3, 4), np.float32),)
    plan = jv.train.Evaluation(lambda state: {"loss": state["optimizer/iterations"]}, every=1)
    options = {"strategy": mirrored(2), "creators": [jv.creators.shard()], "evaluation": plan}
    fit(tmp_path, hooks=[Stamp("outputs", Probe(model, rows))], **options)
    for path in (tmp_path / "best", tmp_path / "checkpoints/ckpt-3"):
        saved, weights = jv.checkpoint.metadata(path)["outputs"], jv.checkpoint.load(path)
        expected = np.maximum(rows[0] @ weights["hidden"], 0) @ weights["out"]
        np.testing.assert_allclose(saved["values"][0], expected, rtol=1e-4)
        like = jv.transform(model).init(KEY, *rows)
        state = jv.checkpoint.restore(path, like, weights_only=True)
        assert not differ(saved, Probe(rewritten, rows)(state))
        assert differ(saved, Probe(lambda x: model(x, jnp.tanh), rows)(state))


def test_random_numbers_of_another_version_prove_nothing():
    probe = Probe(lambda: jax.random.uniform(jv.next_key()), ())
    now = probe(jv.transform(lambda: None).init(KEY))
    assert differ({**now, "values": [[2.0]]}, now)
    assert not differ({**now, "values": [[2.0]], "setting": ["0.0.1"]}, now)


def test_a_sketch_sees_one_changed_value_among_many_but_not_rounding():
    rng = np.random.default_rng(0)
    x, ids = rng.normal(size=(20_000, 10)).astype(np.float32), np.arange(20_000)
    x[5, 5] = np.nan
    known = sketch((x, ids))
    rounded = np.nextafter(x, rng.choice(np.float32([-9, 9]), x.shape))
    assert alike(known, sketch((np.asfortranarray(rounded), ids.astype(np.int32))))
    edited = x.copy()
    edited[12_345, 3] += 0.1
    for other in ((edited, ids), (x[::-1], ids), (x * 1.001, ids), (x, ids.clip(1)), (x, ids[1:])):
        assert not alike(known, sketch(other))


def test_a_sketch_sees_a_change_beside_a_column_of_large_numbers():
    x = np.stack([1.7e9 + np.arange(100), np.linspace(0, 1, 100)], 1)
    corrected = x.copy()
    corrected[7, 1] = 0
    assert not alike(sketch(x), sketch(corrected))


def reading_and_its_bytes(fn, arguments, monkeypatch):
    state, needed = jv.transform(fn).init(KEY, *arguments), []
    monkeypatch.setattr(room, "require", lambda size, *_: needed.append(size))
    return Probe(fn, arguments)(state)["values"][0], needed[0], state


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("kind", [None, "nf4"])
def test_a_reading_neither_copies_nor_expands_a_stack_of_layers(monkeypatch, kind):
    def layers(x):
        layer = lambda x, _: (jnp.tanh(x @ jv.get_variable("w", (256, 256))), None)  # noqa: E731
        return jv.scan_layers("layers", layer, x, length=32)[0]

    x = np.ones((1, 256), "f")
    model = jv.with_creator(layers, jv.creators.quantize(kind)) if kind else layers
    reading, needed, state = reading_and_its_bytes(model, (x,), monkeypatch)
    for weight in np.asarray(state["layers/w"]):
        x = np.tanh(x @ weight)
    np.testing.assert_allclose(reading, x[0, ::4], atol=1e-5)
    assert needed < state["layers/w"].nbytes / 4


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("budget", [0, "auto"])
def test_a_reading_of_a_limited_loss_never_holds_all_logits(monkeypatch, budget):
    def loss(x, labels):
        logits = x @ jv.get_variable("w", (8, 8192))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    batch = made_up((4096, 8), np.float32), np.arange(4096)
    reading, needed, state = reading_and_its_bytes(
        jv.limit_memory(loss, budget), batch, monkeypatch
    )
    logits = batch[0] @ np.asarray(state["w"], float)
    np.testing.assert_allclose(
        reading, np.mean(np.log(np.exp(logits).sum(1)) - logits.diagonal()), 1e-5
    )
    assert needed < 4096 * 8192 * 4 / 4


@pytest.mark.slow
def test_a_limit_on_memory_may_round_a_reading_in_half_precision_otherwise():
    def loss(x):
        z = x.astype(jnp.bfloat16) @ jv.get_variable("o", (16, 16)).astype(jnp.bfloat16)
        return -jnp.diagonal(jax.nn.log_softmax(z @ z.T / 4, 0)).mean()

    x = np.random.default_rng(0).normal(size=(4096, 16)).astype(np.float32)
    state = jv.transform(loss).init(KEY, x)
    plain, limited = (Probe(fn, (x,))(state) for fn in (loss, jv.limit_memory(loss)))
    next_up = {"values": [[plain["values"][0][0] * (1 + 2**-7)]]}
    assert not differ(plain, limited | next_up)
    assert differ(plain, plain | next_up)
