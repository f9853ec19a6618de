"""A run on the SuperLink, claimed by this process. Messages can only be sent within one."""

import io
import zipfile
from contextlib import suppress

from crossmix_common.transport.flower_compat.runtime import TASK_TOKEN_HEADER, Fab, TaskType
from crossmix_common.transport.flower_compat.runtime import control_pb2 as control
from crossmix_common.transport.flower_compat.runtime import runtime_pb2 as runtime
from crossmix_common.transport.http import ProtobufClient, Reply, TransportError

RECENT_RUN_COUNT = 4
STOP_TIMEOUT_S = 3.0

# The SuperLink starts a run only from a bundle. This one holds no code.
MANIFEST = """
project = { name = "crossmix", version = "1.0.0" }
tool.flwr.app = { publisher = "crossmix", components = { serverapp = "no:code", clientapp = "no:code" } }
"""


class FlowerRun:
    def __init__(self, client: ProtobufClient) -> None:
        """Stop any earlier run, which frees its messages on the SuperLink, and start a new one."""
        self._client = client
        earlier = client.call_route(
            "control/list-runs", control.ListRunsRequest(limit=RECENT_RUN_COUNT), control.ListRunsResponse, {}
        )
        for run_id, run in earlier.run_dict.items():
            if run.status.status != "finished":
                self._stop_run(run_id)
        start = control.StartRunRequest(fab=Fab(content=_build_bundle()))
        self.id: int = client.call_route("control/start-run", start, control.StartRunResponse, {}).run_id
        claim = runtime.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        token = client.call_route("runtime/acquire-task", claim, runtime.AcquireTaskResponse, {}).token
        self._headers = {TASK_TOKEN_HEADER: token}
        self.call_route("pull-task-input", runtime.PullTaskInputRequest(), runtime.PullTaskInputResponse)

    def call_route(self, route: str, request: object, reply: type[Reply]) -> Reply:
        return self._client.call_route(f"runtime/{route}", request, reply, self._headers)

    def send_heartbeat(self) -> None:
        self.call_route(
            "send-task-heartbeat", runtime.SendTaskHeartbeatRequest(), runtime.SendTaskHeartbeatResponse
        )

    def stop(self) -> None:
        self._stop_run(self.id)

    def _stop_run(self, run_id: int) -> None:
        with suppress(TransportError):
            request = control.StopRunRequest(run_id=run_id)
            self._client.call_route("control/stop-run", request, control.StopRunResponse, {}, STOP_TIMEOUT_S)


def _build_bundle() -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("pyproject.toml"), MANIFEST)
    return buffer.getvalue()
