"""Keeping the preprocessing of the weights that a run starts from, or saying why it cannot.

Weights mean something only with the inputs and the outputs that they were trained for. With
`init.partial`, a part that does not fit is learnt anew, as long as no saved weight would then be
loaded into a place where it means something else.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxvars._command.config import user_code
from jaxvars._command.config.schema import RECIPES, Config, InitConfig
from jaxvars._command.data.raw import Numbered, RawFeatures
from jaxvars._command.data.rules import Rules
from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.encoding import kinds
from jaxvars._tables.encoding.entries import EntryFeatures
from jaxvars._tables.encoding.features import ArrayFeatures, ColumnFeatures, TableFeatures
from jaxvars._tables.encoding.identifiers import why_left_out
from jaxvars._tables.encoding.labels import Classes, Labels, Quantity
from jaxvars._tables.encoding.rich import RichFeatures
from jaxvars._tables.encoding.spellings import index_finder
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.files import Arrays
from jaxvars._tables.reading.table import folded

Features = TableFeatures | RichFeatures | ArrayFeatures | EntryFeatures | RawFeatures
Target = Classes | Quantity | Numbered

_INPUTS = {
    "table": "a table's plain features",
    "rich": "a table's rich features",
    "array": "arrays",
    "raw": "arrays",
    "entries": "a matrix's entries",
}
_WEIGHTS_ALONE = "To take the weights as they are, copy their checkpoint out of the run's folder."


class Start:
    """The `features` and the `target` of some saved weights, as a run of `config` can use them.

    `is_own` says that they are those of the run itself. Then nothing is learnt anew, and no `init`
    key counts: the config may be a stranger's, and `init.rename` may name code.
    """

    def __init__(
        self,
        config: Config,
        features: Features,
        target: Target | None,
        rules: Rules,
        *,
        is_own: bool,
    ) -> None:
        if not config.data.is_raw and isinstance(features, RawFeatures):
            features = ArrayFeatures(shape=features.shape)
        if not config.data.is_raw and isinstance(target, Numbered):
            target = Classes(names=list(map(str, range(target.outputs))))
        self.features, self.target = features, target
        self._config, self._rules, self._is_own = config, rules, is_own
        self._init = InitConfig() if is_own else config.init
        self._head = f"model/Dense_{len(config.model.hidden)}"
        self._is_built_in = config.model.name in ("mlp", "cnn")

    def target_for(self, parts: Sequence[Labels], learn: Callable[[], Any]) -> Any:
        """The saved target if the labels fit it, and otherwise what `learn` gives.

        That is None for a regression, whose scale is learnt once the rows are split.
        """
        old = self.target
        if old is None:
            return learn()
        if self._is_own:
            return old
        partial = self._init.partial
        if partial and self._is_built_in and self._leaves_out(self._head):
            return learn()
        if (problem := next(self._label_misfits(parts), None)) is None:
            return learn() if partial and self._fit_by_chance(parts) else old
        if not partial:
            self._refuse(problem, "To train a new last layer, set init.partial=true.")
        new = learn()
        if getattr(new, "outputs", 1) == old.outputs:
            self._check_is_left_out(problem, self._head)
        note(f"The last layer starts anew, as {problem}.")
        return new

    def _label_misfits(self, parts: Sequence[Labels]) -> Iterator[str]:
        old, task = self.target, self._config.data.task
        assert old is not None
        if task not in ("auto", old.kind):
            yield f"the saved model is for {old.kind}, but data.task is {task}"
        for part in parts:
            source = part.table.source
            if not isinstance(old, Classes):
                if not part.cells.is_numeric(part.column):
                    yield f"the saved model predicts a number, but {source} has other labels"
                continue
            find = index_finder(old.names)
            if unknown := [name for name in part.names()[0] if find(name) < 0]:
                yield (
                    f"the saved model has the classes {old.names!r:.200}, but {source} has "
                    f"{unknown!r:.200}"
                )

    def _fit_by_chance(self, parts: Sequence[Labels]) -> bool:
        """Whether the labels number classes of their own, as 0 and 1 do beside ten digits."""
        if not parts[0].numeric:
            return False
        if isinstance(self.target, Classes):
            return len({x for part in parts for x in part.names()[0]}) < self.target.outputs
        return parts[0].are_classes(self._config.data.task)

    def features_for(
        self, rows: Cells | Arrays, train: np.ndarray, learn: Callable[[], Any]
    ) -> Any:
        """The saved features if the rows fit them, and otherwise what `learn` gives."""
        old = self.features
        if self._is_own or (problem := next(self._row_misfits(rows, train), None)) is None:
            if not (self._is_own or self._rules.screens_columns) and isinstance(rows, Cells):
                self._check_has_no_identifier(rows)
            return old
        if not self._init.partial:
            self._refuse(problem, "To train a new first layer, set init.partial=true.")
        new = learn()
        if _width(new) == _width(old):
            first = "Conv" if self._config.model.name == "cnn" else "Dense"
            self._check_is_left_out(problem, f"model/{first}_0")
        for number, (a, b) in enumerate(zip(_embedded(old), _embedded(new), strict=False)):
            is_same = (folded(a.name), a.values) == (folded(b.name), b.values)
            if len(a.values) == len(b.values) and not is_same:
                self._check_is_left_out(problem, f"embeddings/{number}")
        note(f"The features are learnt anew, as {problem}.")
        return new

    def check_has_no_new_column(self, cells: Cells, train: np.ndarray) -> None:
        """Refuse a column that was added to a run's own rows, which no checksum would show."""
        if self._is_own and isinstance(self.features, ColumnFeatures):
            for problem in _new_columns(self.features, cells, train):
                self._refuse(problem)

    def _row_misfits(self, rows: Cells | Arrays, train: np.ndarray) -> Iterator[str]:
        old, data, model = self.features, self._config.data, self._config.model.name
        takes = f"the saved model takes {_INPUTS[old.kind]}"
        if not data.scale and old.scales:
            yield "the saved model takes scaled inputs, but data.scale is false"
        if isinstance(old, RichFeatures) and (model == "cnn" or model in RECIPES):
            yield f"{takes}, which model.name={model} cannot"
        if isinstance(rows, Arrays):
            if not isinstance(old, ArrayFeatures):
                yield f"{takes}, but {rows.source} has arrays"
            elif not old.takes(shape := list(rows.features.shape[1:])):
                yield f"{takes} of shape {old.shape}, but {rows.source} has {shape}"
        elif data.features == "rich" and not isinstance(old, RichFeatures):
            yield f"{takes}, but data.features is rich"
        elif isinstance(old, ColumnFeatures):
            yield from _column_misfits(old, rows, train)
        elif not (isinstance(old, ArrayFeatures) and old.takes([len(kinds.inputs(rows))])):
            yield f"{takes} of shape {old.shape}, but {rows.table.source} has other columns"

    def _check_has_no_identifier(self, cells: Cells) -> None:
        """Refuse saved features that use a column which a new run leaves out."""
        used = {folded(column.name) for column in getattr(self.features, "columns", ())}
        for column in kinds.unnamed_inputs(cells):
            if folded(column.name) in used and (why := why_left_out(cells, column)):
                key = "numeric" if cells.is_numeric(column) else "categorical"
                raise ConfigError(
                    f"The saved model was trained on column {column.name!r}, which {why}, and so "
                    f"may give the label away. If it is a real input, list it in data.{key}. "
                    "Otherwise, train without init.checkpoint."
                )

    def entries_for(self, new: EntryFeatures) -> tuple[EntryFeatures, Quantity]:
        """A factorisation's IDs in their saved order, and the saved scale of its values."""
        old, scale = self.features, self.target
        if not (isinstance(old, EntryFeatures) and isinstance(scale, Quantity)):
            self._refuse(f"the saved model takes {_INPUTS[old.kind]}, not a matrix's entries")
        if scale.mean and self._config.model.unobserved_weight:
            self._refuse("the saved factors are for centred values, with no unobserved weight")
        columns = []
        for saved, own in zip(old.columns, new.columns, strict=True):
            if unknown := sorted(set(own.values) - set(saved.values)):
                problem = f"the saved model lacks IDs of {own.name!r}, such as {unknown[0]!r}"
                if len(own.values) == len(saved.values):
                    self._refuse(problem, "Leave those rows out.")
                if not self._init.partial:
                    self._refuse(problem, "To start their factors anew, set init.partial=true.")
            columns.append(own if unknown else own.model_copy(update={"values": saved.values}))
        return old.model_copy(update={"columns": columns, "label": new.label}), scale

    def raw_target(self, new: Quantity | Numbered) -> Quantity | Numbered:
        """The target of a stream or of sequences, which reach the model as they are."""
        old = self.target
        if not isinstance(self.features, RawFeatures | ArrayFeatures) or self.features.scales:
            self._refuse(
                "the saved model takes encoded inputs, but streams and sequences are not encoded",
                _WEIGHTS_ALONE,
            )
        if isinstance(old, Numbered) and isinstance(new, Numbered):
            is_free = not (self._config.data.classes or self._init.partial)
            if is_free or self._is_own:
                return new.model_copy(update={"outputs": max(old.outputs, new.outputs)})
        elif old is not None and old.outputs == new.outputs and not _is_unencoded(old):
            problem = "the saved model's labels were encoded, but those of this run are not"
            self._check_is_left_out(problem, self._head)
        return new

    def _leaves_out(self, scope: str) -> bool:
        """Whether `init.rename` leaves out `scope`. In a user's model, any scope may be the one."""
        rename, name = self._init.rename, f"{scope}/kernel"
        if not self._is_built_in and scope.startswith("model/"):
            # To leave out only LoRA's factors keeps every layer.
            return isinstance(rename, str) or any(
                new is None and "lora_" not in old for old, new in rename.items()
            )
        if isinstance(rename, str):
            function = user_code.checked("init.rename", rename, "name")
            return function(name if scope.startswith("model/") else scope) is None
        left_out = (old.rstrip("/") for old, new in rename.items() if new is None)
        return any(f"{name}/".startswith(f"{old}/") for old in left_out)

    def _check_is_left_out(self, problem: str, scope: str) -> None:
        if not self._leaves_out(scope):
            is_known = self._is_built_in or not scope.startswith("model/")
            self._refuse(
                f"{problem}. The weights for those have the same shape, and would be misread",
                f"To start them anew, set init.rename={{{scope if is_known else 'SCOPE'}: null}} "
                "and init.partial=true.",
            )

    def _refuse(self, problem: str, fix: str = "") -> NoReturn:
        if self._is_own:
            raise ConfigError(f"The run's data has changed since it was trained: {problem}.")
        raise ConfigError(
            f"The data does not fit init.checkpoint: {problem}. "
            f"{fix or 'Train without init.checkpoint.'}"
        )


def _column_misfits(old: ColumnFeatures, cells: Cells, train: np.ndarray) -> Iterator[str]:
    inputs, source = {folded(x.name): x for x in kinds.inputs(cells)}, cells.table.source
    own = {folded(column.name): column for column in old.columns}
    if absent := [column.name for name, column in own.items() if name not in inputs]:
        yield f"the saved model needs {absent!r:.200}, which are not among the inputs in {source}"
    for key, kind in (("categorical", "categories"), ("numeric", "numbers")):
        for name in map(folded, getattr(cells.config, key)):
            if name in own and own[name].kind != kind:
                yield f"data.{key} lists {own[name].name!r}, which was read as {own[name].kind}"
    yield from _new_columns(old, cells, train)


def _new_columns(old: ColumnFeatures, cells: Cells, train: np.ndarray) -> Iterator[str]:
    unused = set(map(folded, old.unused)) - set(map(folded, cells.config.numeric))
    known = unused | {folded(column.name) for column in old.columns}
    others = [column for column in kinds.inputs(cells) if folded(column.name) not in known]
    if added := [name for name, x in old.encodings(cells, train, others).items() if x]:
        yield f"the saved model has no input for {added!r:.200}, which data.ignore does not list"


def _width(features: Features) -> int:
    return math.prod(getattr(features, "expanded_shape", features.shape))


def _embedded(features: Features) -> list[Any]:
    return [column for column in getattr(features, "columns", ()) if getattr(column, "slots", 0)]


def _is_unencoded(target: Target) -> bool:
    if isinstance(target, Quantity):
        return (target.mean, target.scale) == (0, 1)
    return isinstance(target, Numbered) or target.names == list(map(str, range(target.outputs)))
