import pytest
from opacus.accountants import RDPAccountant

from crossmix_client.privacy.dp_ledger import (
    DpSgdLedger,
    NoiseLevel,
    calibrate_noise_multiplier,
    compute_training_epsilon,
)


@pytest.mark.parametrize("epsilon", [0.1, 2, 8, 100])
def test_calibrated_noise_spends_nearly_the_whole_budget(epsilon):
    multiplier = calibrate_noise_multiplier(epsilon, 1e-5, 0.02, 200)
    assert 0.95 * epsilon < compute_training_epsilon(((multiplier, 0.02, 200),), 1e-5) <= epsilon


def test_steps_that_an_earlier_release_stored_still_count(tmp_path):
    (tmp_path / DpSgdLedger.FILE).write_text('{"version":1,"history":[[2.0,0.1,30]]}')
    level = NoiseLevel(own_multiplier=1, peer_multiplier=1, peer_count=3, sampling_rate=0.1)
    ledger = DpSgdLedger.load(tmp_path).add_steps("run", level, 10).add_steps("run", level, 20)
    expected = RDPAccountant()
    expected.history = [(2.0, 0.1, 60)]
    assert ledger.compute_epsilon(1e-5, 0) == pytest.approx(expected.get_epsilon(1e-5), rel=0.01)
    assert (
        ledger.compute_epsilon(1e-5, 0, "run")
        < ledger.compute_epsilon(1e-5, 0)
        < ledger.compute_epsilon(1e-5, 3)
    )
