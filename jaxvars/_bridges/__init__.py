"""Flax modules as functions of jaxvars variables. Flax itself is imported on first use."""

from typing import Any

from jaxvars._bridges.model import FlaxModel


def from_flax(module: Any, name: str | None = None, *, variables: Any = None) -> FlaxModel:
    """Wrap a Linen or NNX module, so that calling it declares and uses jaxvars variables.

    Its variables are named `<name>/<Flax path>`, and pass through creators. Batch statistics are
    averaged over replicas, and random streams draw from `next_key()`. Calls share the variables.
    `method=` selects a method other than `__call__`. `to_flax` gives the values back.

    Args:
        module: The module. It is never changed.
        name: The prefix of its variables, by default "model". Two models need different names.
        variables: For Linen, existing collections to start from, in place of `module.init`.

    >>> import flax.linen as nn
    >>> model = jv.from_flax(nn.Dense(3))
    >>> state = jv.transform(model).init(jax.random.key(0), jnp.ones((1, 2)))
    >>> sorted(state.trainable()), model.to_flax(state)["params"]["kernel"].shape
    (['model/bias', 'model/kernel'], (2, 3))
    """
    from flax import linen

    if isinstance(module, linen.Module):
        from jaxvars._bridges.linen import LinenModel

        return LinenModel(module, name, variables)
    from flax import nnx  # Only now: it uses private JAX, so a new JAX may break it but not Linen.

    if isinstance(module, nnx.Module):
        if variables is not None:
            raise TypeError("An NNX module holds its own values, so it takes no `variables`.")
        from jaxvars._bridges.nnx import NnxModel

        return NnxModel(module, name)
    raise TypeError(f"`from_flax` takes an instance of a Linen or NNX module, not {module!r}.")
