"""`crossmix site join`."""

from pathlib import Path

import click

from crossmix.commands.options import (
    FILE_TO_READ,
    FILE_TO_WRITE,
    confirm_fingerprint,
    expected_fingerprint,
    site_home,
)


@click.command()
@click.argument("invitation_file", metavar="INVITATION", type=FILE_TO_READ)
@click.option(
    "--out", "output_path", type=FILE_TO_WRITE, help="The request.  [default: SITE.request.toml in the home]"
)
@expected_fingerprint
@site_home
def join(invitation_file: Path, output_path: Path | None, fingerprint: str | None, home: Path) -> None:
    """Create this site's key and policy, pin the coordinator, and write a join request. Nothing is sent."""
    from crossmix_client.privacy.policy import audit_policy, read_policy
    from crossmix_client.state.directory import SiteStateDirectory
    from crossmix_common.protocol.enrollment import Invitation

    invitation = Invitation.read(invitation_file)
    confirm_fingerprint(f"the coordinator at {invitation.url}", invitation.fingerprint, fingerprint)
    request = SiteStateDirectory(home).join_coordinator(invitation)
    audit_policy(home, read_policy(home))
    request.export_file(output_path := output_path or home / f"{request.site}.request.toml")
    click.echo(f"Send {output_path} to the coordinator, for `crossmix coordinator admit`.")
    click.echo(f"Tell them this site's fingerprint by another route: {request.fingerprint}")
    click.echo(f"The firewall must allow outbound HTTPS to {invitation.url}, and nothing inbound.")
