"""`crossmix coordinator monitor` and `health`."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

import click

from crossmix.commands.coordinator.status import run_argument
from crossmix.commands.options import coordinator_home
from crossmix.commands.study_options import metrics_port
from crossmix_common.core.errors import CrossmixError
from crossmix_server.state.run_index import read_last_run

DEFAULT_PORT = 9477


@click.command()
@run_argument
@metrics_port
@coordinator_home
def monitor(run: Path | None, metrics_port: int | None, home: Path) -> None:
    """Serve the metrics of RUN, or of whichever run is the latest, until stopped.

    They stay up between runs, and show a run whose process has died. The port is 9477 unless given.
    """
    from crossmix.logging.setup import configure_logging
    from crossmix_common.monitoring.prometheus import MetricsEndpoint, Samples
    from crossmix_server.runtime.metrics import collect_coordinator_samples, collect_run_samples
    from crossmix_server.state.directory import CoordinatorStateDirectory
    from crossmix_server.state.run_store import RunStore

    def collect_latest_run() -> Samples:
        if path := run or read_last_run(home):
            with suppress(CrossmixError):  # the run has not begun, or its directory was moved away
                return collect_run_samples(RunStore(path).read_live_status())
        return Samples()

    configure_logging()
    (coordinator := CoordinatorStateDirectory(home)).require_initialized()
    port = metrics_port or DEFAULT_PORT
    with (
        suppress(KeyboardInterrupt),
        MetricsEndpoint(port, collect_latest_run, lambda: collect_coordinator_samples(coordinator)),
    ):
        logging.getLogger(__name__).info("Serving metrics on port %d.", port)
        threading.Event().wait()


@click.command()
@coordinator_home
def health(home: Path) -> None:
    """Check that sites can be served. The exit code is 1 if not."""
    from crossmix_server.runtime.health import check_health
    from crossmix_server.state.directory import CoordinatorStateDirectory

    if problems := list(check_health(CoordinatorStateDirectory(home))):
        raise CrossmixError("\n".join(problems))
    click.echo("The coordinator is healthy.")
