"""A child process that cannot outlive this one."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

# A second shell waits on a pipe that closes when this process dies, and then kills the child's group.
WATCHDOG_SCRIPT = 'exec 3<&0; (read -r _ <&3; kill -9 0) & exec "$@" 3<&- </dev/null'


class ChildProcess:
    """Runs `command` in `directory`, in its own process group. `output` receives stdout and stderr."""

    def __init__(
        self, command: Sequence[str], directory: Path | None = None, output: IO[str] | None = None
    ) -> None:
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG_SCRIPT, "sh", *command],
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def kill_group(self) -> None:
        """Kill the child and its descendants."""
        if self.process.stdin and not self.process.stdin.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.stdin.close()
            self.process.wait()
