import numpy as np
import pytest

from crossmix_common.evaluation.comparison import AucDifference

BIN_COUNT = 16


def count_jointly(bins):
    return np.histogram2d(*bins, bins=np.arange(BIN_COUNT + 1))[0]


@pytest.mark.parametrize("seed", range(5))
def test_the_difference_equals_delongs_test_on_the_patients(seed):
    rng = np.random.default_rng(seed)
    positives = (rng.normal(9, 2, 30) + rng.normal([[0], [1]], 1, (2, 30))).astype(int).clip(0, BIN_COUNT - 1)
    negatives = (rng.normal(7, 2, 45) + rng.normal(0, 1, (2, 45))).astype(int).clip(0, BIN_COUNT - 1)
    wins = (np.sign(positives[:, :, None] - negatives[:, None, :]) + 1) / 2
    contrast = np.array([-1, 1])
    variance = contrast @ (np.cov(wins.mean(2)) / 30 + np.cov(wins.mean(1)) / 45) @ contrast

    difference = AucDifference.from_joint_histograms(count_jointly(positives), count_jointly(negatives))

    assert difference.value == pytest.approx(contrast @ wins.mean((1, 2)))
    assert difference.high - difference.value == pytest.approx(1.96 * variance**0.5, rel=1e-3)
    assert (difference.p_value < 0.05) == (not difference.low <= 0 <= difference.high)


def test_a_model_does_not_differ_from_itself():
    difference = AucDifference.from_joint_histograms(np.diag([1.0, 2, 9]), np.diag([7.0, 3, 1]))
    assert str(difference) == "+0.000 (+0.000 to +0.000), p = 1.000"
