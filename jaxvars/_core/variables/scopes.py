"""Name scopes, variable scopes, templates, creator scopes and `init_scope`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from jaxvars._core.frames import context
from jaxvars._core.frames.context import Creator
from jaxvars._core.frames.current import current_frame, current_settings, take_name
from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.naming import Reuse, Settings, full_name
from jaxvars._core.frames.staging import outside_replicas
from jaxvars._support.errors import user_line

P = ParamSpec("P")
T = TypeVar("T")


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[str]:
    """Prefix the names that `variable` makes. `get_variable` ignores name scopes.

    Yields the prefix. A name that ends in a slash is such a prefix, and is entered as it is;
    the empty name returns to the top.

    >>> with jv.name_scope("encoder"):
    ...     jv.variable(0.0, name="bias").name
    'encoder/bias'
    """
    if not name:
        prefix = ""
    elif isinstance(name, str) and name.endswith("/"):
        prefix = full_name("", name)
    else:
        prefix = take_name(current_frame(), full_name(context.current().name_scope, name)) + "/"
    with context.scope(f"name_scope({name!r})", name_scope=prefix):
        yield prefix


class VariableScope(str):
    """A scope that `variable_scope` can enter again from anywhere. As a string, it is its name."""

    _settings: Settings

    @property
    def name(self) -> str:
        """The full name, which is empty at the top."""
        return str(self)

    @property
    def reuse(self) -> Reuse:
        """True, "auto" or None."""
        return self._settings.reuse

    @property
    def initializer(self) -> Any:
        """The default of `get_variable` in it, or None."""
        return self._settings.initializer

    @property
    def regularizer(self) -> Any:
        """The default of `get_variable` in it, or None."""
        return self._settings.regularizer

    @property
    def dtype(self) -> Any:
        """The default of `get_variable` in it, or None."""
        return self._settings.dtype

    def reuse_variables(self) -> None:
        """From now on, `get_variable` in this scope finds variables and never creates one."""
        self._settings.reuse = self._settings.reuses_for_good = True


def get_variable_scope() -> VariableScope:
    """The current variable scope. Each store, `init` and `apply` has a top scope of its own."""
    scope = VariableScope(context.current().variable_scope.removesuffix("/"))
    scope._settings = current_settings()
    return scope


@contextlib.contextmanager
def variable_scope(
    name: str | None,
    default_name: str | None = None,
    reuse: Reuse | bool = None,
    *,
    initializer: Any = None,
    regularizer: Callable[[Any], Any] | None = None,
    dtype: Any = None,
) -> Iterator[VariableScope]:
    """Prefix the names of variables, and say whether `get_variable` may find existing ones.

    Args:
        name: A name within the current scope, or None to use `default_name`. Or a scope that was
            yielded before, which keeps its full name and its defaults wherever it is entered.
        default_name: In eager code, it gets a suffix each time it is used again.
        reuse: True to find variables and never create one; "auto" to do either. By default, as
            the enclosing scope.
        initializer: The default of `get_variable` in this scope, and in those inside it.
        regularizer: Likewise.
        dtype: Likewise.

    >>> with jv.variable_scope("layer") as layer:
    ...     _ = jv.get_variable("w", (2,))
    >>> with jv.variable_scope("other"), jv.variable_scope(layer, reuse=True):
    ...     jv.get_variable("w").name
    'layer/w'
    """
    if reuse not in (None, False, True, "auto"):
        raise ValueError(f"reuse must be None, True or 'auto', not {reuse!r}.")
    outer, frame = context.current(), current_frame()
    opened = frame.names.opened if outer.opened is None else outer.opened
    if isinstance(name, VariableScope):
        label, changes = str(name), _entered_again(name, opened)
    elif name is None:
        label = _checked_default(default_name, reuse)
        taken = frame.names.default_scope(opened, label)
        # Two layers that eager code would number apart must not share variables unasked.
        changes = _nested(taken, opened, may_share=taken not in opened)
    else:
        label, changes = name, _nested(name, opened)
    given = {"initializer": initializer, "regularizer": regularizer, "dtype": dtype}
    given["reuse"] = reuse or None
    given = {field: value for field, value in given.items() if value is not None}
    changes["settings"] = dataclasses.replace(changes["settings"], **given)
    is_absolute = isinstance(name, VariableScope) and outer.variable_scope
    with (
        name_scope("") if is_absolute else contextlib.nullcontext(),
        name_scope(label) if label else contextlib.nullcontext(),
        context.scope(f"variable_scope({label!r})", **changes),
    ):
        yield get_variable_scope()


def _nested(name: str, opened: dict[str, int], *, may_share: bool = True) -> dict[str, Any]:
    """The changes to the context for the scope `name` inside the current one."""
    within, settings = context.current().variable_scope, current_settings()
    prefix = full_name(within, name) + "/" if name else within
    opened[name] = opened.get(name, 0) + 1
    changes = {"variable_scope": prefix, "opened": {}, "settings": settings}
    if not may_share:
        settings = dataclasses.replace(settings, reuse=None, reuses_for_good=False)
        changes.update(settings=settings, sharing=False)
    return changes


def _entered_again(scope: VariableScope, opened: dict[str, int]) -> dict[str, Any]:
    """The changes to the context for a scope that was yielded before."""
    within, prefix = context.current().variable_scope, f"{scope}/" if scope else ""
    settings, here = scope._settings, current_settings()
    if not (settings.reuses_for_good or settings is here):
        # Its name as a plain string takes the reuse of the place where it is entered, and
        # TensorFlow's scope keeps its own. With "auto", code that was written for either works.
        settings = dataclasses.replace(
            settings, reuse="auto" if settings.reuse or here.reuse else None
        )
    if prefix != within and prefix.startswith(within):
        inner = prefix.removeprefix(within)[:-1]
        opened[inner] = opened.get(inner, 0) + 1
    # In the current scope, default names count on from here each time, so that towers agree.
    counts = dict(opened) if prefix == within else {}
    return {"variable_scope": prefix, "opened": counts, "settings": settings}


def _checked_default(default_name: str | None, reuse: Any) -> str:
    if default_name is None:
        raise TypeError("variable_scope needs a name or a default_name.")
    if reuse:
        raise ValueError(
            f"Cannot reuse variables under default_name={default_name!r}, which makes a new scope "
            "each time. Pass the scope's name."
        )
    return default_name


def template(name: str, fn: Callable[P, T]) -> Callable[P, T]:
    """Wrap `fn` so that every call shares the variables of the first, under the scope `name`.

    >>> scale = jv.template("scale", lambda x: x * jv.get_variable("w", (), initializer=3.0))
    >>> float(scale(scale(1.0)))
    9.0
    """
    description = f"the template {name!r}, defined at {user_line()}"

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        frame = current_frame()
        first, completed = frame.record.templates.get(call, (None, False))
        prefix = first or full_name(context.current().variable_scope, name) + "/"
        changes: dict[str, Any] = {"name_scope": prefix, "variable_scope": prefix, "opened": {}}
        changes["settings"] = dataclasses.replace(current_settings())
        if first:
            settings = dataclasses.replace(current_settings(), reuse=None, reuses_for_good=False)
            changes.update(settings=settings, sharing=True)
        if completed:
            changes.update(repeated_template=description)
        # Noted beforehand too, so that a call that fails halfway can be made again.
        frame.record.templates[call] = (prefix, completed)
        try:
            with context.scope(description, exact_names=True, **changes):
                out = fn(*args, **kwargs)
        except Exception as error:
            error.add_note(f"This happened in {description}.")
            raise
        frame.record.templates[call] = (prefix, True)
        return out

    return call


@contextlib.contextmanager
def variable_creator_scope(creator: Creator) -> Iterator[None]:
    """Pass every declaration through `creator(next_creator, **kwargs)`, innermost creator first.

    The keywords are `name`, `shape`, `dtype`, the callable `initial_value`, and those of the
    declaration. Whatever the creator returns is what the declaration returns.

    >>> def frozen(next_creator, **kwargs):
    ...     return next_creator(**{**kwargs, "trainable": False})
    >>> with jv.variable_creator_scope(frozen):
    ...     jv.variable(1.0).trainable
    False
    """
    if not callable(creator):
        raise TypeError(f"A creator is a function `(next_creator, **kwargs)`, not {creator!r}.")
    outer = context.current()
    checks = outer.creator_checks if outer.creators else {}
    assert checks is not None
    with context.scope(
        "a creator scope", creators=(*outer.creators, creator), creator_checks=checks
    ):
        yield
    if not outer.creators:
        frame = current_frame()
        if frame.eager:
            frame.run_checks(checks)
        else:  # The same creator may yet be opened around another part of the model.
            frame.record.checks.update(checks)


def with_creator(fn: Callable[P, T], creator: Creator) -> Callable[P, T]:
    """Wrap `fn` so that it runs in `variable_creator_scope(creator)`."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with variable_creator_scope(creator):
            return fn(*args, **kwargs)

    return call


@contextlib.contextmanager
def init_scope() -> Iterator[None]:
    """Read initial values, and write those of the variables that this call creates.

    On a later call, when the variables exist, its writes do nothing. In plain eager code there is
    no call to start from, so reads and writes are the ordinary ones.

    >>> def centre(x):
    ...     mean = jv.variable(0.0, name="mean")
    ...     with jv.init_scope():
    ...         mean.assign(x.mean())
    ...     return x - mean
    >>> float(jv.transform(centre).init(jax.random.key(0), jnp.array([1.0, 3.0]))["mean"])
    2.0
    """
    with context.scope("init_scope", initializing=_initializing_frame()):
        yield


@contextlib.contextmanager
def initial_value_scope(keys: Iterator[Any]) -> Iterator[None]:
    """The context in which an initial-value callable runs."""
    with (
        context.scope("an initial value", initializing=_initializing_frame(), initial_keys=keys),
        outside_replicas(current_frame()),
    ):
        yield


def _initializing_frame() -> Frame | None:
    frame = current_frame()
    return None if frame.eager else frame  # In a store, there are only current values.
