"""A small model whose matrices may be quantised, and NumPy's idea of what they then hold."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxvars as jv
from tests.helpers import KEY

LAYERS = 3
#: Blocks divide the rows of one, and run across those of the other, which is small enough to pack.
SHAPES = {"up": (241, 128), "down": (5, 27)}
LEVELS = np.float32(
    [
        *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
    ]
)
NF4 = jv.creators.quantize("nf4", axes="oi")


def rounded(weight):
    """The nearest NF4 values of an `(out, in)` weight, or of each in a stack."""
    if weight.ndim != 2:
        return weight if weight.ndim < 2 else np.stack(list(map(rounded, weight)))
    blocks = np.pad(np.float32(weight).ravel(), (0, -weight.size % 64)).reshape(-1, 64)
    scales = np.abs(blocks).max(1, keepdims=True)
    codes = np.abs((blocks / scales)[..., None] - LEVELS).argmin(-1)
    return (LEVELS[codes] * scales).ravel()[: weight.size].reshape(weight.shape)


def weights(*, stacked, dtype=np.float32):
    random = np.random.default_rng(0)
    stacks = {
        k: np.float32(random.normal(size=(LAYERS, *x))).astype(dtype) for k, x in SHAPES.items()
    }
    if stacked:
        return {f"layers/{name}": stack for name, stack in stacks.items()}
    return {f"layers/{n}/{name}": x[n] for n in range(LAYERS) for name, x in stacks.items()}


def model(*creators, stacked, strategy=None):
    """A function that gives the sum of the squares of all weights."""

    def layer(total, _):
        own = (
            jv.get_variable(name, shape, initializer=jax.nn.initializers.ones)
            for name, shape in SHAPES.items()
        )
        return total + sum((weight**2).sum() for weight in own), None

    def squares():
        with strategy.scope() if strategy else contextlib.nullcontext():
            if stacked:
                return jv.scan_layers("layers", layer, jnp.zeros(()), length=LAYERS)[0]
            total = 0
            for number in range(LAYERS):
                with jv.variable_scope(f"layers/{number}", reuse="auto"):
                    total = layer(total, None)[0]
            return total

    for creator in creators:
        squares = jv.with_creator(squares, creator)
    return squares


def shapes_of(function):
    return jax.eval_shape(jv.transform(function).init, KEY)


def loaded(how, path, function, **options):
    """The state of `function` with the values at `path`, by one of the four ways."""
    if how == "state":
        return jv.checkpoint.restore(path, shapes_of(function), **options)
    if how == "on_create":
        creator = jv.checkpoint.on_create(path, **options)
        return jv.transform(jv.with_creator(function, creator)).init(KEY)
    with jv.Store() as store:
        if how == "store":
            function()
        deferred = jv.checkpoint.restore(path, store, **options)
        function()
        deferred.assert_consumed()
    return store.state


def assert_holds(state, expected):
    values = state if isinstance(state, dict) else state.to_dict()
    assert {name for name in values if not name.startswith("_")} == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(values[name], value, err_msg=name)
