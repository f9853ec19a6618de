"""Scoring checkpoints at validation sites, and pairs of models in an evaluation study."""

from typing import Annotated, ClassVar

from pydantic import Field

from crossmix_common.config.study import MAX_CLASSES
from crossmix_common.core.schema import FrozenModel, Name
from crossmix_common.protocol.messages import Array, Count
from crossmix_common.protocol.messages.results import EvaluateResponse
from crossmix_common.protocol.messages.rounds import AggregationRequest


class ModelScoresRequest(AggregationRequest):
    KIND = "ScoreModels"
    weights: Array
    """A checkpoint of the study's network, or in an evaluation study the first model."""
    other_index: Count | None = None
    other_weights: Array | None = None
    """The model to compare with, and its index in the study's `models`."""


class JointHistogram(FrozenModel):
    """The scores of one reported class's patients under both models. A single model counts as both."""

    label: Name
    patients: Count
    counts: Array
    """Patient counts, as [scored class, first model's bin, second model's bin]."""
    predicted: Array
    """Patient counts, as [model, predicted class]."""


class ModelScoresResponse(EvaluateResponse):
    """As an `EvaluateResponse`, it falls under the same `min_patients` rule when it leaves the site."""

    MAX_BYTES: ClassVar[int] = 32 << 20

    histograms: Annotated[tuple[JointHistogram, ...], Field(max_length=MAX_CLASSES)] = ()

    @property
    def min_unmasked_patients(self) -> int | None:
        return min((histogram.patients for histogram in self.histograms), default=None)
