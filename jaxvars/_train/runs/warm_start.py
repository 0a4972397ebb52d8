"""Starting a run from another's weights."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jaxvars._api as jv
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._core.state.state import layout_of
from jaxvars._export import ASSETS, WEIGHTS
from jaxvars._export.swapping import locate
from jaxvars._support.convert import wide
from jaxvars._support.matching import selects
from jaxvars._support.spelling import did_you_mean
from jaxvars._train.config import user_code
from jaxvars._train.config.schema import Config, LoRAConfig
from jaxvars._train.config.section import is_reference
from jaxvars._train.data.preparing import Preprocessing
from jaxvars._train.loop.fitting import BEST, CHECKPOINTS
from jaxvars._train.runs import run_files
from jaxvars._train.runs.checkpoints import find_checkpoint
from jaxvars._train.support.console import note
from jaxvars._train.support.errors import ConfigError
from jaxvars.checkpoint._format import MANIFEST, Entry
from jaxvars.checkpoint._matching import (
    Matching,
    by_new_name,
    factors_in,
    match,
    model_entries,
    starts_new,
)
from jaxvars.checkpoint._migrations import warn_of_dropped
from jaxvars.checkpoint._opening import open_source
from jaxvars.checkpoint._sharing import retrying
from jaxvars.checkpoint._source import Source
from jaxvars.checkpoint._stacks import restacked

#: The scope of the averages that a config's `average` keeps.
_AVERAGES = "ema/"


class Start:
    """What `init.checkpoint` names. A run that resumes never looks for it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        #: Whether `values` has anything to check or to load.
        self.is_needed = bool(
            config.init.checkpoint or config.lora.rank or any(_selectors(config).values())
        )

    @functools.cached_property
    def _path(self) -> Path:
        given: Any = self._config.init.checkpoint
        if is_reference(given):
            given = user_code.call("init.checkpoint", given, **self._config.init.options)
            if not isinstance(given, str | os.PathLike):
                raise ConfigError(f"init.checkpoint must return a path, not {given!r:.60}.")
        path = Path(given).absolute()
        folder, stamp = locate(path) if path.is_dir() else (path, None)
        return path if stamp is None else folder / WEIGHTS

    def _run_files(self) -> Path | None:
        """Where the files of the run or the export are that the weights belong to, if to one."""
        path = self._path.parent if self._path.name == MANIFEST else self._path
        folders = [path]
        if path.name in (BEST, CHECKPOINTS) or path.is_file():
            folders.append(path.parent)
        if path.parent.name == CHECKPOINTS:
            folders.append(path.parent.parent)
        if path.name == WEIGHTS:
            folders.append(path.parent / ASSETS)
        return next((x for x in folders if (x / run_files.PREPROCESSING).is_file()), None)

    def preprocessing(self) -> Preprocessing | None:
        """The preprocessing that the weights were trained with, if it is known."""
        folder = self._run_files() if self._config.init.checkpoint else None
        return None if folder is None else run_files.read_preprocessing(folder)

    def values(self, state: jv.State) -> dict[str, Any]:
        """The saved values of the model's variables in `state`. Slots and counters start anew."""
        init = self._config.init
        specs = {name: x for name, x in layout_of(state).specs.items() if not is_bookkeeping(x)}
        _check_selectors(self._config, specs)
        if init.checkpoint is None:
            return {}
        renamer = _renamer(init.rename) if isinstance(init.rename, str) else init.rename

        def read() -> tuple[Source, Matching, dict[str, Any]]:
            source = open_source(find_checkpoint(self._path, prefer_best=True))
            if self._run_files():
                source = restacked(source, _as_scored(source.entries), ())
            try:
                entries = by_new_name(source, renamer or None)
            except ValueError as error:
                raise ConfigError(f"init.rename: {error}") from None
            entries = {name: _narrowed(x, specs.get(name)) for name, x in entries.items()}
            source = restacked(source, model_entries(entries), specs.values())
            adapters = set(factors_in(source.entries, specs).values())
            wanted = (spec for spec in specs.values() if not starts_new(spec, adapters))
            matching = match(source.entries, wanted)
            return source, matching, source.load(matching.found)

        # The run that it comes from may still be saving.
        source, (found, skipped, dropped), values = retrying(read)
        warn_of_dropped(path := source.path, dropped)
        source.warn_of_not_numbers()
        if skipped and not found:
            raise ConfigError(
                f"No weight in {path} matches the model, so there is nothing to start from:\n"
                f"{skipped}\nSet init.rename if the names differ, or remove init.checkpoint."
            )
        if skipped and not init.partial:
            raise ConfigError(
                f"{path} does not match the model:\n{skipped}\nSet init.rename if the names "
                "differ, or init.partial=true to skip these."
            )
        self._check_means_the_same(values)
        if skipped:
            note(f"Starting from {path}, but for:\n{skipped}")
        return values

    def _check_means_the_same(self, loaded: Collection[str]) -> None:
        """Refuse keys that change what the weights compute, though their names and shapes fit."""
        folder = self._run_files()
        if folder is None or not (folder / run_files.CONFIG).is_file():
            return
        earlier = run_files.config_in(run_files.config_text(folder), folder, whole=False)
        if keys := dict(_keys_to_restore(earlier, self._config, loaded)):
            raise ConfigError(
                f"The weights in {self._path} were trained with another {' and '.join(keys)}, so "
                "this model would compute something else from them. Set "
                f"{' and '.join(f'{key}={value}' for key, value in keys.items())}. To take the "
                "weights as they are, copy their checkpoint out of its run's or export's folder."
            )


def _keys_to_restore(
    old: Config, new: Config, loaded: Collection[str]
) -> Iterator[tuple[str, Any]]:
    """The keys of `old`, with their values, for which the `loaded` variables were trained."""
    # An export's config has the activation only if its model has one.
    had_one = old.model.uses_activation and "activation" in old.model.model_fields_set
    if had_one and new.model.uses_activation and old.model.activation != new.model.activation:
        yield "model.activation", old.model.activation
    adapted = [name.rpartition("/")[0] for name in loaded if name.endswith("/lora_a")]
    if adapted and old.lora.rank and new.lora.rank:
        if (alpha := old.lora.alpha or old.lora.rank) != (new.lora.alpha or new.lora.rank):
            yield "lora.alpha", alpha
        if any(_axes_of(old.lora, name) != _axes_of(new.lora, name) for name in adapted):
            yield "lora.axes", old.lora.axes or "null"


def _axes_of(lora: LoRAConfig, weight: str) -> str | None:
    """The letters for the axes of a weight, or None if they are those of the default."""
    axes = {"*": lora.axes} if isinstance(lora.axes, str) else lora.axes or {}
    letters = next((x for scope, x in axes.items() if selects(scope, weight)), None)
    return None if letters is None or re.fullmatch("i+o", letters) else letters


def _as_scored(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """A run's entries, with each average in its weight's place. An export has only the averages."""
    result = dict(entries)
    for name, entry in entries.items():
        if name.startswith(_AVERAGES) and entry.spec.belongs_to("moving_average"):
            spec = dataclasses.replace(entry.spec, collections=("global",))
            result[name.removeprefix(_AVERAGES)] = dataclasses.replace(result.pop(name), spec=spec)
    return result


def _narrowed(entry: Entry, weight: Spec | None) -> Entry:
    """The average of a half-precision weight is saved in float32, and fits it all the same."""
    is_average = entry.spec.name.startswith(_AVERAGES)
    if weight is None or not is_average or entry.spec.dtype != wide(weight.dtype):
        return entry
    return dataclasses.replace(entry, spec=dataclasses.replace(entry.spec, dtype=weight.dtype))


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
    adapted = [name.rpartition("/")[0] for name in names if name.endswith("/lora_a")]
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
