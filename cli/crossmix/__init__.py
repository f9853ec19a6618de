"""Train one 3D CT classifier across hospitals that each hold a single class.

For research only: crossmix is not a medical device. Names load on first use, so that the command starts fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

import crossmix_common  # noqa: F401  (switches off Flower's telemetry)
from crossmix_common.core.errors import CrossmixError

if TYPE_CHECKING:
    from crossmix.api import evaluate, load_model, predict, simulate
    from crossmix_client.inference.scorer import Scorer
    from crossmix_client.methods.monai_transforms import LoadScan, RandMinid, RandRestyled, scanner_style
    from crossmix_common.config.study import StudyConfig
    from crossmix_common.models.classifier import Classifier
    from crossmix_common.models.inputs import ScanBatch, TrainingBatch, get_input_encoder

__all__ = [
    "Classifier",
    "CrossmixError",
    "LoadScan",
    "RandMinid",
    "RandRestyled",
    "ScanBatch",
    "Scorer",
    "StudyConfig",
    "TrainingBatch",
    "evaluate",
    "get_input_encoder",
    "load_model",
    "predict",
    "scanner_style",
    "simulate",
]

_MODULES = {
    **dict.fromkeys(("evaluate", "load_model", "predict", "simulate"), "crossmix.api"),
    **dict.fromkeys(
        ("LoadScan", "RandMinid", "RandRestyled", "scanner_style"), "crossmix_client.methods.monai_transforms"
    ),
    "Scorer": "crossmix_client.inference.scorer",
    "StudyConfig": "crossmix_common.config.study",
    "Classifier": "crossmix_common.models.classifier",
    **dict.fromkeys(("ScanBatch", "TrainingBatch", "get_input_encoder"), "crossmix_common.models.inputs"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'crossmix' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
