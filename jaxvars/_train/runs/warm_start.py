"""Starting a run from another's weights."""

from pathlib import Path
from typing import Any

import jaxvars._api as jv
from jaxvars._core.frames.naming import in_scope
from jaxvars._core.specs.spec import is_bookkeeping
from jaxvars._core.state.state import layout_of
from jaxvars._core.support.errors import did_you_mean
from jaxvars._train.config.schema import Config
from jaxvars._train.runs.checkpoints import find_checkpoint
from jaxvars._train.support.console import note
from jaxvars._train.support.errors import ConfigError
from jaxvars.checkpoint._matching import Matching, match
from jaxvars.checkpoint._migrations import warn_of_dropped
from jaxvars.checkpoint._sharing import retrying
from jaxvars.checkpoint._source import open_source


def starting_values(config: Config, state: jv.State) -> dict[str, Any]:
    """The saved values of the model's variables in `state`. Slots and counters start anew."""
    specs = {name: x for name, x in layout_of(state).specs.items() if not is_bookkeeping(x)}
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
    given = Path(config.init.checkpoint)

    def read() -> tuple[Path, Matching, dict[str, Any]]:
        source = open_source(find_checkpoint(given, prefer_best=True))
        saved = {name: x for name, x in source.entries.items() if not is_bookkeeping(x.spec)}
        matching = match(saved, specs.values())
        return source.path, matching, source.load(matching.found)

    # The run that it comes from may still be saving.
    path, (_, skipped, dropped), values = retrying(read)
    warn_of_dropped(path, dropped)
    if skipped and not config.init.partial:
        raise ConfigError(
            f"{path} does not match the model:\n{skipped}\nSet init.partial=true to skip these."
        )
    if skipped:
        note(f"Starting from {path}, but for:\n{skipped}")
    return values
