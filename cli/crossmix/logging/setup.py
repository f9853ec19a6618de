"""The log that long-running commands write to stderr: plain text, or JSON that may leave the machine."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from crossmix_common.core.errors import CrossmixError

log = logging.getLogger(__name__)


def _is_json_format() -> bool:
    log_format = os.environ.get("CROSSMIX_LOG_FORMAT", "").strip().lower() or "text"
    if log_format not in ("text", "json"):
        raise CrossmixError(f"CROSSMIX_LOG_FORMAT={log_format!r} is not supported. Set it to text or json.")
    return log_format == "json"


def configure_logging() -> None:
    """Log to stderr in the format that CROSSMIX_LOG_FORMAT names."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S", force=True)
    for library in ("httpx", "flwr"):
        logging.getLogger(library).setLevel(logging.WARNING)
    if _is_json_format():
        _install_json_handlers()


def _install_json_handlers() -> None:
    from crossmix.logging.json_format import JsonFormatter

    logging.root.handlers[0].setFormatter(JsonFormatter())
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # otherwise a record that cannot be formatted is printed raw
    # These libraries add handlers of their own when they are imported, which may be later.
    for library in ("flwr", "nibabel.global"):
        logging.getLogger(library).addFilter(_redirect_to_root)
    sys.excepthook = lambda _kind, error, _trace: _log_uncaught(error)
    threading.excepthook = lambda failure: _log_uncaught(failure.exc_value)
    sys.unraisablehook = lambda failure: _log_uncaught(failure.exc_value)


def _redirect_to_root(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:
        logging.root.handle(record)
    return False


def _log_uncaught(error: BaseException | None) -> None:
    log.critical("An unexpected error.", exc_info=error)


@contextmanager
def log_failure() -> Iterator[None]:
    """In JSON format, log a fatal error as a record and exit with 1. A CrossmixError keeps its text."""
    try:
        yield
    except (CrossmixError, OSError) as error:
        if not _is_json_format():
            raise
        log.critical("%s", str(error) if isinstance(error, CrossmixError) else error)
        sys.exit(1)
