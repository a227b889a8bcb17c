"""A private certificate authority, the server's certificate, node keys, and a certificate for one run."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

VALID_DAYS = 5 * 365
_LOOPBACK = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))


def certificates(host: str) -> tuple[bytes, bytes, bytes, bytes]:
    """Return the authority's certificate and key, then those of a server reached as `host` or on loopback, in PEM."""
    authority_key, server_key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    signing = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    authority = _issue("umbel authority", authority_key, authority_key, x509.BasicConstraints(True, 0), signing)
    usage = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])
    limits = (
        x509.BasicConstraints(False, None),
        usage,
        x509.SubjectAlternativeName({name, _LOOPBACK}),
    )
    server = _issue("umbel server", server_key, authority_key, *limits)
    return authority, _pem(authority_key), server, _pem(server_key)


def loopback_certificate() -> tuple[bytes, bytes]:
    """Return a self-signed certificate and its key, in PEM, for processes of one machine that trust only each other."""
    key = ec.generate_private_key(ec.SECP256R1())
    return _issue("umbel authority", key, key, x509.SubjectAlternativeName([_LOOPBACK])), _pem(key)


def node_key() -> tuple[bytes, bytes]:
    """Return a private and a public key in the OpenSSH formats that Flower reads."""
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()), public + b"\n"


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _issue(
    subject: str, key: ec.EllipticCurvePrivateKey, issuer: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
) -> bytes:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=umbel authority"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=VALID_DAYS),
    )
    identifiers = (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key()),
    )
    for extension in (*extensions, *identifiers):
        builder = builder.add_extension(
            extension, critical=isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        )
    return builder.sign(issuer, hashes.SHA384()).public_bytes(Encoding.PEM)
