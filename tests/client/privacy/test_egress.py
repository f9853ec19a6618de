import pytest

from crossmix_client.privacy.audit_log import iter_verified_entries
from crossmix_client.privacy.egress import EgressContext, release_message
from crossmix_client.privacy.policy import Policy, RequestRejectedError
from crossmix_common.protocol.messages.setup import Disclosure, PeerDataUpload
from support.audited import run_federation, write_federation
from support.tiny import tiny_study


def test_the_audit_log_counts_only_the_sites_that_masked_a_score(tmp_path):
    judges = {name: {"covid": 2} for name in ("a", "b", "c")}
    write_federation(tmp_path, {"north": {"covid": 8}, "south": {"normal": 8}} | judges)
    study = tiny_study(holdout=0, evaluation_sites=list(judges), training={"rounds": 1})
    outcome = run_federation(tmp_path, study, min_patients=6, min_sites=2)
    summed_sites = {
        name: [
            entry.detail["summed_sites"]
            for entry, _ in iter_verified_entries(home.path)
            if entry.kind == "Scores"
        ]
        for name, home in outcome.homes.items()
    }
    assert summed_sites == {"a": [3], "b": [3], "c": [3], "north": [0], "south": [0]}


@pytest.mark.parametrize(
    ("disclosure", "setting"),
    [
        (Disclosure(kind="style", patients=19, epsilon=1), "min_patients"),
        (Disclosure(kind="style", patients=20, epsilon=8.1), "epsilon"),
        (Disclosure(kind="style", patients=20), "epsilon"),
        (Disclosure(kind="codes", patients=20, epsilon=1), "exchanges"),
        (Disclosure(kind="partners", patients=9, voxels=8), "min_partner_group_size"),
        (Disclosure(kind="partners", patients=10, voxels=10**6), "max_partner_voxels"),
    ],
)
def test_a_disclosure_that_the_policy_forbids_is_withheld(tmp_path, disclosure, setting):
    with pytest.raises(RequestRejectedError, match=setting):
        release_message(
            PeerDataUpload(contents=(disclosure,)),
            EgressContext(run="approved"),
            Policy(exchanges=("style", "partners")),
            tmp_path,
        )
    assert not list(iter_verified_entries(tmp_path))
