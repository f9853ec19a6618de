"""Liveness and readiness checks of a site. They run in another process and do not import torch."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator

from crossmix_client.privacy.policy import read_policy
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.core import locks
from crossmix_common.core.errors import CrossmixError

HEARTBEAT_TIMEOUT_S = 30
MIN_FREE_BYTES = 100_000_000
GPU_TIMEOUT_S = 15


class HeartbeatFile:
    """An empty file whose suffix is the device and whose mtime is the last contact with the coordinator.

    Updating it needs no free disk space.
    """

    def __init__(self, home: SiteStateDirectory) -> None:
        self._gpu_path, self._cpu_path = home.path / "pulse.gpu", home.path / "pulse.cpu"

    def start(self, *, gpu: bool) -> None:
        (self._cpu_path if gpu else self._gpu_path).unlink(missing_ok=True)
        (file := self._gpu_path if gpu else self._cpu_path).touch()
        os.utime(file, (0, 0))

    def record_contact(self) -> None:
        os.utime(self._gpu_path if self.on_gpu else self._cpu_path)

    @property
    def on_gpu(self) -> bool:
        return self._gpu_path.exists()

    @property
    def last_contact(self) -> float | None:
        return (
            max(
                (file.stat().st_mtime for file in (self._gpu_path, self._cpu_path) if file.exists()),
                default=0,
            )
            or None
        )

    @property
    def connected(self) -> bool:
        return time.time() - (self.last_contact or 0) < HEARTBEAT_TIMEOUT_S


def check_liveness(home: SiteStateDirectory) -> Iterator[str]:
    """Yield a message for each fault that a restart can fix."""
    if not locks.is_locked(home.agent_lock):
        yield f"Site '{home.name}' is not running. Start it with `crossmix site run`."
    elif HeartbeatFile(home).on_gpu and not _is_gpu_responsive():
        yield "The GPU has gone. Check `nvidia-smi` on the host, then restart the site."


def check_readiness(home: SiteStateDirectory) -> Iterator[str]:
    """Yield a message for each fault that a restart cannot fix."""
    if not HeartbeatFile(home).connected:
        yield (
            f"The coordinator has not answered for {HEARTBEAT_TIMEOUT_S} s or more. "
            "`crossmix site check` says why."
        )
    if shutil.disk_usage(home.path).free < MIN_FREE_BYTES:
        yield f"The disk under {home.path} is full. Free some space."
    try:
        read_policy(home.path)
    except CrossmixError as error:
        yield str(error)


def _is_gpu_responsive() -> bool:
    # A process keeps its open devices after the container loses them, so query from a new process.
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=GPU_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return b"UUID" in listing.stdout
