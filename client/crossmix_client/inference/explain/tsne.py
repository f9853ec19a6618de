"""A t-SNE of features. If one class clusters by source, the features encode the scanner."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from crossmix_client.data.volume import ScanRejection
from crossmix_client.inference.evaluate import open_temporary_dataset
from crossmix_client.inference.perturbations import predict_patients
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.artifact import Model

MIN_SCANS = 4
MAX_PERPLEXITY = 30
MARKERS = "os^Dv"


@dataclass(frozen=True)
class Point:
    scan: str
    label: str
    source: str
    x: float
    y: float


def embed_features(model: Model, directories: Sequence[Path]) -> tuple[list[Point], list[ScanRejection]]:
    """Return a point for each scan, and the excluded scans. A source is a directory, or a scanner in it."""
    rows, features, refused = [], [], []
    names = [directory.resolve().name for directory in directories]
    for directory, name in zip(directories, names, strict=True):
        source = name if names.count(name) == 1 else str(directory)
        with open_temporary_dataset(directory, model) as dataset:
            features.append(
                predict_patients(model, dataset, [[index] for index in range(len(dataset.records))])[1]
            )
        has_multiple_scanners = len({record.scanner for record in dataset.records}) > 1
        for record in dataset.records:
            scanner = f": {record.scanner}" if has_multiple_scanners and record.scanner else ""
            rows.append((str(directory / record.name), record.label, source + scanner))
        refused += dataset.refused
    if len(rows) < MIN_SCANS:
        raise CrossmixError(
            f"A t-SNE needs {MIN_SCANS} labelled scans, and there are {len(rows)}. "
            "Add more, or give one scan's path for its Grad-CAM."
        )
    tsne = TSNE(perplexity=min(MAX_PERPLEXITY, (len(rows) - 1) / 3), random_state=0)
    positions = tsne.fit_transform(np.concatenate(features)).tolist()
    return [Point(*row, *position) for row, position in zip(rows, positions, strict=True)], refused


def draw_features(points: Sequence[Point]) -> Figure:
    """Plot the points twice: colored by class, and by source."""
    figure = Figure(figsize=(14, 6), layout="constrained")
    positions, colors = np.array([(point.x, point.y) for point in points]), colormaps["tab10"]
    groupings = {"class": [point.label for point in points], "source": [point.source for point in points]}
    for axis, (title, groups) in zip(figure.subplots(1, 2), groupings.items(), strict=True):
        names = sorted(set(groups))
        handles = [
            axis.scatter(
                *positions[np.array(groups) == name].T,
                s=16,
                color=colors(index % colors.N),
                marker=MARKERS[index // colors.N % len(MARKERS)],
                alpha=0.8,
            )
            for index, name in enumerate(names)
        ]
        legend = axis.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        axis.set(title=f"t-SNE of features, by {title}", xticks=[], yticks=[])
    return figure
