"""Optimizers for two players, each of which minimises a loss that depends on both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxvars._api as jv
from jaxvars._core.support.convert import widened
from jaxvars._core.support.promotion import usual_promotion
from jaxvars.optim._optimizer import Optimizer

#: One dict from name to array for each player.
Pair = list[dict[str, jax.Array]]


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
        call = jv.record(losses_fn, *args)
        losses = call.result[0] if has_aux else call.result
        if not isinstance(losses, Sequence) or [jnp.shape(loss) for loss in losses] != [(), ()]:
            raise TypeError(f"Expected two scalar losses, one for each player, not {losses!r}.")
        if isinstance(var_lists, str) or len(var_lists) != 2:
            raise ValueError(f"var_lists needs one var_list for each player, not {var_lists!r}.")
        stored = [call.weights(var_list) for var_list in var_lists]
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

        def loss(own: Any, weights: Pair, player: int) -> jax.Array:
            at = {**weights[1 - player], **own}
            out = call({name: x.astype(dtypes[name]) for name, x in at.items()})
            return (out[0] if has_aux else out)[player]

        with usual_promotion():
            self._move(lambda at: [jax.grad(loss)(at[p], at, p) for p in range(2)], weights)
        return call.result

    def _move(self, gradients: Callable[[Pair], Pair], weights: Pair) -> None:
        """Take a step, given the players' own gradients as a function of all weights."""
        raise NotImplementedError

    def _apply(self, gradients: Pair, **options: Any) -> None:
        for optimizer, own in zip(self._optimizers, gradients, strict=True):
            optimizer.apply_gradients(jax.tree.map(optimizer.scale_loss, own), **options)

    def _over_replicas(self, shares: Pair) -> Pair:
        """The whole batch's gradients, as each player's optimizer would aggregate them."""
        replica = jv.get_replica_context()
        if replica is None or replica.strategy.num_async_workers:
            return shares
        return [
            replica.all_reduce("sum" if optimizer.gradient_aggregation == "sum" else "mean", own)
            for optimizer, own in zip(self._optimizers, shares, strict=True)
        ]


class Consensus(_TwoPlayers):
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

    def _move(self, gradients: Callable[[Pair], Pair], weights: Pair) -> None:
        own, transposed = jax.vjp(gradients, weights)
        # Linear in the replica's own Jacobian, so the optimizers' aggregate is the whole batch's.
        (descent,) = transposed(self._over_replicas(own))
        self._apply(optax.tree.add_scale(own, self._gamma, descent))


class SymplecticAdjustment(_TwoPlayers):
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

    def _move(self, gradients: Callable[[Pair], Pair], weights: Pair) -> None:
        own, transposed = jax.vjp(gradients, weights)
        whole = self._over_replicas(own)
        # Transposing again gives Jv without forward mode, which a `custom_vjp` would refuse.
        (descent,), straight = jax.vjp(transposed, whole)
        turn = jax.tree.map(lambda a, b: (a - b) / 2, descent, straight((whole,))[0])
        sign: Any = 1
        if self._align:
            descent, whole_turn = map(self._over_replicas, (descent, turn))
            product = optax.tree.vdot(whole, descent) * optax.tree.vdot(whole_turn, descent)
            sign = jnp.sign(product / optax.tree.size(whole) + 0.1)
        self._apply(optax.tree.add_scale(own, sign * self._strength, turn))


class GigaWolf(_TwoPlayers):
    """GIGA-WoLF (Bowling, 2004), used as `Consensus` is.

    Each player keeps a slow copy `z` of its weights `x`, in `<name>/<variable>`. With `s` the step
    of its optimizer, and `P` the variables' constraints::

        x' = P(x + s),  z' = P(z + s / 3),  x'' = x' + min(1, |z' - z| / |z' - x'|) * (z' - x')
    """

    def __init__(self, first: Optimizer, second: Optimizer, *, name: str = "wolf") -> None:
        super().__init__(first, second)
        self._slow_copy = jv.template(name, _slow_copy)

    def _move(self, gradients: Callable[[Pair], Pair], weights: Pair) -> None:
        variables = {variable.name: variable for variable in jv.collection("trainable")}
        slow = {name: self._slow_copy(variables[name]) for own in weights for name in own}
        self._apply(gradients(weights), constrain=False)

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
