"""A run's progress: a bar on a terminal, and otherwise a log line every `LINE_EVERY_S`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from crossmix.logging.setup import configure_logging
from crossmix_common.monitoring.status import ACTIVE_STATES, RunStatus
from crossmix_server.state.recorder import StatusCallback

log = logging.getLogger(__name__)

LINE_EVERY_S = 10.0


def format_status(status: RunStatus) -> str:
    parts = [status.state.capitalize()]
    if status.rounds:
        parts.append(f"{status.stage} round {status.round:,} of {status.rounds:,}")
    if status.state == "training" and status.loss is not None:
        parts.append(f"loss {status.loss:.3f}")
    if status.time_left_s is not None:
        parts.append(f"{timedelta(seconds=round(status.time_left_s))} left")
    return ", ".join(parts) + "." + f" {status.note}" * bool(status.note)


@contextmanager
def show_progress() -> Iterator[StatusCallback]:
    console = Console(stderr=True)
    text = TextColumn("{task.description}", markup=False)
    with Progress(
        BarColumn(20), text, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        configure_logging()  # now that the bar has taken over stderr
        task, last_line, next_line_at = bar.add_task("Starting", total=None), "", 0.0

        def update_display(status: RunStatus) -> None:
            nonlocal last_line, next_line_at
            line = format_status(status)
            bar.update(task, description=line, completed=status.round, total=status.rounds or None)
            is_new = line != last_line and status.state in ACTIVE_STATES
            if (
                is_new
                and time.monotonic() >= next_line_at
                and (status.state == "waiting" or not console.is_terminal)
            ):
                log.info("%s", line)
                last_line, next_line_at = line, time.monotonic() + LINE_EVERY_S

        yield update_display
    configure_logging()
