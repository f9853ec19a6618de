"""Prediction on scan files: discovery, preprocessing and the input check. This module imports no torch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from crossmix_client.data.discovery import find_scans
from crossmix_client.data.measurements import measure_prepared_scan
from crossmix_client.data.parallel import track_progress
from crossmix_client.data.preprocessing.pipeline import prepare_scans
from crossmix_client.data.scan import Scan
from crossmix_client.data.volume import ScanRejectedError, ScanRejection
from crossmix_client.inference.input_check import check_input
from crossmix_client.inference.predictions import ModelInput, Predictions, score_inputs
from crossmix_common.config.preprocessing import PreprocessingConfig
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.rejections import RejectionReason
from crossmix_common.models.profile import DataProfile

if TYPE_CHECKING:
    from crossmix_common.models.artifact import Model


def predict_scans(model: "Model", paths: Iterable[Path], *, score_unsuitable: bool = False) -> Predictions:
    """Score every scan that `model` can judge. The arguments are those of `iter_model_inputs`."""
    inputs = iter_model_inputs(paths, model.preparation, model.profile, score_unsuitable=score_unsuitable)
    return score_inputs(model, inputs)


def iter_model_inputs(
    paths: Iterable[Path],
    preparation: PreprocessingConfig,
    profile: DataProfile | None,
    *,
    score_unsuitable: bool = False,
) -> Iterator[ModelInput | ScanRejection]:
    """Yield each scan prepared and checked, or the reason for refusing it.

    Args:
        paths: Scans, or directories to search for them.
        profile: Of the model's training scans.
        score_unsuitable: Accept scans that fail the input check, with the reasons as warnings.
    """
    scans, refused = _collect_scans(paths)
    yield from refused
    for scan, prepared in track_progress(prepare_scans(scans, preparation), "Scoring", len(scans)):
        if isinstance(prepared, ScanRejectedError):
            yield ScanRejection(scan.name, prepared.reason, str(prepared))
            continue
        measurements = measure_prepared_scan(prepared, preparation)
        check = check_input(measurements, profile, score_unsuitable=score_unsuitable)
        if check.refusals:
            yield ScanRejection(scan.name, RejectionReason.UNSUITABLE, check.refusal_message)
        else:
            yield ModelInput(scan.name, prepared.hu, prepared.mask, check.warnings)


def _collect_scans(paths: Iterable[Path]) -> tuple[list[Scan], list[ScanRejection]]:
    scans: list[Scan] = []
    refused: list[ScanRejection] = []
    for path in dict.fromkeys(paths):
        found = find_scans(path)
        if not (found.scans or found.refused):
            raise CrossmixError(
                f"{path} holds no scan. Give DICOM series, NIfTI files or directories of them."
            )
        scans += [replace(scan, name=_format_scan_name(path, scan.name)) for scan in found.scans]
        refused += [replace(item, name=_format_scan_name(path, item.name)) for item in found.refused]
    return scans, refused


def _format_scan_name(path: Path, name: str) -> str:
    """Prefix `name` with `path`. Discovery names a scan that fills `path` after the last part of `path`."""
    if not path.is_dir():
        return str(path.parent / name)
    base_name = path.resolve().name
    fills_path = (name == base_name or name.startswith(f"{base_name} [")) and not (path / base_name).exists()
    return f"{path}{name.removeprefix(base_name)}" if fills_path else str(path / name)
