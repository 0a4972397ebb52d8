"""Settings that are valid alone, but would not train or predict as they seem to say."""

from collections.abc import Callable

import numpy as np

from jaxvars._command.config.schema import Config
from jaxvars._command.data.preparing import Prepared, Preprocessing
from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding import narrowing


def check_updates(config: Config) -> None:
    """Refuse a run that would end before its first update, or stop for the lack of one."""
    period, plan = config.optimizer.accumulate, config.eval
    takes = f"With optimizer.accumulate={period}, an update takes {period} steps"
    if 0 < config.steps < period:
        raise ConfigError(
            f"{takes}, so with steps={config.steps} the weights would never be updated. Set "
            f"steps={period} or more, or lower optimizer.accumulate."
        )
    if plan.patience and plan.every and plan.patience * plan.every < period:
        raise ConfigError(
            f"{takes}, so eval.patience={plan.patience} would run out between two updates. Set "
            f"eval.every={period} or more."
        )


def check_padding(config: Config, rows: int, longest: int, mixes_rows: Callable[[], bool]) -> None:
    """Refuse a batch that would be padded, if the model would take the padding for data.

    A stream's batch is padded to the length of its `longest` so far.
    """
    padded = longest + -longest % config.replicas
    if rows == padded or not mixes_rows():
        return
    fix = (
        f"Set batch_size={padded}, or a number of replicas that divides {rows}."
        if rows == longest
        else f"Have {config.data.name} leave out its short batches."
    )
    raise ConfigError(
        f"A batch of {rows} rows would be padded to {padded} with copies of its last row, for "
        f"replicas={config.replicas}. The model computes statistics over the batch, as BatchNorm "
        f"does, and they would include the copies. {fix}"
    )


def exact_for(features: np.ndarray | None, config: Config, learnt: Preprocessing) -> Preprocessing:
    """`learnt`, changed if need be so that half precision does not round these features."""
    if features is None or not rounds(features, config, learnt):
        return learnt
    return learnt.model_copy(update={"too_narrow": [*learnt.too_narrow, config.precision]})


def rounds(features: np.ndarray, config: Config, learnt: Preprocessing) -> bool:
    """Whether the model's input dtype changes whole numbers, though it changed none in training.

    For a run that was trained on rounded inputs, those are the right ones.
    """
    dtype = learnt.input_dtype(config.precision)
    is_narrow = dtype in ("bfloat16", "float16") and not (
        learnt.features.scales or config.data.is_raw
    )
    return is_narrow and not learnt.rules.rounds_inputs and not narrowing.holds(dtype, features)


def note_unapplied_steps(config: Config) -> None:
    period = config.optimizer.accumulate
    if left := config.steps % period:
        note(
            f"With optimizer.accumulate={period}, the last update is at step "
            f"{config.steps - left}. The gradients of the {left} step(s) after it are saved, and "
            f"applied if you resume with steps={config.steps - left + period} or more."
        )


def note_narrow_inputs(config: Config, data: Prepared) -> None:
    learnt = data.preprocessing
    if config.precision in learnt.too_narrow:
        note(
            f"{config.precision} cannot hold the unscaled features, so they reach the model as "
            "float32. Layers that compute with them directly will also use float32."
        )
    is_unscaled = learnt.rules.rounds_inputs and not config.data.scale
    if is_unscaled and not narrowing.holds(config.precision, data.train.features):
        note(
            f"This run began by taking its inputs as {config.precision}, which rounds some of "
            "these whole numbers, and goes on so. A new run would keep them exact."
        )
