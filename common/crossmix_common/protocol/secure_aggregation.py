"""Secure aggregation. Of each pair of sites, one adds a random stream and the other subtracts it."""

import secrets
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from crossmix_common.core.errors import CrossmixError
from crossmix_common.protocol.messages import InvalidMessageError

FRACTION_BITS = 20
CHECK_BYTES = 16
"""Zeros after the values. They sum to zero only if every site's masks match."""

CHUNK_WORDS = 1 << 16  # stays in the CPU's cache
ZEROS = memoryview(bytes(4 * CHUNK_WORDS))
NONCE_BYTES = 12
KEY_BYTES = 32
AES_BLOCK_BYTES = 16
MAX_SUM = 2**31 - 2**12
"""In 32-bit words. The margin covers the rounding at each site."""


class ValueOutOfRangeError(CrossmixError):
    pass


class MaskMismatchError(CrossmixError):
    pass


def get_masked_size(value_count: int, word_bytes: int = 4) -> int:
    """Return the length in bytes of `value_count` masked values."""
    return word_bytes * value_count + CHECK_BYTES


class PairwiseMasker:
    """The secrets that `site` shares with each of its peers.

    Args:
        peers: Each site's X25519 public key, by name.
        setup_digest: The hash of the setup request. Different requests give different keys.
    """

    def __init__(
        self, site: str, key: X25519PrivateKey, peers: Mapping[str, bytes], setup_digest: bytes
    ) -> None:
        self._site, self._setup_digest = site, setup_digest
        self._secrets = {
            peer: key.exchange(X25519PublicKey.from_public_bytes(public))
            for peer, public in peers.items()
            if peer != site
        }

    def mask_values(
        self,
        values: NDArray[Any],
        participants: Collection[str],
        context: bytes,
        fraction_bits: int = FRACTION_BITS,
    ) -> bytes:
        """Return `values` as masked words. Never use one `context` twice.

        Args:
            values: int16 values become 16-bit words, and the caller must bound their sum. Others become
                32-bit fixed-point words with `fraction_bits`.
            participants: The sites whose values will be summed.
            context: Masks cancel only between sites that give the same bytes.
        """
        if values.dtype == np.int16:
            words = np.zeros(values.size + CHECK_BYTES // 2, "<i2")
            words[: values.size] = values.ravel()
        else:
            limit = MAX_SUM / len(participants) / 2**fraction_bits
            if values.size and not -limit < values.min() <= values.max() < limit:
                raise ValueOutOfRangeError(
                    f"A value is not finite, or outside ±{limit:.0f}, the range that can be summed."
                )
            words = np.zeros(values.size + CHECK_BYTES // 4, "<i4")
            np.rint(values.ravel() * float(2**fraction_bits), out=words[: values.size], casting="unsafe")
        for peer in set(participants) - {self._site}:
            stream = Cipher(
                algorithms.AES(self.derive_key(peer, b"mask" + context)), modes.CTR(bytes(AES_BLOCK_BYTES))
            ).encryptor()
            combine = np.add if self._site < peer else np.subtract
            for start in range(0, len(words), CHUNK_WORDS):
                chunk = words[start : start + CHUNK_WORDS]
                combine(chunk, np.frombuffer(stream.update(ZEROS[: chunk.nbytes]), words.dtype), out=chunk)
        return words.tobytes()

    def encrypt(self, peer: str, content: bytes) -> bytes:
        nonce = secrets.token_bytes(NONCE_BYTES)
        return nonce + AESGCM(self.derive_key(peer, b"seal")).encrypt(nonce, content, self._site.encode())

    def decrypt(self, peer: str, ciphertext: bytes) -> bytes:
        try:
            return AESGCM(self.derive_key(peer, b"seal")).decrypt(
                ciphertext[:NONCE_BYTES], ciphertext[NONCE_BYTES:], peer.encode()
            )
        except (InvalidTag, KeyError, ValueError):
            raise InvalidMessageError("a peer's payload that fails authentication") from None

    def derive_key(self, peer: str, purpose: bytes) -> bytes:
        """Return the key for `purpose` that only this site and `peer` can derive."""
        return HKDF(hashes.SHA256(), KEY_BYTES, self._setup_digest, purpose).derive(self._secrets[peer])


def sum_masked_words(masked: Collection[bytes], word_bytes: int) -> NDArray[Any]:
    """Return the sum of the sites' signed words, or raise `MaskMismatchError`."""
    first, *others = (np.frombuffer(part, f"<i{word_bytes}") for part in masked)
    total, check_count = first.copy(), CHECK_BYTES // word_bytes
    for part in others:
        total += part
    if total[-check_count:].any():
        raise MaskMismatchError("The sites' masks do not cancel.")
    return total[:-check_count]


def unmask_sum(masked: Collection[bytes], fraction_bits: int = FRACTION_BITS) -> NDArray[np.float64]:
    """Return the sum of the values that the sites masked as 32-bit words with `fraction_bits`."""
    return sum_masked_words(masked, 4) / 2**fraction_bits
