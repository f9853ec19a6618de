"""What a round costs against the number of scans and the size of the grid, and what masking adds to it.

    python benchmarks/scale.py

Seven simulated sites train the `cpu` preset's network on noise. Each case runs in a process of its own.
"""

import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import nibabel as nib
import numpy as np

from crossmix_common.config.study import StudyConfig
from crossmix_common.protocol.secure_aggregation import PairwiseMasker
from crossmix_lab.simulation.runner import simulate
from crossmix_server.state.recorder import StatusRecorder

SITE_COUNT = 7
CASES = (
    # Scans at each site, the grid, and rounds
    (25, (16, 32, 48), 100),
    (250, (16, 32, 48), 100),
    (25, (32, 64, 120), 16),
)


def write_sites(directory: Path, scan_count: int) -> None:
    rng = np.random.default_rng(0)
    for site in range(SITE_COUNT):
        (class_directory := directory / f"site{site}" / f"class{site % 2}").mkdir(parents=True)
        for scan in range(scan_count):
            hu = rng.integers(-1000, -600, (48, 32, 16), np.int16)
            nib.save(nib.Nifti1Image(hu, np.eye(4)), class_directory / f"{scan}.nii")


def measure_case(scan_count: int, shape: tuple[int, ...], rounds: int) -> dict[str, object]:
    """Every second round omits the masks, so that both kinds are timed under the same load."""
    end_times: list[float] = []
    record_round, mask_values = StatusRecorder.record_round, PairwiseMasker.mask_values

    def record_time(recorder: StatusRecorder, *arguments: Any) -> None:
        record_round(recorder, *arguments)
        end_times.append(time.perf_counter())

    def mask_alternately(
        masker: PairwiseMasker, values: Any, participants: Any, *rest: Any, **options: Any
    ) -> bytes:
        return mask_values(
            masker, values, [masker._site] if len(end_times) % 2 else participants, *rest, **options
        )

    study = StudyConfig.from_preset(
        preparation={"shape": shape, "lung_mask": False}, training={"rounds": rounds}
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_sites(Path(scratch, "sites"), scan_count)
        started_at = time.perf_counter()
        with (
            mock.patch.object(StatusRecorder, "record_round", record_time),
            mock.patch.object(PairwiseMasker, "mask_values", mask_alternately),
        ):
            simulate(Path(scratch, "sites"), Path(scratch, "run"), study)
    unmasked_s, masked_s = (statistics.median(np.diff(end_times)[first::2]) for first in (0, 1))
    return {
        "scans": SITE_COUNT * scan_count,
        "shape": shape,
        "set_up_s": round(end_times[0] - started_at, 1),
        "round_s": round(masked_s, 3),
        "masks_add": round(masked_s / unmasked_s - 1, 3),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
    }


if __name__ == "__main__":
    for case in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(json.dumps(process.submit(measure_case, *case).result()), flush=True)
