"""`Optimizer`: any Optax transformation, applied to variables."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jaxvars._api import Owner, Variable, collection
from jaxvars._inner import (
    Arrays,
    Differentiated,
    Fuser,
    Mark,
    Use,
    VarList,
    as_shares,
    atomic,
    check_loss,
    context,
    current_frame,
    differentiate,
    exists,
    forget_losses,
    handle_for,
    marked,
    read_copy,
    resolve,
    spec_of,
    with_shares,
    write_copy,
)
from jaxvars._support.convert import widened
from jaxvars._support.promotion import usual_promotion
from jaxvars._support.spelling import did_you_mean
from jaxvars.optim._accumulation import Accumulator, Weight, differentiate_and_weigh, pending
from jaxvars.optim._gradients import Gradients, open_replica_axis, over_replicas, replica_count
from jaxvars.optim._loss_scale import (
    LossScale,
    adjust_scale,
    checked_loss_scale,
    current_scale,
    keep_statistics_finite,
)
from jaxvars.optim._rows import Plan, plan_for
from jaxvars.optim._slots import Slots
from jaxvars.optim._update import Traits, clipped, update


class Optimizer:
    """Updates variables with an Optax transformation, whose state it keeps in variables.

    An update unscales the gradients, aggregates them over replicas, checks that they are finite
    (under loss scaling), accumulates, runs `tx`, applies the result once, and constrains it.

    Args:
        tx: The transformation. Its parameters are a dict from variable name to value.
        name: The prefix of its variables: `<name>/<variable>/<slot>` and `<name>/iterations`.
            By default "optimizer". Two optimizers need different names.
        gradient_aggregation: How replicas' and micro-batches' gradients combine: "mean", for a
            loss that is a mean, or "sum". With "none", each replica keeps its own.
        accumulate: The number of calls that make one update.
        loss_scale: A number, "dynamic" or a `DynamicLossScale`. A step whose gradients are not
            finite is then skipped.
        clip_norm: If given, gradients are scaled down to at most this global norm before `tx`.
        shard_slots: Whether each replica keeps and updates only a part of each large slot, though
            the weights stay mirrored.

    >>> w = jv.variable(1.0, name="w")
    >>> optimizer = jv.optim.Optimizer(optax.sgd(0.25, momentum=0.9))
    >>> float(optimizer.minimize(lambda: w**2)), float(w), float(optimizer.get_slot(w, "trace"))
    (1.0, 0.5, 2.0)
    """

    #: What a named rule knows about its transformation.
    _traits = Traits()

    def __init__(
        self,
        tx: optax.GradientTransformation,
        *,
        name: str | None = None,
        gradient_aggregation: str = "mean",
        accumulate: int = 1,
        loss_scale: LossScale | str | None = None,
        clip_norm: float | None = None,
        shard_slots: bool = False,
    ) -> None:
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(
                f"tx must be an Optax transformation, like optax.adam(1e-3), not {tx!r}."
            )
        self._aggregation = str(gradient_aggregation).lower()
        if self._aggregation not in ("mean", "sum", "none"):
            raise ValueError(
                f"gradient_aggregation is 'mean', 'sum' or 'none', not {gradient_aggregation!r}."
            )
        if not isinstance(accumulate, int) or accumulate < 1:
            raise ValueError(f"accumulate must be a positive integer, not {accumulate!r}.")
        # Optax drops the keywords for any rule of another class, even if it takes them, as
        # `MultiSteps` does.
        if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(tx.update).parameters.values()):
            tx = optax.GradientTransformationExtraArgs(tx.init, tx.update)
        tx, self._traits = clipped(tx, self._traits, clip_norm)
        self._owner = Owner(name, "optimizer", "optimizer")
        name = self._name = self._owner.name
        self._tx = optax.with_extra_args_support(tx)
        self._accumulate = accumulate
        self._loss_scale = checked_loss_scale(loss_scale)
        traits = self._traits
        self._slots = Slots(name, traits.slot_names, traits.elementwise, shard_slots, traits.codes)

    @property
    def name(self) -> str:
        """The prefix of its variables."""
        return self._name

    @property
    def learning_rate(self) -> Any:
        """A named rule's number or schedule. None for an Optax transformation."""
        return None

    @property
    def gradient_aggregation(self) -> str:
        """Whether the replicas' gradients combine by "mean", "sum" or "none"."""
        return self._aggregation

    @property
    def iterations(self) -> Variable:
        """The number of updates applied. Skipped steps and micro-batches do not count."""
        self._owner.claim()
        return self._slots.scalar("iterations", jnp.int32)

    def minimize(
        self,
        loss_fn: Callable[..., Any],
        *args: Any,
        var_list: VarList = None,
        has_aux: bool = False,
        global_step: Variable | None = None,
        weight: Any = None,
        return_norm: bool = False,
    ) -> Any:
        """Take a step on the trainables that `loss_fn(*args)` reads, and return what it returned.

        Args:
            loss_fn: Returns a scalar loss, or `(loss, aux)` if `has_aux`.
            *args: Its arguments.
            var_list: Which trainables: handles or names, a scope, a pattern or a predicate.
            has_aux: Whether `loss_fn` returns a pair.
            global_step: A variable to advance with each applied update.
            weight: Under accumulation, what this replica's micro-batch weighs. By default, the
                weight of the loss's `global_mean`, or else the rows of the arrays in `args`.
            return_norm: Whether to return a pair of the usual result and the gradients' global
                norm: unscaled, aggregated, accumulated so far, and not yet clipped.
        """

        why_dense: dict[str, str | None] = {}

        def loss() -> Any:
            return check_loss(loss_fn(*args), has_aux)

        def share() -> tuple[jax.Array, Any]:
            (own,), out = with_shares(loss, [0])
            return own, out

        def as_rows(variable: Variable, use: Use) -> bool:
            plan = self._plan(variable, use.rows, looked_up=True)
            why_dense[variable.name] = use.why_whole or plan.why_dense
            if use.whole and self._plan(variable, use.rows or 1, looked_up=True).gains_from_rows:
                use.report(variable.name)
            return not use.whole and plan.gains_from_rows

        def gradients_of(fn: Callable[[], Any], has_aux: bool) -> Differentiated:
            return differentiate(fn, var_list, has_aux, self._scale(), as_rows)

        def run() -> Any:
            self._owner.claim()
            summed, total = self._sums_over_replicas(), self._given_weight(weight)
            if weight is None and self._accumulate > 1 and self._aggregation != "sum":
                result, total = differentiate_and_weigh(gradients_of, loss, has_aux, args)
            else:
                result = gradients_of(share, True) if summed else gradients_of(loss, has_aux)
            # JAX's gradient for a complex weight is the conjugate of the way up.
            conjugates = jax.tree.map(jnp.conj, result.gradients)
            gradients = {result.handles[name]: gradient for name, gradient in conjugates.items()}
            norm = self._apply(gradients, total, global_step, result.overwritten, of=result)
            current_frame().record.why_dense.update(why_dense)
            out = result.out[1] if summed else result.out
            return (out, norm()) if return_norm else out

        return atomic(run)

    def apply_gradients(
        self,
        gradients: Mapping[Any, Any],
        *,
        global_step: Variable | None = None,
        weight: Any = None,
        constrain: bool = True,
        return_norm: bool = False,
        **extra_args: Any,
    ) -> jax.Array | None:
        """Take a step on `{name: gradient}`, where a gradient is an array or an `IndexedSlices`.

        A variable whose gradient is None is left as it is. Inside `run`, the gradients are the
        replica's own. Under loss scaling, they are those of `scale_loss(loss)`. `extra_args` go to
        the Optax transformation. With `constrain=False`, the variables' constraints are left for
        you to apply. With `return_norm`, this returns the norm that `minimize` would.
        """
        if not isinstance(gradients, Mapping) or not gradients:
            raise ValueError(f"Expected a dict from variable name to gradient, not {gradients!r}.")
        if all(gradient is None for gradient in gradients.values()):
            raise ValueError(f"There is nothing to apply: all of {list(gradients)} have None.")
        gradients = {key: gradient for key, gradient in gradients.items() if gradient is not None}

        frame = current_frame()
        overwritten, frame.overwritten = frame.overwritten, {}
        if self._sums_over_replicas():
            gradients = as_shares(gradients)

        def run() -> jax.Array | None:
            self._owner.claim()
            total = self._given_weight(weight)
            norm = self._apply(
                gradients, total, global_step, overwritten, extra=extra_args, constrain=constrain
            )
            return norm() if return_norm else None

        return atomic(run)

    def local(self) -> Self:
        """This optimizer with `gradient_aggregation="none"`, for per-replica weights."""
        twin = copy.copy(self)
        twin._aggregation = "none"
        return twin

    @usual_promotion()
    def scale_loss(self, loss: Any) -> jax.Array:
        """`loss` times the loss scale, for gradients that you give to `apply_gradients`."""
        self._owner.claim()
        scale = self._scale()
        return jnp.asarray(loss) if scale is None else loss * scale

    def get_slot(self, variable: Variable | str, slot: str) -> Variable:
        """A variable's slot. It exists once an update of the variable has been traced."""
        self._owner.check()
        name = variable if isinstance(variable, str) else variable.name
        frame, prefix = current_frame(), self._slots.name_of(name, "")
        if frame.find(prefix + slot) is None:
            known = [
                s.name.removeprefix(prefix) for s in frame.specs() if s.name.startswith(prefix)
            ]
            raise KeyError(
                f"{self._name!r} has no slot {slot!r} for {name!r}.{did_you_mean(slot, known)} It "
                f"has {known}; slots are made by the first update."
            )
        return handle_for(prefix + slot)

    def variables(self) -> list[Variable]:
        """Its counters and its slots so far, by name. The first update makes them."""
        self._owner.check()
        own = collection("optimizer", self._name)
        return sorted(own, key=lambda variable: variable.name)

    def get_slot_names(self) -> list[str]:
        """The names that `get_slot` takes, in order. The first update makes the slots."""
        parts = (v.name.removeprefix(f"{self._name}/").rpartition("/") for v in self.variables())
        return sorted({slot for owner, _, slot in parts if owner and exists(owner)})

    @usual_promotion()
    def _apply(
        self,
        given: Mapping[Any, Any],
        weight: Weight,
        global_step: Variable | None,
        overwritten: Arrays,
        *,
        of: Differentiated | None = None,
        extra: dict[str, Any] | None = None,
        constrain: bool = True,
    ) -> Callable[[], jax.Array]:
        """Take a step on gradients, which are `of` a loss if `minimize` computed them.

        Returns a function that gives their norm.
        """
        why_dense: dict[str, str | None] = {}

        def plan(variable: Variable, count: int, looked_up: bool) -> Plan:
            chosen = self._plan(variable, count, looked_up=looked_up, constrain=constrain)
            why_dense[variable.name] = chosen.why_dense
            return chosen

        gradients = Gradients(given, self._aggregation, plan)
        variables = gradients.variables
        self._check_variables(variables)
        forget_losses(variables)
        default = "the loss does not look up its rows" if of else "its gradient is a dense array"
        current_frame().record.why_dense.update(dict.fromkeys(variables, default), **why_dense)
        earlier = map(handle_for, pending(self._slots) if self._accumulate > 1 else ())
        absent = {v.name: v for v in earlier if v.trainable and v.name not in variables}
        for variable in absent.values():
            gradients.add_zeros(variable)
        fuser = Fuser(map(spec_of, variables.values()), fuse=self._gains_from_fusing())
        how = self._aggregation
        step, accumulator = gradients.combined(fuser, how, self._scale()), None
        if self._loss_scale is not None:
            finite = jnp.stack([jnp.isfinite(g).all() for g in step.gradients.values()]).all()
            if self._aggregation == "none":
                finite = over_replicas("min", finite)
            adjust_scale(self._loss_scale, self._slots, finite)
            keep_statistics_finite(overwritten, finite)
            step = step._replace(applies=finite)
        if self._accumulate > 1:
            local = how == "none" and all(
                v.synchronization == "on_read" for v in variables.values()
            )
            by = None if how == "sum" else _over_replicas(weight, local=local)
            accumulator = Accumulator(self._slots, self._accumulate, by, step.applies)
            step = accumulator.step(step, variables, fuser, absent)

        iterations = self.iterations
        offer = functools.partial(_loss_keywords, of, how, accumulator) if of else None
        rule = (self._tx, self._traits, self._slots)
        update(*rule, variables, fuser, step, read_copy(iterations), extra or {}, offer, constrain)
        for counter in [iterations] if global_step is None else [iterations, global_step]:
            write_copy(counter, read_copy(counter) + (1 if step.applies is None else step.applies))
        if context.current().workers:
            self._slots.keep_scalars_with_local(variables)
        return functools.partial(usual_promotion()(optax.tree.norm), step.gradients)

    def _check_variables(self, names: Collection[str]) -> None:
        """Refuse an update of these variables, if the options cannot have been meant for them."""

    def _plan(
        self, variable: Variable, count: int, *, looked_up: bool, constrain: bool = True
    ) -> Plan:
        """What to do with a gradient that has `count` rows on each replica."""
        replicas = 1 if self._aggregation == "none" else replica_count()
        obstacle = None
        if self._accumulate > 1:
            obstacle = "its gradients are accumulated"
        elif constrain and variable.constraint:
            obstacle = "its constraint needs all of it"
        elif self._slots.are_coded(variable.name):
            obstacle = "an update of all of it has made its slots, in 8 bits"
        return plan_for(resolve(variable)[1], count, replicas, self._traits, looked_up, obstacle)

    def _gains_from_fusing(self) -> bool:
        """Whether any stage of an update can work on the gradients of many variables at once."""
        if context.current().workers:
            return False  # Joined variables would all have to be on one server.
        exchanged = self._aggregation != "none" and open_replica_axis() is not None
        checked = self._loss_scale is not None
        return self._traits.elementwise or exchanged or checked or self._accumulate > 1

    def _sums_over_replicas(self) -> bool:
        return self._aggregation == "sum" and replica_count() > 1

    def _scale(self) -> jax.Array | None:
        return None if self._loss_scale is None else current_scale(self._loss_scale, self._slots)

    def _given_weight(self, weight: Any) -> Weight:
        if weight is not None and (self._accumulate == 1 or self._aggregation == "sum"):
            raise ValueError(
                "`weight` weighs the micro-batches of an accumulated mean, and would do nothing "
                "here. To weigh rows or replicas, compute the loss with `jv.global_mean`."
            )
        return Weight(1.0) if weight is None else Weight(jnp.float32(weight), is_own=True)


def _over_replicas(weight: Weight, *, local: bool) -> Weight:
    """The weight that replicas accumulate by. If their updates are `local`, each has its own."""
    local, amount = local and not context.current().workers, weight.amount
    if weight.is_own:
        amount = amount * replica_count() if local else over_replicas("sum", amount)
    return weight._replace(amount=marked(Mark.PUSH, "", jnp.float32(amount)), is_own=local)


def _loss_keywords(of: Differentiated, how: str, accumulator: Accumulator | None) -> dict[str, Any]:
    """What rules such as a line search need to know about the loss, over all replicas."""

    def value_fn(weights: Arrays) -> jax.Array:
        if accumulator:
            raise ValueError(
                "This Optax rule evaluates the loss again, as a line search does, but under "
                "accumulation the earlier micro-batches are gone. Leave `accumulate` at 1."
            )
        # Averaging the weights changes nothing but their gradient.
        loss = of.loss_at(over_replicas("none" if how == "none" else "mean", weights))
        return over_replicas(how, widened(loss))

    value = over_replicas(how, widened(jnp.asarray(jax.tree.leaves(of.out)[0])))
    if accumulator:
        value = accumulator.loss(value, per_replica=how == "none")
    return {"value": value, "value_fn": value_fn}
