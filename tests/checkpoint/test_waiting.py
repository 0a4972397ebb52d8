"""Floats are read one tensor at a time, and those that wait for their variables stay on disk."""

import copy
import shutil
import tempfile
import weakref

import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxvars as jv
from jaxvars import checkpoint
from jaxvars.checkpoint import _opening, _safetensors
from jaxvars.checkpoint._reading import keeping
from tests.checkpoint.coded import NF4, SHAPES, assert_holds, loaded, model, rounded, weights
from tests.helpers import KEY

FLOATS = weights(stacked=False)


@pytest.fixture(autouse=True)
def on_disk(monkeypatch):
    monkeypatch.setattr(keeping, "MANY", 0)
    monkeypatch.setattr(keeping, "_SPARE", 0)


def saved(folder, name, values=FLOATS):
    checkpoint.save(folder / name, jv.transform(model(stacked=False)).init_from(values, KEY))
    return folder / name


def created(creator):
    return jv.transform(model(creator, stacked=False)).init(KEY)


def watch(monkeypatch, owner, method):
    """For each call that reads large floats: how many such tensors are then alive."""
    real, held, counts = getattr(owner, method), [], []

    def watched(*args):
        result = real(*args)
        values = result.values() if isinstance(result, dict) else [result]
        if large := [x for x in values if x.shape == SHAPES["up"]]:
            held.extend(weakref.ref(x if x.base is None else x.base) for x in large)
            counts.append(sum(tensor() is not None for tensor in held))
        return result

    monkeypatch.setattr(owner, method, watched)
    return counts


@pytest.mark.slow_after_first
@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("name", ["w.safetensors", "folder"])
@pytest.mark.parametrize("how", ["on_create", "waiting", "state", "store"])
def test_one_float_tensor_is_held_at_a_time(tmp_path, monkeypatch, how, name, stacked):
    path = saved(tmp_path, name)
    source = _opening._Checkpoint if name == "folder" else _safetensors.SafetensorsSource
    first, again = (
        watch(monkeypatch, source, "read"),
        watch(monkeypatch, keeping._OnDisk, "__call__"),
    )
    state = loaded(how, path, model(NF4, stacked=stacked))
    assert first == [1, 1, 1]
    assert again == (first if how in ("on_create", "waiting") else [])
    assert_holds(state, {k: rounded(x) for k, x in weights(stacked=stacked).items()})


@pytest.mark.parametrize("name", ["w.safetensors", "folder"])
def test_the_checkpoint_may_be_replaced_and_deleted(tmp_path, name):
    creator = checkpoint.on_create(saved(tmp_path / "saves", name))
    saved(tmp_path / "saves", name, {name: -x for name, x in FLOATS.items()})
    assert_holds(created(creator), FLOATS)
    shutil.rmtree(tmp_path / "saves")
    assert_holds(created(creator), FLOATS)
    assert_holds(created(copy.deepcopy(creator)), FLOATS)


@pytest.mark.parametrize("length", [None, 100])
def test_a_file_that_is_overwritten_in_place_is_refused(tmp_path, length):
    save_file(FLOATS, path := tmp_path / "w.safetensors")
    save_file({name: -x for name, x in FLOATS.items()}, other := tmp_path / "other.safetensors")
    creator = checkpoint.on_create(path)
    path.write_bytes(other.read_bytes()[:length])
    with pytest.raises(OSError, match=r"w\.safetensors was overwritten while 'layers/0/up' waited"):
        created(creator)


def test_damage_is_found_at_once(tmp_path):
    data = bytearray((path := saved(tmp_path, "w.safetensors")).read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
    with pytest.raises(checkpoint.CorruptCheckpoint, match="layers/2/up"):
        checkpoint.on_create(path)


def test_values_wait_in_memory_if_there_is_no_temporary_folder(tmp_path, monkeypatch):
    path = saved(tmp_path, "folder")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert_holds(created(checkpoint.on_create(path)), FLOATS)


def test_a_store_saves_what_waits_over_the_file_that_it_waits_in(tmp_path, store):
    checkpoint.restore(path := saved(tmp_path, "w.safetensors"), store)
    checkpoint.save(path, store)
    assert_holds(checkpoint.load(path), FLOATS)
    total = sum((np.float64(x) ** 2).sum() for x in FLOATS.values())
    np.testing.assert_allclose(model(stacked=False)(), total, rtol=1e-5)
