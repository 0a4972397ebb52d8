"""Continue a prompt with a fine-tuned run's model, and save it for Transformers or PEFT."""

import argparse
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import text
import yaml

import jaxvars as jv


def trained(run: Path) -> tuple[str, jv.creators.LoRA | None, jv.State]:
    """The name of the model that a run started from, its adapter if it has one, and its state."""
    config = yaml.safe_load((run / "config.resolved.yaml").read_bytes())
    name = config["model"]["options"]["name"]
    lora = jv.creators.LoRA(**config["lora"]) if config["lora"]["rank"] else None
    model = gpt2.pretrained(name=name)
    declare = jv.transform(jv.with_creator(model, lora) if lora else model).init
    like = jax.eval_shape(declare, jax.random.key(0), jnp.zeros((1, 1), int))
    saved = run / "best"
    if not saved.exists():
        saved = jv.checkpoint.Manager(run / "checkpoints").latest
    state = jv.checkpoint.restore(saved, like, weights_only=True)
    if config["average"] is not None:  # The run was scored on its moving averages.
        values = jv.checkpoint.load(saved)
        state = state.replace({x: values[f"ema/{x}"] for x in state if f"ema/{x}" in values})
    return name, lora, state


def merged_weights(run: Path) -> tuple[str, dict[str, jax.Array]]:
    """The name of the model that a run started from, and its weights with the adapters added."""
    name, lora, state = trained(run)
    return name, lora.merge(state) if lora else dict(state)


def generate(
    model: gpt2.GPT2,
    weights: Mapping[str, jax.Array],
    prompt: Sequence[int],
    count: int,
    temperature: float = 0.0,
) -> Iterator[int]:
    """`count` more tokens. After the prompt, a step computes only the newest position."""
    if not 0 < len(prompt) <= model.n_positions - count:
        raise ValueError(f"Give a prompt, and ask for at most {model.n_positions} tokens with it.")

    @jv.transform
    def decode(tokens: jax.Array, start: jax.Array) -> jax.Array:
        logits = model(tokens, start)[:, -1:]
        return (logits + temperature * jax.random.gumbel(jv.next_key(), logits.shape)).argmax(-1)

    tokens, start = jnp.array([prompt]), 0
    state = decode.init_from(weights, jax.random.key(0), tokens, start)
    step = jax.jit(decode.apply, donate_argnums=0)
    for _ in range(count):
        (tokens, state), start = step(state, tokens, start), start + tokens.shape[1]
        yield tokens.item()


def save_for_transformers(name: str, weights: Mapping[str, jax.Array], out: Path) -> None:
    """Write a model's folder, in which each layer has its own tensors again."""
    tensors = {}
    for key, value in weights.items():
        key = key.replace("/", ".")
        if key.startswith("h."):
            tensors |= {f"transformer.h.{i}{key[1:]}": x for i, x in enumerate(np.asarray(value))}
        else:
            tensors[f"transformer.{key}"] = np.asarray(value)
    out.mkdir(parents=True)
    safetensors.numpy.save_file(tensors, out / "model.safetensors", {"format": "pt"})
    for file in ("config.json", "tokenizer.json"):
        shutil.copyfile(gpt2.folder(name) / file, out / file)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder that `jaxvars train` wrote")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--merge", type=Path, help="a new folder for the merged model")
    parser.add_argument("--peft", type=Path, help="a folder for the adapter, in PEFT's format")
    args = parser.parse_args(arguments)
    if args.merge and args.merge.exists():
        parser.error(f"{args.merge} exists. Give --merge a new folder.")

    name, lora, state = trained(args.run)
    if args.peft:
        if lora is None:
            parser.error(f"{args.run} was trained without LoRA. Use --merge.")
        lora.save(args.peft, state, format="peft")
    weights = lora.merge(state) if lora else dict(state)
    tokenizer = text.tokenizer(name)
    prompt, model = tokenizer.encode(args.prompt).ids, gpt2.pretrained(name=name)
    more = generate(model, weights, prompt, args.tokens, args.temperature)
    print(tokenizer.decode([*prompt, *more]))
    if args.merge:
        save_for_transformers(name, weights, args.merge)


if __name__ == "__main__":
    main()
