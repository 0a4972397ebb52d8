"""What one device runs, servers run: custom calls, refs, and the caller's settings of JAX."""

import pickle

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from jax.experimental import pallas
from jax.experimental.custom_partitioning import custom_partitioning

import jaxvars as jv
from jaxvars._servers.portable import Portable
from tests.servers.programs import as_in_processes, in_pairs, launch, numbers

X = np.array([[1, 5], [2, -3]], np.float32)
SERIAL = {"workers": 1, "servers": 2}


def pivoted(x):
    """JAX does not promise to keep this kernel, as it does not cuDNN's."""
    return lax.linalg.qr(x, pivoting=True, full_matrices=False)[1]


def kernel(x):
    def double(source, result):
        result[...] = 2 * source[...] + pallas.program_id(0)

    return pallas.pallas_call(
        double, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=1, interpret=True
    )(x)


partitioned = custom_partitioning(lambda x: 2 * x)
partitioned.def_partition(partition=None, sharding_rule="i j -> i j")


def sine(x):
    return jax.pure_callback(np.sin, x, x)


def gradient_through(features):
    optimizer = jv.optim.SGD(1.0)

    def step(x):
        optimizer.minimize(lambda: (features(x) * jv.variable(0 * X, name="w")).sum())

    with launch(step, lambda _: lambda n: (X,), **SERIAL) as cluster:
        cluster.run(1)
        return -cluster.state()["w"]


@pytest.mark.parametrize("is_exported", [True, False])
@pytest.mark.parametrize(
    ("features", "expected"),
    [(pivoted, scipy.linalg.qr(X, pivoting=True)[1]), (kernel, 2 * X), (partitioned, 2 * X)],
)
@pytest.mark.slow_after_first
def test_custom_calls_run(features, expected, is_exported, monkeypatch):
    if is_exported:
        as_in_processes(monkeypatch)
    np.testing.assert_allclose(gradient_through(features), expected, 1e-5)


def test_a_pure_callback_runs_on_threads_and_is_refused_elsewhere(monkeypatch):
    np.testing.assert_allclose(gradient_through(sine), np.sin(X), 1e-6)
    as_in_processes(monkeypatch)
    with pytest.raises(ValueError, match=r"`pure_callback` at .*test_programs.*use threads"):
        gradient_through(sine)


def test_only_a_program_with_custom_calls_needs_the_callers_jaxlib(monkeypatch):
    def sent(fn):
        return pickle.loads(pickle.dumps(Portable.of(lambda x: fn(x["x"]), {"x": X}, ["cpu"])))

    stable, custom = sent(jnp.negative), sent(pivoted)
    custom.check_runs_here()
    monkeypatch.setattr(jaxlib, "__version__", "0.0.1")
    stable.check_runs_here()
    with pytest.raises(ValueError, match=r"has jaxlib 0\.0\.1\. Install the same version"):
        custom.check_runs_here()


def test_a_kernel_that_a_process_lacks_is_explained():
    def unknown(values):
        return jax.ffi.ffi_call("no_such_kernel", values["x"])(values["x"])

    with pytest.raises(jax.errors.JaxRuntimeError, match="must register their kernels"):
        Portable.of(unknown, {"x": X}, ["cpu"])({"x": X})


def test_a_dtype_that_cannot_be_sent_is_explained():
    with pytest.raises(ValueError, match=r"int2.*a wider dtype, or threads"):
        Portable.of(lambda values: values["x"].astype(jnp.int2), {"x": X}, ["cpu"])


def test_writes_through_refs_are_all_made_and_none_is_lost_when_steps_are_stale(monkeypatch):
    def step(n):
        total = jv.variable(np.zeros(2, np.int32), name="total")
        ref = jax.new_ref(total.read_value())
        ref[0] += n
        lax.fori_loop(0, 3, lambda i, _: jax.ref.addupdate(ref, 1, i), None)
        total.assign(jax.freeze(ref))

    with launch(step, numbers) as cluster, in_pairs(monkeypatch):
        cluster.run(6)
        assert cluster.state()["total"].tolist() == [15, 18]


def test_ids_that_pass_through_a_ref_find_their_rows():
    def step(n):
        table, ref = jv.variable(np.arange(9000.0), name="table").read_value(), jax.new_ref(n)
        ref[...] += 10

        def next_row(carry, _):
            ref[...] += 100
            return carry, table[ref[...]]

        return lax.scan(next_row, None, length=2)[1], table[ref[...] + 1]

    with launch(step, numbers, **SERIAL) as cluster:
        rows, last = cluster.run(2)[1]
    assert (rows.tolist(), last) == ([111, 211], 212)


def test_a_variable_that_a_branch_reads_through_a_ref_is_pulled():
    def step(n):
        count = jv.variable(5, name="count")
        before = count.read_value()
        count.assign_add(1)

        def through_ref():
            ref = jax.new_ref(jnp.int32(0))
            ref[...] = before
            return ref[...]

        return lax.cond(n < 0, lambda: -before, through_ref)

    with launch(step, numbers, **SERIAL) as cluster:
        assert cluster.run(3) == [5, 6, 7]


def test_threads_compute_under_the_settings_of_the_callers_with_block():
    def data(worker):
        return lambda step: (np.float64(1 / 3), jax.random.key_data(jax.random.key(7)))

    with jax.enable_x64(True), jax.default_prng_impl("rbg"):
        with launch(lambda *xs: xs, data, **SERIAL) as cluster:
            ((third, key),) = cluster.run(1)
        assert (float(third), key.tolist()) == (1 / 3, [0, 7, 0, 7])


def test_a_step_with_rows_and_a_branch_runs_under_strict_promotion(monkeypatch):
    as_in_processes(monkeypatch)
    optimizer = jv.optim.SGD(0.5, accumulate=2)

    def step(n):
        jv.variable(np.zeros(9000, np.int32), name="seen").scatter_add(n * 8000, 1)
        optimizer.minimize(lambda: jv.variable(np.ones((600, 8)), name="table")[n].sum())

    with jax.numpy_dtype_promotion("strict"), launch(step, numbers, **SERIAL) as cluster:
        cluster.run(2)
        state = cluster.state()
    assert state["table"][:3, 0].tolist() == [0.75, 0.75, 1]
    assert np.flatnonzero(state["seen"]).tolist() == [0, 8000]


def test_data_may_refill_its_buffer_while_a_push_waits():
    buffer = np.zeros(4096 + 16, np.float32)
    buffer = buffer[-buffer.ctypes.data % 64 // 4 :][:4096]  # JAX does not copy an aligned array.

    def arguments(step):
        buffer[:] = step
        return (buffer,)

    def step(x):
        jv.variable(np.zeros(4096), name="total").assign_add(x)

    with launch(step, lambda _: arguments, example=(buffer,), **SERIAL) as cluster:
        cluster.run(4)
        assert set(cluster.state()["total"].tolist()) == {6}
