"""The `[cohort]` table: which of a site's datasets a study uses, and its inclusion rules."""

import datetime
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from crossmix_common.core.schema import FrozenModel, Name, fold_case


def _format_date(value: Any) -> str:
    try:
        return datetime.date.fromisoformat(str(value).strip()).isoformat()
    except ValueError:
        raise ValueError(f"{value!r} is not a date. Write it as YYYY-MM-DD") from None


DatasetName = Annotated[Name, BeforeValidator(fold_case)]
IsoDate = Annotated[str, BeforeValidator(_format_date)]
Age = Annotated[int, Field(ge=0, le=130)]
Thickness = Annotated[float, Field(gt=0, le=50)]

RANGES = (("min_age", "max_age"), ("first_date", "last_date"), ("min_thickness_mm", "max_thickness_mm"))


class CohortConfig(FrozenModel):
    """Limits are inclusive. A rule also excludes the scans for which its attribute is unknown."""

    dataset: DatasetName | None = None
    """A name in each site's `datasets.toml`."""

    min_age: Age | None = None
    """In completed years."""

    max_age: Age | None = None
    first_date: IsoDate | None = None
    """Of the CT study."""

    last_date: IsoDate | None = None
    min_thickness_mm: Thickness | None = None
    max_thickness_mm: Thickness | None = None
    contrast: bool | None = None
    use_split_column: bool = True
    """Whether a label table's `split` column overrides `holdout` for the patients that it lists."""

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for low_key, high_key in RANGES:
            low, high = getattr(self, low_key), getattr(self, high_key)
            if low is not None and high is not None and low > high:
                raise ValueError(
                    f"{low_key}={low} exceeds {high_key}={high}, so no scan qualifies. Swap them"
                )
        return self
