"""What every strategy offers, and the default one: a single replica."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.specs.spec import Aggregation, ReduceOp, is_on_read
from jaxvars._core.transforms.loops import scan
from jaxvars._core.variables.scopes import variable_creator_scope
from jaxvars._core.variables.variable import Variable, has_copies, resolve
from jaxvars._distribute import batches
from jaxvars._distribute.replicate import check_replica_count
from jaxvars._distribute.values import PerReplica, is_value, map_values
from jaxvars._support.collectives import COMBINERS
from jaxvars._support.convert import check_batch_fits, is_half, to_jax, widened
from jaxvars._support.trees import is_array, partition


class Strategy:
    """How a step is spread over replicas. This base class has one, and runs a step directly.

    It is what `get_strategy` returns outside any scope, so code written for a strategy also works
    without one.
    """

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas, over all processes."""
        return 1

    @property
    def num_async_workers(self) -> int:
        """In a step that `ParameterServers` runs, the workers that it began with. Otherwise 0."""
        return context.current().workers

    @property
    def local_replica_ids(self) -> tuple[int, ...]:
        """The replicas whose devices belong to this process."""
        return tuple(range(self.num_replicas_in_sync))

    @property
    def axis_name(self) -> str | None:
        """The name of the replica axis, for `jax.lax` collectives. None if there is no axis."""
        return None

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """A scope whose variables belong to this strategy. It may be entered again."""
        self._check_no_other()
        return contextlib.nullcontext(self)

    @contextlib.contextmanager
    def replica_local_scope(self, aggregation: str = "none") -> Iterator[None]:
        """A scope whose variables keep one copy per replica, and are not trainable.

        `aggregation` applies to those that declare none.
        """
        default = Aggregation(aggregation)

        def local(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
            kwargs.update(synchronization="on_read", trainable=False)
            if Aggregation(kwargs["aggregation"]) is Aggregation.NONE:
                kwargs["aggregation"] = default
            return next_creator(**kwargs)

        with self.scope(), variable_creator_scope(local):
            yield

    @contextlib.contextmanager
    def colocate_vars_with(self, variable: Variable) -> Iterator[None]:
        """A scope whose variables are sharded if `variable` is, and mirrored if it is not.

        Those of its shape are partitioned as it is. Under `ParameterServers`, they are kept where
        it is.
        """
        name, sharded = variable.name, variable.sharded

        def colocate(next_creator: Callable[..., Any], **kwargs: Any) -> Any:
            if not is_on_read(kwargs):
                kwargs.setdefault("sharded", sharded)
            with context.scope("colocate_vars_with", beside=context.current().beside or name):
                return next_creator(**kwargs)

        with self.scope(), variable_creator_scope(colocate):
            yield

    def run(
        self, fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Call `fn(*args, **kwargs)` on each replica.

        A replica gets its own part of each `PerReplica` argument, and the whole of any other.
        Arrays in the result come back as `PerReplica`.
        """
        with self.scope():
            return fn(*checked_args(args), **(kwargs or {}))

    def run_steps(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
        *,
        steps: int | None = None,
    ) -> Any:
        """`run` on many batches in one loop, so that one dispatch takes many steps.

        Each array in `args` has shape `(steps, global batch, ...)`; `kwargs` go whole to every
        step. A `PerReplica` in `args` holds each replica's own stack, and so do the results.
        `steps` is needed without `args`.
        """

        def step(_: None, batch: Any) -> tuple[None, Any]:
            whole, rest = partition(batch, is_array, is_value)
            return None, self.run(fn, rest.fill(whole and self.distribute_batch(whole)), kwargs)

        def swap(x: Any) -> Any:
            return PerReplica(x._array.swapaxes(0, 1)) if isinstance(x, PerReplica) else x

        return map_values(swap, scan(step, None, map_values(swap, checked_args(args)), steps)[1])

    def reduce(self, op: str, per_replica: Any, axis: int | None = None) -> Any:
        """The "sum", "mean", "min" or "max" over replicas, and over `axis` of their values too."""
        op = ReduceOp(op)
        combiner = COMBINERS[op]
        self._check_cross_replica("reduce", "all_reduce")

        def combine(value: Any) -> jax.Array:
            value = self._as_per_replica(value)
            if not isinstance(value, PerReplica):
                if op is ReduceOp.SUM and self.axis_name is not None:
                    raise ValueError(
                        "Cannot sum a value that is not a PerReplica: whether it counts once or "
                        "once per replica is unclear. Return an array from `run`, and pass that."
                    )
                given = to_jax(value)
                array = widened(given)
            elif value._local:
                given = value._array
                array = combiner.mapped(widened(given), self._axis)
            else:
                given = value._array
                array = combiner.stacked(widened(given), 0)
            array = array if axis is None else combiner.stacked(array, axis)
            return array.astype(given.dtype) if is_half(given.dtype) else array

        return map_values(combine, per_replica)

    def gather(self, value: Any, axis: int = 0) -> Any:
        """The replicas' arrays in a pytree, concatenated along `axis`. Scalars give a vector.

        A value that is not a `PerReplica` comes back as it is.
        """
        self._check_cross_replica("gather", "all_gather")

        def join(leaf: Any) -> Any:
            leaf = self._as_per_replica(leaf)
            if not isinstance(leaf, PerReplica):
                return leaf
            return jnp.concat([jnp.atleast_1d(x) for x in self.local_results(leaf)], axis=axis)

        return map_values(join, value)

    def local_results(self, value: Any) -> tuple[Any, ...]:
        """One entry per replica, of a `PerReplica`, a variable, or a pytree of them."""
        self._check_cross_replica("local_results", "all_gather")

        def parts(leaf: Any) -> Sequence[Any]:
            leaf = self._as_per_replica(leaf)
            if not isinstance(leaf, PerReplica):
                return [leaf] * self.num_replicas_in_sync
            stack = lax.all_gather(leaf._array, self._axis) if leaf._local else leaf._array
            return jnp.unstack(stack)

        leaves, treedef = jax.tree.flatten(value, is_leaf=is_value)
        columns = [parts(leaf) for leaf in leaves]
        return tuple(
            jax.tree.unflatten(treedef, [column[replica] for column in columns])
            for replica in range(self.num_replicas_in_sync)
        )

    def update(
        self,
        variable: Variable,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Apply `fn(variable, *args)` to each copy of `variable`, with no aggregation.

        A mirrored variable takes plain arguments. An `on_read` one also takes `PerReplica` ones.
        """
        self._check_cross_replica("update", "merge_call")
        frame, spec = resolve(variable)
        args = (variable, *checked_args(args))
        if not has_copies(spec, frame):
            if any(isinstance(x, PerReplica) for x in jax.tree.leaves((args, kwargs), is_value)):
                raise ValueError(
                    f"Cannot update the mirrored {variable.name!r} with a PerReplica value: its "
                    "copies would drift apart. Combine the value with `strategy.reduce` first."
                )
            return fn(*args, **(kwargs or {}))
        if frame.axis is None:
            return self.run(fn, args, kwargs)
        args, kwargs = map_values(self._own_part, (args, kwargs or {}))
        with context.scope("update", merging=False):
            out = fn(*args, **kwargs)
        return map_values(lambda x: PerReplica(x, True) if isinstance(x, jax.Array) else x, out)

    def distribute_batch(self, batch: Any, *, local: bool = False) -> Any:
        """Split each array of a global batch along axis 0, inside or outside `jit`.

        With `local`, `batch` holds only the rows of this process's replicas. That must be done
        outside `jit`, and every process must pass as many rows for each replica.
        """
        batch = check_batch_fits(batches.as_arrays(batch))
        rows = batches.count_rows(batch)
        replicas = len(self.local_replica_ids) if local else self.num_replicas_in_sync
        if rows % replicas:
            raise ValueError(
                f"A batch of {rows} rows does not split evenly over {replicas} replicas. Pad it "
                "with `strategy.pad_batch`, and weight the rows by the mask that it returns."
            )
        shape = (replicas, rows // replicas)
        return jax.tree.map(lambda x: self._scatter(x.reshape(*shape, *x.shape[1:])), batch)

    def distribute_values(self, values: Sequence[Any]) -> Any:
        """Give replica `i` the array, or the pytree of arrays, `values[i]`."""
        if len(values) != self.num_replicas_in_sync:
            raise ValueError(
                f"Got {len(values)} value(s) for {self.num_replicas_in_sync} replica(s). Give "
                "`distribute_values` one for each."
            )

        def stack(*parts: Any) -> Any:
            arrays = [jnp.asarray(part) for part in parts]
            shapes = [array.shape for array in arrays]
            if len(set(shapes)) > 1:
                raise ValueError(
                    f"The replicas' values have shapes {shapes}, but one program runs on all "
                    "replicas, so they must be equal. Pad them, and pass a mask."
                )
            return self._scatter(jnp.stack(arrays))

        return jax.tree.map(stack, *map(check_batch_fits, values), is_leaf=_is_list_of_numbers)

    def pad_batch(self, batch: Any, size: int | None = None) -> tuple[Any, Any]:
        """Pad a batch to `size` rows, by default the next multiple of the number of replicas.

        Returns the batch and a mask of its real rows. Padding repeats the last row.
        """
        return batches.pad(batch, self.num_replicas_in_sync, size)

    @property
    def _axis(self) -> str:
        assert self.axis_name is not None
        return self.axis_name

    def _scatter(self, stack: Any) -> Any:
        """One value per replica, from the stack of all of them or of this process's."""
        return jnp.asarray(stack[0])

    def _own_part(self, value: Any) -> Any:
        """Inside replicated code, this replica's part of a value."""
        if not isinstance(value, PerReplica):
            return value
        return value._array if value._local else value._array[lax.axis_index(self._axis)]

    def _as_per_replica(self, value: Any) -> Any:
        if isinstance(value, Variable):
            frame, spec = resolve(value)
            if not has_copies(spec, frame):
                return value.read_value()
            value = PerReplica(frame.get(spec.name), local=frame.axis is not None)
        if isinstance(value, PerReplica) and not value._local:
            check_replica_count(value, self.num_replicas_in_sync)
        return value

    def _check_no_other(self) -> None:
        if get_strategy() not in (self, _DEFAULT):
            raise RuntimeError(
                f"Cannot enter {self!r} inside the scope of another strategy, {get_strategy()!r}. "
                "Leave that scope first, or use `jv.get_strategy()`."
            )

    def _check_cross_replica(self, method: str, instead: str) -> None:
        if current_frame().axis is not None and not context.current().merging:
            raise RuntimeError(
                f"`strategy.{method}` works across replicas, but was called inside one. Call it "
                f"outside `run`, or use `jv.get_replica_context().{instead}`."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(replicas={self.num_replicas_in_sync})"


_DEFAULT = Strategy()


def get_strategy() -> Strategy:
    """The strategy whose scope or `run` is open, or else the default one, with one replica."""
    return context.current().strategy or _DEFAULT


def distribute_stack(strategy: Strategy, stack: Any) -> Any:
    """Give each replica one row of `stack`, which has a row for all, or for this process's."""
    return strategy._scatter(stack)


def checked_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"`args` must be a tuple, not a {type(args).__name__}. Pass `args=(x,)`.")
    return tuple(args)


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(
        isinstance(item, int | float | complex) or _is_list_of_numbers(item) for item in node
    )
