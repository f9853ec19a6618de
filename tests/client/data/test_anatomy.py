import numpy as np
import pytest

from crossmix_client.data.preprocessing.pipeline import prepare_scan
from crossmix_client.data.volume import ScanRejectedError, Volume, to_hu
from crossmix_common.config.preprocessing import PreprocessingConfig
from support.chest_phantom import SPACING_MM, X, Y, build_chest, get_affine

CHEST = build_chest()


def prepare_chest(hu, scale=(1, 1, 1), mask_version=2):
    volume = Volume(to_hu(hu), get_affine(np.multiply(SPACING_MM, scale)))
    return prepare_scan(volume, PreprocessingConfig(shape=(8, 12, 16), mask_version=mask_version))


@pytest.mark.parametrize(
    ("hu", "scale"),
    [
        (CHEST, 1),
        (CHEST[8:32], 1),
        (CHEST, 0.6),
        (np.where(np.hypot(X, Y) < 135, CHEST, -1000), 1),
        (np.where((X > 0) & (np.hypot(X / 150, Y / 110) < 1), 40, CHEST), 1),
        (CHEST.clip(-1000, 0), 1),
    ],
    ids=["whole", "trimmed", "child", "tight field of view", "one lung", "clipped at water"],
)
def test_usable_chests_are_accepted(hu, scale):
    assert prepare_chest(hu, scale).mask.mean() > 25


@pytest.mark.parametrize(
    ("hu", "scale", "reason", "cause"),
    [
        (CHEST[:15], 1, "truncated", "covers 80 mm of them, about 3"),
        (CHEST[22:], 1, "truncated", "nearest the base"),
        (CHEST[12:15], 1, "truncated", "covers 24 mm"),
        (CHEST[:, :, :32], 1, "truncated", "one side of the chest"),
        (CHEST[:, :, 20:], 1, "truncated", "at the right"),
        (CHEST[:, 36:], 1, "truncated", "at the front"),
        (CHEST[::-1], 1, "geometry", "upside down"),
        (CHEST[:, ::-1], 1, "geometry", "front and back"),
        (CHEST.transpose(0, 2, 1), 1, "geometry", "axes are swapped"),
        (CHEST, (0.3, 1, 1), "geometry", "voxel size is wrong"),
        (CHEST, 2, "geometry", "voxel size is wrong"),
        (CHEST, 0.1, "geometry", "35.2 mm wide"),
        (CHEST / 2, 1, "not_hu", "air is at about -5"),
        (CHEST * 2, 1, "not_hu", "far below the value of air"),
        (CHEST - 1024, 1, "not_hu", "no soft tissue"),
        (np.where(np.hypot(X, Y) < 175, CHEST + 1024, -1000), 1, "not_hu", "soft tissue is at about 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_implausible_chests_are_refused_with_the_cause(hu, scale, reason, cause):
    with pytest.raises(ScanRejectedError, match=cause) as caught:
        prepare_chest(hu, scale)
    assert caught.value.reason == reason


def test_the_learned_mask_accepts_an_infant_and_refuses_lung_bases():
    assert prepare_chest(CHEST, 0.35, mask_version=3).mask.mean() > 25
    with pytest.raises(ScanRejectedError, match="truncated"):
        prepare_chest(CHEST[:15], mask_version=3)
