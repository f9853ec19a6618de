import torch

from crossmix_common.models.inputs import TrainingBatch
from crossmix_common.optim.losses import compute_classification_loss


def test_the_loss_weighs_how_far_two_renderings_disagree():
    def get_logits(scans):
        return scans[:, :, 0, 0, 0]

    target = torch.tensor([[1.0, 0]])
    for second, disagreement in (([3.0, 1], 0), ([8.0, 6], 0), ([1.0, 3], 8)):
        pair = TrainingBatch(torch.tensor([3.0, 1, *second]).view(1, 4, 1, 1, 1), target)
        labelled = torch.nn.functional.cross_entropy(pair.inputs.view(2, 2), target.repeat(2, 1))
        torch.testing.assert_close(
            compute_classification_loss(get_logits, pair, 0.5), labelled + 0.5 * disagreement
        )
