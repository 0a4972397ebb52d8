"""The string enums that say how a variable or a value behaves across replicas."""

import enum
from collections.abc import Mapping
from typing import Any, Self


class _Mode(enum.StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Self:
        for mode in cls:
            if isinstance(value, str) and value.lower() == mode.value:
                return mode
        choices = ", ".join(repr(mode.value) for mode in cls)
        raise ValueError(f"{value!r} is not a valid {cls.__name__}. Use one of {choices}.")


class Synchronization(_Mode):
    """When a variable's copies are brought together. `AUTO` means `ON_WRITE`."""

    AUTO = "auto"
    ON_WRITE = "on_write"
    ON_READ = "on_read"
    NONE = "none"


class Aggregation(_Mode):
    """How the replicas' values of a variable become one."""

    NONE = "none"
    SUM = "sum"
    MEAN = "mean"
    ONLY_FIRST_REPLICA = "only_first_replica"


class ReduceOp(_Mode):
    """How `reduce` and `all_reduce` combine one value per replica."""

    SUM = "sum"
    MEAN = "mean"
    MIN = "min"
    MAX = "max"


def parse_modes(keywords: Mapping[str, Any]) -> tuple[Synchronization, Aggregation]:
    """The modes among a declaration's keywords. Users and their creators may give strings."""
    return Synchronization(keywords["synchronization"]), Aggregation(keywords["aggregation"])


def is_on_read(keywords: Mapping[str, Any]) -> bool:
    return parse_modes(keywords)[0] is Synchronization.ON_READ
