"""A body of bytes as the content of a Flower message."""

from flwr.app import Array, ArrayRecord, Message, RecordDict

from crossmix_common.core.errors import CrossmixError

MESSAGE_TYPE = "train"
MAX_BODY_BYTES = 640 << 20


def wrap_body(body: bytes) -> RecordDict:
    if len(body) > MAX_BODY_BYTES:
        raise CrossmixError(
            f"A message of {len(body) >> 20} MiB exceeds the limit of {MAX_BODY_BYTES >> 20} MiB. "
            "Reduce network.widths or network.blocks."
        )
    # One flat array, because a stock SuperNode spends two requests on each array.
    array = Array(dtype="uint8", shape=(len(body),), stype="bytes", data=body)
    return RecordDict({"crossmix": ArrayRecord({"body": array})})


def unwrap_body(message: Message) -> bytes | None:
    """Return the body, or None for an error reply or content that `wrap_body` did not create."""
    record = message.content.get("crossmix") if message.has_content() else None
    if isinstance(record, ArrayRecord) and "body" in record and len(record["body"].data) <= MAX_BODY_BYTES:
        return bytes(record["body"].data)
    return None
