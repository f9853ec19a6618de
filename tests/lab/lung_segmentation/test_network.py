import numpy as np
import torch
from torch.nn import functional as F

from crossmix_client.data.preprocessing import lung_network
from crossmix_lab.lung_segmentation.network import LungNetwork


@torch.no_grad()
def test_client_inference_matches_the_trained_network():
    torch.manual_seed(0)
    network, hu = LungNetwork(), torch.empty(2, 1, 16, 32, 48).uniform_(-1100, 500)
    for _ in range(5):  # moves the batch statistics away from the identity
        network(hu, torch.ones(1))
    expected = network.eval()(hu[:1], torch.ones(1))[0, 0].numpy()
    client = lung_network.LungNetwork({name: t.numpy() for name, t in network.export_tensors().items()})
    coefficients = torch.from_numpy(np.stack(client.predict_coefficients(hu[0, 0].numpy())))
    offset, hu_gain = F.interpolate(coefficients[None], scale_factor=2, mode="trilinear")[0].numpy()
    assert (
        np.abs(client.compute_logits(offset, hu_gain, hu[0, 0].numpy()) - expected).max()
        < 0.01 * expected.std()
    )
