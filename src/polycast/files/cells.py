"""What the cells of a table mean: numbers as people write them, dates, and missing values."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from polycast.base.arrays import Floats
from polycast.files.dates import DATE_PATTERN, parse_dates

# The values that stand for cells that are not finite numbers.
TEXT, EMPTY, INVALID = math.nan, -math.inf, math.inf

MISSING_LABEL = re.compile(r"|NA|(?i:nan|n/a|#n/a|null|<na>)")
TRUTH_VALUES = {"true": 1.0, "false": 0.0}

_MISSING_NUMBER = re.compile(
    r"(?i)na|nan|nat|<na>|#?n/a|null|none|[-?]|#+|#[\w/]+[!?]|[-+]?inf(inity)?"  # and #DIV/0!
)
_BASE_UNIT = (
    r"(?:[numµμcdhkMG]?(?:m|g|s|l|L|N|Pa|bar|J|Wh?|V|Ah?|Hz|Ω|[oO]hm|H|F|T|K|mol|rad|Nm|B)"
    r"|deg(?:rees?)?[CF]?|°[CF]?|C|sec|min|h|hr|rpm|psi|dB|ppm|ft|in|lbs?|mph|kph|USD|EUR|GBP)"
    r"(?:\^?-?\d|[²³])?"
)
_UNIT = rf"(?:1/)?{_BASE_UNIT}(?:[/*·. ]{_BASE_UNIT})*|[$€£¥₹%]"
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥₹]?) ?(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,']| (?=[0-9]{3}))*)(?:[eEdD](?P<exponent>[-+]?[0-9]{1,4}))?"
    rf" ?(?P<unit>{_UNIT})?"
)
_SPELLINGS = str.maketrans("−’", "-'")
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{other}' ]\d{{2,3}})*[{other}' ]\d{{3}})(?:[{mark}](\d*))?"
    )
    for mark, other in (".,", ",.")
}
_UNIT_CELL = re.compile(rf"\(.*\)|\[.*\]|-?|{_UNIT}")


class _Number(NamedTuple):
    """A cell's value if the decimal mark is a point, and if it is a comma; else None."""

    with_point: float | None
    with_comma: float | None
    unit: str


def parse_column(cells: Sequence[str], decimal_marks: str = "") -> Floats:
    """Return the value of each cell of one column: a finite number, TEXT, EMPTY or INVALID.

    Cells such as 1,250 take their decimal mark from the rest of the column, or else from
    `decimal_marks`, which the table shows. Dates become seconds since 1970.
    """
    values = np.array([_classify_text(cell) for cell in cells], np.float64)
    if sum(map(bool, map(DATE_PATTERN.match, cells))) > np.isnan(values).sum() / 2:
        candidates = np.flatnonzero(np.isnan(values))
        if (seconds := parse_dates([cells[i] for i in candidates.tolist()])) is not None:
            values[candidates] = np.where(np.isnan(seconds), INVALID, seconds)
            return values
    numbers = {i: number for i, cell in enumerate(cells) if (number := _parse_number(cell))}
    marks = _collect_marks(numbers.values()) or decimal_marks
    has_grouping_points = any("." in cells[i] and n.with_point is None for i, n in numbers.items())
    units = {number.unit for number in numbers.values()} - {"%"}
    is_one_unit = len(units) <= 1 or (len(units) == 2 and "" in units and units & set("$€£¥₹"))
    for i, (with_point, with_comma, unit) in numbers.items():
        value = with_point if with_comma is None else with_comma
        if None not in (with_point, with_comma) and with_point != with_comma:
            if marks == "." or ("." in cells[i] and "," not in marks):
                value = with_point
            elif marks != "," or ("." in cells[i] and not has_grouping_points):
                value = None
        is_valid = value is not None and math.isfinite(value) and (is_one_unit or not unit)
        values[i] = value if is_valid else INVALID
    return values


def find_decimal_marks(cells: Iterable[str]) -> str:
    """Return the decimal marks that `cells` show beyond doubt: 0,125 does, and 1,125 does not."""
    return _collect_marks(filter(None, map(_parse_number, cells)))


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number or a date, in any spelling."""
    return _parse_number(cell) is not None or bool(DATE_PATTERN.fullmatch(cell))


def is_text(cell: str) -> bool:
    """Return whether `cell` is text: not missing, not a number, and not a mistyped number."""
    if is_number(cell) or not math.isnan(_classify_text(cell)):
        return False
    return not re.match(r"[-+−(]?[$€£]?[.,]?\d", cell) or bool(re.search(r"[^\W\d]{4}", cell))


def is_unit(cell: str) -> bool:
    """Return whether `cell` can stand in a row of units: rad/s, [any unit], a dash or nothing."""
    return bool(_UNIT_CELL.fullmatch(cell)) and not is_number(cell)


def explain_invalid_cell(cell: str) -> str:
    """Return why `cell` has no value, and the remedy."""
    if not cell:
        return "the cell is empty. Fill it in, or remove the row"
    if DATE_PATTERN.match(cell):
        return f"the date {cell[:40]!r} is ambiguous or invalid. Write dates as in 2024-01-31"
    number = _parse_number(cell)
    if number and None not in number[:2] and number.with_point != number.with_comma:
        return (
            f"{cell[:40]!r} is ambiguous: it may have a decimal comma or a separator of "
            "thousands. Write numbers with a decimal point only, as in 1234.5"
        )
    if number and number.unit:
        return f"{cell[:40]!r} has another unit than other cells of its column. Use one unit"
    return f"{cell[:40]!r} is not a finite number. Correct it, or remove the row"


def _classify_text(cell: str) -> float:
    return EMPTY if not cell else INVALID if _MISSING_NUMBER.fullmatch(cell) else TEXT


def _collect_marks(numbers: Iterable[_Number]) -> str:
    marks = {
        "," if number.with_point is None else "."
        for number in numbers
        if (number.with_point is None) != (number.with_comma is None)
    }
    return "".join(marks)


def _parse_number(cell: str) -> _Number | None:
    if not cell.isascii():  # no-break spaces and full-width digits; not NFKC, which makes 10² 102
        cell = re.sub(r"[\s\uff01-\uff5e]", lambda m: normalize("NFKC", m[0]), cell)
        cell = cell.translate(_SPELLINGS)
    is_bracketed = cell.startswith("(") and cell.endswith(")")  # negative, in accounting
    if not (match := _NUMBER.fullmatch(cell[1:-1] if is_bracketed else cell)):
        return None
    signs = match["sign"] + match["inner_sign"] + "-" * is_bracketed
    unit = match["currency"] + (match["unit"] or "")
    exponent = int(match["exponent"] or 0) - 2 * (unit == "%")

    def convert(mark: str) -> float | None:
        if len(signs) > 1 or not (parts := _DIGITS[mark].fullmatch(match["digits"])):
            return None
        return float(f"{signs}0{re.sub(r'\D', '', parts[1])}.{parts[2] or 0}e{exponent}")

    number = _Number(convert("."), convert(","), unit)
    return None if number[:2] == (None, None) else number
