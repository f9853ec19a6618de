import csv
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import tomli_w
from click.testing import CliRunner

from crossmix.commands.model.compare import compare as command
from crossmix_client.methods import registry
from crossmix_common.core.errors import CrossmixError
from crossmix_lab.comparison.datasets import CohortDatasets
from crossmix_lab.comparison.experiments import build_experiments
from crossmix_lab.comparison.runner import run_comparison
from crossmix_lab.synthetic import cohort as reference
from crossmix_lab.synthetic import variants
from support.tiny import SETTINGS, run_crossmix, tiny_study, write_scans, write_sites

STUDY = tiny_study(positive="covid", holdout=0, partners={"group": 4}, training={"rounds": 16})


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    write_sites(directory / "sites", count=8)
    for label in ("covid", "normal"):
        write_scans(directory / "external", label, 6, seed=9)
    return directory


def test_every_method_learns_and_a_second_call_trains_nothing(cohort, tmp_path, monkeypatch):
    partners, build = {}, registry.build_transform

    def record_call(study, cohort, peers, stage):
        method = build(study, cohort, peers, stage)
        if study.method == "mini":
            partners[peers.own_site] = method.partners
        return method

    monkeypatch.setattr(registry, "build_transform", record_call)
    rows = build_experiments(
        STUDY, ["plain, MINI restyle-mini,mixup,cutmix,cutout,pooled,pooled-mini,fedavg"]
    )
    table = run_comparison(cohort, tmp_path, rows, [0])
    assert all(table.get_values(row.label, "external", "AUC") > 0.7 for row in rows[:-1]), table.to_markdown()
    assert min(table.get_sent_bytes("fedavg").values()) > 0
    assert table.get_sent_bytes("pooled")["north"] == sum(
        f.stat().st_size for f in cohort.glob("sites/north/*/*")
    )
    assert partners["north"].target.tolist() == [[0, 1]] * 4
    assert sorted(partners["south"].target.tolist()) == [[0, 1], [0, 1], [1, 0], [1, 0]]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert not [*tmp_path.glob("prepared"), *tmp_path.rglob("cache")]

    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/*/result.json")}
    assert run_comparison(cohort, tmp_path, rows, [0]).to_markdown() == table.to_markdown()
    assert len(written) == 9 and all(path.stat().st_mtime_ns == then for path, then in written.items())
    run_comparison(cohort, tmp_path, build_experiments(STUDY, ["pooled"], ["training.rounds=2"]), [0])
    assert len(list(tmp_path.glob("runs/*/*/result.json"))) == 10


def test_the_command_sweeps_sites_in_parallel(cohort, tmp_path):
    (tmp_path / "study.toml").write_text(tomli_w.dumps(SETTINGS))
    options = "--method blind --sweep sites=2,3 --seeds 1 --seed 4 --jobs 2 --rounds 2 --positive covid"
    process = run_crossmix("compare", cohort, "--config", "study.toml", *options.split(), cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    rows = list(csv.DictReader((tmp_path / "comparison" / "table.csv").read_text().splitlines()))
    assert [(row["method"], bool(row["bytes_from_west"])) for row in rows] == [
        (f"{method} sites={sites}", sites == 3) for method in ("plain", "blind") for sites in (2, 3)
    ]
    plans = [json.loads(path.read_text()) for path in tmp_path.glob("comparison/runs/*/seed4/run/run.json")]
    assert [plan["study"]["seed"] for plan in plans] == [4] * 4


def test_more_sites_hold_as_many_scans(cohort, tmp_path):
    whole = CohortDatasets.from_directory(cohort, tmp_path)
    for count, sizes in ((2, [8, 8]), (3, [8, 4, 4])):
        datasets = whole.select_sites(count, 2, STUDY.preparation).open_training_sets(STUDY.preparation)
        assert [len(dataset.records) for dataset in datasets.values()] == sizes
    for count in (-1, 1, 4):
        with pytest.raises(CrossmixError, match="must hold every class"):
            whole.select_sites(count, count, STUDY.preparation)


def test_a_failed_run_leaves_the_others_in_the_table(cohort, tmp_path):
    rows = build_experiments(STUDY, ["mini,pooled"], ["partners.group=9"])
    with pytest.raises(CrossmixError, match=r"mini partners.group=9, seed 0: Method mini needs partners"):
        run_comparison(cohort, tmp_path, rows, [0])
    assert "pooled" in (tmp_path / "table.md").read_text()


def test_sweeps_touch_only_the_methods_that_read_them():
    rows = build_experiments(
        STUDY, ["plain", "mini"], ["Lambda = 2, 4,", "mini.labels=Hard", "partners.shape=[2,2,2]"]
    )
    assert [row.label for row in rows] == [
        "plain",
        *(f"mini mini.depth={depth} mini.labels=hard partners.shape=[2, 2, 2]" for depth in (2, 4)),
    ]
    assert (rows[2].study.mini.depth, rows[2].study.partners.shape) == (4, (2, 2, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--methods minni", "no method 'minni'"),
        ("--methods density-rule", "with --positive"),
        ("--sweep lambda", "not a sweep"),
        ("--sweep lambda=1", "greater than or equal to 2"),
        ("--sweep mini.dept=2", "Did you mean 'mini.depth'"),
        ("--sweep seed=1,2", "cannot be swept"),
        ("--sweep sites=few", "not a number of sites"),
        ("--methods plain --sweep lambda=2", "None of the methods reads"),
        ("--out {cohort}/out", "only read"),
        ("--out {cohort}/..", "holds other files"),
    ],
)
def test_invalid_options_are_rejected_before_training(cohort, tmp_path, options, message):
    arguments = [str(cohort), "--out", str(tmp_path), *options.format(cohort=cohort).split()]
    with pytest.raises(CrossmixError, match=message):
        CliRunner().invoke(command, arguments, catch_exceptions=False)


def test_the_density_rule_scores_patients_once_with_mapped_labels(cohort, tmp_path):
    copy = shutil.copytree(cohort, tmp_path / "cohort")
    (copy / "external" / "covid").rename(copy / "external" / "covid-19")
    with pytest.raises(CrossmixError, match="labels that the model does not know: covid-19"):
        run_comparison(copy, tmp_path / "out", build_experiments(STUDY, ["density-rule"]), [0])
    rows = [
        f"{path.parent.name}/{path.name},{path.parent.name}{index // 2},{path.parent.name}"
        for index, path in enumerate(sorted(copy.glob("external/*/*")))
    ]
    (copy / "external" / "labels.csv").write_text("\n".join(["scan,patient,label", *rows]))
    experiments = build_experiments(
        STUDY.replace_settings({"labels": [["covid-19", "covid"]]}), ["density-rule"]
    )
    run_comparison(copy, tmp_path / "out", experiments, [0, 1])
    (row,) = csv.DictReader((tmp_path / "out" / "table.csv").read_text().splitlines())
    assert [row[key] for key in ("seeds", "patients", "auc_mean", "f1_mean")] == ["1", "6", "1.0", ""]


def test_the_unbiased_variant_gives_every_site_the_same_mix(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "sample_scan", lambda *_: np.zeros((2, 2, 2), np.int16))
    variants.write_variant("unbiased", tmp_path / "out", 1)
    for name, site in reference.SITES.items():
        held = Counter(path.parent.name for path in tmp_path.glob(f"out/sites/{name}/*/*"))
        assert held.total() == site.scans
        assert held["covid"] == pytest.approx(site.scans * 261 / 542, abs=1)


@pytest.mark.parametrize("variant", variants.BIASED)
def test_every_variant_renders(variant):
    sites = variants.BIASED[variant]().values()
    assert {site.label for site in sites} == set(reference.TEST_SIZES)
    for site in sites:
        assert (
            reference.sample_scan(np.random.default_rng(0), site.label, site.scanner).shape == reference.SHAPE
        )
