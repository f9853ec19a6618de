import numpy as np
import pytest
import torch

from crossmix_client.methods.cutmix import CutMix
from crossmix_client.methods.cutout import Cutout
from crossmix_client.methods.lung_tissue import get_partner_encoder
from crossmix_client.methods.mini import Mini
from crossmix_client.methods.mixup import Mixup
from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.models.inputs import ScanBatch, TrainingBatch, encode_density

STUDY = StudyConfig.from_preset(mini={"probability": 1, "depth": 2, "stretch": False})


def build_chests(lung_hu, start, class_index):
    mask = torch.zeros(12, 8, 8, 8, dtype=torch.uint8)
    mask[..., start : start + 4] = 255
    return ScanBatch(torch.where(mask > 0, lung_hu, 40), mask, torch.eye(2)[[class_index] * 12])


@pytest.mark.parametrize("method_class", [Mini, Mixup, CutMix])
def test_only_lung_tissue_is_mixed_and_the_label_matches_it(method_class):
    batch, other = build_chests(-900, 1, 0), build_chests(-700, 3, 1)
    partners = TrainingBatch(get_partner_encoder(STUDY.network)(other.hu, other.mask), other.target)
    assert not partners.inputs[..., :3].any()
    method = method_class.from_study(STUDY, Classes(trained=("a", "b")), partners)
    examples = method.transform_batch(batch, np.random.default_rng(0))
    difference_hu = 1024 * (examples.inputs - encode_density(batch.hu, batch.mask))
    assert difference_hu[:, 1].abs().max() < 0.01 and difference_hu[..., 5:].abs().max() < 0.01
    assert examples.target[:, 1].max() > 0.3
    mean_hu = difference_hu[:, 0, ..., 1:5].mean((1, 2, 3))
    torch.testing.assert_close(mean_hu, 200 * examples.target[:, 1], atol=0.1, rtol=0)


def test_cutout_clears_the_mask_and_keeps_the_density():
    batch = build_chests(-900, 1, 0)
    inputs = Cutout(1, encode_density).transform_batch(batch, np.random.default_rng(0)).inputs
    original = encode_density(batch.hu, batch.mask)
    assert torch.equal(inputs[:, 0], original[:, 0]) and inputs[:, 1].sum() < original[:, 1].sum()
