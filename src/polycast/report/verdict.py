"""How far a result can be trusted, in plain words."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.export.comments import format_bound
from polycast.report.comparison import RELATIVE_ERROR_LIMIT, Comparison

# The model is sampled in float64, whose rounding no bound covers; this fraction is allowed for it.
MODEL_ROUNDING = 1e-10


class Verdict(NamedTuple):
    """`status` is Proved, Observed, Unchecked or Mismatch. The errors are per output."""

    status: str
    claim: str
    details: list[str]
    proved: Floats | None
    observed: Floats | None


def compute_verdict(c: Comparison) -> Verdict:
    p, details = c.representation, []
    proved, observed = p.error_bound, p.observed_error if c.box == p.box else None
    location = "on the corners" if p.terms.multilinear else "in the box"
    if p.union is not None:
        location = f"in the union of {len(p.union.lowers):,} boxes"
    if p.is_sampled and p.tree is not None and c.model is None and proved is None:
        location = "at the sample points"
    if c.model is not None:
        sampled = c.errors.max(axis=0)
        observed = sampled if observed is None else np.maximum(observed, sampled)
    if c.is_box_chosen:
        criterion = f", where the error stays near {RELATIVE_ERROR_LIMIT:.0%} of the model's range"
        details.append(
            "This polynomial has no box of its own, so the report chose one about its centre"
            f"{criterion * c.is_box_accurate}. Farther out the error can grow without limit."
        )
    if p.proof is not None:
        name = p.proof.model_name or "a model"
        details.append(
            f"It was made from {name}, whose graph has the SHA-256 {p.proof.model_digest}."
        )
    if p.proof is not None and (loop := p.proof.loop) is not None:
        details.append(
            f"Proved in the closed loop, as C in {p.proof.precision}, up to time {loop.time:g}: "
            f"{'; '.join(loop.requirements)}."
        )
    if p.kinks:
        details.append("The centre lies on a kink of the model; the polynomial follows one side.")
    if p.is_sampled:
        details.append("The polynomial was fitted to samples of the model, and is not exact.")
    if not p.complete:
        details.append(
            f"The orders above {p.order} were not computed. Everything here describes the low "
            "orders alone, and the model's own sensitivities may differ."
        )

    if proved is not None:
        if c.model is not None and _violates_bound(c, proved):
            claim = (
                f"The model given differs by up to {c.errors.max():.3g}, more than the saved bound "
                "allows. The bound was proved for another model, and says nothing of this one."
            )
            return Verdict("Mismatch", claim, details, None, c.errors.max(axis=0))
        claim = (
            f"Everywhere {location}, the polynomial is within {format_bound(proved.max())} of the "
            "model that it was made from."
        )
        details.append(
            "The proof is about the real-valued function that the model's weights define, and "
            "covers evaluating the polynomial in float64. It says nothing outside the box."
        )
        return Verdict("Proved", claim, details, proved, observed)
    if observed is None:
        claim = "No error bound is recorded, and no model was given to compare with."
        return Verdict("Unchecked", claim, details, None, None)
    if p.terms.multilinear and len(c.points) == 2**p.n_inputs:
        claim = f"Over all {len(c.points):,} corners, the largest error is {observed.max():.3g}."
    else:
        claim = f"The largest error found {location} is {observed.max():.3g}. This is not a bound."
        details.append("The error comes from samples, and may be larger between them.")
    if not np.isfinite(observed).all():
        details.append("The model is undefined or overflows at some of the points.")
    return Verdict("Observed", claim, details, None, observed)


def _violates_bound(c: Comparison, proved: Floats) -> bool:
    scale = np.abs(c.evaluate_result(c.points)).max(axis=0)
    return bool((c.errors.max(axis=0) > proved + MODEL_ROUNDING * scale).any())
