import json
import shutil
from pathlib import Path

import pytest

from crossmix_client.privacy.policy import edit_policy
from crossmix_common.core.errors import CrossmixError, RunStoppedError
from crossmix_common.models.artifact import Model
from crossmix_common.protocol.messages.delivery import FinalModel
from crossmix_common.protocol.messages.rounds import TrainRequest
from crossmix_server.runtime.site_selection import select_participants
from crossmix_server.state.run_store import RunStore
from support.local import LocalFederation
from support.runs import read_results, run_federation, stop_at_round
from support.tiny import tiny_study, write_scans

VERSION_3 = Path(__file__).parents[2] / "compatibility" / "stored" / "v3" / "federation"
DELIVERY_KINDS = {"Hello", "Invite", "Finish"}


def list_request_kinds(federation):
    return {request.KIND for _, request, _ in federation.wire}


def test_a_finished_run_is_only_delivered_again(tmp_path, tiny_sites):
    federation = LocalFederation(tmp_path, shutil.copytree(tiny_sites, tmp_path / "data"))
    study = tiny_study(training={"rounds": 2}, absence_timeout_s=0)
    run_id = federation.run_study(study).run
    expected = read_results(tmp_path / "run")
    site_copy = federation.homes["west"].path / "runs" / run_id
    assert read_results(site_copy) == expected

    shutil.rmtree(site_copy)
    (tmp_path / "run" / "status.json").unlink()
    write_scans(tmp_path / "data" / "west", "normal", 12, seed=7, prefix="new")
    federation.wire.clear()
    status = run_federation(federation, study, online=["south", "west"])  # north holds the only covid scans

    assert status.state == "finished"
    assert list_request_kinds(federation) == DELIVERY_KINDS
    assert read_results(tmp_path / "run") == read_results(site_copy) == expected
    assert [event.site for event in status.events if "did not receive" in event.text] == ["north"]


def test_a_crash_after_the_report_leaves_a_finished_run_that_stop_does_not_change(tmp_path, tiny_sites):
    federation, study = LocalFederation(tmp_path, tiny_sites), tiny_study(training={"rounds": 2})
    store = RunStore(tmp_path / "run")

    def crash_on_delivery(site, request, call_site):
        if isinstance(request, FinalModel):
            raise MemoryError
        return call_site()

    def stop_on_registration(site, request, call_site):
        store.request_stop()
        return call_site()

    with pytest.raises(MemoryError):
        federation.run_study(study, crash_on_delivery)
    expected = read_results(store.path)
    assert store.read_status().state == "finished"
    assert federation.run_study(study, stop_on_registration).state == store.read_status().state == "finished"

    (store.path / "report.html").unlink()
    federation.wire.clear()
    run_id = federation.run_study(study).run
    assert list_request_kinds(federation) == DELIVERY_KINDS
    assert read_results(store.path) == expected
    assert all(read_results(home.path / "runs" / run_id) == expected for home in federation.homes.values())


def test_a_run_finished_under_version_3_is_delivered_unchanged(tmp_path, tiny_sites):
    root = shutil.copytree(VERSION_3, tmp_path / "federation")
    federation, store = LocalFederation(root, tiny_sites), RunStore(root / "finished")
    federation.approve_study = lambda study: None
    federation.participants["newcomer"] = b"admitted since"
    status = federation.run_study(store.read_manifest().study, run_name="finished")

    assert list_request_kinds(federation) == DELIVERY_KINDS
    assert status.fingerprint == store.read_report().fingerprint
    for name in ("report.json", "run.json", "model/model.json", "model/weights.safetensors"):
        assert (store.path / name).read_bytes() == (VERSION_3 / "finished" / name).read_bytes()
    site_copy = federation.homes["west"].path / "runs" / status.run
    assert RunStore(site_copy).read_report() == store.read_report()
    assert Model.load(site_copy).flatten_weights().equal(Model.load(store.path).flatten_weights())


def test_a_run_keeps_its_participants_when_sites_are_admitted_or_revoked(tmp_path, tiny_sites):
    federation, store = LocalFederation(tmp_path, tiny_sites, min_sites=2), RunStore(tmp_path / "run")
    study = tiny_study(sites=["north", "south", "west"], absence_timeout_s=0)
    with pytest.raises(RunStoppedError):
        federation.run_study(study, stop_at_round(store, 2))
    fingerprint, pinned_keys = store.read_status().fingerprint, dict(federation.participants)

    (store.path / "status.json").unlink()
    del federation.participants["west"]
    federation.participants["east"] = b"admitted since"
    assert select_participants(study, federation.participants, store) == pinned_keys
    status = run_federation(federation, study, online=["north", "south"])

    assert (status.state, status.fingerprint) == ("finished", fingerprint)
    assert store.read_participation({}).trained_sites == {"north", "south", "west"}
    provenance = Model.load(store.path).provenance
    assert [site.name for site in provenance.lineage] == ["north", "south", "west"]
    assert (provenance.run, provenance.fingerprint, provenance.incomplete) == (status.run, fingerprint, False)


def test_a_run_finishes_from_its_last_checkpoint_when_the_only_site_of_a_class_has_left(tmp_path, tiny_sites):
    federation, store = LocalFederation(tmp_path, tiny_sites), RunStore(tmp_path / "run")
    study = tiny_study(absence_timeout_s=0)
    with pytest.raises(RunStoppedError):
        federation.run_study(study, stop_at_round(store, 3))
    checkpoint_round = int(max(store.checkpoints.iterdir()).stem[-7:])

    def finish_when_stranded(status):
        if status.note.startswith("No site with covid") and status.quorum["normal"] == 2:
            store.request_finish()

    federation.wire.clear()
    status = run_federation(federation, study, online=["south", "west"], callback=finish_when_stranded)

    assert status.state == "finished" and TrainRequest.KIND not in list_request_kinds(federation)
    for directory in (store.path, federation.homes["west"].path / "runs" / status.run):
        provenance = json.loads((directory / "model" / "model.json").read_text())["provenance"]
        assert (provenance["incomplete"], provenance["completed_rounds"]) == (True, checkpoint_round)
        assert RunStore(directory).read_report().provenance.incomplete
        assert (
            f"training ended after round {checkpoint_round} of 6" in (directory / "report.html").read_text()
        )


@pytest.mark.parametrize("withdrawing_sites", [["north"], ["north", "south", "west"]])
def test_withdrawing_partners_during_a_run_gives_no_loop(tmp_path, tiny_sites, withdrawing_sites):
    federation = LocalFederation(tmp_path, tiny_sites, exchanges=["style", "partners"])

    def withdraw_partners(site, request, call_site):
        if isinstance(request, TrainRequest) and request.round == 2 and site in withdrawing_sites:
            edit_policy(federation.homes[site].path, exchanges=["style"])
        return call_site()

    def require_no_malformed_message(status):
        assert not any("malformed" in event.text for event in status.events)

    study = tiny_study(method="mini")
    if len(withdrawing_sites) == 3:
        with pytest.raises(CrossmixError, match="needs partners"):
            federation.run_study(study, withdraw_partners, require_no_malformed_message)
    else:
        assert (
            federation.run_study(study, withdraw_partners, require_no_malformed_message).state == "finished"
        )
