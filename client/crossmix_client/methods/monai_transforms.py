"""Reading scans, restyling and MINI as MONAI transforms."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import RandomizableTransform, Transform
from monai.utils import convert_to_dst_type, convert_to_tensor
from torch import Tensor

from crossmix_client.data.preprocessing.pipeline import prepare_scan
from crossmix_client.data.single_scan import read_single_scan
from crossmix_client.methods.mini import mix_and_interpolate
from crossmix_client.methods.restyle import sample_style_blends
from crossmix_client.methods.style.filters import StyleFilter
from crossmix_client.methods.style.spectrum import BANDS, compute_log_gain, measure_styles
from crossmix_common.config import migrations
from crossmix_common.config.methods import MiniConfig, RestyleConfig
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.arrays import Floats
from crossmix_common.core.errors import CrossmixError

Sample = Mapping[Hashable, Any]


class LoadScan(Transform):
    """From the path of a NIfTI file or DICOM series to [(HU, mask), z, y, x], as exported models take it."""

    def __init__(self, preparation: PreprocessingConfig | Mapping[str, Any]) -> None:
        self.preparation = PreprocessingConfig.validate_input(
            migrations.migrate_table("preparation", dict(preparation)), "The preparation"
        )

    def __call__(self, data: str | Path) -> Tensor:
        prepared = prepare_scan(read_single_scan(Path(data)), self.preparation)
        return torch.from_numpy(np.stack([prepared.hu, prepared.mask], dtype=np.float32))


def scanner_style(images: Iterable[Any], *, slice_axis: int = -1) -> Floats:
    """The mean style of one scanner's images, each of one channel and in HU."""
    return np.mean([measure_styles(_to_slices_first(image, slice_axis))[0] for image in images], axis=0)


class RandRestyled(RandomizableTransform):
    """Render an image in HU in a random blend of two `styles`, with random blur, noise and offset on top."""

    def __init__(
        self,
        key: Hashable = "image",
        *,
        styles: Sequence[Floats] = (),
        own_style: Floats | None = None,
        strength: float = 1.0,
        slice_axis: int = -1,
    ) -> None:
        super().__init__()
        if any(np.shape(style) != BANDS for style in (*styles, *([] if own_style is None else [own_style]))):
            raise CrossmixError(f"A style has the shape {BANDS}. Measure each with scanner_style.")
        self.key, self.styles, self.own_style, self.slice_axis = key, np.array(styles), own_style, slice_axis
        self.strength = RestyleConfig.validate_input({"strength": strength}, "RandRestyled").strength

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        hu = _to_slices_first(data[self.key], self.slice_axis)
        if len(hu) != 1:
            raise CrossmixError(f"'{self.key}' has {len(hu)} channels. Restyle one, in HU, before windowing.")
        rng, log_gain = np.random.default_rng(self.R.randint(2**31, size=4)), np.zeros((1, *BANDS))
        if len(self.styles):
            own = measure_styles(hu)[0] if self.own_style is None else self.own_style
            log_gain = compute_log_gain(own, sample_style_blends(self.styles, 1, rng))
        restyled = StyleFilter.draw_random(log_gain, rng, self.strength).apply_to(hu)
        return {**data, self.key: _restore_layout(restyled, data[self.key], self.slice_axis)}


class RandMinid(RandomizableTransform):
    """Mix-and-Interpolate a windowed image with a random one of `partners`, and mix their one-hot labels."""

    def __init__(
        self,
        key: Hashable = "image",
        label_key: Hashable = "label",
        *,
        partners: Sequence[Sample],
        depth: int = 3,
        prob: float = 0.5,
        slice_axis: int = -1,
    ) -> None:
        settings = MiniConfig.validate_input({"depth": depth, "probability": prob}, "RandMinid")
        super().__init__(settings.probability)
        if not len(partners):
            raise CrossmixError("RandMinid has no partners. Give it a list or Dataset of samples.")
        self.key, self.label_key, self.partners = key, label_key, partners
        self.depth, self.slice_axis = settings.depth, slice_axis

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        self.randomize(None)
        label = self._read_label(data)
        if not self._do_transform:
            return {**data, self.label_key: label}
        partner, fraction = self.partners[self.R.randint(len(self.partners))], self.R.random()
        own, other = (_to_slices_first(sample[self.key], self.slice_axis) for sample in (data, partner))
        if len(own) != len(other):
            raise CrossmixError(
                f"'{self.key}' has {len(own)} channels and its partner {len(other)}. Match them."
            )
        other = torch.nn.functional.interpolate(other[None].to(own), own.shape[1:], mode="trilinear")
        fractions = own.new_tensor([[fraction], [1 - fraction]])
        (mixed,) = mix_and_interpolate(torch.stack([own[None], other]), fractions, self.depth)
        return {
            **data,
            self.key: _restore_layout(mixed, data[self.key], self.slice_axis),
            self.label_key: fraction * label + (1 - fraction) * self._read_label(partner).to(label),
        }

    def _read_label(self, sample: Sample) -> Tensor:
        label = convert_to_tensor(sample[self.label_key], torch.float32, wrap_sequence=True)
        if label.numel() < 2:
            raise CrossmixError(
                f"'{self.label_key}' is a class number, which cannot be mixed. Make it one-hot."
            )
        return label


def _to_slices_first(image: Any, slice_axis: int) -> Tensor:
    tensor = convert_to_tensor(image, torch.float32)
    if tensor.ndim != 4:
        raise CrossmixError(
            f"An image has the shape {tuple(tensor.shape)}. Give a volume with its channel first, "
            "as EnsureChannelFirst makes it."
        )
    return tensor.movedim(slice_axis, 1)


def _restore_layout(volume: Tensor, image: Any, slice_axis: int) -> Any:
    """With the image's axes, type and metadata."""
    return convert_to_dst_type(volume.movedim(1, slice_axis).contiguous(), image, torch.float32)[0]
