"""The folder in which a run leaves its files, and what becomes of an earlier run in it."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import yaml

from jaxvars import checkpoint
from jaxvars._train import config as configs
from jaxvars._train.journal import CURVE, write_whole
from jaxvars._train.locking import sole_use
from jaxvars._train.loop import BEST, CHECKPOINTS
from jaxvars._train.schema import Config, ConfigError, differences
from jaxvars.checkpoint._processes import Team

CONFIG, RESULT = "config.resolved.yaml", "result.json"
_FILES = (CONFIG, CURVE, RESULT, CHECKPOINTS, BEST)

#: These may change while a run is under way.
_FREE = ("steps", "replicas", "processes", "cluster", "log_every", "checkpoint")


@contextlib.contextmanager
def opened(path: Path | None, name: str, config: Config) -> Iterator[tuple[Path, str]]:
    """Hold `path`, or a new `runs/<name>`, ready for a run. Also yields a notice for the user."""

    def prepare() -> dict[str, str]:
        try:
            folder = _new_folder(Path("runs", name)) if path is None else path
            stack.enter_context(sole_use(folder))
            notice = _make_way(folder, config)
            write_whole(folder / CONFIG, yaml.safe_dump(config.model_dump(), sort_keys=False))
        except ConfigError as error:
            return {"refusal": str(error)}
        except OSError as error:
            cause = f"Cannot write the run to {error.filename}: {error.strerror}."
            return {"refusal": f"{cause} Choose another folder with --out."}
        return {"folder": str(folder), "notice": notice}

    with contextlib.ExitStack() as stack:
        outcome = Team("open the run's folder", timeout=3600).first(prepare)
        if "refusal" in outcome:
            raise ConfigError(outcome["refusal"])
        yield Path(outcome["folder"]), outcome["notice"]


def write_result(folder: Path, result: dict[str, Any]) -> None:
    if jax.process_index() == 0:
        write_whole(folder / RESULT, json.dumps(result, indent=2) + "\n")


def _make_way(folder: Path, config: Config) -> str:
    """Leave an earlier run to be resumed, move it to `previous/`, or refuse."""
    if any((folder / CHECKPOINTS).glob("*/checkpoint.json")) and _resumes(folder, config):
        (folder / RESULT).unlink(missing_ok=True)
        return f"Resuming the run in {folder}"
    earlier = [file for file in _FILES if (folder / file).exists()]
    if not earlier:
        return ""
    previous = _new_folder(folder / "previous")
    for file in earlier:
        (folder / file).rename(previous / file)
    return f"Moved the earlier run's files to {previous}"


def _resumes(folder: Path, config: Config) -> bool:
    if not (folder / CONFIG).exists():
        return False
    earlier = configs.load(str(folder / CONFIG))
    changes = differences(earlier, config)
    binding = {key: change for key, change in changes.items() if key.split(".")[0] not in _FREE}
    latest = checkpoint.Manager(folder / CHECKPOINTS).latest
    if latest and (step := checkpoint.metadata(latest)["step"]) > config.steps:
        binding["steps"] = f"steps is {config.steps}, but the run is at step {step}"
    periodic = earlier.checkpoint.every or config.checkpoint.every
    if binding and (periodic or any(key.startswith("model.") for key in binding)):
        raise ConfigError(
            f"{folder} holds a run that this one cannot continue: {'; '.join(binding.values())}. "
            "Choose another folder with --out, or undo the change."
        )
    # Without periodic checkpoints, a changed command on a finished run asks for a new one.
    return not binding and bool(periodic or not changes or not (folder / RESULT).exists())


def _new_folder(base: Path) -> Path:
    """Make `base`, or if that exists `base-2`, and so on."""
    base.parent.mkdir(parents=True, exist_ok=True)
    numbers, folder = itertools.count(2), base
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = base.with_name(f"{base.name}-{next(numbers)}")
        else:
            return folder
