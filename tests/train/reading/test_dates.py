"""A date is the same in any spelling, and a doubtful order of day and month is never guessed."""

import numpy as np
import pandas as pd
import pytest

from jaxvars._support.reported import ConfigError
from jaxvars._tables.keys import DataConfig
from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.dates import are_dates, read_dates
from jaxvars._tables.reading.table import Column, Table

TIMES = pd.date_range("2021-01-02 03:04:05", periods=60, freq="31h")


def column_of(texts, **options):
    column = Column.of("day", list(texts))
    return Cells(Table("rows", [column], np.arange(len(texts)) + 1), DataConfig(**options)), column


@pytest.mark.parametrize(
    ("spelling", "unit"),
    [
        *((x, "D") for x in "%Y-%m-%d %Y/%m/%d %d/%m/%Y %m/%d/%Y %d.%m.%y %m/%d/%y".split()),
        *((x, "D") for x in ("%Y%m%d", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y", "%Y年%m月%d日")),
        ("%d/%m/%Y %H:%M", "m"),
        ("%m/%d/%Y %I:%M:%S %p", "s"),
        ("%Y-%m-%dT%H:%M:%SZ", "s"),
        ("%a, %d %b %Y %H:%M:%S -0800 (PST)", "s"),
        ("%Y-%m-%d %H:%M:%S +0100 CET", "s"),
        ("%a %b %d %H:%M:%S +0200 %Y", "s"),
        ("%a %b %d %H:%M:%S PDT %Y", "s"),
        ("%a %b %d %Y %H:%M:%S GMT+0100 (Central European Standard Time)", "s"),
        ("%d/%b/%Y:%H:%M:%S -0700", "s"),
        ("%Y-%m-%d %H-%M-%S", "s"),
        ("%Y%m%d%H%M%S", "s"),
        *((x, "m") for x in ("%Y-%m-%d %H:%M GMT+2", "%H:%M %d-%b-%Y", "%d.%m.%Y %H.%M")),
        ("%Y%m%d%H%M", "m"),
        ("%m/%d/%Y %I%p -05:00", "h"),
        *((x, "M") for x in ("%b-%y", "%B %Y", "%Y-%m", "%m/%Y")),
        ("%Y-%m-%d %H:%M:%S.%f+02:00", "s"),
    ],
)
def test_every_spelling_gives_the_same_times(spelling, unit):
    cells, column = column_of([time.strftime(spelling) for time in TIMES])
    assert are_dates(cells, column)
    expected = TIMES.to_numpy().astype(f"M8[{unit}]")
    np.testing.assert_array_equal(read_dates(cells, column).times, expected)


@pytest.mark.parametrize(
    "texts",
    [
        "May June April",
        "3/4 1/2 5/8",
        "1999 2004 2020",
        "10-20 20-30",
        "1.2.10 1.3.11",
        "12:30 13:10 14:00 15:05 16:45 17:20 25:30 31:02",
        "2010-11 2011-12 2012-13 2013-14",
    ],
)
def test_what_only_resembles_dates_is_none(texts):
    assert not are_dates(*column_of(texts.split()))


def test_a_doubtful_order_is_settled_by_a_key_or_by_training():
    texts = ["01/02/2021", "03/02/2021"]
    with pytest.raises(ConfigError, match=r"column 'day'.*date_order=dmy or data.date_order=mdy"):
        read_dates(*column_of(texts))
    given = read_dates(*column_of(texts, date_order="mdy"), "dmy").times
    assert given.astype("M8[D]").astype(str).tolist() == ["2021-01-02", "2021-03-02"]
    usual = read_dates(*column_of(texts), "dmy").times
    assert usual.astype("M8[D]").astype(str).tolist() == ["2021-02-01", "2021-02-03"]


def test_dates_in_two_orders_are_refused():
    with pytest.raises(ConfigError, match=r"row 3: '01/15/2021'.*one order"):
        read_dates(*column_of(["13/01/2021", "14/01/2021", "01/15/2021"]))


def test_a_word_among_dates_counts_as_missing_and_a_mistake_is_refused(capsys):
    texts = ["2021-01-01", "", "unknown", "0000-00-00", "2021-03-01", "2021-03-02"]
    assert np.isnat(read_dates(*column_of(texts)).times).nonzero()[0].tolist() == [1, 2, 3]
    assert "row 3 (and 1 more): 'unknown' in column 'day' is not a date" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="row 7: '2021-02-30' in column 'day' is not a date"):
        read_dates(*column_of([*texts, "2021-02-30"]))


@pytest.mark.parametrize("spelling", ["%d-%b-%y", "%b %d, %y", "%d%b%y", "%d/%m/%y"])
@pytest.mark.parametrize("years", [(1950, 1989), (1931, 2012), (1995, 2024), (1935, 1960)], ids=str)
def test_short_years_lie_together_in_every_spelling(spelling, years):
    days = pd.to_datetime([f"{year}-08-23" for year in range(years[0], years[1] + 1, 3)])
    found = read_dates(*column_of([day.strftime(spelling) for day in days], date_order="dmy"))
    np.testing.assert_array_equal(found.times, days)


def test_short_years_follow_the_full_ones_and_those_of_training():
    def years(texts, *learnt):
        dates = read_dates(*column_of(texts, date_order="mdy"), *learnt)
        return (dates.times.astype("M8[Y]").astype(int) + 1970).tolist(), dates.last_year

    assert years(["1/15/1912", "1/15/15", "1/15/1921"])[0] == [1912, 1915, 1921]
    trained = years(["1/15/1950", "1/15/1989", "12/31/9999"])[1]
    assert years(["1/15/45", "1/15/95"], "mdy", trained)[0] == [1945, 1995]
    with pytest.raises(ConfigError, match="do not show its century"):
        years([f"1/15/{year:02}" for year in range(100)])


def test_two_days_of_the_month_are_not_taken_for_years():
    with pytest.raises(ConfigError, match="day and year"):
        read_dates(*column_of([f"{y}/03/{d}" for y in range(13, 25) for d in ("01", "15")]))


def test_the_first_of_each_month_is_not_taken_for_a_year():
    months = pd.date_range("2010-01-01", periods=180, freq="MS").strftime("%y/%m/%d")
    with pytest.raises(ConfigError, match=r"day and year .*date_order=ymd"):
        read_dates(*column_of(months))
