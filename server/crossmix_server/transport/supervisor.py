"""Starting the SuperLink and the gateway, and restarting them when they fail."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from crossmix_common.core import locks
from crossmix_common.core.backoff import compute_backoff_s
from crossmix_common.core.errors import CrossmixError
from crossmix_server.state import gateway_config as nginx
from crossmix_server.state.directory import CoordinatorStateDirectory
from crossmix_server.transport.child_process import ChildProcess
from crossmix_server.transport.probes import is_serving, probe_handshake

log = logging.getLogger(__name__)

START_TIMEOUT_S = 120
SUPERVISION_INTERVAL_S = 0.5
READY_POLL_S = 0.05
MAX_RESTART_DELAY_S = 30
PROBE_S = 5
FROZEN_PROBES = 6
"""Consecutive failed probes before a restart. A count, not a duration, so that a suspend causes none."""


class Service:
    """A child process that is restarted when it exits or freezes, or when `settings()` changes."""

    def __init__(
        self,
        name: str,
        start: Callable[[], ChildProcess],
        settings: Callable[[], object],
        is_responsive: Callable[[], bool],
    ) -> None:
        self.name, self._start, self._settings, self._is_responsive = name, start, settings, is_responsive
        self._crash_count = 1
        self._launch_process(settings())

    def _launch_process(self, settings: object) -> None:
        self._launch_settings, self.child = settings, self._start()
        self._failed_probes, self._has_responded = 0, False
        self._started_at = self._probed_at = time.monotonic()

    @property
    def pid(self) -> int:
        return self.child.process.pid

    def wait_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if not self.child.alive or time.monotonic() > self._started_at + START_TIMEOUT_S:
                raise CrossmixError(f"Could not start {self.name}. See its output above.")
            time.sleep(READY_POLL_S)
        self._has_responded = True

    def restart_if_needed(self) -> None:
        settings, age_s = self._settings(), time.monotonic() - self._started_at
        if self.child.alive:
            if settings != self._launch_settings:
                log.info("Restarting %s with the new certificate or address.", self.name)
            elif self._is_frozen():
                log.warning("Restarting %s, which has stopped responding.", self.name)
            else:
                return
        elif age_s < compute_backoff_s(self._crash_count, SUPERVISION_INTERVAL_S, MAX_RESTART_DELAY_S):
            return
        else:
            log.warning(
                "Restarting %s, which ended with status %s.", self.name, self.child.process.returncode
            )
            flapping = age_s < 2 * MAX_RESTART_DELAY_S
            self._crash_count = self._crash_count + 1 if flapping else 1
        self.stop()
        self._launch_process(settings)

    def _is_frozen(self) -> bool:
        if time.monotonic() - self._probed_at >= PROBE_S:
            self._has_responded |= (is_responsive := self._is_responsive())
            self._failed_probes = 0 if is_responsive else self._failed_probes + 1
            self._probed_at = time.monotonic()
        starting = not self._has_responded and time.monotonic() < self._started_at + START_TIMEOUT_S
        return self._failed_probes >= FROZEN_PROBES and not starting

    def stop(self) -> None:
        self.child.kill_group()  # neither service has state to save


@contextmanager
def run_services(home: CoordinatorStateDirectory, *, gateway: bool) -> Iterator[list[Service]]:
    """Serve the admitted sites until the block ends. Yields the SuperLink, then the gateway if there is one.

    Without the gateway, only this machine can connect.
    """
    home.create_runtime_directory()
    with ExitStack() as stack:
        busy_message = f"A coordinator is already serving from {home.path}. Stop it first."
        stack.enter_context(locks.acquire_lock(home.runtime / "serve.lock", busy_message))
        home.renew_certificate()
        interface = home.address.interfaces[0] if gateway else home.address.loopback or "127.0.0.1"
        _require_free_port(interface, home.address.local_port)
        services = []
        for service, ready in _start_services(home, gateway):
            stack.callback(service.stop)
            service.wait_until(ready)
            services.append(service)

        stopping = threading.Event()
        supervisor = threading.Thread(
            target=_supervise_services, args=(home, services, stopping), daemon=True
        )
        supervisor.start()
        stack.callback(supervisor.join)
        stack.callback(stopping.set)
        yield services


def _start_services(
    home: CoordinatorStateDirectory, gateway: bool
) -> Iterator[tuple[Service, Callable[[], bool]]]:
    """Start and yield each service, with its readiness check."""
    gateway_command = nginx.build_command(home.gateway) if gateway else None
    pid_file = home.gateway / "nginx.pid"

    def get_tls_mtimes() -> object:
        return [file.exists() and file.stat().st_mtime_ns for file in (home.address_file, home.server_file)]

    def start_gateway(command: list[str]) -> ChildProcess:
        home.configure_gateway()
        pid_file.unlink(missing_ok=True)
        return ChildProcess(command, home.gateway)

    def is_gateway_responsive() -> bool:
        return not isinstance(probe_handshake(home), TimeoutError)

    module = "crossmix_server.transport.superlink"
    listener_mode = "gateway" if gateway else "loopback"
    superlink_command = [sys.executable, "-P", "-m", module, str(home.path), listener_mode]
    superlink_settings = (lambda: None) if gateway else get_tls_mtimes
    is_superlink_responsive = partial(is_serving, home)
    yield (
        Service(
            "the SuperLink",
            partial(ChildProcess, superlink_command),
            superlink_settings,
            is_superlink_responsive,
        ),
        is_superlink_responsive,
    )
    if gateway_command:
        yield (
            Service(
                "the gateway", partial(start_gateway, gateway_command), get_tls_mtimes, is_gateway_responsive
            ),
            pid_file.exists,
        )


def _require_free_port(interface: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in interface else socket.AF_INET
        socket.create_server((interface, port), family=family).close()
    except OSError as error:
        raise CrossmixError(
            f"Cannot listen on port {port} ({os.strerror(error.errno or 0)}). "
            "Free it, or choose another with `crossmix coordinator init HOST --port` or `--listen-port`."
        ) from None


def _supervise_services(
    home: CoordinatorStateDirectory, services: list[Service], stopping: threading.Event
) -> None:
    logged: set[str] = set()
    while not stopping.wait(SUPERVISION_INTERVAL_S):
        for task in (home.renew_certificate, *(service.restart_if_needed for service in services)):
            try:
                task()
            except (CrossmixError, OSError) as error:
                if str(error) not in logged:
                    logged.add(str(error))
                    log.error("%s", error)
