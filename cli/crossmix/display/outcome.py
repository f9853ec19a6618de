"""The summary that is printed when a run has finished."""

import textwrap
from pathlib import Path

from crossmix_common.evaluation.report import PAGE_FILE, REPORT_FILE, Report

LINE_WIDTH = 100


def format_outcome(run_directory: Path) -> str:
    """Return the verdict and the most reliable scores. Confounded internal scores are never printed."""
    report = Report.model_validate_json((run_directory / REPORT_FILE).read_bytes())
    external, internal = report.external, report.internal
    lines = ["", textwrap.fill(f"{report.headline}. {report.shortcut.reason}", LINE_WIDTH), ""]
    if external.scores:
        title = "Confounded external validation" if external.confounded else "External validation"
        lines += [
            textwrap.fill(f"{title}, with 95% intervals. {external.note}", LINE_WIDTH),
            *external.scores.format_lines(),
        ]
    else:
        lines.append(textwrap.fill(f"There is no external validation. {external.note}", LINE_WIDTH))
        if scores := internal.unconfounded_scores:
            lines += [
                "On held-out patients of the training sites, with 95% intervals:",
                *scores.format_lines(),
            ]
    locations = f"The model is in {run_directory / 'model'}, and the report in {run_directory / PAGE_FILE}."
    if report.config.get("kind") == "evaluate":
        locations = f"The report is in {run_directory / PAGE_FILE}."
    return "\n".join([*lines, "", locations])
