"""ONNX models that end in TreeEnsembleRegressor, TreeEnsembleClassifier or TreeEnsemble.

The nodes before that operator are run as a pipeline's transform, by onnx's reference evaluator.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx.reference import ReferenceEvaluator

from polycast.base.errors import UnsupportedError
from polycast.importers.trees.ensemble import CellRules, Reference, TreeEnsemble, calibrate_ensemble
from polycast.importers.trees.nodes import Nodes, build_nodes

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)  # the first seven as TreeEnsemble numbers them
_MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER", "LEAF"]


def open_file(path: Path) -> Any:
    return onnx.load_model(path, format="protobuf")


def read_ensemble(model: Any) -> TreeEnsemble:
    operators = [node for node in model.graph.node if node.op_type.startswith("TreeEnsemble")]
    if len(operators) != 1:
        raise UnsupportedError(f"The model has {len(operators)} tree operators; expected one.")
    (operator,) = operators
    fields = {a.name.removesuffix("_as_tensor"): _read_attribute(a) for a in operator.attribute}
    if (aggregate := fields.get("aggregate_function", "SUM")) not in ("SUM", "AVERAGE", 1, 0):
        raise UnsupportedError(f"aggregate_function is {aggregate!r}; expected SUM or AVERAGE.")
    nodes = _read_linked_nodes(fields) if "tree_roots" in fields else _read_listed_nodes(fields)
    if aggregate in ("AVERAGE", 0):
        nodes = nodes._replace(values=nodes.values / len(nodes.roots))

    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [port for port in model.graph.input if port.name not in constants]
    types = [port.type.tensor_type for port in inputs]
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) for tensor in types]
    widths = [
        tensor.shape.dim[-1].dim_value if len(tensor.shape.dim) > 1 else 1 for tensor in types
    ]
    used_width = int(nodes.columns.max()) + 1
    is_double = np.dtype(np.float64) in dtypes
    names = json.loads({p.key: p.value for p in model.metadata_props}.get("input_names", "null"))
    if len(inputs) > 1 and set(widths) == {1}:
        names = [port.name for port in inputs]
    classes = fields.get("classlabels_strings", fields.get("classlabels_int64s"))
    rules = CellRules(np.float64 if is_double else np.float32, sums_in_float32=True)
    labels = None if classes is None else classes.tolist()
    ensemble = TreeEnsemble("ONNX", nodes, sum(widths) or used_width, rules, names, labels)
    if [port.name for port in inputs] != list(operator.input):
        run_prefix = _extract_function(model, [port.name for port in inputs], operator.input[0])

        def transform(rows: Any) -> Any:
            parts = np.split(np.asarray(rows), np.cumsum(widths)[:-1], axis=1)
            return run_prefix(*(part.astype(t) for part, t in zip(parts, dtypes, strict=True)))

        ensemble = replace(ensemble, width=used_width, transform=transform, input_count=sum(widths))

    # A classifier's last output holds its scores, perhaps as dictionaries made by ZipMap.
    zipped = {
        node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "ZipMap"
    }
    output = zipped.get(model.graph.output[-1].name, model.graph.output[-1].name)
    predict = _extract_function(model, operator.input, output)
    without_link = onnx.ModelProto()
    without_link.CopyFrom(model)
    for node in without_link.graph.node:
        for attribute in [a for a in node.attribute if a.name == "post_transform"]:
            node.attribute.remove(attribute)
    predict_margin = _extract_function(without_link, operator.input, output)
    return calibrate_ensemble(
        ensemble,
        Reference(
            lambda rows: predict_margin(rows.astype(rules.dtype)),
            lambda rows: predict(rows.astype(rules.dtype)),
        ),
    )


def _read_attribute(attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return np.array([item.decode() if isinstance(item, bytes) else item for item in value])
    return value.decode() if isinstance(value, bytes) else value


def _extract_function(model: Any, inputs: Sequence[str], output: str) -> Callable[..., Any]:
    """Build the function from these tensors to that one, out of the nodes between them."""
    required, nodes = {output}, []
    for node in reversed(model.graph.node):
        if (required - set(inputs)) & set(node.output):
            required |= set(node.input)
            nodes.append(node)
    ports = [onnx.helper.make_empty_tensor_value_info(name) for name in (*inputs, output)]
    graph = onnx.helper.make_graph(
        nodes[::-1], "part", ports[:-1], ports[-1:], model.graph.initializer
    )
    evaluator = ReferenceEvaluator(onnx.helper.make_model(graph, opset_imports=model.opset_import))
    run: Callable[..., Any] = evaluator.run
    return lambda *arrays: run(None, dict(zip(inputs, arrays, strict=True)))[0]


def _read_listed_nodes(fields: dict[str, Any]) -> Nodes:
    """Read operator versions 1 and 3, which list nodes and leaf weights by tree and node id."""
    order = np.argsort(fields["nodes_treeids"], kind="stable")  # a tree's first node is its root
    table = {key[6:]: value[order] for key, value in fields.items() if key.startswith("nodes_")}
    trees = table["treeids"].tolist()
    index_of = {key: i for i, key in enumerate(zip(trees, table["nodeids"].tolist(), strict=True))}
    _, roots, sizes = np.unique(trees, return_index=True, return_counts=True)
    modes = np.array(
        [_MODES.index(mode.removeprefix("BRANCH_")) for mode in table["modes"].tolist()]
    )
    children = np.full((len(trees), 2), -1)
    for index in np.flatnonzero(modes != LEAF).tolist():
        branches = table["truenodeids"][index], table["falsenodeids"][index]
        children[index] = [index_of[trees[index], child] for child in branches]
    children[modes != LEAF] -= np.repeat(roots, sizes)[modes != LEAF, None]

    prefix = "class" if "class_ids" in fields else "target"
    keys = zip(
        fields[f"{prefix}_treeids"].tolist(), fields[f"{prefix}_nodeids"].tolist(), strict=True
    )
    outputs = fields[f"{prefix}_ids"]
    labels = fields.get("classlabels_strings", fields.get("classlabels_int64s", ()))
    if len(labels) == 2 and np.ptp(outputs) == 0:  # one score, which is the second class's
        values, outputs = np.zeros((len(trees), 1)), 0 * outputs
    else:
        values = np.zeros((len(trees), len(labels) or fields["n_targets"]))
    np.add.at(values, ([index_of[key] for key in keys], outputs), fields[f"{prefix}_weights"])
    missing_true = table.get("missing_value_tracks_true", np.zeros(len(trees)))
    return _build_from_modes(
        sizes, children, table["featureids"], table["values"], missing_true, modes, values, {}
    )


def _read_linked_nodes(fields: dict[str, Any]) -> Nodes:
    """Read TreeEnsemble, whose splits point at other splits or into a separate list of leaves."""
    listed = fields.get("membership_values", np.zeros(0))
    sets = [part[:-1] for part in np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)]
    set_of_split = dict(zip(np.flatnonzero(fields["nodes_modes"] == MEMBER), sets, strict=False))
    sizes, children, entries = [], [], []  # an entry is (index, whether it is a leaf)
    for root in fields["tree_roots"].tolist():
        tree = [(root, 0)]
        for index, is_leaf in tree:
            children.append((-1, -1) if is_leaf else (len(tree), len(tree) + 1))
            for side in () if is_leaf else ("true", "false"):
                tree.append(
                    (fields[f"nodes_{side}nodeids"][index], fields[f"nodes_{side}leafs"][index])
                )
            if len(tree) > 2 * len(fields["nodes_modes"]) + 1:
                raise ValueError("a split has two parents")
        sizes.append(len(tree))
        entries += tree
    indices, leaf_mask = np.array(entries)[:, 0], np.array(entries)[:, 1] > 0
    splits, leaves = indices * ~leaf_mask, indices[leaf_mask]
    modes = np.where(leaf_mask, LEAF, fields["nodes_modes"][splits])
    values = np.zeros((len(entries), fields["n_targets"]))
    values[leaf_mask, fields["leaf_targetids"][leaves]] = fields["leaf_weights"][leaves]
    missing_true = fields.get("nodes_missing_value_tracks_true", 0 * fields["nodes_modes"])
    return _build_from_modes(
        sizes, np.array(children), fields["nodes_featureids"][splits],
        fields["nodes_splits"][splits], missing_true[splits], modes, values,
        {node: set_of_split[splits[node]] for node in np.flatnonzero(modes == MEMBER).tolist()},
    )  # fmt: skip


def _build_from_modes(
    sizes: ArrayLike,
    children: NDArray[Any],
    columns: ArrayLike,
    splits: NDArray[Any],
    missing_true: NDArray[Any],
    modes: NDArray[Any],
    values: ArrayLike,
    member_sets: dict[int, ArrayLike],
) -> Nodes:
    """Rewrite each comparison as <= or as membership; child 0 of `children` is the true branch."""
    thresholds = splits.astype(np.float64)
    for node in np.flatnonzero(np.isin(modes, (EQ, NEQ))).tolist():
        member_sets[node] = [thresholds[node]]
    thresholds = np.where(np.isin(modes, (LT, GTE)), np.nextafter(thresholds, -np.inf), thresholds)
    is_negated = np.isin(modes, (GTE, GT, NEQ))
    children = np.where(is_negated[:, None], children[:, ::-1], children)
    missing_first = (missing_true > 0) ^ is_negated
    return build_nodes(sizes, children, columns, thresholds, missing_first, values, 0, member_sets)
