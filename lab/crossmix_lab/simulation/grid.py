"""A Flower Grid whose nodes are threads of this process."""

import secrets
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from multiprocessing.pool import ThreadPool

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from crossmix_client.transport.app import SIMULATED_KEY
from crossmix_common.transport.chunking import MESSAGE_ID_BYTES
from crossmix_common.transport.flower_compat.messages import set_message_id
from crossmix_server.transport.app_grid import AppGrid

FIRST_NODE = 2  # node 1 is the SuperLink
SHUTDOWN_TIMEOUT_S = 5.0
PULL_TIMEOUT_S = 0.05


class LocalGrid(AppGrid):
    """Runs `apps` as nodes on `workers` threads. An exception at a site propagates from `run_app`."""

    waits_for_replies = True

    def __init__(self, apps: Sequence[ClientApp], *, workers: int = 1) -> None:
        self._workers = workers
        self._nodes = {
            node: (app, Context(self.run.run_id, node, {SIMULATED_KEY: True}, RecordDict(), {}))
            for node, app in enumerate(apps, FIRST_NODE)
        }
        self._replies: dict[str, Future[Message]] = {}
        self._latest: dict[int, Future[Message]] = {}

    def run_app(self, app: ServerApp) -> None:
        # Unlike an executor's, this pool's threads cannot block Ctrl-C while a site prepares scans.
        with ThreadPool(self._workers) as self._pool:
            try:
                super().run_app(app)
            finally:
                wait([reply for reply in self._latest.values() if not reply.cancel()], SHUTDOWN_TIMEOUT_S)

    def get_node_ids(self) -> list[int]:
        return list(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        for message in messages:
            set_message_id(message, message_id := secrets.token_hex(MESSAGE_ID_BYTES))
            node = message.metadata.dst_node_id
            reply: Future[Message] = Future()
            self._pool.apply_async(self._call_client, (message, reply, self._latest.get(node)))
            self._replies[message_id] = self._latest[node] = reply
            ids.append(message_id)
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        pending = {self._replies[message_id]: message_id for message_id in message_ids}
        done = wait(pending, PULL_TIMEOUT_S, FIRST_COMPLETED).done
        return [self._replies.pop(pending[reply]).result() for reply in pending if reply in done]

    def _call_client(
        self, message: Message, reply: Future[Message], previous: Future[Message] | None
    ) -> None:
        if previous:
            wait([previous])  # a site handles one message at a time, in order
        if reply.set_running_or_notify_cancel():
            try:
                app, context = self._nodes[message.metadata.dst_node_id]
                reply.set_result(app(message, context))
            except BaseException as error:
                reply.set_exception(error)
