"""The policy's minimum numbers of patients at a training site and in a sum."""

from collections.abc import Mapping
from pathlib import Path

from crossmix_client.data.inventory import Inventory
from crossmix_client.data.split import is_held_out
from crossmix_client.privacy.audit_log import iter_verified_entries
from crossmix_client.privacy.policy import POLICY_FILE, Policy, read_policy
from crossmix_client.state.secret import SECRET_FILE, Secret
from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.protocol.batch_allocation import count_summed_patients, describe_small_sum
from crossmix_common.protocol.messages.setup import RegisterRequest, SignedManifest, SiteManifest

NO_MINIMUMS = {"min_training_patients": 1, "min_sum_patients": 1}
"""Policy values that accept a training site and a sum of any size."""


def resolve_run_policy(policy: Policy, request: RegisterRequest, home: Path) -> Policy:
    """Return `policy`, without the minimums if this site joined the run before they existed.

    The site's own audit log decides, since the coordinator chooses `training.sampling_version`. Earlier
    releases logged a manifest without any detail.
    """
    if request.study.training.sampling_version == 1 and any(
        (entry.run, entry.kind, entry.detail) == (request.run, SignedManifest.KIND, {})
        for entry, _ in iter_verified_entries(home)
    ):
        return policy.model_copy(update=NO_MINIMUMS)
    return policy


def describe_small_site(patient_count: int, policy: Policy) -> str | None:
    """Return why a site with `patient_count` training patients may not train, or None if it may."""
    if patient_count >= policy.min_training_patients:
        return None
    return (
        f"Training patients after the holdout: {patient_count}, fewer than "
        f"min_training_patients={policy.min_training_patients}. Add patients, lower the study's holdout, or "
        "list the site in the study's evaluation_sites."
    )


def list_policy_refusals(
    study: StudyConfig, classes: Classes, manifests: Mapping[str, SiteManifest], policy: Policy
) -> list[str]:
    """Return what sites with these manifests would refuse to train, if each had `policy`."""
    trainers = {site: manifest for site, manifest in manifests.items() if manifest.training}
    refusals = [
        f"Site {site}: {refusal}"
        for site, manifest in trainers.items()
        if (refusal := describe_small_site(sum(manifest.training_patients.values()), policy))
    ]
    if len(trainers) < policy.min_sites:
        refusals.append(
            f"Training sites: {len(trainers)}, fewer than min_sites={policy.min_sites}. Add a site."
        )
    if (patient_count := count_summed_patients(study, classes, trainers)) < policy.min_sum_patients:
        refusals.append(describe_small_sum(study, patient_count, policy.min_sum_patients))
    return refusals + [
        f"Method {study.method} shares {kind}, which a site must first add to its policy's exchanges."
        for kind in study.exchanges
        if kind not in policy.exchanges
    ]


def list_site_refusals(home: Path, inventory: Inventory, holdout: float) -> list[str]:
    """Return what the policy in `home` would refuse to do with the scans of `inventory`.

    Args:
        holdout: The study's held-out fraction. A site without a secret has no split yet, so it is estimated.
    """
    policy = read_policy(home) if (home / POLICY_FILE).exists() else Policy()
    patients = {scan.patient for scan in inventory.used}
    training_count = round(len(patients) * (1 - holdout))
    if (home / SECRET_FILE).exists():
        secret = Secret(home)
        training_count = sum(not is_held_out(secret, patient, holdout) for patient in patients)
    refusals = [
        f"Class {label!r}, unless the study names it. Patients: {count.patients}, fewer than "
        f"min_patients_per_label={policy.min_patients_per_label}."
        for label, count in inventory.classes.items()
        if count.patients < policy.min_patients_per_label
    ]
    if policy.evaluation_only or not patients:
        return refusals
    if refusal := describe_small_site(training_count, policy):
        refusals.append(f"Training. {refusal}")
    if training_count < policy.min_patients:
        refusals.append(
            f"Sharing a style. Training patients: {training_count}, fewer than "
            f"min_patients={policy.min_patients}."
        )
    return refusals
