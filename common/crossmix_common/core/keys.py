"""A site's identity: the key that Flower authenticates it with, and that signs what it tells its peers."""

import hashlib
import textwrap

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PrivateKey = ec.EllipticCurvePrivateKey

SCHEME = ec.ECDSA(hashes.SHA256())


def generate_key() -> PrivateKey:
    # The SuperLink checks a signature on every request, and P-256 is the fastest curve that it accepts.
    return ec.generate_private_key(ec.SECP256R1())


def encode_public_key(key: PrivateKey | ec.EllipticCurvePublicKey) -> bytes:
    """Return the public key as PEM, the form by which Flower identifies a node."""
    public = key.public_key() if isinstance(key, PrivateKey) else key
    return public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def compute_fingerprint(public: bytes) -> str:
    """Return 128 bits of the SHA-256 of `public`, in groups of four digits that can be read aloud."""
    return "-".join(textwrap.wrap(hashlib.sha256(public).hexdigest()[:32], 4))


def matches_fingerprint(actual: str, typed: str) -> bool:
    """Compare a fingerprint with one that a user typed, ignoring letter case and separators."""
    return "".join(filter(str.isalnum, typed.lower())) == actual.replace("-", "")


def sign(private: PrivateKey, purpose: str, data: bytes) -> bytes:
    """The signature verifies only for the same `purpose`, such as "join"."""
    return private.sign(_build_signed_data(purpose, data), SCHEME)


def verify(public: bytes, purpose: str, data: bytes, signature: bytes) -> bool:
    """Also return False for a malformed or non-canonical key, so that each key has one fingerprint."""
    try:
        key = serialization.load_pem_public_key(public)
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != ec.SECP256R1.name:
            return False
        key.verify(signature, _build_signed_data(purpose, data), SCHEME)
    except (InvalidSignature, UnsupportedAlgorithm, ValueError):
        return False
    return encode_public_key(key) == public


def _build_signed_data(purpose: str, data: bytes) -> bytes:
    # The prefix keeps a signature from being reused for another purpose, or as a Flower login.
    return b"crossmix\0" + hashlib.sha256(purpose.encode()).digest() + data
