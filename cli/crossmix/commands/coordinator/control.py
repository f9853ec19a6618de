"""`crossmix coordinator stop` and `finish`."""

import time
from pathlib import Path

import click

from crossmix.commands.coordinator.status import open_run_store, run_argument
from crossmix.commands.options import coordinator_home
from crossmix_common.core.errors import CrossmixError

STOP_TIMEOUT_S = 120
POLL_INTERVAL_S = 0.2


@click.command()
@run_argument
@coordinator_home
def stop(run: Path | None, home: Path) -> None:
    """Pause RUN, or the latest run. The command that started it resumes it."""
    store = open_run_store(run, home)
    store.read_status()
    if not store.running:
        return click.echo(f"Nothing is running in {store.path}.")
    store.request_stop()
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while store.running:
        if time.monotonic() > deadline:
            raise CrossmixError(
                f"The run has not stopped in {STOP_TIMEOUT_S} s. End its process: its checkpoints are safe."
            )
        time.sleep(POLL_INTERVAL_S)
    if store.is_finished:
        return click.echo(f"The run in {store.path} has finished.")
    return click.echo(f"Stopped after round {store.read_status().round}.")


@click.command()
@run_argument
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
@coordinator_home
def finish(run: Path | None, yes: bool, home: Path) -> None:
    """End the training of RUN, or the latest run, at its last checkpoint.

    Use it when a site that the run needs has left for good. The sites that remain score the model, which is
    marked as incomplete. A finished run cannot be resumed.
    """
    from crossmix_common.optim.stages import CLASSIFIER_STAGE
    from crossmix_server.state.checkpoints import CheckpointStore

    store = open_run_store(run, home)
    store.read_status()
    if store.is_finished:
        return click.echo(f"The run in {store.path} has already finished.")
    if (checkpoint_round := CheckpointStore(store.checkpoints, CLASSIFIER_STAGE).get_latest_round()) is None:
        raise CrossmixError(
            f"The run in {store.path} has no checkpoint of the classifier, so there is no model to finish. "
            "Pause it with `crossmix coordinator stop`, and start a study without the absent site."
        )
    if not yes:
        click.confirm(f"End the run in {store.path} for good, at round {checkpoint_round:,}?", abort=True)
    store.request_finish()
    if store.running:
        return click.echo(
            "The remaining sites will score the model. `crossmix coordinator status` follows it."
        )
    return click.echo("Run the command that started the run again. It will score the model without training.")
