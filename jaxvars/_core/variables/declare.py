"""Declarations: `variable` and `get_variable`, and their way through the creators."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.frames.context import Creator
from jaxvars._core.frames.current import current_frame, current_settings, take_name
from jaxvars._core.frames.naming import Reuse, Settings, full_name
from jaxvars._core.specs.spec import Synchronization, parse_modes
from jaxvars._core.specs.start import Start
from jaxvars._core.variables.creation import Request, find_or_create
from jaxvars._core.variables.keys import key_for, keys_for
from jaxvars._core.variables.scopes import initial_value_scope
from jaxvars._core.variables.starts import traced_start
from jaxvars._core.variables.variable import Constraint, Variable, latest_handle, resolve
from jaxvars._support.convert import as_array, canonical_dtype, convert, convert_unmoved
from jaxvars._support.errors import user_line


def variable(
    initial_value: Any,
    *,
    name: str | None = None,
    dtype: Any = None,
    trainable: bool | None = None,
    synchronization: str = "auto",
    aggregation: str = "none",
    collections: Iterable[str] | None = None,
    constraint: Constraint | None = None,
    regularizer: Any = ...,
    **for_creators: Any,
) -> Variable:
    """Declare a variable that starts at `initial_value`.

    In eager code this makes a new variable, and a name in use gets a suffix. In a transformation
    it finds the variable of that name, or creates it if there is none.

    Args:
        initial_value: A value, or a callable without arguments that returns one.
        name: The name within the current name scope. `apply` needs one.
        dtype: By default, that of the initial value.
        trainable: By default, true for floats that are not `on_read`.
        synchronization: "on_write" (or "auto"), "on_read" or "none".
        aggregation: "none", "sum", "mean" or "only_first_replica".
        collections: By default, "global". Trainables are also in "trainable".
        constraint: A projection that optimizers apply after each update.
        regularizer: A function from the value to its penalty in `regularization_loss`. Creators
            see this keyword only if it is given.
        **for_creators: `sharded` and `partition`, which `creators.shard` and `creators.partition`
            set, or keywords for your own creators.

    >>> jv.variable(0.0, name="v").name, jv.variable(0.0, name="v").name
    ('v', 'v_1')
    """
    frame, now = current_frame(), context.current()
    wanted = full_name(now.name_scope, "Variable" if name is None else name)
    frame.check_trace(wanted)
    always_new = name is None or (frame.eager and not now.exact_names)
    if always_new:
        frame.root.check_can_create(wanted, unnamed=True)
        wanted = frame.free_name(wanted, take_name(frame, wanted))
    first = initial_value
    if callable(initial_value):
        with initial_value_scope(keys_for(frame, wanted)):
            first = as_array(initial_value(), wanted)
    first = as_array(first, wanted)
    dtype = canonical_dtype(first.dtype if dtype is None else dtype)
    value = convert_unmoved(first, dtype, wanted, cast=True)
    keywords = _keywords(dtype, trainable, synchronization, aggregation, collections, constraint)
    reuse: Reuse = "auto" if now.sharing else None
    request = Request(user_line(), reuse, always_new, trainable=keywords["trainable"])
    if callable(initial_value):  # Creators see only what it has returned.
        find_start = functools.partial(traced_start, initial_value, wanted)
        request = dataclasses.replace(request, find_start=find_start)
    if regularizer is not ...:
        keywords["regularizer"] = regularizer
    if name is None:
        frame.record.unnamed_at = request.line
    keywords.update(
        name=wanted, shape=value.shape, initial_value=lambda: jnp.asarray(value), **for_creators
    )
    return _through_creators(now.creators, request, **keywords)


def get_variable(
    name: str,
    shape: int | Sequence[int] | None = None,
    dtype: Any = None,
    initializer: Any = None,
    *,
    trainable: bool | None = None,
    synchronization: str = "auto",
    aggregation: str = "none",
    collections: Iterable[str] | None = None,
    constraint: Constraint | None = None,
    regularizer: Any = ...,
    **for_creators: Any,
) -> Variable:
    """Declare a variable by its name within the current variable scope.

    Declaring a name twice raises, except under `variable_scope(..., reuse=...)` or in a template.
    The keywords are those of `variable`. The scope may have defaults for `dtype`, `initializer` and
    `regularizer`.

    Args:
        name: The name. It never gets a suffix.
        shape: May be left out if the variable exists, or if `initializer` is a value.
        dtype: float32 by default.
        initializer: A JAX initializer `(key, shape, dtype)`, or a value. By default, Glorot
            uniform for floats and zeros otherwise. The key comes from the seed and the name.

    >>> jv.get_variable("w", (2,), initializer=jax.nn.initializers.ones).tolist()
    [1.0, 1.0]
    """
    frame, now = current_frame(), context.current()
    name = full_name(now.variable_scope, name)
    frame.check_trace(name)
    scope = current_settings()
    reuse = scope.reuse or ("auto" if now.sharing else None)
    existing = frame.find(name)
    if scope.regularizer and (regularizer is ... or regularizer is None):
        regularizer = scope.regularizer
    if initializer is not None and not callable(initializer):
        value = as_array(initializer, name)
        shape = value.shape if shape is None else shape
        if dtype is None and (scope.dtype is None or not jnp.issubdtype(value.dtype, jnp.floating)):
            dtype = value.dtype
        initializer = functools.partial(_constant, value, name)
    initializer = scope.initializer if initializer is None else initializer
    if initializer is not None and not callable(initializer):  # It sets neither shape nor dtype.
        initializer = functools.partial(_constant, as_array(initializer, name), name)
    if existing is not None and reuse:
        # Reuse need not repeat what the first declaration said.
        dtype = existing.plain.dtype if dtype is None else dtype
        if synchronization == "auto":
            synchronization = existing.synchronization
        if aggregation == "none":
            aggregation = existing.aggregation
    if shape is None and existing is not None:
        shape = existing.plain.shape
    dtype = canonical_dtype(next(x for x in (dtype, scope.dtype, jnp.float32) if x is not None))
    shape = None if shape is None else _checked_shape(shape, name)

    def initial_value() -> jax.Array:
        with initial_value_scope(keys_for(frame, name)):
            make = _default_initializer if initializer is None else initializer
            return make(key_for(frame, name), shape, dtype)

    first = latest_handle(frame, name) if reuse else None
    if first is not None and constraint is None:
        constraint = first.constraint
    if trainable is None and existing is not None and reuse:
        trainable = frame.record.asked_trainable.get(name)
        if trainable is None:
            # Creators must be asked what they were asked in `init`, or LoRA would not adapt it.
            trainable = existing.trainable or (existing.frozen and bool(now.creators))
    keywords = _keywords(dtype, trainable, synchronization, aggregation, collections, constraint)
    frame.record.asked_trainable[name] = keywords["trainable"]
    keywords.update(name=name, shape=shape, initial_value=initial_value, **for_creators)
    if regularizer is not ...:
        keywords["regularizer"] = regularizer
    request = Request(user_line(), reuse, trainable=keywords["trainable"])
    return _through_creators(now.creators, request, **keywords)


def library_variable(
    name: str,
    shape: tuple[int, ...],
    dtype: Any,
    initial_value: Callable[[], Any] | None = None,
    *,
    slot: tuple[str, str] | None = None,
    beside: Variable | None = None,
    always_sharded: bool = False,
    find_start: Callable[[], Start | None] | None = None,
    **modes: Any,
) -> Variable:
    """Declare a variable of jaxvars' own: by absolute name, shared, and zero by default.

    It is placed as the variable that it is `beside` is, but for `always_sharded`. `find_start` is
    as in `Request`.
    """
    now = context.current()
    current_frame().check_trace(name)
    dtype = canonical_dtype(dtype)
    keywords = _keywords(dtype, False, "auto", "none", None, None)
    keywords.update(name=name, shape=shape, **modes)
    keywords["initial_value"] = initial_value or (lambda: jnp.zeros(shape, dtype))
    find_start = find_start if initial_value else lambda: None
    request = Request(
        user_line(), "auto", slot=slot, find_start=find_start, trainable=keywords["trainable"]
    )
    if beside is None:
        return _through_creators(now.creators, request, **keywords)
    owner = resolve(beside)[1].placement
    request = dataclasses.replace(request, sharded=owner.sharded or always_sharded)
    mesh = now.mesh or (owner.mesh if request.sharded or owner.in_parts else None)
    with context.scope("a slot's placement", beside=beside.name, mesh=mesh):
        return _through_creators(now.creators, request, **keywords)


def _through_creators(creators: tuple[Creator, ...], request: Request, /, **keywords: Any) -> Any:
    if not creators:
        return find_or_create(request, **keywords)
    *outer, creator = creators
    next_creator = functools.partial(_through_creators, tuple(outer), request)
    # A creator may declare variables of its own. Their names take no prefix, only the outer
    # creators see them, and declaring one again finds it.
    own: Any = {"name_scope": "", "variable_scope": "", "settings": Settings(), "opened": {}}
    with context.scope("a creator", creators=tuple(outer), exact_names=True, sharing=True, **own):
        return creator(next_creator, **keywords)


def _keywords(
    dtype: Any,
    trainable: bool | None,
    synchronization: str,
    aggregation: str,
    collections: Iterable[str] | None,
    constraint: Constraint | None,
) -> dict[str, Any]:
    mode, how = parse_modes(synchronization, aggregation)
    if trainable is None:
        trainable = mode is not Synchronization.ON_READ and jnp.issubdtype(dtype, jnp.inexact)
    keywords = {"dtype": dtype, "trainable": trainable, "synchronization": mode, "aggregation": how}
    return {**keywords, "collections": collections, "constraint": constraint}


def _checked_shape(shape: Any, name: str) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        sizes = (-1,)
    if any(size < 0 for size in sizes):
        raise ValueError(f"The shape of {name!r} must be fully known, as integers, not {shape!r}.")
    return sizes


def _constant(value: Any, name: str, key: Any, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    array = convert(value, dtype, name, cast=True)
    return array if array.ndim else jnp.broadcast_to(array, shape)


def _default_initializer(key: jax.Array, shape: Any, dtype: Any) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.floating) or 0 in shape:
        return jnp.zeros(shape, dtype)
    if len(shape) > 1:
        return jax.nn.initializers.glorot_uniform()(key, shape, dtype)
    # As in TensorFlow, a vector's length is both its fan-in and its fan-out.
    limit = (3 / (shape[0] if shape else 1)) ** 0.5
    return jax.random.uniform(key, shape, dtype, -limit, limit)
