"""Telling whether two wrapped models with the default name are one model."""

import dataclasses
import re
import weakref
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxvars._core.frames.frame import RootFrame
from jaxvars._core.frames.pure import ApplyFrame
from jaxvars._core.frames.store import StoreFrame
from jaxvars._core.specs.spec import Spec
from jaxvars._core.variables.owners import Owner, Tenancy, Verdict, is_alive
from jaxvars._support.convert import canonical_dtype, is_key, is_traced
from jaxvars._support.hosts import to_host
from jaxvars._support.matching import in_scope

#: The fields that put a Linen module in a mode, such as training, and leave it the same model.
_MODE = re.compile("train|eval|test|infer|determ|decode|dropout|running_average")


class _Mark(NamedTuple):
    """What is remembered of a model, without keeping it alive."""

    arrays: dict[str, weakref.ref[Any]]
    #: Of those arrays. Only a store takes it, as only a store must know a model that is gone.
    checksum: int | None
    module: weakref.ref[Any] | None
    kind: str


class ModelOwner(Owner):
    """A model is known by its initial values, so a copy of it is the same model.

    Args:
        name: The name that the user gave, or None.
        values: Gives the initial value of each variable, by name.
        module: A Linen module that has no values, and is known by its class instead.
    """

    def __init__(
        self, name: str | None, values: Callable[[], Mapping[str, Any]], module: Any = None
    ) -> None:
        super().__init__(name, "model")
        self._values, self._module = values, module

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None if self._is_default else self.name, self._values, self._module)

    def _judge(self, held: Tenancy, root: RootFrame | None, writes: bool) -> Verdict:
        mark = held.mark
        # To pass a state to `apply` is to say which weights to use.
        if isinstance(root, ApplyFrame) or not isinstance(mark, _Mark):
            return Verdict.SHARE
        if root is not None and not any(map(self._owns, root.known().values())):
            return Verdict.INHERIT  # The earlier model has no variables.
        is_same_line = self._origin.is_like(held.origin)
        is_rerun = is_same_line and self._origin.code is not held.origin.code
        if self._module is not None:
            return Verdict.SHARE if is_rerun or self._has_module_of(held) else Verdict.REFUSE
        arrays = self._arrays()
        if not arrays or _are_marked(arrays, mark):
            return Verdict.SHARE
        earlier = [*mark.arrays.values(), *filter(None, [mark.module])]
        if not isinstance(root, StoreFrame):
            return Verdict.INHERIT if is_rerun or not is_alive(*earlier) else Verdict.REFUSE
        if _is_stored(arrays, root):  # As what `to_flax` returns is.
            return Verdict.SHARE
        # Trained weights are given up only for the same statement, and if their model is gone.
        is_rebound = is_rerun or (is_same_line and self._origin.code.co_name == "<module>")
        return Verdict.RESTART if is_rebound and not is_alive(*earlier) else Verdict.REFUSE

    def _has_module_of(self, held: Tenancy) -> bool:
        """Whether the module is the earlier one, its successor, or it in another mode."""
        module, mark = self._module, held.mark
        if mark.module is None:  # The earlier model came with its values, and this one has none.
            return held.origin.in_step or not is_alive(held.owner) or mark.kind == _kind(module)
        if (earlier := mark.module()) is module or mark.kind != _kind(module):
            return earlier is module
        is_in_another_mode = earlier is not None and _differ_in_mode(earlier, module)
        del earlier
        return is_in_another_mode or held.origin.in_step or not is_alive(mark.module)

    def _arrays(self) -> dict[str, Any]:
        """The initial values that are known: not those that a step computes, nor mere shapes."""
        return {name: x for name, x in self._values().items() if _is_known(x)}

    def _mark(self, root: RootFrame) -> _Mark | None:
        arrays = {} if isinstance(root, ApplyFrame) else self._arrays()
        if not arrays and self._module is None:
            return None
        return _Mark(
            {name: weakref.ref(x) for name, x in arrays.items()},
            _checksum(arrays) if isinstance(root, StoreFrame) else None,
            None if self._module is None else weakref.ref(self._module),
            _kind(self._module),
        )

    def _owns(self, spec: Spec) -> bool:
        # Slots and averages belong to the weights that are replaced.
        return in_scope(spec.name, self.name) or in_scope(spec.beside or "", self.name)


class TreeOwner(ModelOwner):
    """A pytree is wrapped anew for each use, and its containers may be built again."""

    def _token(self) -> Any:
        return {name: id(leaf) for name, leaf in self._values().items()}


def _is_known(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray) and not is_traced(value)
    return is_array and not is_key(value.dtype) and not getattr(value, "is_deleted", bool)()


def _checksum(arrays: Mapping[str, Any]) -> int:
    checksum = 0
    for name in sorted(arrays):
        array = np.ascontiguousarray(to_host(arrays[name]), canonical_dtype(arrays[name].dtype))
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _are_marked(arrays: Mapping[str, Any], mark: _Mark) -> bool:
    """Whether `arrays` have the values of the model that `mark` remembers."""
    earlier = {name: x() for name, x in mark.arrays.items()}
    if arrays.keys() != earlier.keys():
        return False
    if all(arrays[name] is earlier[name] for name in arrays):
        return True
    if mark.checksum is not None:
        return mark.checksum == _checksum(arrays)
    return all(map(_is_known, earlier.values())) and _checksum(earlier) == _checksum(arrays)


def _is_stored(arrays: Mapping[str, Any], store: StoreFrame) -> bool:
    if not arrays.keys() <= store.known().keys():
        return False
    with jax.core.eval_context():
        return all(_checksum({x: store.initial(x)}) == _checksum({x: arrays[x]}) for x in arrays)


def _kind(module: Any) -> str:
    return type(module).__qualname__


def _differ_in_mode(first: Any, second: Any) -> bool:
    """Whether two Linen modules differ in fields such as `train`, and in no others."""
    names = [field.name for field in dataclasses.fields(first) if field.name != "parent"]
    differing = [x for x in names if repr(getattr(first, x)) != repr(getattr(second, x, None))]
    return bool(differing) and all(map(_MODE.search, differing))
