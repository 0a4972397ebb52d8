"""A transformer with Adam and remat, in jaxvars and by hand, for `placements.py` to compile."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxvars as jv

COLUMNS, ROWS = (None, "model"), ("model", None)
SPLITS = dict.fromkeys(["q", "k", "v", "up", "head"], COLUMNS) | dict.fromkeys(
    ["o", "down", "embed"], ROWS
)


@dataclasses.dataclass(frozen=True)
class Transformer:
    layers: int = 12
    width: int = 512
    hidden: int = 2048
    heads: int = 8
    vocabulary: int = 1024
    batch: int = 8
    length: int = 32

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = dict.fromkeys("qkvo", (self.width, self.width))
        shapes |= {"up": (self.width, self.hidden), "down": (self.hidden, self.width)}
        return shapes | dict.fromkeys(["n1", "n2"], (self.width,))

    def outer_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"embed": (self.vocabulary, self.width), "head": (self.width, self.vocabulary)}

    def tokens(self, where: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, self.length), jnp.int32, sharding=where)

    def layer(self, x: jax.Array, w: dict[str, Any], pin: Any = lambda x: x) -> jax.Array:
        normed = _rms_norm(x) * w["n1"]
        q, k, v = ((normed @ w[name]).reshape(*x.shape[:2], self.heads, -1) for name in "qkv")
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1], dtype=np.float32)
        shares = jax.nn.softmax(jnp.where(jnp.tri(self.length, dtype=bool), scores, -1e9))
        x = pin(x + jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape) @ w["o"])
        return pin(x + jax.nn.gelu((_rms_norm(x) * w["n2"]) @ w["up"]) @ w["down"])


def _rms_norm(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def _loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def in_jaxvars(
    model: Transformer, sharded: bool, tensor_parallel: int, *, scanned: bool = True, **options: Any
) -> jv.debug.Plan:
    strategy = jv.MirroredStrategy(tensor_parallel=tensor_parallel)
    optimizer = jv.optim.Adam(**options)

    def declare(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        return {name: jv.get_variable(name, shape) for name, shape in shapes.items()}

    @jv.remat
    def layer(x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        return model.layer(x, declare(model.layer_shapes())), None

    def loss(tokens: jax.Array, targets: jax.Array) -> jax.Array:
        outer = declare(model.outer_shapes())
        x = outer["embed"][tokens]
        if scanned:
            x, _ = jv.scan_layers("layers", layer, x, length=model.layers)
        for number in range(0 if scanned else model.layers):
            with jv.variable_scope(f"layers/{number}"):
                x, _ = layer(x)
        return _loss(x @ outer["head"], targets)

    rules = {name if name in ("embed", "head") else f"*/{name}": x for name, x in SPLITS.items()}
    placed = jv.with_creator(loss, jv.creators.partition(rules))
    placed = jv.with_creator(placed, jv.creators.shard()) if sharded else placed

    def step(*batch: jax.Array) -> jax.Array:
        losses = strategy.run(optimizer.minimize, (placed, *strategy.distribute_batch(batch)))
        return strategy.reduce("mean", losses)

    return jv.debug.plan(jv.transform(step), model.tokens(), model.tokens())


def by_hand(model: Transformer, sharded: bool, tensor_parallel: int) -> Any:
    """The compiled step of scanned layers, in `jit` with a `NamedSharding` on each array."""
    mesh = Mesh(np.reshape(jax.devices(), (-1, tensor_parallel)), ("data", "model"))

    def on(*axes: Any) -> NamedSharding:
        return NamedSharding(mesh, P(*axes))

    def stored(name: str, shape: tuple[int, ...], *layers: int) -> jax.ShapeDtypeStruct:
        axes = list(SPLITS.get(name, [None]) if tensor_parallel > 1 else [None] * len(shape))
        axes[axes.index(None)] = "data" if sharded else None
        where = on(*[None] * len(layers), *axes)
        return jax.ShapeDtypeStruct((*layers, *shape), jnp.float32, sharding=where)

    def gathered(weights: dict[str, Any]) -> dict[str, Any]:
        where = {name: on(*SPLITS.get(name, ())) for name in weights}
        return lax.with_sharding_constraint(weights, where)

    def pin(x: jax.Array) -> jax.Array:
        return lax.with_sharding_constraint(x, on("data"))

    def loss(weights: Any, tokens: jax.Array, targets: jax.Array) -> jax.Array:
        outer, layer = gathered(weights[0]), lambda x, w: (model.layer(x, gathered(w), pin), None)
        x = lax.scan(jax.checkpoint(layer), pin(outer["embed"][tokens]), weights[1])[0]
        return _loss(x @ outer["head"], targets)

    def step(state: Any, *batch: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(state[0], *batch)
        directions, slots = optax.scale_by_adam().update(gradients, state[1])
        return value, (optax.tree.add_scale(state[0], -1e-3, directions), slots)

    weights = (
        {name: stored(name, shape) for name, shape in model.outer_shapes().items()},
        {name: stored(name, shape, model.layers) for name, shape in model.layer_shapes().items()},
    )
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=on())
    state = (weights, optax.ScaleByAdamState(count, weights, weights))
    places = (on(), jax.tree.map(lambda x: x.sharding, state))
    tokens = model.tokens(on("data"))
    return (
        jax.jit(step, donate_argnums=0, out_shardings=places).lower(state, tokens, tokens).compile()
    )
