"""The command line. Help, the presets and a config's mistakes are dealt with before JAX loads."""

import argparse
import contextlib
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxvars._command.config import loading
from jaxvars._command.config.schema import FORMATS, keys_of
from jaxvars._command.runs.trust import config_to_train
from jaxvars._support.reported import ConfigError, tell
from jaxvars._version import __version__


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
    try:
        if arguments.command == "presets":
            _presets(arguments)
            return 0
        if arguments.command == "train":
            arguments.settings = config_to_train(
                arguments.config, arguments.overrides, arguments.trust
            )
        with _uncollected() if argv is None else contextlib.nullcontext():
            from jaxvars._command import commands
        return commands.execute(arguments)
    except ConfigError as error:
        tell(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        tell("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Keep the garbage collector off what imports make. Going over it again takes a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxvars", description="Train models on mirrored replicas.")
    parser.add_argument("--version", action="version", version=f"jaxvars {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train", help="train a model from a config", epilog=f"keys: {', '.join(keys_of())}"
    )
    presets = ", ".join(loading.presets())
    train.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a preset: {presets}")
    train.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as steps=100"
    )
    train.add_argument(
        "--out", type=_folder, metavar="DIR", help="by default, a new folder in runs/"
    )

    evaluate = commands.add_parser("evaluate", help="print the metrics of a run's model, as JSON")
    predict = commands.add_parser("predict", help="write a run's predictions for a file, as CSV")
    export = commands.add_parser("export", help="save a run's model to use without its code")
    export.add_argument(
        "--out", type=_folder, metavar="DIR", help="by default, RUN/export or RUN/FORMAT"
    )
    export.add_argument(
        "--format",
        choices=FORMATS,
        help="for a language model: the merged model, which is the default, or the adapter alone",
    )
    for command in (evaluate, predict, export):
        command.add_argument("run", type=_folder, metavar="RUN", help="a run's folder")
    evaluate.add_argument("file", nargs="?", metavar="FILE", help="by default, the held-out rows")
    predict.add_argument("file", metavar="FILE", help="the rows, in any format that train reads")
    predict.add_argument("--out", type=_folder, metavar="CSV", help="by default, standard output")
    predict.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="a column of FILE to copy to the output, such as an ID; may be repeated",
    )
    examples = {
        evaluate: "data.decimal=,",
        predict: "data.decimal=, or generate.max_tokens=512",
        export: "model.pretrained=FOLDER, if a language model's base has moved",
    }
    for command, example in examples.items():
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help=f"such as {example}"
        )
    for command in (train, evaluate, predict, export):
        command.add_argument(
            "--trust",
            action="store_true",
            help="import the code that a run's folder names, even if you did not train that run",
        )

    listing = commands.add_parser("presets", help="list the presets, or print one to start from")
    listing.add_argument("name", nargs="?", choices=loading.presets(), metavar="NAME")

    inspect = commands.add_parser("inspect", help="check a checkpoint and list its variables")
    inspect.add_argument(
        "path", type=_folder, metavar="PATH", help="a checkpoint, a folder of them, or a run"
    )
    return parser


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the folder's name is empty")
    return Path(text)


def _presets(arguments: argparse.Namespace) -> None:
    texts = {name: path.read_text(encoding="utf-8") for name, path in loading.presets().items()}
    if arguments.name:
        sys.stdout.write(texts[arguments.name])
        return
    for name, text in texts.items():
        print(name.ljust(max(map(len, texts))), text.splitlines()[0].removeprefix("#"))
