"""Finding the names in an adapter's file, which a model may spell in another way."""

import re
from collections.abc import Callable, Iterator, Mapping


class Index:
    """Finds saved names, however they are spelled, and whether or not layers are apart."""

    def __init__(self, names: Mapping[str, str], spell: Callable[[str], str]) -> None:
        """`names` has, for each saved name, the one under which it is to be found."""
        self.names, self._spell = names, spell
        self._exact = {new: name for name, new in names.items()}
        self._saved = {spell(new): name for name, new in names.items()}
        self._layers = {True: self._by_stack("._"), False: self._by_stack(".")}

    def _by_stack(self, marks: str) -> dict[str, dict[int, str]]:
        layers: dict[str, dict[int, str]] = {}
        for new, name in self._saved.items():
            for stack, layer in _as_layer(new, marks):
                layers.setdefault(stack, {})[layer] = name
        return layers

    def same(self, name: str) -> str | None:
        return self._exact.get(name) or self._saved.get(self._spell(name))

    def layers(self, stack: str, *, is_scanned: bool = True) -> dict[int, str]:
        """The saved name of each layer of a stack.

        Flax calls a second `dense` "dense_1", so that is a layer only of what is surely a stack.
        """
        return self._layers[is_scanned].get(self._spell(stack), {})

    def stack(self, name: str) -> tuple[str, int] | None:
        """The saved stack of which a variable may be one layer, and which."""
        rows = _as_layer(self._spell(name))
        return next(((self._saved[x], i) for x, i in rows if x in self._saved), None)


def _as_layer(name: str, marks: str = "._") -> Iterator[tuple[str, int]]:
    """Each way to read a name as that of one layer: the stack's name, and the layer's number."""
    for found in re.finditer(rf"[{marks}](\d+)(?=\.)", name):
        yield name[: found.start()] + name[found.end() :], int(found[1])


def dotted(name: str) -> str:
    return name.replace("/", ".")
