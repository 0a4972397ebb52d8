"""Writes `bitsandbytes`: weights that this library quantised, and what it expands them to.

It needs torch, transformers, peft, accelerate and bitsandbytes.
"""

import pathlib
import tempfile

import bitsandbytes.functional as bnb
import record_peft
import safetensors.torch
import torch
import transformers

DATA = pathlib.Path(__file__).parent
#: For each folder that Transformers saves: its model, the dtype, and its `BitsAndBytesConfig`.
MODELS = {
    "llama": ("llama", torch.bfloat16, {"bnb_4bit_use_double_quant": True}),
    "gpt2": ("gpt2", torch.float32, {}),
    "fp4": ("llama", torch.float16, {"bnb_4bit_quant_type": "fp4"}),
    "int8": ("llama", torch.float16, {"load_in_4bit": False, "load_in_8bit": True}),
}


def weights():
    """For each name: an `(out, in)` weight, and the options to quantise it with."""
    torch.manual_seed(0)
    zeros, outliers = torch.randn(6, 64), torch.randn(4, 128)
    zeros[1], zeros[4, ::2] = 0, 0
    outliers[0, 3], outliers[2, 70], outliers[3] = 1e4, -3e30, 1e-20 * outliers[3]
    # The values half way between two levels, and their neighbours on both sides.
    levels = bnb.get_4bit_type("nf4", device="cpu")
    middles = (levels[1:] + levels[:-1]) / 2
    near = [middles.nextafter(torch.tensor(side)) for side in (-2.0, 2.0)]
    ties = torch.cat([middles, *near, levels, torch.zeros(3)]) * torch.tensor([[1], [3], [0.07]])
    return {
        "plain": (torch.randn(8, 128), {}),
        "square": (torch.randn(16, 16), {}),
        "across_rows": (torch.randn(8, 40), {}),
        "odd": (torch.randn(7, 33), {}),
        "zeros": (zeros, {}),
        "outliers": (outliers, {}),
        "ties": (ties, {}),
        "bfloat16": (torch.randn(24, 96).bfloat16(), {}),
        "float16": (torch.randn(8, 96).half(), {}),
        "double": (torch.randn(131, 129).bfloat16(), {"compress_statistics": True}),
        "double_float32": (torch.randn(9, 128), {"compress_statistics": True}),
        "long_blocks": (torch.randn(5, 70), {"blocksize": 256}),
        "bfloat16_storage": (torch.randn(4, 64), {"quant_storage": torch.bfloat16}),
        "float32_storage": (torch.randn(4, 64), {"quant_storage": torch.float32}),
    }


def record_weights(folder):
    floats, saved, expanded = {}, {}, {}
    for name, (weight, options) in weights().items():
        codes, state = bnb.quantize_4bit(weight, quant_type="nf4", **options)
        parts = {f"{name}.{part}": x.clone() for part, x in state.as_dict(packed=True).items()}
        saved |= {name: codes, **parts}
        expanded[name] = bnb.dequantize_4bit(codes, state).contiguous()
        if not options:
            floats[name] = weight
    for file, tensors in {"floats": floats, "nf4": saved, "expanded": expanded}.items():
        safetensors.torch.save_file(tensors, folder / f"{file}.safetensors")


def record_model(folder, base, dtype, options):
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", **options}
    config = transformers.BitsAndBytesConfig(**options)
    with tempfile.TemporaryDirectory() as floats:
        record_peft.base(base).save_pretrained(floats)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            floats, dtype=dtype, quantization_config=config, device_map="cpu"
        )
    model.save_pretrained(folder, max_shard_size="15KB" if folder.name == "llama" else "1GB")
    (folder / "generation_config.json").unlink()
    if config.load_in_4bit and config.bnb_4bit_quant_type == "nf4":
        expanded = {k: x.detach().clone() for k, x in model.named_parameters()}
        for name, weight in model.named_parameters():
            if state := getattr(weight, "quant_state", None):
                floats = bnb.dequantize_4bit(weight.data, state)
                # GPT-2's own layers hold `(in, out)`, and Transformers transposed them.
                expanded[name] = (floats.T if folder.name == "gpt2" else floats).contiguous()
        safetensors.torch.save_file(expanded, folder.with_suffix(".safetensors"))


def record(folder):
    folder.mkdir(exist_ok=True)
    record_weights(folder)
    for name, model in MODELS.items():
        record_model(folder / name, *model)


if __name__ == "__main__":
    record(DATA / "bitsandbytes")
