"""Unchanged scans. With one local step this equals pooled training, including its scanner bias."""

from dataclasses import dataclass

import numpy as np

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_common.config.study import StudyConfig
from crossmix_common.models.inputs import (
    InputEncoder,
    ScanBatch,
    TrainingBatch,
    build_network_input,
    get_input_encoder,
)


@dataclass(frozen=True)
class Plain:
    encode: InputEncoder = build_network_input

    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        return TrainingBatch(self.encode(batch.hu, batch.mask), batch.target)


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    return Plain(get_input_encoder(study.network))
