"""Values that stored data, dashboards or users' configs depend on. No rename may change them."""

import json
import pkgutil
import tomllib
from pathlib import Path

import pytest

from crossmix_client.data.dataset import ScanRecord
from crossmix_common.config.study import StudyConfig
from crossmix_common.protocol.messages import results, rounds, setup
from crossmix_server.state.run_store import RunStore

PRESET_DIGESTS = {
    "cpu": "f3006732d3751eeeeb872c56eee7dc8ae15c78ab9cdd96ccbddbddcce2ddd27c",
    "gpu": "d2e97473c4f30b80bab4fd8c4d1d68e2970b3e71bfcc4747bfc1e1840dd80388",
    "paper": "df27ee22f29b308bc3a8676809314847e931a5037c5636a52be01dea99d6613c",
}


@pytest.mark.parametrize("preset", PRESET_DIGESTS)
def test_a_version_3_run_of_each_preset_resumes_by_the_same_command_with_its_digest(tmp_path, preset):
    study = json.loads((Path(__file__).parent / "stored/v3/presets" / f"{preset}.json").read_text())
    manifest = {"version": 3, "run": "0" * 16, "study": study, "classes": {"trained": ["covid", "normal"]}}
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    with RunStore(tmp_path).lock_for_study(StudyConfig.from_preset(preset=preset)) as resumed:
        assert resumed.digest.hex() == PRESET_DIGESTS[preset]


def test_responses_keep_the_kinds_that_audit_logs_and_metrics_show():
    kinds = {
        setup.IdentityResponse: "Identity",
        setup.SignedManifest: "SignedCard",
        setup.PeerDataUpload: "Offer",
        setup.Ack: "Ready",
        setup.Rejection: "Declined",
        rounds.MaskedUpdate: "Update",
        results.EvaluateResponse: "Scores",
    }
    assert {message: message.KIND for message in kinds} == kinds


def test_a_scan_record_keeps_its_part_of_the_dataset_digest():
    record = ScanRecord("covid/é.nii", "p1", "covid", "unknown")
    assert (
        record.encode() == rb"Record(name='covid/\xe9.nii', patient='p1', label='covid', scanner='unknown')"
    )


def test_the_example_flower_app_names_the_stable_entry_points():
    manifest = tomllib.loads((Path(__file__).parents[2] / "examples/flower-app/pyproject.toml").read_text())
    components = manifest["tool"]["flwr"]["app"]["components"]
    assert components == {"serverapp": "crossmix_server.stock:app", "clientapp": "crossmix_client.stock:app"}
    assert all(callable(pkgutil.resolve_name(name)) for name in components.values())
