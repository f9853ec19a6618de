"""How many scans each site adds to a sum. The coordinator and every site compute this from the manifests."""

import math
from collections.abc import Mapping

from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.protocol.messages.setup import SiteManifest


def compute_trainer_weights(classes: Classes, manifests: Mapping[str, SiteManifest]) -> dict[str, float]:
    """Return each training site's fraction of a class-balanced batch."""
    weights = classes.compute_site_weights({site: manifest.training for site, manifest in manifests.items()})
    return {site: sum(by_class.values()) for site, by_class in weights.items() if by_class}


def allocate_scans(study: StudyConfig, trainer_weights: Mapping[str, float]) -> dict[str, int]:
    """Divide the scans of one step among the sites, by largest remainder and at least one each."""
    if study.training.sampling_version == 1:
        return {
            site: max(1, round(weight * study.training.batch_size / study.renderings))
            for site, weight in trainer_weights.items()
        }
    scan_count = math.ceil(study.training.batch_size / study.renderings)
    quotas = {site: weight * scan_count for site, weight in sorted(trainer_weights.items())}
    counts = {site: max(1, math.floor(quota)) for site, quota in quotas.items()}
    for _ in range(scan_count - sum(counts.values())):
        counts[max(quotas, key=lambda site: quotas[site] - counts[site])] += 1
    return counts


def count_summed_patients(study: StudyConfig, classes: Classes, manifests: Mapping[str, SiteManifest]) -> int:
    """Return a lower bound on the distinct patients in one step over the sites of `manifests`."""
    if not (trainer_weights := compute_trainer_weights(classes, manifests)):  # nobody trains
        return 0
    scan_counts = allocate_scans(study, trainer_weights)
    if study.training.sampling_version == 1:  # draws with replacement, so a site may draw one patient only
        return len(scan_counts)
    return sum(
        min(scan_count, sum(manifests[site].training_patients.get(name, 0) for name in classes.trained))
        for site, scan_count in scan_counts.items()
    )


def describe_small_sum(study: StudyConfig, patient_count: int, min_sum_patients: int) -> str:
    """Return the cause of a sum over too few patients, and its remedy."""
    min_batch_size = min_sum_patients * study.renderings
    if study.training.sampling_version == 1:
        remedy = "Remove training.sampling_version=1, which may draw a patient repeatedly"
    elif study.training.batch_size < min_batch_size:
        remedy = f"Raise training.batch_size from {study.training.batch_size} to {min_batch_size}"
    else:
        remedy = f"Add patients or sites, or raise training.batch_size={study.training.batch_size}"
    return (
        f"A sum would cover {patient_count} distinct patients, fewer than "
        f"min_sum_patients={min_sum_patients}. {remedy}."
    )
