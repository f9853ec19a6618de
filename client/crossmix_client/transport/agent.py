"""The site agent. It replaces Flower's SuperNode, but runs only the installed app, in one process."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.transport.app import build_error_reply
from crossmix_client.transport.fleet import FleetClient
from crossmix_client.transport.heartbeat import HeartbeatThread
from crossmix_common.core import locks
from crossmix_common.transport.chunking import IncomingMessage, MalformedMessageError, OutgoingMessages
from crossmix_common.transport.flower_compat.fleet import fleet_pb2 as pb
from crossmix_common.transport.flower_compat.messages import ApiErrorCode, Node
from crossmix_common.transport.http import HttpStatusError, TransportError

log = logging.getLogger(__name__)

IDLE_DELAY_S = 0.1  # after a pull without a message, so that no response can cause a busy loop


def run_agent(app: ClientApp, home: SiteStateDirectory, on_contact: Callable[[], None] | None = None) -> None:
    """Handle the coordinator's requests until KeyboardInterrupt, through any outage.

    The app runs in the calling thread. `on_contact` is called from another, after each heartbeat that the
    coordinator accepts: every three seconds, also while the app computes.
    """
    fleet = FleetClient(home)
    lock = locks.acquire_lock(
        home.agent_lock, f"Site '{home.name}' is already running from {home.path}. Stop it first."
    )
    context = Context(0, 0, {}, RecordDict(), {})
    with lock, closing(fleet), HeartbeatThread(fleet, home, on_contact or (lambda: None)) as heartbeat:
        connection = AgentConnection(fleet, heartbeat)
        while True:
            context.node_id = node_id = heartbeat.wait_for_node_id()
            if request := connection.receive_request(node_id):
                connection.send_reply(node_id, _call_app(app, request, context))
            else:
                time.sleep(IDLE_DELAY_S)


class AgentConnection:
    """Replies upload in the background, so that the next pull does not wait a round trip for them."""

    def __init__(self, fleet: FleetClient, heartbeat: HeartbeatThread) -> None:
        self._fleet, self._heartbeat = fleet, heartbeat
        self._request_count = 0
        self._last_warning = ""

    def receive_request(self, node_id: int) -> Message | None:
        """Return the next request, or None after a timeout of the long poll or a failure."""
        try:
            request = _pull_message(self._fleet, node_id)
        except (TransportError, MalformedMessageError) as error:
            self._handle_failure(node_id, "receive a request from", error)
            return None
        if request:
            self._request_count += 1
        return request

    def send_reply(self, node_id: int, reply: Message) -> None:
        """Start the upload and return."""
        request_number = self._request_count

        def upload_reply() -> None:
            try:
                _push_message(self._fleet, node_id, reply)
                self._last_warning = ""
            except Exception as error:  # unless it is handled, the coordinator waits for this reply for ever
                if request_number == self._request_count:  # otherwise a later request has superseded it
                    self._handle_failure(node_id, "send a reply to", error)

        threading.Thread(target=upload_reply, name="upload", daemon=True).start()

    def _handle_failure(self, node_id: int, action: str, error: Exception) -> None:
        if isinstance(error, HttpStatusError) and error.code == ApiErrorCode.FLEET_RUN_STATUS_NOT_ALLOWED:
            return  # the coordinator withdrew the request
        warning = f"Could not {action} the coordinator ({str(error) or type(error).__name__}). Reconnecting."
        if warning != self._last_warning:
            self._last_warning = warning
            log.warning("%s", warning)
        self._heartbeat.reset_connection(node_id)


def _pull_message(fleet: FleetClient, node_id: int) -> Message | None:
    request = pb.PullMessagesRequest(node=Node(node_id=node_id))
    pulled = fleet.call_route("pull-messages", request, pb.PullMessagesResponse)
    if not (pulled.messages_list and pulled.message_object_trees):
        return None
    incoming = IncomingMessage(pulled.messages_list[0], pulled.message_object_trees[0])
    while (message := incoming.fetch_chunks(fleet.call_route, node_id)) is None:
        time.sleep(IDLE_DELAY_S)
    return message


def _call_app(app: ClientApp, message: Message, context: Context) -> Message:
    context.run_id = message.metadata.run_id
    try:
        return app(message, context)
    except Exception:
        log.exception("Could not handle the coordinator's request.")
        return build_error_reply(message)


def _push_message(fleet: FleetClient, node_id: int, response: Message) -> None:
    outgoing = OutgoingMessages([response], pb.PushMessagesRequest(node=Node(node_id=node_id)))
    pushed = fleet.call_route("push-messages", outgoing.request, pb.PushMessagesResponse)
    outgoing.upload_chunks(fleet.call_route, node_id, pushed.session_id, pushed.objects_to_push)
