"""The exports of a language run, as Transformers and PEFT themselves load them."""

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
    with torch.no_grad():
        return model(torch.tensor(TOKENS).long()).logits.numpy()


@pytest.mark.parametrize(
    "keys",
    [{}, {"quantize": "nf4"}, {"lora.rank": 0}, {"lora.train": "model.embed_tokens.weight"}],
    ids=str,
)
def test_both_exports_give_the_runs_logits(tmp_path, keys):
    train(tmp_path, {"optimizer.learning_rate": 0.01, "eval.at_start": False, **keys})
    run, load = tmp_path / "run", transformers.AutoModelForCausalLM.from_pretrained
    wanted = logits(run)
    assert np.abs(logits_of(load(TINY, dtype=torch.float32)) - wanted).max() > 0.1
    model, problems = load(exported(run, "transformers"), output_loading_info=True)
    assert not any(problems.values())
    np.testing.assert_allclose(logits_of(model), wanted, atol=1e-3, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(run / "transformers").chat_template
    if keys.get("lora.rank") == 0:
        assert main(["export", str(run), "--format", "peft"]) == 2
        return
    model = peft.AutoPeftModelForCausalLM.from_pretrained(
        exported(run, "peft"), dtype=torch.float32
    )
    np.testing.assert_allclose(logits_of(model), wanted, atol=1e-3, rtol=0)
