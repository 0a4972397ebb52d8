"""Remarks on a run that is valid, but may not do what its config seems to say."""

import numpy as np

from jaxvars._train.config.schema import Config
from jaxvars._train.data import narrowing
from jaxvars._train.data.preparing import Prepared, Preprocessing
from jaxvars._train.support.console import note


def before_training(config: Config, data: Prepared, batch_size: int) -> None:
    _if_batches_are_padded(config, batch_size)
    _if_steps_are_left_over(config)
    if config.precision in data.preprocessing.too_narrow:
        note(
            f"{config.precision} cannot hold the unscaled features, so they reach the model as "
            "float32. Layers that compute with them directly will also use float32."
        )
    if_inputs_are_rounded(config, data.preprocessing, data.train.features)


def if_start_differs(start: Preprocessing, now: Preprocessing) -> None:
    """Say so if weights were trained for other inputs or outputs. Their shapes may still fit."""
    if start.features.kind == "rich" and now.features != start.features:
        note(
            "Warning: init.checkpoint was trained on other columns, or on other kinds of them, so "
            "the features are learnt anew. Its first layer and embeddings do not match them."
        )
    before, after = (getattr(x.target, "names", None) for x in (start, now))
    if before and after and before != after:
        note(
            f"Warning: the outputs of init.checkpoint stand for the classes {before!r:.200}, but "
            f"those of this run for {after!r:.200}, in that order."
        )


def if_inputs_are_rounded(
    config: Config, preprocessing: Preprocessing, features: np.ndarray
) -> None:
    """Warn of rounded inputs: numbers larger than training saw, or a run of format version 1."""
    dtype = preprocessing.input_dtype(config.precision)
    if dtype != "float32" and not config.data.scale and not narrowing.holds(dtype, features):
        note(
            f"This run's model takes its inputs as {dtype}, which rounds some of these whole "
            "numbers. If they are IDs, train a new run on rows that include the largest."
        )


def _if_batches_are_padded(config: Config, batch_size: int) -> None:
    # The built-in models treat each row alone, so the mask keeps padding out of all they do.
    if (padding := -batch_size % config.replicas) and ":" in config.model.name:
        note(
            f"A batch of {batch_size} rows does not divide among replicas={config.replicas}, so "
            f"{padding} copies of its last row are added as padding. The loss leaves them out, but "
            "statistics over the batch, such as BatchNorm's, include them. If the model has any, "
            f"set batch_size={batch_size + padding}."
        )


def _if_steps_are_left_over(config: Config) -> None:
    period = config.optimizer.accumulate
    if left := config.steps % period:
        outcome = (
            "the weights are never updated"
            if left == config.steps
            else f"the gradients of the last {left} step(s) are not applied"
        )
        note(
            f"With optimizer.accumulate={period}, an update takes {period} steps, so with "
            f"steps={config.steps} {outcome}. Set steps={config.steps - left + period}."
        )
