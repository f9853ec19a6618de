"""The volumes that training samples are cut from: labelled chests, and procedural shapes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from crossmix_lab.lung_segmentation.sampling import Sampler, smooth_step

CHEST_SPACING_MM = (3.0, 2.5, 2.5)
_PHANTOM_SHAPE = (80, 96, 112)
_PHANTOM_SPACING_MM = (5.0, 4.0, 4.0)


@dataclass(frozen=True)
class Source:
    channels: Tensor
    """[5, z, y, x]: HU; signed distance to the lungs and to the skin, in mm and negative inside; 1 where
    bowel gas may be inserted; and 1 where the label is unknown."""

    extent_mm: Tensor
    center_mm: Tensor
    """The centroid of the lungs, relative to the center of the volume, as (z, y, x)."""

    is_chest: bool


def load_chest(channels: Tensor) -> Source:
    spacing_mm, shape = torch.tensor(CHEST_SPACING_MM), torch.tensor(channels.shape[1:])
    center_mm = ((channels[1] < 0).nonzero().float().mean(0).cpu() - (shape - 1) / 2) * spacing_mm
    return Source(channels.float(), shape * spacing_mm, center_mm, is_chest=True)


def _measure_superellipsoid(offsets_mm: list[Tensor], radii_mm: list[Tensor], exponent: Tensor) -> Tensor:
    """Return the approximate signed distance to the surface, in mm."""
    terms = [(offset.abs() / radius).clamp(1e-3) for offset, radius in zip(offsets_mm, radii_mm, strict=True)]
    norm = torch.stack(torch.broadcast_tensors(*(term**exponent for term in terms))).sum(0) ** (1 / exponent)
    return (norm - 1) * torch.stack(radii_mm).amin(0)


def generate_phantoms(count: int, device: torch.device) -> list[Source]:
    """Return geometric torsos with lungs, and lungless torsos, heads and boxes, some with air cavities."""
    sampler = Sampler(count, _PHANTOM_SHAPE, _PHANTOM_SPACING_MM, device)
    uniform, flag = sampler.draw_uniform, sampler.draw_flag
    z, y, x = sampler.get_coordinates_mm()
    has_lungs = flag(0.6)
    is_head = (1 - has_lungs) * flag(0.4)

    def draw_exponent() -> Tensor:
        return 2 + flag(0.3) * uniform(0, 2.5) ** 2

    width, depth = uniform(135, 185), uniform(95, 145)
    width, depth = width.lerp(uniform(85, 125), is_head), depth.lerp(uniform(105, 150), is_head)
    length = uniform(600, 900).lerp(uniform(110, 190), is_head.maximum((1 - has_lungs) * flag(0.3)))
    skin_mm = _measure_superellipsoid([z, y, x], [length, depth, width], draw_exponent())
    hu = uniform(0, 60).lerp(uniform(-120, -70), flag(0.5) * smooth_step(skin_mm + uniform(4, 22), 3))
    skull = is_head * smooth_step(uniform(3, 7) - (skin_mm + uniform(8, 15)).abs(), 3)
    spine_mm = torch.hypot(x, y - depth * uniform(0.5, 0.75)) - uniform(12, 24)
    spine = flag(0.6) * (1 - is_head) * smooth_step(-spine_mm, 3)

    exponent, height, shift = draw_exponent(), uniform(85, 165), width * uniform(0.4, 0.5)
    lung_width = torch.minimum(shift - 4, 0.92 * width - shift) * uniform(0.75, 1)
    lung_mm = torch.minimum(
        *(
            _measure_superellipsoid(
                [z, y, x - side * shift],
                [height * uniform(0.9, 1.1), depth * uniform(0.55, 0.75), lung_width * uniform(0.9, 1)],
                exponent,
            )
            for side in (-1, 1)
        )
    )
    heart_offsets_mm = [z + uniform(0, 60), y + uniform(10, 45), x - uniform(0, 25)]
    heart_radii_mm = [uniform(45, 110), uniform(35, 60), uniform(30, 60)]
    heart_mm = _measure_superellipsoid(heart_offsets_mm, heart_radii_mm, uniform(2, 2.5)) + 200 * flag(0.4)
    lung_mm = lung_mm.maximum(-heart_mm).maximum(skin_mm + 8).maximum(spine * 4 - 40 * (spine == 0))
    lung_mm = lung_mm + 1000 * (1 - has_lungs)
    vessels = flag(0.6) * uniform(200, 700) * smooth_step(sampler.draw_field(8) - uniform(1.5, 2.5), 0.5)
    hu = hu.lerp(uniform(250, 1000), skull.maximum(spine))
    hu = hu + flag(0.3) * uniform(0, 250) * smooth_step(-heart_mm, 3)
    hu = hu.lerp(uniform(-930, -720) + vessels, smooth_step(-lung_mm, 3))

    cavity_offsets_mm = [z + uniform(-60, 60), y + depth * uniform(0, 0.5), x + uniform(-25, 25)]
    cavity_mm = _measure_superellipsoid(
        cavity_offsets_mm, list(uniform(15, 80, 3).split(1, 1)), draw_exponent()
    )
    cavity_mm = cavity_mm.lerp(skin_mm + uniform(8, 40), flag(0.25))
    cavity = (1 - has_lungs) * flag(0.5) * smooth_step(-cavity_mm.maximum(skin_mm + 6), 3)
    table = flag(0.4) * smooth_step(
        uniform(2, 6) - (y - depth - uniform(5, 25) + x**2 * uniform(0, 1e-3)).abs(), 3
    )
    hu = hu.lerp(-1000 + 1200 * table * (skin_mm > 0), smooth_step(skin_mm, 3).maximum(cavity))

    abdomen = (skin_mm < -15) & (lung_mm > 5) & (z < -0.6 * height + 400 * (1 - has_lungs))
    channels = torch.cat(
        [hu, lung_mm.clamp(-40, 40), skin_mm.clamp(-30, 35), abdomen, torch.zeros_like(hu)], 1
    )
    extent_mm = torch.tensor(_PHANTOM_SHAPE) * torch.tensor(_PHANTOM_SPACING_MM)
    return [Source(volume, extent_mm, torch.zeros(3), is_chest=False) for volume in channels]
