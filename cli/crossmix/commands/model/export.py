"""`crossmix export`."""

from pathlib import Path

import click

from crossmix.commands.options import DIRECTORY_TO_WRITE, model_argument


@click.command()
@model_argument
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY_TO_WRITE,
    required=True,
    help="A new directory.",
)
def export(model: Path, output_directory: Path) -> None:
    """Write MODEL, which is RUN/model, as ONNX and as a MONAI bundle."""
    from crossmix_client.inference import export
    from crossmix_common.core.device import Device
    from crossmix_common.evaluation.report import NOTICE
    from crossmix_common.models.artifact import Model

    export.export_model(Model.load(model, Device.select_device("cpu")), output_directory)
    click.echo(
        f"Wrote {output_directory / export.ONNX_FILE} and "
        f"{output_directory / export.BUNDLE_DIRECTORY}.\n{NOTICE}"
    )
