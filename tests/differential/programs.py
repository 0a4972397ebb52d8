"""Random training programs: what one is, how it is drawn, and its loss as a function of weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

#: The rows of a global batch, which 1 to 4 replicas all divide, and the calls that are made.
ROWS, CALLS = 12, 4
FEATURES, WIDTH, LAYERS = 3, 4, 2


@dataclasses.dataclass(frozen=True)
class Program:
    """One choice of each feature. To test a new feature with all the others, add a field."""

    seed: int
    #: 0 is no strategy.
    replicas: int
    way: str
    #: A table of more than 1,024 rows is too large to be packed, and takes the row path.
    table_rows: int
    sharded: tuple[str, ...]
    half_stored: tuple[str, ...]
    half_dtype: str
    cast: bool
    frozen: tuple[str, ...]
    lora: bool
    average: bool
    #: Whether `cast` is the innermost creator or the outermost.
    cast_inside: bool
    rule: str
    clip: float | None
    accumulate: int
    loss_scale: float | str | None
    #: The call whose batch overflows on one replica, if any.
    overflow: int | None
    aggregation: str
    loss: str
    remat: bool
    #: Whether the gradients go through `jv.grad` and `apply_gradients`.
    by_hand: bool
    #: Whether a named rule changes only the rows that `minimize` sees looked up.
    lazy: bool
    #: Whether `jv.function` updates the store in place.
    donate: bool
    #: The devices in each replica, and the weights whose last axis is split over them.
    tensor_parallel: int
    partitioned: tuple[str, ...]
    shard_slots: bool

    @property
    def is_half(self):
        return self.cast or bool(self.half_stored)


NAMES = ("table", "dense/w", "dense/b", "out", "layers/w")


def draw(seed):
    numbers = np.random.default_rng(seed)

    def pick(*options):
        return options[numbers.integers(len(options))]

    def some(names, chance):
        return tuple(name for name in names if numbers.random() < chance)

    scale, aggregation = pick(None, None, 64.0, "dynamic"), pick("mean", "mean", "sum")
    by_hand = pick(False, False, False, True)
    losses = ["sum", *["masked"] * (not by_hand)] if aggregation == "sum" else ["mean", "masked"]
    replicas = pick(0, 1, 2, 2, 3, 4, 4)
    return Program(
        seed=seed,
        replicas=replicas,
        way=pick("eager", "function", "apply", "jit", "jit", "run_steps"),
        table_rows=pick(5, 30, 1031, 1031),
        sharded=some(NAMES, pick(0, 0.6)),
        half_stored=some(NAMES, pick(0, 0, 0, 0.5)),
        half_dtype=pick("float16", "bfloat16"),
        cast=pick(False, False, False, True),
        frozen=some(NAMES[:3], 0.15),
        lora=pick(False, False, False, True),
        average=pick(False, True),
        cast_inside=pick(False, True),
        rule=pick("sgd", "momentum", "adagrad", "optax momentum", "optax clipped"),
        clip=pick(None, 0.3, 1e3),
        accumulate=pick(1, 1, 2, 3),
        loss_scale=scale,
        overflow=scale and pick(None, 0, 1, 2),
        aggregation=aggregation,
        loss=pick(*losses),
        remat=pick(False, False, True),
        by_hand=by_hand,
        lazy=pick(False, True),
        donate=pick(False, True),
        tensor_parallel=pick(1, 2, 2) if replicas in (1, 2) else 1,
        partitioned=some(NAMES, pick(0, 0.7, 0.7)),
        shard_slots=pick(False, True),
    )


def initial_weights(program):
    numbers = np.random.default_rng(program.seed)
    shapes = [(program.table_rows, WIDTH), (FEATURES, WIDTH), (WIDTH,), (WIDTH,)]
    shapes.append((LAYERS, WIDTH, WIDTH))
    return {
        name: numbers.normal(0, 0.3, shape).astype(
            jnp.dtype(program.half_dtype if name in program.half_stored else "float32")
        )
        for name, shape in zip(NAMES, shapes, strict=True)
    }


def batches(program):
    """`ids`, `x`, `y` and `mask` for all calls, stacked. Every row differs, and ids repeat."""
    numbers = np.random.default_rng(program.seed + 1)
    known = numbers.integers(0, program.table_rows, 6)
    ids = numbers.choice(known, (CALLS, ROWS, 2)).astype(np.int32)
    x = numbers.normal(size=(CALLS, ROWS, FEATURES)).astype(np.float32)
    y = numbers.normal(1, 1, (CALLS, ROWS)).astype(np.float32)
    mask = numbers.random((CALLS, ROWS)) < np.linspace(0.3, 0.9, CALLS)[:, None]
    mask[:, -1] = True
    if program.overflow is not None:
        y[program.overflow, -1] = np.inf
    return ids, x, y, mask


def layer(hidden, weight):
    return (hidden + jnp.tanh(hidden @ weight)).astype(hidden.dtype)


def row_losses(weights, ids, x, y, scanned=None):
    """The same for handles and for arrays, but that `scanned` may apply the layers."""
    kernel = weights["dense/w"]
    hidden = jnp.tanh(weights["table"][ids].sum(1) + x.astype(kernel.dtype) @ kernel)
    hidden = scanned(hidden) if scanned else functools.reduce(layer, weights["layers/w"], hidden)
    return (((hidden + weights["dense/b"]) @ weights["out"]).astype(jnp.float32) - y) ** 2


def rate(program):
    return 0.02 if program.loss == "sum" else 0.2


def optax_rule(program):
    """The update rule, without `clip`."""
    if program.rule == "adagrad":
        return optax.adagrad(rate(program), eps=0.0)
    descent = optax.sgd(rate(program), 0.5 if "momentum" in program.rule else None)
    clipping = optax.clip_by_global_norm(0.5) if "clipped" in program.rule else optax.identity()
    return optax.chain(clipping, descent)


def as_float32(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)
