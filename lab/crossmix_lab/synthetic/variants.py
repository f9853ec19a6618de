"""Variants of the reference cohort, to show that a result does not rest on its one bias."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from crossmix_lab.synthetic import cohort
from crossmix_lab.synthetic.cohort import SITES, Rng, Site, Volume, X, Y, Z

Sites = dict[str, Site]


def build_reversed_sites() -> Sites:
    """COVID on the softest scanners, and the other classes on the sharpest."""
    donors = ("site3", "site6", "site1", "site2", "site1", "site2", "site1")
    return {
        name: replace(site, scanner=SITES[donor].scanner)
        for (name, site), donor in zip(SITES.items(), donors, strict=True)
    }


def build_three_sites() -> Sites:
    return {name: SITES[name] for name in ("site2", "site5", "site7")}


def build_fourteen_sites() -> Sites:
    """Each site halved, with a scanner a little softer in one half and a little sharper in the other."""
    return {
        f"{name}{half}": Site(
            site.label,
            site.scans // 2,
            replace(site.scanner, blur=site.scanner.blur * change, noise_hu=site.scanner.noise_hu / change),
        )
        for name, site in SITES.items()
        for half, change in (("a", 0.85), ("b", 1.15))
    }


def sample_rings(rng: Rng) -> Volume:
    return 30 * np.sin(np.hypot(X, Y) * rng.uniform(25, 35) + rng.uniform(0, 2 * np.pi))


def sample_streaks(rng: Rng) -> Volume:
    """Return streaks that radiate from the spine."""
    return 30 * np.sin(np.arctan2(Y - 0.45, X) * rng.integers(14, 22) + rng.uniform(0, 2 * np.pi))


def sample_cupping(rng: Rng) -> Volume:
    return rng.uniform(40, 80) * (X**2 + Y**2 - 0.3)


def sample_banding(rng: Rng) -> Volume:
    return 25 * np.sin(Z * rng.uniform(10, 16) + rng.uniform(0, 2 * np.pi))


def build_artefact_sites() -> Sites:
    """Effects that depend on position, which no filter of the spectrum reproduces. `external` has none."""
    effects = (sample_rings, sample_streaks, sample_cupping, None, sample_banding, sample_cupping, None)
    return {
        name: replace(site, scanner=replace(site.scanner, artefact=effect))
        for (name, site), effect in zip(SITES.items(), effects, strict=True)
    }


BIASED: dict[str, Callable[[], Sites]] = {
    "reference": lambda: SITES,
    "reversed": build_reversed_sites,
    "three-sites": build_three_sites,
    "fourteen-sites": build_fourteen_sites,
    "artefacts": build_artefact_sites,
}
VARIANTS = (*BIASED, "unbiased", "within-sites")


def write_variant(variant: str, output_directory: Path, seed: int) -> None:
    """Write one of `VARIANTS`.

    `unbiased` and `within-sites` have the reference's test sets, scanners and sizes, and every class at
    every site. In `unbiased` a site has one scanner. In `within-sites` each class keeps its own scanners.
    """
    if output_directory.exists():
        raise FileExistsError(f"{output_directory} exists. Give a new directory.")
    cohort.write_cohort(output_directory, BIASED[variant]() if variant in BIASED else SITES, seed)
    if variant in BIASED:
        return
    shutil.rmtree(output_directory / "sites")
    rng = np.random.default_rng([seed, 1])
    origins = [site for site in SITES.values() for _ in range(site.scans)]
    # Distributing the sorted labels evenly gives each site the same mix of classes.
    positions = sorted(((i + 0.5) / s.scans, name) for name, s in SITES.items() for i in range(s.scans))
    for origin, (_, name) in zip(origins, positions, strict=True):
        scanner = (SITES[name] if variant == "unbiased" else origin).scanner
        cohort.write_scans(output_directory / "sites" / name, rng, origin.label, [scanner])
