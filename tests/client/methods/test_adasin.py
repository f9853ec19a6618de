import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from crossmix_client.methods import registry
from crossmix_client.methods.adasin import SlicePairTransform
from crossmix_client.methods.exchanges import codes
from crossmix_client.methods.plain import Plain
from crossmix_client.privacy.accountant import PrivacyAccountant
from crossmix_client.privacy.policy import RequestRejectedError, read_policy
from crossmix_client.state.secret import Secret
from crossmix_common.config.methods import AdasinConfig
from crossmix_common.models.adasin.gan import Autoencoder
from crossmix_common.models.adasin.layers import ModulatedConv
from crossmix_common.models.adasin.moco import MOMENTUM, MocoEncoder
from crossmix_common.models.adasin.moments import apply_adasin, compute_moments
from crossmix_common.models.adasin.perceptual import PerceptualNetwork
from crossmix_common.models.adasin.sizes import AdasinSizes
from crossmix_common.models.artifact import Model
from crossmix_common.models.inputs import ScanBatch
from crossmix_lab.simulation.runner import simulate
from support.resnet_weights import write_weights
from support.tiny import tiny_study, write_sites

SIZES = AdasinSizes("vgg19", 1, 8, 1, 4, 8)


def test_adasin_gives_one_structure_the_moments_of_another():
    first, second, mask = torch.randn(2, 4, 6, 6), 3 * torch.randn(2, 4, 6, 6) + 5, torch.ones(2, 1, 12, 12)
    sd, mean = torch.std_mean(second, (2, 3), correction=0, keepdim=True)
    actual = apply_adasin(first, mask, *compute_moments(second, mask))
    torch.testing.assert_close(actual, sd * functional.instance_norm(first) + mean, atol=2e-3, rtol=0)


def test_modulation_equals_filters_made_for_each_slice():
    conv, maps, textures = ModulatedConv(3, 5, 4), torch.randn(2, 3, 6, 6), torch.randn(2, 4)
    for image, texture, fast in zip(maps, textures, conv(maps, textures), strict=True):
        filters = conv.weight * (1 + conv.scales(texture))[:, None, None]
        filters = filters / filters.square().sum((1, 2, 3), keepdim=True).sqrt()
        torch.testing.assert_close(fast, functional.conv2d(image, filters, conv.bias, padding=1))


def test_the_key_encoder_trails_and_the_queue_fills():
    contrast, slices = MocoEncoder(SIZES), torch.rand(4, 3, 16, 16)
    contrast(slices, slices)
    torch.testing.assert_close(contrast.queue[:4], contrast.embed_slices(slices))
    before = contrast.keys.clone()
    for weight in contrast.parameters():
        weight.data += 1
    contrast(slices, slices)
    torch.testing.assert_close(contrast.keys, before + 1 - MOMENTUM)
    assert contrast.queue.any(1).sum() == 8


def test_generator_and_discriminator_get_separate_gradients():
    def compute_gradients(weight):
        torch.manual_seed(0)
        network = Autoencoder(SIZES, AdasinConfig(adversarial_weight=weight))
        network(*torch.rand(2, 2, 3, 9, 13), PerceptualNetwork(SIZES)).backward()
        parts = network.gan.discriminator, network.gan.generator
        return [torch.cat([weight.grad.flatten() for weight in part.parameters()]) for part in parts]

    (discriminator, generator), (same_discriminator, other_generator) = (
        compute_gradients(0),
        compute_gradients(100),
    )
    assert discriminator.any() and torch.equal(discriminator, same_discriminator)
    assert not torch.allclose(generator, other_generator)


def test_a_slice_is_paired_with_its_nearest_in_another_scan():
    torch.manual_seed(0)
    one = torch.randint(-1000, 0, (5, 16, 16))
    hu = torch.stack([one, one.flip(0) + 5])
    batch = ScanBatch(hu, torch.full_like(hu, 255), torch.eye(2), None)
    pairs = (
        SlicePairTransform(Plain(), 4, MocoEncoder(SIZES))
        .transform_batch(batch, np.random.default_rng(0))
        .inputs
    )
    gaps = (pairs[:, :3] - pairs[:, 3:]).abs().amax((1, 2, 3, 4))
    assert gaps.min() > 0 and gaps.max() < 0.01


@given(st.lists(st.floats(width=32), min_size=6, max_size=6))
def test_clipping_bounds_the_norm(values):
    assert np.linalg.norm(codes.clip_coefficients(np.reshape(values, (3, 2)))) <= codes.RADIUS * 3**0.5 + 1e-9


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    """A finished run, and the arguments of `build_transform` by site and stage."""
    directory, calls, build = tmp_path_factory.mktemp("adasin"), {}, registry.build_transform
    write_weights(directory)

    def record_call(study, cohort, peers, stage):
        calls[peers.own_site, stage.name] = study, cohort, peers, stage
        return build(study, cohort, peers, stage)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSMIX_WEIGHTS", str(directory))
        patch.setattr(registry, "build_transform", record_call)
        study = tiny_study(
            method="adasin", holdout=0, adasin={"rounds": 4, "width": 8}, training={"rounds": 2}
        )
        simulate(write_sites(directory / "sites", count=20), directory / "run", study)
    return directory / "run", calls


def test_every_stage_trains_and_only_terms_cross_sites(federation):
    run, calls = federation
    assert Model.load(run).classes.trained == ("covid", "normal")
    shapes = {
        stage: {k: a.shape for k, a in peers.payloads["south"].items()}
        for (site, stage), (_, _, peers, _) in calls.items()
        if site == "north" and "south" in peers.payloads
    }
    assert list(shapes) == ["generator", "classifier"]
    assert shapes["classifier"] == {"codes": (1, 3, 6), "code_labels": (1, 2)}
    frozen = calls["north", "classifier"][-1].frozen_networks
    assert list(frozen) == ["perceiver", "contrast", "autoencoder", "summary", "generator"]
    assert all(weight.any() for weight in frozen["generator"].generator.parameters())


def test_codes_spend_privacy_budget_once(federation):
    releases = json.loads((federation[0] / "sites" / "north" / "privacy.json").read_text())["releases"]
    assert [release["patients"] for release in releases if release["topic"].startswith("codes")] == [20]


@pytest.mark.parametrize("change", [{"exchanges": ("style",)}, {"min_patients": 21}])
def test_policy_withholds_codes(federation, change):
    study, cohort, _, stage = federation[1]["north", "classifier"]
    home = federation[0] / "sites" / "north"
    policy, secret = read_policy(home), Secret(home)
    assert registry.build_shares(study, cohort, stage, PrivacyAccountant(home, policy, secret))
    strict = PrivacyAccountant(home, policy.model_copy(update=change), secret)
    assert not registry.build_shares(study, cohort, stage, strict)


def test_it_never_falls_back_to_plain_or_past_dp_sgd(federation):
    study, cohort, peers, stage = federation[1]["north", "classifier"]
    one_class = replace(peers, payloads={site: peers.payloads[site] for site in ("south", "west")})
    with pytest.raises(RequestRejectedError, match="codes of two classes"):
        registry.build_transform(study, cohort, one_class, stage)
    with pytest.raises(RequestRejectedError, match="dp_sgd"):
        registry.build_transform(study, cohort, peers, replace(stage, uses_dp_sgd=True))


def test_every_scan_can_be_generated_twice(federation):
    study, cohort, peers, stage = federation[1]["north", "classifier"]
    rng = np.random.default_rng(0)
    hu = torch.from_numpy(rng.integers(-900, -500, (12, 2, 12, 16)))
    batch = ScanBatch(hu, torch.full_like(hu, 255), torch.ones(12, 2))
    original = Plain().transform_batch(batch, rng).inputs
    inputs = registry.build_transform(study, cohort, peers, stage).transform_batch(batch, rng).inputs
    assert 0 < sum(map(torch.equal, inputs, original)) < 12
    study = study.replace_settings({"adasin.probability": 1, "adasin.consistency": 0.5})
    inputs = registry.build_transform(study, cohort, peers, stage).transform_batch(batch, rng).inputs
    first, second = inputs.chunk(study.renderings, dim=1)
    assert not any(map(torch.equal, first, original)) and not torch.equal(first, second)
