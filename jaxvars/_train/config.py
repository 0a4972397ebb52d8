"""Reading a config from a YAML file or a preset, and applying overrides."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxvars._core.errors import did_you_mean
from jaxvars._train.schema import Config, ConfigError, validate

MAX_BYTES = 2**20
MAX_DEPTH = 16


class _Loader(yaml.SafeLoader):
    """Safe YAML in which `1e-3` is a number, and a repeated key or an alias is an error."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        # A few aliases can stand for billions of values.
        if self.check_event(yaml.AliasEvent):
            self._refuse("aliases are not supported; write the value out", self.get_mark())
        self.depth += 1
        if self.depth > MAX_DEPTH:
            self._refuse(f"values are nested more than {MAX_DEPTH} deep", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if str(key.value) in seen:
                self._refuse(f"the key {key.value!r} appears twice; keep one", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def _refuse(self, problem: str, mark: Any) -> None:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def presets() -> dict[str, Path]:
    """The bundled configs, by name."""
    package = Path(__file__).parent
    # A wheel holds a copy of the repository's `configs/`.
    folder = (
        package / "presets" if (package / "presets").is_dir() else package.parents[1] / "configs"
    )
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load(source: str, overrides: Sequence[str] = ()) -> Config:
    """The config in the file or preset `source`, changed by `key=value` overrides."""
    values = _parse(_read(source), source)
    values = {} if values is None else values
    if not isinstance(values, dict):
        raise ConfigError(f"{source} must hold lines of `key: value`, not {values!r:.60}.")
    for override in overrides:
        _override(values, override)
    return validate(values)


def _read(source: str) -> str:
    known = presets()
    try:
        path = (
            Path(source)
            if Path(source).exists() and not Path(source).is_dir()
            else known.get(source)
        )
        if path is None:
            raise ConfigError(
                f"{source!r} is neither a file nor a preset.{did_you_mean(source, known)} The "
                f"presets are: {', '.join(known)}."
            )
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {source}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{source} is larger than a config may be ({MAX_BYTES} bytes).")
    # Keys and values are ASCII, so whatever does not decode is in a comment, or fails later.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML lets Python's own errors through for a value that does not fit its type.
        raise ConfigError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _override(values: dict[Any, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise ConfigError(f"Expected key=value, such as steps=100, not {override!r}.")
    *sections, last = key.strip().split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[last] = _parse(text, override)
