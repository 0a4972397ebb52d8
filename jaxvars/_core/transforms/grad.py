"""Gradients with respect to variables, and `record`, for derivatives of any other kind."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.marks import Mark, marked
from jaxvars._core.frames.staging import Staged, StagingFrame, Values, stage
from jaxvars._core.transforms.row_gradients import Tables, Use, uses_of
from jaxvars._core.variables.lookup import handle_for
from jaxvars._core.variables.roles import is_locked
from jaxvars._core.variables.variable import Variable, admit
from jaxvars._ir.program import Program
from jaxvars._ir.slicing import sources_of_first_output
from jaxvars._rewrites.order import (
    recomputes_too_early,
    sums_in_half,
    with_late_recomputation,
    with_wide_reads,
    with_wide_sums,
)
from jaxvars._support.collectives import varying
from jaxvars._support.convert import widened
from jaxvars._support.matching import selects
from jaxvars._support.spelling import did_you_mean
from jaxvars._support.trees import is_handle

VarList = Variable | str | Iterable[Variable | str] | Callable[[Variable], bool] | None

_FROZEN_BY_LORA = " What a LoRA has frozen stays so. To train it, start from `lora.merge(state)`."


def value_and_grad(
    fn: Callable[..., Any], var_list: VarList = None, has_aux: bool = False
) -> Callable[..., tuple[Any, dict[str, jax.Array]]]:
    """Wrap `fn` to return its result and the gradient for each trainable that it read, by name.

    `fn` may declare and write variables. Inside `strategy.run`, gradients are the replica's own.

    Args:
        fn: Returns a scalar loss, or `(loss, aux)` if `has_aux`.
        var_list: Which trainables: handles or names, a scope, a pattern or a predicate.
        has_aux: Whether `fn` returns a pair.

    >>> w = jv.variable(3.0, name="w")
    >>> loss, gradients = jv.value_and_grad(lambda x: x * w**2)(2.0)
    >>> float(loss), float(gradients["w"])
    (18.0, 12.0)
    """
    if isinstance(var_list, Iterator):
        var_list = list[Any](var_list)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, jax.Array]]:
        def run() -> tuple[Any, Values, Values]:
            result = differentiate(lambda: fn(*args, **kwargs), var_list, has_aux)
            _remember(result.staged, result.gradients)
            return result.out, result.gradients, result.overwritten

        out, gradients, overwritten = atomic(run)
        current_frame().keep_overwritten(overwritten)
        return out, gradients

    return call


def grad(
    fn: Callable[..., Any], var_list: VarList = None, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, but returns the gradients, or `(gradients, aux)` if `has_aux`."""
    with_value = value_and_grad(fn, var_list, has_aux)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        out, gradients = with_value(*args, **kwargs)
        return (gradients, out[1]) if has_aux else gradients

    return call


class Recording:
    """A call that has been made. Call this with other weights for the result it would have had.

    That is pure, so JAX may transform it: it writes nothing, and repeats the call's random draws.
    """

    def __init__(self, fn: Callable[[], Any]) -> None:
        self._frame = frame = current_frame()
        with frame.lock:
            self._staged = staged = stage(frame, fn)
            staged.create()
            read = staged.frame.record.reads
            self._values = staged.inputs([*staged.main.keys, *read])
            self._result, writes = staged(self._values)
            frame.keep_overwritten(staged.statistics())
            staged.commit(writes)

    @property
    def result(self) -> Any:
        """What the call returned."""
        return self._result

    def weights(self, var_list: VarList = None) -> dict[str, jax.Array]:
        """The trainables that the call read, as they were before it, as `var_list` selects."""
        names = select_trainables(self._frame, self._staged, var_list)
        _remember(self._staged, dict.fromkeys(names))
        return {name: self._values[name] for name in names}

    def __call__(self, weights: Mapping[str, Any]) -> Any:
        """What the call would have returned with these weights in place of its own."""
        for name in weights.keys() - self._values.keys():
            raise KeyError(f"The call did not read {name!r}.{did_you_mean(name, self._values)}")
        return self._staged.unflatten(self._program({**self._values, **weights}))[0]

    @functools.cached_property
    def _program(self) -> Program:
        main = self._staged.main
        return dataclasses.replace(main, jaxpr=with_wide_reads(main.jaxpr))


def record(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Recording:
    """Call `fn` once, with its writes, and keep it for higher derivatives or several losses.

    >>> w = jv.variable(2.0, name="w")
    >>> call = jv.record(lambda: w**3)
    >>> float(call.result), float(jax.hessian(call)(call.weights())["w"]["w"])
    (8.0, 12.0)
    """
    return Recording(lambda: fn(*args, **kwargs))


class Differentiated(NamedTuple):
    out: Any
    #: An array for each trainable, or `Rows` for those that were asked for as rows.
    gradients: dict[str, Any]
    #: The handle through which each differentiated variable was read.
    handles: dict[str, Variable]
    #: The function, whose first output is the loss.
    staged: Staged
    #: The values that the statistics which it wrote had before.
    overwritten: Values
    #: The loss at other values of the trainables. It makes no writes.
    loss_at: Callable[[Values], jax.Array]

    def feeds_loss(self) -> list[bool]:
        """For each output after the loss, whether the loss is computed from it."""
        return sources_of_first_output(self.staged.main.jaxpr)[1:]


#: Is asked about each trainable that is looked up, and says whether to give its gradient as rows.
AsRows = Callable[[Variable, Use], bool]


def differentiate(
    fn: Callable[[], Any],
    var_list: VarList,
    has_aux: bool,
    scale: jax.Array | None = None,
    as_rows: AsRows | None = None,
) -> Differentiated:
    """Call `fn`, and differentiate its loss times `scale`."""
    frame = current_frame()
    staged = stage(frame, lambda: check_loss(fn(), has_aux))
    handles = {name: _reads(staged)[name] for name in select_trainables(frame, staged, var_list)}
    staged.create()
    values = staged.inputs()
    uses = uses_of(staged, handles) if as_rows else {}
    by_rows = {name for name, use in uses.items() if as_rows and as_rows(handles[name], use)}
    tables = Tables(staged, by_rows)

    def scaled_loss(at: tuple[Values, list[jax.Array]]) -> tuple[jax.Array, Any]:
        outputs, found = tables.evaluate({**values, **at[0]}, at[1])
        loss = varying(outputs[0], frame.axis)
        return loss if scale is None else widened(loss) * scale, (outputs, found)

    gradient_fn = jax.grad(scaled_loss, has_aux=True)
    if recomputes_too_early(staged.main.jaxpr):
        gradient_fn = functools.partial(with_late_recomputation, gradient_fn)
    if sums_in_half(staged.main.jaxpr):
        gradient_fn = functools.partial(with_wide_sums, gradient_fn)
    whole = staged.inputs(name for name in handles if name not in by_rows)
    (gradients, of_offsets), (outputs, found) = gradient_fn((whole, tables.offsets()))
    gradients = {name: marked(Mark.PUSH, name, x) for name, x in gradients.items()}
    out, writes = staged.unflatten([marked(Mark.PUSH, "", outputs[0]), *outputs[1:]])
    overwritten = staged.statistics()
    staged.commit(writes)
    for name, gradient in gradients.items():
        if staged.spec(name).placement.per_replica and frame.axis is None:
            gradients[name] = gradient.sum(0)
    gradients.update(tables.gradients(found, of_offsets))

    def loss_at(at: Values) -> jax.Array:
        weights = {name: x.astype(handles[name].dtype) for name, x in at.items()}
        return staged.main({**values, **weights})[0]

    return Differentiated(
        out, dict(sorted(gradients.items())), handles, staged, overwritten, loss_at
    )


def check_loss(out: Any, has_aux: bool) -> Any:
    """`out`, if it is a scalar loss, or with `has_aux` a pair that starts with one."""
    if has_aux and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("With has_aux=True, the function must return a pair `(loss, aux)`.")
    loss = out[0] if has_aux else out
    if isinstance(loss, tuple | list | dict) or loss is None or jnp.shape(loss) != ():
        raise TypeError(
            f"A gradient needs a scalar loss, but the function returned {loss!r}. Reduce it, as "
            "with `.mean()`; to return more, return `(loss, aux)` and pass has_aux=True."
        )
    return out


def select_trainables(frame: Frame, staged: Staged, var_list: VarList) -> list[str]:
    """The names of the trainables to differentiate."""
    matches = _matcher(staged, var_list)
    read = _reads(staged)
    _check_nothing_captured(frame, staged, read, matches, var_list=var_list)
    # An adapter may have frozen a weight since this handle was made.
    locked = {name for name in read if is_locked(staged.spec(name))}
    trainables = [name for name, handle in read.items() if handle.trainable and name not in locked]
    names = [name for name in trainables if matches(read[name])]
    for name in names:
        if coding := staged.spec(name).coding:
            raise ValueError(
                f"{name!r} is declared as trainable, but is quantised as {coding.kind}, so it "
                "cannot train. Declare it under `quantize` everywhere. To train it, leave it out "
                "of `quantize`'s `match`, and convert any state with `init_from(state, key, ...)`."
            )
        if not jnp.issubdtype(read[name].dtype, jnp.inexact):
            raise TypeError(
                f"{name!r} is trainable, but {read[name].dtype} values have no gradient. Declare "
                "it with a float dtype, or with trainable=False."
            )
    if not names:
        which = "" if var_list is None else f" that var_list={var_list!r} matches"
        raise ValueError(
            f"There is nothing to differentiate: the function read no trainable{which}. It read "
            f"these trainables: {trainables}. Variables must be read inside the function."
            + (_FROZEN_BY_LORA if locked else "")
        )
    return names


def _remember(staged: Staged, gradients: Mapping[str, Any]) -> None:
    """Keep the loss for an optimizer that sums the replicas' gradients."""
    if isinstance(frame := staged.frame.parent, StagingFrame) and frame.axis is not None:
        for name, gradient in gradients.items():
            frame.differentiated.setdefault(name, []).append((staged, gradient))


def _reads(staged: Staged) -> dict[str, Variable]:
    return cast(dict[str, Variable], staged.frame.record.reads)


def _matcher(staged: Staged, var_list: VarList) -> Callable[[Variable], bool]:
    if var_list is None:
        return lambda variable: True
    if isinstance(var_list, str):
        return lambda variable: selects(var_list, variable.name)
    if callable(var_list):
        return var_list
    names, patterns = set(), []
    entries: Any = [var_list] if is_handle(var_list) else var_list
    for entry in entries:
        if isinstance(entry, Variable):
            admit(entry, staged.frame)
        elif not (isinstance(entry, str) or is_handle(entry)):
            raise TypeError(f"var_list holds handles or names, not {type(entry).__name__} values.")
        elif isinstance(entry, str) and "*" in entry:
            if not any(selects(entry, name) for name in staged.frame.known()):
                raise ValueError(
                    f"var_list has the pattern {entry!r}, which matches no variable. A pattern "
                    "must fit the whole name. Correct it, or leave it out."
                )
            patterns.append(entry)
        elif isinstance(entry, str) and staged.frame.find(entry) is None:
            hint = did_you_mean(entry, (spec.name for spec in staged.frame.specs()))
            raise ValueError(f"var_list names {entry!r}, but there is no such variable.{hint}")
        names.add(entry if isinstance(entry, str) else entry.name)
    return lambda v: v.name in names or any(selects(pattern, v.name) for pattern in patterns)


def _check_nothing_captured(
    frame: Frame,
    staged: Staged,
    read: dict[str, Variable],
    matches: Callable[[Variable], bool],
    *,
    var_list: VarList,
) -> None:
    """Refuse a trainable that reaches the function as a value, for it would get no gradient."""
    atoms = (atom for eqn in staged.main.jaxpr.eqns for atom in eqn.invars)
    captured = {id(atom.val) for atom in atoms if isinstance(atom, Literal)}
    captured.update(map(id, staged.main.consts))
    listed = not (var_list is None or isinstance(var_list, str) or callable(var_list))
    for outer in frame.lineage():
        # A variable that var_list asks for must not be read only outside. But a store remembers
        # reads from long ago, so there this applies only to the variables that are listed by name.
        named = listed or (var_list is not None and not outer.eager)
        for name, references in list(outer.returned_values.items()):
            is_captured = any(id(reference()) in captured for reference in references)
            if (is_captured or (named and name not in read)) and matches(handle_for(name)):
                raise ValueError(
                    f"{name!r} was read before the differentiated function, which then sees a "
                    "constant and gives it no gradient. Read it inside the function. If a constant "
                    "is meant, leave it out of var_list or capture `jnp.copy(value)`."
                )
