"""The tables that a paper needs, derived from a report. The page and the CSV files show the same ones."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from crossmix_common.core.csv import encode_csv
from crossmix_common.evaluation.metrics import ClassificationMetrics, Estimate
from crossmix_common.evaluation.report import CohortCharacteristics, Report, Validation
from crossmix_common.protocol.messages.results import Pool, Variable

POOL_TITLES: dict[Pool, str] = {
    "trained": "Training",
    "internal": "Internal validation",
    "external": "External validation",
}
VARIABLE_TITLES: dict[Variable, str] = {
    "age": "Age",
    "sex": "Sex",
    "vendor": "Vendor",
    "kernel": "Kernel",
    "thickness": "Slice thickness",
}
SUPPRESSED = "suppressed"
CSV_DECIMALS = 4

Cell = str | int | Estimate | None


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def to_csv(self) -> bytes:
        """A column of estimates becomes three: the value and the bounds of its 95% interval."""
        columns: list[list[str | float | None]] = []
        for heading, *cells in zip(self.headings, *self.rows, strict=True):
            if not any(isinstance(cell, Estimate) for cell in cells):
                columns.append([heading, *cells])
                continue
            for field, suffix in (("value", ""), ("low", " low"), ("high", " high")):
                values = [round(getattr(cell, field), CSV_DECIMALS) if cell else None for cell in cells]
                columns.append([f"{heading}{suffix}", *values])
        return encode_csv(zip(*columns, strict=True))


@dataclass(frozen=True)
class ParticipantFlow:
    """Counts of scans, except for `scored`."""

    site_count: int
    excluded: dict[str, int]
    """By reason."""

    included: dict[Pool, int]
    scored: dict[Pool, int]
    """Patients."""

    selection_count: int

    @classmethod
    def from_report(cls, report: Report) -> "ParticipantFlow":
        excluded, included = Counter[str](), dict.fromkeys(POOL_TITLES, 0)
        for site in report.sites.values():
            excluded.update({reason.replace("_", " "): count for reason, count in site.refused.items()})
            if "trained" in site.unshown.values():  # it has stopped training, and holds all its scans out
                included["trained"] += sum(site.held_out.values())
                continue
            included["trained"] += sum(site.training.values())
            included["internal" if site.training else "external"] += sum(site.held_out.values())
        scored = {pool: part.scores.patients if part.scores else 0 for pool, part in list_validations(report)}
        selection_count = sum(sum(site.selection.values()) for site in report.sites.values())
        return cls(len(report.sites), dict(excluded.most_common()), included, scored, selection_count)

    @property
    def scan_count(self) -> int:
        return sum(self.excluded.values()) + sum(self.included.values()) + self.selection_count

    def to_table(self) -> Table:
        rows: list[list[Cell]] = [["Assessed", self.scan_count, None]]
        rows += [[f"Excluded: {reason}", count, None] for reason, count in self.excluded.items()]
        rows += [[POOL_TITLES[pool], count, self.scored.get(pool)] for pool, count in self.included.items()]
        if self.selection_count:
            rows.append(["Model selection", self.selection_count, None])
        return Table(["Step", "Scans", "Patients scored"], rows)


def list_validations(report: Report) -> list[tuple[Pool, Validation]]:
    return [("external", report.external), ("internal", report.internal)]


def format_pool(pool: Pool, *, confounded: bool) -> str:
    return POOL_TITLES[pool] + " (confounded)" * confounded


def _iter_scores(report: Report) -> Iterator[tuple[str, ClassificationMetrics]]:
    for pool, validation in list_validations(report):
        if validation.scores:
            yield format_pool(pool, confounded=validation.confounded), validation.scores


def build_characteristics_table(cohorts: Sequence[CohortCharacteristics]) -> Table:
    """Table 1: patient counts, with one column for each pool and class."""
    rows: list[list[Cell]] = [["Patients described", "", *(cohort.patients for cohort in cohorts)]]
    for variable, title in VARIABLE_TITLES.items():
        columns = [cohort.levels.get(variable, {}) for cohort in cohorts]
        for level in sorted({level for column in columns for level in column}):
            rows.append([title, level, *(column.get(level) for column in columns)])
        remainders = [c.patients - sum(column.values()) for c, column in zip(cohorts, columns, strict=True)]
        if any(remainders):
            rows.append([title, SUPPRESSED, *remainders])
    headings = [f"{POOL_TITLES[cohort.pool]}: {cohort.label}" for cohort in cohorts]
    return Table(["Characteristic", "Level", *headings], rows if cohorts else [])


def build_scores_table(report: Report) -> Table:
    return Table(
        ["Cohort", "Class", "Patients", "AUC", "Sensitivity", "Specificity", "PPV", "NPV", "F1"],
        [
            [title, name, row.patients, row.auc, row.recall, row.specificity, row.ppv, row.npv, row.f1]
            for title, scores in _iter_scores(report)
            for name, row in scores.classes.items()
        ],
    )


def build_confusion_table(report: Report) -> Table:
    classes = report.classes.reported
    return Table(
        ["Cohort", "True class", *(f"Predicted {name}" for name in classes)],
        [
            [title, name, *map(row.predicted.get, classes)]
            for title, scores in _iter_scores(report)
            for name, row in scores.classes.items()
            if row.predicted
        ],
    )


def build_subgroups_table(report: Report) -> Table:
    return Table(
        ["Cohort", "Characteristic", "Level", "Class", "Patients", "Recall", "AUC"],
        [
            [
                format_pool(subgroup.pool, confounded=subgroup.confounded),
                VARIABLE_TITLES[subgroup.variable],
                subgroup.level,
                name,
                row.patients,
                row.recall,
                row.auc,
            ]
            for subgroup in report.subgroups
            for name, row in subgroup.classes.items()
        ],
    )


def build_tables(report: Report) -> dict[str, Table]:
    """Return the tables that have rows, by file stem."""
    tables = {
        "participant-flow": ParticipantFlow.from_report(report).to_table(),
        "table-1": build_characteristics_table(report.characteristics),
        "scores": build_scores_table(report),
        "confusion-matrix": build_confusion_table(report),
        "subgroups": build_subgroups_table(report),
    }
    return {stem: table for stem, table in tables.items() if table.rows}
