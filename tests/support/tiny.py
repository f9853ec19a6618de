"""Federations small enough to train in seconds."""

import subprocess
import sys

import nibabel as nib
import numpy as np

from crossmix_common.config.study import StudyConfig

SETTINGS = {
    "preparation": {"shape": [8, 12, 16], "lung_mask": False, "mask_version": 2, "style_units": "voxels"},
    "network": {"widths": [8, 16], "blocks": [0, 1]},
    "training": {"rounds": 6, "batch_size": 8, "local_steps": 2, "checkpoint_rounds": 2, "warmup_rounds": 0},
    "partners": {"shape": [4, 3, 4]},
}
SITES = {"north": "covid", "south": "normal", "west": "normal"}


def tiny_study(**changes):
    merged = {key: {**SETTINGS[key], **changes.pop(key, {})} for key in SETTINGS}
    return StudyConfig.from_preset(**merged, **changes)


def write_scans(directory, label, count=24, seed=0, prefix="scan"):
    """Noise at lung density. Every class but `normal` has a dense block somewhere."""
    rng = np.random.default_rng([seed, *label.encode()])
    (directory / label).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        hu = rng.normal(-820, 30, (16, 12, 8))
        if label != "normal":
            x, y, z = rng.integers([1, 1, 1], [10, 7, 4])
            hu[x : x + 5, y : y + 4, z : z + 3] = -350
        image = nib.Nifti1Image(hu.astype(np.int16), np.diag([-5.0, -5.0, 10.0, 1.0]))
        nib.save(image, directory / label / f"{prefix}{index:03}.nii")
    return directory


def write_sites(directory, sites=SITES, count=24):
    for seed, (name, label) in enumerate(sites.items()):
        write_scans(directory / name, label, count, seed)
    return directory


def run_crossmix(*arguments, **options):
    command = [sys.executable, "-m", "crossmix", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
