"""Rows of totals are found by their numbers, and rows of data are not."""

import numpy as np
import pytest

from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading import delimited, totals
from jaxvars._tables.reading.cells import Cells

X = np.random.default_rng(0).uniform([1, 10], [9, 20], (40, 2)).round(1)
DATA = [(f"shop{i % 4}", *row) for i, row in enumerate(X)]
TOTAL, MEAN = ("Razem", *X.sum(0).round(1)), ("Průměr", *X.mean(0).round(2))
GROUPS = np.split(X, [3, 4, 15, 17, 30])


def found(rows, sep=",", mark="."):
    lines = [[f"c{i}" for i in range(len(rows[0]))], *rows]
    text = "\n".join(sep.join(map(str, line)).replace(".", mark) for line in lines)
    table = delimited.read("rows", text, DataConfig(), ["c0"])
    return np.flatnonzero(totals.find_totals(Cells(table, DataConfig()))).tolist()


def grouped(*, above=False):
    rows = []
    for number, group in enumerate(GROUPS):
        parts = [[(f"g{number}", *row) for row in group], [("Suma", *group.sum(0).round(1))]]
        rows += parts[above] + parts[not above]
    return rows


@pytest.mark.parametrize(
    "rows",
    [
        [*DATA, TOTAL],
        [TOTAL, *DATA],
        [*DATA[:17], TOTAL, *DATA[17:]],
        [*DATA, TOTAL, MEAN],
        [*DATA, MEAN, TOTAL],
        [MEAN, TOTAL, *DATA],
        [*DATA, MEAN],
        sorted([*DATA, TOTAL, MEAN], key=lambda row: row[2] % 1),
        grouped(),
        [*grouped(), TOTAL, MEAN],
        [TOTAL, *grouped()],
        [TOTAL, *grouped(above=True)],
        [row[:2] for row in [*DATA, TOTAL]],
        [(*row, 2024, number) for number, row in enumerate([*DATA, TOTAL])],
        [*DATA, ("Razem", TOTAL[1], MEAN[2])],
        [(name, round(x * 10.13), round(y * 10.13)) for name, x, y in [*DATA, TOTAL]],
    ],
    ids=range(16),
)
def test_totals_subtotals_and_means_are_found_wherever_they_are(rows):
    expected = [i for i, row in enumerate(rows) if row[0] in ("Razem", "Průměr", "Suma")]
    assert found(rows) == found(rows, ";", ",") == expected


@pytest.mark.parametrize(
    "footer",
    ["size sum mean", "min max sum mean", "max sum", "sum mean max", "size mean std min median"],
)
@pytest.mark.parametrize("has_captions", [True, False])
def test_a_footer_is_left_out_whole(footer, has_captions):
    names = footer.split()
    rows = [(x.title(), *np.apply_along_axis(getattr(np, x), 0, X).round(2)) for x in names]
    rows = [row[not (has_captions or "sum" not in names) :] for row in [*DATA, *rows]]
    assert found(rows) == list(range(40, 40 + len(names)))


def test_data_beside_a_total_is_no_footer():
    late = [("shop1", 3.3, 17.1), ("shop2", 8.2, 12.4)]
    assert found([*DATA, *late, TOTAL]) == [42]
    assert found([*DATA, TOTAL, *late]) == [40]
    assert found([*DATA, ("shop0", 0, 0), ("shop1", 0, 0), TOTAL]) == [42]


def test_a_total_needs_no_caption_and_a_small_one_is_known_by_its_caption():
    assert found([row[1:] for row in [*DATA, TOTAL]]) == [40]
    small = [("a", 1), ("b", 2), ("c", 1)]
    assert (found([*small, ("d", 4)]), found([*small, ("Total 2024", 4)])) == ([], [3])


_N = np.arange(1, 31)


@pytest.mark.parametrize(
    "columns",
    [
        [_N, 2 * _N, 0.37 * _N],
        [_N[:3], 2 * _N[:3]],
        [_N[:9], _N[:9] * 1.8 + 32],
        [_N, 2**_N // 2],
        [[1, 1, 2, 3, 5, 8, 13, 21]],
        [0 * _N, _N % 2],
        [_N % 3 + 1, _N % 6 + 1],
        [[*X[:, 0], X[:, 0].mean()], [*X[:, 1], 11.5], [*"ab" * 20, "rare"]],
    ],
    ids=["lines", "1 2 3", "degrees", "powers", "Fibonacci", "zeros", "cycles", "a gap filled in"],
)
def test_a_pattern_in_the_data_is_no_total(columns):
    assert found(list(zip(*columns, strict=True))) == []


def test_small_integers_are_not_dropped_by_chance():
    random = np.random.default_rng(0)
    for _ in range(80):
        shape = random.choice([3, 4, 6, 12, 50]), random.integers(1, 4)
        assert found(random.integers(random.choice([-3, 0, 1]), 6, shape).tolist()) == []


def test_the_work_grows_with_the_rows(monkeypatch):
    chances, looked_at = totals.Measured.chances, []
    monkeypatch.setattr(
        totals.Measured, "chances", lambda x, y: looked_at.append(len(x.values)) or chances(x, y)
    )
    work = []
    for groups in (20, 200):
        looked_at.clear()
        x = np.random.default_rng(0).uniform(1, 99, (groups, 4, 2)).round(2)
        rows = np.concat([x, x.sum(1, keepdims=True).round(2)], 1).reshape(-1, 2)
        assert found(rows.tolist()) == list(range(4, 5 * groups, 5))
        work.append(sum(looked_at))
    assert work[1] < 12 * work[0]


@pytest.mark.parametrize("terms", [(12, 24, 36), (1, 2, 3)])
def test_rows_that_add_up_by_design_are_data(terms):
    assert found([(price, n, round(price * n, 1)) for price in X[:, 1] for n in terms]) == []


def test_a_total_is_found_beside_many_columns_that_it_does_not_sum():
    rates = np.random.default_rng(1).normal(10, 2, (41, 6)).round(2)
    assert found([(*row[:2], *own) for row, own in zip([*DATA, TOTAL], rates, strict=True)]) == [40]


def test_a_captioned_total_that_is_out_of_date_is_refused_but_a_name_is_not():
    def kept(last):
        text = "\n".join(",".join(map(str, row)) for row in [("a", "b", "c"), *DATA, last])
        table = delimited.read("rows", text, DataConfig(), ["a"])
        return len(totals.without_totals(Cells(table, DataConfig())))

    assert kept(("Total Recall", 3.3, 12.1)) == 41
    with pytest.raises(ValueError, match="row of totals, by its caption"):
        kept(("Total sales", TOTAL[1] + 9, TOTAL[2] + 17))
