"""The layout of a text table, from its first rows: the delimiter, the header and the first data."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from statistics import mode
from typing import NamedTuple

from polycast.base.errors import InputError
from polycast.base.names import NameIndex
from polycast.files.cells import find_decimal_marks, is_number, is_text, is_unit

COMMENT = re.compile(r"\s*(?:#+(?:\s|$)|#[-=*]{2})")
MAX_HEAD_LINES, MAX_HEAD_CHARACTERS = 400, 200_000  # examined after the leading comments

_TAIL_ROWS = 20  # of the head; these are taken to be data


class Row(NamedTuple):
    """A row that is not blank. `line` counts from 1, and `text` is that line."""

    line: int
    text: str
    cells: list[str]

    @property
    def extent(self) -> int:
        """The number of cells up to the last that is not empty."""
        return max(j + 1 for j, cell in enumerate(self.cells) if cell)


class Layout(NamedTuple):
    """`header` has `width` names, or is None. `first_line` is that of the first row of data."""

    delimiter: str
    header: list[str] | None
    width: int
    max_cell_count: int
    first_line: int
    decimal_marks: str


def find_layout(lines: Iterable[str], expected_names: Sequence[str], source: str) -> Layout:
    """Find the layout. `expected_names` help to tell a header from a title.

    Only titles, comments, names and units are skipped. Whatever else might be data counts as data,
    so that a damaged first row is reported and not lost.
    """
    comments, head = _read_head(lines)
    if any("\0" in line for line in head):
        raise InputError(f"{source} is not a text table. Save it as CSV, in UTF-8.")
    delimiter = _choose_delimiter(head)
    rows = [*comments[-_TAIL_ROWS:], *split_rows(head, delimiter, len(comments) + 1)]
    rows = [row for row in rows if any(row.cells)]
    header, start = _find_header(rows, NameIndex(expected_names)) if rows else (None, 0)
    data = [row for row in rows[start:] if not COMMENT.match(row.text)]
    if not data:
        raise InputError(f"{source} has no rows of data. Give one row for each point.")
    if header is None and _is_numbered_header(data, source):
        header, data = data[0].cells, data[1:]
    if header is None:
        length = mode(len(row.cells) for row in data)
        width = max(row.extent for row in data if len(row.cells) == length)
    else:
        width = max(mode(row.extent for row in data), Row(0, "", header).extent)
        header = [*header, *[""] * width][:width]
    marks = find_decimal_marks(cell for row in data[: 1 + 2000 // width] for cell in row.cells)
    cell_count = max(width, *(len(row.cells) for row in rows[start:]))
    first_line = rows[start - 1].line + 1 if start and width == 1 else data[0].line
    return Layout(delimiter, header, width, cell_count, max(first_line, 1), marks)


def split_rows(lines: Sequence[str], delimiter: str, first_line: int = 1) -> Iterator[Row]:
    """Split a few lines as pandas will, to examine them."""
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    with suppress(csv.Error):  # pandas reports it
        for cells in reader:
            yield Row(first_line + start, lines[start], [cell.strip() for cell in cells])
            start = reader.line_num


def _read_head(lines: Iterable[str]) -> tuple[list[Row], list[str]]:
    """Return the leading comments and blank lines, and the first lines after them."""
    comments, head, size = list[Row](), list[str](), 0
    for number, line in enumerate(lines, 1):
        if not head and (COMMENT.match(line) or not line.strip()):
            comments.append(Row(number, line, [line.strip()]))
            continue
        head.append(line)
        size += len(line)
        if len(head) == MAX_HEAD_LINES or (size > MAX_HEAD_CHARACTERS and len(head) >= 12):
            break
    return comments, head


def _choose_delimiter(head: Sequence[str]) -> str:
    """Return the delimiter that splits the data into the most numbers, and most evenly."""

    def score(delimiter: str) -> tuple[bool, int, int]:
        rows = [row for row in split_rows(head, delimiter) if any(row.cells)]
        tail = rows[len(rows) // 2 :][-_TAIL_ROWS:] or [Row(0, "", [""])]
        length = mode(len(row.cells) for row in reversed(tail))
        if length == 1 or (delimiter == " " and mode(row.extent for row in tail) == 1):
            return False, 0, 0
        number_count = sum(is_number(cell) for row in tail for cell in row.cells[:50])
        even_count = sum(len(row.cells) == length for row in rows)
        return True, -1 if delimiter == " " else number_count, even_count

    scores = {d: score(d) for d in "\t;|, " if any(d in line for line in head)}
    return max(
        [",", *scores], key=lambda d: (*scores.get(d, (False, 0, 0)), d != "," and scores[d][0])
    )


def _find_header(rows: Sequence[Row], expected: NameIndex) -> tuple[list[str] | None, int]:
    """Return the names, if there are any, and the index of the first row of data."""
    body = [row for row in rows if not COMMENT.match(row.text)] or list(rows)
    body = body[len(body) // 2 :][-_TAIL_ROWS:]
    width = mode(row.extent for row in reversed(body))
    numeric = {j for row in body for j, cell in enumerate(row.cells) if is_number(cell)}
    above = 0
    while above < len(rows) and _may_precede_data(rows, above, numeric, width):
        above += 1
    candidates = {i: names for i in range(above) if (names := _read_names(rows, i, width))}
    if not candidates:
        return None, next((i for i in range(above) if not _is_title(rows[i])), above)

    def score(i: int) -> tuple[bool, bool, int, bool]:
        is_known = any(name in expected for name in candidates[i])
        is_adjacent = rows[above - 1].line - rows[i].line == above - 1 - i
        is_comment = bool(COMMENT.match(rows[i].text))
        is_last = i == above - 1 or not is_comment
        return is_known, is_last, min(width, sum(map(bool, candidates[i]))), is_adjacent

    best = max(candidates, key=score)
    if not any(score(best)[:2]):  # a comment among others, which happens to have `width` words
        return None, above
    has_units = best + 1 < len(rows) and _is_unit_row(rows[best + 1], numeric)
    return candidates[best], best + 1 + has_units


def _may_precede_data(rows: Sequence[Row], i: int, numeric: set[int], width: int) -> bool:
    """Return whether a row has text where the data have numbers, or text that never recurs."""
    cells = rows[i].cells
    if COMMENT.match(rows[i].text):
        return True
    if numeric:
        is_short = rows[i].extent == 1 < width or _lacks_row_label(rows, i, width)
        return any(is_text(cell) for j, cell in enumerate(cells) if j in numeric or is_short)
    later = (pair for row in rows[i + 1 :] for pair in zip(cells, row.cells, strict=False))
    return not any(cell == other != "" for cell, other in later)


def _read_names(rows: Sequence[Row], i: int, width: int) -> list[str] | None:
    """Return row `i` as column names, if it can be a header."""
    names = rows[i].cells
    if COMMENT.match(text := rows[i].text):  # numpy.savetxt writes "# " before any header
        separator = r"\s*[,;\t|]\s*" if re.search(r"[,;\t|]", text.strip()) else r"\s+(?![\s(\[])"
        names = re.split(separator, text.strip().lstrip("#").strip())
        return names if len(names) == width and all(map(is_text, names)) else None
    if _lacks_row_label(rows, i, width):
        names = ["", *names]
    names = [re.sub(r"^#(?=[^\W\d])", "", names[0]), *names[1:]]
    is_wide_enough = len(names) >= width and sum(map(bool, names)) >= min(width, 2)
    is_indexed = len(names) == width == 2 and not names[0]
    if not (is_wide_enough or is_indexed) or any(map(is_number, names)) or any(names[width + 1 :]):
        return None
    return names


def _lacks_row_label(rows: Sequence[Row], i: int, width: int) -> bool:
    """Return whether row `i` is a header from R's write.table, with no cell above the row names."""
    if len(rows[i].cells) != width - 1 or i + 1 == len(rows) or not all(rows[i].cells):
        return False
    if rows[i + 1].line != rows[i].line + 1 or all(map(is_text, rows[i + 1].cells)):
        return False
    labels = [row.cells[0] for row in rows[i + 1 :]]
    is_counter = labels == [str(k + 1) for k in range(len(labels))]
    is_quoted = rows[i].text.startswith('"') and rows[i + 1].text.startswith('"')
    return len(set(labels)) == len(labels) and (is_quoted or (is_counter and width > 2))


def _is_unit_row(row: Row, numeric: set[int]) -> bool:
    cells = [cell for j, cell in enumerate(row.cells) if j in numeric]
    return all(map(is_unit, cells)) and any(map(is_text, cells))


def _is_title(row: Row) -> bool:
    return bool(COMMENT.match(row.text)) or (row.extent == 1 and is_text(row.cells[0]))


def _is_numbered_header(rows: Sequence[Row], source: str) -> bool:
    """Return whether the first row is the header 0, 1, 2, ... that pandas writes for an array."""
    first, cells = rows[0].cells, [cell for row in rows[1:] for cell in row.cells]
    numbers = first[1:] if not first[0] else first
    if not cells or numbers != [str(j) for j in range(len(numbers))]:
        return False
    is_decimal = [bool(re.search(r"\d[.,e]-?\d", cell)) for cell in cells]
    # A program that writes 2.0 for a whole number would have written the row as 0.0, 1.0.
    if not first[0] or (all(is_decimal) and (len(first) > 2 or any(c[-2:] == ".0" for c in cells))):
        return True
    if len(first) > 2 or all(is_decimal):
        raise InputError(
            f"{source}, line {rows[0].line}: {rows[0].text.strip()[:40]!r} may be a header of "
            "column numbers or a row of data. Write names in the header, or 0.0 for 0 in the data."
        )
    return False
