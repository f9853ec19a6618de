import numpy as np
import pytest
import torch

from crossmix_client.methods.adasin_features import FeatureAdasin
from crossmix_client.methods.tissue_statistics import MEAN_UNIT_HU, TissueStatistics
from crossmix_common.models.inputs import ScanBatch, encode_density
from crossmix_common.models.opacity_maps import OpacityMaps


def build_lungs(*noise_sds_hu):
    noise = torch.randn(16, 31, 33, generator=torch.Generator().manual_seed(0))
    hu = torch.stack([-750 + sd * noise for sd in noise_sds_hu])
    mask = torch.zeros_like(hu)
    mask[:, 2:-2, 4:-4, 4:-4] = 255
    return hu, mask


def test_two_scanners_agree_after_normalization_to_one_donor():
    statistics = TissueStatistics.from_inputs(encode_density(*build_lungs(20, 60)))
    normalized = statistics.excess_hu + statistics.compute_change_hu(statistics.codes[[1, 1]])
    before, after = (
        (hu[0] - hu[1])[3:-3, 3:-3, 3:-3].abs().mean() for hu in (statistics.excess_hu, normalized)
    )
    assert after < before / 10


def test_a_lesion_keeps_its_contrast_and_barely_changes_the_statistics():
    hu, mask = build_lungs(60, 60)
    hu[1, 6:10, 10:20, 10:20] += 400
    statistics = TissueStatistics.from_inputs(encode_density(hu, mask))
    assert (statistics.codes[0] - statistics.codes[1])[0].abs().max() * MEAN_UNIT_HU < 3
    normalized = statistics.excess_hu + statistics.compute_change_hu(statistics.codes - 2)
    assert (normalized[1] - normalized[0])[6:10, 6:9, 6:9].mean() == pytest.approx(400, abs=50)


def test_the_network_applies_the_change_and_an_empty_mask_stays_finite():
    hu, mask = build_lungs(20, 20)
    mask[1] = 0
    examples = FeatureAdasin(np.ones((1, 2, 2)), 1).transform_batch(
        ScanBatch(hu, mask, torch.eye(2)), np.random.default_rng(0)
    )
    changed, original = (OpacityMaps()(inputs)[0] for inputs in (examples.inputs, examples.inputs[:, :2]))
    assert changed.isfinite().all() and changed[0].sum() > 2 * original[0].sum()
