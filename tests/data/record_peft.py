"""Writes `peft`: a tiny Llama, adapters that PEFT saved, and what PyTorch computes with them.

It needs torch, transformers and peft. The slow tests call `record` with the installed versions.
"""

import collections
import pathlib

import numpy as np
import peft
import safetensors.torch
import torch
import transformers

DATA = pathlib.Path(__file__).parent
TOKENS = np.random.default_rng(0).integers(20, size=(2, 5))
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 6, 6)).astype(np.float32)
#: For each adapter: its model, and its config.
ADAPTERS = {
    "plain": ("llama", {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.1}),
    "patterns": (
        "llama",
        {
            "target_modules": ["o_proj", "up_proj"],
            "layers_to_transform": [0, 2],
            "use_rslora": True,
            "rank_pattern": {"2.self_attn.o_proj": 3, "proj": 5, "^layers.0.mlp.up_proj": 5},
            "alpha_pattern": {r"0\..*": 1.5, "up_proj": 7},
        },
    ),
    "embedding": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "whole": (
        "llama",
        {"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "o_proj", "input_layernorm"]},
    ),
    "tied": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-whole": (
        "tied",
        {"target_modules": ["k_proj"], "modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    ),
    "untied": ("tied", {"target_modules": ["embed_tokens"]}),
    "untied-whole": ("tied", {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"]}),
    "gpt2": ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "bias": "all"}),
    # The head comes last, so PEFT saves `fan_in_fan_out=False`.
    "gpt2-tied": ("gpt2", {"target_modules": ["c_proj", "lm_head"], "ensure_weight_tying": True}),
    # PEFT does not know `wte` for a tied layer's name.
    "gpt2-untied": ("gpt2", {"target_modules": ["wte"], "ensure_weight_tying": True}),
    "conv": ("conv", {"target_modules": ["conv"], "bias": "lora_only"}),
}


def base(kind):
    """One of the models, always with the same random weights."""
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel.from_pretrained(DATA / "gpt2-tiny").eval()
    if kind == "conv":
        model = torch.nn.Sequential(collections.OrderedDict(conv=torch.nn.Conv2d(3, 4, (3, 2))))
    else:
        config = transformers.LlamaConfig(
            vocab_size=20,
            hidden_size=8,
            intermediate_size=12,
            num_hidden_layers=3,
            num_attention_heads=2,
            num_key_value_heads=1,
            tie_word_embeddings=kind == "tied",
        )
        model = transformers.LlamaForCausalLM(config)
    random = np.random.RandomState(0)
    for weight in model.parameters():
        weight.data = torch.tensor(random.normal(weight.ndim == 1, 0.3, weight.shape)).float()
    return model.eval()


@torch.no_grad()
def outputs(kind, model):
    result = model(torch.tensor(IMAGES if kind == "conv" else TOKENS))
    return getattr(result, "logits", result).numpy()


@torch.no_grad()
def record(folder):
    folder.mkdir(exist_ok=True)
    for kind in ("llama", "conv"):
        safetensors.torch.save_file(base(kind).state_dict(), folder / f"{kind}.safetensors")
    recorded = {"tokens": TOKENS, "images": IMAGES}
    for name, (kind, options) in ADAPTERS.items():
        torch.manual_seed(0)
        model = peft.get_peft_model(base(kind), peft.LoraConfig(r=2, lora_alpha=3, **options))
        for key, weight in model.named_parameters():
            # A saved copy of the embedding differs from the base's if tokens have been added.
            if weight.requires_grad or (name == "embedding" and "base_layer" in key):
                weight += 0.1 * torch.randn_like(weight)
        model.peft_config["default"].base_model_name_or_path = f"tiny/{kind}"
        model.save_pretrained(folder / name, save_embedding_layers=name in ("embedding", "tied"))
        (folder / name / "README.md").unlink()
        recorded[name] = outputs(kind, model.eval())
    np.savez_compressed(folder / "outputs.npz", **recorded)


if __name__ == "__main__":
    record(DATA / "peft")
