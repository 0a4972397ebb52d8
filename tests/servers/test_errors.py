"""What is refused, and what a failure leaves, with workers on threads."""

import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import io_callback

import jaxvars as jv
from jaxvars._servers.cluster import run_until
from jaxvars._servers.engines import Lost
from jaxvars._servers.ledger import Ledger
from tests.helpers import KEY, mirrored
from tests.servers.programs import launch, numbers, tally

OUTER = jax.new_ref(jnp.ones(3))


def weight():
    return jv.get_variable("w", (3,))


def update_in_a_loop(n):
    optimizer, w = jv.optim.SGD(0.1), weight()
    jv.scan(lambda _, x: (None, optimizer.minimize(lambda: (w * x).sum())), None, jnp.ones(2))


def ids_from_a_variable(n):
    ids = [n, n, weight().argmax(), n]
    return [jv.get_variable(f"t{i}", (5000, 2), initializer=0.0)[x] for i, x in enumerate(ids)]


def sum_carried_past_gradients(n):
    total, w = jv.variable(np.zeros(3), name="sum", trainable=False), weight()

    def add(so_far, x):
        return so_far + jv.grad(lambda: (w * x).sum())()["w"], None

    total.assign(jv.scan(add, total.read_value(), jnp.ones(2))[0])


def averaged(n):
    averaging = jv.optim.ModelAveraging(jv.optim.SGD(0.1), 2)
    averaging.minimize(lambda: jv.with_creator(weight, averaging)().sum())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (update_in_a_loop, "'w' is shared, and is written in the `scan` at .*test_errors.py"),
        (ids_from_a_variable, "rows of 't2' depend on the variable 'w'"),
        (averaged, "ModelAveraging needs all copies of 'w'"),
        (lambda n: jv.get_replica_context().all_reduce("sum", n), "`all_reduce` at .*test_errors"),
        (lambda n: jv.get_replica_context().all_gather(n), "`all_gather`"),
        (lambda n: mirrored(1).run(weight), "cannot use a MirroredStrategy"),
        (lambda n: jax.debug.print("{}", n), "may be tried twice"),
        (lambda n: jax.jit(io_callback, static_argnums=(0, 1))(print, None, n), "`io_callback`"),
        (sum_carried_past_gradients, "'sum' is made from its old one in the `scan` at .*test_err"),
        (lambda n: OUTER[...] + n, "ref that was made outside the step"),
    ],
)
def test_what_cannot_run_asynchronously_is_refused_and_leaves_no_thread(step, message):
    before = set(threading.enumerate())
    with pytest.raises(ValueError, match=message):
        launch(step, numbers)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers must be an integer of at least 1"),
        ({"max_staleness": -1}, "max_staleness must be an integer of at least 0"),
        ({"client": "dask"}, "client must be None, 'processes' or a Dask client"),
        ({"data": lambda worker: [1, 2]}, r"`data\(\d\)` must return a function"),
        ({"data": lambda worker: lambda step: step}, r"return `\(x,\)`"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jv.ParameterServers(tally, jv.transform(tally).init(KEY, 0), **{"data": numbers, **options})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.arange(2), r"step 3 are .'int32\[2"),
        (0.5, "step 3 are .'float32"),
        (np.int64(2**40), "does not fit"),
    ],
)
def test_arguments_that_differ_from_the_traced_ones_are_refused(bad, message):
    with launch(tally, lambda _: lambda step: (bad if step == 3 else step,), workers=1) as cluster:
        with pytest.raises((ValueError, OverflowError), match=message):
            cluster.run(5)
        assert cluster.state()["left"].sum() == cluster.next_step == 3


def test_a_workers_exception_reaches_the_caller_and_its_step_is_the_next_to_be_taken():
    later_done, failed = threading.Event(), []

    def read_batch(step):
        if step == 6:
            later_done.set()
        if step == 2 and not failed:
            failed.append(later_done.wait(60))
            raise KeyError("no such file")
        return (step,)

    with launch(tally, lambda worker: read_batch) as cluster:
        with pytest.raises(KeyError, match="no such file") as raised:
            cluster.run(7)
        text = "".join(traceback.format_exception(raised.value))
        assert "in read_batch" in text
        assert "in step 2, on worker" in text
        with pytest.raises(RuntimeError, match=r"lacks the steps \[2\].*run\(1\).*start=7"):
            cluster.state()
        assert cluster.state(partial=True)["left"][:8].tolist() == [1, 1, 0, 1, 1, 1, 1, 0]
        assert cluster.run(2) == [2, 7]
        assert cluster.state()["left"][:9].tolist() == [1] * 8 + [0]


def test_a_run_that_is_stopped_first_takes_the_step_of_a_lost_worker():
    stuck, later_begun, stopping = (threading.Event() for _ in range(3))

    def data(worker):
        def arguments(step):
            if worker == 0 and step > 0:
                stuck.set()
                later_begun.wait(60)
                raise Lost("worker 0")
            if worker == 1 and stuck.wait(60) and step > 3:
                later_begun.set()
                stopping.wait(60)
            return (step,)

        return arguments

    def stops():
        if cluster._crew.seats[0].is_lost:
            stopping.set()
        return stopping.is_set()

    with launch(tally, data) as cluster:
        with pytest.warns(UserWarning, match="worker 0 is lost"):
            steps = run_until(cluster, 100, stops)
        assert steps == list(range(cluster.next_step))
        assert cluster.state()["left"].sum() == len(steps) < 100


def test_a_state_is_refused_if_the_only_copy_of_a_workers_own_variable_is_lost():
    def step(n):
        with jv.get_strategy().replica_local_scope("mean"):
            jv.variable(0.0, name="mine").assign_add(1.0)

    with launch(step, numbers, workers=1) as cluster:
        cluster.run(2)
        assert cluster.state()["mine"] == 2
        cluster.run(3)
        cluster._crew.seats[0].actor.target = None
        with pytest.raises(RuntimeError, match=r"its own 'mine'.*lacks the last 3 steps"):
            cluster.state()
        assert cluster.state(partial=True)["mine"] == 2


def test_a_hung_workers_step_is_retried_and_counts_once_when_it_wakes():
    wake, hung = threading.Event(), []

    def arguments(step):
        if step == 3 and not hung:
            hung.append(step)
            wake.wait(60)
        return (step,)

    def step(n):
        with jv.get_strategy().replica_local_scope("mean"):
            jv.variable(0.0, name="mine").assign_add(1.0)
        return tally(n)

    with launch(step, lambda worker: arguments, timeout=0.2) as cluster:
        with pytest.warns(UserWarning, match="step 3 goes to another worker"):
            assert cluster.run(20) == list(range(20))
        wake.set()
        cluster.run(200)
        state = cluster.state()
    assert state["left"].tolist() == [1] * 220 + [0] * 180
    assert state["mine"] == 110


def test_ctrl_c_keeps_the_state_and_leaves_no_thread_and_no_socket():
    before = set(threading.enumerate()), psutil.Process().net_connections("all")

    def arguments(step):
        if step == 10:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return (step % 400,)

    with launch(tally, lambda worker: arguments, workers=3) as cluster:
        with pytest.raises(KeyboardInterrupt):
            cluster.run(10**9)
        assert cluster.state()["left"].sum() == cluster.next_step > 10
        assert len(psutil.Process().net_connections("all")) <= len(before[1])
    assert set(threading.enumerate()) <= before[0]
    with pytest.raises(RuntimeError, match="closed"):
        cluster.state()


@settings(max_examples=200, derandomize=True)
@given(st.integers(0, 4), st.lists(st.tuples(st.sampled_from("bbcca"), st.integers(0, 9))))
def test_the_ledger_commits_each_step_once_within_the_bound_in_any_order(bound, events):
    ledger, attempts, committed = Ledger(5, bound), [], []
    for event, choice in events:
        if event == "b" and ledger.has_room():
            attempts.append((ledger.begin(), len(committed)))
        elif event != "b" and attempts:
            attempt, seen = attempts[choice % len(attempts)]
            if event == "a":
                ledger.abandon(attempt)
            elif ledger.commit(attempt):
                assert len(committed) - seen <= bound
                committed.append(attempt)
        log = ledger.log()
        assert list(log.tickets) == [attempt.ticket for attempt in committed[log.start :]]
    for attempt, _ in attempts:
        ledger.abandon(attempt)
    end, missing = ledger.progress()
    assert sorted([*missing, *(attempt.step for attempt in committed)]) == list(range(5, end))


def test_the_state_can_be_had_after_several_steps_have_failed_at_once():
    both = threading.Barrier(3)

    def arguments(step):
        if step >= 4:
            both.wait(60)
            raise IndexError(f"no batch {step}")
        return (step,)

    with launch(tally, lambda worker: arguments, workers=3) as cluster:
        with pytest.raises(IndexError, match="no batch"):
            cluster.run(100)
        assert cluster.state()["left"].sum() == cluster.next_step == 4


def test_a_worker_that_fails_to_join_does_not_stop_a_run():
    refused = threading.Event()

    def data(worker):
        if worker == 2:
            raise OSError("no such shard")
        return lambda step: (step if step < 5 or refused.wait(60) else None,)

    with launch(tally, data) as cluster, ThreadPoolExecutor(1) as pool:
        running = pool.submit(cluster.run, 50)
        with pytest.raises(OSError, match="no such shard"):
            cluster.add_worker()
        refused.set()
        assert running.result(60) == list(range(50))
