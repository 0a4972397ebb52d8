"""What makes a handle act as an array."""

import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._rewrites.order import nans_kept
from jaxvars._support.convert import as_array, check_fits, is_traced
from jaxvars._support.hosts import is_local, to_host
from jaxvars._support.trees import Handle, is_array

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()
_COMPARISONS = "eq ne lt le gt ge".split()
_UNARY = "neg pos abs invert index".split()
_FORWARDED = frozenset(
    "T all any argmax argmin argsort astype at clip conj copy cumprod cumsum diagonal dot flatten "
    "imag item mT mean nonzero prod ravel real repeat reshape round sort squeeze std sum "
    "swapaxes take trace transpose var".split()
)


class ArrayLike(Handle):
    """Gives a class with `read_value` the operators and methods of the array that it returns."""

    __slots__ = ()
    # Above NumPy's, so that `ndarray + variable` comes here and stays in JAX.
    __array_priority__ = 100
    shape: tuple[int, ...]

    def read_value(self) -> jax.Array:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return int(np.prod(self.shape))

    def __jax_array__(self) -> jax.Array:
        return self.read_value()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(to_host(self.read_value()), dtype)

    def numpy(self) -> np.ndarray:
        """A NumPy copy of the value."""
        return np.array(self)

    def tolist(self) -> Any:
        """The value as Python numbers."""
        return to_host(self.read_value()).tolist()

    def max(self, *args: Any, **kwargs: Any) -> jax.Array:
        """The largest element, as `jnp.max` gives it on one device."""
        return _extreme(jnp.max, self.read_value(), *args, **kwargs)

    def min(self, *args: Any, **kwargs: Any) -> jax.Array:
        """The smallest element, as `jnp.min` gives it on one device."""
        return _extreme(jnp.min, self.read_value(), *args, **kwargs)

    def __getattr__(self, attribute: str) -> Any:
        if attribute not in _FORWARDED:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")
        return getattr(self.read_value(), attribute)

    def __getitem__(self, index: Any) -> jax.Array:
        index = jax.tree.map(check_fits, index)
        check_in_range(self.name, self.shape, index)
        value = self.read_value()
        if jnp.issubdtype(value.dtype, jnp.number) and any(map(_is_unseen, jax.tree.leaves(index))):
            # Plain indexing would give the nearest row for an id outside the table.
            return value.at[index].get(mode="fill")
        return value[index]

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(
            f"{self.name!r} does not support item assignment. Use `v.scatter_update(rows, values)` "
            "or `v.assign(v.at[index].set(value))`."
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self.name!r} is a scalar, so it has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.read_value())

    def __format__(self, spec: str) -> str:
        return format(self.read_value(), spec) if spec else repr(self)

    # `==` is elementwise, as for arrays. In sets and dicts, handles go by identity.
    __hash__ = object.__hash__

    if TYPE_CHECKING:

        def _operator(self, other: Any = ..., /) -> jax.Array: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _operator
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _operator
        __matmul__ = __rmatmul__ = __pow__ = __rpow__ = __neg__ = __pos__ = __abs__ = _operator
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = __lshift__ = __rshift__ = _operator

        def __int__(self) -> int: ...
        def __float__(self) -> float: ...


def check_in_range(name: str, shape: tuple[int, ...], index: Any) -> None:
    """Refuse a known index past either end, for which JAX would read the nearest element."""

    def width(item: Any) -> int:
        """The number of axes that it indexes."""
        if item is None or item is ... or isinstance(item, bool):
            return 0
        return item.ndim if is_array(item) and item.dtype == bool else 1

    items = index if isinstance(index, tuple) else (index,)
    items = tuple(as_array(item, name) if isinstance(item, list) else item for item in items)
    axis = 0
    for item in items:
        is_integer = type(item) is int or (is_array(item) and item.dtype.kind in "iu")
        if is_integer and is_local(item) and 0 <= axis < len(shape):
            known, length = np.asarray(item), shape[axis]
            if (outside := known[(known < -length) | (known >= length)]).size:
                extent = f"{length} elements along axis {axis}" if axis else f"{length} rows"
                raise IndexError(
                    f"Index {outside[0]} is outside {name!r}, which has {extent}. Correct it, or "
                    "say what it should give with `jnp.take(variable, ids, axis, mode=...)`."
                )
        axis += len(shape) - sum(map(width, items)) if item is ... else width(item)


def _is_unseen(item: Any) -> bool:
    """Whether `item` holds integers that `check_in_range` cannot look at."""
    return isinstance(item, jax.Array) and item.dtype.kind in "iu" and not is_local(item)


def _extreme(pick: Callable[..., jax.Array], x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
    """`pick(x, ...)`. If `x` is split between devices, XLA would pass over a NaN."""
    if is_traced(x) or x.is_fully_replicated:
        return pick(x, *args, **kwargs)
    with nans_kept():
        return pick(x, *args, **kwargs)


def _on_values(fn: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        values = [x.read_value() if isinstance(x, ArrayLike) else check_fits(x) for x in operands]
        return fn(*(reversed(values) if reflected else values))

    return method


def _refuse_in_place(self: ArrayLike, other: Any) -> NoReturn:
    raise TypeError(
        f"An in-place operator would rebind the Python name and leave {self.name!r} unchanged. "
        "Write with `v.assign_add(x)` or `v.assign(...)`, or compute with `y = v + x`."
    )


for _name in (*_ARITHMETIC, *_COMPARISONS, *_UNARY):
    setattr(ArrayLike, f"__{_name}__", _on_values(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(
        ArrayLike, f"__r{_name}__", _on_values(getattr(operator, f"__{_name}__"), reflected=True)
    )
    setattr(ArrayLike, f"__i{_name}__", _refuse_in_place)
for _builtin in (bool, int, float, complex, round, divmod):
    setattr(ArrayLike, f"__{_builtin.__name__}__", _on_values(_builtin))
setattr(ArrayLike, "__rdivmod__", _on_values(divmod, reflected=True))  # noqa: B010
