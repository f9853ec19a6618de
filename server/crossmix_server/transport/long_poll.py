"""Long polling on the SuperLink's own handlers, for the requests that carry a round.

Message types, authentication, handlers and state are Flower's. Two things differ from its web application:
a pull waits until there is something to fetch, so clients do not poll, and a request skips the
middleware that cost more than the handler.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from google.protobuf.message import DecodeError
from starlette.types import Receive, Scope, Send

from crossmix_common.transport.chunking import is_well_formed
from crossmix_common.transport.flower_compat.fleet import fleet_pb2 as fleet
from crossmix_common.transport.flower_compat.messages import message_pb2 as objects
from crossmix_common.transport.flower_compat.runtime import TASK_TOKEN_HEADER
from crossmix_common.transport.flower_compat.runtime import runtime_pb2 as runtime
from crossmix_common.transport.flower_compat.superlink import (
    PROTOBUF_MEDIA_TYPE,
    PROTOBUF_REQUEST_TYPES,
    InMemoryLinkState,
    authenticate_node,
    authenticate_task,
    fleet_handlers,
    has_all_replies,
    has_undelivered_message,
    http_error_translator,
    is_chunk_pending,
    runtime_handlers,
)
from crossmix_common.transport.http import LONG_POLL_TIMEOUT_S

SHORT_POLL_TIMEOUT_S = 0.25

ROUND_ROUTES = ("push-messages", "pull-messages", "push-object", "pull-object")
PATHS = {f"/v1/{api}/{route}" for api in ("fleet", "runtime") for route in ROUND_ROUTES}
PATHS.add("/v1/fleet/activate-node")


class Notifier:
    """Wakes coroutines that wait for a condition, so that they test it again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify_all(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait_until(self, ready: Callable[[], object], timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not ready():
                    await self._event.wait()


class LongPollMiddleware:
    """An ASGI application that handles `PATHS`, and passes every other request to Flower's."""

    def __init__(self, app: FastAPI, state: InMemoryLinkState) -> None:
        self._app, self._state = app, state
        # Handlers notify before they store, which is safe: waiters resume only after a handler returns.
        self._request, self._reply, self._chunk = Notifier(), Notifier(), Notifier()
        self._latest: dict[int, object] = {}  # each node's last pull or activation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and scope["path"] in PATHS:
            http_request = Request({**scope, "app": self._app}, receive)
            await (await http_error_translator(http_request, self._handle_request))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _handle_request(self, http_request: Request) -> Response:
        path, body = http_request.scope["path"], b"".join([piece async for piece in http_request.stream()])
        try:
            request = http_request.state.protobuf_request = PROTOBUF_REQUEST_TYPES["POST", path].FromString(
                body
            )
        except DecodeError:
            raise HTTPException(400, "Not a protobuf message.") from None
        del body
        if path.startswith("/v1/fleet/"):
            authenticate_node(http_request)
            response = await self._handle_fleet_request(request)
        else:
            task = authenticate_task(http_request, http_request.headers.get(TASK_TOKEN_HEADER), self._state)
            response = await self._handle_runtime_request(request, task)
        return Response(response.SerializeToString(), media_type=PROTOBUF_MEDIA_TYPE)

    async def _handle_fleet_request(self, request: Any) -> Any:
        state = self._state
        match request:
            case fleet.ActivateNodeRequest():
                # A restarted site need not wait for the heartbeat timeout of its previous process.
                if request.heartbeat_interval and (
                    node := state.get_node_id_by_public_key(request.public_key)
                ):
                    self._latest[node] = request
                    state.deactivate_node(node)
                return fleet_handlers.activate_node(request, state)
            case fleet.PullMessagesRequest():
                self._latest[node := request.node.node_id] = request
                await self._request.wait_until(
                    lambda: has_undelivered_message(state, node), LONG_POLL_TIMEOUT_S
                )
                if self._latest[node] is not request:  # superseded by a later pull or activation
                    return fleet.PullMessagesResponse()
                return fleet_handlers.pull_messages(request, state, state.object_store)
            case fleet.PushMessagesRequest():
                if not _is_own_reply(request):
                    raise HTTPException(403, "A site may only send its own reply.")
                self._reply.notify_all()
                return fleet_handlers.push_messages(request, state)
            case objects.PushObjectRequest():
                self._chunk.notify_all()
                return fleet_handlers.push_object(request, state)
            case objects.PullObjectRequest():
                await self._wait_for_chunk(request.object_id)
                return fleet_handlers.pull_object(request, state)

    async def _handle_runtime_request(self, request: Any, task: Any) -> Any:
        state = self._state
        match request:
            case runtime.PushAppMessagesRequest():
                self._request.notify_all()
                return runtime_handlers.push_messages(request, state, task)
            case runtime.PullAppMessagesRequest():
                message_ids = set(request.message_ids)
                await self._reply.wait_until(
                    lambda: has_all_replies(state, message_ids), SHORT_POLL_TIMEOUT_S
                )
                return runtime_handlers.pull_messages(request, state, task)
            case objects.PushObjectRequest():
                self._chunk.notify_all()
                return runtime_handlers.push_object(request, state, task)
            case objects.PullObjectRequest():
                await self._wait_for_chunk(request.object_id)
                return runtime_handlers.pull_object(request, state, task)

    async def _wait_for_chunk(self, chunk_id: str) -> None:
        await self._chunk.wait_until(
            lambda: not is_chunk_pending(self._state, chunk_id), SHORT_POLL_TIMEOUT_S
        )


def _is_own_reply(request: fleet.PushMessagesRequest) -> bool:
    """Flower takes the sender from the message, so a site could impersonate a peer or the coordinator."""
    if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
        return False
    metadata, tree = request.messages_list[0].metadata, request.message_object_trees[0]
    return (
        metadata.src_node_id == request.node.node_id
        and bool(metadata.reply_to_message_id)
        and tree.object_id == metadata.message_id
        and is_well_formed(tree)
    )
