"""A cohort's training sites and test sets, prepared once for all runs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from crossmix_client.data.dataset import Dataset, open_dataset
from crossmix_client.data.directories import list_subdirectories
from crossmix_client.data.io.archives import open_file
from crossmix_client.inference.csv import write_csv
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically


@dataclass(frozen=True)
class CohortDatasets:
    """Each directory has a cache of its own under `cache`, which a simulated site can reuse."""

    sites: Path
    tests: tuple[Path, ...]
    cache: Path

    @classmethod
    def from_directory(cls, cohort: Path, cache: Path) -> "CohortDatasets":
        tests = tuple(directory for directory in list_subdirectories(cohort) if directory.name != "sites")
        if not ((cohort / "sites").is_dir() and tests and list_subdirectories(cohort / "sites")):
            raise CrossmixError(
                f"{cohort} is not a cohort. Lay it out as {cohort}/sites/<site>/<class>/<scan>, "
                f"with one or more test sets beside that, as {cohort}/<test>/<class>/<scan>."
            )
        return cls(cohort / "sites", tests, cache)

    @property
    def site_names(self) -> list[str]:
        return [directory.name for directory in list_subdirectories(self.sites)]

    def get_site_cache(self, site: str) -> Path:
        return self.cache / self.sites.name / site

    def open_training_sets(self, preparation: PreprocessingConfig) -> dict[str, Dataset]:
        return {
            site.name: open_dataset(site, self.get_site_cache(site.name), preparation)
            for site in list_subdirectories(self.sites)
        }

    def open_test_sets(self, preparation: PreprocessingConfig) -> dict[str, Dataset]:
        return {test.name: open_dataset(test, self.cache / "tests", preparation) for test in self.tests}

    def select_sites(
        self, count: int, min_site_count: int, preparation: PreprocessingConfig
    ) -> "CohortDatasets":
        """Return a cohort of symbolic links to the scans of `count` sites.

        Each class has as many scans as the first `min_site_count` sites hold, so only the number of sites
        varies, as in Table IX of Li et al. 2022.
        """
        datasets = self.open_training_sets(preparation)
        label_counts = {
            site: Counter(record.label for record in data.records) for site, data in datasets.items()
        }
        order = _order_sites(label_counts)
        totals = sum((label_counts[site] for site in order[:min_site_count]), Counter[str]())
        if count > len(order) or min_site_count < 1 or totals.keys() != set().union(*label_counts.values()):
            raise CrossmixError(
                f"sites={count if count > len(order) else min_site_count} is not possible: the cohort has "
                f"{len(order)} sites, and those selected must hold every class. Sweep other values."
            )
        directory = self.cache / "links" / f"sites-{count}-like-{min_site_count}"
        for site, indices in _distribute_scans(
            {site: datasets[site] for site in order[:count]}, totals
        ).items():
            _link_scans(datasets[site], indices, self.sites / site, directory / site)
        return CohortDatasets(directory, self.tests, self.cache)


def _order_sites(label_counts: Mapping[str, Counter[str]]) -> list[str]:
    by_class = defaultdict(list)
    for site in sorted(label_counts, key=lambda site: -label_counts[site].total()):
        by_class[label_counts[site].most_common(1)[0][0]].append(site)
    return [site for row in itertools.zip_longest(*by_class.values()) for site in row if site]


def _distribute_scans(datasets: Mapping[str, Dataset], totals: Counter[str]) -> dict[str, list[int]]:
    """Select each class's total from its sites in round-robin order."""
    selected = defaultdict(list)
    for label, total in totals.items():
        scans = [
            [(site, index) for index, record in enumerate(data.records) if record.label == label]
            for site, data in datasets.items()
        ]
        interleaved = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*scans)))
        for site, index in itertools.islice(interleaved, total):
            selected[site].append(index)
    return selected


def _link_scans(dataset: Dataset, indices: list[int], source: Path, directory: Path) -> None:
    rows = [("scan", "patient", "label")]
    for number, index in enumerate(indices):
        record, scan = dataset.records[index], dataset.scans[index]
        for file in scan.files:
            link = directory / f"scan{number}" / file.relative_to(source)
            if not file.exists():  # a member of an archive cannot be linked
                with open_file(file) as member:
                    write_atomically(link, member.read(), mode=0o600)
            elif not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.resolve())
        rows.append((f"scan{number}/{scan.relative_path}".rstrip("/"), record.patient, record.label))
    write_csv(directory / "labels.csv", rows)
