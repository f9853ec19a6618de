"""An example network and an example method."""

import numpy as np
from torch import Tensor, nn

import crossmix

MAX_OFFSET_HU = 30.0


class SmallCnn(crossmix.Classifier):
    """Two strided convolutions. A study sets `width` under `[network.arguments]`."""

    def __init__(self, class_count: int, width: int = 8) -> None:
        layers: list[nn.Module] = []
        for inputs in (2, width):
            layers += [nn.Conv3d(inputs, width, 3, stride=2, padding=1), nn.BatchNorm3d(width), nn.ReLU()]
        super().__init__(nn.Sequential(*layers), width, class_count)

    def pool_features(self, maps: Tensor) -> Tensor:
        return maps.float().amax((2, 3, 4))


class RandomOffset:
    """Adds a random offset to each scan's HU, as a scanner's calibration might."""

    def __init__(self, study: crossmix.StudyConfig, *_: object) -> None:
        self._encode_input = crossmix.get_input_encoder(study.network)

    def transform_batch(self, batch: crossmix.ScanBatch, rng: np.random.Generator) -> crossmix.TrainingBatch:
        offsets_hu = rng.uniform(-MAX_OFFSET_HU, MAX_OFFSET_HU, (len(batch.hu), 1, 1, 1))
        hu = batch.hu.float()
        return crossmix.TrainingBatch(
            self._encode_input(hu + hu.new_tensor(offsets_hu), batch.mask), batch.target
        )
