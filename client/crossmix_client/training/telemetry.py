"""The timings, loss and resource use that accompany a site's update."""

import shutil
import time

import torch

from crossmix_client.privacy.accountant import PrivacyAccountant
from crossmix_client.training.gradients import RoundGradient
from crossmix_common.core.device import Device
from crossmix_common.protocol.messages.rounds import Telemetry


class TelemetryCollector:
    def __init__(self, accountant: PrivacyAccountant, device: Device) -> None:
        self._accountant, self._device = accountant, device
        self._losses: list[float] = []
        self._loss_patients: set[str] = set()
        self._idle_since = time.monotonic()

    def collect_round(self, result: RoundGradient, started_at: float) -> Telemetry:
        """The mean loss is reported once the rounds behind it cover the policy's `min_patients`.

        Args:
            started_at: When the round's request arrived, by `time.monotonic`.
        """
        policy, loss = self._accountant.policy, None
        if result.patients:
            self._losses.append(result.loss)
            self._loss_patients |= result.patients
        if (patient_count := len(self._loss_patients)) >= policy.min_patients:
            loss = sum(self._losses) / len(self._losses)
            self._losses, self._loss_patients = [], set()
        wait_s, self._idle_since = started_at - self._idle_since, time.monotonic()
        return Telemetry(
            compute_s=self._idle_since - started_at,
            wait_s=wait_s,
            volumes=result.volume_count,
            loss=loss,
            loss_patients=0 if loss is None else patient_count,
            disk_free_bytes=shutil.disk_usage(self._accountant.home).free,
            gpu_memory_bytes=torch.cuda.memory_reserved() if self._device.is_cuda else None,
            epsilon=self._accountant.epsilon,
            epsilon_limit=policy.epsilon,
            dp_guarantee=result.dp_guarantee,
        )
