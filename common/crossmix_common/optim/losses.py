"""The classifier's loss."""

from collections.abc import Callable

from torch import Tensor, nn

from crossmix_common.models.inputs import WINDOWS_HU, TrainingBatch

Loss = Callable[[nn.Module, TrainingBatch], Tensor]
"""Returns the mean loss over a batch."""


def compute_classification_loss(
    network: nn.Module, examples: TrainingBatch, consistency: float = 0, channel_count: int = len(WINDOWS_HU)
) -> Tensor:
    """Return the cross-entropy, plus a penalty on the difference between a scan's renderings.

    Args:
        consistency: The weight of the squared difference between the renderings' logits. With labels alone,
            a network uses any scanner signature that restyling leaves.
    """
    renderings = examples.inputs.unflatten(1, (-1, channel_count))
    logits = network(renderings.flatten(0, 1)).unflatten(0, renderings.shape[:2])
    target = examples.target[:, None]
    differences = (logits - logits.mean(2, keepdim=True)).diff(dim=1)
    disagreement = (differences.square() * target.sum(2, keepdim=True)).sum((1, 2)).mean()
    return consistency * disagreement - (target * logits.log_softmax(2)).sum(2).mean()
