"""Boxes of inputs or outputs, and unions of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import (
    Floats,
    as_count,
    as_floats,
    as_generator,
    as_points,
    require_finite,
)
from polycast.base.errors import InputError
from polycast.base.names import get_labels, has_default_names, match_names
from polycast.base.rounding import compute_midpoint
from polycast.files.access import PathLike
from polycast.files.vnnlib import read_property
from polycast.polynomial.frozen import FrozenRecord
from polycast.polynomial.terms import check_value_count


@dataclass(frozen=True, eq=False, init=False)
class Box(FrozenRecord):
    """The points with lower <= x <= upper. A side may have zero width.

    Parameters
    ----------
    lower, upper : array_like, Series or mapping
        One finite bound per input, or one number for all. Labels, as in
        ``Box(frame.min(), frame.max())``, are kept in `names`, and every function then matches
        the box to its model by name.

    Attributes
    ----------
    lower, upper : ndarray of shape (inputs,)
    names : tuple of str or None

    Raises
    ------
    InputError
        If a bound is not finite, `lower` exceeds `upper`, or their lengths or labels differ.

    Examples
    --------
    >>> import polycast as pc
    >>> box = pc.Box([-1, 0], [1, 4])
    >>> box.center, box.width
    (array([0., 2.]), array([2., 4.]))
    """

    lower: Floats
    upper: Floats
    names: tuple[str, ...] | None

    def __init__(self, lower: ArrayLike, upper: ArrayLike) -> None:
        names = get_labels(lower) or get_labels(upper)
        low, high = _as_side(lower, names, "lower"), _as_side(upper, names, "upper")
        if low.size != high.size and 1 not in (low.size, high.size):
            raise InputError(
                f"lower has {low.size} values and upper has {high.size}. "
                "Give one of each per input."
            )
        low, high = (side.copy() for side in np.broadcast_arrays(low, high))
        require_finite(low, "The box's lower side")
        require_finite(high, "The box's upper side")
        if (low > high).any():
            i = int(np.argmax(low > high))
            raise InputError(
                f"Side {i} of the box has lower {low[i]} above upper {high[i]}. Swap them."
            )
        vars(self).update(lower=low, upper=high, names=names)
        self.__post_init__()

    @classmethod
    def from_vnnlib(cls, path: PathLike, disjunct: int | None = None) -> Self:
        """Read the input bounds of a VNN-LIB file, with its decimals rounded outward.

        Parameters
        ----------
        path : path-like
        disjunct : int, optional
            If the file allows a union of several boxes: which one, from 0.
        """
        cases = read_property(path, is_box_only=True).cases
        if disjunct is None and len(cases) > 1:
            raise InputError(
                f"{path} has a disjunction (or) of {len(cases)} input boxes. Take them one at a "
                "time, with disjunct=0 (--disjunct 0) and so on; `verify` takes them all."
            )
        index = 0 if disjunct is None else as_count(disjunct, "disjunct")
        if index >= len(cases):
            raise InputError(f"{path} has {len(cases)} input boxes. Give a smaller disjunct.")
        return cls(cases[index].lower, cases[index].upper)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Box)
            and np.array_equal(self.lower, other.lower)
            and np.array_equal(self.upper, other.upper)
            and (self.names == other.names or None in (self.names, other.names))
        )

    def __len__(self) -> int:
        return len(self.lower)

    @property
    def center(self) -> Floats:
        """(inputs,): the midpoint."""
        return compute_midpoint(self.lower, self.upper)

    @property
    def width(self) -> Floats:
        """(inputs,): upper - lower."""
        return self.upper - self.lower

    def contains(self, points: ArrayLike) -> NDArray[np.bool_]:
        """Test whether each point lies in the box, faces included.

        Parameters
        ----------
        points : array_like of shape (..., inputs)
            A data frame is matched by name if the box has `names`.

        Returns
        -------
        ndarray of bool, of shape (...)
        """
        if self.names is not None and get_labels(points) is not None:
            array, single = as_points(points, self.names, "points")
            points = array[0] if single else array
        array = np.atleast_1d(as_floats(points, "points"))
        if array.shape[-1] != len(self):
            raise InputError(f"Give points of {len(self)} values each, not shape {array.shape}.")
        inside: NDArray[np.bool_] = ((array >= self.lower) & (array <= self.upper)).all(axis=-1)
        return inside

    def sample(self, count: int, seed: int | np.random.Generator = 0) -> Floats:
        """Draw uniform points.

        Parameters
        ----------
        count : int
        seed : int or Generator

        Returns
        -------
        ndarray of shape (count, inputs)
        """
        check_value_count(as_count(count, "count") * len(self), "The sample")
        return _interpolate(self.lower, self.upper, as_generator(seed).random((count, len(self))))

    def __repr__(self) -> str:
        if self.names is None:
            return f"Box({self.lower.tolist()}, {self.upper.tolist()})"
        sides = (dict(zip(self.names, s.tolist(), strict=True)) for s in (self.lower, self.upper))
        return "Box({}, {})".format(*sides)


@dataclass(frozen=True, eq=False)
class BoxUnion(FrozenRecord):
    """The points that lie in any of several boxes, which may overlap."""

    lowers: Floats  # (boxes, inputs)
    uppers: Floats

    @cached_property
    def hull(self) -> Box:
        """The smallest box around the union."""
        return Box(self.lowers.min(axis=0), self.uppers.max(axis=0))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, BoxUnion)
            and np.array_equal(self.lowers, other.lowers)
            and np.array_equal(self.uppers, other.uppers)
        )

    def contains(self, points: Floats) -> NDArray[np.bool_]:
        """Test whether each of (..., inputs) points lies in some box."""
        rows = points.reshape(-1, self.lowers.shape[1])
        outside = np.arange(len(rows))
        for lower, upper in zip(self.lowers, self.uppers, strict=True):
            remaining = rows[outside]
            outside = outside[~((remaining >= lower) & (remaining <= upper)).all(axis=1)]
        inside = np.ones(len(rows), np.bool_)
        inside[outside] = False
        return inside.reshape(points.shape[:-1])

    def sample(self, count: int, seed: int | np.random.Generator = 0) -> Floats:
        """Draw (count, inputs) points, uniformly from each box in turn."""
        boxes = np.arange(count) % len(self.lowers)
        fractions = as_generator(seed).random((count, self.lowers.shape[1]))
        return _interpolate(self.lowers[boxes], self.uppers[boxes], fractions)


type Region = Box | BoxUnion
type BoxLike = Box | tuple[ArrayLike, ArrayLike]
type RegionLike = BoxLike | BoxUnion | Sequence[Box]


def as_box(box: BoxLike, names: Sequence[str] | None = None, parameter: str = "box") -> Box:
    """Return `box` with one side for each of `names`, in that order and with no labels.

    With no `names`, only convert it.
    """
    if isinstance(box, tuple) and len(box) == 2 and not isinstance(box[0], Box):
        box = _convert_pair(box, parameter)
    if not isinstance(box, Box):
        raise InputError(
            f"{parameter} must be a Box, such as pc.Box(lower, upper); got {box!r:.60}."
        )
    if names is None:
        return box
    if box.names is not None and not (has_default_names(box.names) or has_default_names(names)):
        indices = match_names(box.names, names, parameter, allow_extra=True)
    elif len(box) != len(names):
        raise InputError(
            f"{parameter} has {len(box)} sides, for {len(names)} inputs. Give one side each."
        )
    elif box.names is None:
        return box
    else:
        indices = match_names(box.names, names, parameter)
    return Box(box.lower[indices], box.upper[indices])


def as_region(
    region: RegionLike, names: Sequence[str] | None = None, parameter: str = "box"
) -> Region:
    """As `as_box`, but a list of several boxes gives their union."""
    if isinstance(region, BoxUnion):
        as_box(region.hull, names, parameter)
        return region
    entries = list(region) if isinstance(region, list | tuple) else []
    if not entries or not isinstance(entries[0], Box):
        return as_box(region, names, parameter)  # type: ignore[arg-type]
    if names is None:
        names = entries[0].names or [f"x{i}" for i in range(len(entries[0]))]
    boxes = [as_box(box, names, f"{parameter}[{i}]") for i, box in enumerate(entries)]
    if len(boxes) == 1:
        return boxes[0]
    return BoxUnion(np.array([b.lower for b in boxes]), np.array([b.upper for b in boxes]))


def get_hull(region: Region) -> Box:
    """Return the smallest box around `region`."""
    return region if isinstance(region, Box) else region.hull


def get_box_bounds(region: Region) -> tuple[Floats, Floats]:
    """Return (lowers, uppers) of the boxes of `region`, each (boxes, inputs)."""
    if isinstance(region, Box):
        return region.lower[None], region.upper[None]
    return region.lowers, region.uppers


def _convert_pair(pair: tuple[ArrayLike, ArrayLike], parameter: str) -> Box:
    """Read (lower, upper), unless it could as well be one (lower, upper) pair per input."""
    box = Box(*pair)
    if len(box) == 2 and all(isinstance(side, list | tuple) for side in pair):
        (a, b), (c, d) = box.lower, box.upper
        if a < b and c < d and b != c:
            raise InputError(
                f"{parameter}={pair!r} could be (lower, upper) or one interval per input. "
                "Give pc.Box(lower, upper)."
            )
    return box


def _as_side(values: ArrayLike, names: tuple[str, ...] | None, parameter: str) -> Floats:
    if names is None or get_labels(values) is None:
        return as_floats(values, parameter).ravel()
    return as_points(values, names, parameter)[0].ravel()


def _interpolate(lower: Floats, upper: Floats, fractions: Floats) -> Floats:
    """Return lower + fractions · (upper - lower), with no overflow."""
    return np.clip(2 * (lower / 2 + fractions * (upper / 2 - lower / 2)), lower, upper)
