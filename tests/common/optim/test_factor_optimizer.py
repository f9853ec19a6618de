import pytest
import torch

from crossmix_common.config.training import TrainingConfig
from crossmix_common.optim.factor_optimizer import MOMENTUM_ROUNDS, FactorOptimizer
from crossmix_common.optim.optimizer import Optimizer
from crossmix_common.optim.powersgd import PowerSgd

SHAPES = [torch.Size(shape) for shape in ((48, 8, 3, 3), (48,), (16, 8, 3, 3), (40, 50), (2, 3, 1))]
POWERSGD = PowerSgd(SHAPES, 2)


def iter_factors(round_count, noise):
    """Yield P, Q and their product. With little `noise`, successive factors are nearly collinear."""
    torch.manual_seed(0)
    p_mean, q_mean = torch.randn(POWERSGD.p_size), torch.randn(POWERSGD.q_size)
    for _ in range(round_count):
        p_factor = POWERSGD.orthonormalize_p_factor(p_mean + noise * torch.randn_like(p_mean))
        q_factor = q_mean + noise * torch.randn_like(q_mean)
        views = POWERSGD.iter_views(torch.empty(sum(POWERSGD.sizes)), p_factor, q_factor)
        yield p_factor, q_factor, torch.cat([p if q is None else (p.T @ q).flatten() for _, p, q in views])


@pytest.mark.parametrize("noise", [0, 0.01, 10])
@pytest.mark.parametrize(
    ("settings", "round_count"),
    [({}, MOMENTUM_ROUNDS), ({"compression_version": 1}, 25), ({"optimiser": "adam"}, 25)],
)
def test_steps_equal_the_dense_optimizer_s_until_the_history_is_full(settings, round_count, noise):
    training = TrainingConfig(**{"rounds": 30, "optimiser": "muon"} | settings)
    factored = FactorOptimizer(training, POWERSGD)
    dense = Optimizer(training, SHAPES, torch.zeros(sum(POWERSGD.sizes)))
    for p_factor, q_factor, gradient in iter_factors(round_count, noise):
        factored.step(p_factor, q_factor)
        dense.step(gradient)
    assert (len(factored.moments) < dense.moments.numel()) == (not settings)
    for actual, expected in zip(*(o.weights.split(POWERSGD.sizes) for o in (factored, dense)), strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()


def test_a_copy_of_the_state_continues_identically():
    training = TrainingConfig(rounds=30, optimiser="muon")
    original, copy = FactorOptimizer(training, POWERSGD), FactorOptimizer(training, POWERSGD)
    for p_factor, q_factor, _ in iter_factors(25, noise=1):
        if original.round == 13:
            copy.state.copy_(original.state)
            copy.round = original.round
        original.step(p_factor, q_factor)
        if copy.round:
            copy.step(p_factor, q_factor)
    assert torch.equal(copy.state, original.state)


def test_a_zero_gradient_leaves_the_weights_unchanged():
    optimizer = FactorOptimizer(TrainingConfig(optimiser="muon"), POWERSGD)
    optimizer.step(
        POWERSGD.orthonormalize_p_factor(torch.zeros(POWERSGD.p_size)), torch.zeros(POWERSGD.q_size)
    )
    assert not optimizer.weights.any()
