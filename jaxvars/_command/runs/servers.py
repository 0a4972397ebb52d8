"""The parameter servers that a config asks for."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from jaxvars._command.config.schema import ServersConfig
from jaxvars._loop.asynchronous import Asynchronous
from jaxvars._servers.cluster import ParameterServers
from jaxvars._support.reported import ConfigError


def strategy_for(config: ServersConfig) -> Asynchronous:
    return Asynchronous(functools.partial(_launch, config))


def describe(config: ServersConfig) -> str:
    where = config.scheduler or ("local processes" if config.processes else "threads")
    return f"{config.workers} worker(s) and {config.servers} parameter server(s) on {where}"


@contextlib.contextmanager
def _launch(
    config: ServersConfig, step: Any, state: Any, data: Any, start: int
) -> Iterator[ParameterServers]:
    options = config.model_dump(include={"workers", "servers", "max_staleness"})
    with contextlib.ExitStack() as stack:
        try:
            client = "processes" if config.processes else None
            if config.scheduler:
                client = stack.enter_context(_join(config))
            cluster = ParameterServers(step, state, data, client=client, start=start, **options)
        except (ModuleNotFoundError, ValueError) as error:
            raise ConfigError(str(error)) from error
        yield stack.enter_context(cluster)


def _join(config: ServersConfig) -> Any:
    from jaxvars._servers.dask_engine import remote_client

    assert config.scheduler
    try:
        return remote_client(config.scheduler, config.tls_ca, config.tls_cert, config.tls_key)
    except OSError as error:
        raise ConfigError(
            f"Cannot join the scheduler at {config.scheduler}: {error}. Check that it is running, "
            "and that ps.tls_ca, ps.tls_cert and ps.tls_key name its TLS files."
        ) from error
