"""The coordinator's state directory: its address, its certificates and the sites that it has admitted."""

import ipaddress
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from filelock import FileLock

from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically
from crossmix_common.core.schema import Name
from crossmix_common.protocol.enrollment import Host, Invitation, JoinRequest, Port, TomlDocument
from crossmix_server.state import certificates, gateway_config

RENEW_BEFORE = timedelta(days=60)


class Address(TomlDocument):
    """The address that sites connect to. Behind a port mapping, the gateway listens on `listen_port`."""

    host: Host
    port: Port
    listen_port: Port | None = None

    @property
    def local_port(self) -> int:
        return self.listen_port or self.port

    @property
    def loopback(self) -> str | None:
        """The loopback interface that `host` names, or None if it names another."""
        try:
            return self.host if ipaddress.ip_address(self.host).is_loopback else None
        except ValueError:
            return "127.0.0.1" if self.host == "localhost" else None

    @property
    def interfaces(self) -> list[str]:
        # A container's mapped port arrives on its outer interface, whatever name the sites use.
        if self.loopback and self.listen_port is None:
            return [self.loopback]
        return ["0.0.0.0", "::"] if socket.has_dualstack_ipv6() else ["0.0.0.0"]


class AdmittedSites(TomlDocument):
    keys: dict[Name, str]


class CoordinatorStateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = Path(path).absolute()
        self.address_file = self.path / "coordinator.toml"
        self.authority_file = self.path / "authority.pem"
        self.authority_key_file = self.path / "authority.key"
        self.server_file = self.path / "server.pem"  # key and certificate, so that renewal is one rename
        self.runtime = self.path / "runtime"
        self.socket = self.runtime / "superlink.sock"
        self.gateway = self.runtime / "gateway"
        self._admitted = self.path / "admitted.toml"

    @classmethod
    def create_or_update(cls, path: Path, host: str, port: int, *, listen_port: int | None = None) -> Self:
        """Create the directory, or change its address. Its certificate authority and sites are kept."""
        home = cls(path)
        address = Address.validate_input(
            {"host": host, "port": port, "listen_port": listen_port}, "The address"
        )
        home.path.mkdir(parents=True, exist_ok=True)
        if not home.authority_file.exists():
            if home.address_file.exists():
                raise CrossmixError(f"{home.authority_file} is missing. Restore it, or use another --home.")
            key, certificate = certificates.create_authority()
            write_atomically(home.authority_key_file, key, mode=0o600)
            write_atomically(home.authority_file, certificate)
        home._issue_certificate(address.host)
        address.write(home.address_file)
        home.configure_gateway()
        return home

    def renew_certificate(self) -> None:
        """Replace the server certificate if it expires within `RENEW_BEFORE` or names another host."""
        host, server = self.address.host, self.server_file.read_bytes() if self.server_file.exists() else b""
        if not certificates.is_valid_for(server, host, until=datetime.now(UTC) + RENEW_BEFORE):
            self._issue_certificate(host)

    def create_runtime_directory(self) -> None:
        # Whoever can enter this directory controls the SuperLink.
        self.require_initialized()
        for directory, mode in ((self.runtime, 0o700), (self.gateway, 0o711)):
            directory.mkdir(mode, exist_ok=True)
            directory.chmod(mode)

    def configure_gateway(self) -> None:
        self.create_runtime_directory()
        config = gateway_config.render_config(self.address.interfaces, self.address.local_port)
        write_atomically(self.gateway / "nginx.conf", config.encode())

    def require_initialized(self) -> None:
        if not self.address_file.exists():
            raise CrossmixError(
                f"{self.path} is not a coordinator's home. "
                "Run `crossmix coordinator init HOST`, or give the coordinator's directory with --home."
            )

    @property
    def address(self) -> Address:
        self.require_initialized()
        return Address.read(self.address_file)

    @property
    def certificate_expiry(self) -> datetime:
        self.require_initialized()
        return x509.load_pem_x509_certificate(self.server_file.read_bytes()).not_valid_after_utc

    def create_invitation(self, site: str) -> Invitation:
        address = self.address.model_dump(include={"host", "port"})
        values = {"site": site, "authority": self.authority_file.read_text(), **address}
        return Invitation.validate_input(values, "The invitation")

    def read_admitted_keys(self) -> dict[str, bytes]:
        """Return each site's public key. Nothing is cached, so that a revocation applies at once."""
        self.require_initialized()
        if not self._admitted.exists():
            return {}
        return {name: key.encode() for name, key in AdmittedSites.read(self._admitted).keys.items()}

    def admit_site(self, request: JoinRequest) -> None:
        with self._lock_admitted():
            if not request.is_signed_for(self.authority_file.read_text()):
                raise CrossmixError(
                    f"The request of '{request.site}' was modified in transit, or answers another "
                    "coordinator's invitation. Send the site a new invitation, and compare fingerprints."
                )
            sites, key = self.read_admitted_keys(), request.key.encode()
            for name, admitted_key in sites.items():
                if (name == request.site) != (admitted_key == key):
                    raise CrossmixError(
                        f"'{name}' is already admitted, with key {keys.compute_fingerprint(admitted_key)}. "
                        "To replace it, run `crossmix coordinator revoke` for it first."
                    )
            self._save_admitted(sites | {request.site: key})

    def revoke_site(self, site: str) -> None:
        with self._lock_admitted():
            sites = self.read_admitted_keys()
            if sites.pop(site, None) is None:
                raise CrossmixError(
                    f"'{site}' is not admitted. Admitted sites: {', '.join(sites) or 'none'}."
                )
            self._save_admitted(sites)

    def _issue_certificate(self, host: str) -> None:
        server = certificates.create_server_certificate(host, self.authority_key_file.read_bytes())
        write_atomically(self.server_file, server, mode=0o600)

    def _lock_admitted(self) -> FileLock:
        self.require_initialized()
        return FileLock(self.path / "admitted.lock")

    def _save_admitted(self, sites: dict[str, bytes]) -> None:
        AdmittedSites(keys={name: key.decode() for name, key in sorted(sites.items())}).write(self._admitted)
