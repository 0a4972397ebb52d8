"""The engine that gives each worker and server a process of a Dask cluster, as an actor."""

import contextlib
import dataclasses
import logging
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import export

from jaxvars._servers.engines import Lost

try:
    import cloudpickle
    import dask
    import distributed
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Parameter servers in other processes need Dask: pip install 'jaxvars[dask]'."
    ) from error

_POLL_SECONDS = 0.25
_QUIET = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.diagnostics.nvml": False,
    "distributed.worker.profile.enabled": False,
}


@contextlib.contextmanager
def local_client(processes: int) -> Iterator[distributed.Client]:
    """A client of new processes on this machine. They listen on loopback only, and require TLS.

    By default Dask's HTTP servers listen on all interfaces, even without a dashboard, and anyone
    who reaches one of its ports can run code.
    """
    x64 = str(int(jax.config.read("jax_enable_x64")))
    with (
        dask.config.set(_QUIET),
        _without_logs(),
        distributed.LocalCluster(
            n_workers=processes,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            protocol="tls://",
            security=True,  # Temporary credentials.
            scheduler_port=0,
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            env={"JAX_ENABLE_X64": x64, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        ) as cluster,
        distributed.Client(cluster, direct_to_workers=True, set_as_default=False) as client,
    ):
        yield client


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """Dask's own `silence_logs` leaves its lines to reach the root logger's handlers."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def remote_client(
    address: str, ca: str | None, certificate: str | None, key: str | None
) -> distributed.Client:
    """A client of a running scheduler, given the paths of its TLS files."""
    security = distributed.Security(
        require_encryption=True, tls_ca_file=ca, tls_client_cert=certificate, tls_client_key=key
    )
    return distributed.Client(
        address, security=security, direct_to_workers=True, set_as_default=False
    )


class Dask:
    """Gives each actor one of the client's processes to itself, in the order of their names.

    With `owned`, the cluster is one of `local_client`, and grows when it has no process free.
    """

    def __init__(self, client: distributed.Client, *, owned: bool) -> None:
        self._client, self._owned = client, owned
        self._actors: dict[str, _Remote] = {}

    def platforms(self) -> Sequence[str]:
        found = self._client.run(_settings, workers=list(self._actors))
        for address, (_, version, x64) in found.items():
            if (version, x64) != (here := _settings()[1:]):
                raise ValueError(
                    f"{address} has JAX {version} with jax_enable_x64={x64}, but this process has "
                    f"JAX {here[0]} with jax_enable_x64={here[1]}. Make them the same."
                )
        return sorted({platform for platform, *_ in found.values()})

    def spawn(self, kind: Callable[[], Any], name: str) -> "_Remote":
        client = self._client
        if self._owned and not self._free():
            client.cluster.scale(count := len(client.nthreads()) + 1)
            client.wait_for_workers(count, timeout=300)
        if not (free := self._free()):
            raise ValueError(
                f"There is no Dask worker left for {name}: each server and each worker needs a "
                f"process of its own, and {len(client.nthreads())} have joined. Start another."
            )
        if self._owned:  # Ctrl-C reaches all processes, but the caller may want the state first.
            client.run(_ignore_interrupts, workers=free[:1])
        future = client.submit(_Host, kind, actor=True, workers=free[:1], pure=False)
        future.result()
        with client.as_current():  # A handle uses the client that is current when it is made.
            handle = distributed.Actor(_Host, free[0], future.key)
        self._actors[free[0]] = actor = _Remote(handle, name, free[0], future)
        return actor

    def close(self) -> None:
        futures = [actor.release() for actor in self._actors.values()]
        with contextlib.suppress(OSError):
            self._client.cancel(futures)

    def _free(self) -> list[str]:
        known = self._client.scheduler_info(n_workers=-1)["workers"]
        return sorted(known.keys() - self._actors.keys(), key=lambda x: str(known[x]["name"]))


def _settings() -> tuple[str, str, bool]:
    return export.default_export_platform(), jax.__version__, jax.config.read("jax_enable_x64")


def _ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@dataclasses.dataclass
class _Parcel:
    """Keeps Dask from converting what is inside, as it would turn a named tuple into a list."""

    value: Any
    is_error: bool = False


class _Host:
    """Returns its target's errors, so that any error that is raised is the connection's."""

    def __init__(self, kind: Callable[[], Any]) -> None:
        self._target = kind()

    def call(self, method: str, args: _Parcel) -> _Parcel:
        try:
            return _Parcel(getattr(self._target, method)(*args.value))
        except BaseException as error:
            text = "".join(traceback.format_exception(error))
            try:
                sent = cloudpickle.loads(cloudpickle.dumps(error))
            except Exception:  # As when its class takes other arguments than it keeps.
                sent = RuntimeError(repr(error))
            sent.add_note(f"\nIn the other process:\n{text}")
            return _Parcel(sent, is_error=True)


class _Remote:
    """An actor's handle. Only the caller's has its `future`, which fails if the process dies."""

    def __init__(self, actor: Any, role: str, address: str, future: Any = None) -> None:
        self._actor, self._role, self._address, self._future = actor, role, address, future
        self.name, self._is_released = f"{role} ({address})", False

    def __reduce__(self) -> Any:
        return _Remote, (self._actor, self._role, self._address)

    def start(self, method: str, *args: Any) -> Callable[[], Any]:
        try:
            future = self._actor.call(method, _Parcel(args))
        except RuntimeError as error:
            raise Lost(self.name) from error

        def wait() -> Any:
            while True:
                try:
                    parcel = future.result(_POLL_SECONDS)
                except OSError as error:
                    if isinstance(error, TimeoutError) and self.is_alive():
                        continue
                    raise Lost(self.name) from error
                if parcel.is_error:
                    raise parcel.value
                return parcel.value

        return wait

    def is_alive(self) -> bool:
        if self._future is None:
            return self._address in distributed.get_client().nthreads()
        return not self._is_released and self._future.status == "finished"

    def release(self) -> Any:
        self._is_released = True
        return self._future
