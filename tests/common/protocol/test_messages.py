import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from crossmix_common.protocol.messages import (
    PROTOCOL_VERSION,
    Array,
    InvalidMessageError,
    ProtocolVersionError,
    decode,
)
from crossmix_common.protocol.messages.rounds import TrainRequest
from crossmix_common.protocol.messages.setup import IdentityRequest


@given(arrays(np.float32, array_shapes(min_side=0), elements=st.floats(-1e6, 1e6, width=32)))
def test_arrays_round_trip(values):
    sent = TrainRequest(attempt=1, round=0, weights=Array.from_values(values))
    np.testing.assert_array_equal(decode(sent.encode(), TrainRequest).weights.to_numpy(*values.shape), values)


@given(st.binary(max_size=64))
def test_any_other_bytes_are_rejected(body):
    with pytest.raises(InvalidMessageError):
        decode(body, IdentityRequest, TrainRequest)


@pytest.mark.parametrize(
    "weights",
    [{"shape": [1], "data": np.float32("nan").tobytes()}, {"shape": [2], "data": bytes(4)}, {"shape": [1]}],
)
def test_invalid_arrays_are_rejected(weights):
    with pytest.raises(InvalidMessageError):
        decode(
            msgpack.packb([PROTOCOL_VERSION, "Train", {"attempt": 1, "round": 0, "weights": weights}]),
            TrainRequest,
        )


def test_version_kind_size_and_depth_are_checked():
    with pytest.raises(ProtocolVersionError):
        decode(msgpack.packb([PROTOCOL_VERSION + 1, "Hello", {"nonce": bytes(32)}]), IdentityRequest)
    with pytest.raises(InvalidMessageError, match="unexpected"):
        decode(IdentityRequest(nonce=bytes(32)).encode(), TrainRequest)
    with pytest.raises(InvalidMessageError, match="oversized"):
        decode(bytes(2 << 20), IdentityRequest)
    with pytest.raises(InvalidMessageError):
        decode(b"\x91" * 100_000, IdentityRequest)
