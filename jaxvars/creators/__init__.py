"""Ready-made creators, for `variable_creator_scope` and `with_creator`.

Where one takes `match`, that selects variables by name: a scope, a pattern with `*`, a list of
those, or a predicate. By default it selects all.
"""

from jaxvars.creators._averaging import MovingAverage
from jaxvars.creators._basic import cast, freeze, observe, partition, shard, share
from jaxvars.creators._lora import LoRA
from jaxvars.creators._quantizing import quantize

__all__ = [
    "LoRA",
    "MovingAverage",
    "cast",
    "freeze",
    "observe",
    "partition",
    "quantize",
    "shard",
    "share",
]
