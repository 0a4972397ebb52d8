"""Frames: where handles find their values."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh

from jaxvars._core.specs.spec import Spec, check_same_replicas, check_same_variable
from jaxvars._core.support.errors import did_you_mean

if TYPE_CHECKING:
    from jaxvars._core.frames.staging import Staged
    from jaxvars._core.variables.variable import Variable

with jax.core.eval_context():
    #: The trace state of plain Python, outside every JAX transformation.
    UNTRACED = get_opaque_trace_state()


def is_untraced() -> bool:
    return get_opaque_trace_state() == UNTRACED


class Frame(abc.ABC):
    """The values of variables, as one store or one running transformation sees them.

    A *stored* value has a leading axis of copies if the variable is per-replica, except in
    replicated code, which sees its own copy. An *initial* value always has the declared shape.
    """

    parent: Frame | None = None
    #: Whether this is a store, whose declarations and writes take effect at once.
    eager = False
    #: Identifies the store behind this frame's variables. None under `init` and `apply`.
    home: Any = None
    #: In replicated code: the mapped axis and, under `strategy.run`, the strategy's devices.
    axis: str | None = None
    mesh: Mesh | None = None
    #: If writes are refused here: why, and what to do instead.
    read_only: str | None = None
    #: Whether this trace serves one eager call, and the next call will be traced anew.
    once = False
    lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    def __init__(self) -> None:
        self.root: Frame = self
        self.trace = get_opaque_trace_state()
        #: Facts about the running call, keyed by (kind, subject). A staged frame passes its own
        #: to its parent when it succeeds.
        self.notes: dict[tuple[str, Any], Any] = {}
        #: The names of the variables that declarations in this very frame created, in order.
        self.births: list[str] = []
        #: The values that users read from each trainable since this frame last wrote it.
        self.lent: dict[str, list[weakref.ref[jax.Array]]] = {}
        #: The values that a model's statistics had before the functions that were differentiated
        #: since the last update wrote them. If loss scaling skips the next, it falls back on these.
        self.overwritten: dict[str, jax.Array] = {}
        #: In replicated code: the last of those functions, and the names of its trainables.
        self.differentiated: tuple[Staged, list[str]] | None = None
        #: In a root frame: stored values, by name, that new variables take in place of their own.
        #: A supply that gives None has none for that declaration, and is dropped.
        self.supplies: dict[str, Callable[[Spec], Any]] = {}

    @abc.abstractmethod
    def find(self, name: str) -> Spec | None:
        """The spec of the variable of this name, if there is one."""

    @abc.abstractmethod
    def specs(self) -> Iterable[Spec]:
        """The specs of all variables."""

    @abc.abstractmethod
    def get(self, name: str) -> jax.Array:
        """A variable's stored value."""

    @abc.abstractmethod
    def put(self, name: str, value: jax.Array, line: str = "") -> None:
        """Replace a variable's stored value. `line` is where the user wrote it."""

    @abc.abstractmethod
    def initial(self, name: str) -> jax.Array:
        """A variable's value at the start of the outermost call: replica 0's, if they differ."""

    @abc.abstractmethod
    def create(self, spec: Spec, value: jax.Array) -> None:
        """Add a variable, all of whose copies start at `value`."""

    def put_initial(self, name: str, value: jax.Array) -> None:  # noqa: B027
        """Replace the initial value of a variable that this call creates; ignore any other."""

    def refuse_creation(self, name: str, *, unnamed: bool = False) -> None:  # noqa: B027
        """Raise if this root frame cannot gain variables."""

    def admit(self, variable: Variable, frame: Frame) -> None:  # noqa: B027
        """Called on the root when `frame` uses a handle."""

    def redeclare(self, spec: Spec) -> None:  # noqa: B027
        """Called on the root when a variable that exists is declared."""

    def given(self, spec: Spec) -> jax.Array | None:
        """The initial value that the caller gave this root frame for a new variable."""
        if spec.name not in self.supplies:
            return None
        with jax.ensure_compile_time_eval():
            if (stored := self.supplies[spec.name](spec)) is not None:
                return first_copy(spec, stored)
        del self.supplies[spec.name]
        return None

    def seed(self) -> jax.Array:
        """The key from which a root frame's initial values are drawn."""
        return jax.random.key(0)

    def either(self, now: jax.Array, start: jax.Array) -> jax.Array:
        """`now`, except that initial values derived from the result are derived from `start`."""
        return now

    def execute(self, staged: Staged) -> Any:
        """Create what a function staged in this frame declared, run it, and keep its writes."""
        staged.create()
        out, writes = staged(staged.inputs())
        staged.commit(writes)
        return out

    def remember(self, overwritten: dict[str, jax.Array]) -> None:
        """Add to `overwritten`, in which the oldest value of a statistic stays."""
        self.overwritten = {**overwritten, **self.overwritten}

    def absorb(self, notes: dict[tuple[str, Any], Any]) -> None:
        """Take over the notes of a staged frame that succeeded."""
        for key, note in notes.items():
            self.note(*key, note)

    def note(self, kind: str, subject: Any, note: Any) -> None:
        """Record a fact about the running call."""
        # Once a call has read a variable as trainable, a frozen handle does not undo that.
        if kind != "read" or note.trainable or (kind, subject) not in self.notes:
            self.notes[kind, subject] = note

    def recall(self, kind: str, subject: Any) -> Any:
        """The innermost note on a subject, or None."""
        for frame in self.lineage():
            if (kind, subject) in frame.notes:
                return frame.notes[kind, subject]
        return None

    def lineage(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def is_current(self) -> bool:
        """Whether no raw JAX transformation stands between here and the root."""
        return get_opaque_trace_state() == self.trace

    def check_trace(self, name: str) -> None:
        """Refuse to use a variable behind the back of a raw JAX transformation."""
        if not self.is_current():
            raise RuntimeError(
                f"{name!r} is used inside a raw JAX transformation (jit, grad, vmap, lax.scan, "
                "lax.cond, checkpoint, a custom derivative), which would cache a stale value or "
                "lose a write. Read it outside and pass the value in, or use jv.function, jv.grad, "
                "jv.vmap, jv.scan, jv.cond, jv.while_loop or jv.remat."
            )

    def require(self, name: str) -> Spec:
        """The spec of a variable that must exist, and be usable here."""
        self.check_trace(name)
        spec = self.find(name)
        if spec is None:
            self.root.refuse_creation(name)
            hint = did_you_mean(name, (other.name for other in self.specs()))
            raise ValueError(
                f"There is no variable {name!r} here: it has not been declared yet, or the call "
                f"that declared it failed or belonged to another `init`.{hint}"
            )
        if spec.mesh is not None and self.mesh is not None:
            check_same_replicas(spec, self.mesh)
        return spec

    def resolve(self, variable: Variable) -> Spec:
        """The spec of the variable that a handle stands for."""
        self.check_trace(variable.name)
        self.root.admit(variable, self)
        spec = self.require(variable.name)
        if spec is not variable._spec:
            check_same_variable(spec, variable._spec)
        self.note("handle", spec.name, variable)
        return spec


def first_copy(spec: Spec, stored: jax.Array) -> jax.Array:
    return stored[0] if spec.per_replica else stored


def all_copies(spec: Spec, value: jax.Array) -> jax.Array:
    return jnp.broadcast_to(value, spec.stored_shape) if spec.per_replica else value
