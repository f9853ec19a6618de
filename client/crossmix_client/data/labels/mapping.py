"""A site's own mapping from its labels to classes, and from its table's headings to columns."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from crossmix_common.config.labels import LABEL_MAP_FILE, LabelMap
from crossmix_common.core.schema import FrozenModel, fold_case, read_toml


class LabelMapFile(FrozenModel):
    labels: LabelMap = ()
    columns: dict[Annotated[str, BeforeValidator(fold_case)], str] = Field(default_factory=dict)
    """The heading of each column. An empty heading leaves the column unused."""


def read_label_map(data: Path) -> dict[str, str]:
    """Return the class of each mapped label in the data directory. An empty class excludes the label."""
    return dict(read_map_file(data).labels)


def read_map_file(data: Path) -> LabelMapFile:
    path = data / LABEL_MAP_FILE
    return LabelMapFile.validate_input(read_toml(path) if path.exists() else {}, path)
