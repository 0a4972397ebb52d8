"""Running the command, and reading what it leaves."""

import contextlib
import json
import os
import subprocess
import sys

from jaxvars._train.cli import main
from tests.helpers import devices

ENVIRONMENT = {**os.environ, "JAX_PLATFORMS": "cpu"}


def train(out, *overrides, config="digits"):
    devices(int(dict(str(x).partition("=")[::2] for x in overrides).get("replicas", 1)))
    return main(["train", str(config), *map(str, overrides), "--out", str(out)])


def read(folder):
    """A run's result and its curve."""
    curve = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return json.loads((folder / "result.json").read_text()), curve


@contextlib.contextmanager
def started(out, *overrides, until):
    """The command in a process of its own, once it has printed a line that starts with `until`."""
    command = [sys.executable, "-m", "jaxvars", "train", "digits", *overrides, "--out", str(out)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as process:
        try:
            assert not until or any(line.startswith(until) for line in process.stdout), (
                process.stderr.read()
            )
            yield process
        finally:
            process.kill()
