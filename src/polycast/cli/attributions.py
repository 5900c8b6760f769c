"""The rows that `polycast interactions` reads, and what it prints. Imported inside the command."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from polycast.api.multilinear import MultilinearBase
from polycast.api.multilinear_batch import MultilinearBatch
from polycast.base.errors import InputError, TooLargeError, format_list
from polycast.cli.describe import print_corners
from polycast.cli.output import write_csv, write_json
from polycast.cli.terminal import print_table, print_text
from polycast.cli.values import read_vector, read_vectors, split_list
from polycast.files.cells import MISSING_LABEL
from polycast.files.table import read_table


def read_rows(
    text: str, names: Sequence[str], labels: Mapping[int, Collection[object] | None], flag: str
) -> object:
    """Read a list of cells, or a table of rows. `labels` has the categories of some columns."""
    known = {j: set(x) for j, x in labels.items() if x and isinstance(next(iter(x)), str)}

    def convert_label(column: int, label: str) -> str | None:
        return (
            None if label not in known.get(column, ()) and MISSING_LABEL.fullmatch(label) else label
        )

    if text != "-" and not os.path.isfile(text):
        if not known:
            return read_vector(text, names, flag)
        if len(cells := split_list(text)) not in (1, len(names)):
            raise InputError(
                f"{flag} needs one value for all, or one for each of {format_list(names)}."
            )
        return {
            name: convert_label(j, cell) if j in known else read_vector(cell, [name], flag)[0]
            for j, (name, cell) in enumerate(zip(names, cells * len(names), strict=False))
        }
    if text != "-" and not known:
        with suppress(InputError):  # a vector may also be written downwards
            rows = read_vectors(text, names, flag)
            return rows[0] if len(rows) == 1 else rows
    table = read_table(text, names)
    # LightGBM stores names with underscores in place of spaces.
    spellings = {name.replace(" ", "_"): name for name in table.header or ()}
    indices = table.match_columns([spellings.get(name, name) for name in names])
    columns = {}
    for j, (name, index) in enumerate(zip(names, indices, strict=True)):
        if j in known or not table.is_numeric(index):
            columns[name] = np.array(
                [convert_label(j, x) for x in table.read_labels(index)], object
            )
        else:
            columns[name] = table.read_numbers([index], allow_missing=True)[:, 0]
    return columns


def write_polynomial(b: MultilinearBase, top: int, path: Path | None, json: bool) -> None:
    """Print one row's result, which was saved to `path`."""
    summary: dict[str, Any] = {
        "kind": b.kind,
        "inputs": b.input_names,
        "outputs": b.output_names,
        "scale": b.scale,
        "at": b.at_cells or b.at,
        "baseline": None if b.background_count > 1 else b.baseline_cells or b.baseline,
        "background_rows": b.background_count,
        "held_out": getattr(b, "held_out", None),
        "order": b.order,
        "complete": b.complete,
        "constant": b[()],
        "largest": b.largest(top) if b.order else [],
        "drivers": b.drivers(top) if b.complete else None,
        "shapley": b.shapley() if b.complete else None,
        "variance_by_order": b.variance_by_order() if b.complete else None,
        "file": path,
    }
    if json:
        write_json(summary)
    else:
        _print_polynomial(b, summary, top)


def write_batch(batch: MultilinearBatch, top: int, path: Path | None, json: bool) -> None:
    """Print a summary of many rows, and write their Shapley values to `path`."""
    shapley, base_values, names = batch.shapley(), batch.base_values, batch.input_names
    outputs = batch.output_names
    if path is not None:
        suffixes = [f" [{name}]" for name in outputs] if len(outputs) > 1 else [""]
        header = [name + suffix for name in ("(base value)", *names) for suffix in suffixes]
        write_csv(header, base_values, shapley.reshape(len(batch), -1), path=path)
    pairs = []
    with suppress(TooLargeError):
        pairs = batch.rank_pairs(top)
    if json:
        write_json(
            {
                "kind": "batch", "inputs": names, "outputs": outputs, "scale": batch.scale,
                "background_rows": batch.background_count, "held_out": batch.held_out,
                "base_values": base_values, "shapley": shapley, "pairs": pairs, "file": path,
            }
        )  # fmt: skip
        return
    accuracy = "exact"
    if batch.held_out is not None:
        accuracy = f"sampled, lowest held-out R2 {np.min([e.r2 for e in batch.held_out]):.4f}"
    print_text(
        f"{len(batch):,} rows, {len(names):,} features: the model's {batch.scale} against "
        f"{batch.background_count:,} baseline row(s), {accuracy}"
    )
    importance = np.abs(shapley).mean(axis=0)
    ranked = np.argsort(-importance.max(axis=1), kind="stable")[:top]
    print_text("\nMean |Shapley value|")
    print_table([*outputs, "feature"], [(*importance[i], names[i]) for i in ranked])
    if pairs:
        print_text("\nMean |Shapley interaction index|")
        print_table([*outputs, "pair"], [(*pair.value, _format_term(pair.names)) for pair in pairs])
    if path is not None:
        print_text(f"\nSaved {path}")


def _format_term(names: tuple[str, ...]) -> str:
    return " * ".join(names)


def _format_fraction(fraction: float) -> str:
    return "undefined" if math.isnan(fraction) else f"{fraction:.1%}"


def _print_polynomial(b: MultilinearBase, summary: dict[str, Any], top: int) -> None:
    names = b.output_names
    accuracy = "exact on every combination" if b.complete else f"exact up to order {b.order}"
    if b.representation.is_sampled:
        accuracy = "fitted to samples"
    if (errors := summary["held_out"]) is not None:
        accuracy += f", with held-out R2 {format_list([f'{r2:.4f}' for r2 in errors.r2])}"
    print_text(f"{b.n_inputs:,} features, {b.n_terms:,} coefficients, {accuracy}")
    if b.scale in ("margin", "probability"):
        print_text(f"Explained: the model's {b.scale}")
    print_corners(b)
    if b.complete:
        print_text("\nWhat drives it: share of the variance (mean effect)")
        rows = [
            (
                *(f"{_format_fraction(s)} ({e:+.4g})" for s, e in zip(share, effect, strict=True)),
                _format_term(members),
            )
            for _, members, share, effect in summary["drivers"]
        ]
        print_table([*names, "combination"], rows)
    print_text("\nLargest coefficients: effects next to the baseline")
    terms = [(*term.value.tolist(), _format_term(term.names)) for term in summary["largest"]]
    print_table([*names, "term"], [(*summary["constant"].tolist(), "(constant)"), *terms])
    if b.complete:
        shapley, variance = summary["shapley"], summary["variance_by_order"]
        ranked = np.argsort(-np.abs(shapley).max(axis=1), kind="stable")[:top]
        print_text("\nShapley values")
        print_table([*names, "feature"], [(*shapley[i], b.input_names[i]) for i in ranked])
        with np.errstate(invalid="ignore"):
            fractions = variance / variance.sum(axis=0)
        print_text("\nShare of the variance by order")
        orders = [k for k in range(1, len(fractions)) if k == 1 or (fractions[k] >= 5e-4).any()]
        print_table([*names, "order"], [(*map(_format_fraction, fractions[k]), k) for k in orders])
    else:
        print_text("\nShapley values and variances need every order, so they are left out.")
    if summary["file"] is not None:
        print_text(f"\nSaved {summary['file']}")
