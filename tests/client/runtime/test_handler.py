import hashlib
import shutil

import pytest
from click.testing import CliRunner

from crossmix.main import cli
from crossmix_client.methods.exchanges.partner_groups import PartnerGroupLedger
from crossmix_client.privacy.audit_log import iter_verified_entries
from crossmix_client.privacy.dp_ledger import DpSgdLedger
from crossmix_client.privacy.policy import edit_policy
from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages import decode
from crossmix_common.protocol.messages.rounds import MaskedUpdate, TrainRequest
from crossmix_common.protocol.messages.setup import (
    PeerDataDelivery,
    RegisterRequest,
    Rejection,
    RejectionCode,
    SetupRequest,
    SignedManifest,
)
from support.local import CONTEXT, LocalFederation
from support.tiny import tiny_study, write_scans, write_sites


def run_site_command(local, name, *arguments):
    return CliRunner().invoke(
        cli, ["site", *arguments, "--home", str(local.homes[name].path)], catch_exceptions=False
    )


def get_rejection_code(site, request):
    return decode(site.handle_request(request.encode(), CONTEXT), Rejection).code


def find_exchanges(local, name, kind):
    return [
        (request, reply) for site, request, reply in local.wire if site == name and isinstance(request, kind)
    ]


@pytest.fixture
def trained(tmp_path, tiny_sites):
    local = LocalFederation(tmp_path, tiny_sites)
    local.status = local.run_study(tiny_study(training={"rounds": 12}))
    return local


def test_a_study_waits_for_its_fingerprint(tmp_path, tiny_sites):
    local = LocalFederation(tmp_path, tiny_sites)
    site, register_request = (
        local.sites["north"],
        RegisterRequest(run="0" * 16, study=tiny_study(), participants=local.participants),
    )
    fingerprint = register_request.study.compute_fingerprint(local.participants)
    assert get_rejection_code(site, register_request) is RejectionCode.NOT_APPROVED
    assert not list(site.home.cache.glob("v*"))
    assert fingerprint in run_site_command(local, "north", "approve").output
    with pytest.raises(CrossmixError, match="another fingerprint"):
        run_site_command(local, "north", "approve", fingerprint[::-1])
    run_site_command(local, "north", "approve", fingerprint.upper().replace("-", " "))
    assert (
        decode(site.handle_request(register_request.encode(), CONTEXT), SignedManifest)
        .verify_manifest(register_request)
        .site
        == "north"
    )
    invented = local.participants | {"west": keys.encode_public_key(keys.generate_key())}
    for change in ({"participants": invented}, {"study": tiny_study(method="mini")}):
        assert (
            get_rejection_code(site, register_request.model_copy(update=change)) is RejectionCode.NOT_APPROVED
        )


def test_every_byte_that_left_is_in_the_log(trained):
    sent = [hashlib.sha256(reply).hexdigest() for site, _, reply in trained.wire if site == "north"]
    entries = [entry for entry, _ in iter_verified_entries(trained.homes["north"].path)]
    assert [entry.sha256 for entry in entries if entry.is_message] == sent
    assert f"intact: {len(entries)} entries" in run_site_command(trained, "north", "audit").output
    style = trained.status.sites["north"].shared["style"]
    assert style.patients >= 20
    assert 0 < style.epsilon <= 8
    telemetry = [
        decode(reply, MaskedUpdate).telemetry for _, reply in find_exchanges(trained, "north", TrainRequest)
    ]
    assert telemetry[0].loss is None
    assert min(v.loss_patients for v in telemetry if v.loss is not None) >= 20


def test_a_site_refuses_replays_forged_peers_and_small_sums(tmp_path, tiny_sites):
    def stop_before_scoring(status):
        if status.state == "scoring":
            raise TimeoutError

    trained = LocalFederation(tmp_path, tiny_sites)
    with pytest.raises(TimeoutError):
        trained.run_study(tiny_study(training={"rounds": 1}), callback=stop_before_scoring)
    site = trained.sites["north"]
    (setup_request, _), (train, _) = (
        find_exchanges(trained, "north", SetupRequest)[-1],
        find_exchanges(trained, "north", TrainRequest)[-1],
    )
    assert get_rejection_code(site, train) is RejectionCode.BAD_MESSAGE
    north, south, west = setup_request.manifests
    forged = SignedManifest.from_manifest(
        west.verify_manifest(site.state.session.register_request), keys.generate_key()
    )
    for manifests in ((north, south, forged), (north, south, south), (south, west)):
        assert (
            get_rejection_code(site, setup_request.model_copy(update={"manifests": manifests}))
            is RejectionCode.BAD_MESSAGE
        )
    for request in (
        setup_request.model_copy(update={"manifests": (north, south)}),
        PeerDataDelivery(ciphertexts={}),
    ):
        site.handle_request(request.encode(), CONTEXT)
    assert get_rejection_code(site, train.model_copy(update={"attempt": 999})) is RejectionCode.POLICY


def test_two_sites_need_both_policies(tmp_path):
    local = LocalFederation(
        tmp_path, write_sites(tmp_path / "sites", {"north": "covid", "south": "normal"}, 6)
    )
    edit_policy(local.homes["north"].path, min_sites=2)
    with pytest.raises(CrossmixError, match="min_sites in the policy of south"):
        local.run_study(tiny_study())
    edit_policy(local.homes["south"].path, min_sites=2)
    status = local.run_study(tiny_study())
    assert status.state == "finished"
    assert not status.sites["north"].shared  # six patients are too few for a style


def test_partners_need_consent_and_a_patient_is_in_one_group_ever(tmp_path):
    sites = write_sites(tmp_path / "sites")
    local, study = (
        LocalFederation(tmp_path, sites),
        tiny_study(method="mini", holdout=0, training={"rounds": 1}),
    )
    with pytest.raises(CrossmixError, match="needs partners"):
        local.run_study(study)
    edit_policy(local.homes["north"].path, exchanges=["partners"])
    status = local.run_study(study)
    assert [name for name, site in status.sites.items() if "partners" in site.shared] == ["north"]
    before = PartnerGroupLedger.load(local.homes["north"].path).groups
    write_scans(sites / "north", "covid", 8, seed=5, prefix="later")
    local.run_study(study, run_name="again")
    after = PartnerGroupLedger.load(local.homes["north"].path).groups
    assert (len(before), after[:2], len({patient for group in after for patient in group})) == (2, before, 30)


def test_a_forgotten_patient_leaves_a_run_in_progress(tmp_path, tiny_sites):
    local, outputs = LocalFederation(tmp_path, tiny_sites), []

    def intercept_request(name, request, response):
        if isinstance(request, TrainRequest) and request.round == 2 and name == "north" and not outputs:
            outputs.append(run_site_command(local, "north", "forget", "COVID/scan003.nii").output)
        return response()

    status = local.run_study(tiny_study(), intercept_request)
    assert "Purged 1 scans" in outputs[0]
    assert status.sites["north"].patients == 29
    assert "covid/scan003.nii" not in [
        scan.name for scan in local.sites["north"].state.session.split.dataset.records
    ]


def test_dp_sgd_keeps_its_budget_across_runs(tmp_path, tiny_sites):
    local, home = LocalFederation(tmp_path, tiny_sites), tmp_path / "homes" / "north"
    edit_policy(home, dp_sgd={"epsilon": 2.7, "noise_multiplier": 2.0})
    status = local.run_study(tiny_study(training={"rounds": 8}))
    ledger = DpSgdLedger.load(home)
    assert [series.step_count for series in ledger.series] == [8]
    assert 1 < ledger.compute_epsilon(1e-5, colluding_peers=2) <= 2.7
    assert status.sites["north"].loss is None
    with pytest.raises(CrossmixError, match="north has spent its privacy budget"):
        local.run_study(tiny_study(seed=1, training={"rounds": 8}), run_name="again")
    assert DpSgdLedger.load(home) == ledger


def test_no_name_id_path_or_error_text_reaches_the_coordinator(tmp_path):
    sites = write_sites(tmp_path / "MARKER-disk" / "sites", count=0)
    for name, label in (("north", "covid"), ("south", "normal"), ("west", "normal")):
        write_scans(sites / name, label, prefix="MARKER-name")
        (sites / name / label / "MARKER-broken.nii.gz").write_bytes(b"MARKER-content")
        write_scans(sites / name, "MARKER-filed-by-patient", 1)
    rows = [
        f"{path.relative_to(sites / 'west')},MARKER-id{n},normal"
        for n, path in enumerate(sites.glob("west/normal/*"))
    ]
    (sites / "west" / "labels.csv").write_text(
        "\n".join(["scan,patient,label", *rows, "MARKER-gone,x,normal"])
    )
    local, broken = LocalFederation(tmp_path / "MARKER-home", sites), []

    def intercept_request(name, request, response):
        if isinstance(request, TrainRequest) and request.round == 1 and name == "north" and not broken:
            broken.append(shutil.rmtree(local.homes[name].cache))
            local.sites[name].state.trainer.gradients.sampler._prefetched.clear()
        if isinstance(request, TrainRequest) and request.round == 3 and name == "west" and len(broken) == 1:
            broken.append(name)
            local.sites[name].state.trainer.handle_train = lambda *_: open(sites / "MARKER-missing")  # noqa: PTH123, SIM115
        return response()

    status = local.run_study(tiny_study(), intercept_request)
    assert [event.site for event in status.events if "met an error" in event.text] == ["north", "west"]
    received = b"".join(reply for _, _, reply in local.wire)
    assert b"north" in received
    assert b"marker" not in received.lower()
