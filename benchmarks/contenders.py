"""One training step, written in each library.

A contender takes a job, its initial weights, a batch and devices. It returns a function that takes
one step and returns the loss. Batches are on their devices beforehand, so only the step is timed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jobs import EPSILON, LEARNING_RATE, Job, Mlp, Weights, cross_entropy
from method import Step
from replicas import Replicas

import jaxvars as jv

ADAM = optax.adam(LEARNING_RATE, eps=EPSILON)


def threaded(step: Callable[..., Any], state: Any, *args: Any) -> Step:
    def call() -> Any:
        nonlocal state
        value, state = step(state, *args)
        return value

    return call


def _plain_jax(loss_fn: Any, params: Any, batch: Any, devices: Sequence[Any]) -> Step:
    replicas = Replicas(devices)

    def step(state: Any, batch: Any) -> Any:
        params, slots = state
        value, gradients = replicas.mean(jax.value_and_grad(loss_fn)(params, *batch))
        updates, slots = ADAM.update(gradients, slots)
        return value, (optax.apply_updates(params, updates), slots)

    state = replicas.put((params, ADAM.init(params)))
    return threaded(
        jax.jit(replicas.map(step), donate_argnums=0), state, replicas.put(batch, "data")
    )


def baseline(job: Job, weights: Weights, batch: Any, devices: Sequence[Any]) -> Step:
    return _plain_jax(job.loss, weights, batch, devices)


def unmapped(job: Job, weights: Weights, batch: Any, devices: Sequence[Any]) -> Step:
    """The baseline on one device, without `shard_map` and `pmean`."""

    def step(state: Any, batch: Any) -> Any:
        value, gradients = jax.value_and_grad(job.loss)(state[0], *batch)
        updates, slots = ADAM.update(gradients, state[1])
        return value, (optax.apply_updates(state[0], updates), slots)

    state, batch = jax.tree.map(jnp.array, ((weights, ADAM.init(weights)), batch))
    return threaded(jax.jit(step, donate_argnums=0), state, batch)


def hand_packed(job: Job, weights: Weights, batch: Any, devices: Sequence[Any]) -> Step:
    """The limit: small weights, their gradients and their slots each lie in one flat array."""
    small = {name: weight for name, weight in weights.items() if weight.size <= 4096}
    large = {name: weight for name, weight in weights.items() if name not in small}

    def packed_loss(params: Any, x: Any, y: Any) -> Any:
        parts = lax.split(params[0], [weight.size for weight in small.values()])
        unpacked = {
            name: part.reshape(small[name].shape) for name, part in zip(small, parts, strict=True)
        }
        return job.loss({**unpacked, **params[1]}, x, y)

    flat = np.concatenate([weight.ravel() for weight in small.values()])
    return _plain_jax(packed_loss, (flat, large), batch, devices)


def _jaxvars(
    job: Job, weights: Weights, batch: Any, devices: Sequence[Any], **options: Any
) -> tuple[Any, Any]:
    strategy = jv.MirroredStrategy(devices)
    optimizer = jv.optim.Adam(LEARNING_RATE, epsilon=EPSILON, **options)

    def loss_fn(x: Any, y: Any) -> Any:
        variables = {name: jv.variable(value, name=name) for name, value in weights.items()}
        return job.loss(variables, x, y)

    def train(x: Any, y: Any) -> Any:
        losses = strategy.run(optimizer.minimize, (loss_fn, *strategy.distribute_batch((x, y))))
        return strategy.reduce("mean", losses)

    return train, Replicas(devices).put(batch, "data")


def jaxvars_apply(
    job: Job, weights: Weights, batch: Any, devices: Sequence[Any], **options: Any
) -> Step:
    fn, batch = _jaxvars(job, weights, batch, devices, **options)
    train = jv.transform(fn)
    state = train.init(jax.random.key(0), *batch)
    return threaded(jax.jit(train.apply, donate_argnums=0), state, *batch)


def jaxvars_function(job: Job, weights: Weights, batch: Any, devices: Sequence[Any]) -> Step:
    fn, batch = _jaxvars(job, weights, batch, devices)
    step = jv.function(fn)
    return lambda: step(*batch)


def _nnx(weights: Weights, replicas: Replicas) -> tuple[Any, Any]:
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self) -> None:
            self.layers = nnx.List()
            for kernel in list(weights.values())[::2]:
                self.layers.append(nnx.Linear(*kernel.shape, rngs=nnx.Rngs(0)))
                self.layers[-1].kernel.set_value(jnp.array(kernel))

        def __call__(self, x: Any) -> Any:
            for position, layer in enumerate(self.layers):
                x = layer(jnp.tanh(x) if position else x)
            return x

    def step(objects: Any, batch: Any) -> Any:
        model, optimizer = objects
        result = nnx.value_and_grad(lambda model: cross_entropy(model(batch[0]), batch[1]))(model)
        value, gradients = replicas.mean(result)
        optimizer.update(model, gradients)
        return value

    model = Model()
    objects = (model, nnx.Optimizer(model, ADAM, wrt=nnx.Param))
    nnx.update(objects, replicas.put(nnx.state(objects)))
    return step, objects


def nnx_jit(job: Job, weights: Weights, batch: Any, devices: Sequence[Any]) -> Step:
    from flax import nnx

    replicas = Replicas(devices)
    step, objects = _nnx(weights, replicas)
    compiled, batch = nnx.jit(replicas.map(step, nnx.shard_map)), replicas.put(batch, "data")
    return lambda: compiled(objects, batch)


def nnx_functional(job: Job, weights: Weights, batch: Any, devices: Sequence[Any]) -> Step:
    """The fastest form in Flax's performance guide: split once, and use `jax.jit`."""
    from flax import nnx

    replicas = Replicas(devices)
    step, objects = _nnx(weights, replicas)
    graph, state = nnx.split(objects)
    leaves, structure = jax.tree.flatten(state)

    def pure(leaves: Any, batch: Any) -> Any:
        objects = nnx.merge(graph, structure.unflatten(leaves))
        return step(objects, batch), jax.tree.leaves(nnx.state(objects))

    compiled = jax.jit(replicas.map(pure), donate_argnums=0)
    return threaded(compiled, leaves, replicas.put(batch, "data"))


def equinox(job: Job, weights: Weights, batch: Any, devices: Sequence[Any]) -> Step:
    import equinox as eqx

    replicas, layers = Replicas(devices), []
    for kernel in list(weights.values())[::2]:
        layer = eqx.nn.Linear(*kernel.shape, key=jax.random.key(0))
        values = (jnp.array(kernel.T), jnp.zeros(kernel.shape[1]))
        layers.append(eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, values))

    def loss_fn(layers: Any, x: Any, y: Any) -> Any:
        for position, layer in enumerate(layers):
            x = jax.vmap(layer)(jnp.tanh(x) if position else x)
        return cross_entropy(x, y)

    def step(state: Any, batch: Any) -> Any:
        value, gradients = replicas.mean(eqx.filter_value_and_grad(loss_fn)(state[0], *batch))
        updates, slots = ADAM.update(gradients, state[1])
        return value, (eqx.apply_updates(state[0], updates), slots)

    mapped, batch = replicas.map(step), replicas.put(batch, "data")
    compiled = eqx.filter_jit(lambda batch, state: mapped(state, batch), donate="all-except-first")
    return threaded(lambda state: compiled(batch, state), replicas.put((layers, ADAM.init(layers))))


def tensorflow(job: Job, weights: Weights, batch: Any, devices: Sequence[Any]) -> Step:
    import tensorflow as tf

    logical = [tf.config.LogicalDeviceConfiguration()] * len(devices)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(len(devices))])
    with strategy.scope():
        variables = [tf.Variable(weight) for weight in weights.values()]
        optimizer = tf.compat.v1.train.AdamOptimizer(LEARNING_RATE, epsilon=EPSILON)
    rows = tf.data.Dataset.from_tensor_slices(batch).batch(len(batch[1]))
    parts = next(iter(strategy.experimental_distribute_dataset(rows)))

    def step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            for position in range(0, len(variables), 2):
                x = (tf.tanh(x) if position else x) @ variables[position] + variables[position + 1]
            value = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(y, x)) / len(
                batch[1]
            )
        optimizer.apply_gradients(zip(tape.gradient(value, variables), variables, strict=True))
        return value

    compiled = tf.function(lambda parts: strategy.reduce("sum", strategy.run(step, parts), None))
    return lambda: compiled(parts).numpy()


def pytorch(job: Job, weights: Weights, batch: Any, devices: Sequence[Any]) -> Step:
    import torch
    from torch_models import model_and_batch

    model, x, y = model_and_batch(job, weights, batch)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, eps=EPSILON)

    def step() -> float:
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
        value.backward()
        optimizer.step()
        return value.item()

    return step


class Contender(NamedTuple):
    make: Callable[[Job, Weights, Any, Sequence[Any]], Step]
    package: str
    only_mlp: bool = False
    only_one_device: bool = False

    def runs(self, job: Job, device_count: int) -> bool:
        fits_job = isinstance(job, Mlp) or not self.only_mlp
        return fits_job and (device_count == 1 or not self.only_one_device)


CONTENDERS = {
    "baseline": Contender(baseline, "jax"),
    "jaxvars": Contender(jaxvars_apply, "jaxvars"),
    "jv.function": Contender(jaxvars_function, "jaxvars"),
    "shard_slots": Contender(functools.partial(jaxvars_apply, shard_slots=True), "jaxvars"),
    "hand-packed": Contender(hand_packed, "jax"),
    "no-shard_map": Contender(unmapped, "jax"),
    "nnx.jit": Contender(nnx_jit, "flax", only_mlp=True),
    "nnx-functional": Contender(nnx_functional, "flax", only_mlp=True),
    "equinox": Contender(equinox, "equinox", only_mlp=True),
    "tensorflow": Contender(tensorflow, "tensorflow", only_mlp=True),
    "pytorch": Contender(pytorch, "torch", only_one_device=True),
}
