"""One secure sum over the training sites."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages import InvalidMessageError, Message
from crossmix_common.protocol.messages.rounds import AggregationRequest, MaskedUpdate
from crossmix_common.protocol.messages.setup import Ack
from crossmix_common.protocol.secure_aggregation import (
    FRACTION_BITS,
    MaskMismatchError,
    get_masked_size,
    sum_masked_words,
)
from crossmix_server.federation.participants import ParticipantLostError, ParticipantRegistry
from crossmix_server.federation.quorum import QuorumManager
from crossmix_server.state.recorder import StatusRecorder

MAX_MISMATCHES = 3
"""Consecutive rounds whose masks do not cancel before the run fails."""


class SecureSummation:
    def __init__(
        self, registry: ParticipantRegistry, quorum: QuorumManager, recorder: StatusRecorder
    ) -> None:
        self._registry, self._quorum, self._recorder = registry, quorum, recorder
        self._mismatch_count = 0

    def sum_updates(self, build_request: Callable[..., AggregationRequest], value_count: int) -> Tensor:
        """Send every trainer one request, and return the unmasked sum of their fixed-point updates.

        Args:
            build_request: Takes the keyword `attempt`.
            value_count: The length of each update.
        """
        words = self.sum_words(build_request, value_count, word_bytes=4)
        return torch.from_numpy(words).float().div_(2**FRACTION_BITS)

    def broadcast_request(self, request: Message) -> None:
        """Send every trainer `request`, and wait until all have acknowledged it."""
        self._registry.send_and_receive(dict.fromkeys(self._quorum.trainers, request), Ack)

    def sum_words(
        self, build_request: Callable[..., AggregationRequest], value_count: int, word_bytes: int = 2
    ) -> NDArray[Any]:
        """Like `sum_updates`, but return the sum as signed integers of `word_bytes`."""
        request = build_request(attempt=next(self._quorum.attempts))

        def validate_update(update: MaskedUpdate) -> None:
            if update.attempt != request.attempt:
                raise InvalidMessageError(
                    f"a replayed update: attempt={update.attempt}, not {request.attempt}"
                )
            if len(update.masked) != (expected := get_masked_size(value_count, word_bytes)):
                raise InvalidMessageError(f"a misshapen update: {len(update.masked)} bytes, not {expected}")

        requests = dict.fromkeys(self._quorum.trainers, request)
        updates = self._registry.send_and_receive(requests, MaskedUpdate, validate_update)
        for site, update in updates.items():
            if update.telemetry:
                self._recorder.record_telemetry(site, update.telemetry)
        try:
            return sum_masked_words([update.masked for update in updates.values()], word_bytes)
        except MaskMismatchError:
            self._mismatch_count += 1
            self._recorder.record_event("The sites' masks did not cancel, so the round was discarded")
            if self._mismatch_count < MAX_MISMATCHES:
                raise ParticipantLostError from None
            raise CrossmixError(
                f"The sites' masks failed to cancel {MAX_MISMATCHES} times in a row, and masking hides "
                "which site is at fault. Check that every site runs the same version of crossmix, then run "
                "the same command to resume."
            ) from None

    def complete_round(self) -> None:
        """Reset the fault counts, once every sum of a round has succeeded."""
        self._mismatch_count = 0
        self._registry.reset_faults(self._quorum.trainers)
