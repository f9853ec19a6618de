"""What earlier releases wrote must keep opening. Never regenerate a directory here: add one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from crossmix_client.inference.predict import predict_scans
from crossmix_client.privacy.accountant import ReleaseLedger, read_spent_epsilon
from crossmix_client.privacy.audit_log import iter_verified_entries
from crossmix_client.privacy.policy import read_policy
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.evaluation.report import Report
from crossmix_common.models.artifact import Model
from crossmix_lab.simulation.runner import simulate
from crossmix_lab.synthetic import cohort
from crossmix_server.state.checkpoints import CheckpointStore
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.state.run_store import RunStore
from support.local import LocalFederation
from support.resnet_weights import write_weights
from support.tiny import SETTINGS, tiny_study, write_scans

V1, V2, V3 = (Path(__file__).parent / "stored" / name for name in ("v1", "v2", "v3"))


def test_a_model_gives_the_scores_that_it_gave(tmp_path):
    rows = predict_scans(
        Model.load(V1 / "model"), [write_scans(write_scans(tmp_path, "covid", 2), "normal", 2)]
    ).scored
    expected = json.loads((V1 / "scores.json").read_text())
    assert [row.probabilities["covid"] for row in rows] == pytest.approx(expected, abs=1e-4)


def test_a_run_can_be_read_and_resumed(tmp_path):
    directory = RunStore(shutil.copytree(V1, tmp_path / "run"))
    with directory.lock_for_study(directory.read_manifest().study):
        assert directory.read_manifest().study.network.widths == tiny_study().network.widths
        assert (
            len(CheckpointStore(directory.checkpoints, "classifier").load_latest()["losses"])
            == directory.read_status().round
        )
    assert (
        Report.model_validate_json((V1 / "report.json").read_bytes()).shortcut.verdict
        == directory.read_status().verdict
    )


def test_a_run_begun_with_the_first_cpu_preset_resumes_by_the_same_command(tmp_path):
    """Version 1's own plan, with the schedule that its preset gave when the user set none."""
    directory, plan = RunStore(tmp_path), json.loads((V1 / "run.json").read_text())
    plan["study"]["training"] |= {"rounds": 450, "local_steps": 4}
    (tmp_path / "run.json").write_text(json.dumps(plan))
    unset = {
        key: value for key, value in SETTINGS["training"].items() if key not in ("rounds", "local_steps")
    }
    settings = SETTINGS | {"preparation": SETTINGS["preparation"] | {"mask_version": None}}
    with directory.lock_for_study(StudyConfig.from_preset(**settings | {"training": unset})) as study:
        assert study == directory.read_manifest().study
    changed = StudyConfig.from_preset(**settings | {"training": unset | {"rounds": 9}})
    with pytest.raises(CrossmixError, match="rounds was 450 and is now 9"), directory.lock_for_study(changed):
        pass


def test_a_run_begun_with_the_gpu_preset_of_version_2_resumes_by_the_same_command(tmp_path):
    plan = json.loads((V2 / "stopped" / "run.json").read_text())
    plan["study"] = {
        "preset": "gpu",
        "preparation": {"shape": (64, 160, 224)},
        "network": {},
        "training": {"rounds": 2000, "rate": 0.002, "warmup_rounds": 20, "checkpoint_rounds": 100},
    }
    (tmp_path / "run.json").write_text(json.dumps(plan))
    with RunStore(tmp_path).lock_for_study(StudyConfig.from_preset(preset="gpu")) as study:
        assert (study.training.local_steps, study.training.optimiser) == (4, "adam")


def write_chests(directory):
    """Two sites of synthetic chests. One has the thick slices on which the masks' versions differ."""
    for name in ("site2", "site6"):
        site = cohort.SITES[name]
        cohort.write_scans(directory / name, np.random.default_rng(0), site.label, [site.scanner] * 4)
    return directory


def test_a_run_of_version_2_resumes_to_the_model_that_it_would_have_given(tmp_path):
    sites, run = write_chests(tmp_path / "sites"), shutil.copytree(V2 / "stopped", tmp_path / "run")
    simulate(sites, run, tiny_study(preparation={"lung_mask": True, "mask_version": None}))
    expected = json.loads((V2 / "scores.json").read_text())
    for model in (V2 / "model", run):
        rows = predict_scans(Model.load(model), [sites]).scored
        assert [row.probabilities["covid"] for row in rows] == pytest.approx(expected, abs=1e-4)


def test_a_new_mask_spends_no_more_of_the_privacy_budget(tmp_path, tiny_sites):
    local = LocalFederation(tmp_path, tiny_sites)
    for version in (1, 2):
        local.run_study(tiny_study(preparation={"mask_version": version}), run_name=f"run{version}")
    assert len(ReleaseLedger.load(local.homes["north"].path).releases) == 1


def test_a_site_s_policy_budget_and_log_open():
    home = V1 / "site"
    assert read_spent_epsilon(home, read_policy(home)) == pytest.approx(5.3, abs=0.01)
    assert sum(entry.kind == "Update" for entry, _ in iter_verified_entries(home)) == 6


def assert_same_weights(run_directory, expected_path):
    actual = safetensors.torch.load_file(run_directory / "model" / "weights.safetensors")
    torch.testing.assert_close(actual, safetensors.torch.load_file(expected_path), atol=2e-3, rtol=0)


@pytest.mark.parametrize("case", sorted(path.name for path in (V3 / "methods").iterdir()))
def test_a_seeded_run_of_version_3_reproduces_its_weights(tmp_path, tiny_sites, monkeypatch, case):
    if case == "adasin":
        write_weights(tmp_path)
        monkeypatch.setenv("CROSSMIX_WEIGHTS", str(tmp_path))
    run_directory = shutil.copytree(V3 / "methods" / case, tmp_path / "run")
    simulate(tiny_sites, run_directory, RunStore(run_directory).read_manifest().study)
    assert_same_weights(run_directory, V3 / "methods" / case / "weights.safetensors")


def test_a_model_of_version_3_gives_the_scores_that_it_gave(tmp_path):
    rows = predict_scans(Model.load(V3 / "model"), [write_chests(tmp_path)]).scored
    expected = json.loads((V3 / "scores.json").read_text())
    assert [row.probabilities["covid"] for row in rows] == pytest.approx(expected, abs=1e-4)


def test_a_federation_of_version_3_resumes_with_its_approvals_budgets_and_batches(tmp_path, tiny_sites):
    root = shutil.copytree(V3 / "federation", tmp_path / "federation")
    local = LocalFederation(root, tiny_sites, allow_small_sums=False)
    local.approve_study = lambda study: None
    assert CoordinatorStateDirectory(root / "coordinator").read_admitted_keys() == local.participants
    budgets = {name: ReleaseLedger.load(home.path).releases for name, home in local.homes.items()}

    def require_approvals(record):
        assert "approve" not in record.note

    record = local.run_study(
        tiny_study(positive="covid", seed=1), callback=require_approvals, run_name="stopped"
    )
    assert_same_weights(root / "stopped", root / "resumed.safetensors")
    assert record.sites["north"].patients == 29  # one patient was erased
    assert {name: ReleaseLedger.load(home.path).releases for name, home in local.homes.items()} == budgets
    assert read_policy(local.homes["south"].path).min_patients == 15
    kinds = {entry.kind for entry, _ in iter_verified_entries(local.homes["north"].path)}
    assert {"Identity", "SignedCard", "Offer", "Ready", "Update", "Scores"} <= kinds
