import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossmix_client.data.preprocessing.pipeline import prepare_scan
from crossmix_client.data.volume import AIR_HU, Volume
from crossmix_common.config.preprocessing import PreprocessingConfig

BODY_MM = (160, 120, 140)


def build_volume():
    """A block of soft tissue, off the centre of a scan of 4 mm voxels."""
    hu = np.full((40, 80, 80), AIR_HU, np.int16)
    hu[:, 10:40, 40:75] = 40
    return Volume(hu, np.diag([-4.0, -4.0, 4.0, 1.0]))


def test_a_body_crop_fills_the_grid():
    settings = {"shape": (8, 24, 24), "lung_mask": False}
    tissue_fractions = [
        (prepare_scan(build_volume(), PreprocessingConfig(crop=crop, **settings)).hu > -500).mean()
        for crop in ("auto", "body")
    ]
    assert tissue_fractions[0] < 0.2 < 0.65 < tissue_fractions[1]


@given(st.tuples(*[st.floats(5, 9)] * 3))
def test_a_fixed_spacing_keeps_physical_sizes_and_pads_with_air(spacing_mm):
    config = PreprocessingConfig(shape=(40, 40, 40), lung_mask=False, crop="body", spacing_mm=spacing_mm)
    prepared = prepare_scan(build_volume(), config)
    assert np.linalg.norm(prepared.affine[:3, 2::-1], axis=0) == pytest.approx(spacing_mm)
    tissue = prepared.hu > -480
    sizes_mm = [
        (np.ptp(indices) + 1) * step for indices, step in zip(tissue.nonzero(), spacing_mm, strict=True)
    ]
    assert sizes_mm == pytest.approx(BODY_MM, abs=1.5 * max(spacing_mm))
    assert (prepared.hu[0] == AIR_HU).all() and not prepared.mask[0].any()


def test_each_crop_and_spacing_has_its_own_cache_key():
    changes = ({}, {"crop": "body"}, {"crop": "scan"}, {"spacing_mm": (2, 2, 2)}, {"spacing_mm": (3, 2, 2)})
    assert len({PreprocessingConfig(**change).cache_key for change in changes}) == len(changes)
