"""PEFT's tensors as an adapter's contents, under the Hub's names and in the Hub's layout."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxvars._core.specs.adapters import Factor
from jaxvars._rewrites.low_rank import Use
from jaxvars._support.convert import wide
from jaxvars.creators._lora.contents import Contents, Update
from jaxvars.creators._lora.peft import hub
from jaxvars.creators._lora.peft.config import Config
from jaxvars.creators._lora.peft.folder import CONFIG, PREFIX, TENSORS

#: The endings of a module's two factors, for each use of its weight.
FACTORS = {
    Use.PRODUCT: (".lora_A.weight", ".lora_B.weight"),
    Use.LOOKUP: (".lora_embedding_A", ".lora_embedding_B"),
}
_FOREIGN = r"\.(lora_|modules_to_save\.|original_module\.|token_adapter\.)"


def contents_of(folder: Path, config: Config, tensors: Mapping[str, np.ndarray]) -> Contents:
    file = folder / TENSORS
    if strange := [name for name in tensors if not name.startswith(PREFIX)]:
        raise _not_understood(file, strange[0])
    values = {name.removeprefix(PREFIX): value for name, value in tensors.items()}
    updates = {}
    for use, (first, second) in FACTORS.items():
        for module in [x.removesuffix(first) for x in values if x.endswith(first)]:
            if module + second not in values:
                raise ValueError(f"{file} lacks {module + second!r}. Use a whole copy of it.")
            a, b = values.pop(module + first), values.pop(module + second)
            updates[f"{module}.weight"] = _update(folder, config, module, use, a, b)
    if strange := [name for name in values if re.search(_FOREIGN, name)]:
        raise _not_understood(file, PREFIX + strange[0])
    if not updates:
        raise ValueError(f"{file} has no LoRA factors. Save the adapter again, before any merge.")
    whole = {name.replace(".base_layer.", "."): value for name, value in values.items()}
    fixed = frozenset(name for name in whole if not config.trains_whole(name))
    contents = _tied(Contents(_with_layouts(config, updates), whole, fixed=fixed))
    for module in (x.removesuffix(".weight") for x in updates if x not in contents.optional):
        if not config.adapts(module):
            raise ValueError(
                f"{file} has factors for {module!r}, which {CONFIG} does not target, so PEFT would "
                "leave them out. Use the config that was saved with them."
            )
    return contents


def _update(
    folder: Path, config: Config, module: str, use: Use, a: np.ndarray, b: np.ndarray
) -> Update:
    rank, shapes = config.rank(module), (a.shape, b.shape)
    are_floats = all(jnp.issubdtype(x.dtype, jnp.floating) and x.itemsize > 1 for x in (a, b))
    if not (are_floats and a.ndim == b.ndim > 1 and a.shape[0] == b[0].size == b.shape[1]):
        raise ValueError(
            f"The factors of {module!r} in {folder} are {a.dtype} of shapes {shapes}, which are "
            "not those of a linear layer, an embedding, or a convolution without groups. Merge "
            "the adapter with PEFT."
        )
    if len(a) != rank:
        raise ValueError(
            f"The factors of {module!r} have rank {len(a)}, but {folder / CONFIG} says {rank}, so "
            "their scale is not known. Use the config that was saved with them."
        )
    axes = "io" if use is Use.LOOKUP else "o".ljust(a.ndim, "i")
    a, b = (x.reshape(len(x), -1).T.astype(wide(x.dtype)) for x in (a, b))
    return Update(Factor("lora", config.scale(module), axes), a, b, use)


def _with_layouts(config: Config, updates: Mapping[str, Update]) -> dict[str, Update]:
    """PEFT sets `fan_in_fan_out` for each layer by its type, and saves what the last one had."""
    linear = [name for name, update in updates.items() if update.factor.axes == "oi"]
    conv1d = (list(filter(hub.may_be_conv1d, linear)) or linear) if config.fan_in_fan_out else []
    return {**updates} | {name: with_axes(updates[name], "io") for name in conv1d}


def with_axes(update: Update, axes: str) -> Update:
    return update._replace(factor=dataclasses.replace(update.factor, axes=axes))


def _tied(contents: Contents) -> Contents:
    """If the head changes just as the table of tokens does, one variable can be both."""
    updates, whole, head = dict(contents.updates), contents.whole, hub.TIED_HEAD
    table = next(filter(hub.is_token_table, (*updates, *whole)), None)
    if table is None:
        return contents
    ours, theirs = updates.get(table), updates.get(head)
    if ours and theirs:
        is_same = np.array_equal(ours.a, theirs.b.T) and np.array_equal(ours.b, theirs.a.T)
        if not (is_same and ours.factor.scale == theirs.factor.scale):
            return contents
        updates[table] = ours._replace(use=None)
    if bool(ours) != bool(theirs):
        return contents
    if head in whole and not (table in whole and np.array_equal(whole[head], whole[table])):
        return contents
    optional = frozenset({head} & {*updates, *whole})
    return dataclasses.replace(contents, updates=updates, optional=optional)


def _not_understood(file: Path, name: str) -> ValueError:
    return ValueError(
        f"{file} has the tensor {name!r}, which is not part of a plain LoRA as PEFT's "
        "`save_pretrained` writes it. Save it with that, or merge it with PEFT."
    )
