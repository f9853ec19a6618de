"""Dividing DP-SGD's noise among the sites of a masked sum. Every site computes this from the manifests.

The coordinator sees only the sum, so every site's noise protects every site's patients. A peer that colludes
with the coordinator can subtract its own noise, and only that.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from crossmix_client.privacy.dp_ledger import NoiseLevel, calibrate_noise_multiplier
from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.protocol.batch_allocation import compute_trainer_weights
from crossmix_common.protocol.messages.setup import DpSgdTerms, SiteManifest

RETRY_FRACTION = 0.05
"""Noise is calibrated for this many more rounds, since a repeated round spends the budget again."""


@dataclass(frozen=True)
class NoisePlan:
    expected_batch_size: float
    """The mean number of patients that the site draws in a round."""

    level: NoiseLevel


def plan_noise(
    study: StudyConfig, classes: Classes, manifests: Mapping[str, SiteManifest]
) -> dict[str, NoisePlan]:
    """Return the plan of each training site that uses DP-SGD."""
    weights = compute_trainer_weights(classes, manifests)
    terms = {site: site_terms for site in weights if (site_terms := manifests[site].dp_sgd)}
    batch_sizes, rates, sensitivities, required_sds, contributor_counts = {}, {}, {}, {}, {}
    for site, site_terms in terms.items():
        patient_count = max(1, sum(manifests[site].training_patients.get(c, 0) for c in classes.trained))
        # A patient's renderings count once, since a smaller batch would be dominated by the noise.
        batch_sizes[site] = min(
            weights[site] * study.training.batch_size * study.training.local_steps, patient_count
        )
        rates[site] = batch_sizes[site] / patient_count
        sensitivities[site] = weights[site] * site_terms.clip / batch_sizes[site]
        required_sds[site] = sensitivities[site] * _get_noise_multiplier(study, site_terms, rates[site])
        contributor_counts[site] = max(1, len(terms) - site_terms.colluding_peers)
    shared_sd = max(
        (required_sds[site] / math.sqrt(count) for site, count in contributor_counts.items() if count > 1),
        default=0.0,
    )
    return {
        site: NoisePlan(
            batch_sizes[site],
            NoiseLevel(
                own_multiplier=max(shared_sd, required_sds[site] if count == 1 else 0) / sensitivities[site],
                peer_multiplier=shared_sd / sensitivities[site],
                peer_count=len(terms) - 1,
                sampling_rate=rates[site],
            ),
        )
        for site, count in contributor_counts.items()
    }


def _get_noise_multiplier(study: StudyConfig, terms: DpSgdTerms, sampling_rate: float) -> float:
    if study.dp_epsilon is None:
        return terms.noise_multiplier
    step_count = math.ceil(study.training.rounds * (1 + RETRY_FRACTION))
    return calibrate_noise_multiplier(study.dp_epsilon, terms.delta, sampling_rate, step_count)
