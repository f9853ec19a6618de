import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crossmix_client.training.sampler import compute_expected_draws, draw_patients


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(1, 40))
def test_no_patient_is_drawn_twice_until_all_are_drawn(scan_counts, draw_count):
    expected_draws = compute_expected_draws(np.array(scan_counts) / sum(scan_counts), draw_count)
    for seed in range(5):
        drawn = draw_patients(expected_draws, np.random.default_rng(seed))
        assert (len(drawn), len(set(drawn))) == (draw_count, min(draw_count, len(scan_counts)))


def test_distinct_draws_keep_the_classes_balanced():
    probabilities = np.r_[np.full(10, 0.5 / 10), np.full(90, 0.5 / 90)]
    rng, expected_draws = np.random.default_rng(0), compute_expected_draws(probabilities, 16)
    counts = np.bincount(np.concatenate([draw_patients(expected_draws, rng) for _ in range(2000)]))
    np.testing.assert_allclose(counts / 2000, 16 * probabilities, atol=0.03)
