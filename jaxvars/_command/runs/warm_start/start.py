"""Finding and reading the weights that `init.checkpoint` names."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jaxvars._api as jv
from jaxvars._command.config import user_code
from jaxvars._command.config.schema import Config
from jaxvars._command.data.preparing import Preprocessing
from jaxvars._command.runs import run_files
from jaxvars._command.runs.checkpoints import find_checkpoint
from jaxvars._command.runs.warm_start import factors
from jaxvars._command.runs.warm_start.codes import codings_for
from jaxvars._command.runs.warm_start.reading import AVERAGES, read_into
from jaxvars._command.runs.warm_start.selectors import check_quantizes, check_selectors, selectors
from jaxvars._command.tasks.adapting import is_whole
from jaxvars._command.tasks.task import Task
from jaxvars._core.specs.adapters import Factor, Whole, keeps_loaded_value, weight_of
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._core.state.coded import NotFinite
from jaxvars._core.state.layout import Layout
from jaxvars._core.state.state import layout_of
from jaxvars._export import ASSETS, WEIGHTS
from jaxvars._export.manifest import locate
from jaxvars._loop import room
from jaxvars._loop.fitting import BEST, CHECKPOINTS
from jaxvars._storage.rereading import retrying
from jaxvars._support.console import note
from jaxvars._support.convert import wide
from jaxvars._support.matching import matcher
from jaxvars._support.reported import ConfigError
from jaxvars._tables.section import is_reference
from jaxvars.checkpoint._inner import (
    MANIFEST,
    Entry,
    Matching,
    Source,
    by_new_name,
    factors_in,
    match,
    misfit,
    model_entries,
    open_source,
    restacked,
    starts_new,
    warn_of_dropped,
)

Specs = Mapping[str, Spec]


class Start:
    """What `init.checkpoint` names. A run that resumes never looks for it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        #: Whether `values` has anything to check or to load.
        self.is_needed = bool(
            config.init.checkpoint or config.lora.rank or any(selectors(config).values())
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
        learnt = None if folder is None else run_files.read_preprocessing(folder)
        if learnt and learnt.base:
            raise ConfigError(
                f"init.checkpoint is a language model's run, which need not hold its whole model. "
                f"Start from what `jaxvars export {folder} --format transformers` writes."
            )
        return learnt

    def values(self, task: Task, shapes: Callable[[], jv.State]) -> Mapping[str, Any]:
        """The saved values of the model's variables. Slots and counters start anew.

        `shapes` traces the step. `task` is told here what it trains whole, and what it quantises.
        """
        adapter, quantizer, has_start = task.adapter, task.quantizer, self._config.init.checkpoint
        if adapter:
            adapter.survey()
        layout = layout_of(shapes())
        specs = _of_model(layout)
        # The run that it comes from may still be saving.
        whole = retrying(lambda: self._to_train_whole(specs)) if adapter and has_start else []
        if adapter:
            adapter.begin(whole)
        if quantizer:
            taken = retrying(
                lambda: self._taken({k: x for k, x in specs.items() if k not in whole})
            )
            quantizer.begin(codings_for(self._path, taken, quantizer.offered))
        layout = layout_of(shapes()) if whole or quantizer else layout
        room.check_variables(layout.specs.values())
        specs = _of_model(layout)
        check_selectors(self._config, specs)
        values = retrying(lambda: self._read(specs)) if has_start else {}
        check_quantizes(self._config, specs)
        if trained := [name for name in whole if specs[name].trainable]:
            note(f"Beside LoRA's factors, these are trained whole: {', '.join(trained)}")
        return values

    def _to_train_whole(self, specs: Specs) -> list[str]:
        """What the start has no value for, and what its own adapter has trained whole."""
        entries = self._open(specs)[0].entries
        own = {name: x for name, x in specs.items() if not isinstance(x.role, Factor)}
        found = _fitting(entries, own).keys()
        # A start that will be refused must not be taken for a model that is all new.
        is_base = found and all(weight_of(name) in entries for name in factors_in(entries, specs))
        new = own.keys() - found if self._config.init.partial and is_base else ()
        kept = (name for name in found if is_whole(entries[name].spec))
        return sorted(name for name in (*new, *kept) if not isinstance(own[name].role, Whole))

    def _taken(self, specs: Specs) -> dict[str, Entry]:
        return _fitting(self._open(specs)[0].entries, specs)

    def _open(self, specs: Specs) -> tuple[Source, set[str]]:
        """The saved model under the names in `specs`, and the names that restacking took away."""
        source = open_source(find_checkpoint(self._path, prefer_best=True))
        if self._run_files():
            source.entries = _as_scored(source.entries)
        if self._earlier and self._earlier.lora.rank:
            source.entries = factors.with_roles(source.entries, self._earlier.lora)
        rename = self._config.init.rename
        renamer = _renamer(rename) if isinstance(rename, str) else rename
        try:
            entries = by_new_name(source, renamer or None)
        except ValueError as error:
            raise ConfigError(f"init.{'rename' if rename else 'checkpoint'}: {error}") from None
        factors.check_renamed_together(source.entries, entries)
        entries = model_entries(
            {name: _narrowed(x, specs.get(name)) for name, x in entries.items()}
        )
        result = restacked(source, entries, specs.values())
        # A stack that is taken apart would be read again for each of its layers.
        result.reads_singly = source.reads_singly and len(result.entries) <= len(entries)
        return result, entries.keys() - result.entries.keys()

    @functools.cached_property
    def _earlier(self) -> Config | None:
        """The config of the run that the weights belong to, or what an export has of it."""
        folder = self._run_files()
        if folder is None or not (folder / run_files.CONFIG).is_file():
            return None
        return run_files.config_in(run_files.config_text(folder), folder, whole=False)

    def _read(self, specs: Specs) -> jv.State:
        source, regrouped = self._open(specs)
        saved = factors.SavedFactors(source.path, source.entries, specs, regrouped)
        self._check_means_the_same(dict(saved.keys_to_restore(self._config.lora)))
        merged = saved.to_merge()
        found, skipped, dropped = self._match(source, specs, merged)
        adapters = set(factors_in(source.entries, specs).values())
        found = {k: x for k, x in found.items() if not keeps_loaded_value(specs[k].role, adapters)}
        try:
            values = read_into(Layout(specs[name] for name in found), source, found, merged)
        except NotFinite as error:
            raise ConfigError(str(error)) from None
        warn_of_dropped(source.path, dropped)
        source.warn_of_not_numbers()
        if skipped:
            note(f"Starting from {source.path}, but for:\n{skipped}")
        if merged:
            weights = ", ".join(sorted(set(map(weight_of, merged))))
            note(f"This run does not go on with their LoRA, so its update is added to: {weights}")
        return values

    def _match(self, source: Source, specs: Specs, merged: Mapping[str, Factor]) -> Matching:
        """The saved value of each variable. It refuses to skip any, unless the config allows it."""
        entries = {name: x for name, x in source.entries.items() if name not in merged}
        try:
            found, skipped, dropped = match(entries, specs.values())
        except ValueError as error:  # No key sets what a LoRA in the user's own code means.
            raise ConfigError(str(error)) from None
        adapters = set(factors_in(entries, specs).values())
        lora = self._config.lora

        def is_new(spec: Spec) -> bool:
            if lora.rank and is_whole(spec):
                return matcher(lora.train)(spec.name)
            # Even beside saved factors, new ones change nothing: their product starts at zero.
            return isinstance(spec.role, Factor) or starts_new(spec, adapters)

        missing = tuple(name for name in skipped.missing if not is_new(specs[name]))
        skipped = dataclasses.replace(skipped, missing=missing)
        if skipped and not found:
            raise ConfigError(
                f"No weight in {source.path} matches the model, so there is nothing to start "
                f"from:\n{skipped}\nSet init.rename if the names differ, or remove init.checkpoint."
            )
        if skipped and not self._config.init.partial:
            raise ConfigError(
                f"{source.path} does not match the model:\n{skipped}\nSet init.rename if the names "
                "differ, or init.partial=true to skip these. For a checkpoint that was copied out "
                "of a run on a table, set data.features as in that run's config."
            )
        return Matching(found, skipped, dropped)

    def _check_means_the_same(self, lora_keys: Mapping[str, Any]) -> None:
        """Refuse keys that change what the weights compute, though their names may fit."""
        model_keys = dict(_model_keys(self._earlier, self._config)) if self._earlier else {}
        if not (keys := {**model_keys, **lora_keys}):
            return
        otherwise = (
            "Without any lora key, the run adds the update to the weights and trains those."
            if lora_keys
            else "To take the weights as they are, copy their checkpoint out of its run's or "
            "export's folder."
        )
        raise ConfigError(
            f"The weights in {self._path} were trained with another {' and '.join(keys)}, so "
            "this model would compute something else from them. Set "
            f"{' and '.join(f'{key}={value}' for key, value in keys.items())}. {otherwise}"
        )


def _of_model(layout: Layout) -> Specs:
    return {name: spec for name, spec in layout.specs.items() if not is_bookkeeping(spec)}


def _fitting(entries: Mapping[str, Entry], specs: Specs) -> dict[str, Entry]:
    return {k: entries[k] for k, x in specs.items() if k in entries and not misfit(entries[k], x)}


def _model_keys(old: Config, new: Config) -> Iterator[tuple[str, Any]]:
    """The keys of `old.model`, with their values, for which the weights were trained."""
    # An export's config has the activation only if its model has one.
    had_one = old.model.uses_activation and "activation" in old.model.model_fields_set
    if had_one and new.model.uses_activation and old.model.activation != new.model.activation:
        yield "model.activation", old.model.activation


def _as_scored(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """A run's entries, with each average in its weight's place. An export has only the averages."""
    result = dict(entries)
    for name, entry in entries.items():
        if name.startswith(AVERAGES) and entry.spec.belongs_to("moving_average"):
            role = entries.get(weight := name.removeprefix(AVERAGES), entry).spec.role
            spec = dataclasses.replace(entry.spec, collections=("global",), role=role)
            result[weight] = dataclasses.replace(result.pop(name), spec=spec)
    return result


def _narrowed(entry: Entry, weight: Spec | None) -> Entry:
    """The average of a half-precision weight is saved in float32, and fits it all the same."""
    is_average = entry.spec.name.startswith(AVERAGES)
    if weight is None or not is_average or entry.spec.dtype != wide(weight.plain.dtype):
        return entry
    spec = dataclasses.replace(entry.spec, dtype=weight.plain.dtype)
    return dataclasses.replace(entry, spec=spec)


def _renamer(reference: str) -> Callable[[str], str | None]:
    function = user_code.checked("init.rename", reference, "name")

    def rename(name: str) -> str | None:
        if not isinstance(new := function(name), str | None):
            raise ValueError(f"{reference} must return a name or None, not {new!r:.60}.")
        return new

    return rename
