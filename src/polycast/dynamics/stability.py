"""Equilibria, their linearisation and their stability."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Floats, as_count, as_floats, as_points, require_finite
from polycast.base.errors import InputError
from polycast.dynamics.roots import RootSearch, compute_values_and_jacobians
from polycast.dynamics.systems import load_at
from polycast.importers import ModelSource
from polycast.polynomial.box import Box, as_box
from polycast.polynomial.terms import check_term_count


class Linearization(NamedTuple):
    """A system to first order: f(x + dx, u + du) is about value + A dx + B du.

    Attributes
    ----------
    value
        f(x, u).
    A, B
        The exact Jacobians in the state and in the controls.

    Examples
    --------
    >>> import polycast as pc
    >>> linearization = pc.dynamics.linearize(lambda x: x * x, [3])
    >>> linearization.value.tolist(), linearization.A.tolist()
    ([9.0], [[6.0]])
    """

    value: Floats
    A: Floats
    B: Floats


class Equilibrium(NamedTuple):
    """A state at which a system rests.

    Attributes
    ----------
    state
        The equilibrium.
    stability
        "marginal" if the linearisation does not decide, or if rounding would.
    eigenvalues
        Those of A, the least stable first.
    A, B
        The exact Jacobians in the state and in the controls.
    residual
        The largest entry of f(x), or of f(x) - x for a step.

    Examples
    --------
    >>> import polycast as pc
    >>> (rest,) = pc.dynamics.equilibria(lambda x: 2 - 2 * x, pc.Box([0], [3]), continuous=True)
    >>> rest.state.round(9).tolist(), rest.stability
    ([1.0], 'stable')
    """

    state: Floats
    stability: Literal["stable", "unstable", "marginal"]
    eigenvalues: NDArray[np.complex128]
    A: Floats
    B: Floats
    residual: float


def linearize(f: ModelSource, at: ArrayLike, *, controls: ArrayLike | None = None) -> Linearization:
    """Compute the value and the exact Jacobians of a system at one state.

    Parameters
    ----------
    f
        The next state, or dx/dt, from the state and then the controls.
    at
        The state.
    controls
        The controls, if `f` takes any.

    Returns
    -------
    Linearization

    Raises
    ------
    SingularityError
        If `f` has no derivative there.

    Examples
    --------
    >>> import polycast as pc
    >>> value, A, B = pc.dynamics.linearize(lambda x, u: x * x + 3 * u, [2], controls=[0])
    >>> A.tolist(), B.tolist()
    ([[4.0]], [[3.0]])
    """
    system, point = load_at(f, at, controls)
    system(point)  # raises outside a polynomial's region
    values, jacobians = compute_values_and_jacobians(system, point[None])
    return Linearization(values[0], *np.hsplit(jacobians[0], [system.n_outputs]))


def equilibria(
    f: ModelSource,
    near: Box | ArrayLike,
    *,
    continuous: bool,
    controls: ArrayLike | None = None,
    starts: int = 256,
) -> list[Equilibrium]:
    """Search for the states at which a system rests. This does not prove that there are no others.

    Parameters
    ----------
    f
        The next state, or dx/dt, from the state and then the controls.
    near
        A box to search, or one or more guesses.
    continuous
        True to solve f(x) = 0, and False to solve f(x) = x.
    controls
        The controls, which are held.
    starts
        The number of seeded points in a box from which Newton's method starts. A quarter as many
        again lie at smaller and smaller distances from the origin.

    Returns
    -------
    list of Equilibrium
        Sorted by state. Points that only rounding separates count as one.

    Raises
    ------
    InputError
        If the sizes of `near` and `controls` do not fit `f`.

    Examples
    --------
    >>> import polycast as pc
    >>> found = pc.dynamics.equilibria(lambda x: x - x**3, pc.Box([-2], [2]), continuous=True)
    >>> [equilibrium.stability for equilibrium in found]
    ['stable', 'unstable', 'stable']
    """
    if not isinstance(continuous, bool | np.bool_):
        raise InputError(
            f"continuous must be True, for dx/dt = f(x), or False, for a step; got {continuous!r}."
        )
    box = near if isinstance(near, Box) else None
    guesses = np.atleast_2d(as_floats(near if box is None else box.center, "near"))
    require_finite(guesses, "near")
    if guesses.ndim != 2 or not guesses.size:
        raise InputError("near must be a Box, one guess, or an array of shape (guesses, states).")
    system, first = load_at(f, guesses[0], controls)
    n = system.n_outputs
    if box is None:
        guesses = as_points(near, system.input_names[:n], "near")[0]
    else:
        box = as_box(box, system.input_names[:n], "near")
        guesses = _sample_guesses(box, as_count(starts, "starts", 1))
    sizes = np.abs(guesses).max(axis=0)
    search = RootSearch(system, first[n:], continuous, box, np.where(sizes > 0, sizes, 1))
    results = []
    with np.errstate(all="ignore"):
        points, uncertainty = search.find_roots(guesses)
        while len(points):
            results.append(_classify_equilibrium(search, points[0], uncertainty[0]))
            is_distinct = (np.abs(points - points[0]) > uncertainty + uncertainty[0]).any(axis=1)
            points, uncertainty = points[is_distinct], uncertainty[is_distinct]
    units = np.abs([result.state for result in results]).max(axis=0, initial=1e-300)
    units = np.maximum(units, 1e-9 * search.units)
    return sorted(results, key=lambda result: (result.state / units).round(6).tolist())


def _sample_guesses(box: Box, count: int) -> Floats:
    """Uniform points, and points at many scales: a wide box says little about a state's size."""
    check_term_count(len(box), 1, 2 * count * len(box))
    points = np.vstack([box.center, box.sample(count - 1)])
    origin = np.clip(0.0, box.lower, box.upper)
    factors = np.geomspace(1e-1, 1e-12, count // 4)[:, None]
    return np.vstack([points, origin + factors * (points[1 : 1 + count // 4] - origin)])


def _classify_equilibrium(search: RootSearch, point: Floats, uncertainty: Floats) -> Equilibrium:
    """The verdict must hold throughout the point's uncertainty; and with the Jacobian rounded
    differently, which moves a double eigenvalue by the square root of the rounding."""
    rng, n = np.random.default_rng(0), search.n
    directions = rng.choice([-1.0, 1.0], (3, n))
    offsets = np.vstack([np.zeros(n), directions, -directions]) * uncertainty
    residuals, jacobians = search.linearize_at((point + offsets).clip(search.lower, search.upper))
    jitter = 1e-14 * rng.normal(size=(3, n, n))
    matrices = jacobians[..., :n] * (1 + np.vstack([0 * jitter[:1], jitter, -jitter]))
    matrices = matrices[np.isfinite(matrices).all(axis=(1, 2))]
    eigenvalues = np.linalg.eigvals(matrices).astype(complex)
    growth = eigenvalues.real if search.continuous else np.abs(eigenvalues) - 1
    fastest = growth.max(axis=1)
    margin = 2 * np.abs(fastest - fastest[0]).max() + 1e-12 * np.abs(eigenvalues[0]).max()
    return Equilibrium(
        point.copy(),
        "unstable" if fastest[0] > margin else "stable" if fastest[0] < -margin else "marginal",
        eigenvalues[0, np.argsort(-growth[0], kind="stable")],
        jacobians[0, :, :n].copy(),
        jacobians[0, :, n:].copy(),
        float(np.abs(residuals[0]).max()),
    )
