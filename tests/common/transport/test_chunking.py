import pytest
from flwr.app import Message, Metadata
from hypothesis import given
from hypothesis import strategies as st

from crossmix_common.transport import chunking
from crossmix_common.transport.chunking import IncomingMessage, MalformedMessageError, OutgoingMessages
from crossmix_common.transport.envelope import unwrap_body, wrap_body
from crossmix_common.transport.flower_compat.messages import message_pb2 as pb
from crossmix_common.transport.flower_compat.runtime import runtime_pb2


def build_message(content):
    return Message(metadata=Metadata(1, "", 1, 2, "", "", 1.0, 1.0, "train"), content=content)


class Store(dict):
    """The SuperLink's object routes. Every chunk is late once."""

    late = False

    def __call__(self, route, request, reply):
        if route == "push-object":
            assert request.object_id not in self
            self[request.object_id] = request.object_content
            return reply(stored=True)
        if route == "pull-object":
            self.late = not self.late
            content = self[request.object_id]
            return reply(object_found=True, object_available=not self.late, object_content=content)
        return reply()


@given(st.binary(max_size=40), st.integers(0, 30), st.integers(16, 300))
def test_shared_content_is_uploaded_once_and_arrives_unchanged(pattern, repeats, chunk_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunking, "CHUNK_BYTES", chunk_bytes)
        content, store = wrap_body(pattern * repeats), Store()
        sent = OutgoingMessages(
            [build_message(content), build_message(content)], runtime_pb2.PushAppMessagesRequest()
        )
    sent.upload_chunks(
        store,
        1,
        "",
        [chunk.object_id for tree in sent.request.message_object_trees for chunk in tree.children],
    )
    for proto, tree in zip(sent.request.messages_list, sent.request.message_object_trees, strict=True):
        incoming = IncomingMessage(proto, tree)
        while (received := incoming.fetch_chunks(store)) is None:
            pass
        assert unwrap_body(received) == pattern * repeats


@pytest.mark.parametrize("chunks", [1, chunking.MAX_CHUNKS + 1])
def test_a_message_without_metadata_or_with_too_many_chunks_is_rejected(chunks):
    store = Store(x=b"header\0\xff\xff")
    incoming = IncomingMessage(pb.Message(), pb.ObjectTree(children=[{"object_id": "x"}] * chunks))
    with pytest.raises(MalformedMessageError):
        incoming.fetch_chunks(store)
        incoming.fetch_chunks(store)
