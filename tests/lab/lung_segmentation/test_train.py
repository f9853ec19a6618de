import itertools

import torch

from crossmix_lab.lung_segmentation.augmentation import generate_batch
from crossmix_lab.lung_segmentation.network import LungNetwork
from crossmix_lab.lung_segmentation.sampling import Sampler
from crossmix_lab.lung_segmentation.sources import generate_phantoms
from crossmix_lab.lung_segmentation.train import compute_loss, train_network


def test_training_reduces_the_loss_on_augmented_phantoms():
    torch.manual_seed(0)
    device, network = torch.device("cpu"), LungNetwork()
    batch = generate_batch(generate_phantoms(3, device), Sampler(3, (16, 16, 32), (18, 18, 12), device))
    assert batch.target.max() > 0.9
    initial_loss = compute_loss(network(batch.hu, batch.is_scanned), batch)
    train_network(network, itertools.repeat(batch, 8), duration_s=3600, peak_learning_rate=0.02)
    assert compute_loss(network(batch.hu, batch.is_scanned), batch) < 0.7 * initial_loss
