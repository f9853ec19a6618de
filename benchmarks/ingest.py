"""From DICOM directories to prepared volumes, against SimpleITK and MONAI on the same cores.

    python benchmarks/ingest.py [--out FILE] [--series DIRECTORY ...] [--cores N] [--scale]

Each side finds the series, decodes it, turns padding into air, orients it, finds the lungs on a 3 mm grid and
resamples their box to the `gpu` preset's grid. The peers' masks are thresholds, and crossmix's is a U-Net.
The outputs must agree before anything is timed. One core is timed in CPU time, several in wall time.
Without --series it writes synthetic chests of its own. --scale measures memory, restarts and duplicates.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import SimpleITK as sitk
import torch
from monai import transforms
from numpy.typing import NDArray
from pydicom import dcmread, uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.pixels import get_decoder
from scipy import ndimage

from crossmix_client.data.discovery import DiscoveryIndex, find_scans
from crossmix_client.data.io.dicom.lung_profile import LungProfile
from crossmix_client.data.parallel import get_worker_count
from crossmix_client.data.preprocessing.pipeline import PreparedScan, prepare_scan, prepare_scans
from crossmix_client.data.preprocessing.resampling import permute_axes, resample_volume
from crossmix_client.data.single_scan import read_single_scan
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.config.study import StudyConfig

PREPARATION = StudyConfig.from_preset(preset="paper").preparation
SYNTAXES = {"uncompressed": uid.ExplicitVRLittleEndian, "jpeg_lossless": uid.JPEGLosslessSV1}
REPEATS = 7
MIN_LUNG_VOXELS = 5000
MAX_GRID_ERROR_HU = 40
MAX_LUNG_VOLUME_RATIO = 1.3


class PeerOutput(NamedTuple):
    hu: NDArray[Any]
    """The decoded volume as [z, y, x]."""

    grid: NDArray[Any]
    box: NDArray[np.float64]
    """The part of `hu` that `grid` spans, as in `resample_volume`."""

    lungs_ml: float


def build_chest_slice(height: float, side: int, rng: np.random.Generator) -> NDArray[np.int16]:
    """Stored values at a height from -1 to 1, with enough noise to compress like real CT."""
    y, x = np.ogrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    hu = np.where(np.hypot(x / 0.9, y / 0.65) < 1, 40, -1000)
    hu[((np.abs(x) - 0.42) / 0.32) ** 2 + (y / 0.48) ** 2 + (height / 0.85) ** 2 < 1] = -850
    stored = (hu + 1024 + 15 * rng.standard_normal(hu.shape, np.float32)).clip(0)
    return np.where(np.hypot(x, y) > 1, -2000, stored).astype(np.int16)


def write_series(
    directory: Path,
    syntax: str,
    slices: int,
    side: int = 512,
    heights: tuple[float, float] = (-1, 1),
    **tags: Any,
) -> Path:
    image, rng = Dataset(), np.random.default_rng(0)
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = syntax
    image.update(
        {
            "SOPClassUID": uid.CTImageStorage,
            "Modality": "CT",
            "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
            "PatientID": directory.name,
            "StudyInstanceUID": uid.generate_uid(),
            "SeriesInstanceUID": uid.generate_uid(),
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": [360 / side] * 2,
            "RescaleIntercept": -1024,
            "RescaleSlope": 1,
            "SliceThickness": round(150 * (heights[1] - heights[0]) / (slices - 1), 3),
            **tags,
        }
    )
    image.set_pixel_data(np.zeros((side, side), np.int16), "MONOCHROME2", 16, generate_instance_uid=False)
    image.file_meta.TransferSyntaxUID = syntax
    private = image.private_block(0x0019, "BENCHMARK", create=True)
    for offset in range(70):  # a scanner's header has about 90 elements
        private.add_new(offset, "DS", offset)
    directory.mkdir(parents=True)
    for index, height in enumerate(np.linspace(*heights, slices)):
        stored = build_chest_slice(height, side, rng)
        image.SOPInstanceUID, image.InstanceNumber = uid.generate_uid(), index + 1
        image.ImagePositionPatient = [-180, -180, round(150 * height, 4)]
        image.PixelData = stored.tobytes()
        if syntax == uid.JPEGLosslessSV1:
            frame = imagecodecs.jpeg8_encode(stored.view(np.uint16), lossless=True, bitspersample=16)
            image.PixelData = encapsulate([bytes(frame)])
        image.save_as(directory / f"{index:04}.dcm", enforce_file_format=True)
    return directory


def run_crossmix(directories: Sequence[Path]) -> None:
    scans = [scan for directory in directories for scan in find_scans(directory).scans]
    assert sum(isinstance(result, PreparedScan) for _, result in prepare_scans(scans, PREPARATION)) == len(
        directories
    )


def run_simpleitk(directory: Path) -> Callable[[], PeerOutput]:
    """Do the timed work, and return a function that collects its output."""
    image = sitk.ReadImage(
        sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)), imageIO="GDCMImageIO"
    )
    image = sitk.Threshold(image, -1499, 32767, -1000)
    if sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection()) != "LPS":
        image = sitk.DICOMOrient(image, "LPS")

    def shrink_volume(steps_mm: Sequence[float]) -> sitk.Image:
        """Averaging whole voxels is SimpleITK's cheapest anti-aliasing."""
        factors = np.rint(np.divide(steps_mm, image.GetSpacing())).clip(1)
        return sitk.BinShrink(image, factors.astype(int).tolist())

    coarse = shrink_volume([3, 3, 3])
    spaces = sitk.ConnectedComponent(coarse < -400)
    inside = (
        sitk.RelabelComponent(
            spaces * sitk.Cast(spaces != spaces[0, 0, 0], spaces.GetPixelID()), MIN_LUNG_VOXELS
        )
        > 0
    )
    grown = sitk.SignedMaurerDistanceMap(inside, squaredDistance=False, useImageSpacing=True) < 30
    lungs = sitk.SignedMaurerDistanceMap(grown, squaredDistance=False, useImageSpacing=True) < -27
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.ComputePerimeterOff()
    shapes.Execute(inside)
    start, extent = np.reshape(shapes.GetBoundingBox(1), (2, 3))
    size = PREPARATION.shape[::-1]
    steps_mm = (extent * coarse.GetSpacing() / size).tolist()
    origin = coarse.TransformIndexToPhysicalPoint(start.tolist())
    grid, _ = (
        sitk.GetArrayFromImage(
            sitk.Resample(
                source, size, sitk.Transform(), sitk.sitkLinear, origin, steps_mm, image.GetDirection()
            )
        )
        for source in (shrink_volume(steps_mm), lungs * 255)
    )

    def collect_output() -> PeerOutput:
        first = np.add(image.TransformPhysicalPointToContinuousIndex(origin), 0.5)
        steps = np.divide(steps_mm, image.GetSpacing())
        box = np.transpose([first - steps / 2, first + steps * size - steps / 2] / np.array(image.GetSize()))
        lungs_ml = sitk.GetArrayViewFromImage(inside).sum() * np.prod(coarse.GetSpacing()) / 1000
        return PeerOutput(sitk.GetArrayFromImage(image), grid, box[::-1], lungs_ml)

    return collect_output


def run_monai(directory: Path) -> Callable[[], PeerOutput]:
    image = transforms.LoadImage("PydicomReader", ensure_channel_first=True)(directory)
    image = transforms.Orientation("LPS")(transforms.ThresholdIntensity(-1500, cval=-1000)(image))
    coarse_size = np.rint(np.multiply(image.shape[1:], image.pixdim.numpy()) / 3).astype(int).tolist()
    air = transforms.Resize(coarse_size, mode="area")(image).as_tensor() < -400
    components = ndimage.label(air[0].numpy())[0]
    is_lung = np.bincount(components.ravel()) >= MIN_LUNG_VOXELS
    is_lung[[0, *np.unique(components[:, [0, -1]])]] = False  # tissue, and air that reaches the front or back
    lungs = torch.from_numpy(is_lung[components][None]).float()
    corners = transforms.generate_spatial_bounding_box(lungs)
    start, end = (np.rint(np.divide(corner, coarse_size) * image.shape[1:]) for corner in corners)
    cropped = transforms.SpatialCrop(roi_start=start.tolist(), roi_end=end.tolist())(image)
    grid = transforms.Resize(PREPARATION.shape[::-1], mode="area")(cropped)
    transforms.Resize(PREPARATION.shape[::-1], mode="trilinear")(transforms.CropForeground()(lungs))
    box = np.transpose(np.array([start, end]) / image.shape[1:])[::-1]
    return lambda: PeerOutput(image[0].numpy().T, grid[0].numpy().T, box, float(lungs.sum()) * 0.027)


def check_agreement(directory: Path, peer_name: str, output: PeerOutput) -> None:
    """Require equal decoded voxels, a close resampling of the peer's box, and a similar lung volume."""
    volume = permute_axes(read_single_scan(directory))
    prepared = prepare_scan(volume, PREPARATION)
    lungs_ml = prepared.mask.sum() / 255 * abs(np.linalg.det(prepared.affine)) / 1000
    error_hu = np.abs(resample_volume(volume.hu, PREPARATION.shape, output.box) - output.grid).mean()
    is_equal = np.array_equal(volume.hu, output.hu)
    ratio = max(lungs_ml / output.lungs_ml, output.lungs_ml / lungs_ml)
    if not is_equal or error_hu > MAX_GRID_ERROR_HU or ratio > MAX_LUNG_VOLUME_RATIO:
        raise RuntimeError(
            f"{peer_name} disagrees on {directory}: equal voxels={is_equal}, grid error={error_hu:.0f} HU, "
            f"lungs={output.lungs_ml:.0f} ml against {lungs_ml:.0f} ml."
        )


@contextmanager
def limit_cores(count: int) -> Iterator[None]:
    allowed, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, sorted(allowed)[:count])
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(count)
    torch.set_num_threads(count)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
        torch.set_num_threads(threads)


def time_in_turn(functions: dict[str, Callable[[], object]], cores: int) -> dict[str, float]:
    """Return the median seconds of each function."""
    clock = time.process_time if cores == 1 else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in functions}
    with limit_cores(cores):
        for _ in range(REPEATS):
            for name, function in functions.items():
                start = clock()
                function()
                times[name].append(clock() - start)
    return {name: float(np.median(values)) for name, values in times.items()}


def compare_readers(directory: Path, cores: int) -> dict[str, float]:
    """Return the seconds a scan of each side. Each core reads the series once."""
    peers = {"simpleitk": run_simpleitk}
    # MONAI reads through pydicom, which has no JPEG Lossless decoder unless a plugin is installed.
    if get_decoder(dcmread(next(directory.iterdir())).file_meta.TransferSyntaxUID).is_available:
        peers["monai"] = run_monai

    def run_pool(run_peer: Callable[[Path], object]) -> None:
        with ThreadPoolExecutor(cores) as pool:
            list(pool.map(run_peer, [directory] * cores))

    with warnings.catch_warnings(action="ignore"):
        for name, run_peer in peers.items():
            check_agreement(directory, name, run_peer(directory)())
        functions: dict[str, Callable[[], object]] = {name: partial(run_pool, peers[name]) for name in peers}
        medians = time_in_turn(functions | {"crossmix": partial(run_crossmix, [directory] * cores)}, cores)
    ratio = min(medians[name] for name in peers) / medians["crossmix"]
    return {f"{name}_s": round(s / cores, 3) for name, s in medians.items()} | {"ratio": round(ratio, 2)}


def measure_selection_overhead(directory: Path, syntax: str) -> float:
    """Return the time that choosing by content adds, where the headers prefer the wrong one of two series."""
    study = {"PatientID": "patient", "StudyInstanceUID": uid.generate_uid()}
    write_series(directory / "chest", syntax, 61, **study)
    write_series(directory / "abdomen", syntax, 161, heights=(-3, -1 / 3), **study)
    index = DiscoveryIndex()
    assert [scan.name for scan in find_scans(directory, index).scans] == ["chest"]

    def run_study(profiles: dict[str, LungProfile]) -> None:
        list(prepare_scans(find_scans(directory, DiscoveryIndex(profiles=dict(profiles))).scans, PREPARATION))

    medians = time_in_turn({"with": partial(run_study, {}), "without": partial(run_study, index.profiles)}, 1)
    return round(medians["with"] / medians["without"] - 1, 3)


def run_benchmark(series: Sequence[Path] = (), core_counts: Sequence[int] = ()) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as root:
        directories = {directory.name: directory for directory in series} or {
            name: write_series(Path(root, name), syntax, 120) for name, syntax in SYNTAXES.items()
        }
        cases = {
            f"{name}, {cores} core{'s' * (cores > 1)}": compare_readers(directory, cores)
            for name, directory in directories.items()
            for cores in core_counts or sorted({1, get_worker_count()})
        }
        overheads = {
            name: measure_selection_overhead(Path(root, "studies", name), syntax)
            for name, syntax in ({} if series else SYNTAXES).items()
        }
    ratio = min(case["ratio"] for case in cases.values())
    return {"cases": cases, "ingest_vs_fastest": ratio, "selection_overhead": overheads}


OPEN_DATASET = """
import pathlib, re, sys
from crossmix_client.data.dataset import open_dataset
from crossmix_common.config.preprocessing import PreprocessingConfig
data, cache = map(pathlib.Path, sys.argv[1:3])
dataset = open_dataset(data, cache, PreprocessingConfig.model_validate_json(sys.argv[3]))
patient_count = len({record.patient for record in dataset.records})
print(patient_count, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def time_open_dataset(data: Path, scans: int, preparation: Any) -> dict[str, float]:
    """Return the CPU time and peak memory of a new process that opens a data directory, imports included."""
    command = [sys.executable, "-c", OPEN_DATASET, data, f"{data}.cache", preparation.model_dump_json()]
    start = os.times()
    records, peak_kib = map(int, subprocess.check_output(command).split())
    assert records == scans
    cpu_s = sum(os.times()[2:4]) - sum(start[2:4])  # of child processes
    return {"cpu_s": round(cpu_s, 2), "peak_mb": round(peak_kib * 1.024e-3)}


def measure_scale(counts: Sequence[int] = (1000, 10_000), slices: int = 12) -> dict[str, object]:
    """A series of 1,000 slices, then many small series."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_series(Path(temporary_directory, "long/class/patient"), uid.JPEGLosslessSV1, 1000)
        results: dict[str, object] = {
            "1,000 slices": time_open_dataset(Path(temporary_directory, "long"), 1, PREPARATION)
        }
        first = write_series(
            Path(temporary_directory, "patient0000000"), uid.ExplicitVRLittleEndian, slices, side=32
        )
        files = {path.name: path.read_bytes() for path in first.iterdir()}
        rng = np.random.default_rng(0)
        for count in counts:
            data = Path(temporary_directory, str(count))
            for patient in (f"patient{number:07}" for number in range(count)):
                (directory := data / "class" / patient).mkdir(parents=True)
                for name, height in zip(sorted(files), np.linspace(-1, 1, slices), strict=True):
                    pixels = build_chest_slice(height, 32, rng).tobytes()
                    header = files[name][: -len(pixels)].replace(first.name.encode(), patient.encode())
                    (directory / name).write_bytes(header + pixels)
            for run in ("first run", "restart"):
                results[f"{count:,} scans, {run}"] = time_open_dataset(
                    data, count, PreprocessingConfig(shape=(12, 32, 32), lung_mask=False)
                )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time reading and preparing DICOM against its peers.")
    parser.add_argument("--out", type=Path)
    parser.add_argument(
        "--series", type=Path, nargs="+", default=(), help="directories of one chest series each"
    )
    parser.add_argument("--cores", type=int, nargs="+", default=(), help="by default 1, and all")
    parser.add_argument("--scale", action="store_true", help="measure memory and restarting instead")
    arguments = parser.parse_args()
    text = json.dumps(
        measure_scale() if arguments.scale else run_benchmark(arguments.series, arguments.cores), indent=2
    )
    print(text)
    if arguments.out:
        arguments.out.write_text(text)
