"""Diagnosis of a site's connection to its coordinator, one network layer at a time."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx

from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.transport.fleet import FleetClient, find_proxy
from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.transport.flower_compat.messages import ApiErrorCode
from crossmix_common.transport.http import HttpStatusError, TransportError

CONNECT_TIMEOUT_S = 5
NOT_YET_VALID, EXPIRED = 9, 10  # OpenSSL's certificate verification codes


@dataclass(frozen=True)
class Check:
    name: str  # dns, tcp, proxy, certificate, coordinator, clock or enrolment
    ok: bool
    message: str


def diagnose_connection(home: SiteStateDirectory) -> list[Check]:
    """Return the checks up to the first that fails. A running agent is not affected."""
    checks = []
    for check in _iter_checks(home):
        checks.append(check)
        if not check.ok:
            break
    return checks


def _iter_checks(home: SiteStateDirectory) -> Iterator[Check]:
    invitation = home.invitation
    address = invitation.url.removeprefix("https://")
    try:
        proxy = find_proxy(invitation)
    except CrossmixError as error:
        yield Check("proxy", False, str(error))
        return
    yield from [_check_proxy(proxy)] if proxy else _check_host(invitation.host, invitation.port)
    try:
        with closing(FleetClient(home)) as fleet:
            # The SuperLink checks the signature and the key, and only then rejects this interval.
            fleet.activate_node(heartbeat_s=0)
    except HttpStatusError as rejection:
        yield Check("certificate", True, f"{address} is the coordinator, {invitation.fingerprint}.")
        yield from _diagnose_http_error(rejection, home)
    except TransportError as error:
        yield _diagnose_transport_error(error, address, proxied=proxy is not None)
    else:
        yield Check(
            "coordinator", False, f"{address} does not answer as crossmix does. Tell the coordinator."
        )


def _check_host(host: str, port: int) -> Iterator[Check]:
    try:
        socket.getaddrinfo(host, port)
    except OSError as error:
        hint = "Check this machine's DNS, or set HTTPS_PROXY if traffic must pass a proxy."
        yield Check("dns", False, f"The name {host} does not resolve ({error.strerror}). {hint}")
    yield Check("dns", True, f"The name {host} resolves.")
    if cause := _probe_port(host, port):
        hint = "Check that the coordinator is serving and the firewall allows it, or set HTTPS_PROXY."
        yield Check("tcp", False, f"Port {port} of {host} cannot be reached ({cause}). {hint}")
    yield Check("tcp", True, f"Port {port} of {host} is open.")


def _check_proxy(proxy: httpx.Proxy) -> Check:
    host, port = proxy.url.host, proxy.url.port or (443 if proxy.url.scheme == "https" else 80)
    if cause := _probe_port(host, port):
        return Check(
            "proxy", False, f"The proxy {host}:{port} cannot be reached ({cause}). Check HTTPS_PROXY."
        )
    return Check("proxy", True, f"The proxy {host}:{port} is reachable.")


def _probe_port(host: str, port: int) -> str | None:
    try:
        socket.create_connection((host, port), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        return error.strerror or "timed out"
    return None


def _diagnose_transport_error(error: TransportError, address: str, *, proxied: bool) -> Check:
    cause: BaseException | None = error
    while cause and not isinstance(cause, httpx.ProxyError | ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, httpx.ProxyError):
        hint = "Have it allow that address, and give any password as http://USER:PASSWORD@proxy:port."
        return Check("proxy", False, f"The proxy does not connect to {address} ({cause}). {hint}")
    if isinstance(cause, ssl.SSLCertVerificationError):
        today = f"This machine's date is {datetime.now(UTC):%Y-%m-%d}."
        if cause.verify_code == NOT_YET_VALID:
            return Check(
                "clock", False, f"The coordinator's certificate is not valid yet. {today} Correct it."
            )
        if cause.verify_code == EXPIRED:
            hint = "If that is right, have the coordinator restart `crossmix coordinator serve`."
            return Check("certificate", False, f"The coordinator's certificate has expired. {today} {hint}")
        return Check(
            "certificate",
            False,
            f"The certificate at {address} is not the coordinator's ({cause.verify_message.rstrip('.')}). "
            "Exempt that address from TLS inspection, or ask for a new invitation.",
        )
    middlebox = "proxy" if proxied else "firewall"
    hint = f"Check that the coordinator is serving there, and that no {middlebox} cuts the connection."
    return Check("coordinator", False, f"{address} does not answer over HTTPS ({error}). {hint}")


def _diagnose_http_error(rejection: HttpStatusError, home: SiteStateDirectory) -> Iterator[Check]:
    admitted = rejection.code == ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL
    if rejection.status == httpx.codes.UNAUTHORIZED:
        hint = "It may be at most 5 s ahead or 300 s behind. Synchronise both machines with NTP."
        yield Check(
            "clock",
            False,
            f"This machine's clock is {_describe_clock_skew(rejection.date)} the coordinator's. {hint}",
        )
    elif not admitted and rejection.code != ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
        hint = "Tell the coordinator if this lasts."
        yield Check("coordinator", False, f"The coordinator's gateway is up, but answers {rejection}. {hint}")
    yield Check("clock", True, "The clock agrees with the coordinator's.")
    key = f"The key of '{home.name}', {keys.compute_fingerprint(keys.encode_public_key(home.identity))},"
    hint = "Send the coordinator the file that `crossmix site join` wrote, to admit."
    yield Check(
        "enrolment", admitted, f"{key} is admitted." if admitted else f"{key} is not admitted. {hint}"
    )


def _describe_clock_skew(date: str | None) -> str:
    try:
        ahead_s = (datetime.now(UTC) - parsedate_to_datetime(date or "")).total_seconds()
    except (TypeError, ValueError):
        return "too far from"
    return f"about {abs(ahead_s):.0f} s {'ahead of' if ahead_s > 0 else 'behind'}"
