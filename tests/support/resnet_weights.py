"""Random weights under the names that the hub's files use."""

import itertools

import safetensors.torch
import torch

VGG19 = {0: (3, 64), 2: (64, 64), 5: (64, 128), 7: (128, 128), 10: (128, 256)}
VGG19 |= {12: (256, 256), 14: (256, 256), 16: (256, 256), 19: (256, 512)}


def write_weights(directory):
    """ResNet-18 up to its second stage, and VGG19 up to relu4_1."""
    generator, resnet, vgg = torch.Generator().manual_seed(0), {}, {}

    def sample_filters(inputs, outputs, kernel):
        return torch.randn(outputs, inputs, kernel, kernel, generator=generator) / kernel / inputs**0.5

    def add_layer(conv, norm, inputs, outputs, kernel):
        resnet[f"{conv}.weight"] = sample_filters(inputs, outputs, kernel)
        for part, minimum in (("weight", 0.5), ("bias", -0.5), ("running_mean", -0.5), ("running_var", 0.5)):
            resnet[f"{norm}.{part}"] = minimum + torch.rand(outputs, generator=generator)

    add_layer("conv1", "bn1", 3, 64, 7)
    add_layer("layer2.0.downsample.0", "layer2.0.downsample.1", 64, 128, 1)
    for stage, block, conv in itertools.product((1, 2), (0, 1), (1, 2)):
        name, inputs = f"layer{stage}.{block}", 64 if (block, conv) == (0, 1) else 64 * stage
        add_layer(f"{name}.conv{conv}", f"{name}.bn{conv}", inputs, 64 * stage, 3)
    for index, (inputs, outputs) in VGG19.items():
        vgg[f"features.{index}.weight"] = sample_filters(inputs, outputs, 3)
        vgg[f"features.{index}.bias"] = torch.rand(outputs, generator=generator) / 10
    safetensors.torch.save_file(resnet, directory / "resnet18.safetensors")
    safetensors.torch.save_file(vgg, directory / "vgg19.safetensors")
    return resnet, vgg
