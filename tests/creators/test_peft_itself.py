"""Both directions against the installed PEFT. `.ci/run` installs it, with the extra `reference`."""

import dataclasses
import warnings

import numpy as np
import pytest

import jaxvars as jv
from tests.creators import peft_models
from tests.creators.peft_models import (
    GPT2,
    Conv,
    Llama,
    as_if_trained,
    assert_close,
    outputs,
    start,
)

pytestmark = pytest.mark.slow
LoRA = jv.creators.LoRA
SCANNED, TIED = Llama(scan=True, names="bare"), Llama(scan=True, tied=True)


@pytest.fixture(scope="module")
def recorder():
    for package in ("torch", "transformers", "peft"):
        pytest.importorskip(package, reason=f"needs {package}: install the extra `reference`")
    return peft_models.module_at(peft_models.DATA.parent / "record_peft.py")


@pytest.fixture(scope="module")
def recorded(recorder, tmp_path_factory):
    recorder.record(folder := tmp_path_factory.mktemp("peft"))
    return folder


def in_peft(recorder, model, folder):
    kind = type(model).__name__.lower()
    kind = "tied" if getattr(model, "tied", False) else kind
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|did not match any)")
        adapted = recorder.peft.PeftModel.from_pretrained(recorder.base(kind), folder)
    return recorder.outputs(kind, adapted)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("plain", Llama()),
        ("patterns", SCANNED),
        ("embedding", SCANNED),
        ("whole", Llama(scan=True, names="flax")),
        ("tied", TIED),
        ("tied-whole", TIED),
        ("gpt2", GPT2()),
        ("gpt2-tied", GPT2()),
        ("conv", Conv(flax=True)),
    ],
)
def test_an_adapter_comes_in_from_peft_and_goes_back(recorder, recorded, tmp_path, name, model):
    apply, state = start(model, lora := LoRA.load(recorded / name))
    assert_close(apply(state), np.load(recorded / "outputs.npz")[name])
    lora.save(tmp_path, state := as_if_trained(state), format="peft")
    assert_close(in_peft(recorder, model, tmp_path), apply(state))


@pytest.mark.parametrize("is_fresh", [False, True], ids=["traced", "not traced"])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Llama(), {"match": "*_proj*"}),
        (SCANNED, {"axes": "oi"}),
        (dataclasses.replace(SCANNED, transposed=True), {"match": "*q_proj*"}),
        (Llama(names="flax", one_hot=True), {"train": ["*lm_head*", "*o_proj*", "*norm*"]}),
        (TIED, {}),
        (TIED, {"train": "*embed_tokens*"}),
        (GPT2(), {"train": ["*c_attn/bias", "ln_f/weight"]}),
        (Conv(), {"axes": "oiii"}),
        (Conv(flax=True), {"freeze_rest": False}),
    ],
)
def test_peft_computes_what_was_trained_here(recorder, tmp_path, model, options, is_fresh):
    apply, state = start(model, lora := LoRA(2, 5, **options))
    before, after = apply(state), apply(state := as_if_trained(state))
    assert np.abs(after - before).max() > 0.1
    (LoRA(2, 5, **options) if is_fresh else lora).save(tmp_path, state, format="peft")
    assert_close(in_peft(recorder, model, tmp_path), after)
    assert_close(outputs(model, LoRA.load(tmp_path)), after)


def test_peft_refuses_names_that_lack_their_root(recorder, tmp_path):
    _, state = start(SCANNED, lora := LoRA(2, match="*q_proj*"))
    lora.save(tmp_path, state, format="peft", rename={})
    with pytest.raises(ValueError, match="not found in the base model"):
        in_peft(recorder, SCANNED, tmp_path)
