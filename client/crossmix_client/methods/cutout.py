"""Cutout (DeVries and Taylor 2017) in 3D. It shares nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_client.methods.plain import Plain
from crossmix_common.config.study import StudyConfig
from crossmix_common.models.inputs import (
    InputEncoder,
    ScanBatch,
    TrainingBatch,
    build_network_input,
    encode_density,
    get_input_encoder,
)

VOLUME_FRACTION = 1 / 8
"""Half of each side."""


def sample_box(
    shape: Sequence[int], fraction: float, rng: np.random.Generator
) -> tuple[EllipsisType | slice, ...]:
    """Return an index of the last axes: a random box of `fraction` of `shape`, cropped at the border."""
    sides = [round(side * fraction ** (1 / len(shape))) for side in shape]
    starts = [int(rng.integers(length)) - side // 2 for length, side in zip(shape, sides, strict=True)]
    return ..., *(slice(max(start, 0), start + side) for start, side in zip(starts, sides, strict=True))


@dataclass(frozen=True)
class Cutout:
    probability: float = 0.5
    encode: InputEncoder = build_network_input

    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        examples = Plain(self.encode).transform_batch(batch, rng)
        # Zero density would be air, and would lower the fitted baseline, so only the mask is cleared.
        for scan in examples.inputs[:, 1:] if self.encode is encode_density else examples.inputs:
            if rng.random() < self.probability:
                scan[sample_box(scan.shape[1:], VOLUME_FRACTION, rng)] = 0
        return examples


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    return Cutout(study.mini.probability, get_input_encoder(study.network))
