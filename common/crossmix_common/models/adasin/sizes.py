"""The sizes of the networks, with defaults for the settings that are None."""

from dataclasses import dataclass
from typing import Self

from crossmix_common.config.study import StudyConfig

FINE_GRID = 96
"""Voxels across. Below this a quarter-size code cannot hold a lesion, and deep features see only padding."""

MAX_COARSE_ROUNDS = 900


@dataclass(frozen=True)
class AdasinSizes:
    perceptual_model: str
    levels: int
    """The number of the perceptual network's levels that are used."""

    width: int
    halvings: int
    structure: int
    texture: int

    @classmethod
    def from_study(cls, study: StudyConfig) -> Self:
        settings, fine = study.adasin, _is_fine(study)
        return cls(
            perceptual_model=settings.perceiver or ("vgg19" if fine else "resnet18"),
            levels=4 if fine else 2,
            width=settings.width or (32 if fine else 16),
            halvings=settings.halvings or (2 if fine else 1),
            structure=settings.structure,
            texture=settings.texture or (2048 if fine else 32),
        )


def get_autoencoder_rounds(study: StudyConfig) -> int:
    doubled_rounds = 2 * study.training.rounds
    return study.adasin.rounds or (
        doubled_rounds if _is_fine(study) else min(doubled_rounds, MAX_COARSE_ROUNDS)
    )


def _is_fine(study: StudyConfig) -> bool:
    return min(study.preparation.shape[1:]) >= FINE_GRID
