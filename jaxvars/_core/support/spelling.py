"""Suggestions for a misspelt name. This needs no JAX, so that a config's errors come at once."""

import difflib
from collections.abc import Iterable


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest of `known`, or nothing if none is near."""
    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
