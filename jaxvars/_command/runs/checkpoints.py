"""Finding the checkpoint that a user means, and listing what it holds."""

from pathlib import Path

from jaxvars._core.state.display import text_table
from jaxvars._loop.fitting import BEST, CHECKPOINTS
from jaxvars._storage.rereading import retrying
from jaxvars._support.reported import ConfigError
from jaxvars.checkpoint import Manager
from jaxvars.checkpoint._inner import IMPLIED, MANIFEST, find_file, find_prefix, open_source


def find_checkpoint(path: Path, *, prefer_best: bool = False) -> Path:
    """`path` if it is a checkpoint, or else the latest in a manager's or a run's folder."""
    path = path.parent if path.name == MANIFEST else path
    for candidate in (path, *([path / BEST] if prefer_best else [])):
        if (candidate / MANIFEST).exists():
            return candidate
    latest = (
        Manager(path).latest
        or Manager(path / CHECKPOINTS).latest
        or find_file(path)
        or find_prefix(path)
    )
    if latest is None:
        raise ConfigError(f"{path} is not a checkpoint, and holds none that can be read.")
    return latest


def describe(path: Path) -> str:
    """The variables of the checkpoint at or in `path`, which is verified."""
    return retrying(lambda: _describe(find_checkpoint(path)))


def _describe(path: Path) -> str:
    source = open_source(path)
    source.verify()
    entries = (entry for _, entry in sorted(source.entries.items()))
    rows = [(entry.spec, entry.leading) for entry in entries if not entry.spec.belongs_to(IMPLIED)]
    skipped = [f"Not an array, so skipped: {name}" for name in source.not_numbers]
    heading = f"{path}: {source.description}, intact"
    return "\n".join([heading, text_table(rows), *skipped, *dict.fromkeys(source.hints.values())])
