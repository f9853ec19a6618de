"""The centralized baseline: training with all sites' scans in one process, as the papers do."""

from collections.abc import Sequence

import numpy as np
import torch

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.base import BatchTransform
from crossmix_client.methods.lung_tissue import get_partner_encoder
from crossmix_client.methods.mini import Mini
from crossmix_client.methods.plain import Plain
from crossmix_client.training.local_sgd import LocalSgd
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import Device
from crossmix_common.models.artifact import Model
from crossmix_common.models.inputs import TrainingBatch, get_input_encoder
from crossmix_common.optim.optimizer import Optimizer
from crossmix_common.optim.stages import build_stages, create_initial_weights


def train_pooled(study: StudyConfig, sites: Sequence[TrainingCohort], device: Device) -> Model:
    """Train for one step per local step of `study`, so on the same number of scans."""
    classes, rng = sites[0].classes, np.random.default_rng(study.seed)
    stage, steps = build_stages(study, classes)[-1], study.training.local_steps
    training = study.training.model_copy(
        update={
            "rounds": study.training.rounds * steps,
            "warmup_rounds": study.training.warmup_rounds * steps,
        }
    )
    local_sgd = LocalSgd(stage.build(), device, stage.loss)
    optimizer = Optimizer(
        training, local_sgd.shapes, create_initial_weights(stage, study.seed).to(device.torch_device)
    )
    for _ in range(training.rounds):
        parts = [
            _build_transform(study, site, sites, size, rng).transform_batch(site.sample_batch(size, rng), rng)
            for site, size in _sample_batch_sizes(sites, training.batch_size, rng)
        ]
        step = _concatenate_batches(parts).apply_jitter(rng)
        optimizer.step(local_sgd.compute_update(optimizer.weights, [step], 0).gradient)
    return Model.from_weights(study, classes, optimizer.weights, device)


def _build_transform(
    study: StudyConfig,
    site: TrainingCohort,
    sites: Sequence[TrainingCohort],
    partner_count: int,
    rng: np.random.Generator,
) -> BatchTransform:
    """Under method `mini`, the partners are single scans of the other sites, at full resolution."""
    if study.method != "mini":
        return Plain(get_input_encoder(study.network))
    other_sites = [other for other in sites if other is not site] or sites
    partners = [
        Plain(get_partner_encoder(study.network)).transform_batch(other.sample_batch(size, rng), rng)
        for other, size in _sample_batch_sizes(other_sites, partner_count, rng)
    ]
    return Mini.from_study(study, site.classes, _concatenate_batches(partners))


def _sample_batch_sizes(
    sites: Sequence[TrainingCohort], scan_count: int, rng: np.random.Generator
) -> list[tuple[TrainingCohort, int]]:
    weights = np.array([site.weight for site in sites])
    sizes = rng.multinomial(scan_count, weights / weights.sum()).tolist()
    return [(site, size) for site, size in zip(sites, sizes, strict=True) if size]


def _concatenate_batches(parts: Sequence[TrainingBatch]) -> TrainingBatch:
    return TrainingBatch(
        torch.cat([part.inputs for part in parts]), torch.cat([part.target for part in parts])
    )
