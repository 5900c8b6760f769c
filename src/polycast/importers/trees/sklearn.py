"""scikit-learn's trees, forests and boosters."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import UnsupportedError
from polycast.importers.trees.ensemble import CellRules, Reference, TreeEnsemble, calibrate_ensemble
from polycast.importers.trees.nodes import Nodes, build_nodes, unpack_bitset

SPLIT_BITSET, SPLIT_HASH = 1, 2  # a node's split_kind


class _Member(NamedTuple):
    """One fitted tree, the (nodes, width) values that it adds, and where it reads and adds."""

    estimator: Any
    values: Floats
    first_output: int = 0
    columns: Indices | None = None


def read_ensemble(source: Any) -> TreeEnsemble:
    is_histogram = hasattr(source, "_predictors")
    classes = getattr(source, "classes_", None)
    if isinstance(classes, list):
        raise UnsupportedError("The classifier has several targets. Fit one classifier for each.")
    nodes = _read_histogram_nodes(source) if is_histogram else _join_members(source)
    names = getattr(source, "feature_names_in_", None)
    accepts_missing = source.__sklearn_tags__().input_tags.allow_nan
    ensemble = TreeEnsemble(
        "scikit-learn", nodes, source.n_features_in_,
        CellRules(np.float64 if is_histogram else np.float32, accepts_missing=accepts_missing),
        None if names is None else names.tolist(), None if classes is None else classes.tolist(),
    )  # fmt: skip

    # This copy takes what the trees take: an array, in which categories are already codes.
    bare = copy.copy(source)
    vars(bare).pop("feature_names_in_", None)
    if getattr(source, "_preprocessor", None) is not None:
        bare._preprocess_X = lambda rows, reset: rows
        transform = partial(source._preprocess_X, reset=False)
        ensemble = replace(ensemble, transform=transform, input_count=source.n_features_in_)
    predict = getattr(bare, "predict_proba", bare.predict)
    margin = bare._raw_predict if is_histogram else getattr(bare, "decision_function", predict)
    return calibrate_ensemble(ensemble, Reference(margin, predict))


def _list_members(source: Any) -> Iterator[_Member]:
    if hasattr(source, "tree_"):
        yield _Member(source, _get_values(source))
    elif hasattr(source, "init_"):  # gradient boosting: one tree for each stage and score
        for (_, output), tree in np.ndenumerate(source.estimators_):
            yield _Member(tree, source.learning_rate * _get_values(tree), output)
    elif hasattr(source, "estimator_weights_"):  # AdaBoost: a vote for one class, against the rest
        count, weights = len(source.classes_), source.estimator_weights_
        votes = (
            np.array([[-2.0], [2.0]]) if count == 2 else (count * np.eye(count) - 1) / (count - 1)
        )
        for tree, weight in zip(source.estimators_, weights / weights.sum(), strict=False):
            yield _Member(tree, weight * votes[_get_values(tree).argmax(axis=1)])
    else:  # a forest or bagging
        subsets = getattr(source, "estimators_features_", [None] * len(source.estimators_))
        for tree, columns in zip(source.estimators_, subsets, strict=True):
            yield _Member(tree, _get_values(tree) / len(subsets), 0, columns)


def _get_values(estimator: Any) -> Floats:
    """Get each node's prediction: a value per target, or a fraction per class."""
    if not hasattr(estimator, "tree_"):
        raise UnsupportedError(f"The ensemble holds a {type(estimator).__name__}, not a tree.")
    return np.asarray(estimator.tree_.value).reshape(estimator.tree_.node_count, -1)


def _join_members(source: Any) -> Nodes:
    members = list(_list_members(source))
    tables = [member.estimator.tree_.__getstate__()["nodes"] for member in members]
    sizes, table = [len(table) for table in tables], np.concatenate(tables)
    columns = [
        part["feature"] if member.columns is None else member.columns[part["feature"].clip(0)]
        for part, member in zip(tables, members, strict=True)
    ]
    member_sets: dict[int, ArrayLike] = {}
    for node in np.flatnonzero(table["split_kind"] == SPLIT_BITSET).tolist():
        member_sets[node] = unpack_bitset(table["left_cat_bitset"][node])
    for node in np.flatnonzero(table["split_kind"] == SPLIT_HASH).tolist():
        count = source._categorical_counts[table["feature"][node]]
        member_sets[node] = _list_hashed_members(table["left_cat_bitset"][node, 0], count)
    return build_nodes(
        sizes, np.c_[table["left_child"], table["right_child"]], np.concatenate(columns),
        table["threshold"], table["missing_go_to_left"],
        np.concatenate([member.values for member in members]),
        np.repeat([member.first_output for member in members], sizes), member_sets,
    )  # fmt: skip


def _list_hashed_members(seed: np.uint32, count: int) -> Indices:
    """List the codes that an extra tree sends left: those whose lowbias32 hash is odd."""
    state = np.arange(count, dtype=np.uint32) ^ seed
    state = (state ^ state >> 16) * np.uint32(0x7FEB352D)
    state = (state ^ state >> 15) * np.uint32(0x846CA68B)
    return np.flatnonzero((state ^ state >> 16) & 1)


def _read_histogram_nodes(source: Any) -> Nodes:
    trees = [tree for iteration in source._predictors for tree in iteration]
    sizes, table = [len(tree.nodes) for tree in trees], np.concatenate([t.nodes for t in trees])
    tree_of_node = np.repeat(np.arange(len(trees)), sizes)
    is_leaf = table["is_leaf"] > 0
    member_sets: dict[int, ArrayLike] = {}
    for node in np.flatnonzero((table["is_categorical"] > 0) & ~is_leaf).tolist():
        bitsets = trees[tree_of_node[node]].raw_left_cat_bitsets
        member_sets[node] = unpack_bitset(bitsets[table["bitset_idx"][node]])
    return build_nodes(
        sizes, np.where(is_leaf[:, None], -1, np.c_[table["left"], table["right"]].astype(int)),
        table["feature_idx"], table["num_threshold"], table["missing_go_to_left"], table["value"],
        tree_of_node % source.n_trees_per_iteration_, member_sets,
    )  # fmt: skip
