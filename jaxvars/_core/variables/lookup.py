"""Collections, penalties, and the step counters that programs share."""

import jax
import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.frame import Search
from jaxvars._core.specs.spec import collection_meant
from jaxvars._core.variables.declare import library_variable
from jaxvars._core.variables.roles import adapted_value
from jaxvars._core.variables.variable import Variable, latest_handle, spec_of
from jaxvars._support.matching import matcher, scopes_of
from jaxvars._support.spelling import misspelling_of


def collection(name: str, scope: str | None = None) -> list[Variable]:
    """The variables so far in a collection: trainable, global, local, metric or your own.

    TensorFlow's keys work too, such as "trainable_variables". `scope` keeps those under it.

    >>> _ = jv.variable(1.0, name="w"), jv.variable(0, name="count")
    >>> [v.name for v in jv.collection("trainable")]
    ['w']
    """
    handles = [handle_for(spec.name) for spec in current_frame().specs(Search.BY_USER)]
    name = collection_meant(name)
    inside = matcher(scope or None)
    return [x for x in handles if spec_of(x).belongs_to(name) and inside(x.name)]


def regularization_loss(scope: str | None = None) -> jax.Array:
    """The sum of the penalties of the variables so far, or of those under `scope`.

    Each variable counts once, however often it was declared. Add this to the loss after the model
    has run. A regularizer gets its variable in at least float32, with any LoRA update, and may
    return None.

    >>> _ = jv.variable([1.0, 2.0], name="w", regularizer=lambda w: 0.5 * (w**2).sum())
    >>> float(jv.regularization_loss())
    2.5
    """
    frame, inside, total = current_frame(), matcher(scope or None), jnp.zeros(())
    regularizers = frame.record.regularizers
    names = sorted(spec.name for spec in frame.specs(Search.BY_USER))
    # A scope may well be empty, but one that nearly names another is misspelt.
    if scope and not any(map(inside, names)) and (meant := misspelling_of(scope, scopes_of(names))):
        raise ValueError(
            f"No variable is under {scope!r}, so it would have no penalty. Did you mean {meant!r}?"
        )
    for name in names:
        if name in regularizers and inside(name):
            value = adapted_value(frame, name, lambda own: handle_for(own).read_value())
            penalty = regularizers[name](value)
            total += 0 if penalty is None else jnp.sum(penalty)
    return total


def exists(name: str) -> bool:
    """Whether there is a variable of this name, for code that acts differently if not."""
    return current_frame().find(name, Search.BY_USER) is not None


def handle_for(name: str) -> Variable:
    """The latest handle to an existing variable."""
    frame = current_frame()
    latest = latest_handle(frame, name)
    return Variable(frame.require(name), frame.root.store_ref) if latest is None else latest


def global_step() -> Variable:
    """The variable `global_step`, made on first use. Replicas that each add 1 advance it by 1.

    >>> int(jv.global_step().assign_add(1)), int(jv.global_step().assign_add(1))
    (1, 2)
    """
    return _counter("global_step", ("global", "global_step"))


def eval_step() -> Variable:
    """The local variable `eval_step`, made on first use, for counting evaluation batches."""
    return _counter("eval_step", ("local", "eval_step"))


def _counter(name: str, kinds: tuple[str, ...]) -> Variable:
    with context.scope(name, creators=()):
        return library_variable(
            name, (), "int32", aggregation="only_first_replica", collections=kinds
        )
