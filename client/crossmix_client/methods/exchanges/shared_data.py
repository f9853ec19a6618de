"""The result of an exchange."""

from dataclasses import dataclass

from crossmix_common.protocol.messages import Array
from crossmix_common.protocol.messages.setup import Disclosure


@dataclass(frozen=True)
class SharedData:
    disclosure: Disclosure
    """Describes `arrays` for the policy check, the audit log and the report."""
    arrays: dict[str, Array]
    noise_sd: float = 0
    """Of a style: the standard deviation of the privacy noise in each coefficient."""
