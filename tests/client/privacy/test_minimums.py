import logging

import pytest
from click.testing import CliRunner

from crossmix.main import cli
from crossmix_client.privacy.audit_log import iter_verified_entries
from crossmix_client.privacy.erasure import erase_patient
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages.rounds import TrainRequest
from crossmix_lab.simulation.runner import simulate
from support.local import LocalFederation
from support.tiny import tiny_study, write_scans, write_sites


def build_study(**training):
    return tiny_study(holdout=0, training={"rounds": 2, "batch_size": 32, "local_steps": 1} | training)


def count_train_requests(local):
    return sum(isinstance(request, TrainRequest) for _, request, _ in local.wire)


def test_a_site_of_nine_patients_is_refused_before_training_and_may_evaluate(tmp_path):
    sites = write_sites(tmp_path / "sites", count=10)
    write_scans(sites / "east", "covid", 9, seed=7)
    local = LocalFederation(tmp_path, sites, allow_small_sums=False)
    with pytest.raises(CrossmixError, match="east has fewer training patients than min_training_patients"):
        local.run_study(build_study())
    assert not count_train_requests(local)
    assert local.run_study(build_study().model_copy(update={"evaluation_sites": ("east",)})).round == 2
    updates = [
        entry for entry, _ in iter_verified_entries(local.homes["north"].path) if entry.kind == "Update"
    ]
    assert {(entry.detail["summed_sites"], entry.detail["summed_patients"]) for entry in updates} == {(3, 16)}


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"batch_size": 2}, "cover 3 distinct patients.*batch_size from 2 to 32"),
        ({"batch_size": 30}, "cover 15 distinct patients"),
        ({"sampling_version": 1}, "Remove training.sampling_version=1"),
    ],
)
def test_a_small_sum_is_refused_before_training(tmp_path, tiny_sites, training, message):
    local = LocalFederation(tmp_path, tiny_sites, allow_small_sums=False)
    for _ in range(2):
        with pytest.raises(CrossmixError, match=f"policy of north, south, west.*{message}"):
            local.run_study(build_study(**training))
    assert not count_train_requests(local)


def test_a_site_withholds_a_small_sum_that_the_coordinator_requests(tmp_path, tiny_sites, monkeypatch):
    monkeypatch.setattr("crossmix_server.federation.quorum.count_summed_patients", lambda *_: 16)
    local = LocalFederation(tmp_path, tiny_sites, allow_small_sums=False)

    def stop_at_refusal(status):
        if "policy that forbids" in status.note and status.state == "waiting":
            raise TimeoutError

    with pytest.raises(TimeoutError):
        local.run_study(build_study(batch_size=8), callback=stop_at_refusal)
    assert "Update" not in {entry.kind for entry, _ in iter_verified_entries(local.homes["north"].path)}


def test_a_run_ends_when_an_erasure_leaves_a_required_site_too_small(tmp_path):
    local = LocalFederation(tmp_path, write_sites(tmp_path / "sites", count=10), allow_small_sums=False)

    def erase_in_second_round(name, request, respond):
        if name == "north" and isinstance(request, TrainRequest) and request.round == 1:
            erase_patient(local.homes[name], "covid/scan000.nii")
        return respond()

    with pytest.raises(CrossmixError, match="north has fewer training patients"):
        local.run_study(build_study(), erase_in_second_round)


def test_simulate_trains_small_sites_and_lists_the_refusals(tmp_path, caplog):
    sites = write_sites(tmp_path / "sites", {"north": "covid", "south": "normal"}, count=3)
    with caplog.at_level(logging.WARNING):
        simulate(sites, tmp_path / "run", build_study())
    for expected in ("Site north: Training patients after the holdout: 3", "min_sites=3", "cover 6 distinct"):
        assert caplog.text.count(expected) == 1
    assert (tmp_path / "run" / "model").exists()


def test_site_check_lists_what_the_policy_would_refuse(tmp_path):
    data = write_scans(tmp_path / "data", "covid", 3)
    arguments = ["site", "check", "--no-lung-mask", "--data", str(data), "--home", str(tmp_path / "home")]
    output = CliRunner().invoke(cli, arguments, catch_exceptions=False).output
    for setting in ("min_patients_per_label=5", "min_training_patients=10", "min_patients=20"):
        assert any("would refuse" in line and setting in line for line in output.splitlines())
