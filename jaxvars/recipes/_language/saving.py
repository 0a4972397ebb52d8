"""Writing a folder that Transformers loads."""

import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxvars import checkpoint
from jaxvars.recipes._language.decoder import LAYERS
from jaxvars.recipes._language.hub import CONFIG, GENERATION, TOKENIZER_FILES, WEIGHTS, Repository

#: The key of `config.json` which shows that a folder may be saved to again.
_MARK = "saved_by_jaxvars"


def save(
    folder: Path,
    weights: Mapping[str, Any],
    base: Repository,
    names: Collection[str],
    changes: Mapping[str, Any],
) -> None:
    """Write the tensors of these `names`, and the other files of `base` with `changes`."""
    _check_free(folder, base)
    tensors = _tensors(weights, names)
    config = base.settings(CONFIG) | {**changes, _MARK: True}
    config.pop("quantization_config", None)
    # Transformers rounds all weights to this dtype.
    widest = jnp.result_type(*{tensor.dtype for tensor in tensors.values()}).name
    config |= dict.fromkeys(config.keys() & {"torch_dtype"} | {"dtype"}, widest)
    checkpoint.save(folder / WEIGHTS, tensors)
    for name in (GENERATION, *TOKENIZER_FILES):
        (folder / name).unlink(missing_ok=True)
    for file in base.files(GENERATION, *TOKENIZER_FILES):
        shutil.copyfile(file, folder / file.name)
    (folder / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _check_free(folder: Path, base: Repository) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    is_own = (folder / CONFIG).is_file() and Repository(str(folder), folder).settings(CONFIG)
    if not (is_own and is_own.get(_MARK)) or folder.samefile(base.folder):
        raise FileExistsError(
            f"{folder} has files that saving would overwrite. Choose a new or an empty folder."
        )


def _tensors(weights: Mapping[str, Any], names: Collection[str]) -> dict[str, np.ndarray]:
    """The weights by the Hub's names, with each stack taken apart into its layers."""
    places = {name: _place(name) for name in names}
    variables = {variable for variable, _ in places.values()}
    if missing := sorted(variables.difference(weights)):
        raise ValueError(
            f"The weights lack {missing[0]!r}. Pass the whole state of the model, with its names "
            "outside any scope."
        )
    if factor := next((x for x in weights if x.rpartition("/")[0] in variables), None):
        raise ValueError(
            f"The weights have {factor!r}, which Transformers would leave out. Pass "
            "`lora.merge(state)`, or save the adapter alone with `lora.save`."
        )
    values = {name: np.asarray(weights[name]) for name in variables}
    return {name: values[variable][layer] for name, (variable, layer) in places.items()}


def _place(name: str) -> tuple[str, Any]:
    """The variable that holds a tensor, and the index of the tensor in it."""
    if not name.startswith(f"{LAYERS}."):
        return name, ...
    layer, _, rest = name.removeprefix(f"{LAYERS}.").partition(".")
    return f"{LAYERS}/{rest}", int(layer)
