import numpy as np
import pytest
from opacus.accountants.analysis.gdp import eps_from_mu

from crossmix_client.privacy.accountant import PrivacyAccountant, ReleaseLedger, compute_cost, compute_epsilon
from crossmix_client.privacy.erasure import erase_patient
from crossmix_client.privacy.policy import Policy
from crossmix_client.runtime.stage_session import StageSession
from crossmix_client.state.secret import Secret
from crossmix_common.config.classes import Classes
from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages.setup import RegisterRequest, SetupRequest, SignedManifest
from support.local import LocalFederation
from support.tiny import tiny_study, write_sites


def release_statistic(home, data, topic="style", scans=None):
    """By default, each value of `data` stands for another cohort."""
    accountant = PrivacyAccountant(home, Policy(), Secret(home), map(str, scans or [data]))
    return accountant.release_statistic(topic, data, 20, 2.0, lambda: np.zeros(4000)), accountant.epsilon


def test_the_conversion_agrees_with_opacus():
    assert compute_epsilon(1.5**2, 1e-5) == pytest.approx(eps_from_mu(mu=1.5, delta=1e-5))
    assert compute_epsilon(compute_cost(8, 1e-5), 1e-5) == pytest.approx(8)


def test_noise_fits_its_cost_and_differs_between_sites(tmp_path):
    first, second = (release_statistic(tmp_path / name, b"data")[0] for name in "ab")
    assert np.std(first.values) == pytest.approx(2.0 / first.cost**0.5, rel=0.05)
    assert abs(np.corrcoef(first.values, second.values)[0, 1]) < 0.1


def test_the_budget_holds_across_runs(tmp_path):
    assert release_statistic(tmp_path, b"0") == release_statistic(tmp_path, b"0")
    results = [release_statistic(tmp_path, bytes([n])) for n in range(10)]
    assert 7 < results[-1][1] <= 8
    assert results[-1] == results[-2]
    assert release_statistic(tmp_path, b"0", "another topic")[0] is None


def test_a_damaged_ledger_is_not_a_fresh_budget(tmp_path):
    (tmp_path / ReleaseLedger.FILE).write_text("{")
    with pytest.raises(CrossmixError, match="damaged"):
        release_statistic(tmp_path, b"data")


@pytest.mark.parametrize(
    ("scans", "is_reused"),
    [(range(50), True), (range(200), True), (range(49), False), (range(201), False), (range(60, 160), False)],
)
def test_only_a_large_change_of_the_cohort_spends_budget(tmp_path, scans, is_reused):
    first = release_statistic(tmp_path, b"before", scans=range(100))
    assert (release_statistic(tmp_path, b"after", scans=scans) == first) == is_reused
    assert release_statistic(tmp_path, b"renamed", scans=range(100))[0] == first[0]


def test_twenty_studies_with_erasures_share_the_first_style(tmp_path):
    sites = write_sites(tmp_path / "sites", count=30)
    local, styles = LocalFederation(tmp_path, sites), set()
    home = local.homes["north"]
    for number in range(20):
        if number in (2, 4, 6, 8):
            assert erase_patient(home, f"covid/scan{number:03}.nii")
        if number == 10:
            for path in (sites / "north" / "covid").iterdir():
                path.rename(path.with_stem(f"renamed-{path.stem}"))
        grid = {"shape": [8, 12, 16 + 4 * (number % 2)], "style_units": "mm"}
        study = tiny_study(holdout=0.01 * (number % 5), preparation=grid)
        local.approve_study(study)
        request = RegisterRequest(run=f"{number:016}", study=study, participants=local.participants)
        session = local.sites["north"].join_run(request, bytes(32))
        setup = SetupRequest(
            manifests=(SignedManifest.from_manifest(session.manifest, home.identity),),
            classes=Classes(trained=("covid", "normal")),
            stage="classifier",
        )
        styles.add(StageSession(session, setup, b"")._payload.arrays["style"].data)
    assert len(styles) == 1
    assert len(ReleaseLedger.load(home.path).releases) == 1
