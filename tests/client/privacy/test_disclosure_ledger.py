"""No two score releases, in any runs, differ in fewer than min_patients patients."""

import itertools

import numpy as np
import pytest

from crossmix_client.privacy.disclosure_ledger import (
    DisclosureLedger,
    count_differing_patients,
    count_patients,
)
from crossmix_client.privacy.erasure import erase_patient
from crossmix_client.state.secret import Secret
from support.audited import run_federation, write_federation
from support.tiny import tiny_study

MIN_PATIENTS = 20


def build_cohort(patients):
    return {f"scan{patient}": f"patient{patient}" for patient in patients}


def release_cohort(home, available, selection="covid", max_patients=None):
    ledger = DisclosureLedger(home, Secret(home, bytes(32)), MIN_PATIENTS)
    cohort = ledger.claim_cohort(available, selection, max_patients)
    ledger.save()
    return cohort


@pytest.mark.parametrize(
    ("patient_count", "max_patients", "min_size"), [(80, None, 30), (300, None, 250), (80, 32, 25)]
)
def test_twenty_studies_with_erasures_and_new_scans_all_get_safe_scores(
    tmp_path, patient_count, max_patients, min_size
):
    rng, patients, releases = np.random.default_rng(0), set(range(patient_count)), []
    for study in range(20):
        available = build_cohort(patients)
        releases.append(release_cohort(tmp_path, available, max_patients=max_patients))
        assert releases[-1].items() <= available.items()
        assert len(releases[-1]) >= min_size
        patients -= set(rng.choice(sorted(patients), 2))
        patients |= {1000 + study}
    for first, second in itertools.combinations(releases, 2):
        assert not 0 < len(first.keys() ^ second.keys()) < MIN_PATIENTS


def test_new_scans_are_omitted_until_they_cover_enough_patients(tmp_path):
    first = release_cohort(tmp_path, build_cohort(range(25)))
    assert release_cohort(tmp_path, build_cohort(range(44))) == first
    assert release_cohort(tmp_path, first | {"follow-up": "patient3"}) == first
    assert len(release_cohort(tmp_path, build_cohort(range(45)))) == 45


def test_a_small_cohort_is_withheld_after_an_erasure_even_if_patients_are_renamed(tmp_path):
    release_cohort(tmp_path, build_cohort(range(25)))
    assert not release_cohort(tmp_path, {f"scan{index}": f"renamed{index}" for index in range(24)})


def test_the_union_of_two_releases_with_a_few_more_patients_is_not_released(tmp_path):
    union = release_cohort(tmp_path, build_cohort(range(30))) | release_cohort(
        tmp_path, build_cohort(range(30, 60)), "normal"
    )
    cohort = release_cohort(tmp_path, build_cohort(range(62)), "covid/normal")
    assert count_patients(cohort) >= MIN_PATIENTS
    assert count_differing_patients(cohort, union) >= MIN_PATIENTS


def test_a_new_run_after_an_erasure_releases_a_safe_cohort(tmp_path):
    trainers = {"north": {"covid": 3}, "south": {"normal": 3}, "west": {"normal": 3}}
    write_federation(tmp_path, trainers | {"east": {"covid": 45, "normal": 22}})
    study = tiny_study(positive="covid", evaluation_sites=["east"], training={"rounds": 1})
    first = run_federation(tmp_path, study)
    (tmp_path / "sites/east/covid/scan044.nii").rename(tmp_path / "sites/east/covid/withdrawn.nii")
    run_federation(tmp_path, study, run_name="renamed")
    erase_patient(first.homes["east"], "covid/withdrawn.nii")
    second = run_federation(tmp_path, study, run_name="second")
    counts = [
        [row.patients for row in run.report.external.scores.classes.values()] for run in (first, second)
    ]
    assert counts == [[45, 22], [25, 22]]
