"""Sending request bodies to nodes and collecting their replies, over any Flower Grid."""

import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from flwr.app import Message
from flwr.serverapp import Grid

from crossmix_common.transport.envelope import MESSAGE_TYPE, unwrap_body, wrap_body
from crossmix_server.transport.polling import PollScheduler

TTL_S = 30 * 24 * 3600  # a dead site is detected by its heartbeats, so messages need no deadline
POLL_INTERVAL_S = 1.0


class SentRequest(NamedTuple):
    message_id: str
    sent_at: float


class Dispatcher:
    """Keeps at most one pending request for each node."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._pending: dict[int, SentRequest] = {}
        self._scheduler = PollScheduler()
        self._last_poll_at = time.monotonic()

    def get_online_nodes(self) -> set[int]:
        """Return the ids of the online nodes. An id survives a restart of the node, not of the SuperLink."""
        return set(self._grid.get_node_ids())

    def send(self, bodies: Mapping[int, bytes]) -> None:
        """Send each node its body. This supersedes the node's pending request, whose reply is dropped."""
        if not bodies:
            return
        contents = {id(body): wrap_body(body) for body in bodies.values()}
        messages = [
            Message(contents[id(body)], node, MESSAGE_TYPE, ttl=TTL_S) for node, body in bodies.items()
        ]
        sent_at = time.time()
        ids = list(self._grid.push_messages(messages)) or [""] * len(messages)  # a rejected message has no id
        self._pending |= {
            node: SentRequest(message_id, sent_at) for node, message_id in zip(bodies, ids, strict=True)
        }
        self._scheduler.start_wait()

    def receive(self, timeout_s: float) -> dict[int, bytes | None]:
        """Return the first replies by node id, or none after `timeout_s`. None marks a failed request."""
        deadline = time.monotonic() + timeout_s
        if not self._pending:
            time.sleep(max(timeout_s, 0))
            return {}
        while True:
            if not getattr(self._grid, "waits_for_replies", False):
                time.sleep(max(min(self._scheduler.get_delay_s(), deadline - time.monotonic()), 0))
            replies = self._collect_replies()
            for node in replies:
                del self._pending[node]
            if not self._pending:
                self._scheduler.end_wait()
            if replies or time.monotonic() >= deadline:
                return replies

    def _collect_replies(self) -> dict[int, bytes | None]:
        # Lost nodes come first, so that the reply of a node that then disconnected overwrites its None.
        replies: dict[int, bytes | None] = dict.fromkeys(self._find_lost_nodes())
        node_by_message_id = {
            request.message_id: node for node, request in self._pending.items() if request.message_id
        }
        for reply in self._grid.pull_messages(list(node_by_message_id)):
            if (node := node_by_message_id.get(reply.metadata.reply_to_message_id)) is not None:
                replies[node] = unwrap_body(reply)
        return replies

    def _find_lost_nodes(self) -> list[int]:
        lost = [node for node, request in self._pending.items() if not request.message_id]
        if time.monotonic() - self._last_poll_at < POLL_INTERVAL_S:
            return lost
        self._last_poll_at = time.monotonic()
        online_since = {
            node.node_id: datetime.fromisoformat(node.last_activated_at).timestamp()
            if node.last_activated_at
            else 0
            for node in self._grid.get_nodes()
        }
        # The SuperLink delivers a message once, so a node that has reconnected since may have lost it.
        return lost + [
            node
            for node, request in self._pending.items()
            if online_since.get(node, float("inf")) > request.sent_at
        ]
