"""Finding the checkpoint that a user means, and listing what it holds."""

from pathlib import Path

from jaxvars._core.state.display import text_table
from jaxvars._train.loop.fitting import BEST, CHECKPOINTS
from jaxvars._train.support.errors import ConfigError
from jaxvars.checkpoint import Manager
from jaxvars.checkpoint._format import MANIFEST, read_manifest
from jaxvars.checkpoint._sharing import retrying


def find_checkpoint(path: Path, *, prefer_best: bool = False) -> Path:
    """`path` if it is a checkpoint, or else the latest in a manager's or a run's folder."""
    path = path.parent if path.name == MANIFEST else path
    for candidate in (path, *([path / BEST] if prefer_best else [])):
        if (candidate / MANIFEST).exists():
            return candidate
    if (latest := Manager(path).latest or Manager(path / CHECKPOINTS).latest) is None:
        raise ConfigError(f"{path} is not a checkpoint, and holds none that can be read.")
    return latest


def describe(path: Path) -> str:
    """The variables of the checkpoint at or in `path`, which is verified."""
    return retrying(lambda: _describe(find_checkpoint(path)))


def _describe(path: Path) -> str:
    manifest = read_manifest(path)
    manifest.verify()
    step = manifest.metadata.get("step")
    heading = f"{path}: format {manifest.version}{'' if step is None else f', step {step}'}, intact"
    rows = [(entry.spec, entry.leading) for _, entry in sorted(manifest.entries.items())]
    return f"{heading}\n{text_table(rows)}"
