import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from crossmix_client.methods.cutmix import CutMix
from crossmix_client.methods.cutout import Cutout
from crossmix_client.methods.exchanges.partners import Partners
from crossmix_client.methods.mini import Mini, mix_and_interpolate
from crossmix_client.methods.mixing import resolve_precedence, to_hard_labels
from crossmix_client.methods.mixup import Mixup
from crossmix_client.methods.plain import Plain
from crossmix_client.methods.restyle import Restyle
from crossmix_common.config.classes import Classes
from crossmix_common.config.methods import MiniConfig, RestyleConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.inputs import ScanBatch, TrainingBatch
from support.tiny import tiny_study

INTERPOLATIONS = st.sampled_from(["trilinear", "area", "nearest"])


def run_algorithm_1(a, b, alpha, depth, fusion, unification):
    """Line by line, on [z, y, x] volumes, and then the stretch."""
    z, y, x = a.shape
    mixed = torch.zeros(2 * z, y, x)
    for level in range(2 * z):
        mixed[level] = alpha * a[level // 2] if level % 2 == 1 else (1 - alpha) * b[level // 2]
    mixed = mixed[None, None]
    for k in range(1, depth):
        mixed = functional.interpolate(mixed, (2 * z // 2**k, y, x), mode=fusion)
    mixed = functional.interpolate(mixed, (z, y, x), mode=unification)[0, 0]
    low, high = (a.min() + b.min()) / 2, (a.max() + b.max()) / 2
    return (mixed - mixed.min()) / (mixed.max() - mixed.min()) * (high - low) + low


@given(st.integers(16, 27), st.integers(2, 6), st.floats(0.05, 0.95), INTERPOLATIONS, INTERPOLATIONS)
def test_the_fast_form_is_algorithm_1(slices, depth, alpha, fusion, unification):
    volumes = torch.rand(2, 1, 2, slices, 3, 4, generator=torch.Generator().manual_seed(slices))
    shares = torch.tensor([[alpha], [1 - alpha]])
    fast = mix_and_interpolate(volumes, shares, depth, fusion=fusion, unification=unification)
    for window in range(2):
        literal = run_algorithm_1(*volumes[:, 0, window], alpha, depth, fusion, unification)
        torch.testing.assert_close(fast[0, window], literal, atol=1e-4, rtol=0)


def test_three_volumes_match_a_manual_calculation():
    volumes = torch.tensor([[0.0, 4, 8, 8], [0, 0, 4, 4], [4, 4, 4, 12]]).view(3, 1, 1, 4, 1, 1)
    shares = torch.tensor([[0.5], [0.25], [0.25]])
    assert mix_and_interpolate(volumes, shares, 3, stretch=False).flatten().tolist() == [2, 2, 7, 7]
    assert mix_and_interpolate(volumes, shares, 3).flatten().tolist() == pytest.approx([4 / 3, 4 / 3, 8, 8])


def test_a_blank_window_stays_blank():
    assert not mix_and_interpolate(torch.zeros(2, 1, 2, 8, 2, 2), torch.full((2, 1), 0.5), 6).any()


def test_hard_labels_follow_precedence_and_then_share():
    soft = torch.tensor([[0.9, 0.1, 0], [0.7, 0, 0.3], [0.2, 0.1, 0.7], [1, 0, 0]])
    assert to_hard_labels(soft, (1,)).argmax(1).tolist() == [1, 0, 1, 0]
    assert to_hard_labels(soft, (2, 1)).argmax(1).tolist() == [1, 2, 2, 0]
    assert to_hard_labels(soft, ()).argmax(1).tolist() == [0, 0, 2, 0]


def test_precedence_names_classes():
    classes = Classes(trained=("cap", "covid", "normal"))
    assert resolve_precedence(tiny_study(positive="covid"), classes) == (1,)
    assert resolve_precedence(tiny_study(mini={"precedence": ["COVID", "cap"]}), classes) == (1, 0)
    with pytest.raises(CrossmixError, match="'flu', which no site holds"):
        resolve_precedence(tiny_study(mini={"precedence": ["flu"]}), classes)


def build_dense_batch(scans=200):
    """Every voxel is 1 to the network, and of class 0."""
    shape = (scans, 8, 8, 8)
    target = torch.eye(3)[[0] * scans]
    return ScanBatch(torch.full(shape, 500), torch.full(shape, 255), target, None)


def measure_remaining_fraction(examples):
    return (
        examples.inputs.sum((1, 2, 3, 4)) / Plain().transform_batch(build_dense_batch(1), None).inputs.sum()
    )


BLANK = TrainingBatch(torch.zeros(2, 2, 2, 2, 2), torch.eye(3)[1:])


@pytest.mark.parametrize("volumes", [2, 4])
@pytest.mark.parametrize("kind", [Mini, Mixup, CutMix])
def test_soft_labels_say_how_much_of_the_scan_is_left(kind, volumes):
    method = kind(Plain(), BLANK, MiniConfig(volumes=volumes, stretch=False))
    batch = build_dense_batch()
    examples = method.transform_batch(batch, np.random.default_rng(0))
    torch.testing.assert_close(measure_remaining_fraction(examples), examples.target[:, 0])
    torch.testing.assert_close(examples.target.sum(1), torch.ones(200))
    assert 80 < (examples.target[:, 0] < 1).sum() < 120
    assert (examples.target > 0).sum(1).max() == min(volumes, 3)
    assert batch.target[:, 0].all()
    assert torch.equal(method.transform_batch(batch, np.random.default_rng(0)).inputs, examples.inputs)


def test_both_renderings_of_a_scan_get_the_same_partner_and_share():
    batch, unchanged = build_dense_batch(20), Restyle(RestyleConfig(strength=0, consistency=1))
    examples = Mini(unchanged, BLANK).transform_batch(batch, np.random.default_rng(0))
    assert examples.inputs.shape[:2] == (20, 4) and (examples.target[:, 0] < 1).any()
    torch.testing.assert_close(*examples.apply_jitter(np.random.default_rng(0)).inputs.chunk(2, dim=1))


def test_own_share_and_probabilities_bound_the_draw():
    partners = Partners(BLANK.inputs, BLANK.target, np.array([0.0, 1.0]))
    method = Mini(Plain(), partners, MiniConfig(own_share=0.6, probability=1))
    target = method.transform_batch(build_dense_batch(), np.random.default_rng(0)).target
    assert 0.6 <= target[:, 0].min() < 0.62
    assert not target[:, 1].any()


def test_cutout_blanks_a_box_and_keeps_the_label():
    examples = Cutout().transform_batch(build_dense_batch(), np.random.default_rng(0))
    assert measure_remaining_fraction(examples).min() == pytest.approx(7 / 8, abs=0.13)
    assert 70 < (measure_remaining_fraction(examples) < 1).sum() < 120
    assert examples.target[:, 0].all()
