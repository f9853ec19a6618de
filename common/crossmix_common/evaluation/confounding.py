"""How well the site alone predicts the class, from the sites' class counts."""

from collections.abc import Iterable

import numpy as np

from crossmix_common.config.classes import ClassCounts, Classes
from crossmix_common.evaluation.metrics import compute_mean_auc
from crossmix_common.protocol.messages.setup import SiteManifest

CONFOUNDED_AUC = 0.65
"""Scores are confounded when the site alone predicts the class with at least this AUC."""


def compute_site_auc(sites: Iterable[ClassCounts], classes: Classes) -> float:
    """Return the AUC of a classifier that scores each scan by its class's prevalence at its site.

    It is 0.5 when `sites` hold fewer than two of the reported classes.
    """
    counts = _count_reported_classes(sites, classes)
    counts = counts[counts.any(1)]
    histograms = np.zeros((counts.shape[1], counts.shape[1], len(counts)))
    for scored, fractions in enumerate((counts / counts.sum(1, keepdims=True)).T):
        np.add.at(histograms[:, scored].T, np.searchsorted(np.sort(fractions), fractions), counts)
    auc = compute_mean_auc(histograms)
    return auc.value if auc else 0.5


def describe_confounding(manifests: Iterable[SiteManifest], positive: str | None = None) -> str | None:
    """Return a warning for the start of a run if it cannot produce an unconfounded score."""
    manifests = list(manifests)
    trained = sorted({name for manifest in manifests for name in manifest.training})
    if len(trained) < 2:
        return None
    classes = Classes(trained=tuple(trained), positive=positive if positive in trained else None)
    if compute_site_auc((manifest.training for manifest in manifests), classes) < CONFOUNDED_AUC:
        return None
    external = [manifest.held_out for manifest in manifests if not manifest.training]
    class_count = _count_reported_classes(external, classes).any(0).sum()
    if class_count > 1 and compute_site_auc(external, classes) < CONFOUNDED_AUC:
        return None
    return (
        "The site predicts the class, and no site can give an unconfounded score: validation will look good "
        "even if the model learns only the scanner. Name a site that holds both classes in the study's "
        "evaluation_sites"
    )


def _count_reported_classes(sites: Iterable[ClassCounts], classes: Classes) -> np.ndarray:
    """Return counts as [site, reported class]."""
    sites = list(sites)
    counts = np.zeros((len(sites), len(classes.reported)))
    for row, site in zip(counts, sites, strict=True):
        for name, scan_count in site.items():
            if (index := classes.get_reported_index(name)) is not None:
                row[index] += scan_count
    return counts
