"""Finding out which variables a slot or an average starts from."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.staging import INITIAL, stage
from jaxvars._core.specs.spec import Spec
from jaxvars._core.specs.start import Start
from jaxvars._core.variables.keys import keys_for
from jaxvars._core.variables.scopes import initial_value_scope
from jaxvars._ir.program import cut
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
