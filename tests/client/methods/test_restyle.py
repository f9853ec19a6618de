from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from crossmix_client.inference.predict import predict_scans
from crossmix_client.methods import registry
from crossmix_client.methods.restyle import suppress_small_gains
from crossmix_client.methods.style.spectrum import BANDS
from crossmix_client.privacy.accountant import ReleaseLedger
from crossmix_common.config.study import StudyConfig
from crossmix_common.models.artifact import Model
from crossmix_lab.simulation.runner import simulate
from support.local import LocalFederation
from support.tiny import tiny_study


@pytest.mark.parametrize(("blurs", "minimum", "maximum"), [((0, 0.7), 1, 1), ((0, 0), 0, 0.3)])
def test_the_extent_in_voxels_is_full_if_a_site_s_classes_come_from_different_scanners(
    tmp_path, monkeypatch, blurs, minimum, maximum
):
    rng, extents, build = np.random.default_rng(0), [], registry.build_transform
    for site in ("north", "south", "west"):
        for label, blur in zip(("covid", "normal"), blurs, strict=True):
            (directory := tmp_path / "sites" / site / label).mkdir(parents=True)
            for index in range(16):
                hu = ndimage.gaussian_filter(rng.normal(-820, 40, (16, 12, 8)), blur).astype(np.int16)
                nib.save(
                    nib.Nifti1Image(hu, np.diag([-5.0, -5.0, 10.0, 1.0])), directory / f"{label}{index}.nii"
                )

    def record_call(*arguments):
        extents.append((method := build(*arguments)).extent)
        return method

    monkeypatch.setattr(registry, "build_transform", record_call)
    simulate(tmp_path / "sites", tmp_path / "run", tiny_study(holdout=0, training={"rounds": 1}))
    assert len(extents) == 3 and minimum <= min(extents) and max(extents) <= maximum


def test_setting_one_key_keeps_the_other_defaults():
    expected = StudyConfig.from_preset().restyle.model_copy(update={"blur": 2})
    assert StudyConfig.from_preset(restyle={"blur": 2}).restyle == expected


def write_biased_scans(directory, label, is_noisy, seed):
    """Write 24 blocks of lung. One scanner adds strong grain, and covid has a faint lesion."""
    rng = np.random.default_rng(seed)
    (directory / label).mkdir(parents=True)
    for index in range(24):
        hu = ndimage.gaussian_filter(rng.normal(-820, 250, (24, 24, 8)), 2.5, mode="wrap")
        if label == "covid":
            x, y, z = rng.integers(1, [15, 15, 5])
            hu[x : x + 8, y : y + 8, z : z + 3] += 100
        hu += rng.normal(0, 110 if is_noisy else 3, hu.shape)
        image = nib.Nifti1Image(hu.astype(np.int16), np.diag([-4.0, -4.0, 10.0, 1.0]))
        nib.save(image, directory / label / f"{index}.nii")


@pytest.fixture(scope="module")
def biased_cohort(tmp_path_factory):
    root = tmp_path_factory.mktemp("biased")
    for seed, (label, is_noisy) in enumerate([("covid", True), ("normal", False)]):
        write_biased_scans(root / "sites" / label, label, is_noisy, seed)
        write_biased_scans(root / "swapped", label, not is_noisy, 10 + seed)
    return root


def build_physical_study(shape=(8, 24, 24), rounds=40, **changes):
    return StudyConfig.from_preset(
        positive="covid",
        holdout=0,
        preparation={"shape": shape, "lung_mask": False},
        network={"kind": "opacity"},
        training={"rounds": rounds, "batch_size": 16},
        **changes,
    )


def test_restyle_beats_plain_on_swapped_scanners(tmp_path, biased_cohort):
    auc = {}
    for method in ("plain", "restyle"):
        simulate(biased_cohort / "sites", tmp_path / method, build_physical_study(method=method))
        rows = predict_scans(Model.load(tmp_path / method), [biased_cohort / "swapped"]).scored
        is_covid = [Path(row.scan).parent.name == "covid" for row in rows]
        auc[method] = roc_auc_score(is_covid, [row.probabilities["covid"] for row in rows])
    assert auc["restyle"] > auc["plain"] + 0.05, auc


def test_only_gains_beyond_the_differences_between_patients_are_applied():
    small, large = suppress_small_gains(np.array([0.3, -2.0])[:, None, None] * np.ones(BANDS))
    assert not small.any()
    assert large == pytest.approx(-1.92)


def test_one_released_style_serves_every_grid_at_one_strength(tmp_path, biased_cohort, monkeypatch):
    transforms, build = [], registry.build_transform

    def record_call(*arguments):
        transforms.append(build(*arguments))
        return transforms[-1]

    monkeypatch.setattr(registry, "build_transform", record_call)
    local = LocalFederation(tmp_path, biased_cohort / "sites", min_sites=2)
    for name, shape in (("coarse", (8, 8, 8)), ("fine", (12, 16, 24))):
        local.run_study(build_physical_study(shape, rounds=1), run_name=name)
    assert len(ReleaseLedger.load(local.homes["covid"].path).releases) == 1
    assert [transform.extent for transform in transforms] == [1] * 4
    np.testing.assert_array_equal(transforms[0].transfer.site_styles, transforms[-1].transfer.site_styles)
