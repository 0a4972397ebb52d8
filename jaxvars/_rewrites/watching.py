"""Catching each call of a custom derivative while a function is being staged.

The finished trace would come too late. In a Python loop, the name that a rule closes over has
another value by then.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, linear_util

from jaxvars._ir.relay import Relay
from jaxvars._rewrites import custom_rules
from jaxvars._rewrites.custom_rules import Reachable


@contextlib.contextmanager
def watching_rules(arguments: Any, outer: Reachable) -> Iterator[Reachable]:
    """Within this, rules get what they close over as operands. Gives the tracers seen so far.

    Args:
        arguments: Those of the function that is being traced.
        outer: The tracers that the enclosing traces have seen.
    """
    watcher = _Watcher(outer)
    try:
        watcher.returned(jax.tree.leaves(arguments))
        with core.set_current_trace(watcher):
            yield watcher.reachable
    finally:
        watcher.seen.clear()  # Or JAX would report them as leaked.


class _Watcher(Relay):
    """Notes the tracers that go by, as nothing else tells them from those of a finished trace."""

    def __init__(self, outer: Reachable) -> None:
        super().__init__()
        self.seen: dict[int, Any] = {}
        self.reachable = collections.ChainMap(self.seen, outer)  # type: ignore[arg-type]

    def returned(self, results: Any) -> Any:
        for x in results if isinstance(results, list | tuple) else (results,):
            if isinstance(x, jax.core.Tracer):
                self.seen[id(x)] = x
        return results

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        self.returned(args)
        if params and custom_rules.may_close_over(primitive, params, self.reachable):
            return self._closed(lambda: primitive.bind(*args, **params))
        return super().process_primitive(primitive, args, params)

    def process_custom_jvp_call(
        self, call: Any, fun: Any, jvp: Any, args: Any, /, **params: Any
    ) -> Any:
        if custom_rules.is_from_jax_nn(fun):
            return super().process_custom_jvp_call(call, fun, jvp, args, **params)
        results = self._closed(lambda: call.bind(*args, subfuns=(fun, jvp), **params))
        _forget_run(jvp)
        return results

    def process_custom_vjp_call(
        self, call: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any
    ) -> Any:
        results = self._closed(lambda: call.bind(*args, subfuns=(fun, fwd, bwd), **params))
        _forget_run(fun if _has_run(fwd) else fwd)  # `bwd` needs what `fwd` has told.
        return results

    def _closed(self, operation: Callable[[], Sequence[Any]]) -> list[Any]:
        with core.set_current_trace(self.parent_trace):
            trace = jax.make_jaxpr(operation)()
            self.returned(trace.consts)
            results = custom_rules.evaluate(trace, (), self.reachable)
            # A constant result comes back as the NumPy value that the trace recorded.
            results = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in results]
        return self.returned(results)


def _has_run(fn: linear_util.WrappedFun) -> bool:
    try:
        _ = [store.val for store in fn.stores if store is not None]
    except linear_util.StoreException:
        return False
    return True


def _forget_run(fn: linear_util.WrappedFun) -> None:
    """JAX reads the structure of the results from the function or its rule. Only one may tell."""
    for store in fn.stores:
        if store is not None:
            store.reset()
