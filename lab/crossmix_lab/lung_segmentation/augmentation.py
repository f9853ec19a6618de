"""Training samples: a source is deformed, given disease and gas, and rendered by a random scanner.

Lengths are in mm and intensities in HU. The literals are the ranges and probabilities of the distribution.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from crossmix_lab.lung_segmentation.sampling import Sampler, smooth_step
from crossmix_lab.lung_segmentation.sources import Source

AIR_HU = -1000.0


@dataclass(frozen=True)
class Anatomy:
    """The channels of a `Source` on the network's grid."""

    hu: Tensor
    lung_distance_mm: Tensor
    skin_distance_mm: Tensor
    abdomen: Tensor
    ignored: Tensor
    position_mm: Tensor
    """(z, y, x) in the source, relative to the centroid of its lungs."""

    is_scanned: Tensor
    is_chest: Tensor


@dataclass(frozen=True)
class Batch:
    hu: Tensor
    is_scanned: Tensor
    target: Tensor
    """The fraction of each voxel that is lung."""

    opacity: Tensor
    """The fraction of each voxel's air that an inserted lesion replaced."""

    loss_mask: Tensor


def _rotate_coordinates(first: Tensor, second: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return first * angle.cos() - second * angle.sin(), first * angle.sin() + second * angle.cos()


def _fill_air(hu: Tensor, fraction: Tensor) -> Tensor:
    return hu + (AIR_HU - hu) * fraction


def deform_sources(sources: list[Source], sampler: Sampler) -> Anatomy:
    """Apply an affine and an elastic transform, and select the slices that the scan covers."""
    uniform, normal, flag = sampler.draw_uniform, sampler.draw_normal, sampler.draw_flag
    geometry = torch.stack(
        [torch.stack([s.center_mm, s.extent_mm, torch.full((3,), s.is_chest)]) for s in sources]
    )
    center_mm, extent_mm, is_chest = geometry.to(sampler.device, non_blocking=True)[
        ..., None, None, None
    ].unbind(1)
    is_chest = is_chest[:, :1]
    z, y, x = sampler.get_coordinates_mm()
    scale = uniform(-0.3, 0.22).exp()
    z_scale = scale * uniform(0.72, 1.15) * (1 + flag(0.2) * uniform(0.1, 0.7))
    z = sampler.draw_sign(0.03) * z / z_scale + normal(25) - is_chest * flag(0.1) * uniform(100, 330)
    y = sampler.draw_sign(0.03) * (y + normal(12)) / (scale * uniform(0.8, 1.15))
    x = sampler.draw_sign(0.25) * (x + normal(12)) / (scale * uniform(0.88, 1.14))

    top_mm = extent_mm[:, :1] / 2 - center_mm[:, :1] + flag(0.3) * uniform(0, 80)
    is_trimmed = flag(0.35)
    top_mm = top_mm.lerp(uniform(40, 130), is_trimmed)
    bottom_mm = uniform(-200, -120).lerp(uniform(-120, -30), is_trimmed) - 1000 * flag(0.3)
    bottom_mm = bottom_mm.minimum(z.amax(2, keepdim=True).minimum(top_mm) - uniform(60, 200))
    is_scanned = ((z > bottom_mm) & (z < top_mm)).float()

    y, x = _rotate_coordinates(y, x, normal(0.1) + flag(0.05) * normal(0.5))
    z, y = _rotate_coordinates(z, y, normal(0.07))
    z, x = _rotate_coordinates(z, x, normal(0.06))
    position_mm = torch.cat(torch.broadcast_tensors(z, y, x), 1)
    position_mm += uniform(1, 11) * sampler.draw_field(110, 3) + uniform(0, 3) * sampler.draw_field(40, 3)
    grids = ((position_mm + center_mm) * (2 / extent_mm)).flip(1).permute(0, 2, 3, 4, 1)
    channels = torch.cat(
        [
            F.grid_sample(source.channels[None], grid[None], padding_mode="border", align_corners=False)
            for source, grid in zip(sources, grids, strict=True)
        ]
    )
    hu, lung_distance_mm, skin_distance_mm, abdomen, ignored = channels.split(1, 1)
    return Anatomy(
        hu, lung_distance_mm, skin_distance_mm, abdomen, ignored, position_mm, is_scanned, is_chest
    )


def vary_body(anatomy: Anatomy, sampler: Sampler) -> Tensor:
    """Return HU with other fat, bone density and enhancement, and with arms and objects beside the body."""
    uniform, flag, field = sampler.draw_uniform, sampler.draw_flag, sampler.draw_field
    hu, skin_mm, lung_mm = anatomy.hu, anatomy.skin_distance_mm, anatomy.lung_distance_mm
    z, y, x = anatomy.position_mm.split(1, 1)
    tissue = smooth_step(lung_mm - 3, 3) * smooth_step(-skin_mm - 3, 3)
    hu = hu + uniform(-0.55, 0.4) * (hu - 70).clamp(0)
    hu = hu + tissue * flag(0.25) * uniform(0, 0.8) * (30 - hu).clamp(0, 130)
    organs = field(45)
    mediastinum = smooth_step(60 - x.abs(), 20) * smooth_step(50 - y.abs(), 20) * smooth_step(hu, 40)
    enhancement = flag(0.25) * uniform(50, 350) * mediastinum * smooth_step(organs + 0.5, 0.5)
    viscera = anatomy.abdomen * flag(0.5) * uniform(-130, 70) * smooth_step(organs - 0.4, 0.2) * (hu > -30)
    hu = hu + tissue * (enhancement + viscera + uniform(0, 12) * organs)

    hu = _fill_air(hu, flag(0.2) * smooth_step(skin_mm - 4, 3))
    fat_mm = uniform(3, 26) * (1 + 0.3 * field(130)) - 100 * flag(0.7)
    outside = smooth_step(skin_mm + 5, 2) * smooth_step(lung_mm - 6, 2)
    hu = hu.lerp(hu.maximum(uniform(-120, -80)), outside * smooth_step(fat_mm.clamp(max=32) - skin_mm, 4))
    arm_mm = torch.hypot(x.abs() - uniform(135, 215), (y - uniform(-110, 40)) * uniform(0.5, 1)) - uniform(
        30, 55
    )
    arms = flag(0.35) * smooth_step(-arm_mm, 4) * smooth_step(z - uniform(-250, 130), 6)
    arm_hu = uniform(-60, 50) + flag(0.7) * 600 * smooth_step(-arm_mm - 28, 6)
    objects = flag(0.1) * smooth_step(uniform(0.05, 0.4) - field(90).abs(), 0.1) * (skin_mm > 0)
    return hu.lerp(hu.maximum(arm_hu), outside * arms.maximum(objects))


def draw_opacity(anatomy: Anatomy, sampler: Sampler) -> Tensor:
    """Return the airless fraction of lobar, dependent, round, patchy and diffuse disease."""
    uniform, normal, flag, field = (
        sampler.draw_uniform,
        sampler.draw_normal,
        sampler.draw_flag,
        sampler.draw_field,
    )
    position_mm = anatomy.position_mm
    z, y, x = position_mm.split(1, 1)
    coarse, fine = field(45), field(14)
    roughness_mm = flag(0.7) * (uniform(0, 14) * coarse + uniform(0, 7) * fine)

    def draw_lesion(probability: float, depth_mm: Tensor) -> Tensor:
        density = 1 - flag(0.22) * uniform(0, 0.7)
        return (
            flag(probability) * density * smooth_step(depth_mm + roughness_mm, 3 + flag(0.4) * uniform(0, 35))
        )

    def draw_lobe(probability: float, whole_lung_probability: float) -> Tensor:
        direction = F.normalize(normal(1, 3), dim=1)
        side = sampler.draw_sign()
        depth_mm = z * direction[:, :1] + y * direction[:, 1:2] + 0.5 * (x - 75 * side) * direction[:, 2:]
        depth_mm = depth_mm - uniform(-30, 65) + 300 * flag(whole_lung_probability)
        return draw_lesion(probability, depth_mm) * smooth_step(x * side, 6)

    large = draw_lobe(0.42, 0.05).maximum(draw_lobe(0.12, 0))
    dependent_mm = y + x * normal(0.15) - z * (0.1 + normal(0.2)) - uniform(-15, 65)
    large = large.maximum(draw_lesion(0.25, dependent_mm)) * anatomy.is_chest.maximum(flag(0.15))
    ball_mm = (position_mm - uniform(-110, 110, 3)).square().sum(1, keepdim=True).sqrt()
    opacity = large.maximum(draw_lesion(0.35, uniform(20, 70) - ball_mm))
    periphery = flag(0.6) * (anatomy.lung_distance_mm.clamp(max=0) + 12) / 15 + y * uniform(0, 0.012)
    patches = smooth_step(field(35) + 0.4 * fine + periphery - uniform(0.2, 1.6), uniform(0.2, 1.5))
    opacity = opacity.maximum(flag(0.35) * uniform(0.25, 1.3).clamp(max=1) * patches)
    diffuse = flag(0.3) * uniform(0, 0.8) ** 2 * (1 + y * uniform(0, 0.008) + uniform(0, 0.3) * coarse)
    return opacity.maximum(diffuse.clamp(0, 1)) * flag(0.88)


def insert_disease(hu: Tensor, opacity: Tensor, anatomy: Anatomy, sampler: Sampler) -> Tensor:
    """Fill the lung up to the pleura. The fill overlaps the wall by a random depth, so it leaves no seam."""
    uniform, flag, field = sampler.draw_uniform, sampler.draw_flag, sampler.draw_field
    lung_mm = anatomy.lung_distance_mm
    lung, texture = smooth_step(-lung_mm, 3), field(7)
    bullae = flag(0.15) * smooth_step(field(50) - uniform(-1, 1.2), 0.5)
    hu = _fill_air(hu, uniform(0.5, 1) * bullae * smooth_step(-lung_mm - 3, 3))
    level_hu = uniform(-15, 60) + flag(0.1) * uniform(0, 50) + uniform(0, 12) * texture
    level_hu = level_hu.lerp(uniform(-90, 10), smooth_step(lung_mm - uniform(0.5, 6), 2))
    bronchograms = flag(0.35) * uniform(100, 700) * smooth_step(texture - uniform(1.2, 2.2), 0.8)
    filled_hu = hu.maximum(level_hu - lung * bronchograms)
    return hu.lerp(filled_hu, opacity * smooth_step(9 - lung_mm, 2))


def insert_gas(hu: Tensor, anatomy: Anatomy, sampler: Sampler) -> Tensor:
    """Insert gas into the stomach, the bowel, the chest wall and the mediastinum."""
    uniform, flag, field = sampler.draw_uniform, sampler.draw_flag, sampler.draw_field
    lung_mm, loops = anatomy.lung_distance_mm, field(28)
    stomach = flag(0.35) * smooth_step(field(70) + 0.2 * loops - uniform(0.5, 1.8), 0.15)
    bowel = flag(0.4) * smooth_step(loops - uniform(0.5, 2), 0.4)
    gut = stomach.maximum(bowel) * anatomy.abdomen * smooth_step(lung_mm - uniform(3.5, 9), 2.5)
    gut = gut * smooth_step(uniform(-70, -10) - anatomy.position_mm[:, :1], 6)
    half_width_mm = uniform(2, 6)
    sheet = smooth_step(half_width_mm - (lung_mm - half_width_mm - uniform(7, 22)).abs(), 3)
    streaks = smooth_step(field(10) - uniform(0, 1), 0.6) * smooth_step(lung_mm - 8, 2)
    wall = flag(0.15) * sheet.lerp(streaks, flag(0.35)) * smooth_step(field(130) - uniform(-0.2, 1), 0.2)
    wall = wall * smooth_step(-anatomy.skin_distance_mm - 4, 2) * (hu < 200)
    return _fill_air(hu, uniform(0.88, 1) * gut.maximum(wall))


def _draw_slice_operator(sampler: Sampler) -> Tensor:
    """Return [batch, z, z] matrices that acquire slices of 6 to 18 mm and interpolate them back."""
    slice_count = sampler.shape[0]
    step = (1 + sampler.draw_flag(0.4) * sampler.draw_uniform(0, 2)).view(-1, 1, 1)
    indices = torch.arange(slice_count, device=sampler.device)
    distance = (indices[:, None] * step - indices).abs()
    sigma = step * (sampler.draw_uniform(0.2, 0.65) + 0.4 * sampler.draw_flag(0.12)).view(-1, 1, 1)
    acquisition = (-0.5 * (distance / sigma) ** 2).softmax(2)
    return F.normalize((1 - distance / step).clamp(0).mT + 1e-9, 1, 2) @ acquisition


def render_scan(hu: Tensor, target: Tensor, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """Apply a kernel, slice profile, noise, calibration, field of view and display window."""
    uniform, normal, flag = sampler.draw_uniform, sampler.draw_normal, sampler.draw_flag
    noise = torch.randn_like(hu) * uniform(0, 1) ** 3
    hu = hu + 50 * noise
    for tap in (uniform(-0.1, 0.2), flag(0.2) * uniform(0.1, 0.33), flag(0.1) * uniform(0.1, 0.33)):
        for axis in (3, 4):
            hu = hu.lerp(hu.roll(1, axis) + hu.roll(-1, axis) - hu, tap)
    operator = _draw_slice_operator(sampler)
    hu, target = ((operator @ volume.flatten(3)[:, 0]).view_as(volume) for volume in (hu, target))
    hu = (
        hu * (1 + normal(0.03))
        + normal(12)
        + 25 * noise.flip(2)
        + flag(0.2) * normal(25) * sampler.draw_field(70)
    )

    _, y, x = sampler.get_coordinates_mm()
    y, x = y + normal(12), x + normal(10)
    radius_mm = torch.hypot(y, x).lerp(y.abs().maximum(x.abs()), flag(0.3))
    in_view = smooth_step(uniform(110, 200) + 500 * flag(0.55) - radius_mm, 4)
    hu = _fill_air(hu, 1 - in_view)
    ceiling_hu = uniform(-10, 10) + flag(0.2) * uniform(0, 300) + 5000 * flag(0.75)
    return hu.minimum(ceiling_hu), target * in_view


@torch.no_grad()
def generate_batch(sources: list[Source], sampler: Sampler) -> Batch:
    """Return one training sample from each of `sources`."""
    anatomy = deform_sources(sources, sampler)
    opacity = draw_opacity(anatomy, sampler)
    hu = insert_gas(insert_disease(vary_body(anatomy, sampler), opacity, anatomy, sampler), anatomy, sampler)
    hu, target = render_scan(hu, smooth_step(-anatomy.lung_distance_mm, 3), sampler)
    return Batch(hu, anatomy.is_scanned, target, opacity, anatomy.is_scanned * (1 - anatomy.ignored))
