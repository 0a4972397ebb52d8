"""Finding the rows that sum or average other rows, by their numbers.

Any row may equal a sum by chance, so each match is weighed. Its *chance* is how often a row of data
would match as well: the product of the rarities of its matching cells, times the number of places
that were tried. A caption, or a gap where the data has none, lowers it. Only an unlikely match
counts.
"""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from jaxvars._support.console import note
from jaxvars._support.reported import ConfigError
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.chances import FOOTER, Measured, measured
from jaxvars._tables.reading.table import Table, folded

#: A row is left out if the chance of its match is below this.
_UNLIKELY = 1e-4
#: A doubtful subtotal is judged with so many later ones, if each comes within so many rows.
_LINKS, _REACH = 5, 256
#: A total of subtotals is looked for over the whole table, and over up to so many of them.
_GROUPS = 64
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt")


def without_totals(cells: Cells) -> Table:
    """The table without its rows of totals, subtotals and averages."""
    table = cells.table
    if (found := find_totals(cells)).any():
        places = ", ".join(map(str, table.places[found][:10])) + ", ..." * int(found.sum() > 10)
        note(
            f"{table.source}: left out {found.sum()} row(s) that hold sums, means or other "
            f"statistics of the rest, at {table.unit} {places}."
        )
        table = table.rows(~found)
    for column in table.columns:
        last = column.codes[-1]
        caption = folded(str(column.values[last]))
        # "Total Recall" is a name, unless its numbers dwarf the others.
        is_total = _TOTAL.fullmatch(caption) or (
            _TOTAL.fullmatch(caption.partition(" ")[0])
            and not found[-1]
            and _dwarfs_the_rest(cells)
        )
        if is_total and (column.codes == last).sum() == 1:
            raise ConfigError(
                f"{table.source}, {table.unit} {table.places[-1]}: this is a row of totals, by its "
                "caption, but the rows do not add up to it. Remove it."
            )
    return table


def _dwarfs_the_rest(cells: Cells) -> bool:
    """Whether the last row is about as large as all others together, in most columns."""
    if (rows := measured(cells)) is None:
        return False
    sums = np.abs(rows.values[:-1].sum(0))
    return bool((np.abs(np.abs(rows.values[-1]) - sums) < 0.1 * sums).mean() >= 0.5)


def find_totals(cells: Cells) -> np.ndarray:
    """A mask of the rows that sum or average others."""
    found = np.zeros(len(cells.table), bool)
    if len(found) < 3 or (rows := measured(cells)) is None:
        return found
    # The sums of a footer may show only once the subtotals above it are gone.
    for search in (_in_footer, _below_groups, _above_groups, _in_footer, _among_the_rest):
        if len(rest := np.flatnonzero(~found)) >= 3:
            found[rest[search(rows.at(rest))]] = True
    return found


class _Scan:
    """Goes down some rows, from one group of data and the rows that sum it up to the next."""

    def __init__(self, rows: Measured) -> None:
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
        return [] if self._is_by_design(found) else found

    def _is_by_design(self, found: list[int]) -> bool:
        """Whether these are data that add up, as the rows for 12, 24 and 36 months of a loan do.

        Their groups are tiny, and unlike subtotals they keep coming to the same number.
        """
        if len(found) < 4 or np.diff(found).max() > 4 or (self._rows.oddity[found] < 1).any():
            return False
        own, before = self._rows.values[found], self._rows.values[np.array(found) - 1]
        recurs = [2 * len(np.unique(column)) <= len(found) for column in own.T]
        return bool(((own != before).all(0) & recurs).any())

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


def _in_footer(rows: Measured) -> list[int]:
    """A total or an average near the end, with the rows beside it, such as a count or a maximum."""
    count = len(rows.values)
    cuts = range(max(3, count - FOOTER), count)
    if not cuts or (anchor := _footer_anchor(rows, cuts)) is None:
        return []
    cut, row = anchor
    tail = rows.at(slice(cuts[0], None))
    chances = np.ones((2, count))  # Of being a sum or a mean, and of being any other statistic.
    for end in range(cuts[0], cut + 1):
        above, below = rows.at(slice(end)), tail.at(slice(end - cuts[0], None))
        own = np.min(below.chances(above.terms().sum(0)), 0), below.chances_as_statistics(above)
        chances[:, end:] = np.minimum(chances[:, end:], own)
    best = chances.min(0)
    # The total leaves out the rows after `cut`. That alone is no proof, as it may be out of date.
    found = [x for x in range(cut, row) if best[x] < 0.02 or rows.oddity[x] < 1] + [row]
    # Above the cut, a row that looks like data needs a far better match.
    is_sure = chances[1] < np.where(rows.oddity < 1, _UNLIKELY, _UNLIKELY / 1000)
    found += itertools.takewhile(lambda x: is_sure[x], range(cut - 1, 0, -1))
    found += itertools.takewhile(lambda x: best[x] < 0.02, range(row + 1, count))
    # Totals and averages alone are left to the scan, which finds subtotals by them.
    return found if cut < row or (chances[0, found] >= 0.02).any() else []


def _footer_anchor(rows: Measured, cuts: range) -> tuple[int, int] | None:
    """A cut, and a row after it that surely sums, or else averages, all rows above that cut."""
    tail = rows.at(slice(cuts[0], None))
    terms = tail.terms()
    groups = rows.at(slice(cuts[0])).terms().sum(0) + np.cumsum(terms, 0) - terms
    as_sum, as_mean = tail.chances(groups[:, None])  # Each is `[cuts, rows]`.
    is_below = np.triu(np.ones(as_sum.shape, bool))
    # A row of data is often near the mean, so only one that looks unlike the others counts.
    for kind, counts in ((as_sum, is_below), (as_mean, is_below & (tail.oddity < 1))):
        chances = np.where(counts, kind, np.inf) * is_below.sum()
        if (best := chances.min()) < _UNLIKELY:
            row = chances.min(0).argmin()
            # Small rows of data hardly move a sum, and the last cut that fits keeps them.
            cut = np.flatnonzero(chances[:, row] <= 100 * best)[-1]
            return cuts[cut], cuts[row]
    return None


def _below_groups(rows: Measured) -> list[int]:
    # A grand total and an average at the top belong to no group.
    is_topped = rows.oddity[0] < 1 or (np.abs(rows.values).argmax(0) < 2).mean() >= 0.5
    for start in (0, 1, 2) if is_topped else (0,):
        if found := _Scan(rows).found(start):
            return found
    return []


def _above_groups(rows: Measured) -> list[int]:
    return [len(rows.values) - 1 - row for row in _below_groups(rows.at(slice(None, None, -1)))]


def _among_the_rest(rows: Measured) -> list[int]:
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
