import datetime

import pytest

from crossmix_client.data.inclusion import find_failed_rule
from crossmix_client.data.metadata import ScanMetadata
from crossmix_common.config.cohort import CohortConfig
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError

SCAN = ScanMetadata(age_years=65.9, study_date=datetime.date(2020, 3, 1), thickness_mm=1.25, contrast=False)


@pytest.mark.parametrize(
    ("key", "including", "excluding"),
    [
        ("min_age", 65, 66),
        ("max_age", 65, 64),
        ("first_date", "2020-03-01", "2020-03-02"),
        ("last_date", datetime.date(2020, 3, 1), "2020-02-29"),
        ("min_thickness_mm", 1.25, 1.5),
        ("max_thickness_mm", 1.25, 1.0),
        ("contrast", False, True),
    ],
)
def test_limits_are_inclusive_and_unknown_values_are_excluded(key, including, excluding):
    assert find_failed_rule(SCAN, CohortConfig(**{key: including})) is None
    assert (
        find_failed_rule(SCAN, CohortConfig(**{key: excluding})) == f"cohort.{key}={str(excluding).lower()}"
    )
    assert find_failed_rule(ScanMetadata(), CohortConfig(**{key: including})).endswith("unknown)")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("min_age = 70\nmax_age = 18", "min_age=70 exceeds max_age=18"),
        ('first_date = "01/02/2020"', "YYYY-MM-DD"),
        ("min_ages = 18", "Did you mean 'cohort.min_age'"),
    ],
)
def test_a_wrong_rule_names_the_cause(tmp_path, lines, cause):
    (tmp_path / "study.toml").write_text(f"[cohort]\n{lines}")
    with pytest.raises(CrossmixError, match=cause):
        StudyConfig.from_preset(tmp_path / "study.toml")
