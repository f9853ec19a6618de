"""The interface that the DICOMweb and DIMSE clients share."""

import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal, Protocol

from crossmix_common.core.errors import CrossmixError

STUDY_UID, SERIES_UID, INSTANCE_UID = "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"
MAX_RESULTS = 100_000
TIMEOUT_S = 60
UID_PATTERN = re.compile(r"[0-9][0-9A-Za-z.-]{0,127}")
"""Looser than the standard, as archives are, yet safe in a URL and as a file name."""

QueryLevel = Literal["STUDY", "SERIES"]
Attributes = dict[str, str]
"""One search result, by DICOM keyword. An attribute that the PACS omits is empty."""

InstanceWriter = Callable[[str, bytes], None]
"""Stores a DICOM file, given its SOPInstanceUID and content. It may be called from any thread."""


class PacsRequestError(CrossmixError):
    """One request failed, and others may still succeed."""


@dataclass(frozen=True)
class RemoteSeries:
    study_uid: str
    series_uid: str
    instance_count: int | None
    """NumberOfSeriesRelatedInstances, if the PACS reports it."""


class PacsClient(Protocol):
    def search_attributes(
        self, level: QueryLevel, filters: Mapping[str, str], keywords: Sequence[str]
    ) -> list[Attributes]:
        """Return the attributes named in `filters` and `keywords`, for each match of `filters`."""

    def retrieve_series(self, series: RemoteSeries, stored_uids: Set[str], write: InstanceWriter) -> None:
        """Call `write` for each instance of `series` that is not in `stored_uids`."""

    def close(self) -> None: ...


def validate_results(results: Sequence[Attributes]) -> None:
    """Raise `PacsRequestError` for too many results, or for a UID that cannot be a file name."""
    if len(results) > MAX_RESULTS:
        raise PacsRequestError(f"The PACS finds over {MAX_RESULTS:,} results. List the study_uid instead.")
    for result in results:
        for keyword, value in result.items():
            if keyword.endswith("UID") and not UID_PATTERN.fullmatch(value):
                raise PacsRequestError(f"The PACS sent a result without a valid {keyword}.")
