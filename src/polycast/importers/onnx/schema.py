"""The parts of ONNX's protobuf schema that are read here.

Importing the onnx package takes several times longer than loading a model, so it is left until a
rare element type or a standard function's body is needed. Fields not listed are kept unparsed.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

type Message = Any  # of protobuf; its class is built at run time from the table below

# message: "name number type", with * for a repeated field
MESSAGES = {
    "ModelProto": "graph 7 GraphProto, opset_import 8 OperatorSetIdProto*, "
    "metadata_props 14 StringStringEntryProto*, functions 25 FunctionProto*",
    "OperatorSetIdProto": "domain 1 string, version 2 int64",
    "GraphProto": "node 1 NodeProto*, initializer 5 TensorProto*, input 11 ValueInfoProto*, "
    "output 12 ValueInfoProto*, sparse_initializer 15 SparseTensorProto*",
    "FunctionProto": "name 1 string, input 4 string*, output 5 string*, node 7 NodeProto*, "
    "opset_import 9 OperatorSetIdProto*, domain 10 string, attribute_proto 11 AttributeProto*, "
    "overload 13 string",
    "NodeProto": "input 1 string*, output 2 string*, name 3 string, op_type 4 string, "
    "attribute 5 AttributeProto*, domain 7 string, overload 8 string",
    "AttributeProto": "name 1 string, f 2 float, i 3 int64, s 4 bytes, t 5 TensorProto, "
    "g 6 GraphProto, floats 7 float*, ints 8 int64*, strings 9 bytes*, type 20 int32, "
    "ref_attr_name 21 string, sparse_tensor 22 SparseTensorProto",
    "TensorProto": "dims 1 int64*, data_type 2 int32, float_data 4 float*, int32_data 5 int32*, "
    "int64_data 7 int64*, name 8 string, raw_data 9 bytes, double_data 10 double*, "
    "external_data 13 StringStringEntryProto*, data_location 14 int32",
    "SparseTensorProto": "values 1 TensorProto, indices 2 TensorProto, dims 3 int64*",
    "StringStringEntryProto": "key 1 string, value 2 string",
    "ValueInfoProto": "name 1 string, type 2 TypeProto",
    "TypeProto": "tensor_type 1 Tensor",
    "Tensor": "elem_type 1 int32, shape 2 TensorShapeProto",
    "TensorShapeProto": "dim 1 Dimension*",
    "Dimension": "dim_value 1 int64, dim_param 2 string",
}


def _build_descriptor_pool() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="onnx.proto")
    for message, fields in MESSAGES.items():
        declared = file.message_type.add(name=message)
        for name, number, spelling in map(str.split, fields.split(",")):
            kind = spelling.rstrip("*")
            label = kinds.LABEL_OPTIONAL if kind == spelling else kinds.LABEL_REPEATED
            field = declared.field.add(name=name, number=int(number), label=label)
            if kind in MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _build_descriptor_pool()


def parse_message(message: str, data: bytes) -> Message:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(message)).FromString(data)
