"""Finding the axes along which `vmap` stacked the layers of NNX or Equinox.

Their own layers keep their sizes as attributes, which `vmap` leaves alone. So any further axes of
a layer's arrays are a stack's.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxvars._core.frames import context

Axes = tuple[int, ...]
Shapes = Mapping[str, tuple[int, ...]]


def _flax_general(x: Any) -> Shapes:
    batch = tuple(x.batch_axis.values())
    return {"kernel": (*batch, *x.in_features, *x.out_features), "bias": (*batch, *x.out_features)}


def _flax_conv(x: Any) -> Shapes:
    return {"kernel": x.kernel_shape, "bias": (x.out_features,)}


def _flax_norm(x: Any) -> Shapes:
    return dict.fromkeys(("scale", "bias"), (x.num_features,))


def _equinox_linear(x: Any) -> Shapes:
    shape = tuple(1 if size == "scalar" else size for size in (x.out_features, x.in_features))
    return {"weight": shape, "bias": shape[:1]}


def _equinox_conv(x: Any) -> Shapes:
    weight = (x.out_channels, x.in_channels // x.groups, *x.kernel_size)
    return {"weight": weight, "bias": (x.out_channels, *[1] * x.num_spatial_dims)}


def _equinox_norm(*shape: int) -> Shapes:
    return {"weight": shape, "bias": shape}


def _equinox_cell(x: Any, gates: int) -> Shapes:
    size = gates * x.hidden_size
    weights = {"weight_ih": (size, x.input_size), "weight_hh": (size, x.hidden_size)}
    return {**weights, "bias": (size,), "bias_n": (x.hidden_size,)}


#: The shapes of one layer's arrays, by the package and the name of its class.
_LAYERS: dict[str, Callable[[Any], Shapes]] = {
    "flax.Linear": lambda x: {"kernel": (x.in_features, x.out_features), "bias": (x.out_features,)},
    "flax.LinearGeneral": _flax_general,
    "flax.Einsum": lambda x: {"kernel": x.kernel_shape, "bias": x.bias_shape},
    "flax.Conv": _flax_conv,
    "flax.ConvTranspose": _flax_conv,
    "flax.Embed": lambda x: {"embedding": (x.num_embeddings, x.features)},
    "flax.BatchNorm": _flax_norm,
    "flax.GroupNorm": lambda x: dict.fromkeys(("scale", "bias"), (x.num_groups * x.group_size,)),
    "flax.InstanceNorm": _flax_norm,
    "flax.LayerNorm": _flax_norm,
    "flax.RMSNorm": _flax_norm,
    "equinox.Linear": _equinox_linear,
    "equinox.Conv": _equinox_conv,
    "equinox.ConvTranspose": _equinox_conv,
    "equinox.Embedding": lambda x: {"weight": (x.num_embeddings, x.embedding_size)},
    "equinox.BatchNorm": lambda x: _equinox_norm(x.input_size),
    "equinox.GroupNorm": lambda x: _equinox_norm(x.channels),
    "equinox.LayerNorm": lambda x: _equinox_norm(*x.shape),
    "equinox.RMSNorm": lambda x: _equinox_norm(*x.shape),
    "equinox.GRUCell": lambda x: _equinox_cell(x, gates=3),
    "equinox.LSTMCell": lambda x: _equinox_cell(x, gates=4),
}


def has_creators() -> bool:
    """Whether anything would look at a declaration's stacked axes."""
    return bool(context.current().creators)


def stacked_in(layer: Any) -> dict[str, Axes]:
    """The stacked axes of each array of a layer, by attribute. Of an unknown kind there are none.

    Where equal sizes leave a choice, they are the first that fit all of the layer's arrays.
    """
    kinds = (f"{x.__module__.partition('.')[0]}.{x.__name__}" for x in type(layer).__mro__)
    rule = next(filter(None, map(_LAYERS.get, kinds)), None)
    try:
        single = rule(layer) if rule else {}
    except AttributeError:  # A subclass need not have its parent's attributes.
        return {}
    # As a pytree, an NNX variable gives its raw value, and runs no hooks.
    arrays = {key: jax.tree.leaves(getattr(layer, key, None)) for key in single}
    fits = {k: _extra_axes(np.shape(x[0]), single[k]) for k, x in arrays.items() if len(x) == 1}
    shared = set.intersection(*fits.values()) if fits else set()
    return {key: min(shared or own) for key, own in fits.items() if own}


def _extra_axes(shape: tuple[int, ...], single: tuple[int, ...]) -> set[Axes]:
    """Each choice of axes without which `shape` is `single`."""
    choices = itertools.combinations(range(len(shape)), max(len(shape) - len(single), 0))
    return {
        axes
        for axes in choices
        if tuple(size for i, size in enumerate(shape) if i not in axes) == tuple(single)
    }
