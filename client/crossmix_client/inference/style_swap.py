"""The change of style that renders one class's scans as the other classes' scanners would have."""

from collections.abc import Mapping, Sequence

import numpy as np

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.exchanges.styles import RADIUS, clip_style_coefficients, reconstruct_style
from crossmix_client.methods.style.cache import StyleCache
from crossmix_client.methods.style.spectrum import BANDS, compute_log_gain
from crossmix_common.config.classes import Classes
from crossmix_common.core.arrays import Floats
from crossmix_common.protocol.messages.results import CohortCounts
from crossmix_common.protocol.messages.setup import SiteManifest

MAX_NOISE_SD = 0.75
"""Of each coefficient of a target style. The first release of 20 patients at the default epsilon has 0.68."""

MAX_MEASURED_SCANS = 32
"""Scans from which a group's own style is estimated."""


def average_other_styles(
    label: str,
    classes: Classes,
    manifests: Mapping[str, SiteManifest],
    cohort_counts: Mapping[str, CohortCounts],
) -> Floats | None:
    """Return the mean shared style of the scans that trained the reported classes other than `label`.

    It is None if there is no style, or too much privacy noise. The result is the same at every site, since a
    perturbed histogram in a masked sum could otherwise cover too few patients.
    """
    other_classes = [
        name for name in classes.trained if classes.get_reported_index(name) != classes.reported.index(label)
    ]
    styles, scan_counts, noise_sds = [], [], []
    for site, manifest in manifests.items():
        scan_count = sum(manifest.training.get(name, 0) for name in other_classes)
        if scan_count and (style := cohort_counts[site].style):
            styles.append(style.to_numpy(*BANDS))
            scan_counts.append(scan_count)
            noise_sds.append(cohort_counts[site].style_noise_sd)
    if not styles or np.linalg.norm(np.multiply(scan_counts, noise_sds)) > MAX_NOISE_SD * sum(scan_counts):
        return None
    return np.average(styles, axis=0, weights=scan_counts)


def compute_swap(cohort: TrainingCohort, indices: Sequence[int], target_style: Floats) -> Floats:
    """Return the log gain from the mean style of the scans at `indices` to `target_style`."""
    styles = StyleCache(cohort.dataset, cohort.device).get_styles(indices[:MAX_MEASURED_SCANS])
    own_style = np.mean(styles, axis=0)
    # It is clipped as shared styles are, so that identical scanners need no change. An outlying scanner is
    # not, since clipping would hide how far it is from the others.
    if not np.isclose(np.linalg.norm(clip_style_coefficients(own_style)), RADIUS):
        own_style = reconstruct_style(np.mean([clip_style_coefficients(style) for style in styles], axis=0))
    return compute_log_gain(own_style, target_style)
