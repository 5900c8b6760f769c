"""XGBoost's boosters, read from their JSON format."""

from collections.abc import Hashable
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import ArrayLike, NDArray

from polycast.base.errors import UnsupportedError, import_extra
from polycast.importers.trees.ensemble import CellRules, Reference, TreeEnsemble, calibrate_ensemble
from polycast.importers.trees.nodes import build_nodes


def open_file(path: Path) -> Any:
    """Open a JSON or UBJSON file. An estimator's file ends at its best iteration, as it does."""
    booster = import_extra("xgboost", "trees").Booster(model_file=bytearray(path.read_bytes()))
    return _cut_at_best_iteration(booster) if booster.attr("scikit_learn") else booster


def read_ensemble(source: Any) -> TreeEnsemble:
    """Read a Booster, or a scikit-learn wrapper up to its best iteration."""
    is_wrapper = hasattr(source, "get_booster")
    booster = _cut_at_best_iteration(source.get_booster()) if is_wrapper else source
    learner = orjson.loads(booster.save_raw("json"))["learner"]
    container = learner["gradient_booster"]
    model = container.get("gbtree", container)["model"]  # DART wraps its trees in older releases
    if not model.get("trees"):
        raise UnsupportedError(
            "The XGBoost model has no trees. Give budget= (--budget) to sample it as a black box."
        )
    trees = model["trees"]

    def join_field(key: str, dtype: type[np.generic]) -> NDArray[Any]:
        return np.fromiter(chain.from_iterable(tree[key] for tree in trees), dtype)

    sizes = np.array([len(tree["left_children"]) for tree in trees])
    children = np.c_[join_field("left_children", np.int64), join_field("right_children", np.int64)]
    conditions = join_field("split_conditions", np.float32)
    is_leaf, values = children[:, 0] < 0, conditions[:, None].astype(np.float64)
    if (width := int(trees[0]["tree_param"]["size_leaf_vector"])) > 1:
        leaf_counts = np.array([len(tree["leaf_weights"]) // width for tree in trees])
        leaves = children[:, 1] + np.repeat(np.cumsum(leaf_counts) - leaf_counts, sizes)
        values = join_field("leaf_weights", np.float32).reshape(-1, width)[leaves * is_leaf]
    weights = model.get("weight_drop") or container.get("weight_drop") or np.ones(len(trees))

    member_sets: dict[int, ArrayLike] = {}
    for tree, root in zip(trees, (np.cumsum(sizes) - sizes).tolist(), strict=True):
        segments = zip(tree["categories_segments"], tree["categories_sizes"], strict=True)
        for node, (start, size) in zip(tree["categories_nodes"], segments, strict=True):
            member_sets[root + node] = tree["categories"][start : start + size]
    set_nodes, columns = list(member_sets), join_field("split_indices", np.int64)
    missing_first = join_field("default_left", np.bool_)
    # The members of a set go right, and a number goes left if it is below the condition.
    children[set_nodes], missing_first[set_nodes] = (
        children[set_nodes, ::-1],
        ~missing_first[set_nodes],
    )
    children[is_leaf] = -1
    nodes = build_nodes(
        sizes, children, columns, np.nextafter(conditions, -np.inf), missing_first,
        values * np.repeat(weights, sizes)[:, None], np.repeat(model["tree_info"], sizes),
        member_sets,
    )  # fmt: skip

    column_count = int(learner["learner_model_param"]["num_feature"])
    missing = source.missing if is_wrapper and source.missing is not None else np.nan
    encodings = enumerate(model.get("cats", {}).get("enc", []))
    rules = CellRules(
        dtype=np.float32,
        sums_in_float32=True,
        missing_values={} if np.isnan(missing) else dict.fromkeys(range(column_count), missing),
        code_columns=np.unique(columns[set_nodes]).tolist(),
        round_code=np.floor,
        sparse_fill=np.nan,
        categories={j: _decode_categories(entry) for j, entry in encodings if entry["values"]},
        accepts_unknown=False,
    )
    classes = getattr(source, "classes_", None)
    if classes is None and learner["objective"]["name"].startswith(("binary:", "multi:")):
        classes = np.arange(max(2, int(learner["learner_model_param"]["num_class"])))
    ensemble = TreeEnsemble(
        "XGBoost", nodes, column_count, rules, learner.get("feature_names") or None,
        None if classes is None else classes.tolist(),
    )  # fmt: skip
    predict = partial(booster.inplace_predict, missing=missing, validate_features=False)
    predict_margin = partial(predict, predict_type="margin")
    return calibrate_ensemble(ensemble, Reference(predict_margin, predict))


def _cut_at_best_iteration(booster: Any) -> Any:
    best = booster.attr("best_iteration")
    return booster if best is None else booster[: int(best) + 1]


def _decode_categories(entry: dict[str, Any]) -> list[Hashable]:
    """Read a list of numbers, or of UTF-8 texts that are stored as signed bytes."""
    if "offsets" not in entry:
        return list(entry["values"])
    data = bytes(value % 256 for value in entry["values"])
    return [data[start:stop].decode(errors="replace") for start, stop in pairwise(entry["offsets"])]
