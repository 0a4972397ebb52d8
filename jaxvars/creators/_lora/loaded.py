"""The plan of an adapter that was read from a file: it adapts what the file has factors for."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxvars._core.frames import context
from jaxvars._core.frames.current import current_frame
from jaxvars._core.frames.frame import Frame, RootFrame
from jaxvars._core.frames.layer import own_layer, spec_in_root
from jaxvars._core.frames.pure import ApplyFrame
from jaxvars._core.specs.adapters import Factor, FactorName, not_taken
from jaxvars._core.specs.spec import Spec
from jaxvars._rewrites.low_rank import Use
from jaxvars._support.convert import is_traced
from jaxvars._support.spelling import did_you_mean
from jaxvars._support.traces import outside_traces
from jaxvars.checkpoint._inner import Rename, new_names, renamer
from jaxvars.creators._lora.contents import Contents, Update
from jaxvars.creators._lora.names import Index, dotted
from jaxvars.creators._lora.plan import Plan, Planned, Target


class _Found(NamedTuple):
    """Where a file has a variable: under one name, in a row of a stack, or a name to each layer."""

    name: str = ""
    row: int | None = None
    layers: Mapping[int, str] = {}

    @property
    def places(self) -> list[tuple[str, int | None]]:
        return [(name, None) for name in self.layers.values()] or [(self.name, self.row)]


class LoadedPlan(Plan):
    """A format whose names or layouts are not the model's own overrides the last methods."""

    def __init__(
        self, name: str, path: Path, contents: Contents, trainable: bool, rename: Rename
    ) -> None:
        self._name, self._path, self._contents, self.trainable = name, path, contents, trainable
        self._names, self._is_renamed = _renamed(path, contents, rename), rename is not None
        self._updates, self._whole, self._stacks = (
            Index({x: self._names[x] for x in saved if x in self._names}, self._spelled)
            for saved in (contents.updates, contents.whole, contents.stacks)
        )
        #: The program, by its root frame, that the next two are about.
        self._program: Callable[[], Frame | None] = lambda: None
        #: The saved values that variables have taken: a name, and a layer or None for all.
        self._taken: set[tuple[str, int | None]] = set()
        self._seen: dict[str, Spec] = {}
        self._uses: dict[str, Use | None] = {}
        #: The plan of a second adapter, under this one, that brings the values which do not train.
        self.base = _BasePlan(self) if contents.fixed else None

    def update_for(self, target: Target) -> Planned | None:
        frame, weight = current_frame(), target.spec
        if (update := self._update(spec_in_root(frame, weight))) is None:
            return None
        self._uses[weight.name] = update.use
        own = {"adapter": self._name, "mergeable": True, "origin": self._contents.checksum}
        factor = dataclasses.replace(update.factor, **own)  # type: ignore[arg-type]
        names, starts = factor.names(weight.name), (update.a, update.b)
        for name, value in zip(names, starts, strict=True):
            self._check_is_not_another(frame, name, factor, value)
        first, second = (functools.partial(_start, weight, value) for value in starts)
        identity = self._updates.same(self._alias(weight.name)) or weight.name
        return Planned(factor, update.a.shape[-1], update.a.dtype, (first, second), identity)

    def is_whole(self, spec: Spec) -> bool:
        if (checks := context.current().creator_checks) is not None:
            checks[self._check_all_taken] = None
        if self._program() is not (root := current_frame().root):
            self._program, self._taken, self._seen = weakref.ref(root), set(), {}
        self._seen[spec.name] = spec
        return not self.is_fixed(spec) and self.saved_value(spec) is not None

    def is_fixed(self, spec: Spec) -> bool:
        """Whether the file has a value for a variable that is to replace the base's, not train."""
        found = self._find_whole(spec) if self._contents.fixed else None
        return bool(found and any(name in self._contents.fixed for name, _ in found.places))

    def meaning_of(self, weight: Spec, a: Any) -> Factor:
        if (update := self._update(weight)) is None or update.a.shape != a.shape:
            raise ValueError(
                f"The LoRA factors of {weight.name!r} do not say what they mean, and {self._path} "
                "has none like them. Merge with the LoRA of their training."
            )
        return dataclasses.replace(update.factor, adapter=self._name)

    def saved_value(self, spec: Spec) -> np.ndarray | None:
        if (found := self._find_whole(spec)) is None:
            return None
        if found.layers:
            rows = (name for _, name in sorted(found.layers.items()))
            value = np.stack([self._fitted_value(name, spec, spec.shape[1:]) for name in rows])
        elif found.row is None:
            value = self._fitted_value(found.name, spec, spec.shape)
        else:
            value = self._contents.whole[found.name][found.row]
        is_state = not (spec.trainable or spec.frozen)
        may_differ = is_state and found.places[0][0] in self._contents.optional
        if value.shape != spec.shape and not may_differ:  # A cache may be for another batch size.
            raise self._misfit(spec, f"a value of shape {value.shape}")
        self._taken.update(found.places)
        return value if value.shape == spec.shape else None

    def values_for(self, base: Mapping[str, Spec]) -> dict[str, Any]:
        self._program, self._taken, self._seen = lambda: None, set(), dict(base)
        values: dict[str, Any] = {}
        for name, spec in base.items():
            if (value := self.saved_value(spec)) is not None:
                values[name] = value
            if update := self._update(spec):
                factor = dataclasses.replace(update.factor, adapter=self._name)
                a, b = (FactorName.of(own, factor) for own in factor.names(name))
                values |= {a: update.a, b: update.b}
        # The base has no place for a new head yet.
        for name in sorted(
            set(self._untaken()) - (self._contents.optional - self._contents.trained)
        ):
            if name in self._contents.updates:
                raise self._not_taken(name, base)
            values[self._new_name(name, base)] = self._contents.whole[name]
        self._check_model(base)
        return values

    def check_use(self, weight: str, use: Use) -> None:
        # A product with one-hot rows is a lookup, so only the direction can be wrong.
        if (meant := self._uses.get(weight)) and use not in (Use.PRODUCT, Use.LOOKUP):
            raise ValueError(
                f"The factors of {weight!r} in {self._path} were trained for {meant.value} alone, "
                f"but the model uses it in {use.value}. If two layers are tied, give each a "
                "variable of its own. Otherwise store the weight as the saved model does."
            )

    def _find(self, spec: Spec, index: Index, wanted: Callable[[set[int]], bool]) -> _Found | None:
        """Look a variable up. Layers that are saved apart count if their numbers are `wanted`."""
        if name := index.same(alias := self._alias(spec.name)):
            return _Found(name)
        layers = index.layers(alias, is_scanned=any(spec.placement.stacks))
        if layers and spec.shape and wanted(set(layers)):
            own = {i: name for i, name in layers.items() if i < spec.shape[0]}
            return _Found(layers=own) if own else None
        row = self._stacks.stack(alias)
        if row and row[0] in index.names and row[1] < self._contents.rows(row[0]):
            return _Found(*row)
        return None

    def _find_whole(self, spec: Spec) -> _Found | None:
        return self._find(spec, self._whole, lambda layers: layers == set(range(spec.shape[0])))

    def _update(self, weight: Spec) -> Update | None:
        """The factors for a weight, with all of its layers."""
        if (found := self._find(weight, self._updates, lambda _: len(weight.shape) > 2)) is None:
            return None
        if layers := found.layers:
            rows = {i: self._fitted_update(x, weight, weight.shape[1:]) for i, x in layers.items()}
            update = self._stacked(weight, rows)
        elif found.row is None:
            update = self._fitted_update(found.name, weight, weight.shape)
        else:
            stack = self._contents.updates[found.name]
            update = stack._replace(a=stack.a[found.row], b=stack.b[found.row])
        self._taken.update(found.places)
        self._check_fits(weight, weight.shape, update)
        return update

    def _stacked(self, weight: Spec, layers: Mapping[int, Update]) -> Update:
        """One update for a stack. Ranks and layers that the file lacks are zero, and stay so."""
        first = next(iter(layers.values()))
        rank = max(update.a.shape[-1] for update in layers.values())
        a, b = (np.zeros(shape, first.a.dtype) for shape in first.factor.shapes(weight.shape, rank))
        scale = max((update.factor.scale for update in layers.values()), key=abs)
        for layer, update in layers.items():
            self._check_fits(weight, weight.shape[1:], update)
            if update.factor.axes != first.factor.axes:
                raise self._misfit(weight, "layers with different axes")
            own = update.a.shape[-1]
            a[layer, ..., :own] = update.a
            b[layer, ..., :own, :] = update.b * (update.factor.scale / (scale or 1))
        return Update(dataclasses.replace(first.factor, scale=scale), a, b, first.use)

    def _check_fits(self, weight: Spec, shape: tuple[int, ...], update: Update) -> None:
        factor, shapes = update.factor, (update.a.shape, update.b.shape)
        if len(factor.axes) > len(shape) or factor.shapes(shape, shapes[0][-1]) != shapes:
            raise self._misfit(weight, f"factors of shapes {shapes} for the axes {factor.axes!r}")

    def _misfit(self, spec: Spec, saved: str) -> ValueError:
        return ValueError(
            f"{spec.name!r} has shape {spec.shape}, but {self._path} has {saved}. Use the model "
            "that the adapter was trained on."
        )

    def _check_is_not_another(self, frame: Frame, name: str, own: Factor, saved: Any) -> None:
        """Factors of this name may exist already, and the file's would not replace them."""
        if not isinstance(role := getattr(frame.known().get(name), "role", None), Factor):
            return
        if role.origin == own.origin:
            if frame.record.asked_trainable.get(name, self.trainable) == self.trainable:
                return
        elif name in frame.root.known() and _may_be(frame.root, name, role, saved):
            frame.amend(name, role=own)
            return
        raise ValueError(
            f"{name!r} belongs to another adapter named {self._name!r}, so it would not have the "
            f"values in {self._path}. Load that with another `name`, or start from the base alone."
        )

    def _untaken(self) -> list[str]:
        def is_taken(name: str) -> bool:
            rows = {(name, row) for row in range(self._contents.rows(name))}
            return (name, None) in self._taken or (bool(rows) and rows <= self._taken)

        return [name for name in self._names if not is_taken(name)]

    def _check_all_taken(self, frame: Frame) -> None:
        untaken = self._untaken()
        known = Index({x: self._alias(x) for x in frame.known() if untaken}, self._spelled)
        for name in untaken:
            own = known.same(self._names[name]) or (known.stack(self._names[name]) or (None,))[0]
            spec = frame.known().get(own or "")
            # State outside the adapter, such as a count of steps, is not the model's.
            if name in self._contents.optional and not (
                spec and (spec.trainable or spec.frozen or spec.role)
            ):
                continue
            if own and own not in self._seen and own not in frame.record.reads and not frame.eager:
                continue  # It is in a part of the model that this call does not run.
            raise self._not_taken(name, self._seen)
        self._check_model({name: spec.plain for name, spec in frame.known().items()})

    def _not_taken(self, name: str, names: Iterable[str]) -> ValueError:
        hint = did_you_mean(self._names[name], names)
        return not_taken(name, "the model", f"It is in {self._path}.{hint} {self._advice(name)}")

    def _saved_names(self, name: str, *, is_scanned: bool = True) -> list[str]:
        """What is saved under a name, or for each of its layers."""
        names: list[str | None] = []
        for index in (self._updates, self._whole):
            names += [index.same(name), *index.layers(name, is_scanned=is_scanned).values()]
        return [name for name in names if name]

    def _spelled(self, name: str) -> str:
        """Equal for a saved name and a variable's if they mean the same."""
        return dotted(name)

    def _alias(self, name: str) -> str:
        """The name under which a variable is looked for."""
        return name

    def _fitted_update(self, saved: str, weight: Spec, shape: tuple[int, ...]) -> Update:
        """A saved update for the way in which `weight` is stored. `shape` is that of one layer."""
        return self._contents.updates[saved]

    def _fitted_value(self, saved: str, spec: Spec, shape: tuple[int, ...]) -> np.ndarray:
        return self._contents.whole[saved]

    def _check_model(self, model: Mapping[str, Spec]) -> None:
        """Refuse a model that has taken all that is saved, but would compute something else."""

    def _new_name(self, saved: str, base: Mapping[str, Spec]) -> str:
        """That of a value which `base` lacks."""
        return self._names[saved]

    def _advice(self, saved: str) -> str:
        return (
            "Declare all of the model inside the LoRA, under the names that it was trained with, "
            "or pass `rename`."
        )


class _BasePlan(Plan):
    """Gives variables the file's values, but leaves them frozen and open to an update."""

    trainable = False

    def __init__(self, plan: LoadedPlan) -> None:
        self._plan = plan

    def update_for(self, target: Target) -> None:
        return None

    def is_whole(self, spec: Spec) -> bool:
        return self._plan.is_fixed(spec) and self.saved_value(spec) is not None

    def meaning_of(self, weight: Spec, a: Any) -> Factor:
        return self._plan.meaning_of(weight, a)

    def saved_value(self, spec: Spec) -> np.ndarray | None:
        return self._plan.saved_value(spec)


def _renamed(path: Path, contents: Contents, rename: Rename) -> dict[str, str]:
    """The name in the model of all that is saved."""
    names = new_names(saved := contents.updates | contents.whole, renamer(rename, "."))
    for name in saved:
        if name not in names and name not in contents.optional:
            raise not_taken(name, "the model", f"It is in {path}, and `rename` drops it.")
    return names


def _may_be(root: RootFrame, name: str, role: Factor, saved: np.ndarray) -> bool:
    """Whether factors of another origin can be a file's. `apply` takes them from any training."""
    if isinstance(root, ApplyFrame):
        return role.origin is None
    with outside_traces():
        value = root.initial(name)
    return not is_traced(value) and np.array_equal(value, saved)


def _start(weight: Spec, stack: np.ndarray, *_: Any) -> Any:
    """An initializer for a saved factor, of which `scan_layers`' body needs one layer."""
    return own_layer(current_frame(), weight, stack)
