"""The base class of crossmix's Grids, which run a ServerApp in the calling process."""

import time
from collections.abc import Iterable

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from crossmix_common.transport.flower_compat.messages import SUPERLINK_NODE_ID
from crossmix_common.transport.flower_compat.runtime import Run, set_server_identity
from crossmix_server.transport.polling import PollScheduler


class AppGrid(Grid):
    _run = Run.create_empty(1)

    def run_app(self, app: ServerApp) -> None:
        """Run `app` on this grid until it returns."""
        set_server_identity(self.run.run_id)
        app(self, Context(self.run.run_id, SUPERLINK_NODE_ID, {}, RecordDict(), {}))

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        pending_ids, scheduler, started_at = (
            set(self.push_messages(messages)),
            PollScheduler(),
            time.monotonic(),
        )
        replies: list[Message] = []
        while pending_ids and (timeout is None or time.monotonic() - started_at < timeout):
            time.sleep(scheduler.get_delay_s())
            replies += self.pull_messages(pending_ids)
            pending_ids -= {reply.metadata.reply_to_message_id for reply in replies}
        return replies
