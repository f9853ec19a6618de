import pytest
import torch

from crossmix_common.config.monai_networks import MONAI_NETWORKS
from crossmix_common.config.network import NetworkConfig
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.artifact import Model
from crossmix_common.models.registry import build_classifier
from crossmix_lab.simulation.runner import simulate
from support.tiny import tiny_study


@pytest.mark.parametrize("name", MONAI_NETWORKS)
def test_every_listed_network_exists_in_monai(name):
    from monai.networks import nets

    assert callable(getattr(nets, name))


@pytest.mark.parametrize("name", ["DenseNet121", "resnet10", "SEResNext50"])
def test_each_family_accepts_a_small_grid_and_keeps_no_batch_statistics(name):
    network = build_classifier(NetworkConfig(kind=f"MONAI:{name.lower()}"), 3)
    assert network(torch.ones(1, 2, 8, 12, 16)).shape == (1, 3)
    assert not list(network.buffers())


def test_a_monai_network_trains_and_loads(tmp_path, tiny_sites):
    network = {"kind": "monai:resnet10", "arguments": {"widen_factor": 0.125}}
    simulate(tiny_sites, tmp_path, tiny_study(network=network, training={"rounds": 2, "local_steps": 1}))
    model = Model.load(tmp_path)
    assert dict(model.architecture.arguments) == network["arguments"]
    assert model.network.head.weight.any()


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"kind": "monai:UNet"}, "no network kind 'monai:UNet'"),
        ({"kind": "monai:DenseNet121", "arguments": {"growth": 8}}, "unknown key 'growth'"),
        ({"kind": "monai:DenseNet121", "arguments": {"growth_rate": 10**6}}, "growth_rate"),
        ({"kind": "monai:resnet18", "pretrained": True}, "pretrained is set"),
        ({"kind": "opacity", "windows_hu": [[0, 1], [0, 1]]}, "windows_hu is set"),
        ({"windows_hu": [[200, -100], [0, 1]]}, "lowest, highest"),
    ],
)
def test_invalid_network_settings_name_the_cause(network, message):
    with pytest.raises(CrossmixError, match=message):
        StudyConfig.from_preset(network=network)


def test_windows_select_a_resnet_that_separates_dense_tissue():
    study = StudyConfig.from_preset(network={"windows_hu": [[0, 400], [200, 1200]]})
    hu = torch.tensor([300.0, 700.0]).view(2, 1, 1, 1)
    inputs = build_classifier(study.network, 2).encode_input(hu, torch.full_like(hu, 255))
    torch.testing.assert_close(inputs.flatten(1), torch.tensor([[0.75, 0.37], [1.0, 0.65]]))
