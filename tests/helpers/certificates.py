"""Creates a temporary certificate authority for C2PA signatures."""

import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def _issue_certificate(subject, key, issuer, issuer_key):
    def create_name(text):
        return x509.Name([x509.NameAttribute(oid, text) for oid in (x509.OID_ORGANIZATION_NAME, x509.OID_COMMON_NAME)])

    now, day, is_root = datetime.datetime.now(datetime.UTC), datetime.timedelta(1), subject == issuer
    builder = x509.CertificateBuilder(
        create_name(issuer), create_name(subject), key.public_key(), 1, now - day, now + day
    )
    builder = builder.add_extension(x509.BasicConstraints(is_root, None), True)
    builder = builder.add_extension(x509.KeyUsage(not is_root, *[False] * 4, is_root, *[False] * 3), True)
    builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    builder = builder.add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), False)
    if not is_root:
        builder = builder.add_extension(x509.ExtendedKeyUsage([x509.OID_EMAIL_PROTECTION]), False)
    return builder.sign(issuer_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def write_certificates(directory, leaf_key=None):
    """Write root.pem, chain.pem with its key.pem, and the mismatched key other.pem. Returns `directory`."""
    root_key, leaf_key = ec.generate_private_key(ec.SECP256R1()), leaf_key or ec.generate_private_key(ec.SECP256R1())
    (directory / "root.pem").write_bytes(_issue_certificate("Test root", root_key, "Test root", root_key))
    (directory / "chain.pem").write_bytes(_issue_certificate("Test studio", leaf_key, "Test root", root_key))
    formats = serialization.PrivateFormat
    key_format = formats.TraditionalOpenSSL if isinstance(leaf_key, ec.EllipticCurvePrivateKey) else formats.PKCS8
    encoding = serialization.Encoding.PEM, key_format, serialization.NoEncryption()
    for name, key in (("key.pem", leaf_key), ("other.pem", root_key)):
        (directory / name).write_bytes(key.private_bytes(*encoding))
    return directory
