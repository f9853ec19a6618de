"""`crossmix site init`."""

from pathlib import Path

import click

from crossmix.commands.options import site_home


@click.command()
@click.argument("name")
@site_home
def init(name: str, home: Path) -> None:
    """Create a site's key and policy with no invitation, for use on a stock Flower SuperNode."""
    from crossmix_client.privacy.policy import POLICY_FILE, read_policy
    from crossmix_client.state.directory import SiteStateDirectory

    read_policy(SiteStateDirectory.create_or_open(home, name).path)
    click.echo(f"Created site '{name}'. To opt in, set stock_supernode = true in {home / POLICY_FILE}.")
