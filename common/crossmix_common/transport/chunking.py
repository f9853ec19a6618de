"""Flower messages in as few requests as the SuperLink allows.

Flower's own clients send every message as five or more objects, a request each. The SuperLink also relays
content inside the message, so a small one takes one request. A large body is split into chunks, which
also keeps each copy too short to block the heartbeat thread.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flwr.app import Message, RecordDict

from crossmix_common.transport.envelope import MAX_BODY_BYTES, unwrap_body, wrap_body
from crossmix_common.transport.flower_compat.messages import (
    SUPERLINK_NODE_ID,
    Node,
    decode_chunk,
    encode_chunk,
    error_to_proto,
    message_from_proto,
    metadata_to_proto,
    recorddict_to_proto,
)
from crossmix_common.transport.flower_compat.messages import message_pb2 as pb
from crossmix_common.transport.http import Reply, TransportError

CHUNK_BYTES = 4 << 20
MAX_CHUNKS = MAX_BODY_BYTES // CHUNK_BYTES
MAX_REQUEST_BYTES = CHUNK_BYTES + (64 << 10)
"""A chunk, and room for its metadata."""
MESSAGE_ID_BYTES = 32

Call = Callable[[str, object, type[Reply]], Reply]
"""Sends a request to a route of the caller's own API: Fleet for a site, Runtime for the coordinator."""


class MalformedMessageError(Exception):
    """The received data is not a valid Flower message."""


class OutgoingMessages:
    """Messages ready to push. Content that several of them share is split and uploaded once."""

    def __init__(self, messages: Iterable[Message], request: Any) -> None:
        """Fill `request`, the push request of either API, in place: protobuf constructors would copy."""
        self.request = request
        self._chunks: dict[str, bytes] = {}
        packed: dict[int, tuple[RecordDict, object, list[pb.ObjectTree]]] = {}
        for message in messages:
            proto = request.messages_list.add(metadata=metadata_to_proto(message.metadata))
            proto.metadata.message_id = secrets.token_hex(MESSAGE_ID_BYTES)
            tree = request.message_object_trees.add(object_id=proto.metadata.message_id)
            if message.has_error():
                proto.error.CopyFrom(error_to_proto(message.error))
                continue
            if (key := id(content := message.content)) not in packed:
                body = unwrap_body(message) or b""
                chunks = list(self._split_chunks(body)) if len(body) > CHUNK_BYTES else []
                packed[key] = content, recorddict_to_proto(RecordDict() if chunks else content), chunks
            _, inline, chunks = packed[key]
            proto.content.CopyFrom(inline)
            proto.content.SetInParent()  # even if it is empty
            tree.children.extend(chunks)

    def upload_chunks(
        self, call: Call[Any], node_id: int, session_id: str, missing_ids: Iterable[str]
    ) -> None:
        """Upload the chunks that the response to the push lists as missing."""
        for chunk_id in missing_ids:
            if (content := self._chunks.pop(chunk_id, None)) is not None:
                request = pb.PushObjectRequest(
                    node=Node(node_id=node_id),
                    run_id=self.request.messages_list[0].metadata.run_id,
                    session_id=session_id,
                    object_id=chunk_id,
                    object_content=content,
                )
                if not call("push-object", request, pb.PushObjectResponse).stored:
                    raise TransportError(
                        "push-object: the SuperLink discarded a chunk, because the message was withdrawn "
                        "or the chunk took over 180 s to upload"
                    )

    def _split_chunks(self, body: bytes) -> Iterator[pb.ObjectTree]:
        data = memoryview(body)
        for start in range(0, len(data), CHUNK_BYTES):
            chunk_id, content = encode_chunk(data[start : start + CHUNK_BYTES])
            self._chunks[chunk_id] = content
            yield pb.ObjectTree(object_id=chunk_id)


class IncomingMessage:
    """A message that has been pulled, and whose chunks may still be uploading."""

    def __init__(self, message: pb.Message, tree: pb.ObjectTree) -> None:
        self._message, self._tree = message, tree
        self._parts: list[memoryview] = []

    def fetch_chunks(self, call: Call[Any], node_id: int = SUPERLINK_NODE_ID) -> Message | None:
        """Return the message, or None if the sender is still uploading. Call again after None."""
        if not is_well_formed(self._tree):
            raise MalformedMessageError
        owner: dict[str, Any] = {"node": Node(node_id=node_id), "run_id": self._message.metadata.run_id}
        for chunk in self._tree.children[len(self._parts) :]:
            request = pb.PullObjectRequest(object_id=chunk.object_id, **owner)
            pulled = call("pull-object", request, pb.PullObjectResponse)
            if not pulled.object_found:
                raise MalformedMessageError
            if not pulled.object_available:
                return None
            self._parts.append(decode_chunk(pulled.object_content))
        if self._parts:
            receipt = pb.ConfirmMessageReceivedRequest(message_object_id=self._tree.object_id, **owner)
            call("confirm-message-received", receipt, pb.ConfirmMessageReceivedResponse)
        try:
            message = message_from_proto(self._message)
            if self._parts:
                message.content = wrap_body(b"".join(self._parts))
            return message
        except Exception as error:  # Flower's decoder has no common exception type
            raise MalformedMessageError from error


def is_well_formed(tree: pb.ObjectTree) -> bool:
    return len(tree.children) <= MAX_CHUNKS and not any(chunk.children for chunk in tree.children)
