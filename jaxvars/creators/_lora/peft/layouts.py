"""Which kind of PyTorch layer a weight is, and its factors as PEFT has them for that kind."""

import re
from collections.abc import Mapping, Set
from typing import NamedTuple

import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._rewrites.low_rank import Use
from jaxvars.creators._lora.contents import Update
from jaxvars.creators._lora.peft import hub

_REVERSED = {Use.REVERSED_PRODUCT, Use.REVERSED_LOOKUP}


class Module(NamedTuple):
    """One layer's factors, as `(rank, inputs, *window)` and `(outputs, rank, *ones)`."""

    use: Use
    a: np.ndarray
    b: np.ndarray
    scale: float
    #: Whether the weight is stored `(in, out)` under PyTorch's name for it.
    fan_in_fan_out: bool = False

    def transposed(self, use: Use) -> "Module":
        return self._replace(use=use, a=self.b.T, b=self.a.T)


def module_for(
    weight: Spec, name: str, update: Update, uses: Set[Use], model: Mapping[str, Spec]
) -> Module:
    """`update` is that of one layer of `weight`, which the Hub calls `name`."""
    axes, is_kernel = update.factor.axes, hub.is_kernel(weight.name)
    if update.a.ndim != 2 or not re.fullmatch("i+o+" if is_kernel else "oi+|io", axes):
        raise ValueError(
            f"{weight.name!r} has factors for the axes {update.factor.letters(len(weight.shape))!r}"
            ", which no layer of PEFT has. Train with `axes='oiii'` for a convolution in PyTorch's "
            "layout, or merge the adapter."
        )
    module = Module(Use.PRODUCT, update.a.T, update.b.T, update.factor.scale)
    if len(axes) > 2:
        is_linear = is_kernel and (uses or axes.count("o") > 1)
        return module if is_linear else _convolution(module, weight.shape[-len(axes) :], is_kernel)
    lookups = uses & {Use.LOOKUP, Use.REVERSED_LOOKUP}
    if hub.is_table(name) or hub.is_table(weight.name) or (lookups and name != hub.TIED_HEAD):
        # Without a lookup it is used in products, for one-hot rows or a head, or was not traced.
        is_reversed = Use.REVERSED_LOOKUP in lookups if lookups else axes == "oi"
        if len({use in _REVERSED for use in uses}) > 1 and not hub.is_token_table(name):
            raise _both_ways(weight)
        module = module._replace(use=Use.LOOKUP)
        return module.transposed(Use.LOOKUP) if is_reversed else module
    if len(directions := {use in _REVERSED for use in uses}) > 1:
        raise _both_ways(weight)
    if (
        not (uses or is_kernel)
        and re.search(r"emb[^.]*\.weight$", name)
        and name != "embed_out.weight"
    ):
        raise _not_traced(weight, "whether it is an embedding or a linear layer")
    is_reversed = directions.pop() if directions else _is_reversed(weight, axes, model)
    module = module._replace(fan_in_fan_out=not is_kernel and (axes == "io") != is_reversed)
    return module.transposed(Use.PRODUCT) if is_reversed else module


def _convolution(module: Module, shape: tuple[int, ...], is_kernel: bool) -> Module:
    a = module.a.reshape(-1, *(shape[:-1] if is_kernel else shape[1:]))
    b = module.b.reshape(*module.b.shape, *[1] * (len(shape) - 2))
    return module._replace(a=np.moveaxis(a, -1, 1) if is_kernel else a, b=b)


def _is_reversed(weight: Spec, axes: str, model: Mapping[str, Spec]) -> bool:
    """Whether a matrix that was never traced has its inputs where `axes` has its outputs."""
    first = hub.inputs_come_first(weight.name, model)
    if first is None and axes == "io" and weight.shape[-1] == weight.shape[-2]:
        raise _not_traced(weight, "which of its two equal axes the input meets")
    return axes == "oi" if first else axes == "io"


def _not_traced(weight: Spec, unknown: str) -> ValueError:
    return ValueError(
        f"This LoRA has not seen {weight.name!r} in a product or a lookup, so it cannot tell "
        f"{unknown}. Trace the model inside it before you save, as `jax.eval_shape(model.apply, "
        "state, x)` does."
    )


def _both_ways(weight: Spec) -> ValueError:
    return ValueError(
        f"The model uses both {weight.name!r} and its transpose, but PEFT adapts a layer, and can "
        "tie only `lm_head` to the embedding. Name the weight as the Hub's table of tokens is "
        "named, if it is that, or merge the adapter."
    )


def whole_for(spec: Spec, name: str, value: np.ndarray, model: Mapping[str, Spec]) -> np.ndarray:
    """One layer of a variable, as PyTorch stores it."""
    if value.ndim < 2 or hub.is_table(name) or hub.is_table(spec.name):
        return value
    if not hub.may_be_conv1d(name):
        is_flipped = hub.is_kernel(spec.name) or (
            value.ndim == 2 and hub.is_in_a_layer(name) and hub.inputs_come_first(spec.name, model)
        )
        return np.moveaxis(value, (-1, -2), (0, 1)) if is_flipped else value
    if hub.is_kernel(spec.name):
        raise ValueError(
            f"Some of the Hub's models store {name!r} as `(in, out)`, and some as `(out, in)`. To "
            f"save all of {spec.name!r}, name it `weight` and store it as the Hub's model does."
        )
    return value
