"""Several jobs at one folder, and mounts that lack what a local disk has."""

import errno
import os
import pathlib
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pytest

import jaxvars as jv
from jaxvars import checkpoint
from jaxvars.checkpoint import _orbax
from tests.checkpoint.disks import (
    after_reading,
    fail_folder_syncs,
    killed_on_another_host,
    number,
    once,
    script,
    state,
)


def into_a_store(path):
    with jv.Store() as store:
        jv.variable([0], name="v1")
        checkpoint.restore(path, store)
        jv.variable(np.full(10**5, 0), name="v100000")
    return store.state


def on_create(path):
    with jv.variable_creator_scope(checkpoint.on_create(path)):
        return {size: jv.variable(np.full(size, 0), name=f"v{size}") for size in (1, 10**5)}


READERS = {
    "load": checkpoint.load,
    "restore": lambda path: checkpoint.restore(path, state(0)),
    "store": into_a_store,
    "on_create": on_create,
    "manager": lambda path: checkpoint.Manager(path.parent).restore(state(0)),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("moment", ["before the check", "before the arrays"])
def test_a_checkpoint_that_is_replaced_while_it_is_read_gives_the_new_values(
    tmp_path, monkeypatch, reader, moment
):
    checkpoint.save(path := tmp_path / "ckpt-1", state(1))
    replace = lambda: checkpoint.save(path, state(2))  # noqa: E731
    if moment == "before the check":
        once(monkeypatch, pathlib.Path, "stat", replace, when=lambda x: x.name == "_METADATA")
    else:
        once(monkeypatch, _orbax, "read", replace)
    assert number(READERS[reader](path)) == 2


def test_zeros_that_orbax_fills_in_for_deleted_arrays_are_never_returned(tmp_path, monkeypatch):
    checkpoint.save(tmp_path, state(1))
    read = _orbax.read

    def read_too_late(folder, wanted):
        monkeypatch.undo()
        zeros = {key: np.zeros_like(array) for key, array in read(folder, wanted).items()}
        checkpoint.save(tmp_path, state(2))
        return zeros

    monkeypatch.setattr(_orbax, "read", read_too_late)
    assert number(checkpoint.load(tmp_path)) == 2


def test_a_restore_that_reads_twice_reports_what_it_skips_once(tmp_path, monkeypatch):
    checkpoint.save(tmp_path, state(1))
    once(monkeypatch, _orbax, "read", lambda: checkpoint.save(tmp_path, state(2)))
    reports = []
    restored = checkpoint.restore(tmp_path, state(0), partial=reports.append, rename={"v1": "x"})
    assert [(report.missing, report.extra) for report in reports] == [(("v1",), ("x",))]
    assert (restored["v1"][0], restored["v100000"][0]) == (0, 2)


def test_a_checkpoint_that_is_pruned_while_it_is_read_is_missing_not_damaged(tmp_path, monkeypatch):
    writer = checkpoint.Manager(tmp_path, max_to_keep=1)
    path = writer.save(state(1), metadata={"n": 1})
    after_reading(monkeypatch, "checkpoint.json", lambda: writer.save(state(2), metadata={"n": 2}))
    with pytest.raises(FileNotFoundError, match="ckpt-1 is not a checkpoint"):
        checkpoint.load(path)
    after_reading(monkeypatch, "checkpoint.json", lambda: writer.save(state(3)))
    assert checkpoint.metadata(tmp_path / "ckpt-2") == {"n": 2}


def test_a_manager_follows_one_that_prunes_what_it_is_reading(tmp_path, monkeypatch, recwarn):
    writer, reader = checkpoint.Manager(tmp_path, max_to_keep=1), checkpoint.Manager(tmp_path)
    writer.save(state(1))
    once(monkeypatch, _orbax, "read", lambda: writer.save(state(2)))
    assert (number(reader.restore(state(0))), reader.restored.name) == (2, "ckpt-2")
    # Between listing the folder and opening what it lists. None would restart the training.
    is_listed = lambda path: path.name == "checkpoint.json"  # noqa: E731
    once(monkeypatch, pathlib.Path, "read_bytes", lambda: writer.save(state(3)), when=is_listed)
    assert reader.latest == tmp_path / "ckpt-3"
    assert not [x for x in recwarn if x.category is UserWarning]


@pytest.mark.parametrize("background", [False, True])
def test_two_managers_take_turns_and_lose_no_save(tmp_path, background):
    start = threading.Barrier(2)

    def job(values):
        states = [state(n) for n in values]
        with checkpoint.Manager(tmp_path, None, background=background) as manager:
            start.wait()
            return {manager.save(x): n for x, n in zip(states, values, strict=True)}

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(job, [(1, 2), (3, 4)])
    assert sorted(os.listdir(tmp_path)) == ["ckpt-1", "ckpt-2", "ckpt-3", "ckpt-4"]
    saved = {path: number(checkpoint.load(path)) for path in tmp_path.iterdir()}
    assert saved == {**first, **second}


@pytest.mark.parametrize("background", [False, True])
def test_a_manager_that_gets_no_turn_says_so_and_leaves_the_other_alone(
    tmp_path, monkeypatch, background
):
    def rival():
        with pytest.raises(TimeoutError, match="Another job is writing"):
            checkpoint.Manager(tmp_path, background=background, timeout=0.1).save(state(2), 7)

    once(monkeypatch, _orbax, "finish", rival)
    assert number(checkpoint.load(checkpoint.Manager(tmp_path).save(state(1)))) == 1
    assert os.listdir(tmp_path) == ["ckpt-1"]


def test_a_manager_does_not_prune_what_a_plain_save_is_writing(tmp_path, monkeypatch):
    manager = checkpoint.Manager(tmp_path, max_to_keep=1)
    once(monkeypatch, _orbax, "finish", lambda: manager.save(state(2), 2))
    checkpoint.save(tmp_path / "ckpt-7", state(7))
    assert number(checkpoint.load(tmp_path / "ckpt-7")) == 7
    with filelock.FileLock(tmp_path / "ckpt-7/.lock"), pytest.warns(UserWarning, match="ckpt-7 is"):
        manager.save(state(3), 3)
    assert sorted(os.listdir(tmp_path)) == ["ckpt-3", "ckpt-7"]


def test_a_mount_that_cannot_sync_folders_can_be_saved_to(tmp_path, monkeypatch):
    fail_folder_syncs(monkeypatch, errno.EINVAL)
    for n in (1, 2):
        checkpoint.save(tmp_path, state(n))
    assert number(checkpoint.load(tmp_path)) == 2


@pytest.mark.parametrize(
    ("after_the_swap", "message", "kept"),
    [(False, "left any earlier checkpoint as it was", 1), (True, "was replaced, but", 2)],
)
def test_a_failed_sync_says_truly_which_checkpoint_is_there(
    tmp_path, monkeypatch, after_the_swap, message, kept
):
    checkpoint.save(tmp_path, state(1), metadata={"n": 1})
    is_time = lambda: not after_the_swap or checkpoint.metadata(tmp_path) == {}  # noqa: E731
    fail_folder_syncs(monkeypatch, errno.EIO, is_time)
    with pytest.raises(OSError, match=message):
        checkpoint.save(tmp_path, state(2))
    assert number(checkpoint.load(tmp_path)) == kept
    # If a power cut undoes the swap, the old manifest needs its arrays.
    assert len(list(tmp_path.glob("arrays-*"))) == 1 + after_the_swap


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_lock_left_on_another_host_times_out_and_is_named(tmp_path, monkeypatch):
    lock = tmp_path / "ckpt-1" / ".lock"
    manager = checkpoint.Manager(tmp_path, max_to_keep=1, timeout=0.1)
    with killed_on_another_host(monkeypatch, lock):
        with pytest.raises(TimeoutError, match=f"remove {lock}"):
            checkpoint.save(lock.parent, state(1), timeout=0.1)
        with pytest.raises(TimeoutError, match=f"remove {lock}"):
            manager.save(state(1))
        lock.unlink()
        for n in (1, 2):
            manager.save(state(n))
    assert os.listdir(tmp_path) == ["ckpt-2"]
    assert number(manager.restore(state(0))) == 2


def test_saving_over_a_checkpoint_of_links_leaves_their_targets_alone(tmp_path):
    checkpoint.save(tmp_path / "cache", state(1))
    shutil.copytree(tmp_path / "cache", tmp_path / "view", copy_function=os.symlink)
    (tmp_path / "view/.lock").unlink()
    checkpoint.save(tmp_path / "view", state(2))
    assert [number(checkpoint.load(tmp_path / name)) for name in ("cache", "view")] == [1, 2]


TWO_PROCESSES = """
import sys, jax, jaxvars as jv
address, process, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(
    address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
)
with jv.Store() as store, jv.MirroredStrategy().scope():
    jv.variable(0, name="n")
for names in (["one", "also-one"], ["one", "two"]):
    try:
        print("gave", int(jv.checkpoint.restore(f"{folder}/{names[process]}", store.state)["n"]))
    except OSError as error:
        print(error)
jax.distributed.shutdown()
"""


@pytest.mark.slow
def test_processes_that_read_different_checkpoints_all_raise(tmp_path):
    for name, n in {"one": 1, "also-one": 1, "two": 2}.items():
        with jv.Store() as store:
            jv.variable(n, name="n")
        checkpoint.save(tmp_path / name, store)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(process):
        return script(TWO_PROCESSES, address, str(process), tmp_path)

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, range(2)):
            assert result.stdout.count("gave 1") == 1, result.stderr
            assert "the replicas would differ" in result.stdout
