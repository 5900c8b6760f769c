"""Operators that the ONNX standard defines as a function of simpler ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polycast.importers.onnx.schema import Message, parse_message
from polycast.importers.onnx.values import TypedValue


def _get_schema(node: Message, domain: str, opset: int) -> Any:
    import onnx.defs

    try:
        return onnx.defs.get_schema(node.op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def has_standard_body(node: Message, domain: str, opset: int) -> bool:
    schema = _get_schema(node, domain, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def get_standard_body(
    node: Message,
    domain: str,
    opset: int,
    attributes: Mapping[str, Any],
    inputs: Sequence[TypedValue | None],
) -> Any:
    """The function for this node, with its attributes' defaults; None if there is none."""
    import onnx

    if not has_standard_body(node, domain, opset):
        return None
    schema = _get_schema(node, domain, opset)
    call = onnx.helper.make_node(node.op_type, node.input, node.output, domain=domain)
    for name, attribute in attributes.items():
        call.attribute.add().MergeFromString(attribute.SerializeToString())
        call.attribute[-1].name = name
    types = [
        onnx.helper.make_tensor_type_proto(v.type, np.shape(v.exact)) if v else onnx.TypeProto()
        for v in inputs
    ]
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = (
        onnx.IR_VERSION,
        {"": onnx.defs.onnx_opset_version(), domain: opset},
    )
    try:
        onnx.checker.check_node(call, context)  # the bodies' builders trust what they are given
        if schema.has_function:
            data = schema.get_function_with_opset_version(
                _select_version(schema.function_opset_versions, opset)
            )
        else:
            data = schema.get_context_dependent_function_with_opset_version(
                _select_version(schema.context_dependent_function_opset_versions, opset),
                call.SerializeToString(),
                [input_type.SerializeToString() for input_type in types],
            )
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        RuntimeError,
    ) as error:
        raise ValueError(str(error)) from error
    body = parse_message("FunctionProto", data)
    for name, declared in schema.attributes.items():
        if declared.default_value.type:
            body.attribute_proto.add().MergeFromString(declared.default_value.SerializeToString())
            body.attribute_proto[-1].name = name
    return body if body.node else None


def _select_version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
