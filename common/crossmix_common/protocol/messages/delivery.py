"""The last message of a run. It needs no setup, so a site can receive it alone and at any later time."""

from typing import Annotated, ClassVar

from pydantic import Field

from crossmix_common.models.metadata import ModelMetadata
from crossmix_common.protocol.messages import MAX_LARGE_MESSAGE_BYTES, Array, Message

MAX_REPORT_BYTES = 16 << 20


class FinalModel(Message):
    KIND = "Finish"
    MAX_BYTES: ClassVar[int] = MAX_LARGE_MESSAGE_BYTES

    weights: Array | None = None
    """None, like `metadata`, for a study that trains no model."""
    metadata: ModelMetadata | None = None
    report: Annotated[bytes, Field(max_length=MAX_REPORT_BYTES)]
    """`report.json`. A site validates it and renders the page itself, so that it stores no foreign markup."""
