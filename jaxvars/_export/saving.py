"""Writing an export."""

import dataclasses
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxvars import checkpoint
from jaxvars._core.frames.naming import STREAM
from jaxvars._core.frames.store import Store
from jaxvars._core.specs.adapters import Factor, Whole, not_taken, weight_of
from jaxvars._core.specs.spec import Spec
from jaxvars._core.state.layout import Layout, assemble
from jaxvars._core.state.moving import stored_value, uncommitted
from jaxvars._core.state.state import State, arrays_of, layout_of, spec_in, stored_in
from jaxvars._export import ASSETS, FUNCTIONS, WEIGHTS, program_files
from jaxvars._export.keys import new_stream, stream_from
from jaxvars._export.manifest import lists_all_files, write_manifest
from jaxvars._export.tracing import export_function
from jaxvars._storage.files import PathLike
from jaxvars._storage.folders import replacing_folder
from jaxvars._support.matching import Match, matcher, scopes_of
from jaxvars._support.spelling import did_you_mean
from jaxvars.checkpoint._inner import writable_path

_NAME = re.compile(r"\w[\w.-]*")


def save(
    path: PathLike,
    state: State | Store,
    functions: Mapping[str, Sequence[Any]],
    *,
    mutable: Match = None,
    assets: Mapping[str, PathLike] | None = None,
    platforms: Sequence[str] | None = None,
) -> None:
    """Save functions in the folder `path`, with one copy of the variables that they use.

    Args:
        path: The folder. An earlier export there is replaced once this one is whole.
        state: A state or a store, on any number of replicas.
        functions: By name, `(fn, *example_arguments)`. `fn` is written for one replica. The first
            axis of every example array is the batch, of any size. A `jax.ShapeDtypeStruct` is
            taken as it is, with any `jax.export.symbolic_shape`.
        mutable: The variables that the functions may write: a scope, a pattern, a list of those
            or a predicate. By default, none. A loaded export keeps the writes in memory.
        assets: Files to copy in, by the names that they are to have.
        platforms: Such as `["cpu", "cuda"]`. By default, those of the CPU, CUDA, TPU and the
            present backend that each function can be lowered for.

    >>> path, scale = getfixture("tmp_path") / "model", lambda x: x * jv.variable(2.0, name="w")
    >>> state = jv.transform(scale).init(jax.random.key(0), 1.0)
    >>> jv.export.save(path, state, {"scale": (scale, np.ones(1))})
    >>> jv.export.load(path)["scale"](np.arange(3.0)).tolist()
    [0.0, 2.0, 4.0]
    """
    path, assets = writable_path(path).resolve(), dict(assets or {})
    _check(functions, assets)
    state = state.state if isinstance(state, Store) else state
    if not isinstance(state, State):
        raise TypeError(f"An export is made of a State or a Store, not a {type(state).__name__}.")
    platforms = [platforms] if isinstance(platforms, str) else platforms
    specs = list(layout_of(state).specs.values())
    writable = _writable(mutable, specs)
    if STREAM not in state:
        specs.append(new_stream())
    programs = {
        name: export_function(fn, examples, specs, writable, platforms)
        for name, (fn, *examples) in functions.items()
    }
    used = {name for _, uses in programs.values() for name in uses.weights}
    meant = used | {x.beside for x in specs if x.name in used and x.belongs_to("moving_average")}
    for spec in specs:
        is_left_out = weight_of(spec.name) in meant and spec.name not in meant
        if isinstance(spec.role, Factor) and is_left_out:
            raise not_taken(
                spec.name,
                "the functions",
                "Export the model inside its LoRA, or on a state that starts from `lora.merge("
                "state)`. To do without the update, leave the factors out with `state.select`.",
            )
    weights = _on_one_device(state, [spec for spec in specs if spec.name in used])

    with replacing_folder(path) as draft:
        if path.exists() and not _is_replaceable(path):
            raise FileExistsError(
                f"{path} holds more than an export, or one whose manifest is damaged. Choose a "
                "new folder, or delete this one."
            )
        checkpoint.save(draft / WEIGHTS, weights)
        (draft / FUNCTIONS).mkdir()
        (draft / ASSETS).mkdir()
        for name, file in program_files(programs).items():
            (draft / file).write_bytes(programs[name][0])
        for name, source in assets.items():
            shutil.copyfile(source, draft / ASSETS / name)
        write_manifest(draft, {name: own for name, (_, own) in programs.items()}, list(assets))


def _check(functions: Any, assets: Mapping[str, PathLike]) -> None:
    if jax.process_count() > 1:
        raise RuntimeError("Export from one process: save a checkpoint, and restore it there.")
    pairs = functions.values() if isinstance(functions, Mapping) else ()
    if not pairs or not all(isinstance(x, tuple | list) and x and callable(x[0]) for x in pairs):
        raise TypeError(f"functions must be like {{'predict': (fn, x)}}, not {functions!r:.200}.")
    for name in assets:
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"An asset needs a plain file name, like 'vocabulary.txt', not {name!r}."
            )


def _writable(mutable: Match, specs: Sequence[Spec]) -> set[str]:
    """The names that `mutable` matches. Each of its parts must match one."""
    if mutable is None:
        return set()
    if not (callable(mutable) or isinstance(mutable, Iterable)):
        raise TypeError(
            f"`mutable` must be a scope, a pattern such as '*', a list of those or a predicate, "
            f"not {mutable!r}."
        )
    names, found = [spec.name for spec in specs if spec.name != STREAM], set[str]()
    parts: list[Any] = [mutable] if isinstance(mutable, str) or callable(mutable) else list(mutable)
    for part in parts:
        matched = set(filter(matcher(part), names))
        if not matched:
            kinds = (x for spec in specs for x in spec.collections if x in (part, f"flax/{part}"))
            hint = did_you_mean(part, scopes_of(names))
            if kind := next(kinds, None):
                hint = f" For the collection of that name, pass `state.collection({kind!r})`."
            raise ValueError(
                f"`mutable` has {part!r}, which matches no variable of the state.{hint}"
            )
        found |= matched
    return found


def _is_replaceable(path: Path) -> bool:
    return path.is_dir() and (not any(path.iterdir()) or lists_all_files(path))


def _on_one_device(state: State, used: Iterable[Spec]) -> State:
    specs = {spec.name: spec.placed(None, sharded=False) for spec in used}
    for name, spec in specs.items():  # An average stands for what an adapter has trained whole.
        if spec.belongs_to("moving_average") and spec.beside in state:
            role = spec_in(state, spec.beside or "").role
            specs[name] = dataclasses.replace(spec, role=role if isinstance(role, Whole) else None)
    layout, own = Layout(specs.values()), {x.specs: a for x, a in arrays_of(state).items()}

    def stored(name: str) -> Any:
        if name not in state:
            return stream_from(0, specs[name])
        if specs[name].coding:  # Its floats would be quantised again.
            return uncommitted(stored_in(state, name))
        return stored_value(specs[name], state[name])

    # An array that already lies as it is to be saved is not copied: there may be no room for two.
    arrays = [own[x.specs] if x.specs in own else assemble(x, stored, None) for x in layout.blocks]
    return State(layout, arrays)
