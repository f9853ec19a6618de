"""The loss of each stage before the classifier."""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from torch import Tensor, nn
from torch.func import functional_call

from crossmix_common.config.study import StudyConfig
from crossmix_common.models.adasin.codebook import Codebook
from crossmix_common.models.adasin.gan import Autoencoder, Gan, add_weight_deltas
from crossmix_common.models.adasin.layers import CHANNELS
from crossmix_common.models.adasin.moco import MocoEncoder
from crossmix_common.models.adasin.perceptual import PerceptualNetwork
from crossmix_common.models.adasin.sizes import AdasinSizes
from crossmix_common.models.inputs import TrainingBatch

NetworkT = TypeVar("NetworkT", bound=nn.Module)


class CachedBuilder(Generic[NetworkT]):
    """Caches the network that it last built, so that later stages' losses can use its loaded weights."""

    network: NetworkT

    def __init__(self, build: Callable[[], NetworkT]) -> None:
        self._build = build

    def __call__(self) -> NetworkT:
        self.network = self._build()
        return self.network


class AdasinLosses:
    def __init__(self, study: StudyConfig) -> None:
        sizes, settings = AdasinSizes.from_study(study), study.adasin
        self.perceptual = CachedBuilder(partial(PerceptualNetwork, sizes))
        self.moco = CachedBuilder(partial(MocoEncoder, sizes))
        self.autoencoder = CachedBuilder(partial(Autoencoder, sizes, settings))
        self.codebook = CachedBuilder(partial(Codebook, sizes, settings))
        self.generator = partial(Gan, sizes, settings)

    def compute_moco_loss(self, network: nn.Module, examples: TrainingBatch) -> Tensor:
        return network(*_split_slices(examples))

    def compute_autoencoder_loss(self, network: nn.Module, examples: TrainingBatch) -> Tensor:
        return network(*_split_slices(examples), self.perceptual.network)

    def compute_codebook_loss(self, network: nn.Module, examples: TrainingBatch) -> Tensor:
        (slices,) = _split_slices(examples)
        code = self.autoencoder.network.encode_style(slices, self.perceptual.network)
        return network(self.moco.network.embed_slices(slices), code)

    def compute_generator_loss(self, network: nn.Module, examples: TrainingBatch) -> Tensor:
        """The encoder is frozen, because the shared codes are specific to it."""
        (slices,), autoencoder = _split_slices(examples), self.autoencoder.network
        structure, code = (
            autoencoder.encoder.encode_structure(slices),
            self.codebook.network.decode(examples.target),
        )
        arguments = slices, structure, code, slices, self.perceptual.network
        return functional_call(network, add_weight_deltas(autoencoder.gan, network), arguments)


def _split_slices(examples: TrainingBatch) -> tuple[Tensor, ...]:
    return examples.inputs.squeeze(2).split(CHANNELS, dim=1)
