"""`Dataset`, `fit` and the summary writer, from Python."""

import io
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxvars as jv
from jaxvars import train
from jaxvars._storage.locks import holding_run
from tests.helpers import compilations, mirrored


def real_rows(strategy, batch):
    rows, mask = (np.concat(strategy.local_results(x)) for x in batch)
    return rows[mask].tolist()


def test_a_dataset_gives_each_row_once_an_epoch_whatever_the_replicas_or_the_start():
    def steps(replicas, start, seed=0):
        strategy, data = mirrored(replicas), train.Dataset(np.arange(13), 5, seed=seed)
        batches = itertools.islice(data.batches(strategy, start), 6 - start)
        return [real_rows(strategy, batch) for batch in batches]

    rows = np.concat(steps(1, 0))
    assert sorted(rows[:13]) == sorted(rows[13:26]) == list(range(13))
    assert rows[:13].tolist() != rows[13:26].tolist()
    assert steps(4, 2) == steps(1, 0)[2:] != steps(1, 2, seed=1)
    strategy, data = mirrored(3), train.Dataset(np.arange(13), 5)
    assert [x for batch in data.once(strategy) for x in real_rows(strategy, batch)] == [*range(13)]


def counting(x, mask):
    """A step whose loss is its own number."""
    return jnp.float32(jv.global_step().assign_add(1)) + 0 * x.sum()


DATA = train.Dataset(np.zeros(8, np.float32), 4)


def scalars(folder, tag):
    return [(e.step, e.value) for e in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def test_hooks_records_and_one_compiled_loop(strategy, tmp_path):
    def every_seventh(now):
        seen.append(int(now.state["global_step"]))
        now.stopped = now.step == 21

    def annotate(now):
        now.history[-1]["twice"] = 2 * now.state["global_step"]

    every_seventh.every, seen = 7, []
    options = {"hooks": [every_seventh, annotate], "log_every": 10, "out": tmp_path}
    with compilations() as compiled:
        done = train.fit(counting, DATA, 500, strategy=strategy, **options)
    assert compiled.count("jit(apply)") == 1
    assert (seen, done.step, done.stopped) == ([7, 14, 21], 21, True)
    points = [(10, 5.5), (20, 15.5), (21, 21)]
    assert done.history == [{"step": s, "loss": loss, "twice": 2 * s} for s, loss in points]
    assert scalars(tmp_path / "tensorboard", "loss") == points
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_early_stopping_keeps_the_best_and_survives_a_crash(tmp_path):
    def evaluate(state):
        return {"score": -abs(int(state["global_step"]) - 9)}

    def crash(now):
        if now.step == 16:
            raise MemoryError

    plan = train.Evaluation(evaluate, every=2, metric="score", mode="max", patience=5)
    options = {"evaluation": plan, "out": tmp_path, "checkpoint_every": 11}
    with pytest.raises(MemoryError):
        train.fit(counting, DATA, 100, hooks=[crash], **options)
    done = train.fit(counting, DATA, 100, **options)
    assert (done.step, done.best_step, done.best_metrics) == (18, 8, {"score": -1})
    assert jv.checkpoint.load(tmp_path / "best")["global_step"] == 8
    expected = [(step, -abs(step - 9)) for step in range(2, 19, 2)]
    assert [(record["step"], record["eval/score"]) for record in done.history] == expected
    assert scalars(tmp_path / "tensorboard", "eval/score") == expected
    assert train.fit(counting, DATA, 100, **options).step == 18


def test_a_loss_that_is_not_finite_names_its_step_and_is_not_saved(tmp_path):
    with pytest.raises(train.Diverged, match="at step 137"):
        train.fit(lambda *b: 1 / (counting(*b) - 137), DATA, 200, out=tmp_path, checkpoint_every=50)
    assert jv.checkpoint.Manager(tmp_path / "checkpoints").latest.name == "ckpt-100"


def test_an_evaluator_counts_each_row_once_and_starts_anew(strategy):
    mean, data = jv.metrics.Mean(), train.Dataset(np.arange(13.0) ** 2, 6)

    def step(x, mask):
        mean.update(x + 100, mask)
        return x.sum()

    plan = train.Evaluation(train.Evaluator(mean.update, data, [mean], strategy))
    assert train.fit(step, data, 3, strategy=strategy, evaluation=plan).metrics == {"mean": 50}


def test_the_summary_writer_flushes_by_itself_to_files_of_its_own(tmp_path):
    with train.SummaryWriter(tmp_path, 0.01) as first, train.SummaryWriter(tmp_path) as second:
        second.histogram("h", jnp.array([1, 2, jnp.nan], jnp.bfloat16), 1)
        second.image("i", jax.numpy.ones((3, 2)), 1)
        second.text("t", "hello", 1)
        first.scalar("x", jnp.float32(0.5), jnp.int32(3))
        for _ in range(1000):
            if "x" in EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]:
                break
            time.sleep(0.01)
        assert scalars(tmp_path, "x") == [(3, 0.5)]
    events = EventAccumulator(str(tmp_path)).Reload()
    assert (events.Histograms("h")[0].histogram_value.sum, events.Images("i")[0].height) == (3, 3)
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(ValueError, match="closed"):
        first.scalar("x", 1, 4)


def test_a_histogram_counts_what_is_not_finite_and_takes_any_range(tmp_path):
    cases = [[], [np.nan, -np.inf], [1e20, 1e20], jnp.array([-3, 0, 1, np.inf], jnp.bfloat16)]
    with train.SummaryWriter(tmp_path) as writer:
        for step, values in enumerate(cases):
            writer.histogram("my h", values, step, bins=2)
        with pytest.raises(TypeError, match="complex"):
            writer.histogram("z", [1j], 0)
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    found = [x.histogram_value for x in events.Histograms("my_h")]
    expected = [(0, 0, 0), (0, 0, 0), (2, 1e20, 1e20), (3, -3, 1)]
    assert [(sum(x.bucket), x.min, x.max) for x in found] == expected
    assert (found[3].bucket_limit, found[3].bucket) == ([-3, -1, 1], [0, 1, 2])
    assert scalars(tmp_path, "my_h/not_finite") == [(1, 2), (2, 0), (3, 1)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (np.array([1.01, -0.2, 0.999, np.nan, np.inf, -np.inf]), [255, 0, 255, 0, 255, 0]),
        (np.array([1, 0.25, 2], jnp.bfloat16), [255, 64, 255]),
        (np.array([-1, 1, 200, 300], np.int32), [0, 1, 200, 255]),
        (np.arange(256, dtype=np.uint8), list(range(256))),
        (np.array([True, False]), [255, 0]),
    ],
)
def test_an_image_is_clipped_and_never_wraps(row, expected, tmp_path):
    with train.SummaryWriter(tmp_path) as writer:
        writer.image("i", row[None], 0)
        for shape in ((0, 3), (3,), (3, 8, 8), (1, 2, 2, 3)):
            with pytest.raises(ValueError, match="height, width"):
                writer.image("i", np.zeros(shape), 1)
    (event,) = EventAccumulator(str(tmp_path)).Reload().Images("i")
    pixels = np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))
    assert pixels[0, :, 0].tolist() == expected


def test_a_dataset_refuses_integers_that_would_be_cut_even_beside_other_arrays():
    with pytest.raises(OverflowError, match="4294967296 does not fit"):
        train.Dataset({"x": np.ones(2), "ids": np.array([0, 2**32])}, 2)


#: It takes three halvings for a gradient of 2 to fit in float16.
FROM_TOO_HIGH = jv.optim.DynamicLossScale(2.0**17, backoff_interval=1, down=0.5)


def descent(optimizer, dtype=jnp.float32):
    def loss():
        return (jv.variable(1.0, name="w").astype(dtype) ** 2).astype(jnp.float32)

    return lambda x, mask: optimizer.minimize(loss)


@pytest.mark.parametrize(
    "make",
    [
        lambda: descent(jv.optim.SGD(0.25, accumulate=4)),
        lambda: descent(jv.optim.Optimizer(optax.MultiSteps(optax.sgd(0.25), 4))),
        lambda: descent(jv.optim.SGD(0.25, loss_scale=FROM_TOO_HIGH), jnp.float16),
    ],
)
@pytest.mark.slow_after_first
def test_a_run_that_ends_before_its_first_update_is_refused(make, tmp_path):
    with pytest.raises(train.ConfigError, match="After 3 steps, 'optimizer' has not updated"):
        train.fit(make(), DATA, 3, out=tmp_path)
    assert not (tmp_path / "checkpoints").exists()
    # Nor does patience run out on a model that could not yet improve.
    plan = train.Evaluation(lambda state: {"loss": state["w"]}, every=1, patience=1)
    assert train.fit(make(), DATA, 4, evaluation=plan).state["w"] == 0.5


def test_a_folder_is_locked_against_other_threads_but_not_its_own(tmp_path):
    def enter():
        with holding_run(tmp_path):
            pass

    with ThreadPoolExecutor(1) as other:
        with holding_run(tmp_path):
            enter()  # Leaving the inner block must not release the outer one's lock.
            with pytest.raises(train.ConfigError, match="Another run is using"):
                other.submit(enter).result()
        other.submit(enter).result()
