"""Restoring into a state or a store, and loading into NumPy."""

from collections.abc import Collection, Mapping
from typing import overload

import numpy as np

from jaxvars._core.frames.store import Store, frame_of
from jaxvars._core.specs.adapters import Base, Whole, keeps_loaded_value
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._core.state.state import State, arrays_of, layout_of, with_roles
from jaxvars._core.variables.owners import as_restored, note_restored
from jaxvars._storage.files import PathLike
from jaxvars._storage.rereading import retrying
from jaxvars.checkpoint._deferred import Deferred
from jaxvars.checkpoint._filling import Filling
from jaxvars.checkpoint._matching import Partial, factors_in, model_entries
from jaxvars.checkpoint._migrations import IMPLIED
from jaxvars.checkpoint._opening import open_source
from jaxvars.checkpoint._reading.source import Source
from jaxvars.checkpoint._reading.stacks import restacked
from jaxvars.checkpoint._renaming import Rename, by_new_name


def load(path: PathLike) -> dict[str, np.ndarray]:
    """Every saved variable by name, as `State.to_dict` gives it. It needs no model or strategy.

    Like `restore` and `on_create`, it also reads safetensors and TensorFlow's checkpoints.
    """

    def read() -> dict[str, np.ndarray]:
        source = open_source(path)
        source.check_readable(source.entries)
        source.warn_of_not_numbers()
        return source.load(k for k, x in source.entries.items() if not x.spec.belongs_to(IMPLIED))

    return retrying(read)


@overload
def restore(
    path: PathLike,
    like: State,
    *,
    partial: Partial = False,
    rename: Rename = None,
    weights_only: bool = False,
) -> State: ...
@overload
def restore(
    path: PathLike,
    like: Store,
    *,
    partial: Partial = False,
    rename: Rename = None,
    weights_only: bool = False,
) -> Deferred: ...
def restore(
    path: PathLike,
    like: State | Store,
    *,
    partial: Partial = False,
    rename: Rename = None,
    weights_only: bool = False,
) -> State | Deferred:
    """A state with the saved values, and the declarations and devices of `like`.

    If any variable is missing, extra or misshapen, this lists them all and changes nothing. A
    slot or a moving average that starts from a weight, and is not restored with it, starts again
    from the restored weight.

    Args:
        path: The checkpoint's folder. Or safetensors: a file, an index or their folder. Or
            TensorFlow's prefix, manager's folder or SavedModel.
        like: A state, which may come from `jax.eval_shape` or have been donated. Or a store,
            which is restored in place: saved variables that it lacks wait in it until they are
            declared, and the result says which those are.
        partial: True to skip what does not match, with a warning. Or a function, which is given
            the `Skipped` in place of that warning. If no weight matches, this raises all the same.
        rename: From saved name to new name: a function, or a dict of names and scopes, whose
            slots and moving averages follow them. A new name of None leaves a value out.
        weights_only: True to restore the model's weights and statistics alone, as strictly. Slots,
            counters and metrics keep their values. A LoRA of which nothing is saved may be new,
            with what it trains whole.

    >>> path = getfixture("tmp_path") / "saved"
    >>> t = jv.transform(lambda start: jv.variable(start, name="count"))
    >>> jv.checkpoint.save(path, t.init(jax.random.key(0), 7))
    >>> int(jv.checkpoint.restore(path, t.init(jax.random.key(0), 0))["count"])
    7
    """
    if not isinstance(like, State | Store):
        raise TypeError(
            f"`restore` fills a State or a Store, not a {type(like).__name__}. For plain arrays, "
            "use `jv.checkpoint.load(path)`."
        )
    return retrying(lambda: _restore(open_source(path), like, partial, rename, weights_only))


def _restore(
    source: Source, like: State | Store, partial: Partial, rename: Rename, weights_only: bool
) -> State | Deferred:
    """One attempt. If it raises `Replaced`, it has changed nothing and reported nothing."""
    specs = layout_of(like).specs if isinstance(like, State) else frame_of(like).known()
    entries = by_new_name(source, rename)
    if weights_only:
        # A file that was saved from a dict does not say which of its values are slots.
        entries = {
            name: entry
            for name, entry in model_entries(entries).items()
            if name not in specs or not is_bookkeeping(specs[name])
        }
    singly, source = source.reads_singly, restacked(source, entries, specs.values())
    adapters = set(factors_in(source.entries, specs).values())
    for name, spec in specs.items():
        if keeps_loaded_value(spec.role, adapters):
            source.entries.pop(name, None)
    # A stack that is taken apart would be read again for each of its layers.
    source.reads_singly = singly and len(source.entries) <= len(entries)
    if isinstance(like, State):
        filling = Filling(source, arrays_of(like), layout_of(like).mesh, partial, weights_only)
        state = State(layout_of(like), tuple(filling.new_arrays().values()))
        state = with_roles(state, _roles_gained(source, specs, filling.restored))
        return state if weights_only else as_restored(state)
    frame = frame_of(like)
    with frame.lock:
        later = [name for name in source.entries if name not in frame.known()]
        # Values that wait from an earlier restore count as variables of the store.
        waiting = frame.saved.keys() - source.entries.keys()
        filling = Filling(source, frame.arrays, None, partial, weights_only, later, waiting)
        filling.replace_in(frame.arrays)
        frame.returned_values.clear()
        note_restored(frame, filling.restored)
        for name, role in _roles_gained(source, specs, filling.restored).items():
            frame.amend(name, role=role)
        deferred = Deferred(source, source.entries, filling.unclaimed, partial, weights_only)
        deferred._wait_in(frame, filling.restored)
    return deferred


def _roles_gained(
    source: Source, specs: Mapping[str, Spec], restored: Collection[str]
) -> dict[str, Whole]:
    """What an adapter trained whole stays its own, if frozen here or if its base comes later."""
    has_base = any(isinstance(entry.spec.role, Base) for entry in source.entries.values())
    gained = {}
    for name in source.entries.keys() & restored:
        saved, own = source.entries[name].spec.role, specs[name].role
        is_unmarked = isinstance(own, Whole) and not (own.loaded or has_base)
        if isinstance(saved, Whole) and (isinstance(own, Base) or is_unmarked):
            gained[name] = Whole(saved.adapter, loaded=True)
    return gained
