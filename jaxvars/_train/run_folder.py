"""The folder in which a run leaves its files."""

import itertools
import json
from pathlib import Path
from typing import Any

import yaml

from jaxvars._train.schema import Config, ConfigError

CONFIG, CURVE, RESULT = "config.resolved.yaml", "metrics.jsonl", "result.json"


class RunFolder:
    """Creates `path`, or a new `runs/<name>`. An earlier run's files move to `previous/` in it."""

    def __init__(self, path: Path | None, name: str, config: Config) -> None:
        try:
            self.path = _new_folder(Path("runs", name)) if path is None else path
            self.path.mkdir(parents=True, exist_ok=True)
            earlier = [file for file in (CONFIG, CURVE, RESULT) if (self.path / file).exists()]
            self.previous = _new_folder(self.path / "previous") if earlier else None
            for file in earlier:
                (self.path / file).rename(Path(self.previous or "", file))
            resolved = config.model_dump()
            (self.path / CONFIG).write_text(yaml.safe_dump(resolved, sort_keys=False))
            (self.path / CURVE).touch()
        except OSError as error:
            raise ConfigError(
                f"Cannot write the run to {error.filename}: {error.strerror}. Choose another "
                "folder with --out."
            ) from None

    def log(self, step: int, loss: float) -> None:
        with (self.path / CURVE).open("a") as file:
            print(json.dumps({"step": step, "loss": loss}), file=file)

    def finish(self, result: dict[str, Any]) -> None:
        """Write the result. It appears whole or not at all."""
        partial = self.path / f"{RESULT}.partial"
        partial.write_text(json.dumps(result, indent=2) + "\n")
        partial.replace(self.path / RESULT)


def _new_folder(base: Path) -> Path:
    """Make `base`, or if that exists `base-2`, and so on."""
    base.parent.mkdir(parents=True, exist_ok=True)
    numbers, folder = itertools.count(2), base
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            folder = base.with_name(f"{base.name}-{next(numbers)}")
        else:
            return folder
