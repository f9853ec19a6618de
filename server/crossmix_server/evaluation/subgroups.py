"""Summing the sites' patient characteristics and subgroup scores."""

from collections import Counter, defaultdict

from crossmix_common.evaluation.confounding import CONFOUNDED_AUC, compute_site_auc
from crossmix_common.evaluation.metrics import ClassificationMetrics
from crossmix_common.evaluation.report import CohortCharacteristics, SubgroupScores
from crossmix_common.evaluation.tables import POOL_TITLES
from crossmix_common.protocol.messages.results import ScoreGroup, Variable
from crossmix_server.evaluation.results import HELD_OUT, EvaluationResults


def sum_characteristics(results: EvaluationResults) -> tuple[CohortCharacteristics, ...]:
    """Return a column of Table 1 for each pool and class that a site described."""
    columns = []
    for group in (ScoreGroup(pool=p, label=label) for p in POOL_TITLES for label in results.classes.reported):
        descriptions = [item for item in results.descriptions if item.group == group]
        levels: dict[Variable, dict[str, int]] = defaultdict(Counter)
        for subgroup in (subgroup for item in descriptions for subgroup in item.subgroups):
            levels[subgroup.variable][subgroup.level] += subgroup.patients
        if patient_count := sum(item.patients for item in descriptions):
            columns.append(
                CohortCharacteristics(
                    pool=group.pool, label=group.label, patients=patient_count, levels=levels
                )
            )
    return tuple(columns)


def compute_subgroup_scores(
    results: EvaluationResults, training_site_auc: float
) -> tuple[SubgroupScores, ...]:
    """`training_site_auc` is how well the site alone predicts the class of a training scan."""
    rows = []
    for pool in HELD_OUT:
        cohort_site_auc = compute_site_auc(results.count_scored(pool), results.classes)
        for (variable, level), by_site in sorted(results.subgroups.items()):
            subgroup = EvaluationResults(results.classes, by_site)
            if not (histograms := subgroup.sum_pools(pool)):
                continue
            site_auc = compute_site_auc(subgroup.count_scored(pool), results.classes)
            site_auc = max(site_auc, cohort_site_auc, training_site_auc if pool == "internal" else 0)
            metrics = ClassificationMetrics.from_histograms(histograms, results.classes).classes
            rows.append(
                SubgroupScores(
                    pool=pool,
                    variable=variable,
                    level=level,
                    confounded=site_auc >= CONFOUNDED_AUC,
                    classes={
                        name: row.model_copy(update={"roc": (), "calibration": ()})
                        for name, row in metrics.items()
                    },
                )
            )
    return tuple(rows)
