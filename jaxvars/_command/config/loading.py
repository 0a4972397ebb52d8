"""Reading a config from a YAML file or a preset, and applying overrides."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxvars._command.config.schema import Config, keys_of, parse_keys, validate
from jaxvars._command.config.user_code import named_by
from jaxvars._support.reported import ConfigError
from jaxvars._support.spelling import did_you_mean
from jaxvars._support.text import encoding_of
from jaxvars._tables.section import is_reference

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 10_000

Overrides = Mapping[str, Any] | Sequence[str]

_PATHS = (
    "data.path data.test_path init.checkpoint model.pretrained ps.tls_ca ps.tls_cert ps.tls_key"
).split()
#: On the command line these are plain text, so that a column may be named `yes` or `a: b`.
_VERBATIM = (
    *_PATHS,
    *(f"data.{x}" for x in "label row column sheet delimiter decimal".split()),
    "model.revision",
)
#: The keys of these are variables' names, in which a dot is a character like any other.
_BY_NAME = ("init.rename.", "lora.axes.", "partition.", "quantize.")
_ABSENT = object()
#: What looks like spaces in an editor, and breaks YAML.
_UNSEEN = {
    "\t": " Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}": " It has non-breaking spaces, as from a web page. Type them again.",
}


class _Loader(yaml.SafeLoader):
    """Safe YAML in which `1e-3` is a number, and a repeated key or an alias is an error."""

    depth = count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        # A few aliases can stand for billions of values.
        if self.check_event(yaml.AliasEvent):
            self._refuse("aliases are not supported; write the value out", self.get_mark())
        self.depth, self.count = self.depth + 1, self.count + 1
        if self.count > MAX_VALUES:
            self._refuse(f"there are more than {MAX_VALUES} keys and values", self.get_mark())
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


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would take for a number, and writes no alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "-+.0123456789")


def _decimal(loader: _Loader, node: Any) -> int | str:
    # YAML 1.1 would read 010 as 8, and 1:30 as 90.
    text = loader.construct_scalar(node)
    return int(text) if re.fullmatch(r"[-+]?\d+(_\d+)*", text) else text


_Loader.add_constructor("tag:yaml.org,2002:int", _decimal)


def presets() -> dict[str, Path]:
    """The bundled configs, by name."""
    bundled = Path(__file__).parents[1] / "presets"  # A wheel's copy of the repository's configs/.
    folder = bundled if bundled.is_dir() else Path(__file__).parents[3] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """The config in a file, a preset or a dict, changed by a dict or by `key=value` strings."""
    if isinstance(source, Mapping):
        return build(_nested(source), None, overrides)
    values = values_in(read(os.fspath(source)), str(source))
    return build(values, Path(source).parent if Path(source).is_file() else None, overrides)


def values_in(text: str, origin: str) -> dict[str, Any]:
    """The keys that the text of a config sets, by section."""
    if not isinstance(given := _parse(text, origin), Mapping):
        found = "nothing" if given is None else f"{given!r:.60}"
        raise ConfigError(f"{origin} must hold lines of `key: value`, but holds {found}.")
    return _nested(given)


def _nested(given: Mapping[Any, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in given.items():
        _set(values, str(key), value, replace=False)
    return values


def build(
    values: dict[str, Any], home: Path | None, overrides: Overrides = (), *, whole: bool = True
) -> Config:
    """The config that `values` describe. Its paths may be relative to its file's folder, `home`.

    Unless it is `whole`, its keys need not be enough to train with.
    """
    _resolve_paths(values, home)
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_pair, overrides)
    for key, value in pairs:
        _set(values, key, value, replace=True)
    _resolve_paths(values, None)
    values = _with_copies(values)
    _resolve_paths(values, home)
    config = validate(values) if whole else parse_keys(values)
    if named_by(config):
        # Record where the user's modules are, so that the run can be evaluated from any folder.
        folders = [*config.python_path, *([] if config.python_path else filter(None, [home, "."]))]
        paths = list(dict.fromkeys(os.path.abspath(folder) for folder in folders))
        config = config.model_copy(update={"python_path": paths})
    return config


def _with_copies(values: dict[Any, Any]) -> dict[Any, Any]:
    """`values`, in which the text `${section.key}` stands for that key's value or its default."""
    defaults, count = Config().model_dump(), itertools.count()

    def resolved(value: Any, within: tuple[str, ...]) -> Any:
        # Like aliases, a few copies of copies can stand for billions of values.
        if within and next(count) > MAX_VALUES:
            raise ConfigError(f"The config's copies hold more than {MAX_VALUES} values.")
        if isinstance(value, dict):
            return {key: resolved(inner, within) for key, inner in value.items()}
        if isinstance(value, list):
            return [resolved(inner, within) for inner in value]
        if (key := _copied_key(value)) is None:
            return value
        if key in within or len(within) > MAX_DEPTH:
            raise ConfigError(f"{value} is a copy of itself, or of too many other copies.")
        for tree in (values, defaults):
            if (found := _get(tree, key)) is not _ABSENT:
                return resolved(found, (*within, key))
        raise ConfigError(f"{value} copies a key that is not set.{did_you_mean(key, keys_of())}")

    return resolved(values, ())


def _copied_key(value: Any) -> str | None:
    """The key in `${key}`. Other such text, like `${HOME}`, is no copy."""
    named = isinstance(value, str) and re.fullmatch(r"\$\{((\w+)[\w.]*)\}", value)
    return named[1] if named and named[2] in Config.model_fields else None


def _get(tree: Any, key: str) -> Any:
    for part in key.split("."):
        tree = tree.get(part, _ABSENT) if isinstance(tree, dict) else _ABSENT
    return tree


def _pair(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise ConfigError(f"Expected key=value, such as steps=100, not {override!r}.")
    if (key := key.strip()) in _VERBATIM and text not in ("", "null") and text[0] not in "'\"":
        return key, "\t" if text == r"\t" else text
    return key, _parse(text, override)


def _resolve_paths(values: dict[Any, Any], home: Path | None) -> None:
    """Make paths absolute: from `home` if they exist there, and else from the current folder."""
    for section, key in (key.split(".") for key in _PATHS):
        inside = values.get(section)
        if isinstance(inside, dict) and isinstance(text := inside.get(key), str) and text:
            path = os.path.expanduser(text)
            beside = home is not None and os.path.exists(home / path)
            # A function, or a model on the Hub.
            may_be_name = key == "pretrained" or (key == "checkpoint" and is_reference(text))
            if _copied_key(text) or (may_be_name and not (beside or os.path.exists(path))):
                continue
            inside[key] = os.path.abspath(home / path if home and beside else path)


def read(source: str) -> str:
    """The text of a config file or a preset."""
    known = presets()
    try:
        # A file of a preset's name comes first, and so does a pipe.
        if not (path := Path(source)).exists() or path.is_dir():
            if source in known:
                return known[source].read_text(encoding="utf-8")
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
    return data.decode(encoding_of(data), errors="replace")


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hints = "".join(hint for character, hint in _UNSEEN.items() if character in text)
        raise ConfigError(f"{origin}{line} is not valid YAML: {error.problem}.{hints}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML lets Python's own errors through for a value that does not fit its type.
        raise ConfigError(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _set(values: dict[Any, Any], key: str, value: Any, *, replace: bool) -> None:
    """Set a dotted key. A mapping is merged in, and keeps the section's other keys."""
    if key.count(".") >= MAX_DEPTH:
        raise ConfigError(f"The key {key!r:.60} is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, Mapping):
        for inner, item in value.items():
            _set(values, f"{key}.{inner}", item, replace=replace)
        return
    *sections, last = key.split(
        ".", next((x.count(".") for x in _BY_NAME if key.startswith(x)), -1)
    )
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise ConfigError(f"Cannot set {key!r}, since {section!r} is set to {values!r:.60}.")
    if last in values and not replace:
        raise ConfigError(f"{key!r} is set twice. Keep one.")
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    values[last] = list(value) if isinstance(value, tuple) else value


def as_yaml(config: Config, keys: Any = None) -> str:
    """The value of every key, or of some as Pydantic's `include` lists them, as a config file."""
    return yaml.dump(config.model_dump(include=keys), Dumper=_Dumper, sort_keys=False)
