"""Classifiers that crossmix does not define: MONAI's, and those of plug-ins."""

import math

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from crossmix_common.config.monai_networks import MONAI_NETWORKS, MONAI_PREFIX
from crossmix_common.config.network import NetworkConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.plugins import NETWORK_GROUP, load_plugin
from crossmix_common.models.classifier import Classifier
from crossmix_common.models.residual import MAX_GROUPS, MIN_CHANNELS_PER_GROUP

INPUT_CHANNELS = 2
MIN_DENSENET_AXIS_LENGTH = 32
"""A DenseNet halves its input five times, and its pooling layers fail on an axis of one voxel."""


class PadToMinimum(nn.Module):
    """Appends zeros, which stand for voxels outside the mask, to axes shorter than `length`."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def forward(self, input: Tensor) -> Tensor:
        missing = [max(self._length - length, 0) for length in reversed(input.shape[2:])]
        return functional.pad(input, [count for after in missing for count in (0, after)])


class MonaiClassifier(Classifier):
    """The convolutional layers of a MONAI network, with its global average pooling and a new head."""

    def __init__(self, network: NetworkConfig, class_count: int) -> None:
        from monai.networks import nets  # takes seconds to import

        name = network.kind.removeprefix(MONAI_PREFIX)
        build = getattr(nets, name)
        arguments = MONAI_NETWORKS[name].model_validate(dict(network.arguments)).model_dump()
        if name.startswith("DenseNet"):
            source = build(spatial_dims=3, in_channels=INPUT_CHANNELS, out_channels=1, **arguments)
            layers = [PadToMinimum(MIN_DENSENET_AXIS_LENGTH), source.features, nn.ReLU()]
            head = source.class_layers.out
        elif name.startswith("resnet"):
            source = build(spatial_dims=3, n_input_channels=INPUT_CHANNELS, num_classes=1, **arguments)
            stem = [
                source.conv1,
                source.bn1,
                source.act,
                nn.Identity() if source.no_max_pool else source.maxpool,
            ]
            layers, head = [*stem, source.layer1, source.layer2, source.layer3, source.layer4], source.fc
        else:
            source = build(spatial_dims=3, in_channels=INPUT_CHANNELS, num_classes=1, **arguments)
            layers = [source.layer0, source.layer1, source.layer2, source.layer3, source.layer4]
            head = source.last_linear
        super().__init__(nn.Sequential(*layers), head.in_features, class_count)
        replace_batch_norm(self)

    def pool_features(self, maps: Tensor) -> Tensor:
        return maps.float().mean((2, 3, 4))


def build_plugin_classifier(network: NetworkConfig, class_count: int) -> Classifier:
    """Call the plug-in with the class count, and with `network.arguments` as keywords."""
    build = load_plugin(NETWORK_GROUP, network.kind)
    try:
        classifier = build(class_count, **dict(network.arguments))
    except (TypeError, ValueError) as error:
        raise CrossmixError(
            f"The network '{network.kind}' rejects network.arguments={dict(network.arguments)} ({error}). "
            "Correct them."
        ) from error
    if not isinstance(classifier, Classifier):
        raise CrossmixError(
            f"The network '{network.kind}' is a {type(classifier).__name__}. "
            "It must subclass crossmix.Classifier."
        )
    replace_batch_norm(classifier)
    return classifier


def replace_batch_norm(network: nn.Module) -> None:
    """Replace each BatchNorm by GroupNorm. At a one-class site, batch statistics would reveal the label."""
    for name, module in list(network.named_modules()):
        if isinstance(module, _BatchNorm):
            channels = module.num_features
            group_count = math.gcd(channels, min(MAX_GROUPS, max(channels // MIN_CHANNELS_PER_GROUP, 1)))
            network.set_submodule(name, nn.GroupNorm(group_count, channels))
