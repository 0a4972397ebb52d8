"""Writes `gpt2-tiny`, and what Transformers computes with it and with distilgpt2.

It needs torch and transformers. Run it from the repository's root.
"""

import pathlib

import numpy as np
import tokenizers
import torch
import transformers

DATA = pathlib.Path(__file__).parent
torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 16, "n_head": 2, "n_layer": 3}
model = transformers.GPT2LMHeadModel(
    transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
).eval()
for weight in model.parameters():  # Or all biases would be zero, and could be mixed up unseen.
    weight += 0.2 * torch.randn_like(weight)
model.save_pretrained(DATA / "gpt2-tiny")
(DATA / "gpt2-tiny" / "generation_config.json").unlink()

alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
vocabulary = {character: number for number, character in enumerate(alphabet)}
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
tokenizer.decoder = tokenizers.decoders.ByteLevel()
tokenizer.save(str(DATA / "gpt2-tiny" / "tokenizer.json"), pretty=False)

tokens = torch.randint(256, (2, 12))
real = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2").eval()
np.savez_compressed(
    DATA / "gpt2_logits.npz",
    tokens=tokens.numpy(),
    tiny=model(tokens).logits.numpy(),
    continued=model.generate(tokens[:1], max_new_tokens=10, do_sample=False)[0, 12:].numpy(),
    distilgpt2=real(tokens).logits[..., ::100].numpy(),
)
