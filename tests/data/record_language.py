"""Write `language/`: tiny random models of each family, and what Transformers computes with them.

Run it from the repository's root, with the extra `reference` installed.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

FOLDER = Path(__file__).parent / "language"
SMALL = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
CHAT = SMALL | {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 320}
CHAT |= {"num_hidden_layers": 2, "max_position_embeddings": 2048, "tie_word_embeddings": True}
MODELS = {
    "llama": ("llama", CHAT | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}),
    "biased": ("llama", SMALL | {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "mistral": ("mistral", SMALL | {"sliding_window": 5}),
    "qwen2": ("qwen2", SMALL | {"use_sliding_window": True, "sliding_window": 4}),
    "qwen3": ("qwen3", SMALL | {"head_dim": 16, "tie_word_embeddings": True}),
}
MODELS["qwen2"][1]["max_window_layers"] = 1
OLD = {"rope_parameters": None, "rope_theta": 500.0}
TRAINED = {"original_max_position_embeddings": 32}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
#: A model, and changes to its config. None removes a key.
VARIANTS = {
    "old-keys": ("biased", OLD),
    "linear": ("biased", OLD | {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "dynamic": ("biased", OLD | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "llama3": ("biased", OLD | {"rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, **TRAINED}}),
    "old-windows": ("qwen2", {"layer_types": None, "max_window_layers": 2}),
    "unused-window": ("qwen2", {"layer_types": None, "use_sliding_window": False}),
}
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TEXT = "user assistant system What is the name of the river? The answer to that is in the text. "


def save_model(name, family, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.15, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in (x for x in model.parameters() if x.ndim == 1):
        weight.data += 0.3 * torch.randn_like(weight)  # Or norms and biases could be left out.
    shard = "20KB" if name == "mistral" else "1GB"
    model.to(torch.bfloat16).save_pretrained(FOLDER / name, max_shard_size=shard)


def save_tokenizer(folder):
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    backend.train_from_iterator([TEXT], 320, 1, special_tokens=special, show_progress=False)
    backend.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"pad_token": special[0], "bos_token": special[1], "eos_token": special[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def outputs(name, folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    prompts = [tokens[:1, :9], tokens[1:, :3]]
    greedy = [model.generate(x, max_new_tokens=8, do_sample=False)[0, -8:] for x in prompts]
    return {name: model(tokens).logits[..., :16], f"{name}/greedy": torch.stack(greedy)}


def record_smollm2(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    logits = model(torch.tensor([tokens])).logits[0, :, ::100].numpy()
    np.savez_compressed(FOLDER / "smollm2.npz", tokens=tokens, logits=logits)


@torch.no_grad()
def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    tokens = torch.tensor(np.random.default_rng(0).integers(3, 64, (2, 24)))
    recorded = {"tokens": tokens}
    for name, (family, settings) in MODELS.items():
        save_model(name, family, settings)
        recorded |= outputs(name, FOLDER / name, tokens)
    save_tokenizer(FOLDER / "llama")
    record_smollm2()
    for name, (base, changes) in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(FOLDER / base, folder, dirs_exist_ok=True)
            config = json.loads((FOLDER / base / "config.json").read_text()) | changes
            config = {
                key: value for key, value in config.items() if changes.get(key, 0) is not None
            }
            Path(folder, "config.json").write_text(json.dumps(config))
            recorded |= outputs(name, folder, tokens)
    (FOLDER / "variants.json").write_text(json.dumps(VARIANTS, indent=1) + "\n")
    np.savez_compressed(FOLDER / "outputs.npz", **{k: x.numpy() for k, x in recorded.items()})


if __name__ == "__main__":
    main()
