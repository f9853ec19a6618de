"""Loading prepared scans from the cache onto the device."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from crossmix_client.data.cache import CacheEntry

_READERS = ThreadPoolExecutor(8, "reader")


def load_scans(entries: Sequence[CacheEntry], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return HU and masks. A GPU outpaces one reading thread, so several read into pinned memory."""
    is_gpu, shape = device.type == "cuda", (len(entries), *entries[0].shape)
    hu, mask = (torch.empty(shape, dtype=dtype, pin_memory=is_gpu) for dtype in (torch.int16, torch.uint8))
    rows = entries, hu.numpy(), mask.numpy()
    list(_READERS.map(CacheEntry.read_into, *rows) if is_gpu else map(CacheEntry.read_into, *rows))
    return hu.to(device, non_blocking=True), mask.to(device, non_blocking=True)
