"""The frozen ImageNet network behind the content and style losses."""

import torch
from torch import Tensor, nn

from crossmix_common.config.network import NetworkConfig
from crossmix_common.config.presets import RESNET18
from crossmix_common.models import imagenet
from crossmix_common.models.adasin.moments import compute_moments
from crossmix_common.models.adasin.sizes import AdasinSizes
from crossmix_common.models.pretrained import PretrainedWeights

CHANNELS = {"vgg19": (64, 128, 256, 512), "resnet18": (64, 64, 128, 256)}
VGG_CONVOLUTIONS = (2, 2, 4)
"""Before each of its first three poolings."""

MOMENT_FLOOR = 0.05
"""Added to moments before their logarithm, so that channels near zero do not dominate."""


class PerceptualNetwork(nn.Module):
    """Its levels end at VGG19's relu1_1 to relu4_1, or at ResNet-18's stem and stages."""

    def __init__(self, sizes: AdasinSizes) -> None:
        super().__init__()
        self.model, channels = sizes.perceptual_model, CHANNELS[sizes.perceptual_model][: sizes.levels]
        if self.model == "vgg19":
            self.levels = _build_vgg19(channels)
        else:
            blocks = (2,) * (len(channels) - 1)
            shape = {"kind": "slices", "pretrained": True, "widths": channels[1:], "blocks": blocks}
            network = NetworkConfig.model_validate(RESNET18 | shape)
            self.levels = imagenet.build_trunk(network)

    @torch.no_grad()
    def load(self) -> None:
        if self.model == "resnet18":
            imagenet.load_resnet18(self)
            return
        weights = PretrainedWeights.locate_file("vgg19")
        _, *layers = (layer for level in self.levels for layer in level.children())
        for index, layer in enumerate(layers):
            for name, values in layer.named_parameters():
                values.copy_(weights.read_tensor(f"features.{index}.{name}", *values.shape))

    def forward(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        """The content, which is the deepest level, and the style: the log moments of every level."""
        maps, mask, style = slices[:, :-1], slices[:, -1:], list[Tensor]()
        for level in self.levels:
            maps = level(maps)
            style += compute_moments(maps, mask)
        return maps.float(), (torch.cat(style, dim=1) + MOMENT_FLOOR).log()


def get_style_length(sizes: AdasinSizes) -> int:
    return 2 * sum(CHANNELS[sizes.perceptual_model][: sizes.levels])


def _build_vgg19(channels: tuple[int, ...]) -> nn.Sequential:
    def build_convolution(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]

    levels = [nn.Sequential(imagenet.WindowsToRgb(), *build_convolution(imagenet.RGB_CHANNELS, channels[0]))]
    for inputs, outputs, count in zip(channels, channels[1:], VGG_CONVOLUTIONS, strict=False):
        layers = [layer for _ in range(count - 1) for layer in build_convolution(inputs, inputs)]
        levels.append(nn.Sequential(*layers, nn.MaxPool2d(2), *build_convolution(inputs, outputs)))
    return nn.Sequential(*levels)
