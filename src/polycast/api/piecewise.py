"""Polynomials on the pieces of a region, with what is known of their error."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.api.polynomial import Polynomial
from polycast.api.result import Result
from polycast.base.arrays import Floats, Indices, as_points
from polycast.base.errors import InputError
from polycast.parallel.device import require_cpu
from polycast.polynomial import storage
from polycast.polynomial.box import Box
from polycast.polynomial.domain import require_inside
from polycast.polynomial.evaluation import find_pieces
from polycast.polynomial.frozen import freeze_array
from polycast.polynomial.proof import FixedPointFormat, Proof
from polycast.polynomial.tree import Tree


class Piece(NamedTuple):
    """`polynomial` takes absolute inputs, and is within `error_bound` on the region in `box`."""

    box: Box
    polynomial: Polynomial
    error_bound: Floats | None


class Piecewise(Result):
    """A region, divided by a tree of splits into pieces, with one polynomial on each.

    `approximate` and `replace_controller` return these. Theirs may also have rotated axes, a union
    of boxes as the region, blended pieces or a final clip; `stages` lists which.

    Parameters
    ----------
    box : Box
    tree : Tree
        The splits.
    coefficients : array_like of shape (pieces, terms, outputs)
        Of powers of x[variables] minus the centre of the piece.
    variables : array_like of int, optional
        The inputs that the polynomials use, ascending; by default all.
    error_bounds : array_like of shape (pieces, outputs), optional
    observed_error : array_like of shape (outputs,), optional
    input_names, output_names : list of str, optional

    Attributes
    ----------
    error_bound : ndarray of shape (outputs,) or None
        Proved. At every real point of the region it bounds the distance from the real-valued
        function that the model's weights define to the exact polynomial. At every float64 point it
        also bounds the distance to ``q(X)`` as computed, or as any other float64 Horner scheme or
        sum of terms computes it. It does not cover the rounding in a framework's own forward
        pass, or evaluating `q` in float32. `error_bounds` has it for each piece.
    observed_error : ndarray of shape (outputs,) or None
        The largest difference that a search found. It is not a bound.
    proof : Proof or None
        The model, assumptions and precision that the bound is about, and any claim about a loop.
    input_scale, output_scale : ndarray or None
        For ``precision="int32"``: value = integer * scale.
    box : Box
        The region, or the smallest box around it; see `contains`.
    n_pieces : int
    stages : tuple of str
        Those of "rotation", "union", "blend" and "clip" that are present.
    centers, lowers, uppers : ndarray of shape (pieces, inputs)
        The centre and the bounds of each piece, along the rotated axes if there are any.

    Raises
    ------
    InputError
        If the shapes disagree, or the splits do not form a tree on `box`.

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> q = pc.approximate(np.abs, pc.Box([-1], [1]), tol=1e-6)
    >>> q.n_pieces, q([-0.5]).round(6), bool(q.contains([2.0]))
    (2, array([0.5]), False)
    """

    kind = "piecewise"

    def __init__(
        self,
        box: Box,
        tree: Tree,
        coefficients: ArrayLike,
        variables: ArrayLike | None = None,
        error_bounds: ArrayLike | None = None,
        observed_error: ArrayLike | None = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> None:
        if not (isinstance(box, Box) and isinstance(tree, Tree)):
            raise InputError("A Piecewise needs a Box and a Tree. Make one with `approximate`.")
        fields = {"lower": box.lower, "upper": box.upper, **tree._asdict()}
        fields |= {"coefficients": coefficients, "variables": variables}
        fields |= {"error_bounds": error_bounds, "observed_error": observed_error}
        fields |= {"input_names": input_names, "output_names": output_names}
        vars(self)["representation"] = storage.unpack_piecewise(fields)

    @property
    def box(self) -> Box:
        assert self.representation.box is not None
        return self.representation.box

    @property
    def tree(self) -> Tree:
        assert self.representation.tree is not None
        return self.representation.tree

    @property
    def n_pieces(self) -> int:
        return self.representation.n_pieces

    @property
    def stages(self) -> tuple[str, ...]:
        return self.representation.stages

    @property
    def coefficients(self) -> Floats:
        return self.representation.coefficients

    @property
    def centers(self) -> Floats:
        return self.representation.centers

    @cached_property
    def variables(self) -> Indices:
        return freeze_array(np.array(self.representation.terms.variables, np.int64))

    @cached_property
    def lowers(self) -> Floats:
        return freeze_array(self.representation.get_piece_bounds()[0])

    @cached_property
    def uppers(self) -> Floats:
        return freeze_array(self.representation.get_piece_bounds()[1])

    @property
    def error_bounds(self) -> Floats | None:
        return self.representation.error_bounds

    @cached_property
    def error_bound(self) -> Floats | None:
        bound = self.representation.error_bound
        return None if bound is None else freeze_array(bound)

    @property
    def observed_error(self) -> Floats | None:
        return self.representation.observed_error

    @property
    def proof(self) -> Proof | None:
        return self.representation.proof

    @property
    def _fixed_point(self) -> FixedPointFormat | None:
        return None if self.proof is None else self.proof.fixed_point

    @property
    def input_scale(self) -> Floats | None:
        return None if self._fixed_point is None else self._fixed_point.input_scale

    @property
    def output_scale(self) -> Floats | None:
        return None if self._fixed_point is None else self._fixed_point.output_scale

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """Each piece, with its polynomial written in all the inputs."""
        self.representation.reject_stages("A list of pieces", allowed=["union"])
        dense, names = self.representation.to_dense(), (self.input_names, self.output_names)
        return tuple(
            Piece(
                Box(self.lowers[k], self.uppers[k]),
                Polynomial.unchecked(dense.coefficients[k], self.centers[k], self.order, *names),
                None if self.error_bounds is None else self.error_bounds[k],
            )
            for k in range(self.n_pieces)
        )

    def __call__(
        self, points: ArrayLike, extrapolate: bool = False, *, device: str = "cpu"
    ) -> Floats:
        """Evaluate at points.

        Parameters
        ----------
        points : array_like of shape (n, inputs) or (inputs,)
            A data frame is matched by name.
        extrapolate : bool
            Give a point outside the region the nearest piece's polynomial, with no bound.
        device : {"cpu"}

        Returns
        -------
        ndarray of shape (n, outputs), or (outputs,) at one point

        Raises
        ------
        InputError
            If a point is outside the region, unless `extrapolate`.
        """
        if device != "cpu":
            require_cpu(device)
        array, single = self._as_points(points, extrapolate)
        values = self._evaluate(array)
        return values[0] if single else values

    def piece_of(self, points: ArrayLike, extrapolate: bool = False) -> Indices:
        """Return the (n,) index of the piece that each point lies in."""
        return find_pieces(self.representation, self._as_points(points, extrapolate)[0])

    def contains(self, points: ArrayLike) -> NDArray[np.bool_]:
        """Test whether each point lies in the region, where the error bound holds.

        Parameters
        ----------
        points : array_like of shape (n, inputs) or (inputs,)

        Returns
        -------
        ndarray of bool, of shape (n,); a scalar at one point
        """
        assert self.representation.region is not None
        array, single = as_points(points, self.input_names, fixed=self.representation.fixed_inputs)
        return self.representation.region.contains(array[0] if single else array)

    def _as_points(self, points: ArrayLike, extrapolate: bool) -> tuple[Floats, bool]:
        p = self.representation
        array, single = as_points(
            points, p.input_names, fixed={} if extrapolate else p.fixed_inputs
        )
        if not extrapolate:
            require_inside(p, array)
        return array, single

    def __repr__(self) -> str:
        proved = "no proved error"
        if self.error_bound is not None:
            proved = f"proved error {float(self.error_bound.max())!r}"
        if self.proof is not None and self.proof.loop is not None:
            proved += ", loop proved"
        return (
            f"Piecewise({self.n_pieces} piece{'s' * (self.n_pieces > 1)} of order {self.order}, "
            f"{', '.join([f'{self.n_inputs} inputs', f'{self.n_outputs} outputs', *self.stages])}, "
            f"{proved})"
        )

    def to_fields(self) -> dict[str, Any]:
        return storage.pack_piecewise(self.representation)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls.from_representation(storage.unpack_piecewise(fields))
