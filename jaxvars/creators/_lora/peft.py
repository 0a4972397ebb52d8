"""The folder in which Hugging Face's PEFT keeps an adapter."""

from collections.abc import Mapping, Set
from pathlib import Path

from jaxvars._core.jaxprs.low_rank import Use
from jaxvars._core.specs.spec import Spec
from jaxvars.creators._lora.contents import Contents

CONFIG = "adapter_config.json"


def folder_of(path: Path) -> Path | None:
    """PEFT's folder, if `path` is one."""
    return path if (path / CONFIG).is_file() else None


def read(folder: Path) -> Contents:
    raise NotImplementedError


def write(
    folder: Path, contents: Contents, specs: Mapping[str, Spec], uses: Mapping[str, Set[Use]]
) -> None:
    """`specs` are those of the state, and `uses` what the model was seen to do with each weight."""
    raise NotImplementedError
