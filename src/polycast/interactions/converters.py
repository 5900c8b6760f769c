"""Results as the objects of shap and shapiq, whose plots take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polycast.base.arrays import Floats, as_indices, format_list
from polycast.base.errors import InputError, import_extra
from polycast.interactions import indices
from polycast.polynomial.reduction import truncate
from polycast.polynomial.representation import Representation
from polycast.polynomial.terms import check_value_count

type Cell = float | str | None

_SHAPIQ_WEIGHTS = {
    "k-SII": indices.compute_shapley_weight,
    "SII": indices.compute_shapley_weight,
    "BII": indices.compute_banzhaf_weight,
    "Moebius": None,
}


def build_shap_explanation(
    values: Floats,
    base_values: Floats,
    cells: Sequence[Sequence[Cell]],
    input_names: Sequence[str],
    output_names: Sequence[str],
    output: int | str | None,
) -> Any:
    """Wrap (rows, ..., outputs) values. As in shap, a single output has no axis."""
    names: Any = list(output_names)
    if output is not None or len(names) == 1:
        index = _select_output(output, output_names)
        values, base_values, names = values[..., index], base_values[:, index], None
    data = np.array([[np.nan if cell is None else cell for cell in row] for row in cells], object)
    has_labels = any(isinstance(cell, str) for cell in data.flat)
    return import_extra("shap", "explain").Explanation(
        values, base_values, data if has_labels else data.astype(np.float64),
        feature_names=list(input_names), output_names=names,
    )  # fmt: skip


def build_interaction_matrices(shapley: Floats, pairs: Floats) -> Floats:
    """Build shap's (rows, inputs, inputs, outputs) array, whose rows add up to Shapley values."""
    row_count, width, output_count = shapley.shape
    check_value_count(shapley.size * width, "The array of interaction values")
    matrices = np.zeros((row_count, width, width, output_count))
    second, first = np.tril_indices(width, -1)  # the order of subsets
    matrices[:, first, second] = matrices[:, second, first] = pairs / 2
    matrices[:, range(width), range(width)] = shapley - matrices.sum(axis=2)
    return matrices


def build_interaction_values(
    p: Representation, order: int, index: str, output: int | str | None
) -> Any:
    if index not in _SHAPIQ_WEIGHTS:
        raise InputError(f"index must be one of {', '.join(_SHAPIQ_WEIGHTS)}; got {index!r}.")
    shapiq, column = import_extra("shapiq", "explain"), _select_output(output, p.output_names)
    weight, order = _SHAPIQ_WEIGHTS[index], min(order, p.n_inputs)
    result = (
        truncate(p, order)
        if weight is None
        else indices.compute_interaction_indices(p, weight, order)
    )
    subsets = [tuple(i for i in row if i >= 0) for row in result.terms.list_factors().tolist()]
    scores: dict[tuple[int, ...], float] = {(feature,): 0.0 for feature in range(p.n_inputs)}
    scores |= dict(zip(subsets, result.coefficients[0, :, column].tolist(), strict=True))
    scores[()] = baseline = float(p.coefficients[0, 0, column])
    return shapiq.InteractionValues(
        scores, index="SII" if index == "k-SII" else index, target_index=index, max_order=order,
        min_order=0, n_players=p.n_inputs, estimated=p.is_sampled, baseline_value=baseline,
    )  # fmt: skip


def _select_output(output: int | str | None, names: Sequence[str]) -> int:
    if output is None and len(names) > 1:
        raise InputError(f"There are several outputs. Give output= one of {format_list(names)}.")
    return as_indices([0 if output is None else output], names, "output")[0]
