"""Starting a run from another's weights."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jaxvars._api as jv
from jaxvars._core.specs.spec import is_bookkeeping
from jaxvars._core.state.state import layout_of
from jaxvars._core.support.matching import is_adapter, selects
from jaxvars._core.support.spelling import did_you_mean
from jaxvars._export import ASSETS
from jaxvars._train.config import user_code
from jaxvars._train.config.schema import Config
from jaxvars._train.config.section import is_reference
from jaxvars._train.data.preparing import Preprocessing
from jaxvars._train.runs import run_files
from jaxvars._train.runs.checkpoints import find_checkpoint
from jaxvars._train.support.console import note
from jaxvars._train.support.errors import ConfigError
from jaxvars.checkpoint._format import MANIFEST
from jaxvars.checkpoint._matching import Matching, by_new_name, match, model_entries, starts_new
from jaxvars.checkpoint._migrations import warn_of_dropped
from jaxvars.checkpoint._opening import open_source
from jaxvars.checkpoint._sharing import retrying
from jaxvars.checkpoint._source import Source
from jaxvars.checkpoint._stacks import restacked


def has_start(config: Config) -> bool:
    """Whether `starting_values` has anything to check or to load."""
    return bool(config.init.checkpoint or config.lora.rank or any(_selectors(config).values()))


def starting_preprocessing(config: Config) -> Preprocessing | None:
    """The preprocessing of the run or the export that `init.checkpoint` is in, if it is in one."""
    given = config.init.checkpoint
    if given is None or is_reference(given) or config.data.features == "plain":
        return None
    path = Path(given).parent if Path(given).name == MANIFEST else Path(given)
    for folder in (path, *path.parents[:2], path.parent / ASSETS):
        if (folder / run_files.PREPROCESSING).is_file():
            return run_files.read_preprocessing(folder)
    return None


def _selectors(config: Config) -> dict[str, list[str]]:
    return {
        "init.freeze": config.init.freeze,
        "shard": config.shard if isinstance(config.shard, list) else [],
        "partition": list(config.partition),
        "lora.match": config.lora.match or [],
        "optimizer.decay_match": config.optimizer.decay_match or [],
    }


def _check_selectors(config: Config, names: Collection[str]) -> None:
    for key, scopes in _selectors(config).items():
        for scope in scopes:
            if not any(selects(scope, name) for name in names):
                known = sorted({name.rpartition("/")[0] or name for name in names})
                raise ConfigError(
                    f"{key} names {scope!r}, but no variable is under it."
                    f"{did_you_mean(scope, known)} The model has: {', '.join(known)}."
                )
    adapted = [name.rpartition("/")[0] for name in names if is_adapter(name)]
    for scope in (config.lora.match or ["*"]) if config.lora.rank else ():
        if not any(selects(scope, name) for name in adapted):
            raise ConfigError(
                f"LoRA adapts nothing that matches {scope!r}. It adapts trainable weights with two "
                "or more axes. Check lora.match, lora.axes and init.freeze."
            )


def _renamer(reference: str) -> Callable[[str], str | None]:
    function = user_code.checked("init.rename", reference, "name")

    def rename(name: str) -> str | None:
        if not isinstance(new := function(name), str | None):
            raise ValueError(f"{reference} must return a name or None, not {new!r:.60}.")
        return new

    return rename


def starting_values(config: Config, state: jv.State) -> dict[str, Any]:
    """The saved values of the model's variables in `state`. Slots and counters start anew."""
    specs = {name: x for name, x in layout_of(state).specs.items() if not is_bookkeeping(x)}
    _check_selectors(config, specs)
    if config.init.checkpoint is None:
        return {}
    given, rename = config.init.checkpoint, config.init.rename
    if is_reference(given):
        given = user_code.call("init.checkpoint", given, **config.init.options)
        if not isinstance(given, str | os.PathLike):
            raise ConfigError(f"init.checkpoint must return a path, not {given!r:.60}.")
    renamer = _renamer(rename) if isinstance(rename, str) else rename

    def read() -> tuple[Source, Matching, dict[str, Any]]:
        source = open_source(find_checkpoint(Path(given), prefer_best=True))
        try:
            entries = by_new_name(source, renamer or None)
        except ValueError as error:
            raise ConfigError(f"init.rename: {error}") from None
        source = restacked(source, model_entries(entries), specs.values())
        wanted = (spec for spec in specs.values() if not starts_new(spec, source.entries))
        matching = match(source.entries, wanted)
        return source, matching, source.load(matching.found)

    # The run that it comes from may still be saving.
    source, (_, skipped, dropped), values = retrying(read)
    warn_of_dropped(path := source.path, dropped)
    source.warn_of_not_numbers()
    if skipped and not config.init.partial:
        raise ConfigError(
            f"{path} does not match the model:\n{skipped}\nSet init.rename if the names differ, or "
            "init.partial=true to skip these."
        )
    if skipped:
        note(f"Starting from {path}, but for:\n{skipped}")
    return values
