import itertools
import shutil
import zipfile

import pytest
from pydicom import uid

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.io.archives import read_file_size
from crossmix_client.data.labels.assignment import label_scans
from support.ct_exports import error_hu, make_series, read_only_scan, save_enhanced, save_nifti, save_series


def label_directory(data):
    result = label_scans(data, find_scans(data).scans)
    labels = {item.scan.name: item.label for item in result.labelled}
    return labels | {rejection.name: rejection.reason for _, rejection in result.refused}


def zip_directory(directory, archive_path):
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    shutil.make_archive(archive_path.with_suffix(""), "zip", directory)
    return archive_path


def test_directories_that_link_to_each_other_give_each_scan_once(tmp_path):
    directories = [f"{label}/p{number}" for label in "ab" for number in range(6)]
    for directory in directories:
        save_nifti(tmp_path / directory / "ct.nii")
    for first, second in [*itertools.permutations(directories, 2), ("a", "b"), ("b", "a"), ("a", "..")]:
        (tmp_path / first / f"to-{second.replace('/', '-')}").symlink_to(tmp_path / second)
    assert label_directory(tmp_path) == {f"{directory}/ct.nii": directory[0] for directory in directories}


def test_a_link_files_a_scan_under_a_class_or_a_table_row(tmp_path):
    data = tmp_path / "data"
    save_nifti(tmp_path / "store/p1/ct.nii")
    (data / "a").mkdir(parents=True)
    (data / "a/p1").symlink_to(tmp_path / "store/p1")
    assert label_directory(data) == {"a/p1/ct.nii": "a"}
    (data / "b").mkdir()
    (data / "b/p9").symlink_to(tmp_path / "store/p1")
    assert label_directory(data) == {"a/p1/ct.nii": "conflicting_labels"}
    (data / "labels.csv").write_text("scan,label\nb/p9,c")
    assert label_directory(data) == {"a/p1/ct.nii": "c"}


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLosslessSV1])
@pytest.mark.parametrize("is_enhanced", [False, True])
def test_a_zip_export_is_read_in_place(tmp_path, syntax, is_enhanced):
    (save_enhanced if is_enhanced else save_series)(make_series(), tmp_path / "export/DICOM/1", syntax)
    archive_path = zip_directory(tmp_path / "export", tmp_path / "data/a/p1.zip")
    volume = read_only_scan(archive_path)
    assert len(volume.hu) == 8 and error_hu(volume) < 0.51
    assert label_directory(tmp_path / "data") == {"a/p1.zip/DICOM/1": "a"}
    (tmp_path / "data/labels.csv").write_text("scan,label\np1,b")
    assert label_directory(tmp_path / "data") == {"a/p1.zip/DICOM/1": "b"}


def test_an_archive_beside_its_unpacked_files_changes_nothing(tmp_path):
    save_series(make_series(), tmp_path / "a/p1")
    expected = find_scans(tmp_path)
    zip_directory(tmp_path / "a", tmp_path / "export.zip")
    assert find_scans(tmp_path) == expected


def test_an_archive_is_no_class_and_odd_members_stay_inside_it(tmp_path):
    content = save_nifti(tmp_path / "ct.nii.gz").read_bytes()
    (tmp_path / "data").mkdir()
    with zipfile.ZipFile(tmp_path / "data/Smith.zip", "w") as archive:
        for name in ("../x\\ct.nii.gz", "__MACOSX/ct.nii.gz", "inner.zip"):
            archive.writestr(name, content)
    assert label_directory(tmp_path / "data") == {"Smith.zip/x/ct.nii.gz": "no_label"}
    assert read_file_size(tmp_path / "data/Smith.zip/x/ct.nii.gz") == len(content)
    assert read_only_scan(tmp_path / "data").hu.shape == (8, 9, 10)
    assert [rejection.name for rejection in find_scans(tmp_path / "data").refused] == ["Smith.zip/inner.zip"]
