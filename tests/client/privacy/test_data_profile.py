import numpy as np
import pytest

from crossmix_client.privacy.data_profile import summarize_measurements
from crossmix_client.privacy.egress import EgressContext, release_message
from crossmix_client.privacy.policy import DpSgdPolicy, Policy, RequestRejectedError
from crossmix_common.models.artifact import Model
from crossmix_common.models.profile import Measurement
from crossmix_common.protocol.messages import decode
from crossmix_common.protocol.messages.setup import SignedManifest, SiteManifest
from support.audited import CPU, ODD_SITE

HEIGHT, DENSITY = Measurement.LUNG_HEIGHT, Measurement.LUNG_DENSITY


def get_signed_manifest(outcome, site):
    return next(reply for reply in outcome.replies[site] if isinstance(reply, SignedManifest))


def test_an_extreme_patient_does_not_show():
    patients = [{HEIGHT: value} for value in np.linspace(200, 260, 20)]
    profiles = [summarize_measurements([*patients[:-1], {HEIGHT: value}], 20) for value in (260, 2000)]
    assert profiles[0] == profiles[1] and profiles[0].ranges == {HEIGHT: (203, 256)}


def test_a_measurement_of_too_few_patients_is_withheld():
    patients = [{HEIGHT: 250, DENSITY: 150}] * 19 + [{HEIGHT: 250}]
    assert list(summarize_measurements(patients, 20).ranges) == [HEIGHT]


def test_only_sites_with_enough_training_patients_describe_the_model(finished):
    manifests = {
        site: decode(get_signed_manifest(finished, site).manifest, SiteManifest) for site in finished.homes
    }
    assert 10 <= sum(manifests[ODD_SITE].training.values()) < Policy().min_patients
    assert {site for site, manifest in manifests.items() if manifest.profile} == {"north", "south"}
    profile = Model.load(finished.directory.model, CPU).profile
    assert profile.ranges[Measurement.SCAN_HEIGHT] == (71.8, 80.6)
    (delivered,) = finished.homes["judge"].path.glob("runs/*/model")
    assert Model.load(delivered, CPU).profile == profile


@pytest.mark.parametrize(
    ("policy", "setting"),
    [(Policy(min_patients=21), "min_patients"), (Policy(dp_sgd=DpSgdPolicy(epsilon=8)), "dp_sgd")],
)
def test_egress_holds_back_a_profile_that_the_policy_forbids(finished, tmp_path, policy, setting):
    context = EgressContext("0" * 16, training_patients=40)
    with pytest.raises(RequestRejectedError, match=setting):
        release_message(get_signed_manifest(finished, "north"), context, policy, tmp_path)
