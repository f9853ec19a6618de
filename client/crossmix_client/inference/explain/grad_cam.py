"""Grad-CAM (Selvaraju et al. 2017): where in a scan a model finds its evidence for a class."""

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import ndimage

from crossmix_client.data.preprocessing.pipeline import PreparedScan, prepare_scan
from crossmix_client.data.volume import Volume
from crossmix_common.core.arrays import Floats
from crossmix_common.core.device import to_device
from crossmix_common.models.artifact import Model
from crossmix_common.models.opacity import OpacityNetwork

FIGURE_SLICE_COUNT = 6
FIGURE_SLICE_SHAPE = (224, 320)
WINDOW_HU = (-1000, 300)
MAX_OVERLAY_OPACITY = 0.6


def compute_heat_map(model: Model, scan: PreparedScan, label: str, shape: tuple[int, ...]) -> Floats:
    """Return the evidence for `label` from 0 to 1, on a grid of `shape` with the same extent as `scan`."""
    classes, device = model.classes, model.device.torch_device
    inputs = model.network.encode_input(to_device(scan.hu[None], device), to_device(scan.mask[None], device))
    with torch.no_grad():
        maps = model.network.body(inputs)
    logits = model.network.head(model.network.pool_features(maps.requires_grad_()))[0]
    label_index = classes.reported.index(label)
    is_label = torch.tensor([classes.get_reported_index(name) == label_index for name in classes.trained])
    (gradient,) = torch.autograd.grad(logits[is_label].logsumexp(0) - logits[~is_label].logsumexp(0), maps)
    cells = (gradient.mean((2, 3, 4), keepdim=True) * maps.detach()).sum(1)[0].relu().double().cpu().numpy()
    # A strided convolution centers cell i on voxel i × stride, and block averaging on the block's middle.
    stride = 2 ** np.ceil(np.log2(np.divide(scan.hu.shape, cells.shape)))
    first_center = (stride - 1) / 2 if isinstance(model.network, OpacityNetwork) else 0
    zoom = np.divide(scan.hu.shape, shape)
    offset = ((zoom - 1) / 2 - first_center) / stride
    values = ndimage.affine_transform(cells, np.diag(zoom / stride), offset, shape, order=1, mode="nearest")
    return values / (values.max() or 1)


def resample_to_source(heat_map: Floats, scan: PreparedScan, source: Volume) -> Volume:
    """Resample `heat_map` from the grid of `scan` to the voxels of `source`, in percent and 0 outside."""
    matrix = np.linalg.solve(scan.affine, source.affine)
    percent = ndimage.affine_transform(
        100 * heat_map.T, matrix, output_shape=source.hu.shape[::-1], output=np.int16, order=1
    )
    return Volume(percent.T, source.affine)


def draw_grad_cam(model: Model, volume: Volume, scan: PreparedScan, label: str, probability: float) -> Figure:
    """Draw the strongest slice of each slab of `scan`, at a higher resolution taken from `volume`."""
    preparation = model.preparation.model_copy(update={"shape": (len(scan.hu), *FIGURE_SLICE_SHAPE)})
    background = prepare_scan(volume, preparation)
    values = compute_heat_map(model, scan, label, background.hu.shape)
    slabs = np.array_split(np.arange(len(values)), FIGURE_SLICE_COUNT)[::-1]
    column_mm, row_mm, _ = np.linalg.norm(background.affine[:3, :3], axis=0)
    figure = Figure(figsize=(3 * FIGURE_SLICE_COUNT, 5.6), layout="constrained")
    axes = figure.subplots(2, FIGURE_SLICE_COUNT)
    for column, slab in zip(axes.T, slabs, strict=True):
        index = slab[values[slab].max((1, 2)).argmax()]
        for axis in column:
            axis.imshow(background.hu[index], "gray", clim=WINDOW_HU)
            axis.set_axis_off()
        image = column[1].imshow(
            values[index], "turbo", clim=(0, 1), alpha=MAX_OVERLAY_OPACITY * values[index]
        )
        column[0].set_title(f"Slice {index + 1} of {len(values)} from the feet", fontsize=10)
        for axis in column:
            axis.set_aspect(row_mm / column_mm)
    figure.colorbar(image, ax=axes[1], shrink=0.7, label="Fraction of the maximum")
    figure.suptitle(
        f"Evidence for {label}, whose probability is {probability:.2f}. The patient's right is on the left.",
        parse_math=False,
    )
    return figure
