"""The lung segmentation U-Net in PyTorch, and its export for the client's NumPy implementation."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

SPACING_MM = (6.0, 4.5, 4.5)
CHANNEL_COUNTS = (16, 40, 64, 72)
INPUT_WINDOWS_HU = ((-1000.0, 0.0), (-160.0, 340.0))
"""Each window is scaled to [0, 1]. Air is 0 in both, like the convolutions' padding."""

BOUNDARY_WINDOW_HU = (-800.0, 0.0)
OUTPUT_GAIN = 4.0


def apply_window(hu: Tensor, window_hu: tuple[float, float]) -> Tensor:
    return ((hu - window_hu[0]) / (window_hu[1] - window_hu[0])).clamp(0, 1)


class Layer(nn.Module):
    """A convolution, batch normalization and ReLU."""

    def __init__(self, convolution: nn.Conv3d | nn.ConvTranspose3d) -> None:
        super().__init__()
        self.convolution, self.norm = convolution, nn.BatchNorm3d(convolution.out_channels)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu(self.norm(self.convolution(features)))

    def fold_norm(self) -> tuple[Tensor, Tensor]:
        """Return the weight, as [z, y, x, input, output], and the bias, with the normalization folded in."""
        assert self.norm.running_var is not None and self.norm.running_mean is not None
        gain = self.norm.weight / (self.norm.running_var + self.norm.eps).sqrt()
        channel_axes = (0, 1) if self.convolution.transposed else (1, 0)
        weight = self.convolution.weight.permute(2, 3, 4, *channel_axes) * gain
        return weight, self.norm.bias - self.norm.running_mean * gain


class LungNetwork(nn.Module):
    """Predicts an offset and a gain at half resolution. The logit is `offset + hu_gain * windowed HU`.

    The network thus decides where the lungs are, and the scan's own values locate the pleura, on any grid.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleDict()
        input_count = len(INPUT_WINDOWS_HU) + 1
        for level, (finer, count) in enumerate(itertools.pairwise((input_count, *CHANNEL_COUNTS))):
            self.layers[f"down{level}"] = Layer(nn.Conv3d(finer, count, 2, stride=2, bias=False))
            for index in range(2 if level else 1):
                self.layers[f"encode{level}_{index}"] = Layer(
                    nn.Conv3d(count, count, 3, padding=1, bias=False)
                )
            if level:
                self.layers[f"up{level}"] = Layer(nn.ConvTranspose3d(count, finer, 2, stride=2, bias=False))
                self.layers[f"decode{level}"] = Layer(nn.Conv3d(finer, finer, 3, padding=1, bias=False))
        self.head = nn.Conv3d(CHANNEL_COUNTS[0], 2, 1)

    def forward(self, hu: Tensor, is_scanned: Tensor) -> Tensor:
        """Return logits shaped like `hu`, [batch, 1, z, y, x]. `is_scanned` is 0 in slices of padding."""
        channels = [*(apply_window(hu, window) for window in INPUT_WINDOWS_HU), torch.ones_like(hu)]
        features = (torch.cat(channels, 1) * is_scanned).contiguous(memory_format=torch.channels_last_3d)
        skips = []
        for level in range(len(CHANNEL_COUNTS)):
            features = self.layers[f"down{level}"](features)
            for index in range(2 if level else 1):
                features = features + self.layers[f"encode{level}_{index}"](features)
            skips.append(features)
        for level in range(len(CHANNEL_COUNTS) - 1, 0, -1):
            features = skips[level - 1] + self.layers[f"up{level}"](features)
            features = features + self.layers[f"decode{level}"](features)
        coefficients = OUTPUT_GAIN * self.head(features).float().contiguous()
        offset, hu_gain = F.interpolate(coefficients, scale_factor=2, mode="trilinear").split(1, 1)
        return offset + hu_gain * (2 * apply_window(hu, BOUNDARY_WINDOW_HU) - 1)

    @torch.no_grad()
    def export_tensors(self) -> dict[str, Tensor]:
        """Return everything that the client needs for inference, in float16."""
        assert self.head.bias is not None
        tensors = {
            "spacing_mm": torch.tensor(SPACING_MM),
            "input_windows_hu": torch.tensor(INPUT_WINDOWS_HU),
            "boundary_window_hu": torch.tensor(BOUNDARY_WINDOW_HU),
            "head.weight": OUTPUT_GAIN * self.head.weight.flatten(1).T,
            "head.bias": OUTPUT_GAIN * self.head.bias,
        }
        for name, layer in self.layers.items():
            assert isinstance(layer, Layer)
            tensors[f"{name}.weight"], tensors[f"{name}.bias"] = layer.fold_norm()
        return {name: tensor.half().cpu().contiguous() for name, tensor in tensors.items()}
