import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from crossmix_common.config.study import MAX_SITES
from crossmix_common.config.training import TrainingConfig
from crossmix_common.optim.powersgd import PowerSgd, select_rank
from crossmix_common.protocol.secure_aggregation import FRACTION_BITS

SHAPES = [torch.Size(shape) for shape in ((24, 3, 3, 3, 4), (24,), (40, 50), (2, 48))]


def reconstruct_gradient(powersgd, p_factor, q_factor):
    views = powersgd.iter_views(torch.empty(sum(powersgd.sizes)), p_factor, q_factor)
    return torch.cat([p if q is None else (p.T @ q).flatten() for _, p, q in views])


def exchange_factors(powersgd, gradients, q_factor):
    p_factor = powersgd.orthonormalize_p_factor(
        sum(powersgd.compute_p_factor(g, q_factor) for g in gradients)
    )
    return p_factor, [powersgd.compute_q_factor(gradient, p_factor) for gradient in gradients]


@given(st.integers(1, 6), st.integers(0, 99))
def test_the_factors_and_the_residuals_add_up_to_the_gradient(rank, seed):
    powersgd = PowerSgd(SHAPES, rank)
    gradients = torch.randn(3, sum(powersgd.sizes), generator=torch.Generator().manual_seed(seed))
    total = gradients.sum(0)
    p_factor, q_factors = exchange_factors(powersgd, gradients, torch.zeros(powersgd.q_size))
    for gradient, q_factor in zip(gradients, q_factors, strict=True):
        powersgd.subtract_approximation(gradient, p_factor, q_factor)
    approximation = reconstruct_gradient(powersgd, p_factor, sum(q_factors))
    torch.testing.assert_close(approximation + gradients.sum(0), total, atol=1e-4, rtol=0)


def test_a_low_rank_gradient_is_found_from_a_zero_start():
    torch.manual_seed(0)
    powersgd, gradient = (
        PowerSgd([torch.Size((40, 50))], 2),
        (torch.randn(40, 2) @ torch.randn(2, 50)).flatten(),
    )
    q_factor = torch.zeros(powersgd.q_size)
    for _ in range(2):
        p_factor, (q_factor,) = exchange_factors(powersgd, [gradient], q_factor)
    assert powersgd.p_size + powersgd.q_size == 180
    torch.testing.assert_close(
        reconstruct_gradient(powersgd, p_factor, q_factor), gradient, atol=1e-3, rtol=0
    )


@given(st.sampled_from([1, 7, MAX_SITES]), st.integers(-9, 1), st.integers(0, 99))
def test_16_bit_words_do_not_overflow_when_every_site_reaches_its_bound(site_count, exponent, seed):
    powersgd, generator = PowerSgd([torch.Size((8, 12))], 1), torch.Generator().manual_seed(seed)
    rank_one = torch.randn(8, 1, generator=generator) @ torch.randn(1, 12, generator=generator)
    gradients = rank_one.flatten() * torch.rand(site_count, 1, generator=generator) * 10.0**exponent
    _, q_factors = exchange_factors(powersgd, gradients, torch.ones(12))
    bounds = (
        sum((powersgd.compute_q_bounds(g) * 2**FRACTION_BITS).round() for g in gradients) / 2**FRACTION_BITS
    )
    steps = powersgd.expand_q_steps(bounds)
    words = sum((q_factor / steps).round() for q_factor in q_factors)
    assert words.abs().max() <= 32767
    assert ((words * steps - sum(q_factors)).abs() <= site_count * steps).all()


@pytest.mark.parametrize(
    ("widths", "configured", "expected"),
    [
        ((16, 32, 64), None, 0),
        ((32, 64, 128), None, 16),
        ((64, 128, 256, 512), None, 4),
        ((16, 32), 2, 2),
        ((64, 512), 0, 0),
    ],
)
def test_large_networks_are_compressed_by_default(widths, configured, expected):
    shapes = [torch.Size((width, width, 3, 3, 3)) for width in widths] * 2
    shapes *= 2 if len(widths) == 4 else 1
    assert select_rank(TrainingConfig(compression_rank=configured), shapes) == expected
