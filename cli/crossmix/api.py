"""The commands that are useful from Python. Import them from `crossmix`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crossmix_client.inference.evaluate import Evaluation, evaluate_model
from crossmix_client.inference.predict import predict_scans
from crossmix_client.inference.predictions import Predictions
from crossmix_common.core.device import Device
from crossmix_common.core.errors import CrossmixError
from crossmix_common.evaluation.report import REPORT_FILE, Report
from crossmix_common.models.artifact import Model


def load_model(folder: str | Path, *, device: str | None = None) -> Model:
    """Load a trained model.

    Args:
        folder: RUN/model, or RUN.
        device: `cpu` or `cuda`. By default, the GPU if there is one.
    """
    return Model.load(Path(folder), Device.select_device(device))


def predict(model: Model, *paths: str | Path, score_unsuitable: bool = False) -> Predictions:
    """Score scans.

    Args:
        *paths: Scans, or directories to search for them.
        score_unsuitable: Score scans that are unlike the training scans, with the reasons as warnings.
    """
    if missing := [str(path) for path in paths if not Path(path).exists()]:
        raise CrossmixError(f"There is no file or directory {', '.join(missing)}. Check the path.")
    return predict_scans(model, map(Path, paths), score_unsuitable=score_unsuitable)


def evaluate(model: Model, data: str | Path, *, score_unsuitable: bool = False) -> Evaluation:
    """Evaluate `model` on labelled scans.

    Args:
        data: Holds a directory for each class, or scans and a labels.csv.
        score_unsuitable: As for `predict`.
    """
    return evaluate_model(model, Path(data), score_unsuitable=score_unsuitable)


def simulate(
    sites: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    init: str | Path | None = None,
    evaluate: Sequence[str | Path] = (),
    **study: Any,
) -> Report:
    """Run a federation in this process, and return its report.

    Args:
        sites: A directory with one data directory for each site.
        out: The run's output directory.
        config: The path of a study.toml.
        init: A model directory or a safetensors file to start from.
        evaluate: Model directories to validate and compare, without training.
        **study: Keys of a study.toml. They override those in `config`.
    """
    from crossmix_common.models.reuse import load_study
    from crossmix_lab.simulation import runner

    model_paths = [evaluate] if isinstance(evaluate, str | Path) else evaluate
    settings, models = load_study(
        Path(config) if config else None,
        init=Path(init) if init else None,
        evaluate=[Path(path) for path in model_paths],
        **study,
    )
    if settings.sweep or settings.kind == "count":
        raise CrossmixError(
            "simulate() returns one report, which a sweep or a count does not have. Use `crossmix simulate`."
        )
    runner.simulate(Path(sites), Path(out), settings, models=models)
    return Report.model_validate_json((Path(out) / REPORT_FILE).read_bytes())
