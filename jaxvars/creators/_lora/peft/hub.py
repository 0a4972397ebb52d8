"""How Transformers names and stores weights. PEFT's files leave that to the model."""

import re
from collections.abc import Mapping

from jaxvars._core.specs.adapters import Factor
from jaxvars._core.specs.spec import Spec

#: For the list of a model's layers: the scope of the backbone, which a user's names may lack.
ROOTS = {"layers": "model", "h": "transformer"}
#: These lie beside the backbone.
HEADS = ("lm_head", "embed_out", "score", "classifier", "qa_outputs")
#: The output layer that a model may tie to its table of tokens.
TIED_HEAD = "lm_head.weight"
#: Modules that hold a list of layers.
LISTS = "layers|layer|h|blocks|block"
#: Layers that have more outputs than inputs, so that their shape shows which comes first.
_WIDENING = ("c_attn", "c_fc", "up_proj", "gate_up_proj", "query_key_value", "fc1")


def spelled(name: str) -> str:
    """A variable's name with dots, and with PyTorch's words where it has Flax's."""
    name = re.sub(rf"\b({LISTS})_(\d+)\.", r"\1.\2.", name.replace("/", "."))
    return re.sub(r"\.(kernel|embedding|scale)$", ".weight", name)


def without_root(name: str) -> str:
    return re.sub(rf"^(({'|'.join(ROOTS.values())})\.)+", "", name)


def module_of(name: str) -> str:
    return spelled(name).rpartition(".")[0]


def _kind(name: str) -> str:
    return module_of(name).rpartition(".")[2]


def is_kernel(name: str) -> bool:
    """Whether Flax has named a weight. Its inputs then come first, and in PyTorch they do not."""
    return name.endswith(("/kernel", ".kernel"))


def may_be_conv1d(name: str) -> bool:
    """Whether GPT-2 has such a layer. Its `Conv1D` is a linear layer that is stored `(in, out)`."""
    return _kind(name) in ("c_attn", "q_attn", "c_fc", "c_proj")


def is_token_table(name: str) -> bool:
    return _kind(name) in ("embed_tokens", "wte", "word_embeddings", "embed_in", "shared")


def is_table(name: str) -> bool:
    """Whether a weight's name is only ever that of an embedding."""
    is_named = re.fullmatch(
        r"wpe|embed_positions|(position|token|token_type)_embeddings?", _kind(name)
    )
    return bool(is_named) or is_token_table(name) or name.endswith(("/embedding", ".embedding"))


def is_in_a_layer(name: str) -> bool:
    return bool(re.search(rf"\b({LISTS})\.", spelled(name)))


def has_own_head(table: Spec, model: Mapping[str, Spec]) -> bool:
    """Whether a model has a second matrix for its vocabulary, so that its head is not tied."""
    return any(
        _kind(name) == module_of(TIED_HEAD) or sorted(spec.shape) == sorted(table.shape)
        for name, spec in model.items()
        if (spec.trainable or spec.frozen) and len(spec.shape) == 2 and spec.name != table.name
        if not (is_table(name) or is_in_a_layer(name) or isinstance(spec.role, Factor))
    )


def inputs_come_first(weight: str, model: Mapping[str, Spec]) -> bool | None:
    """Whether a model stores a linear weight as `(in, out)`, if others of its kind show that."""
    if is_kernel(weight):
        return True
    shown = {
        spec.shape[-2] < spec.shape[-1]
        for name, spec in model.items()
        if _kind(name) in _WIDENING and name.endswith("weight") and "expert" not in name
        if may_be_conv1d(name) == may_be_conv1d(weight)
        if len(spec.shape) > 1 and spec.shape[-2] != spec.shape[-1]
    }
    return shown.pop() if len(shown) == 1 else None
