"""A manager stores frozen variables once, and never stale."""

import errno
import itertools
import os
import shutil
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from jaxvars import checkpoint
from jaxvars._command.runs.checkpoints import describe
from jaxvars._storage.files import NotSynced
from jaxvars.checkpoint import _orbax, _save
from jaxvars.checkpoint._bases import digests, folder
from tests.checkpoint.disks import fail_folder_syncs, moments_in, once, script
from tests.checkpoint.programs import CHANGED_TABLE, TABLE, assert_identical, frozen_tables
from tests.helpers import KEY, mirrored

BIG = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)


def frozen(**values):
    with jv.variable_creator_scope(jv.creators.freeze("*")):
        return [jv.variable(value, name=name, trainable=True) for name, value in values.items()]


def state(n, **bases):
    """The trainable `n`, beside frozen variables."""
    bases = bases or {"base": BIG}
    return jv.transform(lambda: (jv.variable(float(n), name="n"), frozen(**bases))).init(KEY)


def assert_holds(path, n, **bases):
    expected = {**(bases or {"base": BIG}), "n": np.array(n, np.float32)}
    assert_identical(checkpoint.load(path), dict(sorted(expected.items())))


def bases_in(path):
    return sorted(path.glob("frozen-arrays-*"))


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def flip_a_bit(base):
    file = max(base.rglob("*"), key=lambda path: path.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    return file


@pytest.mark.parametrize("background", [False, True])
def test_later_saves_neither_copy_nor_read_the_base(tmp_path, monkeypatch, background):
    def step(now):
        return now.replace({"n": now["n"] + 1})

    now, step, copied, lasting = state(0), jax.jit(step, donate_argnums=0), [], _save._lasting
    monkeypatch.setattr(_save, "_lasting", lambda x: (copied.append(x.shape), lasting(x))[1])
    monkeypatch.setattr(folder, "verify_files", lambda *_: pytest.fail("It was read again."))
    with checkpoint.Manager(tmp_path / "a", 2, background=background) as manager:
        for _ in range(3):
            manager.save(now)
            now = step(now)
    assert copied.count(BIG.shape) == background
    assert size_of(tmp_path) < 1.05 * BIG.nbytes
    moved = manager.directory.rename(tmp_path / "b")
    assert_holds(moved / "ckpt-2", 1)
    assert_holds(moved / "ckpt-3", 2)


def test_a_new_manager_uses_the_stored_base_and_drops_it_with_its_last_checkpoint(tmp_path):
    first = checkpoint.Manager(tmp_path).save(state(1))
    (old,) = bases_in(tmp_path)
    manager = checkpoint.Manager(tmp_path, 2)
    second = manager.save(state(2))
    assert bases_in(tmp_path) == [old]
    third = manager.save(state(3, base=BIG.T))
    assert not first.exists()
    assert_holds(second, 2)
    manager.save(state(4, base=BIG.T))
    assert old not in bases_in(tmp_path)
    assert_holds(third, 3, base=BIG.T)
    for _ in range(2):
        manager.save(state(5, base=BIG[:100]))  # Too small to be worth a base.
    assert sorted(os.listdir(tmp_path)) == ["ckpt-5", "ckpt-6"]


def test_what_is_not_frozen_stays_in_its_checkpoint(tmp_path):
    declare = lambda: [jv.variable(BIG, name=str(x), trainable=x) for x in (True, False)]  # noqa: E731
    checkpoint.Manager(tmp_path).save(jv.transform(declare).init(KEY))
    assert os.listdir(tmp_path) == ["ckpt-1"]


@pytest.mark.slow
def test_only_what_changed_is_stored_again_and_a_mostly_stale_base_is_let_go(tmp_path):
    manager, values = checkpoint.Manager(tmp_path, 1), {"a": BIG, "b": BIG, "c": BIG}
    for changed, stored in [("", 3), ("a", 4), ("a", 4), ("b", 3)]:
        values.update({name: values[name] + 1 for name in changed})
        assert_holds(manager.save(state(0, **values)), 0, **values)
        assert size_of(tmp_path) // BIG.nbytes == stored


def digest(array):
    return tuple(digests._total(list(digests._shard_sums(jnp.asarray(array), array.shape))))


@pytest.mark.parametrize(
    "dtype",
    [
        "bfloat16",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("float32", "float8_e4m3fn", "int8")),
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("complex64", "float64", "complex128")),
    ],
)
def test_every_bit_changes_the_digest_even_of_zeros_and_nans(dtype):
    size = 3 * jnp.dtype(dtype).itemsize
    patterns = [np.full(8 * size, bit, bool) for bit in (0, 1)]
    patterns += [row ^ start for start in patterns[:2] for row in np.eye(8 * size, dtype=bool)]
    with jax.enable_x64(dtype in ("float64", "complex128")):
        found = {digest(np.packbits(bits).view(jnp.dtype(dtype))) for bits in patterns}
    assert len(found) == len(patterns)


def test_the_digest_tells_every_order_and_every_choice_of_signs():
    values = np.arange(1, 7, dtype=np.float32)
    arrays = [*itertools.permutations(values), *itertools.product(*zip(-values, values / 2))]  # noqa: B905
    found = np.array([digest(np.reshape(array, (2, 3))) for array in arrays])
    assert [len(set(lane)) for lane in found.T] == [len(arrays)] * 2


@pytest.mark.slow
def test_equal_bits_under_another_dtype_or_name_are_not_mistaken(tmp_path):
    manager, half = checkpoint.Manager(tmp_path), BIG.view(np.float16)
    for values in ({"a": half}, {"a": half.view(jnp.bfloat16)}, {"a": BIG, "b": BIG}):
        assert_holds(manager.save(state(0, **values)), 0, **values)
    restored = manager.restore(state(0, **values))
    jax.jit(lambda x: x, donate_argnums=0)(restored)  # No array is there twice.


@pytest.mark.slow
def test_a_base_serves_any_number_of_replicas(tmp_path):
    manager = checkpoint.Manager(tmp_path, None)
    for replicas in (4, 1, 3):
        like = jv.transform(lambda n=replicas: frozen_tables(mirrored(n))).init(KEY)
        with jax.set_mesh(jax.make_mesh((2,), ("x",))):
            manager.save(like)
        assert len(bases_in(tmp_path)) == 1
        restored = manager.restore(like.replace({"mirrored": 0 * TABLE, "sharded": 0 * TABLE}))
        assert_identical(restored.to_dict(), {"mirrored": TABLE, "sharded": TABLE})
    last = manager.save(like.replace({"sharded": CHANGED_TABLE}))
    assert_identical(checkpoint.load(last), {"mirrored": TABLE, "sharded": CHANGED_TABLE})


def test_damage_to_a_base_is_named_and_no_later_save_relies_on_it(tmp_path):
    manager = checkpoint.Manager(tmp_path)
    first = manager.save(state(1))
    file = flip_a_bit(*bases_in(tmp_path))
    for read in (checkpoint.load, describe):
        with pytest.raises(checkpoint.CorruptCheckpoint, match=f"{file.name} has changed"):
            read(first)
    assert_holds(manager.save(state(2)), 2)


@pytest.mark.slow
def test_damage_that_leaves_no_trace_is_remembered_from_a_restore(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_looks", lambda base: [])
    manager = checkpoint.Manager(tmp_path)
    manager.save(state(1))
    flip_a_bit(*bases_in(tmp_path))
    with pytest.raises(checkpoint.CorruptCheckpoint):
        manager.restore(state(0))
    assert_holds(manager.save(state(2)), 2)


def test_a_checkpoint_that_left_its_series_says_what_to_copy(tmp_path):
    manager = checkpoint.Manager(tmp_path / "series")
    kept = shutil.copytree(manager.save(state(1)), tmp_path / "kept")
    (base,) = bases_in(manager.directory)
    with pytest.raises(checkpoint.CorruptCheckpoint, match=f"{base.name}.*Copy it .* into {kept}"):
        checkpoint.load(kept)
    shutil.copytree(base, kept / base.name)
    checkpoint.save(manager.latest, state(2))
    shutil.rmtree(base)
    assert_holds(kept, 1)
    assert_holds(manager.latest, 2)


@pytest.mark.slow
def test_a_checkpoint_that_was_moved_aside_or_linked_to_keeps_its_base(tmp_path):
    manager = checkpoint.Manager(tmp_path / "series", 1)
    (aside := manager.directory / "kept/for/later").parent.mkdir(parents=True)
    manager.save(state(1)).rename(aside)
    (tmp_path / "link").symlink_to(manager.save(state(2, base=-BIG)))
    assert_holds(aside, 1)
    assert_holds(tmp_path / "link", 2, base=-BIG)


@pytest.mark.slow
def test_a_reader_follows_a_manager_that_drops_the_base_under_it(tmp_path, monkeypatch):
    writer = checkpoint.Manager(tmp_path, 1)
    writer.save(state(1))
    is_base = lambda path, wanted: path in bases_in(tmp_path)  # noqa: E731
    once(monkeypatch, _orbax, "read", lambda: writer.save(state(2, base=-BIG)), when=is_base)
    with warnings.catch_warnings(action="error"):
        restored = checkpoint.Manager(tmp_path).restore(state(0))
    assert_identical(restored.to_dict(), {"base": -BIG, "n": np.array(2, np.float32)})


@pytest.mark.slow
def test_a_failed_save_drops_its_new_base_and_an_unsure_one_keeps_the_old(tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    manager = checkpoint.Manager(tmp_path)
    manifest = manager.save(state(1), 1) / "checkpoint.json"
    before, old = manifest.read_bytes(), bases_in(tmp_path)
    once(monkeypatch, _orbax, "finish", full)
    with pytest.raises(OSError, match="left any earlier checkpoint as it was"):
        manager.save(state(2, base=-BIG), 1)
    assert bases_in(tmp_path) == old
    fail_folder_syncs(monkeypatch, errno.EIO, when=lambda: manifest.read_bytes() != before)
    with pytest.raises(NotSynced):
        manager.save(state(2, base=-BIG), 1)
    manifest.write_bytes(before)  # As a power cut might.
    assert_holds(manifest.parent, 1)


KILLED = """
import sys, jaxvars as jv
from tests.checkpoint.disks import copy_at_every_moment
from tests.checkpoint.test_bases import BIG, state
manager = jv.checkpoint.Manager(sys.argv[1] + "/live", max_to_keep=1)
manager.save(state(1))
states = state(2), state(3, base=-BIG)
copy_at_every_moment(manager.directory, opening=False)
list(map(manager.save, states))
"""


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_whole_checkpoint_and_the_next_save_tidies(tmp_path):
    result = script(KILLED, tmp_path)
    assert result.returncode == 0, result.stderr
    moments, found = moments_in(tmp_path), []
    for moment in moments:
        for path in checkpoint.Manager(moment).checkpoints:
            n = int(path.name[-1])
            assert_holds(path, n, base=-BIG if n == 3 else BIG)
        found.append(checkpoint.Manager(moment).latest.name)
    assert found == sorted(found)
    assert len(set(found)) == 3
    for moment in moments[:: len(moments) // 8]:
        assert_holds(checkpoint.Manager(moment, 1).save(state(4)), 4)
        assert size_of(moment) < 1.05 * BIG.nbytes


@pytest.mark.slow
def test_a_resumed_fit_and_its_best_model_share_one_base(tmp_path):
    optimizer, data = jv.optim.SGD(0.25), jv.train.Dataset(np.full(2, 8.0, np.float32), 2)

    def loss(x, mask):
        (base,) = frozen(base=BIG)
        return jv.global_mean((jv.variable(0.0, name="n") - x) ** 2, mask) + 0 * base.sum()

    def step(x, mask):
        return optimizer.minimize(loss, x, mask)

    evaluation = jv.train.Evaluation(lambda now: {"loss": abs(now["n"] - 6)}, every=1)
    for steps in (1, 3):
        jv.train.fit(step, data, steps, evaluation=evaluation, out=tmp_path, checkpoint_every=1)
    assert len(bases_in(tmp_path)) == 1
    assert size_of(tmp_path) < 1.2 * BIG.nbytes
    last = checkpoint.load(tmp_path / "checkpoints/ckpt-3")
    shutil.rmtree(tmp_path / "checkpoints")
    best = checkpoint.load(tmp_path / "best")
    np.testing.assert_equal([last["n"], best["n"], last["base"], best["base"]], [7, 6, BIG, BIG])
