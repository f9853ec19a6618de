"""A method from an installed package."""

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.plugins import METHOD_GROUP, load_plugin


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    return load_plugin(METHOD_GROUP, study.method)(study, cohort, peers, stage)
