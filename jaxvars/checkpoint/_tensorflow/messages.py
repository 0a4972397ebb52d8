"""The protocol buffers in a checkpoint, with the fields that jaxvars reads."""

import functools
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from jaxvars._storage.errors import corrupt

#: Each field's number and type. A type in brackets is repeated. Names are bytes, as in C++.
_FIELDS = {
    "Header": {"num_shards": (1, "int32"), "endianness": (2, "int32")},
    "Dimension": {"size": (1, "int64")},
    "Shape": {"dim": (2, "[Dimension]")},
    "Extent": {"start": (1, "int64"), "length": (2, "int64")},
    "Slice": {"extent": (1, "[Extent]")},
    "Entry": {
        "dtype": (1, "int32"),
        "shape": (2, "Shape"),
        "shard_id": (3, "int32"),
        "offset": (4, "int64"),
        "size": (5, "int64"),
        "crc32c": (6, "fixed32"),
        "slices": (7, "[Slice]"),
    },
    "Child": {"node_id": (1, "int32"), "local_name": (2, "bytes")},
    "Attribute": {"name": (1, "bytes"), "full_name": (2, "bytes"), "checkpoint_key": (3, "bytes")},
    "Slot": {"variable_id": (1, "int32"), "name": (2, "bytes"), "slot_id": (3, "int32")},
    "Node": {"children": (1, "[Child]"), "attributes": (2, "[Attribute]"), "slots": (3, "[Slot]")},
    "Graph": {"nodes": (1, "[Node]")},
    "CheckpointState": {"model_checkpoint_path": (1, "bytes")},
}


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    file = descriptor_pb2.FileDescriptorProto(name="checkpoint.proto")
    for name, fields in _FIELDS.items():
        added = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label, kind = "REPEATED" if "[" in kind else "OPTIONAL", kind.strip("[]")
            typed = {"type_name": kind} if kind in _FIELDS else {"type": f"TYPE_{kind.upper()}"}
            added.field.add(name=field, number=number, label=f"LABEL_{label}", **typed)
    pool = descriptor_pool.DescriptorPool()  # Its own, so that it cannot clash with TensorFlow's.
    pool.Add(file)
    return pool


def empty(kind: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(kind))()


def parse(kind: str, data: bytes, file: Path) -> Any:
    try:
        return empty(kind).FromString(data)
    except message.DecodeError:
        raise corrupt(file, f"has a record ({kind}) that cannot be read") from None


def text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")
