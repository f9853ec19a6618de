"""How a study's kind, models, validation sites and sweep appear in the summary that a site approves."""

import json

from crossmix_common.config.study import StudyConfig
from crossmix_common.config.sweep import SITE_KEYS

TRAINING_HEADINGS = ("Method", "Training")


def adapt_summary(summary: dict[str, list[str]], study: StudyConfig, site: str) -> dict[str, list[str]]:
    """Correct `summary` (lines by heading), which describes one training run, for `study` at `site`."""
    summary = {
        heading: lines
        for heading, lines in summary.items()
        if study.kind == "train" or heading not in TRAINING_HEADINGS
    }
    models = [f"{model.name}, weights with SHA-256 {model.sha256}" for model in study.models]
    if study.kind == "count":
        return summary | {
            "This site": ["only counts its scans. Nothing is trained or scored"],
            "Sends": ["to the coordinator: counts of scans and patients by class, and of excluded scans"],
            "Privacy cost": ["none"],
        }
    verb = "evaluates, without training," if study.kind == "evaluate" else "starts from"
    summary["Study"] = [*summary["Study"], *(f"{verb} {model}" for model in models)]
    runs = study.list_runs()
    training_count = sum(run.is_training_site(site) for run in runs)
    if point_counts := [len(run.validation_rounds) for run in runs if site in run.validation_sites]:
        role = f"scores up to {max(point_counts)} checkpoints on all its patients, to select one"
        summary["This site"] = [role] if len(point_counts) == len(runs) else [*summary["This site"], role]
    if study.sweep:
        summary["Study"] += [
            f"a sweep of {len(runs)} runs. The lines below describe one of them",
            *(f"{axis.key} is each of {json.dumps(axis.values)}" for axis in study.sweep),
        ]
    if any(axis.key in SITE_KEYS for axis in study.sweep):
        summary["This site"] = [
            *summary["This site"],
            f"over the sweep, it is asked to train in {training_count} runs",
        ]
    return summary
