"""Starting the processes of a run on this host, and watching them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from jaxvars._command.config.loading import as_yaml
from jaxvars._command.config.schema import Config
from jaxvars._command.runs import migrations
from jaxvars._command.runs.cluster import RESUME, ROLE, check_host_has
from jaxvars._support import memory, signals


def must_launch(config: Config) -> bool:
    """Whether this process is to start the ones that train."""
    in_cluster = config.cluster.coordinator is not None or config.cluster.detect
    return config.processes > 1 and not in_cluster and ROLE not in os.environ


def launch(config: Config, name: str, out: Path | None) -> int:
    """Train in local processes, and return the status."""
    memory.check_processes(config.processes)
    check_host_has(config.replicas * config.tensor_parallel, config)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    with contextlib.ExitStack() as stack:
        # The config may have come from a pipe, which can be read only once.
        source = Path(stack.enter_context(tempfile.TemporaryDirectory()), f"{name}.yaml")
        source.write_text(migrations.stamped(as_yaml(config)), encoding="utf-8")
        # This process has already checked whether the config may be trusted.
        arguments = ["train", str(source), "--trust", *([] if out is None else [f"--out={out}"])]
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(config.processes)]
        for process, log in enumerate(logs):
            worker = subprocess.Popen(
                [sys.executable, "-m", "jaxvars", *arguments],
                env={**os.environ, ROLE: f"{address} {process}"},
                stdin=subprocess.PIPE,
                stdout=log if process else None,
                stderr=log if process else None,
                start_new_session=True,  # Or Ctrl-C would arrive both directly and forwarded.
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for number in signals.STOPPING:
            stack.callback(signal.signal, number, signal.signal(number, forward))
        return _watch(workers, logs)


def _watch(workers: Sequence[subprocess.Popen[bytes]], logs: Sequence[IO[bytes]]) -> int:
    """Wait until all end or one fails. Only process 0 prints, so report the others' failures."""
    deadline = None
    while None in (statuses := [worker.poll() for worker in workers]):
        if any(statuses):
            # A failure that all share, such as a bad file, takes a moment to reach each.
            killed = any(status is not None and status < 0 for status in statuses)
            deadline = deadline or time.monotonic() + (0 if killed else 10)
            if time.monotonic() >= deadline:
                break
        time.sleep(0.05)
    failures = {process: status for process, status in enumerate(statuses) if status}
    if not failures:
        return 0
    # Processes abort when they lose their coordinator, so any other death came first.
    process = min(failures, key=lambda p: (failures[p] == -signal.SIGABRT, failures[p] > 0, p))
    if (status := failures[process]) < 0:
        print(
            f"jaxvars: error: process {process} was killed by {signal.Signals(-status).name}, so "
            f"the others were stopped. {RESUME}",
            file=sys.stderr,
        )
    for other, log in enumerate(logs):
        if other and (other == process or (status == 1 and failures.get(other) == 1)):
            log.seek(0)
            for line in log.read().decode(errors="replace").splitlines():
                print(f"[process {other}] {line}", file=sys.stderr)
    return status if status > 0 else 1
