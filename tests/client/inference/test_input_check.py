"""The input check, through `predict` and `evaluate`."""

import csv
import re

import nibabel as nib
import numpy as np
import pytest
from click.testing import CliRunner

import crossmix
from crossmix.main import cli
from crossmix_client.data.dataset import open_dataset
from crossmix_client.data.measurements import measure_cached_scan
from crossmix_client.inference.input_check import check_input
from crossmix_client.privacy.data_profile import summarize_measurements
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.models.profile import DataProfile, Measurement
from crossmix_lab.synthetic import cohort
from support.audited import random_model

SCANNER = cohort.SITES["site2"].scanner
UNMASKED = PreprocessingConfig(shape=(16, 32, 48), lung_mask=False)


def describe_directory(directory, cache, preparation):
    dataset = open_dataset(directory, cache, preparation)
    indices = range(len(dataset.records))
    return summarize_measurements([measure_cached_scan(dataset, i) for i in indices], 10)


def write_scan(path, hu, scale=1.0):
    step_z, step_y, step_x = np.multiply(cohort.SPACING_MM, scale)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(hu.astype(np.int16).T, np.diag([-step_x, -step_y, step_z, 1])), path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Without the lung mask, so that preprocessing refuses nothing."""
    directory = tmp_path_factory.mktemp("training")
    cohort.write_scans(directory / "scans", np.random.default_rng(0), "normal", [SCANNER] * 10)
    model = random_model(("covid", "normal"))
    model.preparation = UNMASKED
    model.profile = describe_directory(directory / "scans", directory / "cache", UNMASKED)
    return model


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("scans"), np.random.default_rng(1)
    chest, other_chest = (cohort.sample_scan(rng, "covid", SCANNER) for _ in range(2))
    box = np.full(cohort.SHAPE, -1000)
    box[:, 12:60, 4:68] = 40
    box[3:21, 20:52, 10:32] = box[3:21, 20:52, 40:62] = -1000
    head = np.where(np.hypot(cohort.X, cohort.Y) < 0.5, 40, -1000)
    unsuitable = {
        "upper_half": chest[13:],
        "right_half": chest[..., :36],
        "slab": chest[11:13],
        "box": box,
        "head": head,
    }
    for name, hu in {"chest": chest, **unsuitable}.items():
        write_scan(directory / f"covid/{name}.nii", hu)
    write_scan(directory / "covid/small.nii", other_chest, scale=0.7)
    return directory


def test_predict_refuses_unsuitable_scans_and_flags_unusual_ones(model, scans, tmp_path):
    model.save(tmp_path / "model")
    arguments = ["predict", tmp_path / "model", scans / "covid", "--out", tmp_path / "scores.csv"]
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    chest, small = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    assert list(chest) == ["scan", "prediction", "p_covid", "p_normal", "warnings"]
    assert chest["scan"].endswith("chest.nii") and chest["warnings"] == ""
    assert small["scan"].endswith("small.nii") and "in training" in small["warnings"]
    refusals = dict(re.findall(r"(\w+)\.nii: It is unlike (.*)", result.stderr))
    assert "lung height" in refusals["upper_half"] and "lung width" in refusals["right_half"]
    assert "scan length is 24 mm" in refusals["slab"] and "gas inside the body" in refusals["head"]
    assert "lung density" in refusals["box"]


def test_evaluate_applies_the_same_check(model, scans):
    evaluation = crossmix.evaluate(model, scans)
    assert (evaluation.scans, len(evaluation.skipped)) == (2, 5)
    assert any(warning.startswith("covid/small.nii is unusual") for warning in evaluation.warnings)


def test_unsuitable_scans_can_be_scored_on_request(model, scans):
    with pytest.raises(crossmix.CrossmixError, match="unlike the scans"):
        crossmix.predict(model, scans / "covid/head.nii")
    (row,) = crossmix.predict(model, scans / "covid/head.nii", score_unsuitable=True).scored
    assert row.warnings


def test_without_a_profile_only_lungs_of_air_are_refused(scans):
    model = random_model(("covid", "normal"))
    model.preparation = UNMASKED
    assert [item.name.rpartition("/")[2] for item in crossmix.predict(model, scans).refused] == ["box.nii"]


def test_varied_training_data_widens_the_tolerance():
    def check_height(edges):
        profile = DataProfile(patient_minimum=20, ranges={Measurement.SCAN_HEIGHT: edges})
        return check_input({Measurement.SCAN_HEIGHT: 7}, profile)

    assert check_height((16, 18)).refusals
    assert check_height((16, 64)) == check_input({}, None)


def test_whole_chests_pass_under_a_profile_of_trimmed_ones(real, tmp_path):
    model = random_model(("covid", "normal"))
    model.preparation = PreprocessingConfig(shape=(16, 32, 48))
    (tmp_path / "scans/normal").mkdir(parents=True)
    for path in sorted((real / "covid/A/normal").iterdir())[:10]:
        (tmp_path / "scans/normal" / path.name).symlink_to(path)
    model.profile = describe_directory(tmp_path / "scans", tmp_path / "cache", model.preparation)
    predictions = crossmix.predict(model, real / "whole")
    assert [row.warnings for row in predictions.scored] == [()] * 11
