"""The site's secret key, from which its batches, splits and noise derive, whatever a study's seed."""

import hmac
import secrets
from pathlib import Path

import msgpack
import numpy as np

from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically

SECRET_FILE = "secret.key"
SECRET_BYTES = 32


class Secret:
    """Reads the key in `home`, or creates it: at random, unless `initial_value` is given."""

    def __init__(self, home: Path, initial_value: bytes | None = None) -> None:
        path = home / SECRET_FILE
        if not path.exists():
            write_atomically(path, initial_value or secrets.token_bytes(SECRET_BYTES), mode=0o600)
        self._key = path.read_bytes()
        if len(self._key) != SECRET_BYTES:
            raise CrossmixError(f"{path} is damaged. Restore it from a backup.")

    def derive_key(self, *purpose: object) -> bytes:
        """Return the HMAC of `purpose`. Stored state depends on each purpose, so none may change."""
        return hmac.digest(self._key, msgpack.packb(purpose, unicode_errors="surrogateescape"), "sha256")

    def create_rng(self, *purpose: object) -> np.random.Generator:
        """Return a generator that is seeded by `derive_key`."""
        return np.random.default_rng(int.from_bytes(self.derive_key(*purpose)))
