"""A trained model, and its directory: `model.json` and `weights.safetensors`."""

import hashlib
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from crossmix_common.config.classes import Classes
from crossmix_common.config.network import NetworkConfig
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import Device, to_device
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically
from crossmix_common.models.metadata import (
    METADATA_FILE,
    RECOPY_HINT,
    WEIGHTS_FILE,
    ModelMetadata,
    Provenance,
    find_model_directory,
    read_metadata,
)
from crossmix_common.models.profile import DataProfile
from crossmix_common.models.registry import build_classifier


class Model:
    """A classifier with the preprocessing and classes that it was trained with."""

    def __init__(
        self, classes: Classes, preparation: PreprocessingConfig, architecture: NetworkConfig, device: Device
    ) -> None:
        self.classes, self.preparation, self.architecture = classes, preparation, architecture
        self.device = device
        self.network = build_classifier(architecture, len(classes.trained)).to(device.torch_device).eval()
        self.provenance: Provenance | None = None
        self.profile: DataProfile | None = None

    @classmethod
    def from_weights(cls, study: StudyConfig, classes: Classes, weights: Tensor, device: Device) -> Self:
        """Build the study's network from `weights`, the flat vector of its parameters."""
        model = cls(classes, study.preparation, study.network, device)
        nn.utils.vector_to_parameters(weights.to(device.torch_device), model.network.parameters())
        return model

    @classmethod
    def from_metadata(cls, metadata: ModelMetadata, device: Device) -> Self:
        """Build the model that `metadata` describes, with random weights."""
        model = cls(metadata.classes, metadata.preparation, metadata.network, device)
        model.provenance, model.profile = metadata.provenance, metadata.profile
        return model

    @classmethod
    def load(cls, directory: Path, device: Device | None = None) -> Self:
        """Open a model directory, or the run directory that contains it. A GPU is used by default."""
        directory = find_model_directory(directory)
        metadata = read_metadata(directory)
        content = (directory / WEIGHTS_FILE).read_bytes()
        if hashlib.sha256(content).hexdigest() != metadata.weights_sha256:
            raise CrossmixError(
                f"{directory / WEIGHTS_FILE} is damaged, or from another model. {RECOPY_HINT}"
            )
        model = cls.from_metadata(metadata, device or Device.select_device())
        try:
            model.network.load_state_dict(safetensors.torch.load(content))
        except (RuntimeError, safetensors.SafetensorError):
            raise CrossmixError(
                f"The weights in {directory} do not fit its {METADATA_FILE}. {RECOPY_HINT}"
            ) from None
        return model

    def save(self, directory: Path) -> None:
        content = safetensors.torch.save({k: v.cpu().clone() for k, v in self.network.state_dict().items()})
        metadata = ModelMetadata(
            classes=self.classes,
            preparation=self.preparation,
            network=self.architecture,
            weights_sha256=hashlib.sha256(content).hexdigest(),
            provenance=self.provenance,
            profile=self.profile,
        )
        write_atomically(directory / WEIGHTS_FILE, content)
        write_atomically(directory / METADATA_FILE, metadata.model_dump_json(indent=2).encode())

    def flatten_weights(self) -> Tensor:
        """Return the parameters as one vector on the CPU, in the order that `from_weights` expects."""
        return nn.utils.parameters_to_vector(self.network.parameters()).detach().cpu()

    def predict_probabilities(self, hu: NDArray[np.int16], mask: NDArray[np.uint8]) -> NDArray[np.float64]:
        """Return [scan, reported class] probabilities, computed in float32 so that machines agree.

        Args:
            hu: Preprocessed scans as [scan, z, y, x], in Hounsfield units.
            mask: Their lung masks, from 0 to 255.
        """
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits = self.network(
                self.network.encode_input(
                    to_device(hu, self.device.torch_device), to_device(mask, self.device.torch_device)
                )
            )
        return self.classes.to_reported(logits.cpu().double().softmax(1).numpy())
