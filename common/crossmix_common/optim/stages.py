"""The networks that a study trains, one after another. The classifier comes last."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from crossmix_common.config.classes import Classes
from crossmix_common.config.study import StudyConfig
from crossmix_common.config.training import TrainingConfig
from crossmix_common.models.classifier import Classifier
from crossmix_common.models.registry import build_classifier
from crossmix_common.optim.losses import Loss, compute_classification_loss

CLASSIFIER_STAGE = "classifier"


@dataclass(frozen=True)
class Stage:
    name: str
    training: TrainingConfig | None
    """None for a network that the coordinator distributes without training."""

    build: Callable[[], nn.Module]
    loss: Loss = compute_classification_loss
    initialize: Callable[[nn.Module], None] = lambda network: None
    """Runs only at the coordinator, so sites download nothing."""


def build_stages(study: StudyConfig, classes: Classes) -> list[Stage]:
    """Return the method's pretraining stages, if any, followed by the classifier's."""
    classifier = Stage(
        CLASSIFIER_STAGE,
        study.training,
        partial(build_classifier, study.network, len(classes.trained)),
        partial(
            compute_classification_loss,
            consistency=study.consistency,
            channel_count=study.method_spec.channel_count,
        ),
        lambda network: cast(Classifier, network).load_pretrained(),
    )
    if (pretraining := study.method_spec.pretraining) is None:
        return [classifier]
    classifier.build()  # an invalid network must fail now, not after the other stages
    return [*pkgutil.resolve_name(pretraining)(study), classifier]


def create_initial_weights(stage: Stage, seed: int) -> Tensor:
    """Return the stage's flat weights before training. The global random state is not changed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = stage.build()
        stage.initialize(network)
    return nn.utils.parameters_to_vector(network.parameters()).detach()
