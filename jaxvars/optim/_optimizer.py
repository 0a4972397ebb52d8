"""`Optimizer`: any Optax transformation, applied to variables."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import optax

from jaxvars._core.frames import context
from jaxvars._core.frames.current import atomic, current_frame
from jaxvars._core.frames.naming import full_name
from jaxvars._core.frames.staging import StagingFrame
from jaxvars._core.specs.spec import ReduceOp
from jaxvars._core.state.fusing import Arrays, Fuser
from jaxvars._core.support.collectives import COMBINERS
from jaxvars._core.support.convert import convert, wide, widened
from jaxvars._core.support.errors import did_you_mean
from jaxvars._core.transforms.grad import Differentiated, VarList, check_loss, differentiate
from jaxvars._core.variables.lookup import claim, handle_for
from jaxvars._core.variables.variable import Variable, resolve, spec_of
from jaxvars._distribute.strategy import get_strategy
from jaxvars._distribute.values import PerReplica, stack_of
from jaxvars.optim._accumulation import Accumulator, Step, Weight, differentiate_and_weigh, pending
from jaxvars.optim._loss_scale import (
    LossScale,
    adjust_scale,
    checked_loss_scale,
    current_scale,
    keep_statistics_finite,
)
from jaxvars.optim._slots import Slots, read, write
from jaxvars.optim._sparse import IndexedSlices, densify
from jaxvars.optim._summed import check_gradients, is_whole_loss
from jaxvars.optim._update import Traits, update


class Optimizer:
    """Updates variables with an Optax transformation, whose state it keeps in variables.

    An update unscales the gradients, aggregates them over replicas, checks that they are finite
    (under loss scaling), accumulates, runs `tx`, applies the result once, and constrains it.

    Args:
        tx: The transformation. Its parameters are a dict from variable name to value.
        name: The prefix of its variables: `<name>/<variable>/<slot>` and `<name>/iterations`.
        gradient_aggregation: How replicas' and micro-batches' gradients combine: "mean", for a
            loss that is a mean, or "sum". With "none", each replica keeps its own.
        accumulate: The number of calls that make one update.
        loss_scale: A number, "dynamic" or a `DynamicLossScale`. A step whose gradients are not
            finite is then skipped.
        clip_norm: If given, gradients are scaled down to at most this global norm before `tx`.

    >>> w = jv.variable(1.0, name="w")
    >>> optimizer = jv.optim.Optimizer(optax.sgd(0.25, momentum=0.9))
    >>> float(optimizer.minimize(lambda: w**2)), float(w), float(optimizer.get_slot(w, "trace"))
    (1.0, 0.5, 2.0)
    """

    #: What a named rule knows about its transformation.
    _TRAITS: ClassVar[Traits] = Traits()

    def __init__(
        self,
        tx: optax.GradientTransformation,
        *,
        name: str = "optimizer",
        gradient_aggregation: str = "mean",
        accumulate: int = 1,
        loss_scale: LossScale | str | None = None,
        clip_norm: float | None = None,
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
        if clip_norm is not None:
            if not clip_norm > 0:
                raise ValueError(f"clip_norm must be positive, not {clip_norm!r}.")
            tx = optax.chain(optax.clip_by_global_norm(clip_norm), tx)
        self._name = full_name("", name)
        self._tx = optax.with_extra_args_support(tx)
        self._accumulate = accumulate
        self._loss_scale = checked_loss_scale(loss_scale)
        self._slots = Slots(name, self._TRAITS.slot_names, self._TRAITS.elementwise)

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
        return self._slots.scalar("iterations", jnp.int32)

    def minimize(
        self,
        loss_fn: Callable[..., Any],
        *args: Any,
        var_list: VarList = None,
        has_aux: bool = False,
        global_step: Variable | None = None,
        weight: Any = None,
    ) -> Any:
        """Take a step on the trainables that `loss_fn(*args)` reads, and return what it returned.

        Args:
            loss_fn: Returns a scalar loss, or `(loss, aux)` if `has_aux`.
            *args: Its arguments.
            var_list: Which trainables: handles or names, a scope prefix, or a predicate.
            has_aux: Whether `loss_fn` returns a pair.
            global_step: A variable to advance with each applied update.
            weight: Under accumulation, what this replica's micro-batch weighs. By default, the
                weight of the loss's `global_mean`, or else the rows of the arrays in `args`.
        """

        def loss() -> Any:
            return check_loss(loss_fn(*args), has_aux)

        def run() -> Any:
            claim(self._name, self)
            scale = self._scale()
            if weight is None and self._accumulate > 1 and self._aggregation != "sum":
                result, total = differentiate_and_weigh(loss, var_list, has_aux, scale, args)
            else:
                result, total = (
                    differentiate(loss, var_list, has_aux, scale),
                    self._total_weight(weight),
                )
            if isinstance(frame := current_frame(), StagingFrame):
                frame.differentiated = None  # It concerns no later `apply_gradients`.
            # JAX's gradient for a complex weight is the conjugate of the way up.
            gradients = {result.handles[name]: g.conj() for name, g in result.gradients.items()}
            self._apply(gradients, total, global_step, result.overwritten, of=result)
            return result.out

        return atomic(run)

    def apply_gradients(
        self,
        gradients: Mapping[Any, Any],
        *,
        global_step: Variable | None = None,
        weight: Any = None,
        constrain: bool = True,
        **extra_args: Any,
    ) -> None:
        """Take a step on `{name: gradient}`, where a gradient is an array or an `IndexedSlices`.

        Inside `run`, these are the replica's own. Under loss scaling, they are those of
        `scale_loss(loss)`. `extra_args` go to the Optax transformation. With `constrain=False`, the
        variables' constraints are left for you to apply.
        """
        if not isinstance(gradients, Mapping) or not gradients:
            raise ValueError(f"Expected a dict from variable name to gradient, not {gradients!r}.")

        frame = current_frame()
        overwritten, frame.overwritten = frame.overwritten, {}
        if isinstance(frame, StagingFrame) and frame.differentiated and self._sums_over_replicas():
            check_gradients(*frame.differentiated)

        def run() -> None:
            claim(self._name, self)
            total = self._total_weight(weight)
            self._apply(
                gradients, total, global_step, overwritten, extra=extra_args, constrain=constrain
            )

        atomic(run)

    def local(self) -> Self:
        """This optimizer with `gradient_aggregation="none"`, for per-replica weights."""
        twin = copy.copy(self)
        twin._aggregation = "none"
        return twin

    def scale_loss(self, loss: Any) -> jax.Array:
        """`loss` times the loss scale, for gradients that you give to `apply_gradients`."""
        scale = self._scale()
        return jnp.asarray(loss) if scale is None else loss * scale

    def get_slot(self, variable: Variable | str, slot: str) -> Variable:
        """A variable's slot. It exists once an update of the variable has been traced."""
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
    ) -> None:
        """Take a step on gradients, which are `of` a loss if `minimize` computed them."""
        variables, gradients, rows = self._checked(given)
        if self._accumulate > 1:
            for variable in map(handle_for, pending(self._slots)):
                if variable.trainable and variable.name not in variables:
                    variables[variable.name] = variable
                    gradients[variable.name] = jnp.zeros(variable.shape, wide(variable.dtype))
        fuser = Fuser(map(spec_of, variables.values()), fuse=self._gains_from_fusing())
        gradients, finite = fuser.join(gradients), None
        counts_once = of and self._sums_over_replicas() and is_whole_loss(of.staged, of.handles)
        how = "mean" if counts_once else self._aggregation
        if (scale := self._scale()) is not None:
            gradients = {key: gradient / scale for key, gradient in gradients.items()}
        gradients, rows = _over_replicas(how, (gradients, rows))
        if self._loss_scale is not None:
            finite = jnp.stack([jnp.isfinite(g).all() for g in gradients.values()]).all()
            if self._aggregation == "none":
                finite = _over_replicas("min", finite)
            adjust_scale(self._loss_scale, self._slots, finite)
            keep_statistics_finite(overwritten, finite)
        step, accumulator = Step(gradients, rows, finite), None
        if self._accumulate > 1:
            by = None if self._aggregation == "sum" else weight
            accumulator = Accumulator(self._slots, self._accumulate, by, finite)
            step = accumulator.step(step, variables, fuser)

        iterations = self.iterations
        offer = functools.partial(_loss_keywords, of, how, accumulator) if of else None
        rule = (self._tx, self._TRAITS, self._slots)
        update(*rule, variables, fuser, step, read(iterations), extra or {}, offer, constrain)
        for counter in [iterations] if global_step is None else [iterations, global_step]:
            write(counter, read(counter) + (1 if step.applies is None else step.applies))

    def _checked(self, given: Mapping[Any, Any]) -> tuple[dict[str, Variable], Arrays, Arrays]:
        """The variables by name, their dense, wide gradients, and the rows of sparse ones."""
        variables, gradients, rows = {}, {}, {}
        for key, gradient in given.items():
            variable = key if isinstance(key, Variable) else handle_for(key)
            frame, spec = resolve(variable)
            name = spec.name
            if not variable.trainable:
                raise ValueError(
                    f"There is a gradient for {name!r}, which is frozen or not trainable. Leave it "
                    "out, or declare it with trainable=True."
                )
            if spec.placement.per_replica and frame.axis is None:
                raise ValueError(f"Each replica has its own {name!r}: update it in `strategy.run`.")
            if isinstance(gradient, PerReplica) and (stack := stack_of(gradient)) is not None:
                gradient = COMBINERS[ReduceOp(self._aggregation)].stacked(widened(stack), 0)
            elif isinstance(gradient, PerReplica):
                gradient = get_strategy().reduce(self._aggregation, jax.tree.map(widened, gradient))
            if isinstance(gradient, IndexedSlices):
                gradient, touched = densify(spec, gradient)
                if self._TRAITS.lazy_weights:
                    rows[name] = touched
            gradients[name] = convert(gradient, wide(spec.dtype), name, cast=True)
            variables[name] = variable
            if gradients[name].shape != spec.shape:
                raise ValueError(
                    f"The gradient for {name!r} has shape {gradients[name].shape}, but the "
                    f"variable has shape {spec.shape}."
                )
        return variables, gradients, rows

    def _gains_from_fusing(self) -> bool:
        """Whether any stage of an update can work on the gradients of many variables at once."""
        exchanged = self._aggregation != "none" and _replica_axis() is not None
        checked = self._loss_scale is not None
        return self._TRAITS.elementwise or exchanged or checked or self._accumulate > 1

    def _sums_over_replicas(self) -> bool:
        return self._aggregation == "sum" and _replica_axis() is not None

    def _scale(self) -> jax.Array | None:
        return None if self._loss_scale is None else current_scale(self._loss_scale, self._slots)

    def _total_weight(self, weight: Any) -> Weight:
        if weight is not None and (self._accumulate == 1 or self._aggregation == "sum"):
            raise ValueError(
                "`weight` weighs the micro-batches of an accumulated mean, and would do nothing "
                "here. To weigh rows or replicas, compute the loss with `jv.global_mean`."
            )
        return Weight(1.0 if weight is None else _over_replicas("sum", jnp.float32(weight)))


def _loss_keywords(of: Differentiated, how: str, accumulator: Accumulator | None) -> dict[str, Any]:
    """What rules such as a line search need to know about the loss, over all replicas."""

    def value_fn(weights: Arrays) -> jax.Array:
        if accumulator:
            raise ValueError(
                "This Optax rule evaluates the loss again, as a line search does, but under "
                "accumulation the earlier micro-batches are gone. Leave `accumulate` at 1."
            )
        # Averaging the weights changes nothing but their gradient.
        loss = of.loss_at(_over_replicas("none" if how == "none" else "mean", weights))
        return _over_replicas(how, widened(loss))

    value = _over_replicas(how, widened(jnp.asarray(jax.tree.leaves(of.out)[0])))
    if accumulator:
        value = accumulator.loss(value, per_replica=how == "none")
    return {"value": value, "value_fn": value_fn}


def _replica_axis() -> str | None:
    """The axis over which gradients are still to be combined, if there is one."""
    return None if context.current().merging else current_frame().axis


def _over_replicas(how: str, tree: Any) -> Any:
    axis = _replica_axis()
    return tree if axis is None or how == "none" else COMBINERS[how].mapped(tree, axis)
