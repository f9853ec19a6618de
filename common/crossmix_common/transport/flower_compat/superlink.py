"""The SuperLink's application, handlers and in-memory state. Only the SuperLink's process imports this."""

import time
from collections.abc import Set

from fastapi import FastAPI
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, HEARTBEAT_PATIENCE, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.dependencies.task import authenticate_task
from flwr.supercore.error import http_error_translator
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
from flwr.superlink.main import create_app
from flwr.superlink.routers.fleet.node_auth import authenticate_node
from flwr.superlink.servicer.fleet import fleet_handlers
from flwr.superlink.servicer.runtime import runtime_handlers

__all__ = [
    "PROTOBUF_MEDIA_TYPE",
    "PROTOBUF_REQUEST_TYPES",
    "InMemoryLinkState",
    "authenticate_node",
    "authenticate_task",
    "fleet_handlers",
    "http_error_translator",
    "runtime_handlers",
]


def create_superlink() -> tuple[FastAPI, InMemoryLinkState]:
    """Return Flower's web application, with node authentication enabled, and its state."""
    app = create_app()
    app.state.enable_supernode_auth = True
    return app, app.state.linkstate_factory.state()


def synchronize_nodes(state: InMemoryLinkState, admitted_keys: Set[bytes]) -> None:
    """Register a node for each of `admitted_keys`, and delete every other node."""
    node_ids = state.node_public_key_to_node_id
    for key in node_ids.keys() - admitted_keys:
        state.delete_node(NOOP_FLWR_AID, node_ids[key])
        del node_ids[key]  # otherwise Flower rejects the key when it is admitted again
    for key in admitted_keys - node_ids.keys():
        state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, HEARTBEAT_MIN_INTERVAL)


def deactivate_silent_nodes(state: InMemoryLinkState, heartbeat_timeout_s: float) -> None:
    """Mark nodes offline after `heartbeat_timeout_s`. Flower's own timeout cannot be set below 20 s."""
    for node in state.get_node_info(statuses=["online"]):
        last_heartbeat_at = node.online_until - HEARTBEAT_PATIENCE * node.heartbeat_interval
        if time.time() - last_heartbeat_at > heartbeat_timeout_s:
            state.deactivate_node(node.node_id)


def has_undelivered_message(state: InMemoryLinkState, node_id: int) -> bool:
    with state.lock:
        stored = (message.metadata for message in state.message_ins_store.values())
        return any(metadata.dst_node_id == node_id and not metadata.delivered_at for metadata in stored)


def has_all_replies(state: InMemoryLinkState, message_ids: Set[str]) -> bool:
    return message_ids <= state.message_ins_id_to_message_res_id.keys()


def is_chunk_pending(state: InMemoryLinkState, chunk_id: str) -> bool:
    """Return whether the chunk has been announced and not yet uploaded."""
    return state.object_store.get(chunk_id) == b""
