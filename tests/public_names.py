"""Every public name of the package, for the checks that each is documented."""

import inspect

import jaxvars as jv
from jaxvars._bridges.model import FlaxModel
from jaxvars._core.transforms.grad import Recording
from jaxvars._core.transforms.transform import Transformed
from jaxvars._core.variables.scopes import VariableScope
from jaxvars._distribute.replica import ReplicaContext

#: Users are handed these, and never construct them.
RETURNED = (Transformed, ReplicaContext, FlaxModel, Recording, VariableScope)


def exports(module=jv, prefix="jv"):
    for name in [*module.__all__, *["train"] * (module is jv)]:
        value = getattr(module, name)
        yield f"{prefix}.{name}", value
        if inspect.ismodule(value):
            yield from exports(value, f"{prefix}.{name}")


def public_objects():
    for name, value in [*exports(), *((kind.__name__, kind) for kind in RETURNED)]:
        yield name, value
        bases = [x for x in getattr(value, "__mro__", ()) if x.__module__.startswith("jaxvars")]
        for member in {member for base in bases for member in vars(base)}:
            found = inspect.getattr_static(value, member)
            hidden = member.startswith(("_", "tree_"))  # The latter are for JAX to call.
            if not hidden and (inspect.isfunction(found) or isinstance(found, property)):
                yield f"{name}.{member}", found
