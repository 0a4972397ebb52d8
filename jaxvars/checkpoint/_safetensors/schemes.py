"""Telling the files of other libraries' quantisation schemes, which would load as nonsense."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from jaxvars._core.specs.spec import Spec

#: For each scheme, the endings of names that a layer has together. The first that fits counts.
_SIGNS = [
    ("bitsandbytes' int8", [".SCB"]),
    ("GPTQ", [".qweight", ".g_idx"]),
    ("AWQ", [".qweight", ".qzeros"]),
    ("compressed-tensors", [".weight_packed", ".weight_scale"]),
    ("EXL2", [".q_weight", ".q_scale"]),
    ("HQQ", [".W_q", ".scale"]),
    ("Quanto", [".weight._data", ".weight._scale"]),
    ("MXFP4", ["_blocks", "_scales"]),
    ("MLX's scheme", [".weight", ".scales"]),
    ("scaled {}", [".weight", ".weight_scale_inv"]),
    ("scaled {}", [".weight", ".weight_scale"]),
    ("scaled {}", [".weight", ".scale_weight"]),
]
_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "scaled FP8", "mxfp4": "MXFP4", "hqq": "HQQ"}


def config_beside(file: Path) -> dict[str, Any]:
    """The `config.json` that Transformers saves with a model, or nothing."""
    try:
        config = json.loads(file.with_name("config.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def other_schemes(specs: Mapping[str, Spec], config: Mapping[str, Any]) -> dict[str, str]:
    """That of each tensor which is codes. A config alone proves nothing: it may be left over."""
    codes = [name for name, spec in specs.items() if _may_be_codes(spec) and len(spec.shape) > 1]
    if not codes:
        return {}
    quantization = config.get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if isinstance(method, str) and method != "bitsandbytes":
        return dict.fromkeys(codes, _METHODS.get(method, method))
    found: dict[str, str] = {}
    for name, scheme in _found(specs):
        found.setdefault(name, scheme)
    return found


def other_scheme(file: Path, name: str, scheme: str) -> ValueError:
    return ValueError(
        f"{file} is quantised with {scheme}, as in {name!r}, and of other libraries' schemes "
        "jaxvars reads only bitsandbytes' NF4. Load the model's float weights, which "
        "`jv.creators.quantize` quantises as they are read."
    )


def _found(specs: Mapping[str, Spec]) -> Iterator[tuple[str, str]]:
    for scheme, (first, *others) in _SIGNS:
        for name, spec in specs.items():
            layer = name.removesuffix(first)
            if layer == name or not all(layer + ending in specs for ending in others):
                continue
            if not others or _may_be_codes(spec):
                kind = "FP8" if spec.dtype.name.startswith("float8") else spec.dtype.name
                yield name, scheme.format(kind)
    for name, spec in specs.items():  # So common a name is a sign only beside 8-bit floats.
        has_scale = name.endswith(".weight") and f"{name.removesuffix('weight')}scale" in specs
        if has_scale and spec.dtype.name.startswith("float8"):
            yield name, "scaled FP8"


def _may_be_codes(spec: Spec) -> bool:
    if jnp.issubdtype(spec.dtype, jnp.integer):
        return spec.dtype.itemsize <= 4
    return jnp.issubdtype(spec.dtype, jnp.floating) and spec.dtype.itemsize == 1
