"""`evaluate`, `explain` and `export`."""

import csv
import json
import shutil

import cv2
import nibabel as nib
import numpy as np
import onnxruntime
import pytest
import torch
from click.testing import CliRunner
from monai import bundle

import crossmix
from crossmix.main import cli
from crossmix_client.data.preprocessing.pipeline import PreparedScan
from crossmix_client.inference.explain.grad_cam import compute_heat_map
from crossmix_common.models.artifact import Model
from crossmix_common.models.metadata import Provenance
from support.audited import CPU, ODD_CLASS, random_model
from support.tiny import write_scans


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture
def trained(finished):
    return finished.directory.model


@pytest.fixture
def scans(tmp_path):
    write_scans(tmp_path / "scans", ODD_CLASS, 4, seed=50, prefix="ill")
    return write_scans(tmp_path / "scans", "normal", 4, seed=50)


def test_evaluate_counts_patients_and_skips_bad_scans(trained, scans, tmp_path):
    rows = [(f"ill00{index}.nii", ODD_CLASS, f"p{index // 2}") for index in range(4)]
    rows += [(f"scan00{index}.nii", "Normal", f"q{index}") for index in range(4)]
    with (scans / "labels.csv").open("w") as table:
        csv.writer(table).writerows([("scan", "label", "patient"), *rows])
    (scans / "normal/scan003.nii").write_bytes(b"cut short")
    assert "5 patients, 7 scans" in run("evaluate", trained, scans, "--out", tmp_path / "scores.json")
    written = json.loads((tmp_path / "scores.json").read_text())
    assert written["scores"]["auc"]["value"] == 1
    assert list(written["skipped"]) == ["normal/scan003.nii"]


def test_evaluate_one_class_and_strange_labels(trained, scans):
    shutil.rmtree(scans / ODD_CLASS)
    printed = run("evaluate", trained, scans)
    assert "Recall of normal" in printed and "AUC" not in printed
    write_scans(scans, "covid-19", 2)
    with pytest.raises(crossmix.CrossmixError, match="does not know: covid-19"):
        run("evaluate", trained, scans)


def test_evaluate_keeps_the_model(trained, scans):
    with pytest.raises(crossmix.CrossmixError, match="would overwrite"):
        run("evaluate", trained, scans, "--out", trained / "model.json")


@pytest.mark.parametrize("x", [1, 9])
def test_grad_cam_lies_on_the_lesion(trained, x):
    hu = np.random.default_rng(0).normal(-820, 30, (8, 12, 16)).astype(np.int16)
    hu[2:5, 4:8, x : x + 5] = -350
    scan = PreparedScan(hu, np.full(hu.shape, 255, np.uint8), np.eye(4))
    values = compute_heat_map(Model.load(trained, CPU), scan, ODD_CLASS, (8, 24, 32))
    lesion = hu.repeat(2, 1).repeat(2, 2) == -350
    assert values[lesion].mean() > 2 * values[lesion[..., ::-1]].mean()


def test_the_nifti_heat_map_lies_on_the_lesion_of_a_reoriented_scan(trained, tmp_path):
    hu = np.random.default_rng(0).normal(-820, 30, (32, 24, 16)).astype(np.int16)
    hu[2:12, 8:16, 4:10] = -350
    image = nib.Nifti1Image(hu, np.diag([-2.5, -2.5, 5, 1])).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nib.save(image, tmp_path / "scan.nii")
    run("explain", trained, tmp_path / "scan.nii", "--out", tmp_path / "out")
    heat_map = nib.load(tmp_path / "out/grad-cam-1-scan.nii.gz")
    assert heat_map.shape == image.shape and np.allclose(heat_map.affine, image.affine)
    percent, lesion = heat_map.get_fdata(), image.get_fdata() == -350
    assert 80 <= percent.max() <= 100 and percent[lesion].mean() > 2 * percent[lesion[..., ::-1]].mean()


def test_explain_draws_both_pictures(trained, scans, tmp_path):
    other, out = write_scans(tmp_path / "$_other^$", "normal", 3, seed=51), tmp_path / "out"
    run("explain", trained, scans / "normal/scan000.nii", scans, other, "--out", out)
    for name in ("grad-cam-1-scan000.png", "t-sne.png"):
        assert cv2.imread(str(out / name)).std() > 10
    rows = list(csv.DictReader((out / "t-sne.csv").read_text().splitlines()))
    groups = {(row["class"], row["source"]) for row in rows}
    assert groups == {(f"'{ODD_CLASS}", "scans"), ("normal", "scans"), ("normal", "$_other^$")}
    with pytest.raises(crossmix.CrossmixError, match="no class 'flu'"):
        run("explain", trained, scans, "--out", out, "--class", "Flu")


def test_exports_match_predict(scans, tmp_path):
    model, out = random_model(("%a", "$1+1", "normal"), "$1+1"), tmp_path / "export"
    model.provenance = Provenance(
        study="$1+1",
        run="0123456789abcdef",
        fingerprint="f77e-2121",
        crossmix_version="0.4.0",
        lineage=[{"name": "@north", "holdout": 0.1}],
        completed_rounds=6,
        planned_rounds=6,
        incomplete=False,
    )
    model.save(tmp_path / "model")
    rows = crossmix.predict(model, scans).scored
    paths, expected = [row.scan for row in rows], np.array([list(row.probabilities.values()) for row in rows])
    assert expected.std(0).min() > 1e-3
    assert "not a medical device" in run("export", tmp_path / "model", "--out", out)

    session = onnxruntime.InferenceSession(out / "model.onnx")
    about = session.get_modelmeta().custom_metadata_map
    batch = torch.stack(list(map(crossmix.LoadScan(json.loads(about["preparation"])), paths)))
    assert json.loads(about["classes"]) == ["$1+1", "other"]
    assert session.run(None, {"scan": batch.numpy()})[0] == pytest.approx(expected, abs=1e-5)
    bundle_metadata = json.loads((out / "bundle/configs/metadata.json").read_text())
    for metadata in (about, bundle_metadata):
        assert Provenance.model_validate_json(metadata["provenance"]) == model.provenance
    assert b"site-packages" not in (out / "model.onnx").read_bytes()

    root, output = out / "bundle", tmp_path / "probabilities.json"
    configs = {
        "config_file": str(root / "configs/inference.json"),
        "meta_file": str(root / "configs/metadata.json"),
    }
    bundle.run(**configs, bundle_root=str(root), scans=paths, output=str(output))
    assert list(json.loads(output.read_text()).values()) == pytest.approx(expected, abs=1e-5)
    network = bundle.load("bundle", workflow_type="inference", bundle_dir=out, device="cpu")
    assert network(batch).detach().numpy() == pytest.approx(expected, abs=1e-5)

    with pytest.raises(crossmix.CrossmixError, match="holds other files"):
        run("export", tmp_path / "model", "--out", scans)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.safetensors", lambda content: content[:-9], "damaged"),
        ("model.json", lambda content: content[:50], "damaged"),
        ("model.json", lambda content: content.replace(b'"normal"', b'"normal", "flu"'), "do not fit"),
        ("model.json", lambda content: content.replace(b'"version": 3', b'"version": 9'), "newer"),
    ],
)
def test_a_damaged_model_is_refused(trained, tmp_path, name, change, message):
    copy = shutil.copytree(trained, tmp_path / "model")
    (copy / name).write_bytes(change((copy / name).read_bytes()))
    with pytest.raises(crossmix.CrossmixError, match=message):
        run("export", copy, "--out", tmp_path / "export")
    assert not (tmp_path / "export").exists()
