"""External validation needs sites that never trained the model, and scans that it never saw."""

import shutil

from crossmix_client.privacy.policy import edit_policy
from crossmix_common.protocol.messages.results import CohortUpload, EvaluateRequest
from crossmix_server.state.run_store import RunStore
from support.audited import run_federation, write_federation
from support.local import LocalFederation
from support.tiny import tiny_study

TRAINERS = {"north": {"covid": 30}, "south": {"normal": 30}, "west": {"normal": 30}}


def test_copies_of_training_scans_withhold_the_external_score(tmp_path):
    write_federation(tmp_path, TRAINERS | {"east": {"covid": 25, "normal": 25}})
    for index in range(3):
        shutil.copy(
            tmp_path / f"sites/north/covid/scan00{index}.nii", tmp_path / f"sites/east/covid/{index}.nii"
        )
    outcome = run_federation(tmp_path, tiny_study(evaluation_sites=["east"], training={"rounds": 1}))
    report = outcome.report
    assert report.external.scores is None
    assert report.sites["east"].overlap == {"north": 3}
    assert "shares scans with north" in report.external.note
    assert not outcome.scores_of("east").unmasked
    tokens = next(reply.scan_tokens for reply in outcome.replies["east"] if isinstance(reply, CohortUpload))
    assert len(set(tokens.values())) == len(TRAINERS)  # each pair of sites has its own key


def test_one_class_evaluation_sites_are_confounded_and_clear_nothing(tmp_path):
    write_federation(tmp_path, TRAINERS | {"a": {"covid": 30}, "b": {"normal": 30}})
    report = run_federation(tmp_path, tiny_study(evaluation_sites=["a", "b"], training={"rounds": 25})).report
    assert report.external.confounded
    assert report.external.scores.auc.low > 0.8
    assert (report.shortcut.verdict, report.shortcut.evidence.unconfounded_auc) == ("inconclusive", None)


def test_a_site_that_trained_and_then_only_evaluates_is_not_external(tmp_path):
    write_federation(tmp_path, TRAINERS | {"east": {"covid": 25, "normal": 25}})
    federation = LocalFederation(tmp_path, tmp_path / "sites")

    def stop_training_at_east(site, request, call_site):
        if site == "east" and isinstance(request, EvaluateRequest):
            edit_policy(federation.homes[site].path, evaluation_only=True)
        return call_site()

    federation.run_study(tiny_study(training={"rounds": 2}), stop_training_at_east)
    report = RunStore(tmp_path / "run").read_report()
    assert report.external.scores is None
    assert report.sites["east"].unshown == {"covid": "trained", "normal": "trained"}
