"""Writing and reading arrays with Orbax.

Only its handler is used. A `Checkpointer` adds barriers that wait without limit for other
processes, and replaces a checkpoint by deleting it first.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np


def _handler() -> Any:
    import orbax.checkpoint as ocp

    # By default each replica writes a slice, which it first copies on its device.
    handlers = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, ocp.type_handlers.ArrayHandler(use_replica_parallel=False)),
        (np.ndarray, ocp.type_handlers.NumpyHandler()),
    )
    # Trained weights hardly compress, and trying takes most of a save's time.
    return ocp.PyTreeCheckpointHandler(use_compression=False, type_handler_registry=handlers)


def write(folder: Path, arrays: Mapping[str, Any]) -> None:
    """Write this process's share of `arrays`. Of NumPy ones, that of process 0 is all."""
    import orbax.checkpoint as ocp
    from etils import epath

    if arrays:
        _handler().save(epath.Path(folder), args=ocp.args.PyTreeSave(dict(arrays)))


def finish(folder: Path) -> None:
    """Merge the shares, once every process has written its own."""
    from etils import epath

    class Literal(type(epath.Path())):  # type: ignore[misc]
        # etils would take brackets in the folder's own name for a pattern, and find no share.
        def glob(self, pattern: str) -> Iterator[Any]:
            return map(epath.Path, Path(self).glob(pattern))

    _handler().finalize(Literal(folder))
    if not (folder / "manifest.ocdbt").exists():
        raise OSError("Orbax wrote no arrays there. Choose a path without unusual characters.")


def read(folder: Path, wanted: Mapping[str, jax.ShapeDtypeStruct | None]) -> dict[str, Any]:
    """Some arrays: in NumPy for None, and otherwise placed as asked, and cut or padded to fit."""
    if not wanted:
        return {}
    import orbax.checkpoint as ocp
    from etils import epath

    def how(like: jax.ShapeDtypeStruct | None) -> Any:
        if like is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape, strict=False)

    args = ocp.args.PyTreeRestore(
        dict.fromkeys(wanted, 0),
        {key: how(like) for key, like in wanted.items()},
        partial_restore=True,
    )
    return _handler().restore(epath.Path(folder), args=args)
