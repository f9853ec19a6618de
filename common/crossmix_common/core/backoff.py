"""Exponential back-off for schedulers. Loops that only retry one call use tenacity."""

MAX_DOUBLINGS = 32


def compute_backoff_s(failure_count: int, initial_s: float, max_s: float) -> float:
    """Return 0 without failures, `initial_s` after one, and twice as much after each more, up to `max_s`."""
    return min(initial_s * 2 ** min(failure_count - 1, MAX_DOUBLINGS), max_s) if failure_count else 0
