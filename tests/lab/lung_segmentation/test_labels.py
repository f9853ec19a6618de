import numpy as np

from crossmix_client.data.preprocessing.body import find_body
from crossmix_lab.lung_segmentation.labels import SPACING_MM, label_lungs
from support.diseased_chest import CONSOLIDATION, GROUND_GLASS, LUNGS, X, Y, Z, build_chest, compute_dice


def test_labels_exclude_the_trachea_and_the_stomach():
    trachea = (np.hypot(X, Y) < 9) & (Z > 40)
    hu = np.where(trachea, np.float32(-1000), build_chest())
    lungs = label_lungs(hu, find_body(hu, SPACING_MM), np.zeros_like(LUNGS))
    assert compute_dice(lungs, LUNGS & ~CONSOLIDATION & ~GROUND_GLASS) > 0.99
    assert not lungs[trachea | (Z < -100)].any()
