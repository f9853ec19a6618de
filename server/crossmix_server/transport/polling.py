"""Polling intervals for an upstream SuperLink, which has no long polling and is slow to query."""

import time
from collections import deque

MIN_DELAY_S = 0.008
MAX_DELAY_S = 1.0
HISTORY_LENGTH = 6
INITIAL_SLEEP_FRACTION = 0.85  # of the shortest recent wait
INTERVAL_FRACTION = 0.1  # of the time waited so far


class PollScheduler:
    """Sleeps through most of a typical wait, then polls at intervals in proportion to the time waited."""

    def __init__(self) -> None:
        self._recent_waits_s: deque[float] = deque([0.0], maxlen=HISTORY_LENGTH)
        self.start_wait()

    def start_wait(self) -> None:
        self._started_at = time.monotonic()

    def end_wait(self) -> None:
        self._recent_waits_s.append(time.monotonic() - self._started_at)

    def get_delay_s(self) -> float:
        waited_s = time.monotonic() - self._started_at
        until_due_s = INITIAL_SLEEP_FRACTION * min(self._recent_waits_s) - waited_s
        return min(max(until_due_s, INTERVAL_FRACTION * waited_s, MIN_DELAY_S), MAX_DELAY_S)
