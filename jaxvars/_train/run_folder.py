"""The folder in which a run leaves its files, and what becomes of an earlier run in it."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxvars import _export, checkpoint
from jaxvars._train import config as configs
from jaxvars._train.data.preparing import Preprocessing
from jaxvars._train.journal import CURVE, EVENTS, PICTURE, write_whole
from jaxvars._train.locking import sole_use
from jaxvars._train.loop import BEST, CHECKPOINTS
from jaxvars._train.schema import Config, ConfigError, differences
from jaxvars.checkpoint._format import MANIFEST
from jaxvars.checkpoint._processes import Team

CONFIG, RESULT, PREPROCESSING = "config.resolved.yaml", "result.json", "preprocessing.json"
#: What a run leaves. The user may have a folder of such a name, so a pattern tells a run's apart.
_FILES = (CONFIG, CURVE, RESULT, PREPROCESSING, PICTURE)
_FOLDERS = {
    CHECKPOINTS: f"ckpt-*/{MANIFEST}",
    BEST: MANIFEST,
    "export": _export.MANIFEST,
    EVENTS: f"../{PREPROCESSING}",
}

#: These may change while a run is under way.
_FREE = frozenset(
    "steps replicas processes cluster log_every checkpoint shard hooks python_path data.path "
    "data.test_path eval.batch_size eval.patience".split()
)
_PER_HOST = ("cluster.", "python_path", "data.path", "data.test_path", "init.checkpoint")


@contextlib.contextmanager
def opened(
    path: Path | None, name: str, config: Config, preprocessing: Preprocessing
) -> Iterator[tuple[Path, str]]:
    """Hold `path`, or a new `runs/<name>`, ready for a run. Also yields a notice for the user."""

    def prepare() -> dict[str, str]:
        try:
            folder = _new_folder(Path("runs", name)) if path is None else path
            stack.enter_context(sole_use(folder))
            learnt = preprocessing.model_dump_json(indent=1)
            notice = _make_way(folder, config, learnt)
            write_whole(folder / PREPROCESSING, learnt)
            write_whole(folder / CONFIG, configs.as_yaml(config))
        except ConfigError as error:
            return {"refusal": str(error)}
        except OSError as error:
            cause = f"Cannot write the run to {error.filename}: {error.strerror}."
            return {"refusal": f"{cause} Choose another folder with --out."}
        return {"folder": str(folder), "notice": notice}

    with contextlib.ExitStack() as stack:
        team = Team("open the run's folder", timeout=3600)
        _check_all_agree(team, config, preprocessing)
        outcome = team.first(prepare)
        if "refusal" in outcome:
            raise ConfigError(outcome["refusal"])
        yield Path(outcome["folder"]), outcome["notice"]


def _check_all_agree(team: Team, config: Config, preprocessing: Preprocessing) -> None:
    first, checksum = team.first(lambda: (config.model_dump(), preprocessing.checksum))

    def compare() -> None:
        changes = differences(Config.model_validate(first), config)
        found = [change for key, change in changes.items() if not key.startswith(_PER_HOST)]
        if found or checksum != preprocessing.checksum:
            what = "; ".join(found) or "their training rows differ"
            raise ConfigError(f"All processes must run what the first does, but {what}.")

    team.each(compare)


def write_result(folder: Path, result: dict[str, Any]) -> None:
    if jax.process_index() == 0:
        write_whole(folder / RESULT, json.dumps(result, indent=2) + "\n")


def _make_way(folder: Path, config: Config, learnt: str) -> str:
    """Leave an earlier run to be resumed, move it to `previous/`, or refuse."""
    earlier = [file for file in _FILES if (folder / file).exists()]
    earlier += [name for name, sign in _FOLDERS.items() if any((folder / name).glob(sign))]
    if {CONFIG, CHECKPOINTS}.issubset(earlier) and _resumes(folder, config, learnt):
        return f"Resuming the run in {folder}"
    if not earlier:
        return ""
    previous = _new_folder(folder / "previous")
    for file in earlier:
        (folder / file).rename(previous / file)
    return f"Moved the earlier run's files to {previous}"


def _resumes(folder: Path, config: Config, learnt: str) -> bool:
    earlier = configs.load(str(folder / CONFIG))
    changes = differences(earlier, config)
    binding = {key: x for key, x in changes.items() if _FREE.isdisjoint([key, key.split(".")[0]])}
    saved = folder / PREPROCESSING
    if not binding and saved.exists() and json.loads(saved.read_bytes()) != json.loads(learnt):
        binding["data"] = "the training rows have changed"
    latest = checkpoint.Manager(folder / CHECKPOINTS).latest
    if (step := checkpoint.metadata(latest or folder).get("step", 0)) > config.steps:
        binding["steps"] = f"steps is {config.steps}, but the run is at step {step}"
    periodic = earlier.checkpoint.every or config.checkpoint.every
    if binding and (periodic or any(key.startswith("model.") for key in binding)):
        raise ConfigError(
            f"{folder} holds a run that this one cannot continue: {'; '.join(binding.values())}. "
            "Choose another folder with --out, or undo the change."
        )
    # Without periodic checkpoints, a changed command on a finished run asks for a new one.
    result = folder / RESULT
    finished = result.exists() and step == json.loads(result.read_bytes())["step"]
    return not binding and bool(periodic or not changes or not finished)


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
