"""Storing the model and report that a site receives at the end of a run."""

from pathlib import Path

from crossmix_client.runtime.stage_session import load_flat_weights
from crossmix_common.config.study import StudyConfig
from crossmix_common.core.device import Device
from crossmix_common.evaluation.html import write_report
from crossmix_common.evaluation.report import Report
from crossmix_common.models.artifact import Model
from crossmix_common.protocol.messages import InvalidMessageError
from crossmix_common.protocol.messages.delivery import FinalModel


def save_results(directory: Path, study: StudyConfig, final_model: FinalModel) -> None:
    """Validate `final_model` against the approved `study`, and write it to `directory`."""
    try:
        report = Report.model_validate_json(final_model.report)
    except ValueError:
        raise InvalidMessageError("a malformed report") from None
    if (metadata := final_model.metadata) and final_model.weights:
        if (metadata.network, metadata.preparation) != (study.network, study.preparation):
            raise InvalidMessageError("a model whose network or preparation differs from the study's")
        model = Model.from_metadata(metadata, Device.select_device("cpu"))
        load_flat_weights(model.network, final_model.weights)
        model.save(directory / "model")
    write_report(directory, report)
