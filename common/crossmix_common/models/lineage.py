"""Which sites trained a stored model."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from crossmix_common.config.classes import Classes
from crossmix_common.config.reuse import Lineage, LineageSite
from crossmix_common.models.metadata import ModelMetadata


class _FormerSite(BaseModel):
    training: dict[str, int]
    rounds: dict[str, object]


class _FormerConfig(BaseModel):
    holdout: float


class _FormerReport(BaseModel):
    """The part of a `report.json` of version 1 that names the training sites."""

    classes: Classes
    sites: dict[str, _FormerSite]
    config: _FormerConfig


def read_lineage(directory: Path, metadata: ModelMetadata) -> Lineage:
    """Return the lineage of the model in `directory`, or an empty one if it is unknown.

    Before `model.json` version 3, only the report beside the model directory named the sites.
    """
    if metadata.provenance:
        return metadata.provenance.lineage
    try:
        report = _FormerReport.model_validate_json((directory.resolve().parent / "report.json").read_bytes())
    except (FileNotFoundError, ValidationError):
        return ()
    if report.classes != metadata.classes:
        return ()
    return tuple(
        LineageSite(name=name, holdout=report.config.holdout)
        for name, site in report.sites.items()
        if site.training or site.rounds
    )
