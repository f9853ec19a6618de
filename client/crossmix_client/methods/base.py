"""The interface of a method: `build_transform(study, cohort, peers, stage)` returns a `BatchTransform`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import nn

from crossmix_common.config.classes import SiteWeights
from crossmix_common.models.inputs import ScanBatch, TrainingBatch
from crossmix_common.protocol.messages import Array


class BatchTransform(Protocol):
    def transform_batch(self, batch: ScanBatch, rng: np.random.Generator) -> TrainingBatch:
        """Return training examples. All randomness comes from `rng`, so a repeated round is identical."""


@dataclass(frozen=True)
class PeerData:
    """What the training sites exchanged before a stage. Every site has the same `payloads` and weights."""

    own_site: str
    payloads: Mapping[str, Mapping[str, Array]]
    """Arrays by name, by site in sorted order, this site included."""
    site_weights: SiteWeights


@dataclass(frozen=True)
class StageInputs:
    name: str
    frozen_networks: Mapping[str, nn.Module]
    """The networks of the finished stages, by stage name, on the device."""
    uses_dp_sgd: bool = False
    """If so, no patient's scans may affect how another's are transformed."""
