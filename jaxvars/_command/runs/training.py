"""A whole run, from its config to its result."""

import contextlib
import importlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jaxvars._api as jv
from jaxvars._command.config import user_code
from jaxvars._command.config.schema import Config
from jaxvars._command.runs import checks, run_files, run_folder, scores, servers
from jaxvars._command.runs.cluster import devices_for, with_precision
from jaxvars._command.runs.jobs.job import Job, Measure
from jaxvars._command.runs.jobs.rows import RowsJob
from jaxvars._command.runs.language.job import LanguageJob
from jaxvars._command.runs.trust import config_to_train
from jaxvars._command.tasks.task import Task
from jaxvars._distribute.strategy import Strategy
from jaxvars._loop.evaluation import Evaluation
from jaxvars._loop.fitting import fit
from jaxvars._loop.progress import Hook, Progress
from jaxvars._support.console import each_note_once, note, progress, say
from jaxvars._support.reported import ConfigError
from jaxvars._support.spelling import did_you_mean

#: For these metrics, more is better.
_MAXIMISED = ("accuracy", "balanced_accuracy", "auc", "r2", "log_likelihood")
#: The key that gives each creator its match, by the name that the creator's errors use.
_KEYS = {
    "LoRA": "lora.match",
    "LoRA(train=)": "lora.train",
    "LoRA(axes=)": "lora.axes",
    "freeze": "init.freeze",
}


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    out: str | os.PathLike[str] | None = None,
    hooks: Sequence[Hook] = (),
    trust: bool = False,
) -> Progress:
    """Train from a config, as `jaxvars train` does, and return the final `Progress`.

    A mistake in the config or the data raises `ConfigError`.

    Args:
        config: A preset's name, the path of a YAML file, or a dict of config keys.
        overrides: Keys to change, as a dict with dotted keys or as `key=value` strings.
        out: The run's folder. By default, a new one in `runs/`.
        hooks: Functions to call as `fit` does, after those that the config names.
        trust: Whether to import the code that a run's `config.resolved.yaml` names, even if you
            did not train that run.
    """
    name = "run" if isinstance(config, Mapping) else Path(config).stem
    settings = config_to_train(config, overrides, trust)
    return train(settings, name, None if out is None else Path(out), hooks)


def train(config: Config, name: str, out: Path | None, hooks: Sequence[Hook] = ()) -> Progress:
    with user_code.importing_from(config.python_path):
        started = time.monotonic()
        checks.check_updates(config)
        devices = devices_for(config)
        strategy: Strategy = jv.MirroredStrategy(devices, tensor_parallel=config.tensor_parallel)
        replicas = f"{config.replicas} {devices[0].platform} replica(s)"
        if config.tensor_parallel > 1:
            replicas += f" of {config.tensor_parallel} devices"
        if config.ps.workers:
            strategy, replicas = servers.strategy_for(config.ps), servers.describe(config.ps)
        with each_note_once():
            job = _job(config, out)
        config, task = job.config, job.task
        config_hooks = [user_code.checked("hooks", hook, "progress") for hook in config.hooks]
        hooks = [*task.hooks, *config_hooks, *hooks, *job.hooks]
        measure = job.evaluator(strategy)
        evaluation = None if measure is None else _evaluation(config, task, measure)
        batches = job.batches()
        with run_folder.opened(out, name, config, job.preprocessing) as (folder, notice):
            say(notice)
            say(f"{job.description} with {replicas}, in {folder}")
            checks.note_unapplied_steps(config)
            job.note_what_is_odd()
            with _preloading(), _naming_keys(), progress(config.steps) as show:
                done = fit(
                    task.step,
                    batches,
                    config.steps,
                    strategy=strategy,
                    seed=config.seed,
                    init=job.init(folder),
                    evaluation=evaluation,
                    hooks=[*hooks, lambda now: show(job.shown(now.history[-1]))],
                    log_every=config.log_every,
                    out=folder,
                    checkpoint_every=config.checkpoint.every,
                    max_to_keep=config.checkpoint.keep,
                )
            result = _result(job, done)
            run_files.write_result(folder, result)
    _report(job, result, time.monotonic() - started)
    say(f"Wrote {folder / run_files.RESULT}")
    return done


def _job(config: Config, out: Path | None) -> Job:
    kind = LanguageJob if config.model.is_language else RowsJob
    return kind(with_precision(config, run_folder.config_to_resume(out, config)), out)


def _report(job: Job, result: Mapping[str, Any], seconds: float) -> None:
    verb = "Stopped early after" if result["step"] < job.config.steps else "Finished"
    rows = job.scored_on
    if before := result.get("metrics_at_start"):
        say(f"Before training, on {rows}: {_format_metrics(before)}")
    best = f", at the best step, {result['best_step']}" if "best_step" in result else ""
    found = f" On {rows}{best}: {_format_metrics(result['metrics'])}" if result["metrics"] else ""
    say(f"{verb} {result['step']} steps in {seconds:.1f} s.{found}")
    if (trivial := result.get("baseline")) and job.baseline:
        say(f"Baseline, {job.baseline[0]}: {_format_metrics(trivial)}")
        note(scores.warning(result["metrics"], trivial))


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value:.2%}" if name.endswith("accuracy") else f"{name} {value:.4f}"
        for name, value in metrics.items()
    )


@contextlib.contextmanager
def _naming_keys() -> Iterator[None]:
    """Report a creator's match that selects nothing as a mistake in the key that gave it."""
    try:
        yield
    except ValueError as error:
        for creator, key in _KEYS.items():
            if str(error).startswith(start := f"`{creator}` does nothing for"):
                raise ConfigError(f"{key} names{str(error).removeprefix(start)}") from None
        raise


@contextlib.contextmanager
def _preloading() -> Iterator[None]:
    """Import what the end of a run needs, while the first steps compile on another core."""
    # tensorboardX comes first, or two threads could be halfway through protobuf's modules at once.
    modules = "tensorboardX orbax.checkpoint matplotlib.figure matplotlib.backends.backend_agg"
    with ThreadPoolExecutor(1) as pool:
        for module in modules.split():
            pool.submit(importlib.import_module, module)
        yield


def _evaluation(config: Config, task: Task, measure: Measure) -> Evaluation:
    plan, names = config.eval, [metric.name for metric in task.metrics]
    if plan.metric not in names:
        raise ConfigError(
            f"eval.metric is {plan.metric!r}, but this run measures {', '.join(names)}."
            f"{did_you_mean(plan.metric, names)}"
        )

    def evaluate(state: jv.State) -> Mapping[str, float]:
        if (plan.every or plan.at_start) and not task.can_evaluate():
            key = "eval.every" if plan.every else "eval.at_start"
            raise ConfigError(f"{key} needs a model.step that calls the model it is given.")
        return measure(state) if task.can_evaluate() else {}

    mode = "max" if plan.metric in _MAXIMISED else "min"
    return Evaluation(evaluate, mode=mode, **plan.model_dump(exclude={"batch_size"}))


def _result(job: Job, done: Progress) -> dict[str, Any]:
    """The content of `result.json`. Its metrics are those of the model that the run leaves."""
    config = job.config
    result: dict[str, Any] = {
        "step": done.step,
        "replicas": config.replicas,
        "metrics": done.metrics,
    }
    if done.history and (first := done.history[0])["step"] == 0:
        result["metrics_at_start"] = {
            name.removeprefix("eval/"): x
            for name, x in first.items()
            if name.startswith("eval/") and x is not None
        }
    if config.eval.keep_best and done.best_step is not None:
        result.update(metrics=done.best_metrics, best_step=done.best_step)
    if result["metrics"] and (baseline := job.baseline):
        result["baseline"] = {k: x for k, x in baseline[1].items() if k in result["metrics"]}
    return result
