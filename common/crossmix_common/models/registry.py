"""Building a network from its configuration."""

import pkgutil

from crossmix_common.config.network import NetworkConfig
from crossmix_common.models.classifier import Classifier
from crossmix_common.models.inputs import get_input_encoder


def build_classifier(network: NetworkConfig, class_count: int) -> Classifier:
    """Return a randomly initialized network. Nothing is downloaded until `load_pretrained` is called."""
    classifier = pkgutil.resolve_name(network.spec.builder)(network, class_count)
    classifier.encode_input = get_input_encoder(network)
    return classifier
