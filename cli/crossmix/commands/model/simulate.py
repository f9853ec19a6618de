"""`crossmix simulate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from crossmix.commands.options import DIRECTORY_TO_READ, PATH_TO_READ
from crossmix.commands.study_options import metrics_port, run_directory, study_options

if TYPE_CHECKING:
    from crossmix_common.config.study import StudyConfig
    from crossmix_common.models.reuse import InputModel


@click.command()
@click.argument("sites", type=DIRECTORY_TO_READ)
@run_directory
@click.option(
    "--evaluate",
    type=PATH_TO_READ,
    metavar="MODEL",
    multiple=True,
    help="Validate MODEL in place of training. Repeat it for a paired comparison.",
)
@study_options
@metrics_port
def simulate(
    sites: Path,
    output_directory: Path,
    study: "StudyConfig",
    models: Sequence["InputModel"],
    metrics_port: int | None,
) -> None:
    """Run a whole federation in one process.

    SITES holds a directory for each site, with a directory for each class or a labels.csv.
    """
    from crossmix.display.results import format_results
    from crossmix.display.watching import create_status_callbacks
    from crossmix_lab.simulation import runner

    with create_status_callbacks(metrics_port) as callbacks:
        stores = runner.simulate(sites, output_directory, study, callbacks, models)
    click.echo(format_results(study, stores))
