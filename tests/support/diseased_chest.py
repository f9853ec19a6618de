"""A geometric chest with ground glass, consolidation, stomach gas and a table."""

import numpy as np

from crossmix_client.data.volume import Volume

SPACING_MM = np.array([4.0, 3.0, 3.0])
AFFINE = np.diag([-3.0, -3.0, 4.0, 1.0])
Z, Y, X = np.meshgrid(
    *(np.arange(-n, n) * mm for n, mm in zip((40, 48, 60), SPACING_MM, strict=True)), indexing="ij"
)


def build_ellipsoid(center, radii):
    return sum(((axis - c) / r) ** 2 for axis, c, r in zip((Z, Y, X), center, radii, strict=True)) < 1


TRUNK = np.hypot(X / 165, Y / 115) < 1
LUNGS = build_ellipsoid((20, 0, -78), (115, 80, 58)) | build_ellipsoid((20, 0, 78), (115, 80, 58))
GROUND_GLASS = LUNGS & build_ellipsoid((30, 40, 120), (30, 30, 30))
CONSOLIDATION = LUNGS & build_ellipsoid((10, 20, -122), (24, 24, 24))
STOMACH = build_ellipsoid((-128, -10, 70), (28, 40, 45))
TABLE = (np.abs(Y - 130) < 9) & (np.abs(X) < 130)


def build_chest():
    parts = [CONSOLIDATION, GROUND_GLASS, LUNGS, STOMACH, TRUNK, TABLE & (np.abs(Y - 130) > 4)]
    return np.select(parts, [30, -350, -850, -990, 40, 300], -1000).astype(np.float32)


def build_volume(hu, scale=1.0):
    return Volume(np.rint(hu).astype(np.int16), AFFINE @ np.diag([scale, scale, scale, 1]))


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())
