"""The Hub's names for a model's variables, with one for each layer of a stack."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np

from jaxvars._core.specs.spec import Spec
from jaxvars.checkpoint._inner import Rename, renamer
from jaxvars.creators._lora.contents import Update
from jaxvars.creators._lora.peft import hub


class Names:
    """Without `rename`, a bridge's scope is taken off, and the Hub's root is put on.

    `known` are names that the Hub's model is known to have.
    """

    def __init__(
        self,
        model: Mapping[str, Spec],
        updates: Mapping[str, Update],
        rename: Rename,
        known: Container[str],
    ) -> None:
        self._model, self._rename = model, renamer(rename, ".")
        weights = [name for name, spec in model.items() if spec.trainable or spec.frozen]
        self._scope = "" if rename is not None else _bridges_scope(weights)
        self._root = ""
        #: The scopes under which something other than `scan_layers` has stacked the weights.
        self._lists = {
            _list_in(name) for name, x in updates.items() if x.a.ndim - 2 > len(_scans(model[name]))
        }
        bare = (own for name in weights for _, own in self.layers(name))
        is_known = rename is None and any(x in known and _top(x) not in hub.HEADS for x in bare)
        tops = {_top(name.removeprefix(self._scope)) for name in weights}
        if rename is None and not is_known and tops.isdisjoint(hub.ROOTS.values()):
            self._root = next((f"{root}." for top, root in hub.ROOTS.items() if top in tops), "")

    def layers(self, name: str) -> Iterator[tuple[tuple[int, ...], str]]:
        """The index and the name of each layer of a variable, but those that `rename` drops."""
        spec = self._model[name]
        scopes = _scans(spec) or [x for x in self._lists if name.startswith((f"{x}/", f"{x}."))]
        for index in np.ndindex(spec.shape[: len(scopes)]):
            own = name
            for scope, layer in reversed(list(zip(scopes, index, strict=True))):
                own = f"{own[: len(scope)]}.{layer}{own[len(scope) :]}"
            own = hub.spelled(own.removeprefix(self._scope))
            if new := self._rename(own if _top(own) in hub.HEADS else self._root + own):
                yield index, new.replace("/", ".")


def _scans(spec: Spec) -> list[str]:
    scopes = [scope.removesuffix("/") for scope in spec.placement.stacks]
    return scopes if all(x and spec.name.startswith(x) for x in scopes) else []


def _list_in(name: str) -> str:
    if not (found := re.match(rf".*?\b({hub.LISTS})(?=[/.]\D)", name)):
        raise ValueError(
            f"{name!r} is a stack of matrices, but its name has no scope such as `layers` after "
            "which PEFT's module would have the number. Use `scan_layers`, or leave out `format`."
        )
    return found[0]


def _top(name: str) -> str:
    return hub.spelled(name).partition(".")[0]


def _bridges_scope(names: Iterable[str]) -> str:
    """The scope that all of the names have, if the Hub's names start only after it."""
    scopes, inner = zip(*(name.partition("/")[::2] for name in names), strict=True)
    starts = {*hub.ROOTS.values(), *hub.HEADS}
    starts |= set() if scopes[0] in starts else set(hub.ROOTS)
    return f"{scopes[0]}/" if len(set(scopes)) == 1 and starts & set(map(_top, inner)) else ""
