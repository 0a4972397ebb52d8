"""Running the command, and reading what it leaves."""

import collections
import contextlib
import json
import os
import pathlib
import subprocess
import sys

from jaxvars._command.cli import main
from tests.helpers import devices

#: A view, since the variables that choose the compiler change from test to test.
ENVIRONMENT = collections.ChainMap({"JAX_PLATFORMS": "cpu"}, os.environ)
TABLES = pathlib.Path(__file__).parents[1] / "data" / "tables"


def train(out, *overrides, config="digits"):
    devices(int(dict(str(x).partition("=")[::2] for x in overrides).get("replicas", 1)))
    return main(["train", str(config), *map(str, overrides), "--out", str(out)])


def read(folder):
    """A run's result and its curve."""
    curve = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return json.loads((folder / "result.json").read_text()), curve


@contextlib.contextmanager
def started(out, *overrides, until, config="digits"):
    """The command in a process of its own, once it has printed a line that starts with `until`."""
    command = [sys.executable, "-m", "jaxvars", "train", config, *overrides, "--out", str(out)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=ENVIRONMENT, **pipes) as process:
        try:
            assert not until or any(line.startswith(until) for line in process.stdout), (
                process.stderr.read()
            )
            yield process
        finally:
            process.kill()


def train_table(out, path, label, *overrides):
    """Train the `table` preset on a file, or on one of `TABLES` by its name."""
    return train(
        out, f"data.path={TABLES / path}", f"data.label={label}", *overrides, config="table"
    )
