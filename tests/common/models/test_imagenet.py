import pytest
import torch
from torch.nn import functional

from crossmix_client.inference.predict import predict_scans
from crossmix_common.config.network import NetworkConfig
from crossmix_common.config.presets import RESNET18
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models import imagenet
from crossmix_common.models.adasin.perceptual import PerceptualNetwork
from crossmix_common.models.adasin.sizes import AdasinSizes
from crossmix_common.models.artifact import Model
from crossmix_common.models.pretrained import PretrainedWeights
from crossmix_common.models.registry import build_classifier
from crossmix_lab.simulation.runner import simulate
from support.resnet_weights import VGG19, write_weights
from support.tiny import tiny_study, write_sites

PRETRAINED = {"pretrained": True, "widths": [64, 128], "blocks": [1, 1], "stem_kernel": 7, "stem_pool": True}


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSMIX_WEIGHTS", str(tmp_path))
    return write_weights(tmp_path)


def build_pretrained(kind):
    network = build_classifier(NetworkConfig(**RESNET18 | PRETRAINED | {"kind": kind}), 2)
    imagenet.load_resnet18(network)
    return network


def test_folding_gives_what_batch_norm_would(weights):
    stored, _ = weights

    def apply_layer(maps, conv, norm, stride=1):
        filters = stored[f"{conv}.weight"]
        parts = (stored[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(
            functional.conv2d(maps, filters, None, stride, filters.shape[2] // 2), *parts
        )

    def apply_block(maps, name, stride):
        inner = apply_layer(maps, f"{name}.conv1", f"{name}.bn1", stride).relu()
        return apply_layer(inner, f"{name}.conv2", f"{name}.bn2")

    scans = torch.rand(2, 2, 3, 24, 24)
    maps = functional.max_pool2d(
        apply_layer(imagenet.WindowsToRgb()(scans[:, :, 1]), "conv1", "bn1", 2).relu(), 3, 2, 1
    )
    maps = (apply_block(maps, "layer1.0", 1) + maps).relu()
    maps = apply_block(maps, "layer2.0", 2) + apply_layer(
        maps, "layer2.0.downsample.0", "layer2.0.downsample.1", 2
    )
    torch.testing.assert_close(
        build_pretrained("slices").body(scans)[:, :, 1], maps.relu(), atol=1e-4, rtol=1e-4
    )


def test_an_inflated_network_sees_equal_slices_as_one(weights):
    one = torch.rand(1, 2, 1, 16, 16)
    middle = build_pretrained("resnet3d").body(one.expand(-1, -1, 72, -1, -1))[:, :, 4]
    torch.testing.assert_close(middle, build_pretrained("slices").body(one)[:, :, 0], atol=1e-4, rtol=1e-4)


def test_slices_are_pooled_by_their_maximum_and_scans_do_not_meet():
    network = build_classifier(NetworkConfig(kind="slices", widths=(8, 16), blocks=(0, 1)), 2)
    scans = torch.rand(3, 2, 4, 16, 16)
    each = [network.pool_features(network.body(scans[:1, :, z : z + 1])) for z in range(4)]
    torch.testing.assert_close(network.pool_features(network.body(scans))[0], torch.cat(each).amax(0))


def test_vgg19_ends_at_relu4_1(weights):
    perceiver = PerceptualNetwork(AdasinSizes("vgg19", 4, 8, 1, 8, 8))
    perceiver.load()
    slices = torch.rand(1, 3, 16, 16)
    maps = imagenet.WindowsToRgb()(slices[:, :2])
    for index in VGG19:
        maps = functional.max_pool2d(maps, 2) if index in (5, 10, 19) else maps
        parts = (weights[1][f"features.{index}.{part}"] for part in ("weight", "bias"))
        maps = functional.conv2d(maps, *parts, padding=1).relu()
    torch.testing.assert_close(perceiver(slices)[0], maps)


@pytest.mark.parametrize("content", [None, b"not weights", "vgg19"])
def test_wrong_weights_name_the_cure(weights, tmp_path, content):
    path = tmp_path / "resnet18.safetensors"
    path.unlink()
    if content:
        path.write_bytes((tmp_path / "vgg19.safetensors").read_bytes() if content == "vgg19" else content)
    with pytest.raises(CrossmixError, match=r"missing, damaged or not resnet18\. Save model"):
        build_pretrained("slices")


def test_other_shapes_cannot_be_pretrained():
    with pytest.raises(CrossmixError, match="fit only ResNet-18"):
        build_classifier(NetworkConfig(pretrained=True, widths=(16,), blocks=(1,)), 2)


def test_the_hubs_weights_fill_resnet18(monkeypatch):
    monkeypatch.delenv("CROSSMIX_WEIGHTS", raising=False)
    try:
        PretrainedWeights.locate_file("resnet18")
    except CrossmixError:
        pytest.skip("the hub is out of reach")
    network = build_classifier(NetworkConfig(**RESNET18 | {"kind": "slices", "pretrained": True}), 2)
    imagenet.load_resnet18(network)
    assert all(weight.any() for weight in network.body.parameters())
    assert 0.001 < network.pool_features(network.body(torch.rand(1, 2, 1, 64, 64))).mean() < 10


def test_a_pretrained_model_trains_and_then_needs_no_weights_file(weights, tmp_path):
    network = {**PRETRAINED, "kind": "slices", "widths": [64], "blocks": [1]}
    study = tiny_study(method="plain", network=network, training={"rounds": 12})
    simulate(write_sites(tmp_path / "sites", count=8), tmp_path / "run", study)
    (tmp_path / "resnet18.safetensors").unlink()
    assert str(tmp_path) not in (tmp_path / "run" / "run.json").read_text()
    model = Model.load(tmp_path / "run")
    ill, well = (
        [row.probabilities["covid"] for row in predict_scans(model, [tmp_path / "sites" / site]).scored]
        for site in ("north", "south")
    )
    assert min(ill) > max(well)
