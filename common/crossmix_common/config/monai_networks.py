"""The MONAI classifiers that a study can name, and the constructor arguments that it may set.

Dropout is not among them: it draws from torch's global generator, so a resumed run would differ.
"""

from typing import Annotated

from pydantic import Field

from crossmix_common.core.schema import FrozenModel

MONAI_PREFIX = "monai:"


class DenseNetArguments(FrozenModel):
    init_features: Annotated[int, Field(ge=8, le=256)] = 64
    growth_rate: Annotated[int, Field(ge=4, le=64)] = 32
    bn_size: Annotated[int, Field(ge=1, le=8)] = 4


class ResNetArguments(FrozenModel):
    widen_factor: Annotated[float, Field(ge=0.125, le=2)] = 1.0
    conv1_t_size: Annotated[int, Field(ge=3, le=7)] = 7
    conv1_t_stride: Annotated[int, Field(ge=1, le=2)] = 1
    no_max_pool: bool = False


class SeNetArguments(FrozenModel):
    reduction: Annotated[int, Field(ge=2, le=64)] = 16


MONAI_NETWORKS: dict[str, type[FrozenModel]] = {
    **dict.fromkeys(("DenseNet121", "DenseNet169", "DenseNet201", "DenseNet264"), DenseNetArguments),
    **dict.fromkeys(("resnet10", "resnet18", "resnet34", "resnet50", "resnet101"), ResNetArguments),
    **dict.fromkeys(("SEResNet50", "SEResNet101", "SEResNext50", "SEResNext101"), SeNetArguments),
}
"""By name in `monai.networks.nets`. The defaults are MONAI's."""
