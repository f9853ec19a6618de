"""A site's local Prometheus metrics. The coordinator exports them under the same names."""

import shutil
import threading
import time
from contextlib import suppress

from crossmix_client.privacy.accountant import read_spent_epsilon
from crossmix_client.privacy.policy import read_policy
from crossmix_client.runtime.health import HeartbeatFile
from crossmix_client.state.directory import SiteStateDirectory
from crossmix_common.core.errors import CrossmixError
from crossmix_common.monitoring.prometheus import Samples, add_site_state, add_site_totals
from crossmix_common.monitoring.status import SiteState, SiteStatus
from crossmix_common.protocol.messages import Message, decode
from crossmix_common.protocol.messages.rounds import MaskedUpdate
from crossmix_common.protocol.messages.setup import IdentityResponse, Rejection, SignedManifest, SiteManifest

REJECTION_EXPIRY_S = 600
"""A coordinator that still needs the site repeats its request within this time."""


class SiteMetrics:
    def __init__(self, home: SiteStateDirectory) -> None:
        self._home, self._status, self._lock = home, SiteStatus(), threading.Lock()
        self._rejection_expires_at = 0.0

    def record_sent(self, reply: Message, size: int) -> None:
        """Count a reply of `size` bytes that has left the site."""
        with self._lock:
            self._status.add_sent_bytes(reply.KIND, size)
            if not isinstance(reply, IdentityResponse):
                self._rejection_expires_at = (
                    time.monotonic() + REJECTION_EXPIRY_S if isinstance(reply, Rejection) else 0
                )
            if isinstance(reply, SignedManifest):
                self._status.set_scan_counts(decode(reply.manifest, SiteManifest))
            if isinstance(reply, MaskedUpdate) and reply.telemetry:
                self._status.add_round(reply.telemetry)

    def collect_samples(self) -> Samples:
        samples, status, home, heartbeat = Samples(), self._status, self._home, HeartbeatFile(self._home)
        labels = {"site": home.name}
        state: SiteState = "declined" if time.monotonic() < self._rejection_expires_at else "ready"
        add_site_state(samples, home.name, state if heartbeat.connected else "absent")
        with self._lock:
            status.last_seen = heartbeat.last_contact
            add_site_totals(samples, home.name, status)
        if status.telemetry:
            samples.add_sample("site_gpu_memory_bytes", status.telemetry.gpu_memory_bytes, labels)
        samples.add_sample("site_disk_free_bytes", shutil.disk_usage(home.path).free, labels)
        with suppress(CrossmixError):  # a damaged policy shows in the health check
            policy = read_policy(home.path)
            samples.add_sample("site_privacy_limit_epsilon", policy.epsilon, labels)
            samples.add_sample("site_privacy_spent_epsilon", read_spent_epsilon(home.path, policy), labels)
        return samples
