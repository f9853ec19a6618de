"""Split real LIDC-IDRI nodules into two one-class sites and test sets, as a cohort for `crossmix compare`.

    python benchmarks/nodules.py NODULES OUT

NODULES holds NIfTI crops and a labels.csv with the columns scan, patient, label and vendor. The GE site
holds only malignant nodules and the Siemens site only benign ones. No patient is in two of: the sites,
OUT/validation (for making choices) and OUT/reported. Both cohorts have the same sites, and these tests:

    swapped    malignant on Siemens against benign on GE
    ge         both classes on GE, where the vendor says nothing
    unseen     both classes on other vendors, if NODULES has any
"""

import argparse
import csv
import hashlib
from collections import Counter, defaultdict
from pathlib import Path

import nibabel as nib
from sklearn.metrics import roc_auc_score

from crossmix_client.inference.csv import write_csv

Row = dict[str, str]

TRAINED = {"GE": "malignant", "Siemens": "benign"}
TRAINING_SHARE = 0.7
"""Of the GE patients with a malignant nodule. Siemens has few, so all its wholly benign patients train."""

VALIDATION_SHARE = 0.4

STUDY = """\
positive = "malignant"

[preparation]
shape = [8, 24, 24]
lung_mask = false

[partners]
shape = [4, 6, 6]

[training]
rounds = 400
"""


def get_probability(purpose: str, patient: str) -> float:
    return int.from_bytes(hashlib.sha256(f"{purpose} {patient}".encode()).digest()) / 2**256


def split_patients(rows: list[Row]) -> dict[str, list[Row]]:
    """The rows of each directory."""
    malignant_patients = {row["patient"] for row in rows if row["label"] == "malignant"}
    directories = defaultdict(list)
    for row in rows:
        patient, vendor = row["patient"], row["vendor"]
        trains = {
            "GE": patient in malignant_patients and get_probability("training", patient) < TRAINING_SHARE,
            "Siemens": patient not in malignant_patients,
        }
        part = "validation" if get_probability("part", patient) < VALIDATION_SHARE else "reported"
        if vendor not in TRAINED:
            positions = [f"{part}/unseen"]
        elif trains[vendor]:
            expected = row["label"] == TRAINED[vendor]
            positions = [f"{each}/sites/{vendor.lower()}" for each in ("validation", "reported") if expected]
        else:
            positions = [f"{part}/swapped"] * (row["label"] != TRAINED[vendor]) + [f"{part}/ge"] * (
                vendor == "GE"
            )
        for index in positions:
            directories[index].append(row)
    return dict(sorted(directories.items()))


def depth_auc(nodules: Path, rows: list[Row]) -> float:
    """How well the number of slices in a crop predicts malignancy, with no training at all."""
    slices = [nib.load(nodules / row["scan"]).shape[2] for row in rows]
    return float(roc_auc_score([row["label"] == "malignant" for row in rows], slices))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("nodules", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    with (options.nodules / "labels.csv").open(newline="", encoding="utf-8-sig") as table:
        directories = split_patients(list(csv.DictReader(table)))
    options.out.mkdir(parents=True)
    (options.out / "study.toml").write_text(STUDY)
    for index, rows in directories.items():
        directory, columns = options.out / index, ("scan", "patient", "label")
        write_csv(directory / "labels.csv", [columns, *([row[column] for column in columns] for row in rows)])
        for row in rows:
            (directory / row["scan"]).symlink_to((options.nodules / row["scan"]).resolve())
        counts = Counter(row["label"] for row in rows)
        baseline = (
            f", AUC of crop depth alone {depth_auc(options.nodules, rows):.3f}" if len(counts) > 1 else ""
        )
        print(f"{index}: {counts['malignant']} malignant, {counts['benign']} benign{baseline}")


if __name__ == "__main__":
    main()
