"""The command line."""

import argparse
import logging
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import jaxvars as jv
from jaxvars._train import cluster, config
from jaxvars._train.listing import describe
from jaxvars._train.loop import Diverged
from jaxvars._train.schema import ConfigError, keys_of

_FAILURES = (jv.checkpoint.CorruptCheckpoint, OSError, MemoryError, jax.errors.JaxRuntimeError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 for a failure, 2 for bad input, or 128 plus a signal."""
    argv, parser = list(sys.argv[1:] if argv is None else argv), _parser()
    # Overrides may also follow `--out DIR`, where argparse no longer expects positionals.
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in arguments]:
        parser.error(f"unknown option {unknown[0]}. Set config keys as key=value.")
    arguments.overrides, arguments.argv = [*getattr(arguments, "overrides", ()), *rest], argv
    # Orbax logs each failure with a traceback, and then raises it.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return arguments.command(arguments) or 0
    except (ConfigError, Diverged) as error:
        _tell(f"error: {error}")
        return 2 if isinstance(error, ConfigError) else 1
    except (KeyboardInterrupt, SystemExit) as stop:
        status = 128 + signal.SIGINT if isinstance(stop, KeyboardInterrupt) else stop.code
        if status not in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            raise
        _tell(f"interrupted. {cluster.RESUME}" if arguments.command is _train else "interrupted")
        return int(status)
    except Exception as error:
        in_cluster = jax.distributed.is_initialized()
        if in_cluster and cluster.is_lost_peer(error):
            _tell(f"error: another process has stopped, or cannot be reached. {cluster.RESUME}")
        elif isinstance(error, _FAILURES):
            _tell(f"error: {error}")
        elif in_cluster:
            traceback.print_exc()
        else:
            raise
        return cluster.abandon(1) if in_cluster else 1


def _tell(text: str) -> None:
    print(f"jaxvars: {text}", file=sys.stderr, flush=True)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    _tell(f"warning: {message}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxvars", description="Train models on mirrored replicas.")
    parser.add_argument("--version", action="version", version=f"jaxvars {jv.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train", help="train a model from a config", epilog=f"keys: {', '.join(keys_of())}"
    )
    train.set_defaults(command=_train)
    presets = ", ".join(config.presets())
    train.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a preset: {presets}")
    train.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as replicas=4"
    )
    train.add_argument(
        "--out", type=_folder, metavar="DIR", help="by default, a new folder in runs/"
    )

    inspect = commands.add_parser("inspect", help="check a checkpoint and list its variables")
    inspect.set_defaults(command=lambda arguments: print(describe(arguments.path)))
    inspect.add_argument(
        "path", type=_folder, metavar="PATH", help="a checkpoint, a folder of them, or a run"
    )
    return parser


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the folder's name is empty")
    return Path(text)


def _train(arguments: argparse.Namespace) -> int:
    settings = config.load(arguments.config, arguments.overrides)
    if cluster.must_launch(settings):
        return cluster.launch(arguments.argv, settings.processes)
    from jaxvars._train import runs  # Only now, so that a bad config need not wait for Flax.

    runs.train(settings, Path(arguments.config).stem, arguments.out)
    return 0
