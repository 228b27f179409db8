"""OFRecord: a run of `int64 length` + protobuf message, with any features."""

import functools
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from oneflow_face.data.formats.labels import MAX_RECORD_BYTES
from oneflow_face.errors import UserError

LENGTH = struct.Struct("<Q")

# In the order of their field numbers.
_KINDS = ("bytes", "float", "double", "int32", "int64")

Features = dict[str, list[Any]]


def encode_record(features: Mapping[str, Any]) -> bytes:
    """Encode one record as it lies in a part, with its length prefix.

    A value is bytes, an int or a float, or a list of one of these.
    """
    record = _record_class()()
    for key, value in features.items():
        values = list(value) if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, bytes | bytearray | memoryview) for item in values):
            kind, values = "bytes", [bytes(item) for item in values]
        elif all(hasattr(item, "__index__") for item in values):
            values = [int(item) for item in values]
            kind = "int32" if all(-(2**31) <= item < 2**31 for item in values) else "int64"
        else:
            kind = "float"
        getattr(record.feature.add(key=key.encode()).value, kind).value.extend(values)
    message = record.SerializeToString()
    return LENGTH.pack(len(message)) + message


def read_records(path: Path) -> Iterator[tuple[int, Features]]:
    """Yield each record's offset and features. Every feature is a list."""
    with path.open("rb") as file:
        size, offset = os.fstat(file.fileno()).st_size, 0
        while offset < size:
            length = read_length(file, offset, size)
            yield offset, decode_message(file.read(length), f"{path}, offset {offset}")
            offset += LENGTH.size + length


def read_length(file: BinaryIO, offset: int, size: int) -> int:
    """Read the prefix at `offset`, and check it before anything is allocated for the record."""
    file.seek(offset)
    prefix = file.read(LENGTH.size)
    left = size - offset - LENGTH.size
    if len(prefix) < LENGTH.size:
        problem = "the file ends inside a record's length"
    elif not 0 < (length := LENGTH.unpack(prefix)[0]) <= MAX_RECORD_BYTES:
        problem = f"a record claims {length} bytes, outside 1 to {MAX_RECORD_BYTES:,}"
    elif length > left:
        problem = f"a record of {length} bytes is cut short after {left}"
    else:
        return length
    raise UserError(
        f"{file.name}, offset {offset}: {problem}. The file is truncated, damaged or not an "
        "OFRecord part; copy or convert it again."
    )


def decode_message(message: bytes, where: str) -> Features:
    """Decode the features of one message with protobuf."""
    from google.protobuf.message import DecodeError

    try:
        record = _record_class().FromString(message)
    except (DecodeError, RecursionError):
        raise UserError(
            f"{where}: the record is not a valid OFRecord message. The file is damaged; "
            "copy or convert it again."
        ) from None
    features = {}
    for entry in record.feature:
        kind = entry.value.WhichOneof("kind")
        values = list(getattr(entry.value, kind).value) if kind else []
        features[entry.key.decode(errors="replace")] = values
    return features


@functools.cache
def _record_class() -> Any:
    """Build the schema at run time: generated code is tied to one range of protobuf versions."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    one, many, nested = field.LABEL_OPTIONAL, field.LABEL_REPEATED, field.TYPE_MESSAGE
    schema = descriptor_pb2.FileDescriptorProto(name="ofrecord.proto")
    feature = schema.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    for number, kind in enumerate(_KINDS, start=1):
        values = schema.message_type.add(name=f"{kind}_list").field.add(
            name="value", number=1, label=many, type=getattr(field, f"TYPE_{kind.upper()}")
        )
        if kind != "bytes":
            values.options.packed = True
        feature.field.add(
            name=kind, number=number, label=one, type=nested, type_name=f".{kind}_list"
        ).oneof_index = 0
    # On the wire a map is a list of entries. Declaring the list keeps their order fixed.
    entry = schema.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, label=one, type=field.TYPE_BYTES)
    entry.field.add(name="value", number=2, label=one, type=nested, type_name=".Feature")
    schema.message_type.add(name="OFRecord").field.add(
        name="feature", number=1, label=many, type=nested, type_name=".Entry"
    )
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(schema.SerializeToString())
    descriptor = pool.FindMessageTypeByName("OFRecord")
    if hasattr(message_factory, "GetMessageClass"):
        return message_factory.GetMessageClass(descriptor)
    return message_factory.MessageFactory(pool).GetPrototype(descriptor)
