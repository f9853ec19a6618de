"""What `simulate`, `coordinator train` and `coordinator evaluate` print at the end of a study."""

from collections.abc import Sequence

from crossmix.display.outcome import format_outcome
from crossmix.display.runs import format_sweep
from crossmix.display.tables import format_counts, format_table
from crossmix_common.config.study import StudyConfig
from crossmix_common.evaluation.report import Report
from crossmix_server.federation.feasibility import COUNTS_FILE, FeasibilityCounts
from crossmix_server.runtime.summary import summarize_runs
from crossmix_server.state.run_store import RunStore


def format_results(study: StudyConfig, stores: Sequence[RunStore]) -> str:
    """Format the results of `study`, whose runs are in `stores`."""
    store = stores[0]
    if study.kind == "count":
        return _format_feasibility(
            FeasibilityCounts.model_validate_json((store.path / COUNTS_FILE).read_bytes())
        )
    if study.sweep:
        return format_sweep(summarize_runs([each.path for each in stores]))
    report = store.read_report()
    return "\n".join([format_outcome(store.path), *(_list_details(report) if report else ())])


def _list_details(report: Report) -> list[str]:
    lines = []
    if (provenance := report.provenance) and provenance.incomplete:
        lines.append(
            f"The model is incomplete: training ended after round {provenance.completed_rounds:,} of "
            f"{provenance.planned_rounds:,}."
        )
    if provenance and (selection := provenance.selection):
        lines.append(
            f"It is the checkpoint of round {selection.selected.round:,}, whose "
            f"{'confounded ' * selection.confounded}validation AUC was {selection.selected.auc:.2f}."
        )
    for comparison in report.comparisons:
        first, second = comparison.names
        title = "Confounded AUC" if comparison.confounded else "AUC"
        lines += [
            f"{title} of {label}, '{second}' minus '{first}': {difference}."
            for label, difference in comparison.auc_differences.items()
        ] or [f"'{second}' could not be compared: too few patients of two classes were scored."]
    return lines


def _format_feasibility(counts: FeasibilityCounts) -> str:
    rows = [
        (
            name,
            f"{site.patients:,}",
            *(format_counts(scans.items()) for scans in (site.training, site.held_out, site.excluded)),
        )
        for name, site in counts.sites.items()
    ]
    table = format_table(("Site", "Patients", "Training scans", "Held-out scans", "Excluded scans"), rows)
    return "\n".join([table, *(f"{site} {reason}." for site, reason in counts.refusals.items())])
