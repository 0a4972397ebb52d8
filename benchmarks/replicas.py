"""What the contenders that are written in plain JAX need on several devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class Replicas:
    """Data parallelism as one writes it by hand."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.mesh = Mesh(np.array(devices), ("data",))

    def put(self, tree: Any, *axes: str) -> Any:
        return jax.device_put(tree, NamedSharding(self.mesh, P(*axes)))

    def mean(self, tree: Any) -> Any:
        return lax.pmean(tree, "data")

    def map(self, fn: Callable[..., Any], shard_map: Any = jax.shard_map) -> Callable[..., Any]:
        """`fn(state, batch)` on each device."""
        specs = {"in_specs": (P(), P("data")), "out_specs": P()}
        return shard_map(fn, mesh=self.mesh, check_vma=False, **specs)
