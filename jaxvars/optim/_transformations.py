"""Optax transformations for the rules in which TensorFlow and Optax differ.

They take the number of updates so far as the keyword `step`, and so keep no count of their own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

#: A number, or a function of the step.
Scheduled = float | Callable[[jax.Array], Any]


def _at(value: Scheduled, step: jax.Array) -> Any:
    number = value(step) if callable(value) else value
    if jnp.ndim(number):
        raise ValueError(f"A learning rate or decay is one number, not shape {jnp.shape(number)}.")
    return number


def _stateless(fn: Callable[[Any, Any, jax.Array], Any]) -> optax.GradientTransformationExtraArgs:
    def update(
        updates: Any, state: Any, params: Any, *, step: jax.Array, **__: Any
    ) -> tuple[Any, Any]:
        return jax.tree.map(lambda u, p: fn(u, p, step), updates, params), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def scale_by_rate(learning_rate: Scheduled) -> optax.GradientTransformationExtraArgs:
    return _stateless(lambda update, _, step: _at(learning_rate, step) * update)


def add_decay(weight_decay: Scheduled, rate: Scheduled) -> optax.GradientTransformationExtraArgs:
    """Adds a share of each weight. The keyword `decayed` says of which arrays or elements."""

    def update(updates: Any, state: Any, params: Any, *, step: jax.Array, decayed: Any) -> Any:
        share = _at(rate, step) * _at(weight_decay, step)

        def add(update: jax.Array, weight: jax.Array, where: Any) -> jax.Array:
            if isinstance(where, bool):
                return update + share * weight if where else update
            return update + share * jnp.where(where, weight, 0)  # The others may be infinite.

        return jax.tree.map(add, updates, params, decayed), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


class AdamState(NamedTuple):
    m: Any
    v: Any
    vhat: Any


def scale_by_adam(
    beta1: float, beta2: float, epsilon: float, amsgrad: bool
) -> optax.GradientTransformationExtraArgs:
    """Adam with `epsilon` added before the bias correction, where Optax adds it after."""

    def init(params: Any) -> AdamState:
        zeros = optax.tree.zeros_like(params)
        return AdamState(zeros, zeros, zeros if amsgrad else None)

    def update(
        gradients: Any, state: AdamState, _: Any, *, step: jax.Array, **__: Any
    ) -> tuple[Any, Any]:
        m = optax.tree.update_moment(gradients, state.m, beta1, 1)
        v = optax.tree.update_moment_per_elem_norm(gradients, state.v, beta2, 2)
        vhat = jax.tree.map(jnp.maximum, state.vhat, v) if amsgrad else None
        t = step + 1.0
        correction = jnp.sqrt(1 - beta2**t) / (1 - beta1**t)
        updates = jax.tree.map(
            lambda m, v: correction * m / (jnp.sqrt(v) + epsilon), m, vhat if amsgrad else v
        )
        return updates, AdamState(m, v, vhat)

    return optax.GradientTransformationExtraArgs(init, update)


class NadamState(NamedTuple):
    m: Any
    v: Any
    momentum_product: jax.Array


def scale_by_nadam(
    beta1: float, beta2: float, epsilon: float, schedule_decay: float
) -> optax.GradientTransformationExtraArgs:
    """Nadam with a momentum that warms up from `beta1 / 2`, where Optax's is constant."""

    def momentum(t: jax.Array) -> jax.Array:
        return beta1 * (1 - 0.5 * 0.96 ** (schedule_decay * t))

    def init(params: Any) -> NadamState:
        zeros = optax.tree.zeros_like(params)
        return NadamState(zeros, zeros, jnp.ones((), jnp.float32))

    def update(
        gradients: Any, state: NadamState, _: Any, *, step: jax.Array, **__: Any
    ) -> tuple[Any, Any]:
        m = optax.tree.update_moment(gradients, state.m, beta1, 1)
        v = optax.tree.update_moment_per_elem_norm(gradients, state.v, beta2, 2)
        t = step + 1.0
        now, later = momentum(t), momentum(t + 1)
        product = state.momentum_product * now

        def direction(gradient: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
            ahead = (1 - now) / (1 - product) * gradient + later / (1 - product * later) * m
            return ahead / (jnp.sqrt(v) / jnp.sqrt(1 - beta2**t) + epsilon)

        return jax.tree.map(direction, gradients, m, v), NadamState(m, v, product)

    return optax.GradientTransformationExtraArgs(init, update)
