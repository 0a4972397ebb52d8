"""The command line."""

import argparse
import io
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxvars._core.support.files import write_whole
from jaxvars._train.config import loading
from jaxvars._train.config.schema import keys_of
from jaxvars._train.data import spreadsheet
from jaxvars._train.runs import cluster, launcher, trained, training
from jaxvars._train.runs.checkpoints import describe
from jaxvars._train.support.errors import ConfigError, DamagedFile, Diverged
from jaxvars._version import __version__
from jaxvars.checkpoint._format import LaterFormat
from jaxvars.checkpoint._integrity import CorruptCheckpoint

_FAILURES = (CorruptCheckpoint, LaterFormat, OSError, MemoryError, jax.errors.JaxRuntimeError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 for a failure, 2 for bad input, or 128 plus a signal."""
    parser = _parser()
    # Overrides may also follow `--out DIR`, where argparse no longer expects positionals.
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in arguments]:
        parser.error(f"unknown option {unknown[0]}. Set config keys as key=value.")
    arguments.overrides = [*getattr(arguments, "overrides", ()), *rest]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label need not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Orbax logs each failure with a traceback, and then raises it.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return arguments.command(arguments) or 0
    except (ConfigError, Diverged) as error:
        _tell(f"error: {error}")
        return 1 if isinstance(error, Diverged | DamagedFile) else 2
    except (KeyboardInterrupt, SystemExit) as stop:
        status = 128 + signal.SIGINT if isinstance(stop, KeyboardInterrupt) else stop.code
        if status not in (128 + signal.SIGINT, 128 + signal.SIGTERM):
            raise
        _tell(f"interrupted. {cluster.RESUME}" if arguments.command is _train else "interrupted")
        return int(status)
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        in_cluster = jax.distributed.is_initialized()
        if in_cluster and cluster.is_lost_peer(error):
            _tell(f"error: another process has stopped, or cannot be reached. {cluster.RESUME}")
        elif _is_failed_allocation(error):
            _tell(f"error: memory ran out. Use a smaller model, batch or data set. {error}")
        elif isinstance(error, _FAILURES):
            _tell(f"error: {error}")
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


def _tell(text: str) -> None:
    print(f"jaxvars: {text}", file=sys.stderr, flush=True)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    _tell(f"warning: {message}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxvars", description="Train models on mirrored replicas.")
    parser.add_argument("--version", action="version", version=f"jaxvars {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train", help="train a model from a config", epilog=f"keys: {', '.join(keys_of())}"
    )
    train.set_defaults(command=_train)
    presets = ", ".join(loading.presets())
    train.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a preset: {presets}")
    train.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as replicas=4"
    )
    train.add_argument(
        "--out", type=_folder, metavar="DIR", help="by default, a new folder in runs/"
    )

    evaluate = commands.add_parser("evaluate", help="print the metrics of a run's model, as JSON")
    evaluate.set_defaults(command=_evaluate)
    predict = commands.add_parser("predict", help="write a run's predictions for a file, as CSV")
    predict.set_defaults(command=_predict)
    export = commands.add_parser("export", help="save a run's model to use without its code")
    export.set_defaults(command=_export)
    export.add_argument("--out", type=_folder, metavar="DIR", help="by default, RUN/export")
    for command in (evaluate, predict, export):
        command.add_argument("run", type=_folder, metavar="RUN", help="a run's folder")
    evaluate.add_argument("file", nargs="?", metavar="FILE", help="by default, the held-out rows")
    predict.add_argument("file", metavar="FILE", help="the rows, in any format that train reads")
    predict.add_argument("--out", type=_folder, metavar="CSV", help="by default, standard output")
    for command in (evaluate, predict):
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="such as data.decimal=,"
        )

    listing = commands.add_parser("presets", help="list the presets, or print one to start from")
    listing.set_defaults(command=_presets)
    listing.add_argument("name", nargs="?", choices=loading.presets(), metavar="NAME")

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
    settings = loading.load(arguments.config, arguments.overrides)
    name = Path(arguments.config).stem
    if launcher.must_launch(settings):
        return launcher.launch(settings, name, arguments.out)
    training.train(settings, name, arguments.out)
    return 0


def _evaluate(arguments: argparse.Namespace) -> None:
    file, overrides = arguments.file, arguments.overrides
    if file and "=" in file and not Path(file).exists():
        file, overrides = None, [file, *overrides]
    print(json.dumps(trained.evaluate(arguments.run, file, overrides), indent=2))


def _predict(arguments: argparse.Namespace) -> None:
    out = arguments.out
    if out and out.exists() and Path(arguments.file).exists() and out.samefile(arguments.file):
        raise ConfigError(f"--out would overwrite the data in {out}. Choose another file.")
    text = spreadsheet.as_csv(trained.predict(arguments.run, arguments.file, arguments.overrides))
    if out is None:
        sys.stdout.write(text)
    else:  # Without a BOM, Excel takes UTF-8 for a Windows encoding.
        write_whole(out, text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def _export(arguments: argparse.Namespace) -> None:
    trained.export(arguments.run, out := arguments.out or arguments.run / "export")
    print(f"Wrote {out}")


def _presets(arguments: argparse.Namespace) -> None:
    texts = {name: path.read_text(encoding="utf-8") for name, path in loading.presets().items()}
    if arguments.name:
        sys.stdout.write(texts[arguments.name])
        return
    for name, text in texts.items():
        print(name.ljust(max(map(len, texts))), text.splitlines()[0].removeprefix("#"))
