"""The registry of training methods, and their settings.

To add a method, add a row to `METHODS` and a module with `build_transform` to `crossmix_client.methods`. A
method with its own settings also gets a class here, and a field of `MethodConfig`.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from crossmix_common.core.plugins import get_plugin_name
from crossmix_common.core.schema import FrozenModel, Name, fold_case

Exchange = Literal["style", "partners", "codes"]


@dataclass(frozen=True)
class MethodSpec:
    """Code is named as `module:function` and imported on first use, since each role installs only its own."""

    transform: str
    """A site's builder of the `BatchTransform`."""
    tables: tuple[str, ...] = ()
    """The tables of settings that the method reads."""
    exchanges: tuple[Exchange, ...] = ()
    """What sites send their peers before training."""
    pretraining: str | None = None
    """The builder of the stages that precede the classifier."""
    channel_count: int = 2
    """In each rendering that the transform returns."""


def _locate_transform(module: str) -> str:
    return f"crossmix_client.methods.{module}:build_transform"


METHODS = {
    "restyle": MethodSpec(_locate_transform("restyle"), ("restyle",), ("style",)),
    "plain": MethodSpec(_locate_transform("plain")),
    "blind": MethodSpec(_locate_transform("restyle"), ("restyle",)),
    "mini": MethodSpec(_locate_transform("mini"), ("mini", "partners"), ("partners",)),
    "restyle-mini": MethodSpec(
        _locate_transform("restyle_mini"), ("restyle", "mini", "partners"), ("style", "partners")
    ),
    "mixup": MethodSpec(_locate_transform("mixup"), ("mini", "partners"), ("partners",)),
    "cutmix": MethodSpec(_locate_transform("cutmix"), ("mini", "partners"), ("partners",)),
    "cutout": MethodSpec(_locate_transform("cutout"), ("mini",)),
    "adasin": MethodSpec(_locate_transform("adasin_features"), ("adasin",), ("codes",), channel_count=3),
}
ADASIN_GAN = MethodSpec(
    _locate_transform("adasin"),
    ("adasin",),
    ("codes",),
    pretraining="crossmix_common.optim.adasin_stages:build_adasin_stages",
)
"""Method `adasin` under `adasin.form = "gan"`."""
PLUGIN_METHOD = MethodSpec(_locate_transform("plugin"))

EXCHANGE_DESCRIPTIONS: dict[Exchange, str] = {
    "style": "the scanner's mean spectrum, with privacy noise",
    "partners": "low-resolution averages of groups of patients, which are patient data",
    "codes": "mean statistics of the scans' features, with privacy noise",
}


def _validate_method(method: str) -> str:
    if fold_case(method) not in tuple(METHODS) and not get_plugin_name(fold_case(method)):
        raise ValueError(f"there is no method '{method}'. Use one of: {', '.join(METHODS)}, plugin:NAME")
    return fold_case(method)


class RestyleConfig(FrozenModel):
    strength: Annotated[float, Field(ge=0, le=3)] = 1.0
    """Scales the random changes."""

    blur_mm: Annotated[float, Field(ge=0, le=20)] = 1.0
    axial_blur_mm: Annotated[float, Field(ge=0, le=50)] = 2.0
    """The widest random blurs within a slice and along z, as Gaussian sigmas."""

    blur: Annotated[float, Field(ge=0, le=5)] = 1.2
    """Replaces both of those under `preparation.style_units = "voxels"`."""

    trim: bool = True
    """Round the lung mask off at random. It does not apply to the opacity network."""

    consistency: Annotated[float, Field(ge=0, le=100)] = 0.5
    """Above 0, a scan is rendered twice, and this weighs the squared difference between its logits."""

    @property
    def renderings(self) -> int:
        return 2 if self.consistency else 1


Interpolation = Annotated[Literal["trilinear", "area", "nearest"], BeforeValidator(fold_case)]


class MiniConfig(FrozenModel):
    """The defaults are the paper's. Mixup, CutMix and Cutout take their probability from here too."""

    depth: Annotated[int, Field(ge=2, le=6)] = 3
    """The paper's λ."""

    probability: Annotated[float, Field(ge=0, le=1)] = 0.5
    volumes: Annotated[int, Field(ge=2, le=8)] = 2
    """In one mix: the site's own scan, and partners."""

    own_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The minimum fraction of the site's own scan."""

    labels: Annotated[Literal["soft", "hard"], BeforeValidator(fold_case)] = "soft"
    precedence: Annotated[tuple[Annotated[Name, BeforeValidator(fold_case)], ...], Field(max_length=32)] = ()
    """A hard label is the first of these classes in the mix. By default, the study's positive class."""

    fusion: Interpolation = "trilinear"
    unification: Interpolation = "nearest"
    stretch: bool = True


class PartnerConfig(FrozenModel):
    """The partners that the study requests. A site whose policy is stricter shares no partners."""

    group: Annotated[int, Field(ge=1, le=1000)] = 10
    """Patients averaged into one partner."""

    shape: tuple[
        Annotated[int, Field(ge=1, le=512)],
        Annotated[int, Field(ge=1, le=512)],
        Annotated[int, Field(ge=1, le=512)],
    ] = (8, 8, 12)


Weight = Annotated[float, Field(ge=0, le=1000)]
Rounds = Annotated[int, Field(ge=1, le=1_000_000)]


class AdasinConfig(FrozenModel):
    """Only the GAN reads `GAN_KEYS`. Those that are None follow from the study's grid and training."""

    form: Annotated[Literal["features", "gan"], BeforeValidator(fold_case)] = "features"
    """`features` normalizes the opacity network's features. `gan` generates a ResNet's inputs."""

    consistency: Annotated[float, Field(ge=0, le=100)] = 0.5
    """As `restyle.consistency`."""

    perceiver: Annotated[Literal["vgg19", "resnet18"] | None, BeforeValidator(fold_case)] = None
    """The ImageNet network behind the content and style losses."""

    width: Annotated[int, Field(ge=8, le=256, multiple_of=8)] | None = None
    halvings: Annotated[int, Field(ge=1, le=3)] | None = None
    """From a slice to its structure code."""

    structure: Annotated[int, Field(ge=1, le=64)] = 8
    """Channels of the structure code."""

    texture: Annotated[int, Field(ge=1, le=2048)] | None = None
    """Length of the texture code."""

    rounds: Rounds | None = None
    """Of the autoencoder. The other stages before the classifier take a fixed share of this."""

    slices: Annotated[int, Field(ge=1, le=64)] = 2
    """Taken from each scan of a batch."""

    content_weight: Weight = 1.0
    style_weight: Weight = 10.0
    adversarial_weight: Weight = 0.02
    pixel_weight: Weight = 10.0
    """Ties coarse densities to the original's, which keeps lesions. The paper has no such term."""

    detail_weight: Weight = 1.0
    """Matches the size of the finest detail, which ImageNet's features hardly see. Not in the paper."""

    clusters: Annotated[int, Field(ge=1, le=64)] = 3
    terms: Annotated[int, Field(ge=1, le=64)] = 6
    """Numbers shared for each cluster. More of either carry more privacy noise."""

    probability: Annotated[float, Field(ge=0, le=1)] = 0.5
    """That the classifier sees a generated scan in place of the original."""

    @property
    def renderings(self) -> int:
        return 2 if self.consistency else 1


GAN_KEYS = frozenset(f"adasin.{key}" for key in AdasinConfig.model_fields.keys() - {"form", "consistency"})


class MethodConfig(FrozenModel):
    method: Annotated[str, BeforeValidator(_validate_method)] = "restyle"
    dp_epsilon: Annotated[float, Field(ge=0.1, le=100)] | None = None
    """Train with patient-level DP-SGD at every site, with the noise at which one run costs this ε."""

    restyle: RestyleConfig = RestyleConfig()
    mini: MiniConfig = MiniConfig()
    partners: PartnerConfig = PartnerConfig()
    adasin: AdasinConfig = AdasinConfig()

    @property
    def requested_exchanges(self) -> list[Exchange]:
        """The method's exchanges, and a style, which the audit swaps under every method."""
        return sorted({*self.exchanges, "style"})

    @property
    def renderings(self) -> int:
        """Of each scan in a step."""
        return 2 if self.consistency else 1

    @property
    def consistency(self) -> float:
        """The weight of the consistency loss under the study's method."""
        if "adasin" in self.method_spec.tables:
            return self.adasin.consistency
        return self.restyle.consistency if "restyle" in self.method_spec.tables else 0

    @property
    def exchanges(self) -> tuple[Exchange, ...]:
        return self.method_spec.exchanges

    @property
    def method_spec(self) -> MethodSpec:
        if self.method == "adasin" and self.adasin.form == "gan":
            return ADASIN_GAN
        return METHODS.get(self.method, PLUGIN_METHOD)
