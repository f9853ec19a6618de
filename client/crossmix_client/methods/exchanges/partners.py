"""Sharing mixing partners: low-resolution averages of groups of patients of one class."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import PeerData
from crossmix_client.methods.exchanges.partner_groups import assign_groups
from crossmix_client.methods.exchanges.shared_data import SharedData
from crossmix_client.privacy.accountant import PrivacyAccountant
from crossmix_client.privacy.egress import find_policy_violation
from crossmix_common.config.methods import PartnerConfig
from crossmix_common.core.device import to_device
from crossmix_common.models.inputs import WINDOWS_HU, InputEncoder, TrainingBatch
from crossmix_common.protocol.messages import Array, InvalidMessageError
from crossmix_common.protocol.messages.setup import Disclosure

MAX_VOXELS = 4 << 20
"""Over all of a site's partners, so that they fit in one peer payload."""


@dataclass(frozen=True)
class Partners(TrainingBatch):
    probabilities: NDArray[np.float64]
    """Of sampling each partner, so that the reported classes are drawn equally often."""


def share_partners(
    cohort: TrainingCohort,
    settings: PartnerConfig,
    accountant: PrivacyAccountant,
    encode: InputEncoder,
) -> SharedData | None:
    """Return the average image of each group, or None if the policy forbids it or no group is complete."""
    split = cohort.split
    disclosure = Disclosure(kind="partners", patients=settings.group, voxels=int(np.prod(settings.shape)))
    if find_policy_violation(disclosure, accountant.policy):
        return None
    images, targets = [], []
    groups = assign_groups(cohort, settings.group, accountant.home, accountant.secret)
    for group in groups[: MAX_VOXELS // disclosure.voxels]:
        scans = (encode(batch.hu, batch.mask) for batch in (cohort.load_batch([index]) for index in group))
        downsampled = [functional.adaptive_avg_pool3d(scan, settings.shape) for scan in scans]
        images.append(torch.cat(downsampled).mean(0).cpu().numpy())
        targets.append(
            np.mean([[split.labels[i] == c for c in cohort.classes.trained] for i in group], axis=0)
        )
    if not images:
        return None
    return SharedData(
        disclosure, {"partners": Array.from_values(images), "partner_targets": Array.from_values(targets)}
    )


def read_partners(peers: PeerData, settings: PartnerConfig, cohort: TrainingCohort) -> Partners:
    """Return the partners that other sites shared.

    If only this site shared any, it uses its own. Otherwise being mixed would identify the other sites.
    """
    shared = {site: payload for site, payload in peers.payloads.items() if "partners" in payload}
    others = [payload for site, payload in shared.items() if site != peers.own_site] or list(shared.values())
    if not others:
        raise InvalidMessageError("peer data without partners, for a method that needs them")
    images, targets = [], []
    for payload in others:
        images.append(payload["partners"].to_numpy(None, len(WINDOWS_HU), *settings.shape))
        targets.append(payload["partner_targets"].to_numpy(len(images[-1]), len(cohort.classes.trained)))
    inputs, target = (np.concatenate(parts).clip(0, 1) for parts in (images, targets))
    device = cohort.device.torch_device
    return Partners(
        to_device(inputs, device),
        to_device(target, device),
        cohort.classes.compute_balanced_probabilities(target.argmax(1)),
    )
