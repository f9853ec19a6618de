"""Exit of the site process after an unrecoverable CUDA error."""

import logging

import torch

from crossmix_common.protocol.messages import Message
from crossmix_common.protocol.messages.setup import Rejection, RejectionCode

log = logging.getLogger(__name__)


def exit_on_gpu_failure(reply: Message, _size: int) -> None:
    """After most CUDA errors only a new process can use the GPU, and a container's runtime starts one."""
    if isinstance(reply, Rejection) and reply.code is RejectionCode.FAILED:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            log.critical("The GPU has failed, so the site exits. Check `nvidia-smi`, then start it again.")
            raise SystemExit(1) from None
