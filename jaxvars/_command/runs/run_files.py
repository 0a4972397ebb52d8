"""Writing a run's config, preprocessing and result, and reading them back checked."""

import json
import warnings
from pathlib import Path
from typing import Any

import jax
import pydantic

from jaxvars._command.config import loading
from jaxvars._command.config.schema import Config
from jaxvars._command.data.preparing import VERSION, Preprocessing
from jaxvars._command.runs import migrations, trust
from jaxvars._storage.errors import DamagedFile, check_version
from jaxvars._storage.files import write_whole
from jaxvars._storage.integrity import JSON_SEAL, YAML_SEAL, Seal
from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig

CONFIG, RESULT, PREPROCESSING = trust.CONFIG, "result.json", "preprocessing.json"
#: The list of files in the export of a language model.
EXPORTED = "jaxvars_export.json"

_RESTORE = "Restore it from a copy, or train again in another folder."

#: The keys that `predict` needs beside an export. The other `data` keys say how to read a file.
_TO_PREDICT = {
    "precision": True,
    "data": DataConfig.model_fields.keys() - {"name", "path", "test_path", "holdout", "options"},
    "eval": {"batch_size"},
}


def write_config(folder: Path, config: Config) -> None:
    text = trust.signed(migrations.stamped(loading.as_yaml(config)))
    write_whole(folder / CONFIG, YAML_SEAL.on(text))


def write_assets(folder: Path, config: Config, preprocessing: Preprocessing) -> dict[str, Path]:
    """Write what an export needs of a run's files, and no more, since it is for handing on."""
    keys = dict(_TO_PREDICT)
    # A run that starts from the export must know what its weights were trained for.
    if config.model.uses_activation:
        keys["model"] = {"activation"}
    if config.lora.rank:
        keys["lora"] = {"rank", "alpha", "axes"}
    text = migrations.stamped(loading.as_yaml(config, keys))
    write_whole(folder / CONFIG, YAML_SEAL.on(text))
    write_preprocessing(folder, preprocessing.model_copy(update={"checksum": 0}))
    return {name: folder / name for name in (PREPROCESSING, CONFIG)}


def read_assets(folder: Path, overrides: loading.Overrides) -> tuple[Config, Preprocessing]:
    if not (folder / CONFIG).is_file():
        raise ConfigError(
            f"{folder.parent} is not a run's export: it has no {CONFIG}. Use `jv.export.load`."
        )
    return config_in(config_text(folder), folder, overrides, whole=False), read_preprocessing(
        folder
    )


def read_config(folder: Path) -> Config:
    return config_in(config_text(folder), folder)


def config_in(
    text: str, folder: Path, overrides: loading.Overrides = (), *, whole: bool = True
) -> Config:
    values = migrations.config_values(text, str(folder / CONFIG))
    return loading.build(values, folder, overrides, whole=whole)


def config_text(folder: Path) -> str:
    path = folder / CONFIG
    data = path.read_bytes()
    advice = f"{_RESTORE} If you edited it on purpose, delete its first line."
    # An unsealed file that lacks its last section was cut short, and would load with defaults.
    if not _has_seal(YAML_SEAL, path, data, advice) and b"\ncluster:" not in data:
        raise DamagedFile(
            f"{path} is damaged: it was cut short. {_RESTORE} If you removed its last section on "
            "purpose, end the file with the line `cluster: {}`."
        )
    return loading.read(str(path))


def write_preprocessing(folder: Path, preprocessing: Preprocessing) -> None:
    fields = preprocessing.model_dump_json(indent=1).removeprefix("{\n")
    write_whole(folder / PREPROCESSING, JSON_SEAL.on(fields))


def read_preprocessing(folder: Path) -> Preprocessing:
    path = folder / PREPROCESSING
    if not path.is_file():
        raise DamagedFile(f"{path} is missing, so the model's inputs are not known. {_RESTORE}")
    data = path.read_bytes()
    has_seal = _has_seal(JSON_SEAL, path, data, _RESTORE)
    if has_seal:
        check_version(path, json.loads(data)["version"], VERSION)
    try:
        values = migrations.preprocessing_values(json.loads(data))
        preprocessing = Preprocessing.model_validate(values)
    except pydantic.ValidationError as error:
        raise DamagedFile(f"{path} is damaged: {error.errors()[0]['msg']}. {_RESTORE}") from None
    except (ValueError, LookupError, TypeError):
        raise DamagedFile(f"{path} is damaged: it is not JSON with a version. {_RESTORE}") from None
    if not has_seal and migrations.was_sealed(values):
        raise DamagedFile(f"{path} is damaged: its checksum is gone. {_RESTORE}")
    return preprocessing


def write_result(folder: Path, result: dict[str, Any]) -> None:
    if jax.process_index() == 0:
        write_whole(folder / RESULT, json.dumps(result, indent=2) + "\n")


def finished_at(folder: Path) -> int | None:
    """The step of the run's result, if it has one. Resuming writes a damaged one anew."""
    try:
        return json.loads((folder / RESULT).read_bytes())["step"]
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError):
        warnings.warn(f"{folder / RESULT} is damaged, and will be written anew.", stacklevel=1)
        return None


def _has_seal(seal: Seal, path: Path, data: bytes, advice: str) -> bool:
    """Whether `data` has a seal, which format version 1 lacks. Raises if the checksum is wrong."""
    if b"crc32" not in data.partition(b"\n")[0]:
        return False
    if not seal.is_intact(data):
        raise DamagedFile(f"{path} is damaged: it has changed since it was saved. {advice}")
    return True
