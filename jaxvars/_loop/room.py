"""Refusing variables and programs that the host has no room for."""

import heapq
from collections.abc import Collection
from typing import Any

import jax

from jaxvars._core.specs.placement import model_size
from jaxvars._core.specs.spec import Spec
from jaxvars._support.memory import require


def check_variables(specs: Collection[Spec]) -> None:
    """Refuse variables that would not fit. An accelerator reports that by itself."""
    if jax.default_backend() != "cpu":
        return

    def size(spec: Spec) -> int:
        placement = spec.placement
        copies = 1 if placement.in_shards else placement.replicas
        copies *= model_size(placement.mesh) if placement.model_axis is None else 1
        return spec.size * spec.dtype.itemsize * copies

    weights = [spec for spec in specs if spec.trainable] or specs
    largest = [f"{spec.name} {list(spec.plain.shape)}" for spec in heapq.nlargest(3, weights, size)]
    require(
        sum(map(size, specs)) // jax.process_count(),
        "The variables, with any optimizer slots and replicas' copies,",
        f"The largest are {', '.join(largest)}. Use a smaller model, or fewer replicas.",
    )


def check_program(program: Any, replicas: int, what: str, advice: str) -> None:
    """Refuse a traced `program` that would not fit, run on so many of this process's devices.

    This compiles it. JAX keeps the result, so the call that follows does not compile again.
    """
    if jax.default_backend() != "cpu":
        return
    sizes = program.lower().compile().memory_analysis()
    outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    require(replicas * (sizes.temp_size_in_bytes + outputs), what, advice)
