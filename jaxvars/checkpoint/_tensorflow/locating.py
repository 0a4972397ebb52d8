"""Finding the TensorFlow checkpoint that a path means."""

import re
from pathlib import Path, PureWindowsPath

from jaxvars._storage.errors import corrupt
from jaxvars.checkpoint._format import MANIFEST

_STATE_FILE, _LONGEST_STATE = "checkpoint", 2**24


def find_prefix(path: Path) -> Path | None:
    """The prefix of the files of the TensorFlow checkpoint at `path`, if there is one.

    `path` is that prefix or one of the files, a manager's folder, or a SavedModel.
    """
    if (path / MANIFEST).exists():
        return None
    if path.name in (_STATE_FILE, "saved_model.pb") and path.is_file():
        path = path.parent
    stem = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    for prefix in (path, Path(stem), path / "variables" / "variables"):
        if _is_prefix(prefix):
            return prefix
    if (path / _STATE_FILE).is_file():
        return _latest(path / _STATE_FILE)
    found = sorted(index.with_suffix("") for index in path.glob("*.index"))
    if len(found) > 1:
        raise FileNotFoundError(
            f"{path} holds several TensorFlow checkpoints, and no `{_STATE_FILE}` file that names "
            f"the latest. Pass one, such as {found[-1]}."
        )
    return next(iter(found), None)


def _is_prefix(path: Path) -> bool:
    return Path(f"{path}.index").is_file()


def _latest(file: Path) -> Path:
    from google.protobuf import text_format

    from jaxvars.checkpoint._tensorflow.messages import empty, text

    with file.open("rb") as stream:
        content = stream.read(min(file.stat().st_size, _LONGEST_STATE))
    try:
        state = text_format.Parse(content, empty("CheckpointState"), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError):
        raise corrupt(file, "cannot be read as TensorFlow's list of checkpoints") from None
    named = text(state.model_checkpoint_path)
    # The path is often absolute, and the folder may since have been copied from another machine.
    for prefix in (file.parent / PureWindowsPath(named).name, file.parent / named):
        if _is_prefix(prefix):
            return prefix
    raise corrupt(file, f"names the checkpoint {named!r}, whose index is missing")
