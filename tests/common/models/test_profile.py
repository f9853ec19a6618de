import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from crossmix_common.models.profile import DataProfile, Measurement, merge_profiles, widen_to_bin_edges

HEIGHT, WIDTH = Measurement.LUNG_HEIGHT, Measurement.LUNG_WIDTH


@given(st.floats(1, 1e5))
def test_widened_values_are_valid_edges_one_bin_apart(value):
    low, high = widen_to_bin_edges(value, value)
    assert low <= value * 1.005 and value <= high * 1.005 and high / low < 1.14
    DataProfile(patient_minimum=20, ranges={HEIGHT: (low, high)})


@pytest.mark.parametrize("edges", [(231.7, 256), (256, 228), (0, 256)])
def test_a_profile_holds_only_ascending_bin_edges(edges):
    with pytest.raises(ValidationError):
        DataProfile(patient_minimum=20, ranges={HEIGHT: edges})


def test_merging_takes_the_envelope_of_shared_measurements():
    first = DataProfile(patient_minimum=20, ranges={HEIGHT: (128, 181), WIDTH: (203, 256)})
    second = DataProfile(patient_minimum=30, ranges={HEIGHT: (228, 256)})
    assert merge_profiles([first, None, second]) == DataProfile(
        patient_minimum=20, ranges={HEIGHT: (128, 256)}
    )
    assert merge_profiles([None]) is None
