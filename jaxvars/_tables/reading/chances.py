"""How often a row of data would match the sums or the means of other rows by chance."""

import re
from typing import NamedTuple

import numpy as np

from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.table import Column, folded

#: So many columns show a total as well as any more would.
_COLUMNS = 12
#: A footer has at most so many rows.
FOOTER = 12
_CAPTION = re.compile(
    r"\b((sub|grand)?tota+l\w{0,2}|sum|summe|gesamt\w*|average|avg|mean|all|overall)\b|[合总總小][计計]",
    re.I,
)
#: The captions of a footer's other rows. Each may also be a name, so it counts only near the end.
_STATISTIC = re.compile(r"(count|m(in|ax)(imum)?|median|std|st\w* ?dev\w*|var(iance)?)[.:]?", re.I)


class Measured(NamedTuple):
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

    def at(self, index: np.ndarray | slice) -> "Measured":
        return Measured(*(x[index] for x in self[:-1]), self.steps)  # type: ignore[call-arg]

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
        is_enough = (3 * matches >= columns) | (self.oddity < 1)
        as_sum = np.where(is_sum.any(-1) & is_enough, as_sum, np.inf)
        as_mean = np.where(is_mean, of_mean, 1).prod(-1)
        is_whole = is_mean.sum(-1) >= np.maximum(1, columns - ((self.oddity < 1) & (columns > 2)))
        return as_sum * self.oddity, np.where(is_whole, as_mean * self.oddity, np.inf)

    def chances_as_statistics(self, group: "Measured") -> np.ndarray:
        """For each row, the chance of its match with the counts, the maxima or such of `group`."""
        columns = (x[there] for x, there in zip(group.values.T, group.filled.T, strict=True))
        wanted = np.stack(list(map(_statistics, columns)), 1)[:, None]
        matches, chances = self._match(wanted, 0, 2e-7 * np.abs(wanted), self.filled)
        misses = self.filled.sum(-1) - matches.sum(-1)
        chances = np.where(matches, chances, 1).prod(-1) * 4.0**misses * self.oddity
        return np.where(matches.sum(-1) > misses, chances, np.inf).min(0)

    def _match(
        self, wanted: np.ndarray, rounding: np.ndarray | int, noise: np.ndarray, telling: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        off = np.abs(self.values - wanted)
        matches = telling & (off <= np.maximum(rounding, self.digits * 0.501 + noise))
        width = np.maximum(2 * (off + noise) / self.steps, 0) + np.minimum(
            self.digits / self.steps, 1
        )
        return matches, np.minimum(self.rarity * width, 1)


def _statistics(x: np.ndarray) -> np.ndarray:
    """What a footer may say of a column, besides its sum and its mean."""
    if len(x) < 2:
        return np.full(11, np.nan)
    spreads = [x.var(), x.var(ddof=1)]
    quartiles = np.quantile(x, [0, 0.25, 0.5, 0.75, 1])
    return np.array([len(x), np.ptp(x), *quartiles, *spreads, *np.sqrt(spreads)])


def measured(cells: Cells) -> Measured | None:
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
    return Measured(np.nan_to_num(values), filled, digits, rarity, oddity, texts_by_row, steps)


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
        for value in column.codes[-FOOTER:].tolist():
            if counts[value] == 1 and _STATISTIC.fullmatch(str(column.values[value]).strip()):
                factors[value] = 1e-4
        oddity = np.minimum(oddity, factors[column.codes])
    return oddity
