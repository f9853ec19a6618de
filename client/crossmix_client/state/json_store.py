"""Records that a site keeps across runs. A damaged file is an error, since resetting it would leak."""

from pathlib import Path
from typing import Any, ClassVar, Self

from filelock import FileLock

from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.files import write_atomically
from crossmix_common.core.schema import FrozenModel


class JsonStore(FrozenModel):
    """A record that is stored as `FILE` in the site's state directory, `home`."""

    FILE: ClassVar[str]

    @classmethod
    def create_lock(cls, home: Path) -> FileLock:
        """Return the lock to hold from `load` to `save`, if commands and the running site both write."""
        return FileLock((home / cls.FILE).with_suffix(".lock"))

    @classmethod
    def load(cls, home: Path) -> Self:
        """Return the stored record, or the empty one if there is no file."""
        path = home / cls.FILE
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except ValueError:
            raise CrossmixError(
                f"{path} is damaged, or from a newer crossmix. Restore it from a backup, or upgrade."
            ) from None

    def save(self, home: Path) -> None:
        write_atomically(home / self.FILE, self.model_dump_json().encode(), mode=0o600)

    def save_changes(self, home: Path, **changes: Any) -> None:
        """Save a copy with the fields in `changes` replaced."""
        self.model_copy(update=changes).save(home)
