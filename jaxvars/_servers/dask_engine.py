"""The engine that gives each worker and server a process of a Dask cluster, as an actor."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax import export

from jaxvars._servers.engines import Lost, scoped_settings, under

try:
    import cloudpickle
    import distributed

    from jaxvars._servers.local import devices
    from jaxvars._servers.local.launcher import Launcher
    from jaxvars._servers.local.script import WithNames
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Parameter servers in other processes need Dask: pip install 'jaxvars[dask]'."
    ) from error

_POLL_SECONDS = 0.25


@contextlib.contextmanager
def local_client(processes: int) -> Iterator[distributed.Client]:
    """A client of new processes on this machine's CPU, which can be used as any cluster can."""
    with contextlib.ExitStack() as stack:
        launcher = Launcher(stack)
        launcher.start(dict.fromkeys(map(str, range(processes)), devices.ON_CPU))
        yield launcher.client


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
    """Gives each actor one of the client's processes to itself, in the order of their names."""

    def __init__(self, client: distributed.Client) -> None:
        self._client, self._settings = client, scoped_settings()
        self._actors: dict[str, _Remote] = {}

    def spawn(self, kind: Callable[[], Any], name: str) -> "_Remote":
        client, address = self._client, self._process_for(name)
        platform, *there = client.run(_describe_jax, workers=[address])[address]
        # Arrays are unpickled outside the actor's calls, where 32 bits would cut them.
        if there != (here := [jax.__version__, self._settings["jax_enable_x64"]]):
            raise ValueError(
                f"{address} has JAX {there[0]} with jax_enable_x64={there[1]}, but this process "
                f"has JAX {here[0]} with jax_enable_x64={here[1]}. Make them the same."
            )
        where = {"workers": [address], "actor": True, "pure": False}
        future = client.submit(_Host, kind, self._settings, **where)
        future.result()
        with client.as_current():  # A handle uses the client that is current when it is made.
            handle = distributed.Actor(_Host, address, future.key)
        self._actors[address] = actor = _Remote(handle, name, address, platform, future)
        return actor

    def packed(self, data: Any) -> Any:
        return data

    def close(self) -> None:
        futures = [actor.release() for actor in self._actors.values()]
        with contextlib.suppress(OSError):
            self._client.cancel(futures)

    def _process_for(self, name: str) -> str:
        known = self._client.scheduler_info(n_workers=-1)["workers"]
        if not (free := known.keys() - self._actors.keys()):
            raise ValueError(
                f"There is no Dask worker left for {name}: each server and each worker needs a "
                f"process of its own, and {len(known)} have joined. Start another."
            )
        return min(free, key=lambda address: str(known[address]["name"]))


class Local(Dask):
    """Starts a process on this machine for each actor. Any that is spawned later is a worker."""

    def __init__(self, servers: list[str], workers: list[str], stack: contextlib.ExitStack) -> None:
        places = dict.fromkeys(servers, devices.ON_CPU)
        places.update(zip(workers, devices.for_workers(len(workers)), strict=True))
        self._launcher = Launcher(stack)
        super().__init__(self._launcher.client)
        self._waiting = self._launcher.start(places)

    def _process_for(self, name: str) -> str:
        if name not in self._waiting:
            (device,) = devices.for_workers(1, self._launcher.running().values())
            self._waiting |= self._launcher.start({name: device})
        return self._waiting.pop(name)

    def packed(self, data: Any) -> Any:
        return WithNames(data)


def _describe_jax() -> tuple[str, str, bool]:
    return export.default_export_platform(), jax.__version__, jax.enable_x64.value


@dataclasses.dataclass
class _Parcel:
    """Keeps Dask from converting what is inside, as it would turn a named tuple into a list."""

    value: Any
    is_error: bool = False


class _Host:
    """Returns its target's errors, so that any error that is raised is the connection's."""

    def __init__(self, kind: Callable[[], Any], settings: Mapping[str, Any]) -> None:
        self._target, self._settings = kind(), settings

    def call(self, method: str, args: _Parcel) -> _Parcel:
        try:
            with under(self._settings):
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

    def __init__(
        self, actor: Any, role: str, address: str, platform: str | None = None, future: Any = None
    ) -> None:
        self._actor, self._role, self._address, self._future = actor, role, address, future
        self.name, self.platform, self._is_released = f"{role} ({address})", platform, False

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
