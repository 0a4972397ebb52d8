"""The models of `tests/data/record_peft.py`, in the ways that users write them."""

import dataclasses
import functools
import importlib.util
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import jaxvars as jv
from tests.helpers import KEY

ROOT = pathlib.Path(__file__).parents[2]
DATA = ROOT / "tests" / "data" / "peft"
RECORDED = dict(np.load(DATA / "outputs.npz"))


@dataclasses.dataclass(frozen=True)
class Llama:
    scan: bool = False
    tied: bool = False
    one_hot: bool = False
    #: "hub" has the Hub's names, "bare" has slashes and no root, and "flax" is as from a bridge.
    names: str = "hub"
    #: Whether linear weights are `(in, out)` although they are named `weight`.
    transposed: bool = False
    inputs = RECORDED["tokens"]

    def name(self, hub):
        if self.names == "hub":
            return hub
        if self.names == "bare":
            return hub.removeprefix("model.").replace(".", "/")
        leaf = "embedding" if "embed" in hub else "scale" if "norm" in hub else "kernel"
        return "llama/" + re.sub(r"\.(\d)", r"_\1", hub).replace(".", "/").replace("weight", leaf)

    def is_transposed(self, hub):
        return (self.transposed or self.names == "flax") and bool(re.search("proj|lm_head", hub))

    def base(self):
        saved, values = safetensors.numpy.load_file(DATA / "llama.safetensors"), {}
        for hub, value in sorted(saved.items()):
            if not (self.tied and hub == "lm_head.weight"):
                name = self.name(re.sub(r"\.\d", "", hub) if self.scan else hub)
                name = name.replace("layers.", "layers/") if self.scan else name
                values.setdefault(name, []).append(value.T if self.is_transposed(hub) else value)
        return {name: np.stack(x) if len(x) > 1 else x[0] for name, x in values.items()}

    def get(self, module, *shape):
        name = self.name(f"{module}.weight")
        if self.scan and "layers" in name:
            name = re.split(r"layers[./]", name)[1]
        if self.is_transposed(module):
            return jv.get_variable(name, shape[::-1]).T
        return jv.get_variable(name, shape)[...]

    def norm(self, module, x):
        return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * self.get(module, 8)

    def layer(self, scope, x):
        def linear(module, x, width):
            return x @ self.get(f"{scope}.{module}", width, x.shape[-1]).T

        def rotated(x):
            angles = np.arange(x.shape[1])[:, None, None] * np.array([1, 0.01, 1, 0.01], "f")
            return x * np.cos(angles) + jnp.concatenate([-x[..., 2:], x[..., :2]], -1) * np.sin(
                angles
            )

        h = self.norm(f"{scope}.input_layernorm", x)
        q, k, v = (
            linear(f"self_attn.{kind}_proj", h, 4 * heads).reshape(*x.shape[:2], heads, 4)
            for kind, heads in (("q", 2), ("k", 1), ("v", 1))
        )
        h = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += linear("self_attn.o_proj", h.reshape(x.shape), 8)
        h = self.norm(f"{scope}.post_attention_layernorm", x)
        h = jax.nn.silu(linear("mlp.gate_proj", h, 12)) * linear("mlp.up_proj", h, 12)
        return x + linear("mlp.down_proj", h, 8)

    def __call__(self, tokens):
        table = self.get("model.embed_tokens", 20, 8)
        x = jax.nn.one_hot(tokens, 20) @ table if self.one_hot else table[tokens]
        if self.scan:
            scope = self.name("model.layers")
            x, _ = jv.scan_layers(
                scope, lambda x, _: (self.layer("model.layers", x), None), x, length=3
            )
        for i in range(0 if self.scan else 3):
            x = self.layer(f"model.layers.{i}", x)
        return self.norm("model.norm", x) @ (table if self.tied else self.get("lm_head", 20, 8)).T


@dataclasses.dataclass(frozen=True)
class Conv:
    flax: bool = False
    inputs = RECORDED["images"]

    def base(self):
        saved = safetensors.numpy.load_file(DATA / "conv.safetensors")
        if not self.flax:
            return saved
        return {
            "conv/kernel": saved["conv.weight"].transpose(2, 3, 1, 0),
            "conv/bias": saved["conv.bias"],
        }

    def __call__(self, x):
        own = {
            name.split("/" if self.flax else ".")[1]: (name, x.shape)
            for name, x in self.base().items()
        }
        weight = jv.get_variable(*own["kernel" if self.flax else "weight"])[...]
        layout = ("NCHW", "HWIO" if self.flax else "OIHW", "NCHW")
        y = jax.lax.conv_general_dilated(x, weight, (1, 1), "VALID", dimension_numbers=layout)
        return y + jv.get_variable(*own["bias"])[:, None, None]


@functools.cache
def module_at(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@dataclasses.dataclass(frozen=True)
class GPT2:
    """The example."""

    inputs = RECORDED["tokens"]
    folder = DATA.parent / "gpt2-tiny"

    @property
    def example(self):
        return module_at(ROOT / "examples" / "gpt2" / "gpt2.py")

    def base(self):
        like = jax.eval_shape(jv.transform(self).init, KEY, self.inputs)
        return dict(jv.checkpoint.restore(self.folder, like, rename=self.example.rename))

    def __call__(self, tokens):
        return self.example.pretrained(name=str(self.folder))(tokens)


def start(model, lora):
    """The adapted model as a function of its state, and its first state."""
    adapted = jv.transform(jv.with_creator(model, lora))
    state = adapted.init_from(model.base(), KEY, model.inputs)
    return jax.jit(lambda state: adapted.apply(state, model.inputs)[0]), state


def outputs(model, lora):
    apply, state = start(model, lora)
    return apply(state)


def as_if_trained(state):
    random, values = np.random.default_rng(0), state.trainable().items()
    return state.replace({k: x + random.normal(0, 0.1, x.shape).astype("f") for k, x in values})


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)
