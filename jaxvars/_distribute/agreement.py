"""Making sure that a step leaves every replica's copy of a mirrored variable the same."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core, source_info_util
from jax.extend.core import primitives

from jaxvars._core.frames.frame import Frame
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.staging import INITIAL, Staged
from jaxvars._core.variables.variable import has_copies
from jaxvars._distribute.uniformity import Spread, spreads, unknown_equations
from jaxvars._ir import walk
from jaxvars._ir.program import Program, is_ref
from jaxvars._ir.rebuild import substituted, with_bodies
from jaxvars._support.collectives import first_replica
from jaxvars._support.convert import is_traced
from jaxvars._support.errors import library_depth


class Agreement(NamedTuple):
    """What is known about a step that passed the check."""

    axis: str
    #: For each of the step's results, whether it may differ between replicas.
    differing: list[bool]
    #: The spread of the value written to each mirrored variable.
    writes: dict[str, Spread]
    #: The step to run. Where a collective depends on a doubtful condition, replica 0 decides.
    main: Program

    def value_to_keep(self, name: str, value: jax.Array) -> jax.Array:
        """The value to keep for a mirrored variable: replica 0's, unless all are surely equal."""
        first = functools.partial(first_replica, axis=self.axis)
        if self.writes[name] is Spread.UNORDERED:
            return lax.platform_dependent(value, cpu=lambda x: x, default=first)
        return value if self.writes[name] is Spread.EQUAL else first(value)


def check_replicas_agree(
    staged: Staged, axis: str, arguments: Sequence[bool], const_differs: Callable[[Any], bool]
) -> Agreement:
    """Refuse a step that could leave mirrored copies unequal, or hang.

    `arguments` and `const_differs` say which of its inputs may differ between replicas.
    """

    doubts: list[tuple[core.JaxprEqn, str]] = []

    def check(program: Program) -> list[Spread]:
        inputs = input_spreads(staged, program, arguments, const_differs)
        return spreads(program.jaxpr, inputs, axis, doubts)

    if staged.frame.initials:
        check(staged.initializer(staged.frame.initials))
        for _, message in doubts:
            raise ValueError(message)
    outputs, count = check(staged.main), staged.skeleton.count
    written = zip(staged.writes, outputs[count:], strict=True)
    writes = {name: spread for name, spread in written if not _is_own(staged, name)}
    for name, spread in writes.items():
        if spread is Spread.DIFFERENT:
            raise ValueError(
                f"The value written to {name!r} at {staged.frame.lines[name]} may differ between "
                "replicas, or is written under a condition that may, so its mirrored copies would "
                "drift apart. Combine the value with `all_reduce` first, declare an aggregation "
                "('sum', 'mean' or 'only_first_replica'), or use synchronization='on_read'."
            )
    if doubted := [name for name, spread in writes.items() if spread is Spread.UNKNOWN]:
        unknown = sorted({eqn.primitive.name for eqn in unknown_equations(staged.main.jaxpr)})
        warnings.warn(
            f"jaxvars does not know the primitive(s) {unknown}, or one of their parameters, so it "
            f"cannot tell that all replicas write the same value to {doubted[0]!r}. All will take "
            "replica 0's, which costs a collective. To choose another way, combine the value with "
            "`all_reduce`.",
            stacklevel=library_depth(),
        )
    differing = [spread is Spread.DIFFERENT for spread in outputs[:count]]
    main = _led_by_first(staged.main, doubts, axis) if doubts else staged.main
    return Agreement(axis, differing, writes, main)


def _led_by_first(
    program: Program, doubts: Sequence[tuple[core.JaxprEqn, str]], axis: str
) -> Program:
    """`program`, in which all replicas follow replica 0 through each doubted `cond` and `while`."""
    doubted, led = {id(eqn) for eqn, _ in doubts}, set[int]()

    def substitute(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
        can_lead = eqn.primitive in (primitives.cond_p, primitives.while_p)
        return functools.partial(lead, eqn) if can_lead and id(eqn) in doubted else None

    def within(body: core.ClosedJaxpr) -> core.ClosedJaxpr:
        return body.replace(jaxpr=substituted(body.jaxpr, substitute))

    def lead(eqn: core.JaxprEqn, *operands: Any) -> Any:
        led.add(id(eqn))
        params = with_bodies(eqn.params, within)
        if eqn.primitive is primitives.cond_p:
            return walk.bind(eqn, first_replica(operands[0], axis), *operands[1:], **params)
        test = params["cond_jaxpr"]
        agreed = jax.make_jaxpr(lambda *xs: first_replica(core.jaxpr_as_fun(test)(*xs)[0], axis))
        return walk.bind(eqn, *operands, **params | {"cond_jaxpr": agreed(*test.in_avals)})

    jaxpr = substituted(program.jaxpr, substitute)
    for eqn, message in doubts:
        if id(eqn) not in led:
            raise ValueError(message)
    return dataclasses.replace(program, jaxpr=jaxpr)


def check_shared_refs_unwritten(program: Program) -> None:
    """Refuse a write to a ref that the replicas share. Each would change only its own copy."""
    consts = zip(program.jaxpr.invars, program.consts, strict=False)
    shared = {var for var, value in consts if is_ref(value)}
    for eqn in program.jaxpr.eqns if shared else ():
        writes = (x for x in eqn.effects if type(x).__name__ != "ReadEffect")
        if any(getattr(effect, "input", None) in shared for effect in writes):
            raise ValueError(
                f"The write at {source_info_util.summarize(eqn.source_info)} is to a ref that was "
                "made outside `run`, so the replicas' copies of it would drift apart. Make the ref "
                "inside the function and return its value, or use a variable with an aggregation."
            )


def input_spreads(
    staged: Staged,
    program: Program,
    arguments: Sequence[bool],
    const_differs: Callable[[Any], bool],
) -> list[Spread]:
    """The spread of each input of a program that was cut from `staged`."""
    own = {key: _is_own(staged, key) for key in program.keys}
    inputs = program.with_consts(list(map(const_differs, program.consts))).inputs(own, arguments)
    return [Spread.DIFFERENT if differs else Spread.EQUAL for differs in inputs]


def _is_own(staged: Staged, key: str) -> bool:
    return INITIAL not in key and (key == STREAM or has_copies(staged.spec(key), staged.frame))


def may_be_split(value: Any, frame: Frame) -> bool:
    """In replicated code that is being traced: whether an array at hand may differ by replica."""
    if not is_traced(value):
        return False
    if frame.mesh is None:  # Nothing says how the caller of a `pmap` split its arrays.
        return True
    made_outside = not jax.typeof(value).sharding.mesh.manual_axes
    return not (made_outside or id(value) in frame.record.shared_arguments)
