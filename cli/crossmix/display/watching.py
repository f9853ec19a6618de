"""The status callbacks of a run started from the command line: progress display and metrics."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from crossmix.display.progress import show_progress
from crossmix_common.monitoring.prometheus import MetricsEndpoint, Samples
from crossmix_common.monitoring.status import RunStatus
from crossmix_server.runtime.metrics import collect_coordinator_samples, collect_run_samples
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.state.recorder import StatusCallback


@contextmanager
def create_status_callbacks(
    metrics_port: int | None, home: CoordinatorStateDirectory | None = None
) -> Iterator[list[StatusCallback]]:
    """Yield the progress display's callback, followed by the metrics exporter's if `metrics_port` is set."""
    with ExitStack() as stack:
        exporters = [stack.enter_context(_export_metrics(metrics_port, home))] if metrics_port else []
        yield [stack.enter_context(show_progress()), *exporters]


@contextmanager
def _export_metrics(port: int, home: CoordinatorStateDirectory | None) -> Iterator[StatusCallback]:
    samples = Samples()
    updated_at: float | None = None

    def update_samples(status: RunStatus) -> None:
        nonlocal samples, updated_at
        samples, updated_at = collect_run_samples(status), time.monotonic()

    with MetricsEndpoint(
        port, lambda: samples, lambda: collect_coordinator_samples(home) if home else Samples()
    ) as endpoint:
        try:
            yield update_samples
        except KeyboardInterrupt:
            updated_at = None  # exit at once, without waiting for a last scrape
            raise
        finally:
            if updated_at is not None:
                with suppress(KeyboardInterrupt):
                    endpoint.wait_for_scrapes(updated_at)
