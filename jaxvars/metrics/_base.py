"""What all metrics share, and the base class of those that keep totals."""

import abc
import inspect
import operator
import re
from collections.abc import Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._api import Owner, State, Variable
from jaxvars._inner import (
    atomic,
    exists,
    handle_for,
    layout_of,
    library_variable,
    resolve,
    row_weights,
    spec_in,
)
from jaxvars._support.convert import (
    as_array,
    as_floats,
    canonical_dtype,
    convert,
    is_traced,
    widened,
)
from jaxvars._support.promotion import usual_promotion
from jaxvars.metrics import _totals


class Streaming(abc.ABC):
    """Keeps the variables `<name>/<field>`, one copy per replica, which start at zero."""

    def __init__(self, name: str | None = None) -> None:
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__.lstrip("_"))
        self._owner = Owner(name, words.lower(), "metric")
        self._name = self._owner.name

    @property
    def name(self) -> str:
        """The prefix of its variables."""
        return self._name

    @abc.abstractmethod
    def result(self, state: State | None = None) -> Any:
        """The metric over all replicas since the last reset, in `state` or else right here."""

    @overload
    def reset(self, state: State) -> State: ...
    @overload
    def reset(self, state: None = None) -> None: ...
    def reset(self, state: State | None = None) -> State | None:
        """Start again. Given a state, this returns the new one and changes nothing."""
        if state is not None:
            specs = [spec_in(state, name) for name in self._names(state)]
            return state.replace({spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs})

        def zero() -> None:
            for variable in map(handle_for, self._names(None)):
                variable.assign(jnp.zeros(variable.shape, variable.dtype))

        atomic(zero)
        return None

    @abc.abstractmethod
    def _fields(self) -> Sequence[str]: ...

    def _declare(
        self, field: str, shape: tuple[int, ...], dtype: Any, aggregation: str
    ) -> Variable:
        self._owner.claim()
        modes: Any = {"synchronization": "on_read", "aggregation": aggregation}
        name = f"{self._name}/{field}"
        return library_variable(name, shape, dtype, collections=("local", "metric"), **modes)

    def _array(self, value: Any) -> jax.Array:
        array = as_array(value, self._name)
        return convert(array, canonical_dtype(array.dtype), self._name)

    def _names(self, state: State | None) -> list[str]:
        """The names of the fields' variables. There are none before the first update."""
        self._owner.check(state)
        names = [f"{self._name}/{field}" for field in self._fields()]
        if state is None:
            return names if exists(names[0]) else []
        if names[0] not in state:
            raise KeyError(
                f"The state has no metric {self._name!r}. Pass the state of the function that "
                "updates it, or add it to this one with `init_from(state, key, ...)`."
            )
        return names

    def _stacks(self, state: State | None) -> int:
        """How many axes of lanes or layers its variables have here."""
        names = self._names(state)[:1]
        specs = (resolve(handle_for(x))[1] if state is None else spec_in(state, x) for x in names)
        return sum(len(spec.placement.stacks) for spec in specs)

    def _read(self, state: State | None) -> list[jax.Array]:
        names = self._names(state)
        return [handle_for(n).read_aggregated() if state is None else state[n] for n in names]


class Metric(Streaming):
    """The base class of metrics that are a function of totals. A subclass defines two methods.

    `measure` takes the arguments of `update`, with `weights` broadcast to the shape of the first,
    and returns what the batch adds to each total. `compute` takes the totals by name. Unless the
    weights are floats, `measure` is traced twice, with floats and with integers, for exact counts.

    >>> class MeanAbsoluteError(jv.metrics.Metric):
    ...     def measure(self, labels, predictions, weights):
    ...         return {"error": (weights * abs(labels - predictions)).sum(), "rows": weights.sum()}
    ...     def compute(self, error, rows):
    ...         return error / rows
    >>> metric = MeanAbsoluteError()
    >>> metric.update([1.0, 2.0], [1.0, 5.0])
    >>> metric.name, float(metric.result())
    ('mean_absolute_error', 1.5)
    """

    def measure(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """What a batch adds to each total, by name."""
        raise NotImplementedError(f"{type(self).__name__} must define `measure`.")

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        """The metric, from its totals."""
        raise NotImplementedError(f"{type(self).__name__} must define `compute`.")

    @usual_promotion()
    def update(self, *args: Any, **kwargs: Any) -> None:
        """Add a batch: the metric's inputs, then optional `weights`. It needs no collective.

        A weight covers one value or one row. Values of weight 0 are ignored, even if NaN.
        """
        bound = inspect.signature(self.measure).bind_partial(*args, **kwargs).arguments
        weights = bound.pop("weights", None)
        atomic(lambda: self._add({name: self._array(x) for name, x in bound.items()}, weights))

    @usual_promotion()
    def result(self, state: State | None = None) -> Any:
        """The metric over all replicas since the last reset, in `state` or else right here.

        It is computed in NumPy float64, or in float32 under a trace. If each lane of a `vmap` or
        layer of a `scan_layers` has its own totals, the result has a row for each.
        """
        if state is not None and (members := _members(state)):
            return _stacked([self.result(member) for member in members])
        return self._computed(self._read(state), self._stacks(state))

    def _computed(self, parts: list[jax.Array], stacks: int) -> Any:
        if stacks:
            return _stacked([self._computed(list(x), stacks - 1) for x in zip(*parts, strict=True)])
        fields, totals = self._fields(), list(map(_totals.value, parts))
        totals = totals or [np.zeros(self._shape_of(field))[()] for field in fields]
        return self.compute(**dict(zip(fields, totals, strict=True)))

    def _fields(self) -> Sequence[str]:
        return list(inspect.signature(self.compute).parameters)

    def _shape_of(self, field: str) -> tuple[int, ...]:
        """The shape of a total, for the result before any update."""
        return ()

    def _weight_shape(self, first: jax.Array) -> tuple[int, ...]:
        return first.shape

    def _add(self, inputs: dict[str, jax.Array], weights: Any) -> None:
        if not inputs:
            raise TypeError(f"`update` of {self._name!r} needs a batch of values.")
        shape = self._weight_shape(next(iter(inputs.values())))
        weights = as_array(True if weights is None else weights, self._name)
        # Both are cast on the host if they are there, where a weight may be too large for int32.
        floats = row_weights(as_floats(weights), shape)
        inputs = {
            name: _blanked(_at_least_32_bits(array), floats) for name, array in inputs.items()
        }
        wrapped = rounded = self.measure(**inputs, weights=floats)
        if not jnp.issubdtype(weights.dtype, jnp.inexact):
            integers = row_weights(jnp.asarray(weights.astype(np.int32)), shape)
            wrapped = self.measure(**inputs, weights=integers)
        if set(rounded) != set(self._fields()):
            raise TypeError(
                f"{type(self).__name__}.measure returns the totals {sorted(rounded)}, but its "
                f"`compute` takes {sorted(self._fields())}. They must be the same."
            )
        for field in rounded:
            amount, exact = jnp.asarray(rounded[field]), jnp.asarray(wrapped[field])
            if jnp.issubdtype(exact.dtype, jnp.inexact):
                parts = _totals.from_float(amount)
            else:
                parts = _totals.from_integer(exact, amount)
            total = self._declare(field, parts.shape, parts.dtype, "sum")
            total.assign(_totals.add(total.read_value(), parts))


def _stacked(results: list[Any]) -> Any:
    return jnp.stack(results) if is_traced(results[0]) else np.stack(results)


def _members(state: State) -> list[State]:
    """The states stacked in one that has a leading axis, as `jax.vmap` makes it."""
    blocks, arrays = layout_of(state).blocks, jax.tree.leaves(state)
    if not blocks or arrays[0].ndim == len(blocks[0].shape):
        return []
    return [jax.tree.map(operator.itemgetter(i), state) for i in range(len(arrays[0]))]


def _at_least_32_bits(array: jax.Array) -> jax.Array:
    """So that a difference of bytes does not wrap, and a square of half floats does not round."""
    is_short = jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.itemsize < 4
    return array.astype(jnp.int32) if is_short else widened(array)


def _blanked(array: jax.Array, weights: jax.Array) -> jax.Array:
    """`array` with zeros where the weight is 0, since 0 * NaN would be NaN."""
    if array.shape[: weights.ndim] != weights.shape:
        return array
    ignored = (weights == 0).reshape(*weights.shape, *[1] * (array.ndim - weights.ndim))
    return jnp.where(ignored, jnp.zeros_like(array), array)


def ratio(numerator: Any, denominator: Any) -> Any:
    """The quotient, or 0 where the denominator is 0. It works in NumPy and in JAX."""
    empty = denominator == 0
    return numerator / (denominator + empty) * ~empty


def check_same_shape(metric: Streaming, labels: jax.Array, predictions: jax.Array) -> None:
    if labels.shape != predictions.shape:
        raise ValueError(
            f"{metric.name!r} got labels of shape {labels.shape} and predictions of shape "
            f"{predictions.shape}, which must be equal. For class scores, pass `scores.argmax(-1)`."
        )


def refuse_outside(metric: Streaming, result: Any, outside: Any, expected: str) -> Any:
    """`result`, if no input was outside its range. Otherwise an error, or NaN under a trace."""
    if isinstance(outside, jax.Array):
        return jnp.where(outside > 0, jnp.nan, result)
    if outside > 0:
        raise ValueError(
            f"{metric.name!r} needs {expected}, but {outside:.0f} of its inputs were not. Correct "
            "them or give them weight 0, and reset the metric."
        )
    return result
