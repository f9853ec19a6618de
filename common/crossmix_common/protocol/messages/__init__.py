"""Everything that passes between a site and the coordinator, as typed records in MessagePack."""

import math
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgpack
import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from crossmix_common.core.errors import CrossmixError
from crossmix_common.core.schema import FrozenModel

PROTOCOL_VERSION = 4
"""It also changes with a method's augmentation, since a difference between sites would encode class."""

MAX_LARGE_MESSAGE_BYTES = 640 << 20
MAX_WEIGHT_COUNT = 160_000_000
"""The float32 weights of a network must fit one large message, beside the report."""
MAX_ITEMS = 1 << 16

Count = Annotated[int, Field(ge=0, lt=2**53)]
NonNegative = Annotated[float, Field(ge=0)]


class InvalidMessageError(CrossmixError):
    """The text never quotes the message, so that it is safe to log."""


class ProtocolVersionError(InvalidMessageError):
    pass


class Message(FrozenModel):
    KIND: ClassVar[str]
    """The tag on the wire, in audit logs and in metrics. It never changes, whatever the class is called."""
    MAX_BYTES: ClassVar[int] = 1 << 20

    def encode(self) -> bytes:
        return msgpack.packb([PROTOCOL_VERSION, self.KIND, self.model_dump()])


Expected = TypeVar("Expected", bound=Message)


def decode(body: bytes, *expected: type[Expected]) -> Expected:
    """Return the message in `body`, or raise `InvalidMessageError` unless it is a valid one of `expected`."""
    kinds = {kind.KIND: kind for kind in expected}
    if len(body) > max(kind.MAX_BYTES for kind in expected):
        raise InvalidMessageError("an oversized message")
    try:
        version, name, fields = msgpack.unpackb(body, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS)
        if version != PROTOCOL_VERSION:
            raise ProtocolVersionError("a message from another version of crossmix")
        if len(body) > kinds[name].MAX_BYTES:
            raise InvalidMessageError("an oversized message")
        return kinds[name].model_validate(fields)
    except (KeyError, TypeError, ValueError):
        raise InvalidMessageError("a malformed or unexpected message") from None


class Array(FrozenModel):
    """Finite float32 values."""

    shape: Annotated[tuple[Count, ...], Field(max_length=8)]
    data: bytes

    @classmethod
    def from_values(cls, values: ArrayLike) -> Self:
        array = np.asarray(values, "<f4")
        return cls(shape=array.shape, data=array.tobytes())

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if (
            len(self.data) != 4 * math.prod(self.shape)
            or not np.isfinite(np.frombuffer(self.data, "<f4")).all()
        ):
            raise ValueError("the values do not fit the shape, or are not finite")
        return self

    def to_numpy(self, *shape: int | None) -> NDArray[Any]:
        """Return a copy, or raise `InvalidMessageError` unless it has `shape`. None matches any length."""
        if len(shape) != len(self.shape) or any(
            a not in (None, b) for a, b in zip(shape, self.shape, strict=True)
        ):
            raise InvalidMessageError("a misshapen array")
        return np.frombuffer(self.data, "<f4").reshape(self.shape).copy()
