"""The terms as they are: LaTeX to read, and JSON and CSV for other programs."""

import json

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.export import comments
from polycast.export.programs import MAX_VALUES
from polycast.ir.lowering import check_export_size
from polycast.polynomial.representation import Representation
from polycast.polynomial.text import format_latex

MAX_LATEX_TERMS = 100_000


def list_terms(p: Representation, limit: int = MAX_VALUES) -> tuple[Indices, Floats]:
    """Return the (terms, inputs) exponents and (pieces, terms, outputs) coefficients of the terms
    that some piece uses."""
    rows = np.flatnonzero(p.find_nonzero_terms())
    count = len(rows)
    check_export_size(count * (p.n_inputs + p.n_pieces * p.n_outputs), limit)
    exponents = np.zeros((count, p.n_inputs + 1), np.int64)  # the padding counts in the last column
    for factors in p.terms.list_factors(rows).T:
        exponents[np.arange(count), factors] += 1
    return exponents[:, :-1], p.coefficients[:, rows]


def _get_exact_bounds(p: Representation) -> tuple[Floats, Floats]:
    """Return the bounds of the pieces without their overlap, where the pieces tile the box."""
    if p.tree is None or p.box is None or p.rotation is not None:
        return p.get_piece_bounds()
    return p.tree.get_piece_bounds(p.box)


def to_latex(p: Representation, digits: int = 17, max_terms: int | None = None) -> str:
    if max_terms is None:
        check_export_size(int(np.count_nonzero(p.coefficients)), MAX_LATEX_TERMS)
    formulas = format_latex(p, max_terms, digits, "align*")
    return f"% {comments.format_title(p)} It needs the amsmath package.\n{formulas}\n"


def to_json(p: Representation) -> str:
    exponents, coefficients = list_terms(p)
    columns = {"center": p.centers, "coefficients": coefficients, "error_bound": p.error_bounds}
    if p.box is not None:
        columns["lower"], columns["upper"] = _get_exact_bounds(p)
    document: dict[str, object] = {
        "format": "polycast",
        "version": 2 if p.stages else 1,  # a reader of version 1 would ignore the stages
        "inputs": p.input_names,
        "outputs": p.output_names,
        "order": p.order,
        "complete": p.complete,
        "box": None if p.box is None else {"lower": p.box.lower, "upper": p.box.upper},
        "corners": p.corners,
        "held": dict(p.fixed_inputs),
        "error_bound": p.error_bound,
        "observed_error": p.observed_error,
        "exponents": exponents,
        "pieces": [
            {key: None if values is None else values[k] for key, values in columns.items()}
            for k in range(p.n_pieces)
        ],
    }
    if p.proof is not None:
        document["proof"] = comments.describe_proof(p)
    if p.stages:
        document |= describe_stages(p)
    return json.dumps(document, default=np.ndarray.tolist) + "\n"


def describe_stages(p: Representation) -> dict[str, object]:
    """Return the JSON fields of the splits and the optional stages."""
    union, rotation = p.union, p.rotation
    return {
        "boxes": union and {"lower": union.lowers, "upper": union.uppers},
        "rotation": rotation and {"origin": rotation.origin, "matrix": rotation.matrix},
        "splits": p.tree and p.tree._asdict(),
        "blend": p.overlap if p.blend else None,
        "clip": None if p.clip is None else np.ma.masked_invalid(p.clip).tolist(),
    }


def to_csv(p: Representation) -> str:
    """A row per piece and term. Headings start with a fixed word, so none is a formula."""
    p.reject_stages("The csv format, unlike json,")
    exponents, coefficients = list_terms(p)
    by_piece = {"center": p.centers}
    if p.tree is not None:
        by_piece = dict(zip(("lower", "upper"), _get_exact_bounds(p), strict=True)) | by_piece
    header = ["piece"]
    for word in (*by_piece, "power", "coefficient"):
        names = p.output_names if word == "coefficient" else p.input_names
        header += [f"{word} {comments.escape_name(name)}" for name in names]
    check_export_size(p.n_pieces * len(exponents) * len(header), 5 * MAX_VALUES)
    lines, powers = [",".join(header)], [",".join(map(str, row)) for row in exponents.tolist()]
    for k, numbers in enumerate(np.hstack(list(by_piece.values())).tolist()):
        lead = ",".join(map(repr, [k, *numbers]))
        for power, row in zip(powers, coefficients[k].tolist(), strict=True):
            lines.append(f"{lead},{power},{','.join(map(repr, row))}")
    return "\n".join(lines) + "\n"
