"""The current frame and the open scopes, local to a thread or an asyncio task."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jax.sharding import Mesh

from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.naming import Settings
from jaxvars._core.specs.operations import IndexObserver

Creator = Callable[..., Any]


@dataclasses.dataclass(frozen=True, slots=True)
class Context:
    """Everything ambient. A scope replaces it with a changed copy, and later puts it back."""

    #: None outside any store or transformation, where the default store applies.
    frame: Frame | None = None

    #: Prefixes, each empty or ending in a slash, for `variable` and for `get_variable`.
    name_scope: str = ""
    variable_scope: str = ""
    #: How often each variable scope was opened inside the current one. None at the top.
    opened: dict[str, int] | None = None
    #: Those of the innermost variable scope. None at the top, where the root frame has them.
    settings: Settings | None = None
    #: Whether names get no suffix, even in eager code.
    exact_names: bool = False
    #: Whether a name may be declared again, and then means the same variable.
    sharing: bool = False
    #: Describes the template that is being called again, which may not add trainables.
    repeated_template: str | None = None
    #: The creators of the open creator scopes, outermost first.
    creators: tuple[Creator, ...] = ()
    #: What the open creators want checked once they have seen the whole model, as an ordered set.
    creator_checks: dict[Callable[[Frame], None], None] | None = None
    #: For a creator that must know what the outer ones declare: the list that gets the names.
    declared: list[str] | None = None

    #: Gives the variable that is read in place of another, or None. Both are then read-only.
    stand_in: Callable[[Any], Any] | None = None

    #: Whether a step is traced only for a report on it, and will not run.
    reporting: bool = False
    #: For `jv.debug.check_indices`: sees the indices of scatters, and calls each staged function.
    on_indices: IndexObserver | None = None
    #: Is shown each lookup in a quantised table, which no later trace reveals.
    on_coded_lookup: Callable[..., None] | None = None
    call_staged: Callable[..., Any] | None = None

    #: The frame in which `init_scope` or an initial-value callable was entered.
    initializing: Frame | None = None
    #: Where `next_key` draws from inside an initial-value callable.
    initial_keys: Iterator[Any] | None = None

    #: The strategy whose scope is open, and its devices, on which new variables are placed.
    strategy: Any = None
    mesh: Mesh | None = None
    #: Whether replicated code has stepped into cross-replica context, as in `merge_call`.
    merging: bool = False
    #: If the step is being traced for parameter servers, the number of their workers.
    workers: int = 0
    #: The variable that those declared here stay with.
    beside: str | None = None

    def fingerprint(self) -> tuple[Any, ...]:
        """What a trace made in this context depends on."""
        naming = (self.name_scope, self.variable_scope, self.sharing)
        hooks = (self.creators, self.stand_in, self.on_indices)
        placing = (self.strategy, self.merging, self.workers)
        return (*naming, *hooks, self.repeated_template, *placing)


@dataclasses.dataclass(slots=True, eq=False)
class _Entry:
    context: Context
    label: str
    outer: _Entry | None
    left: bool = False


_TOP = _Entry(Context(), "no scope", None)
_CURRENT = contextvars.ContextVar("jaxvars_context", default=_TOP)


def current() -> Context:
    return _CURRENT.get().context


@contextlib.contextmanager
def scope(label: str, base: Context | None = None, /, **changes: Any) -> Iterator[None]:
    """Run a block with `changes` made to `base`, which defaults to the current context."""
    outer = _CURRENT.get()
    entry = _Entry(dataclasses.replace(base or outer.context, **changes), label, outer)
    _CURRENT.set(entry)
    try:
        yield
    except GeneratorExit:
        # Collected without being left, as after a bare `__enter__()`: the scope stays open.
        raise
    except BaseException:
        _unwind(entry)
        raise
    innermost = _CURRENT.get()
    if innermost is not entry:
        entry.left = True
        raise RuntimeError(
            f"Scopes were left out of order: {label} ended while {innermost.label} was the "
            "innermost. Leave scopes in the reverse order of entry, in the thread that entered."
        )
    _unwind(entry)


def _unwind(entry: _Entry) -> None:
    outer = entry.outer
    while outer is not None and outer.left:
        outer = outer.outer
    _CURRENT.set(outer or _TOP)
