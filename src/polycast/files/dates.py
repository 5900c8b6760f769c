"""Dates and times in the cells of a table, as seconds."""

import re
from collections.abc import Sequence
from datetime import datetime

import numpy as np

from polycast.base.arrays import Floats

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[APap][Mm])?"
DATE_PATTERN = re.compile(
    rf"(?:\d{{1,4}}([-/.])\d\d?\1(?:\d\d?|\d{{4}})\b|\d{{4}}-\d\d$|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}"
    rf"|{_MONTH} (?:\d\d?,? )?\d{{4}}|\d{{4}}-\d\d-\d\d(?=T))(?:[ T]{_TIME}.*)?|{_TIME}$"
)

_DATE_FORMATS = [
    *("%Y/%m/%d", "%Y.%m.%d", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%b %Y", "%B %Y"),
    *(
        prefix + year
        for prefix in (
            "%d/%m/",
            "%m/%d/",
            "%d.%m.",
            "%d-%m-",
            "%m-%d-",
            "%d-%b-",
            "%d %b ",
            "%d %B ",
        )
        for year in ("%Y", "%y")
    ),
]
_TIME_FORMATS = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"]
_FORMATS = [
    *_DATE_FORMATS,
    *_TIME_FORMATS,
    *(f"{date} {time}" for date in ["%Y-%m-%d", *_DATE_FORMATS] for time in _TIME_FORMATS),
]


def parse_dates(cells: Sequence[str]) -> Floats | None:
    """Return seconds since 1970, or since midnight for times; None if the cells are not dates.

    The column has one format. A cell is NaN if it does not fit that format, or if two formats fit
    the column equally well and disagree about the cell, as day-first and month-first may.
    """
    import pandas

    samples = cells[:: len(cells) // 3 + 1]
    formats = ["ISO8601", *(f for f in _FORMATS if any(_fits_format(c, f) for c in samples))]
    readings = []
    for date_format in formats:
        origin = pandas.Timestamp("1900" if date_format in _TIME_FORMATS else "1970", tz="UTC")
        dates = pandas.to_datetime(cells, format=date_format, errors="coerce", utc=True)
        readings.append(np.asarray((dates - origin).total_seconds(), np.float64))
    counts = np.isfinite(readings).sum(axis=1)
    if 2 * counts.max() <= len(cells):
        return None
    best = np.array(readings)[counts == counts.max()]
    return np.where((best == best[0]).all(axis=0), best[0], np.nan)


def _fits_format(cell: str, date_format: str) -> bool:
    try:
        datetime.strptime(cell, date_format)
    except ValueError:
        return False
    return True
