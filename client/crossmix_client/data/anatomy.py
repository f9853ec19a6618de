"""Checking that an upright volume is a whole chest, in true HU, of a possible size and orientation."""

from typing import NoReturn

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from crossmix_client.data.preprocessing.morphology import Mask
from crossmix_client.data.preprocessing.segmentation import LungSegmentation
from crossmix_client.data.volume import AIR_HU, ScanRejectedError, Volume, sample_planes
from crossmix_common.core.rejections import RejectionReason

MAX_AIR_HU = -750
MIN_TISSUE_HU = -300
MIN_TISSUE_FRACTION = 0.02
TISSUE_MEDIAN_HU = (-200, 150)
MAX_TISSUE_QUARTILE_HU = 500
MIN_MATRIX = 48
MIN_FIELD_OF_VIEW_MM = 50
MAX_PADDING_FRACTION = 0.6
"""Of the lungs. Values that were scaled too far fall below `PADDING_HU`, and are read as air."""

TAIL_FRACTION = 0.005
"""The fraction of the lungs at each end that does not count for their size."""

TYPICAL_HEIGHT_RATIO = 0.95
"""The height of whole lungs, relative to the width of the pair."""

TRUNCATION_LIMITS = ((0.4, 0.6), (0.85, 0.72))
"""Lungs are truncated if an end slice cuts this fraction of their widest section, and the height ratio is
below this value. Stacks that lack only the apices or the bases are taller."""

MAX_IN_PLANE_CUT = 0.6
"""The fraction of the lungs' outline, seen from one side, that the field of view may cut."""

MIN_HALF_CHEST_CUT = 0.7
MAX_LUNG_SIZE_MM = 450
HEIGHT_RATIOS = (0.52, 1.8)
DEPTH_RATIOS = (0.35, 1.25)
MAX_GAP_RATIO = 0.6
"""Along the axis on which the lungs lie side by side, the mediastinum has less air than this, relative to
the smaller lung."""

MAX_UPWARD_WIDENING = 0.08
"""The mean of z x² in standardized coordinates. It is negative, since the lungs widen towards their bases."""

MAX_POSTERIOR_SKEWNESS = 0.15
"""The skewness along y. It is negative, since the heart leaves less lung in front."""

_SIDES = ("base", "apex", "front", "back", "right", "left")
_CONVERSION_HINT = "Convert it again from the original DICOM files."


def check_chest_values(volume: Volume) -> None:
    """Reject a volume whose air or soft tissue has the wrong value, or that is impossibly small."""
    if min(volume.hu.shape[1:]) < MIN_MATRIX:
        return  # segmentation reports a crop as having no lungs
    values = sample_planes(volume.hu).ravel()
    tissue = values[values > MIN_TISSUE_HU]
    if len(tissue) < MIN_TISSUE_FRACTION * len(values):
        _reject_values(f"it has no soft tissue above {MIN_TISSUE_HU} HU")
    median_hu, quartile_hu = np.quantile(tissue, [0.5, 0.75])
    if not TISSUE_MEDIAN_HU[0] <= median_hu <= TISSUE_MEDIAN_HU[1] or quartile_hu > MAX_TISSUE_QUARTILE_HU:
        _reject_values(f"its soft tissue is at about {quartile_hu:.0f}, not near 40")
    if (air_hu := np.quantile(values, 0.005)) > MAX_AIR_HU:
        _reject_values(f"its air is at about {air_hu:.0f}, not near -1000")
    if (width_mm := (volume.spacing_mm * volume.hu.shape)[1:].max()) < MIN_FIELD_OF_VIEW_MM:
        raise ScanRejectedError(
            RejectionReason.GEOMETRY,
            f"By its header it is {width_mm:.3g} mm wide, which no chest is. Correct its voxel size or, "
            "if it is a crop, use a study without the lung mask.",
        )


def check_anatomy(volume: Volume, segmentation: LungSegmentation) -> None:
    """Reject lungs that are badly truncated, or whose size or orientation is anatomically impossible."""
    lungs, body = segmentation.lungs, segmentation.body
    sample = np.s_[::2, ::2, ::2]
    indices = (
        ((np.arange(0, count, 2) + 0.5) * size / count).astype(int)
        for size, count in zip(volume.hu.shape, lungs.shape, strict=True)
    )
    hu = volume.hu[np.ix_(*indices)]
    if np.count_nonzero(hu[lungs[sample]] == AIR_HU) > MAX_PADDING_FRACTION * lungs[sample].sum():
        _reject_values("its lungs are empty, or far below the value of air")
    # A learned mask tends to the usual shape, so the orientation is judged from the air connected to it.
    components = ndimage.label((hu < MIN_TISSUE_HU) & body[sample])[0]
    air = np.isin(components, np.setdiff1d(components[lungs[sample]], 0))
    is_bimodal = [_measure_gap_ratio(profile) < MAX_GAP_RATIO for profile in _compute_profiles(air)]
    is_pair = is_bimodal[2]
    if not is_pair and any(is_bimodal):
        _reject_geometry(
            "By its header, one lung lies above or in front of the other, so its axes are swapped"
        )
    profiles = _compute_profiles(lungs)
    size_mm = np.array([_measure_length(profile) for profile in profiles]) * segmentation.spacing_mm
    _check_coverage(lungs, body, profiles, size_mm)
    height_ratio, depth_ratio = size_mm[:2] / size_mm[2]
    is_distorted = not (
        HEIGHT_RATIOS[0] <= height_ratio <= HEIGHT_RATIOS[1]
        and DEPTH_RATIOS[0] <= depth_ratio <= DEPTH_RATIOS[1]
    )
    if size_mm.max() > MAX_LUNG_SIZE_MM or (is_pair and is_distorted):
        _reject_geometry(
            f"By its header, its lungs are {size_mm[2]:.0f} mm wide, {size_mm[1]:.0f} mm deep and "
            f"{size_mm[0]:.0f} mm high, so its voxel size is wrong"
        )
    if is_pair:
        _check_direction(air | lungs[sample])


def _check_direction(air: Mask) -> None:
    z_profile, y_profile, x_profile = _compute_profiles(air)
    widening = (
        _standardize_indices(z_profile) @ air.sum(axis=1) @ _standardize_indices(x_profile) ** 2 / air.sum()
    )
    if widening > MAX_UPWARD_WIDENING:
        _reject_geometry("By its header, the lung bases lie above the apices, so it is upside down")
    if np.average(_standardize_indices(y_profile) ** 3, weights=y_profile) > MAX_POSTERIOR_SKEWNESS:
        _reject_geometry("By its header, the heart lies behind the lungs, so its front and back are swapped")


def _check_coverage(
    lungs: Mask, body: Mask, profiles: list[NDArray[np.intp]], size_mm: NDArray[np.float64]
) -> None:
    cuts = [
        count / profiles[axis].max() for axis in range(3) for count in _count_cut_voxels(lungs, body, axis)
    ]
    height_mm, depth_mm, width_mm = size_mm
    side = 2 + int(np.argmax(cuts[2:]))
    if cuts[side] > MAX_IN_PLANE_CUT:
        _reject_truncated(
            f"the field of view cuts through {min(cuts[side], 1):.0%} of their widest section, "
            f"at the {_SIDES[side]}",
            "Export a reconstruction that includes the whole chest wall.",
        )
    sagittal_areas = np.count_nonzero(body, axis=(0, 1))
    if width_mm < depth_mm and sagittal_areas[[0, -1]].max() > MIN_HALF_CHEST_CUT * sagittal_areas.max():
        _reject_truncated(
            f"it shows one side of the chest, with {width_mm:.0f} mm of lung from right to left",
            "Export a reconstruction that includes both lungs.",
        )
    side = int(np.argmax(cuts[:2]))
    if any(cuts[side] >= cut and height_mm < ratio * width_mm for cut, ratio in TRUNCATION_LIMITS):
        _reject_truncated(
            f"it covers {height_mm:.0f} mm of them, about {height_mm / width_mm / TYPICAL_HEIGHT_RATIO:.0%} "
            f"of the height of lungs this wide, and its slice nearest the {_SIDES[side]} cuts through "
            f"{min(cuts[side], 1):.0%} of their widest section",
            "Export the series that covers the lungs from apex to base.",
        )


def _count_cut_voxels(lungs: Mask, body: Mask, axis: int) -> tuple[int, int]:
    """Count the lung voxels with no chest wall before them along `axis`, and those with none after them."""
    lungs, outside = np.moveaxis(lungs, axis, 0), ~np.moveaxis(body, axis, 0)
    return (
        int((lungs[0] | (lungs[1:] & outside[:-1]).any(axis=0)).sum()),
        int((lungs[-1] | (lungs[:-1] & outside[1:]).any(axis=0)).sum()),
    )


def _standardize_indices(profile: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return each index in standard deviations from the mean of the distribution `profile`."""
    offsets = np.arange(len(profile)) - np.average(np.arange(len(profile)), weights=profile)
    return offsets / np.sqrt(np.average(offsets**2, weights=profile) + 1 / 12)  # the variance within a voxel


def _compute_profiles(mask: Mask) -> list[NDArray[np.intp]]:
    """Count the voxels in each plane along z, y and x."""
    axial = np.count_nonzero(mask, axis=0)
    return [np.array([np.count_nonzero(plane) for plane in mask]), axial.sum(axis=1), axial.sum(axis=0)]


def _measure_gap_ratio(profile: NDArray[np.intp]) -> float:
    """Return the lowest count near the median, relative to the lower of the peaks on either side."""
    if not profile.any():
        return 1.0
    start, stop = np.searchsorted(profile.cumsum() / profile.sum(), [0.3, 0.7])
    gap = start + int(profile[start : stop + 1].argmin())
    return float(profile[gap] / min(profile[: gap + 1].max(), profile[gap:].max()))


def _measure_length(profile: NDArray[np.intp]) -> int:
    first, last = np.searchsorted(profile.cumsum() / profile.sum(), [TAIL_FRACTION, 1 - TAIL_FRACTION])
    return int(last - first + 1)


def _reject_values(problem: str) -> NoReturn:
    raise ScanRejectedError(
        RejectionReason.NOT_HU,
        f"Its values are not those of a chest in Hounsfield units: {problem}. {_CONVERSION_HINT}",
    )


def _reject_geometry(problem: str) -> NoReturn:
    raise ScanRejectedError(RejectionReason.GEOMETRY, f"{problem}. {_CONVERSION_HINT}")


def _reject_truncated(problem: str, remedy: str) -> NoReturn:
    raise ScanRejectedError(RejectionReason.TRUNCATED, f"Its lungs are truncated: {problem}. {remedy}")
