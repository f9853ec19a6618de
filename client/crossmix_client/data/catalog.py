"""The named datasets that a site serves from one data directory."""

from pathlib import Path

from crossmix_common.config.cohort import DatasetName
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.schema import FrozenModel, read_toml

CATALOG_FILE = "datasets.toml"


class UnknownDatasetError(CrossmixError):
    """The site does not serve the dataset that was asked for."""


class CatalogFile(FrozenModel):
    default: DatasetName | None = None
    """For a study that names no dataset."""

    datasets: dict[DatasetName, str]
    """The directory of each: absolute, or relative to the file."""


def find_dataset_directory(data: Path, name: str | None) -> Path:
    """Return the directory of dataset `name`. A name is only ever looked up, and never used as a path.

    Args:
        data: The site's data directory. Without a catalog it is the only dataset, which has no name.
        name: The study's `cohort.dataset`.
    """
    if not (path := data / CATALOG_FILE).exists():
        if name is None:
            return data
        raise UnknownDatasetError(
            f"Dataset {name!r} was asked for, and {data} has no {CATALOG_FILE}. "
            f'Create it with a [datasets] table, and a line such as {name} = "directory".'
        )
    catalog = CatalogFile.validate_input(read_toml(path), path)
    names = ", ".join(catalog.datasets) or "none"
    if (name := name or catalog.default) is None:
        raise UnknownDatasetError(
            f"{path} lists the datasets {names}, and none was chosen. Set cohort.dataset in the study or "
            "default in that file, or give one dataset's directory."
        )
    if name not in catalog.datasets:
        raise UnknownDatasetError(
            f"{path} has no dataset {name!r}. It lists: {names}. Add it, or correct the name."
        )
    return data / catalog.datasets[name]
