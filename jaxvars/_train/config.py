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


def _decimal(loader: _Loader, node: Any) -> int | str:
    # YAML 1.1 would read 010 as 8, and 1:30 as 90.
    text = loader.construct_scalar(node)
    return int(text) if re.fullmatch(r"[-+]?\d+(_\d+)*", text) else text


_Loader.add_constructor("tag:yaml.org,2002:int", _decimal)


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
    given = _parse(_read(source), source)
    if not isinstance(given, dict):
        found = "nothing" if given is None else f"{given!r:.60}"
        raise ConfigError(f"{source} must hold lines of `key: value`, but holds {found}.")
    values: dict[Any, Any] = {}
    for key, value in given.items():
        _set(values, str(key), value, replace=False)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise ConfigError(f"Expected key=value, such as steps=100, not {override!r}.")
        _set(values, key.strip(), _parse(text, override), replace=True)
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


def _set(values: dict[Any, Any], key: str, value: Any, *, replace: bool) -> None:
    """Set a dotted key. A mapping is merged in, and keeps the section's other keys."""
    if isinstance(value, dict):
        for inner, item in value.items():
            _set(values, f"{key}.{inner}", item, replace=replace)
        return
    *sections, last = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise ConfigError(f"Cannot set {key!r}, since {section!r} is set to {values!r:.60}.")
    if last in values and not replace:
        raise ConfigError(f"{key!r} is set twice. Keep one.")
    values[last] = value
