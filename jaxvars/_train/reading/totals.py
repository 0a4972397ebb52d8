"""Finding the rows that sum or average other rows, by their numbers.

Any row may equal a sum by chance, so each match is weighed. Its *chance* is how often a row of data
would match as well: the product of the rarities of its matching cells, times the number of places
that were tried. A caption, or a gap where the data has none, lowers it. Only an unlikely match
counts.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxvars._train.reading.cells import Cells
from jaxvars._train.reading.table import Column, Table, folded
from jaxvars._train.support.console import note
from jaxvars._train.support.errors import ConfigError

#: A row is left out if the chance of its match is below this.
_UNLIKELY = 1e-4
#: So many columns show a total as well as any more would.
_COLUMNS = 12
#: A doubtful subtotal is judged with so many later ones, if each comes within so many rows.
_LINKS, _REACH = 5, 256
#: A total of subtotals is looked for over the whole table, and over up to so many of them.
_GROUPS = 64
_CAPTION = re.compile(
    r"\b((sub|grand)?tota+l\w{0,2}|sum|summe|gesamt\w*|average|avg|mean|all|overall)\b|[合总總小][计計]",
    re.I,
)
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt")


def without_totals(cells: Cells) -> Table:
    """The table without its rows of totals, subtotals and averages."""
    table = cells.table
    if (found := find_totals(cells)).any():
        places = ", ".join(map(str, table.places[found][:10])) + ", ..." * int(found.sum() > 10)
        note(
            f"{table.source}: left out {found.sum()} row(s) that hold the sums or the means of "
            f"others, at {table.unit} {places}."
        )
        table = table.rows(~found)
    for column in table.columns:
        last = column.codes[-1]
        if _TOTAL.fullmatch(folded(str(column.values[last]))) and (column.codes == last).sum() == 1:
            raise ConfigError(
                f"{table.source}, {table.unit} {table.places[-1]}: this is a row of totals, by its "
                "caption, but the rows do not add up to it. Remove it."
            )
    return table


def find_totals(cells: Cells) -> np.ndarray:
    """A mask of the rows that sum or average others."""
    found = np.zeros(len(cells.table), bool)
    if len(found) < 3 or (rows := _measured(cells)) is None:
        return found
    for search in (_below_groups, _above_groups, _among_the_rest):
        if len(rest := np.flatnonzero(~found)) >= 3:
            found[rest[search(rows.at(rest))]] = True
    return found


class _Rows(NamedTuple):
    #: `[rows, columns]`, with 0 where there is no number.
    values: np.ndarray
    filled: np.ndarray
    #: The place value of each cell's last digit.
    digits: np.ndarray
    #: The chance that a row of data has each cell's value.
    rarity: np.ndarray
    #: For each row, 1 if it looks like the others, and otherwise the chance of looking as it does.
    oddity: np.ndarray
    #: `[rows, columns]`, with a number for each text that recurs, and otherwise -1.
    texts: np.ndarray
    #: For each column, the place value of the last digit of nearly all its cells.
    steps: np.ndarray

    def at(self, index: np.ndarray | slice) -> "_Rows":
        return _Rows(*(x[index] for x in self[:-1]), self.steps)  # type: ignore[call-arg]

    def terms(self) -> np.ndarray:
        """What each row adds to a group: its values, their sizes, and which are there and not 0."""
        return np.stack([self.values, np.abs(self.values), self.filled, self.values != 0], 1)

    def chances(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the chance of its match with its group's sums, and with its means.

        `groups` has the summed `terms` of each row's group. A row that does not match gets `inf`.
        """
        sums, sizes, counts, nonzero = np.moveaxis(groups, -2, 0)
        # A zero, or a copy of the only number above it, sums nothing.
        telling = self.filled & (nonzero >= 2) & (self.values != 0)
        # The terms may have been rounded after they were summed, or be float32.
        rounding = np.minimum(self.steps * np.sqrt(counts) * 0.75, 0.02 * sizes) + 2e-7 * sizes
        is_sum, of_sum = self._match(sums, rounding, 2e-7 * sizes, telling)
        counts = np.maximum(counts, 1)
        is_mean, of_mean = self._match(sums / counts, 0, 2e-7 * sizes / counts, telling)

        columns, matches = telling.sum(-1), (is_sum | is_mean).sum(-1)
        # A row of totals may average its rates, and go on with a column of years or of numbers.
        as_sum = np.where(is_sum, of_sum, 1).prod(-1) * 2.0 ** (columns - is_sum.sum(-1))
        as_sum = np.where(is_sum.any(-1) & (3 * matches >= columns), as_sum, np.inf)
        as_mean = np.where(is_mean, of_mean, 1).prod(-1)
        is_whole = is_mean.sum(-1) >= np.maximum(1, columns - ((self.oddity < 1) & (columns > 2)))
        return as_sum * self.oddity, np.where(is_whole, as_mean * self.oddity, np.inf)

    def _match(
        self, wanted: np.ndarray, rounding: np.ndarray | int, noise: np.ndarray, telling: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        off = np.abs(self.values - wanted)
        matches = telling & (off <= np.maximum(rounding, self.digits * 0.501 + noise))
        width = np.maximum(2 * (off + noise) / self.steps, 0) + np.minimum(
            self.digits / self.steps, 1
        )
        return matches, np.minimum(self.rarity * width, 1)


def _measured(cells: Cells) -> _Rows | None:
    table = cells.table
    left_out = set(map(folded, cells.config.categorical))
    numeric = [x for x in table.columns if folded(x.name) not in left_out and cells.is_numeric(x)]
    chosen: list[tuple[np.ndarray, ...]] = []
    for column in sorted(numeric, key=lambda x: -len(x.values))[: 2 * _COLUMNS]:
        distinct = cells.likely_numbers(column)
        distinct = np.where(np.abs(distinct) < 1e38, distinct, np.nan)
        x = distinct[column.codes]
        is_copy = any(_are_proportional(x, other) for other, _ in chosen)
        if len(chosen) < _COLUMNS and not (np.isnan(x).all() or is_copy or _is_geometric(distinct)):
            chosen.append((x, _last_digits(distinct)[column.codes]))
    if not chosen:
        return None
    values, digits = (np.stack(part, 1) for part in zip(*chosen, strict=True))
    filled = ~np.isnan(values)
    steps = np.nanquantile(np.where(filled, digits, np.nan), 0.3, 0, method="higher")
    rarity = np.stack(list(map(_rarities, values.T, digits.T, steps)), 1)
    others = [column for column in table.columns if not cells.is_numeric(column)][:_COLUMNS]
    texts = [np.where(np.bincount(x.codes)[x.codes] > 1, x.codes, -1) for x in others]
    texts_by_row = np.array(texts, int).reshape(-1, len(table)).T
    oddity = _oddity(cells, numeric)
    return _Rows(np.nan_to_num(values), filled, digits, rarity, oddity, texts_by_row, steps)


def _are_proportional(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether one column is the other in another unit, and so is no second witness."""
    a, b = (x[:: -(-len(x) // 200)] for x in (a, b))
    with np.errstate(all="ignore"):
        for ratios in (a / b, np.diff(a) / np.diff(b)):  # The unit may have another zero.
            ratios = ratios[np.isfinite(ratios) & (ratios != 0)]
            if len(ratios) > 2 and np.isclose(ratios, np.median(ratios), 0.01, 0).mean() > 0.8:
                return True
    return False


def _is_geometric(distinct: np.ndarray) -> bool:
    """Whether the values are like 1, 2, 4, 8 or Fibonacci's, each near a sum of smaller ones."""
    sizes = np.unique(np.abs(distinct[np.abs(distinct) > 0]))
    if len(ratios := sizes[1:] / sizes[:-1]) < 5 or (usual := np.median(ratios)) < 1.55:
        return False
    return bool(np.isclose(ratios, usual, 0.1).mean() > 0.6)


def _last_digits(x: np.ndarray) -> np.ndarray:
    digits = np.maximum(1e-7 * np.nan_to_num(np.abs(x)), 1e-30)
    for places in range(8, -1, -1):
        is_round = np.isclose(x, np.round(x, places), 1e-13, 0)
        digits = np.where(is_round, 10.0**-places, digits)
    return digits


def _rarities(x: np.ndarray, digits: np.ndarray, step: float) -> np.ndarray:
    """The density of the other values around each, times the `step` between possible values."""
    ordered = np.sort(x[~np.isnan(x)])
    count, x = len(ordered), np.nan_to_num(x)
    finer = np.maximum(step / digits, 1)
    if len(gaps := np.diff(np.unique(ordered))) > 2:
        # Values on a grid, such as 0.125, 0.25 and so on, have more digits than they have choices.
        usual = np.median(gaps)
        step = max(step, usual) if np.isclose(gaps, usual, 0.01, step / 2).mean() > 0.6 else step
    first, last = np.searchsorted(ordered, x), np.searchsorted(ordered, x, "right")
    padded = np.pad(ordered, 3, constant_values=(-np.inf, np.inf))
    nearby = np.abs(padded[first[:, None] + np.arange(6)] - x[:, None])
    # The nearest is the value itself, and the next may be near by luck.
    rank = np.where((last == count) | (count < 8), 1, 2)
    reach = np.sort(nearby, 1)[np.arange(len(x)), rank]
    # A value that recurs, such as a mean that fills gaps, is no rarer for its further digits.
    return np.maximum(rank * step / (2 * reach + step), (last - first - 1) * finer) / count


def _oddity(cells: Cells, numeric: list[Column]) -> np.ndarray:
    """How rare it is to have a gap, a caption or a value of its own where each row has."""
    rows, are_numeric = len(cells.table), {column.name for column in numeric}
    oddity = np.ones(rows)
    for column in cells.table.columns:
        counts = np.bincount(column.codes, minlength=len(column.values))
        if column.name in are_numeric:
            is_text = odd = np.isnan(cells.parsed(column))
        else:
            is_text = np.ones(len(counts), bool)
            odd = cells.missing(column) | (counts == 1)
            odd = odd if 3 * counts[odd].sum() <= rows else cells.missing(column)
        factors = np.where(odd & (2 * counts[odd].sum() <= rows), counts[odd].sum() / rows, 1.0)
        for value in np.flatnonzero(is_text & (2 * counts <= rows)).tolist():
            if len(text := str(column.values[value])) < 40 and _CAPTION.search(text):
                factors[value] = 1e-3
        oddity = np.minimum(oddity, factors[column.codes])
    return oddity


class _Scan:
    """Goes down some rows, from one group of data and the rows that sum it up to the next."""

    def __init__(self, rows: _Rows) -> None:
        self._rows, self._count = rows, len(rows.values)
        #: The rows that look like the first summary that was found, and unlike the data.
        self._alike: np.ndarray | None = None
        self._looks_differ = False

    def found(self, start: int) -> list[int]:
        rows, found = self._rows, list[int]()
        above = [np.zeros((4, len(rows.steps)))]  # The summed terms of the data above each group.
        while (row := self._next_summary(start, above[-1])) is not None:
            if self._alike is None:
                self._alike = self._like(row, start)
                self._looks_differ = bool(self._alike.sum() > 1)
            above.append(above[-1] + rows.at(slice(start, row)).terms().sum(0))
            groups = above[-1] - np.array([above[0], *above[-_GROUPS:-1]])
            found.append(row)
            while (row := row + 1) < self._count and self._follows(row, groups):
                found.append(row)
            start = row
        return found

    def _like(self, row: int, start: int) -> np.ndarray:
        texts, oddity = self._rows.texts, self._rows.oddity
        is_caption = (texts[row] >= 0) & (texts[start:row] != texts[row]).all(0)
        return (texts == texts[row])[:, is_caption].any(1) | ((oddity < 1) & (oddity[row] < 1))

    def _chances(self, row: int, groups: np.ndarray) -> np.ndarray:
        """Those of one row's best match with the sums, and with the means, of any of `groups`."""
        if row == self._count:
            return np.ones(2)
        return np.min(self._rows.at(slice(row, row + 1)).chances(groups), 1)

    def _follows(self, row: int, groups: np.ndarray) -> bool:
        """Whether the row below a summary is one too, such as an average or a grand total."""
        assert self._alike is not None
        is_expected = self._alike[row] or self._rows.oddity[row] < 1 or row == self._count - 1
        return bool(self._chances(row, groups).min() < (0.02 if is_expected else _UNLIKELY / 100))

    def _next_summary(self, start: int, above: np.ndarray) -> int | None:
        rows, alike = self._rows, self._alike
        if alike is not None and alike[start + 1 : start + 2].any():
            one, next_one = rows.values[start : start + 2]
            if (
                next_one.any()
                and not alike[start]
                and (one == next_one)[rows.filled[start + 1]].all()
            ):
                return start + 1  # The subtotal of a single row.
        for row, chance, is_mean, group in self._matches(start, self._count):
            is_last, size = row == self._count - 1, row - start
            if alike is not None and alike[row] and not is_mean:
                return row
            if alike is not None and (alike[row] or not self._looks_differ):
                chance *= 0.01 if alike[row] else 0.1
            elif is_last:  # That is where a total is expected.
                chance *= (0.1 if size > 3 else 1) / size
            else:
                chance *= self._count / size
            if chance > 1:
                continue
            sum_below, mean_below = self._chances(row + 1, np.stack([group, above + group]))
            # A row of data is often near the mean, or was filled in with it.
            is_plain = rows.oddity[row] == 1 and not (is_last and len(rows.steps) > 1)
            if is_mean and is_plain and sum_below > _UNLIKELY:
                continue
            beside = min(1, 4 * sum_below, 4 * mean_below)
            if chance * beside < _UNLIKELY or chance * self._chance_of_chain(row) < _UNLIKELY:
                return row
        return None

    def _chance_of_chain(self, row: int) -> float:
        """The chance of the subtotals that follow, if `row` is one."""
        total = 1.0
        for _ in range(_LINKS):
            matches = self._matches(row + 1, min(self._count, row + _REACH))
            if (link := next((x for x in matches if x[1] < 0.25 and not x[2]), None)) is None:
                break
            row, total = link[0], total * 4 * link[1]
        return total

    def _matches(self, start: int, stop: int) -> Iterator[tuple[int, float, bool, np.ndarray]]:
        """Each row that matches all from `start` to it: with the chance, the kind and the group."""
        total, first, size = np.zeros((4, len(self._rows.steps))), start, 32
        while first < stop:  # In growing windows, so that a near match costs little.
            window = self._rows.at(slice(first, min(first + size, stop)))
            terms = window.terms()
            groups = total + np.cumsum(terms, 0) - terms
            as_sum, as_mean = window.chances(groups)
            chances = np.minimum(as_sum, as_mean) * (first - start + np.arange(len(terms)) + 1e-9)
            for i in np.flatnonzero(chances < np.inf):
                yield first + int(i), float(chances[i]), bool(np.isinf(as_sum[i])), groups[i]
            total, first, size = groups[-1] + terms[-1], first + size, min(2 * size, 2**14)


def _below_groups(rows: _Rows) -> list[int]:
    # A grand total and an average at the top belong to no group.
    is_topped = rows.oddity[0] < 1 or (np.abs(rows.values).argmax(0) < 2).mean() >= 0.5
    for start in (0, 1, 2) if is_topped else (0,):
        if found := _Scan(rows).found(start):
            return found
    return []


def _above_groups(rows: _Rows) -> list[int]:
    return [len(rows.values) - 1 - row for row in _below_groups(rows.at(slice(None, None, -1)))]


def _among_the_rest(rows: _Rows) -> list[int]:
    """A total and an average of all other rows, wherever sorting has put them."""
    count = len(rows.values)
    parts = [slice(first, first + 2**14) for first in range(0, count, 2**14)]
    whole = np.sum([rows.at(part).terms().sum(0) for part in parts], 0)

    def chances(group: np.ndarray) -> np.ndarray:
        return np.concat([rows.at(x).chances(group - rows.at(x).terms()) for x in parts], 1)

    def without(row: np.intp) -> np.ndarray:
        return whole - rows.at(slice(row, row + 1)).terms()[0]

    as_sum, as_mean = chances(whole) * count
    if as_sum.min() < _UNLIKELY:
        return [int(as_sum.argmin())]
    # With a total and an average, n rows sum to 2n - 3 times the average.
    expected = whole[0] / np.maximum(2 * whole[2] - 3, 1)
    mean = (np.abs(rows.values - expected) / (whole[1] + rows.steps)).sum(1).argmin()
    total = (beside_mean := chances(without(mean))[0] * count).argmin()
    if beside_mean[total] < _UNLIKELY and chances(without(total))[1, mean] < 0.1:
        return [int(total), int(mean)]
    as_mean = np.where(rows.oddity < 1, as_mean, np.inf)
    return [int(as_mean.argmin())] if as_mean.min() < _UNLIKELY else []
