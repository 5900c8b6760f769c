"""The observed range of validity of a Taylor polynomial. Nothing here is proved."""

import math
from collections.abc import Callable, Sequence
from decimal import ROUND_FLOOR, Context
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, as_floats, as_generator
from polycast.base.errors import InputError
from polycast.base.names import match_names
from polycast.graph.model import Model
from polycast.importers import ModelSource, load_model_at
from polycast.polynomial.evaluation import build_evaluator
from polycast.polynomial.representation import Representation, ResultLike, as_representation

TOLERANCES = (1e-6, 1e-3, 1e-1)
MIN_RADIUS, MAX_RADIUS = 1e-12, 1e3  # the search's range; the far end grows with the centre
RAY_COUNT, PROBE_COUNT, TRIAL_COUNT, MAX_ROUNDS = 32, 128, 32, 20
FINAL_SAMPLE_SIZE = 2**14  # rays × inputs
SHRINK_FACTORS = 1 - np.geomspace(0.005, 0.9, 16)  # where to look between a failure and the centre


class Validity(NamedTuple):
    """The distances from its centre at which a Taylor polynomial's error was observed to be small.

    Attributes
    ----------
    tolerances : tuple of float
        The absolute errors that were searched for, each the largest over the outputs.
    radii : tuple of float
        With every input within `radii[i]` of the centre, no sampled error reached `tolerances[i]`.
        It is 0 if such an error was found next to the centre.
    searched : float
        The largest radius that was searched.
    """

    tolerances: tuple[float, ...]
    radii: tuple[float, ...]
    searched: float


def observed_validity(
    model: ModelSource,
    polynomial: ResultLike,
    tolerances: Sequence[float] = TOLERANCES,
    seed: int = 0,
) -> Validity:
    """Search around a Taylor polynomial's centre for the nearest error of each size.

    The search takes some thousands of evaluations and can miss a narrow feature; `certify` proves
    a bound. A point where the model is not finite counts as an error of every size.

    Parameters
    ----------
    model : ModelSource
        The model that was expanded.
    polynomial : Polynomial
        Its Taylor polynomial.
    tolerances : sequence of float
        The absolute errors to search for.
    seed : int
        The seed of the random search.

    Returns
    -------
    Validity
        A radius for each tolerance.

    Raises
    ------
    InputError
        If a tolerance is not positive, or the polynomial's names or sizes are not the model's.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> p = pc.taylor(np.sin, at=0, order=1)
    >>> pc.observed_validity(np.sin, p, [1e-3]).radii
    (0.18,)
    """
    limits, p = as_floats(tolerances, "tolerances").ravel(), as_representation(polynomial)
    if not (limits > 0).all():
        raise InputError(f"tolerances is {tolerances!r}; expected numbers above 0.")
    point = np.resize(p.centers[0], p.n_inputs + len(p.fixed_inputs))
    compute_errors = _build_error_function(load_model_at(model, point), p)
    max_radius = _round_down(MAX_RADIUS * max(1.0, np.abs(p.centers[0]).max(initial=0)))
    rng = as_generator(seed)

    # Rays to the surface of the unit cube, mostly to its corners, where errors tend to be largest.
    rays = _project_onto_cube(rng.normal(0, 4, (RAY_COUNT, p.n_inputs)))
    trial_radii = np.geomspace(MIN_RADIUS, max_radius, 26)
    errors = compute_errors(
        (trial_radii[:, None, None] * rays).reshape(len(trial_radii) * RAY_COUNT, -1)
    )
    errors = errors.reshape(len(trial_radii), RAY_COUNT)
    radii = []
    for limit in limits:
        failing = np.flatnonzero(errors.max(axis=1) >= limit)
        if len(failing) == 0 or failing[0] == 0:
            radii.append(0.0 if len(failing) else max_radius)
        else:
            ray = rays[errors[failing[0]].argmax()]
            nearest = _find_nearest_failure(
                compute_errors, ray, trial_radii[failing[0]], limit, rng
            )
            radii.append(_round_down(nearest * SHRINK_FACTORS[0]))
    # An error that reaches one tolerance reaches all the smaller ones.
    radii = [float(np.min(radii, where=limits >= limit, initial=max_radius)) for limit in limits]
    return Validity(tuple(limits.tolist()), tuple(radii), max_radius)


def _find_nearest_failure(
    compute_errors: Callable[[Floats], Floats],
    ray: Floats,
    radius: float,
    limit: float,
    rng: np.random.Generator,
) -> float:
    """From a failure at radius·ray, the radius of the nearest failure that a local search finds.

    Each round turns the ray towards a larger error, then moves inwards while the error stays.
    """
    stalled_rounds = 0
    for _ in range(MAX_ROUNDS):
        ray = _maximize_error_over_rays(compute_errors, ray, radius, rng)
        if stalled_rounds == 2:  # before stopping, sample all directions for another maximum
            shape = FINAL_SAMPLE_SIZE // max(len(ray), 8), len(ray)
            rays = np.vstack([ray, _project_onto_cube(rng.normal(0, 3, shape))])
            ray = rays[compute_errors(radius * rays).argmax()]
        failing = SHRINK_FACTORS[compute_errors(radius * SHRINK_FACTORS[:, None] * ray) >= limit]
        radius *= failing.min(initial=1)
        stalled_rounds = 0 if len(failing) else stalled_rounds + 1
        if stalled_rounds == 3:
            break
    return radius


def _maximize_error_over_rays(
    compute_errors: Callable[[Floats], Floats], ray: Floats, radius: float, rng: np.random.Generator
) -> Floats:
    """A ray with no smaller an error: probe inputs one by one, then join the best changes."""
    inputs = rng.permutation(len(ray))[:PROBE_COUNT]
    ends = np.where(np.abs(ray) == 1, -ray, rng.choice([-1.0, 1.0], len(ray)))[inputs]
    probes = np.tile(ray, (len(inputs), 1))
    probes[np.arange(len(inputs)), inputs] = ends
    ranks = np.argsort(np.argsort(-compute_errors(radius * probes)))
    counts = np.unique(np.geomspace(1, len(inputs), 12).round())
    joined = np.tile(ray, (len(counts), 1))
    joined[:, inputs] = np.where(ranks < counts[:, None], ends, ray[inputs])
    # Random changes, from one input to a wholly new ray.
    changed = (
        rng.random((TRIAL_COUNT, len(ray))) < np.geomspace(1 / len(ray), 1, TRIAL_COUNT)[:, None]
    )
    jumps = _project_onto_cube(np.where(changed, rng.normal(0, 2, changed.shape), ray))
    trials = np.vstack([ray, joined, jumps])
    return np.asarray(trials[compute_errors(radius * trials).argmax()])


def _build_error_function(model: Model, p: Representation) -> Callable[[Floats], Floats]:
    """Return the function from (n, inputs) offsets to (n,) largest |model - polynomial|."""
    names = [*p.input_names, *p.fixed_inputs]
    if p.fixed_inputs and set(names) == set(model.input_names):  # default names, in another order
        inputs = [names.index(name) for name in model.input_names]
    else:
        inputs = match_names(names, model.input_names, "polynomial's inputs")
    outputs = match_names(p.output_names, model.output_names, "polynomial's outputs")
    fixed, evaluate = np.array(list(p.fixed_inputs.values())), build_evaluator(p)

    def compute_errors(offsets: Floats) -> Floats:
        points = p.centers[0] + offsets
        whole = np.hstack([points, np.broadcast_to(fixed, (len(points), len(fixed)))])[:, inputs]
        with np.errstate(all="ignore"):
            errors: Floats = np.abs(model(whole) - evaluate(points)[:, outputs]).max(axis=1)
        return np.where(np.isnan(errors), math.inf, errors)

    return compute_errors


def _project_onto_cube(vectors: Floats) -> Floats:
    clipped = vectors.clip(-1, 1)
    scales: Floats = np.abs(clipped).max(axis=1, keepdims=True, initial=0)
    return np.asarray(clipped / scales)


def _round_down(radius: float) -> float:
    """Two digits, which is all that sampling supports."""
    return float(Context(prec=2, rounding=ROUND_FLOOR).create_decimal(repr(float(radius))))
