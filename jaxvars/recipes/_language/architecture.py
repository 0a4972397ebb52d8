"""What a model's `config.json` says about its computation. What is not implemented is refused."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

#: For each `model_type`: what Transformers takes for the keys that a file leaves out.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 2**17, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, "max_position_embeddings": 2**15, "sliding_window": 4096},
}
_FAMILIES["qwen3"] = _FAMILIES["qwen2"] | {"head_dim": 128}

#: Keys that change the computation, each with the values that are implemented besides null.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    **dict.fromkeys(
        "auto_map rope_interleaved use_mrope use_bidirectional_attention per_layer_config "
        "attn_logit_softcapping final_logit_softcapping logit_scale query_pre_attn_scalar clip_qkv "
        "use_qk_norm no_rope_layers attention_chunk_size dual_chunk_attention_config num_experts "
        "num_local_experts transformers_weights".split(),
        (False,),
    ),
}

#: The keys that each kind of rotary embedding takes.
_ROPES = {
    "default": "",
    "linear": "factor",
    "dynamic": "factor",
    "llama3": "factor low_freq_factor high_freq_factor",
    "yarn": "factor attention_factor beta_fast beta_slow truncate",
}
_OF_ALL_ROPES = "rope_type type rope_theta original_max_position_embeddings"


@dataclasses.dataclass(frozen=True)
class Architecture:
    words: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    max_length: int
    #: For each layer, how many tokens a query sees, counting itself. With 0, it sees all.
    windows: tuple[int, ...]
    #: The projections that have a bias.
    biased: frozenset[str]
    normalizes_heads: bool
    is_tied: bool
    #: The angle by which each pair of a head's features turns per position, and their scale.
    frequencies: tuple[float, ...]
    rotation_scale: float
    #: Whether the frequencies hold only up to `max_length`.
    is_bounded: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Architecture":
        family = _family(config)
        config = {"rms_norm_eps": 1e-6, **_FAMILIES[family], **config}
        width, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
        key_heads = _count(config, "num_key_value_heads", heads)
        head_size = _count(config, "head_dim", width // heads)
        if heads % key_heads or head_size % 2:
            raise ValueError("num_key_value_heads must divide the heads, and head_dim be even")
        rope = _rope(config)
        frequencies, scale = _rotation(rope, head_size)
        return cls(
            words=_count(config, "vocab_size"),
            width=width,
            hidden=_count(config, "intermediate_size"),
            heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            epsilon=_number(config, "rms_norm_eps"),
            max_length=_count(config, "max_position_embeddings"),
            windows=_windows(config, family),
            biased=_biased(config, family),
            normalizes_heads=family == "qwen3",
            is_tied=bool(config.get("tie_word_embeddings")),
            frequencies=tuple(frequencies.tolist()),
            rotation_scale=scale,
            is_bounded=rope["rope_type"] == "dynamic",
        )


def _not_implemented(key: str, value: Any, known: Any = ()) -> ValueError:
    instead = f". There is {', '.join(map(str, known))}" if known else ""
    return ValueError(f"{key}={value!r:.80} is not implemented{instead}")


def _number(config: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{key} must be a positive number, not {value!r:.80}")
    return value


def _count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    if (value := _number(config, key, default)) % 1 or value >= 2**31:
        raise ValueError(f"{key} must be a whole number below 2**31, not {value!r}")
    return int(value)


def _family(config: Mapping[str, Any]) -> str:
    if not isinstance(family := config.get("model_type"), str) or family not in _FAMILIES:
        raise _not_implemented("model_type", family, _FAMILIES)
    classes, own = config.get("architectures"), f"{family.title()}ForCausalLM"
    if classes and str(classes).lower() != str([own]).lower():
        raise _not_implemented("architectures", classes, [own])
    for key, values in _ONLY.items():
        if config.get(key) not in (None, *values):
            raise _not_implemented(key, config[key])
    if codes := config.get("quantization_config"):
        keys = ("quant_method", "load_in_4bit", "bnb_4bit_quant_type")
        found = {key: codes.get(key) for key in keys} if isinstance(codes, dict) else {}
        if tuple(found.values()) != ("bitsandbytes", True, "nf4"):
            raise _not_implemented("quantization_config", found or codes, ["bitsandbytes' nf4"])
    return family


def _biased(config: Mapping[str, Any], family: str) -> frozenset[str]:
    names = ["q", "k", "v"] if family == "qwen2" else []
    if config.get("attention_bias") and family in ("llama", "qwen3"):
        names += ["q", "k", "v", "o"]
    if config.get("mlp_bias") and family == "llama":
        names += ["gate", "up", "down"]
    return frozenset(f"{name}_proj" for name in names)


def _windows(config: Mapping[str, Any], family: str) -> tuple[int, ...]:
    if (layers := _count(config, "num_hidden_layers")) > 10_000:
        raise _not_implemented("num_hidden_layers", layers)
    is_qwen = family.startswith("qwen")
    is_on = config.get("sliding_window") is not None
    is_on &= not is_qwen or bool(config.get("use_sliding_window"))
    if is_on and family == "llama":
        raise _not_implemented("sliding_window", config["sliding_window"])
    window = _count(config, "sliding_window") if is_on else 0
    if (kinds := config.get("layer_types")) is None:
        first = config.get("max_window_layers", 28) if is_qwen and is_on else 0
        if not isinstance(first, int):
            raise _not_implemented("max_window_layers", first)
        return tuple(window * (layer >= first) for layer in range(layers))
    known = ["full_attention", "sliding_attention"][: 1 + is_on]
    if not isinstance(kinds, list) or len(kinds) != layers or any(x not in known for x in kinds):
        raise _not_implemented("layer_types", kinds, known)
    return tuple(window * known.index(kind) for kind in kinds)


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the rotary embedding, from old or new keys."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := config.get(key) or {}, dict):
        raise _not_implemented(key, given)
    rope = {name: value for name, value in given.items() if value is not None or name == "truncate"}
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _ROPES:
        raise _not_implemented(f"{key}.rope_type", kind, _ROPES)
    for name in sorted(rope.keys() - f"{_OF_ALL_ROPES} {_ROPES[kind]}".split()):
        raise _not_implemented(f"{key}.{name}", rope[name])
    rope.setdefault("rope_theta", config.get("rope_theta", 10_000))
    trained = "original_max_position_embeddings"
    rope[trained] = config.get(trained) or rope.get(trained) or config["max_position_embeddings"]
    return rope


def _rotation(rope: Mapping[str, Any], size: int) -> tuple[np.ndarray, float]:
    """Scaled kinds slow the pairs that turn least, so that longer texts give familiar angles."""
    kind, theta, pairs = rope["rope_type"], _number(rope, "rope_theta"), np.arange(size // 2)
    # In float32, as the models were trained. Late positions magnify the difference.
    frequencies = 1 / np.float32(theta) ** (2 * pairs / size).astype(np.float32)
    if kind in ("default", "dynamic"):
        return frequencies, 1.0
    factor, scale, slowed = _number(rope, "factor"), 1.0, np.ones(len(pairs))
    turns = frequencies * _number(rope, "original_max_position_embeddings") / (2 * math.pi)
    if kind == "llama3":
        few, many = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        slowed = np.interp(turns, [few, many], [1, 0])
    if kind == "yarn":
        bounds = np.array([_number(rope, "beta_fast", 32), _number(rope, "beta_slow", 1)])
        first, last = size / 2 * np.log(turns[0] / bounds) / math.log(theta)
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
        scale = _number(rope, "attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return frequencies * (1 - slowed + slowed / factor).astype(np.float32), scale
