"""Weight-standardized 3D convolutions, with their fast paths for CPUs and for mixed precision."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def padded_conv3d(input: Tensor, filters: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """In AVX-512's bfloat16, the filters' gradient is garbage if oneDNN pads a volume thinner than them."""
    if torch.is_autocast_enabled("cpu") and input.shape[2] < filters.shape[2]:
        input = functional.pad(input, (0, 0, 0, 0, padding, padding))
        return functional.conv3d(input, filters, bias, stride, (0, padding, padding))
    return functional.conv3d(input, filters, bias, stride, padding)


class StandardizedConv(nn.Module):
    """A convolution whose filters have zero mean and unit variance (Qiao et al. 2019)."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.stride, self.padding = stride, kernel // 2
        bound = (inputs * kernel**3) ** -0.5
        # Stored channels-last, as convolution kernels want it, which saves a copy in every step.
        self.weight = nn.Parameter(
            torch.empty(outputs, kernel, kernel, kernel, inputs).uniform_(-bound, bound)
        )

    def standardize_filters(self) -> Tensor:
        return functional.layer_norm(self.weight, self.weight.shape[1:], eps=1e-8).permute(0, 4, 1, 2, 3)

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.is_cpu and input[:, 0].numel() < len(self.weight) * self.stride**3:
            return self._convolve_by_matmul(input)
        return padded_conv3d(input, self.standardize_filters(), None, self.stride, self.padding)

    def _convolve_by_matmul(self, input: Tensor) -> Tensor:
        """With fewer voxels than filters, a CPU's convolution spends most of its time reordering weights."""
        patches = functional.pad(input.movedim(1, -1), (0, 0, *(self.padding,) * 6))
        for axis in (1, 2, 3):
            patches = patches.unfold(axis, self.weight.shape[1], self.stride)
        filters = self.standardize_filters().movedim(1, -1).flatten(1)
        return functional.linear(patches.movedim(4, -1).flatten(4), filters).movedim(-1, 1)


class StemConv(StandardizedConv):
    """A stride-2 convolution. In mixed precision it runs at stride 1, on 2×2×2 blocks folded into channels.

    The result is the same. Matrix units are nearly idle on two channels and busy on sixteen.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, stride=2)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(input.device.type):
            return super().forward(input.contiguous(memory_format=torch.channels_last_3d))
        padding = [
            n for side in reversed(input.shape[2:]) for n in (self.padding + 1, self.padding - 1 + side % 2)
        ]
        filters = functional.pad(self.standardize_filters(), (1, 0) * 3)
        return functional.conv3d(_fold_blocks(functional.pad(input, padding)), _fold_blocks(filters))


def _fold_blocks(volumes: Tensor) -> Tensor:
    n, c, z, y, x = volumes.shape
    blocks = volumes.reshape(n, c, z // 2, 2, y // 2, 2, x // 2, 2).permute(0, 1, 3, 5, 7, 2, 4, 6)
    return blocks.reshape(n, 8 * c, z // 2, y // 2, x // 2).contiguous(memory_format=torch.channels_last_3d)
