"""A binary tree of splits that divides a box into pieces."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError
from polycast.polynomial.box import Box


class Tree(NamedTuple):
    """One row per split, so one fewer than there are pieces.

    Start at split 0. From split k go to children[k, 1] if x[axes[k]] >= thresholds[k], and else to
    children[k, 0]. A negative child c is piece -1 - c. A tree without splits has only piece 0.
    """

    axes: Indices
    thresholds: Floats
    children: Indices

    @classmethod
    def single_piece(cls) -> Tree:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty((0, 2), np.int64))

    def validate(self, n_inputs: int) -> None:
        """Raise an InputError unless the arrays are a tree whose splits follow their parents."""
        count = len(self.axes)
        expected = np.r_[-count - 1 : 0, 1:count] if count else []
        if not (
            self.axes.shape == self.thresholds.shape == (count,)
            and self.children.shape == (count, 2)
            and ((self.axes >= 0) & (self.axes < n_inputs)).all()
            and np.isfinite(self.thresholds).all()
            and np.array_equal(np.sort(self.children, None), expected)
            and ((self.children < 0) | (self.children > np.arange(count)[:, None])).all()
        ):
            raise InputError("The splits do not form a tree. Give each piece and split one parent.")

    def get_piece_bounds(self, box: Box) -> tuple[Floats, Floats]:
        """Return (lower, upper) of the pieces of `box`, each (pieces, inputs)."""
        count = len(self.axes)
        # Splits fill the rows from the front, and pieces (negative numbers) from the back.
        sides = np.empty((2 * count + 1, 2, len(box)))
        sides[0] = box.lower, box.upper
        level = np.arange(min(count, 1))
        while len(level):
            axes, at, children = self.axes[level], self.thresholds[level], self.children[level]
            if not ((sides[level, 0, axes] <= at) & (at <= sides[level, 1, axes])).all():
                raise InputError(
                    "A threshold lies outside the part that it splits. Move it inside."
                )
            sides[children] = sides[level, None]
            sides[children[:, 0], 1, axes] = sides[children[:, 1], 0, axes] = at
            level = children[children >= 0]
        pieces = sides[count:][::-1]
        return pieces[:, 0].copy(), pieces[:, 1].copy()
