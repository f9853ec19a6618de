"""Render every scan in a style that is drawn independently of its label, so that style predicts nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform, PeerData, StageInputs
from crossmix_client.methods.exchanges.styles import read_styles
from crossmix_client.methods.style.cache import StyleCache, read_style_spacing
from crossmix_client.methods.style.filters import FilterLimits, StyleFilter
from crossmix_client.methods.style.lung_surface import add_wall_bleed, trim_mask
from crossmix_client.methods.style.spectrum import BANDS, compute_log_gain
from crossmix_client.methods.style.strength import compute_extent
from crossmix_common.config.methods import RestyleConfig
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.arrays import Floats
from crossmix_common.models.inputs import (
    InputEncoder,
    ScanBatch,
    TrainingBatch,
    build_network_input,
    get_input_encoder,
)

MIN_LOG_GAIN = 0.4

VARIANCE_SAMPLE_SIZE = 64
"""Scans of one class that are measured to estimate the variance of style within it."""


@dataclass(frozen=True)
class StyleTransfer:
    """From each scan's own style towards a random blend of the sites' styles."""

    site_styles: Floats
    """[site, axial band, radial band], the same at every site."""
    get_own_styles: Callable[[Sequence[int]], Floats]
    """By index in the site's dataset."""


@dataclass(frozen=True)
class Restyle:
    settings: RestyleConfig
    transfer: StyleTransfer | None = None
    """Without it, only the random changes are applied."""
    extent: float = 1.0
    """How far a scan moves towards the style drawn for it. The random changes scale with its square root."""
    encode: InputEncoder = build_network_input
    get_spacing_mm: Callable[[Sequence[int]], Floats | None] = lambda indices: None
    """[scan, (z, y, x)] voxel sizes by index in the site's dataset, or None if styles are in voxels."""
    perturbs_surface: bool = True
    """Vary the lung's surface too. The opacity network subtracts the blurred chest wall instead."""

    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        settings, renderings = self.settings, self.settings.renderings
        hu, mask = (volumes.repeat_interleave(renderings, 0) for volumes in (batch.hu, batch.mask))
        log_gain = np.zeros((len(hu), *BANDS))
        if self.transfer:
            # Each scan starts from its own style: a change that depended on its site would mark its class.
            sources = self.transfer.get_own_styles(batch.indices).repeat(renderings, 0)
            targets = sample_style_blends(self.transfer.site_styles, len(hu), rng)
            log_gain = self.extent * compute_log_gain(sources, targets)
        strength = settings.strength * self.extent**0.5
        if (spacing_mm := self.get_spacing_mm(batch.indices)) is None:
            limits = FilterLimits.in_voxels(settings.blur)
        else:
            limits, spacing_mm = FilterLimits.in_mm(settings), spacing_mm.repeat(renderings, 0)
            log_gain = suppress_small_gains(log_gain)
        hu = StyleFilter.draw_random(log_gain, rng, strength, limits).apply_to(hu, spacing_mm)
        if self.perturbs_surface:
            hu = add_wall_bleed(hu, mask, rng, strength)
            if settings.trim:
                mask = trim_mask(mask, rng, strength)
        return TrainingBatch(self.encode(hu, mask).view(len(batch.hu), -1, *hu.shape[1:]), batch.target)


def suppress_small_gains(log_gain: Floats) -> Floats:
    """Zero each scan's [axial band, radial band] gain if its RMS is below `MIN_LOG_GAIN`, or else shrink it.

    Patients and privacy noise move a style that far. Following them blurs scans and removes no shortcut.
    """
    mean_square = (log_gain**2).mean((1, 2), keepdims=True)
    return log_gain * (1 - MIN_LOG_GAIN**2 / np.maximum(mean_square, MIN_LOG_GAIN**2))


def sample_style_blends(styles: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return `count` styles, each a random interpolation between two of `styles`."""
    first, second = styles[rng.integers(len(styles), size=(2, count))]
    return first + rng.random((count, 1, 1)) * (second - first)


def build_transform(
    study: StudyConfig, cohort: TrainingCohort, peers: PeerData, stage: StageInputs
) -> BatchTransform:
    """Without shared styles, as under method `blind`, only the random changes are applied.

    With styles in mm every site restyles in full, because a strength of its own would mark its class.
    """
    transfer, extent = None, 1.0
    if len(site_styles := read_styles(peers.payloads.values())):
        transfer = StyleTransfer(site_styles, StyleCache(cohort.dataset, cohort.device).get_styles)
        if study.preparation.style_units == "voxels" and not stage.uses_dp_sgd:
            extent = _estimate_extent(transfer, cohort, peers)
    return Restyle(
        study.restyle,
        transfer,
        extent,
        get_input_encoder(study.network),
        partial(read_style_spacing, cohort.dataset),
        perturbs_surface=study.network.kind != "opacity"
        and (study.preparation.lung_mask or study.preparation.style_units == "voxels"),
    )


def _estimate_extent(transfer: StyleTransfer, cohort: TrainingCohort, peers: PeerData) -> float:
    labels = cohort.split.labels
    scans_by_class = [
        [index for index in cohort.scans if labels[index] == name]
        for name in cohort.split.count_labels(cohort.scans)
    ]
    samples = [scans[:: math.ceil(len(scans) / VARIANCE_SAMPLE_SIZE)] for scans in scans_by_class]
    return compute_extent(
        transfer.site_styles, list(map(transfer.get_own_styles, samples)), peers.site_weights
    )
