"""The values that presets had in earlier releases, which the runs begun then go on with."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from jaxvars._train.config import loading
from jaxvars._train.config.schema import Config

#: The last format of run folder that was written with these values.
LAST_VERSION = 2
#: For each preset that has changed, the keys that did, with their former values.
_FORMER = {
    "table": {
        "batch_size": 64,
        "data": {"features": "plain"},
        "optimizer": {"weight_decay": 1.0, "warmup": 0},
        "eval": {"every": 50},
    }
}


def as_it_was(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: loading.Overrides
) -> Config | None:
    """What `load` gave for the same arguments before the preset changed, or None if it did not."""
    if not loading.is_preset(source) or (name := str(source)) not in _FORMER:
        return None
    values = yaml.safe_load(Path(loading.presets()[name]).read_bytes())
    for key, former in _FORMER[name].items():
        values[key] = {**values[key], **former} if isinstance(former, dict) else former
    return loading.load(values, overrides)
