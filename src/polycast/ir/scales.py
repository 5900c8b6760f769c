"""The default scales and word sizes of int32 code."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, as_floats, as_points
from polycast.base.errors import InputError
from polycast.base.names import get_labels
from polycast.polynomial.box import Box
from polycast.polynomial.magnitudes import bound_radii, bound_terms
from polycast.polynomial.proof import FixedPointFormat
from polycast.polynomial.representation import Representation

HALF_SPAN_COUNTS = {
    32: 2**15,
    64: 2**28,
}  # by product width: the counts in half of an input's range
OUTPUT_COUNTS = 32_000  # in the largest output, so that a table fits 16 bits
COUNTS_PER_TOLERANCE = 16
NARROW_RESOLUTION = 2.0**-11  # of the terms' size: a smaller tolerance gets 64-bit products


def validate_scale(scale: ArrayLike | None, names: Sequence[str], parameter: str) -> Floats | None:
    """Return one positive number for each of `names`, from that many or from one."""
    if scale is None:
        return None
    is_labelled = get_labels(scale) is not None
    values = (
        as_points(scale, names, parameter)[0] if is_labelled else as_floats(scale, parameter)
    ).ravel()
    if len(values) not in (1, len(names)) or not (np.isfinite(values) & (values > 0)).all():
        raise InputError(
            f"{parameter} is {scale!r:.60}; expected a finite number above 0, or "
            f"{len(names)} of them."
        )
    return np.broadcast_to(values, len(names)).copy()


def choose_input_scale(box: Box, product_bits: int) -> Floats:
    """Return the finest powers of two that need no shift before a product."""
    magnitudes = np.maximum(np.abs(box.lower), np.abs(box.upper))
    half_spans = np.where(box.width > 0, box.width / 2, magnitudes)
    scale = np.maximum(half_spans / HALF_SPAN_COUNTS[product_bits], magnitudes / 2.0**30)
    return _round_up_to_power(scale)


def choose_output_scale(magnitudes: Floats, tolerance: Floats | None) -> Floats:
    """Return powers of two for outputs up to `magnitudes`, fine enough for `tolerance`."""
    scale = magnitudes / OUTPUT_COUNTS
    if tolerance is not None:
        scale = np.minimum(scale, tolerance / (2 * COUNTS_PER_TOLERANCE))
    return _round_up_to_power(np.maximum(scale, magnitudes / 2.0**30))


def choose_format(
    p: Representation,
    tolerance: Floats | None,
    input_scale: Floats | None = None,
    output_scale: Floats | None = None,
    product_bits: int | None = None,
) -> FixedPointFormat:
    """Return a format whose rounding should be well under `tolerance`, with any scales given."""
    p.reject_stages("int32", allowed=("union", "clip"))
    if p.box is None:
        raise InputError(
            "int32 code needs a box, from which its scales follow, and this polynomial has none. "
            'Use approximate(model, box, tol=..., precision="int32").'
        )
    radii = bound_radii(p.centers, *p.get_piece_bounds())
    magnitudes = bound_terms(p.terms, p.coefficients, radii).sum(axis=1).max(axis=0)
    if product_bits is None:
        is_narrow = tolerance is None or (tolerance >= NARROW_RESOLUTION * magnitudes).all()
        product_bits = 32 if is_narrow else 64
    return FixedPointFormat(
        choose_input_scale(p.box, product_bits) if input_scale is None else input_scale,
        choose_output_scale(magnitudes, tolerance) if output_scale is None else output_scale,
        product_bits,
    )


def _round_up_to_power(values: Floats) -> Floats:
    """Return the next power of two; 1 for 0."""
    fractions, exponents = np.frexp(values)
    powers: Floats = np.ldexp(1.0, exponents - (fractions == 0.5))
    return powers
