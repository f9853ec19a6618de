"""The table of a comparison: means over seeds, intervals over patients, and Welch's test against `plain`."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.stats import ttest_ind

from crossmix_client.inference.csv import write_csv
from crossmix_common.config.classes import Classes
from crossmix_common.core.arrays import Floats
from crossmix_common.core.files import write_atomically
from crossmix_common.evaluation.metrics import ClassificationMetrics, Estimate
from crossmix_lab.comparison.plot import draw_plot
from crossmix_lab.comparison.scoring import ScoredDataset
from crossmix_lab.comparison.trial import TrialResult

METRICS = ("sensitivity", "specificity", "accuracy", "AUC", "F1")
TESTED_METRICS = ("AUC", "F1")


def compute_metrics(
    scored: ScoredDataset, classes: Classes, has_threshold: bool = True
) -> dict[str, Estimate]:
    """Return `METRICS` of the positive class, or without one their one-vs-rest means.

    Args:
        has_threshold: If false, only the AUC is returned.
    """
    headline = ClassificationMetrics.from_probabilities(
        np.array(scored.probabilities), np.array(scored.truth), classes
    ).headline
    return {name: headline[name.lower()] for name in (METRICS if has_threshold else ["AUC"])}


class Table:
    """The metrics of `results`, which holds each seed's result by row label."""

    def __init__(self, results: Mapping[str, Sequence[TrialResult]]) -> None:
        self.results = results
        self.tests = list(dict.fromkeys(test for runs in results.values() for test in runs[0].tests))
        self._metrics = {
            (label, test): [compute_metrics(run.tests[test], run.classes, run.has_threshold) for run in runs]
            for label, runs in results.items()
            for test in self.tests
        }

    def get_estimates(self, label: str, test: str, metric: str) -> list[Estimate]:
        """Return each seed's value and 95% interval over patients, or none if the row lacks `metric`."""
        return [row[metric] for row in self._metrics[label, test] if metric in row]

    def get_values(self, label: str, test: str, metric: str) -> Floats:
        return np.array([estimate.value for estimate in self.get_estimates(label, test, metric)])

    def find_reference(self, label: str) -> str:
        """Return the label of `plain` with the same swept settings, or else the first row."""
        settings = set(label.split()[1:])
        plain = (o for o in self.results if o.split()[0] == "plain" and set(o.split()[1:]) <= settings)
        return next(plain, next(iter(self.results)))

    def compute_welch_p(self, label: str, test: str, metric: str) -> float | None:
        """Return the two-sided p value over seeds, or None if it is undefined."""
        values, reference = (
            self.get_values(row, test, metric) for row in (label, self.find_reference(label))
        )
        if label == self.find_reference(label) or min(len(values), len(reference)) < 2:
            return None
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # seeds can agree exactly
            p = float(ttest_ind(values, reference, equal_var=False).pvalue)
        return None if np.isnan(p) else p

    def get_mean_seconds(self, label: str) -> float:
        return float(np.mean([run.seconds for run in self.results[label]]))

    def get_sent_bytes(self, label: str) -> dict[str, int]:
        runs = self.results[label]
        return {site: sum(run.sent_bytes[site] for run in runs) // len(runs) for site in runs[0].sent_bytes}

    def to_markdown(self) -> str:
        header = ["test", "method", "seeds", *METRICS, "AUC 95% CI", *(f"p ({m})" for m in TESTED_METRICS)]
        rows = [[*header, "seconds", "MB a site"]]
        rows += [self._format_row(label, test) for test in self.tests for label in self.results]
        rows = [[re.sub(r"([|\\<\[*`])", r"\\\1", cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        references = ", ".join(dict.fromkeys(map(self.find_reference, self.results)))
        notes = [
            f"Mean ± sd over seeds. p is from Welch's test over seeds, against: {references}.",
            "The CI is over the test set's patients, with its bounds averaged over seeds.",
        ]
        return "\n".join([*lines, "", *notes, ""])

    def write(self, directory: Path) -> None:
        """Write `table.md`, `table.csv` and `plot.png`."""
        write_atomically(directory / "table.md", self.to_markdown().encode())
        write_csv(directory / "table.csv", self._build_csv_rows())
        plot = draw_plot(list(self.results), self.tests, TESTED_METRICS, self.get_estimates)
        write_atomically(directory / "plot.png", plot)

    def _format_row(self, label: str, test: str) -> list[str]:
        sent_bytes = self.get_sent_bytes(label).values() or [0]
        p_values = (self.compute_welch_p(label, test, metric) for metric in TESTED_METRICS)
        auc = Estimate.from_mean(self.get_estimates(label, test, "AUC"))
        return [
            test,
            label,
            str(len(self.results[label])),
            *(_format_mean_sd(self.get_values(label, test, metric)) for metric in METRICS),
            f"{auc.low:.2f}–{auc.high:.2f}",
            *("" if p is None else f"{p:.2g}" for p in p_values),
            f"{self.get_mean_seconds(label):.0f}",
            "–".join(dict.fromkeys(f"{size / 1e6:.1f}" for size in (min(sent_bytes), max(sent_bytes)))),
        ]

    def _build_csv_rows(self) -> list[list[str | float]]:
        sites = sorted({site for label in self.results for site in self.get_sent_bytes(label)})
        header = ["test", "method", "seeds"]
        header += [f"{metric.lower()}_{part}" for metric in METRICS for part in ("mean", "sd", "p")]
        header += ["seconds", *(f"bytes_from_{site}" for site in sites), "patients"]
        header += [f"{metric.lower()}_{bound}" for metric in METRICS for bound in ("low", "high")]
        rows: list[list[str | float]] = [[*header]]
        for test in self.tests:
            for label, runs in self.results.items():
                cells: list[float | None] = []
                bounds: list[float | None] = []
                for metric in METRICS:
                    estimates = self.get_estimates(label, test, metric)
                    mean = Estimate.from_mean(estimates) if estimates else None
                    sd = _compute_sd(self.get_values(label, test, metric))
                    cells += [mean.value if mean else None, sd, self.compute_welch_p(label, test, metric)]
                    bounds += [mean.low, mean.high] if mean else [None, None]
                cells += [self.get_mean_seconds(label), *map(self.get_sent_bytes(label).get, sites)]
                cells += [len(runs[0].tests[test].truth), *bounds]
                rows.append([test, label, len(runs), *("" if c is None else round(c, 6) for c in cells)])
        return rows


def _compute_sd(values: Floats) -> float | None:
    return float(values.std(ddof=1)) if len(values) > 1 else None


def _format_mean_sd(values: Floats) -> str:
    if not len(values):
        return ""
    return f"{values.mean():.3f}" + ("" if (sd := _compute_sd(values)) is None else f" ± {sd:.3f}")
