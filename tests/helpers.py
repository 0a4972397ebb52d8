"""Small tools that several test modules share."""

import contextlib
import json
import pathlib

import jax
import jax.monitoring
import pytest

import jaxvars as jv

KEY = jax.random.key(0)


def table(name):
    """The cases of a conformance table, as pytest parameters."""
    text = (pathlib.Path(__file__).parent / "data" / f"{name}.json").read_text()
    return [pytest.param(case, id=case["id"]) for case in json.loads(text)["cases"]]


def devices(count):
    """That many devices. Under `--accelerator` there may be fewer, and the test is then skipped."""
    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices")
    return jax.devices()[:count]


def mirrored(replicas, tensor_parallel=1):
    return jv.MirroredStrategy(devices(replicas * tensor_parallel), tensor_parallel=tensor_parallel)


def as_lists(values):
    return [value.tolist() for value in values]


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


class Runner:
    """Calls one function repeatedly, in one of the ways to hold state."""

    def __init__(self, mode, fn, store):
        self._mode, self._store, self._state = mode, store, None
        self._function = jv.function(fn)
        self._transformed = jv.transform(fn)
        self._apply = self._transformed.apply
        if mode == "jit":
            self._apply = jax.jit(self._apply, donate_argnums=0)

    def __call__(self, *args):
        if self._mode == "function":
            return self._function(*args)
        if self._state is None:
            self._state = self._transformed.init(KEY, *args)
        out, self._state = self._apply(self._state, *args)
        return out

    @property
    def state(self):
        return self._store.state if self._mode == "function" else self._state
