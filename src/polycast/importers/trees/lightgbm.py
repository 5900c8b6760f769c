"""LightGBM's boosters, read from their text format."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import UnsupportedError, import_extra
from polycast.importers.trees.ensemble import CellRules, Reference, TreeEnsemble, calibrate_ensemble
from polycast.importers.trees.nodes import build_nodes, unpack_bitset

ZERO_LIMIT = float(np.float32(1e-35))  # kZeroThreshold
IS_CATEGORICAL, DEFAULT_IS_LEFT = 1, 2  # bits of decision_type; the next two are the missing type
MISSING_NONE, MISSING_ZERO = 0, 1


def open_file(path: Path) -> Any:
    text = path.read_text(encoding="utf-8")  # LightGBM itself misreads Windows line ends
    if "\nend of parameters" not in text and not text.rstrip().endswith("end of trees"):
        raise ValueError("the file is cut short")
    return import_extra("lightgbm", "trees").Booster(model_str=text)


def read_ensemble(source: Any) -> TreeEnsemble:
    """Read a Booster or a scikit-learn wrapper, up to its best iteration as `predict` does."""
    booster = getattr(source, "booster_", source)
    text, _, footer = booster.model_to_string().partition("\nend of trees")
    if "\nis_linear=1" in text:
        raise UnsupportedError(
            "The model has linear_tree=True, and its leaves are not constants. Give budget= "
            "(--budget) to sample it as a black box."
        )
    leaf_counts = _read_numbers(text, "num_leaves").astype(np.int64)
    kinds = _read_numbers(text, "decision_type").astype(np.int64)
    thresholds, columns = _read_numbers(text, "threshold"), _read_numbers(text, "split_feature")
    missing_types, is_categorical = kinds >> 2 & 3, kinds & IS_CATEGORICAL > 0
    # A NaN goes right at a categorical split, and is read as 0 where training saw none.
    missing_left = np.where(missing_types == MISSING_NONE, thresholds >= 0, kinds & DEFAULT_IS_LEFT)

    # Each tree's splits come first, then its leaves. A negative child c is the leaf ~c.
    sizes = 2 * leaf_counts - 1
    is_split = np.repeat(
        np.tile([True, False], len(sizes)), np.c_[leaf_counts - 1, leaf_counts].flat
    )
    children = np.c_[_read_numbers(text, "left_child"), _read_numbers(text, "right_child")]
    split_counts = np.repeat(leaf_counts - 1, leaf_counts - 1)[:, None]
    table = np.full((len(is_split), 6), -1.0)
    table[is_split, :2] = np.where(children < 0, split_counts - 1 - children, children)
    table[is_split, 2:5] = np.c_[columns, thresholds, (missing_left > 0) & ~is_categorical]
    table[~is_split, 5] = _read_numbers(text, "leaf_value")
    output_count = int(_read_numbers(text, "num_tree_per_iteration")[0])
    iteration_count = len(sizes) // output_count if "\naverage_output\n" in text else 1
    set_nodes = np.flatnonzero(is_split)[is_categorical].tolist()
    set_trees = np.repeat(np.arange(len(sizes)), leaf_counts - 1)[is_categorical]
    sets = _read_sets(text, set_trees, thresholds[is_categorical].astype(np.int64))
    nodes = build_nodes(
        sizes, table[:, :2], table[:, 2], table[:, 3], table[:, 4] > 0,
        table[:, 5] / iteration_count,
        np.repeat(np.arange(len(sizes)) % output_count, sizes),
        dict(zip(set_nodes, sets, strict=True)),
    )  # fmt: skip

    # The categories of a data frame are listed in order, without their columns. Those are the
    # categorical features, unless some are ordered categories or columns of codes.
    categories = json.loads(footer.rpartition("pandas_categorical:")[2]) or []
    declared = re.search(r"\[categorical_feature: ([\d,]*)\]", footer)
    placed = [int(column) for column in declared[1].split(",") if column] if declared else []
    is_placed = len(placed) == len(categories)
    zero_columns = columns[(missing_types == MISSING_ZERO) & ~is_categorical].astype(int)
    rules = CellRules(
        zero_limit=ZERO_LIMIT,
        missing_values=dict.fromkeys(zero_columns.tolist(), 0.0),
        code_columns=np.unique(columns[is_categorical]).tolist(),
        categories=dict(zip(placed, categories, strict=True)) if is_placed else {},
        ordered_categories=categories,
    )
    names = re.findall(r"\nfeature_names=(.*)", text)[0].split(" ")
    has_names = names != [f"Column_{i}" for i in range(len(names))]
    classes = getattr(source, "classes_", None)
    if classes is None and re.search(r"\nobjective=(binary|multiclass)", text):
        classes = np.arange(max(2, output_count))
    ensemble = TreeEnsemble(
        "LightGBM", nodes, len(names), rules, names if has_names else None,
        None if classes is None else classes.tolist(),
    )  # fmt: skip

    def predict_margin(rows: Any) -> Any:  # a random forest's raw score is the sum, not the mean
        return booster.predict(rows, raw_score=True, num_threads=1) / iteration_count

    predict = partial(booster.predict, num_threads=1)
    return calibrate_ensemble(ensemble, Reference(predict_margin, predict))


def _read_numbers(text: str, key: str) -> Floats:
    """Join the numbers on every line that starts with `key`."""
    lines = [line for line in re.findall(rf"\n{key}=(.*)", text) if line]
    return np.fromstring(" ".join(lines), sep=" ")


def _read_sets(text: str, trees: Indices, set_indices: Indices) -> list[Indices]:
    """List the members of the sets with these indices in these trees."""
    words = _read_numbers(text, "cat_threshold").astype(np.uint32)
    lengths = np.diff(_read_numbers(text, "cat_boundaries")).astype(np.int64)
    starts = 32 * np.r_[0, np.cumsum(lengths[lengths > 0])]  # each tree's boundaries restart at 0
    set_counts = _read_numbers(text, "num_cat").astype(np.int64)
    bits = unpack_bitset(words)
    cuts = np.searchsorted(bits, starts)
    members, edges = bits - np.repeat(starts[:-1], np.diff(cuts)), cuts.tolist()
    indices = (np.cumsum(set_counts) - set_counts)[trees] + set_indices
    return [members[edges[index] : edges[index + 1]] for index in indices.tolist()]
