"""The report's pictures. Each function returns a matplotlib Figure, for one output."""

from __future__ import annotations  # so that inspect.signature works without matplotlib

from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from polycast.base.arrays import Floats, as_indices
from polycast.importers import ModelSource
from polycast.polynomial import magnitudes
from polycast.polynomial.box import Box, BoxLike
from polycast.polynomial.evaluation import find_pieces
from polycast.polynomial.representation import ResultLike
from polycast.polynomial.statistics import Statistics
from polycast.polynomial.text import PLAIN
from polycast.report.comparison import Comparison
from polycast.report.figures import (
    BLUE,
    INK,
    ORANGE,
    PALE,
    create_figure,
    draw_message,
    format_label,
    style_axes,
    style_bar_axes,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Subject = ResultLike | Comparison

MAX_SLICES, MAX_BARS, MAX_PAIRED_INPUTS = 4, 10, 8
GRID_SIZE = 256  # points along each side of a map
_COMPACT = PLAIN._replace(times="·")


def plot_slices(
    result: Subject,
    model: ModelSource | None = None,
    box: BoxLike | None = None,
    *,
    output: int | str = 0,
    figure: Figure | None = None,
) -> Figure:
    """Plot model and polynomial along the most influential inputs, through the centre of the box.

    For a multilinear polynomial, each feature goes from absent to present with the others present.

    Parameters
    ----------
    result : result or Comparison
    model, box : optional
        As for `Comparison`.
    output : int or str
    figure : matplotlib.figure.Figure, optional
        The figure to draw in, such as ``pyplot.figure()``.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> figure = pc.report.plot_slices(pc.taylor(np.exp, at=[0], order=2), np.exp)
    """
    c, j = _prepare_comparison(result, model, box, output)
    figure = create_figure(figure, (11, 2.7))
    inputs, is_binary = c.rank_inputs(j, MAX_SLICES), c.representation.terms.multilinear
    panels = figure.subplots(1, len(inputs), sharey=True, squeeze=False)[0]
    for i, axes in zip(inputs, panels, strict=True):
        points = np.tile(c.box.upper if is_binary else c.center, (2 if is_binary else 201, 1))
        points[:, i] = np.linspace(c.box.lower[i], c.box.upper[i], len(points))
        if c.model is not None:
            truth = _mask_outside(c, points, c.evaluate_model(points)[:, j])
            axes.plot(points[:, i], truth, color=PALE, lw=5, label="model")
        values = _mask_outside(c, points, c.evaluate_result(points)[:, j])
        style = "o--" if is_binary else "-"
        axes.plot(points[:, i], values, style, color=INK, lw=1.3, label="polynomial")
        style_axes(axes, format_label(c.representation.input_names[i]))
        if is_binary:
            axes.set_xticks([0, 1], ["absent", "present"])
    panels[0].set_ylabel(format_label(c.representation.output_names[j]))
    panels[0].legend(frameon=False)
    return figure


def plot_error_map(
    result: Subject,
    model: ModelSource | None = None,
    box: BoxLike | None = None,
    *,
    output: int | str = 0,
    figure: Figure | None = None,
) -> Figure:
    """Plot the error over two inputs, through the worst sampled point, with the pieces outlined.

    Parameters
    ----------
    result : result or Comparison
    model, box : optional
        As for `Comparison`.
    output : int or str
    figure : matplotlib.figure.Figure, optional
        The figure to draw in, such as ``pyplot.figure()``.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> figure = pc.report.plot_error_map(pc.taylor(np.exp, at=[0], order=2), np.exp)
    """
    (c, j), figure = _prepare_comparison(result, model, box, output), create_figure(figure)
    p, axes = c.representation, figure.subplots()
    if p.terms.multilinear:
        present = c.points.sum(axis=1).astype(np.int64)
        counts = np.unique(present)
        axes.plot(counts, [c.errors[present == k, j].max() for k in counts], "o-", color=BLUE)
        axes.locator_params(axis="x", integer=True)
        style_axes(axes, "features present", "largest error")
        return figure
    inputs = c.rank_inputs(j, p.n_inputs)
    if p.tree is not None and p.rotation is None:
        split_counts = np.bincount(p.tree.axes, minlength=p.n_inputs)
        inputs = inputs[np.argsort(-split_counts[inputs], kind="stable")]
    inputs, worst_point = np.sort(inputs[:2]), c.points[np.argmax(c.errors[:, j])]
    count = GRID_SIZE if len(inputs) == 2 else 5 * GRID_SIZE
    ticks = [np.linspace(c.box.lower[i], c.box.upper[i], count) for i in inputs]
    points = np.tile(worst_point, (count ** len(inputs), 1))
    points[:, inputs] = np.reshape(np.meshgrid(*ticks), (len(inputs), -1)).T
    errors = np.ma.masked_invalid(_mask_outside(c, points, c.compute_errors(points)[:, j]))
    pieces = _mask_outside(c, points, find_pieces(p, points).astype(np.float64)).reshape(-1, count)
    rows, columns = np.nonzero(np.abs(np.diff(pieces)) > 0)  # a seam lies between two samples
    names = [format_label(p.input_names[i]) for i in inputs]
    if len(inputs) == 1:
        axes.plot(ticks[0], errors, color=BLUE, lw=1)
        axes.vlines(ticks[0][columns + 1], 0, 1, PALE, lw=0.7, transform=axes.get_xaxis_transform())
        style_axes(axes, names[0], "error")
    else:
        extent = ticks[0][0], ticks[0][-1], ticks[1][0], ticks[1][-1]
        image = axes.imshow(
            errors.reshape(count, count), "Blues", origin="lower", aspect="auto", extent=extent,
            vmin=0, interpolation="none",
        )  # fmt: skip
        figure.colorbar(image, label="error (dot: the worst sample)").outline.set_visible(False)
        seams = np.zeros((count, count, 4))
        seams[rows, columns + 1] = seams[1:][np.abs(np.diff(pieces, axis=0)) > 0] = 0, 0, 0, 0.6
        axes.imshow(seams, origin="lower", aspect="auto", extent=extent, interpolation="none")
        axes.plot(*worst_point[inputs], "o", color=ORANGE, mec="white", clip_on=False)
        axes.set_ylim(extent[2:])
        style_axes(axes, *names)
    if ticks[0][0] < ticks[0][-1]:
        axes.set_xlim(ticks[0][0], ticks[0][-1])
    return figure


def plot_error_by_order(
    result: Subject,
    model: ModelSource | None = None,
    box: BoxLike | None = None,
    *,
    output: int | str = 0,
    figure: Figure | None = None,
) -> Figure:
    """Plot the largest sampled error when the polynomial is cut at each order.

    Parameters
    ----------
    result : result or Comparison
    model, box : optional
        As for `Comparison`.
    output : int or str
    figure : matplotlib.figure.Figure, optional
        The figure to draw in, such as ``pyplot.figure()``.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> figure = pc.report.plot_error_by_order(pc.taylor(np.exp, at=[0], order=2), np.exp)
    """
    (c, j), figure = _prepare_comparison(result, model, box, output), create_figure(figure)
    axes, errors = figure.subplots(), c.errors_by_order[:, j]
    axes.plot(errors, "o-", color=BLUE, label="observed")
    if c.representation.error_bound is not None:
        axes.plot(
            c.representation.order,
            c.representation.error_bound[j],
            "v",
            color=ORANGE,
            label="proved",
        )
    if len(positive := errors[(errors > 0) & (errors < np.inf)]) == len(errors):
        axes.set_yscale("log")
    elif len(positive):  # a logarithm has no place for an error of 0
        axes.set_yscale("symlog", linthresh=positive.min())
    axes.minorticks_off()
    axes.locator_params(axis="x", integer=True)
    axes.legend(frameon=False)
    style_axes(axes, "order", "largest error")
    return figure


def plot_terms(
    result: Subject,
    model: ModelSource | None = None,
    box: BoxLike | None = None,
    *,
    output: int | str = 0,
    figure: Figure | None = None,
) -> Figure:
    """Plot the terms that grow largest on the box; of several pieces, in the one at its centre.

    Parameters
    ----------
    result : result or Comparison
    model, box : optional
        As for `Comparison`.
    output : int or str
    figure : matplotlib.figure.Figure, optional
        The figure to draw in, such as ``pyplot.figure()``.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> figure = pc.report.plot_terms(pc.taylor(np.exp, at=[0], order=2), np.exp)
    """
    (c, j), figure = _prepare_comparison(result, model, box, output), create_figure(figure)
    p, axes = c.representation, figure.subplots()
    k, sides = int(find_pieces(p, c.center[None])[0]), [c.box.lower, c.box.upper]
    if p.n_pieces > 1 or p.rotation is not None:
        sides = [side[k] for side in p.get_piece_bounds()]
    column = p.coefficients[k, :, j]
    radii = magnitudes.bound_radii(p.centers[k], *sides)[None]
    largest = magnitudes.bound_terms(p.terms, column[None, :, None], radii).ravel()
    terms = np.argsort(-largest, kind="stable")[: min(MAX_BARS, np.count_nonzero(largest))]
    labels = [
        format_label(text or "constant", 44) for text in _COMPACT.format_monomials(p, k, terms, 3)
    ]
    colors = [BLUE if column[t] > 0 else ORANGE for t in terms]
    bars = axes.barh(range(len(terms)), largest[terms], color=colors, tick_label=labels or None)
    axes.bar_label(bars, [f"{column[t]:+.3g}" for t in terms], padding=3, fontsize=8)
    axes.margins(x=0.25)
    where = " in the central piece" if p.n_pieces > 1 else ""
    style_bar_axes(axes, len(terms), f"largest size{where}\n(labels are coefficients)")
    return figure


def plot_sensitivities(
    result: Subject,
    model: ModelSource | None = None,
    box: BoxLike | None = None,
    *,
    output: int | str = 0,
    figure: Figure | None = None,
) -> Figure:
    """Plot first-order and total Sobol indices, for inputs uniform on the box.

    Parameters
    ----------
    result : result or Comparison
    model, box : optional
        As for `Comparison`.
    output : int or str
    figure : matplotlib.figure.Figure, optional
        The figure to draw in, such as ``pyplot.figure()``.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> figure = pc.report.plot_sensitivities(pc.taylor(np.exp, at=[0], order=2), np.exp)
    """
    (c, j), figure = _prepare_comparison(result, model, box, output), create_figure(figure)
    if not c.statistics.defined[j]:
        return draw_message(figure, _explain_undefined(c))
    axes, inputs = figure.subplots(), c.rank_inputs(j, MAX_BARS)
    rows, names = (
        range(len(inputs)),
        [format_label(c.representation.input_names[i]) for i in inputs],
    )
    total = c.statistics.total[inputs, j]
    bars = axes.barh(rows, total, color=PALE, tick_label=names, label="with interactions")
    axes.barh(rows, c.statistics.first_order[inputs, j], color=BLUE, label="alone")
    axes.bar_label(bars, fmt="%.2g", padding=3, fontsize=8)
    axes.set_xlim(0, 1.1)
    axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    style_bar_axes(
        axes, len(inputs), "sampled " * c.has_sampled_statistics + "fraction of the variance"
    )
    return figure


def plot_interactions(
    result: Subject,
    model: ModelSource | None = None,
    box: BoxLike | None = None,
    *,
    output: int | str = 0,
    figure: Figure | None = None,
) -> Figure:
    """Plot the largest second-order Sobol indices among the most influential inputs.

    Parameters
    ----------
    result : result or Comparison
    model, box : optional
        As for `Comparison`.
    output : int or str
    figure : matplotlib.figure.Figure, optional
        The figure to draw in, such as ``pyplot.figure()``.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> figure = pc.report.plot_interactions(pc.taylor(np.exp, at=[0], order=2), np.exp)
    """
    (c, j), figure = _prepare_comparison(result, model, box, output), create_figure(figure)
    statistics, inputs = c.statistics, c.rank_inputs(j, MAX_PAIRED_INPUTS)
    if not statistics.defined[j]:
        return draw_message(figure, _explain_undefined(c))
    if not isinstance(statistics, Statistics):
        return draw_message(figure, "No closed form with rotated axes,\na blend or a clip.")
    fractions = {pair: statistics.interaction(pair)[j] for pair in combinations(sorted(inputs), 2)}
    ranked = sorted(fractions, key=fractions.__getitem__, reverse=True)[:MAX_BARS]
    if not (pairs := [pair for pair in ranked if fractions[pair] > 1e-12]):
        return draw_message(figure, "No pair of inputs interacts.")
    axes = figure.subplots()
    names = [
        " × ".join(format_label(c.representation.input_names[i], 20) for i in pair)
        for pair in pairs
    ]
    bars = axes.barh(range(len(pairs)), [fractions[s] for s in pairs], color=BLUE, tick_label=names)
    axes.bar_label(bars, fmt="%.2g", padding=3, fontsize=8)
    axes.set_xlim(0, max(0.1, 1.2 * fractions[pairs[0]]))  # a negligible fraction must look small
    style_bar_axes(axes, len(pairs), "fraction of the variance")
    return figure


def _prepare_comparison(
    result: Subject, model: ModelSource | None, box: BoxLike | None, output: int | str
) -> tuple[Comparison, int]:
    c = result if isinstance(result, Comparison) else Comparison(result, model, box)
    return c, as_indices([output], c.representation.output_names, "output")[0]


def _explain_undefined(c: Comparison) -> str:
    if isinstance(c.region, Box):
        return "Undefined: this output is constant."
    return "Undefined: on a union of boxes\nthe inputs are not independent."


def _mask_outside(c: Comparison, points: Floats, values: Floats) -> Floats:
    return np.where(c.region.contains(points), values, np.nan)
