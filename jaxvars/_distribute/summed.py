"""What `gradient_aggregation="sum"` means for a loss that is already combined over replicas.

Summing assumes that each replica's loss is its own *share* of the whole. A `global_mean` is the
whole, on every replica, so summing its gradients would count it once for each. Its share is one
N-th of it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.staging import Staged, StagingFrame, stage
from jaxvars._distribute.shares import NO_SHARE, NOTHING, Facts, Is, facts_of, union
from jaxvars._ir import walk
from jaxvars._ir.slicing import variables_in
from jaxvars._support.convert import widened


def with_shares(fn: Callable[[], Any], positions: Iterable[int]) -> tuple[list[jax.Array], Any]:
    """Call `fn`. Returns this replica's shares of the losses among its outputs, and its result.

    Raises:
        ValueError: If a loss does not say what the share is.
    """
    staged = stage(current_frame(), fn)
    staged.create()
    program, jaxpr = staged.main, staged.main.jaxpr
    reads: dict[str, Any] = staged.frame.record.reads
    facts = facts_of(staged, {name for name, handle in reads.items() if handle.trainable})
    losses = [jaxpr.outvars[position] for position in positions]
    sums = [_sum_that_makes(loss, jaxpr, facts) for loss in losses]
    operands = [*losses, *(atom for eqns in sums for eqn in eqns for atom in eqn.invars)]
    wider = jaxpr.replace(outvars=[*jaxpr.outvars, *operands])
    outputs = dataclasses.replace(program, jaxpr=wider)(staged.inputs())
    out, writes = staged.unflatten(outputs[: len(jaxpr.outvars)])
    staged.commit(writes)
    values = dict(zip(map(id, wider.outvars), outputs, strict=True))

    def share_of(loss: Any, eqns: Sequence[core.JaxprEqn]) -> jax.Array:
        shares: dict[int, jax.Array] = {}

        def share(atom: Any) -> jax.Array:
            value = shares.get(id(atom), values[id(atom)])
            return value if facts[atom] & Is.OWN else value / facts.replicas

        for eqn in eqns:
            terms = _terms(eqn, facts)
            given = [share(x) if x in terms else values[id(x)] for x in eqn.invars]
            shares[id(eqn.outvars[0])] = walk.bind(eqn, *given)
        return share(loss) if facts[loss] & NO_SHARE else values[id(loss)]

    return list(map(share_of, losses, sums)), out


def as_shares(gradients: Mapping[Any, Any]) -> dict[Any, Any]:
    """The gradients of this replica's share of the loss, given those that the user took.

    Raises:
        ValueError: If they may be of a loss that is more than a share, and cannot be converted.
    """
    given = {getattr(key, "name", key): key for key in gradients}
    taken, shares = forget_losses(given), dict(gradients)
    losses = {id(loss): loss for pairs in taken.values() for loss, _ in pairs}
    facts = {key: facts_of(loss, taken) for key, loss in losses.items()}
    for name, pairs in taken.items():
        gradient = gradients[given[name]]
        own = [loss for loss, original in pairs if original is gradient]
        for loss in own or [loss for loss, _ in pairs]:
            fact = facts[id(loss)][loss.main.jaxpr.outvars[0]]
            if own and fact & (NO_SHARE | Is.DIVIDED) == Is.COMBINED:
                shares[given[name]] = widened(gradient) / facts[id(loss)].replicas
            elif fact & NO_SHARE:
                raise _refusal(
                    f"that of {name!r} may come from a loss that is already combined over the "
                    "replicas, as a `global_mean` is, and would count once for each replica",
                    "Give the loss to `minimize`",
                )
    return shares


def forget_losses(names: Iterable[str]) -> dict[str, list[tuple[Staged, Any]]]:
    """What the user has differentiated by these trainables. It concerns no later update."""
    frame = current_frame()
    known = frame.differentiated if isinstance(frame, StagingFrame) else {}
    return {name: known.pop(name) for name in names if name in known}


def _terms(eqn: core.JaxprEqn, facts: Facts) -> list[Any]:
    """The operands that `eqn` adds up, or the one that it scales, if it does either."""
    name, own = eqn.primitive.name, [x for x in eqn.invars if facts[x] & Is.OWN]
    if name in ("add", "sub", "neg", "convert_element_type"):
        return list(eqn.invars)
    return (
        own if (name == "mul" and len(own) == 1) or (name, own) == ("div", eqn.invars[:1]) else []
    )


def _sum_that_makes(loss: Any, jaxpr: core.Jaxpr, facts: Facts) -> list[core.JaxprEqn]:
    """The equations, in order, that add up a loss from shares and terms that are whole."""
    if not facts[loss] & NO_SHARE:
        return []
    # For each term: whether the loss divides it by the number of replicas.
    eqns, terms, used = [], {loss: False}, facts[loss]
    for eqn in reversed(jaxpr.eqns):
        result = next(iter(eqn.outvars), None)
        if result in terms and facts[result] & Is.OWN and (parts := _terms(eqn, facts)):
            eqns.append(eqn)
            divided = terms.pop(result) or _divides(eqn, facts)
            terms.update({x: divided or terms.get(x, False) for x in variables_in(parts)})
            used |= union(facts[x] for x in eqn.invars)
    own = [facts[term] for term in terms if facts[term] & Is.OWN]
    if any(fact & (Is.MIXED | Is.FROM_ROWS) != Is.FROM_ROWS for fact in own):
        raise _refusal(
            "this loss joins a value that is already combined over the replicas, as a "
            "`global_mean` is, with a number that may be each replica's own, so there is no "
            "telling what a replica's share of it is",
            "Combine that number too, with `all_reduce`",
        )
    whole = [term for term in terms if facts[term] & (Is.OWN | Is.TRAINED) == Is.TRAINED]
    if used & Is.DIVIDED or any(terms[term] for term in whole):
        raise _refusal(
            "this loss has a part that is already combined over the replicas, as a `global_mean` "
            f"is, and a part that is divided by {facts.replicas}. That may be the number of "
            "replicas, to make up for the sum, or a constant of the loss",
            "If it is the number of replicas, leave the division out",
        )
    return eqns[::-1]


def _divides(eqn: core.JaxprEqn, facts: Facts) -> bool:
    by = {"div": Is.COUNT, "mul": Is.INVERSE}.get(eqn.primitive.name, NOTHING)
    return any(facts[x] & by for x in eqn.invars)


def _refusal(cause: str, fix: str) -> ValueError:
    return ValueError(
        f"gradient_aggregation='sum' adds up the replicas' gradients, but {cause}. {fix}, or "
        "make the whole loss a mean and use gradient_aggregation='mean'."
    )
