"""The CUDA path. All other tests run on the CPU, where a run repeats bit for bit."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from crossmix_client.data.dataset import open_dataset
from crossmix_client.methods.style.filters import StyleFilter
from crossmix_client.methods.style.spectrum import BANDS
from crossmix_client.privacy.policy import edit_policy
from crossmix_client.training.local_sgd import LocalSgd
from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.config.training import TrainingConfig
from crossmix_common.core.device import Device
from crossmix_common.models.artifact import Model
from crossmix_common.models.inputs import TrainingBatch, get_input_encoder
from crossmix_common.optim.factor_optimizer import FactorOptimizer
from crossmix_common.optim.powersgd import PowerSgd
from crossmix_common.optim.stages import build_stages, create_initial_weights
from crossmix_lab.simulation.runner import simulate
from crossmix_lab.synthetic import cohort
from support.local import LocalFederation
from support.resnet_weights import write_weights
from support.tiny import tiny_study, write_scans

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

TRAINING = {"rounds": 60, "local_steps": 1, "checkpoint_rounds": 20}


@pytest.fixture(autouse=True)
def select_gpu(monkeypatch):
    monkeypatch.setenv("CROSSMIX_DEVICE", "cuda")


def assert_learned_and_agrees_with_cpu(directory):
    write_scans(write_scans(directory / "new", "covid", 8, seed=9), "normal", 8, seed=9)
    on_gpu, on_cpu = Model.load(directory / "run"), Model.load(directory / "run", Device.select_device("cpu"))
    scans = open_dataset(directory / "new", directory / "cache", on_gpu.preparation).read(range(16))
    scores = on_gpu.predict_probabilities(*scans)[:, 0]
    assert scores[:8].min() > scores[8:].max()
    np.testing.assert_allclose(scores, on_cpu.predict_probabilities(*scans)[:, 0], atol=1e-5)


def compute_relative_error(actual, expected):
    error = float((actual.cpu() - expected).norm() / expected.norm())
    print(f"relative error: {error:.2g}")
    return error


def test_the_device_check_passes():
    Device.select_device().verify_convolution()


@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_a_preset_s_restyling_and_gradient_agree_with_the_cpu(tmp_path, monkeypatch, preset):
    """The last comparison has the precision and compilation that a site uses."""
    write_weights(tmp_path)
    monkeypatch.setenv("CROSSMIX_WEIGHTS", str(tmp_path))
    study, rng = (
        StudyConfig.from_preset(preset=preset, preparation={"shape": (32, 64, 96)}),
        np.random.default_rng(0),
    )
    cohort.write_scans(tmp_path / "scans", rng, "covid", [cohort.sample_scanner(rng) for _ in range(2)])
    hu, mask = map(
        torch.from_numpy,
        open_dataset(tmp_path / "scans", tmp_path / "cache", study.preparation).read(range(2)),
    )
    style_filter = replace(
        StyleFilter.draw_random(rng.normal(0, 0.3, (2, *BANDS)), rng), noise_hu=np.zeros(2)
    )
    restyled = style_filter.apply_to(hu)
    assert compute_relative_error(style_filter.apply_to(hu.cuda()), restyled) < 1e-4

    (stage,) = build_stages(study, Classes(trained=("covid", "normal")))
    torch.manual_seed(0)
    weights = create_initial_weights(stage, 0)
    weights += 0.01 * torch.randn_like(weights)

    def compute_gradient(device):
        inputs = get_input_encoder(study.network)(
            restyled.to(device.torch_device), mask.to(device.torch_device)
        )
        batch = TrainingBatch(inputs, torch.eye(2, device=device.torch_device)[[0, 0]])
        return LocalSgd(stage.build(), device, stage.loss).compute_update(weights, [batch], 0).gradient

    expected, gpu = compute_gradient(Device(torch.device("cpu"), bfloat16=False)), Device.select_device()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert (
            compute_relative_error(compute_gradient(Device(gpu.torch_device, bfloat16=False)), expected)
            < 0.02
        )
    assert compute_relative_error(compute_gradient(gpu), expected) < 0.3


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_a_site_s_weights_stay_with_the_coordinator_s_under_compression(optimiser):
    powersgd = PowerSgd([torch.Size(shape) for shape in ((128, 32, 3, 3), (32, 32, 3, 3), (128,))], 4)
    training = TrainingConfig(rounds=200, optimiser=optimiser)
    coordinator, site = (FactorOptimizer(training, powersgd, torch.device(name)) for name in ("cpu", "cuda"))
    torch.manual_seed(0)
    for _ in range(training.rounds):
        p_factor, q_factor = (
            powersgd.orthonormalize_p_factor(torch.randn(powersgd.p_size)),
            torch.randn(powersgd.q_size),
        )
        coordinator.step(p_factor, q_factor)
        site.step(p_factor.cuda(), q_factor.cuda())
    assert compute_relative_error(site.weights, coordinator.weights) < 1e-3


@pytest.mark.parametrize(
    "changes",
    [
        {"training": TRAINING | {"local_steps": 2}},
        {"training": TRAINING | {"compression_rank": 2}},
        {"network": {"kind": "slices"}},
        {"method": "restyle-mini"},
        {"method": "cutmix"},
        {"method": "adasin", "adasin": {"rounds": 20, "width": 8}},
    ],
    ids=["restyle", "compressed", "slices", "restyle-mini", "cutmix", "adasin"],
)
def test_a_federation_learns(tmp_path, tiny_sites, monkeypatch, changes):
    write_weights(tmp_path)
    monkeypatch.setenv("CROSSMIX_WEIGHTS", str(tmp_path))
    simulate(tiny_sites, tmp_path / "run", tiny_study(**{"training": TRAINING} | changes))
    assert_learned_and_agrees_with_cpu(tmp_path)


def test_a_federation_learns_with_dp_sgd_at_one_site(tmp_path, tiny_sites):
    local = LocalFederation(tmp_path, tiny_sites)
    edit_policy(local.homes["west"].path, dp_sgd={"epsilon": 50, "noise_multiplier": 0.5})
    assert local.run_study(tiny_study(training=TRAINING)).sites["west"].loss is None
    assert_learned_and_agrees_with_cpu(tmp_path)
