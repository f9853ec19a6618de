"""Setting up a coordinator, and admitting and revoking sites."""

from pathlib import Path

import click

from crossmix.commands.options import (
    FILE_TO_READ,
    FILE_TO_WRITE,
    confirm_fingerprint,
    coordinator_home,
    expected_fingerprint,
)

PORT = click.IntRange(1, 65535)


@click.command()
@click.argument("host")
@click.option("--port", type=PORT, default=8443, show_default=True, help="The port that sites connect to.")
@click.option("--listen-port", type=PORT, help="The gateway's own port, if --port is mapped to another.")
@coordinator_home
def init(host: str, port: int, listen_port: int | None, home: Path) -> None:
    """Set up a coordinator that sites reach at HOST, a DNS name or an IP address.

    Run it again to change the address or renew the certificate. Admitted sites stay admitted.
    """
    from crossmix_server.state.directory import CoordinatorStateDirectory

    coordinator = CoordinatorStateDirectory.create_or_update(home, host, port, listen_port=listen_port)
    invitation = coordinator.create_invitation("any site")
    click.echo(f"The coordinator in {home} will serve {invitation.url}")
    click.echo(f"Its fingerprint is {invitation.fingerprint}")
    click.echo("Next: `crossmix coordinator serve`, and `crossmix coordinator invite SITE` for each site.")


@click.command()
@click.argument("site")
@click.option(
    "--out", "output_path", type=FILE_TO_WRITE, help="Where to write it.  [default: SITE.invitation.toml]"
)
@coordinator_home
def invite(site: str, output_path: Path | None, home: Path) -> None:
    """Write an invitation for the site to be called SITE. It holds no secret."""
    from crossmix_server.state.directory import CoordinatorStateDirectory

    invitation = CoordinatorStateDirectory(home).create_invitation(site)
    invitation.export_file(output_path := output_path or Path(f"{site}.invitation.toml"))
    click.echo(f"Send {output_path} to the site, for `crossmix site join`.")
    click.echo(f"Tell them the coordinator's fingerprint through another channel: {invitation.fingerprint}")


@click.command()
@click.argument("request_file", metavar="REQUEST", type=FILE_TO_READ)
@expected_fingerprint
@coordinator_home
def admit(request_file: Path, fingerprint: str | None, home: Path) -> None:
    """Admit the site that wrote REQUEST. A serving coordinator follows within a second."""
    from crossmix_common.protocol.enrollment import JoinRequest
    from crossmix_server.state.directory import CoordinatorStateDirectory

    (coordinator := CoordinatorStateDirectory(home)).require_initialized()
    request = JoinRequest.read(request_file)
    confirm_fingerprint(f"site '{request.site}'", request.fingerprint, fingerprint)
    coordinator.admit_site(request)
    click.echo(f"Admitted '{request.site}', with fingerprint {request.fingerprint}")


@click.command()
@click.argument("site")
@coordinator_home
def revoke(site: str, home: Path) -> None:
    """Revoke the admission of SITE. A serving coordinator follows within a second."""
    from crossmix_server.state.directory import CoordinatorStateDirectory

    CoordinatorStateDirectory(home).revoke_site(site)
    click.echo(f"Revoked '{site}'.")
