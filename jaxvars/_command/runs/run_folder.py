"""The folder in which a run leaves its files, and what becomes of an earlier run in it."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

from jaxvars import _export, checkpoint
from jaxvars._command.config.schema import FORMATS, Config, differences
from jaxvars._command.data.preparing import Preprocessing
from jaxvars._command.runs import run_files
from jaxvars._command.runs.run_files import CONFIG, PREPROCESSING, RESULT
from jaxvars._loop.fingerprint import AnotherRun
from jaxvars._loop.fitting import BEST, CHECKPOINTS
from jaxvars._loop.journal import CURVE, EVENTS, PICTURE
from jaxvars._storage.errors import DamagedFile
from jaxvars._storage.files import write_whole
from jaxvars._storage.locks import holding_run
from jaxvars._support.reported import ConfigError
from jaxvars.checkpoint._inner import MANIFEST, Bases, Team

#: What a run writes. A folder counts as a run's, not the user's, only if its pattern matches.
_FILES = (CONFIG, CURVE, RESULT, PREPROCESSING, PICTURE)
_FOLDERS = {
    CHECKPOINTS: f"ckpt-*/{MANIFEST}",
    BEST: MANIFEST,
    "export": _export.MANIFEST,
    **dict.fromkeys(FORMATS, run_files.EXPORTED),
    EVENTS: f"../{PREPROCESSING}",
}

#: The keys and sections that may change when a run is resumed.
_MAY_CHANGE = frozenset(
    "steps replicas processes cluster ps log_every checkpoint shard hooks python_path data.path "
    "data.test_path data.max_gb eval.batch_size eval.patience eval.at_start "
    "memory tensor_parallel partition optimizer.shard_slots optimizer.slot_bits "
    "data.encoding data.sheet model.pretrained generate".split()
)
_MAY_DIFFER_BY_HOST = tuple(
    "cluster. python_path data.path data.test_path data.max_gb init.checkpoint "
    "model.pretrained".split()
)


def config_to_resume(path: Path | None, config: Config) -> Config | None:
    """The config of the run in `path`, unless `config` would start anew there."""
    with contextlib.suppress(ValueError, OSError):  # `opened` reports them.
        if path is not None and _has_checkpoints(path):
            earlier = run_files.read_config(path)
            # Neither is decided yet in `config`.
            changes = incompatible_changes(earlier, config).keys() - {"precision", "data.features"}
            periodic = config.checkpoint.every or earlier.checkpoint.every
            return earlier if periodic or not changes else None
    return None


def resumable_preprocessing(path: Path | None, config: Config) -> Preprocessing | None:
    """The stored preprocessing of the run in `path`, if `config` would resume that run."""
    # Errors are ignored here, because `opened` reports them once it has locked the folder.
    with contextlib.suppress(ValueError, OSError), warnings.catch_warnings(action="ignore"):
        if path is not None and _has_checkpoints(path):
            stored = run_files.read_preprocessing(path)
            return stored if _resumes(path, config, stored) else None
    return None


def is_earlier_run_to_continue(path: Path | None, config: Config) -> bool:
    """Whether `path` holds a run that `config` must resume or be refused."""
    with contextlib.suppress(ValueError, OSError):
        if path is not None and _has_checkpoints(path):
            periodic = config.checkpoint.every or run_files.read_config(path).checkpoint.every
            return bool(periodic and run_files.read_preprocessing(path))
    return False


def incompatible_changes(old: Config, new: Config) -> dict[str, str]:
    """The differences between two configs that keep one from resuming the other's run."""
    changes = differences(old, new).items()
    return {
        key: change for key, change in changes if _MAY_CHANGE.isdisjoint([key, key.split(".")[0]])
    }


@contextlib.contextmanager
def opened(
    path: Path | None, name: str, config: Config, preprocessing: Preprocessing
) -> Iterator[tuple[Path, str]]:
    """Lock and prepare `path`, or a new `runs/<name>`. Yield it, with a notice for the user."""

    def prepare() -> dict[str, str]:
        try:
            folder = _new_folder(Path("runs", name)) if path is None else path
            stack.enter_context(holding_run(folder))
            if _has_checkpoints(folder) and _resumes(folder, config, preprocessing):
                notice = f"Resuming the run in {folder}"
                stack.enter_context(_undone_on_failure(folder))
                if _saved_step(folder) < config.steps:  # More steps outdate the result.
                    (folder / RESULT).unlink(missing_ok=True)
            else:
                notice = _move_earlier_run(folder, config)
                run_files.write_preprocessing(folder, preprocessing)
            run_files.write_config(folder, config)
        except DamagedFile:
            raise
        except ConfigError as error:
            return {"refusal": str(error)}
        except OSError as error:
            cause = f"Cannot write the run to {error.filename}: {error.strerror}."
            return {"refusal": f"{cause} Choose another folder with --out."}
        return {"folder": str(folder), "notice": notice}

    with contextlib.ExitStack() as stack:
        team = Team("open the run's folder", timeout=3600)
        _check_processes_agree(team, config, preprocessing)
        outcome = team.first(prepare)
        if "refusal" in outcome:
            raise ConfigError(outcome["refusal"])
        folder = Path(outcome["folder"])
        try:
            yield folder, outcome["notice"]
        except AnotherRun as error:  # `fit` names the fix in its own arguments.
            how = "export it as the model.pretrained" if preprocessing.base else None
            raise ConfigError(
                f"{folder} holds a run that this one cannot continue: {error.why}. Undo the "
                "change, or choose another folder with --out. To start there from this run's "
                f"weights, {how or f'set init.checkpoint={folder}'}.{error.details}"
            ) from None


@contextlib.contextmanager
def _undone_on_failure(folder: Path) -> Iterator[None]:
    """Put the config and the result back, if the resumed run fails before it saves a model."""

    def models() -> dict[Path, bytes]:
        manifests = [
            *folder.glob(f"{CHECKPOINTS}/*/{MANIFEST}"),
            *folder.glob(f"{BEST}/{MANIFEST}"),
        ]
        return {path: path.read_bytes() for path in manifests}

    kept = {path: path.read_bytes() for path in (folder / CONFIG, folder / RESULT) if path.exists()}
    before = models()
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):  # The first error is the one to report.
            for path, data in kept.items() if models() == before else ():
                write_whole(path, data)
        raise


def _check_processes_agree(team: Team, config: Config, preprocessing: Preprocessing) -> None:
    first, checksum = team.first(lambda: (config.model_dump(), preprocessing.checksum))

    def compare() -> None:
        changes = differences(Config.model_validate(first), config)
        found = [
            change for key, change in changes.items() if not key.startswith(_MAY_DIFFER_BY_HOST)
        ]
        if found or checksum != preprocessing.checksum:
            what = "; ".join(found) or "their training rows differ"
            raise ConfigError(f"All processes must run what the first does, but {what}.")

    team.each(compare)


def _has_checkpoints(folder: Path) -> bool:
    return (folder / CONFIG).exists() and any((folder / CHECKPOINTS).glob(_FOLDERS[CHECKPOINTS]))


def _saved_step(folder: Path) -> int:
    latest = checkpoint.Manager(folder / CHECKPOINTS).latest
    return checkpoint.metadata(latest or folder).get("step", 0)


def _move_earlier_run(folder: Path, config: Config) -> str:
    """Move an earlier run to `previous/`.

    The config moves first, so that after a crash the files left here are not taken for a run. Its
    frozen variables move last, since its checkpoints find them in either place.
    """
    earlier = [file for file in _FILES if (folder / file).exists()]
    earlier += [name for name, pattern in _FOLDERS.items() if any((folder / name).glob(pattern))]
    if not earlier:
        return ""
    if config.init.checkpoint and _has_checkpoints(folder):
        _check_stays("init.checkpoint", Path(config.init.checkpoint), folder, earlier)
    if config.model.pretrained:
        _check_stays("model.pretrained", Path(config.model.pretrained), folder, earlier)
    previous = _new_folder(folder / "previous")
    for file in earlier:
        (folder / file).rename(previous / file)
    Bases(folder).move_into(previous)
    return f"Moved the earlier run's files to {previous}"


def _check_stays(key: str, start: Path, folder: Path, moving: list[str]) -> None:
    start, folder = start.resolve(), folder.resolve()
    if start == folder or any(start.is_relative_to(folder / name) for name in moving):
        raise ConfigError(
            f"{key} is in the run that this one would replace, in {folder}. Choose another folder "
            "with --out."
        )


def _resumes(folder: Path, config: Config, preprocessing: Preprocessing) -> bool:
    """Whether `config` continues the run in `folder`. Raises if it may not replace it either."""
    earlier = run_files.read_config(folder)
    changes, conflicts = differences(earlier, config), incompatible_changes(earlier, config)
    if not conflicts and run_files.read_preprocessing(folder) != preprocessing:
        rows = "examples" if preprocessing.base else "training rows"
        conflicts["data"] = f"the {rows} have changed"
    if (step := _saved_step(folder)) > config.steps:
        conflicts["steps"] = f"steps is {config.steps}, but the run is at step {step}"
    periodic = earlier.checkpoint.every or config.checkpoint.every
    if conflicts and (periodic or any(key.startswith("model.") for key in conflicts)):
        hint = f" To go on with it as it was, give {folder / run_files.CONFIG} as the config."
        raise ConfigError(
            f"{folder} holds a run that this one cannot continue: {'; '.join(conflicts.values())}. "
            "Choose another folder with --out, or undo the change."
            + ("" if "data" in conflicts else hint)
        )
    # Without periodic checkpoints, a changed command on a finished run asks for a new one.
    finished = step == run_files.finished_at(folder)
    return not conflicts and bool(periodic or not changes or not finished)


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
