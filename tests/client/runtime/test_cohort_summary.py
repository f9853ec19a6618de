"""Named datasets, column mapping, the split column and inclusion rules, through a real federation."""

import pytest
from click.testing import CliRunner

from crossmix.main import cli
from crossmix_client.privacy.approval import PENDING_FILE
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages.setup import RegisterRequest
from support.local import LocalFederation
from support.tiny import SITES, tiny_study, write_scans

COHORT = {"dataset": "Lungs", "min_age": 18, "first_date": "2020-01-01"}


@pytest.fixture
def federation(tmp_path):
    """Of each site's 20 scans, 2 are of children, 1 has no age, 5 are for testing and 12 for training."""
    ages, splits = ["9", "17", "", *["40"] * 17], ["train"] * 15 + ["Test"] * 5
    for seed, (site, label) in enumerate(SITES.items()):
        directory = write_scans(tmp_path / "sites" / site / "export", label, 20, seed)
        rows = [f"scan{n:03};{label};{ages[n]};2021-05-01;{splits[n]}" for n in range(20)]
        (directory / "labels.csv").write_text("\n".join(["Datei;Befund;Alter;Date;Split", *rows]))
        (directory / "label-map.toml").write_text(
            '[columns]\nscan = "Datei"\nlabel = "Befund"\nage = "Alter"'
        )
        (directory.parent / "datasets.toml").write_text('[datasets]\nlungs = "export"\nother = "missing"')
    return LocalFederation(tmp_path, tmp_path / "sites")


def test_the_operator_sees_the_counts_that_the_site_then_trains_on(federation):
    registrations = []

    def record_registration(site, request, call_site):
        reply = call_site()
        if site == "north" and isinstance(request, RegisterRequest):
            registrations.append((request, federation.sites[site].state.session.split))
        return reply

    federation.run_study(
        tiny_study(cohort=COHORT, method="plain", training={"rounds": 2}), record_registration
    )
    home, (request, split) = federation.homes["north"], registrations[0]
    assert [split.dataset.records[index].name[-7:-4] for index in split.held_out] == [
        f"{n:03}" for n in range(15, 20)
    ]
    (home.path / PENDING_FILE).write_bytes(request.encode())
    arguments = ["site", "approve", "--home", str(home.path), "--data", str(federation.data / "north")]
    output = CliRunner().invoke(cli, arguments).stdout
    for line in (
        "training, covid: 12 scans of 12 patients",
        "scoring, covid: 5 scans of 5 patients",
        "excluded, cohort.min_age=18: 2 scans",
        "excluded, cohort.min_age=18 (age unknown): 1 scan",
    ):
        assert line in output
    assert split.count_rejections() == {"inclusion_rule": 3}


@pytest.mark.parametrize(
    ("cohort", "cause"),
    [
        (COHORT | {"min_age": 90}, "no scan that meets the study's inclusion rules"),
        ({"dataset": "export"}, "does not serve the study's cohort.dataset"),
        ({}, "does not serve the study's cohort.dataset"),
    ],
)
def test_an_empty_cohort_is_refused_before_training_with_the_site_and_the_cause(federation, cohort, cause):
    with pytest.raises(CrossmixError, match=f"(north|south|west).*{cause}"):
        federation.run_study(tiny_study(cohort=cohort))
