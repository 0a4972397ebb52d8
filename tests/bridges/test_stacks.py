"""The axes that the bridges report as stacks of layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from flax.traverse_util import flatten_dict

import jaxvars as jv
from tests.helpers import KEY, mirrored

# Stacks are as deep as layers are wide, so that no size gives an axis away.
X = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
SPLIT = {"split_rngs": {"params": True}}


def reported(fn):
    """The `stacked_axes` that a creator is given in `fn`, by name within the model."""
    seen = {}

    def record(next_creator, **kwargs):
        if "stacked_axes" in kwargs:
            seen[kwargs["name"].removeprefix("model/")] = kwargs["stacked_axes"]
        return next_creator(**kwargs)

    jax.eval_shape(jv.transform(jv.with_creator(fn, record)).init, KEY)
    return seen


class Compact(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x, _=None):
        return self.body(self, x)


class Block(nn.Module):
    kernel_init: object = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(4, kernel_init=self.kernel_init, name="d")(x), None


def scan(target, axis=0, **options):
    return nn.scan(target, variable_axes={"params": axis}, length=4, **SPLIT, **options)


def dense(module, x, _=None):
    return nn.Dense(4, name="d")(x), None


def reads_raw(module, x):
    y, _ = dense(module, x)
    return y @ module.variables["params"]["d"]["kernel"].T, None


def walks_raw(module, x):
    y, _ = dense(module, x)
    return y + sum(w.sum() for w in flatten_dict(module.variables["params"]).values()), None


BOXED = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
LINEN = {
    "scan": (scan(Block)(), (0,)),
    "scan along axis 1": (scan(Block, 1)(), (1,)),
    "vmap": (nn.vmap(Block, variable_axes={"params": 0}, **SPLIT)(), (0,)),
    "remat_scan": (nn.remat_scan(Compact, (4, 4))(lambda m, x: dense(m, x)[0]), (0, 1)),
    "nested": (nn.vmap(scan(Block, 1), variable_axes={"params": 1}, **SPLIT)(), (1, 2)),
    "in jit, around remat": (nn.jit(scan(nn.remat(Block), 1))(), (1,)),
    "boxed": (scan(Block, 1, metadata_params={nn.PARTITION_NAME: "layers"})(BOXED), (1,)),
    "a function": (Compact(lambda m, x: scan(dense)(m, x, None)), (0,)),
    "raw reads": (scan(Compact, 1)(reads_raw), (1,)),
    "a walk over raw parameters": (scan(Compact)(walks_raw), (0,)),
    "broadcast": (
        nn.scan(Block, variable_broadcast="params", split_rngs={"params": False}, length=4)(),
        (),
    ),
    "none": (Block(), ()),
}


@pytest.mark.parametrize(("module", "axes"), LINEN.values(), ids=LINEN)
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.slow_after_first
def test_linen_reports_the_axes_of_its_lifted_transformations(module, axes, given):
    model = jv.from_flax(module, variables=module.init(KEY, X) if given else None)
    assert reported(lambda: model(X)) == ({"d/kernel": axes, "d/bias": axes} if axes else {})


@pytest.mark.slow
def test_a_negative_axis_is_counted_for_each_parameter():
    model = jv.from_flax(nn.vmap(Block, variable_axes={"params": -1}, **SPLIT)())
    assert reported(lambda: model(X)) == {"d/kernel": (2,), "d/bias": (1,)}


@pytest.mark.slow
def test_stacks_that_share_a_jit_trace_are_all_found_on_replicas():
    jitted = nn.jit(scan(Block))

    def body(_, x):
        x = nn.BatchNorm(False, axis_name="replica")(x)
        return nn.Dense(4)(jitted(name="b")(jitted(name="a")(x)[0])[0])

    strategy, expected = mirrored(2), {f"{x}/d/{y}": (0,) for x in "ab" for y in ("kernel", "bias")}
    assert reported(lambda: jv.from_flax(Compact(body))(X)) == expected
    on_replicas = lambda: strategy.run(jv.from_flax(Compact(body)), (strategy.distribute_batch(X),))  # noqa: E731
    assert reported(on_replicas) == expected


def test_the_search_costs_one_trace_for_each_wrapper_and_none_without_creators():
    traces = []

    def body(module, x):
        traces.append(None)
        return scan(Block)()(x)

    def count(fn):
        traces.clear()
        jax.eval_shape(jv.transform(fn).init, KEY, X)
        return len(traces)

    model = jv.from_flax(Compact(body), variables=Compact(body).init(KEY, X))
    watched = jv.with_creator(model, lambda next_creator, **kwargs: next_creator(**kwargs))
    assert [count(model), count(watched), count(watched)] == [1, 2, 1]


@pytest.mark.slow
def test_a_failing_module_reports_its_own_error_and_leaves_no_wrong_axes():
    module = Compact(lambda _, x: scan(Block)(name="s")(nn.Dense(4)(x)))
    model = jv.from_flax(module, variables=module.init(KEY, X))
    with pytest.raises(Exception, match="expected to generate shape"):
        reported(lambda: model(X[:, :3]))
    assert reported(lambda: model(X)) == {"s/d/kernel": (0,), "s/d/bias": (0,)}


NNX = {
    "Linear": lambda rngs: nnx.Linear(4, 4, rngs=rngs),
    "LinearGeneral": lambda rngs: nnx.LinearGeneral(4, (2, 3), batch_axis={0: 5}, rngs=rngs),
    "Einsum": lambda rngs: nnx.Einsum("ab,bcd->acd", (4, 2, 3), (2, 3), rngs=rngs),
    "Conv": lambda rngs: nnx.Conv(4, 2, (3, 3), feature_group_count=2, rngs=rngs),
    "ConvTranspose": lambda rngs: nnx.ConvTranspose(4, 2, (3,), use_bias=False, rngs=rngs),
    "Embed": lambda rngs: nnx.Embed(7, 2, rngs=rngs),
    "BatchNorm": lambda rngs: nnx.BatchNorm(2, rngs=rngs),
    "GroupNorm": lambda rngs: nnx.GroupNorm(2, 1, rngs=rngs),
    "InstanceNorm": lambda rngs: nnx.InstanceNorm(2, rngs=rngs),
    "LayerNorm": lambda rngs: nnx.LayerNorm(2, rngs=rngs),
    "RMSNorm": lambda rngs: nnx.RMSNorm(2, rngs=rngs),
    "attention": lambda rngs: nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs),
    "a cell": lambda rngs: nnx.GRUCell(2, 3, rngs=rngs),
}


def nnx_reported(make):
    return reported(lambda: jv.from_flax(make())(method=lambda _: None))


@pytest.mark.parametrize("layer", NNX.values(), ids=NNX)
@pytest.mark.slow_after_first
def test_nnx_reports_the_axes_that_vmap_gave_its_layers(layer):
    paths = [path for path, _ in nnx.to_flat_state(nnx.state(layer(nnx.Rngs(0)), nnx.Param))]
    stack = nnx.vmap(lambda key: layer(nnx.Rngs(key)))
    assert nnx_reported(lambda: layer(nnx.Rngs(0))) == {}
    assert nnx_reported(lambda: stack(jax.random.split(KEY, 4))) == {
        "/".join(path): (0,) for path in paths
    }


def test_an_nnx_bias_settles_where_its_kernel_is_stacked():
    stack = nnx.vmap(lambda key: nnx.Linear(4, 3, rngs=nnx.Rngs(key)), out_axes=1)
    assert nnx_reported(lambda: stack(jax.random.split(KEY, 4))) == {"kernel": (1,), "bias": (1,)}


EQUINOX = {
    "Linear": lambda nn, key: nn.Linear(4, "scalar", key=key),
    "MLP": lambda nn, key: nn.MLP(4, 4, 4, 1, key=key),
    "Conv2d": lambda nn, key: nn.Conv2d(4, 2, 3, groups=2, key=key),
    "ConvTranspose1d": lambda nn, key: nn.ConvTranspose1d(4, 2, 3, key=key),
    "Embedding": lambda nn, key: nn.Embedding(7, 2, key=key),
    "GroupNorm": lambda nn, key: nn.GroupNorm(1, 2),
    "LayerNorm": lambda nn, key: nn.LayerNorm((2, 3)),
    "RMSNorm": lambda nn, key: nn.RMSNorm(2, use_bias=False),
    "GRUCell": lambda nn, key: nn.GRUCell(2, 3, key=key),
    "LSTMCell": lambda nn, key: nn.LSTMCell(2, 3, key=key),
}


@pytest.mark.parametrize("layer", EQUINOX.values(), ids=EQUINOX)
@pytest.mark.slow
def test_equinox_reports_the_axes_that_vmap_gave_its_layers(layer):
    eqx = pytest.importorskip("equinox")
    single = layer(eqx.nn, KEY)
    stack = eqx.filter_vmap(eqx.filter_vmap(lambda key: layer(eqx.nn, key)))
    tree = {"single": single, "stack": stack(jax.random.split(KEY, (4, 2))), "w": jnp.ones((4, 4))}
    count = len(jax.tree.leaves(eqx.filter(single, eqx.is_array)))
    found = reported(lambda: jv.from_pytree(tree))
    assert [(name[:5], axes) for name, axes in found.items()] == [("stack", (0, 1))] * count
