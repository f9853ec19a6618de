"""A thread that connects, sends heartbeats and reconnects, independently of the site's computation."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from crossmix_client.state.directory import SiteStateDirectory
from crossmix_client.transport.diagnostics import diagnose_connection
from crossmix_client.transport.fleet import FleetClient
from crossmix_common.core.backoff import compute_backoff_s
from crossmix_common.transport.flower_compat.fleet import HEARTBEAT_MIN_INTERVAL, fleet_pb2, heartbeat_pb2
from crossmix_common.transport.flower_compat.messages import Node
from crossmix_common.transport.http import HEARTBEAT_INTERVAL_S, HttpStatusError, TransportError

log = logging.getLogger(__name__)

FIRST_RETRY_S, MAX_RETRY_S = 0.25, 5.0
DIAGNOSIS_DELAY_S, DIAGNOSIS_INTERVAL_S = 2.0, 60.0
HEARTBEAT_REQUEST_TIMEOUT_S = 5.0
SHUTDOWN_TIMEOUT_S = 2.0


class HeartbeatThread:
    """Keeps the site online within a `with` block. `on_contact` runs after each accepted heartbeat."""

    def __init__(self, fleet: FleetClient, home: SiteStateDirectory, on_contact: Callable[[], None]) -> None:
        self._fleet, self._home, self._on_contact = fleet, home, on_contact
        self._url = home.invitation.url
        self._node: int | None = None
        self._changed = threading.Condition()
        self._stopped = False
        self._last_logged = ""
        self._thread = threading.Thread(target=self._run_loop, name="heartbeat", daemon=True)

    def __enter__(self) -> "HeartbeatThread":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._stopped, node_id = True, self._node
            self._changed.notify_all()
        self._thread.join(SHUTDOWN_TIMEOUT_S)  # a heartbeat in flight would reactivate the site
        if node_id:
            with suppress(TransportError):
                request = fleet_pb2.DeactivateNodeRequest(node_id=node_id)
                self._fleet.call_route(
                    "deactivate-node", request, fleet_pb2.DeactivateNodeResponse, SHUTDOWN_TIMEOUT_S
                )

    def wait_for_node_id(self) -> int:
        """Wait until the site is online."""
        with self._changed:
            return self._changed.wait_for(lambda: self._node) or 0

    def reset_connection(self, node_id: int) -> None:
        """Activate again, which tells the coordinator that a message may have been lost."""
        with self._changed:
            if self._node == node_id:
                self._node = None
                self._changed.notify_all()

    def _run_loop(self) -> None:
        failure_count, diagnose_at = 0, time.monotonic() + DIAGNOSIS_DELAY_S
        while not self._stopped:
            try:
                self._send_heartbeat()
            except TransportError as error:
                if time.monotonic() >= diagnose_at:
                    self._log_diagnosis(error)
                    diagnose_at = time.monotonic() + DIAGNOSIS_INTERVAL_S
                failure_count += 1
                delay_s = compute_backoff_s(failure_count, FIRST_RETRY_S, MAX_RETRY_S)
                with self._changed:
                    self._changed.wait_for(lambda: self._stopped, delay_s)
                continue
            self._log_once(logging.INFO, f"Connected to {self._url}.")
            try:
                self._on_contact()
            except Exception as error:  # for example a full disk, which must not take the site offline
                log.debug("Could not record the contact: %s", error)
            with self._changed:
                self._changed.wait_for(lambda: self._stopped or not self._node, HEARTBEAT_INTERVAL_S)
            failure_count, diagnose_at = 0, time.monotonic() + DIAGNOSIS_DELAY_S

    def _send_heartbeat(self) -> None:
        if node_id := self._node:
            request = heartbeat_pb2.SendNodeHeartbeatRequest(
                node=Node(node_id=node_id), heartbeat_interval=HEARTBEAT_MIN_INTERVAL
            )
            try:
                self._fleet.call_route(
                    "send-node-heartbeat",
                    request,
                    heartbeat_pb2.SendNodeHeartbeatResponse,
                    HEARTBEAT_REQUEST_TIMEOUT_S,
                )
                return
            except HttpStatusError as error:
                if error.status != HTTPStatus.UNAUTHORIZED:  # the SuperLink no longer knows this id
                    raise
                self.reset_connection(node_id)
        node_id = self._fleet.activate_node()
        with self._changed:
            self._node = node_id
            self._changed.notify_all()

    def _log_diagnosis(self, error: TransportError) -> None:
        try:
            cause = next(
                (check.message for check in diagnose_connection(self._home) if not check.ok), f"{error}."
            )
        except Exception as failure:  # for example, the state directory was removed
            cause = str(failure)
        self._log_once(logging.WARNING, f"Waiting for the coordinator. {cause}")

    def _log_once(self, level: int, text: str) -> None:
        if text != self._last_logged:
            self._last_logged = text
            log.log(level, "%s", text)
