"""`SummaryWriter`: events for TensorBoard."""

import os
import secrets
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np


class SummaryWriter:
    """Writes TensorBoard events, with tensorboardX, to a new file in `directory`.

    Values may be JAX arrays. Every process of a run may call it, but only the first one writes.

    Args:
        directory: The folder to write in, which is made if need be. Each writer has its own file.
        flush_secs: The longest that an event waits before it reaches the file, in seconds.
        purge_step: If given, TensorBoard drops the earlier files' events from this step on.

    >>> with jv.train.SummaryWriter(getfixture("tmp_path")) as writer:
    ...     writer.scalars({"loss": jnp.float32(0.5)}, step=1)
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        flush_secs: float = 10.0,
        *,
        purge_step: int | None = None,
    ) -> None:
        from tensorboardX import event_file_writer, summary
        from tensorboardX.proto import event_pb2

        if not flush_secs >= 0:
            raise ValueError(f"flush_secs must be 0 or more, not {flush_secs!r}.")
        self._make, self._event = summary, event_pb2.Event
        self._flush_secs, self._lock = flush_secs, threading.RLock()
        self._timer: threading.Timer | None = None
        self._file, self._closed = None, False
        self._not_finite = set[str]()
        if jax.process_index() == 0:
            (folder := Path(directory).absolute()).mkdir(parents=True, exist_ok=True)
            # TensorBoard reads files in the order of their names, which count whole seconds.
            suffix = f".{time.time_ns()}.{secrets.token_hex(4)}"
            self._file = event_file_writer.EventsWriter(str(folder / "events"), suffix)
        if purge_step is not None:
            start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._write(purge_step, session_log=start)

    def scalar(self, tag: str, value: Any, step: int) -> None:
        """Add the number `value` to the curve named `tag`, at `step`."""
        self._write(step, summary=self._make.scalar(tag, float(value)))

    def scalars(self, values: Mapping[str, Any], step: int) -> None:
        """Add a point at `step` to several curves. `values` maps each curve's tag to a number."""
        for tag, value in values.items():
            self.scalar(tag, value, step)

    def histogram(self, tag: str, values: Any, step: int, bins: int = 30) -> None:
        """Add a histogram named `tag` at `step`, of the finite `values`, with so many `bins`.

        The others are counted in the curve `<tag>/not_finite`, from the first time there are any.
        """
        array = _real(tag, values).ravel()
        finite = array[np.isfinite(array)]
        name = self._make.scalar(tag, 0).value[0].tag  # Without the characters that a tag bars.
        self._write(step, summary=self._make.histogram_raw(name, **_binned(finite, bins)))
        if len(finite) < len(array) or tag in self._not_finite:
            self._not_finite.add(tag)
            self.scalar(f"{tag}/not_finite", len(array) - len(finite), step)

    def image(self, tag: str, image: Any, step: int) -> None:
        """Add an `image` named `tag` at `step`.

        Its shape is `[height, width]`, or `[height, width, channels]` with 1, 3 or 4 channels.
        Integers run from 0 to 255, and floats and booleans from 0 to 1. A value beyond either end
        is shown as that end, and NaN as 0.
        """
        array = np.asarray(image)
        if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
            raise ValueError(
                f"The image {tag!r} has shape {array.shape}. It must be [height, width] or "
                "[height, width, channels], with 1, 3 or 4 channels and at least one pixel."
            )
        white = 255 if jnp.issubdtype(array.dtype, jnp.integer) else 1
        shares = np.nan_to_num(_real(tag, array)).clip(0, white) / white
        pixels = (255 * shares).round().astype(np.uint8)
        self._write(step, summary=self._make.image(tag, pixels, dataformats="HWC"[: array.ndim]))

    def text(self, tag: str, text: str, step: int) -> None:
        """Add the Markdown `text` under the name `tag`, at `step`."""
        self._write(step, summary=self._make.text(tag, text))

    def flush(self) -> None:
        """Put every event so far in the file."""
        with self._lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            if self._file is not None and not self._closed:
                self._file.flush()

    def close(self) -> None:
        """Flush, and close the file."""
        with self._lock:
            self.flush()
            if self._file is not None and not self._closed:
                self._file.close()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, step: int, **content: Any) -> None:
        with self._lock:
            if self._closed:
                raise ValueError("This SummaryWriter is closed. Open a new one.")
            if self._file is None:
                return
            self._file.write_event(self._event(wall_time=time.time(), step=int(step), **content))
            if not self._flush_secs:
                self.flush()
            elif self._timer is None:
                self._timer = threading.Timer(self._flush_secs, self.flush)
                self._timer.daemon = True
                self._timer.start()


def _real(tag: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind == "c":
        raise TypeError(f"The values of {tag!r} are complex. Pass `abs(values)`, or each part.")
    return array.astype(float)


def _binned(values: np.ndarray, bins: Any) -> dict[str, Any]:
    """The fields of a histogram. tensorboardX's own fails on no values, and on large equal ones."""
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    if isinstance(bins, int | np.integer):
        if bins < 1:
            raise ValueError(f"bins must be a positive integer, not {bins!r}.")
        bins = np.linspace(low, high, bins + 1)
    counts, edges = np.histogram(values, bins)
    return {
        "min": low,
        "max": high,
        "num": values.size,
        "sum": values.sum(),
        "sum_squares": values @ values,
        # Only right edges are stored, so an empty bucket stands before the first.
        "bucket_limits": edges.tolist(),
        "bucket_counts": [0, *counts.tolist()],
    }
