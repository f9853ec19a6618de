"""The stages of Mixing-AdaSIN that precede the classifier."""

import math

from torch import nn

from crossmix_common.config.study import StudyConfig
from crossmix_common.config.training import TrainingConfig
from crossmix_common.models.adasin.losses import AdasinLosses
from crossmix_common.models.adasin.sizes import AdasinSizes, get_autoencoder_rounds
from crossmix_common.optim.stages import Stage


def build_adasin_stages(study: StudyConfig) -> list[Stage]:
    losses, rounds = AdasinLosses(study), get_autoencoder_rounds(study)

    def build_training(fraction: float, learning_rate: float) -> TrainingConfig:
        # Single steps, so that the generator and the discriminator see every site's slices alike.
        inherited = study.training.model_dump(
            include={"batch_size", "compression_version", "sampling_version", "checkpoint_rounds"}
        )
        return TrainingConfig(
            rounds=math.ceil(fraction * rounds),
            learning_rate=learning_rate,
            local_steps=1,
            weight_decay=0,
            optimiser="adam",
            compression_rank=study.training.compression_rank or 0,  # automatic only for the classifier
            **inherited,
        )

    def load_pretrained(network: nn.Module) -> None:
        losses.perceptual.network.load()

    def zero_weights(network: nn.Module) -> None:
        for weight in network.parameters():
            nn.init.zeros_(weight)

    learning_rate = 0.08 / AdasinSizes.from_study(study).width
    return [
        Stage("perceiver", None, losses.perceptual, initialize=load_pretrained),
        Stage("contrast", build_training(1 / 8, learning_rate), losses.moco, losses.compute_moco_loss),
        Stage(
            "autoencoder",
            build_training(1, learning_rate),
            losses.autoencoder,
            losses.compute_autoencoder_loss,
        ),
        Stage("summary", build_training(1 / 4, 0.02), losses.codebook, losses.compute_codebook_loss),
        Stage(
            "generator",
            build_training(1 / 4, learning_rate / 4),
            losses.generator,
            losses.compute_generator_loss,
            zero_weights,
        ),
    ]
