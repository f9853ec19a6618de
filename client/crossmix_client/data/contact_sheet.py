"""An image of prepared scans with their lung masks, for visual review at the site."""

import itertools
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from crossmix_client.data.dataset import Dataset
from crossmix_common.core.files import write_atomically

MAX_SCANS = 60
WINDOW_HU = (-1000, 300)
_TILE_SIZE = (168, 120)
_CAPTION_HEIGHT = 18
_STRIPS_PER_ROW = 2
_OUTLINE_BGR = (0, 200, 255)


def write_contact_sheet(dataset: Dataset, path: Path) -> None:
    """Show scans from every class and scanner in turn."""
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, record in enumerate(dataset.records):
        groups[record.label, record.scanner].append(index)
    interleaved = itertools.chain(*itertools.zip_longest(*groups.values()))
    shown = sorted([index for index in interleaved if index is not None][:MAX_SCANS])
    strips = [_draw_strip(dataset, index) for index in shown]
    strips += [np.zeros_like(strips[0])] * (-len(strips) % _STRIPS_PER_ROW)
    sheet = np.vstack(
        [
            np.hstack(strips[start : start + _STRIPS_PER_ROW])
            for start in range(0, len(strips), _STRIPS_PER_ROW)
        ]
    )
    write_atomically(path, cv2.imencode(".png", sheet)[1].tobytes(), mode=0o600)


def _draw_strip(dataset: Dataset, index: int) -> NDArray[np.uint8]:
    """Three axial slices from the top down and a coronal one, with the patient's right on the left."""
    (hu,), (mask,) = dataset.read([index])
    views = [np.s_[quarter * len(hu) // 4, :] for quarter in (3, 2, 1)]
    tiles = [_draw_tile(hu[view], mask[view]) for view in (*views, np.s_[::-1, hu.shape[1] // 2])]
    strip = np.pad(np.hstack(tiles), [(_CAPTION_HEIGHT, 4), (0, 8), (0, 0)])
    record = dataset.records[index]
    caption = f"{record.label}: {record.name[-70:]}"
    cv2.putText(
        strip,
        caption,
        (2, _CAPTION_HEIGHT - 5),
        cv2.FONT_HERSHEY_SIMPLEX,
        0.42,
        (255, 255, 255),
        1,
        cv2.LINE_AA,
    )
    return strip


def _draw_tile(hu: NDArray[np.int16], mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
    gray = np.interp(cv2.resize(hu, _TILE_SIZE), WINDOW_HU, (0, 255)).astype(np.uint8)
    tile = np.dstack([gray] * 3)
    if not mask.all():
        lungs = (cv2.resize(mask, _TILE_SIZE) > 127).view(np.uint8)
        cv2.drawContours(
            tile, cv2.findContours(lungs, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0], -1, _OUTLINE_BGR
        )
    return tile
