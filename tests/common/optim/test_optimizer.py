import torch

from crossmix_common.config.training import TrainingConfig
from crossmix_common.optim.optimizer import MUON_GAIN, Optimizer, compute_learning_rate


def test_the_coordinator_s_step_is_adam():
    training, weights = (
        TrainingConfig(rounds=5, warmup_rounds=2, optimiser="adam", weight_decay=0),
        torch.randn(50),
    )
    ours, adam = (
        Optimizer(training, [(5, 5, 1), (25,)], weights.clone()),
        torch.optim.Adam([weights], betas=training.betas),
    )
    for round, gradient in enumerate(torch.randn(5, 50)):
        weights.grad, adam.param_groups[0]["lr"] = gradient, compute_learning_rate(round, training)
        adam.step()
        ours.step(gradient)
    torch.testing.assert_close(ours.weights, weights)


def test_muon_steps_filters_as_torch_s_does_and_leaves_the_rest_to_adam():
    torch.manual_seed(0)
    training = TrainingConfig(rounds=5, optimiser="muon")
    filters, bias = torch.zeros(4, 24), torch.zeros(4)
    ours = Optimizer(training, [(4, 2, 2, 2, 3), (4,)], torch.zeros(100))
    muon = torch.optim.Muon([filters], weight_decay=0, momentum=training.betas[0])
    adam = torch.optim.Adam([bias], betas=training.betas)
    for round, gradient in enumerate(torch.randn(5, 100)):
        filters.grad, bias.grad = gradient[:96].view(4, 24), gradient[96:]
        for optimizer, gain in ((muon, MUON_GAIN), (adam, 1)):
            optimizer.param_groups[0]["lr"] = gain * compute_learning_rate(round, training)
            optimizer.step()
        ours.step(gradient)
    assert (ours.weights[:96] - filters.flatten()).norm() < 0.05 * filters.norm()  # torch's is in bfloat16
    torch.testing.assert_close(ours.weights[96:], bias)


def test_the_stepped_schedule_drops_every_30_of_200_epochs():
    training = TrainingConfig(rounds=200, learning_rate=0.001, warmup_rounds=0, schedule="steps")
    assert [round(compute_learning_rate(epoch, training), 9) for epoch in (0, 29, 30, 59, 60, 90)] == [
        1e-3,
        1e-3,
        1e-4,
        1e-4,
        1e-5,
        1e-6,
    ]


def test_weight_decay_shrinks_matrices_and_not_biases():
    optimizer = Optimizer(TrainingConfig(weight_decay=0.1, warmup_rounds=0), [(2, 2), (2,)], torch.ones(6))
    optimizer.step(torch.zeros(6))
    assert (optimizer.weights < 1).tolist() == [True] * 4 + [False] * 2
