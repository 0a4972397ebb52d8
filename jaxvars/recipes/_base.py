"""What the recipes share: their name, their stopping rule, and checks of their input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars._api as jv


class Recipe:
    """Holds no arrays. Its variables are `<name>/...`, and are declared on first use."""

    def __init__(self, name: str | None, default: str, tolerance: float) -> None:
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be 0 or more, not {tolerance!r}.")
        self._owner = jv.Owner(name, default, "global")
        self._name, self._tolerance = self._owner.name, tolerance
        self._in_scope = jv.template(self._name, lambda declare: declare())

    @property
    def name(self) -> str:
        """The prefix of its variables."""
        return self._name

    def converged(self, state: jv.State | None = None) -> jax.Array:
        """Whether the loss has stopped changing by more than `tolerance` of itself."""
        if state is not None:
            return self._read("converged", state)
        return self._variable("converged", (), bool).read_value()

    def _variable(
        self, name: str, shape: Any, dtype: Any, start: Any = 0, **more: Any
    ) -> jv.Variable:
        def declare() -> jv.Variable:
            if jv.get_variable_scope().regularizer:  # That is for a model's weights.
                more["regularizer"] = lambda _: None
            return jv.get_variable(name, shape, dtype, start, trainable=False, **more)

        self._owner.check()
        return self._in_scope(declare)

    def _read(self, name: str, state: jv.State | None) -> jax.Array:
        self._owner.check(state)
        full = f"{self._name}/{name}"
        known: Any = {v.name: v for v in jv.collection("global")} if state is None else state
        if full not in known:
            raise KeyError(f"There is no {full!r} yet. Take a step, or pass the state of one.")
        return jnp.asarray(known[full])

    def _at_first_step(self, start: Callable[[jax.Array], None]) -> None:
        """Call `start(key)` once. Not in `init`, which is often given a batch of zeros."""
        seed = self._variable(
            "seed", (), jnp.uint32, lambda key, *_: jax.random.bits(key, (), "uint32")
        )
        first = self._variable("steps", (), jnp.int32) == 0
        jv.cond(first, lambda: start(jax.random.key(seed.read_value())), lambda: None)

    def _track(self, losses: jax.Array, memory: float = 0.0, patience: int = 1) -> None:
        """Record a step's losses, of which a share `memory` stays. All must settle to converge."""
        steps, calm = self._variable("steps", (), jnp.int32), self._variable("calm", (), jnp.int32)
        last = self._variable("loss", losses.shape, losses.dtype)
        losses = jnp.where(steps == 0, losses, memory * last + (1 - memory) * losses)
        settled = (steps > 0) & (jnp.abs(losses - last) <= self._tolerance * abs(last)).all()
        calm.assign(jnp.where(settled, calm + 1, 0))
        self._variable("converged", (), bool).assign(calm >= patience)
        last.assign(losses)
        steps.assign_add(1)


def total(tree: Any) -> Any:
    """The sum over replicas."""
    replica = jv.get_replica_context()
    return tree if replica is None else replica.all_reduce("sum", tree)


def gather(tree: Any, axis: int = 0) -> Any:
    """All replicas' rows."""
    replica = jv.get_replica_context()
    return tree if replica is None else replica.all_gather(tree, axis)


def checked_rows(x: Any, mask: Any = None) -> tuple[jax.Array, jax.Array]:
    """Rows of floats, and a weight for each. A row of weight 0 is zeroed, in case it holds NaN."""
    # On the host first, where an int64 would otherwise wrap into an int32.
    x = jnp.asarray(x.astype(float) if isinstance(x, np.ndarray) and x.dtype.kind in "iu" else x)
    if x.ndim != 2 or (mask is not None and jnp.shape(mask) != x.shape[:1]):
        raise ValueError(
            f"Expected rows of features, and at most one weight for each, but the rows have shape "
            f"{x.shape}. Reshape them to [rows, features]."
        )
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    weights = jnp.ones(x.shape[0], x.dtype) if mask is None else jnp.asarray(mask, x.dtype)
    x = jnp.where(weights[:, None] > 0, x, 0)
    if not isinstance(x, jax.core.Tracer) and not jnp.isfinite(x).all():
        raise ValueError("Some rows hold NaN or infinity. Fill them in, or give them weight 0.")
    return x, weights


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}.")


def check_choice(name: str, value: Any, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}.")


def quotient(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """0 where the denominator is not positive."""
    return jnp.where(denominator > 0, numerator / jnp.where(denominator > 0, denominator, 1), 0)
