"""CutMix (Yun et al. 2019) in 3D, with partners from other sites."""

import numpy as np
import torch
from torch import Tensor

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_client.methods.cutout import sample_box
from crossmix_client.methods.exchanges.partners import read_partners
from crossmix_client.methods.lung_tissue import MIN_LUNG_VOXELS
from crossmix_client.methods.mixing import Fractions, MixingTransform
from crossmix_common.config.study import StudyConfig


class CutMix(MixingTransform):
    def mix_volumes(
        self, volumes: Tensor, fractions: Fractions, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        source_count, scan_count, _, *shape = volumes.shape
        voxel_sources = torch.zeros(scan_count, 1, *shape, dtype=torch.int64, device=volumes.device)
        for source in range(1, source_count):
            for scan, fraction in zip(voxel_sources, fractions[source].tolist(), strict=True):
                scan[sample_box(shape, fraction, rng)] = source
        # Boxes overlap and cross the border, so the label counts each source's remaining voxels.
        is_source = torch.stack([voxel_sources == source for source in range(source_count)]).flatten(2)
        # With unmasked input only the lungs are replaced, so only they count.
        weights = volumes[0, :, 1].flatten(1) + MIN_LUNG_VOXELS if self.has_unmasked_input else None
        actual = (
            is_source.float().mean(2) if weights is None else (is_source * weights).sum(2) / weights.sum(1)
        )
        return volumes.take_along_dim(voxel_sources[None], dim=0)[0], actual


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    return CutMix.from_study(study, cohort.classes, read_partners(peers, study.partners, cohort))
