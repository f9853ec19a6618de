"""`crossmix coordinator serve`."""

import threading
from contextlib import suppress
from pathlib import Path

import click

from crossmix.commands.options import coordinator_home
from crossmix.logging.setup import configure_logging


@click.command()
@coordinator_home
def serve(home: Path) -> None:
    """Keep the gateway and the SuperLink up for the sites, until stopped.

    Either is restarted if it dies, and the certificate is renewed before it expires.
    """
    from crossmix_server.state.directory import CoordinatorStateDirectory
    from crossmix_server.transport.supervisor import run_services

    configure_logging()
    coordinator = CoordinatorStateDirectory(home)
    with suppress(KeyboardInterrupt), run_services(coordinator, gateway=True):
        url = coordinator.create_invitation("any site").url
        click.echo(
            f"Serving {url}. Admitted sites: {', '.join(coordinator.read_admitted_keys()) or 'none yet'}."
        )
        threading.Event().wait()
