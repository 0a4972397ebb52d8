"""The creator that stores weights in fewer bits."""

from collections.abc import Mapping
from typing import Any, Literal

from jaxvars._inner import Coding, Creator, Factor, Whole, is_on_read
from jaxvars._support.matching import Match
from jaxvars.creators._support import Axes, Selector, is_frozen_weight, is_weight


def quantize(
    kind: Literal["nf4", "int8"],
    match: Match = None,
    *,
    axes: str | Mapping[str, str] | None = None,
) -> Creator:
    """Store each matching weight as codes, with a scale for every 64, and freeze it.

    It acts on the weights that have two or more axes and are not biases. A weight is declared as
    trainable, though a creator may freeze it. The model, the state and other creators see floats,
    rounded to what the codes can hold. Floats that it is given or that are restored are quantised.

    Args:
        kind: "nf4" for 4.5 bits a weight, with the codes of bitsandbytes, or "int8" for 8.5.
        match: Which weights to quantise.
        axes: As for `LoRA`. Blocks run along the inputs, so an `(out, in)` weight from PyTorch
            needs "oi" to get the codes that it has there.

    >>> model = lambda: jv.get_variable("w", (64, 64)).sum()
    >>> model = jv.with_creator(model, jv.creators.quantize("nf4"))
    >>> state = jv.transform(model).init(jax.random.key(0))
    >>> state["w"].shape, sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    ((64, 64), 2304)
    """
    if kind not in ("nf4", "int8"):
        raise ValueError(f"`quantize` stores weights as 'nf4' or 'int8', not as {kind!r}.")
    matches, layouts = Selector(match, "quantize"), Axes(axes, "quantize")

    def creator(next_creator: Creator, **kwargs: Any) -> Any:
        layouts.note(kwargs["name"])
        if is_base_matrix(kwargs) and matches(kwargs["name"]):
            # Codes never train. It is not declared so, since an outer LoRA is still to adapt it.
            kwargs = with_coding(kwargs, kind, layouts)
        return next_creator(**kwargs)

    return creator


def is_base_matrix(kwargs: dict[str, Any]) -> bool:
    """Whether a declaration is of a weight that can be quantised."""
    shape, role = kwargs["shape"] or (), kwargs.get("adapter_role")
    is_matrix = len(shape) - len(kwargs.get("stacked_axes", ())) > 1 and 0 not in shape
    is_bias = kwargs["name"].endswith(("/bias", ".bias"))  # Attention's has an axis of heads.
    if not is_matrix or is_bias or isinstance(role, Factor | Whole) or is_on_read(kwargs):
        return False
    return is_weight(kwargs) or is_frozen_weight(kwargs)


def with_coding(kwargs: dict[str, Any], kind: str, layouts: Axes) -> dict[str, Any]:
    """A declaration that asks for codes, unless it has asked already or lacks inputs or outputs."""
    shape = kwargs["shape"]
    letters = layouts.letters(kwargs["name"], len(shape), kwargs.get("stacked_axes", ()))
    if not {"i", "o"} <= set(letters):
        return kwargs
    return {"coding": Coding.of(kind, shape, kwargs["dtype"], letters), **kwargs}
