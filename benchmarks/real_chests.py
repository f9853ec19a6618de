"""Train with scanner equal to class on real chests, and score the swapped cells.

    python benchmarks/real_chests.py DIR [--healthy PATH ...] [--diseased PATH ...]

DIR holds <scanner>/<class>/<scan>, for two scanners and the classes covid and normal. Split AB trains on
covid from scanner A against normal from scanner B, and tests on the other two cells. Split BA is the reverse.
Every model is trained by `simulate` with the default settings.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.preprocessing.pipeline import PreparedScan, prepare_scans
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.arrays import Floats
from crossmix_common.models.artifact import Model
from crossmix_lab.comparison.density_rule import compute_opacity_fraction
from crossmix_lab.simulation.runner import simulate

POSITIVE, NEGATIVE = "covid", "normal"
THRESHOLD = 0.5
BOOTSTRAP_SAMPLES = 1000

Scores = dict[str, Floats]
"""By group of test scans: `POSITIVE`, `NEGATIVE`, and the optional `healthy` and `diseased`."""


def load_scans(paths: Sequence[Path], preparation: PreprocessingConfig) -> list[PreparedScan]:
    scans = []
    for scan, result in prepare_scans((s for path in paths for s in find_scans(path).scans), preparation):
        if not isinstance(result, PreparedScan):
            raise SystemExit(f"{scan.name} cannot be used: {result}")
        scans.append(result)
    return scans


def train_model(cells: dict[str, Path], study: StudyConfig, run_directory: Path) -> Model:
    """Train with one site for each class's directory in `cells`."""
    with tempfile.TemporaryDirectory() as sites:
        for label, directory in cells.items():
            # A simulated site's holdout and privacy noise depend on its name, so each seed gets its own.
            (site := Path(sites) / f"{label}-{study.seed}").mkdir()
            (site / label).symlink_to(directory.resolve())
        simulate(Path(sites), run_directory, study)
    return Model.load(run_directory)


def compute_auc(positive: Floats, negative: Floats) -> float:
    return float(roc_auc_score([1] * len(positive) + [0] * len(negative), np.append(positive, negative)))


def compute_auc_interval(runs: Sequence[Scores]) -> list[float]:
    """Return a 95% bootstrap interval over test patients for the mean AUC of `runs`."""
    rng = np.random.default_rng(0)
    differences = [run[POSITIVE][:, None] - run[NEGATIVE] for run in runs]
    wins = np.mean((np.sign(differences) + 1) / 2, axis=0)
    rows, columns = (rng.multinomial(n, np.full(n, 1 / n), BOOTSTRAP_SAMPLES) / n for n in wins.shape)
    return np.quantile(((rows @ wins) * columns).sum(1), [0.025, 0.975]).tolist()


def summarize_runs(runs: Sequence[Scores], has_threshold: bool) -> dict[str, object]:
    """Return each metric's value for each run. `healthy_rate` and `diseased_rate` count correct scans."""
    summary: dict[str, object] = {
        "auc": [compute_auc(run[POSITIVE], run[NEGATIVE]) for run in runs],
        "auc_interval": compute_auc_interval(runs),
    }
    if has_threshold:
        names = {POSITIVE: "sensitivity", NEGATIVE: "specificity"}
        rates = {
            group: [np.mean((run[group] >= THRESHOLD) == (group in (POSITIVE, "diseased"))) for run in runs]
            for group in runs[0]
        }
        summary["balanced_accuracy"] = np.mean([rates[POSITIVE], rates[NEGATIVE]], axis=0).tolist()
        summary |= {names.get(group, f"{group}_rate"): values for group, values in rates.items()}
    return summary


def measure_splits(options: argparse.Namespace, runs_directory: Path) -> Iterator[dict[str, object]]:
    scanners = sorted(path.parent for path in options.directory.glob(f"*/{POSITIVE}"))
    if len(scanners) != 2 or not all((scanner / NEGATIVE).is_dir() for scanner in scanners):
        raise SystemExit(f"{options.directory} must hold two scanners, each with {POSITIVE} and {NEGATIVE}.")
    settings = {"config": options.config, "preset": options.preset, "positive": POSITIVE}
    preparation = StudyConfig.from_preset(**settings).preparation
    other_chests = {
        group: load_scans(paths, preparation)
        for group, paths in (("healthy", options.healthy), ("diseased", options.diseased))
        if paths
    }
    for first, second in permutations(scanners):
        split = first.name + second.name
        groups = other_chests | {
            POSITIVE: load_scans([second / POSITIVE], preparation),
            NEGATIVE: load_scans([first / NEGATIVE], preparation),
        }
        fractions = {
            group: np.concatenate([compute_opacity_fraction(s.hu[None], s.mask[None]) for s in scans])
            for group, scans in groups.items()
        }
        yield {"split": split, "method": "density rule"} | summarize_runs([fractions], has_threshold=False)
        for method in options.methods.split(","):
            runs, start = [], time.process_time()
            for seed in range(options.seeds):
                model = train_model(
                    {POSITIVE: first / POSITIVE, NEGATIVE: second / NEGATIVE},
                    StudyConfig.from_preset(**settings, method=method, seed=seed),
                    runs_directory / f"{split}-{method}-{seed}",
                )
                runs.append(
                    {
                        group: np.array(
                            [model.predict_probabilities(s.hu[None], s.mask[None])[0, 0] for s in scans]
                        )
                        for group, scans in groups.items()
                    }
                )
            cost = {"cpu_seconds_per_run": round((time.process_time() - start) / options.seeds)}
            yield {"split": split, "method": method} | summarize_runs(runs, has_threshold=True) | cost


def format_row(row: dict[str, object]) -> str:
    cells = []
    for name, value in row.items():
        if name == "auc_interval":
            value = " to ".join(f"{bound:.2f}" for bound in np.array(value))
        elif isinstance(value, list):
            value = f"{np.mean(value):.3f}" + (f" ± {np.std(value, ddof=1):.3f}" if len(value) > 1 else "")
        cells.append(f"{name} {value}")
    return " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--healthy", type=Path, nargs="+", help="other chests, without pneumonia")
    parser.add_argument("--diseased", type=Path, nargs="+", help="other chests, with COVID-19")
    parser.add_argument("--methods", default="restyle,plain")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--preset")
    parser.add_argument("--config", type=Path, help="a study.toml")
    parser.add_argument("--out", type=Path, help="a directory that keeps the runs and results.json")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = options.out or Path(temporary_directory)
        for row in measure_splits(options, output_directory):
            print(format_row(row), flush=True)
            rows.append(row)
        (output_directory / "results.json").write_text(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
