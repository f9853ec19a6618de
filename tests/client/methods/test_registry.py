"""Every method, as a site builds it for the default network."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.data.dataset import open_dataset
from crossmix_client.data.split import DatasetSplit
from crossmix_client.methods import registry
from crossmix_client.methods.exchanges.tissue_codes import RADIUS, TOPIC
from crossmix_client.privacy.accountant import ReleaseLedger
from crossmix_client.state.secret import Secret
from crossmix_common.config.methods import METHODS
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.models.inputs import encode_density
from crossmix_lab.simulation.runner import simulate
from support.tiny import SETTINGS, write_sites


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    """The arguments of `build_transform` at site `north`, with every kind of payload, and its home."""
    directory, calls, build = tmp_path_factory.mktemp("registry"), {}, registry.build_transform
    sites = write_sites(directory / "sites", count=20)

    def record_call(study, cohort, peers, stage):
        calls[peers.own_site, study.method] = study, cohort, peers, stage
        return build(study, cohort, peers, stage)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "build_transform", record_call)
        for method in ("restyle-mini", "adasin"):
            study = StudyConfig.from_preset(
                method=method,
                holdout=0,
                network={"kind": "opacity"},
                preparation={"shape": [8, 12, 16], "lung_mask": False},
                partners=SETTINGS["partners"],
                training={"rounds": 2},
            )
            simulate(sites, directory / method, study)
    study, cohort, peers, stage = calls["north", "adasin"]
    other_payloads = calls["north", "restyle-mini"][2].payloads
    payloads = {site: {**arrays, **other_payloads[site]} for site, arrays in peers.payloads.items()}
    home = directory / "adasin" / "sites" / "north"
    dataset = open_dataset(sites / "north", directory / "cache", study.preparation)  # the run deleted its own
    split = DatasetSplit(dataset, study, Secret(home), trains=True, min_patients_per_label=1)
    cohort = TrainingCohort(split, cohort.classes, {"covid": 1}, cohort.device)
    return study, cohort, replace(peers, payloads=payloads), stage, home


def apply_method(federation, method, payloads=None):
    study, cohort, peers, stage, _ = federation
    study = study.replace_settings({"method": method})
    if payloads is None:
        payloads = peers.payloads if study.exchanges else {}
    batch = cohort.load_batch(cohort.scans)
    transform = registry.build_transform(study, cohort, replace(peers, payloads=payloads), stage)
    examples = transform.transform_batch(batch, np.random.default_rng(0))
    assert examples.inputs.shape[1] == study.renderings * study.method_spec.channel_count
    return examples, batch


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"plain", "adasin"}))
def test_each_method_changes_scans_in_its_own_way(federation, method):
    examples, batch = apply_method(federation, method)
    differences = (examples.inputs[:, :2] - encode_density(batch.hu, batch.mask)).abs().amax((1, 2, 3, 4))
    assert (differences > 0.01).sum() >= 4
    assert torch.equal(examples.target, batch.target) == ("partners" not in METHODS[method].exchanges)
    for other in METHODS.keys() - {method}:
        assert not torch.equal(apply_method(federation, other)[0].inputs, examples.inputs), other


@pytest.mark.parametrize("has_donors", [True, False])
def test_adasin_changes_the_features_of_every_scan_twice(federation, has_donors):
    examples, batch = apply_method(federation, "adasin", None if has_donors else {})
    first, second = examples.inputs.chunk(2, dim=1)
    assert torch.equal(first[:, :2], encode_density(batch.hu, batch.mask))
    for change_hu in (first[:, 2], second[:, 2], first[:, 2] - second[:, 2]):
        largest_hu = change_hu.abs().amax((1, 2, 3))
        assert largest_hu.min() > 0 and largest_hu.mean() > 5
    assert torch.equal(apply_method(federation, "adasin")[0].inputs, examples.inputs) == has_donors


def test_adasin_shares_four_noisy_values_in_one_release(federation):
    _, _, peers, _, home = federation
    (release,) = [r for r in ReleaseLedger.load(home).releases if r.topic.startswith(TOPIC)]
    assert release.patients == 20 and np.linalg.norm(release.values) < 2 * RADIUS
    assert peers.payloads["north"]["tissue_code"].to_numpy(2, 2).ravel() == pytest.approx(release.values)


def test_gan_settings_and_resnets_select_the_gan_form():
    assert StudyConfig.from_preset(method="adasin").network.kind == "opacity"
    for settings in ({"adasin": {"form": "GAN"}}, {"adasin": {"width": 8}}, {"preset": "paper"}):
        study = StudyConfig.from_preset(method="adasin", **settings)
        assert (study.network.kind, study.adasin.form, study.renderings) == ("resnet3d", "gan", 1)
    with pytest.raises(CrossmixError, match="needs 'features'"):
        StudyConfig.from_preset(method="adasin", adasin={"form": "gan"}, network={"kind": "opacity"})
