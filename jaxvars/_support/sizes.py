"""Amounts of memory, as people write them. This needs no JAX, so a config is checked at once."""

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE)


def in_words(count: float) -> str:
    """A number of bytes, such as "1.6 GB"."""
    units = [("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]
    unit, size = next((pair for pair in units if count >= pair[1]), ("bytes", 1))
    return f"{count / size:,.1f}".removesuffix(".0") + f" {unit}"


def budget_in_bytes(budget: Any) -> int | None:
    """The bytes that a number or a text such as "6GiB" stands for, or None for "auto"."""
    if isinstance(budget, str) and budget == "auto":
        return None
    if isinstance(budget, str) and (found := _SIZE.fullmatch(budget)):
        number, prefix, is_binary = found.groups()
        power = " kmgt".index((prefix or " ").lower())
        return int(float(number) * (1024 if is_binary else 1000) ** power)
    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if is_number and math.isfinite(budget) and budget >= 0 and budget == int(budget):
        return int(budget)
    raise ValueError(
        f"{budget!r} is not a memory budget. Give a whole number of bytes, a size with its unit "
        'such as "6GiB" or "500MB", 0 for the least, or "auto" for what the device has left.'
    )
