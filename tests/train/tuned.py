"""Models to fine-tune from a config. The stored run `run-v3-lora` names `mixed`."""

import jax.numpy as jnp
from flax import linen

import jaxvars as jv


class Layer(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return jnp.tanh(linen.Dense(3)(x)), None


class Body(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        layers = linen.scan(
            Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return layers(name="layers")(x, None)[0]


def mixed(outputs):
    """It has batch statistics, layers that Flax stacks, and a head with a constraint."""
    body = jv.from_flax(Body())

    def model(x, train):
        head = jv.get_variable("head", (3, outputs), constraint=lambda w: jnp.clip(w, -0.1, 0.1))
        return body(x, train) @ head

    return model


def linear(outputs, dtype="float32"):
    def model(x):
        body, head = jv.get_variable("body", (3, 3), dtype), jv.get_variable("head/w", (3, outputs))
        return x @ body @ head + jv.get_variable("head/b", (outputs,), initializer=0.0)

    return model


def with_a_part_for_training(outputs):
    def model(x, train):
        return linear(outputs)(x + x @ jv.get_variable("extra", (3, 3)) if train else x)

    return model
