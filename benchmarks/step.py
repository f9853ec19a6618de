"""A preset's step and optimizer, against MONAI with the same network, precision and compilation.

    python benchmarks/step.py [--preset gpu] [--steps 60]

crossmix's step is a whole round of a one-site simulation: loading from the disk cache, restyling, the
gradient, messages, the audit log and the optimizer. MONAI caches and augments on the device, as in its
fast-training tutorial, and renders each scan as many times as the preset does.
"""

import argparse
import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, set_track_meta

from crossmix_client.data.dataset import open_dataset
from crossmix_client.training.local_sgd import LARGE_NETWORK_WEIGHTS
from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import Device
from crossmix_common.core.errors import RunStoppedError
from crossmix_common.models.inputs import TrainingBatch, get_input_encoder
from crossmix_common.optim.stages import build_stages
from crossmix_lab.simulation.runner import simulate
from crossmix_lab.synthetic import cohort
from crossmix_server.aggregation.round_loop import RoundLoop

LABELS = ("covid", "normal")
WARM_UP_STEPS = 5
BLUR_SIGMAS, NOISE_HU, MAX_OFFSET_HU = (0.1, 0.8), 30, 25


def time_crossmix(study: StudyConfig, directory: Path, step_count: int) -> float:
    """Return the mean seconds of a round. Each round waits for the device, to read its gradient."""
    end_times, run_round = [], RoundLoop._run_round

    def run_timed_round(*arguments: Any) -> None:
        run_round(*arguments)
        end_times.append(time.perf_counter())
        if len(end_times) == WARM_UP_STEPS + step_count:
            raise RunStoppedError("The benchmark has enough rounds.")

    with mock.patch.object(RoundLoop, "_run_round", run_timed_round), suppress(RunStoppedError):
        simulate(directory / "sites", directory / "run", study)
    return (end_times[-1] - end_times[WARM_UP_STEPS - 1]) / step_count


def time_monai(study: StudyConfig, directory: Path, step_count: int, device: Device) -> float:
    """Return the mean seconds of a step."""
    dataset = open_dataset(directory / "sites/site", directory / "run/sites/site/cache", study.preparation)
    hu, mask, *_ = dataset.read(range(len(dataset.records)))
    stage, encode_input = build_stages(study, Classes(trained=LABELS))[-1], get_input_encoder(study.network)
    network, scan_count = stage.build().to(device.torch_device), study.training.batch_size // study.renderings
    is_large = sum(parameter.numel() for parameter in network.parameters()) >= LARGE_NETWORK_WEIGHTS
    compute_loss = torch.compile(stage.loss, dynamic=False) if device.can_compile and is_large else stage.loss
    images = [f"hu{rendering}" for rendering in range(study.renderings)]
    pipeline = [
        transforms.EnsureTyped(
            [*images, "mask"], dtype=torch.float32, device=device.torch_device, track_meta=False
        )
    ]
    for image in images:
        pipeline += [
            transforms.RandGaussianSmoothd(image, BLUR_SIGMAS, BLUR_SIGMAS, BLUR_SIGMAS, prob=1),
            # RandGaussianNoise draws on the CPU, which would stall the GPU.
            transforms.Lambdad(image, lambda volume: volume + NOISE_HU * torch.randn_like(volume)),
            transforms.RandShiftIntensityd(image, MAX_OFFSET_HU, prob=1),
        ]
    pipeline += [transforms.RandFlipd([*images, "mask"], 0.5, axis) for axis in range(3)]
    set_track_meta(False)
    items = [
        dict.fromkeys(images, scan[None]) | {"mask": lungs[None]}
        for scan, lungs in zip(hu, mask, strict=True)
    ]
    cached = CacheDataset(items, transforms.Compose(pipeline), progress=False, copy_cache=False)
    sampler = torch.utils.data.RandomSampler(
        cached, replacement=True, num_samples=scan_count * (WARM_UP_STEPS + step_count)
    )
    optimizer = torch.optim.Adam(network.parameters(), study.training.learning_rate, fused=True)
    target = torch.eye(len(LABELS), device=device.torch_device)[torch.arange(scan_count) % len(LABELS)]
    end_times = []
    for batch in DataLoader(cached, batch_size=scan_count, sampler=sampler):
        inputs = torch.cat([encode_input(batch[image][:, 0], batch["mask"][:, 0]) for image in images], dim=1)
        optimizer.zero_grad()
        with device.create_autocast():
            loss = compute_loss(network, TrainingBatch(inputs, target))
        loss.backward()
        optimizer.step()
        if device.is_cuda and len(end_times) + 1 in (WARM_UP_STEPS, WARM_UP_STEPS + step_count):
            torch.cuda.synchronize()
        end_times.append(time.perf_counter())
    return (end_times[-1] - end_times[WARM_UP_STEPS - 1]) / step_count


def measure_step(preset: str = "gpu", step_count: int = 60, **settings: Any) -> dict[str, object]:
    """`settings` override the preset's, for a quick check without a GPU."""
    study, device = StudyConfig.from_preset(preset=preset, holdout=0, **settings), Device.select_device()
    with tempfile.TemporaryDirectory() as scratch:
        directory, rng = Path(scratch), np.random.default_rng(0)
        for label in LABELS:
            scanners = [cohort.sample_scanner(rng) for _ in range(study.training.batch_size // len(LABELS))]
            cohort.write_scans(directory / "sites/site", rng, label, scanners)
        crossmix_s = time_crossmix(study, directory, step_count)
        monai_s = time_monai(study, directory, step_count, device)
    return {
        "step_vs_monai": monai_s / crossmix_s,
        "device": str(device),
        "preset": preset,
        "shape": study.preparation.shape,
        "batch_size": study.training.batch_size,
        "crossmix_step_s": crossmix_s,
        "monai_step_s": monai_s,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="gpu")
    parser.add_argument("--steps", dest="step_count", type=int, default=60)
    print(json.dumps(measure_step(**vars(parser.parse_args())), indent=2))
