"""How the files of a run in an earlier format become what today's schemas read.

To remove a key, rename it or change its default, raise `VERSION` in `data/preparing.py`, and say
what changed in that version's entry in `FORMATS`. To change what a run does, also add a field to
`Rules`, and imply its old value here. Nothing here imports JAX.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import chardet

from jaxvars._command.config import loading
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
    2: Format(preprocessing=Changes(implied={"too_narrow": [], "rules.rounds_inputs": True})),
    3: Format(
        config=Changes(implied={"data.features": "plain"}),
        preprocessing=Changes(implied={"rules.scores_by_class": False}),
    ),
    4: Format(
        preprocessing=Changes(
            implied={
                "rules.reads_naively": True,
                "rules.takes_all_rows": True,
                "rules.screens_columns": False,
                "rules.plain_by_default": True,
                "rules.lora_governs_base": False,
                "rules.lora_parts_stacks": False,
                "features.columns.*.last_year": 2068,
                "features.columns.*.skips_mistakes": True,
                "features.columns.*.keeps_marks": False,
            }
        )
    ),
}

#: A config states its own format, as a resumed run writes it anew and keeps its preprocessing.
#: Before format 4 none did, so every change applies to a config that does not.
_STAMP = "# format: {}\n"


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
    """The fields of a stored preprocessing, as today's schema has them."""
    values = {"rules": {}, **values}
    for later in _after(values["version"]):
        later.preprocessing.apply(values)
    if dict(values["rules"]).get("reads_naively"):
        values["rules"]["guess_encoding"] = _encoding_before_format_4
    return values


def was_sealed(values: Mapping[str, Any]) -> bool:
    """Whether a stored preprocessing was written with a checksum."""
    return values["version"] > 1


def _encoding_before_format_4(data: bytes) -> str:
    """No run records its files' encodings, so one that was trained on this guess needs it again."""
    has_words = re.search(rb"(?:([\x80-\xff])(?!\1)){4}", data)
    offered = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()
    offered += ["cp1251", "cp1253", "cp932", "gb18030"] if has_words else []
    found = chardet.detect(
        data, max_bytes=len(data) or 1, include_encodings=offered, compat_names=False
    )
    return found["encoding"] or "cp1252"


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
