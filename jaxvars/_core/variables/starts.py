"""Finding out which variables a slot or an average starts from."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.staging import INITIAL, outside_replicas, stage
from jaxvars._core.specs.spec import Spec
from jaxvars._core.specs.start import Start
from jaxvars._core.variables.keys import keys_for
from jaxvars._core.variables.scopes import initial_value_scope
from jaxvars._ir.program import cut, one_by_one
from jaxvars._support.convert import as_array


def may_follow(spec: Spec) -> bool:
    """Whether a variable must fit the weights, though they are saved and restored without it."""
    return spec.belongs_to("optimizer") or spec.belongs_to("moving_average")


def traced_start(initial_value: Callable[[], Any], name: str) -> Start | None:
    """How `initial_value` follows from the variables that it reads, if it reads any."""
    frame = current_frame()

    def value() -> Any:
        with initial_value_scope(keys_for(frame, name)):
            return jnp.asarray(as_array(initial_value(), name))

    with context.scope("an initial value", call_staged=None):
        program = cut(stage(frame, value).trace, [0], initial=True)
    return Start.of(program, [key.removesuffix(INITIAL) for key in program.keys])


def starts_of(
    fn: Callable[[dict[str, jax.Array]], Mapping[Any, Any]], variables: Mapping[str, Any]
) -> dict[Any, Start | None]:
    """How each value that `fn` makes of these variables follows from them. One trace serves all."""
    names, keys = list(variables), list[Any]()

    def flat(values: list[jax.Array]) -> list[Any]:
        keys.extend(made := fn(dict(zip(names, values, strict=True))))
        return list(made.values())

    shapes = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in variables.values()]
    with outside_replicas(current_frame()):
        trace = jax.make_jaxpr(flat)(shapes)
    programs = one_by_one(cut(trace, range(len(keys)), initial=True))
    return {
        key: Start.of(program, [names[position] for position in program.positions])
        for key, program in zip(keys, programs, strict=True)
    }
