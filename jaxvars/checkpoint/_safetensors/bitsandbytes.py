"""The NF4 weights of bitsandbytes, each of which is several tensors.

Under a weight's own name lie its codes, two to a byte with the first in the high bits, whatever
dtype that tensor claims. `.absmax` has each block's scale, `.quant_map` the 16 levels, and the
state is JSON. With double quantisation, the scales are 8-bit codes themselves.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars._rewrites.codes.coding import WORD, Coding
from jaxvars._rewrites.codes.schemes import NF4_LEVELS, SCHEMES
from jaxvars._storage.errors import corrupt
from jaxvars.checkpoint._safetensors.schemes import other_scheme

_STATE = ".quant_state.bitsandbytes__nf4"
_FP4_STATE = ".quant_state.bitsandbytes__fp4"
_BLOCK = SCHEMES["nf4"].block
#: So many blocks are repacked at a time.
_PIECE = 2**12
#: Transformers transposes the `(in, out)` weights of these models and layers to quantise them.
_TRANSPOSING = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_TRANSPOSED = tuple(f".{layer}.weight" for layer in ("c_attn", "q_attn", "c_proj", "c_fc"))

Reader = Callable[[str], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Weight:
    """One weight in `file`, whose tensors are known to fit together."""

    file: Path
    name: str
    shape: tuple[int, ...]
    coding: Coding
    state: Mapping[str, Any]

    @property
    def spec(self) -> Spec:
        return Spec(self.name, self.shape, self.coding.dtype).coded(self.coding)

    @property
    def parts(self) -> dict[str, tuple[int, str]]:
        """The size and the dtype of each tensor that it needs, besides its codes and its state."""
        blocks = -(-math.prod(self.shape) // self.state["blocksize"])
        parts = {"quant_map": (16, "float32"), "absmax": (blocks, "float32")}
        if "nested_offset" in self.state:
            parts["absmax"], parts["nested_quant_map"] = (blocks, "uint8"), (256, "float32")
            parts["nested_absmax"] = (-(-blocks // self.state["nested_blocksize"]), "float32")
        return {f"{self.name}.{part}": form for part, form in parts.items()}

    @property
    def tensors(self) -> list[str]:
        return [self.name, self.name + _STATE, *self.parts]

    def words(self, read: Reader) -> np.ndarray:
        """The same codes and scales, as jaxvars stores them."""
        size, shape = math.prod(self.shape), self.spec.shape
        pairs = read(self.name).reshape(-1).view(np.uint8)
        words = np.empty((math.prod(shape[:-1]), shape[-1]), WORD)
        scales = self._scales(read).repeat(self.state["blocksize"] // _BLOCK)[: len(words)]
        if not np.isfinite(scales).all():
            raise ValueError(
                f"{self.file} has a NaN or an infinity among the scales of {self.name!r}, so that "
                "weight is not finite. Quantise a sound copy of the model."
            )
        with jax.core.eval_context():
            for start in range(0, len(words), _PIECE):
                own = scales[start : start + _PIECE]
                piece = pairs[start * _BLOCK // 2 :][: len(own) * _BLOCK // 2]
                codes = np.stack([piece >> 4, piece & 15], -1).ravel()[: size - start * _BLOCK]
                codes = np.pad(codes, (0, -len(codes) % _BLOCK), constant_values=_ZERO)
                words[start : start + _PIECE] = _packed(self.coding, codes.reshape(-1, _BLOCK), own)
        return words.reshape(shape)

    def _scales(self, read: Reader) -> np.ndarray:
        scales = read(f"{self.name}.absmax").ravel()
        if "nested_offset" not in self.state:
            return scales
        levels, outer = (read(f"{self.name}.nested_{x}").ravel() for x in ("quant_map", "absmax"))
        outer = outer[np.arange(len(scales)) // self.state["nested_blocksize"]]
        return levels[scales] * outer + np.float32(self.state["nested_offset"])


_ZERO = NF4_LEVELS.tolist().index(0)
_packed = jax.jit(Coding.packed, static_argnums=0)


def weights_in(
    file: Path, specs: Mapping[str, Spec], read: Reader, config: Mapping[str, Any]
) -> Iterator[Weight]:
    """The NF4 weights among the tensors `specs`. One that cannot be read exactly is refused."""
    for name in specs:
        if name.endswith(_FP4_STATE):
            raise other_scheme(file, name.removesuffix(_FP4_STATE), "bitsandbytes' FP4")
    for name in (x.removesuffix(".quant_map") for x in specs if x.endswith(".quant_map")):
        if f"{name}.absmax" in specs and name + _STATE not in specs:
            raise _incomplete(file, name + _STATE)
    for name in (x.removesuffix(_STATE) for x in specs if x.endswith(_STATE)):
        if ".c_attn." in name and "model_type" not in config:
            raise ValueError(
                f"{file} may hold {name!r} as its transpose, as it does for GPT-2, and no "
                "config.json beside it says which model it is. Put the model's config.json there."
            )
        is_transposed = config.get("model_type") in _TRANSPOSING and name.endswith(_TRANSPOSED)
        weight = _described(file, name, read(name + _STATE).tobytes(), is_transposed)
        _check_tensors(weight, specs)
        if not np.array_equal(read(f"{name}.quant_map").ravel(), NF4_LEVELS):
            raise other_scheme(file, name, "4-bit levels that are not those of NF4")
        yield weight


def _described(file: Path, name: str, text: bytes, is_transposed: bool) -> Weight:
    try:
        state = json.loads(text)
        kind, dtype, shape = state["quant_type"], state["dtype"], tuple(state["shape"])
        sizes = [*shape, state["blocksize"]]
        if "nested_offset" in state:
            sizes.append(state["nested_blocksize"])
            state["nested_offset"] = float(state["nested_offset"])
        is_sound = all(type(size) is int and size > 0 for size in sizes)
    except (ValueError, LookupError, TypeError, RecursionError):
        is_sound = False
    if not is_sound or dtype not in ("float32", "bfloat16", "float16"):
        raise corrupt(file, f"has a {name + _STATE!r} that does not describe a weight")
    if kind != "nf4":
        raise other_scheme(file, name, f"bitsandbytes' {kind!r}")
    if state["blocksize"] % _BLOCK:
        raise other_scheme(file, name, f"NF4 in blocks of {state['blocksize']}, not of {_BLOCK}")
    if state.get("nested_dtype", "float32") != "float32":
        raise other_scheme(file, name, f"NF4 with scales in {state['nested_dtype']}")
    if len(shape) < 2 or (len(shape) > 2 and math.prod(shape[-2:]) % _BLOCK):
        raise other_scheme(file, name, f"NF4 in blocks that are not of one matrix of {shape}")
    shape, axes = (shape[::-1], "io") if is_transposed and len(shape) == 2 else (shape, "oi")
    return Weight(file, name, shape, Coding.of("nf4", shape, dtype, axes), state)


def _check_tensors(weight: Weight, specs: Mapping[str, Spec]) -> None:
    for name in weight.tensors:
        if name not in specs:
            raise _incomplete(weight.file, name)
    width = specs[weight.name].dtype.itemsize
    codes = (-(-math.prod(weight.shape) // (2 * width)), specs[weight.name].dtype.name)
    for name, form in {weight.name: codes, **weight.parts}.items():
        if (specs[name].size, specs[name].dtype.name) != form:
            raise corrupt(weight.file, f"has a {name!r} that does not fit the shape {weight.shape}")


def _incomplete(file: Path, name: str) -> ValueError:
    return ValueError(
        f"{file} lacks {name!r}, without which that weight of bitsandbytes cannot be read. If it "
        "is one of several shards, pass their folder or their index."
    )
