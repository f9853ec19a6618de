"""Resolving a row of a study list to the CT series of exactly one patient."""

from collections.abc import Sequence

from crossmix_client.data.labels.table import Column, Row
from crossmix_client.data.pacs.client import (
    SERIES_UID,
    STUDY_UID,
    Attributes,
    PacsClient,
    PacsRequestError,
    RemoteSeries,
)

SEARCH_KEYWORDS = {
    Column.SERIES: SERIES_UID,
    Column.STUDY: STUDY_UID,
    Column.ACCESSION: "AccessionNumber",
    Column.PATIENT: "PatientID",
}
"""From the most specific column to the least."""

IDENTITY_KEYWORDS = ("PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex")
STUDY_COUNT = "NumberOfPatientRelatedStudies"
SERIES_COUNT = "NumberOfStudyRelatedSeries"
INSTANCE_COUNT = "NumberOfSeriesRelatedInstances"
WILDCARDS = frozenset("*?\\")


def find_studies(pacs: PacsClient, row: Row) -> list[Attributes]:
    """Return the studies that `row` identifies, or raise `PacsRequestError` if it is ambiguous."""
    column = next((column for column in SEARCH_KEYWORDS if column in row.cells), None)
    if column is None:
        raise PacsRequestError(f"It names no study. Fill in one of: {', '.join(SEARCH_KEYWORDS)}.")
    keyword, value = SEARCH_KEYWORDS[column], row.cells[column]
    if WILDCARDS.intersection(value):
        raise PacsRequestError(f"A PACS would take '{value}' as a pattern. Write it out in full.")
    queries = [(keyword, value)]
    if column is Column.SERIES:
        # A PACS without relational queries finds a series only within its study.
        parent = {STUDY_UID: row.cells[Column.STUDY]} if Column.STUDY in row.cells else {}
        matches = pacs.search_attributes("SERIES", {**parent, keyword: value}, [] if parent else [STUDY_UID])
        queries = [(STUDY_UID, match[STUDY_UID]) for match in matches if match[keyword] == value]
    studies = [
        study
        for key, expected in queries
        for study in pacs.search_attributes(
            "STUDY", {key: expected}, [*IDENTITY_KEYWORDS, STUDY_COUNT, SERIES_COUNT]
        )
        if study[key] == expected  # a PACS may match loosely, which would fetch another patient
    ]
    if not studies:
        raise PacsRequestError(f"The PACS has no {keyword} '{value}'. Check it, and any leading zeros.")
    if conflict := _find_identity_conflict(studies):
        raise PacsRequestError(
            f"Several patients have {keyword} '{value}': their {conflict} differs. "
            "List the study_uid instead."
        )
    if column is Column.PATIENT:
        _require_complete_results(studies, studies[0], STUDY_COUNT)
    return studies


def find_ct_series(pacs: PacsClient, study: Attributes, series_uid: str | None) -> list[RemoteSeries]:
    """Return the CT series of a result of `find_studies`: all of them, or only `series_uid`."""
    filters = {STUDY_UID: study[STUDY_UID]} | ({SERIES_UID: series_uid} if series_uid else {})
    results = pacs.search_attributes("SERIES", filters, ["Modality", INSTANCE_COUNT])
    if not series_uid:
        _require_complete_results(results, study, SERIES_COUNT)
    return [
        RemoteSeries(study[STUDY_UID], result[SERIES_UID], _parse_count(result[INSTANCE_COUNT]))
        for result in results
        if result["Modality"] == "CT"
        and result[STUDY_UID] == study[STUDY_UID]
        and series_uid in (None, result[SERIES_UID])
    ]


def _find_identity_conflict(studies: Sequence[Attributes]) -> str | None:
    """Return the keyword of an attribute that shows, or leaves open, that the patients differ."""
    values = {keyword: {study[keyword] for study in studies} for keyword in IDENTITY_KEYWORDS}
    # An empty issuer conflicts with a named one. Equal birth dates prove nothing: a PACS that merges
    # patients by PatientID reports the first one's for all.
    values["PatientBirthDate"].discard("")
    values["PatientSex"] &= {"F", "M"}
    return next((keyword for keyword, distinct in values.items() if len(distinct) > 1), None)


def _require_complete_results(results: Sequence[Attributes], parent: Attributes, count_keyword: str) -> None:
    if len(results) < (_parse_count(parent[count_keyword]) or 0):
        raise PacsRequestError(
            f"The PACS lists {len(results):,} results where {count_keyword}={parent[count_keyword]}. "
            "Raise its limit on search results, or list each series_uid."
        )


def _parse_count(text: str) -> int | None:
    """Some archives report 0 for a count that they do not keep."""
    return (int(text) or None) if text.isdecimal() else None
