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

import jaxvars as jv
from jaxvars._servers.ledger import Ledger
from tests.helpers import KEY, mirrored
from tests.servers.programs import launch, numbers, tally


def weight():
    return jv.get_variable("w", (3,))


def update_in_a_loop(n):
    optimizer, w = jv.optim.SGD(0.1), weight()
    jv.scan(lambda _, x: (None, optimizer.minimize(lambda: (w * x).sum())), None, jnp.ones(2))


def ids_from_a_variable(n):
    return jv.get_variable("table", (5000, 2))[weight().argmax()]


def averaged(n):
    averaging = jv.optim.ModelAveraging(jv.optim.SGD(0.1), 2)
    averaging.minimize(lambda: jv.with_creator(weight, averaging)().sum())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (update_in_a_loop, "'w' is shared, and is written in the `scan` at .*test_errors.py"),
        (ids_from_a_variable, "rows of 'table' depend on the variable 'w'"),
        (averaged, "ModelAveraging needs all copies of 'w'"),
        (lambda n: jv.get_replica_context().all_reduce("sum", n), "`all_reduce` at .*test_errors"),
        (lambda n: jv.get_replica_context().all_gather(n), "`all_gather`"),
        (lambda n: mirrored(1).run(weight), "cannot use a MirroredStrategy"),
        (lambda n: jax.debug.print("{}", n), "may be tried twice"),
        (lambda n: jax.pure_callback(np.negative, jnp.int32(0), n), "`pure_callback`"),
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
        with pytest.warns(UserWarning, match=r"lacks the steps \[2\]"):
            assert cluster.state()["left"][:8].tolist() == [1, 1, 0, 1, 1, 1, 1, 0]
        assert cluster.run(2) == [2, 7]
        assert cluster.state()["left"][:9].tolist() == [1] * 8 + [0]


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
