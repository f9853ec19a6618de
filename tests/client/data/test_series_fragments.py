import pytest

from crossmix_client.data.discovery import find_scans
from support.ct_exports import error_hu, make_series, read_only_scan, save, save_series

CHANGES = {
    "every slice": lambda index: index,
    "halfway": lambda index: index // 4,
    "one slice": lambda index: int(index == 3),
}


def save_changing_series(directory, keywords, get_number, *, is_nested=False):
    for index, image in enumerate(make_series()):
        image.update(dict.fromkeys(keywords, f"1.2.{get_number(index)}"))
        save(image, directory / "p1" / (f"{index}/image" if is_nested else str(index)))


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("keywords", [["SeriesInstanceUID"], ["StudyInstanceUID", "SeriesInstanceUID"]])
def test_changing_uids_give_one_whole_scan(tmp_path, keywords, change, is_nested):
    save_changing_series(tmp_path, keywords, CHANGES[change], is_nested=is_nested)
    volume = read_only_scan(tmp_path)
    assert len(volume.hu) == 8 and error_hu(volume) < 0.51 and not find_scans(tmp_path).refused


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("keywords", [["PatientID"], ["PatientID", "StudyInstanceUID", "SeriesInstanceUID"]])
def test_a_changing_patient_id_is_refused_once(tmp_path, keywords, change):
    save_changing_series(tmp_path, keywords, CHANGES[change])
    found = find_scans(tmp_path)
    (rejection,) = found.refused
    assert not found.scans and rejection.name == "p1" and "PatientID changes" in rejection.message


@pytest.mark.parametrize("heights_mm", [range(0, 16, 2), range(1, 17, 2), range(8, 24, 2), range(30, 46, 2)])
def test_two_visits_in_one_directory_stay_apart(tmp_path, heights_mm):
    save_series(make_series() + make_series(heights_mm), tmp_path)
    assert [scan.series.position_count for scan in find_scans(tmp_path).scans] == [8, 8]


def test_two_long_visits_a_short_distance_apart_are_not_joined(tmp_path):
    save_series(make_series(range(25)) + make_series(range(28, 53)), tmp_path)
    assert [scan.series.position_count for scan in find_scans(tmp_path).scans] == [25, 25]
