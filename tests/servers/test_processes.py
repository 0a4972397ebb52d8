"""Workers and servers in real processes, which are killed and stopped."""

import os
import signal
import socket
import ssl
import threading
import time
import traceback

import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxvars as jv
from tests.servers import programs
from tests.servers.programs import descendants, eventually, launch, tally, with_faults

pytestmark = pytest.mark.slow


@pytest.fixture
def client():
    from jaxvars._servers.dask_engine import local_client

    with local_client(4) as client:
        yield client


def test_a_cluster_listens_on_loopback_with_tls_and_leaves_nothing_behind(tmp_path):
    def step(n):
        jv.variable(jnp.zeros(2, jnp.bfloat16), name="half").assign_add(jnp.ones(2, jnp.bfloat16))
        return tally(n)

    threads, others = set(threading.enumerate()), set(descendants())
    known = {x.laddr for x in psutil.Process().net_connections()}
    data = with_faults(tmp_path, {})
    with launch(step, data, example=(0,), workers=1, client="processes") as cluster:
        assert cluster.add_worker() == 1
        assert cluster.run(20) == list(range(20))
        assert cluster.state()["half"].tolist() == [20, 20]
        processes = set(descendants()) - others
        assert len(processes) == 3
        sockets = [x for p in (psutil.Process(), *processes) for x in p.net_connections()]
        sockets = [x for x in sockets if x.laddr not in known]
        assert {address.ip for x in sockets for address in (x.laddr, x.raddr) if address} == {
            "127.0.0.1"
        }
        for server in cluster._servers.actors:
            port = int(server.name.rstrip(")").rpartition("tls://127.0.0.1:")[2])
            with (
                socket.create_connection(("127.0.0.1", port), 10) as plain,
                pytest.raises(ssl.SSLCertVerificationError, match=r"self.signed"),
            ):
                ssl.create_default_context().wrap_socket(plain, server_hostname="127.0.0.1")
    assert eventually(lambda: set(descendants()) <= others)
    # Dask keeps one idle thread for all of a process's clusters.
    assert eventually(lambda: all("Offload" in x.name for x in {*threading.enumerate()} - threads))


def test_workers_that_die_or_hang_lose_no_step_and_new_ones_join(client, tmp_path):
    faults = {5: programs.die_between_pushes, 25: programs.freeze, 45: programs.die}
    data = with_faults(tmp_path, faults)
    with launch(tally, data, example=(0,), servers=2, client=client, timeout=2) as cluster:
        assert cluster.placement["left"] != cluster.placement["right"]
        with pytest.warns(UserWarning, match="is lost, so step 5 goes to another worker"):
            assert cluster.run(20) == list(range(20))
        client.wait_for_workers(4)  # Dask replaces the process.
        assert cluster.add_worker() == 2
        with pytest.warns(UserWarning, match="has not answered .* step 25 goes to another"):
            assert cluster.run(20) == list(range(20, 40))
        os.kill(int((tmp_path / "met-25").read_text()), signal.SIGCONT)
        with pytest.warns(UserWarning, match="step 45 goes"):
            assert cluster.run(40) == list(range(40, 80))
        state = cluster.state()
    assert state["left"].tolist() == state["right"].tolist() == [1] * 80 + [0] * 320


def test_an_exception_comes_with_its_traceback_and_a_dead_server_is_named(client, tmp_path):
    def open_missing_file():
        raise FileNotFoundError("shard-7")

    data = with_faults(tmp_path, {3: open_missing_file})
    with launch(tally, data, example=(0,), servers=2, client=client) as cluster:
        with pytest.raises(FileNotFoundError, match="shard-7") as raised:
            cluster.run(10)
        assert "in open_missing_file" in "".join(traceback.format_exception(raised.value))
        address = cluster._servers.actors[1].name.partition("(")[2][:-1]
        pid, killed = client.run(os.getpid)[address], []
        timer = threading.Timer(
            1, lambda: (os.kill(pid, signal.SIGKILL), killed.append(time.time()))
        )
        timer.start()
        with pytest.raises(ConnectionError, match=rf"server 1 \({address}\) has died"):
            cluster.run(10**6)
        assert time.time() - killed[0] < 5
    assert np.isfinite(client.submit(abs, -1).result(60))  # The client stays open.
