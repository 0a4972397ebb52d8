"""Workers and servers in real processes, which are killed and stopped."""

import contextlib
import json
import os
import pathlib
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxvars as jv
from jaxvars._servers.dask_engine import local_client
from tests.servers import programs
from tests.servers.programs import descendants, eventually, launch, tally, with_faults

pytestmark = pytest.mark.slow


@pytest.fixture
def client():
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
        assert len(processes) == 2 * 3  # Each has a keeper.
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


def test_workers_that_die_or_hang_lose_no_step_and_new_ones_join(tmp_path):
    faults = {5: programs.die_between_pushes, 25: programs.freeze, 45: programs.die}
    data = with_faults(tmp_path, faults)
    with launch(tally, data, example=(0,), servers=2, client="processes", timeout=2) as cluster:
        assert cluster.placement["left"] != cluster.placement["right"]
        with pytest.warns(UserWarning, match="is lost, so step 5 goes to another worker"):
            assert cluster.run(20) == list(range(20))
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


def test_a_cluster_must_agree_on_64_bits_and_takes_the_callers_other_settings():
    def data(worker):
        return lambda step: (jax.random.key_data(jax.random.key(step)),)

    with local_client(2) as client:
        with jax.enable_x64(True), pytest.raises(ValueError, match="jax_enable_x64=False, but"):
            launch(tally, programs.numbers, workers=1, client=client)
        with jax.default_prng_impl("rbg"), launch(jnp.copy, data, workers=1, client=client) as own:
            assert own.run(2)[1].tolist() == [0, 1, 0, 1]


@contextlib.contextmanager
def script(*arguments):
    command = [sys.executable, pathlib.Path(__file__).with_name("script.py"), *arguments]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def have_ended(processes):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(has_ended, processes)))


@pytest.mark.parametrize("end", ["closed", "killed"])
def test_a_scripts_processes_have_its_settings_start_loaders_and_end_with_it(end):
    with script() as process:
        report = json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))
        family = psutil.Process(process.pid).children(recursive=True)
        assert report.pop("loader") in {member.pid for member in family}
        worker = psutil.Process(report.pop("worker"))
        if end == "killed":
            worker.suspend()  # It cannot help to end itself, or its loaders.
            process.kill()
        else:
            assert process.communicate(timeout=60) == ("", "")
            assert process.returncode == 0
        assert have_ended(family)
    with jax.enable_x64(True):
        bits = int(jax.random.bits(jax.random.key(5, impl="rbg"), dtype="uint32"))
    assert report == {
        "imported as the caller is set up": True,
        "environment unchanged": True,
        "third": 1 / 3,
        "bits": bits,
        "pivots": [1, 0],
    }


def test_a_script_without_a_main_guard_is_told_so_and_does_not_multiply():
    with script("unguarded") as process:
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert "imports your script, which would start more of them" in errors
    assert "did not start" in errors.splitlines()[-1]
