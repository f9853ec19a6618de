from types import SimpleNamespace

import pytest

from crossmix_client.data.dataset import open_dataset
from crossmix_client.data.split import DatasetSplit
from crossmix_client.privacy.policy import Policy
from crossmix_client.runtime.score_groups import SiteCohorts
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.state.secret import Secret
from crossmix_common.config.classes import Classes
from crossmix_common.config.reuse import LineageSite
from crossmix_common.protocol.messages.results import ScoreGroup
from support.tiny import tiny_study


@pytest.mark.parametrize(("key_fingerprint", "unseen_holdout"), [(None, 0.2), ("another key", 0)])
def test_patients_who_trained_an_ancestor_are_not_held_out(
    tmp_path, tiny_sites, key_fingerprint, unseen_holdout
):
    home = SiteStateDirectory.create_or_open(tmp_path, "north")
    secret = Secret(home.path, bytes(32))
    dataset = open_dataset(tiny_sites / "north", home.cache, tiny_study().preparation)
    unseen, split = (
        DatasetSplit(dataset, tiny_study(holdout=holdout), secret, trains=True, min_patients_per_label=1)
        for holdout in (unseen_holdout, 0.5)
    )
    classes = Classes(trained=("covid", "normal"))
    session = SimpleNamespace(
        site="north",
        secret=secret,
        policy=Policy(),
        uses_dp_sgd=False,
        accountant=SimpleNamespace(home=home.path),
        study=SimpleNamespace(
            lineage=[LineageSite(name="north", key_fingerprint=key_fingerprint, holdout=0.2)]
        ),
        cohort=SimpleNamespace(split=split, dataset=dataset, classes=classes, scans=split.training),
    )
    cohorts = SiteCohorts(session, has_trained=True)
    held_out, _ = cohorts.groups.get(ScoreGroup(pool="internal", label="covid"), ({}, ""))
    assert held_out == cohorts.build_cohort(unseen.held_out) != cohorts.build_cohort(split.held_out)
