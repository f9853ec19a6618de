import csv

import pytest

from crossmix_common.config.classes import Classes
from crossmix_lab.comparison.scoring import ScoredDataset
from crossmix_lab.comparison.table import Table, compute_metrics
from crossmix_lab.comparison.trial import TrialResult


def build_scores(truth, positive):
    return ScoredDataset(truth=truth, probabilities=[[p, 1 - p] for p in positive])


def test_metrics_match_a_manual_calculation():
    actual = compute_metrics(
        build_scores([0, 0, 1, 1, 1], [0.9, 0.4, 0.6, 0.2, 0.1]), Classes(trained=("a", "b"), positive="a")
    )
    expected = {"sensitivity": 1 / 2, "specificity": 2 / 3, "accuracy": 3 / 5, "AUC": 5 / 6, "F1": 1 / 2}
    assert {name: estimate.value for name, estimate in actual.items()} == pytest.approx(expected)


def test_welch_p_matches_a_manual_calculation():
    def build_results(*correct_counts):
        tests = (build_scores([0] * 9 + [1], [0.9] * n + [0.1] * (10 - n)) for n in correct_counts)
        classes = Classes(trained=("a", "b"), positive="a")
        return [TrialResult(classes=classes, tests={"t": t}, seconds=1, sent_bytes={"s": 1}) for t in tests]

    table = Table({"other": build_results(5, 7), "plain": build_results(1, 3), "once": build_results(2)})
    # t = √8 on two degrees of freedom, where p = 1 − t/√(t² + 2)
    assert table.compute_welch_p("other", "t", "sensitivity") == pytest.approx(1 - (8 / 10) ** 0.5)
    assert table.compute_welch_p("plain", "t", "AUC") is table.compute_welch_p("once", "t", "AUC") is None
    assert "0.667 ± 0.157" in table.to_markdown()


def test_intervals_narrow_with_patients_and_not_with_seeds(tmp_path):
    def build_results(patient_count, seed_count):
        scores = build_scores([0, 0, 1, 1] * patient_count, [0.9, 0.4, 0.6, 0.2] * patient_count)
        classes = Classes(trained=("a", "b"), positive="a")
        return [TrialResult(classes=classes, tests={"t": scores}, seconds=1, sent_bytes={})] * seed_count

    results = {"base": build_results(5, 1), "seeds": build_results(5, 4), "patients": build_results(80, 1)}
    Table(results).write(tmp_path)
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    base, seeds, patients = (float(row["auc_high"]) - float(row["auc_low"]) for row in rows)
    assert base == pytest.approx(seeds) and 3 < base / patients < 5
    assert all(float(row["auc_low"]) < 0.75 < float(row["auc_high"]) for row in rows)
