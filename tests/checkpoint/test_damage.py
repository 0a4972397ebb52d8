"""Crashes, full disks and damaged files."""

import json
import os
import shutil
import zlib

import jax
import numpy as np
import pytest

import jaxvars as jv
from jaxvars import checkpoint
from tests.checkpoint import disks
from tests.checkpoint.disks import moments_in, number
from tests.helpers import KEY

SETUP = """
import sys, jax, numpy as np, jaxvars as jv
t = jv.transform(lambda n: [jv.variable(np.full(s, n), name=f"v{s}") for s in (1, 2, 10**5)])
state = lambda n: t.init(jax.random.key(0), n)
"""
exec(SETUP, defined := {})
state = defined["state"]


def script(code, *arguments):
    return disks.script(SETUP + code, *arguments)


@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_damage_to_any_file_is_named(tmp_path, damage):
    checkpoint.save(tmp_path, state(1))
    files = [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert len(files) > 3
    for path in files:
        data = bytearray(original := path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(original[:-1] if damage == "cut" else data)
        if damage == "delete":
            path.unlink()
        with pytest.raises((checkpoint.CorruptCheckpoint, FileNotFoundError)) as error:
            checkpoint.load(tmp_path)
        assert str(path) in str(error.value)
        path.write_bytes(original)
    assert number(checkpoint.load(tmp_path)) == 1


def test_the_manager_falls_back_with_a_warning_and_never_reuses_a_damaged_number(tmp_path):
    manager = checkpoint.Manager(tmp_path)
    first, second, third = (manager.save(state(n)) for n in (1, 2, 3))
    max(second.rglob("*"), key=lambda path: path.stat().st_size).write_bytes(b"")
    (third / "checkpoint.json").write_text("{")
    manager = checkpoint.Manager(tmp_path)
    with pytest.warns(UserWarning, match="Restored .*ckpt-1 instead") as caught:
        assert number(manager.restore(state(0))) == 1
    assert len(caught) == 2
    assert manager.restored == first
    shutil.rmtree(first)
    with pytest.warns(UserWarning, match="ckpt-3"):
        assert manager.latest == second
    with pytest.raises(checkpoint.CorruptCheckpoint, match="ckpt-2"):
        manager.restore(state(0))
    assert manager.save(state(4)).name == "ckpt-4"
    for path in manager.checkpoints:
        shutil.rmtree(path)
    with pytest.raises(checkpoint.CorruptCheckpoint, match="ckpt-3"):
        manager.latest  # noqa: B018


def test_retention_drops_a_damaged_checkpoint_first_and_spares_what_is_not_its_own(tmp_path):
    manager = checkpoint.Manager(tmp_path / "h[1]", max_to_keep=2)
    first, second = manager.save(state(1)), manager.save(state(2))
    checkpoint.save(tmp_path / "linked", state(0))
    (manager.directory / "ckpt-0").symlink_to(tmp_path / "linked")
    checkpoint.save(second, state(5))
    assert (manager.latest, number(manager.restore(state(0)))) == (second, 5)
    next(second.glob("*/manifest.ocdbt")).write_bytes(b"")
    with pytest.warns(UserWarning, match="instead"):
        manager.restore(state(0))
    third = manager.save(state(3))
    assert manager.checkpoints == [first, third]
    assert number(checkpoint.load(tmp_path / "linked")) == 0


@pytest.mark.slow
def test_the_disk_holds_a_whole_checkpoint_at_every_moment_of_a_save(tmp_path):
    code = """
from tests.checkpoint.disks import copy_at_every_moment
manager = jv.checkpoint.Manager(sys.argv[1] + "/live", max_to_keep=1)
manager.save(state(1), 1)
states = state(2), state(3)
copy_at_every_moment(manager.directory)
manager.save(states[0], 1)
manager.save(states[1], 2)
"""
    result = script(code, tmp_path)
    assert result.returncode == 0, result.stderr
    moments, like = moments_in(tmp_path), state(0)
    found = [number(checkpoint.Manager(moment).restore(like)) for moment in moments]
    assert found == sorted(found)
    assert set(found) == {1, 2, 3}
    for moment in moments[:: len(moments) // 6]:
        saved = checkpoint.Manager(moment, max_to_keep=1).save(like, 1)
        assert list(moment.glob("*/arrays-*")) == list(saved.glob("arrays-*")) != []


@pytest.mark.slow
def test_a_failed_write_keeps_the_old_checkpoint_and_an_exit_waits_for_a_background_one(tmp_path):
    code = """
import resource
manager = jv.checkpoint.Manager(sys.argv[1], max_to_keep=1, background=True)
manager.save(state(1), 1)
manager.wait()
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (10**4, limits[1]))
for number in (1, 2):
    manager.save(state(2), number)
    try:
        manager.wait()
    except OSError as error:
        print(error)
    print(manager.restore(state(0))["v1"], len(list(manager.directory.glob("*/arrays-*"))))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
manager.save(state(3), 3)
if (3, 12) <= sys.version_info < (3, 12, 3):  # These start no threads at exit.
    manager.wait()
"""
    result = script(code, tmp_path)
    assert result.stdout.count("left any earlier checkpoint as it was") == 2, result.stderr
    assert result.stdout.count("[1] 1\n") == 2
    assert os.listdir(tmp_path) == ["ckpt-3"], result.stderr
    assert number(checkpoint.load(tmp_path / "ckpt-3")) == 3


def test_a_background_save_holds_the_state_from_before_a_donating_step(tmp_path):
    step = jax.jit(lambda s: jax.tree.map(lambda x: x + 1, s), donate_argnums=0)
    now = state(0)
    with checkpoint.Manager(tmp_path, None, background=True) as manager:
        for _ in range(3):
            manager.save(now)
            now = step(now)
    assert [number(checkpoint.load(path)) for path in manager.checkpoints] == [0, 1, 2]


def test_bad_requests_say_what_to_do(tmp_path):
    (tmp_path / "checkpoint.json").write_text("mine")
    with pytest.raises(FileExistsError, match="is not a checkpoint"):
        checkpoint.save(tmp_path, state(1))
    with pytest.raises(ValueError, match="local or a mounted folder"):
        checkpoint.save(tmp_path / "a\\b", state(1))
    with pytest.raises(TypeError, match="JSON"):
        checkpoint.save(tmp_path / "a", state(1), metadata={"step": np.zeros(2)})
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda s: checkpoint.save(tmp_path / "a", s))(state(1))
    with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
        checkpoint.Manager(tmp_path).restore(state(0))
    assert os.listdir(tmp_path) == ["checkpoint.json"]
    (tmp_path / "checkpoint.json").unlink()
    path = checkpoint.Manager(tmp_path).save(jv.transform(lambda: None).init(KEY))
    with pytest.raises(FileNotFoundError, match="It holds ckpt-1"):
        checkpoint.load(tmp_path)
    content = json.loads((path / "checkpoint.json").read_text())
    del content["crc32"]
    body = json.dumps({**content, "version": 99})[1:]
    (path / "checkpoint.json").write_text(f'{{"crc32": "{zlib.crc32(body.encode()):08x}", {body}')
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        checkpoint.load(path)


@pytest.mark.slow
def test_a_background_save_that_fails_at_exit_is_an_error_that_no_filter_hides(tmp_path):
    code = """
import warnings
from jaxvars.checkpoint import _orbax
warnings.simplefilter("ignore")
def fail(*_):
    raise OSError("No space left on device")
_orbax.write = fail
jv.checkpoint.Manager(sys.argv[1], background=True).save(state(1))
"""
    assert "A background save failed" in script(code, tmp_path).stderr
