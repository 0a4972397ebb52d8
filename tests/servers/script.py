"""A user's script that trains in local processes, reports, and waits for its input to end."""

import json
import multiprocessing
import os
import sys

import jax
import numpy as np

import jaxvars as jv

SETTINGS = {
    "jax_enable_x64": True,
    "jax_default_matmul_precision": "highest",
    "jax_default_prng_impl": "rbg",
    "jax_random_seed_offset": 5,
}
IS_SET_UP = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == "false" and all(
    jax.config.values[name] == value for name, value in SETTINGS.items()
)


def load():
    return os.getpid(), float(jax.numpy.ones(()) / 3)


def data(worker):
    pool = multiprocessing.get_context("spawn").Pool(1)

    def arguments(step):
        bits = jax.random.bits(jax.random.key(step), dtype="uint32")
        return sys.modules["__main__"].IS_SET_UP, os.getpid(), *pool.apply(load), bits

    return arguments


def step(*arguments):
    # JAX does not promise to keep this kernel, so by default it refuses to export it.
    matrix = arguments[3] * np.diag([1.0, 2.0])
    return *arguments, jax.lax.linalg.qr(matrix, pivoting=True, full_matrices=False)[2]


if __name__ == "__main__" or "unguarded" in sys.argv:
    for name, value in SETTINGS.items():
        jax.config.update(name, value)
    state = jv.transform(lambda: None).init(jax.random.key(0))
    environment = dict(os.environ)
    with jv.ParameterServers(step, state, data, workers=1, client="processes") as cluster:
        names = ["imported as the caller is set up", "worker", "loader", "third", "bits", "pivots"]
        report = {name: x.tolist() for name, x in zip(names, cluster.run(1)[0], strict=True)}
        print(json.dumps(report | {"environment unchanged": os.environ == environment}), flush=True)
        sys.stdin.read()
