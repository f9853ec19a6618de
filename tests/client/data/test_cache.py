import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from crossmix_client.data import cache as cache_module
from crossmix_client.data import dataset as dataset_module
from crossmix_client.data import directories
from crossmix_client.data.cache import purge_patient
from crossmix_client.data.dataset import open_dataset
from crossmix_client.data.preprocessing import pipeline
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.rejections import RejectionReason
from support.ct_exports import make_series, read_only_scan, save_nifti, save_series

SMALL = PreprocessingConfig(shape=(8, 9, 10), lung_mask=False)


@pytest.fixture
def data(tmp_path):
    for seed in range(3):
        save_nifti(tmp_path / f"data/covid/{seed}.nii.gz", seed)
    for step_mm in (1, 2):
        save_series(make_series([0, step_mm], PatientID="Secret-1"), tmp_path / f"data/normal/visit{step_mm}")
    save_series(make_series([0, 2, 4, 20], PatientID="gappy"), tmp_path / "data/normal/gap")
    return tmp_path / "data"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    """The scans whose pixels are read, and the files whose headers are."""
    seen = []
    for module, name in ((dataset_module, "read_volume"), (directories, "read_slices")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda source, real=real: seen.append(source.name) or real(source))
    return seen


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file()).lower()


def test_reads_what_was_prepared_and_a_bad_scan_stops_nothing(data, cache):
    before = sorted(data.rglob("*"))
    dataset = open_dataset(data, cache, SMALL)
    assert [record.label for record in dataset.records] == ["covid"] * 3 + ["normal"] * 2
    assert [(rejection.name, rejection.reason) for rejection in dataset.refused] == [
        ("normal/gap", RejectionReason.GAP)
    ]
    hu, mask = dataset.read([4, 1])
    for row, name in enumerate(["normal/visit2", "covid/1.nii.gz"]):
        assert np.array_equal(hu[row], pipeline.prepare_scan(read_only_scan(data / name), SMALL).hu)
    assert (mask == 255).all() and sorted(data.rglob("*")) == before


def test_a_restart_reads_only_what_changed(data, cache, reads):
    first = open_dataset(data, cache, SMALL)
    reads.clear()
    again = open_dataset(data, cache, SMALL)
    assert (reads, again.digest, again.refused, again.scans) == ([], first.digest, first.refused, first.scans)
    os.utime(data / "covid/0.nii.gz", (1, 1))
    assert open_dataset(data, cache, SMALL).digest == first.digest
    save_nifti(data / "covid/1.nii.gz", seed=9)
    assert open_dataset(data, cache, SMALL).digest != first.digest
    assert reads == ["covid/0.nii.gz", "covid/1.nii.gz"]


def test_an_interrupted_run_resumes(data, cache, reads, monkeypatch):
    written, write = [], cache_module.CacheEntry.write

    def write_until_interrupted(entry, *result):
        if len(written) == 2:
            raise KeyboardInterrupt
        written.append(entry)
        return write(entry, *result)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cache_module.CacheEntry, "write", write_until_interrupted)
        open_dataset(data, cache, SMALL)
    reads.clear()
    assert len(open_dataset(data, cache, SMALL).records) == 5
    assert len(reads) == 4


def test_a_damaged_or_older_cache_is_rebuilt(data, cache):
    digest = open_dataset(data, cache, SMALL).digest
    shutil.copytree(cache / "v2", cache / "v0")
    for path in cache.glob("v2/*/*"):
        path.write_bytes(path.read_bytes()[:30])
    dataset = open_dataset(data, cache, SMALL)
    assert dataset.digest == digest and "Export the whole series" in dataset.refused[0].message
    assert not (cache / "v0").exists()


def test_a_forgotten_patient_leaves_no_trace(data, cache):
    running = open_dataset(data, cache, SMALL)
    open_dataset(data, cache, SMALL.model_copy(update={"shape": (8, 8, 8)}))
    voxels = running.read([3])[0].tobytes().lower()
    assert voxels in read_all_bytes(cache) and b"secret-1" in read_all_bytes(cache)
    assert (
        purge_patient(cache, "nobody"),
        purge_patient(cache, " SECRET-1"),
        purge_patient(cache, "Secret-1"),
    ) == (0, 2, 0)
    assert voxels not in read_all_bytes(cache) and b"secret-1" not in read_all_bytes(cache)
    with pytest.raises(CrossmixError, match="removed while in use"):
        running.read([3])
    dataset = open_dataset(data, cache, SMALL, forgotten=["secret-1", "covid/0.nii.gz"])
    assert [record.name for record in dataset.records] == ["covid/1.nii.gz", "covid/2.nii.gz"]
    assert dataset.forgotten == 3 and b"secret-1" not in read_all_bytes(cache)


def test_a_deleted_scan_leaves_the_cache(data, cache):
    voxels = open_dataset(data, cache, SMALL).read([0])[0].tobytes().lower()
    (data / "covid/0.nii.gz").unlink()
    open_dataset(data, cache, SMALL)
    assert voxels not in read_all_bytes(cache)


def test_odd_file_names_copies_and_broken_links(data, cache):
    shutil.copy(data / "covid/0.nii.gz", data / "covid" / os.fsdecode(b"M\xfcller.NII.GZ"))
    (data / "covid/gone.nii").symlink_to(data / "nowhere")
    for _ in range(2):
        dataset = open_dataset(data, cache, SMALL)
        assert dataset.warnings == [
            "covid/M\\xfcller.NII.GZ is the same image as covid/0.nii.gz. Remove one of them."
        ]
        assert dataset.refused[0].name == "covid/gone.nii"


def test_threads_may_share_a_cache_or_not(data, cache):
    with ThreadPoolExecutor(4) as pool:
        digests = set(pool.map(lambda n: open_dataset(data, cache / str(n % 2), SMALL).digest, range(4)))
    assert len(digests) == 1


def test_nothing_usable_says_why(data, cache):
    with pytest.raises(CrossmixError, match="No lungs were found"):
        open_dataset(data, cache, PreprocessingConfig())
