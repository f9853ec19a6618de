from crossmix_common.core.backoff import compute_backoff_s


def test_the_delay_doubles_from_the_first_failure_up_to_the_limit():
    assert [compute_backoff_s(count, 0.5, 3) for count in (0, 1, 2, 3, 4, 10**6)] == [0, 0.5, 1, 2, 3, 3]
