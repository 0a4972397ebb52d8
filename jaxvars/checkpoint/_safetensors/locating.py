"""Finding the files of a model, as Transformers and Diffusers name them."""

import json
import re
from pathlib import Path

from jaxvars._storage.errors import corrupt
from jaxvars.checkpoint._format import MANIFEST

SUFFIX = ".safetensors"
#: A variant, such as `fp16`, is named after `index`, or in older folders before it.
_INDEX = re.compile(r"(?P<stem>.+)\.safetensors(?P<old>\.[^.]+)?\.index(?P<new>\.[^.]+)?\.json")
_SHARD = re.compile(r".+-\d+-of-0*(?P<count>\d+)(\.[^.]+)?\.safetensors")


def is_index(file: Path) -> bool:
    return bool(_INDEX.fullmatch(file.name))


def find_file(path: Path) -> Path | None:
    """The file or the index that `path` means, which may be a model's folder, if there is one."""
    if not path.is_dir():
        return path if path.name.endswith(SUFFIX) or is_index(path) else None
    if (path / MANIFEST).exists():
        return None
    # A hidden file may be the draft of a save.
    files = [file for file in sorted(path.glob(f"[!.]*{SUFFIX}*")) if not file.is_dir()]
    indexes = list(filter(is_index, files))
    found = [index for index in indexes if index.name.endswith(f"{SUFFIX}.index.json")]
    if not found:
        shards = {shard for index in indexes for shard in listed_in(index)}
        found = [*indexes, *(x for x in files if x.name.endswith(SUFFIX) and x not in shards)]
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise FileNotFoundError(f"{path} holds several models: {names}. Pass one of those files.")
    return _only_model(found[0]) if found else None


def _only_model(file: Path) -> Path:
    """Check that the one candidate in a folder is a whole model, and the only one of its name."""
    if (shard := _SHARD.fullmatch(file.name)) and shard["count"] != "1":
        raise FileNotFoundError(
            f"{file} is one of {shard['count']} shards, but the others and their index are "
            "missing. Copy those too, or pass this file to read it alone."
        )
    if not (index := _INDEX.fullmatch(file.name)):
        return file
    whole = file.with_name(f"{index['stem']}{index['old'] or index['new'] or ''}{SUFFIX}")
    if not whole.is_file():
        return file
    if listed_in(file).keys() == {whole}:
        return whole  # It may have gained tensors since the index was written.
    # A copy or a download gives files new times, so those cannot tell which was saved last.
    raise FileNotFoundError(
        f"{file.parent} holds two saves of one model: {whole.name}, and the shards of {file.name}. "
        "Pass the one that you mean, or delete the other."
    )


def listed_in(index: Path) -> dict[Path, list[str]]:
    """The names in each file of an index. The files lie beside it."""
    files: dict[Path, list[str]] = {}
    try:
        for name, file in json.loads(index.read_bytes())["weight_map"].items():
            files.setdefault(index.with_name(file), []).append(name)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise corrupt(index, "has no `weight_map` from names to the files beside it") from None
    return files
