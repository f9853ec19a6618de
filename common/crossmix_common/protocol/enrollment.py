"""The invitation and the join request, which operators exchange by mail. Neither holds a secret."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import AfterValidator, Field

from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.schema import FrozenModel, Name, read_toml, write_toml


def _validate_host(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.partition("%")[0]))
    except ValueError:
        if re.fullmatch(r"([a-z0-9_-]{1,63}\.){0,9}[a-z][a-z0-9_-]{0,62}", text.lower()):
            return text.lower()
    raise ValueError(
        f"{text!r} is not a host. Give a DNS name or an IP address, with no scheme, port or path"
    )


def _validate_certificate(text: str) -> str:
    """Return the first certificate in canonical PEM, so that the fingerprint covers all that is trusted."""
    try:
        return x509.load_pem_x509_certificate(text.encode()).public_bytes(Encoding.PEM).decode()
    except ValueError:
        raise ValueError("the certificate is damaged; ask for the file again, as an attachment") from None


Host = Annotated[str, AfterValidator(_validate_host)]
Port = Annotated[int, Field(ge=1, le=65535)]


class TomlDocument(FrozenModel):
    """A versioned record that is kept as a TOML file."""

    version: Literal[1] = 1

    @classmethod
    def read(cls, path: Path) -> Self:
        values = read_toml(path)
        if values.get("version", 1) != 1:
            raise CrossmixError(f"{path} is from another version of crossmix. Upgrade crossmix here.")
        if "kind" in cls.model_fields and values.get("kind") != (kind := cls.model_fields["kind"].default):
            raise CrossmixError(f"{path} is not a {kind}. Check that it is the right file.")
        return cls.validate_input(cls.migrate_values(values, path), path)

    @classmethod
    def migrate_values(cls, values: dict[str, Any], path: Path) -> dict[str, Any]:
        """Convert what an earlier release stored in `path` to the current keys."""
        return values

    def write(self, path: Path) -> None:
        write_toml(path, self.model_dump(exclude_none=True))

    def export_file(self, path: Path) -> None:
        """Write to a `path` that a user chose. Only an existing file of the same kind is replaced."""
        if path.exists():
            try:
                self.read(path)
            except CrossmixError:
                raise CrossmixError(f"{path} exists and holds something else. Give another --out.") from None
        self.write(path)


class Invitation(TomlDocument):
    """From the coordinator: where to connect, and the only certificate authority to trust there."""

    kind: Literal["crossmix invitation"] = "crossmix invitation"
    site: Name
    host: Host
    port: Port
    authority: Annotated[str, AfterValidator(_validate_certificate)]

    @property
    def url(self) -> str:
        return (
            f"https://[{self.host}]:{self.port}" if ":" in self.host else f"https://{self.host}:{self.port}"
        )

    @property
    def fingerprint(self) -> str:
        return keys.compute_fingerprint(self.authority.encode())


class JoinRequest(TomlDocument):
    """From the site: its public key, signed together with its name and the authority that it pinned."""

    kind: Literal["crossmix join request"] = "crossmix join request"
    site: Name
    key: str
    signature: Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$")]

    @classmethod
    def from_invitation(cls, invitation: Invitation, identity: keys.PrivateKey) -> Self:
        signature = keys.sign(identity, "join", (invitation.authority + invitation.site).encode())
        return cls(
            site=invitation.site, key=keys.encode_public_key(identity).decode(), signature=signature.hex()
        )

    def is_signed_for(self, authority: str) -> bool:
        signed = (authority + self.site).encode()
        return keys.verify(self.key.encode(), "join", signed, bytes.fromhex(self.signature))

    @property
    def fingerprint(self) -> str:
        return keys.compute_fingerprint(self.key.encode())
