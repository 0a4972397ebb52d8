"""Steps and data for the tests of parameter servers. Other processes import this module too."""

import contextlib
import os
import pathlib
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import jaxvars as jv
from jaxvars._servers import engines, server

START = {
    "a": np.random.default_rng(1).normal(size=(6, 5)).astype(np.float32),
    "b": np.random.default_rng(2).normal(size=(5, 6)).astype(np.float32),
}


def batch(step):
    numbers = np.random.default_rng(step)
    return tuple(numbers.normal(size=(8, 6)).astype(np.float32) for _ in "xy")


def batches(worker):
    return batch


def numbers(worker):
    return lambda step: (step,)


def plain_loss(weights, x, y):
    return ((jnp.tanh(x @ weights["a"]) @ weights["b"] - y) ** 2).mean()


def loss(x, y):
    return plain_loss({name: jv.variable(value, name=name) for name, value in START.items()}, x, y)


def tally(step):
    """Counts each step on two servers."""
    for name in ("left", "right"):
        jv.variable(np.zeros(400, np.int32), name=name).scatter_add(step, 1)
    return step


def launch(step, data=batches, **options):
    example = jax.eval_shape(lambda: options.pop("example", None) or data(0)(0))
    state = options.pop("state", None) or jv.transform(step).init(jax.random.key(0), *example)
    return jv.ParameterServers(step, state, data, **options)


@contextlib.contextmanager
def in_pairs(monkeypatch):
    """Make two workers on threads both pull before either pushes, so that one is always stale."""
    both, push = threading.Barrier(2), server.Servers.push
    with monkeypatch.context() as patch:
        patch.setattr(server.Servers, "push", lambda *args: (both.wait(60), push(*args)))
        yield


def as_in_processes(monkeypatch):
    """Give workers and servers on threads the exported programs that other processes would get."""
    monkeypatch.setattr(engines._Direct, "platform", "cpu")


def with_faults(folder, faults):
    """Data whose workers note their process ids, and meet `faults[step]` on the first attempt."""

    def data(worker):
        pathlib.Path(folder, f"worker-{worker}").write_text(str(os.getpid()))

        def arguments(step):
            met = pathlib.Path(folder, f"met-{step}")
            if step in faults and not met.exists():
                met.write_text(str(os.getpid()))
                faults[step]()
            return (step,)

        return arguments

    return data


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def die_between_pushes():
    def push(self, ticket, messages):
        self.actors[0].start("push", ticket, messages[0])()
        die()

    server.Servers.push = push


def descendants():
    """This process's, but for the one that Python's `multiprocessing` keeps until it exits."""
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "resource_tracker" not in " ".join(child.cmdline()):
                found.append(child)
    return found


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()
