"""Tracing a step into one flat list of equations, and refusing what cannot run asynchronously."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend import core, source_info_util

from jaxvars._core.frames import context
from jaxvars._core.frames.marks import Mark, mark_p
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.pure import ApplyFrame
from jaxvars._core.frames.staging import INITIAL, stage
from jaxvars._core.specs.spec import Aggregation, Spec, Synchronization
from jaxvars._core.state.state import State, layout_of
from jaxvars._ir import walk
from jaxvars._ir.program import Program
from jaxvars._ir.slicing import has_side_effects, needed, variables_in
from jaxvars._servers.refs import is_ref, uses_refs, without_refs
from jaxvars._support.trees import Skeleton


def argument_key(position: int) -> str:
    """The key of a program's input that holds an argument. No variable's name has a colon."""
    return f":argument{position}"


@dataclasses.dataclass(frozen=True)
class Trace:
    """A step, with its calls opened. One that takes many variables would tie them to one server."""

    #: Its outputs are the step's results. It has no inputs but those in `consts` and `inputs`, and
    #: its equations are pure: none of them takes a ref.
    jaxpr: core.Jaxpr
    consts: dict[core.Var, Any]
    #: The variable's name, or the `argument_key`, of each input.
    inputs: dict[core.Var, str]
    skeleton: Skeleton
    writes: dict[str, Any]
    specs: Mapping[str, Spec]
    #: For a slot or a colocated variable, the one that it stays with.
    beside: dict[str, str]
    #: The variables of which each worker has a copy of its own.
    own: frozenset[str]

    def is_shared(self, key: str) -> bool:
        return key in self.specs and key not in self.own and key != STREAM

    def program(self, outputs: Sequence[Any], inputs: Mapping[core.Var, str]) -> Program:
        """The part of the step that computes `outputs` from `inputs`."""
        eqns, live = needed(self.jaxpr.eqns, outputs, given=inputs)
        consts = {var: value for var, value in self.consts.items() if var in live}
        used = {var: key for var, key in inputs.items() if var in live}
        part = self.jaxpr.replace(invars=[*consts, *used], outvars=list(outputs), eqns=eqns)
        return Program(part, list(consts.values()), list(used.values()), [])


def trace_step(step: Callable[..., Any], state: State, args: Any, workers: int) -> Trace:
    """The trace of `step(*args)`, for arguments of which only the types matter."""
    frame, specs = ApplyFrame(state), layout_of(state).specs
    with context.scope("parameter servers", context.Context(frame, opened={}, workers=workers)):
        staged = stage(frame, step, args)
    main, count = staged.main, staged.skeleton.count
    # A variable's initial value is its value at the start of the step.
    keys = [*(key.removesuffix(INITIAL) for key in main.keys), *map(argument_key, main.positions)]
    given = main.jaxpr.invars[len(main.consts) :]
    inputs = dict(zip(keys, given, strict=True))
    consts = dict(zip(main.jaxpr.invars, main.consts, strict=False))
    eqns: list[core.JaxprEqn] = []
    operands = [*consts, *(inputs[key] for key in keys)]
    outputs = _open(walk.Body(main.jaxpr, (), ()), operands, eqns, consts)
    _check_is_pure(eqns, consts)
    eqns = without_refs(eqns)
    writes = dict(zip(staged.writes, outputs[count:], strict=True))
    writes.pop(STREAM, None)
    beside = {name: spec.beside for name, spec in specs.items() if spec.beside}
    beside = {a: b for a, b in (beside | staged.frame.record.beside).items() if b in specs}
    flat = main.jaxpr.replace(invars=[], outvars=outputs[:count], eqns=eqns)
    names = {var: key for key, var in inputs.items()}
    own = _own_variables(specs, beside)
    trace = Trace(flat, consts, names, staged.skeleton, writes, specs, beside, own)
    _check_can_run(trace)
    return trace


def _open(
    body: walk.Body, operands: Sequence[Any], eqns: list[core.JaxprEqn], consts: dict[core.Var, Any]
) -> list[Any]:
    """Add the equations and constants of `body` on `operands`, and return its outputs."""

    def constant(atom: Any, value: Any) -> Any:
        if not isinstance(atom, core.Literal):
            consts[atom := core.Var(atom.aval)] = value
        return atom

    def add(eqn: core.JaxprEqn, atoms: list[Any]) -> list[Any]:
        if eqn.primitive.name == "stop_gradient" or is_mark(eqn, Mark.WRITE):
            return atoms
        # The step is not differentiated again, so only a backward pass's `remat` still matters.
        stays = eqn.primitive.name == "shard_map" or eqn.params.get("differentiated")
        if isinstance(call := walk.opened(eqn), walk.Call) and not stays:
            return walk.fold(call.body, atoms, add, constant)
        results = [core.Var(var.aval) for var in eqn.outvars]
        eqns.append(eqn.replace(invars=atoms, outvars=results))
        return results

    return walk.fold(body, operands, add, constant)


def _own_variables(specs: Mapping[str, Spec], beside: Mapping[str, str]) -> frozenset[str]:
    """The `on_read` variables and what stays with them, but for sums and metrics."""
    own = {
        name
        for name, spec in specs.items()
        if spec.synchronization is Synchronization.ON_READ
        and not (spec.aggregation is Aggregation.SUM or spec.belongs_to("metric"))
    }
    while more := {name for name, other in beside.items() if other in own} - own:
        own |= more
    return frozenset(own)


def _check_is_pure(eqns: Sequence[core.JaxprEqn], consts: Mapping[core.Var, Any]) -> None:
    for eqn in _with_effects(eqns):
        raise ValueError(
            f"The `{eqn.primitive}` at {line_of(eqn)} cannot run on parameter servers, where a "
            "step may be tried twice. Return the values from the step, and use them after "
            "`cluster.run`."
        )
    for eqn in eqns:
        if any(is_ref(var) and var in consts for var in variables_in(eqn.invars)):
            raise ValueError(
                f"The `{eqn.primitive}` at {line_of(eqn)} uses a ref that was made outside the "
                "step, and workers cannot share one. Use a variable, or make the ref in the step."
            )


def _with_effects(eqns: Sequence[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """The innermost equations that have effects other than on refs."""
    for eqn in filter(has_side_effects, eqns):
        if bodies := walk.bodies(eqn):
            yield from _with_effects([inner for body in bodies for inner in body.eqns])
        elif not uses_refs(eqn):
            yield eqn


def check_can_be_sent(trace: Trace) -> None:
    for eqn in walk.all_equations(trace.jaxpr):
        if "callback" in eqn.primitive.name:
            raise ValueError(
                f"The `{eqn.primitive}` at {line_of(eqn)} cannot run in another process, which "
                "gets the step without its Python code. Do that work in `data`, or use threads."
            )


def _check_can_run(trace: Trace) -> None:
    for eqn in walk.all_equations(trace.jaxpr):
        if eqn.primitive.name == "shard_map":
            raise ValueError(
                f"The `shard_map` at {line_of(eqn)} cannot run on parameter servers, where each "
                "worker runs the step alone, on one device. Use a MirroredStrategy instead."
            )
    for eqn in trace.jaxpr.eqns:
        written = filter(trace.is_shared, marks_inside(eqn, Mark.WRITE))
        if any(True for _ in marks_inside(eqn, Mark.PUSH)) and (name := next(written, "")):
            raise ValueError(
                f"{name!r} is shared, and is written in the `{eqn.primitive}` at {line_of(eqn)}, "
                "which also computes or applies a gradient. A worker cannot push from inside it. "
                "Write the variable after it, take one update in each step, or make it on_read."
            )


def is_mark(eqn: core.JaxprEqn, kind: Mark) -> bool:
    return eqn.primitive is mark_p and eqn.params["kind"] is kind


def marks_inside(eqn: core.JaxprEqn, kind: Mark) -> Iterable[str]:
    """The names on the marks of one kind in the bodies of `eqn`."""
    return (e.params["name"] for e in walk.inside(eqn) if is_mark(e, kind))


def line_of(eqn: core.JaxprEqn) -> str:
    return source_info_util.summarize(eqn.source_info)
