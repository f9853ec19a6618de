import csv

from hypothesis import given
from hypothesis import strategies as st

from crossmix_client.data.metadata import ScanMetadata
from crossmix_client.runtime.characteristics import get_levels, suppress_small_levels
from support.audited import run_federation, write_federation
from support.tiny import tiny_study


@given(st.lists(st.integers(1, 60), max_size=16))
def test_neither_a_level_nor_the_remainder_is_small(sizes):
    levels = suppress_small_levels({str(index): set(range(size)) for index, size in enumerate(sizes)}, 20)
    counts = list(map(len, levels.values()))
    assert all(count >= 20 for count in counts)
    assert not counts or not 0 < sum(sizes) - sum(counts) < 20


def test_levels_are_bands_and_short_plain_text():
    levels = get_levels(ScanMetadata(age_years=70, kernel="Br40d\\3", vendor="x" * 99, thickness_mm=2))
    assert levels == {
        "age": "70 years or more",
        "sex": "unknown",
        "vendor": "x" * 32,
        "kernel": "Br40d 3",
        "thickness": "2 mm or less",
    }


def test_table_1_and_subgroups_omit_small_groups(tmp_path):
    trainers = {"north": {"covid": 3}, "south": {"normal": 3}, "west": {"normal": 3}}
    write_federation(tmp_path, trainers | {"east": {"covid": 42, "normal": 42}})
    # Age differs from sex in one patient, so only one of them is scored. One patient has another vendor.
    rows = [
        f"{label}/scan{index:03}.nii,{label},{'FM'[index >= 22]},"
        f"{80 if index < 21 else 30},{'GE' if index else 'Canon'}"
        for label in ("covid", "normal")
        for index in range(42)
    ]
    (tmp_path / "sites/east/labels.csv").write_text("\n".join(["path,label,sex,age,vendor", *rows]))
    study = tiny_study(positive="covid", evaluation_sites=["east"], training={"rounds": 1})
    outcome = run_federation(tmp_path, study)
    table = list(csv.reader((outcome.directory.path / "publication/table-1.csv").read_text().splitlines()))
    assert table[0][2:] == ["External validation: covid", "External validation: normal"]
    assert ["Sex", "female", "22", "22"] in table
    assert [row for row in table if row[0] == "Vendor"] == [["Vendor", "suppressed", "42", "42"]]
    subgroups = {(row.variable, row.classes["covid"].patients) for row in outcome.report.subgroups}
    assert subgroups == {("age", 21), ("thickness", 42)}
