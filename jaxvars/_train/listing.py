"""`jaxvars inspect`: what a checkpoint holds."""

from pathlib import Path

from jaxvars._core.display import text_table
from jaxvars._train.loop import CHECKPOINTS
from jaxvars._train.schema import ConfigError
from jaxvars.checkpoint import Manager
from jaxvars.checkpoint._format import MANIFEST, read_manifest


def describe(path: Path) -> str:
    """The variables of a checkpoint, or of the latest in a manager's or a run's folder."""
    if path.name == MANIFEST:
        path = path.parent
    if not (path / MANIFEST).exists():
        path = Manager(path).latest or Manager(path / CHECKPOINTS).latest or path
    try:
        manifest = read_manifest(path)
        manifest.verify()
    except FileNotFoundError as error:
        raise ConfigError(str(error)) from None
    step = manifest.metadata.get("step")
    heading = f"{path}: format {manifest.version}{'' if step is None else f', step {step}'}, intact"
    rows = [(entry.spec, entry.leading) for _, entry in sorted(manifest.entries.items())]
    return f"{heading}\n{text_table(rows)}"
