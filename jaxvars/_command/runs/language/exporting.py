"""Writing a run's language model for Transformers, or its adapter for PEFT."""

import contextlib
import json
from pathlib import Path
from typing import Any

import jaxvars._api as jv
from jaxvars._command.runs.language.using import FineTuned
from jaxvars._command.runs.run_files import EXPORTED
from jaxvars._core.specs.adapters import Factor
from jaxvars._core.state.state import layout_of
from jaxvars._storage.errors import CorruptCheckpoint
from jaxvars._storage.folders import replacing_folder
from jaxvars._storage.integrity import record_files, verify_files
from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError

#: The folder in an adapter's that has its base, if the run has rounded that.
_ROUNDED = "base"


def export(tuned: FineTuned, format: str, out: Path) -> None:
    """`out` is replaced whole, and only if it holds nothing but an earlier export."""
    lora, out = tuned.task.lora, out.resolve()
    if format == "peft" and not lora:
        raise ConfigError(
            f"The run in {tuned.run.folder} trained the whole model, so it has no adapter. Use "
            "--format transformers."
        )
    if (base := tuned.model.folder.resolve()).is_relative_to(out) or out.is_relative_to(base):
        raise ConfigError(f"{out} would change the run's base, {base}. Choose another --out.")
    with replacing_folder(out) as draft:
        _check_replaceable(out)
        state = tuned.state()
        draft.mkdir()
        if format == "peft":
            _write_adapter(tuned, state, draft, out)
        else:
            tuned.model.save(draft, lora.merge(state) if lora else state)
        listing = {"files": record_files(draft, _files_in(draft))}
        (draft / EXPORTED).write_text(json.dumps(listing, indent=1) + "\n", "utf-8")


def _write_adapter(tuned: FineTuned, state: jv.State, draft: Path, out: Path) -> None:
    assert tuned.task.lora
    tuned.task.lora.save(draft, state, format="peft")
    name, revision = tuned.base.name, tuned.base.revision
    if revision is None:  # A folder may have moved.
        name = tuned.config.model.pretrained or name
    specs = layout_of(state).specs
    if tuned.config.quantize:
        base = state.select(lambda name: not isinstance(specs[name].role, Factor))
        tuned.model.save(draft / _ROUNDED, base)
        note(
            f"The adapter was trained on the weights as quantize rounded them, so its base is "
            f"{out / _ROUNDED}, which has those. On {name} itself, it gives somewhat other logits."
        )
        name, revision = str(out / _ROUNDED), None
    file = draft / "adapter_config.json"
    named = {"task_type": "CAUSAL_LM", "base_model_name_or_path": name, "revision": revision}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | named, indent=2) + "\n", "utf-8")


def _check_replaceable(out: Path) -> None:
    fix = "Choose a new folder with --out."
    if out.is_file():
        raise ConfigError(f"{out} is a file, and an export is a folder. {fix}")
    found, listed = _files_in(out), dict[str, Any]()
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        listed = dict(json.loads((out / EXPORTED).read_bytes())["files"])
        found.remove(EXPORTED)
    if others := [name for name in found if name not in listed]:
        raise ConfigError(f"{out} holds {others[0]}, which is no part of an export. {fix}")
    try:
        verify_files(out, {name: listed[name] for name in found})
    except CorruptCheckpoint:
        raise ConfigError(f"The export in {out} was changed, which would be lost. {fix}") from None


def _files_in(folder: Path) -> list[str]:
    files = (x for x in folder.rglob("*") if x.is_symlink() or not x.is_dir())
    return sorted(file.relative_to(folder).as_posix() for file in files)
