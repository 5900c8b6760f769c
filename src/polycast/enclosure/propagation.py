"""Taylor models of a graph's outputs, for batches of cells, on all cores."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.enclosure.compiled_functions import inflate
from polycast.enclosure.interpreter import get_interpreter, propagate_cell
from polycast.enclosure.kernels.workspace import (
    extend_row,
    get_element,
    get_symbols,
    get_terms,
    get_workspace,
    reset_element,
    summarize_element,
)
from polycast.enclosure.taylor_models import TaylorModels
from polycast.graph.nodes import Graph
from polycast.native.jit import kernel
from polycast.native.threads import get_thread_count, run_ranges

MIN_TASK_SIZE = 200_000  # cells × slots × columns; a smaller task is not worth a thread


class Enclosure(NamedTuple):
    outputs: TaylorModels
    split_scores: Floats  # (cells, variables): an estimate of each one's share of the remainder
    failed_node: Indices  # (cells,): the first node that could not be bounded, or 0


def enclose_graph(graph: Graph, inputs: TaylorModels, *, keep_symbols: bool = False) -> Enclosure:
    """Return models of the graph's outputs, of the same order (1 to MAX_ORDER) as `inputs`.

    With `keep_symbols`, the outputs have the inputs' symbols, with the same meaning and indices,
    followed by new ones. Otherwise the symbols join the radius.
    """
    interpreter, table = get_interpreter(graph), inputs.table
    cell_count, input_symbol_count = len(inputs.radius), inputs.symbols.shape[2]
    capacity = input_symbol_count + interpreter.symbol_limit
    shape = cell_count, graph.n_outputs
    coefficients = np.zeros((*shape, len(table.keys)))
    symbols = np.zeros((*shape, capacity if keep_symbols else 0))
    radius, lower, upper = np.empty((3, *shape))
    scores, details = (
        np.zeros((cell_count, inputs.n_variables)),
        np.zeros((cell_count, 3), np.int64),
    )
    arguments = (
        *(np.require(array, np.float64, ["C", "W"]) for array in inputs.arrays), inputs.degree,
        coefficients, symbols, radius, lower, upper, scores, details,
    )  # fmt: skip

    def enclose_range(start: int, stop: int) -> None:
        with interpreter.open_workspace(table, input_symbol_count) as workspace:
            workspace.assign({
                "variable_count": inputs.n_variables,
                "linear_terms": np.arange(1, inputs.n_variables + 1),
                "split_scores": np.zeros(inputs.n_variables),
            })  # fmt: skip
            _enclose_cells(workspace.address, start, stop, *arguments)

    cell_size = interpreter.slot_count * (len(table.keys) + capacity + 100)
    step = max(-(-cell_count // (4 * get_thread_count())), -(-MIN_TASK_SIZE // cell_size))
    run_ranges(enclose_range, cell_count, step)
    _, degree, symbol_count = details.max(axis=0, initial=0)
    coefficients, symbols = (
        coefficients[..., : table.degree_ends[degree]],
        symbols[..., :symbol_count],
    )
    outputs = TaylorModels(
        inputs.n_variables, inputs.order, coefficients, symbols, radius, lower, upper
    )
    return Enclosure(outputs, scores, details[:, 0])


@kernel(_nrt=False)
def _enclose_cells(
    address, start, stop, input_terms, input_symbols, input_radius, input_lower, input_upper,
    input_degree, coefficients, symbols, radius, lower, upper, scores, details,
):  # fmt: skip
    """details[cell] receives the failed node, the outputs' degree and the number of symbols."""
    work = get_workspace(address)
    for cell in range(start, stop):
        for i in range(input_terms.shape[1]):
            sides = input_lower[cell, i], input_upper[cell, i]
            reset_element(work, i, 0.0, input_radius[cell, i], sides[0], sides[1])
            extend_row(work, i, input_degree, input_symbols.shape[2])
            for k in range(input_terms.shape[2]):
                get_terms(work, i)[k] = input_terms[cell, i, k]
            for k in range(input_symbols.shape[2]):
                get_symbols(work, i)[k] = input_symbols[cell, i, k]
            summarize_element(work, i)
        first = propagate_cell(address)
        for i in range(coefficients.shape[1]):
            element = get_element(work, first + i)
            for k in range(work.degree_ends[element.degree]):
                coefficients[cell, i, k] = get_terms(work, first + i)[k]
            for k in range(min(element.symbol_stop, symbols.shape[2])):
                symbols[cell, i, k] = get_symbols(work, first + i)[k]
            merged = inflate(element.radius + element.noise)
            radius[cell, i] = element.radius if symbols.shape[2] else merged
            lower[cell, i], upper[cell, i] = element.lower, element.upper
            details[cell, 1] = max(details[cell, 1], element.degree)
        details[cell, 0], details[cell, 2] = work.failed_node, work.symbol_count
        for k in range(work.variable_count):
            scores[cell, k], work.split_scores[k] = work.split_scores[k], 0.0
