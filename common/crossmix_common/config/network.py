"""The `[network]` table, and the registry of network kinds.

To add a network, subclass `crossmix_common.models.classifier.Classifier` and add a row to `NETWORKS`.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from crossmix_common.config.monai_networks import MONAI_NETWORKS, MONAI_PREFIX
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.plugins import get_plugin_name
from crossmix_common.core.schema import FrozenModel, Name, fold_case


@dataclass(frozen=True)
class NetworkSpec:
    builder: str
    """`module:name` of a callable from a `NetworkConfig` and a class count to a `Classifier`.

    It is imported on first use, so that reading a study does not load torch.
    """

    keys: frozenset[str]
    """The keys of the `[network]` table that it reads."""


RESNET_KEYS = frozenset(
    {"pretrained", "widths", "blocks", "stem_kernel", "stem_pool", "centred", "windows_hu"}
)
EXTERNAL_KEYS = frozenset({"arguments", "windows_hu"})

NETWORKS = {
    "opacity": NetworkSpec(
        "crossmix_common.models.opacity:OpacityNetwork", frozenset({"cell_width", "pretrained"})
    ),
    "resnet3d": NetworkSpec("crossmix_common.models.resnet:build_resnet3d", RESNET_KEYS),
    "slices": NetworkSpec("crossmix_common.models.imagenet:ImagenetClassifier", RESNET_KEYS),
    **{
        MONAI_PREFIX + name: NetworkSpec("crossmix_common.models.external:MonaiClassifier", EXTERNAL_KEYS)
        for name in MONAI_NETWORKS
    },
}
PLUGIN_NETWORK = NetworkSpec("crossmix_common.models.external:build_plugin_classifier", EXTERNAL_KEYS)

WINDOWS_HU = ((-1000.0, -300.0), (-500.0, 200.0))
"""The default input channels: air to ground glass, and ground glass to soft tissue."""

MAX_ARGUMENTS = 32

Window = tuple[float, float]
Argument = tuple[Name, bool | int | float | Name]


def _validate_kind(kind: str) -> str:
    if get_plugin_name(fold_case(kind)):
        return fold_case(kind)
    for known in NETWORKS:
        if known.lower() == fold_case(kind):
            return known
    raise ValueError(f"there is no network kind '{kind}'. Use plugin:NAME, or one of: {', '.join(NETWORKS)}")


def _to_sorted_items(values: Any) -> Any:
    """A table is kept as pairs, so that the configuration stays hashable."""
    return sorted(values.items()) if isinstance(values, dict) else values


class NetworkConfig(FrozenModel):
    kind: Annotated[str, BeforeValidator(_validate_kind)] = "opacity"
    """A key of `NETWORKS`, or `plugin:NAME`.

    `slices` is a 2D ResNet over each slice, with max pooling between slices.
    """
    cell_width: Annotated[int, Field(ge=1, le=256)] = 16
    """Channels of each trained layer."""
    pretrained: bool = False
    """Use ImageNet weights, which only the coordinator downloads. `opacity` keeps them frozen."""
    widths: Annotated[
        tuple[Annotated[int, Field(ge=8, le=1024, multiple_of=8)], ...], Field(min_length=1, max_length=6)
    ] = (16, 32, 64)
    """Channels of each stage."""
    blocks: tuple[Annotated[int, Field(ge=0, le=8)], ...] = (0, 1, 1)
    """Residual blocks in each stage."""
    stem_kernel: Literal[3, 5, 7] = 3
    stem_pool: bool = False
    centred: bool = True
    """A 3D ResNet trained from scratch then sees densities relative to each scan's mean."""
    windows_hu: tuple[Window, Window] = WINDOWS_HU
    """The lowest and highest HU of each input channel."""
    arguments: Annotated[
        tuple[Argument, ...], BeforeValidator(_to_sorted_items), Field(max_length=MAX_ARGUMENTS)
    ] = ()
    """Keywords for the constructor of a MONAI network or a plug-in."""

    @property
    def spec(self) -> NetworkSpec:
        return NETWORKS.get(self.kind, PLUGIN_NETWORK)

    @model_validator(mode="before")
    @classmethod
    def _infer_kind(cls, values: Any) -> Any:
        """A table that sets a ResNet's keys and no `kind` describes a 3D ResNet."""
        if isinstance(values, dict) and not RESNET_KEYS.isdisjoint(values):
            return {"kind": "resnet3d", **values}
        return values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(self.widths) != len(self.blocks):
            raise ValueError(
                f"widths has {len(self.widths)} stages and blocks has {len(self.blocks)}. "
                "Give one number of blocks for each of the widths"
            )
        if any(low >= high for low, high in self.windows_hu):
            raise ValueError(f"windows_hu is {self.windows_hu}. Give each window as [lowest, highest]")
        for key in ("pretrained", "windows_hu", "arguments"):
            if key not in self.spec.keys and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(
                    f"{key} is set, and kind '{self.kind}' does not use it. Remove {key}, or set another kind"
                )
        if self.kind.startswith(MONAI_PREFIX):
            try:
                MONAI_NETWORKS[self.kind.removeprefix(MONAI_PREFIX)].validate_input(
                    dict(self.arguments), "arguments"
                )
            except CrossmixError as error:
                raise ValueError(str(error).replace("\n", "\n  ")) from None
        return self
