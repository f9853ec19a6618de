"""A JSON log format for central collection. It redacts all text that could identify a patient."""

import json
import logging
import os
import re
import sys
import traceback
from datetime import UTC, datetime
from pathlib import Path

TRUSTED_LOGGERS = (
    "crossmix",
    "crossmix_client.runtime.gpu_watch",
    "crossmix_client.runtime.handler",
    "crossmix_client.training",
    "crossmix_client.transport",
)
"""Modules and packages that never log a scan's name, except inside an exception or a Path argument."""

FIXED_TEXT_CODES = (
    "not_approved",
    "policy",
    "budget",
    "study_ended",
    "restarted",
    "bad_message",
    "diverged",
    "too_few_patients",
    "too_large",
    "study_rejected",
    "approval_exhausted",
    "finished",
    "restored",
    "plugin",
)
"""Rejection codes with a fixed message. The messages of the other codes quote an exception."""

RUN_DIRECTORY_PATTERN = re.compile(r".*/runs/[0-9a-f]{16}")
WITHHELD = "[withheld]"


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON. An exception contributes its type and stack, not its text."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": WITHHELD,
        }
        arguments = record.args if isinstance(record.args, tuple) else ()
        if record.name.startswith("crossmix_server."):  # the coordinator receives no patient identifiers
            line["message"] = record.getMessage()
        elif _is_trusted(record.name) and isinstance(record.msg, str):
            line["message"] = record.msg % tuple(map(_redact_value, arguments)) if arguments else record.msg
        else:
            line["source"] = _format_location(record.pathname, record.lineno)
        error = record.exc_info[1] if record.exc_info else None
        if error is None and any(
            isinstance(value, Exception) and not _has_fixed_text(value) for value in arguments
        ):
            error = sys.exception()
        if error is not None:
            frames = traceback.walk_tb(error.__traceback__)
            line["error"] = _describe_error_type(error)
            line["stack"] = [_format_location(frame.f_code.co_filename, number) for frame, number in frames]
        return json.dumps(line)


def _is_trusted(logger_name: str) -> bool:
    return any(f"{logger_name}.".startswith(f"{module}.") for module in TRUSTED_LOGGERS)


def _redact_value(value: object) -> object:
    if isinstance(value, BaseException):
        if _has_fixed_text(value):
            return str(value)
        if getattr(value, "code", None) == "no_data":
            return "The site has no usable scan for the study. `crossmix site check` says why."
        return (
            "An error, whose text is withheld. `crossmix site health` or `crossmix site check` may say why."
        )
    if isinstance(value, os.PathLike) and not RUN_DIRECTORY_PATTERN.fullmatch(str(value)):
        return WITHHELD
    return value


def _has_fixed_text(error: BaseException) -> bool:
    return getattr(error, "code", None) in FIXED_TEXT_CODES


def _describe_error_type(error: BaseException) -> str:
    number = error.errno if isinstance(error, OSError) else None
    return type(error).__name__ + (f" ({os.strerror(number)})" if isinstance(number, int) else "")


def _format_location(file: str, line: int) -> str:
    return f"{'/'.join(Path(file).parts[-2:])}:{line}"
