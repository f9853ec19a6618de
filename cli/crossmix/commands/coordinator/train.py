"""`crossmix coordinator train` and `evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from crossmix.commands.options import PATH_TO_READ, coordinator_home
from crossmix.commands.study_options import (
    config_option,
    metrics_port,
    run_directory,
    site_option,
    study_options,
    trained_at_option,
)

if TYPE_CHECKING:
    from crossmix_common.config.study import StudyConfig
    from crossmix_common.models.reuse import InputModel


@click.command()
@run_directory
@study_options
@metrics_port
@coordinator_home
def train(
    output_directory: Path,
    study: "StudyConfig",
    models: Sequence["InputModel"],
    metrics_port: int | None,
    home: Path,
) -> None:
    """Train with the admitted sites, or resume. `coordinator serve` must be running.

    If another run is active, this one is queued behind it.
    """
    _run_study(study, models, output_directory, metrics_port, home)


@click.command()
@click.argument("model_paths", metavar="MODEL...", type=PATH_TO_READ, nargs=-1, required=True)
@run_directory
@config_option
@site_option
@trained_at_option
@metrics_port
@coordinator_home
def evaluate(
    model_paths: tuple[Path, ...],
    output_directory: Path,
    config: Path | None,
    site_names: tuple[str, ...],
    trained_at: tuple[str, ...],
    metrics_port: int | None,
    home: Path,
) -> None:
    """Validate MODEL at the admitted sites that did not train it. Each site approves this like any study.

    Further models get a paired comparison with the first.
    """
    from crossmix_common.models.reuse import load_study

    study, models = load_study(config, evaluate=model_paths, trained_at=trained_at, sites=site_names or None)
    _run_study(study, models, output_directory, metrics_port, home)


def _run_study(
    study: "StudyConfig",
    models: Sequence["InputModel"],
    output_directory: Path,
    metrics_port: int | None,
    home: Path,
) -> None:
    from crossmix.display.results import format_results
    from crossmix.display.watching import create_status_callbacks
    from crossmix_server.runtime.controller import RunController
    from crossmix_server.runtime.scheduling import run_in_turn
    from crossmix_server.runtime.site_selection import select_participants
    from crossmix_server.runtime.sweep import plan_runs
    from crossmix_server.state.directory import CoordinatorStateDirectory

    coordinator = CoordinatorStateDirectory(home)
    admitted_keys, runs = coordinator.read_admitted_keys(), plan_runs(study, output_directory)
    participants = select_participants(study, admitted_keys, runs[0][1])  # a sweep's first run pins them
    with create_status_callbacks(metrics_port, coordinator) as callbacks:
        for requested_study, store in runs:
            if store.is_finished and not runs[-1][1].is_finished:
                continue  # a sweep resumes at its first unfinished run
            with store.lock_for_study(requested_study) as run_study:
                fingerprint = run_study.compute_fingerprint(participants)
                click.echo(
                    f"The run in {store.path} has finished. Its results are delivered to the sites again."
                    if store.is_finished
                    else f"Sites approve this study by its fingerprint: {fingerprint}"
                )
                run_in_turn(RunController(run_study, participants, store, callbacks, models), coordinator)
    click.echo(format_results(study, [store for _, store in runs]))
