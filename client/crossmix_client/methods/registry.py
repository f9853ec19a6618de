"""Looking up the study's method and exchanges in `crossmix_common.config.methods.METHODS`."""

import pkgutil
from functools import partial

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_client.methods.exchanges.codes import share_codes
from crossmix_client.methods.exchanges.partners import share_partners
from crossmix_client.methods.exchanges.shared_data import SharedData
from crossmix_client.methods.exchanges.styles import share_style
from crossmix_client.methods.exchanges.tissue_codes import share_tissue_code
from crossmix_client.methods.lung_tissue import get_partner_encoder
from crossmix_client.privacy.accountant import PrivacyAccountant
from crossmix_common.config.study import StudyConfig


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    """Return the transform that the study's method applies to each batch of `stage`."""
    return pkgutil.resolve_name(study.method_spec.transform)(study, cohort, peers, stage)


def build_shares(
    study: StudyConfig, cohort: TrainingCohort, stage: StageInputs, accountant: PrivacyAccountant
) -> list[SharedData]:
    """Return the data that the method exchanges, without what the site's policy withholds."""
    builders = {
        "style": partial(share_style, cohort, study.preparation, accountant),
        "partners": partial(
            share_partners, cohort, study.partners, accountant, get_partner_encoder(study.network)
        ),
        "codes": (
            partial(share_codes, cohort, study, stage.frozen_networks, accountant)
            if study.adasin.form == "gan"
            else partial(share_tissue_code, cohort, accountant)
        ),
    }
    return [share for kind in study.exchanges if (share := builders[kind]())]
