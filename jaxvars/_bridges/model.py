"""What the Linen and NNX bridges share."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

from jaxvars._bridges.base import Bridge, Role
from jaxvars._bridges.stacks import Axes
from jaxvars._core.variables.owners import Owner

PARAMS, BATCH_STATS = "params", "batch_stats"
# Other collections, such as a decoder's cache, may hold rows, which must not be averaged.
_ROLES: dict[str, Role] = {PARAMS: "weight", BATCH_STATS: "statistic"}


class FlaxModel(Bridge, abc.ABC):
    """A Flax module whose variables are jaxvars variables. `from_flax` makes one."""

    _EXPORT = "to_flax"

    def __init__(self, module: Any, owner: Owner) -> None:
        super().__init__(owner)
        self._module = module

    def __call__(self, *args: Any, method: Any = None, **kwargs: Any) -> Any:
        """Call the module, or the one of its methods that `method` names."""
        return self._as_one_call(lambda: self._call(method, args, kwargs))

    @abc.abstractmethod
    def to_flax(self, state: Mapping[str, Any] | None = None) -> Any:
        """The values in `state`, or else in the current store, as plain Flax has them.

        That is a dict of collections for Linen, and a new module for NNX.
        """

    @abc.abstractmethod
    def _call(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def _check_is_own(self, state: Mapping[str, Any] | None) -> None:
        if state is None:  # To pass a state is to say which weights are meant.
            self._owner.check()

    def _declare(
        self, name: str, kind: str, like: Any, start: Callable[[], Any], axes: Any, stacked: Axes
    ) -> Any:
        """Declare a variable of the Flax collection `kind`."""
        role = _ROLES.get(kind, "other")
        return self._declare_leaf(name, like, start, f"flax/{kind}", role, axes, stacked)


def not_one_array(name: str) -> TypeError:
    return TypeError(f"{name!r} is not one array. Make each of its parts a Flax variable.")
