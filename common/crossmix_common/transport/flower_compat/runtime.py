"""Flower's Control and Runtime APIs, which the coordinator's run calls."""

from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto import control_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.supercore.constant import TASK_TOKEN_HEADER, TaskType
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["TASK_TOKEN_HEADER", "Fab", "NodeInfo", "Run", "TaskType", "control_pb2", "runtime_pb2"]


def set_server_identity(run_id: int) -> None:
    """Declare this process the ServerApp of `run_id`. Until then, Flower cannot construct a `Message`."""
    TaskIdentity.run_id, TaskIdentity.task_id, TaskIdentity.node_id = run_id, 1, SUPERLINK_NODE_ID
