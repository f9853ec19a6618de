from collections import defaultdict
from unittest.mock import Mock

import pytest

from crossmix_client.data.labels.table import Column, Row
from crossmix_client.data.pacs.client import PacsRequestError
from crossmix_client.data.pacs.search import find_studies


def find_patient_studies(keyword, values):
    studies = [defaultdict(str, {"PatientID": "P1", keyword: value}) for value in values]
    return find_studies(Mock(search_attributes=Mock(return_value=studies)), Row(2, {Column.PATIENT: "P1"}))


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("PatientBirthDate", ["19500101", "19600101"]),
        ("PatientSex", ["F", "M"]),
        ("NumberOfPatientRelatedStudies", ["3", "3"]),
    ],
)
def test_conflicting_or_incomplete_studies_are_refused(keyword, values):
    with pytest.raises(PacsRequestError, match=keyword):
        find_patient_studies(keyword, values)


@pytest.mark.parametrize(
    ("keyword", "values"), [("PatientBirthDate", ["19500101", ""]), ("PatientSex", ["F", "O"])]
)
def test_an_unknown_value_is_no_conflict(keyword, values):
    assert len(find_patient_studies(keyword, values)) == 2
