"""Writing a folder that Transformers loads."""

import json
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxvars import checkpoint
from jaxvars.recipes._language import hub
from jaxvars.recipes._language.decoder import EMBEDDING, LAYERS


def save(
    folder: Path, tensors: Mapping[str, np.ndarray], config: Mapping[str, Any], base: hub.Repository
) -> None:
    """Write these tensors and this config, with the other files of `base`."""
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(
            f"{folder} has files that saving could overwrite. Choose a new or an empty folder."
        )
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    # Transformers rounds all weights to this dtype.
    widest = jnp.result_type(*{tensor.dtype for tensor in tensors.values()}).name
    config |= dict.fromkeys(config.keys() & {"torch_dtype"} | {"dtype"}, widest)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:  # So a failure leaves it empty.
        checkpoint.save(Path(draft, hub.WEIGHTS), tensors)
        Path(draft, hub.CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        for file in base.files(hub.GENERATION, *hub.TOKENIZER_FILES):
            copy = draft / file.relative_to(base.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        for part in list(Path(draft).iterdir()):
            part.rename(folder / part.name)


def prefix_in(weights: Mapping[str, Any], used: Collection[str]) -> str:
    """Where among `weights` a model is, that has been called with the prefixes in `used`."""
    found = {name.removesuffix(EMBEDDING) for name in weights if name.endswith(EMBEDDING)}
    if len(own := found.intersection(used) or found) > 1:
        raise ValueError(
            f"The weights have a model under each of {sorted(own)}. Pass those of one, as in "
            f"`state.select({max(own).removesuffix('/')!r})`, or a dict of them."
        )
    return min(own, default="")


def tensors_of(
    weights: Mapping[str, Any], prefix: str, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """The tensors that have these `shapes`, with each stack taken apart into its layers."""
    places = {name: _place(name) for name in shapes}
    wanted = {prefix + variable for variable, _ in places.values()}
    others = [name for name in weights if name not in wanted]
    if factor := next((name for name in others if name.rpartition("/")[0] in wanted), None):
        raise ValueError(
            f"The weights have {factor!r}, which Transformers would leave out. Pass "
            "`lora.merge(state)`, or save the adapter alone with `lora.save`."
        )
    values = {name: np.asarray(weights[name]) for name in wanted if name in weights}
    layers = len({layer for _, layer in places.values()} - {()})
    strays = [name for name in others if name.startswith((prefix + LAYERS, f"{prefix}lm_head."))]
    for name, (variable, layer) in places.items():
        if np.shape(values.get(prefix + variable, ())) != (*[layers] * len(layer), *shapes[name]):
            strays.append(prefix + variable)
    if strays:
        raise ValueError(
            f"The weights are not this model's: {strays[0]!r} is missing, has another shape, or is "
            "none of its variables. Pass the whole state of this model."
        )
    return {name: values[prefix + variable][layer] for name, (variable, layer) in places.items()}


def _place(name: str) -> tuple[str, tuple[int, ...]]:
    """The variable that holds a tensor, and the index of the tensor in it."""
    if not name.startswith(f"{LAYERS}."):
        return name, ()
    layer, _, rest = name.removeprefix(f"{LAYERS}.").partition(".")
    return f"{LAYERS}/{rest}", (int(layer),)
