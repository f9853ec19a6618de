"""The paired comparisons of an evaluation study."""

from crossmix_common.config.reuse import ModelReference
from crossmix_common.evaluation.comparison import AucDifference, ModelComparison
from crossmix_common.evaluation.metrics import split_one_vs_rest
from crossmix_server.evaluation.model_scores import ModelScores


def compare_models(first: ModelReference, second: ModelReference, scores: ModelScores) -> ModelComparison:
    """Compare two models from their joint `scores`."""
    counts, labels = scores.counts, scores.classes.reported
    differences = {}
    for index, label in enumerate(labels[:1] if len(labels) == 2 else labels):
        positives, negatives = split_one_vs_rest(index, counts)
        if positives.any() and negatives.any():
            differences[label] = AucDifference.from_joint_histograms(positives, negatives)
    first_metrics, second_metrics = scores.compute_metrics(0), scores.compute_metrics(1)
    return ModelComparison(
        names=(first.name, second.name),
        weights_sha256=(first.sha256, second.sha256),
        sites=tuple(scores.site_patients),
        confounded=scores.is_confounded,
        scores=(first_metrics, second_metrics) if first_metrics and second_metrics else None,
        auc_differences=differences,
    )
