"""Suggestions for a misspelt name. This needs no JAX, so that a config's errors come at once."""

import difflib
import re
from collections.abc import Iterable


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest of `known`, or nothing if none is near."""
    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def misspelling_of(name: str, known: Iterable[str]) -> str | None:
    """The one of `known` that `name` must have meant, for where an unknown name may be right."""
    # `layer2` is no misspelling of `layer1`.
    others = [x for x in known if re.sub(r"\d", "", x) != re.sub(r"\d", "", name)]
    nearest = difflib.get_close_matches(name, others, n=1, cutoff=0.85)
    return next(iter([*nearest, *(x for x in others if x.endswith(f"/{name}"))]), None)
