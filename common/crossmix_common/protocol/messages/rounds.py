"""The messages of a round: `TrainRequest`, with compression also `ProjectRequest`, and their responses."""

from typing import ClassVar

from crossmix_common.core.schema import FrozenModel
from crossmix_common.protocol.messages import MAX_LARGE_MESSAGE_BYTES, Array, Count, Message, NonNegative

STATE_CHUNK_VALUES = 8 << 20


class AggregationRequest(Message):
    """A request whose responses are masked, so that only their sum can be read."""

    MAX_BYTES: ClassVar[int] = MAX_LARGE_MESSAGE_BYTES

    attempt: Count
    """Increases with every such request. A site rejects a value that it has seen."""


class StateChunk(Message):
    """A slice of `FactorOptimizer.state`. Under compression, chunks precede the first round after a setup."""

    KIND = "State"
    MAX_BYTES: ClassVar[int] = MAX_LARGE_MESSAGE_BYTES

    offset: Count
    values: Array


class TrainRequest(AggregationRequest):
    KIND = "Train"
    round: Count
    weights: Array | None = None
    """Only without compression. With it, sites take the optimizer's steps themselves."""

    q_words: bytes = b""
    """The previous round's summed Q factor as little-endian int16, in the scale of its `q_bounds`."""

    q_factor: Array | None = None
    """Replaces `q_words` when `training.compression_version` is 1."""


class ProjectRequest(AggregationRequest):
    KIND = "Project"
    p_factor: Array
    """The summed P factor, orthonormalized."""

    q_bounds: Array | None = None
    """For each tensor, the summed bound of its Q factor. None when `training.compression_version` is 1."""


class DpGuarantee(FrozenModel):
    """The differential privacy of one run's updates, for each patient of one site."""

    epsilon: NonNegative
    """Against the coordinator, and anyone who sees the model."""

    epsilon_under_collusion: NonNegative
    """Against the coordinator together with all the other sites."""

    delta: NonNegative


class Telemetry(FrozenModel):
    compute_s: NonNegative
    wait_s: NonNegative
    volumes: Count
    loss: NonNegative | None = None
    """The mean since the last report. Sent once those rounds cover the policy's `min_patients`."""

    loss_patients: Count = 0
    disk_free_bytes: Count
    gpu_memory_bytes: Count | None = None
    epsilon: NonNegative | None = None
    epsilon_limit: NonNegative
    dp_guarantee: DpGuarantee | None = None


class MaskedUpdate(Message):
    KIND = "Update"
    MAX_BYTES: ClassVar[int] = MAX_LARGE_MESSAGE_BYTES

    attempt: Count
    masked: bytes
    telemetry: Telemetry | None = None
