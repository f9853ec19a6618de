"""Mixup (Zhang et al. 2018) in 3D, with partners from other sites."""

import numpy as np
from torch import Tensor

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_client.methods.exchanges.partners import read_partners
from crossmix_client.methods.mixing import Fractions, MixingTransform, blend_sources
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import to_device


class Mixup(MixingTransform):
    def mix_volumes(
        self, volumes: Tensor, fractions: Fractions, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        device_fractions = to_device(fractions, volumes.device)
        return blend_sources(volumes, device_fractions), device_fractions


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    return Mixup.from_study(study, cohort.classes, read_partners(peers, study.partners, cohort))
