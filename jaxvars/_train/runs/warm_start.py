"""Starting a run from another's weights."""

from pathlib import Path
from typing import Any

import jaxvars._api as jv
from jaxvars._core.specs.spec import is_bookkeeping
from jaxvars._core.support.errors import did_you_mean
from jaxvars._core.variables.scopes import in_scope
from jaxvars._train.config.schema import Config
from jaxvars._train.runs.checkpoints import find_checkpoint
from jaxvars._train.support.console import note
from jaxvars._train.support.errors import ConfigError
from jaxvars.checkpoint._format import Manifest, read_manifest
from jaxvars.checkpoint._matching import Skipped, misfit
from jaxvars.checkpoint._migrations import is_dropped, warn_of_dropped
from jaxvars.checkpoint._restore import load_values
from jaxvars.checkpoint._sharing import retrying


def starting_values(config: Config, state: jv.State) -> dict[str, Any]:
    """The saved values of the model's variables in `state`. Slots and counters start anew."""
    specs = {name: spec for name, spec in state._layout.specs.items() if not is_bookkeeping(spec)}
    shard = config.shard if isinstance(config.shard, list) else []
    for key, scopes in {"init.freeze": config.init.freeze, "shard": shard}.items():
        for scope in scopes:
            if not any(in_scope(name, scope) for name in specs):
                known = sorted({name.rpartition("/")[0] or name for name in specs})
                raise ConfigError(
                    f"{key} names {scope!r}, but no variable is under it."
                    f"{did_you_mean(scope, known)} The model has: {', '.join(known)}."
                )
    if config.init.checkpoint is None:
        return {}
    source = Path(config.init.checkpoint)

    def read() -> tuple[Manifest, dict[str, Any]]:
        manifest = read_manifest(find_checkpoint(source, prefer_best=True))
        return manifest, load_values(manifest)

    manifest, values = retrying(read)  # The run that it comes from may still be saving.
    path = manifest.folder
    saved = {n: e for n, e in manifest.entries.items() if not is_bookkeeping(e.spec)}
    misfits = {name: misfit(saved[name], spec) for name, spec in specs.items() if name in saved}
    dropped = [name for name in saved if name not in specs and is_dropped(saved[name])]
    warn_of_dropped(path, dropped)
    skipped = Skipped(
        tuple(name for name in specs if name not in saved),
        tuple(name for name in saved if name not in specs and name not in dropped),
        {name: why for name, why in misfits.items() if why},
    )
    if skipped and not config.init.partial:
        raise ConfigError(
            f"{path} does not match the model:\n{skipped}\nSet init.partial=true to skip these."
        )
    if skipped:
        note(f"Starting from {path}, but for:\n{skipped}")
    return {name: values[name] for name, why in misfits.items() if not why}
