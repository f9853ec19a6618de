import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from crossmix_client.training.local_sgd import LocalSgd
from crossmix_common.core.device import Device
from crossmix_common.models.convolution import StandardizedConv, StemConv, padded_conv3d
from crossmix_common.models.inputs import TrainingBatch
from crossmix_common.models.registry import build_classifier
from crossmix_common.optim.losses import compute_classification_loss
from support.tiny import tiny_study

CPU = Device(torch.device("cpu"), bfloat16=False)


def build_network():
    torch.manual_seed(0)
    model = build_classifier(tiny_study().network, 2)
    torch.nn.init.normal_(model.head.weight)
    return model


@settings(max_examples=8)
@given(st.sampled_from([3, 5, 7]), st.tuples(*[st.integers(4, 11)] * 3))
def test_the_folded_stem_is_a_strided_convolution(kernel, shape):
    torch.manual_seed(0)
    stem, scans = StemConv(2, 8, kernel).double(), torch.rand(1, 2, *shape, dtype=torch.float64)
    with torch.autocast("cpu"):  # which leaves float64 alone
        folded = stem(scans)
    torch.testing.assert_close(folded, stem(scans))


def test_a_scan_s_score_does_not_depend_on_its_batch():
    model, scans = build_network().train(), torch.rand(3, 2, 8, 12, 16)
    torch.testing.assert_close(model(scans)[:1], model(scans[:1]), atol=1e-4, rtol=1e-4)
    assert not list(model.buffers())


def test_a_batch_is_split_when_memory_is_short():
    def fail_on_large_batch(network, examples):
        if len(examples.inputs) > 2:
            raise torch.OutOfMemoryError
        return compute_classification_loss(network, examples)

    examples = TrainingBatch(torch.rand(7, 2, 8, 12, 16), torch.rand(7, 2).softmax(1))
    whole, split = LocalSgd(build_network(), CPU), LocalSgd(build_network(), CPU, fail_on_large_batch)
    expected, actual = (
        local_sgd.compute_update(local_sgd.weights.clone(), [examples], 0.1) for local_sgd in (whole, split)
    )
    torch.testing.assert_close(actual.gradient, expected.gradient, atol=1e-3, rtol=1e-3)


@settings(max_examples=8)
@given(st.sampled_from([1, 3]), st.sampled_from([1, 2]), st.tuples(*[st.integers(1, 3)] * 3))
def test_a_convolution_of_few_voxels_is_the_same_as_a_product(kernel, stride, shape):
    conv, scans = StandardizedConv(3, 64, kernel, stride), torch.rand(2, 3, *shape)
    torch.testing.assert_close(conv.train()(scans), conv.eval()(scans), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("depth", range(1, 5))
@pytest.mark.parametrize("stride", [1, 2])
def test_a_thin_volume_gives_the_filters_their_gradient_in_bfloat16(depth, stride):
    torch.manual_seed(0)
    scans, filters = torch.randn(4, 32, depth, 8, 8), torch.randn(32, 32, 3, 3, 3, requires_grad=True)

    def compute_gradient(*, mixed):
        with torch.autocast("cpu", enabled=mixed):
            maps = padded_conv3d(scans, filters, None, stride, 1)
        return torch.autograd.grad(maps.float().square().sum(), filters)[0]

    expected = compute_gradient(mixed=False)
    assert (compute_gradient(mixed=True) - expected).norm() < 0.02 * expected.norm()


def test_the_training_step_imports_without_flower():
    modules = (
        "crossmix_client.training.local_sgd, crossmix_common.models.artifact, crossmix_client.methods.restyle"
    )
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'flwr' not in sys.modules"], check=True
    )
