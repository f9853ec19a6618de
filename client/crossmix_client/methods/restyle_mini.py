"""Restyling, followed by Mix-and-Interpolate."""

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods import restyle
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_client.methods.exchanges.partners import read_partners
from crossmix_client.methods.mini import Mini
from crossmix_common.config.study import StudyConfig


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    base = restyle.build_transform(study, cohort, peers, stage)
    return Mini.from_study(study, cohort.classes, read_partners(peers, study.partners, cohort), base)
