"""`crossmix explain`."""

from pathlib import Path

import click

from crossmix.commands.options import DIRECTORY_TO_WRITE, model_argument, scan_paths_argument
from crossmix.startup import pause_garbage_collection


@click.command()
@model_argument
@scan_paths_argument
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY_TO_WRITE,
    required=True,
    help="A directory.",
)
@click.option("--class", "label", metavar="CLASS", help="For Grad-CAM.  [default: the positive or predicted]")
def explain(model: Path, paths: tuple[Path, ...], output_directory: Path, label: str | None) -> None:
    """Write a Grad-CAM of each scan, as PNG and NIfTI, and a t-SNE of the labelled directories.

    MODEL is RUN/model. The figures show patients, and stay on this machine.
    """
    with pause_garbage_collection():
        from crossmix_client.data.formatting import escape_unprintable
        from crossmix_client.inference.explain import figures
        from crossmix_common.models.artifact import Model

    for line in figures.write_explanations(Model.load(model), paths, output_directory, label):
        click.echo(escape_unprintable(line))
