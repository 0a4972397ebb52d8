"""What the tensors of a checkpoint are: variables, their slots, and optimizers' own values."""

import collections
import dataclasses
import re
from collections.abc import Container
from typing import Any

from jaxvars._storage.errors import corrupt
from jaxvars.checkpoint._tensorflow.bundle import Bundle
from jaxvars.checkpoint._tensorflow.messages import parse, text

_GRAPH, _VALUE = "_CHECKPOINTABLE_OBJECT_GRAPH", "/.ATTRIBUTES/VARIABLE_VALUE"

#: The slot that `Saver` names `<variable>/<suffix>`. A centered RMSProp has `mg` in between.
_SUFFIXES = {
    "Adam": "m",
    "Adam_1": "v",
    "Adagrad": "accumulator",
    "Momentum": "momentum",
    "RMSProp": "rms",
    "RMSProp_1": "momentum",
    "RMSProp_2": "momentum",
}
#: The lists in which Keras's optimizers keep one slot for each variable.
_ADAM = {"_momentums": "m", "_velocities": "v", "_velocity_hats": "vhat"}
_RMSPROP = {"_velocities": "rms", "_momentums": "momentum", "_average_gradients": "mg"}
_OTHERS = {"momentums": "momentum", "_accumulators": "accumulator"}
_COUNTS = ("iter", "_iterations")


@dataclasses.dataclass
class SavedOptimizer:
    """Its tensors, by their keys."""

    path: str
    #: Each slot's variable, and the name that the named rules have for it.
    slots: dict[str, tuple[str, str]]
    #: Its scalars, such as `iter`, `learning_rate` or `beta1_power`, by the attribute's name.
    scalars: dict[str, str]

    @property
    def count(self) -> str | None:
        """The key of its count of updates. Only Keras's optimizers have one."""
        return next((self.scalars[name] for name in _COUNTS if name in self.scalars), None)


@dataclasses.dataclass
class Contents:
    #: The name for each key that holds numbers.
    names: dict[str, str]
    optimizers: list[SavedOptimizer]
    #: The names of the strings, and of other values that are not numbers.
    skipped: list[str]
    #: The keys of Keras metrics' totals.
    metrics: list[str]


def contents_of(bundle: Bundle) -> Contents:
    numeric = [key for key, tensor in bundle.tensors.items() if tensor.dtype is not None]
    others = bundle.tensors.keys() - {*numeric, _GRAPH}
    # Keras stores each layer's config beside its variables.
    skipped = sorted(key.removesuffix(_VALUE) for key in others if "OBJECT_CONFIG_JSON" not in key)
    if _GRAPH not in bundle.tensors:
        return Contents({key: key for key in numeric}, _of_saver(numeric), skipped, [])
    graph = _Graph(bundle, set(numeric))
    paths = {key: key.removesuffix(_VALUE).replace("/.ATTRIBUTES/", "/") for key in numeric}
    names = {key: graph.own_names.get(key) or paths[key] for key in numeric}
    for fallback in (paths, {key: key for key in numeric}):  # A path may be another's own name.
        counts = collections.Counter(names.values())
        names = {key: name if counts[name] == 1 else fallback[key] for key, name in names.items()}
    totals = [
        own for own in map(graph.variables_of, graph.paths) if own.keys() == {"total", "count"}
    ]
    return Contents(names, graph.optimizers(), skipped, [k for x in totals for k in x.values()])


def _of_saver(keys: list[str]) -> list[SavedOptimizer]:
    """A `Saver`'s file has only names, so all slots are taken for one optimizer's."""
    slots, known = {}, set(keys)
    for key in keys:
        stem, _, suffix = key.rpartition("/")
        if suffix in _SUFFIXES and (owner := owner_in(stem, known)):
            is_mg = suffix == "RMSProp_1" and f"{stem}/RMSProp_2" in known
            slots[key] = (owner, "mg" if is_mg else _SUFFIXES[suffix])
    powers = [key for key in keys if re.search(r"(^|/)beta[12]_power(_\d+)?$", key)]
    # More than one pair is that of several Adams, which need not have made equally many updates.
    scalars = {key.rpartition("/")[2] if len(powers) == 2 else f"{key}:": key for key in powers}
    return [SavedOptimizer("optimizer", slots, scalars)] if slots else []


def owner_in(name: str, known: Container[str]) -> str | None:
    """The longest end of `name` that is known. A slot's name may start with other scopes."""
    parts = name.split("/")
    ends = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((end for end in ends if end in known), None)


class _Graph:
    """The object graph of a `tf.train.Checkpoint` or a SavedModel."""

    def __init__(self, bundle: Bundle, numeric: Container[str]) -> None:
        self._nodes = nodes = parse("Graph", bundle.read_string(_GRAPH), bundle.index).nodes
        ids = [child.node_id for node in nodes for child in node.children]
        ids += [i for node in nodes for x in node.slots for i in (x.variable_id, x.slot_id)]
        if not all(0 <= i < len(nodes) for i in (0, *ids)):
            raise corrupt(bundle.index, "has an object graph that names objects which it lacks")
        self._keys: dict[int, str] = {}
        self.own_names: dict[str, str] = {}
        for number, node in enumerate(nodes):
            for attribute in node.attributes:
                key = text(attribute.checkpoint_key)
                if attribute.name == b"VARIABLE_VALUE" and key in numeric:
                    self._keys[number], self.own_names[key] = key, text(attribute.full_name)
        #: The shortest path to each object, cut to a length that no real one has.
        self.paths, queue = {0: ""}, [0]
        for number in queue:
            for name, child in self._children(number).items():
                if child not in self.paths:
                    self.paths[child] = f"{self.paths[number]}/{name}".lstrip("/")[-1024:]
                    queue.append(child)

    def variables_of(self, number: int) -> dict[str, str]:
        """The key of each variable that is an attribute of an object."""
        return {
            name: self._keys[i] for name, i in self._children(number).items() if i in self._keys
        }

    def optimizers(self) -> list[SavedOptimizer]:
        found = {}
        for number, path in self.paths.items():
            own = SavedOptimizer(
                path or "optimizer", self._slots_of(number), self.variables_of(number)
            )
            if own.slots or own.count:
                found[number] = own
        for number, own in list(found.items()):
            children = self._children(number)
            if "loss_scale" in children:
                own.scalars |= self.variables_of(children["loss_scale"])
            # Keras 3's `LossScaleOptimizer` wraps another, and its own count stays at 0.
            if (inner := found.get(children.get("inner_optimizer", -1))) and not own.slots:
                inner.path = found.pop(number).path
                wrapped = {f"{k}:" if k in inner.scalars else k: x for k, x in own.scalars.items()}
                inner.scalars |= wrapped
        return list(found.values())

    def _children(self, number: int) -> dict[str, int]:
        return {text(child.local_name): child.node_id for child in self._nodes[number].children}

    def _slots_of(self, number: int) -> dict[str, tuple[str, str]]:
        keys, children = self._keys, self._children(number)
        saved: list[Any] = [x for x in self._nodes[number].slots if x.variable_id in keys]
        slots = {
            keys[x.slot_id]: (keys[x.variable_id], text(x.name)) for x in saved if x.slot_id in keys
        }
        if "_iterations" not in children:
            return slots
        # Keras 3 lists the variables in its slots' order. Earlier, a slot's name ends with its own.
        listed = children.get("_trainable_variables")
        owners = {} if listed is None else self.variables_of(listed)
        counts = collections.Counter(self.own_names.values())
        named = {name: key for key, name in self.own_names.items() if counts[name] == 1}
        kinds = _OTHERS | (_RMSPROP if "_average_gradients" in children else _ADAM)
        for attribute in kinds.keys() & children.keys():
            for place, key in self.variables_of(children[attribute]).items():
                end = owner_in(self.own_names[key].partition("/")[2], counts)
                if owner := owners.get(place) or named.get(end or ""):
                    slots[key] = (owner, kinds[attribute])
        return slots
