"""The report on one result."""

from collections.abc import Sequence
from html import escape

import numpy as np

from polycast.base import progress
from polycast.base.arrays import as_indices
from polycast.base.errors import import_extra
from polycast.export.comments import format_bound
from polycast.files.access import PathLike, atomic_write
from polycast.importers import ModelSource
from polycast.polynomial.box import BoxLike
from polycast.polynomial.reduction import select_outputs
from polycast.polynomial.representation import ResultLike
from polycast.polynomial.text import format_text
from polycast.report import html, plots
from polycast.report.comparison import Comparison
from polycast.report.verdict import Verdict, compute_verdict

MAX_PLOTTED_OUTPUTS = 3  # unless `outputs` is given

# (function, title, whether it needs the model)
_PLOTS = (
    (plots.plot_slices, "Along the most influential inputs", False),
    (plots.plot_error_map, "Where the error lies", True),
    (plots.plot_error_by_order, "Error against order", True),
    (plots.plot_terms, "Leading terms", False),
    (plots.plot_sensitivities, "Sensitivities (Sobol indices)", False),
    (plots.plot_interactions, "Interactions of pairs", False),
)


def write_report(
    result: ResultLike,
    path: PathLike,
    model: ModelSource | None = None,
    box: BoxLike | None = None,
    outputs: int | str | Sequence[int | str] | None = None,
) -> Verdict:
    """Write one HTML page on a result, and on how well it matches its model.

    Parameters
    ----------
    result : result or trained machine
    path : path
    model : anything that `load_model` takes, optional
        Without it, the page shows only what the result records.
    box : Box, optional
        Where to compare; see `Comparison`.
    outputs : int, str or list, optional
        The outputs to plot. By default, the three with the largest observed error.

    Returns
    -------
    Verdict
        `status` is "Proved", "Observed", "Unchecked" or "Mismatch"; `claim` says it in a sentence.

    Raises
    ------
    InputError
        If the model's inputs and outputs, or `box`, do not match the result's.
    MissingExtraError
        If matplotlib is not installed.

    Examples
    --------
    >>> import os
    >>> import polycast as pc
    >>> (x,) = pc.variables(1)
    >>> pc.report.write_report(x**2, os.devnull).status
    'Unchecked'
    """
    import_extra("matplotlib", "plot")
    comparison = Comparison(result, model, box)
    p, verdict = comparison.representation, compute_verdict(comparison)
    errors = verdict.observed if verdict.observed is not None else np.zeros(p.n_outputs)
    ranked = np.argsort(-errors, kind="stable")
    plotted = sorted(ranked[:MAX_PLOTTED_OUTPUTS].tolist())
    if outputs is not None:
        plotted = list(as_indices(outputs, p.output_names, "outputs (--draw)"))
    tables = _render_inputs(comparison) + _render_outputs(
        comparison, verdict, sorted(ranked[: html.MAX_TABLE_ROWS])
    )
    parts = [html.render_verdict(*verdict[:3]), f'<div class="pair">{tables}</div>']
    for finished_count, j in enumerate(plotted):
        progress.report_progress("Drawing", finished_count / len(plotted))
        parts.append(_render_output_section(comparison, j))
    if len(plotted) < p.n_outputs:
        parts.append(html.render_note(f"{len(plotted)} of {p.n_outputs:,} outputs are drawn."))
    kind = "Multilinear polynomial" if p.terms.multilinear else "Polynomial"
    title = f"{kind} of order {p.order}" + (f" in {p.n_pieces:,} pieces" if p.n_pieces > 1 else "")
    with atomic_write(path) as stream:
        stream.write(html.render_page(title, "\n".join(parts)).encode())
    return verdict


def _render_inputs(comparison: Comparison) -> str:
    p, box = comparison.representation, comparison.box
    header = ("input", "lower", "upper") if p.corners is None else ("feature", "absent", "present")
    bounds = (box.lower, box.upper) if p.corners is None else p.corners
    rows = [*zip(p.input_names, *bounds, strict=True)]
    rows += [(f"{name} (fixed)", value, value) for name, value in p.fixed_inputs.items()]
    return html.render_table(header, rows, len(rows))


def _render_outputs(comparison: Comparison, verdict: Verdict, outputs: list[int]) -> str:
    p, statistics = comparison.representation, comparison.statistics
    rows = (
        (
            p.output_names[j],
            "none" if verdict.proved is None else format_bound(verdict.proved[j]),
            "none" if verdict.observed is None else f"{verdict.observed[j]:.2e}",
            f"{statistics.mean[j]:.3g}",
            f"{statistics.std[j]:.3g}",
        )
        for j in outputs
    )
    prefix = "sampled " * comparison.has_sampled_statistics
    header = "output", "proved error", "observed error", f"{prefix}mean", f"{prefix}std"
    return html.render_table(header, rows, p.n_outputs)


def _render_output_section(comparison: Comparison, output: int) -> str:
    p = comparison.representation
    figures = [
        html.render_figure(title, plot(comparison, output=output), plot is plots.plot_slices)
        for plot, title, needs_model in _PLOTS
        if comparison.model is not None or not needs_model
    ]
    formula = format_text(select_outputs(p, [output]), 6 if p.n_pieces > 1 else 20, 4)
    figures.append(f"<figure><figcaption>Formula</figcaption><pre>{escape(formula)}</pre></figure>")
    name = html.escape_text(p.output_names[output])
    return f'<h2>Output {name}</h2><div class="pair">{"".join(figures)}</div>'
