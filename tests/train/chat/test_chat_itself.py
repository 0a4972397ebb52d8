"""The exports of a language run, as Transformers and PEFT themselves load them."""

import shutil

import numpy as np
import pytest

from jaxvars._command.cli import main
from tests.train.chat.runs import TINY, TOKENS, logits, train

peft = pytest.importorskip("peft")
torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
pytestmark = pytest.mark.slow


def exported(run, kind):
    assert main(["export", str(run), "--format", kind]) == 0
    return run / kind


def logits_of(model):
    with torch.no_grad():  # Unless it trains, bitsandbytes computes in bfloat16 on some CPUs.
        return model.train()(torch.tensor(TOKENS).long()).logits.numpy()


def quantised_by_bitsandbytes(folder):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(TINY, quantization_config=config, dtype=torch.float32).save_pretrained(folder)
    for file in TINY.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


KEYS = {
    "lora": {"lora.train": "model.embed_tokens.weight"},
    "nf4": {"quantize": "nf4"},
    "bitsandbytes": {},
    "whole": {"lora.rank": 0},
}


@pytest.mark.parametrize("case", KEYS)
def test_both_exports_give_the_runs_logits(tmp_path, case):
    base = quantised_by_bitsandbytes(tmp_path / "base") if case == "bitsandbytes" else TINY
    keys = {"model.pretrained": base, "steps": 2, **KEYS[case]}
    train(tmp_path, {"optimizer.learning_rate": 0.01, "eval.at_start": False, **keys})
    run, load = tmp_path / "run", transformers.AutoModelForCausalLM.from_pretrained
    wanted = logits(run)
    assert np.abs(logits_of(load(base, dtype=torch.float32)) - wanted).max() > 0.1
    model, problems = load(exported(run, "transformers"), output_loading_info=True)
    assert not any(problems.values())
    np.testing.assert_allclose(logits_of(model), wanted, atol=1e-3, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(run / "transformers").chat_template
    if case == "whole":
        assert main(["export", str(run), "--format", "peft"]) == 2
        return
    model = peft.AutoPeftModelForCausalLM.from_pretrained(
        exported(run, "peft"), dtype=torch.float32
    )
    np.testing.assert_allclose(logits_of(model), wanted, atol=1e-3, rtol=0)
