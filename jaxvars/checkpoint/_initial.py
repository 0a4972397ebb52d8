"""Saved values as initial values, which is what a pretrained model's weights are."""

import dataclasses
import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxvars._core.frames.context import Creator
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.frame import Frame, SavedStart
from jaxvars._core.frames.layer import own_layer, spec_in_root
from jaxvars._core.specs.spec import Spec, is_bookkeeping
from jaxvars._rewrites.codes.coding import Coding
from jaxvars._storage.files import PathLike
from jaxvars._storage.rereading import Replaced
from jaxvars._support.convert import canonical_dtype
from jaxvars._support.spelling import did_you_mean
from jaxvars._support.traces import outside_traces
from jaxvars.checkpoint._matching import misfit
from jaxvars.checkpoint._opening import open_source
from jaxvars.checkpoint._reading.postponed import postponed
from jaxvars.checkpoint._reading.source import Source
from jaxvars.checkpoint._reading.stacks import layers_of, restacked
from jaxvars.checkpoint._renaming import Rename, by_new_name


class InitialValues:
    """A creator that makes saved values the initial values of the variables in its scope.

    It differs from `on_create` as an initializer does from a restore. A restore or `init_from`
    overrides it, outer creators may change a value, and floats are cast to the declared dtype.
    Weights that were saved quantised stay so. Each value is read only when its variable is created,
    so the files must stay as they are, and `jax.eval_shape` of `init` reads none. Slots, averages
    and metrics start as usual.

    Args:
        path: Anything that `load` reads.
        rename: As for `restore`.

    >>> path = getfixture("tmp_path") / "model.safetensors"
    >>> jv.checkpoint.save(path, {"w": np.array([1.5, 2.5], "float32")})
    >>> with jv.variable_creator_scope(jv.checkpoint.InitialValues(path)):
    ...     jv.get_variable("w", (2,), "bfloat16").tolist()
    [1.5, 2.5]
    """

    def __init__(self, path: PathLike, *, rename: Rename = None) -> None:
        self._source = open_source(path)
        self._entries = by_new_name(self._source, rename)
        self._used: set[str] = set()

    @property
    def saved(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and the dtype of each saved value. For codes, those of their floats."""
        specs = {name: entry.spec.plain for name, entry in self._entries.items()}
        return {name: jax.ShapeDtypeStruct(spec.shape, spec.dtype) for name, spec in specs.items()}

    @property
    def unused(self) -> list[str]:
        """The saved values that no declaration has asked for yet."""
        return [name for name in self._entries if name not in self._used]

    def __call__(self, next_creator: Creator, **kwargs: Any) -> Any:
        """As a creator, replace a declaration's initial value."""
        frame, name, kinds = current_frame(), kwargs["name"], kwargs["collections"] or ()
        form = tuple(kwargs["shape"] or ()), canonical_dtype(kwargs["dtype"])
        spec = Spec(name, *form, collections=(kinds,) if isinstance(kinds, str) else tuple(kinds))
        if is_bookkeeping(spec):
            return next_creator(**kwargs)
        source = self._source_of(spec_in_root(frame, spec))
        return next_creator(**{**kwargs, "initial_value": _Start(source, frame, spec)})

    def _source_of(self, spec: Spec) -> Source:
        """A source that has the value for `spec`, though its layers were saved apart."""
        source = restacked(self._source, self._entries, [spec])
        apart = next(layers_of(spec.name, self._entries), [])
        saved = source.entries.get(spec.name)
        if saved and (saved.leading, saved.spec.plain.shape) == ((), spec.shape):
            self._used.update([spec.name, *apart])
            return source
        if saved:
            why = f"has the shape {(*saved.leading, *saved.spec.plain.shape)} there."
        elif apart:
            forms = {f"{x.dtype}{list(x.shape)}" for x in map(self.saved.__getitem__, apart)}
            why = f"has {len(apart)} layers there, of {' and '.join(sorted(forms))}."
        else:
            why = f"is not there.{did_you_mean(spec.name, self.unused)}"
        raise ValueError(
            f"{spec.name!r} is declared with the shape {spec.shape}, and is to start from "
            f"{self._source.path}. But it {why}"
        )


class _Start(SavedStart):
    def __init__(self, source: Source, frame: Frame, spec: Spec) -> None:
        self._source, self._entry = source, source.entries[spec.name]
        self._frame, self._spec = frame, spec
        # A declaration asks when it is traced, and again when it is stored. Both get one array.
        self._given = weakref.WeakValueDictionary[Any, Any]()

    @functools.cached_property
    def coding(self) -> Coding | None:  # type: ignore[override]
        saved = self._entry.spec.coding
        return saved and dataclasses.replace(saved, dtype=self._spec.dtype)

    def __call__(self, target: Spec | None = None) -> Any:
        if target is None:
            return own_layer(self._frame, self._spec, self(spec_in_root(self._frame, self._spec)))
        saved = self._entry.spec.plain.dtype
        casts = not target.coding and all(jnp.issubdtype(x, jnp.floating) for x in (saved, target))
        uncast = dataclasses.replace(target, dtype=saved) if casts else target
        if why := misfit(self._entry, uncast):
            raise ValueError(f"{target.name!r} cannot start from {self._source.path}: it {why}.")
        read = functools.partial(_read, self._source, uncast, target)
        if self._frame.root.postpones_reads:
            return postponed(read, target.stored_shape, target.dtype)
        if (value := self._given.get(form := (target.dtype, target.coding))) is None:
            with outside_traces():
                value = read() if target.placement.in_parts else jax.device_put(read())
            self._given[form] = value
        return value


@outside_traces()
def _read(source: Source, uncast: Spec, target: Spec) -> np.ndarray:
    """Not a method: JAX's caches keep a postponed read, and must not keep a frame with it."""
    try:
        with np.errstate(over="raise"):
            return np.asarray(source.read_for(source.entries[target.name], uncast), target.dtype)
    except FloatingPointError:
        raise ValueError(
            f"{target.name!r} has saved values beyond the range of {target.dtype}. Declare it as "
            f"{uncast.dtype}."
        ) from None
    except Replaced:
        raise OSError(
            f"{source.path} has changed since it was opened, so {target.name!r} cannot start from "
            "it. Make the model again."
        ) from None
