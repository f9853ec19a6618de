"""The coordinator's own certificate authority, which sites pin, and the server certificate that it signs."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from crossmix_common.core import keys
from crossmix_common.core.errors import CrossmixError

AUTHORITY_VALIDITY = timedelta(days=20 * 365)
SERVER_VALIDITY = timedelta(days=365)
BACKDATING = timedelta(days=2)  # a site whose clock is behind then gets a clock error, not a TLS error

AUTHORITY_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "crossmix authority")])
SERVER_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "crossmix coordinator")])


def create_authority() -> tuple[bytes, bytes]:
    """Return a new authority's private key and certificate, in PEM."""
    key = keys.generate_key()
    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    builder = (
        _build_certificate(AUTHORITY_NAME, key, AUTHORITY_VALIDITY)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
    )
    return _encode_private_key(key), _sign_certificate(builder, key)


def create_server_certificate(host: str, authority_key: bytes) -> bytes:
    """Return a new private key followed by its certificate for `host`, in PEM."""
    try:
        signer = pem.load_pem_private_key(authority_key, None)
    except (TypeError, ValueError):
        signer = None
    if not isinstance(signer, keys.PrivateKey):
        raise CrossmixError("The coordinator's authority.key is damaged. Restore it from a backup.")
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    key = keys.generate_key()
    builder = (
        _build_certificate(SERVER_NAME, key, SERVER_VALIDITY)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return _encode_private_key(key) + _sign_certificate(builder, signer)


def is_valid_for(server: bytes, host: str, *, until: datetime) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(server)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return False
    return certificate.not_valid_after_utc > until and host in {str(name.value) for name in names}


def _build_certificate(name: x509.Name, key: keys.PrivateKey, validity: timedelta) -> x509.CertificateBuilder:
    now, public = datetime.now(UTC), key.public_key()
    builder = x509.CertificateBuilder(
        AUTHORITY_NAME, name, public, x509.random_serial_number(), now - BACKDATING, now + validity
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def _sign_certificate(builder: x509.CertificateBuilder, signer: keys.PrivateKey) -> bytes:
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = builder.add_extension(issuer, critical=False).sign(signer, hashes.SHA256())
    return certificate.public_bytes(pem.Encoding.PEM)


def _encode_private_key(key: keys.PrivateKey) -> bytes:
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
