"""The extent of restyling with styles in voxels, which is lower where style hardly predicts the class."""

from collections.abc import Sequence

import numpy as np

from crossmix_client.methods.style.spectrum import compute_log_gain
from crossmix_common.config.classes import SiteWeights
from crossmix_common.core.arrays import Floats

SIGNIFICANT_VARIANCE_RATIO = 0.5
"""The ratio of between-group to within-group variance of style at which style identifies a group."""

SIGNIFICANT_SKEW = 0.3
"""From this skew on, the site predicts the class with an AUC of 0.65 or more."""

MIN_EXTENT = 0.25
"""The extent when every site holds the same mix of classes. It covers scanners that no site has."""


def compute_extent(sites: Floats, own_classes: Sequence[Floats], weights: SiteWeights) -> float:
    """Return the extent from 0 to 1. Style can predict the class through the site, or within a site.

    If patients differ far more than sites and classes do, a spectrum shows the disease and the extent is low.

    Args:
        sites: The shared styles.
        own_classes: The styles of this site's scans, by class.
    """
    means = np.stack([scans.mean(0) for scans in own_classes])
    within = _compute_variance(np.concatenate([scans - scans.mean(0) for scans in own_classes]))
    sites = np.concatenate([sites, np.concatenate(own_classes).mean(0)[None]])  # it may have shared none
    by_site, by_class = (
        s / max(SIGNIFICANT_VARIANCE_RATIO * within, s, 1e-12) for s in map(_compute_variance, (sites, means))
    )
    return max(by_site * min(max(_compute_label_skew(weights) / SIGNIFICANT_SKEW, MIN_EXTENT), 1), by_class)


def _compute_variance(styles: Floats) -> float:
    return float(np.mean(compute_log_gain(styles, styles.mean(0)) ** 2))


def _compute_label_skew(weights: SiteWeights) -> float:
    """Return the largest total variation distance between two classes' distributions over the sites."""
    names = {name for site in weights.values() for name in site}
    fractions = np.array([[site.get(name, 0) for site in weights.values()] for name in names])
    fractions /= fractions.sum(1, keepdims=True)
    return float(np.abs(fractions[:, None] - fractions).sum(2).max() / 2)
