"""One HTML page on the Shapley values of many rows."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError
from polycast.files.access import PathLike, atomic_write
from polycast.interactions.explanations import Explanations, rank_pairs
from polycast.interactions.indices import compute_shapley_weight
from polycast.report import html
from polycast.report.figures import BLUE, create_figure, format_label, style_axes, style_bar_axes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_OUTPUTS, MAX_FEATURES, MAX_DEPENDENCE_PLOTS = 3, 15, 4
MAX_POINTS = 1000  # rows drawn


def write_attribution_report(explanations: Explanations, path: PathLike) -> None:
    game, mixtures = explanations.game, explanations.game.mixtures
    names, row_count = mixtures.feature_names, len(mixtures.at)
    shapley, pairs = explanations.compute_indices(compute_shapley_weight, 1), None
    with suppress(TooLargeError):
        pairs = rank_pairs(explanations)
    subject = f"the model's {game.scale} against {len(mixtures.background):,} baseline rows"
    details = [
        "A row's Shapley values add up to its value minus the base value. They describe the model, "
        "not causes, and a mixture of two rows may be unlike any real one."
    ]
    if explanations.held_out is None:
        verdict = html.render_verdict("Exact", f"These explain {subject}.", details)
    else:
        worst = np.min([errors.r2 for errors in explanations.held_out])
        claim = f"These estimate {subject}. The lowest held-out R² of any row is {worst:.3f}."
        verdict = html.render_verdict("Sampled", claim, details)
    sections, base_values = [verdict], explanations.compute_base_values().mean(axis=0)
    for j, output_name in enumerate(game.output_names[:MAX_OUTPUTS]):
        values = shapley[:, :, j]
        importance = np.abs(values).mean(axis=0)
        ranked = np.argsort(-importance, kind="stable").tolist()
        rows = ((names[i], f"{importance[i]:.4g}", f"{values[:, i].mean():+.4g}") for i in ranked)
        parts = [
            html.render_figure(
                "Shapley values; the colour is the feature's rank, from blue (low) to red",
                _plot_distributions(explanations, values, ranked[:MAX_FEATURES]),
            ),
            html.render_table(["feature", "mean |Shapley value|", "mean"], rows, len(names)),
            html.render_figure(
                "Shapley value against the feature's value",
                _plot_dependence(explanations, values, ranked[:MAX_DEPENDENCE_PLOTS]),
            ),
            html.render_note("Pairs are not listed.")
            if pairs is None
            else _render_pairs(names, *pairs, j),
        ]
        heading = f"<h2>Output {html.escape_text(output_name)}</h2>"
        note = html.render_note(f"Base value: {base_values[j]:.6g}")
        sections.append(f'{heading}{note}<div class="pair">{"".join(parts)}</div>')
    if len(game.output_names) > MAX_OUTPUTS:
        sections.append(
            html.render_note(f"{MAX_OUTPUTS} of {len(game.output_names)} outputs are shown.")
        )
    page = html.render_page(f"Shapley values of {row_count:,} rows", "\n".join(sections))
    with atomic_write(path) as stream:
        stream.write(page.encode())


def _render_pairs(names: tuple[str, ...], members: Indices, means: Floats, output: int) -> str:
    ranked = np.argsort(-means[:, output], kind="stable")[:MAX_FEATURES]
    rows = [(" × ".join(names[i] for i in members[k]), f"{means[k, output]:.4g}") for k in ranked]
    return html.render_table(["pair", "mean |interaction index|"], rows)


def _plot_distributions(explanations: Explanations, values: Floats, features: list[int]) -> Figure:
    mixtures, step = explanations.game.mixtures, len(values) // MAX_POINTS + 1
    figure, rng = (
        create_figure(size=(5.4, 1.2 + 0.3 * max(len(features), 5))),
        np.random.default_rng(0),
    )
    axes = figure.subplots()
    for position, feature in enumerate(features):
        column = mixtures.varied[feature]
        cells = mixtures.at[::step, column]
        distinct, ranks = np.unique(cells, return_inverse=True)
        has_rank = ~np.isnan(cells) & (column not in mixtures.codec.labels)
        fractions = ranks / max(len(distinct) - 1, 1)
        colors = np.where(has_rank[:, None], np.c_[fractions, 0 * ranks + 0.3, 1 - fractions], 0.6)
        heights = position + rng.uniform(-0.3, 0.3, len(cells))
        axes.scatter(values[::step, feature], heights, 8, colors, linewidths=0, rasterized=True)
    axes.axvline(0, color="0.7", linewidth=0.8, zorder=0)
    names = mixtures.feature_names
    axes.set_yticks(range(len(features)), [format_label(names[i]) for i in features])
    style_bar_axes(axes, len(features), "Shapley value")
    return figure


def _plot_dependence(explanations: Explanations, values: Floats, features: list[int]) -> Figure:
    mixtures, step = explanations.game.mixtures, len(values) // MAX_POINTS + 1
    figure = create_figure(size=(5.4, 4.4))
    for index, feature in enumerate(features):
        axes, column = figure.add_subplot(2, 2, index + 1), mixtures.varied[feature]
        axes.scatter(mixtures.at[::step, column], values[::step, feature], 6, BLUE, rasterized=True)
        style_axes(axes, format_label(mixtures.feature_names[feature]))
        if labels := [format_label(str(x), 8) for x in mixtures.codec.labels.get(column, ())]:
            stride = len(labels) // 12 + 1
            axes.set_xticks(range(0, len(labels), stride), labels[::stride], rotation=90)
    return figure
