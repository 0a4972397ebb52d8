"""Telling a Linen module's state from the values that it sows.

Both end up in a collection, where a sown sum looks like any other array. So the module is traced
with a `sow` and a `perturb` that leave a mark beside each value that they make. The marks are in
the collections, so they follow their values through lifted transformations and their caches.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from flax import linen

from jaxvars._bridges.model import PARAMS, not_one_array

#: A collection, then the path within it.
Path = tuple[str, ...]

#: Ends the key of a mark. It is also the name of a collection that no module has.
MARK = ":sown"
#: Comes before `MARK` in the mark of a value that the module looks up, and which so is state.
_READ = ":read"


def with_marks(model: str, call: Callable[..., Any], method: Any) -> Any:
    """The result of `call(method=method)`, in which each sown value has a mark beside it.

    `call` must mention `MARK` in its `mutable` filter. `linen.jit` keys its cache by that filter,
    and so never takes a trace with marks for one without.
    """

    def intercept(next_method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        _watch(model, context.module)
        return next_method(*args, **kwargs)

    def plain_function(module: linen.Module, *args: Any, **kwargs: Any) -> Any:
        _watch(model, module)
        return method(module, *args, **kwargs)

    with linen.intercept_methods(intercept):
        return call(method=plain_function if inspect.isfunction(method) else method)


def marked(paths: Iterable[Path]) -> set[Path]:
    """The paths that `paths` mark as sown, and not as looked up."""
    found = {(*path[:-1], path[-1].removesuffix(MARK)) for path in paths if is_mark(path)}
    return {path for path in found if (*path[:-1], path[-1] + _READ) not in found}


def is_mark(path: Path) -> bool:
    return str(path[-1]).endswith(MARK)


def is_within(path: Path, others: set[Path]) -> bool:
    """Whether `path` is one of `others`, or lies in a dict that is."""
    return any(path[:length] in others for length in range(2, len(path) + 1))


def _watch(model: str, module: linen.Module) -> None:
    """Replace four methods on one of the copies of a module that `init` and `apply` make."""
    if module.scope is None:
        return
    declared: set[tuple[str, str]] = set()

    def variable(col: str, name: str, *args: Any, **kwargs: Any) -> Any:
        made = linen.Module.variable(module, col, name, *args, **kwargs)
        declared.add((col, name))
        if isinstance(linen.Module.get_variable(module, col, name), tuple):
            raise not_one_array("/".join((model, *module.path, name)))
        return made

    def sow(col: str, name: str, *args: Any, **kwargs: Any) -> bool:
        # A module may also sow into a variable that it has made, which stays state.
        exists = module.is_initializing() and module.has_variable(col, name)
        stored = linen.Module.sow(module, col, name, *args, **kwargs)
        if stored and not exists and (col, name) not in declared:
            module.put_variable(col, name + MARK, ())
        return stored

    def get_variable(col: str, name: str, default: Any = None) -> Any:
        if col != PARAMS and module.is_mutable_collection(col):
            module.put_variable(col, name + _READ + MARK, ())
        return linen.Module.get_variable(module, col, name, default)

    def perturb(name: str, value: Any, collection: str = "perturbations") -> Any:
        is_new = not module.has_variable(collection, name)
        value = linen.Module.perturb(module, name, value, collection)
        if is_new and module.has_variable(collection, name):
            module.put_variable(collection, name + MARK, ())
        return value

    for replacement in (variable, sow, get_variable, perturb):
        name = replacement.__name__
        # A module may have a method or a field of its own with one of these names.
        if name not in vars(module) and getattr(type(module), name) is getattr(linen.Module, name):
            object.__setattr__(module, name, replacement)
