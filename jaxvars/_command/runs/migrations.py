"""How the files of a run in an earlier format become what today's schemas read.

To remove a key, rename it or change its default, raise `VERSION` in `data/preparing.py`, and say
what changed in that version's entry in `FORMATS`. Nothing here imports JAX.
"""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxvars._command.config import loading
from jaxvars._command.config.schema import Config
from jaxvars._support.reported import ConfigError


@dataclasses.dataclass(frozen=True)
class Changes:
    """What a format changed in one file. Keys are dotted, and `*` is each item of a list."""

    removed: Sequence[str] = ()
    #: From a key to its new name in the same section.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: What a file that lacks a key meant by that, whatever the key's default is today.
    implied: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def apply(self, values: dict[str, Any]) -> None:
        for key in self.removed:
            for section, name in _places(values, key):
                section.pop(name, None)
        for key, new in self.renamed.items():
            for section, name in _places(values, key):
                if name in section:
                    section[new] = section.pop(name)
        for key, value in self.implied.items():
            for section, name in _places(values, key):
                section.setdefault(name, value)


@dataclasses.dataclass(frozen=True)
class Format:
    """How a format differs from the one before it."""

    config: Changes = Changes()
    preprocessing: Changes = Changes()


FORMATS = {
    2: Format(preprocessing=Changes(implied={"too_narrow": []})),
    3: Format(config=Changes(implied={"data.features": "plain"})),
    4: Format(),
}

#: A config states its own format, as a resumed run writes it anew and keeps its preprocessing.
#: Before format 4 none did, so every change applies to a config that does not.
_STAMP = "# format: {}\n"

#: The last format of run folder that was written with the values in `_FORMER_PRESETS`.
LAST_WITH_FORMER_PRESETS = 2
#: The keys of each preset that have changed, with the values that runs begun before go on with.
_FORMER_PRESETS = {
    "table": {
        "batch_size": 64,
        "data": {"features": "plain"},
        "optimizer": {"weight_decay": 1.0, "warmup": 0},
        "eval": {"every": 50},
    }
}


def stamped(text: str) -> str:
    """The text of a config that is written today, with the line that says so."""
    return _STAMP.format(max(FORMATS)) + text


def is_stored(text: str) -> bool:
    """Whether a run wrote the text of a config, going by the comments that it begins with."""
    return re.match(r"# (crc32|signature): \w{8}|# format: \d", text) is not None


def config_values(text: str, origin: str) -> dict[str, Any]:
    """The keys of a stored config, as today's schema has them."""
    stamp = re.search("^" + _STAMP.format(r"(\d{1,9})\r?"), text, re.MULTILINE)
    version = int(stamp[1]) if stamp else 1
    if version > max(FORMATS):
        raise ConfigError(
            f"{origin} has format version {version}, but this jaxvars reads versions up to "
            f"{max(FORMATS)}. Upgrade jaxvars."
        )
    values = loading.values_in(text, origin)
    for later in _after(version):
        later.config.apply(values)
    return values


def preprocessing_values(values: dict[str, Any]) -> dict[str, Any]:
    """The fields of a stored preprocessing, as today's schema has them.

    Its `version` stays, since that also says how the run's rows are to be read.
    """
    for later in _after(values["version"]):
        later.preprocessing.apply(values)
    return values


def as_it_was(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: loading.Overrides
) -> Config | None:
    """What the same arguments meant before the preset changed, or None if it did not."""
    if not loading.is_preset(source) or (name := str(source)) not in _FORMER_PRESETS:
        return None
    values = loading.values_in(loading.read(name), name)
    for key, former in _FORMER_PRESETS[name].items():
        values[key] = {**values[key], **former} if isinstance(former, dict) else former
    return loading.load(values, overrides)


def _after(version: int) -> list[Format]:
    return [FORMATS[number] for number in sorted(FORMATS) if number > version]


def _places(tree: Any, key: str) -> list[tuple[dict[str, Any], str]]:
    """Each section of `tree` that `key` belongs in, with the key's name there."""
    first, dot, rest = key.partition(".")
    if first == "*" and isinstance(tree, list):
        return [place for item in tree for place in _places(item, rest)]
    if not isinstance(tree, dict):
        return []
    return _places(tree.get(first), rest) if dot else [(tree, key)]
