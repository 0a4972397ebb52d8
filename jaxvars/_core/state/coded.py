"""Moving the values of a variable that is stored in codes between floats and words."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.specs.spec import Spec, is_bookkeeping, misshapen
from jaxvars._rewrites.codes.coding import WORD, scales_in
from jaxvars._support.convert import as_array, convert_unmoved, is_traced
from jaxvars._support.hosts import to_host

#: Floats on the host are converted about so many at a time.
_PIECE = 2**18


class NotFinite(ValueError):
    """A weight cannot be quantised."""


def encoded(spec: Spec, floats: Any) -> Any:
    """The words for `floats`, which may have more or fewer leading axes than the variable.

    Unless it is traced, the result is on the host, and little more than itself is ever allocated.
    """
    coding, floats = spec.coding, as_array(floats, spec.name)
    assert coding is not None
    if floats.shape[-len(coding.shape) :] != coding.shape:
        raise misshapen(spec.plain, floats.shape)
    if is_traced(floats):
        return coding.encode(convert_unmoved(floats, coding.dtype, spec.name, cast=True))
    shape = coding.stored_shape(floats.shape)
    with jax.core.eval_context():
        blocks = coding.in_blocks(to_host(floats)).reshape(-1, coding.scheme.block)
        words, count = np.empty((len(blocks), shape[-1]), WORD), _PIECE // coding.scheme.block
        for start in range(0, len(blocks), count):
            piece = blocks[start : start + count]
            piece = convert_unmoved(piece, coding.dtype, spec.name, cast=True)
            words[start : start + count] = check_finite(spec, coding.encode_blocks(piece))
    return words.reshape(shape)


def decoded(spec: Spec, stored: Any) -> Any:
    """The floats that a stored value stands for. One on the host stays there."""
    if spec.coding is None:
        return stored
    if not isinstance(stored, np.ndarray):
        return spec.coding.decode(stored)
    with jax.core.eval_context():
        return np.array(spec.coding.decode(stored))


def recoded(stored: Any, source: Spec, target: Spec) -> Any:
    """A value that is stored for `source`, in the codes of `target` or in its floats."""
    if source.coding == target.coding:
        return stored
    check_can_recode(source, target)
    floats = decoded(source, stored)
    return encoded(target, floats) if target.coding else floats


def check_can_recode(source: Spec, target: Spec) -> None:
    """A slot is rounded at every step anyway. A weight would lose twice."""
    codings = {source.coding, target.coding} - {None}
    if len(codings) > 1 and not is_bookkeeping(target):
        raise ValueError(
            f"{target.name!r} was quantised as {source.coding}, but is declared as "
            f"{target.coding}, and quantising it again would lose more of it. Use the same kind "
            "and `axes`, or start from the float weights."
        )


def check_finite(spec: Spec, words: Any) -> Any:
    """`words`, unless they are known to be a weight's, and of floats that were not finite."""
    if spec.coding is None or is_bookkeeping(spec) or is_traced(words):
        return words
    with jax.core.eval_context():
        is_finite = bool(jnp.isfinite(scales_in(words).astype(spec.coding.dtype)).all())
    if not is_finite:
        raise NotFinite(
            f"Cannot quantise {spec.name!r}: it has a NaN or an infinity as {spec.coding.dtype}, "
            "which would spoil its whole block. Mend the value, or do not quantise this weight."
        )
    return words
