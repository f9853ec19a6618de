"""The coarse description of its training scans that a site releases for the model's input check."""

from collections.abc import Mapping, Sequence

import numpy as np

from crossmix_client.data.measurements import measure_cached_scan
from crossmix_client.data.split import DatasetSplit
from crossmix_client.privacy.policy import Policy
from crossmix_common.models.profile import DataProfile, Measurement, widen_to_bin_edges

MIN_PATIENTS = 10
"""Under any policy. At least two patients then lie beyond each quartile, so neither is an extreme."""

SAMPLE_SIZE = 100
"""Enough for quartiles. It bounds the time that registration takes."""

MIN_MEASURED_FRACTION = 0.9
"""A measurement that applies to fewer of the patients is not typical of the site."""


def build_site_profile(split: DatasetSplit, policy: Policy) -> DataProfile | None:
    """Describe one scan of each sampled training patient, or return None if `policy` does not allow it."""
    patient_minimum = max(policy.min_patients, MIN_PATIENTS)
    indices = [scans[0] for scans in split.group_by_patient(split.training).values()]
    if policy.dp_sgd or len(indices) < patient_minimum:
        return None
    sample = indices[:: max(1, len(indices) // max(SAMPLE_SIZE, 2 * patient_minimum))]
    measurements = [measure_cached_scan(split.dataset, index) for index in sample]
    return summarize_measurements(measurements, patient_minimum)


def summarize_measurements(
    measurements: Sequence[Mapping[Measurement, float]], patient_minimum: int
) -> DataProfile:
    """Reduce one scan's measurements per patient to ranges, each over `patient_minimum` patients or more."""
    ranges = {}
    for name in Measurement:
        values = [patient[name] for patient in measurements if name in patient]
        if len(values) >= max(patient_minimum, MIN_MEASURED_FRACTION * len(measurements)):
            ranges[name] = widen_to_bin_edges(*np.percentile(values, [25, 75]))
    return DataProfile(patient_minimum=patient_minimum, ranges=ranges)
