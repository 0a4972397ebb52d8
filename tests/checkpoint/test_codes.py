"""Checkpoints and exports of variables that are stored in codes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxvars as jv
from jaxvars import checkpoint
from jaxvars.checkpoint._bases import digests
from tests.checkpoint.coded import (
    LEVELS,
    NF4,
    assert_holds,
    loaded,
    model,
    rounded,
    shapes_of,
    weights,
)
from tests.helpers import KEY, mirrored

WAYS = ["state", "store", "waiting", "on_create"]


def expected(stacked, dtype=np.float32):
    return {name: rounded(x) for name, x in weights(stacked=stacked, dtype=dtype).items()}


def state_of(*creators, stacked, strategy=None):
    function = model(*creators, stacked=stacked, strategy=strategy)
    return jv.transform(function).init_from(weights(stacked=stacked), KEY)


def size(state):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(state))


def conversions():
    """Whether the saved and the restored variables are in codes, and whether they are stacked."""
    both = (False, True)
    for case in itertools.product(WAYS, [(0, 1), (1, 1), (1, 0)], both, both):
        if case[0] in ("waiting", "on_create") and case[2:] == (True, False):
            continue  # A stack is taken apart only for variables that exist.
        is_quick = case[0] in ("state", "on_create") and case[1][1] and case[2:] == (False, True)
        yield pytest.param(*case, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("how", "coded", "was_stacked", "stacked"), list(conversions()))
def test_floats_and_codes_restore_into_each_other(tmp_path, how, coded, was_stacked, stacked):
    path = tmp_path / "model.safetensors"
    checkpoint.save(path, state_of(*[NF4] * coded[0], stacked=was_stacked))
    state = loaded(how, path, model(*[NF4] * coded[1], stacked=stacked))
    assert_holds(state, expected(stacked))
    assert (size(state) < 60_000) == coded[1]


@pytest.mark.parametrize("name", ["folder", "model.safetensors"])
def test_codes_are_saved_as_they_are_and_load_as_floats(tmp_path, name):
    checkpoint.save(tmp_path / name, state := state_of(NF4, stacked=True))
    assert sum(x.stat().st_size for x in tmp_path.rglob("*") if x.is_file()) < 1.2 * size(state)
    assert_holds(checkpoint.load(tmp_path / name), expected(stacked=True))
    restored = checkpoint.restore(tmp_path / name, shapes_of(model(NF4, stacked=True)))
    jax.tree.map(np.testing.assert_array_equal, restored, state)


def test_the_words_are_as_the_formats_page_says(tmp_path):
    checkpoint.save(path := tmp_path / "w.safetensors", state_of(NF4, stacked=True))
    saved = load_file(path)
    assert (saved["layers/up"].shape, saved["layers/down"].shape) == ((3, 241, 2, 9), (3, 1, 3, 9))
    for name, floats in expected(stacked=True).items():
        codes = saved[name][..., :-1, None] >> np.arange(0, 32, 4) & 15
        values = LEVELS[codes] * saved[name][..., -1:, None].view(np.float32)
        assert (values.reshape(3, -1)[:, : floats[0].size] == floats.reshape(3, -1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["folder", "model.safetensors"])
@pytest.mark.parametrize("coded", [(0, 1), (1, 1), (1, 0)])
def test_the_placement_may_change(tmp_path, name, coded):
    columns = jv.creators.partition({"*/up": (None, "model")})
    placements = [((jv.creators.shard(),), mirrored(4)), ((columns,), mirrored(2, 2)), ((), None)]
    for (before, saving), (after, strategy) in itertools.permutations(placements, 2):
        state = state_of(*[NF4] * coded[0], *before, stacked=True, strategy=saving)
        checkpoint.save(tmp_path / name, state)
        function = model(*[NF4] * coded[1], *after, stacked=True, strategy=strategy)
        for how in ("state", "on_create"):
            assert_holds(loaded(how, tmp_path / name, function), expected(stacked=True))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_any_float_dtype_is_quantised(tmp_path, dtype):
    checkpoint.save(path := tmp_path / "w.safetensors", weights(stacked=False, dtype=dtype))
    assert_holds(loaded("state", path, model(NF4, stacked=True)), expected(True, dtype))


def test_integers_are_not_taken_for_floats_or_for_words(tmp_path):
    function = jv.with_creator(lambda: jv.get_variable("w", (2, 64)).sum(), NF4)
    for shape in [(2, 64), (2, 1, 9)]:
        checkpoint.save(path := tmp_path / "w.safetensors", {"w": np.ones(shape, np.uint32)})
        with pytest.raises(ValueError, match=r"is float32\[2, 64\], but was saved as uint32"):
            loaded("state", path, function)


def test_layers_of_which_only_some_are_in_codes_make_one_stack(tmp_path):
    some = jv.creators.quantize("nf4", "layers/1/*", axes="oi")
    checkpoint.save(path := tmp_path / "w.safetensors", state_of(some, stacked=False))
    assert_holds(loaded("state", path, model(NF4, stacked=True)), expected(stacked=True))
    mixed = {k: np.stack([x[0], rounded(x[1]), x[2]]) for k, x in weights(stacked=True).items()}
    assert_holds(loaded("state", path, model(stacked=True)), mixed)


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize(("kind", "axes"), [("nf4", None), ("int8", "oi")])
def test_other_codes_are_refused_even_if_their_words_fit(tmp_path, how, kind, axes):
    square = lambda: jv.get_variable("w", (64, 64), initializer=jax.nn.initializers.ones).sum()  # noqa: E731
    state = jv.transform(jv.with_creator(square, NF4)).init(KEY)
    checkpoint.save(path := tmp_path / "w.safetensors", state)
    other = jv.with_creator(square, jv.creators.quantize(kind, axes=axes))
    with pytest.raises(ValueError, match=r"'w' was saved as nf4.*\"nf4\", ..., axes=\"oi\""):
        loaded(how, path, other, partial=True)


def test_a_weight_that_is_not_finite_changes_nothing(tmp_path, store):
    values = weights(stacked=False)
    values["layers/2/up"][7, 7] = np.inf
    checkpoint.save(path := tmp_path / "w.safetensors", values)
    model(NF4, stacked=False)()
    with pytest.raises(ValueError, match="Cannot quantise 'layers/2/up'"):
        checkpoint.restore(path, store)
    assert_holds(store.state, {name: np.ones_like(x) for name, x in values.items()})


def test_codes_that_wait_in_a_store_are_saved_with_it(tmp_path, store):
    checkpoint.save(tmp_path / "a.safetensors", state_of(NF4, stacked=False))
    checkpoint.restore(tmp_path / "a.safetensors", store)
    checkpoint.save(path := tmp_path / "b.safetensors", store)
    assert path.stat().st_size < 60_000
    assert_holds(checkpoint.load(path), expected(stacked=False))


@pytest.mark.slow
def test_a_manager_stores_the_codes_once(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "LEAST", 1)
    manager, state = checkpoint.Manager(tmp_path), state_of(NF4, stacked=True)
    manager.save(state), manager.save(state)
    (base,) = tmp_path.glob("frozen-arrays-*")
    assert sum(x.stat().st_size for x in base.rglob("*") if x.is_file()) < 1.2 * size(state)
    for creators in ([NF4], []):
        restored = manager.restore(shapes_of(model(*creators, stacked=True)))
        assert_holds(restored, expected(stacked=True))


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_an_export_keeps_the_codes(tmp_path, stacked, sharded):
    strategy, creators = (mirrored(4), [jv.creators.shard()]) if sharded else (None, [])
    state = state_of(NF4, *creators, stacked=stacked, strategy=strategy)
    squares = model(NF4, stacked=stacked)
    jv.export.save(tmp_path / "model", state, {"f": (lambda x: x * squares(), np.ones(1))})
    files = (tmp_path / "model/weights").rglob("*")
    assert sum(x.stat().st_size for x in files if x.is_file()) < 70_000
    total = sum((np.float64(x) ** 2).sum() for x in expected(stacked).values())
    found = jv.export.load(tmp_path / "model")["f"](np.float32([1, 2]))
    np.testing.assert_allclose(found, [total, 2 * total], rtol=1e-5)
    assert_holds(checkpoint.load(tmp_path / "model/weights"), expected(stacked))


def test_codes_that_would_overflow_their_variables_dtype_are_refused(tmp_path):
    wide = jv.with_creator(lambda: jv.get_variable("w", (2, 64), "float32", 1e5), NF4)
    jv.checkpoint.save(tmp_path / "saved", jv.transform(wide).init(KEY))
    narrow = jv.with_creator(lambda: jv.get_variable("w", (2, 64), "float16"), NF4)
    with pytest.raises(ValueError, match="'w': it has a NaN or an infinity as float16"):
        loaded("state", tmp_path / "saved", narrow)
