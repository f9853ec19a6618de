"""`crossmix predict`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from crossmix.commands.options import FILE_TO_WRITE, model_argument, scan_paths_argument
from crossmix.startup import pause_garbage_collection, prefetch_while_importing
from crossmix_common.core.errors import CrossmixError

if TYPE_CHECKING:
    from crossmix_client.data.volume import ScanRejection
    from crossmix_client.inference.predictions import ModelInput
    from crossmix_common.models.artifact import Model
    from crossmix_common.models.metadata import ModelMetadata

PROTECTED_SUFFIXES = ("labels.csv", ".xlsx", ".nii", ".nii.gz", ".dcm", ".json", ".safetensors")
"""An existing file whose name ends in one of these is input, and is never overwritten."""

score_unsuitable_option = click.option(
    "--score-unsuitable",
    is_flag=True,
    help="Score scans that are unlike the training scans, with a warning, in place of refusing them.",
)


@click.command()
@model_argument
@scan_paths_argument
@click.option(
    "--out",
    "output_path",
    type=FILE_TO_WRITE,
    required=True,
    help="The CSV to write.",
)
@score_unsuitable_option
def predict(model: Path, paths: tuple[Path, ...], output_path: Path, score_unsuitable: bool) -> None:
    """Score scans with MODEL, which is RUN/model. A directory is searched for scans."""
    if output_path.exists() and output_path.name.lower().endswith(PROTECTED_SUFFIXES):
        raise CrossmixError(
            f"Scores would overwrite {output_path}. Give --out another name, such as scores.csv."
        )

    with pause_garbage_collection():  # before the child process starts, which then shares these modules
        from crossmix_client.data.formatting import escape_unprintable
        from crossmix_client.inference.predictions import score_inputs
        from crossmix_common.models.metadata import find_model_directory, read_metadata

    metadata = read_metadata(find_model_directory(model))
    warn_if_unchecked(metadata)
    with prefetch_while_importing(partial(_iter_inputs, metadata, paths, score_unsuitable)) as inputs:
        with pause_garbage_collection():
            from crossmix_common.models.artifact import Model

        predictions = score_inputs(Model.load(model), inputs)
    predictions.write(output_path)
    for rejection in predictions.refused:
        click.echo(escape_unprintable(f"Skipped {rejection.name}: {rejection.message}"), err=True)
    if unusual_count := sum(bool(row.warnings) for row in predictions.scored):
        click.echo(f"Unusual scans: {unusual_count:,}. The column `warnings` gives the reasons.", err=True)
    click.echo(
        f"Scored {len(predictions.scored):,} and skipped {len(predictions.refused):,}. Wrote {output_path}"
    )


def warn_if_unchecked(model: "Model | ModelMetadata") -> None:
    """Without a profile or a lung mask, nothing tells the wrong anatomy from the right one."""
    if not (model.profile or model.preparation.lung_mask):
        click.echo("The model has no profile of its training scans, so any anatomy is scored.", err=True)


def _iter_inputs(
    metadata: "ModelMetadata", paths: tuple[Path, ...], score_unsuitable: bool
) -> Iterator["ModelInput | ScanRejection"]:
    with pause_garbage_collection():
        from crossmix_client.inference.predict import iter_model_inputs

    return iter_model_inputs(paths, metadata.preparation, metadata.profile, score_unsuitable=score_unsuitable)
