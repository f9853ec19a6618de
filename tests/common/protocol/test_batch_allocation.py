from hypothesis import given
from hypothesis import strategies as st

from crossmix_common.protocol.batch_allocation import allocate_scans
from support.tiny import tiny_study


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=30), st.integers(1, 128))
def test_rounding_never_shrinks_the_batch(sizes, batch_size):
    study = tiny_study(training={"batch_size": batch_size})
    weights = {f"site{index}": size / sum(sizes) for index, size in enumerate(sizes)}
    counts = allocate_scans(study, weights)
    assert sum(counts.values()) * study.renderings >= batch_size
    assert all(
        1 <= counts[site] < weight * batch_size / study.renderings + 2 for site, weight in weights.items()
    )
