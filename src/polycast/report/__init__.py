"""Pictures of a polynomial beside its model, and one page that holds them all."""

from polycast.report.comparison import Comparison
from polycast.report.page import write_report
from polycast.report.plots import (
    plot_error_by_order,
    plot_error_map,
    plot_interactions,
    plot_sensitivities,
    plot_slices,
    plot_terms,
)

__all__ = [
    "Comparison",
    "plot_error_by_order",
    "plot_error_map",
    "plot_interactions",
    "plot_sensitivities",
    "plot_slices",
    "plot_terms",
    "write_report",
]
