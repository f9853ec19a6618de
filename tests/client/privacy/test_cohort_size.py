"""A masked sum meets its sites' policies, and cannot be subtracted from an earlier one."""

import itertools
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crossmix_client.privacy.cohort_size import plan_sums
from crossmix_common.protocol.messages.results import CohortCounts, ScoreGroup, SumOffer
from support.audited import run_federation, write_federation
from support.tiny import tiny_study, write_scans

GROUP = ScoreGroup(pool="external", label="covid")
TRAINERS = {"north": {"covid": 3}, "south": {"normal": 3}, "west": {"normal": 3}}


def plan_sum(sites, earlier_sums=()):
    """`sites` holds each site's patients, min_patients and min_sites, by index."""
    cohort_counts, manifests = {}, {}
    for index, (patients, min_patients, min_sites) in sites.items():
        records = [planned.record for planned in earlier_sums if str(index) in planned.sites]
        offer = SumOffer(group=GROUP, patients=patients, digest=f"{index},", earlier_sums=records)
        cohort_counts[str(index)] = CohortCounts(offers=(offer,), min_patients=min_patients)
        manifests[str(index)] = SimpleNamespace(min_sites=min_sites)
    return plan_sums(cohort_counts, manifests).get(GROUP)


def list_members(*sites):
    planned = plan_sum(dict(enumerate(sites)))
    return list(map(int, planned.sites)) if planned else []


def test_sum_membership():
    assert list_members((8, 20, 3), (7, 20, 3), (5, 20, 3)) == [0, 1, 2]
    assert list_members((8, 20, 3), (7, 20, 3), (4, 20, 3)) == []
    assert list_members((19, 20, 3), (19, 20, 3)) == []
    assert list_members((12, 20, 2), (12, 20, 2), (5, 50, 2)) == [0, 1]
    assert list_members((12, 20, 2), (5, 20, 2), (5, 50, 2)) == []


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 40), st.integers(1, 4)), max_size=8))
def test_a_sum_meets_the_policy_of_every_site_in_it(sites):
    members = [sites[index] for index in list_members(*sites)]
    for _, min_patients, min_sites in members:
        assert min_patients <= sum(member[0] for member in members)
        assert len(members) >= min_sites


@given(
    st.lists(st.integers(1, 19), min_size=10, max_size=10), st.lists(st.sets(st.integers(0, 9)), min_size=6)
)
def test_no_two_sums_differ_in_few_patients(patient_counts, absences):
    sums = []
    for absent in absences:
        sites = {index: (count, 20, 3) for index, count in enumerate(patient_counts) if index not in absent}
        sums += filter(None, [plan_sum(sites, sums)])
    for first, second in itertools.combinations(sums, 2):
        assert not 0 < sum(patient_counts[int(site)] for site in {*first.sites} ^ {*second.sites}) < 20


def test_a_large_sum_survives_the_loss_of_a_site():
    sites = dict.fromkeys(range(7), (10, 20, 3))
    first = plan_sum(sites)
    del sites[0]
    assert plan_sum(sites, [first]).record.patients == 50


def test_a_sum_is_repeated_after_new_scans_and_withheld_after_an_erasure(tmp_path):
    evaluators = {
        "a": {"covid": 8, "normal": 30},
        "b": {"covid": 9, "normal": 4},
        "c": {"covid": 7},
        "d": {"covid": 6},
    }
    write_federation(tmp_path, TRAINERS | evaluators)
    study = tiny_study(positive="covid", evaluation_sites=list(evaluators), training={"rounds": 1})
    first = run_federation(tmp_path, study)
    report = first.report
    patients = {name: row.patients for name, row in report.external.scores.classes.items()}
    assert patients == {"covid": 30, "normal": 30}
    assert report.sites["b"].unshown == {"covid": "summed", "normal": "withheld"}
    assert report.sites["b"].scores is None
    assert list(first.directory.read_status().sites["a"].recall) == ["normal"]
    response = first.scores_of("b")
    assert (response.unmasked, response.summed_sites) == ((), 4)
    assert (np.abs(np.frombuffer(response.masked, "<i4")) > 1000).mean() > 0.99

    write_scans(tmp_path / "sites/c", "covid", 1, seed=99, prefix="new")
    assert run_federation(tmp_path, study, run_name="second").report.external.scores == report.external.scores

    # The other three sites are enough, but the two sums would differ by six patients.
    (tmp_path / "sites/d/covid/scan000.nii").unlink()
    third = run_federation(tmp_path, study, run_name="third")
    assert not any(third.scores_of(site).masked for site in evaluators)
    assert list(third.report.external.scores.classes) == ["normal"]


def test_dp_sgd_keeps_training_patients_out_of_the_audit(tmp_path):
    write_federation(tmp_path, {"north": {"covid": 40}, "south": {"normal": 40}})
    policies = {"north": {"dp_sgd": {"epsilon": 50}}}
    outcome = run_federation(
        tmp_path, tiny_study(training={"rounds": 1, "local_steps": 1}), policies, min_sites=2
    )
    assert outcome.scores_of("north").min_unmasked_patients is None
    assert outcome.scores_of("south").min_unmasked_patients == 32
