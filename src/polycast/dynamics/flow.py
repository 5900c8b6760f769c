"""The Taylor polynomial of the map from the first state of dx/dt = f(x) to the last."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.polynomial import Polynomial
from polycast.api.taylor import taylor
from polycast.base import progress
from polycast.base.arrays import Floats, as_count
from polycast.base.errors import InputError, SingularityError, TooLargeError
from polycast.dynamics.events import INTERVAL_COUNT, find_events, has_jump
from polycast.dynamics.integrator import STAGES, SeriesIntegrator, Snapshot
from polycast.dynamics.packing import pack_graph
from polycast.dynamics.systems import as_finite_number, load_at
from polycast.expansion.plan import get_composition_plan
from polycast.graph.nodes import Graph
from polycast.importers import ModelSource, load_model
from polycast.polynomial import terms

MAX_BATCH_STEPS = 32  # steps that are checked for events together
MAX_BATCH_VALUES = 4_000_000
EVENT_RESOLUTION = 1e-9  # an event is located to this fraction of its time


def flow_map(
    f: ModelSource,
    at: ArrayLike,
    time: float,
    order: int,
    *,
    controls: ArrayLike | None = None,
    rtol: float = 1e-10,
    atol: float = 1e-12,
) -> Polynomial:
    """Expand the map from a state near `at` to the state `time` later, under dx/dt = f(x).

    Parameters
    ----------
    f
        The rate of change, as a function of the state and then the controls.
    at
        The initial state about which to expand.
    time
        The duration, which may be negative.
    order
        The order of the polynomial.
    controls
        Values that are held over the whole time. They become further inputs of the polynomial,
        which is then a step for `rollout` or `control_problem`.
    rtol, atol
        The relative and absolute limits on each step's error in every coefficient.

    Returns
    -------
    Polynomial
        A Taylor polynomial. It holds near `at`, and its error is not proved.

    Raises
    ------
    SingularityError
        If the state blows up, or if the path crosses a kink of `f` (at order 2 or more) or a jump
        (at order 1 or more), where the series of the flow is not that of `f`.
    TooLargeError
        After 100,000 steps, as on a stiff system.

    Examples
    --------
    >>> import polycast as pc
    >>> flow = pc.dynamics.flow_map(lambda x: x * x, at=[1.0], time=0.5, order=2)
    >>> flow.coefficients.ravel().round(6).tolist()
    [2.0, 4.0, 4.0]
    """
    order, time = as_count(order, "order"), as_finite_number(time, "time")
    rtol, atol = as_finite_number(rtol, "rtol"), as_finite_number(atol, "atol")
    if not (rtol >= 1e-15 and atol > 0):
        raise InputError(f"Expected rtol >= 1e-15 and atol > 0; got {rtol} and {atol}.")
    system, center = load_at(f, at, controls)
    model = load_model(system)
    with np.errstate(all="ignore"):
        steps = iterate_flow_steps(model.graph, center, time, order, rtol, atol)
        last = next(steps)
        variation = np.abs(last.series)
        for snapshot in steps:
            variation += np.abs(snapshot.series - last.series)
            last = snapshot
    # The integration's error acts as a shift in time of about rtol · time. Near a blow-up, that
    # shift moves a coefficient further than it has moved on the whole path.
    shift = np.abs(last.rates) * abs(time) * min(10 * rtol, 0.01)
    if (shift > np.maximum(variation, atol + rtol * variation.max(axis=0))).any():
        raise SingularityError(
            f"The flow cannot be followed to t = {time:.9g}: the state or its derivatives blow up "
            "at or near that time. Use a shorter time, or a smaller rtol."
        )
    n, names = model.n_outputs, model.input_names
    result = Polynomial(last.series[:, :n], center, names, names[:n])
    kinks = taylor(model, at=center, order=1).kinks if order else ()  # a path may rest on one
    return Polynomial.from_representation(replace(result.representation, kinks=kinks))


def iterate_flow_steps(
    graph: Graph, center: Floats, time: float, order: int, rtol: float, atol: float
) -> Iterator[Snapshot]:
    """Yield the identity about `center`, then its image after each step.

    A step with an unresolved event is taken again, with stops around the event, until the event
    is resolved or lies in a very short step.
    """
    n, graph = len(center), pack_graph(graph)
    series = np.zeros((terms.check_term_count(n, order, 3 * STAGES * n), n))
    series[0], series[1 : n + 1] = center, np.eye(n)[: len(series) - 1]
    plan = get_composition_plan(graph, n, order)
    starts = np.array([terms.count_terms(n, degree - 1) for degree in range(order + 2)])
    integrator = SeriesIntegrator(
        lambda x: plan.expand(x.reshape(1, -1))[0][0], series, starts, rtol, atol
    )
    sign, stops = np.sign(time), [abs(time)]
    min_width = EVENT_RESOLUTION * min(abs(time), integrator.step_size)
    batch_size = max_batch_size = max(1, min(MAX_BATCH_STEPS, MAX_BATCH_VALUES // series.size))
    path = [integrator.take_snapshot()]
    yield path[0]
    while integrator.time != time:
        failure = None
        try:
            while len(path) <= batch_size and integrator.time != time:
                integrator.advance_toward(sign * stops[bisect_right(stops, abs(integrator.time))])
                path.append(integrator.take_snapshot())
        except (SingularityError, TooLargeError) as error:
            failure = error  # unless a missed event led to it
        batch_size = min(max_batch_size, 2 * batch_size)
        if unresolved := _find_unresolved_step(graph, path, order, min_width):
            step, interval = unresolved
            start, end = abs(path[step].time), abs(path[step + 1].time)
            for index in (interval, interval + 1):
                insort(stops, min(end, start + (end - start) * index / INTERVAL_COUNT))
            del path[step + 1 :]
            integrator.restore_snapshot(path[-1])
            batch_size = min(2, max_batch_size)
        elif failure:
            raise failure
        yield from path[1:]
        del path[:-1]
        progress.report_progress("Integrating", integrator.time / time)


def _find_unresolved_step(
    graph: Graph, path: list[Snapshot], order: int, min_width: float
) -> tuple[int, int] | None:
    """The first (step, interval) to take again. Raises at a located event that spoils `order`.

    Series carried across a kink miss how the time of the crossing depends on the initial state.
    That changes the terms from degree 2 on; and from degree 1 on if the rate jumps there.
    """
    times = np.array([snapshot.time for snapshot in path])
    states = np.array([snapshot.series[0] for snapshot in path])
    for event in find_events(graph, times, states, np.array([s.rates[0] for s in path])):
        start, end = times[event.step : event.step + 2]
        if (
            abs(end - start) > max(min_width, EVENT_RESOLUTION * abs(end))
            and not event.is_quantized
        ):
            return event.step, event.interval
        if event.is_crossing and order:
            exact_order = 0 if has_jump(graph, *states[event.step : event.step + 2]) else 1
            if order > exact_order:
                raise SingularityError(
                    f"The path crosses a kink of {event.title} at t = {end:.6g}, and across it "
                    f"only the terms up to order {exact_order} would be right. Use that order or "
                    "a shorter time, or replace the model by pc.approximate's polynomial."
                )
    return None
