import datetime

import pytest

from crossmix_client.data.dataset import build_dataset
from crossmix_client.data.metadata import ScanMetadata, parse_age
from crossmix_common.config.preprocessing import PreprocessingConfig
from support.ct_exports import make_series, save_nifti, save_series


@pytest.mark.parametrize(
    ("text", "years"),
    [("063Y", 63), ("018M", 1.5), ("63,5", 63.5), ("90+", 90), ("7 years", 7), ("1961", None)],
)
def test_ages_are_parsed_into_years(text, years):
    assert parse_age(text) == years


def test_the_table_overrides_the_header_and_ambiguous_dates_are_reported(tmp_path):
    header = {"PatientBirthDate": "19700301", "StudyDate": "20200301", "PatientSex": "M"}
    scanner = {
        "Manufacturer": "GE MEDICAL SYSTEMS",
        "ConvolutionKernel": "LUNG",
        "ContrastBolusAgent": "Iodine",
    }
    save_series(make_series(**header, **scanner), tmp_path / "data/a")
    save_nifti(tmp_path / "data/b.nii")
    table = "scan;label;Age (years);Gender;Study date;Contrast\na;x;;f;;\nb;x;41;?;01/02/2021;No"
    (tmp_path / "data/labels.csv").write_text(table)
    preparation = PreprocessingConfig(shape=(8, 8, 8), lung_mask=False)
    dataset = build_dataset(tmp_path / "data", tmp_path / "cache", preparation)
    assert [record.metadata for record in dataset.records] == [
        ScanMetadata(50, "female", datetime.date(2020, 3, 1), "GE", "LUNG", 5, True),
        ScanMetadata(age_years=41, thickness_mm=3, contrast=False),
    ]
    assert dataset.warnings == [
        "labels.csv: study_date is ignored in 1 row ('01/02/2021' in row 3). Write it as YYYY-MM-DD."
    ]
