"""The creators that a config asks of any model, and their errors as faults of its keys."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jaxvars._api as jv
from jaxvars import creators
from jaxvars._command.config.schema import Config
from jaxvars._support.reported import ConfigError

#: How the errors begin that say that `partition` or `lora.axes` does not fit a variable.
_ABOUT_KEYS = ("Cannot partition", "The partition", "LoRA's axes")


def placing_and_freezing(config: Config, partition: Mapping[str, Any]) -> list[Any]:
    return [
        config.shard and creators.shard(None if config.shard is True else config.shard),
        partition and creators.partition(partition),
        config.init.freeze
        and creators.freeze(config.init.freeze, statistics=config.init.freeze_statistics),
    ]


@contextlib.contextmanager
def inside(*outermost_first: Any) -> Iterator[None]:
    """A block in the scope of those of its arguments that are creators."""
    with contextlib.ExitStack() as scopes:
        for creator in filter(callable, outermost_first):
            scopes.enter_context(jv.variable_creator_scope(creator))
        try:
            yield
        except ValueError as error:
            if str(error).startswith(_ABOUT_KEYS):
                raise ConfigError(str(error)) from None
            raise
