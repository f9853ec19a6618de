"""Measure the methods on a cohort: forms of mixing, partners' size, and what AdaSIN does to lesions.

    python benchmarks/methods.py mixing COHORT OUT [--config study.toml]
    python benchmarks/methods.py partners COHORT OUT [--config study.toml]
    python benchmarks/methods.py lesions COHORT OUT [--config study.toml]

`lesions` needs a synthetic cohort, and trains the GAN form. Each resumes when given the same OUT.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import ndimage

from crossmix_client.data.dataset import Dataset, open_dataset
from crossmix_client.methods import registry
from crossmix_client.methods.adasin import Adasin
from crossmix_client.methods.adasin_networks import to_slices
from crossmix_common.config.study import StudyConfig
from crossmix_common.models.adasin.sizes import get_autoencoder_rounds
from crossmix_common.models.inputs import WINDOWS_HU, ScanBatch, build_network_input
from crossmix_lab.comparison.experiments import Experiment, build_experiment
from crossmix_lab.comparison.runner import run_comparison
from crossmix_lab.simulation.runner import simulate

GENTLE = {"mini.depth": 2, "mini.stretch": False, "mini.own_share": 0.75}

LESIONS_HU = {"faint": 200, "dense": 600}
LESION_RADIUS = 0.06
"""Of each side of the grid."""

LOW_HU, HIGH_HU = WINDOWS_HU[0]
PROBED_SCANS = 40


def build_mixing_experiments(study: StudyConfig) -> list[Experiment]:
    return [
        *(
            build_experiment(study, method)
            for method in ("plain", "pooled-mini", "mini", "restyle", "restyle-mini")
        ),
        *(build_experiment(study, method, GENTLE) for method in ("mini", "restyle-mini")),
    ]


def build_partner_experiments(study: StudyConfig) -> list[Experiment]:
    """From what a policy allows by default to single whole scans."""
    full_shape, default_shape = list(study.preparation.shape), list(study.partners.shape)
    sizes = [
        (10, [side // 2 for side in default_shape]),
        (10, default_shape),
        (10, full_shape),
        (1, default_shape),
        (1, full_shape),
    ]
    changes = ({"partners.group": group, "partners.shape": shape} for group, shape in sizes)
    return [
        build_experiment(study, "plain"),
        *(build_experiment(study, "mini", change) for change in changes),
    ]


def train_adasin(cohort: Path, output_directory: Path, study: StudyConfig) -> tuple[Adasin, list[str]]:
    """Return a site's transform of the classifier stage, and the names of its donors."""
    built, build = [], registry.build_transform

    def record_call(study, cohort, peers, stage):
        built.append(
            (build(study, cohort, peers, stage), [site for site, arrays in peers.payloads.items() if arrays])
        )
        return built[-1][0]

    changes = {"adasin.rounds": get_autoencoder_rounds(study), "training.rounds": 1}
    with mock.patch.object(registry, "build_transform", record_call):
        simulate(cohort / "sites", output_directory / "run", build_experiment(study, "adasin", changes).study)
    return built[-1]


def load_scan(dataset: Dataset, index: int) -> ScanBatch:
    hu, mask = map(torch.from_numpy, dataset.read([index]))
    return ScanBatch(hu.float(), mask, torch.zeros(1, 1))


def render_hu(scan: ScanBatch, method: Adasin | None = None, donor: int = 0) -> np.ndarray:
    """The scan in the first window, as it is or generated towards a donor."""
    inputs = build_network_input(scan.hu, scan.mask)
    if method:
        (slices,) = to_slices(inputs, scan)
        clusters = method.networks.compute_distances(slices).argmin(1)
        inputs = method.generate_scan(slices, method.donors.coefficients[donor, clusters])[None]
    return LOW_HU + (HIGH_HU - LOW_HU) * inputs[0, 0].numpy()


def erode_lung_mask(scan: ScanBatch) -> np.ndarray:
    return ndimage.binary_erosion(scan.mask[0].numpy() == 255)


def add_lesion(scan: ScanBatch, added_hu: float, rng: np.random.Generator) -> ScanBatch:
    lung = erode_lung_mask(scan)
    offsets = (np.indices(lung.shape).T - rng.choice(np.argwhere(lung))) / lung.shape
    inside = (np.linalg.norm(offsets, axis=-1).T < LESION_RADIUS).astype(np.float32)
    return replace(scan, hu=scan.hu + added_hu * torch.from_numpy(ndimage.gaussian_filter(inside, 0.7)))


def compute_roughness_hu(hu: np.ndarray, lung: np.ndarray) -> float:
    return float(np.median(np.abs(hu - ndimage.uniform_filter(hu, (1, 3, 3)))[lung]))


def measure_lesions(cohort: Path, output_directory: Path, study: StudyConfig) -> None:
    """Put a ball into healthy test scans, generate them with and without it, and compare the differences."""
    method, donors = train_adasin(cohort, output_directory, study)
    dataset, rng = (
        open_dataset(cohort / "external", output_directory / "cache", study.preparation),
        np.random.default_rng(0),
    )
    labels = [record.label for record in dataset.records]
    healthy = [load_scan(dataset, i) for i, label in enumerate(labels) if label == "normal"][:PROBED_SCANS]
    print("| towards | faint kept | dense kept | densest invention, HU | roughness, HU | its own scans' |")
    for donor, site in enumerate(donors):
        rows = []
        for scan in healthy:
            before, generated, lung, kept = (
                render_hu(scan),
                render_hu(scan, method, donor),
                erode_lung_mask(scan),
                [],
            )
            for added_hu in LESIONS_HU.values():
                diseased = add_lesion(scan, added_hu, rng)
                true = render_hu(diseased) - before
                kept.append(((render_hu(diseased, method, donor) - generated) * true).sum() / (true**2).sum())
            change = ndimage.gaussian_filter(generated - before, 1)[lung]
            rows.append([*kept, change.max() - np.median(change), compute_roughness_hu(generated, lung)])
        own = open_dataset(cohort / "sites" / site, output_directory / "cache", study.preparation)
        rough = np.mean(
            [
                compute_roughness_hu(render_hu(s), erode_lung_mask(s))
                for s in (load_scan(own, i) for i in range(10))
            ]
        )
        mean, minimum = np.mean(rows, axis=0), np.min(rows, axis=0)
        kept_text = " | ".join(f"{mean[i]:.2f} (least {minimum[i]:.2f})" for i in range(len(LESIONS_HU)))
        print(
            f"| {site} ({own.records[0].label}) | {kept_text} | {mean[2]:.0f} | {mean[3]:.1f} | {rough:.1f} |"
        )
    shown = {label: load_scan(dataset, labels.index(label)) for label in sorted(set(labels))}
    draw_picture(shown, method, donors).savefig(output_directory / "lesions.png", dpi=100)


def draw_picture(scans: dict[str, ScanBatch], method: Adasin, donors: list[str]) -> Figure:
    """The first test scan of each class, at the slice with its densest patch."""
    figure = Figure(figsize=(1.45 * (len(donors) + 1), 1.15 * len(scans) + 0.2), layout="constrained")
    for row, (label, scan) in zip(figure.subplots(len(scans), len(donors) + 1), scans.items(), strict=True):
        level = (
            (ndimage.gaussian_filter(render_hu(scan) - LOW_HU, (0, 2, 2)) * erode_lung_mask(scan))
            .max((1, 2))
            .argmax()
        )
        images = [render_hu(scan), *(render_hu(scan, method, donor) for donor in range(len(donors)))]
        for panel, image, title in zip(row, images, ["original", *donors], strict=True):
            panel.imshow(image[level], cmap="gray", vmin=LOW_HU, vmax=HIGH_HU)
            panel.set(xticks=[], yticks=[], title=title if label == next(iter(scans)) else "")
        row[0].set_ylabel(label)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["mixing", "partners", "lesions"])
    parser.add_argument("cohort", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--config", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    study = StudyConfig.from_preset(options.config)
    if options.benchmark == "lesions":
        measure_lesions(
            options.cohort,
            options.output_directory,
            StudyConfig.from_preset(options.config, adasin={"form": "gan"}),
        )
    else:
        experiments = {"mixing": build_mixing_experiments, "partners": build_partner_experiments}[
            options.benchmark
        ](study)
        print(
            run_comparison(
                options.cohort, options.output_directory, experiments, range(options.seeds), options.jobs
            ).to_markdown()
        )


if __name__ == "__main__":
    main()
