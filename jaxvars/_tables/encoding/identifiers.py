"""Columns that say which row this is, not what it is like: counters, IDs and paths of files.

Rows are often sorted, numbered or filed by their label. Such a column then gives the label away,
and a model that has learnt nothing scores well on the held-out rows.
"""

import re

import numpy as np

from jaxvars._tables.reading.cells import Cells
from jaxvars._tables.reading.table import Column, folded

#: With fewer rows, a quantity may count up by chance.
_FEWEST_ROWS = 10
#: Whole numbers up to this are a quantity, unless they count from 0 or 1.
_SMALL = 120
_ID_NAME = re.compile(r"(.* )?(id|idx|index|key|row|rowid|serial|no|nr|number|#)\.?")
_CERTAIN_ID_NAME = re.compile(r"(.* )?id|id .*|idx|index|row( ?(id|no|number))?|#")
_TIME_NAME = re.compile(r"(.* )?(year|month|week|day|date|hour|minute|second|time\w*|at)s?( .*)?")
_NUMBERED = re.compile(r"(\D+)\d+(\D*)")
_MEDIA = re.compile(
    r".*[^\s.]\.(jpe?g|jp2|jfif|jxl|png|gif|bmp|tiff?|webp|hei[cf]|avif|svg|p[bgnp]m|tga|exr|dng"
    r"|dcm|dicom|nii(\.gz)?|nrrd|mh[ad]|svs|fits|np[yz]"
    r"|wav|mp[34]|m4[av]|flac|ogg|opus|aac|aiff?|wm[av]|midi?|avi|mov|mkv|webm|mpe?g)"
    r"([?#]\S*)?",  # A URL may go on with a query.
    re.I,
)
_PATH = re.compile(
    r"(?!https?:|www\.)(?:"
    # A folder, whose name may be a few words, and at last an extension.
    r"(?:(?:[^\s/\\]+ ){0,4}[^\s/\\]+)?(?<!:)[/\\](?!\s).*\.[a-z]\w{0,6}"
    r"|[^\s/\\]+:[/\\].*\.[a-z]\w{0,6}"  # The same on a drive or in a bucket.
    r"|\S*\.(?:txt|csv|json|xml|pdf|pt|h5|mat)"
    r"|(?:[a-z]:\\|\\\\|[.~]{0,2}/)[^\s/\\]+[/\\]\S*)",  # From a root, with any ending.
    re.I,
)


def words_of_name(name: str) -> str:
    """`customerId` and `Customer_ID` as `customer id`."""
    return folded(re.sub("(?<=[a-z])(?=[A-Z])|-", " ", name))


def why_left_out(cells: Cells, column: Column) -> str | None:
    """What makes the column an identifier, if it is one."""
    there = ~cells.missing(column)
    counts = np.bincount(column.codes, minlength=len(there))[there]
    if not len(counts):
        return None
    if cells.is_numeric(column):
        numbers = cells.likely_numbers(column)[column.codes][there[column.codes]]
        is_full = len(numbers) >= 0.9 * len(column.codes)
        return "counts the rows" if is_full and _is_counter(column.name, numbers) else None
    texts = np.array(column.texts(), object)[there]
    sample = [text[:500] for text in texts[:: -(-len(texts) // 200)]]
    hardly_recur = len(texts) >= max(_FEWEST_ROWS, 0.9 * counts.sum())
    if np.mean([bool(_MEDIA.fullmatch(x)) for x in sample]) >= 0.9 and len(texts) >= _FEWEST_ROWS:
        return "names files"
    if hardly_recur and np.mean([bool(_PATH.fullmatch(x)) for x in sample]) >= 0.9:
        return "names files"
    frames = {match and match.groups() for match in map(_NUMBERED.fullmatch, sample)}
    return "counts the rows" if hardly_recur and len(frames) == 1 and None not in frames else None


def _is_counter(name: str, numbers: np.ndarray) -> bool:
    """Whether whole numbers recur too seldom for a quantity, in whatever order they come."""
    rows, name = len(numbers), words_of_name(name)
    if rows < _FEWEST_ROWS or not (np.isfinite(numbers) & (numbers == numbers.round())).all():
        return False
    distinct, steps = np.unique(numbers), np.diff(numbers)
    if (repeats := rows - len(distinct)) > rows / 20:
        return False
    is_sorted = bool((steps >= 0).all() or (steps <= 0).all())
    if _CERTAIN_ID_NAME.fullmatch(name) or (is_sorted and _ID_NAME.fullmatch(name)):
        return True
    first, last = distinct[[0, -1]]
    if _TIME_NAME.fullmatch(name) or (first >= 1700 and last <= 2100) or _are_dates(distinct):
        return False  # A time has one row each too.
    # Unless its name says otherwise, 20, 22, 24 is a setting that was swept, and 18, 19, 20 an age.
    gaps = np.diff(distinct).astype(np.int64)
    if np.gcd.reduce(gaps) > 1 or (first > 1 and last <= _SMALL and (gaps == 1).all()):
        return False
    # A quantity that has so few values to choose from would repeat about this many of them.
    span = last - first + 1
    expected = rows + span * np.expm1(-rows / span)
    is_dense = not repeats and span <= rows * (2 if is_sorted else 1)
    return bool(is_dense or expected > 10 + 3 * repeats)


def _are_dates(numbers: np.ndarray) -> bool:
    """Whether they are like 202401 or 20240131, or are Unix times some minutes or more apart."""
    if numbers[0] > 3e8 and numbers[-1] < 3e12 and np.median(np.diff(numbers)) >= 60:
        return True
    months = numbers // 100 if numbers[0] > 1e7 else numbers
    are_months = (
        (months >= 190001) & (months <= 210012) & (months % 100 >= 1) & (months % 100 <= 12)
    )
    return bool(are_months.all() and months[0] < months[-1])
