"""A site's state directory: its name, its private key and the coordinator that it has joined."""

from functools import cached_property
from pathlib import Path
from typing import Self

from cryptography.hazmat.primitives import serialization

from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically
from crossmix_common.core.schema import Name
from crossmix_common.protocol.enrollment import Invitation, JoinRequest, TomlDocument

JOIN_HINT = "Run `crossmix site join INVITATION`, or give the site's directory with --home."


class SiteIdentityFile(TomlDocument):
    name: Name


class SiteStateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = Path(path).absolute()
        self.cache = self.path / "cache"
        self.key_file = self.path / "identity.key"
        self.agent_lock = self.path / "agent.lock"
        self._site_path = self.path / "site.toml"
        self._invitation_path = self.path / "invitation.toml"

    @classmethod
    def create_or_open(cls, path: Path, name: str, identity: keys.PrivateKey | None = None) -> Self:
        """Open the state directory of site `name`, or create it with `identity` or a new key."""
        home, site_file = cls(path), SiteIdentityFile.validate_input({"name": name}, "The site's name")
        if home._site_path.exists():
            if home.name != name:
                raise CrossmixError(f"{path} belongs to site '{home.name}'. Give '{name}' another --home.")
            return home
        home.path.mkdir(parents=True, exist_ok=True)
        home.path.chmod(0o700)
        if not home.key_file.exists():
            # OpenSSH's format is the one that a stock SuperNode reads.
            key = (identity or keys.generate_key()).private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
            )
            write_atomically(home.key_file, key, mode=0o600)
        site_file.write(home._site_path)
        return home

    def join_coordinator(self, invitation: Invitation) -> JoinRequest:
        """Pin the coordinator. Joining it again, as after a change of address, keeps the key."""
        self.create_or_open(self.path, invitation.site)
        if self.joined and self.invitation.authority != invitation.authority:
            raise CrossmixError(
                f"{self.path} has joined another coordinator, {self.invitation.fingerprint}. "
                f"Use another --home, or delete {self._invitation_path} to leave that coordinator."
            )
        invitation.write(self._invitation_path)
        return JoinRequest.from_invitation(invitation, self.identity)

    @property
    def joined(self) -> bool:
        return self._invitation_path.exists()

    @property
    def invitation(self) -> Invitation:
        if not self.joined:
            raise CrossmixError(f"{self.path} has not joined a coordinator. {JOIN_HINT}")
        return Invitation.read(self._invitation_path)

    @cached_property
    def name(self) -> str:
        return SiteIdentityFile.read(self._require_file(self._site_path)).name

    @cached_property
    def identity(self) -> keys.PrivateKey:
        try:
            key = serialization.load_ssh_private_key(self._require_file(self.key_file).read_bytes(), None)
        except (TypeError, ValueError):
            key = None
        if not isinstance(key, keys.PrivateKey):
            raise CrossmixError(f"{self.key_file} is damaged. Restore it, or join again with a new --home.")
        return key

    def _require_file(self, file: Path) -> Path:
        if not file.exists():
            raise CrossmixError(
                f"{self.path} is not a site's state directory: it has no {file.name}. {JOIN_HINT}"
            )
        return file
