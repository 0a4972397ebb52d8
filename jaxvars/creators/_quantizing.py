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

    It acts on weights with two or more axes. The model, the state and other creators see floats,
    rounded to what the codes can hold. Floats that are given to it or restored are quantised.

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
        name, shape, stacked = kwargs["name"], kwargs["shape"] or (), kwargs.get("stacked_axes", ())
        layouts.note(name)
        is_matrix = len(shape) - len(stacked) > 1 and 0 not in shape
        if not (is_matrix and _is_base_weight(kwargs) and matches(name)):
            return next_creator(**kwargs)
        letters = layouts.letters(name, len(shape), stacked)
        if not {"i", "o"} <= set(letters):
            return next_creator(**kwargs)
        coding = Coding.of(kind, shape, kwargs["dtype"], letters)
        # Codes never train. It is not declared so, since an outer LoRA is still to adapt it.
        return next_creator(**{"coding": coding, **kwargs})

    return creator


def _is_base_weight(kwargs: dict[str, Any]) -> bool:
    if isinstance(kwargs.get("adapter_role"), Factor | Whole) or is_on_read(kwargs):
        return False
    return is_weight(kwargs) or is_frozen_weight(kwargs)
