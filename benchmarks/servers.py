"""Measures parameter servers: `python benchmarks/servers.py`. It needs the `dask` extra."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import method
import numpy as np
import optax
import psutil

import jaxvars as jv
from jaxvars._servers.server import Server

KEY, ROUNDS = jax.random.key(0), 7
#: How long each worker takes to read a batch, in seconds. It stands for the speed of its machine.
DELAYS = (0.01, 0.01, 0.1)


def digits() -> Callable[[int], tuple[np.ndarray, np.ndarray]]:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    x, y = (images / 16).astype(np.float32), labels.astype(np.int32)
    batches = [(x[i : i + 64], y[i : i + 64]) for i in range(0, 1792, 64)]
    return lambda step: batches[step % len(batches)]


def loss(weights: Any, x: Any, y: Any) -> jax.Array:
    for layer in range(3):
        x = (jnp.tanh(x) if layer else x) @ weights[f"w{layer}"] + weights[f"b{layer}"]
    return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()


def declare() -> dict[str, jv.Variable]:
    shapes = {"w0": (64, 128), "w1": (128, 128), "w2": (128, 10)}
    shapes |= {f"b{name[1]}": shape[1:] for name, shape in shapes.items()}
    return {name: jv.get_variable(name, shape) for name, shape in shapes.items()}


def digits_cluster(data: Any, **options: Any) -> jv.ParameterServers:
    optimizer = jv.optim.Adam(3e-3)

    def step(x: Any, y: Any) -> jax.Array:
        return optimizer.minimize(lambda: loss(declare(), x, y))

    return jv.ParameterServers(step, jv.transform(step).init(KEY, *digits()(0)), data, **options)


def plain_steps() -> Callable[..., None]:
    """Takes the same step in plain JAX, on the batches that it is given."""
    adam, weights = optax.adam(3e-3), jv.transform(declare).init(KEY).trainable()
    carry = (weights, adam.init(weights))

    def step(carry: Any, batch: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(carry[0], *batch)
        updates, slots = adam.update(gradients, carry[1])
        return value, (optax.apply_updates(carry[0], updates), slots)

    jitted = jax.jit(step, donate_argnums=0)

    def run(batches: Any) -> None:
        nonlocal carry
        for batch in batches:
            value, carry = jitted(carry, batch)
            value.block_until_ready()

    return run


def compare(clock: Callable[[], float], *runs: Callable[[], Any]) -> list[list[float]]:
    """Each run's time in each round, after a round to warm up."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(ROUNDS + 1):
        for run, own in zip(runs, times, strict=True):
            start = clock()
            run()
            own.append(clock() - start)
    return [own[1:] for own in times]


def straggler() -> str:
    """In lockstep, a round takes one batch from each worker, and counts as that many steps."""
    batch, plain = digits(), plain_steps()

    def data(worker: int) -> Callable[[int], Any]:
        return lambda step: (time.sleep(DELAYS[worker]), batch(step))[1]

    def lockstep() -> None:
        for step in range(0, 120, 3):
            plain(list(pool.map(lambda worker, n=step: data(worker)(n + worker), range(3))))

    with digits_cluster(data, workers=3) as cluster, ThreadPoolExecutor(3) as pool:
        return method.ratios(*compare(time.perf_counter, lockstep, lambda: cluster.run(120)))


def cpu_time() -> str:
    batch, plain = digits(), plain_steps()
    with digits_cluster(lambda worker: batch, workers=2, servers=2) as cluster:
        runs = (lambda: cluster.run(500), lambda: plain(map(batch, range(500))))
        ours, theirs = compare(time.process_time, *runs)
    return f"{method.ratios(ours, theirs)}, of {statistics.median(theirs) * 2000:.0f} µs"


def traffic(rows: int) -> str:
    """The bytes of the arrays that two servers send and receive, in a step with 128 lookups."""
    optimizer, sizes, pull, push = jv.optim.Adagrad(0.1), [0, 0], Server.pull, Server.push

    def step(ids: Any) -> jax.Array:
        return optimizer.minimize(lambda: (jv.get_variable("table", (rows, 16))[ids] ** 2).sum())

    def data(worker: int) -> Callable[[int], Any]:
        return lambda step: (np.random.default_rng(step).integers(rows, size=128),)

    def count(way: int, arrays: Any) -> Any:
        sizes[way] += sum(x.nbytes for x in jax.tree.leaves(arrays))
        return arrays

    state = jv.transform(step).init(KEY, *data(0)(0))
    with (
        mock.patch.object(
            Server, "pull", lambda x, log, ids: count(0, pull(x, log, count(1, ids)))
        ),
        mock.patch.object(Server, "push", lambda x, ticket, sent: push(x, ticket, count(1, sent))),
        jv.ParameterServers(step, state, data, workers=1, servers=2) as cluster,
    ):
        cluster.run(10)
    return f"{sizes[0] / 10e3:.1f} kB down, {sizes[1] / 10e3:.1f} kB up"


def growth(rows: int) -> str:
    """How much longer 200 variables take than 20. With many rows they are tables."""

    def seconds(count: int) -> np.ndarray:
        optimizer, ids = jv.optim.Adagrad(0.1), np.arange(4)

        def total(ids: Any) -> Any:
            tables = (jv.get_variable(f"t{i}", (rows, 8), initializer=0.1) for i in range(count))
            return sum(table[ids].sum() for table in tables)

        def step(ids: Any) -> jax.Array:
            return optimizer.minimize(total, ids)

        state, start = jv.transform(step).init(KEY, ids), time.process_time()
        with jv.ParameterServers(step, state, lambda _: lambda n: (ids,), 1, 2) as cluster:
            starting = time.process_time() - start
            (steps,) = compare(time.process_time, lambda: cluster.run(20))
        return np.array([starting, statistics.median(steps)])

    seconds(2)
    return "{:.1f} times to start, {:.1f} in a step".format(*seconds(200) / seconds(20))


def processes() -> tuple[str, str]:
    batch = digits()
    with digits_cluster(lambda worker: batch, workers=2, client="processes") as cluster:
        (times,) = compare(time.perf_counter, lambda: cluster.run(50))
        children = psutil.Process().children(recursive=True)
        largest = max(child.memory_info().rss for child in children)
    return f"{largest / 1e6:.0f} MB", f"{50 / statistics.median(times):.0f}"


def main() -> None:
    print(f"JAX {jax.__version__}\n\n| Measure | Result |\n|---|---|")
    print(f"| Steps per second over lockstep's, with one slow worker | {straggler()} |")
    print(f"| CPU time of a step on threads, over a plain jitted step's | {cpu_time()} |")
    for rows in (10_000, 1_000_000):
        print(f"| Bytes moved in a step on a table of {rows:,} rows | {traffic(rows)} |")
    for kind, rows in {"tables": 600, "dense variables": 4}.items():
        print(f"| CPU time with ten times the {kind} | {growth(rows)} |")
    memory, rate = processes()
    print(f"| The largest Dask process, idle after training | {memory} |")
    print(f"| Steps per second in Dask processes | {rate} |")


if __name__ == "__main__":
    main()
