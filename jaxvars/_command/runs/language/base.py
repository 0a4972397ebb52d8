"""Opening the pretrained model of a run, and telling that it is still the same."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

import jaxvars._api as jv
from jaxvars._command.config.schema import Config
from jaxvars._command.data.preparing import Base
from jaxvars._support.reported import ConfigError
from jaxvars.recipes import LanguageModel


def new_base(config: Config) -> tuple[LanguageModel, Base]:
    """The model that a new run starts from, and what the run records of it."""
    name, revision = config.model.pretrained, config.model.revision
    if not name:
        raise ConfigError(
            "Set model.pretrained to a folder, or to a model on the Hub, such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if revision and Path(name).is_dir():
        raise ConfigError(f"model.revision does nothing for the folder {name}. Remove it.")
    try:
        found = LanguageModel(name, revision=revision)
        return _as_saved(found), Base(name=name, revision=found.revision, files=_checksums(found))
    except (ValueError, OSError, ImportError) as error:
        raise ConfigError(f"model.pretrained: {error}") from None


def same_base(config: Config, base: Base, run: Path) -> LanguageModel:
    """The model that `run` started from. `model.pretrained` may name a copy of it."""
    name = config.model.pretrained or base.name
    revision = base.revision if name == base.name else config.model.revision
    start = f"The run in {run} was trained on {base}"
    fix = "Set model.pretrained to a copy of that model. To train on another, choose a new --out."
    try:
        found = LanguageModel(name, revision=None if Path(name).is_dir() else revision)
        files = sorted({file for file, _ in _checksums(found).items() ^ base.files.items()})
        if not files:
            return _as_saved(found)
    except (ValueError, OSError, ImportError) as error:
        raise ConfigError(f"{start}, which is missing or cannot be read. {error}\n{fix}") from None
    which = "which has changed" if name == base.name else f"but {name} is another model"
    raise ConfigError(f"{start}, {which}. These files differ: {', '.join(files)}.\n{fix}")


def _as_saved(found: LanguageModel) -> LanguageModel:
    """The model with its weights in their saved dtype. A missing weight is refused here."""
    model = LanguageModel(found.folder, found.saved_dtype)
    jax.eval_shape(jv.transform(model).init, jax.random.key(0), np.zeros((1, 1), np.int32))
    model.tokenizer.encode("")
    return model


def _checksums(model: LanguageModel) -> dict[str, str]:
    def checksum(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as pool:
        sums = pool.map(checksum, model.files)
        return {path.name: own for path, own in zip(model.files, sums, strict=True)}
