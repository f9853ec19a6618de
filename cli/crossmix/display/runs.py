"""A table that compares runs, with the conclusions of a sweep."""

import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from crossmix.display.tables import format_table
from crossmix_common.config.sweep import SITE_KEYS
from crossmix_server.runtime.summary import RunSummary

REPLICATE_KEYS = ("seed", *SITE_KEYS)
"""Runs that differ only in these settings are folds or repeats of one configuration."""


def format_runs(summaries: Sequence[RunSummary]) -> str:
    header = ("Run", "Study", "State", "Rounds", "Validation AUC", "External AUC", "Shortcut", "Settings")
    rows = [
        (
            str(summary.directory),
            summary.study,
            summary.state + (", incomplete" if summary.incomplete else ""),
            f"{summary.round:,}/{summary.rounds:,}" if summary.rounds else "",
            str(summary.validation_auc or ""),
            str(summary.external_auc or ""),
            summary.verdict or "",
            _format_settings(summary.differing_settings),
        )
        for summary in summaries
    ]
    return format_table(header, rows)


def format_sweep(summaries: Sequence[RunSummary]) -> str:
    """Return the runs, each configuration's mean over its folds and seeds, and the best by validation AUC."""
    configurations = defaultdict(list)
    for summary in summaries:
        settings = {
            key: value for key, value in summary.differing_settings.items() if key not in REPLICATE_KEYS
        }
        configurations[_format_settings(settings) or "All runs"].append(summary)
    lines, validation_aucs = [format_runs(summaries), ""], {}
    for name, runs in configurations.items():
        if len(aucs := [run.external_auc.value for run in runs if run.external_auc]) > 1:
            lines.append(
                f"{name}: mean external AUC {statistics.mean(aucs):.3f}, standard deviation "
                f"{statistics.stdev(aucs):.3f}, over the {len(aucs)} of {len(runs)} runs "
                "that have an unconfounded one."
            )
        if aucs := [run.validation_auc.value for run in runs if run.validation_auc]:
            validation_aucs[name] = statistics.mean(aucs)
    if len(validation_aucs) > 1:
        best = max(validation_aucs, key=validation_aucs.__getitem__)
        lines.append(f"The highest validation AUC, {validation_aucs[best]:.3f}, is that of {best}.")
    elif len(configurations) > 1:
        lines.append(
            "Choosing by external AUC would bias it. Choose at validation_sites that hold two classes."
        )
    return "\n".join(lines).rstrip()


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())
