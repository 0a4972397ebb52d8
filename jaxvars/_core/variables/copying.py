"""`copy_scope`: making the variables of one scope follow those of another."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.frame import Search
from jaxvars._core.specs.spec import Spec, Synchronization, is_bookkeeping
from jaxvars._core.variables.lookup import handle_for
from jaxvars._support.convert import is_half, is_traced
from jaxvars._support.matching import in_scope, scopes_of
from jaxvars._support.spelling import did_you_mean


def copy_scope(source: str, target: str, rate: Any = 1.0) -> None:
    """Move each variable under `target` by `rate` of the way to its namesake under `source`.

    Both are whole scopes, from the top, and must hold the same names and shapes. Slots and metrics
    are left out. What is not a float is copied whole, unless `rate` is 0. In the `init_scope` of a
    transformation, this sets initial values.

    >>> _ = jv.variable(8.0, name="online/w"), (w := jv.variable(0.0, name="target/w"))
    >>> jv.copy_scope("online", "target", rate=0.25)
    >>> float(w)
    2.0
    """
    if jnp.ndim(rate) or not (is_traced(rate) or 0 <= rate <= 1):
        raise ValueError(f"`copy_scope`'s rate must be one number from 0 to 1, not {rate!r}.")
    is_whole = not is_traced(rate) and rate == 1

    def copy() -> None:
        for given, spec in _pairs(source.rstrip("/"), target.rstrip("/")):
            # Mirrored copies are equal already, so the replicas need not combine them.
            is_mirrored = spec.synchronization is not Synchronization.ON_READ
            with context.scope("copy_scope", merging=is_mirrored or context.current().merging):
                variable, value = handle_for(spec.name), handle_for(given.name).read_value()
                variable.assign(
                    value if is_whole else _moved(spec, variable.read_value(), value, rate)
                )

    atomic(copy)


def _pairs(source: str, target: str) -> list[tuple[Spec, Spec]]:
    if in_scope(source, target) or in_scope(target, source):
        raise ValueError(f"Cannot copy {source!r} into {target!r}: one lies within the other.")
    specs = [x.plain for x in current_frame().specs(Search.BY_USER) if not is_bookkeeping(x)]
    sides = []
    for scope in (source, target):
        sides.append({x.name.removeprefix(scope): x for x in specs if in_scope(x.name, scope)})
        if not sides[-1]:
            hint = did_you_mean(scope, scopes_of(x.name for x in specs))
            raise ValueError(
                f"No variable is under {scope!r}.{hint} Name each scope from the top, and declare "
                "both first."
            )
    given, wanted = sides
    for rest in sorted(given.keys() | wanted.keys()):
        shapes = [_described(side[rest]) if rest in side else "missing" for side in sides]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"Cannot copy {source!r} into {target!r}: {source + rest!r} is {shapes[0]}, but "
                f"{target + rest!r} is {shapes[1]}. Declare the same model under both."
            )
    return [(given[rest], wanted[rest]) for rest in wanted]


def _described(spec: Spec) -> str:
    """What must be alike. An `on_read` variable's copies mean nothing without their aggregation."""
    is_apart = spec.synchronization is Synchronization.ON_READ
    return f"{spec.shape}" + f" and on_read with aggregation '{spec.aggregation}'" * is_apart


def _moved(spec: Spec, old: jax.Array, new: jax.Array, rate: Any) -> jax.Array:
    if not jnp.issubdtype(spec.dtype, jnp.inexact):
        return jnp.where(rate > 0, new, old)
    if is_half(spec.dtype):
        raise TypeError(
            f"{spec.name!r} is {spec.dtype}, in which a small step toward another value rounds to "
            "nothing. Declare it as float32, and use `creators.cast` to compute in half precision."
        )
    share, new = jnp.asarray(rate, spec.dtype), new.astype(spec.dtype)
    # The ends are exact, and an infinity, as in a mask, does not become NaN.
    between = jnp.where((share == 0) | jnp.isinf(old), old, old + share * (new - old))
    return jnp.where(share == 1, new, between)
