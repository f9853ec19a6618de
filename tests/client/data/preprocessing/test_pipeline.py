import numpy as np
import pytest
from scipy import ndimage

from crossmix_client.data.preprocessing.pipeline import prepare_scan
from crossmix_client.data.volume import Volume
from crossmix_common.config.preprocessing import PreprocessingConfig
from support.diseased_chest import AFFINE, TABLE, build_chest, build_volume


@pytest.mark.parametrize("mask_version", [2, 3])
def test_prone_feet_first_scan_is_prepared_identically(mask_version):
    config = PreprocessingConfig(mask_version=mask_version)
    supine = prepare_scan(build_volume(build_chest()), config)
    prone = prepare_scan(Volume(build_chest().astype(np.int16)[::-1, ::-1], AFFINE * [1, -1, -1, 1]), config)
    assert np.array_equal(supine.mask, prone.mask)
    assert np.array_equal(supine.hu, prone.hu)


def test_table_is_removed():
    config = PreprocessingConfig()
    with_table = prepare_scan(build_volume(build_chest()), config)
    without_table = prepare_scan(build_volume(np.where(TABLE, -1000, build_chest())), config)
    assert np.abs(with_table.hu - without_table.hu).mean() < 3


def test_infant_fills_the_grid_like_an_adult():
    adult, infant = (
        prepare_scan(build_volume(build_chest(), scale), PreprocessingConfig()) for scale in (1, 0.35)
    )
    assert infant.mask.mean() == pytest.approx(adult.mask.mean(), rel=0.08)


@pytest.mark.parametrize(
    ("mask_version", "expected_sum", "expected_origin_mm"),
    [
        (1, 2081956, [-41.097, -60.787, 7.25]),
        (2, 2077409, [-41.091, -60.782, 7.25]),
    ],
)
def test_earlier_mask_versions_match_release_0_3_0(mask_version, expected_sum, expected_origin_mm):
    config = PreprocessingConfig(shape=(16, 32, 48), mask_version=mask_version)
    prepared = prepare_scan(build_volume(ndimage.gaussian_filter(build_chest(), (3, 0.5, 0.5))[:74]), config)
    assert prepared.mask.sum() == pytest.approx(expected_sum, abs=20)
    assert prepared.affine[:3, 3] == pytest.approx(expected_origin_mm, abs=1e-3)
