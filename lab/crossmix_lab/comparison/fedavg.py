"""The standard federated baseline: Flower's FedAvg with local Adam steps, and BatchNorm in a ResNet."""

import copy
import logging
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from crossmix_client.data.cohort import TrainingCohort
from crossmix_client.methods.plain import Plain
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import Device
from crossmix_common.models.artifact import Model
from crossmix_common.models.inputs import get_input_encoder
from crossmix_common.optim.losses import compute_classification_loss
from crossmix_common.optim.stages import build_stages, create_initial_weights
from crossmix_lab.simulation.grid import LocalGrid

LOCAL_STEPS = 20
RESNET_LEARNING_RATE = 0.001
"""Adam's default. The opacity network's few weights must move further, so it uses the study's rate."""
MIN_BATCH_SIZE = 2
"""BatchNorm needs more than one scan."""


def train_fedavg(
    study: StudyConfig, sites: Mapping[str, TrainingCohort], device: Device
) -> tuple[Model, dict[str, int]]:
    """Train on about as many scans as `study` does. Return the model, and the bytes sent by each site."""
    classes = next(iter(sites.values())).classes
    model = Model.from_weights(
        study, classes, create_initial_weights(build_stages(study, classes)[-1], study.seed), device
    )
    network = _replace_with_batch_norm(model.network).to(device.torch_device)
    sent_bytes = Counter[str]()
    learning_rate = study.training.learning_rate if study.network.kind == "opacity" else RESNET_LEARNING_RATE

    def build_client(name: str, site: TrainingCohort) -> ClientApp:
        app, local_network = ClientApp(), copy.deepcopy(network).train()
        rng = np.random.default_rng([study.seed, *name.encode()])
        size = max(MIN_BATCH_SIZE, round(site.weight * study.training.batch_size))

        @app.train()
        def handle_train(message: Message, context: Context) -> Message:
            local_network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
            optimizer = torch.optim.Adam(local_network.parameters(), learning_rate)
            for _ in range(LOCAL_STEPS):
                examples = Plain(get_input_encoder(study.network)).transform_batch(
                    site.sample_batch(size, rng), rng
                )
                optimizer.zero_grad()
                compute_classification_loss(local_network, examples.apply_jitter(rng)).backward()
                optimizer.step()
            arrays = ArrayRecord(local_network.state_dict())
            sent_bytes[name] += arrays.count_bytes()
            metrics = MetricRecord({"num-examples": len(site.scans)})
            return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

        return app

    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=len(sites), min_available_nodes=len(sites))
        rounds = max(1, study.training.rounds * study.training.local_steps // LOCAL_STEPS)
        result = strategy.start(grid, ArrayRecord(network.state_dict()), rounds)
        network.load_state_dict(result.arrays.to_torch_state_dict())

    logging.getLogger("flwr").setLevel(logging.ERROR)
    LocalGrid([build_client(name, site) for name, site in sites.items()]).run_app(server)
    network.eval()
    return model, dict(sent_bytes)


class _BatchNorm(nn.modules.batchnorm._BatchNorm):
    """BatchNorm for inputs of any dimension."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        pass


def _replace_with_batch_norm(network: nn.Module) -> nn.Module:
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.GroupNorm):
            network.set_submodule(name, _BatchNorm(module.num_channels))
    return network
