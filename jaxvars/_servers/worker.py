"""A worker: it pulls, computes and pushes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxvars._core.frames.naming import STREAM
from jaxvars._servers.ledger import Attempt
from jaxvars._servers.portable import untyped
from jaxvars._servers.programs import Work
from jaxvars._servers.server import Arrays, Servers
from jaxvars._servers.tracing import argument_key
from jaxvars._support.convert import check_fits
from jaxvars._support.trees import is_data

Data = Callable[[int], Callable[[int], Any]]


class Worker:
    def open(self, data: Data, index: int) -> None:
        self._arguments_of, self._drawn = data(index), dict[int, Any]()
        if not callable(self._arguments_of):
            raise TypeError(
                f"`data({index})` must return a function from a step's number to its arguments, "
                f"not a {type(self._arguments_of).__name__}."
            )

    def example(self, step: int) -> Any:
        """The types of a step's arguments. They are kept for that step, and not drawn again."""
        args = self._drawn[step] = self._draw(step)
        return jax.eval_shape(lambda args: args, args)

    def load(self, work: Work, servers: Servers, example: Any, own: Arrays) -> None:
        work.compute.check_runs_here()
        self._work, self._servers, self._form = work, servers, _form(example)
        self._own = self._own_before = own
        self._constants: dict[str, Any] = {}
        self._was_rare = False

    def step(self, attempt: Attempt, stream: np.ndarray | None) -> list[np.ndarray]:
        """Push an attempt's messages, and return the step's flat results."""
        work = self._work
        values = {**self._arguments(attempt.step), **self._own, STREAM: stream}
        ids = jax.device_get(work.find_ids(values)) if work.find_ids else {}
        skipped = frozenset() if self._was_rare else work.rare.intersection(work.pulls)
        unknown = [name for name in work.constants if name not in self._constants]
        names = [*unknown, *(name for name in work.pulls if name not in skipped)]
        pulled = self._servers.pull(attempt.log, dict.fromkeys(names) | ids)
        self._constants.update({name: jax.device_put(pulled.pop(name)) for name in unknown})
        values |= self._constants | pulled | {name: work.compute.zeros(name) for name in skipped}
        results, own, messages, is_rare = work.compute(values)
        if skipped and is_rare:  # The step is pure, so it can simply be computed again.
            values |= self._servers.pull(attempt.log, dict.fromkeys(skipped))
            results, own, messages, is_rare = work.compute(values)
        self._was_rare = bool(is_rare)
        sent = {
            k: np.asarray(x) for k, x in messages.items() if self._was_rare or k not in work.rare
        }
        pushes = [{key: sent[key] for key in keys if key in sent} for keys in work.pushes]
        self._servers.push(attempt.ticket, pushes)
        self._own_before, self._own = self._own, self._own | own
        return list(map(np.array, results))

    def undo(self) -> None:
        """Take back the last step's writes to its own variables, since it was not committed."""
        self._own = self._own_before

    def own(self) -> Arrays:
        return jax.device_get(self._own)

    def _arguments(self, step: int) -> dict[str, Any]:
        args = self._drawn.pop(step) if step in self._drawn else self._draw(step)
        if (form := _form(args)) != self._form:
            was, now = (jax.tree.unflatten(*x) for x in (self._form, form))
            raise ValueError(
                f"The arguments of step {step} are {now}, but the step was traced for "
                f"{was}. Give every step the same types. Pad a short batch, and pass a mask."
            )
        leaves = {argument_key(i): x for i, x in enumerate(jax.tree.leaves(untyped(args)))}
        return {key: check_fits(x) for key, x in leaves.items() if key in self._work.compute.inputs}

    def _draw(self, step: int) -> tuple[Any, ...]:
        args = self._arguments_of(step)
        if not isinstance(args, tuple | list) or not all(map(is_data, jax.tree.leaves(args))):
            raise TypeError(
                f"The arguments of step {step} must be a tuple of arrays, numbers or pytrees of "
                f"them, not {args!r:.80}. For one argument, return `(x,)`."
            )
        return tuple(args)


def _form(args: Any) -> tuple[Any, list[str]]:
    leaves, treedef = jax.tree.flatten(args)
    return treedef, [f"{jax.dtypes.result_type(x)}{list(np.shape(x))}" for x in leaves]
