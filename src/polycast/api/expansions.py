"""Taylor polynomials at many centres."""

from collections.abc import Sequence
from functools import partial
from typing import overload

import numpy as np

from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats, Indices
from polycast.expansion.cuda import DeviceArray
from polycast.expansion.diagnostics import list_kinks
from polycast.graph.model import Model
from polycast.graph.noise import estimate_noise
from polycast.polynomial.frozen import freeze_array


def build_polynomial(
    model: Model,
    coefficients: Floats,
    center: Floats,
    order: int,
    wrt: tuple[int, ...] | None,
    diagnostics: Indices,
) -> Polynomial:
    """Return one centre's polynomial in the inputs `wrt`, with the kinks among `diagnostics`."""
    names, outputs = model.input_names, model.output_names
    noise = partial(estimate_noise, model.graph, center)
    if wrt is None and not len(diagnostics):
        return Polynomial.unchecked(
            coefficients, center, order, names, outputs, _estimate_noise=noise
        )
    kinks, fixed = list_kinks(model.graph.nodes, diagnostics), {}
    if wrt is not None:
        fixed = dict(zip(names, center.tolist(), strict=True))
        names, center = tuple(names[i] for i in wrt), center[list(wrt)]
        for name in names:
            del fixed[name]
    return Polynomial.unchecked(
        coefficients, center, order, names, outputs, held=fixed, kinks=kinks, _estimate_noise=noise
    )


class Expansions[A: (Floats, DeviceArray) = Floats](Sequence[Polynomial]):
    """A sequence of Taylor polynomials of one model, as `taylor` returns for many centres.

    Attributes
    ----------
    coefficients : array, (centres, terms, outputs)
        If the centres were given on a GPU, this is an array of the same library on that GPU.
        Indexing the sequence copies one polynomial to the host.
    centers : array, (centres, inputs)
        The centres, in all the model's inputs.
    order : int
        The highest degree.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> expansions = pc.taylor(np.exp, at=[[0.0], [1.0]], order=2)
    >>> expansions.coefficients.shape
    (2, 3, 1)
    >>> print(expansions[0])
    y0 = 1 + x0 + 0.5*x0^2
    """

    def __init__(
        self,
        model: Model,
        coefficients: A,
        centers: A,
        order: int,
        wrt: tuple[int, ...] | None,
        diagnostics: Indices,
    ) -> None:
        if isinstance(coefficients, np.ndarray) and isinstance(centers, np.ndarray):
            coefficients, centers = freeze_array(coefficients), freeze_array(centers)
        self.coefficients: A = coefficients
        self.centers: A = centers
        self.order, self._model, self._wrt = order, model, wrt
        self._diagnostics = diagnostics[np.argsort(diagnostics[:, 1])]
        self._reported_centers = self._diagnostics[:, 1].copy()

    def __len__(self) -> int:
        return int(self.centers.shape[0])

    @overload
    def __getitem__(self, index: int) -> Polynomial: ...
    @overload
    def __getitem__(self, index: slice) -> list[Polynomial]: ...

    def __getitem__(self, index: int | slice) -> Polynomial | list[Polynomial]:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[i] for i in row]
        first, stop = np.searchsorted(self._reported_centers, [row, row + 1])
        coefficients, center = map(_get_host_array, (self.coefficients[row], self.centers[row]))
        diagnostics = self._diagnostics[first:stop]
        return build_polynomial(
            self._model, coefficients, center, self.order, self._wrt, diagnostics
        )

    def __repr__(self) -> str:
        return f"Expansions({len(self)} centres, order {self.order})"


def _get_host_array(array: Floats | DeviceArray) -> Floats:
    if isinstance(array, np.ndarray):
        return array
    from polycast.expansion.cuda.interchange import download_array

    return download_array(array)
