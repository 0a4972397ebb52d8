"""Collections, and the step counters that programs share."""

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.frame import Search
from jaxvars._core.support.errors import user_line
from jaxvars._core.variables.declare import library_variable
from jaxvars._core.variables.variable import Variable, latest_handle, spec_of


def collection(name: str) -> list[Variable]:
    """The variables so far in a collection: trainable, global, local, metric or your own.

    >>> _ = jv.variable(1.0, name="w"), jv.variable(0, name="count")
    >>> [v.name for v in jv.collection("trainable")]
    ['w']
    """
    handles = (handle_for(spec.name) for spec in current_frame().specs(Search.BY_USER))
    return [handle for handle in handles if spec_of(handle).belongs_to(name)]


def exists(name: str) -> bool:
    """Whether there is a variable of this name, for code that acts differently if not."""
    return current_frame().find(name, Search.BY_USER) is not None


def handle_for(name: str) -> Variable:
    """The latest handle to an existing variable."""
    frame = current_frame()
    latest = latest_handle(frame, name)
    return Variable(frame.require(name), frame.root.store_ref) if latest is None else latest


def claim(name: str, owner: object) -> None:
    """Reserve a name for one optimizer, metric or model, for the rest of the running call."""
    first, line = current_frame().record.owners.setdefault(name, (owner, user_line()))
    if first is not owner:
        raise ValueError(
            f"Two objects are named {name!r}, and would share variables: one is used at {line} "
            f"and another at {user_line()}. Give each {type(owner).__name__} its own `name=`."
        )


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
