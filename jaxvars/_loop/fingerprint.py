"""What a checkpoint keeps of its run, so that no other run is taken for its continuation."""

import importlib.metadata
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

import jaxvars._api as jv
from jaxvars._core.state.state import layout_of
from jaxvars._distribute.strategy import Strategy
from jaxvars._ir.reasons import Saving, listening
from jaxvars._ir.walk import all_equations, aval
from jaxvars._loop.probe import Probe, differ, made_up, setting
from jaxvars._loop.stepper import Stepper
from jaxvars._support.reported import ConfigError

#: The key of a checkpoint's metadata that holds it. A checkpoint need not have one.
KEY = "fingerprint"


class AnotherRun(ConfigError):
    """A folder holds a run of another model, or on other rows. Nothing in it was changed."""

    def __init__(self, folder: Path, why: str, details: str = "") -> None:
        super().__init__(folder, why, details)
        self.folder, self.why, self.details = folder, why, details

    def __str__(self) -> str:
        return (
            f"{self.folder} holds a run that this one cannot continue: {self.why}. Undo the "
            "change, or choose another folder. A run there can start from these weights, with "
            f"`init`.{self.details}"
        )


class Fingerprint:
    """Describes a run of `steps` steps, and compares it with the one that `saved` describes."""

    def __init__(
        self, stepper: Stepper, state: jv.State, steps: int, seed: int, saved: Mapping[str, Any]
    ) -> None:
        self._saved, self._replicas = saved, stepper.strategy.num_replicas_in_sync
        with listening() as heard:
            feed, trace = stepper.feed, stepper.trace(state).jaxpr
        savings = [(x.what, x.times) for x in heard if isinstance(x, Saving)]
        #: What a run may change as it goes, but which has no effect once it has finished.
        self._recipe: dict[str, Any] = {
            "steps": steps,
            "settings": {"seed": int(seed), **feed.settings()},
            "surroundings": _surroundings(trace, state, stepper.strategy, savings),
            **_digests(trace),
        }
        # A step may suit only the shapes that it trains on, so the first run decides them.
        self._share = -(-feed.batch_size // self._replicas)
        rows = feed.sample(saved.get("count", self._share))
        leaves, tree = jax.tree.flatten(rows)
        self._count, self._shapes = len(leaves[0]), [list(x.shape) for x in leaves]
        if feed.is_fixed:
            # Labels are parted from their features. A loss near zero would be mostly rounding.
            leaves = [np.roll(x, number, 0) for number, x in enumerate(leaves)]
        else:
            if list(map(len, saved.get("shapes", ()))) == list(map(len, self._shapes)):
                self._shapes = saved["shapes"]
            pairs = enumerate(zip(leaves, self._shapes, strict=True))
            leaves = [made_up(shape, x.dtype, number) for number, (x, shape) in pairs]
        arguments = (jax.tree.unflatten(tree, leaves), np.ones(self._count, bool))
        self._probe = Probe(stepper.loss, arguments, stepper.strategy)
        self._feed = feed
        # This compiles it, which a checkpoint that a signal asks for could not wait for.
        self._loss_at_start = self._probe(state)

    def of(self, state: jv.State) -> dict[str, Any]:
        """JSON data for the checkpoint of `state`."""
        if not (loss := self._probe(state)):
            warnings.warn(
                "The step fails on a sample of rows, so this checkpoint cannot tell whether the "
                "model has changed when the run resumes.",
                stacklevel=1,
            )
        return {
            "loss": loss,
            "count": self._count,
            "shapes": self._shapes,
            "is_fixed": self._feed.is_fixed,
            "replicas": self._replicas,
            "rows": self._feed.seen(),
            **self._recipe,
        }

    def change(self, *, trains: bool) -> str | None:
        """Why this is not the run that was saved, if it is not. It has the same rows."""
        saved, now = self._saved, self._recipe
        if not saved:
            return None
        is_comparable = (saved["shapes"], saved["is_fixed"]) == (self._shapes, self._feed.is_fixed)
        ratio = self._replicas / saved["replicas"]
        if self._loss_at_start is None:  # The step may suit only its new number of rows.
            is_comparable = is_comparable and (self._count, ratio) == (self._share, 1)
        if is_comparable and differ(saved["loss"], self._loss_at_start, ratio):
            how = "the saved weights give another loss"
            how = how if self._loss_at_start else "it fails on a sample of rows that it once took"
            return f"the model or its loss has changed, as {how}"
        if trains:
            return None
        for name, value in now["settings"].items():
            if (old := saved["settings"].get(name, value)) != value:
                return f"it has finished, and its {name} was {old} but is now {value}"
        changed = {key for key, value in now.items() if saved.get(key) != value}
        if "operations" in changed and changed.isdisjoint({"steps", "surroundings"}):
            return "it has finished, and its step has other operations, as with another optimizer"
        if "numbers" in changed and changed.isdisjoint({"steps", "operations"}):
            return "it has finished, and a number in its step has changed, such as a learning rate"
        return None


def _surroundings(
    trace: core.ClosedJaxpr, state: jv.State, strategy: Strategy, savings: list[Any]
) -> int:
    """A checksum of what decides the operations of a step, besides the user's code."""
    layout = layout_of(state)
    facts = [
        setting(strategy),
        importlib.metadata.version("optax"),
        type(strategy).__name__,
        jax.process_count(),
        layout.mesh and dict(layout.mesh.shape),
        [(name, str(spec.placement)) for name, spec in layout.specs.items()],
        [str(x) for x in trace.in_avals],  # A stream's first batch may have any shape.
        *savings,  # They depend on how much memory is free.
    ]
    return zlib.crc32(repr(facts).encode())


def _digests(trace: core.ClosedJaxpr) -> dict[str, int]:
    """Checksums of the operations of a step, and of the numbers that they are given.

    The first also changes with the `_surroundings`, and the second with the first.
    """
    operations, scalars = [], [x for x in trace.consts if not np.ndim(x)]
    for eqn in all_equations(trace.jaxpr):
        operations.append((eqn.primitive.name, [getattr(aval(x), "shape", 0) for x in eqn.outvars]))
        scalars += [x.val for x in eqn.invars if isinstance(x, core.Literal) and not np.ndim(x.val)]
    numeric = (x for x in scalars if jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.number))
    numbers = [f"{complex(np.asarray(x)):.6g}" for x in numeric]
    texts = {"operations": repr(operations), "numbers": repr(numbers)}
    return {name: zlib.crc32(text.encode()) for name, text in texts.items()}
