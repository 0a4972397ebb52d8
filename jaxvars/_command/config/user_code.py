"""The user's own functions, which a config names as `module:function`."""

import contextlib
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxvars._command.config.schema import Config
from jaxvars._support.reported import ConfigError
from jaxvars._support.spelling import did_you_mean
from jaxvars._tables.section import is_reference


def named_by(config: Config) -> dict[str, str]:
    """The functions that `config` names, by key."""
    values = {
        "data.name": config.data.name,
        "model.name": config.model.name,
        "model.step": config.model.step,
        "optimizer.name": config.optimizer.name,
        "init.checkpoint": config.init.checkpoint,
        "init.rename": config.init.rename,
    }
    named = {key: x for key, x in values.items() if isinstance(x, str) and is_reference(x)}
    return named | ({"hooks": ", ".join(config.hooks)} if config.hooks else {})


@contextlib.contextmanager
def importing_from(folders: Sequence[str]) -> Iterator[None]:
    """Look for modules in `folders` first."""
    added = [folder for folder in folders if folder not in sys.path]
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def find(key: str, reference: str) -> Callable[..., Any]:
    """The function that the config's `key` names. An error in its module keeps its traceback."""
    name, _, attribute = reference.partition(":")
    try:  # Not `pkgutil.resolve_name`, which refuses a module such as `trials.01_baseline`.
        module = importlib.import_module(name := name.removesuffix(".py"))
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"{key} is {reference}, but there is no module {name!r}. Put {name}.py beside the "
            "config or in the current folder, or add its folder to python_path."
        ) from None
    try:
        function = operator.attrgetter(attribute)(module)
    except AttributeError:
        hint = did_you_mean(attribute, dir(module))
        raise ConfigError(f"{key} is {reference}, but {name} has no {attribute!r}.{hint}") from None
    if not callable(function):
        raise ConfigError(f"{key} must name a function, but {reference} is {function!r:.60}.")
    return function


def checked(key: str, reference: str, /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """Like `find`, but also check that the function accepts these arguments."""
    function = find(key, reference)
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        given = ", ".join([*map(str, args), *(f"{name}=..." for name in kwargs)])
        raise ConfigError(f"{key}: cannot call {reference}({given}): {error}.") from None
    except ValueError:
        pass  # It has no signature to check.
    return function


def call(key: str, reference: str, /, *args: Any, **kwargs: Any) -> Any:
    return checked(key, reference, *args, **kwargs)(*args, **kwargs)
