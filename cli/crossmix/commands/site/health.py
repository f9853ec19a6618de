"""`crossmix site health`."""

from pathlib import Path

import click

from crossmix.commands.options import site_home
from crossmix_common.core.errors import CrossmixError


@click.command()
@click.option("--liveness", is_flag=True, help="Check only what a restart can fix: the process and the GPU.")
@site_home
def health(liveness: bool, home: Path) -> None:
    """Check the running site, its GPU, connection, disk and policy. The exit code is 1 if any fails."""
    from crossmix_client.runtime.health import check_liveness, check_readiness
    from crossmix_client.state.directory import SiteStateDirectory

    site = SiteStateDirectory(home)
    name = site.name
    if problems := list(check_liveness(site)) or ([] if liveness else list(check_readiness(site))):
        raise CrossmixError("\n".join(problems))
    click.echo(f"Site '{name}' is {'running' if liveness else 'healthy'}.")
