"""The public names, signatures, commands and config keys are permanent.

`data/public_api.txt` holds one fact per line, and each must stay true. To record new ones, run
`python -m tests.test_public_api`, which never drops a line.
"""

import argparse
import enum
import inspect
import pathlib
import re

import jaxvars as jv
from jaxvars._bridges.model import FlaxModel
from jaxvars._core.transforms.grad import Recording
from jaxvars._core.transforms.transform import Transformed
from jaxvars._core.variables.scopes import VariableScope
from jaxvars._distribute.replica import ReplicaContext
from jaxvars._train.cli import _parser
from jaxvars._train.config.loading import presets
from jaxvars._train.config.schema import Config

SNAPSHOT = pathlib.Path(__file__).parent / "data" / "public_api.txt"
#: Users are handed these, and never construct them.
RETURNED = (Transformed, ReplicaContext, FlaxModel, Recording, VariableScope)
HANDED = (
    *RETURNED,
    jv.State,
    jv.Variable,
    jv.PerReplica,
    jv.checkpoint.Deferred,
    jv.export.Export,
)
HANDED += (jv.train.Progress, jv.checkpoint.Skipped, jv.debug.Plan)
PROTOCOLS = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__")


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


def signature_facts(name, value):
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif inspect.isfunction(value) or (inspect.isclass(value) and value not in HANDED):
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        parameters = [] if is_error else inspect.signature(value).parameters.values()
        for place, p in enumerate(parameters):
            star = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind)
            where = "keyword" if p.kind is p.KEYWORD_ONLY else f"position {place}"
            default = "" if p.default is p.empty else f" = {p.default!r}"
            yield f"{name}({star})" if star else f"{name}({p.name}{default}) {where}"
        needed = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
        yield f"{name} needs {needed}"


def config_facts(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from config_facts(value, f"{prefix}{key}.")
        else:
            yield f"config {prefix}{key} = {value!r}"


def facts():
    found = {*config_facts(Config().model_dump()), *(f"preset {name}" for name in presets())}
    for name, value in public_objects():
        found.update([name, *signature_facts(name, value)])
        if inspect.isclass(value) and not issubclass(value, enum.Enum | Exception):
            fields = [field for field in getattr(value, "__dataclass_fields__", ()) if field != "_"]
            protocols = [x for x in PROTOCOLS if any(x in vars(base) for base in value.__mro__)]
            found.update(f"{name}.{member}" for member in (*fields, *protocols))
    (commands,) = (x for x in _parser()._actions if isinstance(x, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            found.update(
                f"jaxvars {command} {x}" for x in action.option_strings or [action.metavar]
            )
    return {re.sub(r" at 0x\w+", "", fact) for fact in found}


def test_nothing_public_is_removed_or_changed():
    assert sorted(set(SNAPSHOT.read_text().splitlines()) - facts()) == []


def test_everything_public_is_in_the_snapshot():
    assert sorted(facts() - set(SNAPSHOT.read_text().splitlines())) == []


def test_every_public_name_has_a_docstring():
    assert sorted(name for name, value in public_objects() if not inspect.getdoc(value)) == []


if __name__ == "__main__":
    kept = SNAPSHOT.read_text().splitlines() if SNAPSHOT.exists() else []
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted({*kept, *facts()})))
