"""Exports that are damaged, replaced, interrupted, or made for another JAX or platform."""

import dataclasses
import errno
import json
import os
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars.checkpoint import CorruptCheckpoint, _orbax
from tests.checkpoint.disks import after_reading, fail_folder_syncs, killed_on_another_host, once

RELEASED = pathlib.Path(__file__).parents[1] / "data" / "export-v1"
X = np.ones(1, np.float32)


def export(path, n, **options):
    """`f` gives 11 n for a 1. Both the program and the weights hold `n`, so a mixture shows."""

    def f(x):
        return x * (jv.variable(10.0 * n, name="w0") + n * jv.variable(1.0, name="w1"))

    jv.export.save(path, jv.transform(f).init(jax.random.key(0), X), {"f": (f, X)}, **options)
    return path


def result(path):
    return jv.export.load(path)["f"](X).item()


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return changed


def test_any_flipped_bit_of_the_manifest_is_named(tmp_path):
    file = export(tmp_path / "model", 1) / "export.json"
    original = file.read_bytes()
    for bit in range(8 * len(original)):
        file.write_bytes(flipped(original, bit))
        with pytest.raises(CorruptCheckpoint, match=r"export\.json .* damaged"):
            jv.export.load(file.parent)


def test_damage_to_any_other_file_is_named(tmp_path):
    path = export(tmp_path / "model", 1, assets={"test.py": __file__})
    files = [file for file in path.rglob("*") if file.is_file() and file.stat().st_size]
    assert {"0", "test.py", "checkpoint.json", "_METADATA"} < {file.name for file in files}
    for file in files:
        original = file.read_bytes()
        file.write_bytes(flipped(original, 4 * len(original)))
        with pytest.raises(CorruptCheckpoint) as error:
            jv.export.load(path)
        assert str(file) in str(error.value)
        file.write_bytes(original)
    assert result(path) == 11


def test_the_weights_of_another_export_are_refused(tmp_path):
    one, two = export(tmp_path / "one", 1), export(tmp_path / "two", 2)
    shutil.copytree(two / "weights", one / "weights", dirs_exist_ok=True)
    with pytest.raises(CorruptCheckpoint, match=r"weights/checkpoint\.json"):
        jv.export.load(one)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"b"', '"w"'),
        ('"b"', '"c"'),
        ('"file": "functions/0"', '"file": "functions/1"'),
        ('"words.txt"', '"wordr.txt"'),
        ('"version": 1', '"version": 0'),
        ('"weights"', '"weightr"'),
    ],
)
def test_a_released_manifest_that_contradicts_its_files_is_named(tmp_path, old, new):
    file = shutil.copytree(RELEASED, tmp_path / "model") / "export.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(CorruptCheckpoint, match=r"export\.json"):
        jv.export.load(file.parent)


@pytest.mark.parametrize("moment", ["after the manifest", "before the arrays", "after the arrays"])
def test_an_export_that_is_replaced_while_it_is_read_is_not_mixed(tmp_path, monkeypatch, moment):
    path = export(tmp_path / "model", 1)
    if moment == "after the manifest":
        after_reading(monkeypatch, "export.json", lambda: export(path, 2))
    else:
        once(monkeypatch, _orbax, "read", lambda: export(path, 2), after="after" in moment)
    assert result(path) == 22


def test_assets_that_a_later_export_changed_are_refused(tmp_path):
    (words := tmp_path / "words").write_text("old")
    model = jv.export.load(export(tmp_path / "model", 1, assets={"words": words}))
    export(tmp_path / "model", 2, assets={"words": words})
    assert model.assets["words"].read_text() == "old"
    words.write_text("new")
    export(tmp_path / "model", 2, assets={"words": words})
    with pytest.raises(OSError, match="Load it again"):
        model.assets["words"].read_text()


def test_a_killed_export_leaves_a_whole_one_and_the_next_clears_up(tmp_path, monkeypatch):
    """What `kill -9` would leave is copied before and after each move of a folder."""
    path, rename, moments = export(tmp_path / "live" / "model", 1), pathlib.Path.rename, []

    def copy():
        moments.append(shutil.copytree(path.parent, tmp_path / str(len(moments))))

    def copy_and_rename(source, target):
        copy()
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "rename", copy_and_rename)
        once(patch, pathlib.Path, "rename", copy, after=True, when=lambda _, to: to == path)
        export(path, 2)
    assert [result(moment / "model") for moment in moments] == [11, 11, 22]
    for moment in moments:
        assert result(export(moment / "model", 3)) == 33
        assert os.listdir(moment) == ["model"]


def test_a_swap_that_fails_puts_the_old_export_back(tmp_path, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    path = export(tmp_path / "model", 1)
    once(monkeypatch, pathlib.Path, "rename", fail, when=lambda _, target: target == path)
    with pytest.raises(OSError, match="No space"):
        export(path, 2)
    assert (result(path), os.listdir(tmp_path)) == (11, ["model"])


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_an_export_on_a_network_mount(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxvars._storage.folders.TIMEOUT", 0.1)
    fail_folder_syncs(monkeypatch, errno.EINVAL)
    with killed_on_another_host(monkeypatch, lock := tmp_path / ".model.saving" / ".lock"):
        with pytest.raises(TimeoutError, match=f"remove {lock}"):
            export(tmp_path / "model", 1)
        lock.unlink()
        assert result(export(tmp_path / "model", 2)) == 22
    assert os.listdir(tmp_path) == ["model"]


def test_a_program_that_this_jax_cannot_read_names_both_versions(tmp_path, monkeypatch):
    serialize = jax.export.Exported.serialize

    def in_a_later_dialect(exported):
        return serialize(dataclasses.replace(exported, mlir_module_serialized=b"ML\xefR later"))

    with monkeypatch.context() as patch:
        patch.setattr(jax.export.Exported, "serialize", in_a_later_dialect)
        patch.setattr(jax, "__version__", "9.9.9")
        path = export(tmp_path / "model", 1)
    with pytest.raises(ValueError, match=rf"JAX 9\.9\.9, and this JAX, {jax.__version__}, cannot"):
        jv.export.load(path)


def programs(path):
    functions = json.loads((path / "export.json").read_text())["functions"]
    files = {name: (path / entry["file"]).read_bytes() for name, entry in functions.items()}
    return {name: jax.export.deserialize(bytearray(data)) for name, data in files.items()}


@pytest.mark.optimized
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_an_export_lowers_for_every_platform(tmp_path, platform):
    program = programs(export(tmp_path / "model", 1))["f"]
    traced = jax.jit(program.call).trace([np.float32(10), np.float32(1)], X)
    assert "stablehlo.multiply" in traced.lower(lowering_platforms=(platform,)).as_text()


def test_a_function_is_exported_for_the_platforms_that_can_run_it(store, tmp_path):
    def triangular(x):
        return jax.scipy.linalg.schur(jnp.diag(x[0]))[0]  # JAX has this only for the CPU.

    x = np.array([[2.0, 3.0]], np.float32)
    jv.export.save(tmp_path, store, {"schur": (triangular, x), "sine": (jnp.sin, x)})
    found = {name: set(program.platforms) for name, program in programs(tmp_path).items()}
    assert found == {"schur": {"cpu"}, "sine": {"cpu", "cuda", "tpu"}}
    assert jv.export.load(tmp_path)["schur"](x).tolist() == [[2, 0], [0, 3]]


def test_a_released_export_runs_on_the_cpu_where_the_default_device_is_a_gpu(monkeypatch):
    """Unless there is a real GPU, another CPU device stands in for it."""
    monkeypatch.setattr(jax.export, "default_export_platform", lambda: "cuda")
    with jax.default_device(gpu := jax.devices()[-1]):
        found = jv.export.load(RELEASED)["affine"](jax.device_put(np.arange(3.0), gpu))
    assert (found.tolist(), found.devices()) == ([1, 3, 5], {jax.devices("cpu")[0]})
