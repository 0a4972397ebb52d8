"""The command line."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax

import jaxvars as jv
from jaxvars._train import config, data
from jaxvars._train.devices import devices_for
from jaxvars._train.loop import Diverged, Trainer
from jaxvars._train.progress import progress
from jaxvars._train.run_folder import RESULT, RunFolder
from jaxvars._train.schema import ConfigError, keys_of


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 for a failed run, 2 for bad input, or 130 for Ctrl-C."""
    parser = _parser()
    # Overrides may also follow `--out DIR`, where argparse no longer expects positionals.
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-")]:
        parser.error(f"unknown option {unknown[0]}. Set config keys as key=value.")
    try:
        _train(arguments.config, [*arguments.overrides, *rest], arguments.out)
    except (ConfigError, Diverged, OSError, MemoryError, jax.errors.JaxRuntimeError) as error:
        print(f"jaxvars: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("jaxvars: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxvars", description="Train models on mirrored replicas.")
    parser.add_argument("--version", action="version", version=f"jaxvars {jv.__version__}")
    train = parser.add_subparsers(dest="command", required=True).add_parser(
        "train", help="train a model from a config", epilog=f"keys: {', '.join(keys_of())}"
    )
    presets = ", ".join(config.presets())
    train.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a preset: {presets}")
    train.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as replicas=4"
    )
    train.add_argument(
        "--out", type=_folder, metavar="DIR", help="by default, a new folder in runs/"
    )
    return parser


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the folder's name is empty")
    return Path(text)


def _train(source: str, overrides: Sequence[str], out: Path | None) -> None:
    started = time.monotonic()
    settings = config.load(source, overrides)
    devices = devices_for(settings.replicas)
    dataset = data.load(settings.data)
    folder = RunFolder(out, Path(source).stem, settings)
    if folder.previous:
        print(f"Moved the earlier run's files to {folder.previous}")
    print(
        f"Training on {len(dataset.train.labels)} rows with {len(devices)} "
        f"{devices[0].platform} replica(s)",
        flush=True,
    )
    trainer = Trainer(settings, dataset, jv.MirroredStrategy(devices))
    with progress(settings.steps) as show:

        def report(step: int, loss: float) -> None:
            folder.log(step, loss)
            show(step, loss)

        state = trainer.train(report)
    metrics = trainer.evaluate(state)
    folder.finish({"step": settings.steps, "replicas": settings.replicas, "metrics": metrics})
    print(
        f"Finished {settings.steps} steps in {time.monotonic() - started:.1f} s. On "
        f"{len(dataset.holdout.labels)} held-out rows: accuracy {metrics['accuracy']:.2%}, loss "
        f"{metrics['loss']:.4f}\nWrote {folder.path / RESULT}"
    )
