"""Train the lung segmentation network on the output of `labels`. Needs only PyTorch, NumPy and safetensors.

python -m crossmix_lab.lung_segmentation.train chests.npz lung_network.safetensors
"""

import argparse
import random
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from crossmix_lab.lung_segmentation.augmentation import Batch, generate_batch
from crossmix_lab.lung_segmentation.network import SPACING_MM, LungNetwork
from crossmix_lab.lung_segmentation.sampling import Sampler
from crossmix_lab.lung_segmentation.sources import Source, generate_phantoms, load_chest

SHAPES = ((64, 64, 80), (32, 80, 96), (48, 64, 80), (48, 64, 64), (48, 48, 80))
"""Several, so that the network cannot infer a voxel's position from its distance to the padding."""

PHANTOM_FRACTION = 0.17
WARMUP_STEP_COUNT = 60
MOMENTUM = 0.9
WEIGHT_DECAY = 0.05
REPLAY_BATCH_COUNT = 100
LESION_WEIGHT = 1.5
"""The additional weight of airless lung in the loss: omitting disease costs more than including wall."""


def compute_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Return the weighted cross-entropy plus the soft Dice loss of the batch."""
    weight = batch.loss_mask * (1 + LESION_WEIGHT * batch.opacity * batch.target)
    entropy = F.binary_cross_entropy_with_logits(logits, batch.target, weight)
    probability, target = logits.sigmoid() * batch.loss_mask, batch.target * batch.loss_mask
    return 4 * entropy + (probability - target).square().sum() / (
        probability.square() + target.square()
    ).sum().clamp(1)


def generate_batches(
    chests: list[Source], phantoms: list[Source], batch_size: int, reuse_count: int
) -> Iterator[Batch]:
    """Yield batches without end. Each is used `reuse_count` times on average, from a replay buffer."""
    buffer: deque[Batch] = deque(maxlen=REPLAY_BATCH_COUNT if reuse_count > 1 else 1)
    while True:
        sources = [
            random.choice(phantoms if random.random() < PHANTOM_FRACTION else chests)
            for _ in range(batch_size)
        ]
        sampler = Sampler(batch_size, random.choice(SHAPES), SPACING_MM, chests[0].channels.device)
        buffer.append(generate_batch(sources, sampler))
        yield buffer[-1]
        yield from random.choices(buffer, k=reuse_count - 1)


def orthogonalize_update(update: Tensor) -> Tensor:
    """Return the Muon direction of a convolution's update (Jordan et al. 2024), with an RMS of about 0.2."""
    matrix = update.flatten(1)
    matrix = matrix / matrix.norm().clamp(1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return 0.2 * max(matrix.shape) ** 0.5 * matrix.view(update.shape)


def train_network(
    network: LungNetwork, batches: Iterator[Batch], duration_s: float, peak_learning_rate: float
) -> None:
    """Train for `duration_s`: the convolutions with Muon, and the other parameters with Adam."""
    kernels = [parameter for parameter in network.layers.parameters() if parameter.ndim > 1]
    momenta = [torch.zeros_like(kernel) for kernel in kernels]
    others = [parameter for parameter in network.parameters() if not any(parameter is k for k in kernels)]
    optimizer = torch.optim.Adam(others, betas=(0.9, 0.98))
    start_time = time.monotonic()
    for step, batch in enumerate(batches, 1):
        progress = (time.monotonic() - start_time) / duration_s
        if progress >= 1:
            break
        with torch.autocast("cuda", torch.bfloat16, enabled=batch.hu.is_cuda):
            logits = network(batch.hu, batch.is_scanned)
        loss = compute_loss(logits, batch)
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        learning_rate = peak_learning_rate * min(step / WARMUP_STEP_COUNT, 1, 1.4 * (1 - progress))
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()
        with torch.no_grad():
            for kernel, momentum in zip(kernels, momenta, strict=True):
                assert kernel.grad is not None
                direction = orthogonalize_update(
                    kernel.grad.lerp(momentum.lerp_(kernel.grad, 1 - MOMENTUM), MOMENTUM)
                )
                kernel.mul_(1 - learning_rate * WEIGHT_DECAY).sub_(direction, alpha=learning_rate)
        if step % 200 == 1:
            print(f"step {step}, {progress:.0%} of the time, loss {loss.item():.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chests_path", type=Path)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("--seconds", type=float, default=170, help="duration of the training")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--phantom-count", type=int, default=160)
    parser.add_argument(
        "--reuse-count", type=int, default=1, help="uses of each batch; above 1 saves CPU time"
    )
    parser.add_argument(
        "--checkpoint", type=Path, help="state to start from if it exists; written at the end"
    )
    parser.add_argument("--learning-rate", type=float, default=6e-3)
    parser.add_argument("--freeze-norm", action="store_true", help="keep the checkpoint's batch statistics")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    torch.manual_seed(arguments.seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with np.load(arguments.chests_path) as archive:
        chests = [load_chest(torch.from_numpy(channels).to(device)) for channels in archive.values()]
    phantoms = [generate_phantoms(1, device)[0] for _ in range(arguments.phantom_count)]
    network = LungNetwork().to(device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    if arguments.checkpoint and arguments.checkpoint.exists():
        network.load_state_dict(torch.load(arguments.checkpoint, device))
    network.train(not arguments.freeze_norm)
    batches = generate_batches(chests, phantoms, arguments.batch_size, arguments.reuse_count)
    train_network(network, batches, arguments.seconds, arguments.learning_rate)
    if arguments.checkpoint:
        torch.save(network.state_dict(), arguments.checkpoint)
    save_file(network.export_tensors(), arguments.output_path)


if __name__ == "__main__":
    main()
