from unittest import mock

import pytest
import torch

from crossmix_common.core.device import Device
from crossmix_common.core.errors import CrossmixError


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_convolution_check_passes_on_a_working_device_and_names_a_failure(bfloat16):
    device = Device(torch.device("cpu"), bfloat16)
    device.verify_convolution()
    unsupported = RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA_DSA")
    with (
        mock.patch("torch.conv3d", side_effect=unsupported),
        pytest.raises(CrossmixError, match=r"no kernel image is available\)\. Install a torch build"),
    ):
        device.verify_convolution()
