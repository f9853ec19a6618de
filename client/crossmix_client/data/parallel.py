"""Working on many scans at once in bounded memory. Decoders and array libraries release the GIL."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

MAX_WORKERS = 8
_THREAD_NAME = "crossmix-scans"
_PROGRESS_BAR_LOCK = threading.Lock()

Item = TypeVar("Item")
Result = TypeVar("Result")


def get_worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_WORKERS)


def map_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, and never more than a few items ahead of the reader.

    Only the outermost call with several items uses threads: over many scans, or over the slices of one.
    """
    worker_count, items = get_worker_count(), iter(items)
    first = list(itertools.islice(items, 2))
    if worker_count == 1 or len(first) < 2 or threading.current_thread().name.startswith(_THREAD_NAME):
        yield from map(function, itertools.chain(first, items))
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(worker_count, _THREAD_NAME)
    try:
        for item in itertools.chain(first, items):
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class _SerialBlas(contextlib.ContextDecorator):
    """Limits BLAS to one thread while any thread is in the context, to avoid oversubscription."""

    def __init__(self) -> None:
        self._lock, self._user_count = threading.Lock(), 0

    @functools.cached_property
    def _libraries(self) -> Any:
        return ThreadpoolController().select(user_api="blas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._limit = self._libraries.limit(limits=1)
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._limit.restore_original_limits()


serial_blas = _SerialBlas()


def track_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Show a bar while stderr is a terminal, unless another thread is showing one."""
    if total == 0 or not sys.stderr.isatty() or not _PROGRESS_BAR_LOCK.acquire(blocking=False):
        yield from items
        return
    try:
        from rich.console import Console
        from rich.progress import track

        yield from track(items, description, total, console=Console(stderr=True), transient=True)
    finally:
        _PROGRESS_BAR_LOCK.release()
