"""`Export`: a loaded export, or an instance of one."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxvars._core.frames.naming import STREAM
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.state import State
from jaxvars._export import ASSETS
from jaxvars._export.calling import Program
from jaxvars._export.keys import stream_from
from jaxvars._export.manifest import Manifest, locate
from jaxvars._export.variables import Variables
from jaxvars._storage.errors import CorruptCheckpoint
from jaxvars._storage.integrity import verify_files
from jaxvars._support.spelling import did_you_mean


@dataclasses.dataclass(frozen=True)
class Loaded:
    """What an export and all its instances share."""

    path: Path
    manifest: Manifest
    programs: Mapping[str, Program]
    #: The variables that the functions write, the stream included, and their saved values.
    specs: Mapping[str, Spec]
    start: Mapping[str, np.ndarray]
    #: The device for those variables.
    where: jax.sharding.Sharding


class Export(Mapping[str, Callable[..., Any]]):
    """The functions of an export, by name. They share its weights, and what they write.

    Threads may share it. Calls that use its `state` then take turns.
    """

    def __init__(self, loaded: Loaded, stream: np.ndarray | None = None) -> None:
        start = {name: value for name, value in loaded.start.items() if name != STREAM}
        if stream is not None:
            start[STREAM] = stream
        self._loaded = loaded
        self._variables = Variables((loaded.specs[name] for name in start), start, loaded.where)
        self._functions = {name: x.bound_to(self._variables) for name, x in loaded.programs.items()}

    def instance(self, seed: int | jax.Array = 0) -> "Export":
        """The same functions and weights, with a new copy of the state as it was exported.

        Each call draws new random numbers from `seed`, an int or a key.

        >>> path, add = getfixture("tmp_path"), lambda x: jv.variable(0, name="sum").assign_add(x)
        >>> state = jv.transform(add).init(jax.random.key(0), 1)
        >>> jv.export.save(path, state, {"add": (add, 1)}, mutable="sum")
        >>> model = jv.export.load(path)
        >>> one, other = model.instance(), model.instance()
        >>> int(one["add"](2)), int(one["add"](3)), int(other["add"](4))
        (2, 5, 4)
        """
        loaded = self._loaded
        if STREAM in loaded.specs:
            return Export(loaded, stream_from(seed, loaded.specs[STREAM]))
        if any(STREAM in uses.weights for uses in loaded.manifest.functions.values()):
            warnings.warn(
                f"{loaded.path} was saved in a format whose functions get the same key in every "
                "call, whatever the seed. For new random numbers, export the model again.",
                stacklevel=2,
            )
        return Export(loaded)

    @property
    def state(self) -> State:
        """A copy of the variables that the functions write, and of an instance's random stream.

        Save it as a checkpoint, or pass it to `restore`. Assign to it to go on from such a state.
        """
        return self._variables.read()

    @state.setter
    def state(self, state: State) -> None:
        self._variables.write(state)

    @property
    def assets(self) -> dict[str, Path]:
        """The path of each asset file, by name. It raises if a later export has changed them."""
        path, manifest = self._loaded.path, self._loaded.manifest
        folder, stamp = locate(path)
        if stamp != manifest.stamp:
            files = [f"{ASSETS}/{name}" for name in manifest.assets]
            try:
                verify_files(folder, {file: manifest.files[file] for file in files})
            except (CorruptCheckpoint, OSError):
                raise OSError(
                    f"{path} has been replaced since it was loaded, and its assets no longer "
                    "belong to these functions. Load it again."
                ) from None
        return {name: folder / ASSETS / name for name in manifest.assets}

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self._functions:
            raise KeyError(f"The export has no function {name!r}.{did_you_mean(name, self)}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"Export(functions={list(self)}, assets={self._loaded.manifest.assets})"
