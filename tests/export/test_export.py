"""Exports run without the model's code."""

import json
import pathlib
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import KEY

FRESH = """
import json, sys, numpy as np, jaxvars as jv
model = jv.export.load(sys.argv[1])
ids = np.array([[0, 8], [3, 3], [1, 2]])
found = [model["embed"](ids[:1])["rows"], model["score"](ids, 2.0), model["score"](ids[:2], 1)]
assert "flax" not in sys.modules
print(json.dumps([[x.tolist() for x in found], model.assets["words.txt"].read_text()]))
"""


@pytest.mark.slow
def test_a_fresh_process_gives_the_same_outputs_from_one_set_of_weights(strategy, tmp_path):
    head, optimizer = jv.from_flax(nn.Dense(2)), jv.optim.Adam(0.1)

    def embed(ids):
        return {"rows": jv.get_variable("table", (9, 4))[ids]}

    def score(ids, scale):
        return scale * head(embed(ids)["rows"].mean(1))

    def train(ids):
        strategy.run(optimizer.minimize, (lambda ids: score(ids, 1).sum(), ids))

    ids = np.arange(8).reshape(4, 2)
    t = jv.transform(
        jv.with_creator(lambda: train(strategy.distribute_batch(ids)), jv.creators.shard())
    )
    state = jax.jit(t.apply)(t.init(KEY))[1]
    (words := tmp_path / "vocabulary").write_text("a b")
    for _ in range(2):  # The second replaces the first.
        functions = {"embed": (embed, ids), "score": (score, ids, 1.0)}
        jv.export.save(tmp_path / "model", state, functions, assets={"words.txt": words})
    output = subprocess.check_output([sys.executable, "-c", FRESH, tmp_path / "model"])
    (rows, doubled, plain), text = json.loads(output)

    w = state.to_dict()
    expected = w["table"][[[0, 8], [3, 3], [1, 2]]].mean(1) @ w["model/kernel"] + w["model/bias"]
    np.testing.assert_allclose(rows, w["table"][None, [0, 8]])
    np.testing.assert_allclose([*doubled, *plain], [*2 * expected, *expected[:2]], rtol=1e-5)
    assert text == "a b"
    saved = jv.checkpoint.load(tmp_path / "model/weights")
    assert saved.keys() - {"_rng"} == {"table", "model/kernel", "model/bias"}


def test_what_cannot_be_exported_or_loaded_says_why(store, strategy, tmp_path):
    w, x, path = jv.variable(2.0, name="w"), np.ones((1, 3)), tmp_path / "model"
    for fn, message in [
        (lambda x: w.assign(x.sum()), "Cannot write 'w' in an exported function"),
        (lambda x: jv.get_variable("other", ()), "no variable 'other'"),
        (lambda x: strategy.run(lambda: w * x), "runs on one device"),
    ]:
        with pytest.raises(ValueError, match=message):
            jv.export.save(path, store, {"f": (fn, x)})
    assert not path.exists()
    columns = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, batch"), "f4")
    jv.export.save(path, store, {"f": (lambda x: w * x, columns)})
    with pytest.raises(FileExistsError):
        jv.export.save(tmp_path, store, {"f": (lambda x: w * x, x)})
    f = jv.export.load(path)["f"]
    assert f([[1], [2]]).tolist() == [[2], [4]]
    with pytest.raises(ValueError, match=r"takes float32\[2,batch\], not float64\[1, 3\]"):
        f(x)
    (path / "assets/mine.txt").touch()
    with pytest.raises(FileExistsError):
        jv.export.save(path, store, {"f": (lambda x: w * x, x)})
    jv.export.save(tmp_path / "bytes", store, {"f": (lambda x: w * x, np.ones(1, np.uint8))})
    with pytest.raises(OverflowError, match="300 does not fit"):
        jv.export.load(tmp_path / "bytes")["f"]([300])
    (path / "functions/0").write_bytes(b"")
    with pytest.raises(jv.checkpoint.CorruptCheckpoint, match="functions/0"):
        jv.export.load(path)


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_still_opens(version):
    """Each fixture was saved by its format version, with JAX 0.10. Never regenerate one."""
    model = jv.export.load(pathlib.Path(__file__).parents[1] / "data" / f"export-v{version}")
    assert model["affine"](np.arange(3.0)).tolist() == [1, 3, 5]
    assert model.assets["words.txt"].read_text() == "no yes"
