"""Training a copy of the model on each replica, and bringing the copies together now and then."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

import jaxvars._api as jv
from jaxvars._support.promotion import usual_promotion
from jaxvars.optim._optimizer import Optimizer


class _Copies:
    """A creator that makes each weight a copy per replica, with a mirrored centre beside it."""

    #: What is kept for each weight, as `<name>/<weight>/<kind>`.
    _KINDS: tuple[str, ...] = ("centre",)

    def __init__(self, optimizer: Optimizer, period: int, name: str | None) -> None:
        if not hasattr(period, "__index__") or period < 1:
            raise ValueError(f"The steps between exchanges must be at least 1, not {period!r}.")
        self._owner = jv.Owner(name, "averaging")
        self._optimizer, self._period, self._name = optimizer.local(), period, self._owner.name

    def __call__(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        """As a creator, give each replica its own copy of a weight."""
        if not _is_weight(kwargs):
            return next_creator(**kwargs)
        self._owner.claim()
        weight = next_creator(**{**kwargs, "synchronization": "on_read", "aggregation": "mean"})
        strategy = jv.get_strategy()
        for kind in self._KINDS:
            # Of parameter servers' workers, each keeps for itself all but the centre.
            is_own = strategy.num_async_workers and kind != "centre"
            with strategy.colocate_vars_with(weight) if is_own else contextlib.nullcontext():
                self._beside(weight.name, kind, kwargs, weight.initialized_value)
        return weight

    def centre(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        """A creator for evaluation, under which each weight that is declared is its centre."""
        if not _is_weight(kwargs):
            return next_creator(**kwargs)

        def untrained() -> jax.Array:
            raise ValueError(f"{kwargs['name']!r} has no centre. Evaluate the state of training.")

        return self._beside(kwargs["name"], "centre", kwargs, untrained)

    def centre_of(self, weight: jv.Variable) -> jv.Variable:
        """The centre of a weight whose handle you hold."""
        return {group[0].name: group[1] for group in self._groups()}[weight.name]

    def _beside(self, name: str, kind: str, like: Any, start: Callable[[], Any]) -> jv.Variable:
        slot = (f"{self._name}/{name}/{kind}", like["shape"], like["dtype"], lambda *_: start())
        return jv.get_variable(*slot, trainable=False, collections=("global", "optimizer"))

    def _groups(self) -> list[tuple[jv.Variable, ...]]:
        """Each weight, followed by what is kept for it."""
        kept = {variable.name: variable for variable in jv.collection("optimizer")}
        groups = [
            (weight, *(kept[f"{self._name}/{weight.name}/{kind}"] for kind in self._KINDS))
            for weight in {
                v.name: v for v in (*jv.collection("trainable"), *jv.collection("global"))
            }.values()
            if f"{self._name}/{weight.name}/centre" in kept
        ]
        if not groups:
            raise ValueError(
                f"No weight has copies under {self._name!r}. Declare the model's variables with "
                f"this {type(self).__name__} as their creator, using `jv.with_creator`."
            )
        return groups

    def _step(self, update: Callable[[], Any]) -> Any:
        """Make a local update, and exchange if it is the last of a period."""
        replica, iterations = jv.get_replica_context(), self._optimizer.iterations
        if replica is None:
            raise RuntimeError("Each replica updates its own copy, so call this in `strategy.run`.")
        before, out = iterations.read_value(), update()
        due = (iterations != before) & (iterations % self._period == 0)
        groups = self._groups()
        # The variables that one `cond` writes must all be on one parameter server.
        for some in [[x] for x in groups] if replica.strategy.num_async_workers else [groups]:
            jv.cond(due, functools.partial(self._exchange, replica, some), lambda: None)
        return out

    def _exchange(self, replica: Any, groups: list[tuple[jv.Variable, ...]]) -> None:
        raise NotImplementedError


def _is_weight(kwargs: Mapping[str, Any]) -> bool:
    """Trainables, and statistics such as batch norm's, whose mean would cost a collective."""
    averaged = kwargs["aggregation"] == "mean" and kwargs["synchronization"] != "on_read"
    return bool(kwargs["trainable"] or averaged) and jnp.issubdtype(kwargs["dtype"], jnp.floating)


class ModelAveraging(_Copies):
    """Local SGD. It is the creator of the model's variables, and their optimizer.

    Each replica trains its own copy, with its own slots and no collective. After `every` updates
    the centre becomes the mean of the copies, and each copy becomes the centre.

    >>> averaging = jv.optim.ModelAveraging(jv.optim.SGD(0.25), every=2)
    >>> strategy = jv.MirroredStrategy(jax.devices()[:2])
    >>> with strategy.scope(), jv.variable_creator_scope(averaging):
    ...     w = jv.variable(0.0, name="w")
    >>> targets = strategy.distribute_values([0.0, 8.0])
    >>> for _ in range(2):
    ...     _ = strategy.run(averaging.minimize, (lambda y: (w - y) ** 2, targets))
    ...     print([float(copy) for copy in strategy.local_results(w)])
    [0.0, 4.0]
    [3.0, 3.0]
    """

    def __init__(self, optimizer: Optimizer, every: int, *, name: str | None = None) -> None:
        super().__init__(optimizer, every, name)

    def minimize(self, loss_fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """As `Optimizer.minimize`, on this replica's copy."""
        return self._step(lambda: self._optimizer.minimize(loss_fn, *args, **options))

    def _exchange(self, replica: Any, groups: list[tuple[jv.Variable, ...]]) -> None:
        if replica.strategy.num_async_workers:
            raise ValueError(
                f"ModelAveraging needs all copies of {groups[0][0].name!r} at once, but parameter "
                "servers' workers do not wait for each other. Use ElasticAveraging."
            )
        means = replica.all_reduce("mean", [weight for weight, _ in groups])
        for (weight, centre), mean in zip(groups, means, strict=True):
            weight.assign(mean)
            centre.assign(mean)


class ElasticAveraging(_Copies):
    """Elastic averaging (Zhang, Choromanska and LeCun, 2015), used as `ModelAveraging` is.

    A copy `x`'s gradient gains `rho * (x - cached)`. After `tau` updates, with `d = x - centre`,
    the centre is cached, `x` moves by `-alpha * d`, and the centre by `alpha` times the sum of `d`.
    Under `ParameterServers`, each worker exchanges by itself, after `tau` of its own updates.

    Args:
        optimizer: Updates each copy.
        tau: The updates between exchanges.
        alpha: By default, `0.9 / (tau * replicas)`.
        rho: By default, `alpha` over the learning rate of `optimizer`, which must be a named rule.
        name: The prefix of its variables, by default "averaging".
    """

    _KINDS = ("centre", "cached")

    def __init__(
        self,
        optimizer: Optimizer,
        tau: int = 10,
        alpha: float | None = None,
        rho: float | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(optimizer, tau, name)
        if rho is None and optimizer.learning_rate is None:
            raise ValueError("An Optax rule does not tell its learning rate, so pass `rho`.")
        if not 0 <= (alpha or 0) <= 1 or (rho or 0) < 0:
            raise ValueError(
                f"alpha must be from 0 to 1 and rho at least 0, not {alpha} and {rho}."
            )
        self._alpha, self._rho = alpha, rho

    def minimize(
        self, loss_fn: Callable[..., Any], *args: Any, has_aux: bool = False, **options: Any
    ) -> Any:
        """As `Optimizer.minimize`, on this replica's copy."""

        def pulled(*args: Any) -> tuple[jax.Array, Any]:
            out = loss_fn(*args)
            with usual_promotion():  # The weights' dtypes may differ.
                distance = sum(((x - cached) ** 2).sum() for x, _, cached in self._groups())
                return (out[0] if has_aux else out) + self._pull() / 2 * distance, out

        step = functools.partial(self._optimizer.minimize, pulled, *args, has_aux=True, **options)
        out = self._step(step)
        return (out[0][1], out[1]) if options.get("return_norm") else out[1]

    def _rate(self) -> float:
        replicas = jv.get_strategy().num_replicas_in_sync
        if (self._alpha or 0) * (replicas + 1) > 2:
            raise ValueError(
                f"With alpha={self._alpha}, the centre of {replicas} replica(s) would overshoot "
                f"more at each exchange. Keep it below {2 / (replicas + 1):.3g}."
            )
        copies = jv.get_strategy().num_async_workers or replicas
        return 0.9 / (self._period * copies) if self._alpha is None else self._alpha

    def _pull(self) -> Any:
        if self._rho is not None:
            return self._rho
        rate = self._optimizer.learning_rate
        rate = jnp.asarray(
            rate(self._optimizer.iterations.read_value()) if callable(rate) else rate
        )
        return jnp.where(rate > 0, self._rate() / rate, 0)  # A schedule may reach 0.

    def _exchange(self, replica: Any, groups: list[tuple[jv.Variable, ...]]) -> None:
        moves = [self._rate() * (weight - centre) for weight, centre, _ in groups]
        totals = moves if replica.strategy.num_async_workers else replica.all_reduce("sum", moves)
        for (weight, centre, cached), move, total in zip(groups, moves, totals, strict=True):
            cached.assign(centre)
            weight.assign_sub(move)
            centre.assign_add(total)
