"""The cells of a delimited text file: chardet decodes it, and pandas parses it."""

import re
import sys
import unicodedata
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.files.access import PathLike, TextFile
from polycast.files.cells import EMPTY, INVALID, explain_invalid_cell, is_text, parse_column
from polycast.files.header import COMMENT, find_layout, split_rows

MAX_TABLE_BYTES = 4 * 2**30

_SUMMARY = re.compile(r"(?i)(?:(?:grand )?totals?|sum|mean|average):?")

type Labels = NDArray[np.object_]


class Sheet:
    """The rows of data in a file, without blank rows, comments and a closing row of totals.

    Columns are numbered as in the file. Text is converted only for the columns that are asked for.
    """

    def __init__(self, path: PathLike, expected_names: Sequence[str]) -> None:
        self.source = "standard input" if str(path) == "-" else str(path)
        self._file = TextFile(path, MAX_TABLE_BYTES)
        self._layout = find_layout(self._file.open(), expected_names, self.source)
        self.header, self.width = self._layout.header, self._layout.width
        self._frame = self._parse()
        self._values: dict[int, Floats] = {}
        self._labels: dict[int, tuple[NDArray[np.intp], Labels]] = {}
        self._is_filled = np.array([self._find_filled(j) for j in self._frame]).T
        self._rows = np.flatnonzero(self._is_filled.any(axis=1))  # indices into the frame
        self._drop_comments()
        self._drop_summary()
        self._check_row_lengths()

    @property
    def row_count(self) -> int:
        return len(self._rows)

    def is_empty(self, column: int) -> bool:
        """Return whether no cell of a column is filled."""
        return not self._is_filled[self._rows, column].any()

    def read_values(self, column: int) -> Floats:
        """Return a column as `parse_column` does."""
        series = self._frame[column]
        if series.dtype.kind in "fiu":
            values: Floats = series.to_numpy(np.float64)[self._rows]
            if np.isfinite(values).all():
                return values
            return np.where(np.isnan(values), EMPTY, np.where(np.isinf(values), INVALID, values))
        if column not in self._values:
            codes, labels = self._factorize(column)
            used, codes = np.unique(codes[self._rows], return_inverse=True)
            values = parse_column(labels[used].tolist(), self._layout.decimal_marks)
            self._values[column] = values[codes]
        return self._values[column]

    def read_labels(self, column: int) -> Labels:
        """Return a column's cells as spelled, without outer spaces and with composed accents."""
        codes, labels = self._factorize(column)
        return labels[codes[self._rows]]

    def find_line(self, row: int) -> int:
        """Return the line of the file on which a row of data starts."""
        return int(self._find_lines()[self._rows[row]])

    def _parse(self, **options: Any) -> Any:
        import pandas  # a third of a second, which commands with no table need not pay

        layout = self._layout
        try:
            return pandas.read_csv(
                self._file.open(layout.first_line),
                sep=layout.delimiter,
                decimal="," if layout.decimal_marks == "," else ".",
                header=None,
                names=range(layout.max_cell_count),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
                **options,
            )
        except (ValueError, OverflowError) as error:
            if match := re.search(r"in line (\d+), saw (\d+)", str(error)):
                line = layout.first_line + int(match[1]) - 1
                raise self._make_length_error(line, int(match[2])) from error
            match = re.search(r"starting at row (\d+)", str(error))
            line = layout.first_line + (int(match[1]) if match else 0)
            raise InputError(
                f"{self.source}, line {line}: {error}. Check the quotes, or save it as CSV again."
            ) from error

    def _factorize(self, column: int) -> tuple[NDArray[np.intp], Labels]:
        """Return the distinct cells of a column, and each row's index into them."""
        if column not in self._labels:
            series = self._frame[column]
            if series.dtype != "str":  # pandas converted the cells, so their spelling is lost
                series = self._parse(dtype=str, usecols=[column])[column]
            codes, cells = series.factorize()  # an empty cell has the code -1
            labels = [unicodedata.normalize("NFC", cell).strip() for cell in cells.tolist()]
            self._labels[column] = codes, np.array([*labels, ""], object)
        return self._labels[column]

    def _find_filled(self, column: int) -> NDArray[np.bool_]:
        if self._frame[column].dtype != "str":
            return np.asarray(self._frame[column].notna())
        codes, labels = self._factorize(column)
        return np.asarray(labels != "")[codes]

    def _find_lines(self) -> NDArray[np.intp]:
        """Return the first line of each row of the frame. A quoted cell may span lines."""
        heights = np.ones(len(self._frame), np.intp)
        for _, series in self._frame.select_dtypes("str").items():
            heights += series.str.count("\n").fillna(0).to_numpy(np.intp)
        return np.cumsum(heights) - heights + self._layout.first_line

    def _drop_comments(self) -> None:
        """Drop comments among the data, and notes in one cell that follow them."""
        if self._frame[0].dtype != "str":
            return
        codes, labels = self._factorize(0)
        is_comment = np.array([bool(COMMENT.match(label)) for label in labels])[codes]
        if self._layout.delimiter != " ":  # elsewhere, a comment is one cell
            is_comment &= ~self._is_filled[:, 1:].any(axis=1)
        is_comment &= self.width > 1 or np.array([len(x) > 1 for x in labels])[codes]
        rows = self._rows[~is_comment[self._rows]]
        gaps = np.flatnonzero(np.diff(rows) > 1) + 1
        if len(gaps) and self.width > 1:
            footer = rows[gaps[-1] :]
            is_note = all(map(is_text, labels[codes[footer]]))
            if is_note and not self._is_filled[footer, 1:].any():
                rows = rows[: gaps[-1]]
        self._rows = rows

    def _drop_summary(self) -> None:
        """Drop a last row that is labelled as a total or a mean, and that is one."""
        if self.row_count < 3:
            return
        last = self._rows[-1]
        column = int(self._is_filled[last].argmax())
        label = self._frame.iat[last, column]
        if not (isinstance(label, str) and _SUMMARY.fullmatch(label := label.strip())):
            return
        if (self.read_labels(column) == label).sum() > 1:
            return
        is_summary = False
        for j in np.flatnonzero(self._is_filled[last]):
            values = self.read_values(int(j))
            if np.isfinite(values).all():
                summaries = np.array([values[:-1].sum(), values[:-1].mean()])
                is_summary |= np.isclose(summaries, values[-1], rtol=0.01, atol=0).any()
        if is_summary:
            self._rows, self._values = self._rows[:-1], {}
        elif "total" in label.lower():
            raise InputError(
                f"{self.source}, line {self.find_line(-1)}: the row {label!r} is not the total of "
                "the rows above it. Remove it, or give it another label if it is data."
            )

    def _check_row_lengths(self) -> None:
        """Refuse rows with too many or too few cells; pandas pads the latter without notice."""
        width, is_filled = self.width, self._is_filled
        if not self.row_count:
            raise InputError(f"{self.source} has no rows of data. Give one row for each point.")
        if width == 1:  # "" is how a missing value is saved; skipping it would shift the rest
            suspects = np.flatnonzero(~is_filled[: self._rows[-1], 0])
        else:
            suspects = self._rows[~is_filled[self._rows, width - 1]]
        suspects = np.union1d(suspects, self._rows[is_filled[self._rows, width:].any(axis=1)])
        if not len(suspects):
            return
        lines, stream, position = [*self._find_lines().tolist(), sys.maxsize], self._file.open(), 1
        for index in suspects:
            start, stop = lines[index], lines[index + 1]
            text = list(islice(stream, start - position, stop - position))
            position = start + len(text)
            row = next(split_rows(text, self._layout.delimiter), None)
            if row is None or not any(row.cells):
                if '""' in "".join(text):
                    raise InputError(f"{self.source}, line {start}: {explain_invalid_cell('')}.")
            elif len(row.cells) < width or row.extent > width:
                raise self._make_length_error(start, row.extent)

    def _make_length_error(self, line: int, cell_count: int) -> InputError:
        return InputError(
            f"{self.source}, line {line} has {cell_count} cells, but other lines have "
            f"{self.width}. Give every row the same columns.{self.decimal_comma_hint}"
        )

    @property
    def decimal_comma_hint(self) -> str:
        """A sentence for errors that unquoted decimal commas would explain."""
        hint = " If its numbers have decimal commas, separate the columns with semicolons."
        return hint if self._layout.delimiter == "," else ""
