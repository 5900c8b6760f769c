"""The one rule by which the names of inputs, outputs and columns are matched.

Names match if they are equal apart from letter case, surrounding spaces and a unit in brackets.
Position decides only where one side has no names, or only default ones.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from polycast.base.errors import InputError, format_list

# Brackets that hold an index, as in obs[0] or w[1, 2], are part of the name.
_UNIT = re.compile(r"(.*\S)\s*(?:\((?![\d,\s]*\))(.*)\)|\[(?![\d,\s]*\])(.*)\])", re.DOTALL)
_DEFAULT_PATTERNS = [re.compile(pattern) for pattern in (r"[xh]_?\d+", r"y_?\d+", r"\d+")]


def normalize_name(name: str) -> str:
    """Return `name` without letter case, surrounding spaces or a unit in brackets."""
    return _split_unit(name)[0]


def has_default_names(names: Sequence[str]) -> bool:
    """Return whether all `names` are placeholders such as x0, y1, h0, X_0 or 0."""
    return any(
        all(pattern.fullmatch(normalize_name(name)) for name in names)
        for pattern in _DEFAULT_PATTERNS
    )


def get_labels(value: object) -> tuple[str, ...] | None:
    """Return the columns of a data frame, the index of a series or the keys of a mapping.

    Any other value gives None, and so does a series whose index holds numbers or dates.
    """
    if isinstance(value, Mapping):
        return tuple(map(str, value))
    if isinstance(axes := getattr(value, "axes", None), list):  # pandas
        is_row_index = len(axes) == 1 and axes[0].dtype.kind in "iufMm"
        return None if is_row_index else tuple(map(str, axes[-1]))
    for attribute in ("column_names", "columns"):  # Arrow and Polars
        if isinstance(columns := getattr(value, attribute, None), list):
            return tuple(map(str, columns))
    return getattr(getattr(value, "dtype", None), "names", None)  # a structured array


class NameIndex:
    """Finds many names in one list, each in constant time. `parameter` names the list in errors."""

    def __init__(self, names: Sequence[str], parameter: str = "names") -> None:
        self._names, self._parameter = names, parameter
        self._indices: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._indices.setdefault(normalize_name(name), []).append(index)

    def __contains__(self, name: str) -> bool:
        return normalize_name(name) in self._indices

    def find(self, name: str) -> int | None:
        """Return the index of the entry that matches `name`, or None. The closest spelling wins."""
        stem, unit = _split_unit(name)
        similar = self._indices.get(stem, [])
        candidates = (
            [i for i in similar if self._names[i].strip() == name.strip()]
            or [i for i in similar if _split_unit(self._names[i])[1] == unit]
            or similar
        )
        if not candidates:
            return None
        matches = [repr(self._names[i]) for i in candidates]
        if len(matches) > 1:
            raise InputError(
                f"{self._parameter}: {len(matches)} names match {name!r} ({format_list(matches)}). "
                "Rename all but one."
            )
        if unit and _split_unit(self._names[candidates[0]])[1] not in ("", unit):
            raise InputError(
                f"{self._parameter}: {matches[0]} and {name!r} state different units. Convert the "
                "values, and write the same unit or none."
            )
        return candidates[0]


def find_name(name: str, names: Sequence[str]) -> int | None:
    """Return the index of the entry of `names` that matches `name`, or None."""
    return NameIndex(names).find(name)


def match_names(
    provided: Sequence[str] | None,
    expected: Sequence[str],
    parameter: str,
    *,
    count: int | None = None,
    allow_extra: bool = False,
) -> list[int]:
    """Return the index in `provided` of each name in `expected`.

    Parameters
    ----------
    provided : sequence of str or None
        The labels of the caller's values; None if they have none.
    expected : sequence of str
        The names that need a value.
    parameter : str
        What holds the provided names, for error messages.
    count : int, optional
        The number of values, if `provided` is None.
    allow_extra : bool
        Whether `provided` may hold further names, when all expected ones are found by name.

    Raises
    ------
    InputError
        If the names disagree, or if position decides and the counts differ.
    """
    positional = list(range(len(expected)))
    if provided is None:
        if count not in (None, len(expected)):
            raise InputError(
                f"{parameter}: got {count} values; expected {len(expected)}, for "
                f"{format_list(expected)}."
            )
        return positional
    if tuple(provided) == tuple(expected):
        return positional
    is_same_count = len(provided) == len(expected)
    index = NameIndex(provided, parameter)
    matches = [index.find(name) for name in expected]
    indices = [i for i in matches if i is not None]
    if len(set(indices)) == len(expected) and (allow_extra or is_same_count):
        return indices
    if is_same_count:
        order = _order_by_number(provided)
        if not indices and (has_default_names(provided) or has_default_names(expected)):
            return order or positional
        if order and _order_by_number(expected) == positional:  # x1 ... xn for x0 ... x(n-1)
            return order
    missing = [name for name, i in zip(expected, matches, strict=True) if i is None]
    raise InputError(
        f"{parameter}: the names ({format_list(provided)}) do not match the expected names "
        f"({format_list(expected)})"
        + (f"; missing: {format_list(missing)}" if 0 < len(missing) < len(expected) else "")
        + f". Use the expected names, or {len(expected)} values without names to match by position."
    )


def _order_by_number(names: Sequence[str]) -> list[int] | None:
    """Return the order that sorts x0, x1, ... or x1, x2, ...; None for any other names."""
    stems = [normalize_name(name).replace("_", "") for name in names]
    indices = {stem: index for index, stem in enumerate(stems)}
    for prefix in "xy":
        for first in (0, 1):
            sequence = [f"{prefix}{first + i}" for i in range(len(names))]
            if indices.keys() == set(sequence):
                return [indices[stem] for stem in sequence]
    return None


def _split_unit(name: str) -> tuple[str, str]:
    text = unicodedata.normalize("NFKC", name).strip()
    if text.startswith(("'=", "'+", "'-", "'@")):  # how CSV output escapes a formula
        text = text[1:]
    if text.endswith((")", "]")) and (match := _UNIT.fullmatch(text)):
        return match[1].casefold(), "".join((match[2] or match[3]).casefold().split())
    return text.casefold(), ""
