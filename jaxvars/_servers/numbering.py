"""Finding, in a state, the number of the step that comes next."""

from collections.abc import Mapping

import numpy as np
from jax.extend.core import primitives

from jaxvars._core.specs.spec import Spec
from jaxvars._servers.tracing import Trace


def counters(specs: Mapping[str, Spec], values: Mapping[str, np.ndarray]) -> dict[str, int]:
    """The counts of steps and updates that are not zero. The best guide comes first."""
    fields = ("iterations", "micro_steps")
    optimizers = (name for name, spec in specs.items() if spec.belongs_to("optimizer"))
    names = ["global_step", *(name for name in optimizers if name.rpartition("/")[2] in fields)]
    names = [name for name in names if name in specs and not specs[name].shape]
    return {name: int(values[name]) for name in names if values[name]}


def check_counts_steps(trace: Trace, counts: Mapping[str, int], start: int) -> None:
    """Refuse to take `start` for the next step, unless a counter that counts steps says so."""
    if counts and not any(n == start and _adds_one(trace, name) for name, n in counts.items()):
        raise ValueError(
            f"Cannot tell which step comes next. The state has been trained ({counts}), but none "
            "of these counters grows by 1 in every step, as under accumulation, loss scaling or "
            "elastic averaging. Pass `start=`: the `next_step` of the cluster that gave the state, "
            "or else 0."
        )


def _adds_one(trace: Trace, name: str) -> bool:
    if name not in trace.writes or not trace.is_shared(name):
        return False
    program = trace.program([trace.writes[name]], trace.inputs)
    linear = (primitives.add_p, primitives.convert_element_type_p)
    if program.keys != [name] or any(eqn.primitive not in linear for eqn in program.jaxpr.eqns):
        return False
    dtype = trace.specs[name].dtype
    return [int(program({name: np.array(n, dtype)})[0]) for n in (0, 1)] == [1, 2]
