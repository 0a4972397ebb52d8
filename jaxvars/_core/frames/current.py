"""The frame that running code uses."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxvars._core.frames import context
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.naming import Settings
from jaxvars._core.frames.store import StoreFrame, StoreRef
from jaxvars._support.traces import UNTRACED

_DEFAULT = StoreFrame(seed=0)


def current_frame(store_ref: StoreRef | None = None) -> Frame:
    """The frame that variables use now, or that a handle from the store `store_ref` uses."""
    frame = context.current().frame
    if frame is not None:
        return frame
    # A thread started inside `with store:` has no scopes, but may be given the store's handles.
    if store_ref is not None and store_ref.frame is not None and store_ref.frame.open_count:
        return store_ref.frame
    return _DEFAULT


def current_settings() -> Settings:
    """Those of the current variable scope."""
    return context.current().settings or current_frame().root.top_settings


def atomic(fn: Callable[[], Any]) -> Any:
    """Call `fn` as one transformation: outside any trace, all of it takes effect or none does."""
    frame = current_frame()
    if frame.trace != UNTRACED or not frame.is_current():
        return fn()
    with frame.lock:
        return frame.root.execute(fn)


def take_name(frame: Frame, name: str) -> str:
    """The name that code gets when it asks for `name`. In eager code, it may have a suffix."""
    with frame.lock:
        return name if context.current().exact_names else frame.names.take(name)


@contextlib.contextmanager
def recording_means() -> Iterator[list[Any]]:
    """Collects each `global_mean` with its total weight: None for one in a nested trace."""
    frame, means = current_frame(), list[Any]()

    def listen(pair: tuple[jax.Array, jax.Array] | None) -> None:
        # A value from a nested trace cannot leave it.
        means.append(pair if current_frame() is frame and frame.is_current() else None)

    outer, frame.record.on_global_mean = frame.record.on_global_mean, listen
    try:
        yield means
    finally:
        frame.record.on_global_mean = outer
