"""Optimizers for two players, each of which minimises a loss that depends on both."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxvars._api as jv
from jaxvars._inner import forget_losses, with_shares, with_wide_sums
from jaxvars._support.collectives import varying
from jaxvars._support.convert import widened
from jaxvars._support.promotion import usual_promotion
from jaxvars.optim._gradients import open_replica_axis, replica_count
from jaxvars.optim._optimizer import Optimizer

#: One dict from name to array for each player.
Pair = list[dict[str, jax.Array]]
#: A player's gradient times its loss scale, as a function of the player and of all weights.
Gradient = Callable[[int, Pair], dict[str, jax.Array]]


class _TwoPlayers:
    def __init__(self, first: Optimizer, second: Optimizer) -> None:
        if first.name == second.name:
            raise ValueError(f"Both optimizers are named {first.name!r}. Give each a `name=`.")
        self._optimizers = (first, second)

    def minimize(
        self,
        losses_fn: Callable[..., Any],
        *args: Any,
        var_lists: Sequence[Any],
        has_aux: bool = False,
    ) -> Any:
        """Move both players at once, and return the result of one call of `losses_fn(*args)`.

        Args:
            losses_fn: Returns the two players' losses, or `(losses, aux)` if `has_aux`.
            *args: Its arguments.
            var_lists: Each player's variables, as a `var_list`.
            has_aux: Whether `losses_fn` returns a pair of the losses and more.
        """
        summed = [p for p in range(2) if self._optimizers[p].gradient_aggregation == "sum"]

        def checked() -> Any:
            out = losses_fn(*args)
            losses = out[0] if has_aux else out
            if not isinstance(losses, Sequence) or list(map(jnp.shape, losses)) != [(), ()]:
                raise TypeError(f"Expected two scalar losses, one for each player, not {losses!r}.")
            return list(map(jnp.asarray, losses)), out

        def to_differentiate() -> Any:
            if not summed or replica_count() == 1:
                return checked()
            shares, (losses, out) = with_shares(checked, summed)
            return [shares.pop(0) if p in summed else losses[p] for p in range(2)], out

        call = jv.record(to_differentiate)
        if isinstance(var_lists, str) or len(var_lists) != 2:
            raise ValueError(f"var_lists needs one var_list for each player, not {var_lists!r}.")
        stored = [call.weights(var_list) for var_list in var_lists]
        forget_losses([*stored[0], *stored[1]])
        dtypes = {name: x.dtype for own in stored for name, x in own.items()}
        for name in (name for name, dtype in dtypes.items() if dtype.kind == "c"):
            raise TypeError(
                f"A game's gradients are those of real weights, but {name!r} is complex. Declare "
                "its real and imaginary parts as two variables."
            )
        # Norms and products of gradients would overflow or vanish in half precision.
        weights = jax.tree.map(widened, stored)
        if shared := sorted(weights[0].keys() & weights[1].keys()):
            raise ValueError(f"Both players would move {shared}. Give each variable to one.")

        scales = [optimizer.scale_loss(1.0) for optimizer in self._optimizers]

        def scaled_gradient(player: int, at: Pair) -> Any:
            def loss(own: Any) -> jax.Array:
                values = {**at[1 - player], **own}
                losses, _ = call({name: x.astype(dtypes[name]) for name, x in values.items()})
                return varying(widened(losses[player]), open_replica_axis()) * scales[player]

            return jax.grad(loss)(at[player])

        with usual_promotion():
            directions = functools.partial(self._directions, scaled_gradient, scales)
            self._move(with_wide_sums(directions, weights), weights)
        return call.result[1]

    def _directions(self, scaled_gradient: Gradient, scales: Sequence[Any], at: Pair) -> Pair:
        """What the optimizers get for gradients."""
        return [optax.tree.scale(1 / scales[p], scaled_gradient(p, at)) for p in range(2)]

    def _move(self, directions: Pair, weights: Pair) -> None:
        self._apply(directions)

    def _apply(self, gradients: Pair, **options: Any) -> None:
        for optimizer, own in zip(self._optimizers, gradients, strict=True):
            optimizer.apply_gradients(jax.tree.map(optimizer.scale_loss, own), **options)


class _Field:
    """The players' gradients `v` on this replica, and products with their Jacobian `J`.

    The products are linear in the replica's own Jacobian, so the optimizers' aggregate of them is
    the whole batch's.
    """

    def __init__(
        self, scaled_gradient: Gradient, scales: Sequence[Any], at: Pair, how: Sequence[str]
    ) -> None:
        self._scales, self._how = scales, how
        found = [jax.vjp(functools.partial(scaled_gradient, p), at) for p in range(2)]
        self._transposes = [transpose for _, transpose in found]
        self.own: Pair = [optax.tree.scale(1 / scales[p], found[p][0]) for p in range(2)]

    def over_replicas(self, parts: Pair) -> Pair:
        """The whole batch's gradients, as each player's optimizer would aggregate them."""
        whole = list(map(_all_reduce, self._how, parts))
        return jax.tree.map(lambda x: varying(x, open_replica_axis()), whole)

    def transposed_times(self, vector: Pair) -> Pair:
        # A player's gradients may be summed over the replicas, and the other's averaged.
        counts = [replica_count() if how == "sum" else 1 for how in self._how]
        total = optax.tree.zeros_like(vector)
        for p, transpose in enumerate(self._transposes):
            (part,) = self._unscaled(p, transpose, vector[p])
            total = [optax.tree.add_scale(total[q], counts[p] / counts[q], part[q]) for q in (0, 1)]
        return total

    def times(self, vector: Pair) -> Pair:
        # Transposing again gives this without forward mode, which a `custom_vjp` would refuse.
        straight = [jax.vjp(self._transposes[p], vector[p])[1] for p in range(2)]
        return [self._unscaled(p, straight[p], (vector,))[0] for p in range(2)]

    def _unscaled(self, player: int, linear: Callable[[Any], Any], vector: Any) -> Any:
        """`linear(vector)` without the loss scale. A small vector would vanish in float16."""
        sizes = [abs(x).max(initial=0) for x in jax.tree.leaves(vector)]
        size = _all_reduce("max", jnp.stack(sizes).max())
        size = jnp.where(size == 0, 1, size)
        image = linear(jax.tree.map(lambda x: (x / size).astype(x.dtype), vector))
        return jax.tree.map(lambda x: (x / self._scales[player] * size).astype(x.dtype), image)


def _all_reduce(how: str, tree: Any) -> Any:
    replica = jv.get_replica_context()
    if replica is None or replica.strategy.num_async_workers or how == "none":
        return tree
    return replica.all_reduce(how, tree)


class _Adjusted(_TwoPlayers):
    """Adds to each player's gradient a term that depends on both players' gradients."""

    def __init__(self, first: Optimizer, second: Optimizer) -> None:
        super().__init__(first, second)
        kind = type(self).__name__
        if max(first._accumulate, second._accumulate) > 1:
            raise ValueError(
                f"{kind} multiplies two derivatives of the whole batch's losses, which a sum over "
                "micro-batches does not give. Leave `accumulate` at 1."
            )
        if (first._loss_scale is None) != (second._loss_scale is None):
            raise ValueError(
                f"Under {kind}, a gradient that overflows spoils both players' steps, and only an "
                "optimizer with a `loss_scale` would skip its own. Give one to both, or to neither."
            )

    def _directions(self, scaled_gradient: Gradient, scales: Sequence[Any], at: Pair) -> Pair:
        how = [optimizer.gradient_aggregation for optimizer in self._optimizers]
        return self._adjusted(_Field(scaled_gradient, scales, at, how))

    def _adjusted(self, field: _Field) -> Pair:
        raise NotImplementedError


class Consensus(_Adjusted):
    """Consensus optimization (Mescheder, Nowozin and Geiger, 2017).

    With `v` the players' gradients and `J` its Jacobian, the optimizers are given
    `v + gamma * Jᵀv`. The second term is the gradient of `|v|² / 2`.

    >>> x, y = jv.variable(1.0, name="x"), jv.variable(1.0, name="y")
    >>> game = jv.optim.Consensus(jv.optim.SGD(0.25, name="min"), jv.optim.SGD(0.25, name="max"))
    >>> _ = game.minimize(lambda: (x * y, -x * y), var_lists=(x, y))
    >>> float(x), float(y)
    (0.5, 1.0)
    """

    def __init__(self, first: Optimizer, second: Optimizer, gamma: float = 1.0) -> None:
        super().__init__(first, second)
        self._gamma = gamma

    def _adjusted(self, field: _Field) -> Pair:
        descent = field.transposed_times(field.over_replicas(field.own))
        return optax.tree.add_scale(field.own, self._gamma, descent)


class SymplecticAdjustment(_Adjusted):
    """Symplectic gradient adjustment (Balduzzi and others, 2018), used as `Consensus` is.

    The optimizers are given `v + strength * Aᵀv`, where `A` is the antisymmetric part of `J`. With
    `align`, the term takes the sign that leads toward stable fixed points and away from others.
    """

    def __init__(
        self,
        first: Optimizer,
        second: Optimizer,
        strength: float = 1.0,
        align: bool = False,
    ) -> None:
        super().__init__(first, second)
        self._strength, self._align = strength, align

    def _adjusted(self, field: _Field) -> Pair:
        whole = field.over_replicas(field.own)
        descent = field.transposed_times(whole)
        turn = jax.tree.map(lambda a, b: (a - b) / 2, descent, field.times(whole))
        sign: Any = 1
        if self._align:
            descent, whole_turn = map(field.over_replicas, (descent, turn))
            product = optax.tree.vdot(whole, descent) * optax.tree.vdot(whole_turn, descent)
            sign = jnp.sign(product / optax.tree.size(whole) + 0.1)
        return optax.tree.add_scale(field.own, sign * self._strength, turn)


class GigaWolf(_TwoPlayers):
    """GIGA-WoLF (Bowling, 2004), used as `Consensus` is.

    Each player keeps a slow copy `z` of its weights `x`, in `wolf/<variable>` or under `name`.
    With `s` the step of its optimizer, and `P` the variables' constraints::

        x' = P(x + s),  z' = P(z + s / 3),  x'' = x' + min(1, |z' - z| / |z' - x'|) * (z' - x')
    """

    def __init__(self, first: Optimizer, second: Optimizer, *, name: str | None = None) -> None:
        super().__init__(first, second)
        self._owner = jv.Owner(name, "wolf", "optimizer")
        self._slow_copy = jv.template(self._owner.name, _slow_copy)

    def _move(self, directions: Pair, weights: Pair) -> None:
        self._owner.claim()
        variables = {variable.name: variable for variable in jv.collection("trainable")}
        slow = {name: self._slow_copy(variables[name]) for own in weights for name in own}
        self._apply(directions, constrain=False)

        def pull(strategy: Any = None) -> None:
            for before in weights:
                fast, near = {}, {}
                for name, x in before.items():
                    project = variables[name].constraint or jnp.asarray
                    stepped = variables[name].astype(x.dtype)
                    fast[name], near[name] = (
                        project(stepped),
                        project(slow[name] + (stepped - x) / 3),
                    )
                reach = optax.tree.norm({name: near[name] - slow[name] for name in before})
                gap = optax.tree.norm(optax.tree.sub(near, fast))
                share = jnp.where(gap > reach, reach / gap, 1)
                for name in before:
                    moved = fast[name] + share * (near[name] - fast[name])
                    variables[name].assign(moved.astype(variables[name].dtype))
                    slow[name].assign(near[name].astype(slow[name].dtype))

        # Across replicas, a write applies once whatever the variable's aggregation.
        replica = jv.get_replica_context()
        pull() if replica is None else replica.merge_call(pull)


def _slow_copy(variable: jv.Variable) -> jv.Variable:
    with jv.get_strategy().colocate_vars_with(variable):
        start = variable.initialized_value
        slot = (variable.name, variable.shape, variable.dtype, lambda *_: start())
        options: Any = {"trainable": False, "collections": ("global", "optimizer")}
        if jv.get_variable_scope().regularizer:  # That is for the model's variables.
            options["regularizer"] = lambda _: None
        return jv.get_variable(*slot, **options)
