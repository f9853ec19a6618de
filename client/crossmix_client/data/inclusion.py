"""Applying a study's inclusion rules to a scan."""

from crossmix_client.data.metadata import ScanMetadata
from crossmix_common.config.cohort import RANGES, CohortConfig


def find_failed_rule(metadata: ScanMetadata, cohort: CohortConfig) -> str | None:
    """Describe the first rule that excludes the scan, in words that hold none of its values."""
    values = {
        "age": None if metadata.age_years is None else int(metadata.age_years),
        "study date": metadata.study_date and metadata.study_date.isoformat(),
        "thickness": metadata.thickness_mm,
        "contrast": metadata.contrast,
    }
    for (name, value), keys in zip(values.items(), (*RANGES, ("contrast", "contrast")), strict=True):
        for key, is_lower_limit in zip(keys, (True, False), strict=True):
            if (limit := getattr(cohort, key)) is None:
                continue
            rule = f"cohort.{key}={str(limit).lower()}"
            if value is None:
                return f"{rule} ({name} unknown)"
            if value < limit if is_lower_limit else value > limit:
                return rule
    return None
