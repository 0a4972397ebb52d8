"""A whole run, from its config to its result."""

import time
from pathlib import Path
from typing import Any

import jax
import optax

import jaxvars as jv
from jaxvars._train import data, run_folder
from jaxvars._train.dataset import Dataset
from jaxvars._train.devices import devices_for
from jaxvars._train.evaluation import Evaluator
from jaxvars._train.loop import Evaluation, Progress, fit
from jaxvars._train.models import MLP, make_optimizer
from jaxvars._train.progress import progress, say
from jaxvars._train.schema import Config


def train(config: Config, name: str, out: Path | None) -> Progress:
    started = time.monotonic()
    devices = devices_for(config)
    strategy, rows = jv.MirroredStrategy(devices), data.load(config.data)
    model = jv.from_flax(MLP(tuple(config.model.hidden), rows.classes))
    optimizer = make_optimizer(config.optimizer, config.steps)
    accuracy, loss = jv.metrics.Accuracy(), jv.metrics.Mean(name="loss")
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels

    def step(batch: Any, mask: jax.Array) -> jax.Array:
        x, y = batch
        return optimizer.minimize(lambda: jv.global_mean(cross_entropy(model(x), y), mask))

    def measure(batch: Any, mask: jax.Array) -> None:
        logits = model(batch.features)
        accuracy.update(batch.labels, logits.argmax(-1), mask)
        loss.update(cross_entropy(logits, batch.labels), mask)

    held_out = Dataset(rows.holdout, 128 * len(devices))
    with run_folder.opened(out, name, config) as (folder, notice):
        say(notice)
        say(
            f"Training on {len(rows.train.labels)} rows with {len(devices)} "
            f"{devices[0].platform} replica(s), in {folder}"
        )
        with progress(config.steps) as show:
            done = fit(
                step,
                Dataset(rows.train, config.batch_size, seed=config.seed),
                config.steps,
                strategy=strategy,
                seed=config.seed,
                evaluation=Evaluation(Evaluator(measure, held_out, [accuracy, loss], strategy)),
                hooks=[lambda now: show(now.step, now.history[-1]["loss"])],
                log_every=config.log_every,
                out=folder,
                checkpoint_every=config.checkpoint.every,
                max_to_keep=config.checkpoint.keep,
            )
        result = {"step": done.step, "replicas": config.replicas, "metrics": done.metrics}
        run_folder.write_result(folder, result)
    say(
        f"Finished {done.step} steps in {time.monotonic() - started:.1f} s. On {len(held_out)} "
        f"held-out rows: accuracy {done.metrics['accuracy']:.2%}, loss "
        f"{done.metrics['loss']:.4f}\nWrote {folder / run_folder.RESULT}"
    )
    return done
