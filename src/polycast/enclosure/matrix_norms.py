"""Upper bounds on the induced norms of the matrices in zonotopes."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.rounding import ROUNDING_ERROR, inflate_bound
from polycast.enclosure.taylor_models import TaylorModels

MAX_MAGNITUDE = 1e100  # a larger matrix has no bound, so that no square overflows
MAX_ROTATED_SIZE = 200  # entries; a larger matrix is bounded entry by entry


class MatrixZonotopes(NamedTuple):
    """Per cell, the matrices center + Σ_k generators[k] ξ_k + radius ∘ η, with |ξ|, |η| <= 1."""

    center: Floats  # (cells, rows, columns), like `radius`
    generators: Floats  # (cells, generators, rows, columns)
    radius: Floats


def convert_to_zonotopes(entries: TaylorModels, row_count: int) -> MatrixZonotopes:
    """Return the matrices that have these `entries` in C order. Each monomial is a generator."""
    shape = entries.shape[0], row_count, entries.shape[1] // row_count
    generators = np.concatenate([entries.coefficients[..., 1:], entries.symbols], axis=2).mT
    return MatrixZonotopes(
        entries.coefficients[..., 0].reshape(shape),
        generators.reshape(*generators.shape[:2], *shape[1:]),
        entries.radius.reshape(shape),
    )


@np.errstate(all="ignore")
def bound_matrix_norms(matrices: MatrixZonotopes, norm: float) -> Floats:
    """Return (cells,) bounds on the norm 1, 2 or ∞ of `matrices`."""
    magnitudes = np.abs(matrices.center) + np.abs(matrices.generators).sum(axis=1) + matrices.radius
    is_finite = magnitudes.sum(axis=(1, 2)) < MAX_MAGNITUDE
    bounds = np.full(len(magnitudes), np.inf)
    if not is_finite.any():
        return bounds
    if not is_finite.all():
        matrices = MatrixZonotopes._make(array[is_finite] for array in matrices)
    if norm == 1:
        matrices = MatrixZonotopes._make(array.mT for array in matrices)
    if norm != 2:
        bounds[is_finite] = inflate_bound(_bound_row_sums(matrices).max(axis=-1))
    elif magnitudes[0].size <= MAX_ROTATED_SIZE:
        bounds[is_finite] = _bound_rotated_norms(matrices)
    else:
        bounds[is_finite] = _bound_spectral_norms(magnitudes[is_finite])
    return bounds


def _bound_row_sums(matrices: MatrixZonotopes) -> Floats:
    """Σ|a| = Σ s·a + 2 Σ max(0, -s·a) for any signs s, and those of the centre are used."""
    center, generators, radius = matrices
    signs = np.where(center < 0, -1.0, 1.0)
    spread = inflate_bound(np.abs(generators).sum(axis=1) + radius)
    joint = np.abs(np.matvec(generators.swapaxes(1, 2), signs)).sum(axis=-1)
    flips = 2 * np.maximum(spread - np.abs(center), 0.0)
    error = center.shape[-1] * ROUNDING_ERROR * spread
    return np.asarray(joint + (np.abs(center) + radius + flips + error).sum(axis=-1))


def _bound_rotated_norms(matrices: MatrixZonotopes) -> Floats:
    """In the centre's singular basis, only one diagonal entry matters to first order."""
    center, generators, radius = matrices
    left, _, right = np.linalg.svd(center)
    left, right = left.mT, right.mT
    total = np.abs(center) + np.abs(generators).sum(axis=1)
    error = (radius[0].size + 4) * ROUNDING_ERROR * total
    magnitudes = np.abs(left @ center @ right) + np.abs(left) @ (radius + error) @ np.abs(right)
    rotation = left.mT[..., :, None, :, None] * right[..., None, :, None, :]  # a Kronecker product
    size = radius[0].size
    rotated = generators.reshape(*generators.shape[:2], size) @ rotation.reshape(
        *center.shape[:-2], size, size
    )
    magnitudes += np.abs(rotated).sum(axis=-2).reshape(center.shape)
    # The bases are orthogonal only up to rounding: |U⁻¹| <= 1 / (1 - |UᵀU - I|).
    defect = bound_inverse_defect(left.mT, left) + bound_inverse_defect(right.mT, right)
    return inflate_bound(_bound_spectral_norms(magnitudes) / np.maximum(1 - defect, 0.0))


def bound_inverse_defect(left: Floats, right: Floats) -> Floats:
    """Return a bound on |left @ right - I|₂, for square matrices or stacks of them."""
    size = left.shape[-1]
    products = np.abs(left) @ np.abs(right)
    error = (size + 2) * ROUNDING_ERROR * products  # allowance: inverse_defect
    defect: Floats = (np.abs(left @ right - np.eye(size)) + error).sum(axis=(-2, -1))
    return inflate_bound(defect)


def _bound_spectral_norms(magnitudes: Floats) -> Floats:
    """Bound the 2-norms of non-negative matrices M, by Collatz and Wielandt: the eigenvalues of
    MᵀM are at most max_i (MᵀM x)_i / x_i, for any x > 0."""
    if magnitudes.shape[-2] < magnitudes.shape[-1]:
        magnitudes = magnitudes.mT
    scales = inflate_bound(magnitudes.max(axis=(-2, -1)))
    scaled = magnitudes / scales[..., None, None] + 1e-100  # so that no product underflows
    gram = scaled.mT @ scaled
    shifts = np.linalg.eigvalsh(gram)[..., -1, None, None] * (1 + 1e-10)
    vectors = np.abs(
        np.linalg.solve(shifts * np.eye(gram.shape[-1]) - gram, np.ones(gram.shape[-1]))
    )
    ratios = np.matvec(gram, vectors) / vectors
    norms: Floats = np.sqrt(ratios.max(axis=-1)) * scales
    return inflate_bound(norms)
