"""A Flower Grid on the coordinator's SuperLink that survives restarts of the SuperLink."""

import logging
import threading
import time
from collections.abc import Iterable

from flwr.app import Error, Message, Metadata
from flwr.serverapp import ServerApp

from crossmix_common.transport.chunking import IncomingMessage, MalformedMessageError, OutgoingMessages
from crossmix_common.transport.flower_compat.messages import SUPERLINK_NODE_ID, ErrorCode
from crossmix_common.transport.flower_compat.runtime import NodeInfo
from crossmix_common.transport.flower_compat.runtime import runtime_pb2 as runtime
from crossmix_common.transport.http import HEARTBEAT_INTERVAL_S, ProtobufClient, TransportError
from crossmix_server.transport.app_grid import AppGrid
from crossmix_server.transport.flower_run import FlowerRun

log = logging.getLogger(__name__)

RETRY_S = 0.25
SHUTDOWN_TIMEOUT_S = 2.0
MESSAGES_PER_RUN = 1000  # the SuperLink keeps a record of each until the run ends


class SuperLinkGrid(AppGrid):
    """A new message to a node supersedes its pending one. A lost message gets an error reply."""

    waits_for_replies = True

    def __init__(self, client: ProtobufClient) -> None:
        self._client = client
        self._flower_run: FlowerRun | None = None
        self._run_lock = threading.Lock()
        self._stopping = threading.Event()
        self._pending: dict[int, tuple[str, FlowerRun]] = {}
        self._incoming: dict[str, IncomingMessage] = {}
        self._sent_count, self._has_abandoned_requests = 0, False

    def run_app(self, app: ServerApp) -> None:
        if not self._start_run():
            log.warning("No coordinator is serving. Waiting for `crossmix coordinator serve`.")
            while not self._start_run():
                time.sleep(RETRY_S)
        heartbeat_thread = threading.Thread(target=self._run_heartbeat_loop, name="heartbeat", daemon=True)
        heartbeat_thread.start()
        try:
            super().run_app(app)
        finally:
            self._stopping.set()
            heartbeat_thread.join(SHUTDOWN_TIMEOUT_S)
            if self._flower_run:
                self._flower_run.stop()

    def get_nodes(self) -> list[NodeInfo]:
        nodes = []
        if flower_run := self._flower_run:
            try:
                nodes = list(
                    flower_run.call_route(
                        "get-nodes", runtime.GetNodesRequest(), runtime.GetNodesResponse
                    ).nodes
                )
            except TransportError:
                self._discard_run(flower_run)
        self._abandon_requests(self._pending.keys() - {node.node_id for node in nodes})
        return nodes

    def get_node_ids(self) -> list[int]:
        return [node.node_id for node in self.get_nodes()]

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        outgoing = OutgoingMessages(messages, request := runtime.PushAppMessagesRequest())
        nodes = [message.metadata.dst_node_id for message in request.messages_list]
        self._abandon_requests(self._pending.keys() & nodes)
        if (
            self._flower_run
            and not self._pending
            and (self._has_abandoned_requests or self._sent_count >= MESSAGES_PER_RUN)
        ):
            self._start_run()
        if nodes and (flower_run := self._flower_run):
            for message in request.messages_list:
                message.metadata.run_id = flower_run.id
            try:
                pushed = flower_run.call_route("push-messages", request, runtime.PushAppMessagesResponse)
                outgoing.upload_chunks(
                    flower_run.call_route, SUPERLINK_NODE_ID, pushed.session_id, pushed.objects_to_push
                )
            except TransportError:
                self._discard_run(flower_run)
            else:
                self._sent_count += len(nodes)
                self._pending |= {
                    n: (id_, flower_run) for n, id_ in zip(nodes, pushed.message_ids, strict=True) if id_
                }
        return [message.metadata.message_id for message in request.messages_list]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        flower_run = self._flower_run
        self._abandon_requests(
            [node for node, (_, sent_in) in self._pending.items() if sent_in is not flower_run]
        )
        requested_ids, nodes = set(message_ids), {id_: node for node, (id_, _) in self._pending.items()}
        if (lost := requested_ids - nodes.keys()) or not flower_run:
            return [_build_error_reply(message_id) for message_id in lost]
        replies = []
        try:
            if awaited_ids := requested_ids - self._incoming.keys():
                request = runtime.PullAppMessagesRequest(message_ids=awaited_ids)
                pulled = flower_run.call_route("pull-messages", request, runtime.PullAppMessagesResponse)
                for message, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=True):
                    if (message_id := message.metadata.reply_to_message_id) in awaited_ids:
                        self._incoming[message_id] = IncomingMessage(message, tree)
            for message_id in requested_ids & self._incoming.keys():
                if reply := self._fetch_reply(message_id, flower_run):
                    replies.append(reply)
                    del self._incoming[message_id], self._pending[nodes[message_id]]
        except TransportError:
            self._discard_run(flower_run)
        return replies

    def _fetch_reply(self, message_id: str, flower_run: FlowerRun) -> Message | None:
        try:
            reply = self._incoming[message_id].fetch_chunks(flower_run.call_route)
        except MalformedMessageError:
            reply = _build_error_reply(message_id)
        self._has_abandoned_requests |= reply is not None and reply.has_error()
        return reply

    def _abandon_requests(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            self._incoming.pop(self._pending.pop(node)[0], None)
            self._has_abandoned_requests = True

    def _start_run(self) -> bool:
        with self._run_lock:
            try:
                self._flower_run = FlowerRun(self._client)
            except TransportError:
                self._flower_run = None
            self._sent_count, self._has_abandoned_requests = 0, False
            return self._flower_run is not None

    def _discard_run(self, flower_run: FlowerRun) -> None:
        with self._run_lock:
            if self._flower_run is flower_run:
                self._flower_run = None
                log.warning("Lost the SuperLink. Waiting for it to return.")

    def _run_heartbeat_loop(self) -> None:
        last_heartbeat_at = time.monotonic()
        while not self._stopping.wait(RETRY_S):
            if not (flower_run := self._flower_run):
                if self._start_run():
                    log.info("The SuperLink is back.")
            elif time.monotonic() - last_heartbeat_at > HEARTBEAT_INTERVAL_S:
                last_heartbeat_at = time.monotonic()
                try:
                    flower_run.send_heartbeat()
                except TransportError:
                    self._discard_run(flower_run)


def _build_error_reply(message_id: str) -> Message:
    metadata = Metadata(0, "", SUPERLINK_NODE_ID, SUPERLINK_NODE_ID, message_id, "", time.time(), 1, "system")
    return Message(metadata=metadata, error=Error(ErrorCode.NODE_UNAVAILABLE))  # type: ignore[call-overload]
