"""Which weights of a run's start are quantised, and how."""

from collections.abc import Mapping
from pathlib import Path

from jaxvars._rewrites.codes.coding import Coding
from jaxvars._support.reported import ConfigError
from jaxvars.checkpoint._inner import Entry


def codings_for(
    path: Path, taken: Mapping[str, Entry], offered: Mapping[str, Coding]
) -> dict[str, Coding]:
    """Those of the weights that are `taken` from `path`. One that is in codes keeps its own."""
    codings = {name: taken[name].spec.coding or x for name, x in offered.items() if name in taken}
    for name, coding in codings.items():
        if coding.kind != offered[name].kind:
            raise ConfigError(
                f"{name!r} in {path} is quantised as {coding.kind}, and would lose more as "
                f"{offered[name].kind}. Set quantize={coding.kind}, or start from float weights."
            )
    return codings
