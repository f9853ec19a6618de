import numpy as np

from crossmix_common.protocol.messages import decode
from crossmix_common.protocol.messages.rounds import MaskedUpdate, TrainRequest
from support.local import LocalFederation
from support.tiny import tiny_study


def test_each_update_on_the_wire_is_uniform_noise_that_never_repeats(tmp_path, tiny_sites):
    federation = LocalFederation(tmp_path, tiny_sites)
    federation.run_study(tiny_study(training={"rounds": 2}))
    updates = [
        np.frombuffer(decode(response, MaskedUpdate).masked, np.uint8)
        for _, request, response in federation.wire
        if isinstance(request, TrainRequest)
    ]
    assert len(updates) == 6
    # Unmasked fixed-point gradients, and differences under a reused mask, are mostly 0x00 and 0xFF bytes.
    for values in (*updates, *(first - second for first, second in zip(updates, updates[3:], strict=False))):
        assert np.isin(values, (0, 255)).mean() < 0.03
