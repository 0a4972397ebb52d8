"""The commands that need JAX, and how their failures are reported."""

import argparse
import contextlib
import json
import logging
import signal
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import jax

from jaxvars._command import caching
from jaxvars._command.runs import cluster, launcher, run_files, trained, training
from jaxvars._command.runs.checkpoints import describe
from jaxvars._storage.errors import CorruptCheckpoint, DamagedFile, LaterFormat
from jaxvars._storage.files import write_whole
from jaxvars._support.reported import ConfigError, Diverged, tell
from jaxvars._tables import spreadsheet

_FAILURES = (CorruptCheckpoint, LaterFormat, OSError, MemoryError, jax.errors.JaxRuntimeError)


def execute(arguments: argparse.Namespace) -> int:
    """Run the command that `arguments` name, and return its exit status."""
    # Orbax logs each failure with a traceback, and then raises it.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            caching.turn_on()
            return _COMMANDS[arguments.command](arguments) or 0
    except (DamagedFile, Diverged) as error:
        tell(f"error: {error}")
        return 1
    except (KeyboardInterrupt, SystemExit) as stop:
        status = 128 + signal.SIGINT if isinstance(stop, KeyboardInterrupt) else stop.code
        if status not in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            raise
        tell(f"interrupted. {cluster.RESUME}" if arguments.command == "train" else "interrupted")
        return int(status)
    except (ConfigError, BrokenPipeError):
        raise
    except Exception as error:
        in_cluster = jax.distributed.is_initialized()
        if in_cluster and cluster.is_lost_peer(error):
            tell(
                f"error: another process has stopped, or cannot be reached. {cluster.RESUME} "
                f"The cause: {error}"
            )
        elif _is_failed_allocation(error):
            tell(f"error: memory ran out. Use a smaller model, batch or data set. {error}")
        elif isinstance(error, _FAILURES):
            tell(f"error: {error}")
        elif in_cluster:
            traceback.print_exc()
        else:
            raise
        return cluster.exit_now(1) if in_cluster else 1


def _is_failed_allocation(error: Exception) -> bool:
    """Whether `error` is a report that memory ran out which gives no advice of its own."""
    is_bare = isinstance(error, MemoryError) and not error.args
    # XLA raises several types, so only the text tells. A test pins it with a real allocation.
    return is_bare or str(error).startswith("RESOURCE_EXHAUSTED")


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    tell(f"warning: {message}")


def _train(arguments: argparse.Namespace) -> int:
    config, name = arguments.settings, Path(arguments.config).stem
    if launcher.must_launch(config):
        return launcher.launch(config, name, arguments.out)
    training.train(config, name, arguments.out)
    return 0


def _evaluate(arguments: argparse.Namespace) -> None:
    file, overrides = arguments.file, arguments.overrides
    if file and "=" in file and not Path(file).exists():
        file, overrides = None, [file, *overrides]
    metrics = trained.evaluate(arguments.run, file, overrides, trust=arguments.trust)
    print(json.dumps(metrics, indent=2))


def _predict(arguments: argparse.Namespace) -> None:
    out = arguments.out
    if out and out.exists() and any(map(out.samefile, _data_files(arguments))):
        raise ConfigError(f"--out would overwrite the data in {out}. Choose another file.")
    text = spreadsheet.as_csv(
        trained.predict(
            arguments.run,
            arguments.file,
            arguments.overrides,
            keep=arguments.keep,
            trust=arguments.trust,
        )
    )
    if out is None:
        sys.stdout.write(text)
    else:  # Without a BOM, Excel takes UTF-8 for a Windows encoding.
        write_whole(out, text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def _data_files(arguments: argparse.Namespace) -> list[str]:
    """The file to predict for, and those that the run was trained and scored on."""
    names = [arguments.file]
    with contextlib.suppress(ValueError, OSError):  # Opening the run reports it.
        data = run_files.read_config(arguments.run).data
        names += [data.path, data.test_path]
    return [name for name in names if name and Path(name).exists()]


def _export(arguments: argparse.Namespace) -> None:
    out = trained.export(
        arguments.run, arguments.out, arguments.format, arguments.overrides, trust=arguments.trust
    )
    print(f"Wrote {out}")


_COMMANDS: dict[str, Any] = {
    "train": _train,
    "evaluate": _evaluate,
    "predict": _predict,
    "export": _export,
    "inspect": lambda arguments: print(describe(arguments.path)),
}
