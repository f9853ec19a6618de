"""Flower's wire format for messages, chunks and errors, which sites and the coordinator both use."""

from flwr.app import Message
from flwr.app.message.arraychunk import ArrayChunk
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.common.serde import error_to_proto, message_from_proto, metadata_to_proto, recorddict_to_proto
from flwr.proto import message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.inflatable.inflatable_object import get_object_id

__all__ = [
    "SUPERLINK_NODE_ID",
    "ApiErrorCode",
    "ErrorCode",
    "Node",
    "error_to_proto",
    "message_from_proto",
    "message_pb2",
    "metadata_to_proto",
    "recorddict_to_proto",
]

MAX_ERROR_BYTES = 1024


def encode_chunk(data: memoryview) -> tuple[str, bytes]:
    """Return the id and the content under which the SuperLink's object store accepts `data`."""
    content = ArrayChunk(data).deflate()
    return get_object_id(content), content


def decode_chunk(content: bytes) -> memoryview:
    """Return the data that follows Flower's NUL-terminated header, without copying it."""
    return memoryview(content)[content.find(b"\0") + 1 :]


def parse_error_code(response_body: bytes) -> int | None:
    """Return the `ApiErrorCode` in an HTTP error response, or None if Flower did not write it."""
    error = FlowerError.from_json(response_body[:MAX_ERROR_BYTES].decode(errors="replace"))
    return error.code if error else None


def set_message_id(message: Message, message_id: str) -> None:
    """Assign the id that a Grid gives a message when it is pushed. The property has no setter."""
    message.metadata.__dict__["_message_id"] = message_id
