"""NF4 against what bitsandbytes recorded, and the refusal of other schemes."""

import json
import pathlib
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxvars as jv
from jaxvars import checkpoint
from jaxvars.checkpoint._safetensors import bitsandbytes
from tests.checkpoint.coded import NF4, assert_holds, loaded
from tests.helpers import KEY

DATA = pathlib.Path(__file__).parents[1] / "data" / "bitsandbytes"
EXPANDED, FLOATS = (load_file(DATA / f"{name}.safetensors") for name in ("expanded", "floats"))
STATE = "plain.quant_state.bitsandbytes__nf4"


def declaring(values, *creators, dtype=None):
    def model():
        with jv.variable_scope("", reuse="auto"):
            for name, value in values.items():
                jv.get_variable(name, value.shape, dtype=dtype or value.dtype)

    return jv.with_creator(model, *creators) if creators else model


def words_of(state, folder):
    checkpoint.save(folder / "words.safetensors", state)
    return load_file(folder / "words.safetensors")


def only(*names):
    return lambda name: name if name in names else None


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["odd", *sorted(EXPANDED.keys() - {"odd"})])
def test_its_weights_are_read_exactly(name):
    expected = {name: EXPANDED[name]}
    for creators in ([NF4], []):
        model = declaring(expected, *creators)
        assert_holds(loaded("state", DATA / "nf4.safetensors", model, rename=only(name)), expected)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["ties", *sorted(FLOATS.keys() - {"ties"})])
def test_our_codes_are_its_codes(tmp_path, name):
    model = declaring({name: FLOATS[name]}, NF4)
    ours = jv.transform(model).init_from({name: FLOATS[name]}, KEY)
    theirs = loaded("state", DATA / "nf4.safetensors", model, rename=only(name))
    assert_holds(ours, {name: EXPANDED[name]})
    assert_holds(words_of(ours, tmp_path), words_of(theirs, tmp_path))


@pytest.mark.slow
def test_a_weight_is_repacked_in_pieces(monkeypatch):
    monkeypatch.setattr(bitsandbytes, "_PIECE", 3)
    assert_holds(checkpoint.load(DATA / "nf4.safetensors"), EXPANDED)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("how", ["state", "store", "waiting", "on_create"])
def test_shards_with_double_quantisation_load_into_stacks(how):
    saved = load_file(DATA / "llama.safetensors")
    stacks = {
        name.replace(".0.", "."): np.stack([saved[name.replace("0", n)] for n in "012"])
        for name in saved
        if ".0." in name
    }
    expected = {name: x for name, x in saved.items() if "layers" not in name} | stacks
    model = declaring(expected, jv.creators.quantize("nf4", "*_proj.weight", axes="soi"))
    assert_holds(loaded(how, DATA / "llama", model), expected)


@pytest.mark.slow
def test_the_weights_that_transformers_transposed_are_turned_back():
    expected = load_file(DATA / "gpt2.safetensors")
    assert_holds(checkpoint.load(DATA / "gpt2"), expected)
    model = declaring(expected, jv.creators.quantize("nf4", "*.c_*.weight"))
    assert_holds(loaded("state", DATA / "gpt2", model), expected)


def test_weights_that_may_be_transposed_need_their_config(tmp_path):
    shutil.copy(DATA / "gpt2/model.safetensors", tmp_path)
    with pytest.raises(ValueError, match=r"Put the model's config\.json there"):
        checkpoint.load(tmp_path)


def test_the_codes_of_another_scheme_can_be_left_out(tmp_path):
    kept = {"b": np.arange(3, dtype=np.float32)}
    codes = {"a.weight": np.ones((2, 2), np.int8), "a.weight_scale": np.ones(2, np.float32)}
    save_file(kept | codes, tmp_path / "model.safetensors")
    assert_holds(loaded("state", tmp_path, declaring(kept), rename=dict.fromkeys(codes)), kept)


def test_codes_serve_a_variable_of_another_dtype():
    model = declaring({"plain": EXPANDED["plain"]}, NF4, dtype=jnp.bfloat16)
    state = loaded("state", DATA / "nf4.safetensors", model, rename=only("plain"))
    assert_holds(state, {"plain": EXPANDED["plain"].astype(jnp.bfloat16)})


def test_default_axes_are_told_the_fix_and_another_shape_may_be_skipped():
    model = declaring({"square": EXPANDED["square"]}, jv.creators.quantize("nf4"))
    with pytest.raises(ValueError, match='axes="oi"'):
        loaded("state", DATA / "nf4.safetensors", model, rename=only("square"))
    model = declaring({"square": np.zeros((3, 16), np.float32)}, NF4)
    with pytest.raises(ValueError, match=r"misshapen: 'square' is float32\[3, 16\], but was saved"):
        loaded("state", DATA / "nf4.safetensors", model, rename=only("square"))


def with_state(**changes):
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [8, 128]} | changes
    return {STATE: np.frombuffer(json.dumps(state).encode(), np.uint8)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"plain.quant_map": np.linspace(-1, 1, 16, dtype=np.float32)}, "not those of NF4"),
        ({"plain.absmax": np.full(16, np.nan, np.float32)}, "scales of 'plain'"),
        ({"plain.absmax": np.ones(15, np.float32)}, "'plain.absmax' that does not fit"),
        ({"plain.absmax": np.ones(16, np.uint8)}, "'plain.absmax' that does not fit"),
        ({"plain.absmax": None}, "lacks 'plain.absmax'.*shards"),
        ({"plain": None}, "lacks 'plain'"),
        ({STATE: None}, "lacks 'plain.quant_state"),
        ({STATE: np.zeros(3, np.uint8)}, "does not describe a weight"),
        (with_state(shape=[8, 127]), "'plain' that does not fit"),
        (with_state(shape=[-8, -128]), "does not describe a weight"),
        (with_state(blocksize=32), "blocks of 32"),
        (with_state(quant_type="fp4"), "fp4"),
    ],
)
def test_a_weight_that_cannot_be_read_exactly_is_refused(tmp_path, changes, message):
    tensors = {k: x for k, x in load_file(DATA / "nf4.safetensors").items() if "plain" in k}
    tensors = {name: x for name, x in (tensors | changes).items() if x is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        checkpoint.load(tmp_path)


@pytest.mark.parametrize("scheme", ["FP4", "int8"])
def test_its_other_schemes_are_refused_by_name(scheme):
    model = declaring({"model.norm.weight": np.ones(8, np.float16)})
    with pytest.raises(ValueError, match=f"quantised with bitsandbytes' {scheme}"):
        loaded("state", DATA / scheme.lower(), model, partial=True)


@pytest.mark.parametrize(
    ("scheme", "dtypes"),
    [
        ("GPTQ", {"qweight": "int32", "qzeros": "int32", "scales": "float16", "g_idx": "int32"}),
        ("AWQ", {"qweight": "int32", "qzeros": "int32", "scales": "float16"}),
        ("compressed-tensors", {"weight_packed": "int32", "weight_scale": "float16"}),
        ("scaled FP8", {"weight": jnp.float8_e4m3fn, "weight_scale_inv": "float32"}),
        ("scaled FP8", {"weight": jnp.float8_e4m3fn, "scale": "float32"}),
        ("scaled int8", {"weight": "int8", "weight_scale": "float32"}),
        ("MXFP4", {"up_blocks": "uint8", "up_scales": "uint8"}),
        ("MLX", {"weight": "uint32", "scales": "float16", "biases": "float16"}),
    ],
)
def test_other_libraries_schemes_are_refused_by_name(tmp_path, scheme, dtypes):
    tensors = {f"layer.{name}": np.ones((2, 2), dtype) for name, dtype in dtypes.items()}
    save_file(tensors, path := tmp_path / "model.safetensors")
    for read in (checkpoint.load, lambda path: checkpoint.on_create(path, partial=True)):
        with pytest.raises(ValueError, match=f"quantised with {scheme}"):
            read(path)


def test_a_config_names_the_scheme_unless_the_tensors_are_floats(tmp_path):
    config = {"quantization_config": {"quant_method": "aqlm"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"w.codes": np.ones((2, 2), np.int16)}, path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="quantised with aqlm"):
        checkpoint.load(tmp_path)
    shutil.copyfile(DATA / "floats.safetensors", path)
    assert_holds(checkpoint.load(tmp_path), FLOATS)


def test_names_alone_make_no_scheme(tmp_path):
    floats = {"a.weight": np.ones((2, 2), np.float32), "a.scale": np.ones(2, np.float32)}
    save_file(floats := floats | {"ids": np.ones((1, 2), np.int32)}, tmp_path / "a.safetensors")
    assert_holds(checkpoint.load(tmp_path / "a.safetensors"), floats)
    own = {"a.qweight": np.ones((2, 2), np.int32), "a.qzeros": np.ones((2, 2), np.int32)}
    checkpoint.save(tmp_path / "b.safetensors", own)
    assert_holds(checkpoint.load(tmp_path / "b.safetensors"), own)
