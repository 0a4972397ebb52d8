"""Exports whose functions write variables: what is kept, shared, drawn, saved and refused."""

import contextlib
import pathlib
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxvars as jv
from tests.helpers import KEY, compilations

DATA = pathlib.Path(__file__).parents[1] / "data"
ROW = jax.ShapeDtypeStruct((4,), jnp.float32)
ONES = np.ones(4, np.float32)
#: Rows of a cache that is copied, and of one that is donated.
SIZES = {"small": 8, "large": 32_768}


def log_functions(rows, count="log/count"):
    def variables():
        cache = jv.variable(lambda: jnp.zeros((rows, 4)), name="log/cache", trainable=False)
        return cache, jv.variable(0, name=count, trainable=False)

    def append(row):
        cache, count = variables()
        cache.scatter_add(count[None] % rows, row[None] * jv.variable(2.0, name="w"))
        return count.assign_add(1)

    def sample():
        variables()[1].assign_add(0)
        return jax.random.uniform(jv.next_key())

    def exhaust(x):
        append(ONES)
        size = x.shape[0]
        return jnp.sort(x[:, None, None] * x[:, None] + jnp.arange(size), axis=0).sum(0)

    return {
        "append": (append, ROW),
        "total": (lambda: variables()[0].read_value().sum(),),
        "swap": (lambda x: [variables()[0].assign(x)] * 2, jax.ShapeDtypeStruct((rows, 4), "f4")),
        "sample": (sample,),
        "exhaust": (exhaust, ONES),
    }


def save_log(path, rows, *names, **options):
    functions = log_functions(rows, **options)
    state = jv.transform(functions["append"][0]).init(KEY, ONES)
    jv.export.save(path, state, {x: functions[x] for x in names or functions}, mutable="log")
    return path


@pytest.fixture(scope="module", params=["small", pytest.param("large", marks=pytest.mark.slow)])
def folder(request, tmp_path_factory):
    return save_log(tmp_path_factory.mktemp("log") / request.param, SIZES[request.param])


@pytest.fixture(scope="module")
def model(folder):
    return jv.export.load(folder)


def test_functions_share_writes_and_instances_start_from_the_saved_state(folder):
    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    before, model = contents(), jv.export.load(folder)
    assert [int(model["append"](x)) for x in (ONES, [1, 2, 3, 4])] == [1, 2]
    one = model.instance()
    assert (model["total"](), one["total"]()) == (28, 0)
    one["append"](ONES)
    assert (model["total"](), one["total"](), one.instance()["total"]()) == (28, 8, 0)
    assert (set(model.state), set(one.state) - {"_rng"}) == ({"log/cache", "log/count"},) * 2
    assert contents() == before


def test_an_instance_draws_anew_from_its_seed_and_the_export_does_not(model):
    def draws(functions):
        return [float(functions["sample"]()) for _ in range(3)]

    first = draws(model.instance(1))
    assert len({*first, *draws(model.instance(2)), *draws(model.instance())}) == 9
    for seed in (1, np.int64(1), jax.random.key(1), jax.random.PRNGKey(1)):
        assert draws(model.instance(seed)) == first
    assert len(set(draws(model.instance(jax.random.key(1, impl="rbg"))))) == 3
    assert len(set(draws(model))) == 1


def test_a_released_export_draws_as_it_was_saved():
    """Saved by the release of version 2, which gave these numbers. Never regenerate it."""
    model = jv.export.load(DATA / "export-v2-random")
    with pytest.warns(UserWarning, match="same key in every call"):
        instance = model.instance(seed=5)
    for functions in (model, model, instance, instance):
        assert functions["draw"](np.zeros(2, np.int32)).tolist() == [562, 193]
    assert len(instance.state) == 0


def test_version_3_still_opens():
    """Made by `save_log(path, 8, "append", "total", "sample")`. Never regenerate it."""
    served = jv.export.load(DATA / "export-v3").instance()
    assert (served["append"](ONES), served["append"](ONES), served["total"]()) == (1, 2, 16)
    assert served["sample"]() != served["sample"]()


@pytest.mark.parametrize("name", ["saved", "saved.safetensors"])
def test_a_restored_instance_goes_on_exactly(model, tmp_path, name):
    one, other = model.instance(1), model.instance(2)
    one["append"](ONES), one["sample"]()
    jv.checkpoint.save(tmp_path / name, one.state)
    other.state = jv.checkpoint.restore(tmp_path / name, other.state)
    assert (other["append"](ONES), other["total"]()) == (2, 16)
    assert other["sample"]() == one["sample"]()
    with pytest.raises(ValueError, match="only in the checkpoint: '_rng'"):
        jv.checkpoint.restore(tmp_path / name, model.state)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"rows": 9}, {"rows": 8, "count": "log/n"}])
def test_the_state_of_another_export_is_refused(tmp_path, change):
    own = jv.export.load(save_log(tmp_path / "own", 8, "append"))
    other = jv.export.load(save_log(tmp_path / "other", change.pop("rows"), **change)).state
    jv.checkpoint.save(tmp_path / "saved", other)
    with pytest.raises(ValueError, match="log/"):
        jv.checkpoint.restore(tmp_path / "saved", own.state)
    with pytest.raises(ValueError, match=r"does not fit the export: \['log/"):
        own.state = other
    assert own["append"](ONES) == 1


def test_what_is_given_or_handed_out_outlives_later_calls(model):
    served = model.instance()
    given = jnp.ones(served.state["log/cache"].shape)
    outputs, state = served["swap"](given), served.state
    served["append"](ONES)
    served.state = state
    served["append"](ONES)
    for array in (given, *outputs, state["log/cache"]):
        assert (array == 1).all()
    jax.tree.map(lambda array: array.delete(), (outputs, state, served.state))
    assert served["total"]() == given.size + 8


def test_a_warm_call_compiles_nothing_in_any_instance(model):
    model.instance()["append"](ONES)
    served = model.instance()
    with compilations() as seen:
        assert [served["append"](ONES).item() for _ in range(3)] == [1, 2, 3]
    assert seen == []


def test_arguments_are_converted_only_if_nothing_is_lost(store, tmp_path):
    total = jv.variable(0, name="total")
    example = {"n": np.uint8(1), "scale": 1.0}
    add = lambda x: total.assign_add(x["n"]) * x["scale"]  # noqa: E731
    jv.export.save(tmp_path, store, {"add": (add, example)}, mutable="total")
    add = jv.export.load(tmp_path)["add"]
    for n in (300, np.int64(300), np.array(-1), jnp.int32(300), 1.5, [1]):
        with pytest.raises((OverflowError, ValueError), match="'add'"):
            add({"n": n, "scale": 1})
    assert [add({"n": n, "scale": 0.5}) for n in (2, np.uint8(2), jnp.int32(2))] == [1, 2, 3]


def test_arguments_on_another_device_do_not_move_the_state(model):
    served = model.instance()
    for device in (jax.devices()[-1], jax.devices()[0]):
        served["append"](jax.device_put(ONES, device))
    assert served["total"]() == 16


def test_threads_lose_no_write(model):
    shared, own = model.instance(), [model.instance() for _ in range(4)]

    def work(own):
        counts = [
            (shared["append"](ONES), own["append"](ONES), shared["total"]()) for _ in range(50)
        ]
        return [int(count) for count, *_ in counts]

    with ThreadPoolExecutor(4) as pool:
        counts = [count for part in pool.map(work, own) for count in part]
    assert sorted(counts) == list(range(1, 201))
    assert [float(x["total"]()) for x in (shared, *own)] == [1600, 400, 400, 400, 400]


def test_a_refused_call_changes_nothing(model):
    served, twin = model.instance(), model.instance()
    append = served["append"]
    for call, error, message in [
        (lambda: append(), TypeError, "takes 1 argument"),
        (lambda: append(np.ones(5, np.float32)), ValueError, r"takes float32\[4\]"),
        (lambda: served["exhaust"](np.ones(0, np.float32)), ValueError, "batch"),
        (lambda: jax.jit(append)(ONES), RuntimeError, "lose a write"),
        (lambda: jax.vmap(append)(ONES[None]), RuntimeError, "lose a write"),
        (lambda: jax.grad(lambda x: 1.0 * append(x))(ONES), RuntimeError, "lose a write"),
        (jax.jit(served["total"]), RuntimeError, "stale value"),
        (jax.jit(served["sample"]), RuntimeError, "stale value"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (append(ONES), served["total"](), served["sample"]()) == (1, 8, twin["sample"]())


@pytest.mark.slow
def test_running_out_of_memory_keeps_a_small_state_and_says_that_a_large_one_is_lost(model, folder):
    served = model.instance()
    served["append"](ONES)
    saved = served.state
    with pytest.raises(jax.errors.JaxRuntimeError, match="emory"):
        served["exhaust"](np.ones(100_000, np.float32)).block_until_ready()  # Petabytes.
    if folder.name == "large":
        for use in (served["total"], lambda: served["append"](ONES), lambda: served.state):
            with pytest.raises(RuntimeError, match=r"'log/cache'.* are lost.*instance\(\)"):
                use()
        served.state = saved
    assert (served["append"](ONES), served["total"]()) == (2, 16)


@pytest.mark.slow
def test_ctrl_c_never_leaves_half_a_call(model):
    served, previous = model.instance(), signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    served["append"](ONES)
    try:
        for _ in range(60):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3)
                while True:
                    served["append"](ONES)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    count = served["append"](ONES)
    assert served["total"]() == 8 * count


@pytest.mark.optimized
@pytest.mark.slow
def test_large_variables_are_updated_in_place_over_shared_weights(store, tmp_path):
    k, v, w, idle = (jv.variable(np.full((999, 99), n, "f4"), name=x) for n, x in enumerate("kvwi"))

    def step():
        v.assign_add(w), k.assign(jnp.zeros(k.shape))
        return v + idle

    def buffers():
        return {x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == (999, 99)}

    jv.export.save(tmp_path, store, {"step": (step,), "i": (lambda: idle.assign(w),)}, mutable="*")
    model = jv.export.load(tmp_path)
    loaded, served = buffers(), model.instance()
    assert served["step"]()[0, 0] == 6
    warm = buffers()
    assert len(warm - loaded) == 3
    for expected in (8, 10, 12):
        assert served["step"]()[0, 0] == expected
        assert buffers() == warm


def test_a_write_outside_mutable_and_a_mutable_that_matches_nothing_are_refused(store, tmp_path):
    total, other = jv.variable(0.0, name="stats/total"), jv.variable(0.0, name="other")

    def nested(x):
        total.assign_add(x)
        jv.cond(x > 0, lambda: other.assign(x), lambda: other.assign(-x))

    for mutable, error, message in [
        (None, ValueError, "write 'stats/total' .*mutable='stats/total'"),
        ("stats", ValueError, r"write 'other' .*test_export_state\.py.*mutable='other'"),
        (["other", "stat"], ValueError, "'stat', which matches no variable.*mean 'stats'"),
        ("global", ValueError, r"pass `state\.collection\('global'\)"),
        ([], ValueError, "Cannot write 'stats/total'"),
        (lambda name: False, ValueError, "matches no variable"),
        (True, TypeError, "must be a scope"),
    ]:
        with pytest.raises(error, match=message):
            jv.export.save(tmp_path / "model", store, {"f": (nested, 1.0)}, mutable=mutable)
    assert not (tmp_path / "model").exists()


def test_the_state_cannot_be_read_under_a_transformation(tmp_path):
    def count(x):
        return jv.variable(0.0, name="n").assign_add(x)

    jv.export.save(
        tmp_path, jv.transform(count).init(jax.random.key(0), 1.0), {"f": (count, 1.0)}, mutable="n"
    )
    served = jv.export.load(tmp_path)
    with pytest.raises(RuntimeError, match="would be stale"):
        jax.eval_shape(lambda: served.state)
    assert served["f"](2.0) == 2
